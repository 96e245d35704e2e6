//! Tables whose rows are on other servers.
use crate::*;
use reporting::{TRAFFIC_TABLE, traffic, verifies};
use rig::{Cluster, Db};

const MIGRATIONS: [&str; 4] = [
    "ALTER TABLE x ADD c# int DEFAULT #",
    "ALTER TABLE x ADD c# text",
    "ALTER TABLE x ALTER n TYPE bigint",
    "SELECT #",
];

/// A database of the publisher's server, and a foreign server of that name for it.
fn shard(t: &Link, name: &str, tables: &str) -> Db {
    t.source.run(&format!("CREATE DATABASE {name}"));
    let db = t.publisher.db(name);
    db.run(tables);
    t.copy.run(&format!(
        "CREATE EXTENSION IF NOT EXISTS postgres_fdw; CREATE SERVER {name} FOREIGN DATA WRAPPER postgres_fdw
         OPTIONS (host '127.0.0.1', port '{}', dbname '{name}'); CREATE USER MAPPING FOR postgres SERVER {name}",
        t.publisher.port
    ));
    db
}

/// Table `x`, with six rows on the publisher.
fn two_shards(t: &Link, columns: &str, constraints: &str) -> [Db; 2] {
    t.source.run(&format!(
        "CREATE TABLE x({columns}); ALTER TABLE x REPLICA IDENTITY FULL; INSERT INTO x SELECT g, g FROM generate_series(1, 6) g"
    ));
    t.copy.run(&format!("CREATE TABLE x({columns}) PARTITION BY HASH (id)"));
    [0, 1].map(|at| {
        let db = shard(t, &format!("s{at}"), &format!("CREATE TABLE x({columns}{constraints})"));
        t.copy.run(&format!(
            "CREATE FOREIGN TABLE x{at} PARTITION OF x FOR VALUES WITH (modulus 2, remainder {at}) SERVER s{at} OPTIONS (table_name 'x')"
        ));
        db
    })
}

#[test]
fn each_gets_each_change_once_whichever_server_crashes() {
    run(3)
}

pub fn run(seed: u64) {
    let t = link();
    let mut random = fastrand::Rng::with_seed(seed);
    let shards = [0, 1].map(|_| Cluster::new(Install::ours(), &[]));
    t.source.run(&format!("{TRAFFIC_TABLE}; CREATE TABLE log(id int); ALTER PUBLICATION p ADD TABLE log; INSERT INTO log VALUES (1), (2), (3)"));
    t.copy.run("CREATE EXTENSION postgres_fdw; CREATE TABLE x(id int, n int, email text, body text) PARTITION BY HASH (id); CREATE TABLE log(id int) PARTITION BY HASH (id)");
    for (at, shard) in shards.iter().enumerate() {
        let db = shard.db("postgres");
        db.run("CREATE TABLE x(id int PRIMARY KEY, n int, email text, body text); CREATE TABLE log(id int)");
        let port = db.one("SHOW port");
        t.copy.run(&format!("CREATE SERVER s{at} FOREIGN DATA WRAPPER postgres_fdw OPTIONS (host '127.0.0.1', port '{port}'); CREATE USER MAPPING FOR postgres SERVER s{at}"));
        for table in ["x", "log"] {
            t.copy.run(&format!(
                "CREATE FOREIGN TABLE {table}{at} PARTITION OF {table} FOR VALUES WITH (modulus 2, remainder {at}) SERVER s{at} OPTIONS (table_name '{table}')"
            ));
        }
    }
    t.subscribe("apply_workers => 2");
    // Whichever shard commits second fails, once, after the other has committed.
    let fail_once = "CREATE SEQUENCE tries; CREATE FUNCTION fail() RETURNS trigger LANGUAGE plpgsql AS
            'BEGIN IF nextval(''public.tries'') = 1 THEN PERFORM pg_terminate_backend(pg_backend_pid()); END IF; RETURN NULL; END';
        CREATE CONSTRAINT TRIGGER fail AFTER INSERT ON log INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION fail()";
    for round in 0..5 {
        t.stop();
        (0..30).for_each(|_| {
            t.source.run(&format!("{}; INSERT INTO log SELECT generate_series(1, 4)", traffic(&mut random)))
        });
        match round {
            0 | 1 => shards[round].db("postgres").run(fail_once),
            _ => {}
        }
        t.source.run(random.choice(MIGRATIONS).unwrap().replace('#', &round.to_string()).as_str());
        t.source.run(&traffic(&mut random));
        t.call("start", "");
        [&t.subscriber, &shards[0], &shards[1]]
            .get(round.wrapping_sub(2))
            .inspect(|server| server.restart(libc::SIGQUIT));
        rig::until("it has caught up", || t.copy.another().try_rows("SELECT receiver.wait('s')").is_ok());
        assert_eq!(
            ["x", "log"].map(|table| t.copy.another().digest(table)),
            ["x", "log"].map(|table| t.source.digest(table))
        );
    }
    let copy = t.copy.another();
    copy.run("DELETE FROM log WHERE id = 2");
    assert_eq!(copy.one("SELECT receiver.repair('s')"), "151");
    copy.run("SELECT receiver.resync('s', 'log')");
    t.sync();
    verifies(&copy, "s");
}

