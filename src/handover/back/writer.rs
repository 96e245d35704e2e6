//! A session that changes the old server's objects and rows, and runs no owner's code as a superuser.
//!
//! `SET ROLE` is no guard, since that code can undo it. So a superuser's statements run in a temporary `SECURITY DEFINER`
//! function of the owner's, and whatever they may have left in the session is removed before it goes on.
use crate::error::{Error, Result};
use crate::pg::libpq::Connection;
use crate::pg::text::{literal, quoted};
use crate::publisher::{Publisher, act_unseen, catalog};
use crate::row::{Param, record};

/// A condition on the table `c`: its triggers or foreign keys would act on rows that this session writes.
pub const WOULD_FIRE: &str = "current_setting('session_replication_role') <> 'replica'
    AND EXISTS (SELECT FROM pg_trigger WHERE tgrelid = c.oid AND tgenabled = 'O' AND NOT starts_with(tgname, '_pg_receiver_fence'))";
pub const NO_REPLICA_ROLE: &str = "it has triggers or foreign keys, and the role may not set session_replication_role";

pub struct Writer {
    pub connection: Connection,
    is_superuser: bool,
}

impl Writer {
    pub fn open(old: &Publisher) -> Result<Writer> {
        let mut connection = old.sql_that_waits()?;
        act_unseen(&mut connection)?;
        let sql = "SET TimeZone = 'UTC'; SET check_function_bodies = off; SET lock_timeout = '5s'; SELECT current_setting('is_superuser')::boolean";
        Ok(Writer { is_superuser: connection.one(sql, &[])?.flag(), connection })
    }

    /// Commits if `work` succeeds.
    pub fn transaction(&mut self, work: impl FnOnce(&mut Writer) -> Result) -> Result {
        self.connection.query("BEGIN", &[])?;
        let outcome = work(self);
        let ended = self.connection.query(if outcome.is_ok() { "COMMIT" } else { "ROLLBACK" }, &[]);
        outcome.and(ended.map(drop))
    }

    /// For statements for which the server runs nobody's code.
    pub fn run(&mut self, statements: &[String]) -> Result {
        self.connection.query(&statements.join(";\n"), &[]).map(drop)
    }

    /// Inside a transaction. The owner's code may name what is in `schema` without it.
    pub fn run_as(&mut self, owner: &str, schema: &str, statements: &[String]) -> Result {
        let owner = quoted(owner);
        let path = catalog::planning_path(&if schema.is_empty() { String::new() } else { quoted(schema) });
        if !self.is_superuser {
            let statements = statements.join(";\n");
            return self.run(&[format!(
                "SELECT set_config('search_path', {path}, true); SET LOCAL ROLE {owner}; {statements}; RESET ROLE; SET LOCAL search_path = ''"
            )]);
        }
        let statements = literal(&statements.to_vec().to_text().unwrap_or_default());
        self.run(&[format!(
            "CREATE FUNCTION pg_temp.run(path text, statements text[]) RETURNS void LANGUAGE plpgsql SECURITY DEFINER AS $$
             DECLARE statement text;
             BEGIN
                 PERFORM pg_catalog.set_config('search_path', path, true);
                 FOREACH statement IN ARRAY statements LOOP EXECUTE statement; END LOOP;
                 SET CONSTRAINTS ALL IMMEDIATE;
             END $$;
             ALTER FUNCTION pg_temp.run OWNER TO {owner}; SELECT pg_temp.run({path}, {statements});
             CLOSE ALL; RESET ALL; DISCARD TEMP;
             SET session_replication_role = replica; SET TimeZone = 'UTC'; SET check_function_bodies = off; SET lock_timeout = '5s'"
        )])
    }

    /// The owner of a table or a materialized view whose rows may be written.
    pub fn owner_of(&mut self, relation: u32) -> Result<String> {
        let sql = format!("SELECT pg_get_userbyid(relowner), {WOULD_FIRE} FROM pg_class c WHERE oid = $1::oid");
        record! { struct Found { owner: String, would_fire: bool } }
        let found: Found = self.connection.one(&sql, &[&relation])?.read()?;
        if found.would_fire {
            Err(Error::setup(NO_REPLICA_ROLE, "Grant it SET on that parameter."))
        } else {
            Ok(found.owner)
        }
    }
}
