//! Acts on a check of the publisher's catalog, for what the stream does not announce: tables that join or leave the
//! publications without being written to, and new enum labels.
use super::ddl::Ddl;
use super::follow::{self, Seen};
use super::object::{self, Kind, Object};
use super::{alter, create};
use crate::catalog::shapes;
use crate::catalog::subscription::Subscription;
use crate::catalog::tables::{self, Attachment, Membership, Phase, TableState};
use crate::error::Result;
use crate::pg::libpq::Connection;
use crate::pg::text::Name;
use crate::pg::xact;
use crate::publisher::Publisher;
use crate::publisher::catalog::{self, Published};
use stream::Lsn;

/// Brings the tables into line with `published`. The stream has passed `lsn`, and changed no table since it was read.
pub fn reconcile(subscription: &Subscription, published: &[Published], lsn: Lsn) -> Result {
    let ddl = Ddl { subscription, lsn };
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
        if let Some(reason) = gap_between(&old, &table.membership, subscription.capture_secret.is_some()) {
            follow::missed_changes(ddl, &mut state, reason)?;
        }
        state.save()?;
    }
    let names: std::collections::HashSet<&Name> = published.iter().map(|table| &table.name).collect();
    unpublish(ddl, |state| !names.contains(&state.remote))
}

/// Why the stream alone cannot have kept a table right, if it has gone from one way of being published to the other.
fn gap_between(old: &Membership, new: &Membership, is_captured: bool) -> Option<&'static str> {
    let is_attached =
        |(oid, now): (&u32, &Attachment)| now.with_rows && old.partitions.get(oid).is_none_or(|then| then.by != now.by);
    let is_replaced = |(name, number): (&String, &i16)| old.numbers.get(name).is_some_and(|old| old != number);
    let is_relisted = |(name, old): (&String, &Vec<u64>)| {
        new.entries.get(name).is_some_and(|new| old.iter().all(|path| !new.contains(path)))
    };
    let reasons = [
        (old.filter != new.filter, "its row filter has changed"),
        (new.partitions.iter().any(is_attached), "a partition was attached with its rows"),
        (!is_captured && new.numbers.iter().any(is_replaced), "another column has taken the name of one that it had"),
        (old.entries.iter().all(is_relisted), "it was taken out of its publication and put back"),
    ];
    reasons.into_iter().find(|(holds, _)| *holds && !old.entries.is_empty()).map(|(_, reason)| reason)
}

/// Their rows stay.
pub fn unpublish(ddl: Ddl<'_>, has_left: impl Fn(&TableState) -> bool) -> Result {
    for state in tables::all(ddl.subscription.id)?
        .into_iter()
        .filter(|state| state.is_live() && state.from_lsn <= ddl.lsn && has_left(state))
    {
        shapes::record(&state, ddl.lsn, &[])?;
        TableState { state: Phase::Unpublished, ..state }.save()?;
    }
    Ok(())
}

/// Gets the partitions and enum labels that the publisher has now.
pub fn catch_up(subscription: &Subscription) -> Result {
    let mut publisher = Publisher::of(subscription)?.sql()?;
    let published = catalog::published(&mut publisher, &subscription.publications)?;
    let ddl = Ddl { subscription, lsn: catalog::flushed_position(&mut publisher)? };
    xact::transaction(|| {
        add_enum_labels(ddl, &mut publisher)?;
        add_partitions(ddl, &mut publisher, &published)
    })
}

/// Creates the new partitions of tables that were created here and are published through their root. That does no
/// harm ahead of the stream, whose rows need them.
pub fn add_partitions(ddl: Ddl<'_>, publisher: &mut Connection, published: &[Published]) -> Result {
    for table in published.iter().filter(|table| table.partitioned) {
        let may_lack = |state: TableState| {
            !state.is_mapped()
                && if state.is_live() {
                    state.membership.partitions != table.membership.partitions
                } else {
                    state.replace_rows
                }
        };
        if !tables::by_oid(ddl.subscription.id, table.oid)?.is_some_and(may_lack)
            || ddl.store().get(&object::table_key(table.oid))?.is_none()
        {
            continue;
        }
        for new in object::describe(publisher, ddl.subscription, &vec![object::table_key(table.oid)])? {
            // Attaching a partition gives it its parent's indexes.
            if (new.kind == Kind::Table || new.kind == Kind::Check && !new.not_valid)
                && ddl.store().get(&new.key)?.is_none()
            {
                ddl.store().put(&new, ddl.lsn, Some(object::Awaits::Nothing))?;
            }
        }
        if let Some(error) = ddl.attempt(|| create::tables_and_types(ddl, create::Within::ThisTransaction))? {
            ddl.give_up(
                "given its new partitions",
                &Object { kind: Kind::Table, name: table.name.clone(), ..Object::default() },
                &error,
            )?;
        }
    }
    Ok(())
}

/// Adds the labels that enums here lack. That does no harm ahead of the stream. An enum that has a label which the
/// publisher's lacks is left alone, since that may be a rename.
pub fn add_enum_labels(ddl: Ddl<'_>, publisher: &mut Connection) -> Result {
    let sql = "SELECT nspname, typname, jsonb_agg(enumlabel ORDER BY enumsortorder)
        FROM pg_enum JOIN pg_type t ON t.oid = enumtypid JOIN pg_namespace n ON n.oid = typnamespace GROUP BY 1, 2";
    for row in publisher.query(sql, &[])? {
        let (name, labels) = (Name::new(row.text(0), row.text(1)), row.json::<Vec<String>>(2)?);
        let present = alter::local_labels(&name)?;
        let object = Object { kind: Kind::Enum, name, ..Object::default() };
        if (1..labels.len()).contains(&present.len())
            && present.iter().all(|label| labels.contains(label))
            && let Some(owner) = ddl.local_owner(&object)?
        {
            ddl.attempt(|| alter::add_labels(ddl, owner, &object.name, &labels))?;
        }
    }
    Ok(())
}
