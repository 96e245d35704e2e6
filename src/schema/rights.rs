//! Grants are not replicated, so an owner may lack rights here that its objects need, and that it has on the publisher.
use crate::catalog::subscription::Subscription;
use crate::error::Result;
use crate::pg::text::ident;
use crate::pg::{Oid, role, spi, table};
use crate::row::{record, records};

/// The use of a schema that was created here is granted for good to those who have it on the publisher, since their
/// functions need it whenever a row is written. That ends once the schema's own grants have been brought.
const LACKING: &str = "SELECT format('%s ON SCHEMA %I', privilege, nspname), privilege = 'USAGE' AND coalesce(is_ours AND definition->'users' ? rolname, false)
        AND NOT EXISTS (SELECT FROM receiver.brought WHERE (class, object) = (n.tableoid, n.oid))
    FROM pg_namespace n CROSS JOIN unnest('{USAGE,CREATE}'::text[]) privilege JOIN pg_roles r ON r.oid = $1::oid
    LEFT JOIN receiver.remote_object ON subscription = $3::integer AND starts_with(key, 'pg_namespace:')
        AND definition->'name' = jsonb_build_object('schema', nspname, 'name', nspname)
    WHERE nspname NOT LIKE 'pg\\_%' AND nspname <> 'receiver' AND NOT has_schema_privilege($1::oid, n.oid, privilege)
      AND (nspname = $2 OR privilege = 'USAGE' AND key IS NOT NULL)
    UNION
    SELECT format('REFERENCES ON %s', c.oid::regclass), false FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
    WHERE c.oid = to_regclass($4) AND NOT has_table_privilege($1::oid, c.oid, 'REFERENCES') AND EXISTS (
        SELECT FROM receiver.remote_object WHERE subscription = $3::integer AND definition->'name' = jsonb_build_object('schema', nspname, 'name', relname)
        UNION ALL SELECT FROM receiver.table_state WHERE subscription = $3::integer AND local_oid = c.oid::bigint)";

record! { struct Right { what: String, is_kept: bool } }

/// Lends `role` the use of a schema, if it lacks that.
pub fn with_use_of(subscription: &Subscription, role: Oid, schema: &str, work: impl FnOnce() -> Result) -> Result {
    let has_use = spi::one("SELECT has_schema_privilege($1::oid, $2, 'USAGE')", &[&role, &schema])?.flag();
    if has_use { work() } else { with_lent(subscription, role, schema, None, work) }
}

/// Lends `role` what `work` needs to make something in the schema `home`, with a foreign key to `referenced`.
pub fn with_lent(
    subscription: &Subscription,
    role: Oid,
    home: &str,
    referenced: Option<&str>,
    work: impl FnOnce() -> Result,
) -> Result {
    if role::is_superuser(role) || !subscription.owner_is_superuser {
        return work();
    }
    let lacking = || records::<Right>(spi::query(LACKING, &[&role, &home, &subscription.id, &referenced])?);
    if lacking()?.is_empty() {
        return work();
    }
    // Two transactions cannot change the rights on one object at once.
    table::lock_grants();
    let (rights, name) = (lacking()?, ident(&role::name(role)));
    rights.iter().try_for_each(|right| spi::dynamic(&format!("GRANT {} TO {name}", right.what), &[]).map(drop))?;
    work()?;
    let mut lent = rights.iter().filter(|right| !right.is_kept);
    lent.try_for_each(|right| spi::dynamic(&format!("REVOKE {} FROM {name}", right.what), &[]).map(drop))
}
