//! The plan for a table's columns.
//!
//! A table with one source gets that source's columns. One that holds other rows too gets the shape that fits them
//! all: every column that any has, in a type that holds the values of each, and no rule that only some of them pass.
use crate::guard::{self, Claim, Loss};
use crate::places::Placed;
use crate::{ColumnChange, Evidence, OldValues, Sharing, Step, Storage, Terms, When};
use description::widen::{self, common_type};
use description::{Attribute, earlier, plain_type, rewrite};
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, HashMap};

const NO_DEFAULT_WOULD_DO: &str = "it has a new column, whose values no default here could give";

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
pub struct LocalColumn {
    pub name: String,
    /// With its collation.
    pub type_name: String,
    pub not_null: bool,
    pub has_default: bool,
    pub is_identity: bool,
    /// As [`Attribute::generated`].
    pub generated: Option<String>,
    pub is_inherited: bool,
    /// Rows older than the column read as something other than NULL.
    pub has_missing: bool,
    /// This source has sent it, or has given it values, at some time.
    pub was_published: bool,
    /// Something of the subscriber's own depends on it.
    pub is_built_on: bool,
}

/// By published name, the local columns that have another, or that are plain where the publisher's are generated.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Places(pub BTreeMap<String, String>);

/// One published table. A generated column whose values the publisher sends counts as a plain one.
pub struct Source<'a> {
    pub followed: &'a [Attribute],
    pub now: &'a [Attribute],
    pub places: &'a Places,
    pub mapping: &'a Mapping,
}

#[derive(Clone, Debug, Default)]
pub struct Mapping {
    /// The columns that it fills, with their types: constants, expressions, and the times of old rows.
    pub filled: Vec<Attribute>,
    /// The published columns whose values an expression replaces, and those that one reads.
    pub replaced: Vec<String>,
    pub read: Vec<String>,
    /// Those of them that are NULL in every row, old ones too.
    pub withheld: Vec<String>,
}

#[derive(Debug, PartialEq)]
pub struct Plan {
    pub steps: Vec<Step>,
    /// This source's, once the steps are taken.
    pub places: Places,
}

/// `others` has the local columns that the table's other sources fill.
pub fn plan(local: &[LocalColumn], source: &Source<'_>, others: &[String], terms: Terms<'_>) -> Plan {
    let mut planner = Planner { local: local.to_vec(), source, others: others.to_vec(), terms, steps: Vec::new() };
    planner.drop_gone();
    let mut unfed: Vec<String> = source.followed.iter().map(|was| planner.local_name(&was.name)).collect();
    let placed = planner.place();
    unfed.extend(planner.others.clone());
    unfed.retain(|name| placed.iter().all(|place| place.name != *name));
    unfed.iter().for_each(|name| planner.do_without(name));
    // A generated column comes after those that it reads, and one that is so no longer before them.
    let mut columns: Vec<(&Attribute, &Placed)> = source.now.iter().zip(&placed).collect();
    let is_plain = |planner: &Planner<'_>, name: &str| planner.find(name).is_none_or(|here| here.generated.is_none());
    columns.sort_by_key(|(column, place)| (column.generated.is_some(), is_plain(&planner, &place.name)));
    for &(column, place) in &columns {
        let was = if place.is_displaced { None } else { earlier(source.followed, column) };
        let local_names = columns.iter().map(|(column, place)| (column.name.as_str(), place.name.as_str()));
        let is_recomputed = was.is_none_or(|was| unquoted(&planner.renamed(was)) != unquoted(&column.generated))
            || placed.iter().any(|place| place.is_displaced);
        let column = Attribute { generated: with_names(&column.generated, local_names), ..column.clone() };
        planner.align(&column, was, &place.name, is_recomputed);
    }
    for column in &source.mapping.filled {
        if planner.find(&column.name).is_none() && source.now.iter().all(|published| published.name != column.name) {
            planner.change(&column.name, ColumnChange::Add(Box::new(column.clone())));
        }
    }
    columns.retain(|(column, place)| {
        column.name != place.name
            || column.generated.is_some() && is_plain(&planner, &place.name) && terms.policy.holds_other_rows()
    });
    let places = columns.into_iter().map(|(column, place)| (column.name.clone(), place.name.clone())).collect();
    Plan { steps: planner.steps, places: Places(places) }
}

