//! Turns the statements of a raw stream into the changes that pgoutput would have sent. No SQL of the publisher's is
//! ever run, and batching, conflicts and parking work as for any other stream.
use super::binding::Announced;
use super::locate::locate;
use crate::catalog::subscription::Subscription;
use crate::catalog::tables;
use crate::error::{Error, Kind, Result};
use crate::pg::parser::{self, Cell, Statement};
use crate::pg::table::Table;
use crate::pg::text::{self, Name};
use crate::sqlstate;
use std::collections::HashMap;
use stream::message::Message;
use stream::tuple::{Change, Tuple, Value};

#[derive(Default)]
pub struct Translator {
    /// Each table has the columns that its statements have named so far.
    tables: HashMap<Name, Announced>,
}

/// One statement's worth.
pub struct Translation {
    pub announcements: Vec<Announced>,
    pub messages: Vec<Vec<u8>>,
}

impl Translator {
    /// After a roll-back, every table has to be announced again.
    pub fn forget(&mut self) {
        self.tables.values_mut().for_each(|table| table.columns.clear())
    }

    pub fn translate(&mut self, subscription: &Subscription, sql: &[u8]) -> Result<Translation> {
        let statement = parser::parse(sql).ok_or_else(|| refusal(sql))?;
        let mut out = Translation { announcements: Vec::new(), messages: Vec::new() };
        let mut old = Vec::new();
        let mut new = Vec::new();
        match statement {
            Statement::Insert { table, rows } => {
                for mut row in rows {
                    if row.first().is_some_and(|(column, _)| column.is_empty()) {
                        name_by_position(subscription, &table, &mut row)?;
                    }
                    let table = self.shape(&table, &row, None, &mut out);
                    out.messages.push(message(table, Change::Insert { new: tuple(table, &row, &mut new) }));
                }
            }
            Statement::Update { table, set, key } => {
                let table = self.shape(&table, &set, Some(&key), &mut out);
                out.messages.push(message(
                    table,
                    Change::Update { old: Some(tuple(table, &key, &mut old)), new: tuple(table, &set, &mut new) },
                ));
            }
            Statement::Delete { table, key } => {
                let table = self.shape(&table, &[], Some(&key), &mut out);
                out.messages.push(message(table, Change::Delete { old: tuple(table, &key, &mut old) }));
            }
            Statement::Truncate { tables, restart_identity } => {
                let relations = tables.iter().map(|table| self.shape(table, &[], None, &mut out).id).collect();
                out.messages.push(Message::Truncate { relations, restart_identity }.to_bytes());
            }
        }
        Ok(out)
    }

    /// Announces the table again if the statement names a new column or searches by other ones.
    fn shape(&mut self, name: &Name, values: &[Cell], key: Option<&[Cell]>, out: &mut Translation) -> &Announced {
        let id = self.tables.len() as u32 + 1;
        let table = self
            .tables
            .entry(name.clone())
            .or_insert_with(|| Announced::untyped(id, name.clone(), false, std::iter::empty()));
        let is_key = |name: &str| key.map(|key| key.iter().any(|(column, _)| column == name));
        let named = || values.iter().chain(key.unwrap_or_default()).map(|(column, _)| column);
        let is_known = |name: &String| table.columns.iter().any(|column| column.name == *name);
        if table.columns.is_empty()
            || !named().all(is_known)
            || table.columns.iter().any(|column| is_key(&column.name).is_some_and(|key| key != column.key))
        {
            // Only an INSERT names every column, so only it shows that one has been dropped.
            let is_insert = key.is_none() && !values.is_empty();
            let kept = if is_insert { &[] } else { &table.columns[..] };
            let kept = kept.iter().map(|column| &column.name);
            let mut columns = Vec::<(String, bool)>::new();
            for name in kept.chain(named()) {
                if columns.iter().all(|(seen, _)| seen != name) {
                    columns.push((name.clone(), is_key(name).unwrap_or(false)));
                }
            }
            *table = Announced::untyped(table.id, name.clone(), false, columns.into_iter());
            out.announcements.push(table.clone());
        }
        table
    }
}

fn tuple<'a>(table: &Announced, cells: &[Cell], buffer: &'a mut Vec<u8>) -> Tuple<'a> {
    let value = |name: &str| match cells.iter().find(|(column, _)| column == name) {
        None => Value::Unchanged,
        Some((_, None)) => Value::Null,
        Some((_, Some(text))) => Value::Text(text),
    };
    Tuple::build(buffer, table.columns.iter().map(|column| value(&column.name)))
}

fn message(table: &Announced, change: Change<'_>) -> Vec<u8> {
    Message::Change { relation: table.id, change }.to_bytes()
}

/// For an INSERT with no column list.
fn name_by_position(subscription: &Subscription, name: &Name, row: &mut [Cell]) -> Result {
    let table = Table::open(locate(subscription, &tables::local_name(subscription.id, name)?)?);
    let mut names = table.attributes.iter().map(|attribute| attribute.name.clone()).filter(|name| !name.is_empty());
    let named = row.iter_mut().try_for_each(|(column, _)| names.next().map(|name| *column = name));
    table.close();
    named.ok_or_else(|| {
        Error::coded(
            Kind::Local,
            sqlstate::SYNTAX_ERROR,
            format!("an INSERT has more values than table {name} has columns"),
        )
    })
}

fn refusal(sql: &[u8]) -> Error {
    let message = "a raw stream may hold only one INSERT, UPDATE, DELETE or TRUNCATE of constants a message";
    let hint = match text::decode(sql).contains("has no replica identity") && sql.starts_with(b"DO ") {
        true => {
            "A table has no replica identity on the publisher. Give it one. Then, to lose all this transaction's changes, call receiver.skip."
        }
        false => "Check the slot's output plugin, or drop this transaction with receiver.skip.",
    };
    Error::coded(Kind::Local, sqlstate::SYNTAX_ERROR, message).hint(hint)
}
