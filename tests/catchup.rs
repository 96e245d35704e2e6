//! A long backlog, read by ranges.
use crate::*;

const RANGE_SLOTS: &str = "SELECT count(*) FROM pg_replication_slots WHERE slot_name LIKE 'pg_receiver_range%'";

/// About 1.5 kB of log for each transaction. `journal` has no key, so a row that comes twice shows.
fn traffic(first: usize, count: usize) -> String {
    each(
        count,
        &format!("INSERT INTO x VALUES (g + {first}, repeat('x', 1200)); INSERT INTO journal VALUES (g + {first})"),
    )
}

fn stopped(settings: &[(&str, &str)], publisher: Install, options: &str) -> Link {
    let t = Link::new(publisher, settings);
    t.source.run(&format!("{TABLE}; CREATE TABLE journal(n int)"));
    t.subscribe(options);
    t.stop();
    // A start that came sooner would make it a restart.
    t.copy.awaits("SELECT count(*) FROM receiver.sessions WHERE end_reason IS NULL", "0");
    t
}

fn ranges_read(t: &Link) -> usize {
    t.publisher.log().matches("starting logical decoding for slot \"pg_receiver_range").count()
}

fn assert_one_session(t: &Link) {
    t.sync();
    t.same(&["x", "journal"]);
    t.copy.awaits("SELECT reading, decoders FROM receiver.status", "walsender|0");
    assert_eq!(t.status("last_error"), "");
    assert_eq!(t.copy.one("SELECT count(*) FROM receiver.sessions WHERE end_reason <> 'stopped'"), "0");
    t.source.awaits(RANGE_SLOTS, "0");
}

/// Starts, with the worker waiting for a lock at the row `id`. The lock goes with the result.
fn held_at(t: &Link, id: usize) -> rig::Db {
    let holder = t.copy.another();
    holder.run(&format!("BEGIN; INSERT INTO x VALUES ({id})"));
    t.call("start", "");
    t.copy.awaits("SELECT waits_for LIKE 'waiting for a lock%' FROM receiver.status", "t");
    holder
}

#[test]
fn a_backlog_with_a_long_transaction_and_migrations_comes_by_ranges_from_every_version() {
    for publisher in [Install::named("OLDEST_PG_BIN"), Install::ours(), Install::named("NEWEST_PG_BIN")] {
        let t = stopped(&[], publisher, "");
        let long = t.source.another();
        long.run(
            "BEGIN; INSERT INTO journal VALUES (-1); SAVEPOINT s; INSERT INTO journal SELECT generate_series(1, 9000)",
        );
        t.source.run(&traffic(0, 4000));
        t.source.run("CHECKPOINT; ALTER TABLE x ADD note text DEFAULT 'none'");
        long.run("ROLLBACK TO s; INSERT INTO journal VALUES (-3)");
        t.source.run(&traffic(10_000, 4000));
        long.run("COMMIT");
        t.source.run(&traffic(20_000, 4000));
        let end = t.source.one("SELECT pg_current_wal_lsn()");
        t.call("start", "");
        assert_one_session(&t);
        assert!(ranges_read(&t) > 2);
        t.source.awaits(&format!("SELECT confirmed_flush_lsn >= '{end}' FROM pg_replication_slots"), "t");
    }
}

#[test]
fn a_large_transaction_is_streamed_by_a_range_and_one_that_is_still_open_by_the_walsender() {
    for ending in ["COMMIT", "ROLLBACK"] {
        let t = stopped(&[("logical_decoding_work_mem", "10MB"), ("log_statement", "all")], Install::ours(), "");
        let bulk = |from: usize| {
            format!("INSERT INTO x SELECT g + {from}, repeat('x', 1800) FROM generate_series(1, 12000) g")
        };
        t.source.run(&bulk(0));
        let open = t.source.another();
        open.run(&format!("BEGIN; {}", bulk(40_000)));
        t.source.run("INSERT INTO journal VALUES (1)");
        t.call("start", "");
        t.copy.awaits(
            "SELECT reading, (SELECT count(*) FROM x), (TABLE journal) FROM receiver.status",
            "walsender|12000|1",
        );
        open.run(ending);
        assert_one_session(&t);
        let log = t.publisher.log();
        assert!(log.lines().any(|line| line.contains("pg_logical_slot_get") && line.contains("'streaming'")));
    }
}

#[test]
fn rows_of_a_savepoint_that_is_older_than_the_range_go_with_its_rollback() {
    let t = stopped(&[("logical_decoding_work_mem", "2MB")], Install::ours(), "");
    t.source.run(
        "BEGIN; INSERT INTO x VALUES (0); SAVEPOINT s; INSERT INTO x SELECT g, repeat('r', 100) FROM generate_series(1, 35000) g;
         ROLLBACK TO s; INSERT INTO x VALUES (-1); COMMIT",
    );
    t.source.run("BEGIN; SAVEPOINT s; INSERT INTO journal SELECT generate_series(1, 90000); RELEASE s; COMMIT");
    t.call("start", "");
    t.sync();
    t.same(&["x", "journal"]);
    assert_eq!(t.status("last_error"), "");
    assert_eq!(t.copy.one("SELECT count(*) FROM receiver.sessions WHERE end_reason = 'restarted'"), "1");
}

#[test]
fn a_decoder_that_is_ended_leaves_the_rest_to_the_walsender() {
    let end_them =
        "SELECT pg_terminate_backend(active_pid) FROM pg_replication_slots WHERE slot_name LIKE 'pg_receiver_range%'";
    let t = stopped(
        &[("pg_receiver.batch_memory", "1MB"), ("max_replication_slots", "3")],
        Install::ours(),
        "decoders => 4",
    );
    t.source.run(&traffic(0, 20_000));
    t.source.run("INSERT INTO x SELECT -g, repeat('y', 1200) FROM generate_series(1, 9000) g");
    let holder = held_at(&t, 3000);
    assert_eq!(t.status("reading, decoders"), "ranges|1");
    assert_eq!(t.source.one("SELECT count(*) FROM pg_replication_slots"), "2");
    t.source.run(end_them);
    holder.run("ROLLBACK");
    assert_one_session(&t);
}

