//! Which range of a backlog is decoded when, and when the walsender hands over to ranges or takes over again.
//!
//! A range has the transactions whose commit records start in it. The invariant: ranges follow each other with no gap, and
//! are read in order. So wherever reading stops, all that commits before that point has been read. A commit at the border
//! of two may come in both, and the sequencer passes over the second.
//!
//! A decoder reads the log again from its slot's `restart_lsn` for each range, so ranges grow with that distance.
//!
//! An empty range is taken to lie within a large transaction, which each further range would spill anew. So the rest of the
//! backlog is streamed: by one last range if that is large enough, and otherwise by the walsender.
use crate::Lsn;
use std::collections::VecDeque;
use std::time::{Duration, Instant};

const MB: u64 = 1 << 20;
const PAGE: u64 = 8 << 10;
const GROWTH: u64 = 3;

/// In bytes of the publisher's log.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// A shorter backlog is left to the walsender.
    pub least_backlog: u64,
    /// Small, so that applying begins at once.
    pub first: u64,
    pub usual: u64,
    pub largest: u64,
    /// What a range should come to once it is decoded, which for compressed values is many times its log.
    pub result: u64,
    /// From `restart_lsn`. It bounds the size of a transaction that a decoder builds in a file.
    pub farthest: u64,
}

impl Default for Limits {
    fn default() -> Limits {
        Limits {
            least_backlog: 4 * MB,
            first: 2 * MB,
            usual: 32 * MB,
            largest: 512 * MB,
            result: 128 * MB,
            farthest: 2048 * MB,
        }
    }
}

impl Limits {
    /// Whether the walsender should hand over at `position`.
    pub fn are_met(&self, position: Lsn, restart: Lsn, flushed: Lsn) -> bool {
        let distance = position.since(restart);
        distance <= self.farthest && flushed.since(position) >= self.least_backlog.max(distance / 4)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Range {
    pub from: Lsn,
    pub upto: Lsn,
    /// Transactions in progress are sent too. No range follows, since it would send them anew.
    pub streams: bool,
}

pub struct Ranges {
    limits: Limits,
    /// Those that are being decoded or read, in order.
    under_way: VecDeque<Range>,
    planned_until: Lsn,
    end: Lsn,
    size: u64,
    /// The size that would come to [`Limits::result`], going by the last range that had anything.
    most: u64,
    /// How far before its start the last range had to be read from.
    distance: u64,
    /// What the publisher has written meanwhile is not worth another range.
    is_ending: bool,
    was_empty: bool,
    has_streamed: bool,
}

impl Ranges {
    /// The publisher's log is on disk up to `flushed`.
    pub fn new(limits: Limits, from: Lsn, restart: Lsn, flushed: Lsn) -> Ranges {
        Ranges {
            limits,
            under_way: VecDeque::new(),
            planned_until: from,
            end: whole_records(flushed),
            size: limits.first,
            most: limits.largest,
            distance: from.since(restart),
            is_ending: false,
            was_empty: false,
            has_streamed: false,
        }
    }

    /// For a decoder that is free.
    pub fn assign(&mut self) -> Option<Range> {
        let from = self.planned_until;
        let left = self.end.since(from);
        if left == 0 || self.gives_way() {
            return None;
        }
        let size = self.size.min(self.most).max(self.distance);
        // A short last range would cost as much reading again as a long one.
        let size = if self.was_empty || left < size + size / 2 { left } else { size }.min(self.limits.largest);
        self.has_streamed = self.was_empty;
        self.size = (self.size * GROWTH).min(self.limits.usual);
        self.planned_until = Lsn(from.0 + size);
        self.under_way.push_back(Range { from, upto: self.planned_until, streams: self.was_empty });
        self.under_way.back().copied()
    }

    /// The first range has been read whole, as `bytes`, and its slot now restarts at `restart`. Returns the position reached.
    pub fn finish(&mut self, bytes: u64, restart: Lsn) -> Option<Lsn> {
        let range = self.under_way.pop_front()?;
        self.distance = range.from.since(restart);
        if let Some(most) = range.upto.since(range.from).saturating_mul(self.limits.result).checked_div(bytes) {
            self.most = most.max(self.limits.first);
        }
        self.was_empty = bytes == 0;
        Some(range.upto)
    }

    /// Whether [`Ranges::extend`] is awaited.
    pub fn needs_end(&self) -> bool {
        !self.is_ending && self.planned_until >= self.end && self.under_way.len() <= 1
    }

    /// The publisher's log is now on disk up to `flushed`.
    pub fn extend(&mut self, flushed: Lsn) {
        let end = whole_records(flushed);
        // Half of what makes the walsender hand over, so that the two do not take turns.
        let is_worth_it = end.since(self.planned_until) >= self.limits.least_backlog.max(self.distance / 4) / 2;
        if self.planned_until < self.end || is_worth_it {
            self.end = self.end.max(end);
            self.is_ending = false;
        } else if self.under_way.is_empty() {
            self.is_ending = true;
        }
    }

    /// Whether the last range has been assigned, and streams.
    pub fn has_streamed(&self) -> bool {
        self.has_streamed
    }

    pub fn are_under_way(&self) -> bool {
        !self.under_way.is_empty()
    }

    /// Whether the walsender should take over.
    pub fn are_over(&self) -> bool {
        self.under_way.is_empty() && (self.is_ending || self.gives_way())
    }

    fn gives_way(&self) -> bool {
        let is_too_long = self.was_empty && self.end.since(self.planned_until) > self.limits.largest.min(self.most);
        self.has_streamed || is_too_long || self.distance > self.limits.farthest
    }
}

/// A log that is flushed up to a page's end may stop within a record, and a decoder would wait for the rest of that.
fn whole_records(flushed: Lsn) -> Lsn {
    if flushed.0.is_multiple_of(PAGE) { Lsn(flushed.0.saturating_sub(8 * PAGE)) } else { flushed }
}

/// When to ask the publisher how long the backlog is, which takes a connection.
pub struct Lookout {
    not_before: Instant,
    pause: Duration,
}

impl Lookout {
    /// A commit that is sent this long after it was made shows a backlog that may be worth ranges.
    const LATE: Duration = Duration::from_millis(300);
    const FIRST_PAUSE: Duration = Duration::from_millis(500);
    const LONGEST_PAUSE: Duration = Duration::from_secs(16);
    const AFTER_REFUSAL: Duration = Duration::from_secs(60);

    pub fn new(now: Instant) -> Lookout {
        Lookout { not_before: now, pause: Lookout::FIRST_PAUSE }
    }

    pub fn may_ask(&self, now: Instant) -> bool {
        now >= self.not_before
    }

    pub fn is_due(&mut self, lateness: Duration, now: Instant) -> bool {
        if lateness < Lookout::LATE && now >= self.not_before + Lookout::LONGEST_PAUSE {
            self.pause = Lookout::FIRST_PAUSE;
        }
        lateness >= Lookout::LATE && self.may_ask(now)
    }

    /// The backlog was too short, or ranges have come to its end.
    pub fn rest(&mut self, now: Instant) {
        self.not_before = now + self.pause;
        self.pause = Lookout::LONGEST_PAUSE.min(self.pause * 2);
    }

    pub fn refused(&mut self, now: Instant) {
        self.not_before = now + Lookout::AFTER_REFUSAL;
    }
}
