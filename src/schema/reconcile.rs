//! Acts on a check of the publisher's catalog, for what the stream does not announce: tables that join or leave the
//! publications without being written to, and new enum labels.
use super::ddl::Ddl;
use super::follow::{self, Seen};
use super::object::{self, Details, Object};
use super::store::Awaits;
use super::{alter, create};
use crate::background::to_end;
use crate::catalog::subscription::Subscription;
use crate::catalog::tables::{self, Attachment, Membership, TableState};
use crate::error::Result;
use crate::pg::libpq::Connection;
use crate::pg::text::Name;
use crate::pg::xact;
use crate::publisher::Publisher;
use crate::publisher::catalog::Published;
use crate::publisher::survey::{self, Catalog, Enum};
use stream::Lsn;

/// Brings the tables into line with `published`. The stream has passed `lsn`, and changed no table since it was read.
pub fn reconcile(subscription: &Subscription, published: &[Published], lsn: Lsn) -> Result {
    for table in published {
        let seen = Seen { oid: table.oid, name: &table.name, columns: &table.columns, lsn };
        let mut state = follow::follow(subscription, &seen, &mut || Ok(()))?;
        if !state.is_live()
            || lsn < state.from_lsn
            || (&state.storage, &state.membership) == (&table.storage, &table.membership)
        {
            continue;
        }
        let old = std::mem::replace(&mut state.membership, table.membership.clone());
        state.storage = table.storage.clone();
        state.save()?;
        if let Some(reason) = gap_between(subscription, &old, &table.membership) {
            state.missed_changes(subscription, reason, lsn)?;
        }
    }
    let names: std::collections::HashSet<&Name> = published.iter().map(|table| &table.name).collect();
    unpublish(Ddl { subscription, lsn }, |state| !names.contains(&state.remote))
}

/// Why the stream alone cannot have kept a table right, if it has gone from one way of being published to the other.
fn gap_between(subscription: &Subscription, old: &Membership, new: &Membership) -> Option<&'static str> {
    let is_attached = |(oid, now): (&String, &Attachment)| {
        now.with_rows && old.partitions.get(oid).is_none_or(|then| then.by != now.by)
    };
    let is_replaced = |(name, number): (&String, &i16)| old.numbers.get(name).is_some_and(|old| old != number);
    if old.entries.is_empty() {
        None
    } else if old.filter != new.filter {
        Some("its row filter has changed")
    } else if new.partitions.iter().any(is_attached) {
        Some("a partition was attached with its rows")
    } else if subscription.capture_secret.is_none() && new.numbers.iter().any(is_replaced) {
        Some("another column has taken the name of one that it had")
    } else {
        was_interrupted(subscription, old, new).then_some(INTERRUPTED)
    }
}

const INTERRUPTED: &str = "its publications may not have sent all its changes for a while";

/// Whether no publication is known to have had the table, and sent the same kinds of change, all the time in between.
fn was_interrupted(subscription: &Subscription, old: &Membership, new: &Membership) -> bool {
    let is_cut = |(name, paths): (&String, &Vec<u64>)| {
        let is_relisted = new.entries.get(name).is_none_or(|now| paths.iter().all(|path| !now.contains(path)));
        let versions = old.versions.get(name).zip(new.versions.get(name));
        let is_changed_back = versions.is_some_and(|(then, now)| then.options == now.options && then.row != now.row);
        // Whoever names other publications with `alter` vouches for the change-over.
        subscription.publications.contains(name) && (is_relisted || is_changed_back)
    };
    !old.entries.is_empty() && old.entries.iter().all(is_cut)
}

/// For a stream that has failed short of `lsn`, perhaps for want of the very changes that were left out. True if any
/// table is to be copied again.
pub fn copy_interrupted(subscription: &Subscription, published: &[Published], lsn: Lsn) -> Result<bool> {
    let mut has_found = false;
    for table in published {
        let Some(mut state) = tables::by_oid(subscription.id, table.oid)?.filter(TableState::is_live) else { continue };
        if subscription.copy_data && was_interrupted(subscription, &state.membership, &table.membership) {
            state.copy_again(subscription, INTERRUPTED, lsn)?;
            has_found = true;
        }
    }
    Ok(has_found)
}

/// Their rows stay.
pub fn unpublish(ddl: Ddl<'_>, has_left: impl Fn(&TableState) -> bool) -> Result {
    let mut states = tables::all(ddl.subscription.id)?;
    states.retain(|state| state.is_live() && state.from_lsn <= ddl.lsn && has_left(state));
    states.iter_mut().try_for_each(|state| state.leave(ddl.lsn))
}

/// Gets the partitions and enum labels that the publisher has now.
pub fn catch_up(subscription: &Subscription) -> Result {
    let mut publisher = Publisher::of(subscription)?.sql()?;
    let catalog = to_end(survey::read_catalog(&mut publisher, subscription))?;
    xact::transaction(|| add_missing(subscription, &mut publisher, &catalog))
}

/// Captured DDL brings these at their own place in the stream.
pub fn add_missing(subscription: &Subscription, publisher: &mut Connection, catalog: &Catalog) -> Result {
    if !subscription.follow_ddl || subscription.capture_secret.is_some() {
        return Ok(());
    }
    let ddl = Ddl { subscription, lsn: catalog.flushed };
    add_enum_labels(ddl, &catalog.enums)?;
    add_partitions(ddl, publisher, &catalog.tables)
}

/// Creates the new partitions of tables that were created here and are published through their root. That does no
/// harm ahead of the stream, whose rows need them.
fn add_partitions(ddl: Ddl<'_>, publisher: &mut Connection, published: &[Published]) -> Result {
    for table in published.iter().filter(|table| table.partitioned) {
        let may_lack = |state: TableState| {
            let has_new_partitions = state.membership.partitions != table.membership.partitions;
            !state.is_mapped() && if state.is_live() { has_new_partitions } else { state.replace_rows }
        };
        if !tables::by_oid(ddl.subscription.id, table.oid)?.is_some_and(may_lack)
            || ddl.store().get(&object::table_key(table.oid))?.is_none()
        {
            continue;
        }
        for new in object::describe(publisher, ddl.subscription, &vec![object::table_key(table.oid)])? {
            // Attaching a partition gives it its parent's indexes.
            if new.comes_before_rows() && ddl.store().get(&new.key)?.is_none() {
                ddl.store().put(&new, ddl.lsn, Some(Awaits::Nothing))?;
            }
        }
        let root = Object::named(table.name.clone(), Details::Table(Box::default()));
        let create = || create::tables_and_types(ddl, create::Within::ThisTransaction);
        ddl.best_effort("given its new partitions", &root, create)?;
    }
    Ok(())
}

/// Adds the labels that enums here lack. That does no harm ahead of the stream. An enum that has a label which the
/// publisher's lacks is left alone, since that may be a rename.
fn add_enum_labels(ddl: Ddl<'_>, enums: &[Enum]) -> Result {
    for Enum { name, labels } in enums {
        let present = alter::local_labels(name)?;
        let object = Object::named(name.clone(), Details::Enum { labels: Vec::new() });
        if (1..labels.len()).contains(&present.len())
            && present.iter().all(|label| labels.contains(label))
            && let Some(owner) = ddl.local_owner(&object)?
        {
            ddl.attempt(|| {
                alter::add_labels(ddl, owner, name, &labels.iter().map(String::as_str).collect::<Vec<_>>())
            })?;
        }
    }
    Ok(())
}
