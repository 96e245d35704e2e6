//! A copy that spares its publisher, and work that grows no faster than the database.
use crate::whole::start_clone;
use crate::*;
use rig::Db;

fn bulk(t: &Link, table: &str, key: &str, megabytes: usize) {
    t.source.run(&format!(
        "CREATE TABLE {table}(id int {key}, n int, pad text); ALTER TABLE {table} REPLICA IDENTITY {};
         INSERT INTO {table} SELECT g, 0, repeat('x', 980) FROM generate_series(1, {megabytes}000) g; ANALYZE {table}",
        if key.is_empty() { "FULL" } else { "DEFAULT" }
    ));
}

/// Rows and index entries of the catalog and the extension's tables.
fn rows_read(db: &Db, sql: &str) -> usize {
    let read = "SELECT sum(pg_stat_get_xact_tuples_returned(oid)) FROM pg_class WHERE relnamespace::regnamespace::text IN ('pg_catalog', 'receiver')";
    let [_, first, before, after] =
        ["BEGIN", "", "", sql].map(|sql| db.one(&format!("{sql}; {read}")).parse::<usize>().unwrap());
    db.run("COMMIT");
    // Counting reads rows too.
    after - before - (before - first)
}

const LOGS: &str = "CREATE TABLE log_2025(line text); INSERT INTO log_2025 VALUES ('old');
    CREATE TABLE event(id int PRIMARY KEY) PARTITION BY LIST (id); CREATE TABLE any_event PARTITION OF event DEFAULT; INSERT INTO event VALUES (1);
    CREATE TABLE sale(id int PRIMARY KEY) PARTITION BY LIST (id); CREATE TABLE sale_new PARTITION OF sale DEFAULT;
    CREATE TABLE log_of_sales PARTITION OF sale FOR VALUES IN (1); INSERT INTO sale VALUES (1), (2);
    CREATE UNLOGGED TABLE log_cache AS SELECT 1 AS n";
const EXCLUDE: &str = "exclude => '{LOG_*, public.event}'";

#[test]
fn a_clone_creates_excluded_tables_and_neither_publishes_them_nor_takes_them_back() {
    let t = link();
    t.source.run(&format!("{FIVE_ROWS}; {LOGS}"));
    t.copy
        .refuses(&format!("SELECT receiver.clone('s', '{}', exclude => '{{a.b.c}}')", t.source.conninfo), "no pattern");
    start_clone(&t, "", &format!(", {EXCLUDE}"));
    t.sync();
    t.source.run("UPDATE log_2025 SET line = 'new'; CREATE TABLE log_2026(id int PRIMARY KEY); INSERT INTO log_2026 VALUES (1); INSERT INTO sale VALUES (3)");
    t.source.run("CREATE TABLE log_all(day int PRIMARY KEY) PARTITION BY LIST (day); CREATE TABLE log_day PARTITION OF log_all FOR VALUES IN (1)");
    t.sync();
    t.source.run("ALTER TABLE log_all DETACH PARTITION log_day");
    t.sync();
    assert_eq!(t.source.rows("SELECT tablename FROM pg_publication_tables ORDER BY 1"), ["sale_new", "x"]);
    assert_eq!(t.call("verify", ""), ["public.sale_new|0|0|0", "public.x|0|0|0"]);
    assert_eq!(t.call("verify_schema", ""), [""; 0]);
    t.call("switchover", &format!("way_back => '{}'", t.copy.conninfo));
    let counts = "SELECT (SELECT count(*) FROM log_2025), (SELECT count(*) FROM log_2026), (SELECT count(*) FROM event), (SELECT count(*) FROM sale), (SELECT count(*) FROM log_cache)";
    assert_eq!(t.copy.one(counts), "0|0|0|2|0");
    t.call("switch_back", "");
    assert_eq!(t.source.one(counts), "1|1|1|3|1");
}

#[test]
fn a_subscription_drops_the_changes_of_excluded_tables_until_they_are_wanted() {
    for is_captured in [false, true] {
        let t = link();
        t.source.run(&format!("{FIVE_ROWS}; {LOGS}"));
        t.subscribe(EXCLUDE);
        if is_captured {
            t.call("capture_ddl", "");
        }
        t.backlog(&[
            "INSERT INTO log_2025 VALUES ('more'); INSERT INTO event VALUES (2); UPDATE x SET v = 'new'",
            "CREATE TABLE event_7 PARTITION OF event FOR VALUES IN (7); INSERT INTO event VALUES (7); TRUNCATE log_2025",
        ]);
        t.same(&["x", "sale_new"]);
        assert_eq!(t.copy.rows("SELECT remote_table FROM receiver.tables"), ["public.sale_new", "public.x"]);
        assert_eq!(t.copy.one("SELECT count(*) FROM pg_class WHERE relname ~ '^(log_|event|any_event)'"), "0");
        t.call("alter", "exclude => '{x,log_*}'");
        t.sync();
        t.backlog(&["DELETE FROM x; INSERT INTO event VALUES (8)"]);
        t.same(&["event"]);
        assert_eq!(t.copy.one("SELECT count(*) FROM x"), "5");
        t.call("alter", "exclude => '{log_*}'");
        t.sync();
        t.same(&["x"]);
    }
}

