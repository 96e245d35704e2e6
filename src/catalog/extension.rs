//! Which version of the extension's tables this database has.
use crate::error::{Error, Result};
use crate::pg::{shared, spi};
use crate::row::{record, records};

const LIBRARY: &str = env!("CARGO_PKG_VERSION");

/// `None` if it is not installed.
pub fn version() -> Result<Option<String>> {
    Ok(spi::one("SELECT extversion FROM pg_extension WHERE extname = 'pg_receiver'", &[])?.get().map(str::to_owned))
}

pub fn is_installed() -> Result<bool> {
    Ok(version()?.is_some())
}

/// Why the tables may not be touched, if they are of another version than this library.
pub fn mismatch() -> Result<Option<Error>> {
    Ok(version()?.filter(|installed| installed != LIBRARY).map(|installed| {
        Error::setup(
            format!("the extension is version {installed} in this database, but the library is {LIBRARY}"),
            format!(
                "Run ALTER EXTENSION pg_receiver UPDATE in database \"{}\". Subscriptions then go on, and nothing is lost.",
                shared::database_name()
            ),
        )
    }))
}

record! {
    /// What every version's tables can tell of a subscription.
    pub struct Listed { pub id: i32, pub name: String, pub slot_name: String, pub started: bool }
}

pub fn subscriptions() -> Result<Vec<Listed>> {
    if !is_installed()? {
        return Ok(Vec::new());
    }
    let sql = "SELECT id, name, slot_name, EXISTS (SELECT FROM receiver.started WHERE subscription = s.id AND database = $1::oid)
        FROM receiver.subscription s ORDER BY id";
    records(spi::query(sql, &[&shared::database()])?)
}
