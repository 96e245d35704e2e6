//! Before any row is copied: the tables are created or checked, and their parts are laid out.
use super::part::Source;
use super::replace::ReplicaTriggers;
use super::split::{self, Size};
use super::{Scope, ahead};
use crate::apply::target::Target;
use crate::apply::truncate::truncate;
use crate::catalog::mapping::Mapping;
use crate::catalog::subscription::{OnConflict, Subscription};
use crate::catalog::tables::{self, Phase, TableState};
use crate::catalog::{column_history, owners, progress, proof, review, sources};
use crate::database;
use crate::error::{Error, Result};
use crate::pg::text::Name;
use crate::pg::{report, spi, xact};
use crate::publisher::Reader;
use crate::publisher::catalog::{self, Published};
use crate::publisher::replication::Snapshot;
use crate::row::record;
use crate::schema::create::{self, Within};
use crate::schema::object::{self, Kind, Object};
use crate::schema::pending::Awaits;
use crate::schema::{self, Ddl, copying, expressions, follow, local, named, poll};
use plan::{Sharing, Storage};
use std::collections::{HashMap, HashSet};
use std::rc::Rc;
use stream::Lsn;
use stream::life::Event;

/// Each holds a few locks until its transaction ends.
const TABLES_A_TRANSACTION: usize = 100;

const INTERRUPTED: &str = "its copy was interrupted";

struct Job {
    state: TableState,
    table: Published,
    exists: bool,
    /// Rows of this source may be in it, under the columns of an earlier time.
    may_be_ours: bool,
    /// Its shape has to be merged with those of other sources.
    is_tenant: bool,
}

