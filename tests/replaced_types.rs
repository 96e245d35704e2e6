//! Types that are replaced or renamed, in the ways that migrations do it.
use crate::*;

const SCHEMA: &str = "CREATE TYPE mood AS ENUM ('a', 'b'); CREATE TYPE pair AS (p text, q text);
    CREATE SCHEMA s; CREATE DOMAIN s.small int CONSTRAINT ten CHECK (VALUE < 10);
    CREATE TABLE x(id int PRIMARY KEY, m mood, c pair, s s.small); INSERT INTO x VALUES (1, 'a', '(1,2)', 1)";

/// Each migration reaches the subscriber in one piece: by the stream, and by a copy that has a new slot.
fn follow(migrations: &[&str]) {
    for (is_captured, is_resynced, is_made_by_hand) in
        [(true, false, false), (true, false, true), (true, true, false), (false, false, false)]
    {
        let t = link();
        t.source.run(SCHEMA);
        if is_made_by_hand {
            t.copy.run(&format!("{SCHEMA}; TRUNCATE x"));
        }
        t.subscribe("audit => '0'");
        if is_captured {
            t.call("capture_ddl", "");
        }
        t.sync();
        for migration in migrations {
            println!("captured: {is_captured}, resynced: {is_resynced}, by hand: {is_made_by_hand}: {migration}");
            t.stop();
            t.source.run(migration);
            if is_resynced {
                t.call("resync", "");
            }
            t.call("start", "");
            t.sync();
            t.same(&["(SELECT to_jsonb(x), pg_typeof(m), enum_range(m), pg_typeof(c), pg_typeof(s) FROM x)"]);
        }
        t.copy.awaits("SELECT count(*) FROM pg_type WHERE typname ~ '_replaced_'", "0");
    }
}

#[test]
fn a_new_type_takes_the_name_of_one_that_a_rewritten_table_had() {
    follow(&[
        "CREATE TYPE next AS (q text, p text); ALTER TABLE x ALTER c TYPE next USING ROW((c).q, (c).p)::next; DROP TYPE pair; ALTER TYPE next RENAME TO pair",
        "ALTER TABLE x ALTER c TYPE text; DROP TYPE pair; CREATE TYPE pair AS (p text, q text, r text); ALTER TABLE x ALTER c TYPE pair USING '(1,2,3)'",
        "CREATE TYPE next AS ENUM ('b', 'c'); ALTER TABLE x ALTER m TYPE next USING 'c'; DROP TYPE mood; ALTER TYPE next RENAME TO mood",
        "CREATE DOMAIN s.next int CHECK (VALUE < 100); ALTER TABLE x ALTER s TYPE s.next USING s * 50; DROP DOMAIN s.small; ALTER DOMAIN s.next RENAME TO small",
    ]);
}

#[test]
fn a_domain_loses_its_check_under_a_new_name() {
    follow(&[
        "ALTER DOMAIN s.small RENAME TO \"Large\"; ALTER DOMAIN s.\"Large\" DROP CONSTRAINT ten; UPDATE x SET s = 50",
    ]);
    follow(&["ALTER SCHEMA s RENAME TO \"T\"", "ALTER DOMAIN \"T\".small DROP CONSTRAINT ten; UPDATE x SET s = 50"]);
}

#[test]
fn a_type_that_a_view_has_kept_gives_way_to_the_next_of_its_name() {
    for is_whole in [false, true] {
        let t = link();
        t.source.run(SCHEMA);
        let view = "CREATE VIEW v AS SELECT NULL::pair";
        if is_whole {
            t.source.run(view);
            t.call("clone", &format!("'{}'", t.source.conninfo));
            t.sync();
        } else {
            t.subscribe("");
            t.copy.run(view);
        }
        t.call("capture_ddl", "");
        t.sync();
        t.source.run("DROP TYPE pair CASCADE");
        t.sync();
        t.source.run("CREATE TYPE pair AS (q text, p text); ALTER TABLE x ADD d pair; UPDATE x SET d = '(1,2)'");
        t.sync();
        t.same(&["(SELECT to_jsonb(x), pg_typeof(d) FROM x)"]);
    }
}

#[test]
fn a_type_of_the_subscribers_with_its_fields_in_another_order_is_refused() {
    let schema = |fields: &str| {
        format!(
            "CREATE TYPE pair AS ({fields}); CREATE TYPE box_of AS (pairs pair[]); CREATE TABLE x(id int PRIMARY KEY, c box_of)"
        )
    };
    for by_hand in ["SELECT", "DROP TABLE x"] {
        let t = link();
        t.source.run(&schema("p text, q text"));
        t.source.run("INSERT INTO x VALUES (1, ROW(ARRAY['(1,2)'::pair])); CREATE PUBLICATION p FOR ALL TABLES");
        t.copy.run(&format!("{}; {by_hand}", schema("q text, p text")));
        t.create("");
        t.copy.refuses("SELECT receiver.wait('s')", "type public.pair has its attributes in another order");
        t.copy.run(&format!("DROP TABLE IF EXISTS x; DROP TYPE box_of, pair; {}", schema("p text, q text")));
        rig::until("the copy goes on", || t.copy.try_rows("SELECT receiver.wait('s')").is_ok());
        t.same(&["(SELECT to_jsonb(x) FROM x)"]);
    }
}

#[test]
fn a_namesake_that_no_table_here_uses_is_not_in_the_way() {
    let t = link();
    t.source.run(SCHEMA);
    t.copy.run("CREATE TYPE pair AS (q text, p text); CREATE TABLE x(id int PRIMARY KEY, m text, c text, s int)");
    t.subscribe("");
    assert_eq!(t.copy.rows("TABLE x"), ["1|a|(1,2)|1"]);
}

#[test]
fn what_the_user_has_built_on_a_replaced_type_stops_the_copy_with_a_hint() {
    for (kind, definition) in [("VIEW", "AS TABLE x"), ("INDEX", "ON x(id) WHERE m = 'a'")] {
        let t = link();
        t.source.run(SCHEMA);
        t.subscribe("");
        t.call("capture_ddl", "");
        t.copy.run(&format!("CREATE {kind} mine {definition}"));
        t.source.run("CREATE TYPE next AS ENUM ('a'); ALTER TABLE x ALTER m TYPE next USING 'a'; DROP TYPE mood; ALTER TYPE next RENAME TO mood");
        t.copy.refuses("SELECT receiver.wait('s')", "of yours needs the old type of public.x.m");
        t.copy.run(&format!("DROP {kind} mine"));
        rig::until("the copy goes on", || t.copy.try_rows("SELECT receiver.wait('s')").is_ok());
        t.same(&["(SELECT *, enum_range(m) FROM x)"]);
    }
}
