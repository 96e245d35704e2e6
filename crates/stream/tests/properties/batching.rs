//! Folded plans against a row-by-row model. A row is (key, required, toasted, seat); upper- and lower-case keys are equal.
use proptest::{collection::vec, prelude::*};
use std::collections::BTreeMap;
use stream::plan::Turn;
use stream::queue::{Folding, Net, Queue};
use stream::tuple::{Change, Tuple, Value};
use stream::{CommitAt, Lsn};

const SEAT: usize = 3;
const TOO_LONG: [u8; 3000] = [0; 3000];

#[derive(Clone, Debug, Default, PartialEq)]
struct Model {
    rows: BTreeMap<u8, Vec<Option<Vec<u8>>>>,
    missing: Vec<CommitAt>,
    seats_are_unique: bool,
    toasted_is_indexed: bool,
}

fn key(tuple: Tuple) -> u8 {
    let Some(Value::Text([byte])) = tuple.values().next() else { panic!("no key") };
    byte.to_ascii_lowercase()
}

fn overwrite(row: &mut [Option<Vec<u8>>], new: Tuple) {
    for (cell, value) in row.iter_mut().zip(new.values()) {
        match value {
            Value::Unchanged => {}
            Value::Null => *cell = None,
            Value::Text(bytes) | Value::Binary(bytes) => *cell = Some(bytes.to_vec()),
        }
    }
}

impl Model {
    fn apply(&mut self, lsn: CommitAt, change: Change) -> Result<(), &'static str> {
        let old = match change {
            Change::Insert { .. } => Some(vec![None; 4]),
            _ => self.rows.remove(&key(change.identity())),
        };
        let Some(mut row) = old else {
            self.missing.push(lsn);
            self.missing.sort();
            return Ok(());
        };
        let Some(new) = change.new_row() else { return Ok(()) };
        overwrite(&mut row, new);
        row[1].as_ref().ok_or("not null")?;
        if self.toasted_is_indexed && row[2].as_deref() == Some(&TOO_LONG) {
            return Err("index row size");
        }
        if self.seats_are_unique && self.rows.values().any(|other| other[SEAT] == row[SEAT]) {
            return Err("seat taken");
        }
        self.rows.insert(key(new), row).map_or(Ok(()), |_| Err("duplicate"))
    }

    fn keeps_seat(&self, change: Change) -> bool {
        self.rows.get(&key(change.identity())).is_some_and(|stored| {
            let mut row = stored.clone();
            overwrite(&mut row, change.new_row().unwrap());
            row[SEAT] == stored[SEAT]
        })
    }

    fn write(&mut self, queue: &Queue, chain: &[usize], turn: Turn) -> Result<bool, &'static str> {
        if turn == Turn::Early && !self.keeps_seat(queue.get(chain[0]).1) {
            return Ok(false);
        }
        match queue.net(chain, &mut Vec::new()) {
            Net::Absent(row) if !self.rows.contains_key(&key(row)) => {}
            Net::Change(net)
                if matches!(net, Change::Insert { .. }) || self.rows.contains_key(&key(net.identity())) =>
            {
                self.apply(CommitAt::InProgress, net)?
            }
            _ => chain.iter().map(|&at| queue.get(at)).try_for_each(|(lsn, one)| self.apply(lsn, one))?,
        }
        Ok(true)
    }

    fn run(mut self, queue: &Queue, folding: Option<&Folding>, window: usize) -> Option<Model> {
        let mut plan = queue.plan(folding);
        for start in (0..plan.len()).step_by(window) {
            plan.run(start..plan.len().min(start + window), |chain, turn| self.write(queue, chain, turn)).ok()?;
        }
        Some(self)
    }

    fn folding(&self, sortable: bool) -> Folding {
        let seat = vec![false, false, false, self.seats_are_unique];
        Folding {
            key: vec![true, false, false, false],
            required: vec![true, true, false, false],
            indexed: vec![false, false, self.toasted_is_indexed, self.seats_are_unique],
            watched: seat.clone(),
            colliding: self.seats_are_unique.then_some(seat),
            sortable,
        }
    }
}

type Step = (u8, u8, u8, u8);

