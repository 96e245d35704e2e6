//! What one source of a shared table has to know of the others. The rules by which their shapes merge are in `crates/plan`.
use super::object::{Attribute, Kind, Object, local_form, table_key};
use super::store::Store;
use super::{Ddl, guard, local, parts};
use crate::catalog::mapping::{self, Mapping};
use crate::catalog::tables::{self, TableState};
use crate::catalog::{column_history, columns, owners, sources};
use crate::error::Result;
use crate::pg::spi;
use crate::pg::text::{Name, ident};
use crate::row::{record, records};
use description::rewrite;
use plan::columns::Places;
use plan::guard::Claim;
use plan::{Evidence, Replacement};

record! {
    /// A table on some subscription's publisher.
    pub struct Source { subscription: i32, oid: u32 }
}

impl Source {
    fn description(&self) -> Result<Option<Object>> {
        Ok(Store(self.subscription).get(&table_key(self.oid))?.map(|(_, table)| table))
    }
}

/// All that `table` stands for, beside our own publisher's table `oid`.
pub fn other_sources(ddl: Ddl<'_>, table: &Name, oid: u32) -> Result<Vec<Source>> {
    let sql = "SELECT * FROM (
            SELECT subscription, remote_oid FROM receiver.table_state WHERE (local_schema, local_name) = ($3, $4) AND state <> 'unpublished'
            UNION SELECT subscription, (definition->'oid')::bigint FROM receiver.remote_object
            WHERE definition->'name' = jsonb_build_object('schema', $3, 'name', $4) AND definition->>'kind' = 'table' AND definition->'published' = 'null'
              AND (subscription <> $1::integer OR definition ? 'remote_schema')) source
        WHERE (subscription, remote_oid) <> ($1::integer, $2::bigint) AND subscription IN (SELECT id FROM receiver.subscription)";
    records(spi::query(sql, &[&ddl.subscription.id, &oid, &table.schema, &table.name])?)
}

fn others(ddl: Ddl<'_>, state: &TableState) -> Result<Vec<TableState>> {
    let mut all = tables::feeding(&local::root_of(&state.local)?)?;
    all.retain(|other| {
        let is_sibling =
            other.subscription == ddl.subscription.id && other.mapping.constants == state.mapping.constants;
        other.id != state.id && !(is_sibling && other.local != state.local)
    });
    Ok(all)
}

/// The local columns that the other sources of a table fill, or have this server compute.
pub fn columns_of_others(ddl: Ddl<'_>, state: &TableState) -> Result<Vec<String>> {
    let mut names = Vec::new();
    for other in others(ddl, state)? {
        let places = columns::places(other.id)?;
        let sent = column_history::latest(other.id)?.unwrap_or_default().into_iter().map(|column| column.name);
        let generated = generated_columns(&other)?.into_iter().map(|column| column.name);
        names.extend(sent.chain(generated).map(|name| places.local_name(&name).to_owned()));
    }
    names.sort();
    names.dedup();
    Ok(names)
}

/// A new tenant that has yet to rename a column is treated as those are that have been here all along.
pub fn places_for_newcomer(ddl: Ddl<'_>, state: &TableState, now: &[Attribute]) -> Result<Places> {
    let mut places = Places::default();
    for other in others(ddl, state)? {
        places.0.extend(columns::places(other.id)?.0);
    }
    places.0.retain(|_, local| now.iter().all(|column| column.name != *local));
    Ok(places)
}

fn generated_columns(state: &TableState) -> Result<Vec<Attribute>> {
    let described = Source { subscription: state.subscription, oid: state.remote_oid }.description()?;
    let mut columns = described.as_ref().and_then(Object::as_table).map(local_form).unwrap_or_default();
    columns.retain(|column| column.generated.is_some());
    Ok(columns)
}

