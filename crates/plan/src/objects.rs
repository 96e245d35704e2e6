//! The plans for a table beyond its columns and parts, and for each kind of object that holds no rows.
use crate::{ObjectChange, Refusal, Step, TableChange, Terms, When};
use description::{Attribute, Details, Table, earlier};
use std::fmt::Display;

const MISREAD: &str = "the values of one of its types have changed their meaning";

type Labels = [(u32, String)];

pub fn table<N: PartialEq + Display, P>(old: &Table<N, P>, new: &Table<N, P>, when: When<'_>) -> Vec<Step> {
    let detached = old.partitions.iter().filter(|oid| !new.partitions.contains(oid));
    let mut changes: Vec<TableChange> = detached.map(|&oid| TableChange::Detach(oid)).collect();
    // Before a copy, commands between the two descriptions have been passed over.
    if new.bound.is_some() && (old.bound.is_none() || when == When::Copying) {
        changes.push(TableChange::Attach);
    }
    if old.bound.is_none() && new.bound.is_none() {
        let only_in = |one: &[N], other: &[N]| -> Vec<String> {
            one.iter().filter(|parent| !other.contains(parent)).map(N::to_string).collect()
        };
        changes.extend(only_in(&old.parents, &new.parents).into_iter().map(TableChange::NoInherit));
        changes.extend(only_in(&new.parents, &old.parents).into_iter().map(TableChange::Inherit));
    }
    if old.options != new.options && !old.options.is_empty() {
        let names = old.options.split(", ").filter_map(|option| option.split(" = ").next());
        changes.push(TableChange::ResetOptions(names.map(str::to_owned).collect()));
    }
    if old.options != new.options && !new.options.is_empty() {
        changes.push(TableChange::SetOptions(new.options.clone()));
    }
    if old.identity != new.identity {
        changes.extend(new.identity.clone().map(TableChange::SetReplicaIdentity));
    }
    changes.into_iter().map(Step::Table).collect()
}

/// As much of `now` as may be followed at this time.
pub fn target<N: Clone, P: Clone>(old: &Details<N, P>, now: &Details<N, P>, when: When<'_>) -> Details<N, P> {
    let mut target = now.clone();
    match (old, &mut target, when) {
        (.., When::Reached) => {}
        (Details::Enum { labels: before }, Details::Enum { labels }, _) => {
            *labels = labels_for_now(before, labels, when)
        }
        (Details::Domain { not_null: was_not_null, .. }, Details::Domain { not_null, .. }, _) => {
            *not_null &= was_not_null
        }
        (.., When::Copying | When::Refused(Refusal::Record)) => {}
        (Details::Composite { .. } | Details::Other(_), ..) => return old.clone(),
        _ => {}
    }
    if when != When::Reached && is_misread(old, &target) { old.clone() } else { target }
}

/// Older rows still come under a label's old name, so that is kept until a row has the new one.
fn labels_for_now(before: &Labels, now: &Labels, when: When<'_>) -> Vec<(u32, String)> {
    let label_for_now = |(oid, label): &(u32, String)| {
        let is_wanted = when == When::Copying || when == When::Refused(Refusal::Label(label));
        match before.iter().find(|(earlier, _)| earlier == oid) {
            Some(old) if !is_wanted => Some(old.clone()),
            None if !is_wanted && before.iter().any(|(_, old)| old == label) => None,
            _ => Some((*oid, label.clone())),
        }
    };
    now.iter().filter_map(label_for_now).collect()
}

/// Whether a value's text has come to mean something else. Where that is only inferred, rows may have been read in the
/// old sense unnoticed.
fn is_misread<N, P>(old: &Details<N, P>, new: &Details<N, P>) -> bool {
    match (old, new) {
        (Details::Enum { labels: before }, Details::Enum { labels }) => {
            before.iter().any(|(was, name)| labels.iter().any(|(oid, label)| label == name && oid != was))
        }
        (Details::Composite { columns: before }, Details::Composite { columns }) => {
            before.iter().any(|was| earlier(columns, was).is_none())
                && columns.iter().any(|column| earlier(before, column).is_none())
        }
        _ => false,
    }
}

/// `members` has the local object's labels or attributes. `is_asked` says that the command was about this object: if it
/// only used it, a type's name or a function's text may differ just because something that they mention has been renamed.
///
/// An object that other sources use too only ever comes to take more values.
pub fn object<N, P>(
    members: &[String],
    old: &Details<N, P>,
    new: &Details<N, P>,
    is_asked: bool,
    terms: Terms<'_>,
) -> Vec<Step> {
    let is_shared = terms.owners.has_other_users;
    let mut steps = Vec::new();
    if terms.evidence == crate::Evidence::Inferred && is_misread(old, new) {
        steps.push(Step::CopyAgain(MISREAD));
    }
    let mut changes = Vec::new();
    match (old, new) {
        (Details::Enum { labels: before }, Details::Enum { labels }) => {
            let mut present = members.to_vec();
            if !is_shared {
                changes = rename_labels(&mut present, before, labels);
            } else if before.iter().any(|label| !labels.contains(label)) {
                steps.push(Step::CopyAgain(MISREAD));
            }
            changes.extend(add_labels(&present, labels));
        }
        (
            Details::Domain { default: old_default, not_null: was_not_null, .. },
            Details::Domain { default, not_null, .. },
        ) => {
            if old_default != default && !is_shared {
                changes.push(ObjectChange::SetDefault(default.clone()));
            }
            if was_not_null != not_null && !(*not_null && is_shared) {
                changes.push(ObjectChange::SetNotNull(*not_null));
            }
        }
        (Details::Composite { columns: before }, Details::Composite { columns }) => {
            changes = attributes(members, before, columns, is_asked);
            if is_shared && changes.iter().any(|change| !matches!(change, ObjectChange::RenameAttribute { .. })) {
                changes.insert(0, ObjectChange::ReleaseSharedColumns);
                steps.push(Step::CopyAgain(MISREAD));
            }
        }
        (Details::Other(was), Details::Other(now)) if !is_shared => {
            changes = attributes(members, &was.columns, &now.columns, is_asked);
            if now.word == "VIEW" && was.statements != now.statements {
                changes.retain(|change| matches!(change, ObjectChange::RenameAttribute { .. }));
                changes.extend(now.statements.iter().cloned().map(ObjectChange::Replace));
            }
        }
        (Details::Sequence { definition: before, .. }, Details::Sequence { definition, .. })
            if before != definition =>
        {
            changes.push(ObjectChange::SetSequenceOptions(definition.clone()))
        }
        (Details::Function { definition: before, .. }, Details::Function { definition, .. })
            if before != definition && is_asked =>
        {
            changes.push(ObjectChange::Replace(definition.clone()))
        }
        (Details::Check(was), Details::Check(now))
        | (Details::ForeignKey(was), Details::ForeignKey(now))
        | (Details::Index(was), Details::Index(now))
            if was.not_valid && !now.not_valid =>
        {
            changes.push(ObjectChange::Validate)
        }
        _ => {}
    }
    steps.extend(changes.into_iter().map(Step::Object));
    steps
}

