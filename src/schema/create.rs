//! Creates the objects that this side lacks.
//!
//! What has to be created is first stored as pending, in one transaction, and crossed off as it is made. So a crash
//! cannot leave a table that looks like the user's own but lacks its indexes.
use super::columns;
use super::columns::Editor;
use super::ddl::{Ddl, relation_owner};
use super::object::{Attribute, Details, Kind, Object, Table, table_key};
use super::poll::{layout, names};
use super::rights;
use super::shaped::{self, Adapted};
use super::statements;
use super::store::Awaits;
use crate::catalog::mapping::Mapping;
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
            _ if is_unvalidated_domain_check(object) => ddl.local_owner(object)?.is_none().then_some(Awaits::AllTables),
            _ => ddl.local_owner(object)?.is_none().then_some(Awaits::Nothing),
        };
        // With no capture, what is stored is what has been followed so far, and the next check goes on from there.
        let is_followed = awaits.is_none() && object.kind() != Kind::Schema && ddl.subscription.polls_schema();
        let is_stricter = object.kind() == Kind::DomainCheck && ddl.subscription.polls_schema() && has_domain(object)?;
        if !(is_stricter || is_followed && (object.kind() > Kind::Table || ddl.store().get(&object.key)?.is_some())) {
            ddl.store().put(object, ddl.lsn, awaits)?;
        }
    }
    Ok(())
}

fn is_unvalidated_domain_check(object: &Object) -> bool {
    matches!(&object.details, Details::DomainCheck { definition, .. } if definition.ends_with(" NOT VALID"))
}

