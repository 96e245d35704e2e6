//! Writes one plain table through the executor's own routines, so that constraints, generated columns, indexes and
//! row triggers act as they do under the server's apply worker. Rows come in the shape of the table's root.
//!
//! The modules below are parts of a [`Heap`], which hands them no table but its own.
mod advice;
mod ahead;
mod entries;
mod key_hash;
mod lookup;
mod prefetch;
pub mod recheck;
mod sharing;
mod updated;

pub use lookup::{KeyKind, best_index};

use super::erase::{self, Place};
use super::table::{Executor, Table};
use super::values::{Slot, Values};
use super::{guarded, version, xact};
use crate::error::Result;
use entries::SortedEntries;
use lookup::{KeyColumn, Lookup};
use pgrx::pg_sys::{self as sys, Oid};
use prefetch::Prefetch;
use std::ptr::null_mut;
use updated::UpdatedColumns;

unsafe extern "C-unwind" {
    fn ExecComputeStoredGenerated(
        result: *mut sys::ResultRelInfo,
        state: *mut sys::EState,
        slot: *mut sys::TupleTableSlot,
        command: sys::CmdType::Type,
    );
}

const BUFFER_ROWS: usize = 512;
const BUFFER_BYTES: usize = 64 << 10;
/// Once so many rows have needed index entries since the last rest, there are probably enough to sort.
const ROWS_BEFORE_SORTING: usize = 64;

pub struct Heap {
    table: Table,
    generated: Vec<usize>,
    /// Set up at the first update, if anything here depends on it.
    updated: Option<UpdatedColumns>,
    key: Vec<KeyColumn>,
    key_kind: KeyKind,
    lookup: Option<Lookup>,
    /// How many of the table's loose slots hold an insert. They go to the table together.
    buffered: usize,
    buffered_bytes: usize,
    /// Begun once a run of inserts has filled the buffer, and finished before the next search.
    insert_entries: Option<SortedEntries>,
    /// Those that no search reads and no index can refuse, which wait until `rest`.
    late_entries: Option<SortedEntries>,
    /// Those of updates that keep their unique values, until a write that does not.
    kept_entries: Option<SortedEntries>,
    /// The update of the found row is such a one.
    is_keeping: bool,
    rows_with_entries: usize,
    prefetch: Option<Prefetch>,
    /// The NOT NULL attributes.
    required: Vec<usize>,
    pub checks_partition: bool,
    /// After an update, the slot holds the new version as it is stored, and says whether that needs index entries.
    shows_new_versions: bool,
    recheck: Box<sys::EPQState>,
    /// The rows that a deferrable constraint may yet refuse. `None` if it has none.
    pub suspects: Option<recheck::Places>,
}

impl Heap {
    /// `key` lists attributes of the root. Opening an index can run the functions in its definition, so here too the
    /// caller acts as the table's owner.
    pub fn open(table: Table, key: &[usize], key_kind: KeyKind) -> Heap {
        assert!(b"rm".contains(&table.kind), "not a heap");
        let here = |given: usize| table.sources.iter().position(|&source| source == Some(given));
        let mut recheck = Box::<sys::EPQState>::default();
        // SAFETY: both live in the table's executor, which closes them.
        table.memory().run(|| unsafe {
            sys::ExecOpenIndices(table.executor().result, false);
            version::init_recheck(&mut *recheck, table.executor().state);
        });
        Heap {
            key: key.iter().filter_map(|&given| Some(KeyColumn { here: here(given)?, given })).collect(),
            generated: table.generated().collect(),
            updated: None,
            key_kind,
            lookup: None,
            buffered: 0,
            buffered_bytes: 0,
            insert_entries: None,
            late_entries: None,
            kept_entries: None,
            is_keeping: false,
            rows_with_entries: 0,
            prefetch: None,
            required: (0..table.attributes.len()).filter(|&at| table.attributes[at].not_null).collect(),
            checks_partition: table.is_partition && table.root.oid == table.oid,
            // SAFETY: the table is open.
            shows_new_versions: !table.has_triggers
                && unsafe { (*table.executor().relation).rd_tableam == sys::GetHeapamTableAmRoutine() },
            recheck,
            suspects: table.indexes.iter().any(|index| index.is_deferrable).then(Default::default),
            table,
        }
    }

