//! A whole migration under load, the way back, and moving in from a built-in subscription.
use crate::*;

pub fn migrate(t: &Link) {
    t.publisher.run("pgbench", &["-i", "-q"]);
    t.source.run(include_str!("fixtures/shop.sql"));
    t.source.run("CREATE SEQUENCE invoice; SELECT setval('invoice', 500); CREATE PUBLICATION p FOR ALL TABLES");
    let fixes = t
        .copy
        .rows(&format!("SELECT fix FROM receiver.check('{}', '{{p}}') WHERE severity = 'error'", t.source.conninfo));
    fixes.iter().for_each(|fix| t.source.run(fix));
    let traffic = t.traffic(500);
    t.subscribe("");
    assert_eq!(t.copy.one("SELECT sum(missing + extra + different) FROM receiver.verify('s')"), "0");
    t.copy.refuses("SELECT receiver.cutover('s', '1 s')", "timed out");
    assert_eq!(t.status("state"), "streaming");
    t.source.run("INSERT INTO shop.customer (email) VALUES ('last@b.c')");
    drop(traffic);
    let began = std::time::Instant::now();
    t.call("cutover", "");
    println!("cutover took {:?}", began.elapsed());
    assert_eq!(t.status("state, nextval('invoice')"), "stopped|501");
    t.same_pgbench();
    t.same(&copy::SHOP);
}

#[test]
fn a_migration_under_load_and_the_way_back() {
    let t = link();
    migrate(&t);
    t.call("unsubscribe", "");
    t.publisher.configure(&[("shared_preload_libraries", "pg_receiver")]);
    t.publisher.restart(libc::SIGINT);
    t.copy.run("CREATE PUBLICATION back FOR ALL TABLES");
    t.source.run(&format!(
        "CREATE EXTENSION pg_receiver; SELECT receiver.subscribe('back', '{}', '{{back}}', copy_data => false)",
        t.copy.conninfo
    ));
    t.source.run("SELECT receiver.wait('back')");
    assert_eq!(t.copy.one("INSERT INTO shop.customer (email) VALUES ('new@b.c') RETURNING id"), "3");
    t.source.run("SELECT receiver.wait('back')");
    t.same(&copy::SHOP);
}

#[test]
fn sequences_follow_and_never_move_back() {
    let t = link();
    t.source.run("CREATE TABLE x(id serial, n bigint GENERATED ALWAYS AS IDENTITY (INCREMENT -1)); CREATE PUBLICATION p FOR TABLE x");
    t.subscribe("");
    t.copy.run("SELECT pg_create_logical_replication_slot('onward', 'pgoutput')");
    t.source.run("INSERT INTO x SELECT FROM generate_series(1, 9)");
    t.copy.awaits(
        "SELECT string_agg(last_value::text, ' ' ORDER BY last_value) FROM pg_sequences WHERE schemaname = 'public'",
        "-9 9",
    );
    t.stop();
    t.copy.run("ALTER SEQUENCE x_id_seq RESTART 100");
    t.source.run("INSERT INTO x DEFAULT VALUES");
    assert_eq!(t.call("sync_sequences", ""), ["1"]);
    assert_eq!(t.copy.one("INSERT INTO x DEFAULT VALUES RETURNING *"), "100|-11");
    t.source.run("ALTER SEQUENCE x_id_seq RESTART 500");
    assert_eq!(t.call("sync_sequences", ""), ["1"]);
    assert_eq!(t.copy.one("SELECT nextval('x_id_seq')"), "500");
}

#[test]
fn a_built_in_subscription_is_taken_over_without_a_copy() {
    let t = link();
    t.both("CREATE TABLE x(id int)");
    t.source.run("CREATE PUBLICATION p FOR TABLE x");
    t.copy.run(&format!(
        "CREATE SUBSCRIPTION s CONNECTION '{}' PUBLICATION p WITH (copy_data = false)",
        t.source.conninfo
    ));
    t.source.run("INSERT INTO x VALUES (1)");
    t.copy.awaits("SELECT count(*) FROM x", "1");
    t.copy.refuses("SELECT receiver.take_over('s')", "DISABLE");
    t.copy.run("ALTER SUBSCRIPTION s DISABLE");
    t.copy.awaits("SELECT count(pid) FROM pg_stat_subscription", "0");
    t.source.run("INSERT INTO x VALUES (2); CREATE TABLE late(); ALTER PUBLICATION p ADD TABLE late");
    t.copy.refuses("SELECT receiver.take_over('s')", "never copied table public.late");
    t.source.run("DROP TABLE late");
    t.call("take_over", "");
    t.copy.run("DROP SUBSCRIPTION s");
    t.sync();
    t.same(&["x"]);
}
