//! Writes rows that do not come by the stream, under the subscription's `on_error`: those of a copy, and of a stash.
//!
//! They come in units, each of which is written or parked whole. Units are tried together, and halved until the one at
//! fault is alone.
use super::batch::Batch;
use super::conflict::Stamp;
use super::park::Parking;
use crate::catalog::origins;
use crate::catalog::subscription::{OnError, Subscription};
use crate::error::{Error, Result};
use crate::pg::xact;
use crate::retry;
use std::rc::Rc;
use stream::Lsn;
use stream::sequence::Fault;

/// Pushes the changes of some units.
pub type Push<'a, T> = &'a dyn Fn(&[T], &mut Batch) -> Result;

pub struct Feed<'a> {
    subscription: Rc<Subscription>,
    row_by_row: bool,
    /// When the publisher wrote the rows, as far as `latest_wins` is concerned.
    source_time: i64,
    batch: Batch,
    /// How many more units may be parked.
    pub allowance: u64,
    /// Whether an error may be parked, rather than looked into first.
    pub is_final: &'a dyn Fn(&Error) -> bool,
}

impl Feed<'_> {
    pub fn new(subscription: &Rc<Subscription>, row_by_row: bool, source_time: i64) -> Self {
        let mut batch = Batch::new(subscription, row_by_row);
        batch.conflicts.remote.time = source_time;
        Feed {
            subscription: Rc::clone(subscription),
            row_by_row,
            source_time,
            batch,
            allowance: u64::MAX,
            is_final: &|_| true,
        }
    }

    /// Each call then takes a subtransaction, so should bring many units.
    pub fn may_park(&self) -> bool {
        self.subscription.on_error == OnError::Park
    }

    /// `lsn_of` gives the place of a unit among the source transactions.
    pub fn write<T>(&mut self, units: &[T], lsn_of: &dyn Fn(&T) -> Lsn, push: Push<'_, T>) -> Result {
        if !self.may_park() {
            push(units, &mut self.batch)?;
            return self.batch.flush();
        }
        let Err(error) = self.attempt(units, push, None) else { return Ok(()) };
        match units {
            _ if retry::fault(&self.subscription, &error) != Fault::Parkable || !(self.is_final)(&error) => Err(error),
            [_] if self.allowance == 0 => Err(error.detail("Too many other rows have been parked already.")),
            [unit] => {
                self.allowance -= 1;
                self.attempt(units, push, Some((lsn_of(unit), &error)))
            }
            _ => units.chunks(units.len().div_ceil(2).max(1)).try_for_each(|half| self.write(half, lsn_of, push)),
        }
    }

    fn attempt<T>(&mut self, units: &[T], push: Push<'_, T>, reason_to_park: Option<(Lsn, &Error)>) -> Result {
        let mut batch = Batch::new(&self.subscription, self.row_by_row);
        batch.conflicts.remote.time = self.source_time;
        batch.deferred = self.batch.deferred.clone();
        xact::subtransaction(|| {
            if let Some((lsn, error)) = reason_to_park {
                let route = origins::direct_route(self.subscription.key())?;
                let stamp = Stamp { time: self.source_time, node: 0 };
                batch.parking = Some(Parking::begin(&self.subscription, lsn, stamp, &route, error)?);
            }
            push(units, &mut batch)?;
            batch.end_source_transaction()?;
            batch.close()
        })?;
        self.batch.deferred = batch.deferred;
        self.batch.conflicts.copies_wanted.extend(batch.conflicts.copies_wanted.drain());
        Ok(())
    }

    /// `lsn` is the place of the last unit.
    pub fn finish(mut self, lsn: Lsn) -> Result {
        self.batch.deferred.is_mid_transaction = false;
        self.batch.end_source_transaction()?;
        self.batch.close()?;
        self.batch.copy_again_if_wanted(lsn).map(drop)
    }
}
