//! What a worker does between transactions: notices changes to the publications, has late tables copied and brings
//! them into the stream, and keeps sequences up.
use super::helpers;
use crate::apply::{Applier, stash};
use crate::catalog::origins;
use crate::catalog::registry::{Failure, State};
use crate::catalog::subscription::{Format, Subscription};
use crate::catalog::tables::{self, Phase, TableState};
use crate::error::{Error, Result};
use crate::orders::{self, Task};
use crate::pg::process::Child;
use crate::pg::{report, xact};
use crate::publisher::catalog::{self, Published};
use crate::publisher::{Publisher, raw};
use crate::retry::{self, Backoff};
use crate::schema::object::Awaits;
use crate::schema::{Ddl, create, reconcile, sequences};
use std::time::{Duration, Instant};
use stream::Lsn;

const LOOK_EVERY: Duration = Duration::from_secs(10);
const LOOK_AGAIN_AFTER: Duration = Duration::from_secs(1);
/// For a stream that is idle: every write checks too.
const CHECK_OWNER_EVERY: Duration = Duration::from_secs(2);

/// The process that copies beside the stream. It outlasts a session, since the stash does.
#[derive(Default)]
pub struct Copier {
    child: Option<Child>,
    not_before: Option<Instant>,
    request: u64,
    backoff: Backoff,
}

/// What the publisher's catalog said, to be acted on once the stream has reached the time of asking.
struct Look {
    tables: Vec<Published>,
    lsn: Lsn,
    request: u64,
    table_changes: u64,
}

pub struct Upkeep<'a> {
    copier: &'a mut Copier,
    look: Option<Look>,
    next_look: Instant,
    owner_checked_at: Instant,
    /// The request for which a look was last tried, if that failed.
    turned_away_for: Option<u64>,
    warnings: Backoff,
    /// The tables as the last look that was acted on found them, and the count of changes after it.
    last_look: Option<(Vec<Published>, u64)>,
    /// The count of table changes as of which the tables were last reviewed, and the position that is waited for.
    reviewed: Option<(u64, Option<Lsn>)>,
    wants_copier: bool,
}

