//! The changes of one local transaction, held by table until they are written.
//!
//! Nothing can tell in which order different tables were written, since no foreign key or ordinary trigger runs on a
//! replica. The exception is a table with [observers](super::observers), which could read or alter any other: before a
//! change to one, all that is held is written, and the other tables are closed.
use super::Triggers;
use super::binding::{Announced, Binding, Form};
use super::conflict::Conflicts;
use super::deferred::Deferred;
use super::locate::locate;
use super::park::{self, Parking};
use super::sets::SetWriter;
use super::target::{Target, require_readable};
use super::transforming::Transforming;
use crate::catalog::policy;
use crate::catalog::subscription::Subscription;
use crate::catalog::tables::{self, TableState};
use crate::error::{Error, Result};
use crate::pg::erase::Place;
use crate::pg::{Oid, own_writes, role, xact};
use crate::schema::old_rows;
use crate::settings;
use crate::sqlstate;
use plan::Retention;
use plan::Storage;
use std::collections::{HashMap, HashSet};
use std::rc::Rc;
use stream::queue::Queue;
use stream::tuple::{Change, Tuple};
use stream::{CommitAt, Lsn};

/// What the queue, its plan and a conflict's record take for one change, beyond its bytes.
const OVERHEAD: usize = 160;

/// What is held at first. A table that is slow to write would otherwise show no progress for all of a large batch.
const FIRST_SHARE: usize = 16 << 10;
/// That grows so many times, whenever it has been written within so many times `batch_time`.
const GROWTH: u32 = 4;

struct Open {
    target: Target,
    queue: Queue,
}

/// What takes a table's changes, by its place in the batch.
#[derive(Clone, Copy)]
enum Sink {
    Heap(usize),
    Sql(usize),
}

pub struct Batch {
    pub(super) subscription: Rc<Subscription>,
    pub(super) transforming: HashMap<u32, Transforming>,
    sets: Vec<SetWriter>,
    pub conflicts: Conflicts,
    /// While this is set, changes go there rather than to their tables.
    pub parking: Option<Parking>,
    /// No later transaction may share the commit: a shard's position would then seem to cover the parked one.
    pub(super) has_parked_for_shards: bool,
    pub(super) deferred: Deferred,
    /// A table with a deferrable constraint has been opened.
    defers: bool,
    open: Vec<Open>,
    by_id: HashMap<u32, usize>,
    /// The table of the last change, which is usually that of the next.
    last: usize,
    /// The tables that have changes held.
    waiting: Vec<usize>,
    /// Tables that have been closed for an observer's sake, and are still locked.
    set_aside: HashSet<Oid>,
    held: usize,
    /// How much is held before it is written, and the most that that grows to.
    share: usize,
    limit: usize,
    /// A trigger has run since deferred ones were last fired.
    triggered: bool,
    written: bool,
}

impl Batch {
    pub fn new(subscription: &Rc<Subscription>, row_by_row: bool) -> Batch {
        Batch {
            subscription: Rc::clone(subscription),
            conflicts: Conflicts::new(Rc::clone(subscription), row_by_row),
            transforming: HashMap::new(),
            sets: Vec::new(),
            parking: None,
            has_parked_for_shards: false,
            deferred: Deferred::default(),
            defers: false,
            open: Vec::new(),
            by_id: HashMap::new(),
            last: 0,
            waiting: Vec::new(),
            set_aside: HashSet::new(),
            held: 0,
            share: FIRST_SHARE.min(settings::batch_memory() / 4),
            limit: settings::batch_memory() / 4,
            triggered: false,
            written: false,
        }
    }

    /// Opens the table if need be. `None` for one that is written by SQL.
    pub(super) fn target(&mut self, binding: &Rc<Binding>) -> Result<Option<&Target>> {
        Ok(match self.sink(binding)? {
            Sink::Heap(at) => Some(&self.open[at].target),
            Sink::Sql(_) => None,
        })
    }

    #[inline]
    fn sink(&mut self, binding: &Rc<Binding>) -> Result<Sink> {
        let is_open = |at: &usize| self.open.get(*at).is_some_and(|open| Rc::ptr_eq(&open.target.binding, binding));
        if is_open(&self.last) || self.by_id.get(&binding.announced.id).is_some_and(is_open) {
            return self.position(binding).map(Sink::Heap);
        }
        if let Some(at) = self.sets.iter().position(|set| Rc::ptr_eq(&set.binding, binding)) {
            return Ok(Sink::Sql(at));
        }
        if policy::storage(&binding.table.local)? == Storage::Heap {
            return self.position(binding).map(Sink::Heap);
        }
        if self.sets.iter().any(|set| set.binding.table.id == binding.table.id) {
            self.flush()?;
            self.sets.retain(|set| set.binding.table.id != binding.table.id);
        }
        self.sets.push(SetWriter::open(&self.subscription, Rc::clone(binding), &self.conflicts)?);
        Ok(Sink::Sql(self.sets.len() - 1))
    }

