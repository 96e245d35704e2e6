//! `receiver.cutover`.
use super::wait::wait;
use crate::catalog::subscription::Subscription;
use crate::error::{Error, Kind, Result};
use crate::pg::{process, spi};
use crate::publisher::Publisher;
use crate::publisher::catalog::{self, PUBLISHED};
use crate::schema::sequences;
use std::time::{Duration, Instant};
use stream::Lsn;

/// Writes have ended if none is under way and none commits for this long.
const QUIET: Duration = Duration::from_millis(250);

pub fn run(subscription: &Subscription, deadline: Option<Instant>) -> Result<Lsn> {
    subscription.require_catalog("cut over")?;
    if spi::one(
        "SELECT EXISTS (SELECT FROM receiver.parked_transaction WHERE subscription = $1::integer)",
        &[&subscription.id],
    )?
    .flag(0)
    {
        return Err(Error::setup(
            format!("subscription \"{}\" has parked transactions", subscription.name),
            "Retry or discard them first.",
        ));
    }
    let mut publisher = Publisher::of(subscription)?.until(deadline).sql()?;
    let writers = format!(
        "{PUBLISHED} SELECT string_agg(DISTINCT coalesce('process ' || pid, 'a prepared transaction'), ', ') FROM pg_locks l
         WHERE database = (SELECT oid FROM pg_database WHERE datname = current_database()) AND mode IN ('RowExclusiveLock', 'AccessExclusiveLock')
           AND relation IN (SELECT oid FROM published UNION ALL SELECT t.relid FROM published, pg_partition_tree(oid) t)"
    );
    let applied = || subscription.key().with(|entry| entry.counts.transactions);
    let mut obstacle = String::from("the subscription has not caught up");
    while deadline.is_none_or(|deadline| Instant::now() < deadline) && wait(subscription, None, deadline)? {
        let before = applied();
        process::poll(Some(Instant::now() + QUIET), || Ok((applied() != before).then_some(())))?;
        let open = publisher.one(&writers, &[&subscription.publications])?;
        let end = catalog::current_position(&mut publisher)?;
        if !wait(subscription, Some(end), deadline)? {
            break;
        }
        obstacle = match open.get(0) {
            _ if applied() != before => "writes are still arriving from the publisher".into(),
            Some(writers) => format!("published tables are still being written to, by {writers}"),
            None => {
                sequences::sync(subscription, &mut publisher, true)?;
                subscription.set_started(false)?;
                return Ok(end);
            }
        };
    }
    Err(Error::coded(Kind::Setup, "55000", format!("cutover timed out: {obstacle}"))
        .hint("Nothing has been changed. Stop the writers on the publisher, and try again."))
}
