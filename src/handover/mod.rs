//! Hands a database over to this server, and back. `plan::handover` has the steps of each call, and this takes them.
//!
//! A call locks the move first. What it does on the publisher cannot be rolled back, so whatever it leaves when it fails is
//! put in line with the stored state: by the call itself if it can, and otherwise by the subscription's worker.
mod back;
mod closing;
mod cutover;
mod fence;
mod obstacles;
mod pause;
mod preparation;
mod returning;
mod sequences;
pub mod tending;

pub use back::name_for as way_back_name;
pub use obstacles::Accepted;

use crate::catalog::moves::{self, Move};
use crate::catalog::subscription::Subscription;
use crate::catalog::{control, progress};
use crate::error::{Error, Kind, Result};
use crate::pg::text::literal;
use crate::pg::{hooks, process, report, role, spi, xact};
use crate::publisher::Publisher;
use crate::row::Row;
use crate::{failpoint, settings, sqlstate};
use fence::Fence;
use obstacles::Obstacle;
use plan::handover::{Call, Refusal, Stage, State, Step, recovery, steps};
use preparation::Prepared;
use std::rc::Rc;
use std::time::{Duration, Instant};
use stream::Lsn;

/// For the steps that put things right after a failure.
const RECOVERY_TIME: Duration = Duration::from_secs(5);

#[derive(Clone, Default)]
pub struct Request {
    pub deadline: Option<Instant>,
    /// This database's conninfo, as the old server reaches it.
    pub way_back: Option<String>,
    pub accepted: Accepted,
    /// The publisher is not to be touched.
    pub is_local: bool,
}

pub struct Outcome {
    /// The publisher's position, past its last write.
    pub lsn: Lsn,
    /// The rows of `prepare_switchover`.
    pub obstacles: Vec<Row>,
}

/// One call, or one recovery.
struct Run {
    subscription: Rc<Subscription>,
    request: Request,
    /// `None` for a recovery.
    call: Option<Call>,
    moving: Move,
    old: Option<Fence>,
    here: Option<Fence>,
    prepared: Option<Prepared>,
    obstacles: Vec<Obstacle>,
    /// What the fence that is being raised has yet to alter.
    alterations: Vec<closing::Alteration>,
    /// Raising it has ended every other session.
    is_alone: bool,
    mender: Option<back::Mender>,
    /// The state that a failure leaves. `None` once that may be another than at the start.
    fallback: Option<Stage>,
}

fn stage_of(subscription: &Subscription, moving: &Move) -> Result<Stage> {
    let has_way_back = moving.has_way_back && back::has_slot(subscription)?;
    Ok(Stage { state: moving.state, has_way_back, is_proven: moving.is_proven })
}

pub fn has_way_back_in_use(subscription: &Subscription) -> Result<bool> {
    Ok(steps(stage_of(subscription, &Move::of(subscription)?)?, Call::Unsubscribe) == Err(Refusal::HasWayBack))
}

pub fn call(subscription: &Subscription, call: Call, request: Request) -> Result<Outcome> {
    let key = subscription.key();
    if !moves::lock(key.id, false)? {
        // The worker may be in the middle of a long round.
        if !Move::of(subscription)?.is_following() {
            control::suspend(key);
        }
        until(request.deadline, || moves::lock(key.id, true))
            .map_err(|error| error.hint("Another call is moving this subscription. Wait for it to end."))?;
    }
    let subscription = Rc::new(Subscription::named(&subscription.name)?);
    let moving = Move::of(&subscription)?;
    let stage = stage_of(&subscription, &moving)?;
    let planned = steps(stage, call).map_err(|refusal| refused(&subscription, refusal))?;
    if xact::keeps_one_snapshot() && planned.iter().any(|step| matches!(step, Step::Prepare | Step::Commit(_))) {
        return Err(Error::setup("a move takes snapshots of its own", "Call it in a READ COMMITTED transaction."));
    }
    let is_following = moving.is_following();
    let (name, slot) = (subscription.name.clone(), subscription.slot_name.clone());
    // Whatever is left if this transaction does not commit is for the worker to find.
    hooks::at_end(
        move || if is_following { _ = control::request_check(key) } else { control::restart(key, &name, &slot) },
    );

    let mut run = Run::new(&subscription, moving, request);
    run.call = Some(call);
    run.fallback = matches!(call, Call::Prepare | Call::Switchover | Call::Cutover | Call::SwitchBack).then_some(stage);
    let (now, later) =
        planned.split_at(planned.iter().position(|step| *step == Step::AtCommit).unwrap_or(planned.len()));
    match run.attempt(now) {
        Err(error) if call == Call::Prepare && matches!(error.kind, Kind::Setup | Kind::Publisher) => {
            run.obstacles.push(Obstacle::Firm(error))
        }
        attempted => attempted?,
    }
    let obstacles = run.obstacles.iter().filter_map(|obstacle| obstacle.row(&subscription)).collect();
    let outcome = Outcome { lsn: run.moving.lsn, obstacles };
    if !later.is_empty() {
        let later = later.to_vec();
        let definer = role::current();
        hooks::before_commit(move || {
            let attempt = || role::run_as(definer, || run.attempt(&later));
            xact::with_fresh_snapshot(|| crate::pg::writes::as_ours(|| settings::with_value_formats(attempt)))
        });
    }
    Ok(outcome)
}

