//! Creates the objects that this side lacks.
//!
//! What has to be created is first stored as pending, in one transaction, and crossed off as it is made. So a crash
//! cannot leave a table that looks like the user's own but lacks its indexes.
use super::columns;
use super::ddl::{Ddl, reference, relation_owner};
use super::object::{Attribute, Awaits, Kind, Object, table_key};
use crate::catalog::tables;
use crate::error::{Error, Result};
use crate::pg::text::{Name, ident, literal};
use crate::pg::{Oid, role, spi, xact};
use crate::row::list;
use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};

/// Each object holds a few locks until its transaction ends.
const OBJECTS_A_TRANSACTION: usize = 50;

/// Stores the descriptions, marking as pending what is missing here. Tables that exist are left as they are.
pub fn plan(ddl: Ddl<'_>, objects: &[Object]) -> Result {
    let mut tables: Vec<&Object> = objects.iter().filter(|object| object.kind == Kind::Table).collect();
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
        let awaits = match object.kind {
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
        if object.kind < Kind::Table || !tables.contains(&table) {
            continue;
        }
        let is_owed = object.kind.is_part_of_table() && ddl.local_owner(object)?.is_none();
        // Only checks that were never validated are owed. The others came with the table.
        let awaits = if object.kind == Kind::Check { Awaits::AllTables } else { awaited_by(object) };
        ddl.store().put(object, ddl.lsn, is_owed.then_some(awaits))?;
        ddl.store().forget_abandoned(&table)?;
    }
    Ok(())
}

