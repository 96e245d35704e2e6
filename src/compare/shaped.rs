//! Compares and repairs a table that is no plain mirror in a heap of ours.
//!
//! Its expressions may call functions that only this server has, and are nothing to run on the publisher. So the
//! publisher's rows come here, and are transformed as the stream's are. A first reading finds the ranges of keys that
//! differ; only those are read again, and only so many rows' digests are in memory at once.
use super::rewrite::{Differing, Rules};
use super::{Snapshotted, Tally};
use crate::apply::batch::Batch;
use crate::apply::binding::{Announced, Binding};
use crate::apply::narrowing::Narrowing;
use crate::apply::transform::Transform;
use crate::catalog::sources;
use crate::catalog::subscription::Subscription;
use crate::catalog::tables::TableState;
use crate::error::{Error, Result};
use crate::pg::tempfile::TempFile;
use crate::pg::text::{self, quoted};
use crate::pg::{Oid, role, spi};
use crate::row::{Param, Row, list, record};
use std::collections::{HashMap, HashSet};
use std::rc::Rc;
use stream::spool::Spool;
use stream::tuple::{Change, Tuple, Value};

const RANGES: i64 = 1 << 13;
const FETCH: usize = 2000;
const MOST_DIGESTS: u64 = 1 << 20;

type Texts = Vec<Option<String>>;

record! { struct Digests { key: i64, row: i64 } }

/// Whether the table is for this module.
pub fn applies(state: &TableState) -> Result<bool> {
    Ok(!state.mapping.is_plain() || sources::takes_sql(&state.local)?)
}

struct Sides<'a, 'b> {
    source: &'a mut Snapshotted<'b>,
    state: &'a TableState,
    transform: Transform,
    /// A select list of the two digests, over the local columns.
    digests: String,
    /// A query of the same for arrays of values, which are read as applying them would.
    digesting: String,
    /// By column. A row that one of these would round differs from every row here.
    narrowings: Vec<Option<Narrowing>>,
}

/// The rows that have to be deleted, updated and inserted, in that order.
type Repairs = [Spool<TempFile>; 3];

pub fn tally(subscription: &Subscription, source: &mut Snapshotted<'_>, state: &TableState) -> Result<Tally> {
    Sides::new(subscription, source, state)?.run(subscription, None)
}

/// Returns the differences that there were. Needs [`super::SAME_TEXT`].
pub fn rewrite(
    subscription: &Rc<Subscription>,
    source: &mut Snapshotted<'_>,
    state: &TableState,
    rules: Rules,
) -> Result<Tally> {
    let now = source
        .reader
        .connection
        .one("SELECT (extract(epoch FROM now() - '2000-01-01 00:00+00') * 1e6)::bigint", &[])?
        .value()?;
    let (lsn, mut repairs) = (source.lsn, Repairs::default());
    let mut sides = Sides::new(subscription, source, state)?;
    let tally = sides.run(subscription, Some(&mut repairs))?;
    let mut batch = Batch::new(subscription, false);
    batch.conflicts.overrules = true;
    batch.conflicts.remote.time = now;
    let is_wanted = [rules.removes_extra.is_some(), rules.differing != Differing::Keep, rules.adds_missing];
    let mut scratch = Vec::new();
    for (kind, mut rows) in repairs.into_iter().enumerate().filter(|(kind, _)| is_wanted[*kind]) {
        let mut offset = 0;
        while let Some((record, next)) = rows.read(offset) {
            offset = next;
            let row = tuple(&serde_json::from_slice::<Texts>(record)?, &mut scratch);
            let change =
                [Change::Delete { old: row }, Change::Update { old: None, new: row }, Change::Insert { new: row }]
                    [kind];
            batch.push(&sides.transform.binding, lsn.into(), change)?;
        }
        batch.flush()?;
    }
    batch.end_source_transaction()?;
    batch.close().map(|()| tally)
}

fn tuple<'a>(texts: &Texts, bytes: &'a mut Vec<u8>) -> Tuple<'a> {
    let encoded: Vec<_> = texts.iter().map(|text| text.as_deref().map(text::encode)).collect();
    Tuple::build(bytes, encoded.iter().map(|value| value.as_deref().map_or(Value::Null, Value::Text)))
}

