//! All of a database that the stream does not carry.
//!
//! One `pg_dump`, this server's, reads both databases. Whatever differs is made from the publisher's entry, so there is
//! no progress to keep: after a crash the two are compared again.
pub mod cluster;
pub mod contents;
pub mod large_objects;
pub mod locale;
pub mod publication;
pub mod reading;
mod rehearsal;
mod roles;
mod steps;
pub mod sync;
mod vacuum;
mod verdicts;
pub mod verify;

pub use large_objects::LargeObjects;
pub use reading::require_readable;
pub use steps::{FOR_SUPERUSER, hand_over, run_each, take_back};

use crate::error::{Error, Result};
use crate::pg::{report, spi};
use crate::row::{Row, record, records};

record! {
    /// Something that is not here as it is on the publisher.
    #[derive(Clone, serde::Serialize, serde::Deserialize)]
    pub struct Finding {
        pub kind: String,
        pub object: String,
        pub difference: String,
        /// The application can be expected to do without it, or nothing but a person can bring it.
        pub is_excused: bool,
    }
}

impl Finding {
    pub fn new(kind: &str, object: impl Into<String>, difference: impl Into<String>) -> Finding {
        Finding { kind: kind.to_lowercase(), object: object.into(), difference: difference.into(), is_excused: false }
    }

    pub fn excused(self) -> Finding {
        Finding { is_excused: true, ..self }
    }

    pub fn because(self, error: &Error) -> Finding {
        let fix = error.hint.as_ref().map(|hint| format!(". {hint}")).unwrap_or_default();
        Finding { difference: format!("{}: {}{fix}", self.difference, error.message), ..self }
    }

    /// It is the subscriber's own, and no cause for a warning.
    pub fn is_harmless(&self) -> bool {
        self.difference == verdicts::SUBSCRIBERS_OWN
    }

    pub fn row(&self) -> Row {
        Row::of(&[&self.kind, &self.object, &self.difference])
    }
}

/// The first few, a line each.
pub fn listing(findings: &[Finding]) -> String {
    const NAMED: usize = 20;
    let line = |Finding { kind, object, difference, .. }: &Finding| format!("{kind} {object}: {difference}");
    let more = (findings.len() > NAMED).then(|| format!("and {} more", findings.len() - NAMED));
    findings.iter().take(NAMED).map(line).chain(more).collect::<Vec<_>>().join("\n")
}

pub fn warn_of(findings: &[Finding]) {
    let findings = &Vec::from_iter(findings.iter().filter(|finding| !finding.is_harmless()).cloned());
    if !findings.is_empty() {
        let warning = Error::setup(
            format!("these are not here as they are on the publisher:\n{}", listing(findings)),
            "Remove the causes, and call receiver.sync_schema.",
        );
        report::warning(&warning);
    }
}

/// What the latest attempt could not bring.
pub fn left_out(subscription: i32) -> Result<Vec<Finding>> {
    let sql = "SELECT kind, object, difference, is_excused FROM receiver.left_out WHERE subscription = $1::integer ORDER BY position";
    records(spi::query(sql, &[&subscription])?)
}

fn set_left_out(subscription: i32, findings: &[Finding]) -> Result {
    spi::execute("DELETE FROM receiver.left_out WHERE subscription = $1::integer", &[&subscription])?;
    let sql = "INSERT INTO receiver.left_out SELECT $1::integer, position, f->>'kind', f->>'object', f->>'difference', (f->'is_excused')::boolean
        FROM jsonb_array_elements($2::jsonb) WITH ORDINALITY l (f, position)";
    spi::execute(sql, &[&subscription, &serde_json::to_value(findings)?])
}
