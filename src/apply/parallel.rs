//! `apply_workers` above 1: helpers apply runs of source transactions side by side, and commit them in source order.
//!
//! A run starts only once the runs that touch its keys are committed. What keys cannot show, such as a row that two
//! triggers both write, shows as a lock: a helper that waits for its turn while the one ahead waits for a lock rolls
//! back and does its run again in turn, so the helpers never wait for each other in a circle. Any error ends the round,
//! and the worker applies the rest itself, with all its means of finding the fault.
use super::batch::Batch;
use super::binding::Binding;
use super::{Applier, commit_at};
use crate::catalog::registry::{Counts, Key, Turns};
use crate::catalog::subscription::Subscription;
use crate::catalog::table_counts::TableCounts;
use crate::error::{Error, Kind, Result};
use crate::orders::{self, Task};
use crate::pg::mailbox::Mailbox;
use crate::pg::tempfile::TempFile;
use crate::pg::{process, report, spi, xact};
use serde::{Deserialize, Serialize};
use std::collections::{HashMap, hash_map};
use std::rc::Rc;
use std::time::{Duration, Instant};
use stream::message::{Begin, Commit, Message};
use stream::schedule::{Dependencies, Run, Touch};
use stream::sequence::{Sequencer, Transaction};
use stream::{Lsn, frame};

/// A round ends within this many transactions, so that the worker comes back to its connection.
const ROUND: usize = 32_768;
/// And within about this time.
const ROUND_TIME: Duration = Duration::from_secs(1);
const RESPAWN_AFTER: Duration = Duration::from_secs(10);

/// What precedes the messages of a run.
#[derive(Serialize, Deserialize)]
struct Assignment {
    turn: usize,
    /// How many runs have to be committed before this one starts.
    after: usize,
    /// The tables that the helper does not know yet.
    bindings: Vec<Binding>,
}

struct Helper {
    mailbox: Mailbox,
    knows: HashMap<u32, Rc<Binding>>,
}

#[derive(Default)]
pub struct Helpers {
    helpers: Vec<Helper>,
    spawned_at: Option<Instant>,
}

/// The transactions that can be shared out.
#[derive(Default)]
pub struct Round {
    transactions: usize,
    dependencies: Dependencies,
    bindings: HashMap<u32, Rc<Binding>>,
}

impl Helpers {
    /// Has helpers apply the runs. Returns the position that they have stored, and the end of that commit record.
    pub fn share(
        &mut self,
        subscription: &Subscription,
        round: &Round,
        runs: &[Run],
        sequencer: &Sequencer<TempFile>,
    ) -> Result<Option<(Lsn, Lsn)>> {
        self.start(subscription);
        if self.helpers.is_empty() {
            return Ok(None);
        }
        let key = subscription.key();
        key.with(|entry| entry.turns = Turns { pids: entry.turns.pids, ..Turns::default() });
        let transactions: Vec<_> = sequencer.shareable().take(round.transactions).collect();
        let turns = report::catch(|| {
            let sent = self.send(key, round, runs, &transactions)?;
            self.await_ends(key, sent)
        });
        // After any error only the origins can say what was committed, and a new session reads them.
        let turns = turns.map_err(|error| Error::new(Kind::Reconnect, error.message.clone()))?;
        Ok((turns.committed > 0).then_some((turns.source_end, turns.local_end)))
    }

    /// Returns how many runs have been sent.
    fn send(
        &mut self,
        key: Key,
        round: &Round,
        runs: &[Run],
        transactions: &[&Transaction<TempFile>],
    ) -> Result<usize> {
        let count = self.helpers.len();
        for (turn, run) in runs.iter().enumerate() {
            let helper = &mut self.helpers[turn % count];
            let mut bindings = Vec::new();
            if turn < count {
                for (&id, binding) in round.bindings.iter() {
                    if helper.knows.get(&id).is_none_or(|known| !Rc::ptr_eq(known, binding)) {
                        bindings.push((**binding).clone());
                    }
                }
            }
            let mut mail = Vec::new();
            frame::pack(&mut mail, &serde_json::to_vec(&Assignment { turn, after: run.after, bindings })?);
            for Transaction { xid, commit, body, .. } in &transactions[run.transactions.clone()] {
                let begin = Begin { commit_lsn: commit.commit_lsn, commit_time: commit.commit_time, xid: *xid };
                frame::pack(&mut mail, &Message::Begin(begin).to_bytes());
                body.plain_messages().into_iter().flatten().for_each(|message| frame::pack(&mut mail, message));
                frame::pack(&mut mail, &Message::Commit(*commit).to_bytes());
            }
            if key.with(|entry| entry.turns.failed) || !helper.mailbox.send(&mail) {
                return Ok(turn);
            }
            if turn < count {
                helper.knows.extend(round.bindings.clone());
            }
        }
        Ok(runs.len())
    }

