//! Writes the changes that are held for one table, making use of knowing them all beforehand.
//!
//! Versions of a row are folded into the last, pages that are not in memory are asked for ahead, and a table with no
//! index is scanned once. The invariant: none of that shows in the rows, or in whether the run fails.
use super::conflict::Conflicts;
use super::target::Target;
use crate::error::{Error, Result};
use crate::pg::{Oid, process};
use std::cell::RefCell;
use std::collections::HashMap;
use std::ops::Range;
use stream::plan::{Plan, Turn};
use stream::queue::{Folding, Net, Queue};
use stream::tuple::{Change, Tuple};
use stream::window::Window;

/// A scan for all of them costs about as much as this many scans for one.
const FEWEST_FOR_KEY_HASH: usize = 4;
/// A row beyond this takes longer to decode a second time than its entries take to read.
const LARGEST_FORESEEN: usize = 16 << 10;

thread_local! {
    /// Kept from one local transaction to the next.
    static WINDOWS: RefCell<HashMap<Oid, Window>> = RefCell::default();
}

impl Target {
    /// The caller acts as the table's owner.
    pub(super) fn write_queue(
        &mut self,
        queue: &Queue,
        folding: Option<&Folding>,
        conflicts: &mut Conflicts,
    ) -> Result {
        let overlaps_copy = !queue.is_empty() && queue.get(0).0.is_before(self.binding.table.mixed_until);
        let may_fold = !overlaps_copy && !conflicts.compares_writers();
        let mut plan = queue.plan(if may_fold { folding } else { None });
        let colliding = folding.and_then(|folding| folding.colliding.as_deref()).unwrap_or_default();
        let hashes_keys =
            queue.searches() >= FEWEST_FOR_KEY_HASH && self.versions.is_none() && self.storage.may_need_key_hash();
        if hashes_keys {
            self.build_key_hash(queue)?;
        }
        let oid = self.table().oid;
        let mut done = 0;
        let mut window = WINDOWS.with_borrow(|windows| windows.get(&oid).copied()).unwrap_or_default();
        let mut scratch = Vec::new();
        let mut write = |target: &mut Target, chain: &[usize], turn: Turn| {
            let must_keep = (turn == Turn::Early).then_some(colliding);
            if (chain.len() > 1 || turn == Turn::Early)
                && target.step(|target| target.write_net(queue, chain, must_keep, &mut scratch))?
            {
                return Ok(true);
            }
            if turn == Turn::Own {
                let mut changes = chain.iter().map(|&position| queue.get(position));
                changes.try_for_each(|(commit, change)| target.write(commit, change, conflicts))?;
            }
            Ok::<_, Error>(false)
        };
        while done < plan.len() {
            let Some(size) = window.size(plan.len() - done) else {
                plan.run(done..plan.len(), |chain, turn| write(self, chain, turn))?;
                break;
            };
            let read_before = process::bytes_read();
            if window.prefetches() {
                self.prefetch(queue, &plan, done..done + size, window.foresees_updates())?;
            }
            plan.run(done..done + size, |chain, turn| write(self, chain, turn))?;
            done += size;
            if done == plan.len() {
                self.rest()?;
            }
            window.record(size, process::bytes_read() - read_before, self.storage.take_updates());
            WINDOWS.with_borrow_mut(|windows| windows.insert(oid, window));
        }
        if hashes_keys {
            self.storage.end_key_hash();
        }
        Ok(())
    }

    fn build_key_hash(&mut self, queue: &Queue) -> Result {
        let everywhere = self.step(|target| target.storage.heaps_for_any_key(queue.searches()))?;
        for (_, change) in (0..queue.len()).map(|position| queue.get(position)) {
            if !matches!(change, Change::Insert { .. }) {
                self.step(|target| {
                    target.read_key(change.identity())?;
                    let heaps = match &everywhere {
                        Some(heaps) => &heaps[..],
                        None => &[target.storage.route(&target.key)?],
                    };
                    heaps
                        .iter()
                        .for_each(|&heap| target.storage.with(heap, |heap| heap.expect_in_key_hash(&target.key)));
                    Ok(())
                })?;
            }
        }
        self.step(|target| {
            target.storage.build_key_hash(FEWEST_FOR_KEY_HASH);
            Ok(())
        })
    }