    pub fn table(&self) -> &Table {
        &self.table
    }

    /// The insert may wait in a buffer until the next search or `rest`. `size` is roughly the row's.
    #[inline]
    pub fn insert(&mut self, row: &Values, size: usize) {
        finish(&mut self.kept_entries, &self.table);
        let table = &self.table;
        let Executor { result, state, .. } = self.table.executor();
        if table.has_triggers {
            // SAFETY: the slot holds a row of this table.
            let insert = || unsafe { sys::ExecSimpleRelationInsert(result, state, self.stage(table.staged(), row)) };
            statement(table, insert);
            return note_suspect(&mut self.suspects, table.staged());
        }
        let slot = table.loose_slot(self.buffered);
        // SAFETY: materializing frees the slot from the memory of `row`.
        unsafe {
            self.stage_and_check(slot, row);
            sys::ExecMaterializeSlot(slot.raw);
        }
        self.buffered += 1;
        self.buffered_bytes += size;
        if self.buffered < BUFFER_ROWS && self.buffered_bytes < BUFFER_BYTES {
            return;
        }
        if self.buffered > 1 && self.insert_entries.is_none() {
            let first: Vec<Slot<'_>> = (0..self.buffered).map(|number| table.loose_slot(number)).collect();
            self.insert_entries = Some(SortedEntries::for_inserts(table, &first));
        }
        self.store_buffer();
    }

    /// Raises the error that the table's constraints have for this row, if any.
    #[inline]
    pub fn check(&mut self, row: &Values) {
        // SAFETY: the slot is done with.
        unsafe { self.stage_and_check(self.table.staged(), row) }
    }

    /// # Safety
    /// As [`Slot::fill`].
    #[inline]
    unsafe fn stage_and_check(&self, slot: Slot<'_>, row: &Values) {
        let Executor { result, state, .. } = self.table.executor();
        // SAFETY: the steps of COPY FROM. Generated values are in the slot's own memory.
        unsafe {
            self.generate(self.stage(slot, row));
            // A virtual column is NULL here, so it is always checked.
            if self.table.has_checks || self.required.iter().any(|&at| slot.value(at).is_none()) {
                sys::ExecConstraints(result, slot.raw, state);
            }
            if self.checks_partition {
                sys::ExecPartitionCheck(result, slot.raw, state, true);
            }
            self.table.forget_row();
        }
    }

    /// By how many bytes the index entries that wait have grown since this was last asked.
    #[inline]
    pub fn entry_growth(&mut self) -> usize {
        let all = [&mut self.insert_entries, &mut self.late_entries, &mut self.kept_entries];
        all.into_iter().flatten().map(SortedEntries::growth).sum()
    }

    #[inline]
    fn flush(&mut self) {
        if self.buffered > 0 {
            self.store_buffer();
        }
        finish(&mut self.insert_entries, &self.table);
    }

    fn store_buffer(&mut self) {
        let table = &self.table;
        let Executor { relation, state, result } = self.table.executor();
        let sorted: usize = self.insert_entries.iter().chain(&self.late_entries).map(SortedEntries::indexes).sum();
        let slots = (0..std::mem::take(&mut self.buffered)).map(|number| table.loose_slot(number));
        let mut raw: Vec<*mut sys::TupleTableSlot> = slots.clone().map(|slot| slot.raw).collect();
        // SAFETY: the steps of COPY FROM, on slots that `insert` filled.
        unsafe {
            let command = sys::GetCurrentCommandId(true);
            sys::table_multi_insert(relation, raw.as_mut_ptr(), raw.len() as i32, command, 0, null_mut());
            for slot in slots {
                self.insert_entries.iter_mut().chain(&mut self.late_entries).for_each(|entries| entries.add(slot));
                // The executor passes over the indexes that are being sorted.
                if sorted < (*result).ri_NumIndices as usize
                    && !version::insert_index_entries(result, slot.raw, state).is_null()
                {
                    note_suspect(&mut self.suspects, slot);
                }
                key_hash_of(&mut self.lookup).into_iter().for_each(|key_hash| key_hash.add(slot));
                table.forget_row();
                slot.clear();
            }
        }
        self.rows_with_entries += raw.len();
        self.buffered_bytes = 0;
    }

