//! Copies that are not mirrors: tenants, masks, old rows and shards.
use crate::*;
use rig::{Cluster, Db};

pub fn mapped(t: &Link, options: &str, function: &str, arguments: &str) {
    t.create(&format!("start => false{options}"));
    t.call(function, arguments);
    t.call("start", "");
    t.sync();
}

#[track_caller]
pub fn verifies(copy: &Db, name: &str) {
    let differing = format!("SELECT * FROM receiver.verify('{name}') WHERE missing + extra + different > 0");
    assert_eq!(copy.rows(&differing), [""; 0]);
}

/// One transaction on `x(id, n, email, body)`.
pub fn traffic(random: &mut fastrand::Rng) -> String {
    let statement = |_| {
        let id = random.u8(..12);
        let other = random.u8(..12);
        let n = random.u16(..);
        let body = if random.bool() { BIG } else { "'short'" };
        match random.u8(..40) {
            0 => "TRUNCATE x".into(),
            1..=14 => format!("INSERT INTO x VALUES ({id}, {n}, 'secret-{n}', {body}) ON CONFLICT DO NOTHING"),
            15..=24 => format!("UPDATE x SET n = {n} WHERE id BETWEEN {id} AND {id} + 2"),
            25..=28 => format!("UPDATE x SET email = 'secret-{n}', body = {body} WHERE id = {id}"),
            29..=33 => {
                format!("UPDATE x SET id = {other} WHERE id = {id} AND NOT EXISTS (SELECT FROM x WHERE id = {other})")
            }
            _ => format!("DELETE FROM x WHERE id = {id}"),
        }
    };
    (0..3).map(statement).collect::<Vec<String>>().join("; ")
}

pub const TRAFFIC_TABLE: &str =
    "CREATE TABLE x(id int PRIMARY KEY, n int, email text, body text); CREATE PUBLICATION p FOR TABLE x";

#[test]
fn each_mode_gives_what_a_model_in_sql_does_across_crashes() {
    let cases = [
        ("mirror", "DEFAULT"),
        ("soft_delete", "DEFAULT"),
        ("history", "DEFAULT"),
        ("soft_delete", "FULL"),
        ("history", "FULL"),
    ];
    for (seed, (mode, identity)) in (1..).zip(cases) {
        let t = if seed % 2 == 0 { link() } else { Link::new(Install::named("NEWEST_PG_BIN"), &[]) };
        let mut random = fastrand::Rng::with_seed(seed);
        t.source.run(&format!(
            "{TRAFFIC_TABLE}; ALTER TABLE x REPLICA IDENTITY {identity}; CREATE ROLE owner; ALTER TABLE x OWNER TO owner;
             INSERT INTO x VALUES (1, 0, 'secret-0', {BIG}); CREATE TABLE last AS TABLE x; ALTER TABLE last ADD PRIMARY KEY (id);
             CREATE FUNCTION keep() RETURNS trigger LANGUAGE plpgsql AS
                 'BEGIN DELETE FROM last WHERE id = NEW.id; INSERT INTO last SELECT NEW.*; RETURN NULL; END';
             CREATE TRIGGER keep AFTER INSERT OR UPDATE ON x FOR EACH ROW EXECUTE FUNCTION keep()"
        ));
        let columns = r#"{"tenant": "7", "email": "md5(email)", "size": "length(body)"}"#;
        mapped(&t, ", apply_workers => 2", "map_table", &format!("'x', 'report.x', '{columns}', '{mode}'"));
        let there = |table: &str| {
            t.source.rows(&format!("SELECT 7, id, n, md5(email), md5(body), length(body) FROM {table} ORDER BY id"))
        };
        let here = |filter: &str| {
            t.copy
                .rows(&format!("SELECT tenant, id, n, email, md5(body), size FROM report.x WHERE {filter} ORDER BY id"))
        };
        let mut states = Vec::new();
        for place in ["before_commit", "before_acknowledge", "before_commit"] {
            t.stop();
            for _ in 0..40 {
                t.source.run(&traffic(&mut random));
                states.push((t.source.one("SELECT clock_timestamp()"), there("x")));
            }
            trip(&t, place, "crash", || drop(t.copy.try_rows("SELECT receiver.start('s')")));
            t.sync();
        }
        match mode {
            "mirror" => assert_eq!(here("true"), there("x")),
            "soft_delete" => assert_eq!([here("true"), here("_deleted_at IS NULL")], [there("last"), there("x")]),
            _ => states.iter().for_each(|(at, rows)| {
                assert_eq!(here(&format!("tstzrange(_valid_from, _valid_to) @> '{at}'::timestamptz")), *rows)
            }),
        }
        verifies(&t.copy, "s");
        assert!(!t.subscriber.log().contains("secret-"));
    }
}

