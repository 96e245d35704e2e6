//! What a mapping changes about a table's columns, indexes and constraints.
use super::columns::{self, Editor};
use super::ddl::Ddl;
use super::expressions;
use super::object::{Attribute, Kind, Object, Table, table_key};
use super::poll::editor_for;
use crate::catalog::mapping::{self, Mapping, Mode, VALID_FROM, VALID_TO};
use crate::catalog::shapes::{self, Column};
use crate::catalog::sources;
use crate::catalog::subscription::Subscription;
use crate::catalog::tables::TableState;
use crate::error::{Error, Result};
use crate::pg::text::{Name, ident, literal};
use crate::pg::{Oid, codec, role, spi, table};
use description::rewrite;
use std::collections::BTreeMap;

/// Gives the table the columns that its mapping fills. `published` are those that the publisher sends.
pub fn ensure_columns(ddl: Ddl<'_>, state: &TableState, published: &[Column]) -> Result {
    let mapping = &state.mapping;
    if mapping.is_plain() || table::find(&state.local).is_none() {
        return Ok(());
    }
    let here = columns::local_columns(&state.local)?;
    let find = |name: &str| here.iter().find(|column| column.name == name);
    let mut wanted: Vec<(String, String)> =
        mapping.constants.iter().map(|(name, constant)| (name.clone(), constant.type_name.clone())).collect();
    let is_ours = ddl.store().ours(&table_key(state.remote_oid))?.is_some();
    for (name, expression) in expressions::compile_for(ddl.subscription, state, published)? {
        let type_name = expression.type_oid.map(|oid| codec::type_name(oid, -1));
        let (Some(local), true) = (find(&name), is_ours) else {
            wanted.push((name, type_name.unwrap_or("text".into())));
            continue;
        };
        // It has been made for the publisher's values, which it is not to hold.
        let editor = editor_for(ddl, &state.local, &name)?;
        let is_as_published = published.iter().any(|column| column.name == name && column.type_name == local.type_name);
        if local.not_null && published.iter().any(|column| column.name == name && !column.key) {
            editor.relax(&name)?;
        }
        if let Some(type_name) = type_name.filter(|type_name| is_as_published && *type_name != local.type_name) {
            let column = ident(&name);
            let drops = if local.is_identity { "IDENTITY" } else { "DEFAULT" };
            let retype = format!(
                "ALTER {column} DROP {drops}, ALTER {column} TYPE {type_name} USING {column}::text::{type_name}"
            );
            ddl.attempt(|| editor.alter(&retype))?;
        }
    }
    if mapping.mode == Mode::History {
        wanted.push((VALID_FROM.into(), "timestamptz NOT NULL DEFAULT '-infinity'".into()));
    }
    wanted.extend(mapping.mode.end_column().map(|name| (name.into(), "timestamptz".into())));
    for (name, type_name) in wanted.iter().filter(|(name, _)| find(name).is_none()) {
        editor_for(ddl, &state.local, name)?.alter(&format!("ADD COLUMN IF NOT EXISTS {} {type_name}", ident(name)))?;
    }
    Ok(())
}

/// Before a tenant's first copy into a table that others have. They may be at other points of their migrations.
pub fn join_tenants(ddl: Ddl<'_>, state: &TableState, published: &[Column]) -> Result {
    let sql = "SELECT DISTINCT c->>'name' FROM receiver.table_state t JOIN receiver.shape ON table_id = t.id, jsonb_array_elements(columns) c
        WHERE (local_schema, local_name) = ($1, $2) AND t.id <> $3::integer";
    if state.mapping.constants.is_empty() || !ddl.subscription.follow_ddl {
        return Ok(());
    }
    let theirs: Vec<String> = spi::column(sql, &[&state.local.schema, &state.local.name, &state.id])?;
    let (here, former) = (
        columns::local_columns(&state.local)?,
        mapping::former_names(&state.local, published.iter().map(|column| &column.name))?,
    );
    let ours: Vec<&String> = published.iter().map(|column| former.get(&column.name).unwrap_or(&column.name)).collect();
    for local in here.iter().filter(|local| theirs.contains(&local.name) && !ours.contains(&&local.name)) {
        let editor = editor_for(ddl, &state.local, &local.name)?;
        if local.not_null {
            editor.relax(&local.name)?;
        }
        if local.has_default && !local.is_generated {
            editor.alter(&format!("ALTER COLUMN {} DROP DEFAULT", ident(&local.name)))?;
        }
    }
    for column in published.iter().filter(|column| !theirs.is_empty() && !former.contains_key(&column.name)) {
        let editor = editor_for(ddl, &state.local, &column.name)?;
        match here.iter().find(|local| local.name == column.name) {
            None => {
                let plain = Attribute {
                    name: column.name.clone(),
                    type_name: column.type_name.clone(),
                    ..Attribute::default()
                };
                editor.add(&Table::default(), &plain, false)?
            }
            Some(local) if column.base.is_none() && local.type_name != column.type_name => {
                ddl.attempt(|| editor.retype(&column.name, &column.type_name, false)).map(drop)?
            }
            Some(_) => {}
        }
    }
    Ok(())
}

