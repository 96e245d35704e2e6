//! The roles, functions and extensions of real applications, and what those on call are told.
use crate::*;

const ITEMS: &str = "CREATE TABLE x(id int PRIMARY KEY, v text); INSERT INTO x VALUES (1, 'a'), (2, 'b')";

fn left_out(t: &Link) -> Vec<String> {
    t.copy.rows("SELECT statement, outcome FROM receiver.ddl_log WHERE outcome LIKE 'not %'")
}

#[test]
fn owners_with_granted_rights_are_copied_replaced_and_repaired_and_gain_none() {
    let t = link();
    t.source.run(
        "CREATE ROLE auth; CREATE ROLE app; CREATE SCHEMA auth AUTHORIZATION auth; CREATE SCHEMA app; CREATE SCHEMA util; CREATE SCHEMA secret;
         GRANT ALL ON SCHEMA app, public TO app; GRANT USAGE ON SCHEMA util, auth TO app; CREATE TABLE secret.x(id int PRIMARY KEY);
         CREATE FUNCTION util.size(text) RETURNS int IMMUTABLE LANGUAGE sql AS 'SELECT length($1)';
         SET ROLE auth; CREATE TABLE auth.users(id int PRIMARY KEY); INSERT INTO auth.users VALUES (1); GRANT REFERENCES ON auth.users TO app;
         SET ROLE app; SET search_path = app, public;
         CREATE TABLE unit(code text PRIMARY KEY); INSERT INTO unit VALUES ('kg');
         CREATE FUNCTION is_unit(text) RETURNS bool STABLE LANGUAGE sql AS 'SELECT EXISTS (SELECT FROM unit WHERE code = $1)';
         CREATE FUNCTION fits(text) RETURNS bool IMMUTABLE LANGUAGE plpgsql AS 'BEGIN RETURN util.size($1) < 9; END';
         CREATE TABLE item(id int PRIMARY KEY REFERENCES auth.users, u text CHECK (is_unit(u)) CHECK (fits(u))); INSERT INTO item VALUES (1, 'kg')",
    );
    for n in 0..12 {
        t.source.run(&format!("CREATE TABLE public.t{n}(id int PRIMARY KEY, v int UNIQUE); INSERT INTO t{n} SELECT g, g FROM generate_series(1, 2000) g"));
    }
    t.source.run("RESET ROLE");
    t.subscribe("copy_workers => 4");
    t.same(&["app.item", "(SELECT conname FROM pg_constraint WHERE contype IN ('c', 'f', 'u') AND connamespace::regnamespace::text IN ('app', 'public'))"]);
    t.backlog(&["INSERT INTO auth.users VALUES (2); INSERT INTO item VALUES (2, 'kg')"]);
    t.call("resync", "'app.item'");
    t.sync();
    t.copy.run("DELETE FROM app.item");
    assert_eq!(t.call("repair", ""), ["2"]);
    t.same(&["app.item"]);
    assert_eq!(left_out(&t), [""; 0]);
    let rights = "SELECT has_schema_privilege('app', 'secret', 'USAGE'), has_schema_privilege('app', 'util', 'CREATE'), has_table_privilege('app', 'auth.users', 'REFERENCES')";
    assert_eq!(t.copy.one(rights), "f|f|f");
}

#[test]
fn a_schema_that_others_may_write_to_is_not_searched() {
    let t = link();
    t.both(
        "CREATE FUNCTION helper(text) RETURNS bool LANGUAGE sql AS 'SELECT true';
         CREATE FUNCTION fits(text) RETURNS bool LANGUAGE plpgsql AS 'BEGIN RETURN helper($1); END';
         CREATE TABLE x(id int PRIMARY KEY, v text CHECK (fits(v)))",
    );
    t.copy.run("GRANT CREATE ON SCHEMA public TO PUBLIC");
    t.subscribe("");
    t.queue(&["INSERT INTO x VALUES (1, 'a')"]);
    t.fails("failed", "function helper(text) does not exist");
    t.copy.run("REVOKE CREATE ON SCHEMA public FROM PUBLIC");
    t.copy.awaits("SELECT count(*) FROM x", "1");
}

#[test]
fn an_index_whose_function_needs_the_search_path_is_no_obstacle_on_either_side() {
    let t = Link::new(Install::named("OLDEST_PG_BIN"), &[]);
    t.copy.run("REVOKE CREATE ON SCHEMA public FROM PUBLIC");
    t.source.run(&format!(
        "{ITEMS}; CREATE EXTENSION unaccent; CREATE FUNCTION plain(text) RETURNS text IMMUTABLE LANGUAGE sql AS 'SELECT lower(unaccent($1))';
         CREATE INDEX by_plain ON x (plain(v))"
    ));
    t.subscribe("");
    t.backlog(&["INSERT INTO x VALUES (3, 'Zoé')"]);
    assert_eq!(t.call("verify", ""), ["public.x|0|0|0"]);
    // From version 17 the server itself builds an index with no search path.
    assert_eq!(left_out(&t).len(), usize::from(major(&t.copy) >= 17));
}

