//! Where a stream begins and ends: no position is trusted that could hide a row.
use crate::*;
use rig::Cluster;

const SLOTS: &str = "SELECT count(*) FROM pg_replication_slots";

#[test]
fn with_no_copy_the_stream_begins_at_the_call() {
    let t = link();
    t.both(TABLE);
    t.source.run("CREATE PUBLICATION p FOR TABLE x; INSERT INTO x VALUES (1)");
    t.copy.run("BEGIN");
    t.create("copy_data => false");
    t.copy.run("ROLLBACK");
    t.source.awaits(SLOTS, "0");

    t.create("copy_data => false, start => false");
    t.source.run("INSERT INTO x VALUES (2)");
    t.subscriber.restart(libc::SIGQUIT);
    t.call("start", "");
    t.sync();
    assert_eq!(t.copy.rows("SELECT id FROM x"), ["2"]);
    t.call("unsubscribe", "");

    t.create("start => false");
    t.call("alter", "copy_data => false");
    t.source.run("INSERT INTO x VALUES (3)");
    t.call("start", "");
    t.sync();
    assert_eq!(t.copy.rows("SELECT id FROM x ORDER BY 1"), ["2", "3"]);
    t.call("unsubscribe", "");

    t.create("copy_data => false, start => false");
    t.call("unsubscribe", "");
    assert_eq!(t.source.one(SLOTS), "0");
}

#[test]
fn a_call_that_is_cancelled_while_it_makes_the_slot_leaves_none() {
    let t = link();
    t.both(TABLE);
    t.source.run("CREATE PUBLICATION p FOR TABLE x");
    let writer = t.source.another();
    let caller = t.copy.another();
    writer.run("BEGIN; INSERT INTO x VALUES (1)");
    let pid = caller.one("SELECT pg_backend_pid()");
    let conninfo = t.source.conninfo.clone();
    let call = std::thread::spawn(move || {
        caller.refuses(&format!("SELECT receiver.subscribe('s', '{conninfo}', 'p', copy_data => false)"), "canceling")
    });
    t.source.awaits("SELECT count(*) FROM pg_locks WHERE NOT granted", "1");
    t.copy.run(&format!("SELECT pg_cancel_backend({pid})"));
    call.join().unwrap();
    t.source.awaits(SLOTS, "0");
}

#[test]
fn a_table_that_was_copied_from_beyond_a_failover_is_copied_again() {
    let mut t = Link::new(Install::named("NEWEST_PG_BIN"), &[]);
    t.source.run(&format!("{TABLE}; INSERT INTO x VALUES (1); CREATE PUBLICATION p FOR ALL TABLES"));
    let standby = t.publisher.standby(&["-C", "-S", "standby"], &[("hot_standby_feedback", "on")]);
    t.publisher.reload(&[("synchronized_standby_slots", "standby")]);
    let hosts = format!("host=127.0.0.1,127.0.0.1 port={},{} user=postgres", t.publisher.port, standby.port);
    t.call("subscribe", &format!("'{hosts}', 'p', failover => true"));
    t.sync();
    let promoted = standby.db("postgres");
    rig::until("the slot is on the standby", || {
        t.source.run("SELECT pg_log_standby_snapshot()");
        promoted.run("SELECT pg_sync_replication_slots()");
        promoted.one("SELECT NOT temporary FROM pg_replication_slots") == "t"
    });
    standby.stop(libc::SIGINT);
    t.source.run("INSERT INTO x SELECT generate_series(100, 399)");
    t.call("resync", "'x'");
    t.copy.awaits("SELECT count(*) FROM x", "301");
    t.publisher.stop(libc::SIGQUIT);
    standby.start();
    standby.promote();
    t.source = promoted;
    t.source.run("INSERT INTO x VALUES (2)");
    t.source.run("INSERT INTO x SELECT generate_series(1000, 5000)");
    t.sync();
    t.same(&["x"]);
}

