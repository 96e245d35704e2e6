//! Puts what the publisher sends together into whole transactions, in commit order.
//!
//! A large transaction is streamed in blocks while it is still in progress, between others. Its blocks are kept until it
//! commits. A raw stream says where a transaction commits only at its end.
//!
//! What a subtransaction has streamed is never kept. If the publisher had spilled those changes before it streamed them, it
//! sends no word of their rollback, in every version from 14 to 18. The stream then has to start again without streaming.
use super::body::Body;
use super::two_phase::{Outcome, Stage};
use crate::message::{Begin, Commit, Content, Envelope, Message, Role, SQL, TwoPhase};
use crate::spool::File;
use crate::{Lsn, Malformed};
use std::collections::HashMap;

pub struct Transaction<F> {
    pub xid: u32,
    pub commit: Commit,
    pub body: Body<F>,
    pub two_phase: Option<Stage>,
}

impl<F> Transaction<F> {
    fn prepared(record: TwoPhase<'_>, body: Body<F>) -> Transaction<F> {
        let two_phase = Some(Stage::ToStore { gid: record.gid.into() });
        Transaction { xid: record.xid, commit: record.at, body, two_phase }
    }
}

/// What the next message belongs to.
enum Open<F> {
    Nothing,
    Transaction(Begin, Body<F>),
    /// The prepared transaction with this ID.
    Prepared(u32, Body<F>),
    /// A block of the streamed transaction with this ID.
    Block(u32),
    Raw(Body<F>),
}

pub(super) struct Intake<F> {
    open: Open<F>,
    streamed: HashMap<u32, Body<F>>,
    /// The one streamed transaction that may have messages in memory.
    latest_streamed: Option<u32>,
    /// Announcements that came between transactions, and so go with the next.
    preamble: Body<F>,
    /// A transaction is spilled whenever it has this much in memory.
    pub spill_at: usize,
}

type Received<F> = Result<Option<Transaction<F>>, Malformed>;

impl<F: File> Intake<F> {
    pub fn new(spill_at: usize) -> Intake<F> {
        Intake {
            open: Open::Nothing,
            streamed: HashMap::new(),
            latest_streamed: None,
            preamble: Body::default(),
            spill_at,
        }
    }

    pub fn is_between_transactions(&self) -> bool {
        matches!(self.open, Open::Nothing)
    }

    pub fn has_streamed(&self) -> bool {
        !self.streamed.is_empty()
    }

    /// The committed transaction of which a part has come.
    pub fn arriving(&self) -> Option<(Begin, &Body<F>)> {
        match &self.open {
            Open::Transaction(begin, body) => Some((*begin, body)),
            _ => None,
        }
    }

    /// The transaction in progress, if nothing else has been begun.
    pub fn only_streamed(&self) -> Option<(u32, &Body<F>)> {
        let is_alone = self.streamed.len() == 1 && matches!(self.open, Open::Nothing | Open::Block(_));
        if is_alone { self.streamed.iter().next().map(|(&xid, body)| (xid, body)) } else { None }
    }

    /// The body that `arriving`, or else `only_streamed`, gives.
    pub fn unfinished(&mut self) -> Option<&mut Body<F>> {
        match &mut self.open {
            Open::Transaction(_, body) => Some(body),
            _ => self.streamed.values_mut().next(),
        }
    }

    /// Returns the transaction that this message completes.
    #[inline]
    pub fn pgoutput(&mut self, bytes: &[u8]) -> Received<F> {
        match Envelope::parse(bytes, matches!(self.open, Open::Block(_)))? {
            Envelope::Content(content) => self.keep(content).map(|()| None),
            Envelope::Control(message) => self.control(message),
        }
    }

    /// The position of a COMMIT message is the end of its commit record. Its time stands in for the commit's.
    pub fn raw(&mut self, statement: &[u8], lsn: Lsn, sent_at: i64) -> Received<F> {
        match (statement, std::mem::replace(&mut self.open, Open::Nothing)) {
            (b"BEGIN;", Open::Nothing) => self.open = Open::Raw(Body::default()),
            (b"COMMIT;", Open::Raw(body)) => {
                let commit = Commit { commit_lsn: Lsn(lsn.0.saturating_sub(1)), end_lsn: lsn, commit_time: sent_at };
                return Ok(Some(Transaction { xid: 0, commit, body, two_phase: None }));
            }
            (_, open @ Open::Raw(_)) => {
                self.open = open;
                self.keep(Content { role: Role::Change, subxid: None, tag: SQL, fields: statement })?;
            }
            _ => return Err(Malformed::OutOfOrder("a statement outside BEGIN; and COMMIT;")),
        }
        Ok(None)
    }

