//! One connection's receive loop: read, apply, acknowledge, wait.
//!
//! Caught up, each source commit is applied the moment that it is read. Under backlog [`Pace`] says when.
use super::intake::Intake;
use super::link::{self, Gulp, TRICKLE};
use super::start;
use super::upkeep::{Copier, Upkeep};
use crate::apply::Applier;
use crate::apply::pipeline::Pipeline;
use crate::catalog::registry::State;
use crate::catalog::subscription::{Format, Subscription};
use crate::catalog::{history, progress};
use crate::error::{Error, Kind, Result};
use crate::pg::heartbeat::KeptAlive;
use crate::pg::libpq::{self, Buffer, Received};
use crate::pg::process::{self, Ready};
use crate::pg::socket::Socket;
use crate::pg::xact;
use crate::{failpoint, settings};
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
const HOPE_PATIENCE: Duration = Duration::from_secs(5);
const KNOCK_EVERY: Duration = Duration::from_secs(5);

/// What a worker keeps from one session to the next.
#[derive(Default)]
pub struct Memory {
    pub needs_text: bool,
    copier: Copier,
    /// The last session had begun to stream when it ended.
    was_streaming: bool,
}

struct Session {
    // Dropped first: whatever ends the session, the publisher hears of it at once.
    link: KeptAlive,
    pipeline: Pipeline,
    intake: Intake,
    is_raw: bool,
    pace: Pace,
    /// libpq holds no whole message, so the socket will show when there is one.
    is_dry: bool,
    urgency: Urgency,
    /// The furthest position that the publisher has named.
    heard_of: Lsn,
    heard_at: Instant,
    pinged: bool,
    knocked_at: Instant,
}

pub fn run(subscription: &Rc<Subscription>, memory: &mut Memory) -> Result<Infallible> {
    let key = subscription.key();
    process::show_activity("connecting", true);
    xact::transaction(|| history::open_session(key.id, key.with(|entry| entry.applied_lsn)))?;
    let failed_in_stream = std::mem::take(&mut memory.was_streaming);
    let started = start::start(subscription, !memory.needs_text)?;
    let position = if started.position == progress::UNKNOWN { Lsn::NONE } else { started.position };
    xact::transaction(|| history::set_session_start(key.id, position))?;
    let mut applier = Applier::new(Rc::clone(subscription), started.publisher, position)?;
    if subscription.format == Format::Pgoutput && !memory.needs_text {
        applier.expect_binary(started.walsender.server_major());
    }
    let is_packed = subscription.format == Format::Pgoutput && subscription.plugin == "pg_receiver";
    let (longest_nap, now) = (link::fit(Socket(started.walsender.socket()), is_packed), Instant::now());
    let mut session = Session {
        link: KeptAlive::start(started.walsender, applier.acks.positions())?,
        pipeline: Pipeline::new(applier),
        intake: Intake::default(),
        is_raw: subscription.format == Format::Raw,
        pace: Pace::new(longest_nap, now),
        is_dry: false,
        urgency: Urgency::None,
        heard_of: position,
        heard_at: now,
        pinged: false,
        knocked_at: now,
    };
    let mut upkeep = Upkeep::new(&mut memory.copier);
    upkeep.run(&mut session.pipeline.applier)?;
    process::show_activity("streaming", true);
    memory.was_streaming = true;
    // A stream that failed stays `failed` until it has got past the cause, rather than flicker at every attempt.
    let mut ailing = key.with(|entry| (entry.state == State::Failed && failed_in_stream).then_some(entry.failure.lsn));
    let mut has_unreported_work = false;
    loop {
        ailing = ailing.filter(|&lsn| {
            if lsn == Lsn::NONE {
                now.elapsed() < Duration::from_secs(1)
            } else {
                session.pipeline.applier.position() <= lsn
            }
        });
        let has_read = match session.read() {
            // What arrived whole before a bad message, or before the end, is still applied.
            Err(error) if error.kind != Kind::Local => return session.drain().and(Err(error)),
            read => read?,
        };
        session.show(ailing.is_none());
        let (held, most_bytes) = (session.pipeline.backlog(), settings::batch_memory() / 4);
        if has_read
            && session.may_nap()
            && session.pace.gathers(held, most_bytes, settings::batch_time(), Instant::now())
        {
            session.nap();
            continue;
        }
        session.pace.applies(Instant::now());
        session.drain()?;
        if !session.pipeline.applier.in_transaction() {
            process::reload_settings();
            upkeep.run(&mut session.pipeline.applier)?;
            process::report_statistics(!has_read && has_unreported_work);
            has_unreported_work = has_read;
        }
        session.acknowledge()?;
        session.show(ailing.is_none());
        session.wait(has_read)?;
    }
}