#[test]
fn asynchronous_commits_arrive_where_no_message_may_be_emitted() {
    let t = link_with(&[("synchronous_commit", "off"), ("wal_writer_delay", "1s")]);
    t.source.run(
        "CREATE ROLE app LOGIN REPLICATION; ALTER DATABASE postgres OWNER TO app; GRANT CREATE ON SCHEMA public TO app;
         UPDATE pg_proc SET proacl = '{postgres=X/postgres}' WHERE proname = 'pg_logical_emit_message'",
    );
    let app = t.source.as_role("app");
    app.run("CREATE TABLE x(id serial PRIMARY KEY)");
    whole::start_clone(&t, "user=app", "");
    t.sync();
    let writer = app.another();
    let writing = std::thread::spawn(move || while writer.try_rows("INSERT INTO x DEFAULT VALUES").is_ok() {});
    app.awaits("SELECT count(*) > 20 FROM x", "t");
    t.call("switchover", "");
    writing.join().unwrap();
    t.same(&["x"]);
}

#[test]
fn a_standby_says_why_it_gives_no_snapshot_and_is_not_taken_for_the_end() {
    let t = Link::new(Install::named("NEWEST_PG_BIN"), &[]);
    t.source.run(&format!("{TABLE}; CREATE PUBLICATION p FOR ALL TABLES"));
    let standby = t.publisher.standby(&[], &[]);
    let spare = standby.db("postgres");
    let advice = t.copy.rows(&format!("SELECT object FROM receiver.check('{}', 'p')", spare.conninfo));
    assert!(["hot_standby_feedback", "primary_slot_name"].iter().all(|name| advice.contains(&name.to_string())));

    let pause = || {
        spare.run("SELECT pg_wal_replay_pause()");
        spare.awaits("SELECT pg_get_wal_replay_pause_state()", "paused");
    };
    pause();
    t.call("subscribe", &format!("'{}', 'p'", spare.conninfo));
    t.copy.awaits("SELECT waits_for LIKE '%pg_wal_replay_resume%' FROM receiver.status", "t");
    spare.run("SELECT pg_wal_replay_resume()");
    rig::until("it streams", || {
        t.source.run("SELECT pg_log_standby_snapshot()");
        t.status("state") == "streaming"
    });

    pause();
    t.source.run("INSERT INTO x VALUES (1)");
    let written = t.source.one("SELECT pg_current_wal_lsn()");
    spare.awaits(&format!("SELECT pg_last_wal_receive_lsn() >= '{written}'"), "t");
    assert_eq!(t.call("wait", "timeout => '300 ms'"), ["f"]);
    t.copy.refuses("SELECT receiver.cutover('s')", "is a standby");
    spare.run("SELECT pg_wal_replay_resume()");
    t.sync();
    t.same(&["x"]);
    t.copy.refuses("SELECT receiver.switchover('s')", "is a standby");
}

#[test]
fn publications_that_are_changed_and_changed_back_under_a_backlog_lose_no_row() {
    for detour in ["FOR TABLE gate", "FOR TABLE gate, x WITH (publish = 'insert')"] {
        let t = link();
        t.both(&format!("{TABLE}; CREATE TABLE gate(id int PRIMARY KEY)"));
        t.source.run(&format!("INSERT INTO x VALUES (1); CREATE PUBLICATION detour {detour}"));
        t.subscribe("");
        t.copy.run("ALTER TABLE gate ADD CONSTRAINT shut CHECK (id < 2)");
        t.stop();
        t.source.run("UPDATE x SET v = 'missed'; INSERT INTO x VALUES (2); INSERT INTO gate VALUES (1)");
        t.source.run("INSERT INTO gate VALUES (2)");
        t.call("alter", "publications => 'detour', start => true");
        t.fails("failed", "shut");
        assert_eq!(t.copy.rows("TABLE gate"), ["1"]);
        t.copy.run("SELECT receiver.alter('s', publications => 'p'); ALTER TABLE gate DROP CONSTRAINT shut");
        t.copy.awaits("SELECT count(*) FROM gate", "2");
        t.sync();
        t.same(&["x", "gate"]);
    }
}

