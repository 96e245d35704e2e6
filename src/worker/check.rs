//! The routine check of the publisher's catalog, for what the stream does not announce.
//!
//! It is read beside the stream. Tables are brought into line with it only once the stream has reached the time of reading.
use crate::apply::Applier;
use crate::background::{self, Background};
use crate::catalog::due::{self, Due};
use crate::catalog::moves::Move;
use crate::catalog::proof::{self, Cause};
use crate::catalog::registry::{Failure, State};
use crate::catalog::subscription::Subscription;
use crate::catalog::{origins, owners, tables};
use crate::error::{Error, Kind, Result};
use crate::orders::{self, Task};
use crate::pg::{hooks, process, report, xact};
use crate::publisher::catalog::{self, Published};
use crate::publisher::questions::Desk;
use crate::publisher::raw::{self, Keyless};
use crate::publisher::survey::{self, Survey, Whole};
use crate::retry::{self, Backoff};
use crate::schema::poll::{self, Findings};
use crate::schema::{Ddl, reconcile, sequences};
use std::rc::Rc;
use std::time::{Duration, Instant};
use stream::Lsn;

const EVERY: Duration = Duration::from_secs(10);
/// Up to this many tables and sequences, each check reads the whole catalog.
const FEW_OBJECTS: u32 = 500;
/// Past that, for each of them: the time between two such readings, and the least if the catalog has been written to.
/// Even the least keeps them under a hundredth of one of the publisher's cores.
const REST_FOR_OBJECT: Duration = Duration::from_millis(40);
const LEAST_REST_FOR_OBJECT: Duration = Duration::from_millis(4);
const AGAIN_AFTER: Duration = Duration::from_secs(1);

enum Answer {
    Survey(Box<Survey>, Findings),
    Raw(Option<Keyless>),
    /// Whether the catalog has been written to.
    Glance(bool),
}

enum Stage {
    Idle {
        until: Instant,
    },
    Reading(Background<Result<Answer>>),
    /// Until the stream is at `lsn`.
    Waiting {
        tables: Vec<Published>,
        others: Option<String>,
        findings: Findings,
        lsn: Lsn,
    },
}

pub struct Check {
    subscription: Rc<Subscription>,
    stage: Stage,
    /// When the latest check began, the request that it answers, and the count of table changes then.
    began: Instant,
    request: u64,
    table_changes: u64,
    /// The tables as the last check that was acted on found them, and the count of changes after it.
    known: Option<(Rc<Vec<Published>>, u64)>,
    /// The last check passed over a table that was being copied, so its request is answered by the next.
    is_incomplete: bool,
    /// The version of the types, sequences and functions then.
    others: Option<Option<String>>,
    questions: Rc<Desk>,
    warnings: Backoff,
    tender: Option<process::Child>,
    /// The version of the tables that come by comparison, when their rows last fell due.
    compared_rows: Option<String>,
    /// The count of changes to this database's catalog, when its tables' files were last looked at.
    catalog_changes: Option<u64>,
    /// The last check has not looked at the other objects, since their comparison was resting.
    is_put_off: bool,
    /// When the whole catalog was last read, its count of writes then, and how many tables and sequences it had.
    surveyed: Option<(Instant, String, u32)>,
    /// Objects or rows have fallen due. The caller takes this back.
    pub has_found_work: bool,
}

/// `tables` and `others` are as the last check that was acted on found them.
async fn take_survey(
    subscription: Rc<Subscription>,
    tables: Option<Rc<Vec<Published>>>,
    others: Option<Option<String>>,
) -> Result<Answer> {
    let (mut connection, catalog) = survey::begin(&subscription).await?;
    let with_others = subscription.polls_schema() && others.as_ref() != Some(&catalog.others);
    let has_changed = with_others || tables.is_none_or(|known| *known != catalog.tables);
    let mut findings = Findings::default();
    if has_changed && subscription.polls_schema() {
        findings = Findings::read(&subscription, &mut connection, &catalog.tables, with_others).await?;
    }
    let survey = survey::finish(&subscription, connection, catalog, has_changed).await?;
    Ok(Answer::Survey(Box::new(survey), findings))
}

