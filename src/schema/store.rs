//! The description of each object on the publisher, as far as it has been followed.
use super::object::{Kind, Object};
use super::pending::{Awaits, Pending};
use crate::error::Result;
use crate::pg::spi;
use crate::pg::text::{Name, ident};
use crate::row::{Json, record};
use stream::Lsn;

pub struct Store(pub i32);

/// Follows a filter on `receiver.remote_object`.
macro_rules! ours {
    ($filter:literal) => {
        concat!(
            "SELECT definition FROM receiver.remote_object o WHERE subscription = $1::integer AND EXISTS (
                SELECT FROM receiver.owned_object WHERE (subscription, key) = (o.subscription, o.key) AND key <> '' AND is_created
                UNION ALL SELECT FROM receiver.pending_object WHERE (subscription, task, key) = (o.subscription, 'create', o.key)) AND ",
            $filter
        )
    };
}

impl Store {
    /// The description, if the object here was made from it or is going to be.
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

    /// Those that not everybody may call.
    pub fn closed_functions(&self) -> Result<Vec<Object>> {
        spi::documents(ours!("starts_with(key, 'pg_proc:') AND definition ? 'callers'"), &[&self.0])
    }

    pub fn our_partitions(&self) -> Result<Vec<Object>> {
        spi::documents(ours!("definition->>'bound' IS NOT NULL"), &[&self.0])
    }

    /// Those of the `published` tables that were made with no indexes, for their row types alone.
    pub fn made_for_row_types(&self, published: Vec<u32>) -> Result<Vec<Name>> {
        let sql = ours!("definition->>'word' = 'TABLE' AND (definition->>'oid')::oid = ANY ($2::oid[])");
        Ok(spi::documents::<Object>(sql, &[&self.0, &published])?.into_iter().map(|table| table.name).collect())
    }

