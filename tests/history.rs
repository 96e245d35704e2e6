//! A table that keeps every version, through migrations and gaps.
use crate::*;
use reporting::{mapped, verifies};

fn kept(t: &Link, table: &str) {
    t.source.run(table);
    mapped(t, "", "map_table", "'x', 'x', mode => 'history'");
}

#[track_caller]
fn has_no_overlap(t: &Link) {
    let overlapping = "SELECT a.id FROM x a JOIN x b ON a.id = b.id AND a.ctid < b.ctid
        WHERE tstzrange(a._valid_from, a._valid_to) && tstzrange(b._valid_from, b._valid_to)";
    assert_eq!(t.copy.rows(overlapping), [""; 0]);
}

#[test]
fn no_version_is_lost_to_a_migration() {
    for captures in [false, true] {
        let t = link();
        kept(&t, "CREATE TABLE x(id int PRIMARY KEY, v text); INSERT INTO x VALUES (1, 'a'), (2, 'b')");
        if captures {
            t.call("capture_ddl", "");
        }
        t.backlog(&[
            "ALTER TABLE x ALTER id TYPE bigint",
            "UPDATE x SET v = 'c' WHERE id = 1",
            "ALTER TABLE x ADD token uuid DEFAULT gen_random_uuid()",
            "UPDATE x SET v = 'd' WHERE id = 1",
            "INSERT INTO x VALUES (3, 'e')",
            "DELETE FROM x WHERE id = 3",
        ]);
        assert_eq!(t.copy.one("SELECT string_agg(DISTINCT v, '') FROM x"), "abcde");
        verifies(&t.copy, "s");
        has_no_overlap(&t);
    }
}

#[test]
fn a_key_has_one_version_at_a_time_after_a_gap_and_a_resync() {
    let t = link();
    kept(&t, FIVE_ROWS);
    t.backlog(&[
        "ALTER TABLE x SET UNLOGGED",
        "DELETE FROM x WHERE id = 1",
        "ALTER TABLE x SET LOGGED",
        "INSERT INTO x VALUES (1, 'again')",
    ]);
    has_no_overlap(&t);
    t.stop();
    t.source.run("DELETE FROM x WHERE id = 2");
    t.call("resync", "");
    // The copy waits for this lock, after its snapshot has been taken.
    let holder = t.copy.another();
    holder.run("BEGIN; LOCK x IN SHARE MODE");
    t.call("start", "");
    t.copy.awaits("SELECT count(*) FROM pg_locks WHERE NOT granted", "1");
    t.source.run("INSERT INTO x VALUES (2, 'again')");
    holder.run("COMMIT");
    t.sync();
    has_no_overlap(&t);
    verifies(&t.copy, "s");
}

#[test]
fn it_can_be_published_and_a_row_that_fails_an_unvalidated_check_can_be_ended() {
    let t = link();
    t.copy.run("CREATE PUBLICATION onward FOR ALL TABLES");
    kept(
        &t,
        "CREATE TABLE x(id int PRIMARY KEY, n int); INSERT INTO x VALUES (1, -1); ALTER TABLE x ADD CHECK (n >= 0) NOT VALID",
    );
    t.backlog(&["UPDATE x SET n = 0"]);
    assert_eq!(t.copy.rows("SELECT n, _valid_to IS NULL FROM x ORDER BY 1"), ["-1|f", "0|t"]);
}

#[test]
fn a_table_that_takes_its_name_goes_on_with_its_history() {
    for is_copied_first in [false, true] {
        let t = link();
        kept(&t, "CREATE TABLE x(id int PRIMARY KEY, v text); INSERT INTO x VALUES (1, 'a')");
        t.queue(&["UPDATE x SET v = 'b'", "CREATE TABLE y(LIKE x INCLUDING ALL); INSERT INTO y TABLE x"]);
        if is_copied_first {
            t.call("start", "");
            t.sync();
        }
        t.backlog(&["DROP TABLE x; ALTER TABLE y RENAME TO x", "UPDATE x SET v = 'c'"]);
        t.backlog(&["UPDATE x SET v = 'd'"]);
        assert_eq!(t.copy.rows("SELECT v FROM x ORDER BY _valid_from"), ["a", "b", "c", "d"]);
        has_no_overlap(&t);
    }
}
