//! Compares the two schemas.
use super::reading::{self, Reading};
use super::{Finding, cluster, locale, publication, rehearsal};
use crate::catalog::brought;
use crate::catalog::subscription::Subscription;
use crate::error::{Error, Result};
use crate::pg::spi;
use crate::publisher::Publisher;
use dump::compare::{self, Comparison, Difference};
use dump::{CatalogId, Entry};
use std::collections::HashSet;
use std::time::Instant;

pub(super) fn compare<'a>(
    subscription: &Subscription,
    source: &'a [Entry],
    copy: &'a [Entry],
) -> Result<Comparison<'a>> {
    let mut failure = None;
    let mut is_equivalent = |source: &Entry, copy: &Entry| {
        failure.is_none()
            && rehearsal::is_equivalent(subscription, source, copy)
                .map_err(|error| failure = Some(error))
                .unwrap_or(false)
    };
    let mut comparison = compare::compare(source, copy, &mut is_equivalent);
    failure.map_or(Ok(()), Err)?;
    // What this server publishes is its own affair.
    let claimed = brought::claimed(subscription.id)?;
    comparison.differences.retain(|difference| match difference {
        Difference::Extra(entry) if entry.kind.starts_with("PUBLICATION") => claimed.contains(&entry.id),
        _ => true,
    });
    Ok(comparison)
}

/// Extensions that only one of the servers has a use for, such as those of a managed service.
pub(super) struct Excuses {
    unavailable: HashSet<CatalogId>,
    local: HashSet<CatalogId>,
}

impl Excuses {
    pub fn of(subscription: &Subscription, differences: &[Difference<'_>]) -> Result<Excuses> {
        let available: Vec<String> = spi::column("SELECT name FROM pg_available_extensions", &[])?;
        let claimed = brought::claimed(subscription.id)?;
        let mut excuses = Excuses { unavailable: HashSet::new(), local: HashSet::new() };
        for difference in differences.iter().filter(|difference| difference.entry().kind == "EXTENSION") {
            match difference {
                Difference::Missing(entry) if !available.contains(&entry.name) => excuses.unavailable.insert(entry.id),
                Difference::Extra(entry) if !claimed.contains(&entry.id) => excuses.local.insert(entry.id),
                _ => false,
            };
        }
        Ok(excuses)
    }

    /// `None` for the comment and the rights of such an extension.
    pub fn finding(&self, difference: Difference<'_>) -> Option<Finding> {
        let entry = difference.entry();
        let found = |how: String| Finding::new(&entry.kind, entry.label(), how);
        let shown = |statements: &[String]| match entry.is_secret() {
            _ if statements.is_empty() => "nothing more".to_owned(),
            true => "other options".to_owned(),
            false => statements.join("; ").split_whitespace().collect::<Vec<_>>().join(" ").chars().take(300).collect(),
        };
        let is_extension = entry.kind == "EXTENSION";
        Some(match difference {
            Difference::Missing(_) if self.unavailable.contains(&entry.id) => {
                return is_extension.then(|| {
                    found("missing: it is not available here. If it is needed, install its package".into()).excused()
                });
            }
            Difference::Extra(_) if self.local.contains(&entry.id) => {
                return is_extension.then(|| found("extra".into()).excused());
            }
            Difference::Missing(_) => found("missing".into()),
            Difference::Extra(_) => found("extra".into()),
            Difference::OtherOwner { source, copy } => {
                found(format!("unlike: it belongs to {} on the publisher, and to {} here", source.owner, copy.owner))
            }
            Difference::OtherTuning { source, copy } | Difference::Unlike { source, copy } => found(format!(
                "unlike: the publisher has {}, and this side {}",
                shown(&source.beyond(copy)),
                shown(&copy.beyond(source))
            )),
        })
    }
}

/// Everything that differs, with the reason if an attempt to bring it has given one.
pub fn findings(subscription: &Subscription, deadline: Option<Instant>) -> Result<Vec<Finding>> {
    examine(subscription, deadline, |_| Ok(()))
}

/// As `findings`, and notes what is withheld from the objects that both sides have.
pub fn findings_before_switchover(subscription: &Subscription, deadline: Option<Instant>) -> Result<Vec<Finding>> {
    examine(subscription, deadline, |comparison| brought::claim(subscription.id, &comparison.pairs))
}

fn examine(
    subscription: &Subscription,
    deadline: Option<Instant>,
    note: impl FnOnce(&Comparison<'_>) -> Result,
) -> Result<Vec<Finding>> {
    subscription.require_superuser("compare schemas")?;
    let server = Publisher::of(subscription)?.until(deadline);
    let readings = [Reading::of(&server, &subscription.publications, &[])?, Reading::of_this_database()?];
    let [source, copy] = reading::read(readings, deadline)?;
    let comparison = compare(subscription, &source.entries, &copy.entries)?;
    note(&comparison)?;
    let excuses = Excuses::of(subscription, &comparison.differences)?;
    let mut publisher = server.sql()?;
    publisher.query("SET TimeZone = 'UTC'", &[])?;
    let mut findings = publication::unpublished(subscription, &mut publisher)?;
    findings.extend(cluster::findings(subscription, &mut publisher)?);
    if subscription.brings_all() {
        let unlike = |error: Error| Finding::new("database", "locale", "unlike").because(&error);
        findings.extend(locale::difference(&mut publisher)?.map(unlike));
    }
    findings.extend(comparison.differences.iter().filter_map(|&difference| excuses.finding(difference)));
    let left_out = super::left_out(subscription.id)?;
    for finding in &mut findings {
        let is_same = |left: &&Finding| {
            (&left.kind, &left.object) == (&finding.kind, &finding.object)
                && left.difference.starts_with(&finding.difference)
        };
        if let Some(left) = left_out.iter().find(is_same) {
            finding.difference.clone_from(&left.difference);
        }
    }
    Ok(findings)
}
