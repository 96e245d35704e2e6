//! What a difference between the two dumps means, given who owns its object and how its table is mapped.
use super::Finding;
use crate::catalog::mapping::{self, Mapping};
use crate::catalog::subscription::Subscription;
use crate::catalog::{column_history, owners, review, tables};
use crate::error::Result;
use crate::pg::spi;
use crate::pg::text::Name;
use crate::schema::local;
use crate::schema::review::{may_quote_masked, names_any};
use description::rewrite::mentions;
use dump::compare::{Comparison, Difference};
use dump::{CatalogId, Entry};
use plan::guard::Claim;
use plan::review::Review;
use std::collections::{HashMap, HashSet};

pub const SUBSCRIBERS_OWN: &str = "extra: it is the subscriber's own";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    /// The publisher's is to be brought.
    Follow,
    /// A column that the publisher has dropped, which goes only when a person asks.
    Dropped,
    /// It stays. With `true`, it can refuse or alter the publisher's rows.
    SubscribersOwn(bool),
    /// An extension that this server does not have.
    Unavailable,
    /// A mapping wants it so, or it goes along with another difference.
    Silent,
}

pub struct Verdicts {
    claims: HashMap<CatalogId, Claim>,
    /// The tables whose shape is the plan's, by their OIDs there and here.
    pub mapped: HashMap<u32, u32>,
    mapped_schemas: Vec<String>,
    unavailable: HashSet<CatalogId>,
    /// By their entries' names, the verdicts on the columns that only this side has.
    columns: HashMap<(u32, String), Verdict>,
    with_default: HashSet<(u32, String)>,
    former_partitions: HashSet<u32>,
    is_clone: bool,
    /// By the publisher's OID.
    reviews: HashMap<u32, Review>,
    /// With the views that cannot be made for what is withheld or left out. Each as a dump may write it.
    withheld_tables: Vec<String>,
}

impl Verdicts {
    pub fn of(subscription: &Subscription, comparison: &Comparison<'_>) -> Result<Verdicts> {
        let id = subscription.id;
        let reviews = review::all(id)?;
        let withheld = reviews.values().filter(|review| review.comes && !review.is_approved);
        let withheld = withheld.filter_map(|review| review.names.last()).map(|(schema, name)| Name::new(schema, name));
        let mut verdicts = Verdicts {
            withheld_tables: withheld.flat_map(|name| [name.to_string(), name.quoted()]).collect(),
            reviews,
            claims: owners::all(id)?,
            mapped: HashMap::new(),
            mapped_schemas: mapping::schemas(id)?.into_values().collect(),
            unavailable: HashSet::new(),
            columns: HashMap::new(),
            with_default: HashSet::new(),
            former_partitions: owners::former_partitions(id)?.into_iter().collect(),
            is_clone: subscription.brings_all(),
        };
        verdicts.withhold_views(comparison);
        let has_mappings = mapping::has_any(id)?;
        for (source, copy) in comparison.pairs.iter().filter(|(source, _)| has_mappings && source.kind == "TABLE") {
            let name = Name::new(&copy.schema, &copy.name);
            if !Mapping::of_local(id, &name)?.is_plain() && !tables::feeding(&local::root_of(&name)?)?.is_empty() {
                verdicts.mapped.insert(source.id.oid, copy.id.oid);
            }
        }
        let available: Vec<String> = spi::column("SELECT name FROM pg_available_extensions", &[])?;
        for difference in &comparison.differences {
            match (difference, difference.entry().kind.as_str()) {
                (Difference::Missing(entry), "EXTENSION") if !available.contains(&entry.name) => {
                    verdicts.unavailable.insert(entry.id);
                }
                (Difference::Extra(entry), "COLUMN") => {
                    verdicts.columns.insert((entry.id.oid, entry.name.clone()), on_extra_column(subscription, entry)?);
                }
                (Difference::Extra(entry), "DEFAULT" | "IDENTITY") => {
                    verdicts.with_default.insert((entry.id.oid, entry.name.clone()));
                }
                _ => {}
            }
        }
        Ok(verdicts)
    }

