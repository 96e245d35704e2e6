//! Large objects, with their owners, rights and comments. One that differs is made anew.
use super::Finding;
use crate::catalog::owners::{self, LARGE_OBJECT};
use crate::error::{Error, Result};
use crate::pg::libpq::Connection;
use crate::pg::{role, spi, xact};
use crate::row::{Json, Row, record, records};
use crate::schema::create::Within;
use crate::schema::{Ddl, guard};
use dump::CatalogId;
use plan::guard::Claim;
use serde::{Deserialize, Serialize};
use std::collections::HashMap;

pub const LISTED: &str = include_str!("../../sql/publisher/large_objects.sql");
/// Bytes that are fetched at a time, and how many objects share a round trip for their first.
pub const CHUNK: usize = 256 << 10;
const FETCHED_TOGETHER: usize = 32;

const COMMENTS: &str =
    "SELECT sum(hashtext(xmin::text)) FROM pg_description WHERE classoid = 'pg_largeobject'::regclass";

/// A session adds its writes to these counts by the time that it has ended. Version 14 does so later.
const COUNTS: &str = "SELECT concat_ws(' ', pg_stat_get_db_stat_reset_time(oid), pg_stat_get_bgwriter_stat_reset_time(), pg_postmaster_start_time(), (
        SELECT sum(pg_stat_get_tuples_inserted(t) + pg_stat_get_tuples_updated(t) + pg_stat_get_tuples_deleted(t))
        FROM unnest('{pg_largeobject,pg_largeobject_metadata}'::regclass[]) t))
    FROM pg_database WHERE datname = current_database() AND current_setting('track_counts')::boolean
        AND current_setting('server_version_num')::integer >= 150000";

record! {
    pub struct LargeObject {
        pub oid: u32, pub owner: String, is_readable: bool, pub statements: Json<Vec<String>>, digest: Option<String>,
    }
}

impl LargeObject {
    pub fn is_like(&self, other: &LargeObject) -> bool {
        (&self.owner, &self.statements.0, &self.digest) == (&other.owner, &other.statements.0, &other.digest)
    }
}

/// Where a source's large objects go.
pub trait Destination {
    /// Removes those after one OID and up to another that are not among `kept`.
    fn remove_others(&mut self, after: u32, until: u32, kept: Vec<u32>) -> Result;
    /// Returns those that it could not bring.
    fn take(&mut self, source: &mut Connection, wanted: &[LargeObject]) -> Result<Vec<(u32, Error)>>;
}

/// What a source's large objects were like when they were last brought.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct LargeObjects {
    /// All that was written before this transaction has been brought. `None` if the role may not see who wrote a page.
    horizon: Option<String>,
    counts: Option<String>,
    comments: Option<String>,
    /// Their number, and the sum of their OIDs. `None` before the first time.
    census: Option<String>,
    pub left: Vec<Finding>,
}

impl LargeObjects {
    /// Whether statistics show no write since they were brought. That is sure only once every other session has ended.
    pub fn look_unchanged(&self, source: &mut Connection) -> Result<bool> {
        record! { struct Now { counts: Option<String>, comments: Option<String> } }
        let now: Now = source.one(&format!("SELECT ({COUNTS}), ({COMMENTS})"), &[])?.read()?;
        Ok(self.counts.is_some()
            && (&now.counts, &now.comments) == (&self.counts, &self.comments)
            && self.left.is_empty())
    }

    /// Whether another call would have to read them all.
    pub fn are_all_read_again(&self) -> bool {
        self.census.is_some() && self.horizon.is_none()
    }

    pub fn bring(&mut self, ddl: Ddl<'_>, publisher: &mut Connection, within: Within) -> Result {
        self.bring_to(&mut Here { ddl, within }, publisher)
    }

