//! Compares one table under aligned snapshots.
use super::align::Aligned;
use crate::catalog::sources;
use crate::catalog::tables::TableState;
use crate::error::{Error, Result};
use crate::pg::text::{self, ident, quoted};
use crate::pg::{report, spi};
use crate::publisher::catalog::Published;
use crate::row::{Param, Row, list};
use std::cmp::Ordering;
use std::collections::{HashSet, VecDeque};

const RANGES: u32 = 1 << 13;
const FETCH: usize = 10_000;

#[derive(Clone, Copy, Default)]
pub struct Tally {
    pub missing: u64,
    pub extra: u64,
    pub different: u64,
}

impl Tally {
    pub fn total(self) -> u64 {
        self.missing + self.extra + self.different
    }
}

/// A row on either side or both: its `tableoid` and `ctid`, then the digests of its key and of all of it.
pub struct Difference {
    pub here: Option<Row>,
    pub there: Option<Row>,
}

/// The SQL for one side.
struct Side {
    rows: String,
    key: String,
    row: String,
}

pub struct Comparison {
    pub table: Published,
    /// Empty if the table has no key.
    pub key: Vec<String>,
    here: Side,
    there: Side,
    /// Both servers hash a text to the same number.
    same_hash: bool,
}

impl Comparison {
    pub fn new(aligned: &mut Aligned, state: &TableState) -> Result<Comparison> {
        let gone =
            || Error::setup(format!("table {} is no longer published", state.remote), "Call receiver.wait first.");
        let table = aligned.published.iter().find(|table| table.name == state.remote).ok_or_else(gone)?.clone();
        table.pin(&mut aligned.reader)?;
        let sql = "SELECT attname, CASE WHEN atttypid < 10000 THEN format_type(atttypid, atttypmod) END, attnum = ANY (conkey)
            FROM pg_attribute LEFT JOIN pg_constraint ON conrelid = attrelid AND contype = 'p' WHERE attrelid = $1::regclass AND attnum > 0 AND NOT attisdropped";
        let local = spi::query(sql, &[&state.local.quoted()])?;
        let primary: Vec<String> =
            local.iter().filter(|column| column.flag(2)).map(|column| column.text(0).into()).collect();
        let key = match table.key() {
            none if none.is_empty()
                && primary.iter().all(|name| table.columns.iter().any(|column| column.name == *name)) =>
            {
                primary
            }
            key => key.iter().map(|column| column.name.clone()).collect(),
        };
        let mut columns = Vec::new();
        for column in &table.columns {
            let missing = || {
                Error::setup(
                    format!("table {} has no column {}", state.local, ident(&column.name)),
                    "Call receiver.wait first.",
                )
            };
            let (name, here) =
                (quoted(&column.name), local.iter().find(|here| here.text(0) == column.name).ok_or_else(missing)?);
            // Where the types differ, the publisher's value is read as applying it would read it.
            let converts = here
                .get(1)
                .filter(|local_type| *local_type != column.type_name)
                .map(|local_type| if local_type.contains("character varying") { "text" } else { local_type });
            let there = converts.map_or(name.clone(), |local_type| {
                format!("CASE WHEN num_nulls({name}) = 0 THEN format('%s', {name})::{local_type} END")
            });
            columns.push((key.is_empty() || key.contains(&column.name), [name, there]));
        }
        let side = |rows: String, at: usize| {
            let record = |all: bool| {
                format!(
                    "(ROW({})::text COLLATE \"C\")",
                    list(columns.iter().filter(|(is_key, _)| all || *is_key), |(_, sql)| sql[at].clone())
                )
            };
            Side { rows, key: record(false), row: record(true) }
        };
        let own = if sources::is_shared(state)? {
            format!("(tableoid, ctid) IN ({})", sources::own_rows(state)?)
        } else {
            "true".into()
        };
        let probe =
            "SELECT hashtextextended('a probe of byte order' COLLATE \"C\", 0) || current_setting('server_encoding')";
        Ok(Comparison {
            same_hash: aligned.reader.one(probe, &[])?.0 == spi::one(probe, &[])?.0,
            here: side(format!("{} WHERE {own}", sources::everything(state)), 0),
            there: side(table.rows(), 1),
            key,
            table,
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
        format!("({} & {})", self.hash(&side.key), RANGES - 1)
    }

    pub fn run(&self, aligned: &mut Aligned, found: &mut dyn FnMut(Difference) -> Result) -> Result<Tally> {
        let summary = |side: &Side| {
            format!(
                "SELECT {}, count(*), sum({}) FROM {} GROUP BY 1",
                self.range(side),
                self.hash(&side.row),
                side.rows
            )
        };
        // Both servers scan at once.
        aligned.reader.send(&summary(&self.there), &[])?;
        let here: HashSet<_> = spi::read(&summary(&self.here), &[])?.into_iter().map(|row| row.0).collect();
        let there: HashSet<_> = aligned.reader.rows()?.into_iter().map(|row| row.0).collect();
        let ranges: HashSet<i64> =
            here.symmetric_difference(&there).filter_map(|row| row.first()?.as_ref()?.parse().ok()).collect();
        if ranges.is_empty() {
            return Ok(Tally::default());
        }
        report::notice(format!(
            "{}: {} of {RANGES} key ranges differ; comparing their rows",
            self.table.name,
            ranges.len()
        ));
        let ranges = text::literal(&ranges.into_iter().collect::<Vec<i64>>().to_text().unwrap_or_default());
        let digests = |side: &Side| {
            let (key, row) = (self.digest(&side.key), self.digest(&side.row));
            format!(
                "SELECT tableoid, ctid, {key}::uuid, {row}::uuid FROM {} AND {} = ANY ({ranges}::bigint[]) ORDER BY 3, 4",
                side.rows,
                self.range(side)
            )
        };
        aligned.reader.query(&format!("DECLARE digests NO SCROLL CURSOR FOR {}", digests(&self.there)), &[])?;
        let mut cursor = spi::Cursor::open(&digests(&self.here))?;
        let mut here = Feed::new(|| cursor.fetch(FETCH));
        let mut there = Feed::new(|| aligned.reader.query(&format!("FETCH {FETCH} FROM digests"), &[]));
        let mut tally = Tally::default();
        loop {
            let order = match (here.peek()?, there.peek()?) {
                (None, None) => break,
                (Some(here), Some(there)) => here.text(2).cmp(there.text(2)),
                (Some(_), None) => Ordering::Less,
                (None, Some(_)) => Ordering::Greater,
            };
            let (here, there) = (
                order.is_le().then(|| here.rows.pop_front()).flatten(),
                order.is_ge().then(|| there.rows.pop_front()).flatten(),
            );
            *match (&here, &there) {
                (Some(here), Some(there)) if here.get(3) == there.get(3) => continue,
                (Some(_), Some(_)) => &mut tally.different,
                (Some(_), None) => &mut tally.extra,
                (None, _) => &mut tally.missing,
            } += 1;
            found(Difference { here, there })?;
        }
        cursor.close();
        aligned.reader.query("CLOSE digests", &[]).map(|_| tally)
    }
}

/// A cursor's rows, a fetch at a time.
struct Feed<F> {
    fetch: F,
    rows: VecDeque<Row>,
    is_done: bool,
}

impl<F: FnMut() -> Result<Vec<Row>>> Feed<F> {
    fn new(fetch: F) -> Feed<F> {
        Feed { fetch, rows: VecDeque::new(), is_done: false }
    }

    fn peek(&mut self) -> Result<Option<&Row>> {
        if self.rows.is_empty() && !self.is_done {
            self.rows = (self.fetch)()?.into();
            self.is_done = self.rows.len() < FETCH;
        }
        Ok(self.rows.front())
    }
}
