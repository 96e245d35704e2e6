//! Drops what the publisher has reported as dropped.
use super::types;
use crate::catalog::registry::Entry;
use crate::catalog::tables::{self, Phase};
use crate::catalog::{column_history, control, life, sources};
use crate::error::Result;
use crate::pg::xact;
use crate::schema::align::{Columns, LocalTable};
use crate::schema::object::{Details, Kind, Object, local_form};
use crate::schema::{Ddl, guard, namesakes, old_rows};
use plan::{Evidence, When};
use std::cmp::Reverse;

/// `dropped` holds objects' keys, each with the number of a column or 0.
pub fn all(ddl: Ddl<'_>, dropped: &[(String, i32)]) -> Result {
    let mut known = Vec::new();
    for (key, column) in dropped {
        known.extend(described(ddl, key, *column)?.map(|object| (object, *column)));
    }
    known.sort_by_key(|(object, column)| {
        (Reverse(object.kind()), *column == 0, object.depth, Reverse((object.oid, *column)))
    });
    let tables: Vec<u32> = known
        .iter()
        .filter(|(object, column)| object.kind() == Kind::Table && *column == 0)
        .map(|(table, _)| table.oid)
        .collect();
    let remove = |(object, column): &(Object, i32)| match (object.kind(), column) {
        (Kind::Table, 0) => table(ddl, object),
        (Kind::Table, _) => one_column(ddl, object, *column),
        (_, 0) => other(ddl, object, tables.contains(&object.table_oid)),
        _ => Ok(()),
    };
    // That order is the usual one of their dependencies. What it leaves is tried again while anything goes.
    let mut left: Vec<&(Object, i32)> = known.iter().collect();
    loop {
        let mut blocked = Vec::new();
        for &entry in &left {
            blocked.extend(ddl.attempt(|| remove(entry))?.map(|error| (entry, error)));
        }
        if blocked.len() < left.len() {
            left = blocked.into_iter().map(|(entry, _)| entry).collect();
            continue;
        }
        for ((object, _), error) in blocked {
            match object.kind() {
                Kind::Table => return Err(error),
                // It stays known, so that it gives way to a later type of its name.
                kind if kind.is_type() && !namesakes::has_later(ddl, object)? => {
                    types::keep_dropped(ddl, object, &error)?;
                    continue;
                }
                // A partition's share of an index or constraint goes with its table, or with its parent's.
                _ if object.depth > 0 => {}
                _ => ddl.give_up("dropped", object, &error)?,
            }
            ddl.store().forget(&object.key)?;
        }
        return Ok(());
    }
}

/// `None` if there is nothing here to drop for this key.
fn described(ddl: Ddl<'_>, key: &str, column: i32) -> Result<Option<Object>> {
    let table = if column == 0 { key.strip_prefix("pg_class:").and_then(|oid| oid.parse().ok()) } else { None };
    let state_of = || table.map_or(Ok(None), |oid| tables::by_oid(ddl.subscription.id, oid));
    // A copier whose snapshot still has the table could create it after this.
    if state_of()?.is_some_and(|state| !state.is_live() && state.state != Phase::Unpublished) {
        control::dismiss(ddl.subscription.key(), Entry::copier_pids)?;
    }
    // A later description is from a copy, which had the change already.
    let Some((_, object)) = ddl.store().get(key)?.filter(|(lsn, _)| *lsn <= ddl.lsn) else {
        // A table that came and went before it could be copied still ends in the history.
        if let Some(mut state) = state_of()? {
            column_history::record(&state, ddl.lsn, &[])?;
            // Or the next copier would take a later table of its name, whose end would not be known for its own.
            if state.state == Phase::Waiting {
                state.leave(ddl.lsn)?;
            }
        }
        return Ok(None);
    };
    // What has left the publications is this side's own.
    let has_left = (object.kind() >= Kind::Table || object.kind() == Kind::Sequence)
        && tables::by_oid(ddl.subscription.id, object.under)?
            .is_some_and(|state| state.state == Phase::Unpublished && state.from_lsn <= ddl.lsn);
    Ok((!has_left).then_some(object))
}

fn one_column(ddl: Ddl<'_>, table: &Object, number: i32) -> Result {
    let Some((lsn, mut stored)) = ddl.store().get(&table.key)? else { return Ok(()) };
    let Details::Table(details) = &mut stored.details else { return Ok(()) };
    let followed = local_form(details);
    // A column of the same name may be added by the same command.
    details.columns.retain(|column| column.number != number);
    let mut now = followed.clone();
    now.retain(|column| column.number != number);
    if let Some(local) = LocalTable::of(ddl, table, ddl.table_of(table)?, When::Behind, Evidence::Reported)? {
        let mut plan =
            local.plan_columns(Columns { followed: &followed, now: &now, sent: None, is_complete: false })?;
        // A table that waits for its copy may lack other columns, and gets them with that.
        plan.steps.retain(|step| !matches!(step, plan::Step::Column(_, plan::ColumnChange::Add(_))));
        local.execute(&plan)?;
        super::heirs::after_report(ddl, table, &stored)?;
    }
    ddl.store().put(&stored, lsn, None)
}

/// A table that has other rows too only loses this source's.
fn table(ddl: Ddl<'_>, table: &Object) -> Result {
    let subscription = ddl.subscription;
    let is_kept = !guard::drop_table(ddl, table, &ddl.table_of(table)?, Evidence::Reported)?;
    ddl.store().forget(&table.key)?;
    let Some(mut state) = tables::by_oid(subscription.id, table.under)? else { return Ok(()) };
    if table.under != table.oid {
        return match (is_kept && state.is_live(), state.has_parked_at(ddl.lsn)) {
            (true, _) => state.copy_again(subscription, super::super::poll::partitions::CHANGED, ddl.lsn),
            (false, true) => state.copy_again(subscription, life::OUTDATES_PARKED, ddl.lsn),
            (false, false) => Ok(()),
        };
    }
    if is_kept && state.policy()?.holds_other_rows() {
        sources::clear_unless_merged(&state)?;
        ddl.local_owner(table)?
            .into_iter()
            .try_for_each(|owner| old_rows::end_all(subscription, &state, owner, xact::now()))?;
    }
    column_history::record(&state, ddl.lsn, &[])?;
    state.remove()
}

fn other(ddl: Ddl<'_>, object: &Object, is_table_dropped: bool) -> Result {
    if object.kind().is_part_of_table() {
        let table = ddl.table_of(object)?;
        // The other rows of a table that stays need its parts.
        if !(is_table_dropped && ddl.policy_of(&table)?.holds_other_rows()) {
            guard::drop_part(ddl, &table, object, Evidence::Reported)?;
        }
    } else {
        guard::drop_object(ddl, object, Evidence::Reported)?;
    }
    ddl.store().forget(&object.key)
}
