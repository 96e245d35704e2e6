//! `latest_wins` for a table with a primary key or an identity index: each key ends as the latest write or delete of it has left it.
//!
//! A change of key is a delete of one key and a write of another, and a TRUNCATE a delete of all, each judged by itself.
//! What wins here is always written, so that it goes on to the next node of a ring.
use super::batch::Batch;
use super::binding::{Announced, Binding, Form};
use super::conflict::{Conflicts, Stamp, resolution};
use super::park;
use super::target::Target;
use super::write::At;
use crate::catalog::sources::ONE_TIME_ZONE;
use crate::catalog::stamps::{self, Past};
use crate::catalog::subscription::{OnConflict, Origin};
use crate::catalog::tables::TableState;
use crate::error::{Error, Kind, Result};
use crate::pg::trigger::{Key, key_text, stamped_index};
use crate::pg::values::Values;
use crate::pg::{Oid, role, spi, table};
use crate::sqlstate;
use serde_json::{Map, Value as Json};
use std::rc::Rc;
use stream::Lsn;
use stream::tuple::{Change, Tuple};

/// A key, its row if it has one, and whether the change that is being applied is its latest.
struct Judgement {
    key: Key,
    heap: Option<usize>,
    wins: bool,
    /// Another node has written it last.
    is_contested: bool,
}

impl Conflicts {
    /// Not for the rows of a copy or a repair, nor the changes that have waited for one, which have no time of their own.
    pub(super) fn goes_by_stamps(&self) -> bool {
        self.subscription.on_conflict == OnConflict::LatestWins
            && !self.overrules
            && ![0, i64::MAX].contains(&self.remote.time)
    }

    fn past(&self, table: Oid, key: Option<&Key>) -> Result<Past> {
        let past = role::run_as(self.bookkeeper, || stamps::past(table, key))?;
        if past.horizon.is_none_or(|horizon| self.remote.time >= horizon) {
            return Ok(past);
        }
        Err(Error::setup(
            "a change is older than pg_receiver.tombstone_lifetime, so this node no longer knows what has come after it",
            "Choose the node whose rows are to stay. To give up this one's for the publisher's, call receiver.resync.",
        ))
    }
}

impl Target {
    pub(super) fn write_latest(&mut self, stamped_key: &[usize], at: At<'_>, conflicts: &mut Conflicts) -> Result {
        super::require_commit(at.commit)?;
        let first = self.judge(stamped_key, at.change.identity(), conflicts)?;
        let Some(new) = at.change.new_row() else { return self.delete_latest(&first, at, conflicts) };
        let has_new_key = match at.change.old_row() {
            Some(old) if !self.columns.same_key(old, new) && !new.has_unchanged() => {
                self.key_texts(stamped_key, new)? != first.key
            }
            _ => false,
        };
        if !has_new_key {
            return self.put_latest(&first, at, conflicts);
        }
        let second = self.judge(stamped_key, new, conflicts)?;
        if first.wins && second.wins && first.heap.is_some() && second.heap.is_none() {
            self.put_latest(&first, at, conflicts)?;
            return self.stamp(&second, conflicts);
        }
        self.delete_latest(&first, At { change: Change::Delete { old: at.change.identity() }, ..at }, conflicts)?;
        let second = self.judge(stamped_key, new, conflicts)?;
        self.put_latest(&second, At { change: Change::Insert { new }, ..at }, conflicts)
    }

    fn key_texts(&mut self, stamped_key: &[usize], identity: Tuple<'_>) -> Result<Key> {
        self.read_key(identity)?;
        Ok(self.texts_of(stamped_key, &self.key))
    }

    fn texts_of(&self, stamped_key: &[usize], row: &Values) -> Key {
        let value = |&at: &usize| row.text(at).map(|printed| key_text(self.table().attributes[at].type_oid, &printed));
        role::with_settings(&ONE_TIME_ZONE, || stamped_key.iter().map(value).collect())
    }

    /// Locks the row first, so that the entry of whoever has written it is there.
    fn judge(&mut self, stamped_key: &[usize], identity: Tuple<'_>, conflicts: &mut Conflicts) -> Result<Judgement> {
        let key = self.key_texts(stamped_key, identity)?;
        let heap = self.find(identity, true)?;
        let mut past = conflicts.past(self.table().oid, Some(&key))?;
        // A collation or an operator class may take keys for equal that are printed differently.
        if let Some(heap) = heap {
            let mut found = Values::nulls(self.storage.root());
            self.storage.with(heap, |heap| heap.read_found(&mut found));
            let twin = self.texts_of(stamped_key, &found);
            if twin != key {
                past.stamps.extend(conflicts.past(self.table().oid, Some(&twin))?.stamps);
            }
        }
        // Any later transaction that has left no entry has only rewritten the table.
        if let Some(heap) = heap.filter(|_| !past.is_written) {
            let written =
                conflicts.stamp_of(self.storage.with(heap, |heap| heap.found_writer())).map(|(stamp, _)| stamp);
            past.stamps.extend(written.filter(|stamp| past.tracked_since.is_none_or(|since| stamp.time < since)));
        }
        let remote = conflicts.remote;
        Ok(Judgement {
            key,
            heap,
            wins: past.stamps.iter().all(|&earlier| remote.follows(earlier)),
            is_contested: past.stamps.iter().max().is_some_and(|latest| latest.node != remote.node),
        })
    }

    fn record(&mut self, judged: &Judgement, kind: &'static str, at: At<'_>, conflicts: &mut Conflicts) -> Result {
        let local = judged.heap.map(|heap| self.describe_found(heap).row);
        conflicts.record(self, at, kind, resolution(judged.wins), local)
    }

