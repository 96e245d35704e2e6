//! The subscriber's committed state, and how much of it a crash would leave.
use super::history::{History, RowId, start_of};
use stream::Lsn;

#[derive(Clone, Default)]
pub struct Contents {
    /// In the order of writing, so equal contents mean the same rows, once each, in the same order.
    pub rows: Vec<RowId>,
    /// The commits of the transactions that are parked or skipped.
    pub dropped: Vec<Lsn>,
}

impl Contents {
    /// Whether this is what row-by-row apply gives, up to `position` and no further.
    pub fn is_state_at(&self, position: Lsn, history: &History) -> bool {
        let kept = history.before(position).filter(|one| !self.dropped.contains(&one.commit.commit_lsn));
        kept.flat_map(|one| &one.rows).eq(&self.rows)
            && self.dropped.is_sorted_by(|a, b| a < b)
            && self.dropped.iter().all(|&lsn| lsn < position)
    }
}

pub struct Database {
    /// The state after each local commit, with the position that it stores. Its index is where the commit ends.
    commits: Vec<(Contents, Lsn)>,
    on_disk: usize,
}

impl Database {
    pub fn new() -> Database {
        Database { commits: vec![(Contents::default(), start_of(0))], on_disk: 0 }
    }

    pub fn contents(&self) -> &Contents {
        &self.commits[self.commits.len() - 1].0
    }

    pub fn stored(&self) -> Lsn {
        self.commits[self.commits.len() - 1].1
    }

    pub fn stored_on_disk(&self) -> Lsn {
        self.commits[self.on_disk].1
    }

    /// Returns the end of the commit record.
    pub fn commit(&mut self, written: Contents, position: Lsn, history: &History) -> Lsn {
        let mut contents = self.contents().clone();
        contents.rows.extend(written.rows);
        contents.dropped.extend(written.dropped);
        assert!(contents.is_state_at(position, history), "a commit is not the publisher's state at {position}");
        assert!(position >= self.stored(), "the stored position goes back");
        self.commits.push((contents, position));
        Lsn(self.commits.len() as u64 - 1)
    }

    /// Returns how far the log is on disk.
    pub fn flush(&mut self, all_but: usize) -> Lsn {
        self.on_disk = self.on_disk.max((self.commits.len() - 1).saturating_sub(all_but));
        Lsn(self.on_disk as u64)
    }

    /// True if any commit is lost.
    pub fn crash(&mut self) -> bool {
        self.commits.drain(self.on_disk + 1..).count() > 0
    }
}
