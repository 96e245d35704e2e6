//! Takes the steps that [`diff`] finds between two descriptions of an object.
use super::columns::{self, Editor};
use super::create;
use super::ddl::{Ddl, reference, relation_owner};
use super::object::{Details, Kind, Object, Table, table_key};
use super::statements;
use super::store::Awaits;
use crate::catalog::{life, mapping, shapes, sources, tables};
use crate::error::Result;
use crate::pg::text::{Name, ident, literal};
use crate::pg::{Oid, spi};
use description::diff::{self, Step, TableStep};

/// For anything but a table. Does nothing if the object is not here.
pub fn object(ddl: Ddl<'_>, old: &Object, new: &Object) -> Result {
    // All that it is found by but its own name, such as its table, has been renamed already.
    let unrenamed =
        if new.kind() == Kind::Other { old.clone() } else { Object { name: old.name.clone(), ..new.clone() } };
    if old.name != new.name
        && ddl.local_owner(new)?.is_none()
        && let Some(owner) = ddl.local_owner(&unrenamed)?
    {
        rename(ddl, owner, &unrenamed, &new.name)?;
    }
    let Some(owner) = ddl.local_owner(new)? else { return Ok(()) };
    diff::object(&old.details, &new.details, new.asked).into_iter().try_for_each(|step| take(ddl, owner, new, step))
}

fn take(ddl: Ddl<'_>, owner: Oid, object: &Object, step: Step<'_>) -> Result {
    let name = &object.name;
    let has_attribute = |wanted: &str| columns::local_columns(name).map(|all| all.iter().any(|one| one.name == wanted));
    if let Step::RenameLabel { .. } | Step::DropAttribute(_) | Step::AddAttribute(_) = step {
        outdate_parked_values(ddl)?;
    }
    let member = if object.kind() == Kind::Other { "COLUMN" } else { "ATTRIBUTE" };
    let action = match step {
        Step::RenameLabel { from, .. } if !local_labels(name)?.iter().any(|label| label == from) => return Ok(()),
        // Other tenants' rows keep the old one.
        Step::RenameLabel { to, .. } if mapping::has_tenants(ddl.subscription.id)? => {
            super::poll::copy_users(ddl, name)?;
            format!("ADD VALUE IF NOT EXISTS {}", literal(to))
        }
        Step::RenameLabel { from, to } => format!("RENAME VALUE {} TO {}", literal(from), literal(to)),
        Step::HaveLabels(labels) => return add_labels(ddl, owner, name, &labels),
        Step::SetDefault(Some(default)) => format!("SET DEFAULT {default}"),
        Step::SetDefault(None) => "DROP DEFAULT".into(),
        Step::SetNotNull(true) => "SET NOT NULL".into(),
        Step::SetNotNull(false) => "DROP NOT NULL".into(),
        Step::DropAttribute(attribute) => format!("DROP {member} IF EXISTS {}", ident(attribute)),
        Step::AddAttribute(column) if has_attribute(&column.name)? => return Ok(()),
        Step::AddAttribute(column) => format!("ADD {member} {} {}", ident(&column.name), column.type_name),
        Step::RenameAttribute { to, .. } if has_attribute(to)? => return Ok(()),
        Step::RenameAttribute { from, to } => format!("RENAME {member} {} TO {}", ident(from), ident(to)),
        Step::RetypeAttribute(column) => format!("ALTER {member} {} TYPE {}", ident(&column.name), column.type_name),
        Step::SetSequenceOptions(options) => options.into(),
        Step::Replace(statement) => return ddl.run_in(owner, &name.schema, statement),
        // Made anew, it adopts the partitions' indexes.
        Step::Validate if object.kind() == Kind::Index => {
            ddl.attempt(|| ddl.run_in(owner, "", &format!("DROP INDEX {name}")))?;
            return create::part(ddl, object);
        }
        Step::Validate => {
            let sql = format!("ALTER TABLE {} VALIDATE CONSTRAINT {}", ddl.table_of(object)?, ident(&name.name));
            return ddl.best_effort("validated", object, || create::validating(owner, object, || ddl.run(owner, &sql)));
        }
    };
    ddl.run_in(owner, &name.schema, &format!("ALTER {} {} {action}", object.word(), reference(object)))
}

/// The text of a type's values has changed. Any type that is not built in may hold that one.
fn outdate_parked_values(ddl: Ddl<'_>) -> Result {
    for mut state in tables::all(ddl.subscription.id)?.into_iter().filter(|state| state.has_parked_at(ddl.lsn)) {
        if shapes::latest(state.id)?.unwrap_or_default().iter().any(|column| column.base.is_some()) {
            state.copy_again(ddl.subscription, life::OUTDATES_PARKED, ddl.lsn)?;
        }
    }
    Ok(())
}

