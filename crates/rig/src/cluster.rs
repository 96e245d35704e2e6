use crate::{Db, Disk, until};
use std::cell::Cell;
use std::io::Write;
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output, Stdio};
use std::sync::atomic::{AtomicU16, Ordering};
use std::sync::{Mutex, OnceLock};
use tempfile::TempDir;

const LOOPBACK: &str = "127.0.0.1";

/// A PostgreSQL `bin` directory, from the environment.
#[derive(Clone, Debug)]
pub struct Install(pub PathBuf);

impl Install {
    /// The one that has the extension.
    pub fn ours() -> Install {
        Install::named("PG_BIN")
    }

    pub fn named(variable: &str) -> Install {
        Install(
            std::env::var_os(variable).unwrap_or_else(|| panic!("{variable} is not set: run this through make")).into(),
        )
    }
}

/// PostgreSQL refuses to run as root, so root's servers run as `postgres`.
fn server_user() -> Option<(u32, u32)> {
    static USER: OnceLock<Option<(u32, u32)>> = OnceLock::new();
    // SAFETY: called once, and the entry is read at once.
    *USER.get_or_init(|| unsafe {
        (libc::geteuid() == 0).then(|| {
            libc::getpwnam(c"postgres".as_ptr())
                .as_ref()
                .map(|user| (user.pw_uid, user.pw_gid))
                .expect("a postgres user")
        })
    })
}

/// Below the ports that the kernel hands to clients, so that none takes it while a server restarts.
pub fn free_port() -> u16 {
    static NEXT: AtomicU16 = AtomicU16::new(0);
    let candidate = || 10_000 + (std::process::id() as u16 % 40 * 500 + NEXT.fetch_add(1, Ordering::Relaxed)) % 20_000;
    std::iter::repeat_with(candidate)
        .find(|&port| std::net::TcpListener::bind((LOOPBACK, port)).is_ok())
        .expect("a free port")
}

pub struct Cluster {
    pub install: Install,
    pub host: &'static str,
    pub port: u16,
    /// Its data is on this. It is unmounted before the directory goes.
    pub disk: Option<Disk>,
    directory: TempDir,
    postmaster: Mutex<Option<Child>>,
}

impl Cluster {
    pub fn new(install: Install, settings: &[(&str, &str)]) -> Cluster {
        Cluster::at(LOOPBACK, install, settings)
    }

    /// Listens at this address, and trusts those on its network.
    pub fn at(host: &'static str, install: Install, settings: &[(&str, &str)]) -> Cluster {
        let cluster = Cluster::empty(host, install);
        cluster.make_data();
        if host != LOOPBACK {
            std::fs::write(cluster.path("data/pg_hba.conf"), "host all all samenet trust").expect("a write");
        }
        cluster.configure(&[
            ("wal_level", "logical"),
            ("max_worker_processes", "24"),
            ("max_replication_slots", "20"),
            ("listen_addresses", host),
        ]);
        if std::fs::read_to_string(cluster.path("data/postgresql.conf"))
            .expect("a configuration")
            .contains("output_plugin_libraries")
        {
            cluster.configure(&[("output_plugin_libraries", "pgoutput, pg_receiver, pglogical_output")]);
        }
        cluster.open(settings)
    }

    /// Copying a data directory takes a tenth of the time of `initdb`. A thread's clusters take turns among several
    /// templates, so that those of one test have different system identifiers.
    fn make_data(&self) {
        const TEMPLATES: usize = 5;
        thread_local!(static MADE: Cell<usize> = const { Cell::new(0) });
        static KNOWN: Mutex<Vec<(PathBuf, usize)>> = Mutex::new(Vec::new());
        let initdb =
            |to: &str| self.run("initdb", &["-N", "-U", "postgres", "-A", "trust", "-E", "UTF8", "--locale=C", to]);
        let Ok(folder) = std::env::var("TEMPLATES") else { return drop(initdb("data")) };
        let wanted = (self.install.0.clone(), MADE.replace(MADE.get() + 1) % TEMPLATES);
        let mut known = KNOWN.lock().expect("no initdb has failed");
        let number = known.iter().position(|template| *template == wanted).unwrap_or(known.len());
        let template = format!("{folder}/{number}");
        if number == known.len() {
            self.hand_over(Path::new(&folder));
            initdb(&template);
            known.push(wanted);
        }
        drop(known);
        let copied = Command::new("cp").args(["-a", "--sparse=always", &template]).arg(self.path("data")).status();
        assert!(copied.expect("cp starts").success());
        // Only tests have templates. Their crashes are of processes, which lose nothing that has been written.
        self.configure(&[("fsync", "off")]);
    }

    /// A physical standby of this server, made by `pg_basebackup` with these further arguments.
    pub fn standby(&self, arguments: &[&str], settings: &[(&str, &str)]) -> Cluster {
        let standby = Cluster::empty(self.host, self.install.clone());
        standby.run(
            "pg_basebackup",
            &[&["-d", &self.conninfo("postgres"), "-D", "data", "-R", "-N", "-c", "fast"], arguments].concat(),
        );
        standby.open(settings)
    }