#[test]
fn another_rate_loses_no_work_and_status_shows_the_whole_copy() {
    let t = link();
    bulk(&t, "bulk", "PRIMARY KEY", 20);
    t.copy
        .refuses(&format!("SELECT receiver.clone('s', '{}', copy_rate => 'fast')", t.source.conninfo), "invalid size");
    start_clone(&t, "", ", copy_rate => '300kB'");
    let waiter = t.copy.another();
    let waiting = std::thread::spawn(move || waiter.one("SELECT receiver.wait('s')"));
    t.copy.awaits("SELECT percent > 0 AND percent < 50 AND eta > '0' FROM receiver.status", "t");
    let worker = t.worker();
    t.call("alter", "copy_rate => '0'");
    assert_eq!(waiting.join().unwrap(), "t");
    assert_eq!((t.worker(), t.status("percent")), (worker, "100".into()));
    t.same(&["bulk"]);
    let frozen = "SELECT relallvisible > 0.99 * relpages, age(relfrozenxid) < age(xmin) + 100, EXISTS (SELECT FROM pg_stats WHERE tablename = relname) FROM pg_class WHERE relname = 'bulk'";
    assert_eq!(t.copy.one(frozen), "t|t|t");
}

#[test]
fn a_table_that_autovacuum_has_seen_half_copied_is_vacuumed_whole() {
    let t = link_with(&[("autovacuum", "on"), ("autovacuum_naptime", "1s")]);
    bulk(&t, "bulk", "PRIMARY KEY", 24);
    start_clone(&t, "", ", copy_workers => 1, copy_rate => '4MB', max_snapshot_age => '2 s'");
    let of_bulk = |value: &str| format!("SELECT {value} FROM pg_class WHERE relname = 'bulk'");
    t.copy.awaits(
        &of_bulk("count(*) FILTER (WHERE relallvisible > 0 AND pg_stat_get_tuples_inserted(oid) >= reltuples)"),
        "1",
    );
    t.subscriber.reload(&[("autovacuum", "off")]);
    t.sync();
    assert_eq!(t.copy.one(&of_bulk("relallvisible > 0.9 * pg_relation_size(oid) / 8192")), "t");
}

#[test]
fn a_copy_goes_on_under_new_snapshots_while_keys_move_and_a_table_that_cannot_says_so() {
    let t = link();
    bulk(&t, "bulk", "PRIMARY KEY", 24);
    bulk(&t, "keyless", "", 9);
    t.source.run("CREATE UNIQUE INDEX ON bulk ((abs(id)))");
    t.create("copy_rate => '6MB', max_snapshot_age => '1 s'");
    t.copy.awaits(
        "SELECT holds_snapshot FROM receiver.tables WHERE remote_table = 'public.keyless'",
        "it has no key that it can be cut by",
    );
    let mut turn = 0;
    rig::until("the copy is done", || {
        turn += 1;
        t.source.run(&format!(
            "UPDATE bulk SET n = n + 1, id = -id WHERE id = {}; INSERT INTO keyless VALUES ({turn})",
            turn * 7919 % 24_000
        ));
        t.status("state") == "streaming"
    });
    t.sync();
    t.same(&["bulk", "keyless"]);
    assert!(t.publisher.log().contains("CREATE_REPLICATION_SLOT pg_receiver_copy"));
    assert_eq!(t.copy.one("SELECT count(*) FROM pg_index WHERE indrelid = 'bulk'::regclass"), "2");
    assert_eq!(t.copy.one("SELECT count(*) FROM receiver.conflicts"), "0");

    t.copy.run("DELETE FROM bulk WHERE abs(id) IN (1, 12000, 24000); INSERT INTO bulk VALUES (90000)");
    assert_eq!(t.call("verify", "'bulk'"), ["public.bulk|3|1|0"]);
}

#[test]
fn retrying_takes_work_in_proportion_to_what_is_parked() {
    let t = streaming("on_error => 'park'");
    t.copy.run("ALTER TABLE x ADD CONSTRAINT picky CHECK (v <> 'bad'), ADD CONSTRAINT stubborn CHECK (id > 0)");
    t.backlog(&["INSERT INTO x VALUES (0)", &each(400, "INSERT INTO x VALUES (g, 'bad')")]);
    t.copy.run("ALTER TABLE x DROP CONSTRAINT picky; ANALYZE");
    let read = rows_read(&t.copy, "SELECT receiver.retry_parked('s')");
    t.same(&["(SELECT * FROM x WHERE id > 0)"]);
    assert!(read < 400 * 100, "{read}");
}

