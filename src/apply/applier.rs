//! Feeds source transactions into local ones.
//!
//! The invariant: a local commit always falls between two source transactions, and stores the end of the earlier one
//! in the replication origin. Any transaction that ends at or before the stored position is passed over, so feeding
//! the same messages again, after a roll-back or a reconnection, is always safe.
use super::batch::Batch;
use super::conflict::Stamp;
use super::park::{self, Parking};
use super::raw::Translator;
use super::relations::{Fate, Relations};
use super::routes::Routes;
use super::stash::{self, Stash};
use super::truncate::truncate;
use super::{IN_PROGRESS, render, require_commit};
use crate::catalog::history::{self, Conflict};
use crate::catalog::origins;
use crate::catalog::registry::Counts;
use crate::catalog::subscription::{OnConflict, Origin, Subscription};
use crate::error::{Error, Result};
use crate::pg::{origin, text, xact};
use crate::schema::capture;
use crate::{failpoint, settings};
use std::rc::Rc;
use std::time::Instant;
use stream::Lsn;
use stream::ack::Acks;
use stream::message::{Begin, Commit, Message};
use stream::route::{Hop, Route};
use stream::tuple::Change;

/// A local transaction ends at the next source commit once it has this many tables and partitions locked.
const MOST_RELATIONS: usize = 1000;

/// The source transaction being fed.
#[derive(Default)]
struct Source {
    begin: Begin,
    upstream: Route,
    /// Its changes are not for us.
    passed_over: bool,
    /// It has a place in the local transaction.
    entered: bool,
    /// Nothing may follow it in the same local transaction.
    ends_batch: bool,
    parking: Option<Parking>,
    rewritten: Vec<u32>,
}

/// The open local transaction.
struct Local {
    began: Instant,
    /// The last source transaction that it holds whole.
    through: Option<Commit>,
    counts: Counts,
}

/// What the pipeline has learned from a failure, for the next run over the same messages.
#[derive(Default)]
pub struct Precautions {
    /// Write carefully up to and including this commit.
    pub careful_through: Lsn,
    /// Give the transaction that commits here a local one of its own.
    pub isolate: Lsn,
    /// Park that one, for this reason.
    pub park: Option<Error>,
}

pub struct Applier {
    pub subscription: Rc<Subscription>,
    pub acks: Acks,
    pub precautions: Precautions,
    pub(super) relations: Relations,
    pub(super) batch: Batch,
    pub(super) routes: Routes,
    /// The route of the active origin.
    route: Route,
    stash: Stash,
    translator: Translator,
    source: Option<Source>,
    local: Option<Local>,
    /// The end of the last source transaction that is committed, or that needed no applying.
    done: Lsn,
    /// The count of table changes that shared memory knows of: `wait` must not return before they are reviewed.
    changes_shown: u64,
}

impl Applier {
    /// `start` is stored already.
    pub fn new(subscription: Rc<Subscription>, publisher: Hop, start: Lsn) -> Result<Applier> {
        let routes = xact::transaction(|| Routes::new(publisher))?;
        let route = routes.direct();
        origins::activate(subscription.key(), origins::LEADER, &route)?;
        Ok(Applier {
            acks: Acks::new(start, Instant::now()),
            precautions: Precautions::default(),
            relations: Relations::default(),
            batch: Batch::new(&subscription, false),
            routes,
            route,
            stash: Stash::default(),
            translator: Translator::default(),
            source: None,
            local: None,
            done: start,
            changes_shown: 0,
            subscription,
        })
    }

    /// Everything before this is committed, or needs no applying.
    pub fn position(&self) -> Lsn {
        self.acks.positions().applied
    }

    /// A source transaction that commits before this has been seen already.
    #[inline]
    pub(super) fn fed_through(&self) -> Lsn {
        self.local.as_ref().and_then(|local| local.through).map_or(self.done, |commit| commit.end_lsn)
    }

    pub fn in_transaction(&self) -> bool {
        self.local.is_some()
    }

    /// The commit of the source transaction being fed.
    pub fn feeding(&self) -> Option<Lsn> {
        self.source.as_ref().map(|source| source.begin.commit_lsn)
    }

    /// The open local transaction holds whole source transactions.
    pub fn holds_earlier_work(&self) -> bool {
        self.local.as_ref().is_some_and(|local| local.through.is_some())
    }

    pub fn is_careful(&self) -> bool {
        self.batch.conflicts.careful
    }

    /// Moves whenever the state of a table may have.
    pub fn table_changes(&self) -> u64 {
        self.relations.changes
    }

    pub fn reload_tables(&mut self) {
        self.changes_shown += u64::from(self.local.is_none());
        self.relations.changes += 1;
        self.relations.reload()
    }

