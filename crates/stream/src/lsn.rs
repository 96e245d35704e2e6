use std::{fmt, str::FromStr};

/// A position in a server's write-ahead log. Zero means "none".
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Lsn(pub u64);

impl Lsn {
    pub const NONE: Lsn = Lsn(0);

    pub fn known(self) -> Option<Lsn> {
        (self != Lsn::NONE).then_some(self)
    }

    /// Bytes of log; 0 if `earlier` is not.
    pub fn since(self, earlier: Lsn) -> u64 {
        self.0.saturating_sub(earlier.0)
    }
}

impl fmt::Display for Lsn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:X}/{:X}", self.0 >> 32, self.0 as u32)
    }
}

impl FromStr for Lsn {
    type Err = crate::Malformed;

    fn from_str(text: &str) -> Result<Lsn, Self::Err> {
        let half = |digits: &str| u32::from_str_radix(digits, 16).ok().map(u64::from);
        let parsed = text.split_once('/').and_then(|(high, low)| Some(half(high)? << 32 | half(low)?));
        parsed.map(Lsn).ok_or(crate::Malformed::Invalid("LSN"))
    }
}

/// Where a source transaction commits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum CommitAt {
    Lsn(Lsn),
    /// It has not committed yet, so it will after every position that is known.
    #[default]
    InProgress,
}

impl CommitAt {
    #[inline]
    pub fn is_before(self, position: Lsn) -> bool {
        matches!(self, CommitAt::Lsn(lsn) if lsn < position)
    }

    pub fn lsn(self) -> Option<Lsn> {
        match self {
            CommitAt::Lsn(lsn) => Some(lsn),
            CommitAt::InProgress => None,
        }
    }
}

impl From<Lsn> for CommitAt {
    fn from(lsn: Lsn) -> CommitAt {
        CommitAt::Lsn(lsn)
    }
}