/// By published name, the expressions of this source's generated columns that are plain here, since not all of the
/// table's tenants have them. They are computed as its rows are applied.
pub fn computed_columns(state: &TableState) -> Result<Vec<(String, String)>> {
    let Some(table) = (Source { subscription: state.subscription, oid: state.remote_oid }).description()? else {
        return Ok(Vec::new());
    };
    let described = table.as_table().map(local_form).unwrap_or_default();
    if described.iter().all(|column| column.generated.is_none()) {
        return Ok(Vec::new());
    }
    let here = local::columns(&state.local, None)?;
    let places = columns::places(state.id)?;
    // The stream may have renamed a column since it was described.
    let name_now = |was: &Attribute| {
        let (name, _) = state.membership.numbers.iter().find(|(_, number)| i32::from(**number) == was.number)?;
        Some((ident(&was.name), ident(name)))
    };
    let names = described.iter().filter_map(name_now).collect();
    let mut computed = Vec::new();
    for column in described.iter().filter(|column| name_now(column).is_none()) {
        let Some((expression, _storage)) = column.generated.as_ref().and_then(|text| text.rsplit_once(' ')) else {
            continue;
        };
        let reads = |input: &&Attribute| rewrite::mentions(expression, &ident(&input.name));
        let is_usable =
            |input: &Attribute| name_now(input).is_some() && !state.mapping.columns.contains_key(&input.name);
        let is_plain_here =
            here.iter().any(|here| here.name == places.local_name(&column.name) && here.generated.is_none());
        if is_plain_here && described.iter().filter(reads).all(is_usable) {
            computed.push((
                column.name.clone(),
                format!("{}::{}", rewrite::rename(expression, &names), column.plain_type()),
            ));
        }
    }
    Ok(computed)
}

/// Whether a source of the table does without this index or constraint. One that has yet to join looks for itself.
pub fn is_lacked_by_others(ddl: Ddl<'_>, table: &Name, part: &Object) -> Result<bool> {
    for source in other_sources(ddl, table, part.table_oid)? {
        let is_ready = tables::by_oid(source.subscription, source.oid)?.is_some_and(|state| state.is_live());
        let has_it = Store(source.subscription).parts_of(source.oid)?.iter().any(|theirs| is_alike(theirs, part));
        if !has_it && (is_ready || source.description()?.is_some()) {
            return Ok(true);
        }
    }
    Ok(false)
}

fn is_alike(one: &Object, other: &Object) -> bool {
    let definition = |part: &Object| part.as_part().map(|part| (part.unique, part.definition.clone()));
    one.kind() == other.kind() && definition(one) == definition(other)
}

/// Before a tenant's first copy into tables that others have made. `family` describes its own. It shares in what it has
/// too, and takes away what would refuse its rows.
pub fn join(ddl: Ddl<'_>, family: &[Object]) -> Result {
    for table in family.iter().filter(|object| object.kind() == Kind::Table) {
        let name = ddl.table_of(table)?;
        let Some(found) = local::relation(&name)? else { continue };
        let ours = family.iter().filter(|part| part.kind().is_part_of_table() && part.table_oid == table.oid);
        ours.clone().chain([table]).try_for_each(|object| ddl.store().put(object, ddl.lsn, None))?;
        if !owners::is_created(found.id())? {
            continue;
        }
        owners::claim(ddl.subscription.id, found.id(), &table.key, Claim::Created)?;
        for source in other_sources(ddl, &name, table.oid)? {
            for theirs in Store(source.subscription).our_parts_of(source.oid)? {
                let Some(local) = parts::find(ddl, &name, &theirs)? else { continue };
                let id = dump::CatalogId { class: local.class, oid: local.oid };
                match ours.clone().find(|part| is_alike(part, &theirs)) {
                    Some(part) => owners::claim(ddl.subscription.id, id, &part.key, Claim::Created)?,
                    None if theirs.is_unique() || theirs.kind() == Kind::Check => {
                        ddl.attempt(|| guard::drop_part(ddl, &name, &theirs, Evidence::Reported)).map(drop)?
                    }
                    None => {}
                }
            }
        }
    }
    Ok(())
}

