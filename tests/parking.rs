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

#[test]
fn a_row_keeps_its_turn_when_its_key_is_spelled_differently_or_its_unique_value_moves() {
    for (options, setup, later) in [
        ("", "", "ALTER TABLE x REPLICA IDENTITY FULL; UPDATE x SET v = 'newer'"),
        ("", "ALTER TABLE x REPLICA IDENTITY FULL", "ALTER TABLE x ADD w int; UPDATE x SET v = 'newer'"),
        (
            ", on_conflict => 'remote_wins'",
            "ALTER TABLE x ADD UNIQUE (v)",
            "DELETE FROM x; COMMIT; INSERT INTO x VALUES (2, 'a')",
        ),
        (", format => 'raw'", "", "UPDATE x SET v = 'newer'"),
    ] {
        let t = link();
        t.both(&format!("{TABLE}; {setup}"));
        t.copy.run("ALTER TABLE x ADD CONSTRAINT small CHECK (id < 10)");
        t.source.run("CREATE PUBLICATION p FOR ALL TABLES");
        let publications = if options.contains("raw") { "NULL" } else { "'{p}'" };
        t.call("subscribe", &format!("'{}', {publications}, on_error => 'park'{options}", t.source.conninfo));
        t.sync();
        t.backlog(&["INSERT INTO x VALUES (50, 'a')", later]);
        t.copy.run("ALTER TABLE x DROP CONSTRAINT small");
        t.call("retry_parked", "");
        t.same(&["x"]);
    }
}

#[test]
fn a_retry_goes_through_after_a_column_is_widened_or_a_transaction_between_is_discarded() {
    let t = link();
    t.source.run("CREATE TABLE x(id int PRIMARY KEY, n numeric(12, 2)); INSERT INTO x VALUES (1, 1.5)");
    t.copy.run("CREATE TABLE x(id int PRIMARY KEY, n numeric(3, 1))");
    t.subscribe("on_error => 'park'");
    t.backlog(&["UPDATE x SET n = 1000", "UPDATE x SET n = 2", "UPDATE x SET n = 3"]);
    t.copy.run("ALTER TABLE x ALTER n TYPE numeric(12, 2)");
    let ids = t.copy.rows("SELECT id FROM receiver.parked");
    let steps = [("retry_parked", &ids[0]), ("discard_parked", &ids[1]), ("retry_parked", &ids[2])];
    assert_eq!(steps.map(|(function, id)| t.call(function, id).remove(0)), ["1"; 3]);
    t.same(&["x"]);
}

#[test]
fn neither_a_truncate_nor_an_older_local_transaction_gets_past_the_guard() {
    for (parked, local) in
        [("TRUNCATE x", "INSERT INTO x VALUES (7, 'mine')"), ("UPDATE x SET v = 'parked'", "UPDATE x SET v = 'mine'")]
    {
        let t = guarded();
        let writer = t.copy.another();
        writer.run(if parked.contains("UPDATE") { "BEGIN; SELECT pg_current_xact_id()" } else { "BEGIN" });
        t.backlog(&[&format!("{parked}; INSERT INTO x VALUES (50)")]);
        writer.run(&format!("{local}; ALTER TABLE x DROP CONSTRAINT small; COMMIT"));
        assert_eq!(t.call("retry_parked", ""), ["0"]);
        assert_eq!(t.copy.one("SELECT count(*) FROM x WHERE v = 'mine'"), "1");
        t.call("alter", "on_conflict => 'remote_wins'");
        assert_eq!(t.call("retry_parked", ""), ["1"]);
        assert_eq!(t.copy.one("SELECT kind ~ 'origin_differs' FROM receiver.conflicts"), "t");
        t.same(&["x"]);
    }
}

#[test]
fn parked_rows_follow_their_columns() {
    let t = guarded();
    t.call("capture_ddl", "");
    t.backlog(&[
        "ALTER TABLE x ADD spare int",
        "INSERT INTO x VALUES (50, 'kept', 1)",
        "ALTER TABLE x RENAME v TO w; ALTER TABLE x DROP spare, ADD z int DEFAULT 7; ALTER TABLE x ALTER z SET DEFAULT 8",
    ]);
    t.copy.run("ALTER TABLE x DROP CONSTRAINT small");
    assert_eq!(t.call("retry_parked", ""), ["1"]);
    assert_eq!(t.copy.one("SELECT * FROM x WHERE id = 50"), "50|kept|7");
}

#[test]
fn a_delete_waits_for_an_update_that_left_a_large_value_of_its_identity_alone() {
    let t = guarded();
    t.backlog(&[&format!("ALTER TABLE x REPLICA IDENTITY FULL; UPDATE x SET v = {BIG}")]);
    t.backlog(&["UPDATE x SET id = 50", "DELETE FROM x"]);
    t.copy.run("ALTER TABLE x DROP CONSTRAINT small");
    assert_eq!(t.call("retry_parked", ""), ["2"]);
    t.same(&["x"]);
}

