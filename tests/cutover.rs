//! `cutover` succeeds only if the application can go on here, and sequences that cannot be kept up are reported.
use crate::*;

#[test]
fn it_refuses_when_its_own_drain_parks_a_transaction() {
    let t = streaming("on_error => 'park'");
    t.copy.run("ALTER TABLE x ADD CHECK (id < 10)");
    let holder = t.copy.another();
    holder.run("BEGIN; LOCK x");
    t.source.run("INSERT INTO x VALUES (50)");
    let caller = t.copy.another();
    let cutover = std::thread::spawn(move || {
        caller.refuses("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT receiver.cutover('s')", "has parked transactions")
    });
    t.copy.awaits(
        "SELECT count(*) FROM pg_stat_activity WHERE query LIKE 'BEGIN%cutover%' AND wait_event = 'Extension'",
        "1",
    );
    holder.run("COMMIT");
    cutover.join().unwrap();
    assert_eq!(t.status("state"), "streaming");
}

#[test]
fn it_sets_every_sequence_within_reach_and_names_the_rest() {
    let t = Link::new(Install::named("NEWEST_PG_BIN"), &[]);
    let reached = [
        "far.by_function",
        "far.\"by trigger\"",
        "far.by_domain",
        "far.by_text",
        "far.by_partition",
        "whole.lone",
        "public.nearby",
    ];
    t.both("CREATE SCHEMA far; CREATE SCHEMA whole; CREATE SCHEMA other; CREATE SEQUENCE other.unrelated; CREATE TABLE private(id serial)");
    reached.iter().for_each(|name| t.both(&format!("CREATE SEQUENCE {name}")));
    t.both(
        "CREATE FUNCTION far.inner_id() RETURNS bigint LANGUAGE plpgsql AS $$ BEGIN RETURN NextVal('far.By_Function'); END $$;
        CREATE FUNCTION far.outer_id() RETURNS bigint LANGUAGE sql AS 'SELECT far.inner_id()';
        CREATE FUNCTION far.stamp() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN NEW.d = nextval(TG_ARGV[0]); RETURN NEW; END';
        CREATE DOMAIN far.id AS bigint DEFAULT nextval('far.by_domain');
        CREATE TABLE x(a bigint DEFAULT far.outer_id(), b far.id, c bigint DEFAULT nextval('far.by_text'::text), d bigint) PARTITION BY LIST (a);
        CREATE TABLE far.part PARTITION OF x (d DEFAULT nextval('far.by_partition')) DEFAULT;
        CREATE TRIGGER a BEFORE INSERT ON x FOR EACH ROW EXECUTE FUNCTION far.stamp('far.\"by trigger\"')",
    );
    t.source.run("CREATE SEQUENCE only_there; CREATE PUBLICATION p FOR TABLE x, TABLES IN SCHEMA whole WITH (publish_via_partition_root)");
    t.subscribe("");
    t.source.run("SELECT setval(oid, 50) FROM pg_class WHERE relkind = 'S'");
    t.call("cutover", "");
    for name in reached {
        assert_eq!(t.copy.one(&format!("SELECT nextval('{name}')")), "51", "{name}");
    }
    let left = "other.unrelated, public.private_id_seq, public.only_there";
    assert_eq!(
        t.copy.one("SELECT statement FROM receiver.ddl_log WHERE outcome LIKE 'not set%'"),
        format!("-- set sequences {left}")
    );
    assert!(t.subscriber.log().contains(&format!("has not set these sequences of the publisher: {left}")));
}

#[test]
fn a_sequence_that_cannot_be_read_is_reported_while_the_others_follow() {
    let t = link();
    t.source.run(
        "CREATE TABLE x(id serial PRIMARY KEY, n serial); INSERT INTO x DEFAULT VALUES; CREATE PUBLICATION p FOR TABLE x;
        CREATE ROLE reader LOGIN REPLICATION; GRANT SELECT ON x, x_n_seq TO reader",
    );
    t.call("subscribe", &format!("'{} user=reader', '{{p}}'", t.source.conninfo));
    t.sync();
    t.fails("streaming", "sequence public.x_id_seq cannot be read");
    assert_eq!(t.copy.one("SELECT nextval('x_n_seq')"), "2");
    t.copy.refuses("SELECT receiver.cutover('s')", "GRANT SELECT ON SEQUENCE public.x_id_seq");
}

#[test]
fn sequences_that_share_a_column_or_cycle_or_are_named_in_passing_are_set() {
    let t = link();
    t.both(
        "CREATE SCHEMA ids; CREATE SEQUENCE ids.argument; CREATE SEQUENCE ids.helped; CREATE SEQUENCE ring MAXVALUE 10 CYCLE;
        CREATE TABLE x(id serial PRIMARY KEY, n int DEFAULT nextval('ring')); CREATE SEQUENCE newer OWNED BY x.id;
        ALTER TABLE x ALTER id SET DEFAULT nextval('newer');
        CREATE FUNCTION draw(text) RETURNS bigint LANGUAGE sql AS 'SELECT nextval($1)';
        CREATE FUNCTION f() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN PERFORM draw('ids.helped'), draw('ids.' || TG_ARGV[1]); RETURN NEW; END $$;
        CREATE TRIGGER f BEFORE INSERT ON x FOR EACH ROW EXECUTE FUNCTION f('id', 'argument')",
    );
    t.source.run("CREATE PUBLICATION only_x FOR TABLE x; INSERT INTO x SELECT FROM generate_series(1, 9)");
    t.copy.run(&format!("SELECT receiver.subscribe('s', '{}', '{{only_x}}')", t.source.conninfo));
    t.sync();
    t.call("sync_sequences", "");
    t.source.run("INSERT INTO x SELECT FROM generate_series(1, 4)");
    t.call("cutover", "");
    let next = "SELECT nextval('newer'), nextval('ring'), nextval('ids.argument'), nextval('ids.helped')";
    assert_eq!(t.copy.one(next), "14|4|14|14");
}
