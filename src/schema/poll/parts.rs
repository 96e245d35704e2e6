//! The indexes and constraints that were created here, each known by its OID.
//!
//! One that the publisher has dropped goes, and what has taken its place is made. One that is merely new is not.
use super::{When, names, tables_in};
use crate::error::Result;
use crate::pg::spi;
use crate::pg::text::{Name, ident};
use crate::row::{record, records};
use crate::schema::ddl::{Ddl, relation_owner};
use crate::schema::object::{Kind, Object};
use crate::schema::store::Awaits;
use crate::schema::{alter, create};

/// Parts that can stand in for each other.
fn purpose(part: &Object) -> Kind {
    if part.is_unique() { Kind::Key } else { part.kind() }
}

/// What stays on the record of a part that is gone, until another of its purpose takes its place.
fn vacancy(part: &Object) -> Object {
    let key = format!("vacancy:{}:{:?}", part.table_oid, purpose(part));
    Object { key, name: Name::new(&part.name.schema, ""), ..part.clone() }
}

fn is_vacancy(part: &Object) -> bool {
    part.name.name.is_empty()
}

/// `family` describes tables and their parts. True if a new one may refuse rows.
pub fn follow(ddl: Ddl<'_>, family: &[Object], when: When<'_>) -> Result<bool> {
    let mut successors = Vec::new();
    for (table, _) in tables_in(family) {
        let stored = ddl.store().our_parts_of(table.oid)?;
        if stored.is_empty() && ddl.store().ours(&table.key)?.is_none() || ddl.store().is_ahead(&table.key, ddl.lsn)? {
            continue;
        }
        let Some(name) = super::layout::local_name(ddl, table)? else { continue };
        let described = family.iter().filter(|part| part.kind().is_part_of_table() && part.table_oid == table.oid);
        let (kept, mut new): (Vec<&Object>, Vec<&Object>) =
            described.partition(|part| stored.iter().any(|old| old.key == part.key));
        let mut replaced: Vec<Object> = stored.iter().filter(|old| is_vacancy(old)).cloned().collect();
        for old in stored.iter().filter(|old| !is_vacancy(old) && kept.iter().all(|part| part.key != old.key)) {
            let local = find(&name, old)?;
            let is_twin = |part: &&Object| {
                let definition = part.as_part().map(|details| &details.definition);
                part.kind() == old.kind()
                    && part.is_unique() == old.is_unique()
                    && local.as_ref().map(|local| &local.definition) == definition
            };
            match new.iter().position(is_twin).filter(|&at| stays(new[at], when)) {
                Some(at) => rename(ddl, old, new.remove(at))?,
                None if goes(old, when) => {
                    remove(ddl, &name, old, local, when)?;
                    replaced.push(vacancy(old));
                    ddl.store().amend(&old.key, &vacancy(old))?;
                    ddl.store().claim(&vacancy(old))?;
                }
                None => {}
            }
        }
        if matches!(when, When::Reached | When::Copying) {
            for &part in &kept {
                stored.iter().filter(|old| old.key == part.key).try_for_each(|old| rename(ddl, old, part))?;
            }
            let fills = |part: &Object, vacancy: &Object| purpose(part) == purpose(vacancy);
            new.retain(|part| part.is_identity() || replaced.iter().any(|vacancy| fills(part, vacancy)));
            let mut filled = replaced.iter().filter(|vacancy| new.iter().any(|part| fills(part, vacancy)));
            filled.try_for_each(|vacancy| ddl.store().forget(&vacancy.key))?;
            successors.extend(new);
        }
    }
    let mut successors: Vec<Object> = successors.into_iter().cloned().collect();
    create::sort_parts(&mut successors);
    for part in &successors {
        let awaits = match when {
            When::Reached if part.kind() != Kind::ForeignKey => None,
            When::Copying if !part.comes_before_rows() => Some(create::awaited_by(part)),
            _ => Some(Awaits::AllTables),
        };
        ddl.store().put(part, ddl.lsn, awaits)?;
        if awaits.is_none() {
            create::part(ddl, part)?;
        }
    }
    Ok(successors.iter().any(|part| part.is_unique() || part.kind() == Kind::Check))
}

/// For one that has been made again as it was, as by REINDEX CONCURRENTLY. Rows from in between need not pass it.
fn stays(twin: &Object, when: When<'_>) -> bool {
    !matches!(when, When::Refused(_)) || twin.is_identity() || !twin.is_unique() && twin.kind() != Kind::Check
}

/// An index that refuses nothing is kept for the readers here, unless its expressions may be in the way.
fn goes(old: &Object, when: When<'_>) -> bool {
    match when {
        _ if old.kind() != Kind::Index || old.is_unique() => true,
        When::Copying => true,
        When::Refused(error) => !error.code.starts_with("23"),
        When::Reached | When::Early => false,
    }
}

record! { struct Local { name: String, definition: String } }

