//! Large objects, with their owners, rights and comments. One that differs is made anew.
use super::Finding;
use crate::catalog::owners::{self, LARGE_OBJECT};
use crate::error::{Error, Result};
use crate::pg::libpq::Connection;
use crate::pg::{role, spi, xact};
use crate::row::{Json, record, records};
use crate::schema::create::Within;
use crate::schema::{Ddl, guard};
use dump::CatalogId;
use plan::guard::Claim;
use std::collections::HashMap;

const LISTED: &str = include_str!("../../sql/publisher/large_objects.sql");
/// Bytes that are fetched at a time, and how many objects share a round trip for their first.
const CHUNK: usize = 256 << 10;
const FETCHED_TOGETHER: usize = 32;

record! {
    struct LargeObject { oid: u32, owner: String, is_readable: bool, statements: Json<Vec<String>>, digest: Option<String> }
}

#[derive(Default)]
pub struct LargeObjects {
    /// All that the publisher had written before this transaction has been brought.
    horizon: Option<String>,
}

impl LargeObjects {
    /// Returns those that it could not bring. A second call reads only what has been written since the first, if the
    /// role may see that.
    pub fn bring(&mut self, ddl: Ddl<'_>, publisher: &mut Connection, within: Within) -> Result<Vec<Finding>> {
        let begin = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY;
            SELECT pg_snapshot_xmin(pg_current_snapshot())::xid WHERE has_table_privilege('pg_largeobject', 'SELECT')";
        let horizon = publisher.one(begin, &[])?.value()?;
        let written = "SELECT coalesce(array_agg(DISTINCT oid), '{}') FROM (
            SELECT loid, xmin FROM pg_largeobject UNION ALL SELECT oid, xmin FROM pg_largeobject_metadata) page (oid, written) WHERE age(written) <= age($1::xid)";
        let suspects: Option<String> =
            self.horizon.as_ref().map(|horizon| publisher.one(written, &[horizon])?.value()).transpose()?;
        let mut left = Vec::new();
        let mut after = 0;
        while after < u32::MAX {
            let mut wanted: Vec<LargeObject> = records(publisher.query(LISTED, &[&after, &u32::MAX, &suspects])?)?;
            wanted.iter_mut().flat_map(|object| &mut object.statements.0).for_each(super::reading::respell);
            let until = wanted.last().map_or(u32::MAX, |last| last.oid);
            within.run(|| bring_range(ddl, publisher, &wanted, after..=until, &mut left))?;
            after = until;
        }
        publisher.query("COMMIT", &[])?;
        self.horizon = horizon;
        Ok(left)
    }
}

/// `range` starts at the last OID that has been dealt with.
fn bring_range(
    ddl: Ddl<'_>,
    publisher: &mut Connection,
    wanted: &[LargeObject],
    range: std::ops::RangeInclusive<u32>,
    left: &mut Vec<Finding>,
) -> Result {
    let oids =
        |filter: fn(&&LargeObject) -> bool| Vec::from_iter(wanted.iter().filter(filter).map(|object| object.oid));
    let gone = "SELECT object FROM receiver.owned_object WHERE object > $2::oid AND object <= $3::oid AND object <> ALL ($4::oid[])
        AND (subscription, class) = ($1::integer, 'pg_largeobject'::regclass) AND is_created";
    for oid in spi::column(gone, &[&ddl.subscription.id, range.start(), range.end(), &oids(|_| true)])? {
        guard::unlink_large_object(ddl, oid)?;
    }
    let mut present = HashMap::new();
    let mut after = *range.start();
    while !wanted.is_empty() && after < *range.end() {
        let some: Vec<LargeObject> =
            records(spi::query(LISTED, &[&after, range.end(), &oids(|object| object.digest.is_some())])?)?;
        after = some.last().map_or(u32::MAX, |last| last.oid);
        present.extend(some.into_iter().map(|object| (object.oid, object)));
    }
    let is_alike = |object: &&LargeObject| {
        let like = |here: &LargeObject| {
            (&here.owner, &here.statements.0, &here.digest) == (&object.owner, &object.statements.0, &object.digest)
        };
        present.get(&object.oid).is_some_and(like)
    };
    let failed = |object: &LargeObject, error: Error| {
        Finding::new("large object", object.oid.to_string(), "not copied").because(&error)
    };
    let (readable, unreadable): (Vec<&LargeObject>, Vec<&LargeObject>) =
        wanted.iter().partition(|object| object.is_readable);
    for object in unreadable {
        let hint =
            format!("On the publisher, run GRANT SELECT ON LARGE OBJECT {} TO the role in the conninfo.", object.oid);
        left.push(failed(object, Error::setup("it cannot be read", hint)));
    }
    let (alike, differing): (Vec<&LargeObject>, Vec<&LargeObject>) = readable.into_iter().partition(is_alike);
    owners::adopt_large_objects(ddl.subscription.id, alike.iter().map(|object| object.oid).collect())?;
    for some in differing.chunks(FETCHED_TOGETHER) {
        let starts = "SELECT lo_get(oid, 0, $2::integer) FROM unnest($1::oid[]) WITH ORDINALITY o (oid, n) ORDER BY n";
        let starts = publisher.query(starts, &[&Vec::from_iter(some.iter().map(|object| object.oid)), &CHUNK])?;
        for (object, start) in some.iter().zip(starts) {
            match xact::subtransaction(|| {
                make(ddl, publisher, object, present.contains_key(&object.oid), start.value()?)
            }) {
                Err(error) if error.passes_by_itself() || error.kind == crate::error::Kind::Publisher => {
                    return Err(error);
                }
                outcome => left.extend(outcome.err().map(|error| failed(object, error))),
            }
        }
    }
    Ok(())
}

/// `chunk` is its first, as a `bytea` in hexadecimal.
fn make(ddl: Ddl<'_>, publisher: &mut Connection, object: &LargeObject, exists: bool, mut chunk: String) -> Result {
    let owner = role::by_name(&object.owner)
        .ok_or_else(|| Error::setup("its owner is missing", "Call receiver.sync_schema."))?;
    if exists {
        guard::unlink_large_object(ddl, object.oid)?;
    }
    owners::claim(ddl.subscription.id, CatalogId { class: LARGE_OBJECT, oid: object.oid }, "", Claim::Created)?;
    role::run_as(owner, || spi::execute("SELECT lo_create($1::oid)", &[&object.oid]))?;
    for offset in (0_usize..).step_by(CHUNK) {
        spi::execute("SELECT lo_put($1::oid, $2::bigint, $3::bytea)", &[&object.oid, &offset, &chunk])?;
        if chunk.len() < "\\x".len() + 2 * CHUNK {
            break;
        }
        chunk = publisher
            .one("SELECT lo_get($1::oid, $2::bigint, $3::integer)", &[&object.oid, &(offset + CHUNK), &CHUNK])?
            .value()?;
    }
    object.statements.0.iter().try_for_each(|sql| spi::dynamic(sql, &[]).map(drop))
}
