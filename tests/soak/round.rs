//! One pair of servers, from the subscription to the last comparison.
use super::damage;
use super::ledger::{self, Reader};
use super::tables::Table;
use super::writers::Writers;
use crate::*;
use fastrand::Rng;
use rig::{Cluster, Relay};

const SETTINGS: [(&str, &str); 8] = [
    ("shared_buffers", "32MB"),
    ("max_wal_size", "64MB"),
    ("max_prepared_transactions", "8"),
    ("logical_decoding_work_mem", "64kB"),
    ("wal_retrieve_retry_interval", "100ms"),
    ("wal_sender_timeout", "10s"),
    ("pg_receiver.timeout", "4s"),
    ("track_commit_timestamp", "on"),
];

pub struct Round {
    // These end before the servers do.
    pub reader: Reader,
    pub writers: Writers,
    pub relay: Relay,
    pub standby: Option<Cluster>,
    pub t: Link,
    pub random: Rng,
    pub tables: Vec<Table>,
    pub parks: bool,
    /// The table that has a check here which refuses some rows.
    pub refusing: Option<String>,
    pub damaged_by_hand: Vec<String>,
    pub trail: Trail,
}

/// What has been drawn. It is printed, with the seed, if the round fails.
pub struct Trail {
    seed: u64,
    faults: usize,
    lines: Vec<String>,
}

impl Trail {
    pub fn note(&mut self, line: impl Into<String>) {
        self.lines.push(line.into());
    }
}

impl Drop for Trail {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}\nFAILED: make soak SEED={} FAULTS={}", self.lines.join("\n"), self.seed, self.faults);
        }
    }
}

impl Round {
    /// Returns the kind of each fault and operation.
    pub fn run(seed: u64, faults: usize) -> Vec<String> {
        // The servers' logs and the trail follow a failure's cause, and a runner may keep only the output's end.
        std::panic::catch_unwind(|| Round::play(seed, faults)).unwrap_or_else(|cause| {
            let words = cause.downcast_ref::<String>().map(String::as_str).or(cause.downcast_ref::<&str>().copied());
            panic!("{}", words.unwrap_or_default())
        })
    }

    fn play(seed: u64, faults: usize) -> Vec<String> {
        let mut round = Round::begin(seed, faults);
        let mut events = Vec::new();
        for _ in 0..faults {
            if round.random.u8(..2) == 0 {
                events.push(round.operate());
            }
            // Otherwise the fault strikes while it is still recovering from the last.
            if round.random.u8(..4) > 0 {
                ledger::await_progress(&round.t.copy, round.random.u32(1..30));
            }
            events.push(round.strike());
            round.reader.require_balanced();
            if round.random.u8(..8) == 0 {
                round.compare();
            } else if round.random.u8(..3) == 0 {
                // What is parked draws ever more after it.
                round.stop_refusing();
            }
        }
        round.compare();
        assert!(round.reader.readings() > 0);
        println!("seed {seed}: {faults} faults, {} readings of the ledger", round.reader.readings());
        events
    }

    pub fn begin(seed: u64, faults: usize) -> Round {
        let mut trail = Trail { seed, faults, lines: Vec::new() };
        let mut random = Rng::with_seed(seed);
        let publisher = random.choice(["PG_BIN", "NEWEST_PG_BIN"]).unwrap();
        let mut t = Link::new(Install::named(publisher), &SETTINGS);
        t.subscriber.configure(&[("pg_receiver.batch_memory", random.choice(["256kB", "64MB"]).unwrap())]);
        if !t.subscriber.move_to_small_disk() {
            println!("no full disks: mounting a file system is not allowed");
        }
        let standby = random.bool().then(|| {
            t.subscriber.reload(&[("pg_receiver.standby_slots", "spare")]);
            new_standby(&t.subscriber)
        });
        let tables: Vec<Table> = (0..4).map(|number| Table::draw(number, &mut random).mapped(&mut random)).collect();
        t.source.run(&format!("CREATE ROLE app; {}; {}", ledger::SCHEMA, damage::SCHEMA));
        tables.iter().for_each(|table| t.source.run(&table.creation()));
        t.source
            .run(&format!("CREATE PUBLICATION p FOR ALL TABLES WITH (publish_via_partition_root = {})", random.bool()));

        let parks = random.bool();
        let captures = random.bool();
        let options = format!(
            "plugin => '{}', apply_workers => {}, copy_workers => {}, on_error => '{}', on_conflict => '{}', two_phase => {}, audit => '3 s', unreviewed => 'pass'",
            random.choice(["pgoutput", "pgoutput", "pg_receiver"]).unwrap(),
            random.choice([1, 3]).unwrap(),
            random.choice([1, 2]).unwrap(),
            if parks { "park" } else { "stop" },
            random.choice(["stop", "stop", "remote_wins"]).unwrap(),
            random.bool() && major(&t.source) >= 15,
        );
        trail.note(format!("{publisher}, {options}, capture {captures}, standby {}\n{tables:?}", standby.is_some()));
        let relay = Relay::to(t.publisher.port);
        let writers = Writers::start(&t.source, &tables, &mut random);
        let conninfo = t.source.conninfo.replace(&t.publisher.port.to_string(), &relay.port.to_string());
        t.call("subscribe", &format!("'{conninfo}', '{{p}}', start => false, {options}"));
        tables.iter().filter_map(Table::map_arguments).for_each(|arguments| drop(t.call("map_table", &arguments)));
        if captures {
            t.call("capture_ddl", "");
        }
        t.call("start", "");
        t.sync();
        let reader = Reader::start(&t.copy);
        Round {
            reader,
            writers,
            relay,
            standby,
            t,
            random,
            tables,
            parks,
            refusing: None,
            damaged_by_hand: Vec::new(),
            trail,
        }
    }

