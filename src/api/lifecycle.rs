//! Making, changing and starting subscriptions.
use super::early_slot::{self, EarlySlot};
use super::options;
use crate::catalog::moves::Move;
use crate::catalog::subscription::{self, Draft, OnConflict, Subscription};
use crate::catalog::{control, due, progress, registry};
use crate::error::{Error, Kind, Result};
use crate::handover::{self, Request};
use crate::pg::call::Call;
use crate::pg::{hooks, report, role, shared, spi};
use crate::publisher::{exclusion, raw};
use crate::schema::changeover;
use crate::sqlstate;
use plan::handover::State;
use serde_json::{Map, Value};

pub fn subscribe(call: &Call) -> Result {
    let name = call.required::<String>("name")?;
    let given = options::given(call)?;
    call.required::<String>("conninfo")?;
    if call.text("start_lsn").is_some() && call.optional("create_slot")? != Some(false) {
        return Err(Error::argument(
            "a new slot cannot start at a given start_lsn",
            "Use an existing slot, with create_slot => false.",
        ));
    }
    let draft = draft(&name, given)?;
    options::check_there(&draft.subscription, true)?;
    let slot = EarlySlot::reserve(&draft.subscription)?;
    let subscription = draft.insert()?;
    slot.map_or(Ok(()), |slot| slot.keep(&subscription))?;
    raw::keyless_tables(&subscription)?.inspect(|keyless| report::warning(&keyless.warning));
    subscription.set_started(call.optional("start")?.unwrap_or(true))
}

pub(super) fn draft(name: &str, given: Map<String, Value>) -> Result<Draft> {
    if name.is_empty() || name.len() > 63 {
        return Err(Error::argument("the name of a subscription must be 1 to 63 bytes long", "Choose another name."));
    }
    if Subscription::by_name(name)?.is_some() {
        return Err(Error::coded(
            Kind::Setup,
            sqlstate::DUPLICATE_OBJECT,
            format!("subscription \"{name}\" already exists"),
        )
        .hint("Change it with receiver.alter, or choose another name."));
    }
    let elsewhere = registry::entries(|key| key.id != 0 && key.database != shared::database()).len();
    if elsewhere + Subscription::all()?.len() >= registry::MAX_SUBSCRIPTIONS {
        return Err(control::too_many());
    }
    let draft = Subscription::draft(name, role::caller(), given)?;
    options::check_here(&draft.subscription).map(|()| draft)
}

pub fn alter(call: &Call) -> Result {
    let old = Subscription::named(&call.required::<String>("name")?)?;
    let mut given = options::given(call)?;
    let changes = |options: &[&'static str]| options.iter().copied().find(|option| call.text(option).is_some());
    old.require_alterable(|option| call.text(option).is_some())?;
    let is_begun = progress::load(old.id)?.is_some();
    if is_begun && let Some(option) = changes(&["format", "plugin", "create_slot"]) {
        return Err(Error::setup(
            format!("{option} cannot change once the subscription has its slot"),
            "Unsubscribe, and subscribe anew.",
        ));
    }
    if early_slot::is_reserved(&old)
        && let Some(option) = changes(&["conninfo", "slot_name"])
    {
        return Err(Error::setup(
            format!("{option} cannot change in the transaction that makes the slot"),
            "Give it to receiver.subscribe.",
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
        on_conflict, on_error, origin, apply_workers, copy_workers, apply_delay, failover, objects, two_phase, audit, unreviewed, decoders,
        exclude, copy_rate, max_snapshot_age";
    let sql = format!(
        "UPDATE receiver.subscription s SET ({columns}) = (SELECT {columns} FROM jsonb_populate_record(s, $2::jsonb)) WHERE id = $1::integer"
    );
    spi::dynamic(&sql, &[&old.id, &subscription::sealed(given)?])?;
    let new = Subscription::named(&old.name)?;
    options::check_here(&new)?;
    if changes(&["conninfo", "publications", "slot_name", "failover", "plugin", "start_lsn", "objects"]).is_some()
        || new.two_phase && !old.two_phase
        || new.on_conflict == OnConflict::LatestWins && old.on_conflict != new.on_conflict
    {
        options::check_there(&new, !is_begun && new.is_made_by_call())?;
    }
    if !is_begun && new.is_made_by_call() {
        EarlySlot::reserve(&new)?.map_or(Ok(()), |slot| slot.keep(&new))?;
    }
    if is_begun && old.create_slot && new.slot_name != old.slot_name {
        report::warning(&super::removal::slot_left(&old.name, &old.slot_name));
    }
    if is_begun && new.publications != old.publications {
        changeover::prepare(&old)?;
    }
    if new.capturing && (&new.publications, new.objects, &new.exclude) != (&old.publications, old.objects, &old.exclude)
    {
        super::steer::set_capture(&new, true)?;
    }
    if new.brings_all() && !old.brings_all() {
        if !role::is_superuser(role::caller()) {
            return Err(Error::coded(
                Kind::Setup,
                sqlstate::INSUFFICIENT_PRIVILEGE,
                "only a superuser may set objects => 'all'",
            )
            .hint("It creates roles, and objects of any owner."));
        }
        options::require_same_locale(&new)?;
        due::fall_due(new.id, due::Due::Everything)?;
    }
    if new.exclude != old.exclude {
        exclusion::forget_compared(&new)?;
        if new.brings_all() {
            due::fall_due(new.id, due::Due::Schema)?;
        }
    }
    let (key, rate) = (new.key(), new.copy_rate_bytes);
    hooks::after_commit(move || key.with(|entry| entry.requests.copy_rate = Some(rate)));
    // A new worker would begin the parts that are under way again.
    let is_other =
        |(name, value): (&String, &Option<String>)| value.is_some() && !["name", "copy_rate"].contains(&name.as_str());
    if call.text("copy_rate").is_some() && !is_orphan && !call.0.iter().map(|(name, value)| (name, value)).any(is_other)
    {
        return Ok(());
    }
    let is_started = call.optional("start")?.unwrap_or(new.started);
    if is_started && !new.started { resume(&new) } else { new.set_started(is_started) }
}

fn resume(subscription: &Subscription) -> Result {
    subscription.require_startable()?;
    handover::call(subscription, plan::handover::Call::Start, Request::default()).map(drop)
}

/// Starting any other would take this database from the application.
fn is_publishers_turn(subscription: &Subscription) -> Result<bool> {
    Ok(matches!(Move::of(subscription)?.state, State::Following | State::Prepared | State::SwitchedBack))
}

pub fn set_started(name: Option<&str>, started: bool) -> Result {
    let chosen = name.map_or_else(Subscription::all, |name| Ok(vec![Subscription::named(name)?]))?;
    for subscription in chosen.iter().filter(|subscription| subscription.started != started) {
        if !started {
            subscription.set_started(false)?;
        } else if name.is_some() || subscription.require_startable().is_ok() && is_publishers_turn(subscription)? {
            resume(subscription)?;
        }
    }
    Ok(())
}
