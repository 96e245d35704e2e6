//! Creates the objects that this side lacks.
//!
//! What has to be created is first stored as pending, in one transaction, and crossed off as it is made. So a crash
//! cannot leave a table that looks like the user's own but lacks its indexes.
use super::align::{Columns, LocalTable};
use super::object::{Attribute, Details, Kind, Object, Table, local_form};
use super::pending::Awaits;
use super::poll::{names, partitions};
use super::statements::Together;
use super::{Ddl, local, namesakes, parts, rights, statements, tenants};
use crate::catalog::{mapping, owners, tables};
use crate::error::{Error, Result};
use crate::pg::text::Name;
use crate::pg::{role, spi, xact};
use crate::sqlstate;
use description::{order, plain_type};
use plan::guard::Claim;
use plan::{Evidence, Sharing, When};
use std::collections::{HashMap, HashSet};

/// Each object holds a few locks until its transaction ends.
const OBJECTS_A_TRANSACTION: usize = 50;

/// Stores the descriptions, marking as pending what is missing here. Tables that exist are left as they are.
pub fn plan(ddl: Ddl<'_>, objects: &[Object]) -> Result {
    let mut tables: Vec<&Object> = objects.iter().filter(|object| object.kind() == Kind::Table).collect();
    tables.sort_by_key(|table| table.depth);
    let mut missing = HashSet::new();
    let mut unmapped = HashSet::new();
    // The roots whose partitions are ours to make. How any other is partitioned here is the user's business.
    let mut our_roots = HashSet::new();
    for table in tables.iter().filter(|table| table.under == table.oid) {
        if ddl.table_of(table)? == table.name {
            unmapped.insert(table.oid);
            let is_tenants = |found: local::Found| {
                Ok::<_, Error>(
                    owners::is_created(found.id())? && ddl.policy_of(&table.name)?.sharing == Sharing::Tenant,
                )
            };
            our_roots.extend(local::find(ddl, table)?.map_or(Ok(true), is_tenants)?.then_some(table.oid));
        }
    }
    for table in tables {
        let is_ours_to_make = match table.under {
            0 => !unmapped.is_empty(),
            root => root == table.oid || our_roots.contains(&root),
        };
        if is_ours_to_make && ddl.local_owner(table)?.is_none() {
            missing.insert(table.oid);
        }
    }
    let parents: HashSet<&Name> =
        objects.iter().filter_map(Object::as_table).flat_map(|table| &table.parents).collect();
    for object in objects {
        let awaits = match object.kind() {
            Kind::Table => missing.contains(&object.oid).then_some(Awaits::Nothing),
            kind if kind.is_part_of_table() => missing.contains(&object.table_oid).then(|| awaited_by(object)),
            _ if is_unvalidated_domain_check(object) => ddl.local_owner(object)?.is_none().then_some(Awaits::AllTables),
            _ => ddl.local_owner(object)?.is_none().then_some(Awaits::Nothing),
        };
        // With no capture, what is stored is what has been followed so far, and the next check goes on from there.
        let is_followed = awaits.is_none() && object.kind() != Kind::Schema && ddl.subscription.polls_schema();
        let is_stricter = object.kind() == Kind::DomainCheck && ddl.subscription.polls_schema() && has_domain(object)?;
        // With capture, reports that are still to come alter a new table's parents and types, from what is stored.
        let is_reported = match object.kind() {
            Kind::Table => parents.contains(&object.name),
            kind => kind.is_type(),
        };
        if is_reported
            && awaits.is_none()
            && ddl.subscription.capture_secret.is_some()
            && ddl.store().get(&object.key)?.is_some()
        {
            adopt(ddl, object)?;
            continue;
        }
        if !(is_stricter || is_followed && (object.kind() > Kind::Table || ddl.store().get(&object.key)?.is_some())) {
            ddl.store().put(object, ddl.lsn, awaits)?;
            if awaits.is_none() && !object.kind().is_part_of_table() {
                adopt(ddl, object)?;
            }
        }
    }
    Ok(())
}

