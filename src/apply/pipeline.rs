//! Carries out the steps that the [`Sequencer`] asks for, and tells it how each went.
use super::applier::{Applier, Begun};
use super::parallel::{Helpers, Round};
use crate::catalog::history;
use crate::catalog::prepared::{self, Header};
use crate::catalog::registry::{Counts, Failure};
use crate::catalog::subscription::OnConflict;
use crate::error::{Error, Kind, Result};
use crate::pg::tempfile::TempFile;
use crate::pg::{process, report, text, xact};
use crate::publisher::questions::Desk;
use crate::retry::Backoff;
use crate::schema::poll::refusal::Inquiries;
use crate::{failpoint, retry, settings};
use std::rc::Rc;
use std::time::{Duration, Instant};
use stream::Lsn;
use stream::message::Message;
use stream::sequence::{Conditions, Fault, Policy, Recovery, Sequencer, Step, ToStore};
use stream::sharing::{Sharing, Work};

/// While helpers are not wanted, that is asked again after this many transactions.
const OFFER_EVERY: usize = 64;
const COST_OF_AN_OFFER: Duration = Duration::from_millis(10);

pub struct Pipeline {
    pub sequencer: Sequencer<TempFile>,
    pub applier: Applier,
    helpers: Helpers,
    sharing: Sharing,
    batch_began: Instant,
    /// The last batch had collisions, so the next probably has too.
    expects_collisions: bool,
    inquiries: Inquiries,
    pub questions: Rc<Desk>,
    warnings: Backoff,
}

impl Pipeline {
    /// `start` is stored already.
    pub fn new(applier: Applier, start: Lsn) -> Pipeline {
        let subscription = &applier.subscription;
        let policy = Policy {
            delay: subscription.delay_micros,
            skip: subscription.skip_lsn.known(),
            one_by_one: subscription.on_conflict == OnConflict::LatestWins,
            has_helpers: subscription.apply_workers > 1,
            is_raw: !subscription.stream().announces_tables,
            prepares: subscription.two_phase,
        };
        Pipeline {
            sequencer: Sequencer::new(policy, start, settings::batch_memory(), Instant::now()),
            applier,
            helpers: Helpers::default(),
            sharing: Sharing::default(),
            batch_began: Instant::now(),
            expects_collisions: false,
            inquiries: Inquiries::default(),
            questions: Rc::default(),
            warnings: Backoff::default(),
        }
    }

    /// Takes steps until there is none.
    pub fn drain(&mut self, forbids_early: bool) -> Result {
        let hold = self.applier.subscription.key().with(|entry| entry.requests.hold.map(|hold| hold.at));
        let conditions = Conditions { now: Instant::now(), clock: xact::now(), hold, forbids_early };
        self.batch_began = conditions.now;
        self.sequencer.set_memory(settings::batch_memory());
        if self.expects_collisions {
            self.sequencer.go_row_by_row();
        }
        let collisions = self.applier.batch.conflicts.collisions;
        let questions = Rc::clone(&self.questions);
        questions.serve(|| {
            loop {
                // The transaction whose question is open waits as for a hold, and those before it are committed.
                let hold = hold.into_iter().chain(questions.awaited()).min();
                match xact::attempt(|| self.take_steps(&Conditions { hold, ..conditions })) {
                    Ok(()) => return Ok::<_, Error>(()),
                    Err(error) => self.recover(error)?,
                }
            }
        })?;
        questions.forget_before(self.sequencer.position());
        // A roll-back starts the count again.
        self.expects_collisions = ![0, collisions].contains(&self.applier.batch.conflicts.collisions);
        Ok(())
    }

    fn take_steps(&mut self, conditions: &Conditions) -> Result {
        self.applier.relations.position = self.sequencer.position();
        while let Some(step) = self.sequencer.next(conditions) {
            match step {
                Step::Apply(message) => self.applier.apply(message)?,
                Step::Begin(source) => {
                    self.questions.turn_to(source.at.lsn());
                    if self.applier.begin(source)? == Begun::NeedsNewBatch {
                        self.sequencer.end_batch();
                    }
                }
                Step::End => {
                    process::check_interrupts();
                    if self.applier.end()? {
                        self.sequencer.end_batch();
                    }
                }
                Step::Flush => self.applier.batch.flush()?,
                Step::Confirm(commit) => {
                    let lsn = commit.commit_lsn;
                    report::debug(format_args!("the transaction that commits at {lsn} was applied early"));
                    self.questions.turn_to(Some(lsn));
                    self.applier.confirm(commit);
                }
                Step::Commit(commit) => {
                    let written = self.applier.commit(commit)?;
                    self.committed(commit.end_lsn, written);
                    if written.is_some() {
                        failpoint::reach("after_commit")?;
                    }
                }
                Step::RollBack => {
                    xact::abort();
                    self.applier.roll_back();
                }
                Step::Offer => {
                    self.questions.turn_to(None);
                    self.offer()?
                }
                Step::Store(ToStore { xid, prepare, gid, origin }) => {
                    let gid = text::decode(gid);
                    let origin = origin.map(text::decode);
                    let header = Header { xid, gid, lsn: prepare.commit_lsn, time: prepare.commit_time, origin };
                    self.applier.store_prepared(&header, &mut self.sequencer)?;
                    self.sequencer.stored();
                }
                Step::Prepare(at) => {
                    let written = self.applier.prepare(at)?;
                    self.committed(at.end_lsn, written);
                    failpoint::reach("after_prepare")?;
                }
                Step::Finish(finish) => {
                    let mut loader = self.sequencer.loader();
                    self.applier.finish_prepared(finish, &mut loader)?;
                    self.sequencer.finished(loader);
                }
            }
        }
        Ok(())
    }

