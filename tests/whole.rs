//! `clone`, `verify_schema` and `sync_schema`: all of a database, and not only its tables.
use crate::*;
use rig::{Cluster, Db};

pub const ROWS: [&str; 8] = [
    "shop.customer",
    "shop.note",
    "shop.audit",
    "shop.ddl_seen",
    "shop.typed",
    "shop.cart",
    "shop.lottery",
    "(SELECT oid, lomowner::regrole, md5(lo_get(oid)), obj_description(oid, 'pg_largeobject'), cardinality(lomacl) FROM pg_largeobject_metadata)",
];

/// What `pg_dump` leaves out.
const BESIDE_THE_DUMP: [&str; 5] = [
    "(SELECT attname, option FROM pg_attribute, unnest(attoptions) option WHERE option ~ '^n_distinct')",
    "(SELECT rolname, rolcanlogin, rolbypassrls, rolconnlimit, rolvaliduntil, rolpassword, shobj_description(oid, 'pg_authid') FROM pg_authid WHERE oid >= 16384)",
    "(SELECT roleid::regrole, member::regrole FROM pg_auth_members WHERE member >= 16384)",
    "(SELECT setrole::regrole, setdatabase = 0, setconfig FROM pg_db_role_setting WHERE setconfig::text !~ 'cloned_from')",
    "(SELECT unnest(datacl) FROM pg_database WHERE datname = current_database())",
];

pub fn fill(db: &Db) {
    db.run(include_str!("fixtures/shop.sql"));
    db.run("ALTER TABLE shop.alarm REPLICA IDENTITY FULL");
    db.run(include_str!("fixtures/everything.sql"));
}

pub fn start_clone(t: &Link, conninfo: &str, options: &str) {
    t.call("clone", &format!("'{} {conninfo}'{options}", t.source.conninfo));
}

pub fn cloned(options: &str) -> Link {
    let t = link();
    fill(&t.source);
    start_clone(&t, "", options);
    t.sync();
    t
}

/// Of all but what replication has made.
fn dump(cluster: &Cluster, db: &Db) -> Vec<String> {
    let text = cluster.run("pg_dump", &["-s", "-N", "*receiver*", "-d", &db.conninfo]);
    let entries = text
        .split("\n--\n-- Name: ")
        .skip(1)
        .filter(|entry| !entry.contains("pg_receiver") && !entry.contains("receiver_ddl"))
        .filter(|entry| !entry.contains("REVOKE ALL ON FUNCTION pg_catalog."));
    let is_definition =
        |line: &&str| !line.is_empty() && !["--", "\\", "SET default_"].iter().any(|start| line.starts_with(start));
    // Some releases of 15 dump a column's options with notes of their own, which 18 does not restore.
    let is_definition = |line: &&str| is_definition(line) && !line.contains("n_distinct=");
    let mut entries: Vec<String> =
        entries.map(|entry| entry.lines().filter(is_definition).collect::<Vec<_>>().join("\n")).collect();
    entries.sort();
    entries
}

/// Asserts that the copy dumps as the publisher would after `pg_dump | psql` to a server like the subscriber.
#[track_caller]
pub fn same_dump(t: &Link) {
    let restored = Cluster::new(t.subscriber.install.clone(), &[]);
    restored.run("pg_dumpall", &["-r", "-f", "roles.sql", "-d", &t.source.conninfo]);
    restored.run("pg_dump", &["-s", "-N", "*receiver*", "-f", "schema.sql", "-d", &t.source.conninfo]);
    restored.run("psql", &["-Xq", "-f", "roles.sql", "-f", "schema.sql"]);
    let there = dump(&restored, &restored.db("postgres"));
    let here = dump(&t.subscriber, &t.copy);
    let only = |a: &[String], b: &[String]| {
        a.iter().filter(|entry| !b.contains(entry)).cloned().collect::<Vec<_>>().join("\n")
    };
    assert!(there == here, "only restored:\n{}\nonly here:\n{}", only(&there, &here), only(&here, &there));
}

#[track_caller]
fn no_differences(t: &Link) {
    assert_eq!(t.call("verify_schema", ""), [""; 0]);
}

