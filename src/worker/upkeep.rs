//! What a worker does between transactions: runs the [`Check`], has late tables copied, and brings them into the stream.
use super::auditor::Auditor;
use super::check::Check;
use super::{helpers, queue};
use crate::apply::{Applier, stash};
use crate::catalog::subscription::{OnConflict, Subscription};
use crate::catalog::tables::{self, Phase, TableState};
use crate::catalog::{life, stamps};
use crate::database::sync;
use crate::error::{Error, Result};
use crate::orders::Task;
use crate::pg::process::Child;
use crate::pg::{hooks, xact};
use crate::retry::Backoff;
use crate::schema::pending::Awaits;
use crate::schema::poll::refusal::Inquiries;
use crate::schema::{Ddl, parts};
use std::rc::Rc;
use std::time::{Duration, Instant};
use stream::Lsn;
use stream::life::Event;

/// For a stream that is idle: every write checks the owner and its own table too.
const CHECK_LOCALLY_EVERY: Duration = Duration::from_secs(2);

/// A copy is of now, and finds the schema here in line once a check has been acted on. Under a backlog it does not wait.
const WAIT_FOR_CHECK: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Job {
    Tables,
    /// All else of the database, once every table is ready.
    Objects,
}

/// The process that copies beside the stream. It outlasts a session, since the stash does.
#[derive(Default)]
pub struct Copier {
    child: Option<Child>,
    not_before: Option<Instant>,
    request: u64,
    backoff: Backoff,
    wanted: Option<Job>,
    /// Since when it has been due, and has waited for a check.
    due_since: Option<Instant>,
    /// It takes turns with the copier, so that a subscription needs no further worker slot.
    auditor: Auditor,
}

/// What held when the tables were last reviewed.
#[derive(Clone, Copy)]
struct Reviewed {
    table_changes: u64,
    catalog_changes: u64,
    /// The position at which a table will have caught up.
    awaited: Option<Lsn>,
}

pub struct Upkeep<'a> {
    subscription: Rc<Subscription>,
    copier: &'a mut Copier,
    pub check: Check,
    request: u64,
    checked_locally_at: Instant,
    counted_at: Instant,
    reviewed: Option<Reviewed>,
}

impl<'a> Upkeep<'a> {
    /// `failure` is what kept the last session from applying something.
    pub fn start(
        copier: &'a mut Copier,
        applier: &mut Applier,
        position: Lsn,
        failure: Option<&Error>,
    ) -> Result<Upkeep<'a>> {
        let subscription = Rc::clone(&applier.subscription);
        let request = subscription.key().with(|entry| entry.requests.checks);
        let mut check = Check::new(&subscription);
        let mut reviewed = None;
        review(applier, position, copier, &mut reviewed)?;
        check.before_streaming(applier, request, failure)?;
        let mut upkeep = Upkeep {
            subscription,
            copier,
            check,
            request,
            checked_locally_at: Instant::now(),
            counted_at: Instant::now(),
            reviewed,
        };
        upkeep.run(applier, position)?;
        Ok(upkeep)
    }

    /// Whether something is under way that only time, or another process, moves on.
    pub fn has_work(&self) -> bool {
        self.copier.wanted.is_some()
            || self.copier.child.is_some()
            || self.copier.auditor.has_work()
            || self.check.is_waiting()
    }

    /// No local transaction is open.
    pub fn run(&mut self, applier: &mut Applier, position: Lsn) -> Result {
        let (request, stores_counts) = self
            .subscription
            .key()
            .with(|entry| (entry.requests.checks, std::mem::take(&mut entry.requests.stores_counts)));
        if stores_counts || self.counted_at.elapsed() >= CHECK_LOCALLY_EVERY {
            self.counted_at = Instant::now();
            if applier.table_counts.has_unstored() {
                applier.table_counts.store()?;
            }
            self.subscription.key().with(|entry| entry.status.counted_lsn = position);
        }
        let is_auditing = self.copier.auditor.is_running();
        if request != self.request || self.checked_locally_at.elapsed() >= CHECK_LOCALLY_EVERY {
            self.request = request;
            self.checked_locally_at = Instant::now();
            xact::transaction(|| self.subscription.require_same_trust())?;
            let has_news = self.copier.wanted.is_none() && xact::transaction(|| sync::is_due(&self.subscription))?;
            self.reviewed.take_if(|reviewed| has_news || reviewed.catalog_changes != hooks::catalog_changes());
            self.copier.auditor.look(&self.subscription)?;
            if self.subscription.on_conflict == OnConflict::LatestWins {
                xact::transaction(stamps::sweep)?;
            }
        }
        if self.copier.child.take_if(|child| child.has_ended()).is_some() {
            self.reviewed = None;
            // Whatever is due next is new work, unless this has failed or is starting over.
            if self.subscription.key().with(|entry| std::mem::take(&mut entry.status.has_brought_objects)) {
                self.copier.backoff.reset();
                self.copier.not_before = None;
            }
        }
        review(applier, position, self.copier, &mut self.reviewed)?;
        if self.copier.is_due(request) {
            self.check.is_fresh(applier);
        }
        self.check.read(applier, request)?;
        if std::mem::take(&mut self.check.has_found_work) {
            self.reviewed = None;
            review(applier, position, self.copier, &mut self.reviewed)?;
        }
        self.check.act(applier, position, |applier| review(applier, position, self.copier, &mut self.reviewed))?;
        if !self.copier.is_due(request) {
            if self.copier.child.is_none() && !is_auditing {
                self.copier.auditor.start_if_due(&self.subscription);
            }
        } else if is_auditing {
            if self.copier.wanted == Some(Job::Tables) {
                self.copier.auditor.interrupt();
            }
        } else {
            let since = *self.copier.due_since.get_or_insert_with(Instant::now);
            let is_fresh = self.check.is_fresh(applier);
            if is_fresh || since.elapsed() >= WAIT_FOR_CHECK {
                self.subscription
                    .key()
                    .with(|entry| entry.status.copies_early = !is_fresh && !entry.status.check_failed);
                self.copier.start(&self.subscription, request);
            }
        }
        Ok(())
    }
}

