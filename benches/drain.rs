//! Has each contender drain the very same backlog, one after another.
use crate::contender::{self, Contender, PACKED, STOCK};
use crate::hosts::{FAR, Hosts};
use crate::workloads::{self, Limit, Workload};
use crate::{chart, floor, median, setting, sink};
use rig::{Cluster, Install};
use std::collections::HashMap;
use std::time::{Duration, Instant};

#[derive(Clone, Copy)]
pub struct Figures {
    pub wall: f64,
    pub cpu: f64,
    pub publisher_cpu: f64,
    pub megabytes: f64,
}

/// Seconds that no subscriber is expected to beat: those of a client that only reads, and of [`floor`].
#[derive(Clone, Copy)]
pub struct Bounds {
    sink: f64,
    floor: f64,
}

/// How the subscribers reach the publisher.
#[derive(Clone, Copy)]
pub enum Route<'a> {
    Network(&'a Hosts),
    Loopback,
    UnixSocket,
}

fn subscriber(contender: Contender) -> Cluster {
    match contender {
        Contender::Receiver(..) => contender::server(Install::ours(), &[("shared_preload_libraries", "pg_receiver")]),
        Contender::BuiltIn => contender::server(Install::ours(), &[]),
        Contender::Newest => contender::server(Install::named("NEWEST_PG_BIN"), &[]),
        Contender::Pglogical => contender::server(
            Install::ours(),
            &[("shared_preload_libraries", "pglogical"), ("pglogical.conflict_resolution", "error")],
        ),
    }
}

/// `on_copy` runs on the subscribers alone. The bounds are measured only if they are wanted.
fn round(
    workload: &Workload,
    route: Route<'_>,
    contenders: &[Contender],
    on_copy: &str,
    wants_bounds: bool,
) -> (Option<Bounds>, Vec<Figures>) {
    let settings =
        [&contender::SETTINGS[..], &[("synchronous_commit", "off"), ("shared_preload_libraries", "pglogical")]]
            .concat();
    let publisher = match route {
        Route::Network(hosts) => hosts.on_far(|| Cluster::at(FAR, Install::ours(), &settings)),
        Route::Loopback | Route::UnixSocket => Cluster::new(Install::ours(), &settings),
    };
    let subscribers: Vec<Cluster> = contenders.iter().map(|&contender| subscriber(contender)).collect();
    for cluster in subscribers.iter().chain([&publisher]) {
        workloads::run(&workload.setup, cluster, &cluster.db("postgres"));
        cluster.db("postgres").run("CREATE TABLE marker(id int PRIMARY KEY)");
    }
    let source = match route {
        Route::UnixSocket => publisher.db_by_unix_socket("postgres"),
        Route::Network(_) | Route::Loopback => publisher.db("postgres"),
    };
    source.run("CREATE PUBLICATION p FOR TABLES IN SCHEMA public");
    for (contender, cluster) in contenders.iter().zip(&subscribers) {
        contender.prepare(&source, &cluster.db("postgres"));
        cluster.db("postgres").run(&format!("{on_copy}; CHECKPOINT"));
    }
    source.run("SELECT pg_create_logical_replication_slot('sink', 'pgoutput')");
    workloads::run(&workload.load, &publisher, &source);
    source.run("INSERT INTO marker VALUES (1)");
    source.run("CHECKPOINT");
    let digests = |db: &rig::Db| {
        let tables = source.rows("SELECT tablename FROM pg_publication_tables ORDER BY 1");
        tables
            .iter()
            .map(|table| db.one(&format!("SELECT count(*), sum(hashtextextended(r::text, 0)) FROM {table} r")))
            .collect::<Vec<_>>()
    };
    let read = |nap: u64| {
        source.awaits("SELECT count(*) FROM pg_replication_slots WHERE active", "0");
        sink::seconds(&publisher, Duration::from_millis(nap))
    };
    let expected = digests(&source);
    let bounds =
        wants_bounds.then(|| Bounds { sink: read(1).min(read(10)), floor: floor::seconds(workload, &publisher) });
    let measure = |(contender, cluster): (&Contender, Cluster)| {
        if workload.limit == Limit::Disk {
            cluster.evict();
        }
        let copy = cluster.db("postgres");
        source.awaits("SELECT count(*) FROM pg_replication_slots WHERE active", "0");
        let publisher_before = contender::server_cpu(&publisher);
        contender.switch(&copy, true);
        rig::until("there is a worker", || !contender::workers(&copy).is_empty());
        let began = Instant::now();
        let mut seen = HashMap::new();
        let mut megabytes = 0.0_f64;
        let mut workers = Vec::new();
        for poll in 0.. {
            let is_done = !copy.one("TABLE marker").is_empty();
            workers = if poll % 10 == 0 || is_done { contender::workers(&copy) } else { workers };
            megabytes = megabytes.max(workers.iter().filter_map(|&pid| rig::private_mb(pid)).sum());
            seen.extend(workers.iter().filter_map(|&pid| Some((pid, rig::cpu_seconds(pid)?))));
            assert!(began.elapsed() < Duration::from_secs(600), "{} did not drain {}", contender.name(), workload.name);
            if is_done {
                break;
            }
            std::thread::sleep(Duration::from_millis(10));
        }
        let wall = began.elapsed().as_secs_f64();
        let publisher_cpu = contender::server_cpu(&publisher) - publisher_before;
        let figures = Figures { wall, cpu: seen.values().sum(), publisher_cpu, megabytes };
        assert!(digests(&copy) == expected, "{} has other rows after {}", contender.name(), workload.name);
        figures
    };
    (bounds, contenders.iter().zip(subscribers).map(measure).collect())
}