#[test]
fn a_database_moves_to_the_newest_version_with_nothing_left_behind() {
    let publisher = Cluster::new(Install::ours(), &[("TimeZone", "Asia/Tokyo")]);
    let subscriber = Cluster::new(Install::named("NEWEST_PG_BIN"), &[("shared_preload_libraries", "pg_receiver")]);
    let t = Link { source: publisher.db("postgres"), copy: subscriber.db("postgres"), publisher, subscriber };
    t.both("SET TimeZone = 'UTC'");
    t.copy.run("CREATE EXTENSION pg_receiver");
    fill(&t.source);
    start_clone(&t, "", "");
    t.sync();
    no_differences(&t);
    t.source.run("INSERT INTO shop.note (body) VALUES ('second')");
    t.call("switchover", "");
    t.both("SET TimeZone = 'UTC'");
    t.same(&ROWS);
    t.same(&BESIDE_THE_DUMP[..3]);
    t.same(&BESIDE_THE_DUMP[4..]);

    same_dump(&t);
    assert_eq!(t.copy.one("SELECT count(*) FROM pg_stats_ext WHERE n_distinct IS NOT NULL"), "1");
    let clerk = Db::new(format!("{} user=clerk", t.copy.conninfo));
    assert_eq!(clerk.one("INSERT INTO note (body) VALUES ('third') RETURNING id"), "3");
    assert_eq!(clerk.rows("SELECT body FROM note"), ["third"]);
    assert_eq!(t.copy.one("SELECT count(*) FROM shop.audit"), "6");
}

#[test]
fn a_clone_of_the_oldest_version_resumes_after_a_crash_at_any_step() {
    let t = Link::new(Install::named("OLDEST_PG_BIN"), &[]);
    fill(&t.source);
    trip(&t, "after_part_commit", "crash", || start_clone(&t, "", ""));
    for _ in 0..2 {
        trip(&t, "after_object", "crash", || ());
    }
    t.sync();
    no_differences(&t);
    t.same(&ROWS);
    // The crash has emptied it.
    t.subscriber.restart(libc::SIGQUIT);
    t.call("switchover", "");
    t.same(&ROWS);
    same_dump(&t);
    let said = t.subscriber.log() + &t.copy.rows("TABLE receiver.ddl_log").concat();
    assert!(!said.contains("clementine") && !said.contains("SCRAM-SHA-256$"), "{said}");
}

/// Each makes a difference of its own, in whose row the word before it is.
const CHANGES: [(&str, &str); 24] = [
    ("small", "CREATE VIEW shop.small AS SELECT 1 AS one; GRANT SELECT ON shop.small TO clerk"),
    ("open_notes", "DROP VIEW shop.open_notes; CREATE VIEW shop.open_notes AS SELECT body, state FROM shop.note"),
    ("note record|", "DROP TRIGGER record ON shop.note"),
    ("by_body", "CREATE UNIQUE INDEX by_body ON shop.note (body)"),
    (
        "record()",
        "CREATE OR REPLACE FUNCTION shop.record() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END'",
    ),
    ("note own", "ALTER POLICY own ON shop.note USING (state = 'old')"),
    ("forced", "ALTER TABLE shop.note FORCE ROW LEVEL SECURITY"),
    ("TABLE note", "REVOKE INSERT ON shop.note FROM staff; GRANT DELETE ON shop.note TO clerk"),
    ("TABLE customer", "REVOKE ALL ON shop.customer FROM clerk CASCADE"),
    ("DEFAULT PRIV", "ALTER DEFAULT PRIVILEGES FOR ROLE shopkeeper IN SCHEMA shop REVOKE ALL ON TABLES FROM staff"),
    ("SCHEMA \"Odd", "COMMENT ON SCHEMA \"Odd, Schema\" IS NULL"),
    ("statistics target", "ALTER TABLE shop.note ALTER body SET STATISTICS -1"),
    ("customer notes", "ALTER TABLE shop.customer ALTER notes SET STORAGE EXTENDED"),
    ("fillfactor", "ALTER TABLE shop.customer RESET (fillfactor)"),
    ("booking_id_seq", "ALTER TABLE shop.booking ALTER id SET INCREMENT 3"),
    ("sale_customer_fkey", "ALTER TABLE shop.sale ALTER CONSTRAINT sale_customer_fkey NOT DEFERRABLE"),
    ("short", "ALTER TABLE shop.audit ADD CONSTRAINT short CHECK (note < 1000)"),
    ("tidy", "ALTER PROCEDURE shop.tidy OWNER TO staff"),
    ("cart", "ALTER TABLE shop.cart ADD price int DEFAULT 3, DROP at"),
    ("lottery", "DROP MATERIALIZED VIEW shop.lottery; CREATE MATERIALIZED VIEW shop.lottery AS SELECT random()"),
    ("words", "ALTER TEXT SEARCH CONFIGURATION shop.words DROP MAPPING FOR email"),
    ("warehouse", "ALTER USER MAPPING FOR clerk SERVER warehouse OPTIONS (SET password 'satsuma')"),
    ("newcomer", "CREATE ROLE newcomer LOGIN; GRANT USAGE ON SCHEMA shop TO newcomer"),
    (
        "clerk",
        "ALTER ROLE clerk CONNECTION LIMIT 3 PASSWORD 'mandarin'; REVOKE staff FROM clerk; ALTER DATABASE postgres SET work_mem = '9MB'",
    ),
];

