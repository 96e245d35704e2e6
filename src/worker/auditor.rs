//! Starts the process of the audit when there is something for it to do.
use crate::catalog::proof::{self, Wanted};
use crate::catalog::registry::Failure;
use crate::catalog::subscription::Subscription;
use crate::error::{Error, Result};
use crate::orders::Task;
use crate::pg::process::Child;
use crate::pg::xact;
use crate::retry::Backoff;
use std::time::{Duration, Instant};

/// Tables that have become ready since the last look have their turn no sooner than this.
const LOOK_EVERY: Duration = Duration::from_secs(60);
/// In microseconds. A stream that is further behind needs both servers' time itself.
const MOST_LAG: i64 = 5_000_000;

#[derive(Default)]
pub struct Auditor {
    child: Option<Child>,
    has_doubts: bool,
    /// When a table's turn comes, as far as is known.
    next_turn: Option<Instant>,
    looked_at: Option<Instant>,
    not_before: Option<Instant>,
    backoff: Backoff,
    /// The request that the last process was started under.
    request: u64,
}

impl Auditor {
    pub fn is_running(&mut self) -> bool {
        if self.child.take_if(|child| child.has_ended()).is_some() {
            self.looked_at = None;
        }
        self.child.is_some()
    }

    pub fn has_work(&self) -> bool {
        self.child.is_some() || self.has_doubts
    }

    /// It loses no more than a slice.
    pub fn interrupt(&self) {
        self.child.iter().for_each(Child::terminate)
    }

    /// Reads what is due. No transaction is open.
    pub fn look(&mut self, subscription: &Subscription) -> Result {
        if !subscription.reads_catalog() {
            return Ok(());
        }
        xact::transaction(|| {
            self.has_doubts = !proof::due(subscription, Wanted::Doubted, 1)?.is_empty();
            let interval = subscription.audit_interval();
            if !interval.is_zero() && self.looked_at.is_none_or(|at| at.elapsed() >= LOOK_EVERY.min(interval)) {
                self.looked_at = Some(Instant::now());
                self.next_turn =
                    proof::next_turn_in(subscription.id)?.and_then(|time| Instant::now().checked_add(time));
            }
            Ok(())
        })
    }

    /// No process copies, or audits.
    pub fn start_if_due(&mut self, subscription: &Subscription) {
        let key = subscription.key();
        let (request, answered, rests_until, behind_since) = key.with(|entry| {
            (entry.requests.audits, entry.status.audited_for, entry.status.audit_rests_until, entry.status.behind_since)
        });
        let is_asked = request > answered;
        if !is_asked && !self.has_doubts && self.next_turn.is_none() {
            return;
        }
        let now = Instant::now();
        let is_behind =
            behind_since.is_some_and(|since| xact::now().saturating_sub(since) > subscription.delay_micros + MOST_LAG);
        let has_turn = self.next_turn.is_some_and(|at| at <= now) && xact::now() >= rests_until;
        let is_repeat = is_asked && request == self.request;
        if !(is_asked || !is_behind && (self.has_doubts || has_turn))
            || is_repeat && self.not_before.is_some_and(|at| now < at)
        {
            return;
        }
        if !is_repeat {
            self.backoff.reset();
        }
        self.request = request;
        self.not_before = Some(now + self.backoff.next_pause().min(Duration::from_secs(1)));
        self.has_doubts = false;
        self.next_turn = None;
        self.looked_at = None;
        match super::queue::spawn_helper(subscription, Task::Audit) {
            Ok(child) => self.child = child,
            Err(error) => give_up(subscription, error, request),
        }
    }
}

/// The tables stay in doubt, and the stream goes on.
pub fn give_up(subscription: &Subscription, error: Error, request: u64) {
    let failure = Failure::new(&error.during("comparing tables, while the stream goes on"));
    subscription.key().with(|entry| {
        entry.status.audited_for = request;
        if entry.status.shown_state() != crate::catalog::registry::State::Failed {
            entry.status.failure = failure;
        }
    });
}
