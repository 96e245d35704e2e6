//! The sessions that write on the publisher. Any of their statements may fail, and the next goes on.
use super::ledger;
use super::tables::Table;
use crate::BIG;
use fastrand::Rng;
use rig::Db;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;

/// Keeps them from taking all the processor time.
const PACE: Duration = Duration::from_millis(4);

/// Each writer holds its lock for a whole transaction, and ends once this is dropped.
pub struct Writers(Vec<Arc<Mutex<Vec<String>>>>);

impl Writers {
    pub fn start(source: &Db, tables: &[Table], random: &mut Rng) -> Writers {
        let start = |number: usize| {
            let tables = Arc::new(Mutex::new(tables.iter().map(|table| table.name.clone()).collect()));
            let db = source.another();
            let random = random.fork();
            let shared = Arc::downgrade(&tables);
            std::thread::spawn(move || write(&db, &format!("writer {number}"), &shared, random));
            tables
        };
        Writers((0..2).map(start).collect())
    }

    pub fn add(&self, table: &Table) {
        self.0.iter().for_each(|tables| lock(tables).push(table.name.clone()));
    }

    /// Nothing is prepared meanwhile.
    pub fn pause(&self, source: &Db) -> Vec<MutexGuard<'_, Vec<String>>> {
        let guards = self.0.iter().map(|tables| lock(tables)).collect();
        for gid in source.rows("SELECT gid FROM pg_prepared_xacts") {
            source.run(&format!("COMMIT PREPARED '{gid}'"));
        }
        guards
    }
}

fn lock(tables: &Mutex<Vec<String>>) -> MutexGuard<'_, Vec<String>> {
    tables.lock().unwrap_or_else(PoisonError::into_inner)
}

fn write(db: &Db, gid: &str, tables: &Weak<Mutex<Vec<String>>>, mut random: Rng) {
    // A crash may have left one prepared.
    let mut may_be_prepared = false;
    while let Some(tables) = tables.upgrade() {
        std::thread::sleep(PACE);
        let tables = lock(&tables);
        let finish = format!("{} PREPARED '{gid}'", if random.u8(..4) == 0 { "ROLLBACK" } else { "COMMIT" });
        if may_be_prepared {
            may_be_prepared = db.try_rows(&finish).is_err_and(|error| !error.contains("does not exist"));
            continue;
        }
        // A transfer is never parked, so it has a transaction to itself.
        let work = match random.u8(..2) {
            0 => ledger::transfer(&mut random),
            _ => (0..random.u8(1..4)).map(|_| change(random.choice(&*tables).unwrap(), &mut random)).collect(),
        };
        let end = match random.u8(..10) {
            0 => "ROLLBACK".into(),
            1 | 2 => format!("PREPARE TRANSACTION '{gid}'"),
            _ => "COMMIT".into(),
        };
        may_be_prepared = end.starts_with("PREPARE");
        if db.try_rows(&format!("BEGIN; SET LOCAL lock_timeout = '300ms'; {work} {end}")).is_err() {
            let _ = db.try_rows("ROLLBACK");
        } else if may_be_prepared {
            std::thread::sleep(PACE * random.u32(..8));
            may_be_prepared = db.try_rows(&finish).is_err();
        }
    }
}

fn change(table: &str, random: &mut Rng) -> String {
    let id = random.u32(1..300);
    let other = random.u32(1..300);
    let n = random.u32(..40);
    let insert = |ids: String| {
        format!("INSERT INTO {table} (id, n, secret) SELECT {ids}, {n}, 's{other}' ON CONFLICT DO NOTHING;")
    };
    match random.u32(..200) {
        0 => format!("TRUNCATE {table}; {}", insert("generate_series(1, 100)".into())),
        // Large enough to be streamed, and short of the most rows that a copy may park.
        1 => format!("DELETE FROM {table} WHERE id > 1000; {}", insert("generate_series(1001, 1600)".into())),
        2 => format!("SAVEPOINT a; {} ROLLBACK TO a;", insert("generate_series(2001, 2600)".into())),
        3..10 => format!("DELETE FROM {table} WHERE id > 1000;"),
        10..20 => format!("UPDATE {table} SET body = {BIG} || {n} WHERE id = {id};"),
        20..40 => format!("UPDATE {table} SET id = {other} WHERE id = {id};"),
        // In a table with no key, this takes one of several rows that may be equal.
        40..80 => {
            format!("DELETE FROM {table} WHERE id = {id} AND ctid = (SELECT max(ctid) FROM {table} WHERE id = {id});")
        }
        80..130 => insert(id.to_string()),
        _ => format!("UPDATE {table} SET n = {n}, secret = 's{other}' WHERE id BETWEEN {id} AND {id} + 2;"),
    }
}
