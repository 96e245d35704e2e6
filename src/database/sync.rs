//! Brings this database into line with the publisher's, in a process beside the stream.
//!
//! A dump is of now, and the stream may be behind it or ahead. So nothing is done until the stream has reached the dump,
//! and all starts over if a published table has been altered since: the stream's work would look like a difference.
use super::contents::Which;
use super::reading::{self, Reading, Schema};
use super::steps::{Source, Steps};
use super::verdicts::{Verdict, Verdicts};
use super::verify;
use super::{Finding, LargeObjects, cluster, contents, publication};
use crate::background::to_end;
use crate::catalog::due::{self, Due};
use crate::catalog::registry::Step;
use crate::catalog::subscription::Subscription;
use crate::catalog::{control, owners, tables};
use crate::compare::SAME_TEXT;
use crate::error::{Error, Kind, Result};
use crate::pg::libpq::Connection;
use crate::pg::{process, role, xact};
use crate::publisher::catalog::PUBLISHED;
use crate::publisher::{Publisher, Reader, position};
use crate::schema::create::Within;
use crate::schema::object::{self, Object};
use crate::schema::{Ddl, parts, review, sequences, trust};
use crate::sqlstate;
use dump::compare::Difference;
use dump::{CatalogId, Entry};
use plan::guard::Claim;
use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};
use stream::Lsn;

/// Each brings what the one before has had to drop, or could not make yet.
const ROUNDS: usize = 8;
/// For a step whose table is busy, before all starts over.
const TRIES: u32 = 20;
/// Under a stream of migrations, so many times as long is left between two runs as one takes.
const RESTS: u32 = 9;

pub fn is_due(subscription: &Subscription) -> Result<bool> {
    let is_asked = subscription.key().with(|entry| {
        entry.requests.syncs > entry.status.synced_for || entry.requests.row_syncs > entry.status.rows_synced_for
    });
    Ok(is_asked || due::is_due(subscription.id)?)
}

/// Before tables are created: their owners have to be whole roles, and the rest falls due.
pub fn before_tables(ddl: Ddl<'_>, publisher: &mut Connection, is_first: bool) -> Result {
    ddl.subscription.require_superuser("bring all objects")?;
    trust::require_no_foreign_relations(ddl.subscription, publisher)?;
    show_step(ddl.subscription, Step::Roles, "bringing roles");
    in_one_time_zone(publisher, |publisher| cluster::bring(ddl, publisher))?;
    show_step(ddl.subscription, Step::Tables, "creating tables");
    due::fall_due(ddl.subscription.id, if is_first { Due::Everything } else { Due::Schema })
}

fn in_one_time_zone<T>(publisher: &mut Connection, work: impl FnOnce(&mut Connection) -> Result<T>) -> Result<T> {
    publisher.query("SET TimeZone = 'UTC'", &[])?;
    let value = work(publisher)?;
    publisher.query("RESET TimeZone", &[]).map(|_| value)
}

/// Sets what would later take a rewrite, on the tables that have just been `created`.
pub fn before_rows(ddl: Ddl<'_>, reader: &mut Reader, created: &[Object]) -> Result {
    let created: HashSet<u32> = created.iter().map(|object| object.oid).collect();
    let is_wanted = |entry: &&Entry| {
        ["TABLESPACE", "COMPRESSION", "ACCESS METHOD OF TABLE"].contains(&entry.kind.as_str())
            && created.contains(&entry.id.oid)
    };
    for sql in xact::transaction(|| reader.read(reading::properties))?
        .iter()
        .filter(is_wanted)
        .flat_map(|entry| &entry.statements)
    {
        xact::transaction(|| ddl.attempt(|| ddl.run_guarded(sql)))?;
    }
    Ok(())
}

fn show_step(subscription: &Subscription, step: Step, doing: &str) {
    subscription.key().with(|entry| entry.status.step = Some(step));
    process::show_activity(doing, true);
}

