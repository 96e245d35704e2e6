//! Follows a table from what the stream announces of it, with nothing installed on the publisher.
//!
//! An announcement shows a result, not the command. Where one command must have led to it, that is done here too.
//! Where several could have, the stream stops and says so; nothing is dropped on a guess.
use super::columns::{self, Editor, LocalColumn};
use super::create::{self, Within};
use super::ddl::{Ddl, relation_owner};
use super::object::{self, Attribute, Details, Kind, Object, Table};
use super::store::Awaits;
use crate::catalog::shapes::{self, Column};
use crate::catalog::sources;
use crate::catalog::subscription::{Format, Subscription};
use crate::catalog::tables::{self, Phase, TableState};
use crate::error::{self, Error, Result};
use crate::pg::text::{Name, ident};
use crate::pg::{codec, spi};
use crate::publisher::Publisher;
use crate::publisher::catalog::Published;
use stream::Lsn;
use stream::life::Event;

/// A table as the publisher has it at `lsn`.
pub struct Seen<'a> {
    pub oid: u32,
    pub name: &'a Name,
    pub columns: &'a [Column],
    pub lsn: Lsn,
}

/// `before_change` is called before anything is changed.
pub fn follow(
    subscription: &Subscription,
    seen: &Seen<'_>,
    before_change: &mut dyn FnMut() -> Result,
) -> Result<TableState> {
    let ddl = Ddl { subscription, lsn: seen.lsn };
    let by_oid = if subscription.follows_schema() { tables::by_oid(subscription.id, seen.oid)? } else { None };
    let mut state = match by_oid.map_or_else(|| tables::by_name(subscription.id, seen.name), |state| Ok(Some(state)))? {
        Some(state) => state,
        None => before_change().and_then(|()| newcomer(subscription, seen))?,
    };
    if seen.lsn < state.from_lsn || !state.is_live() && state.state != Phase::Unpublished {
        return Ok(state);
    }
    let minds_oids = subscription.follows_schema() || subscription.reads_catalog() && subscription.copy_data;
    if minds_oids && ![0, seen.oid].contains(&state.remote_oid) {
        // Its copy refuses to start while the rows of the table that had the name before are still here.
        before_change()?;
        state.remote_oid = seen.oid;
        return state.start_over(false).map(|()| state);
    }
    if state.state == Phase::Unpublished {
        before_change()?;
        state.advance(Event::Returned)?;
        state.missed_changes(subscription, "it was out of the publications for a while", seen.lsn)?;
    }
    if state.is_live() && state.remote != *seen.name {
        before_change()?;
        rename(ddl, &mut state, seen.name)?;
    }
    if state.is_live() && subscription.format == Format::Pgoutput {
        let before = shapes::latest(state.id)?.filter(|columns| !columns.is_empty());
        if before.as_ref().is_none_or(|before| !shapes::same(before, seen.columns)) {
            before_change()?;
            follow_columns(ddl, &mut state, before.as_deref(), seen)?;
        }
    }
    Ok(state)
}

fn newcomer(subscription: &Subscription, seen: &Seen<'_>) -> Result<TableState> {
    let local = tables::local_name(subscription.id, seen.name)?;
    let (exists, can_copy) = (relation_owner(&local)?.is_some(), subscription.reads_catalog());
    if !(exists || subscription.create_tables && can_copy) {
        return Err(missing_table(&local));
    }
    let phase = if can_copy && (subscription.copy_data || !exists) { Phase::Waiting } else { Phase::Ready };
    tables::register(subscription, seen.name, if subscription.format == Format::Raw { 0 } else { seen.oid }, phase)
}

pub fn missing_table(name: &Name) -> Error {
    Error::coded(error::Kind::Setup, "42P01", format!("table {}.{} does not exist here", name.schema, name.name))
        .hint("Create it, name another with receiver.map_table, or have it created with receiver.alter(name, create_tables => true).")
}

/// Takes on a table that is known to be empty on the publisher at this point.
pub fn adopt(ddl: Ddl<'_>, name: &Name, oid: u32) -> Result<TableState> {
    tables::by_name(ddl.subscription.id, name)?.iter().try_for_each(TableState::remove)?;
    let mut state = tables::register(ddl.subscription, name, oid, Phase::Ready)?;
    state.holds_all_before(ddl.lsn)?;
    Ok(state)
}

/// The publisher's table, known by its OID, may have a new name.
pub fn rename(ddl: Ddl<'_>, state: &mut TableState, name: &Name) -> Result {
    if state.remote == *name {
        return Ok(());
    }
    if state.is_mapped() {
        let sql = "UPDATE receiver.table_map SET remote_schema = $4, remote_name = $5 WHERE subscription = $1::integer AND remote_schema = $2 AND remote_name = $3";
        spi::execute(sql, &[&state.subscription, &state.remote.schema, &state.remote.name, &name.schema, &name.name])?;
    } else {
        rename_table(ddl, &state.local, name)?;
        state.local = name.clone();
    }
    // The name's last holder has been dealt with by hand, or the rename above would have been refused.
    tables::by_name(state.subscription, name)?.iter().try_for_each(TableState::remove)?;
    ddl.store().rename_table(&state.remote, name)?;
    state.remote = name.clone();
    state.save()?;
    shapes::latest(state.id)?.map_or(Ok(()), |columns| shapes::record(state, ddl.lsn, &columns))
}

