//! The step `check`. It leaves both servers as they were.
use crate::libpq::{Connection, Result, Row, array, quoted, text};
use crate::report::Report;
use crate::servers::{Database, Servers};

pub const FINDINGS: &[&str] = &["severity", "object", "problem", "fix"];

/// For `$1` more clones. Each needs a slot and a walsender, and one more of both for a snapshot.
const OLD_LIMITS: &str = "SELECT 'error' AS severity, name AS object, format('%s of %s are in use on the old server, and %s databases need %s more', used, setting, $1::integer, $1 + 1) AS problem,
        format('ALTER SYSTEM SET %s = %s;  -- on the old server, then restart it', name, used + $1 + 4) AS fix
    FROM (VALUES ('max_replication_slots', (SELECT count(*) FROM pg_replication_slots)), ('max_wal_senders', (SELECT count(*) FROM pg_stat_replication))) s (name, used),
         CAST(current_setting(name) AS integer) setting
    WHERE used + $1 + 1 > setting AND $1 > 1";

const NEW_LIMITS: &str = "SELECT severity, name AS object, format('%s of %s are in use on the new server, %s', used, setting, format(harm, $1::integer)) AS problem,
        format('ALTER SYSTEM SET %s = %s;  -- on the new server, then restart it', name, used + $1 + 4) AS fix
    FROM (VALUES
        ('error', CASE WHEN current_setting('server_version_num')::integer >= 180000 THEN 'max_active_replication_origins' ELSE 'max_replication_slots' END,
         (SELECT count(*) FROM pg_replication_origin_status), 0, 'and each of %s databases needs a replication origin'),
        ('warning', 'max_worker_processes', (SELECT count(*) FROM pg_stat_activity WHERE backend_type ~ '^(pg_receiver|logical replication|pg_cron)'), 1,
         'so %s databases would take turns, and be further behind')) s (severity, name, used, spare, harm),
         CAST(current_setting(name) AS integer) setting
    WHERE used + $1 + spare > setting AND $1 > 1";

pub fn run(servers: &Servers, exclude: &[String]) -> Result<Report> {
    let mut report = Report::new(FINDINGS);
    let mut new_server = servers.new_server()?;
    let databases = servers.databases()?;
    let mut to_clone = 0;
    for database in &databases {
        let found = database.find_move(&mut new_server).and_then(|begun| {
            to_clone += usize::from(begun.is_none());
            if begun.is_some() { Ok(Vec::new()) } else { findings(database, &mut new_server, exclude) }
        });
        add_findings(&mut report, Some(&database.name), found);
    }
    add_findings(&mut report, None, limits(servers, to_clone));
    report.summary = match report.is_well {
        true => format!("Nothing keeps {} from being cloned.", these(databases.len())),
        false => "Fix the errors, and check again.".into(),
    };
    Ok(report)
}

pub fn these(databases: usize) -> String {
    if databases == 1 { "the database".into() } else { format!("the {databases} databases") }
}

pub fn add_findings(report: &mut Report, database: Option<&str>, found: Result<Vec<Row>>) {
    match found {
        Err(error) => report.fail(database, &[("severity", "error"), ("problem", &error)]),
        Ok(rows) => {
            report.is_well &= rows.iter().all(|row| text(row, "severity") != "error");
            rows.into_iter().for_each(|row| report.add(database, row))
        }
    }
}

/// What only all the databases together run into.
pub fn limits(servers: &Servers, to_clone: usize) -> Result<Vec<Row>> {
    let count = to_clone.to_string();
    let old = servers.old_server()?.query(OLD_LIMITS, &[Some(&count)])?;
    Ok([old, servers.new_server()?.query(NEW_LIMITS, &[Some(&count)])?].concat())
}

/// A database that is not there yet is checked in a scratch one like it.
fn findings(database: &Database, new_server: &mut Connection, exclude: &[String]) -> Result<Vec<Row>> {
    let check = |name: &str| {
        let mut new = database.new.with("dbname", name).connect()?;
        new.query("BEGIN; CREATE EXTENSION IF NOT EXISTS pg_receiver", &[])?;
        let params = [database.old.connect()?.conninfo(), array(exclude)];
        new.query(
            "SELECT * FROM receiver.check($1, objects => 'all', exclude => $2)",
            &[Some(&params[0]), Some(&params[1])],
        )
    };
    if database.exists(new_server)? {
        return check(&database.new_name);
    }
    let scratch: String = format!("pg_receiver_check_{}", database.subscription_name()).chars().take(63).collect();
    let remove = format!("DROP DATABASE IF EXISTS {}", quoted(&scratch));
    new_server.query(&remove, &[])?;
    database.create_as(&scratch, new_server)?;
    let found = check(&scratch);
    new_server.query(&remove, &[]).and(found)
}
