//! Has clones take turns when background workers run short. [`stream::turns`] says who goes and who comes.
use crate::catalog::control;
use crate::catalog::registry::{self, Entry, Key, State};
use crate::catalog::subscription::Subscription;
use crate::error::{Error, Result};
use crate::orders::{self, Task};
use crate::pg::process::{self, Child};
use crate::pg::xact;
use crate::sqlstate;
use std::time::Duration;
use stream::turns::{self, Contender};

/// How soon a process that found no worker free is tried again.
pub const AGAIN_AFTER: Duration = Duration::from_millis(100);
/// A wish that has not been repeated for this long is over.
const STALE: Duration = Duration::from_secs(2);

fn since(time: i64) -> Duration {
    Duration::from_micros(xact::now().saturating_sub(time).max(0) as u64)
}

pub fn contender(entry: &Entry) -> Contender {
    let Entry { queue, worker, requests, status, .. } = entry;
    let has_helpers = entry.copier_pids().iter().any(|&pid| pid != 0);
    Contender {
        is_clone: queue.is_clone,
        running_for: (worker.pid != 0).then(|| since(queue.started_at)),
        waiting_for: queue
            .waits_since
            .filter(|_| requests.wanted && (worker.pid == 0 || since(queue.refused_at) < STALE))
            .map(since),
        is_needed: since(queue.needed_at) < STALE || requests.hold.is_some(),
        is_at_work: has_helpers || worker.running && matches!(status.state, State::Connecting | State::Copying),
    }
}

/// Whether the error is a lack of workers that a clone will put an end to. The entry then has its place in the queue.
pub fn join(key: Key, error: &Error) -> bool {
    let may_yield = |other: &Entry| {
        other.queue.is_clone && other.requests.wanted && (other.worker.pid != 0 || other.queue.waits_since.is_none())
    };
    let joins = error.code == sqlstate::CONFIGURATION_LIMIT_EXCEEDED
        && registry::entries(|other| other != key).iter().any(may_yield);
    key.with(|entry| {
        entry.queue.waits_since = joins.then(|| entry.queue.waits_since.unwrap_or_else(xact::now));
        entry.queue.refused_at = xact::now();
    });
    joins
}

/// `None` if it has to wait its turn.
pub fn spawn_helper(subscription: &Subscription, task: Task) -> Result<Option<Child>> {
    let key = subscription.key();
    match orders::spawn(key, &subscription.name, task) {
        Err(error) if join(key, &error) => {
            process::wake(registry::with(|registry| registry.launcher));
            Ok(None)
        }
        child => {
            key.with(|entry| entry.queue.waits_since = None);
            child.map(Some)
        }
    }
}

/// Ends a worker, if one should make room. True if so.
pub fn make_room(entries: &[Entry]) -> bool {
    let yielding = turns::who_yields(&Vec::from_iter(entries.iter().map(contender))).and_then(|at| entries[at].key);
    yielding.inspect(|&key| control::send_to_queue(key)).is_some()
}
