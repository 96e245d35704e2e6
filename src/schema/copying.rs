//! Brings a table to the schema of its copy's snapshot, which may be far ahead of the stream.
use super::align::{self, Columns, LocalTable};
use super::create::{self, Within};
use super::object::{Kind, Object, Table, local_form};
use super::pending::Awaits;
use super::poll::sent::Sent;
use super::poll::{self, Described, partitions, properties, types};
use super::{Ddl, capture, expressions, guard, local, tenants};
use crate::catalog::column_history::{self, Column};
use crate::catalog::tables::TableState;
use crate::error::Result;
use crate::publisher::catalog::Published;
use plan::{Evidence, Sharing, When};

fn described<'a>(state: &TableState, family: &'a [Object]) -> Option<&'a Table> {
    family.iter().filter(|object| object.oid == state.remote_oid).find_map(Object::as_table)
}

fn align_columns(ddl: Ddl<'_>, state: &TableState, columns: Columns<'_>) -> Result {
    let object = Object::of_table(state);
    let table = LocalTable::of(ddl, &object, state.local.clone(), When::Copying, Evidence::Inferred)?;
    table.map_or(Ok(()), |table| table.align_columns(columns).map(drop))
}

/// Gives the table the columns that its mapping fills, and changes no other.
pub fn add_mapped_columns(ddl: Ddl<'_>, state: &TableState, sent: &[Column]) -> Result {
    if state.mapping.is_plain() {
        return Ok(());
    }
    let here = local::columns(&state.local, None)?;
    let mut columns = Sent::between(state, sent, sent, None, None, &here);
    columns.now.retain(|column| here.iter().any(|here| here.name == column.name));
    columns.followed.clone_from(&columns.now);
    align_columns(ddl, state, columns.columns())
}

/// Before a table's first rows. If other tenants have the table, they may be at other points of their migrations.
pub fn before_first_rows(ddl: Ddl<'_>, state: &TableState, published: &Published, family: &[Object]) -> Result {
    let is_joining = ddl.subscription.follow_ddl
        && state.policy()?.sharing == Sharing::Tenant
        && !tenants::other_sources(ddl, &local::root_of(&state.local)?, state.remote_oid)?.is_empty();
    let table = if is_joining { described(state, family) } else { None };
    let Some(table) = table else {
        return add_mapped_columns(ddl, state, &published.columns);
    };
    tenants::join(ddl, family)?;
    let here = local::columns(&state.local, None)?;
    let mut now = local_form(table);
    // The user may have left out a column that an expression only reads.
    now.retain(|column| !state.mapping.concerns(&column.name) || here.iter().any(|here| here.name == column.name));
    align_columns(ddl, state, Columns { followed: &[], now: &now, sent: Some(&published.columns), is_complete: true })
}

/// Before a table's rows are replaced. `family` describes it as of the snapshot.
pub fn before_new_rows(ddl: Ddl<'_>, state: &TableState, published: &Published, family: &[Object]) -> Result {
    let subscription = ddl.subscription;
    let before = column_history::latest(state.id)?.unwrap_or_default();
    if !subscription.follow_ddl {
        return add_mapped_columns(ddl, state, &published.columns);
    }
    if before.is_empty() && state.policy()?.sharing == Sharing::Tenant {
        return before_first_rows(ddl, state, published, family);
    }
    if subscription.polls_schema() {
        properties::follow(ddl, state, family, When::Behind)?;
    } else {
        capture::realign(ddl, family)?;
    }
    guard::lift_unvalidated_checks(ddl, &state.local, Awaits::Rows(published.oid))?;
    if column_history::latest(state.id)?.is_some() {
        align_sent(ddl, state, &before, published, family)?;
    } else {
        add_mapped_columns(ddl, state, &published.columns)?;
    }
    if subscription.polls_schema() {
        partitions::follow(ddl, state, family, When::Copying)?;
        create::tables_and_types(ddl, Within::ThisTransaction)?;
    }
    Ok(())
}

fn align_sent(ddl: Ddl<'_>, state: &TableState, before: &[Column], published: &Published, family: &[Object]) -> Result {
    let known = &state.membership;
    let has_numbers = ddl.subscription.polls_schema()
        && known.definition.oid == published.oid
        && before.iter().all(|column| known.numbers.contains_key(&column.name));
    let numbers = has_numbers.then_some(&published.membership.numbers);
    numbers.iter().try_for_each(|numbers| expressions::require_still_hidden(state, numbers))?;
    let here = local::columns(&state.local, Some(state.id))?;
    let lacks_column = published.columns.iter().any(|column| {
        !state.mapping.left_out.contains(&column.name) && here.iter().all(|here| here.name != column.name)
    });
    let mut asked = None;
    if lacks_column && described(state, family).is_none() {
        let described = asked.insert(Described::ask(ddl.subscription, published.oid)?);
        types::create_missing(ddl, &described.objects)?;
    }
    let table = described(state, asked.as_ref().map_or(family, |asked| &asked.objects));
    align_columns(ddl, state, Sent::between(state, before, &published.columns, numbers, table, &here).columns())
}

/// Once the rows are in: what refuses rows has waited, so that its locks did not keep readers out meanwhile.
pub fn after_new_rows(ddl: Ddl<'_>, state: &TableState, family: &[Object]) -> Result {
    if !ddl.subscription.follow_ddl || family.iter().all(|object| object.kind() != Kind::Table) {
        return Ok(());
    }
    if ddl.subscription.polls_schema()
        && properties::follow(ddl, state, family, When::Reached)?.iter().any(|step| step.reason_to_copy().is_some())
    {
        state.mark_stale(ddl.lsn)?;
    }
    types::drop_replaced(ddl)
}

/// Before the tables in `objects` are created or copied again, where no triggers have reported what has changed. It
/// needs a transaction of its own, since a new enum label cannot be used before it is committed.
pub fn before_tables(ddl: Ddl<'_>, objects: &[Object]) -> Result {
    types::follow(ddl, objects, When::Copying)?;
    align::add_labels(ddl, objects)?;
    partitions::detach_departed(ddl, objects)?;
    poll::follow_parts(ddl, objects, When::Copying)?;
    poll::names::clear_for(ddl, objects)
}
