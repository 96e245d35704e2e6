//! Rewrites the rows of one table that differ. All deletes come first, so that no unique value is ever held twice.
use super::{Comparison, Difference, Snapshotted, Tally};
use crate::apply::Triggers;
use crate::apply::batch::Batch;
use crate::apply::binding::{Announced, Binding};
use crate::catalog::subscription::Subscription;
use crate::catalog::tables::TableState;
use crate::error::Result;
use crate::pg::tempfile::TempFile;
use crate::pg::text;
use crate::row::Row;
use std::rc::Rc;
use stream::Lsn;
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
    let comparison = Comparison::new(source, state)?;
    let table = source.table;
    let columns = table.columns.iter().map(|column| (column.name.clone(), comparison.key.contains(&column.name)));
    let announced = Announced::untyped(table.oid, table.name.clone(), false, columns);
    let binding = Rc::new(Binding { announced, table: TableState { mixed_until: Lsn::NONE, ..state.clone() } });
    let mut batch = Batch::new(subscription, false);
    batch.conflicts.overrules = true;

    let (mut to_update, mut to_insert) = (Spool::default(), Spool::default());
    let (mut extra, mut replaced) = (Vec::new(), Vec::new());
    let mut remove =
        |places: &mut Vec<_>, triggers: Triggers| batch.remove(&binding, &std::mem::take(places), triggers);
    let extra_triggers = rules.removes_extra.unwrap_or(Triggers::Skip);
    let tally = comparison.run(source.reader, &mut |Difference { here, there }| {
        match (here, there, rules.differing) {
            (Some(here), None, _) if rules.removes_extra.is_some() => extra.push((here.oid(0)?, here.parse(1)?)),
            (None, Some(there), _) if rules.adds_missing => note_place(&mut to_insert, &there),
            (Some(_), Some(there), Differing::Update) => note_place(&mut to_update, &there),
            (Some(here), Some(there), Differing::Replace) => {
                replaced.push((here.oid(0)?, here.parse(1)?));
                note_place(&mut to_insert, &there);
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

    let fetch = format!(
        "SELECT {} FROM {} AND ctid = ANY ($2::tid[]) AND (tableoid, ctid) IN (SELECT * FROM unnest($1::oid[], $2::tid[]))",
        comparison.fetched,
        table.rows()
    );
    let mut scratch = Vec::new();
    for (mut places, is_update) in [(to_update, true), (to_insert, false)] {
        let mut offset = 0;
        while offset < places.size() {
            let (mut oids, mut ctids) = (Vec::new(), Vec::new());
            while let Some((place, next)) = places.read(offset).filter(|_| oids.len() < AT_ONCE) {
                let place = String::from_utf8_lossy(place);
                let (oid, ctid) = place.split_once(' ').unwrap_or_default();
                oids.push(oid.to_owned());
                ctids.push(ctid.to_owned());
                offset = next;
            }
            for row in source.reader.query(&fetch, &[&oids, &ctids])? {
                let values: Vec<_> = row.0.iter().map(|value| value.as_deref().map(text::encode)).collect();
                let values = values.iter().map(|value| value.as_deref().map_or(Value::Null, Value::Text));
                let new = Tuple::build(&mut scratch, values);
                let change = if is_update { Change::Update { old: None, new } } else { Change::Insert { new } };
                batch.push(&binding, source.lsn.into(), change)?;
            }
        }
    }
    batch.end_source_transaction()?;
    batch.close()?;
    Ok(tally)
}

fn note_place(places: &mut Spool<TempFile>, there: &Row) {
    places.push(format!("{} ", there.text(0)).as_bytes(), there.text(1).as_bytes());
    if places.memory_size() > 1 << 20 {
        places.spill();
    }
}
