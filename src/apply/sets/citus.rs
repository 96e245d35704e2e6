//! Has the workers of Citus commit exactly when this server does.
//!
//! Left to itself, Citus commits a statement for one shard at once, and does not wait for our commit to reach the disk.
use super::statements::Statements;
use crate::error::{Error, Result};
use crate::pg::{spi, xact};
use std::cell::Cell;

/// Comes before the table is written to.
pub fn join_transaction(statements: &Statements) -> Result {
    thread_local!(static RECOVERED_IN: Cell<u64> = const { Cell::new(0) });
    let name = statements.whole().name;
    let placements =
        "SELECT count(*) > 1 FROM pg_dist_shard JOIN pg_dist_placement USING (shardid) WHERE logicalrelid = $1::oid";
    if !spi::dynamic(placements, &[&statements.oid])?.remove(0).flag() {
        return Err(Error::setup(
            format!("Citus has table {name} in one place, and so would not commit it in two phases"),
            "Distribute it over several shards, or undistribute it.",
        ));
    }
    // After a crash, rows that we have committed may still be only prepared, and no update would find them.
    if RECOVERED_IN.replace(xact::current_id()) != xact::current_id() {
        spi::dynamic("SELECT recover_prepared_transactions()", &[])?;
    }
    xact::make_commit_synchronous();
    // It matches no row, but goes to every shard, which starts a commit in two phases.
    statements.run(&format!("DELETE FROM {name} WHERE ctid = '(0,0)'")).map(drop)
}
