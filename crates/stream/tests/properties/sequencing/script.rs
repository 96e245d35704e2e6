//! What one case is made of: the publisher's workload, the subscription's options, and what befalls the worker.
use proptest::{collection::vec, option, prelude::*, sample::select};
use std::time::Duration;
use stream::sequence::{EARLY_BACKOFF, EARLY_PATIENCE};

#[derive(Clone, Debug)]
pub struct Script {
    /// Each action with the client that takes it.
    pub workload: Vec<(usize, Action)>,
    pub options: Options,
    pub events: Vec<Event>,
    /// Settles the choices that the worker is free to make, such as where a batch ends.
    pub dice: Vec<u8>,
}

#[derive(Clone, Debug)]
pub enum Action {
    /// A transaction from start to commit, beside the client's open one.
    Whole(Vec<Row>),
    Write(Vec<Row>),
    Savepoint,
    RollBackToSavepoint,
    /// The decoder runs out of memory, and streams what the transaction has written so far.
    Overflow,
    Commit,
    Abort,
}

#[derive(Clone, Copy, Debug)]
pub struct Row {
    pub table: u32,
    pub size: usize,
    pub flaw: Option<Flaw>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flaw {
    /// It fails unless it is applied row by row.
    Conflict,
    Bad,
    /// It breaks a deferred constraint.
    BadAtCommit,
}

#[derive(Clone, Copy, Debug)]
pub struct Options {
    pub memory: usize,
    pub delay: i64,
    /// Which of the committed transactions to drop.
    pub skip: Option<usize>,
    pub one_by_one: bool,
    pub has_helpers: bool,
    pub remedy: Remedy,
}

/// What is done about a bad transaction. All but parking take a stop first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Remedy {
    Park,
    Skip,
    Repair,
}

#[derive(Clone, Copy, Debug)]
pub enum Event {
    /// Up to this many messages arrive.
    Receive(usize),
    Wait(Duration),
    /// A hold is put this many records past what has been sent, or is lifted.
    Hold(Option<u64>),
    Awaited(bool),
    ExpectConflicts,
    /// The local log reaches the disk, but for this many commits.
    FlushLog(usize),
    /// A transient fault comes after this many steps.
    Fault(usize),
    Disconnect,
    Crash,
    /// The walsender hands over to this many decoders.
    CatchUp(usize),
    /// A decoder fails.
    Refusal,
}

pub fn scripts() -> impl Strategy<Value = Script> {
    // One client gives early apply a chance, and several interleave their blocks.
    let workload = select(&[1, 1, 3]).prop_flat_map(|clients: usize| vec((0..clients, action()), 0..40));
    (workload, options(), vec(event(), 0..60), vec(any::<u8>(), 1..40))
        .prop_map(|(workload, options, events, dice)| Script { workload, options, events, dice })
}

fn action() -> impl Strategy<Value = Action> {
    prop_oneof![
        5 => vec(row(), 0..3).prop_map(Action::Whole),
        6 => vec(row(), 1..5).prop_map(Action::Write),
        1 => Just(Action::Savepoint),
        1 => Just(Action::RollBackToSavepoint),
        4 => Just(Action::Overflow),
        3 => Just(Action::Commit),
        1 => Just(Action::Abort),
    ]
}

fn row() -> impl Strategy<Value = Row> {
    // The largest size makes the steps pause within a transaction.
    let size = prop_oneof![1800 => Just(0), 200 => Just(200), 2 => Just(4 << 20)];
    let flaw = option::weighted(0.08, select(&[Flaw::Conflict, Flaw::Conflict, Flaw::Bad, Flaw::BadAtCommit]));
    (0..4u32, size, flaw).prop_map(|(table, size, flaw)| Row { table, size, flaw })
}

fn options() -> impl Strategy<Value = Options> {
    (
        select(&[200, 1000, 4000, 64 << 20]),
        select(&[0, 0, 0, 0, 0, 3_000_000]),
        option::weighted(0.2, 0..8usize),
        prop::bool::weighted(0.1),
        any::<bool>(),
        select(&[Remedy::Park, Remedy::Skip, Remedy::Repair]),
    )
        .prop_map(|(memory, delay, skip, one_by_one, has_helpers, remedy)| Options {
            memory,
            delay,
            skip,
            one_by_one,
            has_helpers,
            remedy,
        })
}

fn event() -> impl Strategy<Value = Event> {
    let second = Duration::from_secs(1);
    prop_oneof![
        12 => (1..5usize).prop_map(Event::Receive),
        8 => (5..40usize).prop_map(Event::Receive),
        4 => select(vec![second, EARLY_PATIENCE + second, EARLY_BACKOFF]).prop_map(Event::Wait),
        2 => option::weighted(0.4, 0..12u64).prop_map(Event::Hold),
        1 => prop::bool::weighted(0.3).prop_map(Event::Awaited),
        2 => Just(Event::ExpectConflicts),
        3 => (0..3usize).prop_map(Event::FlushLog),
        1 => (0..20usize).prop_map(Event::Fault),
        1 => Just(Event::Disconnect),
        1 => Just(Event::Crash),
        2 => (1..4usize).prop_map(Event::CatchUp),
        1 => Just(Event::Refusal),
    ]
}
