//! Every pair of events in every phase, from two processes that have both read the table before either acts.
use stream::life::{Event, Event::*, Life, Phase};

const EVENTS: [Event; 10] =
    [Planned, CopySkipped, RowsCopied, Indexed, StashReplayed, CaughtUp, Rewritten, CopyWanted, Left, Returned];

/// The first event, the life after it, the second event, and the life after that if it is accepted.
fn races() -> impl Iterator<Item = (Event, Life, Event, Option<Life>)> {
    let starts = Phase::ALL.into_iter().map(|phase| Life { phase, generation: 3 });
    let firsts = starts
        .flat_map(|seen| EVENTS.into_iter().filter_map(move |first| Some((seen, first, seen.after(first, seen)?))));
    firsts.flat_map(|(seen, first, now)| EVENTS.map(|second| (first, now, second, now.after(second, seen))))
}

#[test]
fn nothing_that_was_under_way_can_undo_a_wanted_copy_or_a_departure() {
    for (first, _, second, end) in races().filter(|(first, ..)| matches!(first, CopyWanted | Left)) {
        assert_eq!(
            end.map(|life| life.phase),
            (second == CopyWanted).then_some(Phase::Waiting),
            "{first:?}, {second:?}"
        );
    }
}

#[test]
fn a_wanted_copy_is_always_accepted_and_voids_what_came_before() {
    for (first, now, _, end) in races().filter(|(_, _, second, _)| *second == CopyWanted) {
        assert!(end.is_some_and(|life| life.phase == Phase::Waiting && life.generation > now.generation), "{first:?}");
    }
}

#[test]
fn a_step_that_writes_rows_or_indexes_counts_once() {
    let once = [CopySkipped, RowsCopied, Indexed, StashReplayed, CaughtUp, Returned];
    for (first, _, second, end) in races().filter(|(first, _, second, _)| first == second && once.contains(first)) {
        assert_eq!(end, None, "{first:?}, {second:?}");
    }
}

#[test]
fn rows_are_never_rewritten_beside_a_copy() {
    for (first, now, _, end) in races().filter(|(_, _, second, _)| *second == Rewritten) {
        assert!(end.is_none() || now.phase.is_live() || now.phase == Phase::Unpublished, "{first:?}");
    }
}

#[test]
fn a_waiting_table_goes_live_only_by_way_of_its_indexes_and_its_stash() {
    let start = Life { phase: Phase::Waiting, generation: 0 };
    for missing in [None, Some(Indexed), Some(StashReplayed)] {
        let mut reached = vec![start];
        for _ in Phase::ALL {
            let events = EVENTS.into_iter().filter(|event| Some(*event) != missing);
            let next: Vec<Life> =
                events.flat_map(|event| reached.iter().filter_map(move |life| life.after(event, *life))).collect();
            for life in next {
                if life.generation == 0 && !reached.contains(&life) {
                    reached.push(life);
                }
            }
        }
        assert_eq!(reached.iter().any(|life| life.phase == Phase::Ready), missing.is_none(), "{missing:?}");
    }
}