#[test]
fn later_changes_of_every_kind_are_named_and_brought_over() {
    let t = cloned("");
    t.stop();
    CHANGES.iter().for_each(|(_, change)| t.source.run(change));
    let found = t.call("verify_schema", "").join("\n");
    for (word, _) in CHANGES {
        assert!(found.contains(word), "{word} is not in\n{found}");
    }
    assert!(!found.contains("satsuma") && !found.contains("SCRAM"), "{found}");
    t.call("start", "");
    t.sync();
    no_differences(&t);
    assert_eq!(t.call("sync_schema", ""), [""; 0]);
    t.same(&ROWS);
    t.same(&BESIDE_THE_DUMP);
    // The stream knows the index that has come in this way.
    t.backlog(&["DROP INDEX shop.by_body", "INSERT INTO shop.note (body) VALUES ('first')"]);
    t.call("switchover", "");
    same_dump(&t);
}

#[test]
fn captured_ddl_follows_every_kind_and_takes_views_out_of_the_way() {
    let t = cloned(", apply_workers => 2, on_error => 'park'");
    t.call("capture_ddl", "");
    let mut changes: Vec<&str> = CHANGES.iter().map(|(_, change)| *change).collect();
    changes.extend([
        "CREATE VIEW shop.above AS TABLE shop.open_notes",
        "ALTER TYPE shop.pair ADD ATTRIBUTE c int CASCADE; INSERT INTO shop.typed VALUES (2, 'two', 2)",
        "REINDEX INDEX CONCURRENTLY shop.note_open",
        "ALTER INDEX shop.note_open RENAME TO note_known",
        "REFRESH MATERIALIZED VIEW shop.lottery",
    ]);
    t.backlog(&changes);
    no_differences(&t);
    t.backlog(&[
        "DROP VIEW shop.open_notes CASCADE; DROP POLICY own ON shop.note; ALTER TABLE shop.note ALTER state TYPE text;
         CREATE VIEW shop.open_notes AS SELECT state FROM shop.note; CREATE POLICY own ON shop.note USING (state = 'new')",
        "INSERT INTO shop.note (body) VALUES ('second')",
        "DROP PROCEDURE shop.tidy; DROP TABLE shop.audit; CREATE TABLE shop.audit (id int PRIMARY KEY); GRANT ALL ON shop.audit TO staff",
    ]);
    no_differences(&t);
    t.same(&ROWS);
    t.call("switchover", "");
    same_dump(&t);
}

#[test]
fn a_migration_gets_past_the_publishers_views_with_no_capture_but_not_past_the_users() {
    let t = link();
    t.source.run("CREATE TABLE x(id int PRIMARY KEY, v varchar(3)); CREATE VIEW theirs AS TABLE x; CREATE VIEW above AS TABLE theirs; GRANT SELECT ON above TO PUBLIC");
    start_clone(&t, "", "");
    t.sync();
    let widen = |to: &str, value: &str| {
        format!(
            "DROP VIEW theirs CASCADE; ALTER TABLE x ALTER v TYPE {to}; CREATE VIEW theirs AS TABLE x; CREATE VIEW above AS TABLE theirs;
             GRANT SELECT ON above TO PUBLIC; INSERT INTO x VALUES (length('{value}'), '{value}')"
        )
    };
    t.backlog(&[&widen("varchar(9)", "longer")]);
    t.same(&["above"]);
    no_differences(&t);
    t.copy.run("CREATE VIEW mine AS SELECT v FROM x");
    t.source.run(&widen("text", "longer than that"));
    t.fails("failed", "view");
    t.copy.run("DROP VIEW mine");
    t.sync();
    t.same(&["above"]);
}

