//! The entries of NOT NULL, whose statements have a constraint's name only from version 18.
use crate::{Entry, scan};

/// What is before `ADD CONSTRAINT`, the name, and whether children inherit it.
fn parts(entry: &Entry) -> Option<(&str, &str, bool)> {
    let (alter, constraint) = scan::split(entry.statements.first()?, "ADD CONSTRAINT ")?;
    let (name, column) = scan::split(constraint, " NOT NULL ")?;
    Some((alter, name, scan::split(column, " NO INHERIT").is_none()))
}

/// The statements that make the copy's like the source's. There are none if either has no name of its own.
pub fn realign(source: &Entry, copy: &Entry) -> Vec<String> {
    let Some(((alter, name, is_inherited), (_, old_name, was_inherited))) = parts(source).zip(parts(copy)) else {
        return Vec::new();
    };
    // Renaming reaches the children that inherit it, and fails if theirs have other names.
    let steps = [
        (was_inherited && !is_inherited).then(|| format!("{alter}ALTER CONSTRAINT {old_name} NO INHERIT")),
        (name != old_name).then(|| format!("{alter}RENAME CONSTRAINT {old_name} TO {name}")),
        (is_inherited && !was_inherited).then(|| format!("{alter}ALTER CONSTRAINT {name} INHERIT")),
    ];
    steps.into_iter().flatten().collect()
}

/// Whether a domain differs only in that this server has had to name its NOT NULL, which the publisher cannot.
pub fn is_only_named(source: &Entry, wanted: &str, present: &str) -> bool {
    let unnamed = || {
        let (before, constraint) = scan::split(present, " CONSTRAINT ")?;
        Some(format!("{before} {}", scan::split(constraint, " ")?.1))
    };
    source.kind == "DOMAIN" && unnamed().is_some_and(|unnamed| unnamed == wanted)
}
