//! Finds the table that the stream announces, and follows its name and its columns.
use super::local::relation_owner;
use super::object::{Details, Object};
use super::poll::{announced, names};
use super::{Ddl, tenants};
use crate::catalog::column_history::{self, Column};
use crate::catalog::registry::Entry;
use crate::catalog::subscription::Subscription;
use crate::catalog::tables::{self, Phase, TableState};
use crate::catalog::{control, mapping, proof, review};
use crate::error::{self, Error, Result};
use crate::sqlstate;

use crate::pg::text::{Name, ident};
use plan::Sharing;
use plan::review::Review;
use stream::Lsn;
use stream::life::Event;

/// A table as the publisher has it at `lsn`.
pub struct Seen<'a> {
    pub oid: u32,
    pub name: &'a Name,
    pub columns: &'a [Column],
    pub lsn: Lsn,
}

/// `before_change` is called before anything is changed.
pub fn follow(
    subscription: &Subscription,
    seen: &Seen<'_>,
    before_change: &mut dyn FnMut() -> Result,
) -> Result<TableState> {
    let ddl = Ddl { subscription, lsn: seen.lsn };
    let mut by_oid = if subscription.follows_schema() { tables::by_oid(subscription.id, seen.oid)? } else { None };
    let is_settled = |state: &TableState| state.remote == *seen.name || !state.is_live() || seen.lsn < state.from_lsn;
    if subscription.polls_schema() && !by_oid.as_ref().is_some_and(is_settled) {
        let holder = tables::by_name(subscription.id, seen.name)?;
        if holder.is_none_or(|holder| holder.remote_oid != 0 && holder.from_lsn <= seen.lsn) {
            before_change()?;
            names::free_table(ddl, seen.name, seen.oid)?;
            by_oid = tables::by_oid(subscription.id, seen.oid)?;
        }
    }
    let mut state = match by_oid.map_or_else(|| tables::by_name(subscription.id, seen.name), |state| Ok(Some(state)))? {
        Some(state) => state,
        None => before_change().and_then(|()| newcomer(ddl, seen))?,
    };
    if seen.lsn < state.from_lsn || !state.is_live() && state.state != Phase::Unpublished {
        return Ok(state);
    }
    let minds_oids = subscription.follows_schema() || subscription.reads_catalog() && subscription.copy_data;
    if minds_oids && ![0, seen.oid].contains(&state.remote_oid) {
        // The rows of the table that had the name before keep its copy from starting, unless they are a tenant's in a shared table.
        before_change()?;
        state.remote_oid = seen.oid;
        let is_tenant = state.policy()?.sharing == Sharing::Tenant;
        if is_tenant {
            column_history::record(&state, seen.lsn, &[])?;
        }
        return state.start_over(is_tenant && state.may_replace_rows(subscription)).map(|()| state);
    }
    if state.state == Phase::Unpublished {
        before_change()?;
        state.advance(Event::Returned)?;
        state.missed_changes(subscription, "it was out of the publications for a while", seen.lsn)?;
    }
    if state.is_live() && state.remote != *seen.name {
        before_change()?;
        rename(ddl, &mut state, seen.name)?;
    }
    let is_stray = |review: &Review| seen.columns.iter().any(|column| review.is_stray(&column.name, seen.lsn.0));
    if state.is_live() && state.mapping.review.as_deref().is_some_and(is_stray) {
        before_change()?;
        state.missed_changes(
            subscription,
            "it has had a column that could not be told from a withheld one",
            seen.lsn,
        )?;
    }
    state.mapping.withhold_unreviewed(seen.columns.iter().map(|column| &column.name));
    if state.is_live() && subscription.stream().announces_tables {
        let before = column_history::latest(state.id)?.filter(|columns| !columns.is_empty());
        if before.as_ref().is_none_or(|before| !column_history::same(before, seen.columns)) {
            before_change()?;
            announced::follow(ddl, &mut state, before.as_deref(), seen.columns)?;
        }
    }
    Ok(state)
}