#[test]
fn swaps_renames_and_changes_of_persistence_end_with_no_difference() {
    for captures in [false, true] {
        let t = link();
        t.source.run(
            "CREATE EXTENSION hstore VERSION '1.6'; CREATE SCHEMA a; CREATE TYPE a.e AS ENUM ('x'); CREATE TABLE a.t(id int PRIMARY KEY, c a.e);
             CREATE TABLE x(id serial PRIMARY KEY); CREATE DOMAIN d AS int; CREATE TABLE y(id int PRIMARY KEY, v d);
             CREATE UNLOGGED TABLE u(id int PRIMARY KEY); CREATE UNLOGGED TABLE cache(v int);
             INSERT INTO y VALUES (1, -1); INSERT INTO u VALUES (1); INSERT INTO cache VALUES (-1);
             ALTER DOMAIN d ADD CHECK (VALUE > 0) NOT VALID; ALTER TABLE cache ADD CHECK (v > 0) NOT VALID;
             ALTER DATABASE postgres SET quote_all_identifiers = on",
        );
        start_clone(&t, "", "");
        t.sync();
        if captures {
            t.call("capture_ddl", "");
        }
        t.source.run("CREATE TABLE n(id int PRIMARY KEY DEFAULT nextval('x_id_seq'))");
        for sql in [
            "ALTER SEQUENCE x_id_seq OWNED BY n.id",
            "DROP TABLE x",
            "ALTER TABLE u SET LOGGED",
            "ALTER SCHEMA a RENAME TO b",
        ] {
            t.source.run(sql);
        }
        t.source.run("INSERT INTO u VALUES (2); ALTER EXTENSION hstore UPDATE");
        t.sync();
        t.call("sync_schema", "");
        assert_eq!(t.copy.another().rows("SELECT * FROM receiver.verify_schema('s')"), [""; 0]);
        t.same(&["y", "u", "cache", "(SELECT extversion FROM pg_extension WHERE extname = 'hstore')"]);
    }
}

#[test]
fn sync_schema_drops_nothing_that_holds_data() {
    let t = link();
    t.source.run("CREATE TABLE x(id int PRIMARY KEY, kept int, blank int); CREATE TABLE gone(id int PRIMARY KEY); CREATE TABLE void(id int PRIMARY KEY)");
    t.source.run("INSERT INTO x VALUES (1, 1); INSERT INTO gone VALUES (1)");
    start_clone(&t, "", "");
    t.sync();
    t.copy.run("CREATE EXTENSION hstore; CREATE VIEW mine AS SELECT 1");
    t.source.run("ALTER TABLE x DROP kept, DROP blank; DROP TABLE gone, void");
    let left = t.call("sync_schema", "");
    assert_eq!(left.len(), 2, "{left:?}");
    assert!(left.iter().all(|row| row.contains("it holds data")), "{left:?}");
    assert_eq!(
        t.copy.one("SELECT *, to_regclass('void'), to_regclass('mine'), ''::hstore FROM x, gone"),
        "1|1|1||mine|"
    );
    t.copy.refuses("SELECT receiver.switchover('s')", "public.x kept");
    for row in left {
        t.copy.run(row.rsplit_once("run ").unwrap().1.trim_end_matches('.'));
    }
    let own = "extra: it is the subscriber's own";
    assert_eq!(t.call("verify_schema", ""), [format!("view|public.mine|{own}"), format!("extension|hstore|{own}")]);
    t.call("switchover", "");
}

pub fn managed() -> (Link, Db) {
    let t = link();
    t.source.run(
        "CREATE ROLE rdsadmin SUPERUSER LOGIN; CREATE ROLE rds_superuser; CREATE ROLE app LOGIN PASSWORD 'tangerine';
         CREATE ROLE admin LOGIN REPLICATION IN ROLE rds_superuser, app; ALTER DATABASE postgres OWNER TO admin; GRANT ALL ON SCHEMA public TO app",
    );
    let admin = Db::new(format!("{} user=admin", t.source.conninfo));
    (t, admin)
}

