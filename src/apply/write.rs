//! Makes one change to a table.
//!
//! Writes are optimistic: no row is locked and no collision is looked for, since either shows as an error. After one,
//! the batch is run again row by row, with both, and conflicts are settled by the subscription's policy.
use super::conflict::{Conflicts, Found};
use super::target::Target;
use crate::error::Result;
use crate::pg::erase::Place;
use crate::pg::heap::Heap;
use crate::pg::memory::Arena;
use crate::pg::values::Values;
use crate::pg::{Oid, process, xact};
use std::borrow::Cow;
use stream::CommitAt;
use stream::tuple::{Change, Tuple};

/// Whether the table's DELETE triggers hear of a row's removal.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Triggers {
    Fire,
    Skip,
}

impl Target {
    /// The caller acts as the table's owner.
    pub(super) fn write(&mut self, commit: CommitAt, change: Change<'_>, conflicts: &mut Conflicts) -> Result {
        self.step(|target| {
            if let Some(mut versions) = target.versions.take() {
                let outcome = target.write_version(&mut versions, At { commit, change }, conflicts);
                target.versions = Some(versions);
                return outcome;
            }
            if commit.is_before(target.binding.table.mixed_until) {
                return target.overlay(change, conflicts);
            }
            let at = At { commit, change };
            // A trigger may give the row another key than the one that would be judged.
            let is_reshaped = target.observers.alters_inserts && matches!(change, Change::Insert { .. });
            if let Some(stamped_key) = target.stamped_key.clone().filter(|_| conflicts.goes_by_stamps() && !is_reshaped)
            {
                return target.write_latest(&stamped_key, at, conflicts);
            }
            match change {
                Change::Insert { new } => target.insert(new, at, conflicts),
                Change::Update { new, .. } => target.update(new, at, conflicts),
                Change::Delete { .. } => target.delete(at, conflicts),
            }
        })
    }

    /// Removes the row at a place of the table, or of its partition `heap`, unless it has changed since it was seen.
    pub(super) fn remove_at(&mut self, heap: Oid, place: Place, triggers: Triggers) -> Result {
        self.step(|target| {
            let heap = target.storage.heap_of(heap)?;
            if !target.storage.with(heap, |heap| heap.lock(place)) {
                return Ok(());
            }
            if triggers == Triggers::Skip {
                target.track_found(heap);
                return target.storage.with(heap, Heap::erase_found);
            }
            target.remove(heap);
            Ok(())
        })
    }

    #[inline]
    pub(super) fn step<T>(&mut self, work: impl FnOnce(&mut Target) -> Result<T>) -> Result<T> {
        process::check_interrupts();
        xact::hand_off_log();
        let mut memory = self.memory.take().unwrap_or_else(Arena::create);
        let outcome = memory.run_and_reset(|| {
            self.storage.relieve();
            work(self)
        });
        self.memory = Some(memory);
        outcome
    }

    /// Writes what is buffered, and releases every page.
    pub(super) fn rest(&mut self) -> Result {
        self.step(|target| {
            target.storage.rest();
            Ok(())
        })
    }

    pub(super) fn insert(&mut self, new: Tuple<'_>, at: At<'_>, conflicts: &mut Conflicts) -> Result {
        if new.has_unchanged() && !conflicts.unsent_means_default {
            // A row filter has let in an updated row, and the stream lacks its TOAST values.
            return conflicts.ask_for_copy(&self.binding, "a row came into its filter without its large values");
        }
        let heap = self.prepare_insert(new)?;
        while conflicts.looks_for_collisions(self) {
            let others = self.collisions(heap, None);
            let Some((&(_, first), rest)) = others.split_first() else { break };
            let Some(found) = self.lock_all(heap, &others) else { continue };
            if !conflicts.remote_wins_collision(self, at, &found)? {
                return Ok(());
            }
            self.remove_all(heap, rest);
            // A trigger that fired for the others may have changed it.
            if self.storage.with(heap, |heap| heap.lock(first)) {
                return self.rewrite(heap, new);
            }
        }
        self.add(heap, new.size());
        Ok(())
    }

