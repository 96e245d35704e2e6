//! Drops what the publisher has said that it dropped. Nothing cascades, so what only this side has is never lost.
use super::columns::{Editor, local_columns};
use super::ddl::{Ddl, reference};
use super::object::{Details, Kind, Object};
use crate::catalog::registry::Entry;
use crate::catalog::{control, life, shapes, sources, tables};
use crate::error::Result;
use crate::pg::text::ident;
use std::cmp::Reverse;

/// `dropped` holds objects' keys, each with the number of a column or 0.
pub fn all(ddl: Ddl<'_>, dropped: &[(String, i32)]) -> Result {
    let mut known = Vec::new();
    for (key, column) in dropped {
        let table = key.strip_prefix("pg_class:").and_then(|oid| oid.parse().ok()).filter(|_| *column == 0);
        let state_of = || table.map(|oid| tables::by_oid(ddl.subscription.id, oid)).transpose().map(Option::flatten);
        // A copier whose snapshot still has the table could create it after this.
        if state_of()?.is_some_and(|state| !state.is_live() && state.state != tables::Phase::Unpublished) {
            control::dismiss(ddl.subscription.key(), Entry::copier_pids)?;
        }
        // A later description is from a copy, which had the change already.
        let Some((_, object)) = ddl.store().get(key)?.filter(|(lsn, _)| *lsn <= ddl.lsn) else {
            // A table that came and went before it could be copied still ends in the history.
            state_of()?.iter().try_for_each(|state| shapes::record(state, ddl.lsn, &[]))?;
            continue;
        };
        // What has left the publications is this side's own.
        let state = tables::by_oid(ddl.subscription.id, object.under)?
            .filter(|_| object.kind() >= Kind::Table || object.kind() == Kind::Sequence);
        if state.is_none_or(|state| state.state != tables::Phase::Unpublished || ddl.lsn < state.from_lsn) {
            known.push((object, *column));
        }
    }
    known.sort_by_key(|(object, column)| {
        (Reverse(object.kind()), *column == 0, object.depth, Reverse((object.oid, *column)))
    });
    known.iter().try_for_each(
        |(dropped, column)| if *column == 0 { object(ddl, dropped) } else { one_column(ddl, dropped, *column) },
    )
}

fn is_shared(ddl: Ddl<'_>, object: &Object) -> Result<bool> {
    tables::by_oid(ddl.subscription.id, object.under)?.map_or(Ok(false), |state| sources::is_shared(&state))
}

fn one_column(ddl: Ddl<'_>, table: &Object, number: i32) -> Result {
    let name = ddl.table_of(table)?;
    let column = table.as_table().and_then(|table| table.columns.iter().find(|column| column.number == number));
    let (Some(column), Some(owner)) = (column, ddl.local_owner(table)?) else { return Ok(()) };
    if local_columns(&name)?.iter().any(|here| here.name == column.name && !here.inherited) {
        let editor = Editor { ddl, table: name, owner };
        if is_shared(ddl, table)? { editor.relax(&column.name)? } else { editor.remove(&column.name)? }
    }
    // A column of the same name may be added by the same command.
    let Some((lsn, mut stored)) = ddl.store().get(&table.key)? else { return Ok(()) };
    if let Details::Table(table) = &mut stored.details {
        table.columns.retain(|column| column.number != number);
    }
    ddl.store().put(&stored, lsn, None)
}

pub fn object(ddl: Ddl<'_>, object: &Object) -> Result {
    ddl.store().forget(&object.key)?;
    let keeps_table = object.kind() >= Kind::Table && is_shared(ddl, object)?;
    if let Some(state) = tables::by_oid(ddl.subscription.id, object.oid)?.filter(|_| object.kind() == Kind::Table) {
        if keeps_table {
            sources::delete_own_rows(&state)?;
        }
        shapes::record(&state, ddl.lsn, &[])?;
        state.remove()?;
    }
    if object.kind() == Kind::Table
        && let Some(mut root) = tables::by_oid(ddl.subscription.id, object.under)?
        && root.has_parked_at(ddl.lsn)
    {
        root.copy_again(ddl.subscription, life::OUTDATES_PARKED, ddl.lsn)?;
    }
    let Some(owner) = ddl.local_owner(object)?.filter(|_| !keeps_table) else { return Ok(()) };
    let name = ident(&object.name.name);
    let sql = match &object.details {
        Details::Extension => return Ok(()),
        Details::Table(_) => return ddl.run_in(owner, "", &format!("DROP TABLE {}", ddl.table_of(object)?)),
        Details::DomainCheck { domain, .. } => format!("ALTER DOMAIN {domain} DROP CONSTRAINT {name}"),
        Details::Check(_) | Details::Key(_) | Details::ForeignKey(_) => {
            format!("ALTER TABLE {} DROP CONSTRAINT {name}", ddl.table_of(object)?)
        }
        Details::Index(_) => format!("DROP INDEX {}.{name}", ident(&ddl.table_of(object)?.schema)),
        _ => format!("DROP {} {}", object.kind().word(), reference(object)),
    };
    match ddl.attempt(|| ddl.run_in(owner, "", &sql))? {
        // A partition's share of an index or constraint goes with its table, or with its parent's.
        Some(error) if object.depth == 0 => ddl.give_up("dropped", object, &error),
        _ => Ok(()),
    }
}
