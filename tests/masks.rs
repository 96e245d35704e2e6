//! What is withheld, where a mask follows its values, and how it is named.
use crate::*;
use reporting::{mapped, verifies};

const PEOPLE: &str = "CREATE TABLE person(id int PRIMARY KEY, email text NOT NULL UNIQUE, name text); INSERT INTO person VALUES (1, 'secret-1', 'Ada')";
const HASHED: &str = r#"'person', 'person', '{"email": "md5(email)"}'"#;

fn withheld(t: &Link) -> Vec<String> {
    t.copy.rows("SELECT table_name, column_name FROM receiver.withheld")
}

#[test]
fn what_is_new_waits_for_approval() {
    for captures in [false, true] {
        let t = link();
        t.source.run(PEOPLE);
        mapped(&t, ", on_error => 'park'", "map_table", HASHED);
        if captures {
            t.call("capture_ddl", "");
        }
        t.backlog(&[
            "ALTER TABLE person ADD pin text NOT NULL DEFAULT 'secret-2' CHECK (pin <> 'secret-0'), ADD phone text, ADD age int NOT NULL DEFAULT 30",
            "CREATE TABLE twin(LIKE person INCLUDING INDEXES); INSERT INTO twin TABLE person",
            "CREATE TABLE country(id int PRIMARY KEY); INSERT INTO country VALUES (1); INSERT INTO person VALUES (2, 'secret-3', 'Bo')",
            "UPDATE person SET phone = 'secret-4'",
            "ALTER TABLE person RENAME name TO full_name",
        ]);
        assert_eq!(
            withheld(&t),
            ["public.country|", "public.person|age", "public.person|phone", "public.person|pin", "public.twin|"]
        );
        assert!(t.copy.one("SELECT receiver.metrics()").contains("pg_receiver_withheld{subscription=\"s\"} 5"));
        assert_eq!(t.copy.rows("SELECT full_name, phone, age FROM person ORDER BY id"), ["Ada||", "Bo||"]);
        t.call("resync", "");
        t.sync();
        assert_eq!(t.call("repair", ""), ["0"]);
        t.copy.refuses("SELECT receiver.cutover('s')", "withheld");
        privacy::require_hidden(&t);

        t.copy.refuses("SELECT receiver.approve('s', 'person', 'aeg')", "no column");
        t.copy.refuses("SELECT receiver.approve('s', 'person', 'email')", "has a mask");
        t.call("approve", "'person', 'AGE'");
        t.call("approve", "'country'");
        t.call("map_table", r#"'person', 'person', '{"phone": "length(phone)"}'"#);
        t.sync();
        assert_eq!(withheld(&t), ["public.person|pin", "public.twin|"]);
        assert_eq!(t.copy.rows("SELECT length(email), phone, age FROM person"), ["32|8|30"; 2]);
        t.same(&["country"]);
        verifies(&t.copy, "s");
        privacy::require_hidden(&t);

        t.call("alter", "unreviewed => 'pass'");
        t.sync();
        t.same(&["twin"]);
    }
}

#[test]
fn a_name_that_passes_to_another_column_is_withheld_anew() {
    let t = link();
    t.source.run(PEOPLE);
    mapped(&t, "", "map_table", HASHED);
    t.source.run("ALTER TABLE person DROP name, ADD name text; UPDATE person SET name = email");
    t.sync();
    assert_eq!(withheld(&t), ["public.person|name"]);
    assert_eq!(t.copy.one("SELECT name IS NULL FROM person"), "t");
    privacy::require_hidden(&t);
}

#[test]
fn a_mask_follows_its_values() {
    let t = link();
    t.source.run(&format!(
        "{PEOPLE}; CREATE TABLE sale(id int PRIMARY KEY, buyer text REFERENCES person (email)); INSERT INTO sale VALUES (1, 'secret-1');
         CREATE TABLE log(id int PRIMARY KEY, email text) PARTITION BY RANGE (id); CREATE TABLE log_1 PARTITION OF log FOR VALUES FROM (0) TO (10);
         INSERT INTO log VALUES (1, 'secret-2')"
    ));
    t.create("start => false");
    t.call("map_table", r#"'log', 'log', '{"email": "md5(email)"}'"#);
    t.call("map_table", HASHED);
    t.call("start", "");
    t.sync();
    t.backlog(&[
        "CREATE TABLE log_2 PARTITION OF log FOR VALUES FROM (10) TO (20); INSERT INTO log VALUES (11, 'secret-3')",
        "CREATE TABLE guest(pass text, PRIMARY KEY (id)) INHERITS (person); INSERT INTO guest VALUES (2, 'secret-4', 'Cy', 'secret-5')",
    ]);
    t.backlog(&["ALTER TABLE log DETACH PARTITION log_1", "INSERT INTO log_1 VALUES (2, 'secret-6')"]);
    assert_eq!(withheld(&t), ["public.guest|pass"]);
    assert_eq!(t.copy.one("SELECT count(*) FROM sale JOIN person ON email = buyer"), "1");
    assert_eq!(
        t.copy.one("SELECT count(*) FROM pg_constraint WHERE conrelid = 'sale'::regclass AND contype = 'f'"),
        "1"
    );
    assert_eq!(
        t.copy.one("SELECT (SELECT count(email) FROM log_1), (SELECT count(email) FROM log), (SELECT name FROM guest)"),
        "2|1|Cy"
    );
    verifies(&t.copy, "s");
    privacy::require_hidden(&t);
}

#[test]
fn a_table_that_takes_the_place_of_a_masked_one_comes_masked() {
    let t = link();
    t.source.run(PEOPLE);
    mapped(&t, "", "map_table", HASHED);
    t.backlog(&["CREATE TABLE next(LIKE person INCLUDING ALL); INSERT INTO next TABLE person"]);
    t.backlog(&[
        "ALTER TABLE person RENAME TO former; ALTER TABLE next RENAME TO person",
        "INSERT INTO person VALUES (2, 'secret-2', 'Bo')",
    ]);
    assert_eq!(t.copy.rows("SELECT length(email), name FROM person ORDER BY id"), ["32|Ada", "32|Bo"]);
    privacy::require_hidden(&t);
}

#[test]
fn a_masked_clone_is_a_staging_database() {
    let t = link();
    t.source.run(&format!(
        "{PEOPLE}; ALTER TABLE person ADD notes text NOT NULL DEFAULT ''; UPDATE person SET notes = 'secret-9';
         CREATE TABLE sale(id int PRIMARY KEY, buyer text NOT NULL REFERENCES person (email)); INSERT INTO sale VALUES (1, 'secret-1');
         CREATE UNLOGGED TABLE seen(email text REFERENCES person (email), token text NOT NULL); INSERT INTO seen VALUES ('secret-1', 'secret-2');
         CREATE MATERIALIZED VIEW mailing AS SELECT email FROM person; CREATE VIEW buyers AS SELECT buyer FROM sale"
    ));
    whole::start_clone(&t, "", ", start => false");
    t.call("map_table", r#"'person', 'person', '{"email": "concat(md5(email), ''@example.com'')", "notes": null}'"#);
    t.call("map_table", r#"'seen', 'seen', '{"token": "NULL"}'"#);
    t.call("start", "");
    t.sync();
    t.backlog(&[
        "CREATE TABLE export AS TABLE person; CREATE UNLOGGED TABLE cache AS TABLE person; CREATE INDEX ON export (email)",
        "ALTER TABLE seen ADD ip text DEFAULT 'secret-3'; INSERT INTO person VALUES (2, 'secret-4'); REFRESH MATERIALIZED VIEW mailing",
    ]);
    assert_eq!(withheld(&t), ["public.cache|", "public.export|", "public.seen|ip"]);
    assert_eq!(t.call("verify_schema", ""), [""; 0]);
    assert_eq!(t.copy.one("SELECT count(*) FROM pg_constraint WHERE contype = 'f' AND convalidated"), "2");
    assert_eq!(t.copy.one("SELECT count(*) FROM mailing JOIN person USING (email)"), "2");
    privacy::require_hidden(&t);
    t.call("approve", "'seen'");
    t.call("approve", "'export'");
    t.sync();
    t.same(&["export", "(SELECT ip FROM seen)"]);
}

#[test]
fn a_mask_that_is_given_later_leaves_no_value_in_a_view() {
    let t = link();
    t.source.run(&format!("{PEOPLE}; INSERT INTO person SELECT g, 'secret-' || g FROM generate_series(2, 30) g"));
    t.subscribe("on_error => 'park'");
    t.copy.run("ANALYZE person; ALTER TABLE person ADD CONSTRAINT named CHECK (name <> '')");
    t.backlog(&["UPDATE person SET name = '' WHERE id = 2"]);
    t.copy.run("ALTER TABLE person DROP CONSTRAINT named");
    t.call("map_table", r#"'person', 'person', '{"email": null}'"#);
    t.sync();
    let shown = t.subscriber.run("pg_dump", &[&t.copy.conninfo])
        + &t.copy.rows("SELECT s::text FROM pg_stats s WHERE tablename = 'person'").concat();
    assert!(!shown.contains("secret-"), "{shown}");
    assert_eq!(t.copy.one("TABLE person ORDER BY id DESC"), "1|Ada");
    assert_eq!(t.call("retry_parked", ""), ["1"]);
}

#[test]
fn names_are_read_as_in_sql_and_a_second_call_takes_nothing_away() {
    let t = link();
    t.source.run(&format!(r#"{PEOPLE}; CREATE TABLE "Staff"(id int PRIMARY KEY, "Pay" int)"#));
    t.create("start => false");
    for (function, arguments, words) in [
        ("map_table", r#"'Staff', 'Staff', '{"Pay": "0"}'"#, r#"meant public."Staff""#),
        ("map_table", r#"'"Staff"', 'staff', '{"pay": "0"}'"#, r#"meant "Pay""#),
        ("map_table", r#"'person', 'person', '{"emial": "''x''"}'"#, "meant email"),
        ("map_table", r#"'person', 'person', '{"email_address": null}'"#, "meant email"),
        ("map_table", r#"'person', 'person', '{"id": null}'"#, "replica identity"),
        ("map_table", r#"'person', 'person', '{"name": "concat(name, now())"}'"#, "another answer"),
        ("map_schema", r#"'pubic', 'public', '{"email": "md5(email)"}'"#, "meant public"),
        ("map_schema", r#"'public', 'public', '{"phone": "md5(phone)"}'"#, "no table of the schema"),
    ] {
        t.copy.refuses(&format!("SELECT receiver.{function}('s', {arguments})"), words);
    }
    t.call("map_table", r#"'Person', 'PERSON', '{" EMAIL": "format(''%s@example.com'', id)"}'"#);
    t.call("map_schema", "'public', 'public', mode => 'history'");
    t.call("map_table", r#"'person', 'person', '{"name": "upper(name)"}'"#);
    t.call("map_table", "'person', 'person'");
    t.call("start", "");
    t.sync();
    assert_eq!(t.copy.one("SELECT email, name, _valid_from FROM person"), "1@example.com|ADA|-infinity");
    t.call("map_table", r#"'person', 'person', '{"name": "name"}'"#);
    t.sync();
    assert_eq!(t.copy.one("SELECT name FROM person WHERE _valid_to IS NULL"), "Ada");
    t.copy.refuses(r#"SELECT receiver.map_table('s', '"Staff"', '"Staff"', '{"Pay": "0"}')"#, "old rows");
}

#[test]
fn a_mask_that_could_not_hide_or_place_the_values_is_refused() {
    let t = link();
    t.source.run(&format!(
        "{PEOPLE}; CREATE TABLE sale(id int PRIMARY KEY, buyer text REFERENCES person (email));
         CREATE TABLE visit(city text PRIMARY KEY) PARTITION BY LIST (city); CREATE TABLE oslo PARTITION OF visit FOR VALUES IN ('Oslo')"
    ));
    mapped(&t, "", "map_table", "'sale', 'sale', mode => 'history'");
    t.copy.refuses(&format!("SELECT receiver.map_table('s', {HASHED})"), "would keep the values of column buyer");
    t.copy
        .refuses(r#"SELECT receiver.map_table('s', 'oslo', 'oslo', '{"city": "md5(city)"}')"#, "is partitioned by it");
}

#[test]
fn a_clone_keeps_computed_columns_and_does_without_what_would_show_hidden_values() {
    let t = link();
    t.source.run(&format!(
        "{PEOPLE}; CREATE INDEX ON person (id) WHERE email = 'secret-1'; CREATE VIEW everyone AS TABLE person;
         CREATE VIEW counted AS SELECT count(*) FROM everyone; GRANT SELECT ON counted TO PUBLIC"
    ));
    whole::start_clone(&t, "", ", start => false");
    t.call("map_table", r#"'person', 'person', '{"email": "md5(email)", "name": null, "length": "length(email)"}'"#);
    t.call("map_table", "'person', 'person'");
    t.call("start", "");
    t.sync();
    assert_eq!(t.copy.one("SELECT length FROM person"), "8");
    assert_eq!(t.call("verify_schema", ""), [""; 0]);
    privacy::require_hidden(&t);
}

#[test]
fn what_passes_unreviewed_passes_for_the_root_of_published_partitions_too() {
    let t = link();
    let tree = |name: &str| {
        format!(
            "CREATE TABLE {name}(id int PRIMARY KEY) PARTITION BY LIST (id); CREATE TABLE {name}_rest PARTITION OF {name} DEFAULT; INSERT INTO {name} VALUES (1)"
        )
    };
    t.source.run(&format!("{TABLE}; {}; CREATE PUBLICATION p FOR ALL TABLES", tree("early")));
    t.create("start => false, unreviewed => 'pass', audit => '0'");
    t.call("map_table", r#"'x', 'x', '{"v": "md5(v)"}'"#);
    t.call("capture_ddl", "");
    t.call("start", "");
    t.sync();
    for command in ["ALTER TABLE early ADD n int DEFAULT 5", &tree("late")] {
        t.source.run(command);
        t.sync();
    }
    t.same(&["early", "late"]);
}

#[test]
fn a_new_partition_withholds_a_masked_column_that_has_been_renamed() {
    let t = link();
    t.source.run(
        "CREATE TABLE whole(id int PRIMARY KEY, v text) PARTITION BY LIST (id); CREATE TABLE early PARTITION OF whole FOR VALUES IN (1);
         CREATE PUBLICATION p FOR ALL TABLES",
    );
    t.create("start => false, unreviewed => 'pass'");
    t.call("map_table", r#"'whole', 'whole', '{"v": null}'"#);
    t.call("capture_ddl", "");
    t.call("start", "");
    t.sync();
    t.source.run("ALTER TABLE whole RENAME v TO w");
    t.source
        .run("CREATE TABLE late PARTITION OF whole DEFAULT; INSERT INTO whole VALUES (1, 'secret-1'), (2, 'secret-2')");
    t.sync();
    assert_eq!(t.copy.one("SELECT count(*) FROM whole"), "2");
    assert_eq!(t.copy.one("SELECT string_agg(DISTINCT column_name, ' ') FROM receiver.withheld"), "w");
    t.call("map_table", r#"'whole', 'whole', '{"w": "length(w)::text"}'"#);
    t.sync();
    assert_eq!(t.copy.one("SELECT string_agg(w, ' ') FROM whole"), "8 8");
    crate::privacy::require_hidden(&t);
}