pub(crate) struct Planner<'a> {
    /// As the steps so far leave them.
    local: Vec<LocalColumn>,
    pub source: &'a Source<'a>,
    others: Vec<String>,
    pub terms: Terms<'a>,
    pub steps: Vec<Step>,
}

impl Planner<'_> {
    pub fn find(&self, name: &str) -> Option<&LocalColumn> {
        self.local.iter().find(|here| here.name == name)
    }

    pub fn local_name(&self, published: &str) -> String {
        self.source.places.local_name(published).into()
    }

    pub fn change(&mut self, name: &str, change: ColumnChange) {
        let here = self.local.iter_mut().find(|here| here.name == name);
        match (&change, here) {
            (ColumnChange::Add(column), _) => self.local.push(LocalColumn {
                name: name.into(),
                type_name: column.type_name.clone(),
                has_default: column.default.is_some(),
                generated: column.generated.clone(),
                ..LocalColumn::default()
            }),
            (ColumnChange::Drop, _) => self.local.retain(|here| here.name != name),
            (ColumnChange::Rename(to), Some(here)) => {
                here.name.clone_from(to);
                self.others.iter_mut().filter(|other| *other == name).for_each(|other| other.clone_from(to));
                for here in &mut self.local {
                    here.generated = with_names(&here.generated, [(name, to.as_str())]);
                }
            }
            (ColumnChange::DropNotNull, Some(here)) => here.not_null = false,
            (ColumnChange::DropIdentity, Some(here)) => here.is_identity = false,
            (ColumnChange::DropExpression, Some(here)) => here.generated = None,
            (ColumnChange::SetDefault(default), Some(here)) => here.has_default = default.is_some(),
            _ => {}
        }
        self.steps.push(Step::Column(name.into(), change));
    }

    fn is_shared(&self) -> bool {
        self.terms.policy.sharing == Sharing::Tenant
    }

    /// Its rows are on other servers, where no default here reaches them.
    fn is_elsewhere(&self) -> bool {
        self.terms.policy.storage == Storage::Sql
    }

    fn may_drop(&self) -> bool {
        guard::objection(Loss::Object, self.terms.owners, self.terms.evidence).is_none()
    }

    /// Whether a column that the publisher no longer has may go, since another needs its name.
    pub fn may_give_way(&self, name: &str) -> bool {
        let is_spare = |here: &LocalColumn| (here.was_published || here.generated.is_some()) && !here.is_built_on;
        !self.terms.policy.holds_other_rows() && self.find(name).is_some_and(is_spare)
    }

    /// Generated columns go first, since they read the others. They hold nothing that is worth keeping.
    fn drop_gone(&mut self) {
        let Source { followed, now, .. } = *self.source;
        let mut gone: Vec<&Attribute> = followed.iter().filter(|was| earlier(now, was).is_none()).collect();
        gone.sort_by_key(|was| was.generated.is_none());
        for was in gone {
            let name = self.local_name(&was.name);
            let Some(here) = self.find(&name).filter(|here| !here.is_inherited) else { continue };
            let is_derived = was.generated.is_some() && here.generated.is_some() && !here.is_built_on;
            if self.may_drop() && (self.terms.evidence == Evidence::Reported || is_derived) {
                self.change(&name, ColumnChange::Drop);
            }
        }
    }

    /// Lets rows in that have no value for this column.
    fn do_without(&mut self, name: &str) {
        let Some(here) = self.find(name).cloned() else { return };
        self.allow_null(&here);
        if here.generated.is_some() && self.terms.policy.holds_other_rows() {
            self.change(name, ColumnChange::DropExpression);
        } else if here.has_default && self.is_shared() {
            self.change(name, ColumnChange::SetDefault(None));
        }
    }

    fn allow_null(&mut self, here: &LocalColumn) {
        if here.is_identity {
            self.change(&here.name, ColumnChange::DropIdentity);
        }
        if here.not_null {
            self.change(&here.name, ColumnChange::DropNotNull);
        }
    }

    /// `is_recomputed` says that it is not generated as it was, if at all.
    fn align(&mut self, column: &Attribute, was: Option<&Attribute>, name: &str, is_recomputed: bool) {
        let Some(here) = self.find(name).cloned() else { return self.add(column, name, was.is_none()) };
        if was.is_none() {
            self.steps.extend(self.reason_to_copy(column, &here).map(Step::CopyAgain));
        }
        if self.align_generation(column, was.is_none(), is_recomputed, &here) {
            return;
        }
        let is_retyped = self.align_type(column, was, &here);
        // A column that was here before the publisher had it is as its maker has left it, unless that was this source.
        let predecessor = Attribute {
            not_null: here.not_null,
            identity: here.is_identity.then(String::new),
            default: here.has_default.then(String::new),
            ..column.clone()
        };
        let was = was.unwrap_or(if here.was_published { &predecessor } else { column });
        let is_ours = self.terms.owners.claim == Claim::Created;
        if !column.not_null && (was.not_null || was.not_null_name.is_some() && column.not_null_name.is_none())
            || !column.not_null && is_ours && self.is_shared()
        {
            self.allow_null(&here);
        } else if was.identity.is_some() && column.identity.is_none() && here.is_identity {
            self.change(name, ColumnChange::DropIdentity);
        }
        if !self.terms.when.is_behind() {
            self.align_default(column, was, name, is_retyped);
            self.tighten(column, was, name);
        }
    }

    fn is_mapped(&self, column: &Attribute) -> bool {
        self.source.mapping.replaced.contains(&column.name) || self.source.mapping.read.contains(&column.name)
    }

    /// For a new column that is here already.
    fn reason_to_copy(&self, column: &Attribute, here: &LocalColumn) -> Option<&'static str> {
        let was_dropped_here = self.terms.evidence == Evidence::Reported && self.may_drop();
        let was_generated = |was: &Attribute| was.generated.is_some() && self.local_name(&was.name) == here.name;
        let has_old_values = here.was_published || self.source.followed.iter().any(was_generated);
        if has_old_values && column.generated.is_none() && !was_dropped_here {
            return Some("a column that it once had is back, or another has taken its name");
        }
        if self.source.mapping.withheld.contains(&column.name) {
            return None;
        }
        let has_values = column.missing.is_some() || column.generated.is_some() && here.generated.is_none();
        (self.is_mapped(column) || has_values && (self.terms.policy.holds_other_rows() || self.is_elsewhere()))
            .then_some(NO_DEFAULT_WOULD_DO)
    }

    fn add(&mut self, column: &Attribute, name: &str, is_new: bool) {
        let mapping = self.source.mapping;
        // The user has left out a column that an expression only reads.
        if !is_new && mapping.read.contains(&column.name) && !mapping.replaced.contains(&column.name) {
            return;
        }
        let filled = mapping.filled.iter().find(|filled| filled.name == column.name);
        let mut added =
            Attribute { name: name.into(), not_null: false, identity: None, storage: None, ..column.clone() };
        // A default would fill other tenants' rows too, and would not have been through an expression.
        if self.is_shared() || self.is_mapped(column) {
            let type_name = filled.unwrap_or(column).type_name.clone();
            added = Attribute { name: name.into(), type_name, ..Attribute::default() };
            let is_withheld = mapping.withheld.contains(&column.name);
            if is_new
                && !is_withheld
                && (self.is_mapped(column) || column.missing.is_some() || column.generated.is_some())
            {
                self.steps.push(Step::CopyAgain(NO_DEFAULT_WOULD_DO));
            }
        }
        if is_new && self.is_elsewhere() && added.missing.is_some() {
            self.steps.push(Step::CopyAgain(NO_DEFAULT_WOULD_DO));
        }
        self.change(name, ColumnChange::Add(Box::new(added.clone())));
        self.tighten(column, &added, name);
    }

    /// True if the column has been dropped or made anew.
    fn align_generation(&mut self, column: &Attribute, is_new: bool, is_changed: bool, here: &LocalColumn) -> bool {
        let name = &here.name;
        let is_alike = unquoted(&here.generated) == unquoted(&column.generated);
        let is_followed = self.may_drop() || self.terms.owners.claim == Claim::Created;
        let takes_name = is_new && here.generated.is_none() && self.may_give_way(name);
        if is_alike || !(is_followed || takes_name) {
            return false;
        }
        match (&here.generated, &column.generated) {
            // A tenant whose column is no longer generated here computes it as its rows are applied.
            (Some(_), Some(_)) if self.is_shared() && is_changed => self.change(name, ColumnChange::DropExpression),
            (Some(_), None) => self.change(name, ColumnChange::DropExpression),
            _ if !is_changed || here.is_inherited || self.is_shared() => {}
            (Some(_), _) if !self.terms.when.is_behind() => {
                self.change(name, ColumnChange::SetExpression(Box::new(column.clone())))
            }
            _ if self.may_give_way(name) => {
                self.change(name, ColumnChange::Drop);
                if !self.terms.when.is_behind() {
                    self.add(column, name, false);
                }
                return true;
            }
            _ => {}
        }
        let is_computed_on_its_way =
            self.is_shared() || self.terms.policy.holds_other_rows() && here.generated.is_none();
        if is_computed_on_its_way && is_changed && column.generated.is_some() {
            self.steps.push(Step::CopyAgain("a generated column has another expression"));
        }
        false
    }

    /// The expression that a column had, with the names that its inputs have now.
    fn renamed(&self, was: &Attribute) -> Option<String> {
        let Source { followed, now, .. } = *self.source;
        let names =
            now.iter().filter_map(|column| Some((earlier(followed, column)?.name.as_str(), column.name.as_str())));
        with_names(&was.generated, names)
    }

    /// True if the publisher has changed the type.
    fn align_type(&mut self, column: &Attribute, was: Option<&Attribute>, here: &LocalColumn) -> bool {
        let is_changed = was.is_some_and(|was| (&was.type_name, was.type_oid) != (&column.type_name, column.type_oid));
        let is_as_published = plain_type(&here.type_name) == column.plain_type();
        if self.source.mapping.replaced.contains(&column.name) {
            self.align_replaced(column, here, is_as_published);
        } else if self.terms.policy.holds_other_rows() {
            let is_ours = self.is_shared() || here.was_published || self.terms.owners.claim == Claim::Created;
            if is_changed || was.is_none() && is_ours {
                self.widen(column, here);
            }
            if self.is_shared() && was.is_some_and(|was| widen::changes_text(was.plain_type(), column.plain_type())) {
                self.steps.push(Step::CopyAgain("a column's new type gives its values another text"));
            }
        } else if here.type_name != column.type_name
            && (is_changed || !is_as_published && self.terms.when == When::Copying)
            && self.is_ours_to_retype(was, here, is_changed)
        {
            let old_values = if self.terms.when == When::Copying { OldValues::Discard } else { OldValues::Cast };
            self.retype(&here.name, column.type_name.clone(), old_values);
        }
        is_changed
    }

    /// A column that the user has given a type of its own keeps it. One of the publisher's types may have another name by now.
    fn is_ours_to_retype(&self, was: Option<&Attribute>, here: &LocalColumn, is_changed: bool) -> bool {
        match (self.terms.evidence, was) {
            (Evidence::Reported, _) => is_changed,
            (Evidence::Inferred, None) => here.was_published,
            (Evidence::Inferred, Some(was)) => {
                was.plain_type() == plain_type(&here.type_name)
                    || !was.has_built_in_type() && self.terms.owners.claim == Claim::Created
            }
        }
    }

    /// The column has been made for the publisher's values, which it is not to hold.
    fn align_replaced(&mut self, column: &Attribute, here: &LocalColumn, is_as_published: bool) {
        let filled = self.source.mapping.filled.iter().find(|filled| filled.name == column.name);
        if self.terms.owners.claim != Claim::Created {
            return;
        }
        let Some(filled) = filled else { return };
        if here.not_null && !filled.not_null {
            self.allow_null(here);
        }
        if self.others.contains(&here.name) {
            self.widen(filled, here);
        } else if is_as_published && filled.type_name != column.plain_type() {
            if self.find(&here.name).is_some_and(|here| here.is_identity) {
                self.change(&here.name, ColumnChange::DropIdentity);
            }
            self.retype(&here.name, filled.type_name.clone(), OldValues::Reread);
        }
    }

    /// The column's type holds the values of the table's other rows already.
    fn widen(&mut self, column: &Attribute, here: &LocalColumn) {
        let present = plain_type(&here.type_name);
        let common = common_type(present, column.plain_type());
        if common == present {
            return;
        }
        let is_cast_exact = widen::casts_as_read(present, &common) || !self.is_shared() && common != "text";
        let old_values = if is_cast_exact { OldValues::Cast } else { OldValues::Reread };
        let type_name = if common == column.plain_type() { column.type_name.clone() } else { common };
        self.retype(&here.name, type_name, old_values);
    }

    fn retype(&mut self, name: &str, type_name: String, old_values: OldValues) {
        self.release(name);
        self.change(name, ColumnChange::Retype(type_name, old_values));
    }

    /// The server neither alters nor drops a column that a generated one reads.
    pub fn release(&mut self, input: &str) {
        if self.terms.owners.claim != Claim::Created {
            return;
        }
        let reads_it = |here: &&LocalColumn| with_names(&here.generated, [(input, "")]) != here.generated;
        let readers: Vec<LocalColumn> = self.local.iter().filter(reads_it).cloned().collect();
        for reader in readers {
            if self.terms.policy.holds_other_rows() {
                self.change(&reader.name, ColumnChange::DropExpression);
            } else if self.may_give_way(&reader.name) {
                self.change(&reader.name, ColumnChange::Drop);
            }
        }
    }

    /// A change of type may have cost the column its default.
    fn align_default(&mut self, column: &Attribute, was: &Attribute, name: &str, is_retyped: bool) {
        let is_due = was.default != column.default || is_retyped && column.default.is_some();
        if !is_due || column.generated.is_some() || column.identity.is_some() {
            return;
        }
        let takes_other_values = self.is_shared() || self.source.mapping.replaced.contains(&column.name);
        if column.default.is_some() && !takes_other_values {
            self.change(name, ColumnChange::SetDefault(column.default.clone()));
        } else if column.default.is_none() && self.find(name).is_some_and(|here| here.has_default) {
            self.change(name, ColumnChange::SetDefault(None));
        }
    }

    /// Follows what refuses rows, once every row that is here or still to come passes it.
    fn tighten(&mut self, column: &Attribute, was: &Attribute, name: &str) {
        let Some(here) = self.find(name).cloned() else { return };
        if was.storage != column.storage
            && let Some(storage) = &column.storage
        {
            self.change(name, ColumnChange::SetStorage(storage.clone()));
        }
        let is_time = self.terms.when == When::Reached || self.terms.evidence == Evidence::Reported;
        if !is_time || self.terms.policy.holds_other_rows() || self.source.mapping.replaced.contains(&column.name) {
            return;
        }
        if column.not_null && !here.not_null && (!was.not_null || was.identity != column.identity) {
            self.change(name, ColumnChange::SetNotNull(Box::new(column.clone())));
        }
        // A partition has its parent's identity.
        match &column.identity {
            _ if was.identity == column.identity || here.is_inherited => {}
            Some(when) if here.is_identity => self.change(name, ColumnChange::SetIdentity(when.clone())),
            Some(_) => self.change(name, ColumnChange::AddIdentity(Box::new(column.clone()))),
            None => {}
        }
    }
}

/// Whether a column is stored or virtual, and how a name is quoted, depends on the server's version.
fn unquoted(expression: &Option<String>) -> Option<String> {
    let (expression, _storage) = expression.as_ref()?.rsplit_once(' ')?;
    Some(expression.replace('"', ""))
}

/// `names` has each column's name in the expression, and the one that it is to have.
fn with_names<'a>(expression: &Option<String>, names: impl IntoIterator<Item = (&'a str, &'a str)>) -> Option<String> {
    let expression = expression.as_ref()?;
    let quoted = |name: &str| format!("\"{}\"", name.replace('"', "\"\""));
    let renames = names.into_iter().filter(|(from, to)| from != to);
    let tokens: HashMap<String, String> =
        renames.flat_map(|(from, to)| [(from.into(), quoted(to)), (quoted(from), quoted(to))]).collect();
    Some(rewrite::rename(expression, &tokens))
}
