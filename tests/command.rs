//! The command `pg_receiver`.
use crate::*;
use rig::{Cluster, Db};
use serde_json::Value;

struct Servers {
    old: Cluster,
    new: Cluster,
}

impl Servers {
    /// Each database with the options of its CREATE DATABASE.
    fn with(databases: &[(&str, &str)], settings: &[(&str, &str)]) -> Servers {
        let old = Cluster::new(Install::ours(), &[]);
        let new = Cluster::new(Install::ours(), &[&[("shared_preload_libraries", "pg_receiver")], settings].concat());
        old.db("postgres").run("CREATE ROLE app LOGIN");
        for (name, options) in databases {
            old.db("postgres").run(&format!("CREATE DATABASE \"{name}\" {options}"));
            old.db(name).run(&format!("{FIVE_ROWS}; GRANT ALL ON x TO app"));
        }
        Servers { old, new }
    }

    /// Whether all was well, and all that it has printed.
    fn run(&self, words: &[&str]) -> (bool, String) {
        let between = ["--from", &self.old.conninfo("postgres"), "--to", &self.new.conninfo("postgres"), "--all"];
        outcome(self.new.command("pg_receiver").args(words).args(between))
    }

    #[track_caller]
    fn succeeds(&self, words: &[&str]) -> String {
        let (is_well, said) = self.run(words);
        assert!(is_well, "{words:?}: {said}");
        said
    }

    /// Whether the application can write to the old server, and to the new.
    fn writable(&self, database: &str) -> [bool; 2] {
        [&self.old, &self.new]
            .map(|server| server.db(database).as_role("app").try_rows("UPDATE x SET v = v || '.'").is_ok())
    }
}

