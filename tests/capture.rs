//! Schema changes reported by `capture_ddl`.
use crate::*;

/// The first copy fails at `table`, and goes on after `meanwhile`.
fn interrupt_first_copy(t: &Link, table: &str, meanwhile: impl FnOnce()) {
    t.copy.run(&format!("ALTER TABLE {table} ADD CONSTRAINT refuses CHECK (false)"));
    t.create("start => false, copy_workers => 1, audit => '0'");
    t.call("capture_ddl", "");
    t.call("start", "");
    t.copy.refuses("SELECT receiver.wait('s')", "refuses");
    t.stop();
    meanwhile();
    t.copy.run(&format!("ALTER TABLE {table} DROP CONSTRAINT refuses"));
    t.call("start", "");
    t.sync();
}

/// The stream never gets the reports of `migration`, since `resync` begins with a new slot.
fn migrate_before_resync(t: &Link, migration: &str) {
    t.subscribe("audit => '0'");
    t.call("capture_ddl", "");
    t.sync();
    t.stop();
    t.source.run(migration);
    t.call("resync", "");
    t.call("start", "");
    t.sync();
}

#[test]
fn every_kind_of_command_lands_in_its_place() {
    for via_root in [false, true] {
        let t = link();
        t.source.run(include_str!("fixtures/shop.sql"));
        t.source.run(&format!("CREATE PUBLICATION p FOR ALL TABLES WITH (publish_via_partition_root = {via_root})"));
        t.subscribe("");
        t.call("capture_ddl", "");
        t.source.run("SET search_path = shop, public; SET ROLE shopkeeper");
        for (change, after) in [
            (
                "ALTER TABLE customer RENAME notes TO memo; ALTER TABLE customer ADD age int NOT NULL DEFAULT 3",
                "UPDATE customer SET memo = 'm'",
            ),
            (
                "ALTER TYPE mood ADD VALUE 'mid' AFTER 'low'; ALTER TYPE mood RENAME VALUE 'high' TO 'top'",
                "UPDATE customer SET moods = '{mid,top}'",
            ),
            (
                "DO $$ BEGIN EXECUTE 'CREATE TABLE tag(id serial PRIMARY KEY, c int REFERENCES customer)'; INSERT INTO tag(c) VALUES (1); END $$",
                "ALTER TABLE tag RENAME TO label",
            ),
            (
                "ALTER TABLE customer ALTER id TYPE bigint, ALTER age TYPE text USING age * 2 || 'y', ALTER age SET DEFAULT ''",
                "ALTER TABLE customer DROP memo, ADD memo float8 DEFAULT random()",
            ),
            (
                "ALTER INDEX by_domain RENAME TO by_host; ALTER TABLE label ADD UNIQUE (c); DROP INDEX by_customer",
                "ALTER TABLE sale DROP CONSTRAINT sale_price_check",
            ),
            (
                "CREATE TABLE sale_mid PARTITION OF sale FOR VALUES FROM ('2020-01-01') TO ('2021-01-01')",
                "INSERT INTO sale(day) VALUES ('2020-05-05')",
            ),
            (
                "ALTER TABLE sale ADD tax int DEFAULT 2; CREATE INDEX ON sale (tax)",
                "ALTER TABLE sale ALTER tax TYPE numeric USING tax / 3.0",
            ),
            (
                "ALTER TABLE sale DETACH PARTITION sale_old",
                "ALTER TYPE place ADD ATTRIBUTE zip int; ALTER DOMAIN price SET DEFAULT 2",
            ),
            (
                "BEGIN; SAVEPOINT a; DROP TABLE label; ROLLBACK TO a; CREATE TABLE copied AS SELECT 1 AS n; COMMIT",
                "ALTER TABLE copied ADD m int DEFAULT 2",
            ),
            (
                "CREATE TYPE spare AS ENUM ('a'); ALTER TYPE spare RENAME TO unused",
                "DROP TYPE unused; DROP TABLE label, sale_old",
            ),
        ] {
            println!("{change}");
            t.backlog(&[change, after]);
            t.same(&copy::SHOP);
        }
        t.source.run("RESET ALL; RESET ROLE");
        t.same(&["shop.copied"]);
        same_schema(&t, "shop");
    }
}

