//! The subscriber has standbys of its own, and fails over to them.
use crate::*;
use rig::Cluster;

/// Commits a row, waits until it is applied, and returns a position past it.
fn insert(t: &Link, id: i32) -> String {
    t.source.run(&format!("INSERT INTO x VALUES ({id})"));
    let lsn = t.source.one("SELECT pg_current_wal_lsn()");
    t.copy.awaits(&format!("SELECT count(*) FROM x WHERE id = {id}"), "1");
    lsn
}

fn is_acknowledged(lsn: &str) -> String {
    format!("SELECT confirmed_flush_lsn >= '{lsn}' FROM pg_replication_slots WHERE slot_name = 's'")
}

fn promote(t: &mut Link, standby: Cluster) {
    t.subscriber.stop(libc::SIGQUIT);
    standby.start();
    t.copy = standby.db("postgres");
    standby.promote();
    t.subscriber = standby;
}

#[test]
fn a_standby_that_lagged_takes_over_with_its_primarys_settings() {
    let mut t = link_with(&[("pg_receiver.standby_slots", " Spare ")]);
    t.both(TABLE);
    let standby = t.subscriber.standby(&["-C", "-S", "spare"], &[]);
    t.subscribe("apply_workers => 2");
    let first = insert(&t, 1);
    t.source.awaits(&is_acknowledged(&first), "t");
    assert!(standby.db("postgres").one("SELECT waits_for FROM receiver.status").contains("promoted"));
    standby.stop(libc::SIGINT);
    let second = insert(&t, 2);
    // Neither a new session nor a publisher that asks before it shuts down is told any more.
    for disturb in [|_: &Link| (), |t: &Link| t.queue(&[]), |t: &Link| t.publisher.restart(libc::SIGINT)] {
        disturb(&t);
        t.sync();
        t.fails("streaming", "the standby of slot \"spare\", which is not connected");
        assert_eq!(t.status("waits_for = last_error, flushed_lsn < applied_lsn"), "t|t");
        assert_eq!(t.source.one(&is_acknowledged(&second)), "f");
    }
    promote(&mut t, standby);
    let third = insert(&t, 3);
    t.same(&["x"]);
    t.source.awaits(&is_acknowledged(&third), "t");
}

#[test]
fn a_slot_that_is_misspelt_or_logical_is_named_and_nothing_is_acknowledged() {
    let t = streaming("");
    t.copy.run("SELECT pg_create_logical_replication_slot('onward', 'pgoutput')");
    for (id, setting, words) in [
        (1, "sprae", "\"sprae\" in pg_receiver.standby_slots does not exist"),
        (2, "onward", "not a physical slot"),
        (3, "a b", "not a list"),
    ] {
        t.subscriber.reload(&[("pg_receiver.standby_slots", setting)]);
        t.fails("failed", words);
        let lsn = insert(&t, id);
        t.copy.refuses("SELECT receiver.wait('s')", words);
        assert_eq!(t.source.one(&is_acknowledged(&lsn)), "f");
        t.subscriber.reload(&[("pg_receiver.standby_slots", "")]);
        t.source.awaits(&is_acknowledged(&lsn), "t");
        t.sync();
    }
}

#[test]
fn a_synchronous_standby_is_waited_for_unasked() {
    let mut t = streaming("");
    let standby = t.subscriber.standby(&["-C", "-S", "spare"], &[]);
    t.subscriber.reload(&[("synchronous_standby_names", "*")]);
    let first = insert(&t, 1);
    t.source.awaits(&is_acknowledged(&first), "t");
    standby.stop(libc::SIGINT);
    let second = insert(&t, 2);
    t.fails("streaming", "synchronous standbys");
    assert_eq!(t.source.one(&is_acknowledged(&second)), "f");
    promote(&mut t, standby);
    t.sync();
    t.same(&["x"]);
}

#[test]
fn two_nodes_that_are_each_others_synchronous_standby_do_not_wait_in_a_circle() {
    let t = link_with(&[("shared_preload_libraries", "pg_receiver"), ("pg_receiver.sync_mode", "on")]);
    t.both(&format!("{TABLE}; CREATE PUBLICATION p FOR TABLE x"));
    t.subscribe("");
    t.source.run("CREATE EXTENSION pg_receiver");
    t.source.run(&format!("SELECT receiver.subscribe('s', '{}', '{{p}}', copy_data => false)", t.copy.conninfo));
    t.source.run("SELECT receiver.wait('s')");
    for (server, db) in [(&t.publisher, &t.source), (&t.subscriber, &t.copy)] {
        server.reload(&[("synchronous_standby_names", "s")]);
        db.awaits("SELECT sync_state FROM pg_stat_replication", "sync");
    }
    for id in 0..10 {
        [&t.source, &t.copy][id % 2].run(&format!("INSERT INTO x VALUES ({id})"));
    }
    t.same(&["x"]);
}

#[test]
fn both_sides_fail_over() {
    let mut t = Link::new(Install::named("NEWEST_PG_BIN"), &[("max_prepared_transactions", "2")]);
    t.source.run(&format!("{TABLE}; CREATE PUBLICATION p FOR ALL TABLES"));
    let theirs = t.publisher.standby(&["-C", "-S", "standby"], &[("hot_standby_feedback", "on")]);
    t.publisher.reload(&[("synchronized_standby_slots", "standby")]);
    let ours = t.subscriber.standby(&["-C", "-S", "spare"], &[("pg_receiver.standby_slots", "spare")]);
    t.subscriber.reload(&[("pg_receiver.standby_slots", "spare")]);
    let conninfo =
        format!("host=127.0.0.1,127.0.0.1 port={},{} dbname=postgres user=postgres", t.publisher.port, theirs.port);
    t.call("subscribe", &format!("'{conninfo}', '{{p}}', failover => true, two_phase => true"));
    t.sync();
    let promoted = theirs.db("postgres");
    rig::until("the slot is on the standby", || {
        t.source.run("SELECT pg_log_standby_snapshot()");
        promoted.run("SELECT pg_sync_replication_slots()");
        promoted.one("SELECT NOT temporary FROM pg_replication_slots") == "t"
    });
    t.source.run("BEGIN; INSERT INTO x VALUES (1); PREPARE TRANSACTION 'both have it'");
    t.source.awaits(&is_acknowledged(&t.source.one("SELECT pg_current_wal_lsn()")), "t");
    ours.stop(libc::SIGINT);
    t.source.run("BEGIN; INSERT INTO x VALUES (2); PREPARE TRANSACTION 'only the primary has it'");
    insert(&t, 3);
    promoted.run("SELECT pg_sync_replication_slots()");
    t.publisher.stop(libc::SIGQUIT);
    promoted.run("SELECT pg_promote()");
    promote(&mut t, ours);
    t.source = promoted;
    t.copy.awaits("SELECT count(*) FROM pg_prepared_xacts", "2");
    t.source.run("COMMIT PREPARED 'both have it'");
    t.source.run("COMMIT PREPARED 'only the primary has it'");
    insert(&t, 4);
    assert_eq!(t.copy.rows("SELECT id FROM x ORDER BY id"), ["1", "2", "3", "4"]);
}
