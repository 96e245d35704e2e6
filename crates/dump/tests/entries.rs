use dump::archive::{self, Item};
use dump::compare::{Difference, compare};
use dump::{CatalogId, Entry, rehearsal, undo};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

fn decode(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

fn write(items: &[Item], version: u8) -> Vec<u8> {
    let integer = |value: i64| [&[u8::from(value < 0)][..], &(value.unsigned_abs() as u32).to_le_bytes()].concat();
    let string = |text: &str| [&integer(text.len() as i64), text.as_bytes()].concat();
    let mut parts =
        vec![b"PGDMP".to_vec(), vec![1, version, 0, 4, 8, 1], if version >= 15 { vec![0] } else { integer(0) }];
    parts.extend((0..7).map(integer).chain(["shop", "15.1", "15.1"].map(string)).chain([integer(items.len() as i64)]));
    for item in items {
        parts.extend([
            integer(item.number),
            integer(0),
            string(&item.id.class.to_string()),
            string(&item.id.oid.to_string()),
        ]);
        parts.extend([
            string(&item.name),
            string(&item.kind),
            integer(2),
            string(&item.definition),
            string(&item.drop),
        ]);
        parts.extend([integer(-1), string(&item.schema), integer(-1), string("heap")]);
        parts.extend((version >= 16).then(|| integer(114)));
        parts.extend([string(&item.owner), string("false")]);
        parts.extend(item.needs.iter().map(|need| string(&need.to_string())).chain([integer(-1), vec![3; 9]]));
    }
    parts.concat()
}

fn items() -> impl Strategy<Value = Vec<Item>> {
    let item = (0..99_i64, any::<[u32; 2]>(), any::<[String; 6]>(), prop::collection::vec(0..99_i64, 0..3));
    let make = |(number, [class, oid], [kind, schema, name, owner, definition, drop], needs): (
        _,
        [u32; 2],
        [String; 6],
        _,
    )| {
        Item { number, id: CatalogId { class, oid }, kind, schema, name, owner, definition, drop, needs }
    };
    prop::collection::vec(item.prop_map(make), 0..4)
}

fn entry(kind: &str, name: &str, statements: &[&str]) -> Entry {
    Entry { kind: kind.into(), name: name.into(), statements: strings(statements), ..Entry::default() }
}

fn strings(texts: &[&str]) -> Vec<String> {
    texts.iter().map(|text| text.to_string()).collect()
}

fn schemas() -> impl Strategy<Value = Vec<Entry>> {
    let make = |(kind, name, statement): (String, String, String)| Entry {
        id: CatalogId { class: 1, oid: kind.len() as u32 },
        ..entry(&kind, &name, &[&statement])
    };
    prop::collection::vec(("VIEW|INDEX|ACL", "[ab]", "[xy]").prop_map(make), 0..6)
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(15), failure_persistence: None, ..Config::default() })]

    #[test]
    fn an_archive_is_read_whole_or_not_at_all(items in items(), version in 14..=16_u8, cut: prop::sample::Index, noise: u8) {
        let mut bytes = write(&items, version);
        let at = cut.index(bytes.len());
        prop_assert_eq!(archive::read(&bytes, decode), Some(items));
        prop_assert_eq!(archive::read(&bytes[..at], decode), None);
        bytes[at] = noise;
        prop_assert!(archive::read(&bytes, decode).is_none_or(|items| items.len() < bytes.len()));
    }

    #[test]
    fn removing_each_difference_makes_the_schemas_equal(source in schemas(), copy in schemas()) {
        let mut aligned = copy.clone();
        for difference in compare(&source, &copy, &mut |_, _| false).differences {
            let (gone, made) = match difference {
                Difference::Missing(entry) => (None, Some(entry)),
                Difference::Extra(entry) => (Some(entry), None),
                Difference::Unlike { source, copy } => (Some(copy), Some(source)),
                other => panic!("{other:?}"),
            };
            gone.map(|gone| aligned.remove(aligned.iter().position(|entry| entry == gone).unwrap()));
            aligned.extend(made.cloned());
        }
        prop_assert_eq!(compare(&source, &aligned, &mut |_, _| false).differences, []);
    }

    #[test]
    fn a_name_that_looks_like_a_keyword_stays_a_name(name in "( TO | FROM |REVOKE |GRANT | IS |'|\"\"|é){1,4}") {
        let grant = [format!("GRANT ALL ON TABLE \"{name}\" TO \"{name}\" WITH GRANT OPTION")];
        prop_assert_eq!(undo::grants(&grant, &[]), [format!("REVOKE ALL ON TABLE \"{name}\" FROM \"{name}\" CASCADE")]);
        let comment = entry("COMMENT", "", &[&format!("COMMENT ON TABLE \"{name}\" IS ' IS '")]);
        prop_assert_eq!(undo::entry(&comment).unwrap(), [format!("COMMENT ON TABLE \"{name}\" IS NULL")]);
    }
}

#[test]
fn grants_are_taken_back_last_first_and_by_who_gave_them() {
    let acl = [
        "REVOKE ALL ON TYPE t FROM PUBLIC",
        "GRANT ALL ON TYPE t TO a",
        "SET SESSION AUTHORIZATION a",
        "GRANT ALL ON TYPE t TO b",
        "RESET SESSION AUTHORIZATION",
    ];
    assert_eq!(
        undo::grants(&strings(&acl), &strings(&acl[1..2])),
        [acl[2], "REVOKE ALL ON TYPE t FROM b CASCADE", acl[4], "GRANT ALL ON TYPE t TO PUBLIC"]
    );
}

#[test]
fn a_rehearsal_imitates_only_the_relation_that_the_object_is_on() {
    let policy = Entry {
        relation: Some(("s.t".into(), 1)),
        ..entry("POLICY", "", &["CREATE POLICY \" s.t \" ON s.t USING (EXISTS (SELECT FROM s.t, s.t2))"])
    };
    assert_eq!(
        rehearsal::of(&policy, "r").unwrap().statements,
        ["CREATE TABLE r.t (LIKE s.t)", "CREATE POLICY \" s.t \" ON r.t USING (EXISTS (SELECT FROM s.t, s.t2))"]
    );
}

#[test]
fn plumbing_goes_with_its_comments_and_a_trigger_is_not_enabled_for_the_stream() {
    let item = |number: i64, kind: &str, name: &str, definition: &str, needs: &[i64]| Item {
        number,
        kind: kind.into(),
        name: name.into(),
        definition: definition.into(),
        needs: needs.into(),
        ..Item::default()
    };
    let items = [
        item(1, "EXTENSION", "pg_receiver", "", &[]),
        item(2, "COMMENT", "EXTENSION pg_receiver", "", &[1]),
        item(3, "PUBLICATION", "p", "", &[]),
        item(4, "PUBLICATION TABLE", "p t", "", &[3]),
        item(5, "TRIGGER", "t a", "CREATE TRIGGER a;ALTER TABLE t ENABLE ALWAYS TRIGGER a", &[]),
    ];
    let entries =
        dump::entries(&items, &strings(&["p"]), &|script| script.split_terminator(';').map(str::to_owned).collect());
    let [trigger] = &entries[..] else { panic!("{entries:?}") };
    assert_eq!(trigger.statements, ["CREATE TRIGGER a"]);
    assert_eq!(undo::withheld(&trigger.withheld[0]).unwrap(), "ALTER TABLE t ENABLE TRIGGER a");
}
