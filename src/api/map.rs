//! `receiver.map_table` and `map_schema`.
use crate::apply::binding::Announced;
use crate::apply::{locate, transforming};
use crate::catalog::features;
use crate::catalog::mapping::{Constant, Mapping};
use crate::catalog::subscription::Subscription;
use crate::catalog::tables::{self, Phase, TableState};
use crate::error::{Error, Kind, Result};
use crate::pg::call::Call;
use crate::pg::expression::Expression;
use crate::pg::role::{self, Ownership};
use crate::pg::text::{self, Name, ident};
use crate::pg::{codec, report, spi, table, xact};
use crate::publisher::Publisher;
use crate::publisher::catalog::{self, Published};
use crate::schema::expressions;
use crate::sqlstate;
use plan::Retention;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

pub fn table(subscription: &Subscription, call: &Call, remote: &Name, local: &Name) -> Result {
    let caller = role::caller();
    let may_write = |oid| locate::require_rights(caller, oid, local).is_ok();
    if !role::can_become(caller, subscription.owner()) && !table::find(local).is_some_and(may_write) {
        return Err(Error::setup(
            format!("you may not write to table {local}"),
            "Create it and get the right to write to it, or ask the subscription's owner.",
        ));
    }
    let mut mapping = given(subscription, call)?;
    let published = published(subscription, &mapping, |name| name == remote)?;
    if mapping.computes() {
        require_no_children(subscription, remote, published.iter().flatten().next())?;
    }
    if published.as_ref().is_some_and(Vec::is_empty) {
        report::warning(&Error::setup(
            format!("no table {remote} is published at present"),
            "Check its name. A partitioned table goes by its partitions' names, unless the publication has publish_via_partition_root.",
        ));
    }
    let published = published.unwrap_or_default();
    take_out_constants(&mut mapping, &published, owner_of(subscription, local))?;
    for table in &published {
        let expressions =
            expressions::compile(&mapping, local, &table.columns, owner_of(subscription, local), &|_| Ok(false))?;
        let read: BTreeSet<&String> =
            expressions.values().flat_map(Expression::inputs).map(|at| &table.columns[at].name).collect();
        for name in read.into_iter().filter(|name| !expressions.contains_key(*name)) {
            report::notice(format!(
                "column {} is read, but not hidden: it is stored unless you have made {local} without it",
                ident(name)
            ));
        }
    }
    let sql = "INSERT INTO receiver.table_map SELECT $1::integer, $2, $3, $4, $5, m->'columns', m->'constants', m->>'mode', false, $7::bigint FROM CAST($6 AS jsonb) m
        ON CONFLICT (subscription, remote_schema, remote_name) DO UPDATE SET (local_schema, local_name, columns, constants, mode, is_for_schema, remote_oid)
            = ($4, $5, excluded.columns, excluded.constants, excluded.mode, false, excluded.remote_oid)";
    let stored = serde_json::to_value(&mapping)?;
    let oid = if mapping.is_plain() { None } else { published.first().map(|table| table.oid) };
    change(subscription, &published, || {
        spi::execute(
            sql,
            &[&subscription.id, &remote.schema, &remote.name, &local.schema, &local.name, &stored, &oid],
        )?;
        features::require_compatible(subscription, &features::of_table(subscription, remote)?)
    })
}

/// Partitions and children that are published under their own names would come as they are.
fn require_no_children(subscription: &Subscription, remote: &Name, published: Option<&Published>) -> Result {
    let sql = "SELECT EXISTS (SELECT FROM pg_inherits JOIN pg_class c ON c.oid = inhparent JOIN pg_namespace n ON n.oid = relnamespace
        WHERE nspname = $1::name AND relname = $2::name)";
    if published.is_some_and(|table| table.partitioned)
        || !Publisher::of(subscription)?.sql()?.one(sql, &[&remote.schema, &remote.name])?.flag()
    {
        return Ok(());
    }
    Err(Error::setup(
        format!("the expressions would not apply to the partitions or children of {remote}"),
        "Give them to receiver.map_schema. Or, for partitions, set publish_via_partition_root on the publication.",
    ))
}

