//! The subscriber is upgraded in place, with no step beforehand.
use crate::*;
use rig::Cluster;

const SETTINGS: [(&str, &str); 2] =
    [("shared_preload_libraries", "pg_receiver"), ("pg_receiver.max_retry_interval", "200ms")];

/// `meanwhile` runs while neither cluster does.
fn upgrade(t: &mut Link, to: &str, meanwhile: impl FnOnce(&Link)) {
    let new = Cluster::new(Install::named(to), &SETTINGS);
    t.subscriber.stop(libc::SIGINT);
    meanwhile(t);
    new.upgrade_from(&t.subscriber);
    t.copy = new.db("postgres");
    t.subscriber = new;
    // Before version 15, a database gets another OID, and so passes for a restored one.
    if major(&t.copy) == 14 {
        t.copy.run("SELECT receiver.start()");
    }
}

#[test]
fn subscriptions_go_on_by_themselves_whatever_they_were_doing() {
    for to in ["PG_BIN", "NEWEST_PG_BIN"] {
        let mut t = link();
        let all = [
            ("busy", "apply_workers => 3"),
            ("locked", "plugin => 'pg_receiver'"),
            ("failed", "on_error => 'stop'"),
            ("parked", "on_error => 'park'"),
        ];
        for (name, options) in all {
            t.source.run(&format!("CREATE TABLE {name}(n int); CREATE PUBLICATION {name} FOR TABLE {name}"));
            t.copy
                .run(&format!("SELECT receiver.subscribe('{name}', '{}', '{{{name}}}', {options})", t.source.conninfo));
            t.copy.run(&format!("SELECT receiver.wait('{name}')"));
        }
        let insert = |t: &Link, n: i32| {
            all.iter().for_each(|(name, _)| t.source.run(&format!("INSERT INTO {name} VALUES ({n})")))
        };
        let holder = t.copy.another();
        t.copy.run("ALTER TABLE failed ADD CONSTRAINT small CHECK (n < 2); ALTER TABLE parked ADD CONSTRAINT small CHECK (n < 2)");
        holder.run("BEGIN; LOCK locked");
        (1..3).for_each(|n| insert(&t, n));
        t.copy.awaits("SELECT count(*), (SELECT count(*) FROM receiver.parked) FROM receiver.status WHERE state = 'failed' OR blocking_pids IS NOT NULL", "2|1");
        let writer = t.source.another();
        let writing = std::thread::spawn(move || writer.run(&each(20_000, "INSERT INTO busy VALUES (g)")));
        t.copy.awaits("SELECT count(*) > 100 FROM busy", "t");
        upgrade(&mut t, to, |t| insert(t, 3));
        writing.join().unwrap();

        t.copy.run("ALTER TABLE failed DROP CONSTRAINT small; ALTER TABLE parked DROP CONSTRAINT small");
        all.iter().for_each(|(name, _)| t.copy.run(&format!("SELECT receiver.wait('{name}')")));
        t.copy.run("SELECT receiver.retry_parked('parked')");
        t.same(&all.map(|(name, _)| name));
        assert_eq!(t.copy.one("SELECT count(*) FROM receiver.ddl_log WHERE statement LIKE '%again'"), "0");
    }
}

#[test]
fn a_clone_keeps_its_objects_after_a_crash_and_an_upgrade_with_its_publisher_away() {
    let mut t = link();
    t.source.run(&format!("{TABLE}; INSERT INTO x VALUES (1); CREATE FUNCTION f() RETURNS int RETURN 1; CREATE VIEW v AS SELECT f() FROM x"));
    t.call("clone", &format!("'{}'", t.source.conninfo));
    t.call("capture_ddl", "");
    t.sync();
    t.copy.run("CREATE FUNCTION mine() RETURNS int RETURN 2");
    t.publisher.stop(libc::SIGINT);
    t.subscriber.restart(libc::SIGQUIT);
    t.fails("retrying", "could not connect");
    upgrade(&mut t, "NEWEST_PG_BIN", |t| t.publisher.start());
    t.source.run("INSERT INTO x VALUES (2)");
    t.sync();
    t.source.run("DROP FUNCTION f CASCADE");
    t.sync();
    t.same(&["x"]);
    assert_eq!(t.copy.rows("SELECT proname FROM pg_proc WHERE pronamespace = 'public'::regnamespace"), ["mine"]);
}

#[test]
fn a_dump_has_no_position_once_later_rows_are_applied() {
    let t = streaming("");
    let resting = "SELECT resting_lsn IS NOT NULL FROM receiver.progress";
    t.publisher.stop(libc::SIGINT);
    t.subscriber.restart(libc::SIGINT);
    assert_eq!(t.copy.one(resting), "t");
    t.subscriber.run("pg_dump", &["-f", "dump.sql"]);
    t.copy.run("CREATE DATABASE restored");
    t.subscriber.run("psql", &["-Xq", "-f", "dump.sql", "restored"]);
    t.subscriber.db("restored").refuses("SELECT receiver.unsubscribe('s')", "may still need its slot");
    t.publisher.start();
    t.source.run("INSERT INTO x VALUES (1)");
    t.copy.awaits("SELECT count(*) FROM x", "1");
    assert_eq!(t.copy.one(resting), "f");
}
