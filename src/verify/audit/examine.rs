//! Finds out whether one slice differs, and repairs it if that is allowed.
//!
//! A first look takes each side as it is, which costs the publisher one query. If the two are equal, that is all. Otherwise
//! a change may merely be on its way, so only a second look, with both sides as of one commit, can say that they differ.
use super::slice::Slice;
use super::terms::Terms;
use crate::catalog::history::{self, Conflict};
use crate::catalog::subscription::Subscription;
use crate::catalog::tables::{self, TableState};
use crate::catalog::{control, policy, proof};
use crate::compare::sample::{Overlap, Sample};
use crate::compare::{Comparison, Snapshotted};
use crate::error::{Error, Kind, Result};
use crate::pg::{process, spi, xact};
use crate::publisher::Reader;
use crate::publisher::catalog::Published;
use crate::sqlstate;
use crate::verify::align::{self, Aligned, Purpose};
use crate::verify::{counted, in_transaction, repair};
use plan::Storage;
use std::rc::Rc;
use std::time::{Duration, Instant};
use stream::Lsn;

/// For a change to come round where several servers are written to.
const TRAVEL_TIME: Duration = Duration::from_secs(2);

pub enum Verdict {
    /// Perhaps after a repair.
    Equal,
    /// As `Equal`, for the whole table, which has had to be read.
    AllEqual,
    Differs(String),
}

pub struct Examiner<'a> {
    pub subscription: &'a Rc<Subscription>,
    pub state: &'a TableState,
    pub terms: &'a Terms,
    /// For a snapshot of both sides.
    pub patience: Duration,
    /// No doubt has brought the table here, so a difference is news.
    pub is_routine: bool,
}

pub fn postponed(reason: &str) -> Error {
    Error::coded(Kind::Local, sqlstate::SERIALIZATION_FAILURE, reason)
}

/// Columns are paired by name. Until a change to them has been followed, a repair would put values in the wrong ones.
pub fn require_followed(subscription: &Subscription, table: &Published, state: &TableState) -> Result {
    if (table.oid, &table.membership) == (state.remote_oid, &state.membership) {
        return Ok(());
    }
    control::request_check(subscription.key());
    Err(postponed("it has been altered on the publisher, and that has yet to be followed"))
}

