//! Nothing is lost or doubled, whatever dies and whenever.
use crate::*;
use rig::{Cluster, signal, until};

fn pgbench(options: &str) -> Link {
    let t = link();
    t.publisher.run("pgbench", &["-i", "-q"]);
    t.subscribe(options);
    t
}

fn kill(cluster: &Cluster, pid: i32) {
    let restarts = || cluster.log().matches("ready to accept connections").count();
    let before = restarts();
    signal(pid, libc::SIGKILL);
    until("the server has recovered", || restarts() > before && cluster.is_up());
}

fn strike(t: &Link, kind: u8) {
    let sender = || t.source.one("SELECT active_pid FROM pg_replication_slots WHERE slot_name = 's'").parse().ok();
    match kind {
        0 => kill(&t.subscriber, t.worker()),
        1 => t.subscriber.restart(libc::SIGKILL),
        2 => t.publisher.restart(libc::SIGKILL),
        3 => sender().into_iter().for_each(|sender| kill(&t.publisher, sender)),
        4 => t.publisher.restart(libc::SIGINT),
        5 => t.source.run("SELECT pg_terminate_backend(pid) FROM pg_stat_replication"),
        6 => t.copy.run(&format!("SELECT pg_terminate_backend({})", t.worker())),
        7 => trip(t, "before_commit", "53100", || ()),
        8 => t.queue(&[]),
        _ => t
            .copy
            .run("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE backend_type = 'pg_receiver applier'"),
    }
}

fn endure(faults: usize, kinds: u8, options: &str) {
    let t = pgbench(options);
    let mut random = fastrand::Rng::with_seed(faults as u64);
    let history = "SELECT count(*) FROM pgbench_history";
    let mut peak = 0.0_f64;
    for _ in 0..faults {
        let traffic = t.traffic(2000);
        let enough = t.source.one(history).parse::<usize>().unwrap() + random.usize(50..400);
        t.copy.awaits(&format!("SELECT ({history}) >= {enough}"), "t");
        peak = peak.max(rig::private_mb(t.worker()).unwrap_or(0.0));
        strike(&t, random.u8(..kinds));
        drop(traffic);
    }
    t.quiet();
    t.sync();
    t.same_pgbench();
    println!("{faults} faults; the worker's private memory peaked at {peak:.0} MB");
    assert!(peak < 64.0);
}

#[test]
fn twenty_kills_of_the_worker_or_either_server() {
    endure(20, 4, "");
}

#[test]
fn faults_with_a_packed_stream() {
    endure(8, 9, "plugin => 'pg_receiver'");
}

#[test]
fn faults_with_four_apply_workers() {
    let t = link();
    t.both("CREATE TABLE x(id int PRIMARY KEY, n int); CREATE TABLE history(id int)");
    t.source.run("INSERT INTO x SELECT g, 0 FROM generate_series(1, 1000) g");
    t.subscribe("apply_workers => 4");
    // Each fault strikes while a helper is held up in the middle of its run.
    t.copy.run(
        "CREATE FUNCTION gate() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM pg_advisory_xact_lock_shared(1); RETURN NEW; END';
        CREATE TRIGGER gate BEFORE INSERT ON history FOR EACH ROW WHEN (NEW.id % 100 = 0) EXECUTE FUNCTION gate();
        ALTER TABLE history ENABLE REPLICA TRIGGER gate",
    );
    let waiting = "SELECT DISTINCT backend_type FROM pg_stat_activity WHERE wait_event = 'advisory'";
    let strikes_helper = |kind| {
        // A new worker has lost no trial of its helpers yet.
        t.backlog(&[]);
        let gate = t.copy.another();
        let backlog = t.copy.another();
        gate.run("SELECT pg_advisory_lock(1)");
        // While the worker waits with the first transaction, the rest gather behind it.
        backlog.run("BEGIN; LOCK x");
        t.source.run("UPDATE x SET n = n + 1 WHERE id = 1; INSERT INTO history VALUES (1)");
        t.copy.awaits("SELECT count(*) > 0 FROM pg_locks WHERE relation = 'x'::regclass AND NOT granted", "t");
        t.source.run(&each(1000, "UPDATE x SET n = n + 1 WHERE id = g; INSERT INTO history VALUES (g)"));
        t.source.awaits("SELECT sent_lsn >= pg_current_wal_insert_lsn() FROM pg_stat_replication", "t");
        backlog.run("COMMIT");
        until("a process is at the gate", || !t.copy.rows(waiting).is_empty());
        let is_shared = t.copy.rows(waiting).contains(&"pg_receiver applier".into());
        if is_shared {
            strike(&t, kind);
        }
        drop(gate);
        t.sync();
        t.same(&["x", "history"]);
        is_shared
    };
    // The worker decides by its own timings whether to share.
    for kind in [0, 1, 2, 3, 5, 6, 8, 9] {
        until("a fault strikes while the work is shared", || strikes_helper(kind));
    }
}

#[test]
fn a_crash_or_exit_on_each_side_of_commit_and_acknowledgement() {
    let t = pgbench("");
    let traffic = t.traffic(500);
    for action in ["crash", "exit"] {
        for name in ["before_commit", "after_commit", "before_acknowledge", "after_acknowledge"] {
            t.sync();
            trip(&t, name, action, || ());
        }
    }
    drop(traffic);
    t.quiet();
    t.sync();
    t.same_pgbench();
}
