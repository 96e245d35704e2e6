//! The audit finds what nothing saw change, and nothing else.
use crate::*;

#[test]
fn it_goes_on_after_a_crash_and_mends_a_value_in_any_kind_of_table() {
    let t = link();
    let tables = [
        ("by_number", "PRIMARY KEY (n)"),
        ("by_pair", "PRIMARY KEY (kind, n)"),
        ("by_text", "PRIMARY KEY (name)"),
        ("keyless", "CHECK (true)"),
        ("masked", "PRIMARY KEY (n)"),
    ];
    for (table, key) in tables {
        t.source.run(&format!(
            "CREATE TABLE {table}(n int, kind smallint, name text, v text, {key}); ALTER TABLE {table} REPLICA IDENTITY FULL;
             INSERT INTO {table} SELECT g, g % 2, md5(g::text), CASE g WHEN 11000 THEN 'as written' END FROM generate_series(1, 12000) g"
        ));
    }
    t.create("start => false");
    t.call("map_table", r#"'masked', 'masked', '{"name": "md5(name)"}'"#);
    t.call("start", "");
    t.sync();
    tables.iter().for_each(|(table, _)| spoil(&t.subscriber, table, "as written", "bit rotted"));
    trip(&t, "after_slice", "exit", || drop(t.call("alter", "audit => '1 s'")));
    t.copy.awaits("SELECT count(*) FROM receiver.tables WHERE proof = 'verified'", "5");
    t.same(&["by_number", "by_pair", "by_text", "keyless", "(SELECT n, v FROM masked)"]);
    assert_eq!(
        t.copy.one("SELECT count(DISTINCT table_name) FROM receiver.conflicts WHERE local_row->>'v' = 'bit rotted'"),
        "5"
    );
    assert_eq!(t.copy.one("SELECT count(remote_row) FROM receiver.conflicts WHERE table_name = 'public.masked'"), "0");
    assert_eq!(t.copy.one(r#"SELECT substring(receiver.metrics() FROM 'kind="audit_mismatch"} (\d+)')"#), "7");
}

#[test]
fn it_raises_no_alarm_under_writes_and_migrations() {
    let t = link();
    t.publisher.run("pgbench", &["-i", "-q"]);
    t.source.run("ALTER TABLE pgbench_history REPLICA IDENTITY FULL; CREATE TABLE x(id int PRIMARY KEY, a text, b text); INSERT INTO x VALUES (1, 'a', 'b')");
    t.subscribe("audit => '0.1 s'");
    let traffic = t.traffic(200);
    for _ in 0..2 {
        t.source.run("ALTER TABLE x RENAME a TO c; ALTER TABLE x RENAME b TO a; ALTER TABLE x RENAME c TO b");
        let now = t.copy.one("SELECT now()");
        t.copy.awaits(&format!("SELECT count(*) FROM receiver.tables WHERE verified_at > '{now}'"), "5");
    }
    drop(traffic);
    t.quiet();
    t.sync();
    assert_eq!(t.copy.rows("SELECT table_name FROM receiver.conflicts"), [""; 0]);
    assert_eq!(t.status("tables_in_doubt"), "0");
    t.same(&["(SELECT a, b FROM x)"]);
}

#[test]
fn it_leaves_alone_what_is_meant_to_differ() {
    let t = link();
    t.both("CREATE TABLE shouted(id int PRIMARY KEY, v text); CREATE TABLE log(id int PRIMARY KEY); CREATE TABLE fed(id int PRIMARY KEY)");
    t.copy.run(
        "CREATE FUNCTION shout() RETURNS trigger LANGUAGE plpgsql AS
             'BEGIN NEW.v := upper(NEW.v); INSERT INTO public.fed VALUES (NEW.id); RETURN NEW; END';
         CREATE TRIGGER shout BEFORE INSERT ON shouted FOR EACH ROW EXECUTE FUNCTION shout(); ALTER TABLE shouted ENABLE ALWAYS TRIGGER shout",
    );
    t.source.run("CREATE PUBLICATION p FOR TABLE shouted, fed; CREATE PUBLICATION inserts FOR TABLE log WITH (publish = 'insert')");
    t.call("subscribe", &format!("'{}', '{{p,inserts}}', audit => '0.1 s'", t.source.conninfo));
    t.sync();
    t.source.run("INSERT INTO shouted VALUES (1, 'a'); INSERT INTO log VALUES (1); DELETE FROM log");
    t.source.run("VACUUM FULL log");
    t.sync();
    assert_eq!(
        t.copy.rows("SELECT remote_table, proof FROM receiver.tables"),
        ["public.fed|differs", "public.log|verified", "public.shouted|copied"]
    );
    assert_eq!(t.copy.one("SELECT v FROM shouted, log, fed"), "A");
}

#[test]
fn the_option_is_checked() {
    let t = link();
    t.copy.refuses("SELECT receiver.subscribe('s', '', 'p', audit => '-1 s')", "audit must be from 0");
}
