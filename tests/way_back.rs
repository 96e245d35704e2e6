//! The old server gets all that is written here, and can take over again.
use crate::switchover::{LEFT, WRITE};
use crate::whole::{self, start_clone};
use crate::*;

const QUICK: [(&str, &str); 1] = [("wal_retrieve_retry_interval", "100ms")];
const LARGE_OBJECTS: &str = "(SELECT oid, lomowner::regrole, lo_get(oid) FROM pg_largeobject_metadata)";

fn switch_over(t: &Link) {
    t.call("switchover", &format!("way_back => '{}'", t.copy.conninfo));
}

fn moved(t: Link, schema: &str) -> Link {
    t.source.run(schema);
    start_clone(&t, "", "");
    t.sync();
    switch_over(&t);
    t
}

#[track_caller]
fn arrives(t: &Link, rows: &str) {
    rig::until(rows, || {
        t.source.try_rows(&format!("SELECT FROM {rows} r")).is_ok() && t.source.digest(rows) == t.copy.digest(rows)
    });
}

#[test]
fn new_tables_and_migrations_go_back_and_come_again_with_no_copy() {
    for (old, new) in [("PG_BIN", "PG_BIN"), ("OLDEST_PG_BIN", "NEWEST_PG_BIN"), ("NEWEST_PG_BIN", "NEWEST_PG_BIN")] {
        let t = moved(
            Link::between(Install::named(old), Install::named(new), &QUICK),
            "CREATE ROLE app LOGIN; GRANT ALL ON SCHEMA public TO app; SET ROLE app; CREATE TYPE mood AS ENUM ('a', 'c');
             CREATE FUNCTION one() RETURNS int IMMUTABLE LANGUAGE plpgsql AS $$BEGIN RAISE LOG 'witnessed %', current_user; RETURN 1; END$$;
             CREATE TABLE x(id serial PRIMARY KEY CHECK (id >= public.one()), m mood); CREATE TABLE sale(id int PRIMARY KEY) PARTITION BY RANGE (id);
             CREATE TABLE sale_1 PARTITION OF sale FOR VALUES FROM (0) TO (10); CREATE TABLE hook(n int CHECK (n >= public.one()), body json);
             ALTER TABLE hook REPLICA IDENTITY FULL; CREATE UNLOGGED TABLE cache(v int); CREATE MATERIALIZED VIEW total AS SELECT count(*) FROM x;
             INSERT INTO x DEFAULT VALUES; INSERT INTO hook VALUES (1, '{}'), (2, '[]'); SELECT lo_from_bytea(1, 'a'), lo_from_bytea(2, 'b'); RESET ROLE",
        );
        let app = t.copy.as_role("app");
        app.run("ALTER TYPE mood ADD VALUE 'b' BEFORE 'c'");
        app.run(
            "CREATE TABLE sale_2 PARTITION OF sale FOR VALUES FROM (10) TO (20); INSERT INTO sale VALUES (1), (11); DELETE FROM hook WHERE n = 1;
             INSERT INTO hook VALUES (3, '3'); CREATE TABLE later(id serial PRIMARY KEY, v text CHECK (public.one() = 1)); INSERT INTO later (v) VALUES ('a');
             CREATE TABLE keyless AS SELECT 1 AS n; UPDATE keyless SET n = 2; ALTER TABLE x ADD paid int NOT NULL DEFAULT 7; INSERT INTO x (m) VALUES ('b');
             CREATE INDEX ON x (m); CREATE VIEW shown AS SELECT id FROM later; GRANT SELECT ON shown TO PUBLIC",
        );
        ["sale", "hook", "later", "keyless", "x", "shown"].iter().for_each(|table| arrives(&t, table));
        t.copy.awaits("SELECT state <> 'connecting' AND lag_bytes < 100000 FROM receiver.way_back", "t");
        assert_eq!(t.copy.one("SELECT state, last_error FROM receiver.way_back"), "streaming|");
        assert!(t.copy.one("SELECT receiver.metrics()").contains("way_back_streaming{subscription=\"s\"} 1"));
        t.source.insisting().refuses("INSERT INTO later DEFAULT VALUES", "switched over");
        app.run(
            "ALTER TABLE sale DROP CONSTRAINT sale_pkey; UPDATE sale SET id = id + 1; INSERT INTO cache VALUES (1); REFRESH MATERIALIZED VIEW total;
             SELECT lo_put(1, 0, 'A'), lo_unlink(2), lo_from_bytea(3, 'c'); INSERT INTO later (v) VALUES ('b')",
        );
        t.call("switch_back", "");
        let all = [
            "sale",
            "hook",
            "later",
            "keyless",
            "x",
            "cache",
            "total",
            LARGE_OBJECTS,
            "(SELECT last_value FROM later_id_seq)",
        ];
        t.same(&all);
        assert!(!t.publisher.log().contains("witnessed postgres"));
        assert_eq!(t.source.one(LEFT), "");

        let stamps = "SELECT string_agg(xmin::text, ' ' ORDER BY xmin::text) FROM (SELECT xmin FROM x WHERE id < 3 UNION ALL SELECT xmin FROM later WHERE id < 3) rows";
        let before = t.copy.one(stamps);
        t.source.as_role("app").run(
            "INSERT INTO x DEFAULT VALUES; INSERT INTO later (v) VALUES ('c'); ALTER TABLE later ADD more int; UPDATE keyless SET n = 3;
             INSERT INTO hook VALUES (4); INSERT INTO cache VALUES (2); SELECT lo_put(3, 0, 'C')",
        );
        t.copy.another().run("SELECT receiver.start('s')");
        t.sync();
        t.call("switchover", "");
        t.same(&all);
        assert_eq!(
            t.copy.one(stamps),
            before,
            "{:?}",
            t.copy.rows("SELECT statement, outcome FROM receiver.ddl_log WHERE statement ~ '^--'")
        );
        app.run(WRITE);
    }
}

