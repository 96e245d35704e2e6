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
use crate::catalog::subscription::{OnConflict, Subscription};
use crate::error::{Error, Kind, Result};
use crate::orders::{self, Task};
use crate::pg::mailbox::Mailbox;
use crate::pg::process::{self, Child};
use crate::pg::{report, spi, xact};
use serde::{Deserialize, Serialize};
use std::collections::HashMap;
use std::rc::Rc;
use std::time::{Duration, Instant};
use stream::message::{Commit, Message};
use stream::schedule::{Dependencies, Touch};
use stream::{Lsn, frame};

/// A round ends within this many transactions, so that the worker comes back to its connection.
const ROUND: usize = 4096;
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
    // Dropped first, since it points to the process's handle.
    mailbox: Mailbox,
    process: Child,
    knows: HashMap<u32, Rc<Binding>>,
}

#[derive(Default)]
pub struct Helpers {
    helpers: Vec<Helper>,
    spawned_at: Option<Instant>,
}

/// The transactions that can be shared out.
#[derive(Default)]
struct Round {
    /// Where each ends.
    ends: Vec<usize>,
    dependencies: Dependencies,
    bindings: HashMap<u32, Rc<Binding>>,
}

impl Helpers {
    /// Has helpers apply transactions from the start of `messages`. Returns how many bytes not to offer again.
    pub fn share(&mut self, applier: &mut Applier, messages: &[u8]) -> Result<usize> {
        let subscription = Rc::clone(&applier.subscription);
        if subscription.on_conflict == OnConflict::LatestWins
            || applier.precautions.careful_through >= applier.position()
        {
            return Ok(messages.len());
        }
        let round = survey(applier, messages)?;
        let length = round.ends.last().copied().unwrap_or(0);
        let Some(runs) = round.dependencies.runs(subscription.apply_workers) else { return Ok(length) };
        applier.commit()?;
        let key = subscription.key();
        if !self.hire(applier)? {
            return Ok(length);
        }
        key.with(|entry| entry.turns = Turns { pids: entry.turns.pids, ..Turns::default() });
        let count = self.helpers.len();
        let mut sent = 0;
        for (turn, run) in runs.iter().enumerate() {
            if key.with(|entry| entry.turns.failed) {
                break;
            }
            let helper = &mut self.helpers[turn % count];
            let is_news = |binding: &&Rc<Binding>| {
                helper
                    .knows
                    .insert(binding.announced.id, Rc::clone(binding))
                    .is_none_or(|known| !Rc::ptr_eq(&known, binding))
            };
            let bindings = round
                .bindings
                .values()
                .filter(|_| turn < count)
                .filter(is_news)
                .map(|binding| (**binding).clone())
                .collect();
            let mut mail = Vec::new();
            frame::pack(&mut mail, &serde_json::to_vec(&Assignment { turn, after: run.after, bindings })?);
            let start = run.transactions.start.checked_sub(1).map_or(0, |before| round.ends[before]);
            mail.extend_from_slice(&messages[start..round.ends[run.transactions.end - 1]]);
            if !helper.mailbox.send(&mail) {
                break;
            }
            sent += 1;
        }
        let turns = loop {
            let turns = key.with(|entry| entry.turns);
            if turns.ended >= sent {
                break turns;
            }
            if self.helpers.iter().any(|helper| helper.process.has_ended()) {
                // Only the origins can say whether it committed, and a new session reads them.
                return Err(Error::new(Kind::Reconnect, "an apply helper has exited"));
            }
            process::wait(None, Duration::from_millis(100));
        };
        applier.committed(turns.source_end, turns.local_end, Counts::default());
        Ok(length)
    }

