//! Questions to the publisher, in SQL.
use crate::catalog::column_history::Column;
use crate::catalog::tables::{Membership, TableState};
use crate::error::{Error, Kind, Result};
use crate::pg::libpq::Connection;
use crate::pg::text::{Name, literal};
use crate::row::{Row, list, record};
use crate::sqlstate;
use serde::{Deserialize, Serialize};
use stream::Lsn;

/// Opens a WITH list that has `published` and `announced`, for the publications in `$1`.
pub const PUBLISHED: &str = include_str!("../../sql/publisher/published.sql");

/// Stands in the catalogs' place for the publication that `clone` would make.
const IMAGINED: &str = "WITH RECURSIVE pg_publication AS (
        SELECT p.*, '0'::xid AS xmin FROM jsonb_populate_record(NULL::pg_catalog.pg_publication, '{\"oid\": 1, \"pubname\": \"clone\", \"puballtables\": false,
            \"pubinsert\": true, \"pubupdate\": true, \"pubdelete\": true, \"pubtruncate\": true, \"pubviaroot\": false}') p
    ), pg_publication_rel AS NOT MATERIALIZED (
        SELECT c.oid, 1::oid AS prpubid, c.oid AS prrelid FROM pg_class c WHERE c.oid >= 16384 AND relkind IN ('r', 'p') AND (pg_has_role(relowner, 'USAGE')
            OR NOT EXISTS (SELECT FROM pg_depend WHERE classid = c.tableoid AND objid = c.oid AND deptype = 'e'))
    ),";

/// As [`PUBLISHED`], for a publication `clone` that is not there.
pub fn as_if_cloned() -> String {
    PUBLISHED.replacen("WITH RECURSIVE", IMAGINED, 1)
}

/// Past this many tables, narrowing [`PUBLISHED`] to them gains little.
pub const MOST_SCOPED: usize = 200;

/// As [`PUBLISHED`], for only the tables that a query gives and those above them, which it adds as `scope`.
pub fn scoped(tables: &str) -> String {
    let narrow = |sql: String, column: &str| {
        sql.replace(&format!("/*scope {column}*/"), &format!("AND {column} = ANY (ARRAY(TABLE scope))"))
    };
    let narrowed = ["c.oid", "member.objid", "prrelid", "inhrelid"].into_iter().fold(PUBLISHED.into(), narrow);
    format!(
        "{narrowed}, scope (oid) AS ({tables} UNION SELECT unnest(ARRAY(SELECT inhparent FROM pg_inherits WHERE inhrelid = scope.oid)) FROM scope)"
    )
}

/// Follows [`PUBLISHED`], and adds `compared`.
pub const COMPARED: &str = include_str!("../../sql/publisher/compared.sql");

pub const SCHEMA_VERSION: &str = include_str!("../../sql/publisher/schema_version.sql");
pub const REST_VERSION: &str = include_str!("../../sql/publisher/rest_version.sql");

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
    /// It and its partitions, but no table that inherits from it.
    pub fn relation(&self) -> String {
        format!("{}{}", if self.partitioned { "" } else { "ONLY " }, self.name.quoted())
    }

    /// What follows FROM to read its published rows, up to a point where `AND …` may be added.
    pub fn rows(&self) -> String {
        format!("{} WHERE ({})", self.relation(), self.membership.filter.as_deref().unwrap_or("true"))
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

/// An expression for the search path under which a table in `schemas` is first planned. The planner reads the functions
/// of a table's indexes once, and those may name others without their schemas.
pub fn planning_path(schemas: &str) -> String {
    format!(
        "concat_ws(', ', (SELECT string_agg(substr(setting, 13), ', ') FROM pg_db_role_setting, unnest(setconfig) setting
            WHERE starts_with(setting, 'search_path=') AND setdatabase = (SELECT oid FROM pg_database WHERE datname = current_database())),
        'public', nullif({}, ''), (SELECT string_agg(extnamespace::regnamespace::text, ', ') FROM pg_extension WHERE extnamespace <> 11))",
        literal(schemas)
    )
}

/// Statements that plan a query of each table, and so lock it, inside a transaction.
pub(super) fn planning(tables: &[&Published]) -> String {
    let path = planning_path(&list(tables, |table| crate::pg::text::quoted(&table.name.schema)));
    let queries: String = tables.iter().map(|table| format!("SELECT FROM {} LIMIT 0;", table.relation())).collect();
    format!("SELECT set_config('search_path', {path}, true); {queries} SET LOCAL search_path = '';")
}

