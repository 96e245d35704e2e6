//! Removes a subscription, and what it has made on the publisher: by `unsubscribe`, or with the extension or the database.
use crate::catalog::moves::Move;
use crate::catalog::progress::{self, Progress, Stage};
use crate::catalog::registry::{self, Key};
use crate::catalog::subscription::Subscription;
use crate::catalog::{control, extension, origins, prepared, stamps};
use crate::database::{self, publication};
use crate::error::{Error, Result};
use crate::handover::{self, KEEP_SLOT, Request};
use crate::orders::{self, Task};
use crate::pg::text::{Name, literal};
use crate::pg::{hooks, process, report, role, shared, spi, table, xact};
use crate::publisher::{Publisher, replication};
use crate::schema::capture;
use plan::handover::{Call, State};
use std::time::{Duration, Instant};
use stream::Lsn;

pub fn unsubscribe(subscription: &Subscription, call: Call, drop_slot: bool) -> Result {
    subscription.require_removable(drop_slot)?;
    let was_running = |progress: Progress| {
        progress.stage != Stage::CreatingSlot
            && (progress.resting_lsn == Lsn::NONE || progress.was_started && !subscription.started)
    };
    if drop_slot
        && progress::load(subscription.id)?.is_some_and(was_running)
        && origins::position(subscription.key())? == Lsn::NONE
    {
        return Err(Error::setup(
            "the subscription was running when this database was dumped, so the original may still need its slot",
            KEEP_SLOT,
        ));
    }
    end_move(subscription, call, drop_slot)?;
    database::hand_over(subscription)?;
    subscription.set_started(false)?;
    spi::execute("DELETE FROM receiver.subscription WHERE id = $1::integer", &[&subscription.id])?;
    stamps::place_triggers()?;
    let subscription = subscription.clone();
    let definer = role::current();
    let had_slot = progress::load(subscription.id)?.is_some();
    // Dropping a slot cannot be rolled back, so it is the last thing before the commit.
    hooks::before_commit(move || {
        control::suspend(subscription.key());
        role::run_as(definer, || {
            // The same transaction may have dropped the extension.
            let has_tables = table::find(&Name::new("receiver", "progress")).is_some();
            if has_tables && (subscription.two_phase || prepared::listing(subscription.key())?.is_some()) {
                roll_back_prepared(&subscription)?;
            }
            if !drop_slot {
                return Ok(());
            }
            await_worker_exit(subscription.key())?;
            // One that has made no slot leaves that name's slot to whoever has.
            let has_slot =
                had_slot || has_tables && xact::with_fresh_snapshot(|| progress::load(subscription.id))?.is_some();
            if subscription.create_slot && !has_slot {
                return Ok(());
            }
            clean_publisher(&subscription).map_err(|error| error.hint(KEEP_SLOT))
        })
    });
    Ok(())
}

/// A fence that has been raised for good stays.
fn end_move(subscription: &Subscription, call: Call, touches_publisher: bool) -> Result {
    let is_local = !(touches_publisher && subscription.reads_catalog() && progress::load(subscription.id)?.is_some());
    handover::call(subscription, call, Request { is_local, ..Request::default() })?;
    match Move::of(subscription)?.state {
        State::Switched | State::CutOver => report::notice("the publisher stays fenced"),
        State::SwitchedBack => report::notice("this database stays fenced"),
        _ => {}
    }
    Ok(())
}

fn await_worker_exit(key: Key) -> Result {
    process::poll(None, || Ok(key.with(|entry| entry.worker.pid == 0).then_some(()))).map(drop)
}

/// Their outcome will never come. If this transaction fails after all, their stored changes are still there.
fn roll_back_prepared(subscription: &Subscription) -> Result {
    await_worker_exit(subscription.key())?;
    let Some(gids) = prepared::listing(subscription.key())? else { return Ok(()) };
    report::warning(&Error::setup(
        format!("transactions that are still prepared on the publisher are rolled back here: {gids}"),
        "If they commit there, this database lacks their changes.",
    ));
    // A transaction cannot end another. With no worker slot free, the worker that cleans up does it.
    let Ok(helper) = orders::spawn(subscription.key(), &subscription.name, Task::RollBack) else { return Ok(()) };
    process::poll(Some(Instant::now() + crate::settings::timeout()), || Ok(helper.has_ended().then_some(()))).map(drop)
}

