//! The rows that no stream carries: those of unlogged tables, materialized views, and tables that a clone cannot publish.
//! They come as a repair's do.
//!
//! A view's rows are copied, not computed: they are then those that its readers saw, however old or random. Only a mask
//! has them computed.
use super::Finding;
use crate::apply::Triggers;
use crate::catalog::mapping::Mapping;
use crate::catalog::subscription::Subscription;
use crate::catalog::tables::{self, Phase, TableState};
use crate::catalog::{self, owners, proof, sources};
use crate::compare::rewrite::{self, Differing, Rules};
use crate::compare::{self, Comparison, SAME_TEXT, Snapshotted};
use crate::error::{Error, Kind, Result};
use crate::pg::libpq::Connection;
use crate::pg::role::{self, Ownership};
use crate::pg::text::{Name, literal};
use crate::pg::{Oid, matview, spi, table, xact};
use crate::publisher::catalog::{COMPARED, PUBLISHED, Published};
use crate::publisher::{Publisher, Reader};
use crate::row::{self, Json, record, records};
use crate::schema::create::Within;
use crate::schema::pending::Awaits;
use crate::schema::{Ddl, guard, local, parts, review};
use crate::sqlstate;
use dump::CatalogId;
use plan::guard::Claim;
use std::rc::Rc;

const LOCAL: &str = "SELECT oid, relowner, relnamespace, relispopulated FROM pg_class
    WHERE oid = to_regclass($1) AND CASE WHEN $2::boolean THEN relkind = 'm' ELSE relkind = 'r' END";

const IS_EXTENSIONS: &str =
    "SELECT FROM pg_depend WHERE (classid, objid, deptype) = ('pg_class'::regclass, $1::oid, 'e')";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Which {
    Logged,
    All,
    /// Also those that seem unchanged, since damage leaves no trace in their versions.
    AllAfresh,
}

/// The kind of a finding about such rows.
pub const ROWS: &str = "rows of";

const ALL_ROWS: Rules =
    Rules { adds_missing: true, differing: Differing::Replace, removes_extra: Some(Triggers::Skip) };

record! { pub struct Remote { pub table: Json<Published>, is_view: bool, pub is_populated: bool } }
record! { struct Local { oid: Oid, owner: Oid, schema: Oid, is_populated: bool } }

/// Returns those that it could not bring.
pub fn bring(ddl: Ddl<'_>, publisher: &mut Connection, which: Which, within: Within) -> Result<Vec<Finding>> {
    let mut left = Vec::new();
    let mut listed = list(ddl.subscription, publisher, which)?;
    if listed.is_empty() {
        return Ok(left);
    }
    if ddl.subscription.has_mask {
        let reviews = within.run(|| {
            review::follow_catalog(ddl.subscription).and_then(|()| catalog::review::all(ddl.subscription.id))
        })?;
        listed.retain(|remote| {
            remote.is_view || reviews.get(&remote.table.0.oid).is_some_and(|review| review.is_approved)
        });
        listed.sort_by_key(|remote| remote.is_view);
    }
    let mut reader = compare::in_one_time_zone(Reader::open(&Publisher::of(ddl.subscription)?)?);
    // In a switchover's pause, the lock's holder may be waiting for us.
    reader.connection.retries_locks = publisher.retries_locks;
    let subscription = Rc::new(ddl.subscription.clone());
    // While this side waits for a lock, the publisher's relation is locked too.
    let settings = [SAME_TEXT[0], SAME_TEXT[1], ("session_replication_role", "replica"), ("lock_timeout", "200ms")];
    for remote in &listed {
        let attempt = |reader: &mut Reader| {
            let bring = || match remote.is_view && subscription.has_mask {
                true => compute_view(ddl, reader, remote),
                false => relation(ddl, &subscription, reader, remote, which).map(|()| None),
            };
            let bring = || role::with_settings(&settings, || xact::with_fresh_snapshot(bring));
            within.run(|| xact::subtransaction(bring))?.map_or(Ok(()), Err)
        };
        match reader.in_transaction(attempt) {
            Err(error) if error.passes_by_itself() => return Err(error),
            Err(error) => {
                let name = within.run(|| Ok(remote.table.0.name.to_string()))?;
                left.push(Finding::new(ROWS, name, "not copied").because(&error.without_rows()))
            }
            Ok(()) => {}
        }
    }
    Ok(left)
}

