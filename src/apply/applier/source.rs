//! Takes one source transaction, message by message, into the open local one.
use super::Applier;
use super::two_phase::Preparing;
use crate::apply::conflict::Stamp;
use crate::apply::park::Parking;
use crate::apply::relations::Destination;
use crate::apply::require_commit;
use crate::apply::target::require_readable;
use crate::catalog::history::{self, Conflict};
use crate::catalog::proof::{self, Cause};
use crate::catalog::subscription::Origin;
use crate::catalog::{origins, prepared, tables};
use crate::error::{Error, Result};
use crate::pg::{text, xact};
use crate::schema::capture;
use crate::settings;
use std::collections::BTreeSet;
use std::rc::Rc;
use stream::CommitAt;
use stream::message::{Commit, Message};
use stream::route::Route;
use stream::sequence::{Mode, Phase, Source};
use stream::tuple::Change;

/// A local transaction ends at the next source commit once it has this many tables and partitions locked.
const MOST_RELATIONS: usize = 1000;

/// The source transaction that was begun last.
#[derive(Default)]
pub(super) struct Current {
    pub at: CommitAt,
    pub xid: u32,
    pub preparing: Option<Preparing>,
    commit_time: i64,
    mode: Mode,
    /// The route that it came by, if that is not the active origin's.
    new_route: Option<Route>,
    /// It has a place in the local transaction.
    has_entered: bool,
    /// Nothing may follow it in the same local transaction.
    ends_batch: bool,
    rewritten: Vec<u32>,
    /// The tables whose changes it has dropped.
    skipped: BTreeSet<u32>,
}

#[derive(PartialEq, Eq)]
pub enum Begun {
    Yes,
    /// It came by another route, and a local commit has one origin.
    NeedsNewBatch,
}

impl Applier {
    #[inline]
    pub(in crate::apply) fn begin(&mut self, source: Source<'_>) -> Result<Begun> {
        let Source { xid, at, commit_time, origin, mut mode, phase } = source;
        let mut new_route = None;
        if mode != Mode::PassOver && (origin.is_some() || self.route.0.len() > 1) {
            match self.trace(origin)? {
                None => mode = Mode::PassOver,
                Some(route) if route == self.route => {}
                Some(_) if self.local.as_ref().is_some_and(|local| local.is_used) => return Ok(Begun::NeedsNewBatch),
                route => new_route = route,
            }
        }
        if at == CommitAt::InProgress {
            self.relations.reload();
        }
        let row_by_row = matches!(mode, Mode::RowByRow | Mode::Park);
        if row_by_row != self.batch.conflicts.row_by_row {
            self.batch.flush()?;
            self.batch.conflicts.row_by_row = row_by_row;
        }
        self.current = Current { at, xid, commit_time, mode, new_route, ..Current::default() };
        match phase {
            Some(Phase::First) if mode != Mode::PassOver => {
                self.make_place()?;
                self.current.preparing = Some(Preparing::new(&self.subscription));
            }
            Some(Phase::Second) => self.make_place().and_then(|()| prepared::remove(self.subscription.id, xid))?,
            _ => {}
        }
        if mode == Mode::Skip {
            self.make_place()?;
            history::record_conflict(self.subscription.id, &Conflict::skipped(require_commit(at)?))?;
        }
        Ok(Begun::Yes)
    }

    /// The route under which to apply what the publisher wrote under `origin`. `None` if it is not to be applied.
    pub(super) fn trace(&mut self, origin: Option<&[u8]>) -> Result<Option<Route>> {
        if origin.is_some() && self.subscription.origin == Origin::None {
            return Ok(None);
        }
        let upstream = origin.map(|name| Route::of_origin(&text::decode(name))).unwrap_or_default();
        match self.routes.known_onward(&upstream) {
            Some(answer) => Ok(answer),
            None if self.local.is_some() => self.routes.learn_onward(&upstream),
            None => xact::transaction(|| self.routes.learn_onward(&upstream)),
        }
    }

    #[inline]
    pub(in crate::apply) fn apply(&mut self, bytes: &[u8]) -> Result {
        match Message::parse(bytes)? {
            Message::Change { relation, change } => self.change(relation, change, bytes),
            Message::Relation(relation) => {
                self.current.preparing.iter_mut().for_each(|preparing| preparing.forget(relation.id));
                self.relations.announce_message(&relation)
            }
            Message::Type { oid, schema, name } => {
                self.relations.name_type(oid, schema, name);
                Ok(())
            }
            Message::Truncate { relations, restart_identity } => self.truncate(&relations, restart_identity),
            Message::Logical { transactional: true, prefix, content } => self.schema_change(prefix, content),
            Message::Logical { .. } => Ok(()),
            Message::Sql(sql) => self.statement(sql),
            _ => Err(Error::protocol("a stream message inside a transaction")),
        }
    }

    /// Gives the source transaction a place in a local one. False if its changes are not for us.
    #[inline]
    fn enter(&mut self) -> Result<bool> {
        if matches!(self.current.mode, Mode::PassOver | Mode::Skip) {
            return Ok(false);
        }
        if !self.current.has_entered {
            self.make_place()?;
        }
        Ok(true)
    }

    fn make_place(&mut self) -> Result {
        if let Some(route) = self.current.new_route.take() {
            self.close_unused()?;
            origins::activate(self.subscription.key(), origins::LEADER, &route)?;
            self.route = route;
        }
        self.open();
        let stamp = Stamp { time: self.current.commit_time, node: self.route.first_writer().unwrap_or(0) };
        if let (Mode::Park, Some(error)) = (self.current.mode, &self.reason_to_park) {
            let lsn = require_commit(self.current.at)?;
            self.batch.parking = Some(Parking::begin(&self.subscription, lsn, stamp, &self.route, error)?);
        }
        self.current.has_entered = true;
        self.batch.conflicts.remote = stamp;
        Ok(())
    }

