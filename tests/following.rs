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
fn no_value_is_dropped_with_its_column_or_its_table() {
    let t = streaming("");
    t.backlog(&["INSERT INTO x VALUES (1, '5')", "ALTER TABLE x RENAME v TO w", "INSERT INTO x VALUES (2, '6')"]);
    t.backlog(&["ALTER TABLE x ALTER w TYPE int USING w::int * 2", "INSERT INTO x VALUES (3, 7)"]);
    t.same(&["x"]);
    t.backlog(&["ALTER TABLE x DROP w", "INSERT INTO x VALUES (4)"]);
    assert_eq!(t.copy.rows("SELECT w FROM x ORDER BY id"), ["10", "12", "7", ""]);
    t.queue(&["DROP TABLE x", TABLE, "INSERT INTO x VALUES (9)"]);
    t.fails("failed", "table public.x");
    assert_eq!(t.copy.one("SELECT count(*) FROM x"), "4");

    t.call("resync", "'x'");
    t.backlog(&["CREATE TABLE y AS SELECT 0 AS n"]);
    for n in 1..3 {
        t.backlog(&[&format!("DROP TABLE y; CREATE TABLE y AS SELECT {n} AS n; ALTER TABLE y ADD PRIMARY KEY (n)")]);
        assert_eq!(t.copy.one("SELECT y.n - old.n FROM y, public_replaced.y old"), "1");
        assert_eq!(t.copy.one("SELECT count(*) FROM pg_indexes WHERE schemaname = 'public_replaced'"), "0");
    }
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

#[test]
fn old_rows_end_up_right_where_the_stream_alone_would_leave_them_wrong() {
    let t = link();
    t.source.run("CREATE TABLE x(id int PRIMARY KEY, a int); CREATE TABLE child(PRIMARY KEY (id)) INHERITS (x); INSERT INTO x VALUES (1, 1); INSERT INTO child VALUES (2, 2)");
    t.subscribe("");
    for change in [
        "ALTER TABLE x ADD next int; UPDATE x SET next = a * 100; ALTER TABLE x DROP a; ALTER TABLE x RENAME next TO a",
        "ALTER TABLE x RENAME a TO old; ALTER TABLE x ADD a int",
        "ALTER TABLE x ADD c varchar(3) DEFAULT 'a'; INSERT INTO x VALUES (3); ALTER TABLE x ALTER c TYPE text",
        "ALTER TABLE x ADD n serial",
        "CREATE DOMAIN five AS int NOT NULL DEFAULT 5; ALTER TABLE x ADD f five",
        "ALTER TABLE x ADD g box DEFAULT '(1,1),(0,0)'",
    ] {
        t.backlog(&[change]);
        let columns = t.source.one("SELECT string_agg(attname, ', ') FROM pg_attribute WHERE attrelid = 'x'::regclass AND attnum > 0 AND NOT attisdropped");
        t.same(&[&format!("(SELECT {columns} FROM x)")]);
    }
}

#[test]
fn what_a_partition_took_while_it_was_no_partition_arrives() {
    for (via_root, captured) in [(true, false), (true, true), (false, true)] {
        let t = link();
        t.source.run(&format!(
            "{TABLE} PARTITION BY LIST (id); CREATE TABLE rest PARTITION OF x DEFAULT; INSERT INTO x VALUES (1), (2);
             CREATE PUBLICATION p FOR TABLE x WITH (publish_via_partition_root = {via_root})"
        ));
        t.subscribe("");
        let mut changes = vec![
            "ALTER TABLE x DETACH PARTITION rest; INSERT INTO rest VALUES (3); ALTER TABLE x ATTACH PARTITION rest DEFAULT",
        ];
        if captured {
            t.call("capture_ddl", "");
            changes.push(
                "ALTER TABLE x DETACH PARTITION rest; CREATE TABLE one PARTITION OF x FOR VALUES IN (1);
                INSERT INTO one VALUES (1); DELETE FROM rest WHERE id = 1; ALTER TABLE x ATTACH PARTITION rest DEFAULT",
            );
        } else {
            changes.push("CREATE TABLE four(LIKE x); INSERT INTO four VALUES (4); ALTER TABLE x ATTACH PARTITION four FOR VALUES IN (4)");
            changes.push(
                "CREATE TABLE five PARTITION OF x FOR VALUES IN (5); ALTER TABLE x ADD c int; INSERT INTO x VALUES (5)",
            );
        }
        for change in changes {
            t.backlog(&[change]);
            t.same(&["x"]);
        }
    }
}

#[test]
fn a_partitioned_table_is_copied_again_if_it_was_out_of_the_publication_and_not_otherwise() {
    for via_root in [false, true] {
        let t = link();
        t.source.run(&format!(
            "{TABLE} PARTITION BY LIST (id); CREATE TABLE one PARTITION OF x FOR VALUES IN (1, 2); INSERT INTO x VALUES (1); CREATE ROLE heir;
             CREATE SCHEMA archive; CREATE PUBLICATION p FOR TABLE x WITH (publish_via_partition_root = {via_root})"
        ));
        t.subscribe("");
        t.backlog(&["ALTER TABLE one SET SCHEMA archive; CREATE TABLE three PARTITION OF x FOR VALUES IN (3); ALTER TABLE three OWNER TO heir"]);
        assert_eq!(t.copy.one("SELECT count(*) FROM receiver.ddl_log WHERE statement ~ 'again'"), "0");
        t.backlog(&["ALTER PUBLICATION p DROP TABLE x", "INSERT INTO x VALUES (2)", "ALTER PUBLICATION p ADD TABLE x"]);
        t.same(&["x"]);
    }
}

#[test]
fn a_lock_on_the_publisher_does_not_hold_up_the_stream() {
    let t = link();
    t.source.run(&format!("{TABLE}; CREATE TABLE y(id serial) PARTITION BY HASH (id); CREATE PUBLICATION p FOR ALL TABLES WITH (publish_via_partition_root)"));
    t.subscribe("");
    t.call("capture_ddl", "");
    let holder = t.source.another();
    holder.run("BEGIN; TRUNCATE y RESTART IDENTITY");
    t.backlog(&["SET statement_timeout = '60 s'; ALTER TABLE x RENAME v TO w; INSERT INTO x VALUES (1, 'a')"]);
    assert_eq!(t.copy.rows("SELECT w FROM x"), ["a"]);
}

#[test]
fn generated_and_identity_columns_of_18_end_alike() {
    for (is_captured, is_behind) in [(false, false), (false, true), (true, false)] {
        let t = Link::between(Install::named("NEWEST_PG_BIN"), Install::named("NEWEST_PG_BIN"), &[]);
        t.source.run(
            "CREATE TABLE x(id int PRIMARY KEY, n int, m int, twice int GENERATED ALWAYS AS (n * 2) VIRTUAL, next int GENERATED ALWAYS AS (m + 1) STORED,
                            old int GENERATED ALWAYS AS (id + 5) STORED);
             CREATE TABLE tree(id int GENERATED ALWAYS AS IDENTITY, k int NOT NULL, PRIMARY KEY (id, k)) PARTITION BY LIST (k);
             CREATE TABLE one PARTITION OF tree FOR VALUES IN (1); INSERT INTO x VALUES (1, 1, 1); INSERT INTO tree (k) VALUES (1)",
        );
        t.subscribe("");
        if is_captured {
            t.call("capture_ddl", "");
        }
        let migrations = [
            "ALTER TABLE x ALTER twice SET EXPRESSION AS (n * 3)",
            "ALTER TABLE x ADD half int GENERATED ALWAYS AS (n / 2) VIRTUAL; INSERT INTO x VALUES (2, 4, 4)",
            "ALTER TABLE x DROP m CASCADE; INSERT INTO x VALUES (3, 6)",
            "ALTER TABLE x DROP old, ADD old int; INSERT INTO x VALUES (4, 8)",
            "CREATE TABLE two PARTITION OF tree FOR VALUES IN (2); INSERT INTO tree (k) VALUES (2)",
            "ALTER TABLE tree ALTER id DROP IDENTITY; INSERT INTO tree VALUES (7, 1)",
            "ALTER TABLE tree ALTER id ADD GENERATED BY DEFAULT AS IDENTITY (START 50); INSERT INTO tree (k) VALUES (2)",
        ];
        migrations.chunks(if is_behind { migrations.len() } else { 1 }).for_each(|some| t.backlog(some));
        t.same(&[
            "(SELECT id, n, twice, half, old FROM x)",
            "tree",
            "(SELECT attname, attgenerated, attidentity FROM pg_attribute WHERE attrelid IN ('x'::regclass, 'tree'::regclass) AND NOT attisdropped AND attname <> 'm')",
        ]);
    }
}

#[test]
fn the_stream_commits_and_acknowledges_while_a_description_is_awaited() {
    let t = streaming("");
    t.source.run("CREATE TABLE y(id int PRIMARY KEY)");
    t.sync();
    t.stop();
    t.source.run("INSERT INTO y VALUES (1)");
    let before = t.source.one("SELECT pg_current_wal_lsn()");
    t.source.run("ALTER TABLE x ADD n int DEFAULT 5; INSERT INTO x VALUES (1)");
    // Only a description reads that catalog.
    let migration = t.source.another();
    migration.run("BEGIN; LOCK pg_description");
    t.call("start", "");
    t.copy.awaits("SELECT count(*) FROM y", "1");
    t.source.awaits(&format!("SELECT confirmed_flush_lsn >= '{before}' FROM pg_replication_slots"), "t");
    assert_eq!(t.copy.one("SELECT count(*) FROM x"), "0");
    migration.run("COMMIT");
    t.sync();
    t.same(&["x"]);
}
