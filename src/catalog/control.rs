//! How a backend steers workers.
//!
//! There is one way: end the worker and have a new one started. The new one reads the tables and does what they say,
//! be it to stream, to rest or to clean up. So commits that race each other need no order among themselves.
use super::registry::{self, Entry, Key, State};
use crate::pg::shared::Text;
use crate::pg::{hooks, process};
use crate::sqlstate;

/// False if shared memory has no entry left for it.
pub fn try_restart(key: Key, name: &str, slot_name: &str) -> bool {
    let name = Text::new(name);
    let slot_name = Text::new(slot_name);
    let launcher = registry::with(|registry| {
        let place = |wanted: Option<Key>| registry.entries.iter().position(|entry| entry.key == wanted);
        let entry = &mut registry.entries[place(Some(key)).or(place(None))?];
        entry.key = Some(key);
        entry.name = name;
        entry.slot_name = slot_name;
        entry.requests.wanted = true;
        entry.status.state = State::Connecting;
        entry.status.settled = false;
        entry.status.copy_failed = false;
        end_worker(entry);
        Some(registry.launcher)
    });
    launcher.inspect(|&launcher| process::wake(launcher)).is_some()
}

pub fn restart(key: Key, name: &str, slot_name: &str) {
    if !try_restart(key, name, slot_name) {
        crate::pg::report::warning(&too_many());
    }
}

pub fn too_many() -> crate::error::Error {
    let message = format!("a server can have no more than {} subscriptions", registry::MAX_SUBSCRIPTIONS);
    crate::error::Error::coded(crate::error::Kind::Setup, sqlstate::PROGRAM_LIMIT_EXCEEDED, message)
        .hint("Remove one, or let one carry several publications.")
}

/// Has a database searched for subscriptions, and for what removed ones left.
pub fn discover(database: u32) -> bool {
    try_restart(Key { database, id: 0 }, "", "")
}

pub fn discover_at_commit() {
    hooks::after_commit(|| {
        discover(crate::pg::shared::database());
    })
}

fn end_worker(entry: &mut Entry) {
    entry.requests.generation += 1;
    // The process clears this under the same lock before it exits, so the ID is still its own.
    process::terminate(entry.worker.pid);
}

/// Replaces this worker, if it is still streaming. True if so.
pub fn disconnect(key: Key, worker: i32) -> bool {
    key.with(|entry| (entry.worker.pid == worker && entry.worker.is_connected).then(|| end_worker(entry)).is_some())
}

/// Ends the worker, so that another subscription can have one for a while.
pub fn send_to_queue(key: Key) {
    key.with(|entry| {
        entry.queue.waits_since = Some(crate::pg::xact::now());
        entry.queue.refused_at = 0;
        entry.status.state = State::Connecting;
        end_worker(entry)
    })
}

/// Ends the worker, and keeps it away until the current transaction ends.
pub fn suspend(key: Key) {
    key.with(|entry| {
        entry.requests.suspended_by = process::pid();
        end_worker(entry);
    });
    hooks::at_end(move || {
        key.with(|entry| {
            entry.requests.suspended_by = 0;
            entry.requests.wanted = true;
        });
        process::wake(registry::with(|registry| registry.launcher));
    });
}

/// Asks for a fresh attempt if the worker is backing off, and for a fresh check of the publications.
pub fn request_check(key: Key) -> u64 {
    let (number, worker) = key.with(|entry| {
        entry.requests.checks += 1;
        (entry.requests.checks, entry.worker.pid)
    });
    process::wake(worker);
    number
}

/// Ends the helpers that `pids` picks, and waits until they have gone.
pub fn dismiss(key: Key, pids: impl Fn(&Entry) -> Vec<i32>) -> crate::error::Result {
    let end = |entry: &mut Entry| {
        pids(entry).into_iter().filter(|&pid| pid != 0).inspect(|&pid| process::terminate(pid)).count()
    };
    process::poll(None, || Ok((key.with(end) == 0).then_some(()))).map(drop)
}
