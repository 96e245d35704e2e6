//! Asks the publisher for a part's rows, in one round trip; and for those of many small tables, in one together.
use crate::apply::binding::remote_type;
use crate::error::{Kind, Result};
use crate::pg::libpq::{Buffer, Connection, Outcome, Received};
use crate::publisher::Publisher;
use crate::publisher::catalog::{self, Published};
use crate::publisher::replication::Snapshot;
use crate::settings;
use stream::frame;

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

/// Each is a transaction of its own, so that we never hold one table's lock while we wait for another's.
fn statements(
    snapshot: &Snapshot,
    table: &Published,
    condition: Option<&str>,
    format: Format,
    setting: &str,
) -> String {
    format!(
        "{}; {setting}; {}; COPY (SELECT {} FROM {} AND {}) TO STDOUT (FORMAT {}); COMMIT;",
        Publisher::begin_at(&snapshot.name),
        catalog::pinning(&[table]),
        table.column_list(),
        table.rows(),
        condition.unwrap_or("true"),
        if format == Format::Binary { "binary" } else { "text" }
    )
}

/// Hands each message of the COPY that has begun to `take`.
fn read_copy(reader: &mut Connection, mut take: impl FnMut(&[u8]) -> Result) -> Result {
    let mut buffer = Buffer::default();
    loop {
        match reader.copy_data(&mut buffer)? {
            Received::Data(message) => take(message)?,
            Received::Dry => reader.await_input()?,
            Received::Done => return Ok(()),
        }
    }
}

pub fn part(
    reader: &mut Connection,
    snapshot: &Snapshot,
    table: &Published,
    condition: Option<&str>,
    format: Format,
    take: impl FnMut(&[u8]) -> Result,
) -> Result {
    reader.send(&statements(snapshot, table, condition, format, ""), &[])?;
    catalog::require_pinned(&[table], reader.await_copy())?;
    read_copy(reader, take)?;
    reader.rows().map(drop)
}

/// Returns the rows of these tables, as far as they can be had at once. Whatever is wrong with the next is for [`part`]
/// to meet, and to report.
pub fn small_tables(reader: &mut Connection, snapshot: &Snapshot, tables: &[&Published]) -> Result<Vec<Fetched>> {
    let format_of = |table: &Published| {
        let mut types = table.columns.iter().map(remote_type);
        let is_safe = types.all(|remote| remote.travels_in_binary() && !remote.differs_in(reader.server_major()));
        if is_safe { Format::Binary } else { Format::Text }
    };
    let formats: Vec<Format> = tables.iter().map(|table| format_of(table)).collect();
    let ask = |(table, &format): (&&Published, &Format)| {
        statements(snapshot, table, None, format, "SET LOCAL lock_timeout = '100 ms'")
    };
    reader.send(&tables.iter().zip(&formats).map(ask).collect::<String>(), &[])?;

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
        read_copy(reader, |message| {
            room = room.and_then(|room| room.checked_sub(message.len()));
            room.inspect(|_| frame::pack(&mut messages, message));
            Ok(())
        })?;
        if room.is_some() {
            fetched.push(Fetched { format, messages });
        }
    }
}
