//! Source transactions that are set aside.
//!
//! A later transaction that changes a row which a parked one changes is parked behind it. So each row's changes stay
//! in source order, and retrying them all, oldest first, leaves exactly what the publisher has.
mod retry;
mod turn;

pub use retry::{note_retry, note_rows_found, retry, tuple};
pub use turn::{behind, earlier_freeing, require_turn};

use super::binding::Binding;
use super::conflict::Stamp;
use super::render;
use super::target::Target;
use crate::catalog::proof::{self, Cause};
use crate::catalog::sources::ONE_TIME_ZONE;
use crate::catalog::subscription::Subscription;
use crate::catalog::tables::TableState;
use crate::error::{Error, Result};
use crate::pg::{role, spi, text, xact};
use crate::row::{record, records};
use serde::{Deserialize, Serialize};
use serde_json::Value as Json;
use std::rc::Rc;
use stream::Lsn;
use stream::route::Route;
use stream::tuple::Change;
use turn::Keys;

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
    subscription: Rc<Subscription>,
    id: i64,
    changes: i64,
}

impl Parking {
    pub fn begin(
        subscription: &Rc<Subscription>,
        lsn: Lsn,
        stamp: Stamp,
        route: &Route,
        error: &Error,
    ) -> Result<Parking> {
        crate::catalog::origins::provide_for_sessions(subscription.key(), route)?;
        let sql = "INSERT INTO receiver.parked_transaction (subscription, lsn, source_time, route, error, public_error)
            VALUES ($1::integer, $2::pg_lsn, $3::bigint, $4, $5, $6) RETURNING id";
        let whole = error.to_string();
        let public = error.without_rows().to_string();
        let id = spi::one(sql, &[&subscription.id, &lsn, &stamp.time, &route.to_string(), &whole, &public])?.value()?;
        Ok(Parking { subscription: Rc::clone(subscription), id, changes: 0 })
    }

    pub fn change(&mut self, binding: &Rc<Binding>, change: Change<'_>) -> Result {
        let table = &binding.announced;
        let is_insert = matches!(change, Change::Insert { .. });
        let stored = Stored {
            op: change.verb().into(),
            table: Some(table.name.to_string()),
            key: (!is_insert).then(|| render::key(table, change.identity())),
            new: change.new_row().map(|new| render::row(table, new)),
            identity_full: table.whole_row,
            ..Stored::default()
        };
        // A table that is being copied has its rows looked up once it is live.
        let found =
            if is_insert || !binding.table.is_live() { None } else { look_up(&self.subscription, binding, change) };
        Keys::of(binding, change)?.hold(self.id, binding.table.id)?;
        self.store(&[&binding.table], &stored, found)
    }

    pub fn truncate(&mut self, bindings: &[Rc<Binding>], restart_identity: bool) -> Result {
        let tables: &[&TableState] = &bindings.iter().map(|binding| &binding.table).collect::<Vec<_>>();
        tables.iter().try_for_each(|table| Keys::of_truncate().hold(self.id, table.id))?;
        let names = crate::row::list(tables, |table| table.remote.to_string());
        let stored = Stored { op: "TRUNCATE".into(), table: Some(names), restart_identity, ..Stored::default() };
        self.store(tables, &stored, None)
    }

    pub fn sql(&mut self, sql: &[u8]) -> Result {
        self.store(&[], &Stored { op: "SQL".into(), sql: Some(text::decode(sql)), ..Stored::default() }, None)
    }

    fn store(&mut self, tables: &[&TableState], change: &Stored, found: Option<Json>) -> Result {
        self.changes += 1;
        let sql =
            "INSERT INTO receiver.parked_change VALUES ($1::bigint, $2::bigint, $3::integer[], $4::jsonb, $5::jsonb)";
        let tables: Vec<i32> = tables.iter().map(|table| table.id).collect();
        spi::execute(sql, &[&self.id, &self.changes, &tables, &serde_json::to_value(change)?, &found])
    }
}

/// The row that a change is about. The key may be the very value that cannot be read here.
fn look_up(subscription: &Subscription, binding: &Rc<Binding>, change: Change<'_>) -> Option<Json> {
    let look = || {
        let mut target = Target::open(subscription, Rc::clone(binding))?;
        let row = role::run_as_owner(target.table().ownership(), || target.peek(change.identity()))?;
        target.close();
        Ok(row)
    };
    xact::subtransaction(|| role::with_settings(&ONE_TIME_ZONE, look)).ok()?
}

record! {
    pub struct Parked { pub id: i64, pub route: String }
}

/// The parked transactions of a subscription, or one of them, oldest first, locked.
pub fn select(subscription: i32, id: Option<i64>) -> Result<Vec<Parked>> {
    let sql = "SELECT id, route FROM receiver.parked_transaction WHERE subscription = $1::integer AND id = coalesce($2::bigint, id) ORDER BY id FOR UPDATE";
    records(spi::query(sql, &[&subscription, &id])?)
}

/// Turns go by ID. A copy or a stash can park what is older than the stream has parked already, and then the later
/// transactions take new IDs.
pub fn restore_order(subscription: i32) -> Result {
    let sql = "SELECT id FROM receiver.parked_transaction WHERE subscription = $1::integer ORDER BY lsn, id";
    let renumber = "WITH new AS (UPDATE receiver.parked_transaction SET id = DEFAULT WHERE id = $1::bigint RETURNING id),
             keys AS (UPDATE receiver.parked_key SET parked = (TABLE new) WHERE parked = $1::bigint AND EXISTS (TABLE new)),
             changes AS (UPDATE receiver.parked_change SET parked = (TABLE new) WHERE parked = $1::bigint AND EXISTS (TABLE new))
        TABLE new";
    let mut highest = 0_i64;
    for row in spi::query(sql, &[&subscription])? {
        let id = row.value()?;
        highest = if id > highest { id } else { spi::one(renumber, &[&id])?.value().unwrap_or(highest) };
    }
    Ok(())
}

/// Drops a transaction whose changes have not been applied.
pub fn give_up(id: i64) -> Result {
    let sql = "SELECT DISTINCT id FROM receiver.parked_change JOIN receiver.table_state ON id = ANY (tables) WHERE parked = $1::bigint";
    for table in spi::column(sql, &[&id])? {
        proof::doubt(table, Cause::Kept, "a parked transaction that changes it was discarded")?;
    }
    discard(id)
}

fn discard(id: i64) -> Result {
    let sql = "WITH keys AS (DELETE FROM receiver.parked_key WHERE parked = $1::bigint),
                    changes AS (DELETE FROM receiver.parked_change WHERE parked = $1::bigint)
        DELETE FROM receiver.parked_transaction WHERE id = $1::bigint";
    spi::execute(sql, &[&id])
}
