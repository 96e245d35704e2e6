//! What the worker's routine check reads on the publisher, without ever waiting for it.
use super::Publisher;
use super::catalog::{self, PUBLISHED, Published};
use crate::catalog::subscription::Subscription;
use crate::error::Result;
use crate::pg::libpq::Connection;
use crate::pg::text::Name;
use crate::row::Row;
use serde::Deserialize;
use std::rc::Rc;
use stream::Lsn;

/// Follows [`PUBLISHED`].
pub const SEQUENCES: &str = include_str!("../../sql/publisher/sequences.sql");

#[derive(Deserialize)]
pub struct Enum {
    pub name: Name,
    pub labels: Vec<String>,
}

/// The publisher's catalog, as of one snapshot.
#[derive(Deserialize)]
pub struct Catalog {
    pub tables: Vec<Published>,
    pub enums: Vec<Enum>,
    pub has_all_publications: bool,
    /// Its server is itself a subscriber.
    pub subscribes: bool,
    /// Where the slot's retained log begins.
    #[serde(with = "crate::catalog::lsn_text")]
    pub restart: Lsn,
    #[serde(with = "crate::catalog::lsn_text")]
    pub flushed: Lsn,
}

pub struct Survey {
    /// For the rare findings that need further questions.
    pub connection: Connection,
    pub catalog: Catalog,
    /// The answer to [`SEQUENCES`], whose failure leaves the rest good.
    pub sequences: Result<Row>,
    /// The tables differ from the known ones, and had done so by this position.
    pub changed_by: Option<Lsn>,
}

const CATALOG: &str = "SELECT json_build_object(
    'tables', ARRAY(SELECT description FROM announced ORDER BY oid),
    'enums', ARRAY(SELECT json_build_object('name', json_build_object('schema', nspname, 'name', typname), 'labels', json_agg(enumlabel ORDER BY enumsortorder))
                   FROM pg_enum JOIN pg_type t ON t.oid = enumtypid JOIN pg_namespace n ON n.oid = typnamespace GROUP BY nspname, typname),
    'has_all_publications', $1::text[] <@ ARRAY(SELECT pubname::text FROM chosen),
    'subscribes', EXISTS (SELECT FROM pg_replication_origin),
    'restart', (SELECT restart_lsn FROM pg_replication_slots WHERE slot_name = $2::name),
    'flushed', CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn() ELSE pg_current_wal_flush_lsn() END)";

pub async fn read_catalog(connection: &mut Connection, subscription: &Subscription) -> Result<Catalog> {
    let sql = format!("{PUBLISHED} {CATALOG}");
    connection.ask(&sql, &[&subscription.publications, &subscription.slot_name]).await?.json()
}

pub async fn take(subscription: Rc<Subscription>, known: Option<Rc<Vec<Published>>>) -> Result<Survey> {
    let mut connection = Publisher::of(&subscription)?.in_background().await?;
    connection.ask("SET lock_timeout = '50ms'", &[]).await?;
    let catalog = read_catalog(&mut connection, &subscription).await?;
    let sequences = connection.ask(&format!("{PUBLISHED}{SEQUENCES}"), &[&subscription.publications]).await;
    let mut changed_by = None;
    if known.is_none_or(|known| *known != catalog.tables) {
        changed_by = Some(catalog::current_position(&mut connection).await?);
    }
    Ok(Survey { connection, catalog, sequences, changed_by })
}
