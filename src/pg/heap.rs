//! Writes one plain table through the executor's own routines, so that constraints, generated columns, indexes and
//! row triggers act as they do under the server's apply worker. Rows come in the shape of a `root` table: this one,
//! or the partitioned table above it.
use super::entries::SortedEntries;
use super::erase::{self, Place};
use super::lookup::{KeyColumn, KeyKind, Lookup};
use super::table::{Table, Values};
use super::updated::UpdatedColumns;
use super::{guarded, version, xact};
use crate::error::Result;
use pgrx::pg_sys::{self as sys, Oid};
use std::ptr::null_mut;

type Slot = *mut sys::TupleTableSlot;

unsafe extern "C-unwind" {
    fn ExecComputeStoredGenerated(
        result: *mut sys::ResultRelInfo,
        state: *mut sys::EState,
        slot: Slot,
        command: sys::CmdType::Type,
    );
}

const BUFFER_ROWS: usize = 512;
const BUFFER_BYTES: usize = 64 << 10;

pub struct Heap {
    pub table: Table,
    /// For each attribute, the root's; none for a dropped one.
    sources: Vec<Option<usize>>,
    generated: Vec<usize>,
    /// Set up at the first update, if anything here depends on it.
    updated: Option<UpdatedColumns>,
    key: Vec<KeyColumn>,
    key_kind: KeyKind,
    lookup: Option<Lookup>,
    /// The row that the last search found.
    found: Slot,
    /// The row about to be written.
    staged: Slot,
    /// Inserts that go to the table together; the first `buffered` slots hold one each.
    buffer: Vec<Slot>,
    buffered: usize,
    buffered_bytes: usize,
    /// Begun once a run of inserts has filled the buffer.
    entries: Option<SortedEntries>,
    /// The NOT NULL attributes.
    required: Vec<usize>,
    pub checks_partition: bool,
    recheck: Box<sys::EPQState>,
}

impl Heap {
    /// `key` lists attributes of `root`, or of `table` if there is none. Opening an index can run the functions in its
    /// definition, so here too the caller acts as the table's owner.
    pub fn open(table: Table, root: Option<&Table>, key: &[usize], key_kind: KeyKind) -> Heap {
        let sources = table.sources(root);
        let key_column =
            |&given: &usize| Some(KeyColumn { here: sources.iter().position(|&source| source == Some(given))?, given });
        let mut recheck = Box::<sys::EPQState>::default();
        // SAFETY: both live in the table's executor, which closes them.
        table.memory().run(|| unsafe {
            sys::ExecOpenIndices(table.result, false);
            version::init_recheck(&mut *recheck, table.state);
        });
        Heap {
            key: key.iter().filter_map(key_column).collect(),
            sources,
            generated: table.generated().collect(),
            updated: None,
            key_kind,
            lookup: None,
            found: table.new_slot(),
            staged: table.new_slot(),
            buffer: Vec::new(),
            buffered: 0,
            buffered_bytes: 0,
            entries: None,
            required: (0..table.attributes.len()).filter(|&at| table.attributes[at].not_null).collect(),
            checks_partition: root.is_none() && table.is_partition,
            recheck,
            table,
        }
    }

    /// The insert may wait in a buffer until the next search or `rest`. `size` is roughly the row's.
    /// Returns by how many bytes the index entries that wait have grown.
    #[inline]
    pub fn insert(&mut self, row: &Values, size: usize) -> usize {
        let (result, state) = (self.table.result, self.table.state);
        self.updated.iter().for_each(UpdatedColumns::reset);
        if self.table.has_triggers {
            self.fill(self.staged, row);
            // SAFETY: the slot holds a row of this table.
            self.statement(|heap| unsafe { sys::ExecSimpleRelationInsert(result, state, heap.staged) });
            return 0;
        }
        if self.buffered == self.buffer.len() {
            self.buffer.push(self.table.new_loose_slot());
        }
        let slot = self.buffer[self.buffered];
        self.fill(slot, row);
        self.generate(slot);
        // SAFETY: the steps of COPY FROM. Materializing frees the slot from the memory of `row`.
        unsafe {
            // Generating leaves the flags of NULL in place. A virtual column is NULL here, so it is always checked.
            if self.table.has_checks || self.required.iter().any(|&at| *(*slot).tts_isnull.add(at)) {
                sys::ExecConstraints(result, slot, state);
            }
            if self.checks_partition {
                sys::ExecPartitionCheck(result, slot, state, true);
            }
            sys::ExecMaterializeSlot(slot);
        }
        self.table.forget_row();
        self.buffered += 1;
        self.buffered_bytes += size;
        if self.buffered < BUFFER_ROWS && self.buffered_bytes < BUFFER_BYTES {
            return 0;
        }
        if self.buffered > 1 && self.entries.is_none() {
            // SAFETY: the slots were filled above.
            self.entries = Some(unsafe { SortedEntries::begin(&self.table, &self.buffer[..self.buffered]) });
        }
        self.store_buffer();
        self.entries.as_mut().map_or(0, SortedEntries::growth)
    }