#[test]
fn a_table_that_both_lists_of_publications_have_is_not_copied_again() {
    let t = streaming("");
    t.backlog(&["INSERT INTO x VALUES (1)"]);
    t.copy.run("INSERT INTO x VALUES (0, 'only here')");
    t.source.run("CREATE PUBLICATION other FOR TABLE x");
    t.call("alter", "publications => 'other'");
    t.source.run("INSERT INTO x VALUES (2)");
    t.sync();
    assert_eq!(t.copy.rows("SELECT id FROM x ORDER BY 1"), ["0", "1", "2"]);
}

#[test]
fn a_transaction_that_is_parked_during_a_copy_can_be_retried() {
    let t = link();
    t.both(&format!("{TABLE}; CREATE TABLE gate(id int PRIMARY KEY)"));
    t.source.run("INSERT INTO x VALUES (1), (2)");
    t.subscribe("on_error => 'park'");
    t.copy.run("ALTER TABLE gate ADD CONSTRAINT shut CHECK (id < 0)");
    let holder = t.copy.another();
    holder.run("BEGIN; SELECT FROM x FOR UPDATE");
    t.call("resync", "'x'");
    t.copy.awaits("SELECT count(*) > 0 FROM pg_locks WHERE NOT granted", "t");
    t.source.run("UPDATE x SET v = 'new' WHERE id = 1; DELETE FROM x WHERE id = 2; INSERT INTO gate VALUES (1)");
    t.copy.awaits("SELECT count(*) FROM receiver.parked", "1");
    holder.run("COMMIT");
    t.copy.awaits("SELECT bool_and(state = 'ready') FROM receiver.tables", "t");
    t.sync();
    t.copy.run("ALTER TABLE gate DROP CONSTRAINT shut");
    t.call("retry_parked", "");
    assert_eq!(t.copy.rows("SELECT error FROM receiver.parked"), [""; 0]);
    t.same(&["x", "gate"]);
}

#[test]
fn a_database_feeds_no_table_to_itself() {
    let server = Cluster::new(Install::ours(), &[("shared_preload_libraries", "pg_receiver")]);
    let db = server.db("postgres");
    db.run("CREATE EXTENSION pg_receiver; CREATE TABLE log(n int); ALTER TABLE log REPLICA IDENTITY FULL; INSERT INTO log VALUES (1)");
    db.refuses(
        &format!("SELECT receiver.clone('s', 'postgresql://postgres@localhost:{}')", server.port),
        "into itself",
    );
    db.run("CREATE PUBLICATION p FOR TABLE log");
    db.run(&format!("SELECT receiver.subscribe('s', '{}', 'p')", db.conninfo));
    db.refuses("SELECT receiver.wait('s')", "applied to itself");
    assert_eq!(db.one("SELECT count(*) FROM log"), "1");
}

#[test]
fn a_slot_that_has_been_idle_for_too_long_is_foretold_and_explained() {
    let t = Link::new(Install::named("NEWEST_PG_BIN"), &[]);
    t.both(TABLE);
    t.subscribe("");
    t.publisher.reload(&[("idle_replication_slot_timeout", "1s")]);
    let advice = t.copy.rows(&format!("SELECT object FROM receiver.check('{}', 'p')", t.source.conninfo));
    assert!(advice.contains(&"idle_replication_slot_timeout".into()));
    t.stop();
    rig::until("the slot is lost", || {
        t.source.run("CHECKPOINT");
        t.source.one("SELECT invalidation_reason FROM pg_replication_slots") == "idle_timeout"
    });
    t.call("start", "");
    t.fails("failed", "idle_replication_slot_timeout");
}

#[test]
fn with_no_copy_what_happens_before_the_first_start_is_noticed() {
    let t = link();
    t.both(&format!("{TABLE}; CREATE TABLE y(id int PRIMARY KEY)"));
    t.source.run("CREATE PUBLICATION p FOR TABLE x, y");
    t.create("copy_data => false, start => false");
    for sql in [
        "ALTER PUBLICATION p DROP TABLE x",
        "INSERT INTO x VALUES (1)",
        "ALTER PUBLICATION p ADD TABLE x",
        "INSERT INTO y VALUES (1)",
        "ALTER TABLE y RENAME TO z",
    ] {
        t.source.run(sql);
    }
    t.call("start", "");
    t.sync();
    t.same(&["z"]);
    assert_eq!(shown(&t, "x", "proof"), "differs");
}
