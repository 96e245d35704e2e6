//! The publisher's log, and the transactions that commit in it: the truth against which all else is checked.
use super::script::{Action, Row};
use std::collections::BTreeMap;
use stream::Lsn;
use stream::message::Commit;

/// Records have no gaps between them, so one commit may start just where another ends.
pub const RECORD_SIZE: u64 = 100;

/// A row is known by the index of its record.
pub type RowId = usize;

#[derive(Clone, Copy)]
pub enum Record {
    Write { subxid: u32, row: Row },
    Overflow,
    Abort { subxid: u32 },
    Commit(Commit),
}

pub struct Committed {
    pub xid: u32,
    pub commit: Commit,
    /// Without those of aborted subtransactions.
    pub rows: Vec<RowId>,
}

#[derive(Default)]
pub struct History {
    /// Each record with its top-level transaction.
    pub log: Vec<(u32, Record)>,
    pub committed: Vec<Committed>,
}

pub fn start_of(record: usize) -> Lsn {
    Lsn((record as u64 + 1) * RECORD_SIZE)
}

impl History {
    pub fn new(workload: &[(usize, Action)]) -> History {
        let mut history = History::default();
        // For each client: its transaction, then its open subtransactions.
        let mut open: BTreeMap<usize, Vec<u32>> = BTreeMap::new();
        for (n, (client, action)) in (1..).zip(workload) {
            let stack = open.entry(*client).or_insert_with(|| vec![2 * n]);
            let xid = stack[0];
            let subxid = stack[stack.len() - 1];
            let new_xid = 2 * n + 1;
            match action {
                Action::Whole(rows) => {
                    history.write(new_xid, new_xid, rows);
                    history.commit(new_xid);
                }
                Action::Write(rows) => history.write(xid, subxid, rows),
                Action::Savepoint => stack.push(new_xid),
                Action::RollBackToSavepoint if subxid == xid => {}
                Action::RollBackToSavepoint => {
                    stack.pop();
                    history.log.push((xid, Record::Abort { subxid }));
                }
                Action::Overflow => history.log.push((xid, Record::Overflow)),
                Action::Commit => {
                    open.remove(client);
                    history.commit(xid);
                }
                Action::Abort => {
                    open.remove(client);
                    history.log.push((xid, Record::Abort { subxid: xid }));
                }
            }
        }
        open.values().for_each(|stack| history.commit(stack[0]));
        history
    }

    fn write(&mut self, xid: u32, subxid: u32, rows: &[Row]) {
        self.log.extend(rows.iter().map(|&row| (xid, Record::Write { subxid, row })));
    }

    fn commit(&mut self, xid: u32) {
        let is_aborted =
            |id| self.log.iter().any(|(_, record)| matches!(*record, Record::Abort { subxid } if subxid == id));
        let counts = |&id: &RowId| match self.log[id] {
            (top, Record::Write { subxid, .. }) => top == xid && !is_aborted(subxid),
            _ => false,
        };
        let at = self.log.len();
        let commit = Commit { commit_lsn: start_of(at), end_lsn: start_of(at + 1), commit_time: at as i64 * 200_000 };
        self.committed.push(Committed { xid, commit, rows: (0..at).filter(counts).collect() });
        self.log.push((xid, Record::Commit(commit)));
    }

    pub fn end(&self) -> Lsn {
        start_of(self.log.len())
    }

    pub fn row(&self, id: RowId) -> Row {
        let (_, Record::Write { row, .. }) = self.log[id] else { panic!("record {id} is not a row") };
        row
    }

    pub fn committed_at(&self, lsn: Lsn) -> &Committed {
        self.committed.iter().find(|one| one.commit.commit_lsn == lsn).expect("nothing commits there")
    }

    pub fn before(&self, position: Lsn) -> impl Iterator<Item = &Committed> {
        self.committed.iter().take_while(move |one| one.commit.commit_lsn < position)
    }
}
