//! Keeps the messages of the open local transaction, so that a batch that fails can be run again to find out why.
//!
//! A failure is narrowed in up to three runs: carefully, which settles conflicts and names the change at fault; then
//! with the transactions before that one committed on their own; then, if the policy allows, parking it. So whatever
//! happens, all earlier transactions are applied and none after.
use super::parallel::Helpers;
use super::spool::Spool;
use super::{Applier, IN_PROGRESS};
use crate::catalog::history;
use crate::catalog::subscription::{Format, OnConflict, OnError};
use crate::error::{Error, Kind, Result};
use crate::pg::{process, xact};
use crate::{retry, settings};
use stream::message::{Begin, Commit, Message, SQL};
use stream::{Lsn, frame};

/// Past this, a source transaction is written as it arrives, while the publisher sends the rest.
const LARGE: usize = 256 << 10;

pub struct Pipeline {
    pub applier: Applier,
    helpers: Helpers,
    /// The file holds only the start of a large transaction, which began the local one. Offsets are into the memory.
    log: Spool,
    /// The next chunk of the file to feed.
    chunk: usize,
    fed: usize,
    /// Where to feed from after a roll-back.
    restart: usize,
    /// Where the last whole transaction ends.
    whole: usize,
    /// The transaction that is arriving.
    arriving: Option<Begin>,
    last_begun: Lsn,
    changes: u64,
    changes_arriving: u64,
    /// The transaction at which `apply_delay` or a hold has stopped the feeding.
    pub paused_at: Option<Begin>,
    /// The source commit time of the oldest transaction in the log.
    pub oldest: i64,
    /// That of the newest that has arrived.
    pub newest: i64,
    idle_at: Lsn,
    /// The last batch had collisions, so the next probably has too.
    expects_collisions: bool,
}

impl Pipeline {
    pub fn new(applier: Applier) -> Pipeline {
        Pipeline {
            applier,
            helpers: Helpers::default(),
            log: Spool::default(),
            chunk: 0,
            fed: 0,
            restart: 0,
            whole: 0,
            arriving: None,
            last_begun: Lsn::NONE,
            changes: 0,
            changes_arriving: 0,
            paused_at: None,
            oldest: 0,
            newest: 0,
            idle_at: Lsn::NONE,
            expects_collisions: false,
        }
    }

    #[inline]
    pub fn push(&mut self, message: &[u8]) -> Result {
        match (message.first(), self.arriving) {
            (Some(b'I' | b'U' | b'D' | b'T' | &SQL), Some(_)) => self.changes_arriving += 1,
            (Some(b'B'), None) => {
                if let Message::Begin(begin) = Message::parse(message)? {
                    self.oldest = if self.is_empty() { begin.commit_time } else { self.oldest };
                    (self.arriving, self.last_begun, self.newest) = (Some(begin), begin.commit_lsn, begin.commit_time);
                }
            }
            (Some(b'C'), Some(_)) => {
                self.changes += std::mem::take(&mut self.changes_arriving);
                (self.arriving, self.whole) = (None, self.log.memory.len() + 4 + message.len());
            }
            (Some(b'O' | b'R' | b'Y' | b'M'), Some(_)) => {}
            (Some(b'R' | b'Y' | b'M'), None) => self.whole = self.log.memory.len() + 4 + message.len(),
            _ => {
                return Err(
                    Message::parse(message).map_or_else(Error::from, |_| Error::protocol("a message out of order"))
                );
            }
        }
        self.log.push(message);
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.log.memory.is_empty() && self.arriving.is_none()
    }

    pub fn arriving(&self) -> Option<Begin> {
        self.arriving
    }

    /// Changes received and not committed.
    pub fn depth(&self) -> u64 {
        self.changes + self.changes_arriving
    }

    /// Bytes not yet fed.
    pub fn backlog(&self) -> usize {
        self.log.memory.len() - self.fed
    }

    /// Whether a transaction still in progress may be applied, in the hope that it is the next to commit.
    pub fn may_speculate(&self) -> bool {
        let subscription = &self.applier.subscription;
        subscription.on_conflict != OnConflict::LatestWins
            && subscription.delay_micros == 0
            && subscription.skip_lsn < self.applier.position()
            && !settings::sync_mode()
            && self.hold().is_none()
    }

