//! How much WAL a subscription's slot holds on the publisher, and how much more it may.
use super::position::FLUSHED;
use crate::catalog::registry::Retention;
use crate::catalog::subscription::Subscription;
use crate::error::Result;
use crate::pg::libpq::Connection;
use crate::pg::text::literal;
use crate::pg::xact;
use crate::row::record;
use stream::Lsn;

/// Notes it in shared memory. A walsender can answer too.
pub async fn observe(connection: &mut Connection, subscription: &Subscription) -> Result {
    if !subscription.speaks_sql() {
        return Ok(());
    }
    let sql = format!(
        "{FLUSHED}, restart_lsn,
            CASE to_jsonb(s)->>'wal_status' WHEN 'lost' THEN 0 ELSE (to_jsonb(s)->>'safe_wal_size')::bigint END,
            pg_size_bytes(nullif(current_setting('max_slot_wal_keep_size', true), '-1'))
         FROM (SELECT) one LEFT JOIN pg_replication_slots s ON slot_name = {}",
        literal(&subscription.slot_name)
    );
    record! { struct Slot { end: Lsn, restart: Lsn, safe: Option<i64>, limit: Option<u64> } }
    let Slot { end, restart, safe, limit } = connection.ask(&sql, &[]).await?.read()?;
    let lost_at = safe.map(|safe| Lsn(end.0.saturating_add_signed(safe)));
    subscription.key().with(|entry| {
        entry.status.publisher_lsn = entry.status.publisher_lsn.max(end);
        entry.status.retention = Some(Retention { seen_at: xact::now(), restart: restart.known(), lost_at, limit });
    });
    Ok(())
}
