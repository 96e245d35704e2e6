//! A type of the publisher's that is new to us, and the type that has its name here. Its values would be read as that one's.
use super::object::{Attribute, Details, Object};
use super::poll::names;
use super::{Ddl, align, guard, local, localize};
use crate::catalog::owners;
use crate::error::{Error, Result};
use crate::pg::libpq::Connection;
use crate::pg::text::{Name, ident};
use crate::row::{Json, list, record, records};
use plan::guard::Claim;
use plan::{Evidence, When};

/// The other types that are described under its name.
pub fn described(ddl: Ddl<'_>, one: &Object) -> Result<Vec<Object>> {
    let mut all = ddl.store().all_named(&one.name)?;
    all.retain(|other| other.kind().is_type() && other.key != one.key && other.remote_schema == one.remote_schema);
    Ok(all)
}

/// Whether a copy has given the name to a type that the stream has yet to come to.
pub fn has_later(ddl: Ddl<'_>, one: &Object) -> Result<bool> {
    for other in described(ddl, one)? {
        if ddl.store().is_ahead(&other.key, ddl.lsn)? {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Before a type is followed as a report has it. `old` is its earlier description.
pub fn before_report(ddl: Ddl<'_>, old: Option<&Object>, new: &Object) -> Result {
    let is_renamed = new.asked && old.is_some_and(|old| old.name != new.name);
    if old.is_none() || is_renamed {
        give_way(ddl, new)?;
    }
    let Details::Composite { columns } = &new.details else { return Ok(()) };
    // A tenant's new type may yet be altered, as another's has been. Its values come once a command uses it.
    let is_used_as_another = !new.asked
        && old.is_none_or(|old| old.details == new.details)
        && local::members(&new.name)?.len() != columns.len();
    if is_renamed || is_used_as_another { release_if_shared(ddl, new) } else { Ok(()) }
}

fn give_way(ddl: Ddl<'_>, new: &Object) -> Result {
    let Some(found) = local::find(ddl, new)? else { return Ok(()) };
    if has_later(ddl, new)? {
        return Ok(());
    }
    for holder in described(ddl, new)? {
        // The comparison of a whole database may have replaced it already.
        if !owners::stands_for_another(ddl.subscription.id, found.id(), &holder.key)? {
            names::set_aside(ddl, &holder)?;
        }
    }
    Ok(())
}

/// Before the composite type that is here is first taken for `new`.
pub fn require_same_order(ddl: Ddl<'_>, new: &Object) -> Result {
    let (Details::Composite { columns }, Some(found)) = (&new.details, local::find(ddl, new)?) else { return Ok(()) };
    let owners = guard::owners_of(ddl, new, found.id(), Evidence::Inferred)?;
    let is_followed =
        owners.claim != Claim::None && !owners::stands_for_another(ddl.subscription.id, found.id(), &new.key)?;
    if is_followed || !plan::objects::is_misplaced(&local::members(&new.name)?, columns) || has_later(ddl, new)? {
        return Ok(());
    }
    if owners.has_other_users && owners::is_created(found.id())? {
        return release_if_shared(ddl, new);
    }
    Err(Error::setup(
        format!("type {} has its attributes in another order here, so they would get each other's values", new.name),
        format!("Create it again with the publisher's order: {}.", list(columns, |column| ident(&column.name))),
    ))
}

/// The composite types in the values of these tables, with the names of their attributes alone.
pub fn composites_in(publisher: &mut Connection, tables: Vec<u32>) -> Result<Vec<Object>> {
    let sql = "WITH RECURSIVE used (oid) AS (
            SELECT atttypid FROM pg_attribute WHERE attrelid = ANY ($1::oid[]) AND atttypid >= 16384
            UNION SELECT part FROM used JOIN pg_type t USING (oid),
                unnest(ARRAY[typelem, typbasetype] || ARRAY(SELECT atttypid FROM pg_attribute WHERE attrelid = typrelid)) part
            WHERE part >= 16384)
        SELECT t.oid, nspname, typname,
               (SELECT json_agg(attname ORDER BY attnum) FROM pg_attribute WHERE attrelid = typrelid AND attnum > 0 AND NOT attisdropped)
        FROM used JOIN pg_type t USING (oid) JOIN pg_namespace n ON n.oid = typnamespace
        WHERE EXISTS (SELECT FROM pg_class c WHERE c.oid = typrelid AND relkind = 'c' AND relnatts > 1)";
    record! { struct Composite { oid: u32, schema: String, name: String, attributes: Option<Json<Vec<String>>> } }
    let as_object = |Composite { oid, schema, name, attributes }: Composite| {
        let names = attributes.into_iter().flat_map(|names| names.0);
        let columns = names.map(|name| Attribute { name, ..Attribute::default() }).collect();
        Object {
            key: format!("pg_type:{oid}"),
            oid,
            ..Object::named(Name::new(&schema, &name), Details::Composite { columns })
        }
    };
    Ok(records(publisher.query(sql, &[&tables])?)?.into_iter().map(as_object).collect())
}

/// For what [`composites_in`] has found.
pub fn require_same_orders(ddl: Ddl<'_>, mut composites: Vec<Object>) -> Result {
    localize::all(ddl.subscription.id, &mut composites)?;
    for new in &composites {
        let Details::Composite { columns } = &new.details else { continue };
        // The columns here may have another type.
        if plan::objects::is_misplaced(&local::members(&new.name)?, columns)
            && !align::users_of(ddl, &new.name)?.is_empty()
        {
            require_same_order(ddl, new)?;
        }
    }
    Ok(())
}

fn release_if_shared(ddl: Ddl<'_>, new: &Object) -> Result {
    let Details::Composite { columns } = &new.details else { return Ok(()) };
    align::take_steps(ddl, new, When::Reached, Evidence::Reported, |members, terms| {
        if terms.owners.has_other_users { plan::objects::successor(members, columns) } else { Vec::new() }
    })
}