#[test]
fn postgis_brings_its_table_with_the_users_rows() {
    let t = link();
    if t.copy.one("SELECT 1 FROM pg_available_extensions WHERE name = 'postgis'").is_empty() {
        return assert_ne!(std::env::var("HAS_DEBIAN_EXTENSIONS").as_deref(), Ok("1"));
    }
    t.source.run(
        "CREATE EXTENSION postgis; INSERT INTO spatial_ref_sys (srid, auth_name) VALUES (990000, 'ours'); DELETE FROM spatial_ref_sys WHERE srid = 2000;
         CREATE TABLE x(id int PRIMARY KEY, at geometry(Point, 4326)); CREATE INDEX ON x USING gist (at); INSERT INTO x VALUES (1, 'SRID=4326;POINT(1 2)')",
    );
    t.subscribe("");
    t.backlog(&["INSERT INTO x VALUES (2, 'SRID=4326;POINT(3 4)'); UPDATE spatial_ref_sys SET auth_srid = 1 WHERE srid = 990000"]);
    t.same(&["x", "spatial_ref_sys"]);
    assert_eq!(left_out(&t), [""; 0]);

    let other = t.publisher.db("other");
    t.source.run("CREATE DATABASE other");
    other.run("CREATE EXTENSION postgis; INSERT INTO spatial_ref_sys (srid) VALUES (990001); CREATE PUBLICATION p FOR ALL TABLES");
    t.copy.run(&format!("SELECT receiver.subscribe('other', '{}', '{{p}}')", other.conninfo));
    assert_eq!(t.copy.one("SELECT receiver.wait('other', timeout => '120 s')"), "t");
    assert_eq!(t.copy.rows("SELECT srid FROM spatial_ref_sys WHERE srid >= 990000 ORDER BY 1"), ["990000", "990001"]);
}

#[test]
fn a_temporal_key_of_the_newest_version_is_a_key_here() {
    let t = Link::new(Install::named("NEWEST_PG_BIN"), &[]);
    t.source.run(
        "CREATE EXTENSION btree_gist; CREATE TABLE x(id int, during int4range, pad text, PRIMARY KEY (id, during WITHOUT OVERLAPS));
         INSERT INTO x SELECT n, '[1,9)', repeat('x', 1800) FROM generate_series(1, 20000) n",
    );
    t.subscribe("");
    t.backlog(&["INSERT INTO x VALUES (1, '[9,12)'); UPDATE x SET pad = 'y' WHERE id = 1"]);
    t.same(&["x"]);
    assert_eq!(left_out(&t), [""; 0]);
}

#[test]
fn what_the_user_made_stays_when_the_publisher_drops_its_own() {
    let t = link();
    t.source.run(&format!("{ITEMS}; ALTER TABLE x ADD CONSTRAINT theirs UNIQUE (v), ADD n int"));
    t.subscribe("");
    t.copy.run("ALTER TABLE x ADD CONSTRAINT mine UNIQUE (v); UPDATE x SET n = 0; ALTER TABLE x ALTER n SET NOT NULL");
    t.queue(&[
        "ALTER TABLE x DROP CONSTRAINT theirs, ALTER n SET DEFAULT 1",
        "INSERT INTO x VALUES (3, 'a', 0)",
        "INSERT INTO x VALUES (4, 'd', NULL)",
    ]);
    t.fails("failed", "\"mine\"");
    t.copy.run("ALTER TABLE x DROP CONSTRAINT mine");
    t.fails("failed", "not-null");
    assert_eq!(t.copy.one("SELECT max(id) FROM x"), "3");
}

#[test]
fn a_rename_and_a_relaxed_rule_cost_no_copy_and_survive_a_crash() {
    let t = link();
    t.source.run(&format!("{ITEMS}; ALTER TABLE x ADD UNIQUE (v), ALTER v SET NOT NULL"));
    t.subscribe("on_conflict => 'remote_wins'");
    t.stop();
    t.source.run("ALTER TABLE x RENAME v TO w; ALTER TABLE x DROP CONSTRAINT x_v_key, ALTER w DROP NOT NULL; INSERT INTO x VALUES (3, 'a'), (4, NULL)");
    trip(&t, "after_commit", "crash", || drop(t.copy.try_rows("SELECT receiver.start('s')")));
    t.sync();
    t.same(&["x"]);
    assert_eq!(t.copy.one("SELECT count(*) FROM receiver.ddl_log WHERE statement ~ 'again'"), "0");
}

