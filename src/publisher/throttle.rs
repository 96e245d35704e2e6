//! `copy_rate`, which all of a subscription's copiers share.
use crate::catalog::registry::Key;
use crate::catalog::subscription::Subscription;
use crate::pg::{process, xact};
use std::time::Duration;

/// Shared memory is asked once for so many bytes.
const STEP: usize = 64 << 10;
/// The rate may be raised meanwhile.
const LONGEST_REST: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct Throttle {
    /// With the rate that the subscription had when it was read.
    of: Option<(Key, u64)>,
    uncounted: usize,
}

impl Throttle {
    pub fn of(subscription: &Subscription) -> Throttle {
        Throttle { of: Some((subscription.key(), subscription.copy_rate_bytes)), uncounted: 0 }
    }

    /// Rests for as long as these bytes take.
    #[inline]
    pub fn count(&mut self, bytes: usize) {
        self.uncounted += bytes;
        let Some((key, rate)) = self.of.filter(|_| self.uncounted >= STEP) else { return };
        loop {
            let bytes = std::mem::take(&mut self.uncounted);
            match key.with(|entry| entry.copy.debt.add(bytes, entry.requests.copy_rate.unwrap_or(rate), xact::now())) {
                0 => return,
                rest => process::wait(None, Duration::from_micros(rest).min(LONGEST_REST)),
            };
        }
    }
}
