use description::{Kind, order};
use serde_json::{Value, json};

type Details = description::Details<String, ()>;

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
