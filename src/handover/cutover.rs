//! The steps that only `receiver.cutover` takes.
use super::obstacles::{self, Cause};
use super::preparation::{bring_compared, ddl};
use super::{Run, late};
use crate::background::to_end;
use crate::catalog::subscription::Subscription;
use crate::catalog::{history, prepared, tables};
use crate::database::contents::Which;
use crate::database::{Finding, LargeObjects};
use crate::error::{Error, Result};
use crate::pg::libpq::Connection;
use crate::pg::{process, report, spi, xact};
use crate::publisher::catalog::PUBLISHED;
use crate::publisher::position;
use crate::row::{Json, record, records};
use crate::schema::create::Within;
use crate::schema::poll::archive;
use crate::schema::sequences;
use crate::sqlstate;
use crate::wait::{await_proof, await_stream};
use std::collections::HashMap;
use std::rc::Rc;
use std::time::{Duration, Instant};
use stream::Lsn;

/// Writes have ended if none is under way and none commits for this long.
const QUIET: Duration = Duration::from_millis(250);

impl Run {
    pub(super) fn await_quiet(&mut self) -> Result {
        let subscription = &Rc::clone(&self.subscription);
        let deadline = self.request.deadline;
        subscription.require_catalog("cut over")?;
        obstacles::parked(subscription)?.map_or(Ok(()), Err)?;
        let mut publisher = self.slow_connection()?;
        position::require_primary(&mut publisher, subscription)?;
        let writers = format!(
        "{PUBLISHED} SELECT string_agg(DISTINCT coalesce('process ' || pid, 'a prepared transaction'), ', ') FROM pg_locks l
         WHERE database = (SELECT oid FROM pg_database WHERE datname = current_database()) AND mode IN ('RowExclusiveLock', 'AccessExclusiveLock')
           AND relation IN (SELECT oid FROM published UNION ALL SELECT t.relid FROM published, pg_partition_tree(oid) t)"
    );
        let applied = || subscription.key().with(|entry| entry.status.counts.transactions);
        let mut obstacle = String::from("the subscription has not caught up");
        while deadline.is_none_or(|deadline| Instant::now() < deadline) && await_proof(subscription, deadline)? {
            let before = applied();
            process::poll(Some(Instant::now() + QUIET), || Ok((applied() != before).then_some(())))?;
            let open = publisher.one(&writers, &[&subscription.publications])?;
            self.moving.lsn = to_end(position::after_visible_commits(&mut publisher))?;
            // This also follows the schema changes that send no rows.
            if !await_stream(subscription, deadline)? {
                break;
            }
            obstacles::parked(subscription)?.map_or(Ok(()), Err)?;
            obstacle = match (prepared::listing(subscription.key())?, open.get()) {
                _ if applied() != before => "writes are still arriving from the publisher".into(),
                (Some(gids), _) => format!("transactions are still prepared on the publisher, and here: {gids}"),
                (None, Some(writers)) => format!("published tables are still being written to, by {writers}"),
                (None, None) => return xact::with_fresh_snapshot(|| self.bring_rest(&mut publisher)),
            };
        }
        Err(late(obstacle))
    }

    fn bring_rest(&mut self, publisher: &mut Connection) -> Result {
        let subscription = &self.subscription;
        archive::complaint(&archive::kept(subscription, publisher)?).map_or(Ok(()), Err)?;
        self.obstacles = obstacles::in_rows(subscription)?;
        self.obstacles.extend(obstacles::found(Cause::Key, lacking_keys(subscription, publisher)?));
        if subscription.brings_all() {
            let mut large_objects = LargeObjects::default();
            large_objects.bring(ddl(subscription), publisher, Within::ThisTransaction)?;
            let left = bring_compared(subscription, publisher, Which::AllAfresh, self.request.deadline)?;
            self.obstacles.extend(obstacles::found(Cause::Rows, left.into_iter().chain(large_objects.left)));
        }
        self.request.accepted.require_none(&self.obstacles)?;
        name_left_sequences(subscription, &sequences::sync(subscription, publisher)?.left, self.moving.lsn)
    }

    pub(super) fn fence_tables(&mut self) -> Result {
        let subscription = Rc::clone(&self.subscription);
        let fence = self.old()?;
        let fenced =
            fence.begin_for_tables().and_then(|()| fence.put_up(&subscription.publications, subscription.brings_all()));
        fenced.map_err(|error| match (error.code.as_str(), error.hint.clone()) {
            (sqlstate::INSUFFICIENT_PRIVILEGE, Some(hint)) => {
                error.hint(format!("{hint} Or rule out later writers yourself, and add fence => false."))
            }
            _ => error,
        })?;
        self.check_fence()?;
        self.request.accepted.require_none(&self.obstacles)
    }
}

record! {
    /// A row of `sql/publisher/unique.sql`.
    struct Key { table: usize, definition: String, is_exclusion: bool, parts: Json<Vec<String>>, predicate: Option<String>, columns: Json<Vec<String>> }
}

impl Key {
    /// Whether it refuses every row that `other` does.
    fn covers(&self, other: &Key) -> bool {
        self.is_exclusion == other.is_exclusion
            && self.parts.0.iter().all(|part| other.parts.0.contains(part))
            && (self.predicate.is_none() || self.predicate == other.predicate)
    }
}

/// The application would otherwise be let make duplicates. A mapping gives a table keys of its own.
fn lacking_keys(subscription: &Subscription, publisher: &mut Connection) -> Result<Vec<Finding>> {
    let sql = include_str!("../../sql/publisher/unique.sql");
    let mut states = tables::all(subscription.id)?;
    states.retain(|state| state.is_live() && state.mapping.is_plain() && !state.has_places);
    let (remote, local): (Vec<String>, Vec<String>) =
        states.iter().map(|state| (state.remote.quoted(), state.local.quoted())).unzip();
    let mut present = HashMap::<usize, Vec<Key>>::new();
    records::<Key>(spi::query(sql, &[&local])?)?
        .into_iter()
        .for_each(|key| present.entry(key.table).or_default().push(key));
    let mut findings = Vec::new();
    for wanted in records::<Key>(publisher.query(sql, &[&remote])?)? {
        let Some(state) = wanted.table.checked_sub(1).and_then(|at| states.get(at)) else { continue };
        let is_published = wanted.columns.0.iter().all(|column| state.membership.numbers.contains_key(column));
        let is_covered = present.get(&wanted.table).is_some_and(|keys| keys.iter().any(|key| key.covers(&wanted)));
        if is_published && !is_covered && state.policy()?.storage == plan::Storage::Heap {
            findings.push(Finding::new(
                "table",
                state.remote.to_string(),
                format!("it lacks the like of {}", wanted.definition),
            ));
        }
    }
    Ok(findings)
}

pub fn name_left_sequences(subscription: &Subscription, left: &[String], lsn: Lsn) -> Result {
    const NAMED: usize = 20;
    if left.is_empty() {
        return Ok(());
    }
    let reason = "nothing that is published is known to use them, or they cannot be read there, or do not exist here";
    let statement = format!("-- set sequences {}", left.join(", "));
    history::record_statement(subscription.id, lsn, &statement, &format!("not set: {reason}"))?;
    let more = if left.len() > NAMED { format!(", and {} more", left.len() - NAMED) } else { String::new() };
    let named = left[..left.len().min(NAMED)].join(", ");
    let warning = Error::setup(
        format!("cutover has not set these sequences of the publisher: {named}{more}"),
        "If the application uses one, set it with setval. receiver.ddl_log lists them all.",
    );
    report::warning(&warning.detail(format!("Either {reason}.")));
    Ok(())
}