fn has_domain(check: &Object) -> Result<bool> {
    let Details::DomainCheck { domain, .. } = &check.details else { return Ok(false) };
    let sql = "SELECT EXISTS (SELECT FROM pg_type WHERE typtype = 'd' AND format_type(oid, NULL) = $1)";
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
        ddl.store().forget_abandoned(&table)?;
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
    step(&mut || ddl.store().pending(Awaits::Nothing).map(|found| pending = found))?;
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
    let mut failed = Vec::new();
    for group in ordered.chunks(OBJECTS_A_TRANSACTION) {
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
        failed.iter().try_for_each(|(object, error)| {
            ddl.give_up("created", object, error).and(ddl.store().set_pending(&object.key, None))
        })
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

fn create(ddl: Ddl<'_>, object: &Object, attached: &[&Object]) -> Result {
    let is_missing = ddl.local_owner(object)?.is_none();
    ddl.store().set_pending(&object.key, None)?;
    if is_missing {
        ddl.store().claim(object)?;
    }
    if is_missing && partition_like_parent(ddl, object)? {
        rights::close_created(ddl, object, ddl.new_owner(object)?)?;
    } else if is_missing {
        let owner = ddl.new_owner(object)?;
        let name = &object.name;
        let (role, home) = match object.kind() {
            Kind::Schema | Kind::Extension => (ddl.subscription.owner(), name.schema.clone()),
            Kind::Table => (owner, ddl.table_of(object)?.schema),
            _ => (owner, name.schema.clone()),
        };
        if object.kind() == Kind::Extension || object.kind() != Kind::Schema && object.remote_schema.is_some() {
            ddl.ensure_schema(&home)?;
        }
        if let Some(table) = object.as_table() {
            ddl.ensure_schema(&home)?;
            let mut sequences = table.columns.iter().filter_map(|column| column.sequence.as_ref());
            sequences.try_for_each(|options| names::free_sequence(ddl, options))?;
        }
        statements::create(ddl, object, owner, attached)?.iter().try_for_each(|sql| ddl.run_in(role, &home, sql))?;
        if let Some(child) = object.as_table().filter(|table| table.bound.is_none() && !table.parents.is_empty())
            && ddl.table_of(object)? == *name
        {
            Editor { ddl, table: name.clone(), owner }.match_not_nulls(child)?;
        }
        rights::close_created(ddl, object, owner)?;
        match ddl.attempt(|| attach(ddl, object))? {
            // The default partition has yet to give up these rows, and one that is published on its own can wait.
            Some(error) if error.code == "23514" && object.under == object.oid => {
                ddl.store().set_pending(&object.key, Some(Awaits::AllTables))?
            }
            error => error.map_or(Ok(()), Err)?,
        }
    }
    // Under a column list, a check may need a column that is not here, so each is tried on its own.
    for check in attached.iter().filter(|part| part.kind() == Kind::Check) {
        if is_missing { part(ddl, check)? } else { ddl.store().set_pending(&check.key, None)? }
    }
    Ok(())
}

/// Does nothing for what is no partition.
fn attach(ddl: Ddl<'_>, object: &Object) -> Result {
    let Some(table) = object.as_table() else { return Ok(()) };
    let Some(sql) =
        statements::attach(&object.name, table).filter(|_| ddl.table_of(object).is_ok_and(|name| name == object.name))
    else {
        return Ok(());
    };
    let Some(owner) = relation_owner(&object.name)? else { return Ok(()) };
    with_room(ddl, table, &|| ddl.run_in(owner, &object.name.schema, &sql))
}

/// A partition that the publisher no longer has gives way to a new one.
fn with_room(ddl: Ddl<'_>, partition: &Table, place: &dyn Fn() -> Result) -> Result {
    while let Some(error) = ddl.attempt(place)? {
        if !layout::make_room(ddl, partition, &error)? {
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
    with_room(ddl, table, &|| ddl.run_in(parents_owner, &name.schema, &sql))?;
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
    parts.sort_by_key(|part| {
        (
            part.kind() != Kind::Table,
            part.kind() == Kind::ForeignKey,
            Reverse(part.depth),
            !part.is_identity(),
            part.oid,
        )
    });
}

/// One that cannot be made is named and left out. A table is owed its place as a partition.
pub fn part(ddl: Ddl<'_>, part: &Object) -> Result {
    ddl.store().set_pending(&part.key, None)?;
    if part.kind() == Kind::DomainCheck {
        return ddl.best_effort("created", part, || create(ddl, part, &[]));
    }
    let Some(details) = part.as_part() else { return ddl.best_effort("attached", part, || attach(ddl, part)) };
    let table = ddl.table_of(part)?;
    let is_mapped = part.table.as_ref() != Some(&table);
    let Some(owner) = relation_owner(&table)? else { return Ok(()) };
    // Attaching the partition has made its share of an index that its parent had already.
    let adopted = "SELECT EXISTS (SELECT FROM pg_inherits JOIN pg_index ON indexrelid = inhrelid WHERE inhparent = to_regclass($1) AND indrelid = to_regclass($2))";
    // A key that a mapping has loosened is an index here.
    let as_index = Object { details: Details::Index(details.clone()), ..part.clone() };
    if ddl.local_owner(part)?.is_some()
        || part.kind() == Kind::Key
            && ddl.local_owner(&as_index)?.is_some()
            && !Mapping::of_local(ddl.subscription.id, &table)?.is_plain()
        || details.inherits.is_some() && spi::one(adopted, &[&details.inherits, &table.quoted()])?.flag()
    {
        return Ok(());
    }
    // Under another table's name, an index's own could clash with that of a second mapped table.
    let name = if is_mapped { String::new() } else { ident(&part.name.name) + " " };
    let (definition, is_loosened) = match shaped::adapt(ddl, part, &table)? {
        Adapted::AsDescribed => (details.definition.clone(), false),
        Adapted::Redefined(definition) => (definition, false),
        Adapted::Loosened(definition) => (definition, true),
        Adapted::LeftOut => {
            return ddl.note(&format!("-- constraint {} of {table}", ident(&part.name.name)), shaped::LEFT_OUT);
        }
    };
    // Before version 18 a temporal key is a plain one, which every row passes too.
    let definition = match part.kind() {
        Kind::Key if !cfg!(feature = "pg18") => definition.replace(" WITHOUT OVERLAPS)", ")"),
        _ => definition,
    };
    let mut statements = vec![match part.kind() {
        _ if is_loosened => format!("CREATE INDEX {name}ON {table} USING {definition}"),
        Kind::Index => {
            let (unique, only) =
                (if details.unique { "UNIQUE " } else { "" }, if details.not_valid { "ONLY " } else { "" });
            format!("CREATE {unique}INDEX {name}ON {only}{table} USING {definition}")
        }
        Kind::Key if is_mapped => format!("ALTER TABLE {table} ADD {definition}"),
        _ => format!("ALTER TABLE {table} ADD CONSTRAINT {} {definition}", ident(&part.name.name)),
    }];
    let identity =
        ddl.store().get(&table_key(part.table_oid))?.and_then(|(_, table)| table.as_table()?.identity.clone());
    let identity =
        identity.filter(|identity| details.is_identity && !is_mapped && !is_loosened && identity.starts_with("USING"));
    statements.extend(identity.map(|identity| format!("ALTER TABLE ONLY {table} REPLICA IDENTITY {identity}")));
    let run = |statements: &[String]| {
        if ddl.subscription.polls_schema() && !is_mapped {
            names::free(ddl, part)?;
        }
        let referenced = referenced_table(part)?;
        statements.iter().try_for_each(|sql| ddl.run_referring(owner, &table.schema, referenced.as_deref(), sql))?;
        // One that was lifted for a while may be the user's.
        if part.key.starts_with("lifted:") { Ok(()) } else { ddl.store().claim(part) }
    };
    // What the check reads may have changed since the rows passed it.
    if details.may_read_tables && !details.not_valid && ddl.attempt(|| run(&statements))?.is_some() {
        return ddl.best_effort("created", part, || run(&[format!("{} NOT VALID", statements[0])]));
    }
    if ddl.local_owner(part)?.is_some() {
        return Ok(());
    }
    ddl.best_effort("created", part, || validating(owner, part, || run(&statements)))
}

/// Validating a foreign key plans a query of the referenced table, and planning calls that table's functions.
pub fn validating(owner: Oid, part: &Object, work: impl FnOnce() -> Result) -> Result {
    let sql = "SELECT relowner, relnamespace FROM pg_class WHERE oid = to_regclass($1)";
    let planner = spi::one(sql, &[&referenced_table(part)?])?.found()?;
    match planner.filter(|_| role::is_superuser(owner)) {
        Some(planner) => spi::planned_as(planner, work),
        None => work(),
    }
}

fn referenced_table(part: &Object) -> Result<Option<String>> {
    let Details::ForeignKey(key) = &part.details else { return Ok(None) };
    spi::one(r#"SELECT substring($1 FROM '\) REFERENCES ((?:"[^"]*"|[^"(])+)\(')"#, &[&key.definition])?.value()
}