    /// Searches by key. Without `lock`, a concurrent write makes the next update or delete fail rather than wait.
    #[inline]
    pub fn find(&mut self, key: &Values, lock: bool) -> bool {
        self.flush();
        self.is_keeping = false;
        loop {
            let lookup = self.lookup.get_or_insert_with(|| Lookup::new(&self.table, &self.key, self.key_kind));
            if self.rows_with_entries >= ROWS_BEFORE_SORTING && self.late_entries.is_none() && self.shows_new_versions {
                self.late_entries = Some(SortedEntries::for_changes(&self.table, lookup.index()));
            }
            if !lookup.find(key.datums_of(&self.table.root), self.table.found()) {
                return false;
            }
            self.reveal_found();
            if !(lock || self.table.has_triggers) || self.lock_found() {
                return true;
            }
        }
    }

    /// Whether the found row has the values of `row` in these attributes, which are all that its update could change of
    /// what the unique indexes read. If so, their entries may wait.
    pub fn keeps_unique_values(&mut self, row: &Values, attributes: &[usize]) -> bool {
        self.is_keeping = lookup::has_same_bytes(self.table.found(), row.datums_of(&self.table.root), attributes);
        if let (true, Some(lookup), Some(_), None) =
            (self.is_keeping, &self.lookup, &self.late_entries, &self.kept_entries)
        {
            self.kept_entries = Some(SortedEntries::for_kept_values(&self.table, lookup.index()));
        }
        self.is_keeping
    }

    /// Whether a key that should be unique, and that `find` has just found, is that of a second row too.
    #[inline]
    pub fn has_duplicate(&mut self, key: &Values) -> bool {
        let key = key.datums_of(&self.table.root);
        let found = self.found_place();
        self.lookup.as_mut().is_some_and(|lookup| lookup.finds_another(key, found, self.table.staged()))
    }

    /// A command cannot change a row that it wrote. Starting a new one only then keeps the server's table of combined
    /// command IDs small through a large transaction.
    #[inline]
    fn reveal_found(&self) {
        // SAFETY: the slot holds a stored row.
        unsafe {
            let command =
                sys::slot_getsysattr(self.stored(), sys::MinCommandIdAttributeNumber, &mut false).value() as u32;
            if command >= sys::GetCurrentCommandId(false) && xact::is_current(self.found_writer()) {
                sys::CommandCounterIncrement();
            }
        }
    }

    /// Locks a row and makes it the found one. False if it has changed since it was seen.
    pub fn lock(&mut self, place: Place) -> bool {
        place.fetch(&self.table) && self.lock_found()
    }

    fn lock_found(&self) -> bool {
        let mode = sys::LockTupleMode::LockTupleNoKeyExclusive;
        let wait = sys::LockWaitPolicy::LockWaitBlock;
        let relation = self.table.executor().relation;
        let slot = self.stored();
        let place = &mut self.found_place().0;
        // SAFETY: the slot holds a stored row, and the active snapshot keeps its place from being reused.
        let outcome = unsafe {
            let snapshot = sys::GetActiveSnapshot();
            let command = sys::GetCurrentCommandId(true);
            sys::table_tuple_lock(relation, place, snapshot, slot, command, mode, wait, 0, &mut Default::default())
        };
        outcome == sys::TM_Result::TM_Ok
    }

    pub fn found_place(&self) -> Place {
        self.table.found().place()
    }

    /// The slot of the found row, which there has to be.
    #[inline]
    fn stored(&self) -> *mut sys::TupleTableSlot {
        self.found_place();
        self.table.found().raw
    }

    /// The transaction that wrote the found row.
    pub fn found_writer(&self) -> u32 {
        // SAFETY: the slot holds a stored row.
        unsafe { sys::slot_getsysattr(self.stored(), sys::MinTransactionIdAttributeNumber, &mut false) }.value() as u32
    }

    pub fn read_found(&self, row: &mut Values) {
        self.table.found().read(row)
    }

