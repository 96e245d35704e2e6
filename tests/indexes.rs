//! Long runs of changes, whose index entries are sorted and whose pages are prefetched, leave every index as row-by-row
//! apply would.
use crate::*;

const COLUMNS: &str = "id int PRIMARY KEY, n int, amount numeric, word text, label name, tags int[], span int4range";

fn rows(table: &str, from: u32, to: u32) -> String {
    format!(
        "INSERT INTO {table} SELECT g * 7919 % 100003, nullif(g * 31 % 97, 5), g * 13 % 1000 / 7.0,
            md5(g::text) || CASE WHEN g % 500 = 0 THEN repeat('long', 2000) ELSE '' END, md5(g::text), ARRAY[g % 11], int4range(g, g + 1)
        FROM generate_series({from}, {to}) g"
    )
}

#[track_caller]
fn assert_b_trees_are_whole(t: &Link, count: usize) {
    let checked = t.copy.rows(
        "SELECT c.oid, bt_index_parent_check(c.oid, heapallindexed => true) FROM pg_class c JOIN pg_am a ON a.oid = relam
         WHERE relnamespace = 'public'::regnamespace AND relkind = 'i' AND amname = 'btree'",
    );
    assert_eq!(checked.len(), count);
}

#[test]
fn every_kind_of_index_holds_every_row() {
    for memory in ["64MB", "2MB"] {
        let t = link_with(&[("pg_receiver.batch_memory", memory)]);
        t.both(&format!(
            "CREATE TABLE x({COLUMNS}); CREATE TABLE parted({COLUMNS}) PARTITION BY HASH (id);
            CREATE TABLE part0 PARTITION OF parted FOR VALUES WITH (MODULUS 2, REMAINDER 0);
            CREATE TABLE part1 PARTITION OF parted FOR VALUES WITH (MODULUS 2, REMAINDER 1)"
        ));
        t.source.run("CREATE PUBLICATION p FOR ALL TABLES WITH (publish_via_partition_root)");
        t.copy.run(
            "CREATE EXTENSION amcheck; CREATE INDEX ON parted (n, word); CREATE INDEX ON parted (length(label), word);
            CREATE INDEX ON x (n DESC NULLS LAST, amount) INCLUDE (label); CREATE UNIQUE INDEX ON x (word); CREATE INDEX ON x (label);
            CREATE INDEX ON x (upper(word)); CREATE INDEX ON x (amount) WHERE n < 9; CREATE INDEX ON x (tags); CREATE INDEX ON x (span);
            CREATE INDEX ON x USING gin (tags); ALTER TABLE x ADD UNIQUE (label) DEFERRABLE, ADD EXCLUDE USING gist (span WITH &&)",
        );
        t.source.run(&rows("x", 1, 3000));
        t.subscribe("");
        for table in ["x", "parted"] {
            let changes =
                format!("UPDATE {table} SET n = n + 1 WHERE id % 7 = 0; DELETE FROM {table} WHERE id % 9 = 0");
            t.backlog(&[&[rows(table, 3001, 12000), changes, rows(table, 12001, 14000)].join(";")]);
            let changes = format!(
                "UPDATE {table} SET amount = amount + 1; UPDATE {table} SET word = word || '!', n = 3 WHERE id % 40 = 1;
                DELETE FROM {table} WHERE id % 11 = 0; UPDATE {table} SET id = -id WHERE id % 900 = 1; UPDATE {table} SET n = n / 2"
            );
            t.backlog(&[&changes]);
        }
        t.same(&["x", "parted"]);
        assert_b_trees_are_whole(&t, 15);
        t.copy.run("SET enable_seqscan = off");
        t.same(&["(SELECT id FROM x WHERE tags @> '{3}')", "(SELECT id FROM x WHERE span && '[2900,4000)')"]);
        assert_eq!(t.status("last_error, (SELECT count(*) FROM receiver.conflicts)"), "|0");
    }
}

