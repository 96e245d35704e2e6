//! Compares one table with the publisher's: for `verify`, `repair`, a copy that merges, and what no stream carries.
//!
//! Each side hashes its rows into ranges of a hash of the key, which no collation affects. Only for ranges that differ
//! are the digests of single rows compared. The publisher hashes its own rows, unless they are altered on their way here.
mod as_applied;
mod columns;
pub mod reverse;
pub mod rewrite;
pub mod sample;

use crate::apply::binding::Binding;
use crate::apply::transform::Transform;
use crate::catalog::sources::{self, Share};
use crate::catalog::subscription::Subscription;
use crate::catalog::tables::TableState;
use crate::error::{Error, Result};
use crate::pg::text::{self, quoted};
use crate::pg::{report, role, spi, version};
use crate::publisher::Reader;
use crate::publisher::catalog::Published;
use crate::row::{Json, Param, Record, Row, list, record, records};
use columns::{Columns, Generated};
use plan::Storage;
use plan::columns::Places;
use serde::{Deserialize, Serialize};
use std::cmp::Ordering;
use std::collections::{BTreeMap, HashMap, VecDeque};
use stream::Lsn;

const RANGES: u32 = 1 << 13;
const FETCH: usize = 10_000;
/// The settings under which values here have the text that they have from [`in_one_time_zone`].
pub const SAME_TEXT: [(&str, &str); 2] = [("TimeZone", "UTC"), ("search_path", "")];

pub fn in_one_time_zone(reader: Reader) -> Reader {
    reader.with("SET LOCAL TimeZone = 'UTC'")
}

/// A published table as of `lsn`, which the reader has pinned.
pub struct Snapshotted<'a> {
    /// From [`in_one_time_zone`].
    pub reader: &'a mut Reader,
    pub table: &'a Published,
    pub lsn: Lsn,
}

#[derive(Clone, Copy, Default)]
pub struct Tally {
    /// How many the publisher has.
    pub rows: u64,
    pub missing: u64,
    pub extra: u64,
    pub different: u64,
}

impl Tally {
    pub fn total(self) -> u64 {
        self.missing + self.extra + self.different
    }
}

impl std::ops::Add for Tally {
    type Output = Tally;

    fn add(self, more: Tally) -> Tally {
        let Tally { rows, missing, extra, different } = self;
        Tally {
            rows: rows + more.rows,
            missing: missing + more.missing,
            extra: extra + more.extra,
            different: different + more.different,
        }
    }
}

impl std::fmt::Display for Tally {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} rows missing, {} extra and {} different", self.missing, self.extra, self.different)
    }
}

/// A row on either side or both.
pub struct Difference {
    pub here: Option<Digested>,
    pub there: Option<Digested>,
}

#[derive(Serialize, Deserialize)]
pub struct Digested {
    pub place: Place,
    key: String,
    row: String,
    /// The values of [`Comparison::carried`].
    pub carried: Vec<Option<String>>,
}

record! {
    /// A row's `tableoid` and `ctid`, on either server.
    #[derive(PartialEq, Eq, Hash, Serialize, Deserialize)]
    pub struct Place { pub heap: u32, pub ctid: String }
}

impl Record for Digested {
    fn read(mut row: Row) -> Result<Digested> {
        record! { struct Head { heap: u32, ctid: String, key: String, row: String } }
        let carried = row.0.split_off(row.0.len().min(4));
        let Head { heap, ctid, key, row } = row.read()?;
        Ok(Digested { place: Place { heap, ctid }, key, row, carried })
    }
}

/// The texts of a row and its key, in one side's column names.
struct Side {
    key: String,
    ranged_by: String,
    row: String,
}

