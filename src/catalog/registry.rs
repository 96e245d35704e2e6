//! Shared memory: one entry a subscription, saying what its processes are doing now. A restart empties it.
use crate::error::Error;
use crate::pg::shared::{Shared, Text};
use crate::pg::xact;
use std::time::Duration;
use stream::Lsn;
use stream::rate::{Rate, Reading};
use stream::throttle::Debt;

pub const MAX_SUBSCRIPTIONS: usize = 256;
pub const MAX_WORKERS: usize = 16;
/// Beyond the subscriptions, room for the discovery of a few databases at a time.
const ENTRIES: usize = MAX_SUBSCRIPTIONS + 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Key {
    pub database: u32,
    /// The subscription, or 0 for the process that finds those of a database.
    pub id: i32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum State {
    #[default]
    Connecting,
    Copying,
    Streaming,
    Retrying,
    Failed,
}

impl State {
    pub fn name(self) -> &'static str {
        match self {
            State::Connecting => "connecting",
            State::Copying => "copying",
            State::Streaming => "streaming",
            State::Retrying => "retrying",
            State::Failed => "failed",
        }
    }
}

/// The steps of a clone, in their order.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Step {
    Roles = 1,
    Tables,
    Objects,
    Contents,
}

impl Step {
    pub fn description(self) -> String {
        let what = match self {
            Step::Roles => "roles and settings",
            Step::Tables => "tables and their rows",
            Step::Objects => "other objects",
            Step::Contents => "what the stream does not carry",
        };
        format!("step {} of {}, {what}", self as u8, Step::Contents as u8)
    }
}

#[derive(Clone, Copy, Default)]
pub struct Counts {
    pub transactions: u64,
    pub batches: u64,
    pub inserts: u64,
    pub updates: u64,
    pub deletes: u64,
}

impl Counts {
    #[inline]
    pub fn count(&mut self, change: stream::tuple::Change<'_>) {
        use stream::tuple::Change;
        *match change {
            Change::Insert { .. } => &mut self.inserts,
            Change::Update { .. } => &mut self.updates,
            Change::Delete { .. } => &mut self.deletes,
        } += 1;
    }

    pub fn add_batch(&mut self, batch: Counts) {
        self.batches += u64::from(batch.transactions > 0);
        self.transactions += batch.transactions;
        self.inserts += batch.inserts;
        self.updates += batch.updates;
        self.deletes += batch.deletes;
    }
}

#[derive(Clone, Copy, Default)]
pub struct Failure {
    pub text: Text<1536>,
    pub without_rows: Text<768>,
    pub at: i64,
    pub lsn: Option<Lsn>,
}

impl Failure {
    pub fn shown(&self, with_rows: bool) -> Option<String> {
        if with_rows { self.text.get() } else { self.without_rows.get() }
    }
    pub fn new(error: &Error) -> Failure {
        Failure {
            text: Text::new(&error.to_string()),
            without_rows: Text::new(&error.without_rows().to_string()),
            at: xact::now(),
            lsn: error.lsn,
        }
    }
}

/// A process that copies.
#[derive(Clone, Copy, Default)]
pub struct Copier {
    pub pid: i32,
    /// The table whose part it is on, or 0.
    pub table: i32,
    pub rows: u64,
    pub since: i64,
}

/// What the copiers share.
#[derive(Clone, Copy, Default)]
pub struct Copying {
    pub debt: Debt,
    /// When the copy under the present snapshot began, and whether a new one is to be taken.
    pub snapshot_since: i64,
    pub is_renewing: bool,
    /// When the copy began, and how much `receiver.copy_progress` had as done then.
    pub began: Option<(i64, f64)>,
}

/// Parallel apply: the runs of transactions that helpers commit, one after another.
#[derive(Clone, Copy, Default)]
pub struct Turns {
    pub pids: [i32; MAX_WORKERS],
    /// How many runs of this round are committed.
    pub committed: usize,
    /// How many have been dealt with, one way or the other.
    pub ended: usize,
    pub failed: bool,
    pub source_end: Lsn,
    pub local_end: Lsn,
}

/// The slot on the publisher, as it was last seen.
#[derive(Clone, Copy, Default)]
pub struct Retention {
    pub seen_at: i64,
    /// Where the log that it holds begins.
    pub restart: Option<Lsn>,
    /// Once the publisher's log is here, `max_slot_wal_keep_size` lets it go.
    pub lost_at: Option<Lsn>,
    pub limit: Option<u64>,
}

impl Retention {
    pub fn is_newer_than(&self, age: Duration) -> bool {
        xact::now() - self.seen_at < age.as_micros() as i64
    }
}

