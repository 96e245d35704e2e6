//! How far the start of a subscription has come, and on which server.
use crate::error::{Error, Result};
use crate::pg::spi;
use crate::row::{Field, Json, record};
use stream::Lsn;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// The slot did not exist, so if it does now, it is ours.
    CreatingSlot,
    Copying,
    Streaming,
}

impl Stage {
    fn name(self) -> &'static str {
        match self {
            Stage::CreatingSlot => "creating_slot",
            Stage::Copying => "copying",
            Stage::Streaming => "streaming",
        }
    }
}

impl Field for Stage {
    fn read(text: Option<String>) -> Result<Stage> {
        let all = [Stage::CreatingSlot, Stage::Copying, Stage::Streaming];
        all.into_iter()
            .find(|stage| Some(stage.name()) == text.as_deref())
            .ok_or_else(|| Error::protocol("an unknown stage"))
    }
}

record! {
    pub struct Progress { pub stage: Stage, pub system_identifier: String, pub timeline: u32, pub resting_lsn: Lsn,
        /// It was started when it came to rest.
        pub was_started: bool,
        /// Those that the stream was last asked for.
        pub publications: Json<Option<Vec<String>>>,
        /// The publisher's position when `alter` named others.
        pub changeover_lsn: Lsn,
        /// The stream goes on from here, if that is later than its position.
        pub fenced_until: Lsn,
    }
}

/// `None` until the publisher has been touched.
pub fn load(subscription: i32) -> Result<Option<Progress>> {
    let sql =
        "SELECT stage, system_identifier, timeline, resting_lsn, was_started, to_jsonb(publications), changeover_lsn, fenced_until
        FROM receiver.progress WHERE subscription = $1::integer";
    spi::one(sql, &[&subscription])?.found()
}

pub fn store(subscription: i32, stage: Stage, system_identifier: &str, timeline: u32) -> Result {
    let sql = "INSERT INTO receiver.progress VALUES ($1::integer, $2, $3, $4::bigint)
        ON CONFLICT (subscription) DO UPDATE SET stage = $2, system_identifier = $3, timeline = $4::bigint, resting_lsn = NULL,
            early_slot = CASE $2 WHEN 'copying' THEN progress.early_slot END,
            fenced_until = CASE WHEN $2 <> 'creating_slot' THEN progress.fenced_until END";
    spi::execute(sql, &[&subscription, &stage.name(), &system_identifier, &timeline])
}

/// The tables' memberships are now those of these publications.
pub fn set_publications(subscription: i32, publications: &Vec<String>) -> Result {
    let sql = "UPDATE receiver.progress SET publications = $2::text[], changeover_lsn = NULL WHERE subscription = $1::integer";
    spi::execute(sql, &[&subscription, publications])
}

/// For a slot that the user's call has made. `tables` are the published ones just before that.
pub fn note_early_slot(subscription: i32, tables: &impl serde::Serialize) -> Result {
    let sql = "UPDATE receiver.progress SET early_slot = jsonb_build_object('node', $2, 'tables', $3::jsonb) WHERE subscription = $1::integer";
    spi::execute(sql, &[&subscription, &super::owners::node(), &serde_json::to_value(tables)?])
}

/// Whether such a slot has never been streamed from, and was made in this very database rather than one that it is a copy of.
pub fn has_unused_slot(subscription: i32) -> Result<bool> {
    let sql = "SELECT early_slot->>'node' = $2 FROM receiver.progress WHERE subscription = $1::integer";
    Ok(spi::one(sql, &[&subscription, &super::owners::node()])?.flag())
}

/// Those of [`note_early_slot`], until the stream begins.
pub fn tables_at_slot<T: serde::de::DeserializeOwned>(subscription: i32) -> Result<Vec<T>> {
    spi::documents(
        "SELECT jsonb_array_elements(early_slot->'tables') FROM receiver.progress WHERE subscription = $1::integer",
        &[&subscription],
    )
}

pub fn set_changeover(subscription: i32, lsn: Option<Lsn>) -> Result {
    let sql = "UPDATE receiver.progress SET changeover_lsn = $2::pg_lsn WHERE subscription = $1::integer";
    spi::execute(sql, &[&subscription, &lsn])
}

pub fn set_fenced_until(subscription: i32, lsn: Lsn) -> Result {
    let sql = "UPDATE receiver.progress SET fenced_until = $2::pg_lsn WHERE subscription = $1::integer AND coalesce(fenced_until < $2::pg_lsn, true)";
    spi::execute(sql, &[&subscription, &lsn])
}

pub fn rest_at(subscription: i32, lsn: Lsn) -> Result {
    let sql = "UPDATE receiver.progress SET resting_lsn = $2::pg_lsn, was_started = is_started
        FROM (SELECT EXISTS (SELECT FROM receiver.started WHERE subscription = $1::integer)) now (is_started)
        WHERE subscription = $1::integer AND (resting_lsn, was_started) IS DISTINCT FROM ($2::pg_lsn, is_started)";
    spi::execute(sql, &[&subscription, &lsn])
}

/// The position of a subscription that starts wherever its slot stands, until that is known. It tells that case from
/// one whose origins are lost.
pub const UNKNOWN: Lsn = Lsn(1);

/// A stored position as the stream takes it. `None` leaves the start to the slot.
pub fn to_start_from(position: Lsn) -> Option<Lsn> {
    (position > UNKNOWN).then_some(position)
}