/// No transaction is open. It leaves everything due if a table has to be copied first.
pub fn run(subscription: &Subscription) -> Result {
    let began = Instant::now();
    let key = subscription.key();
    let (asked, is_asked) = key.with(|entry| (entry.requests, entry.requests.syncs > entry.status.synced_for));
    let requests =
        xact::transaction(|| subscription.require_superuser("bring all objects").and_then(|()| due::requests(key.id)))?;
    let server = Publisher::of(subscription)?;
    xact::transaction(|| publication::mend(subscription, &mut server.sql()?))?;
    let mut publisher = server.sql()?;
    publisher.query("SET TimeZone = 'UTC'", &[])?;
    let is_everything = is_asked || requests.iter().any(|request| request.is_everything);
    let left = match is_asked || !requests.is_empty() {
        true => bring_objects(subscription, &server, &mut publisher, is_asked, is_everything)?,
        false => Some(bring_rows(subscription, &mut publisher)?),
    };
    let Some(left) = left else { return Ok(()) };
    xact::transaction(|| super::set_left_out(key.id, &left).and_then(|()| due::answer(&requests)))?;
    key.with(|entry| {
        entry.status.synced_for = asked.syncs;
        entry.status.rows_synced_for = asked.row_syncs;
        entry.status.has_brought_objects = true;
        // The first time says nothing of how long the next will take.
        let rest = if is_everything { Duration::ZERO } else { began.elapsed() * RESTS };
        entry.status.objects_rest_until = xact::now() + rest.as_micros() as i64;
    });
    Ok(())
}

/// Those of the logged tables that no stream carries. Returns all that is left out.
fn bring_rows(subscription: &Subscription, publisher: &mut Connection) -> Result<Vec<Finding>> {
    show_step(subscription, Step::Contents, "copying what the stream does not carry");
    publisher.expects_long_commands = true;
    let ddl = Ddl { subscription, lsn: subscription.key().with(|entry| entry.status.applied_lsn) };
    let mut left = contents::bring(ddl, publisher, Which::Logged, Within::OwnTransactions)?;
    let logged = xact::transaction(|| contents::names(subscription, publisher, Which::Logged))?;
    let is_kept = |old: &Finding| old.kind != contents::ROWS || !logged.contains(&old.object);
    left.extend(xact::transaction(|| super::left_out(subscription.id))?.into_iter().filter(is_kept));
    Ok(left)
}

/// Returns what is left out. `None` if a table has to be copied first.
fn bring_objects(
    subscription: &Subscription,
    server: &Publisher,
    publisher: &mut Connection,
    is_asked: bool,
    is_everything: bool,
) -> Result<Option<Vec<Finding>>> {
    show_step(subscription, Step::Objects, "comparing the schemas");
    let questions = [tables_version(), source_facts()];
    let [source] =
        xact::transaction(|| reading::read([Reading::of(server, &subscription.publications, &questions)?], None))?;
    let lsn = to_end(position::after_visible_commits(publisher))?;
    if !await_stream(subscription, lsn)? {
        return Ok(None);
    }
    let ddl = Ddl { subscription, lsn };
    xact::transaction(|| review::follow_catalog(subscription))?;
    let mut left = xact::transaction(|| publication::unpublished(subscription, publisher))?;
    xact::transaction(|| trust::require_no_foreign_relations(subscription, publisher))?;
    left.extend(xact::transaction(|| cluster::bring(ddl, publisher))?);
    xact::transaction(|| contents::take_over_all(ddl, publisher))?;
    let mut unaligned = align(ddl, &source, publisher, is_asked)?;

    show_step(subscription, Step::Contents, "copying what the stream does not carry");
    publisher.expects_long_commands = true;
    let which = if is_asked { Which::AllAfresh } else { Which::All };
    left.extend(contents::bring(ddl, publisher, which, Within::OwnTransactions)?);
    // A constraint may have been refused for the rows that were here.
    if unaligned.iter().any(|finding| !finding.is_excused)
        && subscription.key().with(|entry| entry.status.has_compared_tables)
    {
        unaligned = align(ddl, &source, publisher, is_asked)?;
    }
    left.extend(unaligned);
    if is_everything {
        let mut large_objects = LargeObjects::default();
        large_objects.bring(ddl, publisher, Within::OwnTransactions)?;
        left.extend(large_objects.left);
        let unset = xact::transaction(|| ddl.attempt(|| sequences::sync(subscription, publisher).map(drop)))?;
        left.extend(unset.map(|error| Finding::new("sequence", "values", "not set").because(&error)));
    } else {
        left.extend(
            xact::transaction(|| super::left_out(subscription.id))?
                .into_iter()
                .filter(|old| old.kind == "large object"),
        );
    }
    super::vacuum::make_ready(ddl).map(|()| Some(left))
}