#[test]
fn history_is_kept_and_strangers_and_unpublished_objects_are_ignored() {
    let t = link();
    t.source.run(&format!("{TABLE}; CREATE PUBLICATION p FOR TABLE x; CREATE ROLE stranger"));
    let trace = "SELECT (SELECT count(*) FROM pg_event_trigger), (SELECT count(*) FROM pg_proc), (SELECT count(*) FROM pg_class), (SELECT count(*) FROM pg_namespace)";
    t.subscribe("");
    t.call("capture_ddl", "");
    let schema = t.source.one("SELECT nspname FROM pg_namespace WHERE nspname LIKE 'receiver_ddl%'");
    let before = t.source.one("SELECT pg_current_wal_lsn()");
    let forged = format!(
        "SELECT pg_logical_emit_message(true, '{schema}', repeat('0', 64) || '{{\"dropped\": [[\"pg_class:' || 'x'::regclass::oid || '\", 0]]}}')"
    );
    t.source.refuses(&format!("SET ROLE stranger; TABLE {schema}.secret"), "permission denied");
    t.backlog(&[
        &forged,
        "CREATE TABLE private(id serial); CREATE TYPE secret AS ENUM (); DROP TABLE private",
        "ALTER TABLE x RENAME v TO w",
    ]);
    assert_eq!(
        t.copy.one("SELECT to_regtype('secret'), count(*) FROM receiver.ddl_log WHERE outcome LIKE 'rejected%'"),
        "|1"
    );
    assert_eq!(t.call("schema_at", &format!("'{before}'")), ["public.x|id|integer|1|t", "public.x|v|text|2|f"]);
    assert_eq!(t.call("schema_at", "'FF/0'")[1], "public.x|w|text|2|f");
    t.source.run(&format!("DROP MATERIALIZED VIEW {schema}.secret; CREATE TABLE still_works()"));
    t.call("release_ddl", "");
    let released = t.source.one(trace);
    t.call("capture_ddl", "");
    t.call("release_ddl", "");
    assert!(t.source.one(trace) == released && released.starts_with("0|"));
}

#[test]
fn ddl_runs_as_the_tables_owner() {
    let t = link();
    t.source.run(&format!("CREATE ROLE tenant; GRANT CREATE ON SCHEMA public TO tenant; SET ROLE tenant; {TABLE}; INSERT INTO x VALUES (1); RESET ROLE"));
    t.subscribe("");
    t.call("capture_ddl", "");
    t.backlog(&["SET ROLE tenant; ALTER TABLE x ADD CONSTRAINT who CHECK (current_user = 'tenant'); RESET ROLE"]);
    assert_eq!(t.copy.one("SELECT count(*), has_schema_privilege('tenant', 'public', 'CREATE') AND current_setting('server_version_num')::int >= 150000 FROM pg_constraint WHERE conname = 'who'"), "1|f");
}

#[test]
fn alembic_migrates_a_database_that_is_being_written_to() {
    let t = Link::new(
        Install::named(if std::env::var_os("OLDEST_PG_BIN").is_some() { "OLDEST_PG_BIN" } else { "PG_BIN" }),
        &[],
    );
    t.publisher.run("pgbench", &["-i", "-q"]);
    t.subscribe("");
    t.call("capture_ddl", "");
    let traffic = t.traffic(300);
    t.copy.awaits("SELECT count(*) > 50 FROM pgbench_history", "t");
    let url = format!("postgresql+psycopg://postgres@127.0.0.1:{}/postgres", t.publisher.port);
    assert!(
        std::process::Command::new(std::env::var("ALEMBIC_PYTHON").unwrap())
            .args(["fixtures/migrate.py", &url])
            .status()
            .unwrap()
            .success()
    );
    t.sync();
    drop(traffic);
    t.quiet();
    t.sync();
    t.same_pgbench();
    same_schema(&t, "public");
}

