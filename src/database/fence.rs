//! Keeps writers out of a database.
//!
//! A statement trigger on each table takes a shared advisory lock, and then reads a flag. The triggers are put up
//! beforehand, a table at a time. Taking the lock exclusively waits for the writers under way and holds back the next,
//! and if our session ends, for whatever reason, they go on with no error. Only the switchover's commit sets the flag,
//! which makes them fail. It is a sequence, so that a writer sees it whatever its snapshot.
//!
//! `receiver.fence` has a row once a switchover has committed. The worker removes any fence of its own that has none.
use super::way_back;
use crate::catalog::subscription::Subscription;
use crate::error::{Error, Kind, Result};
use crate::pg::libpq::Connection;
use crate::pg::text::literal;
use crate::pg::{process, report, spi};
use crate::publisher::Publisher;
use crate::publisher::catalog::PUBLISHED;
use crate::sqlstate;
use std::time::{Duration, Instant};
use stream::Lsn;

/// The advisory locks of writers, and of the one session that may change the fence.
const WRITING: &str = "1885827698, 1";
const CHANGING: &str = "1885827698, 2";

/// The waits for a lock, in milliseconds. Writers queue meanwhile, so they are short. Autovacuum gives way after a second.
const WAITS: [u64; 5] = [100, 200, 400, 800, 1500];

const FENCED: &str = "SELECT tgrelid FROM pg_trigger WHERE tgname = '_pg_receiver_fence'";

/// A session that alone may change the fence of its database.
pub struct Fence {
    pub connection: Connection,
    /// The slot of the subscription whose fence it is.
    label: String,
}

pub fn is_recorded(subscription: &Subscription) -> Result<bool> {
    Ok(spi::one("SELECT is_raised FROM receiver.fence WHERE subscription = $1::integer", &[&subscription.id])?.flag())
}

pub fn record(subscription: &Subscription, lsn: Lsn, has_way_back: bool) -> Result {
    let sql = "INSERT INTO receiver.fence VALUES ($1::integer, $2::pg_lsn, true, $3::boolean)";
    spi::execute(sql, &[&subscription.id, &lsn, &has_way_back])
}

/// One with a way back stays on record, since its slot has what came back.
pub fn record_lifted(subscription: &Subscription) -> Result {
    spi::execute(
        "DELETE FROM receiver.fence WHERE subscription = $1::integer AND NOT has_way_back",
        &[&subscription.id],
    )?;
    spi::execute("UPDATE receiver.fence SET is_raised = false WHERE subscription = $1::integer", &[&subscription.id])
}

pub fn has_had_way_back(subscription: &Subscription) -> Result<bool> {
    Ok(spi::one("SELECT has_way_back FROM receiver.fence WHERE subscription = $1::integer", &[&subscription.id])?
        .flag())
}

