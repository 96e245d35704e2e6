//! Runs the sequencer between a model publisher and a model subscriber, and holds it to the promises in
//! docs/architecture.md.
//!
//! One comparison carries most of them: each local commit must leave the rows that row-by-row apply gives up to the
//! position that it stores. When the script is over, so are its faults, holds and delay, and the rest must be applied.
mod applier;
mod catchup;
mod coverage;
mod database;
mod history;
mod publisher;
mod script;
mod two_phase;
mod worker;

use applier::Batch;
use coverage::saw;
use database::{Contents, Database};
use history::{History, RECORD_SIZE, RowId};
use proptest::test_runner::TestRunner;
use publisher::Sent;
use script::{Event, Remedy, Script};
use std::collections::{BTreeSet, VecDeque};
use std::time::{Duration, Instant};
use stream::ack::Urgency;
use stream::sequence::{Conditions, Policy, Sequencer};
use stream::spool::File;
use stream::{Lsn, Malformed};

#[test]
fn every_transaction_is_applied_once_whole_and_in_order_whatever_happens() {
    let outcome = TestRunner::new(crate::seeded(1000)).run(&script::scripts(), |script| {
        let history = History::new(&script.workload);
        let mut world = World::new(&script, &history);
        script.events.iter().for_each(|&event| world.turn(event));
        world.settle();
        Ok(())
    });
    outcome.unwrap_or_else(|failure| panic!("{failure}"));
    coverage::assert_all_seen();
}

struct MemoryFile(Vec<u8>);

impl File for MemoryFile {
    fn create() -> MemoryFile {
        MemoryFile(Vec::new())
    }

    fn write_at(&mut self, offset: u64, bytes: &[u8]) {
        assert_eq!(offset, self.0.len() as u64, "a spool only appends");
        self.0.extend_from_slice(bytes);
    }

    fn read_at(&mut self, offset: u64, bytes: &mut [u8]) {
        saw("read from a file");
        bytes.copy_from_slice(&self.0[offset as usize..][..bytes.len()]);
    }
}

/// What goes when the connection does.
struct Session {
    sequencer: Sequencer<MemoryFile>,
    incoming: VecDeque<(Lsn, Sent)>,
    tables: BTreeSet<u32>,
    batch: Batch,
    parking: Option<Lsn>,
    has_retried: bool,
    catch_up: Option<catchup::CatchUp>,
}

impl Session {
    fn new(sequencer: Sequencer<MemoryFile>, incoming: VecDeque<(Lsn, Sent)>) -> Session {
        Session {
            sequencer,
            incoming,
            tables: BTreeSet::new(),
            batch: Batch::default(),
            parking: None,
            has_retried: false,
            catch_up: None,
        }
    }
}

struct World<'a> {
    history: &'a History,
    /// The furthest that the publisher has sent, and the furthest that it has been told is flushed.
    sent: Lsn,
    slot: Lsn,
    streams: bool,
    database: Database,
    session: Session,
    policy: Policy,
    memory: usize,
    remedy: Remedy,
    repaired: BTreeSet<RowId>,
    conditions: Conditions,
    /// The steps until a transient fault.
    fault_in: Option<usize>,
    dice: VecDeque<u8>,
}

