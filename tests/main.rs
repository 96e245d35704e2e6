//! pg_receiver on real servers: a file a feature. `make test` sets PG_BIN and the other variables that name servers.
mod applications;
mod audit;
mod capture;
mod catchup;
mod combinations;
mod command;
mod conflicts;
mod convergence;
mod copy;
mod crashes;
mod cutover;
mod differential;
mod doubts;
mod executor;
mod faults;
mod fences;
mod folding;
mod following;
mod harm;
mod history;
mod indexes;
mod keyless;
mod later_objects;
mod layers;
mod lifecycle;
mod manual;
mod masks;
mod migration;
mod new_slots;
mod own_objects;
mod ownership;
mod packages;
mod parallel;
mod parking;
mod patterns;
mod pg_upgrade;
mod positions;
mod privacy;
mod production;
mod raw;
mod read_only;
mod rehearsal;
mod replaced_types;
mod replacing;
mod reporting;
mod rights;
mod roles;
mod rows;
mod scripted;
mod security;
mod shapes;
mod shards;
mod soak;
mod spelling;
mod standbys;
mod stream;
mod switchover;
mod tenants;
mod topologies;
mod two_phase;
mod types;
mod upgrade;
mod values;
mod verify;
mod versions;
mod watching;
mod way_back;
mod whole;

use rig::{Install, Link};

const TABLE: &str = "CREATE TABLE x(id int PRIMARY KEY, v text)";
const FIVE_ROWS: &str =
    "CREATE TABLE x(id int PRIMARY KEY, v text); INSERT INTO x SELECT g, g FROM generate_series(1, 5) g";
/// Too large to compress into a row, so it is stored as TOAST.
const BIG: &str = "(SELECT string_agg(md5(i::text), '') FROM generate_series(1, 400) i)";

fn link() -> Link {
    link_with(&[])
}

fn link_with(settings: &[(&str, &str)]) -> Link {
    Link::new(Install::ours(), settings)
}

/// Table `x` on both sides, streaming.
fn streaming(options: &str) -> Link {
    let t = link();
    t.both(TABLE);
    t.subscribe(options);
    t
}

/// Table `x` with five rows, which the subscription has copied.
fn copied(options: &str) -> Link {
    let t = link();
    t.source.run(FIVE_ROWS);
    t.subscribe(options);
    t
}

/// These columns of `receiver.tables`, for one table.
fn shown(t: &Link, table: &str, columns: &str) -> String {
    t.copy.one(&format!("SELECT {columns} FROM receiver.tables WHERE remote_table = 'public.{table}'"))
}

/// Changes a stored value while the server is stopped.
fn spoil(cluster: &rig::Cluster, table: &str, old: &str, new: &str) {
    let file = cluster.db("postgres").one(&format!("SELECT pg_relation_filepath('{table}')"));
    let has_checksums = cluster.db("postgres").one("SHOW data_checksums") == "on";
    cluster.stop(libc::SIGINT);
    if has_checksums {
        cluster.run("pg_checksums", &["-D", "data", "--disable", "--no-sync"]);
    }
    let path = cluster.path(&format!("data/{file}"));
    let mut bytes = std::fs::read(&path).unwrap();
    let places: Vec<usize> = (0..bytes.len()).filter(|&at| bytes[at..].starts_with(old.as_bytes())).collect();
    assert!(!places.is_empty());
    places.into_iter().for_each(|at| bytes[at..at + old.len()].copy_from_slice(new.as_bytes()));
    std::fs::write(path, bytes).unwrap();
    cluster.start();
}

/// A transaction for each `g` from 1 to `count`.
fn each(count: usize, body: &str) -> String {
    format!(
        "DO $$ BEGIN FOR g IN 1..{count} LOOP PERFORM set_config('synchronous_commit', 'off', true); {body}; COMMIT; END LOOP; END $$"
    )
}

fn major(db: &rig::Db) -> u32 {
    db.one("SELECT current_setting('server_version_num')::int / 10000").parse().unwrap()
}

/// Arms a failpoint on the subscriber, and waits until `provoke` has reached it.
fn trip(t: &Link, name: &str, action: &str, provoke: impl FnOnce()) {
    let draft = t.subscriber.path("data/draft");
    let armed = t.subscriber.path(&format!("data/failpoint.{name}"));
    std::fs::write(&draft, action).unwrap();
    let restarts = || t.subscriber.log().matches("ready to accept connections").count();
    let before = restarts();
    std::fs::rename(draft, &armed).unwrap();
    provoke();
    rig::until(name, || !armed.exists() && (action != "crash" || restarts() > before && t.subscriber.is_up()));
}

/// Asserts that `pg_dump --schema-only` agrees on a schema.
#[track_caller]
fn same_schema(t: &Link, schema: &str) {
    // Version 14 gives `public` another owner, and only 18 names NOT NULL constraints, which shows after a rename.
    let is_across = major(&t.source) != major(&t.copy);
    let neutral = |line: &str| match line.split_once(" CONSTRAINT ").zip(line.split_once("_not_null NOT NULL")) {
        Some(((column, _), (_, rest))) if is_across => format!("{column} NOT NULL{rest}"),
        _ if is_across && line.starts_with("ALTER SCHEMA public OWNER") => String::new(),
        _ => line.to_owned(),
    };
    let dump = |db: &rig::Db| {
        let text = t.subscriber.run("pg_dump", &["-s", "-x", "-n", schema, "-d", &db.conninfo]);
        text.lines()
            .filter(|line| !line.starts_with("--") && !line.contains("restrict "))
            .filter(|line| !line.is_empty() && !line.contains("_pg_receiver_fence"))
            .map(neutral)
            .collect::<Vec<_>>()
    };
    let there = dump(&t.source);
    let here = dump(&t.copy);
    let only = |a: &[String], b: &[String]| a.iter().filter(|line| !b.contains(line)).cloned().collect::<Vec<_>>();
    assert!(there == here, "only on the publisher: {:#?}\nonly here: {:#?}", only(&there, &here), only(&here, &there));
}