    fn await_ends(&self, key: Key, runs: usize) -> Result<Turns> {
        loop {
            let turns = key.with(|entry| entry.turns);
            if turns.ended >= runs {
                return Ok(turns);
            }
            if self.helpers.iter().any(|helper| helper.mailbox.has_lost_reader()) {
                return Err(Error::new(Kind::Reconnect, "an apply helper has exited"));
            }
            process::wait(None, Duration::from_millis(100));
        }
    }

    /// There may be none to be had just now.
    fn start(&mut self, subscription: &Subscription) {
        if self.helpers.iter().any(|helper| helper.mailbox.has_lost_reader()) {
            self.helpers.clear();
        }
        if !self.helpers.is_empty() || self.spawned_at.is_some_and(|then| then.elapsed() < RESPAWN_AFTER) {
            return;
        }
        self.spawned_at = Some(Instant::now());
        for lane in 0..subscription.apply_workers {
            let mut mailbox = Mailbox::create();
            match orders::spawn(subscription.key(), &subscription.name, Task::Apply(lane, mailbox.address())) {
                Ok(process) => {
                    mailbox.expect(process);
                    self.helpers.push(Helper { mailbox, knows: HashMap::new() });
                }
                Err(error) => {
                    let doing = format!("starting the apply helpers of subscription \"{}\"", subscription.name);
                    return report::warning(&error.during(doing));
                }
            }
        }
    }
}

impl Round {
    /// Reads up to the first transaction that needs more than writing rows to tables that are ready.
    pub fn survey(applier: &mut Applier, sequencer: &Sequencer<TempFile>, each: Duration) -> Result<Round> {
        let mut round = Round::default();
        let mut touches = Vec::new();
        // For each table: its OID here, and which columns tell its rows apart, if any do.
        let mut tables = HashMap::<u32, (u32, Option<Vec<bool>>)>::new();
        let is_plain = |binding: &&Rc<Binding>| {
            let table = &binding.table;
            table.is_live() && !table.has_parked && table.from_lsn.max(table.mixed_until) <= sequencer.position()
        };
        for transaction in sequencer.shareable().take((ROUND_TIME.div_duration_f64(each) as usize).clamp(64, ROUND)) {
            let Some(messages) = transaction.body.plain_messages() else { break };
            touches.clear();
            for message in messages {
                let Ok(Message::Change { relation, change }) = Message::parse(message) else { return Ok(round) };
                let (table, key) = match tables.entry(relation) {
                    hash_map::Entry::Occupied(known) => known.into_mut(),
                    hash_map::Entry::Vacant(place) => {
                        let Some(binding) = applier.relations.settled(relation).filter(is_plain).cloned() else {
                            return Ok(round);
                        };
                        applier.open();
                        let (written, keeps_keys) = applier.batch.transformed(&binding)?;
                        // A shard's position has one writer.
                        let Some(target) = applier.batch.target(&written)? else { return Ok(round) };
                        let is_independent =
                            keeps_keys && target.has_independent_keys()? && !binding.table.is_later_source;
                        let key = binding.announced.columns.iter().map(|column| column.key).collect();
                        round.bindings.insert(relation, Rc::clone(&binding));
                        place.insert((target.table().oid.to_u32(), is_independent.then_some(key)))
                    }
                };
                touches.extend(Touch::of(*table, key.as_deref(), change));
            }
            round.dependencies.push(&touches);
            round.transactions += 1;
        }
        Ok(round)
    }

    /// Counts the changes that helpers have committed, up to `position`. Returns their number.
    pub fn count(&self, counts: &mut TableCounts, sequencer: &Sequencer<TempFile>, position: Lsn) -> u64 {
        let mut changes = 0;
        let committed = sequencer.shareable().take_while(|transaction| transaction.commit.end_lsn <= position);
        for message in committed.filter_map(|transaction| transaction.body.plain_messages()).flatten() {
            if let Ok(Message::Change { relation, change }) = Message::parse(message)
                && let Some(binding) = self.bindings.get(&relation)
            {
                counts.count(binding.table.id, change);
                changes += 1;
            }
        }
        counts.commit();
        changes
    }

