//! A subscription's worker: one session after another, with a pause after each that fails.
use super::session::{self, Memory};
use super::{Outcome, resting, tender};
use crate::catalog::moves::Move;
use crate::catalog::registry::{Failure, Key, State};
use crate::catalog::subscription::Subscription;
use crate::catalog::{control, extension, history, origins, prepared, progress, proof, sweep};
use crate::error::{Error, Kind, Result};
use crate::pg::shared::Text;
use crate::pg::{hooks, origin, process, report, spi, xact};
use crate::retry::{self, Backoff};
use std::rc::Rc;
use std::time::{Duration, Instant};
use stream::Lsn;

/// A session that lasts this long resets the back-off.
const STEADY: Duration = Duration::from_secs(30);

pub fn run(key: Key) -> Result<Outcome> {
    control::dismiss(key, |entry| entry.copier_pids().into_iter().chain(entry.turns.pids).collect())?;
    let mut backoff = Backoff::default();
    while let Some(mismatch) = xact::transaction(extension::mismatch)? {
        let all = xact::transaction(extension::subscriptions)?;
        let Some(listed) = all.iter().find(|listed| listed.id == key.id && listed.started) else {
            return Ok(Outcome::Rests);
        };
        pause_after(&mismatch, key, &listed.name, key.with(|entry| entry.requests.checks), &mut backoff);
    }
    let load = || if extension::is_installed()? { Subscription::by_id(key.id) } else { Ok(None) };
    let Some(subscription) = xact::transaction(load)? else {
        prepared::give_up_all(key, "the subscription has been removed")?;
        return xact::transaction(|| sweep::subscription(key)).map(|()| Outcome::Gone);
    };
    key.with(|entry| entry.queue.is_clone = subscription.brings_all());
    xact::transaction(|| settle_predecessor(&subscription))?;
    let subscription = Rc::new(subscription);
    if !subscription.started || !xact::transaction(|| Move::of(&subscription))?.is_following() {
        xact::flush();
        return tender::run(&subscription).map(|()| Outcome::Rests);
    }
    xact::transaction(|| proof::doubt_unlogged(key.id))?;
    key.with(|entry| entry.worker.running = true);
    resting::store_at_exit(key);
    hooks::run_actions_at_prepare();
    let mut memory = Memory::default();
    while !process::is_retiring() {
        process::reload_settings();
        let began = Instant::now();
        let (request, before) = key.with(|entry| (entry.requests.checks, entry.status.counts.transactions));
        let Err(error) = xact::attempt(|| session::run(&subscription, &mut memory));
        key.with(|entry| entry.disconnect());
        control::dismiss(key, |entry| entry.turns.pids.to_vec())?;
        origin::deactivate();
        if retry::was_locked_out(&error) {
            // Such a wait is too brief for a monitor to see.
            prepared::give_up_all(key, "a schema change could not get its lock")?;
        }
        if began.elapsed() >= STEADY || key.with(|entry| entry.status.counts.transactions) > before {
            backoff.reset();
        }
        let error = retry::advise(error);
        memory.failure = (error.kind == Kind::Local).then(|| error.clone());
        proof::note_failure(&error)?;
        let end = key.with(|entry| entry.status.applied_lsn);
        let reason = retry::end_reason(&error);
        if let Err(second) = xact::transaction(|| history::close_session(key.id, end, reason, Some(&error))) {
            report::log(format!("could not record the end of a session: {}", second.message));
        }
        if retry::needs_text(&error) && std::mem::take(&mut memory.wire.binary)
            || error.kind == Kind::NeedsCommitted && std::mem::take(&mut memory.wire.streams)
        {
            continue;
        }
        if error.kind == Kind::Reconnect && process::is_retiring()
            || xact::transaction(|| subscription.require_same_trust()).is_err()
        {
            break;
        }
        pause_after(&error, key, &subscription.name, request, &mut backoff);
        if retry::needs_new_process(&error) {
            break;
        }
    }
    Ok(Outcome::Again)
}

/// Records what the last worker had no time to.
fn settle_predecessor(subscription: &Subscription) -> Result {
    let key = subscription.key();
    let stored = origins::position(subscription.key())?;
    let position = match progress::load(key.id)? {
        Some(progress) if stored == Lsn::NONE => progress.resting_lsn,
        _ => stored,
    };
    let position = progress::to_start_from(position).unwrap_or_default();
    let time_zone = Text::new(spi::one("SELECT current_setting('TimeZone')", &[])?.text());
    let reason = key.with(|entry| {
        entry.worker.time_zone = time_zone;
        entry.status.set_applied(position);
        entry.status.flushed_lsn = position;
        entry.status.queue_depth = 0;
        entry.worker.exit_reason
    });
    let reason = reason.get().map(|reason| if subscription.started { reason } else { "stopped".into() });
    history::close_session(key.id, position, reason.as_deref().unwrap_or("server_restart"), None)?;
    if subscription.started || stored.known().is_none() { Ok(()) } else { progress::rest_at(key.id, stored) }
}

/// Shows the error, and waits until the next attempt is due or asked for.
fn pause_after(error: &Error, key: Key, name: &str, request: u64, backoff: &mut Backoff) {
    let state = if error.passes_by_itself() { State::Retrying } else { State::Failed };
    let failure = Failure::new(error);
    key.with(|entry| entry.status.fail(state, failure, request));
    process::show_activity(state.name(), false);
    process::report_statistics(true);
    if backoff.is_news(error) {
        let mut logged = error.clone();
        logged.message = format!("subscription \"{name}\" is {}: {}", state.name(), error.message);
        report::warning(&logged);
    }
    let deadline = Instant::now() + backoff.next_pause();
    while Instant::now() < deadline && key.with(|entry| entry.requests.checks) == request {
        process::wait(None, deadline.saturating_duration_since(Instant::now()));
    }
}
