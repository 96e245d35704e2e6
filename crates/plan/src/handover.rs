//! The states of a move, and the steps that each call takes from them.
//!
//! The two servers share no transaction, so the stored state alone says which of them should take writes. A server is
//! closed before the state that opens the other is stored. After a failure or a crash, [`recovery`] of the stored state
//! puts both servers in line with it. Every step can be taken again.
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    #[default]
    Following,
    /// As `Following`, with a fence there that lets every write pass.
    Prepared,
    /// The published tables are fenced there.
    CutOver,
    Switched,
    /// Neither server takes writes, and the old one is going to.
    Returning,
    /// As `Returning`, and the stream's position has been moved past what came back.
    Reopening,
    SwitchedBack,
    /// Version 0.2.0 has gone back, and kept no position to go on from.
    Finished,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Stage {
    pub state: State,
    pub has_way_back: bool,
    /// The return is that of `switch_back`, after which the two databases are known to be equal.
    pub is_proven: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Call {
    Prepare,
    Switchover,
    Cutover,
    CutoverWithoutFence,
    SwitchBack,
    Unfence,
    Start,
    Unsubscribe,
    Finish,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// The remaining steps are the last thing before the caller's commit.
    AtCommit,
    /// Stores a state with the caller's commit.
    Record(State),
    /// Stores a state at once, whatever becomes of the caller's transaction.
    Commit(State),

    /// Does the slow work, puts up the fence there, and sets up the way back.
    Prepare,
    RequireReady,
    /// Waits for the writers there to stop by themselves.
    AwaitQuiet,
    FenceTables,
    /// Has the writers there wait. They go on if the caller's session ends.
    HoldOld,
    DrainStream,
    /// Stops the stream, and lets the application write here, with the caller's commit.
    OpenHere,
    RaiseOld,
    /// Brings what a session there could change without meeting the hold.
    TakeLast,

    ReachOld,
    RequireRaised,
    StartWayBack,
    /// Brings the old server what the way back has not, and puts up the fence here.
    ProveOld,
    HoldHere,
    DrainWayBack,
    RaiseHere,
    GiveLast,
    /// Gives the way back a moment to deliver what it has.
    AwaitWayBack,
    StopWayBack,
    LowerOld,
    RemoveWayBack,
    RemoveOldFence,
    /// Makes this side a copy again, with the caller's commit.
    TakeBack,
    LiftHere,
    Resume,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    IsPrepared,
    IsCutOver,
    IsSwitched,
    IsReturning,
    IsSwitchedBack,
    IsFinished,
    NoWayBack,
    HasWayBack,
}

const CANCEL: [Step; 3] = [Step::LowerOld, Step::RemoveWayBack, Step::RemoveOldFence];

/// An empty list is a call that has nothing to do here. Removing the subscription is its caller's step.
pub fn steps(stage: Stage, call: Call) -> Result<Vec<Step>, Refusal> {
    use State::*;
    use Step::*;
    let pause = |state: State| [HoldOld, DrainStream, OpenHere, Record(state), AtCommit, RaiseOld, TakeLast];
    let returning = |is_proven: bool| recovery(Stage { state: Returning, is_proven, ..stage });
    Ok(match (stage.state, call) {
        (Following | Prepared, Call::Prepare) => vec![Prepare, Record(Prepared)],
        (Following | Prepared, Call::Switchover) => [&[Prepare, RequireReady], &pause(Switched)[..]].concat(),
        (Following, Call::Cutover) => [&[AwaitQuiet], &CANCEL[..], &[FenceTables], &pause(CutOver)].concat(),
        (Following, Call::CutoverWithoutFence) => vec![AwaitQuiet, OpenHere],
        (Prepared, Call::Cutover | Call::CutoverWithoutFence) => return Err(Refusal::IsPrepared),
        (Following | Prepared, Call::Start) => vec![TakeBack, Resume],
        (Following | Prepared, Call::Unfence | Call::Unsubscribe | Call::Finish) => {
            [&[Record(Following), AtCommit], &CANCEL[..]].concat()
        }
        (Following | Prepared | CutOver, Call::SwitchBack) => return Err(Refusal::NoWayBack),

        (CutOver, Call::Cutover | Call::CutoverWithoutFence) => vec![RequireRaised],
        (CutOver, Call::Unfence) => vec![TakeBack, Record(Following), AtCommit, LowerOld, RemoveOldFence],
        (CutOver, Call::Start) => vec![TakeBack, Resume, Record(Following), AtCommit, LowerOld, RemoveOldFence],
        (CutOver, Call::Unsubscribe | Call::Finish) => Vec::new(),
        (CutOver, Call::Prepare | Call::Switchover) => return Err(Refusal::IsCutOver),

        (Switched, Call::Switchover) => vec![RequireRaised],
        (Switched, Call::SwitchBack) if stage.has_way_back => {
            let closing = [RequireRaised, ProveOld, HoldHere, DrainWayBack, RaiseHere, GiveLast, Commit(Returning)];
            [&closing[..], &returning(true)].concat()
        }
        (Switched, Call::SwitchBack) => return Err(Refusal::NoWayBack),
        (Switched, Call::Unfence) => {
            [&[AtCommit, ReachOld, Commit(Returning), AwaitWayBack], &returning(false)[..]].concat()
        }
        (Switched | Finished, Call::Unsubscribe) if stage.has_way_back => return Err(Refusal::HasWayBack),
        (Switched, Call::Unsubscribe | Call::Finish) => vec![AtCommit, LiftHere, RemoveWayBack],
        (Switched, _) => return Err(Refusal::IsSwitched),

        (Returning | Reopening, Call::SwitchBack | Call::Unfence) => recovery(stage),
        (Returning | Reopening | Finished, Call::Finish) | (Finished, Call::Unsubscribe) => {
            vec![AtCommit, RemoveWayBack]
        }
        (Returning | Reopening, _) => return Err(Refusal::IsReturning),

        (SwitchedBack, Call::Start) => vec![Resume, Record(Following), AtCommit, LiftHere],
        (SwitchedBack, Call::SwitchBack | Call::Unfence | Call::Unsubscribe | Call::Finish) => Vec::new(),
        (SwitchedBack, _) => return Err(Refusal::IsSwitchedBack),

        (Finished, Call::Unfence) => Vec::new(),
        (Finished, _) => return Err(Refusal::IsFinished),
    })
}

/// For a call that has failed, and for the worker whenever no call is under way.
pub fn recovery(stage: Stage) -> Vec<Step> {
    use Step::*;
    let end = if stage.is_proven { State::SwitchedBack } else { State::Following };
    let reopening = [&CANCEL[..], &[TakeBack, Record(end)]].concat();
    match stage.state {
        State::Following => CANCEL.to_vec(),
        State::Prepared if stage.has_way_back => vec![LowerOld],
        State::Prepared => vec![LowerOld, RemoveWayBack],
        State::Switched => vec![LiftHere, StartWayBack],
        State::Returning => [&[StopWayBack, Commit(State::Reopening)], &reopening[..]].concat(),
        State::Reopening => reopening,
        State::CutOver | State::SwitchedBack | State::Finished => Vec::new(),
    }
}
