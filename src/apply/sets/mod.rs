//! Writes sets of rows by SQL, to what is no heap of ours: a foreign table, a view, or a table that Citus distributes.
//!
//! Changes to different keys are taken to commute. Where they do not, a statement fails, and the batch is run again
//! row by row, a change at a time.
mod citus;
mod shards;
mod statements;

use super::binding::Binding;
use super::conflict::Conflicts;
use super::narrowing::Narrowing;
use super::render;
use crate::catalog::history::Conflict;
use crate::catalog::subscription::{OnConflict, Subscription};
use crate::error::{Error, Kind, Result};
use crate::sqlstate;
use plan::Retention;
use shards::Shards;
pub use shards::look_for_losses;
use statements::{Cell, Destination, Row, Statements};
use std::collections::HashMap;
use std::rc::Rc;
use stream::queue::Queue;
use stream::tuple::{Change, Tuple};
use stream::{CommitAt, Lsn};

pub struct SetWriter {
    pub binding: Rc<Binding>,
    queue: Queue,
    on_conflict: OnConflict,
    statements: Statements,
    shards: Shards,
    /// By published column: for its type here, and for those on the shards.
    narrowings: Vec<Vec<Narrowing>>,
}

/// What some changes to one key amount to.
struct Net {
    /// A row with its key, if there was one before them.
    old: Option<Row>,
    new: Option<Row>,
    /// The old row is deleted, whatever comes after.
    is_deleted: bool,
}

/// Changes that no key has more than one of.
#[derive(Default)]
struct Set {
    nets: Vec<Net>,
    by_key: HashMap<Row, usize>,
}

impl SetWriter {
    pub fn open(subscription: &Subscription, binding: Rc<Binding>, conflicts: &Conflicts) -> Result<SetWriter> {
        let state = &binding.table;
        if state.mapping.mode != Retention::Mirror
            || state.is_later_source
            || subscription.on_conflict == OnConflict::LatestWins
        {
            return Err(Error::setup(
                format!(
                    "{} is written by SQL, which keeps no old rows, compares no commit times and cannot tell sources apart by itself",
                    state.local
                ),
                "Use mode => 'mirror', another on_conflict than latest_wins, and a constant column for each source.",
            ));
        }
        let statements = Statements::open(subscription, &binding)?;
        if statements.is_distributed {
            citus::join_transaction(&statements)?;
        }
        // A copy and a repair compare first, and so need no position.
        let parked = conflicts.since.as_ref().map(|since| since.parked);
        let shards = Shards::open(state, &statements, parked, !binding.is_rewrite)?;
        let columns = binding.announced.columns.iter().zip(statements.types());
        let narrowings = columns
            .map(|(column, types)| {
                types.iter().filter_map(|&(oid, typmod)| Narrowing::of(state, column, oid, typmod)).collect()
            })
            .collect();
        Ok(SetWriter {
            binding,
            queue: Queue::default(),
            on_conflict: subscription.on_conflict,
            statements,
            shards,
            narrowings,
        })
    }

    fn row(&self, tuple: Tuple<'_>) -> Row {
        render::texts(&self.binding.announced, tuple).map(|text| text.map_or(Cell::Unchanged, Cell::Sent)).collect()
    }

    /// A trigger on a shard may look at other rows, so no change is held.
    pub fn is_in_turn(&self) -> bool {
        self.statements.has_shard_triggers
    }

    pub fn note_parked(&self, commit: Lsn) -> Result {
        self.shards.note_parked(commit)
    }

    pub fn flush(&mut self, conflicts: &mut Conflicts) -> Result {
        if std::mem::take(&mut self.shards.has_lost_rows) {
            conflicts.ask_for_copy(&self.binding, shards::LOST_ROWS)?;
        }
        let queue = std::mem::take(&mut self.queue);
        let mut changes = queue
            .iter()
            .map(|(commit, change)| Ok((super::require_commit(commit)?, change)))
            .collect::<Result<Vec<_>>>()?;
        let Some(&(last, _)) = changes.last() else { return Ok(()) };
        // What a shard has already is left out before anything is folded.
        for run in changes
            .chunk_by_mut(|(one, _), (next, _)| self.shards.count_behind(*one) == self.shards.count_behind(*next))
            .collect::<Vec<_>>()
        {
            let lsn = run[0].0;
            let destinations = self.shards.behind(run[0].0, &self.statements);
            let mut set = Set::default();
            if !destinations.is_empty() {
                for &(_, change) in run.iter() {
                    let old = self.row(change.identity());
                    let new = change.new_row().map(|new| self.row(new));
                    let old = (!matches!(change, Change::Insert { .. })).then_some(old);
                    let net = Net { is_deleted: new.is_none(), old, new };
                    if let Some(net) = self.fold(&mut set, net) {
                        self.write(std::mem::take(&mut set).nets, &destinations, lsn, conflicts)?;
                        self.write_alone(net, &destinations, lsn, conflicts)?;
                    }
                }
            }
            self.write(set.nets, &destinations, lsn, conflicts)?;
        }
        self.shards.record(last, &self.statements)
    }

