//! What has been approved, masked or withheld, for each table of a subscription that has a mask.
use super::subscription::Subscription;
use crate::error::Result;
use crate::pg::spi;
use crate::row::{Json, record, records};
use plan::review::{Given, Relation, Review};
use std::collections::HashMap;

record! { struct Stored { oid: u32, review: Json<Review> } }

pub fn all(subscription: i32) -> Result<HashMap<u32, Review>> {
    let sql = "SELECT remote_oid, review FROM receiver.review WHERE subscription = $1::integer";
    Ok(records::<Stored>(spi::query(sql, &[&subscription])?)?.into_iter().map(|row| (row.oid, row.review.0)).collect())
}

pub fn of(subscription: i32, table: u32) -> Result<Option<Review>> {
    let sql = "SELECT review FROM receiver.review WHERE (subscription, remote_oid) = ($1::integer, $2::bigint)";
    spi::one(sql, &[&subscription, &table])?.json()
}

/// Whether the rows of the publisher's table with this OID may come.
pub fn admits(subscription: &Subscription, table: u32) -> Result<bool> {
    Ok(!subscription.has_mask || of(subscription.id, table)?.is_some_and(|review| review.is_approved))
}

/// Until the transaction ends, nobody else revises the subscription's reviews.
pub fn lock(subscription: i32) -> Result {
    spi::query("SELECT FROM receiver.subscription WHERE id = $1::integer FOR NO KEY UPDATE", &[&subscription]).map(drop)
}

/// With `needs_copy`, the table is copied again if it has come already.
pub fn store(subscription: i32, table: u32, review: &Review, needs_copy: bool) -> Result {
    let sql = "INSERT INTO receiver.review AS r SELECT $1::integer, $2::bigint, j #>> '{names,-1,0}', j #>> '{names,-1,1}', j, $4::boolean AND EXISTS (
            SELECT FROM receiver.table_state WHERE (subscription, remote_oid) = ($1::integer, $2::bigint) AND state NOT IN ('waiting', 'unpublished'))
        FROM CAST($3 AS jsonb) j ON CONFLICT (subscription, remote_oid) DO UPDATE SET (remote_schema, remote_name, review, needs_copy)
            = (excluded.remote_schema, excluded.remote_name, excluded.review, r.needs_copy OR excluded.needs_copy)";
    spi::execute(sql, &[&subscription, &table, &serde_json::to_value(review)?, &needs_copy])
}

/// For tables that the publisher has dropped. The stream may still have their changes, and a mapped one may get an heir.
pub fn forget(subscription: i32, gone: &Vec<u32>) -> Result {
    let statements = [
        "DELETE FROM receiver.review r WHERE subscription = $1::integer AND remote_oid = ANY ($2::bigint[]) AND review->'has_heirs' = 'false'
            AND NOT EXISTS (SELECT FROM receiver.table_state t WHERE (t.subscription, t.remote_oid) = (r.subscription, r.remote_oid) AND state <> 'unpublished')",
        "UPDATE receiver.review SET review = review || '{\"comes\": false}'
            WHERE subscription = $1::integer AND remote_oid = ANY ($2::bigint[]) AND review->'comes' = 'true'",
    ];
    statements.into_iter().try_for_each(|sql| spi::execute(sql, &[&subscription, gone]))
}

/// The OIDs of the tables whose rows here are outdated. The caller sees to them.
pub fn take_outdated(subscription: i32) -> Result<Vec<u32>> {
    let sql = "UPDATE receiver.review SET needs_copy = false WHERE subscription = $1::integer AND needs_copy RETURNING remote_oid";
    spi::column(sql, &[&subscription])
}

/// A table that has been renamed has its mapping under the name that the stream last knew it by.
pub fn given(subscription: i32, relations: &[Relation]) -> Result<HashMap<u32, Given>> {
    let sql = "SELECT oid, jsonb_build_object('columns', coalesce(s.columns, '{}') || coalesce(m.columns, '{}'), 'has_own_mapping', m.columns IS NOT NULL)
        FROM unnest($2::bigint[], $3::text[], $4::text[]) r (oid, schema, name)
        LEFT JOIN receiver.schema_map s ON (s.subscription, s.remote_schema) = ($1::integer, schema)
        LEFT JOIN LATERAL (
            SELECT columns FROM (SELECT 1, remote_schema, remote_name FROM receiver.table_state WHERE (subscription, remote_oid) = ($1::integer, r.oid)
                                 UNION ALL SELECT 2, schema, name) known (place, remote_schema, remote_name)
            JOIN receiver.table_map USING (remote_schema, remote_name) WHERE subscription = $1::integer ORDER BY place LIMIT 1) m ON true
        WHERE coalesce(s.columns, m.columns) IS NOT NULL";
    record! { struct Row { oid: u32, given: Json<Given> } }
    let oids = Vec::from_iter(relations.iter().map(|relation| relation.oid));
    let (schemas, names): (Vec<&String>, Vec<&String>) =
        relations.iter().map(|relation| (&relation.schema, &relation.name)).unzip();
    let rows: Vec<Row> = records(spi::query(sql, &[&subscription, &oids, &schemas, &names])?)?;
    Ok(rows.into_iter().map(|row| (row.oid, row.given.0)).collect())
}

record! { pub struct Withheld { pub table: String, pub column: Option<String> } }

pub fn withheld(subscription: &Subscription) -> Result<Vec<Withheld>> {
    let sql = "SELECT table_name, quote_ident(column_name) FROM receiver.withheld WHERE subscription = $1";
    records(spi::latest(sql, &[&subscription.name])?)
}

/// Statistics, conflicts and parked changes keep values that a table no longer has.
pub fn forget_old_values(table: &super::tables::TableState) -> Result {
    let id = table.id;
    let name = table.local.quoted();
    let sql = "WITH RECURSIVE above (oid) AS (SELECT $1::regclass::oid UNION SELECT inhparent FROM above JOIN pg_inherits ON inhrelid = above.oid),
            family AS (TABLE above UNION SELECT relid FROM pg_partition_tree($1::regclass)),
            extended AS (UPDATE pg_statistic_ext_data SET stxdmcv = NULL, stxdexpr = NULL
                         WHERE stxoid IN (SELECT oid FROM pg_statistic_ext WHERE stxrelid IN (TABLE family)))
        DELETE FROM pg_statistic WHERE starelid = ANY (ARRAY(TABLE family UNION SELECT indexrelid FROM pg_index WHERE indrelid IN (TABLE family)))";
    spi::execute(sql, &[&name])?;
    let sql = "UPDATE receiver.conflict_log SET local_row = NULL, remote_row = NULL WHERE subscription = $1::integer AND table_name = $2";
    spi::execute(sql, &[&table.subscription, &table.local.to_string()])?;
    let sql = "WITH outdated AS (
            UPDATE receiver.parked_change SET change = change - 'key' - 'new', found = NULL FROM receiver.parked_transaction
            WHERE id = parked AND tables = ARRAY[$1::integer] AND lsn < $2::pg_lsn RETURNING parked)
        UPDATE receiver.parked_transaction SET error = public_error WHERE id IN (TABLE outdated)";
    spi::execute(sql, &[&id, &table.from_lsn])
}
