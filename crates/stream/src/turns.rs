//! When there are more clones than background workers, who gives up its worker, and who gets one.
//!
//! A clone needs a second process now and then. The invariant: the first that waits for one keeps its own, and no other
//! clone is started meanwhile, so each of them gets to its end.
use std::cmp::Reverse;
use std::time::Duration;

/// How long a worker keeps its place, if another is merely queued, and if another is needed now.
const TURN: Duration = Duration::from_secs(10);
const SHORT_TURN: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, Default)]
pub struct Contender {
    pub is_clone: bool,
    /// For how long its worker has run.
    pub running_for: Option<Duration>,
    /// For how long it has waited: for a helper if it is running, and else for its worker.
    pub waiting_for: Option<Duration>,
    /// A call is waiting for it.
    pub is_needed: bool,
    /// Ending its worker would lose work, as in a copy.
    pub is_at_work: bool,
}

impl Contender {
    /// The lower goes first.
    pub fn rank(&self) -> (bool, Reverse<Option<Duration>>) {
        (!self.is_needed, Reverse(self.waiting_for))
    }

    fn lacks_helper(&self) -> bool {
        self.running_for.is_some() && self.waiting_for.is_some()
    }
}

/// Whether a clone's worker may be started now.
pub fn is_open(all: &[Contender]) -> bool {
    !all.iter().any(Contender::lacks_helper)
}

/// The one whose worker should end.
pub fn who_yields(all: &[Contender]) -> Option<usize> {
    let waiting = || all.iter().enumerate().filter(|(_, one)| one.waiting_for.is_some());
    let (first, next) = waiting().min_by_key(|(_, one)| (!one.lacks_helper(), one.rank()))?;
    let turn = if next.lacks_helper() || next.is_needed { SHORT_TURN } else { TURN };
    let may_yield = |&(at, one): &(usize, &Contender)| {
        at != first
            && one.is_clone
            && !one.is_at_work
            && one.running_for >= Some(turn)
            && (!one.is_needed || one.lacks_helper())
    };
    all.iter()
        .enumerate()
        .filter(may_yield)
        .max_by_key(|(_, one)| (!one.lacks_helper(), !one.is_needed, one.running_for))
        .map(|(at, _)| at)
}
