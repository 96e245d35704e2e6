//! No ordinary client changes what has been handed over.
use crate::switchover::{LEFT, WRITE, cloned};
use crate::whole::start_clone;
use crate::*;

#[test]
fn no_way_into_the_old_database_stays_open() {
    let t = link();
    t.source.run(
        "CREATE ROLE app LOGIN; CREATE ROLE eager LOGIN IN ROLE app; ALTER ROLE eager SET default_transaction_read_only = off;
         GRANT ALL ON SCHEMA public TO app; CREATE TABLE fed(id int PRIMARY KEY)",
    );
    t.source.run("CREATE DATABASE upstream");
    let upstream = t.publisher.db("upstream");
    upstream.run("CREATE TABLE fed(id int PRIMARY KEY); CREATE PUBLICATION up FOR TABLE fed");
    upstream.run("SELECT pg_create_logical_replication_slot('up', 'pgoutput')");
    t.source.run(&format!(
        "CREATE SUBSCRIPTION up CONNECTION '{}' PUBLICATION up WITH (create_slot = false, copy_data = false)",
        upstream.conninfo
    ));
    let app = t.source.as_role("app");
    app.run("CREATE TABLE x(id serial PRIMARY KEY); CREATE SEQUENCE ticket; SELECT setval('ticket', 900), lo_from_bytea(7, 'draft')");
    start_clone(&t, "", "");
    t.sync();
    app.run("ALTER SEQUENCE ticket RESTART WITH 5");
    t.call("prepare_switchover", "");
    app.run("SELECT lo_put(7, 0, 'D'), lo_from_bytea(8, 'late')");
    let open = app.another();
    open.run("BEGIN; SELECT lo_put(8, 0, 'never')");
    t.call("switchover", "");

    let _ = open.try_rows("COMMIT");
    assert_eq!(t.source.as_role("eager").one("SHOW transaction_read_only"), "on");
    for sql in [
        WRITE,
        "SELECT nextval('ticket')",
        "SELECT lo_put(7, 0, 'x')",
        "SELECT lo_unlink(7)",
        "DROP TABLE x",
        "CREATE TABLE y()",
        "GRANT ALL ON x TO PUBLIC",
    ] {
        assert!(app.try_rows(sql).is_err() && app.insisting().try_rows(sql).is_err(), "{sql}");
    }
    t.source.insisting().refuses(&format!("SET session_replication_role = replica; {WRITE}"), "switched over");
    app.insisting().refuses("SET pg_receiver_fence.passes = on; DELETE FROM x", "switched over");
    upstream.run("INSERT INTO fed VALUES (1)");
    assert_eq!(t.source.one("SELECT subenabled FROM pg_subscription"), "f");
    t.same(&[
        "fed",
        "(SELECT oid, lo_get(oid) FROM pg_largeobject_metadata)",
        "(SELECT last_value, is_called FROM ticket)",
    ]);
    assert_eq!(t.call("verify_schema", ""), [""; 0]);

    t.call("unfence", "");
    app.run("SELECT nextval('ticket'), lo_put(7, 0, 'x')");
    t.source.awaits("SELECT count(*) FROM fed", "1");
    assert_eq!(t.source.one(LEFT), "up");
}

#[test]
fn login_triggers_keep_nobody_out_and_come_back() {
    let t = Link::between(Install::named("NEWEST_PG_BIN"), Install::named("NEWEST_PG_BIN"), &[]);
    t.source.run(
        "CREATE UNLOGGED TABLE seen(at timestamptz DEFAULT now());
         CREATE FUNCTION note() RETURNS event_trigger LANGUAGE plpgsql AS 'BEGIN INSERT INTO public.seen DEFAULT VALUES; END';
         CREATE EVENT TRIGGER note ON login EXECUTE FUNCTION note()",
    );
    start_clone(&t, "", "");
    t.sync();
    t.call("switchover", "");
    let state = "SELECT evtenabled FROM pg_event_trigger WHERE evtname = 'note'";
    assert_eq!([t.source.one(state), t.copy.one(state)], ["D", "O"]);
    assert_eq!(t.call("verify_schema", ""), [""; 0]);
    t.source.insisting().run("DROP SCHEMA _pg_receiver_fence CASCADE");
    assert_eq!([t.source.one(state), t.source.one(LEFT)], ["O", ""]);
    t.copy.refuses("SELECT receiver.switchover('s')", "lifted by hand");
}

