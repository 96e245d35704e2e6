//! Bounds-checked reads of network-order fields.
use crate::Lsn;
use bytes::Buf;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Malformed {
    #[error("the message is truncated")]
    Truncated,
    #[error("the message has {0} bytes left over")]
    Trailing(usize),
    #[error("unknown {what} type 0x{tag:02x}")]
    Unknown { what: &'static str, tag: u8 },
    #[error("{0} columns are past the limit of {max}", max = crate::MAX_COLUMNS)]
    TooManyColumns(usize),
    #[error("a message of {0} bytes is past the limit of 1 GB")]
    TooLarge(usize),
    #[error("invalid {0}")]
    Invalid(&'static str),
    #[error("{0}")]
    OutOfOrder(&'static str),
    #[error("a transaction in progress has a savepoint, so the stream starts again and takes only committed ones")]
    StreamedSubtransaction,
}

impl From<bytes::TryGetError> for Malformed {
    fn from(_: bytes::TryGetError) -> Malformed {
        Malformed::Truncated
    }
}

pub(crate) type Parsed<T> = Result<T, Malformed>;

pub(crate) struct Reader<'a>(pub &'a [u8]);

impl<'a> Reader<'a> {
    #[inline]
    pub fn u8(&mut self) -> Parsed<u8> {
        Ok(self.0.try_get_u8()?)
    }

    #[inline]
    pub fn u32(&mut self) -> Parsed<u32> {
        Ok(self.0.try_get_u32()?)
    }

    #[inline]
    pub fn i64(&mut self) -> Parsed<i64> {
        Ok(self.0.try_get_i64()?)
    }

    #[inline]
    pub fn lsn(&mut self) -> Parsed<Lsn> {
        Ok(Lsn(self.0.try_get_u64()?))
    }

    #[inline]
    pub fn column_count(&mut self) -> Parsed<u16> {
        match self.0.try_get_u16()? {
            count if usize::from(count) > crate::MAX_COLUMNS => Err(Malformed::TooManyColumns(count.into())),
            count => Ok(count),
        }
    }

    #[inline]
    pub fn take(&mut self, length: usize) -> Parsed<&'a [u8]> {
        self.0.split_off(..length).ok_or(Malformed::Truncated)
    }

    #[inline]
    pub fn counted(&mut self) -> Parsed<&'a [u8]> {
        let length = self.u32()?;
        self.take(length as usize)
    }

    pub fn name(&mut self) -> Parsed<&'a [u8]> {
        let length = self.0.iter().position(|&byte| byte == 0).ok_or(Malformed::Truncated)?;
        Ok(&self.take(length + 1)?[..length])
    }

    pub fn rest(&mut self) -> &'a [u8] {
        std::mem::take(&mut self.0)
    }

    #[inline]
    pub fn finish<T>(self, value: T) -> Parsed<T> {
        if self.0.is_empty() { Ok(value) } else { Err(Malformed::Trailing(self.0.len())) }
    }
}