fn keep(spool: &mut Spool<TempFile>, row: &[Option<String>]) -> Result {
    spool.push(&[], &serde_json::to_vec(row)?);
    if spool.memory_size() > 1 << 20 {
        spool.spill();
    }
    Ok(())
}

impl<'a, 'b> Sides<'a, 'b> {
    fn new(
        subscription: &Subscription,
        source: &'a mut Snapshotted<'b>,
        state: &'a TableState,
    ) -> Result<Sides<'a, 'b>> {
        let mut announced = Announced::from_catalog(source.table);
        if source.table.key().is_empty() {
            announced.whole_row = true;
            announced.columns.iter_mut().for_each(|column| column.key = true);
        }
        let transform = Transform::new(subscription, &Binding::for_rewrite(announced, state))?;
        let columns = &transform.binding.announced.columns;
        let digest = |all: bool| {
            let names = list(columns.iter().filter(|column| all || column.key), |column| quoted(&column.name));
            format!("hashtextextended(ROW({names})::text COLLATE \"C\", 0)")
        };
        let digests = format!("{}, {}", digest(false), digest(true));
        let sql = "SELECT format_type(coalesce(nullif(typbasetype, 0), atttypid), greatest(typtypmod, atttypmod)), atttypid, atttypmod
            FROM pg_attribute JOIN pg_type t ON t.oid = atttypid
            WHERE attrelid = $1::regclass AND attname = $2::name";
        record! { struct Local { type_name: String, type_oid: Oid, typmod: i32 } }
        let mut casts = Vec::new();
        let mut narrowings = Vec::new();
        for (at, column) in columns.iter().enumerate() {
            let missing = || {
                Error::setup(
                    format!("table {} has no column {}", state.local, text::ident(&column.name)),
                    "Call receiver.wait first.",
                )
            };
            let Local { type_name, type_oid, typmod } =
                spi::one(sql, &[&state.local.quoted(), &column.name])?.found()?.ok_or_else(missing)?;
            narrowings.push(Narrowing::of(state, column, type_oid, typmod));
            casts.push(format!("c{at}::{type_name} AS {}", quoted(&column.name)));
        }
        let (arrays, names) =
            (list(0..casts.len(), |at| format!("${}::text[]", at + 1)), list(0..casts.len(), |at| format!("c{at}")));
        let digesting =
            format!("SELECT {digests} FROM (SELECT {} FROM unnest({arrays}) texts ({names})) given", casts.join(", "));
        source.reader.pin(&[source.table])?;
        Ok(Sides { source, state, transform, digests, digesting, narrowings })
    }

    fn each_published(&mut self, mut take: impl FnMut(Digests, &Texts) -> Result) -> Result {
        let table = self.source.table;
        let query = format!("SELECT {} FROM {}", table.column_list(), table.rows());
        let mut bytes = Vec::new();
        self.source.reader.each(table, &query, FETCH, |fetched| {
            let rows: Vec<Texts> = self.transform.as_owner(|transform| {
                let text =
                    |value: Value<'_>| if let Value::Text(bytes) = value { Some(text::decode(bytes)) } else { None };
                let shape = |row: &Row| {
                    Ok(transform
                        .apply(Change::Insert { new: tuple(&row.0, &mut bytes) })?
                        .identity()
                        .values()
                        .map(text)
                        .collect())
                };
                fetched.iter().map(shape).collect()
            })?;
            let width = self.transform.binding.announced.columns.len();
            let columns: Vec<Vec<Option<&str>>> =
                (0..width).map(|at| rows.iter().map(|row| row[at].as_deref()).collect()).collect();
            let params: Vec<&dyn Param> = columns.iter().map(|column| column as &dyn Param).collect();
            let digests = role::run_as_owner(self.transform.owner, || spi::dynamic(&self.digesting, &params))?;
            for (digests, row) in digests.into_iter().zip(&rows) {
                let mut digests: Digests = digests.read()?;
                let mut is_kept = true;
                for (narrowing, value) in self.narrowings.iter().zip(row) {
                    if let (Some(narrowing), Some(value)) = (narrowing, value) {
                        is_kept &= narrowing.keeps(Value::Text(&text::encode(value)))?;
                    }
                }
                if !is_kept {
                    digests.row = !digests.row;
                    digests.key = if table.key().is_empty() { !digests.key } else { digests.key };
                }
                take(digests, row)?;
            }
            Ok(())
        })
    }

