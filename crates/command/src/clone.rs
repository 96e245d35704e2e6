//! The step `clone`.
use crate::check::{self, FINDINGS};
use crate::libpq::{Connection, Result, array, text};
use crate::report::Report;
use crate::servers::{Database, Move, Servers};
use crate::watch;
use indicatif::{MultiProgress, ProgressBar, ProgressStyle};
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

const REFRESH: Duration = Duration::from_millis(500);
/// A bar counts tenths of a percent.
const FULL: u64 = 1000;

pub fn run(servers: &Servers, exclude: &[String], copy_rate: Option<&str>) -> Result<Report> {
    let mut new_server = servers.new_server()?;
    let databases = servers.databases()?;
    let to_clone = databases.iter().filter(|database| matches!(database.find_move(&mut new_server), Ok(None))).count();
    let mut refusal = Report::new(FINDINGS);
    check::add_findings(&mut refusal, None, check::limits(servers, to_clone));
    if !refusal.is_well {
        refusal.summary = "Nothing has been changed.".into();
        return Ok(refusal);
    }
    let exclude = (!exclude.is_empty()).then(|| array(exclude));
    let start = |database| start(database, &mut new_server, exclude.as_deref(), copy_rate);
    let mut outcomes: Vec<Result<()>> = databases.iter().map(start).collect();

    let bars = Bars::new(&databases);
    for (at, outcome) in outcomes.iter_mut().enumerate().filter(|(_, outcome)| outcome.is_ok()) {
        *outcome = databases[at].require_move(&mut new_server).and_then(|begun| bars.watch(at, begun));
    }
    drop(bars);
    let mut report = Report::new(watch::STATUS);
    for (database, outcome) in databases.iter().zip(outcomes) {
        match outcome.and_then(|()| database.require_move(&mut new_server)) {
            Ok(mut begun) => watch::add_status(&mut report, database, &mut begun)?,
            Err(error) => report.fail(Some(&database.name), &[("state", "failed"), ("last_error", &error)]),
        }
    }
    report.summary = match report.is_well {
        true => format!("The new server follows {}. Next: verify, and switchover.", check::these(databases.len())),
        false => "Remove the causes, and clone again. It goes on from where it is.".into(),
    };
    Ok(report)
}

fn start(
    database: &Database,
    new_server: &mut Connection,
    exclude: Option<&str>,
    copy_rate: Option<&str>,
) -> Result<()> {
    if let Some(mut begun) = database.find_move(new_server)? {
        let changed = "SELECT receiver.alter(name, exclude => nullif($2::text[], exclude), copy_rate => $3) FROM receiver.subscription
            WHERE name = $1 AND ($2::text[] <> exclude OR $3 <> copy_rate)";
        begun.call(changed, &[exclude, copy_rate])?;
        return if begun.is_switched() { Ok(()) } else { begun.call("SELECT receiver.start($1)", &[]).map(drop) };
    }
    let mut old = database.old.connect()?;
    if !old.query("SELECT FROM pg_namespace WHERE nspname = '_pg_receiver_fence' AND current_setting('transaction_read_only')::boolean", &[])?.is_empty() {
        return Err("it has been moved already, and is fenced on the old server".into());
    }
    if !database.exists(new_server)? {
        database.create_as(&database.new_name, new_server)?;
    }
    let mut new = database.new.connect()?;
    new.query("CREATE EXTENSION IF NOT EXISTS pg_receiver", &[])?;
    let sql = "SELECT receiver.clone($1, $2, exclude => $3, copy_rate => $4)";
    new.query(sql, &[Some(&database.subscription_name()), Some(&old.conninfo()), exclude, copy_rate]).map(drop)
}

/// They show only on a terminal.
struct Bars<'a> {
    all: MultiProgress,
    each: Vec<(&'a Database, ProgressBar)>,
}

impl<'a> Bars<'a> {
    fn new(databases: &'a [Database]) -> Bars<'a> {
        let all = MultiProgress::new();
        let width = databases.iter().map(|database| database.name.chars().count()).max().unwrap_or_default();
        let style =
            ProgressStyle::with_template(&format!("{{prefix:{width}}} [{{bar:30}}] {{percent:>3}}% {{wide_msg}}"));
        let style = style.unwrap_or_else(|_| ProgressStyle::default_bar()).progress_chars("=> ");
        let bar = |database: &'a Database| {
            (database, all.add(ProgressBar::new(FULL).with_style(style.clone()).with_prefix(database.name.clone())))
        };
        Bars { each: databases.iter().map(bar).collect(), all }
    }

    /// Waits for one database. The later ones are copied meanwhile, and their bars move in turn.
    fn watch(&self, at: usize, mut begun: Move) -> Result<()> {
        let (sender, outcome) = channel();
        std::thread::spawn(move || sender.send(if begun.is_switched() { Ok(()) } else { begun.wait() }));
        let mut later = (at + 1..self.each.len()).cycle();
        let mut told = String::new();
        loop {
            match outcome.recv_timeout(if self.all.is_hidden() { 10 * REFRESH } else { REFRESH }) {
                Err(RecvTimeoutError::Timeout) if self.all.is_hidden() => {
                    let hindrance = self.refresh(at).unwrap_or_else(|error| error);
                    if !hindrance.is_empty() && hindrance != told {
                        eprintln!("{}: {hindrance}", self.each[at].0.name);
                    }
                    told = hindrance;
                }
                Err(RecvTimeoutError::Timeout) => {
                    [at].into_iter().chain(later.next()).for_each(|at| drop(self.refresh(at)))
                }
                Err(RecvTimeoutError::Disconnected) => return Err("waiting has ended with no answer".into()),
                Ok(outcome) => {
                    let bar = &self.each[at].1;
                    if outcome.is_ok() {
                        bar.finish_with_message("")
                    } else {
                        bar.abandon_with_message("failed")
                    }
                    return outcome;
                }
            }
        }
    }

    /// Returns what holds it up, if anything.
    fn refresh(&self, at: usize) -> Result<String> {
        let (database, bar) = &self.each[at];
        let sql = "SELECT (10 * percent)::integer AS done, hindrance, coalesce(hindrance, state || coalesce(', ' || nullif(eta, '0') || ' left', '')) AS doing
            FROM receiver.status JOIN receiver.subscription USING (name), coalesce(CASE state WHEN 'retrying' THEN last_error END, waits_for) hindrance
            WHERE objects = 'all'";
        let row = database.new.connect()?.one(sql, &[])?;
        bar.set_position(text(&row, "done").parse().unwrap_or_default());
        bar.set_message(text(&row, "doing"));
        Ok(text(&row, "hindrance"))
    }
}

impl Drop for Bars<'_> {
    fn drop(&mut self) {
        let _ = self.all.clear();
    }
}
