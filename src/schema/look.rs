//! A look at the publisher's catalog, for what the stream does not announce: tables that join or leave the
//! publications without being written to, and new enum labels.
use super::ddl::Ddl;
use super::follow::{self, Seen};
use super::object::{self, Kind, Object};
use super::{alter, create};
use crate::catalog::shapes;
use crate::catalog::subscription::Subscription;
use crate::catalog::tables::{self, Phase, TableState};
use crate::error::Result;
use crate::pg::libpq::Connection;
use crate::pg::text::Name;
use crate::publisher::catalog::Published;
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
        let (old, new) = (std::mem::replace(&mut state.membership, table.membership.clone()), &table.membership);
        let was_relisted =
            old.entries.iter().all(|(name, old)| *old != 0 && new.entries.get(name).is_some_and(|new| new != old));
        state.storage = table.storage.clone();
        if !old.entries.is_empty() && old.filter != new.filter {
            follow::missed_changes(ddl, &mut state, "its row filter has changed")?;
        } else if !old.entries.is_empty()
            && !subscription.capturing
            && new.partitions.iter().any(|(oid, was_attached)| *was_attached && !old.partitions.contains_key(oid))
        {
            follow::missed_changes(ddl, &mut state, "a partition was attached with its rows")?;
        } else if !old.entries.is_empty() && was_relisted {
            follow::missed_changes(ddl, &mut state, "it was taken out of its publication and put back")?;
        }
        state.save()?;
    }
    let names: std::collections::HashSet<&Name> = published.iter().map(|table| &table.name).collect();
    unpublish(ddl, |state| !names.contains(&state.remote))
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

/// Creates the new partitions of tables that were created here and are published through their root. That does no
/// harm ahead of the stream, whose rows need them.
pub fn add_partitions(ddl: Ddl<'_>, publisher: &mut Connection, published: &[Published]) -> Result {
    for table in published.iter().filter(|table| table.partitioned) {
        let state =
            tables::by_oid(ddl.subscription.id, table.oid)?.filter(|state| state.is_live() && !state.is_mapped());
        let is_changed = state.is_some_and(|state| state.membership.partitions != table.membership.partitions);
        if !is_changed || ddl.store().get(&object::table_key(table.oid))?.is_none() {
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
