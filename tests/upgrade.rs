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

/// A release keeps its install script, so it joins this test by itself.
#[test]
fn an_updated_extension_equals_a_fresh_one_whatever_the_default_privileges() {
    let t = link();
    let fresh = t.copy.rows(MEMBERS);
    t.copy.run("CREATE ROLE analyst");
    for kind in ["TABLES", "SEQUENCES", "FUNCTIONS", "SCHEMAS"] {
        t.copy.run(&format!("ALTER DEFAULT PRIVILEGES GRANT ALL ON {kind} TO analyst"));
    }
    let versions = t.copy.rows("SELECT version FROM pg_available_extension_versions WHERE name = 'pg_receiver'");
    assert!(versions.len() > 1);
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

const NAMES: [&str; 6] = ["captured", "parked", "mapped", "packed", "halfway", "stopped"];

#[test]
fn subscriptions_of_the_first_release_survive_a_crash_and_the_update() {
    let publisher = rig::Cluster::new(Install::named("RELEASED_PG_BIN"), &[]);
    let own = [("shared_preload_libraries", "pg_receiver"), ("pg_receiver.max_retry_interval", "200ms")];
    let subscriber = rig::Cluster::new(Install::named("RELEASED_PG_BIN"), &own);
    let mut t = Link { source: publisher.db("postgres"), copy: subscriber.db("postgres"), publisher, subscriber };
    t.copy
        .run("CREATE EXTENSION pg_receiver; CREATE ROLE operator; GRANT EXECUTE ON FUNCTION receiver.wait TO operator");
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