pub fn rename_table(ddl: Ddl<'_>, old: &Name, new: &Name) -> Result {
    match (relation_owner(old)?.filter(|_| old != new), relation_owner(new)?) {
        (Some(_), Some(_)) => Err(Error::setup(
            format!("table {old} has been renamed to {new} on the publisher, but a table of that name exists here"),
            format!("Rename or drop {new} here."),
        )),
        (Some(owner), None) => {
            super::alter::move_and_rename(ddl, owner, Object::named(old.clone(), Details::Table(Box::default())), new)
        }
        (None, _) => Ok(()),
    }
}

fn follow_columns(ddl: Ddl<'_>, state: &mut TableState, before: Option<&[Column]>, seen: &Seen<'_>) -> Result {
    let (subscription, known) = (ddl.subscription, before.unwrap_or_default());
    let (now, here) = (name_types(subscription, seen.columns, known)?, columns::local_columns(&state.local)?);
    let Some(owner) = relation_owner(&state.local)?.filter(|_| subscription.follows_schema()) else {
        return shapes::record(state, ddl.lsn, &now);
    };
    let local = |column: &Column| here.iter().find(|local| local.name == column.name);
    let earlier = |column: &Column| known.iter().find(|earlier| earlier.name == column.name);
    let added: Vec<&Column> =
        now.iter().filter(|column| local(column).is_none() && earlier(column).is_none()).collect();
    let removed: Vec<&LocalColumn> =
        known.iter().filter(|column| now.iter().all(|kept| kept.name != column.name)).filter_map(local).collect();
    let retyped: Vec<(&Column, &Column)> =
        now.iter().filter_map(|new| Some((earlier(new).filter(|old| !old.has_type_of(new))?, new))).collect();
    if let (Some(new), Some(old)) = (added.first(), removed.first()) {
        return Err(rename_or_replacement(state, &old.name, &new.name));
    }
    let editor = Editor { ddl, table: columns::root_of(&state.local)?, owner };
    for column in &removed {
        ddl.note(
            &format!("-- drop column {} of {}", ident(&column.name), state.local),
            "not dropped: the publisher no longer sends it",
        )?;
        editor.relax(&column.name)?;
    }
    for &(old, new) in
        retyped.iter().filter(|(old, new)| local(new).is_some_and(|local| local.type_name == old.type_name))
    {
        require_wider(state, old, new)?;
        editor.retype(&new.name, &new.type_name, false)?;
    }
    // A partition or child gets a new column through its parent, for whichever table announces it first.
    let mut reason = None;
    let arrived =
        || now.iter().filter(|column| before.is_some() && earlier(column).is_none() && local(column).is_some());
    let vanished: Vec<&Column> =
        known.iter().filter(|old| local(old).is_none() && now.iter().all(|kept| kept.name != old.name)).collect();
    if let ([old], [new]) = (&vanished[..], &arrived().collect::<Vec<_>>()[..]) {
        // A person has answered the question above with a rename, which keeps the column's place.
        if known.iter().position(|column| column == *old) == now.iter().position(|column| column == *new) {
            crate::catalog::columns::renamed(&state.local, &old.name, &new.name)?;
        }
    }
    for column in arrived() {
        reason = reason.or(shapes::ever_had(state.id, &column.name)?.then_some("a column that it once had is back"));
    }
    if !added.is_empty() || !retyped.is_empty() || arrived().filter_map(local).any(|column| column.inherited) {
        let (table, objects) = describe(subscription, seen.oid)?;
        add_columns(&editor, &table, &objects, &added)?;
        let lacks_value = |column: &Column| {
            as_it_is_now(&table, column).is_none_or(|now| {
                now.missing.is_some() && local(column).is_some_and(|here| here.inherited && !here.has_missing)
            })
        };
        let is_unknown = added.iter().copied().chain(arrived()).any(lacks_value);
        if table.published.is_some_and(|published| is_unknown || published.storage != state.storage) {
            reason = Some("the publisher has computed new values for its rows");
        }
    }
    shapes::record(state, ddl.lsn, &now)?;
    match reason {
        Some(reason) if state.has_parked || sources::has_own_rows(state)? => {
            state.copy_again(subscription, reason, ddl.lsn)
        }
        _ => Ok(()),
    }
}

fn rename_or_replacement(state: &TableState, old: &str, new: &str) -> Error {
    let (table, old, new) = (&state.local, ident(old), ident(new));
    Error::setup(
        format!(
            "table {} has lost column {old} and gained column {new} on the publisher, which may be a rename or a drop and an add",
            state.remote
        ),
        format!(
            "If it was renamed, run ALTER TABLE {table} RENAME COLUMN {old} TO {new} here; if not, ALTER TABLE {table} DROP COLUMN {old}. \
             receiver.capture_ddl spares you the question."
        ),
    )
}