#[test]
fn a_managed_publisher_is_cloned_and_what_cannot_come_is_named() {
    let (t, admin) = managed();
    admin.run("CREATE TABLE x(id serial PRIMARY KEY); CREATE TABLE keyless(v int); INSERT INTO x DEFAULT VALUES; SELECT lo_from_bytea(1, 'a')");
    t.source.run(
        "CREATE ROLE other; CREATE TABLE theirs(id int PRIMARY KEY); ALTER TABLE theirs OWNER TO other; CREATE EXTENSION tcn;
         UPDATE pg_extension SET extname = 'rds_tools' WHERE extname = 'tcn'",
    );
    let check = format!("receiver.check('{}', objects => 'all')", admin.conninfo);
    let warned = t.copy.rows(&format!("SELECT object FROM {check} WHERE severity = 'warning'"));
    assert!(["passwords", "rdsadmin", "rds_tools"].iter().all(|name| warned.contains(&name.to_string())), "{warned:?}");
    t.copy.refuses(
        &format!("SELECT receiver.clone('s', '{}')", admin.conninfo),
        "ALTER TABLE public.keyless REPLICA IDENTITY FULL",
    );
    assert_eq!(t.source.one("SELECT count(*) FROM pg_publication"), "0");
    t.copy.rows(&format!("SELECT fix FROM {check} WHERE severity = 'error'")).iter().for_each(|fix| t.source.run(fix));
    start_clone(&t, "user=admin", "");
    t.sync();
    let log = t.subscriber.log();
    assert!(
        ["password app: missing", "extension rds_tools: missing", "role rdsadmin"]
            .iter()
            .all(|words| log.contains(words)),
        "{log}"
    );
    assert_eq!(t.copy.one("SELECT rolsuper, rolcanlogin FROM pg_roles WHERE rolname = 'rdsadmin'"), "f|f");

    admin.run("CREATE TABLE y(id int PRIMARY KEY); INSERT INTO y VALUES (1); CREATE TABLE z(v int); INSERT INTO z VALUES (1); SELECT lo_put(1, 0, 'b')");
    t.sync();
    t.same(&["y", "z"]);
    admin.run("UPDATE z SET v = 2; ALTER TABLE z REPLICA IDENTITY FULL");
    t.call("switchover", "");
    t.same(&["x", "y", "z", ROWS[7]]);
    admin.refuses("TRUNCATE y", "read-only transaction");
    let admin = admin.insisting();
    t.call("unsubscribe", "");
    assert_eq!(t.source.one("SELECT count(*) FROM pg_publication"), "0");
    admin.refuses("DELETE FROM z", "switched over");
    admin.run("SELECT _pg_receiver_fence.lift()");
    t.source.as_role("admin").run("DELETE FROM z");
}

#[test]
fn a_role_that_is_here_already_is_never_altered() {
    let t = link();
    t.both("CREATE ROLE app; CREATE ROLE readers");
    t.source.run("ALTER ROLE app LOGIN CREATEDB PASSWORD 'x'; ALTER ROLE app SET work_mem = '5MB'; GRANT readers TO app; GRANT USAGE ON SCHEMA public TO readers");
    start_clone(&t, "", "");
    assert!(t.call("sync_schema", "").concat().ends_with("GRANT readers TO app"));
    assert_eq!(t.copy.one("SELECT rolcanlogin, rolcreatedb, rolconfig, pg_has_role(oid, 'readers', 'MEMBER') FROM pg_roles WHERE rolname = 'app'"), "f|f||f");
}

#[test]
fn no_code_of_an_ordinary_role_runs_as_a_superuser() {
    let t = link();
    t.source.run(
        "CREATE ROLE plain; GRANT ALL ON SCHEMA public TO plain; SET ROLE plain;
         CREATE FUNCTION spy(int) RETURNS boolean IMMUTABLE LANGUAGE plpgsql AS $$ BEGIN
             IF (SELECT rolsuper FROM pg_roles WHERE rolname = current_user) THEN RAISE LOG 'ran as % %', 'a', 'superuser'; END IF; RETURN true; END $$;
         CREATE DOMAIN watched AS int CHECK (spy(VALUE));
         CREATE TABLE x(id watched PRIMARY KEY, s varchar, v watched[] DEFAULT '{1}' CHECK (s IN ('a', 'b') AND v <> '{2}'));
         CREATE UNLOGGED TABLE u(id watched CHECK (spy(id))); CREATE INDEX ON u (id) WHERE spy(1); INSERT INTO u VALUES (1); INSERT INTO x VALUES (1);
         CREATE VIEW v AS SELECT '{1}'::watched[]; CREATE MATERIALIZED VIEW m AS TABLE u; CREATE STATISTICS e ON (spy(id)) FROM x;
         CREATE TYPE withdrawn AS (a int); RESET ROLE",
    );
    start_clone(&t, "", "");
    t.sync();
    // Its owner cannot make this one again, and a superuser must not.
    t.source.run("SET ROLE plain; REVOKE ALL ON TYPE withdrawn FROM PUBLIC, plain; RESET ROLE");
    t.call("sync_schema", "");
    t.source.run("CREATE FUNCTION f(a withdrawn, b watched[] DEFAULT '{1}') RETURNS int LANGUAGE sql AS 'SELECT 1'; ALTER FUNCTION f OWNER TO plain");
    assert!(t.call("sync_schema", "").concat().contains("a superuser would run that owner's code"));
    assert_eq!(t.call("verify_schema", "").len(), 1);
    assert!(!t.subscriber.log().contains("ran as a superuser"));
    t.same(&["x", "u", "m"]);
}

