//! Has the old server follow this one after a switchover.
//!
//! A slot cannot be made in a transaction that has written, so this side is set up over a connection to itself. The slot
//! is made first, and moved past the stream's last rows while the publisher is fenced, so that none of them goes back.
use super::fence::act_unseen;
use super::publication;
use crate::catalog::subscription::{self, Subscription};
use crate::catalog::{owners, tables};
use crate::error::{Error, Kind, Result};
use crate::pg::libpq::Connection;
use crate::pg::text::literal;
use crate::pg::{process, report, role, spi, text, xact};
use crate::publisher::sequences::LOCKED_TOGETHER;
use crate::publisher::{Publisher, catalog, position};
use crate::settings;
use crate::sqlstate;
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
    // Any role could have made a function of that name.
    let sql = "SELECT has_function_privilege(objid, 'EXECUTE') FROM pg_extension e JOIN pg_depend ON (refclassid, refobjid, deptype) = (e.tableoid, e.oid, 'e')
        WHERE extname = 'pg_receiver' AND classid = 'pg_proc'::regclass AND objid = (SELECT to_regproc('receiver.subscribe'))
          AND EXISTS (SELECT FROM pg_settings WHERE name = 'pg_receiver.idle_time')";
    Ok(old.one(sql, &[])?.flag())
}

