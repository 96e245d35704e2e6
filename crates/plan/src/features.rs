//! Which features work together. Every call that joins two asks here, `tests/combinations.rs` tries each pair, and
//! `docs/limits.md` has [`table`].
use Feature::*;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Feature {
    WholeDatabase,
    OtherName,
    Tenants,
    Expressions,
    SoftDelete,
    History,
    SqlTarget,
    Capture,
    Parking,
    TwoPhase,
    ParallelApply,
    Ring,
    LatestWins,
    Raw,
    Switchover,
}

/// Each as the manual calls it.
pub const ALL: [(Feature, &str); 15] = [
    (WholeDatabase, "clone"),
    (OtherName, "another table name"),
    (Tenants, "constant columns"),
    (Expressions, "expressions"),
    (SoftDelete, "soft_delete"),
    (History, "history"),
    (SqlTarget, "a view or shards"),
    (Capture, "capture_ddl"),
    (Parking, "parking"),
    (TwoPhase, "two_phase"),
    (ParallelApply, "apply_workers"),
    (Ring, "origin => 'none'"),
    (LatestWins, "latest_wins"),
    (Raw, "format => 'raw'"),
    (Switchover, "switchover"),
];

pub struct Refusal {
    pub one: Feature,
    pub others: &'static [Feature],
    pub reason: &'static str,
    pub fix: &'static str,
}

const USE_PGOUTPUT: &str = "Use format => 'pgoutput'.";

/// All other pairs work.
pub const REFUSALS: [Refusal; 6] = [
    Refusal {
        one: Raw,
        others: &[WholeDatabase, Tenants, Expressions, SoftDelete, History, Capture, Switchover],
        reason: "a raw stream has no publications",
        fix: USE_PGOUTPUT,
    },
    Refusal { one: Raw, others: &[TwoPhase], reason: "a raw stream has no prepared transactions", fix: USE_PGOUTPUT },
    Refusal {
        one: Raw,
        others: &[Ring, LatestWins],
        reason: "a raw stream has no commit times and no origins",
        fix: USE_PGOUTPUT,
    },
    Refusal {
        one: SqlTarget,
        others: &[SoftDelete, History],
        reason: "such a table is written by SQL, which keeps no old rows",
        fix: "Use mode => 'mirror', or a plain table.",
    },
    Refusal {
        one: SqlTarget,
        others: &[LatestWins],
        reason: "such a table is written by SQL, which compares no commit times",
        fix: "Use another on_conflict, or a plain table.",
    },
    Refusal {
        one: Switchover,
        others: &[OtherName, Tenants, Expressions, SoftDelete, History, SqlTarget],
        reason: "the application would not find its tables as they are on the publisher",
        fix: "If it is ready for that, add allow_differences => true.",
    },
];

impl Feature {
    pub fn name(self) -> &'static str {
        ALL.iter().find(|(feature, _)| *feature == self).map_or("", |(_, name)| name)
    }
}

/// The first refusal among these, with the other feature that it is about.
pub fn refusal(features: &[Feature]) -> Option<(&'static Refusal, Feature)> {
    let among =
        |refusal: &'static Refusal| Some((refusal, *refusal.others.iter().find(|other| features.contains(other))?));
    REFUSALS.iter().filter(|refusal| features.contains(&refusal.one)).find_map(among)
}

/// In Markdown.
pub fn table() -> String {
    let row = |Refusal { one, others, reason, .. }: &Refusal| {
        let others: Vec<&str> = others.iter().map(|other| other.name()).collect();
        format!("| {} | {} | {reason} |\n", one.name(), others.join(", "))
    };
    REFUSALS
        .iter()
        .map(row)
        .fold("| This | Is refused with | Because |\n|---|---|---|\n".into(), |table: String, row| table + &row)
}
