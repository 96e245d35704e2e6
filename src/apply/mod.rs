//! From messages to rows. A change travels `pipeline` → `applier` → `batch` → `write`.
mod applier;
pub mod batch;
pub mod binding;
mod conflict;
pub mod locate;
mod observers;
pub mod parallel;
pub mod park;
pub mod pipeline;
mod raw;
mod relations;
mod render;
mod routes;
pub mod spool;
pub mod stash;
mod storage;
pub mod target;
pub mod truncate;
mod write;

pub use applier::{Applier, commit_at};
pub use write::Triggers;

/// Stands for the commit of a source transaction that is still in progress.
pub const IN_PROGRESS: stream::Lsn = stream::Lsn(u64::MAX);

/// Refuses what cannot be done without knowing where the transaction commits. The pipeline then waits until it does.
fn require_commit(lsn: stream::Lsn) -> crate::error::Result {
    use crate::error::{Error, Kind};
    if lsn == IN_PROGRESS {
        Err(Error::new(Kind::Local, "the source transaction has not committed yet"))
    } else {
        Ok(())
    }
}
