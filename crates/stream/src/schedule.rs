//! Cuts a backlog into runs of transactions that several workers can apply side by side and commit in order.
use crate::tuple::{Change, Value};
use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;
use std::time::Duration;

/// Opening its tables, committing and handing over.
const COST_OF_A_RUN: Duration = Duration::from_micros(500);

/// Something that a change uses. Two transactions are independent unless they use one thing, and not both shared.
#[derive(Clone, Copy, Debug)]
pub struct Touch {
    thing: u64,
    shared: bool,
}

impl Touch {
    /// `key` marks the key's columns, if changes to different keys of the table cannot affect each other.
    pub fn of(table: u32, key: Option<&[bool]>, change: Change<'_>) -> Vec<Touch> {
        let is_insert = matches!(change, Change::Insert { .. });
        let rows = [change.old_row(), change.new_row()].into_iter().flatten();
        let by_key = |key: &[bool]| {
            let hash = |row: crate::tuple::Tuple<'_>| {
                let mut hasher = DefaultHasher::new();
                table.hash(&mut hasher);
                for (_, value) in key.iter().zip(row.values()).filter(|(is_key, _)| **is_key) {
                    let (Value::Text(bytes) | Value::Binary(bytes)) = value else { return None };
                    bytes.hash(&mut hasher);
                }
                Some(Touch { thing: hasher.finish(), shared: false })
            };
            rows.map(hash).collect::<Option<Vec<Touch>>>()
        };
        let keys = key.and_then(by_key);
        let whole = Touch { thing: table.into(), shared: is_insert || keys.is_some() };
        keys.into_iter().flatten().chain([whole]).collect()
    }
}

#[derive(Default)]
pub struct Dependencies {
    transactions: Vec<Vec<Touch>>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Run {
    pub transactions: Range<usize>,
    /// How many runs have to be committed before it starts.
    pub after: usize,
}

impl Dependencies {
    pub fn push(&mut self, touches: &[Touch]) {
        self.transactions.push(touches.to_vec())
    }

    /// The cut that would finish soonest, if a transaction takes `each`; `None` if one worker alone would do about as well.
    pub fn runs(&self, workers: usize, each: Duration) -> Option<Vec<Run>> {
        let cost = COST_OF_A_RUN.as_secs_f64() / each.as_secs_f64().max(1e-7);
        let lengths = [4096, 1024, 256, 64, 16, 4, 1].into_iter().filter(|&length| length as f64 >= cost);
        let timed = lengths.map(|length| self.cut(length)).map(|runs| (duration(&runs, workers, cost), runs));
        let (time, runs) = timed.min_by(|a, b| a.0.total_cmp(&b.0))?;
        (time < 0.8 * self.transactions.len() as f64).then_some(runs)
    }

    fn cut(&self, length: usize) -> Vec<Run> {
        // By thing, how many runs there are up to the last that uses it at all, and up to the last that does so unshared.
        let mut uses = HashMap::<u64, (usize, usize)>::new();
        let run = |(turn, transactions): (usize, &[Vec<Touch>])| {
            let touches = || transactions.iter().flatten();
            let needs = |touch: &Touch| {
                uses.get(&touch.thing).map(|&(any, unshared)| if touch.shared { unshared } else { any })
            };
            let after = touches().filter_map(needs).max().unwrap_or(0);
            for touch in touches() {
                let (any, unshared) = uses.entry(touch.thing).or_default();
                *any = turn + 1;
                *unshared = if touch.shared { *unshared } else { turn + 1 };
            }
            Run { transactions: turn * length..turn * length + transactions.len(), after }
        };
        self.transactions.chunks(length).enumerate().map(run).collect()
    }
}

/// When the last run would commit, if every transaction took the same time. That is the unit, also of a run's `cost`.
fn duration(runs: &[Run], workers: usize, cost: f64) -> f64 {
    let mut commits = vec![0.0_f64];
    for (turn, run) in runs.iter().enumerate() {
        let start = commits[run.after].max(commits[(turn + 1).saturating_sub(workers)]);
        commits.push((start + run.transactions.len() as f64 + cost / 2.0).max(commits[turn]) + cost / 2.0);
    }
    commits[runs.len()]
}
