//! Takes the publisher's views, triggers and the like out of the way of a change to what they depend on.
//!
//! The publisher had to drop them too. They hold no rows, so they can be made again once the stream has caught up.
use crate::catalog::due::{self, Due};
use crate::error::{Error, Result};
use crate::pg::role::{self, Ownership};
use crate::pg::spi;
use crate::row::{record, records};
use crate::schema::Ddl;
use crate::sqlstate;

/// Each that may go, with the statement that drops it. A view depends on things through its rule.
/// A restrictive policy has a second one, for a stand-in that hides all rows until it is made again.
const CANDIDATES: &str = "SELECT named.class, named.object, statement,
        (SELECT format('CREATE POLICY %s AS RESTRICTIVE USING (false)', identity) FROM pg_policy p WHERE (p.tableoid, p.oid) = (named.class, named.object) AND NOT polpermissive)
    FROM receiver.owned_object owned, pg_identify_object(class, object, 0), LATERAL (SELECT CASE type
        WHEN 'table constraint' THEN (SELECT format('ALTER TABLE %s DROP CONSTRAINT %I', conrelid::regclass, conname) FROM pg_constraint WHERE oid = object AND contype = 'f')
        WHEN 'statistics object' THEN 'DROP STATISTICS ' || identity
        WHEN 'publication relation' THEN (SELECT format('ALTER PUBLICATION %I DROP TABLE ONLY %s', pubname, prrelid::regclass)
                                          FROM pg_publication_rel r JOIN pg_publication p ON p.oid = prpubid WHERE r.oid = object)
        ELSE format('DROP %s %s', upper(type), identity) END) s (statement),
    LATERAL (SELECT class, object UNION ALL SELECT tableoid, oid FROM pg_rewrite WHERE ev_class = object AND rulename = '_RETURN') named
    WHERE subscription = $1::integer AND is_created AND key = '' AND identity IS NOT NULL AND statement IS NOT NULL
      AND type IN ('view', 'materialized view', 'rule', 'trigger', 'policy', 'function', 'procedure', 'aggregate', 'operator', 'cast',
                   'event trigger', 'foreign table', 'statistics object', 'table constraint', 'publication relation')
    ORDER BY owned.object DESC";

/// A table that is of a type cannot change its columns, nor the type without it.
const TYPED: &str = "SELECT format('ALTER TABLE %s NOT OF', oid::regclass) FROM pg_class c JOIN receiver.owned_object ON (class, object) = (c.tableoid, c.oid)
    WHERE subscription = $1::integer AND key = '' AND reloftype <> 0
      AND (starts_with($2, format('ALTER TABLE %s ', oid::regclass)) OR starts_with($2, format('ALTER TYPE %s ', reloftype::regtype)))";

/// `sql` has failed with `error`, as `owner`. True if something has been taken away, so that it is worth running again.
pub fn clear(ddl: Ddl<'_>, owner: Ownership, sql: &str, error: &Error) -> Result<bool> {
    if !error.is_any(&[
        sqlstate::DEPENDENT_OBJECTS_STILL_EXIST,
        sqlstate::FEATURE_NOT_SUPPORTED,
        sqlstate::WRONG_OBJECT_TYPE,
    ]) {
        return Ok(false);
    }
    let id = ddl.subscription.id;
    let (statement, stand_in) = match named_in(id, owner, error.detail.as_deref().unwrap_or_default())? {
        Some(named) => (Some(named.statement), named.stand_in),
        None => (spi::one(TYPED, &[&id, &sql])?.value()?, None),
    };
    let Some(statement) = statement.filter(|statement| statement != sql) else { return Ok(false) };
    let clear = || {
        [statement].iter().chain(&stand_in).try_for_each(|sql| ddl.run(ddl.subscription.owner(), sql))?;
        due::fall_due(id, Due::Schema)
    };
    Ok(ddl.attempt(clear)?.is_none())
}

record! { struct Candidate { class: u32, object: u32, statement: String, stand_in: Option<String> } }

/// Each line of an error's detail starts with an object, as `pg_describe_object` has it for the role that met the error.
fn named_in(subscription: i32, owner: Ownership, detail: &str) -> Result<Option<Candidate>> {
    let candidates: Vec<Candidate> = records(spi::query(CANDIDATES, &[&subscription])?)?;
    let (classes, objects): (Vec<u32>, Vec<u32>) = candidates.iter().map(|one| (one.class, one.object)).unzip();
    let describe =
        "SELECT pg_catalog.pg_describe_object(class, object, 0) FROM unnest($1::oid[], $2::oid[]) o (class, object)";
    let names = role::run_as_owner(owner, || spi::dynamic(describe, &[&classes, &objects]))?;
    let is_named =
        |name: &str| detail.lines().any(|line| line.strip_prefix(name).is_some_and(|rest| rest.starts_with(' ')));
    Ok(candidates.into_iter().zip(names).find(|(_, name)| name.get().is_some_and(is_named)).map(|(one, _)| one))
}
