//! Refuses to take another role's object here for the publisher's, just because it has its name.
//!
//! A table's checks, defaults and triggers run as its owner. A role that has made a function, a domain or the table
//! itself beforehand would have its code run with that owner's rights, and be given the publisher's rows.
use super::ddl::reference;
use super::object::{Kind, Object};
use super::{Ddl, local};
use crate::catalog::owners;
use crate::catalog::subscription::Subscription;
use crate::error::{Error, Result};
use crate::pg::libpq::Connection;
use crate::pg::text::ident;
use crate::pg::{Oid, role, spi};
use crate::row::record;
use plan::guard::Claim;
use std::collections::BTreeSet;
use stream::Lsn;

/// Those that are no superuser's, and that the subscription has neither made nor once found like the publisher's.
const UNCLAIMED: &str = "SELECT jsonb_agg(jsonb_build_array(nspname, relname, rolname))
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace JOIN pg_roles r ON r.oid = relowner
    WHERE relkind IN ('r', 'p', 'v', 'm', 'f') AND relpersistence <> 't' AND NOT rolsuper
      AND NOT EXISTS (SELECT FROM receiver.owned_object WHERE (object, class, subscription) = (c.oid, c.tableoid, $1::integer))";

const OF_OTHER_OWNER: &str = "SELECT c.oid::regclass, here->>2, pg_get_userbyid(relowner) FROM jsonb_array_elements($1::jsonb) here, LATERAL (
        SELECT oid, relowner FROM pg_class WHERE relname = (here->>1)::name AND relnamespace = (SELECT oid FROM pg_namespace WHERE nspname = (here->>0)::name) OFFSET 0) c
    WHERE pg_get_userbyid(relowner) <> (here->>2)::name LIMIT 1";

fn refusal(what: &str, owner_here: &str, rightful: &str) -> Error {
    Error::setup(
        format!(
            "{what} belongs to role {} here, which it does not on the publisher, so that role's code would run with another's rights",
            ident(owner_here)
        ),
        format!(
            "Drop it. Or, if it and all that it calls can be trusted, run ALTER {what} OWNER TO {}.",
            ident(rightful)
        ),
    )
}

/// For a whole database, whose relations are given to the publisher's owners.
pub fn require_no_foreign_relations(subscription: &Subscription, publisher: &mut Connection) -> Result {
    if !subscription.brings_all() {
        return Ok(());
    }
    let Some(unclaimed) = spi::one(UNCLAIMED, &[&subscription.id])?.value::<Option<String>>()? else { return Ok(()) };
    record! { struct Foreign { name: String, owner_here: String, owner_there: String } }
    match publisher.one(OF_OTHER_OWNER, &[&unclaimed])?.found::<Foreign>()? {
        Some(foreign) => Err(refusal(&format!("TABLE {}", foreign.name), &foreign.owner_here, &foreign.owner_there)),
        None => Ok(()),
    }
}

/// For descriptions as they arrive. What the user's own tables call is the user's affair.
pub fn require_no_foreign_code(subscription: &Subscription, objects: &[Object]) -> Result {
    let ddl = Ddl { subscription, lsn: Lsn::NONE };
    let mut table_owners = None;
    for object in objects.iter().filter(|object| has_code(subscription, object)) {
        let Some(found) = local::find(ddl, object)? else { continue };
        let owner = found.owner;
        let is_rightful = role::is_superuser(owner)
            || owner == subscription.owner()
            || object.owner.as_deref().and_then(role::by_name) == Some(owner);
        // The owner of one that was created here has changed on the publisher since.
        if is_rightful || owners::of(subscription.id, found.id(), None)?.claim == Claim::Created {
            continue;
        }
        let callers = match &table_owners {
            Some(known) => known,
            None => table_owners.insert(owners_of_our_tables(ddl, objects)?),
        };
        let gains_rights = |caller: &Option<u32>| caller.is_none_or(|caller| !role::can_become(owner, caller.into()));
        if object.kind() == Kind::Table || callers.iter().any(gains_rights) {
            let rightful = object.owner.clone().unwrap_or_else(|| role::name(subscription.owner()));
            return Err(refusal(&format!("{} {}", object.word(), reference(object)), &role::name(owner), &rightful));
        }
    }
    Ok(())
}

fn has_code(subscription: &Subscription, object: &Object) -> bool {
    match object.kind() {
        Kind::Range | Kind::Domain | Kind::Composite | Kind::Function | Kind::Other => true,
        Kind::Table => subscription.brings_all(),
        _ => false,
    }
}

/// Of those that have been created here, or are going to be. `None` is a role that is yet to be made.
fn owners_of_our_tables(ddl: Ddl<'_>, objects: &[Object]) -> Result<BTreeSet<Option<u32>>> {
    let mut owners = BTreeSet::new();
    for table in objects.iter().filter(|object| object.kind() == Kind::Table) {
        let owner: Option<Oid> = match (ddl.local_owner(table)?, &table.owner) {
            (Some(_), _) if ddl.store().ours(&table.key)?.is_none() => continue,
            (Some(owner), _) => Some(owner),
            (None, Some(name)) => role::by_name(name),
            (None, None) => Some(ddl.subscription.owner()),
        };
        owners.insert(owner.map(Oid::to_u32));
    }
    Ok(owners)
}

/// For the owner of objects on the publisher, where it is no superuser. The role that `initdb` made here is trusted with
/// what its namesake has, since a managed service gives out such a one as its administrator.
pub fn require_no_superuser_namesake(subscription: &Subscription, name: &str) -> Result {
    let is_trusted = |role: Oid| role == role::BOOTSTRAP || role == subscription.owner();
    if role::by_name(name).is_none_or(|role| !role::is_superuser(role) || is_trusted(role)) {
        return Ok(());
    }
    let name = ident(name);
    Err(Error::setup(
        format!(
            "role {name} owns objects on the publisher and is no superuser there, but is one here, where its code would run as such"
        ),
        format!("Run ALTER ROLE {name} NOSUPERUSER here, or rename it."),
    ))
}
