//! One connection's receive loop: read, apply, acknowledge, wait.
//!
//! Caught up, each source commit is applied the moment that it is read. Under backlog [`Pace`] says when.
use super::link::{self, Burst, TRICKLE};
use super::standbys::Standbys;
use super::start;
use super::upkeep::{Copier, Upkeep};
use crate::apply::Applier;
use crate::apply::pipeline::Pipeline;
use crate::catalog::registry::State;
use crate::catalog::subscription::Subscription;
use crate::catalog::{history, progress};
use crate::error::{Error, Kind, Result};
use crate::pg::heartbeat::KeptAlive;
use crate::pg::libpq::{self, Buffer, Received};
use crate::pg::process::{self, Ready};
use crate::pg::socket::Socket;
use crate::pg::xact;
use crate::{failpoint, retry, settings};
use std::convert::Infallible;
use std::rc::Rc;
use std::time::{Duration, Instant};
use stream::Lsn;
use stream::ack::Urgency;
use stream::frame::{Feedback, Frame};
use stream::pace::Pace;

/// A commit that the publisher sends this many microseconds after making it shows a backlog.
const BACKLOG_AGE: i64 = 20_000;
/// So does this much of an unfinished transaction in one read.
const FLOOD: usize = 512 << 10;
/// After so long with no change and nothing to see to, a nap is so many times `idle_time`.
const QUIET_AFTER: Duration = Duration::from_secs(5);
const QUIET_NAPS: u32 = 50;
const PROBE_EVERY: Duration = Duration::from_secs(5);
/// Between looks at a standby that the publisher's commits are waiting for.
const STANDBY_NAP: Duration = Duration::from_millis(1);

/// What a worker keeps from one session to the next.
#[derive(Default)]
pub struct Memory {
    pub needs_text: bool,
    /// The error of this server's that the last session ended with.
    pub failure: Option<Error>,
    copier: Copier,
    /// The last session had begun to stream when it ended.
    was_streaming: bool,
}

struct Session {
    // Dropped first: whatever ends the session, the publisher hears of it at once.
    link: KeptAlive,
    pipeline: Pipeline,
    standbys: Standbys,
    is_raw: bool,
    pace: Pace,
    /// libpq holds no whole message, so the socket will show when there is one.
    is_dry: bool,
    urgency: Urgency,
    /// The furthest position that the publisher has named.
    heard_of: Lsn,
    heard_at: Instant,
    pinged: bool,
    probed_at: Instant,
}

pub fn run(subscription: &Rc<Subscription>, memory: &mut Memory) -> Result<Infallible> {
    let key = subscription.key();
    process::show_activity("connecting", true);
    xact::transaction(|| history::open_session(key.id, key.with(|entry| entry.status.applied_lsn)))?;
    let failed_in_stream = std::mem::take(&mut memory.was_streaming);
    let started = start::start(subscription, !memory.needs_text)?;
    let position = progress::to_start_from(started.position).unwrap_or_default();
    let stored_by = xact::last_commit();
    xact::transaction(|| history::set_session_start(key.id, position))?;
    let mut applier = Applier::new(Rc::clone(subscription), started.publisher)?;
    applier.trust_reviews_until(started.reviewed_until);
    if subscription.stream().announces_tables && !memory.needs_text {
        applier.expect_binary(started.walsender.server_major());
    }
    let is_packed = subscription.stream().announces_tables && subscription.plugin == "pg_receiver";
    let longest_nap = link::fit(Socket(started.walsender.socket()), is_packed);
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
        link: KeptAlive::start(started.walsender, standbys.limit(pipeline.sequencer.acks.positions()))?,
        pipeline,
        standbys,
        is_raw: !subscription.stream().announces_tables,
        pace: Pace::new(longest_nap, now),
        is_dry: false,
        urgency: Urgency::None,
        heard_of: position,
        heard_at: now,
        pinged: false,
        probed_at: now,
    };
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
            // What arrived whole before a bad message, or before the end, is still applied.
            Err(error) if error.kind != Kind::Local => return session.drain().and(Err(error)),
            read => read?,
        };
        session.show(failure.is_none());
        let held = session.pipeline.sequencer.backlog() as usize;
        let most_bytes = settings::batch_memory() / 4;
        if has_read
            && session.may_nap()
            && session.pace.gathers(held, most_bytes, settings::batch_time(), Instant::now())
        {
            session.nap();
            continue;
        }
        session.pace.applies(Instant::now());
        session.drain()?;
        if session.pipeline.sequencer.is_at_rest() {
            process::reload_settings();
            upkeep.run(&mut session.pipeline.applier, session.pipeline.sequencer.position())?;
            process::report_statistics(!has_read && has_unreported_work);
            has_unreported_work = has_read;
        }
        session.acknowledge()?;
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

