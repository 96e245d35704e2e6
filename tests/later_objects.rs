//! A clone follows all that is made after it, and its publication is in the way of nothing.
use crate::*;
use whole::start_clone;

fn no_differences(t: &Link) {
    t.sync();
    assert_eq!(t.call("verify_schema", ""), [""; 0]);
}

#[test]
fn everything_arrives_with_no_superuser() {
    let t = link();
    t.source.run("CREATE ROLE admin LOGIN REPLICATION CREATEROLE; ALTER DATABASE postgres OWNER TO admin");
    let admin = t.source.as_role("admin");
    admin.run(&format!(
        "{FIVE_ROWS}; CREATE VIEW gone AS SELECT 1 AS one; CREATE TABLE sale(id int PRIMARY KEY) PARTITION BY RANGE (id);
         CREATE TABLE sale_1 PARTITION OF sale FOR VALUES FROM (0) TO (10); INSERT INTO sale VALUES (1)"
    ));
    // It stands for an extension's table of settings.
    t.both("CREATE EXTENSION citext; CREATE TABLE config(n int); INSERT INTO config VALUES (1); ALTER EXTENSION citext ADD TABLE config");
    t.source.run("INSERT INTO config VALUES (2); GRANT SELECT ON config TO admin");
    t.copy.run("CREATE ROLE admin LOGIN REPLICATION CREATEROLE; GRANT SELECT ON config TO admin");
    start_clone(&t, "user=admin", "");
    t.sync();
    t.same(&["config"]);

    admin.run("CREATE TABLE later(id int PRIMARY KEY); INSERT INTO later VALUES (1); CREATE VIEW small AS TABLE later; DROP VIEW gone");
    t.copy.awaits("TABLE small", "1");
    for sql in [
        "CREATE UNIQUE INDEX ON x (v); COMMENT ON TABLE x IS 'five'",
        "CREATE ROLE reader; GRANT SELECT ON x TO reader",
        "ALTER ROLE reader CONNECTION LIMIT 3",
        "CREATE FUNCTION keep() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NEW; END'; CREATE TRIGGER keep BEFORE UPDATE ON x FOR EACH ROW EXECUTE FUNCTION keep()",
        "ALTER TABLE x SET (fillfactor = 70)",
        "CREATE TABLE sale_2 PARTITION OF sale FOR VALUES FROM (10) TO (20); INSERT INTO sale VALUES (11)",
    ] {
        admin.run(sql);
        no_differences(&t);
    }
    admin.run("DROP TABLE sale_1");
    t.source.run("DELETE FROM config WHERE n = 1");
    t.sync();
    t.same(&["sale", "config"]);
    t.call("switchover", "");
    assert_eq!(t.copy.one("TABLE sale_1"), "1");
}

#[test]
fn the_publication_breaks_no_migration_and_every_row_arrives() {
    let t = link();
    t.source.run(FIVE_ROWS);
    start_clone(&t, "", "");
    t.sync();
    for (sql, table) in [
        ("CREATE TABLE staging AS TABLE x; UPDATE staging SET v = 'new'; DELETE FROM staging WHERE id = 1", "staging"),
        ("UPDATE staging SET v = 'newer'", "staging"),
        ("ALTER TABLE staging DROP v, ADD n int NOT NULL DEFAULT 7", "staging"),
        ("ALTER TABLE staging ADD PRIMARY KEY (id); UPDATE staging SET n = 8", "staging"),
        ("ALTER TABLE staging RENAME n TO m; UPDATE staging SET m = 9", "staging"),
        ("ALTER TABLE x DROP CONSTRAINT x_pkey; UPDATE x SET v = 'keyless'", "x"),
        (
            r#"ALTER TABLE public."staging" SET UNLOGGED; INSERT INTO staging VALUES (50); ALTER TABLE staging SET LOGGED"#,
            "staging",
        ),
        (
            "CREATE TABLE log(n int) PARTITION BY LIST (n); CREATE TABLE log_1 PARTITION OF log DEFAULT; INSERT INTO log VALUES (1); UPDATE log SET n = 2",
            "log",
        ),
    ] {
        t.source.run(sql);
        no_differences(&t);
        t.same(&[table]);
    }
    t.copy.refuses("DELETE FROM x", "read-only");
    t.source.run("UPDATE x SET v = 'unasked'");
    t.copy.awaits("SELECT DISTINCT v FROM x", "unasked");
    t.source.run("DELETE FROM x WHERE id = 2");
    t.call("switchover", "");
    t.same(&["x", "staging", "log"]);
    t.call("unsubscribe", "");
    assert_eq!(
        t.source.rows(
            "SELECT evtname FROM pg_event_trigger WHERE evtname !~ 'fence' UNION ALL SELECT pubname FROM pg_publication"
        ),
        [""; 0]
    );
}

#[test]
fn migrations_that_take_a_key_away_indirectly_break_nothing() {
    let t = link();
    t.source.run(
        "CREATE DOMAIN code AS int; CREATE TABLE coded(id code PRIMARY KEY, a int, b int, c int); INSERT INTO coded VALUES (1, 2, 3, 4);
         CREATE TABLE loaded(id int PRIMARY KEY)",
    );
    whole::start_clone(&t, "", "");
    t.sync();
    t.source.run("DROP DOMAIN code CASCADE; UPDATE coded SET a = 5");
    t.source.run("DO $$ BEGIN EXECUTE format('ALTER TABLE %I SET %s', 'loaded', 'UNLOGGED'); END $$");
    t.sync();
    t.source.run("ALTER TABLE coded RENAME a TO first; ALTER TABLE coded ALTER b TYPE text");
    t.sync();
    t.same(&["(SELECT first, b, c FROM coded)"]);
    let order = "SELECT attname FROM pg_attribute WHERE attrelid = 'coded'::regclass AND attname IN ('first', 'b', 'c') ORDER BY attnum";
    assert_eq!(t.copy.rows(order), ["first", "b", "c"]);
}
