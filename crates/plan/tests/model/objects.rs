//! Types, sequences, functions, and a table's place among others.
use plan::guard::{Claim, Owners};
use plan::{Evidence, ObjectChange, Policy, Step, TableChange, Terms, When, objects};
use serde_json::{Value, json};

type Details = description::Details<String, ()>;
type Table = description::Table<String, ()>;

fn read(value: Value) -> Details {
    serde_json::from_value(value).unwrap()
}

fn plan(members: &[String], old: &Details, new: &Details, is_shared: bool) -> Vec<ObjectChange> {
    let owners = Owners { claim: Claim::Created, has_other_users: is_shared };
    let terms = Terms { when: When::Reached, evidence: Evidence::Reported, policy: Policy::default(), owners };
    let change = |step: Step| if let Step::Object(change) = step { Some(change) } else { None };
    objects::object(members, old, new, true, terms).into_iter().filter_map(change).collect()
}

#[test]
fn an_enum_reaches_its_labels_and_a_shared_one_loses_none() {
    super::for_each_seed(|rng| {
        let before: Vec<(u32, String)> = (0..3).map(|oid| (oid, format!("l{oid}"))).collect();
        let mut now = before.clone();
        for oid in 3..rng.u32(4..9) {
            let label = format!("l{}", rng.u8(..6));
            let at = rng.usize(..now.len());
            match (now.iter().any(|(_, taken)| *taken == label), rng.bool()) {
                (true, _) => {}
                (false, true) => now[at].1 = label,
                (false, false) => now.insert(at, (oid, label)),
            }
        }
        let names = |labels: &[(u32, String)]| Vec::from_iter(labels.iter().map(|(_, label)| label.clone()));
        let is_shared = rng.bool();
        let mut here = names(&before);
        let new = Details::Enum { labels: now.clone() };
        for change in plan(&names(&before), &Details::Enum { labels: before.clone() }, &new, is_shared) {
            let place = |label: &String| here.iter().position(|here| here == label);
            match change {
                ObjectChange::RenameLabel { from, to } if place(&to).is_none() => {
                    let at = place(&from).unwrap();
                    here[at] = to;
                }
                ObjectChange::AddLabel { label, before } if place(&label).is_none() => {
                    here.insert(before.map_or(here.len(), |next| place(&next).unwrap()), label)
                }
                refused => panic!("{refused:?} with {here:?}"),
            }
        }
        if is_shared {
            assert!(names(&before).iter().chain(&names(&now)).all(|label| here.contains(label)));
        } else {
            assert_eq!(here, names(&now));
        }
        assert_eq!(plan(&here, &new, &new, is_shared), []);
    });
}

#[test]
fn an_attribute_that_takes_a_dropped_ones_name_is_a_new_one() {
    let composite = |columns: Value| read(json!({"kind": "composite", "columns": columns}));
    let old = composite(json!([{"number": 1, "name": "a", "type": "int"}, {"number": 2, "name": "b", "type": "int"}]));
    let new = composite(json!([{"number": 2, "name": "c", "type": "text"}, {"number": 3, "name": "a", "type": "int"}]));
    let steps = [
        ObjectChange::DropAttribute("a".into()),
        ObjectChange::RenameAttribute { from: "b".into(), to: "c".into() },
        ObjectChange::RetypeAttribute { name: "c".into(), type_name: "text".into() },
        ObjectChange::AddAttribute { name: "a".into(), type_name: "int".into() },
    ];
    assert_eq!(plan(&["a".into(), "b".into()], &old, &new, false), steps);
    assert_eq!(plan(&["a".into(), "b".into()], &old, &new, true)[0], ObjectChange::ReleaseSharedColumns);
}

