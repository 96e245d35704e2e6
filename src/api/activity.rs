//! What shared memory holds, for the views. These run with the caller's rights.
use crate::catalog::prepared;
use crate::catalog::registry::{self, Entry, Retention, State};
use crate::error::Result;
use crate::pg::text::literal;
use crate::pg::{process, shared, spi, xact};
use crate::row::{Row, list};
use std::time::Duration;

/// What was seen of the publisher longer ago than this is not shown, since it would only ever look too good.
const STALE: Duration = Duration::from_secs(30);

/// A commit of a copy or a retry on the publisher may have no time, or the earliest.
const UNDATED: i64 = 1;

fn entries(view: &str) -> Result<Vec<Entry>> {
    let may_read = spi::one("SELECT has_any_column_privilege($1, 'SELECT')", &[&view])?.flag();
    Ok(registry::entries(|key| may_read && key.database == shared::database() && key.id != 0))
}

fn timestamp(micros: i64) -> Result<Option<String>> {
    let sql = "SELECT timestamptz '2000-01-01 00:00+00' + nullif($1::bigint, 0) * interval '1 microsecond'";
    Ok(spi::one(sql, &[&micros])?.get().map(str::to_owned))
}

pub fn subscriptions() -> Result<Vec<Row>> {
    let sees_rows = spi::one("SELECT receiver.sees_rows()", &[])?.flag();
    let describe = |entry: &Entry| {
        let pid = entry.worker.running.then_some(entry.worker.pid);
        let counts = entry.status.counts;
        let failure = &entry.status.failure;
        let since = match (entry.status.behind_since.filter(|&time| time > UNDATED), entry.status.state) {
            (None, State::Streaming) => Some(xact::now()),
            (None, _) => Some(entry.status.last_message_at).filter(|&at| at != 0),
            (since, _) => since,
        };
        // Version 14 reads no more than 35 minutes' worth of microseconds.
        let lag = since.map(|since| format!("{:.6} seconds", xact::now().saturating_sub(since).max(0) as f64 / 1e6));
        let waiting = match pid {
            Some(_) => lock_wait(entry, &entry.applying_pids())?.map(|wait| wait.text).or(other_wait(entry)),
            None => None,
        };
        let error = waiting.or(failure.shown(sees_rows));
        let restart = retention(entry).and_then(|retention| retention.restart);
        let retained = restart.map(|restart| entry.status.publisher_lsn.0.saturating_sub(restart.0));
        Ok(Row::of(&[
            &entry.key.map(|key| key.id),
            &entry.status.shown_state().name(),
            &pid,
            &entry.status.publisher_lsn.known(),
            &entry.status.received_lsn.known(),
            &entry.status.applied_lsn.known(),
            &entry.status.flushed_lsn.known(),
            &lag,
            &entry.status.queue_depth,
            &counts.transactions,
            &counts.batches,
            &counts.inserts,
            &counts.updates,
            &counts.deletes,
            &timestamp(entry.status.last_message_at)?,
            &error,
            &timestamp(failure.at)?,
            &failure.lsn,
            &retained,
        ]))
    };
    entries("receiver.status")?.iter().map(describe).collect()
}

fn retention(entry: &Entry) -> Option<Retention> {
    entry.status.retention.filter(|retention| entry.worker.running && retention.is_newer_than(STALE))
}

struct LockWait {
    text: String,
    holders: Vec<i32>,
}

