//! Creating tables and copying their rows.
use crate::*;

pub const SHOP: [&str; 4] = ["shop.customer", "shop.sale", "shop.booking", "shop.event"];

#[test]
fn an_empty_database_gets_the_whole_schema() {
    for via_root in [false, true] {
        let t = link();
        t.source.run(include_str!("fixtures/shop.sql"));
        t.source.run(&format!("CREATE PUBLICATION p FOR ALL TABLES WITH (publish_via_partition_root = {via_root})"));
        t.subscribe("");
        t.same(&SHOP);
        same_schema(&t, "shop");
        assert_eq!(
            t.copy.one("SELECT bool_and(state = 'ready' AND percent = 100), sum(rows_copied) FROM receiver.tables"),
            "t|5"
        );
    }
}

#[test]
fn what_cannot_be_created_is_named() {
    let t = link();
    t.source.run("CREATE TABLE y(id int PRIMARY KEY); CREATE TABLE x(id int REFERENCES y); CREATE TABLE z(id int); CREATE PUBLICATION p FOR TABLE x");
    t.subscribe("");
    assert_eq!(
        t.copy.one("SELECT outcome FROM receiver.ddl_log WHERE statement LIKE '%FOREIGN%'"),
        "not created: relation \"public.y\" does not exist"
    );
    t.copy.run("CREATE TYPE z AS ENUM ()");
    t.source.run("ALTER PUBLICATION p ADD TABLE z");
    t.copy.refuses("SELECT receiver.wait('s')", "could not create table public.z: type \"z\" already exists");
}

#[test]
fn a_target_with_rows_is_refused_until_resync_is_asked_for() {
    let t = link();
    t.both("CREATE TABLE x(id int); INSERT INTO x VALUES (1)");
    t.create("");
    t.fails("failed", "not empty");
    assert_eq!(t.copy.one("SELECT count(*) FROM x"), "1");
    t.call("resync", "'x'");
    t.sync();
    t.same(&["x"]);
}

#[test]
fn an_interrupted_copy_keeps_its_finished_parts_while_keys_move() {
    let t = link();
    t.source.run("CREATE TABLE x(id int PRIMARY KEY, seat int UNIQUE, v text); INSERT INTO x SELECT g, g, repeat('x', 1500) FROM generate_series(1, 60000) g");
    t.source.run("CREATE TABLE keyless AS TABLE x");
    t.create("copy_workers => 1, start => false");
    let holder = t.source.another();
    trip(&t, "after_part_commit", "crash", || {
        // An open transaction keeps the second snapshot waiting until the writes below are in.
        t.copy.try_rows("SELECT receiver.start()").ok();
        t.source.awaits("SELECT count(confirmed_flush_lsn) FROM pg_replication_slots", "1");
        holder.run("BEGIN; UPDATE x SET id = -id WHERE id % 1000 = 0; UPDATE x SET id = id + 70000 WHERE id % 1000 = 1; DELETE FROM x WHERE id % 1000 = 2");
    });
    let first = t.copy.one("SELECT xmin FROM x WHERE id = 5");
    holder.run("UPDATE x SET seat = 2 WHERE id = 59999; INSERT INTO keyless VALUES (0); COMMIT");
    t.sync();
    t.same(&["x", "keyless"]);
    assert_eq!(t.copy.one("SELECT xmin FROM x WHERE id = 5"), first);
    same_schema(&t, "public");
}

#[test]
fn a_crash_around_the_slot_or_a_part_is_recovered_from() {
    for name in ["after_create_slot", "before_part_commit"] {
        let t = link();
        t.source.run("CREATE TABLE x AS SELECT generate_series(1, 100) id");
        t.create("start => false");
        trip(&t, name, "crash", || drop(t.copy.try_rows("SELECT receiver.start()")));
        t.sync();
        t.same(&["x"]);
    }
}

