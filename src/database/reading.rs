//! Reads the entries of either database.
//!
//! `pg_dump` locks one relation after another, and would wait for each while it holds the rest. A migration that takes
//! them in another order would deadlock with it. So it is ended as soon as it waits, and run again once the lock is free.
use crate::error::{Error, Kind, Result};
use crate::pg::libpq::Connection;
use crate::pg::program::{Outcome, Program};
use crate::pg::{parser, process, spi, text, version, xact};
use crate::publisher::Publisher;
use crate::row::{Row, record};
use crate::settings;
use crate::sqlstate;
use description::keywords::{self, Text};
use dump::Entry;
use dump::archive::{self, Item};
use std::time::{Duration, Instant};

/// Well within the second after which a server looks for deadlocks.
const WATCH_EVERY: Duration = Duration::from_millis(50);

/// Cancels the statement of the `pg_dump` named `$1` if it waits for a lock, and says for which relation's.
const INTERRUPT: &str = "SELECT awaited, awaited::regclass FROM pg_stat_activity a,
        LATERAL (SELECT (SELECT relation FROM pg_locks WHERE pid = a.pid AND NOT granted) OFFSET 0) l (awaited)
    WHERE application_name = $1 AND wait_event_type = 'Lock' AND CASE WHEN awaited IS NOT NULL THEN pg_cancel_backend(pid) END";

/// Any role could have made a schema of that name.
const FENCE_UNDO: &str = "SELECT obj_description(c.oid, 'pg_class') FROM pg_namespace n JOIN pg_class c ON (relname, relnamespace) = ('raised', n.oid)
    WHERE nspname = '_pg_receiver_fence' AND pg_has_role(nspowner, current_user, 'MEMBER')";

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

/// A database whose schema is being read.
pub struct Reading<'a> {
    server: Publisher,
    connection: Connection,
    /// The subscription's, which are left out.
    publications: Vec<String>,
    /// Queries of those publications, to be answered as of the dump.
    questions: &'a [String],
    stage: Stage,
    /// When a lock first stood in its way.
    locked_out_at: Option<Instant>,
}

enum Stage {
    Idle,
    /// The connection has the snapshot of the program, which goes by this name.
    Dumping {
        program: Program,
        name: String,
    },
    LockedOut(Locked),
    Done(Schema),
}

record! { struct Locked { oid: u32, name: String } }

#[derive(Default)]
pub struct Schema {
    pub entries: Vec<Entry>,
    pub answers: Vec<Row>,
}

