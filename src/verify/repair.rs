//! Rewrites the rows of one table that differ. All deletes come first, so that no unique value is ever held twice.
use super::align::Aligned;
use super::compare::{Comparison, Difference};
use crate::apply::batch::Batch;
use crate::apply::binding::{Announced, Binding};
use crate::apply::spool::Spool;
use crate::apply::target;
use crate::catalog::sources;
use crate::catalog::subscription::Subscription;
use crate::catalog::tables::TableState;
use crate::error::Result;
use crate::pg::{spi, text};
use crate::row::Row;
use std::rc::Rc;
use stream::tuple::{Change, Tuple, Value};
use stream::{Lsn, frame};

const AT_ONCE: usize = 1000;

pub fn table(subscription: &Rc<Subscription>, aligned: &mut Aligned, state: &TableState) -> Result<u64> {
    target::locate(subscription, &state.local)?;
    let comparison = Comparison::new(aligned, state)?;
    let (table, key) = (&comparison.table, &comparison.key);
    let sql = "SELECT count(*) FROM pg_attribute WHERE attrelid = $1::regclass AND attnum > 0 AND NOT attisdropped AND attgenerated = ''";
    // Columns that only this side has must survive, so then a row is updated rather than replaced.
    let updates = spi::one(sql, &[&state.local.quoted()])?.parse::<usize>(0)? > table.columns.len();
    let (mut doomed, mut wanted) = (Vec::<Row>::new(), [Spool::default(), Spool::default()]);
    let tally = comparison.run(aligned, &mut |Difference { here, there }| {
        let is_update = updates && here.is_some() && there.is_some();
        doomed.extend(here.filter(|_| !is_update));
        if doomed.len() == AT_ONCE {
            sources::delete_at(state, &std::mem::take(&mut doomed))?;
        }
        if let Some(there) = there {
            let places = &mut wanted[usize::from(!is_update)];
            places.push(format!("{} {}", there.text(0), there.text(1)).as_bytes());
            if places.memory.len() > AT_ONCE * 20 {
                places.spill();
            }
        }
        Ok(())
    })?;
    sources::delete_at(state, &doomed)?;

    let columns = table.columns.iter().map(|column| (column.name.clone(), key.contains(&column.name)));
    let announced = Announced::untyped(table.oid, table.name.clone(), false, columns);
    let binding = Rc::new(Binding { announced, table: TableState { mixed_until: Lsn::NONE, ..state.clone() } });
    let (mut batch, mut scratch) = (Batch::new(subscription, false), Vec::new());
    batch.conflicts.overrules = true;
    let fetch = format!(
        "SELECT {} FROM {} AND ctid = ANY ($2::tid[]) AND (tableoid, ctid) IN (SELECT * FROM unnest($1::oid[], $2::tid[]))",
        comparison.fetched,
        table.rows()
    );
    for (mut places, is_update) in wanted.into_iter().zip([true, false]) {
        for chunk in 0..=places.chunks() {
            let chunk = places.read(chunk);
            let (oids, ctids): (Vec<&str>, Vec<&str>) =
                frame::unpack(&chunk).filter_map(|place| str::from_utf8(place.ok()?).ok()?.split_once(' ')).unzip();
            for row in aligned.reader.query(&fetch, &[&oids, &ctids])? {
                let values: Vec<_> = row.0.iter().map(|value| value.as_deref().map(text::encode)).collect();
                let new = Tuple::build(
                    &mut scratch,
                    values.iter().map(|value| value.as_deref().map_or(Value::Null, Value::Text)),
                );
                batch.push(
                    &binding,
                    aligned.lsn,
                    if is_update { Change::Update { old: None, new } } else { Change::Insert { new } },
                )?;
            }
        }
    }
    batch.end_source_transaction()?;
    batch.close()?;
    // The table now holds every change before the snapshot, whether the stream has got there or not, parked or not.
    spi::execute(
        "UPDATE receiver.table_state SET from_lsn = greatest(from_lsn, $2::pg_lsn) WHERE id = $1::integer",
        &[&state.id, &aligned.lsn],
    )?;
    Ok(tally.total())
}