impl Session {
    /// Takes what the socket has, up to the memory limit. True if there was any data.
    fn read(&mut self) -> Result<bool> {
        let sequencer = &mut self.pipeline.sequencer;
        if !sequencer.has_room() {
            self.is_dry = false;
            return Ok(false);
        }
        let mut buffer = Buffer::default();
        let mut taken = 0;
        let mut last_sent = None;
        // The socket has been read since the last message.
        let mut is_fresh = false;
        let mut is_dry = false;
        let limit = settings::batch_memory() / 4;
        let mut line = self.link.line();
        let mut burst = self.pace.in_backlog().then(|| Burst::new(Socket(line.connection.socket())));
        while taken < limit {
            let bytes = match line.connection.copy_data(&mut buffer)? {
                Received::Data(bytes) => bytes,
                Received::Dry => {
                    is_dry = burst.as_mut().map_or(is_fresh, |burst| !burst.goes_on(taken));
                    if is_dry {
                        break;
                    }
                    line.connection.consume()?;
                    is_fresh = true;
                    continue;
                }
                Received::Done => {
                    line.connection.end_copy();
                    return Err(match line.connection.finish() {
                        Err(error) if error.kind == Kind::Publisher => error,
                        _ => Error::new(Kind::Ended, "the publisher has ended the stream"),
                    });
                }
            };
            is_fresh = false;
            taken += bytes.len();
            match Frame::parse(bytes)? {
                Frame::Data { lsn, sent_at, payload } => {
                    self.heard_of = self.heard_of.max(lsn);
                    last_sent = Some(sent_at);
                    sequencer.receive(payload, lsn, sent_at)?;
                }
                Frame::Keepalive { lsn, reply, .. } => {
                    self.heard_of = self.heard_of.max(lsn);
                    last_sent = None;
                    self.pace.caught_up();
                    if reply {
                        self.urgency = Urgency::Asked;
                    }
                    sequencer.keepalive(lsn);
                }
            }
        }
        drop(line);

        if let Some(sent_at) = last_sent {
            let is_mid_flow = !sequencer.is_between_transactions();
            let is_behind = sequencer.newest().is_none_or(|newest| sent_at.saturating_sub(newest) > BACKLOG_AGE)
                || taken > TRICKLE && (self.is_raw || is_mid_flow && taken > FLOOD);
            if is_behind { self.pace.fell_behind(Instant::now()) } else { self.pace.caught_up() }
        }
        // A burst cannot see what TLS has decrypted already, so the one that ends a backlog is not the last read.
        self.is_dry = is_dry && (burst.is_none() || self.pace.in_backlog());
        if taken > 0 {
            self.heard_at = Instant::now();
            self.pinged = false;
            self.pace.has_read(taken, self.heard_at);
            self.pipeline.applier.subscription.key().with(|entry| entry.status.last_message_at = xact::now());
        }
        Ok(taken > 0)
    }

    fn drain(&mut self) -> Result {
        self.pipeline.drain(self.urgency == Urgency::Asked || settings::sync_mode())
    }

