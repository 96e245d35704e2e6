//! The publication that `clone` makes. It lists the role's tables that can be published without harm to the application.
//!
//! A publication of all tables would make UPDATE and DELETE fail on any that is created with no primary key. Such a table
//! is left out here, and its rows come by comparison.
use super::Finding;
use crate::catalog::subscription::{self, Subscription};
use crate::error::{Error, Kind, Result};
use crate::pg::libpq::Connection;
use crate::publisher::catalog::{COMPARED, PUBLISHED};
use crate::publisher::{Publisher, act_unseen};
use crate::row::{list, record, records};
use crate::sqlstate;

/// Each holds a lock until the statement ends.
const TABLES_A_STATEMENT: usize = 200;

/// A statement goes on when the worker that sent it has been ended, and has to be over before the publication is dropped.
const ONE_AT_A_TIME: &str = "SELECT pg_advisory_xact_lock(1885827698, 3);";

record! {
    /// A row of `sql/publisher/unpublished.sql`.
    struct Unpublished { is_compared: bool, name: String, holds_rows: bool, is_out_of_reach: bool, fix: Option<String> }
}

pub fn name_for(slot: &str) -> String {
    subscription::derived_name("pg_receiver", slot)
}

/// `None` if the user has made all that the subscription has.
pub fn own(subscription: &Subscription) -> Option<&String> {
    subscription.own_publication.as_ref().filter(|name| subscription.publications.contains(name))
}

fn tables(subscription: &Subscription, publisher: &mut Connection) -> Result<Vec<Unpublished>> {
    let sql = format!("{PUBLISHED}{COMPARED}{}", include_str!("../../sql/publisher/unpublished.sql"));
    let is_clone = subscription.own_publication.is_some();
    records(publisher.query(&sql, &[&subscription.publications, &subscription.brings_all(), &is_clone])?)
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
    mend(subscription, &mut publisher)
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
    publisher.query(&format!("{ONE_AT_A_TIME} CREATE PUBLICATION {name}"), &[]).map(drop)
}

/// Adds the tables that are fit to be published, and takes out those that no longer are.
pub fn mend(subscription: &Subscription, publisher: &mut Connection) -> Result {
    let Some(name) = own(subscription) else { return Ok(()) };
    let sql = "SELECT puballtables, current_setting('is_superuser')::boolean AND to_regnamespace($2) IS NULL FROM pg_publication
        WHERE pubname = $1::name AND pg_has_role(pubowner, 'USAGE') AND NOT pg_is_in_recovery()";
    record! { struct Found { has_all_tables: bool, lacks_guard: bool } }
    let Some(found) = publisher.one(sql, &[name, &guard_schema(name)])?.found::<Found>()? else {
        return Ok(());
    };
    act_unseen(publisher)?;
    if found.lacks_guard {
        guard(publisher, name)?;
    }
    if !found.has_all_tables {
        return list_fit_tables(publisher, name);
    }
    // That of an earlier release. The stream finds its publication by name, so one takes the other's place with no gap.
    let next = successor(name);
    publisher.query(&format!("{ONE_AT_A_TIME} DROP PUBLICATION IF EXISTS {next}; CREATE PUBLICATION {next}"), &[])?;
    list_fit_tables(publisher, &next)?;
    publisher
        .query(&format!("{ONE_AT_A_TIME} DROP PUBLICATION {name}; ALTER PUBLICATION {next} RENAME TO {name}"), &[])
        .map(drop)
}

fn successor(publication: &str) -> String {
    publication.replacen("pg_receiver_", "pg_receiver_next_", 1)
}

/// Its triggers' names are a little longer, and have to fit in 63 bytes.
pub fn guard_schema(publication: &str) -> String {
    subscription::derived_name("receiver_ddl_g", publication)
}

/// Has a table leave the publication before a migration would fail for its sake. It takes a superuser.
pub fn guard(server: &mut Connection, publication: &str) -> Result {
    let script = include_str!("../../sql/publisher/guard.sql")
        .replace("@unfit@", &unfit("c.oid = ANY (tables)"))
        .replace("@schema@", &guard_schema(publication))
        .replace("@publication@", publication);
    server.query(&format!("{ONE_AT_A_TIME} {script}"), &[]).map(drop)
}

pub fn unfit(candidates: &str) -> String {
    unfit_or(candidates, "false")
}

fn unfit_or(candidates: &str, unwanted: &str) -> String {
    include_str!("../../sql/publisher/unfit.sql").replace("@candidate@", candidates).replace("@unwanted@", unwanted)
}