/// Indexes are quicker to build after the rows, and a constraint that was never validated may not hold for them.
pub fn awaited_by(part: &Object) -> Awaits {
    match part.kind {
        Kind::Check if !part.not_valid => Awaits::Nothing,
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
    pending.sort_by_key(|object| (object.kind, object.depth, object.oid));
    let mut attached = HashMap::<u32, Vec<&Object>>::new();
    for object in pending.iter().filter(|object| matches!(object.kind, Kind::Check | Kind::Sequence)) {
        attached.entry(object.table_oid).or_default().push(object);
    }
    // Any order could be wrong, so what fails is tried again for as long as something else succeeds.
    let mut left: Vec<&Object> = pending.iter().filter(|object| object.kind != Kind::Check).collect();
    let failed = loop {
        let mut failed = Vec::new();
        for group in left.chunks(OBJECTS_A_TRANSACTION) {
            step(&mut || {
                for &object in group {
                    let attached =
                        attached.get(&object.oid).filter(|_| object.kind == Kind::Table).map_or(&[][..], Vec::as_slice);
                    failed.extend(ddl.attempt(|| create(ddl, object, attached))?.map(|error| (object, error)));
                }
                Ok(())
            })?;
        }
        if failed.len() == left.len() || failed.is_empty() {
            break failed;
        }
        left = failed.iter().map(|(object, _)| *object).collect();
    };
    if let Some((table, error)) = failed.iter().find(|(object, _)| object.kind == Kind::Table) {
        let causes = failed.iter().filter(|(object, _)| object.kind != Kind::Table).take(5);
        let causes: String = causes
            .map(|(object, error)| {
                format!("; nor {} {}: {}", object.kind.word().to_lowercase(), object.name.name, error.message)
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
        let (name, definition) = (&object.name, &object.definition);
        let statements = match object.kind {
            Kind::Table => table(ddl, object, attached)?,
            Kind::Schema => {
                vec![format!("CREATE SCHEMA {} AUTHORIZATION {}", ident(&name.name), ident(&role::name(owner)))]
            }
            Kind::Extension => {
                vec![format!("CREATE EXTENSION {} SCHEMA {} CASCADE", ident(&name.name), ident(&name.schema))]
            }
            Kind::Collation => vec![format!("CREATE COLLATION {name} {definition}")],
            Kind::Enum => {
                vec![format!("CREATE TYPE {name} AS ENUM ({})", list(&object.labels, |(_, label)| literal(label)))]
            }
            Kind::Range => vec![format!("CREATE TYPE {name} AS RANGE ({definition})")],
            Kind::Composite => {
                vec![format!(
                    "CREATE TYPE {name} AS ({})",
                    list(&object.columns, |column| format!("{} {}", ident(&column.name), column.type_name))
                )]
            }
            Kind::Domain => {
                let default = object.default.as_ref().map(|default| format!(" DEFAULT {default}")).unwrap_or_default();
                vec![format!(
                    "CREATE DOMAIN {name} AS {definition}{default}{}",
                    if object.not_null { " NOT NULL" } else { "" }
                )]
            }
            Kind::Sequence => vec![format!("CREATE SEQUENCE {name} {definition}")],
            Kind::Function => vec![definition.clone()],
            Kind::DomainCheck => {
                vec![format!(
                    "ALTER DOMAIN {} ADD CONSTRAINT {} {definition}",
                    object.domain.as_deref().unwrap_or_default(),
                    ident(&name.name)
                )]
            }
            Kind::Check | Kind::Key | Kind::Index | Kind::ForeignKey => Vec::new(),
        };
        let (role, home) = match object.kind {
            Kind::Schema | Kind::Extension => (ddl.subscription.owner(), name.schema.clone()),
            Kind::Table => (owner, ddl.table_of(object)?.schema),
            _ => (owner, name.schema.clone()),
        };
        if object.kind == Kind::Table {
            ddl.ensure_schema(&home)?;
        }
        statements.iter().chain(&comment(ddl, object)?).try_for_each(|sql| ddl.run_in(role, &home, sql))?;
    }
    // Under a column list, a check may need a column that is not here, so each is tried on its own.
    for check in attached.iter().filter(|part| part.kind == Kind::Check) {
        if is_missing { part(ddl, check)? } else { ddl.store().set_pending(&check.key, None)? }
    }
    ddl.store().set_pending(&object.key, None)
}

/// Makes a partition from its parent here, if it could not be made by itself and attached: the parent may have another
/// owner, or columns of its own, or lack one that the stream has yet to bring. False if there is no such need.
fn partition_like_parent(ddl: Ddl<'_>, table: &Object) -> Result<bool> {
    let (Kind::Table, Some(bound), Some(parent)) = (table.kind, &table.bound, table.parents.first()) else {
        return Ok(false);
    };
    let (name, owner, above) = (ddl.table_of(table)?, ddl.new_owner(table)?, columns::local_columns(parent)?);
    let Some(parents_owner) = relation_owner(parent)?.filter(|_| name == table.name) else { return Ok(false) };
    let is_above =
        |column: &Attribute| above.iter().any(|here| here.name == column.name && here.type_name == column.plain_type());
    if role::can_become(owner, parents_owner)
        && above.len() == table.columns.len()
        && table.columns.iter().all(is_above)
    {
        return Ok(false);
    }
    ddl.ensure_schema(&name.schema)?;
    ddl.run_in(
        parents_owner,
        &name.schema,
        &format!("CREATE TABLE {name} PARTITION OF {parent} {bound}{}", partition_by(table)),
    )?;
    if owner != parents_owner {
        ddl.hand_over(&name, owner)?;
    }
    Ok(true)
}

fn partition_by(table: &Object) -> String {
    table.partition_key.as_ref().map(|key| format!(" PARTITION BY {key}")).unwrap_or_default()
}

fn comment(ddl: Ddl<'_>, object: &Object) -> Result<Option<String>> {
    let target = match object.kind {
        Kind::Extension | Kind::DomainCheck => return Ok(None),
        Kind::Table => ddl.table_of(object)?.to_string(),
        _ => reference(object),
    };
    Ok(object.comment.as_ref().map(|text| format!("COMMENT ON {} {target} IS {}", object.kind.word(), literal(text))))
}

/// A table under another name is made plain: its partitions and parents would not be mapped with it.
fn table(ddl: Ddl<'_>, table: &Object, attached: &[&Object]) -> Result<Vec<String>> {
    let name = ddl.table_of(table)?;
    let is_mapped = name != table.name;
    let above =
        table.parents.first().filter(|_| !is_mapped).map(columns::local_columns).transpose()?.unwrap_or_default();

    let inherits = !is_mapped && table.bound.is_none() && !table.parents.is_empty();
    let columns = table.replicated_columns().filter(|column| !(inherits && column.inherited));
    let checks = attached.iter().filter(|part| part.kind == Kind::Check && !table.has_column_list());
    let checks = checks.map(|check| format!("CONSTRAINT {} {}", ident(&check.name.name), check.definition));
    let mut create = format!(
        "CREATE TABLE {name} ({})",
        list(columns.map(|column| columns::definition(table, column, is_mapped)).chain(checks), |part| part)
    );
    if inherits {
        create += &format!(" INHERITS ({})", list(&table.parents, |parent| parent.to_string()));
    }
    if !is_mapped {
        create += &partition_by(table);
    }
    if !table.definition.is_empty() {
        create += &format!(" WITH ({})", table.definition);
    }
    let mut statements = vec![create];
    for column in table.replicated_columns() {
        let mut actions: Vec<String> = column.storage.iter().map(|storage| format!("SET STORAGE {storage}")).collect();
        if let Some(inherited) = above.iter().find(|here| here.name == column.name && inherits && column.inherited) {
            actions.extend(column.default.iter().map(|default| format!("SET DEFAULT {default}")));
            actions.extend(
                (inherited.not_null != column.not_null)
                    .then(|| format!("{} NOT NULL", if column.not_null { "SET" } else { "DROP" })),
            );
        }
        statements.extend(
            actions
                .iter()
                .map(|action| format!("ALTER TABLE ONLY {name} ALTER COLUMN {} {action}", ident(&column.name))),
        );
    }
    let identity = table.identity.iter().filter(|identity| ["FULL", "NOTHING"].contains(&identity.as_str()));
    statements.extend(identity.map(|identity| format!("ALTER TABLE ONLY {name} REPLICA IDENTITY {identity}")));
    statements.extend(attach(table).filter(|_| !is_mapped));
    for sequence in attached.iter().filter(|part| part.kind == Kind::Sequence && name.schema == part.name.schema) {
        let column =
            sequence.owned_by.iter().filter(|name| table.replicated_columns().any(|column| column.name == **name));
        statements
            .extend(column.map(|column| format!("ALTER SEQUENCE {} OWNED BY {name}.{}", sequence.name, ident(column))));
    }
    Ok(statements)
}

pub fn attach(partition: &Object) -> Option<String> {
    Some(format!(
        "ALTER TABLE {} ATTACH PARTITION {} {}",
        partition.parents.first()?,
        partition.name,
        partition.bound.as_ref()?
    ))
}

/// The indexes and constraints that wait for this, in an order in which they can be made.
pub fn pending_parts(ddl: Ddl<'_>, awaited: Awaits) -> Result<Vec<Object>> {
    let mut pending = ddl.store().pending(awaited)?;
    sort_parts(&mut pending);
    Ok(pending)
}

/// Partitions first: the index of a partitioned table then adopts theirs, names and all.
pub fn sort_parts(parts: &mut [Object]) {
    parts.sort_by_key(|part| (part.kind == Kind::ForeignKey, Reverse(part.depth), !part.is_identity, part.oid));
}

/// One that cannot be made is named and left out.
pub fn part(ddl: Ddl<'_>, part: &Object) -> Result {
    ddl.store().set_pending(&part.key, None)?;
    let table = ddl.table_of(part)?;
    let is_mapped = part.table.as_ref() != Some(&table);
    let Some(owner) = relation_owner(&table)? else { return Ok(()) };
    // Attaching the partition has made its share of an index that its parent had already.
    let adopted = "SELECT EXISTS (SELECT FROM pg_inherits JOIN pg_index ON indexrelid = inhrelid WHERE inhparent = to_regclass($1) AND indrelid = to_regclass($2))";
    if ddl.local_owner(part)?.is_some()
        || part.inherits.is_some() && spi::one(adopted, &[&part.inherits, &table.quoted()])?.flag(0)
    {
        return Ok(());
    }
    // Under another table's name, an index's own could clash with that of a second mapped table.
    let (name, definition) = (if is_mapped { String::new() } else { ident(&part.name.name) + " " }, &part.definition);
    let mut statements = vec![match part.kind {
        Kind::Index => {
            format!("CREATE {}INDEX {name}ON {table} USING {definition}", if part.unique { "UNIQUE " } else { "" })
        }
        Kind::Key if is_mapped => format!("ALTER TABLE {table} ADD {definition}"),
        _ => format!("ALTER TABLE {table} ADD CONSTRAINT {} {definition}", ident(&part.name.name)),
    }];
    let identity = ddl.store().get(&table_key(part.table_oid))?.and_then(|(_, table)| table.identity);
    let identity = identity.filter(|identity| part.is_identity && !is_mapped && identity.starts_with("USING"));
    statements.extend(identity.map(|identity| format!("ALTER TABLE ONLY {table} REPLICA IDENTITY {identity}")));
    let create = || statements.iter().try_for_each(|sql| ddl.run_in(owner, &table.schema, sql));
    // Validation plans a query of the referenced table, and planning calls that table's functions.
    let is_privileged = part.kind == Kind::ForeignKey && role::is_superuser(owner);
    let planner = if is_privileged { referenced_owner(definition)? } else { None };
    ddl.best_effort("created", part, || match planner {
        Some(planner) => spi::planned_as(planner, create),
        None => create(),
    })
}

fn referenced_owner(foreign_key: &str) -> Result<Option<Oid>> {
    let sql = r#"SELECT relowner FROM pg_class WHERE oid = to_regclass(substring($1 FROM '\) REFERENCES ((?:"[^"]*"|[^"(])+)\('))"#;
    spi::query(sql, &[&foreign_key])?.first().map(|row| row.oid(0)).transpose()
}