impl Session {
    /// Takes what the socket has, up to the memory limit. True if there was any data.
    fn read(&mut self) -> Result<bool> {
        if self.pipeline.paused_at.is_some() {
            return Ok(false);
        }
        if self.intake.is_busy() {
            return self.intake.resume(&mut self.pipeline).map(|()| true);
        }
        let (mut buffer, mut is_fresh, mut taken, mut last_sent) = (Buffer::default(), false, 0, None);
        let (limit, mut is_dry) = (settings::batch_memory() / 4, false);
        let mut line = self.link.line();
        let mut gulp = self.pace.in_backlog().then(|| Gulp::new(Socket(line.connection.socket())));
        while taken < limit && !self.intake.is_busy() {
            let bytes = match line.connection.copy_data(&mut buffer)? {
                Received::Data(bytes) => bytes,
                Received::Dry => {
                    is_dry = gulp.as_mut().map_or(is_fresh, |gulp| !gulp.goes_on(taken));
                    if is_dry {
                        break;
                    }
                    is_fresh = line.connection.consume().map(|()| true)?;
                    continue;
                }
                Received::Done => {
                    line.connection.end_copy();
                    line.connection
                        .finish()
                        .map(drop)
                        .or_else(|error| if error.kind == Kind::Publisher { Err(error) } else { Ok(()) })?;
                    return Err(Error::new(Kind::Ended, "the publisher has ended the stream"));
                }
            };
            (is_fresh, taken) = (false, taken + bytes.len());
            match Frame::parse(bytes)? {
                Frame::Data { lsn, sent_at, payload } => {
                    (self.heard_of, last_sent) = (self.heard_of.max(lsn), Some(sent_at));
                    if self.is_raw {
                        self.intake.raw(payload, lsn, sent_at, &mut self.pipeline)?
                    } else {
                        self.intake.pgoutput(payload, &mut self.pipeline)?
                    }
                }
                Frame::Keepalive { lsn, reply, .. } => {
                    (self.heard_of, last_sent) = (self.heard_of.max(lsn), None);
                    self.pace.caught_up();
                    self.urgency = if reply { Urgency::Asked } else { self.urgency };
                    if self.intake.is_between_transactions() {
                        self.pipeline.note_idle(lsn);
                    }
                }
            }
        }
        drop(line);

        if let Some(sent_at) = last_sent {
            let is_mid_flow = !self.intake.is_between_transactions() || self.pipeline.arriving().is_some();
            let is_behind = sent_at.saturating_sub(self.pipeline.newest) > BACKLOG_AGE
                || taken > TRICKLE && (self.is_raw || is_mid_flow && taken > FLOOD);
            if is_behind { self.pace.fell_behind(Instant::now()) } else { self.pace.caught_up() }
        }
        // A gulp cannot see what TLS has decrypted already, so the one that ends a backlog is not the last read.
        self.is_dry = is_dry && (gulp.is_none() || self.pace.in_backlog());
        if taken > 0 {
            (self.heard_at, self.pinged) = (Instant::now(), false);
            self.pace.has_read(taken, self.heard_at);
            self.pipeline.applier.subscription.key().with(|entry| entry.last_message_at = xact::now());
        }
        Ok(taken > 0)
    }

    fn drain(&mut self) -> Result {
        let has_lost_hope = self.intake.hopes_since().is_some_and(|heard| {
            self.urgency == Urgency::Asked || self.intake.is_between_transactions() && heard.elapsed() > HOPE_PATIENCE
        });
        if has_lost_hope {
            self.intake.give_up_hope(&mut self.pipeline);
        }
        match self.pipeline.drain() {
            Err(error) if self.intake.hopes_since().is_some() && error.kind != Kind::NeedsText => {
                self.intake.give_up_hope(&mut self.pipeline);
                Ok(())
            }
            outcome => outcome,
        }
    }