/// Whether a composite value, whose fields go by their places, would have one under the name of another of `members`.
pub fn is_misplaced(members: &[String], columns: &[Attribute]) -> bool {
    members.iter().zip(columns).any(|(here, column)| *here != column.name && members.contains(&column.name))
}

/// For a composite type that other sources use too, with the attributes `members`, and that is to stand for a new one.
pub fn successor(members: &[String], columns: &[Attribute]) -> Vec<Step> {
    if members.len() == columns.len() && !is_misplaced(members, columns) {
        return Vec::new();
    }
    vec![Step::CopyAgain(MISREAD), Step::Object(ObjectChange::ReleaseSharedColumns)]
}

/// For the label or attribute in that place, while another takes its name.
fn interim_name(at: usize) -> String {
    format!("pg_receiver_renaming_{at}")
}

fn rename_labels(present: &mut [String], before: &Labels, now: &Labels) -> Vec<ObjectChange> {
    let mut renames: Vec<(usize, &String)> = Vec::new();
    for (oid, label) in now {
        let old = before.iter().find(|(was, old)| was == oid && old != label);
        renames.extend(old.and_then(|(_, old)| present.iter().position(|here| here == old)).map(|at| (at, label)));
    }
    let mut changes = Vec::new();
    let mut rename = |label: &mut String, to: String| {
        changes.push(ObjectChange::RenameLabel { from: std::mem::replace(label, to.clone()), to })
    };
    // Labels that take each other's names are first given names of their own.
    for &(at, _) in &renames {
        if renames.iter().any(|(_, wanted)| **wanted == present[at]) {
            rename(&mut present[at], interim_name(at));
        }
    }
    renames.into_iter().for_each(|(at, wanted)| rename(&mut present[at], wanted.clone()));
    changes
}

/// Those of `labels` that are not `present`, each in its place.
pub fn add_labels(present: &[String], labels: &Labels) -> Vec<ObjectChange> {
    let missing = labels.iter().enumerate().filter(|(_, (_, label))| !present.contains(label));
    let add = |(at, (_, label)): (usize, &(u32, String))| {
        let before = labels[at..].iter().map(|(_, later)| later).find(|later| present.contains(later));
        ObjectChange::AddLabel { label: label.clone(), before: before.cloned() }
    };
    missing.map(add).collect()
}

fn attributes(present: &[String], before: &[Attribute], now: &[Attribute], is_asked: bool) -> Vec<ObjectChange> {
    let mut present = present.to_vec();
    let mut changes = Vec::new();
    for gone in before.iter().filter(|was| earlier(now, was).is_none()) {
        present.retain(|name| *name != gone.name);
        changes.push(ObjectChange::DropAttribute(gone.name.clone()));
    }
    // Only an attribute's place shows whether it has its old name still: another source may have renamed it already.
    // Attributes that take each other's names are first given names of their own.
    let mut kept: Vec<Attribute> = before.iter().filter(|was| earlier(now, was).is_some()).cloned().collect();
    for (at, (was, here)) in kept.iter_mut().zip(&mut present).enumerate() {
        let is_wanted = |other: &Attribute| other.name == was.name && other.number != was.number;
        if *here == was.name && now.iter().any(|other| is_wanted(other) && earlier(before, other).is_some()) {
            was.name = interim_name(at);
            let from = std::mem::replace(here, was.name.clone());
            changes.push(ObjectChange::RenameAttribute { from, to: was.name.clone() });
        }
    }
    for column in now {
        let name = column.name.clone();
        let type_name = column.type_name.clone();
        let was = earlier(&kept, column);
        match was {
            _ if present.contains(&name) => {}
            None => changes.push(ObjectChange::AddAttribute { name: name.clone(), type_name: type_name.clone() }),
            Some(was) if was.name == name => {}
            Some(was) => {
                let is_unrenamed =
                    |(other, here): &(&Attribute, &mut String)| other.name == was.name && **here == was.name;
                if let Some((_, here)) = kept.iter().zip(&mut present).find(is_unrenamed) {
                    let from = std::mem::replace(here, name.clone());
                    changes.push(ObjectChange::RenameAttribute { from, to: name.clone() })
                }
            }
        }
        if is_asked && was.is_some_and(|was| was.type_name != type_name) {
            changes.push(ObjectChange::RetypeAttribute { name, type_name });
        }
    }
    changes
}