    /// The object here now stands for `new`, or for a part of the way there.
    pub fn amend(&self, key: &str, new: &Object) -> Result {
        let sql = "WITH owned AS (UPDATE receiver.owned_object SET key = $3 WHERE (subscription, key) = ($1::integer, $2) AND key <> '' AND key <> $3),
                pending AS (UPDATE receiver.pending_object SET key = $3 WHERE (subscription, task, key) = ($1::integer, 'create', $2) AND key <> $3)
            UPDATE receiver.remote_object SET key = $3, definition = $4::jsonb WHERE subscription = $1::integer AND key = $2";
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

    pub fn get(&self, key: &str) -> Result<Option<(Lsn, Object)>> {
        let sql = "SELECT lsn, definition FROM receiver.remote_object WHERE subscription = $1::integer AND key = $2";
        record! { struct Stored { lsn: Lsn, object: Json<Object> } }
        Ok(spi::one(sql, &[&self.0, &key])?.found()?.map(|Stored { lsn, object }| (lsn, object.0)))
    }

    /// An object that is pending stays so. A newer description is kept.
    pub fn put(&self, object: &Object, lsn: Lsn, awaits: Option<Awaits>) -> Result {
        let sql = "INSERT INTO receiver.remote_object AS o VALUES ($1::integer, $2, $3::pg_lsn, $4::jsonb) ON CONFLICT (subscription, key)
            DO UPDATE SET lsn = excluded.lsn, definition = excluded.definition WHERE o.lsn <= excluded.lsn RETURNING true";
        let is_stored = spi::one(sql, &[&self.0, &object.key, &lsn, &serde_json::to_value(object)?])?.flag();
        match awaits {
            Some(awaits) if is_stored => Pending(self.0).create_later(&object.key, awaits),
            _ => Ok(()),
        }
    }

    /// The indexes and constraints of a table.
    pub fn parts_of(&self, table: u32) -> Result<Vec<Object>> {
        let sql = "SELECT definition FROM receiver.remote_object WHERE subscription = $1::integer AND definition->'table_oid' = $2::jsonb";
        let all: Vec<Object> = spi::documents(sql, &[&self.0, &table])?;
        Ok(all.into_iter().filter(|object| object.kind().is_part_of_table()).collect())
    }

    /// Those whose names look as if they had been set aside.
    pub fn maybe_set_aside(&self) -> Result<Vec<Object>> {
        let sql = "SELECT definition FROM receiver.remote_object WHERE subscription = $1::integer AND definition #>> '{name,name}' ~ '_replaced_'";
        spi::documents(sql, &[&self.0])
    }

    pub fn domain_checks(&self) -> Result<Vec<Object>> {
        let sql = "SELECT definition FROM receiver.remote_object WHERE subscription = $1::integer AND definition->>'kind' = 'domain_check'";
        spi::documents(sql, &[&self.0])
    }

    pub fn named(&self, kind: Kind, name: &Name) -> Result<Vec<Object>> {
        Ok(self.all_named(name)?.into_iter().filter(|object| object.kind() == kind).collect())
    }

    pub fn all_named(&self, name: &Name) -> Result<Vec<Object>> {
        let sql = "SELECT definition FROM receiver.remote_object WHERE subscription = $1::integer AND definition->'name' = $2::jsonb";
        spi::documents(sql, &[&self.0, &serde_json::to_value(name)?])
    }

    /// Whatever stands for it here is the subscriber's own from now on.
    pub fn forget(&self, key: &str) -> Result {
        let sql = "WITH owned AS (DELETE FROM receiver.owned_object WHERE (subscription, key) = ($1::integer, $2) AND key <> ''),
                pending AS (DELETE FROM receiver.pending_object WHERE (subscription, task, key) = ($1::integer, 'create', $2))
            DELETE FROM receiver.remote_object WHERE subscription = $1::integer AND key = $2";
        spi::execute(sql, &[&self.0, &key])
    }

    pub fn forget_with_parts(&self, table: u32) -> Result {
        self.parts_of(table)?.iter().try_for_each(|part| self.forget(&part.key))?;
        self.forget(&super::object::table_key(table))
    }

    /// For the table, its parts, and the foreign keys that refer to it and are not made yet.
    pub fn rename_table(&self, old: &Name, new: &Name) -> Result {
        Pending(self.0).rename_table(old, new)?;
        let sql = "UPDATE receiver.remote_object SET definition = definition || jsonb_build_object('table', $3::jsonb,
                'name', CASE definition->>'kind' WHEN 'table' THEN $3::jsonb ELSE jsonb_set(definition->'name', '{schema}', $3::jsonb->'schema') END)
            WHERE subscription = $1::integer AND definition->'table' = $2::jsonb
              AND definition->'table_oid' IN (SELECT definition->'oid' FROM receiver.remote_object
                                              WHERE subscription = $1::integer AND definition->'name' = $2::jsonb AND definition->>'kind' = 'table')";
        spi::execute(sql, &[&self.0, &serde_json::to_value(old)?, &serde_json::to_value(new)?])
    }

    /// For its checks.
    pub fn rename_domain(&self, old: &Name, new: &Name) -> Result {
        let sql = "UPDATE receiver.remote_object SET definition = jsonb_set(definition, '{domain}', to_jsonb($3))
            WHERE subscription = $1::integer AND definition->>'domain' = $2";
        spi::execute(sql, &[&self.0, &old.to_string(), &new.to_string()])
    }

    pub fn rename_schema(&self, old: &str, new: &str) -> Result {
        let checks = "UPDATE receiver.remote_object
            SET definition = jsonb_set(definition, '{domain}', to_jsonb($3 || substr(definition->>'domain', length($2) + 1)))
            WHERE subscription = $1::integer AND starts_with(definition->>'domain', $2 || '.')";
        spi::execute(checks, &[&self.0, &ident(old), &ident(new)])?;
        let sql =
            "UPDATE receiver.remote_object SET definition = jsonb_set(definition, ARRAY[$4, 'schema'], to_jsonb($3))
            WHERE subscription = $1::integer AND definition->$4->>'schema' = $2";
        ["name", "table"].iter().try_for_each(|field| spi::execute(sql, &[&self.0, &old, &new, field]))
    }
}
