//! What travels in the CopyData messages of a replication connection. Times are microseconds since 2000.
use crate::reader::{Parsed, Reader};
use crate::{Lsn, Malformed};
use bytes::BufMut;

/// Starts a payload that holds many pgoutput messages, each behind its 32-bit length.
pub const PACKED: u8 = b'+';

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Frame<'a> {
    Data { lsn: Lsn, sent_at: i64, payload: &'a [u8] },
    Keepalive { lsn: Lsn, sent_at: i64, reply: bool },
}

impl<'a> Frame<'a> {
    #[inline]
    pub fn parse(bytes: &'a [u8]) -> Parsed<Frame<'a>> {
        if bytes.len() > crate::MAX_MESSAGE {
            return Err(Malformed::TooLarge(bytes.len()));
        }
        let mut reader = Reader(bytes);
        let frame = match reader.u8()? {
            b'w' => {
                let lsn = reader.lsn()?;
                let _wal_end = reader.lsn()?;
                Frame::Data { lsn, sent_at: reader.i64()?, payload: reader.rest() }
            }
            b'k' => Frame::Keepalive { lsn: reader.lsn()?, sent_at: reader.i64()?, reply: reader.u8()? != 0 },
            tag => return Err(Malformed::Unknown { what: "replication message", tag }),
        };
        reader.finish(frame)
    }

    pub fn write(&self, out: &mut Vec<u8>) {
        match *self {
            Frame::Data { lsn, sent_at, payload } => {
                out.put_u8(b'w');
                out.put_u64(lsn.0);
                out.put_u64(lsn.0);
                out.put_i64(sent_at);
                out.put_slice(payload);
            }
            Frame::Keepalive { lsn, sent_at, reply } => {
                out.put_u8(b'k');
                out.put_u64(lsn.0);
                out.put_i64(sent_at);
                out.put_u8(reply.into());
            }
        }
    }
}

/// Appends a message to a run of length-prefixed ones.
#[inline]
pub fn pack(out: &mut Vec<u8>, message: &[u8]) {
    out.put_u32(message.len() as u32);
    out.put_slice(message);
}

/// The messages of a run that [`pack`] made. Nothing follows an error.
pub fn unpack(run: &[u8]) -> impl Iterator<Item = Parsed<&[u8]>> {
    let mut reader = Reader(run);
    std::iter::from_fn(move || (!reader.0.is_empty()).then(|| reader.counted().inspect_err(|_| reader.0 = &[])))
}

/// A standby status update.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Feedback {
    pub received: Lsn,
    pub flushed: Lsn,
    pub applied: Lsn,
    pub reply: bool,
}

impl Feedback {
    pub fn to_bytes(self, now: i64) -> Vec<u8> {
        let mut out = vec![b'r'];
        for lsn in [self.received, self.flushed, self.applied] {
            out.put_u64(lsn.0);
        }
        out.put_i64(now);
        out.put_u8(self.reply.into());
        out
    }

    pub fn parse(bytes: &[u8]) -> Parsed<Feedback> {
        let mut reader = Reader(bytes);
        match reader.u8()? {
            b'r' => {
                let received = reader.lsn()?;
                let flushed = reader.lsn()?;
                let applied = reader.lsn()?;
                let _now = reader.i64()?;
                let reply = reader.u8()? != 0;
                reader.finish(Feedback { received, flushed, applied, reply })
            }
            tag => Err(Malformed::Unknown { what: "standby message", tag }),
        }
    }
}
