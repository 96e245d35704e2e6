//! Removes what belonged to subscriptions, extensions and databases that are gone.
use super::registry::Key;
use super::{extension, origins};
use crate::error::Result;
use crate::pg::{shared, spi};

/// Only a subscription's own worker may do this, since it alone knows that no other process still writes for it.
pub fn subscription(key: Key) -> Result {
    origins::drop_all(key)?;
    if !extension::is_installed()? {
        return Ok(());
    }
    let by_table = "table_id IN (SELECT id FROM receiver.table_state WHERE subscription = $1::integer)";
    let by_parked = "parked IN (SELECT id FROM receiver.parked_transaction WHERE subscription = $1::integer)";
    let delete = |tables: &[&str], filter: &str| {
        tables.iter().try_for_each(|table| {
            spi::dynamic(&format!("DELETE FROM receiver.{table} WHERE {filter}"), &[&key.id]).map(drop)
        })
    };
    delete(&["copy_part", "stash", "column_place", "doubt", "table_proof", "table_count", "shard_position"], by_table)?;
    delete(&["parked_change", "parked_key"], by_parked)?;
    let direct = [
        "progress",
        "resync_request",
        "table_map",
        "schema_map",
        "review",
        "shape",
        "parked_transaction",
        "parked_retry",
        "prepared_transaction",
        "prepared_change",
        "session_log",
        "conflict_log",
        "statement_log",
        "objects_due",
        "owned_object",
        "left_out",
        "move",
    ];
    delete(&direct, "subscription = $1::integer")?;
    // What its tables are still owed is left for the next subscription that takes them on.
    delete(&["pending_object"], "subscription = $1::integer AND awaits NOT IN ('rows', 'all_tables')")?;
    let is_owed = "key IN (SELECT key FROM receiver.pending_object WHERE subscription = $1::integer)";
    delete(&["remote_object"], &format!("subscription = $1::integer AND NOT {is_owed}"))?;
    // The rows that it put in a shared table stay marked for as long as another source could take them for its own.
    let shares = "EXISTS (SELECT FROM receiver.table_state o JOIN receiver.subscription s ON s.id = o.subscription
                          WHERE (o.local_schema, o.local_name) = (t.local_schema, t.local_name))";
    let sql = format!(
        "WITH gone AS (DELETE FROM receiver.table_state t
                       WHERE subscription NOT IN (SELECT id FROM receiver.subscription) AND (subscription = $1::integer OR source_key IS NOT NULL)
                         AND (source_key IS NULL OR NOT {shares}) RETURNING id)
         DELETE FROM receiver.row_source WHERE table_id IN (SELECT id FROM gone)"
    );
    spi::dynamic(&sql, &[&key.id]).map(drop)
}

/// The subscriptions of this database that have origins. Rows in our tables are no sign of one that is gone: a restore
/// loads them before the subscription itself.
pub fn leftovers() -> Result<Vec<i32>> {
    let with_origins = "SELECT DISTINCT split_part(roname, '_', 4) FROM pg_replication_origin WHERE roname ~ ('^pg_receiver_' || $1 || '_[0-9]{1,9}_')";
    spi::column(with_origins, &[&shared::database()])
}

pub fn dropped_databases() -> Result {
    let sql = "SELECT pg_replication_origin_drop(roname) FROM pg_replication_origin
        WHERE roname ~ '^pg_receiver_[0-9]+_[0-9]+_' AND split_part(roname, '_', 3) NOT IN (SELECT oid::text FROM pg_database)";
    spi::execute(sql, &[])
}
