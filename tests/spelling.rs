//! What one version prints means the same to another, and what only a value or a text names is there in time.
use crate::*;
use description::keywords::SINCE_14;
use rig::Cluster;

fn from_oldest_to_newest() -> Link {
    Link::between(Install::named("OLDEST_PG_BIN"), Install::named("NEWEST_PG_BIN"), &[])
}

#[track_caller]
fn switches_over(t: &Link) {
    t.sync();
    assert_eq!(t.call("sync_schema", ""), [""; 0]);
    assert_eq!(t.call("verify_schema", ""), [""; 0]);
    t.call("switchover", "");
}

#[test]
fn the_list_of_new_keywords_is_the_servers() {
    let keywords = |install: Install| {
        let server = Cluster::new(install, &[]);
        let db = server.db("postgres");
        (major(&db), db.rows("SELECT word FROM pg_get_keywords() WHERE catcode <> 'U' ORDER BY word COLLATE \"C\""))
    };
    let (_, oldest) = keywords(Install::named("OLDEST_PG_BIN"));
    for (major, mut words) in [Install::ours(), Install::named("NEWEST_PG_BIN")].map(keywords) {
        assert!(oldest.iter().all(|word| words.contains(word)));
        words.retain(|word| !oldest.contains(word));
        assert_eq!(words, Vec::from_iter(SINCE_14.iter().filter(|(_, since)| *since <= major).map(|(word, _)| *word)));
    }
}

#[test]
fn names_that_have_become_keywords_keep_their_meaning() {
    let t = from_oldest_to_newest();
    t.source.run("CREATE ROLE clerk LOGIN");
    let schema = |schema: &str, word: &str| {
        format!(
            "CREATE SCHEMA {schema}; GRANT USAGE ON SCHEMA {schema} TO clerk; SET search_path = {schema};
             CREATE FUNCTION {word}(text) RETURNS text IMMUTABLE LANGUAGE sql AS 'SELECT upper($1)';
             CREATE TABLE {word}(id int PRIMARY KEY, {word} text NOT NULL DEFAULT {schema}.{word}('a') CHECK ({word} <> ''), body json,
                 loud text GENERATED ALWAYS AS ({schema}.{word}({word})) STORED);
             CREATE UNIQUE INDEX ON {word} (lower({word})) WHERE {word} IS NOT NULL; CREATE VIEW v AS SELECT {word}, body::text::json FROM {word};
             ALTER TABLE {word} ALTER {word} SET STATISTICS 5, ENABLE ROW LEVEL SECURITY; COMMENT ON COLUMN {word}.{word} IS '{word}';
             CREATE POLICY own ON {word} USING ({word} = 'shown'); GRANT SELECT (id, {word}) ON {word} TO clerk;
             INSERT INTO {word} VALUES (1, 'shown', '1'), (2, 'hidden', '2'); RESET search_path;"
        )
    };
    SINCE_14.iter().for_each(|(word, _)| t.source.run(&schema(word, word)));
    whole::start_clone(&t, "", "");
    t.sync();
    t.source.run(&schema("polled", "system_user"));
    t.sync();
    t.call("capture_ddl", "");
    t.source.run(&schema("captured", "system_user"));
    switches_over(&t);
    let later = ["polled", "captured"].map(|schema| (schema, "system_user"));
    for (schema, word) in SINCE_14.iter().map(|&(word, _)| (word, word)).chain(later) {
        let table = format!("\"{schema}\".\"{word}\"");
        t.same(&[&table]);
        assert_eq!(t.copy.as_role("clerk").rows(&format!("SELECT id FROM {table}")), ["1"], "{table}");
        t.copy.refuses(&format!("INSERT INTO {table} VALUES (3, '')"), "check constraint");
        t.copy.refuses(&format!("INSERT INTO {table} VALUES (3, 'SHOWN')"), "unique constraint");
    }
}

#[test]
fn what_a_server_stores_otherwise_than_it_was_given_is_no_difference() {
    let t = Link::between(Install::ours(), Install::named("NEWEST_PG_BIN"), &[]);
    // Not every build has ICU.
    let has_icu = t.source.one("SELECT count(*) FROM pg_collation WHERE collname = 'sv-x-icu'") == "1";
    let options = if has_icu { "provider = icu, locale = 'sv_SE'" } else { "locale = 'C'" };
    t.source.run(&format!("CREATE COLLATION swedish ({options})"));
    t.source.run(
        "CREATE DOMAIN size AS varchar(2);
         ALTER DOMAIN size ADD CHECK (VALUE IN ('s', 'xl')) NOT VALID;
         CREATE FOREIGN DATA WRAPPER nowhere; CREATE SERVER far FOREIGN DATA WRAPPER nowhere;
         CREATE FOREIGN TABLE stock(size varchar(2) CHECK (size IN ('s', 'xl'))) SERVER far;
         CREATE TABLE shirt(name text COLLATE swedish, size varchar(2)) PARTITION BY LIST ((size IN ('s', 'xl')))",
    );
    whole::start_clone(&t, "", "");
    switches_over(&t);
}

