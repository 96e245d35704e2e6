//! Follows the schema by asking the publisher's catalog, with nothing installed there.
//!
//! The catalog is of now, and the stream may be far behind it. So whatever only lets more rows in may be followed at
//! once, and everything else waits until the stream has reached the time of asking. What cannot be followed in place is
//! followed by a new copy, which is never wrong. Only objects that were created here are dropped or relaxed.
pub mod announced;
pub mod archive;
pub mod names;
pub mod partitions;
pub(super) mod properties;
pub mod refusal;
pub(super) mod sent;
pub(super) mod types;

use super::Ddl;
use super::align::{self, LocalTable};
use super::object::{self, Kind, Object, Table};
use super::store::Store;
use crate::catalog::life;
use crate::catalog::subscription::Subscription;
use crate::catalog::tables::{self, TableState};
use crate::error::Result;
use crate::pg::libpq::Connection;
use crate::pg::xact;
use crate::publisher::catalog::Published;
use crate::publisher::survey;
use plan::{Evidence, Hazard, Step, When};
use std::collections::HashMap;
use stream::Lsn;

/// A table, its partitions and all that they need, as the publisher had them by `lsn`.
pub struct Described {
    oid: u32,
    pub objects: Vec<Object>,
    lsn: Lsn,
}

impl Described {
    pub fn ask(subscription: &Subscription, oid: u32) -> Result<Described> {
        let (objects, lsn) = object::ask_about(subscription, &vec![object::table_key(oid)])?;
        Ok(Described { oid, objects, lsn })
    }

    /// What is followed from it is dated to its time. Under capture, the reports in between are still to be followed.
    fn ddl<'a>(&self, ddl: Ddl<'a>) -> Ddl<'a> {
        if ddl.subscription.polls_schema() { Ddl { lsn: self.lsn, ..ddl } } else { ddl }
    }

    /// `None` once it is dropped, or out of the publications.
    fn table(&self) -> Option<&Table> {
        self.objects.iter().filter(|object| object.oid == self.oid).find_map(Object::as_table)
    }

    fn published(&self) -> Option<&Published> {
        self.table()?.published.as_ref()
    }
}

/// Parents come before their partitions.
fn tables_in(objects: &[Object]) -> Vec<(&Object, &Table)> {
    let mut tables: Vec<(&Object, &Table)> =
        objects.iter().filter_map(|object| Some((object, object.as_table()?))).collect();
    tables.sort_by_key(|(object, _)| (object.depth, object.oid));
    tables
}

/// The keys of the tables that have been altered since they were last followed.
fn altered(subscription: &Subscription, published: &[Published]) -> Result<Vec<String>> {
    let known: HashMap<u32, TableState> =
        tables::all(subscription.id)?.into_iter().map(|state| (state.remote_oid, state)).collect();
    let is_altered = |table: &&Published| {
        let is_other = |state: &TableState| state.membership.definition != table.membership.definition;
        known.get(&table.oid).is_some_and(|state| state.is_live() && is_other(state))
    };
    Ok(published.iter().filter(is_altered).map(|table| object::table_key(table.oid)).collect())
}

/// What the routine check has read about the objects that were created here.
#[derive(Default)]
pub struct Findings {
    objects: Vec<Object>,
    /// The keys of types, sequences and functions that were asked for.
    asked: Vec<String>,
    /// Partitions that have left their parents.
    detached: Vec<u32>,
}

impl Findings {
    pub fn has_others(&self) -> bool {
        !self.asked.is_empty()
    }
    /// No local transaction is open. `with_others` says that types, sequences or functions may have been altered.
    pub async fn read(
        subscription: &Subscription,
        publisher: &mut Connection,
        published: &[Published],
        with_others: bool,
    ) -> Result<Findings> {
        let store = Store(subscription.id);
        let (mut keys, others, partitions) = xact::transaction(|| {
            let others = if with_others { store.ours_beside_tables()? } else { Vec::new() };
            Ok((altered(subscription, published)?, others, store.our_partitions()?))
        })?;
        let asked: Vec<String> = others.into_iter().map(|object| object.key).collect();
        keys.extend(asked.iter().cloned());
        let mut objects = Vec::new();
        if !keys.is_empty() {
            objects = publisher.ask(&object::describing_query(), &[&subscription.publications, &keys]).await?.json()?;
            xact::transaction(|| object::receive(subscription, &mut objects))?;
        }
        let partitions = partitions.iter().map(|partition| partition.oid).collect();
        // Otherwise the subscriber may be an archive, which keeps what the publisher has dropped.
        let detached = survey::detached(publisher, partitions, subscription.brings_all()).await?;
        Ok(Findings { objects, asked, detached })
    }
}

