//! Rows are written as PostgreSQL's own apply worker and COPY would write them.
use crate::*;

const SEEN: &str = "SELECT string_agg(what, ' ' ORDER BY i) FROM seen";
/// A trigger function that records its trigger's name in `seen`.
const NOTE: &str = "CREATE TABLE seen(i serial, what text);
    CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN INSERT INTO public.seen(what) VALUES (TG_NAME); RETURN NULL; END'";

#[test]
fn generated_columns_are_right_whichever_change_comes_first() {
    let t = link();
    t.both(
        "CREATE FUNCTION edition() RETURNS int IMMUTABLE LANGUAGE plpgsql AS 'BEGIN RETURN 1; END';
        CREATE TABLE x(id int PRIMARY KEY, v text, kind text GENERATED ALWAYS AS ('car') STORED, size int GENERATED ALWAYS AS (length(v)) STORED,
            born int GENERATED ALWAYS AS (edition()) STORED)",
    );
    t.copy.run("ALTER TABLE x ADD mine int DEFAULT 4, ADD twice int GENERATED ALWAYS AS (mine * 2) STORED");
    t.source.run(&format!("INSERT INTO x VALUES (1, {BIG})"));
    t.subscribe("");
    t.stop();
    t.both("CREATE OR REPLACE FUNCTION edition() RETURNS int IMMUTABLE LANGUAGE plpgsql AS 'BEGIN RETURN 2; END'");
    t.backlog(&["UPDATE x SET id = 2", "INSERT INTO x VALUES (3, 'abc')", "UPDATE x SET v = 'a' WHERE id = 3"]);
    t.same(&["(SELECT id, v, kind, size, born FROM x)"]);
    assert_eq!(t.copy.rows("SELECT born, twice FROM x ORDER BY id"), ["1|8", "2|8"]);
}

#[test]
fn a_key_with_a_generated_column_stops_the_stream_until_the_hint_is_followed() {
    let table = "CREATE TABLE x(tenant int, email text, folded text GENERATED ALWAYS AS (lower(email)) STORED, PRIMARY KEY (tenant, folded))";
    // Either side's catalog is enough to tell.
    for (here, options) in [
        ("CREATE TABLE x(tenant int, email text)", "copy_data => false"),
        (table, "create_slot => false, create_tables => false, copy_data => false"),
    ] {
        let t = link();
        t.source.run(&format!("{table}; INSERT INTO x VALUES (1, 'Cy'); CREATE PUBLICATION p FOR ALL TABLES"));
        if major(&t.source) >= 18 {
            return t.source.refuses("DELETE FROM x", "generated columns");
        }
        t.copy.run(here);
        let fix = t.copy.one(&format!(
            "SELECT fix FROM receiver.check('{}', '{{p}}') WHERE problem LIKE 'generated%'",
            t.source.conninfo
        ));
        if options.contains("create_slot") {
            t.source.run("SELECT pg_create_logical_replication_slot('s', 'pgoutput')");
        }
        t.subscribe(options);
        t.queue(&["INSERT INTO x VALUES (1, 'Ann')", "DELETE FROM x WHERE email = 'Cy'"]);
        t.fails("failed", "has a generated column");
        assert_eq!(t.copy.rows("SELECT email FROM x"), ["Ann"]);
        t.source.run(&fix);
        t.call("alter", "create_tables => true");
        t.call("resync", "'x'");
        t.backlog(&["INSERT INTO x VALUES (1, 'Bo')", "DELETE FROM x WHERE email = 'Ann'"]);
        t.same(&["(SELECT tenant, email FROM x)"]);
    }
}

#[test]
fn a_key_that_several_rows_have_changes_none_of_them() {
    let t = link();
    t.source.run(&format!("{TABLE}; INSERT INTO x VALUES (1, 'theirs')"));
    t.copy.run("CREATE TABLE x(id int, v text); INSERT INTO x VALUES (1, 'ours'), (1, 'theirs')");
    t.subscribe("copy_data => false");
    t.source.run("DELETE FROM x");
    t.fails("failed", "several rows");
    assert_eq!(t.copy.one("SELECT count(*) FROM x"), "2");
}

#[test]
fn a_partition_with_another_identity_than_its_root_is_not_passed_over() {
    let t = link();
    t.source.run(
        "CREATE TABLE x(id int PRIMARY KEY, v text NOT NULL) PARTITION BY RANGE (id); CREATE TABLE part PARTITION OF x DEFAULT;
        CREATE UNIQUE INDEX by_v ON part (v); ALTER TABLE part REPLICA IDENTITY USING INDEX by_v; INSERT INTO x VALUES (1, 'a');
        CREATE PUBLICATION p FOR ALL TABLES WITH (publish_via_partition_root)",
    );
    let errors =
        format!("SELECT object FROM receiver.check('{}', '{{p}}') WHERE severity = 'error'", t.source.conninfo);
    assert_eq!(t.copy.rows(&errors), ["public.part"]);
    t.subscribe("");
    t.source.run("DELETE FROM x");
    t.fails("failed", "a key that lacks a value");
}

