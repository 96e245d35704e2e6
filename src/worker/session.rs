//! A session's receive loop: read, apply, acknowledge, wait. It reads from a walsender, or a long backlog by ranges.
use super::catchup::{self, CatchUp, Prepared, Preparing};
use super::standbys::Standbys;
use super::start;
use super::upkeep::{Copier, Upkeep};
use super::walsender::Walsender;
use crate::apply::Applier;
use crate::apply::pipeline::Pipeline;
use crate::catalog::registry::State;
use crate::catalog::subscription::Subscription;
use crate::catalog::{history, progress};
use crate::error::{Error, Kind, Result};
use crate::pg::libpq::Connection;
use crate::pg::{process, report, xact};
use crate::publisher::replication::Wire;
use crate::{failpoint, settings};
use std::convert::Infallible;
use std::rc::Rc;
use std::time::{Duration, Instant};
use stream::Lsn;
use stream::ack::Urgency;
use stream::frame::Feedback;
use stream::ranges::Lookout;

/// After so long with no change and nothing to see to, a nap is so many times `idle_time`.
const QUIET_AFTER: Duration = Duration::from_secs(5);
const QUIET_NAPS: u32 = 50;
/// Decoders hold snapshots, so they do not wait longer than this for a hold.
const LONGEST_PAUSE_OF_RANGES: Duration = Duration::from_secs(10);
const PREPARING_NAP: Duration = Duration::from_millis(2);
/// Between looks at a standby that the publisher's commits are waiting for.
const STANDBY_NAP: Duration = Duration::from_millis(1);

/// What a worker keeps from one session to the next.
#[derive(Default)]
pub struct Memory {
    pub wire: Wire,
    /// The error of this server's that the last session ended with.
    pub failure: Option<Error>,
    copier: Copier,
    /// The last session had begun to stream when it ended.
    was_streaming: bool,
    lookout: Option<Lookout>,
    /// Why ranges were last refused.
    refusal: String,
}

enum Source {
    Walsender(Box<Walsender>),
    Ranges(Box<CatchUp>),
}

struct Session<'a> {
    /// Dropped first: whatever ends the session, the publisher hears of it at once. `None` while one hands over.
    source: Option<Source>,
    preparing: Option<Preparing>,
    subscription: Rc<Subscription>,
    pipeline: Pipeline,
    standbys: Standbys,
    wire: Wire,
    urgency: Urgency,
    paused_since: Option<Instant>,
    lookout: &'a mut Lookout,
    refusal: &'a mut String,
}

