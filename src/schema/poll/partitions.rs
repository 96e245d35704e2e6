//! Which partitions a table has, and their bounds.
use super::{names, tables_in};
use crate::catalog::owners;
use crate::catalog::tables::{self, TableState};
use crate::error::{Error, Result};
use crate::pg::spi;
use crate::pg::text::Name;
use crate::publisher::{definers, questions};
use crate::schema::create::{self, Within};
use crate::schema::local::{self, parent_of, relation_owner};
use crate::schema::object::{Details, Kind, Object, Table, table_key};
use crate::schema::pending::Awaits;
use crate::schema::{Ddl, follow, guard};
use crate::sqlstate;
use plan::guard::Claim;
use plan::{Evidence, When};

pub const CHANGED: &str = "its partitions have changed in a way that the rows here do not fit";

/// What a described table is called here, where a rename may be yet to come. `None` for a partition of the user's.
pub fn local_name(ddl: Ddl<'_>, table: &Object) -> Result<Option<Name>> {
    match tables::by_oid(ddl.subscription.id, table.oid)? {
        Some(state) => Ok(Some(state.local)),
        None => Ok(ddl.store().ours(&table.key)?.map(|stored| stored.name)),
    }
}

/// False if it stays attached for other tenants. This one's rows then leave it by a new copy, if they came through a root.
pub fn detach(ddl: Ddl<'_>, partition: &Object, when: When<'_>, evidence: Evidence) -> Result<bool> {
    let is_detached = guard::detach(ddl, partition, evidence)?;
    let mut stored = partition.clone();
    if let Details::Table(table) = &mut stored.details {
        table.bound = None;
        table.parents.clear();
    }
    ddl.store().amend(&stored.key, &stored)?;
    match tables::by_oid(ddl.subscription.id, partition.under)? {
        Some(mut root)
            if !is_detached && when != When::Copying && partition.under != partition.oid && root.is_live() =>
        {
            root.copy_again(ddl.subscription, CHANGED, ddl.lsn).map(|()| false)
        }
        _ => Ok(is_detached),
    }
}

pub fn detach_all(ddl: Ddl<'_>, partitions: &[u32]) -> Result {
    for &oid in partitions {
        let Some(stored) = ddl.store().ours(&table_key(oid))? else { continue };
        // Where deletes are not published, rows are meant to stay.
        let state = tables::by_oid(ddl.subscription.id, stored.under)?;
        if state.is_none_or(|state| !state.membership.keeps_deleted) && !ddl.store().is_ahead(&stored.key, ddl.lsn)? {
            ddl.best_effort("detached", &stored, || detach(ddl, &stored, When::Reached, Evidence::Inferred).map(drop))?;
            if let Some(found) = local::relation(&stored.name)? {
                owners::claim(ddl.subscription.id, found.id(), owners::FORMER_PARTITION, Claim::Created)?;
            }
        }
    }
    Ok(())
}

/// Our partitions of this table that the publisher has dropped, or taken from it.
fn departed(ddl: Ddl<'_>, parent: &Name) -> Result<Vec<Object>> {
    let mut ours = Vec::new();
    for stored in ddl.store().our_partitions()? {
        if parent_of(&stored.name)?.as_ref() == Some(parent) {
            ours.push(stored);
        }
    }
    let bounds: Vec<_> = ours.iter().map(|stored| stored.as_table().and_then(|table| table.bound.clone())).collect();
    let sql = "SELECT coalesce(jsonb_agg(c.oid::bigint), '[]') FROM unnest($1::oid[], $2::text[]) ours (oid, bound) JOIN pg_class c USING (oid)
        WHERE pg_get_expr(relpartbound, 0) = bound AND (SELECT inhparent FROM pg_inherits WHERE inhrelid = c.oid) = to_regclass($3)";
    let oids: Vec<u32> = ours.iter().map(|stored| stored.oid).collect();
    let staying: Vec<u32> = questions::ask(ddl.subscription, sql, &[&oids, &bounds, &parent.quoted()])?.json()?;
    ours.retain(|stored| !staying.contains(&stored.oid));
    Ok(ours)
}

