//! A connection that reads the publisher under one snapshot, in one short transaction after another.
//!
//! Each gives up its locks before the next asks for any, so that we never hold one table while we wait for another.
use super::Publisher;
use super::catalog::{self, Published};
use super::definers::{Definers, Fetch, Relation};
use super::replication::Snapshot;
use super::throttle::Throttle;
use crate::catalog::subscription::Subscription;
use crate::error::Result;
use crate::pg::libpq::Connection;
use crate::pg::text::{literal, quoted};
use crate::row::Row;
use crate::sqlstate;

pub struct Reader {
    pub connection: Connection,
    pub throttle: Throttle,
    definers: Definers,
    /// The statements that begin a transaction.
    begin: String,
}

impl Reader {
    /// Until it is given a snapshot, each transaction is of now.
    pub fn open(publisher: &Publisher) -> Result<Reader> {
        let mut connection = publisher.sql()?;
        connection.expects_long_commands = true;
        let definers = Definers::load(&mut connection)?;
        Ok(Reader {
            connection,
            throttle: Throttle::default(),
            definers,
            begin: "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY".into(),
        })
    }

    /// As `open`, and keeps to `copy_rate`.
    pub fn for_copy(subscription: &Subscription) -> Result<Reader> {
        Ok(Reader { throttle: Throttle::of(subscription), ..Reader::open(&Publisher::of(subscription)?)? })
    }

    pub fn at(mut self, snapshot: &Snapshot) -> Reader {
        self.begin += &format!("; SET TRANSACTION SNAPSHOT {}", literal(&snapshot.name));
        self
    }

    /// Adds a statement to the start of each transaction.
    pub fn with(mut self, setting: &str) -> Reader {
        self.begin += &format!("; {setting}");
        self
    }

    /// Ends the open transaction, if there is one.
    pub fn rest(&mut self) -> Result {
        if self.connection.is_in_transaction() {
            self.connection.query("ROLLBACK", &[])?;
        }
        Ok(())
    }

    /// Runs `work` in a transaction of its own, and again if it has not got a lock on either server. It has the reader to pin and query.
    pub fn in_transaction<T>(&mut self, mut work: impl FnMut(&mut Reader) -> Result<T>) -> Result<T> {
        let deadline = std::time::Instant::now() + crate::settings::timeout();
        let may_retry = |reader: &Reader| reader.connection.retries_locks && std::time::Instant::now() < deadline;
        loop {
            self.rest()?;
            self.connection.query(&self.begin, &[])?;
            match work(self) {
                Err(error) if error.code == sqlstate::LOCK_NOT_AVAILABLE && may_retry(self) => {}
                outcome => return self.rest().and(outcome),
            }
        }
    }

    /// Runs `work` in a transaction of its own, and again if it has not got a lock.
    pub fn read<T>(&mut self, mut work: impl FnMut(&mut Connection) -> Result<T>) -> Result<T> {
        self.rest()?;
        let value = self
            .connection
            .until_unlocked(|connection| connection.query(&self.begin, &[]).and_then(|_| work(connection)))?;
        self.rest().map(|()| value)
    }

    /// Whether the table's queries have to go by [`Reader::query`] and [`Reader::open_cursor`].
    pub fn needs_definer(&self, table: &Published) -> bool {
        self.definers.covers(table.oid)
    }

    /// The statements of [`Reader::pin`], whose answer is for [`catalog::require_pinned`].
    pub fn pinning(&self, tables: &[&Published]) -> String {
        let (guarded, plain): (Vec<&Published>, Vec<&Published>) =
            tables.iter().partition(|table| self.needs_definer(table));
        let lock = |table: &&Published| format!("LOCK {} IN ACCESS SHARE MODE;", table.relation());
        let locks: String = guarded.iter().map(lock).collect();
        format!("{}; {locks} {} {}", self.begin, catalog::planning(&plain), catalog::still_readable(tables))
    }

    /// Begins a transaction in which these tables are locked, and are known to be as the snapshot has them.
    pub fn pin(&mut self, tables: &[&Published]) -> Result {
        let mut end = if self.connection.is_in_transaction() { "ROLLBACK; " } else { "" };
        let pinning = self.pinning(tables);
        let pin = |connection: &mut Connection| {
            connection.send(&format!("{}{pinning}", std::mem::take(&mut end)), &[])?;
            connection.rows()
        };
        catalog::require_pinned(tables, self.connection.until_unlocked(pin))
    }

    /// Of a table that is pinned.
    pub fn query(&mut self, table: &Published, query: &str) -> Result<Vec<Row>> {
        let relation = Relation { oid: table.oid, name: &table.relation(), schema: &quoted(&table.name.schema) };
        self.definers.query(&mut self.connection, relation, query)
    }

    /// As `query`, and returns the first `count` rows. [`Reader::fetch`] has the rest.
    pub fn open_cursor(&mut self, table: &Published, query: &str, count: usize) -> Result<Vec<Row>> {
        let relation = Relation { oid: table.oid, name: &table.relation(), schema: &quoted(&table.name.schema) };
        self.definers.open(&mut self.connection, relation, query, Fetch::Rows(count)).inspect(|rows| self.count(rows))
    }

    pub fn fetch(&mut self, count: usize) -> Result<Vec<Row>> {
        self.connection.query(&Fetch::Rows(count).statement(), &[]).inspect(|rows| self.count(rows))
    }

    fn count(&mut self, rows: &[Row]) {
        self.throttle.count(rows.iter().flat_map(|row| row.0.iter().flatten()).map(String::len).sum())
    }

    /// Hands all the rows of a query to `take`, `count` at a time.
    pub fn each(
        &mut self,
        table: &Published,
        query: &str,
        count: usize,
        mut take: impl FnMut(&[Row]) -> Result,
    ) -> Result {
        let mut rows = self.open_cursor(table, query, count)?;
        loop {
            take(&rows)?;
            if rows.len() < count {
                return Ok(());
            }
            rows = self.fetch(count)?;
        }
    }
}
