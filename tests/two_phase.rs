//! What the publisher prepares is prepared here, and applied once whatever becomes of that.
use crate::*;

const PREPARED: &str = "SELECT count(*) FROM pg_prepared_xacts";

fn servers() -> Link {
    // Version 14 sends no prepared transactions.
    let is_too_old = Install::ours().0 == Install::named("OLDEST_PG_BIN").0;
    let publisher = Install::named(if is_too_old { "NEWEST_PG_BIN" } else { "PG_BIN" });
    let t = Link::new(publisher, &[("max_prepared_transactions", "4"), ("logical_decoding_work_mem", "64kB")]);
    t.both(&format!("CREATE ROLE app; {TABLE}; CREATE TABLE log(n int); ALTER TABLE log REPLICA IDENTITY FULL; ALTER TABLE x OWNER TO app"));
    t
}

fn subscribed(options: &str) -> Link {
    let t = servers();
    t.subscribe(&format!("two_phase => true{options}"));
    t
}

fn prepare(t: &Link, gid: &str, sql: &str) {
    t.source.run(&format!("BEGIN; {sql}; PREPARE TRANSACTION '{gid}'"));
}

/// Waits until the stream has passed all that the publisher has, and returns the states of what is prepared.
fn states(t: &Link) -> Vec<String> {
    let lsn = t.source.one("SELECT pg_current_wal_lsn()");
    t.copy.awaits(&format!("SELECT applied_lsn >= '{lsn}' FROM receiver.status"), "t");
    t.copy.rows("SELECT gid, state FROM receiver.prepared")
}

#[track_caller]
fn ends_equal(t: &Link, commits: &[&str]) {
    commits.iter().for_each(|gid| t.source.run(&format!("COMMIT PREPARED '{gid}'")));
    t.sync();
    t.same(&["x", "log"]);
    assert_eq!(t.copy.one(&format!("SELECT ({PREPARED}), count(*) FROM receiver.prepared_change")), "0|0");
}

#[test]
fn small_and_streamed_transactions_stay_prepared_across_crashes() {
    for options in ["", ", plugin => 'pg_receiver', apply_workers => 2"] {
        let t = subscribed(options);
        prepare(&t, "small", "INSERT INTO log VALUES (1)");
        prepare(
            &t,
            "large",
            "INSERT INTO x SELECT g FROM generate_series(1, 9000) g; SAVEPOINT a; DELETE FROM x; ROLLBACK TO a",
        );
        prepare(&t, "doomed", "INSERT INTO log SELECT generate_series(1, 9000)");
        prepare(&t, "only locks", "SELECT FROM pg_class WHERE oid = 1259 FOR KEY SHARE");
        t.source.run("COMMIT PREPARED 'only locks'");
        t.source.run("INSERT INTO log VALUES (2)");
        for server in [&t.subscriber, &t.publisher] {
            assert_eq!(states(&t), ["small|prepared", "large|prepared", "doomed|prepared"]);
            assert_eq!(t.copy.rows("SELECT n FROM log UNION ALL SELECT id FROM x"), ["2"]);
            server.restart(libc::SIGQUIT);
        }
        let xid = t.copy.one("SELECT transaction FROM pg_prepared_xacts ORDER BY prepared LIMIT 1");
        t.source.run("ROLLBACK PREPARED 'doomed'");
        ends_equal(&t, &["large", "small"]);
        assert_eq!(t.copy.one("SELECT xmin FROM log WHERE n = 1"), xid);
    }
}

#[test]
fn a_crash_or_exit_at_each_step() {
    let t = subscribed("");
    for action in ["crash", "exit"] {
        for name in ["before_prepare", "after_prepare"] {
            trip(&t, name, action, || prepare(&t, "g", "INSERT INTO log VALUES (1)"));
            assert_eq!(states(&t), ["g|prepared"]);
            trip(&t, "after_finish_prepared", action, || t.source.run("COMMIT PREPARED 'g'"));
            ends_equal(&t, &[]);
        }
    }
}