/// The publisher's table as it is now, which may be later than the stream, and what it needs.
fn describe(subscription: &Subscription, oid: u32) -> Result<(Table, Vec<Object>)> {
    let objects =
        object::describe(&mut Publisher::of(subscription)?.sql()?, subscription, &vec![object::table_key(oid)])?;
    let table = objects.iter().filter(|object| object.oid == oid).find_map(Object::as_table).cloned();
    Ok((table.unwrap_or_default(), objects))
}

/// `None` if the column has since been dropped, renamed or given another type.
fn as_it_is_now<'a>(table: &'a Table, column: &Column) -> Option<&'a Attribute> {
    table.columns.iter().find(|current| current.name == column.name && current.plain_type() == column.type_name)
}

fn add_columns(editor: &Editor<'_>, table: &Table, objects: &[Object], added: &[&Column]) -> Result {
    let ddl = editor.ddl;
    let current = |column: &Column| as_it_is_now(table, column);
    let has_needs = |column: &Column| column.base.is_some() || current(column).is_some_and(|now| now.default.is_some());
    if added.iter().copied().any(has_needs) {
        for object in objects.iter().filter(|object| object.kind() < Kind::Table) {
            ddl.store().put(object, ddl.lsn, Some(Awaits::Nothing))?;
        }
        create::tables_and_types(ddl, Within::ThisTransaction)?;
    }
    for &column in added {
        let plain =
            Attribute { name: column.name.clone(), type_name: column.type_name.clone(), ..Attribute::default() };
        let attribute = current(column).unwrap_or(&plain);
        // NOT NULL may have come later than this point of the stream, unless every older row has a value.
        editor.add(table, attribute, attribute.missing.is_some())?;
    }
    Ok(())
}

fn require_wider(state: &TableState, old: &Column, new: &Column) -> Result {
    if codec::is_wider(new.type_oid.into(), new.typmod, old.type_oid.into(), old.typmod) {
        return Ok(());
    }
    let name = ident(&new.name);
    Err(Error::setup(
        format!(
            "column {name} of {} has changed from {} to {} on the publisher, and the stream does not say how",
            state.remote, old.type_name, new.type_name
        ),
        format!(
            "Run ALTER TABLE {} ALTER COLUMN {name} TYPE {} here, with a USING clause if it needs one.",
            state.local, new.type_name
        ),
    ))
}

/// Fills in the names of the columns' types. Only the publisher knows those of its own.
fn name_types(subscription: &Subscription, columns: &[Column], known: &[Column]) -> Result<Vec<Column>> {
    let mut publisher = None;
    let name = |column: &Column| {
        let type_name = match (known.iter().find(|known| known.has_type_of(column)), &column.base) {
            _ if !column.type_name.is_empty() => column.type_name.clone(),
            (Some(known), _) => known.type_name.clone(),
            (None, None) => codec::type_name(column.type_oid.into(), column.typmod),
            (None, Some(base)) if !subscription.reads_catalog() => base.name.clone(),
            (None, Some(_)) => {
                let connection = match &mut publisher {
                    Some(connection) => connection,
                    None => publisher.insert(Publisher::of(subscription)?.sql()?),
                };
                let sql = "SELECT format_type($1::oid, $2::integer)";
                connection.one(sql, &[&column.type_oid, &column.typmod])?.value()?
            }
        };
        Ok(Column { type_name, ..column.clone() })
    };
    columns.iter().map(name).collect()
}

/// Gives a table that has been emptied for a new copy the columns of that copy's snapshot.
pub fn align_empty(ddl: Ddl<'_>, state: &TableState, published: &Published) -> Result {
    // The publisher's older rows need not pass these.
    ddl.attempt(|| columns::lift(ddl, &state.local, Kind::Check, Awaits::Rows(published.oid)))?;
    let (Some(known), Some(owner)) = (shapes::latest(state.id)?, relation_owner(&state.local)?) else { return Ok(()) };
    let editor = Editor { ddl, table: columns::root_of(&state.local)?, owner };
    let here = columns::local_columns(&state.local)?;
    for local in &here {
        let is_same = |column: &&Column| column.name == local.name;
        match (known.iter().find(is_same), published.columns.iter().find(is_same)) {
            (Some(old), Some(new)) if old.type_name == local.type_name && new.type_name != local.type_name => {
                editor.retype(&new.name, &new.type_name, true)?
            }
            (Some(_), None) if local.not_null => editor.relax(&local.name)?,
            _ => {}
        }
    }
    let added: Vec<&Column> =
        published.columns.iter().filter(|new| here.iter().all(|local| local.name != new.name)).collect();
    if added.is_empty() {
        return Ok(());
    }
    let (table, objects) = describe(ddl.subscription, published.oid)?;
    add_columns(&editor, &table, &objects, &added)
}