    #[inline]
    fn flush(&mut self) {
        self.store_buffer();
        if let Some(entries) = self.entries.take() {
            entries.finish(&self.table);
        }
    }

    fn store_buffer(&mut self) {
        let slots = &mut self.buffer[..std::mem::take(&mut self.buffered)];
        if slots.is_empty() {
            return;
        }
        let (table, sorted) = (&self.table, self.entries.as_ref().map_or(0, SortedEntries::indexes));
        // SAFETY: the steps of COPY FROM, on slots that `insert` filled.
        unsafe {
            sys::table_multi_insert(
                table.relation,
                slots.as_mut_ptr(),
                slots.len() as i32,
                sys::GetCurrentCommandId(true),
                0,
                null_mut(),
            );
            for &mut slot in slots {
                if let Some(entries) = &mut self.entries {
                    entries.add(table, slot);
                }
                // The executor passes over the indexes that are being sorted.
                if sorted < (*table.result).ri_NumIndices as usize {
                    version::insert_index_entries(table.result, slot, table.state);
                }
                table.forget_row();
                sys::ExecClearTuple(slot);
            }
        }
        self.buffered_bytes = 0;
    }

    /// Searches by key. Without `lock`, a concurrent write makes the next update or delete fail rather than wait.
    #[inline]
    pub fn find(&mut self, key: &Values, lock: bool) -> bool {
        self.flush();
        loop {
            let lookup = self.lookup.get_or_insert_with(|| Lookup::new(&self.table, &self.key, self.key_kind));
            if !lookup.find(&self.table, key, self.found) {
                return false;
            }
            self.reveal_found();
            if !(lock || self.table.has_triggers) || self.lock(self.found_place()) {
                return true;
            }
        }
    }

    /// Whether a key that should be unique, and that `find` has just found, is that of a second row too.
    #[inline]
    pub fn has_duplicate(&mut self, key: &Values) -> bool {
        let found = self.found_place();
        self.lookup.as_mut().is_some_and(|lookup| lookup.finds_another(&self.table, key, found, self.staged))
    }

    /// A command cannot change a row that it wrote. Starting a new one only then keeps the server's table of combined
    /// command IDs small through a large transaction.
    #[inline]
    fn reveal_found(&self) {
        // SAFETY: the slot holds a stored row.
        unsafe {
            let command = sys::slot_getsysattr(self.found, sys::MinCommandIdAttributeNumber, &mut false).value() as u32;
            if command >= sys::GetCurrentCommandId(false) && xact::is_current(self.found_writer()) {
                sys::CommandCounterIncrement();
            }
        }
    }

    /// Locks a row and makes it the found one. False if it has changed since it was seen.
    pub fn lock(&mut self, mut place: Place) -> bool {
        let (mode, wait) = (sys::LockTupleMode::LockTupleNoKeyExclusive, sys::LockWaitPolicy::LockWaitBlock);
        // SAFETY: `place` came from a search of this table, and the active snapshot keeps it from being reused.
        let outcome = unsafe {
            let (snapshot, command) = (sys::GetActiveSnapshot(), sys::GetCurrentCommandId(true));
            sys::table_tuple_lock(
                self.table.relation,
                &mut place.0,
                snapshot,
                self.found,
                command,
                mode,
                wait,
                0,
                &mut Default::default(),
            )
        };
        outcome == sys::TM_Result::TM_Ok
    }

    pub fn found_place(&self) -> Place {
        // SAFETY: the slot is alive.
        Place(unsafe { (*self.found).tts_tid })
    }

    /// The transaction that wrote the found row.
    pub fn found_writer(&self) -> u32 {
        // SAFETY: the slot holds a stored row.
        unsafe { sys::slot_getsysattr(self.found, sys::MinTransactionIdAttributeNumber, &mut false) }.value() as u32
    }

    /// Copies the found row's values into `row`. They last until the next search.
    #[inline]
    pub fn read_found(&self, row: &mut Values) {
        // SAFETY: the slot holds a row with one value an attribute.
        unsafe {
            sys::slot_getallattrs(self.found);
            for (at, source) in self.sources.iter().enumerate() {
                if let Some(source) = *source {
                    row.datums[source] = *(*self.found).tts_values.add(at);
                    row.nulls[source] = *(*self.found).tts_isnull.add(at);
                }
            }
        }
    }

    /// `sent` says, for each of the root's attributes, whether the update sets it.
    #[inline]
    pub fn update_found(&mut self, row: &Values, sent: &[bool]) {
        self.fill(self.staged, row);
        if self.table.has_triggers || !self.generated.is_empty() {
            self.updated.get_or_insert_with(|| UpdatedColumns::new(&self.table)).set(&self.table, &self.sources, sent);
        }
        for &at in &self.generated {
            // SAFETY: both slots hold rows of this table.
            unsafe {
                *(*self.staged).tts_values.add(at) =
                    sys::slot_getattr(self.found, at as i32 + 1, (*self.staged).tts_isnull.add(at));
            }
        }
        // SAFETY: both slots hold rows of this table, and the found one is stored.
        self.statement(|heap| unsafe {
            sys::ExecSimpleRelationUpdate(
                heap.table.result,
                heap.table.state,
                &mut *heap.recheck,
                heap.found,
                heap.staged,
            )
        })
    }

