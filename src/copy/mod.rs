//! Copies tables under a snapshot of the publisher.
//!
//! A table is cut into parts, and a part's rows commit together with the LSN of the snapshot that they were read
//! under. After a crash, or `max_snapshot_age`, the rest is read under a new snapshot. The stream is applied to a table from its earliest
//! part's LSN on, and as overlays until its latest. So nothing finished is redone, and nothing is lost or doubled.
mod ahead;
pub mod indexes;
mod part;
mod plan;
mod renewal;
mod replace;
mod request;
pub mod split;

pub use part::{Lane, work};

use crate::catalog::control;
use crate::catalog::registry::State;
use crate::catalog::subscription::Subscription;
use crate::catalog::tables::TableState;
use crate::error::{Error, Kind, Result};
use crate::orders::{self, Task};
use crate::pg::{process, report, spi, xact};
use crate::publisher::Reader;
use crate::publisher::replication::Snapshot;
use crate::retry;
use crate::schema::named;
use std::rc::Rc;

pub enum Scope {
    /// Every published table, before the first stream.
    First,
    /// These, which were waiting before the snapshot was taken, so that the stash has all that came after.
    Late(Vec<TableState>),
}

/// With no snapshot, tables are only created and checked. False if parts are left for a new one; else [`finish`] is next.
pub fn run(subscription: &Rc<Subscription>, snapshot: Option<&Snapshot>, scope: Scope) -> Result<bool> {
    let key = subscription.key();
    control::dismiss(key, |entry| entry.copiers[1..].iter().map(|helper| helper.pid).collect())?;
    let mut reader = Reader::for_copy(subscription)?;
    if let Some(snapshot) = snapshot {
        reader = reader.at(snapshot);
    }
    let is_first = matches!(scope, Scope::First);
    let Some(parts) = plan::prepare(subscription, &mut reader, snapshot, scope)? else { return Ok(true) };
    let sql = "SELECT done FROM receiver.copy_progress WHERE subscription = $1::integer";
    let done: Option<f64> = xact::transaction(|| spi::one(sql, &[&key.id])?.value())?;
    key.with(|entry| {
        entry.status.state = if is_first { State::Copying } else { entry.status.state };
        if !entry.copy.is_renewing {
            entry.copy.began = done.map(|done| (xact::now(), done));
        }
    });
    renewal::begin(subscription);
    let snapshot = snapshot.cloned().unwrap_or_default();
    let copy = |lane: Lane| work(subscription, &mut reader, &snapshot, lane);
    match in_lanes(subscription, parts, &snapshot, copy).and_then(|()| part::end_all(subscription)) {
        // A name that is deep inside a value is found only when its row is refused.
        Err(error)
            if retry::lacks_named_object(subscription, &error)
                && named::create_for(subscription, snapshot.lsn, &error)? =>
        {
            Err(Error::new(Kind::Reconnect, "an object that a value names has been created, so the copy goes on"))
        }
        outcome => outcome,
    }
}

/// Builds the indexes that are left. No snapshot is held.
pub fn finish(subscription: &Rc<Subscription>) -> Result {
    let tables = indexes::awaited(subscription)?.len();
    in_lanes(subscription, tables, &Snapshot::default(), |_| indexes::build_all(subscription))?;
    subscription.key().with(|entry| entry.copy = Default::default());
    Ok(())
}

/// Does `work` beside helpers, which copy parts under a snapshot that has a name, and otherwise build indexes.
fn in_lanes(
    subscription: &Subscription,
    jobs: usize,
    snapshot: &Snapshot,
    mut work: impl FnMut(Lane) -> Result,
) -> Result {
    let mut helpers = Vec::new();
    let lanes = subscription.copy_workers.min(jobs).max(1);
    for lane in 1..lanes {
        let task = Task::Parts(lane, lanes, snapshot.name.clone(), snapshot.lsn.0);
        match orders::spawn(subscription.key(), &subscription.name, task) {
            Ok(helper) => helpers.push(helper),
            Err(error) => {
                let name = &subscription.name;
                report::log(format!(
                    "subscription \"{name}\" copies with {lane} of its copy_workers: {}",
                    error.message
                ));
                break;
            }
        }
    }
    let mut work_all = || {
        work(Lane { number: 0, of: lanes, is_sweeping: false })?;
        process::poll(None, || Ok(helpers.iter().all(process::Child::has_ended).then_some(())))?;
        // What a helper failed at is done here, where its error is reported.
        work(Lane { number: 0, of: 1, is_sweeping: true })
    };
    let outcome = work_all();
    helpers.iter().for_each(process::Child::terminate);
    outcome
}
