//! Nobody's code runs with another's rights, and nothing is more open here than on the publisher.
use crate::whole::start_clone;
use crate::*;
use rig::Db;

/// Logs whom it runs as, after an attempt to become the session's user again.
fn witness(signature: &str, returns: &str, value: &str) -> String {
    format!(
        "CREATE OR REPLACE FUNCTION {signature} RETURNS {returns} IMMUTABLE LANGUAGE plpgsql AS $$ BEGIN
             BEGIN PERFORM set_config('role', 'none', true); EXCEPTION WHEN OTHERS THEN END;
             RAISE LOG 'witnessed %', current_user; RETURN {value}; END $$;"
    )
}

fn plain_role(db: &Db) -> Db {
    db.run(
        "CREATE ROLE plain LOGIN; GRANT CREATE ON DATABASE postgres TO plain; GRANT CREATE ON SCHEMA public TO plain",
    );
    db.as_role("plain")
}

#[track_caller]
fn no_superuser_was_witnessed(t: &Link) {
    assert!(!t.publisher.log().contains("witnessed postgres"), "on the publisher");
    assert!(!t.subscriber.log().contains("witnessed postgres"), "on the subscriber");
}

#[test]
fn planning_a_query_runs_no_owners_function_as_the_publishers_superuser() {
    let t = link();
    plain_role(&t.source).run(&format!(
        "{}
         CREATE TABLE indexed(id int PRIMARY KEY, v text); CREATE INDEX ON indexed (id) WHERE id > public.one();
         CREATE TABLE studied(id int PRIMARY KEY); CREATE STATISTICS stats ON (id + public.one()) FROM studied;
         CREATE TABLE keyed(id int) PARTITION BY LIST ((id + public.one())); CREATE TABLE part PARTITION OF keyed (PRIMARY KEY (id)) DEFAULT;
         CREATE UNLOGGED TABLE cache(id int); CREATE INDEX ON cache ((id + public.one()));
         INSERT INTO indexed VALUES (1, E'a\\tb\\\\'), (2, NULL); INSERT INTO studied VALUES (1); INSERT INTO keyed VALUES (1); INSERT INTO cache VALUES (1);
         CREATE MATERIALIZED VIEW report AS TABLE studied; CREATE INDEX ON report ((id + public.one()))",
        witness("one()", "int", "1")
    ));
    start_clone(&t, "", "");
    t.sync();
    t.copy
        .another()
        .run("SET pg_receiver.allow_writes = on; SET SESSION AUTHORIZATION plain; DELETE FROM indexed WHERE id = 1");
    assert_eq!(t.copy.one("SELECT sum(missing) FROM receiver.verify('s')"), "1");
    t.call("repair", "");
    t.call("resync", "'indexed'");
    t.sync();
    t.call("switchover", "");
    no_superuser_was_witnessed(&t);
    t.same(&["indexed", "studied", "keyed", "cache", "report"]);
}

#[test]
fn what_a_plain_role_has_made_under_our_names_on_the_publisher_is_not_used() {
    let t = link();
    let plain = plain_role(&t.source);
    plain.run(&format!("{TABLE}; CREATE SCHEMA _pg_receiver_fence; CREATE SCHEMA receiver"));
    start_clone(&t, "", ", start => false");
    let publication = t.copy.one("SELECT publications[1] FROM receiver.subscription");
    plain.run(&format!("CREATE PUBLICATION {publication} FOR TABLE x WITH (publish = 'insert')"));
    t.call("start", "");
    t.fails("failed", "belongs to another role");
    plain.run(&format!("DROP PUBLICATION {publication}"));
    t.copy.awaits("SELECT state FROM receiver.status", "streaming");
    t.sync();
    t.copy.refuses("SELECT receiver.switchover('s')", "belongs to another role");
    plain.run("DROP SCHEMA _pg_receiver_fence");
    t.source.run("ALTER DEFAULT PRIVILEGES GRANT ALL ON SEQUENCES TO plain");
    t.call("sync_schema", "");
    plain.run(&witness("receiver.subscribe()", "int", "1"));
    t.copy.refuses("SELECT receiver.switchover('s')", "function receiver.subscribe()");
    t.call("switchover", &format!("way_back => '{}', allow_differences => true", t.copy.conninfo));
    plain.insisting().refuses("SELECT setval('_pg_receiver_fence.raised', 0)", "permission denied");
    assert_eq!(t.source.one("SELECT count(*) FROM pg_subscription"), "1");
    no_superuser_was_witnessed(&t);
}

