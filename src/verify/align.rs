//! Takes a snapshot on each side, of the same source commit.
//!
//! The stream is held, a slot gives the publisher's snapshot and its LSN, the stream runs up to exactly there, and the
//! local snapshot is taken. A slot waits for open transactions, which may in turn wait for us as their synchronous
//! standby. Its LSN is later than any at which it was seen waiting, so meanwhile the stream is let run that far.
use crate::catalog::registry::{Hold, Key, State};
use crate::catalog::subscription::Subscription;
use crate::catalog::tables::TableState;
use crate::catalog::{policy, proof};
use crate::compare::{self, Snapshotted};
use crate::error::{Error, Kind, Result};
use crate::pg::libpq::Connection;
use crate::pg::{hooks, process, report, spi, xact};
use crate::publisher::catalog::{self, Published};
use crate::publisher::replication::{self, Snapshot};
use crate::publisher::{Publisher, Reader, position};
use plan::Storage;
use std::time::{Duration, Instant};
use stream::Lsn;

const NOTICE_AFTER: Duration = Duration::from_secs(2);

pub struct Aligned {
    /// Under the publisher's snapshot.
    pub reader: Reader,
    pub published: Vec<Published>,
    pub lsn: Lsn,
    /// The stream has applied all that is before the snapshot.
    pub has_arrived: bool,
}

impl Aligned {
    pub fn source(&mut self, state: &TableState) -> Result<Snapshotted<'_>> {
        Ok(Snapshotted { reader: &mut self.reader, table: find(&self.published, state)?, lsn: self.lsn })
    }
}

pub fn find<'a>(published: &'a [Published], state: &TableState) -> Result<&'a Published> {
    let gone = || Error::setup(format!("table {} is no longer published", state.remote), "Call receiver.wait first.");
    published.iter().find(|table| table.name == state.remote).ok_or_else(gone)
}

/// What is done with the two snapshots.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// The stream goes on as soon as they are taken. For all others it stays where it is, and the tables are leased.
    Read,
    /// A shard takes its snapshot when it is first read.
    ReadShards,
    /// The audit rewrites rows.
    Mend,
    /// A person has asked for that, so what was written here goes too.
    Repair,
}

struct Holding(Key);

impl Holding {
    fn take(key: Key, deadline: Option<Instant>) -> Result<Holding> {
        let me = process::pid();
        let taken = process::poll(deadline, || {
            let first = Hold { by: me, at: Lsn::NONE };
            let holder = key.with(|entry| entry.requests.hold.get_or_insert(first).by);
            if is_blocking(holder)? {
                return Err(Error::setup("another repair is waiting for this transaction", "Commit first."));
            }
            Ok((holder == me).then_some(()))
        })?;
        taken.ok_or_else(|| late("another comparison holds the stream"))?;
        // A backend that is terminated runs no destructors.
        hooks::at_end(move || drop(Holding(key)));
        Ok(Holding(key))
    }

    /// `None` lets the stream go.
    fn set(&self, at: Option<Lsn>) {
        process::wake(self.0.with(|entry| {
            if let Some(mine) = entry.requests.hold.filter(|hold| hold.by == process::pid()) {
                entry.requests.hold = at.map(|at| Hold { at, ..mine });
            }
            entry.worker.pid
        }))
    }
}

impl Drop for Holding {
    fn drop(&mut self) {
        self.set(None)
    }
}

fn late(obstacle: &str) -> Error {
    Error::new(Kind::Timeout, obstacle)
}

/// The deadlock detector cannot see that we wait for a hold, or for the stream.
fn is_blocking(pid: i32) -> Result<bool> {
    Ok(spi::one("SELECT pg_backend_pid() = ANY (pg_blocking_pids($1::integer))", &[&pid])?.flag())
}

pub fn is_streaming(subscription: &Subscription) -> bool {
    subscription.started
        && subscription
            .key()
            .with(|entry| entry.status.state != State::Failed && entry.requests.suspended_by != process::pid())
}

