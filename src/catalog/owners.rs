//! The one record of which local objects stand for a publisher's, across all subscriptions.
//!
//! An object is known by its OID, so one that a user makes under the same name is not taken for it. OIDs do not outlast a
//! dump, and an index gets a new one whenever it is rebuilt. So each claim also has an address, by which [`refresh`] finds it again.
use crate::error::Result;
use crate::pg::{shared, spi, xact};
use crate::row::{Json, record, records};
use description::Address;
use dump::CatalogId;
use plan::guard::{Claim, Owners};
use std::collections::HashMap;

/// The catalog of large objects, whose OIDs hold in every copy of the database.
pub const LARGE_OBJECT: u32 = 2613;

/// The key of a further claim on a table that has left its parent.
pub const FORMER_PARTITION: &str = "former partition";

pub fn former_partitions(subscription: i32) -> Result<Vec<u32>> {
    spi::column(
        "SELECT object FROM receiver.owned_object WHERE key = $2 AND key <> '' AND subscription = $1::integer",
        &[&subscription, &FORMER_PARTITION],
    )
}

/// This server and database.
pub fn node() -> String {
    format!("{} {}", shared::system_identifier(), shared::database())
}

fn claim_of(is_created: Option<bool>) -> Claim {
    is_created.map_or(Claim::None, |is_created| if is_created { Claim::Created } else { Claim::Adopted })
}

/// `key` is that of its description, or empty. `id` is 0 where the server has chosen the object's name.
pub fn claim(subscription: i32, id: CatalogId, key: &str, claim: Claim) -> Result {
    let sql = "INSERT INTO receiver.owned_object AS o (subscription, class, object, key, is_created, node, address)
        SELECT $1::integer, $2::oid, $3::oid, $4, $5::boolean, CASE WHEN has_address THEN $6 END,
               CASE WHEN has_address THEN to_jsonb(pg_identify_object_as_address($2::oid, $3::oid, 0)) END
        FROM (SELECT $2::oid NOT IN (0, 'pg_largeobject'::regclass)) a (has_address)
        ON CONFLICT (object, class, subscription, key) DO UPDATE SET is_created = true WHERE excluded.is_created AND NOT o.is_created";
    spi::execute(sql, &[&subscription, &id.class, &id.oid, &key, &(claim == Claim::Created), &node()])
}

/// `part` is the key of an index or constraint, which stays ours when it is rebuilt.
pub fn of(subscription: i32, id: CatalogId, part: Option<&str>) -> Result<Owners> {
    let sql = "SELECT bool_or(is_created) FILTER (WHERE subscription = $1::integer), bool_or(subscription <> $1::integer)
        FROM (SELECT * FROM receiver.owned_object WHERE (object, class) = ($3::oid, $2::oid) AND object <> 0 AND coalesce(node = $5, true)
              UNION ALL SELECT * FROM receiver.owned_object WHERE key = $4 AND key <> '' AND subscription = $1::integer) claim";
    record! { struct Claims { is_created: Option<bool>, has_others: bool } }
    let claims: Claims = spi::one(sql, &[&subscription, &id.class, &id.oid, &part, &node()])?.read()?;
    Ok(Owners { claim: claim_of(claims.is_created), has_other_users: claims.has_others })
}

/// By whatever subscription.
pub fn is_created(id: CatalogId) -> Result<bool> {
    let sql = "SELECT bool_or(is_created) FROM receiver.owned_object WHERE (object, class) = ($2::oid, $1::oid) AND node = $3";
    Ok(spi::one(sql, &[&id.class, &id.oid, &node()])?.flag())
}

/// Whether the subscription has a claim on it, but not for the description with this key.
pub fn stands_for_another(subscription: i32, id: CatalogId, key: &str) -> Result<bool> {
    let sql = "SELECT bool_and(key <> $4) FROM receiver.owned_object WHERE (object, class, subscription) = ($3::oid, $2::oid, $1::integer)";
    Ok(spi::one(sql, &[&subscription, &id.class, &id.oid, &key])?.flag())
}

