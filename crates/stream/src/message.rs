//! The messages of pgoutput, protocol versions 1 to 3. Names and values are bytes in the client's encoding.
use crate::reader::{Parsed, Reader};
use crate::tuple::{Change, Tuple};
use crate::{Lsn, Malformed};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Begin {
    /// Where the commit record starts.
    pub commit_lsn: Lsn,
    pub commit_time: i64,
    pub xid: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Commit {
    pub commit_lsn: Lsn,
    /// Where the commit record ends, and so where a later stream starts.
    pub end_lsn: Lsn,
    pub commit_time: i64,
}

/// A record of two-phase commit. `at` has its own position and time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TwoPhase<'a> {
    pub xid: u32,
    pub at: Commit,
    pub gid: &'a [u8],
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Column {
    pub name: Vec<u8>,
    pub is_key: bool,
    pub type_oid: u32,
    pub typmod: i32,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Relation {
    pub id: u32,
    pub schema: Vec<u8>,
    pub name: Vec<u8>,
    /// As `pg_class.relreplident`.
    pub identity: u8,
    pub columns: Vec<Column>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Message<'a> {
    Begin(Begin),
    Commit(Commit),
    Origin {
        name: &'a [u8],
    },
    Relation(Box<Relation>),
    Type {
        oid: u32,
        schema: &'a [u8],
        name: &'a [u8],
    },
    Change {
        relation: u32,
        change: Change<'a>,
    },
    Truncate {
        relations: Vec<u32>,
        restart_identity: bool,
    },
    Logical {
        transactional: bool,
        prefix: &'a [u8],
        content: &'a [u8],
    },
    StreamStart {
        xid: u32,
        first: bool,
    },
    StreamStop,
    StreamCommit {
        xid: u32,
        commit: Commit,
    },
    StreamAbort {
        xid: u32,
        subxid: u32,
    },
    BeginPrepare(TwoPhase<'a>),
    Prepare(TwoPhase<'a>),
    StreamPrepare(TwoPhase<'a>),
    CommitPrepared(TwoPhase<'a>),
    /// It does not say where its record starts, so its last byte stands in for that.
    RollbackPrepared(TwoPhase<'a>),
    /// One statement of a raw stream. pgoutput never sends it.
    Sql(&'a [u8]),
}

/// The tag of [`Message::Sql`].
pub const SQL: u8 = b'q';

impl<'a> Message<'a> {
    #[inline]
    pub fn parse(bytes: &'a [u8]) -> Parsed<Message<'a>> {
        let mut r = Reader(bytes);
        let message = match r.u8()? {
            b'B' => Message::Begin(Begin { commit_lsn: r.lsn()?, commit_time: r.i64()?, xid: r.u32()? }),
            b'C' => Message::Commit(read_commit(&mut r)?),
            tag @ (b'I' | b'U' | b'D') => Message::Change { relation: r.u32()?, change: read_change(tag, &mut r)? },
            b'O' => Message::Origin { name: r.lsn().and_then(|_| r.name())? },
            b'R' => Message::Relation(Box::new(read_relation(&mut r)?)),
            b'Y' => Message::Type { oid: r.u32()?, schema: r.name()?, name: r.name()? },
            b'T' => {
                let count = r.u32()?;
                let options = r.u8()?;
                let relations = (0..count).map(|_| r.u32()).collect::<Parsed<_>>()?;
                Message::Truncate { relations, restart_identity: options & 2 != 0 }
            }
            b'M' => {
                let flags = r.u8()?;
                let _lsn = r.lsn()?;
                Message::Logical { transactional: flags & 1 != 0, prefix: r.name()?, content: r.counted()? }
            }
            b'S' => Message::StreamStart { xid: r.u32()?, first: r.u8()? != 0 },
            b'E' => Message::StreamStop,
            b'c' => Message::StreamCommit { xid: r.u32()?, commit: read_commit(&mut r)? },
            b'A' => Message::StreamAbort { xid: r.u32()?, subxid: r.u32()? },
            b'b' => Message::BeginPrepare(read_two_phase(&mut r)?),
            b'P' => Message::Prepare(r.u8().and_then(|_| read_two_phase(&mut r))?),
            b'p' => Message::StreamPrepare(r.u8().and_then(|_| read_two_phase(&mut r))?),
            b'K' => Message::CommitPrepared(r.u8().and_then(|_| read_two_phase(&mut r))?),
            b'r' => {
                let _flags = r.u8()?;
                let _prepare_end = r.lsn()?;
                let end_lsn = r.lsn()?;
                let _prepare_time = r.i64()?;
                let at = Commit { commit_lsn: Lsn(end_lsn.0.saturating_sub(1)), end_lsn, commit_time: r.i64()? };
                Message::RollbackPrepared(TwoPhase { at, xid: r.u32()?, gid: r.name()? })
            }
            SQL => Message::Sql(r.rest()),
            tag => return Err(Malformed::Unknown { what: "pgoutput message", tag }),
        };
        r.finish(message)
    }
}

/// A message as far as sequencing needs to know it. What a transaction holds is parsed only when it is applied.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Envelope<'a> {
    /// It starts, ends or describes a transaction.
    Control(Message<'a>),
    Content(Content<'a>),
}

/// `tag` and `fields` together are what [`Message::parse`] takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Content<'a> {
    pub role: Role,
    /// In a streamed block: the transaction or subtransaction that it belongs to.
    pub subxid: Option<u32>,
    pub tag: u8,
    pub fields: &'a [u8],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Change,
    /// It describes a table or type for the changes that follow.
    Announcement,
    Logical,
}

impl<'a> Envelope<'a> {
    #[inline]
    pub fn parse(bytes: &'a [u8], is_streamed: bool) -> Parsed<Envelope<'a>> {
        let mut reader = Reader(bytes);
        let tag = reader.u8()?;
        let role = match tag {
            b'I' | b'U' | b'D' | b'T' => Role::Change,
            b'R' | b'Y' => Role::Announcement,
            b'M' => Role::Logical,
            SQL => return Err(Malformed::Unknown { what: "pgoutput message", tag }),
            _ => return Message::parse(bytes).map(Envelope::Control),
        };
        let subxid = if is_streamed { Some(reader.u32()?) } else { None };
        Ok(Envelope::Content(Content { role, subxid, tag, fields: reader.rest() }))
    }
}

fn read_commit(r: &mut Reader<'_>) -> Parsed<Commit> {
    let _flags = r.u8()?;
    read_position(r)
}

fn read_two_phase<'a>(r: &mut Reader<'a>) -> Parsed<TwoPhase<'a>> {
    Ok(TwoPhase { at: read_position(r)?, xid: r.u32()?, gid: r.name()? })
}

fn read_position(r: &mut Reader<'_>) -> Parsed<Commit> {
    let commit = Commit { commit_lsn: r.lsn()?, end_lsn: r.lsn()?, commit_time: r.i64()? };
    if commit.end_lsn < commit.commit_lsn { Err(Malformed::Invalid("commit position")) } else { Ok(commit) }
}

#[inline]
fn read_change<'a>(tag: u8, r: &mut Reader<'a>) -> Parsed<Change<'a>> {
    match (tag, r.u8()?) {
        (b'I', b'N') => Ok(Change::Insert { new: Tuple::read(r)? }),
        (b'U', b'N') => Ok(Change::Update { old: None, new: Tuple::read(r)? }),
        (b'D', b'K' | b'O') => Ok(Change::Delete { old: Tuple::read(r)? }),
        (b'U', b'K' | b'O') => match (Tuple::read(r)?, r.u8()?) {
            (old, b'N') => Ok(Change::Update { old: Some(old), new: Tuple::read(r)? }),
            (_, tag) => Err(Malformed::Unknown { what: "tuple", tag }),
        },
        (_, tag) => Err(Malformed::Unknown { what: "tuple", tag }),
    }
}

fn read_relation(r: &mut Reader<'_>) -> Parsed<Relation> {
    let id = r.u32()?;
    let schema = r.name()?.to_vec();
    let name = r.name()?.to_vec();
    let identity = r.u8()?;
    let count = r.column_count()?;
    let mut read_column = || {
        Ok(Column { is_key: r.u8()? & 1 != 0, name: r.name()?.to_vec(), type_oid: r.u32()?, typmod: r.u32()? as i32 })
    };
    let columns = (0..count).map(|_| read_column()).collect::<Parsed<_>>()?;
    Ok(Relation { id, schema, name, identity, columns })
}
