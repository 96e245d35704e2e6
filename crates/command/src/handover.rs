//! The steps `switchover`, `switch-back` and `finish`.
use crate::Pause;
use crate::bouncer::Bouncer;
use crate::check::{self, FINDINGS, these};
use crate::libpq::{Connection, Result, Row, array, text};
use crate::report::Report;
use crate::servers::{Database, Move, Servers};
use std::time::Duration;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Direction {
    Forward,
    Back,
}

pub fn switchover(servers: &Servers, pause: &Pause, way_back: bool, is_dry_run: bool) -> Result<Report> {
    let bouncer = pause.pgbouncer.as_deref().map(Bouncer::open).transpose()?;
    let mut new_server = servers.new_server()?;
    let databases = servers.databases()?;
    let mut findings = Report::new(FINDINGS);
    let mut moved = Vec::new();
    for database in &databases {
        let prepare = |mut begun: Move| {
            if begun.is_switched() {
                moved.push(database.name.as_str());
                return Ok(Vec::new());
            }
            if begun.state == "switched_back" {
                begun.call("SELECT receiver.start($1)", &[])?;
            }
            let conninfo = way_back.then(|| begun.connection.conninfo());
            let sql = "SELECT * FROM receiver.prepare_switchover($1, way_back => $2) WHERE object <> ALL ($3::text[])";
            begun.call(sql, &[conninfo.as_deref(), Some(&array(&pause.accept))])
        };
        check::add_findings(
            &mut findings,
            Some(&database.name),
            database.require_move(&mut new_server).and_then(prepare),
        );
    }
    findings.summary = match (findings.is_well, moved.is_empty()) {
        (true, _) => format!("Nothing would keep {} from being switched over.", these(databases.len())),
        (false, true) => "No database has been switched over. Fix the errors, or name an object in --accept.".into(),
        (false, false) => format!(
            "Only these have been switched over, earlier: {}. Fix the errors, and run it again.",
            moved.join(", ")
        ),
    };
    if is_dry_run || !findings.is_well {
        return Ok(findings);
    }
    turn(servers, &databases, Direction::Forward, pause, bouncer)
}

pub fn switch_back(servers: &Servers, pause: &Pause) -> Result<Report> {
    let bouncer = pause.pgbouncer.as_deref().map(Bouncer::open).transpose()?;
    let mut new_server = servers.new_server()?;
    let databases = servers.databases()?;
    let mut findings = Report::new(FINDINGS);
    for database in &databases {
        let sql = "SELECT 'error' AS severity, 'way back' AS object, 'the switchover has made none' AS problem
            WHERE NOT EXISTS (SELECT FROM receiver.way_back WHERE subscription = $1)";
        let ask = |mut begun: Move| if begun.state == "switched" { begun.call(sql, &[]) } else { Ok(Vec::new()) };
        check::add_findings(&mut findings, Some(&database.name), database.require_move(&mut new_server).and_then(ask));
    }
    findings.summary = "No database has been switched back by this run.".into();
    if findings.is_well { turn(servers, &databases, Direction::Back, pause, bouncer) } else { Ok(findings) }
}

