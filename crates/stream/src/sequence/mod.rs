//! Decides what is applied, committed, rolled back and acknowledged. It is told what arrives and how each step went, and
//! answers with the next [`Step`].
//!
//! The invariant: a source transaction stays in the queue until the local commit that holds it, and a local commit falls
//! between two source transactions and stores the end of the earlier. So a batch can always be rolled back and run again,
//! and whatever ends at or before the stored position is passed over, after a reconnection too.
//!
//! **Early apply.** While nothing else arrives, as in a bulk load, a transaction that is still in progress is applied as
//! it is streamed, in a local transaction of its own. That commits only if the source transaction is the next to.
//! Otherwise it is rolled back, and the source transaction waits for its turn like any other.
mod body;
mod intake;
mod recovery;
mod two_phase;

pub use intake::Transaction;
pub use recovery::{Fault, Recovery};
pub use two_phase::{Loader, Outcome, Phase, ToFinish, ToStore};

use crate::ack::Acks;
use crate::message::{Begin, Commit};
use crate::spool::File;
use crate::{CommitAt, Lsn, Malformed, frame};
use body::{Body, Cursor};
use intake::Intake;
use recovery::{Failed, Precautions};
use std::collections::VecDeque;
use std::time::{Duration, Instant};
use two_phase::Stage;

/// Past this, a committed transaction is applied as it arrives, while the publisher sends the rest.
const LARGE: usize = 256 << 10;
/// After this much of one transaction the steps pause, so that the session can see to its connection.
const TURN: u64 = 4 << 20;
/// What a queued transaction takes beyond its messages.
const OVERHEAD: u64 = 64;
/// Early apply holds locks, so it is given up if the publisher falls silent.
pub const EARLY_PATIENCE: Duration = Duration::from_secs(5);
/// Work that is rolled back leaves dead rows, so after that there is a long wait before the next early apply.
pub const EARLY_BACKOFF: Duration = Duration::from_secs(600);

/// What a subscription's options come to.
#[derive(Clone, Copy, Debug, Default)]
pub struct Policy {
    /// Microseconds for which a transaction is held after its commit.
    pub delay: i64,
    /// The commit of a transaction to drop.
    pub skip: Option<Lsn>,
    /// Every transaction is applied row by row, and committed on its own.
    pub one_by_one: bool,
    pub has_helpers: bool,
    /// The stream does not say where a commit record starts.
    pub is_raw: bool,
    /// What the publisher prepares is prepared here too, rather than only stored.
    pub prepares: bool,
}

