//! Proves the copy right, and puts it right.
//!
//! Both sides are read as of the same source commit, so writes that go on raise no false alarm.
mod align;
pub mod audit;
mod counting;
mod repair;

use crate::catalog::moves::Move;
use crate::catalog::policy;
use crate::catalog::proof::{self, Covered};
use crate::catalog::subscription::Subscription;
use crate::catalog::tables::{self, Membership, Phase, TableState};
use crate::catalog::{control, origins, review};
use crate::compare::{SAME_TEXT, Tally};
use crate::error::{Error, Result};
use crate::pg::text::Name;
use crate::pg::{hooks, report, role, xact};
use crate::publisher::{Publisher, catalog};
use crate::row::Row;
use crate::schema::poll::archive::{self, Kept};
use align::Purpose;
use plan::Storage;
use std::collections::HashSet;
use std::rc::Rc;

fn chosen(subscription: &Subscription, table: Option<Name>) -> Result<Vec<TableState>> {
    subscription.require_catalog("be compared with its publisher")?;
    if xact::keeps_one_snapshot() {
        return Err(Error::setup("comparing takes snapshots of its own", "Call it in a READ COMMITTED transaction."));
    }
    let (mut states, mut published) = match table {
        Some(name) => (vec![tables::named(subscription, &name)?], Vec::new()),
        None => (
            tables::all(subscription.id)?,
            catalog::published(&mut Publisher::of(subscription)?.sql()?, &subscription.publications)?,
        ),
    };
    states.retain(|state| state.state != Phase::Unpublished);
    if subscription.has_mask {
        let reviews = review::all(subscription.id)?;
        published.retain(|table| reviews.get(&table.oid).is_some_and(|review| review.is_approved));
    }
    states.sort_by_key(|state| state.remote.to_string());
    let live: HashSet<&Name> = states.iter().filter(|state| state.is_live()).map(|state| &state.remote).collect();
    let mut wanted = states.iter().map(|state| &state.remote).chain(published.iter().map(|table| &table.name));
    match wanted.find(|name| !live.contains(name)) {
        Some(name) => Err(Error::setup(format!("table {name} has not been copied yet"), "Call receiver.wait first.")),
        None => Ok(states),
    }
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

/// A transaction of a background process, with the settings under which values are compared.
fn in_transaction<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    xact::transaction(|| role::with_settings(&SAME_TEXT, work))
}

/// How many of these differences the table is not meant to have.
fn counted(membership: &Membership, tally: Tally) -> u64 {
    repair::rules(membership).rewritten(tally)
}

/// As [`counting::tallies`], and stores what they show at the commit, so that the audit meanwhile waits for no row of this transaction's.
fn tallies_for_the_record(
    subscription: &Subscription,
    states: &[TableState],
    is_recorded: fn(u64) -> bool,
) -> Result<Vec<Tally>> {
    let doubts =
        states.iter().map(|state| proof::doubts(state.id, Covered::AllButWrites)).collect::<Result<Vec<_>>>()?;
    let tallies = counting::tallies(subscription, states)?;
    if xact::is_read_only() || !align::is_streaming(subscription) {
        return Ok(tallies);
    }
    let found: Vec<_> = states.iter().cloned().zip(tallies.iter().copied()).zip(doubts).collect();
    let expects_writes = subscription.expects_writes();
    let definer = role::current();
    let record = move || {
        for ((state, tally), doubts) in &found {
            match counted(&state.membership, *tally) {
                differences if !is_recorded(differences) => {}
                0 => proof::found_equal(state, doubts)?,
                // The rows may be on their way.
                _ if state.has_parked || expects_writes => {}
                _ => proof::found_different(state, &tally.to_string())?,
            }
        }
        Ok(())
    };
    hooks::before_commit(move || {
        if xact::is_read_only() { Ok(()) } else { xact::with_fresh_snapshot(|| role::run_as(definer, record)) }
    });
    Ok(tallies)
}

pub fn verify(subscription: &Subscription, table: Option<Name>) -> Result<Vec<Row>> {
    let is_whole = table.is_none();
    let states = chosen(subscription, table)?;
    let tallies = role::with_settings(&SAME_TEXT, || tallies_for_the_record(subscription, &states, |_| true))?;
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
    if Move::of(subscription)?.state == plan::handover::State::Switched {
        return Err(Error::setup(
            "a repair would undo what has been written here since the switchover",
            "If that is meant, first call receiver.unfence.",
        ));
    }
    // A shard keeps its first snapshot for the whole transaction, so it is read only once.
    let (by_sql, states) = partition_by_storage(chosen(subscription, table)?)?;
    role::with_settings(&[SAME_TEXT[0], SAME_TEXT[1], ("session_replication_role", "replica")], || {
        let tallies = tallies_for_the_record(subscription, &states, |differences| differences == 0)?;
        // A stream may have failed on a change that is here already, and gets past it only if its table is repaired.
        let has_failed = subscription.started && !align::is_streaming(subscription);
        let mut differing = Vec::new();
        for (state, tally) in states.into_iter().zip(tallies) {
            if has_failed || tally.total() > 0 || align::locks_writers_out(subscription, &state, Purpose::Repair)? {
                differing.push(state);
            }
        }
        differing.extend(by_sql);
        if differing.is_empty() {
            return Ok(0);
        }
        if !align::is_streaming(subscription) {
            control::suspend(subscription.key());
        }
        let mut settled = Vec::new();
        for state in &differing {
            let is_locked = align::locks_writers_out(subscription, state, Purpose::Repair)?;
            settled.push(proof::doubts(state.id, if is_locked { Covered::All } else { Covered::AllButWrites })?);
        }
        align::with_both_sides(subscription, &differing, Purpose::Repair, None, |aligned| {
            origins::borrow_for_transaction(subscription.key(), None)?;
            let mut rewritten = 0;
            for (state, doubts) in differing.iter().zip(&settled) {
                rewritten += repair::table(subscription, aligned, state)?;
                proof::found_equal(state, doubts)?;
            }
            Ok(rewritten)
        })
    })
}
