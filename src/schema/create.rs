//! Creates the objects that this side lacks.
//!
//! What has to be created is first stored as pending, in one transaction, and crossed off as it is made. So a crash
//! cannot leave a table that looks like the user's own but lacks its indexes.
use super::columns;
use super::ddl::{Ddl, relation_owner};
use super::object::{Attribute, Details, Kind, Object, table_key};
use super::statements;
use super::store::Awaits;
use crate::catalog::tables;
use crate::error::{Error, Result};
use crate::pg::text::{Name, ident};
use crate::pg::{Oid, role, spi, xact};
use description::order;
use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};

/// Each object holds a few locks until its transaction ends.
const OBJECTS_A_TRANSACTION: usize = 50;

/// Stores the descriptions, marking as pending what is missing here. Tables that exist are left as they are.
pub fn plan(ddl: Ddl<'_>, objects: &[Object]) -> Result {
    let mut tables: Vec<&Object> = objects.iter().filter(|object| object.kind() == Kind::Table).collect();
    tables.sort_by_key(|table| table.depth);
    let (mut missing, mut unmapped) = (HashSet::new(), HashSet::new());
    for table in tables.iter().filter(|table| table.under == table.oid) {
        if ddl.table_of(table)? == table.name {
            unmapped.insert(table.oid);
        }
    }
    for table in tables {
        // How a table is partitioned here is the user's business, unless it is created here too.
        let is_ours_to_make = match table.under {
            0 => !unmapped.is_empty(),
            root => root == table.oid || missing.contains(&root) && unmapped.contains(&root),
        };
        if is_ours_to_make && ddl.local_owner(table)?.is_none() {
            missing.insert(table.oid);
        }
    }
    for object in objects {
        let awaits = match object.kind() {
            Kind::Table => missing.contains(&object.oid).then_some(Awaits::Nothing),
            kind if kind.is_part_of_table() => missing.contains(&object.table_oid).then(|| awaited_by(object)),
            _ => ddl.local_owner(object)?.is_none().then_some(Awaits::Nothing),
        };
        ddl.store().put(object, ddl.lsn, awaits)?;
    }
    Ok(())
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
        ddl.store().forget_abandoned(&table)?;
    }
    Ok(())
}

/// Indexes are quicker to build after the rows, and a constraint that was never validated may not hold for them.
pub fn awaited_by(part: &Object) -> Awaits {
    match part.kind() {
        _ if part.comes_before_rows() => Awaits::Nothing,
        Kind::ForeignKey => Awaits::AllTables,
        _ if part.under == 0 => Awaits::AllTables,
        _ => Awaits::Rows(part.under),
    }
}

/// How the work of creating is cut into transactions.
#[derive(Clone, Copy)]
pub enum Within {
    ThisTransaction,
    OwnTransactions,
}

/// Creates what waits for nothing. A table that cannot be made is an error; anything else is named and left out.
pub fn tables_and_types(ddl: Ddl<'_>, within: Within) -> Result {
    let step = |work: &mut dyn FnMut() -> Result| match within {
        Within::ThisTransaction => work(),
        Within::OwnTransactions => xact::transaction(|| tables::lock_out_others().and_then(|()| work())),
    };
    let mut pending = Vec::new();
    step(&mut || ddl.store().pending(Awaits::Nothing).map(|found| pending = found))?;
    pending.sort_by_key(|object| (object.kind(), object.depth, object.oid));
    let mut attached = HashMap::<u32, Vec<&Object>>::new();
    for object in pending.iter().filter(|object| matches!(object.kind(), Kind::Check | Kind::Sequence)) {
        attached.entry(object.table_oid).or_default().push(object);
    }
    let wanted: Vec<&Object> = pending.iter().filter(|object| object.kind() != Kind::Check).collect();
    let needs: Vec<_> =
        wanted.iter().map(|object| (object.key.as_str(), object.needs.as_deref().unwrap_or_default())).collect();
    let mut left: Vec<&Object> = order::by_dependencies(&needs).into_iter().map(|at| wanted[at]).collect();
    // Where dependencies are unknown any order could be wrong, so what fails is tried again while something succeeds.
    let is_order_known = wanted.iter().all(|object| object.needs.is_some());
    let failed = loop {
        let mut failed = Vec::new();
        for group in left.chunks(OBJECTS_A_TRANSACTION) {
            step(&mut || {
                for &object in group {
                    let attached = match attached.get(&object.oid) {
                        Some(attached) if object.kind() == Kind::Table => &attached[..],
                        _ => &[],
                    };
                    failed.extend(ddl.attempt(|| create(ddl, object, attached))?.map(|error| (object, error)));
                }
                Ok(())
            })?;
        }
        if is_order_known || failed.len() == left.len() || failed.is_empty() {
            break failed;
        }
        left = failed.iter().map(|(object, _)| *object).collect();
    };
    if let Some((table, error)) = failed.iter().find(|(object, _)| object.kind() == Kind::Table) {
        let causes = failed.iter().filter(|(object, _)| object.kind() != Kind::Table).take(5);
        let causes: String = causes
            .map(|(object, error)| {
                format!("; nor {} {}: {}", object.kind().word().to_lowercase(), object.name.name, error.message)
            })
            .collect();
        let message =
            format!("could not create table {}.{}: {}{causes}", table.name.schema, table.name.name, error.message);
        return Err(Error::setup(message, "Create or install what it needs here, or create the table by hand."));
    }
    step(&mut || {
        failed.iter().try_for_each(|(object, error)| {
            ddl.give_up("created", object, error).and(ddl.store().set_pending(&object.key, None))
        })
    })
}

