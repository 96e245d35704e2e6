//! Follows a change to the subscription's list of publications, before the stream is asked for the new list.
//!
//! The new list holds from the stream's position on, however far behind that is. The routine check acts only once the
//! stream has caught up, and by then the list may have been changed back.
use super::reconcile::INTERRUPTED;
use crate::catalog::origins;
use crate::catalog::progress::{self, Stage};
use crate::catalog::proof::{self, Cause};
use crate::catalog::registry::State;
use crate::catalog::subscription::Subscription;
use crate::catalog::tables::{self, Membership, Phase, TableState};
use crate::error::Result;
use crate::pg::process;
use crate::publisher::catalog::{self, Published};
use crate::publisher::{Publisher, position};
use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};
use stream::Lsn;

/// How long `alter` lets the stream run under the old list, which spares its tables a copy.
const DRAIN: Duration = Duration::from_secs(5);

/// The publications that are unchanged since before all that the slot `$2` has yet to send.
const OLDER_THAN_SLOT: &str = "SELECT pubname FROM pg_publication p, pg_replication_slots s
    WHERE pubname = ANY ($1::text[]) AND slot_name = $2::name AND NOT EXISTS (
        SELECT FROM (SELECT p.xmin UNION ALL SELECT xmin FROM pg_depend WHERE (refclassid, refobjid) = (p.tableoid, p.oid)) entry (written)
        WHERE age(written) BETWEEN 0 AND age(catalog_xmin))";

/// For `alter`, while the stream still runs under the list of `old`.
pub fn prepare(old: &Subscription) -> Result {
    let key = old.key();
    let mut drained_to = None;
    if old.started && old.reads_catalog() && key.with(|entry| entry.status.state) == State::Streaming {
        let deadline = Some(Instant::now() + DRAIN);
        // The old conninfo may lead nowhere by now, and then nothing is known.
        if let Ok(end) = position::end(old, deadline) {
            drained_to = process::poll(deadline, || {
                process::wake(key.with(|entry| {
                    entry.requests.stores_position = entry.status.applied_lsn >= end;
                    entry.worker.pid
                }));
                Ok((origins::position(key)? >= end).then_some(end))
            })?;
        }
    }
    progress::set_changeover(old.id, drained_to)
}

/// For the worker, whose stream is about to start at `position`.
pub fn follow(subscription: &Subscription, stage: Stage, position: Lsn) -> Result {
    let Some(progress) = progress::load(subscription.id)? else { return Ok(()) };
    if progress.publications.0.as_ref() == Some(&subscription.publications) {
        return Ok(());
    }
    if progress.publications.0.is_some() && stage != Stage::CreatingSlot && subscription.reads_catalog() {
        let mut publisher = Publisher::of(subscription)?.sql()?;
        catalog::require_publications(&mut publisher, &subscription.publications)?;
        let published = catalog::published(&mut publisher, &subscription.publications)?;
        let covering: HashSet<String> = if progress.changeover_lsn.known().is_some_and(|lsn| position >= lsn) {
            subscription.publications.iter().cloned().collect()
        } else {
            let older = publisher.query(OLDER_THAN_SLOT, &[&subscription.publications, &subscription.slot_name])?;
            older.iter().map(|row| row.text().to_owned()).collect()
        };
        let by_oid: HashMap<u32, &Published> = published.iter().map(|table| (table.oid, table)).collect();
        for mut state in tables::all(subscription.id)? {
            if ![Phase::Waiting, Phase::Unpublished].contains(&state.state) && !state.membership.entries.is_empty() {
                let now = by_oid.get(&state.remote_oid).map(|table| &table.membership);
                follow_table(subscription, &mut state, now, &covering, position)?;
            }
        }
    }
    progress::set_publications(subscription.id, &subscription.publications)
}

/// `covering` has the publications whose present tables are known to have been theirs at `lsn`.
fn follow_table(
    subscription: &Subscription,
    state: &mut TableState,
    now: Option<&Membership>,
    covering: &HashSet<String>,
    lsn: Lsn,
) -> Result {
    let old = state.membership.clone();
    let membership = &mut state.membership;
    membership.entries.retain(|name, _| subscription.publications.contains(name));
    let Some(now) = now else {
        // Under a publication that stays, its last changes are still to come.
        return if membership.entries.is_empty() { state.leave(lsn) } else { state.save() };
    };
    for (name, paths) in
        now.entries.iter().filter(|(name, _)| covering.contains(*name) && !old.entries.contains_key(*name))
    {
        membership.entries.insert(name.clone(), paths.clone());
        membership.versions.extend(now.versions.get(name).map(|version| (name.clone(), version.clone())));
    }
    membership.keeps_deleted = now.keeps_deleted;
    membership.skips_inserts = now.skips_inserts;
    membership.skips_updates = now.skips_updates;
    membership.is_provisional |= now.omits_more_than(&old);
    let left_out = "its earlier publications have left out changes that these send";
    if membership.entries.is_empty() {
        state.missed_changes(subscription, INTERRUPTED, lsn)?;
    } else if old.filter != now.filter {
        state.missed_changes(subscription, "its row filter has changed", lsn)?;
    } else if old.omits_more_than(now) && old.is_provisional {
        state.missed_changes(subscription, left_out, lsn)?;
    } else if old.omits_more_than(now) {
        // It has been kept that way on purpose, and a copy would remove the rows that only this side has.
        proof::doubt(state.id, Cause::Kept, left_out)?;
    }
    state.save()
}
