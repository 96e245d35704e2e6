use description::diff::{self, ColumnStep, Step, TableStep};
use description::{Attribute, Kind, order};
use serde_json::{Value, json};

type Details = description::Details<String, ()>;
type Table = description::Table<String, ()>;

fn read<T: serde::de::DeserializeOwned>(value: Value) -> T {
    serde_json::from_value(value).unwrap()
}

#[test]
fn the_one_struct_of_the_first_release_is_read_as_each_kind() {
    let kinds = "schema extension collation enum range domain composite sequence function domain_check table check key index foreign_key";
    let read_as = |kind: &str| {
        let details: Details = read(json!({
            "kind": kind, "definition": "", "columns": [], "published": null, "partition_key": null, "bound": null, "parents": [],
            "partitions": [], "identity": null, "unique": false, "is_identity": false, "not_valid": false, "inherits": null,
            "domain": (kind == "domain_check").then_some("d"), "labels": [], "default": null, "not_null": false, "arguments": "", "owned_by": null,
        }));
        assert_eq!(read::<Details>(serde_json::to_value(&details).unwrap()), details);
        details.kind()
    };
    let all: Vec<Kind> = kinds.split(' ').map(read_as).collect();
    assert!(all.is_sorted_by(|a, b| a < b), "{all:?}");
}

#[test]
fn a_label_is_renamed_by_its_oid_before_any_is_added() {
    let old: Details = read(json!({"kind": "enum", "labels": [[1, "a"], [2, "b"]]}));
    let new: Details = read(json!({"kind": "enum", "labels": [[3, "b"], [1, "a"], [2, "c"]]}));
    assert_eq!(
        diff::object(&old, &new, true),
        [Step::RenameLabel { from: "b", to: "c" }, Step::HaveLabels(vec!["b", "a", "c"])]
    );
}

#[test]
fn an_attribute_that_takes_a_dropped_ones_name_is_a_new_one() {
    let composite = |columns: Value| read::<Details>(json!({"kind": "composite", "columns": columns}));
    let old = composite(json!([{"number": 1, "name": "a", "type": "int"}, {"number": 2, "name": "b", "type": "int"}]));
    let columns = json!([{"number": 2, "name": "c", "type": "text"}, {"number": 3, "name": "a", "type": "int"}]);
    let (new, columns) = (composite(columns.clone()), read::<Vec<Attribute>>(columns));
    let rename = || Step::RenameAttribute { from: "b", to: "c" };
    assert_eq!(
        diff::object(&old, &new, true),
        [Step::DropAttribute("a"), rename(), Step::RetypeAttribute(&columns[0]), Step::AddAttribute(&columns[1])]
    );
    assert_eq!(diff::object(&old, &new, false), [Step::DropAttribute("a"), rename(), Step::AddAttribute(&columns[1])]);
}

#[test]
fn domains_sequences_functions_and_constraints_change_only_where_they_differ() {
    let cases = [
        (
            json!({"kind": "domain", "definition": "int", "default": "1", "not_null": false}),
            json!({"default": null, "not_null": true}),
            vec![Step::SetDefault(None), Step::SetNotNull(true)],
        ),
        (
            json!({"kind": "sequence", "definition": "CACHE 1"}),
            json!({"definition": "CACHE 9"}),
            vec![Step::SetSequenceOptions("CACHE 9")],
        ),
        (
            json!({"kind": "function", "definition": "one", "arguments": ""}),
            json!({"definition": "two"}),
            vec![Step::Replace("two")],
        ),
        (json!({"kind": "foreign_key", "not_valid": true}), json!({"not_valid": false}), vec![Step::Validate]),
        (json!({"kind": "check", "not_valid": false}), json!({"not_valid": true}), vec![]),
    ];
    for (old, changes, steps) in cases {
        let mut new = old.clone();
        new.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        let (old, new) = (read::<Details>(old), read::<Details>(new));
        assert_eq!(diff::object(&old, &new, true), steps);
        assert_eq!(diff::object(&new, &new, true), []);
    }
}

