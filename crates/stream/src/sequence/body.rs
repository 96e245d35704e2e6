//! The messages of one source transaction, kept unparsed until they are applied.
use crate::message::{Content, Role};
use crate::spool::{File, Spool};

pub struct Body<F> {
    pub(super) spool: Spool<F>,
    /// The replication origin under which the publisher wrote it.
    pub(super) origin: Option<Vec<u8>>,
    pub(super) changes: u64,
}

impl<F> Default for Body<F> {
    fn default() -> Body<F> {
        Body { spool: Spool::default(), origin: None, changes: 0 }
    }
}

/// How far a body has been read. It stays valid while the body grows or is spilled.
#[derive(Clone, Copy, Default)]
pub(super) struct Cursor {
    pub offset: u64,
    /// Where the message that was read last starts.
    last: Option<u64>,
}

impl<F: File> Body<F> {
    #[inline]
    pub(super) fn push(&mut self, content: Content<'_>) {
        self.spool.push(&[content.tag], content.fields);
        self.changes += u64::from(content.role == Role::Change);
    }

    /// Moves on to the next message. False if there is none yet.
    #[inline]
    pub(super) fn advance(&mut self, cursor: &mut Cursor) -> bool {
        let Some((_, next)) = self.spool.read(cursor.offset) else { return false };
        cursor.last = Some(std::mem::replace(&mut cursor.offset, next));
        true
    }

    /// The message that `advance` has moved to.
    #[inline]
    pub(super) fn message(&mut self, cursor: Cursor) -> Option<&[u8]> {
        Some(self.spool.read(cursor.last?)?.0)
    }

    /// All its messages, if it has no origin and is in memory.
    pub fn plain_messages(&self) -> Option<impl Iterator<Item = &[u8]>> {
        self.spool.in_memory().filter(|_| self.origin.is_none())
    }
}
