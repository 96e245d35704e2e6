//! `receiver.switchover`, `unfence` and `switch_back`.
//!
//! All that takes time is done before writers are held back. In the pause come only the last rows and what has changed.
use super::accepted::{self, Accepted};
use super::cutover::{name_left_sequences, require_nothing_parked};
use super::wait::{await_proof, await_stream};
use crate::background::to_end;
use crate::catalog::features;
use crate::catalog::proof::{self, Wanted};
use crate::catalog::subscription::Subscription;
use crate::catalog::{control, prepared, tables};
use crate::database::fence::{self, Fence};
use crate::database::way_back::{self, WayBack};
use crate::database::{self, Finding, LargeObjects, contents, verify};
use crate::error::{Error, Kind, Result};
use crate::pg::libpq::Connection;
use crate::pg::text::literal;
use crate::pg::{hooks, process, report, role, xact};
use crate::publisher::catalog::{PUBLISHED, SCHEMA_VERSION};
use crate::publisher::{Publisher, position};
use crate::schema::create::Within;
use crate::schema::poll::archive;
use crate::schema::{Ddl, sequences};
use crate::sqlstate;
use crate::{failpoint, retry};
use plan::features::Feature;
use std::cell::RefCell;
use std::rc::Rc;
use std::time::{Duration, Instant};
use stream::Lsn;

const UNCHANGED: &str = "The publisher takes writes, and the stream goes on.";

/// A statement that the fence holds back may have locked what the pause has to read, and no server sees that cycle.
const LOCK_WAIT: Duration = Duration::from_millis(200);

/// What is left to do on the publisher at the commit.
#[derive(Default)]
struct AtCommit {
    start_way_back: String,
    silence_triggers: Vec<String>,
}

/// What has been done while writers were held back.
struct Pause {
    end: Lsn,
    left: Vec<Finding>,
    synced: sequences::Synced,
}

#[derive(Clone, Copy)]
pub struct Request<'a> {
    pub subscription: &'a Subscription,
    pub deadline: Option<Instant>,
    pub way_back: Option<&'a str>,
    pub allows_differences: bool,
    pub accepted: &'a Accepted,
}

fn timed_out(obstacle: &str) -> Error {
    Error::coded(Kind::Setup, sqlstate::OBJECT_NOT_IN_PREREQUISITE_STATE, format!("switchover timed out: {obstacle}"))
        .hint(format!("{UNCHANGED} Try again, with a longer timeout if need be."))
}

fn claim(server: &Publisher, subscription: &Subscription, deadline: Option<Instant>) -> Result<Fence> {
    let busy = || Error::setup("another switchover of that database is under way", "Wait for it to end.");
    Fence::claim(server, subscription, deadline)?.ok_or_else(busy)
}

pub fn run(request: Request<'_>) -> Result<Lsn> {
    let subscription = request.subscription;
    features::require_compatible(subscription, &[Feature::Switchover])?;
    subscription.require_superuser("switch over")?;
    if !request.allows_differences {
        for table in tables::all(subscription.id)?.iter().filter(|table| table.is_live()) {
            let used = [features::of_table(subscription, &table.remote)?, vec![Feature::Switchover]].concat();
            features::require_compatible(subscription, &used)
                .map_err(|error| error.during(format!("checking table {}", table.remote)))?;
        }
    }
    if xact::keeps_one_snapshot() {
        return Err(Error::setup(
            "a switchover takes snapshots of its own",
            "Call it in a READ COMMITTED transaction.",
        ));
    }
    if fence::is_recorded(subscription)? {
        let hint = format!("To write to the publisher again, call receiver.unfence({}).", literal(&subscription.name));
        return Err(Error::setup(format!("subscription \"{}\" has been switched over", subscription.name), hint));
    }
    request.way_back.map_or(Ok(()), way_back::require_possible)?;
    let server = Publisher::of(subscription)?.until(request.deadline);
    request.catch_up()?;
    position::require_primary(&mut server.sql()?, subscription)?;
    let mut fence = claim(&server, subscription, request.deadline)?;
    fence.require_free()?;
    let key = subscription.key();
    // Whatever is left if this transaction does not commit is for the worker's check to find.
    hooks::at_end(move || {
        control::request_check(key);
    });
    let patience = crate::settings::timeout_until(request.deadline);
    let attempt =
        || role::with_settings(&[("lock_timeout", &patience.to_string())], || request.attempt(&server, &mut fence));
    match xact::subtransaction(attempt) {
        Ok((end, at_commit)) => {
            let fence = Rc::new(RefCell::new(fence));
            let kept = Rc::clone(&fence);
            hooks::before_commit(move || {
                let mut fence = fence.borrow_mut();
                fence.raise(&at_commit.start_way_back)?;
                at_commit.silence_triggers.iter().try_for_each(|sql| fence.connection.query(sql, &[]).map(drop))?;
                failpoint::reach("after_fence_raised")
            });
            hooks::at_end_or_undo(move || drop(kept));
            Ok(end)
        }
        Err(error) => {
            // Its session may be in the middle of a query, and its end lets the writers go on.
            drop(fence);
            if let Err(second) = xact::subtransaction(|| undo(subscription)) {
                report::warning(
                    &second.during("removing the fence, which lets writes pass; the worker goes on trying"),
                );
            }
            Err(if error.code == sqlstate::LOCK_NOT_AVAILABLE || error.kind == Kind::Timeout {
                timed_out(&error.message)
            } else {
                error
            })
        }
    }
}

