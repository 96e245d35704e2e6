//! A smaller model, for prepared transactions: each commit is applied once and in its order, whenever the subscriber
//! crashes, fails to prepare, or has what it prepared rolled back.
use super::MemoryFile;
use proptest::{collection::vec, prelude::*};
use std::collections::{BTreeMap, VecDeque};
use std::time::Instant;
use stream::Lsn;
use stream::message::{Begin, Commit, Message, TwoPhase};
use stream::sequence::{Conditions, Fault, Mode, Outcome, Phase, Policy, Recovery, Sequencer, Source, Step};

#[derive(Clone, Copy, Debug)]
enum Record {
    Commit(u32),
    Prepare(u32),
    CommitPrepared(u32),
    RollbackPrepared(u32),
}

/// Each number starts a transaction or ends one that is prepared.
fn log(numbers: &[u8]) -> Vec<Record> {
    let mut log = Vec::new();
    let mut open = Vec::new();
    for (xid, &number) in (1..).zip(numbers) {
        log.push(match number % 5 {
            0 => Record::Commit(xid),
            3 if !open.is_empty() => Record::CommitPrepared(open.remove(usize::from(number) % open.len())),
            4 if !open.is_empty() => Record::RollbackPrepared(open.remove(0)),
            _ => {
                open.push(xid);
                Record::Prepare(xid)
            }
        });
    }
    log.extend(open.into_iter().map(Record::CommitPrepared));
    log
}

fn position(at: usize) -> Commit {
    Commit { commit_lsn: Lsn(100 * (at as u64 + 1)), end_lsn: Lsn(100 * (at as u64 + 2)), commit_time: 0 }
}

/// A transaction's one change says whose it is.
fn change(xid: u32) -> Message<'static> {
    Message::Truncate { relations: vec![xid], restart_identity: false }
}

/// What is prepared before `first`, where the slot began, comes at its commit.
fn stream(log: &[Record], first: Lsn, start: Lsn) -> VecDeque<Vec<u8>> {
    let mut prepared_at = BTreeMap::new();
    let mut sent = VecDeque::new();
    for (at, &record) in log.iter().enumerate() {
        let at = position(at);
        let gid = &b"g"[..];
        let prepare = |xid, at| {
            vec![
                Message::BeginPrepare(TwoPhase { xid, at, gid }),
                change(xid),
                Message::Prepare(TwoPhase { xid, at, gid }),
            ]
        };
        let messages = match record {
            Record::Commit(xid) => vec![
                Message::Begin(Begin { commit_lsn: at.commit_lsn, commit_time: 0, xid }),
                change(xid),
                Message::Commit(at),
            ],
            Record::Prepare(xid) => prepare(xid, *prepared_at.entry(xid).or_insert(at)),
            Record::CommitPrepared(xid) => {
                let late =
                    if prepared_at[&xid].commit_lsn < first { prepare(xid, prepared_at[&xid]) } else { Vec::new() };
                [late, vec![Message::CommitPrepared(TwoPhase { xid, at, gid })]].concat()
            }
            Record::RollbackPrepared(xid) => vec![Message::RollbackPrepared(TwoPhase { xid, at, gid })],
        };
        if at.commit_lsn >= start {
            sent.extend(messages.iter().map(Message::to_bytes));
        }
    }
    sent
}

#[derive(Clone, Default)]
struct Database {
    position: Lsn,
    rows: Vec<u32>,
    /// The messages of each, until they are applied.
    stored: BTreeMap<u32, Vec<Vec<u8>>>,
    prepared: BTreeMap<u32, Vec<u32>>,
}

#[derive(Default)]
struct Batch {
    current: Option<(u32, Mode)>,
    rows: Vec<u32>,
    finished: Vec<u32>,
}

