//! Changes to a table that is being copied while the others stream. They commit with the stream's progress, and are
//! applied once the copy is in, less those that its snapshot already saw.
use super::batch::Batch;
use super::binding::{Announced, Binding};
use super::feed::Feed;
use super::park;
use super::relations::{Destination, Relations};
use crate::catalog::secrets;
use crate::catalog::subscription::{OnConflict, Subscription};
use crate::catalog::tables::TableState;
use crate::error::{Error, Result};
use crate::pg::text::{self, Name};
use crate::pg::{spi, xact};
use std::collections::HashMap;
use std::rc::Rc;
use stream::message::{Begin, Message};
use stream::{Lsn, frame};

const CHUNK: usize = 1 << 20;
/// Starts an encrypted chunk, which may hold values that a mapping hides. No message has that length.
const SEALED: [u8; 4] = [0xff; 4];

/// Messages that can be read on their own: an announcement, then changes, each run behind the Begin of its commit.
struct Chunk {
    binding: Rc<Binding>,
    lsn: Lsn,
    messages: Vec<u8>,
}

#[derive(Default)]
pub struct Stash {
    chunks: HashMap<i32, Chunk>,
    held: usize,
}

impl Stash {
    pub fn push(&mut self, binding: &Rc<Binding>, lsn: Lsn, commit_time: i64, message: &[u8]) -> Result {
        let empty = || Chunk { binding: Rc::clone(binding), lsn: Lsn::NONE, messages: Vec::new() };
        let chunk = self.chunks.entry(binding.table.id).or_insert_with(empty);
        if chunk.messages.is_empty() || !Rc::ptr_eq(&chunk.binding, binding) {
            chunk.binding = Rc::clone(binding);
            for announcement in binding.announced.to_messages() {
                frame::pack(&mut chunk.messages, &announcement);
            }
        }
        if std::mem::replace(&mut chunk.lsn, lsn) != lsn {
            frame::pack(
                &mut chunk.messages,
                &Message::Begin(Begin { commit_lsn: lsn, commit_time, ..Begin::default() }).to_bytes(),
            );
        }
        frame::pack(&mut chunk.messages, message);
        self.held += message.len();
        if self.held > CHUNK { self.store() } else { Ok(()) }
    }

    pub fn store(&mut self) -> Result {
        self.held = 0;
        let sql = "INSERT INTO receiver.stash (table_id, messages) VALUES ($1::integer, $2::bytea)";
        for (table, Chunk { binding, mut messages, .. }) in self.chunks.drain() {
            if binding.table.mapping.may_hide() {
                messages = [&SEALED[..], &secrets::seal_until_restart(&messages)?].concat();
            }
            spi::execute(sql, &[&table, &crate::row::bytea(&messages)])?;
        }
        Ok(())
    }
}

/// What one chunk has of a source transaction, under one announcement.
struct Unit<'a> {
    announced: Rc<Announced>,
    lsn: Lsn,
    time: i64,
    messages: Vec<Message<'a>>,
    /// The next unit is of the same source transaction.
    is_continued: bool,
}

/// Applies and empties the stash of a table that has just gone live. If that shows a need to copy it again, the rest
/// is dropped, as the next copy will be later than all of it.
pub fn replay(subscription: &Rc<Subscription>, table: &TableState, is_final: &dyn Fn(&Error) -> bool) -> Result {
    let mut feed = Feed::new(subscription, subscription.on_conflict != OnConflict::Stop, i64::MAX);
    feed.is_final = is_final;
    let mut last = table.from_lsn;
    let mut next = read_chunk(table, "0")?;
    while let Some((id, chunk)) = next {
        let Some(chunk) = chunk else {
            feed.finish(last)?;
            let reason = "the server has restarted, and with that lost the changes that waited for its copy";
            table.clone().copy_again(subscription, reason, last)?;
            return table.forget_stash();
        };
        next = read_chunk(table, &id)?;
        let following = next.as_ref().and_then(|(_, chunk)| chunk.as_deref()).map(units).transpose()?;
        let mut following = following.and_then(|units| Some(units.first()?.lsn));
        let mut units = units(&chunk)?;
        units.retain(|unit| unit.lsn >= table.from_lsn);
        for unit in units.iter_mut().rev() {
            unit.is_continued = following.replace(unit.lsn) == Some(unit.lsn);
        }
        last = units.last().map_or(last, |unit| unit.lsn);
        feed.write(&units, &|unit| unit.lsn, &|units, batch| push(subscription, units, batch))?;
    }
    feed.finish(last)?;
    if table.has_parked {
        xact::with_fresh_snapshot(|| park::note_rows_found(subscription, table))?;
    }
    park::restore_order(subscription.id)?;
    table.forget_stash()
}

/// The ID of the next chunk, and its messages unless their key is lost.
fn read_chunk(table: &TableState, after: &str) -> Result<Option<(String, Option<Vec<u8>>)>> {
    let sql =
        "SELECT id, messages FROM receiver.stash WHERE table_id = $1::integer AND id > $2::bigint ORDER BY id LIMIT 1";
    let Some((id, chunk)) = spi::blob(sql, &[&table.id, &after])? else { return Ok(None) };
    let opened = chunk.strip_prefix(&SEALED).map(secrets::open_before_restart).transpose()?;
    Ok(Some((id, opened.unwrap_or(Some(chunk)))))
}

fn units(chunk: &[u8]) -> Result<Vec<Unit<'_>>> {
    let mut units = Vec::<Unit>::new();
    let mut types = HashMap::new();
    let mut announced = None;
    let mut lsn = Lsn::NONE;
    let mut time = 0;
    for message in frame::unpack(chunk) {
        match Message::parse(message?)? {
            Message::Type { oid, schema, name } => {
                types.insert(oid, Name { schema: text::decode(schema), name: text::decode(name) });
            }
            Message::Relation(relation) => announced = Some(Rc::new(Announced::from_message(&relation, &types))),
            Message::Begin(begin) => {
                lsn = begin.commit_lsn;
                time = begin.commit_time;
            }
            message => {
                let announced = announced.as_ref().ok_or_else(|| Error::protocol("a stashed change to no table"))?;
                match units.last_mut().filter(|unit| unit.lsn == lsn && Rc::ptr_eq(&unit.announced, announced)) {
                    Some(unit) => unit.messages.push(message),
                    None => units.push(Unit {
                        announced: Rc::clone(announced),
                        lsn,
                        time,
                        messages: vec![message],
                        is_continued: false,
                    }),
                }
            }
        }
    }
    Ok(units)
}

fn push(subscription: &Subscription, units: &[Unit<'_>], batch: &mut Batch) -> Result {
    let mut relations = Relations::default();
    for Unit { announced, lsn, time, messages, is_continued } in units {
        if relations.announced(announced.id) != Some(announced) {
            relations.announce((**announced).clone());
        }
        for message in messages {
            let Destination::Table(binding) =
                relations.destination(announced.id, (*lsn).into(), subscription, batch)?
            else {
                continue;
            };
            // A table that keeps old rows dates its versions by the commit.
            if binding.table.mapping.mode.end_column().is_some() {
                batch.conflicts.remote.time = *time;
            }
            match *message {
                Message::Change { change, .. } => batch.push(binding, (*lsn).into(), change)?,
                _ => batch.truncate(&[Rc::clone(binding)], *lsn, false)?,
            }
        }
        batch.deferred.is_mid_transaction = *is_continued;
        batch.end_source_transaction()?;
    }
    Ok(())
}
