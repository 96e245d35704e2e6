//! Versions of a row are folded into the last, and one that would be refused is refused all the same.
use crate::*;

const COLUMNS: &str = "id int PRIMARY KEY, n int, code text, body text";
const ROWS: &str = "INSERT INTO x SELECT g, 1, 'c' || g, '' FROM generate_series(1, 10) g";
const PARTS: &str = "PARTITION BY LIST (id); CREATE TABLE x0 PARTITION OF x FOR VALUES IN (1, 2); CREATE TABLE x1 PARTITION OF x DEFAULT";

/// The subscriber's table has `rest` after its columns.
fn hot(rest: &str, options: &str) -> Link {
    let t = link();
    t.source.run(&format!("CREATE TABLE x({COLUMNS}); {ROWS}"));
    t.copy.run(&format!("CREATE ROLE app; CREATE TABLE x({COLUMNS}) {rest}; ALTER TABLE x OWNER TO app"));
    t.subscribe(options);
    t
}

#[test]
fn a_check_a_generated_column_a_partition_or_a_second_unique_index_does_not_turn_it_off() {
    let more =
        "ALTER TABLE x ADD CHECK (n > 0), ADD twice int GENERATED ALWAYS AS (2 * n) STORED; CREATE INDEX ON x (twice)";
    for rest in [
        format!("; {more}; ALTER TABLE x ADD UNIQUE (code)"),
        format!("{PARTS}; {more}; CREATE UNIQUE INDEX ON x1 (code)"),
    ] {
        let t = hot(&rest, "");
        t.backlog(&["DO $$ BEGIN FOR g IN 1..300 LOOP UPDATE x SET n = n + 1; END LOOP; END $$"]);
        t.stop();
        t.copy.awaits("SELECT sum(n_tup_upd) BETWEEN 10 AND 100 FROM pg_stat_user_tables WHERE relname ~ '^x'", "t");
        assert_eq!(t.copy.rows("SELECT DISTINCT n, twice FROM x"), ["301|602"]);
    }
}

/// What refuses a version here, the assignment that makes that version, and words of the error.
fn refusals() -> Vec<(String, String, &'static str)> {
    let case = |rest: &str, set: &str, words| (rest.to_owned(), set.to_owned(), words);
    vec![
        case("; ALTER TABLE x ADD CHECK (n > 0)", "n = 0", "check constraint"),
        case("; ALTER TABLE x ADD share int GENERATED ALWAYS AS (9 / n) STORED", "n = 0", "division by zero"),
        case("; ALTER TABLE x ADD m int NOT NULL GENERATED ALWAYS AS (nullif(n, 0)) STORED", "n = 0", "not-null"),
        case("; ALTER TABLE x ALTER n TYPE smallint", "n = 99999", "out of range"),
        case("; CREATE INDEX ON x ((9 / n))", "n = 0", "division by zero"),
        case("; CREATE INDEX ON x (body)", &format!("body = {BIG}"), "index row"),
        case("; ALTER TABLE x ADD UNIQUE (code)", "code = 'c4'", "duplicate key"),
        case("; CREATE UNIQUE INDEX ON x (length(code)) WHERE n = 0 OR id = 4", "n = 0", "duplicate key"),
        case("; ALTER TABLE x ADD EXCLUDE (code WITH =)", "code = 'c4'", "exclusion constraint"),
        case(&format!("{PARTS}; ALTER TABLE x1 ADD CHECK (n > 0)"), "n = 0", "check constraint"),
        case(&format!("{PARTS}; ALTER TABLE x1 ALTER n SET NOT NULL"), "n = NULL", "not-null"),
        case(&format!("{PARTS}; CREATE UNIQUE INDEX ON x1 (code)"), "code = 'c4'", "duplicate key"),
    ]
}

fn around(set: &str) -> [String; 3] {
    ["n = 2", set, "n = 3, code = 'c3', body = ''"].map(|set| format!("UPDATE x SET {set} WHERE id = 3"))
}

#[test]
fn a_refused_version_stops_its_own_transaction() {
    for (rest, set, words) in refusals() {
        let t = hot(&rest, "");
        t.queue(&around(&set).each_ref().map(String::as_str));
        t.fails("failed", words);
        assert_eq!(t.copy.one("SELECT n, code FROM x WHERE id = 3"), "2|c3", "{rest}");
    }
}

#[test]
fn a_refused_version_parks_its_own_transaction() {
    for (rest, set, words) in refusals().into_iter().step_by(3) {
        let t = hot(&rest, "on_error => 'park'");
        let [before, refused, after] = around(&set);
        t.backlog(&[&before, &refused, &after, "UPDATE x SET n = 7 WHERE id = 1"]);
        assert_eq!(t.copy.rows("SELECT id, n FROM x WHERE id IN (1, 3) ORDER BY id"), ["1|7", "3|2"], "{rest}");
        assert_eq!(t.copy.rows(&format!("SELECT error ~ '{words}' FROM receiver.parked")), ["t", "f"], "{rest}");
    }
}

#[test]
fn unique_values_change_hands_in_their_source_order() {
    let t = hot("; ALTER TABLE x ADD UNIQUE (code)", "");
    let swap =
        "UPDATE x SET n = n + 1; UPDATE x SET code = 'spare' WHERE id = 9; UPDATE x SET code = 'c9' WHERE id = 2;
        UPDATE x SET code = 'c2' WHERE id = 9; DELETE FROM x WHERE id = 8; UPDATE x SET code = 'c8' WHERE id = 1;
        INSERT INTO x VALUES (0, 1, 'c1', ''); UPDATE x SET n = n + 1";
    t.backlog(&[swap]);
    t.same(&["x"]);
    assert_eq!(t.status("last_error, (SELECT count(*) FROM receiver.conflicts)"), "|0");
}