    /// Not by `pg_promote`, whose own snapshot may hold the last of the log up.
    pub fn promote(&self) {
        self.run("pg_ctl", &["promote", "-D", "data", "-W"]);
        self.db("postgres").awaits("SELECT pg_is_in_recovery()", "f");
    }

    /// Takes the data of `old`, which has been shut down, by `pg_upgrade`.
    pub fn upgrade_from(&self, old: &Cluster) {
        let has_checksums = |cluster: &Cluster| {
            let control = cluster.run("pg_controldata", &["data"]);
            control.lines().any(|line| line.starts_with("Data page checksum") && !line.ends_with('0'))
        };
        self.stop(libc::SIGINT);
        if has_checksums(self) && !has_checksums(old) {
            self.run("pg_checksums", &["--disable", "-N", "data"]);
        }
        // Minor releases from November 2026 on give every column an option that earlier ones, of any major, refuse.
        let forget = "UPDATE pg_attribute SET attoptions = NULL WHERE attoptions::text ~ '^{pg_attver=[0-9]+}$'";
        std::fs::write(old.path("forget.sql"), forget).expect("a write");
        let mut single = old.command("postgres");
        single
            .args(["--single", "-D", "data", "postgres"])
            .stdin(std::fs::File::open(old.path("forget.sql")).expect("a file"));
        assert!(old.install.0 == self.install.0 || single.output().expect("it starts").status.success());
        let paths = [old.install.0.clone(), old.path("data")].map(|path| path.display().to_string());
        let mut upgrade = self.command("pg_upgrade");
        let output = upgrade
            .args(["-b", &paths[0], "-d", &paths[1], "-D", "data", "-o", "-F", "-O", "-F"])
            .output()
            .expect("it starts");
        assert!(output.status.success(), "pg_upgrade failed: {}", String::from_utf8_lossy(&output.stdout));
        self.start();
    }

    /// Restarts the server on a [`Disk`]. False if none can be mounted.
    pub fn move_to_small_disk(&mut self) -> bool {
        self.stop(libc::SIGINT);
        self.disk = Disk::mount(self.path("disk"));
        if let Some(disk) = &self.disk {
            assert!(Command::new("mv").arg(self.path("data")).arg(disk.path()).status().expect("mv starts").success());
            std::os::unix::fs::symlink(disk.path().join("data"), self.path("data")).expect("a link");
        }
        self.start();
        self.disk.is_some()
    }

    fn empty(host: &'static str, install: Install) -> Cluster {
        let directory = tempfile::Builder::new().prefix("pg_receiver-").tempdir().expect("a scratch directory");
        let cluster = Cluster { install, host, port: free_port(), disk: None, directory, postmaster: Mutex::new(None) };
        cluster.hand_over(cluster.directory.path());
        cluster
    }

    fn open(self, settings: &[(&str, &str)]) -> Cluster {
        self.configure(&[("port", &self.port.to_string()), ("unix_socket_directories", "")]);
        self.configure(settings);
        self.start();
        self
    }

    /// Gives a file to the server's user.
    pub fn hand_over(&self, path: &Path) {
        server_user().inspect(|&(user, group)| std::os::unix::fs::chown(path, Some(user), Some(group)).expect("chown"));
    }

    pub fn path(&self, relative: &str) -> PathBuf {
        self.directory.path().join(relative)
    }

    /// Appends to postgresql.conf.
    pub fn configure(&self, settings: &[(&str, &str)]) {
        let mut file =
            std::fs::File::options().append(true).open(self.path("data/postgresql.conf")).expect("a configuration");
        settings
            .iter()
            .for_each(|(name, value)| writeln!(file, "{name} = '{}'", value.replace('\'', "''")).expect("a write"));
    }

    pub fn reload(&self, settings: &[(&str, &str)]) {
        self.configure(settings);
        let loaded = || self.db("postgres").one("SELECT pg_conf_load_time()");
        let before = loaded();
        self.db("postgres").run("SELECT pg_reload_conf()");
        until("the settings are reloaded", || loaded() != before);
    }

    pub fn command(&self, program: &str) -> Command {
        let mut command = Command::new(self.install.0.join(program));
        command
            .current_dir(self.directory.path())
            .env("HOME", self.directory.path())
            // The libpq of version 14 does not go by HOME.
            .env("PGSYSCONFDIR", self.directory.path())
            .env_remove("LD_LIBRARY_PATH")
            .stdin(Stdio::null());
        command.env("PGHOST", self.host).env("PGPORT", self.port.to_string()).env("PGUSER", "postgres");
        if let Some((user, group)) = server_user() {
            command.uid(user).gid(group);
        }
        command
    }