    /// A second call reads only what has been written since the first, if the role may see that.
    pub fn bring_to(&mut self, destination: &mut dyn Destination, source: &mut Connection) -> Result {
        let counts = source.one(COUNTS, &[])?.value()?;
        let begin = format!(
            "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY;
             SELECT CASE WHEN has_table_privilege('pg_largeobject', 'SELECT') THEN pg_snapshot_xmin(pg_current_snapshot())::xid END, ({COMMENTS}),
                    concat_ws(' ', count(*), sum(oid::bigint)) FROM pg_largeobject_metadata"
        );
        record! { struct Now { horizon: Option<String>, comments: Option<String>, census: Option<String> } }
        let Now { horizon, comments, census } = source.one(&begin, &[])?.read()?;
        let written = "SELECT ARRAY(SELECT loid FROM pg_largeobject WHERE age(xmin) <= age($1::xid)
            UNION SELECT oid FROM pg_largeobject_metadata WHERE age(xmin) <= age($1::xid) UNION SELECT unnest($2::oid[]))";
        let failed = Vec::from_iter(self.left.iter().map(|finding| &finding.object));
        let suspects: Option<String> = match self.horizon.as_ref().filter(|_| comments == self.comments) {
            Some(horizon) => source.one(written, &[horizon, &failed])?.value()?,
            None => None,
        };
        let mut after = if census == self.census { u32::MAX } else { 0 };
        while after < u32::MAX {
            let sql = "SELECT to_json(ARRAY(SELECT oid::bigint FROM pg_largeobject_metadata m WHERE oid > $1::oid ORDER BY m.oid LIMIT 100000))";
            let kept: Vec<u32> = source.one(sql, &[&after])?.json()?;
            let until = kept.last().copied().unwrap_or(u32::MAX);
            destination.remove_others(std::mem::replace(&mut after, until), until, kept)?;
        }
        let mut left = Vec::new();
        let mut after = 0;
        loop {
            let mut wanted: Vec<LargeObject> = records(source.query(LISTED, &[&after, &suspects])?)?;
            let Some(last) = wanted.last() else { break };
            after = last.oid;
            wanted.iter_mut().flat_map(|object| &mut object.statements.0).for_each(super::reading::respell);
            for (oid, error) in destination.take(source, &wanted)? {
                left.push(Finding::new("large object", oid.to_string(), "not copied").because(&error));
            }
        }
        source.query("COMMIT", &[])?;
        *self = LargeObjects { horizon, counts, comments, census, left };
        Ok(())
    }
}

/// The OIDs of these, as [`LISTED`] takes them.
pub fn oids(objects: &[LargeObject]) -> Vec<u32> {
    objects.iter().map(|object| object.oid).collect()
}

pub fn by_oid(listed: Vec<Row>) -> Result<HashMap<u32, LargeObject>> {
    Ok(records::<LargeObject>(listed)?.into_iter().map(|object| (object.oid, object)).collect())
}

struct Here<'a> {
    ddl: Ddl<'a>,
    within: Within,
}

impl Destination for Here<'_> {
    fn remove_others(&mut self, after: u32, until: u32, kept: Vec<u32>) -> Result {
        let gone = "SELECT object FROM receiver.owned_object WHERE object > $2::oid AND object <= $3::oid
                AND (subscription, class) = ($1::integer, 'pg_largeobject'::regclass) AND is_created EXCEPT SELECT unnest($4::oid[])";
        self.within.run(|| {
            let gone = spi::column(gone, &[&self.ddl.subscription.id, &after, &until, &kept])?;
            gone.into_iter().try_for_each(|oid| guard::unlink_large_object(self.ddl, oid))
        })
    }

    fn take(&mut self, source: &mut Connection, wanted: &[LargeObject]) -> Result<Vec<(u32, Error)>> {
        self.within.run(|| take_here(self.ddl, source, wanted))
    }
}

fn take_here(ddl: Ddl<'_>, publisher: &mut Connection, wanted: &[LargeObject]) -> Result<Vec<(u32, Error)>> {
    let present = by_oid(spi::dynamic(LISTED, &[&0, &oids(wanted)])?)?;
    let is_alike = |object: &&LargeObject| present.get(&object.oid).is_some_and(|here| here.is_like(object));
    let (readable, unreadable): (Vec<&LargeObject>, Vec<&LargeObject>) =
        wanted.iter().partition(|object| object.is_readable);
    let mut left = Vec::new();
    for object in unreadable {
        let hint =
            format!("On the publisher, run GRANT SELECT ON LARGE OBJECT {} TO the role in the conninfo.", object.oid);
        left.push((object.oid, Error::setup("it cannot be read", hint)));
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
                outcome => left.extend(outcome.err().map(|error| (object.oid, error))),
            }
        }
    }
    Ok(left)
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