/// For the rows that come, on either side, by no way that we see.
fn note_unsent_changes(subscription: &Subscription, published: &[Published]) -> Result {
    for table in published.iter().filter(|table| table.membership.has_unlogged_partition) {
        let reason = "it has an unlogged partition on the publisher, whose changes are not sent";
        let state = tables::by_oid(subscription.id, table.oid)?;
        state.map_or(Ok(()), |state| proof::doubt(state.id, Cause::Gap, reason))?;
    }
    proof::note_unseen_writers(subscription.id)
}

impl Check {
    pub fn new(subscription: &Rc<Subscription>) -> Check {
        let now = Instant::now();
        Check {
            subscription: Rc::clone(subscription),
            stage: Stage::Idle { until: now },
            began: now,
            request: 0,
            table_changes: 0,
            known: None,
            is_incomplete: false,
            others: None,
            questions: Rc::default(),
            warnings: Backoff::default(),
            tender: None,
            compared_rows: None,
            catalog_changes: None,
            is_put_off: false,
            surveyed: None,
            has_found_work: false,
        }
    }

    /// For the stream to reach what it has read.
    pub fn is_waiting(&self) -> bool {
        matches!(self.stage, Stage::Waiting { .. })
    }

    /// How soon it should be run again, while it is reading.
    pub fn next_step_in(&self) -> Option<Duration> {
        match self.stage {
            Stage::Reading(_) => Some(background::pause_after(self.began.elapsed())),
            Stage::Waiting { .. } => self.questions.next_step_in(),
            Stage::Idle { .. } => None,
        }
    }

    /// Whether the schema here has been brought into line since a table last changed. If not, a check is started soon.
    pub fn is_fresh(&mut self, applier: &Applier) -> bool {
        let is_fresh = self.known.as_ref().is_some_and(|(_, changes)| *changes == applier.table_changes());
        if let (Stage::Idle { until }, false) =
            (&mut self.stage, is_fresh || self.table_changes == applier.table_changes())
        {
            *until = Instant::now();
        }
        is_fresh || !self.subscription.polls_schema()
    }

    /// Reads to the end, since the first rows may need a partition or an enum label.
    pub fn before_streaming(&mut self, applier: &mut Applier, request: u64, failure: Option<&Error>) -> Result {
        process::poll(None, || {
            self.read(applier, request)?;
            Ok(self.next_step_in().is_none().then_some(()))
        })?;
        if let (Stage::Waiting { tables, lsn, .. }, Some(failure)) = (&self.stage, failure) {
            let copy = || reconcile::copy_interrupted(&self.subscription, tables, *lsn, failure);
            if xact::transaction(copy)? {
                applier.reload_tables();
            }
        }
        Ok(())
    }

    /// Starts a check if one is due, and takes its reading a step further.
    pub fn read(&mut self, applier: &Applier, request: u64) -> Result {
        let is_due = match self.stage {
            Stage::Idle { .. } if self.is_incomplete && self.table_changes != applier.table_changes() => true,
            Stage::Idle { until } => request != self.request || Instant::now() >= until,
            Stage::Reading(_) => false,
            // The catalog may have been read before a change that the stream has made since.
            Stage::Waiting { .. } => self.table_changes != applier.table_changes(),
        };
        if is_due {
            self.begin(applier.table_changes(), request)?;
        }
        let Stage::Reading(reading) = &mut self.stage else { return Ok(()) };
        let Some(answer) = reading.step() else { return Ok(()) };
        self.stage = Stage::Idle { until: Instant::now() + EVERY };
        match answer.and_then(|answer| self.take(answer)) {
            Err(error) if retry::spares_stream(&error) => self.turned_away(error),
            outcome => outcome?,
        }
        Ok(())
    }