    fn acknowledge(&mut self) -> Result {
        let urgency = match std::mem::replace(&mut self.urgency, Urgency::None) {
            Urgency::None if settings::sync_mode() => Urgency::Synchronous,
            urgency => urgency,
        };
        let now = Instant::now();
        let sequencer = &mut self.pipeline.sequencer;
        sequencer.acks.received(self.heard_of);
        if let Some(position) = sequencer.acks.idle_position(now, urgency)
            && sequencer.is_at_rest()
        {
            self.pipeline.store_idle(position)?;
        }
        let acks = &mut self.pipeline.sequencer.acks;
        if acks.awaits_flush() && urgency != Urgency::None {
            xact::flush_to(acks.last_commit());
        }
        acks.flushed(self.standbys.flushed(acks.last_commit())?);
        let must_ping = !self.pinged && now - self.heard_at >= settings::timeout() / 2;
        if let Some(feedback) = acks.report(now, if must_ping { Urgency::Asked } else { urgency }) {
            failpoint::reach("before_acknowledge")?;
            self.link.line().send(Feedback { reply: must_ping, ..self.standbys.limit(feedback) });
            failpoint::reach("after_acknowledge")?;
        }
        if must_ping {
            // Time spent applying is not the publisher's silence: it gets half the timeout from now.
            self.pinged = true;
            self.heard_at = now - settings::timeout() / 2;
        }
        if urgency == Urgency::Asked && self.standbys.is_slow() {
            self.leave_if_shutting_down()?;
        }
        Ok(())
    }

    fn show(&mut self, is_well: bool) {
        let sequencer = &self.pipeline.sequencer;
        let positions = sequencer.acks.positions();
        let behind_since =
            if self.pace.in_backlog() { sequencer.oldest().or(sequencer.newest()) } else { sequencer.oldest() };
        let depth = sequencer.depth();
        self.pipeline.applier.subscription.key().with(|entry| {
            let status = &mut entry.status;
            if is_well {
                status.state = State::Streaming;
            }
            status.received_lsn = self.heard_of;
            status.flushed_lsn = positions.flushed;
            status.queue_depth = depth;
            status.behind_since = behind_since;
            status.set_applied(positions.applied);
            status.rate.note(status.reading());
            if std::mem::take(&mut entry.requests.stores_position) {
                self.urgency = Urgency::Asked;
            }
        });
    }

    fn may_nap(&self) -> bool {
        self.pace.in_backlog() && self.is_dry && self.pipeline.sequencer.has_room()
    }

    fn nap(&self) {
        process::nap(self.pace.nap(Instant::now()))
    }

    fn wait(&mut self, has_read: bool, longest: Duration) -> Result {
        if let Some(begin) = self.pipeline.sequencer.paused_at() {
            return self.stand_by(begin.commit_time, longest);
        }
        let has_work = self.pipeline.sequencer.has_work();
        if has_read && !has_work && self.may_nap() {
            self.nap();
            return Ok(());
        }
        if has_work || !self.is_dry {
            // Only a wait shows that the postmaster has died.
            process::wait(None, Duration::ZERO);
            return Ok(());
        }
        let socket = self.link.line().connection.socket();
        let wait = || process::wait(Some(Ready::Readable(socket)), longest.min(settings::timeout() / 4));
        let is_readable = if longest > settings::idle_time() { self.link.while_watching(wait) } else { wait() };
        if is_readable {
            // Part of a large message counts as well.
            self.heard_at = Instant::now();
            self.pinged = false;
        } else if self.pinged && self.heard_at.elapsed() >= settings::timeout() {
            return Err(libpq::silence());
        } else {
            self.pace.caught_up();
        }
        Ok(())
    }

    /// The publisher cannot shut down while it has a client that is alive but has not acknowledged everything, so such a
    /// one asks now and then whether it is trying to.
    fn leave_if_shutting_down(&mut self) -> Result {
        if self.probed_at.elapsed() < PROBE_EVERY {
            return Ok(());
        }
        self.probed_at = Instant::now();
        let probe = self.link.line().connection.prober();
        probe().map(drop).or_else(|error| {
            if error.kind == Kind::Publisher && !retry::is_shutting_down(&error) { Ok(()) } else { Err(error) }
        })
    }

    /// Waits out `apply_delay` or a hold.
    fn stand_by(&mut self, commit_time: i64, longest: Duration) -> Result {
        self.leave_if_shutting_down()?;
        let due_in =
            commit_time.saturating_add(self.pipeline.applier.subscription.delay_micros).saturating_sub(xact::now());
        process::wait(None, u64::try_from(due_in).map_or(Duration::MAX, Duration::from_micros).min(longest));
        self.heard_at = Instant::now();
        Ok(())
    }
}
