//! Rewrites the rows of one table that differ. All deletes come first, so that no unique value is ever held twice.
use super::as_applied::{Texts, tuple};
use super::columns::Columns;
use super::{Comparison, Difference, Digested, FETCH, Place, Snapshotted, Tally, as_in_stream};
use crate::apply::Triggers;
use crate::apply::batch::Batch;
use crate::apply::binding::{Announced, Binding};
use crate::catalog::column_history::Column;
use crate::catalog::sources;
use crate::catalog::subscription::Subscription;
use crate::catalog::tables::TableState;
use crate::error::{Error, Result};
use crate::pg::tempfile::TempFile;
use crate::pg::{Oid, erase, spi, text};
use crate::publisher::Reader;
use crate::publisher::catalog::Published;
use crate::row::{Field, Param, Row};
use plan::{Replacement, Retention, Transform};
use serde::Serialize;
use serde::de::DeserializeOwned;
use std::collections::HashMap;
use std::rc::Rc;
use stream::spool::Spool;
use stream::tuple::Change;

const AT_ONCE: usize = 1000;

/// What becomes of a row that both sides have, with other values.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Differing {
    Keep,
    /// Columns that only this side has survive, but rows that have swapped unique values collide.
    Update,
    /// Its old version goes with no DELETE trigger.
    Replace,
    /// The same, and the new one takes over the columns that only this side has.
    ReplaceKeepingLocal,
}

#[derive(Clone, Copy)]
pub struct Rules {
    pub adds_missing: bool,
    pub differing: Differing,
    /// `None` keeps the rows that the publisher lacks.
    pub removes_extra: Option<Triggers>,
}

impl Rules {
    /// How many of these differences it takes away.
    pub fn rewritten(self, tally: Tally) -> u64 {
        tally.missing * u64::from(self.adds_missing)
            + tally.different * u64::from(self.differing != Differing::Keep)
            + tally.extra * u64::from(self.removes_extra.is_some())
    }
}

/// The rows to write, each by its place on the publisher and with the values that it takes over here.
#[derive(Default)]
struct Repairs {
    /// By their values, where a row cannot be removed by its place.
    deletes: Spool<TempFile>,
    updates: Spool<TempFile>,
    replacements: Spool<TempFile>,
    inserts: Spool<TempFile>,
}

/// Needs [`super::SAME_TEXT`]. Returns the differences that there were.
pub fn table(
    subscription: &Rc<Subscription>,
    source: &mut Snapshotted<'_>,
    state: &TableState,
    mut rules: Rules,
) -> Result<Tally> {
    require_rows_in_place(state)?;
    let policy = state.policy()?;
    let is_merged = policy.replacement() == Replacement::Merge;
    if rules.differing != Differing::Keep && (is_merged || policy.transform == Transform::Mapped) {
        rules.differing = Differing::Update;
    }
    let mut batch = Batch::new(subscription, false);
    batch.conflicts.overrules = true;
    if state.keeps_versions() {
        batch.conflicts.remote.time = time_of_corrections(source.reader, state)?;
    }
    let tally = if rules.adds_missing && !is_merged && !sources::has_own_rows(state)? {
        insert_all(subscription, source, state, &mut batch)?
    } else {
        let comparison = Comparison::begin(subscription, source.reader, &[(source.table, state)])?.remove(0);
        rewrite_differing(comparison, source, rules, is_merged, &mut batch)?
    };
    as_in_stream(subscription, || batch.end_source_transaction())?;
    batch.close().map(|()| tally)
}

/// After every version that is here, and before every commit that the snapshot lacks, so that no two versions overlap.
fn time_of_corrections(reader: &mut Reader, state: &TableState) -> Result<i64> {
    let in_microseconds = |time: &str| format!("(extract(epoch FROM {time} - '2000-01-01 00:00+00') * 1e6)::bigint");
    let exporter =
        "(SELECT max(backend_start) FROM pg_stat_activity WHERE backend_type = 'walsender' AND usename = session_user
        AND backend_xmin = pg_snapshot_xmin(pg_current_snapshot())::xid AND query ~ '^CREATE_REPLICATION_SLOT|^$')";
    let asked =
        reader.connection.one(&format!("SELECT {}", in_microseconds(&format!("coalesce({exporter}, now())"))), &[])?;
    let mut time: i64 = asked.value()?;
    if state.mapping.mode == Retention::History {
        let latest = in_microseconds(&format!(
            "max(nullif(coalesce({}, {}), '-infinity'))",
            Retention::VALID_TO,
            Retention::VALID_FROM
        ));
        for share in sources::shares(state)? {
            let sql =
                format!("SELECT coalesce({latest} + 1, 0) FROM {} WHERE {}", share.rows, state.mapping.own_rows());
            time = time.max(crate::row::first(share.read(|| spi::read(&sql, &[]))?).value()?);
        }
    }
    Ok(time)
}

