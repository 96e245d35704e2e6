//! Tables that come and go, and two things that happen to one table at once.
use crate::*;
use rig::Db;

const WAITS: &str = "SELECT count(*) FROM pg_locks WHERE NOT granted";
const PARKED: &str = "SELECT count(*) FROM receiver.parked";

/// As `sync`, through failures that the worker gets past by itself.
fn settle(t: &Link) {
    rig::until("all is well", || {
        t.copy.try_rows("SELECT receiver.wait('s', timeout => '2 s')") == Ok(vec!["t".into()])
    });
}

fn in_two_publications() -> Link {
    let t = link();
    t.source.run(&format!("{TABLE}; INSERT INTO x VALUES (1); CREATE PUBLICATION p FOR TABLE x; CREATE PUBLICATION q"));
    t.copy.run(&format!("SELECT receiver.subscribe('s', '{}', '{{p,q}}')", t.source.conninfo));
    t.sync();
    t
}

#[test]
fn a_gap_in_a_tables_publication_has_it_copied_again() {
    let t = in_two_publications();
    let gaps = [
        ["ALTER PUBLICATION p DROP TABLE x", "INSERT INTO x VALUES (2)", "ALTER PUBLICATION q ADD TABLE x"],
        [
            "ALTER PUBLICATION q SET (publish = 'update')",
            "INSERT INTO x VALUES (3)",
            "ALTER PUBLICATION q SET (publish = 'insert, update, delete, truncate')",
        ],
        // The stream fails on this insert before it gets to where the gap shows.
        [
            "ALTER PUBLICATION q DROP TABLE x",
            "DELETE FROM x",
            "ALTER PUBLICATION q ADD TABLE x; INSERT INTO x VALUES (1, 'new')",
        ],
    ];
    for gap in gaps {
        t.queue(&gap);
        settle(&t);
        t.same(&["x"]);
    }
}

#[test]
fn a_table_that_was_published_throughout_is_not_copied_again() {
    let t = in_two_publications();
    t.backlog(&["ALTER PUBLICATION q ADD TABLE x", "CREATE ROLE boss SUPERUSER; ALTER PUBLICATION q OWNER TO boss"]);
    t.backlog(&[
        "ALTER PUBLICATION p DROP TABLE x",
        "ALTER PUBLICATION q OWNER TO postgres",
        "INSERT INTO x VALUES (2)",
    ]);
    t.same(&["x"]);
    assert_eq!(t.copy.one("SELECT count(*) FROM receiver.ddl_log WHERE statement LIKE '-- copy%'"), "0");
}

#[test]
fn a_table_that_is_made_again_on_the_subscriber_gets_its_rows_back() {
    let t = streaming("");
    t.backlog(&["INSERT INTO x VALUES (1), (2)"]);
    for change in ["SELECT", "INSERT INTO x VALUES (3)"] {
        t.copy.run(&format!("DROP TABLE x; {TABLE}"));
        t.source.run(change);
        settle(&t);
        t.same(&["x"]);
    }
    t.copy.run("CREATE TABLE y (LIKE x INCLUDING ALL); INSERT INTO y TABLE x; DROP TABLE x; ALTER TABLE y RENAME TO x");
    t.source.run("INSERT INTO x VALUES (4)");
    settle(&t);
    t.same(&["x"]);
    assert_eq!(t.copy.one("SELECT count(*) FROM receiver.ddl_log WHERE statement LIKE '-- copy%'"), "2");
}

#[test]
fn a_table_that_is_made_again_on_the_publisher_is_never_mixed_with_the_old_one() {
    for options in ["", "follow_ddl => false"] {
        let t = streaming(options);
        t.backlog(&["INSERT INTO x VALUES (1)"]);
        t.queue(&[&format!("DROP TABLE x; {TABLE}; INSERT INTO x VALUES (2)")]);
        t.fails("failed", "is not empty");
        t.call("resync", "'x'");
        settle(&t);
        t.same(&["x"]);
    }
}

#[test]
fn a_table_that_is_dropped_while_it_is_copied_leaves_nothing_behind() {
    let t = streaming("");
    t.call("capture_ddl", "");
    t.sync();
    // The copier has its snapshot, and cannot create the table yet.
    let gate = t.copy.another();
    gate.run("BEGIN; LOCK receiver.copy_part");
    t.source.run("CREATE TABLE brief AS SELECT 1 AS n");
    t.copy.awaits(
        "SELECT count(*) FROM pg_stat_activity WHERE backend_type = 'pg_receiver copier' AND wait_event_type = 'Lock'",
        "1",
    );
    t.source.run("DROP TABLE brief");
    gate.run("COMMIT");
    settle(&t);
    assert_eq!(t.copy.one("SELECT to_regclass('brief')"), "");
}

