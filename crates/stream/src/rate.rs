//! How fast a stream goes, and when it will have caught up, from a few recent readings.
use crate::Lsn;
use std::time::Duration;

/// In microseconds: between the readings that are kept, and the least and the most that a rate is taken over.
const SPACING: i64 = 2_000_000;
const SHORTEST: i64 = 200_000;
const LONGEST: i64 = 12_000_000;

#[derive(Clone, Copy, Debug, Default)]
pub struct Reading {
    /// In microseconds.
    pub at: i64,
    pub changes: u64,
    pub applied: Lsn,
    /// The end of the publisher's log.
    pub end: Lsn,
}

#[derive(Clone, Copy, Default)]
pub struct Rate {
    /// Newest first.
    readings: [Option<Reading>; 6],
}

impl Rate {
    pub fn note(&mut self, now: Reading) {
        if self.readings[0].is_none_or(|newest| now.at - newest.at >= SPACING) {
            self.readings.rotate_right(1);
            self.readings[0] = Some(now);
        }
    }

    /// The reading to compare with, and its age in seconds. A stream that is stuck has only old ones.
    fn earlier(&self, now: Reading) -> Option<(Reading, f64)> {
        let mut usable = self.readings.into_iter().flatten().filter(|then| now.at - then.at >= SHORTEST);
        let newest = usable.next()?;
        let then = usable.rfind(|then| now.at - then.at <= LONGEST).unwrap_or(newest);
        Some((then, (now.at - then.at) as f64 / 1e6))
    }

    pub fn changes_per_second(&self, now: Reading) -> f64 {
        self.earlier(now).map_or(0.0, |(then, seconds)| now.changes.saturating_sub(then.changes) as f64 / seconds)
    }

    /// `None` while the stream does not gain on the publisher.
    pub fn time_to_catch_up(&self, now: Reading) -> Option<Duration> {
        let lag = |reading: Reading| reading.end.0.saturating_sub(reading.applied.0);
        if lag(now) == 0 {
            return Some(Duration::ZERO);
        }
        let (then, seconds) = self.earlier(now)?;
        let gained = lag(then).checked_sub(lag(now))?;
        Duration::try_from_secs_f64(seconds * lag(now) as f64 / gained as f64).ok()
    }
}
