//! Moving a whole database.
use crate::others::timed;
use crate::workloads::each;
use crate::{contender, median, setting};
use rig::{Cluster, Db, Install};
use std::time::{Duration, Instant};

fn subscriber() -> Cluster {
    contender::server(Install::ours(), &[("shared_preload_libraries", "pg_receiver")])
}

fn clone_into(copy: &Db, source: &Db) {
    copy.run(&format!("CREATE EXTENSION pg_receiver; SELECT receiver.clone('s', '{}')", source.conninfo));
    assert_eq!(copy.one("SELECT receiver.wait('s')"), "t");
}

/// From an empty database to one with its indexes. Only the clone has statistics by then.
pub fn clone() {
    let publisher = contender::server(Install::ours(), &[]);
    let source = publisher.db("postgres");
    publisher.run("pgbench", &["-i", "-q", "-s", "50"]);
    source.run("ALTER TABLE pgbench_history REPLICA IDENTITY FULL");
    source.run("CHECKPOINT");
    let once = |is_ours: bool| {
        let subscriber = subscriber();
        let copy = subscriber.db("postgres");
        let seconds = timed(|| match is_ours {
            true => clone_into(&copy, &source),
            false => {
                subscriber.run("pg_dump", &["-j2", "-Fd", "-Z0", "--no-sync", "-f", "dump", "-d", &source.conninfo]);
                subscriber.run("pg_restore", &["-j2", "-d", "postgres", "dump"]);
            }
        });
        assert_eq!(copy.one("SELECT count(*) FROM pgbench_accounts"), "5000000");
        if is_ours {
            copy.run("SELECT receiver.unsubscribe('s')");
        }
        seconds
    };
    let (theirs, ours): (Vec<f64>, Vec<f64>) = (0..setting("ROUNDS", 3)).map(|_| (once(false), once(true))).unzip();
    let theirs = median(theirs);
    let ours = median(ours);
    println!(
        "pgbench scale 50: pg_dump -j2 and pg_restore -j2 {theirs:.1} s, clone {ours:.1} s, {:.1}x",
        theirs / ours
    );
}

/// Writes to every table in turn on `old`, and on `new` once `old` has refused and `new` is known to be ready.
/// Returns the longest time between two writes.
fn longest_gap(old: Db, new: Db, tables: usize, switched: std::sync::mpsc::Receiver<()>) -> Duration {
    let mut last = Instant::now();
    let mut longest = Duration::ZERO;
    new.run("SELECT");
    for table in (1..=tables).cycle() {
        let insert = format!("INSERT INTO t{table} DEFAULT VALUES");
        let is_refused = old.try_rows(&insert).is_err();
        if is_refused {
            switched.recv().expect("the switchover has ended");
            new.run(&insert);
        }
        longest = longest.max(std::mem::replace(&mut last, Instant::now()).elapsed());
        if is_refused {
            break;
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    longest
}

/// The medians of the writers' pause and of the call, after `prepare_switchover`.
fn pause(tables: usize, large_objects: usize, has_way_back: bool) -> [f64; 2] {
    let once = |_| {
        let publisher = contender::server(Install::ours(), &[]);
        let subscriber = subscriber();
        let source = publisher.db("postgres");
        let copy = subscriber.db("postgres");
        source.run(&each(
            tables,
            "EXECUTE format('CREATE TABLE t%s(id bigserial PRIMARY KEY); INSERT INTO t%1$s DEFAULT VALUES', g)",
        ));
        source.run(&each(large_objects / 1000, "PERFORM lo_from_bytea(0, 'scan') FROM generate_series(1, 1000)"));
        clone_into(&copy, &source);
        let way_back = if has_way_back { format!("'{}'", copy.conninfo) } else { "NULL".into() };
        assert_eq!(copy.rows(&format!("SELECT * FROM receiver.prepare_switchover('s', {way_back})")), [""; 0]);
        let (tell, switched) = std::sync::mpsc::channel();
        let old = source.another();
        let new = copy.another();
        let writer = std::thread::spawn(move || longest_gap(old, new, tables, switched));
        source.awaits(&format!("SELECT count(*) > 1 FROM t{tables}"), "t");
        // As in the manual's commands, between which PgBouncer holds its clients.
        let call = timed(|| drop(subscriber.run("psql", &["-Xc", "SELECT receiver.switchover('s')"])));
        tell.send(()).expect("the writer is there");
        (writer.join().expect("every write has gone through").as_secs_f64(), call)
    };
    let (pauses, calls): (Vec<f64>, Vec<f64>) = (0..setting("ROUNDS", 3)).map(once).unzip();
    [median(pauses), median(calls)]
}

pub fn switchover() {
    for has_way_back in [false, true] {
        let [pause, call] = pause(1000, 0, has_way_back);
        println!(
            "switchover of 1,000 tables and sequences, with{} way back: writes pause {pause:.3} s; PgBouncer's clients wait {call:.3} s",
            if has_way_back { " a" } else { " no" },
        );
    }
    let [without, with] = [0, 100_000].map(|large_objects| pause(10, large_objects, false)[0]);
    println!("the pause with 100,000 large objects: {with:.3} s, without {without:.3} s, {:.1}x", with / without);
}
