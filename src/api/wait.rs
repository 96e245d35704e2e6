//! `receiver.wait`.
use crate::catalog::control;
use crate::catalog::registry::{Entry, State};
use crate::catalog::subscription::Subscription;
use crate::database;
use crate::error::{Error, Kind, Result};
use crate::pg::{process, report, spi, xact};
use crate::publisher::position;
use std::time::{Duration, Instant};
use stream::Lsn;

const NOTICE_EVERY: Duration = Duration::from_secs(2);

pub fn wait(subscription: &Subscription, lsn: Option<Lsn>, deadline: Option<Instant>) -> Result<bool> {
    let has_arrived = await_stream(subscription, lsn, deadline)?;
    if has_arrived {
        database::warn_of(&database::left_out(subscription.id)?);
    }
    Ok(has_arrived)
}

pub(super) fn await_stream(subscription: &Subscription, lsn: Option<Lsn>, deadline: Option<Instant>) -> Result<bool> {
    let key = subscription.key();
    let is_uncommitted = spi::one("SELECT xmin FROM receiver.started WHERE subscription = $1::integer", &[&key.id])?
        .value()
        .is_ok_and(xact::is_current);
    if is_uncommitted {
        return Err(Error::setup(
            "a subscription starts when the transaction that started it commits",
            "Commit first, then wait. In psql -c, give each call its own -c.",
        ));
    }
    let mut target = lsn;
    let mut request = None;
    let mut asked_at = None::<Instant>;
    let mut noticed_at = Instant::now();
    let sees_rows = super::caller_sees_rows()?;
    let last_error = |entry: &Entry| entry.status.failure.shown(sees_rows);
    let is_due = || {
        let sql = "SELECT FROM receiver.objects_due WHERE subscription = $1::integer LIMIT 1";
        let is_asked = key.with(|entry| entry.requests.syncs > entry.status.synced_for);
        Ok::<_, Error>(is_asked || !xact::with_fresh_snapshot(|| spi::read(sql, &[&key.id]))?.is_empty())
    };
    let outcome = process::poll(deadline, || {
        let entry = key.with(|entry| *entry);
        // The check that is requested has to be later than the target, so that it finds every table before it.
        if target.is_none()
            && asked_at.is_none_or(|at| at.elapsed() >= Duration::from_millis(250))
            && entry.requests.wanted
        {
            asked_at = Some(Instant::now());
            target = position::end(subscription, deadline).map(Some).or_else(|error| {
                if error.passes_by_itself() && error.kind != Kind::Local { Ok(None) } else { Err(error) }
            })?;
            request = None;
        }
        let asked = &mut request;
        let request = match *asked {
            Some(number) if entry.requests.checks >= number => number,
            _ => *asked.insert(control::request_check(key)),
        };
        let has_checked = lsn.is_some() || entry.status.checked_for >= request;
        if entry.worker.running
            && entry.status.settled
            && !entry.status.standby_failed
            && has_checked
            && target.is_some_and(|target| entry.status.applied_lsn >= target)
        {
            if !is_due()? {
                return Ok(Some(()));
            }
            // The worker has yet to notice, and does at its next check.
            if entry.status.checked_for >= request {
                *asked = None;
            }
        }
        if !entry.worker.running && !Subscription::named(&subscription.name)?.started {
            let stopped = Error::setup(
                format!("subscription \"{}\" is stopped", subscription.name),
                "Start it with receiver.start.",
            );
            let last = entry.status.failure.without_rows.get();
            return Err(last.into_iter().fold(stopped, |error, last| error.detail(format!("Its last error: {last}"))));
        }
        if (entry.status.shown_state() == State::Failed || entry.status.check_failed && !has_checked)
            && entry.status.failed_for >= request
        {
            let cause = last_error(&entry).unwrap_or_default();
            return Err(Error::new(Kind::Setup, format!("subscription \"{}\" has failed: {cause}", subscription.name)));
        }
        if noticed_at.elapsed() >= NOTICE_EVERY {
            noticed_at = Instant::now();
            tell_progress(subscription, target, last_error(&entry))?;
        }
        Ok(None)
    })?;
    Ok(outcome.is_some())
}

fn tell_progress(subscription: &Subscription, target: Option<Lsn>, error: Option<String>) -> Result {
    let sql = "SELECT concat_ws('; ',
            concat_ws(': ', state, CASE WHEN last_error LIKE 'waiting for %' AND state NOT IN ('retrying', 'failed') THEN last_error
                                        WHEN state IN ('retrying', 'failed') THEN split_part($3, E'\\n', 1) END),
            (SELECT count(*) FILTER (WHERE t.state IN ('ready', 'catching_up')) || ' of ' || count(*) || ' tables copied'
             FROM receiver.tables t WHERE subscription = name HAVING bool_or(t.state <> 'ready')),
            (SELECT string_agg(CASE t.state WHEN 'indexing' THEN 'indexing ' || local_table
                               ELSE format('%s: %s rows, %s%%, %s left', local_table, rows_copied, percent, coalesce(eta::text, 'unknown time')) END, '; ')
             FROM receiver.tables t WHERE subscription = name AND t.state IN ('copying', 'indexing')),
            CASE WHEN $2::pg_lsn > applied_lsn THEN pg_size_pretty($2::pg_lsn - applied_lsn) || ' of log to go' END)
        FROM receiver.status WHERE name = $1";
    report::notice(spi::one(sql, &[&subscription.name, &target, &error])?.text());
    Ok(())
}