/// Whether the rows that are here can get a new column's values only from the publisher. A default would fill other
/// sources' rows too, and would not have been through an expression.
pub fn must_be_copied(state: &TableState, column: &str, has_value: bool) -> Result<bool> {
    let is_shared = sources::is_shared(state)?;
    // One that the publisher has dropped is still here, with its values.
    let is_back = (is_shared || state.mapping.mode != Mode::Mirror) && shapes::ever_had(state.id, column)?;
    Ok(state.mapping.concerns(column) || has_value && is_shared || is_back)
}

pub const LEFT_OUT: &str = "not done: the table's mapping gives it rows that need not pass it";

/// The statements for an index or constraint of a table whose mapping is not plain.
pub enum Adapted {
    AsDescribed,
    /// With this definition, under its own name.
    Redefined(String),
    /// As an index that refuses nothing, by what follows USING.
    Loosened(String),
    LeftOut,
}

pub fn adapt(ddl: Ddl<'_>, part: &Object, table: &Name) -> Result<Adapted> {
    let mapping = Mapping::of_local(ddl.subscription.id, table)?;
    let Some(details) = part.as_part().filter(|_| !mapping.is_plain()) else { return Ok(Adapted::AsDescribed) };
    let definition = details.definition.as_str();
    let constants: String = mapping.constants.keys().map(|name| ident(name) + ", ").collect();
    let is_key = details.is_identity || definition.starts_with("PRIMARY KEY");
    let is_computed = mapping.columns.keys().any(|name| rewrite::mentions(definition, &ident(name)));
    // One source's migration must not refuse the rows of another.
    let is_anothers_too = !mapping.constants.is_empty() && sources::is_in_use_by_several(table)?;
    let led = rewrite::lead_with(definition, &constants);
    let list = rewrite::first_list(&led).unwrap_or_default().1;
    Ok(match part.kind() {
        Kind::Check if is_computed || is_anothers_too => Adapted::LeftOut,
        Kind::ForeignKey if mapping.mode != Mode::Mirror => Adapted::LeftOut,
        Kind::ForeignKey => Adapted::Redefined(foreign_key(ddl, definition, &constants)?),
        Kind::Key if definition.starts_with("EXCLUDE") => Adapted::LeftOut,
        _ if !details.unique => Adapted::Redefined(definition.into()),
        _ if is_key && mapping.mode == Mode::History => Adapted::Loosened(format!("btree ({list}, {VALID_TO})")),
        _ if is_key || mapping.mode == Mode::Mirror && !is_computed && !is_anothers_too => Adapted::Redefined(led),
        Kind::Index => Adapted::Loosened(led),
        _ => Adapted::Loosened(format!("btree ({list})")),
    })
}

