//! Decides how the schema here has to change, and the steps of a move. No PostgreSQL and no I/O.
//!
//! A plan is made from three things: what is here, what the publisher has, and who owns what is here. The publisher's
//! side comes twice, as it was last followed and as it is now. A property that differs between those two is the
//! publisher's change, and is followed. One that differs only here is the user's, and stays.
//!
//! Every step is checked against what is here, so a change that a parent's statement or a person has made already is
//! not made again.
#![forbid(unsafe_code)]

pub mod ahead;
pub mod columns;
pub mod features;
pub mod guard;
pub mod handover;
pub mod objects;
pub mod parts;
mod places;
mod policy;
pub mod review;
pub mod spelling;
mod step;

pub use policy::{Policy, Replacement, Retention, Sharing, Storage, Transform};
pub use step::{ColumnChange, Hazard, ObjectChange, OldValues, PartChange, Step, TableChange};

/// Where the stream stands to a description.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum When<'a> {
    /// Older rows are still to come, so only what lets more rows in may be followed.
    Behind,
    /// As `Behind`, and a row has been refused here.
    Refused(Refusal<'a>),
    /// The rows are about to be replaced by a copy, as of the description.
    Copying,
    Reached,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal<'a> {
    Constraint,
    /// An enum lacks this label.
    Label(&'a str),
    /// A composite value has other attributes than its type.
    Record,
    Other,
}

/// How a change is known.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Evidence {
    /// The capture triggers have reported the command.
    Reported,
    /// Two readings of the publisher differ.
    Inferred,
}

/// All that a plan depends on, beside the objects themselves.
#[derive(Clone, Copy, Debug)]
pub struct Terms<'a> {
    pub when: When<'a>,
    pub evidence: Evidence,
    /// Of the table that is planned for.
    pub policy: Policy,
    pub owners: guard::Owners,
}

impl When<'_> {
    pub fn is_behind(self) -> bool {
        matches!(self, When::Behind | When::Refused(_))
    }
}