pub fn schema(subscription: &Subscription, call: &Call) -> Result {
    let remote = parse_schema(&call.required::<String>("remote")?)?;
    let local = parse_schema(&call.required::<String>("local")?)?;
    require_owner(subscription, "map a schema")?;
    if local == "receiver" || local == "information_schema" || local.starts_with("pg_") {
        return Err(Error::argument(format!("schema {local} cannot hold replicated tables"), "Name another."));
    }
    let mut mapping = Mapping { is_for_schema: true, ..given(subscription, call)? };
    let published = published(subscription, &mapping, |name| name.schema == remote)?;
    if published.as_ref().is_some_and(Vec::is_empty) {
        report::warning(&Error::setup(
            format!("no table of schema {} is published at present", ident(&remote)),
            "Check its name.",
        ));
    }
    let published = published.unwrap_or_default();
    take_out_constants(
        &mut mapping,
        &published,
        Ownership { role: subscription.owner(), schema: table::schema(&local) },
    )?;
    let sql = "INSERT INTO receiver.schema_map SELECT $1::integer, $2, $3, m->'columns', m->'constants', m->>'mode' FROM CAST($4 AS jsonb) m
        ON CONFLICT (subscription, remote_schema) DO UPDATE SET (local_schema, columns, constants, mode) = ($3, excluded.columns, excluded.constants, excluded.mode)";
    let stored = serde_json::to_value(&mapping)?;
    let used = change(subscription, &published, || spi::execute(sql, &[&subscription.id, &remote, &local, &stored]))
        .and_then(|()| applied(subscription, &mapping, &published, &local))?;
    for name in mapping.columns.keys().filter(|name| !published.is_empty() && !used.contains(name)) {
        report::warning(&Error::setup(
            format!("no published table has the columns of the expression for {}", ident(name)),
            "Check their names.",
        ));
    }
    Ok(())
}

/// The columns whose expressions apply to any of these tables.
fn applied(
    subscription: &Subscription,
    mapping: &Mapping,
    published: &[Published],
    schema: &str,
) -> Result<Vec<String>> {
    let mut used = Vec::new();
    for table in published {
        let local = Name::new(schema, &table.name.name);
        used.extend(
            expressions::compile(mapping, &local, &table.columns, owner_of(subscription, &local), &|_| Ok(false))?
                .into_keys(),
        );
    }
    Ok(used)
}

fn parse_schema(text: &str) -> Result<String> {
    let mut parts: Vec<String> = spi::one("SELECT to_jsonb(parse_ident($1)::name[])", &[&text])?.json()?;
    let is_not_one =
        || Error::argument(format!("{text} is not the name of a schema"), "Write it as in SQL, such as \"Sales\".");
    if parts.len() == 1 { Ok(parts.remove(0)) } else { Err(is_not_one()) }
}

fn require_owner(subscription: &Subscription, what: &str) -> Result {
    if role::can_become(role::caller(), subscription.owner()) {
        return Ok(());
    }
    Err(Error::coded(
        Kind::Setup,
        sqlstate::INSUFFICIENT_PRIVILEGE,
        format!("only the subscription's owner may {what}"),
    )
    .hint("Ask that role, or become a member of it."))
}

