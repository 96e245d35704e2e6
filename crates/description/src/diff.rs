//! The steps from one description of an object to the next.
//!
//! Whoever takes them checks each against the subscriber's object: a statement on a parent, or a person, may have made
//! it already.
use crate::{Attribute, Details, Table};

/// For anything but a table.
#[derive(Debug, PartialEq)]
pub enum Step<'a> {
    RenameLabel {
        from: &'a str,
        to: &'a str,
    },
    /// Add whichever of these are missing, each in its place.
    HaveLabels(Vec<&'a str>),
    SetDefault(Option<&'a str>),
    SetNotNull(bool),
    DropAttribute(&'a str),
    AddAttribute(&'a Attribute),
    RenameAttribute {
        from: &'a str,
        to: &'a str,
    },
    RetypeAttribute(&'a Attribute),
    SetSequenceOptions(&'a str),
    /// By a statement that starts with CREATE OR REPLACE.
    Replace(&'a str),
    Validate,
}

/// `is_asked` says that the command was about this object. If it only used it, a type's name or a function's text may
/// differ just because something that they mention has been renamed.
pub fn object<'a, N, P>(old: &'a Details<N, P>, new: &'a Details<N, P>, is_asked: bool) -> Vec<Step<'a>> {
    let mut steps = Vec::new();
    match (old, new) {
        (Details::Enum { labels: before }, Details::Enum { labels }) => {
            for (oid, to) in labels {
                if let Some((_, from)) = before.iter().find(|(earlier, from)| earlier == oid && from != to) {
                    steps.push(Step::RenameLabel { from, to });
                }
            }
            steps.push(Step::HaveLabels(labels.iter().map(|(_, label)| label.as_str()).collect()));
        }
        (
            Details::Domain { default: old_default, not_null: was_not_null, .. },
            Details::Domain { default, not_null, .. },
        ) => {
            if old_default != default {
                steps.push(Step::SetDefault(default.as_deref()));
            }
            if was_not_null != not_null {
                steps.push(Step::SetNotNull(*not_null));
            }
        }
        (Details::Composite { columns: before }, Details::Composite { columns }) => {
            steps = attributes(before, columns, is_asked)
        }
        (Details::Other(was), Details::Other(now)) => {
            steps = attributes(&was.columns, &now.columns, is_asked);
            if now.word == "VIEW" && was.statements != now.statements {
                steps.retain(|step| matches!(step, Step::RenameAttribute { .. }));
                steps.extend(now.statements.iter().map(|statement| Step::Replace(statement)));
            }
        }
        (Details::Sequence { definition: before, .. }, Details::Sequence { definition, .. })
            if before != definition =>
        {
            steps.push(Step::SetSequenceOptions(definition))
        }
        (Details::Function { definition: before, .. }, Details::Function { definition, .. })
            if before != definition && is_asked =>
        {
            steps.push(Step::Replace(definition))
        }
        (Details::Check(was), Details::Check(now))
        | (Details::ForeignKey(was), Details::ForeignKey(now))
        | (Details::Index(was), Details::Index(now))
            if was.not_valid && !now.not_valid =>
        {
            steps.push(Step::Validate)
        }
        _ => {}
    }
    steps
}

fn attributes<'a>(before: &'a [Attribute], columns: &'a [Attribute], is_asked: bool) -> Vec<Step<'a>> {
    let mut steps: Vec<Step<'a>> = dropped(before, columns).map(|gone| Step::DropAttribute(&gone.name)).collect();
    for column in columns {
        let Some(was) = earlier(before, column) else {
            steps.push(Step::AddAttribute(column));
            continue;
        };
        if was.name != column.name {
            steps.push(Step::RenameAttribute { from: &was.name, to: &column.name });
        }
        if was.type_name != column.type_name && is_asked {
            steps.push(Step::RetypeAttribute(column));
        }
    }
    steps
}

/// A column is known by its number, which outlasts a rename and is never used again.
pub fn earlier<'a>(before: &'a [Attribute], column: &Attribute) -> Option<&'a Attribute> {
    before.iter().find(|was| was.number == column.number)
}

pub fn dropped<'a>(before: &'a [Attribute], now: &'a [Attribute]) -> impl Iterator<Item = &'a Attribute> {
    before.iter().filter(|was| earlier(now, was).is_none())
}

/// For a table, beyond its columns.
#[derive(Debug, PartialEq)]
pub enum TableStep<'a, N> {
    /// The partition with this OID.
    Detach(u32),
    Attach,
    NoInherit(&'a N),
    Inherit(&'a N),
    ResetOptions(Vec<&'a str>),
    SetOptions(&'a str),
    SetIdentity(&'a str),
}

/// With `has_gap`, commands between the two may have been left out.
pub fn table<'a, N: PartialEq, P>(old: &'a Table<N, P>, new: &'a Table<N, P>, has_gap: bool) -> Vec<TableStep<'a, N>> {
    let detached = old.partitions.iter().filter(|oid| !new.partitions.contains(oid));
    let mut steps: Vec<_> = detached.map(|&oid| TableStep::Detach(oid)).collect();
    if new.bound.is_some() && (old.bound.is_none() || has_gap) {
        steps.push(TableStep::Attach);
    }
    if old.bound.is_none() && new.bound.is_none() {
        steps.extend(old.parents.iter().filter(|parent| !new.parents.contains(parent)).map(TableStep::NoInherit));
        steps.extend(new.parents.iter().filter(|parent| !old.parents.contains(parent)).map(TableStep::Inherit));
    }
    if old.options != new.options && !old.options.is_empty() {
        steps.push(TableStep::ResetOptions(
            old.options.split(", ").filter_map(|option| option.split(" = ").next()).collect(),
        ));
    }
    if old.options != new.options && !new.options.is_empty() {
        steps.push(TableStep::SetOptions(&new.options));
    }
    if old.identity != new.identity {
        steps.extend(new.identity.as_deref().map(TableStep::SetIdentity));
    }
    steps
}

/// Whether a row that the old table took may find no place in the new one.
pub fn is_stricter<N, P>(old: &Table<N, P>, new: &Table<N, P>) -> bool {
    let refuses_null =
        |column: &Attribute| column.not_null && earlier(&old.columns, column).is_some_and(|was| !was.not_null);
    new.columns.iter().any(refuses_null) || old.partitions.iter().any(|oid| !new.partitions.contains(oid))
}

/// For a table's column, beyond its name.
#[derive(Debug, PartialEq)]
pub enum ColumnStep<'a> {
    DropExpression,
    DropIdentity,
    Retype,
    SetDefault,
    SetNotNull(bool),
    AddIdentity,
    SetGenerated(&'a str),
    SetStorage(&'a str),
}

/// In an order that the server accepts: an identity needs NOT NULL, and a default needs the new type.
pub fn column<'a>(old: &Attribute, new: &'a Attribute) -> Vec<ColumnStep<'a>> {
    let mut steps = Vec::new();
    if old.generated.is_some() && new.generated.is_none() {
        steps.push(ColumnStep::DropExpression);
    }
    if old.identity.is_some() && new.identity.is_none() {
        steps.push(ColumnStep::DropIdentity);
    }
    if (&old.type_name, old.type_oid) != (&new.type_name, new.type_oid) {
        steps.push(ColumnStep::Retype);
    }
    if old.default != new.default && new.generated.is_none() && new.identity.is_none() {
        steps.push(ColumnStep::SetDefault);
    }
    // One that was never validated has a name all the same.
    if old.not_null != new.not_null || !new.not_null && old.not_null_name.is_some() && new.not_null_name.is_none() {
        steps.push(ColumnStep::SetNotNull(new.not_null));
    }
    match (&old.identity, &new.identity) {
        (None, Some(_)) => steps.push(ColumnStep::AddIdentity),
        (Some(before), Some(when)) if before != when => steps.push(ColumnStep::SetGenerated(when)),
        _ => {}
    }
    if old.storage != new.storage {
        steps.extend(new.storage.as_deref().map(ColumnStep::SetStorage));
    }
    steps
}
