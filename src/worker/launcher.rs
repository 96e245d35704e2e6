//! Sees that every entry that wants a process has one. It is connected to no database, so it blocks no DROP DATABASE.
use super::{monitor, queue};
use crate::catalog::control;
use crate::catalog::registry::{self, Entry, Failure, Key, State};
use crate::error::{Error, Result};
use crate::orders::{self, Task};
use crate::pg::process::{self, Child};
use crate::pg::{report, xact};
use crate::retry::Backoff;
use crate::settings;
use std::collections::HashMap;
use std::time::{Duration, Instant};
use stream::turns;

const DISCOVERIES_AT_ONCE: usize = 2;
/// A worker that has been ended takes a moment to leave its slot.
const MAKE_ROOM_EVERY: Duration = Duration::from_millis(500);

#[derive(Default)]
struct Started {
    child: Option<Child>,
    /// What the last start was for. A change or a request cuts the pause short.
    generation: u64,
    request: u64,
    at: Option<Instant>,
    pause: Duration,
    backoff: Backoff,
    /// The last monitor, and when it was started.
    monitor: Option<(Child, Instant)>,
}

pub fn run() -> Result {
    process::connect(None);
    registry::with(|registry| registry.launcher = process::pid());
    process::show_activity("watching the subscriptions", false);
    let databases = || xact::transaction(|| Ok(process::databases()));
    let mut unvisited: Vec<u32> = databases()?.into_iter().map(|(oid, _)| oid).collect();
    let mut started = HashMap::<Key, Started>::new();
    let mut declared = settings::declared();
    let mut made_room_at = Instant::now();
    warn_of_missing_database(&databases()?);
    loop {
        process::reload_settings();
        if declared != settings::declared() {
            let before = std::mem::replace(&mut declared, settings::declared());
            let is_named =
                |name: &String| [&before, &declared].into_iter().flatten().any(|declared| declared.database == *name);
            unvisited.extend(databases()?.into_iter().filter(|(_, name)| is_named(name)).map(|(oid, _)| oid));
            warn_of_missing_database(&databases()?);
        }
        while registry::entries(|key| key.id == 0).len() < DISCOVERIES_AT_ONCE
            && unvisited.last().is_some_and(|&database| control::discover(database))
        {
            unvisited.pop();
        }
        let mut entries = registry::entries(|_| true);
        entries.sort_by_cached_key(|entry| (entry.queue.is_clone, queue::contender(entry).rank()));
        let is_open = turns::is_open(&Vec::from_iter(entries.iter().map(queue::contender)));
        let mut lacks_room = !is_open;
        started.retain(|key, _| entries.iter().any(|entry| entry.key == Some(*key)));
        let mut nap = Duration::from_secs(if unvisited.is_empty() && entries.is_empty() { 60 } else { 1 });
        for entry in entries
            .iter()
            .filter(|entry| entry.requests.wanted && entry.worker.pid == 0 && entry.requests.suspended_by == 0)
        {
            let Some(key) = entry.key else { continue };
            let last = started.entry(key).or_default();
            nap = nap.min(Duration::from_millis(100));
            let is_same = (last.generation, last.request) == (entry.requests.generation, entry.requests.checks);
            if entry.queue.is_clone && !is_open {
                key.with(|entry| *entry.queue.waits_since.get_or_insert_with(xact::now));
                continue;
            }
            if last.child.as_ref().is_some_and(|child| !child.has_ended())
                || is_same && last.at.is_some_and(|at| at.elapsed() < last.pause)
            {
                continue;
            }
            if databases()?.iter().all(|(oid, _)| *oid != key.database) {
                key.with(|entry| *entry = Default::default());
                continue;
            }
            if !is_same || last.at.is_some_and(|at| at.elapsed() > 2 * settings::max_retry_interval()) {
                last.backoff.reset();
            }
            last.generation = entry.requests.generation;
            last.request = entry.requests.checks;
            last.at = Some(Instant::now());
            last.pause = last.backoff.next_pause();
            lacks_room |= !start(key, &entry.name.get().unwrap_or_default(), last);
        }
        if lacks_room {
            nap = nap.min(queue::AGAIN_AFTER);
            if made_room_at.elapsed() >= MAKE_ROOM_EVERY && queue::make_room(&registry::entries(|_| true)) {
                made_room_at = Instant::now();
            }
        }
        for entry in &entries {
            start_monitor_if_due(entry, &mut started);
        }
        // The postmaster tells only the launcher that started a process of its exit, and that may have been another.
        let is_orphan = |key: Key| started.get(&key).is_none_or(|last| last.at.is_none());
        let has_orphans = entries.iter().any(|entry| entry.worker.pid != 0 && entry.key.is_some_and(is_orphan));
        process::wait(None, if has_orphans { nap.min(Duration::from_millis(100)) } else { nap });
    }
}

/// With no worker slot free there is none, and the figures that it would have renewed are not shown.
fn start_monitor_if_due(entry: &Entry, started: &mut HashMap<Key, Started>) {
    let (Some(key), Some(every)) = (entry.key.filter(|key| key.id != 0), monitor::interval(entry)) else { return };
    let monitor = &mut started.entry(key).or_default().monitor;
    if monitor.as_ref().is_none_or(|(child, at)| child.has_ended() && at.elapsed() >= every) {
        let child = orders::spawn(key, &entry.name.get().unwrap_or_default(), Task::Monitor);
        *monitor = child.ok().map(|child| (child, Instant::now()));
    }
}

fn warn_of_missing_database(databases: &[(u32, String)]) {
    if let Some(declared) =
        settings::declared().filter(|declared| databases.iter().all(|(_, name)| *name != declared.database))
    {
        report::warning(&Error::setup(
            format!("pg_receiver.database names \"{}\", which does not exist", declared.database),
            "Subscription \"default\" starts once that database has been created, and CREATE EXTENSION pg_receiver has run in it.",
        ));
    }
}

/// False if it has to wait its turn.
fn start(key: Key, name: &str, last: &mut Started) -> bool {
    match orders::spawn(key, name, if key.id == 0 { Task::Discover } else { Task::Receive }) {
        Ok(child) => {
            last.child = Some(child);
            key.with(|entry| entry.queue.waits_since = None);
        }
        Err(error) if queue::join(key, &error) => {
            last.pause = Duration::ZERO;
            last.backoff.reset();
            key.with(|entry| entry.status.state = State::Connecting);
            return false;
        }
        Err(error) => {
            let failure = Failure::new(&error);
            key.with(|entry| entry.status.fail(State::Failed, failure, entry.requests.checks));
            if last.backoff.is_news(&error) {
                report::warning(&error.during(format!("starting a pg_receiver process for database {}", key.database)));
            }
        }
    }
    true
}