/// Whether another source still has its rows come to this partition as a part of its parent.
pub fn is_attached_for_others(ddl: Ddl<'_>, partition: &Object) -> Result<bool> {
    let mut sources = other_sources(ddl, &partition.name, partition.oid)?;
    let mut above = local::parent_of(&partition.name)?;
    while let Some(parent) = above {
        let through_root = tables::feeding(&parent)?.into_iter().filter(|state| state.local == parent);
        for state in through_root
            .filter(|state| (state.subscription, state.remote_oid) != (ddl.subscription.id, partition.under))
        {
            if Store(state.subscription).named(Kind::Table, &partition.name)?.is_empty() {
                return Ok(true);
            }
        }
        above = local::parent_of(&parent)?;
    }
    let is_detached = |table: Object| table.as_table().is_some_and(|table| table.bound.is_none());
    while let Some(source) = sources.pop() {
        if !source.description()?.is_some_and(is_detached) {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Whether attaching a partition would have the default one refuse rows that another tenant sends to that.
pub fn would_narrow_default(ddl: Ddl<'_>, partition: &Object, parent: &Name) -> Result<bool> {
    let sql = "SELECT nspname, relname FROM pg_partitioned_table JOIN pg_class c ON c.oid = partdefid JOIN pg_namespace n ON n.oid = relnamespace
        WHERE partrelid = to_regclass($1)";
    let Some(default) = spi::one(sql, &[&parent.quoted()])?.found::<Name>()? else { return Ok(false) };
    let own = Mapping::of_local(ddl.subscription.id, &partition.name)?.constants;
    let is_anothers = |state: &TableState| state.subscription != ddl.subscription.id || state.mapping.constants != own;
    let having_it = tables::feeding(&partition.name)?;
    let has_it = |state: &TableState| {
        having_it.iter().any(|other| {
            (other.subscription, &other.mapping.constants) == (state.subscription, &state.mapping.constants)
        })
    };
    Ok(!own.is_empty() && tables::feeding(&default)?.iter().any(|state| is_anothers(state) && !has_it(state)))
}

/// A tenant's table has taken a name whose rows go to a shared table. It moves there, by a new copy, and the table that
/// had the name moves out. False if the name leads to no such table.
pub fn move_in(ddl: Ddl<'_>, state: &mut TableState, name: &Name) -> Result<bool> {
    let id = state.subscription;
    let target = tables::local_name(id, name)?;
    let mapping = Mapping::of(id, name)?;
    if mapping.constants.is_empty() || target == state.local || local::relation(&target)?.is_none() {
        return Ok(false);
    }
    move_out(ddl, name, state.id)?;
    tables::by_name(id, name)?.iter().try_for_each(TableState::remove)?;
    relocate(ddl, state, name, target).map(|()| true)
}

/// The table that still goes to where `name` leads, though it has been renamed or dropped, gives way to the table `except`.
/// True if there was one, whose rows are then the newcomer's to replace.
pub fn move_out(ddl: Ddl<'_>, name: &Name, except: i32) -> Result<bool> {
    let id = ddl.subscription.id;
    let target = tables::local_name(id, name)?;
    let constants = Mapping::of(id, name)?.constants;
    let is_holder = |state: &TableState| {
        state.id != except
            && state.local == target
            && state.mapping.constants == constants
            && state.mapping.is_for_schema
    };
    if constants.is_empty() {
        return Ok(false);
    }
    let Some(mut holder) = tables::all(id)?.into_iter().find(is_holder) else {
        return Ok(false);
    };
    let own_place = mapping::in_local_schema(id, &holder.remote)?;
    if own_place == target || !holder.is_live() {
        ddl.store().forget_with_parts(holder.remote_oid)?;
        mapping::unpin(id, &holder.remote)?;
        return holder.remove().map(|()| true);
    }
    let name = holder.remote.clone();
    relocate(ddl, &mut holder, &name, own_place).map(|()| true)
}

fn relocate(ddl: Ddl<'_>, state: &mut TableState, name: &Name, target: Name) -> Result {
    if state.policy()?.replacement() == Replacement::RemoveOwn {
        sources::erase_own_rows(state)?;
    }
    mapping::unpin(state.subscription, &state.remote)?;
    ddl.store().forget_with_parts(state.remote_oid)?;
    columns::set_places(state.id, &Places::default())?;
    state.remote = name.clone();
    state.local = target;
    state.mapping = Mapping::of(state.subscription, name)?;
    state.is_renamed = mapping::given_name(state.subscription, name)?.is_some();
    column_history::record(state, ddl.lsn, &[])?;
    state.copy_again(ddl.subscription, "it has taken, or given up, the name of a shared table", ddl.lsn)
}
