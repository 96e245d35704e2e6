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
        ["large objects", "max_slot_wal_keep_size", "public.scratch", "public.x"]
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
