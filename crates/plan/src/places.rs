//! Which local column takes the values of each published one.
//!
//! As a rule it is the column of the same name. But one rename here is felt by every source of the table, and by every
//! partition that is published on its own. Until those follow, their old name leads to the new one.
use crate::columns::{Places, Planner};
use crate::{ColumnChange, Evidence, Sharing, Step};
use description::{Attribute, earlier};
use std::collections::HashSet;

const DISPLACED: &str = "its columns have taken names that other columns have here";

struct Place {
    /// The local column that has the values now.
    held: Option<String>,
    wanted: String,
}

/// Where a published column's values go from now on.
pub(crate) struct Placed {
    pub name: String,
    /// Its values are in another local column, and come to this one by a copy.
    pub is_displaced: bool,
}

impl Planner<'_> {
    /// Renames local columns. Returns the place of each of the source's.
    pub(crate) fn place(&mut self) -> Vec<Placed> {
        let places: Vec<Place> = self.source.now.iter().map(|column| self.place_of(column)).collect();
        let moves =
            |place: &Place| Some((place.held.clone().filter(|held| *held != place.wanted)?, place.wanted.clone()));
        let renames: Vec<(String, String)> = places.iter().filter_map(moves).collect();
        let is_vacated = |name: &String| renames.iter().any(|(from, _)| from == name);
        let mut in_the_way: Vec<String> = renames.iter().map(|(_, to)| to.clone()).collect();
        in_the_way.retain(|name| self.find(name).is_some() && !is_vacated(name));
        let wanted: HashSet<&String> = places.iter().map(|place| &place.wanted).collect();
        if wanted.len() == places.len() && in_the_way.iter().all(|name| self.may_give_way(name)) {
            in_the_way.iter().for_each(|name| self.change(name, ColumnChange::Drop));
            self.rename(renames);
            return places.into_iter().map(|place| Placed { name: place.wanted, is_displaced: false }).collect();
        }
        self.steps.push(Step::CopyAgain(DISPLACED));
        let by_name = |(column, place): (&Attribute, Place)| Placed {
            is_displaced: place.held.is_some_and(|held| held != column.name),
            name: column.name.clone(),
        };
        self.source.now.iter().zip(places).map(by_name).collect()
    }

    fn place_of(&self, column: &Attribute) -> Place {
        let is_here = |name: &String| self.find(name).is_some();
        let Some(was) = earlier(self.source.followed, column) else {
            // Another tenant may have added the column, and renamed it since.
            let is_free = |name: &String| self.source.followed.iter().all(|was| self.local_name(&was.name) != *name);
            // A report brings a tree's root to its own time first, so the column has its name there.
            let is_named = self.terms.evidence == Evidence::Reported && self.terms.policy.sharing == Sharing::Sole;
            let hint = self.source.places.get(&column.name).filter(|name| !is_named && is_here(name) && is_free(name));
            return Place { held: None, wanted: hint.unwrap_or(&column.name).clone() };
        };
        let held = Some(self.local_name(&was.name)).filter(is_here);
        // A tenant that is behind another does not take the column back through the names that it has had.
        let is_behind = self.terms.policy.sharing == Sharing::Tenant && held.as_ref() != Some(&was.name);
        let wanted = match &held {
            Some(held) if was.name == column.name || is_behind => held.clone(),
            _ => column.name.clone(),
        };
        Place { held, wanted }
    }

    fn rename(&mut self, mut renames: Vec<(String, String)>) {
        while !renames.is_empty() {
            let (from, to) = match renames.iter().position(|(_, to)| self.find(to).is_none()) {
                Some(at) => renames.remove(at),
                // The columns have taken each other's names.
                None => {
                    let passing = format!("pg_receiver_renaming_{}", renames.len());
                    (std::mem::replace(&mut renames[0].0, passing.clone()), passing)
                }
            };
            self.change(&from, ColumnChange::Rename(to));
        }
    }
}

impl Places {
    pub fn local_name<'a>(&'a self, published: &'a str) -> &'a str {
        self.get(published).map_or(published, String::as_str)
    }

    /// Another source has renamed a local column.
    pub fn follow_rename(&mut self, from: &str, to: &str) {
        match self.0.values_mut().find(|local| *local == from) {
            Some(local) => *local = to.into(),
            None => drop(self.0.entry(from.into()).or_insert(to.into())),
        }
    }

    pub fn get(&self, published: &str) -> Option<&String> {
        self.0.get(published)
    }
}