    /// The differences are in the dump's order, so a view comes after those that it reads.
    fn withhold_views(&mut self, comparison: &Comparison<'_>) {
        for difference in &comparison.differences {
            let Difference::Missing(view) = difference else { continue };
            let needs_column = |sql: &String, review: &Review| {
                let left_out = review.masks.iter().filter(|(_, mask)| mask.is_none()).map(|(name, _)| name);
                let is_read = |(schema, name): &(String, String)| {
                    mentions(sql, &Name::new(schema, name).to_string())
                        || mentions(sql, &Name::new(schema, name).quoted())
                };
                // Before version 16 a view's columns are printed with their table's name.
                names_any(&sql.replace('.', " "), left_out) && review.names.last().is_some_and(is_read)
            };
            let lacks_input = |sql: &String| {
                self.withheld_tables.iter().any(|name| mentions(sql, name))
                    || self.reviews.values().any(|review| needs_column(sql, review))
            };
            if ["VIEW", "MATERIALIZED VIEW"].contains(&view.kind.as_str()) && view.statements.iter().any(lacks_input) {
                let name = Name::new(&view.schema, &view.name);
                self.withheld_tables.extend([name.to_string(), name.quoted()]);
            }
        }
    }

    pub fn claim(&self, id: CatalogId) -> Claim {
        self.claims.get(&id).copied().unwrap_or_default()
    }

    pub fn on(&self, difference: Difference<'_>) -> Verdict {
        let entry = difference.entry();
        let table = entry.relation.as_ref().map_or(entry.id.oid, |(_, oid)| *oid);
        let Difference::Extra(_) = difference else {
            return match self.unavailable.contains(&entry.id) {
                true if entry.kind == "EXTENSION" => Verdict::Unavailable,
                true => Verdict::Silent,
                false if entry.defines_table() && self.mapped.contains_key(&table) => Verdict::Silent,
                false if self.is_withheld(entry, table) => Verdict::Silent,
                false => Verdict::Follow,
            };
        };
        let column = (entry.id.oid, entry.name.clone());
        let is_ours = self.claim(entry.id) == Claim::Created || entry.id.class == 0 && self.is_clone;
        let is_on_replicated = self.claim(CatalogId { class: dump::RELATION, oid: table }) != Claim::None;
        match self.columns.get(&column) {
            _ if is_ours && entry.defines_table() && self.mapped.values().any(|local| *local == table) => {
                Verdict::Silent
            }
            _ if is_ours && self.mapped_schemas.iter().any(|schema| [&entry.schema, &entry.name].contains(&schema)) => {
                Verdict::Silent
            }
            Some(&verdict) if entry.kind == "COLUMN" => verdict,
            Some(Verdict::SubscribersOwn(_)) if entry.kind == "NOT NULL" && !self.with_default.contains(&column) => {
                Verdict::SubscribersOwn(true)
            }
            Some(Verdict::SubscribersOwn(_)) if entry.is_property => Verdict::Silent,
            _ if is_ours => Verdict::Follow,
            // What this server publishes is its own affair, and a comment or a grant goes with its object.
            _ if entry.kind.starts_with("PUBLICATION")
                || entry.is_attached() && self.claim(entry.id) == Claim::None =>
            {
                Verdict::Silent
            }
            _ => Verdict::SubscribersOwn(is_on_replicated && entry.acts_on_rows()),
        }
    }

    /// Whether the publisher's entry is of a withheld table or needs one, or is a rule that a hidden column need not pass.
    fn is_withheld(&self, entry: &Entry, table: u32) -> bool {
        let names_table = |sql: &String| self.withheld_tables.iter().any(|name| mentions(sql, name));
        if !["FUNCTION", "PROCEDURE"].contains(&entry.kind.as_str()) && entry.statements.iter().any(names_table) {
            return true;
        }
        let Some(review) = self.reviews.get(&table) else { return false };
        let names = |columns: Vec<&String>| entry.statements.iter().any(|sql| names_any(sql, columns.iter().copied()));
        let left_out = review.masks.iter().filter(|(_, mask)| mask.is_none()).map(|(name, _)| name);
        match entry.kind.as_str() {
            "NOT NULL" | "CHECK CONSTRAINT" => names(review.withheld.keys().chain(review.masks.keys()).collect()),
            "DEFAULT" | "IDENTITY" => names(review.withheld.keys().collect()),
            "COLUMN" | "TABLE" => false,
            "INDEX" if entry.statements.iter().any(|sql| may_quote_masked(sql, review)) => true,
            _ => self.mapped.contains_key(&table) && names(left_out.collect()),
        }
    }

