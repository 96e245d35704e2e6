//! Every sequence of calls, with a failure or a crash at every step, on a model of the two servers.
//!
//! The application writes wherever it can, between any two steps. The search goes on until it finds no new world.
use plan::handover::{Call, Stage, State, Step, recovery, steps};
use std::collections::HashSet;

const CALLS: [Call; 8] = [
    Call::Prepare,
    Call::Switchover,
    Call::Cutover,
    Call::SwitchBack,
    Call::Unfence,
    Call::Start,
    Call::Unsubscribe,
    Call::Finish,
];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
enum Fence {
    #[default]
    Absent,
    Up,
    Held,
    Raised,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
enum WayBack {
    #[default]
    Absent,
    SetUp,
    Running,
    Stopped,
}

/// What the caller's commit stores.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
struct Stored {
    state: State,
    is_proven: bool,
    is_handed_over: bool,
    is_stopped: bool,
    is_removed: bool,
    /// Tables are in doubt, so rows that only this side has will be found.
    is_doubted: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
struct World {
    stored: Stored,
    old: Fence,
    here: Fence,
    way_back: WayBack,
    /// Rows that only that server has; and changes that no stream carries.
    only_old: bool,
    only_here: bool,
    unstreamed_old: bool,
    unstreamed_here: bool,
    /// The old server's log has rows that came from here, ahead of the stream's position.
    has_echo: bool,
}

impl World {
    fn stage(&self) -> Stage {
        let has_way_back = self.way_back != WayBack::Absent;
        Stage { state: self.stored.state, has_way_back, is_proven: self.stored.is_proven }
    }

    fn is_old_open(&self) -> bool {
        matches!(self.old, Fence::Absent | Fence::Up)
    }

    fn is_handed_over(&self) -> bool {
        self.stored.is_handed_over && !matches!(self.stored.state, State::Returning | State::Reopening)
    }

    fn is_here_open(&self) -> bool {
        self.is_handed_over() && matches!(self.here, Fence::Absent | Fence::Up)
    }

    fn let_application_write(&mut self) {
        // The tables of a cutover share no fate: what is written on either side after `unfence` is noted.
        let is_whole = self.stored.state != State::CutOver;
        assert!(!(is_whole && self.is_old_open() && self.is_here_open()), "both take writes: {self:?}");
        assert!(self.stored.is_stopped || !self.has_echo, "the stream applies this side's rows again: {self:?}");
        assert!(self.stored.is_stopped || self.way_back != WayBack::Running, "rows go round: {self:?}");
        self.only_old |= self.is_old_open();
        self.only_here |= self.is_here_open();
        self.unstreamed_old |= self.old != Fence::Raised;
        self.unstreamed_here |= self.is_handed_over() && self.here != Fence::Raised;
        self.has_echo |= self.way_back == WayBack::Running && self.only_here;
    }

    fn take(&mut self, step: Step, call: Option<Call>, open: &mut Stored, wants_way_back: bool) {
        match step {
            Step::Record(state) => open.state = state,
            Step::Commit(state) => {
                if state == State::Returning {
                    self.stored.is_proven = call == Some(Call::SwitchBack);
                    assert!(!self.stored.is_proven || !self.only_here && !self.unstreamed_here, "rows are lost");
                } else {
                    assert!(self.way_back != WayBack::Running && !self.is_old_open(), "rows are passed over");
                    self.has_echo = false;
                }
                self.stored.state = state;
                *open = Stored { state, is_proven: self.stored.is_proven, ..*open };
            }
            Step::Prepare | Step::FenceTables => {
                self.old = if self.old == Fence::Absent { Fence::Up } else { self.old };
                if step == Step::Prepare && wants_way_back {
                    self.way_back = WayBack::SetUp;
                }
            }
            Step::HoldOld => self.old = Fence::Held,
            Step::DrainStream => self.only_old = false,
            Step::OpenHere => *open = Stored { is_handed_over: true, is_stopped: true, ..*open },
            Step::RaiseOld => self.old = Fence::Raised,
            Step::TakeLast => self.unstreamed_old = false,
            Step::StartWayBack | Step::ProveOld => {
                self.way_back = if self.way_back == WayBack::SetUp { WayBack::Running } else { self.way_back };
                self.here = if step == Step::ProveOld { Fence::Up } else { self.here };
            }
            Step::HoldHere => self.here = Fence::Held,
            Step::DrainWayBack => self.only_here &= self.way_back != WayBack::Running,
            Step::RaiseHere => self.here = Fence::Raised,
            Step::GiveLast => self.unstreamed_here = false,
            Step::StopWayBack if self.way_back != WayBack::Absent => self.way_back = WayBack::Stopped,
            Step::LowerOld if self.old != Fence::Absent => self.old = Fence::Up,
            Step::RemoveWayBack => self.way_back = WayBack::Absent,
            Step::RemoveOldFence => self.old = Fence::Absent,
            Step::TakeBack if open.is_handed_over => {
                let is_proven = open.is_proven && open.state == State::Reopening;
                *open = Stored { is_handed_over: false, is_doubted: !is_proven, ..*open }
            }
            Step::LiftHere => self.here = Fence::Absent,
            Step::Resume => open.is_stopped = false,
            _ => {}
        }
    }