    fn acknowledge(&mut self) -> Result {
        let standing = if settings::sync_mode() { Urgency::Synchronous } else { Urgency::None };
        let urgency = if std::mem::replace(&mut self.urgency, Urgency::None) == Urgency::Asked {
            Urgency::Asked
        } else {
            standing
        };
        let (applier, now) = (&mut self.pipeline.applier, Instant::now());
        applier.acks.received(self.heard_of);
        if let Some(position) = applier.acks.idle_position(now, urgency).filter(|_| !applier.in_transaction()) {
            applier.store_idle(position)?;
        }
        if applier.acks.awaits_flush() {
            if urgency != Urgency::None {
                xact::flush_to(applier.acks.last_commit());
            }
            applier.acks.flushed(xact::flushed());
        }
        let must_ping = !self.pinged && now - self.heard_at >= settings::timeout() / 2;
        if let Some(feedback) = applier.acks.report(now, if must_ping { Urgency::Asked } else { urgency }) {
            failpoint::reach("before_acknowledge")?;
            self.link.line().send(Feedback { reply: must_ping, ..feedback });
            failpoint::reach("after_acknowledge")?;
        }
        if must_ping {
            // Time spent applying is not the publisher's silence: it gets half the timeout from now.
            (self.pinged, self.heard_at) = (true, now - settings::timeout() / 2);
        }
        Ok(())
    }

    fn show(&self, is_well: bool) {
        let (pipeline, positions) = (&self.pipeline, self.pipeline.applier.acks.positions());
        pipeline.applier.subscription.key().with(|entry| {
            entry.state = if is_well { State::Streaming } else { entry.state };
            (entry.received_lsn, entry.flushed_lsn, entry.queue_depth) =
                (self.heard_of, positions.flushed, pipeline.depth());
            entry.set_applied(positions.applied);
            entry.behind_since = if !pipeline.is_empty() {
                pipeline.oldest
            } else if self.pace.in_backlog() {
                pipeline.newest
            } else {
                0
            };
        });
    }

    fn may_nap(&self) -> bool {
        self.pace.in_backlog() && self.is_dry && !self.intake.is_busy()
    }

    fn nap(&self) {
        process::nap(self.pace.nap(Instant::now()))
    }

    fn wait(&mut self, has_read: bool) -> Result {
        if let Some(begin) = self.pipeline.paused_at {
            return self.stand_by(begin.commit_time);
        }
        if has_read && self.may_nap() {
            self.nap();
            return Ok(());
        }
        if self.intake.is_busy() || !self.is_dry {
            // Only a wait shows that the postmaster has died.
            process::wait(None, Duration::ZERO);
            return Ok(());
        }
        let socket = self.link.line().connection.socket();
        if process::wait(Some(Ready::Readable(socket)), settings::idle_time().min(settings::timeout() / 4)) {
            // Part of a large message counts as well.
            (self.heard_at, self.pinged) = (Instant::now(), false);
        } else if self.pinged && self.heard_at.elapsed() >= settings::timeout() {
            return Err(libpq::silence());
        } else {
            self.pace.caught_up();
        }
        Ok(())
    }

    /// Waits out `apply_delay` or a hold. The publisher cannot shut down while it has a client that is alive but has
    /// not acknowledged everything, so it is asked now and then whether it is trying to.
    fn stand_by(&mut self, commit_time: i64) -> Result {
        if self.knocked_at.elapsed() >= KNOCK_EVERY {
            self.knocked_at = Instant::now();
            let knock = self.link.line().connection.knocker();
            knock().or_else(|error| {
                if error.kind == Kind::Publisher && error.code != "57P03" { Ok(()) } else { Err(error) }
            })?;
        }
        let due_in =
            commit_time.saturating_add(self.pipeline.applier.subscription.delay_micros).saturating_sub(xact::now());
        process::wait(
            None,
            u64::try_from(due_in).map_or(Duration::MAX, Duration::from_micros).min(settings::idle_time()),
        );
        self.heard_at = Instant::now();
        Ok(())
    }
}
