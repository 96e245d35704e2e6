//! Gives a table whose rows are being replaced the columns of the copy's snapshot.
use super::announced::{add, as_it_is_now, find, is_namesake, is_ours_to_retype, make_plain};
use super::renames::{editor_for, heirs, rename};
use super::{Described, types};
use crate::catalog::shapes::{self, Column};
use crate::catalog::sources;
use crate::catalog::tables::{self, TableState};
use crate::error::Result;
use crate::publisher::catalog::Published;
use crate::schema::columns::{self, Editor};
use crate::schema::ddl::{Ddl, relation_owner};
use crate::schema::object::Object;

/// `family` describes the table as of that snapshot. Under capture it is empty, as little is left to do.
pub fn align_columns(ddl: Ddl<'_>, state: &TableState, published: &Published, family: &[Object]) -> Result {
    let numbers = &published.membership.numbers;
    if ddl.subscription.polls_schema()
        && state.membership.definition.oid == published.oid
        && !sources::has_guests(&state.local)?
    {
        // A sibling's copy may have renamed some since this one began.
        let current = tables::by_id(state.id)?.unwrap_or_else(|| state.clone());
        ddl.attempt(|| rename(ddl, &current, numbers))?;
    }
    let Some(known) =
        shapes::latest(state.id)?.filter(|_| relation_owner(&state.local).is_ok_and(|owner| owner.is_some()))
    else {
        return Ok(());
    };
    let here = columns::local_columns(&state.local)?;
    let described = family.iter().filter(|object| object.oid == published.oid).find_map(Object::as_table);
    for local in &here {
        let is_same = |column: &&Column| column.name == local.name;
        let editor = || editor_for(ddl, &state.local, &local.name);
        let is_ours = |old: Option<&Column>| match old {
            Some(old) => Ok(is_ours_to_retype(ddl, state, local, old)),
            None => shapes::ever_had(state.id, &local.name),
        };
        match (known.iter().find(is_same), published.columns.iter().find(is_same)) {
            (_, Some(new))
                if state.local.schema != state.remote.schema && is_namesake(&new.type_name, &local.type_name) => {}
            (old, Some(new)) if new.type_name != local.type_name && is_ours(old)? => {
                let exact = described.and_then(|table| as_it_is_now(table, new, Some(numbers)));
                retype_emptied(&editor()?, &new.name, exact.map_or(&new.type_name, |now| &now.type_name))?
            }
            (Some(_), None) if local.not_null => editor()?.relax(&local.name)?,
            _ => {}
        }
    }
    let former =
        crate::catalog::mapping::former_names(&state.local, published.columns.iter().map(|column| &column.name))?;
    let (present, added): (Vec<&Column>, Vec<&Column>) = published
        .columns
        .iter()
        .filter(|new| !former.contains_key(&new.name))
        .partition(|new| find(&here, new).is_some());
    make_plain(ddl, state, &present, &here)?;
    if added.is_empty() || described.is_some() {
        return add(ddl, &state.local, described, &added, Some(numbers));
    }
    let described = Described::ask(ddl.subscription, published.oid)?;
    types::create_missing(ddl, &described.objects)?;
    add(ddl, &state.local, described.table(), &added, None)
}

/// Partitions that wait for their own copies give up their old rows, if those cannot be cast.
fn retype_emptied(editor: &Editor<'_>, column: &str, type_name: &str) -> Result {
    if editor.ddl.attempt(|| editor.retype(column, type_name, true))?.is_none() {
        return Ok(());
    }
    let waiting = heirs(editor.ddl, &editor.table)?.into_iter().filter(|heir| !heir.is_live() && heir.replace_rows);
    waiting.into_iter().try_for_each(|heir| sources::clear_unless_merged(&heir))?;
    editor.retype(column, type_name, true)
}