fn meanwhile(db: &Db, sql: &'static str) -> std::thread::JoinHandle<Result<Vec<String>, String>> {
    let other = db.another();
    std::thread::spawn(move || other.try_rows(sql))
}

#[test]
fn repair_resync_and_retry_take_turns() {
    let calls =
        ["SELECT receiver.repair('s')", "SELECT receiver.retry_parked('s')", "SELECT receiver.resync('s', 'x')"];
    let t = link();
    // With no key, a row that is written twice shows.
    t.both("CREATE TABLE x(n int)");
    t.subscribe("on_error => 'park'");
    for first in &calls[..2] {
        for second in calls {
            t.copy.run("ALTER TABLE x ADD CONSTRAINT closed CHECK (false) NOT VALID");
            t.backlog(&["INSERT INTO x VALUES (1)"]);
            t.copy.run("ALTER TABLE x DROP CONSTRAINT closed");
            let holder = t.copy.another();
            holder.run(&format!("BEGIN; {first}"));
            let other = meanwhile(&t.copy, second);
            t.copy.awaits(WAITS, "1");
            holder.run("COMMIT");
            other.join().unwrap().unwrap();
            t.source.run("INSERT INTO x VALUES (2)");
            settle(&t);
            t.call("retry_parked", "");
            t.same(&["x"]);
            assert_eq!(t.copy.one(PARKED), "0");
        }
    }
}

#[test]
fn copies_behind_an_open_transaction_hold_one_slot() {
    let t = streaming("");
    let long = t.source.another();
    long.run("BEGIN; INSERT INTO x VALUES (1)");
    let waiting = "SELECT string_agg(slot_name, ',') FROM pg_replication_slots WHERE temporary";
    let mut last = String::new();
    for _ in 0..3 {
        t.call("resync", "'x'");
        rig::until("one new slot waits", || {
            let now = t.source.one(waiting);
            !now.is_empty() && !now.contains(',') && std::mem::replace(&mut last, now) != last
        });
    }
    long.run("COMMIT");
    settle(&t);
    t.same(&["x"]);
}

#[test]
fn nothing_from_a_lost_history_outlives_the_resync() {
    let t = streaming("on_error => 'park'");
    t.copy.run("ALTER TABLE x ADD CONSTRAINT small CHECK (id < 9)");
    t.source.run("INSERT INTO x VALUES (1, '1')");
    let data = t.publisher.path("data");
    let backup = t.publisher.path("backup");
    t.publisher.stop(libc::SIGINT);
    assert!(std::process::Command::new("cp").arg("-a").args([&data, &backup]).status().unwrap().success());
    t.publisher.start();
    for _ in 0..3 {
        t.source.run("SELECT pg_logical_emit_message(true, '', ''), pg_switch_wal()");
    }
    t.call("capture_ddl", "");
    t.source.run("ALTER TABLE x ALTER v SET DEFAULT 'lost'");
    t.source.run("INSERT INTO x VALUES (9)");
    settle(&t);
    t.call("alter", &format!("start_lsn => '{}'", t.source.one("SELECT pg_current_wal_flush_lsn()")));
    settle(&t);
    t.publisher.stop(libc::SIGQUIT);
    std::fs::remove_dir_all(&data).unwrap();
    std::fs::rename(&backup, &data).unwrap();
    t.publisher.start();
    t.call("resync", "");
    settle(&t);

    t.backlog(&["INSERT INTO x VALUES (2, '2')", "ALTER TABLE x RENAME v TO w"]);
    t.copy.run("ALTER TABLE x DROP CONSTRAINT small");
    t.call("retry_parked", "");
    t.same(&["(SELECT id, w FROM x)"]);
    assert_eq!(t.copy.one(PARKED), "0");
}

/// The first copy has created `y` and `z`, and waits in `x` until the second result commits. That is too large to be read
/// together with them.
fn held_in_first_copy() -> (Link, Db) {
    let t = link();
    t.both(TABLE);
    t.source.run(
        "INSERT INTO x SELECT generate_series(1, 70000); CREATE TABLE y(id int PRIMARY KEY, n int UNIQUE); INSERT INTO y VALUES (1, 1);
        CREATE TABLE z(id int REFERENCES y); INSERT INTO z VALUES (1)",
    );
    let gate = t.copy.another();
    gate.run("BEGIN; INSERT INTO x VALUES (1)");
    t.create("copy_workers => 1");
    t.copy.awaits(WAITS, "1");
    (t, gate)
}

