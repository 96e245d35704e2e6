//! The publisher's prepared transactions: what is stored of each, and the local transaction that is prepared for it.
//!
//! The stored changes stay until the publisher's outcome is applied. The local transaction sets `applied` too, so whoever
//! ends it, and whichever way, it is known what is left to apply. Rolling it back is always safe.
use super::origins::prefix;
use super::registry::Key;
use super::tables::{self, TableState};
use crate::error::{Error, Result};
use crate::pg::{spi, text, xact};
use crate::row::{Field, bytea, record};
use stream::Lsn;

/// How much of a source transaction the local one holds.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Extent {
    Whole,
    /// It will give way to the stored changes at the commit.
    Partial,
}

impl Extent {
    fn name(self) -> &'static str {
        if self == Extent::Whole { "whole" } else { "part" }
    }
}

impl Field for Extent {
    fn read(text: Option<String>) -> Result<Extent> {
        Ok(if text.as_deref() == Some(Extent::Whole.name()) { Extent::Whole } else { Extent::Partial })
    }
}

pub struct Header {
    pub xid: u32,
    pub gid: String,
    pub lsn: Lsn,
    /// Microseconds since 2000.
    pub time: i64,
    pub origin: Option<String>,
}

record! {
    pub struct Stored {
        pub gid: String,
        pub origin: Option<String>,
        /// What a local transaction has committed of it.
        pub applied: Option<Extent>,
        /// None of its tables has been copied or repaired since.
        pub has_same_tables: bool,
    }
}

impl Stored {
    /// Its origin, as the stream has it.
    pub fn upstream(&self) -> Option<Vec<u8>> {
        self.origin.as_deref().map(|origin| text::encode(origin).into_owned())
    }
}

/// Not the publisher's own, which two subscriptions, or a publisher on this server, would collide in.
pub fn local_gid(key: Key, xid: u32, extent: Extent) -> String {
    format!("{}{xid}{}", prefix(key), if extent == Extent::Partial { "_part" } else { "" })
}

/// False if it is stored already. It may then have come again with no changes.
pub fn is_new(subscription: i32, header: &Header) -> Result<bool> {
    let sql = "SELECT lsn FROM receiver.prepared_transaction WHERE (subscription, xid) = ($1::integer, $2::bigint)";
    match spi::one(sql, &[&subscription, &header.xid])?.value::<Option<Lsn>>()? {
        Some(lsn) if lsn == header.lsn => Ok(false),
        // `start_lsn` has passed over its end, and its ID has come round again.
        Some(_) => remove(subscription, header.xid).map(|()| true),
        None => Ok(true),
    }
}

