//! Changes to a table that is being copied while the others stream. They commit with the stream's progress, and are
//! applied once the copy is in, less those that its snapshot already saw.
use super::batch::Batch;
use super::binding::Binding;
use super::relations::{Destination, Relations};
use super::truncate::truncate;
use crate::catalog::subscription::{OnConflict, Subscription};
use crate::catalog::tables::TableState;
use crate::error::Result;
use crate::pg::spi;
use std::collections::HashMap;
use std::rc::Rc;
use stream::message::{Begin, Message};
use stream::{Lsn, frame};

const CHUNK: usize = 1 << 20;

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
    pub fn push(&mut self, binding: &Rc<Binding>, lsn: Lsn, message: &[u8]) -> Result {
        let chunk = self.chunks.entry(binding.table.id).or_insert_with(|| Chunk {
            binding: Rc::clone(binding),
            lsn: Lsn::NONE,
            messages: Vec::new(),
        });
        if chunk.messages.is_empty() || !Rc::ptr_eq(&chunk.binding, binding) {
            chunk.binding = Rc::clone(binding);
            binding
                .announced
                .to_messages()
                .iter()
                .for_each(|announcement| frame::pack(&mut chunk.messages, announcement));
        }
        if std::mem::replace(&mut chunk.lsn, lsn) != lsn {
            frame::pack(&mut chunk.messages, &Message::Begin(Begin { commit_lsn: lsn, ..Begin::default() }).to_bytes());
        }
        frame::pack(&mut chunk.messages, message);
        self.held += message.len();
        if self.held > CHUNK { self.store() } else { Ok(()) }
    }

    pub fn store(&mut self) -> Result {
        self.held = 0;
        let sql = "INSERT INTO receiver.stash (table_id, messages) VALUES ($1::integer, $2::bytea)";
        self.chunks
            .drain()
            .try_for_each(|(table, chunk)| spi::execute(sql, &[&table, &crate::row::bytea(&chunk.messages)]))
    }
}

/// Applies and empties the stash of a table that has just gone live. If that shows a need to copy it again, the rest
/// is dropped, as the next copy will be later than all of it.
pub fn replay(subscription: &Rc<Subscription>, table: &TableState) -> Result {
    let (mut relations, mut lsn, mut after) = (Relations::default(), Lsn::NONE, String::from("0"));
    let mut batch = Batch::new(subscription, subscription.on_conflict != OnConflict::Stop);
    batch.conflicts.remote.time = i64::MAX;
    let next =
        "SELECT id, messages FROM receiver.stash WHERE table_id = $1::integer AND id > $2::bigint ORDER BY id LIMIT 1";
    while let Some((id, messages)) = spi::blob(next, &[&table.id, &after])? {
        after = id;
        for message in frame::unpack(&messages) {
            match Message::parse(message?)? {
                Message::Type { oid, schema, name } => relations.name_type(oid, schema, name),
                Message::Relation(relation) => relations.announce_message(&relation)?,
                Message::Begin(begin) => lsn = batch.end_source_transaction().map(|()| begin.commit_lsn)?,
                _ if lsn < table.from_lsn => {}
                Message::Change { relation, change } => {
                    if let Destination::Table(binding) =
                        relations.destination(relation, lsn.into(), subscription, &mut batch)?
                    {
                        batch.push(binding, lsn.into(), change)?;
                    }
                }
                _ => batch.close().and_then(|()| truncate(subscription, &[table], false))?,
            }
        }
    }
    batch.close()?;
    batch.copy_again_if_wanted(lsn)?;
    spi::execute("DELETE FROM receiver.stash WHERE table_id = $1::integer", &[&table.id])
}
