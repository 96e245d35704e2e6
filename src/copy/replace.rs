//! The copy of a table that has our rows already.
//!
//! As a rule they are removed and copied anew, which no DELETE trigger or rule is told of. But INSERT triggers would then
//! hear of every row a second time, and columns that only this side has would lose their values. Such a table is
//! compared with the publisher's instead, and only the rows that differ are written.
use super::part::Source;
use crate::apply::Triggers;
use crate::apply::locate::locate_any;
use crate::apply::target::Target;
use crate::catalog::subscription::Subscription;
use crate::catalog::tables::TableState;
use crate::catalog::{shapes, sources};
use crate::compare::rewrite::{self, Differing, Rules};
use crate::compare::{SAME_TEXT, Snapshotted};
use crate::error::{Error, Kind, Result};
use crate::pg::{role, spi, xact};
use crate::publisher::replication::Snapshot;
use crate::publisher::{Publisher, Reader};
use crate::retry;
use crate::schema::{self, Ddl, poll};
use std::rc::Rc;

/// Returns the table's number of rows if they are all in place, and `None` if it has been emptied for a copy.
pub fn old_rows(
    subscription: &Rc<Subscription>,
    snapshot: &Snapshot,
    state: &TableState,
    source: &Source,
) -> Result<Option<u64>> {
    let ddl = Ddl { subscription, lsn: snapshot.lsn };
    locate_any(subscription, &state.local)?;
    rewrite::require_rows_in_place(state)?;
    if sources::must_merge(state)? {
        return merge(subscription, snapshot, state, source).map(Some);
    }
    if has_more_than_rows(state, source)? && sources::has_own_rows(state)? {
        match xact::subtransaction(|| merge(subscription, snapshot, state, source)) {
            Ok(rows) => return Ok(Some(rows)),
            Err(error) if retry::passes_by_itself(&error) || error.kind == Kind::Publisher => return Err(error),
            // The old rows do not fit the new columns, or have swapped unique values.
            Err(error) => ddl.note(
                &format!("-- write only the rows of {} that differ", state.local),
                &format!("not done, so all are replaced: {}", error.without_rows().message),
            )?,
        }
    }
    sources::clear_unless_merged(state)?;
    align(ddl, state, source).map(|()| None)
}

/// `resync` resets the columns that only this side has.
fn has_more_than_rows(state: &TableState, source: &Source) -> Result<bool> {
    let sql = "SELECT EXISTS (SELECT FROM pg_trigger WHERE tgenabled IN ('A', 'R') AND tgtype & 1 = 1
                           AND tgrelid IN (SELECT $1::regclass UNION SELECT relid FROM pg_partition_tree($1::regclass)))";
    let published: Vec<String> = source.table.columns.iter().map(|column| column.name.clone()).collect();
    let keeps_local = !state.is_resync && !rewrite::local_columns(state, &published)?.is_empty();
    Ok(keeps_local || spi::one(sql, &[&state.local.quoted()])?.flag())
}

fn align(ddl: Ddl<'_>, state: &TableState, source: &Source) -> Result {
    if ddl.subscription.follow_ddl {
        if !ddl.subscription.polls_schema() {
            schema::realign(ddl, &source.objects, sources::is_shared(state)?)?;
        }
        schema::lift_unvalidated_checks(ddl, &state.local, source.table.oid)?;
        match ddl.subscription.polls_schema() {
            true => poll::align(ddl, state, &source.table, &source.objects)?,
            false => poll::align_columns(ddl, state, &source.table, &[])?,
        }
    }
    schema::shaped::ensure_columns(ddl, state, &source.table.columns)?;
    let mut state = state.clone();
    state.membership.numbers = source.table.membership.numbers.clone();
    state.save()?;
    shapes::record(&state, ddl.lsn, &source.table.columns)
}

/// For a table whose rows are all in: what `align` has left until then.
pub fn finish(ddl: Ddl<'_>, state: &mut TableState) -> Result {
    let sql = "SELECT source FROM receiver.copy_part WHERE table_id = $1::integer LIMIT 1";
    let Some(source) = spi::one(sql, &[&state.id])?.json::<Option<Source>>()? else { return Ok(()) };
    if ddl.subscription.polls_schema() && !source.objects.is_empty() {
        poll::after_copy(ddl, state, &source.objects)?;
    }
    state.membership = state.membership.with_columns_of(&source.table.membership);
    Ok(())
}

fn merge(subscription: &Rc<Subscription>, snapshot: &Snapshot, state: &TableState, source: &Source) -> Result<u64> {
    align(Ddl { subscription, lsn: snapshot.lsn }, state, source)?;
    let mut shapes_inserts = false;
    if !sources::takes_sql(&state.local)? {
        let target = Target::for_published(subscription, state, &source.table)?;
        shapes_inserts = target.observers.shapes_inserts;
        target.close();
    }
    let rules = Rules {
        adds_missing: true,
        // Values that a trigger has shaped differ from the publisher's, and have to be shaped again.
        differing: match (shapes_inserts, state.is_resync) {
            (false, _) => Differing::Update,
            (true, false) => Differing::ReplaceKeepingLocal,
            (true, true) => Differing::Replace,
        },
        // A copy that nobody asked for stands in for the stream, which would have brought these deletes.
        removes_extra: Some(if state.is_resync { Triggers::Skip } else { Triggers::Fire }),
    };
    // Of its own, since a failure here can leave it in the middle of a query.
    let mut reader = crate::compare::reader_at(Reader::open(&Publisher::of(subscription)?)?, snapshot);
    let mut source = Snapshotted { reader: &mut reader, table: &source.table, lsn: snapshot.lsn };
    let run = || Ok::<_, Error>(rewrite::table(subscription, &mut source, state, rules)?.rows);
    role::with_settings(&SAME_TEXT, || xact::with_fresh_snapshot(run))
}
