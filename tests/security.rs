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
    let certificate = t.publisher.path("data/server.crt");
    let key = t.publisher.path("data/server.key");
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
    admin.run("ALTER TABLE x ENABLE ROW LEVEL SECURITY; GRANT ALL ON x TO operator");
    t.fails("failed", "row security");
    admin.run("ALTER TABLE x DISABLE ROW LEVEL SECURITY");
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

#[test]
fn an_owner_who_stops_being_a_superuser_loses_that_trust_at_once() {
    let t = link();
    t.both(TABLE);
    t.copy.run("CREATE ROLE admin SUPERUSER; SET ROLE admin");
    t.subscribe("");
    t.copy.run("RESET ROLE; ALTER ROLE admin NOSUPERUSER");
    t.source.run("INSERT INTO x VALUES (1)");
    t.fails("failed", "by password");
    assert_eq!(t.copy.one("SELECT count(*) FROM x"), "0");
    t.copy.run("ALTER ROLE admin SUPERUSER");
    t.copy.awaits("SELECT count(*) FROM x", "1");
}

#[test]
fn a_role_that_may_not_change_subscriptions_reads_no_row_in_an_error() {
    let t = streaming("");
    t.copy.run("ALTER TABLE x ALTER v TYPE int USING 0; CREATE ROLE waiter; GRANT EXECUTE ON FUNCTION receiver.wait, receiver.cutover, receiver.repair TO waiter");
    t.source.run("INSERT INTO x VALUES (77123, 'private')");
    t.fails("failed", "private");
    t.copy.run("SET ROLE waiter");
    for function in ["wait", "cutover", "repair"] {
        let error = t.copy.try_rows(&format!("SELECT receiver.{function}('s')")).unwrap_err();
        assert!(error.contains("SQLSTATE 22P02") && !error.contains("77123") && !error.contains("private"), "{error}");
    }
}

#[test]
fn no_publication_of_this_database_carries_a_secret() {
    let t = link();
    t.copy.run("CREATE PUBLICATION everything FOR ALL TABLES");
    t.copy.run("SELECT pg_create_logical_replication_slot('onward', 'pgoutput')");
    t.source.run(&format!("{TABLE}; CREATE PUBLICATION p FOR ALL TABLES"));
    t.call("subscribe", &format!("'{} password=tangerine', '{{p}}'", t.source.conninfo));
    t.sync();
    t.call("alter", &format!("conninfo => '{} password=tangerines'", t.source.conninfo));
    t.call("capture_ddl", "");
    t.sync();
    let secret = t.source.one(&format!("TABLE {}.secret", t.source.one("SELECT schemaname FROM pg_matviews")));
    let sent = t.copy.one(
        "SELECT string_agg(encode(data, 'escape'), '') FROM pg_logical_slot_get_binary_changes('onward', NULL, NULL, 'proto_version', '1', 'publication_names', 'everything')",
    );
    assert!(sent.contains("conninfo") && !sent.contains("tangerine") && !sent.contains(&secret));
}

#[test]
fn a_conninfo_outlasts_a_nudge_to_every_sequence_and_is_asked_for_if_its_key_is_lost() {
    let t = streaming("");
    t.copy.run("SELECT setval(oid, nextval(oid) + 100000) FROM pg_class WHERE relkind = 'S'");
    t.backlog(&["INSERT INTO x VALUES (1)"]);
    t.copy.run("SELECT setval(oid, 1) FROM pg_class WHERE relname = 'key_2'");
    t.queue(&["INSERT INTO x VALUES (2)"]);
    t.fails("failed", "conninfo cannot be decrypted");
    t.call("alter", &format!("conninfo => '{}'", t.source.conninfo));
    t.sync();
    t.same(&["x"]);
}

#[test]
fn the_extension_is_not_installed_into_a_plain_roles_schema() {
    let t = link();
    t.copy.run("DROP EXTENSION pg_receiver; CREATE ROLE tenant; ALTER SCHEMA receiver OWNER TO tenant");
    t.copy.refuses("CREATE EXTENSION pg_receiver", "not a superuser");
}

