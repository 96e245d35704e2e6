use proptest::prelude::*;
use stream::throttle::Debt;

proptest! {
    #![proptest_config(crate::seeded(200))]

    #[test]
    fn readers_that_rest_keep_to_the_rate_and_reach_it(rate in 100_000..100_000_000u64, readers in 1..5usize, late in 0..2000i64) {
        let mut debt = Debt::default();
        let mut ready_at = vec![0; readers];
        let mut read = 0;
        while let Some(next) = ready_at.iter_mut().min().filter(|at| **at < 20_000_000) {
            let now = *next;
            let rest = debt.add(0, rate, now);
            let bytes = if rest == 0 { 64 << 10 } else { 0 };
            read += bytes;
            let rest = debt.add(bytes, rate, now) as i64;
            *next += 100 + if rest > 0 { rest + late } else { 0 };
        }
        let ratio = read as f64 / 20.0 / rate as f64;
        prop_assert!((0.95..1.05).contains(&ratio), "{ratio}");
    }
}

#[test]
fn lifting_the_limit_forgives_what_is_owed() {
    let mut debt = Debt::default();
    assert!(debt.add(1 << 20, 1000, 0) > 1_000_000_000);
    assert_eq!(debt.add(0, 0, 1), 0);
    assert_eq!(debt.add(0, 1000, 2), 0);
}
