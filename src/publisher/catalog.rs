//! Questions to the publisher, in SQL.
use crate::catalog::shapes::Column;
use crate::catalog::tables::Membership;
use crate::error::{Error, Kind, Result};
use crate::pg::libpq::Connection;
use crate::pg::text::Name;
use crate::row::{list, record};
use serde::{Deserialize, Serialize};
use stream::Lsn;

/// Opens a WITH list that has `published` and `announced`, for the publications in `$1`.
pub const PUBLISHED: &str = include_str!("../../sql/publisher/published.sql");

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Published {
    pub oid: u32,
    pub name: Name,
    pub partitioned: bool,
    /// As `pg_class.relreplident`.
    pub identity: char,
    pub membership: Membership,
    pub storage: String,
    pub columns: Vec<Column>,
}

impl Published {
    /// What follows FROM to read its published rows, up to a point where `AND …` may be added.
    pub fn rows(&self) -> String {
        let only = if self.partitioned { "" } else { "ONLY " };
        format!("{only}{} WHERE ({})", self.name.quoted(), self.membership.filter.as_deref().unwrap_or("true"))
    }

    pub fn column_list(&self) -> String {
        list(&self.columns, |column| crate::pg::text::quoted(&column.name))
    }

    /// The columns of a unique key; none under `REPLICA IDENTITY FULL`, or if only part of it is sent.
    pub fn key(&self) -> Vec<&Column> {
        let is_unique = self.identity != 'f' && self.membership.partial_key.is_none();
        self.columns.iter().filter(|column| column.key && is_unique).collect()
    }

    /// Locks the table for the rest of a snapshot's transaction, and checks that the snapshot can still read it.
    /// TRUNCATE and the ALTER TABLEs that rewrite would otherwise make it look empty.
    pub fn pin(&self, reader: &mut Connection) -> Result {
        let (name, oid) = (self.name.quoted(), self.oid);
        let sql = format!(
            "SELECT FROM {name} LIMIT 0;
             SELECT {}::regclass = {oid} AND bool_and(pg_relation_filenode(oid) IS NOT DISTINCT FROM nullif(relfilenode, 0))
                    AND (SELECT array_agg(inhrelid) FROM pg_inherits WHERE inhparent = {oid} AND {partitioned}
                         AND inhrelid NOT IN (SELECT relid FROM pg_partition_tree({oid}))) IS NULL
             FROM pg_class WHERE oid = ANY (ARRAY(SELECT relid::oid FROM pg_partition_tree({oid})) || {oid}::oid)",
            crate::pg::text::literal(&name),
            partitioned = self.partitioned,
        );
        match reader.one(&sql, &[]) {
            Ok(row) if row.flag() => Ok(()),
            Err(error) if error.code != "42P01" => Err(error),
            _ => Err(self.changed_meanwhile()),
        }
    }

    pub fn changed_meanwhile(&self) -> Error {
        Error::coded(
            Kind::Publisher,
            "40001",
            format!("table {} was rewritten or altered on the publisher while it was being read", self.name),
        )
    }
}

pub fn published(connection: &mut Connection, publications: &Vec<String>) -> Result<Vec<Published>> {
    let rows =
        connection.query(&format!("{PUBLISHED} SELECT description FROM announced ORDER BY oid"), &[publications])?;
    rows.iter().map(|row| row.json()).collect()
}

pub fn require_publications(connection: &mut Connection, publications: &Vec<String>) -> Result {
    let sql = "SELECT name, (SELECT string_agg(quote_ident(pubname), ', ' ORDER BY pubname) FROM pg_publication), current_database()
        FROM unnest($1::text[]) name WHERE name NOT IN (SELECT pubname::text FROM pg_publication)";
    record! { struct Missing { name: String, others: Option<String>, database: String } }
    let Some(Missing { name, others, database }) = connection.one(sql, &[publications])?.found()? else {
        return Ok(());
    };
    let others = others.map(|others| format!(", or name one that it has: {others}")).unwrap_or_default();
    Err(Error::coded(
        Kind::Setup,
        "42704",
        format!("publication \"{name}\" does not exist in database \"{database}\" of the publisher"),
    )
    .hint(format!("Run CREATE PUBLICATION {} FOR ALL TABLES there{others}.", crate::pg::text::ident(&name))))
}

record! {
    pub struct Slot {
        pub plugin: String,
        pub confirmed: Lsn,
        pub is_lost: bool,
        pub is_in_this_database: bool,
        /// `None` before version 17.
        pub failover: Option<bool>,
    }
}

pub fn slot(connection: &mut Connection, name: &str) -> Result<Option<Slot>> {
    // No parameter, so that a walsender can answer too.
    let sql = format!(
        "SELECT plugin, confirmed_flush_lsn, to_jsonb(s)->>'wal_status' = 'lost', database = current_database(), (to_jsonb(s)->'failover')::boolean
         FROM pg_replication_slots s WHERE slot_name = {}",
        crate::pg::text::literal(name)
    );
    connection.one(&sql, &[])?.found()
}

const FLUSHED: &str =
    "SELECT CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn() ELSE pg_current_wal_flush_lsn() END";

/// How far the publisher's log is on disk, and so can be sent.
pub fn flushed_position(connection: &mut Connection) -> Result<Lsn> {
    connection.one(FLUSHED, &[])?.value()
}

/// A position after every commit so far, that the stream is sure to reach.
pub async fn current_position(connection: &mut Connection) -> Result<Lsn> {
    let sql = "SELECT CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn()
        ELSE (SELECT lsn FROM pg_current_wal_insert_lsn() lsn WHERE lsn <= pg_current_wal_flush_lsn()) END";
    if let Some(lsn) = connection.ask(sql, &[]).await?.value::<Option<Lsn>>()? {
        return Ok(lsn);
    }
    // An asynchronous commit may be unflushed, and nothing need flush it soon. Committing an empty message does.
    match connection.ask("SELECT pg_logical_emit_message(true, 'pg_receiver', '')", &[]).await {
        Err(error) if error.code == "42501" => connection.ask(FLUSHED, &[]).await?.value(),
        answer => answer?.value(),
    }
}