    fn begin(&mut self, table_changes: u64, request: u64) -> Result {
        self.began = Instant::now();
        let is_routine = request == self.request && self.table_changes == table_changes && !self.is_incomplete;
        if let (Some((at, writes, objects)), true) = (self.surveyed.clone(), is_routine)
            && objects > FEW_OBJECTS
            && at.elapsed() < REST_FOR_OBJECT * objects
        {
            let subscription = Rc::clone(&self.subscription);
            let may_read = at.elapsed() >= LEAST_REST_FOR_OBJECT * objects;
            let glance = async move { Ok(Answer::Glance(survey::glance(&subscription).await? != writes && may_read)) };
            self.stage = Stage::Reading(Background::new(glance));
            return Ok(());
        }
        self.surveyed = None;
        if std::mem::take(&mut self.is_incomplete) {
            self.known = None;
        }
        self.questions = Rc::default();
        self.request = request;
        self.table_changes = table_changes;
        let subscription = Rc::clone(&self.subscription);
        let known = self.known.clone().filter(|(_, changes)| *changes == table_changes).map(|(tables, _)| tables);
        if subscription.reads_catalog() {
            self.stage = Stage::Reading(Background::new(take_survey(subscription, known, self.others.clone())));
            return Ok(());
        }
        self.answer_request();
        self.stage =
            Stage::Reading(Background::new(async { raw::keyless_in_background(subscription).await.map(Answer::Raw) }));
        Ok(())
    }

    fn take(&mut self, answer: Answer) -> Result {
        match answer {
            Answer::Survey(survey, findings) => return self.take_survey(*survey, findings),
            Answer::Raw(Some(keyless)) if keyless.may_be_silent => {
                xact::transaction(|| {
                    let reason = "it has no replica identity, so the plugin may leave out its updates and deletes";
                    for name in &keyless.tables {
                        tables::by_name(self.subscription.id, name)?
                            .map_or(Ok(()), |table| proof::doubt(table.id, Cause::Gap, reason))?;
                    }
                    Ok(())
                })?;
                self.warn(keyless.warning)
            }
            Answer::Glance(true) => (self.surveyed, self.stage) = (None, Stage::Idle { until: Instant::now() }),
            Answer::Raw(_) | Answer::Glance(false) => {}
        }
        Ok(())
    }

    /// Does what is harmless ahead of the stream.
    fn take_survey(&mut self, survey: Survey, findings: Findings) -> Result {
        let Survey { mut connection, mut catalog, whole, sequences, changed_by } = survey;
        let writes = std::mem::take(&mut catalog.writes);
        let subscription = Rc::clone(&self.subscription);
        let objects = catalog.tables.iter().map(|table| 1 + table.membership.partitions.len()).sum::<usize>()
            + sequences.as_ref().map_or(0, Vec::len);
        let surveyed = (Instant::now(), writes, objects as u32);
        xact::transaction(|| {
            if !catalog.has_all_publications {
                catalog::require_publications(&mut connection, &subscription.publications)?;
            }
            let ddl = Ddl { subscription: &subscription, lsn: catalog.flushed };
            if subscription.polls_schema() { reconcile::add_labels_of(ddl, &catalog.enums) } else { Ok(()) }
        })?;
        whole.map_or(Ok(()), |whole| self.follow_whole(whole))?;
        if self.catalog_changes.replace(hooks::catalog_changes()) != self.catalog_changes {
            xact::transaction(|| proof::follow_local_storage(subscription.id))?;
        }
        xact::transaction(|| note_unsent_changes(&subscription, &catalog.tables))?;
        let has_way_back = xact::transaction(|| Move::of(&subscription))?.has_way_back;
        if catalog.has_fence || has_way_back {
            // One at a time, since each may wait for a while.
            self.tender.take_if(|child| child.has_ended());
            if self.tender.is_none() {
                let spawned = orders::spawn(subscription.key(), &subscription.name, Task::Tend);
                self.tender = spawned.map_err(|error| self.warn(error.during("tending a move"))).ok();
            }
        }
        let synced = xact::transaction(|| {
            // In a loop of subscriptions every node is written to, and its sequences are its own.
            if catalog.subscribes && origins::has_subscribers()? {
                return Ok(());
            }
            sequences::keep_up(&subscription, sequences?)
        });
        // The sequence may be about to be widened here too.
        let may_pass = |error: &Error| error.code == sequences::OUT_OF_RANGE && findings.has_others();
        if let Some(error) = synced.err().filter(|error| !error.passes_by_itself() && !may_pass(error)) {
            self.warn(error.during("keeping sequences up, while the stream goes on"));
        }
        subscription.key().with(|entry| entry.status.check_failed = false);
        self.surveyed = Some(surveyed).filter(|_| !self.is_put_off);
        match changed_by {
            Some(lsn) => self.stage = Stage::Waiting { tables: catalog.tables, others: catalog.others, findings, lsn },
            None => self.answer_request(),
        }
        Ok(())
    }

