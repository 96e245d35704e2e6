//! A value arrives as it is or not at all, and a row that the publisher accepts is accepted here.
use crate::*;

/// The type there, the type here, a value that both hold, and one that only the first does.
const NARROWED: [(&str, &str, &str, &str); 20] = [
    ("numeric(9,4)", "numeric(9,1)", "2.5", "2.5001"),
    ("numeric", "numeric(5,0)", "7.0", "7.5"),
    ("float8", "float4", "0.5", "0.123456789012"),
    ("bigint", "float8", "4096", "9007199254740993"),
    ("numeric", "money", "3.25", "3.255"),
    ("timestamptz", "timestamptz(0)", "2020-01-01 00:00:01+00", "2020-01-01 00:00:01.4+00"),
    ("timestamp", "date", "2020-01-01 00:00", "2020-01-01 09:30"),
    ("time", "time(1)", "10:00:00.5", "10:00:00.55"),
    ("interval", "interval day", "2 days", "2 days 1 hour"),
    ("text", "varchar(2)", "ab", "ab "),
    ("text", "\"char\"", "a", "ab"),
    ("numeric[]", "numeric(4,1)[]", "{1.5,NULL}", "{1.5,1.55}"),
    ("numeric", "tenths", "1.5", "1.55"),
    ("tsrange", "daterange", "[2020-01-01,2020-01-02)", "[2020-01-01 10:00,2020-01-01 11:00)"),
    ("tsmultirange", "datemultirange", "{[2020-01-01,2020-01-02)}", "{[2020-01-01,2020-01-02]}"),
    ("numrange", "singles", "[0.5,1)", "[0.123456789012,1)"),
    ("text", "time", "10:00", "2020-01-01 10:00"),
    ("text", "timestamp", "2020-01-01 10:00", "2020-01-01 10:00+05:17"),
    ("text", "timetz", "10:00+05", "2020-01-01 10:00+05"),
    ("bigint", "oid", "1", "-1"),
];

#[test]
fn a_narrower_type_stops_at_the_value_that_it_would_round() {
    let t = link();
    t.copy.run("CREATE DOMAIN tenths AS numeric(4,1); CREATE TYPE singles AS RANGE (subtype = float4)");
    for (at, (there, here, kept, _)) in NARROWED.iter().enumerate() {
        t.source
            .run(&format!("CREATE TABLE t{at}(id int PRIMARY KEY, v {there}); INSERT INTO t{at} VALUES (1, '{kept}')"));
        t.copy.run(&format!("CREATE TABLE t{at}(id int PRIMARY KEY, v {here})"));
    }
    t.subscribe("on_error => 'park'");
    let differing = "SELECT count(*) FROM receiver.verify('s') WHERE missing + extra + different > 0";
    assert_eq!(t.copy.one(differing), "0");
    for (at, (_, here, kept, rounded)) in NARROWED.iter().enumerate() {
        t.source.run(&format!("INSERT INTO t{at} VALUES (2, '{kept}')"));
        t.source.run(&format!("INSERT INTO t{at} VALUES (3, '{rounded}')"));
        t.sync();
        assert_eq!(t.copy.rows(&format!("SELECT id FROM t{at} ORDER BY 1")), ["1", "2"], "{here}");
        t.copy.run(&format!("INSERT INTO t{at} VALUES (3, '{rounded}')"));
    }
    assert_eq!(
        t.copy.one("SELECT count(*) FROM receiver.parked WHERE error LIKE '%round or cut%'"),
        NARROWED.len().to_string()
    );
    assert_eq!(t.copy.one("SELECT count(*) FROM receiver.verify('s') WHERE different = 1"), NARROWED.len().to_string());
}

#[test]
fn a_mapping_rounds_on_purpose() {
    let t = link();
    t.source.run("CREATE TABLE x(id int PRIMARY KEY, v numeric); INSERT INTO x VALUES (1, 0.126)");
    t.copy.run("CREATE TABLE x(id int PRIMARY KEY, v numeric(5,2))");
    t.create("");
    let error = t.fails("failed", "round or cut");
    assert_eq!(t.copy.one("SELECT count(*) FROM x"), "0");
    let columns = error.split("columns => ").nth(1).unwrap().rsplit_once(')').unwrap().0;
    t.call("map_table", &format!("'x', 'x', columns => {columns}"));
    t.sync();
    t.backlog(&["INSERT INTO x VALUES (2, 0.994)"]);
    assert_eq!(t.copy.rows("SELECT v FROM x ORDER BY id"), ["0.13", "0.99"]);
    assert_eq!(t.copy.one("SELECT missing + extra + different FROM receiver.verify('s')"), "0");
}

