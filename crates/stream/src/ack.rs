//! What may be acknowledged, and when.
//!
//! A source position is acknowledged as flushed only once a local commit that stores it is on disk, here and on
//! the standbys that may take over. That holds for idle positions too. It makes any slot that is ahead of the stored position a certain sign of a gap.
use crate::Lsn;
use crate::frame::Feedback;
use std::collections::VecDeque;
use std::time::{Duration, Instant};

/// No more than a bare commit record: what storing a position adds to the log of a publisher that is, or follows,
/// this server. Answering that promptly would never end.
const ECHO: u64 = 96;
const STORE_ECHO_AFTER: Duration = Duration::from_secs(10);
const STORE_IDLE_AFTER: Duration = Duration::from_secs(1);
const REPORT_EVERY: Duration = Duration::from_millis(20);
/// A standby may be away for days. Past this many commits, every other one is forgotten.
const MOST_UNFLUSHED: usize = 4096;

pub struct Acks {
    feedback: Feedback,
    stored: Lsn,
    stored_at: Instant,
    /// Local commit ends not yet on disk, each with the source position that it stores.
    unflushed: VecDeque<(Lsn, Lsn)>,
    reported: Feedback,
    reported_at: Instant,
}

impl Acks {
    /// `start` is on disk already.
    pub fn new(start: Lsn, now: Instant) -> Acks {
        Acks {
            feedback: Feedback { received: start, flushed: start, applied: start, reply: false },
            stored: start,
            stored_at: now,
            unflushed: VecDeque::new(),
            reported: Feedback::default(),
            reported_at: now,
        }
    }

    /// For a start that a standby may lack: the slot is at `confirmed`, and the commit that ends at `local` stores the start.
    pub fn start_from_slot(&mut self, confirmed: Lsn, local: Lsn) {
        self.feedback.flushed = confirmed.min(self.stored);
        self.unflushed.push_front((local, self.stored));
    }

    pub fn positions(&self) -> Feedback {
        self.feedback
    }

    pub fn received(&mut self, source: Lsn) {
        self.feedback.received = self.feedback.received.max(source);
    }

    /// Everything before `source` is applied, or needs no applying.
    pub fn passed(&mut self, source: Lsn) {
        self.received(source);
        self.feedback.applied = self.feedback.applied.max(source);
    }

    /// The local commit that ends at `local` stores `source`.
    pub fn committed(&mut self, source: Lsn, local: Lsn, now: Instant) {
        self.passed(source);
        if source > self.stored {
            self.stored = source;
            self.stored_at = now;
            if self.unflushed.len() >= MOST_UNFLUSHED {
                self.unflushed = self.unflushed.iter().copied().step_by(2).collect();
            }
            self.unflushed.push_back((local, source));
        }
    }

    /// The local log is on disk up to `local`.
    pub fn flushed(&mut self, local: Lsn) {
        while let Some((_, source)) = self.unflushed.pop_front_if(|(end, _)| *end <= local) {
            self.feedback.flushed = source;
        }
    }

    /// The end of the latest local commit that is not known to be on disk.
    pub fn last_commit(&self) -> Lsn {
        self.unflushed.back().map_or(Lsn::NONE, |(end, _)| *end)
    }

    pub fn awaits_flush(&self) -> bool {
        !self.unflushed.is_empty()
    }

    /// An applied position that no commit stores yet, if it is time to store it.
    pub fn idle_position(&self, now: Instant, urgency: Urgency) -> Option<Lsn> {
        let ahead = self.feedback.applied.0 - self.stored.0;
        let patience = match urgency {
            Urgency::Asked => Duration::ZERO,
            _ if ahead <= ECHO => STORE_ECHO_AFTER,
            Urgency::Synchronous => Duration::ZERO,
            Urgency::None => STORE_IDLE_AFTER,
        };
        (ahead > 0 && now - self.stored_at >= patience).then_some(self.feedback.applied)
    }

    /// The status update to send now, if one is due.
    pub fn report(&mut self, now: Instant, urgency: Urgency) -> Option<Feedback> {
        let news = self.feedback != self.reported;
        let due = match urgency {
            Urgency::Asked => true,
            Urgency::Synchronous => news,
            Urgency::None => news && now - self.reported_at >= REPORT_EVERY,
        };
        due.then(|| {
            self.reported = self.feedback;
            self.reported_at = now;
            self.feedback
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Urgency {
    None,
    /// Commits on the publisher may be waiting for us.
    Synchronous,
    /// The publisher asked for a reply, as it does before it shuts down.
    Asked,
}
