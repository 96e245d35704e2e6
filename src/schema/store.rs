//! The last known description of each object on the publisher, and which are still to be created.
use super::object::{Kind, Object};
use crate::error::Result;
use crate::pg::spi;
use crate::pg::text::Name;
use crate::row::{Json, record};
use std::collections::HashSet;
use stream::Lsn;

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

const ABANDONED: &str = "pending_for >= 0 AND (subscription NOT IN (SELECT id FROM receiver.subscription)
    OR subscription = $1::integer AND pending_for > 0
       AND NOT EXISTS (SELECT FROM receiver.table_state t WHERE t.subscription = o.subscription AND remote_oid = pending_for))";

pub struct Store(pub i32);

/// Follows a filter on `receiver.remote_object`.
macro_rules! ours {
    ($filter:literal) => {
        concat!("SELECT definition FROM receiver.remote_object WHERE subscription = $1::integer AND (is_ours OR pending_for IS NOT NULL) AND ", $filter)
    };
}

impl Store {
    /// The description, if the object here was made from it or is going to be. Anything else is the user's.
    pub fn ours(&self, key: &str) -> Result<Option<Object>> {
        spi::one(ours!("key = $2"), &[&self.0, &key])?.json()
    }

    pub fn ours_named(&self, name: &Name) -> Result<Vec<Object>> {
        spi::documents(ours!("definition->'name' = $2::jsonb"), &[&self.0, &serde_json::to_value(name)?])
    }

    pub fn our_parts_of(&self, table: u32) -> Result<Vec<Object>> {
        let mut all: Vec<Object> = spi::documents(ours!("definition->'table_oid' = $2::jsonb"), &[&self.0, &table])?;
        all.retain(|object| object.kind().is_part_of_table());
        Ok(all)
    }

    /// Types, their checks, sequences and functions.
    pub fn ours_beside_tables(&self) -> Result<Vec<Object>> {
        let sql = ours!(
            "definition->>'kind' IN ('enum', 'range', 'domain', 'composite', 'domain_check', 'sequence', 'function', 'other')"
        );
        spi::documents(sql, &[&self.0])
    }

    /// Those that have been created here, and that not everybody may call.
    pub fn closed_functions(&self) -> Result<Vec<Object>> {
        spi::documents(
            ours!("starts_with(key, 'pg_proc:') AND pending_for IS NULL AND definition ? 'callers'"),
            &[&self.0],
        )
    }

    pub fn our_partitions(&self) -> Result<Vec<Object>> {
        spi::documents(ours!("definition->>'bound' IS NOT NULL"), &[&self.0])
    }

    /// The object has just been created here. A table's parts come with it, or later.
    pub fn claim(&self, object: &Object) -> Result {
        let sql = "UPDATE receiver.remote_object SET is_ours = true WHERE subscription = $1::integer AND key = $2";
        let parts = if object.kind() == Kind::Table { self.parts_of(object.oid)? } else { Vec::new() };
        parts.iter().chain([object]).try_for_each(|object| spi::execute(sql, &[&self.0, &object.key]))
    }

    /// The object here now stands for `new`, or for a part of the way there.
    pub fn amend(&self, key: &str, new: &Object) -> Result {
        let sql = "UPDATE receiver.remote_object SET key = $3, definition = $4::jsonb WHERE subscription = $1::integer AND key = $2";
        if key != new.key {
            self.forget(&new.key)?;
        }
        spi::execute(sql, &[&self.0, &key, &new.key, &serde_json::to_value(new)?])
    }

    /// Whether a description from after `lsn` has been followed already.
    pub fn is_ahead(&self, key: &str, lsn: Lsn) -> Result<bool> {
        let sql = "SELECT lsn > $3::pg_lsn FROM receiver.remote_object WHERE subscription = $1::integer AND key = $2";
        Ok(spi::one(sql, &[&self.0, &key, &lsn])?.flag())
    }

    /// A foreign key that was lifted for a while is not to come back.
    pub fn forget_lifted(&self, name: &Name) -> Result {
        let sql = "DELETE FROM receiver.remote_object WHERE subscription = $1::integer AND definition->'name' = $2::jsonb AND starts_with(key, 'lifted:')";
        spi::execute(sql, &[&self.0, &serde_json::to_value(name)?])
    }
    pub fn get(&self, key: &str) -> Result<Option<(Lsn, Object)>> {
        let sql = "SELECT lsn, definition FROM receiver.remote_object WHERE subscription = $1::integer AND key = $2";
        record! { struct Stored { lsn: Lsn, object: Json<Object> } }
        Ok(spi::one(sql, &[&self.0, &key])?.found()?.map(|Stored { lsn, object }| (lsn, object.0)))
    }