#[test]
fn a_table_that_has_left_the_publication_is_not_dropped_and_an_unlogged_load_arrives() {
    let t = link();
    t.source.run(&format!("{TABLE}; CREATE TABLE old AS SELECT 1 AS id; CREATE PUBLICATION p FOR TABLE x, old"));
    t.subscribe("");
    t.call("capture_ddl", "");
    t.backlog(&[
        "ALTER PUBLICATION p DROP TABLE old, x",
        "DROP TABLE old",
        "ALTER TABLE x SET UNLOGGED; INSERT INTO x VALUES (1); ALTER TABLE x SET LOGGED",
        "ALTER PUBLICATION p ADD TABLE x",
    ]);
    assert_eq!(t.copy.rows("TABLE old"), ["1"]);
    t.same(&["x"]);
}

#[test]
fn names_that_are_handed_on_while_a_table_waits_for_its_copy_end_up_in_the_right_place() {
    let t = link();
    t.source.run("CREATE TYPE m AS ENUM ('a'); CREATE TABLE x(id int PRIMARY KEY, a text, b int, m m); INSERT INTO x VALUES (1, '5', 6, 'a')");
    t.subscribe("");
    t.call("capture_ddl", "");
    for change in [
        "ALTER TABLE x ALTER b TYPE text; ALTER TABLE x RENAME a TO t; ALTER TABLE x RENAME b TO a; ALTER TABLE x RENAME t TO b",
        "CREATE TYPE n AS ENUM ('a', 'c'); ALTER TABLE x ALTER m TYPE n USING m::text::n; ALTER TYPE m RENAME TO was; ALTER TYPE n RENAME TO m; UPDATE x SET m = 'c'",
        "ALTER TABLE x ADD CHECK (id > 1) NOT VALID, ADD n serial",
        "ALTER TABLE x ALTER id TYPE bigint; ALTER TABLE x RENAME TO old; CREATE TABLE x(k int); INSERT INTO x VALUES (9)",
    ] {
        t.backlog(&[change]);
        t.same(&["x"]);
    }
    t.same(&["old"]);
    same_schema(&t, "public");
}

#[test]
fn indexes_parents_options_and_owners_are_followed() {
    let t = link();
    t.source.run(&format!("{TABLE}; CREATE TABLE child() INHERITS (x); INSERT INTO child VALUES (1, 'a'); CREATE UNIQUE INDEX i ON x (v); CREATE ROLE heir"));
    t.subscribe("");
    t.call("capture_ddl", "");
    t.backlog(&[
        "REINDEX INDEX CONCURRENTLY i",
        "DROP INDEX i; INSERT INTO x VALUES (2, 'b'), (3, 'b')",
        "CREATE UNIQUE INDEX u ON x (id); ALTER TABLE x ADD CONSTRAINT u UNIQUE USING INDEX u",
        "ALTER TABLE child NO INHERIT x; ALTER TABLE x DROP v",
        "ALTER TABLE x SET (fillfactor = 50); ALTER TABLE x RESET (fillfactor); ALTER TABLE x OWNER TO heir",
    ]);
    t.same(&["x", "child"]);
    same_schema(&t, "public");
}

#[test]
fn a_command_under_an_old_snapshot_does_not_undo_a_later_one() {
    let t = streaming("");
    t.call("capture_ddl", "");
    let old = t.source.another();
    old.run("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1");
    t.backlog(&["ALTER TABLE x ADD c int DEFAULT 1; INSERT INTO x VALUES (1, 'a', 10)"]);
    old.run("CREATE INDEX ON x (v); COMMIT");
    t.sync();
    t.same(&["x"]);
    same_schema(&t, "public");
}

#[test]
fn a_time_zone_is_added_without_shifting_rows_and_capture_waits_for_the_commit() {
    let t = link();
    t.copy.run("ALTER DATABASE postgres SET TimeZone = 'Asia/Tokyo'");
    t.source.run("CREATE TABLE x(at timestamp); INSERT INTO x VALUES ('2020-01-01')");
    t.subscribe("");
    t.copy.run("BEGIN; SELECT receiver.capture_ddl('s'); ROLLBACK");
    assert_eq!(t.source.one("SELECT count(*) FROM pg_event_trigger"), "0");
    t.call("capture_ddl", "");
    t.copy.run("BEGIN; SELECT receiver.release_ddl('s'); ROLLBACK");
    t.backlog(&["SET TimeZone = 'UTC'; ALTER TABLE x ALTER at TYPE timestamptz"]);
    t.same(&["(SELECT extract(epoch FROM at) FROM x)"]);
}

