//! `check`, `verify` and `repair`.
use crate::*;

#[test]
fn the_fixes_that_check_gives_make_its_errors_go_away() {
    let t = link();
    t.source.run("CREATE TABLE keyless(a int); CREATE TABLE x(id int PRIMARY KEY, v text, n bigint); ALTER TABLE x ENABLE ROW LEVEL SECURITY");
    t.source.run("CREATE UNLOGGED TABLE scratch(); SELECT lo_create(0); CREATE ROLE reader LOGIN; CREATE PUBLICATION p FOR ALL TABLES");
    t.copy.run("CREATE TABLE x(id int PRIMARY KEY, n int, mine int NOT NULL)");
    let check = |what: &str, filter: &str| {
        t.copy.rows(&format!(
            "SELECT {what} FROM receiver.check('{} user=reader', '{{p}}') WHERE {filter}",
            t.source.conninfo
        ))
    };
    assert_eq!(
        check("object", "severity = 'warning' ORDER BY 1"),
        ["large objects", "max_slot_wal_keep_size", "public.scratch", "public.x", "public.x"]
    );
    assert_eq!(check("count(*)", "severity = 'error'"), ["7"]);
    check("fix", "severity = 'error' AND problem !~ 'here'").iter().for_each(|fix| t.source.run(fix));
    check("fix", "severity = 'error'").iter().for_each(|fix| t.copy.run(fix));
    assert_eq!(check("problem", "severity = 'error'"), [""; 0]);
}

#[test]
fn drift_is_found_and_repaired_while_writes_go_on() {
    let t = link();
    t.publisher.run("pgbench", &["-i", "-q"]);
    t.source.run("CREATE TABLE x(id text PRIMARY KEY, n numeric(6, 1)); INSERT INTO x SELECT g, g FROM generate_series(1, 30000) g");
    t.source.run("INSERT INTO pgbench_history (tid) VALUES (-1), (-1), (-1)");
    t.copy.run("CREATE TABLE x(mine int, n numeric(9, 3), id text PRIMARY KEY)");
    t.subscribe("");
    let traffic = t.traffic(500);
    let drift = || t.copy.rows("SELECT * FROM receiver.verify('s') WHERE missing + extra + different > 0");
    (0..3).for_each(|_| assert_eq!(drift(), [""; 0]));
    t.copy.run("DELETE FROM x WHERE id = '5'; INSERT INTO x VALUES (0, 0, 'a'), (0, 0, 'b'); UPDATE x SET n = 0, mine = 1 WHERE n > 15000");
    t.copy.run("DELETE FROM pgbench_history WHERE ctid = (SELECT min(ctid) FROM pgbench_history WHERE tid = -1)");
    assert_eq!(drift(), ["public.pgbench_history|1|0|0", "public.x|1|2|15000"]);
    assert_eq!(t.call("repair", ""), ["15004"]);
    assert_eq!((drift().len(), t.copy.one("SELECT sum(mine) FROM x")), (0, "15000".into()));
    drop(traffic);
    t.quiet();
    t.sync();
    t.same_pgbench();
}

#[test]
fn repair_gets_a_failed_stream_going_and_verify_can_be_cancelled() {
    let t = streaming("");
    t.copy.run("INSERT INTO x VALUES (1, 'local')");
    t.source.run("INSERT INTO x VALUES (1), (2)");
    t.fails("failed", "x_pkey");
    assert_eq!(t.call("repair", "'x'"), ["2"]);
    t.sync();
    t.same(&["x"]);
    let open = t.source.another();
    open.run("BEGIN; INSERT INTO x VALUES (3)");
    t.copy.refuses("SET statement_timeout = '300ms'; SELECT receiver.verify('s')", "canceling statement");
    open.run("COMMIT");
    t.sync();
    t.same(&["x"]);
}

#[test]
fn check_finds_what_breaks_updates_there_or_the_copy_here() {
    let t = Link::new(Install::named("NEWEST_PG_BIN"), &[]);
    t.source.run("CREATE TABLE a(id int PRIMARY KEY, v int); CREATE TABLE b(LIKE a INCLUDING ALL); CREATE TABLE c(LIKE a INCLUDING ALL); CREATE TABLE log(v int)");
    t.source.run("CREATE PUBLICATION p FOR TABLE a WHERE (v > 0), b (v), c (id) WHERE (id > 0); CREATE PUBLICATION adds FOR TABLE log WITH (publish = 'insert')");
    t.source.run(
        "CREATE ROLE reader LOGIN REPLICATION; GRANT SELECT (id) ON a, c TO reader; GRANT SELECT ON b, log TO reader",
    );
    t.copy.run("CREATE TABLE a(id int PRIMARY KEY, v int NOT NULL); CREATE VIEW c AS SELECT 1 AS id");
    let check = |publication: &str| {
        t.copy.rows(&format!(
            "SELECT object, left(problem, 19) FROM receiver.check('{} user=reader', '{{{publication}}}') WHERE object ~ '^public' AND problem !~ 'left behind' ORDER BY 1, 2",
            t.source.conninfo
        ))
    };
    assert_eq!(
        check("p"),
        [
            "public.a|column v takes NULL",
            "public.a|the role may not re",
            "public.a|the row filter uses",
            "public.b|the column list lea",
            "public.c|what has this name "
        ]
    );
    assert_eq!(check("adds"), [""; 0]);
}

