//! Asks the publisher for a part's rows, in one round trip; and for those of many small tables, in one together.
use crate::apply::binding::remote_type;
use crate::error::{Kind, Result};
use crate::pg::libpq::{Buffer, Connection, Outcome, Received};
use crate::pg::text;
use crate::publisher::Reader;
use crate::publisher::catalog::{self, Published};
use crate::publisher::throttle::Throttle;
use crate::row::Row;
use crate::settings;
use stream::{copy, frame};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Format {
    Text,
    Binary,
}

/// A table's COPY messages, as [`frame::pack`] lays them out.
pub struct Fetched {
    pub format: Format,
    pub messages: Vec<u8>,
}

/// Rows that are fetched at a time from a table that COPY cannot read.
const FETCH: usize = 1000;

fn selecting(table: &Published, condition: Option<&str>) -> String {
    format!("SELECT {} FROM {} AND {}", table.column_list(), table.rows(), condition.unwrap_or("true"))
}

/// Each is a transaction of its own.
fn statements(reader: &Reader, table: &Published, condition: Option<&str>, format: Format) -> String {
    format!(
        "{}; COPY ({}) TO STDOUT (FORMAT {}); COMMIT;",
        reader.pinning(&[table]),
        selecting(table, condition),
        if format == Format::Binary { "binary" } else { "text" }
    )
}

/// Hands each message of the COPY that has begun to `take`.
fn read_copy(reader: &mut Connection, throttle: &mut Throttle, mut take: impl FnMut(&[u8]) -> Result) -> Result {
    let mut buffer = Buffer::default();
    loop {
        match reader.copy_data(&mut buffer)? {
            Received::Data(message) => {
                throttle.count(message.len());
                take(message)?
            }
            Received::Dry => reader.await_input()?,
            Received::Done => return Ok(()),
        }
    }
}

/// The format is text for a table that [needs a definer](Reader::needs_definer).
pub fn part(
    reader: &mut Reader,
    table: &Published,
    condition: Option<&str>,
    format: Format,
    mut take: impl FnMut(&[u8]) -> Result,
) -> Result {
    if reader.needs_definer(table) {
        let mut take_row = |row: &Row| {
            let values: Vec<_> = row.0.iter().map(|value| value.as_deref().map(text::encode)).collect();
            take(&copy::text_line(values.iter().map(Option::as_deref)))
        };
        reader.pin(&[table])?;
        reader.each(table, &selecting(table, condition), FETCH, |rows| rows.iter().try_for_each(&mut take_row))?;
        return reader.rest();
    }
    let statements = statements(reader, table, condition, format);
    let Reader { connection, throttle, .. } = reader;
    let pinned = connection
        .until_unlocked(|connection| connection.send(&statements, &[]).and_then(|()| connection.await_copy()));
    catalog::require_pinned(&[table], pinned)?;
    read_copy(connection, throttle, take)?;
    connection.rows().map(drop)
}

/// Returns the rows of these tables, as far as they can be had at once. Whatever is wrong with the next is for [`part`]
/// to meet, and to report.
pub fn small_tables(reader: &mut Reader, tables: &[&Published]) -> Result<Vec<Fetched>> {
    let tables = &tables[..tables.iter().position(|table| reader.needs_definer(table)).unwrap_or(tables.len())];
    let format_of = |table: &Published| {
        let mut types = table.columns.iter().map(remote_type);
        let is_safe =
            types.all(|remote| remote.travels_in_binary() && !remote.differs_in(reader.connection.server_major()));
        if is_safe { Format::Binary } else { Format::Text }
    };
    let formats: Vec<Format> = tables.iter().map(|table| format_of(table)).collect();
    let script: String =
        tables.iter().zip(&formats).map(|(table, &format)| statements(reader, table, None, format)).collect();
    let Reader { connection: reader, throttle, .. } = reader;
    reader.send(&script, &[])?;

    // Compressed values may take far more here than the tables do there.
    let mut room = Some(settings::batch_memory() / 4);
    let mut fetched = Vec::<Fetched>::new();
    let mut next = tables.iter().zip(formats);
    loop {
        let (pin, (table, format)) = match reader.finish().map(|outcome| (outcome, next.next())) {
            Ok((Outcome::Copying(pin), Some(table))) => (pin, table),
            Ok(_) => return Ok(fetched),
            Err(error) if error.kind == Kind::Publisher => {
                // It may have cut the last one short.
                fetched.pop();
                return reader.query("ROLLBACK", &[]).map(|_| fetched);
            }
            Err(error) => return Err(error),
        };
        if catalog::require_pinned(&[table], Ok(pin)).is_err() {
            room = None;
        }
        let mut messages = Vec::new();
        read_copy(reader, throttle, |message| {
            room = room.and_then(|room| room.checked_sub(message.len()));
            room.inspect(|_| frame::pack(&mut messages, message));
            Ok(())
        })?;
        if room.is_some() {
            fetched.push(Fetched { format, messages });
        }
    }
}
