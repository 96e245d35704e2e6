//! Applies parked transactions, from a user's session.
use super::{Stored, discard, turn};
use crate::apply::batch::Batch;
use crate::apply::binding::{Announced, Binding, Form};
use crate::apply::conflict::{Since, Stamp, written_since};
use crate::apply::raw::Translator;
use crate::apply::relations::{Destination, Relations};
use crate::catalog::policy;
use crate::sqlstate;
use plan::{Retention, Storage};

use crate::catalog::history::{self, Conflict};
use crate::catalog::sources;
use crate::catalog::subscription::{OnConflict, Subscription};
use crate::catalog::tables::{self, TableState};
use crate::error::{Error, Result};
use crate::pg::{spi, text, xact};
use crate::row::{self, record};
use serde_json::{Map, Value as Json};
use std::collections::{HashMap, HashSet};
use std::rc::Rc;
use stream::Lsn;
use stream::message::Message;
use stream::route::Route;
use stream::tuple::{Change, Tuple, Value};

/// Applies these, each whole or not at all. Returns the errors of those that stay parked.
pub fn retry(subscription: &Rc<Subscription>, ids: &[i64]) -> Result<Vec<(i64, Error)>> {
    let sql = "SELECT xid::xid FROM receiver.parked_retry WHERE subscription = $1::integer";
    let retries = Rc::new(HashSet::from_iter(spi::column::<u32>(sql, &[&subscription.id])?));
    let mut failed = Vec::<(i64, Error)>::new();
    let mut leases = Leases::new();
    let others = "SELECT min(id) FROM (SELECT id FROM receiver.parked_transaction WHERE subscription = $1::integer EXCEPT SELECT unnest($2::bigint[])) p";
    let first_other: Option<i64> = spi::one(others, &[&subscription.id, &ids.to_vec()])?.value()?;
    for &id in ids {
        // What this call has removed stays in the indexes until it commits, so the search starts after that.
        let earliest = first_other.into_iter().chain(failed.first().map(|(id, _)| *id)).min().unwrap_or(id);
        let retry = |tables| {
            xact::subtransaction(|| {
                turn::require_first(id, earliest)
                    .and_then(|()| apply(subscription, id, tables, &retries))
                    .and_then(|()| discard(id))
            })
        };
        match lease_tables(id, &mut leases).and_then(retry) {
            Ok(()) => {}
            Err(error) if error.code == sqlstate::QUERY_CANCELED => return Err(error),
            Err(error) => {
                let sql = "UPDATE receiver.parked_transaction SET error = $2, public_error = $3 WHERE id = $1::bigint";
                spi::execute(sql, &[&id, &error.to_string(), &error.without_rows().to_string()])?;
                failed.push((id, error));
            }
        }
    }
    let forget = "DELETE FROM receiver.parked_retry
        WHERE subscription = $1::integer AND NOT EXISTS (SELECT FROM receiver.parked_transaction WHERE subscription = $1::integer)";
    spi::execute(forget, &[&subscription.id]).map(|()| failed)
}

/// What the current subtransaction writes is older on the publisher than the transactions that are still parked.
pub fn note_retry(subscription: &Subscription) -> Result {
    let sql = "INSERT INTO receiver.parked_retry VALUES ($1::integer, $2::xid8)";
    spi::execute(sql, &[&subscription.id, &xact::current_id()])
}

fn apply(
    subscription: &Rc<Subscription>,
    id: i64,
    mut tables: HashMap<i32, TableState>,
    retries: &Rc<HashSet<u32>>,
) -> Result {
    note_retry(subscription)?;
    record! { struct Transaction { lsn: Lsn, time: i64, route: String } }
    let sql = "SELECT lsn, source_time, route FROM receiver.parked_transaction WHERE id = $1::bigint";
    let Transaction { lsn, time, route } = spi::one(sql, &[&id])?.read()?;
    // Those that have been copied or repaired since have it already.
    tables.retain(|_, state| lsn >= state.from_lsn);
    let batch = Batch::new(subscription, true);
    let mut retry = Retry { subscription, id, lsn, tables, batch, binding: None };
    retry.batch.conflicts.remote = Stamp { time, node: Route::parse(&route).first_writer().unwrap_or(0) };
    let sql = "SELECT to_jsonb(tables), change, found FROM receiver.parked_change WHERE parked = $1::bigint AND position = $2::bigint";
    for position in 1i64.. {
        record! { struct Next { tables: row::Json<Vec<i32>>, change: row::Json<Stored>, found: row::Json<Option<Map<String, Json>>> } }
        let Some(Next { tables, change, found }) = spi::one(sql, &[&id, &position])?.found()? else { break };
        retry.batch.conflicts.since = Some(Since { parked: id, found: found.0, retries: Rc::clone(retries) });
        retry.one(&tables.0, &change.0)?;
    }
    retry.batch.end_source_transaction()?;
    retry.batch.close()
}

