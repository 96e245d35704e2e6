//! Cuts a large table into parts, and puts small ones together.
use crate::catalog::mapping::Mapping;
use crate::catalog::subscription::Subscription;
use crate::error::Result;
use crate::pg::text::{literal, quoted};
use crate::publisher::Reader;
use crate::publisher::catalog::Published;
use crate::row::{record, records};
use std::collections::HashMap;

/// Their partitions stay locked until the statement ends.
const SIZED_TOGETHER: usize = 200;

const PART_BYTES: u64 = 32 << 20;
const LEAST_PART_BYTES: u64 = 4 << 20;
const MOST_PARTS: u64 = 4096;
const MOST_SAMPLED_BYTES: u64 = 128 << 20;
const SAMPLED_BYTES_A_PART: u64 = 256 << 10;

/// About what a far link carries in the time of one round trip.
const GROUP_BYTES: u64 = 4 << 20;
const GROUP_TABLES: usize = 50;

/// Numbers the groups of small tables, each of which costs the round trips of one table.
#[derive(Default)]
pub struct Groups {
    number: usize,
    tables: usize,
    bytes: u64,
}

impl Groups {
    /// That of the next table, if it is small. A group has at most `most` tables.
    pub fn assign(&mut self, size: Size, most: usize) -> Option<usize> {
        if size.bytes > GROUP_BYTES / 2 {
            return None;
        }
        if self.tables >= most.min(GROUP_TABLES) || self.bytes + size.bytes > GROUP_BYTES {
            *self = Groups { number: self.number + 1, ..Groups::default() };
        }
        self.tables += 1;
        self.bytes += size.bytes;
        Some(self.number)
    }
}

record! {
    #[derive(Clone, Copy, Default)]
    pub struct Size { table: u32, pub bytes: u64, pub rows: u64, blocks: u64 }
}

impl Size {
    pub fn is_large(self, subscription: &Subscription) -> bool {
        self.bytes > part_bytes(subscription)
    }
}

/// A snapshot is renewed only between parts, so under `copy_rate` a part takes at most half of its age.
fn part_bytes(subscription: &Subscription) -> u64 {
    let in_time = subscription.copy_rate_bytes as f64 * subscription.max_snapshot_age().as_secs_f64()
        / (2 * subscription.copy_workers) as f64;
    if subscription.copy_rate_bytes == 0 { PART_BYTES } else { (in_time as u64).clamp(LEAST_PART_BYTES, PART_BYTES) }
}

pub struct Cut {
    pub conditions: Vec<Option<String>>,
    pub is_by_place: bool,
    pub is_scattered: bool,
}

impl Cut {
    pub fn whole() -> Cut {
        Cut { conditions: vec![None], is_by_place: false, is_scattered: false }
    }
}

pub fn sizes(reader: &mut Reader, tables: Vec<u32>) -> Result<HashMap<u32, Size>> {
    let sql = "SELECT t, coalesce(sum(pg_table_size(c.oid)), 0), sum(greatest(c.reltuples::bigint, pg_stat_get_live_tuples(c.oid))),
            coalesce(max(pg_relation_size(c.oid)), 0) / current_setting('block_size')::integer
        FROM unnest($1::oid[]) t JOIN pg_class c ON c.oid = ANY (ARRAY(SELECT relid::oid FROM pg_partition_tree(t)) || t) AND c.relkind = 'r'
        GROUP BY t";
    let mut sizes = HashMap::new();
    for some in tables.chunks(SIZED_TOGETHER) {
        let rows = reader.read(|connection| connection.query(sql, &[&some.to_vec()]))?;
        sizes.extend(records::<Size>(rows)?.into_iter().map(|size| (size.table, size)));
    }
    Ok(sizes)
}

/// Rows move between blocks but not between keys, so only ranges of the key can be finished under another snapshot.
pub fn cut(
    reader: &mut Reader,
    table: &Published,
    mapping: &Mapping,
    size: Size,
    subscription: &Subscription,
) -> Result<Cut> {
    let workers = subscription.copy_workers as u64;
    let mut count = size.bytes.div_ceil(part_bytes(subscription)).min(MOST_PARTS);
    if count < 2 {
        return Ok(Cut::whole());
    }
    // The operators of an extension's type are in its schema, which the search path does not have.
    let leading = "SELECT attname, abs(correlation) < 0.8, c.opcnamespace::regnamespace
        FROM pg_index JOIN pg_attribute ON attrelid = indrelid AND attnum = indkey[0] JOIN pg_opclass used ON used.oid = indclass[0]
        -- A temporal key is no B-tree.
        JOIN pg_opclass c ON c.opcmethod = 403 AND CASE used.opcmethod WHEN 403 THEN c.oid = used.oid ELSE c.opcintype = used.opcintype AND c.opcdefault END
        LEFT JOIN (SELECT attname, correlation FROM pg_stats WHERE schemaname = $2::name AND tablename = $3::name) s USING (attname)
        WHERE indrelid = $1::oid AND (indisreplident OR indisprimary AND (SELECT relreplident <> 'i' FROM pg_class WHERE oid = indrelid))
          -- Reading a bound of a user's array, range or composite type would run that user's code.
          AND (atttypid < 10000 OR used.opcintype = 'anyenum'::regtype OR (SELECT typtype <> 'p' FROM pg_type WHERE oid = used.opcintype))";
    record! { struct Key { column: String, is_scattered: bool, schema: String } }
    reader.pin(&[table])?;
    let key: Option<Key> =
        reader.connection.one(leading, &[&table.oid, &table.name.schema, &table.name.name])?.found()?;
    // The bounds are stored, so they must not be hidden values.
    let key = key.filter(|key| !table.key().is_empty() && !mapping.concerns(&key.column));
    let (column, schema, bounds): (String, &str, Vec<String>) = match &key {
        Some(key) => {
            // Each range of a scattered key reads most of the table's pages.
            count = if key.is_scattered { count.min(2 * workers) } else { count };
            let column = quoted(&key.column);
            let sql = format!(
                "SELECT DISTINCT ON (tile) key FROM (SELECT {column} AS key, ntile({count}) OVER (ORDER BY {column}) AS tile
                 FROM {} TABLESAMPLE SYSTEM ({})) tiles WHERE tile > 1 ORDER BY tile, key",
                table.relation(),
                (100.0 * (SAMPLED_BYTES_A_PART * count).min(MOST_SAMPLED_BYTES) as f64 / size.bytes as f64).min(100.0),
            );
            (column, &key.schema, reader.query(table, &sql)?.iter().map(|row| literal(row.text())).collect())
        }
        None => (
            "ctid".into(),
            "pg_catalog",
            (1..count).map(|part| format!("'({},0)'", size.blocks * part / count)).collect(),
        ),
    };
    reader.rest()?;
    let range = |part: usize| {
        let from = part.checked_sub(1).map(|before| format!("{column} OPERATOR({schema}.>=) {}", bounds[before]));
        let to = bounds.get(part).map(|bound| format!("{column} OPERATOR({schema}.<) {bound}"));
        from.into_iter().chain(to).reduce(|from, to| format!("{from} AND {to}"))
    };
    let is_scattered = key.as_ref().is_some_and(|key| key.is_scattered);
    Ok(Cut { conditions: (0..=bounds.len()).map(range).collect(), is_by_place: key.is_none(), is_scattered })
}
