//! Has the old server follow this one after a switchover.
//!
//! A slot cannot be made in a transaction that has written, so this side is set up over a connection to itself. The slot
//! is made first, and moved past the stream's last rows while the publisher is fenced, so that none of them goes back.
use super::fence::act_unseen;
use crate::catalog::subscription::{self, Subscription};
use crate::catalog::{brought, tables};
use crate::error::{Error, Result};
use crate::pg::libpq::Connection;
use crate::pg::text::literal;
use crate::pg::{process, report, spi};
use crate::publisher::{Publisher, catalog};
use crate::row::list;
use crate::settings;
use std::time::{Duration, Instant};

/// Of the publication and the slot here, and of the subscription there.
pub fn name(subscription: &Subscription) -> String {
    subscription::derived_name("pg_receiver_back", &subscription.slot_name)
}

pub struct WayBack {
    name: String,
    conninfo: String,
    here: Connection,
    /// The old server has this extension, and so needs no built-in subscription.
    has_extension: bool,
}

fn has_extension(old: &mut Connection) -> Result<bool> {
    let sql = "SELECT CASE WHEN to_regproc('receiver.subscribe') IS NOT NULL AND EXISTS (SELECT FROM pg_settings WHERE name = 'pg_receiver.idle_time')
        THEN has_function_privilege(to_regproc('receiver.subscribe'), 'EXECUTE') END";
    Ok(old.one(sql, &[])?.flag())
}

/// Refuses what is sure to fail, before anything is changed.
pub fn require_possible(conninfo: &str) -> Result {
    crate::pg::libpq::parse_conninfo(conninfo)?;
    if !spi::one("SELECT current_setting('wal_level') = 'logical'", &[])?.flag() {
        return Err(Error::setup(
            "a way back needs wal_level = logical on this server",
            "Run ALTER SYSTEM SET wal_level = logical here, and restart.",
        ));
    }
    if spi::one("SELECT pg_current_xact_id_if_assigned() IS NOT NULL", &[])?.flag() {
        return Err(Error::setup(
            "a way back cannot be set up in a transaction that has written",
            "Call receiver.switchover in a transaction of its own.",
        ));
    }
    Ok(())
}

impl WayBack {
    pub fn begin(
        subscription: &Subscription,
        old: &mut Connection,
        conninfo: &str,
        deadline: Option<Instant>,
    ) -> Result<WayBack> {
        remove(subscription, old)?;
        let (name, mut here) = (name(subscription), Publisher::loopback()?.sql()?);
        here.expects_long_commands = true;
        act_unseen(&mut here).and_then(|()| act_unseen(old))?;
        let patience = settings::timeout_until(deadline);
        here.query(&format!("SET lock_timeout = {patience}; CREATE PUBLICATION {name}"), &[])?;
        here.query("SELECT pg_create_logical_replication_slot($1::name, 'pgoutput')", &[&name])?;
        Ok(WayBack { name, conninfo: conninfo.into(), here, has_extension: has_extension(old)? })
    }

    /// Publishes the subscription's tables, and has the old server subscribe without starting.
    pub fn subscribe(&mut self, subscription: &Subscription, old: &mut Connection) -> Result {
        let (name, conninfo) = (&self.name, literal(&self.conninfo));
        let mut tables = tables::all(subscription.id)?;
        tables.retain(|table| table.is_live() && table.local == table.remote && table.mapping.is_plain());
        if !tables.is_empty() {
            let tables = list(&tables, |table| format!("ONLY {}", table.local));
            self.here.query(&format!("ALTER PUBLICATION {name} ADD TABLE {tables}"), &[])?;
        }
        let subscribe = match self.has_extension {
            true => format!(
                "SELECT receiver.subscribe('{name}', {conninfo}, '{{{name}}}', create_slot => false, copy_data => false, start => false)"
            ),
            false => format!(
                "CREATE SUBSCRIPTION {name} CONNECTION {conninfo} PUBLICATION {name} WITH (create_slot = false, copy_data = false, enabled = false)"
            ),
        };
        let advise = |error: Error| {
            match error.code.as_str() {
            "42501" => error.hint("The role in the conninfo has to be a superuser there or, from version 16, a member of pg_create_subscription."),
            _ => error.hint("way_back is this database's conninfo, as the old server reaches it."),
        }
        };
        old.query(&subscribe, &[]).map_err(|error| advise(error).during("setting up the way back"))?;
        let has_tables = "SELECT EXISTS (SELECT FROM pg_subscription_rel JOIN pg_subscription s ON s.oid = srsubid WHERE subname = $1::name)";
        if self.has_extension || tables.is_empty() || old.one(has_tables, &[name])?.flag() {
            return Ok(());
        }
        Err(Error::setup(
            "way_back leads to another database than this one",
            "Give this database's conninfo, as the old server reaches it.",
        ))
    }

