//! The measurements other than draining the workloads.
use crate::contender::{self, Contender, STOCK};
use crate::drain::{Route, medians};
use crate::workloads::{self, Limit, SALE, SALES, Step, Workload, each, fill};
use crate::{median, setting};
use rig::{Cluster, Install};
use std::time::{Duration, Instant};

fn pair() -> (Cluster, Cluster) {
    (
        contender::server(Install::ours(), &[("track_commit_timestamp", "on")]),
        contender::server(Install::ours(), &[("shared_preload_libraries", "pg_receiver")]),
    )
}

pub fn timed(work: impl FnOnce()) -> f64 {
    let began = Instant::now();
    work();
    began.elapsed().as_secs_f64()
}

fn inserts(count: usize) -> Workload {
    Workload {
        name: "inserts",
        setup: vec![Step::Sql(SALES.into())],
        load: vec![Step::Sql(each(count, &format!("INSERT INTO sales VALUES ({SALE})")))],
        limit: Limit::Sender,
    }
}

/// A deferred trigger stamps each row just before the local commit.
pub fn latency() {
    for contender in [Contender::BuiltIn, STOCK] {
        let (publisher, subscriber) = pair();
        let source = publisher.db("postgres");
        let copy = subscriber.db("postgres");
        source.run("CREATE TABLE beat(id serial PRIMARY KEY); CREATE PUBLICATION p FOR ALL TABLES");
        copy.run("CREATE TABLE beat(id int PRIMARY KEY); CREATE TABLE seen(id int, at timestamptz);
            CREATE FUNCTION stamp() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN INSERT INTO public.seen VALUES (NEW.id, clock_timestamp()); RETURN NULL; END';
            CREATE CONSTRAINT TRIGGER a AFTER INSERT ON beat INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION stamp(); ALTER TABLE beat ENABLE REPLICA TRIGGER a");
        contender.prepare(&source, &copy);
        contender.switch(&copy, true);
        source.awaits("SELECT state FROM pg_stat_replication", "streaming");
        // A worker's start is not part of it.
        source.run("INSERT INTO beat DEFAULT VALUES");
        copy.awaits("SELECT count(*) FROM seen", "1");
        std::fs::write(publisher.path("beat.sql"), "INSERT INTO beat DEFAULT VALUES").expect("a script");
        publisher.run("pgbench", &["-n", "-c", "2", "-R", "1000", "-T", "8", "-f", "beat.sql"]);
        copy.awaits("SELECT count(*) FROM seen", &source.one("SELECT count(*) FROM beat"));
        let times = |db: &rig::Db, time: &str, table: &str| -> Vec<f64> {
            db.rows(&format!("SELECT extract(epoch FROM {time}) * 1000 FROM {table} ORDER BY id"))
                .iter()
                .map(|time| time.parse().expect("a time"))
                .collect()
        };
        let mut delays: Vec<f64> = times(&copy, "at", "seen")
            .iter()
            .zip(times(&source, "pg_xact_commit_timestamp(xmin)", "beat"))
            .map(|(seen, made)| seen - made)
            .collect();
        delays.sort_by(f64::total_cmp);
        let cpu = || rig::cpu_seconds(contender::workers(&copy)[0]).expect("the worker is alive");
        let before = cpu();
        std::thread::sleep(Duration::from_secs(10));
        let median = delays[delays.len() / 2];
        let worst = delays[delays.len() * 99 / 100];
        let idle = (cpu() - before) * 10.0;
        println!(
            "latency at 1,000 a second, {}: median {median:.2} ms, 99th percentile {worst:.2} ms; idle {idle:.2}% of a core",
            contender.name()
        );
    }
}

pub fn scale() {
    let size = setting("SIZE", 200_000);
    let [small, large] = [size, 10 * size].map(|count| medians(&inserts(count), Route::Loopback, &[STOCK], "").1[0]);
    println!(
        "ten times the size: {:.2}x the time a row, {:.0} MB against {:.0} MB",
        large.wall / small.wall / 10.0,
        large.megabytes,
        small.megabytes
    );
}

pub fn unix_socket() {
    let figures =
        medians(&inserts(setting("SIZE", 200_000) / 2), Route::UnixSocket, &[Contender::BuiltIn, STOCK], "").1;
    let theirs = figures[0].wall;
    let ours = figures[1].wall;
    println!("over a Unix socket: {ours:.2} s, built-in {theirs:.2} s, {:.1}x", theirs / ours);
}

/// Two cores cannot show work that computes being shared, so this work waits.
pub fn parallel() {
    let trigger = "CREATE FUNCTION nap() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM pg_sleep(0.001); RETURN NEW; END';
        CREATE TRIGGER a BEFORE INSERT ON sales FOR EACH ROW EXECUTE FUNCTION nap(); ALTER TABLE sales ENABLE REPLICA TRIGGER a";
    let figures = medians(
        &inserts(3000),
        Route::Loopback,
        &[STOCK, Contender::Receiver("four", ", apply_workers => 4")],
        trigger,
    )
    .1;
    println!(
        "a trigger that sleeps: one worker {:.2} s, four {:.2} s, {:.1}x",
        figures[0].wall,
        figures[1].wall,
        figures[0].wall / figures[1].wall
    );
}

/// The baseline runs the same statements in the server, each in a transaction of its own, with no stream to read.
pub fn raw() {
    let count = setting("SIZE", 200_000) / 2;
    let ours =
        medians(&inserts(count), Route::Loopback, &[Contender::Receiver("raw", ", format => 'raw'")], "").1[0].wall;
    let node = contender::server(Install::ours(), &[("synchronous_commit", "off")]);
    let db = node.db("postgres");
    db.run(SALES);
    db.run("SELECT pg_create_logical_replication_slot('r', 'pg_receiver')");
    db.run(&fill(count));
    // Only what is on disk can be decoded.
    db.run("CHECKPOINT");
    db.run("CREATE TEMP TABLE script AS SELECT data FROM pg_logical_slot_get_changes('r', NULL, NULL); TRUNCATE sales");
    let baseline =
        timed(|| db.run("DO $$ DECLARE s text; BEGIN FOR s IN TABLE script LOOP EXECUTE s; COMMIT; END LOOP; END $$"));
    assert_eq!(db.one("SELECT count(*) FROM sales"), count.to_string());
    println!("raw format: {ours:.2} s, a statement a commit {baseline:.2} s, {:.1}x", baseline / ours);
}

/// From an empty database to streaming, indexes included.
pub fn copy() {
    let tables = |count: usize| {
        Step::Sql(each(
            count,
            "EXECUTE format('CREATE TABLE t%s(id int PRIMARY KEY, v text); INSERT INTO t%1$s SELECT generate_series(1, 10)', g)",
        ))
    };
    for (name, step) in [
        ("pgbench scale 50", Step::Pgbench("-i -q -s 50".into())),
        ("500 tables", tables(500)),
        ("2,000 tables", tables(2000)),
    ] {
        let publisher = contender::server(Install::ours(), &[("synchronous_commit", "off")]);
        let source = publisher.db("postgres");
        workloads::run(
            &[step, Step::Sql("CREATE PUBLICATION p FOR ALL TABLES; CHECKPOINT".into())],
            &publisher,
            &source,
        );
        let mut megabytes = 0.0;
        let mut once = |ours: bool, round: usize| {
            let subscriber = contender::server(Install::ours(), &[("shared_preload_libraries", "pg_receiver")]);
            let copy = subscriber.db("postgres");
            let seconds = timed(|| {
                if ours {
                    copy.run(&format!(
                        "CREATE EXTENSION pg_receiver; SELECT receiver.subscribe('s{round}', '{}', '{{p}}')",
                        source.conninfo
                    ));
                    copy.run(&format!("SELECT receiver.wait('s{round}')"));
                    megabytes = rig::private_mb(contender::workers(&copy)[0]).expect("the worker is alive");
                } else {
                    subscriber.run("pg_dump", &["-s", "--no-publications", "-f", "schema.sql", "-d", &source.conninfo]);
                    subscriber.run("psql", &["-Xq", "-f", "schema.sql"]);
                    copy.run(&format!("CREATE SUBSCRIPTION b{round} CONNECTION '{}' PUBLICATION p", source.conninfo));
                    while copy.one("SELECT count(*) FROM pg_subscription_rel WHERE srsubstate NOT IN ('r', 's')") != "0"
                    {
                        std::thread::sleep(Duration::from_millis(50));
                    }
                }
            });
            let last = source.one("SELECT oid::regclass FROM pg_class WHERE relkind = 'r' AND relnamespace = 'public'::regnamespace ORDER BY relpages, oid");
            assert_eq!(
                copy.one(&format!("SELECT count(*) FROM {last}")),
                source.one(&format!("SELECT count(*) FROM {last}"))
            );
            seconds
        };
        let [theirs, ours] =
            [false, true].map(|ours| median((0..setting("ROUNDS", 3)).map(|round| once(ours, round)).collect()));
        println!(
            "first copy of {name}: pg_dump and built_in {theirs:.1} s, pg_receiver {ours:.1} s and {megabytes:.0} MB, {:.1}x",
            theirs / ours
        );
    }
}

pub fn verify() {
    let (publisher, subscriber) = pair();
    let source = publisher.db("postgres");
    let copy = subscriber.db("postgres");
    let rows = 50 * setting("SIZE", 200_000);
    source.run(&format!("CREATE TABLE big AS SELECT g AS id, md5(g::text) AS v FROM generate_series(1, {rows}) g; ALTER TABLE big ADD PRIMARY KEY (id)"));
    source.run("CREATE PUBLICATION p FOR ALL TABLES");
    copy.run(&format!("CREATE EXTENSION pg_receiver; SELECT receiver.subscribe('s', '{}', '{{p}}')", source.conninfo));
    copy.run("SELECT receiver.wait('s')");
    [&source, &copy].iter().for_each(|db| db.run("VACUUM ANALYZE big"));
    let scan = timed(|| {
        copy.run(
            "SET max_parallel_workers_per_gather = 0; SELECT sum(hashtextextended(r::text, 0)) FROM big r; RESET ALL",
        )
    });
    let verify = timed(|| assert_eq!(copy.one("SELECT * FROM receiver.verify('s')"), "public.big|0|0|0"));
    let megabytes =
        rig::private_mb(copy.one("SELECT pg_backend_pid()").parse().expect("a pid")).expect("the session is alive");
    println!(
        "verify of {rows} rows: {verify:.1} s and {megabytes:.0} MB, one hashing scan {scan:.1} s, {:.1}x its time",
        verify / scan
    );
}
