//! Neither server suffers for having us.
use crate::whole::start_clone;
use crate::*;

const LEFT: &str = "SELECT (SELECT count(*) FROM pg_replication_slots) + (SELECT count(*) FROM pg_publication)
    + (SELECT count(*) FROM pg_event_trigger) + (SELECT count(*) FROM pg_stat_activity WHERE backend_type ~ 'client|walsender' AND pid <> pg_backend_pid())";

/// The process ID of a `pg_dump` that reads this server.
fn dump_of(server: &rig::Cluster) -> Option<i32> {
    let port = format!("port='{}'", server.port);
    std::fs::read_dir("/proc").unwrap().flatten().find_map(|process| {
        let command = std::fs::read_to_string(process.path().join("cmdline")).ok()?;
        (command.contains("pg_dump") && command.contains(&port)).then(|| process.file_name().to_str()?.parse().ok())?
    })
}

#[test]
fn a_worker_that_is_stopped_takes_its_pg_dump_along() {
    let t = link();
    t.source.run(TABLE);
    start_clone(&t, "", "");
    t.sync();
    let caller = t.copy.another();
    let syncing = std::thread::spawn(move || while caller.try_rows("SELECT receiver.sync_schema('s')").is_ok() {});
    let mut dump = None;
    rig::until("a pg_dump is caught", || {
        dump = dump_of(&t.publisher);
        dump.is_some()
    });
    // It would otherwise end by itself.
    rig::signal(dump.unwrap(), libc::SIGSTOP);
    t.stop();
    rig::until("it has been reaped", || !std::fs::exists(format!("/proc/{}", dump.unwrap())).unwrap());
    syncing.join().unwrap();
}

#[test]
fn nothing_of_ours_holds_one_table_while_it_waits_for_another() {
    // The migration is the first to look for a deadlock, and so would be its victim.
    let t = link_with(&[("log_lock_waits", "on"), ("deadlock_timeout", "1h")]);
    t.source.run("CREATE TABLE a(id int PRIMARY KEY); CREATE TABLE b(id serial PRIMARY KEY); INSERT INTO a VALUES (1); INSERT INTO b VALUES (1)");
    start_clone(&t, "", "");
    t.sync();
    let migration = t.source.another();
    for (round, call) in ["sync_schema('s')", "verify_schema('s')", "sync_sequences('s')"].into_iter().enumerate() {
        let interruptions = || t.publisher.log().matches("canceling statement").count();
        let before = interruptions();
        migration.run(&format!(
            "BEGIN; ALTER TABLE b SET (fillfactor = 9{round}); LOCK b; ALTER SEQUENCE b_id_seq OWNER TO postgres"
        ));
        let caller = t.copy.another();
        let calling = std::thread::spawn(move || caller.run(&format!("SELECT receiver.{call}")));
        rig::until("we have given way", || interruptions() > before);
        migration.run("SET LOCAL lock_timeout = '60s'; LOCK a; COMMIT");
        calling.join().unwrap();
    }
    t.sync();
    assert_eq!(t.source.one("SELECT count(*) FROM pg_stat_activity WHERE xact_start < now() - interval '1 min'"), "0");
}

#[test]
fn more_sequences_than_the_lock_table_holds_are_followed() {
    let t = link_with(&[("max_locks_per_transaction", "10"), ("max_connections", "20"), ("shared_buffers", "2MB")]);
    t.source.run("CREATE TABLE x(id serial PRIMARY KEY); INSERT INTO x DEFAULT VALUES; CREATE SCHEMA aside; CREATE PUBLICATION p FOR TABLE x");
    t.source.run(&each(4000, "EXECUTE format('CREATE SEQUENCE aside.s%s', g)"));
    t.source.refuses("SELECT count(pg_sequence_last_value(seqrelid)) FROM pg_sequence", "out of shared memory");
    let logged = t.publisher.log().len();
    t.subscribe("");
    t.call("cutover", "");
    assert_eq!(t.copy.one("INSERT INTO x DEFAULT VALUES RETURNING id"), "2");
    assert!(!t.publisher.log()[logged..].contains("out of shared memory"));
}