#[test]
fn values_that_the_local_types_have_converted_raise_no_alarm() {
    let t = link();
    t.copy.run("ALTER DATABASE postgres SET TimeZone = 'Asia/Tokyo'");
    t.source.run("CREATE TABLE x(id int PRIMARY KEY, at timestamp, n numeric, v text); INSERT INTO x VALUES (1, '2020-01-01', 1.5, 'ab   ')");
    t.copy.run(
        "CREATE DOMAIN price AS numeric(10, 2); CREATE TABLE x(id int PRIMARY KEY, at timestamptz, n price, v char(3))",
    );
    t.subscribe("");
    let copied = t.copy.one("TABLE x");
    assert_eq!(t.call("verify", ""), ["public.x|0|0|0"]);
    t.copy.run("DELETE FROM x");
    assert_eq!(t.call("repair", ""), ["1"]);
    assert_eq!(t.copy.one("TABLE x"), copied);
}

#[test]
fn verify_neither_overlooks_a_table_nor_waits_for_itself_nor_leaves_a_slot() {
    let t = streaming("");
    t.backlog(&["INSERT INTO x VALUES (1)"]);
    t.copy.run("UPDATE x SET v = 'drift'");
    t.copy.run("BEGIN; SELECT receiver.repair('s')");
    t.source.run("UPDATE x SET v = 'next'");
    t.copy.refuses("SELECT receiver.verify('s')", "a lock that this transaction holds");
    t.copy.run("ROLLBACK");

    let open = t.source.another();
    open.run("BEGIN; INSERT INTO x VALUES (2)");
    std::thread::scope(|threads| {
        let verifier = t.copy.another();
        threads.spawn(move || verifier.refuses("SELECT receiver.verify('s')", "canceling"));
        t.source.awaits("SELECT count(*) FROM pg_replication_slots WHERE temporary", "1");
        t.source.run("INSERT INTO x VALUES (3)");
        t.copy.awaits("SELECT count(*) FROM x WHERE id = 3", "1");
        t.copy.run("SELECT pg_cancel_backend(pid) FROM pg_stat_activity WHERE query LIKE 'SELECT receiver.verify%'");
    });
    t.source.awaits("SELECT count(*) FROM pg_replication_slots WHERE temporary", "0");
    t.stop();
    t.source.run("CREATE TABLE y AS SELECT 1");
    t.copy.refuses("SELECT receiver.verify('s')", "public.y has not been copied");
}

#[test]
fn a_synchronous_standby_can_verify_and_capture_while_writes_go_on() {
    let t = link();
    t.publisher.run("pgbench", &["-i", "-q"]);
    t.subscriber.reload(&[("pg_receiver.sync_mode", "on")]);
    t.subscribe("");
    t.publisher.reload(&[("synchronous_standby_names", "s")]);
    let _traffic = t.traffic(5000);
    t.copy.awaits("SELECT count(*) > 20 FROM pgbench_history", "t");
    t.copy.run("SET statement_timeout = '100 s'");
    assert_eq!(t.copy.one("SELECT sum(missing + extra + different) FROM receiver.verify('s')"), "0");
    t.call("capture_ddl", "");
    t.sync();
}

#[test]
fn repair_gets_past_a_row_that_is_here_already() {
    let t = streaming("");
    t.copy.run("INSERT INTO x VALUES (1)");
    t.source.run("INSERT INTO x VALUES (1)");
    t.fails("failed", "duplicate key");
    assert_eq!(t.call("repair", ""), ["0"]);
    t.backlog(&["INSERT INTO x VALUES (2)"]);
    t.same(&["x"]);
}

#[test]
fn a_truncate_that_the_stream_has_yet_to_reach_is_not_held_up() {
    let t = streaming("apply_delay => '1 s'");
    for function in ["verify", "repair"] {
        t.source.run("TRUNCATE x; INSERT INTO x VALUES (1)");
        assert!(t.call(function, "")[0].ends_with('0'));
    }
}
