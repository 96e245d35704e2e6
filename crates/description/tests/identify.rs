use description::identify::{Columns, numbers};
use std::collections::BTreeMap;

/// A word for each number; `-` is a dropped column.
fn columns(names: &str) -> Columns<'_> {
    let all = (1..).zip(names.split(' '));
    Columns { names: all.clone().filter(|(_, name)| *name != "-").collect(), last_number: all.count() as i16 }
}

#[test]
fn a_rename_is_told_from_a_drop_wherever_the_catalog_can_say() {
    for (then, announced, now, expected) in [
        ("id v", "id w", "id w", Some(vec![1, 2])),
        ("id v", "id w", "id x", Some(vec![1, 2])),
        ("id fax phone", "id mobile", "id - mobile", Some(vec![1, 3])),
        ("id a b", "id b a", "id b a", Some(vec![1, 2, 3])),
        ("id a v", "id v b", "id - v b", Some(vec![1, 3, 4])),
        ("id a", "id a next", "id - a", Some(vec![1, 2, 3])),
        ("id a next", "id a", "id - a", Some(vec![1, 3])),
        ("id -", "id b", "id - b c", Some(vec![1, 3])),
        ("id a b", "id b", "id - -", Some(vec![1, 3])),
        // It may have been renamed first, and dropped later.
        ("id v", "id w", "id - w", None),
        ("id", "id a", "id - b", None),
        ("id v", "id", "id v", None),
    ] {
        let found = numbers(&columns(then), &columns(now), &[], &announced.split(' ').collect::<Vec<_>>());
        assert_eq!(found, expected, "{then} / {announced} / {now}");
    }
}

fn view(history: &(BTreeMap<i16, String>, i16)) -> Columns<'_> {
    Columns { names: history.0.iter().map(|(number, name)| (*number, name.as_str())).collect(), last_number: history.1 }
}

/// Every history of four steps. A name that is given is new, or one that a dropped column had.
#[test]
fn no_column_that_still_exists_is_ever_taken_for_another() {
    let mut answered = 0;
    let mut asked = 0;
    for mut choices in 0..9_u32.pow(4) {
        let mut table = BTreeMap::from([1, 2, 3].map(|number| (number, format!("c{number}"))));
        let mut last = 3;
        let mut freed = Vec::new();
        let mut history = vec![(table.clone(), last)];
        for step in 0..4 {
            let action = choices % 3;
            let which = choices / 3 % 3;
            choices /= 9;
            let number = table.keys().rev().nth(which as usize).copied();
            let mut name = || match freed.pop() {
                Some(name) if which == 0 => name,
                _ => format!("n{step}"),
            };
            match (action, number) {
                (0, Some(number)) => freed.extend(table.remove(&number)),
                (1, Some(number)) => drop(table.insert(number, name())),
                _ => {
                    last += 1;
                    table.insert(last, name());
                }
            }
            history.push((table.clone(), last));
        }
        let then = view(&history[0]);
        let now = view(&history[4]);
        for (truth, _) in &history {
            asked += 1;
            let names: Vec<&str> = truth.values().map(String::as_str).collect();
            let Some(found) = numbers(&then, &now, &[], &names) else { continue };
            answered += 1;
            let living = |number: &i16| now.names.contains_key(number).then_some(*number);
            assert!(found.iter().map(living).eq(truth.keys().map(living)), "{history:?}: {truth:?} as {found:?}");
        }
    }
    assert!(answered > asked / 3, "{answered} of {asked}");
}