    pub(super) fn update(&mut self, new: Tuple<'_>, at: At<'_>, conflicts: &mut Conflicts) -> Result {
        loop {
            let Some(heap) = self.find(at.change.identity(), conflicts.row_by_row)? else {
                return if conflicts.inserts_missing(self, at)? { self.insert(new, at, conflicts) } else { Ok(()) };
            };
            if conflicts.compares_writers() && !conflicts.remote_wins_row(self, heap, at)? {
                return Ok(());
            }
            if !conflicts.looks_for_collisions(self) {
                return self.rewrite(heap, new);
            }
            let place = self.storage.with(heap, |heap| heap.found_place());
            let destination = self.prepare_update(heap, new)?;
            let others = self.collisions(destination, (destination == heap).then_some(place));
            if others.is_empty() {
                self.replace(heap, destination, new);
                return Ok(());
            }
            let Some(found) = self.lock_all(destination, &others) else { continue };
            if !conflicts.remote_wins_collision(self, at, &found)? {
                return Ok(());
            }
            self.remove_all(destination, &others);
            if self.storage.with(heap, |heap| heap.lock(place)) {
                return self.rewrite(heap, new);
            }
        }
    }

    fn delete(&mut self, at: At<'_>, conflicts: &mut Conflicts) -> Result {
        match self.find(at.change.identity(), conflicts.row_by_row)? {
            None => conflicts.inserts_missing(self, at).map(drop)?,
            Some(heap) if !conflicts.compares_writers() || conflicts.remote_wins_row(self, heap, at)? => {
                self.remove(heap)
            }
            Some(_) => {}
        }
        Ok(())
    }

    /// Applies a change that some parts of the table's copy hold already and others do not. Each write leaves the key
    /// as the change left it, whatever was there, so the table is right once the stream has passed the last part.
    fn overlay(&mut self, change: Change<'_>, conflicts: &mut Conflicts) -> Result {
        let left = change.old_row().filter(|&old| change.new_row().is_none_or(|new| !self.columns.same_key(old, new)));
        if left.is_some() && change.new_row().is_some_and(Tuple::has_unchanged) {
            return conflicts.ask_for_copy(&self.binding, "a key changed while its copy was interrupted");
        }
        if let Some(heap) = left.map(|old| self.find(old, true)).transpose()?.flatten() {
            self.remove(heap);
        }
        let Some(new) = change.new_row() else { return Ok(()) };
        match self.find(if left.is_some() { new } else { change.identity() }, true)? {
            Some(heap) => self.rewrite(heap, new)?,
            // The copy is from after the row's deletion.
            None if new.has_unchanged() => {}
            None => self.prepare_insert(new).map(|heap| self.add(heap, new.size()))?,
        }
        Ok(())
    }

    #[inline]
    pub(super) fn read_key(&mut self, identity: Tuple<'_>) -> Result {
        match &self.key_fault {
            Some(fault) => Err(fault.clone()),
            None => self.columns.read_key(identity, &mut self.key),
        }
    }

    #[inline]
    pub(super) fn find(&mut self, identity: Tuple<'_>, lock: bool) -> Result<Option<usize>> {
        self.read_key(identity)?;
        self.storage.find(&self.key, lock)
    }

    /// Builds the new row, and says which heap it belongs in.
    #[inline]
    pub(super) fn prepare_insert(&mut self, new: Tuple<'_>) -> Result<usize> {
        self.fill_new_row(new)?;
        self.storage.route(&self.row)
    }

    #[inline]
    pub(super) fn fill_new_row(&mut self, new: Tuple<'_>) -> Result {
        self.row.clear();
        self.columns.read(new, &mut self.row)?;
        let unsent = if new.has_unchanged() { self.columns.unsent(new) } else { Vec::new() };
        for &attribute in self.defaulted.iter().chain(&unsent) {
            self.storage.root().set_default(&mut self.row, attribute);
        }
        Ok(())
    }

