//! The replication origins of a subscription.
//!
//! Each is named `pg_receiver_<database>_<subscription>_<lane><route>`. An origin serves one process at a time, hence
//! the lane; the route is for whoever subscribes to this database in turn. Commits are in source order whatever their
//! origin, so the subscription's position is the greatest among them.
use super::registry::Key;
use crate::error::{Error, Kind, Result};
use crate::pg::{hooks, origin, own_writes, report, role, shared, spi, xact};
use crate::row::{record, records};
use crate::sqlstate;
use stream::Lsn;
use stream::route::{Hop, Route};

pub const LEADER: &str = "a0";
/// For `repair` and `retry_parked`, which write from a user's session.
const SESSION: &str = "s";

pub fn prefix(key: Key) -> String {
    format!("pg_receiver_{}_{}_", key.database, key.id)
}

/// On disk by the time that it is returned.
pub fn position(key: Key) -> Result<Lsn> {
    let sql = "SELECT max(pg_replication_origin_progress(roname, true)) FROM pg_replication_origin WHERE starts_with(roname, $1)";
    spi::one(sql, &[&prefix(key)])?.value()
}

/// Marks this worker's writes from now on. Only between transactions: an origin has to exist before it is used.
pub fn activate(key: Key, lane: &str, route: &Route) -> Result {
    xact::transaction(|| Ok(origin::ensure(&format!("{}{lane}{route}", prefix(key))))).and_then(use_origin)
}

fn use_origin(id: origin::Id) -> Result {
    report::catch(|| {
        origin::activate(id);
        Ok(())
    })
    .map_err(|error| match error.code.as_str() {
        sqlstate::CONFIGURATION_LIMIT_EXCEEDED => {
            Error::coded(Kind::Setup, sqlstate::CONFIGURATION_LIMIT_EXCEEDED, "no replication origin slot is free")
                .hint(match crate::pg::version::MAJOR {
                    18.. => "Raise max_active_replication_origins on this server, and restart it.",
                    _ => "Raise max_replication_slots on this server, and restart it.",
                })
        }
        _ => error,
    })
}

/// Whether anything reads the origins of what is written here. If not, routes and copies need none of their own.
pub fn are_read() -> Result<bool> {
    let publishes = || spi::one("SELECT EXISTS (SELECT FROM pg_publication)", &[]).map(|row| row.flag());
    Ok(origin::tracks_commit_times() || publishes()? || has_subscribers()?)
}

/// Whether this database has a replication slot. That of a way back is sent nothing that a stream has brought.
pub fn has_subscribers() -> Result<bool> {
    let sql = "SELECT EXISTS (SELECT FROM pg_replication_slots WHERE datoid = $1::oid AND NOT starts_with(slot_name, 'pg_receiver_back_'))";
    Ok(spi::one(sql, &[&shared::database()])?.flag())
}

/// Made by the worker ahead of time, since a user's transaction may roll back.
pub fn provide_for_sessions(key: Key, route: &Route) -> Result {
    if are_read()? {
        origin::ensure(&format!("{}{SESSION}{route}", prefix(key)));
    }
    Ok(())
}

/// Marks the rest of a user's transaction as having come by `route`, so that it is not sent back along it. With no
/// route, it comes from the publisher itself.
pub fn borrow_for_transaction(key: Key, route: Option<&str>) -> Result {
    let sql = "SELECT roident FROM pg_replication_origin WHERE starts_with(roname, $1) ORDER BY roname = $1 || $2 DESC, length(roname), roident DESC LIMIT 1";
    let row = spi::one(sql, &[&(prefix(key) + SESSION), &route])?;
    match (row.get().map(|_| row.value()).transpose()?, origin::active()) {
        (Some(id), None) => {
            require_no_published_writes()?;
            use_origin(id)?;
            hooks::at_end_or_undo(origin::deactivate);
            let definer = role::current();
            hooks::before_commit(move || {
                own_writes::enter();
                role::run_as(definer, || xact::with_fresh_snapshot(require_no_published_writes))
            });
            Ok(())
        }
        (Some(id), Some(active)) if id != active && has_subscribers()? => Err(Error::setup(
            "this transaction has already written changes that came by another route",
            "Commit, and call again.",
        )),
        _ => Ok(()),
    }
}

