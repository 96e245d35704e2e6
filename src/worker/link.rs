//! Reads the socket so that the publisher's kernel joins its small messages into large segments.
use crate::pg::process;
use crate::pg::socket::{Reach, Socket};
use std::time::Duration;
use stream::pace;

/// More than a publisher makes while we look twice, so it must have been queued.
pub const TRICKLE: usize = 32 << 10;
/// libpq takes at least this much in one read.
const ONE_READ: usize = 8 << 10;
/// How long what the sender has queued may take to start arriving.
const REFILL: Duration = Duration::from_micros(100);
/// The kernel doubles it. It has to stay well above one loopback segment of 64 kB, or the sender stalls on timers.
const NARROW_BUFFER: usize = 128 << 10;

/// Sizes the socket's buffer, and returns the longest nap that does not hold the publisher up. A packed stream
/// has large messages, which need no joining.
pub fn fit(socket: Socket, is_packed: bool) -> Duration {
    match socket.reach() {
        // It holds only a few hundred messages, however small.
        Reach::UnixSocket => return Duration::from_micros(250),
        // While the window is shut, small messages queue up at the sender. A network needs a wide one for its delay.
        Reach::Loopback if !is_packed => socket.narrow(NARROW_BUFFER),
        Reach::Loopback | Reach::Network => socket.reserve(4 * pace::BURST),
    }
    pace::LONGEST_NAP
}

/// One spell of reading under backlog. It takes all that is queued on either side, but does not chase the sender, which
/// would then send each message on its own.
pub struct Burst {
    socket: Socket,
    has_taken_rest: bool,
}

impl Burst {
    pub fn new(socket: Socket) -> Burst {
        Burst { socket, has_taken_rest: false }
    }

    /// Whether to read again, after `taken` bytes. The first answer is yes, so that a closed connection shows.
    pub fn goes_on(&mut self, taken: usize) -> bool {
        if self.socket.unread() >= ONE_READ {
            self.has_taken_rest = false;
            return true;
        }
        if !std::mem::replace(&mut self.has_taken_rest, true) {
            return true;
        }
        taken >= TRICKLE && {
            process::nap(REFILL);
            self.socket.unread() >= TRICKLE
        }
    }
}
