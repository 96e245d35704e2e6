//! Makes the B-tree entries of many rows an index at a time, in key order, so that each descent follows the one before
//! and each page is visited once.
//!
//! The invariant: `finish` comes before anything of ours reads one of its indexes. The rows are not committed, so to others
//! it is as if they were written then. A unique index waits only within a run of inserts, which it refuses in one order
//! if it does in any, or of updates that keep their unique values, which it cannot refuse.
use super::sharing::{self, Shared};
use crate::pg::memory::Arena;
use crate::pg::table::Table;
use crate::pg::values::Slot;
use crate::pg::{process, version, xact};
use pgrx::pg_sys::{self as sys, Datum};

/// More than any `batch_memory` lets the sorts take, so that they need no temporary file.
const SORT_KILOBYTES: i32 = 1 << 20;
pub(super) const MOST_COLUMNS: usize = sys::INDEX_MAX_KEYS as usize;

const SAMPLE_ROWS: usize = 16;
const BTORDER_PROC: u16 = 1;

/// Measuring the memory costs as much as adding a few rows.
const MEASURE_EVERY: usize = 64;

/// A B-tree that the executor has open.
#[derive(Clone, Copy)]
pub(super) struct OpenIndex {
    pub index: sys::Relation,
    pub info: *mut sys::IndexInfo,
}

pub(super) fn btrees(table: &Table) -> impl Iterator<Item = OpenIndex> {
    // SAFETY: the arrays have `ri_NumIndices` elements, and last while the table is open.
    unsafe {
        let result = &*table.executor().result;
        let open = |at: usize| OpenIndex {
            index: *result.ri_IndexRelationDescs.add(at),
            info: *result.ri_IndexRelationInfo.add(at),
        };
        (0..result.ri_NumIndices as usize).map(open).filter(|open| (*open.info).ii_Am == sys::BTREE_AM_OID)
    }
}

impl OpenIndex {
    /// The row's entry, which lasts until the table forgets the row. `None` if a predicate leaves it out.
    ///
    /// # Safety
    /// The slot holds a row of the index's table.
    #[inline]
    pub unsafe fn entry_of(self, slot: Slot<'_>) -> Option<([Datum; MOST_COLUMNS], [bool; MOST_COLUMNS])> {
        let mut values = [Datum::from(0); MOST_COLUMNS];
        let mut nulls = [false; MOST_COLUMNS];
        let state = slot.table.executor().state;
        // SAFETY: the steps of ExecInsertIndexTuples.
        unsafe {
            let info = &mut *self.info;
            let context = (*state).es_per_tuple_exprcontext;
            (*context).ecxt_scantuple = slot.raw;
            if !info.ii_Predicate.is_null() {
                if info.ii_PredicateState.is_null() {
                    info.ii_PredicateState = sys::ExecPrepareQual(info.ii_Predicate, state);
                }
                if !sys::ExecQual(info.ii_PredicateState, context) {
                    return None;
                }
            }
            sys::FormIndexDatum(info, slot.raw, state, values.as_mut_ptr(), nulls.as_mut_ptr());
        }
        Some((values, nulls))
    }
}

#[derive(Clone, Copy)]
struct Sort {
    open: OpenIndex,
    state: *mut sys::Tuplesortstate,
}

pub(super) struct SortedEntries {
    sorts: Vec<Sort>,
    memory: Arena,
    rows: usize,
    size: usize,
    unmeasured: usize,
}

