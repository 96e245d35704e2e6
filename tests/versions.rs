//! Other major versions, and other versions of the extension.
use crate::*;

/// Only `make matrix` sets OLDEST_PG_BIN.
#[test]
fn a_migration_from_another_major_version() {
    for variable in
        ["NEWEST_PG_BIN", "OLDEST_PG_BIN"].into_iter().filter(|variable| std::env::var_os(variable).is_some())
    {
        let t = Link::new(Install::named(variable), &[]);
        migration::migrate(&t);
        if major(&t.source) <= major(&t.copy) {
            same_schema(&t, "shop");
        }
    }
}

/// Every installable version, each with a subscription that has a parked transaction, is updated to the default one.
/// A release keeps its install script, so it joins this test by itself.
#[test]
fn every_version_of_the_extension_updates_to_this_one() {
    let members = "SELECT pg_describe_object(classid, objid, 0), (SELECT string_agg(attname || ' ' || atttypid::regtype, ',' ORDER BY attname)
            FROM pg_attribute WHERE attrelid = objid AND attnum > 0 AND NOT attisdropped), pg_get_viewdef(objid), pg_get_functiondef(objid)
        FROM pg_depend WHERE deptype = 'e' AND refobjid = (SELECT oid FROM pg_extension WHERE extname = 'pg_receiver') ORDER BY 1";
    for version in link().copy.rows("SELECT version FROM pg_available_extension_versions WHERE name = 'pg_receiver'") {
        let t = link();
        let fresh = t.copy.rows(members);
        t.copy.run(&format!("DROP EXTENSION pg_receiver; CREATE EXTENSION pg_receiver VERSION '{version}'"));
        t.both(TABLE);
        t.copy.run("INSERT INTO x VALUES (1)");
        t.subscribe("on_error => 'park', copy_data => false");
        t.backlog(&["INSERT INTO x VALUES (1, 'parked')"]);
        t.copy.run("ALTER EXTENSION pg_receiver UPDATE; DELETE FROM x");
        assert_eq!(t.copy.rows(members), fresh);
        assert_eq!(t.call("retry_parked", ""), ["1"]);
        t.backlog(&["INSERT INTO x VALUES (2)"]);
        t.same(&["x"]);
    }
}