    /// Moves the slot past all that has been committed here.
    pub fn advance(&mut self) -> Result {
        let end = crate::background::to_end(catalog::current_position(&mut self.here))?;
        self.here.query("SELECT pg_replication_slot_advance($1::name, $2::pg_lsn)", &[&self.name, &end]).map(drop)
    }

    /// For the old server to run.
    pub fn start_statement(&self) -> String {
        match self.has_extension {
            true => format!("SELECT receiver.start('{}')", self.name),
            false => format!("ALTER SUBSCRIPTION {} ENABLE", self.name),
        }
    }
}

/// The statements that have enabled the tables' triggers and rules ALWAYS or REPLICA.
fn firing_for_replicas(subscription: &Subscription) -> Result<Vec<String>> {
    Ok(brought::withheld(subscription.id)?.into_iter().filter(|sql| sql.starts_with("ALTER TABLE ")).collect())
}

/// For the old server, once its writers have let go of their tables. What these triggers write here comes back as rows.
pub fn silencing_statements(subscription: &Subscription) -> Result<Vec<String>> {
    Ok(firing_for_replicas(subscription)?.iter().filter_map(|sql| dump::undo::silenced(sql)).collect())
}

/// Removes whatever there is of it, on both servers.
pub fn remove(subscription: &Subscription, old: &mut Connection) -> Result {
    let name = name(subscription);
    let is_built_in = "SELECT true FROM pg_subscription WHERE subname = $1::name AND subdbid = (SELECT oid FROM pg_database WHERE datname = current_database())";
    if old.one(is_built_in, &[&name])?.flag() {
        old.query(&format!("ALTER SUBSCRIPTION {name} DISABLE; ALTER SUBSCRIPTION {name} SET (slot_name = NONE); DROP SUBSCRIPTION {name}"), &[])?;
    }
    let is_here = "SELECT $1::name IN (SELECT pubname FROM pg_publication UNION ALL SELECT slot_name FROM pg_replication_slots WHERE database = current_database())";
    if !crate::pg::xact::with_fresh_snapshot(|| spi::one(is_here, &[&name]))?.flag() {
        return Ok(());
    }
    if has_extension(old)? {
        match old.query("SELECT receiver.unsubscribe($1, drop_slot => false)", &[&name]) {
            Err(error) if error.code != "42704" => return Err(error),
            _ => {}
        }
    }
    for sql in firing_for_replicas(subscription)? {
        if let Err(error) = old.query(&sql, &[]) {
            report::warning(&error.during(format!("running {sql} on the old server")));
        }
    }
    let mut here = Publisher::loopback()?.sql()?;
    act_unseen(&mut here)?;
    let drop_slot = "SELECT CASE WHEN active THEN pg_terminate_backend(active_pid) ELSE pg_drop_replication_slot(slot_name) IS NOT NULL END
        FROM pg_replication_slots WHERE slot_name = $1::name";
    process::poll(Some(Instant::now() + Duration::from_secs(10)), || match here.query(drop_slot, &[&name]) {
        Err(error) if ["55006", "42704"].contains(&error.code.as_str()) => Ok(None),
        found => Ok(found?.is_empty().then_some(())),
    })?;
    here.query(&format!("DROP PUBLICATION IF EXISTS {name}"), &[]).map(drop)
}

/// Waits until the old server has all that has been committed here. False on timeout.
pub fn drain(subscription: &Subscription, here: &mut Connection, deadline: Option<Instant>) -> Result<bool> {
    let end = crate::background::to_end(catalog::current_position(here))?;
    let gone = || {
        Error::setup(
            format!("subscription \"{}\" has no way back", subscription.name),
            "It is set up by receiver.switchover, with way_back.",
        )
    };
    let has_arrived =
        || Ok((catalog::slot(here, &name(subscription))?.ok_or_else(gone)?.confirmed >= end).then_some(()));
    process::poll(deadline, has_arrived).map(|arrived| arrived.is_some())
}

/// Moves the old server's sequences up to those here, since a built-in subscription does not.
pub fn return_sequences(old: &mut Connection) -> Result {
    let values = "SELECT coalesce(jsonb_object_agg(oid::regclass, value), '{}') FROM pg_class, pg_sequence_last_value(CASE relkind WHEN 'S' THEN oid END) value
        WHERE relkind = 'S' AND relpersistence <> 't' AND value IS NOT NULL AND relnamespace::regnamespace::text NOT IN ('receiver', '_pg_receiver_fence')";
    let set = "SELECT setval(seqrelid, value::bigint) FROM jsonb_each_text($1::jsonb) JOIN pg_sequence ON seqrelid = to_regclass(key)
        WHERE seqcycle OR coalesce(sign(seqincrement) * (value::numeric - pg_sequence_last_value(seqrelid)) > 0, true)";
    old.query(set, &[&spi::one(values, &[])?.text()]).map(drop)
}
