//! The steps of a switchover or a cutover in which writers wait. Only the last rows come then, and what has changed.
use super::obstacles::{self, Cause, Obstacle, UNCHANGED};
use super::preparation::{Version, bring_compared, ddl};
use super::sequences::{self, Toward};
use super::{Run, cutover, late};
use crate::background::to_end;
use crate::catalog::proof::{self, Wanted};
use crate::catalog::registry::Entry;
use crate::catalog::{control, watch};
use crate::database::contents::Which;
use crate::error::{Error, Result};
use crate::pg::{process, spi, xact};
use crate::publisher::position;
use crate::schema::create::Within;
use crate::{database, wait};
use plan::handover::Call;
use std::rc::Rc;
use stream::Lsn;

impl Run {
    pub(super) fn hold_old(&mut self) -> Result {
        let alterations = std::mem::take(&mut self.alterations);
        self.old()?.quiet(&alterations)?;
        self.alterations = alterations;
        // A backlog is not for writers to wait for.
        self.drain()?;
        self.old()?.hold()
    }

    fn drain(&mut self) -> Result<Lsn> {
        let end = to_end(position::after_visible_commits(&mut self.old()?.connection))?;
        let has_arrived = || Ok((self.subscription.key().with(|entry| entry.status.applied_lsn) >= end).then_some(end));
        process::poll(self.request.deadline, has_arrived)?.ok_or_else(|| late("the subscription has not caught up"))
    }

    pub(super) fn drain_stream(&mut self) -> Result {
        let subscription = Rc::clone(&self.subscription);
        let mut found = loop {
            match xact::subtransaction(|| self.bring_last_rows()) {
                Err(error) => self.old()?.hold_again(error)?,
                Ok(left) => break left,
            }
        };
        let has_other_files = self.require_same_schema()?;
        self.moving.lsn = self.drain()?;
        if has_other_files || !proof::due(&subscription, Wanted::Awaited, 1)?.is_empty() {
            self.catch_up(wait::await_stream)?;
        }
        found.extend(obstacles::once_drained(&subscription)?);
        self.request.accepted.require_none(&found)?;
        self.obstacles.retain(|obstacle| !matches!(obstacle, Obstacle::Found(Cause::Rows, _)));
        self.obstacles.extend(found);
        let Some(prepared) = &mut self.prepared else { return Ok(()) };
        self.obstacles.extend(obstacles::found(Cause::Rows, prepared.found.large_objects.left.clone()));
        prepared.set_apart(&self.moving, &self.obstacles)?;
        self.old()?.require_none_prepared()
    }

    fn bring_last_rows(&mut self) -> Result<Vec<Obstacle>> {
        if !self.prepared.as_ref().is_some_and(|prepared| prepared.found.has_compared) {
            return Ok(Vec::new());
        }
        let subscription = Rc::clone(&self.subscription);
        let deadline = self.request.deadline;
        let left = bring_compared(&subscription, &mut self.old()?.connection, Which::All, deadline)?;
        Ok(obstacles::found(Cause::Rows, left))
    }

    /// True if a table may have been rewritten meanwhile.
    fn require_same_schema(&mut self) -> Result<bool> {
        let Some(then) = self.prepared.as_ref().map(|prepared| prepared.found.versions[0].clone()) else {
            return Ok(true);
        };
        let now = Version::in_pause(&mut self.old()?.connection)?;
        if now.schema == then.schema {
            return Ok(now.files != then.files);
        }
        Err(Error::setup("the publisher's schema has changed during the switchover", format!("{UNCHANGED} Try again.")))
    }

    pub(super) fn open_here(&mut self) -> Result {
        let subscription = &self.subscription;
        let key = subscription.key();
        if self.moving.has_way_back {
            // Whatever a process of ours commits after this position would go back to where it came from.
            control::suspend(key);
            control::dismiss(key, |entry: &Entry| [entry.applying_pids(), entry.copier_pids()].concat())?;
            self.moving.way_back_from = spi::one("SELECT pg_current_wal_insert_lsn()", &[])?.value()?;
        }
        obstacles::warn_of(&self.obstacles);
        if let Some(prepared) = &self.prepared {
            cutover::name_left_sequences(subscription, &prepared.found.left_sequences, self.moving.lsn)?;
        }
        xact::make_commit_synchronous();
        if self.call != Some(Call::CutoverWithoutFence) {
            watch::refuse_until_commit(subscription.id);
        }
        database::hand_over(subscription)?;
        subscription.set_started(false)
    }

    pub(super) fn take_last(&mut self) -> Result {
        let subscription = Rc::clone(&self.subscription);
        // The worker keeps sequences up, by values that it may have read a while ago.
        control::suspend(subscription.key());
        if self.call == Some(Call::Cutover) {
            control::dismiss(subscription.key(), Entry::applying_pids)?;
            return crate::schema::sequences::sync(&subscription, &mut self.slow_connection()?).map(drop);
        }
        // With no superuser there is no event trigger, and a table may have no trigger.
        let is_superuser = self.old()?.connection.one("SELECT current_setting('is_superuser')::boolean", &[])?.flag();
        let mut found = if is_superuser { Vec::new() } else { self.bring_last_rows()? };
        if !is_superuser {
            self.require_same_schema()?;
        }
        let (Some(prepared), Some(fence)) = (&mut self.prepared, &mut self.old) else { return Ok(()) };
        let old = &mut fence.connection;
        let large_objects = &mut prepared.found.large_objects;
        if !(self.is_alone && large_objects.look_unchanged(old)?) {
            large_objects.bring(ddl(&subscription), old, Within::ThisTransaction)?;
        }
        found.extend(obstacles::found(Cause::Rows, large_objects.left.clone()));
        self.request.accepted.require_none(&found)?;
        control::dismiss(subscription.key(), Entry::applying_pids)?;
        // Rows that were accepted as they are may have drawn values here.
        let has_own_rows = self.obstacles.iter().any(|obstacle| matches!(obstacle, Obstacle::Found(Cause::Rows, _)));
        prepared.found.sequences.iter_mut().for_each(|pair| pair.may_go_back &= !has_own_rows);
        sequences::hand_over(&prepared.found.sequences, old, Toward::Here)
    }
}
