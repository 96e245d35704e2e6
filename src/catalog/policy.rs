//! Works out the [`Policy`] of a table: how it is stored, who shares it, what it keeps, and whether it is mapped.
use super::mapping::Mapping;
use super::sources;
use super::tables::TableState;
use crate::error::Result;
use crate::pg::text::Name;
use crate::pg::{Oid, spi, table};
use plan::{Policy, Sharing, Storage, Transform};

impl TableState {
    pub fn policy(&self) -> Result<Policy> {
        Ok(Policy { transform: self.transform(), ..of(&self.mapping, &self.local)? })
    }

    /// It keeps old rows, and a new copy would lose those that come and go while it waits.
    pub fn keeps_versions(&self) -> bool {
        self.mapping.mode != plan::Retention::Mirror
    }

    #[inline]
    pub fn transform(&self) -> Transform {
        if self.mapping.computes() || self.has_places { Transform::Mapped } else { Transform::None }
    }
}

pub fn of(mapping: &Mapping, local: &Name) -> Result<Policy> {
    let is_tenant = !mapping.constants.is_empty() || sources::has_later_sources(local)?;
    Ok(Policy {
        storage: storage(local)?,
        sharing: if is_tenant { Sharing::Tenant } else { Sharing::Sole },
        retention: mapping.mode,
        transform: if mapping.computes() { Transform::Mapped } else { Transform::None },
    })
}

/// Citus keeps an empty table here, and the rows in shards.
pub fn storage(name: &Name) -> Result<Storage> {
    let Some(oid) = table::find(name) else { return Ok(Storage::Heap) };
    let is_elsewhere = match table::kind_and_owner(oid).0 {
        b'v' | b'f' => true,
        b'p' if has_foreign_partitions(oid)? => true,
        _ => is_distributed(oid)?,
    };
    Ok(if is_elsewhere { Storage::Sql } else { Storage::Heap })
}

pub fn has_foreign_partitions(table: Oid) -> Result<bool> {
    let sql = "SELECT CASE WHEN EXISTS (SELECT FROM pg_foreign_table)
        THEN EXISTS (SELECT FROM pg_partition_tree($1::oid) JOIN pg_foreign_table ON ftrelid = relid) END";
    Ok(spi::one(sql, &[&table])?.flag())
}

/// By Citus.
pub fn is_distributed(table: Oid) -> Result<bool> {
    let sql = "SELECT FROM pg_dist_partition WHERE logicalrelid = $1::oid";
    Ok(table::is_in_catalog(c"pg_dist_partition") && !spi::dynamic(sql, &[&table])?.is_empty())
}
