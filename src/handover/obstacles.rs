//! What keeps a server from being handed over, and which of that a person has waived.
use crate::catalog::review::{self, Withheld};
use crate::catalog::subscription::Subscription;
use crate::catalog::{prepared, tables};
use crate::database::{self, Finding};
use crate::error::{Error, Result};
use crate::pg::spi;
use crate::pg::text::literal;
use crate::row::{Param, Row};
use crate::wait;
use std::collections::HashSet;

pub const UNCHANGED: &str = "The publisher takes writes, and the stream goes on.";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Cause {
    Schema,
    Rows,
    Key,
    Fence,
    Login,
    WayBack,
    /// The old server lacks something of this one's.
    Return,
}

impl Cause {
    fn headline(self) -> &'static str {
        match self {
            Cause::Schema | Cause::Rows | Cause::Key => "this database differs from the publisher",
            Cause::Fence => "the database cannot be fenced",
            Cause::Login => "roles could not log in here",
            Cause::WayBack => "the way back cannot carry everything",
            Cause::Return => "the old server differs from this one",
        }
    }

    fn advice(self) -> &'static str {
        match self {
            Cause::Schema => "Call receiver.sync_schema, and try again.",
            Cause::Rows => wait::REPAIR,
            Cause::Key => "Create it here, and try again.",
            Cause::Fence | Cause::WayBack => {
                "Give the role in the conninfo that right, or give the conninfo a superuser."
            }
            Cause::Login => "Give each a password here.",
            Cause::Return => {
                "Run those statements on the old server, after SET default_transaction_read_only = off and SET pg_receiver_fence.passes = on."
            }
        }
    }
}

pub enum Obstacle {
    /// Nothing waives it.
    Firm(Error),
    Found(Cause, Finding),
}

pub fn found(cause: Cause, findings: impl IntoIterator<Item = Finding>) -> Vec<Obstacle> {
    findings.into_iter().map(|finding| Obstacle::Found(cause, finding)).collect()
}

impl Obstacle {
    /// `None` for what does no harm.
    pub fn row(&self, subscription: &Subscription) -> Option<Row> {
        Some(match self {
            Obstacle::Firm(error) => Row::of(&[&"error", &subscription.name, &error.message, &error.hint]),
            Obstacle::Found(_, finding) if finding.is_harmless() => return None,
            Obstacle::Found(cause, Finding { kind, object, difference, is_excused }) => {
                let severity = if *is_excused { "warning" } else { "error" };
                Row::of(&[&severity, object, &format!("{kind} {object}: {difference}"), &cause.advice()])
            }
        })
    }
}

#[derive(Clone, Default)]
pub struct Accepted {
    /// Objects, as a refusal names them.
    pub names: HashSet<String>,
    pub is_all: bool,
}

impl Accepted {
    /// `None` if nothing stands in the way.
    pub(super) fn refusal(&self, obstacles: &[Obstacle]) -> Option<Error> {
        let mut blocking = Vec::new();
        for obstacle in obstacles {
            match obstacle {
                Obstacle::Firm(error) => return Some(error.clone()),
                Obstacle::Found(_, finding)
                    if finding.is_excused || self.is_all || self.names.contains(&finding.object) => {}
                Obstacle::Found(cause, finding) => blocking.push((*cause, finding)),
            }
        }
        let (cause, first) = *blocking.first()?;
        blocking.retain(|(other, _)| other.headline() == cause.headline());
        let findings = Vec::from_iter(blocking.into_iter().map(|(_, finding)| finding.clone()));
        let example = literal(&vec![&first.object].to_text().unwrap_or_default());
        Some(Error::setup(
            format!("{}:\n{}", cause.headline(), database::listing(&findings)),
            format!(
                "Nothing has been handed over. {} Or, to do without one of these, name it, as in accept => {example}.",
                cause.advice()
            ),
        ))
    }

    pub(super) fn require_none(&self, obstacles: &[Obstacle]) -> Result {
        self.refusal(obstacles).map_or(Ok(()), Err)
    }
}

/// Of those that have not refused.
pub fn warn_of(obstacles: &[Obstacle]) {
    let finding =
        |obstacle: &Obstacle| if let Obstacle::Found(_, finding) = obstacle { Some(finding.clone()) } else { None };
    database::warn_of(&Vec::from_iter(obstacles.iter().filter_map(finding)))
}

pub fn parked(subscription: &Subscription) -> Result<Option<Error>> {
    let sql = "SELECT FROM receiver.parked_transaction WHERE subscription = $1::integer LIMIT 1";
    Ok((!spi::latest(sql, &[&subscription.id])?.is_empty()).then(|| {
        Error::setup(
            format!("subscription \"{}\" has parked transactions", subscription.name),
            "Apply them, with receiver.retry_parked. Or, to lose their changes, call receiver.discard_parked.",
        )
    }))
}

/// Those that the stream's own records show.
pub fn in_rows(subscription: &Subscription) -> Result<Vec<Obstacle>> {
    let mut all = Vec::from_iter(parked(subscription)?.map(Obstacle::Firm));
    all.extend(found(Cause::Rows, wait::unproven(subscription)?));
    let withheld = |Withheld { table, column }: Withheld| match column {
        Some(column) => Finding::new("column", format!("{table}.{column}"), "withheld: receiver.approve lets it come"),
        None => Finding::new("table", table, "withheld: receiver.approve lets it come"),
    };
    all.extend(found(Cause::Rows, review::withheld(subscription)?.into_iter().map(withheld)));
    Ok(all)
}

/// Those that pass by themselves while writes go on.
pub fn once_drained(subscription: &Subscription) -> Result<Vec<Obstacle>> {
    let prepared = prepared::listing(subscription.key())?.map(|gids| {
        Error::setup(
            format!("transactions are still prepared on the publisher, and here: {gids}"),
            format!("{UNCHANGED} Commit them or roll them back there, and try again."),
        )
    });
    let unready = tables::unready(subscription.id)?.pop().map(|table| {
        Error::setup(format!("table {} has to be copied again", table.remote), format!("{UNCHANGED} Try again."))
    });
    Ok(prepared.into_iter().chain(unready).map(Obstacle::Firm).chain(in_rows(subscription)?).collect())
}

/// A password that could not be read there keeps its role out only if `pg_hba.conf` here asks for one.
pub fn logins(passwords: Vec<Finding>) -> Result<Vec<Obstacle>> {
    let sql = "SELECT FROM pg_hba_file_rules WHERE auth_method IN ('scram-sha-256', 'md5', 'password')
        AND database && ARRAY['all', current_database()::text, CASE WHEN $1 = current_database() THEN 'sameuser' END]
        AND EXISTS (SELECT FROM unnest(user_name) given WHERE given IN ('all', $1) OR given ~ '^/'
                    OR pg_has_role($1::name, (SELECT oid FROM pg_roles WHERE '+' || rolname = given), 'MEMBER'))";
    let weigh = |finding: Finding| {
        Ok(Obstacle::Found(
            Cause::Login,
            Finding { is_excused: spi::query(sql, &[&finding.object])?.is_empty(), ..finding },
        ))
    };
    passwords.into_iter().map(weigh).collect()
}
