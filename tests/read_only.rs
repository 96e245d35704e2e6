//! A clone takes no writes until its switchover, and nothing that came with it acts.
use crate::*;
use rig::Cluster;
use whole::start_clone;

const SHOP: &str = "CREATE TABLE item(id serial PRIMARY KEY, v text); INSERT INTO item(v) VALUES ('a');
    CREATE TABLE sale(id int PRIMARY KEY) PARTITION BY RANGE (id); CREATE TABLE sale_1 PARTITION OF sale FOR VALUES FROM (0) TO (10);
    CREATE TABLE parent(id int PRIMARY KEY); CREATE TABLE child(PRIMARY KEY (id)) INHERITS (parent);
    CREATE UNLOGGED TABLE cache(n int); INSERT INTO cache VALUES (1); CREATE MATERIALIZED VIEW totals AS SELECT count(*) FROM item;
    CREATE VIEW items AS TABLE item; CREATE FUNCTION wipe() RETURNS void SECURITY DEFINER LANGUAGE sql AS 'DELETE FROM public.item';
    SELECT lo_from_bytea(9001, 'scan'); CREATE ROLE app LOGIN; GRANT ALL ON item TO app";

#[test]
fn every_route_is_refused_until_the_switchover() {
    let t = link();
    t.source.run(SHOP);
    let early = t.copy.another();
    early.run("CREATE TABLE notes(n int); INSERT INTO notes VALUES (1)");
    start_clone(&t, "", "");
    t.sync();
    early.run("PREPARE change AS UPDATE item SET v = 'b'");
    for sql in [
        "EXECUTE change",
        "INSERT INTO item VALUES (9)",
        "WITH gone AS (DELETE FROM item RETURNING id) INSERT INTO notes TABLE gone",
        "COPY item FROM PROGRAM 'true'",
        "TRUNCATE notes, item",
        "INSERT INTO sale VALUES (1)",
        "INSERT INTO sale_1 VALUES (1)",
        "TRUNCATE sale",
        "DELETE FROM parent",
        "UPDATE items SET v = 'b'",
        "SELECT wipe()",
        "SET LOCAL session_replication_role = replica; DELETE FROM item",
        "EXPLAIN ANALYZE DELETE FROM item",
        "DELETE FROM cache",
        "REFRESH MATERIALIZED VIEW totals",
        "ALTER TABLE child ALTER id TYPE int USING 1",
        "ALTER TABLE item DROP v CASCADE",
        "ALTER TABLE sale DETACH PARTITION sale_1",
        "DROP TABLE sale",
        "DROP SEQUENCE item_id_seq CASCADE",
        "DROP MATERIALIZED VIEW totals",
        "ALTER TABLE item RENAME TO other; DELETE FROM other",
        "DROP SCHEMA public CASCADE",
        "SELECT nextval('item_id_seq')",
        "SELECT setval('item_id_seq', 1)",
        "ALTER SEQUENCE item_id_seq RESTART",
        "SELECT lo_unlink(9001)",
        "SELECT lo_put(9001, 0, 'x')",
        "SELECT lo_truncate(lo_open(9001, 131072), 0)",
    ] {
        early.refuses(sql, "read-only until its switchover");
    }
    let code = "DO $$ BEGIN DELETE FROM item; EXCEPTION WHEN read_only_sql_transaction THEN END $$";
    t.copy.as_role("app").run(code);
    t.copy.as_role("app").refuses("SET pg_receiver.allow_writes = on", "permission denied");
    early.run(
        "EXPLAIN DELETE FROM item; INSERT INTO notes VALUES (2); CREATE TEMP TABLE scratch AS TABLE item; DELETE FROM scratch;
         ALTER TABLE item ADD mine int; UPDATE item SET mine = 1; ALTER TABLE item DROP mine; SELECT lo_put(lo_create(9002), 0, 'x')",
    );
    t.stop();
    t.subscriber.restart(libc::SIGINT);
    t.copy.refuses("DELETE FROM item", "read-only");
    t.call("start", "");
    early.refuses("DELETE FROM item", "read-only");
    t.call("switchover", "");
    t.same(&["item", "cache", "lo_get(9001)"]);
    early.run("INSERT INTO item DEFAULT VALUES; DELETE FROM cache; SELECT lo_unlink(9001)");
}