fn create(ddl: Ddl<'_>, object: &Object, attached: &[&Object]) -> Result {
    let is_missing = ddl.local_owner(object)?.is_none();
    if is_missing && !partition_like_parent(ddl, object)? {
        let owner = ddl.new_owner(object)?;
        let name = &object.name;
        let (role, home) = match object.kind() {
            Kind::Schema | Kind::Extension => (ddl.subscription.owner(), name.schema.clone()),
            Kind::Table => (owner, ddl.table_of(object)?.schema),
            _ => (owner, name.schema.clone()),
        };
        if object.kind() == Kind::Table {
            ddl.ensure_schema(&home)?;
        }
        statements::create(ddl, object, owner, attached)?.iter().try_for_each(|sql| ddl.run_in(role, &home, sql))?;
    }
    // Under a column list, a check may need a column that is not here, so each is tried on its own.
    for check in attached.iter().filter(|part| part.kind() == Kind::Check) {
        if is_missing { part(ddl, check)? } else { ddl.store().set_pending(&check.key, None)? }
    }
    ddl.store().set_pending(&object.key, None)
}

/// Makes a partition from its parent here, if it could not be made by itself and attached: the parent may have another
/// owner, or columns of its own, or lack one that the stream has yet to bring. False if there is no such need.
fn partition_like_parent(ddl: Ddl<'_>, object: &Object) -> Result<bool> {
    let Some(table) = object.as_table() else { return Ok(false) };
    let (Some(bound), Some(parent)) = (&table.bound, table.parents.first()) else { return Ok(false) };
    let (name, owner, above) = (ddl.table_of(object)?, ddl.new_owner(object)?, columns::local_columns(parent)?);
    let Some(parents_owner) = relation_owner(parent)?.filter(|_| name == object.name) else { return Ok(false) };
    let is_above =
        |column: &Attribute| above.iter().any(|here| here.name == column.name && here.type_name == column.plain_type());
    if role::can_become(owner, parents_owner)
        && above.len() == table.columns.len()
        && table.columns.iter().all(is_above)
    {
        return Ok(false);
    }
    ddl.ensure_schema(&name.schema)?;
    let sql = format!("CREATE TABLE {name} PARTITION OF {parent} {bound}{}", statements::partition_by(table));
    ddl.run_in(parents_owner, &name.schema, &sql)?;
    if owner != parents_owner {
        ddl.hand_over(&name, owner)?;
    }
    Ok(true)
}

/// The indexes and constraints that wait for this, in an order in which they can be made.
pub fn pending_parts(ddl: Ddl<'_>, awaited: Awaits) -> Result<Vec<Object>> {
    let mut pending = ddl.store().pending(awaited)?;
    sort_parts(&mut pending);
    Ok(pending)
}

/// Partitions first: the index of a partitioned table then adopts theirs, names and all.
pub fn sort_parts(parts: &mut [Object]) {
    parts.sort_by_key(|part| (part.kind() == Kind::ForeignKey, Reverse(part.depth), !part.is_identity(), part.oid));
}

/// One that cannot be made is named and left out.
pub fn part(ddl: Ddl<'_>, part: &Object) -> Result {
    ddl.store().set_pending(&part.key, None)?;
    let Some(details) = part.as_part() else { return Ok(()) };
    let table = ddl.table_of(part)?;
    let is_mapped = part.table.as_ref() != Some(&table);
    let Some(owner) = relation_owner(&table)? else { return Ok(()) };
    // Attaching the partition has made its share of an index that its parent had already.
    let adopted = "SELECT EXISTS (SELECT FROM pg_inherits JOIN pg_index ON indexrelid = inhrelid WHERE inhparent = to_regclass($1) AND indrelid = to_regclass($2))";
    if ddl.local_owner(part)?.is_some()
        || details.inherits.is_some() && spi::one(adopted, &[&details.inherits, &table.quoted()])?.flag()
    {
        return Ok(());
    }
    // Under another table's name, an index's own could clash with that of a second mapped table.
    let (name, definition) =
        (if is_mapped { String::new() } else { ident(&part.name.name) + " " }, &details.definition);
    let mut statements = vec![match part.kind() {
        Kind::Index => {
            format!("CREATE {}INDEX {name}ON {table} USING {definition}", if details.unique { "UNIQUE " } else { "" })
        }
        Kind::Key if is_mapped => format!("ALTER TABLE {table} ADD {definition}"),
        _ => format!("ALTER TABLE {table} ADD CONSTRAINT {} {definition}", ident(&part.name.name)),
    }];
    let identity =
        ddl.store().get(&table_key(part.table_oid))?.and_then(|(_, table)| table.as_table()?.identity.clone());
    let identity = identity.filter(|identity| details.is_identity && !is_mapped && identity.starts_with("USING"));
    statements.extend(identity.map(|identity| format!("ALTER TABLE ONLY {table} REPLICA IDENTITY {identity}")));
    let create = || statements.iter().try_for_each(|sql| ddl.run_in(owner, &table.schema, sql));
    ddl.best_effort("created", part, || validating(owner, part, create))
}

/// Validating a foreign key plans a query of the referenced table, and planning calls that table's functions.
pub fn validating(owner: Oid, part: &Object, work: impl FnOnce() -> Result) -> Result {
    let planner = match &part.details {
        Details::ForeignKey(key) if role::is_superuser(owner) => referenced_owner(&key.definition)?,
        _ => None,
    };
    match planner {
        Some(planner) => spi::planned_as(planner, work),
        None => work(),
    }
}

fn referenced_owner(foreign_key: &str) -> Result<Option<Oid>> {
    let sql = r#"SELECT relowner FROM pg_class WHERE oid = to_regclass(substring($1 FROM '\) REFERENCES ((?:"[^"]*"|[^"(])+)\('))"#;
    spi::query(sql, &[&foreign_key])?.first().map(|row| row.value()).transpose()
}