    /// As `prepare_insert`, over the row that was found in `heap`.
    #[inline]
    fn prepare_update(&mut self, heap: usize, new: Tuple<'_>) -> Result<usize> {
        self.row.clear();
        if self.has_local_columns || new.has_unchanged() {
            self.storage.with(heap, |heap| heap.read_found(&mut self.row));
        }
        self.columns.read(new, &mut self.row)?;
        self.storage.route(&self.row)
    }

    #[inline]
    pub(super) fn rewrite(&mut self, heap: usize, new: Tuple<'_>) -> Result {
        self.prepare_update(heap, new).map(|destination| self.replace(heap, destination, new))
    }

    #[inline]
    fn replace(&mut self, heap: usize, destination: usize, new: Tuple<'_>) {
        if self.tracker.is_some() {
            self.track_found(heap);
            self.tracker.iter_mut().for_each(|tracker| tracker.note(&self.row, 1));
        }
        if destination != heap {
            // The new row may point into the old one's TOAST data, which outlives its deletion until the commit.
            return self.storage.move_found(heap, destination, &self.row, new.size());
        }
        let mut sent = Cow::Borrowed(&self.columns.published);
        if new.has_unchanged() {
            self.columns.unsent(new).into_iter().for_each(|attribute| sent.to_mut()[attribute] = false);
        }
        self.storage.update_found(heap, &self.row, &sent)
    }

    #[inline]
    pub(super) fn add(&mut self, heap: usize, size: usize) {
        self.tracker.iter_mut().for_each(|tracker| tracker.note(&self.row, 1));
        self.storage.insert(heap, &self.row, size);
    }

    #[inline]
    pub(super) fn remove(&mut self, heap: usize) {
        self.track_found(heap);
        self.storage.with(heap, Heap::delete_found)
    }

    #[inline]
    fn track_found(&mut self, heap: usize) {
        if let Some(tracker) = &mut self.tracker {
            let mut row = Values::nulls(self.storage.root());
            self.storage.with(heap, |heap| heap.read_found(&mut row));
            tracker.note(&row, -1);
        }
    }

    fn collisions(&mut self, heap: usize, itself: Option<Place>) -> Vec<(Oid, Place)> {
        let mut others = self.storage.with(heap, |heap| heap.collisions(&self.row));
        others.retain(|(_, other)| Some(*other) != itself);
        others
    }

    /// `None` if one of them has changed since it was seen.
    fn lock_all(&mut self, heap: usize, rows: &[(Oid, Place)]) -> Option<Vec<Found>> {
        let lock = |&(index, place): &(Oid, Place)| {
            self.storage.with(heap, |heap| heap.lock(place)).then(|| Found { index, ..self.describe_found(heap) })
        };
        rows.iter().map(lock).collect()
    }

    fn remove_all(&mut self, heap: usize, rows: &[(Oid, Place)]) {
        for &(_, place) in rows {
            if self.storage.with(heap, |heap| heap.lock(place)) {
                self.remove(heap);
            }
        }
    }

    /// The row that has this identity. The caller acts as the table's owner.
    pub(super) fn peek(&mut self, identity: Tuple<'_>) -> Result<Option<serde_json::Value>> {
        self.step(|target| {
            let row = target.find(identity, false)?.map(|heap| target.describe_found(heap).row);
            target.storage.rest();
            Ok(row)
        })
    }

    pub(super) fn describe_found(&mut self, heap: usize) -> Found {
        let mut row = Values::nulls(self.storage.root());
        let writer = self.storage.with(heap, |heap| {
            heap.read_found(&mut row);
            heap.found_writer()
        });
        Found { index: Oid::INVALID, writer, row: super::render::local_row(self.storage.root(), &row) }
    }
}

/// A change, and the commit of its source transaction.
#[derive(Clone, Copy)]
pub(super) struct At<'a> {
    pub commit: CommitAt,
    pub change: Change<'a>,
}
