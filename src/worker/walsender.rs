//! Reads the stream from a walsender, and reports to it.
//!
//! Caught up, each source commit is applied the moment that it is read. Under backlog [`Pace`] says when.
use crate::error::{Error, Kind, Result};
use crate::pg::heartbeat::KeptAlive;
use crate::pg::libpq::{self, Buffer, Connection, Received};
use crate::pg::process::{self, Ready};
use crate::pg::socket::Socket;
use crate::pg::tempfile::TempFile;
use crate::{retry, settings};
use std::time::{Duration, Instant};
use stream::frame::{Feedback, Frame};
use stream::pace::{self, Pace};
use stream::sequence::Sequencer;

/// A commit that the publisher sends this long after making it shows a backlog.
const BACKLOG_AGE: Duration = Duration::from_millis(20);
/// So does this much of an unfinished transaction in one read, or of a stream that has no commit times.
const FLOOD: usize = 512 << 10;
const RAW_FLOOD: usize = 32 << 10;
/// Under backlog a read ends once the socket has less. A sender that is chased sends each message on its own.
const TRICKLE: usize = 8 << 10;
/// A Unix socket holds only a few hundred messages, however small.
const UNIX_SOCKET_NAP: Duration = Duration::from_micros(250);
const PROBE_EVERY: Duration = Duration::from_secs(5);

pub struct Walsender {
    link: KeptAlive,
    is_raw: bool,
    pace: Pace,
    /// libpq holds no whole message, so the socket will show when there is one.
    is_dry: bool,
    /// How long after its commit the last transaction was sent.
    pub lateness: Duration,
    /// The publisher has asked for a reply. The session takes this back.
    pub has_asked: bool,
    heard_at: Instant,
    pinged: bool,
    probed_at: Instant,
}

impl Walsender {
    /// `connection` is in COPY BOTH.
    pub fn new(connection: Connection, first: Feedback, is_raw: bool) -> Result<Walsender> {
        let socket = Socket(connection.socket());
        socket.reserve();
        let now = Instant::now();
        Ok(Walsender {
            link: KeptAlive::start(connection, first)?,
            is_raw,
            pace: Pace::new(if socket.is_tcp() { pace::LONGEST_NAP } else { UNIX_SOCKET_NAP }, now),
            is_dry: false,
            lateness: Duration::ZERO,
            has_asked: false,
            heard_at: now,
            pinged: false,
            probed_at: now,
        })
    }

    pub fn pid(&self) -> i32 {
        self.link.line().connection.server_pid()
    }

    pub fn in_backlog(&self) -> bool {
        self.pace.in_backlog()
    }