#[test]
fn a_clone_into_another_locale_is_refused_with_the_database_that_would_do() {
    let mut t = link();
    t.source.run("CREATE DATABASE people TEMPLATE template0 LOCALE 'C.UTF-8'");
    t.source = t.publisher.db("people");
    t.source.run("CREATE TABLE person(name text PRIMARY KEY); INSERT INTO person VALUES ('ÖMER')");
    t.copy.refuses(&format!("SELECT receiver.clone('s', '{}')", t.source.conninfo), "CREATE DATABASE people");
    let fix = format!(
        "SELECT fix FROM receiver.check('{}', objects => 'all') WHERE (severity, object) = ('error', 'locale')",
        t.source.conninfo
    );
    t.copy.run(&t.copy.one(&fix));
    t.copy = t.subscriber.db("people");
    t.copy.run("CREATE EXTENSION pg_receiver");
    whole::start_clone(&t, "", "");
    t.sync();
    assert_eq!(t.copy.one("SELECT lower(name) FROM person"), "ömer");
}

#[test]
fn a_deferrable_constraint_is_checked_where_its_source_transaction_ends() {
    for constraint in ["UNIQUE (v) DEFERRABLE", "EXCLUDE (v WITH =) DEFERRABLE INITIALLY DEFERRED"] {
        let t = link();
        t.source.run(&format!("{TABLE}; INSERT INTO x VALUES (1, 'a'), (2, 'b')"));
        t.copy.run(&format!("{TABLE}; ALTER TABLE x ADD CONSTRAINT once {constraint}"));
        t.subscribe("");
        t.backlog(&["UPDATE x SET v = 'b' WHERE id = 1; UPDATE x SET v = 'a' WHERE id = 2"]);
        t.same(&["x"]);
        t.queue(&["INSERT INTO x VALUES (3, 'c')", "INSERT INTO x VALUES (4, 'a')", "INSERT INTO x VALUES (5, 'e')"]);
        t.fails("failed", "once");
        assert_eq!(t.copy.one("SELECT max(id) FROM x"), "3");
        t.call("alter", "on_error => 'park'");
        t.sync();
        t.call("retry_parked", "");
        assert_eq!(t.copy.rows("SELECT id FROM x WHERE v = 'a'"), ["2"]);
        t.copy.run("DELETE FROM x WHERE id = 2");
        t.call("retry_parked", "");
        assert_eq!(t.copy.rows("SELECT id FROM x ORDER BY 1"), ["1", "3", "4", "5"]);
    }
}

#[test]
fn a_copy_lets_no_duplicate_past_a_deferrable_constraint() {
    let t = link();
    t.source.run(&format!("{TABLE}; INSERT INTO x VALUES (1, 'a'), (2, 'a')"));
    t.copy.run(&format!("{TABLE}; ALTER TABLE x ADD CONSTRAINT once UNIQUE (v) DEFERRABLE"));
    t.create("");
    t.fails("failed", "once");
    assert_eq!(t.copy.one("SELECT count(*) FROM x"), "0");
}

#[test]
fn values_from_before_a_domains_unvalidated_check_are_copied_and_updated() {
    let t = link();
    t.source.run(
        "CREATE DOMAIN age AS int CHECK (VALUE < 200); CREATE TYPE pair AS (name text, age age);
         CREATE TABLE x(id age PRIMARY KEY, n int, ages age[], pair pair); INSERT INTO x VALUES (-1, 0, '{-2,NULL}', '(a,-3)');
         CREATE UNLOGGED TABLE cache AS TABLE x; CREATE MATERIALIZED VIEW report AS TABLE x;
         ALTER DOMAIN age ADD CONSTRAINT born CHECK (VALUE >= 0) NOT VALID",
    );
    whole::start_clone(&t, "", "");
    t.sync();
    t.backlog(&["UPDATE x SET n = 1"]);
    t.same(&["x"]);
    assert_eq!(t.copy.one("SELECT missing + extra + different FROM receiver.verify('s')"), "0");
    t.call("switchover", "");
    t.same(&["cache", "report"]);
    t.copy.refuses("INSERT INTO x VALUES (-5)", "born");
}

#[test]
fn a_partition_may_have_a_narrower_identity_than_its_root() {
    let t = link();
    t.both(
        "CREATE TABLE x(id int, kind int, n int, body text) PARTITION BY LIST (kind); ALTER TABLE x REPLICA IDENTITY FULL;
         CREATE TABLE keyed PARTITION OF x (PRIMARY KEY (id)) FOR VALUES IN (1);
         CREATE TABLE whole PARTITION OF x FOR VALUES IN (2); ALTER TABLE whole REPLICA IDENTITY FULL",
    );
    t.source.run(&format!(
        "INSERT INTO x SELECT g, 1 + g / 4, 0, {BIG} FROM generate_series(1, 6) g; CREATE PUBLICATION p FOR TABLE x WITH (publish_via_partition_root)"
    ));
    t.subscribe("");
    t.backlog(&[
        "UPDATE x SET n = 1",
        "UPDATE x SET id = id + 10 WHERE id IN (1, 4)",
        "DELETE FROM x WHERE id IN (2, 5)",
    ]);
    t.same(&["x"]);
    assert_eq!(t.copy.one("SELECT count(*) FROM receiver.conflicts"), "0");
}
