//! `prepare_switchover` does the slow work, and what it has found holds only while nothing changes.
use crate::switchover::{LEFT, WRITE, cloned, has_no_fence};
use crate::*;

fn errors(t: &Link, arguments: &str) -> Vec<String> {
    t.copy.rows(&format!("SELECT problem FROM receiver.prepare_switchover('s'{arguments}) WHERE severity = 'error'"))
}

#[test]
fn it_lists_all_that_would_refuse() {
    let t = copied("on_error => 'park'");
    t.copy.run("ALTER TABLE x ADD CONSTRAINT picky CHECK (id < 10)");
    t.backlog(&["INSERT INTO x VALUES (10)"]);
    let found = errors(&t, "").concat();
    assert!(found.contains("parked") && found.contains("picky"), "{found}");
    t.copy.run("ALTER TABLE x DROP CONSTRAINT picky");
    t.call("retry_parked", "");
    assert_eq!(errors(&t, ""), [""; 0]);
    assert!(errors(&t, ", 'host=127.0.0.1 port=1'").concat().contains("could not connect"));
    t.copy.run("DELETE FROM x WHERE id = 1");
    t.copy.refuses("SELECT receiver.switchover('s')", "public.x: differs");
    t.call("unfence", "");
    assert_eq!([t.source.one(LEFT), t.copy.one(LEFT)], ["", ""]);
}

#[test]
fn the_switchover_reads_no_schema_again_unless_it_has_changed() {
    let t = cloned();
    t.publisher.reload(&[("log_connections", "on")]);
    let dumps = || t.publisher.log().matches("application_name=pg_receiver dump").count();
    let way_back = format!(", '{}'", t.copy.conninfo);
    assert_eq!(errors(&t, &way_back), [""; 0]);
    t.source.run("CREATE TABLE later(id int PRIMARY KEY); INSERT INTO later VALUES (1)");
    assert_eq!(errors(&t, ""), [""; 0]);
    let before = dumps();
    t.source.run(&format!("{WRITE}; INSERT INTO log VALUES (1); INSERT INTO cache VALUES (1); TRUNCATE later"));
    t.call("switchover", "");
    assert!(before > 0 && dumps() <= before + 1, "only the way back may have read it");
    t.same(&["x", "cache", "later"]);
    t.copy.run("INSERT INTO later VALUES (2)");
    t.source.awaits("SELECT id FROM later", "2");
    t.same(&["log"]);
}

#[test]
fn a_crash_leaves_it_prepared_and_a_roll_back_leaves_nothing() {
    let t = cloned();
    t.copy.run(&format!("BEGIN; SELECT receiver.prepare_switchover('s', '{}'); ROLLBACK", t.copy.conninfo));
    has_no_fence(&t);
    assert_eq!(errors(&t, &format!(", '{}'", t.copy.conninfo)), [""; 0]);
    trip(&t, "after_TakeLast", "crash", || assert!(t.copy.try_rows("SELECT receiver.switchover('s')").is_err()));
    t.source.awaits("INSERT INTO log VALUES (1) RETURNING v", "1");
    t.sync();
    let written = t.copy.one("SELECT pg_current_wal_lsn()");
    t.copy.awaits(&format!("SELECT confirmed_flush_lsn >= '{written}' FROM pg_replication_slots"), "t");
    t.source.run("INSERT INTO log VALUES (2)");
    t.call("switchover", "");
    t.subscriber.restart(libc::SIGQUIT);
    t.call("switch_back", "");
    t.same(&["log"]);
}
