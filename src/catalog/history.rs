//! The bounded histories: sessions, conflicts and schema statements.
use crate::error::{Error, Result};
use crate::pg::spi;
use serde_json::Value;
use std::cell::Cell;
use stream::Lsn;

const SESSIONS_KEPT: usize = 1_000;
const OTHERS_KEPT: usize = 10_000;
/// Finding the oldest row to keep costs as much as writing a hundred.
const TRIM_EVERY: usize = 500;

pub fn open_session(subscription: i32, start: Lsn) -> Result {
    trim("session_log", subscription, SESSIONS_KEPT - 1)?;
    let sql = "INSERT INTO receiver.session_log (subscription, start_lsn) VALUES ($1::integer, $2::pg_lsn)";
    spi::execute(sql, &[&subscription, &start.known()])
}

/// For a first session, whose start is known only once the slot is.
pub fn set_session_start(subscription: i32, start: Lsn) -> Result {
    let sql = "UPDATE receiver.session_log SET start_lsn = $2::pg_lsn WHERE subscription = $1::integer AND ended_at IS NULL AND start_lsn IS NULL";
    spi::execute(sql, &[&subscription, &start])
}

/// Closes whatever session is open.
pub fn close_session(subscription: i32, end: Lsn, reason: &str, error: Option<&Error>) -> Result {
    let sql = "UPDATE receiver.session_log
        SET ended_at = clock_timestamp(), end_lsn = $2::pg_lsn, end_reason = $3, detail = left($4, 4000), public_detail = left($5, 4000)
        WHERE subscription = $1::integer AND ended_at IS NULL";
    let whole = error.map(Error::to_string);
    let public = error.map(|error| error.without_rows().to_string());
    spi::execute(sql, &[&subscription, &end.known(), &reason, &whole, &public])
}

#[derive(Default)]
pub struct Conflict {
    pub lsn: Lsn,
    pub table: Option<String>,
    pub kind: &'static str,
    pub resolution: &'static str,
    pub local_row: Option<Value>,
    pub remote_row: Option<Value>,
}

impl Conflict {
    pub fn skipped(lsn: Lsn) -> Conflict {
        Conflict { lsn, kind: "transaction_skipped", resolution: "skip", ..Conflict::default() }
    }
}

pub fn record_conflict(subscription: i32, conflict: &Conflict) -> Result {
    // One that stops the stream is met again at every attempt.
    let seen = "SELECT lsn = $2::pg_lsn AND resolution = 'stop' FROM receiver.conflict_log WHERE subscription = $1::integer ORDER BY id DESC LIMIT 1";
    if conflict.resolution == "stop" && spi::one(seen, &[&subscription, &conflict.lsn])?.flag() {
        return Ok(());
    }
    let sql =
        "INSERT INTO receiver.conflict_log (subscription, lsn, table_name, kind, resolution, local_row, remote_row)
        VALUES ($1::integer, $2::pg_lsn, $3, $4, $5, $6::jsonb, $7::jsonb)";
    let Conflict { lsn, table, kind, resolution, local_row, remote_row } = conflict;
    spi::execute(sql, &[&subscription, lsn, table, kind, resolution, local_row, remote_row])?;
    super::tally::note(subscription, conflict);
    thread_local!(static WRITTEN: Cell<usize> = const { Cell::new(0) });
    trim_sometimes("conflict_log", subscription, WRITTEN.replace(WRITTEN.get() + 1))
}

pub fn record_statement(subscription: i32, lsn: Lsn, statement: &str, outcome: &str) -> Result {
    let sql = "INSERT INTO receiver.statement_log (subscription, lsn, statement, outcome) VALUES ($1::integer, $2::pg_lsn, $3, $4)";
    spi::execute(sql, &[&subscription, &lsn, &statement, &outcome])?;
    thread_local!(static WRITTEN: Cell<usize> = const { Cell::new(0) });
    trim_sometimes("statement_log", subscription, WRITTEN.replace(WRITTEN.get() + 1))
}

fn trim_sometimes(table: &str, subscription: i32, written: usize) -> Result {
    if written.is_multiple_of(TRIM_EVERY) { trim(table, subscription, OTHERS_KEPT - TRIM_EVERY + 1) } else { Ok(()) }
}

fn trim(table: &str, subscription: i32, keep: usize) -> Result {
    let sql = format!(
        "DELETE FROM receiver.{table} WHERE (subscription, id) IN (SELECT subscription, id FROM receiver.{table} WHERE subscription = $1::integer
         AND id <= (SELECT id FROM receiver.{table} WHERE subscription = $1::integer ORDER BY id DESC OFFSET {keep} LIMIT 1) FOR UPDATE SKIP LOCKED)"
    );
    spi::dynamic(&sql, &[&subscription]).map(drop)
}
