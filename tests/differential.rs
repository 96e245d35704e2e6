//! Seeded random tables and workloads, fed to pg_receiver and to a built-in subscription.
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

/// `more` is a further column for an insert, with its value.
fn statement(random: &mut fastrand::Rng, table: &str, more: Option<(&str, &str)>, truncates: bool) -> String {
    let id = random.u8(..12);
    let n = random.u8(..16);
    let (column, value) =
        more.map(|(column, value)| (format!(", {column}"), format!(", '{value}'"))).unwrap_or_default();
    let body = [BIG, "NULL", "'short'"][random.usize(..3)];
    match random.u8(..100) {
        0 if truncates => format!("TRUNCATE {table}"),
        1..6 if more.is_some() => format!("UPDATE {table} SET (n{column}) = (n{value}) WHERE id = {id}"),
        0..35 => format!("INSERT INTO {table}(id, n, body{column}) VALUES ({id}, {n}, {body}{value})"),
        35..60 => format!("UPDATE {table} SET n = {n} WHERE id = {id}"),
        60..68 => format!("UPDATE {table} SET n = 15 - n WHERE id <= {id}"),
        68..78 => format!("UPDATE {table} SET body = {body} WHERE id = {id}"),
        78..88 => format!("UPDATE {table} SET id = {n}.0 WHERE id = {id}"),
        _ => format!("DELETE FROM {table} WHERE id = {id}"),
    }
}

/// Returns the database of the built-in subscription, too.
fn subscribe_twice(there: &str, here: &str, options: &str, settings: &[(&str, &str)]) -> (Link, rig::Db) {
    let t = link_with(settings);
    t.copy.run("CREATE DATABASE built_in");
    let built_in = t.subscriber.db("built_in");
    t.source.run(there);
    t.copy.run(here);
    built_in.run(here);
    t.source.run("CREATE PUBLICATION p FOR ALL TABLES WITH (publish_via_partition_root)");
    t.subscribe(options);
    built_in.run(&format!(
        "CREATE SUBSCRIPTION b CONNECTION '{}' PUBLICATION p WITH (copy_data = false)",
        t.source.conninfo
    ));
    t.source.run("SET synchronous_commit = off");
    (t, built_in)
}

fn compare(seed: u64, options: &str, settings: &[(&str, &str)]) {
    let (t, built_in) = subscribe_twice(SCHEMA, SCHEMA, options, settings);
    let mut random = fastrand::Rng::with_seed(seed);
    for round in 0..4 {
        t.stop();
        for _ in 0..600 {
            let mut statements = Vec::new();
            for _ in 0..random.usize(1..4) {
                let table = TABLES[random.usize(..TABLES.len())];
                statements.push(statement(&mut random, table, None, round % 2 == 0));
            }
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

/// SEED draws other tables.
#[test]
fn with_tables_of_drawn_shapes() {
    let mut random = fastrand::Rng::with_seed(std::env::var("SEED").map_or(5, |seed| seed.parse().unwrap()));
    let shapes: Vec<shapes::Shape> = (0..48).map(|at| shapes::draw(&mut random, format!("t{at}"))).collect();
    let there = shapes.iter().fold(shapes::COLLATION.to_owned(), |all, shape| all + ";" + &shape.there);
    let here = shapes.iter().fold([shapes::COLLATION, shapes::HELPERS].join(";"), |all, shape| all + ";" + &shape.here);
    let (t, built_in) = subscribe_twice(&format!("{there}; {TABLE}"), &format!("{here}; {TABLE}"), "", &[]);
    for round in 0..3 {
        t.stop();
        for _ in 0..1200 {
            let mut statements = Vec::new();
            for _ in 0..random.usize(1..4) {
                let shape = &shapes[random.usize(..shapes.len())];
                let word = shape.words[random.usize(..3)];
                statements.push(statement(&mut random, &shape.name, Some(("word", word)), round == 1));
            }
            let _ = t.source.try_rows(&statements.join(";"));
        }
        t.call("start", "");
        t.sync();
    }
    t.backlog(&["INSERT INTO x VALUES (1)"]);
    built_in.awaits("SELECT count(*) FROM x", "1");
    for shapes::Shape { name, here, .. } in &shapes {
        t.same(&[&format!("(SELECT id, n, word, body FROM {name})")]);
        let triggered = format!("(SELECT row_number() OVER (ORDER BY i), what FROM seen WHERE what ~ '^{name}[ _]')");
        for rows in [format!("(SELECT tableoid::regclass, * FROM {name})"), triggered] {
            assert_eq!(t.copy.digest(&rows), built_in.digest(&rows), "{rows} of {here}");
        }
    }
    assert_eq!(t.copy.digest("seen"), built_in.digest("seen"));
    assert_eq!(
        t.status("(SELECT count(*) > 300 FROM seen), last_error, (SELECT count(*) FROM receiver.conflicts)"),
        "t||0"
    );
}
