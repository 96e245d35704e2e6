//! Keeps the reviews of a subscription that has a mask in step with the publisher's catalog.
//!
//! The stream names columns, and a name can pass to another column with no difference in the announcement. So whenever
//! a table is announced, its review is checked against the catalog before a row is applied.
use super::object::{Details, Object};
use super::{Ddl, follow};
use crate::catalog::subscription::{Subscription, Unreviewed};
use crate::catalog::tables::{self, Phase};
use crate::catalog::{column_history, due, review, watch};
use crate::error::Result;
use crate::pg::spi;
use crate::pg::text::{Name, ident, quoted};
use crate::publisher::catalog::PUBLISHED;
use crate::publisher::questions;
use description::rewrite::mentions;
use plan::review::{Given, Occasion, Relation, Review, Subject, partition_roots};
use std::collections::{HashMap, HashSet};
use stream::Lsn;

const LINEAGE: &str = include_str!("../../sql/publisher/lineage.sql");

pub type Approves<'a> = &'a dyn Fn(&Relation, Subject<'_>) -> bool;

/// Every table of the publisher's, as it was by `lsn`.
pub struct Lineages {
    pub relations: Vec<Relation>,
    lsn: Lsn,
}

impl Lineages {
    pub fn read(subscription: &Subscription) -> Result<Lineages> {
        let sql =
            format!("{PUBLISHED}{}", include_str!("../../sql/publisher/lineages.sql").replace("@lineage@", LINEAGE));
        let is_clone = subscription.own_publication.is_some();
        let answer = questions::ask_dated(
            subscription,
            &sql,
            &[&subscription.publications, &subscription.brings_all(), &is_clone],
        )?;
        Ok(Lineages { relations: answer.row.json()?, lsn: answer.lsn })
    }

    pub fn named(&self, name: &Name) -> Option<&Relation> {
        self.relations.iter().find(|relation| (&relation.schema, &relation.name) == (&name.schema, &name.name))
    }

    /// The tables that pass `is_wanted`, and the others of their trees of partitions.
    pub fn with_partitions(&self, is_wanted: impl Fn(&Relation) -> bool) -> HashSet<u32> {
        let roots = partition_roots(&self.relations);
        let wanted: HashSet<u32> =
            self.relations.iter().filter(|relation| is_wanted(relation)).map(|relation| roots[&relation.oid]).collect();
        roots.into_iter().filter(|(_, root)| wanted.contains(root)).map(|(oid, _)| oid).collect()
    }

    /// For the first mask: all that would come now is what its giver has seen.
    pub fn approve_present(&self, subscription: &Subscription) -> Result<bool> {
        let present = self.with_partitions(|relation| relation.comes);
        self.revise(subscription, &|relation, _| present.contains(&relation.oid), false)
    }

    /// For a mask that an earlier release has stored.
    fn approve_brought(&self, subscription: &Subscription) -> Result<bool> {
        let states = tables::all(subscription.id)?;
        if states.is_empty() {
            return self.approve_present(subscription);
        }
        let mut brought = HashMap::<u32, Option<Vec<String>>>::new();
        for state in states.iter().filter(|state| state.state != Phase::Unpublished) {
            let sent =
                column_history::latest(state.id)?.map(|sent| sent.into_iter().map(|column| column.name).collect());
            let oid = self.named(&state.remote).filter(|_| state.remote_oid == 0).map(|relation| relation.oid);
            brought.insert(oid.unwrap_or(state.remote_oid), sent);
        }
        for relation in self.relations.iter().filter(|relation| relation.comes && subscription.brings_all()) {
            let here = super::local::columns(&Name::new(&relation.schema, &relation.name), None)?;
            if !here.is_empty() {
                brought.entry(relation.oid).or_insert(Some(here.into_iter().map(|column| column.name).collect()));
            }
        }
        let roots = partition_roots(&self.relations);
        for (oid, columns) in brought.clone() {
            roots.get(&oid).map(|root| brought.entry(*root).or_insert(columns));
        }
        let approves = |relation: &Relation, subject: Subject<'_>| match (brought.get(&relation.oid), subject) {
            (Some(Some(columns)), Subject::Column(name)) => columns.iter().any(|column| column == name),
            (found, _) => found.is_some(),
        };
        self.revise(subscription, &approves, false)
    }

    /// Approves only what follows from earlier approvals. True if anything has changed.
    pub fn follow(&self, subscription: &Subscription) -> Result<bool> {
        let is_begun = "SELECT FROM receiver.review WHERE subscription = $1::integer LIMIT 1";
        if spi::query(is_begun, &[&subscription.id])?.is_empty() {
            return self.approve_brought(subscription);
        }
        self.revise(subscription, &|_, _| false, false)
    }

    /// True if anything has changed.
    pub fn revise(&self, subscription: &Subscription, approves: Approves<'_>, is_remapping: bool) -> Result<bool> {
        let id = subscription.id;
        review::lock(id)?;
        let given = review::given(id, &self.relations)?;
        let mut earlier = review::all(id)?;
        let passes = subscription.unreviewed == Unreviewed::Pass;
        // A partition that comes under its own name has its columns from a root that does not.
        let coming = self.with_partitions(|relation| relation.comes);
        let approves = |relation: &Relation, subject: Subject<'_>| {
            passes && coming.contains(&relation.oid) && !matches!(subject, Subject::OnceMasked(_))
                || approves(relation, subject)
        };
        let now = spi::one("SELECT to_jsonb(now()) #>> '{}'", &[])?;
        let occasion = Occasion { approves: &approves, is_remapping, now: now.text(), lsn: self.lsn.0 };
        let mut has_changed = false;
        for (oid, review) in plan::review::revise(&self.relations, &given, &earlier, &occasion) {
            let before = earlier.remove(&oid);
            if before.as_ref() != Some(&review) {
                let is_outdated = before.map_or_else(
                    || has_derived_mask(&review, given.get(&oid)),
                    |before| review.outdates_rows_of(&before),
                );
                review::store(id, oid, &review, is_outdated)?;
                has_changed = true;
            }
        }
        if has_changed {
            watch::changed();
        }
        if has_changed && subscription.brings_all() {
            due::fall_due(id, due::Due::Schema)?;
        }
        review::forget(id, &earlier.into_keys().collect()).map(|()| has_changed)
    }
}