    #[inline]
    pub fn delete_found(&mut self) {
        // SAFETY: the slot holds a stored row of this table.
        self.statement(|heap| unsafe {
            sys::ExecSimpleRelationDelete(heap.table.result, heap.table.state, &mut *heap.recheck, heap.found)
        })
    }

    /// Deletes the found row and inserts `row` into another partition of the same owner, before any AFTER trigger fires.
    pub fn move_found(&mut self, to: &mut Heap, row: &Values) {
        to.flush();
        to.updated.iter().for_each(UpdatedColumns::reset);
        to.fill(to.staged, row);
        // SAFETY: each slot holds a row of its own table, and the found one is stored.
        self.statement(|from| unsafe {
            sys::ExecSimpleRelationDelete(from.table.result, from.table.state, &mut *from.recheck, from.found);
            sys::ExecSimpleRelationInsert(to.table.result, to.table.state, to.staged);
        });
        to.table.forget_row();
    }

    /// As `delete_found`, but fires no trigger.
    pub fn erase_found(&mut self) -> Result {
        erase::row(&self.table, self.found_place())
    }

    /// The rows with which `row` would collide, each once, with the unique index that says so.
    pub fn collisions(&mut self, row: &Values) -> Vec<(Oid, Place)> {
        self.flush();
        self.updated.iter().for_each(UpdatedColumns::reset);
        self.fill(self.staged, row);
        self.generate(self.staged);
        let (table, mut found) = (&self.table, Vec::<(Oid, Place)>::new());
        // SAFETY: the index arrays have `ri_NumIndices` elements, and the slot holds a row of this table.
        unsafe {
            for at in 0..(*table.result).ri_NumIndices as usize {
                let (index, info) =
                    (*(*table.result).ri_IndexRelationDescs.add(at), *(*table.result).ri_IndexRelationInfo.add(at));
                let oid = (*index).rd_id;
                if table.indexes.iter().any(|known| known.oid == oid && known.unique) {
                    if (*info).ii_UniqueOps.is_null() {
                        table.memory().run(|| sys::BuildSpeculativeIndexInfo(index, info));
                    }
                    let other = version::collision(table.result, self.staged, table.state, oid).map(Place);
                    found.extend(
                        other.filter(|other| found.iter().all(|(_, seen)| seen != other)).map(|other| (oid, other)),
                    );
                }
            }
            if !found.is_empty() {
                // A row cannot be locked by the command that wrote it.
                sys::CommandCounterIncrement();
            }
        }
        found
    }

    #[inline]
    fn fill(&self, slot: Slot, row: &Values) {
        // SAFETY: the slot is this table's, with one value an attribute.
        unsafe {
            self.table.fill(slot, &self.sources, row);
            self.generated.iter().for_each(|&at| *(*slot).tts_isnull.add(at) = true);
        }
    }

    #[inline]
    fn generate(&self, slot: Slot) {
        // SAFETY: the slot holds a row of this table.
        unsafe {
            if (*(*self.table.relation).rd_att)
                .constr
                .as_ref()
                .is_some_and(|constraints| constraints.has_generated_stored)
            {
                guarded!(ExecComputeStoredGenerated(
                    self.table.result,
                    self.table.state,
                    slot,
                    sys::CmdType::CMD_INSERT
                ));
            }
        }
    }

    /// One write. With triggers it is a query of its own, whose AFTER triggers fire at its end.
    #[inline]
    fn statement(&mut self, write: impl FnOnce(&mut Heap)) {
        if self.table.has_triggers {
            // SAFETY: the calls pair up, or the transaction aborts.
            xact::with_fresh_snapshot(|| unsafe {
                (*self.table.state).es_output_cid = sys::GetCurrentCommandId(true);
                sys::AfterTriggerBeginQuery();
                write(self);
                sys::AfterTriggerEndQuery(self.table.state);
            });
        } else {
            write(self);
        }
        self.table.forget_row();
    }

    /// Writes buffered inserts, and releases every page.
    pub fn rest(&mut self) {
        self.flush();
        self.lookup.iter_mut().for_each(Lookup::rest);
        // SAFETY: the slots are alive.
        unsafe {
            sys::ExecClearTuple(self.found);
            sys::ExecClearTuple(self.staged);
        }
    }

    /// Comes after `rest`.
    pub fn close(mut self) {
        assert!(
            self.buffered == 0 && self.entries.is_none(),
            "a table was closed with rows or index entries unwritten"
        );
        self.lookup.take().into_iter().for_each(Lookup::close);
        // SAFETY: initialised in `open`.
        unsafe { sys::EvalPlanQualEnd(&mut *self.recheck) };
        self.table.close()
    }
}