    /// Where there was no row to lock, a session may have written the key since it was judged.
    fn stamp(&mut self, judged: &Judgement, conflicts: &mut Conflicts) -> Result {
        let table = self.table().oid;
        if judged.heap.is_none() {
            self.storage.rest();
            if !conflicts
                .past(table, Some(&judged.key))?
                .stamps
                .iter()
                .all(|&earlier| conflicts.remote.follows(earlier))
            {
                return Err(Error::coded(
                    Kind::Local,
                    sqlstate::SERIALIZATION_FAILURE,
                    "a key has been written here meanwhile",
                ));
            }
        }
        role::run_as(conflicts.bookkeeper, || stamps::note(table, Some(&judged.key), Some(conflicts.remote)))
    }

    fn delete_latest(&mut self, judged: &Judgement, at: At<'_>, conflicts: &mut Conflicts) -> Result {
        match judged.heap {
            None => conflicts.record(self, at, "delete_missing", "skip", None)?,
            Some(_) if judged.is_contested => self.record(judged, "delete_origin_differs", at, conflicts)?,
            Some(_) => {}
        }
        if !judged.wins {
            return Ok(());
        }
        match self.find(at.change.identity(), true)? {
            Some(heap) => self.remove(heap),
            None if conflicts.subscription.origin == Origin::Any => {
                let heap = self.storage.route(&self.key)?;
                self.storage.with(heap, |heap| heap.announce_delete(&self.key))
            }
            None => {}
        }
        self.stamp(judged, conflicts)
    }

    fn put_latest(&mut self, judged: &Judgement, at: At<'_>, conflicts: &mut Conflicts) -> Result {
        let Some(new) = at.change.new_row() else { return Ok(()) };
        let is_insert = matches!(at.change, Change::Insert { .. });
        match judged.heap {
            _ if is_insert && (judged.heap.is_some() || !judged.wins) => {
                self.record(judged, "insert_exists", at, conflicts)?
            }
            Some(_) if judged.is_contested => self.record(judged, "update_origin_differs", at, conflicts)?,
            None if !judged.wins => self.record(judged, "update_missing", at, conflicts)?,
            _ => {}
        }
        if !judged.wins {
            return Ok(());
        }
        conflicts.is_judged = true;
        let written = match (is_insert, judged.heap) {
            (true, None) => self.insert(new, at, conflicts),
            (true, Some(_)) => self.update(new, At { change: Change::Update { old: None, new }, ..at }, conflicts),
            (false, _) => self.update(new, at, conflicts),
        };
        conflicts.is_judged = false;
        written.and_then(|()| self.stamp(judged, conflicts))
    }
}

/// The rows of a table that have been written after the TRUNCATE that is being applied.
pub(super) struct Survivors<'a> {
    table: &'a TableState,
    oid: Oid,
    rows: Vec<Map<String, Json>>,
}

impl Batch {
    /// `None` if the table does not go by stamps. The batch is closed, before and after.
    pub(super) fn survivors<'a>(&mut self, table: &'a TableState) -> Result<Option<Survivors<'a>>> {
        let sql = "SELECT attname FROM pg_index, unnest(indkey[0:indnkeyatts - 1]) WITH ORDINALITY k (number, place), pg_attribute
            WHERE indexrelid = $1::oid AND (attrelid, attnum) = (indrelid, number) ORDER BY place";
        let Some(oid) = table::find(&table.local).filter(|_| self.conflicts.goes_by_stamps()) else { return Ok(None) };
        let Some(index) = stamped_index(oid) else { return Ok(None) };
        let names: Vec<String> = spi::column(sql, &[&index])?;
        super::locate::locate(&self.subscription, &table.local)?;
        spi::dynamic(&format!("LOCK {}", table.local.quoted()), &[])?;
        self.conflicts.past(oid, None)?;
        let by_key = untyped(table, names.iter().map(|name| (name.clone(), true)));
        let mut rows = Vec::new();
        for key in stamps::later_keys(oid, self.conflicts.remote)? {
            let key = names.iter().cloned().zip(key.into_iter().map(Json::from)).collect();
            if let Some(Json::Object(row)) =
                self.peek(&by_key, park::tuple(&by_key.announced, &key, &mut Vec::new()))?
            {
                rows.push(row);
            }
        }
        self.close().map(|()| Some(Survivors { table, oid, rows }))
    }

    /// After the TRUNCATE. Their entries stay as they are.
    pub(super) fn put_back(&mut self, Survivors { table, oid, rows }: Survivors<'_>, lsn: Lsn) -> Result {
        let stamp: Stamp = self.conflicts.remote;
        stamps::note(oid, None, Some(stamp))?;
        let Some(first) = rows.first() else { return Ok(()) };
        let binding = untyped(table, first.keys().map(|name| (name.clone(), false)));
        self.conflicts.overrules = true;
        for row in &rows {
            let mut bytes = Vec::new();
            self.push(&binding, lsn.into(), Change::Insert { new: park::tuple(&binding.announced, row, &mut bytes) })?;
        }
        self.close()?;
        self.conflicts.overrules = false;
        Ok(())
    }
}

fn untyped(table: &TableState, columns: impl Iterator<Item = (String, bool)>) -> Rc<Binding> {
    let table = TableState { has_parked: false, ..table.clone() };
    Binding::new(Announced::untyped(0, table.remote.clone(), false, columns), table, Form::Transformed)
}
