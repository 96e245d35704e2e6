//! Real faults of the publisher and of this server: each heals by itself or explains itself.
use crate::*;
use rig::{Cluster, signal};

fn then_it_goes_on(t: &Link) {
    t.source.run("INSERT INTO x SELECT coalesce(max(id), 0) + 1 FROM x");
    t.sync();
    t.same(&["x"]);
}

#[test]
fn a_frozen_publisher_is_noticed() {
    let t = streaming("");
    t.subscriber.reload(&[("pg_receiver.timeout", "2s")]);
    let sender = t.source.one("SELECT active_pid FROM pg_replication_slots").parse().unwrap();
    signal(sender, libc::SIGSTOP);
    t.copy.awaits("SELECT count(*) > 0 FROM receiver.sessions WHERE end_reason = 'timeout'", "t");
    assert_eq!(t.status("state"), "retrying");
    signal(sender, libc::SIGCONT);
    then_it_goes_on(&t);
}

#[test]
fn a_link_that_goes_silent_under_a_long_command_is_noticed() {
    let t = link_with(&[("pg_receiver.timeout", "1s")]);
    t.source.run(&format!("{TABLE}; INSERT INTO x VALUES (1); CREATE PUBLICATION p FOR ALL TABLES"));
    let relay = rig::Relay::to(t.publisher.port);
    let writer = t.source.another();
    writer.run("BEGIN; INSERT INTO x VALUES (2)");
    t.call("subscribe", &format!("'{} port={}', '{{p}}'", t.source.conninfo, relay.port));
    t.fails("", "waiting for transaction");
    relay.silence();
    writer.run("COMMIT");
    then_it_goes_on(&t);
    assert_eq!(t.copy.rows("SELECT end_reason FROM receiver.sessions")[0], "timeout");
}

#[test]
fn the_publisher_shuts_down_cleanly_and_comes_back() {
    let t = streaming("");
    t.source.run("INSERT INTO x VALUES (1)");
    t.publisher.stop(libc::SIGINT);
    t.fails("retrying", "could not connect");
    assert_eq!(t.call("wait", "timeout => '100 ms'"), ["f"]);
    t.publisher.start();
    then_it_goes_on(&t);
    assert_eq!(t.copy.rows("SELECT end_reason FROM receiver.sessions")[0], "stream_ended");
}

#[test]
fn a_lock_wait_shows_keeps_the_connection_and_yields_to_stop() {
    let t = link_with(&[("wal_sender_timeout", "2s")]);
    t.both(TABLE);
    t.subscribe("");
    let holder = t.copy.another();
    let sender = t.source.one("SELECT pid FROM pg_stat_replication");
    holder.run("BEGIN; LOCK x");
    t.source.run("INSERT INTO x VALUES (1)");
    t.copy.awaits(
        "SELECT lag > '5 s', queue_depth, last_error LIKE 'waiting for a lock held by%' FROM receiver.status",
        "t|1|t",
    );
    assert_eq!(t.source.one("SELECT pid FROM pg_stat_replication"), sender);
    t.stop();
    holder.run("COMMIT");
    t.call("start", "");
    then_it_goes_on(&t);
}

#[test]
fn a_deadlock_and_a_full_disk_are_retried_and_never_parked() {
    let t = streaming("on_error => 'park'");
    t.backlog(&["INSERT INTO x VALUES (1), (2)"]);
    let first = t.copy.another();
    let second = t.copy.another();
    // The worker waits for `first`, then for `second`, which is by then waiting for it.
    first.run("BEGIN; SELECT FROM x WHERE id = 2 FOR UPDATE");
    second.run("SET deadlock_timeout = '1h'; BEGIN; INSERT INTO x VALUES (3)");
    t.source.run("UPDATE x SET v = 'a'; INSERT INTO x VALUES (3)");
    let waiting = "SELECT count(*) FROM pg_locks WHERE NOT granted";
    t.copy.awaits(waiting, "1");
    let local = std::thread::spawn(move || second.run("SELECT FROM x WHERE id = 1 FOR UPDATE; ROLLBACK"));
    t.copy.awaits(waiting, "2");
    first.run("ROLLBACK");
    local.join().unwrap();
    then_it_goes_on(&t);
    assert!(t.status("last_error").contains("deadlock detected"));
    trip(&t, "before_commit", "53100", || t.source.run("DELETE FROM x"));
    then_it_goes_on(&t);
    assert!(t.status("last_error").contains("Free disk space"));
    assert_eq!(t.copy.one("SELECT count(*) FROM receiver.parked"), "0");
}

