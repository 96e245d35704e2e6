//! Partitions and children that are published on their own, and so are copied at other times than their parents.
//!
//! A column is altered for the whole tree at once, but a copy brings one table to its snapshot. So a copy lets the stream
//! go first where it can. Where the two times still differ, rows would be left under the wrong columns, and come again.
use crate::catalog::column_history;
use crate::catalog::columns::{places, set_places};
use crate::catalog::proof::{self, Cause};
use crate::catalog::tables::{self, Phase, TableState};
use crate::error::Result;
use crate::pg::spi;
use crate::publisher::catalog::Published;
use crate::schema::object::{Attribute, Details, Kind, Object, table_key};
use crate::schema::{Ddl, follow};
use description::earlier;
use plan::Sharing;
use plan::ahead::{Heir, added_ahead};
use plan::columns::Places;
use std::collections::HashMap;
use stream::Lsn;

const OUT_OF_STEP: &str = "its parent's columns have changed while one of the two was being copied";

fn columns(table: &Object) -> &[Attribute] {
    table.as_table().map_or(&[], |table| &table.columns)
}

/// Whether one has been dropped or renamed.
fn loses_column(old: &Object, new: &Object) -> bool {
    columns(old).iter().any(|was| earlier(columns(new), was).is_none_or(|now| now.name != was.name))
}

fn retypes_column(old: &Object, new: &Object) -> bool {
    columns(new).iter().any(|now| earlier(columns(old), now).is_some_and(|was| was.type_name != now.type_name))
}

/// The other published tables that have this one's columns here.
fn below(ddl: Ddl<'_>, table: &Object) -> Result<Vec<TableState>> {
    let mut states = tables::feeding(&ddl.table_of(table)?)?;
    states.retain(|state| state.subscription == ddl.subscription.id && state.remote_oid != table.under);
    Ok(states)
}

/// Whether the stream has to reach a copy's snapshot before the table is brought into line with that.
pub fn awaits_stream(ddl: Ddl<'_>, state: &TableState, at_snapshot: &Published) -> Result<bool> {
    let applied = ddl.subscription.key().with(|entry| entry.status.applied_lsn);
    let is_in_tree = "SELECT EXISTS (SELECT FROM pg_inherits WHERE inhrelid = c.oid UNION ALL SELECT FROM pg_inherits WHERE inhparent = c.oid AND relkind = 'r')
        FROM pg_class c WHERE oid = (SELECT to_regclass($1))";
    let is_unaltered = state.membership.numbers == at_snapshot.membership.numbers
        && column_history::latest(state.id)?.is_none_or(|sent| column_history::same(&sent, &at_snapshot.columns))
        // What an earlier copy has described is not what the tree has yet.
        && !ddl.store().is_ahead(&table_key(state.remote_oid), applied)?;
    Ok(!is_unaltered && spi::one(is_in_tree, &[&state.local.quoted()])?.flag())
}

/// Among the descriptions of new tables, the parents that have other columns here.
pub fn altered_roots<'a>(ddl: Ddl<'_>, described: &'a [Object]) -> Result<Vec<&'a Object>> {
    let mut altered = Vec::new();
    for table in described.iter().filter(|object| object.kind() == Kind::Table) {
        if let Some((_, old)) = ddl.store().get(&table.key)?.filter(|(lsn, _)| *lsn < ddl.lsn)
            && (columns(&old).len() != columns(table).len() || loses_column(&old, table) || retypes_column(&old, table))
        {
            altered.push(table);
        }
    }
    Ok(altered)
}

/// A table below a root, as it is stored and as the root's report describes it.
struct Described<'a> {
    state: TableState,
    stored_at: Lsn,
    stored: Object,
    reported: Option<&'a Object>,
}

/// None unless the root is unpublished, and this subscription's alone.
fn described_below<'a>(ddl: Ddl<'_>, root: &Object, reported: &'a [Object]) -> Result<Vec<Described<'a>>> {
    let mut described = Vec::new();
    if root.under != 0 || ddl.policy_of(&ddl.table_of(root)?)?.sharing != Sharing::Sole {
        return Ok(described);
    }
    let reported: HashMap<&String, &Object> = reported.iter().map(|object| (&object.key, object)).collect();
    for state in below(ddl, root)? {
        if let Some((stored_at, stored)) = ddl.store().get(&table_key(state.remote_oid))? {
            described.push(Described { state, stored_at, reported: reported.get(&stored.key).copied(), stored });
        }
    }
    Ok(described)
}

