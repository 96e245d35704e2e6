//! The messages of one source transaction, kept unparsed until they are applied.
use crate::message::{Content, Role};
use crate::spool::{File, Spool};
use std::collections::HashSet;

// The first byte of each record in the spool.
const CHANGE: u8 = 0;
/// Later messages may need it even if its subtransaction is rolled back.
const ANNOUNCEMENT: u8 = 1;
/// Says whose the following messages are.
const SUBTRANSACTION: u8 = 2;

pub struct Body<F> {
    pub(super) spool: Spool<F>,
    /// The replication origin under which the publisher wrote it.
    pub(super) origin: Option<Vec<u8>>,
    pub(super) changes: u64,
    /// The subtransaction of the last message, if it was streamed.
    subxid: Option<u32>,
    aborted: Option<HashSet<u32>>,
}

impl<F> Default for Body<F> {
    fn default() -> Body<F> {
        Body { spool: Spool::default(), origin: None, changes: 0, subxid: None, aborted: None }
    }
}

/// How far a body has been read. It stays valid while the body grows or is spilled.
#[derive(Clone, Copy, Default)]
pub(super) struct Cursor {
    pub offset: u64,
    /// Where the message that was read last starts.
    last: Option<u64>,
    is_aborted: bool,
}

impl<F: File> Body<F> {
    #[inline]
    pub(super) fn push(&mut self, content: Content<'_>) {
        if content.subxid != self.subxid
            && let Some(subxid) = content.subxid
        {
            self.subxid = Some(subxid);
            self.spool.push(&[SUBTRANSACTION], &subxid.to_be_bytes());
        }
        let kind = if content.role == Role::Announcement { ANNOUNCEMENT } else { CHANGE };
        self.spool.push(&[kind, content.tag], content.fields);
        self.changes += u64::from(content.role == Role::Change);
    }

    pub(super) fn abort(&mut self, subxid: u32) {
        self.aborted.get_or_insert_default().insert(subxid);
    }

    /// How many of its subtransactions have been rolled back.
    pub(super) fn aborts(&self) -> usize {
        self.aborted.as_ref().map_or(0, HashSet::len)
    }

    /// Moves on to the next message that counts. False if there is none yet.
    #[inline]
    pub(super) fn advance(&mut self, cursor: &mut Cursor) -> bool {
        while let Some((record, next)) = self.spool.read(cursor.offset) {
            let start = std::mem::replace(&mut cursor.offset, next);
            match *record {
                [SUBTRANSACTION, a, b, c, d] => {
                    let subxid = u32::from_be_bytes([a, b, c, d]);
                    cursor.is_aborted = self.aborted.as_ref().is_some_and(|aborted| aborted.contains(&subxid));
                }
                [CHANGE, ..] if cursor.is_aborted => {}
                _ => {
                    cursor.last = Some(start);
                    return true;
                }
            }
        }
        false
    }

    /// The message that `advance` has moved to.
    #[inline]
    pub(super) fn message(&mut self, cursor: Cursor) -> Option<&[u8]> {
        self.spool.read(cursor.last?)?.0.get(1..)
    }

    /// All its messages, if it was not streamed and is in memory.
    pub fn plain_messages(&self) -> Option<impl Iterator<Item = &[u8]>> {
        if self.subxid.is_some() || self.origin.is_some() {
            return None;
        }
        let records = self.spool.in_memory()?;
        Some(records.map(|record| &record[1..]))
    }
}
