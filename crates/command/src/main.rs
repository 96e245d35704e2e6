//! The command `pg_receiver`. It only calls the extension's functions, and keeps no state of its own.
#![deny(unsafe_code)]
mod bouncer;
mod check;
mod clone;
mod handover;
mod libpq;
mod report;
mod servers;
mod watch;

use clap::{Args, CommandFactory, Parser, Subcommand};
use libpq::Result;
use report::Report;
use servers::Servers;
use std::process::ExitCode;

/// Moves a PostgreSQL database, or all of a server, to another server while it is in use
///
/// The steps are check, clone, verify, switchover and finish. Each can be interrupted and run again. The exit status is 0
/// only if all is well.
#[derive(Parser)]
#[command(name = "pg_receiver", version)]
struct Command {
    #[command(subcommand)]
    step: Step,
}

#[derive(Subcommand)]
enum Step {
    /// List what would go wrong, with the fixes
    Check {
        #[command(flatten)]
        between: Between,
        /// Leave out the rows of these tables, such as 'public.log_*'
        #[arg(long, value_name = "PATTERN")]
        exclude: Vec<String>,
    },
    /// Create each database like its source, copy it, and keep it up to date
    Clone {
        #[command(flatten)]
        between: Between,
        /// Leave out the rows of these tables, such as 'public.log_*'
        #[arg(long, value_name = "PATTERN")]
        exclude: Vec<String>,
        /// The most that each database's copy reads in a second, such as 20MB; 0 for no limit
        #[arg(long, value_name = "SIZE")]
        copy_rate: Option<String>,
    },
    /// Show how far each database has come
    Status(Between),
    /// Compare rows and schemas, while writes go on
    Verify(Between),
    /// Prepare every database, and switch them over unless one would refuse
    Switchover {
        #[command(flatten)]
        between: Between,
        #[command(flatten)]
        pause: Pause,
        /// Have the old server follow the new one afterwards, so that switch-back can return to it
        #[arg(long)]
        way_back: bool,
        /// Only prepare, and list what would refuse
        #[arg(long)]
        dry_run: bool,
    },
    /// Return to the old server, after a switchover with --way-back
    SwitchBack {
        #[command(flatten)]
        between: Between,
        #[command(flatten)]
        pause: Pause,
    },
    /// Remove all that the move has made, but for the fence of the server that is left
    Finish {
        #[command(flatten)]
        between: Between,
        /// Also end clones that have not been switched over
        #[arg(long)]
        abandon: bool,
        /// Clean up only the new server. If the old one comes back, its slots keep its log until you drop them
        #[arg(long)]
        old_is_gone: bool,
    },
    /// Print the completions for a shell
    Completions { shell: clap_complete::Shell },
    /// Write the manual pages into a directory
    #[command(hide = true)]
    Manual { directory: std::path::PathBuf },
}

#[derive(Args)]
struct Between {
    /// The old server: a conninfo or a URI, as for psql. The new server has to reach it in the same way
    #[arg(long, value_name = "CONNINFO")]
    from: String,
    /// The new server, as a superuser. With no dbname, the database has the name of its source
    #[arg(long, value_name = "CONNINFO")]
    to: String,
    /// Every database of the old server, rather than that of --from
    #[arg(long)]
    all: bool,
    /// Print a list of objects in JSON, rather than a table
    #[arg(long)]
    json: bool,
}

#[derive(Args)]
struct Pause {
    /// The console of a PgBouncer whose file already names the other server. It is paused, reloaded and resumed
    #[arg(long, value_name = "CONNINFO")]
    pgbouncer: Option<String>,
    /// Go ahead although this object differs
    #[arg(long, value_name = "OBJECT")]
    accept: Vec<String>,
    /// The longest that one database may take
    #[arg(long, value_name = "INTERVAL", default_value = "1 min")]
    timeout: String,
}

fn run(between: &Between, step: impl FnOnce(&Servers) -> Result<Report>) -> Result<bool> {
    let report = step(&Servers::new(&between.from, &between.to, between.all)?)?;
    report.print(between.json).map_err(|error| error.to_string())?;
    Ok(report.is_well)
}

fn take(step: Step) -> Result<bool> {
    match step {
        Step::Check { between, exclude } => run(&between, |servers| check::run(servers, &exclude)),
        Step::Clone { between, exclude, copy_rate } => {
            run(&between, |servers| clone::run(servers, &exclude, copy_rate.as_deref()))
        }
        Step::Status(between) => run(&between, watch::status),
        Step::Verify(between) => run(&between, watch::verify),
        Step::Switchover { between, pause, way_back, dry_run } => {
            run(&between, |servers| handover::switchover(servers, &pause, way_back, dry_run))
        }
        Step::SwitchBack { between, pause } => run(&between, |servers| handover::switch_back(servers, &pause)),
        Step::Finish { between, abandon, old_is_gone } => {
            run(&between, |servers| handover::finish(servers, abandon, old_is_gone))
        }
        Step::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Command::command(), "pg_receiver", &mut script);
            std::io::Write::write_all(&mut std::io::stdout(), &script).map(|()| true).map_err(|error| error.to_string())
        }
        Step::Manual { directory } => {
            clap_mangen::generate_to(Command::command(), directory).map(|()| true).map_err(|error| error.to_string())
        }
    }
}

fn main() -> ExitCode {
    let may_hold_password = |word: std::ffi::OsString| {
        let word = word.to_string_lossy().to_lowercase();
        word.contains("password") || word.contains("://")
    };
    let outcome = match Command::try_parse() {
        Ok(command) => take(command.step),
        // Its own message would quote the word.
        Err(error) if error.use_stderr() && std::env::args_os().any(may_hold_password) => {
            Err(format!("{}. Put each conninfo in quotes, and see --help", error.kind()))
        }
        Err(error) => error.exit(),
    };
    match outcome.inspect_err(|error| eprintln!("pg_receiver: {error}")) {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) | Err(_) => ExitCode::FAILURE,
    }
}
