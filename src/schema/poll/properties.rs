//! What the stream does not announce of a column: its default, NOT NULL, identity and collation, and the generated ones.
use super::{partitions, tables_in};
use crate::catalog::columns;
use crate::catalog::tables::TableState;
use crate::error::Result;
use crate::pg::text::ident;
use crate::schema::Ddl;
use crate::schema::align::{Columns, LocalTable};
use crate::schema::object::{Attribute, Details, Object, Table, local_form};
use description::{earlier, rewrite};
use plan::columns::LocalColumn;
use plan::{Evidence, Step, When};
use std::collections::HashMap;

/// Follows them for the tables of `family`, which is that of `state`. Returns the steps that it has taken.
///
/// Only a table that was created here has any to follow, but for a new generated column.
pub fn follow(ddl: Ddl<'_>, state: &TableState, family: &[Object], when: When<'_>) -> Result<Vec<Step>> {
    let names = if when.is_behind() { Some(names_in_stream(state, family)) } else { None };
    let mut taken = Vec::new();
    for (object, new) in tables_in(family) {
        // A parent that is published on its own has a family of its own.
        if ![0, state.remote_oid].contains(&object.under) || ddl.store().is_ahead(&object.key, ddl.lsn)? {
            continue;
        }
        let Some(name) = partitions::local_name(ddl, object)? else { continue };
        let Some(table) = LocalTable::of(ddl, object, name, when, Evidence::Inferred)? else { continue };
        let mut stored = ddl.store().get(&object.key)?.map(|(_, stored)| stored);
        let is_ours = ddl.store().ours(&object.key)?.is_some();
        let mut followed = match stored.as_ref().and_then(Object::as_table) {
            Some(old) if is_ours => local_form(old),
            _ => without_new_columns(state, object, new),
        };
        let mut now = local_form(new);
        if let Some(names) = &names {
            as_of_stream(&mut now, &followed, names);
        }
        let mut here = table.columns()?;
        let places = if object.oid == state.remote_oid { columns::places(state.id)? } else { Default::default() };
        for (published, local) in places.0 {
            here.extend(
                here.iter().find(|here| here.name == local).map(|here| LocalColumn { name: published, ..here.clone() }),
            );
        }
        catch_up(&mut followed, &mut now, &here);
        let columns = Columns { followed: &followed, now: &now, sent: None, is_complete: true };
        ddl.best_effort("altered", object, || table.align_columns(columns).map(|steps| taken.extend(steps)))?;
        if let Some(Object { details: Details::Table(old), .. }) = &mut stored {
            if when.is_behind() {
                note_loosened(old, &now, &table.columns()?);
            } else {
                **old = Table {
                    columns: new.columns.clone(),
                    identity: new.identity.clone(),
                    published: new.published.clone(),
                    ..(**old).clone()
                };
            }
        }
        match stored {
            Some(stored) if when.is_behind() => ddl.store().amend(&object.key, &stored)?,
            Some(stored) => ddl.store().put(&stored, ddl.lsn, None)?,
            None => {}
        }
    }
    Ok(taken)
}

/// By the name that each sent column has in the description, the one that it has in the stream.
fn names_in_stream(state: &TableState, family: &[Object]) -> HashMap<String, String> {
    let described = family.iter().filter(|object| object.oid == state.remote_oid).find_map(Object::as_table);
    let in_stream = |column: &Attribute| {
        let (name, _) = state.membership.numbers.iter().find(|(_, number)| i32::from(**number) == column.number)?;
        Some((column.name.clone(), name.clone()))
    };
    described.iter().flat_map(|table| &table.columns).filter_map(in_stream).collect()
}

/// Takes back the names, types and new columns that the stream has yet to bring.
fn as_of_stream(now: &mut Vec<Attribute>, followed: &[Attribute], names: &HashMap<String, String>) {
    let in_sql = names.iter().map(|(later, name)| (ident(later), ident(name))).collect();
    now.retain(|column| {
        names.contains_key(&column.name) || earlier(followed, column).is_some_and(|was| was.generated.is_some())
    });
    for column in now {
        let was = earlier(followed, column);
        column.name = names.get(&column.name).or(was.map(|was| &was.name)).unwrap_or(&column.name).clone();
        column.generated = column.generated.as_ref().map(|expression| rewrite::rename(expression, &in_sql));
        if let Some(was) = was {
            column.type_name.clone_from(&was.type_name);
            column.type_oid = was.type_oid;
        }
    }
}

/// For a table of the user's, which has only to get the generated columns that are new since the last check.
fn without_new_columns(state: &TableState, object: &Object, table: &Table) -> Vec<Attribute> {
    let before = &state.membership.definition;
    let mut columns = local_form(table);
    columns.retain(|column| {
        column.generated.is_none() || before.oid != object.oid || before.column_version(column.number).is_some()
    });
    columns
}

/// Gives `followed` the names, types and columns that the stream has brought since it was described. A column that the
/// user has removed is not brought back.
fn catch_up(followed: &mut Vec<Attribute>, now: &mut Vec<Attribute>, here: &[LocalColumn]) {
    let find = |name: &str| here.iter().find(|here| here.name == name);
    now.retain(|column| {
        let was = earlier(followed, column);
        find(&column.name).is_some() || column.generated.is_some() && was.is_none_or(|was| find(&was.name).is_some())
    });
    for column in now.iter().filter(|column| column.generated.is_none()) {
        let Attribute { number, name, type_name, type_oid, .. } = column.clone();
        let Some(was) = followed.iter_mut().find(|was| was.number == number) else {
            followed.push(Attribute { number, name, type_name, type_oid, ..Attribute::default() });
            continue;
        };
        was.name = name;
        if was.plain_type() != column.plain_type() || was.type_oid != type_oid {
            was.type_name = type_name;
            was.type_oid = type_oid;
            // The change of type may have cost it its default.
            if find(&column.name).is_some_and(|here| !here.has_default) {
                was.default = None;
            }
        }
    }
}

/// So that the next check sets again whatever the publisher has by then.
fn note_loosened(stored: &mut Table, now: &[Attribute], here: &[LocalColumn]) {
    stored.columns.retain(|was| was.generated.is_none() || here.iter().any(|here| here.name == was.name));
    for was in &mut stored.columns {
        // A column that the stream does not send yet has been loosened too.
        let column = earlier(now, was);
        if column.is_none_or(|column| !column.not_null) {
            was.not_null = false;
            was.identity = None;
            if column.is_none_or(|column| column.not_null_name.is_none()) {
                was.not_null_name = None;
            }
        }
    }
}
