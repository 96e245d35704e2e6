//! Which partitions a table has, and their bounds.
use super::{When, names, tables_in};
use crate::catalog::tables::{self, TableState};
use crate::error::{Error, Result};
use crate::pg::text::Name;
use crate::pg::{Oid, spi};
use crate::publisher::Publisher;
use crate::row::record;
use crate::schema::create::{self, Within};
use crate::schema::ddl::{Ddl, relation_owner};
use crate::schema::follow;
use crate::schema::object::{Details, Kind, Object, Table, table_key};
use crate::schema::store::Awaits;

pub const CHANGED: &str = "its partitions have changed in a way that the rows here do not fit";

/// What a described table is called here, where a rename may be yet to come. `None` for a partition of the user's.
pub fn local_name(ddl: Ddl<'_>, table: &Object) -> Result<Option<Name>> {
    match tables::by_oid(ddl.subscription.id, table.oid)? {
        Some(state) => Ok(Some(state.local)),
        None => Ok(ddl.store().ours(&table.key)?.map(|stored| stored.name)),
    }
}

record! { struct Parent { schema: String, name: String, owner: Oid } }

fn parent_of(table: &Name) -> Result<Option<Parent>> {
    let sql = "SELECT nspname, relname, relowner FROM pg_inherits JOIN pg_class p ON p.oid = inhparent JOIN pg_namespace n ON n.oid = relnamespace
        WHERE inhrelid = to_regclass($1) AND relkind = 'p'";
    spi::one(sql, &[&table.quoted()])?.found()
}

/// It keeps its rows, as a table of its own.
pub fn detach(ddl: Ddl<'_>, table: &Name) -> Result {
    let Some(Parent { schema, name, owner }) = parent_of(table)? else { return Ok(()) };
    ddl.run_in(owner, &table.schema, &format!("ALTER TABLE {} DETACH PARTITION {table}", Name { schema, name }))
}

fn detach_stored(ddl: Ddl<'_>, mut stored: Object) -> Result {
    detach(ddl, &stored.name)?;
    if let Details::Table(table) = &mut stored.details {
        table.bound = None;
        table.parents.clear();
    }
    ddl.store().amend(&stored.key, &stored)
}

pub fn detach_all(ddl: Ddl<'_>, partitions: &[u32]) -> Result {
    for &oid in partitions {
        let Some(stored) = ddl.store().ours(&table_key(oid))? else { continue };
        // Where deletes are not published, rows are meant to stay.
        let state = tables::by_oid(ddl.subscription.id, stored.under)?;
        if state.is_none_or(|state| !state.membership.keeps_deleted) && !ddl.store().is_ahead(&stored.key, ddl.lsn)? {
            ddl.best_effort("detached", &stored, || detach_stored(ddl, stored.clone()))?;
        }
    }
    Ok(())
}

/// Our partitions of this table that the publisher has dropped, or taken from it.
fn departed(ddl: Ddl<'_>, parent: &Name) -> Result<Vec<Object>> {
    let mut ours = Vec::new();
    for stored in ddl.store().our_partitions()? {
        if parent_of(&stored.name)?.is_some_and(|found| Name::new(&found.schema, &found.name) == *parent) {
            ours.push(stored);
        }
    }
    let bounds: Vec<_> = ours.iter().map(|stored| stored.as_table().and_then(|table| table.bound.clone())).collect();
    let sql = "SELECT coalesce(jsonb_agg(c.oid::bigint), '[]') FROM unnest($1::oid[], $2::text[]) ours (oid, bound) JOIN pg_class c USING (oid)
        WHERE pg_get_expr(relpartbound, 0) = bound AND (SELECT inhparent FROM pg_inherits WHERE inhrelid = c.oid) = to_regclass($3)";
    let oids: Vec<u32> = ours.iter().map(|stored| stored.oid).collect();
    let staying: Vec<u32> =
        Publisher::of(ddl.subscription)?.sql()?.one(sql, &[&oids, &bounds, &parent.quoted()])?.json()?;
    ours.retain(|stored| !staying.contains(&stored.oid));
    Ok(ours)
}

