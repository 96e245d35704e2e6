//! Source transactions that are set aside, and their retry.
//!
//! A later transaction that changes a row which a parked one changes is parked behind it. So each row's changes stay
//! in source order, and retrying them all, oldest first, leaves exactly what the publisher has.
use super::batch::Batch;
use super::binding::{Announced, Binding};
use super::conflict::Since;
use super::raw::Translator;
use super::relations::{Fate, Relations};
use super::render;
use super::truncate::truncate;
use crate::catalog::subscription::Subscription;
use crate::catalog::tables::{self, TableState};
use crate::error::{Error, Kind, Result};
use crate::pg::{spi, text, xact};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value as Json};
use std::rc::Rc;
use stream::Lsn;
use stream::message::Message;
use stream::tuple::{Change, Tuple, Value};

/// One element of `receiver.parked.changes`.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Stored {
    op: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    table: Option<String>,
    /// The replica identity of the row as it was.
    #[serde(skip_serializing_if = "Option::is_none")]
    key: Option<Json>,
    #[serde(skip_serializing_if = "Option::is_none")]
    new: Option<Json>,
    /// A statement of a raw stream that could not be read as a change.
    #[serde(skip_serializing_if = "Option::is_none")]
    sql: Option<String>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    identity_full: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    restart_identity: bool,
}

/// A transaction being parked.
pub struct Parking {
    id: i64,
    changes: i64,
}

impl Parking {
    pub fn begin(subscription: i32, lsn: Lsn, error: &Error) -> Result<Parking> {
        let sql = "INSERT INTO receiver.parked_transaction (subscription, lsn, error, public_error) VALUES ($1::integer, $2::pg_lsn, $3, $4) RETURNING id";
        Ok(Parking {
            id: spi::one(sql, &[&subscription, &lsn, &error.to_string(), &error.without_rows()])?.parse(0)?,
            changes: 0,
        })
    }

    pub fn change(&mut self, binding: &Binding, change: Change<'_>) -> Result {
        let table = &binding.announced;
        let stored = Stored {
            op: change.verb().into(),
            table: Some(table.name.to_string()),
            key: (!matches!(change, Change::Insert { .. })).then(|| render::key(table, change.identity())),
            new: change.new_row().map(|new| render::row(table, new)),
            identity_full: table.whole_row,
            ..Stored::default()
        };
        self.store(&[&binding.table], &stored, &keys(table, change))
    }

    pub fn truncate(&mut self, tables: &[&TableState], restart_identity: bool) -> Result {
        let names = crate::row::list(tables, |table| table.remote.to_string());
        self.store(
            tables,
            &Stored { op: "TRUNCATE".into(), table: Some(names), restart_identity, ..Stored::default() },
            &vec!["*".into()],
        )
    }

    pub fn sql(&mut self, sql: &[u8]) -> Result {
        self.store(&[], &Stored { op: "SQL".into(), sql: Some(text::decode(sql)), ..Stored::default() }, &Vec::new())
    }

    fn store(&mut self, tables: &[&TableState], change: &Stored, keys: &Vec<String>) -> Result {
        self.changes += 1;
        let sql = "WITH change AS (INSERT INTO receiver.parked_change VALUES ($1::bigint, $2::bigint, $3::integer[], $4::jsonb))
            INSERT INTO receiver.parked_key
            SELECT table_id, CASE key WHEN '*' THEN key ELSE encode(sha256(textsend(key)), 'base64') END, $1::bigint
            FROM unnest($3::integer[]) table_id, unnest($5::text[]) key ON CONFLICT DO NOTHING";
        let tables: Vec<i32> = tables.iter().map(|table| table.id).collect();
        spi::execute(sql, &[&self.id, &self.changes, &tables, &serde_json::to_value(change)?, keys])
    }
}

/// The keys that a change leaves and takes. A row of a table with no known key has one that only TRUNCATE meets.
fn keys(table: &Announced, change: Change<'_>) -> Vec<String> {
    [change.old_row(), change.new_row()].into_iter().flatten().map(|row| render::key(table, row).to_string()).collect()
}