#[test]
fn a_table_that_is_renamed_during_its_first_copy_gets_its_indexes() {
    let (t, gate) = held_in_first_copy();
    t.source.run("ALTER TABLE y RENAME TO renamed");
    gate.run("ROLLBACK");
    settle(&t);
    same_schema(&t, "public");
}

#[test]
fn a_table_that_is_abandoned_during_its_first_copy_gets_its_indexes_from_the_next() {
    let (t, gate) = held_in_first_copy();
    t.call("unsubscribe", "");
    gate.run("ROLLBACK");
    t.subscribe("");
    same_schema(&t, "public");
    assert_eq!(t.copy.one("SELECT count(*) FROM receiver.pending_object"), "0");
}

#[test]
fn a_copy_into_rows_that_were_there_before_is_one_part() {
    let t = link();
    t.both(TABLE);
    t.source.run("INSERT INTO x SELECT g, repeat('v', 500) FROM generate_series(1, 60000) g; ANALYZE x");
    t.copy.run("ALTER TABLE x ADD UNIQUE (id, v); INSERT INTO x VALUES (0, 'ours')");
    trip(&t, "after_part_commit", "exit", || t.create("on_conflict => 'remote_wins', copy_workers => 1"));
    settle(&t);
    assert_eq!(t.copy.one("SELECT count(*), min(id) FROM x"), "60001|0");
}

#[test]
fn a_table_that_is_replaced_during_its_first_copy_gets_the_new_ones_indexes() {
    let (t, gate) = held_in_first_copy();
    t.source.run("DROP TABLE y, z; CREATE TABLE y(id int PRIMARY KEY, n int); CREATE INDEX ON y (n); INSERT INTO y VALUES (2, 2); CREATE TABLE z(id int REFERENCES y)");
    gate.run("ROLLBACK");
    settle(&t);
    same_schema(&t, "public");
}

#[test]
fn a_shared_table_that_is_made_again_gets_the_rows_of_every_source() {
    let t = streaming("");
    t.backlog(&["INSERT INTO x VALUES (1)"]);
    t.source.run("CREATE DATABASE second");
    let second = t.publisher.db("second");
    second.run(&format!("{TABLE}; INSERT INTO x VALUES (2); CREATE PUBLICATION p FOR TABLE x"));
    t.copy.run(&format!("SELECT receiver.subscribe('second', '{}', '{{p}}')", second.conninfo));
    t.copy.run("SELECT receiver.wait('second')");
    t.copy.run("SELECT receiver.stop('second')");
    t.copy.run(&format!("DROP TABLE x; {TABLE}"));
    settle(&t);
    t.copy.run("SELECT receiver.start('second')");
    t.copy.run("SELECT receiver.wait('second')");
    assert_eq!(t.copy.rows("SELECT id FROM x ORDER BY id"), ["1", "2"]);
}

#[test]
fn columns_that_swap_names_during_the_first_copy_keep_their_values() {
    let t = link();
    t.both(TABLE);
    t.source.run(
        "INSERT INTO x SELECT generate_series(1, 70000); CREATE TABLE y(id int PRIMARY KEY, a int, b int); INSERT INTO y VALUES (1, 1, 2)",
    );
    let gate = t.copy.another();
    gate.run("BEGIN; INSERT INTO x VALUES (1)");
    t.create("copy_workers => 1");
    t.copy.awaits(WAITS, "1");
    t.source.run("ALTER TABLE y RENAME a TO c; ALTER TABLE y RENAME b TO a; ALTER TABLE y RENAME c TO b");
    gate.run("ROLLBACK");
    settle(&t);
    t.same(&["(SELECT a, b FROM y)"]);
}

#[test]
fn a_large_table_with_a_composite_key_is_copied_in_parts() {
    let t = link();
    t.source.run(
        "CREATE TYPE pair AS (a int, b int); CREATE TABLE x(id pair PRIMARY KEY, v text);
         INSERT INTO x SELECT (g, g)::pair, repeat('x', 1900) FROM generate_series(1, 20000) g",
    );
    t.subscribe("");
    t.same(&["x"]);
}
