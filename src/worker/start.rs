//! Everything before the stream: the slot, the first copy, and the proof that no change has been missed.
use super::catchup::{self, Prepared};
use super::history::{self, gap};
use crate::apply::{commit_at, sets};
use crate::background::to_end;
use crate::catalog::progress::{self, Stage};
use crate::catalog::proof::{self, Cause};
use crate::catalog::registry::{Entry, State};
use crate::catalog::subscription::{OnConflict, Subscription};
use crate::catalog::tables::{self, Phase};
use crate::catalog::{control, life, origins, owners, prepared, secrets};
use crate::copy;
use crate::database::publication;
use crate::error::{Error, Kind, Result};
use crate::pg::libpq::Connection;
use crate::pg::text::{self, literal};
use crate::pg::{origin, process, report, spi, table, xact};
use crate::publisher::replication::{self, Snapshot, System, Wire};
use crate::publisher::{Publisher, catalog, retention};
use crate::schema::{Ddl, capture, changeover, review};
use crate::sqlstate;
use std::rc::Rc;
use stream::Lsn;
use stream::route::{Hop, Route};

/// A process that has copied more keeps much memory in the server's caches, so another takes its place.
const MANY_TABLES: usize = 1000;

pub struct Started {
    /// In COPY BOTH, unless there are `ranges`.
    pub walsender: Connection,
    /// The decoders for a long backlog, or why the publisher gives none.
    pub ranges: Result<Option<Prepared>>,
    pub publisher: Hop,
    pub position: Lsn,
    /// How far the slot has been acknowledged, if the publisher says.
    pub confirmed: Lsn,
    /// The publisher's position before its tables were reviewed.
    pub reviewed_until: Lsn,
}

pub fn start(subscription: &Rc<Subscription>, wire: Wire, may_use_ranges: bool) -> Result<Started> {
    let key = subscription.key();
    require_usable(subscription)?;
    let publisher = Publisher::of(subscription)?;
    let mut walsender = publisher.replication()?;
    let system = replication::identify(&mut walsender)?;
    let is_own_publisher = xact::transaction(|| publisher.is_this_database(&system))?;
    key.with(|entry| {
        entry.status.publisher_lsn = system.position;
        entry.worker.is_own_publisher = is_own_publisher;
    });
    to_end(retention::observe(&mut walsender, subscription))?;
    if subscription.start_lsn > xact::transaction(|| origins::position(key))? {
        prepared::give_up_all(key, "start_lsn may have passed over its end")?;
    }
    let database = xact::transaction(|| Ok(text::portable(&system.database)))?;
    let hop = Hop::new(&system.identifier, &database, &subscription.slot_name);
    let (mut stage, mut position) = xact::transaction(|| resume(subscription, &mut walsender, &system))?;
    let route = Route(vec![hop]);
    origins::activate(key, origins::LEADER, &route)?;
    let store = |stage: Stage, position: Lsn| {
        xact::begin();
        progress::store(key.id, stage, &system.identifier, system.timeline)?;
        origins::provide_for_sessions(key, &route)?;
        commit_at(position.known(), 0).map(|_| xact::flush())
    };
    store(stage, position)?;
    xact::transaction(|| changeover::follow(subscription, stage, position))?;
    xact::transaction(|| review::follow_and_copy(Ddl { subscription, lsn: position }))?;

    let capture_secret = if subscription.capturing { subscription.capture_secret.as_ref() } else { None };
    if let Some(secret) = capture_secret
        && let Err(error) = xact::transaction(|| capture::update(&mut publisher.sql()?, subscription, secret))
    {
        report::warning(&error.during("updating the capture triggers, which go on as they are"));
    }
    let mut snapshot = None;
    if stage == Stage::CreatingSlot {
        process::show_activity("creating the slot, once the publisher's open transactions have ended", true);
        prepared::give_up_all(key, "everything is copied again")?;
        xact::transaction(|| prepared::remove_all(key.id))?;
        replication::drop_slot(&mut walsender, &subscription.slot_name)?;
        xact::transaction(|| publication::ensure(subscription))?;
        if let Some(secret) = capture_secret {
            xact::transaction(|| capture::reinstall(&mut publisher.sql()?, subscription, secret))?;
        }
        let created = replication::create_slot(&mut walsender, subscription)?;
        xact::transaction(|| life::start_history(key.id, created.lsn))?;
        key.with(|entry| entry.status.set_applied(created.lsn));
        crate::failpoint::reach("after_create_slot")?;
        stage = Stage::Copying;
        position = created.lsn;
        snapshot = Some(created);
        store(stage, position)?;
    }
    if stage == Stage::Copying {
        if subscription.reads_catalog() {
            first_copy(subscription, &mut walsender, snapshot)?;
        }
        store(Stage::Streaming, position)?;
        let count = "SELECT count(*) FROM receiver.table_state WHERE subscription = $1::integer";
        if xact::transaction(|| spi::one(count, &[&key.id])?.value::<usize>())? > MANY_TABLES {
            process::retire_soon();
            return Err(Error::new(Kind::Reconnect, "the copy is done, and a new worker streams"));
        }
    }
    xact::transaction(|| sets::look_for_losses(subscription, position))?;
    let end = if stage == Stage::Copying { replication::identify(&mut walsender)?.position } else { system.position };
    let ranges =
        if may_use_ranges { catchup::prepare_at_start(subscription, &mut walsender, position, end) } else { Ok(None) };
    let confirmed = match &ranges {
        Ok(Some(prepared)) => prepared.confirmed(),
        _ => open_stream(subscription, &mut walsender, position, position, wire)?,
    };
    let start = position.max(confirmed);
    if start != position {
        store(Stage::Streaming, start)?;
    }
    Ok(Started { walsender, ranges, publisher: hop, position: start, confirmed, reviewed_until: system.position })
}