impl Side {
    /// `columns` has each name, and whether it is of the key.
    fn of(columns: &[(&str, bool)]) -> Side {
        let key = list(columns.iter().filter(|(_, is_key)| *is_key), |(name, _)| quoted(name));
        let row = format!("(ROW({})::text COLLATE \"C\")", list(columns, |(name, _)| quoted(name)));
        if key.is_empty() {
            return Side { key: row.clone(), ranged_by: row.clone(), row };
        }
        // Keys that run together may share a range, so the quicker concat will do.
        Side {
            key: format!("(ROW({key})::text COLLATE \"C\")"),
            ranged_by: format!("(concat({key}) COLLATE \"C\")"),
            row,
        }
    }
}

pub struct Comparison<'a> {
    subscription: &'a Subscription,
    table: &'a Published,
    state: &'a TableState,
    columns: Columns,
    places: Places,
    /// Columns of this side to read along with each row that differs.
    pub carried: Vec<String>,
    /// The rows of each owner, with what follows FROM to read this source's.
    shares: Vec<(Share, String)>,
    here: Side,
    there: Side,
    /// Both sides hash a text to the same number.
    same_hash: bool,
    /// How many rows the publisher has, and the ranges that differ.
    rows: u64,
    ranges: Vec<i64>,
}

impl<'a> Comparison<'a> {
    /// Compares the ranges of tables that the reader has pinned. The round trips are those of one table.
    pub fn begin(
        subscription: &'a Subscription,
        reader: &mut Reader,
        tables: &[(&'a Published, &'a TableState)],
    ) -> Result<Vec<Comparison<'a>>> {
        let probe =
            "SELECT hashtextextended('a probe of byte order' COLLATE \"C\", 0) || current_setting('server_encoding')";
        record! { struct Answer { probe: String, generated: Json<Option<HashMap<u32, Vec<Generated>>>> } }
        let oids: Vec<u32> = tables.iter().map(|(table, _)| table.oid).collect();
        let answer: Answer = reader.connection.one(&format!("{probe}, ({})", columns::GENERATED), &[&oids])?.read()?;
        let same_hash = answer.probe == spi::one(probe, &[])?.text();
        let mut generated = answer.generated.0.unwrap_or_default();
        let is_across_versions = reader.connection.server_major() != version::MAJOR as i32;
        let mut all = Vec::new();
        for &(table, state) in tables {
            state.mapping.require_reviewed(&table.name, &table.membership.numbers)?;
            let columns =
                Columns::of(table, state, generated.remove(&table.oid).unwrap_or_default(), is_across_versions)?;
            all.push(Comparison::new(subscription, table, state, columns, same_hash)?);
        }
        let mut there = Sums::new();
        let mut summaries = Vec::new();
        for (at, one) in all.iter().enumerate() {
            if !one.columns.is_verbatim {
                one.in_time_zone(|| {
                    one.query_applied(reader, &|rows| one.summary(at, &one.here, rows), &mut |rows| {
                        add_up(&mut there, rows)
                    })
                })?;
            } else if reader.needs_definer(one.table) {
                add_up(&mut there, reader.query(one.table, &one.summary(at, &one.there, &one.table.rows()))?)?;
            } else {
                summaries.push(one.summary(at, &one.there, &one.table.rows()));
            }
        }
        // Both servers scan at once.
        reader.connection.send(&summaries.join(" UNION ALL "), &[])?;
        let mut here = Sums::new();
        for (at, one) in all.iter().enumerate() {
            for (share, rows) in &one.shares {
                add_up(
                    &mut here,
                    one.in_time_zone(|| share.read(|| spi::read(&one.summary(at, &one.here, rows), &[])))?,
                )?;
            }
        }
        add_up(&mut there, reader.connection.rows()?)?;
        for (place @ &(at, range), (rows, _)) in &there {
            let one = all.get_mut(at).ok_or_else(|| Error::protocol("a table that was not asked for"))?;
            one.rows += rows;
            if here.remove(place).as_ref() != there.get(place) {
                one.ranges.push(range);
            }
        }
        here.into_keys().for_each(|(at, range)| all[at].ranges.push(range));
        Ok(all)
    }

    fn new(
        subscription: &'a Subscription,
        table: &'a Published,
        state: &'a TableState,
        columns: Columns,
        same_hash: bool,
    ) -> Result<Comparison<'a>> {
        let places = crate::catalog::columns::places(state.id)?;
        let is_keyed = !columns.announced.whole_row;
        let generated = columns.generated.iter().map(|column| (column.name.as_str(), false));
        let there: Vec<(&str, bool)> = columns
            .announced
            .columns
            .iter()
            .map(|column| (column.name.as_str(), column.key && is_keyed))
            .chain(generated.clone())
            .collect();
        let here = if columns.is_verbatim {
            Side::of(&Vec::from_iter(there.iter().map(|&(name, is_key)| (places.local_name(name), is_key))))
        } else {
            let mapped = Transform::new(subscription, &Binding::for_rewrite(columns.announced.clone(), state))?.binding;
            let mapped = mapped.announced.columns.iter().map(|column| (column.name.as_str(), column.key && is_keyed));
            Side::of(&Vec::from_iter(mapped.chain(generated.map(|(name, _)| (places.local_name(name), false)))))
        };
        let mut shares = Vec::new();
        for share in sources::shares(state)? {
            let rows = format!("{} WHERE {}", share.rows, sources::is_own_row(state, &share)?);
            shares.push((share, rows));
        }
        let there = Side::of(&there);
        let same_hash = same_hash || !columns.is_verbatim;
        Ok(Comparison {
            subscription,
            table,
            state,
            columns,
            places,
            carried: Vec::new(),
            shares,
            here,
            there,
            same_hash,
            rows: 0,
            ranges: Vec::new(),
        })
    }

    /// Rows that come here are read in the worker's time zone, which decides what a time with no zone becomes.
    fn in_time_zone<T>(&self, work: impl FnOnce() -> T) -> T {
        if self.columns.is_verbatim { work() } else { as_in_stream(self.subscription, work) }
    }

    /// OFFSET keeps the planner from expecting as many ranges as keys.
    fn summary(&self, number: usize, side: &Side, rows: &str) -> String {
        format!(
            "SELECT {number}, range, count(*), sum(hash) FROM (SELECT {}, {} FROM {rows} OFFSET 0) hashed (range, hash) GROUP BY range",
            self.range(side),
            self.hash(&side.row),
        )
    }

    /// A query of the rows in the ranges that differ, as [`Digested`] reads them.
    fn digests(&self, side: &Side, place: &str, rows: &str, carried: &[String]) -> String {
        let carried: String = carried.iter().map(|name| format!(", {}", quoted(name))).collect();
        format!(
            "SELECT {place}, {}::uuid, {}::uuid{carried} FROM {rows} AND {} = ANY ({}::bigint[]) ORDER BY 3, 4",
            self.digest(&side.key),
            self.digest(&side.row),
            self.range(side),
            text::literal(&self.ranges.to_text().unwrap_or_default())
        )
    }

    fn digest(&self, text: &str) -> String {
        if self.same_hash && text::is_utf8() {
            format!("md5({text})")
        } else {
            format!("md5(convert_to({text}, 'UTF8'))")
        }
    }

    fn hash(&self, text: &str) -> String {
        if self.same_hash {
            format!("hashtextextended({text}, 0)")
        } else {
            format!("('x' || left({}, 16))::bit(64)::bigint", self.digest(text))
        }
    }

    fn range(&self, side: &Side) -> String {
        format!("({} & {})", self.hash(&side.ranged_by), RANGES - 1)
    }

    pub fn differs(&self) -> bool {
        !self.ranges.is_empty()
    }

    /// Compares the rows of the ranges that differ. Like `begin`, it reads this side under the active snapshot.
    pub fn run(&self, reader: &mut Reader, found: &mut dyn FnMut(Difference) -> Result) -> Result<Tally> {
        let mut tally = Tally { rows: self.rows, ..Tally::default() };
        if self.ranges.is_empty() {
            return Ok(tally);
        }
        report::notice(format!(
            "{}: {} of {RANGES} key ranges differ; comparing their rows",
            self.table.name,
            self.ranges.len()
        ));
        let mut here = Vec::new();
        for (share, rows) in &self.shares {
            let place = if share.storage == Storage::Sql { "0, NULL" } else { "tableoid, ctid" };
            let query = self.digests(&self.here, place, rows, &self.carried);
            here.push((share, self.in_time_zone(|| share.read(|| spi::Cursor::open(&query)))?, Queue::default()));
        }
        let mut unopened = Some(self.digests(&self.there, "tableoid, ctid", &self.table.rows(), &[]));
        let mut runs = if self.columns.is_verbatim {
            None
        } else {
            Some(self.in_time_zone(|| self.applied_digests(reader))?.into_iter())
        };
        let mut there = Queue::default();
        loop {
            for (share, cursor, queue) in &mut here {
                queue.fill(|| fetched(self.in_time_zone(|| share.read(|| cursor.fetch(FETCH)))?))?;
            }
            there.fill(|| match (&mut runs, unopened.take()) {
                (Some(runs), _) => runs.next().map(rewrite::sorted).transpose(),
                (None, Some(query)) => fetched(reader.open_cursor(self.table, &query, FETCH)?),
                (None, None) => fetched(reader.fetch(FETCH)?),
            })?;
            let queues = here.iter_mut().map(|(.., queue)| queue).filter(|queue| queue.key().is_some());
            let next = queues.min_by(|a, b| a.key().cmp(&b.key()));
            let order = match (next.as_ref().and_then(|queue| queue.key()), there.key()) {
                (None, None) => break,
                (Some(here), Some(there)) => here.cmp(there),
                (Some(_), None) => Ordering::Less,
                (None, Some(_)) => Ordering::Greater,
            };
            let here = if order.is_le() { next.and_then(|queue| queue.rows.pop_front()) } else { None };
            let there = if order.is_ge() { there.rows.pop_front() } else { None };
            match (&here, &there) {
                (Some(here), Some(there)) if here.row == there.row => continue,
                (Some(_), Some(_)) => tally.different += 1,
                (Some(_), None) => tally.extra += 1,
                (None, _) => tally.missing += 1,
            }
            found(Difference { here, there })?;
        }
        here.into_iter().for_each(|(_, cursor, _)| cursor.close());
        Ok(tally)
    }
}