#[test]
fn a_triggers_refusal_is_parked_under_any_code_but_one_that_passes() {
    let t = streaming("on_error => 'park'");
    t.copy.run(
        "CREATE FUNCTION guard() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RAISE 'refused %', NEW.id USING errcode = NEW.v; END $$;
        CREATE TRIGGER guard BEFORE INSERT ON x FOR EACH ROW EXECUTE FUNCTION guard(); ALTER TABLE x ENABLE ALWAYS TRIGGER guard",
    );
    let codes = ["U0001", "45000", "42501", "XX000", "23999"];
    for (id, code) in codes.iter().enumerate() {
        t.backlog(&[&format!("INSERT INTO x VALUES ({id}, '{code}')")]);
    }
    let public =
        t.copy.rows("SET ROLE pg_monitor; SELECT split_part(error, E'\\n', 1) FROM receiver.parked; RESET ROLE");
    assert_eq!(public, codes.map(|code| format!("a value was refused (SQLSTATE {code})")));
    t.source.run("INSERT INTO x VALUES (9, '40001')");
    t.fails("retrying", "refused 9");
}

#[test]
fn the_copy_and_its_stash_park_bad_rows_in_source_order() {
    let t = link();
    t.both(&format!("{TABLE}; CREATE TABLE other(id int PRIMARY KEY)"));
    t.source.run("INSERT INTO x SELECT g, CASE g WHEN 7 THEN 'bad' END FROM generate_series(1, 100) g; CREATE PUBLICATION p FOR TABLE other");
    t.copy.run(
        "CREATE FUNCTION gate(text) RETURNS bool LANGUAGE plpgsql AS $$ BEGIN PERFORM pg_advisory_xact_lock_shared(1); RETURN $1 <> 'bad'; END $$;
        ALTER TABLE x ADD CONSTRAINT good CHECK (gate(v)); ALTER TABLE other ADD CONSTRAINT small CHECK (id < 9)",
    );
    t.subscribe("on_error => 'park'");
    t.copy.run("SELECT pg_advisory_lock(1)");
    t.source.run("ALTER PUBLICATION p ADD TABLE x");
    t.call("refresh", "");
    t.copy.awaits("SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND NOT granted", "1");
    for sql in [
        "UPDATE x SET v = 'mended' WHERE id = 7",
        "INSERT INTO x VALUES (200, 'bad')",
        "INSERT INTO x VALUES (201)",
        // The stream parks this at once, before the stash parks the insert that it needs.
        "UPDATE x SET v = 'later' WHERE id = 200; INSERT INTO other VALUES (9)",
        "INSERT INTO other VALUES (1)",
    ] {
        t.source.run(sql);
    }
    t.copy.awaits("SELECT count(*) FROM other", "1");
    t.copy.run("SELECT pg_advisory_unlock(1)");
    t.sync();
    assert_eq!(t.copy.one("SELECT count(*), (SELECT count(*) FROM receiver.parked) FROM x"), "100|4");
    t.copy.run("ALTER TABLE x DROP CONSTRAINT good; ALTER TABLE other DROP CONSTRAINT small");
    assert_eq!(t.call("retry_parked", ""), ["4"]);
    t.same(&["x", "other"]);
}

#[test]
fn a_copy_whose_rows_are_all_bad_stops_rather_than_park_them() {
    let t = link();
    t.both(TABLE);
    t.source.run("INSERT INTO x SELECT generate_series(1, 1100)");
    t.copy.run("ALTER TABLE x ALTER v SET NOT NULL");
    t.create("on_error => 'park'");
    t.fails("failed", "Too many other rows");
    t.copy.run("ALTER TABLE x ALTER v DROP NOT NULL");
    t.sync();
    t.same(&["x"]);
    assert_eq!(t.copy.one("SELECT count(*) FROM receiver.parked"), "0");
}

#[test]
fn a_row_waits_for_a_parked_one_that_it_could_collide_with() {
    // Each with two values that collide, and how many rows get past.
    let rules = [
        ("CREATE UNIQUE INDEX ON x (lower(v))", "'ann'", "'ANN'", "1"),
        ("CREATE UNIQUE INDEX ON x ((v::numeric))", "'1.0'", "'1.00'", "1"),
        ("ALTER TABLE x ADD EXCLUDE USING btree (lower(v) WITH =)", "'ann'", "'ANN'", "0"),
        ("ALTER TABLE x ADD g text GENERATED ALWAYS AS (lower(v)) STORED UNIQUE", "'ann'", "'ANN'", "0"),
    ];
    for (rule, first, second, past) in rules {
        let t = streaming("on_error => 'park'");
        t.copy.run(&format!("{rule}; ALTER TABLE x ADD CONSTRAINT late CHECK (id > 1)"));
        let insert = |id: u32, value: &str| format!("INSERT INTO x VALUES ({id}, {value})");
        t.backlog(&[&insert(1, first), "DELETE FROM x", &insert(2, second), &insert(3, "'7'")]);
        assert_eq!(t.copy.one("SELECT count(*) FROM x"), past, "{rule}");
        t.copy.run("ALTER TABLE x DROP CONSTRAINT late");
        t.call("retry_parked", "");
        t.same(&["(SELECT id, v FROM x)"]);
    }
}

