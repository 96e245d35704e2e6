use proptest::prelude::*;
use stream::password::{hands_over_conninfo, position};

proptest! {
    #![proptest_config(crate::seeded(1000))]

    #[test]
    fn a_password_is_found_however_the_call_is_typed(
        call in r#"SELECT (receiver|RECEIVER|"receiver") ?\. ?(subscribe|Alter|"check")[ \n]?\('s', '"#,
        conninfo in "(host=a (ssl)?password ?= ?SECRET|postgres(ql)?://me:SECRET@a/db|postgresql://a\\?password=SECRET)",
    ) {
        let text = format!("{call}{conninfo}')");
        prop_assert!(hands_over_conninfo(text.as_bytes(), false));
        prop_assert!(position(text.as_bytes()).unwrap() < text.find("SECRET").unwrap());
    }
}

#[test]
fn other_texts_are_not_ours() {
    for text in [
        "no receiver.example at https://example.org/help",
        "SELECT subscribe('postgresql://me:x@a')",
        "SELECT mail_receiver.subscribe('password=x')",
        "SELECT receiver.check_in('password=x')",
    ] {
        assert!(!hands_over_conninfo(text.as_bytes(), false), "{text}");
    }
    assert!(hands_over_conninfo(b"SELECT subscribe('s')", true));
    assert!(hands_over_conninfo(b"parameter \"pg_receiver.conn_string\" changed", false));
    assert_eq!(position(b"password authentication failed at postgresql://db1:5432/shop"), None);
}