    /// `sent` says, for each of the root's attributes, whether the update sets it. True if it has needed index entries.
    #[inline]
    pub fn update_found(&mut self, row: &Values, sent: &[bool]) -> bool {
        if !std::mem::take(&mut self.is_keeping) {
            finish(&mut self.kept_entries, &self.table);
        }
        let old_place = self.found_place();
        let table = &self.table;
        let found = self.stored();
        let Executor { result, state, .. } = self.table.executor();
        if table.has_triggers || !self.generated.is_empty() {
            self.updated.get_or_insert_with(|| UpdatedColumns::new(table)).set(table, sent);
        }
        let staged = table.staged().raw;
        // SAFETY: both slots hold rows of this table, and the found one is stored.
        unsafe {
            table.staged().fill(row);
            for &at in &self.generated {
                *(*staged).tts_values.add(at) = sys::slot_getattr(found, at as i32 + 1, (*staged).tts_isnull.add(at));
            }
            statement(table, || sys::ExecSimpleRelationUpdate(result, state, &mut *self.recheck, found, staged));
            if let Some(key_hash) = key_hash_of(&mut self.lookup) {
                key_hash.remove(old_place);
                key_hash.add(table.staged());
            }
            let stored = || &*(*sys::ExecFetchSlotHeapTuple(staged, false, null_mut())).t_data;
            let needs_entries = !self.shows_new_versions || u32::from(stored().t_infomask2) & sys::HEAP_ONLY_TUPLE == 0;
            if needs_entries {
                self.rows_with_entries += 1;
                note_suspect(&mut self.suspects, table.staged());
                self.late_entries
                    .iter_mut()
                    .chain(&mut self.kept_entries)
                    .for_each(|entries| entries.add(table.staged()));
                table.forget_row();
            }
            needs_entries
        }
    }

    #[inline]
    pub fn delete_found(&mut self) {
        key_hash_of(&mut self.lookup).into_iter().for_each(|key_hash| key_hash.remove(self.table.found().place()));
        let found = self.stored();
        let Executor { result, state, .. } = self.table.executor();
        // SAFETY: the slot holds a stored row of this table.
        statement(&self.table, || unsafe { sys::ExecSimpleRelationDelete(result, state, &mut *self.recheck, found) })
    }

    /// Deletes the found row and inserts `row` into another partition of the same owner, before any AFTER trigger fires.
    pub fn move_found(&mut self, to: &mut Heap, row: &Values) {
        to.flush();
        let found = self.stored();
        let from = self.table.executor();
        let into = to.table.executor();
        // SAFETY: each slot holds a row of its own table, and the found one is stored.
        statement(&self.table, || unsafe {
            sys::ExecSimpleRelationDelete(from.result, from.state, &mut *self.recheck, found);
            sys::ExecSimpleRelationInsert(into.result, into.state, to.stage(to.table.staged(), row));
            to.table.forget_row();
        });
        note_suspect(&mut to.suspects, to.table.staged());
    }

    /// Has subscribers hear of the deletion of a row that is not here. A stand-in with its key is stored where they do
    /// not see it, in no index, and deleted at once.
    pub fn announce_delete(&mut self, key: &Values) {
        self.flush();
        let relation = self.table.executor().relation;
        // SAFETY: the slot holds a row of this table, which has its place once it is inserted.
        unsafe {
            let slot = self.stage(self.table.staged(), key);
            let options = sys::TABLE_INSERT_NO_LOGICAL as i32;
            sys::table_tuple_insert(relation, slot, sys::GetCurrentCommandId(true), options, std::ptr::null_mut());
            sys::CommandCounterIncrement();
            sys::simple_table_tuple_delete(relation, &raw mut (*slot).tts_tid, sys::GetActiveSnapshot());
            sys::CommandCounterIncrement();
        }
    }

    /// As `delete_found`, but fires no trigger.
    pub fn erase_found(&mut self) -> Result {
        erase::found_row(&self.table)
    }