/// Reads these side by side, inside a transaction.
pub fn read<const N: usize>(mut readings: [Reading<'_>; N], deadline: Option<Instant>) -> Result<[Schema; N]> {
    let mut watched_at = Instant::now();
    loop {
        let watches = watched_at.elapsed() >= WATCH_EVERY;
        if watches {
            watched_at = Instant::now();
        }
        readings.iter_mut().try_for_each(|reading| reading.step(watches))?;
        let Some(unfinished) = readings.iter().find(|reading| !matches!(reading.stage, Stage::Done(_))) else { break };
        let is_late = deadline.is_some_and(|deadline| Instant::now() >= deadline);
        let is_starved = unfinished.locked_out_at.is_some_and(|at| at.elapsed() >= settings::timeout());
        match &unfinished.stage {
            Stage::LockedOut(Locked { name, .. }) if is_late || is_starved => {
                return Err(Error::coded(
                    Kind::Publisher,
                    sqlstate::LOCK_NOT_AVAILABLE,
                    format!("pg_dump cannot read {name}, which a transaction keeps locked"),
                ));
            }
            _ if is_late => return Err(Error::new(Kind::Timeout, "pg_dump has not finished")),
            Stage::Dumping { program, .. } => program.wait(WATCH_EVERY),
            _ => process::nap(WATCH_EVERY),
        }
    }
    Ok(readings.map(|reading| if let Stage::Done(schema) = reading.stage { schema } else { Schema::default() }))
}

impl<'a> Reading<'a> {
    pub fn of(server: &Publisher, publications: &[String], questions: &'a [String]) -> Result<Reading<'a>> {
        let mut connection = server.sql()?;
        require_readable(&connection)?;
        connection.expects_long_commands = true;
        connection.query(&format!("SET TimeZone = '{ONE_TIME_ZONE}'"), &[])?;
        let publications = publications.to_vec();
        Ok(Reading {
            server: server.clone(),
            connection,
            publications,
            questions,
            stage: Stage::Idle,
            locked_out_at: None,
        })
    }

    pub fn of_this_database() -> Result<Reading<'a>> {
        Reading::of(&Publisher::loopback()?, &[], &[])
    }

    fn step(&mut self, watches: bool) -> Result {
        match &mut self.stage {
            Stage::Idle => self.start()?,
            Stage::Dumping { program, name } => match program.outcome()? {
                Some(Outcome::Output(bytes)) => match self.finish(&bytes) {
                    Err(error) if error.kind == Kind::Publisher && error.code == sqlstate::LOCK_NOT_AVAILABLE => {
                        self.give_way(Locked { oid: 0, name: "a table".into() })?
                    }
                    schema => self.stage = Stage::Done(schema?),
                },
                Some(Outcome::Failed(said)) => return Err(failure(&said)),
                None if watches => {
                    self.connection.query("SELECT pg_stat_clear_snapshot()", &[])?;
                    if let Some(locked) = self.connection.one(INTERRUPT, &[name])?.found()? {
                        self.give_way(locked)?;
                    }
                }
                None => {}
            },
            Stage::LockedOut(Locked { oid, .. }) if watches => {
                let sql = "SELECT FROM pg_locks WHERE relation = $1::oid AND mode = 'AccessExclusiveLock'
                    AND database = (SELECT oid FROM pg_database WHERE datname = current_database())";
                if self.connection.query(sql, &[oid])?.is_empty() {
                    self.start()?;
                }
            }
            Stage::LockedOut(_) | Stage::Done(_) => {}
        }
        Ok(())
    }

    fn give_way(&mut self, locked: Locked) -> Result {
        self.stage = Stage::LockedOut(locked);
        self.locked_out_at.get_or_insert_with(Instant::now);
        self.connection.query("ROLLBACK", &[]).map(drop)
    }

    fn start(&mut self) -> Result {
        let snapshot =
            self.connection.one("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SELECT pg_export_snapshot()", &[])?;
        let name = format!("pg_receiver dump {}", snapshot.text());
        let fixed = "--schema-only --format=custom --compress=0 --no-sync --no-password --no-subscriptions -N receiver -N receiver_ddl_*_[0-9a-f]{8} -N";
        let mut arguments: Vec<String> = fixed.split(' ').map(str::to_owned).collect();
        arguments.extend([
            format!("{}*", dump::FENCE),
            format!("--encoding={}", text::encoding_name()),
            // Its session outlasts it, if it is killed just as it begins to wait.
            "--lock-wait-timeout=10s".into(),
            format!("--snapshot={}", snapshot.text()),
        ]);
        let login = self.server.for_program(&name, &format!("-c TimeZone={ONE_TIME_ZONE}"));
        self.stage = Stage::Dumping { program: Program::start("pg_dump", &arguments, &login)?, name };
        Ok(())
    }

    fn finish(&mut self, archive: &[u8]) -> Result<Schema> {
        let properties = properties(&mut self.connection)?;
        let ask = |sql: &String| self.connection.one(sql, &[&self.publications]);
        let answers = self.questions.iter().map(ask).collect::<Result<_>>()?;
        let undo: Option<Vec<String>> = self.connection.one(FENCE_UNDO, &[])?.json()?;
        self.connection.query("COMMIT", &[])?;
        let mut items = archive::read(archive, text::decode).ok_or_else(|| {
            Error::setup(
                "pg_dump has written an archive of an unknown form",
                "Install the pg_dump of this server's version.",
            )
        })?;
        items.iter_mut().for_each(respell_item);
        let mut entries = dump::entries(&items, &self.publications, &split);
        dump::fence::hide(&mut entries, &undo.unwrap_or_default());
        // After the tables, and before what needs their columns or keys.
        let at = entries.iter().rposition(|entry| entry.kind == "TABLE").map_or(entries.len(), |at| at + 1);
        entries.splice(at..at, properties);
        Ok(Schema { entries, answers })
    }
}

/// A text that either server has printed, as this one reads it.
pub(super) fn respell(text: &mut String) {
    *text = keywords::respell(text, Text::Statement, version::MAJOR)
}

/// `pg_dump` quotes the names that it prints by its own keywords, but takes expressions and types as the server prints them.
fn respell_item(item: &mut Item) {
    respell(&mut item.definition);
    respell(&mut item.drop);
    // Nothing tells an argument's name from its type there, so neither is quoted, as in version 14.
    if item.name.ends_with(')')
        && let Some((name, arguments)) = item.name.split_once('(')
    {
        item.name = format!("{name}({}", keywords::respell(arguments, Text::Types, 14));
    }
}

/// Those of tables and sequences. A tablespace that this server lacks is passed over.
pub fn properties(connection: &mut Connection) -> Result<Vec<Entry>> {
    let tablespaces: Vec<String> = spi::column("SELECT spcname FROM pg_tablespace", &[])?;
    let rows = connection.query(include_str!("../../sql/publisher/properties.sql"), &[&tablespaces])?;
    let mut entries: Vec<Entry> = rows.iter().map(Row::json).collect::<Result<_>>()?;
    for entry in &mut entries {
        let relation = entry.relation.iter_mut().map(|(name, _)| name);
        entry.statements.iter_mut().chain(&mut entry.drop).chain(&mut entry.replace).chain(relation).for_each(respell);
    }
    Ok(entries)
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
        true => Error::coded(Kind::Publisher, sqlstate::SERIALIZATION_FAILURE, cause),
        false => Error::setup(cause, "Run pg_dump --schema-only by hand, to see all that it says."),
    }
}