/// All of a subscription's claims but those on large objects.
pub fn all(subscription: i32) -> Result<HashMap<CatalogId, Claim>> {
    let sql = "SELECT class, object, bool_or(is_created) FROM receiver.owned_object WHERE subscription = $1::integer AND node = $2 GROUP BY 1, 2";
    record! { struct Claimed { class: u32, oid: u32, is_created: bool } }
    let claims: Vec<Claimed> = records(spi::query(sql, &[&subscription, &node()])?)?;
    Ok(claims
        .into_iter()
        .map(|one| (CatalogId { class: one.class, oid: one.oid }, claim_of(Some(one.is_created))))
        .collect())
}

pub fn release(subscription: i32, id: CatalogId) -> Result {
    let sql = "DELETE FROM receiver.owned_object WHERE (object, class, subscription) = ($3::oid, $2::oid, $1::integer)";
    spi::execute(sql, &[&subscription, &id.class, &id.oid])
}

/// Brings the addresses up to date, finds the objects that have other OIDs now, and forgets those that are gone.
pub fn refresh(subscription: i32) -> Result {
    let sql = "WITH stale AS (
            SELECT ctid AS place, CASE WHEN node = $2 THEN to_jsonb(pg_identify_object_as_address(class, object, 0)) END AS current
            FROM receiver.owned_object WHERE subscription = $1::integer AND address IS NOT NULL
              AND CASE WHEN node = $2 THEN address <> to_jsonb(pg_identify_object_as_address(class, object, 0)) ELSE true END
            FOR UPDATE SKIP LOCKED
        ), renamed AS (UPDATE receiver.owned_object SET address = current FROM stale WHERE ctid = place AND current->'object_names' <> 'null')
        DELETE FROM receiver.owned_object USING stale WHERE ctid = place AND coalesce(current->'object_names' = 'null', true)
        RETURNING address, node = $2, key, is_created, withheld, version";
    record! {
        struct Lost { address: Json<Address>, was_here: bool, key: String, is_created: bool, withheld: String, version: Option<String> }
    }
    for lost in records::<Lost>(spi::query(sql, &[&subscription, &node()])?)? {
        let is_part = ["index", "table constraint"].contains(&lost.address.0.kind.as_str());
        let found = if is_part || !lost.was_here { find(&lost.address.0)? } else { None };
        let Some(id) = found.or((is_part && !lost.key.is_empty()).then(CatalogId::default)) else { continue };
        claim(subscription, id, &lost.key, claim_of(Some(lost.is_created)))?;
        let sql = "UPDATE receiver.owned_object SET withheld = $5::text[], version = $6
            WHERE (object, class, subscription, key) = ($3::oid, $2::oid, $1::integer, $4)";
        spi::execute(sql, &[&subscription, &id.class, &id.oid, &lost.key, &lost.withheld, &lost.version])?;
        super::watch::changed();
    }
    Ok(())
}

pub fn find(address: &Address) -> Result<Option<CatalogId>> {
    let sql = "SELECT classid, objid FROM pg_get_object_address($1, $2::text[], $3::text[])";
    record! { struct Found { class: u32, oid: u32 } }
    match xact::without_keeping_locks(|| spi::one(sql, &[&address.kind, &address.names, &address.arguments])?.read()) {
        Ok(Found { class, oid }) => Ok(Some(CatalogId { class, oid })),
        Err(error) if error.passes_by_itself() => Err(error),
        Err(_) => Ok(None),
    }
}

/// The statements that would have triggers and rules fire for the stream too, and scheduled jobs run.
pub fn withheld(subscription: i32) -> Result<Vec<String>> {
    let sql = "SELECT unnest(withheld) FROM receiver.owned_object WHERE subscription = $1::integer ORDER BY object";
    spi::column(sql, &[&subscription])
}

