//! When a table's pages are asked for ahead.
use proptest::{collection::vec, prelude::*};
use stream::window::{Updates, Window};

proptest! {
    #![proptest_config(crate::seeded(500))]

    #[test]
    fn prefetching_follows_the_disk_one_window_behind(runs in vec((4..20_000usize, any::<bool>()), 1..8)) {
let mut window = Window::default();
let mut was_cold = true;
        for (mut left, is_cold) in runs {
            while left > 0 {
                let size = window.size(left).expect("no window leaves too few for another");
                prop_assert!((1..=left).contains(&size));
                prop_assert_eq!(window.prefetches(), was_cold);
                window.record(size, if is_cold { 8192 * size as u64 } else { 0 }, Updates::default());
                was_cold = is_cold;
                left -= size;
            }
        }
    }
}

#[test]
fn a_single_change_is_never_prefetched() {
    assert_eq!(Window::default().size(1), None);
}

#[test]
fn indexes_are_left_alone_while_updates_stay_on_their_pages() {
    let mut window = Window::default();
    for (with_entries, is_foreseen) in [(3, false), (90, true)] {
        window.record(100, 1 << 20, Updates { all: 100, with_entries });
        assert_eq!(window.foresees_updates(), is_foreseen);
    }
}
