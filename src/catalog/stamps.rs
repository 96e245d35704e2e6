//! When each key was last written or deleted, for `latest_wins`.
//!
//! A row's own transaction ID would not do: a deleted row has none, and a rewrite gives every row a new one. Entries are
//! only added, and removed where nobody holds them, so no write of an application ever waits for one.
use super::origins;
use super::sources::ONE_TIME_ZONE;
use crate::error::Result;
use crate::pg::trigger::{Key, Written};
use crate::pg::{Oid, origin, role, spi, writes, xact};
use crate::row::{Json, record, records};
use crate::settings;

/// When a version was committed, and on which node.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Stamp {
    pub time: i64,
    pub node: u64,
}

impl Stamp {
    /// One node's changes arrive in their order, whatever its clock has done.
    pub fn follows(self, earlier: Stamp) -> bool {
        self.node == earlier.node || self > earlier
    }
}

/// What is known of one key.
#[derive(Default)]
pub struct Past {
    /// Its latest writes, and the table's latest TRUNCATE.
    pub stamps: Vec<Stamp>,
    pub is_written: bool,
    /// Since when the table's writes have entries. `None` if they have none.
    pub tracked_since: Option<i64>,
    /// Entries from before this may have been removed.
    pub horizon: Option<i64>,
}

record! { struct Entry { kind: String, writer: u32, at: i64, source_time: Option<i64>, node: Option<u64>, key: Json<Option<Key>> } }

impl Entry {
    fn stamp(&self) -> Stamp {
        let committed = || origin::tracks_commit_times().then(|| origin::commit_of(self.writer))?.map(|(time, _)| time);
        Stamp {
            time: self.source_time.or_else(committed).unwrap_or(self.at),
            node: self.node.unwrap_or_else(|| origins::here("").node),
        }
    }
}

macro_rules! entries {
    ($filter:literal) => {
        concat!(
            "SELECT CASE WHEN relation = 0 THEN 'horizon' WHEN digest = '' THEN 'truncate' WHEN key IS NULL THEN 'tracked' ELSE 'row' END,
                xmin, (extract(epoch FROM at - '2000-01-01 00:00+00') * 1e6)::bigint, source_time, node, coalesce(to_jsonb(key), 'null')
            FROM receiver.row_stamp WHERE ",
            $filter
        )
    };
}

/// With no key, that of the table as a whole.
pub fn past(table: Oid, key: Option<&Key>) -> Result<Past> {
    let sql = entries!(
        "relation = ANY (ARRAY[0, $1::oid]) AND digest = ANY (ARRAY['', '\\x00', sha256(textsend($2::text[]::text))])"
    );
    let mut past = Past::default();
    for entry in records::<Entry>(spi::latest(sql, &[&table, &key.cloned()])?)? {
        match entry.kind.as_str() {
            "horizon" => past.horizon = past.horizon.max(Some(entry.at)),
            "tracked" => past.tracked_since = Some(entry.at),
            kind => {
                past.is_written |= kind == "row";
                past.stamps.push(entry.stamp())
            }
        }
    }
    Ok(past)
}

/// The keys that have been written after `stamp`.
pub fn later_keys(table: Oid, stamp: Stamp) -> Result<Vec<Key>> {
    let mut entries: Vec<Entry> = records(spi::latest(entries!("relation = $1::oid AND key IS NOT NULL"), &[&table])?)?;
    entries.retain(|entry| !stamp.follows(entry.stamp()));
    Ok(entries
        .into_iter()
        .filter_map(|entry| entry.key.0)
        .collect::<std::collections::BTreeSet<Key>>()
        .into_iter()
        .collect())
}

/// With no key, a TRUNCATE. With no stamp, the write is this transaction's own.
pub fn note(table: Oid, key: Option<&Key>, stamp: Option<Stamp>) -> Result {
    let key = key.cloned();
    // Under one snapshot, an entry that another transaction has removed would fail this one. A TRUNCATE may be late.
    if key.is_some() && !xact::keeps_one_snapshot() {
        let sql = "DELETE FROM receiver.row_stamp WHERE ctid = ANY (ARRAY(SELECT ctid FROM receiver.row_stamp
            WHERE (relation, digest) = ($1::oid, sha256(textsend($2::text[]::text))) FOR UPDATE SKIP LOCKED))";
        spi::execute(sql, &[&table, &key])?;
    }
    let sql = "INSERT INTO receiver.row_stamp
        VALUES ($1::oid, coalesce(sha256(textsend($2::text[]::text)), ''), clock_timestamp(), $2::text[], $3::bigint, $4) ON CONFLICT DO NOTHING";
    spi::execute(sql, &[&table, &key, &stamp.map(|stamp| stamp.time), &stamp.map(|stamp| stamp.node)])
}

/// The trigger's argument is the OID of the table that it was made on, which may be above the partition that is written.
pub fn note_local_write(table: &str, written: Written<'_>) -> Result {
    if writes::is_replicating() {
        return Ok(());
    }
    let table = Oid::from(table.parse::<u32>().unwrap_or(u32::MAX));
    let Written::Row(keys) = written else { return writes::as_ours(|| note(table, None, None)) };
    let mut keys = settings::with_value_formats(|| role::with_settings(&ONE_TIME_ZONE, keys));
    keys.dedup();
    writes::as_ours(|| keys.iter().try_for_each(|key| note(table, Some(key), None)))
}

/// Gives the triggers to the tables that `latest_wins` writes to, and takes them from all others.
pub fn place_triggers() -> Result {
    let is_in_use = "SELECT FROM receiver.subscription WHERE on_conflict = 'latest_wins'
        UNION ALL SELECT FROM pg_depend WHERE (refclassid, refobjid, classid) = ('pg_proc'::regclass, 'receiver.stamp'::regproc, 'pg_trigger'::regclass) LIMIT 1";
    if spi::query(is_in_use, &[])?.is_empty() {
        return Ok(());
    }
    super::tables::lock_out_others()?;
    let run = || {
        for statement in spi::column::<String>(include_str!("../../sql/stamp_triggers.sql"), &[])? {
            spi::dynamic(&statement, &[])?;
        }
        Ok(())
    };
    role::run_as(role::BOOTSTRAP, || role::with_settings(&[("lock_timeout", "2s")], run))
}

/// Removes the entries that have outlived `pg_receiver.tombstone_lifetime`.
pub fn sweep() -> Result {
    let sql = "WITH horizon AS (SELECT now() - $1::float8 * interval '1 second' AS at), gone AS (
            DELETE FROM receiver.row_stamp WHERE ctid = ANY (ARRAY(
                SELECT ctid FROM receiver.row_stamp WHERE at < (TABLE horizon) AND relation <> 0 AND digest <> '\\x00' FOR UPDATE SKIP LOCKED)) RETURNING 1
        ), replaced AS (
            DELETE FROM receiver.row_stamp WHERE EXISTS (TABLE gone) AND ctid = ANY (ARRAY(
                SELECT ctid FROM receiver.row_stamp WHERE relation = 0 AND at < (TABLE horizon) FOR UPDATE SKIP LOCKED)))
        INSERT INTO receiver.row_stamp SELECT 0, '', at FROM horizon WHERE EXISTS (TABLE gone) ON CONFLICT DO NOTHING";
    spi::execute(sql, &[&settings::tombstone_lifetime().as_secs_f64()])
}
