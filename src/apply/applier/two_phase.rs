//! Prepares a source transaction here, and finishes it.
//!
//! Its commit's position and time are not known yet, and the worker has to go on beside its locks. So it is prepared with
//! only the changes that need neither, and that alter nothing of the catalog. If any is left out, it is rolled back at the
//! commit, and all its changes are applied from what was stored.
use super::Applier;
use crate::apply::relations::Destination;
use crate::catalog::origins;
use crate::catalog::policy;
use crate::catalog::prepared::{self, Extent, Stored};
use crate::catalog::proof::{self, Cause};
use crate::catalog::registry::Counts;
use crate::catalog::subscription::{OnConflict, Subscription};
use crate::catalog::tables::TableState;
use crate::error::{Error, Kind, Result};
use crate::failpoint;
use crate::pg::tempfile::TempFile;
use crate::pg::text::literal;
use crate::pg::{origin, report, xact};
use crate::sqlstate;
use plan::Retention;
use plan::Storage;
use std::collections::HashMap;
use stream::Lsn;
use stream::message::Commit;
use stream::sequence::{Loader, Outcome, ToFinish};

/// The source transaction that is being applied, to be prepared.
pub(super) struct Preparing {
    extent: Extent,
    /// No further change can be applied.
    has_stopped: bool,
    /// By table, whether its changes are applied. An announcement takes its table out.
    tables: HashMap<u32, bool>,
}

impl Preparing {
    pub fn new(subscription: &Subscription) -> Preparing {
        let compares_commit_times = subscription.on_conflict == OnConflict::LatestWins;
        Preparing { extent: Extent::Whole, has_stopped: compares_commit_times, tables: HashMap::new() }
    }

    pub fn stop(&mut self) {
        self.extent = Extent::Partial;
        self.has_stopped = true;
    }

    pub fn forget(&mut self, relation: u32) {
        self.tables.remove(&relation);
    }
}

impl Applier {
    /// Whether a change to this table is left for the commit of the transaction that is being prepared.
    #[cold]
    pub(super) fn is_left_for_commit(&mut self, relation: u32) -> Result<bool> {
        let Some(preparing) = &mut self.current.preparing else { return Ok(false) };
        if !preparing.has_stopped
            && let Some(&is_applied) = preparing.tables.get(&relation)
        {
            return Ok(!is_applied);
        }
        let at = self.current.at;
        let is_bookkeeping = self.relations.require_announced(relation)?.name.schema == "receiver";
        let is_applied = is_bookkeeping
            || !preparing.has_stopped
                && self.relations.needs_no_following(relation, at, &self.subscription, &mut self.batch)?
                && match self.relations.destination(relation, at, &self.subscription, &mut self.batch)? {
                    Destination::Table(binding) => {
                        let table = &binding.table;
                        table.remote_oid == relation
                            && !at.is_before(table.mixed_until)
                            && !table.has_parked
                            && table.mapping.mode == Retention::Mirror
                            && policy::storage(&table.local)? == Storage::Heap
                    }
                    Destination::Stash(_) | Destination::Nowhere => false,
                };
        preparing.tables.insert(relation, is_applied);
        if !is_applied {
            preparing.extent = Extent::Partial;
        }
        Ok(!is_applied)
    }

    /// As `commit`. The position is in the PREPARE record, which is on disk when this returns.
    pub(in crate::apply) fn prepare(&mut self, at: Commit) -> Result<Option<(Lsn, Counts)>> {
        // It has come back to its writer.
        let Some(Preparing { mut extent, .. }) = self.current.preparing.take() else { return self.commit(at) };
        self.batch.close()?;
        if !std::mem::take(&mut self.batch.conflicts.copies_wanted).is_empty() {
            extent = Extent::Partial;
        }
        prepared::mark_applied(self.subscription.id, self.current.xid, extent)?;
        let whole = if extent == Extent::Whole { self.local.as_ref() } else { None };
        let counts = whole.map_or(Counts::default(), |local| Counts { transactions: 0, ..local.counts });
        xact::fire_deferred_triggers();
        failpoint::reach("before_prepare")?;
        origin::set_position(at.end_lsn, at.commit_time);
        let gid = prepared::local_gid(self.subscription.key(), self.current.xid, extent);
        let end = report::catch(|| Ok(xact::prepare(&gid))).map_err(|error| match error.routine.as_str() {
            "MarkAsPreparing" if error.code != sqlstate::DUPLICATE_OBJECT => Error::setup(
                "max_prepared_transactions is too low on this server",
                "Raise it to the publisher's value or more, and restart.",
            ),
            _ => error,
        })?;
        origin::clear_position();
        self.local = None;
        if extent == Extent::Whole {
            self.table_counts.commit()
        } else {
            self.table_counts.roll_back()
        }
        self.relations.checkpoint();
        Ok(Some((end, counts)))
    }