/// In a transaction of its own, since a new enum label cannot be used before it is committed.
pub fn types_reached(ddl: Ddl<'_>, findings: &Findings) -> Result {
    types::follow(ddl, &findings.objects, When::Reached)?;
    types::drop_gone(ddl, findings)
}

/// `altered` has each live table whose columns are in line already, with the definition that it had before.
pub fn tables_reached(ddl: Ddl<'_>, findings: &Findings, altered: &[(u32, tables::Definition)]) -> Result {
    let mut by_table = families(&findings.objects, altered.iter().map(|(oid, _)| *oid));
    for (oid, before) in altered {
        let (Some(objects), Some(mut state)) = (by_table.remove(oid), tables::by_oid(ddl.subscription.id, *oid)?)
        else {
            continue;
        };
        if !state.is_live() {
            continue;
        }
        objects.iter().try_for_each(|object| super::rights::follow_row_security(ddl, object))?;
        create_needs(ddl, &findings.objects, &objects)?;
        if partitions::has_misrouted(ddl, &state, &objects)?
            || !partitions::follow(ddl, &state, &objects, When::Reached)?
        {
            state.copy_again(ddl.subscription, partitions::CHANGED, ddl.lsn)?;
            continue;
        }
        // An old key keeps its columns NOT NULL, and a new index may be on a new generated column.
        follow_parts(ddl, &objects, When::Behind)?;
        let mut as_before = state.clone();
        as_before.membership.definition = before.clone();
        let steps = properties::follow(ddl, &as_before, &objects, When::Reached)?;
        let is_stricter = follow_parts(ddl, &objects, When::Reached)?
            || steps.iter().any(|step| step.hazards().contains(&Hazard::OutdatesParkedRows));
        let outdated = (is_stricter && state.has_parked).then_some(life::OUTDATES_PARKED);
        if let Some(reason) = outdated {
            state.copy_again(ddl.subscription, reason, ddl.lsn)?;
        } else if let Some(reason) = steps.iter().find_map(Step::reason_to_copy) {
            state.bring_rows_again(ddl.subscription, reason, ddl.lsn)?;
        }
    }
    partitions::detach_all(ddl, &findings.detached)
}

/// The indexes and constraints that were created here. True if a new one may refuse rows.
pub fn follow_parts(ddl: Ddl<'_>, family: &[Object], when: When<'_>) -> Result<bool> {
    let mut tables = Vec::new();
    for (table, _) in tables_in(family) {
        let is_ours = ddl.store().ours(&table.key)?.is_some() || !ddl.store().our_parts_of(table.oid)?.is_empty();
        if is_ours
            && !ddl.store().is_ahead(&table.key, ddl.lsn)?
            && let Some(name) = partitions::local_name(ddl, table)?
        {
            tables.extend(LocalTable::of(ddl, table, name, when, Evidence::Inferred)?);
        }
    }
    align::parts(&tables, family)
}

/// Follows whatever lets more rows into the table of `state`, ahead of the stream.
fn loosen(ddl: Ddl<'_>, state: &TableState, described: &[Object], when: When<'_>) -> Result {
    follow_parts(ddl, described, when)?;
    properties::follow(ddl, state, described, when).map(drop)
}

/// Only for tables that were created here: the user's own may do without the publisher's defaults.
fn create_needs(ddl: Ddl<'_>, all: &[Object], family: &[Object]) -> Result {
    let mut needed: Vec<&String> = Vec::new();
    for table in family.iter().filter(|object| object.kind() == Kind::Table) {
        if ddl.store().ours(&table.key)?.is_some() {
            needed.extend(&table.needs);
        }
    }
    let mut is_lacking = false;
    for key in needed {
        is_lacking |= ddl.store().get(key)?.is_none() && all.iter().any(|object| object.key == *key);
    }
    if is_lacking { types::create_missing(ddl, all) } else { Ok(()) }
}

/// For each of these published tables: itself, its partitions, the partitioned tables over it, and all their parts.
pub fn families(objects: &[Object], tables: impl Iterator<Item = u32>) -> HashMap<u32, Vec<Object>> {
    let mut families: HashMap<u32, Vec<Object>> = tables.map(|oid| (oid, Vec::new())).collect();
    let (above, below): (Vec<&Object>, Vec<&Object>) =
        objects.iter().filter(|object| object.kind() >= Kind::Table).partition(|object| object.under == 0);
    for object in below {
        families.entry(object.under).and_modify(|family| family.push(object.clone()));
    }
    for (&oid, family) in &mut families {
        let mut child = oid;
        let holds =
            |parent: &Object, child: u32| parent.as_table().is_some_and(|table| table.partitions.contains(&child));
        while let Some(parent) = above.iter().find(|parent| holds(parent, child)) {
            family.extend(above.iter().filter(|object| object.table_oid == parent.oid).map(|&object| object.clone()));
            child = parent.oid;
        }
    }
    families
}
