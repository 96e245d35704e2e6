//! Makes sure that a new slot decodes with the catalog as it is.
//!
//! PostgreSQL builds a new slot's view of the catalog again whenever it is read, and overlooks DDL that ran while the
//! slot was waiting for older transactions. Rows then lack a new column, or cannot be decoded. It does not build the view
//! where an older slot has saved one. So a slot that may be affected becomes that older slot, for a second one.
use super::replication::Snapshot;
use crate::error::Result;
use crate::pg::libpq::Connection;
use crate::pg::text::literal;

/// The catalogs that decoding and the output functions read. Temporary tables are left out: some applications make them
/// all the time.
const DECODED_WITH: [&str; 14] = [
    "pg_class r WHERE relpersistence = 'p'",
    "pg_attribute r JOIN pg_class c ON c.oid = attrelid WHERE relpersistence = 'p'",
    "pg_index r JOIN pg_class c ON c.oid = indrelid WHERE relpersistence = 'p'",
    "pg_type r WHERE typrelid = 0 AND typelem = 0",
    "pg_enum r",
    "pg_namespace r WHERE nspname !~ '^pg_'",
    "pg_publication r",
    "pg_publication_rel r",
    "pg_replication_origin r",
    "pg_proc r",
    "pg_operator r",
    "pg_collation r",
    "pg_ts_config r",
    "pg_ts_dict r",
];

/// Only a superuser may read `pg_authid`, and its view has no `xmin`.
const ROLES: &str = "(SELECT sum(hashtext((oid, rolname)::text)) FROM pg_roles)";

/// Changes with each row that is written to or removed from those catalogs.
#[derive(PartialEq)]
pub struct CatalogMark(String);

impl CatalogMark {
    pub fn read(session: &mut Connection) -> Result<CatalogMark> {
        let schemas = (session.server_major() >= 15).then_some("pg_publication_namespace r");
        let sum = |rows: &str| format!("(SELECT (count(*), sum(r.xmin::text::bigint)) FROM {rows})");
        let sums = crate::row::list(DECODED_WITH.into_iter().chain(schemas), sum);
        Ok(CatalogMark(session.one(&format!("SELECT ROW({sums}, {ROLES})"), &[])?.value()?))
    }

    /// For a mark from before `slot` was made, which gave `first`. If the catalog has changed since, it replaces the slot
    /// with the one that `create` makes. `session` must not be one that has exported a snapshot.
    pub fn remake_if_changed(
        self,
        session: &mut Connection,
        slot: &str,
        first: Snapshot,
        create: impl FnOnce(&mut Connection) -> Result<Snapshot>,
    ) -> Result<Snapshot> {
        if self == CatalogMark::read(session)? {
            return Ok(first);
        }
        remake(session, &literal(slot), create)
            .map_err(|error| error.during("making the slot again, since the schema changed while it was being made"))
    }
}

fn remake(
    session: &mut Connection,
    slot: &str,
    create: impl FnOnce(&mut Connection) -> Result<Snapshot>,
) -> Result<Snapshot> {
    let older = "('pg_receiver_older_' || pg_backend_pid())::name";
    session.expects_long_commands = true;
    session.query(&format!("SELECT pg_copy_logical_replication_slot({slot}, {older}, true)"), &[])?;
    session.query(&format!("SELECT pg_drop_replication_slot({slot})"), &[])?;
    let created = create(session)?;
    session.query(&format!("SELECT pg_replication_slot_advance({older}, '{}')", created.lsn), &[])?;
    session.query(&format!("SELECT pg_drop_replication_slot({older})"), &[])?;
    Ok(created)
}