/// Returns how many parts there are to copy. `None` leaves the rest of a first copy until the stream has caught up with it.
pub fn prepare(
    subscription: &Rc<Subscription>,
    reader: &mut Reader,
    snapshot: Option<&Snapshot>,
    scope: Scope,
) -> Result<Option<usize>> {
    let ddl = Ddl { subscription, lsn: snapshot.map_or(Lsn::NONE, |snapshot| snapshot.lsn) };
    let published = reader.read(|publisher| {
        xact::transaction(|| catalog::require_publications(publisher, &subscription.publications))?;
        catalog::published(publisher, &subscription.publications)
    })?;
    let published = xact::transaction(|| admitted(subscription, published))?;
    let is_first = matches!(scope, Scope::First);
    let follows_reports = subscription.follow_ddl && subscription.capture_secret.is_some();
    let at_slot: Vec<Published> = xact::transaction(|| progress::tables_at_slot(subscription.id))?;
    let at_slot: HashMap<u32, Published> = at_slot.into_iter().map(|table| (table.oid, table)).collect();
    let jobs = xact::transaction(|| match_up(ddl, published, &at_slot, scope))?;
    if let Some(job) = jobs.iter().find(|job| !job.exists && !subscription.create_tables) {
        return Err(follow::missing_table(&job.state.local));
    }
    if !is_first && follows_reports {
        ahead::let_stream_go_first(ddl, jobs.iter().filter(|job| job.exists).map(|job| (&job.state, &job.table)))?;
    }
    if subscription.brings_all() {
        xact::transaction(|| database::sync::before_tables(ddl, &mut reader.connection, is_first))?;
    }
    let keys = |exists: bool| {
        Vec::from_iter(jobs.iter().filter(|job| job.exists == exists).map(|job| object::table_key(job.table.oid)))
    };
    let describe = |reader: &mut Reader, keys: &Vec<String>| match keys.is_empty() {
        true => Ok(Vec::new()),
        false => reader.read(|publisher| object::describe(publisher, subscription, keys)),
    };
    let missing = describe(reader, &keys(false))?;
    let unfinished: HashSet<Name> = xact::transaction(|| {
        let made_bare = ddl.store().made_for_row_types(jobs.iter().map(|job| job.table.oid).collect())?;
        Ok(ddl.pending().abandoned_tables()?.into_iter().chain(made_bare).collect())
    })?;
    // With capture, every table is described. Without, only those whose schema here is to be followed.
    let is_followed = |job: &&Job| job.is_tenant || job.exists && job.may_be_ours && subscription.polls_schema();
    let mut wanted = keys(true);
    if subscription.capture_secret.is_none() && unfinished.is_empty() {
        wanted = jobs
            .iter()
            .filter(is_followed)
            .filter(|job| job.exists)
            .map(|job| object::table_key(job.table.oid))
            .collect();
    }
    let present = describe(reader, &wanted)?;
    if follows_reports && let Some(outdated) = ahead::outdated(ddl, &missing, &present)? {
        if !is_first {
            ahead::await_stream(ddl, &outdated.name)?;
            ahead::align_unreported(ddl, &missing, &present)?;
        } else if subscription.copy_data {
            return Ok(None);
        }
    }
    if subscription.polls_schema() {
        xact::transaction(|| {
            copying::before_tables(ddl, &missing).and_then(|()| copying::before_tables(ddl, &present))
        })?;
    }
    require_same_field_order(ddl, reader, &jobs)?;
    let mut by_table =
        poll::families(&[&missing[..], &present].concat(), jobs.iter().filter(is_followed).map(|job| job.table.oid));
    xact::transaction(|| {
        create::plan(ddl, &missing)?;
        create::finish_abandoned(ddl, &unfinished, &present)?;
        let is_joining =
            |object: &Object| jobs.iter().any(|job| job.is_tenant && !job.may_be_ours && job.table.oid == object.under);
        let mut needed = present.clone();
        needed.retain(|object| object.kind() < Kind::Table || is_joining(object));
        if jobs.iter().filter(is_followed).any(|job| job.exists) {
            create::plan(ddl, &needed)?;
        }
        if subscription.capture_secret.is_some() {
            by_table.extend(store_present(ddl, &jobs, present, is_first)?);
        }
        Ok(())
    })?;
    create::tables_and_types(ddl, Within::OwnTransactions)?;

    if subscription.brings_all() && !missing.is_empty() {
        database::sync::before_rows(ddl, reader, &missing)?;
    }
    if subscription.create_tables && snapshot.is_some() {
        let keys = named::in_values(reader, jobs.iter().map(|job| &job.table))?;
        named::create(ddl, &describe(reader, &keys)?)?;
    }

    let sizes = split::sizes(reader, jobs.iter().map(|job| job.table.oid).collect())?;
    let mut parts = 0;
    let mut groups = split::Groups::default();
    for some in jobs.chunks(TABLES_A_TRANSACTION) {
        xact::transaction(|| {
            for job in some {
                let copies = snapshot.is_some() && (subscription.copy_data || !is_first || job.state.replace_rows);
                let size = sizes.get(&job.table.oid).copied().unwrap_or_default();
                let source = Source {
                    table: job.table.clone(),
                    objects: by_table.remove(&job.table.oid).unwrap_or_default(),
                    // Even a few tables are shared among the workers.
                    group: groups.assign(size, jobs.len().div_ceil(subscription.copy_workers)),
                    keeps_snapshot: false,
                    snapshot_note: None,
                };
                let state = TableState { replace_rows: job.state.replace_rows && job.exists, ..job.state.clone() };
                parts += plan_table(ddl, reader, state, source, copies.then_some(size))?;
                if !copies && let Some(earlier) = at_slot.get(&job.table.oid) {
                    start_from(job, earlier)?;
                }
            }
            Ok(())
        })?;
    }
    Ok(Some(parts))
}

/// For the tables that are here already: one that the user has made may not be described at all.
fn require_same_field_order(ddl: Ddl<'_>, reader: &mut Reader, jobs: &[Job]) -> Result {
    let has_own_types = |job: &&Job| job.exists && job.table.columns.iter().any(|column| column.base.is_some());
    let tables: Vec<u32> = jobs.iter().filter(has_own_types).map(|job| job.table.oid).collect();
    if tables.is_empty() {
        return Ok(());
    }
    let composites = reader.read(|publisher| schema::namesakes::composites_in(publisher, tables.clone()))?;
    xact::transaction(|| schema::namesakes::require_same_orders(ddl, composites))
}

fn admitted(subscription: &Subscription, published: Vec<Published>) -> Result<Vec<Published>> {
    schema::review::follow_catalog(subscription)?;
    let mut admitted = Vec::new();
    for table in published {
        admitted.extend(review::admits(subscription, table.oid)?.then_some(table));
    }
    Ok(admitted)
}

/// For a table that gets no copy: its rows are to be all that the stream has brought since the slot was made.
fn start_from(job: &Job, at_slot: &Published) -> Result {
    let Some(mut state) = tables::by_id(job.state.id)? else { return Ok(()) };
    state.storage.clone_from(&at_slot.storage);
    // One that has only just been created has the columns of now.
    state.membership =
        at_slot.membership.with_columns_of(if job.exists { &at_slot.membership } else { &state.membership });
    state.save()
}

