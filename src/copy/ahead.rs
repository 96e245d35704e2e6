//! Under capture, only the stream alters what tables share: their parents and their types. A copy's snapshot may be later.
use crate::catalog::registry::{Entry, State};
use crate::catalog::tables::TableState;
use crate::error::Result;
use crate::pg::text::Name;
use crate::pg::{process, xact};
use crate::publisher::catalog::Published;
use crate::schema::object::Object;
use crate::schema::{Ddl, capture};

/// For tables that are here already.
pub fn let_stream_go_first<'a>(ddl: Ddl<'_>, tables: impl Iterator<Item = (&'a TableState, &'a Published)>) -> Result {
    for (state, table) in tables {
        if xact::transaction(|| capture::awaits_stream(ddl, state, table))? {
            return await_stream(ddl, &state.local);
        }
    }
    Ok(())
}

/// A type or a new table's parent that the stream has yet to alter. `missing` describes the tables that are to be created,
/// and `present` the others.
pub fn outdated<'a>(ddl: Ddl<'_>, missing: &'a [Object], present: &'a [Object]) -> Result<Option<&'a Object>> {
    xact::transaction(|| {
        Ok(capture::altered_roots(ddl, missing)?.pop().or(capture::altered_type(ddl, missing.iter().chain(present))?))
    })
}

/// What the stream has left as it was. A root gets no reports while none of its partitions is published, and a new slot
/// has none from before it was made.
pub fn align_unreported(ddl: Ddl<'_>, missing: &[Object], present: &[Object]) -> Result {
    if ddl.subscription.key().with(|entry| entry.status.applied_lsn) < ddl.lsn {
        return Ok(());
    }
    // A new label cannot be used before it is committed.
    [missing, present]
        .into_iter()
        .try_for_each(|described| xact::transaction(|| capture::follow_unreported_types(ddl, described)))?;
    xact::transaction(|| {
        let roots = capture::altered_roots(ddl, missing)?;
        let is_of_root = |object: &&Object| object.under == 0 && roots.iter().any(|root| root.oid == object.table_oid);
        capture::realign(ddl, &Vec::from_iter(missing.iter().filter(is_of_root).cloned()))
    })
}

/// Not one that has failed: the old rows of the tables to be copied may be what is in its way.
pub fn await_stream(ddl: Ddl<'_>, object: &Name) -> Result {
    let is_over = |entry: &mut Entry| entry.status.applied_lsn >= ddl.lsn || entry.status.state == State::Failed;
    process::show_activity(&format!("waiting for the stream to alter {object}"), true);
    process::poll(None, || Ok(ddl.subscription.key().with(is_over).then_some(()))).map(drop)
}
