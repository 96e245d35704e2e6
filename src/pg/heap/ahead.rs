//! What a heap is told of the changes to come.
use super::entries::{self, OpenIndex};
use super::lookup::Lookup;
use super::prefetch::{Prefetch, Purpose};
use super::{Heap, key_hash_of};
use crate::pg::values::Values;

impl Heap {
    pub fn foresee_search(&mut self, key: &Values) {
        let lookup = self.lookup.get_or_insert_with(|| Lookup::new(&self.table, &self.key, self.key_kind));
        lookup.foresee(key.datums_of(&self.table.root), self.prefetch.get_or_insert_with(Prefetch::new))
    }

    /// Unless the row `is_whole`, some of its values are missing, and no expression may see it.
    pub fn foresee_entries(&mut self, row: &Values, is_whole: bool) {
        let slot = self.table.staged();
        // SAFETY: the slot holds a row of this table, and is done with at the end. The indexes are closed with the heap.
        unsafe {
            self.stage(slot, row);
            let is_whole = is_whole && self.generated.is_empty();
            for open @ OpenIndex { index, info } in entries::btrees(&self.table) {
                // One that is being built concurrently may have no pages yet.
                if (*(*index).rd_index).indisvalid
                    && (is_whole || (*info).ii_Expressions.is_null() && (*info).ii_Predicate.is_null())
                    && let Some((mut values, mut nulls)) = open.entry_of(slot)
                {
                    self.prefetch.get_or_insert_with(Prefetch::new).add(
                        index,
                        &mut values,
                        &mut nulls,
                        Purpose::NewEntry,
                    );
                }
            }
            self.table.forget_row();
        }
    }

    pub fn has_foreseen(&self) -> bool {
        self.prefetch.is_some()
    }

    pub fn ask_for_leaves(&mut self) {
        self.prefetch.iter_mut().for_each(Prefetch::ask_for_leaves)
    }

    pub fn ask_for_rows(&mut self) {
        if let Some(prefetch) = self.prefetch.take() {
            // SAFETY: its indexes are this table's.
            unsafe { prefetch.ask_for_rows(self.table.executor().relation) }
        }
    }

    /// Does nothing if an index finds the row.
    pub fn expect_in_key_hash(&mut self, key: &Values) {
        let lookup = self.lookup.get_or_insert_with(|| Lookup::new(&self.table, &self.key, self.key_kind));
        lookup.expect_in_key_hash(&self.table, key.datums_of(&self.table.root))
    }

    /// Scans, if at least so many searches are expected. The active snapshot has to last until `end_key_hash`.
    pub fn build_key_hash(&mut self, fewest: usize) {
        match key_hash_of(&mut self.lookup) {
            Some(key_hash) if key_hash.searches >= fewest && !self.table.has_triggers => key_hash.take(&self.table),
            _ => self.end_key_hash(),
        }
    }

    pub fn end_key_hash(&mut self) {
        self.lookup.iter_mut().for_each(|lookup| lookup.key_hash = None)
    }
}
