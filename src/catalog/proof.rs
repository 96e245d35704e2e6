//! What is known of whether each table equals its source: its doubts, and what comparisons have found.
//!
//! Whoever meets evidence only adds a doubt, and so never waits. A comparison marks the doubts that it begins under as
//! seen, and removes just those if it finds the table equal.
use super::subscription::Subscription;
use super::tables::TableState;
use super::{sources, watch};
use crate::error::{Error, Result};
use crate::pg::{spi, xact};
use crate::row::{Json, record, records};
use std::time::Duration;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Cause {
    /// The table may lack changes. Nothing is lost if it is made equal.
    Gap,
    /// A person has chosen something that makes it differ, so only a person has it repaired.
    Kept,
}

pub const WRITTEN: &str = "it has been written here";
pub const NOT_COPIED: &str = "its rows have not all come by a copy";

const ADD: &str =
    "INSERT INTO receiver.doubt (table_id, cause, reason, is_urgent) SELECT $1::integer, $2, $3, $4::boolean
    WHERE NOT EXISTS (SELECT FROM receiver.doubt WHERE (table_id, reason) = ($1::integer, $3) AND NOT is_seen)";

/// Has the table compared at once.
pub fn doubt(table: i32, cause: Cause, reason: &str) -> Result {
    spi::execute(ADD, &[&table, &if cause == Cause::Gap { "gap" } else { "kept" }, &reason, &true])
}

pub fn doubt_all(subscription: i32, cause: Cause, reason: &str) -> Result {
    live_tables(subscription)?.into_iter().try_for_each(|table| doubt(table, cause, reason))
}

/// Nothing says that the table differs. But if it does, that may be meant, so it is not repaired before it has been found equal.
pub fn keep_rows(table: i32, reason: &str) -> Result {
    spi::execute(ADD, &[&table, &"kept", &reason, &false])
}

/// What was the reason for a doubt has been undone.
pub fn withdraw(table: i32, reason: &str) -> Result {
    spi::execute("DELETE FROM receiver.doubt WHERE (table_id, reason) = ($1::integer, $2)", &[&table, &reason])
}

/// No hook sees what these write, and their rows stay when they have gone.
pub fn note_unseen_writers(subscription: i32) -> Result {
    spi::execute(include_str!("../../sql/unseen_writers.sql"), &[&subscription])
}

fn live_tables(subscription: i32) -> Result<Vec<i32>> {
    let sql =
        "SELECT id FROM receiver.table_state WHERE subscription = $1::integer AND state IN ('catching_up', 'ready')";
    spi::column(sql, &[&subscription])
}

/// True if another transaction has noted a write already.
pub fn note_write(table: i32, is_urgent: bool) -> Result<bool> {
    let noted =
        "SELECT xmin FROM receiver.doubt WHERE table_id = $1::integer AND cause = 'written' AND NOT is_seen LIMIT 1";
    if let Some(note) = spi::latest(noted, &[&table])?.first() {
        return Ok(!xact::is_current(note.value()?));
    }
    let sql = "INSERT INTO receiver.doubt (table_id, cause, reason, is_urgent) VALUES ($1::integer, 'written', $3, $2::boolean)";
    spi::execute(sql, &[&table, &is_urgent, &WRITTEN]).map(|()| false)
}

pub fn is_written(table: i32) -> Result<bool> {
    let sql = "SELECT FROM receiver.doubt WHERE table_id = $1::integer AND cause = 'written' LIMIT 1";
    Ok(!spi::latest(sql, &[&table])?.is_empty())
}

/// Why the table may have rows that a repair is not to take away unasked.
pub fn reason_to_keep_rows(table: i32) -> Result<Option<String>> {
    let sql = "SELECT reason FROM receiver.doubt WHERE table_id = $1::integer AND cause <> 'gap' LIMIT 1";
    crate::row::first(spi::latest(sql, &[&table])?).value()
}

impl TableState {
    /// Before a copy that nobody asked for takes the table's rows away. `reason` is why it is needed.
    pub fn require_nothing_to_keep(&self, subscription: &Subscription, reason: &str) -> Result {
        let sql = "SELECT reason FROM receiver.doubt WHERE table_id = $1::integer AND cause IN ('written', 'kept')
            ORDER BY cause DESC LIMIT 1";
        let Some(kept) = spi::latest(sql, &[&self.id])?.pop().filter(|_| !self.is_resync) else { return Ok(()) };
        if sources::has_own_rows(self)? { Err(self.rows_in_the_way(subscription, reason, kept.text())) } else { Ok(()) }
    }