    /// The transaction in progress has committed. False if it has to be retracted all the same.
    pub fn confirm(&mut self, commit: Commit) -> Result<bool> {
        if !self.may_speculate() || commit.commit_lsn < self.applier.fed_through() {
            return Ok(false);
        }
        // A failure from here on is narrowed like any other, which needs the Begin to say where it commits.
        let begin = Begin {
            commit_lsn: commit.commit_lsn,
            commit_time: commit.commit_time,
            ..self.arriving.unwrap_or_default()
        };
        self.log.overwrite_first(&Message::Begin(begin).to_bytes());
        self.applier.confirm(begin);
        (self.last_begun, self.newest) = (commit.commit_lsn, commit.commit_time);
        self.push(&Message::Commit(commit).to_bytes()).map(|()| true)
    }

    /// The publisher has said that it has sent every commit before `lsn`.
    pub fn note_idle(&mut self, lsn: Lsn) {
        if self.arriving.is_none_or(|begin| begin.commit_lsn == IN_PROGRESS) {
            self.idle_at = self.idle_at.max(lsn);
        }
    }

    /// Undoes the transaction in progress, and gives its messages back, from the Begin on.
    pub fn retract(&mut self) -> Spool {
        xact::abort();
        self.applier.roll_back();
        (self.chunk, self.fed, self.restart, self.whole, self.arriving) = (0, 0, 0, 0, None);
        (self.changes, self.changes_arriving, self.last_begun) = (0, 0, Lsn::NONE);
        std::mem::take(&mut self.log)
    }

    fn hold(&self) -> Option<Lsn> {
        self.applier.subscription.key().with(|entry| (entry.hold.by != 0).then_some(entry.hold.at))
    }

    /// Commits every whole transaction, unless paused, and writes what has come of a large one.
    /// After an error, a transaction in progress is still in the log, to be retracted.
    pub fn drain(&mut self) -> Result {
        if self.expects_collisions && self.last_begun != IN_PROGRESS {
            self.applier.precautions.careful_through = self.last_begun;
        }
        let collisions = self.applier.batch.conflicts.collisions;
        let mut at_fault = Vec::new();
        while let Err(error) = xact::attempt(|| self.run(&mut at_fault)) {
            self.recover(error, &at_fault)?;
        }
        // A raw stream does not say where a commit record starts, so nothing is known to be passed while it is paused.
        let is_raw = self.applier.subscription.format == Format::Raw;
        self.applier
            .acks
            .passed(self.paused_at.map_or(self.idle_at, |begin| if is_raw { Lsn::NONE } else { begin.commit_lsn }));
        self.expects_collisions = ![0, collisions].contains(&self.applier.batch.conflicts.collisions);
        if self.applier.in_transaction() || self.applier.feeding().is_some() {
            if self.log.memory.len() >= settings::batch_memory() / 2
                && self.fed == self.log.memory.len()
                && self.restart == 0
            {
                xact::attempt(|| {
                    self.log.spill();
                    Ok(())
                })?;
                (self.chunk, self.fed) = (self.log.chunks(), 0);
            }
        } else if self.log.memory.capacity() > 16 << 20 && self.log.memory.len() < LARGE {
            self.log.memory.shrink_to(4 << 20);
        }
        Ok(())
    }

    fn run(&mut self, at_fault: &mut Vec<u8>) -> Result {
        at_fault.clear();
        self.paused_at = None;
        while self.chunk < self.log.chunks() {
            let chunk = self.log.read(self.chunk);
            frame::unpack(&chunk).try_for_each(|message| feed(&mut self.applier, message?, at_fault))?;
            self.chunk += 1;
        }
        if self.whole > self.fed {
            self.feed_until(self.whole, at_fault)?;
            self.applier.commit()?;
            self.applier.checkpoint();
            self.log.drop_file();
            self.log.memory.drain(..self.fed);
            (self.whole, self.chunk, self.fed, self.restart) = (self.whole - self.fed, 0, 0, 0);
            if self.whole == 0 {
                (self.changes, self.oldest) = (0, self.arriving.map_or(0, |begin| begin.commit_time));
            }
        }
        let is_large =
            self.applier.feeding().is_some() || self.log.memory.len() >= LARGE.min(settings::batch_memory() / 4);
        if self.whole == 0 && self.arriving.is_some() && is_large {
            self.feed_until(self.log.memory.len(), at_fault)?;
            self.applier.flush()?;
        }
        Ok(())
    }

