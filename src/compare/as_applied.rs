//! Brings the publisher's rows here, and reads them as applying them would: through the mapping, and the local types.
//!
//! An expression may call functions that only this server has, and is nothing to run on the publisher.
use super::{Comparison, Digested, FETCH};
use crate::apply::binding::Binding;
use crate::apply::target::Columns;
use crate::apply::transform::Transform;
use crate::error::{Kind, Result};
use crate::pg::memory::Arena;
use crate::pg::table::{self, Table};
use crate::pg::tempfile::TempFile;
use crate::pg::text::{self, quoted};
use crate::pg::values::Values;
use crate::pg::{role, spi, xact};
use crate::publisher::Reader;
use crate::row::{Param, Row, list, records};
use crate::schema::follow::missing_table;
use std::rc::Rc;
use stream::spool::Spool;
use stream::tuple::{Change, Tuple, Value};

/// How many rows' digests are sorted in memory at once.
const SORTED_TOGETHER: u64 = 1 << 18;

pub type Texts = Vec<Option<String>>;

pub fn tuple<'a>(texts: &[Option<String>], bytes: &'a mut Vec<u8>) -> Tuple<'a> {
    let encoded: Vec<_> = texts.iter().map(|text| text.as_deref().map(text::encode)).collect();
    Tuple::build(bytes, encoded.iter().map(|value| value.as_deref().map_or(Value::Null, Value::Text)))
}

fn texts(row: Tuple<'_>) -> Texts {
    row.values().map(|value| if let Value::Text(bytes) = value { Some(text::decode(bytes)) } else { None }).collect()
}

impl Comparison<'_> {
    /// Runs `query` on each fetch of the publisher's rows. It is given what stands for them in a FROM clause.
    pub(super) fn query_applied(
        &self,
        reader: &mut Reader,
        query: &dyn Fn(&str) -> String,
        take: &mut dyn FnMut(Vec<Row>) -> Result,
    ) -> Result {
        let mut transform =
            Transform::new(self.subscription, &Binding::for_rewrite(self.columns.announced.clone(), self.state))?;
        let local = Table::open(table::find(&self.state.local).ok_or_else(|| missing_table(&self.state.local))?);
        let binding = Rc::clone(&transform.binding);
        let owner = transform.owner;
        let names: Vec<&String> = binding.announced.columns.iter().map(|column| &column.name).collect();
        let width = names.len();
        let sent = self.table.columns.len();
        let mut shown: Vec<String> =
            names.iter().enumerate().map(|(at, name)| format!("c{} AS {}", at + 2, quoted(name))).collect();
        for (at, column) in
            self.columns.generated.iter().enumerate().filter(|(_, column)| !names.contains(&&column.name))
        {
            shown.push(format!(
                "c{}::{} AS {}",
                2 + width + at,
                column.type_name,
                quoted(self.places.local_name(&column.name))
            ));
        }
        let all = 0..2 + width + self.columns.generated.len();
        let sql = query(&format!(
            "(SELECT c0::oid AS tableoid, c1 AS ctid, {} FROM unnest({}) texts ({})) applied WHERE true",
            shown.join(", "),
            list(all.clone(), |at| format!("${}::text[]", at + 1)),
            list(all.clone(), |at| format!("c{at}"))
        ));
        let generated: String =
            self.columns.generated.iter().map(|column| format!(", {}", quoted(&column.name))).collect();
        let read = format!("SELECT tableoid, ctid, {}{generated} FROM {}", self.table.column_list(), self.table.rows());
        let spoiled = transform.binding.announced.columns.iter().position(|column| !column.key).unwrap_or(width - 1);
        let mut bytes = Vec::new();
        reader.each(self.table, &read, FETCH, |fetched| {
            let mut rows: Vec<Texts> = transform.as_owner(|transform| {
                let map = |row: &Row| {
                    Ok(texts(
                        transform.apply(Change::Insert { new: tuple(&row.0[2..2 + sent], &mut bytes) })?.identity(),
                    ))
                };
                fetched.iter().map(map).collect()
            })?;
            // A decoder ends with the subtransaction in which it is first used.
            let mut store = |rows: &[Texts]| {
                let mut columns = Columns::match_up(&binding, &local, self.subscription.stream())?;
                let mut values = Values::nulls(&local);
                let mut memory = Arena::create();
                let mut stored = |row: &Texts| {
                    values.clear();
                    columns.read(tuple(row, &mut bytes), &mut values)?;
                    Ok(columns.attributes().map(|at| values.text(at).as_deref().map(text::decode)).collect())
                };
                rows.iter().map(|row| memory.run_and_reset(|| stored(row))).collect()
            };
            role::run_as_owner(owner, || store_all(&mut rows, spoiled, &mut store))?;
            let cell = |at: usize, row: usize| match at {
                0 | 1 => fetched[row].0[at].as_deref(),
                _ if at < 2 + width => rows[row][at - 2].as_deref(),
                _ => fetched[row].0[at - width + sent].as_deref(),
            };
            let arrays: Vec<Vec<Option<&str>>> =
                all.clone().map(|at| (0..rows.len()).map(|row| cell(at, row)).collect()).collect();
            take(spi::dynamic(&sql, &arrays.iter().map(|array| array as &dyn Param).collect::<Vec<_>>())?)
        })?;
        local.close();
        Ok(())
    }

    /// The digests of the publisher's rows in the ranges that differ, in runs that follow each other in the order of keys.
    pub(super) fn applied_digests(&self, reader: &mut Reader) -> Result<Vec<Spool<TempFile>>> {
        let count = (self.rows * self.ranges.len() as u64 / u64::from(super::RANGES))
            .div_ceil(SORTED_TOGETHER)
            .clamp(1, 4096) as usize;
        let mut runs: Vec<Spool<TempFile>> = (0..count).map(|_| Spool::default()).collect();
        self.query_applied(reader, &|rows| self.digests(&self.here, "tableoid, ctid", rows, &[]), &mut |rows| {
            for row in records::<Digested>(rows)? {
                let start = usize::from_str_radix(&row.key[..4], 16).unwrap_or_default();
                super::rewrite::keep(&mut runs[(start * count) >> 16], &row, count)?;
            }
            Ok(())
        })?;
        Ok(runs)
    }
}

/// Gives each row the text that it would be stored with. One that a local type refuses or would round is made to differ
/// from every row here, in its column `spoiled`.
fn store_all(rows: &mut [Texts], spoiled: usize, store: &mut dyn FnMut(&[Texts]) -> Result<Vec<Texts>>) -> Result {
    match (xact::subtransaction(|| store(rows)), rows) {
        (Ok(stored), rows) => rows.iter_mut().zip(stored).for_each(|(row, stored)| *row = stored),
        (Err(error), _) if error.kind != Kind::Local || error.passes_by_itself() => return Err(error),
        (Err(_), [row]) => row[spoiled].get_or_insert_default().push_str("\u{1}refused"),
        (Err(_), rows) => {
            rows.chunks_mut(rows.len().div_ceil(16)).try_for_each(|some| store_all(some, spoiled, store))?
        }
    }
    Ok(())
}