    #[inline]
    pub fn feed(&mut self, bytes: &[u8]) -> Result {
        match Message::parse(bytes)? {
            Message::Change { relation, change } => self.change(relation, change, bytes),
            Message::Begin(begin) => self.begin(begin),
            Message::Commit(commit) => self.end(commit),
            Message::Relation(relation) => self.relations.announce_message(&relation),
            Message::Type { oid, schema, name } => {
                self.relations.name_type(oid, schema, name);
                Ok(())
            }
            Message::Origin { name } => self.trace(name),
            Message::Truncate { relations, restart_identity } => self.truncate(&relations, restart_identity),
            Message::Logical { transactional: true, prefix, content } => self.schema_change(prefix, content),
            Message::Logical { .. } => Ok(()),
            Message::Sql(sql) => self.statement(sql),
            _ => Err(Error::protocol("a stream message inside a transaction")),
        }
    }

    fn begin(&mut self, begin: Begin) -> Result {
        let (lsn, subscription) = (begin.commit_lsn, Rc::clone(&self.subscription));
        let is_isolated = lsn == self.precautions.isolate;
        if is_isolated || lsn == IN_PROGRESS {
            self.commit()?;
            self.relations.position = self.position();
        }
        if lsn == IN_PROGRESS {
            self.relations.reload();
        }
        let careful = lsn <= self.precautions.careful_through || subscription.on_conflict == OnConflict::LatestWins;
        if careful != self.batch.conflicts.careful {
            self.batch.flush()?;
            self.batch.conflicts.careful = careful;
        }
        let ends_batch = subscription.on_conflict == OnConflict::LatestWins;
        self.source = Some(Source { begin, passed_over: lsn < self.fed_through(), ends_batch, ..Source::default() });
        if lsn == subscription.skip_lsn && self.enter()?.is_some() {
            let skipped = Conflict {
                lsn,
                table: None,
                kind: "transaction_skipped",
                resolution: "skip",
                local_row: None,
                remote_row: None,
            };
            history::record_conflict(subscription.id, &skipped)?;
            self.source()?.passed_over = true;
        }
        Ok(())
    }

    #[inline]
    fn source(&mut self) -> Result<&mut Source> {
        self.source.as_mut().ok_or_else(|| Error::protocol("a change outside any transaction"))
    }

    fn trace(&mut self, origin: &[u8]) -> Result {
        let upstream = Route::of_origin(&text::decode(origin));
        let is_back = match self.routes.has_been_here(&upstream) {
            _ if self.subscription.origin == Origin::None => true,
            Some(answer) => answer,
            None if self.local.is_some() => self.routes.learn(&upstream)?,
            None => xact::transaction(|| self.routes.learn(&upstream))?,
        };
        let source = self.source()?;
        source.passed_over |= is_back;
        source.upstream = upstream;
        Ok(())
    }

    /// Gives the source transaction a place in a local one, and returns its commit; `None` if it is passed over.
    #[inline]
    fn enter(&mut self) -> Result<Option<Lsn>> {
        let source = self.source()?;
        let (lsn, passed_over) = (source.begin.commit_lsn, source.passed_over);
        if !passed_over && !source.entered {
            self.make_place(lsn)?;
        }
        Ok((!passed_over).then_some(lsn))
    }

    fn make_place(&mut self, lsn: Lsn) -> Result {
        self.open();
        let upstream = std::mem::take(&mut self.source()?.upstream);
        if !upstream.0.is_empty() || self.route.0.len() > 1 {
            let route = self.routes.onward(&upstream)?;
            if route != self.route {
                self.commit()?;
                origins::activate(self.subscription.key(), origins::LEADER, &route)?;
                self.route = route;
                self.open();
            }
        }
        let reason = self.precautions.park.as_ref().filter(|_| lsn == self.precautions.isolate);
        let parking = reason.map(|error| Parking::begin(self.subscription.id, lsn, error)).transpose()?;
        let source = self.source()?;
        source.ends_batch |= parking.is_some();
        (source.entered, source.parking) = (true, parking);
        self.batch.conflicts.remote =
            Stamp { time: self.source()?.begin.commit_time, node: self.route.first_writer().unwrap_or(0) };
        Ok(())
    }

    #[inline]
    pub(super) fn open(&mut self) {
        if self.local.is_none() {
            xact::begin();
            self.local = Some(Local { began: Instant::now(), through: None, counts: Counts::default() });
        }
    }

