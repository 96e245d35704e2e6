//! Writes messages as pgoutput does: the inverse of [`Message::parse`].
use crate::message::{Commit, Message, SQL, TwoPhase};
use crate::tuple::Change;
use bytes::BufMut;

impl Message<'_> {
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut out = vec![self.tag()];
        match self {
            Message::Begin(begin) => {
                out.put_u64(begin.commit_lsn.0);
                out.put_i64(begin.commit_time);
                out.put_u32(begin.xid);
            }
            Message::Commit(commit) => put_commit(&mut out, commit),
            Message::Origin { name } => {
                out.put_u64(0);
                put_name(&mut out, name);
            }
            Message::Relation(relation) => {
                out.put_u32(relation.id);
                put_name(&mut out, &relation.schema);
                put_name(&mut out, &relation.name);
                out.put_u8(relation.identity);
                out.put_u16(relation.columns.len() as u16);
                for column in &relation.columns {
                    out.put_u8(column.is_key.into());
                    put_name(&mut out, &column.name);
                    out.put_u32(column.type_oid);
                    out.put_i32(column.typmod);
                }
            }
            Message::Type { oid, schema, name } => {
                out.put_u32(*oid);
                put_name(&mut out, schema);
                put_name(&mut out, name);
            }
            Message::Change { relation, change } => {
                out.put_u32(*relation);
                for (marker, row) in [(b'K', change.old_row()), (b'N', change.new_row())] {
                    if let Some(row) = row {
                        out.put_u8(marker);
                        row.write(&mut out);
                    }
                }
            }
            Message::Truncate { relations, restart_identity } => {
                out.put_u32(relations.len() as u32);
                out.put_u8(u8::from(*restart_identity) << 1);
                relations.iter().for_each(|&id| out.put_u32(id));
            }
            Message::Logical { transactional, prefix, content } => {
                out.put_u8((*transactional).into());
                out.put_u64(0);
                put_name(&mut out, prefix);
                crate::frame::pack(&mut out, content);
            }
            Message::StreamStart { xid, first } => {
                out.put_u32(*xid);
                out.put_u8((*first).into());
            }
            Message::StreamStop => {}
            Message::StreamCommit { xid, commit } => {
                out.put_u32(*xid);
                put_commit(&mut out, commit);
            }
            Message::StreamAbort { xid, subxid } => {
                out.put_u32(*xid);
                out.put_u32(*subxid);
            }
            Message::BeginPrepare(record) => {
                put_position(&mut out, &record.at);
                put_identity(&mut out, record);
            }
            Message::Prepare(record) | Message::StreamPrepare(record) | Message::CommitPrepared(record) => {
                put_commit(&mut out, &record.at);
                put_identity(&mut out, record);
            }
            Message::RollbackPrepared(record) => {
                out.put_u8(0);
                out.put_u64(0);
                out.put_u64(record.at.end_lsn.0);
                out.put_i64(0);
                out.put_i64(record.at.commit_time);
                put_identity(&mut out, record);
            }
            Message::Sql(text) => out.put_slice(text),
        }
        out
    }

    fn tag(&self) -> u8 {
        match self {
            Message::Begin(_) => b'B',
            Message::Commit(_) => b'C',
            Message::Origin { .. } => b'O',
            Message::Relation(_) => b'R',
            Message::Type { .. } => b'Y',
            Message::Change { change: Change::Insert { .. }, .. } => b'I',
            Message::Change { change: Change::Update { .. }, .. } => b'U',
            Message::Change { change: Change::Delete { .. }, .. } => b'D',
            Message::Truncate { .. } => b'T',
            Message::Logical { .. } => b'M',
            Message::StreamStart { .. } => b'S',
            Message::StreamStop => b'E',
            Message::StreamCommit { .. } => b'c',
            Message::StreamAbort { .. } => b'A',
            Message::BeginPrepare(_) => b'b',
            Message::Prepare(_) => b'P',
            Message::StreamPrepare(_) => b'p',
            Message::CommitPrepared(_) => b'K',
            Message::RollbackPrepared(_) => b'r',
            Message::Sql(_) => SQL,
        }
    }
}

fn put_name(out: &mut Vec<u8>, name: &[u8]) {
    out.put_slice(name);
    out.put_u8(0);
}

fn put_identity(out: &mut Vec<u8>, record: &TwoPhase<'_>) {
    out.put_u32(record.xid);
    put_name(out, record.gid);
}

fn put_commit(out: &mut Vec<u8>, commit: &Commit) {
    out.put_u8(0);
    put_position(out, commit);
}

fn put_position(out: &mut Vec<u8>, commit: &Commit) {
    out.put_u64(commit.commit_lsn.0);
    out.put_u64(commit.end_lsn.0);
    out.put_i64(commit.commit_time);
}
