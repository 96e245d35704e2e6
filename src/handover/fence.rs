//! Keeps writers out of a database, or out of some of its tables.
//!
//! A statement trigger on each table takes a shared advisory lock, and then reads a flag. The triggers are put up
//! beforehand, a table at a time. Taking the lock exclusively waits for the writers under way and holds back the next,
//! and if our session ends, for whatever reason, they go on with no error. Only the caller's commit sets the flag,
//! which makes them fail. It is a sequence, so that a writer sees it whatever its snapshot.
//!
//! [`super::closing`] has what no trigger can stop.
use super::closing::{self, Alteration};
use super::late;
use crate::catalog::moves::Move;
use crate::catalog::origins;
use crate::error::{Error, Kind, Result};
use crate::failpoint;
use crate::pg::libpq::Connection;
use crate::pg::text::literal;
use crate::pg::{process, report, spi};
use crate::publisher::catalog::PUBLISHED;
use crate::publisher::{Publisher, act_unseen};
use crate::row::{record, records};
use crate::sqlstate;
use dump::FENCE;
use std::time::{Duration, Instant};

/// The advisory locks of writers, and of the one session that may change the fence.
const WRITING: &str = "1885827698, 1";
const CHANGING: &str = "1885827698, 2";

/// The waits for a lock, in milliseconds. Writers queue meanwhile, so they are short. Autovacuum gives way after a second.
const WAITS: [u64; 5] = [100, 200, 400, 800, 1500];

/// A statement that is held back may have locked what the pause has to read, and no server sees that cycle.
pub const LOCK_WAIT: Duration = Duration::from_millis(200);

/// A session that alone may change the fences of its database.
pub struct Fence {
    pub connection: Connection,
    label: String,
    /// Of the fence that is being put up. The triggers have that name too.
    schema: String,
    deadline: Option<Instant>,
    /// The other sessions there that belong to this call.
    pub spared: Vec<i32>,
}

/// As the list of statements that undo a fence's alterations: all are undone.
const SESSIONS_LEFT: &str = "[]";

record! { struct Found { schema: String, label: String, is_trusted: bool, is_raised: bool, undo: Option<String> } }

/// Whether this database has that of a `switch_back`, or of a later move.
pub fn is_here() -> Result<bool> {
    Ok(!spi::latest("SELECT FROM pg_namespace WHERE nspname = '_pg_receiver_fence'", &[])?.is_empty())
}

fn how_to_lift(schema: &str) -> String {
    format!("run BEGIN READ WRITE; SELECT {schema}.lift(); COMMIT; there")
}

