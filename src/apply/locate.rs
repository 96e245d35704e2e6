//! Finds a local table, and refuses one that the subscription may not or cannot write to.
use crate::catalog::subscription::Subscription;
use crate::error::{Error, Kind, Result};
use crate::pg::text::{Name, ident};
use crate::pg::{Oid, role, spi, table};

/// Locks the table for writing.
pub fn locate(subscription: &Subscription, name: &Name) -> Result<Oid> {
    let missing = || Error::coded(Kind::Setup, "42P01", format!("table {name} does not exist here"));
    let oid = table::find(name).ok_or_else(|| missing().hint("Create it, or name another with receiver.map_table."))?;
    let (kind, owner) = table::kind_and_owner(oid);
    if !b"rp".contains(&kind)
        || name.schema == "receiver"
        || name.schema == "information_schema"
        || name.schema.starts_with("pg_")
    {
        return Err(crate::catalog::sources::not_a_table(name));
    }
    require_own_heap(name)?;
    subscription.require_same_trust()?;
    if !role::can_become(subscription.owner(), owner) {
        require_rights(subscription.owner(), oid, name)?;
    }
    Ok(oid)
}

pub fn require_rights(by: Oid, table: Oid, name: &Name) -> Result {
    let refusal = |why: &str, hint: String| {
        let message = format!("role {} may not write to table {name}{why}", ident(&role::name(by)));
        Err(Error::coded(Kind::Setup, "42501", message).hint(hint))
    };
    if !role::may_write(by, table) {
        return refusal("", format!("GRANT SELECT, INSERT, UPDATE, DELETE ON {name} TO {}.", ident(&role::name(by))));
    }
    if role::is_under_row_security(by, table) {
        let hint =
            format!("Make it a member of the table's owner, or ALTER ROLE {} BYPASSRLS.", ident(&role::name(by)));
        return refusal(", whose row security would not be applied", hint);
    }
    Ok(())
}

/// Citus keeps an empty table here and the rows in shards, so what is written to that table is never read.
pub fn require_own_heap(name: &Name) -> Result {
    let sql = "SELECT FROM pg_dist_partition WHERE logicalrelid = to_regclass($1)";
    if table::is_in_catalog(c"pg_dist_partition") && !spi::dynamic(sql, &[&name.quoted()])?.is_empty() {
        return Err(Error::setup(
            format!(
                "table {name} is distributed by Citus, which would never read rows that are written to it directly"
            ),
            "Name a plain table with receiver.map_table, or undistribute this one.",
        ));
    }
    Ok(())
}