#[test]
fn a_root_that_is_a_plain_table_here_is_copied_again_without_its_partitions() {
    let t = link();
    t.source.run(&format!(
        "{TABLE} PARTITION BY LIST (id); CREATE TABLE one PARTITION OF x FOR VALUES IN (1);
         CREATE PUBLICATION p FOR TABLE x WITH (publish_via_partition_root)"
    ));
    t.copy.run(&format!("{TABLE}; CREATE TABLE one AS SELECT 'mine'"));
    t.subscribe("");
    t.call("capture_ddl", "");
    t.backlog(&["CREATE TABLE two PARTITION OF x FOR VALUES IN (2); INSERT INTO x VALUES (1), (2)"]);
    t.call("resync", "'x'");
    t.sync();
    t.same(&["x"]);
    assert_eq!(t.copy.rows("SELECT *, to_regclass('two') FROM one"), ["mine|"]);
}

#[test]
fn tables_that_take_a_name_in_turn_before_any_is_copied_leave_nothing_behind() {
    let t = link();
    t.subscribe("");
    t.call("capture_ddl", "");
    let open = t.source.another();
    let later = t.source.another();
    // No copy can begin while this lasts.
    open.run("BEGIN; SELECT pg_current_xact_id()");
    t.source.run("SELECT 1 AS n INTO x");
    t.copy.awaits("SELECT state FROM receiver.tables", "waiting");
    later.run("DROP TABLE x");
    t.copy.awaits("SELECT count(*) FROM receiver.tables", "0");
    later.run("SELECT 2 AS n INTO x");
    open.run("COMMIT");
    t.sync();
    t.same(&["x"]);
    t.backlog(&["DROP TABLE x"]);
    assert_eq!(t.copy.one("SELECT to_regclass('x')"), "");
}

#[test]
fn partitions_get_their_roots_new_columns_although_a_resync_has_passed_over_the_reports() {
    let t = link();
    t.source.run(
        "CREATE TABLE x(id int PRIMARY KEY) PARTITION BY RANGE (id); CREATE TABLE low PARTITION OF x FOR VALUES FROM (0) TO (5);
        CREATE TABLE high PARTITION OF x DEFAULT; INSERT INTO x SELECT generate_series(1, 9)",
    );
    t.subscribe("");
    t.call("capture_ddl", "");
    t.sync();
    t.stop();
    t.source.run("ALTER TABLE x ADD v float8 DEFAULT random(); ALTER TABLE x RENAME id TO key");
    t.call("resync", "");
    t.backlog(&["INSERT INTO x VALUES (10)"]);
    t.same(&["x"]);
    t.backlog(&["ALTER TABLE x ADD w int DEFAULT 1", "INSERT INTO x VALUES (0)"]);
    t.same(&["x"]);
}

const TREE: &str = "CREATE TABLE whole(id int PRIMARY KEY, v text, n int) PARTITION BY LIST (id);
    CREATE TABLE part PARTITION OF whole FOR VALUES IN (1); CREATE TABLE rest PARTITION OF whole DEFAULT";

/// `#` stands for the root of a tree.
const SHUFFLES: [[&str; 2]; 3] = [
    [
        "ALTER TABLE # ADD next text; UPDATE # SET next = v || '+'",
        "ALTER TABLE # DROP v; ALTER TABLE # RENAME next TO v",
    ],
    ["ALTER TABLE # DROP v, ADD v text DEFAULT 'new'", "UPDATE # SET v = id"],
    ["UPDATE # SET n = n + 1", "ALTER TABLE # RENAME v TO t; ALTER TABLE # RENAME n TO v; ALTER TABLE # RENAME t TO n"],
];