#[test]
fn a_tables_family_options_and_identity_are_followed() {
    let (first, second) = (String::from("first"), String::from("second"));
    let old = Table {
        partitions: vec![1, 2],
        parents: vec![first.clone()],
        options: "a = '1', b = '2'".into(),
        ..Table::default()
    };
    let new = Table {
        partitions: vec![2, 3],
        parents: vec![second.clone()],
        options: "b = '3'".into(),
        identity: Some("FULL".into()),
        ..Table::default()
    };
    let steps = [
        TableStep::Detach(1),
        TableStep::NoInherit(&first),
        TableStep::Inherit(&second),
        TableStep::ResetOptions(vec!["a", "b"]),
        TableStep::SetOptions("b = '3'"),
        TableStep::SetIdentity("FULL"),
    ];
    assert_eq!(diff::table(&old, &new, false), steps);
    assert!(diff::is_stricter(&old, &new) && !diff::is_stricter(&Table::default(), &new));

    let partition = Table { bound: Some("DEFAULT".into()), parents: vec![first.clone()], ..Table::default() };
    assert_eq!(diff::table(&Table::default(), &partition, false), [TableStep::Attach]);
    assert_eq!(diff::table(&partition, &partition, false), []);
    assert_eq!(diff::table(&partition, &partition, true), [TableStep::Attach]);
}

#[test]
fn a_column_becomes_an_identity_and_back_in_an_order_that_works() {
    let plain: Attribute = read(json!({"type": "int", "default": "1"}));
    let identity: Attribute = read(json!({"type": "bigint", "not_null": true, "identity": "ALWAYS"}));
    assert_eq!(
        diff::column(&plain, &identity),
        [ColumnStep::Retype, ColumnStep::SetNotNull(true), ColumnStep::AddIdentity]
    );
    assert_eq!(
        diff::column(&identity, &plain),
        [ColumnStep::DropIdentity, ColumnStep::Retype, ColumnStep::SetDefault, ColumnStep::SetNotNull(false)]
    );
    let lenient = Attribute { identity: Some("BY DEFAULT".into()), storage: Some("MAIN".into()), ..identity.clone() };
    assert_eq!(
        diff::column(&identity, &lenient),
        [ColumnStep::SetGenerated("BY DEFAULT"), ColumnStep::SetStorage("MAIN")]
    );
}

/// Each of `needs` lists the positions that one object needs.
fn ordered(needs: &[Vec<usize>]) -> Vec<usize> {
    let keys: Vec<String> = (0..needs.len()).map(|at| at.to_string()).collect();
    let needs: Vec<Vec<String>> = needs.iter().map(|needs| needs.iter().map(usize::to_string).collect()).collect();
    order::by_dependencies(&keys.iter().zip(&needs).map(|(key, needs)| (key.as_str(), &needs[..])).collect::<Vec<_>>())
}

#[test]
fn an_object_is_put_off_until_its_needs_are_met() {
    assert_eq!(ordered(&[vec![2], vec![], vec![2, 99], vec![0, 0], vec![]]), [1, 2, 0, 3, 4]);
}

#[test]
fn every_graph_of_four_is_ordered_whole_and_rightly_if_it_can_be() {
    let is_right = |order: &[usize], needs: &[Vec<usize>]| {
        order.iter().enumerate().all(|(place, &at)| needs[at].iter().all(|need| order[..=place].contains(need)))
    };
    let orders: Vec<Vec<usize>> = (0..256_usize).map(|n| (0..4).map(|place| n >> (2 * place) & 3).collect()).collect();
    let is_whole = |order: &[usize]| order.len() == 4 && (0..4).all(|at| order.contains(&at));
    let orders: Vec<&Vec<usize>> = orders.iter().filter(|order| is_whole(order)).collect();
    for edges in (0..1_u32 << 16).filter(|edges| edges & 0x8421 == 0) {
        let needs: Vec<Vec<usize>> =
            (0..4).map(|at| (0..4).filter(|need| edges >> (4 * at + need) & 1 == 1).collect()).collect();
        let order = ordered(&needs);
        assert!(is_whole(&order), "{needs:?}");
        assert_eq!(is_right(&order, &needs), orders.iter().any(|order| is_right(order, &needs)), "{needs:?}");
    }
}
