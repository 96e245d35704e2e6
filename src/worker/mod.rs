//! The background processes. Each is crash-only: whenever it ends, the next starts from what is on disk.
mod auditor;
mod catchup;
mod check;
mod discovery;
mod helpers;
mod history;
mod launcher;
mod monitor;
mod queue;
mod receiver;
mod resting;
mod session;
mod standbys;
mod start;
mod tender;
mod upkeep;
mod walsender;

use crate::catalog::prepared;
use crate::catalog::registry::{Failure, Key, State};
use crate::copy::Lane;
use crate::error::Result;
use crate::orders::{Orders, Task};
use crate::pg::shared::Text;
use crate::pg::{process, role, text, version, xact};
use crate::settings;

pub fn main(orders: &str) -> Result {
    let Orders { key, leader, task } = Orders::parse(orders)?;
    if let Task::Launch = task {
        return launcher::run();
    }
    process::connect(Some(key.database));
    xact::transaction(|| {
        pin_settings();
        Ok(())
    })?;
    match task {
        Task::Launch => Ok(()),
        Task::Discover => serve(key, discovery::run),
        Task::Receive => serve(key, receiver::run),
        Task::Copy => helpers::copy_late(key, leader),
        Task::Objects => helpers::bring_objects(key, leader),
        Task::Audit => helpers::audit(key, leader),
        Task::Tend => helpers::tend_move(key),
        Task::Monitor => monitor::run(key, leader),
        Task::RollBack => prepared::give_up_all(key, "the subscription was being removed"),
        Task::Parts(number, of, name, lsn) => {
            helpers::copy_parts(key, leader, Lane { number, of, is_sweeping: false }, name, lsn)
        }
        Task::Apply(lane, mailbox) => helpers::apply(key, leader, lane, mailbox),
    }
}

fn pin_settings() {
    let encoding = text::encoding_name();
    let own = [
        ("session_replication_role", "replica"),
        ("synchronous_commit", "off"),
        ("check_function_bodies", "off"),
        ("client_encoding", encoding.as_str()),
        ("client_min_messages", "error"),
    ];
    let newer = (version::MAJOR >= 17).then_some(("transaction_timeout", "0"));
    settings::VALUE_FORMATS
        .into_iter()
        .chain(settings::UNATTENDED)
        .chain(own)
        .chain(newer)
        .for_each(|(name, value)| role::pin_setting(name, value));
}

/// What is left of an entry when its process has done its work.
enum Outcome {
    /// The subscription is stopped.
    Rests,
    /// There is no such subscription, or this was a discovery.
    Gone,
    /// Another process should take over.
    Again,
}

/// Runs `work` as the one process of an entry.
fn serve(key: Key, work: fn(Key) -> Result<Outcome>) -> Result {
    let claim = key.with(|entry| {
        (entry.requests.wanted && entry.worker.pid == 0 && entry.requests.suspended_by == 0).then(|| {
            entry.worker.pid = process::pid();
            entry.worker.is_exiting = false;
            entry.queue.started_at = xact::now();
            entry.queue.waits_since = None;
            entry.requests.generation
        })
    });
    let Some(generation) = claim else { return Ok(()) };
    let exited = Failure::new(&crate::error::Error::setup(
        "the worker was terminated, and is being started again",
        "To keep it stopped, use receiver.stop.",
    ));
    let restarted = Text::new("restarted");
    let terminated = Text::new("terminated");
    process::at_exit(move || {
        key.with(|entry| {
            let is_unexpected = entry.requests.wanted && entry.requests.generation == generation;
            entry.worker.exit_reason = if is_unexpected { terminated } else { restarted };
            if is_unexpected && entry.worker.running {
                entry.status.state = State::Retrying;
                entry.status.failure = Failure { at: xact::now(), ..exited };
            }
            entry.disconnect();
            entry.worker.pid = 0;
            entry.worker.running = false;
            entry.copier_pids().into_iter().chain(entry.turns.pids).for_each(process::terminate);
        })
    });
    let outcome = work(key).inspect_err(|error| {
        let failure = Failure::new(error);
        key.with(|entry| {
            entry.worker.running = false;
            entry.status.fail(State::Failed, failure, entry.requests.checks);
        })
    })?;
    key.with(|entry| match outcome {
        _ if entry.requests.generation != generation => {}
        Outcome::Rests => entry.requests.wanted = false,
        Outcome::Gone => *entry = Default::default(),
        Outcome::Again => entry.worker.running = false,
    });
    Ok(())
}
