//! Every statement that drops, detaches or empties something here is made in this module, once [`plan::guard`] has no objection.
//!
//! Nothing cascades, so what the user has built on an object keeps that from being dropped too.
pub(super) mod dependents;
mod foreign_keys;

pub use foreign_keys::{drop_foreign_keys, lift_foreign_keys, lift_unvalidated_checks};

use super::ddl::{Ddl, reference};
use super::object::{Details, Kind, Object};
use super::{local, parts, tenants};
use crate::catalog::{mapping, owners, sources, tables};
use crate::error::{Error, Result};
use crate::pg::text::{Name, ident};
use crate::pg::{role, spi, table};
use dump::CatalogId;
use plan::guard::{Claim, Loss, Objection, Owners, objection};
use plan::{Evidence, Replacement};

/// Who has a say in the local object that stands for a described one.
pub fn owners_of(ddl: Ddl<'_>, object: &Object, id: CatalogId, evidence: Evidence) -> Result<Owners> {
    let part = object.kind().is_part_of_table().then_some(object.key.as_str());
    let mut owners = owners::of(ddl.subscription.id, id, part)?;
    if evidence == Evidence::Reported {
        owners.claim = owners.claim.max(Claim::Adopted);
    }
    if object.kind() < Kind::Table {
        // Its tenants may be schemas of one publisher.
        owners.has_other_users |= object.kind() != Kind::Sequence && mapping::has_tenants(ddl.subscription.id)?;
    }
    Ok(owners)
}

/// False, with the reason in `receiver.ddl_log`, if there is an objection.
fn permits(ddl: Ddl<'_>, sql: &str, loss: Loss, owners: Owners, evidence: Evidence) -> Result<bool> {
    let Some(objection) = objection(loss, owners, evidence) else { return Ok(true) };
    ddl.note(&format!("-- {sql}"), &format!("not done: {}", objection.reason())).map(|()| false)
}

/// For anything but a table and its parts.
pub fn drop_object(ddl: Ddl<'_>, object: &Object, evidence: Evidence) -> Result {
    let (sql, loss) = match &object.details {
        Details::Extension => return Ok(()),
        Details::DomainCheck { domain, .. } => {
            (format!("ALTER DOMAIN {domain} DROP CONSTRAINT {}", ident(&object.name.name)), Loss::Restriction)
        }
        _ => (format!("DROP {} {}", object.word(), reference(object)), Loss::Object),
    };
    let Some(found) = local::find(ddl, object)? else { return Ok(()) };
    let mut owners = owners_of(ddl, object, found.id(), evidence)?;
    if loss == Loss::Restriction && owners.has_other_users && owners::is_created(found.id())? {
        owners.claim = Claim::Created;
    }
    if permits(ddl, &sql, loss, owners, evidence)? { ddl.run_in(found.owner, "", &sql) } else { Ok(()) }
}

fn table_owners(ddl: Ddl<'_>, table: &Object, name: &Name, id: CatalogId, evidence: Evidence) -> Result<Owners> {
    let is_fed_by_others = !tenants::other_sources(ddl, name, table.oid)?.is_empty();
    let has_other_users = is_fed_by_others || ddl.policy_of(name)?.replacement() != Replacement::RemoveAll;
    Ok(Owners { has_other_users, ..owners_of(ddl, table, id, evidence)? })
}

/// False if the table stays. A partition that the user has attached to it stays in any case, as a table of its own.
pub fn drop_table(ddl: Ddl<'_>, table: &Object, name: &Name, evidence: Evidence) -> Result<bool> {
    let Some(found) = local::relation(name)? else { return Ok(true) };
    let owners = table_owners(ddl, table, name, found.id(), evidence)?;
    let sql = format!("DROP TABLE {name}");
    if !permits(ddl, &sql, Loss::Object, owners, evidence)? {
        return Ok(false);
    }
    let users_own = "SELECT inhrelid::regclass FROM pg_inherits JOIN pg_class c ON c.oid = inhrelid AND relispartition
        WHERE inhparent = to_regclass($1) AND NOT EXISTS (SELECT FROM receiver.owned_object WHERE (object, class) = (c.oid, c.tableoid))";
    if owners.claim == Claim::Created {
        for partition in spi::column::<String>(users_own, &[&name.quoted()])? {
            ddl.run_in(found.owner, &name.schema, &format!("ALTER TABLE {name} DETACH PARTITION {partition}"))?;
        }
    }
    drop_foreign_keys(ddl, name, evidence)?;
    ddl.run_in(found.owner, "", &sql).map(|()| true)
}