/// Refuses a change, or with `None` a truncate, that has to come after a transaction that is parked.
pub fn require_turn(binding: &Binding, change: Option<Change<'_>>) -> Result {
    let keys = change
        .map(|change| keys(&binding.announced, change).into_iter().filter(|key| key != "{}").collect::<Vec<String>>());
    // The lock waits for a retry that is under way.
    let sql = "SELECT id FROM receiver.parked_transaction WHERE id IN (
            SELECT parked FROM receiver.parked_key WHERE table_id = $1::integer AND $2 IS NULL
            UNION ALL
            SELECT (SELECT max(parked) FROM receiver.parked_key k WHERE table_id = $1::integer AND k.key = wanted)
            FROM (SELECT encode(sha256(textsend(key)), 'base64') FROM unnest($2::text[]) key UNION ALL SELECT '*') keys (wanted))
        LIMIT 1 FOR KEY SHARE";
    spi::one(sql, &[&binding.table.id, &keys])?.get(0).map_or(Ok(()), |id| Err(behind(id)))
}

fn behind(id: &str) -> Error {
    Error::coded(Kind::Local, "23000", format!("it changes a row that parked transaction {id} changes first"))
        .hint("Retry or discard that one, with receiver.retry_parked or receiver.discard_parked.")
}

/// The parked transactions of a subscription, or one of them, oldest first, locked.
pub fn select(subscription: i32, id: Option<&str>) -> Result<Vec<i64>> {
    let sql = "SELECT id FROM receiver.parked_transaction WHERE subscription = $1::integer AND id = coalesce($2::bigint, id) ORDER BY id FOR UPDATE";
    spi::query(sql, &[&subscription, &id])?.iter().map(|row| row.parse(0)).collect()
}

pub fn discard(id: i64) -> Result {
    let sql = "WITH keys AS (DELETE FROM receiver.parked_key WHERE parked = $1::bigint),
                    changes AS (DELETE FROM receiver.parked_change WHERE parked = $1::bigint)
        DELETE FROM receiver.parked_transaction WHERE id = $1::bigint";
    spi::execute(sql, &[&id])
}

/// Applies these, each whole or not at all. Returns the errors of those that stay parked.
pub fn retry(subscription: &Rc<Subscription>, ids: &[i64]) -> Result<Vec<(i64, Error)>> {
    let mut failed = Vec::new();
    for &id in ids {
        match xact::subtransaction(|| apply(subscription, id).and_then(|()| discard(id))) {
            Ok(()) => {}
            Err(error) if error.code == "57014" => return Err(error),
            Err(error) => {
                let sql = "UPDATE receiver.parked_transaction SET error = $2, public_error = $3 WHERE id = $1::bigint";
                spi::execute(sql, &[&id, &error.to_string(), &error.without_rows()])?;
                failed.push((id, error));
            }
        }
    }
    Ok(failed)
}

fn apply(subscription: &Rc<Subscription>, id: i64) -> Result {
    let earlier = "SELECT other FROM (
            SELECT (SELECT min(parked) FROM receiver.parked_key o WHERE o.table_id = k.table_id AND o.key = k.key) FROM receiver.parked_key k
            WHERE k.parked = $1::bigint AND k.key <> encode(sha256('{}'), 'base64')
            UNION ALL
            SELECT o.parked FROM receiver.parked_key k JOIN receiver.parked_key o USING (table_id) WHERE k.parked = $1::bigint AND k.key = '*'
            UNION ALL
            SELECT o.parked FROM receiver.parked_key k JOIN receiver.parked_key o USING (table_id) WHERE k.parked = $1::bigint AND o.key = '*'
        ) others (other) WHERE other < $1::bigint LIMIT 1";
    if let Some(other) = spi::one(earlier, &[&id])?.get(0) {
        return Err(behind(other));
    }
    let sql = "SELECT lsn, parked_by::xid, (SELECT jsonb_agg(r::xid::text::bigint) FROM unnest(retries) r) FROM receiver.parked_transaction WHERE id = $1::bigint";
    let row = spi::one(sql, &[&id])?;
    let mut retry = Retry { subscription, lsn: row.lsn(0)?, batch: Batch::new(subscription, true), binding: None };
    retry.batch.conflicts.since =
        Some(Since { parked_by: row.parse(1)?, retries: row.json::<Option<_>>(2)?.unwrap_or_default() });
    let sql = "SELECT to_jsonb(tables), change FROM receiver.parked_change WHERE parked = $1::bigint AND position = $2::bigint";
    for position in 1i64.. {
        let Some(row) = spi::query(sql, &[&id, &position])?.pop() else { break };
        retry.one(&row.json::<Vec<i32>>(0)?, &row.json(1)?)?;
    }
    retry.batch.end_source_transaction()?;
    retry.batch.close()?;
    // The next to change each of its rows must not take them for newer data.
    let sql = "UPDATE receiver.parked_transaction SET retries = retries || $2::xid8 WHERE id IN (
            SELECT (SELECT min(parked) FROM receiver.parked_key o WHERE o.table_id = k.table_id AND o.key = k.key AND o.parked > k.parked)
            FROM receiver.parked_key k WHERE k.parked = $1::bigint)";
    spi::execute(sql, &[&id, &xact::current_id()])
}