    #[inline]
    fn open_body(&mut self) -> Option<&mut Body<F>> {
        match &mut self.open {
            Open::Nothing => None,
            Open::Transaction(_, body) | Open::Prepared(_, body) | Open::Raw(body) => Some(body),
            Open::Block(xid) => self.streamed.get_mut(xid),
        }
    }

    #[inline]
    fn keep(&mut self, content: Content<'_>) -> Result<(), Malformed> {
        if matches!(self.open, Open::Block(xid) if content.subxid != Some(xid)) {
            return Err(Malformed::StreamedSubtransaction);
        }
        let spill_at = self.spill_at;
        let body = match (self.open_body(), content.role) {
            (Some(body), _) => body,
            (None, Role::Announcement) => &mut self.preamble,
            (None, Role::Logical) => return Ok(()),
            (None, Role::Change) => return Err(Malformed::OutOfOrder("a change outside any transaction")),
        };
        body.push(content);
        if body.spool.memory_size() >= spill_at {
            body.spool.spill();
        }
        Ok(())
    }

    /// An error leaves all as it was, so what has arrived whole can still be applied.
    fn control(&mut self, message: Message<'_>) -> Received<F> {
        let never_began = Malformed::OutOfOrder("a streamed transaction that never began");
        match (message, &mut self.open) {
            (Message::Begin(begin), Open::Nothing) => {
                self.turn_to(None);
                self.open = Open::Transaction(begin, std::mem::take(&mut self.preamble));
            }
            (Message::Commit(commit), Open::Transaction(begin, body)) if commit.commit_lsn == begin.commit_lsn => {
                let transaction = Transaction { xid: begin.xid, commit, body: std::mem::take(body), two_phase: None };
                self.open = Open::Nothing;
                return Ok(Some(transaction));
            }
            (Message::BeginPrepare(record), Open::Nothing) => {
                self.turn_to(None);
                self.open = Open::Prepared(record.xid, std::mem::take(&mut self.preamble));
            }
            (Message::Prepare(record), Open::Prepared(xid, body)) if record.xid == *xid => {
                let transaction = Transaction::prepared(record, std::mem::take(body));
                self.open = Open::Nothing;
                return Ok(Some(transaction));
            }
            (Message::StreamPrepare(record), Open::Nothing) => {
                return Ok(Some(Transaction::prepared(record, self.streamed.remove(&record.xid).ok_or(never_began)?)));
            }
            (Message::CommitPrepared(record), Open::Nothing) => return Ok(Some(self.finish(record, Outcome::Commit))),
            (Message::RollbackPrepared(record), Open::Nothing) => {
                return Ok(Some(self.finish(record, Outcome::Rollback)));
            }
            (Message::Origin { name }, Open::Transaction(..) | Open::Prepared(..) | Open::Block(_)) => {
                self.open_body().into_iter().for_each(|body| body.origin = Some(name.to_vec()));
            }
            (Message::StreamStart { xid, first }, Open::Nothing) => {
                match (first, self.streamed.contains_key(&xid)) {
                    (true, false) => drop(self.streamed.insert(xid, Body::default())),
                    (true, true) => return Err(Malformed::OutOfOrder("a streamed transaction that began twice")),
                    (false, false) => return Err(never_began),
                    (false, true) => {}
                }
                self.turn_to(Some(xid));
                self.open = Open::Block(xid);
            }
            (Message::StreamStop, Open::Block(_)) => self.open = Open::Nothing,
            (Message::StreamAbort { xid, subxid }, Open::Nothing) if xid == subxid => drop(self.streamed.remove(&xid)),
            (Message::StreamAbort { .. }, Open::Nothing) => {}
            (Message::StreamCommit { xid, commit }, Open::Nothing) => {
                let body = self.streamed.remove(&xid).ok_or(never_began)?;
                return Ok(Some(Transaction { xid, commit, body, two_phase: None }));
            }
            _ => return Err(Malformed::OutOfOrder("a message out of order")),
        }
        Ok(None)
    }

    fn finish(&mut self, record: TwoPhase<'_>, outcome: Outcome) -> Transaction<F> {
        // After a reconnection, a publisher that is short of memory may stream again what it has sent as prepared.
        self.streamed.remove(&record.xid);
        Transaction {
            xid: record.xid,
            commit: record.at,
            body: Body::default(),
            two_phase: Some(Stage::ToFinish(outcome)),
        }
    }

    /// There may be any number of transactions in progress, so only one at a time has memory.
    fn turn_to(&mut self, streamed: Option<u32>) {
        let before = std::mem::replace(&mut self.latest_streamed, streamed);
        if before != streamed
            && let Some(body) = before.and_then(|xid| self.streamed.get_mut(&xid))
        {
            body.spool.shelve();
        }
    }
}
