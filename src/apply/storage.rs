//! A local table to write to, plain or partitioned.
use crate::error::{Error, Kind, Result};
use crate::pg::heap::recheck::Places;
use crate::pg::heap::{Heap, KeyKind, best_index};
use crate::pg::router::Router;
use crate::pg::table::{self, Table};
use crate::pg::values::Values;
use crate::pg::{Oid, role};
use crate::settings;
use crate::sqlstate;
use std::collections::HashMap;
use stream::window::Updates;

/// Each partition in use holds a few pages of the server's buffer pool.
const MOST_ACTIVE: usize = 128;

/// A key that does not say which partition it is in takes memory in each.
const MOST_EXPECTED_KEYS: usize = 1 << 18;

pub struct Storage {
    router: Option<Router>,
    /// The table itself, or the partitions opened so far.
    heaps: Vec<Heap>,
    by_oid: HashMap<Oid, usize>,
    active: Vec<usize>,
    key: Vec<usize>,
    key_kind: KeyKind,
    /// The key alone says which partition a row is in.
    key_routes: bool,
    /// On the publisher the key is unique only within each partition.
    pub is_key_per_partition: bool,
    /// An index of the table itself finds rows by the key.
    is_indexed: bool,
    updates: Updates,
    /// The memory that index entries have taken since the last rest, and how much they may.
    entry_bytes: usize,
    most_entry_bytes: usize,
}

impl Storage {
    pub fn open(table: Table, key: Vec<usize>, key_kind: KeyKind) -> Storage {
        // A unique index of a partitioned table includes the partition key.
        let is_unique = best_index(&table, |attribute| key.contains(&attribute)).map(|(_, _, unique)| unique);
        let mut attributes = table.attributes.iter().enumerate();
        let is_whole = attributes.all(|(at, column)| column.name.is_empty() || column.generated || key.contains(&at));
        let (router, heaps) = match table.kind {
            b'p' => (Some(Router::open(table)), Vec::new()),
            _ => (None, vec![role::run_as_owner(table.ownership(), || Heap::open(table, &key, key_kind))]),
        };
        Storage {
            router,
            heaps,
            by_oid: HashMap::new(),
            active: Vec::new(),
            key,
            key_kind,
            key_routes: is_unique == Some(true) || is_whole,
            is_key_per_partition: false,
            is_indexed: is_unique.is_some(),
            updates: Updates::default(),
            entry_bytes: 0,
            most_entry_bytes: settings::batch_memory() / 8,
        }
    }

    #[inline]
    pub fn root(&self) -> &Table {
        self.router.as_ref().map_or_else(|| self.heaps[0].table(), Router::root)
    }

    /// Runs `work` on a heap as its owner; the caller is the root's already.
    #[inline]
    pub fn with<T>(&mut self, heap: usize, work: impl FnOnce(&mut Heap) -> T) -> T {
        let root_owner = self.root().owner;
        let heap = &mut self.heaps[heap];
        if heap.table().owner == root_owner {
            work(heap)
        } else {
            role::run_as_owner(heap.table().ownership(), || work(heap))
        }
    }

    /// The heap that `row` belongs in.
    #[inline]
    pub fn route(&mut self, row: &Values) -> Result<usize> {
        let Some(router) = &mut self.router else { return Ok(0) };
        let partition = router.partition_of(row)?;
        let heap = self.heap_of(partition.oid)?;
        self.heaps[heap].checks_partition |= partition.needs_check;
        Ok(heap)
    }

    #[inline]
    pub fn insert(&mut self, heap: usize, row: &Values, size: usize) {
        self.with(heap, |heap| heap.insert(row, size));
        self.entry_bytes += self.heaps[heap].entry_growth();
    }

    /// `sent` says, for each attribute, whether the update sets it.
    #[inline]
    pub fn update_found(&mut self, heap: usize, row: &Values, sent: &[bool]) {
        let needs_entries = self.with(heap, |heap| heap.update_found(row, sent));
        self.updates.all = self.updates.all.saturating_add(1);
        self.updates.with_entries = self.updates.with_entries.saturating_add(needs_entries.into());
        self.entry_bytes += self.heaps[heap].entry_growth();
    }

    /// Those since this was last asked.
    pub fn take_updates(&mut self) -> Updates {
        std::mem::take(&mut self.updates)
    }

    /// Notes a search that is to come. Returns its heap, if the key alone says which that is.
    pub fn foresee_search(&mut self, key: &Values) -> Result<Option<usize>> {
        if self.router.is_some() && !self.key_routes {
            return Ok(None);
        }
        let heap = self.route(key)?;
        self.with(heap, |heap| heap.foresee_search(key));
        Ok(Some(heap))
    }

    /// Asks for the pages of all that has been foreseen.
    pub fn prefetch(&mut self) {
        for stage in [Heap::ask_for_leaves, Heap::ask_for_rows] {
            for heap in 0..self.heaps.len() {
                if self.heaps[heap].has_foreseen() {
                    self.with(heap, stage);
                }
            }
        }
    }

    pub fn may_need_key_hash(&self) -> bool {
        !self.is_indexed
    }