fn require_usable(subscription: &Subscription) -> Result {
    if subscription.on_conflict == OnConflict::LatestWins && !origin::tracks_commit_times() {
        return Err(crate::catalog::subscription::needs_commit_times());
    }
    if subscription.capture_secret.as_deref().is_some_and(secrets::is_sealed) {
        let hint = format!("Run SELECT receiver.capture_ddl({}) again.", literal(&subscription.name));
        return Err(secrets::lost("secret for captured DDL", hint));
    }
    if subscription.stream().has_publications && subscription.publications.is_empty() {
        return Err(Error::setup(
            "no publication is named",
            "Set pg_receiver.publications, or pg_receiver.format = raw.",
        ));
    }
    Ok(())
}

/// `walsender` holds the snapshot.
fn first_copy(subscription: &Rc<Subscription>, walsender: &mut Connection, snapshot: Option<Snapshot>) -> Result {
    subscription.key().with(|entry| {
        entry.status.state = if entry.status.state == State::Connecting { State::Copying } else { entry.status.state }
    });
    let replaces = xact::transaction(|| Ok(tables::unready(subscription.id)?.iter().any(|table| table.replace_rows)))?;
    let run = |snapshot: Option<&Snapshot>| copy::run(subscription, snapshot, copy::Scope::First);
    let mut is_done = (snapshot.is_some() || !(subscription.copy_data || replaces)) && run(snapshot.as_ref())?;
    // Any command ends its snapshot.
    replication::identify(walsender)?;
    while !is_done {
        is_done = super::helpers::with_snapshot(subscription, |snapshot| run(Some(snapshot)))?;
    }
    copy::finish(subscription)
}

/// Where the subscription stands, once the publisher is known to be the one that it stood on.
fn resume(subscription: &Subscription, walsender: &mut Connection, system: &System) -> Result<(Stage, Lsn)> {
    let key = subscription.key();
    let stored = origins::position(key)?.known();
    owners::refresh(key.id)?;
    let starts_over = take_requests(subscription)?;
    let progress = if !starts_over { progress::load(key.id)? } else { None };
    let Some(progress) = progress else {
        origins::drop_all(key)?;
        let exists =
            subscription.create_slot && !starts_over && catalog::slot(walsender, &subscription.slot_name)?.is_some();
        let (stage, position) = match (starts_over || subscription.create_slot, exists) {
            (true, false) => (Stage::CreatingSlot, Lsn::NONE),
            (true, true) if subscription.adopts_slot() => (Stage::Streaming, progress::UNKNOWN),
            (true, true) => return Err(crate::catalog::subscription::slot_exists(&subscription.slot_name)),
            (false, _) => (Stage::Copying, subscription.start_lsn.max(progress::UNKNOWN)),
        };
        if stage == Stage::Streaming && subscription.reads_catalog() {
            adopt_tables(subscription)?;
        }
        // A crash from here on must not look like a subscription whose origins are lost.
        progress::store(key.id, stage, &system.identifier, system.timeline)?;
        progress::rest_at(key.id, position)?;
        return Ok((stage, position));
    };
    if progress.stage == Stage::CreatingSlot {
        return Ok((progress.stage, Lsn::NONE));
    }
    let position = stored.unwrap_or(progress.resting_lsn);
    if position.max(subscription.start_lsn) == Lsn::NONE {
        let message = "the subscription's position was not kept: it was running when this database was dumped";
        return Err(gap(subscription, message.into()));
    }
    let position = position.max(progress.fenced_until);
    history::require_same(subscription, walsender, system, &progress, position)?;
    if subscription.start_lsn > position && progress::to_start_from(position).is_some() {
        proof::doubt_all(key.id, Cause::Kept, "start_lsn has passed over changes")?;
    }
    Ok((progress.stage, position.max(subscription.start_lsn)))
}