/// Detaches the partition that has been kept here, and that `error` says is in the way of a new one. False if there is none.
pub fn make_room(ddl: Ddl<'_>, partition: &Table, error: &Error) -> Result<bool> {
    let is_overlap = error.code == sqlstate::INVALID_OBJECT_DEFINITION && ddl.subscription.polls_schema();
    if !is_overlap {
        return Ok(false);
    }
    let Some(parent) = partition.parents.first() else { return Ok(false) };
    // A hash partition of another modulus is not always named.
    let is_hashed = partition.bound.as_ref().is_some_and(|bound| bound.starts_with("FOR VALUES WITH"));
    match departed(ddl, parent)?.into_iter().find(|stored| is_hashed || error.quotes(&stored.name.name)) {
        Some(stored) => detach(ddl, &stored, When::Copying, Evidence::Inferred),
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
    if definers::are_needed(ddl.subscription, root.remote_oid)? {
        return Ok(true);
    }
    let sql = format!("SELECT EXISTS (SELECT FROM {} WHERE {})", root.remote.quoted(), ranges.join(" OR "));
    match questions::ask(ddl.subscription, &sql, &[]) {
        // A hash, or a name that has changed.
        Err(error) if !error.passes_by_itself() => Ok(true),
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
    let is_parent = |parent: Name| now.parents.contains(&parent);
    Ok(before.bound == now.bound && (now.bound.is_none() || parent_of(&new.name)?.is_none_or(is_parent)))
}

/// A default partition that is published on its own takes the rows of those that are gone.
fn make_room_for_default(ddl: Ddl<'_>, table: &Table, is_below: bool, when: When<'_>) -> Result {
    let is_default = table.bound.as_deref() == Some("DEFAULT") && !is_below && matches!(when, When::Copying);
    if !is_default {
        return Ok(());
    }
    let Some(parent) = table.parents.first() else { return Ok(()) };
    departed(ddl, parent)?.iter().try_for_each(|stored| detach(ddl, stored, when, Evidence::Inferred).map(drop))
}

/// It is attached once every table has caught up, when the default partition has given up its rows.
fn move_later(ddl: Ddl<'_>, object: &Object) -> Result {
    let (Some(mut stored), Some(now)) = (ddl.store().ours(&object.key)?, object.as_table()) else { return Ok(()) };
    guard::detach(ddl, &stored, Evidence::Inferred)?;
    if let Details::Table(table) = &mut stored.details {
        table.bound = now.bound.clone();
        table.parents = now.parents.clone();
    }
    ddl.store().amend(&object.key, &Object { depth: object.depth, under: object.under, ..stored })?;
    match now.bound {
        Some(_) => ddl.pending().create_later(&object.key, Awaits::AllTables),
        None => ddl.pending().cross_off(object),
    }
}

/// For a table of ours whose rows come again through a root.
fn discard(ddl: Ddl<'_>, old: &Object) -> Result {
    guard::drop_table(ddl, old, &old.name, Evidence::Inferred)?;
    tables::by_oid(ddl.subscription.id, old.oid)?.iter().try_for_each(TableState::remove)?;
    ddl.store().forget_with_parts(old.oid)
}

/// Before the roots in `objects` are emptied for a copy, so that what has been kept is not lost with their rows.
pub fn detach_departed(ddl: Ddl<'_>, objects: &[Object]) -> Result {
    let tables = tables_in(objects);
    let is_described = |oid: u32| tables.iter().any(|(object, _)| object.oid == oid);
    for stored in ddl.store().our_partitions()? {
        let is_below = ![0, stored.oid].contains(&stored.under);
        let is_taken = |(object, _): &(&Object, &Table)| object.oid == stored.oid && object.under != stored.under;
        if is_below && is_described(stored.under) && (!is_described(stored.oid) || tables.iter().any(is_taken)) {
            detach(ddl, &stored, When::Copying, Evidence::Inferred)?;
        }
    }
    Ok(())
}

fn plan(ddl: Ddl<'_>, family: &[Object], new: &[&Object]) -> Result {
    for table in new {
        names::free_table(ddl, &table.name, table.oid)?;
        if relation_owner(&table.name)?.is_some() {
            // Another tenant has made it.
            if ddl.policy_of(&table.name)?.sharing == plan::Sharing::Tenant {
                crate::schema::tenants::join(
                    ddl,
                    &Vec::from_iter(family.iter().filter(|object| object.table_oid == table.oid).cloned()),
                )?;
            }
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
