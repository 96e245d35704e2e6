//! What a release has stored goes on under this version.
use crate::*;

/// Everything that belongs to the extension, with its definition, rights and comment.
const MEMBERS: &str = "SELECT pg_describe_object(classid, objid, 0), obj_description(objid, classid::regclass::name),
        objid = ANY (extconfig), pg_get_viewdef(objid), pg_get_functiondef(objid),
        (SELECT string_agg(concat_ws(' ', attname, atttypid::regtype, attnotnull, pg_get_expr(adbin, adrelid), col_description(objid, attnum)), ',' ORDER BY attnum)
         FROM pg_attribute LEFT JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum) WHERE attrelid = objid AND attnum > 0 AND NOT attisdropped),
        ARRAY(SELECT pg_get_indexdef(indexrelid) FROM pg_index WHERE indrelid = objid ORDER BY 1),
        ARRAY(SELECT unnest(coalesce((SELECT coalesce(relacl, acldefault(translate(relkind::text, 'Sv', 'sr')::\"char\", relowner)) FROM pg_class WHERE oid = objid),
                                     (SELECT coalesce(proacl, acldefault('f', proowner)) FROM pg_proc WHERE oid = objid)))::text ORDER BY 1)
    FROM pg_depend JOIN pg_extension e ON e.oid = refobjid WHERE deptype = 'e' AND extname = 'pg_receiver' ORDER BY 1";

/// The install script of each release is taken from git, by `scripts/env.sh`.
#[test]
fn an_updated_extension_equals_a_fresh_one_whatever_the_default_privileges() {
    let t = link();
    let fresh = t.copy.rows(MEMBERS);
    t.copy.run("CREATE ROLE analyst");
    for kind in ["TABLES", "SEQUENCES", "FUNCTIONS", "SCHEMAS"] {
        t.copy.run(&format!("ALTER DEFAULT PRIVILEGES GRANT ALL ON {kind} TO analyst"));
    }
    let versions = t.copy.rows("SELECT version FROM pg_available_extension_versions WHERE name = 'pg_receiver'");
    assert!(versions.len() > 2);
    for version in versions {
        t.copy.run(&format!("DROP SCHEMA receiver CASCADE; CREATE EXTENSION pg_receiver VERSION '{version}'"));
        t.copy.run("ALTER EXTENSION pg_receiver UPDATE");
        for (updated, fresh) in t.copy.rows(MEMBERS).iter().zip(&fresh) {
            assert_eq!(updated, fresh, "from {version}");
        }
        assert_eq!(t.copy.rows(MEMBERS).len(), fresh.len());
        assert_eq!(t.copy.one("SELECT has_schema_privilege('analyst', 'receiver', 'CREATE')"), "f");
    }
}

fn released(variable: &str) -> Link {
    Link::between(Install::named(variable), Install::named(variable), &[("max_prepared_transactions", "4")])
}

const NAMES: [&str; 6] = ["captured", "parked", "mapped", "packed", "halfway", "stopped"];

#[test]
fn subscriptions_of_the_first_release_survive_a_crash_and_the_update() {
    let mut t = released("RELEASE_0_1_PG_BIN");
    t.copy.run("CREATE ROLE operator LOGIN; GRANT EXECUTE ON FUNCTION receiver.wait, receiver.alter TO operator");
    assert_eq!(t.copy.one("SELECT extversion FROM pg_extension WHERE extname = 'pg_receiver'"), "0.1.0");
    let wait = |t: &Link, name: &str| {
        assert_eq!(t.copy.one(&format!("SELECT receiver.wait('{name}', timeout => '120 s')")), "t")
    };
    for (name, options) in
        NAMES.into_iter().zip(["", ", on_error => 'park'", "", ", plugin => 'pg_receiver'", ", copy_workers => 1", ""])
    {
        t.source.run(&format!("CREATE TABLE {name}(id int PRIMARY KEY, v text); INSERT INTO {name} VALUES (0); CREATE PUBLICATION {name} FOR TABLE {name}"));
        t.copy.run(&format!(
            "SELECT receiver.subscribe('{name}', '{} password=tangerine', '{{{name}}}', start => false{options})",
            t.source.conninfo
        ));
    }
    t.copy.run("SELECT receiver.map_table('mapped', 'mapped', 'elsewhere.mapped')");
    for name in NAMES.into_iter().filter(|name| *name != "halfway") {
        t.copy.run(&format!("SELECT receiver.start('{name}')"));
        wait(&t, name);
    }
    t.copy.run("SELECT receiver.capture_ddl('captured'), receiver.stop('stopped'); ALTER TABLE parked ADD CONSTRAINT small CHECK (id < 5)");
    t.source.run("INSERT INTO parked VALUES (5, 'first')");
    wait(&t, "parked");
    t.source.run("INSERT INTO halfway SELECT g, repeat('x', 1500) FROM generate_series(10, 50000) g");
    t.copy.run("CREATE TABLE halfway(id int PRIMARY KEY, v text)");
    // The copy's last part waits for this row.
    let holder = t.copy.another();
    holder.run("BEGIN; INSERT INTO halfway VALUES (50000)");
    t.copy.run("SELECT receiver.start('halfway')");
    t.copy.awaits("SELECT count(*) FROM pg_locks WHERE NOT granted", "1");
    let first_part = t.copy.one("SELECT xmin FROM halfway WHERE id = 10");
    assert!(!first_part.is_empty());

    t.subscriber.stop(libc::SIGQUIT);
    t.source.run("ALTER TABLE captured RENAME v TO w; UPDATE parked SET v = 'second'; UPDATE halfway SET v = 'new' WHERE id IN (11, 49999)");
    NAMES.iter().for_each(|name| t.source.run(&format!("INSERT INTO {name} VALUES (1)")));
    t.subscriber.install = Install::ours();
    t.subscriber.start();
    t.copy.awaits("SELECT count(*) FROM receiver.status WHERE state = 'failed' AND last_error LIKE '%ALTER EXTENSION pg_receiver UPDATE%'", "5");
    t.copy.refuses("SELECT receiver.retry_parked('parked')", "ALTER EXTENSION pg_receiver UPDATE");

    t.copy.run("ALTER EXTENSION pg_receiver UPDATE");
    assert_eq!(t.copy.one("SELECT count(*) FROM receiver.subscription s WHERE s::text LIKE '%tangerine%'"), "0");
    assert_eq!(t.copy.one("SELECT state, has_function_privilege('operator', 'receiver.wait(text, pg_lsn, interval)', 'EXECUTE') FROM receiver.status WHERE name = 'stopped'"), "stopped|t");
    t.copy.as_role("operator").refuses("SELECT receiver.subscribe('other', '', 'p')", "permission denied");
    assert_eq!(t.copy.one("SELECT has_function_privilege('operator', 'receiver.alter'::regproc, 'EXECUTE')"), "t");
    t.copy.run("SELECT receiver.start('stopped')");
    NAMES.iter().for_each(|name| wait(&t, name));
    t.copy.run("ALTER TABLE parked DROP CONSTRAINT small");
    assert_eq!(t.copy.one("SELECT receiver.retry_parked('parked')"), "2");
    t.same(&["(SELECT id, w FROM captured)", "parked", "packed", "halfway", "stopped"]);
    assert_eq!(t.copy.digest("elsewhere.mapped"), t.source.digest("mapped"));
    assert_eq!(t.copy.one("SELECT xmin FROM halfway WHERE id = 10"), first_part);

    // What the first release has created is known as ours, and what the user has is not.
    t.source.run("ALTER TABLE packed DROP CONSTRAINT packed_pkey; ALTER TABLE packed RENAME v TO w; INSERT INTO packed VALUES (1, 'again')");
    wait(&t, "packed");
    t.same(&["packed"]);
    t.source.run("ALTER TABLE halfway DROP CONSTRAINT halfway_pkey; INSERT INTO halfway VALUES (1)");
    t.copy.refuses("SELECT receiver.wait('halfway')", "halfway_pkey");
}

#[test]
fn what_databases_of_the_second_release_have_stored_goes_on() {
    let mut t = released("RELEASE_0_2_PG_BIN");
    assert_eq!(t.copy.one("SELECT extversion FROM pg_extension WHERE extname = 'pg_receiver'"), "0.2.0");
    let wait = |copy: &rig::Db, name: &str| {
        assert_eq!(copy.one(&format!("SELECT receiver.wait('{name}', timeout => '120 s')")), "t")
    };
    let [(old, new), (shop, reports)] = ["moved", "reports"].map(|name| {
        t.both(&format!("CREATE DATABASE {name}"));
        t.subscriber.db(name).run("CREATE EXTENSION pg_receiver");
        (t.publisher.db(name), t.subscriber.db(name))
    });

    whole::fill(&t.source);
    whole::start_clone(&t, "", "");
    t.sync();
    t.call("capture_ddl", "");

    old.run("CREATE TABLE x(id serial PRIMARY KEY); INSERT INTO x DEFAULT VALUES");
    new.run(&format!("SELECT receiver.clone('moved', '{}')", old.conninfo));
    wait(&new, "moved");
    new.run(&format!("SELECT receiver.switchover('moved', way_back => '{}')", new.conninfo));

    shop.run(
        "CREATE TABLE person(id int PRIMARY KEY, email text); CREATE TABLE price(id int PRIMARY KEY, cents int); CREATE TABLE paid(id int PRIMARY KEY);
         INSERT INTO person VALUES (1, 'secret-1'); INSERT INTO price VALUES (1, 10);
         CREATE PUBLICATION reports FOR TABLE person, price; CREATE PUBLICATION paid FOR TABLE paid",
    );
    let subscribe = |name: &str, options: &str| {
        reports.run(&format!("SELECT receiver.subscribe('{name}', '{}', '{{{name}}}', {options})", shop.conninfo))
    };
    subscribe("reports", "start => false");
    reports.run(
        r#"SELECT receiver.map_table('reports', 'person', 'person', '{"email": "md5(email)"}'),
                  receiver.map_table('reports', 'price', 'price', mode => 'history'), receiver.start('reports')"#,
    );
    wait(&reports, "reports");
    subscribe("paid", "two_phase => true");
    wait(&reports, "paid");
    shop.run("UPDATE price SET cents = 20");
    wait(&reports, "reports");
    shop.run("BEGIN; INSERT INTO paid VALUES (1); PREPARE TRANSACTION 'payment'");
    reports.awaits("SELECT gid, state FROM receiver.prepared", "payment|prepared");
    let copied = t.copy.one("SELECT max(xmin::text) FROM shop.customer");

    t.subscriber.stop(libc::SIGQUIT);
    t.source.run(
        "ALTER TABLE shop.note ADD due date; INSERT INTO shop.note (body) VALUES ('second'); ALTER ROLE clerk NOLOGIN",
    );
    shop.run("UPDATE price SET cents = 30; INSERT INTO person VALUES (2, 'secret-2')");
    t.subscriber.install = Install::ours();
    t.subscriber.start();
    [&t.copy, &new, &reports].iter().for_each(|db| db.run("ALTER EXTENSION pg_receiver UPDATE"));

    shop.run("COMMIT PREPARED 'payment'");
    wait(&reports, "paid");
    wait(&reports, "reports");
    assert_eq!(reports.one("SELECT (SELECT count(*) FROM pg_prepared_xacts), count(*) FROM paid"), "0|1");
    assert_eq!(reports.rows("SELECT cents FROM price ORDER BY 1"), ["10", "20", "30"]);
    assert_eq!(reports.rows("SELECT email = md5('secret-' || id) FROM person"), ["t", "t"]);

    old.insisting().refuses("INSERT INTO x DEFAULT VALUES", "switched over");
    new.run("INSERT INTO x DEFAULT VALUES");
    new.run("SELECT receiver.switch_back('moved')");
    assert_eq!(old.digest("x"), new.digest("x"));
    assert_eq!(old.one("INSERT INTO x DEFAULT VALUES RETURNING id > 2"), "t");

    t.sync();
    t.source.run("CREATE TABLE keyless AS SELECT 1 AS n; UPDATE keyless SET n = 2");
    t.copy.refuses("DELETE FROM shop.note", "read-only");
    t.source.run("ALTER TABLE shop.note RENAME due TO done; CREATE VIEW shop.later AS SELECT done FROM shop.note");
    // The application's event trigger has recorded the update here.
    t.copy.refuses("SELECT receiver.switchover('s')", "shop.ddl_seen: differs");
    t.call("repair", "");
    t.call("switchover", "");
    t.same(&whole::ROWS);
    t.same(&["keyless", "shop.later", "(SELECT rolcanlogin FROM pg_roles WHERE rolname = 'clerk')"]);
    assert_eq!(t.copy.one("SELECT max(xmin::text) FROM shop.customer"), copied);
}
