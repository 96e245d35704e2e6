//! Turns the rows of `COPY TO STDOUT` into tuples, so that a first copy is written by the code that writes the stream.
use crate::Malformed;
use crate::reader::{Parsed, Reader};
use crate::tuple::{Builder, Tuple, Value};

const SIGNATURE: &[u8] = b"PGCOPY\n\xff\r\n\0";

/// What follows the header of the binary format, if this message has that; `None` for the trailer.
#[inline]
fn binary_fields(message: &[u8]) -> Parsed<Option<Reader<'_>>> {
    let mut reader = Reader(message);
    if let Some(header) = message.strip_prefix(SIGNATURE) {
        reader = Reader(header);
        let _flags = reader.u32()?;
        let _extension = reader.counted()?;
    }
    Ok((reader.0 != [0xff, 0xff]).then_some(reader))
}

/// As [`binary_row`], for a query of one column that is never null.
#[inline]
pub fn binary_value(message: &[u8]) -> Parsed<Option<&[u8]>> {
    let Some(mut reader) = binary_fields(message)? else { return Ok(None) };
    reader.column_count()?;
    let value = reader.counted()?;
    reader.finish(Some(value))
}

/// One CopyData message of the binary format; `None` for the trailer.
pub fn binary_row<'a>(message: &[u8], buffer: &'a mut Vec<u8>) -> Parsed<Option<Tuple<'a>>> {
    let Some(mut reader) = binary_fields(message)? else { return Ok(None) };
    let mut row = Builder::new(buffer);
    for _ in 0..reader.column_count()? {
        row.push(match reader.u32()? {
            u32::MAX => Value::Null,
            length => Value::Binary(reader.take(length as usize)?),
        });
    }
    reader.finish(Some(row.finish()))
}

/// One line of the text format. The column count tells a row of no columns from one empty string.
pub fn text_row<'a>(line: &[u8], columns: usize, buffer: &'a mut Vec<u8>) -> Parsed<Tuple<'a>> {
    let line = line.strip_suffix(b"\n").ok_or(Malformed::Truncated)?;
    let mut row = Builder::new(buffer);
    let mut unescaped = Vec::new();
    if columns == 0 && line.is_empty() {
        return Ok(row.finish());
    }
    for field in line.split(|&byte| byte == b'\t') {
        if field == br"\N" {
            row.push(Value::Null);
        } else if field.contains(&b'\\') {
            unescape(field, &mut unescaped)?;
            row.push(Value::Text(&unescaped));
        } else {
            row.push(Value::Text(field));
        }
    }
    Ok(row.finish())
}

/// The line that [`text_row`] reads as these values.
pub fn text_line<'a>(values: impl IntoIterator<Item = Option<&'a [u8]>>) -> Vec<u8> {
    let mut line = Vec::new();
    for (at, value) in values.into_iter().enumerate() {
        line.extend((at > 0).then_some(b'\t'));
        let Some(value) = value else {
            line.extend(br"\N");
            continue;
        };
        for &byte in value {
            match byte {
                b'\\' => line.extend(br"\\"),
                b'\t' => line.extend(br"\t"),
                b'\n' => line.extend(br"\n"),
                b'\r' => line.extend(br"\r"),
                plain => line.push(plain),
            }
        }
    }
    line.push(b'\n');
    line
}

/// `COPY TO` writes no octal or hexadecimal escapes.
fn unescape(field: &[u8], out: &mut Vec<u8>) -> Parsed<()> {
    out.clear();
    let mut bytes = field.iter().copied();
    while let Some(byte) = bytes.next() {
        out.push(match byte {
            b'\\' => match bytes.next().ok_or(Malformed::Truncated)? {
                b'b' => 8,
                b't' => 9,
                b'n' => 10,
                b'v' => 11,
                b'f' => 12,
                b'r' => 13,
                other => other,
            },
            plain => plain,
        });
    }
    Ok(())
}