fn list(subscription: &Subscription, publisher: &mut Connection, which: Which) -> Result<Vec<Remote>> {
    let sql = format!("{PUBLISHED}{COMPARED}{}", include_str!("../../sql/publisher/unstreamed.sql"));
    let is_clone = subscription.own_publication.is_some();
    records(
        publisher.query(
            &sql,
            &[&subscription.publications, &subscription.brings_all(), &is_clone, &(which != Which::Logged)],
        )?,
    )
}

/// `None` if the publisher has no such table or materialized view.
pub fn describe(publisher: &mut Connection, name: &Name) -> Result<Option<Remote>> {
    let sql = concat!(
        "WITH compared AS (SELECT oid FROM pg_class WHERE oid = to_regclass($1) AND relkind IN ('r', 'm')), excluded (oid) AS (VALUES (0::oid))",
        include_str!("../../sql/publisher/unstreamed.sql")
    );
    publisher.one(sql, &[&name.quoted(), &false, &false, &false])?.found()
}

pub fn names(subscription: &Subscription, publisher: &mut Connection, which: Which) -> Result<Vec<String>> {
    Ok(list(subscription, publisher, which)?.iter().map(|remote| remote.table.0.name.to_string()).collect())
}

/// Takes on the tables that the stream has carried so far, so that their columns may be changed as the publisher's are.
pub fn take_over_all(ddl: Ddl<'_>, publisher: &mut Connection) -> Result {
    let mut left = tables::all(ddl.subscription.id)?;
    left.retain(|state| state.state == Phase::Unpublished && state.local == state.remote);
    if left.is_empty() {
        return Ok(());
    }
    let compared = list(ddl.subscription, publisher, Which::All)?;
    for state in left.iter().filter(|state| compared.iter().any(|remote| remote.table.0.name == state.remote)) {
        // `bring` reports one that cannot be.
        table::find(&state.local).map(|oid| ddl.attempt(|| take_over(ddl, state, oid.to_u32()))).transpose()?;
    }
    Ok(())
}

fn take_over(ddl: Ddl<'_>, state: &TableState, oid: u32) -> Result {
    let id = ddl.subscription.id;
    let Some(streamed) = tables::by_name(id, &state.remote)? else { return Ok(()) };
    if streamed.state != Phase::Unpublished {
        return Err(Error::coded(
            Kind::Publisher,
            sqlstate::SERIALIZATION_FAILURE,
            "a table has just left the publications",
        ));
    }
    if !streamed.may_replace_rows(ddl.subscription)
        || streamed.has_parked
        || streamed.policy()?.holds_other_rows()
        || streamed.local != state.local
    {
        return Err(Error::setup(
            "it has left the publications, and its rows here are not a mere copy",
            "On the publisher, give it a replica identity.",
        ));
    }
    let version = if proof::is_written(streamed.id)? { owners::WRITTEN_HERE } else { "streamed" };
    owners::claim(id, CatalogId { class: dump::RELATION, oid }, "", Claim::Created)?;
    owners::set_version(id, oid, Some(version))?;
    streamed.remove()
}

/// Whether the relation may have rows that were written here.
fn has_rows_of_its_own(ddl: Ddl<'_>, state: &TableState, local: &Local) -> Result<bool> {
    let id = ddl.subscription.id;
    let oid = local.oid.to_u32();
    take_over(ddl, state, oid)?;
    let stored = owners::version(id, oid)?;
    if stored.is_none() && !spi::query(IS_EXTENSIONS, &[&oid])?.is_empty() {
        owners::claim(id, CatalogId { class: dump::RELATION, oid }, "", Claim::Created)?;
        // Such a table comes with rows, but not with scheduled jobs.
        return Ok(is_cron_job(&state.local) && sources::has_rows(state)?);
    }
    Ok(stored.is_none_or(|version| version == owners::WRITTEN_HERE) && local.is_populated && sources::has_rows(state)?)
}

fn is_cron_job(table: &Name) -> bool {
    *table == Name::new("cron", "job")
}

