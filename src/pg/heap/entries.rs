//! Makes the B-tree entries of a long run of inserts an index at a time, in key order, so that each descent follows the
//! one before and each page is visited once.
//!
//! The invariant: `finish` comes before anything of ours reads an index. The rows are not committed, so to others it is as
//! if they were inserted then. A run holds only inserts, so a unique index refuses it in one order if it does in any.
use crate::pg::memory::Arena;
use crate::pg::table::{Executor, Table};
use crate::pg::values::Slot;
use crate::pg::{process, version, xact};
use pgrx::pg_sys::{self as sys, Datum};

/// More than any `batch_memory` lets the sorts take, so that they need no temporary file.
const SORT_KILOBYTES: i32 = 1 << 20;
const MOST_COLUMNS: usize = sys::INDEX_MAX_KEYS as usize;

const SAMPLE_ROWS: usize = 16;
const BTORDER_PROC: u16 = 1;

struct Sort {
    index: sys::Relation,
    info: *mut sys::IndexInfo,
    state: *mut sys::Tuplesortstate,
}

pub(super) struct SortedEntries {
    sorts: Vec<Sort>,
    memory: Arena,
    size: usize,
}

impl SortedEntries {
    /// `first` holds the first rows of the run.
    pub fn begin(table: &Table, first: &[Slot<'_>]) -> SortedEntries {
        let (memory, Executor { relation, result, .. }) = (Arena::create(), table.executor());
        // SAFETY: the table's indexes are open. `IndexInfo` is the executor's own copy, which `finish` sets back.
        let sorts = memory.context().run(|| unsafe {
            let (result, mut sorts) = (&*result, Vec::new());
            for at in 0..result.ri_NumIndices as usize {
                let (index, info) = (*result.ri_IndexRelationDescs.add(at), *result.ri_IndexRelationInfo.add(at));
                if (*info).ii_Am == sys::BTREE_AM_OID
                    && (*info).ii_ReadyForInserts
                    && (*info).ii_Predicate.is_null()
                    && (*info).ii_ExclusionOps.is_null()
                    && (*(*index).rd_index).indimmediate
                    && !is_in_order(index, info, first)
                {
                    (*info).ii_ReadyForInserts = false;
                    sorts.push(Sort { index, info, state: version::begin_entry_sort(relation, index, SORT_KILOBYTES) });
                }
            }
            sorts
        });
        SortedEntries { sorts, memory, size: 0 }
    }

    /// `slot` holds a row that has just been stored.
    #[inline]
    pub fn add(&mut self, slot: Slot<'_>) {
        let (state, mut place) = (slot.table.executor().state, slot.place());
        self.memory.context();
        let (mut values, mut nulls) = ([Datum::from(0); MOST_COLUMNS], [false; MOST_COLUMNS]);
        let (values, nulls) = (values.as_mut_ptr(), nulls.as_mut_ptr());
        // SAFETY: the steps of an index build. The sort copies the values.
        unsafe {
            (*(*state).es_per_tuple_exprcontext).ecxt_scantuple = slot.raw;
            for sort in &self.sorts {
                sys::FormIndexDatum(sort.info, slot.raw, state, values, nulls);
                sys::tuplesort_putindextuplevalues(sort.state, sort.index, &mut place.0, values, nulls);
            }
        }
    }

    /// How many of the table's indexes it writes.
    pub fn indexes(&self) -> usize {
        self.sorts.len()
    }

    /// The bytes of memory that it has taken since this was last asked.
    pub fn growth(&mut self) -> usize {
        let before = std::mem::replace(&mut self.size, self.memory.size());
        self.size.saturating_sub(before)
    }

    pub fn finish(self, table: &Table) {
        let relation = table.executor().relation;
        self.memory.context();
        let (mut values, mut nulls) = ([Datum::from(0); MOST_COLUMNS], [false; MOST_COLUMNS]);
        let (values, nulls) = (values.as_mut_ptr(), nulls.as_mut_ptr());
        for Sort { index, info, state } in self.sorts {
            // SAFETY: an entry lasts until the next is fetched, and has the index's columns.
            unsafe {
                (*info).ii_ReadyForInserts = true;
                let check = match (*info).ii_Unique {
                    true => sys::IndexUniqueCheck::UNIQUE_CHECK_YES,
                    false => sys::IndexUniqueCheck::UNIQUE_CHECK_NO,
                };
                sys::tuplesort_performsort(state);
                while let Some(entry) = sys::tuplesort_getindextuple(state, true).as_mut() {
                    process::check_interrupts();
                    xact::hand_off_log();
                    sys::index_deform_tuple(entry, (*index).rd_att, values, nulls);
                    table.row_memory().run(|| {
                        sys::index_insert(index, values, nulls, &mut entry.t_tid, relation, check, false, info)
                    });
                    table.forget_row();
                }
                sys::tuplesort_end(state);
            }
        }
    }
}

/// Whether a sample of the rows only rises or only falls, in the first of the index's columns in which they differ.
///
/// # Safety
/// `index` is an open B-tree that `info` describes, and `rows` are of its table.
unsafe fn is_in_order(index: sys::Relation, info: *mut sys::IndexInfo, rows: &[Slot<'_>]) -> bool {
    // SAFETY: each comparison is the index's own, on values of its column.
    unsafe {
        for column in 0..(*info).ii_NumIndexKeyAttrs as usize {
            let attribute = (*info).ii_IndexAttrNumbers[column];
            if attribute <= 0 {
                return false;
            }
            let value = |slot: &Slot<'_>| slot.value(attribute as usize - 1);
            let sample: Vec<Datum> = rows.iter().step_by(rows.len().div_ceil(SAMPLE_ROWS)).filter_map(value).collect();
            let compare = sys::index_getprocinfo(index, column as i16 + 1, BTORDER_PROC);
            let collation = *(*index).rd_indcollation.add(column);
            let step = |pair: &[Datum]| sys::FunctionCall2Coll(compare, collation, pair[0], pair[1]).value() as i32;
            let steps: Vec<i32> = sample.windows(2).map(step).filter(|&step| step != 0).collect();
            if !steps.is_empty() {
                return steps.iter().all(|&step| step < 0) || steps.iter().all(|&step| step > 0);
            }
        }
        true
    }
}