/// The time, and what others have asked for. It is read anew after anything has been received, and not in between:
/// whatever was queued by then has committed before any position that a later hold can name.
#[derive(Clone, Copy, Debug)]
pub struct Conditions {
    pub now: Instant,
    /// Microseconds since 2000.
    pub clock: i64,
    /// Transactions that commit here or later wait.
    pub hold: Option<Lsn>,
    /// Early apply would keep an acknowledgement from a publisher that waits for it, or may well be in vain.
    pub forbids_early: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Mode {
    /// Hold the changes, fold them, and expect no conflict.
    Optimistic,
    /// Write each change at once, with locks and conflict checks.
    RowByRow,
    Park,
    /// Record that it is dropped, and take only its announcements.
    Skip,
    /// It is applied already: take only its announcements.
    #[default]
    PassOver,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Source<'a> {
    pub xid: u32,
    pub at: CommitAt,
    pub commit_time: i64,
    pub origin: Option<&'a [u8]>,
    pub mode: Mode,
    pub phase: Option<Phase>,
}

/// After an error in any of them, roll back and call [`Sequencer::failed`].
#[derive(Debug, PartialEq, Eq)]
pub enum Step<'a> {
    /// Helpers may take [`Sequencer::shareable`]. Answer with [`Sequencer::shared`] or [`Sequencer::end_batch`].
    Offer,
    /// A source transaction starts. It can be put off to the next batch with [`Sequencer::end_batch`].
    Begin(Source<'a>),
    Apply(&'a [u8]),
    /// Write what is held, since the rest of the transaction has yet to come.
    Flush,
    /// The transaction that is being applied early has committed.
    Confirm(Commit),
    /// The source transaction is complete. [`Sequencer::end_batch`] makes it the last of its batch.
    End,
    /// Commit, storing the end of this. Answer with [`Sequencer::committed`].
    Commit(Commit),
    RollBack,
    /// Store [`Sequencer::each_message`] and commit, with no position. Answer with [`Sequencer::stored`].
    Store(ToStore<'a>),
    /// As `Commit`, but the local transaction is prepared.
    Prepare(Commit),
    /// End the local transaction that is prepared for this one, if there is any. Answer with [`Sequencer::finished`].
    Finish(ToFinish),
}

#[derive(Clone, Copy)]
enum State {
    /// Between source transactions.
    Between,
    /// The same, and the batch is to be committed.
    BatchEnded,
    /// This transaction has to wait, for its delay or for a hold.
    Paused(Begin),
    /// Within the first transaction that is not applied, or the one arriving if there is none.
    Applying {
        cursor: Cursor,
        mode: Mode,
    },
    Early {
        cursor: Cursor,
        xid: u32,
        heard_at: Instant,
    },
    /// The transaction that was being applied as it arrived will be sent anew.
    Abandoned,
}

pub struct Sequencer<F> {
    pub acks: Acks,
    policy: Policy,
    memory: usize,
    intake: Intake<F>,
    /// Whole transactions that are not committed here, in commit order.
    queue: VecDeque<Transaction<F>>,
    /// How many of them are in the open batch.
    applied: usize,
    /// The bytes of the others, and the changes of all.
    waiting_bytes: u64,
    queued_changes: u64,
    state: State,
    precautions: Precautions,
    /// The end of the last transaction that is committed here, or needed no applying.
    done: Lsn,
    /// The publisher has said that it has sent every commit before this.
    idle_at: Lsn,
    /// Helpers have been offered the transactions before this.
    offered_until: Lsn,
    /// The last transaction whose early apply was given up, and when.
    given_up: Option<(u32, Instant)>,
    /// Bytes of the current transaction that have been applied since the last `Flush`.
    unflushed: u64,
    has_yielded: bool,
    newest: Option<i64>,
}

impl<F: File> Sequencer<F> {
    /// `start` is stored already. `memory` bounds the bytes held.
    pub fn new(policy: Policy, start: Lsn, memory: usize, now: Instant) -> Sequencer<F> {
        Sequencer {
            acks: Acks::new(start, now),
            policy,
            memory,
            intake: Intake::new(memory / 2),
            queue: VecDeque::new(),
            applied: 0,
            waiting_bytes: 0,
            queued_changes: 0,
            state: State::Between,
            precautions: Precautions::default(),
            done: start,
            idle_at: start,
            offered_until: start,
            given_up: None,
            unflushed: 0,
            has_yielded: false,
            newest: None,
        }
    }

    pub fn set_memory(&mut self, memory: usize) {
        self.memory = memory;
        self.intake.spill_at = memory / 2;
    }

    /// Takes the payload of one data frame.
    #[inline]
    pub fn receive(&mut self, payload: &[u8], lsn: Lsn, sent_at: i64) -> Result<(), Malformed> {
        if self.policy.is_raw {
            return self.intake.raw(payload, lsn, sent_at).map(|whole| self.enqueue(whole));
        }
        let mut take = |message: &[u8]| self.intake.pgoutput(message).map(|whole| self.enqueue(whole));
        match payload.split_first() {
            Some((&frame::PACKED, messages)) => frame::unpack(messages).try_for_each(|message| take(message?)),
            _ => take(payload),
        }
    }

    #[inline]
    fn enqueue(&mut self, whole: Option<Transaction<F>>) {
        if let Some(transaction) = whole {
            self.waiting_bytes += weight(&transaction);
            self.queued_changes += transaction.body.changes;
            self.newest = Some(transaction.commit.commit_time);
            self.queue.push_back(transaction);
        }
    }

    pub fn keepalive(&mut self, lsn: Lsn) {
        if self.intake.is_between_transactions() {
            self.idle_at = self.idle_at.max(lsn);
        }
    }

    /// Every transaction that commits before this has been received whole.
    pub fn received_until(&self) -> Lsn {
        self.queue.iter().map(|whole| whole.commit.end_lsn).fold(self.done.max(self.idle_at), Lsn::max)
    }

    /// Forgets what has been received in part. Another sender takes over, from the position that is returned.
    pub fn hand_over(&mut self) -> Lsn {
        self.intake = Intake::new(self.memory / 2);
        self.has_yielded = false;
        self.state = match self.state {
            State::Early { .. } => State::Abandoned,
            State::Applying { .. } if self.applied == self.queue.len() => State::Abandoned,
            State::Paused(_) => State::Between,
            state => state,
        };
        self.received_until()
    }

    /// `None` when there is nothing to do until more has arrived or the conditions have changed, and now and then within
    /// a long transaction: see [`Sequencer::has_work`].
    #[inline]
    pub fn next(&mut self, conditions: &Conditions) -> Option<Step<'_>> {
        if std::mem::take(&mut self.has_yielded) {
            return None;
        }
        match self.state {
            State::Applying { cursor, mode } => self.go_on(cursor, mode),
            State::Early { .. } => self.go_on_early(conditions),
            State::Abandoned => {
                self.state = State::Between;
                Some(Step::RollBack)
            }
            State::BatchEnded if self.applied > 0 => Some(self.commit()),
            State::Between | State::BatchEnded | State::Paused(_) => self.start(conditions),
        }
    }

    fn commit(&mut self) -> Step<'static> {
        self.state = State::BatchEnded;
        let last = &self.queue[self.applied - 1];
        let commit = Commit { end_lsn: last.commit.end_lsn.max(self.done), ..last.commit };
        if last.two_phase == Some(Stage::ToPrepare) { Step::Prepare(commit) } else { Step::Commit(commit) }
    }

    #[inline]
    fn start(&mut self, conditions: &Conditions) -> Option<Step<'_>> {
        self.state = State::Between;
        let is_whole = self.applied < self.queue.len();
        let next = match self.queue.get(self.applied) {
            Some(Transaction { xid, commit, .. }) => {
                Some(Begin { commit_lsn: commit.commit_lsn, commit_time: commit.commit_time, xid: *xid })
            }
            None => self.intake.arriving().filter(|(_, body)| self.is_large(body)).map(|(begin, _)| begin),
        };
        let stage = self.queue.get(self.applied).and_then(|next| next.two_phase.as_ref());
        let is_ordinary = stage.is_none();
        let phase = stage.and_then(Stage::phase);
        let needs_settling = stage.is_some_and(Stage::needs_settling);
        let is_passed_over = stage.is_some_and(Stage::is_passed_over);
        // A rollback changes no row, and has no start that could be acknowledged while it waits.
        let must_wait =
            !stage.is_some_and(Stage::is_rollback) && next.is_some_and(|begin| self.must_wait(begin, conditions));
        let joins_batch = is_whole
            && is_ordinary
            && !must_wait
            && next.is_some_and(|begin| !self.precautions.starts_batch(begin.commit_lsn));
        if self.applied > 0 && !joins_batch {
            return Some(self.commit());
        }
        let Some(begin) = next else {
            self.acks.passed(self.idle_at);
            return self.start_early(conditions);
        };
        if must_wait {
            self.state = State::Paused(begin);
            if !self.policy.is_raw {
                self.acks.passed(begin.commit_lsn);
            }
            return None;
        }
        let mode = if is_passed_over { Mode::PassOver } else { self.mode(begin.commit_lsn) };
        if needs_settling {
            return self.settle(mode);
        }
        let is_gated = conditions.hold.is_some() || self.policy.delay > 0;
        if self.policy.has_helpers
            && is_whole
            && is_ordinary
            && !is_gated
            && mode == Mode::Optimistic
            && begin.commit_lsn >= self.offered_until
        {
            return Some(Step::Offer);
        }
        self.state = State::Applying { cursor: Cursor::default(), mode };
        self.unflushed = 0;
        let origin = self.body()?.origin.as_deref();
        let Begin { xid, commit_lsn, commit_time } = begin;
        Some(Step::Begin(Source { xid, at: commit_lsn.into(), commit_time, origin, mode, phase }))
    }

