//! `receiver.check`: what would go wrong, before subscribing.
use crate::apply::locate;
use crate::error::{Error, Kind, Result};
use crate::pg::call::Call;
use crate::pg::{role, spi};
use crate::publisher::Publisher;
use crate::publisher::catalog::{self, PUBLISHED};
use crate::row::{Row, record};

pub fn run(call: &Call) -> Result<Vec<Row>> {
    let publisher =
        Publisher::new(&call.required::<String>("conninfo")?, "pg_receiver check", role::is_superuser(role::caller()))?;
    let mut connection = match publisher.sql() {
        Err(error) if error.kind != Kind::Local => return Ok(vec![finding("connection", &error)]),
        connection => connection?,
    };
    let every = "SELECT coalesce(array_agg(pubname), '{}') FROM pg_publication";
    let publications = call
        .text("publications")
        .map_or_else(|| Ok::<_, Error>(connection.one(every, &[])?.text().to_owned()), |given| Ok(given.to_owned()))?;
    let mut findings =
        connection.query(&format!("{PUBLISHED}{}", include_str!("../../sql/publisher/check.sql")), &[&publications])?;
    if findings.iter().all(|row| row.text() != "error") {
        findings.extend(publisher.replication().err().map(|error| finding("replication connection", &error)));
    }
    let names: Vec<String> = spi::one("SELECT to_jsonb(array_remove($1::text[], NULL))", &[&publications])?.json()?;
    let tables = catalog::published(&mut connection, &names)?;
    for table in &tables {
        findings
            .extend(locate::require_own_heap(&table.name).err().map(|error| finding(&table.name.to_string(), &error)));
    }
    let tables = serde_json::to_value(tables)?;
    let sql = "SELECT (SELECT array_agg(extname) FROM pg_extension), jsonb_object_agg(attrelid, names)
        FROM (SELECT attrelid, jsonb_agg(attname) FROM pg_attribute WHERE attnotnull AND attnum > 0 GROUP BY 1) required (attrelid, names)";
    record! { struct Facts { extensions: Option<String>, required_columns: Option<String> } }
    let facts: Facts = connection.one(sql, &[])?.read()?;
    let bounds =
        connection.one(&format!("{PUBLISHED}{}", include_str!("../../sql/publisher/bounds.sql")), &[&publications])?;
    findings.extend(spi::dynamic(
        include_str!("../../sql/check.sql"),
        &[&tables, &facts.extensions, &facts.required_columns, &bounds.get()],
    )?);
    findings.sort_by_key(|row| row.text() != "error");
    Ok(findings)
}

fn finding(object: &str, error: &Error) -> Row {
    Row(vec![Some("error".into()), Some(object.into()), Some(error.message.clone()), error.hint.clone()])
}
