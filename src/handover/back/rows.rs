//! Compares a table with the old server's, and rewrites the rows there that differ. Nothing else writes to it there meanwhile.
use super::tables::Table;
use super::writer::Writer;
use crate::catalog::mapping::Mapping;
use crate::catalog::subscription::Subscription;
use crate::catalog::tables::TableState;
use crate::compare::{Comparison, SAME_TEXT};
use crate::database::contents;
use crate::error::{Error, Result};
use crate::pg::role::{self, Ownership};
use crate::pg::{spi, xact};
use crate::publisher::Reader;
use crate::row::first;

/// Runs `work` under a snapshot that no TRUNCATE can empty, and then lets go of the table.
pub fn reading<T>(table: &Table, work: impl FnOnce() -> Result<T>) -> Result<T> {
    xact::without_keeping_locks(|| {
        role::with_settings(&SAME_TEXT, || {
            if table.is_populated {
                query(table, &format!("SELECT FROM ONLY {} LIMIT 0", table.name.0.quoted()))?;
            }
            xact::with_fresh_snapshot(work)
        })
    })
}

fn query(table: &Table, sql: &str) -> Result<String> {
    first(spi::planned_as(Ownership { role: table.owner, schema: table.schema }, || spi::read(sql, &[]))?).value()
}

/// Inside [`reading`]. Any write here changes it.
pub fn version(table: &Table) -> Result<String> {
    if table.is_populated { query(table, &contents::version_query(&table.name.0)) } else { Ok(String::new()) }
}

/// Inside [`reading`]. `has_snapshot` is told once the old server's is taken too. With no `writer`, it only looks.
/// True if the two differed.
pub fn compare(
    subscription: &Subscription,
    table: &Table,
    reader: &mut Reader,
    mut writer: Option<&mut Writer>,
    mut has_snapshot: impl FnMut() -> Result,
) -> Result<bool> {
    let name = &table.name.0;
    let mut found = None;
    let differs = reader.in_transaction(|reader| {
        let there = contents::describe(&mut reader.connection, name)?
            .ok_or_else(|| Error::setup("it is not there", "Create it."))?;
        has_snapshot()?;
        let published = &there.table.0;
        found = Some(published.oid);
        if !table.is_populated || !there.is_populated {
            return Ok(table.is_populated != there.is_populated);
        }
        let state = TableState::unpublished(subscription.id, name, published.oid, Mapping::default());
        let comparison = Comparison::begin(subscription, reader, &[(published, &state)])?.remove(0);
        let differs = comparison.differs();
        if let Some(writer) = writer.as_deref_mut().filter(|_| differs && !table.is_view) {
            let owner = writer.owner_of(published.oid)?;
            writer.transaction(|writer| {
                comparison.reverse(reader, &mut |sql| writer.run_as(&owner, &name.schema, &[sql]))
            })?;
        }
        Ok(differs)
    })?;
    // No statement writes a view's rows, so it computes them.
    if let (Some(writer), Some(oid), true) = (writer, found, differs && table.is_view) {
        let owner = writer.owner_of(oid)?;
        let refresh = format!(
            "REFRESH MATERIALIZED VIEW {} WITH {}DATA",
            name.quoted(),
            if table.is_populated { "" } else { "NO " }
        );
        writer.transaction(|writer| writer.run_as(&owner, &name.schema, &[refresh]))?;
    }
    Ok(differs)
}