/// Moves when a published table is rewritten or truncated, which puts it in doubt.
fn files_version(subscription: &Subscription, publisher: &mut Connection) -> Result<String> {
    let sql =
        format!("{PUBLISHED} SELECT sum(relfilenode::bigint) FROM pg_class WHERE oid IN (SELECT oid FROM reached)");
    publisher.one(&sql, &[&subscription.publications])?.value()
}

fn undo(subscription: &Subscription) -> Result {
    let soon = Some(Instant::now() + Duration::from_secs(5));
    let mut fence = claim(&Publisher::of(subscription)?.until(soon), subscription, soon)?;
    way_back::remove(subscription, &mut fence.connection)?;
    fence.lift()
}

impl Request<'_> {
    /// Returns the last position.
    fn attempt(&self, server: &Publisher, fence: &mut Fence) -> Result<(Lsn, AtCommit)> {
        let subscription = self.subscription;
        let mut publisher = server.sql()?;
        publisher.expects_long_commands = true;
        publisher.query("SET TimeZone = 'UTC'", &[])?;
        fence.begin()?;
        let mut way_back = self
            .way_back
            .map(|conninfo| WayBack::begin(subscription, &mut publisher, conninfo, self.deadline))
            .transpose()?;
        let version = publisher.one(SCHEMA_VERSION, &[])?;
        let files = files_version(subscription, &mut publisher)?;
        if !await_proof(subscription, self.deadline)? {
            return Err(timed_out("the subscription has not caught up, or has tables to compare"));
        }
        self.require_same_schema(&mut publisher)?;
        self.require_proof()?;
        way_back.iter_mut().try_for_each(|way_back| way_back.subscribe(subscription, &mut publisher))?;
        if !fence.put_up(&subscription.publications, subscription.brings_all(), self.deadline)? {
            let sql = "SELECT '; prepared there: ' || string_agg(quote_literal(gid), ', ' ORDER BY prepared) FROM pg_prepared_xacts
                WHERE database = current_database()";
            let prepared = publisher.one(sql, &[])?;
            return Err(timed_out(&format!("a transaction on the publisher keeps a table locked{}", prepared.text())));
        }
        let mut large_objects = LargeObjects::default();
        self.bring_unstreamed(&mut publisher, &mut large_objects)?;
        sequences::sync(subscription, &mut publisher)?;
        self.drain(&mut publisher)?;
        way_back.iter_mut().try_for_each(WayBack::advance)?;

        publisher.retries_locks = false;
        publisher.query(&format!("SET lock_timeout = {}", LOCK_WAIT.as_millis()), &[])?;
        let Pause { end, left, synced } = loop {
            match self.pause(fence, &mut publisher, version.text(), &mut large_objects) {
                Err(error) if error.kind == Kind::Publisher && error.code == sqlstate::LOCK_NOT_AVAILABLE => {
                    publisher.query("ROLLBACK", &[]).and_then(|_| fence.release())?;
                    if self.deadline.is_some_and(|deadline| Instant::now() + 4 * LOCK_WAIT >= deadline) {
                        return Err(timed_out("REFRESH, TRUNCATE or ALTER keeps locking a relation on the publisher"));
                    }
                    process::nap(3 * LOCK_WAIT);
                }
                pause => break pause?,
            }
        };
        self.await_position(end)?;
        if files_version(subscription, &mut publisher)? != files
            || !proof::due(subscription, Wanted::Awaited, 1)?.is_empty()
        {
            self.catch_up()?;
        }
        require_nothing_parked(subscription)?;
        self.require_proof()?;
        if let Some(gids) = prepared::listing(subscription.key())? {
            return Err(Error::setup(
                format!("transactions are still prepared on the publisher, and here: {gids}"),
                format!("{UNCHANGED} Commit them or roll them back there, and try again."),
            ));
        }
        if let Some(table) = tables::unready(subscription.id)?.first() {
            return Err(Error::setup(
                format!("table {} has to be copied again", table.remote),
                format!("{UNCHANGED} Try again."),
            ));
        }
        way_back.iter_mut().try_for_each(WayBack::advance)?;
        database::warn_of(&left);
        name_left_sequences(subscription, &synced.left, end)?;
        database::hand_over(subscription)?;
        fence::record(subscription, end, way_back.is_some())?;
        subscription.set_started(false)?;
        let Some(way_back) = way_back else { return Ok((end, AtCommit::default())) };
        let silence_triggers = way_back::silencing_statements(subscription)?;
        Ok((end, AtCommit { start_way_back: way_back.start_statement(), silence_triggers }))
    }

    fn pause(
        &self,
        fence: &mut Fence,
        publisher: &mut Connection,
        version: &str,
        large_objects: &mut LargeObjects,
    ) -> Result<Pause> {
        if let Some(writers) = fence.hold(self.deadline)? {
            return Err(timed_out(&format!("transactions on the publisher have not ended: {writers}")));
        }
        failpoint::reach("while_fenced")?;
        let end = to_end(position::after_visible_commits(publisher))?;
        if publisher.one(SCHEMA_VERSION, &[])?.text() != version {
            return Err(Error::setup(
                "the publisher's schema has changed during the switchover",
                format!("{UNCHANGED} Call receiver.sync_schema, and try again."),
            ));
        }
        let left = self.bring_unstreamed(publisher, large_objects)?;
        Ok(Pause { end, left, synced: sequences::sync(self.subscription, publisher)? })
    }

    fn catch_up(&self) -> Result {
        if !await_stream(self.subscription, None, self.deadline)? {
            return Err(timed_out("the subscription has not caught up"));
        }
        require_nothing_parked(self.subscription)
    }

    fn drain(&self, publisher: &mut Connection) -> Result {
        self.await_position(to_end(position::after_visible_commits(publisher))?)
    }

    fn await_position(&self, lsn: Lsn) -> Result {
        let has_arrived = || Ok((self.subscription.key().with(|entry| entry.status.applied_lsn) >= lsn).then_some(()));
        process::poll(self.deadline, has_arrived)?.ok_or_else(|| timed_out("the subscription has not caught up"))
    }

    fn require_same_schema(&self, publisher: &mut Connection) -> Result {
        let subscription = self.subscription;
        archive::complaint(&archive::kept(subscription, publisher)?).map_or(Ok(()), Err)?;
        let mut findings = Vec::new();
        if subscription.brings_all() {
            let ddl = Ddl { subscription, lsn: subscription.key().with(|entry| entry.status.applied_lsn) };
            findings.extend(database::bring_roles(ddl, publisher)?.into_iter().filter(|finding| finding.is_excused));
        }
        match database::require_readable(publisher) {
            Err(error) if self.allows_differences => report::warning(&error),
            readable => {
                readable.map_err(|error| {
                    error.hint("To switch over with the schemas not compared, add allow_differences => true.")
                })?;
                findings.extend(verify::findings_before_switchover(subscription, self.deadline)?);
            }
        }
        self.tolerate(&findings)?;
        database::warn_of(&findings);
        Ok(())
    }

    fn tolerate(&self, findings: &[Finding]) -> Result {
        if self.allows_differences {
            return Ok(());
        }
        self.accepted.require_none(findings, &format!("{UNCHANGED} Call receiver.sync_schema, and try again."))
    }

    fn require_proof(&self) -> Result {
        if self.allows_differences {
            return Ok(());
        }
        self.accepted
            .require_none(&accepted::unproven(self.subscription)?, &format!("{UNCHANGED} {}", accepted::REPAIR))
    }

    /// Returns what it was allowed to leave.
    fn bring_unstreamed(&self, publisher: &mut Connection, large_objects: &mut LargeObjects) -> Result<Vec<Finding>> {
        let ddl = Ddl {
            subscription: self.subscription,
            lsn: self.subscription.key().with(|entry| entry.status.applied_lsn),
        };
        let mut left = loop {
            match contents::bring(ddl, publisher, contents::Which::All, Within::ThisTransaction) {
                Err(error)
                    if retry::was_rewritten(&error)
                        && self.deadline.is_none_or(|deadline| Instant::now() < deadline) => {}
                left => break left?,
            };
        };
        left.extend(large_objects.bring(ddl, publisher, Within::ThisTransaction)?);
        self.tolerate(&left).map(|()| left)
    }
}

