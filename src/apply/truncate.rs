//! Empties tables of what one source put there.
use super::locate::locate;
use crate::catalog::sources;
use crate::catalog::subscription::Subscription;
use crate::catalog::tables::TableState;
use crate::error::Result;
use crate::pg::erase::{self, Timing};
use crate::pg::trigger::is_replica_trigger;
use crate::pg::{Oid, role, spi};
use crate::row::{record, records};

/// The tables in `$1` with their partitions. A partitioned table above them has to go along, if all its partitions do
/// and it has a foreign key.
const FAMILY: &str = concat!(
    "WITH given (oid) AS (
        SELECT t FROM unnest($1::oid[]) t UNION SELECT relid FROM unnest($1::oid[]) t, pg_partition_tree(t))
    SELECT oid, relowner, EXISTS (SELECT FROM pg_trigger WHERE tgrelid = c.oid AND tgtype & 32 <> 0 AND ",
    is_replica_trigger!(),
    ")
    FROM pg_class c WHERE oid = ANY (ARRAY(
        TABLE given
        UNION SELECT a.relid FROM (SELECT DISTINCT relid FROM given, pg_partition_ancestors(oid)) a
        WHERE EXISTS (SELECT FROM pg_constraint WHERE conrelid = a.relid AND contype = 'f')
          AND NOT EXISTS (SELECT FROM pg_partition_tree(a.relid) p WHERE p.isleaf AND p.relid NOT IN (TABLE given))))
    ORDER BY array_position($1::oid[], oid), oid"
);

/// TRUNCATE refuses a table that others refer to. If those are replicated too, the publisher vouches for them.
const ARE_REFERRERS_REPLICATED: &str = "SELECT bool_and(EXISTS (SELECT FROM receiver.table_state t, pg_partition_ancestors(conrelid) a
            WHERE to_regclass(format('%I.%I', local_schema, local_name)) = a.relid
            UNION ALL SELECT FROM receiver.table_state WHERE to_regclass(format('%I.%I', local_schema, local_name)) = conrelid))
    FROM pg_constraint JOIN pg_class r ON r.oid = conrelid
    WHERE contype = 'f' AND confrelid = ANY ($1::oid[]) AND conrelid <> ALL ($1::oid[]) AND r.relkind = 'r'";

/// None of the tables may be open. Like the publisher's TRUNCATE, it takes them together; it does not cascade.
pub fn truncate(subscription: &Subscription, tables: &[&TableState], restart_identity: bool) -> Result {
    let mut whole = Vec::new();
    let mut given = Vec::<u32>::new();
    for &state in tables {
        let oid = locate(subscription, &state.local)?;
        if state.policy()?.sharing == plan::Sharing::Tenant {
            sources::clear_unless_merged(state)?;
        } else {
            whole.push(state);
            given.push(oid.into());
        }
    }
    let mut oids = Vec::<Oid>::new();
    let mut owners = Vec::<Oid>::new();
    let mut triggered = Vec::<Oid>::new();
    record! { struct Member { oid: Oid, owner: Oid, has_triggers: bool } }
    for Member { oid, owner, has_triggers } in records(spi::query(FAMILY, &[&given])?)? {
        oids.push(oid);
        owners.push(owner);
        if has_triggers {
            triggered.push(oid);
        }
    }
    owners.dedup();
    // One TRUNCATE cannot run each table's triggers as that table's owner.
    let mixes_owners = owners.len() > 1 && !triggered.is_empty();
    if mixes_owners || spi::one(ARE_REFERRERS_REPLICATED, &[&oids])?.flag() {
        triggered.iter().for_each(|&oid| erase::fire_truncate_triggers(oid, Timing::Before));
        whole.iter().try_for_each(|state| sources::clear_unless_merged(state))?;
        triggered.iter().for_each(|&oid| erase::fire_truncate_triggers(oid, Timing::After));
        return Ok(());
    }
    match owners[..] {
        [] => {}
        [owner] => role::run_as(owner, || erase::truncate(&oids, restart_identity)),
        _ => erase::truncate(&oids, restart_identity),
    }
    Ok(())
}
