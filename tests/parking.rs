//! Transactions set aside.
use crate::*;

fn guarded() -> Link {
    let t = streaming("on_error => 'park'");
    t.backlog(&["INSERT INTO x VALUES (1, 'old')"]);
    t.copy.run("ALTER TABLE x ADD CONSTRAINT small CHECK (id < 10)");
    t
}

#[test]
fn later_changes_to_its_rows_queue_behind_a_parked_transaction() {
    let t = guarded();
    t.backlog(&[
        "UPDATE x SET v = 'parked'; INSERT INTO x VALUES (50, 'é')",
        "INSERT INTO x VALUES (2)",
        "UPDATE x SET v = 'newer' WHERE id = 1",
    ]);
    t.subscriber.restart(libc::SIGQUIT);
    t.backlog(&["DELETE FROM x WHERE id = 1"]);
    assert_eq!(t.copy.rows("SELECT * FROM x ORDER BY id"), ["1|old", "2|"]);
    assert_eq!(
        t.copy.rows("SELECT changes->1->'new', error ~ 'small' FROM receiver.parked"),
        [r#"{"v": "é", "id": 50}|t"#, "|f", "|f"]
    );
    assert_eq!(t.call("retry_parked", ""), ["0"]);
    t.copy.run("ALTER TABLE x DROP CONSTRAINT small");
    let ids = t.copy.rows("SELECT id FROM receiver.parked");
    assert_eq!([&ids[1], &ids[0], "NULL"].map(|id| t.call("retry_parked", id).remove(0)), ["0", "1", "2"]);
    t.same(&["x"]);
}

#[test]
fn a_retry_does_not_overwrite_a_newer_local_write() {
    let t = guarded();
    t.backlog(&["UPDATE x SET v = 'parked'; INSERT INTO x VALUES (50)"]);
    t.copy.run("ALTER TABLE x DROP CONSTRAINT small; UPDATE x SET v = 'mine'");
    assert_eq!(t.call("retry_parked", ""), ["0"]);
    assert_eq!(t.copy.rows("TABLE x"), ["1|mine"]);
    assert_eq!(t.call("discard_parked", ""), ["1"]);
    t.backlog(&["UPDATE x SET v = 'next' WHERE id = 1"]);
    assert_eq!(t.copy.rows("TABLE x"), ["1|next"]);
}

#[test]
fn a_transaction_larger_than_memory_is_parked_whole() {
    let t = guarded();
    t.subscriber.reload(&[("pg_receiver.batch_memory", "64kB")]);
    t.backlog(&["TRUNCATE x; INSERT INTO x SELECT generate_series(-9000, 10)"]);
    t.copy.run("ALTER TABLE x DROP CONSTRAINT small");
    assert_eq!(t.call("retry_parked", ""), ["1"]);
    t.same(&["x"]);
}