    /// Under the active snapshot. `take` gets each row's values too, if they are wanted.
    fn each_local(
        &self,
        are_values_wanted: bool,
        mut take: impl FnMut(Digests, &[Option<String>]) -> Result,
    ) -> Result {
        let columns = self.transform.binding.announced.columns.iter().filter(|_| are_values_wanted);
        let values: String = columns.map(|column| format!(", {}", quoted(&column.name))).collect();
        for share in sources::shares(self.state)? {
            let sql = format!(
                "SELECT {}{values} FROM {} WHERE {}",
                self.digests,
                share.rows,
                sources::is_own_row(self.state, &share)?
            );
            let mut cursor = share.read(|| spi::Cursor::open(&sql))?;
            loop {
                let rows = share.read(|| cursor.fetch(FETCH))?;
                if rows.is_empty() {
                    break;
                }
                for mut row in rows {
                    let values = row.0.split_off(2);
                    take(row.read()?, &values)?;
                }
            }
            cursor.close();
        }
        Ok(())
    }

    /// The owner has to name the columns' types.
    fn run(&mut self, subscription: &Subscription, repairs: Option<&mut Repairs>) -> Result<Tally> {
        let (mut tally, owner, state) = (Tally::default(), self.transform.owner.role, self.state);
        let compare = || self.compare(repairs).map(|found| tally = found);
        crate::schema::rights::with_use_of(subscription, owner, &state.local.schema, compare).map(|()| tally)
    }

    fn compare(&mut self, mut repairs: Option<&mut Repairs>) -> Result<Tally> {
        let mut sums = vec![[(0_u64, 0_i128); 2]; RANGES as usize];
        let mut add = |side: usize, Digests { key, row }: Digests| {
            let (count, sum) = &mut sums[key.rem_euclid(RANGES) as usize][side];
            *count += 1;
            *sum += i128::from(row);
            Ok(())
        };
        self.each_local(false, |digests, _| add(0, digests))?;
        self.each_published(|digests, _| add(1, digests))?;
        let mut tally = Tally { rows: sums.iter().map(|[_, (rows, _)]| rows).sum(), ..Tally::default() };
        let (mut ranges, mut rows) = (HashSet::new(), 0);
        for (range, [here, _]) in (0..).zip(&sums).filter(|(_, [here, there])| here != there) {
            ranges.insert(range);
            rows += here.0;
            if rows >= MOST_DIGESTS {
                rows = 0;
                self.compare_rows(&std::mem::take(&mut ranges), &mut tally, repairs.as_deref_mut())?;
            }
        }
        if !ranges.is_empty() {
            self.compare_rows(&ranges, &mut tally, repairs)?;
        }
        Ok(tally)
    }

    fn compare_rows(&mut self, ranges: &HashSet<i64>, tally: &mut Tally, mut repairs: Option<&mut Repairs>) -> Result {
        let is_chosen = |digests: &Digests| ranges.contains(&digests.key.rem_euclid(RANGES));
        let mut note = |kind: usize, row: &[Option<String>]| {
            repairs.as_mut().map_or(Ok(()), |repairs| keep(&mut repairs[kind], row))
        };
        // By key: a row's digest, and how many rows here have yet to find their like.
        let mut unmatched = HashMap::<i64, (i64, u64)>::new();
        self.each_local(false, |digests, _| {
            if is_chosen(&digests) {
                unmatched.entry(digests.key).or_insert((digests.row, 0)).1 += 1;
            }
            Ok(())
        })?;
        self.each_published(|digests, row| match unmatched.get_mut(&digests.key) {
            _ if !is_chosen(&digests) => Ok(()),
            Some((digest, count @ 1..)) => {
                *count -= 1;
                tally.different += u64::from(*digest != digests.row);
                if *digest == digests.row { Ok(()) } else { note(1, row) }
            }
            _ => {
                tally.missing += 1;
                note(2, row)
            }
        })?;
        let extra: u64 = unmatched.values().map(|(_, count)| count).sum();
        tally.extra += extra;
        if extra == 0 {
            return Ok(());
        }
        self.each_local(true, |digests, row| match unmatched.get_mut(&digests.key) {
            Some((_, count @ 1..)) => {
                *count -= 1;
                note(0, row)
            }
            _ => Ok(()),
        })
    }
}
