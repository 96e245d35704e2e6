//! Values, names and tables of every kind arrive as they are.
use crate::*;

#[test]
fn every_kind_of_type_survives_the_copy_and_the_stream() {
    let t = link();
    t.source.run(
        r#"CREATE EXTENSION hstore; CREATE EXTENSION citext; CREATE TYPE mood AS ENUM ('a', 'b'); CREATE TYPE pair AS (l int, r text);
        CREATE DOMAIN code AS char(3) CHECK (VALUE <> 'no'); CREATE TYPE span AS RANGE (subtype = float8);
        CREATE TABLE plain(id int2 PRIMARY KEY, n numeric(8, 2), f float8, r float4, at timestamptz, b bytea, u uuid, j jsonb, m mood, c code, g int[], i interval, cash money);
        CREATE TABLE "Odd ""one"""("select" citext PRIMARY KEY, "naïve $1" hstore, p pair, ps pair[], s span, class regclass, acl aclitem[], doc xml);
        CREATE TABLE bare(); ALTER TABLE bare REPLICA IDENTITY FULL"#,
    );
    let plain = |id: i32| {
        format!(
            r#"INSERT INTO plain VALUES ({id}, 1.5, '-0', 'NaN', 'infinity', '\x00ff', gen_random_uuid(), '{{"a": 1.0}}', 'b', 'k', '[0:1]={{5,NULL}}', '-1 day +2 s', 3)"#
        )
    };
    let odd = |id: &str| {
        format!(
            r#"INSERT INTO "Odd ""one""" VALUES (E'{id}\\N\t\n', 'a=>b', (1, 'q"'), ARRAY[(2, NULL)::pair], '[1,2.5)', 'plain', '{{=r/postgres}}', '<a/>')"#
        )
    };
    t.source.run(&format!("{}; {}; INSERT INTO bare DEFAULT VALUES", plain(-1), odd("A")));
    t.subscribe("");
    t.backlog(&[&plain(2), "UPDATE plain SET f = 0.1::float8 + 0.2"]);
    assert_eq!(t.copy.one("SELECT count(*) FROM receiver.sessions WHERE detail LIKE '%binary%'"), "0");
    t.backlog(&[
        &odd("B"),
        r#"UPDATE "Odd ""one""" SET "select" = lower("select"), p = (NULL, NULL)"#,
        "INSERT INTO bare DEFAULT VALUES",
    ]);
    t.same(&["plain", r#""Odd ""one""""#, "bare"]);
}

#[test]
fn other_encodings_are_converted_names_and_all() {
    for (from, to) in [("UTF8", "LATIN1"), ("LATIN1", "UTF8")] {
        let mut t = link();
        t.source.run(&format!("CREATE DATABASE d ENCODING {from} TEMPLATE template0"));
        t.copy.run(&format!("CREATE DATABASE d ENCODING {to} TEMPLATE template0"));
        t.source = t.publisher.db("d");
        t.copy = t.subscriber.db("d");
        t.copy.run("CREATE EXTENSION pg_receiver");
        t.source.run("CREATE TABLE café(clé text PRIMARY KEY, été text DEFAULT 'à'); INSERT INTO café VALUES ('ñ')");
        t.subscribe("");
        t.call("capture_ddl", "");
        t.backlog(&[
            "INSERT INTO café VALUES ('ü', 'ÿ')",
            "ALTER TABLE café RENAME été TO hôte",
            "UPDATE café SET hôte = 'ß' WHERE clé = 'ñ'",
        ]);
        t.same(&["(SELECT clé, hôte FROM café)"]);
        assert_eq!(t.call("verify", "'café'"), ["public.\"café\"|0|0|0"]);
    }
}

#[test]
fn columns_match_by_name_and_a_value_is_never_cut_to_fit() {
    let t = link();
    t.source.run("CREATE TABLE x(id int PRIMARY KEY, v text, n int)");
    t.copy.run("CREATE TABLE x(mine serial, n numeric, v varchar(3), id bigint PRIMARY KEY)");
    t.subscribe("");
    t.backlog(&[
        "INSERT INTO x VALUES (2, 'a', 1), (1, 'b', 2)",
        "UPDATE x SET n = 7",
        "DELETE FROM x WHERE id = 2",
        "INSERT INTO x VALUES (2, 'c', 8)",
    ]);
    assert_eq!(t.copy.rows("SELECT * FROM x ORDER BY id"), ["2|7|b|1", "3|8|c|2"]);
    t.queue(&["UPDATE x SET v = 'long' WHERE id = 1", "UPDATE x SET v = 'ok'"]);
    t.fails("failed", "value too long");
}

#[test]
fn identity_full_tells_apart_values_that_compare_equal() {
    let t = link();
    t.both("CREATE TABLE x(n numeric, b box, j json); ALTER TABLE x REPLICA IDENTITY FULL; CREATE INDEX ON x (n)");
    t.subscribe("");
    let rows = "(1.0, '(0,0),(1,4)', '{}'), (1.00, '(0,0),(1,4)', '{}'), (1.00, '(0,0),(2,2)', '{}'), (NULL, NULL, NULL), (NULL, NULL, NULL)";
    t.backlog(&[
        &format!("INSERT INTO x VALUES {rows}"),
        "DELETE FROM x WHERE ctid IN ('(0,3)', '(0,5)')",
        "UPDATE x SET j = '[]' WHERE ctid = '(0,2)'",
    ]);
    t.same(&["x"]);
}

#[test]
fn replica_triggers_see_each_change_and_other_tables_in_source_order() {
    let t = link();
    t.both(&format!("{TABLE}; CREATE TABLE y(id int PRIMARY KEY)"));
    t.copy.run(
        "CREATE TABLE seen(i serial, what text);
        CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS $$
            BEGIN INSERT INTO public.seen(what) VALUES (TG_NAME || left(TG_OP, 1) || (SELECT count(*) FROM public.y)); RETURN NULL; END $$;
        CREATE TRIGGER a AFTER INSERT OR UPDATE OR DELETE ON x FOR EACH ROW EXECUTE FUNCTION note();
        CREATE CONSTRAINT TRIGGER d AFTER INSERT ON x INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION note();
        CREATE TRIGGER ordinary AFTER INSERT ON x FOR EACH ROW EXECUTE FUNCTION note();
        ALTER TABLE x ENABLE REPLICA TRIGGER a, ENABLE ALWAYS TRIGGER d",
    );
    t.subscribe("");
    t.backlog(&[
        "INSERT INTO x VALUES (1); INSERT INTO y VALUES (1)",
        "INSERT INTO y VALUES (2)",
        "UPDATE x SET v = 'a'",
        "DELETE FROM y; DELETE FROM x",
    ]);
    assert_eq!(t.copy.one("SELECT string_agg(what, ' ' ORDER BY i) FROM seen"), "aI0 dI1 aU2 aD0");
}

#[test]
fn inheritance_partitions_and_truncate_touch_only_their_own_rows() {
    let t = link();
    t.both("CREATE TABLE parent(id int PRIMARY KEY); CREATE TABLE child(PRIMARY KEY (id)) INHERITS (parent)");
    t.source.run(TABLE);
    t.copy.run("CREATE TABLE x(id int, v text) PARTITION BY LIST (v); CREATE TABLE a(v text, id int); ALTER TABLE x ATTACH PARTITION a FOR VALUES IN ('a')");
    t.copy.run("CREATE TABLE rest PARTITION OF x DEFAULT");
    t.subscribe("");
    t.backlog(&[
        "INSERT INTO parent VALUES (1), (2); INSERT INTO child VALUES (1), (2)",
        "DELETE FROM ONLY parent WHERE id = 1",
        "TRUNCATE ONLY parent",
    ]);
    t.backlog(&[
        "INSERT INTO x VALUES (9, 'a'); TRUNCATE x; INSERT INTO x VALUES (1, 'a'), (2, 'b'), (3, 'a')",
        "UPDATE x SET v = 'b' WHERE id = 1",
        "DELETE FROM x WHERE id = 2",
    ]);
    t.same(&["parent", "child", "x"]);
    assert_eq!(t.copy.rows("SELECT id FROM a"), ["3"]);
}

#[test]
fn filters_and_column_lists_of_several_publications_combine() {
    let t = Link::new(Install::named("NEWEST_PG_BIN"), &[]);
    t.source.run(&format!("CREATE TABLE x(id int PRIMARY KEY, v text, hidden text); INSERT INTO x SELECT g, {BIG}, 'h' FROM generate_series(1, 9) g"));
    t.source.run("CREATE PUBLICATION p FOR TABLE x (id, v) WHERE (id < 3); CREATE PUBLICATION \"Q q\" FOR TABLE x (id, v) WHERE (id > 7)");
    t.call("subscribe", &format!("'{}', '{{p,Q q}}'", t.source.conninfo));
    t.sync();
    // The second moves a row into a filter, and the stream then lacks its TOAST value.
    t.backlog(&["UPDATE x SET id = 0 WHERE id = 9", "UPDATE x SET id = 20 WHERE id = 5"]);
    t.same(&["(SELECT id, v FROM x WHERE id < 3 OR id > 7)"]);
    assert_eq!(t.copy.one("SELECT count(*), count(to_jsonb(x)->'hidden') FROM x"), "5|0");
    assert_eq!(t.call("verify", ""), ["public.x|0|0|0"]);
}

#[test]
fn lengths_are_counted_in_characters() {
    let t = link();
    t.source.run("CREATE TABLE x(id int PRIMARY KEY, same char(3), wider char(2), bounded text); CREATE PUBLICATION p FOR TABLE x");
    t.copy.run("CREATE TABLE x(id int PRIMARY KEY, same char(3), wider char(3), bounded varchar(2))");
    let insert = |first: u32| {
        t.source.run(&format!("INSERT INTO x VALUES ({first}, 'a', 'ab', 'ab'), ({first} + 1, 'é', 'éa', 'éé')"))
    };
    insert(1);
    t.subscribe("");
    insert(3);
    t.sync();
    let stored = t.copy.rows("SELECT concat(same, '.', wider, '.', bounded) FROM x ORDER BY id");
    assert_eq!(stored, ["a  .ab .ab", "é  .éa .éé"].repeat(2));
}