impl Examiner<'_> {
    pub fn looks_equal(&self, reader: &mut Reader, table: &Published, slice: &Slice) -> Result<bool> {
        let table = slice.of_publisher(table);
        let state = slice.of_subscriber(self.state);
        reader.pin(&[&table])?;
        let comparisons =
            xact::with_fresh_snapshot(|| Comparison::begin(self.subscription, reader, &[(&table, &state)]))?;
        reader.rest()?;
        Ok(!comparisons.iter().any(Comparison::differs))
    }

    /// No transaction is open.
    pub fn judge(&self, slice: &Slice) -> Result<Verdict> {
        let judge_whole = || {
            self.judge(&Slice::WHOLE)
                .map(|verdict| if let Verdict::Equal = verdict { Verdict::AllEqual } else { verdict })
        };
        let (mut found, lsn) = self.compare(slice)?;
        if self.is_equal(&found) {
            return Ok(Verdict::Equal);
        }
        if slice.is_collated {
            return judge_whole();
        }
        if self.terms.has_changes_under_way {
            await_subscribers()?;
            let earlier = std::mem::replace(&mut found, self.compare(slice)?.0);
            match found.beside(&earlier) {
                Overlap::None => return Ok(Verdict::Equal),
                Overlap::Keys => return Err(postponed("the rows that differ keep changing")),
                Overlap::Rows => {}
            }
        }
        let reason = match &self.terms.reason_to_keep {
            Some(reason) => reason.clone(),
            None => match self.repair(slice) {
                Ok(()) => return Ok(Verdict::Equal),
                Err(error) if error.passes_by_itself() || error.kind == Kind::Publisher => return Err(error),
                // A row in another slice may have a unique value that this one needs.
                Err(error) if error.code == sqlstate::UNIQUE_VIOLATION && slice.condition.is_some() => {
                    return judge_whole();
                }
                Err(error) => error.without_rows().message.clone(),
            },
        };
        if self.is_routine || self.terms.reason_to_keep.is_none() {
            xact::transaction(|| {
                if proof::mark_recorded(self.state.id)? { self.record(&found, lsn, "skip") } else { Ok(()) }
            })?;
        }
        let scope = if slice.condition.is_some() { "at least " } else { "" };
        Ok(Verdict::Differs(format!("{scope}{}, not repaired because {reason}", found.tally)))
    }

    fn is_equal(&self, found: &Sample) -> bool {
        counted(&self.state.membership, found.tally) == 0
    }

    /// Runs `work` on the slice, as of one commit.
    fn aligned<T>(
        &self,
        slice: &Slice,
        purpose: Purpose,
        work: impl FnOnce(&mut Snapshotted<'_>, &TableState) -> Result<T>,
    ) -> Result<T> {
        let examine = |aligned: &mut Aligned| {
            let now =
                tables::by_id(self.state.id)?.filter(|now| now.generation == self.state.generation && !now.has_parked);
            let (Some(state), true) = (now, aligned.has_arrived) else {
                return Err(postponed("the stream has moved on"));
            };
            let table = align::find(&aligned.published, &state).map_err(|error| postponed(&error.message))?;
            require_followed(self.subscription, table, &state)?;
            let table = slice.of_publisher(table);
            work(
                &mut Snapshotted { reader: &mut aligned.reader, table: &table, lsn: aligned.lsn },
                &slice.of_subscriber(&state),
            )
        };
        let tables = std::slice::from_ref(self.state);
        in_transaction(|| align::with_both_sides(self.subscription, tables, purpose, Some(self.patience), examine))
    }

    fn sample(&self, source: &mut Snapshotted<'_>, state: &TableState) -> Result<Sample> {
        source.reader.pin(&[source.table])?;
        Comparison::begin(self.subscription, source.reader, &[(source.table, state)])?.remove(0).sample(source.reader)
    }

    fn compare(&self, slice: &Slice) -> Result<(Sample, Lsn)> {
        let is_elsewhere = xact::transaction(|| policy::storage(&self.state.local))? == Storage::Sql;
        let purpose = if is_elsewhere { Purpose::ReadShards } else { Purpose::Read };
        self.aligned(slice, purpose, |source, state| Ok((self.sample(source, state)?, source.lsn)))
    }

    /// All is undone unless the slice then equals the publisher's, so a difference in how values are read alters no row.
    fn repair(&self, slice: &Slice) -> Result {
        self.aligned(slice, Purpose::Mend, |source, state| {
            let found = self.sample(source, state)?;
            repair::rewrite(self.subscription, source, state)?;
            if !self.is_equal(&xact::with_fresh_snapshot(|| self.sample(source, state))?) {
                return Err(Error::new(Kind::Setup, "a repair does not make it equal"));
            }
            if proof::reason_to_keep_rows(state.id)?.is_some() {
                return Err(postponed("it has been written here meanwhile"));
            }
            self.record(&found, source.lsn, "remote_wins")
        })
    }

    fn record(&self, found: &Sample, lsn: Lsn, resolution: &'static str) -> Result {
        for (local_row, remote_row) in found.rows.iter().cloned() {
            let table = Some(self.state.local.to_string());
            let conflict = Conflict { lsn, table, kind: "audit_mismatch", resolution, local_row, remote_row };
            history::record_conflict(self.subscription.id, &conflict)?;
        }
        Ok(())
    }
}

/// Until what has been written here has left for the other servers, and has had time to go on from there.
fn await_subscribers() -> Result {
    let began = Instant::now();
    let end = xact::flushed();
    let sql = "SELECT FROM pg_replication_slots WHERE database = current_database() AND NOT temporary AND confirmed_flush_lsn < $1::pg_lsn
        AND NOT starts_with(slot_name, 'pg_receiver_back_')";
    let has_left = || Ok(xact::transaction(|| spi::query(sql, &[&end]))?.is_empty().then_some(()));
    if process::poll(Some(began + 3 * TRAVEL_TIME), has_left)?.is_none() {
        return Err(postponed("this database's own subscribers have not caught up"));
    }
    process::poll(Some(began + TRAVEL_TIME), || Ok(None::<()>)).map(drop)
}
