//! The changes held for one table, and the plan that folds them.
//!
//! The invariant: running a plan gives what running the changes one by one gives. When the key is all that makes
//! rows collide, changes to different keys commute, so those of one key can be gathered into a chain and replaced by
//! their net effect. An update that moves a key touches two, so nothing is reordered across it. The net effect is
//! right only if the table holds what the publisher's did; each chain therefore keeps its changes, and a writer that
//! finds a row missing, or one too many, runs them singly.
//!
//! Where rows can collide by other values too, only a chain's first change may take or free one, and those that do are
//! put off and run in source order. So every value is taken and freed in its turn. What looks at one version alone, such
//! as a CHECK constraint, is for the writer to try on those that it passes over.
use crate::CommitAt;
use crate::plan::{Order, Plan};
use crate::tuple::{Change, Summary, Tuple, Value};
use std::ops::Range;

/// An index takes an entry of this size, whatever its kind.
const SAFE_ENTRY: usize = 1000;

/// What the writer knows of a table whose changes may be folded.
#[derive(Clone, Debug, Default)]
pub struct Folding {
    /// By column: part of the key.
    pub key: Vec<bool>,
    /// By column: refuses NULL, so a version that holds one must not be folded away.
    pub required: Vec<bool>,
    /// By column: is in an index other than the key's, which refuses a value that is too long.
    pub indexed: Vec<bool>,
    /// By column: each of its values has to be written, since an index could refuse it.
    pub watched: Vec<bool>,
    /// If rows with different keys can collide: by which of the watched columns.
    pub colliding: Option<Vec<bool>>,
    /// Equal keys always have equal bytes, unlike 1.0 and 1.00, so chains may run in key order.
    pub sortable: bool,
}

#[derive(Clone, Copy)]
struct Span {
    start: usize,
    length: u32,
    summary: Summary,
}

#[derive(Clone, Copy)]
enum Held {
    Insert(Span),
    Update(Option<Span>, Span),
    Delete(Span),
}

#[derive(Default)]
pub struct Queue {
    bytes: Vec<u8>,
    entries: Vec<(CommitAt, Held)>,
    searches: usize,
}

