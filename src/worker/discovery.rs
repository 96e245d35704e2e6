//! A short visit to one database: finds its subscriptions, and keeps `default` as postgresql.conf declares it.
use super::Outcome;
use crate::catalog::registry::{self, Key};
use crate::catalog::{control, declared, extension, sweep};
use crate::error::Result;
use crate::pg::{process, report, xact};

pub fn run(key: Key) -> Result<Outcome> {
    process::reload_settings();
    xact::transaction(sweep::dropped_databases)?;
    if xact::transaction(|| Ok(extension::is_installed()? && extension::mismatch()?.is_none()))?
        && let Err(error) = xact::transaction(declared::follow_settings)
    {
        report::warning(&error.during("reading the pg_receiver settings of postgresql.conf"));
    }
    let (subscriptions, leftovers) = xact::transaction(|| Ok((extension::subscriptions()?, sweep::leftovers()?)))?;
    let known = registry::entries(|other| other.database == key.database);
    let is_known = |id: i32| known.iter().any(|entry| entry.key.is_some_and(|key| key.id == id));
    for subscription in subscriptions.iter().filter(|subscription| !is_known(subscription.id)) {
        control::restart(Key { id: subscription.id, ..key }, &subscription.name, &subscription.slot_name);
    }
    for id in leftovers.into_iter().filter(|&id| subscriptions.iter().all(|subscription| subscription.id != id)) {
        control::restart(Key { id, ..key }, "", "");
    }
    Ok(Outcome::Gone)
}
