//! Finds the transaction at fault in a batch that has failed.
//!
//! The batch is run again up to three times: row by row, which settles conflicts and makes each change fail in its own
//! turn; then with the transactions before the failing one committed; then, if the policy allows, parking that one. So
//! whatever happens, all earlier transactions are applied and no later one is, unless the failing one is parked.
use super::Mode;
use crate::Lsn;

/// What kind of error a step has met.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// It has nothing to do with any one transaction, such as a deadlock or a full disk.
    Transient,
    /// If it is a transaction's own, that is to be parked.
    Parkable,
    Other,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Recovery {
    /// Take the next steps.
    Retry,
    /// The next steps park the transaction that commits here.
    Park(Lsn),
    /// The prepared transaction with this ID stays only stored, and meets its fault again if it commits.
    Defer(u32),
    /// End the session.
    Stop,
}

/// The local transaction that has failed.
pub(super) struct Failed<'a> {
    /// The commits of the source transactions in it. The last may have been applied in part.
    pub commits: &'a [Lsn],
    /// The error came while the last of them was being applied, rather than after it.
    pub is_within_last: bool,
    /// The commit of the last transaction that has been received.
    pub latest: Lsn,
}

#[derive(Default)]
pub(super) struct Precautions {
    row_by_row_through: Option<Lsn>,
    /// The transaction that commits here is the first of its batch.
    commit_before: Option<Lsn>,
    park: Option<Lsn>,
}

impl Precautions {
    pub fn go_row_by_row_through(&mut self, lsn: Lsn) {
        self.row_by_row_through = self.row_by_row_through.max(Some(lsn));
    }

    #[inline]
    pub fn mode(&self, lsn: Lsn) -> Mode {
        if self.park == Some(lsn) {
            Mode::Park
        } else if self.row_by_row_through >= Some(lsn) {
            Mode::RowByRow
        } else {
            Mode::Optimistic
        }
    }

    #[inline]
    pub fn starts_batch(&self, lsn: Lsn) -> bool {
        self.commit_before == Some(lsn) || self.park == Some(lsn)
    }

    pub fn forget_parking(&mut self) {
        self.park = None;
    }

    pub fn narrow(&mut self, fault: Fault, failed: Failed<'_>) -> Recovery {
        let last = failed.commits.last().copied().unwrap_or(failed.latest);
        match (fault, self.mode(last), failed.commits) {
            (Fault::Transient, ..) | (_, Mode::Park, _) => return Recovery::Stop,
            (_, Mode::Optimistic, _) => self.go_row_by_row_through(failed.latest),
            (_, _, [_, _, ..]) if failed.is_within_last => self.commit_before = Some(last),
            // The commit itself has failed, which says nothing of whose fault that is.
            (_, _, [_, _, ..]) => self.commit_before = Some(failed.commits[failed.commits.len() / 2]),
            (Fault::Parkable, _, [only]) => {
                self.park = Some(*only);
                return Recovery::Park(*only);
            }
            _ => return Recovery::Stop,
        }
        Recovery::Retry
    }
}