/// For the objects that a comparison has found on both sides, each with the statements that are withheld from it. Their
/// claims have no key.
pub fn claim_compared(subscription: i32, objects: &[(CatalogId, Claim, &Vec<String>)]) -> Result {
    let given = objects
        .iter()
        .map(|(id, claim, withheld)| serde_json::json!([id.class, id.oid, *claim == Claim::Created, withheld]));
    let sql = "INSERT INTO receiver.owned_object AS o
        SELECT $1::integer, class, object, '', is_created, $3, to_jsonb(pg_identify_object_as_address(class, object, 0)), withheld FROM (
            SELECT DISTINCT ON (1, 2) (o->>0)::oid, (o->>1)::oid, (o->2)::boolean, ARRAY(SELECT jsonb_array_elements_text(o->3))
            FROM jsonb_array_elements($2::jsonb) o WHERE o->>0 <> '0' ORDER BY 1, 2, 4 DESC, 3 DESC) given (class, object, is_created, withheld)
        ON CONFLICT (object, class, subscription, key) DO UPDATE SET withheld = excluded.withheld, is_created = o.is_created OR excluded.is_created
        WHERE o.withheld <> excluded.withheld OR excluded.is_created > o.is_created";
    super::watch::changed();
    spi::execute(sql, &[&subscription, &serde_json::Value::from_iter(given), &node()])
}

/// For those that are just as the publisher has them.
pub fn adopt_large_objects(subscription: i32, oids: Vec<u32>) -> Result {
    let sql = "INSERT INTO receiver.owned_object SELECT $1::integer, 'pg_largeobject'::regclass, unnest($2::oid[]), '', false ON CONFLICT DO NOTHING";
    spi::execute(sql, &[&subscription, &oids])
}

/// For all but these, once the publisher has been given them.
pub fn claim_large_objects_but(subscription: i32, apart: &Vec<u32>) -> Result {
    let sql = "INSERT INTO receiver.owned_object SELECT $1::integer, 'pg_largeobject'::regclass, oid, '', true
        FROM (SELECT oid FROM pg_largeobject_metadata EXCEPT SELECT unnest($2::oid[])) given ON CONFLICT DO NOTHING";
    spi::execute(sql, &[&subscription, apart])
}

/// The version of rows that have been written here since.
pub const WRITTEN_HERE: &str = "written here";

/// What both sides' rows of a relation that no stream carries were like when they were last made the same.
pub fn version(subscription: i32, relation: u32) -> Result<Option<String>> {
    let sql = "SELECT max(version) FROM receiver.owned_object WHERE (object, class, subscription) = ($2::oid, 'pg_class'::regclass, $1::integer)";
    spi::one(sql, &[&subscription, &relation])?.value()
}

/// As `version`, once no transaction is changing it.
pub fn lock_version(subscription: i32, relation: u32) -> Result<Option<String>> {
    let sql = "SELECT max(version) FROM (SELECT version FROM receiver.owned_object
        WHERE (object, class, subscription) = ($2::oid, 'pg_class'::regclass, $1::integer) FOR UPDATE) locked";
    spi::one(sql, &[&subscription, &relation])?.value()
}

/// Whether all of the relation's rows have come by comparison.
pub fn has_only_copied_rows(subscription: i32, relation: u32) -> Result<bool> {
    Ok(version(subscription, relation)?.is_some_and(|version| version != WRITTEN_HERE))
}

/// `None` once the stream carries it.
pub fn set_version(subscription: i32, relation: u32, version: Option<&str>) -> Result {
    if version.is_none() || !has_only_copied_rows(subscription, relation)? {
        super::watch::changed();
    }
    let sql = "UPDATE receiver.owned_object SET version = $3 WHERE (object, class, subscription) = ($2::oid, 'pg_class'::regclass, $1::integer)";
    spi::execute(sql, &[&subscription, &relation, &version])
}

/// Keeps a session's write to such a relation from being overwritten.
pub fn note_write(subscription: i32, relation: u32) -> Result {
    let sql = "UPDATE receiver.owned_object SET version = $3
        WHERE (object, class, subscription) = ($2::oid, 'pg_class'::regclass, $1::integer) AND version <> $3";
    spi::execute(sql, &[&subscription, &relation, &WRITTEN_HERE])
}

pub fn set_withheld(subscription: i32, relation: u32, statements: &Vec<String>) -> Result {
    let sql = "UPDATE receiver.owned_object SET withheld = $3::text[] WHERE (object, class, subscription) = ($2::oid, 'pg_class'::regclass, $1::integer)";
    spi::execute(sql, &[&subscription, &relation, statements])
}