/// Detaches the partition that has been kept here, and that `error` says is in the way of a new one. False if there is none.
pub fn make_room(ddl: Ddl<'_>, partition: &Table, error: &Error) -> Result<bool> {
    let is_overlap = error.code == "42P17" && ddl.subscription.polls_schema();
    let Some(parent) = partition.parents.first().filter(|_| is_overlap) else { return Ok(false) };
    // A hash partition of another modulus is not always named.
    let is_hashed = partition.bound.as_ref().is_some_and(|bound| bound.starts_with("FOR VALUES WITH"));
    match departed(ddl, parent)?.into_iter().find(|stored| is_hashed || error.quotes(&stored.name.name)) {
        Some(stored) => detach_stored(ddl, stored).map(|()| true),
        None => Ok(false),
    }
}

/// Whether rows that came through a root may have gone to a partition that the publisher has taken from it: it has
/// others now that belong there.
pub fn has_misrouted(ddl: Ddl<'_>, root: &TableState, family: &[Object]) -> Result<bool> {
    let is_root =
        tables_in(family).iter().any(|(object, table)| object.oid == root.remote_oid && table.partition_key.is_some());
    let mut gone = if is_root { ddl.store().our_partitions()? } else { Vec::new() };
    gone.retain(|stored| stored.under == root.remote_oid && family.iter().all(|object| object.key != stored.key));
    let mut ranges = Vec::new();
    for stored in &gone {
        let sql = "SELECT coalesce(pg_get_partition_constraintdef(oid), 'true') FROM pg_class WHERE oid = to_regclass($1) AND relispartition";
        ranges.extend(spi::one(sql, &[&stored.name.quoted()])?.value::<Option<String>>()?);
    }
    if ranges.is_empty() {
        return Ok(false);
    }
    let sql = format!(
        "BEGIN READ ONLY; SET lock_timeout = '1 s'; SELECT EXISTS (SELECT FROM {} WHERE {})",
        root.remote.quoted(),
        ranges.join(" OR ")
    );
    match Publisher::of(ddl.subscription)?.sql()?.one(&sql, &[]) {
        // A hash, or a name that has changed.
        Err(error) if !crate::retry::passes_by_itself(&error) => Ok(true),
        answer => Ok(answer?.flag()),
    }
}

/// False if that takes a new copy.
pub fn follow(ddl: Ddl<'_>, state: &TableState, family: &[Object], when: When<'_>) -> Result<bool> {
    if state.is_mapped() || ddl.store().get(&table_key(state.remote_oid))?.is_none() {
        return Ok(true);
    }
    let mut new = Vec::new();
    for (object, table) in tables_in(family) {
        if ddl.store().is_ahead(&object.key, ddl.lsn)? {
            continue;
        }
        let is_below = ![0, object.oid].contains(&object.under);
        let Some(old) = ddl.store().ours(&object.key)? else {
            if ddl.store().get(&object.key)?.is_none() && (is_below || is_ours(ddl, state)?) {
                new.push(object);
            }
            continue;
        };
        if table.published.is_none() && old.name != object.name {
            names::free_table(ddl, &object.name, object.oid)?;
            follow::rename_table(ddl, &old.name, &object.name)?;
            ddl.store().rename_table(&old.name, &object.name)?;
        }
        if is_in_place(&old, object)? {
            make_room_for_default(ddl, table, is_below, when)?;
        } else if !is_below {
            move_later(ddl, object)?;
        } else if matches!(when, When::Copying) {
            discard(ddl, &Object { name: object.name.clone(), ..old })?;
            new.push(object);
        } else {
            return Ok(false);
        }
    }
    if matches!(when, When::Copying) {
        return plan(ddl, family, &new).map(|()| true);
    }
    let create = || plan(ddl, family, &new).and_then(|()| create::tables_and_types(ddl, Within::ThisTransaction));
    Ok(new.is_empty() || ddl.attempt(create)?.is_none() || !is_ours(ddl, state)?)
}

fn is_ours(ddl: Ddl<'_>, state: &TableState) -> Result<bool> {
    Ok(ddl.store().ours(&table_key(state.remote_oid))?.is_some())
}

