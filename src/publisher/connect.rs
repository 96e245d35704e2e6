//! Opens connections, with the session settings that values depend on.
use super::replication::System;
use crate::background::to_end;
use crate::catalog::secrets;
use crate::catalog::subscription::Subscription;
use crate::error::{Error, Kind, Result};
use crate::pg::libpq::Waiting;
use crate::pg::libpq::{self, Connection, Options};
use crate::pg::program::Login;
use crate::pg::{process, shared, spi, text, xact};
use crate::settings;
use crate::sqlstate;
use std::time::{Duration, Instant};

/// Deliberately not `Debug`: it holds a password.
#[derive(Clone)]
pub struct Publisher {
    options: Options,
    /// The role behind it is no superuser, and so may not use the server's own credentials.
    needs_password: bool,
    speaks_sql: bool,
    is_loopback: bool,
    deadline: Option<Instant>,
    exclude: Vec<String>,
}

/// The synchronous standby that our commits there would wait for may be ourselves.
const NO_STANDBY_WAIT: [(&str, &str); 1] = [("synchronous_commit", "local")];
/// It would have the planner read the functions of every partition's checks, with no search path.
const NO_EXCLUSION: [(&str, &str); 1] = [("constraint_exclusion", "off")];
const LOOPBACK_HINT: &str = "pg_dump has to read this database too. Put \"local all postgres peer\" first in pg_hba.conf \
    here and reload, or put that role's password in the ~/.pgpass of the user that the server runs as.";
/// A statement that waits for a lock may hold others. It gives up long before the server looks for a deadlock, which
/// might pick the application's migration as its victim, and is tried again from its start.
const BRIEF_WAIT: &str = "-c lock_timeout=50ms";
/// What a later version sends, and what its catalog means, has not been looked into.
const NEWEST_PUBLISHER: i32 = 18;
const PER_HOST: [&str; 3] = ["host", "hostaddr", "port"];

impl Publisher {
    pub fn of(subscription: &Subscription) -> Result<Publisher> {
        if secrets::is_sealed(&subscription.conninfo) {
            let call = format!("SELECT receiver.alter({}, conninfo => '...')", text::literal(&subscription.name));
            return Err(secrets::lost("conninfo", format!("Give it again, with {call}.")));
        }
        let publisher = Publisher::new(&subscription.conninfo, &subscription.name, subscription.owner_is_superuser)?;
        Ok(Publisher { speaks_sql: subscription.speaks_sql(), ..publisher }.excluding(subscription.exclude.clone()))
    }

    pub fn excluding(self, exclude: Vec<String>) -> Publisher {
        Publisher { exclude, ..self }
    }

    pub fn new(conninfo: &str, application: &str, for_superuser: bool) -> Result<Publisher> {
        let mut publisher = Publisher {
            options: libpq::parse_conninfo(conninfo)?,
            needs_password: !for_superuser,
            speaks_sql: true,
            is_loopback: false,
            deadline: None,
            exclude: Vec::new(),
        };
        if publisher.needs_password && publisher.get("password").is_none_or(str::is_empty) {
            return Err(password_required());
        }
        // What libpq refuses is reported when it connects.
        publisher.options = libpq::resolve(&publisher.options).unwrap_or(publisher.options);
        let fixed =
            settings::VALUE_FORMATS.iter().chain(&settings::UNATTENDED).chain(&NO_STANDBY_WAIT).chain(&NO_EXCLUSION);
        let fixed: String = fixed.map(|(name, value)| format!(" -c {name}={}", value.replace(' ', "\\ "))).collect();
        publisher.set("options", &format!("{}{fixed}", publisher.get("options").unwrap_or_default()));
        publisher.set("client_encoding", &text::encoding_name());
        publisher.set("fallback_application_name", application);
        publisher.set("replication", "false");
        if publisher.hosts() > 1 && publisher.get("target_session_attrs").is_none() {
            publisher.set("target_session_attrs", "primary");
        }
        Ok(publisher)
    }