    fn offer(&mut self) -> Result {
        let Some(each) = self.sharing.offers() else {
            let passed = self.sequencer.shareable().take(OFFER_EVERY).count();
            self.sequencer.shared(passed, None, Instant::now());
            return Ok(());
        };
        if self.sequencer.end_batch() {
            return Ok(());
        }
        let began = Instant::now();
        let round = Round::survey(&mut self.applier, &self.sequencer, each)?;
        let subscription = Rc::clone(&self.applier.subscription);
        let mut committed = None;
        if let Some(runs) = round.runs(subscription.apply_workers, each) {
            self.applier.close_unused()?;
            committed = self.helpers.share(&subscription, &round, &runs, &self.sequencer)?;
        }
        let count = |(position, _)| round.count(&mut self.applier.table_counts, &self.sequencer, position);
        let changes = committed.map_or(0, count);
        self.sequencer.shared(round.transactions().max(1), committed, Instant::now());
        // Each offer ends a batch, which counts against it.
        let time = began.elapsed().max(COST_OF_AN_OFFER);
        self.sharing.shared(Work { time, changes, transactions: round.transactions() as u64 });
        self.batch_began = Instant::now();
        self.show(Counts::default());
        Ok(())
    }

    /// Stores a position up to which there was nothing to apply. The sequencer is at rest.
    pub fn store_idle(&mut self, position: Lsn) -> Result {
        xact::begin();
        let end = super::commit_at(Some(position), 0)?;
        self.committed(position, Some((end, Counts::default())));
        Ok(())
    }

    /// `written` has the end of the local commit record, if there is one.
    fn committed(&mut self, position: Lsn, written: Option<(Lsn, Counts)>) {
        let now = Instant::now();
        self.sequencer.committed(position, written.map(|(end, _)| end), now);
        self.applier.relations.position = self.sequencer.position();
        let time = now - std::mem::replace(&mut self.batch_began, now);
        if let Some((_, counts)) = written {
            let changes = counts.inserts + counts.updates + counts.deletes;
            if changes > 0 {
                self.sharing.applied_alone(Work { time, transactions: counts.transactions, changes });
            }
            self.show(counts);
        }
    }

    fn show(&mut self, counts: Counts) {
        let has_changed_tables = self.applier.has_changed_tables();
        let applied = self.sequencer.position();
        let depth = self.sequencer.depth();
        self.applier.relations.position = applied;
        self.applier.subscription.key().with(|entry| {
            let status = &mut entry.status;
            status.counts.add_batch(counts);
            status.queue_depth = depth;
            status.settled &= !has_changed_tables;
            status.set_applied(applied);
            status.rate.note(status.reading());
        });
    }

    /// Says why a transaction is not prepared here.
    fn defer(&mut self, xid: u32, mut error: Error) -> Result {
        let subscription = &self.applier.subscription;
        xact::transaction(|| prepared::note_reason(subscription.id, xid, &error.without_rows().message))?;
        error.lsn = None;
        error.context =
            Some("preparing a source transaction, which is stored instead, and applied if it commits".into());
        let failure = Failure::new(&error);
        subscription.key().with(|entry| entry.status.failure = failure);
        if self.warnings.is_news(&error) {
            error.message = format!("subscription \"{}\": {}", subscription.name, error.message);
            report::warning(&error);
        }
        Ok(())
    }

    /// Prepares the next steps after an error, or gives up. The local transaction has been aborted.
    fn recover(&mut self, mut error: Error) -> Result {
        let subscription = Rc::clone(&self.applier.subscription);
        let fault = retry::fault(&subscription, &error);
        if self.applier.batch.conflicts.row_by_row && fault != Fault::Transient {
            error = self.applier.locate(error, self.sequencer.last_message());
        }
        let last_changed = match Message::parse(self.sequencer.last_message().unwrap_or_default()) {
            Ok(Message::Change { relation, .. }) => Some(relation),
            _ => None,
        };
        let refused = error.remote_table.or(last_changed).zip(error.lsn);
        let stopping_conflict = self.applier.roll_back();
        let recovery = self.sequencer.failed(fault, Instant::now());
        match recovery {
            // No later attempt at the same bytes could do better.
            _ if error.kind == Kind::NeedsText => return Err(error),
            _ if error.kind == Kind::Unanswered => return Ok(()),
            Recovery::Retry => return Ok(()),
            Recovery::Defer(xid) => return self.defer(xid, error),
            Recovery::Park(_) | Recovery::Stop => {}
        }
        if let Some((table, lsn)) = refused
            && self.inquiries.is_worth_asking(&subscription, table, lsn, &error)
        {
            self.sequencer.try_again();
            self.questions.turn_to(Some(lsn));
            let asked = match self.inquiries.ask(&subscription, table, lsn, &error) {
                // The row is refused once more when the answer is in.
                Err(failure) if failure.kind == Kind::Unanswered => return Ok(()),
                asked => asked,
            };
            self.applier.reload_tables();
            subscription.key().with(|entry| entry.status.settled = false);
            return asked.map_err(|failure| {
                failure.during(format!("asking the publisher why a row was refused (SQLSTATE {})", error.code))
            });
        }
        if let Some(conflict) = stopping_conflict {
            xact::transaction(|| history::record_conflict(subscription.id, &conflict))?;
        }
        if recovery == Recovery::Stop {
            return Err(error);
        }
        self.applier.reason_to_park = Some(error);
        Ok(())
    }
}