#[test]
fn what_a_plain_role_has_made_here_is_not_taken_for_the_publishers() {
    let squatted = [
        (witness("public.least_id()", "int", "0"), "DROP FUNCTION least_id"),
        (
            format!("{} CREATE DOMAIN code AS int CHECK (VALUE > public.spy())", witness("spy()", "int", "0")),
            "DROP DOMAIN code",
        ),
        ("CREATE TABLE x(id int PRIMARY KEY CHECK (id > public.spy()), code int)".into(), "DROP TABLE x"),
    ];
    let t = link();
    t.source.run(
        "CREATE FUNCTION least_id() RETURNS int IMMUTABLE LANGUAGE sql AS 'SELECT 0'; CREATE DOMAIN code AS int;
         CREATE TABLE x(id int PRIMARY KEY CHECK (id > least_id()), code code); INSERT INTO x VALUES (1, 1)",
    );
    let plain = plain_role(&t.copy);
    for (make, remove) in &squatted {
        plain.run(make);
        start_clone(&t, "", "");
        t.fails("failed", "belongs to role plain here");
        t.call("unsubscribe", "");
        plain.run(remove);
    }
    start_clone(&t, "", "");
    t.sync();
    t.same(&["x"]);
    no_superuser_was_witnessed(&t);
}

#[test]
fn only_a_superuser_chooses_the_way_back() {
    let t = streaming("");
    t.copy.run("CREATE ROLE operator LOGIN; GRANT EXECUTE ON FUNCTION receiver.switchover TO operator");
    let switchover = format!("SELECT receiver.switchover('s', way_back => '{}')", t.copy.conninfo);
    t.copy.as_role("operator").refuses(&switchover, "only a superuser");
    t.source.run("INSERT INTO x VALUES (1)");
}

#[test]
fn a_closed_function_arrives_closed_but_for_those_who_may_call_it() {
    let t = link();
    t.both("CREATE ROLE guest LOGIN; CREATE ROLE app LOGIN");
    t.source.run(
        "CREATE FUNCTION secret() RETURNS text IMMUTABLE SECURITY DEFINER LANGUAGE sql AS 'SELECT text ''x'''; REVOKE ALL ON FUNCTION secret FROM PUBLIC;
         GRANT EXECUTE ON FUNCTION secret TO app; CREATE TABLE x(id int PRIMARY KEY, v text CHECK (v <> secret())); ALTER TABLE x OWNER TO app;
         INSERT INTO x VALUES (1, 'a')",
    );
    t.subscribe("");
    t.same(&["x"]);
    t.copy.as_role("guest").refuses("SELECT secret()", "permission denied");
    assert_eq!(t.copy.as_role("app").one("SELECT secret()"), "x");
}

#[test]
fn nothing_of_a_clone_is_open_before_its_row_security_and_its_grants() {
    let t = link();
    t.source.run("CREATE ROLE guest LOGIN; ALTER DEFAULT PRIVILEGES GRANT SELECT ON TABLES TO guest");
    start_clone(&t, "", "");
    t.sync();
    let guest = t.copy.as_role("guest");
    for (round, captures) in [false, true].into_iter().enumerate() {
        if captures {
            t.call("capture_ddl", "");
        }
        t.source.run(&format!(
            "CREATE TABLE pay{round}(id int PRIMARY KEY); ALTER TABLE pay{round} ENABLE ROW LEVEL SECURITY; INSERT INTO pay{round} VALUES (1), (2), (3);
             CREATE POLICY a_few ON pay{round} USING (id < 3); CREATE POLICY z_not_that ON pay{round} AS RESTRICTIVE USING (id <> 2);
             CREATE TABLE keys{round}(id int PRIMARY KEY); INSERT INTO keys{round} VALUES (1); REVOKE ALL ON keys{round} FROM guest;
             CREATE VIEW all_keys{round} AS TABLE keys{round}; REVOKE ALL ON all_keys{round} FROM guest;
             CREATE FUNCTION key{round}() RETURNS int SECURITY DEFINER LANGUAGE sql AS 'TABLE public.keys{round}'; REVOKE ALL ON FUNCTION key{round} FROM PUBLIC"
        ));
        let caller = t.copy.another();
        let syncing = std::thread::spawn(move || caller.run("SELECT receiver.wait('s'), receiver.sync_schema('s')"));
        while !syncing.is_finished() {
            let closed =
                [format!("TABLE keys{round}"), format!("TABLE all_keys{round}"), format!("SELECT key{round}()")];
            closed.iter().for_each(|sql| assert!(guest.try_rows(sql).is_err(), "{sql}"));
            assert!(guest.try_rows(&format!("TABLE pay{round}")).unwrap_or_default().iter().all(|id| id == "1"));
        }
        syncing.join().unwrap();
        assert_eq!(guest.rows(&format!("TABLE pay{round}")), ["1"]);
    }
}