macro_rules! version_of {
    ($tables:literal) => {
        concat!(
            "ARRAY(SELECT concat_ws(' ', id, generation, from_lsn) FROM receiver.table_state s
                   WHERE s.subscription = $1::integer AND remote_oid = ANY (",
            $tables,
            ") ORDER BY id)"
        )
    };
}

/// `tables` has the OIDs on the publisher of those that it changes.
pub fn insert(subscription: i32, header: &Header, tables: &Vec<u32>) -> Result {
    let sql = concat!(
        "INSERT INTO receiver.prepared_transaction (subscription, xid, gid, lsn, prepared_at, origin, tables, table_versions)
         VALUES ($1::integer, $2::bigint, $3, $4::pg_lsn, timestamptz '2000-01-01 00:00+00' + $5::bigint * interval '1 microsecond', $6, $7::bigint[], ",
        version_of!("$7::bigint[]"),
        ")"
    );
    spi::execute(sql, &[&subscription, &header.xid, &header.gid, &header.lsn, &header.time, &header.origin, tables])
}

pub fn add_chunk(subscription: i32, xid: u32, position: i64, messages: &[u8]) -> Result {
    let sql = "INSERT INTO receiver.prepared_change VALUES ($1::integer, $2::bigint, $3::bigint, $4::bytea)";
    spi::execute(sql, &[&subscription, &xid, &position, &bytea(messages)])
}

pub fn chunk(subscription: i32, xid: u32, position: i64) -> Result<Option<Vec<u8>>> {
    let sql = "SELECT position, messages FROM receiver.prepared_change WHERE (subscription, xid, position) = ($1::integer, $2::bigint, $3::bigint)";
    Ok(spi::blob(sql, &[&subscription, &xid, &position])?.map(|(_, messages)| messages))
}

/// What is prepared here for it. Any role can prepare a transaction of that name, but only a worker as the first superuser.
pub fn local_extent(key: Key, xid: u32) -> Result<Option<Extent>> {
    let sql = "SELECT CASE gid WHEN $1 THEN 'whole' ELSE 'part' END FROM pg_prepared_xact() WHERE gid IN ($1, $2) AND dbid = $3::oid AND ownerid = 10";
    spi::one(sql, &[&local_gid(key, xid, Extent::Whole), &local_gid(key, xid, Extent::Partial), &key.database])?.value()
}

pub fn find(subscription: i32, xid: u32) -> Result<Option<Stored>> {
    let sql = concat!(
        "SELECT gid, origin, applied, table_versions = ",
        version_of!("tables"),
        " FROM receiver.prepared_transaction WHERE (subscription, xid) = ($1::integer, $2::bigint)"
    );
    spi::one(sql, &[&subscription, &xid])?.found()
}

/// Those of its tables that have not been sent to be copied, or repaired, since it was stored.
pub fn unchanged_tables(subscription: i32, xid: u32) -> Result<Vec<TableState>> {
    let sql = "SELECT id FROM receiver.prepared_transaction p JOIN receiver.table_state s ON s.subscription = p.subscription
        WHERE (p.subscription, xid) = ($1::integer, $2::bigint) AND concat_ws(' ', id, generation, from_lsn) = ANY (table_versions)";
    spi::column(sql, &[&subscription, &xid])?.into_iter().filter_map(|id| tables::by_id(id).transpose()).collect()
}

/// Waits for a `repair` of its tables, which lets the stream go on before it commits.
pub fn await_leases(subscription: i32, xid: u32) -> Result {
    let sql = "SELECT FROM receiver.prepared_transaction p JOIN receiver.table_state s ON s.subscription = p.subscription AND remote_oid = ANY (tables)
        WHERE (p.subscription, xid) = ($1::integer, $2::bigint) AND s.state IN ('catching_up', 'ready') FOR SHARE OF s";
    spi::execute(sql, &[&subscription, &xid])
}

/// For the local transaction that is about to be prepared.
pub fn mark_applied(subscription: i32, xid: u32, extent: Extent) -> Result {
    let sql =
        "UPDATE receiver.prepared_transaction SET applied = $3 WHERE (subscription, xid) = ($1::integer, $2::bigint)";
    spi::execute(sql, &[&subscription, &xid, &extent.name()])
}

/// Says why it is not prepared here.
pub fn note_reason(subscription: i32, xid: u32, reason: &str) -> Result {
    let sql =
        "UPDATE receiver.prepared_transaction SET reason = $3 WHERE (subscription, xid) = ($1::integer, $2::bigint)";
    spi::execute(sql, &[&subscription, &xid, &reason])
}

pub fn remove(subscription: i32, xid: u32) -> Result {
    let sql =
        "WITH changes AS (DELETE FROM receiver.prepared_change WHERE (subscription, xid) = ($1::integer, $2::bigint))
        DELETE FROM receiver.prepared_transaction WHERE (subscription, xid) = ($1::integer, $2::bigint)";
    spi::execute(sql, &[&subscription, &xid])
}

/// For a new slot, which brings their changes again. None is prepared here.
pub fn remove_all(subscription: i32) -> Result {
    let sql = "WITH changes AS (DELETE FROM receiver.prepared_change WHERE subscription = $1::integer)
        DELETE FROM receiver.prepared_transaction WHERE subscription = $1::integer";
    spi::execute(sql, &[&subscription])
}

/// The publisher's names for those that are prepared here, as a list for a message.
pub fn listing(key: Key) -> Result<Option<String>> {
    let sql = "SELECT string_agg(quote_literal(p.gid), ', ' ORDER BY lsn) FROM receiver.prepared_transaction p
        JOIN pg_prepared_xacts x ON x.gid IN ($2 || xid, $2 || xid || '_part') WHERE subscription = $1::integer";
    crate::row::first(xact::with_fresh_snapshot(|| spi::read(sql, &[&key.id, &prefix(key)]))?).value()
}

/// The prepared transactions, anyone's, that these processes wait for, directly or behind others.
pub fn blocking(pids: &Vec<i32>) -> Result<Vec<String>> {
    let sql = "WITH RECURSIVE waiter (pid) AS (SELECT unnest($1::integer[]) UNION SELECT unnest(pg_blocking_pids(pid)) FROM waiter WHERE pid <> 0),
        lock AS MATERIALIZED (SELECT *, concat_ws(' ', locktype, database, relation, page, tuple, transactionid, classid, objid, objsubid) AS tag FROM pg_locks)
        SELECT DISTINCT gid FROM lock wanted JOIN lock held USING (tag) JOIN lock own ON own.virtualtransaction = held.virtualtransaction
        JOIN pg_prepared_xacts ON transaction = own.transactionid
        WHERE NOT wanted.granted AND wanted.pid IN (TABLE waiter) AND held.pid IS NULL AND 0 = ANY (pg_blocking_pids(wanted.pid)) ORDER BY gid";
    spi::column(sql, &[pids])
}

/// Rolls back those of these local transactions that are ours, in this database. Only in a background process, between transactions.
pub fn give_up(database: u32, gids: &[String], reason: &str) -> Result {
    let parse = |gid: &str| {
        let mut numbers = gid.strip_prefix(&format!("pg_receiver_{database}_"))?.split('_');
        Some((numbers.next()?.parse::<i32>().ok()?, numbers.next()?.parse::<u32>().ok()?))
    };
    let mut ended = Vec::new();
    for (gid, source) in gids.iter().filter_map(|gid| Some((gid, parse(gid)?))) {
        match xact::finish_prepared(gid, xact::Outcome::Rollback) {
            Err(error) if has_been_taken(&error) => {}
            outcome => outcome.map(|()| ended.push(source))?,
        }
    }
    // Not sooner: this may have to wait behind someone who waits for the next of them.
    let reason = format!("rolled back here, as {reason}");
    xact::transaction(|| match !ended.is_empty() && super::extension::is_installed()? {
        true => ended.iter().try_for_each(|&(subscription, xid)| note_reason(subscription, xid, &reason)),
        false => Ok(()),
    })
}

/// As `give_up`, for all those of a subscription.
pub fn give_up_all(key: Key, reason: &str) -> Result {
    let sql = "SELECT gid FROM pg_prepared_xacts WHERE starts_with(gid, $1) AND database = current_database()";
    let gids: Vec<String> = xact::transaction(|| spi::column(sql, &[&prefix(key)]))?;
    give_up(key.database, &gids, reason)
}

/// Whether another process has ended the local transaction, or is about to.
pub fn has_been_taken(error: &Error) -> bool {
    error.routine == "LockGXact"
}
