use description::Attribute;
use plan::ahead::{Heir, added_ahead};

/// `a:1 b:2:int` has names, numbers and types.
fn columns(text: &str) -> Vec<Attribute> {
    let column = |text: &str| {
        let mut fields = text.split(':');
        Attribute {
            name: fields.next().unwrap().into(),
            number: fields.next().unwrap().parse().unwrap(),
            type_name: fields.next().unwrap_or("text").into(),
            inherited: true,
            ..Attribute::default()
        }
    };
    text.split_whitespace().map(column).collect()
}

#[test]
fn a_column_added_ahead_is_known_by_its_number_in_the_partition() {
    for (root, reported, copied, expected) in [
        ("a:1 n:2", Some("a:5 n:6"), "a:5 n:6 later:7", ""),
        ("a:1 n:2", Some("a:5 n:6"), "a:5 m:6", "m:2"),
        ("a:1 n:2 m:3", Some("a:5 n:6 m:7"), "a:5 m:6 n:7", "m:2 n:3"),
        ("a:1 n:2", Some("a:5 n:6"), "a:5 n:7", "n:-1"),
        ("a:1 n:2", Some("a:5 n:6"), "a:5 n:6:int", "n:-1"),
        ("a:1 n:2", None, "a:1 m:2", "m:-1"),
    ] {
        let reported = reported.map(columns);
        let heir = Heir { copied: columns(copied), reported: reported.as_deref(), places: Default::default() };
        let added = added_ahead(&columns("a:1"), &columns(root), &[heir]);
        let added = Vec::from_iter(added.iter().map(|column| format!("{}:{}", column.name, column.number)));
        assert_eq!(added.join(" "), expected, "{root} after a copy with {copied}");
    }
}