    /// This database, for what cannot be done from within a transaction of it. The role is the one that `initdb` made,
    /// which a default `pg_hba.conf` lets the server's own user be.
    pub fn loopback() -> Result<Publisher> {
        let sql = r"SELECT string_agg(format('%s=''%s''', name, regexp_replace(value, '[''\\]', '\\\&', 'g')), ' ')
            FROM btrim(split_part(current_setting('listen_addresses'), ',', 1)) address, LATERAL (VALUES
                ('host', coalesce(nullif(btrim(split_part(current_setting('unix_socket_directories'), ',', 1), concat(' ', chr(34))), ''),
                                  CASE WHEN address IN ('*', '0.0.0.0', '::') THEN 'localhost' ELSE address END)),
                ('port', current_setting('port')), ('dbname', current_database()), ('user', pg_get_userbyid(10))) option (name, value)";
        let mut here = Publisher::new(spi::one(sql, &[])?.text(), "pg_receiver", true)?;
        here.is_loopback = true;
        Ok(here)
    }

    /// For another program, which shows itself as `application` and adds `settings` to the options.
    pub fn for_program(&self, application: &str, settings: &str) -> Login {
        let mut theirs = self.with_settings(settings);
        theirs.set("application_name", application);
        theirs
            .options
            .retain(|(name, value)| !["replication", "service"].contains(&name.as_str()) && !value.is_empty());
        let is_secret =
            |(name, _): &(String, String)| ["password", "secret", "scram_"].iter().any(|word| name.contains(word));
        let (secrets, shown): (Options, Options) = theirs.options.into_iter().partition(is_secret);
        let quote = |(name, value): &(String, String)| {
            format!("{name}='{}' ", value.replace('\\', "\\\\").replace('\'', "\\'"))
        };
        Login { conninfo: shown.iter().map(quote).collect(), secrets }
    }

    fn with_settings(&self, settings: &str) -> Publisher {
        let mut changed = self.clone();
        changed.set("options", &format!("{} {settings}", self.get("options").unwrap_or_default()));
        changed
    }

    /// Its sessions go by this name.
    pub fn named(mut self, application: &str) -> Publisher {
        self.set("application_name", application);
        self
    }

    /// Gives up on a silent publisher at about this time, if that is before `pg_receiver.timeout` would.
    pub fn until(self, deadline: Option<Instant>) -> Publisher {
        Publisher { deadline, ..self }
    }

    fn get(&self, name: &str) -> Option<&str> {
        self.options.iter().find(|(given, _)| given == name).map(|(_, value)| value.as_str())
    }

    fn set(&mut self, name: &str, value: &str) {
        self.options.retain(|(given, _)| given != name);
        self.options.push((name.into(), value.into()));
    }

    fn hosts(&self) -> usize {
        PER_HOST.iter().filter_map(|name| self.get(name)).map(|list| list.split(',').count()).max().unwrap_or(1)
    }

    pub fn replication(&self) -> Result<Connection> {
        to_end(self.open_replication(Waiting::InPlace))
    }

    pub async fn open_replication(&self, waiting: Waiting) -> Result<Connection> {
        // The walsender then says where its slot stands, which shows a gap with no SQL and no race.
        let mut walsender = self.with_settings("-c client_min_messages=log");
        walsender.set("replication", "database");
        walsender.open(waiting).await
    }

    pub fn sql(&self) -> Result<Connection> {
        let mut connection = to_end(self.with_settings(BRIEF_WAIT).open(Waiting::InPlace))?;
        connection.retries_locks = true;
        connection.deadline = self.deadline;
        Ok(connection)
    }

    /// For one that chooses its own waits for locks, and sees to those that fail.
    pub fn sql_that_waits(&self) -> Result<Connection> {
        let mut connection = to_end(self.open(Waiting::InPlace))?;
        connection.expects_long_commands = true;
        Ok(connection)
    }

    /// The worker may be kept from its next step, by a lock here. The server then ends the transaction that it has open.
    pub async fn in_background(&self) -> Result<Connection> {
        self.with_settings(&format!("{BRIEF_WAIT} -c idle_in_transaction_session_timeout=3s"))
            .open(Waiting::InBackground)
            .await
    }