pub fn run(subscription: &Rc<Subscription>, memory: &mut Memory) -> Result<Infallible> {
    let key = subscription.key();
    process::show_activity("connecting", true);
    xact::transaction(|| history::open_session(key.id, key.with(|entry| entry.status.applied_lsn)))?;
    let failed_in_stream = std::mem::take(&mut memory.was_streaming);
    let wire = memory.wire;
    let lookout = memory.lookout.get_or_insert_with(|| Lookout::new(Instant::now()));
    // A stream that stops at its first transaction should not have ranges decoded at each attempt.
    let may_use_ranges = lookout.may_ask(Instant::now()) && memory.failure.is_none();
    let started = start::start(subscription, wire, may_use_ranges)?;
    let position = progress::to_start_from(started.position).unwrap_or_default();
    let stored_by = xact::last_commit();
    xact::transaction(|| history::set_session_start(key.id, position))?;
    let mut applier = Applier::new(Rc::clone(subscription), started.publisher)?;
    applier.trust_reviews_until(started.reviewed_until);
    if subscription.stream().announces_tables && wire.binary {
        applier.expect_binary(started.walsender.server_major());
    }
    let now = Instant::now();
    let mut pipeline = Pipeline::new(applier, position);
    let mut standbys = Standbys::new(key);
    pipeline.sequencer.acks.start_from_slot(started.confirmed, stored_by);
    pipeline.sequencer.acks.flushed(standbys.flushed(stored_by)?);
    key.with(|entry| {
        entry.worker.is_connected = true;
        entry.status.rate = Default::default();
        entry.status.step = None;
    });
    let mut session = Session {
        source: None,
        preparing: None,
        subscription: Rc::clone(subscription),
        pipeline,
        standbys,
        wire,
        urgency: Urgency::None,
        paused_since: None,
        lookout,
        refusal: &mut memory.refusal,
    };
    match started.ranges.inspect_err(|error| session.refused(error)) {
        Ok(Some(prepared)) => session.read_ranges(started.walsender, prepared),
        _ => session.stream_from(started.walsender)?,
    }
    let mut upkeep =
        Upkeep::start(&mut memory.copier, &mut session.pipeline.applier, position, memory.failure.as_ref())?;
    process::show_activity("streaming", true);
    memory.was_streaming = true;
    // A stream that failed stays `failed` until it has got past the cause, rather than flicker at every attempt.
    let mut failure =
        key.with(|entry| (entry.status.state == State::Failed && failed_in_stream).then_some(entry.status.failure));
    let mut has_unreported_work = false;
    let mut busy_at = now;
    loop {
        failure.take_if(|failure| match failure.lsn {
            Some(lsn) => session.pipeline.sequencer.position() > lsn,
            None => now.elapsed() >= Duration::from_secs(1),
        });
        let has_read = match session.read() {
            // What has been streamed so far would be applied in vain.
            Err(error) if error.kind == Kind::NeedsCommitted => return session.pipeline.drain(true).and(Err(error)),
            // What arrived whole before a bad message, or before the end, is still applied.
            Err(error) if error.kind != Kind::Local => return session.drain().and(Err(error)),
            read => read?,
        };
        session.show(failure.is_none());
        if let (Some(Source::Walsender(walsender)), true) = (&mut session.source, has_read)
            && walsender.gathers(&session.pipeline.sequencer)
        {
            continue;
        }
        session.drain()?;
        if session.pipeline.sequencer.is_at_rest() {
            process::reload_settings();
            upkeep.run(&mut session.pipeline.applier, session.pipeline.sequencer.position())?;
            process::report_statistics(!has_read && has_unreported_work);
            has_unreported_work = has_read;
        }
        session.acknowledge()?;
        session.choose_source()?;
        session.show(failure.is_none());
        let next_step_in = if session.pipeline.sequencer.is_at_rest() { upkeep.check.next_step_in() } else { None };
        let sequencer = &session.pipeline.sequencer;
        if has_read || failure.is_some() || !sequencer.is_at_rest() || upkeep.has_work() {
            busy_at = Instant::now();
        }
        let is_quiet = busy_at.elapsed() >= QUIET_AFTER && !sequencer.acks.awaits_flush();
        let is_awaited = settings::sync_mode() && sequencer.acks.awaits_flush() && !session.standbys.is_slow();
        let nap = match is_awaited && session.standbys.exist() {
            true => STANDBY_NAP,
            false => settings::idle_time() * if is_quiet { QUIET_NAPS } else { 1 },
        };
        let next_steps = [next_step_in, session.pipeline.questions.next_step_in()];
        session.wait(has_read, next_steps.into_iter().flatten().fold(nap, Duration::min))?;
    }
}

