//! The audit: a short-lived process that compares the tables in doubt, and then those whose turn it is.
//!
//! A table is compared a slice at a time, each under snapshots of its own. Where it has got to is stored after each, so the
//! process can be ended at any moment, and keeps to its share of the time by exiting.
mod examine;
pub(super) mod slice;
mod terms;

use super::in_transaction;
use crate::catalog::proof::{self, Covered, Wanted};
use crate::catalog::subscription::Subscription;
use crate::catalog::tables::{self, Phase, TableState};
use crate::compare;
use crate::error::{Error, Kind, Result};
use crate::pg::{process, role, xact};
use crate::publisher::catalog::{self, Published};
use crate::publisher::{Publisher, Reader};
use examine::{Examiner, Verdict, postponed};
use slice::{Bound, Slice};
use std::rc::Rc;
use std::time::{Duration, Instant};
use stream::audit;
use terms::Terms;

/// Tables whose descriptions are read together.
const AT_ONCE: usize = 100;
/// The process makes way for other work after this long, unless someone waits for it.
const SPELL: Duration = Duration::from_secs(1);
/// For a snapshot of both sides: in the background, and while someone waits for a repair.
const PATIENCE: Duration = Duration::from_secs(3);
const PATIENCE_IF_AWAITED: Duration = Duration::from_secs(30);
/// Before a table is tried again, after an obstacle that passes by itself and after one that does not.
const SOON: Duration = Duration::from_secs(2);
const LATER: Duration = Duration::from_secs(60);

struct Audit<'a> {
    subscription: &'a Rc<Subscription>,
    wanted: Wanted,
    began: Instant,
    reader: Option<Reader>,
}

/// No transaction is open.
pub fn run(subscription: &Rc<Subscription>) -> Result {
    let key = subscription.key();
    let (requests, status) = key.with(|entry| (entry.requests, entry.status));
    let mut audit = Audit { subscription, wanted: Wanted::Doubted, began: Instant::now(), reader: None };
    // It may be waiting behind the stream, which is then waiting for it.
    xact::transaction(|| {
        role::pin_setting("lock_timeout", "1s");
        Ok(())
    })?;
    if requests.audits > status.audited_for {
        let is_of_differing = requests.audits_of_differing > status.audited_for;
        audit.wanted = if is_of_differing { Wanted::AwaitedOrDiffering } else { Wanted::Awaited };
        if audit.all_due()? || !audit.is_awaited() {
            key.with(|entry| entry.status.audited_for = requests.audits);
        }
        return Ok(());
    }
    audit.all_due()?;
    if audit.is_over() || xact::now() < status.audit_rests_until {
        return Ok(());
    }
    audit.wanted = Wanted::Routine;
    let outcome = audit.all_due();
    let rest = audit::rest_after(audit.began.elapsed(), subscription.audit_interval());
    key.with(|entry| entry.status.audit_rests_until = xact::now() + rest.as_micros() as i64);
    outcome.map(drop)
}