    pub fn rows_in_the_way(&self, subscription: &Subscription, reason: &str, kept: &str) -> Error {
        let mut error = Error::setup(
            format!("table {} has to be copied again ({reason}), but {kept}", self.remote),
            format!(
                "That could lose rows that only this side has. Save those, then run {}.",
                self.resync_call(subscription)
            ),
        );
        error.differing_table = Some(self.id);
        error
    }
}

/// For an error whose transaction has been rolled back.
pub fn note_failure(error: &Error) -> Result {
    let Some(table) = error.differing_table else { return Ok(()) };
    let sql = "UPDATE receiver.table_proof SET difference = 'it needs a new copy'
        WHERE table_id IN (SELECT table_id FROM receiver.table_proof WHERE table_id = $1::integer AND difference IS NULL FOR UPDATE SKIP LOCKED)";
    xact::transaction(|| spi::execute(sql, &[&table]))
}

/// For a table that is new, or is about to be copied again. Notes of writes stay, to be settled once it has been.
pub fn start_over(table: i32) -> Result {
    let statements = [
        "DELETE FROM receiver.doubt WHERE id IN (SELECT id FROM receiver.doubt WHERE table_id = $1::integer AND cause <> 'written' FOR UPDATE SKIP LOCKED)",
        "DELETE FROM receiver.table_proof WHERE table_id = $1::integer",
        "INSERT INTO receiver.table_proof VALUES ($1::integer)",
    ];
    statements.into_iter().try_for_each(|sql| spi::execute(sql, &[&table]))
}

pub fn remove(table: i32) -> Result {
    let sql = "WITH doubts AS (DELETE FROM receiver.doubt WHERE table_id = $1::integer), counts AS (DELETE FROM receiver.table_count WHERE table_id = $1::integer)
        DELETE FROM receiver.table_proof WHERE table_id = $1::integer";
    spi::execute(sql, &[&table])
}

/// Which tables are to be compared.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Wanted {
    /// Those in doubt, unless they have been compared or tried only just now.
    Doubted,
    /// Someone waits for those in doubt.
    Awaited,
    /// Those that were found to differ as well, since a person may have mended them.
    AwaitedOrDiffering,
    /// Those whose turn it is in the audit.
    Routine,
}

pub fn due(subscription: &Subscription, wanted: Wanted, most: usize) -> Result<Vec<i32>> {
    let doubted = "SELECT table_id FROM receiver.table_proof p JOIN receiver.table_state t ON t.id = table_id
        WHERE table_id = ANY (ARRAY(SELECT table_id FROM receiver.doubt WHERE is_urgent
                                    UNION SELECT table_id FROM receiver.table_proof WHERE $4::boolean AND difference IS NOT NULL))
          AND subscription = $1::integer AND state = 'ready' AND ($3::boolean OR retry_at <= now())
          AND ($4::boolean OR difference IS NULL OR resume_at IS NOT NULL
               OR EXISTS (SELECT FROM receiver.doubt d WHERE d.table_id = p.table_id AND is_urgent AND NOT is_seen))
        ORDER BY retry_at, table_id LIMIT $2::bigint";
    let routine = "SELECT table_id FROM receiver.table_proof JOIN receiver.table_state t ON t.id = table_id JOIN receiver.subscription s ON s.id = subscription
        WHERE s.id = $1::integer AND state = 'ready' AND audit > '0' AND audited_at <= now() - audit AND retry_at <= now()
        ORDER BY resume_at IS NULL, audited_at LIMIT $2::bigint";
    if wanted == Wanted::Routine {
        return spi::column(routine, &[&subscription.id, &most]);
    }
    spi::column(
        doubted,
        &[&subscription.id, &most, &(wanted != Wanted::Doubted), &(wanted == Wanted::AwaitedOrDiffering)],
    )
}

/// How long it is until a table's turn in the audit. `None` if no table will have one.
pub fn next_turn_in(subscription: i32) -> Result<Option<Duration>> {
    let sql = "SELECT extract(epoch FROM min(greatest(audited_at + audit, retry_at, now())) - now())
        FROM receiver.table_proof JOIN receiver.table_state t ON t.id = table_id JOIN receiver.subscription s ON s.id = subscription
        WHERE s.id = $1::integer AND state = 'ready' AND audit > '0'";
    Ok(spi::one(sql, &[&subscription])?.value::<Option<f64>>()?.map(Duration::from_secs_f64))
}

