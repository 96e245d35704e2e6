//! Proves the copy right, and puts it right.
//!
//! Both sides are read as of the same source commit, so writes that go on raise no false alarm.
mod align;
mod repair;

use crate::catalog::policy;
use crate::catalog::subscription::Subscription;
use crate::catalog::tables::{self, Phase, TableState};
use crate::catalog::{control, origins};
use crate::compare::{Comparison, SAME_TEXT, Tally};
use crate::copy::split;
use crate::error::{Error, Result};
use crate::pg::text::Name;
use crate::pg::{report, role, xact};
use crate::publisher::catalog::{self, Published};
use crate::publisher::{Publisher, Reader};
use crate::retry;
use crate::row::Row;
use crate::schema::poll::archive::{self, Kept};
use align::Aligned;
use plan::Storage;
use std::collections::HashSet;
use std::rc::Rc;

/// Each holds a lock on both servers while it waits its turn.
const TABLES_A_SNAPSHOT: usize = 200;

fn chosen(subscription: &Subscription, table: Option<Name>) -> Result<Vec<TableState>> {
    subscription.require_catalog("be compared with its publisher")?;
    if xact::keeps_one_snapshot() {
        return Err(Error::setup("comparing takes snapshots of its own", "Call it in a READ COMMITTED transaction."));
    }
    let (mut states, published) = match table {
        Some(name) => (vec![tables::named(subscription, &name)?], Vec::new()),
        None => (
            tables::all(subscription.id)?,
            catalog::published(&mut Publisher::of(subscription)?.sql()?, &subscription.publications)?,
        ),
    };
    states.retain(|state| state.state != Phase::Unpublished);
    states.sort_by_key(|state| state.remote.to_string());
    let live: HashSet<&Name> = states.iter().filter(|state| state.is_live()).map(|state| &state.remote).collect();
    let mut wanted = states.iter().map(|state| &state.remote).chain(published.iter().map(|table| &table.name));
    match wanted.find(|name| !live.contains(name)) {
        Some(name) => Err(Error::setup(format!("table {name} has not been copied yet"), "Call receiver.wait first.")),
        None => Ok(states),
    }
}

/// Each large table alone, and runs of small ones together.
fn groups<'a>(
    reader: &mut Reader,
    published: &'a [Published],
    states: &'a [TableState],
) -> Result<Vec<Vec<(&'a Published, &'a TableState)>>> {
    let tables = states.iter().map(|state| align::find(published, state)).collect::<Result<Vec<&Published>>>()?;
    let sizes = split::sizes(reader, tables.iter().map(|table| table.oid).collect())?;
    let mut numbers = split::Groups::default();
    let mut groups = Vec::<Vec<_>>::new();
    let mut previous = None;
    for (table, state) in tables.into_iter().zip(states) {
        let number = numbers.assign(sizes.get(&table.oid).copied().unwrap_or_default(), usize::MAX);
        match groups.last_mut() {
            Some(group) if number.is_some() && number == previous => group.push((table, state)),
            _ => groups.push(vec![(table, state)]),
        }
        previous = number;
    }
    Ok(groups)
}

/// Those that are written by SQL, and the others.
fn partition_by_storage(states: Vec<TableState>) -> Result<(Vec<TableState>, Vec<TableState>)> {
    let mut by_sql = Vec::new();
    let mut others = Vec::new();
    for state in states {
        // The stream may have a TRUNCATE to apply before it reaches the snapshot.
        if xact::without_keeping_locks(|| policy::storage(&state.local))? == Storage::Sql {
            by_sql.push(state)
        } else {
            others.push(state)
        }
    }
    Ok((by_sql, others))
}

fn tallies(subscription: &Subscription, states: &[TableState]) -> Result<Vec<Tally>> {
    let mut tallies = Vec::new();
    while tallies.len() < states.len() {
        let some = &states[tallies.len()..states.len().min(tallies.len() + TABLES_A_SNAPSHOT)];
        let round = xact::without_keeping_locks(|| {
            // A shard takes its snapshot when it is first read.
            let keeps_holding = !partition_by_storage(some.to_vec())?.0.is_empty() && align::is_streaming(subscription);
            align::with_both_sides(
                subscription,
                some,
                keeps_holding,
                |Aligned { reader, published, .. }: &mut Aligned| {
                    for group in groups(reader, published, some)? {
                        for (at, (_, state)) in (tallies.len() + 1..).zip(&group) {
                            report::notice(format!("verifying {} ({at} of {})", state.remote, states.len()));
                        }
                        reader.pin(&Vec::from_iter(group.iter().map(|&(table, _)| table)))?;
                        for comparison in Comparison::begin(subscription, reader, &group)? {
                            tallies.push(comparison.run(reader, &mut |_| Ok(()))?);
                        }
                    }
                    Ok(())
                },
            )
        });
        // A table that was rewritten meanwhile gets a new snapshot.
        round.or_else(|error| if retry::was_rewritten(&error) { Ok(()) } else { Err(error) })?;
    }
    Ok(tallies)
}

pub fn verify(subscription: &Subscription, table: Option<Name>) -> Result<Vec<Row>> {
    let is_whole = table.is_none();
    let states = chosen(subscription, table)?;
    let tallies = role::with_settings(&SAME_TEXT, || tallies(subscription, &states))?;
    let kept =
        if is_whole { archive::kept(subscription, &mut Publisher::of(subscription)?.sql()?)? } else { Vec::new() };
    archive::complaint(&kept).iter().for_each(report::warning);
    let extra = |kept: &Kept| Row::of(&[&kept.partition.to_string(), &0, &kept.rows, &0]);
    let row = |(state, tally): (&TableState, Tally)| {
        Row::of(&[&state.remote.to_string(), &tally.missing, &tally.extra, &tally.different])
    };
    Ok(states.iter().zip(tallies).map(row).chain(kept.iter().filter(|kept| kept.is_unseen).map(extra)).collect())
}

/// The stream stands still only while the tables that differ are read a second time, and rewritten.
pub fn repair(subscription: &Rc<Subscription>, table: Option<Name>) -> Result<u64> {
    // A shard keeps its first snapshot for the whole transaction, so it is read only once.
    let (by_sql, states) = partition_by_storage(chosen(subscription, table)?)?;
    role::with_settings(&[SAME_TEXT[0], SAME_TEXT[1], ("session_replication_role", "replica")], || {
        let tallies = tallies(subscription, &states)?;
        // A stream may have failed on a change that is here already, and gets past it only if its table is repaired.
        let has_failed = subscription.started && !align::is_streaming(subscription);
        let differing = states.into_iter().zip(tallies).filter(|(_, tally)| has_failed || tally.total() > 0);
        let differing: Vec<TableState> = differing.map(|(state, _)| state).chain(by_sql).collect();
        if differing.is_empty() {
            return Ok(0);
        }
        if !align::is_streaming(subscription) {
            control::suspend(subscription.key());
        }
        align::with_both_sides(subscription, &differing, true, |aligned| {
            origins::borrow_for_transaction(subscription.key(), None)?;
            differing.iter().map(|state| repair::table(subscription, aligned, state)).sum()
        })
    })
}
