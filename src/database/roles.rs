//! What a role here may do that its namesake on the publisher may not.
use serde::Deserialize;
use std::collections::{BTreeMap, BTreeSet};

pub const SUPERUSER: &str = "SUPERUSER";
pub const LOGIN: &str = "LOGIN";

#[derive(Deserialize)]
pub struct Role {
    /// A managed service has it for its own ends.
    pub is_providers: bool,
    /// In this database.
    pub owns_objects: bool,
    /// The roles that it has been granted.
    groups: BTreeSet<String>,
    /// As CREATE ROLE has them.
    powers: BTreeSet<String>,
}

/// One server's, by name, without the predefined ones.
pub type Roles = BTreeMap<String, Role>;

impl Role {
    pub fn has(&self, power: &str) -> bool {
        self.powers.contains(power)
    }

    /// Its powers that `namesake` lacks. A superuser lacks none but to log in.
    pub fn powers_beyond<'a>(&'a self, namesake: &'a Role) -> impl Iterator<Item = &'a String> {
        self.powers.difference(&namesake.powers).filter(|power| *power == LOGIN || !namesake.has(SUPERUSER))
    }
}

/// What a member of `group` would gain here that it does not have on the publisher. The roles that `follow` the
/// publisher's are as they are there.
pub fn gain(group: &str, there: &Roles, here: &Roles, follow: &dyn Fn(&str) -> bool) -> Option<String> {
    let mut left = vec![group];
    let mut seen = BTreeSet::new();
    while let Some(name) = left.pop() {
        let Some(theirs) = there.get(name).filter(|theirs| seen.insert(name) && !theirs.has(SUPERUSER)) else {
            continue;
        };
        let ours = if !follow(name) { here.get(name) } else { None };
        let Some(ours) = ours else {
            left.extend(theirs.groups.iter().map(String::as_str));
            continue;
        };
        if let Some(power) = ours.powers_beyond(theirs).find(|power| *power != LOGIN) {
            return Some(format!("role {name} has {power} here, and not on the publisher"));
        }
        if let Some(other) = ours.groups.difference(&theirs.groups).next() {
            return Some(format!("role {name} is a member of {other} here, and not on the publisher"));
        }
        left.extend(ours.groups.iter().map(String::as_str));
    }
    None
}