/// Notes that the namesake which is here already stands for this object. In a whole database it follows the publisher's
/// as if it had been created, and so does one that another subscription has created for a table that they share.
fn adopt(ddl: Ddl<'_>, object: &Object) -> Result {
    let Some(found) = local::find(ddl, object)? else { return Ok(()) };
    namesakes::require_same_order(ddl, object)?;
    let is_shared =
        object.kind() < Kind::Table && mapping::has_tenants(ddl.subscription.id)? && owners::is_created(found.id())?;
    let claim = if ddl.subscription.brings_all() || is_shared { Claim::Created } else { Claim::Adopted };
    owners::claim(ddl.subscription.id, found.id(), &object.key, claim)
}

fn is_unvalidated_domain_check(object: &Object) -> bool {
    matches!(&object.details, Details::DomainCheck { definition, .. } if definition.ends_with(" NOT VALID"))
}

fn has_domain(check: &Object) -> Result<bool> {
    let Details::DomainCheck { domain, .. } = &check.details else { return Ok(false) };
    let sql = "SELECT EXISTS (SELECT FROM pg_type WHERE typtype = 'd' AND format_type(oid, NULL) = $1)";
    Ok(spi::one(sql, &[domain])?.flag())
}

/// Whether a table uses the domain of this check.
fn has_columns(check: &Object) -> Result<bool> {
    let Details::DomainCheck { domain, .. } = &check.details else { return Ok(false) };
    let sql = "SELECT EXISTS (SELECT FROM pg_depend WHERE (refclassid, refobjid, classid) = ('pg_type'::regclass, to_regtype($1), 'pg_class'::regclass))";
    Ok(spi::one(sql, &[domain])?.flag())
}

/// Takes on the indexes and constraints that a removed subscription still owed to `tables`, as the publisher has them now.
pub fn finish_abandoned(ddl: Ddl<'_>, tables: &HashSet<Name>, objects: &[Object]) -> Result {
    for object in objects {
        let table = ddl.table_of(object)?;
        if object.kind() < Kind::Table || !tables.contains(&table) {
            continue;
        }
        let is_owed = object.kind().is_part_of_table() && ddl.local_owner(object)?.is_none();
        // Only checks that were never validated are owed. The others came with the table.
        let awaits = if object.kind() == Kind::Check { Awaits::AllTables } else { awaited_by(object) };
        ddl.store().put(object, ddl.lsn, is_owed.then_some(awaits))?;
        ddl.pending().forget_abandoned(&table)?;
        if object.kind() == Kind::Table {
            adopt(ddl, object)?;
        }
    }
    Ok(())
}

/// Indexes are quicker to build after the rows, and a constraint that was never validated may not hold for them.
pub fn awaited_by(part: &Object) -> Awaits {
    match part.kind() {
        _ if part.comes_before_rows() => Awaits::Nothing,
        Kind::ForeignKey => Awaits::AllTables,
        _ if part.under == 0 || part.as_part().is_some_and(|check| check.may_read_tables) => Awaits::AllTables,
        _ => Awaits::Rows(part.under),
    }
}

/// How the work of creating is cut into transactions.
#[derive(Clone, Copy)]
pub enum Within {
    ThisTransaction,
    OwnTransactions,
}

impl Within {
    pub fn run<T>(self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        match self {
            Within::ThisTransaction => work(),
            Within::OwnTransactions => xact::transaction(work),
        }
    }
}