    /// Runs one of the server's programs, and returns what it printed.
    #[track_caller]
    pub fn run(&self, program: &str, arguments: &[&str]) -> String {
        let Output { status, stdout, stderr } =
            self.command(program).args(arguments).output().expect("the program starts");
        assert!(status.success(), "{program} failed: {}", String::from_utf8_lossy(&stderr));
        String::from_utf8_lossy(&stdout).into_owned()
    }

    pub fn start(&self) {
        let log = std::fs::File::options().create(true).append(true).open(self.path("log")).expect("a log");
        let logged_before = Cell::new(0);
        let spawn = || {
            logged_before.set(self.log_bytes().len());
            self.command("postgres")
                .args(["-D", "data"])
                .stdout(Stdio::null())
                .stderr(log.try_clone().expect("a log"))
                .spawn()
                .expect("postgres starts")
        };
        let mut postmaster = spawn();
        until("the server is up", || {
            // The children of a postmaster that was killed keep the next out until they have gone, and log meanwhile.
            if postmaster.try_wait().expect("a child").is_some() {
                let logged = String::from_utf8_lossy(&self.log_bytes()[logged_before.get()..]).into_owned();
                assert!(logged.contains("still in use"), "the server did not start: {logged}");
                postmaster = spawn();
            }
            self.is_up()
        });
        *self.postmaster.lock().unwrap() = Some(postmaster);
    }

    /// Waits until it takes connections, and starts it if it has given up.
    pub fn revive(&self) {
        until("the server is up", || {
            let has_exited = |postmaster: &mut Child| postmaster.try_wait().expect("a child").is_some();
            let gone = self.postmaster.lock().unwrap().take_if(has_exited);
            if gone.is_some() {
                self.start();
            }
            self.is_up()
        })
    }

    pub fn is_up(&self) -> bool {
        self.db("postgres").try_rows("SELECT").is_ok()
    }

    /// SIGINT is a fast shutdown, SIGQUIT an immediate one.
    pub fn stop(&self, signal: i32) {
        if let Some(mut postmaster) = self.postmaster.lock().unwrap_or_else(|poisoned| poisoned.into_inner()).take() {
            crate::signal(postmaster.id() as i32, signal);
            until("the server is down", || postmaster.try_wait().expect("a child").is_some());
        }
    }

    pub fn restart(&self, signal: i32) {
        self.stop(signal);
        self.start();
    }

    /// Restarts with none of its tables in memory, as if they were far larger than that.
    pub fn evict(&self) {
        self.stop(libc::SIGINT);
        let within =
            |directory: PathBuf| std::fs::read_dir(directory).expect("a directory").flatten().map(|one| one.path());
        for path in within(self.path("data/base")).flat_map(within) {
            let file = std::fs::File::open(path).expect("a file");
            file.sync_data().expect("a sync");
            // SAFETY: only advice, on an open file.
            unsafe { libc::posix_fadvise(file.as_raw_fd(), 0, 0, libc::POSIX_FADV_DONTNEED) };
        }
        self.start();
    }

    pub fn conninfo(&self, database: &str) -> String {
        format!("host={} port={} dbname={database} user=postgres", self.host, self.port)
    }

    pub fn db(&self, name: &str) -> Db {
        Db::new(self.conninfo(name))
    }

    /// Restarts the server with a socket in its own directory.
    pub fn db_by_unix_socket(&self, name: &str) -> Db {
        let directory = self.path("data").display().to_string();
        self.configure(&[("unix_socket_directories", &directory)]);
        self.restart(libc::SIGINT);
        Db::new(self.conninfo(name).replace(self.host, &directory))
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&self.log_bytes()).into_owned()
    }

    fn log_bytes(&self) -> Vec<u8> {
        std::fs::read(self.path("log")).unwrap_or_default()
    }
}

/// Their process IDs, as the log has them.
fn built_in_workers(log: &str) -> impl Iterator<Item = &str> {
    let starts = log.lines().filter(|line| line.contains("LOG:  logical replication apply worker"));
    starts.filter_map(|line| line.split(' ').find(|word| word.starts_with('[')))
}

impl Drop for Cluster {
    fn drop(&mut self) {
        let log = self.log();
        self.stop(libc::SIGQUIT);
        if std::thread::panicking() {
            let lines: Vec<&str> = log.lines().collect();
            eprintln!("--- the log of port {}:\n{}", self.port, lines[lines.len().saturating_sub(12)..].join("\n"));
        } else {
            // The built-in worker of version 18 leaks partitions.
            let is_ours = |line: &&str| !built_in_workers(&log).any(|pid| line.contains(pid));
            let signs =
                ["signal 6", "signal 7", "signal 11", "PANIC", "internal error", "reference leak", "was not closed"];
            let found = log.lines().filter(|line| signs.iter().any(|sign| line.contains(sign))).filter(is_ours);
            // The server's own answer to a full disk under its log is a PANIC, and then the signal.
            let excused = log.lines().filter(|line| line.contains("PANIC") && line.contains("No space left"));
            assert!(found.count() <= 2 * excused.count(), "a server process crashed or leaked:\n{log}");
        }
    }
}