/// Refuses what is sure to fail, before anything is changed.
pub fn require_possible(conninfo: &str) -> Result {
    // The old server would apply, with the rights of the role in the conninfo, whatever that database sends.
    if !role::is_superuser(role::caller()) {
        return Err(Error::coded(
            Kind::Setup,
            sqlstate::INSUFFICIENT_PRIVILEGE,
            "only a superuser may give a way back",
        )
        .hint("It has the old server subscribe to whatever database way_back names."));
    }
    crate::pg::libpq::parse_conninfo(conninfo)?;
    if !spi::one("SELECT current_setting('wal_level') = 'logical'", &[])?.flag() {
        return Err(Error::setup(
            "a way back needs wal_level = logical on this server",
            "Run ALTER SYSTEM SET wal_level = logical here, and restart.",
        ));
    }
    if xact::has_written() {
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
        let name = name(subscription);
        let mut here = Publisher::loopback()?.until(deadline).sql()?;
        here.expects_long_commands = true;
        act_unseen(&mut here).and_then(|()| act_unseen(old))?;
        let patience = settings::timeout_until(deadline);
        here.query(&format!("SET lock_timeout = {patience}; CREATE PUBLICATION {name}"), &[])?;
        here.query("SELECT pg_create_logical_replication_slot($1::name, 'pgoutput')", &[&name])?;
        Ok(WayBack { name, conninfo: conninfo.into(), here, has_extension: has_extension(old)? })
    }

    /// Publishes the subscription's tables, and has the old server subscribe without starting.
    pub fn subscribe(&mut self, subscription: &Subscription, old: &mut Connection) -> Result {
        let name = &self.name;
        let mut tables = tables::all(subscription.id)?;
        tables.retain(|table| table.is_live() && table.local == table.remote && table.mapping.is_plain());
        let tables: Vec<String> = tables.iter().map(|table| table.local.to_string()).collect();
        publication::alter(&mut self.here, name, "ADD", &tables)?;
        let advise = |error: Error| {
            match error.code.as_str() {
            sqlstate::INSUFFICIENT_PRIVILEGE => error.hint("The role in the conninfo has to be a superuser there or, from version 16, a member of pg_create_subscription."),
            _ => error.hint("way_back is this database's conninfo, as the old server reaches it."),
        }
        };
        self.create_subscription(old).map_err(|error| advise(error).during("setting up the way back"))?;
        let has_tables = "SELECT EXISTS (SELECT FROM pg_subscription_rel JOIN pg_subscription s ON s.oid = srsubid WHERE subname = $1::name)";
        if self.has_extension || tables.is_empty() || old.one(has_tables, &[name])?.flag() {
            return Ok(());
        }
        Err(Error::setup(
            "way_back leads to another database than this one",
            "Give this database's conninfo, as the old server reaches it.",
        ))
    }

    fn create_subscription(&self, old: &mut Connection) -> Result {
        let name = &self.name;
        // The data of a COPY reaches no log, as a statement and its parameters may.
        old.query("CREATE TEMPORARY TABLE way_back (conninfo text)", &[])?;
        old.send("COPY pg_temp.way_back FROM STDIN", &[])?;
        old.await_copy()?;
        old.put_copy_data(&stream::copy::text_line([Some(&text::encode(&self.conninfo)[..])]));
        old.end_copy();
        old.rows()?;
        let is_superuser = old.one("SELECT current_setting('is_superuser')::boolean", &[])?.flag();
        let mut run = |sql: String| old.query(&sql, &[]).map(drop);
        if self.has_extension {
            run(with_conninfo(&format!(
                "SELECT receiver.subscribe('{name}', %L, '{{{name}}}', create_slot => false, copy_data => false, start => false)"
            )))
        } else if is_superuser {
            let create = format!(
                "CREATE SUBSCRIPTION {name} CONNECTION %L PUBLICATION {name} WITH (create_slot = false, copy_data = false, enabled = false)"
            );
            run(format!("SET LOCAL log_min_messages = panic; {}", with_conninfo(&create)))
        } else {
            // A warning would be logged with the statement around it, so the one that has the conninfo does not connect.
            // Only an enabled subscription looks its tables up, and meanwhile it has no slot to read.
            run(format!(
                "CREATE SUBSCRIPTION {name} CONNECTION 'password=none' PUBLICATION {name} WITH (connect = false, slot_name = 'pg_receiver_none')"
            ))?;
            run(with_conninfo(&format!("ALTER SUBSCRIPTION {name} CONNECTION %L")))?;
            run(format!("ALTER SUBSCRIPTION {name} ENABLE"))?;
            run(format!("ALTER SUBSCRIPTION {name} REFRESH PUBLICATION WITH (copy_data = false)"))?;
            run(format!("ALTER SUBSCRIPTION {name} DISABLE; ALTER SUBSCRIPTION {name} SET (slot_name = '{name}')"))
        }
    }

    /// Moves the slot past all that has been committed here.
    pub fn advance(&mut self) -> Result {
        let end = crate::background::to_end(position::after_visible_commits(&mut self.here))?;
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

/// Runs `statement` with the conninfo for its `%L`. An error is raised anew, since its context would quote the statement.
fn with_conninfo(statement: &str) -> String {
    format!(
        "DO $$ BEGIN EXECUTE format({}, (TABLE pg_temp.way_back));
         EXCEPTION WHEN OTHERS OR query_canceled THEN RAISE USING ERRCODE = SQLSTATE, MESSAGE = SQLERRM; END $$",
        literal(statement)
    )
}

/// The statements that have enabled the tables' triggers and rules ALWAYS or REPLICA.
fn firing_for_replicas(subscription: &Subscription) -> Result<Vec<String>> {
    Ok(owners::withheld(subscription.id)?.into_iter().filter(|sql| sql.starts_with("ALTER TABLE ")).collect())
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
    if !xact::with_fresh_snapshot(|| spi::one(is_here, &[&name]))?.flag() {
        return Ok(());
    }
    if has_extension(old)? {
        match old.query("SELECT receiver.unsubscribe($1, drop_slot => false)", &[&name]) {
            Err(error) if error.code != sqlstate::UNDEFINED_OBJECT => return Err(error),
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
        Err(error) if error.is_any(&[sqlstate::OBJECT_IN_USE, sqlstate::UNDEFINED_OBJECT]) => Ok(None),
        found => Ok(found?.is_empty().then_some(())),
    })?;
    here.query(&format!("DROP PUBLICATION IF EXISTS {name}"), &[]).map(drop)
}

/// Waits until the old server has all that has been committed here. False on timeout.
pub fn drain(subscription: &Subscription, here: &mut Connection, deadline: Option<Instant>) -> Result<bool> {
    let end = crate::background::to_end(position::after_visible_commits(here))?;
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
    let listed = "SELECT oid FROM pg_class
        WHERE relkind = 'S' AND relpersistence <> 't' AND relnamespace::regnamespace::text NOT IN ('receiver', '_pg_receiver_fence')";
    let values = "SELECT coalesce(jsonb_object_agg(oid::regclass, value), '{}') FROM unnest($1::oid[]) oid, pg_sequence_last_value(oid) value
        WHERE value IS NOT NULL";
    let set = "SELECT setval(seqrelid, value::bigint) FROM jsonb_each_text($1::jsonb) JOIN pg_sequence ON seqrelid = to_regclass(key)
        WHERE seqcycle OR coalesce(sign(seqincrement) * (value::numeric - pg_sequence_last_value(seqrelid)) > 0, true)";
    for some in spi::column::<u32>(listed, &[])?.chunks(LOCKED_TOGETHER) {
        let values = xact::without_keeping_locks(|| spi::one(values, &[&some.to_vec()]))?;
        old.query(set, &[&values.text()])?;
    }
    Ok(())
}