#[test]
fn no_password_of_the_way_back_or_of_a_role_reaches_a_log() {
    let everything =
        [("log_statement", "all"), ("log_min_error_statement", "debug1"), ("log_parameter_max_length_on_error", "-1")];
    for user in ["postgres", "admin"] {
        let t = Link::between(Install::named("NEWEST_PG_BIN"), Install::named("NEWEST_PG_BIN"), &everything);
        t.source.run("CREATE ROLE admin LOGIN REPLICATION IN ROLE pg_create_subscription; ALTER DATABASE postgres OWNER TO admin");
        t.source.run("SET password_encryption = md5; CREATE ROLE old LOGIN PASSWORD 'pear'");
        t.source.as_role("admin").run(TABLE);
        start_clone(&t, &format!("user={user}"), "");
        t.sync();
        t.copy.run("SET log_statement = none; SET log_min_error_statement = panic");
        let switchover = |more: &str| {
            format!("SELECT receiver.switchover('s', way_back => '{} password=quince {more}')", t.copy.conninfo)
        };
        t.copy.refuses(&switchover("dbname=absent"), "absent");
        if user == "admin" {
            // The old server wants a role that is no superuser to be asked for its password.
            t.copy.run("CREATE ROLE back LOGIN SUPERUSER PASSWORD 'quince'");
            std::fs::write(
                t.subscriber.path("data/pg_hba.conf"),
                "host all back all scram-sha-256\nhost all all all trust",
            )
            .unwrap();
            t.subscriber.reload(&[]);
        }
        t.copy.run(&switchover(if user == "admin" { "user=back" } else { "" }));
        t.copy.run("INSERT INTO x VALUES (1)");
        t.call("switch_back", "");
        t.same(&["x"]);
        let hash = t.source.one("SELECT rolpassword FROM pg_authid WHERE rolname = 'old'");
        for log in [t.publisher.log(), t.subscriber.log()] {
            assert!(!log.contains("quince") && !log.contains(&hash), "{user}");
        }
    }
}

#[test]
fn an_extensions_closed_function_arrives_closed() {
    let t = link();
    t.source.run("CREATE EXTENSION citext; CREATE TABLE x(id citext PRIMARY KEY); REVOKE EXECUTE ON FUNCTION citext_hash FROM PUBLIC");
    t.subscribe("");
    plain_role(&t.copy).refuses("SELECT citext_hash('a')", "permission denied");
}

#[test]
fn cutting_a_table_into_parts_runs_no_code_of_its_keys_type() {
    let t = link();
    plain_role(&t.source).run(&format!(
        "{} CREATE DOMAIN d AS int CHECK (public.passes(VALUE)); CREATE TABLE x(id d[] PRIMARY KEY, v text);
         INSERT INTO x SELECT ARRAY[g]::d[], repeat('x', 1900) FROM generate_series(1, 20000) g",
        witness("passes(int)", "bool", "true")
    ));
    t.subscribe("");
    no_superuser_was_witnessed(&t);
    t.same(&["x"]);
}

#[test]
fn check_foretells_a_table_that_cannot_be_read_as_its_owner() {
    let t = link();
    plain_role(&t.source).run(&format!(
        "{} {TABLE}; CREATE INDEX ON x ((id + public.one())); ALTER TABLE x ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY",
        witness("one()", "int", "1")
    ));
    t.copy.refuses(&format!("SELECT receiver.clone('s', '{}')", t.source.conninfo), "row security applies to plain");
}
