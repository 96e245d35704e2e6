//! The publication that `clone` makes. A superuser's has all tables; another role's lists those that it owns.
use super::Finding;
use crate::catalog::subscription::{self, Subscription};
use crate::error::{Error, Result};
use crate::pg::libpq::Connection;
use crate::publisher::Publisher;
use crate::publisher::catalog::PUBLISHED;
use crate::row::{list, record, records};
use crate::sqlstate;

/// Each holds a lock until the statement ends.
const TABLES_A_STATEMENT: usize = 200;

/// A statement goes on when the worker that sent it has been ended, and has to be over before the publication is dropped.
const ONE_AT_A_TIME: &str = "SELECT pg_advisory_xact_lock(1885827698, 3);";

record! {
    /// A row of `sql/publisher/unpublished.sql`.
    struct Unpublished { name: String, holds_rows: bool, is_out_of_reach: bool, fix: Option<String> }
}

pub fn name_for(slot: &str) -> String {
    subscription::derived_name("pg_receiver", slot)
}

/// `None` if the user has made all that the subscription has.
pub fn own(subscription: &Subscription) -> Option<&String> {
    subscription.own_publication.as_ref().filter(|name| subscription.publications.contains(name))
}

fn tables(subscription: &Subscription, publisher: &mut Connection) -> Result<Vec<Unpublished>> {
    let sql = format!("{PUBLISHED}{}", include_str!("../../sql/publisher/unpublished.sql"));
    records(publisher.query(&sql, &[&subscription.publications])?)
}

/// Before the slot is made, since the stream cannot start from before its publication.
pub fn ensure(subscription: &Subscription) -> Result {
    let Some(name) = own(subscription) else { return Ok(()) };
    let mut publisher = Publisher::of(subscription)?.sql()?;
    publisher.expects_long_commands = true;
    let is_trusted =
        "SELECT pg_has_role(pubowner, current_user, 'MEMBER') FROM pg_publication WHERE pubname = $1::name";
    match publisher.one(is_trusted, &[name])?.value()? {
        Some(true) => {}
        // Its owner decides which changes are sent.
        Some(false) => {
            return Err(Error::setup(
                format!("publication {name} on the publisher belongs to another role than the conninfo's"),
                "Drop it there, or check it and give it to that role.",
            ));
        }
        None => create(subscription, &mut publisher, name)?,
    }
    extend(subscription, &mut publisher)
}

fn create(subscription: &Subscription, publisher: &mut Connection, name: &str) -> Result {
    for table in tables(subscription, publisher)?.iter().filter(|table| !table.is_out_of_reach) {
        if let Some(fix) = &table.fix {
            return Err(Error::setup(
                format!("table {} cannot be published as it is", table.name),
                format!("On the publisher, run {fix}"),
            ));
        }
    }
    let is_superuser = publisher.one("SELECT current_setting('is_superuser')::boolean", &[])?.flag();
    let what = if is_superuser { "FOR ALL TABLES" } else { "" };
    publisher.query(&format!("{ONE_AT_A_TIME} CREATE PUBLICATION {name} {what}"), &[]).map(drop)
}

/// Adds the new tables that can be published without harm.
pub fn extend(subscription: &Subscription, publisher: &mut Connection) -> Result {
    let Some(name) = own(subscription) else { return Ok(()) };
    let tables = tables(subscription, publisher)?.into_iter().filter(|table| table.fix.is_none());
    add_tables(publisher, name, &tables.map(|table| table.name).collect::<Vec<_>>())
}

/// Only a statement about one table waits long for its lock, as it has to for autovacuum to give way.
pub(super) fn add_tables(server: &mut Connection, publication: &str, tables: &[String]) -> Result {
    let adding = |tables: &[String], wait: &str| {
        let tables = list(tables, |table| format!("ONLY {table}"));
        format!("SET LOCAL lock_timeout = '{wait}'; {ONE_AT_A_TIME} ALTER PUBLICATION {publication} ADD TABLE {tables}")
    };
    for some in tables.chunks(TABLES_A_STATEMENT) {
        server.send(&adding(some, "50ms"), &[])?;
        match server.rows() {
            Err(error) if error.code == sqlstate::LOCK_NOT_AVAILABLE => {
                some.chunks(1).try_for_each(|table| server.query(&adding(table, "1500ms"), &[]).map(drop))?
            }
            added => drop(added?),
        }
    }
    Ok(())
}

/// Also the one that `alter` has taken out of a clone's list.
pub fn remove(subscription: &Subscription, publisher: &mut Connection) -> Result {
    let Some(name) = &subscription.own_publication else { return Ok(()) };
    publisher.query(&format!("{ONE_AT_A_TIME} DROP PUBLICATION IF EXISTS {name}"), &[]).map(drop)
}

pub(super) fn unpublished(subscription: &Subscription, publisher: &mut Connection) -> Result<Vec<Finding>> {
    let finding = |table: Unpublished| {
        let advice = match &table.fix {
            _ if table.is_out_of_reach => "it is an extension's, and has the rows here that it came with".into(),
            Some(fix) => format!("on the publisher, first run {fix}"),
            None if own(subscription).is_some() => "call receiver.sync_schema".into(),
            None => "add it to a publication of the subscription".into(),
        };
        Finding {
            is_excused: table.is_out_of_reach,
            ..Finding::new("table", table.name, format!("not published: {advice}"))
        }
    };
    let mut findings: Vec<Finding> =
        tables(subscription, publisher)?.into_iter().filter(|table| table.holds_rows).map(finding).collect();
    findings.extend(in_our_schema(publisher)?);
    Ok(findings)
}

/// What the publisher's application has in a schema named `receiver`.
pub fn in_our_schema(publisher: &mut Connection) -> Result<Vec<Finding>> {
    let found = publisher.query(include_str!("../../sql/publisher/receiver_schema.sql"), &[])?;
    let advice = "missing: that schema is the extension's here. On the publisher, move it to another";
    Ok(found.iter().map(|row| Finding::new("in schema receiver", row.text(), advice)).collect())
}
