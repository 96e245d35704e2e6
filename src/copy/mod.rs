//! Copies tables under a snapshot of the publisher.
//!
//! A table is cut into parts, and a part's rows commit together with the LSN of the snapshot that they were read
//! under. After a crash the rest is read under a new snapshot. The stream is applied to a table from its earliest
//! part's LSN on, and as overlays until its latest. So nothing finished is redone, and nothing is lost or doubled.
mod part;
mod plan;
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
use crate::pg::{process, report};
use crate::publisher::replication::Snapshot;
use crate::publisher::{Publisher, Reader};
use crate::retry;
use crate::schema::named;
use std::rc::Rc;

pub enum Scope {
    /// Every published table, before the first stream.
    First,
    /// These, which were waiting before the snapshot was taken, so that the stash has all that came after.
    Late(Vec<TableState>),
}

/// With no snapshot, tables are only created and checked.
pub fn run(subscription: &Rc<Subscription>, snapshot: Option<&Snapshot>, scope: Scope) -> Result {
    let key = subscription.key();
    control::dismiss(key, |entry| entry.copiers[1..].iter().map(|helper| helper.pid).collect())?;
    let mut reader = Reader::open(&Publisher::of(subscription)?)?;
    if let Some(snapshot) = snapshot {
        reader = reader.at(snapshot);
    }
    let is_first = matches!(scope, Scope::First);
    let parts = plan::prepare(subscription, &mut reader, snapshot, scope)?;
    key.with(|entry| entry.status.state = if is_first { State::Copying } else { entry.status.state });
    let mut helpers = Vec::new();
    let snapshot = snapshot.cloned().unwrap_or_default();
    let lanes = subscription.copy_workers.min(parts).max(1);
    for lane in 1..lanes {
        match orders::spawn(key, &subscription.name, Task::Parts(lane, lanes, snapshot.name.clone(), snapshot.lsn.0)) {
            Ok(helper) => helpers.push(helper),
            Err(error) => {
                report::log(format!(
                    "subscription \"{}\" copies with {lane} of its copy_workers: {}",
                    subscription.name, error.message
                ));
                break;
            }
        }
    }
    let mut copy = || {
        work(subscription, &mut reader, &snapshot, Lane { number: 0, of: lanes })?;
        process::poll(None, || Ok(helpers.iter().all(process::Child::has_ended).then_some(())))?;
        // What a helper failed at is done here, where its error is reported.
        work(subscription, &mut reader, &snapshot, Lane { number: 0, of: 1 })?;
        part::finish_all(subscription)
    };
    let outcome = copy();
    helpers.iter().for_each(process::Child::terminate);
    match outcome {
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
