//! Many into one, cascades, rings and meshes.
use crate::*;
use rig::{Cluster, Db};

#[test]
fn each_source_of_a_shared_table_clears_only_its_own_rows() {
    for table in [TABLE, "CREATE TABLE x(id int, v timestamptz DEFAULT now())"] {
        let t = link();
        t.source.run("CREATE DATABASE second");
        let sources = [t.publisher.db("postgres"), t.publisher.db("second")];
        for (at, db) in sources.iter().enumerate() {
            db.run(&format!("{table}; INSERT INTO x VALUES ({at}1), ({at}2); CREATE PUBLICATION p FOR TABLE x"));
            t.copy.run(&format!("SELECT receiver.subscribe('s{at}', '{}', '{{p}}'); SELECT receiver.map_table('s{at}', 'x', 'all_of.them')", db.conninfo));
        }
        let rows = || {
            t.copy.one("SELECT receiver.wait('s0'); SELECT receiver.wait('s1'); SELECT string_agg(id::text, ' ' ORDER BY id) FROM all_of.them")
        };
        assert_eq!(rows(), "1 2 11 12");
        sources[1].run("TRUNCATE x; INSERT INTO x VALUES (13)");
        assert_eq!(rows(), "1 2 13");
        t.copy.run("SELECT receiver.capture_ddl('s1')");
        sources[1].run(
            "ALTER TABLE x RENAME id TO key; TRUNCATE x; ALTER TABLE x RENAME key TO id; INSERT INTO x VALUES (13)",
        );
        assert_eq!(rows(), "1 2 13");
        sources[0].run("TRUNCATE x; INSERT INTO x VALUES (3)");
        assert_eq!(rows(), "3 13");
        t.copy.run("SELECT receiver.resync('s0', 'x'), receiver.resync('s1', 'x')");
        assert_eq!(rows(), "3 13");
        assert_eq!(
            t.copy.rows("SELECT * FROM receiver.verify('s0') UNION SELECT * FROM receiver.verify('s1')"),
            ["public.x|0|0|0"]
        );
    }
}

/// Each edge is (subscriber, publisher).
pub fn network(count: usize, table: &str, edges: &[(usize, usize)], options: &str) -> (Vec<Db>, Vec<Cluster>) {
    let settings = [
        ("shared_preload_libraries", "pg_receiver"),
        ("track_commit_timestamp", "on"),
        ("pg_receiver.max_retry_interval", "200ms"),
    ];
    let nodes: Vec<Cluster> = (0..count).map(|_| Cluster::new(Install::ours(), &settings)).collect();
    let dbs: Vec<Db> = nodes.iter().map(|node| node.db("postgres")).collect();
    dbs.iter()
        .for_each(|db| db.run(&format!("CREATE EXTENSION pg_receiver; {table}; CREATE PUBLICATION p FOR ALL TABLES")));
    for (to, from) in edges {
        dbs[*to].run(&format!(
            "SELECT receiver.subscribe('s{from}{to}', '{}', '{{p}}', copy_data => false{options})",
            dbs[*from].conninfo
        ));
    }
    settle(&dbs);
    (dbs, nodes)
}

/// Long enough for any change to go round twice.
pub fn settle(dbs: &[Db]) {
    dbs.iter()
        .cycle()
        .take(2 * dbs.len() * dbs.len())
        .for_each(|db| db.run("SELECT receiver.wait(name) FROM receiver.status"));
}

pub const RING: [(usize, usize); 3] = [(1, 0), (2, 1), (0, 2)];
pub const MESH: [(usize, usize); 6] = [(0, 1), (0, 2), (1, 0), (1, 2), (2, 0), (2, 1)];

#[test]
fn each_write_reaches_every_node_once() {
    for (edges, options) in [(&RING[..], ""), (&[(0, 1), (1, 0), (1, 2), (2, 1)], ""), (&MESH, ", origin => 'none'")] {
        let (dbs, _nodes) = network(3, "CREATE TABLE x(node int)", edges, options);
        dbs.iter().enumerate().for_each(|(node, db)| db.run(&each(50, &format!("INSERT INTO x VALUES ({node})"))));
        settle(&dbs);
        dbs.iter().for_each(|db| assert_eq!(db.rows("SELECT count(*) FROM x GROUP BY node"), ["50"; 3], "{edges:?}"));
    }
}

#[test]
fn a_route_that_is_seen_before_its_slot_exists_is_still_known_later() {
    let (dbs, _nodes) = network(2, "CREATE TABLE x(node int)", &[(0, 1)], "");
    dbs[0].run("SELECT pg_create_physical_replication_slot('filler' || g) FROM generate_series(1, 20) g");
    dbs[1].run(&format!("SELECT receiver.subscribe('back', '{}', '{{p}}')", dbs[0].conninfo));
    dbs[1].refuses("SELECT receiver.wait('back')", "slots are in use");
    dbs[0].run("SELECT receiver.wait('s10')");
    dbs[0].run("SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots");
    settle(&dbs);
    dbs[0].run("INSERT INTO x VALUES (0)");
    settle(&dbs);
    dbs.iter().for_each(|db| assert_eq!(db.rows("TABLE x"), ["0"]));
}

#[test]
fn a_retried_transaction_does_not_go_back_round_the_ring() {
    let (dbs, _nodes) = network(3, "CREATE TABLE x(node int)", &RING, ", on_error => 'park', follow_ddl => false");
    dbs[2].run("ALTER TABLE x ADD CONSTRAINT never CHECK (false)");
    dbs[0].run("INSERT INTO x VALUES (0)");
    dbs[1].run("INSERT INTO x VALUES (1)");
    settle(&dbs);
    dbs[2].run("ALTER TABLE x DROP CONSTRAINT never");
    assert_eq!([0; 2].map(|_| dbs[2].one("SELECT receiver.retry_parked('s12')")), ["1"; 2]);
    settle(&dbs);
    dbs.iter().for_each(|db| assert_eq!(db.rows("TABLE x ORDER BY 1"), ["0", "1"]));
}

#[test]
fn a_retry_under_latest_wins_goes_by_the_time_of_the_source_commit() {
    let (dbs, _nodes) = network(2, TABLE, &[(0, 1), (1, 0)], ", on_error => 'park', on_conflict => 'latest_wins'");
    dbs.iter().for_each(|db| db.run("SELECT receiver.stop()"));
    dbs[1].run("INSERT INTO x VALUES (1, 'early'); ALTER TABLE x ADD CONSTRAINT prompt CHECK (v <> 'late')");
    dbs[0].run("INSERT INTO x VALUES (1, 'late')");
    dbs.iter().for_each(|db| db.run("SELECT receiver.start()"));
    settle(&dbs);
    assert_eq!(dbs[1].one("ALTER TABLE x DROP CONSTRAINT prompt; SELECT receiver.retry_parked('s01')"), "1");
    settle(&dbs);
    dbs.iter().for_each(|db| assert_eq!(db.rows("TABLE x"), ["1|late"]));
}