/// For `receiver.commit_move`.
pub fn commit(moving: &Move, fenced_until: Option<Lsn>) -> Result {
    xact::make_commit_synchronous();
    fenced_until.map_or(Ok(()), |lsn| progress::set_fenced_until(moving.subscription, lsn))?;
    moving.store()
}

/// No wait for a lock here goes on past `deadline`.
fn until<T>(deadline: Option<Instant>, work: impl FnOnce() -> Result<T>) -> Result<T> {
    xact::subtransaction(|| {
        role::with_settings(&[("lock_timeout", &settings::timeout_until(deadline).to_string())], work)
    })
}

fn refused(subscription: &Subscription, refusal: Refusal) -> Error {
    let call = |function: &str| format!("receiver.{function}({})", literal(&subscription.name));
    let (state, hint) = match refusal {
        Refusal::IsPrepared => (
            "has been prepared for a switchover",
            format!("Call {}, or undo that with {}.", call("switchover"), call("unfence")),
        ),
        Refusal::IsCutOver => ("has been cut over", format!("To follow the publisher again, call {}.", call("start"))),
        Refusal::IsSwitched => (
            "has been switched over",
            format!(
                "To write to the publisher again, call {} if it has a way back, and otherwise {}.",
                call("switch_back"),
                call("unfence")
            ),
        ),
        Refusal::IsReturning => {
            ("is in the middle of going back", format!("To complete that, call {}.", call("unfence")))
        }
        Refusal::IsSwitchedBack => {
            ("has been switched back", format!("To follow the old server again, call {}.", call("start")))
        }
        Refusal::IsFinished => (
            "went back under an earlier release, so it would apply this side's own changes again",
            format!("Remove it with {}.", call("finish")),
        ),
        Refusal::NoWayBack => (
            "has no way back",
            format!("To give up what has been written here, and go on with the publisher, call {}.", call("unfence")),
        ),
        Refusal::HasWayBack => (
            "has a way back, which would be lost",
            format!(
                "To stay on this server for good, call {}. To go back, call {}.",
                call("finish"),
                call("switch_back")
            ),
        ),
    };
    Error::setup(format!("subscription \"{}\" {state}", subscription.name), hint)
}

/// What keeps a step from ending in time.
fn late(obstacle: impl Into<String>) -> Error {
    Error::new(Kind::Timeout, obstacle)
}

impl Run {
    fn new(subscription: &Rc<Subscription>, moving: Move, request: Request) -> Run {
        Run {
            subscription: Rc::clone(subscription),
            request,
            call: None,
            moving,
            old: None,
            here: None,
            prepared: None,
            obstacles: Vec::new(),
            alterations: Vec::new(),
            is_alone: false,
            mender: None,
            fallback: None,
        }
    }

    fn server(&self) -> Result<Publisher> {
        Ok(Publisher::of(&self.subscription)?.until(self.request.deadline))
    }

    fn old(&mut self) -> Result<&mut Fence> {
        let fence =
            self.old.take().map_or_else(|| Fence::claim(&self.server()?, &self.moving, self.request.deadline), Ok)?;
        Ok(self.old.insert(fence))
    }

    fn here(&mut self) -> Result<&mut Fence> {
        let claim = || Fence::claim(&Publisher::loopback()?, &self.moving, self.request.deadline);
        let mut fence = self.here.take().map_or_else(claim, Ok)?;
        fence.spared = [process::pid()].into_iter().chain(self.mender.as_ref().map(back::Mender::local_pid)).collect();
        Ok(self.here.insert(fence))
    }

    fn attempt(&mut self, steps: &[Step]) -> Result {
        let before = self.moving.clone();
        let Err(error) = until(self.request.deadline, || self.take_all(steps)) else { return Ok(()) };
        let has_begun = self.old.is_some();
        // A session may be in the middle of a query, and its end lets the writers go on.
        (self.old, self.here, self.mender) = (None, None, None);
        if let Some(stage) = self.fallback.filter(|stage| has_begun && stage.state != State::Returning) {
            let request = Request { deadline: Some(Instant::now() + RECOVERY_TIME), ..Request::default() };
            let mut run = Run::new(&self.subscription, before, request);
            run.moving.state = stage.state;
            if let Err(second) = until(run.request.deadline, || run.take_all(&recovery(stage))) {
                report::warning(&second.during("lifting the fence; the worker goes on trying"));
            }
        }
        Err(self.explained(error))
    }

