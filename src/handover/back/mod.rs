//! Has the old server follow this one after a switchover.
//!
//! A subscription there streams the tables that it can. [`Mender`] brings all else from here: the schema, the rows of the
//! other tables, large objects and sequences.
//!
//! A slot cannot be made in a transaction that has written, so this side is set up over a connection to itself. The slot is
//! moved past the forward stream's last rows before it is first read, so that none of them goes back.
mod apart;
mod large_objects;
mod mender;
mod rows;
mod schema;
mod subscriber;
mod tables;
mod writer;

pub use apart::{Apart, claim_returned};
pub use mender::{Memory, Mender};
pub use subscriber::has_extension;
pub use tables::{Marks, list_tables, marks};

use crate::background::to_end;
use crate::catalog::subscription::{self, Subscription};
use crate::database::publication;
use crate::error::{Error, Kind, Result};
use crate::pg::libpq::Connection;
use crate::pg::text::Name;
use crate::pg::{process, report, role, spi, version, xact};
use crate::publisher::{Publisher, act_unseen, catalog, position};
use crate::row::{Json, record, records};
use crate::{settings, sqlstate};
use std::time::{Duration, Instant};
use stream::Lsn;

/// For the old server's worker to let go of the slot.
const LETTING_GO: Duration = Duration::from_secs(10);

/// A built-in worker tries again every five seconds.
const STUCK_AFTER: Duration = Duration::from_secs(8);

/// Of the publication and the slot here, and of the subscription there.
pub fn name_for(slot: &str) -> String {
    subscription::derived_name("pg_receiver_back", slot)
}

fn name(subscription: &Subscription) -> String {
    name_for(&subscription.slot_name)
}

fn loopback(deadline: Option<Instant>) -> Result<Connection> {
    let mut here = Publisher::loopback()?.until(deadline).sql()?;
    here.expects_long_commands = true;
    act_unseen(&mut here).map(|()| here)
}

pub fn has_slot(subscription: &Subscription) -> Result<bool> {
    let sql = "SELECT FROM pg_replication_slots WHERE slot_name = $1::name AND database = current_database()";
    Ok(!spi::latest(sql, &[&name(subscription)])?.is_empty())
}

pub fn is_set_up(subscription: &Subscription, old: &mut Connection) -> Result<bool> {
    Ok(has_slot(subscription)? && subscriber::exists(subscription, old)?)
}

pub fn require_allowed(conninfo: &str) -> Result {
    // The old server would apply, with the rights of the role in the conninfo, whatever that database sends.
    if !role::is_superuser(role::caller()) {
        return Err(Error::coded(
            Kind::Setup,
            sqlstate::INSUFFICIENT_PRIVILEGE,
            "only a superuser may give a way back",
        )
        .hint("It has the old server subscribe to whatever database way_back names."));
    }
    crate::pg::libpq::parse_conninfo(conninfo).map(drop)
}

/// With no table yet, and not started.
pub fn set_up(subscription: &Subscription, old: &mut Connection, conninfo: &str, deadline: Option<Instant>) -> Result {
    if !spi::one("SELECT current_setting('wal_level') = 'logical'", &[])?.flag() {
        return Err(Error::setup(
            "a way back needs wal_level = logical on this server",
            "Run ALTER SYSTEM SET wal_level = logical here, and restart.",
        ));
    }
    if xact::has_written() {
        return Err(Error::setup(
            "a way back cannot be set up in a transaction that has written",
            "Make the call in a transaction of its own.",
        ));
    }
    remove(subscription, old)?;
    let name = name(subscription);
    let mut here = loopback(deadline)?;
    here.query(&format!("SET lock_timeout = {}; CREATE PUBLICATION {name}", settings::timeout_until(deadline)), &[])?;
    publication::guard(&mut here, &name)?;
    here.query("SELECT pg_create_logical_replication_slot($1::name, 'pgoutput')", &[&name])?;
    // The slot needs no `new_slot::CatalogMark`: DDL that follows it, as this does, renews its view of the catalog.
    tables::list_streamed(subscription, &mut here)?;
    subscriber::create(subscription, old, conninfo).map_err(|error| error.during("setting up the way back"))
}