/// What a publisher that starts empty sends for these steps. Now and then it gives out a seat twice.
fn publish(steps: &[Step], spellings: bool) -> Queue {
    let mut queue = Queue::default();
    let mut live = BTreeMap::<u8, (u8, u8)>::new();
    for (at, &(action, a, b, value)) in steps.iter().enumerate() {
        let spell = |key: u8| if spellings && value % 2 == 0 { key.to_ascii_uppercase() } else { key };
        let is_free = |seat: &u8| value < 8 || live.values().all(|(_, taken)| taken != seat);
        let free_seat = (0..6).map(|more| (value % 6 + more) % 6).find(is_free).unwrap();
        let old_row = live.remove(&a);
        let seat = if action == 3 { free_seat } else { old_row.map_or(free_seat, |(_, seat)| seat) };
        let (was, is) = match old_row.map(|(was, _)| was) {
            None => (None, Some(spell(a))),
            Some(was) if action == 0 => (Some(was), None),
            Some(was) if action == 1 && !live.contains_key(&b) => (Some(was), Some(spell(b))),
            Some(was) => (Some(was), Some(was)),
        };
        live.extend(is.map(|is| (is.to_ascii_lowercase(), (is, seat))));
        let mut old_bytes = Vec::new();
        let mut new_bytes = Vec::new();
        let cell = [value];
        let required = if value == 0 { Value::Null } else { Value::Text(&cell) };
        let toasted = match usize::from(value) % (2 + usize::from(was.is_some())) {
            _ if value == 255 => Value::Text(&TOO_LONG),
            choice => [Value::Null, Value::Text(&cell), Value::Unchanged][choice],
        };
        let old =
            was.map(|was| Tuple::build(&mut old_bytes, [Value::Text(&[was]), Value::Null, Value::Null, Value::Null]));
        let new =
            is.map(|is| Tuple::build(&mut new_bytes, [Value::Text(&[is]), required, toasted, Value::Text(&[seat])]));
        let change = match (old, new) {
            (None, Some(new)) => Change::Insert { new },
            (old, Some(new)) => Change::Update { old: if was != is || action == 2 { old } else { None }, new },
            (old, None) => Change::Delete { old: old.unwrap() },
        };
        queue.push(Lsn(at as u64 + 1).into(), change);
    }
    queue
}

proptest! {
    #![proptest_config(crate::seeded(10000))]

    #[test]
    fn a_folded_batch_gives_what_row_by_row_gives(
        steps in vec((0..6u8, b'a'..b'f', b'a'..b'f', any::<u8>()), 0..50),
        split in 0..20usize,
        drift in prop::option::of((b'a'..b'h', 0..7u8)),
        window in 1..30usize,
        sortable: bool,
        seats_are_unique: bool,
        toasted_is_indexed: bool,
    ) {
        let all = publish(&steps, !sortable);
let mut before = Queue::default();
let mut batch = Queue::default();
        for at in 0..all.len() {
            let (lsn, change) = all.get(at);
            if at < split { before.push(lsn, change) } else { batch.push(lsn, change) }
        }
        let empty = Model { seats_are_unique, toasted_is_indexed, ..Model::default() };
        let mut start = empty.clone().run(&before, None, 1).unwrap_or(empty);
        if let Some((key, seat)) = drift
            && start.rows.remove(&key).is_none()
            && start.rows.values().all(|row| row[SEAT] != Some(vec![seat]))
        {
            start.rows.insert(key, [key, key, key, seat].map(|byte| Some(vec![byte])).into());
        }
        let folding = start.folding(sortable);
        prop_assert_eq!(start.clone().run(&batch, Some(&folding), window), start.run(&batch, None, 1));
    }
}

#[test]
fn a_hundred_updates_of_two_rows_are_two_writes_even_beside_a_second_unique_index() {
    let steps: Vec<Step> = (10..110).map(|n| (5, b'a' + n % 2, b'a', n)).collect();
    for seats_are_unique in [false, true] {
        let folding = Model { seats_are_unique, ..Model::default() }.folding(true);
        assert_eq!(publish(&steps, false).plan(Some(&folding)).len(), 2);
    }
}