/// A mapped table's indexes have names of their own.
fn find(table: &Name, part: &Object) -> Result<Option<Local>> {
    let sql = "SELECT name, definition FROM (
            SELECT conname, pg_get_constraintdef(oid), false FROM pg_constraint WHERE conrelid = to_regclass($1)
            UNION ALL SELECT relname, substr(text, strpos(text, target) + length(target)), true
            FROM pg_index JOIN pg_class i ON i.oid = indexrelid, pg_get_indexdef(i.oid) text, format(' %s USING ', indrelid::regclass) target
            WHERE indrelid = to_regclass($1)) p (name, definition, is_index)
        WHERE is_index = $3::boolean AND (name = $2::name OR $4::boolean AND definition = $5) ORDER BY name <> $2::name";
    let (is_index, is_mapped) = (part.kind() == Kind::Index, part.table.as_ref() != Some(table));
    let definition = part.as_part().map(|details| &details.definition);
    spi::one(sql, &[&table.quoted(), &part.name.name, &is_index, &is_mapped, &definition])?.found()
}

fn rename(ddl: Ddl<'_>, old: &Object, new: &Object) -> Result {
    if (&old.key, &old.name, &old.details) == (&new.key, &new.name, &new.details) {
        return Ok(());
    }
    let rename = || {
        if old.name != new.name {
            names::free(ddl, new)?;
        }
        alter::object(ddl, old, new)
    };
    let name = if ddl.attempt(rename)?.is_none() { &new.name } else { &old.name };
    ddl.store().amend(&old.key, &Object { name: name.clone(), ..new.clone() })
}

fn remove(ddl: Ddl<'_>, table: &Name, old: &Object, local: Option<Local>, when: When<'_>) -> Result {
    ddl.store().set_pending(&old.key, None)?;
    ddl.store().forget_lifted(&old.name)?;
    let (Some(local), Some(owner)) = (local, relation_owner(table)?) else { return Ok(()) };
    let sql = match old.kind() {
        Kind::Index => format!("DROP INDEX {}.{}", ident(&table.schema), ident(&local.name)),
        _ => format!("ALTER TABLE {table} DROP CONSTRAINT {}", ident(&local.name)),
    };
    let run = || {
        if old.is_unique() {
            drop_ours(ddl, "conindid = to_regclass($1)", &Name::new(&table.schema, &local.name), when)?;
        }
        ddl.run_in(owner, "", &sql)
    };
    match ddl.attempt(run)? {
        // A partition's share goes with its parent's.
        Some(error) if old.depth == 0 => ddl.give_up("dropped", old, &error),
        _ => Ok(()),
    }
}

/// Those of ours that a table has, or that refer to it.
pub fn drop_foreign_keys(ddl: Ddl<'_>, table: &Name) -> Result {
    drop_ours(ddl, "to_regclass($1) IN (conrelid, confrelid)", table, When::Early)
}

/// The publisher has dropped these too, and their own tables' next check finds what it has made instead.
fn drop_ours(ddl: Ddl<'_>, filter: &str, name: &Name, when: When<'_>) -> Result {
    let sql = format!(
        "SELECT nspname, relname, conname, relowner FROM pg_constraint JOIN pg_class t ON t.oid = conrelid JOIN pg_namespace n ON n.oid = relnamespace
         WHERE contype = 'f' AND conparentid = 0 AND {filter}"
    );
    record! { struct Key { schema: String, table: String, name: String, owner: crate::pg::Oid } }
    for key in records::<Key>(spi::dynamic(&sql, &[&name.quoted()])?)? {
        let table = Name::new(&key.schema, &key.table);
        let is_it = |stored: &Object| stored.kind() == Kind::ForeignKey && stored.table.as_ref() == Some(&table);
        let Some(stored) = ddl.store().ours_named(&Name::new(&key.schema, &key.name))?.into_iter().find(is_it) else {
            continue;
        };
        ddl.run_in(key.owner, "", &format!("ALTER TABLE {table} DROP CONSTRAINT {}", ident(&key.name)))?;
        // That check may have come first.
        if matches!(when, When::Reached | When::Copying) {
            ddl.store().set_pending(&stored.key, Some(Awaits::AllTables))?;
        }
    }
    Ok(())
}

/// The stream has begun to name rows by the key that the publisher has now, so that holds from here on.
pub fn build_identity(ddl: Ddl<'_>, family: &[Object], table: u32) -> Result {
    let is_ours = ddl.store().ours(&crate::schema::object::table_key(table))?.is_some();
    for key in family.iter().filter(|part| is_ours && part.table_oid == table && part.is_identity()) {
        // A partition's is made with its parent's, at the next check.
        let is_inherited = key.as_part().is_some_and(|details| details.inherits.is_some());
        if !is_inherited && ddl.store().get(&key.key)?.is_none() {
            ddl.store().put(key, ddl.lsn, None)?;
            create::part(ddl, key)?;
        }
    }
    Ok(())
}
