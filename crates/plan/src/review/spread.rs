//! Takes each mask to every column that holds the same values.
use super::{ForeignKey, Given, Masks, Relation};
use description::rewrite;
use std::collections::HashMap;

pub struct Spread<'a> {
    relations: HashMap<u32, &'a Relation>,
    given: &'a HashMap<u32, Given>,
    children: HashMap<u32, Vec<u32>>,
    referrers: HashMap<u32, Vec<(u32, &'a ForeignKey)>>,
    masks: HashMap<u32, Masks>,
}

impl<'a> Spread<'a> {
    pub fn from_mappings(relations: &'a [Relation], given: &'a HashMap<u32, Given>) -> Spread<'a> {
        let mut spread = Spread {
            relations: relations.iter().map(|relation| (relation.oid, relation)).collect(),
            given,
            children: HashMap::new(),
            referrers: HashMap::new(),
            masks: HashMap::new(),
        };
        let mut own = Vec::new();
        for relation in relations {
            relation.parents.iter().for_each(|parent| spread.children.entry(*parent).or_default().push(relation.oid));
            for key in &relation.foreign_keys {
                spread.referrers.entry(key.target).or_default().push((relation.oid, key));
            }
            for column in &relation.columns {
                let mask = given.get(&relation.oid).and_then(|given| given.columns.get(&column.name));
                own.extend(mask.map(|mask| (relation.oid, column.name.clone(), mask.clone())));
            }
        }
        // A table's own mask comes before any that reaches it.
        own.retain(|(table, column, mask)| spread.set(*table, column, mask));
        own.into_iter().for_each(|(table, column, mask)| spread.pass_on(table, column, mask));
        spread
    }

    pub fn of(&self, table: u32) -> Masks {
        self.masks.get(&table).cloned().unwrap_or_default()
    }

    /// Does nothing if the column has a mask already.
    pub fn add(&mut self, table: u32, column: &str, mask: Option<String>) {
        if self.set(table, column, &mask) {
            self.pass_on(table, column.into(), mask);
        }
    }

    fn set(&mut self, table: u32, column: &str, mask: &Option<String>) -> bool {
        let masks = self.masks.entry(table).or_default();
        let is_unmasked = self.given.get(&table).is_some_and(|given| given.unmasks(column));
        !is_unmasked && !masks.contains_key(column) && masks.insert(column.into(), mask.clone()).is_none()
    }

    fn pass_on(&mut self, table: u32, column: String, mask: Option<String>) {
        let mut waiting = vec![(table, column, mask)];
        while let Some((table, column, mask)) = waiting.pop() {
            for (table, column, mask) in self.next_to(table, &column, &mask) {
                if self.set(table, &column, &mask) {
                    waiting.push((table, column, mask));
                }
            }
        }
    }

    fn next_to(&self, table: u32, column: &str, mask: &Option<String>) -> Vec<(u32, String, Option<String>)> {
        let Some(relation) = self.relations.get(&table) else { return Vec::new() };
        let below = self.children.get(&table).into_iter().flatten().copied();
        let mut next: Vec<_> =
            below.chain(self.coming_root(relation)).map(|oid| (oid, column.into(), mask.clone())).collect();
        let generated = relation.columns.iter().filter(|other| other.inputs.iter().any(|input| input == column));
        next.extend(generated.map(|other| (table, other.name.clone(), Some(NULL.into()))));
        for (referrer, key) in self.referrers.get(&table).into_iter().flatten() {
            if let Some(at) = key.referenced.iter().position(|name| name == column) {
                next.push((*referrer, key.columns[at].clone(), Some(across(key, relation, mask))));
            }
        }
        next
    }

    /// The table under whose name a partition's rows come.
    fn coming_root(&self, partition: &Relation) -> Option<u32> {
        let parent =
            |below: &&Relation| self.relations.get(below.parents.first().filter(|_| below.is_partition)?).copied();
        std::iter::successors(Some(partition), parent).skip(1).find(|above| above.comes).map(|root| root.oid)
    }
}

const NULL: &str = "NULL";

fn quoted(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

/// Whether a name in an expression is that of this column.
pub fn is_column(token: &str, column: &str) -> bool {
    token.trim() == quoted(column) || token.trim().to_ascii_lowercase() == column
}

/// The mask of a referenced column, in the names of the table that refers to it. NULL if that lacks one of its inputs.
fn across(key: &ForeignKey, target: &Relation, mask: &Option<String>) -> String {
    let Some(sql) = mask else { return NULL.into() };
    let mut renamed = String::new();
    for token in rewrite::tokens(sql) {
        match key.referenced.iter().position(|name| is_column(token, name)) {
            Some(at) => renamed += &quoted(&key.columns[at]),
            None if target.columns.iter().any(|column| is_column(token, &column.name)) => return NULL.into(),
            None => renamed += token,
        }
    }
    renamed
}
