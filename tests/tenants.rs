//! One tenant's migration is not another's, with polling and with capture.
use crate::*;
use rig::Db;

/// Two databases whose tables go to the schema `w`.
struct Tenants {
    one: Db,
    two: Db,
    t: Link,
}

impl Tenants {
    fn new(t: Link, is_captured: bool, schema: &str) -> Tenants {
        let tenant = |number: u32| {
            t.source.run(&format!("CREATE DATABASE t{number}"));
            let db = t.publisher.db(&format!("t{number}"));
            db.run(&format!("{schema}; CREATE PUBLICATION p FOR ALL TABLES"));
            for call in [
                format!("subscribe('t{number}', '{}', 'p', start => false)", db.conninfo),
                format!(r#"map_schema('t{number}', 'public', 'w', '{{"tenant": "{number}"}}')"#),
                format!("start('t{number}')"),
                format!("wait('t{number}')"),
            ] {
                t.copy.run(&format!("SELECT receiver.{call}"));
            }
            if is_captured {
                t.copy.run(&format!("SELECT receiver.capture_ddl('t{number}')"));
            }
            db
        };
        Tenants { one: tenant(1), two: tenant(2), t }
    }

    /// Runs these for one tenant, and then finds the rows of both right.
    #[track_caller]
    fn migrate(&self, tenant: &Db, transactions: &[&str]) {
        println!("{transactions:?}");
        transactions.iter().for_each(|sql| tenant.run(sql));
        for name in ["t1", "t2"] {
            assert_eq!(self.t.copy.one(&format!("SELECT receiver.wait('{name}', timeout => '120 s')")), "t");
            let differing = self
                .t
                .copy
                .rows(&format!("SELECT * FROM receiver.verify('{name}') WHERE missing + extra + different > 0"));
            assert_eq!(differing, [""; 0], "{name}");
        }
    }
}

const SCHEMA: &str = "CREATE TABLE c(id int PRIMARY KEY) PARTITION BY RANGE (id);
    CREATE TABLE c0 PARTITION OF c FOR VALUES FROM (0) TO (10); CREATE TABLE c1 PARTITION OF c FOR VALUES FROM (10) TO (20);
    CREATE TABLE bill(id int PRIMARY KEY, net int, gross int GENERATED ALWAYS AS (net * 2) STORED);
    CREATE TABLE item(code char(4) PRIMARY KEY, price int, price_new int, v text UNIQUE);
    CREATE TABLE x(id int PRIMARY KEY, v text);
    INSERT INTO c VALUES (1), (11); INSERT INTO bill VALUES (1, 10); INSERT INTO item VALUES ('ab', 1, 100, 'a'); INSERT INTO x VALUES (1, 'a')";

fn each_migrates_its_own_way(is_captured: bool) {
    let all = Tenants::new(link(), is_captured, SCHEMA);
    let Tenants { one, two, t } = &all;
    all.migrate(one, &["ALTER TABLE c DETACH PARTITION c0"]);
    all.migrate(two, &["INSERT INTO c VALUES (2)"]);
    assert_eq!(t.copy.rows("SELECT id FROM w.c WHERE tenant = 2 ORDER BY 1"), ["1", "2", "11"]);

    all.migrate(one, &["ALTER TABLE bill ALTER gross DROP EXPRESSION", "INSERT INTO bill VALUES (2, 10, 5)"]);
    all.migrate(two, &["UPDATE bill SET net = 30", "INSERT INTO bill VALUES (2, 40)"]);
    assert_eq!(t.copy.rows("SELECT gross FROM w.bill ORDER BY tenant, id"), ["20", "5", "60", "80"]);

    all.migrate(two, &["ALTER TABLE item DROP CONSTRAINT item_v_key", "INSERT INTO item VALUES ('cd', 2, 200, 'a')"]);
    all.migrate(one, &["ALTER TABLE item ALTER code TYPE char(8)", "INSERT INTO item VALUES ('abcdefgh')"]);
    all.migrate(
        one,
        &[
            "ALTER TABLE item RENAME price TO price_old; ALTER TABLE item RENAME price_new TO price",
            "UPDATE item SET v = code",
        ],
    );
    all.migrate(two, &["UPDATE item SET price = 7, price_new = 700"]);
    assert_eq!(t.copy.rows("SELECT price_old, price FROM w.item WHERE tenant = 2"), ["7|700", "7|700"]);

    all.migrate(one, &["CREATE TABLE x_new(LIKE x INCLUDING ALL); INSERT INTO x_new TABLE x"]);
    all.migrate(
        one,
        &["DROP TABLE x; ALTER TABLE x_new RENAME TO x", "INSERT INTO x VALUES (2, 'b')", "DELETE FROM x WHERE id = 1"],
    );
    assert_eq!(t.copy.rows("SELECT tenant, id FROM w.x ORDER BY 1"), ["1|2", "2|1"]);
}

#[test]
fn each_migrates_its_own_way_with_polling() {
    each_migrates_its_own_way(false)
}

#[test]
fn each_migrates_its_own_way_with_capture() {
    each_migrates_its_own_way(true)
}

#[test]
fn a_virtual_column_of_18_that_one_tenant_drops_is_computed_for_the_other() {
    let newest = || Install::named("NEWEST_PG_BIN");
    let schema =
        "CREATE TABLE x(id int PRIMARY KEY, twice int GENERATED ALWAYS AS (id * 2) VIRTUAL); INSERT INTO x VALUES (1)";
    let all = Tenants::new(Link::between(newest(), newest(), &[]), false, schema);
    all.migrate(&all.one, &["ALTER TABLE x DROP twice", "INSERT INTO x VALUES (2)"]);
    all.migrate(&all.two, &["INSERT INTO x VALUES (3)"]);
    assert_eq!(all.t.copy.rows("SELECT twice FROM w.x WHERE tenant = 2 ORDER BY id"), ["2", "6"]);
}

#[test]
fn each_tenants_fields_keep_their_names_when_a_shared_type_is_altered_or_replaced() {
    let schema = "CREATE TYPE pair AS (p text, q text); CREATE TABLE x(id int PRIMARY KEY, c pair); INSERT INTO x VALUES (1, '(1,2)')";
    let swap =
        ["p TO t", "q TO p", "t TO q"].map(|names| format!("ALTER TYPE pair RENAME ATTRIBUTE {names}")).join(";");
    let replace = "CREATE TYPE next AS (p text, q text); ALTER TABLE x ALTER c TYPE next USING ROW((c).p, (c).q)::next;
        DROP TYPE pair; ALTER TYPE next RENAME TO pair";
    for is_captured in [true, false] {
        let all = Tenants::new(link(), is_captured, schema);
        let Tenants { one, two, t } = &all;
        all.migrate(one, &[&swap, "INSERT INTO x VALUES (2, '(1,2)')"]);
        all.migrate(two, &[&swap, "INSERT INTO x VALUES (2, '(1,2)')"]);
        assert_eq!(t.copy.rows("SELECT DISTINCT to_jsonb(c) FROM w.x"), [r#"{"p": "2", "q": "1"}"#]);
        // No one order of fields suits both tenants now.
        all.migrate(one, &[replace]);
        assert_eq!(
            t.copy.rows("SELECT DISTINCT tenant, to_jsonb(c) FROM w.x ORDER BY 1"),
            [r#"1|"(2,1)""#, r#"2|"(1,2)""#]
        );
        all.migrate(two, &[replace, "INSERT INTO x VALUES (3, '(2,1)')"]);
    }
}

#[test]
fn a_tenant_whose_type_has_its_fields_in_another_order_joins_as_text() {
    let schema = "DO $$ BEGIN IF current_database() = 't1' THEN CREATE TYPE pair AS (p text, q text);
            ELSE CREATE TYPE pair AS (q text, p text); END IF; END $$;
        CREATE TABLE x(id int PRIMARY KEY, c pair); INSERT INTO x VALUES (1, '(1,2)')";
    let all = Tenants::new(link(), false, schema);
    all.migrate(&all.one, &["INSERT INTO x VALUES (2, '(1,2)')"]);
    all.migrate(&all.two, &["INSERT INTO x VALUES (2, '(1,2)')"]);
    assert_eq!(all.t.copy.rows("SELECT to_jsonb(c), count(*) FROM w.x GROUP BY 1"), [r#""(1,2)"|4"#]);
}

#[test]
fn a_shared_column_keeps_its_new_type_unless_a_tenant_uses_another_of_that_name() {
    for (second, type_name) in [("ALTER TYPE pair ADD ATTRIBUTE r text", "w.pair"), ("SELECT", "text")] {
        let all = Tenants::new(link(), true, "CREATE TABLE x(id int PRIMARY KEY); INSERT INTO x VALUES (1)");
        for (tenant, change) in [(&all.one, "ALTER TYPE pair ADD ATTRIBUTE r text"), (&all.two, second)] {
            let create = "CREATE TYPE pair AS (p text, q text)";
            all.migrate(tenant, &[create, change, "ALTER TABLE x ADD c pair", "UPDATE x SET c.p = 'v'"]);
        }
        assert_eq!(all.t.copy.rows("SELECT DISTINCT pg_typeof(c) FROM w.x"), [type_name]);
    }
}