fn rename(ddl: Ddl<'_>, owner: Oid, old: &Object, new: &Name) -> Result {
    let (from, to) = (ident(&old.name.name), ident(&new.name));
    let sql = match &old.details {
        Details::Extension => return Ok(()),
        // Other sources may have their tables in it.
        Details::Schema if old.remote_schema.is_some() => return ddl.ensure_schema(&new.name),
        Details::Schema => {
            ddl.run(ddl.subscription.owner(), &format!("ALTER SCHEMA {from} RENAME TO {to}"))?;
            return ddl.store().rename_schema(&old.name.name, &new.name);
        }
        Details::DomainCheck { domain, .. } => format!("ALTER DOMAIN {domain} RENAME CONSTRAINT {from} TO {to}"),
        Details::Index(_) => format!("ALTER INDEX {}.{from} RENAME TO {to}", ident(&ddl.table_of(old)?.schema)),
        Details::Check(_) | Details::Key(_) | Details::ForeignKey(_) => {
            format!("ALTER TABLE {} RENAME CONSTRAINT {from} TO {to}", ddl.table_of(old)?)
        }
        // It moves to another schema with its table.
        Details::Sequence { .. } if old.table.is_some() && old.name.name == new.name => return Ok(()),
        _ => return move_and_rename(ddl, owner, old.clone(), new),
    };
    ddl.run_in(owner, &new.schema, &sql)
}

pub fn move_and_rename(ddl: Ddl<'_>, owner: Oid, mut object: Object, new: &Name) -> Result {
    let alter = |object: &Object, action: String| {
        ddl.run_in(owner, &new.schema, &format!("ALTER {} {} {action}", object.word(), reference(object)))
    };
    if object.name.schema != new.schema {
        ddl.ensure_schema(&new.schema)?;
        alter(&object, format!("SET SCHEMA {}", ident(&new.schema)))?;
        object.name.schema = new.schema.clone();
    }
    if object.name.name != new.name {
        alter(&object, format!("RENAME TO {}", ident(&new.name)))?;
    }
    Ok(())
}

pub fn local_labels(name: &Name) -> Result<Vec<String>> {
    let sql = "SELECT enumlabel FROM pg_enum JOIN pg_type t ON t.oid = enumtypid WHERE typname = $2::name AND typnamespace = to_regnamespace(quote_ident($1))";
    spi::column(sql, &[&name.schema, &name.name])
}

/// Adds those of `labels` that the enum lacks, each in its place.
pub fn add_labels(ddl: Ddl<'_>, owner: Oid, name: &Name, labels: &[&str]) -> Result {
    let present = local_labels(name)?;
    let present: Vec<&str> = present.iter().map(String::as_str).collect();
    for (at, label) in labels.iter().enumerate().filter(|(_, label)| !present.contains(label)) {
        let next = labels[at..].iter().find(|later| present.contains(later));
        let place = next.map(|next| format!(" BEFORE {}", literal(next))).unwrap_or_default();
        ddl.run_in(owner, "", &format!("ALTER TYPE {name} ADD VALUE {}{place}", literal(label)))?;
    }
    Ok(())
}

/// Ties a sequence to the column that owns it on the publisher.
pub fn own(ddl: Ddl<'_>, sequence: &Object) -> Result {
    let Details::Sequence { owned_by: Some(column), .. } = &sequence.details else { return Ok(()) };
    let Some(owner) = ddl.local_owner(sequence)? else { return Ok(()) };
    let (name, table) = (&sequence.name, ddl.table_of(sequence)?);
    let owned = "SELECT FROM pg_depend WHERE classid = 'pg_class'::regclass AND objid = to_regclass($1) AND refobjid = to_regclass($2)";
    if spi::query(owned, &[&name.quoted(), &table.quoted()])?.is_empty() {
        ddl.attempt(|| ddl.run_in(owner, "", &format!("ALTER SEQUENCE {name} OWNED BY {table}.{}", ident(column))))?;
    }
    Ok(())
}

/// So that it does not go with the table that has had it.
pub fn disown(ddl: Ddl<'_>, sequence: &Object) -> Result {
    let Some(owner) = ddl.local_owner(sequence)? else { return Ok(()) };
    ddl.attempt(|| ddl.run_in(owner, "", &format!("ALTER SEQUENCE {} OWNED BY NONE", sequence.name))).map(drop)
}

