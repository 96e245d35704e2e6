//! Subscribing, starting, stopping, and the promises of the stream.
use crate::*;
use rig::{Cluster, until};

#[test]
fn bad_arguments_are_refused_with_the_fix() {
    let t = link();
    t.source.run("CREATE PUBLICATION p; SELECT 1");
    t.source.run("SELECT pg_create_logical_replication_slot('taken', 'pgoutput')");
    let good = &t.source.conninfo;
    for (arguments, words) in [
        ("'s', 'nonsense', '{p}'".to_owned(), "not a valid connection string"),
        (format!("'s', '{good} dbname=absent', '{{p}}'"), "absent"),
        (format!("'s', '{good}', '{{q}}'"), "CREATE PUBLICATION q"),
        (format!("'s', '{good}'"), "no publication"),
        (format!("'s', '{good}', '{{p,NULL}}'"), "list of names"),
        (format!("NULL, '{good}', '{{p}}'"), "must not be NULL"),
        (format!("'Shop', '{good}', '{{p}}'"), "slot_name"),
        (format!("'taken', '{good}', '{{p}}'"), "create_slot => false"),
        (format!("'s', '{good}', '{{p}}', on_conflict => 'merge'"), "remote_wins"),
        (format!("'s', '{good}', '{{p}}', on_conflict => 'latest_wins'"), "track_commit_timestamp"),
        (format!("'s', '{good}', '{{p}}', apply_workers => 17"), "1 to 16"),
        (format!("'s', '{good}', '{{p}}', apply_delay => '-1 s'"), "apply_delay"),
    ] {
        t.copy.refuses(&format!("SELECT receiver.subscribe({arguments})"), words);
    }
    t.publisher.stop(libc::SIGINT);
    std::fs::remove_dir_all(t.publisher.path("data/pg_replslot/taken")).unwrap();
    t.publisher.configure(&[("wal_level", "replica")]);
    t.publisher.start();
    t.copy.refuses(&format!("SELECT receiver.subscribe('s', '{good}', '{{p}}')"), "SET wal_level = logical");
    assert_eq!(t.copy.one("SELECT count(*) FROM receiver.status"), "0");
    t.source.run("CREATE EXTENSION pg_receiver");
    t.source.refuses("SELECT receiver.start()", "shared_preload_libraries = 'pg_receiver'");
}

#[test]
fn a_call_takes_effect_only_if_its_transaction_commits() {
    let t = streaming("");
    let worker = t.worker();
    t.copy.run("BEGIN; SELECT receiver.stop(); SELECT receiver.unsubscribe('s'); ROLLBACK");
    t.copy.run("BEGIN; SAVEPOINT a; SELECT receiver.unsubscribe('s'); ROLLBACK TO a; SELECT receiver.start(); COMMIT");
    t.source.run("INSERT INTO x VALUES (1)");
    t.sync();
    assert_eq!((t.worker(), t.copy.one("SELECT id FROM x")), (worker, "1".into()));
    t.stop();
    t.copy.refuses("SELECT receiver.wait('s')", "is stopped");
    t.copy.refuses("SELECT receiver.start(); SELECT receiver.wait('s')", "Commit first");
    t.subscriber.restart(libc::SIGINT);
    t.copy.awaits("SELECT state, pid, applied_lsn IS NOT NULL FROM receiver.status", "stopped||t");
    t.call("unsubscribe", "");
    assert_eq!(t.source.one("SELECT count(*) FROM pg_replication_slots"), "0");
    let left = "SELECT (SELECT count(*) FROM pg_replication_origin) + (SELECT count(*) FROM receiver.table_state) + (SELECT count(*) FROM x)";
    t.copy.awaits(left, "1");
}