#[test]
fn every_kind_of_object_goes_back_as_it_came() {
    let t = whole::cloned("");
    switch_over(&t);
    t.copy.run("INSERT INTO shop.note (body) VALUES ('second')");
    t.call("switch_back", "");
    t.same(&whole::ROWS);
    t.call("start", "");
    t.source.run("INSERT INTO shop.note (body) VALUES ('third')");
    t.call("switchover", "");
    t.same(&whole::ROWS);
}

#[test]
fn what_would_lose_values_there_is_for_a_person_to_run() {
    let t = moved(
        link_with(&QUICK),
        "CREATE TABLE x(id serial PRIMARY KEY, amount int); INSERT INTO x VALUES (0, 3); CREATE TABLE gone(id int PRIMARY KEY); CREATE TABLE kept(id int PRIMARY KEY)",
    );
    t.copy.run("ALTER TABLE x ALTER amount TYPE bigint USING amount * 100; ALTER TABLE x ADD token float8 NOT NULL DEFAULT random(); DROP TABLE gone, kept");
    t.copy.awaits("SELECT state, last_error ~ 'DROP TABLE public.gone' FROM receiver.way_back", "failed|t");
    let refusal = t.copy.try_rows("SELECT receiver.switch_back('s', accept => '{kept}')").unwrap_err();
    t.copy.run(WRITE);
    assert_eq!(t.copy.one("SELECT to_regnamespace('_pg_receiver_fence')"), "");
    t.source.run("SET default_transaction_read_only = off; SET pg_receiver_fence.passes = on");
    for statement in ["DROP TABLE public.gone", "ALTER TABLE public.x ALTER COLUMN amount TYPE bigint"] {
        assert!(refusal.contains(statement) && !refusal.contains("kept"), "{refusal}");
        t.source.run(statement);
    }
    t.call("switch_back", "accept => '{kept}'");
    t.same(&["x"]);
}

#[test]
fn what_was_not_moved_is_not_overwritten() {
    let t = link_with(&QUICK);
    if major(&t.source) < 15 {
        return;
    }
    t.source.run(&format!(
        "{FIVE_ROWS}; CREATE TABLE unpublished AS SELECT 1 AS n; CREATE PUBLICATION p FOR TABLE x WHERE (id > 2); SELECT lo_from_bytea(1, 'a')"
    ));
    t.copy.run("CREATE TABLE unpublished(n int); CREATE TABLE mine AS SELECT 1 AS n; SELECT lo_from_bytea(2, 'mine')");
    t.subscribe("");
    t.call("switchover", &format!("way_back => '{}', allow_differences => true", t.copy.conninfo));
    t.copy.run("INSERT INTO x VALUES (6); INSERT INTO unpublished VALUES (2)");
    t.copy.run("VACUUM FULL x");
    t.copy.refuses("SELECT receiver.switch_back('s')", "rows there that were never moved");
    t.call("switch_back", "accept => '{x}'");
    let there = "SELECT (SELECT count(*) FROM x), (TABLE unpublished), to_regclass('mine'), (SELECT count(*) FROM pg_largeobject_metadata)";
    assert_eq!(t.source.one(there), "6|1||1");
}

#[test]
fn no_session_stays_read_only_when_going_back_is_interrupted() {
    let t = moved(link_with(&QUICK), &format!("{TABLE}; CREATE ROLE app LOGIN; GRANT ALL ON x TO app"));
    let application = t.source.as_role("app");
    application.refuses("INSERT INTO x VALUES (101)", "read-only");
    trip(&t, "before_read_only_sessions_end", "XX000", || t.copy.refuses("SELECT receiver.switch_back('s')", ""));
    rig::until("the application writes", || application.try_rows("INSERT INTO x VALUES (101)").is_ok());
}

