//! Settles changes that disagree with the rows here, and keeps the record of them.
//!
//! `latest_wins` orders two versions of a row by source commit time, then by first writer. Every node computes the
//! same pair for the same version, since commits here carry the source's time and their origin names the writer. For a
//! table with a primary key, [`super::latest`] decides by the key's entries instead.
use super::binding::Binding;
use super::target::Target;
use super::write::At;
use super::{park, render};
use crate::catalog::history::{self, Conflict};
use crate::catalog::origins;
use crate::catalog::proof::{self, Cause};
use crate::catalog::sources::ONE_TIME_ZONE;
pub use crate::catalog::stamps::Stamp;
use crate::catalog::subscription::{OnConflict, Subscription};
use crate::error::{Error, Kind, Result};
use crate::pg::{Oid, origin, role, table, xact};
use crate::schema::poll::refusal::Confirmed;
use crate::sqlstate;
use std::collections::{HashMap, HashSet};
use std::rc::Rc;
use stream::route::Route;
use stream::tuple::Change;
use stream::{CommitAt, Lsn};

/// A local row in the way.
pub struct Found {
    /// The unique index in which it collides.
    pub index: Oid,
    pub writer: u32,
    pub row: serde_json::Value,
}

/// For the retry of a parked change: how to know a row that has been written since.
pub struct Since {
    pub parked: i64,
    /// The row when the change was parked. Its transaction ID would not do: a rewrite of the table changes that.
    pub found: Option<serde_json::Map<String, serde_json::Value>>,
    /// What these wrote is older on the publisher, though newer here.
    pub retries: Rc<HashSet<u32>>,
}

pub fn written_since() -> Error {
    Error::coded(Kind::Local, sqlstate::INTEGRITY_CONSTRAINT_VIOLATION, "the row has been written here since the transaction was parked")
        .hint("To lose the transaction's changes, discard it. To lose the row as it is here, retry it under on_conflict => 'remote_wins'.")
}

pub struct Conflicts {
    pub(super) subscription: Rc<Subscription>,
    /// The role that may read our tables, while rows are written as their table's owner.
    pub(super) bookkeeper: Oid,
    /// Lock rows, and look for collisions before writing.
    pub row_by_row: bool,
    pub(super) is_first_try: bool,
    /// The change that is being written has been found to be the latest of its key.
    pub(super) is_judged: bool,
    pub unsent_means_default: bool,
    /// A repair overwrites a row whoever wrote it.
    pub overrules: bool,
    /// The rows in the way came with an extension, on both sides.
    pub takes_preset_rows: bool,
    confirmed: Confirmed,
    /// The source transaction being applied.
    pub remote: Stamp,
    /// By commit, the times of the source transactions whose changes to tables that keep old rows may still be held.
    pub(super) times: HashMap<Lsn, i64>,
    pub since: Option<Since>,
    /// Not yet stored: they are found while acting as a table's owner.
    pub records: Vec<Conflict>,
    /// The tables that have lacked a row, likewise.
    lacking: HashSet<i32>,
    /// How many collisions have been settled.
    pub collisions: u64,
    /// Tables that the stream alone cannot keep right, with the reason.
    pub copies_wanted: HashMap<i32, &'static str>,
    /// By origin: the first writer, and whether the origin is this subscription's.
    writers: HashMap<origin::Id, (u64, bool)>,
}

impl Conflicts {
    pub fn new(subscription: Rc<Subscription>, row_by_row: bool) -> Conflicts {
        Conflicts {
            row_by_row,
            bookkeeper: role::current(),
            is_first_try: false,
            is_judged: false,
            overrules: false,
            takes_preset_rows: false,
            confirmed: Confirmed::default(),
            unsent_means_default: !subscription.stream().announces_tables,
            subscription,
            remote: Stamp::default(),
            times: HashMap::new(),
            since: None,
            records: Vec::new(),
            lacking: HashSet::new(),
            collisions: 0,
            copies_wanted: HashMap::new(),
            writers: HashMap::new(),
        }
    }

    /// When a change was committed. A first copy's rows have always been there.
    pub(super) fn time_of(&self, commit: CommitAt) -> Result<i64> {
        Ok(match self.times.get(&super::require_commit(commit)?).copied().unwrap_or(self.remote.time) {
            0 => i64::MIN,
            i64::MAX => xact::now(),
            time => time,
        })
    }