/// A query of whether a snapshot can still read these tables, which are locked. TRUNCATE and the ALTER TABLEs that
/// rewrite would otherwise make one look empty, and a query finds its columns by the names that they have now. [`require_pinned`] takes the answer.
pub(super) fn still_readable(tables: &[&Published]) -> String {
    let row = |(at, table): (usize, &&Published)| {
        format!("({at}, {}, {}::oid, {})", literal(&table.name.quoted()), table.oid, table.partitioned)
    };
    format!(
        "SELECT name::regclass = id AND NOT (is_partitioned AND EXISTS (SELECT FROM pg_inherits WHERE inhparent = id AND inhrelid <> ALL (tree)))
            AND (SELECT bool_and(pg_relation_filenode(oid) IS NOT DISTINCT FROM nullif(relfilenode, 0)) FROM pg_class WHERE oid = ANY (tree))
            AND NOT EXISTS (SELECT FROM pg_attribute, pg_identify_object_as_address('pg_class'::regclass, id, attnum) now
                            WHERE attrelid = id AND attnum > 0 AND NOT attisdropped AND xmax <> '0' AND object_names[3] IS DISTINCT FROM attname::text)
         FROM (VALUES {}) t (n, name, id, is_partitioned), LATERAL (SELECT ARRAY(SELECT relid::oid FROM pg_partition_tree(id)) || id) p (tree)
         ORDER BY n",
        list(tables.iter().enumerate(), row)
    )
}

pub fn require_pinned(tables: &[&Published], answer: Result<Vec<Row>>) -> Result {
    let rows =
        answer.or_else(|error| if error.code == sqlstate::UNDEFINED_TABLE { Ok(Vec::new()) } else { Err(error) })?;
    let Some(at) = (0..tables.len()).find(|&at| !rows.get(at).is_some_and(Row::flag)) else { return Ok(()) };
    let message =
        format!("table {} was rewritten or altered on the publisher while it was being read", tables[at].name);
    Err(Error::coded(Kind::Publisher, sqlstate::SERIALIZATION_FAILURE, message))
}

pub fn published(connection: &mut Connection, publications: &Vec<String>) -> Result<Vec<Published>> {
    let rows =
        connection.query(&format!("{PUBLISHED} SELECT description FROM announced ORDER BY oid"), &[publications])?;
    rows.iter().map(|row| row.json()).collect()
}

/// Those that have the names of these tables.
pub fn published_among(
    connection: &mut Connection,
    publications: &Vec<String>,
    tables: &[TableState],
) -> Result<Vec<Published>> {
    let sql = format!(
        "{}, given AS (SELECT (SELECT c.oid FROM pg_class c WHERE relname = name AND relnamespace = (SELECT oid FROM pg_namespace WHERE nspname = schema))
                       FROM unnest($2::name[], $3::name[]) given (schema, name))
         SELECT description FROM announced WHERE oid = ANY (ARRAY(TABLE given))",
        if tables.len() <= MOST_SCOPED { scoped("TABLE given") } else { PUBLISHED.into() }
    );
    let (schemas, names): (Vec<&String>, Vec<&String>) =
        tables.iter().map(|table| (&table.remote.schema, &table.remote.name)).unzip();
    connection.query(&sql, &[publications, &schemas, &names])?.iter().map(Row::json).collect()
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
        sqlstate::UNDEFINED_OBJECT,
        format!("publication \"{name}\" does not exist in database \"{database}\" of the publisher"),
    )
    .hint(format!("Run CREATE PUBLICATION {} FOR ALL TABLES there{others}.", crate::pg::text::ident(&name))))
}

record! {
    pub struct Slot {
        pub plugin: String,
        pub confirmed: Lsn,
        /// Why it has been invalidated, in the server's word.
        pub lost_for: Option<String>,
        pub is_active: bool,
        pub is_in_this_database: bool,
        /// `None` before version 17.
        pub failover: Option<bool>,
    }
}

pub fn slot(connection: &mut Connection, name: &str) -> Result<Option<Slot>> {
    // No parameter, so that a walsender can answer too.
    let sql = format!(
        "SELECT plugin, confirmed_flush_lsn,
             coalesce(fields->>'invalidation_reason', CASE WHEN fields->>'conflicting' = 'true' THEN 'conflicting' WHEN wal_status = 'lost' THEN 'wal_removed' END),
             active, database = current_database(), (fields->'failover')::boolean
         FROM pg_replication_slots s, to_jsonb(s) fields WHERE slot_name = {}",
        literal(name)
    );
    connection.one(&sql, &[])?.found()
}