fn given(subscription: &Subscription, call: &Call) -> Result<Mapping> {
    let mode = call.text("mode").unwrap_or("mirror");
    let unknown = |_| {
        Error::argument(format!("invalid value for mode: \"{mode}\""), "Choose one of: mirror, soft_delete, history.")
    };
    let mode = serde_json::from_value(mode.trim().to_lowercase().into()).map_err(unknown)?;
    let malformed = || {
        Error::argument(
            "columns must be a JSON object from names to SQL expressions",
            "Write it as '{\"email\": \"md5(email)\", \"tenant\": \"7\"}'.",
        )
    };
    let given: BTreeMap<String, serde_json::Value> =
        serde_json::from_str(call.text("columns").unwrap_or("{}")).map_err(|_| malformed())?;
    let expression = |(name, value): (String, serde_json::Value)| match value {
        _ if name.is_empty() || text::encode(&name).len() > 63 => {
            Err(Error::argument(format!("\"{name}\" cannot be the name of a column"), "Use 1 to 63 bytes."))
        }
        serde_json::Value::String(sql) => Ok((name, sql)),
        value if value.is_array() || value.is_object() => Err(malformed()),
        value => Ok((name, value.to_string())),
    };
    let mapping =
        Mapping { columns: given.into_iter().map(expression).collect::<Result<_>>()?, mode, ..Mapping::default() };
    if !mapping.is_plain() {
        features::require_compatible(subscription, &features::of_mapping(&mapping))?;
        subscription.require_catalog("compute columns or keep old rows")?;
        require_owner(subscription, "give columns or a mode")?;
    }
    Ok(mapping)
}

/// `None` if the publisher cannot be asked, which will do for a mapping that only renames.
fn published(
    subscription: &Subscription,
    mapping: &Mapping,
    is_meant: impl Fn(&Name) -> bool,
) -> Result<Option<Vec<Published>>> {
    if !subscription.reads_catalog() {
        return Ok(None);
    }
    let publisher = Publisher::of(subscription).map(|publisher| publisher.until(mapping.is_plain().then(Instant::now)));
    match publisher.and_then(|publisher| catalog::published(&mut publisher.sql()?, &subscription.publications)) {
        Ok(all) => Ok(Some(all.into_iter().filter(|table| is_meant(&table.name)).collect())),
        Err(error) if error.kind != Kind::Local && mapping.is_plain() => Ok(None),
        Err(error) => Err(error),
    }
}

fn owner_of(subscription: &Subscription, local: &Name) -> Ownership {
    let role = table::find(local)
        .map(|oid| table::kind_and_owner(oid).1)
        .filter(|&owner| role::can_become(subscription.owner(), owner));
    Ownership { role: role.unwrap_or(subscription.owner()), schema: table::schema(&local.schema) }
}

/// A constant joins the key, unless it hides a column that the publisher has. Its value is settled now.
fn take_out_constants(mapping: &mut Mapping, published: &[Published], owner: Ownership) -> Result {
    let is_published = |name: &str| published.iter().flat_map(|table| &table.columns).any(|column| column.name == name);
    for (name, sql) in mapping.columns.clone() {
        if !is_published(&name)
            && let Some(similar) = published
                .iter()
                .flat_map(|table| &table.columns)
                .find(|column| column.name.eq_ignore_ascii_case(name.trim()))
        {
            let message = format!(
                "column \"{name}\" would be made beside the publisher's \"{}\", which would keep its values",
                similar.name
            );
            return Err(Error::argument(message, "Spell the name as the publisher does, or choose another."));
        }
        let evaluate = || {
            let mut expression = Expression::compile(&sql, &[])?;
            let mut value = Vec::new();
            let type_name = expression.type_oid.map_or("text".into(), |oid| codec::type_name(oid, -1));
            Ok((expression.evaluate(&[], &mut [], &mut value) == Some(true))
                .then(|| Constant { value: text::decode(&value), type_name }))
        };
        match xact::subtransaction(|| role::run_as_owner(owner, evaluate)) {
            Ok(Some(constant)) if !is_published(&name) => {
                mapping.columns.remove(&name);
                mapping.constants.insert(name, constant);
            }
            Err(error) if error.code != sqlstate::UNDEFINED_COLUMN => {
                return Err(expressions::in_expression(error, &name, "the mapping"));
            }
            _ => {}
        }
    }
    Ok(())
}

