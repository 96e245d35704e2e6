//! Takes the sequencer's steps as the real worker does, and checks each one.
use super::World;
use super::applier::{Batch, Current, Rejected};
use super::coverage::saw;
use super::database::Contents;
use super::history::RowId;
use super::publisher::{Content, content};
use super::script::{Flaw, Remedy};
use stream::Lsn;
use stream::message::Commit;
use stream::sequence::{Fault, Mode, Recovery, Source, Step};

/// Far more than any script needs, however often its batches are run again.
const MAX_STEPS: usize = 20_000;

/// A [`Step`] that no longer borrows the sequencer.
enum Task {
    Offer,
    Begin(Current),
    Apply(Content),
    Flush,
    Confirm(Commit),
    End,
    Commit(Commit),
    RollBack,
}

impl From<Step<'_>> for Task {
    fn from(step: Step<'_>) -> Task {
        match step {
            Step::Offer => Task::Offer,
            Step::Begin(Source { xid, at, mode, .. }) => Task::Begin(Current { xid, commit_lsn: at.lsn(), mode }),
            Step::Apply(bytes) => Task::Apply(content(bytes)),
            Step::Flush => Task::Flush,
            Step::Confirm(commit) => Task::Confirm(commit),
            Step::End => Task::End,
            Step::Commit(commit) => Task::Commit(commit),
            Step::RollBack => Task::RollBack,
            Step::Store(_) | Step::Prepare(_) | Step::Finish(_) => panic!("nothing is prepared in this model"),
        }
    }
}

