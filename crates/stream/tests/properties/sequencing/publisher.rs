//! Decodes the log into what a walsender sends on one connection.
use super::history::{History, Record, RowId, start_of};
use std::collections::{BTreeSet, HashMap, VecDeque};
use stream::Lsn;
use stream::message::{Begin, Commit, Message, Relation};
use stream::ranges::Range;
use stream::tuple::{Change, Tuple, Value};

pub enum Sent {
    Data(Vec<u8>),
    Keepalive(Lsn),
}

/// A transaction in progress.
#[derive(Default)]
struct Pending {
    /// The rows that are not sent yet, each with its subtransaction.
    rows: Vec<(u32, RowId)>,
    is_streamed: bool,
    announced: BTreeSet<u32>,
}

struct Decoder<'a> {
    history: &'a History,
    /// A table is announced once, so an announcement that is lost shows at the table's next row.
    announced: BTreeSet<u32>,
    /// Each with the end of the record that gave rise to it.
    sent: VecDeque<(Lsn, Sent)>,
    reached: Lsn,
}

/// Leaves out what commits before `start`. Each item comes with how far the log had been read by then.
pub fn stream(history: &History, start: Lsn, streams: bool) -> VecDeque<(Lsn, Sent)> {
    decode(history, start, None, streams)
}

/// What the SQL functions return. They stop after the record that reaches the range's end.
pub fn range(history: &History, range: Range) -> VecDeque<(Lsn, Sent)> {
    let mut sent = decode(history, range.from, Some(range.upto), range.streams);
    sent.retain(|(_, item)| matches!(item, Sent::Data(_)));
    sent
}

fn decode(history: &History, start: Lsn, upto: Option<Lsn>, streams: bool) -> VecDeque<(Lsn, Sent)> {
    let mut decoder = Decoder { history, announced: BTreeSet::new(), sent: VecDeque::new(), reached: start };
    let mut in_progress: HashMap<u32, Pending> = HashMap::new();
    for (id, &(xid, record)) in history.log.iter().enumerate() {
        // A page's header may lie between two records, so that one more is read.
        if upto.is_some_and(|upto| start_of(id).0 >= upto.0 + 24) {
            break;
        }
        let is_sent = start_of(id) >= start;
        let pending = in_progress.entry(xid).or_default();
        decoder.reached = start_of(id + 1);
        match record {
            Record::Write { subxid, .. } => pending.rows.push((subxid, id)),
            Record::Abort { subxid } => {
                pending.rows.retain(|&(owner, _)| owner != subxid);
                // That of a subtransaction may be left out.
                if pending.is_streamed && (subxid == xid || id % 2 == 0) {
                    decoder.send(Message::StreamAbort { xid, subxid });
                }
            }
            _ if !is_sent => {}
            Record::Overflow if !streams => {}
            Record::Overflow => decoder.block(xid, pending),
            Record::Commit(commit) => decoder.commit(xid, commit, pending),
        }
        if is_sent {
            decoder.keepalive();
        }
    }
    decoder.keepalive();
    decoder.sent
}

impl Decoder<'_> {
    fn send(&mut self, message: Message<'_>) {
        self.sent.push_back((self.reached, Sent::Data(message.to_bytes())));
    }

    fn keepalive(&mut self) {
        self.sent.push_back((self.reached, Sent::Keepalive(self.reached)));
    }

    fn block(&mut self, xid: u32, pending: &mut Pending) {
        self.send(Message::StreamStart { xid, first: !pending.is_streamed });
        pending.is_streamed = true;
        for (subxid, id) in pending.rows.drain(..) {
            let is_new = pending.announced.insert(self.history.row(id).table);
            self.row(id, is_new, Some(subxid));
        }
        self.send(Message::StreamStop);
    }

    fn commit(&mut self, xid: u32, commit: Commit, pending: &mut Pending) {
        if pending.is_streamed {
            self.block(xid, pending);
            self.announced.append(&mut pending.announced);
            return self.send(Message::StreamCommit { xid, commit });
        }
        self.send(Message::Begin(Begin { commit_lsn: commit.commit_lsn, commit_time: commit.commit_time, xid }));
        // It names a position past a transaction that has yet to arrive, and must not be believed.
        self.keepalive();
        for (_, id) in pending.rows.drain(..) {
            let is_new = self.announced.insert(self.history.row(id).table);
            self.row(id, is_new, None);
        }
        self.send(Message::Commit(commit));
    }

    fn row(&mut self, id: RowId, needs_announcing: bool, subxid: Option<u32>) {
        let row = self.history.row(id);
        let relation = Relation { id: row.table, schema: vec![], name: b"t".into(), identity: b'd', columns: vec![] };
        let mut buffer = Vec::new();
        let new = Tuple::build(&mut buffer, [Value::Binary(&id.to_be_bytes()), Value::Binary(&vec![0; row.size])]);
        let announcement = needs_announcing.then(|| Message::Relation(Box::new(relation)));
        let change = Message::Change { relation: row.table, change: Change::Insert { new } };
        for message in announcement.into_iter().chain([change]) {
            let mut bytes = message.to_bytes();
            if let Some(subxid) = subxid {
                bytes.splice(1..1, subxid.to_be_bytes());
            }
            self.sent.push_back((self.reached, Sent::Data(bytes)));
        }
    }
}

pub enum Content {
    Table(u32),
    Row(RowId),
}

/// Reads back a message that was sent within a transaction.
pub fn content(bytes: &[u8]) -> Content {
    match Message::parse(bytes) {
        Ok(Message::Relation(relation)) => Content::Table(relation.id),
        Ok(Message::Change { change: Change::Insert { new }, .. }) => {
            let Some(Value::Binary(id)) = new.values().next() else { panic!("a row without its key") };
            Content::Row(RowId::from_be_bytes(id.try_into().unwrap()))
        }
        other => panic!("this was never sent: {other:?}"),
    }
}
