//! What developers and operators do meanwhile.
use super::damage::Damage::{self, *};
use super::round::Round;
use super::tables::Table;
use rig::until;

#[derive(Clone, Copy, Debug)]
enum Operation {
    AlterTable,
    CreateTable,
    ResyncTable,
    ResyncAll,
    DamageAndRepair,
    Verify,
    RefuseRows,
    RollBackPreparedByHand,
    LongBacklog,
    Silent(Damage),
}
use Operation::*;

const ALL: [Operation; 19] = [
    LongBacklog,
    LongBacklog,
    LongBacklog,
    AlterTable,
    AlterTable,
    AlterTable,
    AlterTable,
    CreateTable,
    ResyncTable,
    ResyncTable,
    ResyncAll,
    DamageAndRepair,
    Verify,
    RefuseRows,
    RefuseRows,
    RollBackPreparedByHand,
    Silent(SpoiledFile),
    Silent(LocalWrite),
    Silent(UnloggedSpell),
];

impl Round {
    pub fn operate(&mut self) -> String {
        let (operation, at) = loop {
            let at = self.random.usize(..self.tables.len());
            match self.random.choice(ALL).unwrap() {
                RefuseRows if !self.parks || self.refusing.is_some() => {}
                operation => break (operation, at),
            }
        };
        let name = self.tables[at].name.clone();
        let local = self.tables[at].local_name();
        self.trail.note(format!("{operation:?} {name}"));
        // Or one of its partitions.
        let published = self
            .t
            .source
            .one(&format!("SELECT max(tablename::text) FROM pg_publication_tables WHERE tablename ~ '^{name}(_|$)'"));
        match operation {
            AlterTable => {
                let sql = self.tables[at].alteration(&mut self.random);
                self.trail.note(&sql);
                self.persist(&self.t.source, &sql);
            }
            CreateTable => {
                let table = Table::draw(self.tables.len(), &mut self.random);
                self.trail.note(format!("{table:?}"));
                self.t.source.run(&table.creation());
                self.writers.add(&table);
                self.tables.push(table);
            }
            ResyncTable => {
                let name = self.random.choice([published.as_str(), &published, "account", "journal"]).unwrap();
                self.persist(&self.t.copy, &format!("SELECT receiver.resync('s', '{name}')"));
            }
            ResyncAll => drop(self.t.call("resync", "")),
            DamageAndRepair => {
                // A repair would hide what has gone wrong before.
                self.compare();
                self.damaged_by_hand.push(name);
                self.persist(
                    &self.t.copy,
                    &format!("UPDATE {local} SET body = 'damaged' WHERE id % 10 = 0 AND id < 150"),
                );
                self.persist(&self.t.copy, &format!("SELECT receiver.repair('s', '{published}')"));
            }
            Verify => {
                self.stop_refusing();
                self.catch_up();
                let differing = "SELECT * FROM receiver.verify('s') WHERE missing + extra + different > 0";
                assert_eq!(self.persist(&self.t.copy, differing), [""; 0]);
            }
            RefuseRows => {
                self.catch_up();
                self.persist(
                    &self.t.copy,
                    &format!("ALTER TABLE {local} ADD CONSTRAINT refuses CHECK (n <> 7) NOT VALID"),
                );
                self.refusing = Some(local);
            }
            // The writers' transactions lie between megabytes of log that is for nobody. The next fault strikes among the ranges.
            LongBacklog => {
                self.persist(&self.t.copy, "SELECT receiver.stop('s')");
                for _ in 0..self.random.usize(40..120) {
                    self.t
                        .source
                        .run("SELECT pg_logical_emit_message(false, 'filler', repeat('x', 150000)), pg_sleep(0.005)");
                }
                self.persist(&self.t.copy, "SELECT receiver.start('s')");
            }
            Silent(damage) => self.damage(damage),
            RollBackPreparedByHand => {
                for gid in self.t.copy.rows("SELECT gid FROM pg_prepared_xacts") {
                    // The worker may be first.
                    let _ = self.t.copy.try_rows(&format!("ROLLBACK PREPARED '{gid}'"));
                }
            }
        }
        format!("{operation:?}")
    }

    /// Removes the check, and applies what is parked.
    pub fn stop_refusing(&mut self) {
        let Some(table) = self.refusing.take() else { return };
        self.persist(&self.t.copy, &format!("ALTER TABLE {table} DROP CONSTRAINT refuses"));
        let _paused = self.writers.pause(&self.t.source);
        self.t.sync();
        self.persist(&self.t.copy, "SELECT receiver.retry_parked('s')");
        assert_eq!(self.t.copy.rows("SELECT lsn, error FROM receiver.parked LIMIT 3"), [""; 0]);
    }

    /// Tries again after the errors that the writers and the faults may rightly cause.
    pub fn persist(&self, db: &rig::Db, sql: &str) -> Vec<String> {
        let passing = [
            "deadlock detected",
            "again",
            "receiver.wait",
            "has no table",
            "was rewritten",
            "timeout",
            "lost the connection",
        ];
        let mut outcome = Ok(Vec::new());
        until(sql, || {
            outcome = db.try_rows(sql);
            !outcome.as_ref().is_err_and(|error| passing.iter().any(|words| error.contains(words)))
        });
        outcome.unwrap_or_else(|error| panic!("{sql}\n{error}"))
    }
}