fn relation(
    ddl: Ddl<'_>,
    subscription: &Rc<Subscription>,
    reader: &mut Reader,
    remote: &Remote,
    which: Which,
) -> Result {
    let table = &remote.table.0;
    let name = table.name.quoted();
    // One that is not here is a difference between the schemas.
    let Some(local) = spi::one(LOCAL, &[&name, &remote.is_view])?.found::<Local>()? else { return Ok(()) };
    let mut state = TableState::unpublished(subscription.id, &table.name, table.oid, mapping_of(subscription, table)?);
    let holds_jobs = is_cron_job(&table.name) && !spi::query(IS_EXTENSIONS, &[&local.oid])?.is_empty();
    if holds_jobs {
        state.mapping.columns.insert("active".into(), "active AND false".into());
    }
    let is_equal = |reader: &mut Reader| {
        Ok::<_, Error>(!Comparison::begin(subscription, reader, &[(table, &state)])?.iter().any(Comparison::differs))
    };
    let is_in_the_way = has_rows_of_its_own(ddl, &state, &local)? && !(remote.is_populated && is_equal(reader)?);
    guard::require_copied_rows(ddl, &table.name, is_in_the_way)?;
    let stored = owners::version(subscription.id, local.oid.to_u32())?;
    if !remote.is_populated {
        return if local.is_populated { guard::empty_view(&table.name) } else { Ok(()) };
    }
    let version = version_query(&table.name);
    let round = subscription.audit_round();
    let expressions = format!("{:?}", state.mapping.columns);
    let there = format!("{round} {} {expressions}", version_there(reader, table, &version)?);
    let owner = Ownership { role: local.owner, schema: local.schema };
    let both = || {
        Ok::<_, Error>(format!(
            "{there} {}",
            row::first(spi::planned_as(owner, || spi::dynamic(&version, &[]))?).text()
        ))
    };
    if which != Which::AllAfresh && local.is_populated && Some(both()?) == stored {
        return Ok(());
    }
    let differs = !local.is_populated || !remote.is_view || !is_equal(reader)?;
    if differs {
        if remote.is_view {
            guard::empty_view(&table.name)?;
            matview::set_populated(local.oid);
        }
        if subscription.has_mask && !holds_jobs {
            relax(ddl, &state, &local)?;
        }
        guard::lift_unvalidated_checks(ddl, &table.name, Awaits::Rows(table.oid))?;
        let mut source = Snapshotted { reader, table, lsn: ddl.lsn };
        xact::with_fresh_snapshot(|| rewrite::table(subscription, &mut source, &state, ALL_ROWS))?;
        parts::pending(ddl, Awaits::Rows(table.oid))?.iter().try_for_each(|check| parts::create(ddl, check))?;
    }
    if !state.mapping.columns.is_empty() && stored.as_ref().is_some_and(|stored| !stored.contains(&expressions)) {
        catalog::review::forget_old_values(&state)?;
    }
    if holds_jobs {
        let active =
            row::first(reader.query(table, "SELECT coalesce(array_agg(jobid), '{}') FROM cron.job WHERE active")?);
        let release = format!("{}{})", dump::undo::RELEASE_JOBS, literal(active.text()));
        owners::set_withheld(subscription.id, local.oid.to_u32(), &vec![release])?;
        // The launcher of pg_cron reads its jobs again when their table's definition may have changed.
        table::invalidate(local.oid);
    }
    // A write that was noted meanwhile has committed by the time that its row can be locked.
    let now = owners::lock_version(subscription.id, local.oid.to_u32())?;
    if now != stored {
        return Err(Error::coded(
            Kind::Local,
            sqlstate::SERIALIZATION_FAILURE,
            format!("{name} has been written here meanwhile"),
        ));
    }
    owners::set_version(subscription.id, local.oid.to_u32(), Some(&both()?))
}

/// Under a mask, a view's rows are computed here, from the masked tables. Returns why that has failed and left it empty.
fn compute_view(ddl: Ddl<'_>, reader: &mut Reader, remote: &Remote) -> Result<Option<Error>> {
    let table = &remote.table.0;
    let id = ddl.subscription.id;
    let Some(local) = spi::one(LOCAL, &[&table.name.quoted(), &true])?.found::<Local>()? else { return Ok(None) };
    let stored = owners::version(id, local.oid.to_u32())?;
    let is_users = stored.as_deref().is_none_or(|version| version == owners::WRITTEN_HERE) && local.is_populated;
    guard::require_copied_rows(ddl, &table.name, is_users)?;
    if !remote.is_populated {
        return if local.is_populated { guard::empty_view(&table.name) } else { Ok(()) }.map(|()| None);
    }
    let masks = "SELECT sum(hashtext(concat(review->'masks', review->'approved', review->'is_approved'))) FROM receiver.review WHERE subscription = $1::integer";
    let version =
        format!("{} {}", version_there(reader, table, &version_query(&table.name))?, spi::one(masks, &[&id])?.text());
    if local.is_populated && stored.as_ref() == Some(&version) {
        return Ok(None);
    }
    guard::empty_view(&table.name)?;
    owners::set_version(id, local.oid.to_u32(), Some(&version))?;
    ddl.attempt(|| ddl.run_in(local.owner, &table.name.schema, &format!("REFRESH MATERIALIZED VIEW {}", table.name)))
}

