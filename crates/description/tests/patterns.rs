use description::patterns::expression;

#[test]
fn patterns_are_read_as_psql_reads_them() {
    let read = |pattern| expression(pattern).map(|expression| expression.replace('\u{1}', "/"));
    assert_eq!(read(" Public . LOG_* ").unwrap(), "public/log_.*");
    assert_eq!(read("log_202?").unwrap(), "public/log_202.");
    assert_eq!(read(r#"*."A ""b"".*"*"#).unwrap(), r#".*/A "b"\.\*.*"#);
    assert_eq!(read("a$(b|c)").unwrap(), r"public/a\$\(b\|c\)");
    for wrong in ["", "a.", ".a", "a.b.c", "\"open", "two words"] {
        assert_eq!(read(wrong), None, "{wrong}");
    }
}
