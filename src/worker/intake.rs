//! Turns what the publisher sends into whole transactions in commit order, for the pipeline.
//!
//! A large transaction is sent in blocks while it is still in progress, between others. Its blocks are spooled until
//! it commits. But while nothing else arrives, as in a bulk load, they go straight to the pipeline instead, and are
//! applied in the hope that it is the next to commit. If that hope fails, the work is rolled back and the blocks are
//! spooled after all. A raw stream says where a transaction commits only at its end, so it is spooled in the same way.
use crate::apply::IN_PROGRESS;
use crate::apply::pipeline::Pipeline;
use crate::apply::spool::Spool;
use crate::error::{Error, Result};
use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};
use stream::message::{self, Begin, Commit, Message};
use stream::{Lsn, frame};

const CHUNK: usize = 1 << 20;
/// Starts a marker in a spool, which says whose the following messages are.
const SUBTRANSACTION: u8 = b'x';
/// Work that is rolled back leaves dead rows, so after a failed hope there is a long wait before the next.
const DISCOURAGED_FOR: Duration = Duration::from_secs(600);

#[derive(Default)]
struct InProgress {
    spool: Spool,
    /// The subtransaction of the last message; 0 for the transaction itself.
    subxid: u32,
    aborted: HashSet<u32>,
}

/// A spooled transaction on its way to the pipeline.
struct Replay {
    transaction: InProgress,
    next_chunk: usize,
    commit: Commit,
}

#[derive(Default)]
pub struct Intake {
    in_progress: HashMap<u32, InProgress>,
    /// The transaction whose block is arriving.
    block: Option<u32>,
    /// The transaction that is being applied in hope, and when it was last heard of.
    hope: Option<(u32, Instant)>,
    discouraged_at: Option<Instant>,
    replay: Option<Replay>,
    /// Messages that wait for the replay, or for the pipeline to be drained.
    deferred: Vec<u8>,
    scratch: Vec<u8>,
}

impl Intake {
    /// No more may be taken until `resume` has finished.
    pub fn is_busy(&self) -> bool {
        self.replay.is_some() || !self.deferred.is_empty()
    }

    /// Neither a block nor a raw transaction is half received.
    pub fn is_between_transactions(&self) -> bool {
        self.block.is_none() && !self.is_busy()
    }

    pub fn hopes_since(&self) -> Option<Instant> {
        self.hope.map(|(_, heard)| heard)
    }

    #[inline]
    pub fn pgoutput(&mut self, payload: &[u8], pipeline: &mut Pipeline) -> Result {
        match payload.split_first() {
            Some((&frame::PACKED, messages)) => self.packed(messages, pipeline),
            _ => self.message(payload, pipeline),
        }
    }

    fn packed(&mut self, messages: &[u8], pipeline: &mut Pipeline) -> Result {
        for message in frame::unpack(messages) {
            if self.is_busy() { frame::pack(&mut self.deferred, message?) } else { self.message(message?, pipeline)? }
        }
        Ok(())
    }

    #[inline]
    fn message(&mut self, bytes: &[u8], pipeline: &mut Pipeline) -> Result {
        match (bytes.first(), self.block) {
            (Some(b'S' | b'E' | b'c' | b'A'), _) => self.control(Message::parse(bytes)?, pipeline),
            (Some(&message::SQL), _) => {
                Err(stream::Malformed::Unknown { what: "pgoutput message", tag: message::SQL }.into())
            }
            (_, Some(xid)) => self.streamed(xid, bytes, pipeline),
            (_, None) => {
                if self.hope.is_some() {
                    self.give_up_hope(pipeline);
                }
                pipeline.push(bytes)
            }
        }
    }

    fn streamed(&mut self, xid: u32, bytes: &[u8], pipeline: &mut Pipeline) -> Result {
        let subxid = message::strip_subxid(bytes, &mut self.scratch)?.filter(|&subxid| subxid != xid).unwrap_or(0);
        if !b"IUDTRYMO".contains(&self.scratch[0]) {
            return Err(Error::protocol("a message that has no place in a streamed block"));
        }
        if self.hope.is_some() && subxid == 0 {
            return pipeline.push(&self.scratch);
        }
        self.give_up_hope(pipeline);
        let transaction = self.in_progress.entry(xid).or_default();
        if std::mem::replace(&mut transaction.subxid, subxid) != subxid {
            transaction.spool.push(&[&[SUBTRANSACTION][..], &subxid.to_be_bytes()].concat());
        }
        spool(&mut transaction.spool, &self.scratch);
        Ok(())
    }