    /// False if no helper can be had just now.
    fn hire(&mut self, applier: &Applier) -> Result<bool> {
        let subscription = &applier.subscription;
        if self.helpers.iter().any(|helper| helper.process.has_ended()) {
            self.helpers.clear();
        }
        if self.helpers.is_empty() && self.spawned_at.is_none_or(|then| then.elapsed() > RESPAWN_AFTER) {
            self.spawned_at = Some(Instant::now());
            for lane in 0..subscription.apply_workers {
                let mut mailbox = Mailbox::create();
                let task = Task::Apply(lane, mailbox.address());
                match orders::spawn(subscription.key(), &subscription.name, task) {
                    Ok(process) => {
                        mailbox.expect(&process);
                        self.helpers.push(Helper { mailbox, process, knows: HashMap::new() });
                    }
                    Err(error) => {
                        report::warning(
                            &error.during(format!(
                                "starting the apply helpers of subscription \"{}\"",
                                subscription.name
                            )),
                        );
                        break;
                    }
                }
            }
        }
        Ok(!self.helpers.is_empty())
    }
}

/// Reads up to the first transaction that needs more than writing rows to tables that are ready.
fn survey(applier: &mut Applier, messages: &[u8]) -> Result<Round> {
    let (mut round, mut offset, mut touches) = (Round::default(), 0, Vec::new());
    let mut by_key = HashMap::<u32, (u32, bool)>::new();
    for message in frame::unpack(messages) {
        let message = message?;
        offset += 4 + message.len();
        match Message::parse(message) {
            Ok(Message::Begin(begin))
                if begin.commit_lsn >= applier.fed_through() && begin.commit_lsn != applier.subscription.skip_lsn =>
            {
                touches.clear()
            }
            Ok(Message::Change { relation, change }) => {
                let is_plain = |binding: &&Rc<Binding>| {
                    binding.table.is_live()
                        && !binding.table.has_parked
                        && binding.table.from_lsn.max(binding.table.mixed_until) <= applier.position()
                };
                let Some(binding) = applier.relations.settled(relation).filter(is_plain).cloned() else { break };
                let (table, independent) = match by_key.get(&relation) {
                    Some(&known) => known,
                    None => {
                        applier.open();
                        let target = applier.batch.target(&binding)?;
                        let known = (target.table().oid.to_u32(), target.independent_keys && !binding.table.is_guest);
                        round.bindings.insert(relation, Rc::clone(&binding));
                        *by_key.entry(relation).or_insert(known)
                    }
                };
                let key: Vec<bool> = binding.announced.columns.iter().map(|column| column.key).collect();
                touches.extend(Touch::of(table, independent.then_some(&key[..]), change));
            }
            Ok(Message::Commit(_)) if round.ends.len() < ROUND => {
                round.dependencies.push(&touches);
                round.ends.push(offset);
            }
            _ => break,
        }
    }
    Ok(round)
}

/// The life of a helper, whose origin is active.
pub fn help(subscription: &Rc<Subscription>, mut mailbox: Mailbox) -> Result {
    let (key, mut bindings) = (subscription.key(), HashMap::new());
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
                (turns.committed, turns.source_end, turns.local_end) = (turn + 1, source_end, local_end);
                entry.counts.add_batch(counts);
                entry.set_applied(source_end);
            }
            (entry.process, entry.turns.pids)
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
    let (mut batch, mut counts) = (Batch::new(subscription, false), Counts::default());
    let mut last = Commit { commit_lsn: Lsn::NONE, end_lsn: Lsn::NONE, commit_time: 0 };
    let give_up = || Error::new(Kind::Reconnect, "the run is left for later");
    xact::begin();
    for message in frame::unpack(messages) {
        match Message::parse(message?)? {
            Message::Begin(begin) => last.commit_lsn = begin.commit_lsn,
            Message::Change { relation, change } => {
                counts.count(change);
                batch.push(bindings.get(&relation).ok_or_else(give_up)?, last.commit_lsn, change)?
            }
            Message::Commit(commit) if commit.commit_lsn == last.commit_lsn => {
                batch.end_source_transaction()?;
                (last, counts.transactions) = (commit, counts.transactions + 1);
            }
            _ => return Err(give_up()),
        }
    }
    batch.close()?;
    if !batch.conflicts.copies_wanted.is_empty() || !await_commits(subscription.key(), turn, true)? {
        return Err(give_up());
    }
    Ok((last.end_lsn, commit_at(last.end_lsn, last.commit_time)?, counts))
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
            if spi::one(sql, &[&turns.pids.to_vec()])?.flag(0) {
                return Ok(false);
            }
            checked_at = Instant::now();
        }
        process::wait(None, PATIENCE);
    }
}