/// One that a person has detached here counts as in place.
fn is_in_place(old: &Object, new: &Object) -> Result<bool> {
    let (Some(before), Some(now)) = (old.as_table(), new.as_table()) else { return Ok(true) };
    let is_parent = |parent: Parent| now.parents.contains(&Name::new(&parent.schema, &parent.name));
    Ok(before.bound == now.bound && (now.bound.is_none() || parent_of(&new.name)?.is_none_or(is_parent)))
}

/// A default partition that is published on its own takes the rows of those that are gone.
fn make_room_for_default(ddl: Ddl<'_>, table: &Table, is_below: bool, when: When<'_>) -> Result {
    let is_default = table.bound.as_deref() == Some("DEFAULT") && !is_below && matches!(when, When::Copying);
    let Some(parent) = table.parents.first().filter(|_| is_default) else { return Ok(()) };
    departed(ddl, parent)?.into_iter().try_for_each(|stored| detach_stored(ddl, stored))
}

/// It is attached once every table has caught up, when the default partition has given up its rows.
fn move_later(ddl: Ddl<'_>, object: &Object) -> Result {
    let (Some(mut stored), Some(now)) = (ddl.store().ours(&object.key)?, object.as_table()) else { return Ok(()) };
    detach(ddl, &stored.name)?;
    if let Details::Table(table) = &mut stored.details {
        table.bound = now.bound.clone();
        table.parents = now.parents.clone();
    }
    ddl.store().amend(&object.key, &Object { depth: object.depth, under: object.under, ..stored })?;
    ddl.store().set_pending(&object.key, now.bound.as_ref().map(|_| Awaits::AllTables))
}

/// For a table of ours whose rows come again through a root.
fn discard(ddl: Ddl<'_>, old: &Object) -> Result {
    let Some(owner) = relation_owner(&old.name)? else { return ddl.store().forget(&old.key) };
    super::parts::drop_foreign_keys(ddl, &old.name)?;
    detach(ddl, &old.name)?;
    ddl.run_in(owner, "", &format!("DROP TABLE {}", old.name))?;
    tables::by_oid(ddl.subscription.id, old.oid)?.iter().try_for_each(TableState::remove)?;
    ddl.store().parts_of(old.oid)?.iter().chain([old]).try_for_each(|object| ddl.store().forget(&object.key))
}

/// Before the roots in `objects` are emptied for a copy, so that what has been kept is not lost with their rows.
pub fn detach_departed(ddl: Ddl<'_>, objects: &[Object]) -> Result {
    let tables = tables_in(objects);
    let is_described = |oid: u32| tables.iter().any(|(object, _)| object.oid == oid);
    for stored in ddl.store().our_partitions()? {
        let is_below = ![0, stored.oid].contains(&stored.under);
        let is_taken = |(object, _): &(&Object, &Table)| object.oid == stored.oid && object.under != stored.under;
        if is_below && is_described(stored.under) && (!is_described(stored.oid) || tables.iter().any(is_taken)) {
            detach_stored(ddl, stored)?;
        }
    }
    Ok(())
}

fn plan(ddl: Ddl<'_>, family: &[Object], new: &[&Object]) -> Result {
    for table in new {
        names::free_table(ddl, &table.name, table.oid)?;
        if relation_owner(&table.name)?.is_some() {
            continue;
        }
        for object in family.iter().filter(|object| object.table_oid == table.oid) {
            let awaits = match object.kind() {
                _ if object.comes_before_rows() => Some(Awaits::Nothing),
                // Attaching a partition gives it its parent's indexes.
                Kind::Key | Kind::Index if object.as_part().is_some_and(|part| part.inherits.is_some()) => None,
                _ => Some(Awaits::AllTables),
            };
            ddl.store().put(object, ddl.lsn, awaits)?;
        }
    }
    Ok(())
}

/// Whether every described partition is here.
pub fn is_complete(family: &[Object]) -> Result<bool> {
    tables_in(family).iter().try_fold(true, |all, (table, _)| Ok(all && relation_owner(&table.name)?.is_some()))
}
