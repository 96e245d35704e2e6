//! The option `exclude`. A setting of each connection carries it to `excluded` in `published.sql`, which all queries go by.
use super::catalog::PUBLISHED;
use super::questions;
use crate::catalog::subscription::Subscription;
use crate::error::{Error, Result};
use crate::pg::spi;
use crate::pg::text::Name;
use description::patterns::{self, SEPARATOR};

const SETTING: &str = "receiver_exclude.tables";

/// Empty for no patterns.
pub fn expression(given: &[String]) -> Result<String> {
    let one = |pattern: &String| {
        patterns::expression(pattern).ok_or_else(|| {
            Error::argument(
                format!("\"{pattern}\" in exclude is no pattern for tables"),
                "Write them as in psql, such as '{public.log_*,archive.*}'.",
            )
        })
    };
    let all = given.iter().map(one).collect::<Result<Vec<String>>>()?;
    Ok(if all.is_empty() { String::new() } else { format!("^({})$", all.join("|")) })
}

/// What follows SET. In hexadecimal, it needs no quoting and has one encoding.
pub fn setting(given: &[String]) -> Result<String> {
    Ok(format!("{SETTING} = '{}'", hex::encode(expression(given)?)))
}

pub fn matches(subscription: &Subscription, name: &Name) -> Result<bool> {
    let joined = format!("{}{SEPARATOR}{}", name.schema, name.name);
    Ok(spi::one(r#"SELECT $1 COLLATE "C" ~ $2"#, &[&joined, &expression(&subscription.exclude)?])?.flag())
}

/// Whether the publisher now has it under an excluded table. For the receive loop.
pub fn covers(subscription: &Subscription, oid: u32) -> Result<bool> {
    let sql = format!("{PUBLISHED} SELECT EXISTS (SELECT FROM excluded WHERE oid = $2::oid)");
    Ok(questions::ask(subscription, &sql, &[&subscription.publications, &oid])?.flag())
}

/// Rows that have come by comparison are no longer known to be the publisher's, and must not go back to it.
pub fn forget_compared(subscription: &Subscription) -> Result {
    let sql = r#"UPDATE receiver.owned_object SET version = NULL WHERE subscription = $1::integer AND version IS NOT NULL AND $2 <> '' AND EXISTS (
        SELECT FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
        WHERE c.oid = ANY (object || ARRAY(SELECT relid::oid FROM pg_partition_ancestors(object))) AND (nspname || chr(1) || relname) COLLATE "C" ~ $2)"#;
    spi::execute(sql, &[&subscription.id, &expression(&subscription.exclude)?])
}
