//! A thread that repeats the last status update while the worker is busy, so that a lock wait or a long statement does
//! not run into the publisher's `wal_sender_timeout`. It touches libpq alone, never the server, and takes no signals.
use super::libpq::Connection;
use super::{process, xact};
use crate::error::{Error, Kind, Result};
use crate::sqlstate;
use std::cell::RefCell;
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::sync::{Arc, Mutex, MutexGuard, Once, PoisonError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};
use stream::frame::Feedback;

const INTERVAL: Duration = Duration::from_millis(250);

thread_local! {
    static THREAD: RefCell<Option<(Sender<()>, JoinHandle<()>)>> = const { RefCell::new(None) };
}

pub struct Line {
    pub connection: Connection,
    last: Feedback,
    sent_at: Instant,
    /// The worker is waiting on the socket, and answers the publisher itself.
    is_watched: bool,
}

impl Line {
    pub fn send(&mut self, feedback: Feedback) {
        self.connection.put_copy_data(&feedback.to_bytes(xact::now()));
        self.last = Feedback { reply: false, ..feedback };
        self.sent_at = Instant::now();
    }
}

/// A connection in COPY BOTH. A process has one at a time.
pub struct KeptAlive(Arc<Mutex<Line>>);

impl KeptAlive {
    pub fn start(connection: Connection, first: Feedback) -> Result<KeptAlive> {
        static EXIT_HOOK: Once = Once::new();
        // The thread must be gone before exit tears the TLS library down.
        EXIT_HOOK.call_once(|| process::at_exit(stop));
        let line = Arc::new(Mutex::new(Line { connection, last: first, sent_at: Instant::now(), is_watched: false }));
        let shared = Arc::clone(&line);
        let (keep_going, stopped) = channel();
        let beat = move || {
            let mut pause = INTERVAL;
            loop {
                match stopped.recv_timeout(std::mem::replace(&mut pause, INTERVAL)) {
                    Ok(()) => continue,
                    Err(RecvTimeoutError::Disconnected) => return,
                    Err(RecvTimeoutError::Timeout) => {}
                }
                // Never waits for the lock: the worker may be exiting with it held.
                let Ok(mut line) = shared.try_lock() else { continue };
                if line.is_watched {
                    pause = Duration::MAX;
                } else if line.sent_at.elapsed() >= INTERVAL {
                    let last = line.last;
                    line.send(last);
                }
            }
        };
        let thread = process::spawn_thread(beat).map_err(|cause| {
            Error::coded(
                Kind::Local,
                sqlstate::INSUFFICIENT_RESOURCES,
                format!("could not start the heartbeat thread: {cause}"),
            )
        })?;
        THREAD.set(Some((keep_going, thread)));
        Ok(KeptAlive(line))
    }

    /// Lets the thread sleep through a long wait on the socket.
    pub fn while_watching<T>(&self, wait: impl FnOnce() -> T) -> T {
        self.line().is_watched = true;
        let outcome = wait();
        self.line().is_watched = false;
        THREAD.with_borrow(|thread| thread.as_ref().map(|(wake, _)| wake.send(())));
        outcome
    }

    pub fn line(&self) -> MutexGuard<'_, Line> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for KeptAlive {
    fn drop(&mut self) {
        stop()
    }
}

fn stop() {
    if let Some((keep_going, thread)) = THREAD.take() {
        drop(keep_going);
        let _ = thread.join();
    }
}
