//! Has ranges and the walsender take turns, as the real session does.
use super::coverage::saw;
use super::history::RECORD_SIZE;
use super::{World, publisher};
use std::collections::VecDeque;
use stream::ranges::{Limits, Range, Ranges};

/// Borders fall on records, just before them and within them.
const LIMITS: Limits = Limits {
    least_backlog: 2 * RECORD_SIZE,
    first: 190,
    usual: 6 * RECORD_SIZE,
    largest: 20 * RECORD_SIZE,
    result: 10 * RECORD_SIZE,
    farthest: 30 * RECORD_SIZE,
};

pub struct CatchUp {
    ranges: Ranges,
    decoders: usize,
    /// The messages of the first are the session's `incoming`.
    under_way: VecDeque<Range>,
    was_empty: bool,
}

impl World<'_> {
    pub(super) fn catch_up(&mut self, decoders: usize) {
        if self.session.catch_up.is_some() {
            return;
        }
        let from = self.session.sequencer.hand_over();
        assert!(self.slot <= from, "a copy of the slot would be ahead");
        // The rest of the log is written later.
        let flushed = self.history.end().min(stream::Lsn(from.0 + 3 * self.roll(8) as u64 * RECORD_SIZE));
        let ranges = Ranges::new(LIMITS, from, self.slot, flushed);
        self.session.incoming.clear();
        self.session.catch_up = Some(CatchUp { ranges, decoders, under_way: VecDeque::new(), was_empty: true });
    }

    /// Nothing is incoming: the first range has been read, if there is one.
    pub(super) fn next_range(&mut self) {
        let Some(catch_up) = &mut self.session.catch_up else { return };
        if catch_up.under_way.pop_front().is_some() {
            saw("range read");
            self.session
                .sequencer
                .keepalive(catch_up.ranges.finish(u64::from(!catch_up.was_empty), self.slot).unwrap());
        }
        if catch_up.ranges.needs_end() {
            catch_up.ranges.extend(self.history.end());
        }
        while catch_up.under_way.len() < catch_up.decoders
            && let Some(range) = catch_up.ranges.assign()
        {
            catch_up.under_way.push_back(range);
        }
        if let Some(&range) = catch_up.under_way.front() {
            if range.streams {
                saw("range that streams");
            }
            self.sent = self.sent.max(range.upto);
            self.session.incoming =
                publisher::range(self.history, Range { streams: range.streams && self.streams, ..range });
            catch_up.was_empty = self.session.incoming.is_empty();
        } else if catch_up.ranges.are_over() {
            self.leave_ranges("back to the walsender");
        }
    }

    pub(super) fn leave_ranges(&mut self, path: &'static str) {
        if self.session.catch_up.take().is_some() {
            saw(path);
            self.session.incoming = publisher::stream(self.history, self.session.sequencer.hand_over(), self.streams);
        }
    }
}
