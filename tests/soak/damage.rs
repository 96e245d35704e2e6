//! Damage that no error tells of, to a table that the writers leave alone. The product has to find each by itself.
use super::round::Round;
use crate::{shown, spoil};

pub const TABLE: &str = "quiet";
pub const SCHEMA: &str =
    "CREATE TABLE quiet (id serial PRIMARY KEY, v text); INSERT INTO quiet (v) VALUES ('as written')";

#[derive(Clone, Copy, Debug)]
pub enum Damage {
    SpoiledFile,
    LocalWrite,
    UnloggedSpell,
}

impl Round {
    pub fn damage(&mut self, damage: Damage) {
        let t = &self.t;
        self.catch_up();
        match damage {
            Damage::SpoiledFile => {
                let findings = "SELECT count(*) FROM receiver.conflicts WHERE kind = 'audit_mismatch'";
                let before: u32 = t.copy.one(findings).parse().unwrap();
                spoil(&t.subscriber, TABLE, "as written", "bit rotted");
                self.await_comparison("the file's change is found", || {
                    t.copy.one(&format!("SELECT ({findings}) > {before}")) == "t"
                });
            }
            Damage::LocalWrite => {
                t.copy.run("INSERT INTO quiet VALUES (-1, 'only here')");
                self.await_comparison("the write is found", || shown(t, TABLE, "proof") == "differs");
                assert_eq!(t.copy.one("SELECT v FROM quiet WHERE id = -1"), "only here");
                self.persist(&t.copy, "SELECT receiver.repair('s', 'quiet')");
            }
            Damage::UnloggedSpell => {
                for sql in [
                    "ALTER TABLE quiet SET UNLOGGED",
                    "INSERT INTO quiet (v) VALUES ('loaded')",
                    "ALTER TABLE quiet SET LOGGED",
                ] {
                    self.persist(&t.source, sql);
                }
            }
        }
        let rows = "SELECT string_agg(quiet::text, '' ORDER BY id) FROM quiet";
        let expected = t.source.one(rows);
        self.await_comparison("the table is mended", || t.copy.one(rows) == expected);
    }
}
