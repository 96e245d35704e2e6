//! The writes of `resync`, of a copy that is made again, and of `repair` are not taken for the publisher's or the user's.
use crate::*;

const SEEN: &str = "SELECT string_agg(what, ' ' ORDER BY what) FROM seen";

/// Table `x` with rows 1 to 3, whose changes from then on a replica trigger records.
fn watched() -> Link {
    let t = link();
    t.both(TABLE);
    t.source.run("INSERT INTO x SELECT g, g FROM generate_series(1, 3) g");
    t.subscribe("");
    t.copy.run(
        "CREATE TABLE seen(what text);
        CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN INSERT INTO public.seen VALUES (TG_OP || coalesce(NEW.id, OLD.id)); RETURN NULL; END';
        CREATE TRIGGER note AFTER INSERT OR UPDATE OR DELETE ON x FOR EACH ROW EXECUTE FUNCTION note(); ALTER TABLE x ENABLE REPLICA TRIGGER note",
    );
    t
}

#[test]
fn after_a_rewrite_triggers_hear_only_of_real_changes() {
    for captures in [false, true] {
        let t = watched();
        if captures {
            t.call("capture_ddl", "");
        }
        t.backlog(&["ALTER TABLE x ALTER id TYPE bigint; INSERT INTO x VALUES (4); DELETE FROM x WHERE id = 1; UPDATE x SET v = 'b' WHERE id = 2"]);
        t.same(&["x", "(SELECT DISTINCT pg_typeof(id) FROM x)"]);
        assert_eq!(t.copy.one(SEEN), "DELETE1 INSERT4 UPDATE2");
    }
}

#[test]
fn a_rewrite_keeps_local_columns_and_the_rows_that_a_trigger_has_saved() {
    let t = streaming("");
    t.copy.run("ALTER TABLE x ADD remark text");
    t.backlog(&["INSERT INTO x VALUES (1), (2)"]);
    t.copy.run("UPDATE x SET remark = 'ours'");
    t.backlog(&["ALTER TABLE x ALTER id TYPE bigint; INSERT INTO x VALUES (3)"]);
    t.copy.run(
        "CREATE FUNCTION keep() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN UPDATE public.x SET remark = 'deleted' WHERE id = OLD.id; RETURN NULL; END $$;
        CREATE TRIGGER keep BEFORE DELETE ON x FOR EACH ROW EXECUTE FUNCTION keep(); ALTER TABLE x ENABLE REPLICA TRIGGER keep",
    );
    t.backlog(&["DELETE FROM x WHERE id = 1"]);
    t.backlog(&["ALTER TABLE x ADD r float8 DEFAULT random(); INSERT INTO x VALUES (4)"]);
    assert_eq!(t.copy.rows("SELECT id, remark FROM x ORDER BY id"), ["1|deleted", "2|ours", "3|", "4|"]);
    t.same(&["(SELECT id, r FROM x WHERE id > 1)"]);
}

#[test]
fn resync_and_repair_fire_no_delete_trigger() {
    for function in ["resync", "repair"] {
        let t = watched();
        t.copy.run("DELETE FROM x WHERE id = 1; UPDATE x SET v = 'drift' WHERE id = 2; INSERT INTO x VALUES (9)");
        t.call(function, "'x'");
        t.sync();
        t.same(&["x"]);
        assert_eq!(t.copy.one(SEEN), "INSERT1 UPDATE2");
    }
}

#[test]
fn rows_that_have_swapped_unique_values_are_replaced_under_triggers_too() {
    for function in ["resync", "repair"] {
        let t = watched();
        t.copy.run("UPDATE x SET v = 4 - id; ALTER TABLE x ADD UNIQUE (v)");
        t.call(function, "'x'");
        t.sync();
        t.same(&["x"]);
        assert!(!t.copy.one(SEEN).contains("DELETE"));
    }
}