    /// Takes what the socket has, up to the memory limit. Returns how many bytes that is.
    pub fn read(&mut self, sequencer: &mut Sequencer<TempFile>) -> Result<usize> {
        self.is_dry = false;
        if !sequencer.has_room() {
            return Ok(0);
        }
        let mut buffer = Buffer::default();
        let mut taken = 0;
        let mut last_sent = None;
        let was_in_backlog = self.pace.in_backlog();
        // The last reading of the socket has given no whole message, or under backlog has left too little for another.
        let mut is_last = false;
        let limit = settings::batch_memory() / 4;
        let mut line = self.link.line();
        while taken < limit {
            let bytes = match line.connection.copy_data(&mut buffer)? {
                Received::Data(bytes) => bytes,
                Received::Dry if is_last => {
                    self.is_dry = true;
                    break;
                }
                Received::Dry => {
                    is_last = !was_in_backlog || Socket(line.connection.socket()).unread() < TRICKLE;
                    line.connection.consume()?;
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
            is_last &= was_in_backlog;
            taken += bytes.len();
            match Frame::parse(bytes)? {
                Frame::Data { lsn, sent_at, payload } => {
                    sequencer.acks.received(lsn);
                    last_sent = Some(sent_at);
                    sequencer.receive(payload, lsn, sent_at)?;
                }
                Frame::Keepalive { lsn, reply, .. } => {
                    sequencer.acks.received(lsn);
                    last_sent = None;
                    self.pace.caught_up();
                    self.has_asked |= reply;
                    sequencer.keepalive(lsn);
                }
            }
        }
        drop(line);

        let micros = last_sent.zip(sequencer.newest()).map(|(sent_at, newest)| sent_at.saturating_sub(newest));
        self.lateness = Duration::from_micros(micros.unwrap_or_default().max(0) as u64);
        if last_sent.is_some() {
            let is_behind = sequencer.newest().is_none()
                || self.lateness > BACKLOG_AGE
                || self.is_raw && taken > RAW_FLOOD
                || !sequencer.is_between_transactions() && taken > FLOOD;
            if is_behind { self.pace.fell_behind(Instant::now()) } else { self.pace.caught_up() }
        }
        // The socket does not show what TLS has decrypted already, so the read that ends a backlog is not the last.
        self.is_dry &= !was_in_backlog || self.pace.in_backlog();
        if taken > 0 {
            self.heard();
            self.pace.has_read(taken, self.heard_at);
        }
        Ok(taken)
    }

    fn heard(&mut self) {
        self.heard_at = Instant::now();
        self.pinged = false;
    }

    /// Naps, if what has been read should wait for more.
    pub fn gathers(&mut self, sequencer: &Sequencer<TempFile>) -> bool {
        let held = sequencer.backlog() as usize;
        let gathers = self.may_nap(sequencer)
            && self.pace.gathers(held, settings::batch_memory() / 4, settings::batch_time(), Instant::now());
        if gathers {
            self.nap()
        } else {
            self.pace.applies(Instant::now())
        }
        gathers
    }

    fn may_nap(&self, sequencer: &Sequencer<TempFile>) -> bool {
        self.pace.in_backlog() && self.is_dry && sequencer.has_room()
    }

    fn nap(&self) {
        process::nap(self.pace.nap(Instant::now()))
    }

    /// Whether the next report should ask for a sign of life. It is then sent.
    pub fn pings(&mut self, now: Instant) -> bool {
        let is_due = !self.pinged && now - self.heard_at >= settings::timeout() / 2;
        if is_due {
            // Time spent applying is not the publisher's silence: it gets half the timeout from now.
            self.pinged = true;
            self.heard_at = now - settings::timeout() / 2;
        }
        is_due
    }

    pub fn report(&self, feedback: Feedback) {
        self.link.line().send(feedback)
    }

    pub fn wait(&mut self, sequencer: &Sequencer<TempFile>, has_read: bool, longest: Duration) -> Result {
        if has_read && self.may_nap(sequencer) {
            self.nap();
            return Ok(());
        }
        if !self.is_dry {
            process::wait(None, Duration::ZERO);
            return Ok(());
        }
        let socket = self.link.line().connection.socket();
        let wait = || process::wait(Some(Ready::Readable(socket)), longest.min(settings::timeout() / 4));
        let is_readable = if longest > settings::idle_time() { self.link.while_watching(wait) } else { wait() };
        if is_readable {
            // Part of a large message counts as well.
            self.heard();
        } else if self.pinged && self.heard_at.elapsed() >= settings::timeout() {
            return Err(libpq::silence());
        } else {
            self.pace.caught_up();
        }
        Ok(())
    }

    /// Nothing is being read, so the publisher's silence means nothing.
    pub fn stand_by(&mut self) -> Result {
        self.heard_at = Instant::now();
        self.leave_if_shutting_down()
    }

    /// The publisher cannot shut down while it has a client that is alive but has not acknowledged everything, so such a
    /// one asks now and then whether it is trying to.
    pub fn leave_if_shutting_down(&mut self) -> Result {
        if self.probed_at.elapsed() < PROBE_EVERY {
            return Ok(());
        }
        self.probed_at = Instant::now();
        let probe = self.link.line().connection.prober();
        probe().map(drop).or_else(|error| {
            if error.kind == Kind::Publisher && !retry::is_shutting_down(&error) { Ok(()) } else { Err(error) }
        })
    }
}
