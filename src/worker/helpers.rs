//! The processes that a worker starts to copy or to apply. They end with it.
use crate::apply::parallel;
use crate::catalog::registry::{Entry, Failure, Key};
use crate::catalog::subscription::Subscription;
use crate::catalog::tables::{self, Phase};
use crate::catalog::{origins, proof};
use crate::error::{Error, Kind, Result};
use crate::pg::mailbox::Mailbox;
use crate::pg::{process, report, xact};
use crate::publisher::replication::{self, Snapshot};
use crate::publisher::{Publisher, Reader, position};
use crate::{copy, database, handover, retry, verify};
use std::rc::Rc;

/// Takes a place in the entry, where the worker can find and end this process. `None` if that worker has gone.
fn enlist(key: Key, leader: i32, place: impl Fn(&mut Entry) -> &mut i32 + 'static) -> Result<Option<Rc<Subscription>>> {
    let take = |entry: &mut Entry| {
        let is_free = entry.worker.pid == leader && !entry.worker.is_exiting && *place(entry) == 0;
        is_free.then(|| *place(entry) = process::pid())
    };
    if key.with(take).is_none() {
        return Ok(None);
    }
    process::at_exit(move || {
        key.with(|entry| {
            entry.copiers.iter_mut().filter(|copier| copier.pid == process::pid()).for_each(|copier| copier.table = 0);
            if entry.copiers[0].pid == process::pid() {
                entry.status.awaited = Default::default();
                entry.status.step = None;
            }
            *place(entry) = 0
        })
    });
    Ok(xact::transaction(|| Subscription::by_id(key.id))?.map(Rc::new))
}

/// A copy stores no position, so it needs an origin only if someone reads ours.
fn mark_copy(key: Key, lane: usize) -> Result {
    if xact::transaction(origins::are_read)? { origins::activate_helper(key, &format!("c{lane}")) } else { Ok(()) }
}

/// Runs `work` under a new snapshot of the publisher.
pub fn with_snapshot<T>(subscription: &Subscription, work: impl FnOnce(&Snapshot) -> Result<T>) -> Result<T> {
    process::show_activity("taking a snapshot, once the publisher's open transactions have ended", true);
    let mut walsender = Publisher::of(subscription)?.replication()?;
    walsender.expects_long_commands = true;
    let prefix = replication::copy_slot_prefix(subscription);
    xact::transaction(|| position::require_followed(&mut walsender, subscription))?;
    replication::end_waiting_snapshots(&mut walsender, &prefix)?;
    replication::ask_for_snapshot(&mut walsender, &prefix)?;
    work(&replication::await_snapshot(&mut walsender, subscription)?)
}

pub fn copy_late(key: Key, leader: i32) -> Result {
    let Some(subscription) = enlist(key, leader, |entry| &mut entry.copiers[0].pid)? else { return Ok(()) };
    let request = key.with(|entry| entry.requests.checks);
    let outcome = xact::attempt(|| {
        mark_copy(key, 0)?;
        loop {
            let mut waiting = xact::transaction(|| tables::unready(key.id))?;
            waiting.retain(|table| table.state != Phase::Copied);
            if with_snapshot(&subscription, |snapshot| {
                copy::run(&subscription, Some(snapshot), copy::Scope::Late(waiting))
            })? {
                return copy::finish(&subscription);
            }
        }
    });
    match outcome {
        Ok(()) => key.with(|entry| entry.status.copy_failed = false),
        Err(error) => {
            proof::note_failure(&error)?;
            show_copy_failure(&subscription, retry::advise(error), request)
        }
    }
    Ok(())
}

pub fn bring_objects(key: Key, leader: i32) -> Result {
    let Some(subscription) = enlist(key, leader, |entry| &mut entry.copiers[0].pid)? else { return Ok(()) };
    let request = key.with(|entry| entry.requests.checks);
    match xact::attempt(|| database::sync::run(&subscription)) {
        Ok(()) => key.with(|entry| entry.status.copy_failed = false),
        Err(error) => show_copy_failure(&subscription, error, request),
    }
    Ok(())
}

pub fn audit(key: Key, leader: i32) -> Result {
    let Some(subscription) = enlist(key, leader, |entry| &mut entry.copiers[0].pid)? else { return Ok(()) };
    let request = key.with(|entry| entry.requests.audits);
    match xact::attempt(|| mark_copy(key, 0).and_then(|()| verify::audit::run(&subscription))) {
        Err(error) if !error.passes_by_itself() => super::auditor::give_up(&subscription, error, request),
        _ => {}
    }
    Ok(())
}

pub fn tend_move(key: Key) -> Result {
    let Some(subscription) = xact::transaction(|| Subscription::by_id(key.id))?.map(Rc::new) else { return Ok(()) };
    if let Err(error) = handover::tending::while_following(&subscription) {
        report::warning(&error.during(format!("tending the move of subscription \"{}\"", subscription.name)));
    }
    Ok(())
}

pub fn show_copy_failure(subscription: &Subscription, error: Error, request: u64) {
    let failure = Failure::new(&error);
    let needs_a_person = !error.passes_by_itself();
    let before = subscription.key().with(|entry| {
        entry.status.copy_failed = needs_a_person && !entry.status.copies_early;
        entry.status.failed_for = request;
        std::mem::replace(&mut entry.status.failure, failure)
    });
    if before.text.get() != failure.text.get() {
        report::warning(&error.during(format!("copying for subscription \"{}\"", subscription.name)));
    }
}

pub fn copy_parts(key: Key, leader: i32, lane: copy::Lane, name: String, lsn: u64) -> Result {
    let Some(subscription) = enlist(key, leader, move |entry| &mut entry.copiers[lane.number].pid)? else {
        return Ok(());
    };
    // The process that started this one takes up whatever it leaves, and reports the error if it meets it too.
    let _ = xact::attempt(|| {
        mark_copy(key, lane.number)?;
        if name.is_empty() {
            return copy::indexes::build_all(&subscription);
        }
        let snapshot = Snapshot { name, lsn: stream::Lsn(lsn) };
        let mut reader = Reader::for_copy(&subscription)?.at(&snapshot);
        copy::work(&subscription, &mut reader, &snapshot, lane)
    });
    Ok(())
}

pub fn apply(key: Key, leader: i32, lane: usize, mailbox: u32) -> Result {
    let Some(subscription) = enlist(key, leader, move |entry| &mut entry.turns.pids[lane])? else { return Ok(()) };
    let mailbox =
        Mailbox::attach(mailbox).ok_or_else(|| Error::new(Kind::Reconnect, "the worker's session has ended"))?;
    origins::activate_helper(key, &format!("a{}", lane + 1))?;
    process::show_activity("applying", true);
    parallel::help(&subscription, mailbox)
}