fn outcome(command: &mut std::process::Command) -> (bool, String) {
    let output = command.output().unwrap();
    (output.status.success(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

#[test]
fn it_moves_more_databases_than_there_are_workers() {
    let databases = [("shop", ""), ("Old-Shop", "TEMPLATE template0 ENCODING 'LATIN1' LOCALE 'C'"), ("third", "")];
    let servers = Servers::with(&databases, &[("max_worker_processes", "5")]);
    servers.old.db("shop").run("CREATE TABLE keyless(n int)");
    let (is_well, said) = servers.run(&["check"]);
    assert!(!is_well && said.contains("REPLICA IDENTITY FULL") && said.contains("would take turns"), "{said}");
    assert_eq!(
        servers.new.db("postgres").one("SELECT count(*), (SELECT count(*) FROM pg_extension) FROM pg_database"),
        "3|1"
    );
    servers.old.db("shop").run("ALTER TABLE keyless REPLICA IDENTITY FULL");
    for step in ["clone", "verify"] {
        servers.succeeds(&[step]);
    }
    assert!(servers.run(&["finish"]).1.contains("it has not been switched over"));
    servers.succeeds(&["switchover"]);
    let status: Value = serde_json::from_str(&servers.succeeds(&["status", "--json"])).unwrap();
    assert_eq!(
        status.as_array().unwrap().iter().filter(|row| row["move"] == "switched" && row["percent"] == 100).count(),
        4
    );
    let said = servers.succeeds(&["finish"]);
    assert!(said.contains("ALTER TABLE keyless REPLICA IDENTITY DEFAULT") && !said.contains("warning"), "{said}");
    servers.succeeds(&["finish"]);
    assert_eq!(servers.old.db("postgres").one("SELECT count(*) FROM pg_replication_slots"), "0");
    assert_eq!(servers.new.db("Old-Shop").one("SHOW server_encoding"), "LATIN1");
    databases.iter().for_each(|(name, _)| assert_eq!(servers.writable(name), [false, true]));
}

#[test]
fn it_switches_none_if_one_would_refuse_and_says_which_have_moved_if_one_fails() {
    let servers = Servers::with(&[("a", ""), ("b", "")], &[]);
    servers.succeeds(&["clone"]);
    servers.new.db("b").run("SET pg_receiver.allow_writes = on; DELETE FROM x");
    let (is_well, said) = servers.run(&["switchover"]);
    assert!(!is_well && said.contains("public.x") && servers.writable("a") == [true, false], "{said}");
    servers.new.db("b").run("SELECT receiver.repair('move_b')");
    servers.succeeds(&["switchover", "--dry-run", "--way-back"]);

    let writer = servers.old.db("b");
    writer.run("BEGIN; DELETE FROM x WHERE false");
    let (is_well, said) = servers.run(&["switchover", "--way-back", "--timeout", "6 s"]);
    assert!(!is_well && said.contains("Moved: a, postgres. Not moved: b."), "{said}");
    writer.run("COMMIT");
    assert_eq!([servers.writable("a"), servers.writable("b")], [[false, true], [true, false]]);
    servers.succeeds(&["switchover", "--way-back"]);
    assert_eq!(servers.writable("b"), [false, true]);
    servers.succeeds(&["switch-back"]);
    for name in ["a", "b"] {
        assert_eq!(servers.old.db(name).digest("x"), servers.new.db(name).digest("x"));
        assert_eq!(servers.writable(name), [true, false]);
    }
}

#[test]
fn a_service_and_a_password_file_work_no_password_shows_and_pgbouncer_follows() {
    let Servers { old, new } = Servers::with(&[("shop", "")], &[]);
    old.db("postgres").run("CREATE ROLE mover LOGIN SUPERUSER PASSWORD 'tange rine'");
    let rules = std::fs::read_to_string(old.path("data/pg_hba.conf")).unwrap();
    std::fs::write(old.path("data/pg_hba.conf"), format!("host all mover 127.0.0.1/32 scram-sha-256\n{rules}"))
        .unwrap();
    old.restart(libc::SIGINT);
    let write = |name: &str, text: String| {
        std::fs::write(new.path(name), text).unwrap();
        std::fs::set_permissions(new.path(name), std::os::unix::fs::PermissionsExt::from_mode(0o600)).unwrap();
        new.hand_over(&new.path(name));
    };
    write("services", format!("[old]\nhost=127.0.0.1\nport={}\nuser=mover\ndbname=shop\n", old.port));
    write("passwords", "*:*:*:mover:tange rine\n".into());
    let to = format!("postgresql://postgres@127.0.0.1:{}", new.port);
    let run = |words: &[&str]| {
        let mut command = new.command("pg_receiver");
        command.env("PGSERVICEFILE", new.path("services")).env("PGPASSFILE", new.path("passwords"));
        let (is_well, said) = outcome(command.args(words).args(["--from", "service=old", "--to", &to]));
        assert!(!said.contains("tange"), "{said}");
        (is_well, said)
    };
    assert!(!run(&["clone", "password=tangerine"]).0);
    assert!(matches!(run(&["clone", "--copy-rate", "10MB"]), (true, _)));

    let port = rig::free_port();
    let lead_to = |server: &Cluster| {
        let settings = "listen_addr = 127.0.0.1\nunix_socket_dir =\nauth_type = any\npool_mode = transaction\nadmin_users = postgres";
        write(
            "bouncer.ini",
            format!(
                "[databases]\nstore = host=localhost port={} dbname=shop user=app\n[pgbouncer]\nlisten_port = {port}\n{settings}\n",
                server.port
            ),
        )
    };
    lead_to(&old);
    let _bouncer = rig::Traffic::of(new.command("/usr/sbin/pgbouncer").arg(new.path("bouncer.ini")));
    let client = Db::new(format!("host=127.0.0.1 port={port} dbname=store user=app"));
    client.awaits("SELECT inet_server_port()", &old.port.to_string());
    let console = format!("host=127.0.0.1 port={port} user=postgres");
    let switchover = || run(&["switchover", "--pgbouncer", &console]);
    client.run("BEGIN; SELECT 1");
    let (is_well, said) = run(&["switchover", "--timeout", "1 s", "--pgbouncer", &console]);
    assert!(!is_well && said.contains("has not ended its transaction"), "{said}");
    client.run("COMMIT");
    client.run("INSERT INTO x VALUES (7)");
    let (is_well, said) = switchover();
    assert!(!is_well && said.contains("still names the old server"), "{said}");
    lead_to(&new);
    assert!(matches!(switchover(), (true, _)));
    assert_eq!(client.one("INSERT INTO x VALUES (6) RETURNING inet_server_port()"), new.port.to_string());
    assert!(!(new.log() + &old.log()).contains("tange rine"));
}

#[test]
fn finish_refuses_a_mistyped_database_and_does_without_an_old_server_that_is_gone() {
    let Servers { old, new } = Servers::with(&[("shop", "")], &[]);
    let run = |words: &[&str], from: &str, to: &str| {
        outcome(new.command("pg_receiver").args(words).args(["--from", &old.conninfo(from), "--to", &new.conninfo(to)]))
    };
    for step in [&["clone"][..], &["switchover", "--way-back"]] {
        assert!(matches!(run(step, "shop", "shop"), (true, _)));
    }
    assert!(
        !run(&["finish"], "shpo", "shop").0
            && !run(&["finish"], "shop", "shpo").0
            && !run(&["status"], "shpo", "shpo").0
    );
    assert!(!run(&["status"], " password=tangerine", "shop").1.contains("tangerine"));
    old.stop(libc::SIGINT);
    assert!(run(&["finish"], "shop", "shop").1.contains("--old-is-gone"));
    assert!(matches!(run(&["finish", "--old-is-gone"], "shop", "shop"), (true, _)));
    assert_eq!(new.db("shop").one("SELECT count(*) FROM pg_replication_slots"), "0");
}
