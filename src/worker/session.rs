//! One connection's receive loop: read, apply, acknowledge, wait.
//!
//! Caught up, each source commit is applied the moment that it is read. Under backlog the loop naps between reads
//! instead, since a reader that wakes for every message halves the rate at which the publisher can send.
use super::intake::Intake;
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
use crate::pg::xact;
use crate::{failpoint, settings};
use std::convert::Infallible;
use std::rc::Rc;
use std::time::{Duration, Instant};
use stream::Lsn;
use stream::ack::Urgency;
use stream::frame::{Feedback, Frame};

/// A nap is as long as the publisher takes to send this much. The longer it is, the more of its messages its kernel joins
/// into large segments, which cost it far less.
const GULP: usize = 1 << 20;
const SHORTEST_NAP: Duration = Duration::from_millis(2);
const LONGEST_NAP: Duration = Duration::from_millis(40);
/// A commit that the publisher sends this many microseconds after making it shows a backlog.
const BACKLOG_AGE: i64 = 20_000;
/// Under backlog this much is gathered before applying: enough to fold, and less than the socket holds meanwhile.
const SLICE: usize = 512 << 10;
const TRICKLE: usize = 32 << 10;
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
    in_backlog: bool,
    nap: Duration,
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
    let applier = Applier::new(Rc::clone(subscription), started.publisher, position)?;
    started.walsender.reserve(4 * GULP);
    let now = Instant::now();
    let mut session = Session {
        link: KeptAlive::start(started.walsender, applier.acks.positions())?,
        pipeline: Pipeline::new(applier),
        intake: Intake::default(),
        is_raw: subscription.format == Format::Raw,
        in_backlog: false,
        nap: SHORTEST_NAP,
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
    let (mut gathering_since, mut has_unreported_work) = (None, false);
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
        let is_young = gathering_since.get_or_insert_with(Instant::now).elapsed() < settings::batch_time();
        if has_read
            && session.in_backlog
            && session.is_dry
            && is_young
            && session.pipeline.backlog() < SLICE.min(settings::batch_memory() / 4)
            && !session.intake.is_busy()
        {
            session.nap();
            continue;
        }
        gathering_since = None;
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
        let limit = settings::batch_memory() / 4;
        let mut line = self.link.line();
        // Under backlog, only what is there already: chasing the sender would make it send each message on its own.
        let mut allowance = if self.in_backlog { line.connection.unread().max(1) } else { usize::MAX };
        while taken < limit && !self.intake.is_busy() {
            let bytes = match line.connection.copy_data(&mut buffer)? {
                Received::Data(bytes) => bytes,
                Received::Dry if is_fresh => break,
                Received::Dry if allowance == 0 => {
                    // What the sender had queued flows in as we read, and is worth taking; a trickle is not.
                    allowance = line.connection.unread();
                    is_fresh = allowance < TRICKLE;
                    continue;
                }
                Received::Dry => {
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
            (is_fresh, taken, allowance) = (false, taken + bytes.len(), allowance.saturating_sub(bytes.len() + 5));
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
                    (self.heard_of, last_sent, self.in_backlog) = (self.heard_of.max(lsn), None, false);
                    self.urgency = if reply { Urgency::Asked } else { self.urgency };
                    if self.intake.is_between_transactions() {
                        self.pipeline.note_idle(lsn);
                    }
                }
            }
        }

        drop(line);
        self.is_dry = is_fresh;
        if let Some(sent_at) = last_sent {
            let is_mid_flow = !self.intake.is_between_transactions() || self.pipeline.arriving().is_some();
            self.in_backlog = sent_at.saturating_sub(self.pipeline.newest) > BACKLOG_AGE
                || taken > TRICKLE && (self.is_raw || is_mid_flow && taken > SLICE);
        }
        if taken > 0 {
            // It starts short and no more than doubles, so that a small backlog is not kept waiting.
            let for_a_gulp = self.heard_at.elapsed().min(LONGEST_NAP).mul_f64(GULP as f64 / taken as f64);
            self.nap = if self.in_backlog {
                for_a_gulp.min(2 * self.nap).clamp(SHORTEST_NAP, LONGEST_NAP)
            } else {
                SHORTEST_NAP
            };
            (self.heard_at, self.pinged) = (Instant::now(), false);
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
            } else if self.in_backlog {
                pipeline.newest
            } else {
                0
            };
        });
    }

    /// Time spent applying since the last read counts towards it.
    fn nap(&self) {
        process::wait(None, self.nap.saturating_sub(self.heard_at.elapsed()));
    }

    fn wait(&mut self, has_read: bool) -> Result {
        if let Some(begin) = self.pipeline.paused_at {
            return self.stand_by(begin.commit_time);
        }
        if has_read && self.in_backlog && self.is_dry && !self.intake.is_busy() {
            self.nap();
            return Ok(());
        }
        if self.intake.is_busy() || !self.is_dry {
            return {
                process::check_interrupts();
                Ok(())
            };
        }
        let socket = self.link.line().connection.socket();
        if process::wait(Some(Ready::Readable(socket)), settings::idle_time().min(settings::timeout() / 4)) {
            // Part of a large message counts as well.
            (self.heard_at, self.pinged) = (Instant::now(), false);
        } else if self.pinged && self.heard_at.elapsed() >= settings::timeout() {
            return Err(libpq::silence());
        } else {
            self.in_backlog = false;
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
