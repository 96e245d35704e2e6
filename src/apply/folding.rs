//! Works out what a table's indexes allow of folding, as [`stream::queue`] needs to know it.
use super::target::Target;
use crate::error::Result;
use crate::pg::{Oid, hooks, spi};
use crate::row::{record, records};
use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;
use stream::queue::Folding;

/// The columns that the indexes of table `$1` and its partitions read, but for its key's, `$2`. Column 0 is the whole row.
const INDEXED: &str = "SELECT attname, bool_or(refuses), bool_or(refuses OR code <> ''), bool_or(attgenerated <> '' OR code ~ ':varattno 0 ')
    FROM (SELECT indrelid, indkey, indisunique OR indisexclusion, concat(indexprs, indpred) FROM pg_index
          WHERE indrelid = ANY (ARRAY(SELECT relid::oid FROM pg_partition_tree($1::oid)) || $1::oid) AND indexrelid <> $2::oid
            AND (indrelid = $1::oid OR NOT EXISTS (SELECT FROM pg_inherits WHERE inhrelid = indexrelid))) i (indrelid, indkey, refuses, code)
    LEFT JOIN pg_attribute ON attrelid = indrelid AND attnum > 0 AND (attnum = ANY (indkey) OR strpos(code, ':varattno ' || attnum || ' ') > 0)
    GROUP BY attname, attgenerated";

record! {
    struct Indexed {
        name: String,
        /// In an index that is unique or exclusive.
        collides: bool,
        /// In one of those, or in one that computes something and so may fail.
        is_watched: bool,
        /// The index's value may depend on any column.
        is_derived: bool,
    }
}

fn indexed(table: Oid, key_index: Oid) -> Result<Rc<Vec<Indexed>>> {
    type Known = HashMap<(Oid, Oid), (u64, Rc<Vec<Indexed>>)>;
    thread_local!(static KNOWN: RefCell<Known> = RefCell::default());
    let version = hooks::catalog_changes();
    match KNOWN.with_borrow(|known| known.get(&(table, key_index)).cloned()) {
        Some((seen, columns)) if seen == version => Ok(columns),
        _ => {
            let columns = Rc::new(records(spi::query(INDEXED, &[&table, &key_index])?)?);
            KNOWN.with_borrow_mut(|known| known.insert((table, key_index), (version, Rc::clone(&columns))));
            Ok(columns)
        }
    }
}

impl Target {
    /// `None` unless a key that the publisher sends is one row here, and two keys are two.
    pub(super) fn folding(&self) -> Result<Option<Folding>> {
        let Some(key_index) = self.deciding_index else { return Ok(None) };
        let table = self.table();
        let columns = &self.binding.announced.columns;
        let has_others = table.kind == b'p' || table.indexes.len() > 1;
        let indexed = if has_others { indexed(table.oid, key_index)? } else { Rc::default() };
        let by_column = |holds: &dyn Fn(&Indexed, bool) -> bool| {
            columns.iter().map(|column| indexed.iter().any(|one| holds(one, one.name == column.name))).collect()
        };
        Ok(Some(Folding {
            key: columns.iter().map(|column| column.key).collect(),
            required: self.columns.attributes().map(|attribute| table.attributes[attribute].not_null).collect(),
            indexed: by_column(&|_, is_same| is_same),
            watched: by_column(&|one, is_same| one.is_watched && (is_same || one.is_derived)),
            colliding: (indexed.iter().any(|one| one.collides))
                .then(|| by_column(&|one, is_same| one.collides && (is_same || one.is_derived))),
            sortable: self.columns.has_canonical_key(),
        }))
    }

    /// Whether changes to different keys cannot affect each other.
    pub fn has_independent_keys(&self) -> Result<bool> {
        Ok(self.folding()?.is_some_and(|folding| folding.sortable && folding.colliding.is_none()))
    }
}
