//! Roles belong to the whole server: every clone follows those that one has made, and none alters any other.
use crate::whole::start_clone;
use crate::*;

fn cloned(t: &Link) {
    start_clone(t, "", "");
    t.sync();
}

fn differences(t: &Link) -> Vec<String> {
    t.copy.rows("SELECT object FROM receiver.verify_schema('s') ORDER BY 1")
}

#[test]
fn a_role_that_the_first_database_has_brought_is_followed_by_the_second() {
    let t = link();
    t.source.run(&format!(
        "CREATE ROLE staff; CREATE ROLE leaver LOGIN PASSWORD 'a' IN ROLE staff; CREATE ROLE gone LOGIN;
         CREATE ROLE renewed LOGIN VALID UNTIL '2001-01-01'; {TABLE}; GRANT SELECT ON x TO staff"
    ));
    t.both("CREATE DATABASE first");
    let first = t.subscriber.db("first");
    first.run("CREATE EXTENSION pg_receiver");
    first.run(&format!("SELECT receiver.clone('first', '{}')", t.publisher.conninfo("first")));
    first.run("SELECT receiver.wait('first'); SELECT receiver.switchover('first')");
    first.run("DROP EXTENSION pg_receiver");
    cloned(&t);
    t.source.run("REVOKE staff FROM leaver; ALTER ROLE leaver NOLOGIN PASSWORD NULL; DROP ROLE gone; ALTER ROLE renewed VALID UNTIL 'infinity'");
    t.call("switchover", "");
    t.same(&["(SELECT rolname, rolpassword, rolvaliduntil < now() IS TRUE, has_table_privilege(oid, 'x', 'SELECT') FROM pg_authid WHERE rolname IN ('leaver', 'renewed'))"]);
    assert_eq!(t.copy.rows("SELECT rolname FROM pg_roles WHERE rolcanlogin ORDER BY 1"), ["postgres", "renewed"]);
}

#[test]
fn a_role_that_was_here_before_is_left_alone_and_what_it_has_beyond_is_named() {
    let t = link();
    t.both("CREATE ROLE staff; CREATE ROLE app");
    t.source.run(&format!("{TABLE}; GRANT SELECT ON x TO staff, app"));
    t.copy.run("GRANT staff TO app; ALTER ROLE app LOGIN");
    cloned(&t);
    t.call("sync_schema", "");
    assert_eq!(differences(&t), ["app", "app in staff"]);
    t.copy.refuses("SELECT receiver.switchover('s')", "app");
    assert_eq!(
        t.copy.one("SELECT rolcanlogin, pg_has_role('app', 'staff', 'MEMBER') FROM pg_roles WHERE rolname = 'app'"),
        "t|t"
    );
    t.copy.run("REVOKE staff FROM app; ALTER ROLE app NOLOGIN");
    t.call("switchover", "");
}

#[test]
fn no_membership_or_ownership_leads_to_a_namesake_with_more_powers() {
    let t = link();
    t.source.run(&format!(
        "CREATE ROLE boss; CREATE ROLE files; CREATE ROLE team IN ROLE boss; CREATE ROLE app LOGIN IN ROLE team, files; {TABLE}; GRANT SELECT ON x TO app"
    ));
    t.copy.run("CREATE ROLE boss SUPERUSER; CREATE ROLE files IN ROLE pg_read_server_files");
    cloned(&t);
    for role in ["boss", "pg_read_server_files"] {
        assert_eq!(t.copy.one(&format!("SELECT pg_has_role('app', '{role}', 'MEMBER')")), "f");
    }
    assert!(differences(&t).contains(&"team in boss".into()));
    t.source.run("CREATE FUNCTION mine() RETURNS text SECURITY DEFINER LANGUAGE sql AS 'SELECT current_user::text'; ALTER FUNCTION mine OWNER TO boss");
    t.copy.refuses("SELECT receiver.sync_schema('s')", "NOSUPERUSER");
    assert_eq!(t.copy.one("SELECT to_regproc('mine')"), "");
}

#[test]
fn what_newer_versions_give_a_role_is_brought() {
    let t = Link::between(Install::named("NEWEST_PG_BIN"), Install::named("NEWEST_PG_BIN"), &[]);
    t.source.run(&format!(
        "CREATE ROLE maker CREATEROLE; SET ROLE maker; CREATE ROLE made; GRANT made TO maker; RESET ROLE; {TABLE}; ALTER TABLE x OWNER TO made;
         CREATE ROLE app LOGIN IN ROLE made; ALTER ROLE app SET role = made; GRANT SET ON PARAMETER log_statement TO app; GRANT MAINTAIN ON x TO app"
    ));
    cloned(&t);
    t.call("switchover", "");
    t.same(&[
        "(SELECT how, pg_has_role('maker', 'made', how) FROM unnest('{USAGE,SET,USAGE WITH ADMIN OPTION}'::text[]) how)",
        "(SELECT has_parameter_privilege('app', 'log_statement', 'SET'), relacl FROM pg_class WHERE relname = 'x')",
    ]);
    assert_eq!(t.copy.as_role("app").one("SELECT current_user"), "made");
}