/// What a chain amounts to.
#[derive(Debug, PartialEq, Eq)]
pub enum Net<'a> {
    Change(Change<'a>),
    /// Inserted and deleted again: nothing to write, provided that no row has this key.
    Absent(Tuple<'a>),
}

struct Keyed {
    /// The key's first bytes, which settle most comparisons.
    prefix: u64,
    key: Range<usize>,
    position: usize,
}

impl Queue {
    #[inline]
    pub fn push(&mut self, at: CommitAt, change: Change<'_>) {
        let held = match change {
            Change::Insert { new } => Held::Insert(self.keep(new)),
            Change::Update { old, new } => Held::Update(old.map(|old| self.keep(old)), self.keep(new)),
            Change::Delete { old } => Held::Delete(self.keep(old)),
        };
        self.searches += usize::from(!matches!(held, Held::Insert(_)));
        self.entries.push((at, held));
    }

    pub fn iter(&self) -> impl Iterator<Item = (CommitAt, Change<'_>)> {
        (0..self.len()).map(|position| self.get(position))
    }

    #[inline]
    pub fn get(&self, position: usize) -> (CommitAt, Change<'_>) {
        let tuple =
            |span: Span| Tuple { summary: span.summary, bytes: &self.bytes[span.start..][..span.length as usize] };
        let (at, held) = self.entries[position];
        let change = match held {
            Held::Insert(new) => Change::Insert { new: tuple(new) },
            Held::Update(old, new) => Change::Update { old: old.map(tuple), new: tuple(new) },
            Held::Delete(old) => Change::Delete { old: tuple(old) },
        };
        (at, change)
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// How many of the changes have to find a row.
    pub fn searches(&self) -> usize {
        self.searches
    }

    /// Inserts alone have nothing to fold, and keep the physical order that the publisher gave them.
    pub fn may_fold(&self) -> bool {
        self.searches > 0 && self.len() > 1
    }

    /// Without `folding`, every change is a chain of its own, in source order.
    pub fn plan(&self, folding: Option<&Folding>) -> Plan {
        let mut plan = Plan::default();
        let folding = if self.may_fold() { folding } else { None };
        let Some(folding) = folding else {
            (0..self.len()).for_each(|position| plan.push([position], Order::AsPlanned));
            return plan;
        };
        let mut keys = Vec::new();
        let mut run = Vec::with_capacity(self.len());
        for position in 0..self.len() {
            match self.keyed(position, folding, &mut keys) {
                Some(keyed) => run.push(keyed),
                None => {
                    self.chain_up(&mut run, &keys, folding, &mut plan);
                    plan.push([position], Order::AsPlanned);
                }
            }
        }
        self.chain_up(&mut run, &keys, folding, &mut plan);
        plan
    }

    /// The net effect of a chain of a plan. `scratch` holds the row if it has to be pieced together.
    #[inline]
    pub fn net<'a>(&'a self, chain: &[usize], scratch: &'a mut Vec<u8>) -> Net<'a> {
        let first = self.get(chain[0]).1;
        let [earlier @ .., last] = chain else { return Net::Change(first) };
        if earlier.is_empty() {
            return Net::Change(first);
        }
        let last = self.get(*last).1;
        match (first, last.new_row()) {
            (Change::Insert { new }, None) => Net::Absent(new),
            (_, None) => Net::Change(last),
            (Change::Insert { .. }, Some(new)) => Net::Change(Change::Insert { new: self.fill(new, earlier, scratch) }),
            (_, Some(new)) => {
                Net::Change(Change::Update { old: first.old_row(), new: self.fill(new, earlier, scratch) })
            }
        }
    }

    #[inline]
    fn keep(&mut self, tuple: Tuple<'_>) -> Span {
        let start = self.bytes.len();
        self.bytes.extend_from_slice(tuple.bytes);
        Span { start, length: tuple.bytes.len() as u32, summary: tuple.summary }
    }

    /// Takes each value that `new` left out from the latest earlier version that has it.
    fn fill<'a>(&'a self, new: Tuple<'a>, earlier: &[usize], scratch: &'a mut Vec<u8>) -> Tuple<'a> {
        if !new.has_unchanged() {
            return new;
        }
        let mut values: Vec<Value<'a>> = new.values().collect();
        for version in earlier.iter().rev().filter_map(|&position| self.get(position).1.new_row()) {
            for (value, older) in values.iter_mut().zip(version.values()) {
                if *value == Value::Unchanged {
                    *value = older;
                }
            }
        }
        Tuple::build(scratch, values)
    }

    /// `None` for a change that has to keep its place.
    fn keyed(&self, position: usize, folding: &Folding, keys: &mut Vec<u8>) -> Option<Keyed> {
        let change = self.get(position).1;
        if let Change::Update { old: Some(old), new } = change
            && !keeps(old, new, &folding.key)
        {
            return None;
        }
        if let Some(new) = change.new_row()
            && new.summary.has_null
            && pick(new, &folding.required).any(|value| value == Value::Null)
        {
            return None;
        }
        let start = keys.len();
        let mut prefix = None;
        for value in pick(change.identity(), &folding.key) {
            let (Value::Text(bytes) | Value::Binary(bytes)) = value else { return None };
            prefix.get_or_insert_with(|| bytes.iter().take(8).fold(0, |sum, &byte| sum << 8 | u64::from(byte)));
            value.write(keys);
        }
        Some(Keyed { prefix: prefix?, key: start..keys.len(), position })
    }

    fn chain_up(&self, run: &mut Vec<Keyed>, keys: &[u8], folding: &Folding, plan: &mut Plan) {
        let key = |keyed: &Keyed| &keys[keyed.key.clone()];
        run.sort_by(|a, b| a.prefix.cmp(&b.prefix).then_with(|| key(a).cmp(key(b))));
        let first_chain = plan.len();
        let is_watchful = folding.watched.contains(&true) || folding.colliding.is_some();
        let continues = |a: &Keyed, b: &Keyed| {
            a.prefix == b.prefix
                && key(a) == key(b)
                && match (self.get(a.position).1.new_row(), self.get(b.position).1) {
                    (None, _) | (_, Change::Insert { .. }) => false,
                    (Some(earlier), _) if may_overflow(earlier, &folding.indexed) => false,
                    (Some(_), Change::Delete { .. }) => !is_watchful,
                    (Some(earlier), Change::Update { new, .. }) => {
                        !is_watchful || keeps(earlier, new, &folding.watched)
                    }
                }
        };
        let mut previous = None;
        for chain in run.chunk_by(continues) {
            let is_same_key = previous.replace(key(&chain[0])) == Some(key(&chain[0]));
            let order = match self.entries[chain[0].position].1 {
                _ if folding.colliding.is_none() || !folding.sortable => Order::AsPlanned,
                Held::Update(..) if is_same_key => Order::EarlyIfPreviousWas,
                Held::Update(..) => Order::EarlyIfHarmless,
                Held::Insert(_) | Held::Delete(_) => Order::InTurn,
            };
            plan.push(chain.iter().map(|keyed| keyed.position), order);
        }
        if !folding.sortable {
            plan.restore_source_order(first_chain);
        }
        run.clear();
    }
}

/// Whether `new` is known to have the same values in these columns.
fn keeps(old: Tuple<'_>, new: Tuple<'_>, columns: &[bool]) -> bool {
    pick(old, columns).zip(pick(new, columns)).all(|(was, is)| was == is || is == Value::Unchanged)
}

fn may_overflow(row: Tuple<'_>, indexed: &[bool]) -> bool {
    let size = |value: Value<'_>| match value {
        Value::Text(bytes) | Value::Binary(bytes) => bytes.len(),
        Value::Null => 0,
        Value::Unchanged => SAFE_ENTRY,
    };
    (row.size() >= SAFE_ENTRY || row.has_unchanged()) && pick(row, indexed).map(size).sum::<usize>() >= SAFE_ENTRY
}

fn pick<'a>(tuple: Tuple<'a>, wanted: &[bool]) -> impl Iterator<Item = Value<'a>> {
    let needed = wanted.iter().rposition(|&wanted| wanted).map_or(0, |last| last + 1);
    wanted[..needed].iter().zip(tuple.values()).filter_map(|(&wanted, value)| wanted.then_some(value))
}
