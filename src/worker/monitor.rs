//! A short-lived process that does what a worker cannot while it waits for a lock, or copies.
//!
//! It reads how much WAL the slot holds, lets a publisher shut down, ends decoders that lie unread, and ends a wait for one of our own prepared
//! transactions, whose outcome may be further on in the very stream that waits.
use crate::background::to_end;
use crate::catalog::registry::{Entry, Key, State};
use crate::catalog::subscription::Subscription;
use crate::catalog::{control, extension, prepared};
use crate::error::Result;
use crate::pg::{process, report, role, xact};
use crate::publisher::{Publisher, decoder, retention};
use crate::retry;
use std::time::{Duration, Instant};

const PATIENCE: Duration = Duration::from_secs(3);

/// How long after the last one a monitor should start. `None` while the worker sees to everything itself.
pub fn interval(entry: &Entry) -> Option<Duration> {
    if entry.stream_pids().into_iter().any(process::waits_for_lock) {
        return Some(Duration::from_secs(1));
    }
    let every = Duration::from_secs(match entry.status.state {
        _ if !entry.worker.running => return None,
        // The routine check comes more often than this.
        State::Streaming => 20,
        State::Connecting | State::Copying => 5,
        // Each attempt reads the slot.
        State::Retrying | State::Failed => return None,
    });
    entry.status.retention.filter(|retention| !retention.is_newer_than(every)).map(|_| every)
}

pub fn run(key: Key, worker: i32) -> Result {
    let waiters = key.with(|entry| entry.stream_pids());
    let gids = xact::transaction(|| {
        // The next monitor may have to roll back what this one would be waiting behind.
        role::pin_setting("lock_timeout", "1s");
        prepared::blocking(&waiters)
    })?;
    prepared::give_up(key.database, &gids, "the stream could not go on beside its locks")?;
    if xact::transaction(|| Ok(!extension::is_installed()? || extension::mismatch()?.is_some()))? {
        return Ok(());
    }
    let Some(subscription) = xact::transaction(|| Subscription::by_id(key.id))? else { return Ok(()) };
    let visit = || {
        let mut publisher = Publisher::of(&subscription)?.until(Some(Instant::now() + PATIENCE)).sql()?;
        to_end(retention::observe(&mut publisher, &subscription))?;
        if key.with(|entry| entry.status.decoders > 0) {
            decoder::end_unread(&mut publisher, &subscription)
        } else {
            Ok(())
        }
    };
    // Whatever else is wrong with the publisher is for the worker to report.
    let is_shutting_down = xact::attempt(visit).is_err_and(|error| retry::is_shutting_down(&error));
    // A stream that moves is left alone: in a smart shutdown the publisher's sessions go on writing.
    let is_stuck = || key.with(|entry| entry.applying_pids()).into_iter().any(process::waits_for_lock);
    if is_shutting_down && is_stuck() && control::disconnect(key, worker) {
        report::log(format!("subscription \"{}\" disconnects, so that its publisher can shut down", subscription.name));
    }
    Ok(())
}