    /// Tables are not compared while the stream is far behind, and on a busy machine the writers may keep it so.
    pub fn await_comparison(&self, what: &str, is_done: impl Fn() -> bool) {
        let mut paused = None;
        rig::until(what, || {
            if paused.is_none() && self.t.status("lag > '5 s'") == "t" {
                paused = Some(self.writers.pause(&self.t.source));
            }
            is_done()
        })
    }

    /// `wait` also waits for the tables in doubt to be compared.
    pub fn catch_up(&self) {
        self.await_comparison("the copy catches up", || self.t.call("wait", "timeout => '10 s'") == ["t"]);
    }

    /// With the writers paused and nothing parked, both sides have to hold the same rows.
    pub fn compare(&mut self) {
        self.trail.note("compare");
        self.stop_refusing();
        let _paused = self.writers.pause(&self.t.source);
        self.t.sync();
        let mirrored = ledger::TABLES.map(|name| [(); 2].map(|()| format!("(TABLE {name})")));
        for [there, here] in mirrored.into_iter().chain(self.tables.iter().map(|table| table.rows(&self.t.source))) {
            if self.t.source.digest(&there) != self.t.copy.digest(&here) {
                let rows = |db: &rig::Db, rows: &str| {
                    db.rows(&format!(
                        "SELECT regexp_replace(r::text, '([0-9a-f]{{32}})[0-9a-f]+', '\\1', 'g') FROM {rows} r"
                    ))
                };
                let there_rows = rows(&self.t.source, &there);
                let here_rows = rows(&self.t.copy, &here);
                let only = |one: &[String], other: &[String]| {
                    Vec::from_iter(one.iter().filter(|row| !other.contains(row)).take(8).cloned())
                };
                let log = self.t.copy.rows("SELECT lsn, statement, outcome FROM receiver.ddl_log");
                panic!(
                    "{here} differs: {} rows there, {} here\nonly there: {:#?}\nonly here: {:#?}\n{:#?}",
                    there_rows.len(),
                    here_rows.len(),
                    only(&there_rows, &here_rows),
                    only(&here_rows, &there_rows),
                    &log[log.len().saturating_sub(15)..]
                );
            }
        }
        // The audit would mend a fault of the stream's before this comparison saw it.
        let mended = self.tables.iter().filter(|table| table.is_mended_by_comparison).map(|table| table.name.as_str());
        let expected = Vec::from_iter(mended.chain([damage::TABLE])).join(",");
        // It may find what a person has damaged before that is repaired, and then leaves it.
        let damaged = self.damaged_by_hand.join(",");
        let alarms = format!(
            "SELECT * FROM receiver.conflicts WHERE kind = 'audit_mismatch' AND split_part(table_name, '.', 2) <> ALL ('{{{expected}}}')
             AND (resolution = 'skip' AND substring(table_name FROM '[.](t[0-9]+)') = ANY ('{{{damaged}}}')) IS NOT TRUE"
        );
        assert_eq!(self.t.copy.rows(&alarms), [""; 0]);
        let left = "SELECT (SELECT count(*) FROM pg_prepared_xacts), (SELECT count(*) FROM receiver.prepared), (SELECT count(*) FROM receiver.parked)";
        assert_eq!(self.t.copy.one(left), "0|0|0");
        self.reader.require_balanced();
    }
}

pub fn new_standby(primary: &Cluster) -> Cluster {
    let mut standby = primary.standby(&["-C", "-S", "spare"], &[]);
    standby.move_to_small_disk();
    standby
}

impl Drop for Round {
    fn drop(&mut self) {
        if std::thread::panicking() {
            for sql in ["TABLE receiver.status", "TABLE receiver.tables", "TABLE receiver.prepared"] {
                self.trail.note(format!("{:#?}", self.t.copy.another().try_rows(sql)));
            }
        }
    }
}