    #[inline]
    fn change(&mut self, relation: u32, change: Change<'_>, bytes: &[u8]) -> Result {
        let Some(lsn) = self.enter()? else { return Ok(()) };
        let (Some(source), Some(local)) = (&mut self.source, &mut self.local) else { return Ok(()) };
        match (self.relations.fate(relation, lsn, &self.subscription, &mut self.batch)?, &mut source.parking) {
            (Fate::Apply(binding), None) => {
                if binding.table.has_parked {
                    park::require_turn(binding, Some(change))?;
                }
                local.counts.count(change);
                self.batch.push(binding, lsn, change)
            }
            (Fate::Apply(binding) | Fate::Stash(binding), Some(parking)) => {
                super::target::require_readable(&binding.announced, change)?;
                parking.change(binding, change)
            }
            (Fate::Stash(binding), None) => {
                super::target::require_readable(&binding.announced, change)?;
                if binding.table.has_parked {
                    park::require_turn(binding, Some(change))?;
                }
                self.stash.push(binding, lsn, bytes)
            }
            (Fate::Ignore, _) => Ok(()),
        }
    }

    fn truncate(&mut self, relations: &[u32], restart_identity: bool) -> Result {
        let Some(lsn) = self.enter()? else { return Ok(()) };
        // TRUNCATE would lock readers out for as long as the source transaction runs.
        require_commit(lsn)?;
        let is_parking = self.source()?.parking.is_some();
        let mut bindings = Vec::new();
        for &relation in relations {
            let fate = self.relations.fate(relation, lsn, &self.subscription, &mut self.batch)?;
            if let (Fate::Apply(binding) | Fate::Stash(binding), false) = (&fate, is_parking) {
                park::require_turn(binding, None)?;
            }
            match fate {
                Fate::Stash(binding) if !is_parking => self.stash.push(
                    binding,
                    lsn,
                    &Message::Truncate { relations: vec![relation], restart_identity }.to_bytes(),
                )?,
                Fate::Apply(binding) | Fate::Stash(binding) => bindings.push(Rc::clone(binding)),
                Fate::Ignore => {}
            }
        }
        let tables: Vec<_> = bindings.iter().map(|binding| &binding.table).collect();
        self.batch.close()?;
        let source = self.source()?;
        source.ends_batch = true;
        if let Some(parking) = &mut source.parking {
            return parking.truncate(&tables, restart_identity);
        }
        truncate(&self.subscription, &tables, restart_identity)
    }

    fn statement(&mut self, sql: &[u8]) -> Result {
        if self.enter()?.is_none() {
            return Ok(());
        }
        let translation = match self.source.as_mut().and_then(|source| source.parking.as_mut()) {
            None => self.translator.translate(&self.subscription, sql)?,
            Some(parking) => match xact::subtransaction(|| self.translator.translate(&self.subscription, sql)) {
                Ok(translation) => translation,
                Err(_) => return parking.sql(sql),
            },
        };
        translation.announcements.into_iter().for_each(|announced| self.relations.announce(announced));
        translation.messages.iter().try_for_each(|message| self.feed(message))
    }

    fn schema_change(&mut self, prefix: &[u8], content: &[u8]) -> Result {
        let subscription = Rc::clone(&self.subscription);
        if !capture::is_for(&subscription, prefix) {
            return Ok(());
        }
        let Some(lsn) = self.enter()? else { return Ok(()) };
        if let Some(error) = self.source()?.parking.is_some().then(|| self.precautions.park.clone()).flatten() {
            return Err(error.hint("A transaction that changes the schema cannot be parked. Remove the cause, or drop it with receiver.skip."));
        }
        self.batch.close()?;
        self.stash.store()?;
        let source = self.source()?;
        // A new enum value cannot be used before it is committed, and DDL holds heavy locks.
        source.ends_batch = true;
        capture::apply(&subscription, lsn, source.begin.xid, content, &mut source.rewritten)?;
        self.reload_tables();
        Ok(())
    }

    fn end(&mut self, commit: Commit) -> Result {
        let source = self.source()?;
        if commit.commit_lsn != source.begin.commit_lsn {
            return Err(Error::protocol("a commit that does not match its begin"));
        }
        let (applied, parked, ends_batch) =
            (source.entered && !source.passed_over, source.parking.is_some(), source.entered && source.ends_batch);
        self.batch.end_source_transaction()?;
        let is_news = commit.end_lsn > self.fed_through();
        let Some(local) = &mut self.local else {
            (self.source, self.done) = (None, self.done.max(commit.end_lsn));
            return {
                self.acks.passed(commit.end_lsn);
                Ok(())
            };
        };
        if is_news {
            local.through = Some(commit);
        }
        local.counts.transactions += u64::from(applied && !parked);
        // Reading the clock costs as much as holding a small change, so quick transactions share a reading.
        let is_slow = self.batch.has_written() || local.counts.transactions % 64 == 1;
        let is_due =
            is_slow && (local.began.elapsed() >= settings::batch_time() || self.batch.relations() > MOST_RELATIONS);
        self.source = None;
        if parked {
            self.relations.reload();
        }
        if ends_batch || is_due || settings::batch_time().is_zero() { self.commit() } else { Ok(()) }
    }