#[test]
fn update_of_triggers_fire_only_for_the_columns_that_were_sent() {
    for partitioning in [
        "",
        " PARTITION BY LIST (id); CREATE TABLE part(LIKE x INCLUDING GENERATED); ALTER TABLE x ATTACH PARTITION part DEFAULT",
    ] {
        let t = link();
        t.source.run(&format!("CREATE TABLE x(id int PRIMARY KEY, n int, v text); INSERT INTO x VALUES (1, 1, {BIG})"));
        t.copy.run(&format!(
            "{NOTE}; CREATE TABLE x(gone int, v text, mine int, n int, id int, size int GENERATED ALWAYS AS (length(v)) STORED){partitioning};
            ALTER TABLE x DROP gone"
        ));
        for column in ["n", "v", "mine", "size"] {
            t.copy.run(&format!(
                "CREATE TRIGGER {column} AFTER UPDATE OF {column} ON x FOR EACH ROW EXECUTE FUNCTION note(); ALTER TABLE x ENABLE ALWAYS TRIGGER {column}"
            ));
        }
        t.subscribe("");
        t.backlog(&["UPDATE x SET n = 2", "UPDATE x SET v = 'short'"]);
        assert_eq!(t.copy.one(SEEN), "n n size v");
        assert_eq!(t.copy.one("SELECT size FROM x"), "5");
    }
}

#[test]
fn checks_and_generated_columns_see_tableoid() {
    let t = link();
    t.source.run(&format!("{TABLE}; INSERT INTO x VALUES (1)"));
    t.copy.run(&format!(
        "{TABLE}; ALTER TABLE x ADD CHECK (tableoid = 'x'::regclass), ADD home oid GENERATED ALWAYS AS (tableoid) STORED"
    ));
    t.subscribe("");
    t.backlog(&["INSERT INTO x VALUES (2)", "UPDATE x SET v = 'a' WHERE id = 1"]);
    assert_eq!(t.copy.rows("SELECT home::regclass FROM x"), ["x", "x"]);
}

#[test]
fn identity_full_takes_an_equal_row_only_if_none_is_identical() {
    let t = link();
    t.source.run("CREATE TABLE x(who text, n int); ALTER TABLE x REPLICA IDENTITY FULL; INSERT INTO x VALUES ('ann', 1), ('bo', 1)");
    t.copy.run(shapes::COLLATION);
    if t.copy.one("SELECT 'a' = 'A' COLLATE any_case") == "f" {
        return;
    }
    t.copy
        .run("CREATE TABLE x(who text COLLATE any_case, n int); INSERT INTO x VALUES ('ANN', 1), ('BO', 1), ('bo', 1)");
    t.subscribe("copy_data => false");
    t.backlog(&["UPDATE x SET n = 2"]);
    assert_eq!(t.copy.rows("SELECT * FROM x ORDER BY who, n"), ["ann|2", "BO|1", "bo|2"]);
}

#[test]
fn triggers_may_alter_and_truncate_the_other_tables_of_a_batch() {
    let t = link();
    t.both("CREATE TABLE x(id int PRIMARY KEY); CREATE TABLE y(id int PRIMARY KEY)");
    t.copy.run(
        "CREATE FUNCTION widen() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            EXECUTE format('ALTER TABLE public.%s ADD %s%s int DEFAULT 7', TG_ARGV[0], TG_NAME, NEW.id); RETURN NULL; END $$;
        CREATE TRIGGER a AFTER INSERT ON x FOR EACH ROW EXECUTE FUNCTION widen('y');
        CREATE CONSTRAINT TRIGGER d AFTER INSERT ON x INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION widen('y');
        ALTER TABLE x ENABLE ALWAYS TRIGGER a, ENABLE ALWAYS TRIGGER d",
    );
    t.subscribe("");
    t.backlog(&[
        "INSERT INTO y VALUES (1); INSERT INTO x VALUES (1); INSERT INTO y VALUES (2)",
        "INSERT INTO y VALUES (3)",
    ]);
    assert_eq!(t.copy.rows("SELECT id, a1, d1 FROM y ORDER BY id"), ["1|7|7", "2|7|7", "3|7|7"]);
}