impl World<'_> {
    /// Goes on until the sequencer has no next step, or the session ends. False if there was none to take.
    pub(super) fn take_steps(&mut self) -> bool {
        for taken in 0..MAX_STEPS {
            let Some(step) = self.session.sequencer.next(&self.conditions).map(Task::from) else { return taken > 0 };
            let fault = if self.meets_transient_fault() {
                Some(Fault::Transient)
            } else {
                let own = if self.remedy == Remedy::Park { Fault::Parkable } else { Fault::Other };
                self.take(step).err().map(|Rejected| own)
            };
            if fault.is_some_and(|fault| self.recover(fault) == Recovery::Stop) {
                self.reconnect();
                return true;
            }
            self.check_acknowledgements();
        }
        panic!("the steps never end");
    }

    fn meets_transient_fault(&mut self) -> bool {
        let is_due = self.fault_in == Some(0);
        self.fault_in = self.fault_in.and_then(|steps| steps.checked_sub(1));
        is_due
    }

    fn take(&mut self, step: Task) -> Result<(), Rejected> {
        match step {
            Task::Offer => self.offer(),
            Task::Begin(current) => self.begin(current),
            Task::Apply(message) => self.apply(message)?,
            Task::Flush => {
                saw("flush within a transaction");
                self.session.batch.tick()?;
            }
            Task::Confirm(commit) => {
                saw("early apply confirmed");
                assert!(self.session.batch.is_early(), "nothing is being applied early");
                self.check_admission(commit.commit_lsn, Mode::Optimistic);
                self.session.batch.current.as_mut().unwrap().commit_lsn = Some(commit.commit_lsn);
            }
            Task::End => {
                self.session.batch.end(self.history);
                self.session.batch.tick()?;
                if self.roll(8) == 0 {
                    assert!(self.session.sequencer.end_batch());
                }
            }
            Task::Commit(commit) => self.commit(commit)?,
            Task::RollBack => {
                saw(if self.session.batch.is_early() {
                    "early apply rolled back"
                } else {
                    "abandoned for another sender"
                });
                assert!(self.session.batch.ended.is_empty(), "a whole transaction is rolled back without an error");
                self.session.batch = Batch::default();
            }
        }
        Ok(())
    }

    fn begin(&mut self, current: Current) {
        assert!(self.session.batch.current.is_none(), "a transaction begins within another");
        if self.roll(8) == 0 && self.session.sequencer.end_batch() {
            return saw("begin put off");
        }
        match current.commit_lsn {
            Some(lsn) => self.check_admission(lsn, current.mode),
            None => {
                assert!(!self.session.batch.is_open() && !self.conditions.forbids_early, "early apply is in the way")
            }
        }
        match current.mode {
            Mode::Park => saw("parked"),
            Mode::Skip => saw("skipped"),
            Mode::PassOver => saw("passed over"),
            Mode::Optimistic | Mode::RowByRow => {}
        }
        self.session.batch.current = Some(current);
    }

    /// Whether the transaction that commits at `lsn` may be taken now, and in this mode.
    fn check_admission(&self, lsn: Lsn, mode: Mode) {
        let is_applied = lsn < self.database.stored() || self.session.batch.ended.contains(&lsn);
        // One with no rows leaves no position behind.
        let is_spent = is_applied || lsn < self.session.sequencer.position();
        assert!(
            if mode == Mode::PassOver { is_spent } else { !is_applied },
            "just what is applied already is passed over"
        );
        if mode == Mode::PassOver {
            return;
        }
        let due = self.history.committed_at(lsn).commit.commit_time + self.policy.delay;
        assert!(self.policy.delay == 0 || due <= self.conditions.clock, "applied before its delay");
        assert!(self.conditions.hold.is_none_or(|hold| lsn < hold), "applied past a hold");
        assert_eq!(mode == Mode::Skip, self.policy.skip == Some(lsn), "just what is asked for is skipped");
        assert_eq!(mode == Mode::Park, self.session.parking == Some(lsn), "just what was named is parked");
        let is_alone_and_row_by_row = mode != Mode::Optimistic && !self.session.batch.is_open();
        assert!(!self.policy.one_by_one || is_alone_and_row_by_row, "not applied one by one");
    }

    fn apply(&mut self, message: Content) -> Result<(), Rejected> {
        match message {
            Content::Table(table) => drop(self.session.tables.insert(table)),
            Content::Row(id) => {
                assert!(self.session.tables.contains(&self.history.row(id).table), "a row of an unannounced table");
                let lateness = [0, 1, 4, u8::MAX][self.roll(4)];
                self.session.batch.write(id, self.flaw(id), lateness)?;
            }
        }
        self.session.batch.tick()
    }

    fn commit(&mut self, commit: Commit) -> Result<(), Rejected> {
        self.session.batch.check_at_commit()?;
        let Batch { written, ended, current, .. } = std::mem::take(&mut self.session.batch);
        assert!(current.is_none(), "a commit within a source transaction");
        let last = self.history.committed_at(*ended.last().expect("a commit of nothing")).commit;
        let end_lsn = last.end_lsn.max(self.database.stored());
        assert_eq!(commit, Commit { end_lsn, ..last }, "a commit does not store the end of its last transaction");
        if ended.len() > 1 {
            saw("batch of several");
        }
        let is_empty = written.rows.is_empty() && written.dropped.is_empty();
        let local = (!is_empty).then(|| self.database.commit(written, end_lsn, self.history));
        self.session.sequencer.committed(end_lsn, local, self.conditions.now);
        Ok(())
    }

    fn offer(&mut self) {
        let looked_at = self.session.sequencer.shareable().count().min(1 + self.roll(6));
        if self.roll(3) == 0 {
            return self.session.sequencer.shared(looked_at, None, self.conditions.now);
        }
        if self.session.sequencer.end_batch() {
            return;
        }
        // Helpers get as far as the first transaction that is more than sound rows.
        let sound_row = |bytes| match content(bytes) {
            Content::Row(id) if self.flaw(id).is_none() => Some(id),
            _ => None,
        };
        let mut written = Contents::default();
        let mut position = None;
        for transaction in self.session.sequencer.shareable().take(looked_at) {
            let rows: Option<Vec<RowId>> =
                transaction.body.plain_messages().and_then(|all| all.map(sound_row).collect());
            let Some(rows) = rows else { break };
            self.check_admission(transaction.commit.commit_lsn, Mode::Optimistic);
            written.rows.extend(rows);
            position = Some(transaction.commit.end_lsn);
        }
        let committed = position.map(|position| (position, self.database.commit(written, position, self.history)));
        if committed.is_some() {
            saw("helpers committed");
        }
        self.session.sequencer.shared(looked_at, committed, self.conditions.now);
    }

    fn recover(&mut self, fault: Fault) -> Recovery {
        let batch = std::mem::take(&mut self.session.batch);
        let recovery = self.session.sequencer.failed(fault, self.conditions.now);
        match recovery {
            Recovery::Retry if batch.is_early() => saw("early apply failed"),
            Recovery::Retry => {}
            Recovery::Defer(_) => panic!("nothing is prepared in this model"),
            Recovery::Stop if fault == Fault::Transient => saw("transient fault"),
            Recovery::Park(lsn) => {
                assert_eq!((fault, lsn), (Fault::Parkable, self.culprit(&batch)), "the wrong transaction is parked");
                if self.roll(4) == 0 && !std::mem::replace(&mut self.session.has_retried, true) {
                    self.session.sequencer.try_again();
                } else {
                    self.session.parking = Some(lsn);
                }
            }
            Recovery::Stop => {
                saw("stopped");
                let lsn = self.culprit(&batch);
                match self.remedy {
                    Remedy::Park => panic!("a stop at a transaction that could be parked"),
                    Remedy::Skip => self.policy.skip = Some(lsn),
                    Remedy::Repair => self.repaired.extend(&self.history.committed_at(lsn).rows),
                }
            }
        }
        recovery
    }

    /// The transaction that is blamed for a failed batch. It must be alone in it, bad, and the next to be applied.
    fn culprit(&self, batch: &Batch) -> Lsn {
        let members: Vec<Lsn> =
            batch.ended.iter().copied().chain(batch.current.and_then(|one| one.commit_lsn)).collect();
        let [lsn] = members[..] else { panic!("the fault is not narrowed to one transaction: {members:?}") };
        let is_bad = |&id| matches!(self.flaw(id), Some(Flaw::Bad | Flaw::BadAtCommit));
        assert!(self.history.committed_at(lsn).rows.iter().any(is_bad), "a sound transaction is blamed");
        assert!(self.database.contents().is_state_at(lsn, self.history), "not all before the bad one is applied");
        lsn
    }

    fn flaw(&self, id: RowId) -> Option<Flaw> {
        if self.repaired.contains(&id) { None } else { self.history.row(id).flaw }
    }
}
