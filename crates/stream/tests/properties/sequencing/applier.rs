//! The open local transaction: it takes the changes, and fails as their flaws dictate.
use super::coverage::saw;
use super::database::Contents;
use super::history::{History, RowId};
use super::script::Flaw;
use stream::Lsn;
use stream::sequence::Mode;

/// A flawed row has been found.
pub struct Rejected;

#[derive(Default)]
pub struct Batch {
    pub written: Contents,
    /// The commits of the source transactions that are whole in it.
    pub ended: Vec<Lsn>,
    pub current: Option<Current>,
    /// An optimistic change has failed, which shows after this many more steps or at the commit.
    fails_in: Option<u8>,
    fails_at_commit: bool,
}

/// The source transaction that is being applied.
#[derive(Clone, Copy)]
pub struct Current {
    pub xid: u32,
    /// `None` while it is applied early.
    pub commit_lsn: Option<Lsn>,
    pub mode: Mode,
}

impl Batch {
    pub fn is_open(&self) -> bool {
        self.current.is_some() || !self.ended.is_empty()
    }

    pub fn is_early(&self) -> bool {
        self.current.is_some_and(|current| current.commit_lsn.is_none())
    }

    pub fn write(&mut self, id: RowId, flaw: Option<Flaw>, lateness: u8) -> Result<(), Rejected> {
        match (self.current.expect("a change outside any transaction").mode, flaw) {
            (Mode::Park | Mode::Skip | Mode::PassOver, _) => return Ok(()),
            (_, None) => {}
            (_, Some(Flaw::BadAtCommit)) => self.fails_at_commit = true,
            (Mode::Optimistic, _) => self.fails_in = self.fails_in.or(Some(lateness)),
            (Mode::RowByRow, Some(Flaw::Conflict)) => saw("conflict settled"),
            (Mode::RowByRow, Some(Flaw::Bad)) => return Err(Rejected),
        }
        self.written.rows.push(id);
        Ok(())
    }

    /// A chance for what is held to be written, and so to fail.
    pub fn tick(&mut self) -> Result<(), Rejected> {
        if let Some(steps) = &mut self.fails_in {
            *steps = steps.checked_sub(1).ok_or(Rejected)?;
        }
        Ok(())
    }

    pub fn end(&mut self, history: &History) {
        let Current { xid, commit_lsn, mode } = self.current.take().expect("an end without a beginning");
        let lsn = commit_lsn.expect("early apply ends unconfirmed");
        assert_eq!(history.committed_at(lsn).xid, xid, "a transaction takes another's commit");
        if matches!(mode, Mode::Park | Mode::Skip) {
            self.written.dropped.push(lsn);
        }
        self.ended.push(lsn);
    }

    pub fn check_at_commit(&self) -> Result<(), Rejected> {
        if self.fails_in.is_some() || self.fails_at_commit {
            saw("failure at commit");
            return Err(Rejected);
        }
        Ok(())
    }
}