/// Stores what captured DDL needs to know of the tables that exist here. Returns the objects of those known before.
fn store_present(
    ddl: Ddl<'_>,
    jobs: &[Job],
    present: Vec<Object>,
    is_first: bool,
) -> Result<HashMap<u32, Vec<Object>>> {
    let mut known = HashSet::new();
    for table in present.iter().filter(|object| object.kind() == Kind::Table) {
        known.extend(ddl.store().get(&table.key)?.map(|_| table.oid));
    }
    let mut new_roots = HashSet::new();
    if !known.is_empty() && ddl.subscription.create_tables {
        for root in present.iter().filter(|object| object.kind() == Kind::Table && object.under == 0) {
            new_roots.extend(ddl.local_owner(root)?.is_none().then_some(root.oid));
        }
    }
    let mut states = HashMap::new();
    for job in jobs.iter().filter(|job| known.contains(&job.table.oid)) {
        states.insert(job.table.oid, (&job.state, job.state.mirrors_partitions()?));
    }
    let mut by_table = HashMap::<u32, Vec<Object>>::new();
    for object in present {
        let state = states
            .get(&object.under)
            .filter(|(_, mirrors_partitions)| object.table_oid == object.under || *mirrors_partitions)
            .map(|(state, _)| state);
        let is_replaced = state.is_some_and(|state| state.replace_rows) && object.kind() >= Kind::Table;
        if !is_replaced && ddl.store().get(&object.key)?.is_none() {
            let awaits = match object.kind() {
                Kind::Table if new_roots.contains(&object.oid) => Some(Awaits::Nothing),
                kind if kind.is_part_of_table() && new_roots.contains(&object.table_oid) => {
                    Some(create::awaited_by(&object))
                }
                // Made since an earlier attempt, so its report will be passed over as older than this description.
                Kind::Table => state.map(|_| Awaits::Nothing),
                kind if kind.is_part_of_table() => state.map(|_| create::awaited_by(&object)),
                _ => (!is_first || !known.is_empty()).then_some(Awaits::Nothing),
            };
            ddl.store().put(&object, ddl.lsn, awaits)?;
        }
        if state.is_some() {
            by_table.entry(object.under).or_default().push(object);
        }
    }
    Ok(by_table)
}

/// Pairs the tables that wait with the publisher's.
fn match_up(
    ddl: Ddl<'_>,
    published: Vec<Published>,
    at_slot: &HashMap<u32, Published>,
    scope: Scope,
) -> Result<Vec<Job>> {
    let subscription = ddl.subscription;
    let is_late = matches!(scope, Scope::Late(_));
    let waiting = match scope {
        Scope::Late(states) => states,
        Scope::First => {
            for table in &published {
                let id = subscription.id;
                let name = &at_slot.get(&table.oid).unwrap_or(table).name;
                if tables::by_name(id, name)?.is_none() && tables::by_oid(id, table.oid)?.is_none() {
                    tables::register(subscription, name, table.oid, Phase::Waiting)?;
                }
            }
            tables::unready(subscription.id)?
        }
    };
    let by_oid: HashMap<u32, &Published> = published.iter().map(|table| (table.oid, table)).collect();
    let by_name: HashMap<_, &Published> = published.iter().map(|table| (&table.name, table)).collect();
    let mut jobs = Vec::new();
    for mut state in waiting.into_iter().filter(|state| matches!(state.state, Phase::Waiting | Phase::Copying)) {
        let known = if subscription.follow_ddl { by_oid.get(&state.remote_oid) } else { None };
        let Some(&table) = known.or(by_name.get(&state.remote)) else {
            state.leave(ddl.lsn)?;
            continue;
        };
        if is_late && subscription.polls_schema() && waits_for_stream(subscription, &state, table)? {
            continue;
        }
        if state.remote_oid != table.oid {
            state.remote_oid = table.oid;
            state.save()?;
        }
        follow::rename(ddl, &mut state, &table.name)?;
        if subscription.has_mask {
            state.mapping = Mapping::of(subscription.id, &state.remote)?;
        }
        let exists = spi::one("SELECT to_regclass($1) IS NOT NULL", &[&state.local.quoted()])?.flag();
        // It has come here as a partition, with the rows that it had then.
        let was_below =
            ddl.store().ours(&object::table_key(table.oid))?.is_some_and(|stored| stored.under != table.oid);
        state.replace_rows |= exists && was_below;
        let may_be_ours = state.replace_rows || state.state == Phase::Copying;
        let is_tenant =
            subscription.follow_ddl && xact::without_keeping_locks(|| state.policy())?.sharing == Sharing::Tenant;
        jobs.push(Job { state, table: table.clone(), exists, may_be_ours, is_tenant });
    }
    Ok(jobs)
}

