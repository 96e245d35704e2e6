//! The SQL that the output plugin writes: one statement a change, right as it stands in any session.
use crate::error::{Error, Result};
use crate::pg::plugin::{Column, Event, Field, Table, Writer};
use crate::pg::text::{ident, literal};
use crate::row::list;
use crate::settings;
use pgrx::pg_sys as sys;

#[derive(Clone, Copy, Default)]
pub struct Options {
    include_transaction: bool,
    binary: bool,
}

impl Writer for Options {
    const FORMATS: &[(&str, &str)] = settings::VALUE_FORMATS.split_at(6).0;

    fn is_binary(self) -> bool {
        self.binary
    }

    fn statement(self, event: Event<'_>) -> Option<String> {
        match event {
            Event::Begin => self.include_transaction.then(|| "BEGIN;".into()),
            Event::Commit => self.include_transaction.then(|| "COMMIT;".into()),
            Event::Insert(table, row) => Some(insert(table, row)),
            Event::Update(table, old, new) => update(table, old, new),
            Event::Delete(table, old) => Some(delete(table, old)),
            Event::Truncate { tables: [], .. } => None,
            Event::Truncate { tables, restart_identity, cascade } => Some(truncate(tables, restart_identity, cascade)),
        }
    }

    fn with_options(given: &[(String, Option<String>)]) -> Result<Options> {
        let mut options = Options::default();
        for (name, value) in given {
            match (name.as_str(), value.as_deref().map(str::to_lowercase).as_deref()) {
                ("include_transaction", None | Some("on" | "true" | "t" | "yes" | "y" | "1")) => {
                    options.include_transaction = true
                }
                ("include_transaction", Some("off" | "false" | "f" | "no" | "n" | "0")) => {
                    options.include_transaction = false
                }
                ("output_format", Some(format @ ("textual" | "binary"))) => options.binary = format == "binary",
                (_, value) => {
                    return Err(Error::argument(
                        format!("invalid plugin option \"{name}\" = \"{}\"", value.unwrap_or_default()),
                        "The options are include_transaction (on or off) and output_format (textual or binary).",
                    ));
                }
            }
        }
        Ok(options)
    }
}

/// The columns of `row` that have a value, with their positions.
fn sent<'a>(table: &'a Table, row: &'a [Field]) -> impl Iterator<Item = (usize, &'a Column, &'a Field)> {
    let all = table.columns.iter().zip(row).enumerate();
    all.filter_map(|(at, (column, field))| Some((at, column.as_ref()?, field)))
        .filter(|(_, _, field)| **field != Field::Unchanged)
}

/// As `sent`, for the columns that a statement can give a value.
fn written<'a>(table: &'a Table, row: &'a [Field]) -> impl Iterator<Item = (usize, &'a Column, &'a Field)> {
    sent(table, row).filter(|(_, column, _)| !column.generated)
}

fn constant(column: &Column, field: &Field) -> String {
    let Field::Text(text) = field else { return "null".into() };
    let is_digits = text.trim_start_matches('-').starts_with(|first: char| first.is_ascii_digit());
    match column.base_type {
        sys::BOOLOID => (text == "t").to_string(),
        sys::INT2OID | sys::INT4OID | sys::INT8OID | sys::OIDOID => text.clone(),
        sys::NUMERICOID | sys::FLOAT8OID if is_digits && text != "-0" => text.clone(),
        // A bare 0.1 is compared with a real as a double, and is not equal to it.
        sys::FLOAT4OID if is_digits && text != "-0" && !column.in_key => text.clone(),
        sys::BITOID | sys::VARBITOID => format!("B{}", literal(text)),
        _ => string(text),
    }
}

fn string(text: &str) -> String {
    if text.contains('\\') { format!("E{}", literal(&text.replace('\\', "\\\\"))) } else { literal(text) }
}

fn insert(table: &Table, row: &[Field]) -> String {
    if written(table, row).next().is_none() {
        return format!("INSERT INTO {} DEFAULT VALUES;", table.name);
    }
    let names = list(written(table, row), |(_, column, _)| ident(&column.name));
    let values = list(written(table, row), |(_, column, field)| constant(column, field));
    let overriding =
        if sent(table, row).any(|(_, column, _)| column.always_identity) { " OVERRIDING SYSTEM VALUE" } else { "" };
    format!("INSERT INTO {} ({names}){overriding} VALUES ({values});", table.name)
}

/// `None` if no column could be set, and so none has changed.
fn update(table: &Table, old: Option<&[Field]>, new: &[Field]) -> Option<String> {
    let Some(filter) = filter(table, old.unwrap_or(new)) else { return Some(refusal(table, "UPDATE")) };
    // UPDATE cannot set a GENERATED ALWAYS column, so one that is known to be unchanged is left out.
    let needed = |&(at, column, field): &(usize, &Column, &Field)| {
        !(column.always_identity && column.in_key && old.is_none_or(|old| old[at] == *field))
    };
    let assign =
        |(_, column, field): (usize, &Column, &Field)| format!("{} = {}", ident(&column.name), constant(column, field));
    let assignments = match list(written(table, new).filter(needed), assign) {
        none if none.is_empty() => {
            list(written(table, old.unwrap_or(new)).filter(|(_, column, _)| column.in_key), assign)
        }
        some => some,
    };
    (!assignments.is_empty()).then(|| format!("UPDATE {} SET {assignments} WHERE {filter};", target(table)))
}

fn delete(table: &Table, old: Option<&[Field]>) -> String {
    match old.and_then(|old| filter(table, old)) {
        Some(filter) => format!("DELETE FROM {} WHERE {filter};", target(table)),
        None => refusal(table, "DELETE"),
    }
}

fn truncate(tables: &[Table], restart_identity: bool, cascade: bool) -> String {
    let restart = if restart_identity { " RESTART IDENTITY" } else { "" };
    let cascade = if cascade { " CASCADE" } else { "" };
    format!("TRUNCATE {}{restart}{cascade};", list(tables, target))
}

fn target(table: &Table) -> String {
    if table.has_children { format!("ONLY {}", table.name) } else { table.name.to_string() }
}

fn filter(table: &Table, identity: &[Field]) -> Option<String> {
    let test = |(_, column, field): (usize, &Column, &Field)| match field {
        Field::Text(text) if !column.has_equality => format!("{}::text = {}", ident(&column.name), string(text)),
        Field::Text(_) => format!("{} = {}", ident(&column.name), constant(column, field)),
        _ => format!("{} IS NULL", ident(&column.name)),
    };
    let tests = sent(table, identity)
        .filter(|(_, column, _)| column.in_key)
        .map(test)
        .reduce(|all, one| all + " AND " + &one)?;
    Some(if table.may_repeat {
        format!("ctid = (SELECT ctid FROM {} WHERE {tests} LIMIT 1)", target(table))
    } else {
        tests
    })
}

/// A statement that fails wherever it is run. An error here instead would jam the slot for good.
fn refusal(table: &Table, verb: &str) -> String {
    let message = format!("{verb} on {} cannot be replicated: the table has no replica identity", table.name);
    format!("DO {};", string(&format!("BEGIN RAISE EXCEPTION USING MESSAGE = {}; END", string(&message))))
}