/// A backend's wish that the stream stand still.
#[derive(Clone, Copy)]
pub struct Hold {
    pub by: i32,
    /// Source commits from here on wait.
    pub at: Lsn,
}

/// Its place among those that wait for a background worker.
#[derive(Clone, Copy, Default)]
pub struct Place {
    /// Only clones give up their workers for others.
    pub is_clone: bool,
    pub started_at: i64,
    /// Since when it has waited for its worker, or that for a helper.
    pub waits_since: Option<i64>,
    /// When its worker last found none free for a helper.
    pub refused_at: i64,
    /// When a call last waited for its stream.
    pub needed_at: i64,
}

/// Written by backends.
#[derive(Clone, Copy, Default)]
pub struct Requests {
    /// The launcher should see that a worker runs. A worker that finds the subscription stopped takes this back.
    pub wanted: bool,
    /// Counts the changes to the subscription; a worker serves the one that it started under.
    pub generation: u64,
    /// The backend that keeps workers away until its transaction ends.
    pub suspended_by: i32,
    /// Counts the requests for a fresh attempt and a fresh check of the publications.
    pub checks: u64,
    /// Counts the calls of `sync_schema`.
    pub syncs: u64,
    /// Counts the requests for the rows of the logged tables that no stream carries.
    pub row_syncs: u64,
    /// Counts the requests to settle every doubt.
    pub audits: u64,
    /// The latest of those that includes the tables that were found to differ.
    pub audits_of_differing: u64,
    /// When a caller of `wait` last looked.
    pub awaited_at: i64,
    /// The worker should store its counts of each table's changes. It takes this back.
    pub stores_counts: bool,
    /// The worker should store its position at once, though no change has moved it. It takes this back.
    pub stores_position: bool,
    pub hold: Option<Hold>,
    /// The latest that `alter` has set.
    pub copy_rate: Option<u64>,
}

impl Requests {
    /// Work that would otherwise keep to its share of the time is then done at once.
    pub fn is_awaited(&self) -> bool {
        xact::now() - self.awaited_at < 2_000_000
    }
}

/// Written by the worker as it starts and exits.
#[derive(Clone, Copy, Default)]
pub struct Worker {
    pub pid: i32,
    /// It has found the subscription started.
    pub running: bool,
    /// The publisher's walsender is streaming to it.
    pub is_connected: bool,
    /// The conninfo leads to this very database.
    pub is_own_publisher: bool,
    /// No further helper may join it.
    pub is_exiting: bool,
    /// How the last worker ended, if it had no time to record that itself.
    pub exit_reason: Text<16>,
    /// It decides what a time with no zone becomes.
    pub time_zone: Text<64>,
}

/// Written by the worker and its helpers as they go, and reset when the worker is replaced.
#[derive(Clone, Copy, Default)]
pub struct Status {
    pub state: State,
    pub publisher_lsn: Lsn,
    pub received_lsn: Lsn,
    pub applied_lsn: Lsn,
    pub flushed_lsn: Lsn,
    /// `None` where the publisher is sent no SQL, or has not been reached.
    pub retention: Option<Retention>,
    /// The source commit time of what waits to be applied.
    pub behind_since: Option<i64>,
    pub queue_depth: u64,
    /// How many connections are decoding ranges; 0 while a walsender sends.
    pub decoders: usize,
    pub counts: Counts,
    pub last_message_at: i64,
    pub failure: Failure,
    /// The publisher's transaction that a snapshot waits for.
    pub awaited: Text<256>,
    /// The standby that acknowledgements wait for.
    pub awaited_standby: Text<256>,
    /// `pg_receiver.standby_slots` is wrong, so nothing is acknowledged.
    pub standby_failed: bool,
    /// A copy beside the stream has failed, and not succeeded since.
    pub copy_failed: bool,
    /// That copy has begun before the stream had reached the schema that it copies, so its failure may well pass.
    pub copies_early: bool,
    /// So has the check of the publications, for a reason that needs a person. The stream goes on.
    pub check_failed: bool,
    /// The latest of [`Requests::checks`] that has been answered: by a check, or by an attempt that failed.
    pub checked_for: u64,
    pub failed_for: u64,
    /// The latest of [`Requests::syncs`] that has been carried out.
    pub synced_for: u64,
    /// Likewise, of [`Requests::row_syncs`] and [`Requests::audits`].
    pub rows_synced_for: u64,
    pub audited_for: u64,
    /// Unless someone waits, the schemas are not compared before this, nor is the audit taken further.
    pub objects_rest_until: i64,
    pub audit_rests_until: i64,
    /// The last process that brought objects or rows has finished. The worker takes this back.
    pub has_brought_objects: bool,
    /// The publisher has logged tables that come by comparison.
    pub has_compared_tables: bool,
    /// Every table is ready, with its indexes and constraints.
    pub settled: bool,
    /// Each table's changes are counted in `receiver.table_count` up to here.
    pub counted_lsn: Lsn,
    pub rate: Rate,
    /// What is being brought of a whole database.
    pub step: Option<Step>,
}