#[test]
fn a_lack_of_worker_or_origin_slots_names_the_setting() {
    let t = streaming("");
    let origins = if major(&t.copy) >= 18 { "max_active_replication_origins" } else { "max_replication_slots" };
    t.subscriber.configure(&[("max_worker_processes", "2")]);
    t.subscriber.restart(libc::SIGINT);
    t.call("alter", "on_error => 'park'");
    t.fails("failed", "max_worker_processes");
    t.subscriber.configure(&[("max_worker_processes", "8"), (origins, "1")]);
    t.subscriber.restart(libc::SIGINT);
    then_it_goes_on(&t);
    t.copy.run(&format!("SELECT receiver.subscribe('other', '{}', '{{p}}', copy_data => false)", t.source.conninfo));
    t.copy.refuses("SELECT receiver.wait('other')", origins);
}

#[test]
fn terminated_processes_come_back() {
    let t = streaming("");
    t.copy.run("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE backend_type LIKE 'pg_receiver%'");
    t.copy.awaits("SELECT count(*) FROM receiver.sessions WHERE end_reason = 'terminated'", "1");
    then_it_goes_on(&t);
}

#[test]
fn dropping_the_extension_leaves_nothing_and_dropping_the_database_says_that_it_leaves_the_slot() {
    let mut t = streaming("");
    let admin = t.subscriber.db("postgres");
    let left = "SELECT (SELECT count(*) FROM pg_replication_origin) + (SELECT count(*) FROM pg_stat_activity WHERE backend_type = 'pg_receiver worker')";
    t.copy.run("DROP EXTENSION pg_receiver");
    admin.awaits(left, "0");
    admin.run("CREATE DATABASE doomed");
    t.copy = t.subscriber.db("doomed");
    t.copy.run("CREATE EXTENSION pg_receiver");
    t.subscribe("slot_name => 'second'");
    t.copy = admin;
    t.copy.run("DROP DATABASE doomed");
    t.copy.awaits(left, "0");
    assert_eq!(t.source.rows("SELECT slot_name FROM pg_replication_slots"), ["second"]);
    assert!(t.subscriber.log().contains("pg_drop_replication_slot('second')"));
}

#[test]
fn a_dropped_recreated_advanced_or_invalidated_slot_is_loud_and_resync_is_the_way_out() {
    let t = streaming("");
    t.publisher.reload(&[("max_slot_wal_keep_size", "1MB")]);
    let drop = "SELECT pg_drop_replication_slot('s')";
    let switch = "SELECT pg_logical_emit_message(true, 'a', ''), pg_switch_wal()";
    for (harm, words) in [
        (vec![drop], "does not exist"),
        (vec![drop, "SELECT pg_create_logical_replication_slot('s', 'pgoutput')"], "ahead of"),
        (vec!["SELECT pg_replication_slot_advance('s', pg_current_wal_lsn())"], "ahead of"),
        (vec![switch, switch, switch, "CHECKPOINT"], "invalidated"),
    ] {
        let before = t.copy.digest("x");
        t.queue(&[&["INSERT INTO x SELECT count(*) + 100 FROM x"], &harm[..], &["UPDATE x SET v = random()"]].concat());
        assert!(t.fails("failed", words).contains("receiver.resync('s')"));
        assert_eq!(t.copy.digest("x"), before);
        t.call("resync", "");
        t.sync();
        t.same(&["x"]);
    }
}

#[test]
fn a_failover_slot_carries_on_from_the_promoted_standby() {
    let t = Link::new(Install::named("NEWEST_PG_BIN"), &[]);
    t.source.run(&format!("{TABLE}; CREATE PUBLICATION p FOR ALL TABLES"));
    let standby = t.publisher.standby(&["-C", "-S", "standby"], &[("hot_standby_feedback", "on")]);
    t.publisher.reload(&[("synchronized_standby_slots", "standby")]);
    let conninfo =
        format!("host=127.0.0.1,127.0.0.1 port={},{} dbname=postgres user=postgres", t.publisher.port, standby.port);
    t.call("subscribe", &format!("'{conninfo}', '{{p}}', failover => true"));
    t.sync();
    t.backlog(&["INSERT INTO x VALUES (1)"]);
    let promoted = standby.db("postgres");
    rig::until("the slot is on the standby", || {
        t.source.run("SELECT pg_log_standby_snapshot()");
        promoted.run("SELECT pg_sync_replication_slots()");
        promoted.one("SELECT NOT temporary FROM pg_replication_slots") == "t"
    });
    t.stop();
    t.source.run("INSERT INTO x VALUES (-1)");
    t.publisher.stop(libc::SIGINT);
    promoted.run("SELECT pg_promote()");
    promoted.run("INSERT INTO x VALUES (-2)");
    t.call("start", "");
    t.sync();
    assert_eq!(t.copy.digest("x"), promoted.digest("x"));
}