/// For a table that the publisher has replaced, whose place the next of its name takes.
pub fn drop_archived(ddl: Ddl<'_>, name: &Name) -> Result {
    match local::relation(name)? {
        Some(found) if owners::of(ddl.subscription.id, found.id(), None)?.claim == Claim::Created => {
            ddl.attempt(|| ddl.run_in(found.owner, &name.schema, &format!("DROP TABLE {name}"))).map(drop)
        }
        _ => Ok(()),
    }
}

/// The partition keeps its rows, as a table of its own. False if it stays where it is, since they are other tenants' too.
pub fn detach(ddl: Ddl<'_>, partition: &Object, evidence: Evidence) -> Result<bool> {
    let name = &partition.name;
    let (Some(found), Some(parent)) = (local::relation(name)?, local::parent_of(name)?) else { return Ok(true) };
    let has_other_users = tenants::is_attached_for_others(ddl, partition)?;
    let owners = Owners { has_other_users, ..owners_of(ddl, partition, found.id(), evidence)? };
    let sql = format!("ALTER TABLE {parent} DETACH PARTITION {name}");
    if !permits(ddl, &sql, Loss::Object, owners, evidence)? {
        return Ok(false);
    }
    ddl.run_in(local::relation_owner(&parent)?.unwrap_or(found.owner), &name.schema, &sql).map(|()| true)
}

/// For a table whose rows are about to come again, through the root that it is attached to.
pub fn empty(ddl: Ddl<'_>, table: &Object) -> Result {
    let Some(found) = local::relation(&table.name)? else { return Ok(()) };
    let owners = table_owners(ddl, table, &table.name, found.id(), Evidence::Reported)?;
    if objection(Loss::Object, owners, Evidence::Reported).is_none() {
        sources::delete_all_rows(&table.name)
    } else {
        Ok(())
    }
}

/// The plan has asked who owns the column. Another tenant may have joined since it was made.
pub fn drop_column(ddl: Ddl<'_>, table: &Name, column: &str) -> Result {
    if ddl.policy_of(table)?.holds_other_rows() {
        let message = format!("column {} of {table} is not dropped: {}", ident(column), Objection::OtherUsers.reason());
        return Err(Error::setup(message, "Rename it here."));
    }
    drop_virtual_column(ddl, table, column)
}

/// It holds nobody's values.
pub fn drop_virtual_column(ddl: Ddl<'_>, table: &Name, column: &str) -> Result {
    let Some(owner) = local::relation_owner(table)? else { return Ok(()) };
    ddl.run_in(owner, &table.schema, &format!("ALTER TABLE {table} DROP COLUMN {}", ident(column)))
}

/// An index or constraint of `table`. A unique index that other tenants find their rows by stays, as a plain one.
pub fn drop_part(ddl: Ddl<'_>, table: &Name, part: &Object, evidence: Evidence) -> Result {
    let (Some(local), Some(owner)) = (parts::find(ddl, table, part)?, local::relation_owner(table)?) else {
        return Ok(());
    };
    let index = Name::new(&table.schema, &local.name);
    let (sql, loss) = match part.kind() {
        Kind::Index => (format!("DROP INDEX {index}"), if part.is_unique() { Loss::Restriction } else { Loss::Object }),
        _ => (format!("ALTER TABLE {table} DROP CONSTRAINT {}", ident(&local.name)), Loss::Restriction),
    };
    let owners = owners_of(ddl, part, CatalogId { class: local.class, oid: local.oid }, evidence)?;
    if !permits(ddl, &sql, loss, owners, evidence)? {
        return Ok(());
    }
    let mut plain = None;
    if part.is_unique() {
        foreign_keys::drop_those_using(ddl, &index, evidence)?;
        let sql = "SELECT replace(overlay(pg_get_indexdef(indexrelid) PLACING '' FROM 7 FOR 7), ' ON ONLY ', ' ON ') FROM pg_index
            WHERE indexrelid = to_regclass($1) AND indisunique";
        if !tenants::other_sources(ddl, table, part.table_oid)?.is_empty() && ddl.policy_of(table)?.holds_other_rows() {
            plain = spi::one(sql, &[&index.quoted()])?.value::<Option<String>>()?;
        }
    }
    [sql].iter().chain(&plain).try_for_each(|sql| ddl.run_in(owner, &table.schema, sql))
}

