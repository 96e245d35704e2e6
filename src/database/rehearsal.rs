//! Tells whether two statements make the same thing, by having this server make and print both, and rolling that back.
use crate::catalog::subscription::Subscription;
use crate::error::{Error, Kind, Result};
use crate::pg::text::quoted;
use crate::pg::{Oid, hooks, process, role, spi, xact};
use dump::{Entry, rehearsal};

const PRINTED: &str = "WITH relation AS (SELECT * FROM pg_class WHERE relnamespace = $1::regnamespace)
    SELECT string_agg(definition, E'\\n' ORDER BY definition) FROM (
        SELECT concat(pg_get_viewdef(oid), pg_get_indexdef(oid), pg_get_partkeydef(oid), reloptions) FROM relation
        UNION ALL SELECT concat_ws(' ', attname, format_type(atttypid, atttypmod), attcollation, attgenerated, attnotnull, pg_get_expr(adbin, adrelid))
        FROM relation r JOIN pg_attribute ON attrelid = r.oid AND attnum > 0 AND NOT attisdropped LEFT JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum)
        UNION ALL SELECT conname || pg_get_constraintdef(oid) FROM pg_constraint WHERE connamespace = $1::regnamespace AND contype <> 'n'
        UNION ALL SELECT pg_get_triggerdef(t.oid) FROM relation r JOIN pg_trigger t ON tgrelid = r.oid WHERE NOT tgisinternal
        UNION ALL SELECT pg_get_ruledef(w.oid) FROM relation r JOIN pg_rewrite w ON ev_class = r.oid
        UNION ALL SELECT concat_ws(' ', polcmd, polpermissive, ARRAY(SELECT unnest(polroles) ORDER BY 1), 'USING', pg_get_expr(polqual, polrelid), 'CHECK', pg_get_expr(polwithcheck, polrelid))
        FROM relation r JOIN pg_policy ON polrelid = r.oid
        UNION ALL SELECT pg_get_statisticsobjdef(oid) FROM pg_statistic_ext WHERE stxnamespace = $1::regnamespace
        UNION ALL SELECT (to_jsonb(c) - '{oid,collnamespace,collowner}'::text[])::text FROM pg_collation c WHERE collnamespace = $1::regnamespace
        UNION ALL SELECT pg_get_functiondef(oid) FROM pg_proc WHERE oid >= 16384 AND pronamespace = $1::regnamespace
        UNION ALL SELECT concat_ws(' ', format_type(typbasetype, typtypmod), typcollation, typnotnull, pg_get_expr(typdefaultbin, 0))
        FROM pg_type WHERE oid >= 16384 AND typnamespace = $1::regnamespace AND typtype = 'd') printed (definition)";

/// No event trigger is to see this.
const QUIET: [(&str, &str); 3] =
    [("session_replication_role", "replica"), ("check_function_bodies", "off"), ("client_min_messages", "error")];

pub fn is_equivalent(subscription: &Subscription, source: &Entry, copy: &Entry) -> Result<bool> {
    let schema = format!("_pg_receiver_rehearsal_{}", process::pid());
    let print = |entry: &Entry| {
        let Some((rehearsal, owner)) = rehearsal::of(entry, &schema).zip(role::by_name(&entry.owner)) else {
            return Ok(None);
        };
        let printed = rolled_back(subscription, || printed(&schema, owner, &rehearsal.statements))?;
        Ok::<_, Error>(printed.map(|printed| (rehearsal.unrehearsed, printed)))
    };
    let Some(wanted) = print(source)? else { return Ok(false) };
    Ok(print(copy)? == Some(wanted))
}

fn printed(schema: &str, owner: Oid, statements: &[String]) -> Result<String> {
    let run = || statements.iter().try_for_each(|sql| spi::dynamic(sql, &[]).map(drop));
    spi::dynamic(&format!("CREATE SCHEMA {schema} AUTHORIZATION {}", quoted(&role::name(owner))), &[])?;
    // The owner may lack a right, and a superuser may not run its code.
    xact::subtransaction(|| role::run_as(owner, run)).or_else(|_| hooks::guarding_superuser(run))?;
    spi::one(PRINTED, &[&schema])?.value()
}

/// `None` if `work` fails.
fn rolled_back(subscription: &Subscription, work: impl FnOnce() -> Result<String>) -> Result<Option<String>> {
    let mut text = None;
    let rehearse = || {
        text = Some(work()?);
        Err(Error::new(Kind::Setup, "always rolled back"))
    };
    match xact::subtransaction::<()>(|| role::run_as(subscription.owner(), || role::with_settings(&QUIET, rehearse))) {
        Err(error) if error.passes_by_itself() => Err(error),
        _ => Ok(text),
    }
}
