//! The differences that a person has waived, and the refusal of all others.
use crate::catalog::proof;
use crate::catalog::subscription::Subscription;
use crate::database::{self, Finding};
use crate::error::{Error, Result};
use crate::pg::call::Call;
use crate::pg::text::literal;
use crate::pg::{spi, xact};
use crate::row::Param;
use std::collections::HashSet;

/// Objects, as a refusal names them.
pub struct Accepted(HashSet<String>);

impl Accepted {
    pub fn given(call: &Call) -> Result<Accepted> {
        let mut names = HashSet::new();
        for name in spi::column::<String>("SELECT btrim(unnest($1::text[]))", &[&call.text("accept")])? {
            // A table may also be named as in SQL.
            names.extend(xact::subtransaction(|| super::parse_table(&name)).ok().map(|table| table.to_string()));
            names.insert(name);
        }
        Ok(Accepted(names))
    }

    pub fn blocking(&self, findings: &[Finding]) -> Vec<Finding> {
        findings.iter().filter(|finding| !finding.is_excused && !self.0.contains(&finding.object)).cloned().collect()
    }

    /// `advice` says how the differences can be removed.
    pub fn require_none(&self, findings: &[Finding], advice: &str) -> Result {
        let blocking = self.blocking(findings);
        let Some(first) = blocking.first() else { return Ok(()) };
        let example = literal(&vec![&first.object].to_text().unwrap_or_default());
        Err(Error::setup(
            format!("this database differs from the publisher:\n{}", database::listing(&blocking)),
            format!("{advice} Or, to do without one of these, name it, as in accept => {example}."),
        ))
    }
}

/// The tables that are doubted or differ.
pub fn unproven(subscription: &Subscription) -> Result<Vec<Finding>> {
    let finding = |table: proof::Unproven| Finding {
        kind: "table".into(),
        object: table.table,
        difference: format!("{}: {}", if table.differs { "differs" } else { "doubted" }, table.why),
        is_excused: false,
    };
    Ok(proof::unproven(subscription)?.into_iter().map(finding).collect())
}

pub const REPAIR: &str = "receiver.verify counts the rows, and receiver.repair gives them up for the publisher's.";
