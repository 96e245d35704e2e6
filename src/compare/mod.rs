//! Compares one table with the publisher's.
//!
//! Each side hashes its rows into ranges of a hash of the key, which no collation affects. Only for ranges that differ
//! are the digests of single rows compared, and only rows that differ are ever fetched.
pub mod rewrite;
pub mod shaped;

use crate::apply::binding::remote_type;
use crate::catalog::registry::Key;
use crate::catalog::sources;
use crate::catalog::tables::TableState;
use crate::error::{Error, Result};
use crate::pg::rounding::Rounding;
use crate::pg::text::{self, ident, quoted};
use crate::pg::{Oid, report, shared, spi};
use crate::publisher::Reader;
use crate::publisher::catalog::Published;
use crate::publisher::replication::Snapshot;
use crate::row::{Param, Record, Row, list, record, records};
use std::cmp::Ordering;
use std::collections::{BTreeMap, VecDeque};
use stream::Lsn;

const RANGES: u32 = 1 << 13;
const FETCH: usize = 10_000;
/// The settings under which values here have the text that they have from [`reader_at`].
pub const SAME_TEXT: [(&str, &str); 2] = [("TimeZone", "UTC"), ("search_path", "")];

pub fn reader_at(reader: Reader, snapshot: &Snapshot) -> Reader {
    reader.at(snapshot).with("SET LOCAL TimeZone = 'UTC'")
}

/// A published table as of `lsn`.
pub struct Snapshotted<'a> {
    /// From [`reader_at`].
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

/// A row on either side or both.
pub struct Difference {
    pub here: Option<Digested>,
    pub there: Option<Digested>,
}

pub struct Digested {
    pub place: Place,
    key: String,
    row: String,
    /// The values of [`Comparison::carried`].
    pub carried: Vec<Option<String>>,
}