    fn is_large(&self, body: &Body<F>) -> bool {
        body.spool.size() >= LARGE.min(self.memory / 4) as u64
    }

    #[inline]
    fn must_wait(&self, begin: Begin, conditions: &Conditions) -> bool {
        conditions.hold.is_some_and(|at| begin.commit_lsn >= at)
            || self.policy.delay > 0 && begin.commit_time.saturating_add(self.policy.delay) > conditions.clock
    }

    #[inline]
    fn mode(&mut self, lsn: Lsn) -> Mode {
        let in_batch = self.applied.checked_sub(1).map(|last| self.queue[last].commit.end_lsn);
        if lsn < self.done || Some(lsn) < in_batch {
            return Mode::PassOver;
        }
        if self.policy.skip == Some(lsn) {
            return Mode::Skip;
        }
        if self.policy.one_by_one {
            self.precautions.go_row_by_row_through(lsn);
        }
        self.precautions.mode(lsn)
    }

    /// That of the transaction which is being applied, or is about to be.
    #[inline]
    fn body(&mut self) -> Option<&mut Body<F>> {
        match self.queue.get_mut(self.applied) {
            Some(transaction) => Some(&mut transaction.body),
            None => self.intake.unfinished(),
        }
    }

    #[inline]
    fn go_on(&mut self, mut cursor: Cursor, mode: Mode) -> Option<Step<'_>> {
        if self.unflushed >= TURN {
            self.has_yielded = true;
            return self.flush();
        }
        let before = cursor.offset;
        if self.body()?.advance(&mut cursor) {
            self.unflushed += cursor.offset - before;
            self.state = State::Applying { cursor, mode };
            return self.body()?.message(cursor).map(Step::Apply);
        }
        let Some(transaction) = self.queue.get(self.applied) else { return self.flush() };
        // One that has a file should not keep it, nor be read from it again, for the sake of those that follow.
        let ends_batch = self.policy.one_by_one
            || mode == Mode::Park
            || transaction.two_phase == Some(Stage::ToPrepare)
            || transaction.body.spool.in_memory().is_none();
        self.waiting_bytes -= weight(transaction);
        self.applied += 1;
        self.state = if ends_batch { State::BatchEnded } else { State::Between };
        Some(Step::End)
    }

    fn flush(&mut self) -> Option<Step<'static>> {
        (std::mem::take(&mut self.unflushed) > 0).then_some(Step::Flush)
    }

    fn allows_early(&self, conditions: &Conditions) -> bool {
        let Policy { delay, skip, one_by_one, .. } = self.policy;
        delay == 0
            && !one_by_one
            && skip.is_none_or(|lsn| lsn < self.done)
            && conditions.hold.is_none()
            && !conditions.forbids_early
    }

    fn start_early(&mut self, conditions: &Conditions) -> Option<Step<'_>> {
        let (xid, body) = self.intake.only_streamed()?;
        let is_discouraged = self.given_up.is_some_and(|(last, at)| last == xid || conditions.now - at < EARLY_BACKOFF);
        if is_discouraged || body.changes == 0 || !self.allows_early(conditions) {
            return None;
        }
        self.state = State::Early { cursor: Cursor::default(), xid, heard_at: conditions.now };
        self.unflushed = 0;
        let at = CommitAt::InProgress;
        let origin = body.origin.as_deref();
        Some(Step::Begin(Source {
            xid,
            at,
            commit_time: conditions.clock,
            origin,
            mode: Mode::Optimistic,
            phase: None,
        }))
    }

    fn go_on_early(&mut self, conditions: &Conditions) -> Option<Step<'_>> {
        let State::Early { mut cursor, xid, heard_at } = self.state else { return None };
        let is_next = match self.queue.front() {
            Some(first) => first.two_phase.is_none() && first.xid == xid && first.commit.commit_lsn >= self.done,
            None => self.intake.only_streamed().is_some_and(|(other, _)| other == xid),
        };
        if !is_next || !self.allows_early(conditions) {
            return Some(self.give_up_early(xid, conditions.now));
        }
        if let Some(first) = self.queue.front() {
            self.state = State::Applying { cursor, mode: Mode::Optimistic };
            return Some(Step::Confirm(first.commit));
        }
        let before = cursor.offset;
        self.has_yielded = self.unflushed >= TURN;
        if !self.has_yielded && self.body()?.advance(&mut cursor) {
            self.unflushed += cursor.offset - before;
            self.state = State::Early { cursor, xid, heard_at: conditions.now };
            return self.body()?.message(cursor).map(Step::Apply);
        }
        if self.intake.is_between_transactions() && conditions.now - heard_at > EARLY_PATIENCE {
            return Some(self.give_up_early(xid, conditions.now));
        }
        self.acks.passed(self.idle_at);
        self.flush()
    }

    fn give_up_early(&mut self, xid: u32, now: Instant) -> Step<'static> {
        self.given_up = Some((xid, now));
        self.state = State::Between;
        Step::RollBack
    }

    /// Has the batch committed before any further transaction. False if it holds none, and so goes on as it is.
    pub fn end_batch(&mut self) -> bool {
        if self.applied > 0 {
            self.state = State::BatchEnded;
        }
        self.applied > 0
    }

    /// `local` is the end of the commit record, or `None` if there was nothing to write.
    pub fn committed(&mut self, position: Lsn, local: Option<Lsn>, now: Instant) {
        self.done = self.done.max(position);
        match local {
            Some(local) => self.acks.committed(position, local, now),
            None => self.acks.passed(position),
        }
        for transaction in self.queue.drain(..std::mem::take(&mut self.applied)) {
            self.queued_changes -= transaction.body.changes;
        }
    }

    /// The transactions after the open batch, as far as they need nothing but their changes written.
    pub fn shareable(&self) -> impl Iterator<Item = &Transaction<F>> {
        let mut through =
            self.applied.checked_sub(1).map_or(self.done, |last| self.queue[last].commit.end_lsn.max(self.done));
        self.queue.range(self.applied..).take_while(move |Transaction { commit, two_phase, .. }| {
            let is_new = commit.commit_lsn >= std::mem::replace(&mut through, commit.end_lsn);
            is_new && two_phase.is_none() && self.policy.skip != Some(commit.commit_lsn)
        })
    }

    /// The first `looked_at` of [`Sequencer::shareable`] are not to be offered again. `committed` is the position that
    /// helpers have stored, and the end of that commit record.
    pub fn shared(&mut self, looked_at: usize, committed: Option<(Lsn, Lsn)>, now: Instant) {
        let last = self.queue[self.applied + looked_at.max(1) - 1].commit;
        self.offered_until = last.end_lsn.max(Lsn(last.commit_lsn.0.saturating_add(1)));
        if let Some((position, local)) = committed {
            self.applied = self.queue.iter().take(looked_at).take_while(|one| one.commit.end_lsn <= position).count();
            self.waiting_bytes -= self.queue.range(..self.applied).map(weight).sum::<u64>();
            self.committed(position, Some(local), now);
        }
    }

    /// The message of the last `Apply`, if its transaction is still being applied.
    pub fn last_message(&mut self) -> Option<&[u8]> {
        let State::Applying { cursor, .. } = self.state else { return None };
        self.body()?.message(cursor)
    }

    /// The local transaction has been rolled back after an error in the last step.
    pub fn failed(&mut self, fault: Fault, now: Instant) -> Recovery {
        let state = std::mem::replace(&mut self.state, State::Between);
        let in_batch = std::mem::take(&mut self.applied);
        self.has_yielded = false;
        self.waiting_bytes += self.queue.range(..in_batch).map(weight).sum::<u64>();
        if let State::Early { xid, .. } = state {
            self.given_up = Some((xid, now));
            return Recovery::Retry;
        }
        if let Some(first) = self.queue.front_mut()
            && first.two_phase == Some(Stage::ToPrepare)
            && fault != Fault::Transient
            && self.precautions.mode(first.commit.commit_lsn) == Mode::RowByRow
        {
            first.two_phase = Some(Stage::Stored);
            return Recovery::Defer(first.xid);
        }
        let commits: Vec<Lsn> = self.received().collect();
        let Some(&latest) = commits.iter().max() else { return Recovery::Stop };
        let is_within_last = matches!(state, State::Applying { .. });
        let commits = &commits[..in_batch + usize::from(is_within_last)];
        self.precautions.narrow(fault, Failed { commits, is_within_last, latest })
    }

    /// Takes back a [`Recovery::Park`], since the cause may have gone.
    pub fn try_again(&mut self) {
        self.precautions.forget_parking()
    }

    /// For when conflicts are expected: spares what has been received an optimistic run that would fail.
    pub fn go_row_by_row(&mut self) {
        // Recovery would take an optimistic run that is under way for a row-by-row one, and blame a mere conflict.
        if !self.is_at_rest() {
            return;
        }
        let latest = self.received().next_back();
        if let Some(latest) = latest {
            self.precautions.go_row_by_row_through(latest);
        }
    }

    /// The commits of the transactions that are not committed here, the arriving one included.
    fn received(&self) -> impl DoubleEndedIterator<Item = Lsn> + use<'_, F> {
        let arriving = self.intake.arriving().map(|(begin, _)| begin.commit_lsn);
        self.queue.iter().map(|transaction| transaction.commit.commit_lsn).chain(arriving)
    }

    /// Everything before this is committed here, or needs no applying.
    pub fn position(&self) -> Lsn {
        self.acks.positions().applied
    }

    /// No source transaction is applied in part, and no batch is open.
    pub fn is_at_rest(&self) -> bool {
        self.applied == 0 && !matches!(self.state, State::Applying { .. } | State::Early { .. } | State::Abandoned)
    }

    /// Whether there are steps to take although nothing more has arrived.
    pub fn has_work(&self) -> bool {
        matches!(self.state, State::Abandoned)
            || self.paused_at().is_none()
                && (self.applied < self.queue.len() || self.backlog() > 0 && !self.is_at_rest())
    }

    /// Bytes that could be applied and are not.
    pub fn backlog(&self) -> u64 {
        let arriving = self.intake.arriving().map_or(0, |(_, body)| body.spool.size());
        match self.state {
            State::Applying { cursor, .. } => self.waiting_bytes + arriving - cursor.offset,
            State::Early { cursor, .. } => {
                let streamed = self.intake.only_streamed().map_or(0, |(_, body)| body.spool.size());
                (self.waiting_bytes + arriving + streamed).saturating_sub(cursor.offset)
            }
            _ => self.waiting_bytes + arriving,
        }
    }

    /// Whether more may be received.
    pub fn has_room(&self) -> bool {
        self.paused_at().is_none() && self.backlog() < (self.memory / 4) as u64
    }

    /// The transaction that waits for its delay, or for a hold.
    pub fn paused_at(&self) -> Option<Begin> {
        match self.state {
            State::Paused(begin) => Some(begin),
            _ => None,
        }
    }

    /// No message of a transaction is awaited.
    pub fn is_between_transactions(&self) -> bool {
        self.intake.is_between_transactions()
    }

    /// Whether a transaction in progress has been streamed, which another sender would have to send anew.
    pub fn has_streamed(&self) -> bool {
        self.intake.has_streamed()
    }

    /// Changes that are received and not committed.
    pub fn depth(&self) -> u64 {
        let early = if matches!(self.state, State::Early { .. }) { self.intake.only_streamed() } else { None };
        let unfinished = self.intake.arriving().map(|(_, body)| body).or(early.map(|(_, body)| body));
        self.queued_changes + unfinished.map_or(0, |body| body.changes)
    }

    /// The commit time of the oldest transaction that is not committed here.
    pub fn oldest(&self) -> Option<i64> {
        let arriving = self.intake.arriving().map(|(begin, _)| begin.commit_time);
        self.queue.front().map(|first| first.commit.commit_time).or(arriving)
    }

    /// That of the latest to have arrived.
    pub fn newest(&self) -> Option<i64> {
        self.intake.arriving().map(|(begin, _)| begin.commit_time).or(self.newest)
    }
}

fn weight<F: File>(transaction: &Transaction<F>) -> u64 {
    transaction.body.spool.size() + OVERHEAD
}
