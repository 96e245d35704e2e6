//! Installs and removes the publisher's event triggers.
use crate::catalog::subscription::{self, Subscription};
use crate::error::{Error, Result};
use crate::pg::libpq::Connection;
use crate::pg::text;
use crate::publisher::catalog::{MOST_SCOPED, PUBLISHED};
use crate::publisher::exclusion;
use crate::row::{Param, bytea};
use crate::schema::object;
use crate::sqlstate;

/// The triggers' schema on the publisher, and the prefix of their messages. A slot's name needs no quoting.
fn schema(subscription: &Subscription) -> String {
    subscription::derived_name("receiver_ddl", &subscription.slot_name)
}

/// With the words that are the same for every publication filled in.
fn script(subscription: &Subscription) -> Result<String> {
    Ok(include_str!("../../../sql/publisher/capture.sql")
        .replace("@exclusion@", &exclusion::setting(&subscription.exclude)?)
        .replace("@most_scoped@", &MOST_SCOPED.to_string())
        .replace("@describe_narrowly@", &object::narrow_describing_query())
        .replace("@brings_all@", &subscription.brings_all().to_string())
        .replace("@describe@", &object::describing_query())
        .replace("@schema@", &schema(subscription))
        .replace("@version@", env!("CARGO_PKG_VERSION")))
}

pub fn install(publisher: &mut Connection, subscription: &Subscription, secret: &str) -> Result {
    let schema = schema(subscription);
    let publications = subscription.publications.to_text().unwrap_or_default();
    // In hexadecimal, no publication's name can end the function's body.
    let constant = format!(
        "convert_from(decode('{}', 'hex'), '{}')",
        &bytea(&text::encode(&publications))[2..],
        text::encoding_name()
    );
    let baseline = format!(
        "{PUBLISHED} SELECT {schema}.send(jsonb_build_object('baseline', true, 'objects',
            {schema}.describe($1, ARRAY(SELECT 'pg_class:' || oid FROM published)::text)))"
    );
    let run = |publisher: &mut Connection| {
        publisher.query(
            "BEGIN; SET LOCAL log_parameter_max_length = 0; SET LOCAL log_parameter_max_length_on_error = 0",
            &[],
        )?;
        publisher.query("SELECT set_config('receiver_ddl.secret', $1, true) IS NULL", &[&secret])?;
        publisher.query(&script(subscription)?.replace("@publications@", &constant), &[])?;
        publisher.query(&baseline, &[&publications])?;
        publisher.query("COMMIT", &[]).map(|_| ())
    };
    publisher.until_unlocked(run).map_err(|error: Error| {
        if error.code == sqlstate::INSUFFICIENT_PRIVILEGE {
            error.hint("Event triggers need a superuser in the conninfo.")
        } else {
            error
        }
    })
}

/// The version that has installed the triggers, or nothing if it has not said. `None` if there are none: any role could
/// have made a schema of that name, but only a superuser's counts.
fn installed_by(publisher: &mut Connection, subscription: &Subscription) -> Result<Option<String>> {
    let sql = "SELECT coalesce(obj_description(to_regproc(nspname || '.report'), 'pg_proc'), '')
        FROM pg_namespace JOIN pg_roles r ON r.oid = nspowner WHERE nspname = $1::name AND rolsuper";
    publisher.one(sql, &[&schema(subscription)])?.value()
}

/// A publisher that has been restored from a backup may have lost the triggers.
pub fn reinstall(publisher: &mut Connection, subscription: &Subscription, secret: &str) -> Result {
    if installed_by(publisher, subscription)?.is_none() { install(publisher, subscription, secret) } else { Ok(()) }
}

/// The triggers of an earlier release describe less than this one has to know.
pub fn update(publisher: &mut Connection, subscription: &Subscription, secret: &str) -> Result {
    let is_outdated =
        installed_by(publisher, subscription)?.is_some_and(|version| version != env!("CARGO_PKG_VERSION"));
    if is_outdated { install(publisher, subscription, secret) } else { Ok(()) }
}

pub fn remove(publisher: &mut Connection, subscription: &Subscription) -> Result {
    let schema = schema(subscription);
    if installed_by(publisher, subscription)?.is_none() {
        return Ok(());
    }
    // The farewell only lets the worker forget the secret, so triggers that are broken need not send it.
    let _ = publisher.query(&format!("SELECT {schema}.send('{{\"released\": true}}')"), &[]);
    publisher.query(&format!("DROP SCHEMA IF EXISTS {schema} CASCADE"), &[]).map(|_| ())
}

pub fn is_for(subscription: &Subscription, prefix: &[u8]) -> bool {
    subscription.capture_secret.is_some() && prefix == schema(subscription).as_bytes()
}
