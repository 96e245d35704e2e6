//! Finds a local table, and refuses one that the subscription may not or cannot write to.
use crate::catalog::subscription::Subscription;
use crate::error::{Error, Kind, Result};
use crate::pg::text::{Name, ident};
use crate::pg::{Oid, role, table};
use crate::sqlstate;

/// Locks the table for writing.
pub fn locate(subscription: &Subscription, name: &Name) -> Result<Oid> {
    locate_among(b"rp", subscription, name)
}

/// As `locate`, for what may be a view or a foreign table.
pub fn locate_any(subscription: &Subscription, name: &Name) -> Result<Oid> {
    locate_among(b"rpvf", subscription, name)
}

/// As `locate`, for an unlogged table or a materialized view.
pub fn locate_unpublished(subscription: &Subscription, name: &Name) -> Result<Oid> {
    locate_among(b"rm", subscription, name)
}

fn locate_among(kinds: &[u8], subscription: &Subscription, name: &Name) -> Result<Oid> {
    let missing = || Error::coded(Kind::Setup, sqlstate::UNDEFINED_TABLE, format!("table {name} does not exist here"));
    let oid = table::find(name).ok_or_else(|| missing().hint("Create it, or name another with receiver.map_table."))?;
    let (kind, owner) = table::kind_and_owner(oid);
    if !kinds.contains(&kind)
        || name.schema == "receiver"
        || name.schema == "information_schema"
        || name.schema.starts_with("pg_")
    {
        return Err(crate::catalog::sources::not_a_table(name));
    }

    subscription.require_same_trust()?;
    if !role::can_become(subscription.owner(), owner) {
        require_rights(subscription.owner(), oid, name)?;
    }
    Ok(oid)
}

pub fn require_rights(by: Oid, table: Oid, name: &Name) -> Result {
    let refusal = |why: &str, hint: String| {
        let message = format!("role {} may not write to table {name}{why}", ident(&role::name(by)));
        Err(Error::coded(Kind::Setup, sqlstate::INSUFFICIENT_PRIVILEGE, message).hint(hint))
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