#[test]
fn no_rule_or_trigger_can_make_a_second_copy_double_a_table() {
    for guard in [
        "CREATE RULE keep AS ON DELETE TO x DO INSTEAD NOTHING; ALTER TABLE x ENABLE ALWAYS RULE keep",
        "CREATE FUNCTION keep() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END';
        CREATE TRIGGER keep BEFORE DELETE ON x FOR EACH ROW EXECUTE FUNCTION keep(); ALTER TABLE x ENABLE ALWAYS TRIGGER keep",
    ] {
        let t = link();
        t.both("CREATE TABLE x(id int)");
        t.source.run("INSERT INTO x VALUES (1), (1), (2)");
        t.copy.run(guard);
        t.subscribe("");
        for function in ["resync", "repair"] {
            t.copy.run("INSERT INTO x VALUES (2)");
            t.call(function, "'x'");
            t.sync();
            t.same(&["x"]);
        }
    }
}

#[test]
fn repair_leaves_the_differences_that_a_publication_means_to_keep() {
    for (publish, change, expected) in [
        ("insert, update, truncate", "DELETE FROM x WHERE id = 1", "1a 2a"),
        ("insert, update, delete", "TRUNCATE x; INSERT INTO x VALUES (2, 'a')", "1a 2a"),
        ("insert, delete, truncate", "UPDATE x SET v = 'b' WHERE id = 1", "1a 2a"),
        ("update, delete, truncate", "INSERT INTO x VALUES (3, 'a')", "1a 2a"),
    ] {
        let t = link();
        t.source.run(&format!("{TABLE}; INSERT INTO x VALUES (1, 'a'), (2, 'a'); CREATE PUBLICATION p FOR TABLE x WITH (publish = '{publish}')"));
        t.subscribe("");
        t.copy.run(if publish.contains("insert") {
            "DELETE FROM x WHERE id = 2"
        } else {
            "UPDATE x SET v = 'drift' WHERE id = 2"
        });
        t.backlog(&[change]);
        t.copy.run(if publish.contains("insert") { "DELETE FROM x WHERE id = 2" } else { "SELECT" });
        assert_eq!(t.call("repair", ""), ["1"], "{publish}");
        assert_eq!(t.copy.one("SELECT string_agg(id || v, ' ' ORDER BY id) FROM x"), expected, "{publish}");
        t.stop();
        t.copy.refuses("SELECT receiver.repair('s')", "have yet to be applied");
    }
}

#[test]
fn a_users_write_never_travels_under_the_publishers_origin() {
    let t = link();
    t.both(TABLE);
    t.copy.run("CREATE TABLE own(id int PRIMARY KEY); CREATE TABLE private(id int); CREATE PUBLICATION onward FOR TABLE own; ALTER TABLE x ADD CONSTRAINT small CHECK (id < 9)");
    t.copy.run("SELECT pg_create_logical_replication_slot('onward', 'pgoutput')");
    t.source.run("INSERT INTO x VALUES (1)");
    t.subscribe("on_error => 'park'");
    t.backlog(&["INSERT INTO x VALUES (9)"]);
    t.copy.run("DELETE FROM x; ALTER TABLE x DROP CONSTRAINT small");
    for call in ["SELECT receiver.repair('s')", "SELECT receiver.retry_parked('s')"] {
        for write in ["INSERT INTO own VALUES (7)", "TRUNCATE own"] {
            t.copy.refuses(&format!("{write}; {call}"), "cannot share a transaction");
            t.copy.refuses(&format!("{call}; {write}"), "cannot share a transaction");
        }
        t.copy.refuses(&format!("INSERT INTO own {call}"), "cannot share a transaction");
        t.copy.refuses(&format!("WITH i AS (INSERT INTO own VALUES (7)) {call}"), "cannot share a transaction");
    }
    t.copy.run(
        "BEGIN; SAVEPOINT a; SELECT receiver.retry_parked('s'); ROLLBACK TO a; INSERT INTO own VALUES (7); COMMIT",
    );
    let kinds = "SELECT string_agg(chr(get_byte(data, 0)), '') FROM pg_logical_slot_get_binary_changes('onward', NULL, NULL, 'proto_version', '1', 'publication_names', 'onward')";
    assert!(t.copy.one(kinds).contains("BRIC"), "the insert came with an origin");
    t.copy.run("INSERT INTO private VALUES (1); SELECT receiver.retry_parked('s'), receiver.repair('s')");
    t.same(&["x"]);
}