#[test]
fn readers_see_only_whole_transactions_and_a_backlog_is_batched() {
    let t = streaming("");
    t.source.run("INSERT INTO x SELECT generate_series(0, 50), '0'");
    t.sync();
    t.queue(&[&each(
        20_000,
        "UPDATE x SET v = v::int + 1 WHERE id = 0; UPDATE x SET v = v::int - 1 WHERE id = g % 50 + 1",
    )]);
    until("all has arrived", || {
        let seen = t.copy.one("SELECT sum(v::int), max(v::int) FROM x");
        assert!(seen.starts_with("0|"), "{seen}");
        seen == "0|20000"
    });
    t.sync();
    assert_eq!(t.status("transactions, updates, batches < transactions / 5, queue_depth"), "20001|40000|t|0");
}

#[test]
fn a_bad_row_stops_the_stream_exactly_there_and_heals() {
    let t = streaming("");
    t.copy.run("ALTER TABLE x ADD CONSTRAINT small CHECK (id < 10)");
    t.queue(&[
        "INSERT INTO x VALUES (1)",
        "INSERT INTO x VALUES (2), (50)",
        "DELETE FROM x WHERE id = 50",
        "INSERT INTO x VALUES (3)",
    ]);
    let error = t.fails("failed", "small");
    assert!(["public.x", "(id)=(50)", &t.status("last_error_lsn")].iter().all(|part| error.contains(part)), "{error}");
    assert_eq!(t.copy.rows("SELECT id FROM x"), ["1"]);
    t.copy.refuses("SELECT receiver.wait('s')", "small");
    t.copy.awaits("SELECT count(*) > 4 FROM receiver.sessions WHERE end_reason = 'apply_error'", "t");
    assert_eq!(t.subscriber.log().matches("WARNING:  subscription \"s\" is failed").count(), 1);
    t.copy.run("ALTER TABLE x DROP CONSTRAINT small");
    t.sync();
    t.same(&["x"]);
}

#[test]
fn a_missing_table_or_column_is_named() {
    let t = streaming("create_tables => false, follow_ddl => false");
    t.source.run("CREATE TABLE y(id int); INSERT INTO y VALUES (1)");
    t.fails("failed", "public.y does not exist");
    t.copy.run("CREATE TABLE y(id int)");
    t.sync();
    t.source.run("ALTER TABLE x ADD n int; INSERT INTO x VALUES (1, 'a', 2)");
    t.fails("failed", "ALTER TABLE public.x ADD COLUMN n integer");
    t.copy.run("ALTER TABLE x ADD n int");
    t.sync();
    t.same(&["x", "y"]);
}

#[test]
fn large_transactions_stream_with_savepoints_aborts_and_company() {
    let t = link_with(&[
        ("logical_decoding_work_mem", "64kB"),
        ("pg_receiver.batch_memory", "64kB"),
        ("max_prepared_transactions", "2"),
    ]);
    t.both(TABLE);
    t.subscribe("");
    let fill = |from: u32| format!("INSERT INTO x SELECT generate_series({from}, {from} + 9999)");
    t.backlog(&["INSERT INTO x VALUES (-5)", &fill(0)]);
    t.backlog(&[&format!(
        "BEGIN; {}; SAVEPOINT a; DELETE FROM x; ROLLBACK TO a; UPDATE x SET v = 'a'; COMMIT",
        fill(10_000)
    )]);
    t.backlog(&[&format!("BEGIN; {}; ROLLBACK", fill(20_000)), &fill(20_000)]);
    t.same(&["x"]);
    t.backlog(&[]);
    let other = t.source.another();
    other.run(&format!("BEGIN; {}", fill(30_000)));
    t.source.run("INSERT INTO x VALUES (-1)");
    other.run("PREPARE TRANSACTION 'later'");
    t.sync();
    t.same(&["x"]);
    t.source.run("COMMIT PREPARED 'later'");
    t.sync();
    t.same(&["x"]);
    assert_eq!(t.source.one("SELECT stream_txns > 0 FROM pg_stat_replication_slots"), "t");
    t.copy.run("ALTER TABLE x ADD CHECK (id <> 49000)");
    t.queue(&["INSERT INTO x VALUES (-6)", &fill(40_000)]);
    t.fails("failed", "(id)=(49000)");
    assert_eq!(t.copy.one("SELECT min(id), max(id) FROM x"), "-6|39999");
}

