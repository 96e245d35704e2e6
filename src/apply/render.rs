//! Rows as people read them. Values are their types' text, but for integers and booleans.
use super::binding::{Announced, remote_type};
use crate::catalog::column_history::Column;
use crate::pg::table::Table;
use crate::pg::values::Values;
use crate::pg::{Oid, codec, text};
use crate::row::list;
use serde_json::Value as Json;
use stream::tuple::{Tuple, Value};

fn json(type_oid: Oid, value: Option<Vec<u8>>) -> Json {
    value.map_or(Json::Null, |bytes| {
        let value = text::decode(&bytes);
        codec::json_scalar(type_oid, &value).unwrap_or(Json::String(value))
    })
}

/// The values that were sent, as text.
fn sent<'a>(
    table: &'a Announced,
    tuple: Tuple<'a>,
    only_key: bool,
) -> impl Iterator<Item = (&'a Column, Option<Vec<u8>>)> {
    table.columns.iter().zip(tuple.values()).filter(move |(column, _)| column.key || !only_key).filter_map(
        |(column, value)| match value {
            Value::Unchanged => None,
            Value::Null => Some((column, None)),
            Value::Text(bytes) => {
                let ours = codec::in_our_time_zone(&remote_type(column), bytes);
                Some((column, Some(ours.unwrap_or_else(|| bytes.to_vec()))))
            }
            Value::Binary(bytes) => {
                let hex = || crate::row::bytea(bytes).into_bytes();
                Some((column, Some(codec::binary_to_text(&remote_type(column), bytes).unwrap_or_else(hex))))
            }
        },
    )
}

/// Each column's text; `None` for one that was not sent.
pub fn texts<'a>(table: &'a Announced, tuple: Tuple<'a>) -> impl Iterator<Item = Option<Option<String>>> {
    let mut sent = sent(table, tuple, false).map(|(_, value)| value.as_deref().map(text::decode));
    tuple.values().map(move |value| if value == Value::Unchanged { None } else { sent.next() })
}

fn object(table: &Announced, tuple: Tuple<'_>, only_key: bool) -> Json {
    sent(table, tuple, only_key)
        .map(|(column, value)| (column.name.clone(), json(column.type_oid.into(), value)))
        .collect()
}

pub fn row(table: &Announced, tuple: Tuple<'_>) -> Json {
    object(table, tuple, false)
}

pub fn key(table: &Announced, tuple: Tuple<'_>) -> Json {
    object(table, tuple, true)
}

/// `(id)=(5)`, as the server writes keys; the whole row if the table has no key.
pub fn key_text(table: &Announced, tuple: Tuple<'_>) -> String {
    let values: Vec<_> = sent(table, tuple, table.columns.iter().any(|column| column.key)).take(16).collect();
    let shown = |(_, value): &(&Column, Option<Vec<u8>>)| {
        value.as_deref().map_or("null".into(), |bytes| text::decode(text::clip(bytes, 64)))
    };
    format!("({})=({})", list(&values, |(column, _)| text::ident(&column.name)), list(&values, shown))
}

pub fn local_row(table: &Table, row: &Values) -> Json {
    let stored =
        table.attributes.iter().enumerate().filter(|(_, attribute)| !attribute.name.is_empty() && !attribute.generated);
    stored.map(|(at, attribute)| (attribute.name.clone(), json(attribute.type_oid, row.text(at)))).collect()
}
