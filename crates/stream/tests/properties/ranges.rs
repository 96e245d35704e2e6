use proptest::{collection::vec, prelude::*};
use stream::Lsn;
use stream::ranges::{Limits, Ranges};

const MB: u64 = 1 << 20;

proptest! {
    #![proptest_config(crate::seeded(300))]

    #[test]
    fn ranges_leave_no_gap_stay_within_their_limits_and_end(
        backlog in 4 * MB..3000 * MB,
        decoders in 1..5usize,
        turns in vec((any::<bool>(), 0..3000 * MB, 0..40 * MB), 0..30),
    ) {
        let limits = Limits::default();
        let start = Lsn(4000 * MB + 8);
        let mut flushed = Lsn(start.0 + backlog);
        let mut ranges = Ranges::new(limits, start, start, flushed);
        let mut under_way = std::collections::VecDeque::new();
        let mut reached = start;
        let mut turns = turns.into_iter();
        let mut distance = 0;
        let (mut has_streamed, mut is_within_large) = (false, false);
        for count in 0.. {
            prop_assert!(count < 1000, "no end");
            while under_way.len() < decoders && let Some(range) = ranges.assign() {
                prop_assert!(range.from < range.upto && range.upto <= flushed && range.upto.since(range.from) <= limits.largest);
                prop_assert!(distance <= limits.farthest);
                prop_assert!(!std::mem::replace(&mut has_streamed, range.streams));
                under_way.push_back(range);
            }
            let (was_empty, next_distance, written) = turns.next().unwrap_or_default();
            if let Some(range) = under_way.pop_front() {
                distance = next_distance;
                is_within_large = was_empty;
                prop_assert_eq!(range.from, reached);
                reached = ranges.finish(u64::from(!was_empty), Lsn(range.from.0 - distance)).unwrap();
                prop_assert_eq!(range.upto, reached);
            }
            flushed.0 += written;
            if ranges.needs_end() {
                ranges.extend(flushed);
            }
            if ranges.are_over() {
                break;
            }
        }
        prop_assert!(distance > limits.farthest || has_streamed || is_within_large || flushed.since(reached) <= limits.least_backlog.max(distance / 4));
    }
}

#[test]
fn a_record_that_is_flushed_in_part_is_left_to_the_walsender() {
    let mut ranges = Ranges::new(Limits::default(), Lsn(MB), Lsn(MB), Lsn(2 * MB));
    assert!(ranges.assign().unwrap().upto < Lsn(2 * MB - 32_000));
}

#[test]
fn ranges_shrink_where_little_log_decodes_to_much() {
    let mut ranges = Ranges::new(Limits::default(), Lsn(MB), Lsn(MB), Lsn(900 * MB + 8));
    for _ in 0..10 {
        let range = ranges.assign().unwrap();
        let bytes = 40 * range.upto.since(range.from);
        assert!(bytes <= Limits::default().result);
        ranges.finish(bytes, range.from);
    }
}

#[test]
fn a_large_transaction_is_streamed_by_one_last_range_or_else_by_the_walsender() {
    for (backlog, fits) in [(500 * MB, true), (600 * MB, false)] {
        let end = Lsn(MB + backlog + 8);
        let mut ranges = Ranges::new(Limits::default(), Lsn(MB), Lsn(MB), end);
        assert!(!ranges.assign().unwrap().streams);
        ranges.finish(0, Lsn(MB));
        assert_eq!(ranges.assign().map(|range| (range.upto, range.streams)), fits.then_some((end, true)));
        assert_eq!(ranges.are_over(), !fits);
    }
}