/// Removes what a switchover has left that did not commit.
pub fn remove_stray(subscription: &Subscription) -> Result {
    let Some(mut fence) = Fence::claim(&Publisher::of(subscription)?, subscription, Some(Instant::now()))? else {
        return Ok(());
    };
    // A switchover that has lost its connection may still be committing.
    spi::execute("LOCK receiver.fence IN SHARE MODE", &[])?;
    if !is_recorded(subscription)? && fence.holder()?.as_ref() == Some(&fence.label) {
        report::log(format!(
            "subscription \"{}\" removes the fence of a switchover that has not committed",
            subscription.name
        ));
        fence.lower()?;
        way_back::remove(subscription, &mut fence.connection)?;
        fence.remove()?;
    }
    Ok(())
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

impl Fence {
    /// `None` if another session has it until `deadline`.
    pub fn claim(server: &Publisher, subscription: &Subscription, deadline: Option<Instant>) -> Result<Option<Fence>> {
        let mut connection = server.sql_that_waits()?;
        act_unseen(&mut connection)?;
        let claim = format!("SELECT pg_try_advisory_lock({CHANGING})");
        let is_claimed = process::poll(deadline, || Ok(connection.one(&claim, &[])?.flag().then_some(())))?;
        Ok(is_claimed.map(|()| Fence { connection, label: subscription.slot_name.clone() }))
    }

    /// The label of the fence that is there.
    fn holder(&mut self) -> Result<Option<String>> {
        self.connection
            .one("SELECT obj_description(to_regnamespace('_pg_receiver_fence'), 'pg_namespace')", &[])?
            .value()
    }

    pub fn require_free(&mut self) -> Result {
        match self.holder()?.filter(|holder| *holder != self.label) {
            Some(holder) => Err(Error::setup(
                format!("the database has the fence of another subscription, whose slot is {holder}"),
                "If no other server has taken its place, run DROP SCHEMA _pg_receiver_fence CASCADE there.",
            )),
            None => Ok(()),
        }
    }

    /// Makes the schema, which marks all else that a switchover leaves.
    pub fn begin(&mut self) -> Result {
        let script = include_str!("../../sql/publisher/fence.sql")
            .replace("@writing@", WRITING)
            .replace("@label@", &literal(&self.label));
        self.connection.query(&script, &[]).map_err(|error| match error.code.as_str() {
            sqlstate::INSUFFICIENT_PRIVILEGE if error.hint.is_none() => {
                error.hint("The role in the conninfo needs CREATE on the database.")
            }
            _ => error,
        })?;
        self.lower()
    }

    /// Puts a trigger on each table of `publications`, and on all else that it can if there are none. False on timeout.
    pub fn put_up(&mut self, publications: &Vec<String>, is_whole: bool, deadline: Option<Instant>) -> Result<bool> {
        let lacking = format!(
            "{PUBLISHED}, family AS (SELECT oid FROM reached UNION SELECT a.relid FROM published, pg_partition_ancestors(oid) a)
             SELECT array_agg(c.oid) FROM pg_class c
             WHERE c.oid >= 16384 AND relkind IN ('r', 'p') AND relpersistence <> 't' AND relnamespace IS DISTINCT FROM to_regnamespace('receiver')
               AND c.oid NOT IN ({FENCED} AND tgfoid = '_pg_receiver_fence.before_write'::regproc) AND (c.oid IN (TABLE family) OR ($2::boolean OR relpersistence = 'u') AND has_table_privilege(c.oid, 'TRIGGER'))"
        );
        let create = "CREATE TRIGGER _pg_receiver_fence BEFORE INSERT OR UPDATE OR DELETE OR TRUNCATE ON %s EXECUTE FUNCTION _pg_receiver_fence.before_write()";
        for wait in WAITS.into_iter().chain(WAITS.into_iter().cycle()) {
            let Some(tables) = self.connection.one(&lacking, &[publications, &is_whole])?.value::<Option<String>>()?
            else {
                break;
            };
            if deadline.is_some_and(|deadline| Instant::now() >= deadline) {
                return Ok(false);
            }
            self.for_each_table(&format!("SELECT unnest({}::oid[])", literal(&tables)), create, wait).map_err(
                |error| match error.code.as_str() {
                    sqlstate::INSUFFICIENT_PRIVILEGE => error.hint(
                        "The role in the conninfo has to own each published table, or have the TRIGGER right on it.",
                    ),
                    _ => error,
                },
            )?;
        }
        Ok(true)
    }

    /// Each in a transaction of its own. A table that is busy or gone is passed over, and soon all the rest are.
    fn for_each_table(&mut self, tables: &str, statement: &str, wait: u64) -> Result {
        let block = format!(
            "DO $$ DECLARE t oid; busy integer := 0; BEGIN FOREACH t IN ARRAY ARRAY({tables}) LOOP
                 PERFORM set_config('lock_timeout', '{wait}', true), set_config('synchronous_commit', 'off', true);
                 BEGIN EXECUTE format('{statement}', t::regclass);
                 EXCEPTION WHEN lock_not_available OR deadlock_detected THEN busy := busy + 1;
                           WHEN undefined_table OR syntax_error THEN NULL;
                 END;
                 COMMIT;
                 EXIT WHEN busy = 3;
             END LOOP; END $$"
        );
        self.connection.query(&block, &[]).map(drop)
    }

    /// Waits for the writers under way, and holds back the next. Returns those that are in the way at `deadline`.
    pub fn hold(&mut self, deadline: Option<Instant>) -> Result<Option<String>> {
        let left = || {
            deadline.map_or(Duration::from_secs(3600), |deadline| deadline.saturating_duration_since(Instant::now()))
        };
        for wait in WAITS.into_iter().cycle().take_while(|_| !left().is_zero()) {
            // If this server vanishes, the writers go on at the timeout all the same.
            let idle = (left() + Duration::from_secs(1)).as_millis().min(i32::MAX as u128);
            let hold = format!(
                "SET idle_session_timeout = {idle}; SET LOCAL lock_timeout = {wait}; SELECT pg_advisory_lock({WRITING})"
            );
            match self.connection.query(&hold, &[]) {
                Err(error) if error.is_any(&[sqlstate::LOCK_NOT_AVAILABLE, sqlstate::DEADLOCK_DETECTED]) => {
                    process::nap(Duration::from_millis(wait).min(left()))
                }
                held => return held.map(|_| None),
            }
        }
        let writers = format!(
            "SELECT coalesce(string_agg(DISTINCT coalesce('process ' || pid, 'a prepared transaction'), ', '), 'none by now') FROM pg_locks
             WHERE locktype = 'advisory' AND granted AND (classid, objid) = ({WRITING}) AND database = (SELECT oid FROM pg_database WHERE datname = current_database())"
        );
        self.connection.one(&writers, &[])?.value()
    }

    /// Lets the writers that are held back go on.
    pub fn release(&mut self) -> Result {
        self.connection.query(&format!("SELECT pg_advisory_unlock({WRITING})"), &[]).map(drop)
    }

    /// Sets the flag, together with `also`, and lets the writers that wait meet it.
    pub fn raise(&mut self, also: &str) -> Result {
        let sql = format!(
            "BEGIN; {also}; SELECT setval('_pg_receiver_fence.raised', 1); COMMIT; SELECT pg_advisory_unlock({WRITING})"
        );
        self.connection.query(&sql, &[]).map(drop)
    }

    /// Lets writers pass, at once.
    pub fn lower(&mut self) -> Result {
        self.connection.query("SELECT setval(to_regclass('_pg_receiver_fence.raised'), 0)", &[]).map(drop)
    }

    /// Takes a fence that is lowered away. A table that is busy keeps its trigger, which then does nothing.
    pub fn remove(&mut self) -> Result {
        let owned = format!("{FENCED} AND pg_has_role((SELECT relowner FROM pg_class WHERE oid = tgrelid), 'USAGE')");
        for wait in WAITS {
            self.for_each_table(&owned, "DROP TRIGGER _pg_receiver_fence ON %s", wait)?;
            match self.connection.query(
                &format!("SET LOCAL lock_timeout = {wait}; DROP SCHEMA IF EXISTS _pg_receiver_fence CASCADE"),
                &[],
            ) {
                Err(error) if error.is_any(&[sqlstate::LOCK_NOT_AVAILABLE, sqlstate::DEADLOCK_DETECTED]) => {}
                dropped => return dropped.map(drop),
            }
        }
        let warning =
            Error::new(Kind::Setup, "the fence is lifted, but some of its triggers are on tables that are busy");
        report::warning(
            &warning
                .hint("They let every write pass. To remove them, run DROP SCHEMA _pg_receiver_fence CASCADE there."),
        );
        Ok(())
    }

    /// For a fence that may be another subscription's, or not there.
    pub fn lift(&mut self) -> Result {
        if self.holder()?.as_ref() == Some(&self.label) { self.lower().and_then(|()| self.remove()) } else { Ok(()) }
    }
}