#[test]
fn columns_of_a_tree_are_replaced_and_swapped_while_one_of_its_tables_is_copied_again() {
    let t = link();
    t.source.run(&format!("{TREE}; INSERT INTO whole VALUES (1, 'a', 1), (2, 'b', 2)"));
    for (parent, child) in [("kept", "copied_child"), ("copied_parent", "kept_child")] {
        t.source.run(&format!(
            "CREATE TABLE {parent}(id int PRIMARY KEY, v text, n int); CREATE TABLE {child}(PRIMARY KEY (id)) INHERITS ({parent});
             INSERT INTO {parent} VALUES (1, 'a', 1); INSERT INTO {child} VALUES (2, 'b', 2)"
        ));
    }
    t.subscribe("");
    t.call("capture_ddl", "");
    t.sync();
    let roots = ["whole", "kept", "copied_parent"];
    for migration in SHUFFLES {
        t.call("alter", "apply_delay => '1 hour'");
        roots.iter().for_each(|root| migration.iter().for_each(|sql| t.source.run(&sql.replace('#', root))));
        for table in ["part", "copied_child", "copied_parent"] {
            t.call("resync", &format!("'{table}'"));
        }
        t.copy.awaits("SELECT count(*) FROM pg_stat_activity WHERE query ^@ 'waiting for the stream to alter'", "1");
        t.call("alter", "apply_delay => '0'");
        t.sync();
        t.same(&roots);
    }
    same_schema(&t, "public");
}

#[test]
fn columns_are_replaced_and_swapped_between_the_first_copies_of_two_partitions() {
    // Columns of one type take each other's values without an error.
    let of_one_type = [
        [
            "UPDATE # SET v = v || '+'",
            "ALTER TABLE # RENAME v TO t; ALTER TABLE # RENAME w TO v; ALTER TABLE # RENAME t TO w",
        ],
        [
            "ALTER TABLE # ADD other int; ALTER TABLE # RENAME v TO t",
            "ALTER TABLE # RENAME w TO v; ALTER TABLE # ADD w text",
        ],
        [
            "ALTER TABLE # ADD x text, ADD y text; UPDATE # SET x = 'x', y = 'y'",
            "ALTER TABLE # RENAME x TO t; ALTER TABLE # RENAME y TO x; ALTER TABLE # RENAME t TO y",
        ],
        [
            "CREATE TABLE late PARTITION OF # FOR VALUES IN (3); INSERT INTO # VALUES (3, 'c', 3, 'z')",
            "ALTER TABLE # RENAME v TO t; ALTER TABLE # RENAME w TO v; ALTER TABLE # RENAME t TO w",
        ],
        ["ALTER TABLE # ADD x text; UPDATE # SET x = 'x'", "ALTER TABLE # RENAME x TO y"],
        ["ALTER TABLE # ADD x text; UPDATE # SET x = 'x'", "ALTER TABLE # DROP x, ADD x int DEFAULT 3"],
    ];
    for migration in SHUFFLES.iter().chain(&of_one_type) {
        let t = link();
        t.both(&format!("{TREE}; ALTER TABLE whole ADD w text"));
        t.source
            .run("INSERT INTO whole VALUES (1, 'a', 1, 'x'), (2, 'b', 2, 'y'); CREATE PUBLICATION p FOR ALL TABLES");
        interrupt_first_copy(&t, "rest", || {
            migration.iter().for_each(|sql| t.source.run(&sql.replace('#', "whole")));
        });
        t.same(&["whole"]);
        let columns = "SELECT string_agg(attname, ' ' ORDER BY attname) FROM pg_attribute WHERE attrelid = 'whole'::regclass AND NOT attisdropped";
        assert_eq!(t.copy.one(columns), t.source.one(columns));
    }
}

