use proptest::{collection::vec, prelude::*};
use std::time::{Duration, Instant};
use stream::Lsn;
use stream::ack::{Acks, Urgency};

proptest! {
    #![proptest_config(crate::seeded(1000))]

    #[test]
    fn acknowledgements_never_go_back_and_never_pass_the_disk(events in vec((0..3, 0..300u64), 0..60)) {
        let now = Instant::now();
        let mut acks = Acks::new(Lsn(10), now);
let mut commits = vec![(0, 10)];
let mut local = 0;
let mut disk = 0;
let mut last = acks.positions();
        for (event, amount) in events {
            let source = (last.applied.0 + amount).saturating_sub(50);
            match event {
                0 => acks.passed(Lsn(source)),
                1 => {
                    local += 100;
                    commits.push((local, source));
                    acks.committed(Lsn(source), Lsn(local), now);
                }
                _ => {
                    disk = local.min(disk + amount);
                    acks.flushed(Lsn(disk));
                }
            }
            let sent = acks.report(now, Urgency::Asked).unwrap();
            let durable = commits.iter().filter(|(end, _)| *end <= disk).map(|(_, source)| *source).max();
            prop_assert_eq!(Some(sent.flushed.0), durable);
            prop_assert!(sent.flushed >= last.flushed && sent.applied >= last.applied && sent.received >= sent.applied);
            last = sent;
        }
    }
}

#[test]
fn a_standby_that_is_long_away_holds_back_even_the_start_and_then_lets_all_go() {
    let now = Instant::now();
    let mut acks = Acks::new(Lsn(1000), now);
    acks.start_from_slot(Lsn(500), Lsn(10));
    (1..=100_000).for_each(|n| acks.committed(Lsn(1000 + n), Lsn(10 + n), now));
    for (standby, least, most) in
        [(9, 500, 500), (10, 1000, 1000), (99_000, 90_000, 99_990), (100_010, 101_000, 101_000)]
    {
        acks.flushed(Lsn(standby));
        assert!((least..=most).contains(&acks.positions().flushed.0), "{standby}: {:?}", acks.positions());
    }
}

#[test]
fn an_idle_position_is_stored_seldom_unless_someone_waits() {
    let now = Instant::now();
    let mut acks = Acks::new(Lsn(1000), now);
    assert_eq!(acks.idle_position(now, Urgency::Asked), None);
    acks.passed(Lsn(1072));
    assert_eq!(acks.idle_position(now + Duration::from_secs(2), Urgency::Synchronous), None);
    assert_eq!(acks.idle_position(now, Urgency::Asked), Some(Lsn(1072)));
    acks.passed(Lsn(5000));
    assert_eq!(acks.idle_position(now, Urgency::None), None);
    assert_eq!(acks.idle_position(now, Urgency::Synchronous), Some(Lsn(5000)));
    assert_eq!(acks.idle_position(now + Duration::from_secs(2), Urgency::None), Some(Lsn(5000)));
}