/// Hands each database over. A failure before any has gone leaves them all; after that, as many go as can.
fn turn(
    servers: &Servers,
    databases: &[Database],
    direction: Direction,
    pause: &Pause,
    mut bouncer: Option<Bouncer>,
) -> Result<Report> {
    let (call, origin, destination) = match direction {
        Direction::Forward => ("switchover", "old server", "new server"),
        Direction::Back => ("switch_back", "new server", "old server"),
    };
    let mut new_server = servers.new_server()?;
    let has_arrived = |begun: &Move| begun.is_switched() == (direction == Direction::Forward);
    let look = |database: &Database, new_server: &mut Connection| {
        database.require_move(new_server).map(|begun| has_arrived(&begun))
    };
    let mut arrived: Vec<bool> =
        databases.iter().map(|database| look(database, &mut new_server)).collect::<Result<_>>()?;
    let left = match direction {
        Direction::Forward => servers.old_server()?.resolved(),
        Direction::Back => new_server.resolved(),
    };
    let names = |arrived: &[bool], wanted: bool| {
        let chosen = databases.iter().zip(arrived).filter(|(_, has)| **has == wanted);
        chosen.flat_map(|(database, _)| [database.name.as_str(), database.new_name.as_str()]).collect::<Vec<&str>>()
    };
    if let Some(bouncer) = &mut bouncer {
        let milliseconds = new_server
            .one("SELECT (1000 * extract(epoch FROM $1::interval))::bigint AS ms", &[Some(&pause.timeout)])?;
        let timeout = Duration::from_millis(text(&milliseconds, "ms").parse().unwrap_or_default());
        eprintln!("PgBouncer holds its clients. If this is interrupted, it goes on holding them until a second run.");
        bouncer
            .pause(&names(&arrived, false), timeout)
            .inspect_err(|_| drop(bouncer.resume(&names(&arrived, false))))?;
    }

    let mut report = Report::new(&["takes_writes", "error"]);
    let sql = format!("SELECT receiver.{call}($1, timeout => $2, accept => $3)");
    for (at, database) in databases.iter().enumerate() {
        let hand_over =
            |mut begun: Move| begun.call(&sql, &[Some(&pause.timeout), Some(&array(&pause.accept))]).map(drop);
        let is_tried = !arrived[at] && (report.is_well || arrived.contains(&true));
        let outcome = if is_tried { database.require_move(&mut new_server).and_then(hand_over) } else { Ok(()) };
        // A call whose connection was lost may have committed.
        let known = match &outcome {
            Ok(()) => Some(is_tried || arrived[at]),
            Err(_) => servers.new_server().and_then(|mut server| look(database, &mut server)).ok(),
        };
        arrived[at] = known == Some(true);
        let writer = ("takes_writes", known.map_or("unknown", |has| if has { destination } else { origin }));
        match outcome {
            Ok(()) => report.note(Some(&database.name), &[writer]),
            Err(error) => report.fail(Some(&database.name), &[writer, ("error", &error)]),
        }
    }

    let listed = |wanted: bool| {
        let mut all = names(&arrived, wanted);
        all.dedup();
        all.join(", ")
    };
    report.summary = match (arrived.contains(&true), arrived.contains(&false)) {
        (false, _) => "No database has moved. Remove the cause, and run it again.".into(),
        (true, false) => format!("The {destination} takes the writes of {}.", these(databases.len())),
        (true, true) => format!(
            "Moved: {}. Not moved: {}. Remove the cause, and run it again to go on.",
            listed(true),
            listed(false)
        ),
    };
    let Some(bouncer) = &mut bouncer else { return Ok(report) };
    let mut release = || {
        if !arrived.contains(&true) {
            return bouncer.resume(&names(&arrived, false));
        }
        bouncer.reload()?;
        if bouncer.leads_to(&names(&arrived, true), &left)? {
            return Err(format!(
                "PgBouncer's file still names the {origin}, so its clients stay paused. Change it, and run this again"
            ));
        }
        bouncer.resume(&names(&arrived, true))?;
        if arrived.contains(&false) {
            Err("the clients of the databases that have not moved stay paused".into())
        } else {
            Ok(())
        }
    };
    if let Err(error) = release() {
        report.fail(None, &[("error", &error)]);
    }
    Ok(report)
}

/// What a move needs and the application may not, with the statement that undoes it.
const LEFT_OVER: &str = "SELECT 'note' AS severity, c.oid::regclass::text AS object, 'it has no key, and logs whole rows for replication' AS problem,
        format('ALTER TABLE %s REPLICA IDENTITY DEFAULT;  -- if you set it for the move', c.oid::regclass) AS fix
    FROM pg_class c WHERE c.oid >= 16384 AND relkind = 'r' AND relreplident = 'f' AND NOT EXISTS (SELECT FROM pg_index WHERE indrelid = c.oid AND indisprimary)
      AND NOT EXISTS (SELECT FROM pg_publication_tables WHERE format('%I.%I', schemaname, tablename)::regclass = c.oid)
    ORDER BY 2";