    /// An object that is pending stays so. A newer description is kept. In a whole database, every object is ours.
    pub fn put(&self, object: &Object, lsn: Lsn, awaits: Option<Awaits>) -> Result {
        let sql = "INSERT INTO receiver.remote_object AS o VALUES ($1::integer, $2, $3::pg_lsn, $4::jsonb, $5::bigint,
                EXISTS (SELECT FROM receiver.subscription WHERE id = $1::integer AND objects = 'all'))
            ON CONFLICT (subscription, key) DO UPDATE
            SET lsn = excluded.lsn, definition = excluded.definition, pending_for = coalesce(excluded.pending_for, o.pending_for) WHERE o.lsn <= excluded.lsn";
        spi::execute(sql, &[&self.0, &object.key, &lsn, &serde_json::to_value(object)?, &awaits.map(Awaits::number)])
    }

    pub fn pending(&self, awaits: Awaits) -> Result<Vec<Object>> {
        let sql = "SELECT definition FROM receiver.remote_object WHERE subscription = $1::integer AND pending_for = $2::bigint";
        spi::documents(sql, &[&self.0, &awaits.number()])
    }

    /// The indexes and constraints of a table.
    pub fn parts_of(&self, table: u32) -> Result<Vec<Object>> {
        let sql = "SELECT definition FROM receiver.remote_object WHERE subscription = $1::integer AND definition->'table_oid' = $2::jsonb";
        let all: Vec<Object> = spi::documents(sql, &[&self.0, &table])?;
        Ok(all.into_iter().filter(|object| object.kind().is_part_of_table()).collect())
    }

    /// REINDEX CONCURRENTLY gives an index another OID without a word, and then only its name finds it.
    pub fn index_keys(&self, name: &Name) -> Result<Vec<String>> {
        let sql = "SELECT key FROM receiver.remote_object WHERE subscription = $1::integer AND definition->>'kind' = 'index' AND definition->'name' = $2::jsonb";
        spi::column(sql, &[&self.0, &serde_json::to_value(name)?])
    }

    pub fn set_pending(&self, key: &str, awaits: Option<Awaits>) -> Result {
        let sql =
            "UPDATE receiver.remote_object SET pending_for = $3::bigint WHERE subscription = $1::integer AND key = $2";
        spi::execute(sql, &[&self.0, &key, &awaits.map(Awaits::number)])
    }

    pub fn forget(&self, key: &str) -> Result {
        let sql = "DELETE FROM receiver.remote_object WHERE subscription = $1::integer AND key = $2";
        spi::execute(sql, &[&self.0, &key])
    }

    /// The tables that had not got their indexes when their subscription was removed, or the publisher's table replaced.
    /// And those of the `published` that were made with none, for their row types alone.
    pub fn unfinished_tables(&self, published: Vec<u32>) -> Result<HashSet<Name>> {
        let sql = format!(
            "SELECT definition->'table' FROM receiver.remote_object o WHERE {ABANDONED}
             UNION SELECT definition->'name' FROM receiver.remote_object
             WHERE subscription = $1::integer AND is_ours AND definition->>'word' = 'TABLE' AND (definition->>'oid')::oid = ANY ($2::oid[])"
        );
        spi::dynamic(&sql, &[&self.0, &published])?.iter().map(|row| row.json()).collect()
    }

    pub fn forget_abandoned(&self, table: &Name) -> Result {
        let sql = format!("DELETE FROM receiver.remote_object o WHERE definition->'table' = $2::jsonb AND {ABANDONED}");
        spi::dynamic(&sql, &[&self.0, &serde_json::to_value(table)?]).map(drop)
    }

    /// For the table, its parts, and the foreign keys that refer to it and are not made yet.
    pub fn rename_table(&self, old: &Name, new: &Name) -> Result {
        let sql = "UPDATE receiver.remote_object
            SET definition = definition || jsonb_build_object(
                'table', CASE definition->'table' WHEN $2::jsonb THEN $3::jsonb ELSE definition->'table' END,
                'definition', replace(definition->>'definition', ') REFERENCES ' || $4 || '(', ') REFERENCES ' || $5 || '('))
            WHERE subscription = $1::integer AND pending_for >= 0 AND (definition->'table' = $2::jsonb OR definition->>'kind' = 'foreign_key')";
        let names = [serde_json::to_value(old)?, serde_json::to_value(new)?];
        spi::execute(sql, &[&self.0, &names[0], &names[1], &old.to_string(), &new.to_string()])?;
        let sql = "UPDATE receiver.remote_object SET definition = definition || jsonb_build_object('table', $3::jsonb,
                'name', CASE definition->>'kind' WHEN 'table' THEN $3::jsonb ELSE jsonb_set(definition->'name', '{schema}', $3::jsonb->'schema') END)
            WHERE subscription = $1::integer AND definition->'table' = $2::jsonb
              AND definition->'table_oid' IN (SELECT definition->'oid' FROM receiver.remote_object
                                              WHERE subscription = $1::integer AND definition->'name' = $2::jsonb AND definition->>'kind' = 'table')";
        spi::execute(sql, &[&self.0, &names[0], &names[1]])
    }

    pub fn rename_schema(&self, old: &str, new: &str) -> Result {
        let sql =
            "UPDATE receiver.remote_object SET definition = jsonb_set(definition, ARRAY[$4, 'schema'], to_jsonb($3))
            WHERE subscription = $1::integer AND definition->$4->>'schema' = $2";
        ["name", "table"].iter().try_for_each(|field| spi::execute(sql, &[&self.0, &old, &new, field]))
    }
}
