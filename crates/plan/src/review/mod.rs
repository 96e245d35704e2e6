//! Which of the publisher's tables and columns may come to a subscription that has a mask.
//!
//! A value comes as it is only if its column has been approved. Approval goes by a column's number, which no rename
//! changes and no other column gets. A mask goes by name, and once a table has it, only a person takes it away.
mod spread;

use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet, HashMap};

/// By column, an expression. `None` leaves the column out.
pub type Masks = BTreeMap<String, Option<String>>;

/// A table on the publisher, as `sql/publisher/lineage.sql` has it.
#[derive(Clone, Debug, Default, Deserialize)]
pub struct Relation {
    pub oid: u32,
    pub schema: String,
    pub name: String,
    /// Its rows would come under its own name.
    pub comes: bool,
    pub parents: Vec<u32>,
    pub is_partition: bool,
    pub last_number: i16,
    /// Those whose values would be sent.
    pub columns: Vec<Column>,
    pub foreign_keys: Vec<ForeignKey>,
    /// Moves with all of this that the stream's announcement of the table may stand for.
    pub digest: String,
}

#[derive(Clone, Debug, Default, Deserialize)]
pub struct Column {
    pub name: String,
    pub number: i16,
    pub is_key: bool,
    /// An integer or a UUID, which as a key tells nothing.
    pub is_opaque: bool,
    /// Of its table's partitioning.
    pub is_list_or_hash_key: bool,
    /// The columns that it is generated from.
    pub inputs: Vec<String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
pub struct ForeignKey {
    pub target: u32,
    pub columns: Vec<String>,
    pub referenced: Vec<String>,
}

/// What `map_table` and `map_schema` say of one table.
#[derive(Clone, Debug, Default, Deserialize)]
pub struct Given {
    pub columns: Masks,
    pub has_own_mapping: bool,
}

/// What has been decided about one table.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Review {
    /// Each schema and name that it has had, the present one last.
    pub names: Vec<(String, String)>,
    pub comes: bool,
    pub is_approved: bool,
    pub withheld_since: Option<String>,
    /// A table that takes its name takes its place.
    pub has_heirs: bool,
    pub digest: String,
    pub last_number: i16,
    /// Its columns, by name.
    pub numbers: BTreeMap<String, i16>,
    pub approved_numbers: BTreeSet<i16>,
    pub masked_numbers: BTreeSet<i16>,
    /// With earlier names, which a stream that is behind still sends.
    pub approved: BTreeSet<String>,
    /// Names that stood for an approved column at some time before this position, and may not since.
    pub withdrawn: BTreeMap<String, u64>,
    /// Each since when.
    pub withheld: BTreeMap<String, String>,
    pub masks: Masks,
    /// The masks that follow from the mappings as they are, rather than from how tables were once related.
    pub linked: BTreeSet<String>,
    /// The columns that a foreign key refers to.
    pub referenced: BTreeSet<String>,
}

/// What someone is asked to approve.
#[derive(Clone, Copy)]
pub enum Subject<'a> {
    Table,
    Column(&'a str),
    /// It has been masked under another name.
    OnceMasked(&'a str),
}

pub struct Occasion<'a> {
    pub approves: &'a dyn Fn(&Relation, Subject<'_>) -> bool,
    /// A person has changed the mappings, and nothing else has changed.
    pub is_remapping: bool,
    pub now: &'a str,
    pub lsn: u64,
}

#[derive(PartialEq)]
enum Treatment<'a> {
    Plain,
    Masked(&'a Option<String>),
    Withheld,
}

impl Review {
    pub fn covers(&self, column: &str) -> bool {
        self.approved.contains(column) || self.masks.contains_key(column)
    }

    /// Whether a column that the stream sends at `lsn` may be an approved one under a name that is not.
    pub fn is_stray(&self, column: &str, lsn: u64) -> bool {
        let was_approved = self.withdrawn.get(column).is_some_and(|&until| lsn < until);
        !self.covers(column) && (was_approved || !self.withheld.contains_key(column))
    }

    /// Whether the rows that have come under `earlier` are not what they would be now.
    pub fn outdates_rows_of(&self, earlier: &Review) -> bool {
        let before: HashMap<i16, &String> = earlier.numbers.iter().map(|(name, number)| (*number, name)).collect();
        let differs = |(name, number): (&String, &i16)| {
            before.get(number).is_some_and(|old| earlier.treatment(old) != self.treatment(name))
        };
        self.numbers.iter().any(differs)
    }