/// Creates what waits for nothing. A table that cannot be made is an error; anything else is named and left out.
pub fn tables_and_types(ddl: Ddl<'_>, within: Within) -> Result {
    let step = |work: &mut dyn FnMut() -> Result| match within {
        Within::ThisTransaction => work(),
        Within::OwnTransactions => xact::transaction(|| tables::lock_out_others().and_then(|()| work())),
    };
    let mut pending = Vec::new();
    step(&mut || ddl.pending().awaiting(Awaits::Nothing).map(|found| pending = found))?;
    if matches!(within, Within::ThisTransaction) && !pending.is_empty() {
        // A copier may be creating the same objects.
        tables::lock_out_others()?;
        pending = ddl.pending().awaiting(Awaits::Nothing)?;
    }
    if !pending.is_empty() {
        step(&mut || provide_owners(ddl, &pending))?;
    }
    pending.sort_by_key(|object| (object.kind(), object.depth, object.oid));
    let mut attached = HashMap::<u32, Vec<&Object>>::new();
    for object in pending.iter().filter(|object| matches!(object.kind(), Kind::Check | Kind::Sequence)) {
        attached.entry(object.table_oid).or_default().push(object);
    }
    let wanted: Vec<&Object> = pending.iter().filter(|object| object.kind() != Kind::Check).collect();
    let needs: Vec<_> = wanted.iter().map(|object| (object.key.as_str(), object.needs.as_slice())).collect();
    let ordered: Vec<&Object> = order::by_dependencies(&needs).into_iter().map(|at| wanted[at]).collect();
    let new_tables: HashSet<&Name> =
        ordered.iter().filter(|object| object.kind() == Kind::Table).map(|table| &table.name).collect();
    let mut failed = Vec::new();
    for group in ordered.chunks(OBJECTS_A_TRANSACTION) {
        step(&mut || {
            for &object in group {
                let attached = match attached.get(&object.oid) {
                    Some(attached) if object.kind() == Kind::Table => &attached[..],
                    _ => &[],
                };
                let parent = object.as_table().and_then(|table| table.parents.first());
                let has_new_parent = parent.is_some_and(|parent| new_tables.contains(parent));
                let together = Together { attached, has_new_parent };
                failed.extend(ddl.attempt(|| self::object(ddl, object, together))?.map(|error| (object, error)));
            }
            Ok(())
        })?;
    }
    if let Some((table, error)) = failed.iter().find(|(object, _)| object.kind() == Kind::Table) {
        let causes = failed.iter().filter(|(object, _)| object.kind() != Kind::Table).take(5);
        let causes: String = causes
            .map(|(object, error)| {
                format!("; nor {} {}: {}", object.word().to_lowercase(), object.name.name, error.message)
            })
            .collect();
        let message =
            format!("could not create table {}.{}: {}{causes}", table.name.schema, table.name.name, error.message);
        return Err(Error::setup(message, "Create or install what it needs here, or create the table by hand."));
    }
    step(&mut || {
        failed
            .iter()
            .try_for_each(|(object, error)| ddl.give_up("created", object, error).and(ddl.pending().cross_off(object)))
    })
}

/// Before any of these objects is made, so that a closed function can be opened to the owners of those that call it.
fn provide_owners(ddl: Ddl<'_>, pending: &[Object]) -> Result {
    let mut seen = HashSet::new();
    for object in pending {
        if !seen.contains(&object.owner) && ddl.local_owner(object)?.is_none() {
            seen.insert(&object.owner);
            ddl.new_owner(object)?;
        }
    }
    ddl.store()
        .closed_functions()?
        .iter()
        .try_for_each(|function| ddl.attempt(|| rights::admit_callers(ddl, function)).map(drop))
}

pub fn object(ddl: Ddl<'_>, object: &Object, together: Together<'_>) -> Result {
    ddl.pending().cross_off(object)?;
    let mut checks = together.attached.iter().filter(|part| part.kind() == Kind::Check);
    if ddl.local_owner(object)?.is_some() {
        adopt(ddl, object)?;
        return checks.try_for_each(|check| ddl.pending().cross_off(check));
    }
    if object.kind() == Kind::DomainCheck && mapping::has_tenants(ddl.subscription.id)? && has_columns(object)? {
        return ddl.note(&format!("-- constraint {}", object.name), "not done: other tenants' values need not pass it");
    }
    let owner = ddl.new_owner(object)?;
    if !partition_like_parent(ddl, object)? {
        let (role, home) = match object.kind() {
            Kind::Schema | Kind::Extension => (ddl.subscription.owner(), object.name.schema.clone()),
            Kind::Table => (owner, ddl.table_of(object)?.schema),
            _ => (owner, object.name.schema.clone()),
        };
        if matches!(object.kind(), Kind::Extension | Kind::Table)
            || object.kind() != Kind::Schema && object.remote_schema.is_some()
        {
            ddl.ensure_schema(&home)?;
        }
        let columns = object.as_table().into_iter().flat_map(|table| &table.columns);
        columns
            .filter_map(|column| column.sequence.as_ref())
            .try_for_each(|options| names::free_sequence(ddl, options))?;
        statements::create(ddl, object, owner, together)?.iter().try_for_each(|sql| ddl.run_in(role, &home, sql))?;
    }
    let id = local::find(ddl, object)?.map(|found| found.id());
    owners::claim(ddl.subscription.id, id.unwrap_or_default(), &object.key, Claim::Created)?;
    rights::close_created(ddl, object, owner)?;
    match_not_nulls(ddl, object)?;
    match ddl.attempt(|| attach(ddl, object))? {
        // The default partition has yet to give up these rows, and one that is published on its own can wait.
        Some(error) if error.code == sqlstate::CHECK_VIOLATION && object.under == object.oid => {
            ddl.pending().create_later(&object.key, Awaits::AllTables)?
        }
        error => error.map_or(Ok(()), Err)?,
    }
    // Under a column list, a check may need a column that is not here, so each is tried on its own.
    checks.try_for_each(|check| parts::create(ddl, check))
}