/// It moves no slot backward, nor one that is being read.
pub fn advance(subscription: &Subscription, lsn: Lsn) -> Result {
    let sql = "SELECT pg_replication_slot_advance(slot_name, $2::pg_lsn) FROM pg_replication_slots
        WHERE slot_name = $1::name AND database = current_database() AND NOT active AND confirmed_flush_lsn < $2::pg_lsn";
    spi::execute(sql, &[&name(subscription), &lsn])
}

/// `from` is on disk.
pub fn start(subscription: &Subscription, old: &mut Connection, from: Lsn) -> Result {
    if !has_slot(subscription)? {
        return Ok(());
    }
    advance(subscription, from)?;
    version::save_replication_slots();
    // What these write here comes back as rows.
    run_there(old, firing_for_replicas()?.iter().filter_map(|firing| dump::undo::silenced(&firing.statement)))?;
    subscriber::enable(subscription, old)
}

record! { struct Firing { table: Json<Name>, statement: String } }

/// The statements that have enabled the triggers and rules here ALWAYS or REPLICA.
fn firing_for_replicas() -> Result<Vec<Firing>> {
    let sql = "SELECT json_build_object('schema', nspname, 'name', relname),
            format('ALTER TABLE ONLY %I.%I ENABLE %s %s %I', nspname, relname, CASE enabled WHEN 'A' THEN 'ALWAYS' ELSE 'REPLICA' END, kind, name)
        FROM (SELECT tgrelid, 'TRIGGER', tgname, tgenabled FROM pg_trigger WHERE NOT tgisinternal OR tgparentid <> 0
              UNION ALL SELECT ev_class, 'RULE', rulename, ev_enabled FROM pg_rewrite) f (relation, kind, name, enabled)
        JOIN pg_class c ON c.oid = relation JOIN pg_namespace n ON n.oid = relnamespace
        WHERE enabled IN ('A', 'R') AND NOT starts_with(name, '_pg_receiver_')";
    records(spi::latest(sql, &[])?)
}

/// For when the stream brings their effects again.
pub fn silencing_here(apart: &Apart) -> Result<Vec<String>> {
    let moved = firing_for_replicas()?.into_iter().filter(|firing| !apart.has_table(&firing.table.0));
    Ok(moved.filter_map(|firing| dump::undo::withheld(&firing.statement)).collect())
}

/// A table or trigger that only this side has is passed over.
fn run_there(old: &mut Connection, statements: impl Iterator<Item = String>) -> Result {
    for sql in statements {
        match old.query(&sql, &[]) {
            Err(error)
                if error.is_any(&[
                    sqlstate::UNDEFINED_OBJECT,
                    sqlstate::UNDEFINED_TABLE,
                    sqlstate::INVALID_SCHEMA_NAME,
                ]) => {}
            outcome => drop(outcome?),
        }
    }
    Ok(())
}

/// Until the old server applies nothing more.
pub fn stop(subscription: &Subscription, old: &mut Connection) -> Result {
    if !subscriber::remove(subscription, old)? {
        return Ok(());
    }
    let active = "SELECT FROM pg_replication_slots WHERE slot_name = $1::name AND active";
    process::poll(Some(Instant::now() + LETTING_GO), || {
        Ok(spi::latest(active, &[&name(subscription)])?.is_empty().then_some(()))
    })
    .map(drop)
}

fn is_here(subscription: &Subscription) -> Result<bool> {
    let sql = "SELECT FROM pg_publication WHERE pubname = $1::name UNION ALL SELECT FROM pg_namespace WHERE nspname = $2::name";
    let name = name(subscription);
    Ok(has_slot(subscription)? || !spi::latest(sql, &[&name, &publication::guard_schema(&name)])?.is_empty())
}

/// Removes whatever there is of it, on both servers.
pub fn remove(subscription: &Subscription, old: &mut Connection) -> Result {
    stop(subscription, old)?;
    subscriber::remove_role(subscription, old)?;
    if is_here(subscription)?
        && let Err(error) = run_there(old, firing_for_replicas()?.into_iter().map(|firing| firing.statement))
    {
        report::warning(&error.during("having the old server's triggers fire for replicas again"));
    }
    remove_here(subscription)
}