#[test]
fn a_late_table_is_copied_while_the_others_stream() {
    let t = link();
    t.both(&format!("{TABLE}; CREATE TABLE y(id int)"));
    t.source.run("INSERT INTO y VALUES (1); CREATE PUBLICATION p FOR TABLE x");
    t.subscribe("");
    let holder = t.copy.another();
    holder.run("BEGIN; LOCK y IN SHARE MODE");
    t.source.run("ALTER PUBLICATION p ADD TABLE y");
    t.call("refresh", "");
    t.copy.awaits("SELECT count(*) FROM pg_locks WHERE NOT granted", "1");
    t.source.run("INSERT INTO y VALUES (2); INSERT INTO x VALUES (1)");
    t.copy.awaits("SELECT count(*) FROM x", "1");
    holder.run("COMMIT");
    t.sync();
    t.same(&["y"]);
    t.backlog(&["ALTER PUBLICATION p DROP TABLE y", "INSERT INTO y VALUES (3)", "ALTER PUBLICATION p ADD TABLE y"]);
    t.same(&["y"]);
}

#[test]
fn row_security_never_yields_a_short_copy() {
    let t = link();
    t.source.run(&format!(
        "{TABLE}; INSERT INTO x VALUES (1); ALTER TABLE x ENABLE ROW LEVEL SECURITY; CREATE PUBLICATION p FOR TABLE x"
    ));
    t.source.run("CREATE ROLE reader LOGIN REPLICATION; GRANT SELECT ON x TO reader");
    t.call("subscribe", &format!("'{} user=reader', '{{p}}'", t.source.conninfo));
    t.fails("failed", "BYPASSRLS");
    t.source.run("ALTER ROLE reader BYPASSRLS");
    t.sync();
    t.same(&["x"]);
}

/// Each has its number of rows. Every fifth has a type that travels as text.
fn many_small_tables(t: &Link) -> Vec<String> {
    t.source.run("CREATE TYPE mood AS ENUM ('ok')");
    t.source.run(&each(
        60,
        "EXECUTE format('CREATE TABLE t%s(id int PRIMARY KEY, v %s); INSERT INTO t%1$s SELECT generate_series(1, %1$s), ''ok''',
            g, CASE g % 5 WHEN 0 THEN 'mood' ELSE 'text' END)",
    ));
    (1..=60).map(|number| format!("t{number}")).collect()
}

#[test]
fn small_tables_are_asked_for_together_by_the_copy_and_by_verify() {
    let t = link_with(&[("log_statement", "all")]);
    let tables = many_small_tables(&t);
    // Small on the publisher's disk, and larger than what may be held here.
    t.source.run("UPDATE t31 SET v = repeat('x', 1000000)");
    t.subscribe("copy_workers => 1");
    t.same(&tables.iter().map(String::as_str).collect::<Vec<_>>());
    t.copy.run("DELETE FROM t7 WHERE id = 2; INSERT INTO t8 VALUES (99); UPDATE t59 SET v = 'mine' WHERE id < 4");
    let differing = t.call("verify", "").into_iter().filter(|row| !row.ends_with("|0|0|0")).collect::<Vec<_>>();
    assert_eq!(differing, ["public.t59|0|0|3", "public.t7|1|0|0", "public.t8|0|1|0"]);
    let log = t.publisher.log();
    let requests = |words: &str| log.split("LOG:  ").filter(|entry| entry.contains(words)).count();
    assert!(requests("TO STDOUT") < 40 && requests("sum(hash)") < 5, "{}", requests("TO STDOUT"));
}

#[test]
fn a_small_table_that_is_locked_and_rewritten_during_its_group_s_copy_loses_no_row() {
    let t = link();
    let tables = many_small_tables(&t);
    // Tables are created here after the snapshot is taken, so this holds the copy up.
    let here = t.copy.another();
    let there = t.source.another();
    here.run("BEGIN; CREATE TABLE t1()");
    t.create("copy_workers => 2");
    t.copy.awaits("SELECT count(*) FROM pg_locks WHERE NOT granted", "1");
    t.source.run("BEGIN; TRUNCATE t12; INSERT INTO t12 VALUES (5, 'new'); COMMIT");
    there.run("BEGIN; ALTER TABLE t40 ALTER id TYPE int USING id + 0");
    here.run("ROLLBACK");
    t.source.awaits("SELECT count(*) > 0 FROM pg_locks WHERE NOT granted", "t");
    there.run("COMMIT");
    t.sync();
    t.same(&tables.iter().map(String::as_str).collect::<Vec<_>>());
}
