//! `switchover` loses no write that the publisher has confirmed, and leaves no fence when it fails.
use crate::whole::{self, start_clone};
use crate::*;
use rig::Db;
use std::sync::atomic::{AtomicBool, Ordering};

pub const WRITE: &str = "INSERT INTO x DEFAULT VALUES RETURNING id";
/// What a move may leave on either server.
pub const LEFT: &str = "SELECT concat_ws(' ', VARIADIC ARRAY(SELECT nspname::text FROM pg_namespace WHERE nspname ~ '^_pg_receiver'
    UNION ALL SELECT subname FROM pg_subscription UNION ALL SELECT rolname FROM pg_roles WHERE rolname ~ '^receiver_back'
    UNION ALL SELECT pubname FROM pg_publication WHERE pubname ~ '_back_' UNION ALL SELECT slot_name FROM pg_replication_slots WHERE slot_name ~ '_back_'
    UNION ALL SELECT setconfig::text FROM pg_db_role_setting WHERE setdatabase <> 0 AND setconfig::text ~ 'read_only'
    UNION ALL SELECT 'nextval' WHERE NOT has_function_privilege('public', 'nextval(regclass)', 'EXECUTE')))";

pub fn cloned() -> Link {
    let t = link();
    t.source.run(
        "CREATE TABLE x(id bigserial PRIMARY KEY) PARTITION BY RANGE (id); CREATE TABLE part PARTITION OF x DEFAULT;
         CREATE TABLE log(v int); ALTER TABLE log REPLICA IDENTITY FULL; CREATE UNLOGGED TABLE cache(v int)",
    );
    start_clone(&t, "", "");
    t.sync();
    t
}

pub fn has_no_fence(t: &Link) {
    t.source.awaits(LEFT, "");
    t.copy.awaits("SELECT (SELECT count(*) FROM pg_replication_slots) + (SELECT count(*) FROM pg_publication)", "0");
    t.source.run(WRITE);
    t.sync();
    t.same(&["x"]);
}

/// Runs `work` while sessions write to `db`, each until its first error. Returns the rows that they were promised.
fn while_writing(db: &Db, work: impl FnOnce()) -> Vec<String> {
    let has_ended = AtomicBool::new(false);
    let write = |db: Db, begin: &str| {
        let mut promised = Vec::new();
        while let (Ok(ids), false) = (
            db.try_rows(&format!("{begin}; INSERT INTO log VALUES (1); {WRITE}; COMMIT")),
            has_ended.load(Ordering::Relaxed),
        ) {
            promised.extend(ids);
        }
        promised
    };
    std::thread::scope(|scope| {
        let writers = ["BEGIN", "BEGIN ISOLATION LEVEL REPEATABLE READ", "BEGIN; SET LOCAL synchronous_commit = off"]
            .map(|begin| {
                let db = db.another();
                scope.spawn(move || write(db, begin))
            });
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            db.awaits("SELECT count(*) > 50 FROM x", "t");
            work()
        }));
        has_ended.store(outcome.is_err(), Ordering::Relaxed);
        let promised = writers.into_iter().flat_map(|writer| writer.join().unwrap()).collect();
        outcome.unwrap();
        promised
    })
}