#[test]
fn rights_and_roles_that_are_printed_in_another_way_are_no_difference() {
    let t = from_oldest_to_newest();
    t.source.run(&format!(
        "CREATE ROLE second; CREATE ROLE first; {TABLE}; CREATE POLICY pair ON x TO second, first USING (true);
         CREATE TABLE y(id int PRIMARY KEY); ALTER TABLE x OWNER TO first; ALTER TABLE y OWNER TO first;
         REVOKE TRUNCATE ON x FROM first; REVOKE ALL ON y FROM first; GRANT ALL ON x TO second;
         ALTER DEFAULT PRIVILEGES FOR ROLE first REVOKE DELETE ON TABLES FROM first;
         CREATE FUNCTION f(json json) RETURNS int LANGUAGE sql AS 'SELECT 1'; COMMENT ON FUNCTION f IS 'one'; REVOKE ALL ON FUNCTION f FROM PUBLIC"
    ));
    whole::start_clone(&t, "", "");
    switches_over(&t);
    let rights = "SELECT has_table_privilege('first', 'x', 'TRUNCATE'), has_table_privilege('first', 'x', 'MAINTAIN'), has_function_privilege('first', 'f(json)', 'EXECUTE')";
    assert_eq!(t.copy.one(rights), "f|t|f");
}

#[test]
fn objects_that_only_values_and_bodies_name_are_there_before_the_rows() {
    for whole in [true, false] {
        let t = link();
        t.source.run(
            "CREATE SCHEMA aside; CREATE VIEW aside.late AS SELECT 1 AS one; CREATE TYPE aside.mood AS ENUM ('ok');
             CREATE PROCEDURE aside.tidy() LANGUAGE sql AS 'SELECT 1'; CREATE TEXT SEARCH CONFIGURATION aside.plain (copy = simple);
             CREATE TEXT SEARCH CONFIGURATION stems (copy = english);
             CREATE FUNCTION stemmed(text) RETURNS tsvector IMMUTABLE LANGUAGE plpgsql AS $$BEGIN RETURN to_tsvector('public.stems', $1); END$$;
             CREATE TABLE x(id int PRIMARY KEY, source regclass, steps regprocedure[], kind regtype, words regconfig,
                 found tsvector GENERATED ALWAYS AS (stemmed('cups')) STORED);
             CREATE FUNCTION is_sound(x) RETURNS boolean IMMUTABLE LANGUAGE sql AS 'SELECT $1.id > 0'; ALTER TABLE x ADD CHECK (is_sound(x));
             INSERT INTO x VALUES (1, 'aside.late', '{aside.tidy()}', 'aside.mood', 'aside.plain')",
        );
        if whole {
            whole::start_clone(&t, "", "")
        } else {
            t.create("")
        }
        t.sync();
        t.backlog(&["CREATE VIEW aside.later AS SELECT 2 AS two; INSERT INTO x VALUES (2, 'aside.later')"]);
        t.same(&["x"]);
        t.copy.refuses("SET pg_receiver.allow_writes = on; INSERT INTO x VALUES (0)", "check constraint");
    }
}

#[test]
fn a_generated_column_in_a_replica_identity_stops_no_update_on_18() {
    const KEYLESS: &str = "CREATE TABLE x(n int, next int GENERATED ALWAYS AS (n + 1) STORED); ALTER TABLE x REPLICA IDENTITY FULL; INSERT INTO x VALUES (1)";
    let advice = |t: &Link| {
        t.copy.one(&format!(
            "SELECT fix FROM receiver.check('{}', objects => 'all') WHERE object = 'public.x'",
            t.source.conninfo
        ))
    };
    let t = from_oldest_to_newest();
    t.source.run(&format!("{KEYLESS}; CREATE PUBLICATION reports FOR TABLE x"));
    assert!(advice(&t).contains("primary key"));
    whole::start_clone(&t, "", "");
    t.sync();
    t.backlog(&["UPDATE x SET n = 2"]);
    t.same(&["x"]);
    t.copy.refuses("SELECT receiver.switchover('s')", "reports");

    let t = Link::between(Install::named("NEWEST_PG_BIN"), Install::named("NEWEST_PG_BIN"), &[]);
    t.source.run(KEYLESS);
    assert!(advice(&t).contains("primary key"));
    t.copy.refuses(&format!("SELECT receiver.clone('s', '{}')", t.source.conninfo), "primary key");
    t.source.run("UPDATE x SET n = 2");
}

