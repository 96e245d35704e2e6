//! Closes the ways into a database that no trigger sees: sequences, large objects, the schema, and its own subscriptions.
//!
//! The database becomes read-only by default, and the sessions that began before that are ended. Each alteration commits
//! together with the statement that undoes it, which the fence keeps on its own server.
use super::{back, late};
use crate::database::Finding;
use crate::error::Result;
use crate::pg::libpq::Connection;
use crate::pg::text::literal;
use crate::pg::{hooks, process};
use crate::row::{record, records};
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

record! {
    /// A row of `sql/publisher/closing.sql`.
    pub struct Alteration {
        kind: String, name: String,
        /// It is made before the pause.
        is_early: bool,
        is_allowed: bool, harm: String, make: String, undo: String,
    }
}

record! { struct Session { pid: i32, role: String, is_superuser: bool, may_be_ended: bool } }

const EXIT_TIME: Duration = Duration::from_millis(30);

const SESSIONS: &str = include_str!("../../sql/publisher/sessions.sql");

pub fn alterations(server: &mut Connection, schema: &str) -> Result<Vec<Alteration>> {
    let mut all: Vec<Alteration> = records(server.query(include_str!("../../sql/publisher/closing.sql"), &[&schema])?)?;
    if back::has_extension(server)? {
        let ours = "SELECT 'subscription', name, true, true, '', format('SELECT receiver.stop(%L)', name), format('SELECT receiver.start(%L)', name)
            FROM receiver.status WHERE state <> 'stopped' AND ($1 = '_pg_receiver_fence' OR name IN (
                SELECT subscription FROM receiver.tables JOIN pg_trigger ON tgrelid = to_regclass(local_table) WHERE tgname = $1::name))";
        all.extend(records::<Alteration>(server.query(ours, &[&schema])?)?);
    }
    Ok(all)
}

/// What the role may not close, and what a person should know will be.
pub fn findings(alterations: &[Alteration]) -> Vec<Finding> {
    let finding =
        |Alteration { kind, name, is_early, is_allowed, harm, make, .. }: &Alteration| match (is_allowed, is_early) {
            (false, _) => Some(Finding::new(kind, name, format!("the role may not run {make}, and {harm}"))),
            (true, true) => {
                Some(Finding::new(kind, name, "it is disabled for as long as the fence is raised").excused())
            }
            (true, false) => None,
        };
    alterations.iter().filter_map(finding).collect()
}

/// The sessions that the role could not end. A superuser's are no ordinary client's.
pub fn lasting_sessions(server: &mut Connection) -> Result<Vec<Finding>> {
    let mut sessions: Vec<Session> = records(server.query(SESSIONS, &[&Vec::<i32>::new()])?)?;
    let is_superuser = server.one("SELECT current_setting('is_superuser')::boolean", &[])?.flag();
    sessions.retain(|session| !session.may_be_ended && !is_superuser);
    let roles: BTreeMap<String, bool> =
        sessions.into_iter().map(|session| (session.role, session.is_superuser)).collect();
    let finding = |(role, is_excused): (String, bool)| Finding {
        is_excused,
        ..Finding::new(
            "sessions of",
            role,
            "they cannot be ended without pg_signal_backend, and could still change sequences and large objects",
        )
    };
    Ok(roles.into_iter().map(finding).collect())
}

/// Makes those that are early, or the others, and stores how to undo all that have then been made.
pub fn script(schema: &str, alterations: &[Alteration], is_early: bool) -> Result<String> {
    let made = Vec::from_iter(alterations.iter().filter(|one| one.is_allowed && (one.is_early || !is_early)));
    if made.iter().all(|one| one.is_early != is_early) {
        return Ok(String::new());
    }
    let undo = serde_json::to_string(&Vec::from_iter(made.iter().map(|one| &one.undo)))?;
    let make: String = made.iter().filter(|one| one.is_early == is_early).map(|one| format!("{};", one.make)).collect();
    Ok(format!("{make} COMMENT ON SEQUENCE {schema}.raised IS {}", literal(&undo)))
}

pub fn quiet(server: &mut Connection, schema: &str, alterations: &[Alteration], deadline: Option<Instant>) -> Result {
    let script = script(schema, alterations, true)?;
    if script.is_empty() {
        return Ok(());
    }
    server.query(&script, &[])?;
    let stopped = Vec::from_iter(
        alterations.iter().filter(|one| one.is_allowed && one.kind == "subscription").map(|one| &one.name),
    );
    let mut running = "SELECT FROM pg_stat_subscription WHERE subname = ANY ($1::name[]) AND pid IS NOT NULL
        AND subid IN (SELECT s.oid FROM pg_subscription s JOIN pg_database d ON d.oid = subdbid WHERE datname = current_database())"
        .to_owned();
    if back::has_extension(server)? {
        running += " UNION ALL SELECT FROM receiver.status WHERE name = ANY ($1::text[]) AND pid IS NOT NULL";
    }
    process::poll(deadline, || Ok(server.query(&running, &[&stopped])?.is_empty().then_some(())))?
        .ok_or_else(|| late("a subscription of that database has not stopped"))
}

/// Ends those that the role may, and waits until they have gone. True if no other is left.
pub fn end_sessions(server: &mut Connection, spared: &[i32], deadline: Option<Instant>) -> Result<bool> {
    // One that is starting may have read the settings, and not be listed yet.
    let starting = "SELECT FROM pg_locks WHERE (classid, mode) = ('pg_database'::regclass, 'RowExclusiveLock')
        AND objid = (SELECT oid FROM pg_database WHERE datname = current_database()) AND locktype = 'object' AND pid NOT IN (SELECT pid FROM pg_stat_get_activity(NULL))";
    process::poll(deadline, || Ok(server.query(starting, &[])?.is_empty().then_some(())))?;
    let sessions: Vec<Session> = records(server.query(SESSIONS, &[&spared.to_vec()])?)?;
    let pids = Vec::from_iter(sessions.iter().filter(|session| session.may_be_ended).map(|session| session.pid));
    let end = "SELECT pg_terminate_backend(pid) FROM pg_stat_get_activity(NULL) WHERE pid = ANY ($1::integer[])";
    process::poll(deadline, || Ok((pids.is_empty() || server.query(end, &[&pids])?.is_empty()).then_some(())))?
        .ok_or_else(|| late("sessions have not ended"))?;
    if !pids.is_empty() {
        // A client sees that its session has ended only once the process has exited, which no view shows.
        hooks::after_commit(|| std::thread::sleep(EXIT_TIME));
    }
    Ok(pids.len() == sessions.len())
}
