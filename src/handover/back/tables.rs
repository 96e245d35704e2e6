//! Which tables the way back streams.
//!
//! The publication lists single tables and partitions, so that none joins it before the old server has its like. One that the
//! stream could not apply, or that could no longer be updated here, is left out, and its rows go back by comparison.
use super::{Apart, loopback, name, subscriber};
use crate::catalog::owners;
use crate::catalog::subscription::Subscription;
use crate::database::{Finding, publication};
use crate::error::{Error, Result};
use crate::pg::libpq::Connection;
use crate::pg::text::Name;
use crate::pg::{Oid, spi};
use crate::row::{Json, Row, record, records};
use std::collections::{HashMap, HashSet};
use std::time::Instant;

/// By table here, what moves when its rows may have changed with nothing in the stream to show it.
pub type Marks = HashMap<u32, String>;

record! {
    /// A row of `sql/way_back_tables.sql`.
    pub struct Table {
        pub name: Json<Name>, pub oid: u32, pub is_view: bool, pub is_populated: bool, pub is_logged: bool,
        is_fit: bool, pub is_published: bool, is_listed: bool, pub owner: Oid, pub schema: Oid,
    }
}

record! { pub struct Moved { pub name: Json<Name>, pub is_streamed: bool, pub is_partial: bool } }

pub fn marks() -> Result<Marks> {
    let sql = "SELECT coalesce(json_object_agg(c.oid, hashtext(concat_ws(' ', relfilenode, relnamespace, relname, (
            SELECT sum(hashtext(concat_ws(' ', attnum, attname, atttypid, atttypmod))) FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0)))::text), '{}')
        FROM pg_class c WHERE oid >= 16384 AND relkind = 'r' AND relpersistence = 'p'";
    crate::row::first(spi::latest(sql, &[])?).json()
}

/// The tables, partitions and materialized views that are here under the publisher's names, and have only its rows.
pub fn moved(subscription: &Subscription) -> Result<Vec<Moved>> {
    let mut states = crate::catalog::tables::all(subscription.id)?;
    states.retain(|state| state.is_live() && state.local == state.remote && state.mapping.is_plain());
    let is_partial = |state: &crate::catalog::tables::TableState| {
        state.membership.omits_changes() || state.membership.filter.is_some()
    };
    let (ids, partial): (Vec<i32>, Vec<bool>) = states.iter().map(|state| (state.id, is_partial(state))).unzip();
    let sql = "WITH RECURSIVE streamed (oid, is_partial) AS (
            SELECT to_regclass(format('%I.%I', local_schema, local_name))::oid,
                   is_partial OR EXISTS (SELECT FROM receiver.doubt WHERE table_id = id_given AND cause <> 'gap')
            FROM unnest($2::integer[], $3::boolean[]) given (id_given, is_partial) JOIN receiver.table_state t ON t.id = id_given
            WHERE NOT EXISTS (SELECT FROM receiver.table_state o WHERE (local_name, local_schema) = (t.local_name, t.local_schema) AND id <> t.id
                              AND subscription IN (SELECT id FROM receiver.subscription))
            UNION ALL SELECT inhrelid, is_partial FROM streamed JOIN pg_inherits ON inhparent = streamed.oid WHERE (SELECT relispartition FROM pg_class WHERE oid = inhrelid))
        SELECT json_build_object('schema', nspname, 'name', relname), is_streamed, is_partial
        FROM (SELECT oid, true, is_partial FROM streamed
              UNION SELECT object, false, version = $4 FROM receiver.owned_object WHERE subscription = $1::integer AND version IS NOT NULL
              UNION SELECT object, false, false FROM receiver.owned_object JOIN pg_class c ON (c.tableoid, c.oid) = (class, object)
                    WHERE subscription = $1::integer AND NOT relispopulated) m (oid, is_streamed, is_partial)
        JOIN pg_class c USING (oid) JOIN pg_namespace n ON n.oid = relnamespace WHERE relkind IN ('r', 'm')";
    records(spi::query(sql, &[&subscription.id, &ids, &partial, &owners::WRITTEN_HERE])?)
}

pub fn all(subscription: &Subscription, here: &mut Connection) -> Result<Vec<Table>> {
    let sql = publication::unfit("c.oid >= 16384") + include_str!("../../../sql/way_back_tables.sql");
    records(here.query(&sql, &[&name(subscription)])?)
}

fn alter<'a>(
    subscription: &Subscription,
    here: &mut Connection,
    action: &str,
    tables: impl Iterator<Item = &'a Table>,
) -> Result {
    publication::alter(here, &name(subscription), action, &Vec::from_iter(tables.map(|table| table.name.0.quoted())))
}

/// Before the switchover: has the publication list the tables that the forward stream keeps equal, but for `refused`.
fn list_streamed_but(subscription: &Subscription, here: &mut Connection, refused: &HashSet<Name>) -> Result<Vec<Name>> {
    let streamed: HashSet<Name> =
        moved(subscription)?.into_iter().filter(|moved| moved.is_streamed).map(|moved| moved.name.0).collect();
    let tables = all(subscription, here)?;
    let is_wanted =
        |table: &&Table| table.is_fit && streamed.contains(&table.name.0) && !refused.contains(&table.name.0);
    alter(subscription, here, "DROP", tables.iter().filter(|table| table.is_listed && !is_wanted(table)))?;
    alter(subscription, here, "ADD", tables.iter().filter(is_wanted).filter(|table| !table.is_listed))?;
    Ok(tables.iter().filter(is_wanted).map(|table| table.name.0.clone()).collect())
}

