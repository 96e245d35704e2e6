//! The stored state of a subscription's move. `plan::handover` has its transitions.
use super::subscription::Subscription;
use super::{owners, watch};
use crate::error::Result;
use crate::pg::{spi, table};
use crate::row::Json;
use plan::handover::State;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use stream::Lsn;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Move {
    pub subscription: i32,
    pub state: State,
    /// Tells its fences from those of any other subscription, and of any copy of this database.
    pub label: String,
    node: String,
    #[serde(with = "super::lsn_text")]
    pub lsn: Lsn,
    pub has_way_back: bool,
    #[serde(with = "super::lsn_text")]
    pub way_back_from: Lsn,
    pub is_proven: bool,
}

/// The columns that are too large to read with the others.
#[derive(Clone, Copy)]
pub enum Part {
    Preparation,
    Apart,
    Marks,
}

impl Part {
    fn column(self) -> &'static str {
        match self {
            Part::Preparation => "preparation",
            Part::Apart => "apart",
            Part::Marks => "marks",
        }
    }
}

/// Until the transaction ends. False if another has it, unless this `waits`.
pub fn lock(subscription: i32, waits: bool) -> Result<bool> {
    let moves = spi::one("SELECT 'receiver.move'::regclass::oid", &[])?.value()?;
    Ok(table::lock_numbered(moves, subscription as u32, waits))
}

impl Move {
    pub fn of(subscription: &Subscription) -> Result<Move> {
        let sql = "SELECT to_jsonb(m) FROM (SELECT subscription, state, label, node, lsn, has_way_back, way_back_from, is_proven
            FROM receiver.move WHERE subscription = $1::integer) m";
        let stored: Option<Move> = crate::row::first(spi::latest(sql, &[&subscription.id])?).json()?;
        // A restored dump would otherwise lower the fence that its original has raised since.
        Ok(stored.filter(|stored| stored.state != State::Prepared || stored.is_of_this_database()).unwrap_or_else(
            || {
                let node = owners::node();
                let label = format!("{} {} {node}", subscription.slot_name, subscription.created_micros);
                Move { subscription: subscription.id, label, node, ..Move::default() }
            },
        ))
    }

    pub fn is_of_this_database(&self) -> bool {
        self.node == owners::node()
    }

    /// Whether the publisher is the one that takes writes, and this side may follow it.
    pub fn is_following(&self) -> bool {
        matches!(self.state, State::Following | State::Prepared)
    }

    pub fn store(&self) -> Result {
        if self.state == State::Following {
            return spi::execute("DELETE FROM receiver.move WHERE subscription = $1::integer", &[&self.subscription]);
        }
        if self.state == State::Returning {
            watch::changed();
        }
        let sql = "INSERT INTO receiver.move SELECT * FROM jsonb_populate_record(NULL::receiver.move, $1::jsonb)
            ON CONFLICT (subscription) DO UPDATE SET (state, label, node, lsn, has_way_back, way_back_from, is_proven) = (
                excluded.state, excluded.label, excluded.node, excluded.lsn, excluded.has_way_back, excluded.way_back_from, excluded.is_proven)";
        spi::execute(sql, &[&serde_json::to_value(self)?])
    }

    pub fn part<T: DeserializeOwned>(&self, part: Part) -> Result<Option<T>> {
        let sql =
            format!("SELECT {} FROM receiver.move WHERE (subscription, label) = ($1::integer, $2)", part.column());
        Ok(crate::row::first(spi::dynamic(&sql, &[&self.subscription, &self.label])?).value::<Json<_>>()?.0)
    }

    /// The move has been stored.
    pub fn set_part(&self, part: Part, value: &impl Serialize) -> Result {
        let sql = format!("UPDATE receiver.move SET {} = $2::jsonb WHERE subscription = $1::integer", part.column());
        spi::dynamic(&sql, &[&self.subscription, &serde_json::to_string(value)?]).map(drop)
    }
}

/// It waits for no call.
pub fn set_trouble(subscription: i32, trouble: Option<&str>) -> Result {
    let sql = "UPDATE receiver.move SET trouble = $2 WHERE subscription IN (
        SELECT subscription FROM receiver.move WHERE subscription = $1::integer AND trouble IS DISTINCT FROM $2 FOR UPDATE SKIP LOCKED)";
    spi::execute(sql, &[&subscription, &trouble])
}