fn list_fit_tables(server: &mut Connection, publication: &str) -> Result {
    record! { struct Misplaced { name: String, is_listed: bool } }
    let excluded: String = server.one(&format!("{PUBLISHED} SELECT ARRAY(TABLE excluded)"), &[&"{}"])?.value()?;
    let sql = unfit_or("c.oid >= 16384", "c.oid IN (SELECT unnest($2::oid[]))")
        + include_str!("../../sql/publisher/misplaced.sql");
    let misplaced: Vec<Misplaced> = records(server.query(&sql, &[&publication, &excluded])?)?;
    for (action, is_listed) in [("DROP", true), ("ADD", false)] {
        let tables = misplaced.iter().filter(|table| table.is_listed == is_listed);
        alter(server, publication, action, &Vec::from_iter(tables.map(|table| table.name.clone())))?;
    }
    Ok(())
}

/// Only a statement about one table waits long for its lock, as it has to for autovacuum to give way.
pub fn alter(server: &mut Connection, publication: &str, action: &str, tables: &[String]) -> Result {
    let altering = |tables: &[String], wait: &str| {
        let tables = list(tables, |table| format!("ONLY {table}"));
        format!(
            "SET LOCAL lock_timeout = '{wait}'; {ONE_AT_A_TIME} ALTER PUBLICATION {publication} {action} TABLE {tables}"
        )
    };
    for some in tables.chunks(TABLES_A_STATEMENT) {
        server.send(&altering(some, "50ms"), &[])?;
        match server.rows() {
            Err(error) if error.code == sqlstate::LOCK_NOT_AVAILABLE => {
                some.chunks(1).try_for_each(|table| server.query(&altering(table, "1500ms"), &[]).map(drop))?
            }
            // A table has been dropped, renamed or altered since it was looked at.
            Err(error)
                if error.is_any(&[
                    sqlstate::UNDEFINED_TABLE,
                    sqlstate::UNDEFINED_OBJECT,
                    sqlstate::INVALID_SCHEMA_NAME,
                    sqlstate::INVALID_PARAMETER_VALUE,
                ]) =>
            {
                return Err(Error::coded(Kind::Publisher, sqlstate::SERIALIZATION_FAILURE, error.message.clone()));
            }
            altered => drop(altered?),
        }
    }
    Ok(())
}

/// Also the one that `alter` has taken out of a clone's list.
pub fn remove(subscription: &Subscription, publisher: &mut Connection) -> Result {
    subscription.own_publication.as_ref().map_or(Ok(()), |name| drop_with_guard(publisher, name))
}

pub fn drop_with_guard(publisher: &mut Connection, name: &str) -> Result {
    let guard = guard_schema(name);
    publisher.query(&format!("{ONE_AT_A_TIME} DROP PUBLICATION IF EXISTS {name}, {}", successor(name)), &[])?;
    if publisher
        .one("SELECT pg_has_role(nspowner, 'USAGE') FROM pg_namespace WHERE nspname = $1::name", &[&guard])?
        .flag()
    {
        publisher.query(&format!("DROP SCHEMA {guard} CASCADE"), &[])?;
    }
    Ok(())
}

pub(super) fn unpublished(subscription: &Subscription, publisher: &mut Connection) -> Result<Vec<Finding>> {
    let finding = |table: Unpublished| {
        let advice = match &table.fix {
            _ if table.is_out_of_reach => {
                "it is an extension's that the role may not read, and has the rows here that it came with".into()
            }
            Some(fix) => format!("on the publisher, first run {fix}"),
            None if own(subscription).is_some() => "call receiver.sync_schema".into(),
            None => "add it to a publication of the subscription".into(),
        };
        Finding {
            is_excused: table.is_out_of_reach,
            ..Finding::new("table", table.name, format!("not published: {advice}"))
        }
    };
    let mut findings: Vec<Finding> = tables(subscription, publisher)?
        .into_iter()
        .filter(|table| table.holds_rows && !table.is_compared)
        .map(finding)
        .collect();
    findings.extend(in_our_schema(publisher)?);
    Ok(findings)
}

/// What the publisher's application has in a schema named `receiver`.
pub fn in_our_schema(publisher: &mut Connection) -> Result<Vec<Finding>> {
    let found = publisher.query(include_str!("../../sql/publisher/receiver_schema.sql"), &[])?;
    let advice = "missing: that schema is the extension's here. On the publisher, move it to another";
    Ok(found.iter().map(|row| Finding::new("in schema receiver", row.text(), advice)).collect())
}