fn insert_all(
    subscription: &Subscription,
    source: &mut Snapshotted<'_>,
    state: &TableState,
    batch: &mut Batch,
) -> Result<Tally> {
    let table = source.table;
    let binding = Binding::for_rewrite(Columns::of(table, state, Vec::new(), false)?.announced, state);
    let mut scratch = Vec::new();
    let mut count = 0;
    source.reader.each(table, &format!("SELECT {} FROM {}", table.column_list(), table.rows()), FETCH, |rows| {
        count += rows.len() as u64;
        as_in_stream(subscription, || {
            rows.iter().try_for_each(|row| {
                batch.push(&binding, source.lsn.into(), Change::Insert { new: tuple(&row.0, &mut scratch) })
            })?;
            batch.flush()
        })
    })?;
    Ok(Tally { rows: count, missing: count, ..Tally::default() })
}

fn rewrite_differing(
    mut comparison: Comparison<'_>,
    source: &mut Snapshotted<'_>,
    rules: Rules,
    is_merged: bool,
    batch: &mut Batch,
) -> Result<Tally> {
    let Comparison { subscription, state, table, .. } = comparison;
    let announced = comparison.columns.announced.clone();
    let names = |announced: &Announced| Vec::from_iter(announced.columns.iter().map(|column| column.name.clone()));
    let binding = Binding::for_rewrite(announced.clone(), state);
    let (mapped, _) = batch.transformed(&binding)?;
    let mut with_carried = announced;
    if is_merged {
        comparison.carried = names(&mapped.announced);
    } else if rules.differing == Differing::ReplaceKeepingLocal {
        comparison.carried = local_columns(state, &names(&with_carried))?;
        with_carried.columns.extend(comparison.carried.iter().map(|name| Column {
            name: name.clone(),
            typmod: -1,
            ..Column::default()
        }));
    }
    let mut repairs = Repairs::default();
    let mut extra = Vec::new();
    let mut replaced = Vec::new();
    let mut remove = |places: &mut Vec<_>, triggers: Triggers| match std::mem::take(places) {
        none if none.is_empty() => Ok(()),
        places => as_in_stream(subscription, || batch.remove(&mapped, &places, triggers)),
    };
    let extra_triggers = rules.removes_extra.unwrap_or(Triggers::Skip);
    let tally = comparison.run(source.reader, &mut |Difference { here, there }| {
        match (here, there, rules.differing) {
            (Some(_), None, _) if rules.removes_extra.is_none() => {}
            (Some(here), None, _) if is_merged => keep(&mut repairs.deletes, &here.carried, 1)?,
            (Some(here), None, _) => extra.push(local_place(here.place)?),
            (None, Some(there), _) if rules.adds_missing => {
                keep(&mut repairs.inserts, &(there.place, Texts::new()), 1)?
            }
            (Some(_), Some(there), Differing::Update) => keep(&mut repairs.updates, &(there.place, Texts::new()), 1)?,
            (Some(here), Some(there), Differing::Replace | Differing::ReplaceKeepingLocal) => {
                replaced.push(local_place(here.place)?);
                keep(&mut repairs.replacements, &(there.place, here.carried), 1)?;
            }
            _ => {}
        }
        if extra.len() + replaced.len() < AT_ONCE {
            return Ok(());
        }
        remove(&mut extra, extra_triggers)?;
        remove(&mut replaced, Triggers::Skip)
    })?;
    remove(&mut extra, extra_triggers)?;
    remove(&mut replaced, Triggers::Skip)?;

    let mut scratch = Vec::new();
    let lsn = source.lsn.into();
    in_groups(repairs.deletes, |rows: Vec<Texts>| {
        as_in_stream(subscription, || {
            rows.iter()
                .try_for_each(|row| batch.push(&mapped, lsn, Change::Delete { old: tuple(row, &mut scratch) }))?;
            batch.flush()
        })
    })?;
    let with_carried = Binding::for_rewrite(with_carried, state);
    for (wanted, binding, is_update) in [
        (repairs.updates, &binding, true),
        (repairs.replacements, &with_carried, false),
        (repairs.inserts, &binding, false),
    ] {
        in_groups(wanted, |wanted: Vec<(Place, Texts)>| {
            let rows = fetch(source.reader, table, &Vec::from_iter(wanted.iter().map(|(place, _)| place)))?;
            let mut carried: HashMap<Place, Texts> = wanted.into_iter().collect();
            as_in_stream(subscription, || {
                for (place, mut values) in rows {
                    values.extend(carried.remove(&place).unwrap_or_default());
                    let new = tuple(&values, &mut scratch);
                    batch.push(
                        binding,
                        lsn,
                        if is_update { Change::Update { old: None, new } } else { Change::Insert { new } },
                    )?;
                }
                batch.flush()
            })
        })?;
    }
    Ok(tally)
}