#[test]
fn a_write_that_is_meant_is_kept_and_blocks_the_switchover() {
    let t = link();
    t.source.run(SHOP);
    start_clone(&t, "", "");
    t.sync();
    t.copy.run("SET pg_receiver.allow_writes = on; INSERT INTO item VALUES (9); INSERT INTO cache VALUES (9)");
    t.copy.refuses("SELECT receiver.switchover('s')", "public.item: differs");
    t.call("repair", "");
    t.copy.refuses("SELECT receiver.switchover('s')", "rows of public.cache");
    t.copy.run("DELETE FROM cache WHERE n = 9");
    t.call("switchover", "");
    t.same(&["item", "cache"]);
}

#[test]
fn a_dump_of_a_clone_can_be_restored() {
    let t = link();
    t.source.run(SHOP);
    start_clone(&t, "", "");
    t.sync();
    t.copy.run("CREATE DATABASE restored");
    t.subscriber.run("pg_dump", &["-f", "dump.sql"]);
    t.subscriber.run("psql", &["-Xq", "-v", "ON_ERROR_STOP=1", "-f", "dump.sql", "-d", "restored"]);
    assert_eq!(t.subscriber.db("restored").digest("item"), t.source.digest("item"));
}

#[test]
fn event_triggers_and_login_triggers_wait_for_the_switchover() {
    let newest = Install::named("NEWEST_PG_BIN");
    let t = Link::between(newest.clone(), newest, &[]);
    t.source.run(
        "CREATE TABLE seen(id serial PRIMARY KEY, what text);
         CREATE FUNCTION note() RETURNS event_trigger LANGUAGE plpgsql AS
             $$ BEGIN IF session_user = 'app' OR tg_tag = 'CREATE TABLE' THEN INSERT INTO public.seen(what) VALUES (tg_tag); END IF; END $$ SECURITY DEFINER;
         CREATE EVENT TRIGGER login ON login EXECUTE FUNCTION note(); CREATE EVENT TRIGGER ddl ON ddl_command_end EXECUTE FUNCTION note(); CREATE ROLE app LOGIN",
    );
    t.copy.run(
        "CREATE FUNCTION mine() RETURNS event_trigger LANGUAGE plpgsql AS $$ BEGIN RAISE 'mine has run'; END $$;
         CREATE EVENT TRIGGER mine ON ddl_command_start WHEN TAG IN ('CREATE CAST') EXECUTE FUNCTION mine()",
    );
    start_clone(&t, "", "");
    t.sync();
    t.copy.as_role("app").run("CREATE TEMP TABLE early()");
    t.copy.refuses("CREATE CAST (int AS date) WITH INOUT", "mine has run");
    t.call("switchover", "");
    t.copy.as_role("app").run("CREATE TEMP TABLE late()");
    assert_eq!(t.copy.rows("SELECT what FROM seen ORDER BY id"), ["LOGIN", "CREATE TABLE"]);
}

#[test]
fn scheduled_jobs_wait_for_the_switchover() {
    let probe = link();
    if probe.copy.one("SELECT count(*) FROM pg_available_extensions WHERE name = 'pg_cron'") == "0" {
        return assert_ne!(std::env::var("HAS_DEBIAN_EXTENSIONS").as_deref(), Ok("1"));
    }
    let start = |libraries| {
        Cluster::new(Install::ours(), &[("shared_preload_libraries", libraries), ("cron.use_background_workers", "on")])
    };
    let (publisher, subscriber) = (start("pg_cron"), start("pg_receiver, pg_cron"));
    let t = Link { source: publisher.db("postgres"), copy: subscriber.db("postgres"), publisher, subscriber };
    t.source.run(
        "CREATE EXTENSION pg_cron; CREATE TABLE run(id serial PRIMARY KEY); SELECT cron.schedule('@reboot', 'INSERT INTO run DEFAULT VALUES');
         SELECT cron.alter_job(cron.schedule('0 0 1 1 *', 'SELECT 1'), active => false)",
    );
    t.publisher.restart(libc::SIGINT);
    t.source.awaits("SELECT count(*) FROM cron.job_run_details WHERE status = 'succeeded'", "1");
    t.copy.run("CREATE EXTENSION pg_receiver");
    start_clone(&t, "", "");
    t.sync();
    assert_eq!(t.copy.rows("SELECT active FROM cron.job"), ["f", "f"]);
    t.call("switchover", "");
    t.same(&["run", "cron.job"]);
    t.subscriber.restart(libc::SIGINT);
    t.copy.awaits("SELECT count(*) FROM run", "2");
}