/// Waits until the worker has applied all before `lsn`, and followed the catalog. False if that has left a table to copy.
fn await_stream(subscription: &Subscription, lsn: Lsn) -> Result<bool> {
    let request = control::request_check(subscription.key());
    let outcome = process::poll(None, || {
        let status = subscription.key().with(|entry| entry.status);
        let is_ready = xact::transaction(|| tables::unready(subscription.id))?.is_empty();
        Ok((!is_ready || status.applied_lsn >= lsn && status.checked_for >= request).then_some(is_ready))
    })?;
    Ok(outcome == Some(true))
}

/// A query that moves when a published table is altered.
fn tables_version() -> String {
    format!(
        "{PUBLISHED} SELECT sum(hashtext(concat(description->'name', description #> '{{membership,definition}}'))) FROM announced"
    )
}

/// A query of a [`Source`].
fn source_facts() -> String {
    format!(
        "{PUBLISHED} SELECT json_build_object('streamed', ARRAY(
                 SELECT oid::bigint FROM reached JOIN pg_class USING (oid) WHERE relkind = 'r' AND relpersistence = 'p'
                 UNION SELECT a.relid::oid::bigint FROM published, pg_partition_ancestors(oid) a),
             'extension_versions', (SELECT json_object_agg(extname, extversion) FROM pg_extension))"
    )
}

fn altered_meanwhile() -> Error {
    Error::coded(
        Kind::Publisher,
        sqlstate::SERIALIZATION_FAILURE,
        "a table was altered on the publisher while the schemas were compared",
    )
}

/// Returns what still differs.
fn align(ddl: Ddl<'_>, source: &Schema, publisher: &mut Connection, is_asked: bool) -> Result<Vec<Finding>> {
    let subscription = ddl.subscription;
    let [version_dumped, facts] = &source.answers[..] else { return Err(Error::protocol("a question with no answer")) };
    let facts: Source = facts.json()?;
    let steps = xact::transaction(|| Steps::new(ddl, &facts, &source.entries))?;
    let mut taken = HashSet::new();
    let mut made = HashSet::new();
    let mut failures = HashMap::<[String; 4], Error>::new();
    let mut round = 0;
    loop {
        round += 1;
        let [Schema { entries: copy, .. }] = xact::transaction(|| reading::read([Reading::of_this_database()?], None))?;
        if publisher.one(&tables_version(), &[&subscription.publications])?.text() != version_dumped.text() {
            return Err(altered_meanwhile());
        }
        let (differences, verdicts) = xact::transaction(|| {
            let comparison = verify::compare(subscription, &source.entries, &copy)?;
            owners::refresh(subscription.id)?;
            Verdicts::of(subscription, &comparison)?.claim_pairs(subscription, &comparison, &made)?;
            let verdicts = Verdicts::of(subscription, &comparison)?;
            Ok((comparison.differences, verdicts))
        })?;
        if round == 1 {
            verdicts.mapped.keys().try_for_each(|&table| patiently(|| create_mapped_parts(ddl, publisher, table)))?;
        }
        let is_due = |difference: &&Difference<'_>| match verdicts.on(**difference) {
            Verdict::Follow => true,
            Verdict::Dropped => is_asked && subscription.brings_all(),
            Verdict::SubscribersOwn(_) | Verdict::Unavailable | Verdict::Silent => false,
        };
        let mut has_changed = false;
        // The tables whose row security is not in place, and which nobody may be given a right on.
        let mut unprotected = HashSet::new();
        let due = if round < ROUNDS { &differences[..] } else { &[] };
        for &difference in due.iter().filter(is_due) {
            let entry = difference.entry();
            // A step that has gone through and changed nothing would do so for ever.
            let mark = (entry.key().map(str::to_owned), local_state(difference));
            if taken.contains(&mark) && !matches!(difference, Difference::Missing(_)) {
                continue;
            }
            process::show_activity(&format!("bringing {} {}", entry.kind.to_lowercase(), entry.label()), true);
            let failure = patiently(|| {
                if entry.is_grant()
                    && !matches!(difference, Difference::Extra(_))
                    && unprotected.contains(&entry.id.oid)
                {
                    return Ok(Some(Error::new(Kind::Setup, "it waits for the table's row security")));
                }
                ddl.attempt(|| steps.take(difference).and_then(|()| adopt(ddl, publisher, &facts, difference)))
            })?;
            crate::failpoint::reach("after_object")?;
            if failure.is_some() && entry.is_row_security() && !matches!(difference, Difference::Extra(_)) {
                unprotected.extend(entry.relation.as_ref().map(|(_, oid)| *oid));
            }
            match failure {
                Some(error) => drop(failures.insert(mark.0, error)),
                None => {
                    made.insert(mark.0.clone());
                    has_changed |= taken.insert(mark) || matches!(difference, Difference::Missing(_));
                }
            }
        }
        if !has_changed {
            let explained = |&difference: &Difference<'_>| {
                let failure = failures.get(&difference.entry().key().map(str::to_owned));
                Some(failure.into_iter().fold(verdicts.finding(difference)?, Finding::because))
            };
            return Ok(differences
                .iter()
                .filter(|difference| {
                    is_asked || is_due(difference) || verdicts.on(**difference) == Verdict::Unavailable
                })
                .filter_map(explained)
                .collect());
        }
    }
}