impl<'a> Upkeep<'a> {
    pub fn new(copier: &'a mut Copier) -> Upkeep<'a> {
        Upkeep {
            copier,
            look: None,
            next_look: Instant::now(),
            owner_checked_at: Instant::now(),
            turned_away_for: None,
            warnings: Backoff::default(),
            last_look: None,
            reviewed: None,
            wants_copier: false,
        }
    }

    /// No local transaction is open.
    pub fn run(&mut self, applier: &mut Applier, position: Lsn) -> Result {
        let subscription = std::rc::Rc::clone(&applier.subscription);
        let (request, checked_for) = subscription.key().with(|entry| (entry.requests.checks, entry.status.checked_for));
        let mut answered = (!subscription.reads_catalog()).then_some(request);
        if self.look.as_ref().is_some_and(|look| look.table_changes != applier.table_changes()) {
            self.look = None;
            self.next_look = Instant::now();
        }
        if self.owner_checked_at.elapsed() >= CHECK_OWNER_EVERY {
            self.owner_checked_at = Instant::now();
            xact::transaction(|| subscription.require_same_trust())?;
        }
        if subscription.format == Format::Raw && Instant::now() >= self.next_look {
            self.next_look = Instant::now() + LOOK_EVERY;
            match xact::transaction(|| raw::keyless_tables(&subscription)) {
                Ok(Some(keyless)) if keyless.may_be_silent => self.warn(&subscription, keyless.warning),
                Err(error) if !retry::spares_stream(&error) => return Err(error),
                Err(error) => self.warn(&subscription, error.during("looking for tables with no replica identity")),
                Ok(_) => {}
            }
        }
        let is_asked = request > checked_for && self.turned_away_for != Some(request);
        if subscription.reads_catalog() && self.look.is_none() && (is_asked || Instant::now() >= self.next_look) {
            match self.take_look(&subscription, applier.table_changes(), request) {
                Ok(()) => {
                    self.turned_away_for = None;
                    subscription.key().with(|entry| entry.status.check_failed = false);
                    answered = self.look.is_none().then_some(request);
                }
                Err(error) if retry::spares_stream(&error) => self.turned_away(&subscription, error, request),
                Err(error) => return Err(error),
            }
        }
        if self.copier.child.take_if(|child| child.has_ended()).is_some() {
            self.reviewed = None;
        }
        self.review(applier, position)?;
        if let Some(look) = self.look.take_if(|look| position >= look.lsn) {
            xact::transaction(|| reconcile::reconcile(&subscription, &look.tables, look.lsn))?;
            applier.reload_tables();
            self.review(applier, position)?;
            answered = Some(look.request);
            self.last_look = Some((look.tables, applier.table_changes()));
        }
        if self.wants_copier
            && self.copier.child.is_none()
            && (self.copier.request != request || self.copier.not_before.is_none_or(|time| Instant::now() >= time))
        {
            self.copier.request = request;
            self.copier.not_before = Some(Instant::now() + self.copier.backoff.next_pause());
            match orders::spawn(subscription.key(), &subscription.name, Task::Copy) {
                Ok(child) => self.copier.child = Some(child),
                Err(error) => helpers::show_copy_failure(&subscription, error, request),
            }
        }
        answered.into_iter().for_each(|request| {
            subscription.key().with(|entry| entry.status.checked_for = entry.status.checked_for.max(request))
        });
        Ok(())
    }

    fn turned_away(&mut self, subscription: &Subscription, error: Error, request: u64) {
        self.turned_away_for = Some(request);
        if retry::passes_by_itself(&error) {
            self.next_look = Instant::now() + LOOK_AGAIN_AFTER;
            return;
        }
        self.next_look = Instant::now() + LOOK_EVERY;
        self.warn(subscription, error.during("looking at the publications, while the stream goes on"));
        subscription.key().with(|entry| {
            entry.status.check_failed = true;
            entry.status.failed_for = request;
        });
    }

    /// Shows an error that does not stop the stream, unless one that does is being shown.
    fn warn(&mut self, subscription: &Subscription, mut error: Error) {
        let failure = Failure::new(&error);
        subscription.key().with(|entry| {
            if entry.status.shown_state() != State::Failed {
                entry.status.failure = failure;
            }
        });
        if self.warnings.is_news(&error) {
            error.message = format!("subscription \"{}\": {}", subscription.name, error.message);
            report::warning(&error);
        }
    }

    fn take_look(&mut self, subscription: &Subscription, table_changes: u64, request: u64) -> Result {
        let began = Instant::now();
        let mut publisher = Publisher::of(subscription)?.sql()?;
        publisher.query("SET lock_timeout = '50ms'", &[])?;
        let tables = catalog::published(&mut publisher, &subscription.publications)?;
        let restart =
            catalog::slot(&mut publisher, &subscription.slot_name)?.map(|slot| slot.restart).unwrap_or_default();
        let position = catalog::flushed_position(&mut publisher)?;
        subscription.key().with(|entry| {
            entry.status.restart_lsn = restart;
            entry.status.publisher_lsn = entry.status.publisher_lsn.max(position);
        });
        xact::transaction(|| {
            catalog::require_publications(&mut publisher, &subscription.publications)?;
            if subscription.follow_ddl && subscription.capture_secret.is_none() {
                let ddl = Ddl { subscription, lsn: position };
                reconcile::add_enum_labels(ddl, &mut publisher)?;
                reconcile::add_partitions(ddl, &mut publisher, &tables)?;
            }
            Ok(())
        })?;
        let synced = xact::transaction(|| {
            // In a loop of subscriptions every node is written to, and its sequences are its own.
            if origins::has_subscribers()? && catalog::subscribes(&mut publisher)? {
                return Ok(());
            }
            sequences::sync(subscription, &mut publisher, sequences::Effort::Routine).map(drop)
        });
        if let Some(error) = synced.err().filter(|error| !retry::passes_by_itself(error)) {
            self.warn(subscription, error.during("keeping sequences up, while the stream goes on"));
        }
        if self.last_look.as_ref().is_none_or(|(last, changes)| *last != tables || *changes != table_changes) {
            self.look = Some(Look { tables, lsn: catalog::current_position(&mut publisher)?, request, table_changes });
        }
        // With thousands of tables a look takes a while, and it stays under a hundredth of the worker's time.
        self.next_look = Instant::now() + LOOK_EVERY.max(began.elapsed().min(Duration::from_secs(3)) * 100);
        Ok(())
    }

    /// Moves each table on as far as it can go.
    fn review(&mut self, applier: &mut Applier, position: Lsn) -> Result {
        let subscription = std::rc::Rc::clone(&applier.subscription);
        if self.reviewed.is_some_and(|(changes, awaited)| {
            changes == applier.table_changes() && awaited.is_none_or(|lsn| position < lsn)
        }) {
            return Ok(());
        }
        let unready = || xact::transaction(|| tables::unready(subscription.id));
        for mut table in unready()?.into_iter().filter(|table| table.state == Phase::Copied) {
            xact::transaction(|| {
                if table.stale_at.known().is_some_and(|stale| stale >= table.from_lsn) {
                    return table.start_over(true);
                }
                table.state = Phase::CatchingUp;
                table.save()?;
                stash::replay(&subscription, &table)
            })?;
            applier.reload_tables();
        }
        let (ready, left): (Vec<TableState>, Vec<TableState>) =
            unready()?.into_iter().partition(|table| table.is_live() && position >= table.mixed_until);
        xact::transaction(|| {
            ready.into_iter().try_for_each(|table| TableState { state: Phase::Ready, ..table }.save())
        })?;
        if left.is_empty() {
            let ddl = Ddl { subscription: &subscription, lsn: position };
            xact::transaction(|| create::pending_parts(ddl, Awaits::AllTables))?
                .iter()
                .try_for_each(|part| xact::transaction(|| create::part(ddl, part)))?;
            self.copier.backoff.reset();
        }
        self.wants_copier = left.iter().any(|table| !table.is_live());
        self.reviewed = Some((
            applier.table_changes(),
            left.iter().filter(|table| table.is_live()).map(|table| table.mixed_until).min(),
        ));
        subscription.key().with(|entry| {
            entry.status.settled = left.is_empty();
            entry.status.copy_failed = entry.status.copy_failed && self.wants_copier;
        });
        Ok(())
    }
}
