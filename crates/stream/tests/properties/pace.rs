use proptest::{collection::vec, prelude::*};
use std::time::{Duration, Instant};
use stream::pace::{BURST, LONGEST_NAP, Pace};

const MS: Duration = Duration::from_millis(1);

proptest! {
    #![proptest_config(crate::seeded(500))]

    #[test]
    fn waiting_stays_within_every_limit_and_ends_with_the_backlog(
        longest in 1..50_000u64,
        events in vec((0..8, 0..100_000u64, 0..2 * BURST), 0..80),
    ) {
let longest = Duration::from_micros(longest);
let mut now = Instant::now();
let mut pace = Pace::new(longest, now);
let mut applied = now;
        for (event, micros, bytes) in events {
            now += Duration::from_micros(micros);
            match event {
                0 => pace.caught_up(),
                1 => pace.fell_behind(now),
                2 => {
                    pace.applies(now);
                    applied = now;
                }
                _ => pace.has_read(bytes, now),
            }
            prop_assert!(pace.nap(now) <= longest && (pace.in_backlog() || pace.nap(now).is_zero()));
            if pace.gathers(bytes, BURST, 250 * MS, now) {
                prop_assert!(pace.in_backlog() && bytes < BURST && now - applied < 250 * MS);
            }
        }
    }
}

#[test]
fn naps_and_batches_start_short_and_grow_with_the_backlog() {
    let began = Instant::now();
    let mut pace = Pace::new(LONGEST_NAP, began);
    let mut now = began;
    let mut naps = Vec::new();
    pace.fell_behind(now);
    for _ in 0..7 {
        pace.has_read(1000, now);
        naps.push(pace.nap(now).as_millis());
        now += pace.nap(now);
    }
    assert_eq!(naps, [2, 4, 8, 16, 32, 40, 40]);
    let gathers_at = |pace: &mut Pace, age: Duration| {
        pace.applies(began + age);
        pace.gathers(1000, BURST, 250 * MS, began + age + 100 * MS)
    };
    assert!(!gathers_at(&mut pace, 150 * MS));
    assert!(gathers_at(&mut pace, 2000 * MS));
}
