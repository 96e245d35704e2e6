//! Ends the rows of a table that keeps old ones.
use crate::catalog::subscription::Subscription;
use crate::catalog::tables::TableState;
use crate::error::Result;
use crate::pg::text::literal;
use crate::pg::{Oid, role, spi, table};
use plan::Retention;

/// Ends the current rows of a table that keeps old ones, for a TRUNCATE or DROP that committed at `time`.
pub fn end_all(subscription: &Subscription, state: &TableState, owner: Oid, time: i64) -> Result {
    let table = &state.local;
    let mapping = &state.mapping;
    let Some(end) = mapping.mode.end_column() else { return Ok(()) };
    let time = literal(
        spi::one("SELECT '2000-01-01 00:00+00'::timestamptz + $1::bigint * interval '1 microsecond'", &[&time])?.text(),
    );
    let only = spi::one(
        "SELECT CASE relkind WHEN 'r' THEN 'ONLY ' END FROM pg_class WHERE oid = $1::regclass",
        &[&table.quoted()],
    )?;
    let rows = format!("{}{table}", only.text());
    let current = mapping.current_rows();
    let unseen = (mapping.mode == Retention::History)
        .then(|| format!("DELETE FROM {rows} WHERE {current} AND {} >= {time}", Retention::VALID_FROM));
    let mut statements = unseen.into_iter().chain([format!("UPDATE {rows} SET {end} = {time} WHERE {current}")]);
    let owner = role::Ownership { role: owner, schema: table::schema(&table.schema) };
    let run = || role::run_as_owner(owner, || statements.try_for_each(|sql| spi::dynamic(&sql, &[]).map(drop)));
    super::rights::with_use_of(subscription, owner.role, &table.schema, run)
}