#[test]
fn the_last_free_slot_is_not_taken() {
    let t = stopped(&[("max_replication_slots", "2")], Install::ours(), "");
    t.source.run(&traffic(0, 5000));
    t.call("start", "");
    assert_one_session(&t);
    assert_eq!(ranges_read(&t), 0);
    assert!(t.subscriber.log().contains("from the walsender alone: the publisher has no slot"));
}

#[test]
fn a_walsender_that_has_fallen_behind_hands_over_and_takes_over_again() {
    let t = stopped(&[("pg_receiver.batch_memory", "1MB")], Install::ours(), "");
    t.source.run("INSERT INTO x VALUES (0)");
    let holder = held_at(&t, 0);
    assert_eq!(t.status("reading"), "walsender");
    t.source.run(&traffic(0, 25_000));
    // Applying is slow until ranges have begun, so that there is still a backlog then.
    t.copy.run(
        "CREATE TABLE is_slow AS SELECT; CREATE FUNCTION slow() RETURNS trigger LANGUAGE plpgsql AS
        $$ BEGIN PERFORM pg_sleep(0.02) FROM public.is_slow WHERE NEW.n % 100 = 0; RETURN NEW; END $$;
        CREATE TRIGGER a AFTER INSERT ON journal FOR EACH ROW EXECUTE FUNCTION slow(); ALTER TABLE journal ENABLE REPLICA TRIGGER a",
    );
    holder.run("ROLLBACK");
    rig::until("ranges are read", || ranges_read(&t) > 0);
    t.copy.run("DELETE FROM is_slow");
    assert_one_session(&t);
}

#[test]
fn each_row_comes_once_across_crashes_between_ranges_and_a_bad_one_is_parked() {
    let t = stopped(&[], Install::ours(), "on_error => 'park'");
    t.copy.run("ALTER TABLE x ADD CONSTRAINT picky CHECK (id <> 7900)");
    t.source.run(&traffic(0, 8000));
    trip(&t, "after_range", "crash", || drop(t.call("start", "")));
    t.publisher.restart(libc::SIGQUIT);
    t.sync();
    t.copy.run("ALTER TABLE x DROP CONSTRAINT picky");
    assert_eq!(t.call("retry_parked", ""), ["1"]);
    t.same(&["x", "journal"]);
}

#[test]
fn a_slot_that_is_ahead_is_a_gap_however_long_the_backlog() {
    let t = stopped(&[], Install::ours(), "");
    t.source.run("INSERT INTO x VALUES (0); ");
    t.source.run("SELECT pg_replication_slot_advance('s', pg_current_wal_lsn())");
    t.source.run(&traffic(0, 5000));
    t.call("start", "");
    t.fails("failed", "ahead of");
    assert_eq!(t.copy.one("SELECT count(*) FROM x"), "0");
}

#[test]
fn the_backlog_of_a_slot_that_was_there_comes_by_ranges() {
    let t = link();
    t.both(&format!("{TABLE}; CREATE TABLE journal(n int)"));
    t.source.run("CREATE PUBLICATION p FOR ALL TABLES");
    t.source.run("SELECT pg_create_logical_replication_slot('s', 'pgoutput')");
    t.source.run(&traffic(0, 5000));
    t.source.run("CHECKPOINT");
    t.create("create_slot => false, create_tables => false, copy_data => false");
    assert_one_session(&t);
    assert!(ranges_read(&t) > 0);
}

#[test]
fn with_no_decoders_or_two_phase_the_walsender_reads_all() {
    for options in ["decoders => 0", "two_phase => true"] {
        let publisher = if options.contains("two") { Install::named("NEWEST_PG_BIN") } else { Install::ours() };
        let t = stopped(&[("max_prepared_transactions", "2")], publisher, options);
        t.source.run(&traffic(0, 5000));
        t.call("start", "");
        assert_one_session(&t);
        assert_eq!(ranges_read(&t), 0);
        t.copy.refuses("SELECT receiver.alter('s', decoders => 17)", "from 0 to 16");
    }
}

#[test]
fn a_publication_that_was_away_is_noticed_whatever_the_publisher_tells_clients() {
    let t = stopped(&[], Install::named("NEWEST_PG_BIN"), "copy_data => false");
    t.source.run("ALTER ROLE postgres SET client_min_messages = error");
    t.source.run(&traffic(0, 4000));
    t.source.run("ALTER PUBLICATION p RENAME TO away");
    t.source.run(&traffic(10_000, 10));
    t.source.run("ALTER PUBLICATION away RENAME TO p");
    t.source.run(&traffic(20_000, 4000));
    t.call("start", "");
    t.copy.awaits("SELECT last_error LIKE '%publication%does not exist%' FROM receiver.status", "t");
    assert_eq!(t.copy.one("SELECT count(*) FROM x WHERE id > 20000"), "0");
}

#[test]
fn a_limit_on_the_connections_of_a_database_is_left_to_the_application() {
    let t = stopped(&[], Install::ours(), "");
    t.source.run(&traffic(0, 4000));
    t.source.run("DO $$ BEGIN EXECUTE format('ALTER DATABASE %I CONNECTION LIMIT 4', current_database()); END $$");
    t.call("start", "");
    assert_one_session(&t);
    assert_eq!(ranges_read(&t), 0);
}
