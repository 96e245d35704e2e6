//! `receiver.map_table`, `map_schema` and `approve`.
mod approval;
mod arguments;
mod change;

pub use approval::approve;

use crate::apply::locate;
use crate::catalog::features;
use crate::catalog::mapping::Mapping;
use crate::catalog::subscription::Subscription;
use crate::error::{Error, Kind, Result};
use crate::pg::call::Call;
use crate::pg::expression::Expression;
use crate::pg::role::{self, Ownership};
use crate::pg::text::{Name, ident};
use crate::pg::{report, spi, table};
use crate::publisher::Publisher;
use crate::publisher::catalog::{self, Published};
use crate::row::Row;
use crate::schema::review::Lineages;
use crate::sqlstate;
use arguments::Arguments;
use change::Change;
use plan::review::Relation;
use std::collections::BTreeSet;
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
    let mut arguments = Arguments::of(subscription, call)?;
    let lineages = lineages(subscription, &arguments)?;
    let relation = match &lineages {
        Some(lineages) if !arguments.columns.is_empty() => Some(arguments::coming_table(lineages, remote)?),
        lineages => lineages.as_ref().and_then(|lineages| lineages.named(remote)),
    };
    let owner = owner_of(subscription, local);
    let stored = "SELECT columns FROM receiver.table_map WHERE (subscription, remote_schema, remote_name) = ($1::integer, $2, $3)";
    let earlier = spi::one(stored, &[&subscription.id, &remote.schema, &remote.name])?.json::<Option<_>>()?;
    arguments.settle(relation.as_slice(), owner, Some(local))?;
    arguments.keep_earlier(subscription, relation.as_slice(), earlier.unwrap_or_default())?;
    let mapping = arguments.mapping(false);
    if let Some((lineages, relation)) = lineages.as_ref().zip(relation) {
        require_no_children(lineages, relation, &mapping)?;
    }
    let all = published(subscription, &mapping)?;
    let published = all.iter().flatten().find(|table| table.name == *remote);
    if all.is_some() && published.is_none() && relation.is_none_or(|_| arguments.columns.is_empty()) {
        report::warning(&Error::setup(
            format!("no table {remote} is published at present"),
            "Check its name. A partitioned table goes by its partitions' names, unless the publication has publish_via_partition_root.",
        ));
    }
    let sql = "INSERT INTO receiver.table_map AS t SELECT $1::integer, $2, $3, $4, $5, m->'given', m->'constants', $7, false, $8::bigint FROM CAST($6 AS jsonb) m
        ON CONFLICT (subscription, remote_schema, remote_name) DO UPDATE SET (local_schema, local_name, columns, constants, mode, is_for_schema, remote_oid)
            = ($4, $5, excluded.columns, excluded.constants, coalesce($7, t.mode), false, coalesce(excluded.remote_oid, t.remote_oid))";
    let oid = published.filter(|_| !mapping.is_plain()).map(|table| table.oid);
    let json = serde_json::to_value(&mapping)?;
    let store = || {
        let mode = &arguments.mode_name;
        spi::execute(
            sql,
            &[&subscription.id, &remote.schema, &remote.name, &local.schema, &local.name, &json, mode, &oid],
        )?;
        features::require_compatible(subscription, &features::of_table(subscription, remote)?)
    };
    let change = Change { subscription, lineages: lineages.as_ref(), published: all.as_deref().unwrap_or_default() };
    change.make(&|name| name == remote, arguments.has_mask(relation.as_slice()), relation, store)?;
    published.map_or(Ok(()), |table| tell_what_is_read(subscription, table, local))
}

fn tell_what_is_read(subscription: &Subscription, table: &Published, local: &Name) -> Result {
    let mapping = Mapping::of(subscription.id, &table.name)?;
    let Some(expressions) = change::compile(subscription, &mapping, table, local)? else { return Ok(()) };
    let read: BTreeSet<&String> =
        expressions.values().flat_map(Expression::inputs).map(|at| &table.columns[at].name).collect();
    for name in read.into_iter().filter(|name| !expressions.contains_key(*name) && !mapping.left_out.contains(*name)) {
        report::notice(format!(
            "column {} is read, but not hidden: it is stored unless you leave it out, with a JSON null",
            ident(name)
        ));
    }
    Ok(())
}

