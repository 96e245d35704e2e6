//! Whether helpers share the applying. They do only while that is measured to be faster than one worker's batches.
//!
//! The invariant: what trials lose stays a small part of the time, so more workers are never much slower than one.
use std::time::Duration;

/// One worker has to have been busy for this many times what a trial may lose.
const PATIENCE: u32 = 20;
/// Starting the helpers, and a first round.
const FIRST_TRIAL: Duration = Duration::from_millis(150);
/// A transaction that takes this long is waiting for something, so batches gain it nothing and a trial risks little.
const SLOW: Duration = Duration::from_micros(400);
/// Less says little about a rate.
const SAMPLE: Duration = Duration::from_millis(100);
/// After sharing for this long, one worker is measured again, since the load may have changed.
const STALE_AFTER: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, Default)]
pub struct Work {
    pub time: Duration,
    pub transactions: u64,
    pub changes: u64,
}

impl Work {
    fn add(&mut self, more: Work) {
        self.time += more.time;
        self.transactions += more.transactions;
        self.changes += more.changes;
    }

    fn time_for(&self, changes: u64) -> Duration {
        self.time.mul_f64(changes as f64 / self.changes.max(1) as f64)
    }
}

#[derive(Default)]
pub struct Sharing {
    /// The last whole sample of one worker, and the one that is being taken.
    alone: Option<Work>,
    sample: Work,
    /// Since the last trial.
    time_alone: Duration,
    time_shared: Duration,
    last_loss: Option<Duration>,
    /// How long sharing has paid, less what it has lost since.
    gain: Duration,
    is_winning: bool,
}

impl Sharing {
    /// One worker has applied a batch.
    pub fn applied_alone(&mut self, work: Work) {
        self.time_alone += work.time;
        self.sample.add(work);
        if self.sample.time >= SAMPLE {
            self.alone = Some(std::mem::take(&mut self.sample));
            self.time_shared = Duration::ZERO;
        }
    }

    /// What a transaction takes one worker, if the next ones are to be offered to helpers.
    pub fn offers(&self) -> Option<Duration> {
        let alone = self.alone?;
        let each = alone.time.div_f64(alone.transactions.max(1) as f64);
        let stake = self.last_loss.unwrap_or(if each >= SLOW { Duration::ZERO } else { FIRST_TRIAL });
        let is_due = if self.is_winning { self.time_shared < STALE_AFTER } else { self.time_alone >= stake * PATIENCE };
        is_due.then_some(each)
    }

    /// A round has ended. It has no changes if it was only looked at.
    pub fn shared(&mut self, work: Work) {
        let alone = self.alone.unwrap_or_default().time_for(work.changes);
        self.time_shared += work.time;
        self.time_alone = Duration::ZERO;
        let balance = (self.gain + alone).min(work.time + FIRST_TRIAL);
        self.is_winning = work.changes > 0 && balance > work.time;
        self.gain = balance.saturating_sub(work.time);
        self.last_loss = Some(work.time.saturating_sub(alone));
    }
}
