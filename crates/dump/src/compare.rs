//! Pairs the entries of two databases.
use crate::{Entry, not_null};
use std::collections::{HashMap, HashSet};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Difference<'a> {
    Missing(&'a Entry),
    Extra(&'a Entry),
    /// Only in its owner.
    OtherOwner {
        source: &'a Entry,
        copy: &'a Entry,
    },
    /// The first statement is alike, and those that tune its object are not.
    OtherTuning {
        source: &'a Entry,
        copy: &'a Entry,
    },
    Unlike {
        source: &'a Entry,
        copy: &'a Entry,
    },
}

impl<'a> Difference<'a> {
    /// The source's, if it has one.
    pub fn entry(self) -> &'a Entry {
        match self {
            Difference::Missing(entry) | Difference::Extra(entry) => entry,
            Difference::OtherOwner { source, .. }
            | Difference::OtherTuning { source, .. }
            | Difference::Unlike { source, .. } => source,
        }
    }
}

pub struct Comparison<'a> {
    /// In the order in which to deal with them: what is extra, dependents first, and then the rest as it can be made.
    pub differences: Vec<Difference<'a>>,
    /// What both have: the source's entry and the copy's.
    pub pairs: Vec<(&'a Entry, &'a Entry)>,
}

/// Says whether the first statements of the source's entry and the copy's, which differ as text, make the same thing.
pub type Equivalence<'a> = &'a mut dyn FnMut(&Entry, &Entry) -> bool;

pub fn compare<'a>(source: &'a [Entry], copy: &'a [Entry], is_equivalent: Equivalence<'_>) -> Comparison<'a> {
    // One with nothing but withheld statements is the state of a partition's trigger.
    let is_compared = |entry: &&Entry| !entry.statements.is_empty() || entry.withheld.is_empty();
    let mut unpaired = HashMap::<[&str; 4], Vec<usize>>::new();
    for (at, entry) in copy.iter().enumerate().rev().filter(|(_, entry)| is_compared(entry)) {
        unpaired.entry(entry.key()).or_default().push(at);
    }
    let mut others = Vec::new();
    let mut pairs = Vec::new();
    for entry in source.iter().filter(is_compared) {
        // Comments on overloaded objects, and names with spaces, can share a key.
        let namesake = unpaired.get_mut(&entry.key()).and_then(|places| {
            let same = places.iter().rposition(|&at| copy[at].statements == entry.statements);
            Some(&copy[places.remove(same.or(places.len().checked_sub(1))?)])
        });
        pairs.extend(namesake.map(|namesake| (entry, namesake)));
        others.extend(namesake.map_or(Some(Difference::Missing(entry)), |copy| differ(entry, copy, is_equivalent)));
    }
    let mut extra: Vec<usize> = unpaired.into_values().flatten().collect();
    extra.sort_unstable_by(|one, other| other.cmp(one));
    let mut differences: Vec<Difference<'_>> =
        extra.into_iter().map(|at| Difference::Extra(&copy[at])).chain(others).collect();
    // Nothing is opened before all that closes is there, and no event trigger sees the rest being made.
    differences.sort_by_key(|difference| match difference {
        Difference::Extra(entry) => u8::from(entry.hides_rows()),
        _ if difference.entry().kind == "EVENT TRIGGER" => 3,
        _ if difference.entry().is_grant() => 2,
        _ => 0,
    });
    Comparison { differences: without_properties_of_the_absent(differences), pairs }
}

fn differ<'a>(source: &'a Entry, copy: &'a Entry, is_equivalent: Equivalence<'_>) -> Option<Difference<'a>> {
    match (source.kind.as_str(), source.statements.split_first(), copy.statements.split_first()) {
        // Their properties are entries of their own.
        ("TABLE" | "SEQUENCE" | "SCHEMA", ..) => {}
        ("NOT NULL", ..) => {
            return (!not_null::realign(source, copy).is_empty()).then_some(Difference::Unlike { source, copy });
        }
        _ if source.is_grant() => {
            return (rights(source, source) != rights(copy, source)).then_some(Difference::Unlike { source, copy });
        }
        (_, Some((wanted, wanted_tuning)), Some((present, tuning))) => {
            if wanted != present && !not_null::is_only_named(source, wanted, present) && !is_equivalent(source, copy) {
                return Some(Difference::Unlike { source, copy });
            }
            if wanted_tuning != tuning {
                return Some(Difference::OtherTuning { source, copy });
            }
        }
        _ => {}
    }
    (source.has_own_owner() && source.owner != copy.owner).then_some(Difference::OtherOwner { source, copy })
}

/// The statements of `entry`, to be compared with those of `source`. From version 17 a table's owner also has MAINTAIN,
/// which it keeps here when an older publisher has revoked some of its other rights.
fn rights(entry: &Entry, source: &Entry) -> HashSet<String> {
    const BEFORE_17: &str = "REVOKE SELECT,INSERT,REFERENCES,DELETE,TRIGGER,TRUNCATE,UPDATE ON TABLE";
    let is_older = source.statements.iter().any(|sql| sql.contains(BEFORE_17));
    let as_before_17 =
        |sql: &String| sql.replace("REVOKE ALL ON TABLE", BEFORE_17).replace(",MAINTAIN", "").replace("MAINTAIN,", "");
    let statements = entry.statements.iter().map(|sql| if is_older { as_before_17(sql) } else { sql.clone() });
    statements.filter(|sql| !(is_older && sql.contains("GRANT MAINTAIN ON TABLE"))).collect()
}

/// Columns, defaults and the like come with their relation, and all its parts go or stay with it.
fn without_properties_of_the_absent(mut differences: Vec<Difference<'_>>) -> Vec<Difference<'_>> {
    let side = |difference: &Difference<'_>| match difference {
        Difference::Missing(_) => Some(true),
        Difference::Extra(_) => Some(false),
        _ => None,
    };
    let is_relation = |entry: &Entry| entry.kind == "SEQUENCE" || entry.is_relation();
    let absent: HashSet<(Option<bool>, u32)> = differences
        .iter()
        .filter(|difference| side(difference).is_some() && is_relation(difference.entry()))
        .map(|difference| (side(difference), difference.entry().id.oid))
        .collect();
    differences.retain(|difference| {
        let entry = difference.entry();
        let whole = entry.relation.as_ref().map_or(entry.id.oid, |(_, oid)| *oid);
        let goes_along = entry.is_property || matches!(difference, Difference::Extra(_)) && !is_relation(entry);
        !(goes_along && absent.contains(&(side(difference), whole)))
    });
    differences
}
