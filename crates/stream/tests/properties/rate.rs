use proptest::{collection::vec, prelude::*};
use stream::Lsn;
use stream::rate::{Rate, Reading};

const BACKLOG: u64 = 1 << 40;

/// Each is for a microsecond.
fn steady(at: u64, changes: u64, applied: u64, written: u64) -> Reading {
    Reading { at: at as i64, changes: at * changes, applied: Lsn(at * applied), end: Lsn(BACKLOG + at * written) }
}

proptest! {
    #![proptest_config(crate::seeded(500))]

    #[test]
    fn a_steady_stream_is_foretold(changes in 0..5u64, applied in 0..90u64, written in 0..90u64, steps in vec(1..9_000_000u64, 1..30)) {
        let mut rate = Rate::default();
        let mut at = 0;
        for step in steps {
            rate.note(steady(at, changes, applied, written));
            at += step;
        }
        let now = steady(at + 200_000, changes, applied, written);
        prop_assert!((rate.changes_per_second(now) - changes as f64 * 1e6).abs() < 1.0);
        let left = rate.time_to_catch_up(now).map(|left| left.as_secs_f64() * 1e6);
        prop_assert_eq!(left.is_some(), applied > written);
        if let Some(left) = left {
            prop_assert!((left * (applied - written) as f64 / (now.end.0 - now.applied.0) as f64 - 1.0).abs() < 0.001);
        }
    }

    #[test]
    fn a_stream_that_has_stalled_has_no_rate_and_no_end(seconds in 1..100u64) {
        let mut rate = Rate::default();
        (0..seconds).for_each(|second| rate.note(steady(second * 1_000_000, 3, 9, 0)));
        let stalled = |second: u64| Reading { at: (second * 1_000_000) as i64, ..steady(seconds * 1_000_000, 3, 9, 0) };
        (seconds..seconds + 14).for_each(|second| rate.note(stalled(second)));
        prop_assert_eq!(rate.changes_per_second(stalled(seconds + 14)), 0.0);
        prop_assert_eq!(rate.time_to_catch_up(stalled(seconds + 14)), None);
    }
}
