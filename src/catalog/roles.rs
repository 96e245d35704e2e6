//! Which roles have been created here for a publisher's, and so follow them.
//!
//! Roles belong to the whole server, and one database's tables cannot tell the clone in the next. So each is marked with
//! its publisher's system identifier, in a setting for `template0`: that never takes effect, and goes with the role.
use crate::error::Result;
use crate::pg::spi;
use std::collections::HashSet;

/// The role has just been created here.
pub fn claim(subscription: i32, name: &str) -> Result {
    let sql =
        "SELECT format('ALTER ROLE %I IN DATABASE template0 SET pg_receiver.cloned_from = %L', $2, system_identifier)
        FROM receiver.progress, pg_database WHERE subscription = $1::integer AND datname = 'template0'";
    spi::column::<String>(sql, &[&subscription, &name])?.iter().try_for_each(|mark| spi::dynamic(mark, &[]).map(drop))
}

/// Those that any subscription of this server has created for the same publisher.
pub fn claimed(subscription: i32) -> Result<HashSet<String>> {
    let sql = "SELECT pg_get_userbyid(setrole) FROM receiver.progress, pg_db_role_setting JOIN pg_database d ON d.oid = setdatabase
        WHERE subscription = $1::integer AND datname = 'template0' AND 'pg_receiver.cloned_from=' || system_identifier = ANY (setconfig)";
    Ok(spi::column(sql, &[&subscription])?.into_iter().collect())
}