struct Retry<'a> {
    subscription: &'a Rc<Subscription>,
    lsn: Lsn,
    batch: Batch,
    binding: Option<Rc<Binding>>,
}

impl Retry<'_> {
    fn one(&mut self, table_ids: &[i32], stored: &Stored) -> Result {
        if let Some(sql) = &stored.sql {
            return self.statement(sql);
        }
        let mut tables = Vec::new();
        for table in table_ids.iter().filter_map(|&id| tables::by_id(id).transpose()) {
            match table? {
                table if !table.is_live() => {
                    return Err(Error::setup(
                        format!("table {} is being copied", table.remote),
                        "Retry once receiver.wait returns.",
                    ));
                }
                // A later copy holds the change already.
                table if self.lsn < table.from_lsn => {}
                table => tables.push(table),
            }
        }
        if stored.op == "TRUNCATE" {
            self.batch.close()?;
            return truncate(self.subscription, &tables.iter().collect::<Vec<_>>(), stored.restart_identity);
        }
        let Some(table) = tables.pop() else { return Ok(()) };
        let empty = Map::new();
        let [key, new] = [&stored.key, &stored.new].map(|row| row.as_ref().and_then(Json::as_object));
        let (in_key, in_new) = (key.unwrap_or(&empty), new.unwrap_or(&empty));
        let names = in_key.keys().chain(in_new.keys().filter(|name| !in_key.contains_key(*name)));
        let columns = names.map(|name| (name.clone(), in_key.contains_key(name)));
        let announced = Announced::untyped(table.id as u32, table.remote.clone(), stored.identity_full, columns);
        let binding = match self.binding.take() {
            Some(binding) if binding.announced == announced => binding,
            _ => Rc::new(Binding { announced, table }),
        };
        let (mut old_bytes, mut new_bytes) = (Vec::new(), Vec::new());
        let change = match (
            key.map(|key| tuple(&binding.announced, key, &mut old_bytes)),
            new.map(|new| tuple(&binding.announced, new, &mut new_bytes)),
        ) {
            (None, Some(new)) => Change::Insert { new },
            (old, Some(new)) => Change::Update { old, new },
            (Some(old), None) => Change::Delete { old },
            (None, None) => return Ok(()),
        };
        self.batch.push(self.binding.insert(binding), self.lsn, change)
    }

    fn statement(&mut self, sql: &str) -> Result {
        let translation = Translator::default().translate(self.subscription, &text::encode(sql))?;
        let mut relations = Relations::default();
        translation.announcements.into_iter().for_each(|announced| relations.announce(announced));
        for message in &translation.messages {
            if let Message::Change { relation, change } = Message::parse(message)?
                && let Fate::Apply(binding) = relations.fate(relation, self.lsn, self.subscription, &mut self.batch)?
            {
                self.batch.push(binding, self.lsn, change)?;
            }
        }
        Ok(())
    }
}

fn tuple<'a>(table: &Announced, row: &Map<String, Json>, buffer: &'a mut Vec<u8>) -> Tuple<'a> {
    let text = |value: &Json| match value {
        Json::Null => None,
        Json::String(value) => Some(text::encode(value).into_owned()),
        Json::Bool(value) => Some(if *value { b"t".to_vec() } else { b"f".to_vec() }),
        number => Some(number.to_string().into_bytes()),
    };
    let texts: Vec<Option<Option<Vec<u8>>>> =
        table.columns.iter().map(|column| row.get(&column.name).map(text)).collect();
    Tuple::build(
        buffer,
        texts.iter().map(|text| {
            text.as_ref().map_or(Value::Unchanged, |text| text.as_deref().map_or(Value::Null, Value::Text))
        }),
    )
}