/// False once there is no step. `fails` asks for the step to fail, if it is one of preparing.
fn step(sequencer: &mut Sequencer<MemoryFile>, database: &mut Database, batch: &mut Batch, fails: bool) -> bool {
    let now = Instant::now();
    let Some(step) = sequencer.next(&Conditions { now, clock: 0, hold: None, forbids_early: false }) else {
        return false;
    };
    match step {
        Step::Begin(Source { xid, mode, phase, .. }) => {
            assert!(phase != Some(Phase::First) || batch.current.is_none(), "a batch is prepared with it");
            batch.current = Some((xid, mode));
            batch.finished.extend((phase == Some(Phase::Second)).then_some(xid));
        }
        Step::Apply(bytes) => {
            let (xid, mode) = batch.current.unwrap();
            assert_eq!(bytes, change(xid).to_bytes());
            batch.rows.extend((mode != Mode::PassOver).then_some(xid));
        }
        Step::Prepare(_) if fails => {
            *batch = Batch::default();
            assert!(matches!(sequencer.failed(Fault::Parkable, now), Recovery::Retry | Recovery::Defer(_)));
        }
        Step::Commit(at) | Step::Prepare(at) => {
            let Batch { current, rows, finished } = std::mem::take(batch);
            match step {
                Step::Commit(_) => database.rows.extend(rows),
                _ => assert!(database.prepared.insert(current.unwrap().0, rows).is_none(), "prepared twice"),
            }
            database.stored.retain(|xid, _| !finished.contains(xid));
            assert!(at.end_lsn >= database.position);
            database.position = at.end_lsn;
            sequencer.committed(at.end_lsn, Some(at.end_lsn), now);
        }
        Step::Store(prepared) => {
            assert!(batch.current.is_none(), "stored within a batch");
            let xid = prepared.xid;
            let mut messages = Vec::new();
            let keep = |message: &[u8]| {
                messages.push(message.to_vec());
                Ok::<_, ()>(())
            };
            sequencer.each_message(keep).unwrap();
            database.stored.entry(xid).or_insert(messages);
            sequencer.stored();
        }
        Step::Finish(finish) => {
            assert!(batch.current.is_none(), "finished within a batch");
            let prepared = database.prepared.remove(&finish.xid);
            let mut loader = sequencer.loader();
            match (finish.outcome, prepared) {
                (Outcome::Commit, Some(rows)) => {
                    database.rows.extend(rows);
                    database.stored.insert(finish.xid, Vec::new());
                }
                (Outcome::Commit, None) => {
                    database.stored[&finish.xid].iter().for_each(|message| loader.push(message).unwrap())
                }
                (Outcome::Rollback, _) => {}
            }
            sequencer.finished(loader);
        }
        Step::End | Step::Flush => {}
        Step::Offer | Step::Confirm(_) | Step::RollBack => panic!("this model has no helpers and no streaming"),
    }
    true
}

proptest! {
    #![proptest_config(crate::seeded(1000))]

    #[test]
    fn each_commit_is_applied_once_in_its_order(numbers in vec(any::<u8>(), 0..20), skipped in 0..6usize, events in vec(0..20u8, 0..200), prepares: bool) {
let log = log(&numbers);
let first = position(skipped).commit_lsn;
        let mut database = Database { position: first, ..Database::default() };
        let connect = |from: Lsn| {
            let sequencer = Sequencer::<MemoryFile>::new(Policy { prepares, ..Policy::default() }, from, 1 << 20, Instant::now());
            (sequencer, stream(&log, first, from), Batch::default())
        };
        let (mut sequencer, mut incoming, mut batch) = connect(first);
        for event in events {
            match event {
                0 => (sequencer, incoming, batch) = connect(database.position),
                1 => drop(database.prepared.pop_first()),
                2..10 => incoming.pop_front().into_iter().for_each(|message| sequencer.receive(&message, Lsn::NONE, 0).unwrap()),
                _ => drop(step(&mut sequencer, &mut database, &mut batch, event < 14)),
            }
        }
        incoming.iter().for_each(|message| sequencer.receive(message, Lsn::NONE, 0).unwrap());
        while step(&mut sequencer, &mut database, &mut batch, false) {}
        let commits = log.iter().skip(skipped).filter_map(|record| match *record {
            Record::Commit(xid) | Record::CommitPrepared(xid) => Some(xid),
            _ => None,
        });
        prop_assert_eq!(database.rows, commits.collect::<Vec<_>>());
        prop_assert!(database.stored.is_empty() && database.prepared.is_empty());
        prop_assert_eq!((sequencer.backlog(), sequencer.depth()), (0, 0));
    }
}
