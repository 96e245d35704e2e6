//! Takes a source transaction, message by message, into the open local one.
use super::Applier;
use crate::apply::conflict::Stamp;
use crate::apply::park::{self, Parking};
use crate::apply::relations::Fate;
use crate::apply::target::require_readable;
use crate::apply::truncate::truncate;
use crate::apply::{IN_PROGRESS, require_commit};
use crate::catalog::history::{self, Conflict};
use crate::catalog::origins;
use crate::catalog::subscription::{OnConflict, Origin};
use crate::error::{Error, Result};
use crate::pg::{text, xact};
use crate::schema::capture;
use crate::settings;
use std::rc::Rc;
use stream::Lsn;
use stream::message::{Begin, Commit, Message};
use stream::route::Route;
use stream::tuple::Change;

/// A local transaction ends at the next source commit once it has this many tables and partitions locked.
const MOST_RELATIONS: usize = 1000;

/// The source transaction being fed.
#[derive(Default)]
pub(super) struct Source {
    pub begin: Begin,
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

impl Applier {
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
        let stamp = Stamp { time: self.source()?.begin.commit_time, node: self.route.first_writer().unwrap_or(0) };
        let reason = self.precautions.park.as_ref().filter(|_| lsn == self.precautions.isolate);
        let parking =
            reason.map(|error| Parking::begin(&self.subscription, lsn, stamp, &self.route, error)).transpose()?;
        let source = self.source()?;
        source.ends_batch |= parking.is_some();
        (source.entered, source.parking) = (true, parking);
        self.batch.conflicts.remote = stamp;
        Ok(())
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
                require_readable(&binding.announced, change)?;
                parking.change(binding, change)
            }
            (Fate::Stash(binding), None) => {
                require_readable(&binding.announced, change)?;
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
}