    pub fn store(&mut self) -> Result {
        for table in self.lacking.drain() {
            proof::doubt(table, Cause::Gap, "a row that the publisher has changed was missing here")?;
        }
        self.records.drain(..).try_for_each(|conflict| history::record_conflict(self.subscription.id, &conflict))
    }

    /// After an error: the conflict that was its cause, if one was.
    pub fn take_stopping(&mut self) -> Option<Conflict> {
        self.records.pop().filter(|conflict| conflict.resolution == "stop")
    }

    pub fn ask_for_copy(&mut self, binding: &Binding, reason: &'static str) -> Result {
        self.copies_wanted.insert(binding.table.id, reason);
        Ok(())
    }

    /// A BEFORE trigger gets its chance to turn the row away or change its key: under `stop` always, and otherwise in
    /// a first try.
    #[inline]
    pub(super) fn looks_for_collisions(&self, target: &Target) -> bool {
        let leaves_it_to_triggers = self.is_first_try || self.subscription.on_conflict == OnConflict::Stop;
        self.row_by_row && !(target.observers.triggers && leaves_it_to_triggers)
    }

    #[inline]
    pub(super) fn compares_writers(&self) -> bool {
        !self.overrules && !self.is_judged && (origin::tracks_commit_times() || self.since.is_some())
    }

    /// Records a row that is not there. True if the update should insert it instead.
    pub(super) fn inserts_missing(&mut self, target: &Target, at: At<'_>) -> Result<bool> {
        // In a mesh an update can overtake its row's insert, which then loses to it.
        // A table that keeps old rows would lose a version.
        let inserts = (self.subscription.on_conflict == OnConflict::LatestWins
            || target.binding.table.keeps_versions())
            && at.change.new_row().is_some_and(|new| !new.has_unchanged());
        let kind = if at.change.new_row().is_some() { "update_missing" } else { "delete_missing" };
        self.record(target, at, kind, if inserts { "remote_wins" } else { "skip" }, None)?;
        self.note_missing(&target.binding);
        Ok(inserts)
    }

    /// Where both sides are written to, or inserts are not published, rows are missing as a matter of course.
    pub(super) fn note_missing(&mut self, binding: &Binding) {
        if binding.table.is_published() && binding.table.may_replace_rows(&self.subscription) {
            self.lacking.insert(binding.table.id);
        }
    }

    /// Whether to go on with an update or delete of the found row, which someone else may have written.
    pub(super) fn remote_wins_row(&mut self, target: &mut Target, heap: usize, at: At<'_>) -> Result<bool> {
        let policy = self.subscription.on_conflict;
        let writer = target.storage.with(heap, |heap| heap.found_writer());
        let kind = if at.change.new_row().is_some() { "update_origin_differs" } else { "delete_origin_differs" };
        if xact::is_current(writer) || self.since.as_ref().is_some_and(|since| since.retries.contains(&writer)) {
            return Ok(true);
        }
        let wins = if let Some(since) = &self.since
            && policy != OnConflict::LatestWins
        {
            let now = role::with_settings(&ONE_TIME_ZONE, || target.describe_found(heap).row);
            let is_as_found =
                |(name, then): (&String, &serde_json::Value)| now.get(name).is_none_or(|now| is_same(then, now));
            match policy {
                _ if since.found.as_ref().is_some_and(|found| found.iter().all(is_as_found)) => return Ok(true),
                OnConflict::Stop => return Err(written_since()),
                policy => policy == OnConflict::RemoteWins,
            }
        } else {
            match (self.stamp_of(writer), policy) {
                (None, _) => return Ok(true),
                (Some((local, _)), OnConflict::LatestWins) if local.node == self.remote.node => return Ok(true),
                (Some((local, _)), OnConflict::LatestWins) => self.remote > local,
                (Some((local, ours)), _) if ours || local.time < self.subscription.created_micros => return Ok(true),
                (Some(_), policy) => policy != OnConflict::LocalWins,
            }
        };
        let local = target.describe_found(heap).row;
        self.record(target, at, kind, resolution(wins), Some(local))?;
        Ok(wins)
    }

