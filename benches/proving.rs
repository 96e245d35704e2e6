//! What it costs to know that the copy is right.
use crate::contender::server_cpu;
use crate::{contender, median, setting};
use rig::{Cluster, Install};
use std::time::Instant;

fn clone_of_pgbench(scale: &str, options: &str) -> (Cluster, Cluster) {
    let publisher = contender::server(Install::ours(), &[]);
    let subscriber = contender::server(Install::ours(), &[("shared_preload_libraries", "pg_receiver"), NO_FLUSH]);
    publisher.run("pgbench", &["-i", "-q", "-s", scale]);
    let source = publisher.db("postgres");
    source.run("ALTER TABLE pgbench_history REPLICA IDENTITY FULL");
    let copy = subscriber.db("postgres");
    copy.run(&format!("CREATE EXTENSION pg_receiver; SELECT receiver.clone('s', '{}'{options})", source.conninfo));
    assert_eq!(copy.one("SELECT receiver.wait('s')"), "t");
    (publisher, subscriber)
}

const NO_FLUSH: (&str, &str) = ("synchronous_commit", "off");

/// One turn of every table, hurried. At the default it does the same work, spread out.
pub fn audit() {
    let (publisher, subscriber) = clone_of_pgbench("20", ", audit => '0'");
    let source = publisher.db("postgres");
    let copy = subscriber.db("postgres");
    let before = server_cpu(&publisher);
    source.run(
        "SET max_parallel_workers_per_gather = 0; SELECT sum(hashtextextended(r::text, 0)) FROM pgbench_accounts r",
    );
    let scanned = server_cpu(&publisher);
    let began = Instant::now();
    copy.run("SELECT receiver.alter('s', audit => '1 s')");
    let mut oldest = 0.0_f64;
    while copy.one("SELECT bool_and(verified_at IS NOT NULL) FROM receiver.tables") != "t" {
        let age = "SELECT coalesce(max(extract(epoch FROM clock_timestamp() - xact_start)), 0) FROM pg_stat_activity WHERE backend_xmin IS NOT NULL";
        oldest = oldest.max(source.one(age).parse().expect("seconds"));
        std::thread::sleep(std::time::Duration::from_millis(50));
    }
    let cpu = server_cpu(&publisher) - scanned;
    println!(
        "audit of 2,000,000 rows: {cpu:.1} s of the publisher's CPU, {:.1}x one hashing scan, over {:.0} s; oldest snapshot {oldest:.2} s",
        cpu / (scanned - before),
        began.elapsed().as_secs_f64()
    );
}

/// pgbench on tables of the subscriber's own, beside a clone, against a server that has not loaded the library.
/// Many short runs take turns, so that the machine's drift cancels out.
pub fn hooks() {
    let (_publisher, subscriber) = clone_of_pgbench("1", "");
    let plain = contender::server(Install::ours(), &[NO_FLUSH]);
    for server in [&plain, &subscriber] {
        server.db("postgres").run("CREATE SCHEMA own; ALTER DATABASE postgres SET search_path = own");
        server.run("pgbench", &["-i", "-q", "-s", "2"]);
    }
    let seconds = |server: &Cluster| {
        crate::others::timed(|| drop(server.run("pgbench", &["-n", "-M", "prepared", "-t", "1500"])))
    };
    let ratio = |round: usize| {
        let mut servers = [&plain, &subscriber];
        servers.rotate_left(round % 2);
        let mut times = servers.map(seconds);
        times.rotate_left(round % 2);
        times[1] / times[0]
    };
    let slower = median((0..20 * setting("ROUNDS", 3)).map(ratio).collect()) - 1.0;
    println!("pgbench beside a clone: {:+.1}% of the time that it takes without the library", slower * 100.0);
}
