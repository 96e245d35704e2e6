//! Drops what the publisher has said that it dropped. Nothing cascades, so what only this side has is never lost.
use super::columns::{Editor, local_columns};
use super::ddl::{Ddl, reference};
use super::object::{Details, Kind, Object};
use crate::catalog::registry::Entry;
use crate::catalog::{control, life, shapes, sources, tables};
use crate::error::{Error, Result};
use crate::pg::text::{Name, ident};
use crate::pg::{Oid, spi};
use crate::row::{record, records};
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
            if let Some(mut state) = state_of()? {
                shapes::record(&state, ddl.lsn, &[])?;
                // Or the next copier would take a later table of its name, whose end would not be known for its own.
                if state.state == tables::Phase::Waiting {
                    state.leave(ddl.lsn)?;
                }
            }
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
    // That order is the usual one of their dependencies. What it leaves is tried again while anything goes.
    let mut left: Vec<&(Object, i32)> = known.iter().collect();
    loop {
        let mut blocked = Vec::new();
        for &entry in &left {
            let (dropped, column) = entry;
            let work = || if *column == 0 { remove(ddl, dropped, &Err) } else { one_column(ddl, dropped, *column) };
            if ddl.attempt(work)?.is_some() {
                blocked.push(entry);
            }
        }
        if std::mem::replace(&mut left, blocked).len() == left.len() {
            break;
        }
    }
    left.into_iter().try_for_each(
        |(dropped, column)| if *column == 0 { object(ddl, dropped) } else { one_column(ddl, dropped, *column) },
    )
}

/// Whether its table holds more than the rows that this source has now.
fn is_shared(ddl: Ddl<'_>, object: &Object) -> Result<bool> {
    tables::by_oid(ddl.subscription.id, object.under)?
        .map_or(Ok(false), |state| Ok(sources::is_shared(&state)? || sources::must_merge(&state)?))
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

/// Only a table that cannot be dropped is an error.
pub fn object(ddl: Ddl<'_>, object: &Object) -> Result {
    remove(ddl, object, &|error| ddl.give_up("dropped", object, &error))
}

/// A change of type gives a foreign key an OID that is not reported, and so its end is not recognized.
fn referring_keys(ddl: Ddl<'_>, table: &Name) -> Result {
    let sql = "SELECT format('ALTER TABLE %s DROP CONSTRAINT %I', conrelid::regclass, conname), relowner
        FROM pg_constraint JOIN pg_class t ON t.oid = conrelid JOIN pg_namespace n ON n.oid = relnamespace
        WHERE confrelid = to_regclass($2) AND conrelid <> confrelid AND conparentid = 0 AND EXISTS (
            SELECT FROM receiver.remote_object WHERE subscription = $1::integer AND definition->>'kind' = 'foreign_key'
              AND definition->'name' = jsonb_build_object('schema', nspname, 'name', conname))";
    record! { struct Key { statement: String, owner: Oid } }
    let keys: Vec<Key> = records(spi::query(sql, &[&ddl.subscription.id, &table.quoted()])?)?;
    keys.iter().try_for_each(|key| ddl.run_in(key.owner, "", &key.statement))
}

fn remove(ddl: Ddl<'_>, object: &Object, on_failure: &dyn Fn(Error) -> Result) -> Result {
    ddl.store().forget(&object.key)?;
    let keeps_table = object.kind() >= Kind::Table && is_shared(ddl, object)?;
    if let Some(state) = tables::by_oid(ddl.subscription.id, object.oid)?.filter(|_| object.kind() == Kind::Table) {
        if keeps_table {
            sources::clear_unless_merged(&state)?;
            if let Some(owner) = ddl.local_owner(object)? {
                super::shaped::end_all_rows(ddl.subscription, &state, owner, crate::pg::xact::now())?;
            }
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
        Details::Table(_) => {
            let table = ddl.table_of(object)?;
            return referring_keys(ddl, &table).and_then(|()| ddl.run_in(owner, "", &format!("DROP TABLE {table}")));
        }
        Details::DomainCheck { domain, .. } => format!("ALTER DOMAIN {domain} DROP CONSTRAINT {name}"),
        Details::Check(_) | Details::Key(_) | Details::ForeignKey(_) => {
            format!("ALTER TABLE {} DROP CONSTRAINT {name}", ddl.table_of(object)?)
        }
        Details::Index(_) => format!("DROP INDEX {}.{name}", ident(&ddl.table_of(object)?.schema)),
        _ => format!("DROP {} {}", object.word(), reference(object)),
    };
    match ddl.attempt(|| ddl.run_in(owner, "", &sql))? {
        // A partition's share of an index or constraint goes with its table, or with its parent's.
        Some(error) if object.depth == 0 => on_failure(error),
        _ => Ok(()),
    }
}
