//! Makes the changes between two descriptions of an object.
use super::columns::{self, Editor};
use super::create;
use super::ddl::{Ddl, reference, relation_owner};
use super::object::{Awaits, Kind, Object, table_key};
use crate::catalog::{sources, tables};
use crate::error::Result;
use crate::pg::text::{Name, ident, literal};
use crate::pg::{Oid, spi};
use crate::row::list;

/// For anything but a table. Does nothing if the object is not here.
pub fn object(ddl: Ddl<'_>, old: &Object, new: &Object) -> Result {
    // A part is found by its table, which has been renamed already.
    let old = &Object { table: new.table.clone(), domain: new.domain.clone(), ..old.clone() };
    if old.name != new.name
        && ddl.local_owner(new)?.is_none()
        && let Some(owner) = ddl.local_owner(old)?
    {
        rename(ddl, owner, old, new)?;
    }
    let Some(owner) = ddl.local_owner(new)? else { return Ok(()) };
    let run = |action: &str| {
        ddl.run_in(owner, &new.name.schema, &format!("ALTER {} {} {action}", new.kind.word(), reference(new)))
    };
    match new.kind {
        Kind::Enum => {
            for (oid, label) in &new.labels {
                if let Some((_, was)) = old.labels.iter().find(|was| was.0 == *oid && was.1 != *label)
                    && local_labels(&new.name)?.contains(was)
                {
                    run(&format!("RENAME VALUE {} TO {}", literal(was), literal(label)))?;
                }
            }
            add_labels(ddl, owner, &new.name, &new.labels.iter().map(|(_, label)| label.clone()).collect::<Vec<_>>())
        }
        Kind::Domain => {
            if old.default != new.default {
                run(&new.default.as_ref().map_or("DROP DEFAULT".into(), |default| format!("SET DEFAULT {default}")))?;
            }
            if old.not_null == new.not_null {
                Ok(())
            } else {
                run(if new.not_null { "SET NOT NULL" } else { "DROP NOT NULL" })
            }
        }
        Kind::Composite => {
            for gone in old.columns.iter().filter(|column| new.columns.iter().all(|kept| kept.number != column.number))
            {
                run(&format!("DROP ATTRIBUTE IF EXISTS {}", ident(&gone.name)))?;
            }
            for column in &new.columns {
                let (name, is_here) = (
                    ident(&column.name),
                    columns::local_columns(&new.name)?.iter().any(|here| here.name == column.name),
                );
                match old.columns.iter().find(|was| was.number == column.number) {
                    None if !is_here => run(&format!("ADD ATTRIBUTE {name} {}", column.type_name))?,
                    Some(was) if !is_here => run(&format!("RENAME ATTRIBUTE {} TO {name}", ident(&was.name)))?,
                    Some(was) if was.type_name != column.type_name && new.asked => {
                        run(&format!("ALTER ATTRIBUTE {name} TYPE {}", column.type_name))?
                    }
                    _ => {}
                }
            }
            Ok(())
        }
        Kind::Sequence if old.definition != new.definition => run(&new.definition),
        Kind::Function if old.definition != new.definition && new.asked => {
            ddl.run_in(owner, &new.name.schema, &new.definition)
        }
        Kind::Check | Kind::ForeignKey if old.not_valid && !new.not_valid => {
            let sql = format!("ALTER TABLE {} VALIDATE CONSTRAINT {}", ddl.table_of(new)?, ident(&new.name.name));
            ddl.best_effort("validated", new, || ddl.run(owner, &sql))
        }
        _ => Ok(()),
    }
}

fn rename(ddl: Ddl<'_>, owner: Oid, old: &Object, new: &Object) -> Result {
    let (from, to) = (ident(&old.name.name), ident(&new.name.name));
    match new.kind {
        Kind::Extension => Ok(()),
        Kind::Schema => {
            ddl.run(ddl.subscription.owner(), &format!("ALTER SCHEMA {from} RENAME TO {to}"))?;
            ddl.store().rename_schema(&old.name.name, &new.name.name)
        }
        Kind::DomainCheck => ddl.run(
            owner,
            &format!("ALTER DOMAIN {} RENAME CONSTRAINT {from} TO {to}", new.domain.as_deref().unwrap_or_default()),
        ),
        Kind::Index => ddl.run_in(
            owner,
            &new.name.schema,
            &format!("ALTER INDEX {}.{from} RENAME TO {to}", ident(&ddl.table_of(new)?.schema)),
        ),
        Kind::Check | Kind::Key | Kind::ForeignKey => ddl.run_in(
            owner,
            &new.name.schema,
            &format!("ALTER TABLE {} RENAME CONSTRAINT {from} TO {to}", ddl.table_of(new)?),
        ),
        // It moves to another schema with its table.
        Kind::Sequence if new.table.is_some() && old.name.name == new.name.name => Ok(()),
        kind => move_and_rename(ddl, owner, kind, &old.name, &new.name, &old.arguments),
    }
}