/// Where the comparison that is under way goes on. `None` if there is none, or it has yet to see a doubt that is waiting.
pub fn resume_at<T: serde::de::DeserializeOwned>(table: i32) -> Result<Option<T>> {
    let sql = "SELECT resume_at FROM receiver.table_proof p
        WHERE table_id = $1::integer AND coalesce((SELECT bool_or(is_seen) FROM receiver.doubt WHERE table_id = p.table_id AND is_urgent), true)";
    spi::one(sql, &[&table])?.json()
}

/// Once this has committed, and [`writers`] have ended, a write has a note of its own or shows in any later snapshot.
pub fn begin_comparison(table: i32) -> Result {
    let statements = [
        "DELETE FROM receiver.doubt d WHERE table_id = $1::integer
            AND EXISTS (SELECT FROM receiver.doubt WHERE (table_id, reason, is_urgent) = (d.table_id, d.reason, d.is_urgent) AND id < d.id)",
        "UPDATE receiver.doubt SET is_seen = true WHERE table_id = $1::integer AND NOT is_seen",
        "UPDATE receiver.table_proof SET resume_at = NULL, seconds = 0 WHERE table_id = $1::integer",
    ];
    statements.into_iter().try_for_each(|sql| spi::execute(sql, &[&table]))?;
    if is_written(table)? {
        watch::changed();
    }
    Ok(())
}

/// Stands among [`writers`] for any transaction that is prepared, which has no session.
pub const PREPARED: &str = "prepared";

/// The transactions, other than ours, that may be writing to the table.
pub fn writers(table: &TableState) -> Result<Vec<String>> {
    let sql = "WITH held AS MATERIALIZED (TABLE pg_locks)
        SELECT DISTINCT CASE WHEN pid IS NULL THEN $3 ELSE virtualtransaction END FROM held l
        WHERE database = $2::oid AND mode IN ('RowExclusiveLock', 'AccessExclusiveLock')
          AND relation IN (SELECT to_regclass($1) UNION SELECT relid FROM pg_partition_tree(pg_partition_root(to_regclass($1))))
          AND NOT EXISTS (SELECT FROM pg_stat_activity WHERE pid = l.pid AND starts_with(backend_type, 'pg_receiver'))
          AND NOT EXISTS (SELECT FROM held x JOIN pg_prepared_xacts ON transaction = x.transactionid
                          WHERE x.virtualtransaction = l.virtualtransaction AND starts_with(gid, 'pg_receiver_'))";
    spi::column(sql, &[&table.local.quoted(), &crate::pg::shared::database(), &PREPARED])
}

/// Each of these does nothing to a table that has been sent back for a new copy since `table` was read.
macro_rules! update_proof {
    ($set:literal) => {
        concat!(
            "UPDATE receiver.table_proof SET ",
            $set,
            " WHERE table_id = $1::integer AND (SELECT generation FROM receiver.table_state WHERE id = table_id) = $2::bigint RETURNING seconds"
        )
    };
}

/// Returns the time that the comparison has taken so far.
pub fn advance(table: &TableState, resume_at: &impl serde::Serialize, spent: Duration) -> Result<Duration> {
    let sql = update_proof!("resume_at = nullif($3::jsonb, 'null'), seconds = seconds + $4::float8, obstacle = NULL");
    let row = spi::one(sql, &[&table.id, &table.generation, &serde_json::to_value(resume_at)?, &spent.as_secs_f64()])?;
    Ok(Duration::from_secs_f64(row.value::<Option<f64>>()?.unwrap_or_default()))
}

pub fn rest(table: &TableState, time: Duration, obstacle: Option<&str>) -> Result {
    let sql = update_proof!("retry_at = clock_timestamp() + $3::float8 * interval '1 second', obstacle = $4");
    spi::execute(sql, &[&table.id, &table.generation, &time.as_secs_f64(), &obstacle])
}

/// For a table that the audit passes over.
pub fn pass_over(table: &TableState) -> Result {
    spi::execute(update_proof!("audited_at = now()"), &[&table.id, &table.generation])
}

/// Which of a table's doubts are settled if a comparison that begins now finds it equal.
#[derive(Clone, Copy)]
pub enum Covered {
    Seen,
    /// Writers may rely on the notes of theirs.
    AllButWrites,
    /// Writers are locked out.
    All,
}

pub fn doubts(table: i32, covered: Covered) -> Result<Vec<i64>> {
    let sql = "SELECT id FROM receiver.doubt WHERE table_id = $1::integer AND (is_seen OR $2::boolean) AND (cause <> 'written' OR $3::boolean)";
    spi::column(sql, &[&table, &!matches!(covered, Covered::Seen), &!matches!(covered, Covered::AllButWrites)])
}