/// `make soak` sets MEGABYTES to 2,000 and TRANSACTIONS to a million.
#[test]
fn memory_is_bounded_by_neither_size_nor_number_of_transactions() {
    let size = |name, default| std::env::var(name).map_or(default, |value| value.parse().unwrap());
    let rows = size("MEGABYTES", 300) * 250;
    let transactions = size("TRANSACTIONS", 100_000);
    let t = streaming("");
    let worker = t.worker();
    let peak_through = |sql: &str| {
        t.source.run(sql);
        let mut peak = 0.0_f64;
        let end = t.source.one("SELECT pg_logical_emit_message(true, 'end', '')");
        until("it is applied", || {
            peak = peak.max(rig::private_mb(worker).unwrap());
            t.status(&format!("applied_lsn >= '{end}'")) == "t"
        });
        peak
    };
    let small =
        each(transactions / 2, "INSERT INTO x VALUES (-(g % 1000) - 1, g) ON CONFLICT (id) DO UPDATE SET v = g");
    let first = peak_through(&small);
    let second = peak_through(&small);
    let large =
        peak_through(&format!("INSERT INTO x SELECT g, repeat(md5(g::text), 125) FROM generate_series(1, {rows}) g"));
    println!(
        "private MB: {first:.0} and {second:.0} after each half of {transactions} transactions, {large:.0} through {rows} rows of 4 kB"
    );
    assert!(second < first + 16.0 && large < 200.0);
    assert_eq!(t.copy.one("SELECT count(*) FROM x WHERE id > 0"), rows.to_string());
}

#[test]
fn settings_alone_declare_and_withdraw_a_subscription() {
    let t = link();
    t.source.run(&format!("{TABLE}; INSERT INTO x VALUES (1); CREATE PUBLICATION p FOR TABLE x"));
    let node = Cluster::new(
        Install::ours(),
        &[("shared_preload_libraries", "pg_receiver"), ("pg_receiver.publications", "p")],
    );
    let db = node.db("postgres");
    let conninfo = format!("{} password=tangerine", t.source.conninfo);
    node.reload(&[("pg_receiver.conn_string", &conninfo)]);
    db.run("CREATE EXTENSION pg_receiver");
    db.awaits("SELECT count(*) FROM x", "1");
    node.reload(&[("pg_receiver.conn_string", "")]);
    db.awaits("SELECT state, pid FROM receiver.status", "stopped|");
    t.source.run("INSERT INTO x VALUES (2)");
    node.reload(&[("pg_receiver.conn_string", &conninfo)]);
    db.awaits("SELECT count(*) FROM x", "2");
    assert!(db.one("SHOW pg_receiver.conn_string").contains("tangerine"));
    assert_eq!(
        db.rows(
            "SET ROLE pg_monitor; SHOW pg_receiver.conn_string; SELECT 1 FROM pg_settings s WHERE s::text ~ 'tangerine'"
        ),
        ["********"]
    );
    assert!(!node.log().contains("tangerine"));
}

#[test]
fn the_slot_follows_an_idle_database_in_the_same_cluster() {
    let mut t = link();
    t.copy.run("CREATE DATABASE near");
    t.source = t.subscriber.db("near");
    t.source.run(&format!("{TABLE}; INSERT INTO x VALUES (1)"));
    t.subscribe("");
    t.same(&["x"]);
    let lsn = t.copy.one("CREATE TABLE noise AS SELECT generate_series(1, 10000); SELECT pg_current_wal_lsn()");
    t.copy.awaits(&format!("SELECT confirmed_flush_lsn >= '{lsn}' FROM pg_replication_slots"), "t");
}

