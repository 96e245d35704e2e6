//! Nodes that are all written to end alike under `latest_wins`.
use crate::*;
use rig::Db;
use topologies::{MESH, RING, network, settle};

const LATEST: &str = ", on_conflict => 'latest_wins'";
const WIDE: &str = "CREATE TABLE x(id int PRIMARY KEY, v text, body text)";

fn write(random: &mut fastrand::Rng, mark: &str) -> String {
    let id = random.u8(..12);
    let other = random.u8(..12);
    match random.u8(..40) {
        0 => "TRUNCATE x".into(),
        1 => "ALTER TABLE x ALTER v TYPE text USING v || ''".into(),
        2..=14 => format!("INSERT INTO x VALUES ({id}, '{mark}') ON CONFLICT (id) DO UPDATE SET v = excluded.v"),
        15..=19 => format!("UPDATE x SET v = '{mark}' WHERE id BETWEEN {id} AND {id} + 2"),
        20..=24 => format!("UPDATE x SET body = '{mark}' || {BIG} WHERE id = {id}"),
        25..=30 => format!("UPDATE x SET id = {other} WHERE id = {id}"),
        _ => format!("DELETE FROM x WHERE id = {id}"),
    }
}

/// A link is slow for as long as its subscription is stopped.
pub fn run(seed: u64, is_mesh: bool) {
    let mut random = fastrand::Rng::with_seed(seed);
    let edges = if is_mesh { &MESH[..] } else { &RING };
    let options =
        format!("{LATEST}, follow_ddl => false, audit => '0'{}", if is_mesh { ", origin => 'none'" } else { "" });
    let (dbs, nodes) = network(3, WIDE, edges, &options);
    for round in 0..4 {
        for step in 0..120 {
            let node = random.usize(..3);
            // It may collide, or lose a deadlock.
            let _ = dbs[node].try_rows(&write(&mut random, &format!("{node}.{round}.{step}")));
            let (to, from) = random.choice(edges).unwrap();
            match random.u8(..60) {
                0..=2 => dbs[*to].run(&format!("SELECT receiver.stop('s{from}{to}')")),
                3..=5 => dbs[*to].run(&format!("SELECT receiver.start('s{from}{to}')")),
                6 if round == 1 => nodes[node].restart(libc::SIGQUIT),
                _ => {}
            }
        }
        dbs.iter().for_each(|db| db.run("SELECT receiver.start()"));
        settle(&dbs);
        let rows = |db: &Db| db.rows("SELECT id, v, left(body, 9) FROM x ORDER BY id");
        dbs.iter().for_each(|db| assert_eq!(rows(db), rows(&dbs[0]), "seed {seed}, round {round}"));
    }
    assert_eq!(dbs[0].one("SELECT count(*) > 0 FROM receiver.conflicts"), "t");
}

#[test]
fn three_nodes_in_a_ring() {
    run(5, false)
}

#[test]
#[ignore = "make matrix runs it"]
fn three_nodes_in_a_mesh() {
    run(6, true)
}

#[test]
fn a_delete_that_finds_no_row_still_goes_round_the_ring() {
    let (dbs, _nodes) = network(3, &format!("{TABLE}; INSERT INTO x VALUES (1, 'a')"), &RING, LATEST);
    dbs.iter().for_each(|db| db.run("SELECT receiver.stop()"));
    dbs[1].run("DELETE FROM x");
    dbs[2].run("UPDATE x SET v = 'later'");
    dbs[0].run("DELETE FROM x");
    dbs.iter().for_each(|db| db.run("SELECT receiver.start()"));
    settle(&dbs);
    dbs.iter().for_each(|db| assert_eq!(db.rows("TABLE x"), [""; 0]));
}