#[test]
fn checks_and_defaults_that_read_tables_see_them_in_source_order() {
    let t = link();
    t.both("CREATE TABLE rate(v int PRIMARY KEY); CREATE TABLE sale(id int PRIMARY KEY); CREATE TABLE quote(v int PRIMARY KEY)");
    t.copy.run(
        "CREATE FUNCTION rate() RETURNS int STABLE LANGUAGE sql AS 'SELECT max(v) FROM public.rate';
        ALTER TABLE sale ADD rate int DEFAULT rate(); ALTER TABLE quote ADD CHECK (v = rate())",
    );
    t.subscribe("on_error => 'park'");
    let round = |n: i32| {
        format!("INSERT INTO rate VALUES ({n}); INSERT INTO sale VALUES ({n}); INSERT INTO quote VALUES ({n})")
    };
    t.backlog(&[&round(1), &round(2)]);
    assert_eq!(t.copy.rows("TABLE sale ORDER BY id"), ["1|1", "2|2"]);
    t.queue(&["INSERT INTO rate VALUES (3); INSERT INTO quote VALUES (4); INSERT INTO rate VALUES (4)"]);
    t.copy.awaits("SELECT count(*) FROM receiver.parked", "1");
}

#[test]
fn a_domain_refuses_null() {
    let t = link();
    t.source.run(&format!("{TABLE}; INSERT INTO x VALUES (1, NULL)"));
    t.copy.run("CREATE DOMAIN given AS text NOT NULL; CREATE TABLE x(id int PRIMARY KEY, v given)");
    t.create("");
    t.fails("failed", "does not allow null values");
}

#[test]
fn a_before_trigger_shapes_a_row_before_it_can_collide() {
    let t = link_with(&[("track_commit_timestamp", "on")]);
    t.both(TABLE);
    t.copy.run(
        "INSERT INTO x VALUES (1, 'ours'), (2, 'ours');
        CREATE FUNCTION shift() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN IF NEW.id = 1 THEN NEW.id = 1001; END IF; RETURN NEW; END';
        CREATE TRIGGER a BEFORE INSERT ON x FOR EACH ROW EXECUTE FUNCTION shift(); ALTER TABLE x ENABLE REPLICA TRIGGER a",
    );
    t.subscribe("on_conflict => 'latest_wins', copy_data => false");
    t.backlog(&["INSERT INTO x VALUES (1, 'theirs'), (2, 'theirs')"]);
    assert_eq!(t.copy.rows("TABLE x ORDER BY id"), ["1|ours", "2|theirs", "1001|theirs"]);
}

#[test]
fn after_triggers_find_a_row_that_has_moved_between_partitions() {
    let t = link();
    t.source.run(&format!("{TABLE}; INSERT INTO x VALUES (1, 'a')"));
    t.copy.run(
        "CREATE TABLE x(id int, v text) PARTITION BY LIST (v); CREATE TABLE a PARTITION OF x FOR VALUES IN ('a'); CREATE TABLE b PARTITION OF x DEFAULT;
        CREATE TABLE seen(i serial, what text);
        CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS $$
            BEGIN INSERT INTO public.seen(what) VALUES (TG_OP || (SELECT count(*) FROM public.x)); RETURN NULL; END $$;
        CREATE TRIGGER a AFTER INSERT OR DELETE ON x FOR EACH ROW EXECUTE FUNCTION note(); ALTER TABLE x ENABLE ALWAYS TRIGGER a",
    );
    t.subscribe("");
    t.backlog(&["UPDATE x SET v = 'b'"]);
    assert_eq!(t.copy.one(SEEN), "INSERT1 DELETE1 INSERT1");
}

#[test]
fn rows_go_to_the_partitions_that_insert_would_choose() {
    let t = link();
    t.both(
        "CREATE TABLE x(id int, n int, v text) PARTITION BY RANGE (n, (id % 3)); ALTER TABLE x REPLICA IDENTITY FULL;
        CREATE TABLE low PARTITION OF x FOR VALUES FROM (MINVALUE, MINVALUE) TO (2, 1);
        CREATE TABLE middle(v text, n int, id int) PARTITION BY LIST (upper(v)); ALTER TABLE x ATTACH PARTITION middle FOR VALUES FROM (2, 2) TO (5, MAXVALUE);
        CREATE TABLE a PARTITION OF middle FOR VALUES IN ('A', NULL); CREATE TABLE rest PARTITION OF middle DEFAULT PARTITION BY HASH (v, id);
        CREATE TABLE even PARTITION OF rest FOR VALUES WITH (MODULUS 2, REMAINDER 0); CREATE TABLE one PARTITION OF rest FOR VALUES WITH (MODULUS 4, REMAINDER 1);
        CREATE TABLE three PARTITION OF rest FOR VALUES WITH (MODULUS 4, REMAINDER 3); CREATE TABLE other PARTITION OF x DEFAULT",
    );
    t.source.run("CREATE PUBLICATION p FOR ALL TABLES WITH (publish_via_partition_root)");
    t.subscribe("");
    t.backlog(&["INSERT INTO x SELECT id, nullif(n, 8), v FROM generate_series(1, 12) id, generate_series(0, 8) n, unnest('{a,A,b,c,NULL}'::text[]) v"]);
    t.same(&["(SELECT tableoid::regclass, * FROM x)"]);
    t.copy.run("DROP TABLE other");
    t.source.run("INSERT INTO x VALUES (1, 9)");
    t.fails("failed", "no partition of relation \"x\"");
}