    /// The caller's session ends before the step at `end`, if there is one. `None` for a call that is refused.
    fn after(mut self, call: Option<Call>, wants_way_back: bool, end: Option<usize>) -> Option<World> {
        let planned = call.map_or(Ok(recovery(self.stage())), |call| steps(self.stage(), call)).ok()?;
        let mut open = self.stored;
        let needs_stream = |step: &Step| matches!(step, Step::Prepare | Step::AwaitQuiet);
        if end.is_some_and(|end| end > planned.len()) || open.is_stopped && planned.iter().any(needs_stream) {
            return None;
        }
        for &step in &planned[..end.unwrap_or(planned.len())] {
            self.take(step, call, &mut open, wants_way_back);
            self.let_application_write();
        }
        if end.is_none() {
            let hands_over = open.is_handed_over && !self.stored.is_handed_over;
            assert!(!hands_over || !self.only_old && !self.unstreamed_old, "rows are lost: {self:?}");
            self.stored = Stored { is_removed: matches!(call, Some(Call::Unsubscribe | Call::Finish)), ..open };
        }
        for fence in [&mut self.old, &mut self.here].into_iter().filter(|fence| **fence == Fence::Held) {
            *fence = Fence::Up;
        }
        self.let_application_write();
        Some(self)
    }
}

fn all_worlds() -> HashSet<World> {
    let mut seen = HashSet::from([World::default()]);
    let mut unvisited = vec![World::default()];
    while let Some(world) = unvisited.pop() {
        for call in CALLS.map(Some).into_iter().chain([None]).filter(|_| !world.stored.is_removed) {
            for end in (0..20).map(Some).chain([None]) {
                let next =
                    [false, true].into_iter().filter_map(|wants_way_back| world.after(call, wants_way_back, end));
                unvisited.extend(next.filter(|next| seen.insert(*next)));
            }
        }
    }
    seen
}

#[test]
fn no_sequence_of_calls_and_crashes_opens_both_servers_or_loses_a_row() {
    let states: HashSet<State> = all_worlds().iter().map(|world| world.stored.state).collect();
    assert_eq!(states.len(), 7, "{states:?}");
}

#[test]
fn recovery_leaves_one_server_open_and_nothing_behind() {
    for world in all_worlds().into_iter().filter(|world| !world.stored.is_removed) {
        let world = world.after(None, false, None).unwrap();
        assert!(world.is_old_open() != world.is_here_open() || world.stored.state == State::CutOver, "{world:?}");
        assert!(world.is_here_open() || !world.only_here || world.stored.is_doubted, "{world:?}");
        if matches!(world.stored.state, State::Following | State::SwitchedBack) {
            assert_eq!((world.old, world.way_back), (Fence::Absent, WayBack::Absent));
        }
    }
}

#[test]
fn a_call_that_is_repeated_changes_nothing() {
    for world in all_worlds().into_iter().filter(|world| !world.stored.is_removed) {
        for call in CALLS.into_iter().filter(|call| !matches!(call, Call::Unsubscribe | Call::Finish)) {
            let settled = |world: World| world.after(Some(call), true, None)?.after(None, false, None);
            let Some(once) = settled(world) else { continue };
            assert_eq!(settled(once).unwrap_or(once), once, "{call:?}");
        }
    }
}

#[test]
fn only_finish_removes_a_way_back_that_is_in_use() {
    for world in all_worlds().into_iter().filter(|world| !world.stored.is_removed) {
        let is_in_use = world.stored.state == State::Switched && world.way_back != WayBack::Absent;
        assert!(!is_in_use || world.after(Some(Call::Unsubscribe), false, None).is_none());
        let finished = world.after(Some(Call::Finish), false, None).unwrap();
        assert_eq!(finished.way_back, WayBack::Absent);
        assert!(world.stored.state != State::Switched || finished.is_here_open() && !finished.is_old_open());
    }
}