/// The worker has exited. It reads none of the extension's tables, which may be gone.
fn clean_publisher(subscription: &Subscription) -> Result {
    let publisher = Publisher::of(subscription)?;
    let mut walsender = publisher.replication()?;
    if subscription.speaks_sql() {
        // A walsender that is still creating the slot does not notice that its client has gone.
        let sql = "SELECT pg_terminate_backend(active_pid) FROM pg_replication_slots WHERE slot_name = $1::name AND confirmed_flush_lsn IS NULL";
        publisher.sql()?.query(sql, &[&subscription.slot_name])?;
        replication::end_waiting_snapshots(&mut walsender, &replication::copy_slot_prefix(subscription))?;
    }
    // First, since it fails if a copy of this database streams from the slot, and that one needs the rest too.
    replication::drop_slot(&mut walsender, &subscription.slot_name)?;
    if subscription.speaks_sql() {
        let mut connection = publisher.sql()?;
        if subscription.capturing {
            capture::remove(&mut connection, subscription)?;
        }
        publication::remove(subscription, &mut connection)?;
    }
    Ok(())
}

/// Its workers would make DROP DATABASE fail. If it fails all the same, they come back.
pub fn dropping_database(database: u32) {
    abandon(database, &[]).into_iter().for_each(control::suspend);
    control::discover_at_commit();
}

/// A worker locks the extension's tables in another order than the statement does, and the two could deadlock.
pub fn about_to_drop_extension() -> Result {
    const PATIENCE: Duration = Duration::from_secs(2);
    let entries = || registry::entries(|key| key.database == shared::database() && key.id != 0);
    entries().iter().filter_map(|entry| entry.key).for_each(control::suspend);
    let have_exited = || Ok(entries().iter().all(|entry| entry.worker.pid == 0).then_some(()));
    process::poll(Some(Instant::now() + PATIENCE), have_exited).map(drop)
}

/// The extension's tables are locked, and still there.
pub fn dropping_extension() -> Result {
    let cleaned = role::run_as(role::current(), clean_up_at_commit)?;
    for key in abandon(shared::database(), &cleaned).into_iter().filter(|key| key.id != 0) {
        hooks::after_commit(move || control::restart(key, "", ""));
    }
    Ok(())
}

/// Returns the subscriptions that will leave no slot.
fn clean_up_at_commit() -> Result<Vec<Key>> {
    let mut cleaned = Vec::new();
    if extension::mismatch()?.is_some() {
        return Ok(cleaned);
    }
    let all = Subscription::all()?;
    // The entry of one that has just been removed is there until its worker has cleaned up.
    let is_removed = |key: Key| key.database == shared::database() && all.iter().all(|one| one.id != key.id);
    cleaned.extend(registry::entries(is_removed).iter().filter_map(|entry| entry.key));
    for subscription in all.into_iter().filter(Subscription::is_made_by_call) {
        let key = subscription.key();
        if progress::load(key.id)?.is_none() {
            cleaned.extend(subscription.create_slot.then_some(key));
            continue;
        }
        // In a restored dump or a copy of the database, the slot may be the original's.
        if !subscription.started && origins::position(key)? == Lsn::NONE && !progress::has_unused_slot(key.id)? {
            continue;
        }
        cleaned.push(key);
        if handover::has_way_back_in_use(&subscription)? {
            report::warning(&Error::setup(
                format!(
                    "the way back of subscription \"{}\" goes on streaming, with nothing to tend it",
                    subscription.name
                ),
                format!(
                    "To end it, drop the subscription {} on the old server, and the publication of that name here.",
                    handover::way_back_name(&subscription.slot_name)
                ),
            ));
        } else {
            end_move(&subscription, Call::Finish, true)?;
        }
        hooks::before_commit(move || {
            control::suspend(key);
            await_worker_exit(key)?;
            clean_publisher(&subscription).map_err(|error| {
                let name = literal(&subscription.name);
                error.hint(format!(
                    "To leave its slot on the publisher, first call receiver.unsubscribe({name}, drop_slot => false)."
                ))
            })
        });
    }
    Ok(cleaned)
}

/// Returns the entries of a database, and warns of the slots that they leave.
fn abandon(database: u32, cleaned: &[Key]) -> Vec<Key> {
    let left = registry::entries(|key| key.database == database && !cleaned.contains(&key));
    for (name, slot) in left.iter().filter_map(|entry| entry.name.get().zip(entry.slot_name.get())) {
        report::warning(&slot_left(&name, &slot));
    }
    registry::entries(|key| key.database == database).iter().filter_map(|entry| entry.key).collect()
}

pub fn slot_left(subscription: &str, slot: &str) -> Error {
    Error::setup(
        format!("subscription \"{subscription}\" leaves its replication slot \"{slot}\" behind"),
        format!(
            "It keeps log there until you run SELECT pg_drop_replication_slot({}) on the publisher.",
            literal(slot)
        ),
    )
}