#[test]
fn an_owner_who_is_no_superuser_dumps_all_but_our_schema() {
    let t = streaming("");
    t.backlog(&["INSERT INTO x VALUES (1, 'kept')"]);
    t.copy.run("CREATE ROLE app LOGIN; ALTER TABLE x OWNER TO app");
    let dump = t.subscriber.run("pg_dump", &["-U", "app", "--exclude-schema=receiver", "postgres"]);
    assert!(dump.contains("kept") && !dump.contains("sealed:"));
}

#[test]
fn the_log_loses_our_passwords_and_nothing_else() {
    let t = link_with(&[("log_statement", "all")]);
    let others =
        "no receiver.example at https://example.org/help; subscribe(postgresql://me:mine@host) password=theirs";
    t.copy.refuses(&format!("DO $$ BEGIN RAISE '{others}'; END $$"), others);
    let script = "\\set ON_ERROR_STOP off
        SELECT \"receiver\" . CHECK ('host=127.0.0.1 port=1 PASSWORD = tangerine');
        SELECT receiver.alter('none', 'postgres://me:tangerine@127.0.0.1/db');
        SELECT receiver.alter('none' 'password=tangerine');
        DO $$ BEGIN EXECUTE 'SELECT receiver.' || 'alter(''none'', ''pass' || 'word=tange' || 'rine'')'; END $$;
        SET search_path = public, receiver; SELECT subscribe(NULL, 'password=tangerine');";
    std::fs::write(t.subscriber.path("calls.sql"), script.replace("port=1", &format!("port={}", t.publisher.port)))
        .unwrap();
    t.subscriber.run("psql", &["-X", "-f", "calls.sql"]);
    std::fs::write(t.subscriber.path("bound.sql"), "SELECT count(*) FROM receiver.check(:conninfo)").unwrap();
    let conninfo = format!("conninfo={} password=tangerine", t.source.conninfo);
    t.subscriber.run("pgbench", &["-n", "-t", "1", "-M", "extended", "-D", &conninfo, "-f", "bound.sql"]);
    let log = t.subscriber.log();
    assert!(
        log.contains(&format!("ERROR:  {others}")) && log.contains("arameters: $1") && !log.contains("tangerine"),
        "{log}"
    );
}

#[test]
fn a_conninfo_means_what_it_means_to_libpq_for_pg_dump_too() {
    let t = link();
    let openssl = |arguments: &str| {
        let mut command = std::process::Command::new("openssl");
        assert!(
            command.args(arguments.split(' ')).current_dir(t.publisher.path("data")).output().unwrap().status.success()
        );
    };
    openssl("req -x509 -nodes -newkey rsa:2048 -subj /CN=postgres -out server.crt -keyout server.key");
    openssl("rsa -in server.key -aes256 -passout pass:tangerine -out locked.key");
    let [key, locked, certificate] =
        ["server.key", "locked.key", "server.crt"].map(|name| t.publisher.path(&format!("data/{name}")));
    [&key, &locked].iter().for_each(|path| t.publisher.hand_over(path));
    t.source.run(&format!("{TABLE}; INSERT INTO x VALUES (1); CREATE VIEW v AS TABLE x"));
    t.source.run("CREATE ROLE mover LOGIN REPLICATION NOINHERIT IN ROLE postgres");
    std::fs::write(
        t.publisher.path("data/pg_hba.conf"),
        "hostssl all mover all trust clientcert=verify-ca\nhost all postgres all trust",
    )
    .unwrap();
    t.publisher.configure(&[("ssl", "on"), ("ssl_ca_file", "server.crt")]);
    t.publisher.restart(libc::SIGINT);
    let service = format!(
        "[old]\nhost=127.0.0.1\nport={}\ndbname=postgres\nuser=mover\noptions=-c role=postgres\nsslcert={}\nsslkey={}\n",
        t.publisher.port,
        certificate.display(),
        locked.display()
    );
    std::fs::write(t.subscriber.path("pg_service.conf"), service).unwrap();
    t.call("clone", "'service=old sslpassword=tangerine'");
    t.sync();
    t.call("switchover", "");
    t.same(&["v"]);
    assert!(!t.subscriber.log().contains("tangerine"));
}