#[test]
fn apply_delay_holds_changes_back_on_one_connection() {
    let t = streaming("apply_delay => '1 hour'");
    t.source.run("INSERT INTO x VALUES (1)");
    t.copy.awaits("SELECT queue_depth, lag > '1 s' FROM receiver.status", "1|t");
    assert_eq!(t.copy.one("SELECT (SELECT count(*) FROM x), (SELECT count(*) FROM receiver.sessions)"), "0|1");
    t.publisher.restart(libc::SIGINT);
    t.call("alter", "apply_delay => '0'");
    t.sync();
    t.same(&["x"]);
}

#[test]
fn a_backlog_arrives_whole_over_a_unix_socket() {
    let mut t = link();
    t.source = t.publisher.db_by_unix_socket("postgres");
    t.both(TABLE);
    t.subscribe("");
    assert_eq!(t.source.one("SELECT client_port FROM pg_stat_replication"), "-1");
    t.backlog(&[&each(20_000, "INSERT INTO x VALUES (g, 'v')"), &format!("UPDATE x SET v = {BIG} WHERE id < 200")]);
    t.same(&["x"]);
}

#[test]
fn a_transaction_in_progress_is_applied_early_and_kept_only_if_it_commits_whole() {
    let t = link_with(&[("logical_decoding_work_mem", "64kB"), ("log_min_messages", "debug1")]);
    t.both(TABLE);
    t.subscribe("");
    let early = || t.subscriber.log().matches("was applied early").count();
    let load = t.source.another();
    for ending in ["COMMIT", "ROLLBACK", "SAVEPOINT s; DELETE FROM x; ROLLBACK TO s; COMMIT"] {
        t.backlog(&["TRUNCATE x"]);
        load.run("BEGIN; INSERT INTO x VALUES (0); INSERT INTO x SELECT g, g FROM generate_series(1, 20000) g");
        t.source.run("CHECKPOINT");
        t.copy.awaits("SELECT pg_relation_size('x') > 0, (SELECT count(*) FROM x)", "t|0");
        load.run(ending);
        t.sync();
        t.same(&["x"]);
        assert_eq!(early(), 1, "{ending}");
    }
}

/// The publisher spills what was written before the stream began, streams it later, and says nothing of its rollback.
#[test]
fn rows_of_a_savepoint_that_is_older_than_the_stream_go_with_its_rollback() {
    for publisher in [Install::ours(), Install::named("NEWEST_PG_BIN")] {
        let t = Link::new(publisher, &[("logical_decoding_work_mem", "2MB")]);
        t.both(TABLE);
        t.subscribe("decoders => 0");
        let load = t.source.another();
        load.run(
            "BEGIN; INSERT INTO x VALUES (0); SAVEPOINT s; INSERT INTO x SELECT g, g FROM generate_series(1, 30000) g",
        );
        t.source.run("INSERT INTO x VALUES (-1)");
        t.sync();
        t.backlog(&["INSERT INTO x VALUES (-2)"]);
        load.run("INSERT INTO x VALUES (-3)");
        t.source.run("INSERT INTO x VALUES (-4)");
        t.sync();
        load.run("ROLLBACK TO s; INSERT INTO x VALUES (-5); COMMIT");
        t.sync();
        assert_eq!(t.copy.rows("SELECT id FROM x ORDER BY 1"), ["-5", "-4", "-2", "-1", "0"]);
    }
}

#[test]
fn rows_flow_while_the_check_of_the_catalog_waits_for_the_publisher() {
    let t = link_with(&[("pg_receiver.timeout", "1000s")]);
    t.source.run(TABLE);
    t.subscribe("");
    // A new session then takes longer to log in than any test waits.
    t.publisher.configure(&[("post_auth_delay", "1000"), ("log_connections", "on")]);
    t.source.run("SELECT pg_reload_conf()");
    rig::until("the check logs in", || {
        t.call("refresh", "");
        t.publisher.log().contains("connection authorized")
    });
    t.source.run("INSERT INTO x VALUES (1)");
    t.copy.awaits("SELECT count(*) FROM x", "1");
    assert_eq!(t.copy.one("SELECT count(*) FROM receiver.sessions"), "1");
}
