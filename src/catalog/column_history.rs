//! The columns that each published table has had, by LSN.
use super::tables::TableState;
use crate::error::Result;
use crate::pg::spi;
use crate::pg::text::Name;
use crate::row::Row;
use serde::{Deserialize, Serialize};
use stream::Lsn;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Column {
    pub name: String,
    /// As DDL writes it; empty until it has been looked up.
    #[serde(rename = "type")]
    pub type_name: String,
    pub type_oid: u32,
    pub typmod: i32,
    /// The type under any domain, for one that is not built in.
    pub base: Option<Name>,
    pub key: bool,
}

impl Column {
    pub fn has_type_of(&self, other: &Column) -> bool {
        (self.type_oid, self.typmod) == (other.type_oid, other.typmod)
    }
}

pub fn same(a: &[Column], b: &[Column]) -> bool {
    a.len() == b.len() && a.iter().zip(b).all(|(a, b)| a.name == b.name && a.key == b.key && a.has_type_of(b))
}

pub fn latest(table: i32) -> Result<Option<Vec<Column>>> {
    spi::one("SELECT columns FROM receiver.shape WHERE table_id = $1::integer ORDER BY id DESC LIMIT 1", &[&table])?
        .json()
}

pub fn ever_had(table: i32, column: &str) -> Result<bool> {
    let sql = "SELECT EXISTS (SELECT FROM receiver.shape WHERE table_id = $1::integer AND columns @> jsonb_build_array(jsonb_build_object('name', $2)))";
    Ok(spi::one(sql, &[&table, &column])?.flag())
}

/// No columns means that the table is gone.
pub fn record(table: &TableState, lsn: Lsn, columns: &[Column]) -> Result {
    let sql = "INSERT INTO receiver.shape (subscription, table_id, lsn, table_name, columns)
        SELECT $1::integer, $2::integer, $3::pg_lsn, $4, $5::jsonb
        WHERE NOT coalesce((SELECT table_name = $4 AND columns = $5::jsonb FROM receiver.shape WHERE table_id = $2::integer ORDER BY id DESC LIMIT 1), false)";
    let columns = serde_json::to_value(columns)?;
    spi::execute(sql, &[&table.subscription, &table.id, &lsn, &table.remote.to_string(), &columns])?;
    if spi::processed() > 0 {
        super::watch::changed();
    }
    Ok(())
}

/// `None` before the first snapshot.
pub fn at(subscription: i32, lsn: Lsn) -> Result<Option<Vec<Row>>> {
    let too_early = "SELECT min(lsn) > $2::pg_lsn FROM receiver.shape WHERE subscription = $1::integer";
    let sql = "SELECT table_name, c->>'name', c->>'type', ordinal, (c->'key')::boolean
        FROM (SELECT DISTINCT ON (table_id) table_name, columns FROM receiver.shape
              WHERE subscription = $1::integer AND lsn <= $2::pg_lsn ORDER BY table_id, lsn DESC, id DESC) s,
             jsonb_array_elements(columns) WITH ORDINALITY e (c, ordinal)
        ORDER BY table_name, ordinal";
    (!spi::one(too_early, &[&subscription, &lsn])?.flag()).then(|| spi::query(sql, &[&subscription, &lsn])).transpose()
}
