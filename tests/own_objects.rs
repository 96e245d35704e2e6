//! What the user has made here, or another subscription feeds, is never removed or overwritten.
use crate::whole::start_clone;
use crate::*;

const OWN: &str = "extra: it is the subscriber's own";

fn clone_of_x() -> Link {
    let t = link();
    t.source.run(&format!("{TABLE}; INSERT INTO x VALUES (1, 'a')"));
    start_clone(&t, "", "");
    t.sync();
    t
}

#[test]
fn what_was_made_here_is_listed_and_kept_and_blocks_only_if_it_acts_on_rows() {
    let t = clone_of_x();
    t.copy.run(
        "CREATE VIEW report AS TABLE x; CREATE INDEX by_v ON x (v); CREATE SEQUENCE run_no; CREATE TABLE empty(id int);
         CREATE MATERIALIZED VIEW year_end AS TABLE x; ALTER TABLE x ADD note text; CREATE UNIQUE INDEX one_v ON x (v);
         SELECT lo_from_bytea(9001, 'the only copy')",
    );
    assert_eq!(t.call("sync_schema", "").len(), 1);
    assert_eq!(
        t.copy.one(&format!("SELECT count(*) FROM receiver.verify_schema('s') WHERE difference = $${OWN}$$")),
        "6"
    );
    t.copy.refuses("SELECT receiver.switchover('s')", "one_v");
    t.copy.run("DROP INDEX one_v");
    t.call("switchover", "");
    t.call("unsubscribe", "");
    t.copy.run(
        "SELECT note, lo_get(9001), nextval('run_no'), 'by_v'::regclass, 'empty'::regclass FROM x, report, year_end",
    );
}

#[test]
fn a_namesake_of_the_users_is_not_overwritten() {
    let t = link();
    t.source.run(&format!("{TABLE}; CREATE VIEW v AS SELECT 1 AS n; SELECT lo_from_bytea(9001, 'theirs')"));
    t.copy.run("CREATE VIEW v AS SELECT 2 AS n; SELECT lo_from_bytea(9001, 'ours')");
    t.both("CREATE UNLOGGED TABLE staging(line text)");
    t.copy.run("INSERT INTO staging VALUES ('ours')");
    start_clone(&t, "", "");
    t.sync();
    let left = t.call("sync_schema", "");
    assert!(left.len() == 3 && left.iter().all(|row| row.contains("the subscriber's own")), "{left:?}");
    assert_eq!(t.copy.one("SELECT n, line, encode(lo_get(9001), 'escape') FROM v, staging"), "2|ours|ours");
    t.copy.refuses("SELECT receiver.switchover('s')", "public.v");
    t.copy.run("DROP VIEW v; TRUNCATE staging; SELECT lo_unlink(9001)");
    assert_eq!(t.call("sync_schema", ""), [""; 0]);
    assert_eq!(t.copy.one("SELECT n, encode(lo_get(9001), 'escape') FROM v"), "1|theirs");
}

#[test]
fn another_subscriptions_table_and_a_clones_publication_stay() {
    let t = clone_of_x();
    t.source.run("CREATE DATABASE other");
    let other = t.publisher.db("other");
    other.run("CREATE TABLE queue(id int PRIMARY KEY); CREATE PUBLICATION p FOR ALL TABLES");
    t.copy.run(&format!("SELECT receiver.subscribe('other', '{}', 'p')", other.conninfo));
    t.copy.run("SELECT receiver.wait('other')");
    t.call("sync_schema", "");
    t.copy.run("TABLE queue");
    t.copy.run("CREATE DATABASE reader");
    let reader = t.subscriber.db("reader");
    let publication = t.source.one("SELECT pubname FROM pg_publication");
    reader.run("CREATE EXTENSION pg_receiver");
    reader.run(&format!("SELECT receiver.subscribe('reader', '{}', '{publication}')", t.source.conninfo));
    reader.run("SELECT receiver.wait('reader')");
    reader.run("SELECT receiver.unsubscribe('reader')");
    t.backlog(&["INSERT INTO x VALUES (2, 'b')"]);
    t.same(&["x"]);
}

#[test]
fn an_applications_schema_named_receiver_is_refused_or_moved() {
    let t = link();
    t.source.run("CREATE SCHEMA receiver; CREATE TABLE receiver.parcel(id int PRIMARY KEY); INSERT INTO receiver.parcel VALUES (1)");
    t.copy.refuses(&format!("SELECT receiver.clone('s', '{}')", t.source.conninfo), "ALTER SCHEMA receiver RENAME");
    t.create("");
    t.fails("failed", "which is the extension's here");
    t.call("map_schema", "'receiver', 'parcels'");
    t.source.run("INSERT INTO receiver.parcel VALUES (2)");
    t.copy.awaits("SELECT count(*) FROM parcels.parcel", "2");
}

#[test]
fn a_clones_mapping_outlasts_sync_schema_and_covers_unlogged_tables() {
    let t = link();
    t.source.run(&format!(
        "{TABLE}; INSERT INTO x VALUES (1, 'a'); CREATE UNLOGGED TABLE cache(v text); INSERT INTO cache VALUES ('hush')"
    ));
    start_clone(&t, "", ", start => false");
    t.call("map_table", "'x', 'x', mode => 'history'");
    t.call("map_table", r#"'cache', 'cache', '{"v": "upper(v)"}'"#);
    t.call("start", "");
    t.sync();
    assert_eq!(t.call("sync_schema", ""), [""; 0]);
    t.backlog(&["UPDATE x SET v = 'b'"]);
    assert_eq!(t.copy.rows("SELECT v, _valid_to IS NULL FROM x ORDER BY 1"), ["a|f", "b|t"]);
    assert_eq!(t.copy.rows("TABLE cache"), ["HUSH"]);
}

#[test]
fn the_comparer_reads_values_as_applying_does_and_sees_generated_ones() {
    let t = link();
    let vat = |rate: u32| {
        format!("CREATE OR REPLACE FUNCTION vat(int) RETURNS int IMMUTABLE LANGUAGE sql AS 'SELECT $1 * {rate} / 100'")
    };
    t.copy.run("ALTER DATABASE postgres SET TimeZone = 'Asia/Tokyo'");
    t.source.run(&format!(
        "{}; CREATE TABLE bill(id int PRIMARY KEY, net int, tax int GENERATED ALWAYS AS (vat(net)) STORED); INSERT INTO bill VALUES (1, 100); {};
         CREATE TABLE x(id int PRIMARY KEY, at timestamp); INSERT INTO x VALUES (1, '2020-01-01 12:00')",
        vat(16),
        vat(19)
    ));
    t.copy.run("CREATE TABLE x(id int PRIMARY KEY, at timestamptz, _deleted_at timestamptz)");
    t.create("start => false");
    t.call("map_table", "'x', 'x', mode => 'soft_delete'");
    t.call("start", "");
    t.sync();
    assert_eq!(t.call("verify", ""), ["public.bill|0|0|1", "public.x|0|0|0"]);
    t.call("repair", "'x'");
    assert_eq!(t.copy.one("SELECT at AT TIME ZONE 'UTC' FROM x"), "2020-01-01 03:00:00");
}
