//! Whole moves, there and back and there again, with a crash or a failure now and then.
//!
//! Writers try both servers, and record each commit that is confirmed. Every write also takes the next number of one
//! counter, so two servers that took writes together would give a number twice.
use crate::switchover::LEFT;
use crate::whole::start_clone;
use crate::*;
use fastrand::Rng;
use rig::Db;
use std::collections::HashSet;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

const SCHEMA: &str = "CREATE ROLE app LOGIN; GRANT ALL ON SCHEMA public TO app; SET ROLE app;
    CREATE TABLE counter(id int PRIMARY KEY, n int); INSERT INTO counter VALUES (1, 0);
    CREATE TABLE entry(id serial, n int, token text); ALTER TABLE entry REPLICA IDENTITY FULL;
    CREATE TABLE note(token text, body json); ALTER TABLE note REPLICA IDENTITY FULL; RESET ROLE";
const FORWARD: [&str; 6] = ["Prepare", "HoldOld", "DrainStream", "OpenHere", "RaiseOld", "TakeLast"];
const BACKWARD: [&str; 9] = [
    "ProveOld",
    "HoldHere",
    "RaiseHere",
    "GiveLast",
    "Commit(Returning)",
    "StopWayBack",
    "Commit(Reopening)",
    "LowerOld",
    "TakeBack",
];

/// Returns the tokens that were confirmed.
fn write(name: usize, servers: [Db; 2], count: &AtomicUsize, has_ended: &AtomicBool) -> Vec<String> {
    let mut confirmed = Vec::new();
    for (attempt, server) in servers.iter().cycle().enumerate().take_while(|_| !has_ended.load(Relaxed)) {
        let token = format!("{name} {attempt}");
        let sql = format!(
            "WITH next AS (UPDATE counter SET n = n + 1 RETURNING n) INSERT INTO entry (n, token) SELECT n, '{token}' FROM next;
             INSERT INTO note VALUES ('{token}', '{{}}')"
        );
        if server.try_rows(&sql).is_ok() {
            confirmed.push(token);
            count.fetch_add(1, Relaxed);
        }
        std::thread::sleep(std::time::Duration::from_millis(5));
    }
    confirmed
}

/// Repeats the call until it has gone through.
fn call(t: &Link, random: &mut Rng, call: &str, steps: &[&str]) {
    let sql = format!("SELECT receiver.{call}");
    if random.u8(..3) > 0 {
        let step = random.choice(steps).unwrap();
        let action = random.choice(["crash", "XX000", "exit"]).unwrap();
        println!("{call}: {action} after {step}");
        trip(t, &format!("after_{step}"), action, || assert!(t.copy.try_rows(&sql).is_err()));
    }
    rig::until(&sql, || t.copy.try_rows(&sql).inspect_err(|error| println!("{error}")).is_ok());
}

pub fn run(seed: u64, returns: usize) {
    let mut random = Rng::with_seed(seed);
    let old = random.choice(["PG_BIN", "OLDEST_PG_BIN"]).unwrap();
    let t = Link::new(Install::named(old), &[("wal_retrieve_retry_interval", "100ms")]);
    t.source.run(SCHEMA);
    start_clone(&t, "", "");
    t.sync();
    let count = AtomicUsize::new(0);
    let has_ended = AtomicBool::new(false);
    let await_writes = || {
        let before = count.load(Relaxed);
        rig::until("writes go on", || count.load(Relaxed) > before + 20)
    };
    let mut move_about = || {
        for round in 0..=returns {
            await_writes();
            if random.bool() {
                t.call("prepare_switchover", &format!("'{}'", t.copy.conninfo));
            }
            call(&t, &mut random, &format!("switchover('s', way_back => '{}')", t.copy.conninfo), &FORWARD);
            await_writes();
            if round < returns {
                call(&t, &mut random, "switch_back('s')", &BACKWARD);
                await_writes();
                t.call("start", "");
            }
        }
    };
    let confirmed: Vec<String> = std::thread::scope(|scope| {
        let writers = [0, 1].map(|name| {
            let servers = [t.source.as_role("app"), t.copy.as_role("app")];
            let (count, has_ended) = (&count, &has_ended);
            scope.spawn(move || write(name, servers, count, has_ended))
        });
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(&mut move_about));
        has_ended.store(true, Relaxed);
        assert!(outcome.is_ok(), "the moves of seed {seed}");
        writers.into_iter().flat_map(|writer| writer.join().unwrap()).collect()
    });
    for table in ["entry", "note"] {
        let tokens = t.copy.rows(&format!("SELECT token FROM {table}"));
        let distinct: HashSet<&String> = tokens.iter().collect();
        assert_eq!(distinct.len(), tokens.len(), "rows of {table} are doubled");
        assert_eq!(confirmed.iter().find(|token| !distinct.contains(token)), None, "a row of {table} is lost");
    }
    let numbers = "SELECT count(DISTINCT n) = count(*), count(DISTINCT id) = count(*), count(*) = (SELECT n FROM counter) FROM entry";
    assert_eq!(t.copy.one(numbers), "t|t|t");
    t.call("finish", "");
    t.source.run("BEGIN READ WRITE; SELECT _pg_receiver_fence.lift(); COMMIT");
    for db in [&t.source, &t.copy] {
        assert_eq!([db.one(LEFT), db.one("SELECT count(*) FROM pg_replication_slots")], ["", "0"]);
    }
}