/// Runs `work` in the worker's time zone, as triggers, defaults and the reading of values are in the stream.
fn as_in_stream<T>(subscription: &Subscription, work: impl FnOnce() -> T) -> T {
    let zone = subscription.key().with(|entry| entry.worker.time_zone).get();
    role::with_settings(&[("TimeZone", zone.as_deref().unwrap_or("UTC"))], work)
}

/// By table and range: its number of rows, and the sum of their hashes.
type Sums = BTreeMap<(usize, i64), (u64, i128)>;

fn add_up(sums: &mut Sums, rows: Vec<Row>) -> Result {
    record! { struct Range { table: usize, number: i64, rows: u64, sum: i128 } }
    for range in records::<Range>(rows)? {
        let (count, sum) = sums.entry((range.table, range.number)).or_default();
        *count += range.rows;
        *sum += range.sum;
    }
    Ok(())
}

fn fetched(rows: Vec<Row>) -> Result<Option<Vec<Digested>>> {
    if rows.is_empty() { Ok(None) } else { records(rows).map(Some) }
}

/// One side's digests in the order of their keys, some at a time.
#[derive(Default)]
struct Queue {
    rows: VecDeque<Digested>,
    is_done: bool,
}

impl Queue {
    /// `more` gives `None` at the end.
    fn fill(&mut self, mut more: impl FnMut() -> Result<Option<Vec<Digested>>>) -> Result {
        while self.rows.is_empty() && !self.is_done {
            match more()? {
                Some(rows) => self.rows = rows.into(),
                None => self.is_done = true,
            }
        }
        Ok(())
    }

    /// The digest of the next row's key.
    fn key(&self) -> Option<&str> {
        self.rows.front().map(|row| row.key.as_str())
    }
}
