//! The steps `status` and `verify`.
use crate::check::these;
use crate::libpq::{Result, text};
use crate::report::Report;
use crate::servers::{Database, Move, Servers};

pub const STATUS: &[&str] =
    &["move", "state", "percent", "eta", "lag_bytes", "tables_in_doubt", "way_back", "waits_for", "last_error"];

pub fn status(servers: &Servers) -> Result<Report> {
    let mut report = Report::new(STATUS);
    let mut new_server = servers.new_server()?;
    for database in servers.databases_on_either()? {
        let add = |begun: Option<Move>| match begun {
            Some(mut begun) => add_status(&mut report, &database, &mut begun),
            None => {
                report.note(Some(&database.name), &[("move", "none")]);
                Ok(())
            }
        };
        if let Err(error) = database.find_move(&mut new_server).and_then(add) {
            report.fail(Some(&database.name), &[("last_error", &error)]);
        }
    }
    Ok(report)
}

pub fn add_status(report: &mut Report, database: &Database, begun: &mut Move) -> Result<()> {
    let sql = "SELECT name AS subscription, $2::text AS move, s.state, percent, nullif(eta, '0') AS eta, coalesce(b.lag_bytes, s.lag_bytes) AS lag_bytes,
            tables_in_doubt, b.state AS way_back, waits_for,
            coalesce(b.last_error, CASE WHEN s.state IN ('retrying', 'failed') THEN s.last_error END) AS last_error,
            s.state NOT IN ('retrying', 'failed') AND (s.state <> 'stopped' OR $2 NOT IN ('following', 'prepared'))
            AND coalesce(b.state NOT IN ('retrying', 'failed', 'stopped') OR $2 <> 'switched', true)
            AND NOT EXISTS (SELECT FROM receiver.tables t WHERE t.subscription = name AND proof = 'differs') AS is_well
        FROM receiver.status s LEFT JOIN receiver.way_back b ON b.subscription = name WHERE name = $1";
    let state = begun.state.clone();
    for row in begun.call(sql, &[Some(&state)])? {
        report.is_well &= text(&row, "is_well") == "true";
        report.add(Some(&database.name), row);
    }
    Ok(())
}

pub fn verify(servers: &Servers) -> Result<Report> {
    let mut report = Report::new(&["result", "object", "difference"]);
    let mut new_server = servers.new_server()?;
    let databases = servers.databases()?;
    for database in &databases {
        if let Err(error) =
            database.require_move(&mut new_server).and_then(|begun| compare(&mut report, database, begun))
        {
            report.fail(Some(&database.name), &[("result", "error"), ("difference", &error)]);
        }
    }
    report.summary = match report.is_well {
        true => format!("Rows and schemas are equal in {}.", these(databases.len())),
        false => {
            "In the new database, receiver.repair rewrites rows that differ, and receiver.sync_schema brings objects."
                .into()
        }
    };
    Ok(report)
}

fn compare(report: &mut Report, database: &Database, mut begun: Move) -> Result<()> {
    if begun.state == "following" || begun.state == "prepared" {
        begun.wait()?;
    }
    let rows = "SELECT 'differs' AS result, table_name AS object, format('%s rows missing, %s extra and %s different', missing, extra, different) AS difference,
        missing, extra, different FROM receiver.verify($1) WHERE missing + extra + different > 0";
    let objects =
        "SELECT CASE difference WHEN 'extra: it is the subscriber''s own' THEN 'own' ELSE 'differs' END AS result,
        kind || ' ' || object AS object, difference FROM receiver.verify_schema($1)";
    let found = [begun.call(rows, &[])?, begun.call(objects, &[])?].concat();
    let is_equal = found.iter().all(|row| text(row, "result") != "differs");
    report.is_well &= is_equal;
    if is_equal {
        report.note(Some(&database.name), &[("result", "equal")]);
    }
    found.into_iter().for_each(|row| report.add(Some(&database.name), row));
    Ok(())
}