/// A transaction has one origin, so subscribers would take the user's own writes for the publisher's and may drop them.
fn require_no_published_writes() -> Result {
    // TRUNCATE takes the last two locks, and an ALTER TABLE that leaves the rows alone only one.
    let sql = "SELECT FROM pg_locks JOIN pg_class c ON c.oid = relation, LATERAL (SELECT c.oid UNION SELECT relid FROM pg_partition_ancestors(c.oid)) above
        WHERE pid = pg_backend_pid() AND relnamespace <> 'receiver'::regnamespace
          AND above.oid IN (SELECT t.relid FROM pg_publication, pg_get_publication_tables(pubname::text) t)
        GROUP BY c.oid HAVING bool_or(mode = 'RowExclusiveLock') OR array_agg(mode) @> '{AccessExclusiveLock,ShareLock}'";
    let is_at_risk = || Ok::<_, Error>(has_subscribers()? && !spi::query(sql, &[])?.is_empty());
    if !own_writes::has_news() || !role::with_settings(&[("search_path", "pg_catalog, pg_temp")], is_at_risk)? {
        own_writes::clear_news();
        return Ok(());
    }
    Err(Error::coded(
        Kind::Setup,
        sqlstate::ACTIVE_SQL_TRANSACTION,
        "receiver.repair and receiver.retry_parked cannot share a transaction with other writes, in a database that publishes",
    )
    .detail("Subscribers would take those writes for the publisher's, and might not apply them.")
    .hint("Call it in a transaction of its own."))
}

pub fn drop_all(key: Key) -> Result {
    origin::deactivate();
    let names = spi::query("SELECT roname FROM pg_replication_origin WHERE starts_with(roname, $1)", &[&prefix(key)])?;
    names.iter().for_each(|row| origin::drop_named(row.text()));
    Ok(())
}

/// This database as a hop that leaves by `slot`.
pub fn here(slot: &str) -> Hop {
    hop(&shared::system_identifier().to_string(), slot)
}

fn hop(system_identifier: &str, slot: &str) -> Hop {
    Hop::new(system_identifier, &crate::pg::text::portable(&shared::database_name()), slot)
}

/// Every hop by which changes are known to have left this database, also before `pg_upgrade` gave it another identifier.
pub fn own_hops() -> Result<Vec<Hop>> {
    let remember = "INSERT INTO receiver.own_slot SELECT slot_name, $2 FROM pg_replication_slots WHERE datoid = $1::oid AND NOT temporary
        ON CONFLICT DO NOTHING";
    spi::execute(remember, &[&shared::database(), &shared::system_identifier()])?;
    record! { struct Own { slot: String, system_identifier: String } }
    let all: Vec<Own> = records(spi::query("SELECT slot_name, system_identifier FROM receiver.own_slot", &[])?)?;
    Ok(all.iter().map(|own| hop(&own.system_identifier, &own.slot)).collect())
}

/// A short number for a slot's name.
pub fn slot_number(slot: &str) -> u32 {
    Hop::new("", "", slot).slot
}

/// The route of changes that the publisher itself wrote, which the worker's origins have.
pub fn direct_route(key: Key) -> Result<Route> {
    let sql = "SELECT roname FROM pg_replication_origin WHERE starts_with(roname, $1) ORDER BY length(roname), roident DESC LIMIT 1";
    Ok(Route::of_origin(spi::one(sql, &[&(prefix(key) + LEADER + "/")])?.text()))
}

pub fn activate_helper(key: Key, lane: &str) -> Result {
    activate(key, lane, &xact::transaction(|| direct_route(key))?)
}
