//! Acts on a check of the publisher's catalog, for what the stream does not announce: tables that join or leave the
//! publications without being written to, changes that it has left out, and new enum labels.
use super::follow::{self, Seen};
use super::object::{Details, Object};
use super::poll::{self, Findings, names};
use super::{Ddl, align};
use crate::catalog::subscription::Subscription;
use crate::catalog::tables::{self, Attachment, Membership, TableState};
use crate::error::Result;
use crate::pg::text::Name;
use crate::publisher::catalog::Published;
use crate::publisher::survey::Enum;
use std::collections::{HashMap, HashSet};
use stream::Lsn;

/// Brings the tables into line with `published`. The stream has passed `ddl.lsn`, and changed no table since that was
/// read. `truncated` has the tables that it has emptied since the last check.
pub fn reconcile(ddl: Ddl<'_>, published: &[Published], findings: &Findings, truncated: &HashSet<u32>) -> Result {
    let Ddl { subscription, lsn } = ddl;
    if subscription.polls_schema() {
        free_names(ddl, published)?;
    }
    let mut altered = Vec::new();
    for table in published {
        let seen = Seen { oid: table.oid, name: &table.name, columns: &table.columns, lsn };
        let mut state = follow::follow(subscription, &seen, &mut || Ok(()))?;
        if !state.is_live()
            || lsn < state.from_lsn
            || (&state.storage, &state.membership) == (&table.storage, &table.membership)
        {
            continue;
        }
        let old = state.membership.clone();
        state.membership = table.membership.with_columns_of(&old);
        if let Some(reason) = gap_between(subscription, &old, &table.membership) {
            state.missed_changes(subscription, reason, lsn)?;
        } else if subscription.polls_schema() && is_rewritten(&state.storage, &table.storage) {
            follow_rewrite(ddl, &mut state, table, truncated.contains(&table.oid))?;
        }
        if state.is_live() {
            state.membership = table.membership.clone();
            state.storage = table.storage.clone();
            state.save()?;
            altered.extend((old.definition != table.membership.definition).then_some((table.oid, old.definition)));
        }
    }
    let names: HashSet<&Name> = published.iter().map(|table| &table.name).collect();
    unpublish(ddl, |state| !names.contains(&state.remote))?;
    if subscription.polls_schema() { poll::tables_reached(ddl, findings, &altered) } else { Ok(()) }
}

/// A table that waits for its copy is not followed, but its copier will want its name.
fn free_names(ddl: Ddl<'_>, published: &[Published]) -> Result {
    let states = tables::all(ddl.subscription.id)?;
    let holders: HashMap<&Name, &TableState> = states.iter().map(|state| (&state.remote, state)).collect();
    for table in published {
        let is_other =
            |holder: &&TableState| ![0, table.oid].contains(&holder.remote_oid) && holder.from_lsn <= ddl.lsn;
        if holders.get(&table.name).is_some_and(is_other) {
            names::free_table(ddl, &table.name, table.oid)?;
        }
    }
    Ok(())
}

/// Whether none of a table's files is left. Partitions that come and go do not count.
pub fn is_rewritten(old: &str, new: &str) -> bool {
    let files: HashSet<&str> = new.split(',').collect();
    old != new && !old.split(',').any(|file| files.contains(file))
}

/// VACUUM FULL and TRUNCATE give a table new files too, but alter no column.
fn follow_rewrite(ddl: Ddl<'_>, state: &mut TableState, table: &Published, is_truncated: bool) -> Result {
    let then = &state.membership.definition;
    let now = &table.membership.definition;
    let is_altered = |number: &i16| then.column_version(number) != now.column_version(number);
    let is_computed = now.columns.keys().any(|number| !then.columns.contains_key(number));
    if then.columns.is_empty() || state.storage.is_empty() || !crate::catalog::sources::has_own_rows(state)? {
        Ok(())
    } else if table.membership.numbers.values().any(is_altered) {
        let reason = "the publisher has rewritten it and altered a column, which may have new values";
        match state.may_replace_rows(ddl.subscription) {
            true => state.missed_changes(ddl.subscription, reason, ddl.lsn),
            false => state.warn_of_gap(ddl.subscription, reason, "not done", ddl.lsn),
        }
    } else if is_truncated || is_computed || table.partitioned {
        Ok(())
    } else {
        let reason = "the publisher has rewritten it, which loses nothing unless it was unlogged for a while";
        state.warn_of_gap(ddl.subscription, reason, "not done", ddl.lsn)
    }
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
        was_interrupted(old, new).then_some(INTERRUPTED)
    }
}

pub(super) const INTERRUPTED: &str = "its publications may not have sent all its changes for a while";

/// Whether no publication is known to have had the table, and sent the same kinds of change, all the time in between.
fn was_interrupted(old: &Membership, new: &Membership) -> bool {
    let is_cut = |(name, paths): (&String, &Vec<u64>)| {
        let is_relisted = new.entries.get(name).is_none_or(|now| paths.iter().all(|path| !now.contains(path)));
        let versions = old.versions.get(name).zip(new.versions.get(name));
        let is_changed_back = versions.is_some_and(|(then, now)| then.options == now.options && then.row != now.row);
        is_relisted || is_changed_back
    };
    !old.entries.is_empty() && old.entries.iter().all(is_cut)
}

/// For a stream that has failed short of `lsn`, perhaps for want of the very changes that were left out. True if any
/// table is to be copied again.
pub fn copy_interrupted(subscription: &Subscription, published: &[Published], lsn: Lsn) -> Result<bool> {
    let mut has_found = false;
    for table in published {
        let Some(mut state) = tables::by_oid(subscription.id, table.oid)?.filter(TableState::is_live) else { continue };
        if subscription.copy_data && was_interrupted(&state.membership, &table.membership) {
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

/// As [`align::add_labels`], for the routine check.
pub fn add_labels_of(ddl: Ddl<'_>, enums: &[Enum]) -> Result {
    let as_object = |Enum { name, labels }: &Enum| {
        Object::named(name.clone(), Details::Enum { labels: labels.iter().map(|label| (0, label.clone())).collect() })
    };
    let mut objects: Vec<Object> = enums.iter().map(as_object).collect();
    super::localize::all(ddl.subscription.id, &mut objects)?;
    align::add_labels(ddl, &objects)
}