#[test]
fn one_prepared_before_the_option_comes_whole_and_the_option_can_be_taken_back() {
    let t = servers();
    t.subscribe("");
    prepare(&t, "before", "INSERT INTO log VALUES (1)");
    t.source.run("INSERT INTO log VALUES (2)");
    assert_eq!(states(&t), [""; 0]);
    t.call("alter", "two_phase => true");
    t.sync();
    prepare(&t, "during", "INSERT INTO log VALUES (3)");
    assert_eq!(states(&t), ["during|prepared"]);
    t.call("alter", "two_phase => false");
    t.sync();
    prepare(&t, "after", "INSERT INTO log VALUES (4)");
    assert_eq!(states(&t), ["during|prepared", "after|stored"]);
    ends_equal(&t, &["before", "after", "during"]);
}

#[test]
fn one_that_is_ended_by_hand_or_missing_from_a_dump_is_applied_once() {
    let mut t = subscribed("");
    for (n, ending) in ["COMMIT", "ROLLBACK", ""].into_iter().enumerate() {
        prepare(&t, &n.to_string(), &format!("INSERT INTO log VALUES ({n})"));
        states(&t);
        if !ending.is_empty() {
            t.copy.run(&format!("{ending} PREPARED '{}'", t.copy.one("SELECT gid FROM pg_prepared_xacts")));
        }
    }
    assert_eq!(states(&t), ["0|committed", "1|stored", "2|prepared"]);
    t.stop();
    t.copy.awaits("SELECT resting_lsn IS NOT NULL FROM receiver.progress", "t");
    t.subscriber.run("pg_dump", &["-f", "dump.sql"]);
    t.copy.run("CREATE DATABASE restored");
    t.subscriber.run("psql", &["-Xq", "-f", "dump.sql", "restored"]);
    t.call("unsubscribe", "drop_slot => false");
    assert_eq!(t.copy.one(PREPARED), "0");
    assert!(t.subscriber.log().contains("rolled back here: '2'"));
    t.copy = t.subscriber.db("restored");
    t.call("start", "");
    ends_equal(&t, &["0", "1", "2"]);
}

#[test]
fn a_part_that_is_committed_by_hand_and_a_users_transaction_of_our_name_double_and_lose_nothing() {
    let t = subscribed("");
    for column in ["by_hand", "of_our_name"] {
        prepare(
            &t,
            "g",
            &format!(
                "INSERT INTO log VALUES (1); ALTER TABLE x ADD {column} int; INSERT INTO x SELECT count(*) FROM x"
            ),
        );
        assert_eq!(states(&t), ["g|prepared_in_part"]);
        let gid = t.copy.one("SELECT local_gid FROM receiver.prepared");
        if column == "by_hand" {
            t.copy.run(&format!("COMMIT PREPARED '{gid}'"));
        } else {
            let whole = gid.trim_end_matches("_part");
            t.copy.another().run(&format!("SET ROLE app; BEGIN; PREPARE TRANSACTION '{whole}'"));
        }
        t.source.run("COMMIT PREPARED 'g'");
        t.sync();
        t.same(&["x", "log"]);
    }
    assert_eq!(t.copy.rows("SELECT owner FROM pg_prepared_xacts"), ["app"]);
}

#[test]
fn a_bad_row_is_parked_only_if_it_commits_and_a_full_table_of_transactions_loses_none() {
    let t = subscribed(", on_error => 'park'");
    t.copy.run("ALTER TABLE x ADD CONSTRAINT small CHECK (id < 5)");
    prepare(&t, "bad", "INSERT INTO x VALUES (5); INSERT INTO log VALUES (5)");
    prepare(&t, "doomed", "INSERT INTO x VALUES (6)");
    assert_eq!(states(&t), ["bad|stored", "doomed|stored"]);
    t.fails("streaming", "small");
    t.source.run("ROLLBACK PREPARED 'doomed'");
    t.source.run("COMMIT PREPARED 'bad'");
    t.sync();
    t.copy.run("ALTER TABLE x DROP CONSTRAINT small");
    assert_eq!(t.call("retry_parked", ""), ["1"]);

    (0..4).for_each(|n| t.copy.run(&format!("BEGIN; PREPARE TRANSACTION 'local {n}'")));
    prepare(&t, "crowded out", "INSERT INTO log VALUES (7)");
    t.fails("streaming", "max_prepared_transactions");
    (0..4).for_each(|n| t.copy.run(&format!("ROLLBACK PREPARED 'local {n}'")));
    ends_equal(&t, &["crowded out"]);
}