#[derive(Clone, Copy, Default)]
pub struct Entry {
    pub key: Option<Key>,
    pub name: Text<64>,
    pub slot_name: Text<64>,
    pub requests: Requests,
    pub worker: Worker,
    pub status: Status,
    /// Each is written by its own process.
    pub copiers: [Copier; MAX_WORKERS],
    pub copy: Copying,
    pub turns: Turns,
    pub queue: Place,
    /// By [`CONFLICT_KINDS`]. Any process that commits one counts it.
    pub conflicts: [u64; CONFLICT_KINDS.len()],
}

pub const CONFLICT_KINDS: [&str; 9] = [
    "insert_exists",
    "update_exists",
    "multiple_unique_conflicts",
    "update_missing",
    "delete_missing",
    "update_origin_differs",
    "delete_origin_differs",
    "transaction_skipped",
    "audit_mismatch",
];

impl Entry {
    pub fn copier_pids(&self) -> Vec<i32> {
        self.copiers.iter().map(|copier| copier.pid).collect()
    }

    /// The worker's session has ended.
    pub fn disconnect(&mut self) {
        self.worker.is_connected = false;
        self.status.decoders = 0;
        self.status.awaited_standby = Text::default();
        self.status.standby_failed = false;
    }

    pub fn applying_pids(&self) -> Vec<i32> {
        self.turns.pids.into_iter().chain([self.worker.pid]).filter(|&pid| pid != 0).collect()
    }

    /// The processes that the stream stands still for.
    pub fn stream_pids(&self) -> Vec<i32> {
        let holders = [self.requests.hold.map_or(0, |hold| hold.by), self.requests.suspended_by];
        self.applying_pids().into_iter().chain(holders).filter(|&pid| pid != 0).collect()
    }
}

impl Status {
    pub fn shown_state(&self) -> State {
        if (self.copy_failed || self.standby_failed) && self.state == State::Streaming {
            State::Failed
        } else {
            self.state
        }
    }

    /// `request` is the latest of [`Requests::checks`] from before the attempt that has failed.
    pub fn fail(&mut self, state: State, failure: Failure, request: u64) {
        self.state = state;
        self.failure = failure;
        self.failed_for = request;
    }

    pub fn reading(&self) -> Reading {
        let changes = self.counts.inserts + self.counts.updates + self.counts.deletes;
        Reading { at: xact::now(), changes, applied: self.applied_lsn, end: self.publisher_lsn }
    }

    pub fn set_applied(&mut self, lsn: Lsn) {
        self.applied_lsn = lsn;
        self.received_lsn = self.received_lsn.max(lsn);
        self.publisher_lsn = self.publisher_lsn.max(self.received_lsn);
    }
}

#[derive(Clone, Copy)]
pub struct Registry {
    pub launcher: i32,
    /// For what must not be readable on disk. It ends with the server.
    pub passing_key: Option<[u8; 32]>,
    pub entries: [Entry; ENTRIES],
}

impl Default for Registry {
    fn default() -> Registry {
        Registry { launcher: 0, passing_key: None, entries: [Entry::default(); ENTRIES] }
    }
}

static REGISTRY: Shared<Registry> = Shared::new(c"pg_receiver");

pub fn request_memory() {
    REGISTRY.request()
}

pub fn attach_memory() {
    REGISTRY.attach()
}

/// `work` runs under the lock.
pub fn with<T>(work: impl FnOnce(&mut Registry) -> T) -> T {
    REGISTRY.with(work)
}

/// Copies of the entries that `wanted` picks.
pub fn entries(wanted: impl Fn(Key) -> bool) -> Vec<Entry> {
    with(|registry| registry.entries.iter().filter(|entry| entry.key.is_some_and(&wanted)).copied().collect())
}

impl Key {
    /// `work` runs under the lock, on a blank entry if the subscription has none.
    pub fn with<T>(self, work: impl FnOnce(&mut Entry) -> T) -> T {
        with(|registry| match registry.entries.iter_mut().find(|entry| entry.key == Some(self)) {
            Some(entry) => work(entry),
            None => work(&mut Entry::default()),
        })
    }
}
