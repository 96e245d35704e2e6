//! Compares the two schemas.
use super::reading::{self, Reading};
use super::verdicts::{SUBSCRIBERS_OWN, Verdicts};
use super::{Finding, cluster, locale, publication, rehearsal};
use crate::catalog::subscription::Subscription;
use crate::error::{Error, Result};
use crate::pg::spi;
use crate::publisher::Publisher;
use crate::row::{record, records};
use dump::Entry;
use dump::compare::{self, Comparison};
use std::collections::HashSet;
use std::time::Instant;

pub fn compare<'a>(subscription: &Subscription, source: &'a [Entry], copy: &'a [Entry]) -> Result<Comparison<'a>> {
    let mut failure = None;
    let mut is_equivalent = |source: &Entry, copy: &Entry| {
        failure.is_none()
            && rehearsal::is_equivalent(subscription, source, copy)
                .map_err(|error| failure = Some(error))
                .unwrap_or(false)
    };
    let comparison = compare::compare(source, copy, &mut is_equivalent);
    failure.map_or(Ok(comparison), Err)
}

/// The subscriber's own tables that refer to replicated ones, or add their rows to those.
const TIED: &str = "WITH replicated AS (SELECT object FROM receiver.owned_object WHERE (subscription, class) = ($1::integer, 'pg_class'::regclass))
    SELECT 'fk constraint', format('%s %s', conrelid::regclass, conname) FROM pg_constraint
    WHERE contype = 'f' AND conparentid = 0 AND confrelid IN (TABLE replicated) AND conrelid NOT IN (TABLE replicated)
    UNION ALL SELECT 'child table', inhrelid::regclass::text FROM pg_inherits JOIN pg_class c ON c.oid = inhrelid AND relkind IN ('r', 'p', 'f')
    WHERE inhparent IN (TABLE replicated) AND inhrelid NOT IN (TABLE replicated)";

/// Everything that differs, with the reason if an attempt to bring it has given one.
pub fn findings(subscription: &Subscription, deadline: Option<Instant>) -> Result<Vec<Finding>> {
    Ok(examine(subscription, deadline, false)?.findings)
}

/// As `findings`, and notes what is withheld from the objects that both sides have.
pub fn before_switchover(subscription: &Subscription, deadline: Option<Instant>) -> Result<Examined> {
    examine(subscription, deadline, true)
}

#[derive(Default)]
pub struct Examined {
    pub findings: Vec<Finding>,
    /// Of all the entries that differ, those that no finding names too.
    pub keys: HashSet<[String; 4]>,
}

fn examine(subscription: &Subscription, deadline: Option<Instant>, claims: bool) -> Result<Examined> {
    subscription.require_superuser("compare schemas")?;
    let server = Publisher::of(subscription)?.until(deadline);
    let readings = [Reading::of(&server, &subscription.publications, &[])?, Reading::of_this_database()?];
    let [source, copy] = reading::read(readings, deadline)?;
    let comparison = compare(subscription, &source.entries, &copy.entries)?;
    let verdicts = Verdicts::of(subscription, &comparison)?;
    if claims {
        verdicts.claim_pairs(subscription, &comparison, &HashSet::new())?;
    }
    let mut publisher = server.sql()?;
    publisher.query("SET TimeZone = 'UTC'", &[])?;
    let mut findings = publication::unpublished(subscription, &mut publisher)?;
    findings.extend(cluster::findings(subscription, &mut publisher)?);
    if subscription.brings_all() {
        let unlike = |error: Error| Finding::new("database", "locale", "unlike").because(&error);
        findings.extend(locale::difference(&mut publisher)?.map(unlike));
    }
    findings.extend(comparison.differences.iter().filter_map(|&difference| verdicts.finding(difference)));
    record! { struct Tied { kind: String, name: String } }
    for Tied { kind, name } in records(spi::query(TIED, &[&subscription.id])?)? {
        findings.push(Finding::new(
            &kind,
            name,
            format!("{SUBSCRIBERS_OWN}, and can refuse or alter the publisher's rows"),
        ));
    }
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
    let keys = comparison.differences.iter().map(|difference| difference.entry().key().map(str::to_owned)).collect();
    Ok(Examined { findings, keys })
}
