//! What a switchover has not moved. The way back neither sends it nor overwrites it.
use super::tables;
use crate::catalog::owners::{self, LARGE_OBJECT};
use crate::catalog::subscription::Subscription;
use crate::database::{Finding, cluster};
use crate::error::Result;
use crate::pg::libpq::Connection;
use crate::pg::spi;
use crate::pg::text::Name;
use crate::row::Row;
use dump::CatalogId;
use plan::guard::Claim;
use serde::{Deserialize, Serialize};
use std::collections::HashSet;

const RELATIONS: &str = "SELECT json_build_object('schema', nspname, 'name', relname) FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
    WHERE c.oid >= 16384 AND relkind IN ('r', 'm') AND relpersistence <> 't' AND nspname <> 'receiver'";

#[derive(Default, Serialize, Deserialize)]
pub struct Apart {
    /// Of the entries in which the two schemas differed.
    pub keys: HashSet<[String; 4]>,
    /// The differences in roles and settings, by kind and name.
    pub facts: HashSet<(String, String)>,
    tables: HashSet<Name>,
    /// As findings name them: tables that have been moved, but may have rows there that have not.
    partial: HashSet<String>,
    pub large_objects: HashSet<u32>,
}

impl Apart {
    /// With no `keys`, the switchover is long past, and a table that only this side has may be new. `refused` are tables that
    /// the way back cannot carry.
    pub fn of(
        subscription: &Subscription,
        old: &mut Connection,
        keys: Option<HashSet<[String; 4]>>,
        refused: &[Finding],
    ) -> Result<Apart> {
        let names = |rows: Vec<Row>| rows.iter().map(Row::json).collect::<Result<HashSet<Name>>>();
        let here = names(spi::latest(RELATIONS, &[])?)?;
        let there = names(old.query(RELATIONS, &[])?)?;
        let mut apart =
            Apart { tables: if keys.is_some() { &here | &there } else { &here & &there }, ..Apart::default() };
        let refused: HashSet<&String> = refused.iter().map(|finding| &finding.object).collect();
        for moved in tables::moved(subscription)? {
            let name = moved.name.0.to_string();
            if !refused.contains(&name) {
                apart.tables.remove(&moved.name.0);
            }
            apart.partial.extend(moved.is_partial.then_some(name));
        }
        let Some(keys) = keys else { return Ok(apart) };
        apart.keys = keys;
        apart.facts = cluster::lacking_there(old)?.into_iter().map(|finding| (finding.kind, finding.object)).collect();
        let own = "SELECT oid FROM pg_largeobject_metadata
            EXCEPT SELECT object FROM receiver.owned_object WHERE (subscription, class) = ($1::integer, $2::oid)";
        apart.large_objects = spi::column(own, &[&subscription.id, &LARGE_OBJECT])?.into_iter().collect();
        Ok(apart)
    }

    /// For rows that the switchover has been told to do without.
    pub fn add(&mut self, finding: &Finding) {
        match finding.object.parse() {
            Ok(oid) => drop(self.large_objects.insert(oid)),
            Err(_) => drop(self.partial.insert(finding.object.clone())),
        }
    }

    pub fn has_table(&self, name: &Name) -> bool {
        self.tables.contains(name)
    }

    pub fn is_partial(&self, name: &Name) -> bool {
        self.partial.contains(&name.to_string())
    }
}

/// What has been made here since the switchover now stands for the old server's, and may be changed as that is.
pub fn claim_returned(subscription: &Subscription, apart: &Apart) -> Result {
    owners::claim_large_objects_but(subscription.id, &Vec::from_iter(apart.large_objects.iter().copied()))?;
    let streamed: HashSet<Name> =
        tables::moved(subscription)?.into_iter().filter(|moved| moved.is_streamed).map(|moved| moved.name.0).collect();
    let unclaimed = "SELECT FROM receiver.owned_object WHERE (object, class, subscription) = ($2::oid, 'pg_class'::regclass, $1::integer)";
    for name in spi::latest(RELATIONS, &[])?.iter().map(Row::json::<Name>) {
        let name = name?;
        let Some(oid) = crate::pg::table::find(&name).map(|oid| oid.to_u32()).filter(|_| !apart.has_table(&name))
        else {
            continue;
        };
        if spi::query(unclaimed, &[&subscription.id, &oid])?.is_empty() {
            owners::claim(subscription.id, CatalogId { class: dump::RELATION, oid }, "", Claim::Created)?;
        }
        if !streamed.contains(&name) && !apart.is_partial(&name) {
            owners::set_version(subscription.id, oid, Some("returned"))?;
        }
    }
    Ok(())
}