    pub fn transactions(&self) -> usize {
        self.transactions
    }

    /// `None` if sharing them out would gain nothing.
    pub fn runs(&self, workers: usize, each: Duration) -> Option<Vec<Run>> {
        self.dependencies.runs(workers, each)
    }
}

/// The life of a helper, whose origin is active.
pub fn help(subscription: &Rc<Subscription>, mut mailbox: Mailbox) -> Result {
    let key = subscription.key();
    let mut bindings = HashMap::new();
    while let Some(mail) = mailbox.receive() {
        process::reload_settings();
        let header = frame::unpack(mail).next().transpose()?.unwrap_or_default();
        let Assignment { turn, mut after, bindings: news } = serde_json::from_slice(header)?;
        bindings.extend(news.into_iter().map(|binding| (binding.announced.id, Rc::new(binding))));
        let committed = loop {
            if !await_commits(key, after, false)? {
                break None;
            }
            match xact::attempt(|| apply(subscription, &bindings, &mail[4 + header.len()..], turn)) {
                Ok(outcome) => break Some(outcome),
                Err(_) if after < turn => after = turn,
                Err(_) => break None,
            }
        };
        let (leader, pids) = key.with(|entry| {
            let turns = &mut entry.turns;
            turns.ended += 1;
            turns.failed |= committed.is_none();
            if let Some((source_end, local_end, counts)) = committed {
                turns.committed = turn + 1;
                turns.source_end = source_end;
                turns.local_end = local_end;
                entry.status.counts.add_batch(counts);
                entry.status.set_applied(source_end);
            }
            (entry.worker.pid, entry.turns.pids)
        });
        pids.into_iter().chain([leader]).filter(|&pid| pid != 0 && pid != process::pid()).for_each(process::wake);
        process::report_statistics(false);
    }
    Ok(())
}

fn apply(
    subscription: &Rc<Subscription>,
    bindings: &HashMap<u32, Rc<Binding>>,
    messages: &[u8],
    turn: usize,
) -> Result<(Lsn, Lsn, Counts)> {
    let mut batch = Batch::new(subscription, false);
    let mut counts = Counts::default();
    let mut last = Commit { commit_lsn: Lsn::NONE, end_lsn: Lsn::NONE, commit_time: 0 };
    let give_up = || Error::new(Kind::Reconnect, "the run is left for later");
    xact::begin();
    for message in frame::unpack(messages) {
        match Message::parse(message?)? {
            Message::Begin(begin) => {
                last.commit_lsn = begin.commit_lsn;
                batch.conflicts.remote.time = begin.commit_time;
            }
            Message::Change { relation, change } => {
                counts.count(change);
                batch.push(bindings.get(&relation).ok_or_else(give_up)?, last.commit_lsn.into(), change)?
            }
            Message::Commit(commit) if commit.commit_lsn == last.commit_lsn => {
                batch.end_source_transaction()?;
                last = commit;
                counts.transactions += 1;
            }
            _ => return Err(give_up()),
        }
    }
    batch.close()?;
    if !batch.conflicts.copies_wanted.is_empty() || !await_commits(subscription.key(), turn, true)? {
        return Err(give_up());
    }
    Ok((last.end_lsn, commit_at(Some(last.end_lsn), last.commit_time)?, counts))
}

/// False if the round has failed or, when `holding_locks`, if a helper may be waiting for one of them.
fn await_commits(key: Key, wanted: usize, holding_locks: bool) -> Result<bool> {
    const PATIENCE: Duration = Duration::from_millis(20);
    let mut checked_at = Instant::now();
    loop {
        let turns = key.with(|entry| entry.turns);
        if turns.failed || turns.committed >= wanted {
            return Ok(!turns.failed);
        }
        if holding_locks && checked_at.elapsed() >= PATIENCE {
            let sql =
                "SELECT bool_or(cardinality(pg_blocking_pids(pid)) > 0) FROM unnest($1::integer[]) pid WHERE pid <> 0";
            if spi::one(sql, &[&turns.pids.to_vec()])?.flag() {
                return Ok(false);
            }
            checked_at = Instant::now();
        }
        process::wait(None, PATIENCE);
    }
}
