//! Empties tables of what one source put there.
use super::{storage, target};
use crate::catalog::sources;
use crate::catalog::subscription::Subscription;
use crate::catalog::tables::TableState;
use crate::error::Result;
use crate::pg::{Oid, role, spi, table};

/// None of the tables may be open. Like the publisher's TRUNCATE, it takes them together; it does not cascade.
pub fn truncate(subscription: &Subscription, tables: &[&TableState], restart_identity: bool) -> Result {
    let mut whole = Vec::new();
    let mut oids = Vec::<Oid>::new();
    for &state in tables {
        let oid = target::locate(subscription, &state.local)?;
        let (kind, owner) = table::kind_and_owner(oid);
        if sources::is_shared(state)? {
            sources::delete_own_rows(state)?;
            continue;
        }
        whole.push((state, owner));
        for oid in [oid].into_iter().chain(if kind == b'p' { storage::leaves(oid)? } else { Vec::new() }) {
            if !oids.contains(&oid) {
                oids.push(oid);
            }
        }
    }
    // TRUNCATE refuses a table that others refer to. If those are replicated too, the publisher vouches for them.
    let referrers = "SELECT bool_and(EXISTS (SELECT FROM receiver.table_state t, pg_partition_ancestors(conrelid) a
                WHERE to_regclass(format('%I.%I', local_schema, local_name)) = a.relid
                UNION ALL SELECT FROM receiver.table_state WHERE to_regclass(format('%I.%I', local_schema, local_name)) = conrelid))
        FROM pg_constraint JOIN pg_class r ON r.oid = conrelid
        WHERE contype = 'f' AND confrelid = ANY ($1::oid[]) AND conrelid <> ALL ($1::oid[]) AND r.relkind = 'r'";
    let numbers: Vec<u32> = oids.iter().map(|oid| oid.to_u32()).collect();
    let has_one_owner = whole.iter().all(|(_, owner)| *owner == whole[0].1);
    if spi::one(referrers, &[&numbers])?.flag(0) || !has_one_owner && has_user_code(&numbers)? {
        return whole.iter().try_for_each(|(state, _)| sources::delete_own_rows(state));
    }
    // A partitioned table has to go along if a foreign key of its own refers to one of these.
    let parents = "SELECT DISTINCT a.relid::oid FROM unnest($1::oid[]) t, pg_partition_ancestors(t) a
        WHERE a.relid <> ALL ($1::oid[]) AND NOT EXISTS (SELECT FROM pg_partition_tree(a.relid) p WHERE p.isleaf AND p.relid <> ALL ($1::oid[]))";
    for row in spi::query(parents, &[&numbers])? {
        oids.push(row.parse::<u32>(0)?.into());
    }
    match whole.first() {
        Some(&(_, owner)) if has_one_owner => role::run_as(owner, || table::truncate(&oids, restart_identity)),
        Some(_) => table::truncate(&oids, restart_identity),
        None => {}
    }
    Ok(())
}

/// Before version 16, one TRUNCATE cannot run each table's triggers as that table's owner.
fn has_user_code(tables: &Vec<u32>) -> Result<bool> {
    let sql = "SELECT EXISTS (SELECT FROM pg_trigger WHERE tgrelid = ANY ($1::oid[]) AND tgenabled IN ('A', 'R') AND tgtype & 32 <> 0)";
    Ok(crate::pg::version::MAJOR < 16 && spi::one(sql, &[tables])?.flag(0))
}
