//! The SQL output plugin, and streams of SQL.
use crate::*;
use primary::{Primary, Store};

#[test]
fn the_plugin_writes_one_statement_a_change() {
    let t = link();
    t.source.run("CREATE TABLE aa(a int PRIMARY KEY, b text); CREATE TABLE bb(a int); INSERT INTO bb VALUES (1)");
    t.source.run("SELECT pg_create_logical_replication_slot('r', 'pg_receiver')");
    t.source.run("INSERT INTO aa VALUES (1, 'aa'); UPDATE aa SET b = 'bb'; DELETE FROM aa; TRUNCATE aa RESTART IDENTITY CASCADE; DELETE FROM bb");
    let lines = t.source.rows("SELECT data FROM pg_logical_slot_peek_changes('r', NULL, NULL)");
    let expected = [
        "INSERT INTO public.aa (a, b) VALUES (1, 'aa');",
        "UPDATE public.aa SET a = 1, b = 'bb' WHERE a = 1;",
        "DELETE FROM public.aa WHERE a = 1;",
        "TRUNCATE public.aa RESTART IDENTITY CASCADE;",
    ];
    assert_eq!(lines[..4], expected);
    t.copy.refuses(&lines[4], "has no replica identity");
    t.source
        .refuses("SELECT pg_logical_slot_peek_changes('r', NULL, NULL, 'output_format', 'xml')", "textual or binary");
}

#[test]
fn its_sql_is_right_both_when_run_and_when_applied() {
    let t = link();
    let schema = "CREATE TABLE x(id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY, f float8, n numeric, bits varbit, ok bool, d date, body text);
        CREATE TABLE alike(r float4, j json, t text); ALTER TABLE alike REPLICA IDENTITY FULL";
    t.both(schema);
    t.copy.run("CREATE DATABASE by_hand");
    let by_hand = t.subscriber.db("by_hand");
    by_hand.run(schema);
    t.source.run("SELECT pg_create_logical_replication_slot('r', 'pg_receiver')");
    t.call("subscribe", &format!("'{}', format => 'raw'", t.source.conninfo));
    t.sync();
    t.backlog(&[
        &format!("INSERT INTO x VALUES (DEFAULT, '-0', 'NaN', '101', true, '2026-03-04', {BIG}), (DEFAULT, '-Infinity', -1.50, NULL, false, NULL, E'it''s \\\\; --')"),
        "UPDATE x SET ok = NOT ok",
        "INSERT INTO alike VALUES (0.1, '{}', NULL), (0.1, '{}', NULL), (0.1, '{}', NULL); DELETE FROM alike WHERE ctid = '(0,1)'; UPDATE alike SET t = 'a' WHERE ctid = '(0,2)'",
    ]);
    t.same(&["x", "alike"]);
    t.source
        .rows("SET DateStyle = 'SQL, DMY'; SELECT data FROM pg_logical_slot_get_changes('r', NULL, NULL); RESET ALL")
        .iter()
        .for_each(|sql| by_hand.run(sql));
    assert_eq!(["x", "alike"].map(|table| by_hand.digest(table)), ["x", "alike"].map(|table| t.source.digest(table)));
}

#[test]
fn a_delayed_raw_transaction_survives_a_reconnection() {
    let t = link();
    t.both(TABLE);
    t.call("subscribe", &format!("'{}', format => 'raw', apply_delay => '1 hour'", t.source.conninfo));
    t.sync();
    t.source.run("INSERT INTO x VALUES (1)");
    t.copy.awaits("SELECT queue_depth, lag > '2 s' FROM receiver.status", "1|t");
    t.call("alter", "apply_delay => '0'");
    t.sync();
    t.same(&["x"]);
}

#[test]
fn only_single_changes_of_constants_are_accepted() {
    let t = link();
    let mut store = Store::default();
    store.create_slot("s");
    let refused = [
        "DROP TABLE x",
        "INSERT INTO x (id) VALUES (7); DROP TABLE x",
        "INSERT INTO x (id, v) VALUES (7, version())",
        "INSERT INTO x SELECT 7",
        "UPDATE x SET v = v || 'a' WHERE id = 1",
        "DELETE FROM x",
        "DELETE FROM x WHERE id = 1 OR true",
        "WITH d AS (DELETE FROM x) INSERT INTO x (id) VALUES (7)",
        "INSERT INTO x VALUES (",
    ];
    for sql in refused.iter().chain(&["INSERT INTO x VALUES (1, 'a'::text), (2, NULL);"]) {
        store.commit_as_is(["BEGIN;", sql, "COMMIT;"].map(|message| message.into()).into());
    }
    let primary = Primary::start(0, store).unwrap();
    t.copy.run(TABLE);
    t.call("subscribe", &format!("'{}', format => 'raw', on_error => 'park', create_slot => false, copy_data => false, create_tables => false", primary.conninfo()));
    t.sync();
    assert_eq!(t.copy.rows("SELECT changes->0->>'sql' FROM receiver.parked"), refused);
    assert_eq!(t.copy.rows("TABLE x"), ["1|a", "2|"]);
}

#[test]
fn a_generated_column_in_the_key_is_in_the_where_clause() {
    let t = link();
    t.both("CREATE TABLE x(tenant int, email text, folded text GENERATED ALWAYS AS (lower(email)) STORED, PRIMARY KEY (tenant, folded))");
    t.call("subscribe", &format!("'{}', format => 'raw'", t.source.conninfo));
    t.sync();
    t.backlog(&[
        "INSERT INTO x VALUES (1, 'Ann'), (1, 'Bob'), (1, 'Cy')",
        "DELETE FROM x WHERE email = 'Cy'",
        "UPDATE x SET email = 'Di' WHERE email = 'Bob'",
    ]);
    t.same(&["x"]);
}

#[test]
fn tables_with_no_replica_identity_are_warned_of() {
    let t = link();
    t.both(&format!("{TABLE}; CREATE TABLE keyless(id int)"));
    t.call("subscribe", &format!("'{}', format => 'raw'", t.source.conninfo));
    assert!(t.subscriber.log().contains("there are 1 on the publisher: public.keyless"));
}

#[test]
fn the_rows_of_a_materialized_view_are_passed_over() {
    let t = link();
    let mut store = Store::default();
    store.create_slot("s");
    let messages =
        ["BEGIN;", "INSERT INTO public.summary (id) VALUES (1);", "INSERT INTO public.x (id) VALUES (1);", "COMMIT;"];
    store.commit_as_is(messages.map(|message| message.into()).into());
    let primary = Primary::start(0, store).unwrap();
    t.copy.run("CREATE TABLE x(id int); CREATE MATERIALIZED VIEW summary AS TABLE x");
    t.call(
        "subscribe",
        &format!(
            "'{}', format => 'raw', create_slot => false, copy_data => false, create_tables => false",
            primary.conninfo()
        ),
    );
    t.sync();
    assert_eq!(t.copy.one("SELECT (TABLE x), (SELECT count(*) FROM summary)"), "1|0");
    t.fails("streaming", "no replica identity");
}