    /// The publisher's database, if it is on this very server. A physical copy has the same identifier and is another.
    pub fn local_database(&self, system: &System) -> Result<Option<u32>> {
        if system.identifier != shared::system_identifier().to_string() {
            return Ok(None);
        }
        let mark = format!("pg_receiver {} {}", process::pid(), xact::now());
        let mut marked = self.clone();
        marked.set("application_name", &mark);
        let _connection = marked.replication()?;
        spi::execute("SELECT pg_stat_clear_snapshot()", &[])?;
        spi::one("SELECT datid FROM pg_stat_activity WHERE application_name = $1", &[&mark])?.value()
    }

    pub fn is_this_database(&self, system: &System) -> Result<bool> {
        Ok(system.database == shared::database_name() && self.local_database(system)? == Some(shared::database()))
    }

    /// libpq moves on from a silent host only when it may block, so here each host gets its own attempt.
    async fn open(&self, waiting: Waiting) -> Result<Connection> {
        let limit =
            self.get("connect_timeout").and_then(|seconds| seconds.trim().parse().ok()).filter(|&seconds| seconds > 0);
        let left = |deadline: Instant| deadline.saturating_duration_since(Instant::now()).max(Duration::from_secs(1));
        let patience = self.deadline.map_or(Duration::MAX, left).min(settings::timeout());
        let timeout = limit.map_or(patience, Duration::from_secs).min(patience);
        let mut attempt = self.clone();
        let mut left = self.hosts();
        loop {
            left -= 1;
            match Connection::open(&attempt.options, timeout, waiting).await {
                Err(error) if error.kind == Kind::Timeout && left > 0 => attempt.rotate_hosts(),
                Err(mut error) if self.is_loopback => {
                    error.message = error.message.replacen("the publisher", "this server itself", 1);
                    return Err(error.hint(LOOPBACK_HINT));
                }
                Err(error) => {
                    return Err(error.hint("Check the conninfo, that the publisher is running, and its pg_hba.conf."));
                }
                Ok(connection) if self.needs_password && !connection.used_password() => return Err(password_required()),
                Ok(connection) if connection.server_major() > NEWEST_PUBLISHER => {
                    let major = connection.server_major();
                    return Err(Error::setup(
                        format!(
                            "the publisher is PostgreSQL {major}, and this pg_receiver knows versions up to {NEWEST_PUBLISHER}"
                        ),
                        "Install a release of pg_receiver that supports it. This one could misread its publications.",
                    ));
                }
                Ok(mut connection) => {
                    connection.patience = patience;
                    if self.speaks_sql && connection.server_major() >= 17 {
                        connection.ask("SET transaction_timeout = 0", &[]).await?;
                    }
                    if !self.exclude.is_empty() {
                        connection.ask(&format!("SET {}", super::exclusion::setting(&self.exclude)?), &[]).await?;
                    }
                    return Ok(connection);
                }
            }
        }
    }

    fn rotate_hosts(&mut self) {
        for (_, list) in self.options.iter_mut().filter(|(name, _)| PER_HOST.contains(&name.as_str())) {
            if let Some((first, rest)) = list.split_once(',') {
                *list = format!("{rest},{first}");
            }
        }
    }
}

/// Keeps our statements from the user's event triggers, which may write rows, and from `pg_stat_statements`, since one
/// holds a conninfo. Each as far as the role may.
pub fn act_unseen(connection: &mut Connection) -> Result {
    let sql =
        "DO $$ DECLARE setting text[]; BEGIN FOREACH setting SLICE 1 IN ARRAY '{{session_replication_role,replica},
            {pg_stat_statements.track_utility,off}}'::text[] LOOP
        BEGIN PERFORM set_config(setting[1], setting[2], false); EXCEPTION WHEN insufficient_privilege THEN END;
    END LOOP; END $$";
    connection.query(sql, &[]).map(drop)
}

fn password_required() -> Error {
    Error::coded(
        Kind::Setup,
        sqlstate::PROHIBITED_SQL_STATEMENT_ATTEMPTED,
        "a role that is not a superuser must authenticate to the publisher by password",
    )
    .hint("Put password=... in the conninfo, and have the publisher's pg_hba.conf ask for it.")
}