    fn treatment(&self, column: &str) -> Treatment<'_> {
        match self.masks.get(column) {
            Some(mask) => Treatment::Masked(mask),
            None if self.withheld.contains_key(column) => Treatment::Withheld,
            None => Treatment::Plain,
        }
    }

    /// Under this name or an earlier one.
    fn has_masked(&self, column: &str) -> bool {
        self.numbers.get(column).is_some_and(|number| self.masked_numbers.contains(number))
    }

    fn passes(&self, column: &str) -> bool {
        self.is_approved && self.numbers.get(column).is_some_and(|number| self.approved_numbers.contains(number))
    }
}

impl Given {
    /// An expression that is the column itself takes its mask away.
    pub fn unmasks(&self, column: &str) -> bool {
        self.columns.get(column).and_then(Option::as_deref).is_some_and(|sql| spread::is_column(sql, column))
    }
}

/// By table, the root of its tree of partitions. A table that is in none is its own.
pub fn partition_roots(relations: &[Relation]) -> HashMap<u32, u32> {
    let mut roots = HashMap::new();
    for relation in parents_first(relations) {
        let parent = relation.parents.first().filter(|_| relation.is_partition);
        roots.insert(relation.oid, parent.and_then(|parent| roots.get(parent)).copied().unwrap_or(relation.oid));
    }
    roots
}

fn parents_first(relations: &[Relation]) -> Vec<&Relation> {
    let keys: Vec<(String, Vec<String>)> = relations
        .iter()
        .map(|relation| (relation.oid.to_string(), relation.parents.iter().map(u32::to_string).collect()))
        .collect();
    let needs: Vec<(&str, &[String])> = keys.iter().map(|(key, needs)| (key.as_str(), needs.as_slice())).collect();
    description::order::by_dependencies(&needs).into_iter().map(|at| &relations[at]).collect()
}

/// The reviews of the tables that the publisher has now.
pub fn revise(
    relations: &[Relation],
    given: &HashMap<u32, Given>,
    earlier: &HashMap<u32, Review>,
    occasion: &Occasion<'_>,
) -> HashMap<u32, Review> {
    let predecessors = predecessors(relations, earlier);
    let mut masks = spread::Spread::from_mappings(relations, given);
    let linked: HashMap<u32, BTreeSet<String>> =
        relations.iter().map(|relation| (relation.oid, masks.of(relation.oid).into_keys().collect())).collect();
    for relation in relations {
        for review in earlier.get(&relation.oid).into_iter().chain(predecessors.get(&relation.oid).copied()) {
            let is_kept = |name: &String| !(occasion.is_remapping && review.linked.contains(name));
            for (name, mask) in review.masks.iter().filter(|(name, _)| is_kept(name)) {
                masks.add(relation.oid, name, mask.clone());
            }
        }
    }
    let mut reviews = HashMap::<u32, Review>::new();
    for relation in parents_first(relations) {
        let revision = Revision {
            relation,
            given: &given.get(&relation.oid).cloned().unwrap_or_default(),
            earlier: &earlier.get(&relation.oid).cloned().unwrap_or_default(),
            predecessor: predecessors.get(&relation.oid).copied(),
            parents: relation.parents.iter().filter_map(|parent| reviews.get(parent)).collect(),
            masks: masks.of(relation.oid),
            occasion,
        };
        let review = Review { linked: linked[&relation.oid].clone(), ..revision.review() };
        reviews.insert(relation.oid, review);
    }
    for key in relations.iter().flat_map(|relation| &relation.foreign_keys) {
        reviews.entry(key.target).and_modify(|target| target.referenced.extend(key.referenced.iter().cloned()));
    }
    reviews
}

/// For each table that has just taken the name of a mapped one, the review of that.
fn predecessors<'a>(relations: &[Relation], earlier: &'a HashMap<u32, Review>) -> HashMap<u32, &'a Review> {
    let mut holders = HashMap::<&(String, String), Vec<(u32, &Review)>>::new();
    for (&oid, review) in earlier.iter().filter(|(_, review)| review.has_heirs) {
        review.names.iter().for_each(|name| holders.entry(name).or_default().push((oid, review)));
    }
    let predecessor = |relation: &Relation| {
        let name = (relation.schema.clone(), relation.name.clone());
        let is_new_name = earlier.get(&relation.oid).is_none_or(|review| review.names.last() != Some(&name));
        let others = holders.get(&name).filter(|_| is_new_name)?.iter().filter(|(oid, _)| *oid != relation.oid);
        Some((relation.oid, others.max_by_key(|(oid, review)| (review.names.last() == Some(&name), *oid))?.1))
    };
    relations.iter().filter_map(predecessor).collect()
}