#[test]
fn a_dropped_partition_is_kept_and_verify_and_cutover_say_so() {
    for via_root in [false, true] {
        let t = link();
        t.source.run(&format!(
            "{TABLE} PARTITION BY LIST (id); CREATE TABLE one PARTITION OF x FOR VALUES IN (1); CREATE TABLE two PARTITION OF x FOR VALUES IN (2);
             INSERT INTO x VALUES (1), (2); CREATE PUBLICATION p FOR TABLE x WITH (publish_via_partition_root = {via_root})"
        ));
        t.subscribe("");
        t.backlog(&["DROP TABLE one"]);
        assert!(t.call("verify", "").iter().any(|row| row.ends_with("|0|1|0")));
        let refusal = t.copy.try_rows("SELECT receiver.cutover('s')").unwrap_err();
        t.copy.run(statement_in(&refusal, "ALTER TABLE"));
        t.call("cutover", "");
        t.same(&["x"]);
        assert_eq!(t.copy.rows("SELECT id FROM one"), ["1"]);
    }
}

/// Up to the end of its sentence.
#[track_caller]
fn statement_in<'a>(hint: &'a str, start: &str) -> &'a str {
    let rest = &hint[hint.find(start).unwrap_or_else(|| panic!("no {start} in {hint}"))..];
    let end = [" here", " on the publisher", ". ", ".\n", ";", "\n"].iter().filter_map(|end| rest.find(end)).min();
    rest[..end.unwrap_or(rest.len())].trim_end_matches('.')
}

#[test]
fn each_hint_that_is_a_statement_leads_to_equal_rows() {
    const VIEW: &str = "CREATE VIEW seen AS SELECT id FROM x";
    // What is done here, what is done on the publisher, the options, and how the error and its statement begin.
    for (local, change, options, words, start) in [
        ("", "ALTER TABLE x ADD n int", "follow_ddl => false", "has no column", "ALTER TABLE"),
        (
            "",
            "ALTER TABLE x DROP v, ADD w text DEFAULT 'for old rows'",
            "on_conflict => 'local_wins'",
            "has lost column",
            "ALTER TABLE public.x RENAME COLUMN v TO v_kept",
        ),
        (
            "",
            "ALTER TABLE x RENAME v TO w; INSERT INTO x VALUES (5); ALTER TABLE x DROP w, ADD z int",
            "on_conflict => 'local_wins'",
            "has lost column",
            "ALTER TABLE public.x RENAME",
        ),
        (
            "",
            "ALTER TABLE x ALTER v TYPE int USING length(v)",
            "on_conflict => 'local_wins'",
            "copied again",
            "SELECT receiver",
        ),
        (VIEW, &format!("DROP TABLE x; {TABLE}"), "", "is not empty", "SELECT receiver"),
        (
            "CREATE TABLE y(mine int)",
            "ALTER TABLE x RENAME TO y; CREATE VIEW x AS TABLE y",
            "",
            "has been renamed",
            "ALTER TABLE",
        ),
        (
            "ALTER TABLE x ADD n int GENERATED ALWAYS AS (1) STORED",
            "ALTER TABLE x ADD n int DEFAULT 1",
            "follow_ddl => false",
            "is generated here",
            "ALTER TABLE",
        ),
    ] {
        let t = link();
        t.source.run(ITEMS);
        t.subscribe(options);
        t.copy.run(local);
        t.queue(&[change, "INSERT INTO x VALUES (3)"]);
        t.copy.run(statement_in(&t.fails("failed", words), start));
        if change.contains("ADD z") {
            t.copy.run(statement_in(
                &t.fails("failed", "gained column z"),
                "ALTER TABLE public.x RENAME COLUMN w TO w_kept",
            ));
        }
        t.sync();
        let table = if change.contains("TO y") { "y" } else { "x" };
        let columns = t.source.one(&format!("SELECT string_agg(attname, ', ') FROM pg_attribute WHERE attrelid = '{table}'::regclass AND attnum > 0 AND NOT attisdropped"));
        t.same(&[&format!("(SELECT {columns} FROM {table})")]);
    }
}

#[test]
fn the_hint_for_a_type_that_the_catalog_no_longer_explains_keeps_the_rows() {
    let t = link();
    t.source.run(ITEMS);
    t.subscribe("on_conflict => 'local_wins'");
    t.queue(&["ALTER TABLE x ALTER id TYPE smallint; INSERT INTO x VALUES (3)", "DROP TABLE x"]);
    t.copy.run(statement_in(&t.fails("failed", "from integer to smallint"), "ALTER TABLE"));
    t.sync();
    assert_eq!(t.copy.rows("TABLE x ORDER BY 1"), ["1|a", "2|b", "3|"]);
}

