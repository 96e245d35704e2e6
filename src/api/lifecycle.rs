//! Making, changing, starting and removing subscriptions.
use super::options;
use crate::catalog::progress::{self, Progress, Stage};
use crate::catalog::registry::{self, Key};
use crate::catalog::subscription::{self, Format, Subscription};
use crate::catalog::{brought, control, origins, prepared};
use crate::database::fence::{self, Fence};
use crate::database::{self, publication};
use crate::error::{Error, Kind, Result};
use crate::orders::{self, Task};
use crate::pg::call::Call;
use crate::pg::text::literal;
use crate::pg::{hooks, process, report, role, shared, spi, xact};
use crate::publisher::{Publisher, raw, replication};
use crate::schema::capture;
use serde_json::{Map, Value};
use std::time::Instant;
use stream::Lsn;

const KEEP_SLOT: &str =
    "To remove the subscription all the same, use drop_slot => false, and drop the slot on the publisher yourself.";

pub fn subscribe(call: &Call) -> Result {
    let (name, given) = (call.required::<String>("name")?, options::given(call)?);
    call.required::<String>("conninfo")?;
    if call.text("start_lsn").is_some() && call.optional("create_slot")? != Some(false) {
        return Err(Error::argument(
            "a new slot cannot start at a given start_lsn",
            "Use an existing slot, with create_slot => false.",
        ));
    }
    let subscription = insert(&name, given)?;
    options::check_there(&subscription, true)?;
    if subscription.format == Format::Raw {
        raw::keyless_tables(&subscription)?.inspect(|keyless| report::warning(&keyless.warning));
    }
    subscription.set_started(call.optional("start")?.unwrap_or(true))
}

pub(super) fn insert(name: &str, given: Map<String, Value>) -> Result<Subscription> {
    if name.is_empty() || name.len() > 63 {
        return Err(Error::argument("the name of a subscription must be 1 to 63 bytes long", "Choose another name."));
    }
    if Subscription::by_name(name)?.is_some() {
        return Err(Error::coded(Kind::Setup, "42710", format!("subscription \"{name}\" already exists"))
            .hint("Change it with receiver.alter, or choose another name."));
    }
    let elsewhere = registry::entries(|key| key.id != 0 && key.database != shared::database()).len();
    if elsewhere + Subscription::all()?.len() >= registry::MAX_SUBSCRIPTIONS {
        return Err(control::too_many());
    }
    let subscription = Subscription::insert(name, role::caller(), given)?;
    options::check_here(&subscription).map(|()| subscription)
}