/// By table, its state if it still takes changes. Each is leased once: a row that is locked again and again grows slow to lock.
type Leases = HashMap<i32, Result<Option<TableState>>>;

fn lease_tables(parked: i64, leases: &mut Leases) -> Result<HashMap<i32, TableState>> {
    let sql = "SELECT DISTINCT unnest(tables) FROM receiver.parked_change WHERE parked = $1::bigint ORDER BY 1";
    let lease = |id: i32| {
        let Some(mut state) = tables::by_id(id)? else { return Ok(None) };
        state.take_lease()?;
        Ok((state.is_live() || stands_alone(&state)?).then_some(state))
    };
    let mut leased = HashMap::new();
    for id in spi::column(sql, &[&parked])? {
        let state = leases.entry(id).or_insert_with(|| xact::subtransaction(|| lease(id))).clone()?;
        leased.extend(state.map(|state| (id, state)));
    }
    Ok(leased)
}

/// A table that has become a partition gets its rows by its root's copy.
fn stands_alone(state: &TableState) -> Result<bool> {
    Ok(spi::one("SELECT NOT relispartition FROM pg_class WHERE oid = to_regclass($1)", &[&state.local.quoted()])?
        .flag())
}

fn unique_key(state: &TableState) -> Result<Vec<String>> {
    let sql = "SELECT attname FROM pg_attribute, (
            SELECT indrelid, (indkey::int2[])[0:indnkeyatts - 1] FROM pg_index
            WHERE indrelid = to_regclass($1) AND indisunique AND indexprs IS NULL AND indpred IS NULL
            ORDER BY indisreplident DESC, indisprimary DESC, indexrelid LIMIT 1) chosen (relation, key)
        WHERE attrelid = relation AND attnum = ANY (key)";
    spi::column(sql, &[&state.local.quoted()])
}

struct Retry<'a> {
    tables: HashMap<i32, TableState>,
    subscription: &'a Rc<Subscription>,
    id: i64,
    lsn: Lsn,
    batch: Batch,
    binding: Option<Rc<Binding>>,
}

impl Retry<'_> {
    fn one(&mut self, table_ids: &[i32], stored: &Stored) -> Result {
        if let Some(sql) = &stored.sql {
            return self.statement(sql);
        }
        let mut tables: Vec<TableState> = table_ids.iter().filter_map(|id| self.tables.get(id).cloned()).collect();
        if stored.op == "TRUNCATE" {
            self.batch.close()?;
            tables.iter().try_for_each(|table| self.guard_newer_rows(table))?;
            return self.batch.empty(&tables.iter().collect::<Vec<_>>(), self.lsn, stored.restart_identity);
        }
        let Some(table) = tables.pop() else { return Ok(()) };
        let announced = stored.announced(&table)?;
        let binding = match self.binding.take() {
            Some(binding) if binding.announced == announced => binding,
            _ => Binding::new(announced, table, Form::Transformed),
        };
        let mut bytes = Default::default();
        let Some(change) = stored.change(&binding.announced, &mut bytes) else { return Ok(()) };
        self.batch.push(self.binding.insert(binding), self.lsn.into(), change)
    }

    /// Before a TRUNCATE.
    fn guard_newer_rows(&self, table: &TableState) -> Result {
        let is_newer = "age(xmin) < (SELECT age(parked_by::xid) FROM receiver.parked_transaction WHERE id = $1::bigint)
            AND xmin NOT IN (SELECT xid::xid FROM receiver.parked_retry)";
        let keeps_newer_rows =
            self.subscription.on_conflict == OnConflict::LatestWins && !unique_key(table)?.is_empty();
        if keeps_newer_rows
            || policy::storage(&table.local)? == Storage::Sql
            || !sources::has_own_rows_where(table, is_newer, &[&self.id])?
        {
            return Ok(());
        }
        if self.subscription.on_conflict != OnConflict::RemoteWins {
            return Err(written_since());
        }
        let kind = "delete_origin_differs";
        let table = Some(table.local.to_string());
        let conflict = Conflict { lsn: self.lsn, table, kind, resolution: "remote_wins", ..Conflict::default() };
        history::record_conflict(self.subscription.id, &conflict)
    }

    fn statement(&mut self, sql: &str) -> Result {
        let translation = Translator::default().translate(self.subscription, &text::encode(sql))?;
        let mut relations = Relations::default();
        translation.announcements.into_iter().for_each(|announced| relations.announce(announced));
        for message in &translation.messages {
            if let Message::Change { relation, change } = Message::parse(message)?
                && let Destination::Table(binding) =
                    relations.destination(relation, self.lsn.into(), self.subscription, &mut self.batch)?
            {
                self.batch.push(binding, self.lsn.into(), change)?;
            }
        }
        Ok(())
    }
}