    /// Has the schemas compared, or the rows that no stream carries, if the publisher's have moved.
    fn follow_whole(&mut self, Whole { version, compared_rows }: Whole) -> Result {
        let subscription = &self.subscription;
        let key = subscription.key();
        let is_resting = key.with(|entry| {
            entry.status.has_compared_tables = compared_rows.is_some();
            xact::now() < entry.status.objects_rest_until && !entry.requests.is_awaited()
        });
        self.is_put_off = is_resting;
        if is_resting {
            return Ok(());
        }
        let has_changed = xact::transaction(|| {
            let has_changed = due::note_version(key.id, &version)?;
            if has_changed && subscription.follow_ddl {
                due::fall_due(key.id, Due::Schema)?;
            }
            Ok(has_changed)
        })?;
        let compared_rows = compared_rows.map(|version| format!("{} {version}", subscription.audit_round()));
        let has_other_rows = compared_rows.is_some() && compared_rows != self.compared_rows;
        if has_changed || has_other_rows {
            key.with(|entry| entry.requests.row_syncs += 1);
            self.has_found_work = true;
        }
        self.compared_rows = compared_rows;
        Ok(())
    }

    /// Brings the tables into line with the check, if the stream has reached it. Then `review` sees to their phases.
    pub fn act(&mut self, applier: &mut Applier, position: Lsn, review: impl FnOnce(&mut Applier) -> Result) -> Result {
        let Stage::Waiting { tables, others, findings, lsn } = &mut self.stage else { return Ok(()) };
        if position < *lsn || self.table_changes != applier.table_changes() || self.questions.awaited().is_some() {
            return Ok(());
        }
        let ddl = Ddl { subscription: &self.subscription, lsn: *lsn };
        xact::transaction(|| owners::refresh(self.subscription.id))?;
        xact::transaction(|| poll::types_reached(ddl, findings))?;
        self.questions.turn_to(Some(*lsn));
        match self.questions.serve(|| xact::transaction(|| reconcile::reconcile(ddl, tables, findings))) {
            Err(error) if error.kind == Kind::Unanswered => return Ok(()),
            is_complete => self.is_incomplete = !is_complete?,
        }
        self.others = Some(others.take());
        applier.reload_tables();
        review(applier)?;
        self.known = Some((Rc::new(std::mem::take(tables)), applier.table_changes()));
        self.stage = Stage::Idle { until: Instant::now() + EVERY };
        if !self.is_incomplete {
            self.answer_request();
        }
        Ok(())
    }

    fn answer_request(&self) {
        self.subscription.key().with(|entry| entry.status.checked_for = entry.status.checked_for.max(self.request))
    }

    fn turned_away(&mut self, error: Error) {
        if error.passes_by_itself() {
            self.stage = Stage::Idle { until: Instant::now() + AGAIN_AFTER };
            return;
        }
        self.warn(error.during("checking the publisher's catalog, while the stream goes on"));
        self.subscription.key().with(|entry| {
            entry.status.check_failed = true;
            entry.status.failed_for = self.request;
        });
    }

    /// Shows an error that does not stop the stream, unless one that does is being shown.
    fn warn(&mut self, mut error: Error) {
        let failure = Failure::new(&error);
        self.subscription.key().with(|entry| {
            if entry.status.shown_state() != State::Failed {
                entry.status.failure = failure;
            }
        });
        if self.warnings.is_news(&error) {
            error.message = format!("subscription \"{}\": {}", self.subscription.name, error.message);
            report::warning(&error);
        }
    }
}