pub fn unfence(subscription: &Subscription) -> Result {
    subscription.require_catalog("lift a fence")?;
    fence::record_lifted(subscription)?;
    let subscription = subscription.clone();
    let definer = role::current();
    // What is done on the publisher cannot be rolled back.
    hooks::before_commit(move || {
        let soon = Some(Instant::now() + crate::settings::timeout());
        role::run_as(definer, || claim(&Publisher::of(&subscription)?, &subscription, soon)?.lift())
    });
    Ok(())
}

/// Nothing of it is in this transaction but the record.
pub fn switch_back(subscription: &Subscription, deadline: Option<Instant>) -> Result {
    subscription.require_superuser("switch back")?;
    if !fence::has_had_way_back(subscription)? {
        let message = format!("subscription \"{}\" has no way back", subscription.name);
        return Err(Error::setup(
            message,
            "To give up what has been written here, and go on with the publisher, call receiver.unfence.",
        ));
    }
    let mut old = claim(&Publisher::of(subscription)?.until(deadline), subscription, deadline)?;
    let server = Publisher::loopback()?;
    let mut here = claim(&server, subscription, deadline)?;
    here.require_free()?;
    let late = |obstacle: &str| {
        Error::coded(
            Kind::Setup,
            sqlstate::OBJECT_NOT_IN_PREREQUISITE_STATE,
            format!("switch_back timed out: {obstacle}"),
        )
        .hint("Nothing has been changed. Try again.")
    };
    let mut fence_here = || {
        let mut watcher = server.sql()?;
        here.begin()?;
        if !here.put_up(&Vec::new(), true, deadline)? || !way_back::drain(subscription, &mut watcher, deadline)? {
            return Err(late("a table is locked here, or the old server has not caught up"));
        }
        here.hold(deadline)?
            .map_or(Ok(()), |writers| Err(late(&format!("transactions here have not ended: {writers}"))))?;
        if !way_back::drain(subscription, &mut watcher, deadline)? {
            return Err(late("the old server has not caught up"));
        }
        way_back::return_sequences(&mut Publisher::of(subscription)?.until(deadline).sql()?)?;
        here.raise("")
    };
    if let Err(error) = xact::subtransaction(&mut fence_here) {
        drop(here);
        claim(&server, subscription, Some(Instant::now() + crate::settings::timeout()))?.lift()?;
        return Err(error);
    }
    let finish = format!(
        "This database is fenced, and the old server has all its rows. Call receiver.unfence({}).",
        literal(&subscription.name)
    );
    old.lower().map_err(|error| error.hint(finish))?;
    way_back::remove(subscription, &mut old.connection)?;
    old.remove()?;
    fence::record_lifted(subscription)
}
