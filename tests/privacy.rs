//! Migrations are drawn against masked tables, and every file of the subscriber is searched for the marked values.
use crate::*;
use std::path::Path;

/// As text, and as the digits of a `bytea`.
const MARKS: [&[u8]; 2] = [b"secret-", b"7365637265742d"];

fn is_marked(bytes: &[u8]) -> bool {
    MARKS.iter().any(|mark| bytes.windows(mark.len()).any(|window| window == *mark))
}

fn marked_files(folder: &Path) -> Vec<String> {
    let output = std::process::Command::new("grep")
        .args(["-rlaF", "-e", "secret-", "-e", "7365637265742d"])
        .arg(folder)
        .output()
        .unwrap();
    String::from_utf8_lossy(&output.stdout).lines().map(str::to_owned).collect()
}

/// In the data directory with its WAL and temporary files, in the log, and in a dump.
#[track_caller]
pub fn require_hidden(t: &Link) {
    t.copy.run("ANALYZE; CHECKPOINT");
    let dump = t.subscriber.run("pg_dump", &[&t.copy.conninfo]);
    for text in [dump, t.subscriber.log()] {
        assert_eq!(Vec::from_iter(text.lines().filter(|line| is_marked(line.as_bytes()))), [""; 0]);
    }
    assert_eq!(marked_files(&t.subscriber.path("data")), [""; 0]);
}

const SCHEMA: &str = "CREATE TABLE person(id int PRIMARY KEY, email text UNIQUE, note text);
    CREATE TABLE sale(id int PRIMARY KEY, buyer text REFERENCES person (email) ON UPDATE CASCADE);
    CREATE TABLE log(id int PRIMARY KEY, email text) PARTITION BY RANGE (id); CREATE TABLE log_0 PARTITION OF log FOR VALUES FROM (0) TO (100);
    INSERT INTO person SELECT g, 'secret-' || g, 'plain' FROM generate_series(1, 20) g; INSERT INTO sale SELECT id, email FROM person;
    INSERT INTO log SELECT id, email FROM person";

/// `#` stands for a number that no other step has.
const STEPS: [&[&str]; 16] = [
    &["ALTER TABLE person ADD twin# text", "UPDATE person SET twin# = email"],
    &["ALTER TABLE person ADD fixed# text NOT NULL DEFAULT 'secret-#'"],
    &["ALTER TABLE person ADD \"Email#\" text; UPDATE person SET \"Email#\" = email"],
    &[
        "ALTER TABLE person ADD lower# text GENERATED ALWAYS AS (lower(email)) STORED",
        "ALTER TABLE person ALTER lower# DROP EXPRESSION",
        "UPDATE person SET id = id",
    ],
    &["ALTER TABLE person DROP note, ADD note text", "UPDATE person SET note = email"],
    &[
        "ALTER TABLE log ADD next# text; UPDATE log SET next# = email",
        "ALTER TABLE log DROP email; ALTER TABLE log RENAME next# TO email",
    ],
    &["CREATE TABLE backup# AS TABLE person"],
    &["CREATE UNLOGGED TABLE cache# AS TABLE log", "ALTER TABLE cache# ADD PRIMARY KEY (id), SET LOGGED"],
    &["CREATE MATERIALIZED VIEW view# AS SELECT id, email FROM log"],
    &[
        "CREATE TABLE child#(own text, PRIMARY KEY (id)) INHERITS (sale); INSERT INTO child# (id, buyer, own) VALUES (#, 'secret-#', 'secret-#')",
    ],
    &[
        "CREATE TABLE log_# PARTITION OF log FOR VALUES FROM (#00) TO (#99)",
        "INSERT INTO log (id, email) VALUES (#00, 'secret-#')",
    ],
    &[
        "CREATE TABLE log_#(LIKE log INCLUDING ALL); INSERT INTO log_# (id, email) VALUES (#00, 'secret-#')",
        "ALTER TABLE log ATTACH PARTITION log_# FOR VALUES FROM (#00) TO (#99)",
        "ALTER TABLE log DETACH PARTITION log_#; UPDATE log_# SET id = id",
    ],
    &[
        "CREATE TABLE new#(LIKE sale INCLUDING ALL); INSERT INTO new# SELECT * FROM ONLY sale",
        "ALTER TABLE sale RENAME TO old#; ALTER TABLE new# RENAME TO sale",
    ],
    &[
        "CREATE TABLE refund#(id int PRIMARY KEY, payee text REFERENCES person (email)); INSERT INTO refund# VALUES (1, 'secret-1')",
    ],
    &[
        "INSERT INTO person (id, email) SELECT g, 'secret-' || g || repeat('x', 500) FROM generate_series(#000, #999) g",
        "DELETE FROM person WHERE id > 999",
    ],
    &["ALTER TABLE sale ALTER id TYPE bigint", "UPDATE sale SET id = id"],
];

pub fn run(seed: u64) {
    let mut random = fastrand::Rng::with_seed(seed);
    let t = link_with(&[("logical_decoding_work_mem", "64kB"), ("pg_receiver.batch_memory", "256kB")]);
    t.source.run(SCHEMA);
    let options = format!("start => false, on_error => '{}'", random.choice(["stop", "park"]).unwrap());
    if seed.is_multiple_of(2) {
        whole::start_clone(&t, "", &format!(", {options}"));
    } else {
        t.source
            .run(&format!("CREATE PUBLICATION p FOR ALL TABLES WITH (publish_via_partition_root = {})", random.bool()));
        t.create(&options);
    }
    for table in ["person", "log"] {
        t.call("map_table", &format!(r#"'{table}', '{table}', '{{"email": "md5(email)"}}'"#));
    }
    t.call("start", "");
    t.sync();
    if random.bool() {
        t.call("capture_ddl", "");
    }
    for number in 1..=20 {
        let is_behind = random.bool();
        if is_behind {
            t.call("stop", "");
        }
        for sql in random.choice(STEPS).unwrap() {
            let sql = sql.replace('#', &number.to_string());
            println!("seed {seed}, behind {is_behind}: {sql}");
            // An earlier step may be in its way.
            if t.source.try_rows(&sql).is_err() {
                break;
            }
        }
        t.call("start", "");
        match random.u8(..10) {
            0 => drop(t.call("resync", "")),
            1 => t.subscriber.restart(libc::SIGQUIT),
            2..=6 => t.sync(),
            _ => {}
        }
    }
    t.sync();
    assert_eq!(t.call("repair", ""), ["0"]);
    assert_eq!(
        t.copy.rows("SELECT id, email FROM person ORDER BY id"),
        t.source.rows("SELECT id, md5(email) FROM person ORDER BY id")
    );
    require_hidden(&t);
    assert_ne!(marked_files(&t.publisher.path("data")), [""; 0]);
}

#[test]
fn in_a_clone() {
    run(2)
}

#[test]
fn in_a_subscription() {
    run(1)
}
