//! What is known of the objects that come beside the stream: which are the publisher's, and when to look again.
use crate::error::Result;
use crate::pg::text::Name;
use crate::pg::{Oid, spi};
use crate::row::{record, records};
use dump::{CatalogId, Entry};
use serde_json::json;
use std::collections::HashSet;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Due {
    Schema,
    /// Large objects and sequences too.
    Everything,
}

/// Rows are only added, so that nothing waits for the process that is acting on the earlier ones.
pub fn fall_due(subscription: i32, due: Due) -> Result {
    let sql = "INSERT INTO receiver.objects_due (subscription, is_everything) VALUES ($1::integer, $2::boolean)";
    spi::execute(sql, &[&subscription, &(due == Due::Everything)])
}

record! { pub struct Request { pub id: i64, pub is_everything: bool } }

pub fn requests(subscription: i32) -> Result<Vec<Request>> {
    records(spi::query(
        "SELECT id, is_everything FROM receiver.objects_due WHERE subscription = $1::integer",
        &[&subscription],
    )?)
}

pub fn is_due(subscription: i32) -> Result<bool> {
    Ok(spi::one("SELECT EXISTS (SELECT FROM receiver.objects_due WHERE subscription = $1::integer)", &[&subscription])?
        .flag())
}

pub fn answer(requests: &[Request]) -> Result {
    let ids: Vec<i64> = requests.iter().map(|request| request.id).collect();
    spi::execute("DELETE FROM receiver.objects_due WHERE id = ANY ($1::bigint[])", &[&ids])
}

/// Notes the local objects that the publisher has too, each with the statements that are withheld from it.
pub fn claim(subscription: i32, pairs: &[(&Entry, &Entry)]) -> Result {
    let objects: Vec<_> =
        pairs.iter().map(|(source, copy)| json!([copy.id.class, copy.id.oid, source.withheld])).collect();
    let sql = "INSERT INTO receiver.brought AS b (subscription, class, object, withheld)
        SELECT DISTINCT ON (2, 3) $1::integer, (o->>0)::oid, (o->>1)::oid, ARRAY(SELECT jsonb_array_elements_text(o->2))
        FROM jsonb_array_elements($2::jsonb) o WHERE o->>0 <> '0' ORDER BY 2, 3, 4 DESC
        ON CONFLICT (subscription, class, object) DO UPDATE SET withheld = excluded.withheld WHERE b.withheld <> excluded.withheld";
    spi::execute(sql, &[&subscription, &serde_json::Value::from(objects)])
}

/// Forgets the objects that are gone, since an OID can come round again.
pub fn keep_only(subscription: i32, present: &[Entry]) -> Result {
    let oids: Vec<u32> = present.iter().map(|entry| entry.id.oid).collect();
    let sql = "DELETE FROM receiver.brought WHERE subscription = $1::integer
        AND NOT EXISTS (SELECT FROM unnest($2::oid[]) present WHERE present = object)";
    spi::execute(sql, &[&subscription, &oids])
}

/// `pg_upgrade` gives most kinds of object new OIDs. The next comparison finds them again.
pub fn forget_renumbered(subscription: i32) -> Result {
    let sql = "DELETE FROM receiver.brought WHERE subscription = $1::integer
        AND class <> ALL ('{pg_class,pg_type}'::regclass[]::oid[]) RETURNING true";
    if spi::one(sql, &[&subscription])?.flag() { fall_due(subscription, Due::Schema) } else { Ok(()) }
}

pub fn claimed(subscription: i32) -> Result<HashSet<CatalogId>> {
    record! { struct Claim { class: u32, oid: u32 } }
    let sql = "SELECT class, object FROM receiver.brought WHERE subscription = $1::integer";
    let claims: Vec<Claim> = records(spi::query(sql, &[&subscription])?)?;
    Ok(claims.into_iter().map(|Claim { class, oid }| CatalogId { class, oid }).collect())
}

pub fn withheld(subscription: i32) -> Result<Vec<String>> {
    spi::column(
        "SELECT unnest(withheld) FROM receiver.brought WHERE subscription = $1::integer ORDER BY object",
        &[&subscription],
    )
}

/// What both sides' rows of an unlogged table or a materialized view were like when they were last made the same.
pub fn version(subscription: i32, relation: u32) -> Result<String> {
    let sql = "SELECT version FROM receiver.brought WHERE (subscription, class, object) = ($1::integer, 'pg_class'::regclass, $2::oid)";
    spi::one(sql, &[&subscription, &relation])?.value()
}

/// `None` unless the table is unlogged, and has had its rows from the publisher.
pub fn owner_of_unlogged_copy(subscription: i32, table: &Name) -> Result<Option<Oid>> {
    let sql = "SELECT relowner FROM pg_class c JOIN receiver.brought ON (class, object) = (c.tableoid, c.oid)
        WHERE subscription = $1::integer AND c.oid = to_regclass($2) AND relpersistence = 'u' AND version IS NOT NULL";
    spi::one(sql, &[&subscription, &table.quoted()])?.value()
}

pub fn set_version(subscription: i32, relation: u32, version: &str) -> Result {
    let sql = "UPDATE receiver.brought SET version = $3 WHERE (subscription, class, object) = ($1::integer, 'pg_class'::regclass, $2::oid)";
    spi::execute(sql, &[&subscription, &relation, &version])
}