pub(super) fn list_streamed(subscription: &Subscription, here: &mut Connection) -> Result {
    list_streamed_but(subscription, here, &HashSet::new()).map(drop)
}

/// As `list_streamed`, and has the old server take those on. Returns the tables that could go back in no way.
pub fn list_tables(
    subscription: &Subscription,
    old: &mut Connection,
    deadline: Option<Instant>,
) -> Result<Vec<Finding>> {
    let mut here = loopback(deadline)?;
    let sql = format!(
        "SELECT json_build_object('schema', nspname, 'name', relname), is_forced, is_forced AND NOT current_setting('is_superuser')::boolean
         FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace, LATERAL (SELECT c.oid IN ({})) f (is_forced)
         WHERE relkind = 'r' AND (is_forced OR {})",
        subscriber::FORCED,
        super::writer::WOULD_FIRE
    );
    record! { struct Hard { name: Json<Name>, is_forced: bool, stops_stream: bool } }
    let hard: Vec<Hard> = records(old.query(&sql, &[])?)?;
    let unstreamable = hard.iter().filter(|table| table.stops_stream).map(|table| table.name.0.clone()).collect();
    let listed: HashSet<Name> = list_streamed_but(subscription, &mut here, &unstreamable)?.into_iter().collect();
    subscriber::grant(subscription, old)?;
    let is_followed = |old: &mut Connection| {
        let followed = subscriber::followed(subscription, old)?;
        Ok::<_, Error>(followed.is_none_or(|followed| {
            followed.len() == listed.len() && listed.iter().all(|name| followed.contains_key(name))
        }))
    };
    // One that was made with no connection has yet to show that it can connect.
    if listed.is_empty() || !is_followed(old)? {
        subscriber::refresh_unstarted(subscription, old)?;
    }
    if !is_followed(old)? {
        return Err(Error::setup(
            "way_back leads to another database than this one",
            "Give this database's conninfo, as the old server reaches it.",
        ));
    }
    let moved: HashSet<Name> = moved(subscription)?.into_iter().map(|moved| moved.name.0).collect();
    let finding = |table: Hard| {
        let reason =
            if table.is_forced { "its owner is under its row security" } else { super::writer::NO_REPLICA_ROLE };
        Finding::new("table", table.name.0.to_string(), format!("its rows cannot be written there, since {reason}"))
    };
    Ok(hard
        .into_iter()
        .filter(|table| moved.contains(&table.name.0) && !listed.contains(&table.name.0))
        .map(finding)
        .collect())
}

/// Takes every table out of the stream.
pub(super) fn list_none(subscription: &Subscription, here: &mut Connection) -> Result {
    let tables = all(subscription, here)?;
    alter(subscription, here, "DROP", tables.iter().filter(|table| table.is_listed))
}

/// After the switchover. Only a table that is empty there joins the stream, by a copy, so the old server never gives up rows
/// for one. `unsettled` are the tables whose schemas differ. Returns those that have joined.
pub fn follow(
    subscription: &Subscription,
    here: &mut Connection,
    old: &mut Connection,
    apart: &Apart,
    unsettled: &HashSet<Name>,
) -> Result<Vec<u32>> {
    let tables = all(subscription, here)?;
    let followed = subscriber::followed(subscription, old)?;
    let is_followed =
        |table: &Table| followed.as_ref().map_or(table.is_published, |followed| followed.contains_key(&table.name.0));
    let is_new = |table: &&Table| table.is_fit && !is_followed(table) && !apart.has_table(&table.name.0);
    let sql = "SELECT json_build_object('schema', nspname, 'name', relname) FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
        WHERE c.oid = ANY (ARRAY(SELECT to_regclass(unnest($1::text[])))) AND CASE WHEN relkind = 'r' THEN pg_relation_size(c.oid) = 0 END";
    let new = Vec::from_iter(tables.iter().filter(is_new).map(|table| table.name.0.quoted()));
    let empty: HashSet<Name> = old.query(sql, &[&new])?.iter().map(Row::json).collect::<Result<_>>()?;
    let joins = |table: &&Table| {
        let name = &table.name.0;
        empty.contains(name) && !unsettled.contains(name) && !apart.is_partial(name)
    };
    let leaves = |table: &&Table| table.is_listed && !(table.is_fit && is_followed(table) || joins(table));
    alter(subscription, here, "DROP", tables.iter().filter(leaves))?;
    alter(subscription, here, "ADD", tables.iter().filter(joins).filter(|table| !table.is_published))?;
    let staying = tables.iter().filter(|table| table.is_published && is_followed(table) && !leaves(table)).count();
    let joined = Vec::from_iter(tables.iter().filter(joins).map(|table| table.oid));
    if !joined.is_empty() || followed.is_some_and(|followed| followed.len() != staying) {
        subscriber::refresh(
            subscription,
            old,
            &Vec::from_iter(tables.iter().filter(joins).map(|table| table.name.0.quoted())),
        )?;
    }
    Ok(joined)
}