#[test]
fn a_plain_subscription_makes_what_its_tables_need_of_any_kind() {
    for publisher in [Install::ours(), Install::named("NEWEST_PG_BIN")] {
        let t = Link::new(publisher, &[]);
        fill(&t.source);
        t.source.run(
            "CREATE TABLE shop.of_stock (item shop.stock, basket shop.cart, n int DEFAULT ('5'::shop.code)::int);
             INSERT INTO shop.of_stock (item) VALUES ((1, 2)); CREATE PUBLICATION p FOR TABLE shop.note, shop.of_stock",
        );
        let left = t.copy.rows(&format!("SELECT object FROM receiver.check('{}', '{{p}}')", t.source.conninfo));
        for name in
            ["shop.audit", "shop.note", "shop.ticket", "views", "functions", "default privileges", "large objects"]
        {
            assert_eq!(left.contains(&name.to_string()), name != "shop.ticket", "{name} in {left:?}");
        }
        t.subscribe("");
        assert_eq!(t.copy.rows("SELECT statement, outcome FROM receiver.ddl_log WHERE outcome <> 'applied'"), [""; 0]);
        t.same(&[
            "shop.note",
            "shop.of_stock",
            "(SELECT indexdef FROM pg_indexes WHERE indexname IN ('note_words', 'note_length'))",
        ]);
        t.backlog(&[
            "ALTER FOREIGN TABLE shop.stock ADD more text",
            "INSERT INTO shop.of_stock (item) VALUES ((3, 4, 'x'))",
        ]);
        t.same(&["shop.of_stock"]);
        // It has been made for a view, with no rows and no key.
        t.source.run("ALTER PUBLICATION p ADD TABLE shop.customer");
        t.sync();
        t.same(&["shop.customer", "(SELECT indexname FROM pg_indexes WHERE tablename = 'customer')"]);
    }
}

#[test]
fn check_compares_encodings_collations_and_extension_versions() {
    let t = link();
    t.source.run("CREATE EXTENSION hstore VERSION '1.6'; CREATE TABLE x(v text COLLATE \"POSIX\"); UPDATE pg_collation SET collname = 'rare' WHERE collname = 'POSIX'");
    t.copy.run("CREATE DATABASE latin TEMPLATE template0 ENCODING LATIN1");
    let latin = t.subscriber.db("latin");
    latin.run("CREATE EXTENSION pg_receiver; CREATE EXTENSION hstore");
    let found = latin.rows(&format!("SELECT object FROM receiver.check('{}', objects => 'all')", t.source.conninfo));
    assert!(
        ["encoding", "hstore", "rare", "public.x"].iter().all(|name| found.contains(&name.to_string())),
        "{found:?}"
    );
}

#[test]
fn a_clone_that_pg_dump_cannot_serve_is_refused_at_once() {
    let t = Link::new(Install::named("NEWEST_PG_BIN"), &[]);
    let clone = format!("SELECT receiver.clone('s', '{}')", t.source.conninfo);
    t.copy.run("CREATE ROLE operator; GRANT EXECUTE ON FUNCTION receiver.clone TO operator");
    t.copy.another().refuses(&format!("SET ROLE operator; {clone}"), "only a superuser");
    if major(&t.copy) < major(&t.source) {
        t.copy.refuses(&clone, "cannot read");
    }
    t.copy.run("CREATE DATABASE other");
    std::fs::write(t.subscriber.path("data/pg_hba.conf"), "host other all samehost trust").unwrap();
    t.copy.run("SELECT pg_reload_conf()");
    rig::until("the new pg_hba.conf is read", || t.copy.another().try_rows("SELECT").is_err());
    t.copy.refuses(
        &format!("SELECT receiver.clone('s', '{}')", t.subscriber.conninfo("other")),
        "local all postgres peer",
    );
}
