//! When to read and when to apply, under backlog.
//!
//! A reader that wakes for every message halves the rate at which the publisher can send, so it naps between reads. And
//! a large batch costs less a row than a small one, so reads are gathered. Both start short and grow with the backlog's
//! age, so that a brief one is not kept waiting.
use std::time::{Duration, Instant};

/// A nap is as long as the publisher takes to send this much. The longer it is, the more of its messages its kernel joins
/// into large segments, which cost it far less.
pub const BURST: usize = 1 << 20;
const SHORTEST_NAP: Duration = Duration::from_millis(2);
pub const LONGEST_NAP: Duration = Duration::from_millis(40);
/// The sockets hold about this much, so the publisher goes on sending while it is applied.
const LARGEST_SLICE: usize = 4 << 20;
/// Gathering takes at most one part in this many of the backlog's age, so the last batch delays its end little.
const AGE_PARTS: u32 = 12;

pub struct Pace {
    longest_nap: Duration,
    nap: Duration,
    backlog_since: Option<Instant>,
    read_at: Instant,
    applying_at: Instant,
}

impl Pace {
    /// `longest_nap` is for a link that holds less than a burst.
    pub fn new(longest_nap: Duration, now: Instant) -> Pace {
        Pace { longest_nap, nap: Duration::ZERO, backlog_since: None, read_at: now, applying_at: now }
    }

    pub fn in_backlog(&self) -> bool {
        self.backlog_since.is_some()
    }

    pub fn caught_up(&mut self) {
        self.backlog_since = None;
        self.nap = Duration::ZERO;
    }

    pub fn fell_behind(&mut self, now: Instant) {
        self.backlog_since.get_or_insert(now);
    }

    pub fn has_read(&mut self, bytes: usize, now: Instant) {
        if self.in_backlog() {
            let for_a_burst = (now - self.read_at).min(LONGEST_NAP).mul_f64(BURST as f64 / bytes.max(1) as f64);
            self.nap = for_a_burst.min(2 * self.nap).max(SHORTEST_NAP).min(self.longest_nap);
        }
        self.read_at = now;
    }

    /// Time spent applying since the last read counts towards it.
    pub fn nap(&self, now: Instant) -> Duration {
        self.nap.saturating_sub(now - self.read_at)
    }

    /// Whether `held` bytes should wait for more. The time counts from when the last batch began to be applied, so no
    /// wait follows a batch that took long.
    pub fn gathers(&self, held: usize, most_bytes: usize, most_time: Duration, now: Instant) -> bool {
        self.backlog_since.is_some_and(|since| {
            held < LARGEST_SLICE.min(most_bytes) && now - self.applying_at < most_time.min((now - since) / AGE_PARTS)
        })
    }

    pub fn applies(&mut self, now: Instant) {
        self.applying_at = now;
    }
}
