//! `receiver.check`: what would go wrong, before subscribing.
use crate::catalog::subscription::Objects;
use crate::database;
use crate::error::{Error, Kind, Result};
use crate::pg::call::Call;
use crate::pg::libpq::Connection;
use crate::pg::{program, role, spi};
use crate::publisher::catalog::{self, PUBLISHED, Published};
use crate::publisher::{Publisher, definers};
use crate::row::Row;

pub fn run(call: &Call) -> Result<Vec<Row>> {
    super::options::require_choices(call)?;
    let objects = if call.text("objects") == Some("all") { Objects::All } else { Objects::Needed };
    findings(call, super::options::publications(call).as_deref(), objects)
}

/// With no `publications`, it is about all that there are, or for all objects about a clone.
pub(super) fn findings(call: &Call, publications: Option<&str>, objects: Objects) -> Result<Vec<Row>> {
    let publisher =
        Publisher::new(&call.required::<String>("conninfo")?, "pg_receiver check", role::is_superuser(role::caller()))?
            .excluding(super::options::exclusion(call)?);
    let mut connection = match publisher.sql() {
        Err(error) if error.kind != Kind::Local => return Ok(vec![finding("connection", &error)]),
        connection => connection?,
    };
    let every = "SELECT array_agg(pubname) FROM pg_publication";
    let named = match publications {
        None if objects == Objects::Needed => connection.one(every, &[])?.value()?,
        given => given.map(str::to_owned),
    };
    let mut findings = Vec::new();
    if named.is_none() && objects == Objects::Needed {
        let fix = "CREATE PUBLICATION shop FOR ALL TABLES;  -- or use receiver.clone, which makes its own";
        findings.push(Row::of(&[&"error", &"shop", &"the publication does not exist", &fix]));
    }
    let is_whole = objects == Objects::All || named.is_none();
    let prelude = if named.is_none() { catalog::as_if_cloned() } else { PUBLISHED.into() };
    let publications = named.as_deref().unwrap_or("{clone}");
    let mut ask = |sql: &str| connection.query(&format!("{prelude}{sql}"), &[&publications]);
    findings.extend(ask(&include_str!("../../sql/publisher/check.sql").replace("@definers@", definers::QUERY))?);
    if is_whole {
        let receiver_schema = include_str!("../../sql/publisher/receiver_schema.sql");
        findings.extend(ask(
            &include_str!("../../sql/publisher/check_all.sql").replace("@receiver_schema@", receiver_schema)
        )?);
    } else {
        findings.extend(ask(include_str!("../../sql/publisher/check_needed.sql"))?);
    }
    let tables: Vec<Published> =
        ask(" SELECT description FROM announced ORDER BY oid")?.iter().map(Row::json).collect::<Result<_>>()?;
    let bounds = crate::row::first(ask(include_str!("../../sql/publisher/bounds.sql"))?);
    if findings.iter().all(|row| row.text() != "error") {
        findings.extend(publisher.replication().err().map(|error| finding("replication connection", &error)));
    }

    let facts = connection.one(include_str!("../../sql/publisher/facts.sql"), &[])?;
    findings.extend(spi::dynamic(
        include_str!("../../sql/check.sql"),
        &[&serde_json::to_value(tables)?, &facts.get(), &is_whole, &bounds.get(), &call.text("two_phase")],
    )?);
    if let Some(error) = database::locale::difference(&mut connection)? {
        let severity = if objects == Objects::All { "error" } else { "warning" };
        findings.push(Row::of(&[&severity, &"locale", &error.message, &error.hint]));
    }
    if objects == Objects::All {
        findings.extend(dump_findings(&connection)?);
    }
    findings.sort_by_key(|row| row.text() != "error");
    Ok(findings)
}

fn dump_findings(publisher: &Connection) -> Result<Vec<Row>> {
    let path = program::path("pg_dump");
    let absent = Error::setup(
        format!("{} is missing here", path.display()),
        "-- here, install this PostgreSQL version's client programs",
    );
    let failures = [
        database::require_readable(publisher).err(),
        (!path.exists()).then_some(absent),
        Publisher::loopback()?.sql().err(),
    ];
    Ok(failures.iter().flatten().map(|error| finding("pg_dump", error)).collect())
}

fn finding(object: &str, error: &Error) -> Row {
    Row(vec![Some("error".into()), Some(object.into()), Some(error.message.clone()), error.hint.clone()])
}