#[test]
fn a_crash_at_any_step_of_going_back_leaves_one_server_to_write_to() {
    let t = moved(link_with(&QUICK), "CREATE TABLE x(id serial); ALTER TABLE x REPLICA IDENTITY FULL");
    let mut written = 0;
    for (step, goes_back) in [("HoldHere", false), ("GiveLast", false), ("Commit(Returning)", true), ("LowerOld", true)]
    {
        t.copy.run(WRITE);
        trip(&t, &format!("after_{step}"), "crash", || {
            assert!(t.copy.try_rows("SELECT receiver.switch_back('s')").is_err())
        });
        let (open, closed) = if goes_back { (&t.source, &t.copy) } else { (&t.copy, &t.source) };
        rig::until(step, || open.try_rows(WRITE).is_ok());
        assert!(closed.insisting().try_rows(WRITE).is_err(), "{step}");
        written += 2;
        if goes_back {
            t.call("switch_back", "");
            t.call("start", "");
            switch_over(&t);
        }
        assert_eq!(t.copy.one("SELECT count(*), count(DISTINCT id) FROM x"), format!("{written}|{written}"));
    }
}

#[test]
fn it_ends_only_when_asked_to_and_then_leaves_nothing() {
    let t = moved(link_with(&QUICK), "CREATE TABLE x(id serial PRIMARY KEY)");
    t.copy.run(WRITE);
    arrives(&t, "x");
    let written = t.source.one("SELECT pg_current_wal_lsn()");
    t.source.awaits(&format!("SELECT confirmed_flush_lsn >= '{written}' FROM pg_replication_slots"), "t");
    t.copy.refuses("SELECT receiver.unsubscribe('s')", "receiver.finish");

    t.copy.run(WRITE);
    t.call("unfence", "");
    t.copy.refuses(WRITE, "read-only");
    t.source.run("INSERT INTO x VALUES (50)");
    t.call("start", "");
    t.sync();
    t.same(&["x"]);

    switch_over(&t);
    t.call("finish", "");
    assert_eq!(t.copy.one(LEFT), "");
    let plumbing = "SELECT count(*) FROM (SELECT FROM pg_replication_slots UNION ALL SELECT FROM pg_publication UNION ALL SELECT FROM pg_subscription
        UNION ALL SELECT FROM pg_event_trigger WHERE evtname ~ '^receiver' UNION ALL SELECT FROM pg_roles WHERE rolname ~ '^receiver') all_of_it";
    assert_eq!([t.source.one(plumbing), t.copy.one(plumbing)], ["0", "0"]);
    t.source.insisting().refuses(WRITE, "switched over");
}

#[test]
fn a_detach_a_renamed_label_and_equal_values_that_are_not_the_same_go_back() {
    let t = moved(
        link_with(&QUICK),
        "CREATE TYPE mood AS ENUM ('a'); CREATE TABLE sale(id int PRIMARY KEY, m mood) PARTITION BY LIST (id); CREATE TABLE sale_1 PARTITION OF sale DEFAULT;
         CREATE TABLE price(n numeric); ALTER TABLE price REPLICA IDENTITY FULL; INSERT INTO price VALUES (1.0), (1.00); INSERT INTO sale VALUES (1, 'a')",
    );
    t.copy.run("ALTER TYPE mood RENAME VALUE 'a' TO 'b'; ALTER TABLE sale DETACH PARTITION sale_1; DELETE FROM price WHERE n::text = '1.00'");
    t.copy.run("INSERT INTO sale_1 VALUES (2, 'b')");
    t.call("switch_back", "");
    t.same(&["sale", "sale_1", "price"]);
}

#[test]
fn a_stream_that_is_stuck_gives_way_to_a_comparison() {
    let t = moved(link_with(&QUICK), FIVE_ROWS);
    t.source.insisting().run("SET pg_receiver_fence.passes = on; INSERT INTO x VALUES (6, 'in the way')");
    t.copy.run("INSERT INTO x VALUES (6, 'new'), (7, 'new')");
    t.call("switch_back", "");
    t.same(&["x"]);
}

#[test]
fn neither_server_is_changed_beside_the_switchover() {
    let t = link();
    t.source.run(FIVE_ROWS);
    start_clone(&t, "", "");
    t.sync();
    t.copy.refuses("SELECT receiver.switchover('s'); INSERT INTO x VALUES (6)", "");
    t.source.run("INSERT INTO x VALUES (6)");
    t.call("switchover", "");
    t.source.insisting().refuses("CREATE INDEX CONCURRENTLY ON x (v)", "switched over");
    assert_eq!(t.source.one("SELECT count(*) FROM pg_index WHERE indrelid = 'x'::regclass"), "1");
}
