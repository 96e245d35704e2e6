//! What `make package` builds, installed over the first release in a PostgreSQL of its own.
use crate::*;
use std::path::Path;
use std::process::Command;

fn run(command: &mut Command) {
    let output = command.env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin").output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
}

fn updates_and_replicates(suffix: &str, install: impl Fn(&Path, &Path)) {
    let built = std::fs::read_dir(std::env::var("PACKAGES").unwrap()).unwrap().map(|file| file.unwrap().path());
    let package = built.into_iter().find(|path| path.to_str().unwrap().ends_with(suffix)).unwrap();
    let publisher = rig::Cluster::new(Install::named("OLDEST_PG_BIN"), &[]);
    let root = publisher.path("root");
    let bin = "usr/lib/postgresql/15/bin";
    run(Command::new("cp")
        .arg("-a")
        .arg(Install::named("RELEASE_0_1_PG_BIN").0.ancestors().nth(5).unwrap())
        .arg(&root));
    let subscriber = rig::Cluster::new(Install(root.join(bin)), &[("shared_preload_libraries", "pg_receiver")]);
    let t = Link { source: publisher.db("postgres"), copy: subscriber.db("postgres"), publisher, subscriber };
    let version = "SELECT extversion FROM pg_extension WHERE extname = 'pg_receiver'";
    t.copy.run("CREATE EXTENSION pg_receiver");
    assert_eq!(t.copy.one(version), "0.1.0");
    t.source.run(&format!("{TABLE}; INSERT INTO x VALUES (1)"));
    t.subscribe("");

    t.subscriber.stop(libc::SIGINT);
    t.source.run("INSERT INTO x VALUES (2)");
    install(&package, &root);
    t.subscriber.start();
    t.copy.run("ALTER EXTENSION pg_receiver UPDATE");
    assert_eq!(t.copy.one(version), env!("CARGO_PKG_VERSION"));
    t.source.run("UPDATE x SET v = 'new'");
    t.sync();
    t.same(&["x"]);
    assert!(t.subscriber.run("pg_receiver", &["--version"]).contains(env!("CARGO_PKG_VERSION")));
    assert!(root.join("usr/share/postgresql/15/man/man1/pg_receiver-clone.1").exists());
    t.copy.run("CREATE DATABASE fresh");
    t.subscriber.db("fresh").run("CREATE EXTENSION pg_receiver");
}

#[test]
fn the_deb_takes_the_place_of_the_first_release() {
    updates_and_replicates(".deb", |package, root| {
        for directory in ["var/lib/dpkg/updates", "var/lib/dpkg/alternatives", "var/log", "etc/alternatives", "usr/bin"]
        {
            std::fs::create_dir_all(root.join(directory)).unwrap();
        }
        // With this system's list of packages, its dependencies are checked too.
        std::fs::copy("/var/lib/dpkg/status", root.join("var/lib/dpkg/status")).unwrap();
        let within = format!("--root={}", root.display());
        let log = format!("--log={}/dpkg.log", root.display());
        run(Command::new("dpkg")
            .args([&within, &log, "--force-not-root", "--force-script-chrootless", "--install"])
            .arg(package));
        for linked in
            ["bin/pg_receiver", "share/man/man1/pg_receiver.1", "share/bash-completion/completions/pg_receiver"]
        {
            assert!(root.join("usr").join(linked).is_symlink(), "{linked}");
        }
    });
}

#[test]
fn the_tarball_takes_the_place_of_the_first_release() {
    updates_and_replicates(".tar.gz", |package, root| {
        run(Command::new("tar")
            .arg("-xzf")
            .arg(package)
            .args(["--one-top-level=unpacked", "--strip-components=1"])
            .current_dir(root));
        run(Command::new(root.join("unpacked/install.sh"))
            .env("PG_CONFIG", root.join("usr/lib/postgresql/15/bin/pg_config")));
    });
}
