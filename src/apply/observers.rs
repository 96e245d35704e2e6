//! The code of a table, or of any partition of it, that could look at other rows while one is written.
use crate::error::Result;
use crate::pg::table::Table;
use crate::pg::trigger::is_replica_trigger;
use crate::pg::{Oid, hooks, spi};
use crate::row::{Json, record};
use std::cell::RefCell;
use std::collections::HashMap;

const FIRST_USER_OID: u32 = 16_384;

#[derive(Clone, Default)]
pub struct Observers {
    /// Row triggers that fire on a replica.
    pub triggers: bool,
    /// One of those comes before inserts, and so may shape the row.
    pub alters_inserts: bool,
    /// One of those comes before updates.
    pub alters_updates: bool,
    /// A check of the table, or of a column's domain, calls a user's function that is not immutable.
    pub checks: bool,
    /// The attributes whose defaults call one.
    pub defaults: Vec<usize>,
    /// It has a deferrable unique or exclusion constraint, which looks only when the source transaction ends.
    pub defers: bool,
}

/// Built-in functions have no rows in `pg_depend`.
const QUERY: &str = concat!("WITH RECURSIVE tree (oid) AS (SELECT $1::oid UNION SELECT relid FROM pg_partition_tree($1::oid)),
    types (oid) AS (
        SELECT atttypid FROM pg_attribute WHERE attrelid = $1::oid AND atttypid >= 16384
        UNION SELECT greatest(typbasetype, typelem) FROM types JOIN pg_type USING (oid)),
    calls AS NOT MATERIALIZED (
        SELECT classid, objid FROM pg_depend JOIN pg_proc p ON refclassid = 'pg_proc'::regclass AND p.oid = refobjid WHERE provolatile <> 'i')
    SELECT count(*) > 0, bool_or(tgtype & 6 = 6), bool_or(tgtype & 18 = 18),
        EXISTS (SELECT FROM (SELECT c.oid FROM tree JOIN pg_constraint c ON conrelid = tree.oid
                             UNION ALL SELECT c.oid FROM types JOIN pg_constraint c ON contypid = types.oid AND types.oid <> 0) c
                JOIN calls ON classid = 'pg_constraint'::regclass AND objid = c.oid),
        to_jsonb(ARRAY(SELECT adnum - 1 FROM pg_attrdef d JOIN calls ON classid = d.tableoid AND objid = d.oid WHERE adrelid = $1::oid
                       UNION SELECT attnum - 1 FROM pg_attribute JOIN pg_type t ON t.oid = atttypid AND typdefaultbin IS NOT NULL
                       JOIN calls ON classid = t.tableoid AND objid = t.oid WHERE attrelid = $1::oid AND NOT atthasdef)),
        EXISTS (SELECT FROM tree JOIN pg_index ON indrelid = tree.oid WHERE NOT indimmediate)
    FROM tree JOIN pg_trigger ON tgrelid = tree.oid WHERE tgtype & 1 = 1 AND ", is_replica_trigger!());

/// `defaulted` lists the attributes that take their defaults.
pub fn of(table: &Table, defaulted: &[usize]) -> Result<Observers> {
    thread_local!(static KNOWN: RefCell<HashMap<Oid, (u64, Observers)>> = RefCell::default());
    let has_user_types = table.attributes.iter().any(|attribute| attribute.type_oid.to_u32() >= FIRST_USER_OID);
    if table.kind == b'r' && !table.has_triggers && !table.has_checks && !has_user_types && defaulted.is_empty() {
        return Ok(Observers { defers: table.indexes.iter().any(|index| index.is_deferrable), ..Observers::default() });
    }
    let version = hooks::catalog_changes();
    let known = KNOWN.with_borrow(|known| known.get(&table.oid).filter(|(seen, _)| *seen == version).cloned());
    let mut observers = match known {
        Some((_, observers)) => observers,
        None => {
            record! { struct Found { triggers: bool, alters_inserts: bool, alters_updates: bool, checks: bool, defaults: Json<Vec<usize>>, defers: bool } }
            let Found { triggers, alters_inserts, alters_updates, checks, defaults, defers } =
                spi::one(QUERY, &[&table.oid])?.read()?;
            let observers =
                Observers { triggers, alters_inserts, alters_updates, checks, defaults: defaults.0, defers };
            KNOWN.with_borrow_mut(|known| known.insert(table.oid, (version, observers.clone())));
            observers
        }
    };
    observers.defaults.retain(|attribute| defaulted.contains(attribute));
    Ok(observers)
}

impl Observers {
    pub fn exist(&self) -> bool {
        self.triggers || self.checks || !self.defaults.is_empty()
    }
}