/// Stores a mapping, checks it against the `published` tables that it is for, and says what becomes of their rows.
fn change(subscription: &Subscription, published: &[Published], store: impl FnOnce() -> Result) -> Result {
    let before = tables::all(subscription.id)?;
    store()?;
    for table in published {
        let local = tables::local_name(subscription.id, &table.name)?;
        let mapping = Mapping::of(subscription.id, &table.name)?;
        require_workable(subscription, table, &local, &mapping)?;
    }
    for old in before.iter().filter(|old| old.state != Phase::Unpublished && table::find(&old.local).is_some()) {
        let local = tables::local_name(subscription.id, &old.remote)?;
        let new = Mapping::of(subscription.id, &old.remote)?;
        if local != old.local {
            report::notice(format!(
                "table {} keeps its rows and is no longer followed; {} is copied into {local}",
                old.local, old.remote
            ));
        } else if (&new.columns, &new.constants, new.mode)
            != (&old.mapping.columns, &old.mapping.constants, old.mapping.mode)
        {
            change_in_place(subscription, old, &new)?;
        }
    }
    subscription.restart_at_commit();
    Ok(())
}

fn require_workable(subscription: &Subscription, table: &Published, local: &Name, mapping: &Mapping) -> Result {
    let expressions =
        expressions::compile(mapping, local, &table.columns, owner_of(subscription, local), &|_| Ok(false))?;
    let exists = table::find(local).is_some();
    let is_kept = "SELECT EXISTS (SELECT FROM pg_attribute WHERE attrelid = to_regclass($1) AND attname = $2::name)";
    let may_be_large =
        "SELECT coalesce((SELECT typstorage <> 'p' FROM pg_type WHERE oid = $1::oid AND oid < 10000), true)";
    for at in expressions.values().filter(|expression| expression.inputs().len() > 1).flat_map(Expression::inputs) {
        let column = &table.columns[at];
        let is_lost = expressions.contains_key(&column.name)
            || exists && !spi::one(is_kept, &[&local.quoted(), &column.name])?.flag();
        let is_short = column.type_name.starts_with("character") && (0..100).contains(&column.typmod);
        if is_lost && !column.key && !is_short && spi::one(may_be_large, &[&column.type_oid])?.flag() {
            return Err(transforming::not_kept(&Announced::from_catalog(table), at));
        }
    }
    features::require_compatible(subscription, &features::of_table(subscription, &table.name)?)?;
    let unique = "SELECT string_agg(indexrelid::regclass::text, ', ') FROM pg_index WHERE indrelid = to_regclass($1) AND indisunique AND indpred IS NULL
        AND NOT EXISTS (SELECT FROM pg_attribute WHERE attrelid = indrelid AND attnum = ANY (indkey) AND (attname LIKE '\\_valid\\_%' OR attname <> ALL ($2::name[] || $3::name[])))";
    let names = Vec::from_iter(table.columns.iter().map(|column| &column.name));
    match spi::one(unique, &[&local.quoted(), &names, &Vec::from_iter(mapping.constants.keys())])?.get() {
        Some(indexes) if mapping.mode == Retention::History => Err(Error::setup(
            format!("table {local} cannot hold two versions of a row, because of {indexes}"),
            "Name a new table. Or put in the place of those an index that is not unique.",
        )),
        _ => Ok(()),
    }
}

fn change_in_place(subscription: &Subscription, old: &TableState, new: &Mapping) -> Result {
    let table = &old.local;
    if new.constants != old.mapping.constants {
        return Err(Error::setup(
            format!("the constant columns of table {table} cannot change, since its keys are made of them"),
            "Name a new table, or drop this one first.",
        ));
    }
    if old.mapping.mode != Retention::Mirror && new.mode != old.mapping.mode {
        return Err(Error::setup(
            format!("the old rows in table {table} would be lost in another mode"),
            "Name a new table, which leaves this one as it is.",
        ));
    }
    let stays = match new.mode {
        Retention::Mirror => {
            "Earlier values stay in its dead rows until VACUUM FULL, and in what is parked or among the conflicts"
        }
        _ => "Its old rows keep the values that they have",
    };
    report::notice(format!(
        "table {table} is compared with the publisher's again, and its rows are rewritten. {stays}"
    ));
    let sql = "INSERT INTO receiver.resync_request VALUES ($1::integer, $2::integer) ON CONFLICT DO NOTHING";
    spi::execute(sql, &[&subscription.id, &old.id])
}
