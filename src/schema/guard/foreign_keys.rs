//! Takes constraints out of the way: those that the publisher has dropped for good, and any others for the time of a copy.
use crate::error::Result;
use crate::pg::text::{Name, ident};
use crate::pg::{Oid, spi};
use crate::row::{record, records};
use crate::schema::Ddl;
use crate::schema::object::{Details, IndexOrConstraint, Kind, Object};
use crate::schema::pending::Awaits;
use plan::Evidence;

record! { struct Constraint { oid: u32, name: String, schema: String, table: String, owner: Oid, definition: String } }

impl Constraint {
    /// `filter` is a condition on `pg_constraint`, with `name` for its `$1`.
    fn all(filter: &str, name: &Name) -> Result<Vec<Constraint>> {
        let sql = format!(
            "SELECT c.oid, conname, nspname, relname, relowner, pg_get_constraintdef(c.oid)
             FROM pg_constraint c JOIN pg_class t ON t.oid = conrelid JOIN pg_namespace n ON n.oid = relnamespace WHERE conparentid = 0 AND {filter}"
        );
        records(spi::dynamic(&sql, &[&name.quoted()])?)
    }

    fn name(&self) -> Name {
        Name::new(&self.schema, &self.name)
    }

    fn table(&self) -> Name {
        Name::new(&self.schema, &self.table)
    }

    fn drop(&self, ddl: Ddl<'_>) -> Result {
        ddl.run_in(self.owner, "", &format!("ALTER TABLE {} DROP CONSTRAINT {}", self.table(), ident(&self.name)))
    }
}

const OF_TABLE: &str = "contype = 'f' AND to_regclass($1) IN (conrelid, confrelid)";

/// Those of the publisher's that a table has, or that refer to it. A change of type gives one an OID that is not
/// reported, so they are known by their names.
pub fn drop_foreign_keys(ddl: Ddl<'_>, table: &Name, evidence: Evidence) -> Result {
    drop_described(ddl, OF_TABLE, table, evidence).map(drop)
}

/// The check of the referring table may have come first, so each is tried again once every table is ready.
pub(super) fn drop_those_using(ddl: Ddl<'_>, index: &Name, evidence: Evidence) -> Result {
    let dropped = drop_described(ddl, "contype = 'f' AND conindid = to_regclass($1)", index, evidence)?;
    dropped.iter().try_for_each(|key| ddl.pending().create_later(key, Awaits::AllTables))
}

/// Returns their keys.
fn drop_described(ddl: Ddl<'_>, filter: &str, name: &Name, evidence: Evidence) -> Result<Vec<String>> {
    let mut keys = Vec::new();
    for found in Constraint::all(filter, name)? {
        let described = match evidence {
            Evidence::Reported => ddl.store().named(Kind::ForeignKey, &found.name())?,
            Evidence::Inferred => ddl.store().ours_named(&found.name())?,
        };
        let is_it = |stored: &Object| stored.kind() == Kind::ForeignKey && stored.table == Some(found.table());
        if let Some(stored) = described.into_iter().find(is_it) {
            found.drop(ddl)?;
            keys.push(stored.key);
        }
    }
    Ok(keys)
}

/// The server would check them against a table whose rows are yet to come.
pub fn lift_foreign_keys(ddl: Ddl<'_>, table: &Name) -> Result {
    lift(ddl, OF_TABLE, table, Details::ForeignKey, Awaits::AllTables)
}

/// The publisher's older rows need not pass these.
pub fn lift_unvalidated_checks(ddl: Ddl<'_>, table: &Name, until: Awaits) -> Result {
    let filter = "conrelid = to_regclass($1) AND contype IN ('c', 'n') AND NOT convalidated AND coninhcount = 0";
    ddl.attempt(|| lift(ddl, filter, table, Details::Check, until)).map(drop)
}

fn lift(ddl: Ddl<'_>, filter: &str, table: &Name, kind: fn(IndexOrConstraint) -> Details, until: Awaits) -> Result {
    for found in Constraint::all(filter, table)? {
        let comment = spi::one("SELECT obj_description($1::oid, 'pg_constraint')", &[&found.oid])?.value()?;
        found.drop(ddl)?;
        let details = kind(IndexOrConstraint { definition: found.definition.clone(), ..IndexOrConstraint::default() });
        let key = format!("pg_constraint:{}", found.oid);
        let lifted = Object { key, table: Some(found.table()), comment, ..Object::named(found.name(), details) };
        ddl.pending().restore_later(&lifted, until)?;
    }
    Ok(())
}