impl Fence {
    /// The move is locked, so any other session of it is left over, as from a host that has lost its power.
    pub fn claim(server: &Publisher, moving: &Move, deadline: Option<Instant>) -> Result<Fence> {
        let name = format!("pg_receiver move {:08x}", origins::slot_number(&moving.label));
        let mut connection = server.clone().named(&name).sql_that_waits()?;
        act_unseen(&mut connection)?;
        let claim = format!(
            "SET TimeZone = 'UTC'; SELECT CASE WHEN pg_try_advisory_lock({CHANGING}) THEN true ELSE (
                 SELECT false FROM pg_stat_activity WHERE application_name = '{name}' AND usename = current_user AND datname = current_database()
                 HAVING count(CASE WHEN pid <> pg_backend_pid() THEN pg_terminate_backend(pid) END) > 0) END"
        );
        let patience = deadline.or(Some(Instant::now() + crate::settings::timeout()));
        process::poll(patience, || Ok(connection.one(&claim, &[])?.flag().then_some(())))?
            .ok_or_else(|| Error::setup("another switchover of that database is under way", "Wait for it to end."))?;
        Ok(Fence { connection, label: moving.label.clone(), schema: FENCE.into(), deadline, spared: Vec::new() })
    }

    fn all(&mut self) -> Result<Vec<Found>> {
        let sql = "SELECT nspname, obj_description(n.oid, 'pg_namespace'), is_trusted,
                CASE WHEN is_trusted AND has_table_privilege(c.oid, 'SELECT') THEN pg_sequence_last_value(c.oid) = 1 ELSE true END,
                obj_description(c.oid, 'pg_class')
            FROM pg_namespace n JOIN pg_class c ON (relname, relnamespace) = ('raised', n.oid), pg_has_role(nspowner, current_user, 'MEMBER') is_trusted
            WHERE starts_with(nspname, '_pg_receiver_fence')";
        records(self.connection.query(sql, &[])?)
    }

    /// Version 0.2.0 labelled a fence with its slot alone. One that is not raised is nobody's loss.
    fn is_ours(&self, found: &Found) -> bool {
        found.label == self.label || !found.is_raised && self.label.split(' ').next() == Some(&found.label)
    }

    fn find(&mut self) -> Result<Option<Found>> {
        match self.all()?.into_iter().find(|found| self.is_ours(found)) {
            Some(Found { is_trusted: false, schema, .. }) => Err(Error::setup(
                format!("schema {schema} belongs to another role than the conninfo's"),
                format!("Give the conninfo that role, or {}.", how_to_lift(&schema)),
            )),
            found => Ok(found),
        }
    }

    pub fn is_raised(&mut self) -> Result<bool> {
        Ok(self.find()?.is_some_and(|found| found.is_raised))
    }

    /// Makes the schema of a whole database's fence, which marks all else that a switchover leaves.
    pub fn begin(&mut self) -> Result {
        if let Some(other) = self.all()?.into_iter().find(|found| found.schema == FENCE && !self.is_ours(found)) {
            return Err(Error::setup(
                format!(
                    "the database has the fence of another subscription, whose slot is {}",
                    other.label.split(' ').next().unwrap_or_default()
                ),
                format!("If no other server has taken its place, {}.", how_to_lift(FENCE)),
            ));
        }
        self.install("database", include_str!("../../sql/publisher/fence_ddl.sql"))
    }

    /// Each cutover has a schema of its own, since other tables may go elsewhere.
    pub fn begin_for_tables(&mut self) -> Result {
        self.schema = format!("{FENCE}_{:08x}", origins::slot_number(&self.label));
        self.install("table", "")
    }

    fn install(&mut self, what: &str, more: &str) -> Result {
        let script = include_str!("../../sql/publisher/fence.sql")
            .replace("@schema@", &self.schema)
            .replace("@what@", what)
            .replace("@writing@", WRITING)
            .replace("@label@", &literal(&self.label));
        self.connection.query(&(script + more), &[]).map(drop).map_err(|error| match error.code.as_str() {
            sqlstate::INSUFFICIENT_PRIVILEGE if error.hint.is_none() => {
                error.hint("The role in the conninfo needs CREATE on the database.")
            }
            _ => error,
        })
    }

    /// Puts a trigger on each table of `publications`. A whole database's also goes on all else that it can.
    pub fn put_up(&mut self, publications: &Vec<String>, is_whole: bool) -> Result {
        let schema = self.schema.clone();
        let lacking = format!(
            "{PUBLISHED}, family AS (SELECT oid FROM reached UNION SELECT a.relid FROM published, pg_partition_ancestors(oid) a)
             SELECT array_agg(c.oid) FROM pg_class c
             WHERE c.oid >= 16384 AND relkind IN ('r', 'p') AND relpersistence <> 't' AND relnamespace IS DISTINCT FROM to_regnamespace('receiver')
               AND NOT EXISTS (SELECT FROM pg_trigger WHERE (tgrelid, tgname) = (c.oid, '{schema}') AND tgfoid = '{schema}.before_write'::regproc
                               AND (tgenabled = 'A' OR NOT pg_has_role(relowner, 'USAGE')))
               AND ((SELECT coalesce(jsonb_object_agg(oid, 0), '{{}}') FROM family) ? c.oid::text OR ($2::boolean OR relpersistence = 'u' AND '{schema}' = '{FENCE}') AND has_table_privilege(c.oid, 'TRIGGER'))"
        );
        let create = format!(
            "format('CREATE OR REPLACE TRIGGER {schema} BEFORE INSERT OR UPDATE OR DELETE OR TRUNCATE ON %1$s EXECUTE FUNCTION {schema}.before_write();'
                    || (SELECT CASE WHEN pg_has_role(max(relowner), 'USAGE') THEN 'ALTER TABLE ONLY %1$s ENABLE ALWAYS TRIGGER {schema}' ELSE '' END
                        FROM pg_class WHERE oid = t), t::regclass)"
        );
        for wait in WAITS.into_iter().cycle() {
            let Some(tables) = self.connection.one(&lacking, &[publications, &is_whole])?.value::<Option<String>>()?
            else {
                break;
            };
            if self.is_late() {
                let prepared = self.prepared()?.map(|gids| format!("; prepared there: {gids}")).unwrap_or_default();
                return Err(late(format!("a transaction keeps a table locked{prepared}")));
            }
            self.for_each_table(&format!("SELECT unnest({}::oid[])", literal(&tables)), &create, wait).map_err(
                |error| match error.code.as_str() {
                    sqlstate::INSUFFICIENT_PRIVILEGE => error.hint(
                        "The role in the conninfo has to own each published table, or have the TRIGGER right on it.",
                    ),
                    _ => error,
                },
            )?;
        }
        Ok(())
    }

    fn is_late(&self) -> bool {
        self.deadline.is_some_and(|deadline| Instant::now() >= deadline)
    }

    fn prepared(&mut self) -> Result<Option<String>> {
        let sql = "SELECT string_agg(quote_literal(gid), ', ' ORDER BY prepared) FROM pg_prepared_xacts WHERE database = current_database()";
        self.connection.one(sql, &[])?.value()
    }

    /// One that has touched no table could still be committed behind the fence.
    pub fn require_none_prepared(&mut self) -> Result {
        let Some(gids) = self.prepared()? else { return Ok(()) };
        Err(Error::setup(
            format!("transactions are still prepared: {gids}"),
            "Commit them or roll them back, and try again.",
        ))
    }

    /// `statement` is an expression of the table `t`. Each has a transaction of its own. A table that is busy or gone is passed over, and soon all the rest are.
    fn for_each_table(&mut self, tables: &str, statement: &str, wait: u64) -> Result {
        let block = format!(
            "DO $$ DECLARE t oid; busy integer := 0; BEGIN FOREACH t IN ARRAY ARRAY({tables}) LOOP
                 PERFORM set_config('lock_timeout', '{wait}', true), set_config('synchronous_commit', 'off', true);
                 BEGIN EXECUTE {statement};
                 EXCEPTION WHEN lock_not_available OR deadlock_detected THEN busy := busy + 1;
                           WHEN undefined_table OR syntax_error THEN NULL;
                 END;
                 COMMIT;
                 EXIT WHEN busy = 3;
             END LOOP; END $$"
        );
        self.connection.query(&block, &[]).map(drop)
    }

    pub fn alterations(&mut self) -> Result<Vec<Alteration>> {
        closing::alterations(&mut self.connection, &self.schema)
    }

    /// Stops what would go on writing beside the hold, or keep us from logging in meanwhile.
    pub fn quiet(&mut self, alterations: &[Alteration]) -> Result {
        closing::quiet(&mut self.connection, &self.schema, alterations, self.deadline)
    }

    /// Waits for the writers under way, and holds back the next.
    pub fn hold(&mut self) -> Result {
        let deadline = self.deadline;
        let left = || {
            deadline.map_or(Duration::from_secs(3600), |deadline| deadline.saturating_duration_since(Instant::now()))
        };
        for wait in WAITS.into_iter().cycle().take_while(|_| !left().is_zero()) {
            // If this server vanishes, the writers go on at the timeout all the same.
            let idle = (left() + Duration::from_secs(1)).as_millis().min(i32::MAX as u128);
            let hold = format!(
                "SET idle_session_timeout = {idle}; SET LOCAL lock_timeout = {wait}; SELECT pg_advisory_lock({WRITING}); SET lock_timeout = {}",
                LOCK_WAIT.as_millis()
            );
            match self.connection.query(&hold, &[]) {
                Err(error) if error.is_any(&[sqlstate::LOCK_NOT_AVAILABLE, sqlstate::DEADLOCK_DETECTED]) => {
                    process::nap(Duration::from_millis(wait).min(left()))
                }
                held => return held.map(drop),
            }
        }
        let writers = format!(
            "SELECT coalesce(string_agg(DISTINCT coalesce('process ' || pid, 'a prepared transaction'), ', '), 'none by now') FROM pg_locks
             WHERE locktype = 'advisory' AND granted AND (classid, objid) = ({WRITING}) AND database = (SELECT oid FROM pg_database WHERE datname = current_database())"
        );
        Err(late(format!("transactions have not ended: {}", self.connection.one(&writers, &[])?.text())))
    }

    /// For work in the pause that has failed with `error`. If it has not got a lock, the writers are let through once.
    pub fn hold_again(&mut self, error: Error) -> Result {
        if error.code != sqlstate::LOCK_NOT_AVAILABLE {
            return Err(error);
        }
        self.connection.query(&format!("ROLLBACK; SELECT pg_advisory_unlock({WRITING})"), &[])?;
        if self.deadline.is_some_and(|deadline| Instant::now() + 4 * LOCK_WAIT >= deadline) {
            return Err(late("REFRESH, TRUNCATE or ALTER keeps locking a relation"));
        }
        process::nap(3 * LOCK_WAIT);
        self.hold()
    }

    /// Sets the flag, and lets the writers that wait meet it. A whole database's then ends the sessions.
    /// True if no other is left.
    pub fn raise(&mut self, alterations: &[Alteration]) -> Result<bool> {
        let sql = format!(
            "SET lock_timeout = {}; BEGIN; {}; SELECT setval('{}.raised', 1); COMMIT; SELECT pg_advisory_unlock({WRITING})",
            crate::settings::timeout_until(self.deadline),
            closing::script(&self.schema, alterations, false)?,
            self.schema
        );
        self.connection.query(&sql, &[])?;
        if self.schema != FENCE {
            return Ok(false);
        }
        let is_alone = closing::end_sessions(&mut self.connection, &self.spared, self.deadline)?;
        self.require_none_prepared().map(|()| is_alone)
    }

    /// Lets writers pass, at once.
    pub fn lower(&mut self) -> Result {
        let Some(Found { schema, is_raised, undo, .. }) = self.find()? else { return Ok(()) };
        // Sessions that began behind the fence would stay read-only. The mark lasts until they have been ended, by this
        // call or a later one.
        let has_read_only_sessions =
            undo.as_ref().is_some_and(|undo| undo == SESSIONS_LEFT || undo.contains(" default_transaction_read_only"));
        let comment = |text: &str| format!("COMMENT ON SEQUENCE {schema}.raised IS {text};");
        if is_raised || undo.is_some() {
            let undo = if undo.is_some() { format!("SELECT {schema}.undo();") } else { String::new() };
            let mark = if has_read_only_sessions { comment(&literal(SESSIONS_LEFT)) } else { String::new() };
            self.connection.query(&format!("{undo} {mark} SELECT setval('{schema}.raised', 0)"), &[])?;
        }
        if has_read_only_sessions {
            failpoint::reach("before_read_only_sessions_end")?;
            closing::end_sessions(&mut self.connection, &self.spared, self.deadline)?;
            self.connection.query(&comment("NULL"), &[])?;
        }
        Ok(())
    }

    /// Takes a fence that is lowered away. A table that is busy keeps its trigger, which then does nothing.
    pub fn remove(&mut self) -> Result {
        let Some(Found { schema, .. }) = self.find()? else { return Ok(()) };
        let owned = format!(
            "SELECT tgrelid FROM pg_trigger WHERE tgname = '{schema}' AND pg_has_role((SELECT relowner FROM pg_class WHERE oid = tgrelid), 'USAGE')"
        );
        for wait in WAITS {
            self.for_each_table(&owned, &format!("'DROP TRIGGER {schema} ON ' || t::regclass"), wait)?;
            match self.connection.query(&format!("SET LOCAL lock_timeout = {wait}; DROP SCHEMA {schema} CASCADE"), &[])
            {
                Err(error) if error.is_any(&[sqlstate::LOCK_NOT_AVAILABLE, sqlstate::DEADLOCK_DETECTED]) => {}
                dropped => return dropped.map(drop),
            }
        }
        let warning =
            Error::new(Kind::Setup, "the fence is lifted, but some of its triggers are on tables that are busy");
        report::warning(
            &warning
                .hint(format!("They let every write pass. To remove them, run DROP SCHEMA {schema} CASCADE there.")),
        );
        Ok(())
    }
}
