//! Publishers of other major versions.
use crate::*;

#[test]
fn a_migration_from_another_major_version() {
    for variable in ["NEWEST_PG_BIN", "OLDEST_PG_BIN"] {
        let t = Link::new(Install::named(variable), &[]);
        migration::migrate(&t);
        if major(&t.source) <= major(&t.copy) {
            same_schema(&t, "shop");
        }
    }
}

#[test]
fn a_publication_that_is_missing_for_a_while_is_never_a_silent_gap() {
    for (variable, options) in
        [("NEWEST_PG_BIN", ""), ("NEWEST_PG_BIN", "create_tables => false, copy_data => false"), ("OLDEST_PG_BIN", "")]
    {
        let t = Link::new(Install::named(variable), &[]);
        t.both(TABLE);
        t.subscribe(options);
        t.queue(&[
            "INSERT INTO x VALUES (1)",
            "DROP PUBLICATION p",
            "INSERT INTO x VALUES (2)",
            "CREATE PUBLICATION p FOR ALL TABLES",
            "INSERT INTO x VALUES (3)",
        ]);
        t.fails("failed", "receiver.resync");
        assert_eq!(t.copy.rows("SELECT id FROM x"), ["1"]);
        t.copy.refuses("SELECT receiver.cutover('s')", "does not exist");
        t.call("resync", "");
        t.sync();
        t.same(&["x"]);
    }
}

#[test]
fn the_partitions_of_an_unlogged_root_are_copied() {
    let t = Link::new(Install::named("OLDEST_PG_BIN"), &[]);
    t.source.run(
        "CREATE UNLOGGED TABLE x(id int PRIMARY KEY) PARTITION BY RANGE (id); CREATE TABLE part PARTITION OF x DEFAULT; INSERT INTO x VALUES (1);
        CREATE PUBLICATION p FOR ALL TABLES WITH (publish_via_partition_root)",
    );
    t.subscribe("");
    t.backlog(&["INSERT INTO x VALUES (2)"]);
    t.same(&["x"]);
}

#[test]
fn generated_columns_that_18_publishes_serve_as_a_key() {
    let t = Link::new(Install::named("NEWEST_PG_BIN"), &[]);
    t.source.run(
        "CREATE TABLE x(tenant int, email text, folded text GENERATED ALWAYS AS (lower(email)) STORED, PRIMARY KEY (tenant, folded));
        INSERT INTO x VALUES (1, 'Ann'), (1, 'Cy'); CREATE PUBLICATION p FOR ALL TABLES",
    );
    t.source.run(
        &t.copy
            .one(&format!("SELECT fix FROM receiver.check('{}', '{{p}}') WHERE severity = 'error'", t.source.conninfo)),
    );
    t.subscribe("");
    t.backlog(&["DELETE FROM x WHERE email = 'Cy'", "UPDATE x SET email = 'Bo'"]);
    t.same(&["x"]);
}

#[test]
fn virtual_columns_and_unvalidated_not_nulls_of_18_do_not_stop_the_copy() {
    let t = Link::new(Install::named("NEWEST_PG_BIN"), &[]);
    t.source.run(
        "CREATE TABLE x(id int PRIMARY KEY, n int, twice int GENERATED ALWAYS AS (id * 2) VIRTUAL); INSERT INTO x VALUES (1);
        ALTER TABLE x ADD CONSTRAINT known NOT NULL n NOT VALID",
    );
    t.subscribe("");
    t.backlog(&["INSERT INTO x VALUES (2, 2)"]);
    t.same(&["(SELECT id, n, twice FROM x)"]);
}
