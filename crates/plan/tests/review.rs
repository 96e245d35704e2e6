//! Whatever is done to tables and columns, values that are masked somewhere pass as they are nowhere, unless a person says so.
use plan::review::{Column, ForeignKey, Given, Occasion, Relation, Review, revise};
use plan::spelling::{closest, near_miss};
use std::collections::{HashMap, HashSet};

fn column(name: &str, number: i16) -> Column {
    Column { name: name.into(), number, ..Column::default() }
}

fn table(oid: u32, name: &str, columns: &[&str]) -> Relation {
    let columns: Vec<Column> = columns.iter().zip(1..).map(|(name, number)| column(name, number)).collect();
    Relation {
        oid,
        schema: "s".into(),
        name: name.into(),
        comes: true,
        last_number: columns.len() as i16,
        columns,
        ..Relation::default()
    }
}

fn given(oid: u32, column: &str, sql: &str) -> HashMap<u32, Given> {
    HashMap::from([(oid, Given { columns: [(column.into(), Some(sql.into()))].into(), has_own_mapping: true })])
}

fn revised(
    tables: &[Relation],
    given: &HashMap<u32, Given>,
    earlier: &HashMap<u32, Review>,
    is_remapping: bool,
) -> HashMap<u32, Review> {
    let approves = |_: &Relation, _: plan::review::Subject<'_>| earlier.is_empty();
    revise(tables, given, earlier, &Occasion { approves: &approves, is_remapping, now: "now", lsn: 1 })
}

#[test]
fn no_migration_lets_a_hidden_value_pass() {
    const NAMES: [&str; 4] = ["email", "note", "twin", "other"];
    for seed in 0..3000 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut tables = vec![table(1, "t1", &["email", "note"]), table(2, "t2", &["note"])];
        let mappings = given(1, "email", "md5(email)");
        let mut reviews = revised(&tables, &mappings, &HashMap::new(), false);
        // Any column that is added may be filled from the hidden one.
        let mut hidden = HashSet::from([(1, 1)]);
        for _ in 0..12 {
            let oid = tables.len() as u32 + 1;
            let at = random.usize(..tables.len());
            let name = random.choice(NAMES).unwrap();
            let one = &mut tables[at];
            let is_free = one.columns.iter().all(|column| column.name != name);
            match random.u8(..5) {
                0 if is_free => {
                    one.last_number += 1;
                    one.columns.push(column(name, one.last_number));
                    hidden.extend(one.parents.is_empty().then_some((one.oid, one.last_number)));
                }
                1 if is_free && !one.columns.is_empty() && one.parents.is_empty() => one.columns[0].name = name.into(),
                2 => one.columns.retain(|column| column.name != name),
                3 => {
                    let copy = Relation {
                        oid,
                        name: format!("t{oid}"),
                        parents: vec![one.oid],
                        is_partition: random.bool(),
                        ..one.clone()
                    };
                    let inherited = copy.columns.iter().filter(|column| hidden.contains(&(one.oid, column.number)));
                    hidden.extend(Vec::from_iter(inherited.map(|column| (oid, column.number))));
                    tables.push(copy);
                }
                _ => one.parents.clear(),
            }
            if random.bool() {
                continue;
            }
            reviews = revised(&tables, &mappings, &reviews, false);
            assert_eq!(revised(&tables, &mappings, &reviews, false), reviews, "seed {seed}");
            for (one, column) in tables.iter().flat_map(|one| one.columns.iter().map(move |column| (one, column))) {
                let review = &reviews[&one.oid];
                let passes = review.approved.contains(&column.name) && !review.masks.contains_key(&column.name);
                assert!(
                    !(passes && one.parents.is_empty() && hidden.contains(&(one.oid, column.number))),
                    "seed {seed}"
                );
                assert!(!review.is_approved || !review.is_stray(&column.name, 1), "seed {seed}");
            }
        }
    }
}

#[test]
fn a_mask_crosses_a_foreign_key_and_goes_with_the_mapping() {
    let key = ForeignKey { target: 1, columns: vec!["buyer".into()], referenced: vec!["email".into()] };
    let tables =
        [table(1, "person", &["email", "salt"]), Relation { foreign_keys: vec![key], ..table(2, "sale", &["buyer"]) }];
    let hashed = revised(&tables, &given(1, "email", "md5(EMAIL || 'email')"), &HashMap::new(), false);
    assert_eq!(hashed[&2].masks["buyer"].as_deref(), Some("md5(\"buyer\" || 'email')"));
    let salted = revised(&tables, &given(1, "email", "md5(email || salt)"), &hashed, true);
    assert_eq!(salted[&2].masks["buyer"].as_deref(), Some("NULL"));
    assert!(salted[&2].outdates_rows_of(&hashed[&2]));
    assert!(revised(&tables, &given(1, "email", "email"), &salted, true)[&2].approved.contains("buyer"));
}

#[test]
fn a_slip_is_told_from_another_name() {
    let names = ["email", "id", "created_at"];
    assert_eq!(
        ["emial", "E_Mail", "ip", "created_by", "tenant"].map(|typed| near_miss(typed, names)),
        [Some("email"), Some("email"), None, None, None]
    );
    assert_eq!(["email_address", "zip"].map(|typed| closest(typed, names)), [Some("email"), None]);
}
