//! A look at the publisher's catalog, for what the stream does not announce: tables that join or leave the
//! publications without being written to, and new enum labels.
use super::alter;
use super::ddl::Ddl;
use super::follow::{self, Seen};
use super::object::{Kind, Object};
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
        } else if !old.entries.is_empty() && was_relisted {
            follow::missed_changes(ddl, &mut state, "it was taken out of its publication and put back")?;
        }
        state.save()?;
    }
    let names: std::collections::HashSet<&Name> = published.iter().map(|table| &table.name).collect();
    for state in tables::all(subscription.id)?
        .into_iter()
        .filter(|state| state.is_live() && state.from_lsn <= lsn && !names.contains(&state.remote))
    {
        shapes::record(&state, lsn, &[])?;
        TableState { state: Phase::Unpublished, ..state }.save()?;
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