/// The bounds only describe the workload, so the first round alone has them.
pub fn medians(
    workload: &Workload,
    route: Route<'_>,
    contenders: &[Contender],
    on_copy: &str,
) -> (Option<Bounds>, Vec<Figures>) {
    let has_bounds = contenders.contains(&Contender::Newest);
    let rounds: Vec<_> = (0..setting("ROUNDS", 3))
        .map(|at| round(workload, route, contenders, on_copy, has_bounds && at == 0))
        .collect();
    let of = |at: usize, figure: fn(Figures) -> f64| median(rounds.iter().map(|(_, all)| figure(all[at])).collect());
    let figures = |at: usize| Figures {
        wall: of(at, |f| f.wall),
        cpu: of(at, |f| f.cpu),
        publisher_cpu: of(at, |f| f.publisher_cpu),
        megabytes: of(at, |f| f.megabytes),
    };
    (rounds[0].0, (0..contenders.len()).map(figures).collect())
}

/// Prints a table and its means, and returns each workload's figures. The first contender is the built-in worker.
fn table(workloads: &[Workload], route: Route<'_>, contenders: &[Contender]) -> Vec<Vec<Figures>> {
    let names: Vec<&str> = contenders.iter().map(|contender| contender.name()).collect();
    println!("| Workload | sink | floor | {} |\n|---|---|---|{}", names.join(" | "), "---|".repeat(names.len()));
    let mut all = Vec::new();
    for workload in workloads {
        // pglogical does not take REPLICA IDENTITY FULL.
        let is_able = |&contender: &Contender| contender != Contender::Pglogical || !workload.has_identity_full();
        let able: Vec<Contender> = contenders.iter().copied().take_while(is_able).collect();
        let (bounds, figures) = medians(workload, route, &able, "");
        let Bounds { sink, floor } = bounds.expect("the newest version takes part");
        let cell = |at: usize| {
            figures.get(at).map_or("none".into(), |f| {
                format!("{:.2} / {:.2} / {:.2} / {:.0}", f.wall, f.cpu, f.publisher_cpu, f.megabytes)
            })
        };
        let cells: Vec<String> = (0..contenders.len()).map(cell).collect();
        println!("| {} | {sink:.2} | {floor:.2} | {} |", workload.name, cells.join(" | "));
        all.push(figures);
    }
    println!();
    for (group, is_hard) in [("ordinary", false), ("hard", true)] {
        let chosen = workloads.iter().zip(&all).filter(|(workload, _)| is_hard == (workload.limit != Limit::Sender));
        let chosen: Vec<&Vec<Figures>> = chosen.map(|(_, figures)| figures).collect();
        let is_ours = |&at: &usize| !chosen.is_empty() && matches!(contenders[at], Contender::Receiver(..));
        for at in (0..contenders.len()).filter(is_ours) {
            let mean = |figure: fn(Figures) -> f64| {
                chosen
                    .iter()
                    .map(|all| figure(all[0]) / figure(all[at]))
                    .product::<f64>()
                    .powf(1.0 / chosen.len() as f64)
            };
            let speed = mean(|f| f.wall);
            let cpu = mean(|f| f.cpu);
            let spared = mean(|f| f.publisher_cpu.max(0.01));
            println!(
                "{}, {group} workloads: {speed:.2}x as fast as built_in, on 1/{cpu:.1} of its CPU and 1/{spared:.1} of the publisher's",
                names[at]
            );
        }
    }
    all
}

pub fn compare(workloads: &[Workload], hosts: Option<&Hosts>) {
    let all = [Contender::BuiltIn, STOCK, PACKED, Contender::Newest, Contender::Pglogical];
    let (route, title) = match hosts {
        Some(hosts) => (Route::Network(hosts), "Between two network namespaces"),
        None => (Route::Loopback, "Over loopback, since only root can make network namespaces"),
    };
    println!("{title}. Wall seconds / worker CPU seconds / publisher CPU seconds / peak private MB\n");
    let figures = table(workloads, route, &all);
    let bars = workloads
        .iter()
        .zip(figures)
        .map(|(workload, all)| (workload.name, [1, 2].map(|at| all[0].wall / all[at].wall)));
    let path = std::env::var("CHART").unwrap_or("target/speed.svg".into());
    std::fs::write(&path, chart::svg(bars)).expect("the chart is written");
}
