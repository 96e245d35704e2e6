//! `capture_ddl`: the publisher's event triggers, and what is done with their reports.
use super::create::{self, Within};
use super::ddl::Ddl;
use super::object::{self, Kind, Object, Table};
use super::store::Awaits;
use super::{alter, drop, follow, shaped};
use crate::catalog::registry::Entry;
use crate::catalog::subscription::{self, Subscription};
use crate::catalog::tables::{self, Phase, TableState};
use crate::catalog::{brought, control, life, shapes, sources};
use crate::error::{Error, Result};
use crate::pg::libpq::Connection;
use crate::pg::spi;
use crate::pg::text::{self, Name};
use crate::publisher::catalog::PUBLISHED;
use crate::row::{Param, bytea};
use description::diff;
use serde::Deserialize;
use std::collections::HashMap;
use stream::Lsn;

/// Hexadecimal digits before the report.
const SIGNATURE: usize = 64;

/// The triggers' schema on the publisher, and the prefix of their messages. A slot's name needs no quoting.
fn schema(subscription: &Subscription) -> String {
    subscription::derived_name("receiver_ddl", &subscription.slot_name)
}

/// With the words that are the same for every publication filled in.
fn script(subscription: &Subscription) -> String {
    include_str!("../../sql/publisher/capture.sql")
        .replace("@brings_all@", &subscription.brings_all().to_string())
        .replace("@describe@", &object::describing_query())
        .replace("@schema@", &schema(subscription))
        .replace("@version@", env!("CARGO_PKG_VERSION"))
}

pub fn install(publisher: &mut Connection, subscription: &Subscription, secret: &str) -> Result {
    let (schema, publications) = (schema(subscription), subscription.publications.to_text().unwrap_or_default());
    // In hexadecimal, no publication's name can end the function's body.
    let constant = format!(
        "convert_from(decode('{}', 'hex'), '{}')",
        &bytea(&text::encode(&publications))[2..],
        text::encoding_name()
    );
    let baseline = format!(
        "{PUBLISHED} SELECT {schema}.send(jsonb_build_object('baseline', true, 'objects',
            {schema}.describe($1, ARRAY(SELECT 'pg_class:' || oid FROM published)::text)))"
    );
    let run = |publisher: &mut Connection| {
        publisher.query(
            "BEGIN; SET LOCAL log_parameter_max_length = 0; SET LOCAL log_parameter_max_length_on_error = 0",
            &[],
        )?;
        publisher.query("SELECT set_config('receiver_ddl.secret', $1, true) IS NULL", &[&secret])?;
        publisher.query(&script(subscription).replace("@publications@", &constant), &[])?;
        publisher.query(&baseline, &[&publications])?;
        publisher.query("COMMIT", &[]).map(|_| ())
    };
    publisher.until_unlocked(run).map_err(|error: Error| {
        if error.code == "42501" { error.hint("Event triggers need a superuser in the conninfo.") } else { error }
    })
}

/// The version that has installed the triggers, or nothing if it has not said. `None` if there are none: any role could
/// have made a schema of that name, but only a superuser's counts.
fn installed_by(publisher: &mut Connection, subscription: &Subscription) -> Result<Option<String>> {
    let sql = "SELECT coalesce(obj_description(to_regproc(nspname || '.report'), 'pg_proc'), '')
        FROM pg_namespace JOIN pg_roles r ON r.oid = nspowner WHERE nspname = $1::name AND rolsuper";
    publisher.one(sql, &[&schema(subscription)])?.value()
}

/// A publisher that has been restored from a backup may have lost the triggers.
pub fn reinstall(publisher: &mut Connection, subscription: &Subscription, secret: &str) -> Result {
    if installed_by(publisher, subscription)?.is_none() { install(publisher, subscription, secret) } else { Ok(()) }
}

/// The triggers of an earlier release describe less than this one has to know.
pub fn update(publisher: &mut Connection, subscription: &Subscription, secret: &str) -> Result {
    let is_outdated =
        installed_by(publisher, subscription)?.is_some_and(|version| version != env!("CARGO_PKG_VERSION"));
    if is_outdated { install(publisher, subscription, secret) } else { Ok(()) }
}

pub fn remove(publisher: &mut Connection, subscription: &Subscription) -> Result {
    let schema = schema(subscription);
    if installed_by(publisher, subscription)?.is_none() {
        return Ok(());
    }
    // The farewell only lets the worker forget the secret, so triggers that are broken need not send it.
    let _ = publisher.query(&format!("SELECT {schema}.send('{{\"released\": true}}')"), &[]);
    publisher.query(&format!("DROP SCHEMA IF EXISTS {schema} CASCADE"), &[]).map(|_| ())
}

