//! The columns that the copy of a partition or child has added to its whole tree, ahead of the stream.
//!
//! Their names do not say which they are: the reports still to come may give those names to other columns.
use crate::columns::Places;
use description::{Attribute, earlier};
use std::collections::HashSet;

/// A table of the tree whose copy is from later than the report.
pub struct Heir<'a> {
    pub copied: Vec<Attribute>,
    /// `None` if the table was not in the tree yet.
    pub reported: Option<&'a [Attribute]>,
    pub places: Places,
}

/// What to add to the root's `followed` columns, for a plan that leads to `now`. A column with the root's number for it
/// gets renamed, and one with a negative number gets dropped.
pub fn added_ahead(followed: &[Attribute], now: &[Attribute], heirs: &[Heir<'_>]) -> Vec<Attribute> {
    let named = |name: &str| now.iter().find(|column| column.name == name);
    let mut seen: HashSet<&str> = followed.iter().map(|column| column.name.as_str()).collect();
    let mut added: Vec<Attribute> = Vec::new();
    let mut heirs: Vec<&Heir<'_>> = heirs.iter().collect();
    heirs.sort_by_key(|heir| heir.reported.is_none());
    for heir in heirs {
        for column in heir.copied.iter().filter(|column| column.inherited) {
            let here = heir.places.local_name(&column.name);
            if !seen.insert(here) {
                continue;
            }
            let same = heir.reported.and_then(|reported| named(&earlier(reported, column)?.name));
            let is_placed = |same: &Attribute| earlier(followed, same).or(earlier(&added, same)).is_some();
            match same {
                Some(same) if same.type_name == column.type_name && !is_placed(same) => {
                    added.extend((same.name != here).then(|| Attribute { name: here.into(), ..same.clone() }))
                }
                // Its report is still to come.
                None if heir.reported.is_some() && named(here).is_none() => {}
                _ => added.push(Attribute { name: here.into(), number: -1, ..Attribute::default() }),
            }
        }
    }
    added
}
