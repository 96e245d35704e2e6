//! `receiver.cutover`.
use super::accepted::{self, Accepted};
use super::wait::{await_proof, await_stream};
use crate::catalog::subscription::Subscription;
use crate::catalog::{history, prepared};
use crate::database;
use crate::error::{Error, Kind, Result};
use crate::pg::{process, report, spi, xact};
use crate::publisher::catalog::PUBLISHED;
use crate::publisher::{Publisher, position};
use crate::schema::poll::archive;
use crate::schema::sequences;
use crate::sqlstate;
use std::time::{Duration, Instant};
use stream::Lsn;

/// Writes have ended if none is under way and none commits for this long.
const QUIET: Duration = Duration::from_millis(250);

pub fn run(subscription: &Subscription, deadline: Option<Instant>, accepted: &Accepted) -> Result<Lsn> {
    subscription.require_catalog("cut over")?;
    require_nothing_parked(subscription)?;
    let mut publisher = Publisher::of(subscription)?.until(deadline).sql()?;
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
        let end = crate::background::to_end(position::after_visible_commits(&mut publisher))?;
        // This also follows the schema changes that send no rows.
        if !await_stream(subscription, None, deadline)? {
            break;
        }
        require_nothing_parked(subscription)?;
        obstacle = match (prepared::listing(subscription.key())?, open.get()) {
            _ if applied() != before => "writes are still arriving from the publisher".into(),
            (Some(gids), _) => format!("transactions are still prepared on the publisher, and here: {gids}"),
            (None, Some(writers)) => format!("published tables are still being written to, by {writers}"),
            (None, None) => {
                let kept = xact::with_fresh_snapshot(|| archive::kept(subscription, &mut publisher))?;
                archive::complaint(&kept).map_or(Ok(()), Err)?;
                accepted.require_none(
                    &accepted::unproven(subscription)?,
                    &format!("Nothing has been changed. {}", accepted::REPAIR),
                )?;
                let synced = sequences::sync(subscription, &mut publisher)?;
                name_left_sequences(subscription, &synced.left, end)?;
                database::hand_over(subscription)?;
                if subscription.brings_all() {
                    report::notice(
                        "unlike receiver.switchover, cutover brings no later objects, large objects or unlogged rows",
                    );
                }
                subscription.set_started(false)?;
                return Ok(end);
            }
        };
    }
    Err(Error::coded(Kind::Setup, sqlstate::OBJECT_NOT_IN_PREREQUISITE_STATE, format!("cutover timed out: {obstacle}"))
        .hint("Nothing has been changed. Stop the writers on the publisher, and try again."))
}

pub(super) fn require_nothing_parked(subscription: &Subscription) -> Result {
    let sql = "SELECT FROM receiver.parked_transaction WHERE subscription = $1::integer LIMIT 1";
    // The caller's own snapshot may be from before the drain.
    if xact::with_fresh_snapshot(|| spi::read(sql, &[&subscription.id]))?.is_empty() {
        return Ok(());
    }
    Err(Error::setup(
        format!("subscription \"{}\" has parked transactions", subscription.name),
        "Apply them, with receiver.retry_parked. Or, to lose their changes, call receiver.discard_parked.",
    ))
}

pub(super) fn name_left_sequences(subscription: &Subscription, left: &[String], lsn: Lsn) -> Result {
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