#[test]
fn every_confirmed_write_arrives_and_no_later_one_is_taken() {
    let t = cloned();
    let old_snapshot = t.source.another();
    old_snapshot.run("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT FROM x");
    let promised = while_writing(&t.source, || drop(t.call("switchover", "")));
    assert_eq!(t.copy.one("SELECT count(*) FROM x"), promised.len().to_string());
    t.same(&["x", "log"]);
    old_snapshot.refuses(WRITE, "read-only transaction");
    let insisting = t.source.insisting();
    for write in
        ["INSERT INTO part VALUES (0)", "TRUNCATE log", "INSERT INTO cache VALUES (1)", "CREATE TABLE late AS SELECT 1"]
    {
        insisting.refuses(write, "switched over");
    }
    insisting
        .run("CREATE TEMP TABLE report AS TABLE x; CREATE INDEX ON report (id); DELETE FROM report; DROP TABLE report");
    t.copy.run(WRITE);
    t.publisher.restart(libc::SIGQUIT);
    t.source.insisting().refuses(WRITE, "switched over");
    t.call("switchover", "");
    t.copy.refuses("SELECT receiver.start('s')", "receiver.unfence");
    t.call("unfence", "");
    t.copy.refuses(WRITE, "read-only");
    t.source.run("INSERT INTO log VALUES (2)");
    t.call("start", "");
    t.sync();
    t.same(&["log"]);
}

#[test]
fn what_no_stream_carries_arrives_and_withheld_triggers_wait_for_the_end_of_the_stream() {
    let t = whole::cloned("");
    t.source.run(
        "SELECT lo_put(9002, 300000, 'changed'), lo_unlink(9003), lo_from_bytea(9004, 'new'); UPDATE shop.cart SET item = 'b' WHERE id = 1;
         INSERT INTO shop.customer (email) VALUES ('b@b.c'); REFRESH MATERIALIZED VIEW CONCURRENTLY shop.lottery;
         REFRESH MATERIALIZED VIEW shop.unfilled; INSERT INTO shop.note (body) VALUES ('second')",
    );
    let unchanged =
        "SELECT (SELECT xmin FROM shop.cart WHERE id = 2), xmin FROM pg_largeobject_metadata WHERE oid = 9001";
    let before = t.copy.one(unchanged);
    // It goes on writing until the switchover has had to wait for it.
    let writer = t.source.another();
    let caller = t.copy.another();
    t.source.run("SELECT pg_advisory_lock_shared(1885827698, 1)");
    let switchover = std::thread::spawn(move || caller.run("SELECT receiver.switchover('s')"));
    t.source.awaits("SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND NOT granted", "1");
    writer.run("SELECT lo_put(9004, 0, 'N'), lo_from_bytea(9005, 'late'); DELETE FROM shop.cart WHERE id = 3");
    t.source.run("SELECT pg_advisory_unlock_all()");
    switchover.join().unwrap();
    t.same(&whole::ROWS);
    t.same(&["shop.unfilled"]);
    assert_eq!(t.copy.one(unchanged), before);
    assert_eq!(t.copy.one("SET enable_seqscan = off; SELECT count(*) FROM shop.lottery WHERE id > 0"), "2");
    let state = "SELECT tgenabled FROM pg_trigger WHERE tgname = 'record_always'";
    assert_eq!(t.copy.one(state), "A");
    t.call("unfence", "");
    t.call("start", "");
    t.source.run("INSERT INTO shop.note (body) VALUES ('third')");
    t.sync();
    t.same(&["shop.audit"]);
    t.call("unsubscribe", "");
    assert_eq!(t.copy.one(state), "A");
}

#[test]
fn a_switchover_that_fails_in_any_way_leaves_no_fence() {
    let t = cloned();
    let switchover =
        |timeout: &str| format!("SELECT receiver.switchover('s', '{timeout}', way_back => '{}')", t.copy.conninfo);

    let writer = t.source.another();
    writer.run(&format!("BEGIN; {WRITE}"));
    t.copy.refuses(&switchover("2 s"), "timed out");
    writer.run("COMMIT");
    has_no_fence(&t);

    t.copy.refuses(
        "SELECT receiver.switchover('s', way_back => 'host=127.0.0.1 port=1')",
        "as the old server reaches it",
    );
    has_no_fence(&t);

    t.copy.run(&format!("BEGIN; {}; ROLLBACK", switchover("1 min")));
    has_no_fence(&t);

    for (place, action) in [("after_HoldOld", "57014"), ("after_RaiseOld", "XX000"), ("after_TakeLast", "crash")] {
        trip(&t, place, action, || assert!(t.copy.try_rows(&switchover("1 min")).is_err()));
        has_no_fence(&t);
    }
}

