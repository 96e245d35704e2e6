//! Stops at a value that a narrower type here would round or cut, as the server's input functions do without a word.
use super::binding::remote_type;
use super::target::as_text;
use crate::catalog::column_history::Column;
use crate::catalog::tables::TableState;
use crate::error::{Error, Kind, Result};
use crate::pg::Oid;
use crate::pg::codec::{self, RemoteType};
use crate::pg::rounding::Rounding;
use crate::pg::text::{Name, ident};
use crate::sqlstate;
use stream::tuple::Value;

pub struct Narrowing {
    rounding: Rounding,
    remote: RemoteType,
    table: Name,
    column: String,
    local_type: (Oid, i32),
}

impl Narrowing {
    /// `None` if the local type keeps every value that it takes. A mapping's expression is assigned as in SQL.
    pub fn of(table: &TableState, column: &Column, type_oid: Oid, typmod: i32) -> Option<Narrowing> {
        if table.mapping.columns.contains_key(&column.name) {
            return None;
        }
        let remote = remote_type(column);
        let rounding = Rounding::of(type_oid, typmod, &remote, column.typmod)?;
        Some(Narrowing {
            rounding,
            remote,
            table: table.local.clone(),
            column: column.name.clone(),
            local_type: (type_oid, typmod),
        })
    }

    pub fn keeps(&self, value: Value<'_>) -> Result<bool> {
        let text = match value {
            Value::Null | Value::Unchanged => return Ok(true),
            Value::Text(bytes) => bytes,
            Value::Binary(bytes) => &as_text(&self.remote, bytes)?,
        };
        Ok(self.rounding.keeps(codec::in_our_time_zone(&self.remote, text).as_deref().unwrap_or(text)))
    }

    pub fn require_kept(&self, value: Value<'_>) -> Result {
        if self.keeps(value)? {
            return Ok(());
        }
        let column = ident(&self.column);
        let local_type = codec::type_name(self.local_type.0, self.local_type.1);
        let message =
            format!("column {column} of table {} is {local_type} here, which would round or cut a value", self.table);
        let columns = serde_json::json!({ &self.column: format!("{column}::{local_type}") });
        Err(Error::coded(Kind::Local, sqlstate::DATA_EXCEPTION, message).hint(format!(
            "Widen column {column} of table {}. To round on purpose, give it an expression, with receiver.map_table(..., columns => '{columns}').",
            self.table
        )))
    }
}