#[test]
fn a_table_is_found_and_copied_while_the_stream_has_yet_to_alter_its_root_and_its_type() {
    let t = link();
    t.source.run(&format!(
        "CREATE TYPE mood AS ENUM ('ok'); {TREE}; ALTER TABLE whole ADD w text, ADD m mood; ALTER TABLE whole DETACH PARTITION rest;
         INSERT INTO part VALUES (1, 'a', 1, 'x', 'ok'); INSERT INTO rest VALUES (2, 'b', 2, 'y', 'ok'); CREATE PUBLICATION p FOR TABLE whole"
    ));
    t.create("audit => '0'");
    t.call("capture_ddl", "");
    t.sync();
    // No copy can begin while this lasts.
    let open = t.source.another();
    open.run("BEGIN; SELECT pg_current_xact_id()");
    t.source.run("ALTER TABLE whole ATTACH PARTITION rest DEFAULT");
    t.copy.awaits("SELECT count(*) FROM receiver.tables WHERE state = 'waiting'", "1");
    t.call("alter", "apply_delay => '1 hour'");
    t.source.run("ALTER TABLE whole ADD x int DEFAULT 7");
    t.source.run("ALTER TABLE whole RENAME v TO t; ALTER TABLE whole RENAME w TO v; ALTER TABLE whole RENAME t TO w");
    t.source.run("ALTER TYPE mood RENAME VALUE 'ok' TO 'fine'");
    open.run("COMMIT");
    t.copy.awaits("SELECT count(*) FROM pg_stat_activity WHERE query ^@ 'waiting for the stream to alter'", "1");
    t.call("alter", "apply_delay => '0'");
    t.sync();
    t.same(&["whole"]);
}

#[test]
fn labels_are_added_and_swapped_between_the_first_copies_of_two_tables() {
    let t = link();
    t.both("CREATE TYPE mood AS ENUM ('sad', 'ok'); CREATE TABLE x(id int PRIMARY KEY, m mood); CREATE TABLE y(LIKE x INCLUDING ALL)");
    t.source
        .run("INSERT INTO x VALUES (1, 'sad'); INSERT INTO y VALUES (1, 'sad'); CREATE PUBLICATION p FOR ALL TABLES");
    interrupt_first_copy(&t, "y", || {
        t.source.run("ALTER TYPE mood ADD VALUE 'glad'");
        t.source.run("INSERT INTO y VALUES (2, 'glad'); CREATE TABLE z(LIKE x INCLUDING ALL); INSERT INTO z TABLE y");
        for (from, to) in [("sad", "passing"), ("ok", "sad"), ("passing", "ok"), ("glad", "happy")] {
            t.source.run(&format!("ALTER TYPE mood RENAME VALUE '{from}' TO '{to}'"));
        }
        t.source.run("ALTER TYPE mood RENAME TO temper");
    });
    t.same(&["x", "y", "z"]);
    assert_eq!(t.copy.rows("SELECT typname FROM pg_type WHERE typname IN ('mood', 'temper')"), ["temper"]);
}

#[test]
fn types_are_replaced_loosened_or_have_names_swapped_ahead_of_a_copy() {
    let schema = "CREATE TYPE mood AS ENUM ('a'); CREATE TYPE pair AS (p text, q text); CREATE DOMAIN small int CONSTRAINT ten CHECK (VALUE < 10);
        CREATE TABLE x(id int PRIMARY KEY, m mood, c pair, s small)";
    for migration in [
        "ALTER TYPE mood RENAME TO old; CREATE TYPE mood AS ENUM ('b', 'a'); ALTER TABLE x ALTER m TYPE mood USING m::text::mood; DROP TYPE old; UPDATE x SET m = 'b'",
        "ALTER DOMAIN small DROP CONSTRAINT ten; UPDATE x SET s = 50",
        "ALTER TYPE pair RENAME ATTRIBUTE p TO t; ALTER TYPE pair RENAME ATTRIBUTE q TO p; ALTER TYPE pair RENAME ATTRIBUTE t TO q",
    ] {
        for is_first in [true, false] {
            let t = link();
            t.source.run(&format!(
                "{schema}; INSERT INTO x VALUES (1, 'a', '(p,q)', 1); CREATE PUBLICATION p FOR ALL TABLES"
            ));
            if is_first {
                t.copy.run(schema);
                interrupt_first_copy(&t, "x", || t.source.run(migration));
            } else {
                migrate_before_resync(&t, migration);
            }
            t.same(&["(SELECT to_jsonb(x) FROM x)"]);
        }
    }
}