/// The publisher's rows at these places of a table that is pinned.
pub(super) fn fetch(reader: &mut Reader, table: &Published, places: &[&Place]) -> Result<Vec<(Place, Texts)>> {
    if places.is_empty() {
        return Ok(Vec::new());
    }
    let (oids, ctids): (Vec<u32>, Vec<&String>) = places.iter().map(|place| (place.heap, &place.ctid)).unzip();
    let [oids, ctids] = [oids.to_text(), ctids.to_text()].map(|array| text::literal(&array.unwrap_or_default()));
    let query = format!(
        "SELECT tableoid, ctid, {} FROM {} AND ctid = ANY ({ctids}::tid[]) AND (tableoid, ctid) IN (SELECT * FROM unnest({oids}::oid[], {ctids}::tid[]))",
        table.column_list(),
        table.rows()
    );
    let split = |mut row: Row| {
        let values = row.0.split_off(row.0.len().min(2));
        Ok((row.read()?, values))
    };
    reader.query(table, &query)?.into_iter().map(split).collect()
}

fn local_place(place: Place) -> Result<(Oid, erase::Place)> {
    Ok((place.heap.into(), Field::read(Some(place.ctid))?))
}

/// The spool is one of `among` that share a megabyte of memory.
pub(super) fn keep(spool: &mut Spool<TempFile>, record: &impl Serialize, among: usize) -> Result {
    spool.push(&[], &serde_json::to_vec(record)?);
    if spool.memory_size() > ((1 << 20) / among).max(8 << 10) {
        spool.spill();
    }
    Ok(())
}

pub(super) fn in_groups<T: DeserializeOwned>(
    mut spool: Spool<TempFile>,
    mut take: impl FnMut(Vec<T>) -> Result,
) -> Result {
    let mut group = Vec::new();
    let mut offset = 0;
    while let Some((record, next)) = spool.read(offset) {
        group.push(serde_json::from_slice(record)?);
        offset = next;
        if group.len() == AT_ONCE || offset == spool.size() {
            take(std::mem::take(&mut group))?;
        }
    }
    Ok(())
}

pub(super) fn sorted(run: Spool<TempFile>) -> Result<Vec<Digested>> {
    let mut rows: Vec<Digested> = Vec::new();
    in_groups(run, |group| {
        rows.extend(group);
        Ok(())
    })?;
    rows.sort_unstable_by(|one, other| (&one.key, &one.row).cmp(&(&other.key, &other.row)));
    Ok(rows)
}

/// Those that hold values of this side's own.
pub fn local_columns(state: &TableState, published: &[String]) -> Result<Vec<String>> {
    let sql = "SELECT attname FROM pg_attribute
        WHERE attrelid = $1::regclass AND attnum > 0 AND NOT attisdropped AND attgenerated = '' AND attname <> ALL ($2::name[])";
    spi::column(sql, &[&state.local.quoted(), &published.to_vec()])
}

/// Rows that a trigger has sent on to a child table would be taken for missing, and sent there again.
pub fn require_rows_in_place(state: &TableState) -> Result {
    let sql = "SELECT inhrelid::regclass FROM pg_inherits JOIN pg_class c ON c.oid = inhrelid AND NOT relispartition
        WHERE inhparent = $1::regclass AND (relhassubclass OR pg_relation_size(inhrelid) > 0)
          AND EXISTS (SELECT FROM pg_trigger WHERE tgrelid = inhparent AND tgenabled IN ('A', 'R') AND tgtype & 7 = 7)
          AND NOT EXISTS (SELECT FROM receiver.table_state WHERE local_name = relname::text
                          AND to_regnamespace(quote_ident(local_schema)) = relnamespace)
        LIMIT 1";
    let table = &state.local;
    let Some(child) = spi::column::<String>(sql, &[&table.quoted()])?.pop() else { return Ok(()) };
    Err(Error::setup(
        format!("a trigger of table {table} may have put its rows into {child}, where they would be doubled"),
        format!(
            "To give up its rows here, and those of the tables that inherit from it, run TRUNCATE {table} and then receiver.resync."
        ),
    ))
}
