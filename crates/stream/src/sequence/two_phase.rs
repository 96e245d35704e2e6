//! Transactions that the publisher prepares, and finishes later.
//!
//! The publisher sends their changes once, when they are prepared. So they are first stored, and only then applied and
//! prepared here. That second step may fail, or be rolled back at any time: a transaction that is no longer prepared here
//! when it commits is applied from what was stored, at its place in commit order, like any other.
use super::body::Body;
use super::{Mode, Sequencer, Step, weight};
use crate::message::{Commit, Envelope};
use crate::spool::File;
use crate::{Lsn, Malformed};

/// What is next for a record of two-phase commit.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Stage {
    ToStore {
        gid: Box<[u8]>,
    },
    ToPrepare,
    /// It is not to be prepared here.
    Stored,
    ToFinish(Outcome),
    /// Nothing of it is prepared here, and its body is what is left to apply.
    Finished(Outcome),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Commit,
    Rollback,
}

/// What a source transaction is to two-phase commit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// It is alone in its batch, which ends with [`Step::Prepare`]. Its position is that of its PREPARE.
    First,
    /// What was stored of it has to go in the same batch, whatever the mode.
    Second,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ToStore<'a> {
    pub xid: u32,
    pub prepare: Commit,
    pub gid: &'a [u8],
    pub origin: Option<&'a [u8]>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ToFinish {
    pub xid: u32,
    pub at: Commit,
    /// A commit that is skipped, or applied already, counts as a rollback.
    pub outcome: Outcome,
}

/// Takes the stored messages of a transaction that has committed.
pub struct Loader<F> {
    body: Body<F>,
    spill_at: usize,
}

impl<F: File> Loader<F> {
    pub fn set_origin(&mut self, origin: Option<Vec<u8>>) {
        self.body.origin = origin;
    }

    pub fn push(&mut self, message: &[u8]) -> Result<(), Malformed> {
        let Envelope::Content(content) = Envelope::parse(message, false)? else {
            return Err(Malformed::OutOfOrder("a stored message that is no change"));
        };
        self.body.push(content);
        if self.body.spool.memory_size() >= self.spill_at {
            self.body.spool.spill();
        }
        Ok(())
    }
}

impl Stage {
    /// Whether [`Sequencer::settle`] has to come before it is applied.
    pub(super) fn needs_settling(&self) -> bool {
        matches!(self, Stage::ToStore { .. } | Stage::ToFinish(_))
    }

    pub(super) fn is_rollback(&self) -> bool {
        matches!(self, Stage::ToFinish(Outcome::Rollback) | Stage::Finished(Outcome::Rollback))
    }

    pub(super) fn is_passed_over(&self) -> bool {
        *self == Stage::Stored || self.is_rollback()
    }

    pub(super) fn phase(&self) -> Option<Phase> {
        match self {
            Stage::ToPrepare => Some(Phase::First),
            Stage::Finished(_) => Some(Phase::Second),
            _ => None,
        }
    }
}

/// All of these are about the first transaction of the queue, and no batch is open.
impl<F: File> Sequencer<F> {
    pub(super) fn settle(&mut self, mode: Mode) -> Option<Step<'_>> {
        let first = self.queue.front()?;
        let xid = first.xid;
        match first.two_phase.as_ref()? {
            Stage::ToStore { gid } => {
                Some(Step::Store(ToStore { xid, prepare: first.commit, gid, origin: first.body.origin.as_deref() }))
            }
            _ => {
                let is_dropped = matches!(mode, Mode::PassOver | Mode::Skip);
                let outcome = if is_dropped { Outcome::Rollback } else { Outcome::Commit };
                Some(Step::Finish(ToFinish { xid, at: first.commit, outcome }))
            }
        }
    }

    /// The messages to store, for [`Step::Store`].
    pub fn each_message<E>(&mut self, mut take: impl FnMut(&[u8]) -> Result<(), E>) -> Result<(), E> {
        let Some(first) = self.queue.front_mut() else { return Ok(()) };
        let mut cursor = Default::default();
        while first.body.advance(&mut cursor) {
            first.body.message(cursor).map_or(Ok(()), &mut take)?;
        }
        Ok(())
    }

    /// What was stored has been committed.
    pub fn stored(&mut self) {
        // One that was prepared before the stream began comes just before its commit, with its old position.
        let is_new = |lsn: Lsn| lsn >= self.done && self.policy.skip != Some(lsn);
        let prepares = self.policy.prepares && self.queue.front().is_some_and(|first| is_new(first.commit.commit_lsn));
        if let Some(first) = self.queue.front_mut() {
            first.two_phase = Some(if prepares { Stage::ToPrepare } else { Stage::Stored });
        }
    }

    pub fn loader(&self) -> Loader<F> {
        Loader { body: Body::default(), spill_at: self.intake.spill_at }
    }

    /// Answers [`Step::Finish`], with what is left to apply.
    pub fn finished(&mut self, loaded: Loader<F>) {
        let Some(first) = self.queue.front_mut() else { return };
        let Some(Stage::ToFinish(outcome)) = first.two_phase else { return };
        self.waiting_bytes -= weight(first);
        first.body = loaded.body;
        first.two_phase = Some(Stage::Finished(outcome));
        self.waiting_bytes += weight(first);
        self.queued_changes += first.body.changes;
    }
}