fn local_state(difference: Difference<'_>) -> Option<(String, Vec<String>)> {
    match difference {
        Difference::Missing(_) => None,
        Difference::Extra(copy)
        | Difference::OtherOwner { copy, .. }
        | Difference::OtherTuning { copy, .. }
        | Difference::Unlike { copy, .. } => Some((copy.owner.clone(), copy.statements.clone())),
    }
}

/// Runs `work` in a transaction, and again if it has not got a lock.
fn patiently<T>(mut work: impl FnMut() -> Result<T>) -> Result<T> {
    for pause in 1..TRIES {
        match xact::transaction(|| role::with_settings(&SAME_TEXT, &mut work)) {
            Err(error) if error.is_any(&[sqlstate::LOCK_NOT_AVAILABLE, sqlstate::DEADLOCK_DETECTED]) => {
                process::nap(Duration::from_millis(25) * pause)
            }
            outcome => return outcome,
        }
    }
    xact::transaction(|| role::with_settings(&SAME_TEXT, work))
}

/// An index or constraint can refuse rows, so the stream has to know it, to drop it when the publisher has.
fn adopt(ddl: Ddl<'_>, publisher: &mut Connection, source: &Source, difference: Difference<'_>) -> Result {
    let Entry { kind, id: CatalogId { oid, .. }, relation: Some((_, table)), .. } = difference.entry() else {
        return Ok(());
    };
    let is_part = kind == "INDEX" || kind.ends_with("CONSTRAINT");
    if !is_part || matches!(difference, Difference::Extra(_)) || !source.streamed.contains(table) {
        return Ok(());
    }
    let exists =
        "SELECT FROM pg_index WHERE indexrelid = $1::oid UNION ALL SELECT FROM pg_constraint WHERE oid = $1::oid";
    let described = object::describe(publisher, ddl.subscription, &vec![object::table_key(*table)])?;
    if publisher.query(exists, &[oid])?.is_empty() {
        return Err(altered_meanwhile());
    }
    for part in described.iter().filter(|part| part.oid == *oid && part.kind().is_part_of_table()) {
        ddl.store().put(part, ddl.lsn, None)?;
        let id = crate::schema::local::find(ddl, part)?.map(|found| found.id());
        owners::claim(ddl.subscription.id, id.unwrap_or_default(), &part.key, Claim::Created)?;
    }
    Ok(())
}

/// A mapped table's new indexes and constraints take the form that its policy gives them, as its first ones have.
fn create_mapped_parts(ddl: Ddl<'_>, publisher: &mut Connection, table: u32) -> Result {
    for part in object::describe(publisher, ddl.subscription, &vec![object::table_key(table)])? {
        if part.table_oid == table && part.kind().is_part_of_table() && ddl.store().get(&part.key)?.is_none() {
            ddl.store().put(&part, ddl.lsn, None)?;
            parts::create(ddl, &part)?;
        }
    }
    Ok(())
}
