//! The subscribers that are compared. Each has a database and a slot of its own name.
use rig::{Cluster, Db};

#[derive(Clone, Copy, PartialEq)]
pub enum Contender {
    /// With these further options of `receiver.subscribe`.
    Receiver(&'static str, &'static str),
    BuiltIn,
    /// The built-in worker of the newest version.
    Newest,
    Pglogical,
}

pub const STOCK: Contender = Contender::Receiver("pg_receiver", "");
pub const PACKED: Contender = Contender::Receiver("packed", ", plugin => 'pg_receiver'");

impl Contender {
    pub fn name(self) -> &'static str {
        match self {
            Contender::Receiver(name, _) => name,
            Contender::BuiltIn => "built_in",
            Contender::Newest => "built_in_18",
            Contender::Pglogical => "pglogical",
        }
    }

    /// Subscribes with no copy, and leaves the subscription stopped.
    pub fn prepare(self, source: &Db, copy: &Db) {
        let name = self.name();
        let conninfo = &source.conninfo;
        match self {
            Contender::Receiver(_, options) => {
                let publications = if options.contains("raw") { "NULL" } else { "'{p}'" };
                copy.run(&format!("CREATE EXTENSION pg_receiver; SELECT receiver.subscribe('{name}', '{conninfo}', {publications}, copy_data => false{options})"));
                copy.run(&format!("SELECT receiver.wait('{name}')"));
            }
            Contender::BuiltIn | Contender::Newest => {
                copy.run(&format!("CREATE SUBSCRIPTION {name} CONNECTION '{conninfo}' PUBLICATION p WITH (copy_data = false, binary, streaming = {})", if self == Contender::Newest { "parallel" } else { "on" }))
            }
            Contender::Pglogical => {
                source.run(&format!("CREATE EXTENSION pglogical; SELECT pglogical.create_node('source', '{conninfo}')"));
                source.run("SELECT pglogical.replication_set_add_table(CASE WHEN relhasindex THEN 'default' ELSE 'default_insert_only' END, oid)
                    FROM pg_class WHERE relnamespace = 'public'::regnamespace AND relkind = 'r'");
                copy.run(&format!("CREATE EXTENSION pglogical; SELECT pglogical.create_node('copy', '{}')", copy.conninfo));
                copy.run(&format!("SELECT pglogical.create_subscription('s', '{conninfo}', synchronize_data => false)"));
                copy.awaits("SELECT status FROM pglogical.show_subscription_status()", "replicating");
            }
        }
        self.switch(copy, false);
        source.awaits("SELECT count(*) FROM pg_replication_slots WHERE active", "0");
    }

    pub fn switch(self, copy: &Db, on: bool) {
        let word = if on { "enable" } else { "disable" };
        copy.run(&match self {
            Contender::Receiver(..) => format!("SELECT receiver.{}()", if on { "start" } else { "stop" }),
            Contender::BuiltIn | Contender::Newest => format!("ALTER SUBSCRIPTION {} {word}", self.name()),
            Contender::Pglogical => format!("SELECT pglogical.alter_subscription_{word}('s')"),
        })
    }
}

/// The processes that apply changes to a database.
pub fn workers(copy: &Db) -> Vec<i32> {
    let sql = "SELECT pid FROM pg_stat_activity WHERE datname = current_database() AND backend_type ~ 'logical replication|pg_receiver (worker|applier)|pglogical apply'";
    copy.rows(sql).iter().map(|pid| pid.parse().expect("a pid")).collect()
}

pub const SETTINGS: [(&str, &str); 4] = [
    ("shared_buffers", "128MB"),
    ("max_wal_size", "4GB"),
    ("autovacuum", "off"),
    ("wal_retrieve_retry_interval", "50ms"),
];

pub fn server(install: rig::Install, more: &[(&str, &str)]) -> Cluster {
    Cluster::new(install, &[&SETTINGS, more].concat())
}

/// Of all its processes that have ended, and those that still run.
pub fn server_cpu(server: &Cluster) -> f64 {
    let pid_file = std::fs::read_to_string(server.path("data/postmaster.pid")).expect("a running server");
    let postmaster = pid_file.lines().next().expect("a pid");
    let read = |file: &str| std::fs::read_to_string(format!("/proc/{postmaster}/{file}")).expect("a postmaster");
    let children = || read(&format!("task/{postmaster}/children"));
    loop {
        let pids = children();
        let stat = read("stat");
        let ticks = stat.rsplit(") ").next().expect("fields").split(' ').skip(13).take(2);
        let ended: f64 = ticks.map(|ticks| ticks.parse::<f64>().expect("a number") / 100.0).sum();
        let running: f64 = pids.split_whitespace().filter_map(|pid| rig::cpu_seconds(pid.parse().ok()?)).sum();
        // One that has ended meanwhile may be in neither sum, or in both.
        if children() == pids {
            return ended + running;
        }
    }
}