#[test]
fn a_conflict_is_settled_and_a_commit_is_skipped() {
    let t = subscribed(", on_conflict => 'remote_wins'");
    t.copy.run("INSERT INTO x VALUES (1, 'local')");
    prepare(&t, "wins", "INSERT INTO x VALUES (1, 'remote'); TRUNCATE log");
    assert_eq!(states(&t), ["wins|prepared"]);
    ends_equal(&t, &["wins"]);
    assert_eq!(t.copy.rows("SELECT kind FROM receiver.conflicts"), ["insert_exists"]);

    t.copy.run("ALTER TABLE x ADD CHECK (id < 5)");
    prepare(&t, "bad", "INSERT INTO x VALUES (5)");
    t.source.run("COMMIT PREPARED 'bad'");
    t.fails("failed", "commits at");
    t.call("skip", &format!("'{}'", t.status("last_error_lsn")));
    t.source.run("DELETE FROM x WHERE id = 5");
    ends_equal(&t, &[]);
}

#[test]
fn the_stream_never_waits_for_ever_behind_its_own_prepared_transaction() {
    let t = subscribed("");
    t.source.run("INSERT INTO log VALUES (1), (1)");
    // Here both find the same one of two equal rows.
    prepare(&t, "first", "DELETE FROM log WHERE ctid = '(0,1)'");
    t.source.run("DELETE FROM log WHERE ctid = '(0,2)'");
    assert_eq!(states(&t), ["first|stored"]);
    ends_equal(&t, &["first"]);

    for table in ["x", "receiver.prepared_transaction"] {
        prepare(&t, "second", "INSERT INTO x SELECT coalesce(max(id), 0) + 1 FROM x");
        prepare(&t, "third", "INSERT INTO log VALUES (3)");
        states(&t);
        let user = t.copy.another();
        let altering = std::thread::spawn(move || user.run(&format!("BEGIN; LOCK {table}; COMMIT")));
        t.copy.awaits("SELECT count(*) > 0 FROM pg_locks WHERE NOT granted", "t");
        t.source.run("INSERT INTO x SELECT coalesce(min(id), 0) - 1 FROM x");
        ends_equal(&t, &["second", "third"]);
        altering.join().unwrap();
    }
}

#[test]
fn a_copy_that_is_under_way_or_comes_between_gets_the_rows_once() {
    let t = subscribed("");
    t.backlog(&["INSERT INTO log VALUES (1)"]);
    let holder = t.copy.another();
    holder.run("BEGIN; LOCK log IN SHARE MODE");
    t.call("resync", "'log'");
    t.copy.awaits("SELECT blocking_pids IS NOT NULL FROM receiver.status", "t");
    prepare(&t, "during", "INSERT INTO x VALUES (2); INSERT INTO log VALUES (2)");
    prepare(&t, "outlasts it", "INSERT INTO x VALUES (3); INSERT INTO log VALUES (3)");
    holder.run("COMMIT");
    states(&t);
    ends_equal(&t, &["during", "outlasts it"]);

    for table in ["'log'", "NULL"] {
        prepare(&t, "before", "INSERT INTO log VALUES (4)");
        assert_eq!(states(&t), ["before|prepared"]);
        t.call("resync", table);
        ends_equal(&t, &["before"]);
    }
    prepare(&t, "before a repair", "INSERT INTO log VALUES (5)");
    states(&t);
    t.stop();
    t.source.run("COMMIT PREPARED 'before a repair'");
    assert_eq!(t.call("repair", ""), ["1"]);
    t.call("start", "");
    ends_equal(&t, &[]);
}

#[test]
fn schema_changes_take_effect_at_the_commit() {
    for captures in [false, true] {
        let t = subscribed("");
        if captures {
            t.call("capture_ddl", "");
        }
        prepare(&t, "doomed", "ALTER TABLE x ADD never int; INSERT INTO x VALUES (1)");
        states(&t);
        t.source.run("ROLLBACK PREPARED 'doomed'");
        prepare(
            &t,
            "migration",
            "INSERT INTO x VALUES (1); ALTER TABLE x ADD w int DEFAULT 3; INSERT INTO x VALUES (2); CREATE TABLE y AS SELECT 1 n",
        );
        t.source.run("INSERT INTO log VALUES (1)");
        assert_eq!(states(&t), ["migration|prepared_in_part"]);
        ends_equal(&t, &["migration"]);
        t.same(&["y"]);
    }
}

