//! Builds the indexes of tables whose rows are in. Those of large tables wait until no snapshot is held.
use crate::catalog::subscription::Subscription;
use crate::catalog::tables::{self, Phase};
use crate::error::Result;
use crate::pg::{process, spi, xact};
use crate::schema::pending::Awaits;
use crate::schema::{Ddl, parts};
use stream::life::Event;

/// Does nothing if another process is at it, or has been.
pub fn build(subscription: &Subscription, id: i32) -> Result {
    xact::transaction(|| {
        // Not the table's lease, which the stream may need meanwhile.
        let is_free = "SELECT pg_try_advisory_xact_lock('receiver.copy_part'::regclass::oid::integer, $1::integer)";
        let state = if spi::one(is_free, &[&id])?.flag() { tables::by_id(id)? } else { None };
        let Some(mut state) = state.filter(|state| state.state == Phase::Indexing) else { return Ok(()) };
        process::show_activity(&format!("indexing table {}", state.local), true);
        let ddl = Ddl { subscription, lsn: state.mixed_until };
        super::replace::finish(ddl, &mut state)?;
        parts::pending(ddl, Awaits::Rows(state.remote_oid))?.iter().try_for_each(|part| parts::create(ddl, part))?;
        state.forget_parts()?;
        state.advance(Event::Indexed)
    })
}

/// The largest first.
pub fn awaited(subscription: &Subscription) -> Result<Vec<i32>> {
    let sql = "SELECT id FROM receiver.table_state WHERE subscription = $1::integer AND state = 'indexing' ORDER BY rows_copied DESC, id";
    xact::transaction(|| spi::column(sql, &[&subscription.id]))
}

pub fn build_all(subscription: &Subscription) -> Result {
    awaited(subscription)?.into_iter().try_for_each(|id| build(subscription, id))
}
