//! Each pair of features either runs a small scenario to equal rows, or is refused by the call that would join them.
use crate::*;
use plan::features::{self, ALL, Feature, Feature::*};

const PREPARED: [&str; 2] =
    ["BEGIN; INSERT INTO x (id, v) VALUES (9, 'i'); PREPARE TRANSACTION 'p'", "COMMIT PREPARED 'p'"];

struct Scenario<'a> {
    t: &'a Link,
    pair: [Feature; 2],
}

impl Scenario<'_> {
    fn has(&self, feature: Feature) -> bool {
        self.pair.contains(&feature)
    }

    fn choose<'a>(&self, choices: &[(Feature, &'a str)]) -> Vec<&'a str> {
        choices.iter().filter(|(feature, _)| self.has(*feature)).map(|(_, text)| *text).collect()
    }

    fn call(&self, function: &str, arguments: &[&str]) -> Result<(), String> {
        self.t
            .copy
            .try_rows(&format!("SELECT receiver.{function}({})", [&["'s'"], arguments].concat().join(", ")))
            .map(drop)
    }

    /// Where the rows of `x` go.
    fn target(&self) -> &str {
        self.choose(&[(SqlTarget, "x_view"), (OtherName, "other_x")]).first().unwrap_or(&"x")
    }

    fn create_tables(&self) {
        let Link { source, copy, .. } = self.t;
        let table = |name: &str| format!("CREATE TABLE {name}(id int PRIMARY KEY, v text)");
        for name in ["x", "y", "z"] {
            source.run(&table(name));
            // A raw stream creates no table, and begins with no copy.
            if self.has(Raw) {
                copy.run(&table(if name == "x" && self.has(OtherName) { "other_x" } else { name }));
            } else {
                source.run(&format!("INSERT INTO {name} VALUES (1, 'a')"));
            }
        }
        source.run("CREATE PUBLICATION p FOR TABLE x, y, z");
        if self.has(SqlTarget) {
            copy.run("CREATE TABLE x_rows(id int PRIMARY KEY, v text, tenant int); CREATE VIEW x_view AS TABLE x_rows");
        }
    }

    fn subscribe(&self) -> Result<(), String> {
        let conninfo = format!("'{}'", self.t.source.conninfo);
        let options = self.choose(&[
            (Parking, "on_error => 'park'"),
            (TwoPhase, "two_phase => true"),
            (ParallelApply, "apply_workers => 2"),
            (Ring, "origin => 'none'"),
            (LatestWins, "on_conflict => 'latest_wins'"),
            (Raw, "format => 'raw'"),
        ]);
        if self.has(WholeDatabase) {
            self.call("clone", &[&conninfo, "start => false"])?;
            self.call("alter", &options)?;
        } else {
            let publications = if self.has(Raw) { "NULL" } else { "'p'" };
            self.call("subscribe", &[&[&conninfo, publications, "start => false"], &options[..]].concat())?;
        }
        let columns = self.choose(&[(Tenants, r#""tenant": "7""#), (Expressions, r#""v": "upper(v)""#)]);
        let modes = self.choose(&[(History, "mode => 'history'"), (SoftDelete, "mode => 'soft_delete'")]);
        let columns = format!("columns => '{{{}}}'", columns.join(", "));
        self.call(
            "map_table",
            &["'x'", &format!("'{}'", self.target()), &columns, modes.first().unwrap_or(&"mode => 'mirror'")],
        )?;
        // One table has one mode.
        if let [_, second] = modes[..] {
            self.call("map_table", &["'z'", "'z'", second])?;
        }
        self.call("start", &[])?;
        self.t.sync();
        if self.has(Capture) {
            self.call("capture_ddl", &[])?;
        }
        Ok(())
    }

    fn write(&self) {
        let t = self.t;
        if self.has(Parking) {
            t.copy.run("ALTER TABLE y ADD CONSTRAINT fussy CHECK (v <> 'refused')");
        }
        let mut transactions = vec![
            "INSERT INTO x SELECT g, 'b' FROM generate_series(2, 6) g; INSERT INTO z VALUES (2, 'b')",
            "INSERT INTO y VALUES (2, 'refused'); UPDATE x SET v = 'c' WHERE id < 4",
            "DELETE FROM x WHERE id IN (3, 5); DELETE FROM z WHERE id = 2",
        ];
        if self.has(TwoPhase) {
            transactions.extend(PREPARED);
        }
        t.backlog(&transactions);
        if self.has(Parking) {
            assert_ne!(t.copy.one("SELECT count(*) FROM receiver.parked"), "0");
            t.copy.run("ALTER TABLE y DROP CONSTRAINT fussy");
            t.call("retry_parked", "");
        }
        if self.has(Expressions) {
            t.call("alter", "unreviewed => 'pass'");
        }
        if !self.has(Raw) {
            let table = if self.has(SqlTarget) { "y" } else { "x" };
            t.backlog(&[&format!("ALTER TABLE {table} ADD n int"), &format!("UPDATE {table} SET n = id")]);
        }
    }

    /// A write here arrives there, and does not come back.
    fn write_back(&self) {
        let Link { source, copy, .. } = self.t;
        copy.run("CREATE PUBLICATION back FOR TABLE y");
        source.run("CREATE EXTENSION pg_receiver");
        source.run(&format!(
            "SELECT receiver.subscribe('back', '{}', 'back', copy_data => false, origin => 'none')",
            copy.conninfo
        ));
        copy.run("INSERT INTO y VALUES (3, 'from here')");
        assert_eq!(source.one("SELECT receiver.wait('back')"), "t");
        self.t.sync();
        source.run("DROP EXTENSION pg_receiver");
    }

    fn run(&self) -> Result<(), String> {
        let t = self.t;
        self.create_tables();
        self.subscribe()?;
        self.write();
        if self.has(Ring) {
            self.write_back();
        }
        let value = if self.has(Expressions) { "upper(v)" } else { "v" };
        let current = self.choose(&[(History, "_valid_to IS NULL"), (SoftDelete, "_deleted_at IS NULL")]);
        assert_eq!(
            t.copy.rows(&format!(
                "SELECT id, v FROM {} WHERE {} ORDER BY 1",
                self.target(),
                current.first().unwrap_or(&"true")
            )),
            t.source.rows(&format!("SELECT id, {value} FROM x ORDER BY 1"))
        );
        t.same(&["y"]);
        if !self.has(Raw) {
            assert_eq!(t.copy.one("SELECT sum(missing + extra + different) FROM receiver.verify('s')"), "0");
        }
        if self.has(Switchover) {
            self.call("switchover", &[])?;
            t.source.refuses("INSERT INTO x VALUES (99)", "");
        }
        Ok(())
    }
}

fn try_pairs(share: usize) {
    let mut t = link_with(&[
        ("shared_preload_libraries", "pg_receiver"),
        ("track_commit_timestamp", "on"),
        ("max_prepared_transactions", "5"),
    ]);
    let pairs = ALL.iter().enumerate().flat_map(|(at, one)| ALL[..at].iter().map(move |other| [other.0, one.0]));
    for (number, pair) in pairs.enumerate().filter(|(number, _)| number % 3 == share) {
        println!("{pair:?}");
        for server in [&t.publisher, &t.subscriber] {
            server.db("postgres").run(&format!("CREATE DATABASE pair{number}"));
        }
        t.source = t.publisher.db(&format!("pair{number}"));
        t.copy = t.subscriber.db(&format!("pair{number}"));
        t.copy.run("CREATE EXTENSION pg_receiver");
        match (Scenario { t: &t, pair }.run(), features::refusal(&pair)) {
            (Ok(()), None) => {}
            (Err(error), Some((refusal, _))) if error.contains(refusal.reason) => {}
            (Err(error), _) if major(&t.source) < 15 && error.contains("two_phase needs a publisher of version 15") => {
            }
            (outcome, _) => panic!("{pair:?}: {outcome:?}"),
        }
        t.copy.run("DROP EXTENSION pg_receiver");
    }
}

#[test]
fn first_third() {
    try_pairs(0)
}

#[test]
#[ignore = "make matrix runs it"]
fn second_third() {
    try_pairs(1)
}

#[test]
#[ignore = "make matrix runs it"]
fn last_third() {
    try_pairs(2)
}

#[test]
fn the_manual_has_the_same_table() {
    assert!(include_str!("../docs/limits.md").contains(&features::table()), "{}", features::table());
}