    /// Whether the table's changes need not be written in their turn.
    pub(super) fn may_hold(&mut self, binding: &Rc<Binding>) -> Result<bool> {
        Ok(!self.conflicts.row_by_row && self.target(binding)?.is_none_or(|target| !target.in_turn))
    }

    #[inline]
    pub(super) fn count_held(&mut self, size: usize) -> Result {
        self.held += size;
        if self.held > self.share { self.flush_full() } else { Ok(()) }
    }

    #[cold]
    fn flush_full(&mut self) -> Result {
        let began = std::time::Instant::now();
        self.flush()?;
        if began.elapsed() <= settings::batch_time() * GROWTH {
            self.share = self.limit.min(self.share * GROWTH as usize);
        }
        Ok(())
    }

    /// The row that has this identity. Nothing is held.
    pub(super) fn peek(&mut self, binding: &Rc<Binding>, identity: Tuple<'_>) -> Result<Option<serde_json::Value>> {
        match self.sink(binding)? {
            Sink::Sql(at) => self.sets[at].peek(identity),
            Sink::Heap(at) => {
                let target = &mut self.open[at].target;
                xact::with_fresh_snapshot(|| role::run_as_owner(target.table().ownership(), || target.peek(identity)))
            }
        }
    }

    #[inline]
    fn position(&mut self, binding: &Rc<Binding>) -> Result<usize> {
        let is_open = |at: usize| self.open.get(at).is_some_and(|open| Rc::ptr_eq(&open.target.binding, binding));
        if is_open(self.last) {
            return Ok(self.last);
        }
        self.last = match self.by_id.get(&binding.announced.id) {
            Some(&at) if is_open(at) => at,
            _ => self.admit(binding)?,
        };
        Ok(self.last)
    }

    #[cold]
    fn admit(&mut self, binding: &Rc<Binding>) -> Result<usize> {
        if self.by_id.contains_key(&binding.announced.id) {
            self.flush()?;
            self.set_all_aside();
        }
        let mut target = Target::open(&self.subscription, Rc::clone(binding))?;
        // Two published tables that go to one: a row that moves between them must leave before it arrives.
        let oid = target.table().oid;
        for twin in self.open.iter_mut().filter(|open| open.target.table().oid == oid) {
            twin.target.in_turn = true;
            target.in_turn = true;
        }
        self.defers |= target.observers.defers;
        self.open.push(Open { target, queue: Queue::default() });
        self.by_id.insert(binding.announced.id, self.open.len() - 1);
        Ok(self.open.len() - 1)
    }

    #[inline]
    pub fn push(&mut self, binding: &Rc<Binding>, commit: CommitAt, change: Change<'_>) -> Result {
        let mut size = OVERHEAD;
        for row in [change.old_row(), change.new_row()].into_iter().flatten() {
            if row.columns() != binding.announced.columns.len() {
                let columns = row.columns();
                let table = &binding.announced.name;
                return Err(Error::protocol(format_args!("a row of {columns} columns for table {table}")));
            }
            size += row.size();
        }
        let binding = binding.for_change(change);
        if binding.table.mapping.mode != Retention::Mirror {
            self.conflicts.times.entry(super::require_commit(commit)?).or_insert(self.conflicts.remote.time);
        }
        if binding.needs_transform() {
            return self.push_published(binding, commit, change, size);
        }
        if self.parking.is_some() {
            self.note_parked_on_shards(binding, commit)?;
        }
        if let Some(parking) = &mut self.parking {
            require_readable(&binding.announced, change)?;
            return parking.change(binding, change);
        }
        self.require_turn(binding, commit, Some(change))?;
        let at = match self.sink(binding)? {
            Sink::Heap(at) => at,
            Sink::Sql(at) => {
                let is_in_turn = self.conflicts.row_by_row || self.sets[at].is_in_turn();
                if is_in_turn {
                    self.flush()?;
                }
                self.sets[at].push(commit, change)?;
                return if is_in_turn { self.flush() } else { self.count_held(size) };
            }
        };
        if self.conflicts.row_by_row || self.open[at].target.in_turn || size > self.limit {
            let target = &self.open[at].target;
            let may_be_altered = match change {
                Change::Insert { .. } => target.observers.alters_inserts,
                Change::Update { .. } => target.observers.alters_updates,
                Change::Delete { .. } => false,
            };
            if may_be_altered
                && self.conflicts.looks_for_collisions(target)
                && self.try_with_triggers(binding, commit, change)?
            {
                return Ok(());
            }
            let at = self.position(binding)?;
            return self.write_now(at, |target, conflicts| target.write(commit, change, conflicts));
        }
        let queue = &mut self.open[at].queue;
        if queue.is_empty() {
            self.waiting.push(at);
        }
        queue.push(commit, change);
        self.count_held(size)
    }

