//! Takes source transactions into the open local one, and commits that together with the position.
mod blame;
mod source;
mod stored;
mod two_phase;

pub use source::Begun;

use super::batch::Batch;
use super::raw::Translator;
use super::relations::Relations;
use super::routes::Routes;
use super::stash::Stash;
use crate::catalog::history::Conflict;
use crate::catalog::origins;
use crate::catalog::registry::Counts;
use crate::catalog::subscription::Subscription;
use crate::catalog::table_counts::TableCounts;
use crate::error::{Error, Result};
use crate::failpoint;
use crate::pg::{origin, xact};
use source::Current;
use std::rc::Rc;
use std::time::Instant;
use stream::Lsn;
use stream::message::Commit;
use stream::route::{Hop, Route};

/// The open local transaction.
struct Local {
    began: Instant,
    /// It holds a whole source transaction.
    is_used: bool,
    counts: Counts,
}

pub struct Applier {
    pub subscription: Rc<Subscription>,
    pub(super) relations: Relations,
    pub(super) batch: Batch,
    /// The error of the transaction that the sequencer has chosen to park.
    pub(super) reason_to_park: Option<Error>,
    routes: Routes,
    /// The route of the active origin.
    route: Route,
    stash: Stash,
    translator: Translator,
    current: Current,
    local: Option<Local>,
    /// The count of table changes that shared memory knows of: `wait` must not return before they are reviewed.
    changes_shown: u64,
    pub table_counts: TableCounts,
}

impl Applier {
    pub fn new(subscription: Rc<Subscription>, publisher: Hop) -> Result<Applier> {
        let routes = xact::transaction(|| Routes::new(publisher))?;
        let route = routes.direct();
        origins::activate(subscription.key(), origins::LEADER, &route)?;
        Ok(Applier {
            relations: Relations::default(),
            batch: Batch::new(&subscription, false),
            reason_to_park: None,
            routes,
            route,
            stash: Stash::default(),
            translator: Translator::default(),
            current: Current::default(),
            local: None,
            changes_shown: 0,
            table_counts: TableCounts::default(),
            subscription,
        })
    }

    /// Values come in binary, from a publisher of this major version.
    pub fn expect_binary(&mut self, major: i32) {
        self.relations.binary_from = Some(major)
    }

    /// The reviews have been revised since the publisher was at `lsn`.
    pub fn trust_reviews_until(&mut self, lsn: Lsn) {
        self.relations.reviewed_until = lsn
    }

    /// Moves whenever the state of a table may have.
    pub fn table_changes(&self) -> u64 {
        self.relations.changes
    }

    /// Since this was last asked.
    pub(super) fn has_changed_tables(&mut self) -> bool {
        std::mem::replace(&mut self.changes_shown, self.relations.changes) != self.relations.changes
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
            self.local = Some(Local { began: Instant::now(), is_used: false, counts: Counts::default() });
        }
    }

    /// Ends a local transaction that has only looked at tables.
    pub(super) fn close_unused(&mut self) -> Result {
        if self.local.take_if(|local| !local.is_used).is_some() {
            self.batch.close()?;
            xact::commit();
        }
        Ok(())
    }

    /// Commits the batch that ends with this. Returns the end of the commit record, unless all was passed over.
    pub(super) fn commit(&mut self, last: Commit) -> Result<Option<(Lsn, Counts)>> {
        let mut written = None;
        if let Some(Local { counts, .. }) = self.local {
            self.batch.close()?;
            self.stash.store()?;
            if self.batch.copy_again_if_wanted(last.commit_lsn)? {
                self.reload_tables();
            }
            written = Some((commit_at(Some(last.end_lsn), last.commit_time)?, counts));
            self.local = None;
            self.table_counts.commit();
        }
        self.relations.checkpoint();
        Ok(written)
    }

    /// Forgets the local transaction, which has been aborted. Returns the conflict that stopped it, if one did.
    pub(super) fn roll_back(&mut self) -> Option<Conflict> {
        let stopping = self.batch.conflicts.take_stopping();
        self.current = Current::default();
        self.local = None;
        self.stash = Stash::default();
        self.table_counts.roll_back();
        self.batch = Batch::new(&self.subscription, false);
        self.relations.roll_back();
        self.translator.forget();
        stopping
    }
}

/// Commits the open transaction, with `position` in the origin. Returns the end of the commit record.
pub fn commit_at(position: Option<Lsn>, source_time: i64) -> Result<Lsn> {
    // Whatever can still fail has to do so before the position is set.
    xact::fire_deferred_triggers();
    xact::assign_id();
    failpoint::reach("before_commit")?;
    origin::set_position(position.unwrap_or_default(), source_time);
    let end = xact::commit();
    origin::clear_position();
    Ok(end)
}