    fn prefetch(&mut self, queue: &Queue, plan: &Plan, chains: Range<usize>, foresees_updates: bool) -> Result {
        for chain in chains.map(|number| plan.chain(number)) {
            let first = queue.get(chain[0]).1;
            let last = queue.get(chain[chain.len() - 1]).1.new_row().filter(|new| new.size() <= LARGEST_FORESEEN);
            self.step(|target| target.foresee(first, last, foresees_updates))?;
        }
        self.step(|target| {
            target.storage.prefetch();
            Ok(())
        })
    }

    /// `last` is the row that a chain leaves.
    fn foresee(&mut self, first: Change<'_>, last: Option<Tuple<'_>>, foresees_updates: bool) -> Result {
        let heap = match (first, last) {
            (Change::Insert { .. }, Some(new)) if !new.has_unchanged() => self.prepare_insert(new)?,
            (Change::Insert { .. }, _) => return Ok(()),
            _ => {
                self.read_key(first.identity())?;
                let heap = self.storage.foresee_search(&self.key)?;
                let (Some(heap), Some(new), true) = (heap, last, foresees_updates) else { return Ok(()) };
                self.row.clear();
                self.columns.read(new, &mut self.row)?;
                let is_whole = !self.has_local_columns && !new.has_unchanged();
                self.storage.with(heap, |heap| heap.foresee_entries(&self.row, is_whole));
                return Ok(());
            }
        };
        self.storage.with(heap, |heap| heap.foresee_entries(&self.row, true));
        Ok(())
    }

    /// False, with nothing written, if the table is not as the folded changes assume, or if they would change the row in
    /// a column that they `must_keep`.
    fn write_net(
        &mut self,
        queue: &Queue,
        chain: &[usize],
        must_keep: Option<&[bool]>,
        scratch: &mut Vec<u8>,
    ) -> Result<bool> {
        let found = match queue.get(chain[0]).1 {
            Change::Insert { new } if new.has_unchanged() => return Ok(false),
            Change::Insert { .. } => None,
            first => match self.find(first.identity(), false)? {
                None => return Ok(false),
                found => found,
            },
        };
        let passed_over = chain[..chain.len() - 1].iter().filter_map(|&position| queue.get(position).1.new_row());
        if let (Some(columns), Some(heap), Some(new)) = (must_keep, found, queue.get(chain[0]).1.new_row()) {
            let sent = self.columns.read_some(new, columns, &mut self.row)?;
            if !self.storage.with(heap, |heap| heap.keeps_unique_values(&self.row, &sent)) {
                return Ok(false);
            }
        }
        if chain.len() > 1 && self.may_refuse_versions && !self.check_versions(found, passed_over)? {
            return Ok(false);
        }
        match (queue.net(chain, scratch), found) {
            (Net::Absent(row), _) => return Ok(self.find(row, false)?.is_none()),
            (Net::Change(Change::Update { new, .. }), Some(heap)) => self.rewrite(heap, new)?,
            (Net::Change(_), Some(heap)) => self.remove(heap),
            (Net::Change(insert), None) => {
                let heap = self.prepare_insert(insert.identity())?;
                self.add(heap, insert.identity().size());
            }
        }
        Ok(true)
    }

    /// Fails where writing one of them would. They follow the row that was `found`, or start with an insert. False if
    /// they are better written after all.
    fn check_versions<'a>(&mut self, found: Option<usize>, versions: impl Iterator<Item = Tuple<'a>>) -> Result<bool> {
        let has_generated = self.table().generated().next().is_some();
        let mut home = found;
        self.row.clear();
        if let Some(heap) = found {
            self.storage.with(heap, |heap| heap.read_found(&mut self.row));
        }
        for new in versions {
            // An update would not compute again what depends on a large value that it leaves alone.
            if has_generated && new.has_unchanged() {
                return Ok(false);
            }
            let heap = match home {
                None => self.prepare_insert(new)?,
                Some(_) => self.columns.read(new, &mut self.row).and_then(|()| self.storage.route(&self.row))?,
            };
            if *home.get_or_insert(heap) != heap {
                return Ok(false);
            }
            process::check_interrupts();
            self.storage.with(heap, |heap| heap.check(&self.row));
        }
        Ok(true)
    }
}
