use proptest::prelude::*;
use std::time::Duration;
use stream::schedule::{Dependencies, Touch};
use stream::tuple::{Change, Tuple, Value};

const SLOW: Duration = Duration::from_millis(2);

/// Table 0 has independent keys, and table 1 has not.
#[derive(Clone, Copy, Debug)]
struct Write {
    table: u32,
    old: Option<u8>,
    new: Option<u8>,
}

impl Write {
    fn touches(self) -> Vec<Touch> {
        let mut old_bytes = Vec::new();
        let mut new_bytes = Vec::new();
        let old = self.old.map(|key| Tuple::build(&mut old_bytes, [Value::Binary(&[key])]));
        let change = match self.new.map(|key| Tuple::build(&mut new_bytes, [Value::Binary(&[key])])) {
            Some(new) if old.is_none() => Change::Insert { new },
            Some(new) => Change::Update { old: if self.old == self.new { None } else { old }, new },
            None => Change::Delete { old: old.unwrap() },
        };
        Touch::of(self.table, (self.table == 0).then_some(&[true]), change)
    }

    fn must_follow(self, earlier: Write) -> bool {
        let shares_key =
            [self.old, self.new].iter().any(|key| key.is_some() && [earlier.old, earlier.new].contains(key));
        self.table == earlier.table && if self.table == 0 { shares_key } else { self.old.or(earlier.old).is_some() }
    }
}

fn write() -> impl Strategy<Value = Write> {
    (0..20u32, any::<u8>(), any::<u8>(), 0..4usize).prop_map(|(table, a, b, kind)| {
        let (old, new) = [(None, Some(a)), (Some(a), Some(a)), (Some(a), Some(b)), (Some(a), None)][kind];
        Write { table: u32::from(table == 0), old, new }
    })
}

fn dependencies(transactions: &[Vec<Write>]) -> Dependencies {
    let mut all = Dependencies::default();
    for writes in transactions {
        all.push(&writes.iter().flat_map(|write| write.touches()).collect::<Vec<_>>());
    }
    all
}

proptest! {
    #![proptest_config(crate::seeded(200))]

    #[test]
    fn no_run_starts_before_one_that_it_depends_on_has_committed(
        transactions in prop::collection::vec(prop::collection::vec(write(), 1..3), 30..120),
    ) {
        let runs = dependencies(&transactions).runs(4, SLOW);
        prop_assume!(runs.is_some());
        let runs = runs.unwrap();
        prop_assert!(runs.iter().flat_map(|run| run.transactions.clone()).eq(0..transactions.len()));
        let writes: Vec<Vec<Write>> = runs.iter().map(|run| transactions[run.transactions.clone()].concat()).collect();
        for (turn, run) in runs.iter().enumerate() {
            prop_assert!(run.after <= turn);
            for &beside in writes[run.after..turn].iter().flatten() {
                prop_assert!(!writes[turn].iter().any(|write| write.must_follow(beside)));
            }
        }
    }
}

#[test]
fn a_backlog_of_one_row_is_left_to_one_worker() {
    assert_eq!(dependencies(&vec![vec![Write { table: 0, old: Some(1), new: Some(1) }]; 500]).runs(4, SLOW), None);
}

#[test]
fn quick_transactions_are_shared_in_large_runs_or_not_at_all() {
    let insert = |key: u8| vec![Write { table: 1, old: None, new: Some(key) }];
    let inserts = dependencies(&(0..20_000).map(|n| insert(n as u8)).collect::<Vec<_>>());
    assert!(inserts.runs(2, Duration::from_micros(3)).unwrap()[0].transactions.len() >= 1024);
    let update = |n: u32| vec![Write { table: 0, old: Some(n as u8), new: Some(n as u8) }];
    let updates = dependencies(&(0..20_000).map(update).collect::<Vec<_>>());
    assert!(updates.runs(2, SLOW).is_some());
    assert_eq!(updates.runs(2, Duration::from_micros(3)), None);
}
