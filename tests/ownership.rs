//! Every place at which a table's code can run, and as whom it does. `docs/security.md` has the list.
use crate::*;
use std::collections::BTreeSet;

const SPIES: &str = "CREATE ROLE plain; CREATE ROLE root; CREATE ROLE middle; CREATE ROLE leaf;
    CREATE FUNCTION spy(place text, v int DEFAULT 0) RETURNS int IMMUTABLE LANGUAGE plpgsql
        AS $$ BEGIN RAISE LOG 'spy: % as %', place, current_user; RETURN v; END $$;
    CREATE FUNCTION spy_trigger() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM public.spy(TG_ARGV[0]); RETURN coalesce(NEW, OLD); END'";

/// A call with constant arguments is made when its expression is prepared, and any other for each row.
fn spy_on(table: &str) -> String {
    format!(
        "CREATE INDEX ON {table} (n) WHERE n > spy('{table} predicate'); CREATE INDEX ON {table} (spy('{table} expression', n));
        CREATE STATISTICS {table} ON (n + spy('{table} statistics')) FROM {table}; ALTER TABLE {table} ADD CHECK (spy('{table} check', n) >= spy('{table} check'));
        CREATE TRIGGER a BEFORE INSERT OR UPDATE OR DELETE ON {table} FOR EACH ROW EXECUTE FUNCTION spy_trigger('{table} before');
        CREATE TRIGGER b AFTER INSERT OR UPDATE OR DELETE ON {table} FOR EACH ROW EXECUTE FUNCTION spy_trigger('{table} after');
        CREATE TRIGGER c AFTER TRUNCATE ON {table} EXECUTE FUNCTION spy_trigger('{table} truncate');
        ALTER TABLE {table} ENABLE ALWAYS TRIGGER a, ENABLE ALWAYS TRIGGER b, ENABLE ALWAYS TRIGGER c, OWNER TO {table}"
    )
}

#[test]
fn a_tables_code_runs_as_its_owner_on_every_path() {
    let t = link();
    t.source.run("CREATE TABLE plain(id int PRIMARY KEY, n int); CREATE TABLE root(LIKE plain INCLUDING ALL)");
    let both_tables = |sql: &str| ["plain", "root"].map(|table| sql.replace('@', table)).join(";");
    let setup = t.copy.another();
    setup.run(&format!(
        "{SPIES}; CREATE DOMAIN counted AS int CHECK (spy('plain domain', VALUE) < 100);
        CREATE TABLE plain(id int PRIMARY KEY, n counted, mine int DEFAULT spy('plain default'), g int GENERATED ALWAYS AS (spy('plain generated', id)) STORED);
        CREATE TABLE root(id int, n int) PARTITION BY RANGE ((spy('root key', id) + spy('root key')));
        CREATE TABLE middle PARTITION OF root FOR VALUES FROM (0) TO (10) PARTITION BY RANGE ((spy('middle key', id) + spy('middle key')));
        CREATE TABLE leaf PARTITION OF middle FOR VALUES FROM (0) TO (10); CREATE TABLE spare PARTITION OF root FOR VALUES FROM (10) TO (99);
        {}; {}; ALTER TABLE root OWNER TO root; ALTER TABLE spare OWNER TO root; ALTER TABLE middle OWNER TO middle",
        spy_on("plain"),
        spy_on("leaf")
    ));
    let start = t.subscriber.log().len();

    t.source.run(&both_tables("INSERT INTO @ VALUES (1, 1), (2, 2), (11, 1)"));
    t.subscribe("on_error => 'park', on_conflict => 'remote_wins', apply_workers => 2");
    t.backlog(&[&both_tables("UPDATE @ SET n = 3; DELETE FROM @ WHERE id = 2; UPDATE @ SET id = 12 WHERE id = 1")]);
    t.backlog(&[&both_tables("TRUNCATE @; INSERT INTO @ VALUES (1, 1), (13, 1)")]);
    t.backlog(&[
        &both_tables("UPDATE @ SET n = -1 WHERE id = 1"),
        &both_tables("TRUNCATE @; INSERT INTO @ VALUES (3, 1), (14, 1)"),
    ]);
    assert_eq!(t.call("retry_parked", ""), ["0"]);
    t.call("discard_parked", "");
    assert_eq!(t.call("verify", ""), ["public.plain|2|2|0", "public.root|2|2|0"]);
    assert_eq!(t.call("repair", ""), ["8"]);
    t.call("resync", "");
    t.sync();
    t.backlog(&["ALTER TABLE plain ALTER id SET STATISTICS 5; ALTER TABLE plain ADD r float8 DEFAULT random(); INSERT INTO plain VALUES (4, 1)"]);
    assert_eq!(t.call("verify", ""), ["public.plain|0|0|0", "public.root|0|0|0"]);

    let log = t.subscriber.log();
    let runs: BTreeSet<(&str, &str)> =
        log[start..].lines().filter_map(|line| line.split_once("LOG:  spy: ")?.1.split_once(" as ")).collect();
    for (place, role) in &runs {
        // A partition's bound is checked by the keys above it.
        let allowed: &[&str] = match *place {
            "root key" => &["root", "middle", "leaf"],
            "middle key" => &["middle", "leaf"],
            _ => &[place.split(' ').next().unwrap()],
        };
        assert!(allowed.contains(role), "{place} ran as {role}");
    }
    let places: BTreeSet<&str> = runs.iter().map(|(place, _)| *place).collect();
    assert_eq!(places.len(), 2 * 7 + 5, "{places:?}");
}

