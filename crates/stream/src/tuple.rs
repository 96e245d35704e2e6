//! Rows in pgoutput's encoding, borrowed from the message that holds them.
use crate::Malformed;
use crate::reader::{Parsed, Reader};
use bytes::BufMut;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Value<'a> {
    Null,
    /// Not sent: a TOAST value that the update left alone.
    Unchanged,
    Text(&'a [u8]),
    Binary(&'a [u8]),
}

impl Value<'_> {
    #[inline]
    pub fn write(self, out: &mut Vec<u8>) {
        let (tag, bytes) = match self {
            Value::Null => return out.put_u8(b'n'),
            Value::Unchanged => return out.put_u8(b'u'),
            Value::Text(bytes) => (b't', bytes),
            Value::Binary(bytes) => (b'b', bytes),
        };
        out.put_u8(tag);
        crate::frame::pack(out, bytes);
    }
}

#[inline]
fn read_value<'a>(reader: &mut Reader<'a>) -> Parsed<Value<'a>> {
    match reader.u8()? {
        b'b' => reader.counted().map(Value::Binary),
        b't' => reader.counted().map(Value::Text),
        b'n' => Ok(Value::Null),
        b'u' => Ok(Value::Unchanged),
        tag => Err(Malformed::Unknown { what: "column value", tag }),
    }
}

/// What parsing learned of a row, so that nobody has to walk it again to ask.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Summary {
    pub columns: u16,
    pub has_null: bool,
    pub has_unchanged: bool,
}

/// A row whose values are known to be well formed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tuple<'a> {
    pub(crate) summary: Summary,
    pub(crate) bytes: &'a [u8],
}

impl<'a> Tuple<'a> {
    #[inline]
    pub(crate) fn read(reader: &mut Reader<'a>) -> Parsed<Tuple<'a>> {
        let mut summary = Summary { columns: reader.column_count()?, ..Summary::default() };
        let start = reader.0;
        for _ in 0..summary.columns {
            let value = read_value(reader)?;
            summary.has_null |= matches!(value, Value::Null);
            summary.has_unchanged |= matches!(value, Value::Unchanged);
        }
        Ok(Tuple { summary, bytes: &start[..start.len() - reader.0.len()] })
    }

    /// Encodes `values` into `buffer`, replacing what it held.
    pub fn build<'v>(buffer: &'a mut Vec<u8>, values: impl IntoIterator<Item = Value<'v>>) -> Tuple<'a> {
        let mut builder = Builder::new(buffer);
        values.into_iter().for_each(|value| builder.push(value));
        builder.finish()
    }

    pub fn columns(self) -> usize {
        self.summary.columns.into()
    }

    /// Bytes on the wire.
    pub fn size(self) -> usize {
        self.bytes.len()
    }

    pub fn has_unchanged(self) -> bool {
        self.summary.has_unchanged
    }

    #[inline]
    pub fn values(self) -> impl Iterator<Item = Value<'a>> {
        let mut reader = Reader(self.bytes);
        std::iter::from_fn(move || read_value(&mut reader).ok())
    }

    pub(crate) fn write(self, out: &mut Vec<u8>) {
        out.put_u16(self.summary.columns);
        out.put_slice(self.bytes);
    }
}

pub struct Builder<'a> {
    summary: Summary,
    buffer: &'a mut Vec<u8>,
}

impl<'a> Builder<'a> {
    pub fn new(buffer: &'a mut Vec<u8>) -> Builder<'a> {
        buffer.clear();
        Builder { summary: Summary::default(), buffer }
    }

    #[inline]
    pub fn push(&mut self, value: Value<'_>) {
        self.summary.columns = self.summary.columns.saturating_add(1);
        self.summary.has_null |= matches!(value, Value::Null);
        self.summary.has_unchanged |= matches!(value, Value::Unchanged);
        value.write(self.buffer);
    }

    pub fn finish(self) -> Tuple<'a> {
        Tuple { summary: self.summary, bytes: self.buffer }
    }
}

/// A change to one row. `old` holds its former replica identity, and is left out of an update that kept it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change<'a> {
    Insert { new: Tuple<'a> },
    Update { old: Option<Tuple<'a>>, new: Tuple<'a> },
    Delete { old: Tuple<'a> },
}

impl<'a> Change<'a> {
    pub fn old_row(self) -> Option<Tuple<'a>> {
        match self {
            Change::Insert { .. } => None,
            Change::Update { old, .. } => old,
            Change::Delete { old } => Some(old),
        }
    }

    pub fn new_row(self) -> Option<Tuple<'a>> {
        match self {
            Change::Insert { new } | Change::Update { new, .. } => Some(new),
            Change::Delete { .. } => None,
        }
    }

    /// The row whose key columns say which row changes.
    pub fn identity(self) -> Tuple<'a> {
        match self {
            Change::Insert { new } | Change::Update { old: None, new } => new,
            Change::Update { old: Some(old), .. } | Change::Delete { old } => old,
        }
    }

    pub fn verb(self) -> &'static str {
        match self {
            Change::Insert { .. } => "INSERT",
            Change::Update { .. } => "UPDATE",
            Change::Delete { .. } => "DELETE",
        }
    }
}