#[test]
fn check_names_what_stays_behind() {
    let t = Link::new(Install::named("NEWEST_PG_BIN"), &[]);
    t.source.run(
        "CREATE EXTENSION pg_trgm; CREATE EXTENSION citext; ALTER DATABASE postgres SET work_mem = '9MB';
         CREATE TABLE x(id citext PRIMARY KEY, size int GENERATED ALWAYS AS (length(id)) STORED);
         CREATE PUBLICATION p FOR TABLE x WITH (publish_generated_columns = stored)",
    );
    let behind = format!(
        "SELECT object FROM receiver.check('{}', 'p') WHERE problem ~ 'stays behind|is not made|nothing computes' ORDER BY 1",
        t.source.conninfo
    );
    assert_eq!(t.copy.rows(&behind), ["pg_trgm", "public.x", "work_mem"]);
}

/// Each column with its NOT NULL, and from version 18 with what that is as a constraint.
const NOT_NULLS: &str = "(SELECT attrelid::regclass, attname, attnotnull, conname, connoinherit, convalidated, obj_description(k.oid, 'pg_constraint')
    FROM pg_attribute JOIN pg_class c ON c.oid = attrelid LEFT JOIN pg_constraint k ON (conrelid, contype, conkey[1]) = (attrelid, 'n', attnum)
    WHERE relnamespace = 'public'::regnamespace AND relkind IN ('r', 'p') AND attnum > 0 AND NOT attisdropped)";

const CONSTRAINTS_OF_18: &str = "CREATE DOMAIN label AS text CONSTRAINT has_text NOT NULL;
    CREATE TABLE base(id int CONSTRAINT has_id NOT NULL, own int CONSTRAINT only_here NOT NULL NO INHERIT, late int, loose int, label label DEFAULT '');
    CREATE TABLE child(CONSTRAINT childs_id NOT NULL id, CONSTRAINT childs_loose NOT NULL loose) INHERITS (base);
    CREATE TABLE grandchild() INHERITS (child); COMMENT ON CONSTRAINT has_id ON base IS 'named';
    CREATE TABLE root(id int CONSTRAINT roots_id PRIMARY KEY, v int) PARTITION BY LIST (id);
    CREATE TABLE leaf(id int CONSTRAINT leafs_id NOT NULL, v int CONSTRAINT leafs_v NOT NULL); ALTER TABLE root ATTACH PARTITION leaf DEFAULT;
    CREATE TABLE x(id int PRIMARY KEY, v int, n int CONSTRAINT wish CHECK (n > 0) NOT ENFORCED, up int REFERENCES x NOT ENFORCED);
    ALTER TABLE base REPLICA IDENTITY FULL; ALTER TABLE child REPLICA IDENTITY FULL; ALTER TABLE grandchild REPLICA IDENTITY FULL;
    INSERT INTO base VALUES (1, 1, 1); INSERT INTO grandchild VALUES (2, NULL, NULL, 2); INSERT INTO x VALUES (1, NULL, -1, 9);
    ALTER TABLE x ADD CONSTRAINT from_now NOT NULL v NOT VALID";

const MIGRATION_OF_18: [&str; 5] = [
    "ALTER TABLE base ADD CONSTRAINT later NOT NULL late NO INHERIT; INSERT INTO child VALUES (3, NULL, NULL, 3)",
    "ALTER TABLE child ALTER CONSTRAINT childs_loose NO INHERIT; ALTER TABLE grandchild ALTER loose DROP NOT NULL; INSERT INTO grandchild VALUES (4)",
    "ALTER TABLE root ADD w int CONSTRAINT has_w NOT NULL DEFAULT 0; ALTER TABLE root RENAME w TO width; INSERT INTO root VALUES (1, 1)",
    "ALTER TABLE x DROP CONSTRAINT from_now; INSERT INTO x VALUES (2, NULL, -2, 9)",
    "ALTER TABLE x RENAME CONSTRAINT x_id_not_null TO renamed; ALTER TABLE x ADD CONSTRAINT again NOT NULL v NOT VALID",
];