#[test]
fn verifying_takes_work_in_proportion_to_the_tenants_and_compiles_no_query() {
    let cost = |tenants: usize| {
        let t = link();
        t.source.run(&each(tenants, "EXECUTE format('CREATE SCHEMA s%s CREATE TABLE a(id serial PRIMARY KEY)', g)"));
        t.call("clone", &format!("'{}'", t.source.conninfo));
        t.sync();
        // The index entries of dead rows would be counted.
        t.copy.run("VACUUM");
        // The planner would read all of a catalog that has so few pages.
        t.copy.run("SET enable_seqscan = off");
        t.copy.run("SET jit = on; SET jit_above_cost = 50; SELECT FROM receiver.verify('s'); SET jit = off");
        assert_eq!(t.copy.one("SELECT pg_read_file('/proc/self/maps') ~ 'llvmjit'"), "f");
        rows_read(&t.copy, "SELECT count(*) FROM receiver.verify('s')")
    };
    let (few, many) = (cost(50), cost(250));
    // Linear is 5, or 10 if the catalog's caches are emptied meanwhile. One look-up with no index would make it 21.
    assert!(few >= 50 && many < 14 * few, "{few}, and {many}");
}

#[test]
fn a_captured_command_reads_no_unrelated_table_but_describes_one_that_it_needs() {
    let t = streaming("");
    let cost = |column: &str| {
        t.source.run("ANALYZE");
        t.call("capture_ddl", "");
        (0..2).map(|n| rows_read(&t.source, &format!("ALTER TABLE x ADD {column}{n} int"))).min().unwrap()
    };
    let alone = cost("a");
    t.source.run("CREATE TABLE point_of_sale(id int PRIMARY KEY)");
    t.source
        .run("CREATE TABLE with_row(id int PRIMARY KEY, place point_of_sale); INSERT INTO with_row VALUES (1, '(2)')");
    t.sync();
    t.same(&["with_row"]);
    t.stop();
    t.call("release_ddl", "");
    t.source
        .run("DO $$ BEGIN FOR i IN 1..600 LOOP EXECUTE format('CREATE TABLE other%s(id int)', i); END LOOP; END $$");
    let beside = cost("b");
    assert!(beside < alone + 500, "{alone}, and {beside}");
}

#[test]
fn a_partition_is_made_in_its_new_parent_only_where_that_gives_the_same_table() {
    let t = link();
    t.source.run(
        "CREATE TABLE p(id serial PRIMARY KEY, v text DEFAULT 'a', n int) PARTITION BY LIST (id);
         CREATE TABLE same PARTITION OF p FOR VALUES IN (1) WITH (fillfactor = 50);
         CREATE TABLE own_default PARTITION OF p (v DEFAULT 'b', n DEFAULT 2) FOR VALUES IN (2);
         CREATE TABLE deeper PARTITION OF p FOR VALUES IN (3) PARTITION BY HASH (id);
         CREATE TABLE leaf PARTITION OF deeper FOR VALUES WITH (MODULUS 1, REMAINDER 0);
         CREATE TABLE no_default PARTITION OF p FOR VALUES IN (4); ALTER TABLE no_default ALTER v DROP DEFAULT;
         CREATE TABLE stricter PARTITION OF p (n NOT NULL) FOR VALUES IN (5);
         CREATE TABLE checked PARTITION OF p (CHECK (n > 0)) FOR VALUES IN (6);
         CREATE TABLE reordered(n int DEFAULT 1, v text DEFAULT 'a', id int NOT NULL DEFAULT 7); ALTER TABLE p ATTACH PARTITION reordered FOR VALUES IN (7);
         CREATE TABLE stored(id int PRIMARY KEY, v text) PARTITION BY LIST (id); CREATE TABLE extended PARTITION OF stored DEFAULT;
         ALTER TABLE ONLY stored ALTER v SET STORAGE MAIN;
         INSERT INTO p SELECT g, 'v', 1 FROM generate_series(1, 7) g; CREATE PUBLICATION whole FOR ALL TABLES",
    );
    t.call("subscribe", &format!("'{}', 'whole'", t.source.conninfo));
    t.sync();
    t.same(&["p"]);
    same_schema(&t, "public");
    let made = r"SELECT substring(statement FROM 'public\.(\w+)') FROM receiver.ddl_log WHERE statement ~ 'PARTITION OF' ORDER BY 1";
    assert_eq!(t.copy.rows(made), ["deeper", "leaf", "own_default", "same"]);
}

#[test]
fn check_says_what_to_set_for_more_tables_than_locks() {
    let t = link_with(&[("max_locks_per_transaction", "10"), ("max_connections", "20")]);
    t.source.run(&each(210, "EXECUTE format('CREATE TABLE t%s(id int PRIMARY KEY)', g)"));
    t.copy
        .refuses(&format!("SELECT receiver.clone('s', '{}')", t.source.conninfo), "SET max_locks_per_transaction = 64");
}
