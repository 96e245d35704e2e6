//! What the worker's routine check reads on the publisher, without ever waiting for it.
use super::Publisher;
use super::catalog::{PUBLISHED, Published};
use super::position;
use super::sequences::{self, Sequence};
use crate::catalog::subscription::Subscription;
use crate::error::Result;
use crate::pg::libpq::Connection;
use crate::pg::text::Name;
use serde::Deserialize;
use stream::Lsn;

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
    /// Moves whenever a type, a sequence or a function is altered.
    pub others: Option<String>,
    pub has_all_publications: bool,
    /// A switchover of this subscription has put up its triggers.
    pub has_fence: bool,
    /// Its server is itself a subscriber.
    pub subscribes: bool,
    #[serde(with = "crate::catalog::lsn_text")]
    pub flushed: Lsn,
}

pub struct Survey {
    /// For the rare findings that need further questions.
    pub connection: Connection,
    pub catalog: Catalog,
    /// A failure to read them leaves the rest good.
    pub sequences: Result<Vec<Sequence>>,
    /// The catalog differs from the known one, and had done so by this position.
    pub changed_by: Option<Lsn>,
}

const CATALOG: &str = "SELECT json_build_object(
    'tables', ARRAY(SELECT description FROM announced ORDER BY oid),
    'enums', ARRAY(SELECT json_build_object('name', json_build_object('schema', nspname, 'name', typname), 'labels', json_agg(enumlabel ORDER BY enumsortorder))
                   FROM pg_enum JOIN pg_type t ON t.oid = enumtypid JOIN pg_namespace n ON n.oid = typnamespace GROUP BY nspname, typname),
    'others', (SELECT sum(version)::text FROM (
        SELECT xmin::text::bigint FROM pg_type WHERE oid >= 16384 AND typtype IN ('e', 'd', 'r')
        UNION ALL SELECT hashtext(oid || nspname) FROM pg_namespace WHERE nspname !~ '^(pg_|_pg_receiver_fence)'
        UNION ALL SELECT xmin::text::bigint FROM pg_enum
        UNION ALL SELECT oid::bigint FROM pg_constraint WHERE contypid <> 0
        UNION ALL SELECT xmin::text::bigint FROM pg_proc WHERE oid >= 16384
        UNION ALL SELECT hashtext(relnamespace || relname) + coalesce((SELECT xmin::text::bigint FROM pg_sequence WHERE seqrelid = c.oid),
                                                                      (SELECT sum(xmin::text::bigint) FROM pg_attribute WHERE attrelid = c.oid))
        FROM pg_class c WHERE relkind IN ('S', 'c') AND relpersistence <> 't') entry (version)),
    'has_all_publications', $1::text[] <@ ARRAY(SELECT pubname::text FROM chosen),
    'has_fence', coalesce(obj_description(to_regnamespace('_pg_receiver_fence'), 'pg_namespace') = $2, false),
    'subscribes', EXISTS (SELECT FROM pg_replication_origin),
    'flushed', CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn() ELSE pg_current_wal_flush_lsn() END)";

/// Until `finish`, the connection reads under the snapshot of the catalog.
pub async fn begin(subscription: &Subscription) -> Result<(Connection, Catalog)> {
    let mut connection = Publisher::of(subscription)?.in_background().await?;
    connection.ask("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY", &[]).await?;
    let sql = format!("{PUBLISHED} {CATALOG}");
    let catalog = connection.ask(&sql, &[&subscription.publications, &subscription.slot_name]).await?.json()?;
    Ok((connection, catalog))
}

/// Those of these tables that exist and are no partitions.
pub async fn detached(connection: &mut Connection, partitions: Vec<u32>) -> Result<Vec<u32>> {
    let sql =
        "SELECT to_jsonb(ARRAY(SELECT oid::bigint FROM pg_class WHERE oid = ANY ($1::oid[]) AND NOT relispartition))";
    if partitions.is_empty() { Ok(partitions) } else { connection.ask(sql, &[&partitions]).await?.json() }
}

pub async fn finish(
    subscription: &Subscription,
    mut connection: Connection,
    catalog: Catalog,
    has_changed: bool,
) -> Result<Survey> {
    connection.ask("COMMIT", &[]).await?;
    super::retention::observe(&mut connection, subscription).await?;
    let sequences = sequences::needed(&mut connection, &subscription.publications).await;
    let changed_by = if has_changed { Some(position::after_visible_commits(&mut connection).await?) } else { None };
    Ok(Survey { connection, catalog, sequences, changed_by })
}