#[test]
fn a_later_row_outlives_a_truncate_whatever_the_primary_key_is_like() {
    let (dbs, _nodes) = network(2, "SELECT", &[], "");
    let tables = ["plain", "deferred", "unattached"];
    tables.iter().for_each(|name| {
        dbs[0].run(&format!("CREATE TABLE {name}(id int PRIMARY KEY); INSERT INTO {name} VALUES (1)"))
    });
    dbs[1].run(
        "CREATE TABLE plain(id int PRIMARY KEY); CREATE TABLE deferred(id int PRIMARY KEY DEFERRABLE);
         CREATE TABLE unattached(id int NOT NULL) PARTITION BY RANGE (id); CREATE TABLE part PARTITION OF unattached DEFAULT;
         ALTER TABLE part ADD PRIMARY KEY (id); ALTER TABLE ONLY unattached ADD PRIMARY KEY (id)",
    );
    dbs[1].run(&format!("SELECT receiver.subscribe('s', '{}', 'p'{LATEST})", dbs[0].conninfo));
    assert_eq!(dbs[1].one("SELECT receiver.wait('s')"), "t");
    dbs[1].run("SELECT receiver.stop()");
    dbs[0].run("TRUNCATE plain, deferred, unattached");
    tables.iter().for_each(|name| dbs[1].run(&format!("INSERT INTO {name} VALUES (2)")));
    dbs[1].run("SELECT receiver.start()");
    assert_eq!(dbs[1].one("SELECT receiver.wait('s')"), "t");
    tables.iter().for_each(|name| assert_eq!(dbs[1].rows(&format!("TABLE {name}")), ["2"], "{name}"));
}

#[test]
fn a_change_that_is_older_than_the_tombstones_stops_the_stream() {
    let (dbs, nodes) = network(2, &format!("{TABLE}; INSERT INTO x VALUES (1, 'a')"), &[(1, 0)], LATEST);
    dbs[1].run("SELECT receiver.alter('s01', apply_delay => '1 hour')");
    dbs[0].run("UPDATE x SET v = 'early'");
    dbs[1].run("DELETE FROM x");
    nodes[1].reload(&[("pg_receiver.tombstone_lifetime", "1s")]);
    dbs[1].awaits("SELECT receiver.refresh('s01'); SELECT count(*) FROM receiver.row_stamp WHERE key IS NOT NULL", "0");
    dbs[1].run("SELECT receiver.alter('s01', apply_delay => '0')");
    dbs[1].refuses("SELECT receiver.wait('s01')", "tombstone_lifetime");
    assert_eq!(dbs[1].rows("TABLE x"), [""; 0]);

    dbs[1].run("SELECT receiver.unsubscribe('s01')");
    assert_eq!(dbs[1].one("SELECT count(*) FROM pg_trigger WHERE tgrelid = 'x'::regclass"), "0");
}

#[test]
fn sequences_that_were_set_apart_stay_apart() {
    let t = link();
    let table = |start: u8| {
        format!("CREATE TABLE x(id int GENERATED BY DEFAULT AS IDENTITY (START {start} INCREMENT 3) PRIMARY KEY)")
    };
    t.source.run(&format!("{}; INSERT INTO x SELECT FROM generate_series(1, 3)", table(1)));
    t.copy.run(&table(2));
    t.subscribe("");
    assert_eq!(t.copy.one("SELECT nextval('x_id_seq')"), "11");
}

#[test]
fn equal_keys_an_identity_index_a_replica_session_and_a_wider_type_converge() {
    let tables = "CREATE EXTENSION citext; CREATE TABLE priced(id numeric, name citext, v int, PRIMARY KEY (id, name));
        CREATE TABLE coded(id int PRIMARY KEY, code int NOT NULL UNIQUE, v int); ALTER TABLE coded REPLICA IDENTITY USING INDEX coded_code_key;
        CREATE TABLE x(id int PRIMARY KEY, v int); INSERT INTO x VALUES (1, 0); INSERT INTO coded VALUES (1, 1, 0)";
    let (dbs, _nodes) = network(2, tables, &[(0, 1), (1, 0)], &format!("{LATEST}, origin => 'none'"));
    dbs.iter().for_each(|db| db.run("SELECT receiver.stop()"));
    dbs[0].run("INSERT INTO priced VALUES (1.0, 'Bob', 1); UPDATE coded SET v = 1; UPDATE x SET v = 1");
    dbs[1].run("INSERT INTO priced VALUES (1.00, 'bob', 2); DELETE FROM coded");
    dbs[1].another().run("SET session_replication_role = replica; UPDATE x SET v = 2");
    dbs.iter().for_each(|db| db.run("SELECT receiver.start()"));
    settle(&dbs);
    dbs.iter().for_each(|db| db.run("ALTER TABLE x ALTER v TYPE bigint"));
    dbs[0].run("INSERT INTO x VALUES (2, 5000000000)");
    dbs[1].run("INSERT INTO x VALUES (3, 3)");
    settle(&dbs);
    for db in &dbs {
        assert_eq!(db.rows("SELECT *, (SELECT count(*) FROM coded) FROM priced"), ["1.00|bob|2|0"]);
        assert_eq!(db.rows("TABLE x ORDER BY id"), ["1|2", "2|5000000000", "3|3"]);
    }
}