/// Hidden values need not pass what the publisher's do.
fn relax(ddl: Ddl<'_>, state: &TableState, local: &Local) -> Result {
    let sql = "SELECT format('ALTER COLUMN %I DROP NOT NULL', attname) FROM pg_attribute a
        WHERE attrelid = $1::oid AND attname = ANY ($2::name[]) AND attnotnull
          AND NOT EXISTS (SELECT FROM pg_index WHERE indrelid = attrelid AND indisprimary AND attnum = ANY (indkey))
        UNION ALL SELECT format('DROP CONSTRAINT %I', conname) FROM pg_constraint WHERE conrelid = $1::oid AND contype = 'c'
          AND conkey && ARRAY(SELECT attnum FROM pg_attribute WHERE attrelid = conrelid AND attname = ANY ($2::name[]))";
    for action in spi::column::<String>(sql, &[&local.oid, &Vec::from_iter(state.mapping.columns.keys())])? {
        ddl.attempt(|| ddl.run_in(local.owner, &state.local.schema, &format!("ALTER TABLE {} {action}", state.local)))?;
    }
    Ok(())
}

/// Any write changes its answer.
pub fn version_query(relation: &Name) -> String {
    let name = relation.quoted();
    format!(
        "SELECT concat_ws(' ', pg_relation_filenode({0}), (SELECT sum(hashtext(xmin::text)) FROM pg_attribute WHERE attrelid = {0}::regclass),
                          count(*), sum(hashtext(concat(xmin, ctid)))) FROM ONLY {name}",
        literal(&name)
    )
}

/// Keeps the rows that were written while no write was noted, as after a switchover.
pub fn note_local_writes(subscription: i32) -> Result {
    let sql = "SELECT DISTINCT json_build_object('schema', nspname, 'name', relname)::text, object, relowner, relnamespace, version
        FROM receiver.owned_object JOIN pg_class c ON (c.tableoid, c.oid) = (class, object) JOIN pg_namespace n ON n.oid = relnamespace
        WHERE subscription = $1::integer AND version IS NOT NULL AND relkind = 'r'";
    record! { struct Compared { name: Json<Name>, oid: u32, role: Oid, schema: Oid, version: String } }
    for Compared { name, oid, role, schema, version } in records(spi::query(sql, &[&subscription])?)? {
        let now = spi::planned_as(Ownership { role, schema }, || spi::dynamic(&version_query(&name.0), &[]))?;
        if !version.ends_with(row::first(now).text()) {
            owners::note_write(subscription, oid)?;
        }
    }
    Ok(())
}

/// Such a relation is made as the publisher has it, so of its mapping only the expressions for those columns apply.
fn mapping_of(subscription: &Subscription, table: &Published) -> Result<Mapping> {
    let Mapping { mut columns, left_out, given, review, is_for_schema, .. } =
        Mapping::of(subscription.id, &table.name)?;
    columns.extend(left_out.into_iter().map(|name| (name, "NULL".into())));
    let here = local::columns(&table.name, None)?;
    let is_published = |name: &String| table.columns.iter().any(|column| column.name == *name);
    columns.retain(|name, _| is_published(name) || here.iter().any(|here| here.name == *name));
    Ok(Mapping { columns, given, review, is_for_schema, ..Mapping::default() })
}

/// TRUNCATE and REFRESH leave nothing for an older snapshot to see.
fn version_there(reader: &mut Reader, table: &Published, query: &str) -> Result<String> {
    let found = row::first(reader.query(table, query)?).value()?;
    let is_current = "SELECT relfilenode = pg_relation_filenode(oid) FROM pg_class WHERE oid = $1::regclass";
    if reader.connection.one(is_current, &[&table.name.quoted()])?.flag() {
        return Ok(found);
    }
    let message = format!("{} was rewritten on the publisher while it was being read", table.name);
    Err(Error::coded(Kind::Publisher, sqlstate::SERIALIZATION_FAILURE, message))
}
