//! The objects that are still to be created, each with what it waits for.
use super::object::{Kind, Object};
use crate::error::Result;
use crate::pg::spi;
use crate::pg::text::Name;

#[derive(Clone, Copy)]
pub enum Awaits {
    Nothing,
    /// The rows of the published table with this OID.
    Rows(u32),
    AllTables,
}

impl Awaits {
    /// A partitioned table above the published ones has no OID among them, and the rows of all.
    fn columns(self) -> (&'static str, u32) {
        match self {
            Awaits::Nothing => ("nothing", 0),
            Awaits::AllTables | Awaits::Rows(0) => ("all_tables", 0),
            Awaits::Rows(table) => ("rows", table),
        }
    }
}

/// Those that a removed subscription has left, or whose table the publisher has replaced.
const ABANDONED: &str = "SELECT p.ctid, subscription, key, coalesce(p.definition, o.definition)->'table' AS of_table
    FROM receiver.pending_object p LEFT JOIN receiver.remote_object o USING (subscription, key)
    WHERE subscription NOT IN (SELECT id FROM receiver.subscription) OR subscription = $1::integer AND awaits = 'rows'
      AND NOT EXISTS (SELECT FROM receiver.table_state t WHERE t.subscription = p.subscription AND remote_oid = remote_table)";

pub struct Pending(pub i32);

impl Pending {
    fn add(
        &self,
        task: &str,
        key: &str,
        (awaits, table): (&str, u32),
        definition: Option<serde_json::Value>,
    ) -> Result {
        let sql = "INSERT INTO receiver.pending_object VALUES ($1::integer, $2, $3, $4, $5::bigint, $6::jsonb)
            ON CONFLICT (subscription, task, key) DO UPDATE SET awaits = $4, remote_table = $5::bigint";
        spi::execute(sql, &[&self.0, &task, &key, &awaits, &table, &definition])
    }

    /// From its stored description.
    pub fn create_later(&self, key: &str, awaits: Awaits) -> Result {
        self.add("create", key, awaits.columns(), None)
    }

    /// For a local constraint that has been dropped for a while. It may be the user's.
    pub fn restore_later(&self, constraint: &Object, awaits: Awaits) -> Result {
        self.add("restore", &constraint.key, awaits.columns(), Some(serde_json::to_value(constraint)?))
    }

    pub fn awaiting(&self, awaits: Awaits) -> Result<Vec<Object>> {
        let sql = "SELECT definition FROM (
            SELECT coalesce(definition, (SELECT definition FROM receiver.remote_object o WHERE (subscription, key) = (p.subscription, p.key))) AS definition
            FROM receiver.pending_object p WHERE subscription = $1::integer AND awaits = $2 AND remote_table = $3::bigint OFFSET 0) awaiting
            WHERE definition IS NOT NULL";
        let (awaits, table) = awaits.columns();
        spi::documents(sql, &[&self.0, &awaits, &table])
    }

    pub fn cross_off(&self, object: &Object) -> Result {
        let task = if object.is_described() { "create" } else { "restore" };
        let sql = "DELETE FROM receiver.pending_object WHERE (subscription, task, key) = ($1::integer, $2, $3)";
        spi::execute(sql, &[&self.0, &task, &object.key])
    }

    /// The publisher has dropped a constraint that is lifted here.
    pub fn do_not_restore(&self, name: &Name) -> Result {
        let sql = "DELETE FROM receiver.pending_object WHERE (subscription, task) = ($1::integer, 'restore') AND definition->'name' = $2::jsonb";
        spi::execute(sql, &[&self.0, &serde_json::to_value(name)?])
    }

    pub fn await_successor(&self, table: u32, kind: Kind) -> Result {
        self.add("replace", &format!("{table}:{kind:?}"), ("successor", table), Some(serde_json::to_value(kind)?))
    }

    pub fn awaited_successors(&self, table: u32) -> Result<Vec<Kind>> {
        let sql = "SELECT definition FROM receiver.pending_object WHERE (subscription, task, remote_table) = ($1::integer, 'replace', $2::bigint)";
        spi::documents(sql, &[&self.0, &table])
    }

    pub fn have_successor(&self, table: u32, kind: Kind) -> Result {
        let sql = "DELETE FROM receiver.pending_object WHERE (subscription, task, remote_table, definition) = ($1::integer, 'replace', $2::bigint, $3::jsonb)";
        spi::execute(sql, &[&self.0, &table, &serde_json::to_value(kind)?])
    }

    /// The tables that have never got their indexes.
    pub fn abandoned_tables(&self) -> Result<Vec<Name>> {
        let sql = format!("SELECT DISTINCT of_table FROM ({ABANDONED}) a WHERE of_table <> 'null'");
        spi::dynamic(&sql, &[&self.0])?.iter().map(|row| row.json()).collect()
    }

    pub fn forget_abandoned(&self, table: &Name) -> Result {
        let sql = format!(
            "WITH gone AS (DELETE FROM receiver.pending_object WHERE ctid IN (SELECT ctid FROM ({ABANDONED}) a WHERE of_table = $2::jsonb) RETURNING *)
             DELETE FROM receiver.remote_object WHERE (subscription, key) IN (SELECT subscription, key FROM gone WHERE task = 'create')"
        );
        spi::dynamic(&sql, &[&self.0, &serde_json::to_value(table)?]).map(drop)
    }

    /// For the parts of the table, and the foreign keys that refer to it.
    pub fn rename_table(&self, old: &Name, new: &Name) -> Result {
        let pending =
            "key IN (SELECT key FROM receiver.pending_object WHERE subscription = $1::integer AND awaits <> 'nothing')";
        for (table, filter) in [("remote_object", pending), ("pending_object", "task = 'restore'")] {
            let sql = format!(
                "UPDATE receiver.{table} SET definition = definition || jsonb_build_object(
                    'table', CASE definition->'table' WHEN $2::jsonb THEN $3::jsonb ELSE definition->'table' END,
                    'definition', replace(definition->>'definition', ') REFERENCES ' || $4 || '(', ') REFERENCES ' || $5 || '('))
                 WHERE subscription = $1::integer AND {filter} AND (definition->'table' = $2::jsonb OR definition->>'kind' = 'foreign_key')"
            );
            let names = [serde_json::to_value(old)?, serde_json::to_value(new)?];
            spi::dynamic(&sql, &[&self.0, &names[0], &names[1], &old.to_string(), &new.to_string()])?;
        }
        Ok(())
    }
}