#[test]
fn a_table_gets_a_root_while_its_first_copy_is_interrupted() {
    let t = link();
    t.both("CREATE TABLE x(id int PRIMARY KEY)");
    t.source.run("INSERT INTO x VALUES (1); CREATE PUBLICATION p FOR ALL TABLES");
    interrupt_first_copy(&t, "x", || {
        t.source.run("CREATE TABLE whole(id int PRIMARY KEY) PARTITION BY LIST (id)");
        t.source.run("ALTER TABLE whole ATTACH PARTITION x DEFAULT");
    });
    t.same(&["whole"]);
    same_schema(&t, "public");
}

#[test]
fn a_root_that_was_altered_while_no_partition_was_published_gets_a_new_one() {
    let t = link();
    t.source.run(&format!(
        "{TREE}; INSERT INTO whole VALUES (1, 'a', 1), (2, 'b', 2); CREATE PUBLICATION p FOR TABLE part"
    ));
    t.create("");
    t.call("capture_ddl", "");
    t.sync();
    t.source.run("ALTER PUBLICATION p DROP TABLE part");
    t.sync();
    t.source.run("ALTER TABLE whole ADD w int DEFAULT 7");
    t.source.run("ALTER PUBLICATION p ADD TABLE rest, part");
    t.sync();
    t.same(&["whole"]);
}

#[test]
fn a_root_and_a_type_follow_the_changes_that_a_new_slot_has_no_reports_of() {
    for migration in [
        "ALTER TABLE whole DROP v, ADD v text; UPDATE whole SET v = 'new'",
        "ALTER TYPE mood RENAME VALUE 'ok' TO 'fine'",
    ] {
        let t = link();
        t.source.run(&format!(
            "CREATE TYPE mood AS ENUM ('ok'); {TREE}; ALTER TABLE whole ADD m mood; INSERT INTO whole VALUES (1, 'a', 1, 'ok'), (2, 'b', 2, 'ok')"
        ));
        migrate_before_resync(&t, migration);
        t.source.run("CREATE TABLE late PARTITION OF whole FOR VALUES IN (3)");
        t.sync();
        t.same(&["(SELECT id, v, n, m FROM whole)"]);
    }
}

#[test]
fn a_label_that_is_renamed_just_before_capture_begins_is_followed() {
    let t = link();
    t.source.run(
        "CREATE TYPE mood AS ENUM ('ok'); CREATE TABLE x(id int PRIMARY KEY, m mood); INSERT INTO x VALUES (1, 'ok')",
    );
    t.subscribe("audit => '0'");
    t.stop();
    t.source.run("ALTER TYPE mood RENAME VALUE 'ok' TO 'fine'");
    t.call("capture_ddl", "");
    t.call("start", "");
    t.sync();
    t.same(&["x"]);
}

#[test]
fn a_partition_that_waits_for_its_copy_is_neither_rounded_nor_in_the_way_of_not_null() {
    let t = link();
    t.source.run(&format!("{TREE}; INSERT INTO whole VALUES (1, 'a', 1), (2, 'b', 2)"));
    t.subscribe("");
    t.call("capture_ddl", "");
    t.sync();
    for migration in [
        ["ALTER TABLE whole ADD c int", "UPDATE whole SET c = id", "ALTER TABLE whole ALTER c SET NOT NULL"],
        [
            "ALTER TABLE whole ALTER n TYPE numeric(9, 2)",
            "ALTER TABLE whole ALTER n TYPE numeric(9, 3)",
            "UPDATE whole SET n = 1.234",
        ],
    ] {
        t.call("alter", "apply_delay => '1 hour'");
        migration.iter().for_each(|sql| t.source.run(sql));
        t.call("resync", "'part'");
        t.copy.awaits("SELECT count(*) FROM pg_stat_activity WHERE query ^@ 'waiting for the stream to alter'", "1");
        t.call("alter", "apply_delay => '0'");
        rig::until("the stream goes on", || t.copy.try_rows("SELECT receiver.wait('s')").is_ok());
        t.same(&["whole"]);
    }
}
