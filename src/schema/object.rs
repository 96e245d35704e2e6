//! An object on the publisher, as `sql/publisher/objects.sql` describes it, and the store of those last seen.
use crate::catalog::subscription::Subscription;
use crate::error::Result;
use crate::pg::libpq::Connection;
use crate::pg::spi;
use crate::pg::text::Name;
use crate::publisher::catalog::{PUBLISHED, Published};
use serde::{Deserialize, Serialize};
use std::collections::HashSet;
use stream::Lsn;

/// In the order in which they can be created, but that types and functions may need each other.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    #[default]
    Schema,
    Extension,
    Collation,
    Enum,
    Range,
    Domain,
    Composite,
    Sequence,
    Function,
    DomainCheck,
    Table,
    Check,
    /// A primary key, unique or exclusion constraint.
    Key,
    Index,
    ForeignKey,
}

impl Kind {
    pub fn is_part_of_table(self) -> bool {
        self > Kind::Table
    }

    /// As ALTER and DROP name it.
    pub fn word(self) -> &'static str {
        match self {
            Kind::Schema => "SCHEMA",
            Kind::Extension => "EXTENSION",
            Kind::Collation => "COLLATION",
            Kind::Enum | Kind::Range | Kind::Composite => "TYPE",
            Kind::Domain => "DOMAIN",
            Kind::Sequence => "SEQUENCE",
            Kind::Function => "FUNCTION",
            Kind::Table => "TABLE",
            Kind::Index => "INDEX",
            Kind::DomainCheck | Kind::Check | Kind::Key | Kind::ForeignKey => "CONSTRAINT",
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Attribute {
    pub number: i32,
    pub name: String,
    /// With its collation.
    #[serde(rename = "type")]
    pub type_name: String,
    pub type_oid: u32,
    pub not_null: bool,
    /// From version 18, NOT NULL is a constraint with a name.
    pub not_null_name: Option<String>,
    pub inherited: bool,
    pub default: Option<String>,
    pub generated: Option<String>,
    pub identity: Option<String>,
    /// The options of an identity's sequence.
    pub sequence: Option<String>,
    pub storage: Option<String>,
    /// What rows older than the column read as: an array of that one value.
    pub missing: Option<String>,
}

impl Attribute {
    /// Without its collation.
    pub fn plain_type(&self) -> &str {
        self.type_name.split(" COLLATE ").next().unwrap_or_default()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Object {
    /// Its catalog and OID, which outlast a rename.
    pub key: String,
    pub oid: u32,
    pub kind: Kind,
    pub name: Name,
    /// `None` for a superuser.
    pub owner: Option<String>,
    /// It was asked for, rather than needed by something that was.
    pub asked: bool,
    pub comment: Option<String>,
    /// What follows the name in the statement that creates it; a table's storage options.
    pub definition: String,
    /// The table that it is, or belongs to.
    pub table: Option<Name>,
    pub table_oid: u32,
    /// The published table whose changes include that table's; 0 for a partitioned table above published ones.
    pub under: u32,
    /// How many partitioned tables are above that table.
    pub depth: u32,

    pub columns: Vec<Attribute>,
    pub published: Option<Published>,
    pub partition_key: Option<String>,
    pub bound: Option<String>,
    pub parents: Vec<Name>,
    pub partitions: Vec<u32>,
    pub identity: Option<String>,

    pub unique: bool,
    pub is_identity: bool,
    pub not_valid: bool,
    /// The partitioned index that it is a partition of.
    pub inherits: Option<String>,
    pub domain: Option<String>,

    pub labels: Vec<(u32, String)>,
    pub default: Option<String>,
    pub not_null: bool,
    pub arguments: String,
    pub owned_by: Option<String>,
}

impl Object {
    /// The columns that the subscriber has: all, unless a column list leaves some out.
    pub fn replicated_columns(&self) -> impl Iterator<Item = &Attribute> {
        let is_whole = !self.has_column_list();
        self.columns.iter().filter(move |column| is_whole || self.sends(column))
    }

    pub fn sends(&self, column: &Attribute) -> bool {
        self.published.as_ref().is_some_and(|table| table.columns.iter().any(|sent| sent.name == column.name))
    }

    pub fn has_column_list(&self) -> bool {
        self.published.is_some() && self.columns.iter().any(|column| column.generated.is_none() && !self.sends(column))
    }
}

pub fn table_key(oid: u32) -> String {
    format!("pg_class:{oid}")
}

/// A query of `$1`, the publications, and `$2`, the keys of objects.
pub fn describing_query() -> String {
    format!("{PUBLISHED}{} SELECT list FROM objects", include_str!("../../sql/publisher/objects.sql"))
}

/// These objects and all that they need.
pub fn describe(connection: &mut Connection, subscription: &Subscription, keys: &Vec<String>) -> Result<Vec<Object>> {
    if keys.is_empty() {
        Ok(Vec::new())
    } else {
        connection.one(&describing_query(), &[&subscription.publications, keys])?.json(0)
    }
}

/// What an object that is not created yet waits for.
#[derive(Clone, Copy)]
pub enum Awaits {
    Nothing,
    /// The rows of the published table with this OID.
    Rows(u32),
    AllTables,
}

impl Awaits {
    fn number(self) -> i64 {
        match self {
            Awaits::Nothing => -1,
            Awaits::Rows(table) => table.into(),
            Awaits::AllTables => 0,
        }
    }
}

pub struct Store(pub i32);

impl Store {
    pub fn get(&self, key: &str) -> Result<Option<(Lsn, Object)>> {
        let row = spi::one(
            "SELECT lsn, definition FROM receiver.remote_object WHERE subscription = $1::integer AND key = $2",
            &[&self.0, &key],
        )?;
        Ok(Some(row.lsn(0)?).zip(row.json::<Option<Object>>(1)?))
    }

    /// An object that is pending stays so. A newer description is kept.
    pub fn put(&self, object: &Object, lsn: Lsn, awaits: Option<Awaits>) -> Result {
        let sql = "INSERT INTO receiver.remote_object AS o VALUES ($1::integer, $2, $3::pg_lsn, $4::jsonb, $5::bigint)
            ON CONFLICT (subscription, key) DO UPDATE
            SET lsn = excluded.lsn, definition = excluded.definition, pending_for = coalesce(excluded.pending_for, o.pending_for) WHERE o.lsn <= excluded.lsn";
        spi::execute(sql, &[&self.0, &object.key, &lsn, &serde_json::to_value(object)?, &awaits.map(Awaits::number)])
    }

    pub fn pending(&self, awaits: Awaits) -> Result<Vec<Object>> {
        let sql = "SELECT definition FROM receiver.remote_object WHERE subscription = $1::integer AND pending_for = $2::bigint";
        spi::query(sql, &[&self.0, &awaits.number()])?.iter().map(|row| row.json(0)).collect()
    }

    /// The indexes and constraints of a table.
    pub fn parts_of(&self, table: u32) -> Result<Vec<Object>> {
        let sql = "SELECT definition FROM receiver.remote_object WHERE subscription = $1::integer AND definition->'table_oid' = $2::jsonb";
        let all: Result<Vec<Object>> = spi::query(sql, &[&self.0, &table])?.iter().map(|row| row.json(0)).collect();
        Ok(all?.into_iter().filter(|object| object.kind.is_part_of_table()).collect())
    }

    /// REINDEX CONCURRENTLY gives an index another OID without a word, and then only its name finds it.
    pub fn index_keys(&self, name: &Name) -> Result<Vec<String>> {
        let sql = "SELECT key FROM receiver.remote_object WHERE subscription = $1::integer AND definition->>'kind' = 'index' AND definition->'name' = $2::jsonb";
        Ok(spi::query(sql, &[&self.0, &serde_json::to_value(name)?])?.iter().map(|row| row.text(0).into()).collect())
    }

    pub fn set_pending(&self, key: &str, awaits: Option<Awaits>) -> Result {
        let sql =
            "UPDATE receiver.remote_object SET pending_for = $3::bigint WHERE subscription = $1::integer AND key = $2";
        spi::execute(sql, &[&self.0, &key, &awaits.map(Awaits::number)])
    }

    pub fn forget(&self, key: &str) -> Result {
        spi::execute(
            "DELETE FROM receiver.remote_object WHERE subscription = $1::integer AND key = $2",
            &[&self.0, &key],
        )
    }

    /// The tables that a subscription created, and had not given their indexes when it was removed.
    pub fn abandoned_tables(&self) -> Result<HashSet<Name>> {
        let sql = "SELECT DISTINCT definition->'table' FROM receiver.remote_object
            WHERE pending_for >= 0 AND subscription NOT IN (SELECT id FROM receiver.subscription)";
        spi::query(sql, &[])?.iter().map(|row| row.json(0)).collect()
    }

    pub fn forget_abandoned(&self, table: &Name) -> Result {
        let sql = "DELETE FROM receiver.remote_object WHERE pending_for >= 0 AND definition->'table' = $1::jsonb
            AND subscription NOT IN (SELECT id FROM receiver.subscription)";
        spi::execute(sql, &[&serde_json::to_value(table)?])
    }

    /// For the indexes and constraints that are not made yet: its own, and the foreign keys that refer to it.
    pub fn rename_table(&self, old: &Name, new: &Name) -> Result {
        let sql = "UPDATE receiver.remote_object
            SET definition = definition || jsonb_build_object(
                'table', CASE definition->'table' WHEN $2::jsonb THEN $3::jsonb ELSE definition->'table' END,
                'definition', replace(definition->>'definition', ') REFERENCES ' || $4 || '(', ') REFERENCES ' || $5 || '('))
            WHERE subscription = $1::integer AND pending_for >= 0 AND (definition->'table' = $2::jsonb OR definition->>'kind' = 'foreign_key')";
        let names = [serde_json::to_value(old)?, serde_json::to_value(new)?];
        spi::execute(sql, &[&self.0, &names[0], &names[1], &old.to_string(), &new.to_string()])
    }

    pub fn rename_schema(&self, old: &str, new: &str) -> Result {
        let sql =
            "UPDATE receiver.remote_object SET definition = jsonb_set(definition, ARRAY[$4, 'schema'], to_jsonb($3))
            WHERE subscription = $1::integer AND definition->$4->>'schema' = $2";
        ["name", "table"].iter().try_for_each(|field| spi::execute(sql, &[&self.0, &old, &new, field]))
    }
}