    fn feed_until(&mut self, end: usize, at_fault: &mut Vec<u8>) -> Result {
        // Read once: whatever is in the log was committed before a hold that is set later could name a position.
        let (hold, delay) = (self.hold(), self.applier.subscription.delay_micros);
        let is_gated = hold.is_some() || delay > 0;
        let mut alone_until = if is_gated || self.applier.subscription.apply_workers == 1 { end } else { 0 };
        while self.fed < end {
            let message = frame::unpack(&self.log.memory[self.fed..end]).next().transpose()?.unwrap_or_default();
            if is_gated && let Ok(Message::Begin(begin)) = Message::parse(message) {
                let is_held = hold.is_some_and(|at| begin.commit_lsn >= at) && begin.commit_lsn != IN_PROGRESS;
                if is_held || delay > 0 && begin.commit_time.saturating_add(delay) > xact::now() {
                    (self.paused_at, self.oldest) = (Some(begin), begin.commit_time);
                    break;
                }
            }
            if self.fed >= alone_until && message[0] == b'B' {
                // What the helpers commit is then passed over here, like anything else that is applied already.
                alone_until = self.fed + self.helpers.share(&mut self.applier, &self.log.memory[self.fed..end])?;
            }
            feed(&mut self.applier, message, at_fault)?;
            self.fed += 4 + message.len();
            if message[0] == b'C' {
                process::check_interrupts();
                if self.log.chunks() > 0 {
                    self.applier.commit()?;
                    self.log.drop_file();
                    self.chunk = 0;
                }
                if !self.applier.in_transaction() {
                    self.applier.checkpoint();
                    self.restart = self.fed;
                }
            }
        }
        Ok(())
    }

    /// Prepares the next run, or gives up.
    fn recover(&mut self, error: Error, at_fault: &[u8]) -> Result {
        if self.last_begun == IN_PROGRESS || retry::passes_by_itself(&error) {
            return Err(error);
        }
        let applier = &mut self.applier;
        let (was_careful, holds_earlier_work, failing) =
            (applier.is_careful(), applier.holds_earlier_work(), applier.feeding());
        let error = if was_careful { applier.locate(error, at_fault) } else { error };
        let stopped = applier.roll_back();
        (self.chunk, self.fed) = (0, self.restart);
        let precautions = &mut applier.precautions;
        match failing {
            _ if precautions.careful_through < self.last_begun && !was_careful => {
                precautions.careful_through = self.last_begun
            }
            Some(lsn) if holds_earlier_work && precautions.isolate != lsn => {
                (precautions.isolate, precautions.park) = (lsn, None)
            }
            failing => {
                let subscription = &applier.subscription;
                if let Some(conflict) = stopped {
                    xact::transaction(|| history::record_conflict(subscription.id, &conflict))?;
                }
                let may_park =
                    subscription.on_error == OnError::Park && error.kind == Kind::Local && retry::is_about_data(&error);
                match failing {
                    Some(lsn) if may_park && (precautions.isolate != lsn || precautions.park.is_none()) => {
                        (precautions.isolate, precautions.park) = (lsn, Some(error))
                    }
                    _ => return Err(error),
                }
            }
        }
        Ok(())
    }
}

/// A careful run keeps the message in hand, since an error unwinds past it.
#[inline]
fn feed(applier: &mut Applier, message: &[u8], at_fault: &mut Vec<u8>) -> Result {
    if applier.is_careful() {
        at_fault.clear();
        at_fault.extend_from_slice(message);
    }
    applier.feed(message)
}
