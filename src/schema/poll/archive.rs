//! Partitions that the publisher has dropped, and whose rows are still part of their table here.
use crate::catalog::sources;
use crate::catalog::subscription::Subscription;
use crate::catalog::tables::{self, Phase, TableState};
use crate::error::{Error, Result};
use crate::pg::libpq::Connection;
use crate::pg::spi;
use crate::pg::text::Name;
use crate::schema::store::Store;
use std::collections::BTreeMap;

pub struct Kept {
    pub partition: Name,
    parent: String,
    pub rows: u64,
    /// It was published on its own, so no comparison of a published table sees its rows.
    pub is_unseen: bool,
}

pub fn kept(subscription: &Subscription, publisher: &mut Connection) -> Result<Vec<Kept>> {
    let states = tables::all(subscription.id)?;
    let mut candidates = BTreeMap::<u32, TableState>::new();
    for stored in Store(subscription.id).our_partitions()?.into_iter().filter(|stored| stored.under != stored.oid) {
        if let Some(root) = states.iter().find(|state| state.remote_oid == stored.under && state.is_live()) {
            candidates.insert(stored.oid, TableState { local: stored.name, ..root.clone() });
        }
    }
    let unpublished = states.iter().filter(|state| state.state == Phase::Unpublished);
    candidates.extend(unpublished.map(|state| (state.remote_oid, state.clone())));
    // Where deletes are not published, rows are meant to stay.
    candidates.retain(|_, state| !state.membership.keeps_deleted);
    if candidates.is_empty() {
        return Ok(Vec::new());
    }
    let gone =
        "SELECT id FROM unnest($1::oid[]) id WHERE NOT EXISTS (SELECT FROM pg_class WHERE oid = id AND relispartition)";
    let parent = "SELECT inhparent::regclass FROM pg_inherits JOIN pg_class c ON c.oid = inhrelid WHERE inhrelid = to_regclass($1) AND relispartition";
    let mut found = Vec::new();
    for row in publisher.query(gone, &[&candidates.keys().copied().collect::<Vec<u32>>()])? {
        let Some(state) = candidates.get(&row.value()?) else { continue };
        let Some(parent) = spi::one(parent, &[&state.local.quoted()])?.value::<Option<String>>()? else { continue };
        let rows = sources::count_own_rows(state)?;
        if rows > 0 {
            let is_unseen = state.state == Phase::Unpublished;
            found.push(Kept { partition: state.local.clone(), parent, rows, is_unseen });
        }
    }
    Ok(found)
}

/// `None` if there are none.
pub fn complaint(kept: &[Kept]) -> Option<Error> {
    let Kept { partition, parent, .. } = kept.first()?;
    let more = if kept.len() > 1 { format!(", and so do {} more", kept.len() - 1) } else { String::new() };
    let detach = |one: &Kept| format!("ALTER TABLE {} DETACH PARTITION {};", one.parent, one.partition);
    Some(Error::setup(
        format!("partition {partition} of {parent} is gone on the publisher, and still has its rows here{more}"),
        format!(
            "To keep those rows in tables of their own, run {}",
            kept.iter().map(detach).collect::<Vec<_>>().join(" ")
        ),
    ))
}
