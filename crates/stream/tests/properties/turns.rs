use proptest::{collection::vec, prelude::*};
use std::time::Duration;
use stream::turns::{self, Contender};

const TICK: Duration = Duration::from_millis(500);

/// The ticks that its first copy has left, and then its helper.
#[derive(Clone, Copy, Debug)]
struct Moving {
    copy: u32,
    helper: u32,
    has_helper: bool,
    is_awaited: bool,
    contender: Contender,
}

proptest! {
    #![proptest_config(crate::seeded(200))]

    #[test]
    fn every_clone_gets_to_its_end_with_two_workers_or_more(slots in 2..7usize, work in vec((0..9u32, 1..9u32, any::<bool>()), 1..25)) {
        let contender = Contender { is_clone: true, waiting_for: Some(Duration::ZERO), ..Contender::default() };
        let mut clones: Vec<Moving> =
            work.iter().map(|&(copy, helper, is_awaited)| Moving { copy, helper, has_helper: false, is_awaited, contender }).collect();
        for tick in 0.. {
            prop_assert!(tick < 200 * clones.len(), "{clones:?}");
            let used = clones.iter().map(|one| usize::from(one.contender.running_for.is_some()) + usize::from(one.has_helper)).sum::<usize>();
            let mut free = slots - used;
            for one in &mut clones {
                let contender = &mut one.contender;
                [&mut contender.running_for, &mut contender.waiting_for].into_iter().flatten().for_each(|time| *time += TICK);
                if contender.running_for.is_some() && one.copy > 0 {
                    one.copy -= 1;
                } else if one.has_helper {
                    one.helper -= 1;
                    one.has_helper = one.helper > 0;
                } else if contender.running_for.is_some() && one.helper > 0 {
                    one.has_helper = free > 0;
                    free -= usize::from(one.has_helper);
                    contender.waiting_for = if one.has_helper { None } else { contender.waiting_for.or(Some(Duration::ZERO)) };
                }
                contender.is_at_work = one.copy > 0 || one.has_helper;
                contender.is_needed = one.is_awaited && one.helper > 0;
            }
            if clones.iter().all(|one| one.helper == 0) {
                break;
            }
            let all: Vec<Contender> = clones.iter().map(|one| one.contender).collect();
            let queued = clones.iter_mut().filter(|one| one.contender.running_for.is_none());
            match queued.min_by_key(|one| one.contender.rank()).filter(|_| free > 0 && turns::is_open(&all)) {
                Some(next) => (next.contender.running_for, next.contender.waiting_for) = (Some(Duration::ZERO), None),
                None if free > 0 => {}
                None => {
                    if let Some(at) = turns::who_yields(&all) {
                        prop_assert!(!all[at].is_at_work);
                        (clones[at].contender.running_for, clones[at].contender.waiting_for) = (None, Some(Duration::ZERO));
                    }
                }
            }
        }
    }
}