#[test]
fn attributes_that_take_each_others_names_are_renamed_once() {
    let composite = |names: [&str; 3]| {
        let columns =
            names.iter().zip(1..).map(|(name, number)| json!({"number": number, "name": name, "type": "int"}));
        read(json!({"kind": "composite", "columns": Vec::from_iter(columns)}))
    };
    let before = ["a", "b", "c"];
    for now in [["b", "a", "c"], ["b", "c", "a"], ["b", "c", "d"], ["d", "a", "b"]] {
        let (old, new) = (composite(before), composite(now));
        let mut here = before.map(String::from);
        for change in plan(&here, &old, &new, false) {
            let ObjectChange::RenameAttribute { from, to } = change else { panic!("{change:?}") };
            assert!(!here.contains(&to));
            *here.iter_mut().find(|name| **name == from).unwrap() = to;
        }
        assert_eq!(here, now);
        // As for the second of two tenants.
        assert_eq!(plan(&here, &old, &new, true), []);
    }
}

#[test]
fn the_second_tenants_steps_of_a_swap_leave_the_attributes_as_the_first_has_named_them() {
    let composite = |[first, second]: [&str; 2]| {
        read(
            json!({"kind": "composite", "columns": [{"number": 1, "name": first, "type": "int"}, {"number": 2, "name": second, "type": "int"}]}),
        )
    };
    for step in [["p", "q"], ["t", "q"], ["t", "p"], ["q", "p"]].windows(2) {
        assert_eq!(plan(&["q".into(), "p".into()], &composite(step[0]), &composite(step[1]), true), []);
    }
}

#[test]
fn domains_sequences_functions_and_constraints_change_only_where_they_differ() {
    let cases = [
        (
            json!({"kind": "domain", "definition": "int", "default": "1", "not_null": false}),
            json!({"default": null, "not_null": true}),
            vec![ObjectChange::SetDefault(None), ObjectChange::SetNotNull(true)],
        ),
        (
            json!({"kind": "sequence", "definition": "CACHE 1"}),
            json!({"definition": "CACHE 9"}),
            vec![ObjectChange::SetSequenceOptions("CACHE 9".into())],
        ),
        (
            json!({"kind": "function", "definition": "one", "arguments": ""}),
            json!({"definition": "two"}),
            vec![ObjectChange::Replace("two".into())],
        ),
        (json!({"kind": "foreign_key", "not_valid": true}), json!({"not_valid": false}), vec![ObjectChange::Validate]),
        (json!({"kind": "check", "not_valid": false}), json!({"not_valid": true}), vec![]),
    ];
    for (old, changes, steps) in cases {
        let mut new = old.clone();
        new.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        let new = read(new);
        assert_eq!(plan(&[], &read(old), &new, false), steps);
        assert_eq!(plan(&[], &new, &new, false), []);
    }
}

#[test]
fn a_tables_parents_partitions_options_and_identity_are_followed() {
    let old = Table {
        partitions: vec![1, 2],
        parents: vec!["first".into()],
        options: "a = '1', b = '2'".into(),
        ..Table::default()
    };
    let new = Table {
        partitions: vec![2, 3],
        parents: vec!["second".into()],
        options: "b = '3'".into(),
        identity: Some("FULL".into()),
        ..Table::default()
    };
    let changes = [
        TableChange::Detach(1),
        TableChange::NoInherit("first".into()),
        TableChange::Inherit("second".into()),
        TableChange::ResetOptions(vec!["a".into(), "b".into()]),
        TableChange::SetOptions("b = '3'".into()),
        TableChange::SetReplicaIdentity("FULL".into()),
    ];
    assert_eq!(objects::table(&old, &new, When::Reached), changes.map(Step::Table));

    let partition = Table { bound: Some("DEFAULT".into()), parents: vec!["first".into()], ..Table::default() };
    assert_eq!(objects::table(&Table::default(), &partition, When::Reached), [Step::Table(TableChange::Attach)]);
    assert_eq!(objects::table(&partition, &partition, When::Reached), []);
    assert_eq!(objects::table(&partition, &partition, When::Copying), [Step::Table(TableChange::Attach)]);
}
