//! Accounts, and a journal with no key. Every state that the publisher has had is balanced, so every state that a
//! reader sees here has to be.
use fastrand::Rng;
use rig::Db;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

pub const TABLES: [&str; 2] = ["account", "journal"];

pub const SCHEMA: &str = "CREATE TABLE account (id int PRIMARY KEY, balance bigint NOT NULL);
    CREATE TABLE journal (account int REFERENCES account, amount int);
    INSERT INTO account SELECT generate_series(1, 50), 0;
    INSERT INTO journal VALUES (1, 0)";

/// Each table balances by itself. They agree with each other unless one is being copied.
const READING: &str = "SELECT accounts, a.total, j.total,
        a.weighted = j.weighted OR EXISTS (SELECT FROM receiver.table_state WHERE remote_name IN ('account', 'journal') AND state <> 'ready')
    FROM (SELECT count(*), sum(balance), sum(id * balance) FROM account) a (accounts, total, weighted),
         (SELECT sum(amount), sum(account * amount) FROM journal) j (total, weighted)";
const BALANCED: &str = "50|0|0|t";

pub fn transfer(random: &mut Rng) -> String {
    let from = random.u32(1..=25);
    let to = random.u32(26..=50);
    let amount = random.i32(-1000..1000);
    format!(
        "UPDATE account SET balance = balance - {amount} WHERE id = {from}; INSERT INTO journal VALUES ({from}, -({amount}));
         UPDATE account SET balance = balance + {amount} WHERE id = {to}; INSERT INTO journal VALUES ({to}, {amount});"
    )
}

/// Waits until so many more transfers have been committed there.
pub fn await_progress(db: &Db, transfers: u32) {
    let count = || db.try_rows("SELECT count(*) FROM journal").ok().and_then(|rows| rows[0].parse::<u32>().ok());
    let mut first = None;
    rig::until("the ledger has moved on", || {
        count().is_some_and(|now| now >= *first.get_or_insert(now) + 2 * transfers)
    });
}

#[derive(Default)]
struct Seen {
    conninfo: String,
    readings: usize,
    unbalanced: Vec<String>,
}

/// Reads the ledger until it is dropped.
pub struct Reader(Arc<Mutex<Seen>>);

impl Reader {
    pub fn start(copy: &Db) -> Reader {
        let reader = Reader(Arc::default());
        reader.move_to(copy);
        let db = copy.another();
        let seen = Arc::downgrade(&reader.0);
        std::thread::spawn(move || read(db, &seen));
        reader
    }

    pub fn move_to(&self, copy: &Db) {
        self.0.lock().unwrap().conninfo = copy.conninfo.clone();
    }

    pub fn readings(&self) -> usize {
        self.0.lock().unwrap().readings
    }

    pub fn require_balanced(&self) {
        let unbalanced = self.0.lock().unwrap().unbalanced.clone();
        assert!(
            unbalanced.is_empty(),
            "a reader has seen {:?} in place of {BALANCED}",
            &unbalanced[..unbalanced.len().min(5)]
        );
    }
}

fn read(mut db: Db, seen: &Weak<Mutex<Seen>>) {
    while let Some(seen) = seen.upgrade() {
        let reading = db.try_rows(READING).unwrap_or_default();
        let mut seen = seen.lock().unwrap();
        seen.readings += reading.len();
        seen.unbalanced.extend(reading.into_iter().filter(|row| row != BALANCED));
        if seen.conninfo != db.conninfo {
            db = Db::new(seen.conninfo.clone());
        }
        drop(seen);
        std::thread::sleep(Duration::from_millis(15));
    }
}
