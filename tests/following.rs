//! Schema changes, with nothing installed on the publisher.
use crate::*;

#[test]
fn new_tables_columns_labels_and_wider_types_follow() {
    let t = link();
    t.source.run("CREATE TYPE mood AS ENUM ('a'); CREATE TABLE x(id int PRIMARY KEY, v varchar(2), m mood); INSERT INTO x VALUES (1)");
    t.subscribe("");
    for change in [
        "ALTER TABLE x ADD tier text NOT NULL DEFAULT 'it''s'; ALTER TABLE x ALTER tier SET DEFAULT 'later'",
        "ALTER TABLE x ADD grid int[] DEFAULT '{{1},{2}}', ADD late int; ALTER TABLE x ALTER late SET DEFAULT 3",
        "ALTER TABLE x ADD token float8 DEFAULT random()",
        "ALTER TABLE x ALTER v TYPE text, ALTER id TYPE bigint USING id * 100",
        "ALTER TYPE mood ADD VALUE 'b' BEFORE 'a'",
        "CREATE TYPE size AS ENUM ('s'); ALTER TABLE x ADD s size DEFAULT 's'; CREATE TABLE y AS TABLE x",
    ] {
        t.backlog(&[change, "INSERT INTO x(id, m) SELECT max(id) + 1, enum_first(NULL::mood) FROM x"]);
        t.same(&["x"]);
    }
    t.backlog(&["ALTER TABLE y RENAME TO z", "ALTER TABLE x ADD quiet int DEFAULT 1"]);
    t.same(&["x", "z"]);
    same_schema(&t, "public");
}

#[test]
fn what_is_ambiguous_stops_and_nothing_is_dropped() {
    let t = streaming("");
    t.backlog(&["INSERT INTO x VALUES (1, '5')"]);
    t.queue(&["ALTER TABLE x RENAME v TO w", "INSERT INTO x VALUES (2, '6')"]);
    t.fails("failed", "RENAME COLUMN v TO w");
    t.copy.run("ALTER TABLE x RENAME v TO w");
    t.sync();
    t.queue(&["ALTER TABLE x ALTER w TYPE int USING w::int * 2", "INSERT INTO x VALUES (3, 7)"]);
    t.fails("failed", "from text to integer");
    t.call("resync", "'x'");
    t.sync();
    t.same(&["x"]);
    t.backlog(&["ALTER TABLE x DROP w", "INSERT INTO x VALUES (4)"]);
    assert_eq!(t.copy.rows("SELECT w FROM x ORDER BY id"), ["10", "12", "7", ""]);
    t.queue(&["DROP TABLE x", TABLE, "INSERT INTO x VALUES (9)"]);
    t.fails("failed", "table public.x");
    assert_eq!(t.copy.one("SELECT count(*) FROM x"), "4");
}

#[test]
fn partitions_under_a_published_root_are_created_and_attached_rows_arrive() {
    let t = link();
    t.source.run(&format!(
        "{TABLE} PARTITION BY LIST (id); CREATE PUBLICATION p FOR TABLE x WITH (publish_via_partition_root)"
    ));
    t.subscribe("");
    t.backlog(&["CREATE TABLE one PARTITION OF x FOR VALUES IN (1)", "INSERT INTO x VALUES (1)"]);
    assert_eq!(
        t.copy.one("SELECT id, (SELECT count(*) FROM receiver.ddl_log WHERE statement ~ 'again') FROM one"),
        "1|0"
    );
    t.backlog(&[
        "CREATE TABLE two(LIKE x); INSERT INTO two VALUES (2)",
        "ALTER TABLE x ATTACH PARTITION two FOR VALUES IN (2)",
    ]);
    t.same(&["x"]);
}

#[test]
fn an_archive_is_not_copied_again_unasked() {
    let t = link();
    t.source
        .run(&format!("{TABLE}; INSERT INTO x VALUES (1); CREATE PUBLICATION p FOR TABLE x WITH (publish = 'insert')"));
    t.subscribe("");
    t.queue(&["DELETE FROM x", "ALTER TABLE x ALTER id TYPE bigint", "INSERT INTO x VALUES (2)"]);
    t.fails("failed", "receiver.resync");
    assert_eq!(t.copy.rows("SELECT id FROM x"), ["1"]);
}