pub fn found_equal(table: &TableState, settled: &Vec<i64>) -> Result {
    let sql = update_proof!(
        "audited_at = clock_timestamp(), verified_at = clock_timestamp(), difference = NULL, is_recorded = false, resume_at = NULL, obstacle = NULL"
    );
    if spi::query(sql, &[&table.id, &table.generation])?.is_empty() {
        return Ok(());
    }
    let sql = "DELETE FROM receiver.doubt WHERE id = ANY ($1::bigint[]) RETURNING cause = 'written'";
    if spi::column::<bool>(sql, &[settled])?.contains(&true) {
        watch::changed();
    }
    Ok(())
}

pub fn found_different(table: &TableState, difference: &str) -> Result {
    let sql = update_proof!("audited_at = clock_timestamp(), difference = $3, resume_at = NULL, obstacle = NULL");
    spi::execute(sql, &[&table.id, &table.generation, &difference])
}

/// True the first time for a table that goes on differing.
pub fn mark_recorded(table: i32) -> Result<bool> {
    let sql = "UPDATE receiver.table_proof SET is_recorded = true WHERE table_id = $1::integer AND NOT is_recorded RETURNING table_id";
    Ok(!spi::query(sql, &[&table])?.is_empty())
}

record! { pub struct Unproven { pub table: String, pub differs: bool, pub why: String } }

/// The tables that are doubted or differ.
pub fn unproven(subscription: &Subscription) -> Result<Vec<Unproven>> {
    let sql = "SELECT remote_table, proof = 'differs', doubt FROM receiver.tables WHERE subscription = $1 AND proof IN ('doubted', 'differs')";
    let has_any = "SELECT FROM receiver.status WHERE name = $1 AND tables_in_doubt > 0";
    if spi::latest(has_any, &[&subscription.name])?.is_empty() {
        return Ok(Vec::new());
    }
    records(spi::latest(sql, &[&subscription.name])?)
}

/// Puts the tables in doubt that have got a new file here, which is all that shows of a rewrite or of being unlogged.
pub fn follow_local_storage(subscription: i32) -> Result {
    let sql = "WITH RECURSIVE tree (id, oid) AS (
            SELECT id, local_oid::oid FROM receiver.table_state WHERE subscription = $1::integer AND state = 'ready' AND local_oid IS NOT NULL
            UNION ALL SELECT id, inhrelid FROM tree JOIN pg_inherits ON inhparent = tree.oid WHERE (SELECT relispartition FROM pg_class WHERE oid = inhrelid)
        ), now AS (
            SELECT id, string_agg(relfilenode::text, ',' ORDER BY oid) AS storage, jsonb_agg(relfilenode::text) FILTER (WHERE relfilenode <> oid) AS later_files
            FROM tree JOIN pg_class USING (oid) WHERE relkind = 'r' GROUP BY id
        ), changed AS (
            SELECT now.*, local_storage AS before FROM now JOIN receiver.table_state t USING (id) WHERE local_storage IS DISTINCT FROM now.storage
            FOR NO KEY UPDATE OF t SKIP LOCKED
        )
        UPDATE receiver.table_state t SET local_storage = changed.storage FROM changed WHERE t.id = changed.id
        RETURNING t.id, before, coalesce(later_files, '[]'), (SELECT difference IS NOT NULL FROM receiver.table_proof WHERE table_id = t.id)";
    record! { struct Changed { table: i32, before: Option<String>, later_files: Json<Vec<String>>, differs: bool } }
    for Changed { table, before, later_files, differs } in records(spi::query(sql, &[&subscription])?)? {
        let Some(before) = before else { continue };
        let before: std::collections::HashSet<&str> = before.split(',').collect();
        // A new partition may be what a repair has lacked.
        if differs || later_files.0.iter().any(|file| !before.contains(file.as_str())) {
            doubt(table, Cause::Gap, "it has been rewritten or truncated here")?;
        }
    }
    Ok(())
}

/// A crash empties them, and leaves no trace.
pub fn doubt_unlogged(subscription: i32) -> Result {
    let sql = "SELECT DISTINCT id FROM pg_class c, LATERAL (SELECT c.oid UNION SELECT relid FROM pg_partition_ancestors(c.oid)) above
        JOIN receiver.table_state ON local_oid = above.oid::bigint WHERE relpersistence = 'u' AND relkind = 'r' AND subscription = $1::integer AND state = 'ready'";
    let reason = "it is unlogged here, and the worker has been started again";
    spi::column(sql, &[&subscription])?.into_iter().try_for_each(|table| doubt(table, Cause::Gap, reason))
}