/// The sequence of a serial column that has become an identity. False if something still uses it.
pub fn drop_serial_sequence(ddl: Ddl<'_>, name: &str, owner: crate::pg::Oid) -> Result<bool> {
    Ok(ddl.attempt(|| ddl.run_in(owner, "", &format!("DROP SEQUENCE {name}")))?.is_none())
}

/// For what the comparison of two databases removes or overwrites: an error if there is an objection.
pub fn require_ours(ddl: Ddl<'_>, id: CatalogId, loss: Loss) -> Result {
    let mut owners = owners::of(ddl.subscription.id, id, None)?;
    // Two subscriptions to one publisher both have its definitions.
    owners.has_other_users &= loss == Loss::Object;
    objection(loss, owners, Evidence::Inferred).map_or(Ok(()), |objection| Err(refusal(objection)))
}

fn refusal(objection: Objection) -> Error {
    Error::setup(objection.reason(), "To have the publisher's, drop or rename the one here.")
}

/// An error unless the rows of this unlogged table or materialized view are only a copy of the publisher's.
pub fn require_copied_rows(ddl: Ddl<'_>, name: &Name, has_rows_of_its_own: bool) -> Result {
    match local::relation(name)? {
        Some(found) if !has_rows_of_its_own => require_ours(ddl, found.id(), Loss::Object),
        _ => Err(refusal(Objection::SubscribersOwn)),
    }
}

/// For one that [`require_copied_rows`] has passed.
pub fn empty_view(name: &Name) -> Result {
    spi::dynamic(&format!("REFRESH MATERIALIZED VIEW {name} WITH NO DATA"), &[]).map(drop)
}

/// One that only the subscriber has stays. So does one that has the OID of the publisher's: that is an error.
pub fn unlink_large_object(ddl: Ddl<'_>, oid: u32) -> Result {
    let id = CatalogId { class: owners::LARGE_OBJECT, oid };
    require_ours(ddl, id, Loss::Definition)?;
    spi::execute("SELECT lo_unlink(oid) FROM pg_largeobject_metadata WHERE oid = $1::oid", &[&oid])?;
    owners::release(ddl.subscription.id, id)
}

/// For a table, or one of its columns, that the publisher no longer has. Its values go only on the publisher's word.
pub fn require_no_values(ddl: Ddl<'_>, table: &Name, column: Option<&str>, statement: &str) -> Result {
    let Some(found) = local::relation(table)? else { return Ok(()) };
    if column.is_none() && tables::feeding(table)?.iter().any(|state| state.local == *table) {
        return Err(Error::new(crate::error::Kind::Setup, "the stream still writes to it"));
    }
    if owners::has_only_copied_rows(ddl.subscription.id, found.id().oid)? {
        return Ok(());
    }
    ddl.run(ddl.subscription.owner(), &format!("LOCK {table}"))?;
    let test = column.map_or("true".into(), |column| format!("num_nonnulls({}) > 0", ident(column)));
    let look = || spi::dynamic(&format!("SELECT FROM {table} WHERE {test} LIMIT 1"), &[]);
    if spi::planned_as(role::Ownership { role: found.owner, schema: table::schema(&table.schema) }, look)?.is_empty() {
        return Ok(());
    }
    Err(Error::setup("it holds data", format!("To lose that, run {statement}.")))
}