pub fn move_and_rename(ddl: Ddl<'_>, owner: Oid, kind: Kind, old: &Name, new: &Name, arguments: &str) -> Result {
    let alter = |name: &Name| {
        format!(
            "ALTER {} {}",
            kind.word(),
            reference(&Object { kind, name: name.clone(), arguments: arguments.into(), ..Object::default() })
        )
    };
    if old.schema != new.schema {
        ddl.ensure_schema(&new.schema)?;
        ddl.run_in(owner, &new.schema, &format!("{} SET SCHEMA {}", alter(old), ident(&new.schema)))?;
    }
    if old.name != new.name {
        ddl.run_in(
            owner,
            &new.schema,
            &format!("{} RENAME TO {}", alter(&Name::new(&new.schema, &old.name)), ident(&new.name)),
        )?;
    }
    Ok(())
}

pub fn local_labels(name: &Name) -> Result<Vec<String>> {
    let sql = "SELECT enumlabel FROM pg_enum JOIN pg_type t ON t.oid = enumtypid WHERE typname = $2::name AND typnamespace = to_regnamespace(quote_ident($1))";
    Ok(spi::query(sql, &[&name.schema, &name.name])?.iter().map(|row| row.text(0).into()).collect())
}

/// Adds those of `labels` that the enum lacks, each in its place.
pub fn add_labels(ddl: Ddl<'_>, owner: Oid, name: &Name, labels: &[String]) -> Result {
    let present = local_labels(name)?;
    for (at, label) in labels.iter().enumerate().filter(|(_, label)| !present.contains(label)) {
        let next = labels[at..].iter().find(|later| present.contains(later));
        let place = next.map(|next| format!(" BEFORE {}", literal(next))).unwrap_or_default();
        ddl.run_in(owner, "", &format!("ALTER TYPE {name} ADD VALUE {}{place}", literal(label)))?;
    }
    Ok(())
}

/// Ties a sequence to the column that owns it on the publisher.
pub fn own(ddl: Ddl<'_>, sequence: &Object) -> Result {
    let (Some(column), Some(owner)) = (&sequence.owned_by, ddl.local_owner(sequence)?) else { return Ok(()) };
    let (name, table) = (&sequence.name, ddl.table_of(sequence)?);
    let owned = "SELECT FROM pg_depend WHERE classid = 'pg_class'::regclass AND objid = to_regclass($1) AND refobjid = to_regclass($2)";
    if spi::query(owned, &[&name.quoted(), &table.quoted()])?.is_empty() {
        ddl.attempt(|| ddl.run_in(owner, "", &format!("ALTER SEQUENCE {name} OWNED BY {table}.{}", ident(column))))?;
    }
    Ok(())
}

fn is_attached(table: &Name) -> Result<bool> {
    Ok(spi::one("SELECT relispartition FROM pg_class WHERE oid = to_regclass($1)", &[&table.quoted()])?.flag(0))
}

