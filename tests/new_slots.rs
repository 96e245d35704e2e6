//! DDL that runs while a slot is being made, which PostgreSQL overlooks when it reads the slot.
use crate::*;
use rig::Db;

const WAITS: &str =
    "SELECT count(*) FROM pg_locks WHERE locktype = 'transactionid' AND NOT granted AND transactionid::text";

fn published() -> Link {
    let t = link();
    t.source.run(&format!("{TABLE}; CREATE TABLE other(n int); CREATE PUBLICATION p FOR TABLE x"));
    t.source.run("CREATE ROLE reader LOGIN REPLICATION; GRANT SELECT ON x TO reader");
    t
}

/// The slot waits for one transaction and then for another, which began before `ddl`.
fn subscribe_beside(t: &Link, ddl: &str, options: &str) {
    let [first, second, copy] = [t.source.another(), t.source.another(), t.copy.another()];
    let begin = |open: &Db| format!("{WAITS} = '{}'", open.one("BEGIN; SELECT pg_current_xact_id()"));
    let awaits_first = begin(&first);
    let call = format!("SELECT receiver.subscribe('s', '{} user=reader', '{{p}}', {options})", t.source.conninfo);
    let subscribing = std::thread::spawn(move || copy.run(&call));
    t.source.awaits(&awaits_first, "1");
    let awaits_second = begin(&second);
    t.source.run(ddl);
    first.run("COMMIT");
    t.source.awaits(&awaits_second, "1");
    // The first row that is decoded fixes the view of the catalog.
    t.source.run("INSERT INTO other VALUES (1)");
    second.run("COMMIT");
    subscribing.join().unwrap();
}

#[test]
fn a_stream_follows_what_was_altered_while_its_slot_was_made() {
    for ddl in ["ALTER TABLE x ADD w text", "TRUNCATE x"] {
        for options in ["copy_data => true", "copy_data => false"] {
            let t = published();
            subscribe_beside(&t, ddl, &format!("audit => '0', {options}"));
            t.sync();
            t.source.run(r#"INSERT INTO x SELECT * FROM json_populate_record(NULL::x, '{"id": 1, "w": "new"}')"#);
            t.sync();
            t.same(&["x"]);
            // A second copy would hide that the stream's rows lack the column.
            assert_eq!(t.copy.rows("SELECT outcome FROM receiver.ddl_log WHERE statement ^@ '-- copy'"), [""; 0]);
            t.source.awaits("SELECT string_agg(slot_name, ' ') FROM pg_replication_slots", "s");
        }
    }
}

#[test]
fn a_value_that_names_a_new_object_arrives_as_its_name() {
    for (type_name, ddl) in [
        ("regrole", "CREATE ROLE mine"),
        ("regproc", "CREATE FUNCTION mine() RETURNS int RETURN 1"),
        ("regconfig", "CREATE TEXT SEARCH CONFIGURATION mine (COPY = simple)"),
    ] {
        let t = published();
        t.source.run(&format!("ALTER TABLE x ADD named {type_name}"));
        t.copy.run(ddl);
        subscribe_beside(&t, ddl, "audit => '0'");
        t.sync();
        t.source.run("INSERT INTO x VALUES (1, 'a', 'mine')");
        t.sync();
        assert_eq!(t.copy.one("SELECT named FROM x"), "mine");
    }
}

#[test]
fn a_row_of_a_new_origin_is_not_taken_for_the_publishers_own() {
    let t = published();
    subscribe_beside(&t, "SELECT pg_replication_origin_create('elsewhere')", "audit => '0', origin => 'none'");
    t.sync();
    t.source.another().run("SELECT pg_replication_origin_session_setup('elsewhere'); INSERT INTO x VALUES (1)");
    t.source.run("INSERT INTO x VALUES (2)");
    t.sync();
    assert_eq!(t.copy.rows("SELECT id FROM x"), ["2"]);
}

#[test]
fn a_temporary_table_is_no_reason_for_a_second_slot() {
    let t = published();
    t.publisher.reload(&[("log_replication_commands", "on")]);
    subscribe_beside(&t, "CREATE TEMP TABLE scratch(id int PRIMARY KEY, v text)", "copy_data => false");
    assert_eq!(t.publisher.log().matches("command: CREATE_REPLICATION_SLOT").count(), 1);
}