#[test]
fn truncate_fires_the_truncate_triggers_of_its_own_tables_and_no_others() {
    let t = link();
    t.both("CREATE TABLE x(id int PRIMARY KEY); CREATE TABLE y(id int); CREATE TABLE top(id int) PARTITION BY LIST (id); CREATE TABLE part PARTITION OF top DEFAULT");
    t.copy.run(&format!(
        "{NOTE}; ALTER TABLE y ADD FOREIGN KEY (id) REFERENCES x;
        CREATE TRIGGER veto BEFORE DELETE ON x FOR EACH ROW EXECUTE FUNCTION note(); CREATE TRIGGER x AFTER TRUNCATE ON x EXECUTE FUNCTION note();
        CREATE TRIGGER top AFTER TRUNCATE ON top EXECUTE FUNCTION note();
        ALTER TABLE x ENABLE ALWAYS TRIGGER veto, ENABLE ALWAYS TRIGGER x; ALTER TABLE top ENABLE ALWAYS TRIGGER top"
    ));
    t.subscribe("");
    t.backlog(&["INSERT INTO x VALUES (1); INSERT INTO top VALUES (1)", "TRUNCATE x", "TRUNCATE part"]);
    t.same(&["x", "top"]);
    assert_eq!(t.copy.one(SEEN), "x");
}

#[test]
fn a_table_that_citus_distributes_is_written_by_sql() {
    let t = link_with(&[("allow_system_table_mods", "on")]);
    t.both(TABLE);
    t.subscribe("");
    t.copy.run("CREATE TABLE pg_catalog.pg_dist_partition AS SELECT 'x'::regclass AS logicalrelid");
    t.copy.run(
        "CREATE TABLE pg_catalog.pg_dist_shard AS SELECT 'x'::regclass AS logicalrelid, generate_series(1, 2) AS shardid;
         CREATE TABLE pg_catalog.pg_dist_placement AS SELECT generate_series(1, 2) AS shardid;
         CREATE FUNCTION pg_catalog.recover_prepared_transactions() RETURNS int RETURN 0",
    );
    // Only a statement obeys a rule, as only a statement reaches the shards.
    t.copy.run("CREATE TABLE shard(id int); CREATE RULE r AS ON INSERT TO x DO INSTEAD INSERT INTO shard VALUES (NEW.id); ALTER TABLE x ENABLE ALWAYS RULE r");
    t.backlog(&["INSERT INTO x VALUES (1)"]);
    assert_eq!(t.copy.one("SELECT (SELECT count(*) FROM x), (TABLE shard)"), "0|1");
}

#[test]
fn a_domains_default_sees_other_tables_in_source_order() {
    let t = link();
    t.both("CREATE TABLE rate(r int PRIMARY KEY); CREATE TABLE x(id int PRIMARY KEY)");
    t.copy.run(
        "CREATE FUNCTION rate() RETURNS int STABLE LANGUAGE sql AS 'SELECT max(r) FROM public.rate';
        CREATE DOMAIN rated AS int DEFAULT rate(); ALTER TABLE x ADD r rated",
    );
    t.subscribe("");
    t.backlog(&["INSERT INTO rate VALUES (10); INSERT INTO x VALUES (1); INSERT INTO rate VALUES (20); INSERT INTO x VALUES (2)"]);
    assert_eq!(t.copy.rows("SELECT r FROM x ORDER BY id"), ["10", "20"]);
}

#[test]
fn whatever_error_a_trigger_makes_of_a_row_is_parked() {
    let t = streaming("on_error => 'park'");
    t.copy.run(
        "CREATE FUNCTION f() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN CASE NEW.id
            WHEN 1 THEN RAISE 'no' USING ERRCODE = '40400'; WHEN 2 THEN RAISE 'no' USING ERRCODE = '53Q01';
            WHEN 3 THEN NULL; WHEN 5 THEN RETURN NEW; END CASE; END $$;
        CREATE TRIGGER f BEFORE INSERT ON x FOR EACH ROW EXECUTE FUNCTION f(); ALTER TABLE x ENABLE REPLICA TRIGGER f",
    );
    t.backlog(&[&each(5, "INSERT INTO x VALUES (g)")]);
    assert_eq!(t.copy.one("SELECT (SELECT count(*) FROM receiver.parked), id FROM x"), "4|5");
}
