//! `receiver.wait`.
use crate::catalog::control;
use crate::catalog::proof::{self, Wanted};
use crate::catalog::registry::{Entry, State};
use crate::catalog::subscription::Subscription;
use crate::database::{self, Finding};
use crate::error::{Error, Kind, Result};
use crate::pg::{horizon, process, report, role, spi, xact};
use crate::publisher::position;
use std::time::{Duration, Instant};
use stream::Lsn;

pub const REPAIR: &str = "receiver.verify counts the rows, and receiver.repair gives them up for the publisher's.";

const NOTICE_EVERY: Duration = Duration::from_secs(2);

pub fn wait(subscription: &Subscription, lsn: Option<Lsn>, deadline: Option<Instant>) -> Result<bool> {
    // Otherwise nothing that is copied meanwhile could be frozen, nor any dead row removed.
    let lets_vacuum_pass =
        horizon::statement_only_calls(spi::one("SELECT 'receiver.wait'::regproc::oid", &[])?.value()?);
    let has_arrived =
        Waiter { lets_vacuum_pass, ..Waiter::new(subscription, lsn, deadline)? }.until_settled(Wanted::Awaited)?;
    if has_arrived {
        database::warn_of(&database::left_out(subscription.id)?);
    }
    if has_arrived && lsn.is_none() {
        let unproven = unproven(subscription)?;
        if !unproven.is_empty() {
            let message = format!("these are not known to equal the publisher's:\n{}", database::listing(&unproven));
            report::warning(&Error::setup(message, REPAIR));
        }
    }
    Ok(has_arrived)
}

/// It also waits for all that a check of the publisher then finds to do. False on timeout.
pub fn await_stream(subscription: &Subscription, deadline: Option<Instant>) -> Result<bool> {
    Waiter::new(subscription, None, deadline)?.until_settled(Wanted::Awaited)
}

/// As `await_stream`, and the tables that were found to differ are compared again.
pub fn await_proof(subscription: &Subscription, deadline: Option<Instant>) -> Result<bool> {
    Waiter::new(subscription, None, deadline)?.until_settled(Wanted::AwaitedOrDiffering)
}

/// The tables that are doubted or differ.
pub fn unproven(subscription: &Subscription) -> Result<Vec<Finding>> {
    let finding = |table: proof::Unproven| {
        Finding::new(
            "table",
            table.table,
            format!("{}: {}", if table.differs { "differs" } else { "doubted" }, table.why),
        )
    };
    Ok(proof::unproven(subscription)?.into_iter().map(finding).collect())
}

/// Errors can quote rows, which are not for every role that may call one of our functions.
pub fn caller_sees_rows() -> Result<bool> {
    role::run_as(role::caller(), || Ok(spi::one("SELECT receiver.sees_rows()", &[])?.flag()))
}

struct Waiter<'a> {
    subscription: &'a Subscription,
    deadline: Option<Instant>,
    /// The caller has named the position, and cares for nothing after it.
    is_for_position: bool,
    target: Option<Lsn>,
    /// The check that is awaited. A failure that is older says nothing.
    request: u64,
    sees_rows: bool,
    lets_vacuum_pass: bool,
    noticed_at: Instant,
}

