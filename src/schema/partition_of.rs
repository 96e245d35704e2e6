//! Makes a partition in its parent, where that gives the same table as attaching it.
//!
//! The server reads the bounds of all other partitions twice for ATTACH PARTITION, and once for PARTITION OF. But the
//! latter locks readers out of the parent and hands down all that it has, so it serves only for one that is new and bare.
use super::object::{Attribute, Table, local_form};
use crate::error::Result;
use crate::pg::text::{Name, ident};
use crate::pg::{spi, version};
use crate::row::{list, record, records};

const COLUMNS: &str = "SELECT attname,
        format_type(atttypid, atttypmod) || CASE WHEN attcollation <> typcollation THEN ' COLLATE ' || attcollation::regcollation ELSE '' END,
        attnotnull, (SELECT conname FROM pg_constraint WHERE (conrelid, contypid, contype) = (attrelid, 0, 'n') AND conkey[1] = attnum), atthasdef,
        (attgenerated, attidentity, attcompression, attstorage) = ('', '', '', typstorage)
            AND (SELECT (relchecks, reltablespace, relam) = (0, 0, 0) AND NOT (relhasindex OR relhastriggers) FROM pg_class WHERE oid = attrelid)
    FROM pg_attribute JOIN pg_type t ON t.oid = atttypid
    WHERE attrelid = (SELECT to_regclass($1)) AND attnum > 0 AND NOT attisdropped ORDER BY attnum";

record! {
    struct Inherited { name: String, type_name: String, not_null: bool, not_null_name: Option<String>, has_default: bool, is_bare: bool }
}

impl Inherited {
    fn serves_for(&self, column: &Attribute) -> bool {
        self.is_bare
            && (&self.name, &self.type_name, self.not_null) == (&column.name, &column.type_name, column.not_null)
            && (version::MAJOR < 18 || self.not_null_name == column.not_null_name)
            && (!self.has_default || column.default.is_some())
            && column.generated.is_none()
    }
}

/// What follows the table's name in CREATE TABLE. `None` if the partition would not be as it is described.
pub fn clause(partition: &Table, parent: &Name) -> Result<Option<String>> {
    let Some(bound) = &partition.bound else { return Ok(None) };
    let columns = local_form(partition);
    let inherited: Vec<Inherited> = records(spi::query(COLUMNS, &[&parent.quoted()])?)?;
    if inherited.len() != columns.len() || !inherited.iter().zip(&columns).all(|(above, own)| above.serves_for(own)) {
        return Ok(None);
    }
    let default = |column: &Attribute| Some(format!("{} DEFAULT {}", ident(&column.name), column.default.as_ref()?));
    let defaults = list(columns.iter().filter_map(default), |default| default);
    let options = if defaults.is_empty() { defaults } else { format!(" ({defaults})") };
    Ok(Some(format!("PARTITION OF {parent}{options} {bound}")))
}