#[test]
fn one_that_is_partitioned_itself_loses_no_other_row() {
    let t = link();
    let table = "CREATE TABLE x(id int, day int, doc json, PRIMARY KEY (id, day))";
    t.source.run(&format!("{table}; INSERT INTO x SELECT g, g % 2 FROM generate_series(1, 12) g"));
    shard(
        &t,
        "s",
        &format!(
            "{table} PARTITION BY LIST (day); CREATE TABLE x0 PARTITION OF x FOR VALUES IN (0); CREATE TABLE x1 PARTITION OF x DEFAULT"
        ),
    );
    t.copy.run("CREATE FOREIGN TABLE x(id int, day int, doc json) SERVER s");
    t.subscribe("");
    t.backlog(&[
        "DELETE FROM x WHERE id IN (1, 6)",
        "UPDATE x SET doc = to_json(id) WHERE id IN (3, 10)",
        "UPDATE x SET day = 7 WHERE id = 2",
    ]);
    t.same(&["x"]);
}

#[test]
fn a_cascade_there_is_refused_with_the_statement_that_removes_it() {
    let t = link();
    let tables = "CREATE TABLE x(id int PRIMARY KEY); CREATE TABLE line(id int PRIMARY KEY, x int REFERENCES x ON DELETE CASCADE)";
    t.source.run(tables);
    let there = shard(&t, "s", tables);
    t.copy.run("CREATE FOREIGN TABLE x(id int) SERVER s; CREATE FOREIGN TABLE line(id int, x int) SERVER s");
    t.create("");
    t.source.run("INSERT INTO x VALUES (1); INSERT INTO line VALUES (1, 1)");
    t.fails("failed", "ALTER TABLE public.line DROP CONSTRAINT line_x_fkey");
    there.run("ALTER TABLE line DROP CONSTRAINT line_x_fkey");
    t.sync();
    t.backlog(&["DELETE FROM x; INSERT INTO x VALUES (1); INSERT INTO line VALUES (2, 1)"]);
    t.same(&["x", "line"]);
}

#[test]
fn one_that_has_been_restored_gets_its_rows_again() {
    let t = link();
    let [first, _] = two_shards(&t, "id int, n int", "");
    t.subscribe("");
    t.backlog(&["INSERT INTO x SELECT g, g FROM generate_series(7, 12) g"]);
    first.run("CREATE TABLE old_x AS TABLE x; CREATE TABLE old_position AS TABLE pg_receiver_position");
    t.backlog(&["INSERT INTO x SELECT g, g FROM generate_series(13, 24) g"]);
    t.stop();
    first.run("TRUNCATE x, pg_receiver_position; INSERT INTO x TABLE old_x; INSERT INTO pg_receiver_position TABLE old_position");
    t.call("start", "");
    t.sync();
    t.same(&["x"]);
}