impl Audit<'_> {
    fn is_awaited(&self) -> bool {
        matches!(self.wanted, Wanted::Awaited | Wanted::AwaitedOrDiffering)
            && self.subscription.key().with(|entry| entry.requests.is_awaited())
    }

    fn is_over(&self) -> bool {
        self.began.elapsed() >= SPELL && !self.is_awaited()
    }

    /// False if a table is left for which it is worth waiting.
    fn all_due(&mut self) -> Result<bool> {
        let most = if self.is_awaited() { usize::MAX >> 1 } else { AT_ONCE };
        let mut is_done = true;
        for ids in xact::transaction(|| proof::due(self.subscription, self.wanted, most))?.chunks(AT_ONCE) {
            let states = xact::transaction(|| ids.iter().map(|&id| tables::by_id(id)).collect::<Result<Vec<_>>>())?;
            let states: Vec<TableState> =
                states.into_iter().flatten().filter(|state| state.state == Phase::Ready).collect();
            let publications = &self.subscription.publications;
            let published =
                self.reader()?.read(|publisher| catalog::published_among(publisher, publications, &states))?;
            for state in &states {
                is_done &= self.try_table(state, published.iter().find(|table| table.name == state.remote))?;
                if self.is_over() {
                    return Ok(false);
                }
            }
        }
        Ok(is_done)
    }

    fn reader(&mut self) -> Result<&mut Reader> {
        let reader = match self.reader.take() {
            Some(reader) => reader,
            None => compare::in_one_time_zone(Reader::open(&Publisher::of(self.subscription)?)?),
        };
        let reader = self.reader.insert(reader);
        // A table that is locked there has another turn.
        reader.connection.retries_locks = false;
        Ok(reader)
    }

    /// False if it is worth waiting for another attempt.
    fn try_table(&mut self, state: &TableState, table: Option<&Published>) -> Result<bool> {
        let mut insists = false;
        let outcome = xact::attempt(|| {
            if state.has_parked {
                return Err(Error::new(Kind::Setup, "it has parked changes"));
            }
            let terms = xact::transaction(|| Terms::of(self.subscription, state))?;
            if self.wanted == Wanted::Routine && !terms.is_audited {
                return xact::transaction(|| proof::pass_over(state));
            }
            // Waiting changes no row of a table that is not repaired, and a delayed stream is never at a recent snapshot.
            insists = self.is_awaited()
                && (terms.reason_to_keep.is_none() || self.wanted == Wanted::AwaitedOrDiffering)
                && u128::try_from(self.subscription.delay_micros)
                    .is_ok_and(|delay| delay < PATIENCE_IF_AWAITED.as_micros());
            let table = table.ok_or_else(|| Error::new(Kind::Setup, "it is no longer published under that name"))?;
            examine::require_followed(self.subscription, table, state)?;
            let patience = if insists { PATIENCE_IF_AWAITED } else { PATIENCE };
            let is_routine = self.wanted == Wanted::Routine;
            self.table(&Examiner { subscription: self.subscription, state, terms: &terms, patience, is_routine }, table)
        });
        let Err(error) = outcome else { return Ok(true) };
        // It may be in the middle of a query.
        self.reader = None;
        let passes = error.passes_by_itself();
        let rest = if passes {
            SOON.max(audit::rest_after(self.began.elapsed(), self.subscription.audit_interval()).min(LATER))
        } else {
            LATER
        };
        xact::transaction(|| proof::rest(state, rest, Some(&error.without_rows().message)))?;
        Ok(!(passes && insists))
    }

    /// Goes on with a table until it is done, or the spell is over.
    fn table(&mut self, examiner: &Examiner<'_>, table: &Published) -> Result {
        let state = examiner.state;
        xact::transaction(|| {
            process::show_activity(&format!("comparing table {}", state.remote), true);
            Ok(())
        })?;
        let mut from = xact::transaction(|| proof::resume_at(state.id))?.map_or_else(|| begin(state), Ok)?;
        let mut rows = from.rows;
        loop {
            let began = Instant::now();
            let reader = self.reader()?;
            let (slice, looks_equal) = in_transaction(|| {
                let slice = Slice::starting_at(&from.bound, table, state, rows)?;
                let looks_equal = !examiner.terms.is_written && examiner.looks_equal(reader, table, &slice)?;
                Ok((slice, looks_equal))
            })?;
            rows = audit::next_slice_rows(rows, began.elapsed());
            let verdict = if looks_equal { Verdict::Equal } else { examiner.judge(&slice)? };
            let next = if let Verdict::Equal = verdict { slice.next.map(|bound| Place { bound, rows }) } else { None };
            xact::transaction(|| {
                let spent = proof::advance(state, &next, began.elapsed())?;
                match verdict {
                    _ if next.is_some() => return Ok(()),
                    Verdict::Differs(difference) => proof::found_different(state, &difference)?,
                    Verdict::Equal | Verdict::AllEqual => {
                        proof::found_equal(state, &proof::doubts(state.id, Covered::Seen)?)?
                    }
                }
                // A table that is put in doubt again and again keeps to the same share of the time.
                let rest = if examiner.is_routine {
                    Duration::ZERO
                } else {
                    audit::rest_after(spent, self.subscription.audit_interval())
                };
                proof::rest(state, rest, None)
            })?;
            crate::failpoint::reach("after_slice")?;
            match next {
                Some(next) if !self.is_over() => from = next,
                _ => return Ok(()),
            }
        }
    }
}

/// Where a comparison goes on.
#[derive(serde::Serialize, serde::Deserialize)]
struct Place {
    bound: Bound,
    /// The size of the slice that begins there.
    rows: u64,
}

fn begin(state: &TableState) -> Result<Place> {
    xact::transaction(|| proof::begin_comparison(state.id))?;
    if xact::transaction(|| proof::reason_to_keep_rows(state.id))?.is_some() {
        let mut writers = xact::transaction(|| proof::writers(state))?;
        let have_ended = || {
            let now = xact::transaction(|| proof::writers(state))?;
            writers.retain(|writer| now.contains(writer));
            // Any of them may have been prepared since.
            Ok((writers.is_empty() && !now.iter().any(|writer| writer == proof::PREPARED)).then_some(()))
        };
        if process::poll(Some(Instant::now() + SPELL), have_ended)?.is_none() {
            return Err(postponed("a transaction here is still writing to it"));
        }
    }
    let start = Place { bound: Bound::default(), rows: audit::FIRST_SLICE_ROWS };
    xact::transaction(|| proof::advance(state, &start, Duration::ZERO)).map(|_| start)
}