impl Copier {
    fn is_due(&self, request: u64) -> bool {
        let is_backing_off = || self.request == request && self.not_before.is_some_and(|time| Instant::now() < time);
        self.wanted.is_some() && self.child.is_none() && !is_backing_off()
    }

    fn start(&mut self, subscription: &Subscription, request: u64) {
        self.due_since = None;
        self.request = request;
        self.not_before = Some(Instant::now() + self.backoff.next_pause());
        let task = if self.wanted == Some(Job::Objects) { Task::Objects } else { Task::Copy };
        match queue::spawn_helper(subscription, task) {
            Ok(None) => {
                self.backoff.reset();
                self.not_before = Some(Instant::now() + queue::AGAIN_AFTER);
            }
            Ok(child) => self.child = child,
            Err(error) => helpers::show_copy_failure(subscription, error, request),
        }
    }
}

/// Applies the stash of a table whose copy is in.
fn go_live(subscription: &Rc<Subscription>, table: &TableState) -> Result {
    let mut inquiries = Inquiries::default();
    loop {
        let replayed = xact::transaction(|| {
            let Some(mut table) = tables::by_id(table.id)?.filter(|now| now.state == Phase::Copied) else {
                return Ok(());
            };
            if table.stale_at.known().is_some_and(|stale| stale >= table.from_lsn) {
                return table.start_over(true);
            }
            table.advance(Event::StashReplayed)?;
            // A row is parked only once the publisher has been asked about it.
            stash::replay(subscription, &table, &|error| {
                !inquiries.is_worth_asking(subscription, table.remote_oid, table.from_lsn, error)
            })
        });
        let Err(error) = replayed else { return Ok(()) };
        if !inquiries.is_worth_asking(subscription, table.remote_oid, table.from_lsn, &error) {
            return Err(error);
        }
        inquiries.ask(subscription, table.remote_oid, table.from_lsn, &error)?;
    }
}

/// Moves each table on as far as it can go.
fn review(applier: &mut Applier, position: Lsn, copier: &mut Copier, reviewed: &mut Option<Reviewed>) -> Result {
    let is_current = |reviewed: Reviewed| {
        reviewed.table_changes == applier.table_changes() && reviewed.awaited.is_none_or(|lsn| position < lsn)
    };
    if reviewed.is_some_and(is_current) {
        return Ok(());
    }
    let subscription = Rc::clone(&applier.subscription);
    let catalog_changes = hooks::catalog_changes();
    let unready = || xact::transaction(|| tables::unready(subscription.id));
    for table in unready()?.into_iter().filter(|table| table.state == Phase::Copied) {
        go_live(&subscription, &table)?;
        applier.reload_tables();
    }
    if xact::transaction(|| life::follow_local_tables(&subscription, position))? {
        applier.reload_tables();
    }
    let (ready, left): (Vec<TableState>, Vec<TableState>) =
        unready()?.into_iter().partition(|table| table.is_live() && position >= table.mixed_until);
    xact::transaction(|| ready.into_iter().try_for_each(|mut table| table.advance(Event::CaughtUp)))?;
    xact::transaction(stamps::place_triggers)?;
    if left.is_empty() {
        let ddl = Ddl { subscription: &subscription, lsn: position };
        for part in xact::transaction(|| parts::pending(ddl, Awaits::AllTables))? {
            xact::transaction(|| parts::create(ddl, &part))?;
        }
    }
    let are_objects_due = left.is_empty() && xact::transaction(|| sync::is_due(&subscription))?;
    if left.is_empty() && !(are_objects_due && copier.wanted == Some(Job::Objects)) {
        copier.backoff.reset();
    }
    copier.wanted = match left.iter().any(|table| !table.is_live()) {
        true => Some(Job::Tables),
        false => are_objects_due.then_some(Job::Objects),
    };
    let awaited = left.iter().filter(|table| table.is_live()).map(|table| table.mixed_until).min();
    *reviewed = Some(Reviewed { table_changes: applier.table_changes(), catalog_changes, awaited });
    subscription.key().with(|entry| {
        entry.status.settled = left.is_empty();
        entry.status.copy_failed &= copier.wanted.is_some();
    });
    Ok(())
}
