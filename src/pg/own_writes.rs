//! Tells the writes of a user's transaction from those that our functions make in it.
//!
//! Every statement that writes uses up a command ID as it starts. So the user has written, or is about to in the statement
//! that calls us, if the ID has moved between our calls.
use pgrx::pg_sys as sys;
use std::cell::Cell;

#[derive(Clone, Copy, Default)]
struct Seen {
    /// Zero while nothing has been written.
    transaction: u64,
    command: sys::CommandId,
    by_user: bool,
    is_news: bool,
}

thread_local! {
    static SEEN: Cell<Seen> = Cell::default();
}

fn now() -> Seen {
    // SAFETY: inside a transaction.
    unsafe {
        sys::CommandCounterIncrement();
        let transaction = sys::GetTopFullTransactionIdIfAny().value;
        Seen { transaction, command: sys::GetCurrentCommandId(false), ..Seen::default() }
    }
}

/// Puts what has been written since the last `leave` down to the user.
pub fn enter() {
    let now = now();
    let is_same = now.transaction != 0 && SEEN.get().transaction == now.transaction;
    let before = if is_same { SEEN.get() } else { Seen::default() };
    let has_moved = before.command != now.command;
    SEEN.set(Seen { by_user: before.by_user || has_moved, is_news: before.is_news || has_moved, ..now })
}

/// Puts what has been written since `enter` down to us.
pub fn leave() {
    let Seen { transaction, command, .. } = now();
    SEEN.set(Seen { transaction, command, ..SEEN.get() })
}

/// As of the last `enter`.
pub fn user_has_written() -> bool {
    SEEN.get().by_user
}

/// As `user_has_written`, for the writes since `clear_news`.
pub fn has_news() -> bool {
    SEEN.get().is_news
}

pub fn clear_news() {
    SEEN.set(Seen { is_news: false, ..SEEN.get() })
}