    pub fn truncate(&mut self, lsn: Lsn) -> Result {
        self.shards
            .behind(lsn, &self.statements)
            .iter()
            .try_for_each(|destination| self.statements.delete_all(destination))?;
        self.shards.record(lsn, &self.statements)
    }

    /// The row that has this identity.
    pub fn peek(&self, identity: Tuple<'_>) -> Result<Option<serde_json::Value>> {
        self.statements.find(&self.row(identity))
    }

    /// Gives back a change that has to keep its place.
    fn fold(&self, set: &mut Set, net: Net) -> Option<Net> {
        let keys = [&net.old, &net.new].map(|row| row.as_ref().map(|row| self.statements.key_of(row)));
        let key = match keys {
            [None, Some(_)] if !self.statements.has_unique_key => {
                set.nets.push(net);
                return None;
            }
            _ if !self.statements.has_unique_key => return Some(net),
            [Some(old), Some(new)] if old != new => return Some(net),
            [old, new] => old.or(new)?,
        };
        let Some(&at) = set.by_key.get(&key) else {
            set.by_key.insert(key, set.nets.len());
            set.nets.push(net);
            return None;
        };
        let earlier = &mut set.nets[at];
        match (&mut earlier.new, &net.old, &net.new) {
            (Some(row), Some(_), Some(new)) => statements::overlay(row, new),
            (Some(_), Some(_), None) => {
                earlier.new = None;
                earlier.is_deleted = true;
            }
            (None, None, Some(_)) => earlier.new = net.new,
            _ => return Some(net),
        }
        None
    }

    fn write(&self, nets: Vec<Net>, destinations: &[Destination], lsn: Lsn, conflicts: &mut Conflicts) -> Result {
        let mut deleted = Vec::new();
        let mut updated = Vec::new();
        let mut inserted = Vec::new();
        for net in nets {
            match (net.old, net.new, net.is_deleted) {
                (Some(_), Some(new), false) => updated.push(new),
                (old, new, _) => {
                    deleted.extend(old);
                    inserted.extend(new);
                }
            }
        }
        let mut found = [0, 0];
        for destination in destinations {
            found[0] += self.statements.delete(destination, &deleted)?;
        }
        if self.statements.may_change_shard {
            found[1] =
                self.move_rows(&updated.iter().map(|row| (row, row)).collect::<Vec<_>>(), destinations, conflicts)?;
        } else {
            for destination in destinations {
                found[1] += self.statements.update(destination, &updated)?;
            }
        }
        self.note_missing("delete_missing", deleted.len().saturating_sub(found[0]), destinations, lsn, conflicts);
        self.note_missing("update_missing", updated.len().saturating_sub(found[1]), destinations, lsn, conflicts);
        if inserted.iter().flatten().any(|cell| *cell == Cell::Unchanged) {
            inserted.retain(|row| !row.contains(&Cell::Unchanged));
            conflicts.ask_for_copy(&self.binding, "a row came into its filter without its large values")?;
        }
        match &inserted[..] {
            [row]
                if conflicts.row_by_row && self.statements.has_unique_key && self.statements.is_whole(destinations) =>
            {
                self.insert_or_settle_conflict(row, destinations, lsn, conflicts)
            }
            rows => destinations.iter().try_for_each(|destination| self.statements.insert(destination, rows)),
        }
    }