fn has_derived_mask(review: &Review, given: Option<&Given>) -> bool {
    review.masks.keys().any(|column| given.is_none_or(|given| !given.columns.contains_key(column)))
}

/// For a process other than the worker, which copies again what this outdates.
pub fn follow_catalog(subscription: &Subscription) -> Result {
    if subscription.has_mask { Lineages::read(subscription)?.follow(subscription).map(drop) } else { Ok(()) }
}

/// For the worker.
pub fn follow_and_copy(ddl: Ddl<'_>) -> Result {
    let subscription = ddl.subscription;
    if !subscription.has_mask {
        return Ok(());
    }
    follow_catalog(subscription)?;
    for oid in review::take_outdated(subscription.id)? {
        let Some(state) = tables::by_oid(subscription.id, oid)? else { continue };
        follow::outdate_rows(ddl, state, "a column of it has been approved or masked")?;
    }
    Ok(())
}

/// Whether the table is as it was when it was last reviewed.
pub fn is_current(subscription: &Subscription, table: u32) -> Result<bool> {
    let sql = format!(
        "SELECT md5((\n{LINEAGE})::text) FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE c.oid = $1::oid"
    );
    let now = questions::ask(subscription, &sql, &[&table])?;
    Ok(now.get() == review::of(subscription.id, table)?.as_ref().map(|review| review.digest.as_str()))
}

/// Takes out of descriptions the columns that are left out, and all that could tell of a withheld one's values.
pub fn scrub(subscription: &Subscription, objects: &mut Vec<Object>) -> Result {
    let mut hidden = HashMap::<u32, (Vec<String>, Review)>::new();
    for object in objects.iter_mut().filter(|_| subscription.has_mask) {
        let Details::Table(table) = &mut object.details else { continue };
        let own = review::of(subscription.id, object.oid)?.filter(|review| review.is_approved);
        let Some(review) = own.or(review::of(subscription.id, object.under)?) else { continue };
        let mut gone: Vec<String> =
            review.masks.iter().filter(|(_, mask)| mask.is_none()).map(|(name, _)| name.clone()).collect();
        let is_derived = |generated: &Option<String>| generated.as_ref().is_some_and(|sql| names_any(sql, &gone));
        let derived =
            table.columns.iter().filter(|column| is_derived(&column.generated) && !review.covers(&column.name));
        let derived: Vec<String> = derived.map(|column| column.name.clone()).collect();
        gone.extend(derived);
        table.columns.retain(|column| !gone.contains(&column.name));
        for column in
            table.columns.iter_mut().filter(|column| column.generated.is_none() && !review.covers(&column.name))
        {
            gone.push(column.name.clone());
            *column = description::Attribute {
                number: column.number,
                name: std::mem::take(&mut column.name),
                type_name: std::mem::take(&mut column.type_name),
                type_oid: column.type_oid,
                inherited: column.inherited,
                ..Default::default()
            };
        }
        hidden.insert(object.oid, (gone, review));
    }
    objects.retain(|object| {
        let part = object.as_part().filter(|part| !part.is_identity).zip(hidden.get(&object.table_oid));
        part.is_none_or(|(part, (gone, review))| {
            !names_any(part.definition.split(" REFERENCES ").next().unwrap_or_default(), gone)
                && !may_quote_masked(&part.definition, review)
        })
    });
    Ok(())
}

/// Whether it is a check or a partial index whose condition has a masked column and a constant.
pub fn may_quote_masked(definition: &str, review: &Review) -> bool {
    let condition =
        definition.strip_prefix("CHECK ").or(definition.split_once(" WHERE ").map(|(_, condition)| condition));
    let has_constant =
        |sql: &str| sql.contains('\'') || sql.split([' ', '(', '[']).any(|word| word.starts_with(char::is_numeric));
    condition.is_some_and(|sql| has_constant(sql) && names_any(sql, review.masks.keys()))
}

/// Whether a definition that the publisher has printed has one of these columns.
pub fn names_any<'a>(definition: &str, columns: impl IntoIterator<Item = &'a String>) -> bool {
    columns.into_iter().any(|name| mentions(definition, &ident(name)) || mentions(definition, &quoted(name)))
}