#[test]
fn a_value_that_a_parked_change_frees_is_no_conflict() {
    for policy in ["remote_wins", "local_wins"] {
        let t = link();
        t.both("CREATE ROLE plain; CREATE TABLE x(id int PRIMARY KEY, v int UNIQUE); ALTER TABLE x OWNER TO plain");
        t.source.run("INSERT INTO x VALUES (1, 1)");
        t.copy.run("ALTER TABLE x ADD CONSTRAINT small CHECK (v < 9)");
        t.subscribe(&format!("on_error => 'park', on_conflict => '{policy}'"));
        t.backlog(&["UPDATE x SET v = 9", "INSERT INTO x VALUES (2, 1)"]);
        assert_eq!(t.call("retry_parked", ""), ["0"]);
        t.copy.run("ALTER TABLE x DROP CONSTRAINT small");
        assert_eq!(t.call("retry_parked", ""), ["2"]);
        t.same(&["x"]);
    }
}

#[test]
fn captured_ddl_that_outdates_parked_rows_has_their_table_copied_again() {
    let migrations: [&[&str]; 4] = [
        &["DROP TABLE x1", "CREATE TABLE x1 PARTITION OF x FOR VALUES IN (1)"],
        &["ALTER TABLE x DETACH PARTITION x1"],
        &["ALTER TYPE mood RENAME VALUE 'calm' TO 'still'", "ALTER TYPE mood ADD VALUE 'calm'"],
        &["UPDATE x SET n = 0", "ALTER TABLE x ALTER n SET NOT NULL"],
    ];
    for migration in migrations {
        let t = link();
        t.source.run(
            "CREATE TYPE mood AS ENUM ('calm'); CREATE TABLE x(id int PRIMARY KEY, m mood, n int) PARTITION BY LIST (id);
            CREATE TABLE x1 PARTITION OF x FOR VALUES IN (1); CREATE TABLE other(id int);
            CREATE PUBLICATION p FOR TABLE x, other WITH (publish_via_partition_root)",
        );
        t.subscribe("on_error => 'park'");
        t.call("capture_ddl", "");
        t.copy.run("ALTER TABLE other ADD CONSTRAINT closed CHECK (false)");
        t.backlog(&[&["INSERT INTO x VALUES (1, 'calm'); INSERT INTO other VALUES (1)"], migration].concat());
        t.copy.run("ALTER TABLE other DROP CONSTRAINT closed");
        t.call("retry_parked", "");
        assert_eq!(t.copy.one("SELECT count(*) FROM receiver.parked"), "0", "{migration:?}");
        t.same(&["x", "other"]);
    }
}

#[test]
fn a_transaction_can_be_retried_after_one_of_its_tables_has_gone() {
    let t = streaming("on_error => 'park'");
    t.both("CREATE TABLE kept(id int); CREATE TABLE gone(id int)");
    t.sync();
    t.copy.run("ALTER TABLE x ADD CONSTRAINT late CHECK (id > 1)");
    t.backlog(&[
        "INSERT INTO x VALUES (1); INSERT INTO kept VALUES (1); INSERT INTO gone VALUES (1)",
        "DROP TABLE kept, gone",
    ]);
    t.copy.run("DROP TABLE gone; ALTER TABLE x DROP CONSTRAINT late");
    assert_eq!(t.call("retry_parked", ""), ["1"]);
    assert_eq!(t.copy.one("SELECT x.id, kept.id FROM x, kept"), "1|1");
}

#[test]
fn a_row_that_only_lacks_its_partition_or_enum_label_is_not_parked() {
    let t = link();
    t.source.run(
        "CREATE TYPE mood AS ENUM ('calm'); CREATE TABLE x(id int PRIMARY KEY, m mood) PARTITION BY LIST (id);
        CREATE TABLE x1 PARTITION OF x FOR VALUES IN (1); CREATE PUBLICATION p FOR ALL TABLES WITH (publish_via_partition_root)",
    );
    t.subscribe("on_error => 'park'");
    t.source.run("CREATE TABLE x2 PARTITION OF x FOR VALUES IN (2); INSERT INTO x VALUES (2, 'calm')");
    t.copy.awaits("SELECT count(*) FROM x", "1");
    t.source.run("ALTER TYPE mood ADD VALUE 'wild'");
    t.source.run("INSERT INTO x VALUES (1, 'wild')");
    t.copy.awaits("SELECT count(*), (SELECT count(*) FROM receiver.parked) FROM x", "2|0");
}

#[test]
fn a_copied_row_with_an_enum_can_be_parked() {
    let t = link();
    t.both("CREATE TYPE mood AS ENUM ('calm', 'wild'); CREATE TABLE x(id int PRIMARY KEY, m mood)");
    t.source.run("INSERT INTO x VALUES (1, 'calm'), (2, 'wild')");
    t.copy.run("ALTER TABLE x ADD CONSTRAINT tame CHECK (m = 'calm')");
    t.subscribe("on_error => 'park'");
    t.copy.run("ALTER TABLE x DROP CONSTRAINT tame");
    assert_eq!(t.call("retry_parked", ""), ["1"]);
    t.same(&["x"]);
}