/// Whether another table here has this one's name, or is streamed to and has become its partition. The worker sees to
/// that once the stream has got there.
fn waits_for_stream(subscription: &Subscription, state: &TableState, table: &Published) -> Result<bool> {
    let holder = tables::by_name(subscription.id, &table.name)?;
    let mut is_blocked = holder.is_some_and(|holder| holder.id != state.id && holder.is_live());
    for partition in table.membership.partitions.keys().filter_map(|oid| oid.parse().ok()) {
        is_blocked |= tables::by_oid(subscription.id, partition)?.is_some_and(|partition| partition.is_live());
    }
    Ok(is_blocked)
}

/// With no size, the table's rows are not copied. Returns how many parts are left.
fn plan_table(
    ddl: Ddl<'_>,
    reader: &mut Reader,
    mut state: TableState,
    mut source: Source,
    size: Option<Size>,
) -> Result<usize> {
    let subscription = ddl.subscription;
    let table = &source.table.clone();
    if state.membership.definition.oid == table.oid {
        expressions::require_still_hidden(&state, &table.membership.numbers)?;
    }
    state.storage = table.storage.clone();
    let before = std::mem::replace(&mut state.membership, table.membership.clone());
    let takes_sql = state.policy()?.storage == Storage::Sql;
    if !state.replace_rows {
        copying::before_first_rows(ddl, &state, table, &source.objects)?;
        state.has_places = !crate::catalog::columns::places(state.id)?.0.is_empty();
    }
    let done = "SELECT count(copied_at) > 0, count(*) - count(copied_at),
        coalesce((SELECT source->'table' FROM receiver.copy_part WHERE table_id = $1::integer LIMIT 1), 'null') FROM receiver.copy_part WHERE table_id = $1::integer";
    record! { struct Earlier { has_begun: bool, parts_left: usize, table: crate::row::Json<Option<Published>> } }
    let earlier: Earlier = spi::one(done, &[&state.id])?.read()?;
    // An earlier release has stored fewer of its fields.
    let is_same = earlier.table.0.map(|mut then| {
        then.membership.versions.clone_from(&table.membership.versions);
        then.membership.definition.clone_from(&table.membership.definition);
        then == *table
    });
    match (earlier.has_begun, is_same == Some(true)) {
        (true, _) if earlier.parts_left == 0 => return Ok(0),
        // A shard may have committed the part that this side has not.
        _ if takes_sql => state.replace_rows |= is_same.is_some(),
        (true, _) if state.mapping.mode.end_column().is_some() => {
            state.require_nothing_to_keep(subscription, INTERRUPTED)?;
            sources::erase_own_rows(&state)?
        }
        (true, true) if !is_by_place(&state)? && obstacle_to_resuming(ddl, &state, table)?.is_none() => {
            put_off_unique_indexes(ddl, table)?;
            return Ok(earlier.parts_left);
        }
        // Those would take a TRUNCATE of ours for the publisher's, and hear of the finished parts' rows twice.
        (true, true) if !ReplicaTriggers::of(&state)?.has_any => {
            state.require_nothing_to_keep(subscription, INTERRUPTED)?;
            truncate(subscription, &[&state], false)?
        }
        (true, _) => state.replace_rows = true,
        // Its columns may have changed since it was created, and the way of `replace_rows` deals with that.
        (false, _) => state.replace_rows |= is_same == Some(false) && !sources::has_own_rows(&state)?,
    }
    state.forget_parts()?;
    let is_preset = size.is_some() && sources::belongs_to_extension(&state)?;
    state.replace_rows |= is_preset && !state.is_later_source;
    // Its rows have come by comparison so far.
    if let Some(found) = local::relation(&state.local)?
        && let Some(version) = owners::version(subscription.id, found.id().oid)?
    {
        if local::is_unlogged(&state.local)? {
            ddl.run_in(found.owner, &state.local.schema, &format!("ALTER TABLE {} SET LOGGED", state.local))?;
        }
        if version == owners::WRITTEN_HERE {
            proof::note_write(state.id, true)?;
        }
        owners::set_version(subscription.id, found.id().oid, None)?;
        state.replace_rows |= sources::has_own_rows(&state)?;
    }
    if state.replace_rows {
        state.membership = state.membership.with_columns_of(&before);
    }
    if !state.replace_rows {
        let mut merges = false;
        if !takes_sql {
            let target = Target::for_published(subscription, &state, table)?;
            merges = target.has_unique_key && subscription.on_conflict != OnConflict::Stop;
            target.close();
        }
        if size.is_some() && !merges && sources::has_own_rows(&state)? {
            return Err(Error::setup(
                format!(
                    "table {} is not empty, and a copy of {} would double or collide with the rows that it already has",
                    state.local, state.remote
                ),
                format!(
                    "If they are the publisher's rows already, subscribe with copy_data => false. To give them up for the publisher's, run {}.",
                    state.resync_call(subscription)
                ),
            ));
        }
        if size.is_none() || merges && sources::has_own_rows(&state)? {
            proof::keep_rows(state.id, proof::NOT_COPIED)?;
        }
        if ddl.lsn != Lsn::NONE {
            column_history::record(&state, ddl.lsn, &table.columns)?;
        }
    }
    let mut conditions = Vec::new();
    if let Some(size) = size {
        // In one transaction, so that readers see the old rows until they see the new, and a crash mixes none up.
        let is_whole = takes_sql || state.replace_rows || sources::has_own_rows(&state)?;
        let cut =
            if is_whole { split::Cut::whole() } else { split::cut(reader, table, &state.mapping, size, subscription)? };
        let obstacle = match () {
            () if !size.is_large(subscription) => None,
            () if is_whole => Some("its rows are written in one transaction"),
            () if cut.is_by_place => Some("it has no key that it can be cut by"),
            () => obstacle_to_resuming(ddl, &state, table)?,
        };
        source.keeps_snapshot = obstacle.is_some();
        let few = cut.is_scattered.then_some("its key is not in the order of its pages, so its parts are few and long");
        source.snapshot_note = obstacle.or(few).map(str::to_owned);
        if let Some(note) = &source.snapshot_note {
            let (name, table) = (&subscription.name, &state.remote);
            report::log(format!(
                "subscription \"{name}\" may hold one snapshot past max_snapshot_age for table {table}: {note}"
            ));
        }
        conditions = cut.conditions;
    }
    let sql = "INSERT INTO receiver.copy_part (table_id, source, condition) SELECT $1::integer, $2::jsonb, unnest($3::text[])";
    spi::execute(sql, &[&state.id, &serde_json::to_value(&source)?, &conditions])?;
    let sql = "UPDATE receiver.table_state SET rows_copied = 0, rows_expected = $2::bigint, bytes_expected = $3::bigint WHERE id = $1::integer";
    spi::execute(sql, &[&state.id, &size.map(|size| size.rows), &size.map(|size| size.bytes)])?;
    state.advance(if size.is_some() { Event::Planned } else { Event::CopySkipped })?;
    Ok(conditions.len())
}