#[test]
fn a_schema_change_in_the_meantime_ends_it() {
    let t = cloned();
    t.source.run("SELECT pg_advisory_lock_shared(1885827698, 1)");
    let caller = t.copy.another();
    let switchover =
        std::thread::spawn(move || caller.refuses("SELECT receiver.switchover('s')", "schema has changed"));
    t.source.awaits("SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND NOT granted", "1");
    t.source.run("CREATE VIEW late AS SELECT 1; SELECT pg_advisory_unlock_all()");
    switchover.join().unwrap();
    has_no_fence(&t);
    t.call("switchover", "");
    t.source.insisting().refuses(WRITE, "switched over");
}

#[test]
fn the_old_server_follows_and_takes_over_again() {
    for has_extension in [false, true] {
        let t = cloned();
        if has_extension {
            t.publisher.configure(&[("shared_preload_libraries", "pg_receiver")]);
            t.publisher.restart(libc::SIGINT);
            t.source.run("CREATE EXTENSION pg_receiver");
        }
        let mut promised =
            while_writing(&t.source, || drop(t.call("switchover", &format!("way_back => '{}'", t.copy.conninfo))));
        assert_eq!(t.source.one("SELECT count(*) = 0 FROM pg_subscription") == "t", has_extension);
        t.copy.refuses("SELECT receiver.start('s')", "has been switched over");
        t.copy.run("INSERT INTO log VALUES (2); TRUNCATE cache");
        t.source.awaits("SELECT count(*) FROM log WHERE v = 2", "1");
        t.source.insisting().refuses(WRITE, "switched over");
        promised.extend(while_writing(&t.copy, || drop(t.call("switch_back", ""))));
        t.same(&["x", "log"]);
        assert_eq!(t.source.one("SELECT count(*) FROM x"), promised.len().to_string());
        t.copy.refuses(WRITE, "read-only");
        t.source.run(WRITE);
        t.call("unsubscribe", "");
        assert_eq!(t.source.one(LEFT), "");
    }
}

#[test]
fn the_way_back_doubles_nothing_that_triggers_write_and_logs_no_password() {
    let t = link();
    t.source.run(
        "CREATE TABLE x(id bigserial PRIMARY KEY); CREATE TABLE audit(id uuid PRIMARY KEY DEFAULT gen_random_uuid());
         CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN INSERT INTO public.audit DEFAULT VALUES; RETURN NULL; END';
         CREATE FUNCTION note_ddl() RETURNS event_trigger LANGUAGE plpgsql AS 'BEGIN INSERT INTO public.audit DEFAULT VALUES; END';
         CREATE TRIGGER a AFTER INSERT ON x FOR EACH ROW EXECUTE FUNCTION note(); ALTER TABLE x ENABLE ALWAYS TRIGGER a;
         CREATE TRIGGER r AFTER INSERT ON x FOR EACH ROW EXECUTE FUNCTION note(); ALTER TABLE x ENABLE REPLICA TRIGGER r;
         CREATE EVENT TRIGGER ddl ON ddl_command_end EXECUTE FUNCTION note_ddl()",
    );
    start_clone(&t, "", "");
    t.sync();
    let wrong = format!("SELECT receiver.switchover('s', way_back => '{} dbname=no password=hush')", t.copy.conninfo);
    t.copy.refuses(&wrong, "does not exist");
    assert!(!t.publisher.log().contains("hush"));
    t.call("switchover", &format!("way_back => '{}'", t.copy.conninfo));
    t.copy.run(WRITE);
    t.call("switch_back", "");
    t.same(&["x", "audit"]);
    let states = "SELECT tgenabled FROM pg_trigger WHERE tgname IN ('a', 'r') ORDER BY tgname";
    assert_eq!([t.source.rows(states), t.copy.rows(states)], [["A", "R"], ["O", "O"]]);
}