#[test]
fn as_a_synchronous_standby_it_holds_every_commit_that_returned() {
    let t = link_with(&[("pg_receiver.sync_mode", "on"), ("wal_writer_delay", "10s")]);
    t.both(&format!("{TABLE}; CREATE TABLE unpublished(id int)"));
    t.source.run("CREATE PUBLICATION p FOR TABLE x");
    t.subscribe("");
    t.publisher.reload(&[("synchronous_standby_names", "s")]);
    t.source.awaits("SELECT sync_state FROM pg_stat_replication", "sync");
    (0..20).for_each(|id| t.source.run(&format!("INSERT INTO {} VALUES ({id})", ["unpublished", "x"][id % 2])));
    t.subscriber.stop(libc::SIGQUIT);
    t.publisher.stop(libc::SIGQUIT);
    t.subscriber.start();
    assert_eq!(t.copy.one("SELECT count(*) FROM x"), "10");
}

#[test]
fn a_restored_dump_is_stopped_and_goes_on_only_from_a_known_position() {
    let mut t = streaming("on_error => 'park'");
    let elsewhere = Cluster::new(Install::ours(), &[("shared_preload_libraries", "pg_receiver")]);
    let restore = |t: &Link, name: &str| {
        elsewhere.db("postgres").run(&format!("CREATE DATABASE {name}"));
        elsewhere.run("pg_dump", &["-d", &t.copy.conninfo, "-Fc", "-f", name]);
        elsewhere.run("pg_restore", &["-e", "-d", name, name]);
        assert_eq!(elsewhere.db(name).rows("SELECT name, state FROM receiver.status"), ["s|stopped"]);
        elsewhere.db(name)
    };
    then_it_goes_on(&t);
    let while_running = restore(&t, "running");
    t.stop();
    t.copy.awaits("SELECT resting_lsn IS NOT NULL FROM receiver.progress", "t");
    while_running.run("SELECT receiver.start()");
    while_running.refuses("SELECT receiver.wait('s')", "position was not kept");
    t.copy = restore(&t, "stopped");
    t.call("start", "");
    then_it_goes_on(&t);
}

#[test]
fn a_slot_that_is_anothers_is_left_alone_and_a_start_in_the_future_is_refused() {
    let t = streaming("");
    t.copy.refuses("SELECT receiver.alter('s', start_lsn => 'FF/0')", "past the end");
    let subscribe = |conninfo: &str| {
        format!(
            "SELECT receiver.subscribe('twin', '{conninfo}', '{{p}}', slot_name => 's', create_slot => false, start => false)"
        )
    };
    t.copy.refuses(&subscribe(&t.source.conninfo), "belongs to subscription");
    t.copy.run(&subscribe(&format!("{} application_name=twin", t.source.conninfo)));
    t.copy.refuses("SELECT receiver.unsubscribe('twin')", "is active");
    t.backlog(&["INSERT INTO x VALUES (1)"]);

    t.subscriber.run("pg_dump", &["-f", "dump.sql"]);
    t.copy.run("CREATE DATABASE restored");
    t.subscriber.run("psql", &["-Xq", "-f", "dump.sql", "restored"]);
    t.stop();
    t.subscriber.db("restored").refuses("SELECT receiver.unsubscribe('s')", "may still need its slot");
    t.call("start", "");
    t.backlog(&["INSERT INTO x VALUES (2)"]);
    t.same(&["x"]);
}

#[test]
fn a_stream_outlives_its_roles_right_to_log_in() {
    let t = link();
    t.both(TABLE);
    t.source.run("CREATE ROLE reader LOGIN REPLICATION; GRANT SELECT ON x TO reader; CREATE PUBLICATION p FOR TABLE x");
    t.call("subscribe", &format!("'{} user=reader', '{{p}}'", t.source.conninfo));
    t.sync();
    t.source.run("ALTER ROLE reader NOLOGIN");
    t.call("refresh", "");
    t.fails("streaming", "not permitted to log in");
    t.source.run("INSERT INTO x VALUES (1)");
    t.copy.awaits("SELECT count(*) FROM x", "1");
    t.source.run("ALTER ROLE reader LOGIN");
    t.sync();
    assert_eq!(t.copy.one("SELECT count(*) FROM receiver.sessions"), "1");
}