    /// The rows with which `row` would collide, each once, with the unique index that says so.
    pub fn collisions(&mut self, row: &Values) -> Vec<(Oid, Place)> {
        self.flush();
        finish(&mut self.kept_entries, &self.table);
        let table = &self.table;
        let Executor { result, state, .. } = self.table.executor();
        let mut found = Vec::<(Oid, Place)>::new();
        // SAFETY: the index arrays have `ri_NumIndices` elements, and the slot holds a row of this table.
        unsafe {
            let slot = self.stage(table.staged(), row);
            self.generate(slot);
            for at in 0..(*result).ri_NumIndices as usize {
                let index = *(*result).ri_IndexRelationDescs.add(at);
                let info = *(*result).ri_IndexRelationInfo.add(at);
                let oid = (*index).rd_id;
                if table.indexes.iter().any(|known| known.oid == oid && known.unique) {
                    if (*info).ii_UniqueOps.is_null() {
                        table.memory().run(|| sys::BuildSpeculativeIndexInfo(index, info));
                    }
                    match version::collision(result, slot, state, oid).map(Place) {
                        Some(other) if found.iter().all(|(_, seen)| *seen != other) => found.push((oid, other)),
                        _ => {}
                    }
                }
            }
            if !found.is_empty() {
                // A row cannot be locked by the command that wrote it.
                sys::CommandCounterIncrement();
            }
        }
        found
    }

    /// Fills a slot for an insert.
    ///
    /// # Safety
    /// As [`Slot::fill`].
    #[inline]
    unsafe fn stage(&self, slot: Slot<'_>, row: &Values) -> *mut sys::TupleTableSlot {
        self.updated.iter().for_each(UpdatedColumns::reset);
        // SAFETY: by the contract.
        unsafe { slot.fill(row) };
        slot.raw
    }

    /// # Safety
    /// The slot holds a row of this table.
    #[inline]
    unsafe fn generate(&self, slot: *mut sys::TupleTableSlot) {
        let Executor { relation, state, result } = self.table.executor();
        // SAFETY: by the contract.
        unsafe {
            if (*(*relation).rd_att).constr.as_ref().is_some_and(|constraints| constraints.has_generated_stored) {
                guarded!(ExecComputeStoredGenerated(result, state, slot, sys::CmdType::CMD_INSERT));
            }
        }
    }

    /// Writes buffered inserts, and releases every page.
    pub fn rest(&mut self) {
        self.flush();
        self.rows_with_entries = 0;
        entries::finish(self.kept_entries.take().into_iter().chain(self.late_entries.take()).collect(), &self.table);
        self.table.found().clear();
        self.table.staged().clear();
        self.lookup.iter_mut().for_each(Lookup::rest);
    }

    /// Comes after `rest`.
    pub fn close(mut self) {
        assert!(
            self.buffered == 0 && self.insert_entries.is_none() && self.late_entries.is_none(),
            "a table was closed with rows or entries unwritten"
        );
        self.rest();
        self.lookup.take().into_iter().for_each(Lookup::close);
        // SAFETY: initialised in `open`.
        unsafe { sys::EvalPlanQualEnd(&mut *self.recheck) };
        self.table.close()
    }
}

#[inline]
fn finish(entries: &mut Option<SortedEntries>, table: &Table) {
    if let Some(entries) = entries.take() {
        entries::finish(vec![entries], table);
    }
}

/// A BEFORE trigger may have turned the row away, and then the slot has no place, or that of an earlier row.
#[inline]
fn note_suspect(suspects: &mut Option<recheck::Places>, slot: Slot<'_>) {
    if let Some(suspects) = suspects
        && !slot.is_empty()
        && slot.place().0.ip_posid != 0
    {
        suspects.push(slot.place());
    }
}

#[inline]
fn key_hash_of(lookup: &mut Option<Lookup>) -> Option<&mut key_hash::KeyHash> {
    lookup.as_mut()?.key_hash.as_mut()
}

/// One write. With triggers it is a query of its own, whose AFTER triggers fire at its end.
#[inline]
fn statement(table: &Table, write: impl FnOnce()) {
    let state = table.executor().state;
    // SAFETY: the calls pair up, or the transaction aborts. The row is done with after them.
    unsafe {
        if table.has_triggers {
            xact::with_fresh_snapshot(|| {
                (*state).es_output_cid = sys::GetCurrentCommandId(true);
                sys::AfterTriggerBeginQuery();
                write();
                sys::AfterTriggerEndQuery(state);
            });
        } else {
            write();
        }
        table.forget_row();
    }
}
