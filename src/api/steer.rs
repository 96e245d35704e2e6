//! The functions that act on a subscription's tables and transactions.
use crate::apply::park;
use crate::catalog::features;
use crate::catalog::subscription::Subscription;
use crate::catalog::{column_history, control, origins, progress, secrets, tables};
use crate::error::{Error, Result};
use crate::pg::text::Name;
use crate::pg::{hooks, report, role, spi};
use crate::publisher::Publisher;
use crate::row::Row;
use crate::schema::{capture, sequences};
use plan::features::Feature;
use std::rc::Rc;
use stream::Lsn;

pub fn refresh(subscription: &Subscription) -> Result {
    subscription.require_catalog("refresh")?;
    let key = subscription.key();
    hooks::after_commit(move || {
        control::request_check(key);
    });
    Ok(())
}

pub fn resync(subscription: &Subscription, table: Option<Name>) -> Result {
    subscription.require_catalog("copy tables")?;
    let id = match table {
        Some(name) => tables::named(subscription, &name)?.id,
        // A slot of that name may be somebody else's until the subscription has run.
        None if progress::load(subscription.id)?.is_none() => return Ok(()),
        None => 0,
    };
    if id == 0 {
        // They may be from a history that the publisher has lost.
        let sql = "UPDATE receiver.subscription SET start_lsn = NULL, skip_lsn = NULL WHERE id = $1::integer";
        spi::execute(sql, &[&subscription.id])?;
    }
    let sql = "INSERT INTO receiver.resync_request VALUES ($1::integer, $2::integer) ON CONFLICT DO NOTHING";
    spi::execute(sql, &[&subscription.id, &id])?;
    subscription.restart_at_commit();
    Ok(())
}

pub fn skip(subscription: &Subscription, lsn: Lsn) -> Result {
    let applied = subscription.key().with(|entry| entry.status.applied_lsn);
    if lsn < applied {
        return Err(Error::argument(
            format!("the subscription is past {lsn} already, at {applied}"),
            "Give the last_error_lsn of receiver.status.",
        ));
    }
    let sql = "UPDATE receiver.subscription SET skip_lsn = $2::pg_lsn WHERE id = $1::integer";
    spi::execute(sql, &[&subscription.id, &lsn])?;
    subscription.restart_at_commit();
    Ok(())
}

fn parked(subscription: &Subscription, id: Option<i64>) -> Result<Vec<park::Parked>> {
    match (park::select(subscription.id, id)?, id) {
        (none, Some(id)) if none.is_empty() => Err(Error::argument(
            format!("subscription \"{}\" has no parked transaction {id}", subscription.name),
            "receiver.parked lists them.",
        )),
        (ids, _) => Ok(ids),
    }
}

pub fn retry_parked(subscription: &Rc<Subscription>, id: Option<i64>) -> Result<usize> {
    let all = parked(subscription, id)?;
    // A transaction has one origin, which is all that tells the next node of a ring what it has had already.
    let route = all.first().map(|first| first.route.as_str());
    let is_relayed = origins::has_subscribers()?;
    let ids: Vec<i64> = all.iter().filter(|one| !is_relayed || route == Some(&one.route)).map(|one| one.id).collect();
    if ids.len() < all.len() {
        report::notice(format!("{} that came by another route are left for the next call", all.len() - ids.len()));
    }
    if route.is_some() {
        origins::borrow_for_transaction(subscription.key(), route)?;
    }
    let failed = role::with_settings(&[("session_replication_role", "replica")], || park::retry(subscription, &ids))?;
    if let Some((id, error)) = failed.first() {
        let doing = format!("retrying parked transaction {id}, the first of {} that stay parked", failed.len());
        report::warning(&error.clone().during(doing));
    }
    Ok(ids.len() - failed.len())
}

pub fn discard_parked(subscription: &Subscription, id: Option<i64>) -> Result<usize> {
    let ids = parked(subscription, id)?;
    ids.iter().try_for_each(|parked| park::give_up(parked.id)).map(|()| ids.len())
}

pub fn set_capture(subscription: &Subscription, capturing: bool) -> Result {
    features::require_compatible(subscription, &[Feature::Capture])?;
    subscription.require_catalog("capture DDL")?;
    let secret = match subscription.capture_secret.clone().filter(|secret| !secrets::is_sealed(secret)) {
        None if capturing => spi::one("SELECT gen_random_uuid()::text || gen_random_uuid()", &[])?.0.remove(0),
        known => known,
    };
    let sql = "UPDATE receiver.subscription SET capturing = $2::boolean, capture_secret = $3 WHERE id = $1::integer";
    spi::execute(sql, &[&subscription.id, &capturing, &secret.as_deref().map(secrets::seal).transpose()?])?;
    let subscription = subscription.clone();
    if capturing {
        subscription.restart_at_commit();
    }
    // What is done on the publisher cannot be rolled back.
    hooks::before_commit(move || {
        let mut publisher = Publisher::of(&subscription)?.sql()?;
        if !capturing {
            return capture::remove(&mut publisher, &subscription);
        }
        // A worker that does not know the secret yet would pass over the first reports.
        control::suspend(subscription.key());
        capture::install(&mut publisher, &subscription, &secret.unwrap_or_default())
    });
    Ok(())
}

pub fn schema_at(subscription: &Subscription, lsn: Lsn) -> Result<Vec<Row>> {
    let message = format!("{lsn} is before the subscription's history begins");
    column_history::at(subscription.id, lsn)?
        .ok_or_else(|| Error::argument(message, "Give a position since its first snapshot."))
}

pub fn sync_sequences(subscription: &Subscription) -> Result<u64> {
    subscription.require_catalog("read sequences")?;
    Ok(sequences::sync(subscription, &mut Publisher::of(subscription)?.sql()?)?.moved)
}
