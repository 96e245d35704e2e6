use proptest::prelude::*;
use std::time::Duration;
use stream::sharing::{Sharing, Work};

/// The time for a backlog that takes one worker `seconds`, if helpers need `ratio` times as long.
fn drain(seconds: u32, each: Duration, ratio: f64) -> f64 {
    let batch = Duration::from_millis(100);
    let transactions = (batch.as_nanos() / each.as_nanos()) as u64;
    let mut sharing = Sharing::default();
    let mut total = Duration::ZERO;
    for _ in 0..seconds * 10 {
        let is_shared = sharing.offers().is_some();
        let work =
            Work { time: if is_shared { batch.mul_f64(ratio) } else { batch }, transactions, changes: transactions };
        if is_shared {
            sharing.shared(work)
        } else {
            sharing.applied_alone(work)
        }
        total += work.time;
    }
    total.as_secs_f64()
}

proptest! {
    #![proptest_config(crate::seeded(200))]

    #[test]
    fn helpers_that_lose_cost_less_than_a_tenth(seconds in 1..120u32, micros in 2..300u64, ratio in 1.0..3.0) {
        prop_assert!(drain(seconds, Duration::from_micros(micros), ratio) < 1.1 * f64::from(seconds));
    }

    #[test]
    fn helpers_that_win_get_most_of_the_work(seconds in 60..120u32, micros in 2..3000u64, ratio in 0.2..0.8) {
        prop_assert!(drain(seconds, Duration::from_micros(micros), ratio) < (ratio + 0.08) * f64::from(seconds));
    }
}