/// A child that has just been created has taken the NOT NULL of its parents, which it may lack on the publisher.
fn match_not_nulls(ddl: Ddl<'_>, child: &Object) -> Result {
    let Some(table) = child.as_table().filter(|table| table.bound.is_none() && !table.parents.is_empty()) else {
        return Ok(());
    };
    let Some(local) = LocalTable::of(ddl, child, ddl.table_of(child)?, When::Reached, Evidence::Reported)? else {
        return Ok(());
    };
    let here = local.columns()?;
    let now = local_form(table);
    let as_made = |column: &Attribute| Attribute {
        not_null: here.iter().any(|here| here.name == column.name && here.not_null),
        ..column.clone()
    };
    let followed: Vec<Attribute> = now.iter().map(as_made).collect();
    local.align_columns(Columns { followed: &followed, now: &now, sent: None, is_complete: false }).map(drop)
}

/// Does nothing for what is no partition, or is attached already.
pub fn attach(ddl: Ddl<'_>, object: &Object) -> Result {
    let Some(table) = object.as_table() else { return Ok(()) };
    let (Some(sql), Some(owner)) = (statements::attach(&object.name, table), local::relation_owner(&object.name)?)
    else {
        return Ok(());
    };
    if ddl.table_of(object)? != object.name || local::parent_of(&object.name)?.is_some() {
        return Ok(());
    }
    if tenants::would_narrow_default(ddl, object, &table.parents[0])? {
        return ddl.note(&format!("-- {sql}"), "not done: other tenants still have such rows in the default partition");
    }
    with_room(ddl, table, &|| ddl.run_in(owner, &object.name.schema, &sql))
}

/// A partition that the publisher no longer has gives way to a new one.
fn with_room(ddl: Ddl<'_>, partition: &Table, place: &dyn Fn() -> Result) -> Result {
    while let Some(error) = ddl.attempt(place)? {
        if !partitions::make_room(ddl, partition, &error)? {
            return Err(error);
        }
    }
    Ok(())
}

/// Makes a partition from its parent here, if it could not be made by itself and attached: the parent may have another
/// owner, or columns of its own, or lack one that the stream has yet to bring. False if there is no such need.
fn partition_like_parent(ddl: Ddl<'_>, object: &Object) -> Result<bool> {
    let Some(table) = object.as_table() else { return Ok(false) };
    let (Some(bound), Some(parent)) = (&table.bound, table.parents.first()) else { return Ok(false) };
    let name = ddl.table_of(object)?;
    let Some(parents_owner) = local::relation_owner(parent)? else { return Ok(false) };
    if name != object.name {
        return Ok(false);
    }
    let owner = ddl.new_owner(object)?;
    let above = local::columns(parent, None)?;
    let is_above = |column: &Attribute| {
        above.iter().any(|here| here.name == column.name && plain_type(&here.type_name) == column.plain_type())
    };
    if role::can_become(owner, parents_owner)
        && above.len() == table.columns.len()
        && table.columns.iter().all(is_above)
    {
        return Ok(false);
    }
    ddl.ensure_schema(&name.schema)?;
    if tenants::would_narrow_default(ddl, object, parent)? {
        let sql = format!("CREATE TABLE {name} (LIKE {parent} INCLUDING ALL){}", statements::partition_by(table));
        return ddl.run_in(parents_owner, &name.schema, &sql).map(|()| true);
    }
    let sql = format!("CREATE TABLE {name} PARTITION OF {parent} {bound}{}", statements::partition_by(table));
    with_room(ddl, table, &|| ddl.run_in(parents_owner, &name.schema, &sql))?;
    if owner != parents_owner {
        ddl.hand_over(&name, owner)?;
    }
    Ok(true)
}
