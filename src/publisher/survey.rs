//! What the worker's routine check reads on the publisher, without ever waiting for it.
use super::Publisher;
use super::catalog::{COMPARED, PUBLISHED, Published, REST_VERSION, SCHEMA_VERSION};
use super::position;
use super::sequences::{self, Sequence};
use crate::catalog::subscription::Subscription;
use crate::error::Result;
use crate::pg::libpq::Connection;
use crate::pg::text::Name;
use crate::row::record;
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
    /// It has a fence that may be this subscription's.
    pub has_fence: bool,
    /// Its server is itself a subscriber.
    pub subscribes: bool,
    #[serde(with = "crate::catalog::lsn_text")]
    pub flushed: Lsn,
    /// As [`glance`] gave it, just before.
    #[serde(skip)]
    pub writes: String,
}

record! {
    /// What shows that anything else in a whole database has changed.
    pub struct Whole {
        pub version: String,
        /// Of the logged tables that come by comparison, as far as statistics tell. `None` if there are none.
        pub compared_rows: Option<String>,
    }
}

pub struct Survey {
    /// For the rare findings that need further questions.
    pub connection: Connection,
    pub catalog: Catalog,
    pub whole: Option<Whole>,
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
    'has_fence', EXISTS (SELECT FROM pg_namespace WHERE nspname ~ '^_pg_receiver_fence' AND split_part(obj_description(oid, 'pg_namespace'), ' ', 1) = $2),
    'subscribes', EXISTS (SELECT FROM pg_replication_origin),
    'flushed', CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn() ELSE pg_current_wal_flush_lsn() END)";

/// Moves soon after any catalog has been written to, and costs the same however large they are. A standby counts no writes.
const WRITES: &str = "SELECT CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn()::text
    WHEN NOT current_setting('track_counts')::boolean THEN pg_current_wal_lsn()::text
    ELSE (SELECT sum(pg_stat_get_tuples_inserted(oid) + pg_stat_get_tuples_updated(oid) + pg_stat_get_tuples_deleted(oid))::text FROM pg_class
          WHERE oid < 10000 AND relkind = 'r' AND relname !~ '^pg_(statistic(_ext_data)?|largeobject.*|shdepend)$') END";

/// What a check does in place of reading a large catalog. Returns the count of its writes.
pub async fn glance(subscription: &Subscription) -> Result<String> {
    let mut connection = Publisher::of(subscription)?.in_background().await?;
    super::retention::observe(&mut connection, subscription).await?;
    connection.ask(WRITES, &[]).await?.value()
}

/// Until `finish`, the connection reads under the snapshot of the catalog.
pub async fn begin(subscription: &Subscription) -> Result<(Connection, Catalog)> {
    let mut connection = Publisher::of(subscription)?.in_background().await?;
    let writes = connection
        .ask(&format!("BEGIN; {WRITES}; COMMIT; BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY"), &[])
        .await?
        .value()?;
    let sql = format!("{PUBLISHED} {CATALOG}");
    let catalog = connection.ask(&sql, &[&subscription.publications, &subscription.slot_name]).await?.json()?;
    Ok((connection, Catalog { writes, ..catalog }))
}

/// Those of these tables that are no partitions now. Only with `or_dropped` need they not exist.
pub async fn detached(connection: &mut Connection, partitions: Vec<u32>, or_dropped: bool) -> Result<Vec<u32>> {
    let sql = "SELECT to_jsonb(ARRAY(SELECT id::bigint FROM unnest($1::oid[]) id LEFT JOIN pg_class ON oid = id WHERE coalesce(NOT relispartition, $2::boolean)))";
    if partitions.is_empty() { Ok(partitions) } else { connection.ask(sql, &[&partitions, &or_dropped]).await?.json() }
}

async fn whole(connection: &mut Connection, subscription: &Subscription) -> Result<Whole> {
    let sql = format!(
        "{PUBLISHED}{COMPARED} SELECT concat_ws(' ', ({SCHEMA_VERSION}), ({REST_VERSION})), sum(hashtext(concat_ws(' ', relfilenode,
             pg_stat_get_tuples_inserted(oid), pg_stat_get_tuples_updated(oid), pg_stat_get_tuples_deleted(oid)))) FROM compared"
    );
    connection.ask(&sql, &[&subscription.publications, &true, &subscription.own_publication.is_some()]).await?.read()
}

pub async fn finish(
    subscription: &Subscription,
    mut connection: Connection,
    catalog: Catalog,
    has_changed: bool,
) -> Result<Survey> {
    let whole = if subscription.brings_all() { Some(whole(&mut connection, subscription).await?) } else { None };
    connection.ask("COMMIT", &[]).await?;
    super::retention::observe(&mut connection, subscription).await?;
    let sequences = sequences::needed(&mut connection, &subscription.publications).await;
    let changed_by = if has_changed { Some(position::after_visible_commits(&mut connection).await?) } else { None };
    Ok(Survey { connection, catalog, whole, sequences, changed_by })
}