#[test]
fn old_rows_outlast_repair_resync_and_migrations() {
    for captures in [false, true] {
        let t = link();
        t.source.run("CREATE TABLE x(id int PRIMARY KEY, v text NOT NULL UNIQUE); INSERT INTO x VALUES (1, 'a'), (2, 'b'), (3, 'c')");
        mapped(&t, "", "map_schema", "'public', 'past', mode => 'History'");
        if captures {
            t.call("capture_ddl", "");
        }
        t.backlog(&["DELETE FROM x WHERE id = 1", "UPDATE x SET v = 'a' WHERE id = 2"]);
        t.copy.run("DELETE FROM past.x WHERE id = 3");
        assert_eq!(t.call("verify", ""), ["public.x|1|0|0"]);
        assert_eq!(t.call("repair", ""), ["1"]);
        for sql in [
            "ALTER TABLE x ADD n int NOT NULL DEFAULT 5",
            "ALTER TABLE x ALTER id TYPE bigint",
            "ALTER TABLE x RENAME v TO w",
            "CREATE TABLE y(id int PRIMARY KEY)",
        ] {
            t.source.run(sql);
            t.sync();
        }
        t.backlog(&["UPDATE x SET n = 6 WHERE id = 3", "INSERT INTO y VALUES (1)", "DELETE FROM y"]);
        t.call("resync", "'x'");
        t.sync();
        assert_eq!(
            t.copy.rows("SELECT id, w, n, _valid_to IS NULL FROM past.x ORDER BY id, _valid_from"),
            ["1|a|5|f", "2|b|5|f", "2|a|5|t", "3|c|5|f", "3|c|6|t"]
        );
        assert_eq!(t.copy.rows("SELECT id, _valid_to IS NULL FROM past.y"), ["1|f"]);
        verifies(&t.copy, "s");
    }
}