fn is_by_place(state: &TableState) -> Result<bool> {
    let sql = "SELECT bool_or(starts_with(condition, 'ctid ')) FROM receiver.copy_part WHERE table_id = $1::integer";
    Ok(spi::one(sql, &[&state.id])?.flag())
}

/// Parts from different snapshots need a key to overlay changes by, and nothing that could object to the overlap.
fn obstacle_to_resuming(ddl: Ddl<'_>, state: &TableState, published: &Published) -> Result<Option<&'static str>> {
    if state.mapping.mode.end_column().is_some() {
        return Ok(Some("it keeps old rows"));
    }
    let target = Target::for_published(ddl.subscription, state, published)?;
    let has_key = target.has_unique_key;
    let objects = target.observers.triggers || target.has_other_constraints();
    target.close();
    let gets_key = ddl.pending().awaiting(Awaits::Rows(published.oid))?.iter().any(Object::is_identity);
    if published.key().is_empty() || !(has_key || gets_key) {
        return Ok(Some("it has no key on both servers"));
    }
    Ok(objects.then_some("it has replica triggers or further constraints here"))
}

/// Rows of different snapshots may share a value until the stream has passed the last.
fn put_off_unique_indexes(ddl: Ddl<'_>, published: &Published) -> Result {
    let pending = ddl.pending().awaiting(Awaits::Rows(published.oid))?;
    let mut unique = pending.iter().filter(|part| part.is_unique() && !part.is_identity());
    unique.try_for_each(|index| ddl.pending().create_later(&index.key, Awaits::AllTables))
}
