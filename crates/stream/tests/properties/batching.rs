//! Folded plans against a row-by-row model. A row is (key, required, toasted); upper- and lower-case keys are equal.
use proptest::{collection::vec, prelude::*};
use std::collections::BTreeMap;
use stream::queue::{Folding, Net, Queue};
use stream::tuple::{Change, Tuple, Value};
use stream::{CommitAt, Lsn};

#[derive(Clone, Debug, Default, PartialEq)]
struct Model {
    rows: BTreeMap<u8, Vec<Option<Vec<u8>>>>,
    missing: Vec<CommitAt>,
}

fn key(tuple: Tuple) -> u8 {
    let Some(Value::Text([byte])) = tuple.values().next() else { panic!("no key") };
    byte.to_ascii_lowercase()
}

impl Model {
    fn apply(&mut self, lsn: CommitAt, change: Change) -> Result<(), &'static str> {
        let old = match change {
            Change::Insert { .. } => Some(vec![None; 3]),
            _ => self.rows.remove(&key(change.identity())),
        };
        let Some(mut row) = old else {
            self.missing.push(lsn);
            self.missing.sort();
            return Ok(());
        };
        let Some(new) = change.new_row() else { return Ok(()) };
        for (cell, value) in row.iter_mut().zip(new.values()) {
            match value {
                Value::Unchanged => {}
                Value::Null => *cell = None,
                Value::Text(bytes) | Value::Binary(bytes) => *cell = Some(bytes.to_vec()),
            }
        }
        row[1].as_ref().ok_or("not null")?;
        self.rows.insert(key(new), row).map_or(Ok(()), |_| Err("duplicate"))
    }

    fn run(mut self, queue: &Queue, folding: Option<&Folding>) -> Option<Model> {
        for chain in queue.plan(folding).chains() {
            let mut scratch = Vec::new();
            match queue.net(chain, &mut scratch) {
                Net::Absent(row) if !self.rows.contains_key(&key(row)) => {}
                Net::Change(net)
                    if matches!(net, Change::Insert { .. }) || self.rows.contains_key(&key(net.identity())) =>
                {
                    self.apply(CommitAt::InProgress, net).ok()?
                }
                _ => chain.iter().map(|&at| queue.get(at)).try_for_each(|(lsn, one)| self.apply(lsn, one)).ok()?,
            }
        }
        Some(self)
    }
}

type Step = (u8, u8, u8, u8);

/// What a publisher that starts empty sends for these steps.
fn publish(steps: &[Step], spellings: bool) -> Queue {
    let (mut queue, mut live) = (Queue::default(), BTreeMap::<u8, u8>::new());
    for (at, &(action, a, b, value)) in steps.iter().enumerate() {
        let spell = |key: u8| if spellings && value % 2 == 0 { key.to_ascii_uppercase() } else { key };
        let (was, is) = match live.remove(&a) {
            None => (None, Some(spell(a))),
            Some(was) if action == 0 => (Some(was), None),
            Some(was) if action == 1 && !live.contains_key(&b) => (Some(was), Some(spell(b))),
            Some(was) => (Some(was), Some(was)),
        };
        live.extend(is.map(|is| (is.to_ascii_lowercase(), is)));
        let (mut old_bytes, mut new_bytes, cell) = (Vec::new(), Vec::new(), [value]);
        let required = if value == 0 { Value::Null } else { Value::Text(&cell) };
        let toasted =
            [Value::Null, Value::Text(&cell), Value::Unchanged][usize::from(value) % (2 + usize::from(was.is_some()))];
        let old = was.map(|was| Tuple::build(&mut old_bytes, [Value::Text(&[was]), Value::Null, Value::Null]));
        let new = is.map(|is| Tuple::build(&mut new_bytes, [Value::Text(&[is]), required, toasted]));
        let change = match (old, new) {
            (None, Some(new)) => Change::Insert { new },
            (old, Some(new)) => Change::Update { old: old.filter(|_| was != is || action == 2), new },
            (old, None) => Change::Delete { old: old.unwrap() },
        };
        queue.push(Lsn(at as u64 + 1).into(), change);
    }
    queue
}

fn folding(sortable: bool) -> Folding {
    Folding { key: vec![true, false, false], required: vec![true, true, false], sortable }
}

proptest! {
    #![proptest_config(crate::seeded(5000))]

    #[test]
    fn a_folded_batch_gives_what_row_by_row_gives(
        steps in vec((0..6u8, b'a'..b'f', b'a'..b'f', any::<u8>()), 0..50),
        split in 0..20usize,
        drift in prop::option::of(b'a'..b'h'),
        sortable: bool,
    ) {
        let all = publish(&steps, !sortable);
        let (mut before, mut batch) = (Queue::default(), Queue::default());
        for at in 0..all.len() {
            let (lsn, change) = all.get(at);
            if at < split { before.push(lsn, change) } else { batch.push(lsn, change) }
        }
        let mut start = Model::default().run(&before, None).unwrap_or_default();
        if let Some(key) = drift && start.rows.remove(&key).is_none() {
            start.rows.insert(key, vec![Some(vec![key]); 3]);
        }
        prop_assert_eq!(start.clone().run(&batch, Some(&folding(sortable))), start.run(&batch, None));
    }
}

#[test]
fn a_hundred_updates_of_two_rows_are_two_writes() {
    let steps: Vec<Step> = (1..=100).map(|n| (5, b'a' + n % 2, b'a', n)).collect();
    assert_eq!(publish(&steps, false).plan(Some(&folding(true))).chains().count(), 2);
}
