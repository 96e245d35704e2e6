//! Counts the differences of tables, under one pair of snapshots after another.
use super::align::{self, Aligned, Purpose};
use super::audit::slice::{Bound, Slice};
use super::partition_by_storage;
use crate::catalog::subscription::Subscription;
use crate::catalog::tables::TableState;
use crate::compare::{Comparison, Tally};
use crate::copy::split::{self, Size};
use crate::error::{Error, Result};
use crate::pg::{report, xact};
use crate::publisher::Reader;
use crate::publisher::catalog::Published;
use crate::retry;
use std::time::Instant;

/// Each holds a lock on both servers while it waits its turn.
const TABLES_A_SNAPSHOT: usize = 200;
/// A low guess of the bytes that are compared in a second. A table that may outlast a snapshot is read in slices.
const PACE: f64 = 20e6;

type Group<'a> = (Vec<(&'a Published, &'a TableState)>, Size);

/// Each large table alone, and runs of small ones together. The size is that of the first.
fn groups<'a>(reader: &mut Reader, published: &'a [Published], states: &'a [TableState]) -> Result<Vec<Group<'a>>> {
    let tables = states.iter().map(|state| align::find(published, state)).collect::<Result<Vec<&Published>>>()?;
    let sizes = split::sizes(reader, tables.iter().map(|table| table.oid).collect())?;
    let mut numbers = split::Groups::default();
    let mut groups = Vec::<Group<'_>>::new();
    let mut previous = None;
    for (table, state) in tables.into_iter().zip(states) {
        let size = sizes.get(&table.oid).copied().unwrap_or_default();
        let number = numbers.assign(size, usize::MAX);
        match groups.last_mut() {
            Some((group, _)) if number.is_some() && number == previous => group.push((table, state)),
            _ => groups.push((vec![(table, state)], size)),
        }
        previous = number;
    }
    Ok(groups)
}

struct Counting<'a> {
    subscription: &'a Subscription,
    total: usize,
    tallies: Vec<Tally>,
    /// Where the next table goes on, and what its earlier slices have shown.
    begun: Option<(Bound, Tally)>,
}

pub fn tallies(subscription: &Subscription, states: &[TableState]) -> Result<Vec<Tally>> {
    let mut counting = Counting { subscription, total: states.len(), tallies: Vec::new(), begun: None };
    while let Some(some) = states[counting.tallies.len()..].chunks(TABLES_A_SNAPSHOT).next() {
        let round = xact::without_keeping_locks(|| {
            let reads_shards = !partition_by_storage(some.to_vec())?.0.is_empty() && align::is_streaming(subscription);
            let purpose = if reads_shards { Purpose::ReadShards } else { Purpose::Read };
            align::with_both_sides(subscription, some, purpose, None, |aligned| counting.round(aligned, some))
        });
        // A table that was rewritten meanwhile gets a new snapshot.
        round.or_else(|error| if retry::was_rewritten(&error) { Ok(()) } else { Err(error) })?;
    }
    Ok(counting.tallies)
}

impl Counting<'_> {
    /// Goes on until the snapshots are old.
    fn round(&mut self, Aligned { reader, published, .. }: &mut Aligned, states: &[TableState]) -> Result {
        let age = self.subscription.max_snapshot_age();
        let until = Instant::now() + age;
        for (group, size) in groups(reader, published, states)? {
            for (at, (_, state)) in (self.tallies.len() + 1..).zip(&group).filter(|_| self.begun.is_none()) {
                report::notice(format!("verifying {} ({at} of {})", state.remote, self.total));
            }
            let slices = 2.0 * size.bytes as f64 / PACE / age.as_secs_f64();
            match group[..] {
                [(table, state)] if slices > 2.0 && size.rows > 0 || self.begun.is_some() => {
                    self.in_slices(reader, table, state, ((size.rows as f64 / slices) as u64).max(1000), until)?
                }
                _ => {
                    self.begun = None;
                    self.tallies.extend(self.compare(reader, &group)?)
                }
            }
            if self.begun.is_some() || Instant::now() >= until {
                break;
            }
        }
        Ok(())
    }

    fn compare(&self, reader: &mut Reader, group: &[(&Published, &TableState)]) -> Result<Vec<Tally>> {
        reader.pin(&Vec::from_iter(group.iter().map(|&(table, _)| table)))?;
        let comparisons = Comparison::begin(self.subscription, reader, group)?;
        comparisons.into_iter().map(|comparison| comparison.run(reader, &mut |_| Ok(()))).collect()
    }

    fn in_slices(
        &mut self,
        reader: &mut Reader,
        table: &Published,
        state: &TableState,
        rows: u64,
        until: Instant,
    ) -> Result {
        let (mut from, mut sum) = self.begun.take().unwrap_or_default();
        loop {
            let mut slice = Slice::starting_at(&from, table, state, rows)?;
            let count = |reader: &mut Reader, slice: &Slice| {
                Ok::<_, Error>(
                    self.compare(reader, &[(&slice.of_publisher(table), &slice.of_subscriber(state))])?.remove(0),
                )
            };
            if slice.condition.is_none() {
                report::notice(format!(
                    "table {} cannot be cut by a key, so one snapshot is held for all of it",
                    state.remote
                ));
            }
            let mut tally = count(reader, &slice)?;
            // The two servers may have taken different rows for it.
            if slice.is_collated && tally.total() > 0 {
                slice = Slice::WHOLE;
                tally = count(reader, &slice)?;
            }
            sum = if slice.is_first { tally } else { sum + tally };
            match slice.next {
                Some(next) if Instant::now() < until => from = next,
                next => {
                    self.tallies.extend(next.is_none().then_some(sum));
                    self.begun = next.map(|next| (next, sum));
                    return Ok(());
                }
            }
        }
    }
}