#[test]
fn parallel_workers_share_the_indexes_and_a_failure_beside_them_leaves_nothing() {
    let t = link_with(&[("log_min_messages", "debug1")]);
    t.both(&format!("CREATE ROLE app; CREATE TABLE x({COLUMNS}); ALTER TABLE x OWNER TO app"));
    t.copy.run("CREATE EXTENSION amcheck; CREATE UNIQUE INDEX u ON x (label); CREATE INDEX ON x (n); CREATE INDEX ON x (amount, label);
        CREATE INDEX ON x (upper(label))");
    t.subscribe("");
    t.backlog(&[&rows("x", 1, 15000)]);
    t.backlog(&["UPDATE x SET n = id, amount = -amount"]);
    assert!(t.subscriber.log().contains("parallel worker for PID"));
    t.queue(&[&format!("{}; INSERT INTO x(id, label) VALUES (-1, md5('7'))", rows("x", 15001, 30000))]);
    t.fails("failed", "duplicate key");
    t.copy.run("DROP INDEX u");
    t.sync();
    t.same(&["x"]);
    assert_b_trees_are_whole(&t, 4);
}

#[test]
fn tables_that_are_not_in_memory_are_written_as_any_other() {
    let t = link_with(&[("shared_buffers", "4MB")]);
    t.both(
        "CREATE TABLE x(word text, id int, n int, PRIMARY KEY (word, id));
        CREATE TABLE alike(word text, id int, n int); ALTER TABLE alike REPLICA IDENTITY FULL",
    );
    t.copy.run(
        "CREATE EXTENSION amcheck; CREATE INDEX ON x (n DESC); CREATE INDEX ON x (upper(word)) WHERE n > 3;
        CREATE INDEX ON x (n) WHERE n < 0; CREATE INDEX ON alike (n, word)",
    );
    // Long keys make deep trees.
    let fill = |from: u32, to: u32| {
        format!(
            "INSERT INTO x SELECT repeat(md5((g / 2)::text), 9), g, g % 99 FROM generate_series({from}, {to}) g;
            INSERT INTO alike SELECT md5((g / 3)::text), g, nullif(g / 3 % 99, 5) FROM generate_series({from}, {to}) g"
        )
    };
    t.source.run(&fill(1, 20000));
    t.subscribe("");
    t.backlog(&["DELETE FROM x WHERE word < '4'"]);
    t.copy.run("VACUUM x");
    t.stop();
    t.subscriber.evict();
    let changes = "UPDATE x SET n = n + 1 WHERE id % 3 = 0; DELETE FROM x WHERE id % 7 = 0;
        UPDATE alike SET id = -id WHERE id % 5 = 0; DELETE FROM alike WHERE id % 7 = 0";
    t.backlog(&[changes, &fill(20001, 25000)]);
    t.same(&["x", "alike"]);
    assert_b_trees_are_whole(&t, 5);
    assert_eq!(t.status("last_error, (SELECT count(*) FROM receiver.conflicts)"), "|0");
}

#[test]
fn a_row_that_is_refused_deep_in_a_run_is_named_and_nothing_of_the_run_stays() {
    let t = link();
    t.both(&format!("CREATE TABLE x({COLUMNS})"));
    t.copy.run("CREATE EXTENSION amcheck");
    t.subscribe("");
    let cases = [
        ("UNIQUE (word)", "md5('700'), 'a'", 1, "duplicate key"),
        ("CHECK (label <> 'b')", "'b', 'b'", 2, "check constraint"),
    ];
    for (constraint, values, round, words) in cases {
        t.copy.run(&format!("ALTER TABLE x ADD CONSTRAINT c {constraint}"));
        let before = t.copy.digest("x");
        let from = round * 3000 - 2999;
        let odd = format!("INSERT INTO x(id, word, label) VALUES (-{round}, {values})");
        t.queue(&[&[rows("x", from, from + 1499), odd, rows("x", from + 1500, from + 2999)].join(";")]);
        assert!(t.fails("", words).contains(&format!("-{round}")));
        assert_eq!(t.copy.digest("x"), before);
        t.copy.run("ALTER TABLE x DROP CONSTRAINT c");
        t.copy.awaits("SELECT count(*) FROM x", &(round * 3001).to_string());
    }
    t.same(&["x"]);
    assert_b_trees_are_whole(&t, 1);
}

#[test]
fn a_null_that_only_this_side_refuses_stops_the_stream() {
    let t = streaming("");
    t.copy.run("ALTER TABLE x ALTER v SET NOT NULL");
    t.queue(&["INSERT INTO x SELECT g, nullif(g, 900) FROM generate_series(1, 1000) g"]);
    t.fails("", "not-null constraint");
    assert_eq!(t.copy.one("SELECT count(*) FROM x"), "0");
}

#[test]
fn types_functions_and_tables_are_created_in_the_order_of_their_dependencies() {
    let t = link();
    t.source.run(
        "CREATE TABLE z(id int PRIMARY KEY); CREATE TYPE pair AS (rows z[], n int); CREATE DOMAIN pairs AS pair[];
        CREATE FUNCTION first_of(pairs) RETURNS int IMMUTABLE LANGUAGE sql AS 'SELECT ($1[1]).n';
        CREATE DOMAIN small AS int CHECK (VALUE < 9); CREATE TYPE span AS RANGE (SUBTYPE = small);
        CREATE DOMAIN spans AS span_multirange; CREATE DOMAIN led AS int DEFAULT first_of(NULL);
        CREATE TABLE x(id int PRIMARY KEY, p pairs CHECK (first_of(p) > 0), s spans, l led) PARTITION BY LIST (id);
        CREATE TABLE x1 PARTITION OF x DEFAULT",
    );
    t.subscribe("");
    same_schema(&t, "public");
}