    /// Ends what is prepared here for a source transaction, and loads what is then left to apply.
    pub(in crate::apply) fn finish_prepared(&mut self, finish: ToFinish, loader: &mut Loader<TempFile>) -> Result {
        let ToFinish { xid, at, outcome } = finish;
        let key = self.subscription.key();
        self.close_unused()?;
        if let Some(extent) = xact::transaction(|| prepared::local_extent(key, xid))? {
            self.end_local(finish, extent)?;
            failpoint::reach("after_finish_prepared")?;
        }
        xact::transaction(|| {
            let Some(stored) = prepared::find(key.id, xid)? else {
                return if outcome == Outcome::Commit { doubt_unknown(&self.subscription) } else { Ok(()) };
            };
            loader.set_origin(stored.upstream());
            match (outcome, stored.applied) {
                (Outcome::Commit, Some(Extent::Whole)) | (Outcome::Rollback, None) => {}
                (Outcome::Commit, None) => self.load_prepared(xid, at.commit_lsn, loader)?,
                (Outcome::Commit, Some(Extent::Partial)) => {
                    let reason = "part of a prepared transaction has been committed here by hand";
                    for mut table in prepared::unchanged_tables(key.id, xid)?.into_iter().filter(TableState::is_live) {
                        table.copy_again(&self.subscription, reason, at.commit_lsn)?;
                    }
                    self.reload_tables();
                    self.load_prepared(xid, at.commit_lsn, loader)?
                }
                (Outcome::Rollback, Some(_)) => {
                    warn_of_commit_by_hand(&self.subscription, &stored);
                    let reason = "a prepared transaction was committed here by hand, and rolled back on the publisher";
                    for table in prepared::unchanged_tables(key.id, xid)? {
                        proof::doubt(table.id, Cause::Kept, reason)?;
                    }
                }
            }
            Ok(())
        })
    }

    fn end_local(&mut self, ToFinish { xid, at, outcome }: ToFinish, extent: Extent) -> Result {
        let key = self.subscription.key();
        let stored =
            xact::transaction(|| prepared::await_leases(key.id, xid).and_then(|()| prepared::find(key.id, xid)))?;
        // A subscriber of this database that takes no prepared transactions sees only the origin of the commit.
        let upstream = stored.as_ref().and_then(Stored::upstream);
        if let Some(route) = self.trace(upstream.as_deref())?.filter(|route| *route != self.route) {
            origins::activate(key, origins::LEADER, &route)?;
            self.route = route;
        }
        let commits = outcome == Outcome::Commit
            && extent == Extent::Whole
            && stored.is_some_and(|stored| stored.has_same_tables);
        origin::set_position(Lsn::NONE, at.commit_time);
        let gid = prepared::local_gid(key, xid, extent);
        let ended = xact::finish_prepared(&gid, if commits { xact::Outcome::Commit } else { xact::Outcome::Rollback });
        origin::clear_position();
        ended.map_err(|error| match prepared::has_been_taken(&error) {
            true => Error::new(Kind::Reconnect, error.message.clone()),
            false => error,
        })
    }
}

/// A transaction that has only locked rows ends with no PREPARE having been sent. Only where the stream may have begun
/// after the PREPARE is there another explanation.
fn doubt_unknown(subscription: &Subscription) -> Result {
    let began_with_own_slot =
        subscription.create_slot && !subscription.adopts_slot() && subscription.start_lsn.known().is_none();
    if began_with_own_slot && !subscription.failover {
        return Ok(());
    }
    proof::doubt_all(
        subscription.id,
        Cause::Gap,
        "a transaction has committed that may have been prepared before the stream began",
    )
}

fn warn_of_commit_by_hand(subscription: &Subscription, stored: &Stored) {
    report::warning(&Error::setup(
        format!("prepared transaction {} has been committed here, but is rolled back or skipped", literal(&stored.gid)),
        format!("To give up its changes, run SELECT receiver.repair({}).", literal(&subscription.name)),
    ));
}