pub fn is_for(subscription: &Subscription, prefix: &[u8]) -> bool {
    subscription.capture_secret.is_some() && prefix == schema(subscription).as_bytes()
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Report {
    /// Tables whose rows the command is about to compute anew.
    rewritten: Vec<u32>,
    dropped: Vec<(String, i32)>,
    dropped_indexes: Vec<Name>,
    tag: String,
    objects: Vec<Object>,
    all_tables: bool,
    /// The objects as they were when capture began.
    baseline: bool,
    released: bool,
    /// Some command has run, about an object of any kind.
    any_change: bool,
    /// All the published tables, after a change to a publication.
    published: Option<std::collections::HashSet<u32>>,
}

/// `rewritten` carries over from one report of a source transaction to the next.
pub fn apply(subscription: &Subscription, lsn: Lsn, xid: u32, message: &[u8], rewritten: &mut Vec<u32>) -> Result {
    let ddl = Ddl { subscription, lsn };
    let (signature, body) = message.split_at(message.len().min(SIGNATURE));
    let sql = "SELECT CASE WHEN sha256(encode(sha256(secret || sha256(secret || convert_to($2, 'UTF8') || $3::bytea)), 'hex')::bytea) = sha256($4::bytea)
        THEN convert_from($3::bytea, 'UTF8') END FROM convert_to($1, 'UTF8') secret";
    let verified = spi::one(sql, &[&subscription.capture_secret, &xid, &bytea(body), &bytea(signature)])?;
    if verified.get().is_none() {
        return ddl.note(
            "-- a message that claims to report a schema change",
            "rejected: it is not signed by the capture triggers",
        );
    }
    let mut report: Report = verified.json()?;
    if report.released {
        return spi::execute(
            "UPDATE receiver.subscription SET capture_secret = NULL WHERE id = $1::integer AND NOT capturing",
            &[&subscription.id],
        );
    }
    if report.any_change {
        let is_followed = subscription.follow_ddl && subscription.brings_all();
        return if is_followed { brought::fall_due(subscription.id, brought::Due::Schema) } else { Ok(()) };
    }
    object::receive(subscription, &mut report.objects)?;
    if report.baseline || !subscription.follow_ddl {
        return report.objects.iter().try_for_each(|object| ddl.store().put(object, lsn, None));
    }
    if let Some(published) = &report.published {
        return super::reconcile::unpublish(ddl, |state| !published.contains(&state.remote_oid));
    }
    rewritten.extend(&report.rewritten);
    for name in &report.dropped_indexes {
        report.dropped.extend(ddl.store().index_keys(name)?.into_iter().map(|key| (key, 0)));
    }
    drop::all(ddl, &report.dropped)?;
    if report.objects.is_empty() { Ok(()) } else { changed(ddl, report, &std::mem::take(rewritten)) }
}

/// What becomes of a table in a report, and of its parts.
#[derive(Clone, Copy, PartialEq)]
enum Treatment {
    Create,
    Alter,
    /// It has no rows, or they come again by a copy.
    AlterEmpty,
    /// A copy will bring it up to date, as of a later snapshot.
    Leave,
}

fn changed(ddl: Ddl<'_>, mut report: Report, rewritten: &[u32]) -> Result {
    let (store, subscription) = (ddl.store(), ddl.subscription);
    report.objects.sort_by_key(|object| (object.kind(), object.depth, object.oid));
    let (mut known, mut objects) = (HashMap::new(), Vec::new());
    for object in &report.objects {
        let stored = store.get(&object.key)?;
        // A later description is from a copy, which had the change already.
        if stored.as_ref().is_none_or(|(lsn, _)| *lsn <= ddl.lsn) {
            objects.push(object);
            known.extend(stored.map(|(_, old)| (object.key.clone(), old)));
        }
    }
    let concerns_us = |object: &&Object| match object.kind() {
        Kind::Table => object.asked,
        Kind::Enum | Kind::Range | Kind::Domain | Kind::Composite if report.all_tables => true,
        _ => object.asked && known.contains_key(&object.key),
    };
    if !objects.iter().any(concerns_us) {
        return Ok(());
    }
    let of_kind = |wanted: fn(Kind) -> bool| objects.iter().copied().filter(move |object| wanted(object.kind()));

    for new in of_kind(|kind| kind < Kind::Table) {
        match known.get(&new.key) {
            // The command took no lock on a type that it only uses, so another's change to that may have come between.
            Some(old) if !new.asked && matches!(new.kind(), Kind::Enum | Kind::Domain) => alter::object(ddl, old, old)?,
            Some(old) if new.kind() == Kind::Other => {
                ddl.best_effort("altered", new, || alter::object(ddl, old, new))?;
                store.put(new, ddl.lsn, None)?
            }
            Some(old) if new.kind() == Kind::Sequence && old.table_oid != new.table_oid => {
                alter::object(ddl, old, new).and_then(|()| alter::disown(ddl, new))?;
                store.put(new, ddl.lsn, None).and_then(|()| alter::own(ddl, new))?
            }
            Some(old) => alter::object(ddl, old, new).and_then(|()| store.put(new, ddl.lsn, None))?,
            None => store.put(new, ddl.lsn, Some(Awaits::Nothing))?,
        }
    }
    outdate_parked_rows(ddl, &objects, &known)?;
    let (mut treatments, mut rewritten) = (HashMap::<u32, Treatment>::new(), rewritten.to_vec());
    for table in of_kind(|kind| kind == Kind::Table) {
        let (old, new) = (known.get(&table.key).and_then(Object::as_table), table.as_table());
        let (Some(old), Some(new), Some(state)) = (old, new, tables::by_oid(subscription.id, table.oid)?) else {
            continue;
        };
        if let Some(published) = &new.published {
            shaped::require_still_hidden(&state, &published.membership.numbers)?;
        }
        for column in new
            .columns
            .iter()
            .filter(|column| diff::earlier(&old.columns, column).is_none_or(|was| was.name != column.name))
        {
            rewritten
                .extend(shaped::must_be_copied(&state, &column.name, column.missing.is_some())?.then_some(table.oid));
        }
    }
    for table in of_kind(|kind| kind == Kind::Table) {
        let treatment = choose(ddl, &report, table, known.contains_key(&table.key), &rewritten, &treatments)?;
        if treatment == Treatment::Leave {
            rename_before_copy(ddl, table)?;
        }
        treatments.insert(table.oid, treatment);
    }
    let treatment_of = |object: &Object| treatments.get(&object.table_oid).copied().unwrap_or(Treatment::Leave);
    for object in of_kind(|kind| kind >= Kind::Table).filter(|object| treatment_of(object) == Treatment::Create) {
        store.put(object, ddl.lsn, object.comes_before_rows().then_some(Awaits::Nothing))?;
    }
    create::tables_and_types(ddl, Within::ThisTransaction)?;
    for new in of_kind(|kind| kind == Kind::Table).filter(|table| treatment_of(table) != Treatment::Leave) {
        update_table(ddl, known.get(&new.key), new, treatment_of(new))?;
    }
    for sequence in of_kind(|kind| kind == Kind::Sequence)
        .filter(|sequence| matches!(treatment_of(sequence), Treatment::Alter | Treatment::AlterEmpty))
    {
        alter::own(ddl, sequence)?;
    }
    let mut parts: Vec<Object> =
        of_kind(Kind::is_part_of_table).filter(|part| treatment_of(part) != Treatment::Leave).cloned().collect();
    create::sort_parts(&mut parts);
    // ADD CONSTRAINT … USING INDEX uses up an index without dropping it.
    for key in parts.iter().filter(|part| {
        part.kind() == Kind::Key && treatment_of(part) == Treatment::Alter && !known.contains_key(&part.key)
    }) {
        let is_used_up = |index: &&Object| {
            index.kind() == Kind::Index && index.is_unique() && report.objects.iter().all(|kept| kept.key != index.key)
        };
        store.parts_of(key.table_oid)?.iter().filter(is_used_up).try_for_each(|index| drop::object(ddl, index))?;
    }
    let all_ready = tables::unready(subscription.id)?.is_empty();
    for part in &parts {
        let must_wait = part.kind() == Kind::ForeignKey && !all_ready && !known.contains_key(&part.key);
        store.put(part, ddl.lsn, must_wait.then_some(Awaits::AllTables))?;
        match known.get(&part.key) {
            Some(old) => alter::object(ddl, old, part)?,
            None if must_wait => {}
            None => create::part(ddl, part)?,
        }
    }
    Ok(())
}

/// Parked rows could not pass a rule that came after them, nor find a partition that has gone.
fn outdate_parked_rows(ddl: Ddl<'_>, objects: &[&Object], known: &HashMap<String, Object>) -> Result {
    for new in objects.iter().filter(|object| object.kind() >= Kind::Table) {
        let old = known.get(&new.key);
        let is_stricter = match (old.and_then(Object::as_table), new.as_table()) {
            (Some(old), Some(new)) => diff::is_stricter(old, new),
            // A partition that is new has no rows. So far as its parts have parents, those are known already.
            _ => old.is_none() && new.table_oid == new.under && (new.is_unique() || new.kind() == Kind::Check),
        };
        if is_stricter
            && let Some(mut state) = tables::by_oid(ddl.subscription.id, new.under)?
            && state.has_parked_at(ddl.lsn)
            && (old.is_some() || ddl.local_owner(new)?.is_none())
        {
            state.copy_again(ddl.subscription, life::OUTDATES_PARKED, ddl.lsn)?;
        }
    }
    Ok(())
}

/// A table that waits for its copy has to give up its old name now, since the next command may take it.
fn rename_before_copy(ddl: Ddl<'_>, table: &Object) -> Result {
    let load = || tables::by_oid(ddl.subscription.id, table.oid);
    if load()?.is_some_and(|state| {
        state.remote != table.remote_name() && !state.is_live() && state.state != Phase::Unpublished
    }) {
        control::dismiss(ddl.subscription.key(), Entry::copier_pids)?;
        load()?.iter_mut().try_for_each(|state| follow::rename(ddl, state, &table.remote_name()))?;
    }
    Ok(())
}

fn update_table(ddl: Ddl<'_>, old: Option<&Object>, new: &Object, treatment: Treatment) -> Result {
    let mut state = tables::by_oid(ddl.subscription.id, new.oid)?;
    state.iter_mut().try_for_each(|state| follow::rename(ddl, state, &new.remote_name()))?;
    if treatment != Treatment::Create {
        let is_shared = state.as_ref().map_or(Ok(false), sources::is_shared)?;
        alter::table(ddl, old.unwrap_or(new), new, treatment == Treatment::AlterEmpty, is_shared)?;
        ddl.store().put(new, ddl.lsn, None)?;
    }
    let Some(published) = new.as_table().and_then(|table| table.published.as_ref()) else { return Ok(()) };
    let mut state = state.map_or_else(|| follow::adopt(ddl, &new.remote_name(), new.oid), Ok)?;
    shaped::ensure_columns(ddl, &state, &published.columns)?;
    state.storage = published.storage.clone();
    state.membership = state.membership.with_columns_of(&published.membership);
    state.save()?;
    shapes::record(&state, ddl.lsn, &published.columns)
}

/// Parents come before their partitions, whose treatment may follow from theirs.
fn choose(
    ddl: Ddl<'_>,
    report: &Report,
    table: &Object,
    is_known: bool,
    rewritten: &[u32],
    earlier: &HashMap<u32, Treatment>,
) -> Result<Treatment> {
    let subscription = ddl.subscription;
    let is_new = table.asked && ["CREATE TABLE", "CREATE SCHEMA"].contains(&report.tag.as_str()) && !is_known;
    let exists = is_known || ddl.local_owner(table)?.is_some();
    let if_missing = if subscription.create_tables { Treatment::Create } else { Treatment::Leave };
    let made_or_kept = if exists { Treatment::Alter } else { if_missing };
    let is_rewritten = rewritten.contains(&table.oid);
    if table.under == 0 {
        return Ok(if is_rewritten && exists { Treatment::AlterEmpty } else { made_or_kept });
    }
    let Some(mut state) = tables::by_oid(subscription.id, table.under)? else {
        // A table that has become published may have rows, so it is left to be found and copied. So is one whose name
        // was another's, which has left its rows here.
        let has_predecessor = tables::by_name(subscription.id, &table.remote_name())?
            .map_or(Ok(false), |state| sources::has_own_rows(&state))?;
        return Ok(if is_new && !has_predecessor { made_or_kept } else { Treatment::Leave });
    };
    if table.under != table.oid {
        if !is_known && !is_new && table.asked && state.is_live() {
            state.copy_again(subscription, "a partition was attached with its rows", ddl.lsn)?;
        }
        return Ok(match earlier.get(&table.under) {
            _ if !state.is_live() || !state.mirrors_partitions()? => Treatment::Leave,
            Some(Treatment::AlterEmpty) => Treatment::AlterEmpty,
            _ => made_or_kept,
        });
    }
    if ddl.lsn < state.from_lsn || state.state == Phase::Unpublished {
        return Ok(Treatment::Leave);
    }
    table.as_table().map_or(Ok(Treatment::Leave), |table| rewrite_treatment(ddl, &mut state, table, is_rewritten))
}

fn rewrite_treatment(ddl: Ddl<'_>, state: &mut TableState, table: &Table, is_rewritten: bool) -> Result<Treatment> {
    if !state.is_live() {
        state.mark_stale(ddl.lsn)?;
    } else if !is_rewritten {
        return Ok(Treatment::Alter);
    } else if !state.has_parked
        && !sources::has_own_rows(state)?
        && state.membership.filter.is_none()
        && !sources::is_shared(state)?
    {
        return Ok(Treatment::AlterEmpty);
    } else {
        state.copy_again(ddl.subscription, "the publisher has computed new values for its rows", ddl.lsn)?;
    }
    // A partition's columns can be changed only through its parent, which cannot wait for each partition's copy.
    if is_rewritten && table.bound.is_some() && !sources::must_merge(state)? {
        sources::clear_unless_merged(state)?;
        return Ok(Treatment::AlterEmpty);
    }
    // Until the copy replaces them, its rows and columns stay as the publisher last had them.
    table.published.iter().try_for_each(|published| shapes::record(state, ddl.lsn, &published.columns))?;
    Ok(Treatment::Leave)
}