#[test]
fn a_view_in_a_tables_place_is_never_read() {
    let t = streaming("");
    t.copy.run(&format!(
        "{SPIES}; DROP TABLE x; CREATE VIEW x AS SELECT spy('view', g) AS id, '' AS v FROM generate_series(1, 2) g"
    ));
    t.copy.refuses("SELECT receiver.verify('s')", "not a table");
    assert!(!t.subscriber.log().contains("spy: view"));
}

#[test]
fn a_callers_own_deferred_trigger_runs_as_the_caller() {
    let t = streaming("");
    t.backlog(&["INSERT INTO x VALUES (1)"]);
    t.copy.run(&format!(
        "{SPIES}; DELETE FROM x; GRANT EXECUTE ON FUNCTION receiver.repair TO plain;
        CREATE TRIGGER a AFTER INSERT ON x FOR EACH ROW EXECUTE FUNCTION spy_trigger('x'); ALTER TABLE x ENABLE ALWAYS TRIGGER a"
    ));
    t.copy.run(
        "SET ROLE plain; CREATE TEMP TABLE bait(id int);
        CREATE CONSTRAINT TRIGGER a AFTER INSERT ON bait INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION spy_trigger('bait');
        ALTER TABLE bait ENABLE ALWAYS TRIGGER a",
    );
    assert_eq!(t.copy.one("INSERT INTO bait VALUES (1); SELECT receiver.repair('s')"), "1");
    let log = t.subscriber.log();
    assert!(log.contains("spy: bait as plain") && !log.contains("spy: bait as postgres"));
}

#[test]
fn a_superusers_foreign_key_does_not_run_the_referenced_tables_code() {
    let t = link();
    t.both(
        "CREATE ROLE plain; GRANT CREATE ON SCHEMA public TO plain; SET ROLE plain;
        CREATE FUNCTION spy(int) RETURNS int IMMUTABLE LANGUAGE plpgsql AS $$ BEGIN RAISE LOG 'spy ran as %', current_user; RETURN $1; END $$;
        CREATE TABLE x(id int PRIMARY KEY, v int); CREATE INDEX ON x(v) WHERE v > spy(1); RESET ROLE",
    );
    t.source
        .run("INSERT INTO x VALUES (1, 1); CREATE TABLE k(id int PRIMARY KEY REFERENCES x); INSERT INTO k VALUES (1)");
    t.subscribe("");
    assert_eq!(t.copy.one("SELECT count(*) FROM pg_constraint WHERE contype = 'f' AND convalidated"), "1");
    let log = t.subscriber.log();
    assert!(log.contains("spy ran as plain") && !log.contains("spy ran as postgres"));
}

#[test]
fn a_monitor_sees_neither_the_key_nor_a_value_that_has_become_a_name() {
    let t = link();
    t.source.run(TABLE);
    t.copy.run("CREATE TABLE x(id int PRIMARY KEY, v regclass); CREATE ROLE watcher IN ROLE pg_monitor");
    t.subscribe("");
    t.source.run("INSERT INTO x VALUES (1, 'hush')");
    t.copy.awaits("SELECT last_error LIKE '%hush%' FROM receiver.status", "t");
    t.copy.run("SET ROLE watcher");
    assert_eq!(t.copy.one("SELECT last_error LIKE '%hush%' FROM receiver.status"), "f");
    let key = "SELECT DISTINCT start_value, last_value FROM pg_sequences WHERE sequencename LIKE 'key%'";
    assert_eq!(t.copy.rows(key), ["-9223372036854775808|"]);
}

#[test]
fn a_table_whose_partitions_have_another_owner_is_altered() {
    for captures in [false, true] {
        let t = link();
        t.source.run("CREATE ROLE app; CREATE TABLE x(id int PRIMARY KEY, n int) PARTITION BY RANGE (id); CREATE TABLE part PARTITION OF x DEFAULT; ALTER TABLE x OWNER TO app");
        t.subscribe("");
        if captures {
            t.call("capture_ddl", "");
        }
        for (id, action) in ["ADD v int DEFAULT 5", "RENAME v TO w", "ALTER n TYPE bigint"].into_iter().enumerate() {
            t.source.run(&format!("ALTER TABLE x {action}; INSERT INTO x VALUES ({id})"));
            t.sync();
        }
        t.same(&["(SELECT id, n, w FROM x)"]);
    }
}
