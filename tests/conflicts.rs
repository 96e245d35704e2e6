//! Rows that disagree.
use crate::*;

const KINDS: &str = "SELECT string_agg(kind || ':' || resolution, ' ') FROM receiver.conflicts";

fn collide(policy: &str) -> (String, String) {
    let t = link();
    t.both("CREATE TABLE x(id int PRIMARY KEY, seat int UNIQUE, v text)");
    t.subscribe(&format!("on_conflict => '{policy}'"));
    t.copy.run("INSERT INTO x VALUES (1, 1, 'l'), (2, 2, 'l'), (3, 3, 'l'), (4, 4, 'l')");
    t.backlog(&[
        "INSERT INTO x VALUES (1, 10, 'r')",
        "INSERT INTO x VALUES (2, 3, 'r')",
        "INSERT INTO x VALUES (5, 5, 'r')",
        "UPDATE x SET seat = 4 WHERE id = 5",
    ]);
    assert_eq!(
        t.copy.one("SELECT local_row->>'v', remote_row->'seat' FROM receiver.conflicts WHERE kind = 'insert_exists'"),
        "l|10"
    );
    (t.copy.one("SELECT string_agg(id || v || seat, ' ' ORDER BY id) FROM x"), t.copy.one(KINDS))
}

#[test]
fn each_kind_of_collision_is_settled_by_the_policy() {
    let kinds =
        |winner: &str| format!("insert_exists:{winner} multiple_unique_conflicts:{winner} update_exists:{winner}");
    assert_eq!(collide("remote_wins"), ("1r10 2r3 5r4".into(), kinds("remote_wins")));
    assert_eq!(collide("local_wins"), ("1l1 2l2 3l3 4l4 5r5".into(), kinds("local_wins")));
}

#[test]
fn folding_hides_neither_missing_rows_nor_collisions_and_skip_drops_one_transaction() {
    let t = streaming("");
    t.backlog(&["INSERT INTO x VALUES (1)"]);
    t.copy.run("UPDATE x SET id = 2");
    t.queue(&[
        "UPDATE x SET v = 'a'",
        "DELETE FROM x",
        "INSERT INTO x VALUES (2), (7)",
        "DELETE FROM x WHERE id = 2",
        "INSERT INTO x VALUES (3)",
    ]);
    t.fails("failed", "x_pkey");
    t.call("skip", &format!("'{}'", t.status("last_error_lsn")));
    t.sync();
    assert_eq!(t.copy.rows("SELECT id FROM x"), ["3"]);
    assert_eq!(
        t.copy.one(KINDS),
        "update_missing:skip delete_missing:skip insert_exists:stop transaction_skipped:skip"
    );
}

#[test]
fn a_row_written_here_is_noticed_when_commit_times_are_tracked() {
    let t = link_with(&[("track_commit_timestamp", "on")]);
    t.source.run(&format!("{TABLE}; INSERT INTO x VALUES (1), (2), (3)"));
    t.subscribe("on_conflict => 'local_wins'");
    t.copy.run("UPDATE x SET v = 'local' WHERE id < 3");
    t.backlog(&["DELETE FROM x WHERE id = 1", "UPDATE x SET v = 'remote'"]);
    assert_eq!(t.copy.rows("SELECT v FROM x ORDER BY id"), ["local", "local", "remote"]);
    assert_eq!(t.copy.one(KINDS), "delete_origin_differs:local_wins update_origin_differs:local_wins");
}

#[test]
fn one_conflict_leaves_the_backlog_batched() {
    let t = streaming("on_conflict => 'remote_wins'");
    t.copy.run("INSERT INTO x VALUES (5000, 'local')");
    t.backlog(&[&each(30_000, "INSERT INTO x VALUES (g)")]);
    t.same(&["x"]);
    assert_eq!(t.status("transactions, batches < 3000"), "30000|t");
}