/// What the columns here of a root that is not published stand for. Beside `old`, those are the columns that copies
/// have added ahead of the stream, under later names and types than `new` may give them.
pub fn with_columns_added_ahead(ddl: Ddl<'_>, old: &Object, new: &Object, reported: &[Object]) -> Result<Object> {
    let mut followed = old.clone();
    let names = |table| columns(table).iter().map(|column| (column.number, &column.name));
    let Details::Table(table) = &mut followed.details else { return Ok(followed) };
    if !table.parents.is_empty() || names(old).eq(names(new)) {
        return Ok(followed);
    }
    let mut heirs = Vec::new();
    for heir in described_below(ddl, new, reported)?.into_iter().filter(|heir| heir.stored_at > ddl.lsn) {
        heirs.push(Heir {
            copied: columns(&heir.stored).to_vec(),
            reported: heir.reported.map(columns),
            places: places(heir.state.id)?,
        });
    }
    table.columns.extend(added_ahead(columns(old), columns(new), &heirs));
    Ok(followed)
}

/// The stream has altered a table, also under the rows that a later snapshot has brought to its heirs.
pub fn after_report(ddl: Ddl<'_>, old: &Object, new: &Object) -> Result {
    if !loses_column(old, new) && !retypes_column(old, new) {
        return Ok(());
    }
    for state in below(ddl, new)?.into_iter().filter(|state| state.may_be_ahead_of(ddl.lsn)) {
        let (id, is_sole) = (state.id, state.policy()?.sharing == Sharing::Sole);
        let is_ahead = ddl.store().is_ahead(&table_key(state.remote_oid), ddl.lsn)?;
        follow::outdate_rows(ddl, state, OUT_OF_STEP)?;
        // Its names are later than these, so they lead to its columns once the stream has caught up.
        if is_ahead && is_sole {
            set_places(id, &Places::default())?;
        }
    }
    Ok(())
}

/// A root that has missed the report of a dropped column, as across a new slot, drops it with the next. By then a copy
/// may have filled it with the values of the column that has taken its name.
pub fn before_late_drop(ddl: Ddl<'_>, old: &Object, new: &Object, reported: &[Object]) -> Result {
    let is_dropped = |was: &&Attribute| earlier(columns(new), was).is_none();
    let dropped: Vec<&String> = columns(old).iter().filter(is_dropped).map(|was| &was.name).collect();
    if dropped.is_empty() {
        return Ok(());
    }
    for heir in described_below(ddl, new, reported)?.into_iter().filter(|heir| heir.state.is_live()) {
        let now = columns(heir.reported.unwrap_or(&heir.stored));
        let is_kept = |column: &Attribute| earlier(now, column).is_some_and(|column| column.inherited);
        if columns(&heir.stored).iter().any(|column| dropped.contains(&&column.name) && is_kept(column)) {
            follow::outdate_rows(ddl, heir.state, OUT_OF_STEP)?;
        }
    }
    Ok(())
}

/// A copier has altered a parent. Its children's rows may be here already, even from the same snapshot.
pub fn after_copy(ddl: Ddl<'_>, old: &Object, new: &Object) -> Result {
    if new.as_table().is_none_or(|table| table.bound.is_some()) || !loses_column(old, new) {
        return Ok(());
    }
    below(ddl, new)?.iter().try_for_each(|state| match state.state {
        Phase::Waiting | Phase::Unpublished => Ok(()),
        Phase::Copying | Phase::Indexing | Phase::Copied => state.mark_stale(Lsn(ddl.lsn.0 + 1)),
        Phase::CatchingUp | Phase::Ready => proof::doubt(state.id, Cause::Gap, OUT_OF_STEP),
    })
}

/// For a child whose parent is left to its copy. True if the child is too, since that copy will alter both.
pub fn leave_with_parent(ddl: Ddl<'_>, old: &Object, new: &Object) -> Result<bool> {
    let inherited =
        |table| columns(table).iter().filter(|column| column.inherited).map(|column| (column.number, &column.name));
    let Some(table) = new.as_table().filter(|table| table.bound.is_none()) else { return Ok(false) };
    if inherited(old).eq(inherited(new)) || ddl.table_of(new)? != new.name {
        return Ok(false);
    }
    let state = tables::by_oid(ddl.subscription.id, new.oid)?;
    let Some(mut state) = state.filter(|state| !state.keeps_versions()) else { return Ok(false) };
    state.copy_again(ddl.subscription, OUT_OF_STEP, ddl.lsn)?;
    table.published.iter().try_for_each(|published| column_history::record(&state, ddl.lsn, &published.columns))?;
    Ok(true)
}