/// It leads to where its table is mapped, and has the constants if that has them too.
fn foreign_key(ddl: Ddl<'_>, definition: &str, constants: &str) -> Result<String> {
    let Some((_, columns, rest)) = rewrite::first_list(definition) else { return Ok(definition.into()) };
    let Some((target, referenced, options)) = rest.strip_prefix(" REFERENCES ").and_then(rewrite::first_list) else {
        return Ok(definition.into());
    };
    let named: Name = spi::one("SELECT name[1], name[2] FROM parse_ident($1) name", &[&target])?.read()?;
    let target = mapping::given_name(ddl.subscription.id, &named)?.unwrap_or(named);
    let theirs: String =
        Mapping::of_local(ddl.subscription.id, &target)?.constants.keys().map(|name| ident(name) + ", ").collect();
    let constants = if theirs == constants { constants } else { "" };
    // A constant is never NULL, so under MATCH FULL no other column could be.
    let options = if constants.is_empty() { options } else { options.strip_prefix(" MATCH FULL").unwrap_or(options) };
    Ok(format!("FOREIGN KEY ({constants}{columns}) REFERENCES {target}({constants}{referenced}){options}"))
}

/// Whose rows a table holds, beside those that its source has now.
pub struct Company {
    pub mapping: Mapping,
    pub is_shared: bool,
}

impl Company {
    /// A change to the table's columns must then leave those rows as they are, and go on taking their like.
    pub fn has_others(&self) -> bool {
        self.is_shared || self.mapping.mode != Mode::Mirror
    }
}

impl Editor<'_> {
    pub fn company(&self) -> Result<Company> {
        let mapping = Mapping::of_local(self.ddl.subscription.id, &self.table)?;
        Ok(Company { is_shared: !mapping.constants.is_empty() || sources::has_guests(&self.table)?, mapping })
    }
}

/// Refuses to go on if a column that an expression reads or replaces has got a name that none does. `now` has the
/// numbers of the published columns.
pub fn require_still_hidden(state: &TableState, now: &BTreeMap<String, i16>) -> Result {
    for (old, number) in state.membership.numbers.iter().filter(|(old, _)| state.mapping.concerns(old)) {
        if let Some((new, _)) = now.iter().find(|(new, same)| *same == number && !state.mapping.concerns(new)) {
            return Err(Error::setup(
                format!(
                    "the expression for column {} of {} cannot be used: the publisher has renamed it to {}",
                    ident(old),
                    state.local,
                    ident(new)
                ),
                "Give the columns anew, with receiver.map_table or map_schema.",
            ));
        }
    }
    Ok(())
}

impl Editor<'_> {
    /// Whether the table is meant to lack a published column, which an expression only reads.
    pub fn does_without(&self, company: &Company, column: &str) -> Result<bool> {
        let was_published = "SELECT EXISTS (SELECT FROM receiver.table_state t JOIN receiver.shape ON table_id = t.id
            WHERE (local_schema, local_name) = ($1, $2) AND columns @> jsonb_build_array(jsonb_build_object('name', $3)))";
        let is_only_read = company.mapping.concerns(column) && !company.mapping.columns.contains_key(column);
        Ok(is_only_read && spi::one(was_published, &[&self.table.schema, &self.table.name, &column])?.flag())
    }
}

/// Ends the current rows of a table that keeps old ones, for a TRUNCATE or DROP that committed at `time`.
pub fn end_all_rows(subscription: &Subscription, state: &TableState, owner: Oid, time: i64) -> Result {
    let (table, mapping) = (&state.local, &state.mapping);
    let Some(end) = mapping.mode.end_column() else { return Ok(()) };
    let time = literal(
        spi::one("SELECT '2000-01-01 00:00+00'::timestamptz + $1::bigint * interval '1 microsecond'", &[&time])?.text(),
    );
    let only = spi::one(
        "SELECT CASE relkind WHEN 'r' THEN 'ONLY ' END FROM pg_class WHERE oid = $1::regclass",
        &[&table.quoted()],
    )?;
    let (rows, current) = (format!("{}{table}", only.text()), mapping.current_rows());
    let unseen = (mapping.mode == Mode::History)
        .then(|| format!("DELETE FROM {rows} WHERE {current} AND {VALID_FROM} >= {time}"));
    let mut statements = unseen.into_iter().chain([format!("UPDATE {rows} SET {end} = {time} WHERE {current}")]);
    let owner = role::Ownership { role: owner, schema: table::schema(&table.schema) };
    let run = || role::run_as_owner(owner, || statements.try_for_each(|sql| spi::dynamic(&sql, &[]).map(drop)));
    super::rights::with_use_of(subscription, owner.role, &table.schema, run)
}