    pub fn finding(&self, difference: Difference<'_>) -> Option<Finding> {
        let entry = difference.entry();
        let found = |how: &str| Finding::new(&entry.kind, entry.label(), how);
        let shown = |statements: &[String]| match entry.is_secret() {
            _ if statements.is_empty() => "nothing more".to_owned(),
            true => "other options".to_owned(),
            false => statements.join("; ").split_whitespace().collect::<Vec<_>>().join(" ").chars().take(300).collect(),
        };
        Some(match (self.on(difference), difference) {
            (Verdict::Silent, _) => return None,
            (Verdict::Unavailable, _) => {
                found("missing: it is not available here. If it is needed, install its package").excused()
            }
            (Verdict::SubscribersOwn(false), _) => found(SUBSCRIBERS_OWN).excused(),
            (Verdict::SubscribersOwn(true), _) => {
                found(&format!("{SUBSCRIBERS_OWN}, and can refuse or alter the publisher's rows"))
            }
            (_, Difference::Missing(_)) => found("missing"),
            // It is in nobody's way, and a job that drops old partitions would otherwise keep blocking the switchover.
            (_, Difference::Extra(_)) if entry.kind == "TABLE" && self.former_partitions.contains(&entry.id.oid) => {
                found("extra: it was a partition").excused()
            }
            (_, Difference::Extra(_)) => found("extra"),
            (_, Difference::OtherOwner { source, copy }) => {
                found(&format!("unlike: it belongs to {} on the publisher, and to {} here", source.owner, copy.owner))
            }
            (_, Difference::OtherTuning { source, copy } | Difference::Unlike { source, copy }) => found(&format!(
                "unlike: the publisher has {}, and this side {}",
                shown(&source.beyond(copy)),
                shown(&copy.beyond(source))
            )),
        })
    }

    /// Claims what both sides have. `made` has the keys of the entries that have just been created.
    ///
    /// A namesake that the user has made with another definition is not claimed, and so is not overwritten.
    pub fn claim_pairs(
        &self,
        subscription: &Subscription,
        comparison: &Comparison<'_>,
        made: &HashSet<[String; 4]>,
    ) -> Result {
        let is_made = |entry: &Entry| made.contains(&entry.key().map(str::to_owned));
        let mut users_own = HashSet::new();
        for difference in &comparison.differences {
            if let Difference::Unlike { source, copy } = difference
                && copy.is_definition()
                && self.claim(copy.id) == Claim::None
                && !is_made(source)
            {
                users_own.insert(copy.id);
            }
        }
        let mut claims = Vec::new();
        for (source, copy) in comparison.pairs.iter().filter(|(_, copy)| !users_own.contains(&copy.id)) {
            let is_created =
                self.is_clone || is_made(source) && source.is_definition() || self.claim(copy.id) == Claim::Created;
            claims.push((copy.id, if is_created { Claim::Created } else { Claim::Adopted }, &source.withheld));
        }
        owners::claim_compared(subscription.id, &claims)
    }
}

/// The table and the column of an entry of kind `COLUMN`, whose name has both.
pub fn column_of(entry: &Entry) -> Result<(Name, String)> {
    let table: String = spi::one("SELECT relname FROM pg_class WHERE oid = $1::oid", &[&entry.id.oid])?.value()?;
    let column = entry.name.get(table.len() + 1..).unwrap_or_default().to_owned();
    Ok((Name::new(&entry.schema, &table), column))
}

fn on_extra_column(subscription: &Subscription, entry: &Entry) -> Result<Verdict> {
    let (table, column) = column_of(entry)?;
    if owners::has_only_copied_rows(subscription.id, entry.id.oid)? {
        return Ok(Verdict::Follow);
    }
    for state in tables::feeding(&local::root_of(&table)?)? {
        if state.subscription == subscription.id && column_history::ever_had(state.id, &column)? {
            return Ok(Verdict::Dropped);
        }
    }
    Ok(Verdict::SubscribersOwn(false))
}
