//! Under capture, only the stream alters what tables share: their parents and their types. A copy's snapshot may be later.
use crate::catalog::registry::{Entry, State};
use crate::catalog::subscription::Subscription;
use crate::catalog::tables::{self, TableState};
use crate::error::Result;
use crate::pg::text::Name;
use crate::pg::{process, xact};
use crate::publisher::Reader;
use crate::publisher::catalog::Published;
use crate::schema::object::{self, Object};
use crate::schema::{Ddl, capture};
use std::collections::HashSet;

/// A first copy that is taken up again has a later snapshot. A partition or child that has come since may have other
/// columns than its tree has here, so it comes as it would have without the interruption.
pub fn leave_new_heirs_to_stream(
    subscription: &Subscription,
    reader: &mut Reader,
    published: &mut Vec<Published>,
) -> Result {
    let known: HashSet<u32> =
        xact::transaction(|| tables::all(subscription.id))?.iter().map(|state| state.remote_oid).collect();
    let new = Vec::from_iter(
        published.iter().filter(|table| !known.contains(&table.oid)).map(|table| object::table_key(table.oid)),
    );
    if known.is_empty() || new.is_empty() {
        return Ok(());
    }
    let described = reader.read(|publisher| object::describe(publisher, subscription, &new))?;
    let is_heir = |object: &&Object| object.as_table().is_some_and(|table| !table.parents.is_empty());
    let heirs: HashSet<u32> = described.iter().filter(is_heir).map(|table| table.oid).collect();
    published.retain(|table| known.contains(&table.oid) || !heirs.contains(&table.oid));
    Ok(())
}

/// For tables that are here already.
pub fn let_stream_go_first<'a>(ddl: Ddl<'_>, tables: impl Iterator<Item = (&'a TableState, &'a Published)>) -> Result {
    for (state, table) in tables {
        if xact::transaction(|| capture::awaits_stream(ddl, state, table))? {
            return await_stream(ddl, &state.local);
        }
    }
    Ok(())
}

/// `missing` describes the tables that are to be created, and `present` the others. No stream runs beside a first copy.
pub fn before_tables(ddl: Ddl<'_>, missing: &[Object], present: &[Object], is_first: bool) -> Result {
    let altered_types = || -> Result<Vec<(Object, &Object)>> {
        Ok([capture::altered_types(ddl, missing)?, capture::altered_types(ddl, present)?].concat())
    };
    if !is_first {
        let altered = xact::transaction(|| {
            Ok(capture::altered_root(ddl, missing)?.or(altered_types()?.pop().map(|(_, new)| new)))
        })?;
        altered.map_or(Ok(()), |object| await_stream(ddl, &object.name))?;
    }
    xact::transaction(|| altered_types()?.iter().try_for_each(|(old, new)| capture::add_new_labels(ddl, old, new)))
}

/// Not one that has failed: the old rows of the tables to be copied may be what is in its way.
fn await_stream(ddl: Ddl<'_>, object: &Name) -> Result {
    let is_over = |entry: &mut Entry| entry.status.applied_lsn >= ddl.lsn || entry.status.state == State::Failed;
    process::show_activity(&format!("waiting for the stream to alter {object}"), true);
    process::poll(None, || Ok(ddl.subscription.key().with(is_over).then_some(()))).map(drop)
}