fn is_attached(table: &Name) -> Result<bool> {
    Ok(spi::one("SELECT relispartition FROM pg_class WHERE oid = to_regclass($1)", &[&table.quoted()])?.flag())
}

/// With `is_empty` the table's rows are about to be copied. A table that several sources share loses no column.
pub fn table(ddl: Ddl<'_>, old: &Object, new: &Object, is_empty: bool, is_shared: bool) -> Result {
    let (Some(before), Some(now)) = (old.as_table(), new.as_table()) else { return Ok(()) };
    if now.published.is_none() {
        super::follow::rename_table(ddl, &old.name, &new.name)?;
    }
    let name = ddl.table_of(new)?;
    if old.owner != new.owner && !is_shared {
        ddl.best_effort("handed over", new, || ddl.hand_over(&name, ddl.new_owner(new)?))?;
    }
    let Some(owner) = relation_owner(&name)? else { return Ok(()) };
    super::rights::follow_row_security(ddl, new)?;
    let editor = Editor { ddl, table: name.clone(), owner };
    editor.follow(before, now, is_empty, !is_shared)?;
    if name != new.name {
        return Ok(());
    }
    for step in diff::table(before, now, is_empty) {
        let attempt = |action: String| ddl.attempt(|| editor.alter(&action)).map(drop);
        let tune = |action: String| ddl.best_effort("tuned", new, || editor.alter(&action));
        match step {
            TableStep::Detach(partition) => detach(&editor, partition),
            TableStep::Attach if is_attached(&name)? => Ok(()),
            TableStep::Attach => ddl.best_effort("attached", new, || {
                if is_empty && !is_shared {
                    // Emptying its root has not reached it.
                    sources::delete_all_rows(&name)?;
                }
                statements::attach(&name, now).map_or(Ok(()), |sql| ddl.run_in(owner, &name.schema, &sql))
            }),
            // These fail, harmlessly, if the parent has only been renamed.
            TableStep::NoInherit(parent) => attempt(format!("NO INHERIT {parent}")),
            TableStep::Inherit(parent) => attempt(format!("INHERIT {parent}")),
            TableStep::ResetOptions(names) => tune(format!("RESET ({})", names.join(", "))),
            TableStep::SetOptions(options) => tune(format!("SET ({options})")),
            // One that names a new index is set when that is made.
            TableStep::SetIdentity(identity) => attempt(format!("REPLICA IDENTITY {identity}")),
        }?;
    }
    Ok(())
}

fn detach(parent: &Editor<'_>, partition: u32) -> Result {
    let ddl = parent.ddl;
    let Some((_, mut child)) = ddl.store().get(&table_key(partition))? else { return Ok(()) };
    if !is_attached(&child.name)? {
        return Ok(());
    }
    parent.alter(&format!("DETACH PARTITION {}", child.name))?;
    // It may now be published in its own right, and then the rows that it has are ours to replace.
    if tables::by_name(ddl.subscription.id, &child.remote_name())?.is_none() {
        tables::register(ddl.subscription, &child.remote_name(), child.oid, tables::Phase::Unpublished)?;
    }
    if let Details::Table(table) = &mut child.details {
        **table = Table { bound: None, parents: Vec::new(), ..std::mem::take(table) };
    }
    ddl.store().put(&child, ddl.lsn, None)
}

/// Brings a table that has been emptied for a new copy up to that copy's snapshot, across all captured DDL that was
/// left out meanwhile. `objects` describes the table, its partitions, their parts and their sequences.
pub fn realign(ddl: Ddl<'_>, objects: &[Object], is_shared: bool) -> Result {
    let (sequences, mut objects): (Vec<&Object>, Vec<&Object>) =
        objects.iter().partition(|object| object.kind() == Kind::Sequence);
    objects.sort_by_key(|object| (object.kind(), object.depth));
    for &new in &objects {
        let old = ddl.store().get(&new.key)?.map(|(_, old)| old);
        match (new.kind(), &old) {
            (Kind::Table, Some(old)) => {
                for part in
                    ddl.store().parts_of(new.oid)?.iter().filter(|part| objects.iter().all(|kept| kept.key != part.key))
                {
                    // A change of type gives an index or constraint a new OID, under which it may be known already.
                    let namesake = objects.iter().find(|kept| {
                        (kept.kind(), &kept.name, kept.table_oid) == (part.kind(), &part.name, part.table_oid)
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
        let awaits = match new.kind() {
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
