use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;
use stream::Lsn;
use stream::message::{Begin, Commit, Message};

/// What a stream does instead of serving its next transaction properly.
#[derive(Clone, Debug)]
pub enum Fault {
    /// Hangs up after this many bytes of it.
    Cut(usize),
    /// Goes silent, and stays connected.
    Stall,
    /// First sends every transaction that it still has, acknowledged or not.
    Resend,
    /// Sends this as the body of a CopyData message, after the transaction's first message.
    Frame(Vec<u8>),
    /// Sends an error with this SQLSTATE after the transaction's first message.
    Error(&'static str),
    /// Ends COPY BOTH in order.
    End,
}

#[derive(Clone, Debug, Default)]
pub struct Slot {
    pub confirmed: Lsn,
    pub active: bool,
}

#[derive(Clone)]
pub(crate) struct Transaction {
    pub commit: Lsn,
    pub end: Lsn,
    pub messages: Vec<Vec<u8>>,
}

pub struct Store {
    /// The version that it claims to be.
    pub major: u32,
    pub system_identifier: u64,
    pub timeline: u32,
    /// The content of the current timeline's history file.
    pub history: String,
    pub position: Lsn,
    pub slots: BTreeMap<String, Slot>,
    /// A client that is silent for this long is dropped.
    pub timeout: Duration,
    /// Each is used once, in order.
    pub faults: VecDeque<Fault>,
    /// Sent before the first change of each stream, as pgoutput does with Relation messages.
    pub announcements: Vec<Vec<u8>>,
    /// Keep transactions that every slot has acknowledged, for [`Fault::Resend`].
    pub keeps_all: bool,
    /// Every command received.
    pub commands: Vec<String>,
    /// Acknowledgements that went back, and were not taken.
    pub regressions: usize,
    pub(crate) transactions: VecDeque<Transaction>,
}

impl Default for Store {
    fn default() -> Store {
        Store {
            major: 15,
            system_identifier: 7_000_000_000_000_000_001,
            timeline: 1,
            history: String::new(),
            position: Lsn(1 << 24),
            slots: BTreeMap::new(),
            timeout: Duration::from_secs(60),
            faults: VecDeque::new(),
            announcements: Vec::new(),
            keeps_all: false,
            commands: Vec::new(),
            regressions: 0,
            transactions: VecDeque::new(),
        }
    }
}

impl Store {
    /// False if it exists.
    pub fn create_slot(&mut self, name: &str) -> bool {
        !self.slots.contains_key(name)
            && self.slots.insert(name.into(), Slot { confirmed: self.position, active: false }).is_none()
    }

    /// Adds a transaction of pgoutput messages, between a Begin and a Commit. Returns its end.
    pub fn commit(&mut self, changes: Vec<Vec<u8>>) -> Lsn {
        let (commit_lsn, end_lsn) = self.next_commit();
        let begin = Message::Begin(Begin { commit_lsn, commit_time: 0, xid: commit_lsn.0 as u32 }).to_bytes();
        self.commit_as_is(
            [vec![begin], changes, vec![Message::Commit(Commit { commit_lsn, end_lsn, commit_time: 0 }).to_bytes()]]
                .concat(),
        )
    }

    /// Adds a transaction of any format. Returns its end.
    pub fn commit_as_is(&mut self, messages: Vec<Vec<u8>>) -> Lsn {
        let (commit, end) = self.next_commit();
        self.position = end;
        self.transactions.push_back(Transaction { commit, end, messages });
        end
    }

    fn next_commit(&self) -> (Lsn, Lsn) {
        (Lsn(self.position.0 + 200), Lsn(self.position.0 + 256))
    }

    /// How many transactions it still has.
    pub fn retained(&self) -> usize {
        self.transactions.len()
    }

    pub(crate) fn acknowledge(&mut self, slot: &str, flushed: Lsn) {
        if flushed == Lsn::NONE {
            return;
        }
        match self.slots.get_mut(slot) {
            Some(slot) if flushed < slot.confirmed => self.regressions += 1,
            Some(slot) => slot.confirmed = flushed,
            None => {}
        }
        let needed = if self.keeps_all {
            Lsn::NONE
        } else {
            self.slots.values().map(|slot| slot.confirmed).min().unwrap_or_default()
        };
        self.transactions.retain(|transaction| transaction.commit >= needed);
    }
}