pub fn alter(call: &Call) -> Result {
    let (old, mut given) = (Subscription::named(&call.required::<String>("name")?)?, options::given(call)?);
    let changes = |options: &[&'static str]| options.iter().copied().find(|option| call.text(option).is_some());
    if let Some(option) = changes(&["conninfo", "publications", "slot_name", "format"]).filter(|_| old.declared) {
        return Err(Error::setup(
            format!("the {option} of subscription \"default\" is set in postgresql.conf"),
            "Change it there, and reload.",
        ));
    }
    let is_begun = progress::load(old.id)?.is_some();
    if let Some(option) = changes(&["format", "plugin", "create_slot"]).filter(|_| is_begun) {
        return Err(Error::setup(
            format!("{option} cannot change once the subscription has its slot"),
            "Unsubscribe, and subscribe anew.",
        ));
    }
    if old.capturing && changes(&["slot_name"]).is_some() {
        return Err(Error::setup("slot_name cannot change while DDL is captured", "Run receiver.release_ddl first."));
    }
    // A role must not get a superuser's trust for a publisher or tables of its own choosing.
    let chooses_source = changes(&["conninfo", "publications", "slot_name", "format", "plugin", "plugin_options"]);
    let takes_ownership = !role::is_superuser(role::caller()) && chooses_source.is_some();
    let is_orphan = spi::query("SELECT FROM pg_roles WHERE oid = $1::oid", &[&old.owner().to_u32()])?.is_empty();
    if takes_ownership || is_orphan {
        given.insert("owner".into(), role::caller().to_u32().to_string().into());
    }
    let columns = "owner, conninfo, publications, slot_name, create_slot, create_tables, copy_data, start_lsn, format, plugin, plugin_options, follow_ddl,
        on_conflict, on_error, origin, apply_workers, copy_workers, apply_delay, failover, objects, two_phase";
    let sql = format!(
        "UPDATE receiver.subscription s SET ({columns}) = (SELECT {columns} FROM jsonb_populate_record(s, $2::jsonb)) WHERE id = $1::integer"
    );
    spi::dynamic(&sql, &[&old.id, &subscription::sealed(given)?])?;
    let new = Subscription::named(&old.name)?;
    options::check_here(&new)?;
    if changes(&["conninfo", "publications", "slot_name", "failover", "plugin", "start_lsn", "objects"]).is_some()
        || new.two_phase && !old.two_phase
    {
        options::check_there(&new, !is_begun && !new.declared)?;
    }
    if new.capturing && (&new.publications, new.objects) != (&old.publications, old.objects) {
        super::steer::set_capture(&new, true)?;
    }
    if new.brings_all() && !old.brings_all() {
        if !role::is_superuser(role::caller()) {
            return Err(Error::coded(Kind::Setup, "42501", "only a superuser may set objects => 'all'")
                .hint("It creates roles, and objects of any owner."));
        }
        brought::fall_due(new.id, brought::Due::Everything)?;
    }
    let is_started = call.optional("start")?.unwrap_or(new.started);
    if is_started && !new.started { resume(&new) } else { new.set_started(is_started) }
}

fn resume(subscription: &Subscription) -> Result {
    if fence::has_had_way_back(subscription)? {
        return Err(Error::setup(
            format!(
                "subscription \"{}\" has been switched over with a way back, so it would apply this side's own changes again",
                subscription.name
            ),
            "Remove it with receiver.unsubscribe. To go back to the publisher, call receiver.switch_back first.",
        ));
    }
    database::withhold(subscription)?;
    subscription.set_started(true)
}

pub fn set_started(name: Option<&str>, started: bool) -> Result {
    let chosen = name.map_or_else(Subscription::all, |name| Ok(vec![Subscription::named(name)?]))?;
    for subscription in chosen.iter().filter(|subscription| subscription.started != started) {
        if !started {
            subscription.set_started(false)?;
        } else if name.is_none() && fence::has_had_way_back(subscription)? {
            continue;
        } else if !(subscription.declared && subscription.conninfo.is_empty()) {
            resume(subscription)?;
        } else if name.is_some() {
            return Err(Error::setup(
                "subscription \"default\" is no longer declared",
                "Set pg_receiver.conn_string, and reload.",
            ));
        }
    }
    Ok(())
}

pub fn unsubscribe(subscription: &Subscription, drop_slot: bool) -> Result {
    if subscription.declared && !subscription.conninfo.is_empty() {
        return Err(Error::setup(
            "subscription \"default\" is declared in postgresql.conf",
            "Empty pg_receiver.conn_string and reload first; or use receiver.stop.",
        ));
    }
    if subscription.declared && drop_slot {
        let hint =
            format!("Drop slot {} on the publisher, then unsubscribe with drop_slot => false.", subscription.slot_name);
        return Err(Error::setup("the publisher of subscription \"default\" is no longer known", hint));
    }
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
    let is_switched_over = fence::is_recorded(subscription)?;
    if is_switched_over {
        report::notice(
            "the publisher stays fenced; DROP SCHEMA _pg_receiver_fence CASCADE there lets it be written to",
        );
    }
    database::release_withheld(subscription)?;
    subscription.set_started(false)?;
    spi::execute("DELETE FROM receiver.subscription WHERE id = $1::integer", &[&subscription.id])?;
    let (subscription, definer) = (subscription.clone(), role::current());
    // Dropping a slot cannot be rolled back, so it is the last thing before the commit.
    hooks::before_commit(move || {
        control::suspend(subscription.key());
        if subscription.two_phase || role::run_as(definer, || prepared::listing(subscription.key()))?.is_some() {
            role::run_as(definer, || roll_back_prepared(&subscription))?;
        }
        if drop_slot {
            role::run_as(definer, || clean_publisher(&subscription, is_switched_over))
                .map_err(|error| error.hint(KEEP_SLOT))
        } else {
            Ok(())
        }
    });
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

fn clean_publisher(subscription: &Subscription, is_switched_over: bool) -> Result {
    await_worker_exit(subscription.key())?;
    // One that has made no slot leaves that name's slot to whoever has.
    if subscription.create_slot && xact::with_fresh_snapshot(|| progress::load(subscription.id))?.is_none() {
        return Ok(());
    }
    let publisher = Publisher::of(subscription)?;
    let mut walsender = publisher.replication()?;
    if subscription.speaks_sql() {
        // A walsender that is still creating the slot does not notice that its client has gone.
        let sql = "SELECT pg_terminate_backend(active_pid) FROM pg_replication_slots WHERE slot_name = $1::name AND confirmed_flush_lsn IS NULL";
        let mut connection = publisher.sql()?;
        connection.query(sql, &[&subscription.slot_name])?;
        if subscription.capturing {
            capture::remove(&mut connection, subscription)?;
        }
        publication::remove(subscription, &mut connection)?;
        if !is_switched_over {
            Fence::claim(&publisher, subscription, Some(Instant::now()))?.iter_mut().try_for_each(Fence::lift)?;
        }
    }
    replication::drop_slot(&mut walsender, &subscription.slot_name)
}

/// Its workers would make DROP DATABASE fail. If it fails all the same, they come back.
pub fn dropping_database(database: u32) {
    abandon(database).into_iter().for_each(control::suspend);
    control::discover_at_commit();
}

pub fn dropping_extension() {
    for key in abandon(shared::database()).into_iter().filter(|key| key.id != 0) {
        hooks::after_commit(move || control::restart(key, "", ""));
    }
}

fn abandon(database: u32) -> Vec<Key> {
    let entries = registry::entries(|key| key.database == database);
    for (name, slot) in entries.iter().filter_map(|entry| entry.name.get().zip(entry.slot_name.get())) {
        let hint = format!(
            "It keeps log there until you run SELECT pg_drop_replication_slot({}) on the publisher.",
            literal(&slot)
        );
        report::warning(&Error::setup(
            format!("subscription \"{name}\" leaves its replication slot \"{slot}\" behind"),
            hint,
        ));
    }
    entries.iter().filter_map(|entry| entry.key).collect()
}
