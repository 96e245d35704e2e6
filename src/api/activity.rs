//! What shared memory holds, for the views. These run with the caller's rights.
use crate::catalog::registry::{self, Entry, State};
use crate::error::Result;
use crate::pg::{shared, spi, xact};
use crate::row::Row;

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
        let (pid, counts, failure) =
            (entry.worker.running.then_some(entry.worker.pid), entry.status.counts, &entry.status.failure);
        let since = match (entry.status.behind_since, entry.status.state) {
            (None, State::Streaming) => Some(xact::now()),
            (None, _) => Some(entry.status.last_message_at).filter(|&at| at != 0),
            (since, _) => since,
        };
        let lag = since.map(|since| format!("{} microseconds", xact::now().saturating_sub(since).max(0)));
        let error =
            pid.map_or(Ok(None), lock_wait)?.or(pid.and(entry.status.awaited.get())).or(failure.shown(sees_rows));
        let retained =
            entry.status.restart_lsn.known().map(|restart| entry.status.publisher_lsn.0.saturating_sub(restart.0));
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

fn lock_wait(pid: i32) -> Result<Option<String>> {
    let sql = "SELECT 'waiting for a lock held by process ' || nullif(array_to_string(pg_blocking_pids($1::integer), ', '), '')";
    Ok(spi::one(sql, &[&pid])?.get().map(str::to_owned))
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
