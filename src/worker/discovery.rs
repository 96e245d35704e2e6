//! A short visit to one database: finds its subscriptions, and keeps `default` as postgresql.conf declares it.
use super::Outcome;
use crate::catalog::registry::{self, Key};
use crate::catalog::subscription::{self, Subscription};
use crate::catalog::{control, extension, secrets, sweep};
use crate::error::{Error, Result};
use crate::pg::{process, report, role, shared, spi, text, xact};
use crate::settings;
use serde_json::json;

pub fn run(key: Key) -> Result<Outcome> {
    process::reload_settings();
    xact::transaction(sweep::dropped_databases)?;
    if xact::transaction(|| Ok(extension::is_installed()? && extension::mismatch()?.is_none()))?
        && let Err(error) = xact::transaction(declare)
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

fn declare() -> Result {
    let existing = Subscription::by_name("default")?;
    let Some(declared) = settings::declared().filter(|declared| declared.database == shared::database_name()) else {
        // Its position is kept, so that it goes on without a gap if it is declared again.
        let Some(old) = existing.filter(|old| old.declared && !old.conninfo.is_empty()) else { return Ok(()) };
        spi::execute("UPDATE receiver.subscription SET conninfo = '' WHERE id = $1::integer", &[&old.id])?;
        return old.set_started(false);
    };
    if existing.as_ref().is_some_and(|old| !old.declared) {
        return Err(Error::setup(
            "a subscription named \"default\" has been made with receiver.subscribe",
            "Unsubscribe it, or empty pg_receiver.conn_string.",
        ));
    }
    let publications = text::split_names(&declared.publications).ok_or_else(|| {
        Error::setup("pg_receiver.publications is not a list of names", "Separate the names with commas.")
    })?;
    let format = if declared.raw { "raw" } else { "pgoutput" };
    let Some(old) = existing else {
        let given = json!({
            "conninfo": declared.conninfo, "publications": publications, "slot_name": declared.slot_name, "format": format, "declared": true,
        });
        return Subscription::draft("default", role::current(), serde_json::from_value(given)?)?
            .insert()?
            .set_started(true);
    };
    let sql = "UPDATE receiver.subscription
        SET conninfo = $1, publications = $2::text[], slot_name = $3, format = $4, plugin = CASE format WHEN $4 THEN plugin ELSE $5 END
        WHERE name = 'default' AND ($6::boolean OR (publications, slot_name, format) <> ($2::text[], $3, $4)) RETURNING true";
    let has_moved = old.conninfo != declared.conninfo;
    let conninfo = secrets::seal(&declared.conninfo)?;
    let plugin = subscription::default_plugin(declared.raw);
    if !spi::one(sql, &[&conninfo, &publications, &declared.slot_name, &format, &plugin, &has_moved])?.flag() {
        return Ok(());
    }
    // One that was stopped by a call stays stopped.
    Subscription::named("default")?.set_started(old.started || old.conninfo.is_empty())
}
