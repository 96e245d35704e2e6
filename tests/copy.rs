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
    t.source.run("CREATE TABLE y(id int PRIMARY KEY); CREATE TABLE x(id int REFERENCES y); CREATE TABLE z(whole y); CREATE PUBLICATION p FOR TABLE x");
    t.subscribe("");
    assert_eq!(
        t.copy.one("SELECT outcome FROM receiver.ddl_log WHERE statement LIKE '%FOREIGN%'"),
        "not created: relation \"public.y\" does not exist"
    );
    t.source.run("ALTER PUBLICATION p ADD TABLE z");
    t.copy.refuses("SELECT receiver.wait('s')", "could not create table public.z: type \"public.y\" does not exist");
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