/// A slot that postgresql.conf names and that exists is used with no copy, for the tables that are here.
fn adopt_tables(subscription: &Subscription) -> Result {
    for published in catalog::published(&mut Publisher::of(subscription)?.sql()?, &subscription.publications)? {
        if table::find(&tables::local_name(subscription.id, &published.name)?).is_some() {
            let state = tables::register(subscription, &published.name, published.oid, Phase::Ready)?;
            proof::keep_rows(state.id, proof::NOT_COPIED)?;
            tables::TableState { storage: published.storage, ..state }.save()?;
        }
    }
    Ok(())
}

/// Acts on `resync` and `map_table`. True if everything is to be copied again, from a new slot.
fn take_requests(subscription: &Subscription) -> Result<bool> {
    let sql = "DELETE FROM receiver.resync_request WHERE subscription = $1::integer RETURNING table_id";
    let requested: Vec<i32> = spi::column(sql, &[&subscription.id])?;
    let is_all = requested.contains(&0);
    for mut state in tables::all(subscription.id)? {
        let local = tables::local_name(subscription.id, &state.remote)?;
        if local != state.local || requested.contains(&state.id) || is_all {
            control::dismiss(subscription.key(), Entry::copier_pids)?;
        }
        let has_rows =
            || crate::catalog::sources::has_own_rows(&tables::TableState { local: local.clone(), ..state.clone() });
        if local != state.local && state.is_live() && table::find(&state.local).is_none() && has_rows()? {
            // The table has been renamed here, rows and all.
            state.local = local;
            state.save()?;
        } else if local != state.local {
            state.remove()?;
            continue;
        }
        if is_all && state.state != Phase::Unpublished || requested.contains(&state.id) {
            // By name: the table that had it on the publisher may have been replaced.
            state.remote_oid = 0;
            state.is_resync = true;
            state.start_over(true)?;
        }
    }
    Ok(is_all)
}

/// Returns how far the slot has been acknowledged, which cannot be past `position`. What commits before `received` is left out.
pub fn open_stream(
    subscription: &Subscription,
    walsender: &mut Connection,
    position: Lsn,
    received: Lsn,
    wire: Wire,
) -> Result<Lsn> {
    let name = &subscription.slot_name;
    let mut confirmed = Lsn::NONE;
    if subscription.speaks_sql() {
        let slot = catalog::slot(walsender, name)?
            .ok_or_else(|| gap(subscription, format!("replication slot \"{name}\" does not exist on the publisher")))?;
        if let Some(reason) = &slot.lost_for {
            let cause = cause_of_loss(reason);
            return Err(gap(subscription, format!("replication slot \"{name}\" has been invalidated: {cause}")));
        }
        if slot.failover == Some(false) && subscription.failover {
            replication::set_failover(walsender, name, true)?;
        }
        confirmed = slot.confirmed;
    }
    let from = progress::to_start_from(position).unwrap_or_default();
    replication::start(walsender, subscription, progress::to_start_from(received).unwrap_or_default(), wire).map_err(
        |error| match (error.kind, error.code.as_str()) {
            (Kind::Publisher, sqlstate::UNDEFINED_OBJECT | sqlstate::OBJECT_NOT_IN_PREREQUISITE_STATE)
                if error.message.contains(name.as_str()) =>
            {
                gap(subscription, error.message.clone())
            }
            _ => error,
        },
    )?;
    // The server would start from the slot's position without a word, if that is ahead.
    let confirmed = walsender.slot_position().unwrap_or(confirmed);
    if from != Lsn::NONE && confirmed > from {
        let message = format!(
            "replication slot \"{name}\" is at {confirmed}, ahead of {from} where this side stands: it has been recreated, advanced or read by another, or this server was a standby that pg_receiver.standby_slots did not name"
        );
        let accept = format!(
            " To lose the changes in between, and go on, run SELECT receiver.alter({}, start_lsn => '{confirmed}').",
            literal(&subscription.name)
        );
        let error = gap(subscription, message);
        let hint = error.hint.clone().unwrap_or_default() + &accept;
        return Err(error.hint(hint));
    }
    Ok(confirmed)
}

/// `reason` is as `pg_replication_slots` has it.
fn cause_of_loss(reason: &str) -> &str {
    match reason {
        "wal_removed" => "the publisher has removed log that it needs, as max_slot_wal_keep_size allows",
        "idle_timeout" => "it was unused for longer than the publisher's idle_replication_slot_timeout",
        "rows_removed" => {
            "the primary has removed catalog rows that it needs, which hot_standby_feedback and a primary_slot_name prevent"
        }
        "wal_level_insufficient" => "the primary's wal_level has been lowered below logical",
        "conflicting" => {
            "it conflicted with recovery, for lack of hot_standby_feedback and a primary_slot_name, or of wal_level = logical on the primary"
        }
        other => other,
    }
}
