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
use crate::catalog::{column_history, columns, review, sources};
use crate::compare::rewrite::{self, Differing, Rules};
use crate::compare::{self, SAME_TEXT, Snapshotted};
use crate::error::{Error, Kind, Result};
use crate::pg::trigger::is_replica_trigger;
use crate::pg::{role, spi, xact};
use crate::publisher::Reader;
use crate::publisher::replication::Snapshot;
use crate::row::record;
use crate::schema::{Ddl, copying};
use plan::{Replacement, Storage};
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
    if state.policy()?.replacement() == Replacement::Merge {
        return merge(subscription, snapshot, state, source).map(Some);
    }
    if has_more_than_rows(state, source)? && sources::has_own_rows(state)? {
        match xact::subtransaction(|| merge(subscription, snapshot, state, source)) {
            Ok(rows) => return Ok(Some(rows)),
            Err(error) if error.passes_by_itself() || error.kind == Kind::Publisher => return Err(error),
            // The old rows do not fit the new columns, or have swapped unique values.
            Err(error) => ddl.note(
                &format!("-- write only the rows of {} that differ", state.local),
                &format!("not done, so all are replaced: {}", error.without_rows().message),
            )?,
        }
    }
    sources::clear_unless_merged(state)?;
    align(ddl, state, source).map(|_| None)
}

record! {
    /// Those of a table and of its partitions.
    pub struct ReplicaTriggers { pub has_any: bool, has_row_level: bool }
}

impl ReplicaTriggers {
    pub fn of(state: &TableState) -> Result<ReplicaTriggers> {
        let sql = concat!(
            "SELECT count(*) > 0, count(*) FILTER (WHERE tgtype & 1 = 1) > 0 FROM pg_trigger
             WHERE tgrelid IN (SELECT $1::regclass UNION SELECT relid FROM pg_partition_tree($1::regclass)) AND ",
            is_replica_trigger!()
        );
        spi::one(sql, &[&state.local.quoted()])?.read()
    }
}

/// `resync` resets the columns that only this side has.
fn has_more_than_rows(state: &TableState, source: &Source) -> Result<bool> {
    let published: Vec<String> = source.table.columns.iter().map(|column| column.name.clone()).collect();
    let keeps_local = !state.is_resync && !rewrite::local_columns(state, &published)?.is_empty();
    Ok(keeps_local || ReplicaTriggers::of(state)?.has_row_level)
}

/// Returns the table as it is afterwards.
fn align(ddl: Ddl<'_>, state: &TableState, source: &Source) -> Result<TableState> {
    copying::before_new_rows(ddl, state, &source.table, &source.objects)?;
    let mut state = state.clone();
    state.has_places = !columns::places(state.id)?.0.is_empty();
    state.membership.numbers = source.table.membership.numbers.clone();
    state.save()?;
    column_history::record(&state, ddl.lsn, &source.table.columns).map(|()| state)
}

/// For a table whose rows are all in: what `align` has left until then.
pub fn finish(ddl: Ddl<'_>, state: &mut TableState) -> Result {
    let sql = "SELECT source FROM receiver.copy_part WHERE table_id = $1::integer LIMIT 1";
    let Some(source) = spi::one(sql, &[&state.id])?.json::<Option<Source>>()? else { return Ok(()) };
    if state.mapping.review.as_ref().is_some_and(|review| !review.masks.is_empty()) {
        review::forget_old_values(state)?;
    }
    copying::after_new_rows(ddl, state, &source.objects)?;
    state.membership = state.membership.with_columns_of(&source.table.membership);
    Ok(())
}

fn merge(subscription: &Rc<Subscription>, snapshot: &Snapshot, state: &TableState, source: &Source) -> Result<u64> {
    let state = &align(Ddl { subscription, lsn: snapshot.lsn }, state, source)?;
    let mut alters_inserts = false;
    if state.policy()?.storage == Storage::Heap {
        let target = Target::for_published(subscription, state, &source.table)?;
        alters_inserts = target.observers.alters_inserts;
        target.close();
    }
    let rules = Rules {
        adds_missing: true,
        // Values that a trigger has altered differ from the publisher's, and have to pass it again.
        differing: match (alters_inserts, state.is_resync) {
            (false, _) => Differing::Update,
            (true, false) => Differing::ReplaceKeepingLocal,
            (true, true) => Differing::Replace,
        },
        // A copy that nobody asked for stands in for the stream, which would have brought these deletes.
        removes_extra: Some(if state.is_resync { Triggers::Skip } else { Triggers::Fire }),
    };
    // Of its own, since a failure here can leave it in the middle of a query.
    let mut reader = compare::in_one_time_zone(Reader::for_copy(subscription)?.at(snapshot));
    reader.pin(&[&source.table])?;
    let mut source = Snapshotted { reader: &mut reader, table: &source.table, lsn: snapshot.lsn };
    let run = || Ok::<_, Error>(rewrite::table(subscription, &mut source, state, rules)?.rows);
    role::with_settings(&SAME_TEXT, || xact::with_fresh_snapshot(run))
}
