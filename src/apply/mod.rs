//! From messages to rows. A change travels `pipeline` → `applier` → `batch` → `run` → `write`.
//!
//! The stream, its helpers, the copy, the stash, `repair` and `retry_parked` all write through a [`batch::Batch`].
mod applier;
pub mod batch;
pub mod binding;
mod conflict;
mod deferred;
pub mod feed;
mod folding;
mod latest;
pub mod locate;
pub mod narrowing;
mod observers;
pub mod parallel;
pub mod park;
pub mod pipeline;
mod raw;
mod relations;
mod render;
mod routes;
mod run;
pub mod sets;
pub mod stash;
mod storage;
pub mod target;
pub mod transform;
pub mod transforming;
pub mod truncate;
mod versions;
mod write;

pub use applier::{Applier, commit_at};
pub use write::Triggers;

use crate::error::{Error, Kind, Result};
use stream::{CommitAt, Lsn};

/// Refuses what cannot be done without knowing where the transaction commits. That ends its early apply.
fn require_commit(at: CommitAt) -> Result<Lsn> {
    at.lsn().ok_or_else(|| Error::new(Kind::Local, "the source transaction has not committed yet"))
}