impl SortedEntries {
    /// For a run of inserts, whose first rows these are.
    pub fn for_inserts(table: &Table, first: &[Slot<'_>]) -> SortedEntries {
        // SAFETY: the indexes and the rows are the table's.
        SortedEntries::begin(table, |open| unsafe { !is_in_order(open.index, open.info, first) })
    }

    /// For any changes, between which `searched` is read.
    pub fn for_changes(table: &Table, searched: sys::Relation) -> SortedEntries {
        // SAFETY: the index is open.
        SortedEntries::begin(table, |open| open.index != searched && unsafe { !(*open.info).ii_Unique })
    }

    /// For updates that keep their unique values, between which `searched` is read.
    pub fn for_kept_values(table: &Table, searched: sys::Relation) -> SortedEntries {
        // SAFETY: the index is open.
        SortedEntries::begin(table, |open| open.index != searched && unsafe { (*open.info).ii_Unique })
    }

    /// Takes the wanted indexes from the executor, unless another has.
    fn begin(table: &Table, is_wanted: impl Fn(OpenIndex) -> bool) -> SortedEntries {
        let memory = Arena::create();
        let mut sorts = Vec::new();
        // SAFETY: `IndexInfo` is the executor's own copy, which `finish` sets back.
        memory.context().run(|| unsafe {
            for open @ OpenIndex { index, info } in btrees(table) {
                let is_plain = (*info).ii_ExclusionOps.is_null() && (*(*index).rd_index).indimmediate;
                if (*info).ii_ReadyForInserts && is_plain && is_wanted(open) {
                    (*info).ii_ReadyForInserts = false;
                    let state = version::begin_entry_sort(table.executor().relation, index, SORT_KILOBYTES);
                    sorts.push(Sort { open, state });
                }
            }
        });
        SortedEntries { sorts, memory, rows: 0, size: 0, unmeasured: 0 }
    }

    /// `slot` holds a row that has just been stored.
    #[inline]
    pub fn add(&mut self, slot: Slot<'_>) {
        let mut place = slot.place();
        self.memory.context();
        self.rows += 1;
        self.unmeasured += 1;
        for Sort { open, state } in &self.sorts {
            // SAFETY: the steps of an index build. The sort copies the values.
            unsafe {
                if let Some((mut values, mut nulls)) = open.entry_of(slot) {
                    let values = values.as_mut_ptr();
                    let nulls = nulls.as_mut_ptr();
                    sys::tuplesort_putindextuplevalues(*state, open.index, &mut place.0, values, nulls);
                }
            }
        }
    }

    /// How many of the table's indexes it writes.
    pub fn indexes(&self) -> usize {
        self.sorts.len()
    }

    /// The bytes of memory that it has taken since this was last asked.
    #[inline]
    pub fn growth(&mut self) -> usize {
        if self.unmeasured < MEASURE_EVERY {
            return 0;
        }
        self.unmeasured = 0;
        let before = std::mem::replace(&mut self.size, self.memory.size());
        self.size.saturating_sub(before)
    }
}

/// Makes the entries, with parallel workers if there are enough for that.
pub(super) fn finish(all: Vec<SortedEntries>, table: &Table) {
    let sorts = || all.iter().flat_map(|entries| &entries.sorts);
    for entries in &all {
        entries.memory.context();
    }
    let count: usize = all.iter().map(|entries| entries.rows * entries.sorts.len()).sum();
    // SAFETY: the indexes are the table's, and open.
    unsafe {
        let (own, shareable): (Vec<&Sort>, Vec<&Sort>) = sorts().partition(|sort| (*sort.open.info).ii_Unique);
        let useful = (count / sharing::ENTRIES_A_WORKER).min(shareable.len().saturating_sub(own.is_empty().into()));
        let is_built_in = |sort: &Sort| {
            let index = &*sort.open.index;
            let width = (*sort.open.info).ii_NumIndexKeyAttrs as usize;
            // An array or a row is compared by its elements' functions, and the planner takes those as safe too.
            (0..width).all(|column| (*index.rd_opfamily.add(column)).to_u32() < sys::FirstNormalObjectId)
        };
        let workers = if useful > 0 && sorts().all(is_built_in) { useful.min(sharing::available_workers()) } else { 0 };
        if workers == 0 {
            return sorts().for_each(|sort| sort.insert(table));
        }
        let mut shared = Shared::default();
        for Sort { open, state } in shareable {
            (*open.info).ii_ReadyForInserts = true;
            sys::tuplesort_performsort(*state);
            shared.add((*open.index).rd_id, *state);
            sys::tuplesort_end(*state);
        }
        shared.run(table.oid, workers, || own.iter().for_each(|sort| sort.insert(table)));
    }
}

impl Sort {
    /// # Safety
    /// Its memory is still there, and it is not used again.
    unsafe fn insert(&self, table: &Table) {
        let Sort { open: OpenIndex { index, info }, state } = *self;
        let relation = table.executor().relation;
        let mut values = [Datum::from(0); MOST_COLUMNS];
        let mut nulls = [false; MOST_COLUMNS];
        let values = values.as_mut_ptr();
        let nulls = nulls.as_mut_ptr();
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
                table
                    .row_memory()
                    .run(|| sys::index_insert(index, values, nulls, &mut entry.t_tid, relation, check, false, info));
                table.forget_row();
            }
            sys::tuplesort_end(state);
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