fn newcomer(ddl: Ddl<'_>, seen: &Seen<'_>) -> Result<TableState> {
    let subscription = ddl.subscription;
    let has_predecessor = tenants::move_out(ddl, seen.name, 0)?;
    let local = tables::local_name(subscription.id, seen.name)?;
    let exists = relation_owner(&local)?.is_some();
    let can_copy = subscription.reads_catalog();
    if !(exists || subscription.create_tables && can_copy) {
        return Err(missing_table(&local));
    }
    let was_withheld = review::of(subscription.id, seen.oid)?.is_some_and(|review| review.withheld_since.is_some());
    let phase =
        if can_copy && (subscription.copy_data || !exists || was_withheld) { Phase::Waiting } else { Phase::Ready };
    let oid = if subscription.stream().announces_tables { seen.oid } else { 0 };
    let mut state = tables::register(subscription, seen.name, oid, phase)?;
    if phase == Phase::Ready {
        proof::keep_rows(state.id, proof::NOT_COPIED)?;
    }
    if has_predecessor {
        state.start_over(true)?;
    }
    Ok(state)
}

pub fn missing_table(name: &Name) -> Error {
    Error::coded(error::Kind::Setup, sqlstate::UNDEFINED_TABLE, format!("table {}.{} does not exist here", name.schema, name.name))
        .hint("Create it, name another with receiver.map_table, or have it created with receiver.alter(name, create_tables => true).")
}

/// Takes on a table that is known to be empty on the publisher at this point.
pub fn adopt(ddl: Ddl<'_>, name: &Name, oid: u32) -> Result<TableState> {
    tables::by_name(ddl.subscription.id, name)?.iter().try_for_each(TableState::remove)?;
    let mut state = tables::register(ddl.subscription, name, oid, Phase::Ready)?;
    state.holds_all_before(ddl.lsn)?;
    Ok(state)
}

/// For the worker: whatever rows the table has by now, in any phase, have to come again.
pub fn outdate_rows(ddl: Ddl<'_>, mut state: TableState, reason: &str) -> Result {
    match state.state {
        Phase::Waiting | Phase::Unpublished => Ok(()),
        Phase::CatchingUp | Phase::Ready => state.bring_rows_again(ddl.subscription, reason, ddl.lsn),
        Phase::Copying | Phase::Indexing | Phase::Copied => {
            control::dismiss(ddl.subscription.key(), Entry::copier_pids)?;
            tables::by_id(state.id)?.map_or(Ok(()), |mut state| state.start_over(true))
        }
    }
}

/// The publisher's table, known by its OID, may have a new name.
pub fn rename(ddl: Ddl<'_>, state: &mut TableState, name: &Name) -> Result {
    if state.remote == *name || tenants::move_in(ddl, state, name)? {
        return Ok(());
    }
    let described = if state.is_renamed { state.remote.clone() } else { state.local.clone() };
    // Other sources have not renamed theirs, and another schema would not hide what this one does.
    let stays = !state.mapping.constants.is_empty() || !state.mapping.is_plain() && state.remote.schema != name.schema;
    if state.is_mapped() || stays {
        mapping::pin(state, name)?;
        state.is_renamed = true;
    } else {
        let local = if state.is_renamed { name.clone() } else { mapping::in_local_schema(state.subscription, name)? };
        rename_table(ddl, &state.local, &local)?;
        state.local = local;
        if state.is_renamed {
            mapping::pin(state, name)?;
        }
    }
    // The name's last holder has been dealt with by hand, or the rename above would have been refused.
    tables::by_name(state.subscription, name)?.iter().try_for_each(TableState::remove)?;
    ddl.store().rename_table(&described, if state.is_renamed { name } else { &state.local })?;
    state.remote = name.clone();
    state.save()?;
    column_history::latest(state.id)?.map_or(Ok(()), |columns| column_history::record(state, ddl.lsn, &columns))
}

pub fn rename_table(ddl: Ddl<'_>, old: &Name, new: &Name) -> Result {
    if old == new {
        return Ok(());
    }
    match (relation_owner(old)?, relation_owner(new)?) {
        (Some(_), Some(_)) => Err(Error::setup(
            format!("table {old} has been renamed to {new} on the publisher, but a table of that name exists here"),
            format!("Run ALTER TABLE {new} RENAME TO {} here.", ident(&format!("{}_old", new.name))),
        )),
        (Some(owner), None) => {
            super::execute::move_and_rename(ddl, owner, Object::named(old.clone(), Details::Table(Box::default())), new)
        }
        (None, _) => Ok(()),
    }
}