    /// Whether the rows in the way give way. An error under `stop`.
    pub(super) fn remote_wins_collision(&mut self, target: &Target, at: At<'_>, found: &[Found]) -> Result<bool> {
        let kind = match at.change {
            _ if found.len() > 1 => "multiple_unique_conflicts",
            Change::Insert { .. } => "insert_exists",
            _ => "update_exists",
        };
        if self.takes_preset_rows {
            return Ok(true);
        }
        // The row in the way may be one that a parked transaction has moved on the publisher, and then there is no conflict.
        if target.binding.table.has_parked && self.subscription.on_conflict != OnConflict::Stop {
            let retrying = self.since.as_ref().map(|since| since.parked);
            let look = || park::earlier_freeing(&target.binding.table, at.commit, retrying);
            if let Some(parked) = role::run_as(self.bookkeeper, look)? {
                return Err(park::behind(parked));
            }
        }
        // Where the key itself collides, so would it on the publisher. Under `stop` the question comes after the error.
        for row in found.iter().filter(|row| Some(row.index) != target.deciding_index) {
            if self.subscription.on_conflict != OnConflict::Stop {
                let lsn = super::require_commit(at.commit)?;
                role::run_as(self.bookkeeper, || self.confirmed.require(&self.subscription, row.index, lsn))?;
            }
        }
        let wins = match self.subscription.on_conflict {
            OnConflict::Stop => None,
            OnConflict::RemoteWins => Some(true),
            OnConflict::LocalWins => Some(false),
            OnConflict::LatestWins => {
                Some(found.iter().all(|row| self.stamp_of(row.writer).is_none_or(|(local, _)| self.remote >= local)))
            }
        };
        self.collisions += 1;
        self.record(target, at, kind, wins.map_or("stop", resolution), found.first().map(|first| first.row.clone()))?;
        wins.ok_or_else(|| {
            let index = found.first().map(|first| table::relation_name(first.index)).unwrap_or_default();
            Error::coded(Kind::Local, sqlstate::UNIQUE_VIOLATION, format!("duplicate key value violates unique constraint \"{index}\" (conflict {kind})"))
                .hint("receiver.conflicts has both rows. Give the one here another key, or choose an on_conflict policy, which loses one of them. Or, to lose all the transaction's changes, call receiver.skip.")
        })
    }

    pub(super) fn stamp_of(&mut self, xid: u32) -> Option<(Stamp, bool)> {
        let (time, id) = origin::tracks_commit_times().then(|| origin::commit_of(xid))??;
        let prefix = || origins::prefix(self.subscription.key());
        let &mut (node, ours) = self.writers.entry(id).or_insert_with(|| match origin::name(id) {
            Some(name) => (Route::of_origin(&name).first_writer().unwrap_or(0), name.starts_with(&prefix())),
            None => (origins::here("").node, false),
        });
        Some((Stamp { time, node }, ours))
    }

    pub(super) fn record(
        &mut self,
        target: &Target,
        at: At<'_>,
        kind: &'static str,
        resolution: &'static str,
        local_row: Option<serde_json::Value>,
    ) -> Result {
        let lsn = super::require_commit(at.commit)?;
        let announced = &target.binding.announced;
        let remote_row = match at.change.new_row() {
            Some(new) => render::row(announced, new),
            None => render::key(announced, at.change.identity()),
        };
        let table = Some(target.binding.table.local.to_string());
        self.records.push(Conflict { lsn, table, kind, resolution, local_row, remote_row: Some(remote_row) });
        Ok(())
    }
}

pub(super) fn resolution(remote_wins: bool) -> &'static str {
    if remote_wins { "remote_wins" } else { "local_wins" }
}

/// A column that has been widened since may show the same value as text, or with more zeros after the point.
fn is_same(then: &serde_json::Value, now: &serde_json::Value) -> bool {
    let text = |value: &serde_json::Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    let before = text(then);
    let after = text(now);
    let is_padding = |rest: &str| {
        let zeros = if before.contains('.') { Some(rest) } else { rest.strip_prefix('.') };
        before.parse::<f64>().is_ok() && zeros.is_some_and(|zeros| zeros.bytes().all(|digit| digit == b'0'))
    };
    then.is_null() == now.is_null()
        && after.strip_prefix(&before).is_some_and(|rest| rest.is_empty() || is_padding(rest))
}