    /// The heaps in which each of so many keys is to be expected, if not just in the one that it is routed to.
    pub fn heaps_for_any_key(&mut self, keys: usize) -> Result<Option<Vec<usize>>> {
        if self.router.is_none() || self.key_routes {
            return Ok(None);
        }
        let mut partitions = crate::catalog::sources::leaves(self.root().oid)?;
        partitions.truncate(MOST_EXPECTED_KEYS / keys);
        partitions.into_iter().map(|partition| self.heap_of(partition)).collect::<Result<_>>().map(Some)
    }

    /// Scans each heap that expects at least so many searches.
    pub fn build_key_hash(&mut self, fewest: usize) {
        for heap in 0..self.heaps.len() {
            self.with(heap, |heap| heap.build_key_hash(fewest));
        }
    }

    pub fn end_key_hash(&mut self) {
        self.heaps.iter_mut().for_each(Heap::end_key_hash)
    }

    /// Moves the row that was found in `from`.
    pub fn move_found(&mut self, from: usize, to: usize, row: &Values, size: usize) {
        match self.heaps.get_disjoint_mut([from, to]) {
            Ok([from, to]) if from.table().has_triggers && from.table().owner == to.table().owner => {
                role::run_as_owner(from.table().ownership(), || from.move_found(to, row))
            }
            _ => {
                self.with(from, Heap::delete_found);
                self.insert(to, row, size);
            }
        }
    }

    /// The heap that holds the row with this key.
    #[inline]
    pub fn find(&mut self, key: &Values, lock: bool) -> Result<Option<usize>> {
        if self.router.is_none() || self.key_routes {
            let heap = self.route(key)?;
            return Ok(self.find_in(heap, key, lock)?.then_some(heap));
        }
        let mut found = None;
        for partition in crate::catalog::sources::leaves(self.root().oid)? {
            self.relieve();
            let heap = self.heap_of(partition)?;
            if !self.find_in(heap, key, lock)? {
                continue;
            }
            if !self.is_key_per_partition {
                return Ok(Some(heap));
            }
            if found.replace(partition).is_some() {
                return Err(ambiguous_key(self.root().oid));
            }
        }
        // A rest in between has let go of the row.
        let Some(heap) = found.map(|partition| self.heap_of(partition)).transpose()? else { return Ok(None) };
        Ok(self.find_in(heap, key, lock)?.then_some(heap))
    }

    #[inline]
    fn find_in(&mut self, heap: usize, key: &Values, lock: bool) -> Result<bool> {
        self.with(heap, |heap| {
            let is_found = heap.find(key, lock);
            if is_found && heap.has_duplicate(key) { Err(ambiguous_key(heap.table().oid)) } else { Ok(is_found) }
        })
    }

    /// `oid` is the table itself, or one of its partitions.
    pub fn heap_of(&mut self, oid: Oid) -> Result<usize> {
        if self.router.is_none() {
            return Ok(0);
        }
        let heap = match self.by_oid.get(&oid) {
            Some(&heap) => heap,
            None => {
                let table = self.root().open_partition(oid);
                if table.kind != b'r' {
                    return Err(Error::setup(
                        "a row belongs in a partition that is a foreign table",
                        "Attach a plain table in its place.",
                    ));
                }
                let heap = role::run_as_owner(table.ownership(), || Heap::open(table, &self.key, self.key_kind));
                self.heaps.push(heap);
                self.by_oid.insert(oid, self.heaps.len() - 1);
                self.heaps.len() - 1
            }
        };
        if !self.active.contains(&heap) {
            self.active.push(heap);
        }
        Ok(heap)
    }

    /// Between changes, rests if too many partitions are in use or too many index entries wait.
    #[inline]
    pub fn relieve(&mut self) {
        if self.active.len() > MOST_ACTIVE || self.entry_bytes > self.most_entry_bytes {
            self.rest();
        }
    }

    pub fn rest(&mut self) {
        self.entry_bytes = 0;
        match self.router {
            Some(_) => std::mem::take(&mut self.active).into_iter().for_each(|heap| self.with(heap, Heap::rest)),
            None => self.heaps[0].rest(),
        }
    }

    /// By heap, the rows written since this was last asked that a deferrable constraint may yet refuse.
    pub fn take_suspects(&mut self) -> impl Iterator<Item = (Oid, Places)> {
        let taken =
            self.heaps.iter_mut().filter_map(|heap| Some((heap.table().oid, std::mem::take(heap.suspects.as_mut()?))));
        taken.filter(|(_, places)| !places.is_empty())
    }

    /// The plain tables that are open.
    pub fn heaps(&self) -> impl ExactSizeIterator<Item = Oid> {
        self.heaps.iter().map(|heap| heap.table().oid)
    }

    /// Comes after `rest`.
    pub fn close_partitions(&mut self) {
        if self.router.is_some() {
            self.by_oid.clear();
            self.heaps.drain(..).for_each(Heap::close);
        }
    }

    pub fn close(self) {
        self.heaps.into_iter().for_each(Heap::close);
        self.router.into_iter().for_each(Router::close);
    }
}

fn ambiguous_key(table: Oid) -> Error {
    let message = format!("several rows of \"{}\" have the key that the publisher sent", table::relation_name(table));
    Error::coded(Kind::Local, sqlstate::CARDINALITY_VIOLATION, message).hint(
        "If the publisher has them too, its replica identity has a column that it does not send: set REPLICA IDENTITY FULL there. \
Then, to give up its rows here for the publisher's, call receiver.resync.",
    )
}