    /// A change of key, a change to a row that has none, or one that does not follow from the change before it.
    fn write_alone(&self, net: Net, destinations: &[Destination], lsn: Lsn, conflicts: &mut Conflicts) -> Result {
        let (kind, found) = match (&net.old, &net.new) {
            (Some(old), None) if !self.statements.has_unique_key => {
                ("delete_missing", self.statements.take_one(destinations, old)?.map_or(0, |_| 1))
            }
            (Some(old), Some(new)) if self.statements.moves_by_update => {
                ("update_missing", self.statements.update_key(old, new)?)
            }
            (Some(old), Some(new)) => ("update_missing", self.move_rows(&[(old, new)], destinations, conflicts)?),
            _ => return self.write(vec![net], destinations, lsn, conflicts),
        };
        self.note_missing(kind, usize::from(found == 0), destinations, lsn, conflicts);
        Ok(())
    }

    /// Deletes each row and inserts it again, since an update cannot take it to another shard. Returns how many there were.
    fn move_rows(
        &self,
        rows: &[(&Row, &Row)],
        destinations: &[Destination],
        conflicts: &mut Conflicts,
    ) -> Result<usize> {
        let mut moved = Vec::new();
        let mut unfound = Vec::new();
        for (taken, (_, new)) in self
            .statements
            .take(destinations, &rows.iter().map(|(old, _)| *old).collect::<Vec<_>>())?
            .into_iter()
            .zip(rows)
        {
            match taken {
                Some(mut row) => {
                    statements::overlay(&mut row, new);
                    moved.push(row);
                }
                None if self.statements.is_whole(destinations) => {}
                // It has left a shard that has committed.
                None if new.contains(&Cell::Unchanged) => {
                    conflicts.ask_for_copy(&self.binding, "a row was between two shards at a crash")?
                }
                None => unfound.push((*new).clone()),
            }
        }
        destinations.iter().try_for_each(|destination| {
            self.statements.insert(destination, &moved).and_then(|()| self.statements.insert(destination, &unfound))
        })?;
        Ok(moved.len())
    }

    fn insert_or_settle_conflict(
        &self,
        row: &Row,
        destinations: &[Destination],
        lsn: Lsn,
        conflicts: &mut Conflicts,
    ) -> Result {
        let Some(local_row) = self.statements.find(row)? else {
            return destinations
                .iter()
                .try_for_each(|destination| self.statements.insert(destination, std::slice::from_ref(row)));
        };
        let resolution = match self.on_conflict {
            OnConflict::RemoteWins => "remote_wins",
            OnConflict::LocalWins => "local_wins",
            _ => "stop",
        };
        let table = Some(self.binding.table.local.to_string());
        let remote_row = Some(self.statements.shown(row));
        conflicts.records.push(Conflict {
            lsn,
            table,
            kind: "insert_exists",
            resolution,
            local_row: Some(local_row),
            remote_row,
        });
        match self.on_conflict {
            OnConflict::RemoteWins => self.write(vec![Net { old: Some(row.clone()), new: Some(row.clone()), is_deleted: false }], destinations, lsn, conflicts),
            OnConflict::LocalWins => Ok(()),
            _ => Err(Error::coded(Kind::Local, sqlstate::UNIQUE_VIOLATION, format!("{} has a row with that key already (conflict insert_exists)", self.binding.table.local))
                .hint("receiver.conflicts has both rows. Give the one here another key, or choose an on_conflict policy, which loses one of them.")),
        }
    }

    /// A set does not say which of its rows those are.
    fn note_missing(
        &self,
        kind: &'static str,
        count: usize,
        destinations: &[Destination],
        lsn: Lsn,
        conflicts: &mut Conflicts,
    ) {
        let table = || Some(self.binding.table.local.to_string());
        let count = if self.statements.is_whole(destinations) { count } else { 0 };
        if count > 0 {
            conflicts.note_missing(&self.binding);
        }
        conflicts.records.extend((0..count).map(|_| Conflict {
            lsn,
            table: table(),
            kind,
            resolution: "skip",
            ..Conflict::default()
        }));
    }

    /// Holds a change until the next `flush`.
    pub fn push(&mut self, commit: CommitAt, change: Change<'_>) -> Result {
        super::require_commit(commit)?;
        super::target::require_readable(&self.binding.announced, change)?;
        for row in [change.old_row(), change.new_row()].into_iter().flatten() {
            for (narrowing, value) in self.narrowings.iter().zip(row.values()) {
                narrowing.iter().try_for_each(|narrowing| narrowing.require_kept(value))?;
            }
        }
        self.queue.push(commit, change);
        Ok(())
    }
}
