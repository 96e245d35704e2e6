//! Decides when a copy goes on under a new snapshot, so that VACUUM can work on the publisher.
use crate::catalog::subscription::Subscription;
use crate::error::Result;
use crate::pg::libpq::Connection;
use crate::pg::{process, xact};
use std::time::{Duration, Instant};

/// A new snapshot waits for every open transaction. One that lasts longer than this holds VACUUM back itself.
const PATIENCE: Duration = Duration::from_secs(1);
/// After such a one, the copy goes on for so long before it asks again.
const REST: Duration = Duration::from_secs(20);

pub fn begin(subscription: &Subscription) {
    subscription.key().with(|entry| (entry.copy.snapshot_since, entry.copy.is_renewing) = (xact::now(), false))
}

#[derive(Default)]
pub struct Renewal {
    not_before: Option<Instant>,
}

impl Renewal {
    /// Asked between parts. Once it is true for one copier, it is for all.
    pub fn is_due(&mut self, subscription: &Subscription, publisher: &mut Connection) -> Result<bool> {
        let copy = subscription.key().with(|entry| entry.copy);
        let is_old = xact::now() - copy.snapshot_since >= subscription.max_snapshot_age().as_micros() as i64;
        if copy.is_renewing || !is_old || self.not_before.is_some_and(|time| Instant::now() < time) {
            return Ok(copy.is_renewing);
        }
        let next: String = publisher.one("SELECT pg_snapshot_xmax(pg_current_snapshot())", &[])?.value()?;
        let have_ended = "SELECT pg_snapshot_xmin(pg_current_snapshot()) >= $1::xid8";
        let ask = || Ok(publisher.one(have_ended, &[&next])?.flag().then_some(()));
        let is_quick = process::poll(Some(Instant::now() + PATIENCE), ask)?.is_some();
        self.not_before = Some(Instant::now() + REST);
        subscription.key().with(|entry| entry.copy.is_renewing |= is_quick);
        Ok(is_quick)
    }
}