    fn explained(&self, error: Error) -> Error {
        let name = literal(&self.subscription.name);
        let (function, unchanged) = match self.call {
            Some(Call::Prepare) => ("prepare_switchover", obstacles::UNCHANGED),
            Some(Call::Switchover) => ("switchover", obstacles::UNCHANGED),
            Some(Call::Cutover | Call::CutoverWithoutFence) => ("cutover", "Nothing has been changed."),
            Some(Call::SwitchBack) if self.fallback.is_some() => {
                ("switch_back", "This database goes on taking writes.")
            }
            Some(Call::SwitchBack | Call::Unfence)
                if matches!(self.moving.state, State::Returning | State::Reopening) =>
            {
                return error.hint(format!(
                    "This database may no longer take writes. The worker goes on opening the old one, and so does receiver.unfence({name})."
                ));
            }
            Some(Call::Unsubscribe | Call::Finish) => return error.hint(KEEP_SLOT),
            _ => return error,
        };
        if error.code != sqlstate::LOCK_NOT_AVAILABLE && error.kind != Kind::Timeout {
            return error;
        }
        Error::setup(
            format!("{function} timed out: {}", error.message),
            format!("{unchanged} Try again, with a longer timeout if need be."),
        )
    }

    fn take_all(&mut self, steps: &[Step]) -> Result {
        for &step in steps {
            self.take(step)?;
            report::debug(format_args!("a move has taken the step {step:?}"));
            failpoint::reach(&format!("after_{step:?}"))?;
        }
        Ok(())
    }

    fn take(&mut self, step: Step) -> Result {
        match step {
            Step::AtCommit => Ok(()),
            Step::Record(state) => {
                self.moving.state = state;
                self.moving.store()?;
                self.prepared.as_ref().map_or(Ok(()), |prepared| prepared.store(&self.moving))
            }
            Step::Commit(state) => self.commit(state),
            Step::Prepare => self.prepare(),
            Step::RequireReady => self.request.accepted.require_none(&self.obstacles),
            Step::AwaitQuiet => self.await_quiet(),
            Step::FenceTables => self.fence_tables(),
            Step::HoldOld => self.hold_old(),
            Step::DrainStream => self.drain_stream(),
            Step::OpenHere => self.open_here(),
            Step::RaiseOld => {
                let alterations = std::mem::take(&mut self.alterations);
                self.is_alone = self.old()?.raise(&alterations)?;
                Ok(())
            }
            Step::TakeLast => self.take_last(),
            Step::ReachOld => self.old().map(drop),
            Step::RequireRaised => self.require_raised(),
            Step::StartWayBack => self.start_way_back(),
            Step::ProveOld => self.prove_old(),
            Step::HoldHere => self.hold_here(),
            Step::DrainWayBack => self.drain_way_back(),
            Step::RaiseHere => self.raise_here(),
            Step::GiveLast => self.give_last(),
            Step::AwaitWayBack => self.await_way_back(),
            Step::StopWayBack => back::stop(&Rc::clone(&self.subscription), &mut self.old()?.connection),
            Step::LowerOld | Step::RemoveOldFence if self.request.is_local => Ok(()),
            Step::LowerOld => self.old()?.lower(),
            Step::RemoveOldFence => self.old()?.remove(),
            Step::RemoveWayBack if self.request.is_local => back::remove_here(&self.subscription),
            Step::RemoveWayBack => back::remove(&Rc::clone(&self.subscription), &mut self.old()?.connection),
            Step::TakeBack => self.take_back(),
            Step::LiftHere if !fence::is_here()? => Ok(()),
            Step::LiftHere => self.lift_here(),
            Step::Resume => self.subscription.set_started(true),
        }
    }

    fn lift_here(&mut self) -> Result {
        let here = self.here()?;
        here.lower().and_then(|()| here.remove())?;
        // This session may have begun behind the fence.
        let is_inherited = "SELECT source IN ('database', 'database user') FROM pg_settings WHERE name = 'default_transaction_read_only'";
        if spi::one(is_inherited, &[])?.flag() {
            role::pin_setting("default_transaction_read_only", "off");
        }
        Ok(())
    }

    fn require_raised(&mut self) -> Result {
        if self.request.way_back.is_some() && !self.moving.has_way_back {
            return Err(refused(&self.subscription, Refusal::IsSwitched));
        }
        if self.old()?.is_raised()? { Ok(()) } else { Err(lifted_by_hand(&self.subscription)) }
    }
}

pub const KEEP_SLOT: &str =
    "To remove the subscription all the same, use drop_slot => false, and drop the slot on the publisher yourself.";

fn lifted_by_hand(subscription: &Subscription) -> Error {
    Error::setup(
        "the publisher's fence has been lifted by hand, so it may have been written to",
        format!("To make this side its copy again, call receiver.unfence({}).", literal(&subscription.name)),
    )
}

/// Lets a call go on in a database that `switch_back` has made read-only by default.
pub fn pass_read_only_default() -> Result {
    if xact::is_read_only() && fence::is_here()? {
        xact::override_read_only_default();
    }
    Ok(())
}
