//! Rights, passwords and encrypted connections.
use crate::*;

fn require_password(t: &Link, kind: &str) {
    t.source.run("SET password_encryption = 'scram-sha-256'; CREATE ROLE reader LOGIN REPLICATION PASSWORD 'tangerine' IN ROLE pg_read_all_data");
    let rules = format!("{kind} all reader 127.0.0.1/32 scram-sha-256\nhost all postgres 127.0.0.1/32 trust\n");
    std::fs::write(t.publisher.path("data/pg_hba.conf"), rules).unwrap();
    t.publisher.restart(libc::SIGINT);
}

#[test]
fn it_connects_by_scram_over_tls_and_never_shows_the_password() {
    let t = link_with(&[("log_statement", "all")]);
    let (certificate, key) = (t.publisher.path("data/server.crt"), t.publisher.path("data/server.key"));
    let mut openssl = std::process::Command::new("openssl");
    openssl
        .args(["req", "-x509", "-nodes", "-newkey", "rsa:2048", "-subj", "/CN=127.0.0.1", "-out"])
        .arg(&certificate)
        .arg("-keyout")
        .arg(&key);
    assert!(openssl.output().unwrap().status.success());
    t.publisher.hand_over(&key);
    t.publisher.configure(&[("ssl", "on")]);
    require_password(&t, "hostssl");
    t.source.run(&format!("{TABLE}; CREATE PUBLICATION p FOR ALL TABLES"));
    let conninfo =
        format!("{} user=reader sslmode=verify-full sslrootcert={}", t.source.conninfo, certificate.display());
    t.copy.refuses(
        &format!("SELECT receiver.subscribe('s', '{conninfo} password=tangerines', '{{p}}')"),
        "password authentication failed",
    );
    t.copy.refuses(
        "SELECT receiver.subscribe('s', 'postgresql://reader:tangerine@[', '{p}')",
        "not a valid connection string",
    );
    t.call("subscribe", &format!("'{conninfo} password=tangerine', '{{p}}'"));
    t.sync();
    t.backlog(&["INSERT INTO x SELECT generate_series(1, 50000)"]);
    t.same(&["x"]);
    assert_eq!(t.source.one("SELECT ssl FROM pg_stat_ssl JOIN pg_stat_replication USING (pid)"), "t");
    assert!(!t.subscriber.log().contains("tangerine"));
}

#[test]
fn a_monitor_sees_states_but_no_rows_and_changes_nothing() {
    let t = streaming("");
    t.copy.run("INSERT INTO x VALUES (77123, 'private'); CREATE ROLE watcher IN ROLE pg_monitor; CREATE ROLE stranger");
    t.source.run("INSERT INTO x VALUES (77123, 'private')");
    t.fails("failed", "77123");
    t.copy.run("SET ROLE watcher");
    let shown = ["status", "sessions", "conflicts", "parked", "tables", "ddl_log"]
        .map(|view| t.copy.rows(&format!("TABLE receiver.{view}")).join("\n"))
        .join("\n");
    assert!(shown.contains("insert_exists") && !shown.contains("=(77123)") && !shown.contains("private"), "{shown}");
    t.copy.refuses("TABLE receiver.subscription", "permission denied");
    t.copy.refuses("SELECT receiver.stop()", "permission denied");
    t.copy.run("RESET ROLE; SET ROLE stranger");
    t.copy.refuses("TABLE receiver.status", "permission denied");
    t.copy.refuses("SHOW pg_receiver.conn_string", "pg_receiver.conn_string");
    assert!(t.copy.rows("SELECT * FROM receiver.activity()").is_empty());
}

#[test]
fn a_role_granted_execute_needs_a_password_and_rights_on_the_tables() {
    let t = link();
    require_password(&t, "host");
    t.both(TABLE);
    t.source.run("INSERT INTO x VALUES (1); CREATE PUBLICATION p FOR ALL TABLES");
    let admin = t.copy.another();
    admin.run("CREATE ROLE operator; GRANT EXECUTE ON ALL FUNCTIONS IN SCHEMA receiver TO operator; GRANT pg_monitor TO operator");
    t.copy.run("SET ROLE operator");
    for given in ["", " password=unused"] {
        t.copy.refuses(
            &format!("SELECT receiver.subscribe('s', '{}{given}', '{{p}}')", t.source.conninfo),
            "by password",
        );
    }
    t.call("subscribe", &format!("'{} user=reader password=tangerine', '{{p}}'", t.source.conninfo));
    t.fails("failed", "may not write to table public.x");
    admin.run("GRANT ALL ON x TO operator");
    t.sync();
    t.same(&["x"]);
}

#[test]
fn an_owners_code_runs_as_the_owner_and_leaves_nothing_behind() {
    let t = link();
    t.both(TABLE);
    t.copy.run(
        "CREATE ROLE tenant; ALTER TABLE x OWNER TO tenant;
        CREATE FUNCTION who() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            NEW.v = current_user || current_setting('DateStyle'); SET DateStyle = German;
            BEGIN RESET SESSION AUTHORIZATION; NEW.v = NEW.v || current_user; EXCEPTION WHEN insufficient_privilege THEN END;
            RETURN NEW; END $$;
        CREATE TRIGGER a BEFORE INSERT ON x FOR EACH ROW EXECUTE FUNCTION who(); ALTER TABLE x ENABLE ALWAYS TRIGGER a",
    );
    t.source.run("INSERT INTO x VALUES (1)");
    t.subscribe("");
    t.backlog(&["INSERT INTO x VALUES (2)", "INSERT INTO x VALUES (3)"]);
    assert_eq!(t.copy.rows("SELECT DISTINCT v FROM x"), ["tenantISO, MDY"]);
}