impl Stored {
    fn rows(&self) -> [Option<&Map<String, Json>>; 2] {
        [&self.key, &self.new].map(|row| row.as_ref().and_then(Json::as_object))
    }

    /// The table, with the columns that this change has.
    fn announced(&self, table: &TableState) -> Result<Announced> {
        let empty = Map::new();
        let [key, new] = self.rows();
        let in_key = key.unwrap_or(&empty);
        let names = in_key.keys().chain(new.unwrap_or(&empty).keys().filter(|name| !in_key.contains_key(*name)));
        // An insert is stored with no key, but may have to take a deleted row over.
        let takes_over = key.is_none() && table.mapping.mode == Retention::SoftDelete && !self.identity_full;
        let local_key = if takes_over { unique_key(table)? } else { Vec::new() };
        let columns = names.map(|name| (name.clone(), in_key.contains_key(name) || local_key.contains(name)));
        Ok(Announced::untyped(table.id as u32, table.remote.clone(), self.identity_full, columns))
    }

    fn change<'a>(&self, table: &Announced, bytes: &'a mut [Vec<u8>; 2]) -> Option<Change<'a>> {
        let [key, new] = self.rows();
        let [old_bytes, new_bytes] = bytes;
        let old = key.map(|key| tuple(table, key, old_bytes));
        match (old, new.map(|new| tuple(table, new, new_bytes))) {
            (None, Some(new)) => Some(Change::Insert { new }),
            (old, Some(new)) => Some(Change::Update { old, new }),
            (old, None) => old.map(|old| Change::Delete { old }),
        }
    }
}

/// For a table that has just gone live. Changes that were parked during its copy could not note their rows then, and
/// a retry would take each of those rows for one that has been written here since.
pub fn note_rows_found(subscription: &Subscription, table: &TableState) -> Result {
    let next = "SELECT parked, position, change FROM receiver.parked_change JOIN receiver.parked_transaction ON id = parked
        WHERE (parked, position) > ($3::bigint, $4::bigint) AND tables = ARRAY[$1::integer] AND lsn >= $2::pg_lsn AND found IS NULL AND change ? 'key'
        ORDER BY parked, position LIMIT 1";
    let note =
        "UPDATE receiver.parked_change SET found = $3::jsonb WHERE (parked, position) = ($1::bigint, $2::bigint)";
    record! { struct Next { parked: i64, position: i64, change: row::Json<Stored> } }
    let mut after = (0, 0);
    while let Some(Next { parked, position, change }) =
        spi::one(next, &[&table.id, &table.from_lsn, &after.0, &after.1])?.found()?
    {
        after = (parked, position);
        let binding = Binding::new(change.0.announced(table)?, table.clone(), Form::Transformed);
        let mut bytes = Default::default();
        let found = change
            .0
            .change(&binding.announced, &mut bytes)
            .and_then(|change| super::look_up(subscription, &binding, change));
        spi::execute(note, &[&parked, &position, &found])?;
    }
    Ok(())
}

pub fn tuple<'a>(table: &Announced, row: &Map<String, Json>, buffer: &'a mut Vec<u8>) -> Tuple<'a> {
    let text = |value: &Json| match value {
        Json::Null => None,
        Json::String(value) => Some(text::encode(value).into_owned()),
        Json::Bool(value) => Some(if *value { b"t".to_vec() } else { b"f".to_vec() }),
        number => Some(number.to_string().into_bytes()),
    };
    let texts: Vec<Option<Option<Vec<u8>>>> =
        table.columns.iter().map(|column| row.get(&column.name).map(text)).collect();
    let sent = texts.iter().map(|text| text.as_ref().map(|text| text.as_deref().map_or(Value::Null, Value::Text)));
    Tuple::build(buffer, sent.map(|value| value.unwrap_or(Value::Unchanged)))
}