fn before_insert(body: &str) -> String {
    format!(
        "CREATE FUNCTION shape() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN {body}; END $$;
        CREATE TRIGGER shape BEFORE INSERT ON x FOR EACH ROW EXECUTE FUNCTION shape(); ALTER TABLE x ENABLE REPLICA TRIGGER shape"
    )
}

#[test]
fn a_rewrite_shapes_rows_again_in_the_workers_time_zone_and_keeps_local_columns() {
    let t = link_with(&[("timezone", "Asia/Tokyo")]);
    t.both("CREATE TABLE x(id int PRIMARY KEY, v text, at timestamptz DEFAULT '2020-01-01 20:00+00')");
    t.copy.run("ALTER TABLE x ADD remark text, ADD day date");
    t.copy.run(&before_insert("NEW.v = upper(NEW.v); NEW.day = NEW.at::date; RETURN NEW"));
    t.source.run("INSERT INTO x VALUES (1, 'a'), (2, 'b')");
    t.subscribe("");
    t.copy.run("UPDATE x SET remark = 'ours' || id");
    t.backlog(&["ALTER TABLE x ALTER id TYPE bigint; INSERT INTO x VALUES (3, 'c')"]);
    let rows = t.copy.rows("SELECT v, remark, day FROM x ORDER BY id");
    assert_eq!(rows, ["A|ours1|2020-01-02", "B|ours2|2020-01-02", "C||2020-01-02"]);
}

#[test]
fn rows_that_a_trigger_sends_to_a_child_table_are_not_doubled() {
    let t = streaming("");
    t.copy.run("CREATE TABLE child() INHERITS (x)");
    t.copy.run(&before_insert("INSERT INTO public.child VALUES (NEW.*); RETURN NULL"));
    t.backlog(&["INSERT INTO x VALUES (1), (2)"]);
    t.copy.refuses("SELECT receiver.repair('s')", "would be doubled");
    t.call("resync", "'x'");
    t.copy.refuses("SELECT receiver.wait('s')", "run TRUNCATE public.x");
    t.copy.run("TRUNCATE x");
    t.sync();
    t.same(&["x"]);
}

#[test]
fn repair_keeps_a_row_whose_delete_a_filter_has_held_back() {
    let t = link();
    if major(&t.source) < 15 {
        return;
    }
    t.both(TABLE);
    t.source.run(
        "INSERT INTO x VALUES (1), (5);
        CREATE PUBLICATION a FOR TABLE x WITH (publish = 'insert, update'); CREATE PUBLICATION b FOR TABLE x WHERE (id < 3)",
    );
    t.copy.run(&format!("SELECT receiver.subscribe('s', '{}', '{{a,b}}')", t.source.conninfo));
    t.sync();
    t.backlog(&["DELETE FROM x"]);
    t.call("repair", "");
    assert_eq!(t.copy.rows("SELECT id FROM x"), ["5"]);
}

#[test]
fn a_trigger_goes_on_after_a_column_that_it_reads_is_widened() {
    let t = link();
    t.both("CREATE TABLE x(id int PRIMARY KEY, v varchar(5))");
    t.copy.run(&before_insert("PERFORM length(NEW.v) FROM pg_am LIMIT 1; RETURN NEW"));
    t.subscribe("");
    t.source.run("INSERT INTO x VALUES (1, 'a')");
    t.sync();
    t.source.run("ALTER TABLE x ALTER v TYPE text; INSERT INTO x VALUES (2, 'b')");
    t.copy.awaits("SELECT count(*) FROM x", "2");
}
