//! Tells whether two statements make the same thing, by having this server make and print both.
use crate::catalog::subscription::Subscription;
use crate::error::{Error, Kind, Result};
use crate::pg::{hooks, role, spi, xact};
use crate::retry;
use dump::{Entry, rehearsal};

const PRINTED: &str = "WITH relation AS (SELECT * FROM pg_class WHERE relnamespace = pg_my_temp_schema())
    SELECT string_agg(definition, E'\\n' ORDER BY definition) FROM (
        SELECT concat(pg_get_viewdef(oid), pg_get_indexdef(oid), reloptions) FROM relation
        UNION ALL SELECT concat_ws(' ', attname, format_type(atttypid, atttypmod), attcollation, attgenerated, pg_get_expr(adbin, adrelid))
        FROM relation r JOIN pg_attribute ON attrelid = r.oid AND attnum > 0 AND NOT attisdropped LEFT JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum)
        UNION ALL SELECT conname || pg_get_constraintdef(oid) FROM pg_constraint WHERE connamespace = pg_my_temp_schema()
        UNION ALL SELECT pg_get_triggerdef(t.oid) FROM relation r JOIN pg_trigger t ON tgrelid = r.oid WHERE NOT tgisinternal
        UNION ALL SELECT pg_get_ruledef(w.oid) FROM relation r JOIN pg_rewrite w ON ev_class = r.oid
        UNION ALL SELECT concat_ws(' ', polcmd, polpermissive, polroles, 'USING', pg_get_expr(polqual, polrelid), 'CHECK', pg_get_expr(polwithcheck, polrelid))
        FROM relation r JOIN pg_policy ON polrelid = r.oid
        UNION ALL SELECT pg_get_statisticsobjdef(oid) FROM pg_statistic_ext WHERE stxnamespace = pg_my_temp_schema()
        UNION ALL SELECT pg_get_functiondef(oid) FROM pg_proc WHERE pronamespace = pg_my_temp_schema() AND prokind <> 'a'
        UNION ALL SELECT concat_ws(' ', format_type(typbasetype, typtypmod), typcollation, typnotnull, pg_get_expr(typdefaultbin, 0))
        FROM pg_type WHERE typnamespace = pg_my_temp_schema() AND typtype = 'd') printed (definition)";

/// No event trigger is to see this.
const QUIET: [(&str, &str); 4] = [
    ("session_replication_role", "replica"),
    ("check_function_bodies", "off"),
    ("client_min_messages", "error"),
    ("search_path", "pg_catalog, pg_temp"),
];

/// `entry` is the local one.
pub fn is_equivalent(subscription: &Subscription, entry: &Entry, one: &str, other: &str) -> Result<bool> {
    let (Some(one), Some(other)) = (rehearsal::of(entry, one), rehearsal::of(entry, other)) else { return Ok(false) };
    if one.unrehearsed != other.unrehearsed {
        return Ok(false);
    }
    let Some(first) = printed(subscription, &one.statements)? else { return Ok(false) };
    Ok(printed(subscription, &other.statements)? == Some(first))
}

/// `None` if they fail.
fn printed(subscription: &Subscription, statements: &[String]) -> Result<Option<String>> {
    let mut text = None;
    let mut rehearse = || {
        hooks::guarding_superuser(|| statements.iter().try_for_each(|sql| spi::dynamic(sql, &[]).map(drop)))?;
        text = Some(spi::one(PRINTED, &[])?.value()?);
        Err(Error::new(Kind::Setup, "always rolled back"))
    };
    match xact::subtransaction::<()>(|| {
        role::run_as(subscription.owner(), || role::with_settings(&QUIET, &mut rehearse))
    }) {
        Err(error) if retry::passes_by_itself(&error) => Err(error),
        _ => Ok(text),
    }
}
