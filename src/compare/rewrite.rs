//! Rewrites the rows of one table that differ. All deletes come first, so that no unique value is ever held twice.
use super::{Comparison, Difference, Digested, Place, Snapshotted, Tally};
use crate::apply::Triggers;
use crate::apply::batch::Batch;
use crate::apply::binding::{Announced, Binding};
use crate::catalog::subscription::Subscription;
use crate::catalog::tables::TableState;
use crate::error::{Error, Result};
use crate::pg::tempfile::TempFile;
use crate::pg::{Oid, erase, role, spi, text};
use crate::row::{Field, Param};
use std::collections::HashMap;
use std::rc::Rc;
use stream::spool::Spool;
use stream::tuple::{Change, Tuple, Value};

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

/// Needs [`super::SAME_TEXT`]. Returns the differences that there were.
pub fn table(
    subscription: &Rc<Subscription>,
    source: &mut Snapshotted<'_>,
    state: &TableState,
    rules: Rules,
) -> Result<Tally> {
    require_rows_in_place(state)?;
    if super::shaped::applies(state)? {
        return super::shaped::rewrite(subscription, source, state, rules);
    }
    let mut comparison = Comparison::begin(source.reader, &[(source.table, state)])?.remove(0);
    let table = source.table;
    let published: Vec<String> = table.columns.iter().map(|column| column.name.clone()).collect();
    if rules.differing == Differing::ReplaceKeepingLocal {
        comparison.carried = local_columns(state, &published)?;
    }
    let bind = |carried: &[String]| {
        let columns = published.iter().chain(carried).map(|name| (name.clone(), comparison.key.contains(name)));
        Binding::for_rewrite(Announced::untyped(table.oid, table.name.clone(), false, columns), state)
    };
    let (binding, with_carried) = (bind(&[]), bind(&comparison.carried));
    // Triggers and defaults run as they would in the stream.
    let zone = super::workers_time_zone(state).unwrap_or_else(|| "UTC".into());
    let as_in_stream = [("TimeZone", zone.as_str())];
    let mut batch = Batch::new(subscription, false);
    batch.conflicts.overrules = true;

    let [mut to_update, mut to_replace, mut to_insert] = std::array::from_fn(|_| Spool::default());
    let (mut extra, mut replaced) = (Vec::new(), Vec::new());
    let mut remove = |places: &mut Vec<_>, triggers: Triggers| {
        role::with_settings(&as_in_stream, || batch.remove(&binding, &std::mem::take(places), triggers))
    };
    let extra_triggers = rules.removes_extra.unwrap_or(Triggers::Skip);
    let tally = comparison.run(source.reader, &mut |Difference { here, there }| {
        match (here, there, rules.differing) {
            (Some(here), None, _) if rules.removes_extra.is_some() => extra.push(local_place(here.place)?),
            (None, Some(there), _) if rules.adds_missing => note(&mut to_insert, &there, &[])?,
            (Some(_), Some(there), Differing::Update) => note(&mut to_update, &there, &[])?,
            (Some(here), Some(there), Differing::Replace | Differing::ReplaceKeepingLocal) => {
                replaced.push(local_place(here.place)?);
                note(&mut to_replace, &there, &here.carried)?;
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

    let fetching = |oids: Vec<u32>, ctids: Vec<String>| {
        let [oids, ctids] = [oids.to_text(), ctids.to_text()].map(|array| text::literal(&array.unwrap_or_default()));
        format!(
            "SELECT tableoid, ctid, {} FROM {} AND ctid = ANY ({ctids}::tid[]) AND (tableoid, ctid) IN (SELECT * FROM unnest({oids}::oid[], {ctids}::tid[]))",
            comparison.fetched,
            table.rows()
        )
    };
    let mut scratch = Vec::new();
    for (mut wanted, binding, is_update) in
        [(to_update, &binding, true), (to_replace, &with_carried, false), (to_insert, &binding, false)]
    {
        let mut offset = 0;
        while offset < wanted.size() {
            let mut carried = HashMap::<Place, Vec<Option<String>>>::new();
            while let Some((record, next)) = wanted.read(offset).filter(|_| carried.len() < AT_ONCE) {
                let (place, values) = serde_json::from_slice(record)?;
                carried.insert(place, values);
                offset = next;
            }
            let (oids, ctids): (Vec<u32>, Vec<String>) =
                carried.keys().map(|place| (place.heap, place.ctid.clone())).unzip();
            let rows = source.reader.query(table, &fetching(oids, ctids))?;
            role::with_settings(&as_in_stream, || {
                for mut row in rows {
                    let published = row.0.split_off(row.0.len().min(2));
                    let local = carried.remove(&row.read()?).unwrap_or_default();
                    let values: Vec<_> =
                        published.iter().chain(&local).map(|value| value.as_deref().map(text::encode)).collect();
                    let values = values.iter().map(|value| value.as_deref().map_or(Value::Null, Value::Text));
                    let new = Tuple::build(&mut scratch, values);
                    let change = if is_update { Change::Update { old: None, new } } else { Change::Insert { new } };
                    batch.push(binding, source.lsn.into(), change)?;
                }
                batch.flush()
            })?;
        }
    }
    role::with_settings(&as_in_stream, || batch.end_source_transaction())?;
    batch.close()?;
    Ok(tally)
}

fn local_place(place: Place) -> Result<(Oid, erase::Place)> {
    Ok((place.heap.into(), Field::read(Some(place.ctid))?))
}

/// Keeps the place of a row on the publisher, with the values that it is to take over.
fn note(wanted: &mut Spool<TempFile>, there: &Digested, carried: &[Option<String>]) -> Result {
    wanted.push(&[], &serde_json::to_vec(&(&there.place, carried))?);
    if wanted.memory_size() > 1 << 20 {
        wanted.spill();
    }
    Ok(())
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