#[test]
fn the_constraints_of_18_are_created_and_followed() {
    for (is_clone, captures) in [(true, false), (true, true), (false, false), (false, true)] {
        let subscriber = if is_clone { Install::named("NEWEST_PG_BIN") } else { Install::ours() };
        let t = Link::between(Install::named("NEWEST_PG_BIN"), subscriber, &[]);
        t.source.run(CONSTRAINTS_OF_18);
        if is_clone {
            whole::start_clone(&t, "", "")
        } else {
            t.create("")
        }
        t.sync();
        if captures {
            t.call("capture_ddl", "");
        }
        t.call("resync", "'x'");
        t.sync();
        t.backlog(&MIGRATION_OF_18);
        t.same(&["base", "child", "root", "x"]);
        t.copy.refuses("SET pg_receiver.allow_writes = on; INSERT INTO base VALUES (9, 9)", "not-null");
        if is_clone {
            switches_over(&t);
            t.same(&[NOT_NULLS]);
        }
    }
}

#[test]
fn a_child_may_lack_its_parents_not_null_on_18_too() {
    let t = from_oldest_to_newest();
    t.source.run(
        "CREATE TABLE base(a int NOT NULL, b int NOT NULL, c int); CREATE TABLE child() INHERITS (base); CREATE TABLE grandchild() INHERITS (child);
         ALTER TABLE base REPLICA IDENTITY FULL; ALTER TABLE child REPLICA IDENTITY FULL; ALTER TABLE grandchild REPLICA IDENTITY FULL;
         ALTER TABLE grandchild ALTER a DROP NOT NULL; INSERT INTO grandchild VALUES (NULL, 1); CREATE DOMAIN old AS int NOT NULL; CREATE TABLE x(id old PRIMARY KEY)",
    );
    whole::start_clone(&t, "", "");
    t.sync();
    t.backlog(&[
        "ALTER TABLE ONLY base ALTER c SET NOT NULL; ALTER DOMAIN old RENAME TO new",
        "ALTER TABLE grandchild ALTER b DROP NOT NULL; INSERT INTO grandchild DEFAULT VALUES",
    ]);
    switches_over(&t);
    t.same(&["base", &format!("(SELECT attrelid, attname, attnotnull FROM {NOT_NULLS} n)")]);
}

#[test]
fn a_key_without_overlaps_is_brought_and_finds_its_rows() {
    let t = Link::between(Install::named("NEWEST_PG_BIN"), Install::named("NEWEST_PG_BIN"), &[]);
    t.source.run(
        "CREATE TABLE rate(id int4range, during daterange, v int, PRIMARY KEY (id, during WITHOUT OVERLAPS));
         CREATE TABLE stay(n int PRIMARY KEY, id int4range, during daterange, FOREIGN KEY (id, PERIOD during) REFERENCES rate (id, PERIOD during));
         INSERT INTO rate VALUES ('[1,1]', '[2020-01-01,2021-01-01)', 1), ('[1,1]', '[2021-01-01,)', 2), ('[2,2]', '(,)', 3)",
    );
    whole::start_clone(&t, "", "");
    t.sync();
    t.backlog(&[
        "UPDATE rate SET v = 4 WHERE v = 2",
        "DELETE FROM rate WHERE v = 3",
        "INSERT INTO stay VALUES (1, '[1,1]', '[2020-06-01,2021-06-01)')",
    ]);
    switches_over(&t);
    t.same(&["rate", "stay"]);
}

#[test]
fn names_that_a_later_version_takes_or_changes_are_followed() {
    let t = from_oldest_to_newest();
    t.source.run(
        "CREATE DOMAIN d AS int NOT NULL CONSTRAINT d_not_null CHECK (VALUE > 0); CREATE TABLE y(id d PRIMARY KEY);
         CREATE FUNCTION f() RETURNS int LANGUAGE sql SET force_parallel_mode = off AS 'SELECT 1';
         CREATE VIEW v AS SELECT 1; CREATE DOMAIN relation AS regclass; CREATE TABLE x(id int PRIMARY KEY, names relation[]);
         INSERT INTO x VALUES (1, '{v}')",
    );
    whole::start_clone(&t, "", "");
    switches_over(&t);
    t.copy.refuses("SELECT (-1)::d", "d_not_null");
    t.same(&["x"]);
}
