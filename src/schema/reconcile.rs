//! Acts on a check of the publisher's catalog, for what the stream does not announce: tables that join or leave the
//! publications without being written to, changes that it has left out, and new enum labels.
use super::follow::{self, Seen};
use super::object::{Details, Object, table_key};
use super::poll::{self, Findings, names};
use super::{Ddl, align};
use crate::catalog::proof::{self, Cause};
use crate::catalog::review;
use crate::catalog::subscription::Subscription;
use crate::catalog::tables::{self, Attachment, Membership, Phase, TableState};
use crate::error::{Error, Result};
use crate::pg::text::Name;
use crate::publisher::catalog::Published;
use crate::publisher::survey::Enum;
use crate::sqlstate;
use std::collections::{HashMap, HashSet};
use stream::Lsn;

/// Brings the tables into line with `published`. The stream has passed `ddl.lsn`, and changed no table since that was
/// read. False if a table has changed since its copy began, and has to be looked at again once that is in.
pub fn reconcile(ddl: Ddl<'_>, published: &[Published], findings: &Findings) -> Result<bool> {
    let Ddl { subscription, lsn } = ddl;
    super::review::follow_and_copy(ddl)?;
    let mut admitted = Vec::new();
    for table in published {
        admitted.extend(review::admits(subscription, table.oid)?.then_some(table));
    }
    let published = &admitted[..];
    if subscription.polls_schema() {
        free_names(ddl, published)?;
    }
    let mut altered = Vec::new();
    let mut is_complete = true;
    for table in published {
        let seen = Seen { oid: table.oid, name: &table.name, columns: &table.columns, lsn };
        let mut state = follow::follow(subscription, &seen, &mut || Ok(()))?;
        if lsn < state.from_lsn || (&state.storage, &state.membership) == (&table.storage, &table.membership) {
            continue;
        }
        if !state.is_live() {
            is_complete &= matches!(state.state, Phase::Waiting | Phase::Unpublished);
            continue;
        }
        let old = state.membership.clone();
        state.membership = table.membership.with_columns_of(&old);
        for returned in table.membership.partitions.keys().filter(|oid| !old.partitions.contains_key(*oid)) {
            proof::withdraw(state.id, &has_left(returned))?;
        }
        if let Some(reason) = gap_between(subscription, &old, &table.membership) {
            state.missed_changes(subscription, reason, lsn)?;
        } else if subscription.polls_schema() && is_rewritten(&state.storage, &table.storage) {
            follow_rewrite(ddl, &mut state, table)?;
        }
        if state.is_live() {
            doubt_files(ddl, &state, &old, table)?;
            state.membership = table.membership.clone();
            state.storage = table.storage.clone();
            state.save()?;
            altered.extend((old.definition != table.membership.definition).then_some((table.oid, old.definition)));
        }
    }
    let names: HashSet<&Name> = published.iter().map(|table| &table.name).collect();
    unpublish(ddl, |state| !names.contains(&state.remote))?;
    if subscription.polls_schema() {
        poll::tables_reached(ddl, findings, &altered)?;
    }
    Ok(is_complete)
}