    #[cold]
    fn note_parked_on_shards(&mut self, binding: &Rc<Binding>, commit: CommitAt) -> Result {
        let table = &binding.table;
        if table.is_live() && !binding.is_rewrite && policy::storage(&table.local)? == Storage::Sql {
            self.has_parked_for_shards = true;
            if let Sink::Sql(at) = self.sink(binding)? {
                self.sets[at].note_parked(super::require_commit(commit)?)?;
            }
        }
        Ok(())
    }

    /// Refuses a change, or with `None` a truncate, that has to come after a parked one. A retry has seen to its turn.
    #[inline]
    pub(super) fn require_turn(&self, binding: &Binding, commit: CommitAt, change: Option<Change<'_>>) -> Result {
        if !binding.table.has_parked || self.conflicts.since.is_some() {
            return Ok(());
        }
        park::require_turn(binding, commit, change)
    }

    /// Whether a row collides is known only once its BEFORE triggers have run. False, with all undone, if it does.
    fn try_with_triggers(&mut self, binding: &Rc<Binding>, commit: CommitAt, change: Change<'_>) -> Result<bool> {
        self.flush()?;
        self.set_all_aside();
        self.conflicts.is_first_try = true;
        let outcome = xact::subtransaction(|| {
            if self.conflicts.since.is_some() {
                super::park::note_retry(&self.subscription)?;
            }
            let at = self.position(binding)?;
            self.write_now(at, |target, conflicts| target.write(commit, change, conflicts))?;
            self.set_all_aside();
            Ok(())
        });
        self.conflicts.is_first_try = false;
        // A roll-back has closed the table.
        self.open.clear();
        self.by_id.clear();
        self.conflicts.records.clear();
        match outcome {
            Err(error) if error.code == sqlstate::UNIQUE_VIOLATION => Ok(false),
            outcome => outcome.map(|()| true),
        }
    }

    /// Empties these tables together, for the source transaction that commits at `lsn`.
    pub fn truncate(&mut self, bindings: &[Rc<Binding>], lsn: Lsn, restart_identity: bool) -> Result {
        self.close()?;
        if let Some(parking) = &mut self.parking {
            return parking.truncate(bindings, restart_identity);
        }
        bindings.iter().try_for_each(|binding| self.require_turn(binding, lsn.into(), None))?;
        let tables: Vec<_> = bindings.iter().map(|binding| &binding.table).collect();
        self.empty(&tables, lsn, restart_identity)
    }

    /// As `truncate`, with the batch closed and the tables' turn come.
    pub(super) fn empty(&mut self, tables: &[&TableState], lsn: Lsn, restart_identity: bool) -> Result {
        let mut mirrors = Vec::new();
        for &table in tables {
            if policy::storage(&table.local)? == Storage::Sql {
                let announced = Announced::untyped(0, table.remote.clone(), false, std::iter::empty());
                let binding = Binding::new(announced, table.clone(), Form::Transformed);
                SetWriter::open(&self.subscription, binding, &self.conflicts)?.truncate(lsn)?;
            } else if table.mapping.mode == Retention::Mirror {
                mirrors.push(table);
            } else {
                let owner = crate::pg::table::kind_and_owner(locate(&self.subscription, &table.local)?).1;
                old_rows::end_all(&self.subscription, table, owner, self.conflicts.time_of(lsn.into())?)?;
            }
        }
        let survivors = mirrors.iter().map(|table| self.survivors(table)).collect::<Result<Vec<_>>>()?;
        super::truncate::truncate(&self.subscription, &mirrors, restart_identity)?;
        survivors.into_iter().flatten().try_for_each(|rows| self.put_back(rows, lsn))
    }