const SETTINGS_LEFT: &str = "SELECT 'note' AS severity, 'wal_level' AS object, 'it is logical on the ' || $1 || ', and no slot needs that' AS problem,
        'ALTER SYSTEM RESET wal_level;  -- if you set it for the move, then restart' AS fix
    WHERE current_setting('wal_level') = 'logical' AND NOT EXISTS (SELECT FROM pg_replication_slots WHERE slot_type = 'logical')
    UNION ALL SELECT 'note', 'shared_preload_libraries', 'it has pg_receiver on the ' || $1, '-- take it out, unless another subscription needs it'
    FROM pg_settings WHERE name = 'shared_preload_libraries' AND setting ~ 'pg_receiver'";

pub fn finish(servers: &Servers, abandons: bool, is_old_gone: bool) -> Result<Report> {
    let mut new_server = servers.new_server()?;
    let databases = if is_old_gone {
        servers.databases_on_either()?
    } else {
        servers.databases().map_err(|error| format!("{error}\nIf that server is gone for good, add --old-is-gone"))?
    };
    let mut report = Report::new(FINDINGS);
    let mut states = Vec::new();
    for database in &databases {
        let state = database.find_move(&mut new_server)?.map(|begun| begun.state).unwrap_or_default();
        if !servers.is_for_all && !database.exists(&mut new_server)? {
            return Err(format!("--to: database \"{}\" does not exist", database.new_name));
        }
        if !abandons && (state == "following" || state == "prepared") {
            let fix = "-- switch it over first; or, to give the move up, add --abandon";
            report.fail(
                Some(&database.name),
                &[("severity", "error"), ("problem", "it has not been switched over"), ("fix", fix)],
            );
        }
        states.push(state);
    }
    if !report.is_well {
        report.summary = "Nothing has been changed.".into();
        return Ok(report);
    }
    for database in &databases {
        let ended = database
            .find_move(&mut new_server)
            .and_then(|begun| begun.map_or(Ok(Vec::new()), |begun| end(database, begun, is_old_gone)));
        check::add_findings(&mut report, Some(&database.name), ended);
    }
    let stays = is_old_gone || states.iter().any(|state| state == "switched");
    let (server, name) = if stays { (Ok(new_server), "new server") } else { (servers.old_server(), "old server") };
    if states.iter().any(|state| !state.is_empty()) {
        check::add_findings(
            &mut report,
            None,
            server.and_then(|mut server| server.query(SETTINGS_LEFT, &[Some(name)])),
        );
    }
    report.summary = match report.is_well {
        true => "The move is over. A server that has been left stays fenced.".into(),
        false => "Remove the causes, and finish again.".into(),
    };
    Ok(report)
}

fn end(database: &Database, mut begun: Move, is_old_gone: bool) -> Result<Vec<Row>> {
    if is_old_gone {
        begun.call("SELECT receiver.finish($1, drop_slot => false)", &[])?;
        return begun.connection.query(LEFT_OVER, &[]);
    }
    begun.call("SELECT receiver.finish($1)", &[])?;
    let mut old = database.old.connect()?;
    let has_extension = "SELECT FROM pg_extension WHERE extname = 'pg_receiver'";
    let is_unused = text(&begun.connection.one("SELECT count(*) FROM receiver.subscription", &[])?, "count") == "0";
    if is_unused && old.query(has_extension, &[])?.is_empty() && begun.state != "switched_back" {
        // It stays if something of the user's depends on it.
        let _ = begun.connection.query("DROP EXTENSION pg_receiver", &[]);
    }
    if begun.is_switched() { begun.connection.query(LEFT_OVER, &[]) } else { old.query(LEFT_OVER, &[]) }
}