#[test]
fn history_has_the_commits_time_and_a_masked_value_is_not_stored() {
    let t = servers();
    t.source.run("CREATE TABLE price(id int PRIMARY KEY)");
    t.create("two_phase => true, start => false");
    t.call("map_table", "'price', 'price', mode => 'history'");
    t.call("map_table", r#"'x', 'x', columns => '{"v": "md5(v)"}'"#);
    t.call("start", "");
    t.sync();
    for (id, restarts) in [(1, false), (2, true)] {
        prepare(&t, "g", &format!("INSERT INTO price VALUES ({id}); INSERT INTO x VALUES ({id}, 'tangerine')"));
        assert_eq!(states(&t), ["g|prepared_in_part"]);
        assert_eq!(
            t.copy.one("SELECT count(*), max(position('tangerine' IN messages)) FROM receiver.prepared_change"),
            "1|0"
        );
        if restarts {
            t.subscriber.restart(libc::SIGQUIT);
        }
        let before = t.source.one("SELECT clock_timestamp()");
        t.source.run("COMMIT PREPARED 'g'");
        t.sync();
        assert_eq!(
            t.copy.one(&format!(
                "SELECT _valid_from >= '{before}', v = md5('tangerine') FROM price JOIN x USING (id) WHERE id = {id}"
            )),
            "t|t"
        );
    }
}

#[test]
fn two_nodes_that_follow_each_other_prepare_a_transaction_once_each() {
    let t = link_with(&[("shared_preload_libraries", "pg_receiver"), ("max_prepared_transactions", "4")]);
    let two_phase = format!("two_phase => {}", major(&t.source) >= 15);
    t.both("CREATE TABLE log(n int); CREATE PUBLICATION p FOR ALL TABLES");
    t.subscribe(&two_phase);
    t.source.run("CREATE EXTENSION pg_receiver");
    t.source.run(&format!(
        "SELECT receiver.subscribe('s', '{}', '{{p}}', copy_data => false, {two_phase})",
        t.copy.conninfo
    ));
    let settle = || (0..3).for_each(|_| t.both("SELECT receiver.wait('s')"));
    settle();
    prepare(&t, "g", "INSERT INTO log VALUES (1)");
    settle();
    assert_eq!(t.source.one(PREPARED), "1");
    t.source.run("COMMIT PREPARED 'g'");
    settle();
    t.same(&["log", "(SELECT gid FROM pg_prepared_xacts)"]);
    assert_eq!(t.source.rows("TABLE log"), ["1"]);
}

#[test]
fn a_switchover_and_a_cutover_name_what_is_still_prepared() {
    let t = subscribed("");
    prepare(&t, "rows", "INSERT INTO x VALUES (1)");
    for call in ["switchover('s', '8 s', allow_differences => true)", "cutover('s', '5 s')"] {
        t.copy.refuses(&format!("SELECT receiver.{call}"), "'rows'");
    }
    t.source.run("COMMIT PREPARED 'rows'");
    t.call("switchover", "allow_differences => true");
    t.same(&["x", "(SELECT gid FROM pg_prepared_xacts)"]);
}

#[test]
fn check_and_subscribe_name_what_it_needs() {
    let t = servers();
    t.source.run("CREATE PUBLICATION p FOR ALL TABLES");
    let check = |options: &str| {
        let call = format!("receiver.check('{}', '{{p}}'{options})", t.source.conninfo);
        t.copy.rows(&format!("SELECT severity FROM {call} WHERE object = 'max_prepared_transactions'"))
    };
    assert_eq!(check(", two_phase => true"), [""; 0]);
    let subscribe =
        |conninfo: &str| format!("SELECT receiver.subscribe('s', '{conninfo}', '{{p}}', two_phase => true)");
    let old = rig::Cluster::new(Install::named("OLDEST_PG_BIN"), &[]);
    t.copy.refuses(&subscribe(&old.conninfo("postgres")), "version 15 or later");
    t.subscriber.configure(&[("max_prepared_transactions", "0")]);
    t.subscriber.restart(libc::SIGINT);
    assert_eq!([check(""), check(", two_phase => true")], [["warning"], ["error"]]);
    t.copy.refuses(&subscribe(&t.source.conninfo), "max_prepared_transactions");
}