    #[inline]
    fn change(&mut self, relation: u32, change: Change<'_>, bytes: &[u8]) -> Result {
        if !self.enter()? {
            return self.note_skipped(relation);
        }
        if self.current.preparing.is_some() && self.is_left_for_commit(relation)? {
            return Ok(());
        }
        let at = self.current.at;
        let destination = self.relations.destination(relation, at, &self.subscription, &mut self.batch)?;
        match destination {
            Destination::Stash(binding) if self.current.mode != Mode::Park => {
                require_readable(&binding.announced, change)?;
                // Parked keys are transformed, so the turn of such a change is known only when it is replayed.
                if !binding.needs_transform() {
                    self.batch.require_turn(binding, at, Some(change))?;
                }
                self.stash.push(binding, require_commit(at)?, self.current.commit_time, bytes)
            }
            Destination::Table(binding) | Destination::Stash(binding) => {
                if self.current.mode != Mode::Park
                    && let Some(local) = self.local.as_mut()
                {
                    local.counts.count(change);
                    self.table_counts.count(binding.table.id, change);
                }
                self.batch.push(binding, at, change)
            }
            Destination::Nowhere => Ok(()),
        }
    }

    #[cold]
    fn note_skipped(&mut self, relation: u32) -> Result {
        if self.current.mode != Mode::Skip || !self.current.skipped.insert(relation) {
            return Ok(());
        }
        let table = tables::by_oid(self.subscription.id, relation)?;
        table.map_or(Ok(()), |table| proof::doubt(table.id, Cause::Kept, "a transaction that changes it was skipped"))
    }

    fn truncate(&mut self, relations: &[u32], restart_identity: bool) -> Result {
        if !self.enter()? {
            return relations.iter().try_for_each(|&relation| self.note_skipped(relation));
        }
        for &relation in relations {
            if self.is_left_for_commit(relation)? {
                // The rows that follow would meet those that it should have removed.
                self.current.preparing.iter_mut().for_each(Preparing::stop);
                return Ok(());
            }
        }
        // TRUNCATE would lock readers out for as long as the source transaction runs.
        let lsn = require_commit(self.current.at)?;
        let mut bindings = Vec::new();
        for &relation in relations {
            match self.relations.destination(relation, lsn.into(), &self.subscription, &mut self.batch)? {
                Destination::Stash(binding) if self.current.mode != Mode::Park => {
                    self.batch.require_turn(binding, lsn.into(), None)?;
                    let alone = Message::Truncate { relations: vec![relation], restart_identity };
                    self.stash.push(binding, lsn, self.current.commit_time, &alone.to_bytes())?
                }
                Destination::Table(binding) | Destination::Stash(binding) => bindings.push(Rc::clone(binding)),
                Destination::Nowhere => {}
            }
        }
        self.current.ends_batch = true;
        self.batch.truncate(&bindings, lsn, restart_identity)
    }

    fn statement(&mut self, sql: &[u8]) -> Result {
        if !self.enter()? {
            return Ok(());
        }
        let translation = match &mut self.batch.parking {
            None => self.translator.translate(&self.subscription, sql)?,
            Some(parking) => match xact::subtransaction(|| self.translator.translate(&self.subscription, sql)) {
                Ok(translation) => translation,
                Err(_) => return parking.sql(sql),
            },
        };
        translation.announcements.into_iter().for_each(|announced| self.relations.announce(announced));
        translation.messages.iter().try_for_each(|message| self.apply(message))
    }

    fn schema_change(&mut self, prefix: &[u8], content: &[u8]) -> Result {
        if !capture::is_for(&self.subscription, prefix) || !self.enter()? {
            return Ok(());
        }
        if let Some(preparing) = &mut self.current.preparing {
            preparing.stop();
            return Ok(());
        }
        if let (Mode::Park, Some(error)) = (self.current.mode, &self.reason_to_park) {
            return Err(error.clone().hint("A transaction that changes the schema cannot be parked. Remove the cause. Or, to lose all its changes, call receiver.skip."));
        }
        let lsn = require_commit(self.current.at)?;
        self.batch.close()?;
        self.stash.store()?;
        // A new enum value cannot be used before it is committed, and DDL holds heavy locks.
        self.current.ends_batch = true;
        capture::apply(&self.subscription, lsn, self.current.xid, content, &mut self.current.rewritten)?;
        self.reload_tables();
        Ok(())
    }

    /// The transaction that is being applied early has committed.
    pub(in crate::apply) fn confirm(&mut self, commit: Commit) {
        self.current.at = commit.commit_lsn.into();
        self.current.commit_time = commit.commit_time;
    }

    /// True if it is time to commit.
    #[inline]
    pub(in crate::apply) fn end(&mut self) -> Result<bool> {
        self.batch.end_source_transaction()?;
        let Some(local) = &mut self.local else { return Ok(false) };
        local.is_used = true;
        let is_applied = self.current.has_entered && matches!(self.current.mode, Mode::Optimistic | Mode::RowByRow);
        local.counts.transactions += u64::from(is_applied);
        // Reading the clock costs as much as holding a small change, so quick transactions share a reading.
        let is_slow = self.batch.has_written() || local.counts.transactions % 64 == 1;
        let is_due =
            is_slow && (local.began.elapsed() >= settings::batch_time() || self.batch.relations() > MOST_RELATIONS);
        if self.batch.parking.take().is_some() {
            self.relations.reload();
        }
        Ok(std::mem::take(&mut self.batch.has_parked_for_shards)
            || self.current.ends_batch
            || is_due
            || settings::batch_time().is_zero())
    }
}