impl<'a> Waiter<'a> {
    fn new(subscription: &'a Subscription, lsn: Option<Lsn>, deadline: Option<Instant>) -> Result<Waiter<'a>> {
        let started =
            spi::one("SELECT xmin FROM receiver.started WHERE subscription = $1::integer", &[&subscription.id])?;
        if started.value().is_ok_and(xact::is_current) {
            return Err(Error::setup(
                "a subscription starts when the transaction that started it commits",
                "Commit first, then wait. In psql -c, give each call its own -c.",
            ));
        }
        let sees_rows = caller_sees_rows()?;
        Ok(Waiter {
            subscription,
            deadline,
            is_for_position: lsn.is_some(),
            target: lsn,
            request: 0,
            sees_rows,
            lets_vacuum_pass: false,
            noticed_at: Instant::now(),
        })
    }

    fn until_settled(mut self, wanted: Wanted) -> Result<bool> {
        let is_settled = self.until_arrival()? && self.until_objects()?;
        Ok(is_settled && (self.is_for_position || self.until_counted()? && self.until_compared(wanted)?))
    }

    fn until_arrival(&mut self) -> Result<bool> {
        let mut asked_at = None::<Instant>;
        self.until(|waiter, entry| {
            // The check that is requested has to be later than the target, so that it finds every table before it.
            if waiter.target.is_none()
                && asked_at.is_none_or(|at| at.elapsed() >= Duration::from_millis(250))
                && entry.requests.wanted
            {
                asked_at = Some(Instant::now());
                waiter.target = position::end(waiter.subscription, waiter.deadline).map(Some).or_else(|error| {
                    if error.passes_by_itself() && error.kind != Kind::Local { Ok(None) } else { Err(error) }
                })?;
                waiter.request_check();
            } else if waiter.request == 0 || entry.requests.checks < waiter.request {
                waiter.request_check();
            }
            Ok(waiter.has_checked(entry) && waiter.target.is_some_and(|target| entry.status.applied_lsn >= target))
        })
    }

    /// Only for those that are due by now, since the publisher's migrations may never pause.
    fn until_objects(&mut self) -> Result<bool> {
        let key = self.subscription.key();
        let sql = "SELECT id FROM receiver.objects_due WHERE subscription = $1::integer AND id <= coalesce($2::bigint, id) ORDER BY id DESC LIMIT 1";
        let latest =
            |up_to: Option<i64>| crate::row::first(spi::latest(sql, &[&key.id, &up_to])?).value::<Option<i64>>();
        let last = latest(None)?;
        let asked = key.with(|entry| {
            entry.requests.row_syncs += u64::from(entry.status.has_compared_tables && !self.is_for_position);
            entry.requests
        });
        let row_syncs = if self.is_for_position { 0 } else { asked.row_syncs };
        let mut has_told_worker = false;
        self.until(|waiter, entry| {
            let is_due = entry.status.synced_for < asked.syncs
                || entry.status.rows_synced_for < row_syncs
                || last.is_some() && latest(last)?.is_some();
            if is_due && !std::mem::replace(&mut has_told_worker, true) {
                waiter.request_check();
            }
            Ok(!is_due)
        })
    }

    fn until_counted(&mut self) -> Result<bool> {
        self.until(|waiter, entry| {
            let is_counted = waiter.target.is_none_or(|target| entry.status.counted_lsn >= target);
            if !is_counted {
                waiter.subscription.key().with(|entry| entry.requests.stores_counts = true);
                process::wake(entry.worker.pid);
            }
            Ok(is_counted)
        })
    }

    fn until_compared(&mut self, wanted: Wanted) -> Result<bool> {
        if !self.subscription.reads_catalog() || proof::due(self.subscription, wanted, 1)?.is_empty() {
            return Ok(true);
        }
        let request = self.subscription.key().with(|entry| {
            entry.requests.audits += 1;
            if wanted == Wanted::AwaitedOrDiffering {
                entry.requests.audits_of_differing = entry.requests.audits;
            }
            entry.requests.audits
        });
        process::wake(self.subscription.key().with(|entry| entry.worker.pid));
        self.until(|_, entry| Ok(entry.status.audited_for >= request))
    }

    fn request_check(&mut self) {
        self.request = control::request_check(self.subscription.key());
    }

    fn has_checked(&self, entry: &Entry) -> bool {
        self.is_for_position || entry.status.checked_for >= self.request
    }

    /// Until `holds`, with every table ready. It fails if the subscription does, and tells how far it is meanwhile.
    fn until(&mut self, mut holds: impl FnMut(&mut Self, &Entry) -> Result<bool>) -> Result<bool> {
        let subscription = self.subscription;
        let (deadline, lets_vacuum_pass) = (self.deadline, self.lets_vacuum_pass);
        let rest = |time: Duration| {
            let rest = || _ = process::wait(None, time);
            if lets_vacuum_pass { horizon::without_holding_back(rest) } else { rest() }
        };
        let ask = || {
            let entry = subscription.key().with(|entry| {
                entry.queue.needed_at = xact::now();
                if !self.is_for_position {
                    entry.requests.awaited_at = xact::now();
                }
                *entry
            });
            if holds(self, &entry)? && entry.worker.running && entry.status.settled && !entry.status.standby_failed {
                return Ok(Some(()));
            }
            self.require_well(&entry)?;
            if self.noticed_at.elapsed() >= NOTICE_EVERY {
                self.noticed_at = Instant::now();
                self.tell_progress(&entry)?;
            }
            Ok(None)
        };
        Ok(process::poll_resting(deadline, ask, rest)?.is_some())
    }

    fn require_well(&self, entry: &Entry) -> Result {
        let name = &self.subscription.name;
        let status = &entry.status;
        if !entry.worker.running && !Subscription::named(name)?.started {
            let stopped = Error::setup(format!("subscription \"{name}\" is stopped"), "Start it with receiver.start.");
            let last = status.failure.without_rows.get();
            return Err(last.into_iter().fold(stopped, |error, last| error.detail(format!("Its last error: {last}"))));
        }
        if (status.shown_state() == State::Failed || status.check_failed && !self.has_checked(entry))
            && status.failed_for >= self.request
        {
            let cause = status.failure.shown(self.sees_rows).unwrap_or_default();
            return Err(Error::new(Kind::Setup, format!("subscription \"{name}\" has failed: {cause}")));
        }
        Ok(())
    }

    fn tell_progress(&self, entry: &Entry) -> Result {
        let sql = "SELECT concat_ws('; ',
                concat_ws(': ', state, CASE WHEN last_error LIKE 'waiting for %' AND state NOT IN ('retrying', 'failed') THEN last_error
                                            WHEN state IN ('retrying', 'failed') THEN split_part($3, E'\\n', 1) END),
                $4,
                (SELECT query FROM pg_stat_get_activity($5::integer) WHERE query !~ '^(copying|indexing) table'),
                (SELECT count(*) FILTER (WHERE t.state IN ('ready', 'catching_up')) || ' of ' || count(*) || ' tables copied'
                 FROM receiver.tables t WHERE subscription = name AND t.state <> 'unpublished' HAVING bool_or(t.state <> 'ready')),
                (SELECT string_agg(CASE t.state WHEN 'indexing' THEN 'indexing ' || local_table
                                   ELSE format('%s: %s rows, %s%%, %s left', local_table, rows_copied, percent, coalesce(t.eta::text, 'unknown time')) END, '; ')
                 FROM receiver.tables t WHERE subscription = name AND t.state IN ('copying', 'indexing')),
                CASE WHEN $2::pg_lsn > applied_lsn THEN pg_size_pretty($2::pg_lsn - applied_lsn) || ' of log to go' END)
            FROM receiver.status WHERE name = $1";
        let error = entry.status.failure.shown(self.sees_rows);
        let step = entry.status.step.map(|step| step.description());
        spi::execute("SELECT pg_stat_clear_snapshot()", &[])?;
        report::notice(
            spi::one(sql, &[&self.subscription.name, &self.target, &error, &step, &entry.copiers[0].pid])?.text(),
        );
        Ok(())
    }
}
