//! One seeded random workload, fed to pg_receiver and to a built-in subscription.
use crate::*;

const TABLES: [&str; 8] = ["keyed", "worded", "seated", "alike", "indexed", "parted", "computed", "deferring"];
const SCHEMA: &str = "
    CREATE TABLE keyed(id int PRIMARY KEY, n int, body text);
    CREATE TABLE worded(id numeric PRIMARY KEY, n int NOT NULL, body text);
    CREATE TABLE seated(id int PRIMARY KEY, n int UNIQUE, body text);
    CREATE TABLE alike(id int, n int, body text); ALTER TABLE alike REPLICA IDENTITY FULL;
    CREATE TABLE indexed(id int NOT NULL, n int NOT NULL, body text); CREATE UNIQUE INDEX i ON indexed (n, id); ALTER TABLE indexed REPLICA IDENTITY USING INDEX i;
    CREATE TABLE parted(id int PRIMARY KEY, n int, body text) PARTITION BY HASH (id);
    CREATE TABLE part0 PARTITION OF parted FOR VALUES WITH (MODULUS 2, REMAINDER 0); CREATE TABLE part1 PARTITION OF parted FOR VALUES WITH (MODULUS 2, REMAINDER 1);
    CREATE TABLE computed(id int PRIMARY KEY, n int CHECK (n >= 0), body text, twice int GENERATED ALWAYS AS (n * 2) STORED);
    CREATE TABLE deferring(id int PRIMARY KEY, n int UNIQUE DEFERRABLE INITIALLY DEFERRED, body text)";

fn statement(random: &mut fastrand::Rng, truncates: bool) -> String {
    let (table, id, n) = (TABLES[random.usize(..TABLES.len())], random.u8(..12), random.u8(..16));
    let body = [BIG, "NULL", "'short'"][random.usize(..3)];
    match random.u8(..100) {
        0 if truncates => format!("TRUNCATE {table}"),
        0..35 => format!("INSERT INTO {table}(id, n, body) VALUES ({id}, {n}, {body})"),
        35..60 => format!("UPDATE {table} SET n = {n} WHERE id = {id}"),
        60..68 => format!("UPDATE {table} SET n = 15 - n WHERE id <= {id}"),
        68..78 => format!("UPDATE {table} SET body = {body} WHERE id = {id}"),
        78..88 => format!("UPDATE {table} SET id = {n}.0 WHERE id = {id}"),
        _ => format!("DELETE FROM {table} WHERE id = {id}"),
    }
}

fn compare(seed: u64, options: &str, settings: &[(&str, &str)]) {
    let t = link_with(settings);
    t.copy.run("CREATE DATABASE built_in");
    let built_in = t.subscriber.db("built_in");
    t.both(SCHEMA);
    built_in.run(SCHEMA);
    t.source.run("CREATE PUBLICATION p FOR ALL TABLES WITH (publish_via_partition_root)");
    t.subscribe(options);
    built_in.run(&format!(
        "CREATE SUBSCRIPTION b CONNECTION '{}' PUBLICATION p WITH (copy_data = false)",
        t.source.conninfo
    ));
    t.source.run("SET synchronous_commit = off");
    let mut random = fastrand::Rng::with_seed(seed);
    for round in 0..4 {
        t.stop();
        for _ in 0..600 {
            let statements: Vec<String> =
                (0..random.usize(1..4)).map(|_| statement(&mut random, round % 2 == 0)).collect();
            // Some break a constraint, and so never reach the stream.
            let _ = t.source.try_rows(&statements.join(";"));
        }
        t.source.run("INSERT INTO keyed SELECT generate_series(100, 600) ON CONFLICT DO NOTHING");
        t.source.run(&format!("DELETE FROM keyed WHERE id > 99 AND id % 50 = {round}"));
        t.call("start", "");
        t.sync();
        t.backlog(&["UPDATE keyed SET n = id WHERE id > 99"]);
        t.backlog(&["DELETE FROM keyed WHERE id BETWEEN 200 AND 400"]);
        t.same(&TABLES);
    }
    TABLES.iter().for_each(|table| {
        rig::until(&format!("the built-in worker agrees on {table}"), || built_in.digest(table) == t.copy.digest(table))
    });
    assert_eq!(t.status("transactions > 800, last_error, (SELECT count(*) FROM receiver.conflicts)"), "t||0");
}

#[test]
fn with_the_defaults() {
    compare(1, "", &[]);
}

#[test]
fn with_little_memory_on_both_sides() {
    compare(2, "", &[("pg_receiver.batch_memory", "64kB"), ("logical_decoding_work_mem", "64kB")]);
}

#[test]
fn with_a_packed_stream() {
    compare(3, "plugin => 'pg_receiver'", &[("logical_decoding_work_mem", "64kB")]);
}

#[test]
fn with_four_apply_workers() {
    compare(4, "apply_workers => 4", &[]);
}