impl Session<'_> {
    /// True if there was any data.
    fn read(&mut self) -> Result<bool> {
        let sequencer = &mut self.pipeline.sequencer;
        let taken = match &mut self.source {
            Some(Source::Walsender(walsender)) => {
                let taken = walsender.read(sequencer)?;
                if std::mem::take(&mut walsender.has_asked) {
                    self.urgency = Urgency::Asked;
                }
                taken
            }
            Some(Source::Ranges(catch_up)) => match catch_up.read(sequencer) {
                Ok(taken) => taken,
                Err(error) if matches!(error.kind, Kind::Local | Kind::NeedsCommitted) => return Err(error),
                Err(error) => {
                    self.refused(&error);
                    return self.leave_ranges().map(|()| true);
                }
            },
            None => 0,
        };
        if taken > 0 {
            self.subscription.key().with(|entry| entry.status.last_message_at = xact::now());
        }
        Ok(taken > 0)
    }

    fn stream_from(&mut self, connection: Connection) -> Result {
        let first = self.standbys.limit(self.pipeline.sequencer.acks.positions());
        let walsender = Walsender::new(connection, first, !self.subscription.stream().announces_tables)?;
        self.source = Some(Source::Walsender(Box::new(walsender)));
        Ok(())
    }

    fn read_ranges(&mut self, keeper: Connection, prepared: Prepared) {
        let from = self.pipeline.sequencer.hand_over();
        let catch_up = CatchUp::start(&self.subscription, keeper, prepared, from, self.wire);
        self.source = Some(Source::Ranges(Box::new(catch_up)));
    }

    fn choose_source(&mut self) -> Result {
        let now = Instant::now();
        let sequencer = &mut self.pipeline.sequencer;
        self.paused_since = sequencer.paused_at().map(|_| self.paused_since.unwrap_or(now));
        match &mut self.source {
            Some(Source::Ranges(catch_up)) => {
                let is_held = self.paused_since.is_some_and(|since| now - since >= LONGEST_PAUSE_OF_RANGES);
                if catch_up.is_over() && !sequencer.has_work() || is_held || !catchup::is_allowed(&self.subscription) {
                    self.lookout.rest(now);
                    self.leave_ranges()?;
                }
            }
            // What is being applied as it arrives would have to be rolled back, and what has been streamed sent again.
            Some(Source::Walsender(_))
                if !sequencer.is_at_rest() || sequencer.has_streamed() || self.paused_since.is_some() =>
            {
                self.preparing = None
            }
            Some(Source::Walsender(walsender)) => {
                if self.preparing.is_none()
                    && self.lookout.is_due(walsender.lateness, now)
                    && catchup::is_allowed(&self.subscription)
                {
                    self.preparing =
                        Some(catchup::prepare(&self.subscription, sequencer.received_until(), walsender.pid()));
                }
                self.go_on_preparing();
            }
            None => {}
        }
        Ok(())
    }

    /// The walsender hands over once the decoders are ready.
    fn go_on_preparing(&mut self) {
        let Some(prepared) = self.preparing.as_mut().and_then(Preparing::step) else { return };
        self.preparing = None;
        match prepared {
            Ok(Some((keeper, prepared))) => self.read_ranges(keeper, prepared),
            Ok(None) => self.lookout.rest(Instant::now()),
            Err(error) => self.refused(&error),
        }
    }

    fn refused(&mut self, error: &Error) {
        self.lookout.refused(Instant::now());
        let reason = error.without_rows().message.clone();
        if *self.refusal != reason {
            let name = &self.subscription.name;
            report::log(format!("subscription \"{name}\" reads its backlog from the walsender alone: {reason}"));
            *self.refusal = reason;
        }
    }

    fn leave_ranges(&mut self) -> Result {
        let Some(Source::Ranges(catch_up)) = self.source.take() else { return Ok(()) };
        let from = self.pipeline.sequencer.hand_over();
        self.store_and_flush(Urgency::Asked)?;
        let mut connection = catch_up.finish(self.pipeline.sequencer.acks.positions().flushed)?;
        // The slot has to be no further on than what is stored, and not merely than what has been received.
        start::open_stream(&self.subscription, &mut connection, self.pipeline.sequencer.position(), from, self.wire)?;
        self.stream_from(connection)
    }

    fn drain(&mut self) -> Result {
        let may_be_in_vain =
            matches!(&self.source, Some(Source::Ranges(ranges)) if ranges.may_end_within_transaction());
        self.pipeline.drain(self.urgency == Urgency::Asked || settings::sync_mode() || may_be_in_vain)
    }

    fn store_and_flush(&mut self, urgency: Urgency) -> Result {
        let sequencer = &self.pipeline.sequencer;
        if let Some(position) = sequencer.acks.idle_position(Instant::now(), urgency)
            && sequencer.is_at_rest()
        {
            self.pipeline.store_idle(position)?;
        }
        let acks = &mut self.pipeline.sequencer.acks;
        if acks.awaits_flush() && urgency != Urgency::None {
            xact::flush_to(acks.last_commit());
        }
        acks.flushed(self.standbys.flushed(acks.last_commit())?);
        Ok(())
    }

    fn acknowledge(&mut self) -> Result {
        let urgency = match std::mem::replace(&mut self.urgency, Urgency::None) {
            Urgency::None if settings::sync_mode() => Urgency::Synchronous,
            urgency => urgency,
        };
        self.store_and_flush(urgency)?;
        let Some(Source::Walsender(walsender)) = &mut self.source else { return Ok(()) };
        let now = Instant::now();
        let pings = walsender.pings(now);
        if let Some(feedback) = self.pipeline.sequencer.acks.report(now, if pings { Urgency::Asked } else { urgency }) {
            failpoint::reach("before_acknowledge")?;
            walsender.report(Feedback { reply: pings, ..self.standbys.limit(feedback) });
            failpoint::reach("after_acknowledge")?;
        }
        if urgency == Urgency::Asked && self.standbys.is_slow() { walsender.leave_if_shutting_down() } else { Ok(()) }
    }

    fn show(&mut self, is_well: bool) {
        let sequencer = &self.pipeline.sequencer;
        let positions = sequencer.acks.positions();
        let (in_backlog, decoders, end) = match &self.source {
            Some(Source::Walsender(walsender)) => (walsender.in_backlog(), 0, Lsn::NONE),
            Some(Source::Ranges(catch_up)) => (true, catch_up.decoders(), catch_up.publisher_lsn()),
            None => (false, 0, Lsn::NONE),
        };
        let behind_since = if in_backlog { sequencer.oldest().or(sequencer.newest()) } else { sequencer.oldest() };
        let depth = sequencer.depth();
        self.subscription.key().with(|entry| {
            let status = &mut entry.status;
            if is_well {
                status.state = State::Streaming;
            }
            status.publisher_lsn = status.publisher_lsn.max(end);
            status.received_lsn = positions.received;
            status.flushed_lsn = positions.flushed;
            status.queue_depth = depth;
            status.behind_since = behind_since;
            status.decoders = decoders;
            status.set_applied(positions.applied);
            status.rate.note(status.reading());
            if std::mem::take(&mut entry.requests.stores_position) {
                self.urgency = Urgency::Asked;
            }
        });
    }

    fn wait(&mut self, has_read: bool, longest: Duration) -> Result {
        let sequencer = &self.pipeline.sequencer;
        let longest = if self.preparing.is_some() { longest.min(PREPARING_NAP) } else { longest };
        if let Some(begin) = sequencer.paused_at() {
            // For `apply_delay` or a hold.
            let due_in = begin.commit_time.saturating_add(self.subscription.delay_micros).saturating_sub(xact::now());
            process::wait(None, u64::try_from(due_in).map_or(Duration::MAX, Duration::from_micros).min(longest));
            return if let Some(Source::Walsender(walsender)) = &mut self.source {
                walsender.stand_by()
            } else {
                Ok(())
            };
        }
        match &mut self.source {
            Some(Source::Walsender(walsender)) if !sequencer.has_work() => {
                walsender.wait(sequencer, has_read, longest)?
            }
            Some(Source::Ranges(catch_up)) if !sequencer.has_work() && !has_read => {
                catch_up.wait(longest.min(settings::idle_time()))
            }
            // Only a wait shows that the postmaster has died.
            _ => drop(process::wait(None, Duration::ZERO)),
        }
        Ok(())
    }
}