    /// Sends back the tables that the changes alone could not keep right. True if there were any.
    pub fn copy_again_if_wanted(&mut self, lsn: Lsn) -> Result<bool> {
        let wanted = std::mem::take(&mut self.conflicts.copies_wanted);
        for (&id, reason) in &wanted {
            if let Some(mut table) = tables::by_id(id)? {
                table.bring_rows_again(&self.subscription, reason, lsn)?;
            }
        }
        Ok(!wanted.is_empty())
    }

    /// Removes rows by their `tableoid` and `ctid`. The snapshot that saw them is still held.
    pub fn remove(&mut self, binding: &Rc<Binding>, places: &[(Oid, Place)], triggers: Triggers) -> Result {
        let at = self.position(binding)?;
        self.write_now(at, |target, _| {
            places.iter().try_for_each(|&(heap, place)| target.remove_at(heap, place, triggers))
        })
    }

    fn write_now(&mut self, at: usize, write: impl FnOnce(&mut Target, &mut Conflicts) -> Result) -> Result {
        self.flush()?;
        if !self.open[at].target.observers.exist() {
            return write_as_owner(&mut self.open[at].target, &mut self.conflicts, &mut self.deferred, write);
        }
        let mut alone = self.open.swap_remove(at);
        self.set_all_aside();
        self.set_aside.extend(alone.target.storage.heaps());
        alone.target.storage.close_partitions();
        self.by_id.insert(alone.target.binding.announced.id, 0);
        self.open.push(alone);
        self.triggered = true;
        write_as_owner(&mut self.open[0].target, &mut self.conflicts, &mut self.deferred, write)
    }

    /// Nothing is held.
    fn set_all_aside(&mut self) {
        self.by_id.clear();
        for open in self.open.drain(..) {
            self.set_aside.extend(open.target.storage.heaps());
            open.target.close();
        }
    }

    /// Whether anything has been written since this was last asked.
    #[inline]
    pub fn has_written(&mut self) -> bool {
        std::mem::take(&mut self.written)
    }

    pub fn flush(&mut self) -> Result {
        self.held = 0;
        if !self.transforming.is_empty() {
            self.release_transformed()?;
            self.held = 0;
        }
        self.written = true;
        for at in self.waiting.drain(..) {
            let Open { target, queue } = &mut self.open[at];
            let queue = std::mem::take(queue);
            let folding = if queue.may_fold() { target.folding()? } else { None };
            let write = |target: &mut Target, conflicts: &mut Conflicts| {
                target.write_queue(&queue, folding.as_ref(), conflicts)
            };
            write_as_owner(target, &mut self.conflicts, &mut self.deferred, write)?;
        }
        for set in &mut self.sets {
            set.flush(&mut self.conflicts).and_then(|()| self.conflicts.store())?;
        }
        Ok(())
    }

    /// Deferred triggers and constraints act where their source transaction ends, not where the batch does.
    #[inline]
    pub fn end_source_transaction(&mut self) -> Result {
        if self.defers
            && (!self.transforming.is_empty() || self.waiting.iter().any(|&at| self.open[at].target.observers.defers))
        {
            self.flush()?;
        }
        if std::mem::take(&mut self.triggered) {
            self.flush()?;
            self.set_all_aside();
            // In a user's session, the triggers that its own writes have left pending fire too.
            let by = if own_writes::user_has_written() { role::caller() } else { role::current() };
            xact::with_fresh_snapshot(|| role::run_as(by, xact::fire_deferred_triggers));
        }
        if self.deferred.is_due() { self.deferred.check() } else { Ok(()) }
    }

    /// Each holds locks, of which the server has only so many.
    pub fn relations(&self) -> usize {
        self.set_aside.len() + self.open.iter().map(|open| open.target.storage.heaps().len()).sum::<usize>()
    }

    /// Writes what is held and closes the tables, as a commit or a schema change needs.
    pub fn close(&mut self) -> Result {
        self.flush()?;
        self.set_all_aside();
        self.set_aside.clear();
        self.transforming.clear();
        self.sets.clear();
        self.defers = false;
        self.conflicts.times.clear();
        Ok(())
    }
}

fn write_as_owner(
    target: &mut Target,
    conflicts: &mut Conflicts,
    deferred: &mut Deferred,
    write: impl FnOnce(&mut Target, &mut Conflicts) -> Result,
) -> Result {
    let owner = target.table().ownership();
    xact::with_fresh_snapshot(|| role::run_as_owner(owner, || write(target, conflicts).and_then(|()| target.rest())))?;
    target.tracker.iter_mut().try_for_each(|tracker| tracker.store())?;
    if target.observers.defers {
        deferred.collect(target);
    }
    conflicts.store()
}
