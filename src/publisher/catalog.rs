//! Questions to the publisher, in SQL.
use crate::catalog::shapes::Column;
use crate::catalog::tables::Membership;
use crate::error::{Error, Kind, Result};
use crate::pg::libpq::Connection;
use crate::pg::text::{Name, literal};
use crate::row::{Row, list, record};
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
}

/// Statements that plan a query of each table, inside a transaction. The planner reads the functions of a table's
/// indexes once, and those may name others without their schemas. So that once has a search path.
pub fn planning(tables: &[&Published]) -> String {
    let widen = "SELECT set_config('search_path', concat_ws(', ', (SELECT string_agg(substr(setting, 13), ', ') FROM pg_db_role_setting, unnest(setconfig) setting
            WHERE starts_with(setting, 'search_path=') AND setdatabase = (SELECT oid FROM pg_database WHERE datname = current_database())),
        'public', @schemas@, (SELECT string_agg(extnamespace::regnamespace::text, ', ') FROM pg_extension WHERE extnamespace <> 11)), true);";
    let schemas = literal(&list(tables, |table| crate::pg::text::quoted(&table.name.schema)));
    let queries: String = tables.iter().map(|table| format!("SELECT FROM {} LIMIT 0;", table.name.quoted())).collect();
    format!("{} {queries} SET LOCAL search_path = '';", widen.replace("@schemas@", &schemas))
}

/// Statements that lock these tables for the rest of a snapshot's transaction, and check that the snapshot can still read
/// them. TRUNCATE and the ALTER TABLEs that rewrite would otherwise make one look empty. [`require_pinned`] takes the answer.
pub fn pinning(tables: &[&Published]) -> String {
    let locks = planning(tables);
    let row = |(at, table): (usize, &&Published)| {
        format!("({at}, {}, {}::oid, {})", literal(&table.name.quoted()), table.oid, table.partitioned)
    };
    format!(
        "{locks} SELECT name::regclass = id AND NOT (is_partitioned AND EXISTS (SELECT FROM pg_inherits WHERE inhparent = id AND inhrelid <> ALL (tree)))
            AND (SELECT bool_and(pg_relation_filenode(oid) IS NOT DISTINCT FROM nullif(relfilenode, 0)) FROM pg_class WHERE oid = ANY (tree))
         FROM (VALUES {}) t (n, name, id, is_partitioned), LATERAL (SELECT ARRAY(SELECT relid::oid FROM pg_partition_tree(id)) || id) p (tree)
         ORDER BY n",
        list(tables.iter().enumerate(), row)
    )
}

pub fn require_pinned(tables: &[&Published], answer: Result<Vec<Row>>) -> Result {
    let rows = answer.or_else(|error| if error.code == "42P01" { Ok(Vec::new()) } else { Err(error) })?;
    let Some(at) = (0..tables.len()).find(|&at| !rows.get(at).is_some_and(Row::flag)) else { return Ok(()) };
    let message =
        format!("table {} was rewritten or altered on the publisher while it was being read", tables[at].name);
    Err(Error::coded(Kind::Publisher, "40001", message))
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
        literal(name)
    );
    connection.one(&sql, &[])?.found()
}

pub(super) const FLUSHED: &str =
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
