//! Writes the messages of a prepared transaction to the catalog, and reads them back when it has committed.
//!
//! They are read in any later session, so each table is announced before its first change.
use super::Applier;
use crate::apply::binding::Announced;
use crate::apply::target::require_readable;
use crate::catalog::mapping::Mapping;
use crate::catalog::prepared::{self, Header};
use crate::catalog::{secrets, tables};
use crate::error::{Error, Result};
use crate::pg::tempfile::TempFile;
use crate::pg::xact;
use crate::schema::capture;
use std::collections::{BTreeSet, HashMap};
use stream::message::Message;
use stream::sequence::{Loader, Sequencer};
use stream::{Lsn, frame};

const CHUNK: usize = 1 << 20;
/// Starts an encrypted change, which may hold values that a mapping hides. Its table's OID follows. No message has this tag.
const SEALED: u8 = 0xff;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Keeping {
    Plain,
    Sealed,
    /// It is to pg_receiver's own bookkeeping on the publisher.
    Dropped,
}

struct Writer {
    subscription: i32,
    xid: u32,
    chunks: i64,
    held: Vec<u8>,
    /// The tables whose latest announcement has been written.
    announced: HashMap<u32, Keeping>,
    tables: BTreeSet<u32>,
}

impl Writer {
    fn push(&mut self, message: &[u8]) -> Result {
        frame::pack(&mut self.held, message);
        if self.held.len() >= CHUNK { self.flush() } else { Ok(()) }
    }

    fn flush(&mut self) -> Result {
        if !self.held.is_empty() {
            prepared::add_chunk(self.subscription, self.xid, self.chunks, &std::mem::take(&mut self.held))?;
            self.chunks += 1;
        }
        Ok(())
    }
}

impl Applier {
    /// Stores the first transaction of the sequencer, in a local transaction of its own.
    pub(in crate::apply) fn store_prepared(&mut self, header: &Header, sequencer: &mut Sequencer<TempFile>) -> Result {
        self.close_unused()?;
        let subscription = self.subscription.id;
        let xid = header.xid;
        xact::transaction(|| {
            if !prepared::is_new(subscription, header)? {
                return Ok(());
            }
            let mut writer = Writer {
                subscription,
                xid,
                chunks: 0,
                held: Vec::new(),
                announced: HashMap::new(),
                tables: BTreeSet::new(),
            };
            sequencer.each_message(|message| self.store_message(message, &mut writer))?;
            writer.flush()?;
            prepared::insert(subscription, header, &writer.tables.into_iter().collect())
        })?;
        // Its messages are about to be taken from the start.
        self.relations.rewind();
        Ok(())
    }

    fn store_message(&mut self, bytes: &[u8], writer: &mut Writer) -> Result {
        match Message::parse(bytes)? {
            Message::Relation(relation) => {
                writer.announced.remove(&relation.id);
                self.relations.announce_message(&relation)
            }
            Message::Type { .. } => self.apply(bytes),
            Message::Change { relation, change } => {
                let keeping = self.store_announcement(relation, writer)?;
                if keeping == Keeping::Dropped {
                    return Ok(());
                }
                require_readable(self.relations.require_announced(relation)?, change)?;
                if keeping == Keeping::Plain {
                    return writer.push(bytes);
                }
                writer.push(&[&[SEALED][..], &relation.to_be_bytes(), &secrets::seal_until_restart(bytes)?].concat())
            }
            Message::Truncate { relations, .. } => {
                relations.iter().try_for_each(|&relation| self.store_announcement(relation, writer).map(drop))?;
                writer.push(bytes)
            }
            Message::Logical { transactional: true, prefix, .. } if capture::is_for(&self.subscription, prefix) => {
                writer.push(bytes)
            }
            _ => Ok(()),
        }
    }

    fn store_announcement(&self, relation: u32, writer: &mut Writer) -> Result<Keeping> {
        if let Some(&keeping) = writer.announced.get(&relation) {
            return Ok(keeping);
        }
        let announced = self.relations.require_announced(relation)?;
        let keeping = if announced.name.schema == "receiver" {
            Keeping::Dropped
        } else {
            self.relations.require_same_binary_forms(&announced.columns)?;
            writer.tables.insert(relation);
            if self.may_hide(announced)? { Keeping::Sealed } else { Keeping::Plain }
        };
        announced.to_messages().iter().try_for_each(|message| writer.push(message))?;
        writer.announced.insert(relation, keeping);
        Ok(keeping)
    }

    fn may_hide(&self, announced: &Announced) -> Result<bool> {
        if self.subscription.has_mask {
            return Ok(true);
        }
        if let Some(binding) = self.relations.settled(announced.id) {
            return Ok(binding.table.mapping.may_hide());
        }
        // It may have been renamed since the stream last followed it.
        let known = tables::by_oid(self.subscription.id, announced.id)?;
        Ok(known.is_some_and(|table| table.mapping.may_hide())
            || Mapping::of(self.subscription.id, &announced.name)?.may_hide())
    }

    /// Reads the messages of the transaction that commits at `lsn`. Needs a transaction.
    pub(super) fn load_prepared(&mut self, xid: u32, lsn: Lsn, loader: &mut Loader<TempFile>) -> Result {
        let mut announced = BTreeSet::new();
        let mut lost = BTreeSet::new();
        let mut position = 0;
        while let Some(chunk) = prepared::chunk(self.subscription.id, xid, position)? {
            position += 1;
            for message in frame::unpack(&chunk) {
                let message = message?;
                if let [SEALED, a, b, c, d, sealed @ ..] = message {
                    match secrets::open_before_restart(sealed)? {
                        Some(change) => loader.push(&change)?,
                        None => drop(lost.insert(u32::from_be_bytes([*a, *b, *c, *d]))),
                    }
                    continue;
                }
                if let Message::Relation(relation) = Message::parse(message)? {
                    announced.insert(relation.id);
                }
                loader.push(message)?;
            }
        }
        // What follows in the stream goes by the publisher's latest announcements.
        for latest in announced.into_iter().filter_map(|relation| self.relations.announced(relation)) {
            latest.to_messages().iter().try_for_each(|message| loader.push(message))?;
        }
        for relation in lost {
            let unknown = || {
                Error::setup(
                    "the server has restarted, and with that lost a prepared transaction's changes to a masked table",
                    format!("To do without that transaction, call receiver.skip with {lsn}, and then receiver.repair."),
                )
            };
            let known = tables::by_oid(self.subscription.id, relation)?;
            // Such a table has yet to be copied, if it is to come at all.
            if known.is_none() && self.subscription.has_mask && self.subscription.copy_data {
                continue;
            }
            let mut table = known.ok_or_else(unknown)?;
            if table.state != tables::Phase::Unpublished && table.from_lsn <= lsn {
                let reason = "the server has restarted, and with that lost the changes of a prepared transaction";
                table.copy_again(&self.subscription, reason, lsn)?;
                self.reload_tables();
            }
        }
        Ok(())
    }
}
