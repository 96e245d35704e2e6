//! The edge values of every built-in type, from publishers of other versions.
use crate::*;

/// Types that travel in binary, each with values that are cast to it.
const BINARY: &[(&str, &str)] = &[
    ("bool", "true, false"),
    ("int2", "-32768, 32767"),
    ("int4", "-2147483648, 2147483647"),
    ("int8", "-9223372036854775808, 9223372036854775807"),
    ("float4", "'NaN', '-Infinity', '-0', '1e-45', '3.4028235e38'"),
    ("float8", "'NaN', 'Infinity', '-0', '5e-324', '1.7976931348623157e308'"),
    ("numeric", "'NaN', 'Infinity', '-Infinity', '0.000', '1e-16383', '-9e1000'"),
    ("money", "'-92233720368547758.08', '92233720368547758.07'"),
    ("text", r"'', 'é\', E'\t\n\\N'"),
    ("varchar", "'', 'a  '"),
    ("bpchar", "'', 'a  '"),
    ("name", "'', repeat('n', 63)"),
    ("\"char\"", r"'', 'a', '\', chr(127)"),
    ("refcursor", "'', 'a'"),
    ("bytea", r"'', '\x00ff'"),
    ("bit", "'0', '1'"),
    ("varbit", "'', '101010101'"),
    ("uuid", "'00000000-0000-0000-0000-000000000000', 'ffffffff-ffff-ffff-ffff-ffffffffffff'"),
    ("date", "'infinity', '-infinity', '4714-11-24 BC', '5874897-12-31'"),
    ("time", "'00:00', '24:00', '23:59:59.999999'"),
    ("timetz", "'00:00+15:59', '24:00-15:59', '01:00+01:02:03'"),
    ("timestamp", "'infinity', '-infinity', '4714-11-24 BC', '294276-12-31 23:59:59.999999'"),
    ("timestamptz", "'infinity', '-infinity', '4714-11-24 00:00+00 BC', '294276-12-31 23:59:59.999999+00'"),
    ("json", r#"'null', ' {"a": 1, "a": "\u0000"} '"#),
    ("jsonb", r#"'null', '[]', '{"": 1.0e-3}', '"é"'"#),
    ("jsonpath", r#"'$', 'strict $.a[*] ? (@ like_regex "^é" flag "i")', '(1.0).type()'"#),
    ("tsvector", r"'', 'a:1A,16383 é', '''a b'''"),
    ("inet", "'0.0.0.0/0', '::ffff:1.2.3.4/127'"),
    ("cidr", "'0.0.0.0/0', 'ffff::/16'"),
    ("macaddr", "'ff:ff:ff:ff:ff:ff'"),
    ("macaddr8", "'ff:ff:ff:ff:ff:ff:ff:00'"),
    ("point", "'(NaN,-Infinity)', '(-0,1e-300)'"),
    ("line", "'{0,-1,5}', '{NaN,1,Infinity}'"),
    ("lseg", "'[(0,0),(0,0)]', '[(NaN,1),(Infinity,2)]'"),
    ("box", "'(0,0),(0,0)', '(NaN,1),(-Infinity,2)'"),
    ("path", "'[(0,0)]', '((0,0),(NaN,1))'"),
    ("polygon", "'((0,0))', '((0,0),(NaN,1),(2,2))'"),
    ("circle", "'<(0,0),0>', '<(1,1),NaN>'"),
    ("oid", "0, 4294967295"),
    ("tid", "'(0,0)', '(4294967295,65535)'"),
    ("xid", "'0', '4294967295'"),
    ("xid8", "'0', '18446744073709551615'"),
    ("pg_lsn", "'0/0', 'FFFFFFFF/FFFFFFFF'"),
    ("int4range", "'empty', '(,)', '[-2147483648,2147483647)'"),
    ("int8range", "'empty', '(,9223372036854775807)'"),
    ("numrange", "'empty', '(-Infinity,NaN]', '[1.0,1.00]'"),
    ("daterange", "'empty', '[-infinity,infinity]'"),
    ("tsrange", "'empty', '(-infinity,)'"),
    ("tstzrange", "'empty', '[2000-01-01 00:00+05,infinity]'"),
    ("int4multirange", "'{}', '{(,1),[2,)}'"),
    ("int8multirange", "'{}', '{(,)}'"),
    ("nummultirange", "'{}', '{[1.0,2.00]}'"),
    ("datemultirange", "'{}', '{[-infinity,infinity]}'"),
    ("tsmultirange", "'{}', '{(,infinity)}'"),
    ("tstzmultirange", "'{}', '{[-infinity,)}'"),
];

const OTHERS: &[(&str, &str)] = &[
    ("interval", "'0', '-178000000 years', '2147483647 days', '1 mon -1 day 2000000000:00:00.000001'"),
    ("oidvector", "'', '0 4294967295'"),
    ("int2vector", "'', '-32768 1'"),
    ("tsquery", "'', '!a:*AB <16384> (b | c)'"),
    ("cid", "'0', '4294967295'"),
    ("xml", "'', 'a<b/>', '<?xml version=\"1.0\" standalone=\"yes\"?><é/>'"),
    ("aclitem", "'=r/postgres', 'postgres=a*w/postgres'"),
    ("pg_snapshot", "'3:3:', '3:18446744073709551615:4,5'"),
    ("txid_snapshot", "'3:3:', '3:9:4,5'"),
    ("regclass", "'pg_class', 'information_schema.sql_parts'"),
    ("regcollation", "'-', '\"C\"'"),
    ("regconfig", "'-', 'english'"),
    ("regdictionary", "'-', 'english_stem'"),
    ("regnamespace", "'-', 'information_schema'"),
    ("regoper", "'0', '||/'"),
    ("regoperator", "'0', '+(int4,int4)'"),
    ("regproc", "'-', 'now'"),
    ("regprocedure", "'-', 'abs(int4)'"),
    ("regrole", "'-', 'postgres'"),
    ("regtype", "'-', 'information_schema.sql_identifier'"),
];

/// The copy and the stream must each give what the same statement gives on the subscriber itself.
fn carry(t: &Link, types: &[(&str, &str)]) {
    let fill = |db: &rig::Db, table: &str| {
        for (at, (name, values)) in types.iter().enumerate() {
            db.run(&format!(
                "INSERT INTO {table}{at} SELECT v, ARRAY[v, NULL] FROM unnest(ARRAY[{values}]::text[]) given, CAST(given AS {name}) v
                 UNION ALL SELECT NULL, '{{}}'"
            ));
        }
    };
    for (at, (name, _)) in types.iter().enumerate() {
        t.source.run(&format!("CREATE TABLE t{at}(v {name}, many {name}[]); ALTER TABLE t{at} REPLICA IDENTITY FULL"));
        t.copy.run(&format!("CREATE TABLE expected{at}(v {name}, many {name}[])"));
    }
    fill(&t.source, "t");
    t.subscribe("");
    let check = |by: &str| {
        for (at, (name, _)) in types.iter().enumerate() {
            let rows = |table: &str| t.copy.rows(&format!("SELECT r::text FROM {table}{at} r ORDER BY 1"));
            assert_eq!(rows("t"), rows("expected"), "{name}, by the {by}, from {}", major(&t.source));
        }
    };
    fill(&t.copy, "expected");
    check("copy");
    (0..types.len()).for_each(|at| t.source.run(&format!("DELETE FROM t{at}")));
    fill(&t.source, "t");
    t.sync();
    check("stream");
}

fn publishers() -> [Install; 3] {
    [Install::named("OLDEST_PG_BIN"), Install::ours(), Install::named("NEWEST_PG_BIN")]
}

const WENT_TO_TEXT: &str = "SELECT count(*) FROM receiver.sessions WHERE detail LIKE '%binary%'";

#[test]
fn edge_values_arrive_in_binary() {
    for publisher in publishers() {
        let t = Link::new(publisher, &[]);
        carry(&t, BINARY);
        assert_eq!(t.copy.one(WENT_TO_TEXT), "0");
    }
}

#[test]
fn edge_values_of_every_built_in_type_arrive_in_text() {
    for publisher in publishers() {
        let t = Link::new(publisher, &[]);
        let all = [OTHERS, BINARY].concat();
        let names: Vec<&str> = all.iter().map(|(name, _)| *name).collect();
        // The rest hold the server's own data, and have no input.
        let untested = format!(
            "SELECT typname FROM pg_type WHERE oid < 10000 AND typtype IN ('b', 'r', 'm') AND typarray <> 0 AND typname <> 'gtsvector'
             AND oid <> ALL (ARRAY['{}']::regtype[])",
            names.join("', '")
        );
        assert_eq!(t.source.rows(&untested), [""; 0]);
        carry(&t, &all);
        assert_eq!(t.copy.one(WENT_TO_TEXT), "1");
    }
}

#[test]
fn an_infinite_interval_never_turns_finite() {
    for is_copied in [true, false] {
        let t = Link::new(Install::named("NEWEST_PG_BIN"), &[]);
        t.both("CREATE TABLE x(ttl interval)");
        if !is_copied {
            t.subscribe("");
        }
        t.source.run("INSERT INTO x VALUES ('infinity')");
        if is_copied {
            t.create("");
        }
        if major(&t.copy) >= 17 {
            t.sync();
            t.same(&["x"]);
        } else {
            t.fails("failed", "invalid input syntax for type interval");
        }
    }
}

#[test]
fn the_upper_half_of_char_arrives_in_text() {
    let t = Link::new(Install::named("NEWEST_PG_BIN"), &[]);
    t.source.run("CREATE TABLE x(c \"char\", v oidvector); INSERT INTO x VALUES ((-23)::\"char\", '')");
    t.subscribe("");
    t.same(&["(SELECT c::int FROM x)"]);
}

#[test]
fn a_time_loses_its_zone_in_the_same_way_in_the_copy_and_the_stream() {
    let t = link();
    t.subscriber.reload(&[("timezone", "Asia/Tokyo")]);
    t.source.run("CREATE TABLE x(at timestamptz PRIMARY KEY); INSERT INTO x VALUES ('2024-01-01 00:00+00'), ('2024-01-02 00:00+00')");
    t.copy.run("CREATE TABLE x(at timestamp PRIMARY KEY)");
    t.subscribe("");
    t.backlog(&["DELETE FROM x WHERE at = '2024-01-02 00:00+00'"]);
    assert_eq!(t.copy.rows("TABLE x"), ["2024-01-01 09:00:00"]);
    assert_eq!(t.call("verify", ""), ["public.x|0|0|0"]);
}