    fn control(&mut self, message: Message<'_>, pipeline: &mut Pipeline) -> Result {
        let hoped = self.hope.map(|(xid, _)| xid);
        let unknown = || Error::protocol("a streamed transaction that never began");
        match (message, self.block) {
            (Message::StreamStart { xid, first }, None) if hoped.is_some() || pipeline.arriving().is_none() => {
                if hoped != Some(xid) {
                    self.give_up_hope(pipeline);
                }
                let is_hopeful = self.in_progress.is_empty()
                    && self.discouraged_at.is_none_or(|then| then.elapsed() > DISCOURAGED_FOR);
                let is_hopeful = first && hoped.is_none() && is_hopeful && pipeline.may_speculate();
                if is_hopeful && !pipeline.is_empty() {
                    // It needs a local transaction of its own, so it waits until the session has drained the others.
                    frame::pack(&mut self.deferred, &Message::StreamStart { xid, first }.to_bytes());
                    return Ok(());
                }
                self.block = Some(xid);
                if is_hopeful {
                    self.hope = Some((xid, Instant::now()));
                    pipeline.push(
                        &Message::Begin(Begin { commit_lsn: IN_PROGRESS, commit_time: crate::pg::xact::now(), xid })
                            .to_bytes(),
                    )?;
                } else if first {
                    self.give_up_hope(pipeline);
                    self.in_progress.insert(xid, InProgress::default());
                } else if self.hope.is_none() && !self.in_progress.contains_key(&xid) {
                    return Err(unknown());
                }
            }
            (Message::StreamStop, Some(xid)) => {
                self.block = None;
                self.hope = self.hope.map(|(xid, _)| (xid, Instant::now()));
                if let Some(transaction) = self.in_progress.get_mut(&xid) {
                    transaction.spool.spill();
                    transaction.spool.memory = Vec::new();
                }
            }
            (Message::StreamAbort { xid, subxid }, None) if xid == subxid => {
                if hoped == Some(xid) {
                    self.give_up_hope(pipeline);
                }
                self.in_progress.remove(&xid);
            }
            (Message::StreamAbort { xid, subxid }, None) => {
                if let Some(transaction) = self.in_progress.get_mut(&xid) {
                    transaction.aborted.insert(subxid);
                }
            }
            (Message::StreamCommit { xid, commit }, None) => {
                if hoped == Some(xid) && pipeline.confirm(commit)? {
                    self.hope = None;
                    return Ok(());
                }
                self.give_up_hope(pipeline);
                let transaction = self.in_progress.remove(&xid).ok_or_else(unknown)?;
                self.begin_replay(xid, transaction, commit, pipeline)?;
            }
            _ => return Err(Error::protocol("a stream message out of order")),
        }
        Ok(())
    }

    /// Harmless if nothing is being applied in hope.
    pub fn give_up_hope(&mut self, pipeline: &mut Pipeline) {
        if let Some((xid, _)) = self.hope.take() {
            self.in_progress.insert(xid, InProgress { spool: pipeline.retract(), ..InProgress::default() });
            self.discouraged_at = Some(Instant::now());
        }
    }

    /// The position of a COMMIT message is the end of its commit record. Its time stands in for the commit's.
    pub fn raw(&mut self, statement: &[u8], lsn: Lsn, sent_at: i64, pipeline: &mut Pipeline) -> Result {
        match (statement, self.block) {
            (b"BEGIN;", None) => self.block = Some(0),
            (b"COMMIT;", Some(_)) => {
                self.block = None;
                let commit = Commit { commit_lsn: Lsn(lsn.0.saturating_sub(1)), end_lsn: lsn, commit_time: sent_at };
                let transaction = self.in_progress.remove(&0).unwrap_or_default();
                self.begin_replay(0, transaction, commit, pipeline)?;
            }
            (_, Some(_)) => {
                spool(&mut self.in_progress.entry(0).or_default().spool, &Message::Sql(statement).to_bytes())
            }
            (_, None) => return Err(Error::protocol("a statement outside BEGIN; and COMMIT;")),
        }
        Ok(())
    }

    fn begin_replay(
        &mut self,
        xid: u32,
        mut transaction: InProgress,
        commit: Commit,
        pipeline: &mut Pipeline,
    ) -> Result {
        pipeline.push(
            &Message::Begin(Begin { commit_lsn: commit.commit_lsn, commit_time: commit.commit_time, xid }).to_bytes(),
        )?;
        transaction.subxid = 0;
        self.replay = Some(Replay { transaction, next_chunk: 0, commit });
        self.resume(pipeline)
    }

    /// Passes on one more chunk.
    pub fn resume(&mut self, pipeline: &mut Pipeline) -> Result {
        let Some(Replay { transaction, next_chunk, commit }) = &mut self.replay else {
            let deferred = std::mem::take(&mut self.deferred);
            return self.packed(&deferred, pipeline);
        };
        for message in frame::unpack(&transaction.spool.read(*next_chunk)) {
            match message? {
                [SUBTRANSACTION, a, b, c, d] => transaction.subxid = u32::from_be_bytes([*a, *b, *c, *d]),
                // A transaction that was applied in hope has the Begin that it was given then.
                [b'B', ..] => {}
                message @ [b'R' | b'Y', ..] => pipeline.push(message)?,
                _ if transaction.aborted.contains(&transaction.subxid) => {}
                message => pipeline.push(message)?,
            }
        }
        *next_chunk += 1;
        if *next_chunk > transaction.spool.chunks() {
            pipeline.push(&Message::Commit(*commit).to_bytes())?;
            self.replay = None;
        }
        Ok(())
    }
}

fn spool(spool: &mut Spool, message: &[u8]) {
    spool.push(message);
    if spool.memory.len() >= CHUNK {
        spool.spill();
    }
}