    /// The transaction in progress that is being fed has committed.
    pub fn confirm(&mut self, begin: Begin) {
        self.source.iter_mut().for_each(|source| source.begin = begin)
    }

    /// Writes what is held into the open transaction.
    pub fn flush(&mut self) -> Result {
        self.batch.flush()
    }

    /// Commits the whole source transactions that have been fed. None may be fed in part.
    pub fn commit(&mut self) -> Result {
        let Some(Local { through, counts, .. }) = self.local else { return Ok(()) };
        self.batch.close()?;
        self.stash.store()?;
        if stash::copy_again_if_wanted(
            &self.subscription,
            &mut self.batch,
            through.map_or(Lsn::NONE, |commit| commit.commit_lsn),
        )? {
            self.reload_tables();
        }
        let position = through.map_or(Lsn::NONE, |commit| commit.end_lsn);
        let end = commit_at(position, through.map_or(0, |commit| commit.commit_time))?;
        self.local = None;
        self.committed(position, end, counts);
        failpoint::reach("after_commit")
    }

    /// A local commit that ends at `end` has stored `position`.
    pub(super) fn committed(&mut self, position: Lsn, end: Lsn, counts: Counts) {
        self.done = self.done.max(position);
        self.acks.committed(position, end, Instant::now());
        let applied = self.position();
        let has_changed_tables =
            std::mem::replace(&mut self.changes_shown, self.relations.changes) != self.relations.changes;
        self.subscription.key().with(|entry| {
            entry.counts.add_batch(counts);
            entry.queue_depth = entry.queue_depth.saturating_sub(counts.inserts + counts.updates + counts.deletes);
            entry.settled &= !has_changed_tables;
            entry.set_applied(applied);
        });
    }

    /// Stores a position up to which there was nothing to apply. No local transaction is open.
    pub fn store_idle(&mut self, position: Lsn) -> Result {
        xact::begin();
        let end = commit_at(position, 0)?;
        self.committed(position, end, Counts::default());
        Ok(())
    }

    /// From here on, a roll-back goes no further back.
    pub fn checkpoint(&mut self) {
        self.relations.checkpoint()
    }

    /// Says where in `message` an error arose. Comes after the abort and before `roll_back`.
    pub fn locate(&self, mut error: Error, message: &[u8]) -> Error {
        error.lsn = self.feeding().unwrap_or_default();
        let name =
            |id: &u32| self.relations.announced(*id).map_or_else(|| id.to_string(), |table| table.name.to_string());
        let (doing, key) = match Message::parse(message) {
            Ok(Message::Change { relation, change }) => {
                let key = |table| xact::transaction(|| Ok(render::key_text(table, change.identity()))).ok();
                (
                    format!("{} on table {}", change.verb(), name(&relation)),
                    self.relations.announced(relation).and_then(key),
                )
            }
            Ok(Message::Truncate { relations, .. }) => {
                (format!("TRUNCATE of {}", crate::row::list(&relations, name)), None)
            }
            Ok(Message::Sql(sql)) => ("a statement".into(), Some(text::decode(text::clip(sql, 300)))),
            Ok(Message::Logical { .. }) => ("a schema change".into(), None),
            _ => ("changes".into(), None),
        };
        error.key = key;
        let lsn = error.lsn;
        error.during(format!("applying {doing}, in the source transaction that commits at {lsn}"))
    }

    /// Forgets the local transaction, which has been aborted. Returns the conflict that stopped it, if one did.
    pub fn roll_back(&mut self) -> Option<Conflict> {
        let stopped = self.batch.conflicts.records.pop().filter(|conflict| conflict.resolution == "stop");
        (self.source, self.local, self.stash) = (None, None, Stash::default());
        self.batch = Batch::new(&self.subscription, false);
        self.relations.roll_back();
        self.translator.forget();
        stopped
    }
}

/// Commits the open transaction with `position` in the origin. Returns the end of the commit record.
pub fn commit_at(position: Lsn, source_time: i64) -> Result<Lsn> {
    // Whatever can still fail has to do so before the position is set.
    xact::fire_deferred_triggers();
    xact::assign_id();
    failpoint::reach("before_commit")?;
    origin::set_position(position, source_time);
    let end = xact::commit();
    origin::clear_position();
    Ok(end)
}
