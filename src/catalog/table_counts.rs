//! Counts the changes that the stream applies to each table.
use super::registry::Counts;
use crate::error::Result;
use crate::pg::{spi, xact};
use std::collections::BTreeMap;
use stream::tuple::Change;

/// They are stored now and then, rather than with each commit, so a crash may lose the last few.
#[derive(Default)]
pub struct TableCounts {
    /// Of the open transaction.
    open: BTreeMap<i32, Counts>,
    /// Each with the time of its latest commit.
    unstored: BTreeMap<i32, (Counts, i64)>,
}

impl TableCounts {
    #[inline]
    pub fn count(&mut self, table: i32, change: Change<'_>) {
        self.open.entry(table).or_default().count(change)
    }

    pub fn commit(&mut self) {
        let now = xact::now();
        for (table, counts) in std::mem::take(&mut self.open) {
            let (all, at) = self.unstored.entry(table).or_default();
            all.add_batch(counts);
            *at = now;
        }
    }

    pub fn roll_back(&mut self) {
        self.open.clear()
    }

    pub fn has_unstored(&self) -> bool {
        !self.unstored.is_empty()
    }

    /// No transaction is open.
    pub fn store(&mut self) -> Result {
        let sql = "INSERT INTO receiver.table_count AS c
            SELECT id, (t->1)::bigint, (t->2)::bigint, (t->3)::bigint, timestamptz '2000-01-01 00:00+00' + (t->4)::bigint * interval '1 microsecond'
            FROM jsonb_array_elements($1::jsonb) t JOIN receiver.table_state ON id = (t->0)::integer
            ON CONFLICT (table_id) DO UPDATE SET inserts = c.inserts + excluded.inserts, updates = c.updates + excluded.updates,
                deletes = c.deletes + excluded.deletes, last_change_at = excluded.last_change_at";
        let row = |(table, (counts, at)): (i32, (Counts, i64))| {
            serde_json::json!([table, counts.inserts, counts.updates, counts.deletes, at])
        };
        let rows = serde_json::Value::from_iter(std::mem::take(&mut self.unstored).into_iter().map(row));
        xact::transaction(|| spi::execute(sql, &[&rows]))
    }
}