/// All that one table's review depends on.
struct Revision<'a> {
    relation: &'a Relation,
    given: &'a Given,
    earlier: &'a Review,
    predecessor: Option<&'a Review>,
    parents: Vec<&'a Review>,
    masks: Masks,
    occasion: &'a Occasion<'a>,
}

impl Revision<'_> {
    /// A mapping of its schema masks one of its columns, and its key can come.
    fn is_covered_by_schema(&self) -> bool {
        let columns = &self.relation.columns;
        let is_masked = |column: &Column| self.masks.contains_key(&column.name);
        !self.given.has_own_mapping
            && columns.iter().any(|column| is_masked(column) && self.given.columns.contains_key(&column.name))
            && columns.iter().all(|column| !column.is_key || column.is_opaque || is_masked(column))
    }

    fn is_approved(&self) -> bool {
        let takes_after =
            |parent: &&Review| parent.is_approved && (self.relation.is_partition || !parent.masks.is_empty());
        self.earlier.is_approved
            || (self.occasion.approves)(self.relation, Subject::Table)
            || self.parents.iter().any(takes_after)
            || self.predecessor.is_some_and(|predecessor| predecessor.is_approved)
            || self.is_covered_by_schema()
    }

    /// In this table, or in one that it takes after.
    fn was_masked(&self, column: &Column) -> bool {
        self.earlier.masked_numbers.contains(&column.number)
            || self.parents.iter().copied().chain(self.predecessor).any(|other| other.has_masked(&column.name))
    }

    fn passes(&self, column: &Column) -> bool {
        let Revision { relation, earlier, occasion, .. } = self;
        let name = column.name.as_str();
        if self.masks.contains_key(name) {
            return false;
        }
        let has_lost_mask = occasion.is_remapping && earlier.masks.contains_key(name);
        if earlier.approved_numbers.contains(&column.number) || self.given.unmasks(name) || has_lost_mask {
            return true;
        }
        if self.was_masked(column) {
            return (occasion.approves)(relation, Subject::OnceMasked(name));
        }
        (occasion.approves)(relation, Subject::Column(name))
            || self.parents.iter().copied().chain(self.predecessor).any(|other| other.passes(name))
            || !earlier.is_approved && column.is_key && self.is_covered_by_schema()
    }

    fn review(&self) -> Review {
        let Revision { relation, earlier, occasion, .. } = self;
        let mut review = Review {
            comes: relation.comes,
            is_approved: self.is_approved(),
            has_heirs: !relation.is_partition && (self.given.has_own_mapping || !self.masks.is_empty()),
            digest: relation.digest.clone(),
            last_number: relation.last_number,
            numbers: relation.columns.iter().map(|column| (column.name.clone(), column.number)).collect(),
            approved: BTreeSet::new(),
            withheld: BTreeMap::new(),
            masks: self.masks.clone(),
            referenced: BTreeSet::new(),
            ..(*earlier).clone()
        };
        let name = (relation.schema.clone(), relation.name.clone());
        review.names.retain(|former| *former != name);
        review.names.push(name);
        if relation.comes && !review.is_approved {
            review.withheld_since.get_or_insert_with(|| occasion.now.into());
        }
        for column in &relation.columns {
            if review.is_approved && self.passes(column) {
                review.masked_numbers.remove(&column.number);
                review.approved_numbers.insert(column.number);
                review.approved.insert(column.name.clone());
            } else if self.masks.contains_key(&column.name) {
                review.approved_numbers.remove(&column.number);
                review.masked_numbers.insert(column.number);
            } else if review.is_approved {
                review.masked_numbers.extend(self.was_masked(column).then_some(column.number));
                let since = earlier.withheld.get(&column.name).map_or(occasion.now, String::as_str);
                review.withheld.insert(column.name.clone(), since.into());
            }
        }
        // A column that is new, or that has moved, may have had any name that is free now.
        let has_moved = |(name, number): (&String, &i16)| {
            !earlier.approved_numbers.contains(number) && review.numbers.get(name) != Some(number)
        };
        let is_uncertain = relation.last_number > earlier.last_number || earlier.numbers.iter().any(has_moved);
        for name in earlier.approved.difference(&review.approved.clone()) {
            if is_uncertain || review.numbers.contains_key(name) {
                review.withdrawn.insert(name.clone(), occasion.lsn);
            } else {
                review.approved.insert(name.clone());
            }
        }
        review
    }
}
