//! Writes to a table that keeps what the publisher has deleted, or every version that it has had.
//!
//! A version that begins and ends in one source transaction was never seen by anyone, and is not kept.
use super::conflict::Conflicts;
use super::target::Target;
use super::write::At;
use crate::catalog::tables::TableState;
use crate::error::{Error, Result};
use crate::pg::codec::{Decoder, RemoteType};
use crate::pg::table::Table;
use crate::pg::values::Values;
use plan::Retention;
use stream::tuple::{Change, Tuple, Value};

const TIMESTAMPTZ: u32 = 1184;

pub struct Versions {
    /// The attribute that says when a row ended, and under `history` the one that says when it began.
    pub end: usize,
    beginning: Option<usize>,
    decoder: Decoder,
    /// Under `soft_delete`, by published column: part of the key by which a row that comes back is known.
    identifying: Vec<bool>,
}

impl Versions {
    /// `None` for a mirror.
    pub fn open(state: &TableState, table: &Table, identifying: Vec<bool>) -> Result<Option<Versions>> {
        let Some(end) = state.mapping.mode.end_column() else { return Ok(None) };
        if state.is_later_source {
            let message =
                format!("table {} keeps old rows, and has several sources that nothing tells apart", state.local);
            return Err(Error::setup(message, "Give each a constant column, with receiver.map_table."));
        }
        let attribute = |name: &str| {
            let found = table.position(name).filter(|&at| {
                (table.attributes[at].type_oid.to_u32(), table.attributes[at].typmod) == (TIMESTAMPTZ, -1)
            });
            found.ok_or_else(|| {
                Error::setup(format!("table {} has no column {name} of type timestamptz", state.local), "Add it.")
            })
        };
        let is_history = state.mapping.mode == Retention::History;
        Ok(Some(Versions {
            end: attribute(end)?,
            beginning: is_history.then(|| attribute(Retention::VALID_FROM)).transpose()?,
            decoder: Decoder::new(TIMESTAMPTZ.into(), -1, &RemoteType::BuiltIn(TIMESTAMPTZ.into()), -1),
            identifying: if is_history { Vec::new() } else { identifying },
        }))
    }

    /// Whether a key can be in several rows, of which only one has not ended.
    pub fn repeats_keys(&self) -> bool {
        !self.identifying.contains(&true)
    }

    fn begin(&mut self, row: &mut Values, time: i64) {
        row.set_null(self.end);
        if let Some(beginning) = self.beginning {
            self.decoder.read_binary(&time.to_be_bytes(), row, beginning);
        }
    }

    fn has_new_key(&self, change: Change<'_>) -> bool {
        let Change::Update { old: Some(old), new } = change else { return false };
        let pairs = old.values().zip(new.values()).zip(&self.identifying);
        pairs.into_iter().any(|((old, new), &is_key)| is_key && old != new && new != Value::Unchanged)
    }
}

impl Target {
    /// `versions` is the target's own.
    pub(super) fn write_version(&mut self, versions: &mut Versions, at: At<'_>, conflicts: &mut Conflicts) -> Result {
        let time = conflicts.time_of(at.commit)?;
        if let Change::Insert { new } = at.change {
            return self.insert_version(versions, new, time, at, conflicts);
        }
        let Some(heap) = self.find_current(versions, at.change.identity(), conflicts.row_by_row)? else {
            return match (conflicts.inserts_missing(self, at)?, at.change.new_row()) {
                (true, Some(new)) => self.insert_version(versions, new, time, at, conflicts),
                _ => Ok(()),
            };
        };
        self.follow_version(versions, heap, time, at)
    }

    /// The current version has been found in `heap`, and read.
    fn follow_version(&mut self, versions: &mut Versions, heap: usize, time: i64, at: At<'_>) -> Result {
        let is_unseen =
            versions.beginning.and_then(|at| self.row.number(at)).is_some_and(|beginning| beginning >= time);
        let stays = is_unseen || versions.beginning.is_none() && !versions.has_new_key(at.change);
        match at.change.new_row() {
            Some(new) if stays => self.rewrite(heap, new),
            None if is_unseen => {
                self.remove(heap);
                Ok(())
            }
            new => {
                versions.decoder.read_binary(&time.to_be_bytes(), &mut self.row, versions.end);
                self.store_over(heap)?;
                let Some(new) = new else { return Ok(()) };
                // The values that the update has left out are still in the row.
                self.columns.read(new, &mut self.row)?;
                for &attribute in &self.defaulted {
                    self.storage.root().set_default(&mut self.row, attribute);
                }
                versions.begin(&mut self.row, time);
                if !versions.repeats_keys()
                    && let Some(heap) = self.find_ended(versions, new)?
                {
                    return self.store_over(heap);
                }
                self.storage.route(&self.row).map(|heap| self.add(heap, new.size()))
            }
        }
    }

    fn insert_version(
        &mut self,
        versions: &mut Versions,
        new: Tuple<'_>,
        time: i64,
        at: At<'_>,
        conflicts: &mut Conflicts,
    ) -> Result {
        // The key's delete may have been lost in a gap, and no unique index would say so.
        let has_key = self.key_fault.is_none() && !self.binding.announced.whole_row && !self.binding.is_rewrite;
        if versions.beginning.is_some()
            && has_key
            && !new.has_unchanged()
            && let Some(heap) = self.find_current(versions, new, conflicts.row_by_row)?
        {
            conflicts.note_missing(&self.binding);
            return self.follow_version(versions, heap, time, At { change: Change::Update { old: None, new }, ..at });
        }
        // A first copy has no row to take over, and no index to find one by.
        let may_take_over = !versions.repeats_keys() && (!self.binding.is_rewrite || conflicts.overrules);
        if may_take_over
            && !new.has_unchanged()
            && let Some(heap) = self.find_ended(versions, new)?
        {
            self.storage.with(heap, |heap| heap.read_found(&mut self.row));
            self.columns.read(new, &mut self.row)?;
            versions.begin(&mut self.row, time);
            return self.store_over(heap);
        }
        if versions.beginning.is_none() || new.has_unchanged() {
            return self.insert(new, at, conflicts);
        }
        self.fill_new_row(new)?;
        versions.begin(&mut self.row, time);
        self.storage.route(&self.row).map(|heap| self.add(heap, new.size()))
    }

    /// Reads the row that it finds.
    fn find_current(&mut self, versions: &Versions, identity: Tuple<'_>, lock: bool) -> Result<Option<usize>> {
        let Some(heap) = self.find(identity, lock)? else { return Ok(None) };
        self.row.clear();
        self.storage.with(heap, |heap| heap.read_found(&mut self.row));
        Ok(self.row.number(versions.end).is_none().then_some(heap))
    }

    fn find_ended(&mut self, versions: &Versions, new: Tuple<'_>) -> Result<Option<usize>> {
        let Some(heap) = self.find(new, true)? else { return Ok(None) };
        self.storage.with(heap, |heap| heap.read_found(&mut self.key));
        Ok(self.key.number(versions.end).map(|_| heap))
    }

    /// Puts the row in the place of the one that was found.
    fn store_over(&mut self, heap: usize) -> Result {
        match self.storage.route(&self.row)? {
            same if same == heap => self.storage.update_found(heap, &self.row, &self.columns.published),
            other => self.storage.move_found(heap, other, &self.row, 0),
        }
        Ok(())
    }
}