impl<'a> World<'a> {
    fn new(script: &Script, history: &'a History) -> World<'a> {
        let script::Options { memory, delay, skip, one_by_one, has_helpers, remedy } = script.options;
        let skip = skip.and_then(|nth| history.committed.get(nth)).map(|one| one.commit.commit_lsn);
        let policy = Policy { delay, skip, one_by_one, has_helpers, ..Policy::default() };
        let database = Database::new();
        let start = database.stored();
        let now = Instant::now();
        World {
            history,
            sent: start,
            slot: start,
            streams: true,
            database,
            session: Session::new(Sequencer::new(policy, start, memory, now), publisher::stream(history, start, true)),
            policy,
            memory,
            remedy,
            repaired: BTreeSet::new(),
            conditions: Conditions { now, clock: 0, hold: None, forbids_early: false },
            fault_in: None,
            dice: script.dice.iter().copied().collect(),
        }
    }

    fn roll(&mut self, sides: usize) -> usize {
        self.dice.rotate_left(1);
        usize::from(self.dice[0]) % sides
    }

    /// One pass of the worker's loop: something happens, the steps are taken, and the publisher is told.
    fn turn(&mut self, event: Event) {
        self.undergo(event);
        let took_steps = self.take_steps();
        let sequencer = &self.session.sequencer;
        if sequencer.has_work() {
            assert!(took_steps, "there is said to be work but no step, so the worker would spin");
            if self.session.batch.is_open() {
                saw("paused within a transaction");
            }
        }
        assert_eq!(sequencer.is_at_rest(), !self.session.batch.is_open(), "at rest means that no batch is open");
        if let Some(begin) = sequencer.paused_at() {
            let is_held = self.conditions.hold.is_some_and(|hold| begin.commit_lsn >= hold);
            let is_delayed = self.policy.delay > 0 && begin.commit_time + self.policy.delay > self.conditions.clock;
            assert!(is_held || is_delayed, "a pause without a reason");
            saw(if is_held { "held" } else { "delayed" });
        }
        self.store_idle_position(Urgency::None);
        self.check_acknowledgements();
        self.slot = self.slot.max(self.session.sequencer.acks.positions().flushed);
    }

    fn undergo(&mut self, event: Event) {
        match event {
            Event::Receive(count) => (0..count).for_each(|_| self.receive()),
            Event::Wait(time) => {
                self.conditions.now += time;
                self.conditions.clock += time.as_micros() as i64;
            }
            Event::Hold(ahead) => self.conditions.hold = ahead.map(|records| Lsn(self.sent.0 + records * RECORD_SIZE)),
            Event::Awaited(is_awaited) => self.conditions.forbids_early = is_awaited,
            Event::ExpectConflicts => self.session.sequencer.go_row_by_row(),
            Event::FlushLog(all_but) => self.session.sequencer.acks.flushed(self.database.flush(all_but)),
            Event::Fault(steps) => self.fault_in = Some(steps),
            Event::CatchUp(decoders) => self.catch_up(decoders),
            Event::Refusal => self.leave_ranges("range refused"),
            Event::Disconnect => self.reconnect(),
            Event::Crash => {
                if self.database.crash() {
                    saw("commit lost in a crash");
                }
                self.reconnect();
            }
        }
    }

    fn receive(&mut self) {
        if !self.session.sequencer.has_room() {
            return;
        }
        let Some((reached, sent)) = self.session.incoming.pop_front() else { return self.next_range() };
        self.sent = self.sent.max(reached);
        match sent {
            Sent::Data(bytes) => match self.session.sequencer.receive(&bytes, reached, 0) {
                Err(Malformed::StreamedSubtransaction) => {
                    saw("streamed subtransaction refused");
                    assert!(std::mem::take(&mut self.streams));
                    self.reconnect();
                }
                received => received.unwrap(),
            },
            // Keepalives are few, but one always follows the end of the log.
            Sent::Keepalive(_) if self.roll(2) == 0 && !self.session.incoming.is_empty() => {}
            Sent::Keepalive(lsn) => self.session.sequencer.keepalive(lsn),
        }
    }

    /// The publisher starts from the stored position, or sends again from its slot's.
    fn reconnect(&mut self) {
        self.database.flush(0);
        let stored = self.database.stored();
        assert!(self.slot <= stored, "the slot is past the stored position: a gap");
        let start = if self.roll(2) == 0 { stored } else { self.slot };
        let sequencer = Sequencer::new(self.policy, stored, self.memory, self.conditions.now);
        self.session = Session::new(sequencer, publisher::stream(self.history, start, self.streams));
    }

    fn store_idle_position(&mut self, urgency: Urgency) {
        let sequencer = &mut self.session.sequencer;
        let now = self.conditions.now;
        if let Some(position) = sequencer.acks.idle_position(now, urgency)
            && sequencer.is_at_rest()
        {
            saw("idle position stored");
            let local = self.database.commit(Contents::default(), position, self.history);
            sequencer.committed(position, Some(local), now);
        }
    }

    fn check_acknowledgements(&self) {
        let told = self.session.sequencer.acks.positions();
        assert!(self.database.contents().is_state_at(told.applied, self.history), "acknowledged but not applied");
        assert!(told.flushed <= self.database.stored_on_disk(), "acknowledged as flushed but not on disk");
    }

    /// Time stands still from here on, so that no timeout can hide a stall.
    fn settle(&mut self) {
        self.fault_in = None;
        for event in [Event::Hold(None), Event::Awaited(false), Event::Wait(Duration::from_secs(3600))] {
            self.undergo(event);
        }
        for turns in 0.. {
            assert!(turns < 5000, "no progress");
            let count = 1 + self.roll(16);
            self.turn(Event::Receive(count));
            if self.session.incoming.is_empty() && self.session.catch_up.is_none() && !self.session.sequencer.has_work()
            {
                break;
            }
        }
        self.store_idle_position(Urgency::Asked);
        self.turn(Event::FlushLog(0));
        let sequencer = &self.session.sequencer;
        assert!(self.database.contents().is_state_at(self.history.end(), self.history), "not all is applied");
        assert_eq!(sequencer.acks.positions().flushed, self.history.end(), "not all is acknowledged");
        assert_eq!(
            (sequencer.backlog(), sequencer.depth(), sequencer.oldest()),
            (0, 0, None),
            "something is left over"
        );
    }
}
