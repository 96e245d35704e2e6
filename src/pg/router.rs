//! Finds the partition that a row belongs in.
//!
//! The server's own routing would compute every level's key, and prepare the partition's indexes, as one role. These
//! may have different owners, so the tree is descended here, each level as its owner.
use super::table::{Executor, Table};
use super::values::Values;
use super::version::PartitionKey;
use super::{cells, guarded, role, table};
use crate::error::{Error, Kind, Result};
use crate::sqlstate;
use pgrx::pg_sys::{self as sys, Datum, Oid};
use std::collections::HashMap;

const MOST_KEYS: usize = sys::PARTITION_MAX_KEYS as usize;

unsafe extern "C-unwind" {
    fn RelationGetPartitionKey(relation: sys::Relation) -> *const PartitionKey;
}

pub struct Partition {
    pub oid: Oid,
    /// The way to it does not prove that the row belongs there: the root has a bound of its own, or a default partition
    /// may have lost rows to one that was attached since.
    pub needs_check: bool,
}

/// A partitioned table.
struct Level {
    table: Table,
    key: *const PartitionKey,
    expressions: Vec<*mut sys::ExprState>,
    partitions: sys::PartitionDesc,
}

pub struct Router {
    /// The root first.
    levels: Vec<Level>,
    by_oid: HashMap<Oid, usize>,
}

impl Router {
    pub fn open(table: Table) -> Router {
        Router { levels: vec![Level::open(table)], by_oid: HashMap::new() }
    }

    pub fn root(&self) -> &Table {
        &self.levels[0].table
    }

    /// The caller acts as the root's owner.
    pub fn partition_of(&mut self, row: &Values) -> Result<Partition> {
        let mut needs_check = self.root().is_partition;
        let mut at = 0;
        loop {
            let level = &self.levels[at];
            let child = if level.table.owner == self.root().owner {
                level.child_for(row)
            } else {
                role::run_as_owner(level.table.ownership(), || level.child_for(row))
            };
            let child = child.ok_or_else(|| no_partition(level.table.oid))?;
            needs_check |= child.is_default;
            if child.is_leaf {
                return Ok(Partition { oid: child.oid, needs_check });
            }
            at = match self.by_oid.get(&child.oid) {
                Some(&known) => known,
                None => {
                    self.levels.push(Level::open(self.root().open_partition(child.oid)));
                    *self.by_oid.entry(child.oid).or_insert(self.levels.len() - 1)
                }
            };
        }
    }

    pub fn close(self) {
        self.levels.into_iter().for_each(|level| level.table.close())
    }
}

fn no_partition(table: Oid) -> Error {
    let message = format!("no partition of relation \"{}\" found for row", table::relation_name(table));
    let mut error = Error::coded(Kind::Local, sqlstate::CHECK_VIOLATION, message);
    error.routine = "ExecFindPartition".into();
    error
}

struct Child {
    oid: Oid,
    is_leaf: bool,
    is_default: bool,
}

impl Level {
    fn open(table: Table) -> Level {
        assert!(table.kind == b'p', "not a partitioned table");
        let Executor { relation, state, .. } = table.executor();
        // SAFETY: the key lasts while the table is open, and the executor's directory pins the list of partitions.
        let describe = || unsafe {
            let key = guarded!(RelationGetPartitionKey(relation));
            let prepare = |cell: &sys::ListCell| sys::ExecPrepareExpr(cell.ptr_value.cast(), state);
            let directory = sys::CreatePartitionDirectory(table.memory().0, true);
            (*state).es_partition_directory = directory;
            let expressions = cells((*key).expressions).iter().map(prepare).collect();
            (key, expressions, sys::PartitionDirectoryLookup(directory, relation))
        };
        let (key, expressions, partitions) = role::run_as_owner(table.ownership(), || table.memory().run(describe));
        Level { key, expressions, partitions, table }
    }

    fn child_for(&self, row: &Values) -> Option<Child> {
        let memory = self.table.row_memory();
        // SAFETY: the arrays have an element a partition, and the bounds give positions in them.
        unsafe {
            let partitions = &*self.partitions;
            let bounds = partitions.boundinfo.as_mut()?;
            let found = memory.run(|| {
                let (mut values, nulls) = self.key_of(row);
                self.search(bounds, &mut values, &nulls)
            });
            self.table.forget_row();
            let at = usize::try_from(if found < 0 { bounds.default_index } else { found }).ok()?;
            Some(Child { oid: *partitions.oids.add(at), is_leaf: *partitions.is_leaf.add(at), is_default: found < 0 })
        }
    }

    fn key_of(&self, row: &Values) -> ([Datum; MOST_KEYS], [bool; MOST_KEYS]) {
        let mut values = [Datum::from(0); MOST_KEYS];
        let mut nulls = [false; MOST_KEYS];
        // SAFETY: the key has `width` columns, with an expression for each that is no attribute.
        unsafe {
            let context = (*self.table.executor().state).es_per_tuple_exprcontext;
            if !self.expressions.is_empty() {
                self.table.staged().fill(row);
                (*context).ecxt_scantuple = self.table.staged().raw;
            }
            let mut expressions = self.expressions.iter();
            for at in 0..(*self.key).width as usize {
                if let Some(attribute) = (*(*self.key).attributes.add(at) as usize).checked_sub(1) {
                    let value =
                        self.table.sources[attribute].and_then(|source| row.datums_of(&self.table.root)[source]);
                    values[at] = value.unwrap_or(0.into());
                    nulls[at] = value.is_none();
                } else if let Some(&expression) = expressions.next() {
                    values[at] = sys::ExecEvalExpr(expression, context, &mut nulls[at]);
                }
            }
        }
        (values, nulls)
    }

    /// The position of the partition whose bound holds the key; negative if there is none.
    ///
    /// # Safety
    /// `bounds` are this level's, and the arrays hold a key of it.
    unsafe fn search(&self, bounds: &mut sys::PartitionBoundInfoData, values: &mut [Datum], nulls: &[bool]) -> i32 {
        // SAFETY: the server's own searches, which return positions in `indexes`.
        unsafe {
            let PartitionKey { width, functions, collations, .. } = *self.key;
            let width = i32::from(width);
            let mut is_equal = false;
            let position = match bounds.strategy as u8 {
                b'h' => {
                    let hash = sys::compute_partition_hash_value(
                        width,
                        functions,
                        collations,
                        values.as_mut_ptr(),
                        nulls.as_ptr().cast_mut(),
                    );
                    (hash % bounds.nindexes as u64) as i32
                }
                b'l' if nulls[0] => return bounds.null_index,
                b'l' => {
                    let position = sys::partition_list_bsearch(functions, collations, bounds, values[0], &mut is_equal);
                    if is_equal { position } else { -1 }
                }
                _ if nulls.contains(&true) => -1,
                // A range's partition is listed under its upper bound, the one after the last that the key reaches.
                _ => {
                    let values = values.as_mut_ptr();
                    sys::partition_range_datum_bsearch(functions, collations, bounds, width, values, &mut is_equal) + 1
                }
            };
            usize::try_from(position).map_or(-1, |position| *bounds.indexes.add(position))
        }
    }
}
