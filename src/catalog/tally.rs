//! Counts conflicts once they are committed, and logs them at a bounded rate.
use super::history::Conflict;
use super::registry::{CONFLICT_KINDS, Key};
use crate::error::Error;
use crate::pg::{hooks, report, shared};
use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::{Duration, Instant};

const LOG_EVERY: Duration = Duration::from_secs(60);

type Counts = [u64; CONFLICT_KINDS.len()];

thread_local! {
    /// Those of the open transaction. Its commit hook is their one owner, so an abort forgets them.
    static PENDING: RefCell<(i32, std::rc::Weak<Cell<Counts>>)> = RefCell::default();
    /// When this process last logged one, and how many there had been by then.
    static LOGGED: Cell<Option<(Instant, u64)>> = const { Cell::new(None) };
}

pub fn note(subscription: i32, conflict: &Conflict) {
    let pending = PENDING.with_borrow(|(of, pending)| if *of == subscription { pending.upgrade() } else { None });
    let pending = pending.unwrap_or_else(|| {
        let pending = Rc::<Cell<Counts>>::default();
        let key = Key { database: shared::database(), id: subscription };
        PENDING.set((subscription, Rc::downgrade(&pending)));
        let table = conflict.table.as_ref().map(|table| format!(" on table {table}")).unwrap_or_default();
        let counts = Rc::clone(&pending);
        let first = format!("{}{table}, resolved as {}", conflict.kind, conflict.resolution);
        hooks::after_commit(move || committed(key, counts.get(), &first));
        pending
    });
    let mut counts = pending.get();
    CONFLICT_KINDS.iter().zip(&mut counts).for_each(|(kind, count)| *count += u64::from(*kind == conflict.kind));
    pending.set(counts);
}

fn committed(key: Key, counts: Counts, first: &str) {
    let (name, total) = key.with(|entry| {
        entry.conflicts.iter_mut().zip(counts).for_each(|(all, new)| *all += new);
        (entry.name, entry.conflicts.iter().sum::<u64>())
    });
    let logged = LOGGED.get();
    if logged.is_none_or(|(at, _)| at.elapsed() >= LOG_EVERY) {
        LOGGED.set(Some((Instant::now(), total)));
        let count = logged.map_or(counts.iter().sum(), |(_, before)| total.saturating_sub(before));
        let message = format!("subscription \"{}\" has met a conflict: {first}", name.get().unwrap_or_default());
        let warning = Error::setup(message, "receiver.conflicts has the rows. This is logged at most once a minute.");
        report::warning(&warning.detail(format!("Conflicts since the last such message: {count}.")));
    }
}