record! {
    /// A row's `tableoid` and `ctid`, on either server.
    #[derive(PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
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

/// The SQL for one side.
struct Side {
    rows: String,
    key: String,
    ranged_by: String,
    row: String,
}

pub struct Comparison {
    table: Published,
    /// Empty if the table has no key.
    pub key: Vec<String>,
    /// The select list that reads the publisher's rows for a repair.
    pub fetched: String,
    /// Columns of this side to read along with each row that differs.
    pub carried: Vec<String>,
    /// One for each owner of the rows.
    here: Vec<(crate::pg::role::Ownership, Side)>,
    there: Side,
    /// Both servers hash a text to the same number.
    same_hash: bool,
    /// How many rows the publisher has, and the ranges that differ.
    rows: u64,
    ranges: Vec<i64>,
}

impl Comparison {
    /// Locks the tables on the publisher, and compares their ranges. The round trips are those of one table.
    pub fn begin(reader: &mut Reader, tables: &[(&Published, &TableState)]) -> Result<Vec<Comparison>> {
        let published: Vec<&Published> = tables.iter().map(|&(table, _)| table).collect();
        reader.pin(&published)?;
        let probe =
            "SELECT hashtextextended('a probe of byte order' COLLATE \"C\", 0) || current_setting('server_encoding')";
        let same_hash = reader.connection.one(probe, &[])?.0 == spi::one(probe, &[])?.0;
        let new = |&(table, state): &(&Published, &TableState)| Comparison::new(table, state, same_hash);
        let mut all = tables.iter().map(new).collect::<Result<Vec<Comparison>>>()?;

        let (mut here, mut there) = (Sums::new(), Sums::new());
        let mut summaries = Vec::new();
        for (at, one) in all.iter().enumerate() {
            let summary = one.summary(at, &one.there);
            if reader.needs_definer(&one.table) {
                add_up(&mut there, reader.query(&one.table, &summary)?)?;
            } else {
                summaries.push(summary);
            }
        }
        // Both servers scan at once.
        reader.connection.send(&summaries.join(" UNION ALL "), &[])?;
        for (at, one) in all.iter().enumerate() {
            for (owner, side) in &one.here {
                add_up(&mut here, spi::planned_as(*owner, || spi::read(&one.summary(at, side), &[]))?)?;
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

    /// OFFSET keeps the planner from expecting as many ranges as keys.
    fn summary(&self, number: usize, side: &Side) -> String {
        format!(
            "SELECT {number}, range, count(*), sum(hash) FROM (SELECT {}, {} FROM {} OFFSET 0) hashed (range, hash) GROUP BY range",
            self.range(side),
            self.hash(&side.row),
            side.rows
        )
    }

    fn new(table: &Published, state: &TableState, same_hash: bool) -> Result<Comparison> {
        let sql = "SELECT attname, CASE WHEN atttypid < 10000 THEN format_type(atttypid, atttypmod)
                    WHEN typbasetype BETWEEN 1 AND 9999 THEN format_type(typbasetype, typtypmod) END,
                attnum = ANY (conkey), format_type(atttypid, atttypmod), atttypid, atttypmod
            FROM pg_attribute JOIN pg_type t ON t.oid = atttypid LEFT JOIN pg_constraint ON conrelid = attrelid AND contype = 'p'
            WHERE attrelid = $1::regclass AND attnum > 0 AND NOT attisdropped";
        record! { struct Local { name: String, built_in_type: Option<String>, is_key: bool, type_name: String, type_oid: Oid, typmod: i32 } }
        let local: Vec<Local> = records(spi::query(sql, &[&state.local.quoted()])?)?;
        let primary: Vec<String> =
            local.iter().filter(|column| column.is_key).map(|column| column.name.clone()).collect();
        let key = match table.key() {
            none if none.is_empty()
                && primary.iter().all(|name| table.columns.iter().any(|column| column.name == *name)) =>
            {
                primary
            }
            key => key.iter().map(|column| column.name.clone()).collect(),
        };
        let (mut columns, mut fetched) = (Vec::new(), Vec::new());
        for column in &table.columns {
            let missing = || {
                Error::setup(
                    format!("table {} has no column {}", state.local, ident(&column.name)),
                    "Call receiver.wait first.",
                )
            };
            let (name, here) =
                (quoted(&column.name), local.iter().find(|here| here.name == column.name).ok_or_else(missing)?);
            let local_type = here.built_in_type.as_deref().filter(|_| here.type_name != column.type_name);
            let value = local_type
                .and_then(|local_type| across_time_zones(state, &name, &column.type_name, local_type))
                .unwrap_or(name.clone());
            let there = local_type.map_or(name.clone(), |local_type| {
                let rounding = Rounding::of(here.type_oid, here.typmod, &remote_type(column), column.typmod);
                let exact_type = rounding.and_then(|rounding| rounding.exact_type_name());
                format!("CASE WHEN num_nulls({name}) = 0 THEN {} END", as_applied(&value, local_type, exact_type))
            });
            fetched.push(value);
            columns.push((key.is_empty() || key.contains(&column.name), [name, there]));
        }
        let side = |rows: String, at: usize| {
            let values =
                |all: bool| list(columns.iter().filter(|(is_key, _)| all || *is_key), |(_, sql)| sql[at].clone());
            let row = format!("(ROW({})::text COLLATE \"C\")", values(true));
            let (key, ranged_by) = match values(false) {
                _ if key.is_empty() => (row.clone(), row.clone()),
                // Keys that run together may share a range, so the quicker concat will do.
                key => (format!("(ROW({key})::text COLLATE \"C\")"), format!("(concat({key}) COLLATE \"C\")")),
            };
            Side { rows, key, ranged_by, row }
        };
        let mut here = Vec::new();
        for share in sources::shares(state)? {
            here.push((share.owner, side(format!("{} WHERE {}", share.rows, sources::is_own_row(state, &share)?), 0)));
        }
        Ok(Comparison {
            same_hash,
            rows: 0,
            ranges: Vec::new(),
            here,
            there: side(table.rows(), 1),
            fetched: fetched.join(", "),
            carried: Vec::new(),
            key,
            table: table.clone(),
        })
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

    /// Compares the rows of the ranges that differ. Like `begin`, it reads this side under the active snapshot.
    pub fn run(&self, reader: &mut Reader, found: &mut dyn FnMut(Difference) -> Result) -> Result<Tally> {
        let (mut tally, ranges) = (Tally { rows: self.rows, ..Tally::default() }, &self.ranges);
        if ranges.is_empty() {
            return Ok(tally);
        }
        report::notice(format!(
            "{}: {} of {RANGES} key ranges differ; comparing their rows",
            self.table.name,
            ranges.len()
        ));
        let ranges = text::literal(&ranges.to_text().unwrap_or_default());
        let digests = |side: &Side, carried: &[String]| {
            let carried: String = carried.iter().map(|name| format!(", {}", quoted(name))).collect();
            let (key, row) = (self.digest(&side.key), self.digest(&side.row));
            format!(
                "SELECT tableoid, ctid, {key}::uuid, {row}::uuid{carried} FROM {} AND {} = ANY ({ranges}::bigint[]) ORDER BY 3, 4",
                side.rows,
                self.range(side)
            )
        };
        let mut unopened = Some(digests(&self.there, &[]));
        let mut here = Vec::new();
        for (owner, side) in &self.here {
            here.push((spi::planned_as(*owner, || spi::Cursor::open(&digests(side, &self.carried)))?, Feed::default()));
        }
        let mut there = Feed::default();
        loop {
            here.iter_mut().try_for_each(|(cursor, feed)| feed.fill(|| cursor.fetch(FETCH)))?;
            there.fill(|| match unopened.take() {
                Some(query) => reader.open_cursor(&self.table, &query, FETCH),
                None => reader.fetch(FETCH),
            })?;
            let feeds = here.iter_mut().map(|(_, feed)| feed).filter(|feed| feed.key().is_some());
            let next = feeds.min_by(|a, b| a.key().cmp(&b.key()));
            let order = match (next.as_ref().and_then(|feed| feed.key()), there.key()) {
                (None, None) => break,
                (Some(here), Some(there)) => here.cmp(there),
                (Some(_), None) => Ordering::Less,
                (None, Some(_)) => Ordering::Greater,
            };
            let here = next.filter(|_| order.is_le()).and_then(|feed| feed.rows.pop_front());
            let there = if order.is_ge() { there.rows.pop_front() } else { None };
            *match (&here, &there) {
                (Some(here), Some(there)) if here.row == there.row => continue,
                (Some(_), Some(_)) => &mut tally.different,
                (Some(_), None) => &mut tally.extra,
                (None, _) => &mut tally.missing,
            } += 1;
            found(Difference { here, there })?;
        }
        here.into_iter().for_each(|(cursor, _)| cursor.close());
        Ok(tally)
    }
}

/// SQL for the publisher that reads a value as applying it would. One that `local_type` would round stays as it is, and
/// so differs from every value here: `exact_type` holds both.
fn as_applied(value: &str, local_type: &str, exact_type: Option<String>) -> String {
    let sent = format!("format('%s', {value})");
    let read = format!("{sent}::{local_type}");
    match exact_type {
        Some(exact) => {
            let kept = format!("format('%s', {read})");
            let comparable = if local_type.starts_with("money") { &read } else { &kept };
            format!("CASE WHEN {comparable}::{exact} = {sent}::{exact} THEN {kept} ELSE {sent} END")
        }
        // A cast cuts any value short, where input cuts only the padding of a `character`.
        None if local_type.starts_with("character") && local_type.ends_with(')') => {
            format!("format('%s', {read}) || rtrim(substr({sent}, length(format('%s', {read})) + 1))")
        }
        None if local_type.starts_with("character varying") => sent,
        None => read,
    }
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

fn workers_time_zone(state: &TableState) -> Option<String> {
    Key { database: shared::database(), id: state.subscription }.with(|entry| entry.worker.time_zone).get()
}

/// Where only one side's type has a time zone, the worker's own has decided the value. Comparing is done in UTC.
fn across_time_zones(state: &TableState, column: &str, there: &str, here: &str) -> Option<String> {
    let has_zone = |name: &str| {
        (name == "date" || name.starts_with("timestamp") && !name.ends_with(']'))
            .then(|| name.ends_with(" with time zone"))
    };
    let (theirs, ours) = (has_zone(there)?, has_zone(here)?);
    let zone = workers_time_zone(state)?;
    (theirs != ours)
        .then(|| format!("({column}{} AT TIME ZONE {})", if theirs { "" } else { "::timestamp" }, text::literal(&zone)))
}

/// A cursor's rows, a fetch at a time.
#[derive(Default)]
struct Feed {
    rows: VecDeque<Digested>,
    is_done: bool,
}

impl Feed {
    fn fill(&mut self, fetch: impl FnOnce() -> Result<Vec<Row>>) -> Result {
        if self.rows.is_empty() && !self.is_done {
            self.rows = records(fetch()?)?.into();
            self.is_done = self.rows.len() < FETCH;
        }
        Ok(())
    }

    /// The digest of the next row's key.
    fn key(&self) -> Option<&str> {
        self.rows.front().map(|row| row.key.as_str())
    }
}