/// Masks follow into partitions and children that are published under their own names. New columns do not.
fn require_no_children(lineages: &Lineages, relation: &Relation, mapping: &Mapping) -> Result {
    let is_new = |name: &String| relation.columns.iter().all(|column| column.name != *name);
    let has_children = lineages
        .relations
        .iter()
        .any(|child| child.parents.contains(&relation.oid) && !(child.is_partition && relation.comes));
    if !has_children || mapping.constants.is_empty() && !mapping.columns.keys().any(is_new) {
        return Ok(());
    }
    Err(Error::setup(
        format!(
            "the expressions for new columns would not apply to the partitions or children of {}",
            Name::new(&relation.schema, &relation.name)
        ),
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
    let mut arguments = Arguments::of(subscription, call)?;
    let lineages = lineages(subscription, &arguments)?;
    let all_relations = lineages.iter().flat_map(|lineages| &lineages.relations);
    let relations: Vec<&Relation> = all_relations.clone().filter(|relation| relation.schema == remote).collect();
    let stored = "SELECT columns FROM receiver.schema_map WHERE (subscription, remote_schema) = ($1::integer, $2)";
    let earlier = spi::one(stored, &[&subscription.id, &remote])?.json::<Option<_>>()?;
    arguments.settle(&relations, Ownership { role: subscription.owner(), schema: table::schema(&local) }, None)?;
    if relations.is_empty() && !arguments.columns.is_empty() {
        let schemas = all_relations.map(|relation| relation.schema.as_str());
        let message = format!("the publisher has no table in schema {}", ident(&remote));
        return Err(arguments::unknown(message, plan::spelling::closest(&remote, schemas).map(ident)));
    }
    arguments.require_applicable(&relations)?;
    arguments.keep_earlier(subscription, &relations, earlier.unwrap_or_default())?;
    let mapping = arguments.mapping(true);
    let all = published(subscription, &mapping)?;
    if all.as_ref().is_some_and(|all| all.iter().all(|table| table.name.schema != remote)) {
        report::warning(&Error::setup(
            format!("no table of schema {} is published at present", ident(&remote)),
            "Check its name.",
        ));
    }
    let sql = "INSERT INTO receiver.schema_map AS s SELECT $1::integer, $2, $3, m->'given', m->'constants', coalesce($5, 'mirror') FROM CAST($4 AS jsonb) m
        ON CONFLICT (subscription, remote_schema) DO UPDATE SET (local_schema, columns, constants, mode) = ($3, excluded.columns, excluded.constants, coalesce($5, s.mode))";
    let json = serde_json::to_value(&mapping)?;
    let store = || spi::execute(sql, &[&subscription.id, &remote, &local, &json, &arguments.mode_name]);
    let change = Change { subscription, lineages: lineages.as_ref(), published: all.as_deref().unwrap_or_default() };
    change.make(&|name| name.schema == remote, arguments.has_mask(&relations), None, store)
}

/// `None` where no mask is in play, and the publisher need not be asked.
fn lineages(subscription: &Subscription, arguments: &Arguments) -> Result<Option<Lineages>> {
    (subscription.has_mask || !arguments.columns.is_empty()).then(|| Lineages::read(subscription)).transpose()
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

/// `None` if the publisher cannot be asked, which will do for a mapping that only renames.
fn published(subscription: &Subscription, mapping: &Mapping) -> Result<Option<Vec<Published>>> {
    if !subscription.reads_catalog() {
        return Ok(None);
    }
    let read = || {
        let mut publisher = Publisher::of(subscription)?.until(mapping.is_plain().then(Instant::now)).sql()?;
        if subscription.own_publication.is_none() {
            return catalog::published(&mut publisher, &subscription.publications);
        }
        // A clone that has not started has no publication yet.
        let sql = format!("{} SELECT description FROM announced", catalog::as_if_cloned());
        publisher.query(&sql, &[&"{clone}"])?.iter().map(Row::json).collect()
    };
    match read() {
        Err(error) if error.kind != Kind::Local && mapping.is_plain() => Ok(None),
        all => all.map(Some),
    }
}

fn owner_of(subscription: &Subscription, local: &Name) -> Ownership {
    let role = table::find(local)
        .map(|oid| table::kind_and_owner(oid).1)
        .filter(|&owner| role::can_become(subscription.owner(), owner));
    Ownership { role: role.unwrap_or(subscription.owner()), schema: table::schema(&local.schema) }
}
