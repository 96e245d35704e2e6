//! Follows the schema by asking the publisher's catalog, with nothing installed there.
//!
//! The catalog is of now, and the stream may be far behind it. So whatever only lets more rows in may be followed at
//! once, and everything else waits until the stream has reached the time of asking. What cannot be followed in place is
//! followed by a new copy, which is never wrong. Only objects that were created here are dropped or relaxed.
mod align;
pub mod announced;
pub mod archive;
mod definition;
pub mod layout;
pub mod names;
mod parts;
pub mod refusal;
mod renames;
mod types;

pub use align::align_columns;
pub use renames::editor_for;
pub use renames::heirs;
pub use types::copy_users;

use super::create::{self, Within};
use super::ddl::Ddl;
use super::object::{self, Kind, Object, Table};
use super::store::Store;
use crate::background::to_end;
use crate::catalog::life;
use crate::catalog::subscription::Subscription;
use crate::catalog::tables::{self, Definition, TableState};
use crate::error::{Error, Result};
use crate::pg::libpq::Connection;
use crate::pg::xact;
use crate::publisher::catalog::Published;
use crate::publisher::{Publisher, position, survey};
use std::collections::HashMap;
use stream::Lsn;

/// Where the stream stands to a description.
#[derive(Clone, Copy)]
pub enum When<'a> {
    /// It may be behind.
    Early,
    /// It may be behind, and a row has met this error.
    Refused(&'a Error),
    /// It may be behind, but the described tables are to be copied as of the description.
    Copying,
    Reached,
}

/// A table, its partitions and all that they need, as the publisher had them by `lsn`.
pub struct Described {
    oid: u32,
    objects: Vec<Object>,
    lsn: Lsn,
}

impl Described {
    pub fn ask(subscription: &Subscription, oid: u32) -> Result<Described> {
        let mut publisher = Publisher::of(subscription)?.sql()?;
        let objects = object::describe(&mut publisher, subscription, &vec![object::table_key(oid)])?;
        Ok(Described { oid, objects, lsn: to_end(position::after_visible_commits(&mut publisher))? })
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
    /// Partitions that are tables of their own now.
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
        let detached = survey::detached(publisher, partitions.iter().map(|partition| partition.oid).collect()).await?;
        Ok(Findings { objects, asked, detached })
    }
}

/// In a transaction of its own, since a new enum label cannot be used before it is committed.
pub fn types_reached(ddl: Ddl<'_>, findings: &Findings) -> Result {
    types::follow(ddl, &findings.objects, When::Reached)?;
    types::drop_gone(ddl, findings)
}

/// `altered` has each live table whose columns are in line already, with the definition that it had before.
pub fn tables_reached(ddl: Ddl<'_>, findings: &Findings, altered: &[(u32, Definition)]) -> Result {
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
        if layout::has_misrouted(ddl, &state, &objects)? || !layout::follow(ddl, &state, &objects, When::Reached)? {
            state.copy_again(ddl.subscription, layout::CHANGED, ddl.lsn)?;
            continue;
        }
        // An old key keeps its columns NOT NULL, and a new index may be on a new generated column.
        parts::follow(ddl, &objects, When::Early)?;
        let is_stricter = definition::follow(ddl, &objects, before)? | parts::follow(ddl, &objects, When::Reached)?;
        if is_stricter && state.has_parked {
            state.copy_again(ddl.subscription, life::OUTDATES_PARKED, ddl.lsn)?;
        }
    }
    layout::detach_all(ddl, &findings.detached)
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

/// Before the tables in `objects` are created or copied again. It needs a transaction of its own, as `types_reached` does.
pub fn before_copy(ddl: Ddl<'_>, objects: &[Object]) -> Result {
    types::follow(ddl, objects, When::Copying)?;
    super::reconcile::add_enum_labels(ddl, objects)?;
    layout::detach_departed(ddl, objects)?;
    parts::follow(ddl, objects, When::Copying)?;
    definition::drop_generated(ddl, objects)?;
    names::clear_for(ddl, objects)
}

/// Brings a table whose rows are being replaced into line with its family as of the copy's snapshot.
pub fn align(ddl: Ddl<'_>, state: &TableState, published: &Published, family: &[Object]) -> Result {
    align_columns(ddl, state, published, family)?;
    layout::follow(ddl, state, family, When::Copying)?;
    create::tables_and_types(ddl, Within::ThisTransaction)?;
    definition::allow_nulls(ddl, family)
}

/// What `align` has left for after the rows.
pub fn after_copy(ddl: Ddl<'_>, state: &TableState, family: &[Object]) -> Result {
    definition::follow(ddl, family, &state.membership.definition)?;
    types::drop_replaced(ddl)
}