pub fn remove_here(subscription: &Subscription) -> Result {
    if !is_here(subscription)? {
        return Ok(());
    }
    let name = name(subscription);
    let mut here = loopback(None)?;
    let drop_slot = "SELECT CASE WHEN active THEN pg_terminate_backend(active_pid) ELSE pg_drop_replication_slot(slot_name) IS NOT NULL END
        FROM pg_replication_slots WHERE slot_name = $1::name AND database = current_database()";
    process::poll(Some(Instant::now() + LETTING_GO), || match here.query(drop_slot, &[&name]) {
        Err(error) if error.is_any(&[sqlstate::OBJECT_IN_USE, sqlstate::UNDEFINED_OBJECT]) => Ok(None),
        found => Ok(found?.is_empty().then_some(())),
    })?;
    publication::drop_with_guard(&mut here, &name)
}

/// Waits until the old server has all that has been committed here. False on timeout.
pub fn drain(subscription: &Subscription, here: &mut Connection, deadline: Option<Instant>) -> Result<bool> {
    let end = to_end(position::after_visible_commits(here))?;
    let gone = || {
        Error::setup(
            "the slot of the way back is gone",
            "To go on with the old server as it is, call receiver.unfence.",
        )
    };
    let has_arrived = || {
        let slot = catalog::slot(here, &name(subscription))?.filter(|slot| slot.lost_for.is_none());
        Ok((slot.ok_or_else(gone)?.confirmed >= end).then_some(()))
    };
    process::poll(deadline, has_arrived).map(|arrived| arrived.is_some())
}

record! {
    #[derive(Clone, Copy)]
    struct Progress { confirmed: Lsn, is_active: bool, decoded: u64 }
}

/// Waits until the old server has all that has been committed here. True if instead it keeps failing on one transaction.
fn is_stuck(subscription: &Subscription, here: &mut Connection, deadline: Option<Instant>) -> Result<bool> {
    let sql = "SELECT confirmed_flush_lsn, active, total_txns FROM pg_replication_slots JOIN pg_stat_replication_slots USING (slot_name)
        WHERE slot_name = $1::name";
    let end = to_end(position::after_visible_commits(here))?;
    let mut stopped = None::<(Progress, Instant)>;
    let look = || {
        let now = here.one(sql, &[&name(subscription)])?.found::<Progress>()?;
        let Some(now) = now.filter(|now| now.confirmed < end) else { return Ok(Some(false)) };
        stopped.take_if(|(then, _)| then.confirmed != now.confirmed);
        if now.is_active {
            return Ok(None);
        }
        // It has connected again, has been sent the same, and has gone again.
        let (then, since) = *stopped.get_or_insert((now, Instant::now()));
        Ok((now.decoded > then.decoded && since.elapsed() >= STUCK_AFTER).then_some(true))
    };
    Ok(process::poll(deadline, look)? == Some(true))
}

/// Passes over all that the stream has left to send. Every table then goes back by comparison.
fn give_up_stream(subscription: &Subscription, here: &mut Connection, old: &mut Connection) -> Result {
    tables::list_none(subscription, here)?;
    let end = to_end(position::after_visible_commits(here))?;
    subscriber::disable(subscription, old)?;
    let has_moved = || {
        match xact::subtransaction(|| advance(subscription, end)) {
            Err(error) if error.code != sqlstate::OBJECT_IN_USE => return Err(error),
            _ => {}
        }
        Ok(catalog::slot(here, &name(subscription))?.map(|slot| slot.confirmed).filter(|confirmed| *confirmed >= end))
    };
    let moved = process::poll(Some(Instant::now() + LETTING_GO), has_moved)?;
    version::save_replication_slots();
    report::warning(&Error::setup(
        "the old server keeps failing on a transaction, so every table goes back by comparison instead",
        "Its log has the error. The pause is longer for that.",
    ));
    subscriber::enable_at(subscription, old, moved.unwrap_or(end))
}