#[test]
fn a_parked_insert_takes_a_deleted_row_over() {
    let t = link();
    t.source.run(&format!("{TABLE}; INSERT INTO x VALUES (1, 'first')"));
    mapped(&t, ", on_error => 'park'", "map_table", r#"'x', 'x', columns => '{"tenant": "7"}', mode => 'soft_delete'"#);
    t.copy.run("ALTER TABLE x ADD CONSTRAINT short CHECK (length(v) < 6)");
    t.backlog(&["DELETE FROM x", "INSERT INTO x VALUES (1, 'second')"]);
    t.copy.run("ALTER TABLE x DROP CONSTRAINT short");
    assert_eq!(t.call("retry_parked", ""), ["1"]);
    assert_eq!(t.copy.rows("SELECT v, _deleted_at FROM x"), ["second|"]);
}

#[test]
fn tenants_migrate_apart_and_harm_no_other() {
    for captures in [false, true] {
        let t = link();
        let tenants = ["a", "b"].map(|name| {
            t.source.run(&format!("CREATE DATABASE {name}"));
            let db = t.publisher.db(name);
            db.run(
                "CREATE TYPE mood AS ENUM ('ok'); CREATE TABLE x(id serial PRIMARY KEY, v varchar(5) UNIQUE, m mood);
                 CREATE TABLE y(id int PRIMARY KEY, x int REFERENCES x); INSERT INTO x (v) VALUES ('one'); INSERT INTO y VALUES (1, 1);
                 CREATE PUBLICATION p FOR ALL TABLES",
            );
            t.copy.run(&format!("SELECT receiver.subscribe('{name}', '{}', '{{p}}', start => false)", db.conninfo));
            t.copy.run(&format!("SELECT receiver.map_schema('{name}', 'public', 'all', jsonb_build_object('tenant', quote_literal('{name}')))"));
            t.copy.run(&format!("SELECT receiver.start('{name}')"));
            t.copy.run(&format!("SELECT receiver.wait('{name}')"));
            if captures {
                t.copy.run(&format!("SELECT receiver.capture_ddl('{name}')"));
            }
            db
        });
        let run = |tenant: usize, statements: &[&str]| {
            for sql in statements {
                tenants[tenant].run(sql);
                assert_eq!(
                    t.copy.one(&format!("SELECT receiver.wait('{}', timeout => '2 min')", ["a", "b"][tenant])),
                    "t"
                );
            }
        };
        let rows = || t.copy.rows("SELECT tenant, id, w, n FROM \"all\".x ORDER BY 1, 2");
        assert_eq!(
            t.copy.rows("SELECT pg_get_constraintdef(oid) FROM pg_constraint WHERE connamespace = '\"all\"'::regnamespace AND contype <> 'n' ORDER BY 1"),
            ["FOREIGN KEY (tenant, x) REFERENCES \"all\".x(tenant, id)", "PRIMARY KEY (tenant, id)", "PRIMARY KEY (tenant, id)", "UNIQUE (tenant, v)"]
        );
        let migration = [
            "ALTER TABLE x ADD n int NOT NULL DEFAULT 4",
            "ALTER TABLE x RENAME v TO w",
            "ALTER TABLE x ALTER w TYPE text",
            "ALTER TYPE mood ADD VALUE 'sad'",
            "INSERT INTO x (w, m) VALUES ('longer now', 'sad')",
        ];
        run(0, &migration);
        run(1, &["INSERT INTO x (v) VALUES ('two')"]);
        assert_eq!(rows(), ["a|1|one|4", "a|2|longer now|4", "b|1|one|", "b|2|two|"]);
        verifies(&t.copy, "b");
        run(1, &migration);
        run(0, &["TRUNCATE x, y", "INSERT INTO x (w) VALUES ('new')"]);
        t.copy.run("SELECT receiver.resync('a')");
        run(0, &["UPDATE x SET n = 9"]);
        assert_eq!(rows(), ["a|3|new|9", "b|1|one|4", "b|2|two|4", "b|3|longer now|4"]);
        ["a", "b"].iter().for_each(|name| verifies(&t.copy, name));
    }
}

#[test]
fn schemas_of_one_database_are_tenants_with_their_partitions() {
    let t = link();
    for schema in ["a", "b"] {
        t.source.run(&format!(
            "CREATE SCHEMA {schema}; SET search_path = {schema}; CREATE TYPE mood AS ENUM ('ok');
             CREATE TABLE x(id int GENERATED BY DEFAULT AS IDENTITY PRIMARY KEY, m mood) PARTITION BY RANGE (id);
             CREATE TABLE low PARTITION OF x FOR VALUES FROM (0) TO (10); INSERT INTO x (m) VALUES ('ok')"
        ));
    }
    t.create("start => false");
    t.call("map_schema", r#"'a', 'one', '{"tenant": 1}'"#);
    t.call("map_schema", r#"'b', 'one', '{"tenant": 2}'"#);
    t.call("start", "");
    t.sync();
    t.backlog(&[
        "CREATE TABLE a.high PARTITION OF a.x DEFAULT",
        "INSERT INTO a.x VALUES (20, 'ok')",
        "UPDATE b.x SET m = NULL",
    ]);
    assert_eq!(t.copy.rows("SELECT tenant, id, m FROM one.x ORDER BY 1, 2"), ["1|1|ok", "1|20|ok", "2|1|"]);
    verifies(&t.copy, "s");
}

#[test]
fn a_hidden_value_is_in_no_table_and_no_log_line() {
    let t = link();
    t.source
        .run("CREATE TABLE x(email text PRIMARY KEY CHECK (email ~ '-'), n int); INSERT INTO x VALUES ('secret-1', 0)");
    mapped(&t, ", on_error => 'park'", "map_schema", r#"'public', 'public', '{"email": "md5(email)"}'"#);
    let is_nowhere = || {
        let all = t.subscriber.run("pg_dump", &[&t.copy.conninfo]) + &t.subscriber.log() + &t.status("status::text");
        assert!(!all.contains("secret-") && !all.contains("7365637265742d"), "{all}");
    };
    t.copy.run("ALTER TABLE x ADD CONSTRAINT small CHECK (n < 10); DELETE FROM x");
    t.backlog(&["UPDATE x SET n = 1", "INSERT INTO x VALUES ('secret-2', 50)", "UPDATE x SET n = 60 WHERE n = 50"]);
    assert_eq!(
        t.copy.one("SELECT (SELECT count(*) FROM receiver.parked), (SELECT count(*) FROM receiver.conflicts)"),
        "2|1"
    );
    is_nowhere();
    t.copy.run("ALTER TABLE x DROP CONSTRAINT small");
    assert_eq!(t.call("retry_parked", ""), ["2"]);
    assert_eq!(t.call("repair", ""), ["1"]);

    // The copy of a new table waits for this transaction, so that its changes are stashed.
    let open = t.source.another();
    open.run("BEGIN; SELECT pg_current_xact_id()");
    t.source.run("CREATE TABLE y(id int PRIMARY KEY, email text); INSERT INTO y VALUES (1, 'secret-3')");
    t.copy.awaits("SELECT count(*) FROM receiver.stash", "1");
    is_nowhere();
    t.subscriber.restart(libc::SIGINT);
    open.run("COMMIT");
    t.sync();
    t.backlog(&["CREATE TABLE z(id int PRIMARY KEY); INSERT INTO z VALUES (1)"]);
    t.call("approve", "");
    t.backlog(&["ALTER TABLE z ADD email varchar(9)", "UPDATE z SET email = 'secret-4'"]);
    assert_eq!(t.copy.one("SELECT y.email = md5('secret-3'), z.email = md5('secret-4') FROM y, z"), "t|t");
    verifies(&t.copy, "s");

    t.queue(&["ALTER TABLE y RENAME email TO address", "INSERT INTO y VALUES (2, 'secret-5')"]);
    t.fails("failed", "the expression for column email");
    is_nowhere();
}

#[test]
fn a_mask_is_not_shaken_off_by_a_rename() {
    for captures in [false, true] {
        let t = link();
        t.source.run("CREATE TABLE x(id int PRIMARY KEY, email text); INSERT INTO x VALUES (1, 'secret-1')");
        t.create("start => false");
        t.call("map_table", r#"'x', 'x', '{"email": "md5(email)"}'"#);
        t.source.run("ALTER TABLE x RENAME TO y");
        t.call("start", "");
        t.sync();
        if captures {
            t.call("capture_ddl", "");
        }
        t.queue(&[
            "ALTER TABLE y RENAME email TO old; ALTER TABLE y ADD email text",
            "INSERT INTO y VALUES (2, 'secret-2', 'secret-3')",
        ]);
        t.fails("failed", "has renamed it to old");
        t.call("map_table", r#"'y', 'x', '{"email": "md5(email)", "old": "md5(old)"}'"#);
        t.sync();
        verifies(&t.copy, "s");
        assert!(!t.subscriber.run("pg_dump", &[&t.copy.conninfo]).contains("secret-"));
    }
}

#[test]
fn one_tenants_columns_take_nothing_from_anothers_rows() {
    for captures in [false, true] {
        let t = link();
        for schema in ["a", "b"] {
            t.source.run(&format!(
                "CREATE SCHEMA {schema}; CREATE TYPE {schema}.e AS ENUM ('old');
                 CREATE TABLE {schema}.x(id int PRIMARY KEY, n numeric(10, 4), v text, d text, e {schema}.e); INSERT INTO {schema}.x VALUES (1, 1.2345, 'v', 'd', 'old')"
            ));
        }
        t.create("start => false");
        t.call("map_schema", r#"'a', 'one', '{"tenant": 1}'"#);
        t.call("map_schema", r#"'b', 'one', '{"tenant": 2}'"#);
        t.call("start", "");
        t.sync();
        if captures {
            t.call("capture_ddl", "");
        }
        for change in ["ALTER n TYPE numeric(12, 2)", "RENAME v TO w", "ADD v text", "DROP d", "ADD d text"] {
            t.source.run(&format!("ALTER TABLE a.x {change}"));
            t.sync();
        }
        t.source.run("ALTER TYPE a.e RENAME VALUE 'old' TO 'new'");
        t.backlog(&["UPDATE a.x SET v = 'second'", "UPDATE b.x SET v = 'later'"]);
        assert_eq!(
            t.copy.rows("SELECT n, w, v, d, e FROM one.x ORDER BY tenant"),
            ["1.2300|v|second||new", "1.2345|later||d|old"]
        );
        verifies(&t.copy, "s");
    }
}

#[test]
fn a_mapping_that_cannot_work_is_refused_at_once() {
    let t = link();
    t.source.run("CREATE TABLE x(id int PRIMARY KEY, a text, b text); INSERT INTO x VALUES (1, 'x', 'y')");
    t.subscribe("");
    for (arguments, words) in [
        (r#"'{"r": "random()"}'"#, "another answer"),
        (r#"'{"r": "(SELECT 1)"}'"#, "subquery"),
        (r#"'{"r": "1), (2"}'"#, "not one expression"),
        (r#"'{"r": "nothing"}'"#, "does not exist"),
        (r#"'{"id": "id + length(a)"}'"#, "replica identity"),
        (r#"'{"a": "a || b"}'"#, "large value"),
        (r#"'{"\"A\"": "md5(a)"}'"#, "Perhaps you meant a"),
        (r#"'{"tenant": "1"}'"#, "cannot change"),
        ("'[]'", "JSON object"),
        ("mode => 'history'", "two versions"),
        ("mode => 'all'", "soft_delete"),
    ] {
        t.copy.refuses(&format!("SELECT receiver.map_table('s', 'x', 'x', {arguments})"), words);
    }
    t.call("map_table", r#"'x', 'x', '{"a": "upper(a)"}', 'soft_delete'"#);
    t.sync();
    t.backlog(&["DELETE FROM x"]);
    assert_eq!(t.copy.one("SELECT a, _deleted_at IS NULL FROM x"), "X|f");
    assert_eq!(t.copy.rows("TABLE receiver.mappings"), [r#"s|table|public.x|public.x|{"a": "upper(a)"}|soft_delete"#]);
}

#[test]
fn a_view_is_written_through_as_its_owner() {
    let t = link();
    t.source.run(&format!("{TABLE}; INSERT INTO x VALUES (1, 'a'), (2, 'b')"));
    t.copy.run(
        "CREATE ROLE owner; GRANT CREATE ON SCHEMA public TO owner; SET ROLE owner;
         CREATE TABLE kept(key int PRIMARY KEY, value text CHECK (value <> 'bad'), writer name DEFAULT current_user);
         CREATE VIEW x AS SELECT key AS id, value AS v FROM kept; RESET ROLE",
    );
    t.subscribe("on_error => 'park'");
    t.backlog(&["UPDATE x SET id = 3 WHERE id = 1", "INSERT INTO x VALUES (4, 'bad')", "DELETE FROM x WHERE id = 2"]);
    assert_eq!(t.copy.rows("TABLE kept"), ["3|a|owner"]);
    t.copy.run("ALTER TABLE kept DROP CONSTRAINT kept_value_check");
    assert_eq!(t.call("retry_parked", ""), ["1"]);
    verifies(&t.copy, "s");
}

#[test]
fn the_recipes_run() {
    let t = link();
    let shards = [0, 1].map(|_| Cluster::new(Install::ours(), &[]));
    let mut page =
        std::fs::read_to_string("../docs/reporting.md").unwrap().replace("host=db1 dbname=shop", &t.source.conninfo);
    for (number, shard) in (1..).zip(&shards) {
        let address = format!("host '127.0.0.1', port '{}'", shard.db("postgres").one("SHOW port"));
        page = page.replace(&format!("host 'shard{number}', port '5432'"), &address);
    }
    for block in page.split("```sql\n").skip(1).filter_map(|rest| rest.split("```").next()) {
        let servers = [
            ("-- publisher", &t.publisher),
            ("-- subscriber", &t.subscriber),
            ("-- shard", &shards[0]),
            ("-- shard", &shards[1]),
        ];
        for (_, server) in servers.into_iter().filter(|(mark, _)| block.starts_with(mark)) {
            std::fs::write(server.path("example.sql"), block).unwrap();
            server.run("psql", &["-X", "-v", "ON_ERROR_STOP=1", "-f", "example.sql"]);
        }
    }
    assert_eq!(
        t.copy.one("SELECT tenant, email = md5('ada@example.com'), _valid_from FROM all_shops.customer, price"),
        "7|t|-infinity"
    );
    t.same(&["event"]);
}