/// Runs `work` with the local snapshot active. With `patience`, it fails rather than wait longer for the snapshots.
pub fn with_both_sides<T>(
    subscription: &Subscription,
    tables: &[TableState],
    purpose: Purpose,
    patience: Option<Duration>,
    work: impl FnOnce(&mut Aligned) -> Result<T>,
) -> Result<T> {
    let keep_holding = purpose != Purpose::Read;
    let deadline = patience.map(|patience| Instant::now() + patience);
    // The audit may be ended at any moment, and takes turns with the copy, whose leftovers are looked for by name.
    let prefix = if patience.is_some() {
        replication::copy_slot_prefix(subscription)
    } else {
        format!("pg_receiver_{}", process::pid())
    };
    let publisher = Publisher::of(subscription)?;
    let key = subscription.key();
    let mut reader = Reader::open(&publisher)?;
    let leased = if keep_holding { tables } else { &[] };
    let (holding, _walsender, snapshot) = loop {
        let mut walsender = publisher.replication()?;
        replication::end_waiting_snapshots(&mut walsender, &prefix)?;
        let holding = Holding::take(key, deadline)?;
        if !leased.is_empty() {
            position::require_followed(&mut walsender, subscription)?;
        }
        let take = |walsender: &mut Connection| {
            replication::ask_for_snapshot(walsender, &prefix)?;
            await_snapshot(walsender, &mut reader.connection, &holding, deadline)
        };
        if let Some(snapshot) = replication::ending_on_error(&publisher, &mut walsender, take)? {
            break (holding, walsender, snapshot);
        }
    };
    let mut reader = compare::in_one_time_zone(reader.at(&snapshot));
    holding.set(Some(snapshot.lsn));
    let has_arrived = arrives(subscription, snapshot.lsn, deadline)?;
    if !has_arrived {
        if keep_holding && key.with(|entry| entry.requests.suspended_by != process::pid()) {
            return Err(Error::setup(
                "the subscription stopped or failed during the repair",
                "Call receiver.repair again.",
            ));
        }
        report::notice("the subscription is not streaming, so changes that it has not applied count as differences");
    }
    // Not earlier, since the stream may need a lease to get here; nor later, since the last holder's rows have to show.
    for table in leased {
        let mut table = table.clone();
        table.take_lease()?;
        if table.from_lsn > snapshot.lsn {
            return Err(Error::setup(
                format!("table {} has been repaired meanwhile", table.remote),
                "Call receiver.repair again.",
            ));
        }
    }
    // TRUNCATE would empty a table even for an older snapshot.
    for table in tables {
        if policy::storage(&table.local)? == Storage::Heap {
            let mode = if locks_writers_out(subscription, table, purpose)? { "SHARE" } else { "ACCESS SHARE" };
            spi::dynamic(&format!("LOCK {} IN {mode} MODE", table.local.quoted()), &[])?;
        }
    }
    xact::with_fresh_snapshot(|| {
        let _holding = keep_holding.then_some(holding);
        let published =
            reader.read(|publisher| catalog::published_among(publisher, &subscription.publications, tables))?;
        work(&mut Aligned { reader, published, lsn: snapshot.lsn, has_arrived })
    })
}

/// Only then can the notes of their writes be removed, on which they may rely.
pub fn locks_writers_out(subscription: &Subscription, table: &TableState, purpose: Purpose) -> Result<bool> {
    Ok(purpose == Purpose::Repair && !subscription.expects_writes() && proof::is_written(table.id)?)
}

/// `None` if the stream has been let past it after all.
fn await_snapshot(
    walsender: &mut Connection,
    reader: &mut Connection,
    holding: &Holding,
    deadline: Option<Instant>,
) -> Result<Option<Snapshot>> {
    let mut allowed = Lsn::NONE;
    let mut notice_at = Some(Instant::now() + NOTICE_AFTER);
    let answered = process::poll(deadline, || {
        let position = position::flushed(reader)?;
        if reader.one("SELECT pg_blocking_pids($1::integer) <> '{}'", &[&walsender.server_pid()])?.flag() {
            allowed = position;
            holding.set(Some(allowed));
        }
        if notice_at.take_if(|at| Instant::now() >= *at).is_some() {
            report::notice("waiting for the publisher's open transactions to end");
        }
        Ok(walsender.has_answer()?.then_some(()))
    })?;
    answered.ok_or_else(|| late("a transaction on the publisher has not ended"))?;
    Ok(Some(replication::read_snapshot(walsender)?).filter(|snapshot| snapshot.lsn >= allowed))
}

/// Waits for the stream to reach `lsn`. False if it is not streaming.
fn arrives(subscription: &Subscription, lsn: Lsn, deadline: Option<Instant>) -> Result<bool> {
    if subscription.delay_micros > 0 {
        report::notice("waiting for the stream to reach the publisher's snapshot, which takes as long as apply_delay");
    }
    let outcome = process::poll(deadline, || {
        let (applied, worker) = subscription.key().with(|entry| (entry.status.applied_lsn, entry.worker.pid));
        if applied >= lsn {
            return Ok(Some(true));
        }
        if is_blocking(worker)? {
            return Err(Error::setup(
                "the stream is waiting for a lock that this transaction holds",
                "Commit first. One call of receiver.repair with no table repairs them all.",
            ));
        }
        Ok((!(Subscription::named(&subscription.name)?.started && is_streaming(subscription))).then_some(false))
    })?;
    outcome.ok_or_else(|| late("the stream has not caught up"))
}
