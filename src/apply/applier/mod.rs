//! Feeds source transactions into local ones.
//!
//! The invariant: a local commit always falls between two source transactions, and stores the end of the earlier one
//! in the replication origin. Any transaction that ends at or before the stored position is passed over, so feeding
//! the same messages again, after a roll-back or a reconnection, is always safe.
mod blame;
mod source;

use super::batch::Batch;
use super::raw::Translator;
use super::relations::Relations;
use super::routes::Routes;
use super::stash::{self, Stash};
use crate::catalog::history::Conflict;
use crate::catalog::origins;
use crate::catalog::registry::Counts;
use crate::catalog::subscription::Subscription;
use crate::error::{Error, Result};
use crate::failpoint;
use crate::pg::{origin, xact};
use source::Source;
use std::rc::Rc;
use std::time::Instant;
use stream::Lsn;
use stream::ack::Acks;
use stream::message::Commit;
use stream::route::{Hop, Route};

/// The open local transaction.
struct Local {
    began: Instant,
    /// The last source transaction that it holds whole.
    through: Option<Commit>,
    counts: Counts,
}

/// What the pipeline has learned from a failure, for the next run over the same messages.
#[derive(Default)]
pub struct Precautions {
    /// Write carefully up to and including this commit.
    pub careful_through: Lsn,
    /// Give the transaction that commits here a local one of its own.
    pub isolate: Lsn,
    /// Park that one, for this reason.
    pub park: Option<Error>,
}

pub struct Applier {
    pub subscription: Rc<Subscription>,
    pub acks: Acks,
    pub precautions: Precautions,
    pub(super) relations: Relations,
    pub(super) batch: Batch,
    pub(super) routes: Routes,
    /// The route of the active origin.
    route: Route,
    stash: Stash,
    translator: Translator,
    source: Option<Source>,
    local: Option<Local>,
    /// The end of the last source transaction that is committed, or that needed no applying.
    done: Lsn,
    /// The count of table changes that shared memory knows of: `wait` must not return before they are reviewed.
    changes_shown: u64,
}

impl Applier {
    /// `start` is stored already.
    pub fn new(subscription: Rc<Subscription>, publisher: Hop, start: Lsn) -> Result<Applier> {
        let routes = xact::transaction(|| Routes::new(publisher))?;
        let route = routes.direct();
        origins::activate(subscription.key(), origins::LEADER, &route)?;
        Ok(Applier {
            acks: Acks::new(start, Instant::now()),
            precautions: Precautions::default(),
            relations: Relations::default(),
            batch: Batch::new(&subscription, false),
            routes,
            route,
            stash: Stash::default(),
            translator: Translator::default(),
            source: None,
            local: None,
            done: start,
            changes_shown: 0,
            subscription,
        })
    }

    /// Values come in binary, from a publisher of this major version.
    pub fn expect_binary(&mut self, major: i32) {
        self.relations.binary_from = Some(major)
    }

    /// Everything before this is committed, or needs no applying.
    pub fn position(&self) -> Lsn {
        self.acks.positions().applied
    }

    /// A source transaction that commits before this has been seen already.
    #[inline]
    pub(super) fn fed_through(&self) -> Lsn {
        self.local.as_ref().and_then(|local| local.through).map_or(self.done, |commit| commit.end_lsn)
    }

    pub fn in_transaction(&self) -> bool {
        self.local.is_some()
    }

    /// The commit of the source transaction being fed.
    pub fn feeding(&self) -> Option<Lsn> {
        self.source.as_ref().map(|source| source.begin.commit_lsn)
    }

    /// The open local transaction holds whole source transactions.
    pub fn holds_earlier_work(&self) -> bool {
        self.local.as_ref().is_some_and(|local| local.through.is_some())
    }

    pub fn is_careful(&self) -> bool {
        self.batch.conflicts.careful
    }

    /// Moves whenever the state of a table may have.
    pub fn table_changes(&self) -> u64 {
        self.relations.changes
    }

    pub fn reload_tables(&mut self) {
        self.changes_shown += u64::from(self.local.is_none());
        self.relations.changes += 1;
        self.relations.reload()
    }

    #[inline]
    pub(super) fn open(&mut self) {
        if self.local.is_none() {
            xact::begin();
            self.local = Some(Local { began: Instant::now(), through: None, counts: Counts::default() });
        }
    }

    /// Writes what is held into the open transaction.
    pub fn flush(&mut self) -> Result {
        self.batch.flush()
    }

    /// Commits the whole source transactions that have been fed. None may be fed in part.
    pub fn commit(&mut self) -> Result {
        let Some(Local { through, counts, .. }) = self.local else { return Ok(()) };
        self.batch.close()?;
        self.stash.store()?;
        if stash::copy_again_if_wanted(
            &self.subscription,
            &mut self.batch,
            through.map_or(Lsn::NONE, |commit| commit.commit_lsn),
        )? {
            self.reload_tables();
        }
        let position = through.map_or(Lsn::NONE, |commit| commit.end_lsn);
        let end = commit_at(position, through.map_or(0, |commit| commit.commit_time))?;
        self.local = None;
        self.committed(position, end, counts);
        failpoint::reach("after_commit")
    }

    /// A local commit that ends at `end` has stored `position`.
    pub(super) fn committed(&mut self, position: Lsn, end: Lsn, counts: Counts) {
        self.done = self.done.max(position);
        self.acks.committed(position, end, Instant::now());
        let applied = self.position();
        let has_changed_tables =
            std::mem::replace(&mut self.changes_shown, self.relations.changes) != self.relations.changes;
        self.subscription.key().with(|entry| {
            entry.counts.add_batch(counts);
            entry.queue_depth = entry.queue_depth.saturating_sub(counts.inserts + counts.updates + counts.deletes);
            entry.settled &= !has_changed_tables;
            entry.set_applied(applied);
        });
    }

    /// Stores a position up to which there was nothing to apply. No local transaction is open.
    pub fn store_idle(&mut self, position: Lsn) -> Result {
        xact::begin();
        let end = commit_at(position, 0)?;
        self.committed(position, end, Counts::default());
        Ok(())
    }

    /// From here on, a roll-back goes no further back.
    pub fn checkpoint(&mut self) {
        self.relations.checkpoint()
    }

    /// Forgets the local transaction, which has been aborted. Returns the conflict that stopped it, if one did.
    pub fn roll_back(&mut self) -> Option<Conflict> {
        let stopped = self.batch.conflicts.records.pop().filter(|conflict| conflict.resolution == "stop");
        (self.source, self.local, self.stash) = (None, None, Stash::default());
        self.batch = Batch::new(&self.subscription, false);
        self.relations.roll_back();
        self.translator.forget();
        stopped
    }
}

/// Commits the open transaction with `position` in the origin. Returns the end of the commit record.
pub fn commit_at(position: Lsn, source_time: i64) -> Result<Lsn> {
    // Whatever can still fail has to do so before the position is set.
    xact::fire_deferred_triggers();
    xact::assign_id();
    failpoint::reach("before_commit")?;
    origin::set_position(position, source_time);
    let end = xact::commit();
    origin::clear_position();
    Ok(end)
}