#[test]
fn a_statement_that_is_held_back_with_its_lock_is_let_through_first() {
    let t = cloned();
    t.source.run("INSERT INTO cache VALUES (1); SELECT pg_advisory_lock_shared(1885827698, 1)");
    let caller = t.copy.another();
    let truncater = t.source.another();
    let has_queued = &AtomicBool::new(false);
    let waiting = "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND NOT granted";
    std::thread::scope(|scope| {
        scope.spawn(move || caller.run("SELECT receiver.switchover('s')"));
        t.source.awaits(waiting, "1");
        scope.spawn(
            move || while !has_queued.load(Ordering::Relaxed) && truncater.try_rows("TRUNCATE cache").is_ok() {},
        );
        t.source.awaits(waiting, "2");
        has_queued.store(true, Ordering::Relaxed);
        t.source.run("SELECT pg_advisory_unlock_all()");
    });
    t.same(&["cache"]);
}

/// Runs the manual's commands for PgBouncer.
#[test]
fn clients_of_pgbouncer_see_no_error() {
    let t = link();
    t.publisher.run("pgbench", &["-i", "-q"]);
    t.source.run("ALTER TABLE pgbench_history REPLICA IDENTITY FULL");
    start_clone(&t, "", "");
    t.sync();
    let directory = t.subscriber.path("").display().to_string();
    let configure = |conninfo: &str| {
        let settings = format!(
            "unix_socket_dir = {directory}\npool_mode = transaction\nauth_type = any\nadmin_users = postgres\nlogfile = bouncer.log"
        );
        std::fs::write(
            t.subscriber.path("pgbouncer.ini"),
            format!("[databases]\nshop = {conninfo}\n[pgbouncer]\n{settings}\n"),
        )
        .unwrap();
    };
    configure(&t.source.conninfo);
    let _bouncer = rig::Traffic::of(t.subscriber.command("/usr/sbin/pgbouncer").args(["-q", "pgbouncer.ini"]));
    let pooled = format!("host={directory} port=6432 user=postgres dbname=shop");
    Db::new(pooled.clone()).awaits("SELECT 1", "1");
    let mut clients =
        rig::Traffic::of(t.subscriber.command("pgbench").args(["-n", "-c", "3", "-T", "600", "-R", "200", &pooled]));
    t.source.awaits("SELECT count(*) > 20 FROM pgbench_history", "t");

    configure(&t.copy.conninfo);
    t.call("prepare_switchover", "");
    let page = std::fs::read_to_string("../docs/migration.md").unwrap();
    let recipe = page.split("```sh\n").find(|block| block.contains("PAUSE")).unwrap().split("```").next().unwrap();
    let recipe = recipe
        .replace("host=bouncer", &format!("host={directory}"))
        .replace("host=db2 dbname=shop", &t.copy.conninfo)
        .replace("'shop'", "'s'");
    std::fs::write(t.subscriber.path("recipe.sh"), format!("PATH={}:$PATH\n{recipe}", Install::ours().0.display()))
        .unwrap();
    t.subscriber.run("/bin/sh", &["recipe.sh"]);

    let written_there = t.source.one("SELECT count(*) FROM pgbench_history");
    t.copy.awaits(&format!("SELECT count(*) > {written_there} + 20 FROM pgbench_history"), "t");
    t.copy
        .awaits("SELECT (SELECT sum(delta) FROM pgbench_history) = (SELECT sum(abalance) FROM pgbench_accounts)", "t");
    // One that has met an error has gone.
    let console =
        t.subscriber.run("psql", &["-XAt", "-c", "SHOW CLIENTS", &pooled.replace("dbname=shop", "dbname=pgbouncer")]);
    assert!(clients.is_running() && console.matches("pgbench").count() == 3, "{console}");
}