/// With `is_empty` the table's rows are about to be copied. A table that several sources share loses no column.
pub fn table(ddl: Ddl<'_>, old: &Object, new: &Object, is_empty: bool, is_shared: bool) -> Result {
    if new.published.is_none() {
        super::follow::rename_table(ddl, &old.name, &new.name)?;
    }
    let name = ddl.table_of(new)?;
    if old.owner != new.owner && !is_shared {
        ddl.best_effort("handed over", new, || ddl.hand_over(&name, ddl.new_owner(new)?))?;
    }
    let Some(owner) = relation_owner(&name)? else { return Ok(()) };
    let editor = Editor { ddl, table: name.clone(), owner };
    editor.follow(old, new, is_empty, !is_shared)?;
    if name != new.name {
        return Ok(());
    }
    for gone in old.partitions.iter().filter(|oid| !new.partitions.contains(oid)) {
        if let Some((_, child)) = ddl.store().get(&table_key(*gone))?
            && is_attached(&child.name)?
        {
            editor.alter(&format!("DETACH PARTITION {}", child.name))?;
            // It may now be published in its own right, and then the rows that it has are ours to replace.
            if tables::by_name(ddl.subscription.id, &child.name)?.is_none() {
                tables::register(ddl.subscription, &child.name, child.oid, tables::Phase::Unpublished)?;
            }
            ddl.store().put(&Object { bound: None, parents: Vec::new(), ..child }, ddl.lsn, None)?;
        }
    }
    if let Some(attach) = create::attach(new).filter(|_| old.bound.is_none() || is_empty)
        && !is_attached(&name)?
    {
        ddl.best_effort("attached", new, || {
            if is_empty && !is_shared {
                // Emptying its root has not reached it.
                sources::delete_all_rows(&name)?;
            }
            ddl.run_in(owner, &name.schema, &attach)
        })?;
    }
    for (verb, these, those) in [("NO INHERIT", old, new), ("INHERIT", new, old)]
        .into_iter()
        .filter(|_| old.bound.is_none() && new.bound.is_none())
    {
        for parent in these.parents.iter().filter(|parent| !those.parents.contains(parent)) {
            // It fails, harmlessly, if the parent has only been renamed.
            ddl.attempt(|| editor.alter(&format!("{verb} {parent}")))?;
        }
    }
    if old.definition != new.definition && !old.definition.is_empty() {
        let names = list(old.definition.split(", "), |option| option.split(" = ").next().unwrap_or_default().into());
        ddl.best_effort("tuned", new, || editor.alter(&format!("RESET ({names})")))?;
    }
    if old.definition != new.definition && !new.definition.is_empty() {
        ddl.best_effort("tuned", new, || editor.alter(&format!("SET ({})", new.definition)))?;
    }
    match &new.identity {
        // One that names a new index is set when that is made.
        Some(identity) if old.identity != new.identity => {
            ddl.attempt(|| editor.alter(&format!("REPLICA IDENTITY {identity}"))).map(drop)
        }
        _ => Ok(()),
    }
}

/// Brings a table that has been emptied for a new copy up to that copy's snapshot, across all captured DDL that was
/// left out meanwhile. `objects` describes the table, its partitions, their parts and their sequences.
pub fn realign(ddl: Ddl<'_>, objects: &[Object], is_shared: bool) -> Result {
    let (sequences, mut objects): (Vec<&Object>, Vec<&Object>) =
        objects.iter().partition(|object| object.kind == Kind::Sequence);
    objects.sort_by_key(|object| (object.kind, object.depth));
    for &new in &objects {
        let old = ddl.store().get(&new.key)?.map(|(_, old)| old);
        match (new.kind, &old) {
            (Kind::Table, Some(old)) => {
                for part in
                    ddl.store().parts_of(new.oid)?.iter().filter(|part| objects.iter().all(|kept| kept.key != part.key))
                {
                    // A change of type gives an index or constraint a new OID, under which it may be known already.
                    let namesake = objects.iter().find(|kept| {
                        (kept.kind, &kept.name, kept.table_oid) == (part.kind, &part.name, part.table_oid)
                    });
                    match namesake.map(|kept| ddl.store().get(&kept.key)).transpose()?.flatten() {
                        Some(_) => ddl.store().forget(&part.key)?,
                        None => super::drop::object(ddl, part)?,
                    }
                }
                table(ddl, old, new, true, is_shared)?
            }
            (_, Some(old)) => object(ddl, old, new)?,
            _ => {}
        }
        let awaits = match new.kind {
            _ if old.is_some() => None,
            Kind::Table => Some(Awaits::Nothing),
            Kind::ForeignKey => Some(Awaits::AllTables),
            _ => Some(Awaits::Rows(new.under)),
        };
        ddl.store().put(new, ddl.lsn, awaits)?;
    }
    create::tables_and_types(ddl, create::Within::ThisTransaction)?;
    sequences.into_iter().try_for_each(|sequence| own(ddl, sequence))
}