#[test]
fn columns_are_followed_there_or_the_statement_is_given() {
    let t = link();
    let [first, _] = two_shards(&t, "id int, n numeric(5, 2)", "");
    t.subscribe("");
    t.backlog(&[
        "INSERT INTO x VALUES (7, 7); ALTER TABLE x ALTER n TYPE numeric(9, 4); INSERT INTO x SELECT g, 0.1234 FROM generate_series(8, 12) g",
    ]);
    t.backlog(&["ALTER TABLE x ADD state int DEFAULT 7", "INSERT INTO x VALUES (13, 1)"]);
    t.backlog(&["ALTER TABLE x RENAME n TO amount", "UPDATE x SET amount = amount + 1"]);
    t.same(&["x"]);

    first.run("CREATE ROLE writer LOGIN; GRANT ALL ON x, pg_receiver_position TO writer");
    t.copy.run("ALTER USER MAPPING FOR postgres SERVER s0 OPTIONS (ADD user 'writer')");
    t.queue(&["ALTER TABLE x ADD note text", "UPDATE x SET note = id"]);
    t.fails("failed", "There, run ALTER TABLE public.x ADD COLUMN IF NOT EXISTS note text");
    first.run("ALTER TABLE x ADD note text");
    t.sync();
    t.same(&["x"]);

    first.run("ALTER TABLE x ALTER amount TYPE numeric(9, 1)");
    t.queue(&["UPDATE x SET amount = 0.55"]);
    t.fails("failed", "would round");
}

#[test]
fn what_one_refuses_at_its_commit_is_not_doubled_on_the_other() {
    let t = link();
    let shards = two_shards(&t, "id int, n int", ", UNIQUE (n) DEFERRABLE INITIALLY DEFERRED");
    t.subscribe("on_error => 'park'");
    // Each is refused by one shard, so for one of them the other shard has committed first.
    let refused = shards.each_ref().map(|db| {
        let taken = db.one("SELECT id FROM x LIMIT 1");
        format!("INSERT INTO x VALUES ({taken}, {taken}); INSERT INTO x SELECT generate_series(1, 6)")
    });
    refused.iter().for_each(|sql| t.backlog(&[sql]));
    assert_eq!(t.copy.one("SELECT count(*) FROM receiver.parked"), "2");
    shards.iter().for_each(|db| db.run("ALTER TABLE x DROP CONSTRAINT x_n_key"));
    assert_eq!(t.call("retry_parked", ""), ["2"]);
    t.same(&["x"]);
}

#[test]
fn a_column_or_a_table_that_takes_another_s_name_does_not_get_its_values() {
    let t = link();
    let _shards = two_shards(&t, "id int, v int", "");
    t.subscribe("");
    for migration in [
        "ALTER TABLE x ADD next int; UPDATE x SET next = v * 100",
        "ALTER TABLE x DROP v; ALTER TABLE x RENAME next TO v; INSERT INTO x VALUES (7, 700)",
        "ALTER TABLE x ADD next int; UPDATE x SET next = -v",
        "ALTER TABLE x RENAME v TO earlier; ALTER TABLE x RENAME next TO v; INSERT INTO x VALUES (8, 800, -800)",
        "CREATE TABLE y(LIKE x); ALTER TABLE y REPLICA IDENTITY FULL; INSERT INTO y SELECT id, earlier, v * 2 FROM x",
        "DROP TABLE x; ALTER TABLE y RENAME TO x; INSERT INTO x VALUES (9, 9, 9)",
    ] {
        t.backlog(&[migration]);
        t.same(&["(SELECT id, v FROM x)"]);
    }
    t.source.run("ALTER TABLE x ALTER id TYPE bigint; INSERT INTO x VALUES (10)");
    t.fails("failed", "chooses the shard here");
}