#[test]
fn what_the_role_may_not_close_is_named_beforehand() {
    let (t, admin) = whole::managed();
    admin.run(TABLE);
    t.source.run("CREATE ROLE other LOGIN");
    start_clone(&t, "user=admin", "");
    t.sync();
    let other = t.source.as_role("other");
    other.run("SELECT");
    let errors = || t.copy.rows("SELECT object FROM receiver.prepare_switchover('s') WHERE severity = 'error'");
    assert_eq!(errors(), ["other"]);
    t.copy.refuses("SELECT receiver.switchover('s')", "pg_signal_backend");
    t.source.run("GRANT pg_signal_backend TO admin");
    std::fs::write(
        t.subscriber.path("data/pg_hba.conf"),
        "host all app all scram-sha-256\nhost all all all trust\nlocal all all trust",
    )
    .unwrap();
    t.subscriber.reload(&[]);
    assert_eq!(errors(), ["app"]);
    t.call("switchover", "accept => '{app}'");
    assert_eq!(other.one("SHOW transaction_read_only"), "on");
}

#[test]
fn a_second_call_at_the_same_time_leaves_the_first_ones_fence() {
    let t = cloned();
    t.copy.run("BEGIN");
    let lsn = t.call("switchover", "");
    let caller = t.copy.another();
    let second = std::thread::spawn(move || caller.rows("SELECT receiver.switchover('s')"));
    t.copy.another().awaits("SELECT count(*) FROM pg_locks WHERE locktype = 'object' AND NOT granted", "1");
    t.copy.run("COMMIT");
    assert_eq!(second.join().unwrap(), lsn);
    t.copy.run("SELECT receiver.start()");
    t.copy.run(WRITE);

    t.call("unsubscribe", "");
    t.subscriber.db("template1").run("CREATE DATABASE later");
    let later = t.subscriber.db("later");
    later.run(&format!("CREATE EXTENSION pg_receiver; SELECT receiver.clone('s', '{}')", t.source.conninfo));
    later.run("SELECT receiver.wait('s')");
    later.refuses("SELECT receiver.switchover('s')", "the fence of another subscription");
    later.run("SELECT receiver.unsubscribe('s')");
    t.source.insisting().refuses(WRITE, "switched over");
    assert_eq!(later.another().one("SHOW transaction_read_only"), "off");
}

#[test]
fn each_cutover_fences_its_own_tables_and_wants_their_keys() {
    let t = link();
    t.both(TABLE);
    t.source.run("CREATE TABLE y(id int PRIMARY KEY); CREATE TABLE z(id int PRIMARY KEY); CREATE PUBLICATION p FOR TABLE x; CREATE PUBLICATION q FOR TABLE y");
    t.source.run("CREATE UNIQUE INDEX ON x (lower(v)) WHERE id > 0");
    t.subscribe("");
    t.copy.run(&format!("SELECT receiver.subscribe('other', '{}', 'q')", t.source.conninfo));
    t.copy.refuses("SELECT receiver.cutover('s')", "lacks the like of CREATE UNIQUE INDEX");
    t.copy.run("CREATE UNIQUE INDEX ON x (lower(v))");
    assert_eq!(t.call("cutover", ""), t.call("cutover", ""));
    t.copy.run("SELECT receiver.cutover('other')");
    t.source.refuses("INSERT INTO x VALUES (1)", "this table has been switched over");
    t.source.run("INSERT INTO z VALUES (1)");
    t.call("start", "");
    t.source.run("INSERT INTO x VALUES (1)");
    t.source.refuses("INSERT INTO y VALUES (1)", "switched over");
    t.call("cutover", "fence => false");
    t.same(&["x"]);
    t.source.run("INSERT INTO x VALUES (2)");
}

#[test]
fn the_cutover_of_a_clone_brings_its_large_objects() {
    let t = cloned();
    t.source.run("SELECT lo_from_bytea(7, 'late'); INSERT INTO cache VALUES (1)");
    t.call("cutover", "");
    t.same(&["cache", "(SELECT lo_get(7))"]);
}
