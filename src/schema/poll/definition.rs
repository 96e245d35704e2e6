//! What the stream does not announce of a column: its default, NOT NULL, identity, and whether it is generated.
use super::{layout, tables_in};
use crate::catalog::tables::Definition;
use crate::error::Result;
use crate::pg::text::ident;
use crate::schema::columns::{self, Editor, LocalColumn};
use crate::schema::ddl::{Ddl, relation_owner};
use crate::schema::object::{Attribute, Details, Object, Table, is_sent, replicated_columns};
use description::diff;

fn editor<'a>(ddl: Ddl<'a>, table: &Object) -> Result<Option<Editor<'a>>> {
    let Some(name) = layout::local_name(ddl, table)? else { return Ok(None) };
    Ok(relation_owner(&name)?.map(|owner| Editor { ddl, table: name, owner }))
}

/// The published columns have their names and types already. `before` is of the published table of `family`.
/// True if a column has become NOT NULL.
pub fn follow(ddl: Ddl<'_>, family: &[Object], before: &Definition) -> Result<bool> {
    let mut is_stricter = false;
    drop_generated(ddl, family)?;
    for (object, new) in tables_in(family) {
        let Some(editor) = editor(ddl, object)? else { continue };
        if ddl.store().is_ahead(&object.key, ddl.lsn)? {
            continue;
        }
        let stored = ddl.store().ours(&object.key)?;
        let old = stored.as_ref().and_then(Object::as_table);
        for column in replicated_columns(new) {
            let was = old.and_then(|old| diff::earlier(&old.columns, column));
            is_stricter |= column.not_null && was.is_some_and(|was| !was.not_null);
            let is_new = match old {
                Some(_) => was.is_none(),
                None => before.oid == object.oid && before.column_version(column.number).is_none(),
            };
            let is_computed = column.generated.is_some() && (new.published.is_none() || !is_sent(new, column));
            if is_computed {
                ddl.best_effort("altered", object, || follow_generated(&editor, new, was, column, is_new))?;
            } else if old.is_some() && (was != Some(column) || column.default.is_some()) {
                ddl.best_effort("altered", object, || follow_plain(&editor, was, column))?;
            }
        }
        if let Some(mut stored) = stored {
            if let Details::Table(table) = &mut stored.details {
                table.columns = new.columns.clone();
                table.identity = new.identity.clone();
                table.published = new.published.clone();
            }
            ddl.store().put(&stored, ddl.lsn, None)?;
        }
    }
    Ok(is_stricter)
}

/// For the rows of a copy. The rest of `follow` comes after them, so that its locks do not keep readers out meanwhile.
pub fn allow_nulls(ddl: Ddl<'_>, family: &[Object]) -> Result {
    for (object, new) in tables_in(family) {
        let (Some(stored), Some(editor)) = (ddl.store().ours(&object.key)?, editor(ddl, object)?) else { continue };
        let old = stored.as_table().map(|table| &table.columns[..]).unwrap_or_default();
        for column in new.columns.iter().filter(|column| !column.not_null) {
            let was_required = diff::earlier(old, column).is_some_and(|was| was.not_null)
                || old.iter().any(|was| was.name == column.name && was.not_null);
            if was_required && local(&editor, &column.name)?.is_some_and(|here| here.not_null) {
                editor.relax(&column.name)?;
            }
        }
    }
    Ok(())
}

fn local(editor: &Editor<'_>, name: &str) -> Result<Option<LocalColumn>> {
    Ok(columns::local_columns(&editor.table)?.into_iter().find(|here| here.name == name))
}

fn follow_plain(editor: &Editor<'_>, was: Option<&Attribute>, column: &Attribute) -> Result {
    let Some(here) = local(editor, &column.name)? else { return Ok(()) };
    // What the stream has added is known by what is here.
    let added = Attribute {
        not_null: here.not_null && column.not_null,
        identity: column.identity.clone().filter(|_| here.is_identity),
        default: column.default.clone().filter(|_| here.has_default),
        ..Attribute::default()
    };
    let mut was = was.cloned().unwrap_or(added);
    // A change of type may have cost it its default.
    was.default.take_if(|_| was.type_oid != column.type_oid && !here.has_default);
    if was.type_name != column.type_name && was.plain_type() == column.plain_type() && !here.inherited {
        // The stream does not announce a collation.
        editor.retype(&column.name, &column.type_name, false)?;
    }
    was.type_name = column.type_name.clone();
    was.type_oid = column.type_oid;
    editor.change(&here, &was, column, false)
}

fn follow_generated(
    editor: &Editor<'_>,
    table: &Table,
    was: Option<&Attribute>,
    column: &Attribute,
    is_new: bool,
) -> Result {
    match (local(editor, &column.name)?, was) {
        (Some(here), _) if is_new && !here.is_generated && !here.inherited => {
            super::renames::give_way(editor, &here.name).and_then(|()| editor.add(table, column, true))
        }
        (None, Some(was)) if local(editor, &was.name)?.is_some_and(|here| !here.inherited) => {
            editor.alter(&format!("RENAME COLUMN {} TO {}", ident(&was.name), ident(&column.name)))
        }
        (None, _) if is_new => editor.add(table, column, true),
        _ => Ok(()),
    }
}

/// One that is gone, or is computed in another way now, holds nothing worth keeping.
pub fn drop_generated(ddl: Ddl<'_>, family: &[Object]) -> Result {
    for (object, new) in tables_in(family) {
        let Some(mut stored) = ddl.store().ours(&object.key)? else { continue };
        let (Details::Table(old), Some(editor)) = (&mut stored.details, editor(ddl, object)?) else { continue };
        let renames = |was: &Attribute| new.columns.iter().any(|now| now.number == was.number && now.name != was.name);
        let has_renames = old.columns.iter().any(renames);
        let is_outdated = |was: &Attribute| match diff::earlier(&new.columns, was) {
            _ if was.generated.is_none() => false,
            Some(now) => {
                now.generated.is_some()
                    && (now.type_oid != was.type_oid || now.generated != was.generated && !has_renames)
            }
            None => true,
        };
        let outdated: Vec<Attribute> = old.columns.iter().filter(|was| is_outdated(was)).cloned().collect();
        if outdated.is_empty() || ddl.store().is_ahead(&object.key, ddl.lsn)? {
            continue;
        }
        for was in &outdated {
            if local(&editor, &was.name)?.is_some_and(|here| here.is_generated && !here.inherited) {
                ddl.best_effort("altered", object, || super::renames::give_way(&editor, &was.name))?;
            }
        }
        old.columns.retain(|column| !outdated.contains(column));
        ddl.store().amend(&object.key, &stored)?;
    }
    Ok(())
}
