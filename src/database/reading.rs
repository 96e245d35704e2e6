//! Reads the entries of either database.
use crate::error::{Error, Kind, Result};
use crate::pg::libpq::Connection;
use crate::pg::program::{Outcome, Program};
use crate::pg::{parser, spi, text, version, xact};
use crate::publisher::Publisher;
use crate::settings;
use dump::{Entry, archive};
use std::time::Instant;

/// Constants in definitions are printed in the session's time zone.
const ONE_TIME_ZONE: &str = "UTC";

/// Refuses a publisher that `pg_dump` would.
pub fn require_readable(publisher: &Connection) -> Result {
    let major = publisher.server_major();
    if major <= version::MAJOR as i32 {
        return Ok(());
    }
    Err(Error::setup(
        format!(
            "the publisher is PostgreSQL {major}, which the pg_dump of this server's version, {}, cannot read",
            version::MAJOR
        ),
        format!(
            "Use a server of version {major} or later. To copy the tables alone, use receiver.subscribe and receiver.cutover."
        ),
    ))
}

/// A `pg_dump` that is under way, and a connection that sees the same catalog.
pub struct Reading {
    pub connection: Connection,
    dump: Program,
}

/// Under its connection's snapshot, which is still open.
pub struct Schema {
    pub connection: Connection,
    pub entries: Vec<Entry>,
}

impl Reading {
    pub fn start(server: &Publisher) -> Result<Reading> {
        let mut connection = server.sql()?;
        require_readable(&connection)?;
        connection.expects_long_commands = true;
        let begin = format!(
            "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SET TimeZone = '{ONE_TIME_ZONE}'; SELECT pg_export_snapshot()"
        );
        let snapshot = connection.one(&begin, &[])?;
        let (conninfo, password) = server.for_program(&format!("-c TimeZone={ONE_TIME_ZONE}"));
        let fixed = "--schema-only --format=custom --compress=0 --no-sync --no-password --no-subscriptions -N receiver -N receiver_ddl_* -N";
        let mut arguments: Vec<String> = fixed.split(' ').chain([dump::FENCE]).map(str::to_owned).collect();
        arguments.extend([
            format!("--encoding={}", text::encoding_name()),
            format!("--lock-wait-timeout={}", settings::timeout().as_millis()),
            format!("--snapshot={}", snapshot.text()),
            format!("--dbname={conninfo}"),
        ]);
        Ok(Reading { connection, dump: Program::start("pg_dump", &arguments, password)? })
    }

    /// Inside a transaction. `publications` are the subscription's.
    pub fn finish(mut self, publications: &[String], deadline: Option<Instant>) -> Result<Schema> {
        let properties = properties(&mut self.connection)?;
        let bytes = match self.dump.finish(deadline)? {
            Outcome::Output(bytes) => bytes,
            Outcome::Failed(said) => return Err(failure(&said)),
            Outcome::TimedOut => return Err(Error::new(Kind::Timeout, "pg_dump has not finished")),
        };
        let items = archive::read(&bytes, text::decode).ok_or_else(|| {
            Error::setup(
                "pg_dump has written an archive of an unknown form",
                "Install the pg_dump of this server's version.",
            )
        })?;
        let mut entries = dump::entries(&items, publications, &split);
        // After the tables, and before what needs their columns or keys.
        let at = entries.iter().rposition(|entry| entry.kind == "TABLE").map_or(entries.len(), |at| at + 1);
        entries.splice(at..at, properties);
        Ok(Schema { connection: self.connection, entries })
    }
}

/// Those of tables and sequences. A tablespace that this server lacks is passed over.
pub fn properties(connection: &mut Connection) -> Result<Vec<Entry>> {
    let tablespaces: Vec<String> = spi::column("SELECT spcname FROM pg_tablespace", &[])?;
    let rows = connection.query(include_str!("../../sql/publisher/properties.sql"), &[&tablespaces])?;
    rows.iter().map(|row| row.json()).collect()
}

/// A script that this version cannot parse stays whole, to fail when it is run.
fn split(script: &str) -> Vec<String> {
    let without_comment = |statement: String| {
        let lines = statement.split_inclusive('\n').skip_while(|line| line.starts_with("--") || line.trim().is_empty());
        lines.collect::<String>()
    };
    let statements = xact::subtransaction(|| Ok(parser::split(script))).unwrap_or_else(|_| vec![script.to_owned()]);
    statements.into_iter().map(without_comment).collect()
}

fn failure(said: &str) -> Error {
    let cause = said.lines().find(|line| line.contains("error")).unwrap_or(said).trim();
    if cause.contains("permission denied") {
        return Error::setup(
            cause,
            "pg_dump locks every table, so the role in the conninfo needs SELECT on each, and USAGE on its schema.",
        );
    }
    // The connection beside it has got in, so a lock or a change to the catalog is the likely cause.
    let may_pass = ["timeout", "does not exist", "cache lookup", "could not open relation", "connection", "deadlock"];
    match may_pass.iter().any(|words| cause.contains(words)) {
        true => Error::coded(Kind::Publisher, "40001", cause),
        false => Error::setup(cause, "Run pg_dump --schema-only by hand, to see all that it says."),
    }
}