/// Whom these processes of the subscription wait for, other than each other.
fn lock_wait(entry: &Entry, pids: &[i32]) -> Result<Option<LockWait>> {
    let waiters: Vec<i32> = pids.iter().copied().filter(|&pid| pid != 0 && process::waits_for_lock(pid)).collect();
    if waiters.is_empty() {
        return Ok(None);
    }
    let sql = "SELECT DISTINCT holder FROM unnest($1::integer[]) pid, unnest(pg_blocking_pids(pid)) holder ORDER BY 1";
    let mut holders: Vec<i32> = spi::column(sql, &[&waiters])?;
    let gids = if holders.contains(&0) { prepared::blocking(&waiters)? } else { Vec::new() };
    holders.retain(|holder| *holder != 0 && !entry.turns.pids.contains(holder));
    let processes = (!holders.is_empty()).then(|| format!("process {}", list(&holders, i32::to_string)));
    let transactions = (!gids.is_empty()).then(|| format!("prepared transaction {}", list(&gids, |gid| literal(gid))));
    let all: Vec<String> = processes.into_iter().chain(transactions).collect();
    Ok((!all.is_empty())
        .then(|| LockWait { text: format!("waiting for a lock held by {}", all.join(" and ")), holders }))
}

fn other_wait(entry: &Entry) -> Option<String> {
    let is_well = entry.status.shown_state() == State::Streaming;
    let awaited_standby = if is_well { entry.status.awaited_standby.get() } else { None };
    let worker = "waiting for a background worker: clones take turns, since max_worker_processes is too low for all";
    entry.status.awaited.get().or(awaited_standby).or(entry.queue.waits_since.map(|_| worker.into()))
}

pub fn waits() -> Result<Vec<Row>> {
    let describe = |entry: &Entry| {
        let retention = retention(entry);
        let status = &entry.status;
        let safe =
            retention.and_then(|retention| retention.lost_at).map(|lsn| lsn.0.saturating_sub(status.publisher_lsn.0));
        let lock = lock_wait(entry, &[entry.applying_pids(), entry.copier_pids()].concat())?;
        let hears_publisher = entry.worker.is_connected && lock.is_none();
        Ok(Row::of(&[
            &entry.key.map(|key| key.id),
            &(hears_publisher || retention.is_some()),
            &safe,
            &retention.and_then(|retention| retention.limit),
            &lock.as_ref().map(|wait| wait.text.clone()).or(other_wait(entry)),
            &lock.map(|wait| wait.holders),
        ]))
    };
    let is_shown = |entry: &&Entry| entry.worker.running || entry.queue.waits_since.is_some();
    entries("receiver.status")?.iter().filter(is_shown).map(describe).collect()
}

pub fn rates() -> Result<Vec<Row>> {
    let describe = |entry: &Entry| {
        let status = &entry.status;
        let now = status.reading();
        let eta = if status.shown_state() == State::Streaming { status.rate.time_to_catch_up(now) } else { None };
        // Version 14 reads no more seconds than fit in 32 bits.
        let eta = eta.map(|eta| format!("{} seconds", eta.as_secs_f64().ceil().min(i32::MAX.into())));
        let reading = entry.worker.is_connected.then_some(if status.decoders > 0 { "ranges" } else { "walsender" });
        let rate = format!("{:.1}", status.rate.changes_per_second(now));
        let (seconds, before) = entry.copy.began.map(|(at, done)| ((xact::now() - at) as f64 / 1e6, done)).unzip();
        Row::of(&[&entry.key.map(|key| key.id), &rate, &eta, &reading, &(status.decoders as u64), &seconds, &before])
    };
    Ok(entries("receiver.status")?.iter().filter(|entry| entry.worker.running).map(describe).collect())
}

pub fn conflicts() -> Result<Vec<Row>> {
    let rows = |entry: Entry| {
        let id = entry.key.map(|key| key.id);
        registry::CONFLICT_KINDS.iter().zip(entry.conflicts).map(move |(kind, count)| Row::of(&[&id, kind, &count]))
    };
    Ok(entries("receiver.status")?.into_iter().flat_map(rows).collect())
}

pub fn copies() -> Result<Vec<Row>> {
    let copiers =
        entries("receiver.tables")?.into_iter().flat_map(|entry| entry.copiers).filter(|copier| copier.table != 0);
    Ok(copiers
        .map(|copier| Row::of(&[&copier.table, &copier.rows, &((xact::now() - copier.since) as f64 / 1e6)]))
        .collect())
}