#[test]
fn every_fix_that_check_gives_keeps_the_rows() {
    let t = link();
    t.source.run(
        "CREATE TYPE k AS ENUM ('a', 'b', 'c', 'd', 'e', 'f'); CREATE TABLE hashed(k k PRIMARY KEY) PARTITION BY HASH (k);
         CREATE TABLE h0 PARTITION OF hashed FOR VALUES WITH (MODULUS 2, REMAINDER 0); CREATE TABLE h1 PARTITION OF hashed FOR VALUES WITH (MODULUS 2, REMAINDER 1);
         INSERT INTO hashed SELECT unnest(enum_range(NULL::k)); CREATE TABLE keyless(v text); CREATE UNLOGGED TABLE loose(id int PRIMARY KEY);
         CREATE TABLE x(id bigint PRIMARY KEY, v text, n int, g int); INSERT INTO x VALUES (1, NULL, 1, 1); INSERT INTO loose VALUES (1); INSERT INTO keyless VALUES ('a');
         CREATE PUBLICATION p FOR ALL TABLES",
    );
    t.copy.run("CREATE TABLE x(id int PRIMARY KEY, v text NOT NULL, g int GENERATED ALWAYS AS (2) STORED, mine int NOT NULL); INSERT INTO x VALUES (9, 'z', DEFAULT, 7)");
    let findings =
        format!("SELECT fix FROM receiver.check('{}', '{{p}}') WHERE fix !~ '^--|ALTER SYSTEM'", t.source.conninfo);
    let fixes = t.copy.rows(&findings);
    assert_eq!(fixes.len(), 8, "{fixes:#?}");
    for fix in fixes {
        if fix.contains("public.x ") { t.copy.run(&fix) } else { t.source.run(&fix) }
    }
    assert_eq!(t.copy.rows(&findings), [""; 0]);
    t.subscribe("on_conflict => 'remote_wins'");
    t.same(&["hashed", "keyless", "loose", "(SELECT id, v, n, g FROM x WHERE id = 1)"]);
    assert_eq!(t.copy.one("SELECT v, g, mine FROM x WHERE id = 9"), "z|2|7");
}

#[test]
fn a_schema_change_does_not_queue_readers_behind_a_long_query() {
    let t = streaming("");
    let holder = t.copy.another();
    let reader = t.copy.another();
    let pid = holder.one("BEGIN; TABLE x; SELECT pg_backend_pid()");
    t.source.run("ALTER TABLE x ADD n int; INSERT INTO x VALUES (1)");
    t.fails("retrying", &format!("held by process {pid}"));
    for _ in 0..3 {
        t.copy.awaits("SELECT count(*) FROM pg_locks WHERE NOT granted AND relation = 'x'::regclass", "1");
        reader.run("SET statement_timeout = '100 s'; TABLE x");
    }
    holder.run("COMMIT");
    t.sync();
    t.same(&["x"]);
}

#[test]
fn conflicts_are_counted_and_logged_at_a_bounded_rate() {
    let t = streaming("");
    t.backlog(&["INSERT INTO x SELECT generate_series(1, 50)"]);
    t.copy.run("DELETE FROM x");
    t.source.run(&each(50, "UPDATE x SET v = 'new' WHERE id = g"));
    t.sync();
    assert!(
        t.copy
            .one("SELECT receiver.metrics()")
            .contains("pg_receiver_conflicts_total{subscription=\"s\",kind=\"update_missing\"} 50\n")
    );
    assert!(
        (1..5).contains(&t.subscriber.log().matches("has met a conflict: update_missing on table public.x").count())
    );
}

#[test]
fn a_table_that_waits_for_a_transaction_on_the_publisher_names_it() {
    let t = streaming("");
    let holder = t.source.another();
    let pid = holder.one("BEGIN; INSERT INTO x VALUES (1); SELECT pg_backend_pid()");
    t.source.run("CREATE TABLE y(id int PRIMARY KEY); INSERT INTO y VALUES (1)");
    t.fails("streaming", &format!("process {pid} of role"));
    t.copy.awaits(
        &format!("SELECT remote_table FROM receiver.tables WHERE waits_for LIKE '%process {pid} %'"),
        "public.y",
    );
    holder.run("COMMIT");
    t.sync();
    assert_eq!(t.status("last_error"), "");
}

#[test]
fn a_spell_of_being_unlogged_is_not_passed_over_in_silence() {
    let t = streaming("");
    t.backlog(&["TRUNCATE x", "INSERT INTO x VALUES (1)"]);
    assert_eq!(left_out(&t), [""; 0]);
    t.backlog(&["ALTER TABLE x SET UNLOGGED; INSERT INTO x VALUES (2); ALTER TABLE x SET LOGGED"]);
    t.same(&["x"]);
}