/// A table that waits for its copy is not followed, but its copier will want its name.
fn free_names(ddl: Ddl<'_>, published: &[&Published]) -> Result {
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

/// Whether the table, or a partition, has a file that it neither had before nor was created with.
fn has_new_file(state: &TableState, table: &Published) -> bool {
    let before: HashSet<&str> = state.storage.split(',').collect();
    let is_new =
        |file: &str| !file.is_empty() && !before.contains(file) && !table.membership.partitions.contains_key(file);
    (!state.storage.is_empty() || table.partitioned && !state.membership.entries.is_empty())
        && table.storage.split(',').any(is_new)
}

/// A new file is all that shows of a spell of being unlogged, or of the TRUNCATE of one partition. A TRUNCATE in the stream
/// does not explain it, since a load may have followed while the table was unlogged. `old` is the earlier membership.
fn doubt_files(ddl: Ddl<'_>, state: &TableState, old: &Membership, table: &Published) -> Result {
    let subscription = ddl.subscription;
    if has_new_file(state, table) {
        proof::doubt(state.id, Cause::Gap, "the publisher has rewritten or truncated it")?;
    }
    let follows_drops = subscription.follow_ddl && (subscription.brings_all() || subscription.capture_secret.is_some());
    for lost in old.partitions.keys().filter(|oid| !table.membership.partitions.contains_key(*oid)) {
        if !(follows_drops && ddl.store().ours(&table_key(table.oid))?.is_some()) {
            proof::doubt(state.id, Cause::Kept, &has_left(lost))?;
        }
    }
    Ok(())
}

fn has_left(partition: &str) -> String {
    format!("a partition has left it on the publisher (OID {partition}), and its rows are kept here")
}

/// A rewrite that has altered a column may have given every row a new value.
fn follow_rewrite(ddl: Ddl<'_>, state: &mut TableState, table: &Published) -> Result {
    let then = &state.membership.definition;
    let now = &table.membership.definition;
    let is_altered = |number: &i16| then.column_version(number) != now.column_version(number);
    let may_have_new_values =
        !then.columns.is_empty() && !state.storage.is_empty() && table.membership.numbers.values().any(is_altered);
    if !may_have_new_values
        || !state.may_replace_rows(ddl.subscription)
        || !crate::catalog::sources::has_own_rows(state)?
    {
        return Ok(());
    }
    let reason = "the publisher has rewritten it and altered a column, which may have new values";
    state.missed_changes(ddl.subscription, reason, ddl.lsn)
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

pub(super) const INTERRUPTED: &str = "its publications may not have sent all its changes for a while";

/// Whether no publication is known to have had the table, and sent the same kinds of change, all the time in between.
fn was_interrupted(subscription: &Subscription, old: &Membership, new: &Membership) -> bool {
    let is_cut = |(name, paths): (&String, &Vec<u64>)| {
        let is_relisted = new.entries.get(name).is_none_or(|now| paths.iter().all(|path| !now.contains(path)));
        let versions = old.versions.get(name).zip(new.versions.get(name));
        let is_changed_back = versions.is_some_and(|(then, now)| then.options == now.options && then.row != now.row);
        // A clone's publication of all tables gives way to a list of them with no gap.
        let is_converted =
            subscription.own_publication.as_ref() == Some(name) && paths.contains(&0) && new.entries.contains_key(name);
        is_relisted && !is_converted || is_changed_back
    };
    !old.entries.is_empty() && old.entries.iter().all(is_cut)
}

/// For a stream that has failed short of `lsn`, perhaps for want of the very changes that were left out. True if any
/// table is to be copied again.
pub fn copy_interrupted(
    subscription: &Subscription,
    published: &[Published],
    lsn: Lsn,
    failure: &Error,
) -> Result<bool> {
    let mut has_found = false;
    for table in published {
        let Some(mut state) = tables::by_oid(subscription.id, table.oid)?.filter(TableState::is_live) else { continue };
        if subscription.copy_data && was_interrupted(subscription, &state.membership, &table.membership) {
            state.copy_again(subscription, INTERRUPTED, lsn)?;
            has_found = true;
        } else if subscription.copy_data
            && collides(&state, failure)
            && has_new_file(&state, table)
            && state.may_replace_rows(subscription)
            && proof::reason_to_keep_rows(state.id)?.is_none()
        {
            state.copy_again(
                subscription,
                "the publisher has rewritten or truncated it, and its rows collide here",
                lsn,
            )?;
            has_found = true;
        }
    }
    Ok(has_found)
}

fn collides(state: &TableState, failure: &Error) -> bool {
    failure.code == sqlstate::UNIQUE_VIOLATION && failure.remote_table.is_none_or(|table| table == state.remote_oid)
}

/// Their rows stay.
pub fn unpublish(ddl: Ddl<'_>, is_gone: impl Fn(&TableState) -> bool) -> Result {
    let mut states = tables::all(ddl.subscription.id)?;
    states.retain(|state| state.is_live() && state.from_lsn <= ddl.lsn && is_gone(state));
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