#[test]
fn parking_behind_a_parked_row_asks_the_publisher_nothing() {
    let t = streaming("on_error => 'park'");
    t.backlog(&["INSERT INTO x VALUES (1, '')"]);
    t.copy.run("ALTER TABLE x ADD CHECK (v <> '1')");
    let sessions =
        || t.source.one("SELECT sessions FROM pg_stat_database WHERE datname = 'postgres'").parse::<u32>().unwrap();
    let before = sessions();
    t.backlog(&[&each(200, "UPDATE x SET v = g")]);
    assert_eq!(t.copy.one("SELECT count(*) FROM receiver.parked"), "200");
    assert!(sessions() - before < 100);
}

#[test]
fn dropping_the_extension_leaves_nothing_on_the_publisher_unless_it_is_rolled_back() {
    let t = link();
    t.source.run(TABLE);
    start_clone(&t, "", "");
    t.sync();
    t.call("capture_ddl", "");
    t.copy.run("BEGIN; DROP EXTENSION pg_receiver; ROLLBACK");
    t.backlog(&["INSERT INTO x VALUES (1)"]);
    t.same(&["x"]);
    t.publisher.stop(libc::SIGINT);
    t.copy.refuses("DROP EXTENSION pg_receiver", "drop_slot => false");
    t.publisher.start();
    t.backlog(&["INSERT INTO x VALUES (2)"]);
    t.copy.run("DROP SCHEMA receiver CASCADE");
    t.source.awaits(LEFT, "0");
}

#[test]
fn unsubscribing_while_a_clone_waits_leaves_nothing() {
    let t = link();
    t.source.run(&format!(
        "CREATE ROLE app LOGIN REPLICATION; ALTER DATABASE postgres OWNER TO app; {TABLE}; ALTER TABLE x OWNER TO app"
    ));
    // The first keeps the publication waiting, and the second the slot.
    for obstacle in ["LOCK x IN SHARE UPDATE EXCLUSIVE MODE", "INSERT INTO x VALUES (1)"] {
        let blocker = t.source.another();
        blocker.run(&format!("BEGIN; {obstacle}"));
        start_clone(&t, "user=app", "");
        t.source.awaits("SELECT count(*) > 0 FROM pg_locks WHERE NOT granted", "t");
        t.call("unsubscribe", "");
        drop(blocker);
        t.source.awaits(LEFT, "0");
    }
}

#[test]
fn a_slot_that_the_call_has_made_is_not_left_behind() {
    let t = link();
    t.both(TABLE);
    t.source.run("CREATE PUBLICATION p FOR TABLE x");
    let slots = || t.source.rows("SELECT slot_name FROM pg_replication_slots WHERE NOT temporary");
    let subscribe = |name: &str| {
        format!("SELECT receiver.subscribe('{name}', '{}', 'p', copy_data => false, start => false)", t.source.conninfo)
    };
    t.copy.run(&format!("BEGIN; {}; {}", subscribe("one"), subscribe("two")));
    t.source.run("SELECT pg_create_physical_replication_slot('two')");
    t.copy.refuses("COMMIT", "already exists");
    assert_eq!(slots(), ["two"]);
    t.source.run("SELECT pg_drop_replication_slot('two')");
    t.copy.refuses(
        &format!("{}; SELECT receiver.alter('s', slot_name => 'other')", subscribe("s")),
        "slot_name cannot change",
    );
    for removal in ["DROP EXTENSION pg_receiver", "SELECT receiver.unsubscribe('s'); DROP EXTENSION pg_receiver"] {
        t.copy.run(&subscribe("s"));
        t.copy.run(removal);
        assert_eq!(slots(), [""; 0]);
        t.copy.run("CREATE EXTENSION pg_receiver");
    }
}

#[test]
fn a_lock_here_keeps_no_unlogged_table_locked_on_the_publisher() {
    let t = link();
    t.source.run("CREATE UNLOGGED TABLE u(id int); INSERT INTO u VALUES (1)");
    start_clone(&t, "", "");
    t.sync();
    t.source.run("INSERT INTO u VALUES (2)");
    let reader = t.copy.another();
    reader.run("BEGIN; LOCK u IN SHARE MODE");
    let caller = t.copy.another();
    let syncing = std::thread::spawn(move || caller.run("SELECT receiver.sync_schema('s')"));
    t.copy.awaits("SELECT count(*) FROM pg_locks WHERE NOT granted", "1");
    t.source.run("BEGIN; SET LOCAL lock_timeout = '30s'; LOCK u; COMMIT");
    reader.run("COMMIT");
    syncing.join().unwrap();
    t.same(&["u"]);
}
