use proptest::prelude::*;
use std::time::Duration;
use stream::audit::{FIRST_SLICE_ROWS, SLICE_TIME, next_slice_rows, rest_after};

const DAY: u64 = 86_400;

proptest! {
    #![proptest_config(crate::seeded(500))]

    #[test]
    fn the_audit_keeps_to_its_share_of_the_time(spent in 1..100_000u64, interval in prop_oneof![0..2u64, 0..30 * DAY]) {
        let spent = Duration::from_millis(spent);
        let share = spent.div_duration_f64(spent + rest_after(spent, Duration::from_secs(interval)));
        let most = if interval == 0 || interval >= DAY { 0.02 } else { 0.5 };
        prop_assert!((0.0199..most + 0.0001).contains(&share), "{share}");
    }

    #[test]
    fn slices_soon_take_their_time(nanos_a_row in 300..2_000_000u64) {
        let time_of = |rows: u64| Duration::from_nanos(rows * nanos_a_row);
        let rows = (0..5).fold(FIRST_SLICE_ROWS, |rows, _| next_slice_rows(rows, time_of(rows)));
        prop_assert!((0.9..1.1).contains(&time_of(rows).div_duration_f64(SLICE_TIME)));
    }
}
