//! Tables with no index to find a row by are scanned once for many changes.
use crate::*;

const COLUMNS: &str = "n int, amount numeric, word text, document json, place point";
const ROWS: &str = "INSERT INTO x SELECT nullif(g % 500, 7), (ARRAY[1.0, 1.00, 2])[g % 3 + 1], 'w' || g % 4, json_build_array(g % 2), point(g % 2, 0)
    FROM generate_series(1, 12000) g";

/// The subscriber's table has `rest` after its columns. Each row is there twice.
fn keyless(rest: &str) -> Link {
    let t = link();
    t.source
        .run(&format!("CREATE TABLE x({COLUMNS}); ALTER TABLE x REPLICA IDENTITY FULL; {ROWS}; INSERT INTO x TABLE x"));
    t.copy.run(&format!("CREATE TABLE x({COLUMNS}) {rest}"));
    t.subscribe("");
    t
}

#[test]
fn twins_and_rows_that_the_batch_itself_wrote_are_found_in_a_few_scans() {
    let parts = "PARTITION BY LIST (word); CREATE TABLE x0 PARTITION OF x FOR VALUES IN ('w0'); CREATE TABLE x1 PARTITION OF x DEFAULT";
    for rest in ["", parts] {
        let t = keyless(rest);
        t.backlog(&["UPDATE x SET n = -n WHERE n < 20; UPDATE x SET word = 'w0' WHERE n < -10 OR n IS NULL;
            INSERT INTO x SELECT * FROM x WHERE n = -3; UPDATE x SET amount = 1.000 WHERE n = -3;
            DELETE FROM x WHERE ctid IN (SELECT min(ctid) FROM x WHERE n IN (-3, -12, 30) GROUP BY x::text)"]);
        t.stop();
        let figure = |sum: &str| format!("SELECT {sum} FROM pg_stat_user_tables WHERE relname ~ '^x'");
        t.copy.awaits(&figure("sum(n_tup_upd) > 1000"), "t");
        assert_eq!(t.copy.one(&figure("sum(seq_scan) < 30")), "t", "{}", t.copy.one(&figure("sum(seq_scan)")));
        t.same(&["x"]);
        assert_eq!(t.status("last_error, (SELECT count(*) FROM receiver.conflicts)"), "|0");
    }
}

#[test]
fn a_row_that_another_session_moves_meanwhile_is_still_found_and_a_missing_one_is_a_conflict() {
    let t = keyless("");
    let other = t.copy.another();
    t.copy.run("DELETE FROM x WHERE n = 9");
    other.run("BEGIN; UPDATE x SET n = n WHERE n IN (1, 8)");
    t.queue(&["UPDATE x SET word = 'new' WHERE n BETWEEN 1 AND 8; DELETE FROM x WHERE n = 9"]);
    t.copy.awaits("SELECT count(*) FROM pg_locks WHERE NOT granted", "1");
    other.run("COMMIT");
    t.sync();
    t.same(&["x"]);
    assert_eq!(t.copy.one("SELECT count(*) FROM receiver.conflicts"), "48");
}

#[test]
fn a_row_that_a_repair_has_yet_to_commit_is_waited_for() {
    let t = keyless("");
    let repairer = t.copy.another();
    t.copy.run("DELETE FROM x WHERE n = 9");
    repairer.run("BEGIN; SELECT receiver.repair('s')");
    t.source.run("UPDATE x SET word = 'new' WHERE n = 9");
    t.copy.awaits("SELECT blocking_pids IS NOT NULL FROM receiver.status", "t");
    repairer.run("COMMIT");
    t.sync();
    t.same(&["x"]);
}
