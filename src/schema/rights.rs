//! The rights on what is created here. The stream carries no grants, so an object is made no more open than it is on the
//! publisher, and its owner is lent the rights that it needs.
use super::Ddl;
use super::ddl::reference;
use super::local::relation_owner;
use super::object::{Details, Kind, Object};
use crate::catalog::due::{self, Due};
use crate::catalog::subscription::Subscription;
use crate::error::Result;
use crate::pg::text::ident;
use crate::pg::{Oid, role, spi, table};
use crate::row::{record, records};

/// The use of a schema that was created here is granted for good to those who have it on the publisher, since their
/// functions need it whenever a row is written. That ends once the schema's own grants have been brought.
const LACKING: &str = "SELECT format('%s ON SCHEMA %I', privilege, nspname), privilege = 'USAGE' AND coalesce(definition->'users' ? rolname, false)
        AND coalesce((SELECT bool_or(is_created) AND NOT bool_or(key = '') FROM receiver.owned_object WHERE (object, class) = (n.oid, n.tableoid)), false)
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
    let rights = lacking()?;
    let name = ident(&role::name(role));
    rights.iter().try_for_each(|right| spi::dynamic(&format!("GRANT {} TO {name}", right.what), &[]).map(drop))?;
    work()?;
    let mut lent = rights.iter().filter(|right| !right.is_kept);
    lent.try_for_each(|right| spi::dynamic(&format!("REVOKE {} FROM {name}", right.what), &[]).map(drop))
}

/// Takes back what default privileges have given on a new object, and with `shuts_out_public` what everybody has on a
/// function. `word` and `name` are as REVOKE has them. True if there may have been any.
pub fn close(ddl: Ddl<'_>, word: &str, name: &str, owner: Oid, shuts_out_public: bool) -> Result<bool> {
    let sql = "SELECT string_agg(DISTINCT CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END, ', ') FROM (
            SELECT grantee FROM pg_default_acl, aclexplode(defaclacl) WHERE $4::boolean AND grantee <> $2::oid AND (grantee <> 0 OR $1 <> 'ROUTINE')
              AND defaclobjtype = CASE $1 WHEN 'TABLE' THEN 'r' WHEN 'SEQUENCE' THEN 'S' WHEN 'ROUTINE' THEN 'f' WHEN 'SCHEMA' THEN 'n' END::\"char\"
            UNION ALL SELECT 0 WHERE $3::boolean) given";
    // Unless the database is a clone, its default privileges are the user's own choice.
    let grantees: Option<String> =
        spi::one(sql, &[&word, &owner, &shuts_out_public, &ddl.subscription.brings_all()])?.value()?;
    let Some(grantees) = grantees else { return Ok(false) };
    ddl.run(ddl.subscription.owner(), &format!("REVOKE ALL ON {word} {name} FROM {grantees}")).map(|()| true)
}

/// For an object that has just been created from its description. In a whole database its grants come last, with its policies.
pub fn close_created(ddl: Ddl<'_>, object: &Object, owner: Oid) -> Result {
    for (name, callers) in &object.closed {
        // This server may have another version of the extension.
        ddl.attempt(|| close(ddl, "ROUTINE", name, owner, true).and_then(|_| grant_execute(ddl, name, callers)))?;
    }
    let (word, name) = match &object.details {
        Details::Schema => ("SCHEMA", reference(object)),
        Details::Sequence { .. } => ("SEQUENCE", reference(object)),
        Details::Table(_) => ("TABLE", ddl.table_of(object)?.to_string()),
        _ if object.key.starts_with("pg_proc:") => ("ROUTINE", reference(object)),
        _ if object.key.starts_with("pg_class:") && object.kind() == Kind::Other => ("TABLE", reference(object)),
        _ => return Ok(()),
    };
    if close(ddl, word, &name, owner, object.callers.is_some())? && ddl.subscription.brings_all() {
        due::fall_due(ddl.subscription.id, Due::Schema)?;
    }
    admit_callers(ddl, object)?;
    follow_row_security(ddl, object)
}

/// Lets the roles call a closed function that may on the publisher, as far as they exist here: their tables need it.
pub fn admit_callers(ddl: Ddl<'_>, function: &Object) -> Result {
    function.callers.iter().try_for_each(|callers| grant_execute(ddl, &reference(function), callers))
}

fn grant_execute(ddl: Ddl<'_>, name: &str, callers: &Vec<String>) -> Result {
    let sql = "SELECT string_agg(quote_ident(rolname), ', ') FROM pg_roles r, to_regprocedure($2) routine
        WHERE rolname = ANY ($1::name[]) AND NOT has_function_privilege(r.oid, routine, 'EXECUTE')
          AND NOT EXISTS (SELECT FROM receiver.owned_object WHERE (object, class, key) = (routine, 'pg_proc'::regclass, ''))";
    let Some(lacking) = spi::one(sql, &[callers, &name])?.value::<Option<String>>()? else { return Ok(()) };
    ddl.run(ddl.subscription.owner(), &format!("GRANT EXECUTE ON ROUTINE {name} TO {lacking}"))
}

/// In a whole database, hides a table's rows as soon as the publisher is known to. Its policies then open them again.
pub fn follow_row_security(ddl: Ddl<'_>, object: &Object) -> Result {
    if !ddl.subscription.brings_all() || !object.as_table().is_some_and(|table| table.has_row_security) {
        return Ok(());
    }
    let table = ddl.table_of(object)?;
    let is_open =
        spi::one("SELECT NOT relrowsecurity FROM pg_class WHERE oid = to_regclass($1)", &[&table.quoted()])?.flag();
    if is_open && let Some(owner) = relation_owner(&table)? {
        ddl.run_in(owner, &table.schema, &format!("ALTER TABLE {table} ENABLE ROW LEVEL SECURITY"))?;
        due::fall_due(ddl.subscription.id, Due::Schema)?;
    }
    Ok(())
}
