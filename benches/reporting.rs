//! Copies that are not mirrors.
use crate::contender::{self, Contender, STOCK};
use crate::others::timed;
use crate::workloads::{SALE, SALES, each};
use crate::{median, setting};
use rig::{Cluster, Db, Install};
use std::time::Duration;

const MARKER: &str = "CREATE TABLE marker(id int PRIMARY KEY)";

/// What a user of the built-in worker would write.
const HISTORY_BY_TRIGGER: &str = "CREATE TABLE history(LIKE sales, valid_from timestamptz, valid_to timestamptz); CREATE INDEX ON history (id, valid_to);
    CREATE FUNCTION keep() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN
        IF TG_OP <> ''INSERT'' THEN UPDATE public.history SET valid_to = now() WHERE id = OLD.id AND valid_to IS NULL; END IF;
        IF TG_OP <> ''DELETE'' THEN INSERT INTO public.history SELECT NEW.*, now(); END IF;
        RETURN NULL; END';
    CREATE TRIGGER keep AFTER INSERT OR UPDATE OR DELETE ON sales FOR EACH ROW EXECUTE FUNCTION keep(); ALTER TABLE sales ENABLE REPLICA TRIGGER keep";

fn subscriber() -> Cluster {
    contender::server(Install::ours(), &[("shared_preload_libraries", "pg_receiver")])
}

fn publisher() -> Cluster {
    let publisher = contender::server(Install::ours(), &[("synchronous_commit", "off")]);
    publisher.db("postgres").run(&format!("{SALES}; {MARKER}; CREATE PUBLICATION p FOR ALL TABLES"));
    publisher
}

/// Leaves the subscription stopped. `mapping` follows the names in `map_table`.
fn prepare(source: &Db, copy: &Db, name: &str, mapping: &str) {
    copy.run(&format!(
        "CREATE EXTENSION pg_receiver; SELECT receiver.subscribe('{name}', '{}', '{{p}}', start => false)",
        source.conninfo
    ));
    copy.run(&format!("SELECT receiver.map_table('{name}', 'sales', 'sales'{mapping}); SELECT receiver.start()"));
    copy.run(&format!("SELECT receiver.wait('{name}')"));
    STOCK.switch(copy, false);
    source.awaits("SELECT count(*) FROM pg_replication_slots WHERE active", "0");
}

fn statements() -> [String; 2] {
    [format!("INSERT INTO sales VALUES ({SALE})"), "UPDATE sales SET state = 'paid' WHERE id = g".into()]
}

/// Each row is inserted, and later updated, in a transaction of its own.
fn load(source: &Db, count: usize) {
    statements().iter().for_each(|statement| source.run(&each(count, statement)));
    source.run("INSERT INTO marker VALUES (1)");
    source.run("CHECKPOINT");
}

fn drain(contender: Contender, copy: &Db, table: &str, rows: usize) -> f64 {
    contender.switch(copy, true);
    rig::until("there is a worker", || !contender::workers(copy).is_empty());
    let seconds = timed(|| {
        while copy.one("TABLE marker").is_empty() {
            std::thread::sleep(Duration::from_millis(10));
        }
    });
    assert_eq!(copy.one(&format!("SELECT count(*) FROM {table}")), rows.to_string());
    seconds
}

fn medians<const N: usize>(round: impl Fn() -> [f64; N]) -> [f64; N] {
    let rounds: Vec<[f64; N]> = (0..setting("ROUNDS", 3)).map(|_| round()).collect();
    std::array::from_fn(|at| median(rounds.iter().map(|round| round[at]).collect()))
}

pub fn mappings() {
    let count = setting("SIZE", 200_000) / 2;
    let [mirror, shaped, history, by_trigger] = medians(|| {
        let publisher = publisher();
        let subscribers = [(); 4].map(|()| subscriber());
        let source = publisher.db("postgres");
        let [mirror, shaped, history, built_in] = subscribers.each_ref().map(|server| server.db("postgres"));
        prepare(&source, &mirror, "mirror", "");
        prepare(&source, &shaped, "shaped", r#", '{"tenant": "7", "code": "md5(code)"}'"#);
        prepare(&source, &history, "history", ", mode => 'history'");
        built_in.run(&format!("{SALES}; {MARKER}; {HISTORY_BY_TRIGGER}"));
        Contender::BuiltIn.prepare(&source, &built_in);
        load(&source, count);
        [
            drain(STOCK, &mirror, "sales WHERE state = 'paid'", count),
            drain(STOCK, &shaped, "sales WHERE state = 'paid'", count),
            drain(STOCK, &history, "sales", 2 * count),
            drain(Contender::BuiltIn, &built_in, "history", 2 * count),
        ]
    });
    println!(
        "a tenant column and a masked one: {shaped:.2} s, a mirror {mirror:.2} s, {:.0}% of its speed",
        100.0 * mirror / shaped
    );
    println!("history: {history:.2} s, built-in with a trigger {by_trigger:.2} s, {:.1}x", by_trigger / history);
}

/// The baseline runs in the subscriber, in one transaction, with no stream to read.
pub fn shards() {
    let count = setting("SIZE", 200_000) / 10;
    let [ours, baseline] = medians(|| {
        let publisher = publisher();
        let subscriber = subscriber();
        let shards = [(); 2].map(|()| contender::server(Install::ours(), &[]));
        let source = publisher.db("postgres");
        let copy = subscriber.db("postgres");
        copy.run(&format!(
            "CREATE EXTENSION postgres_fdw; {} PARTITION BY HASH (id)",
            SALES.replace(" PRIMARY KEY", "")
        ));
        for (at, shard) in shards.iter().map(|shard| shard.db("postgres")).enumerate() {
            shard.run(SALES);
            copy.run(&format!(
                "CREATE SERVER s{at} FOREIGN DATA WRAPPER postgres_fdw OPTIONS (host '127.0.0.1', port '{}', batch_size '1000'); CREATE USER MAPPING FOR postgres SERVER s{at};
                 CREATE FOREIGN TABLE sales{at} PARTITION OF sales FOR VALUES WITH (modulus 2, remainder {at}) SERVER s{at} OPTIONS (table_name 'sales')",
                shard.one("SHOW port")
            ));
        }
        prepare(&source, &copy, "sharded", "");
        load(&source, count);
        let ours = drain(STOCK, &copy, "sales WHERE state = 'paid'", count);
        copy.run("TRUNCATE sales");
        let one_by_one = |statement: &String| copy.run(&each(count, statement).replace(" COMMIT;", ""));
        [ours, timed(|| statements().iter().for_each(one_by_one))]
    });
    println!("two shards: {ours:.2} s, a statement a row {baseline:.2} s, {:.1}x", baseline / ours);
}

pub fn idle() {
    const SUBSCRIPTIONS: usize = 50;
    const WATCHED: Duration = Duration::from_secs(30);
    let room = ["max_worker_processes", "max_replication_slots", "max_wal_senders", "max_connections"]
        .map(|name| (name, "200"));
    let publisher = contender::server(Install::ours(), &room);
    let subscriber =
        contender::server(Install::ours(), &[&room[..], &[("shared_preload_libraries", "pg_receiver")]].concat());
    let source = publisher.db("postgres");
    let copy = subscriber.db("postgres");
    source.run(&format!("{SALES}; CREATE PUBLICATION p FOR ALL TABLES"));
    copy.run("CREATE EXTENSION pg_receiver");
    for at in 0..SUBSCRIPTIONS {
        copy.run(&format!("SELECT receiver.subscribe('s{at}', '{}', '{{p}}', start => false)", source.conninfo));
        copy.run(&format!("SELECT receiver.map_schema('s{at}', 'public', 'public', '{{\"tenant\": {at}}}'); SELECT receiver.start('s{at}')"));
        copy.run(&format!("SELECT receiver.wait('s{at}')"));
    }
    let workers = contender::workers(&copy);
    assert_eq!(workers.len(), SUBSCRIPTIONS);
    let threads = |pid: &i32| std::fs::read_dir(format!("/proc/{pid}/task")).expect("the worker is alive").flatten();
    let cpu = || {
        workers
            .iter()
            .flat_map(threads)
            .filter_map(|thread| rig::cpu_seconds(thread.file_name().to_str()?.parse().ok()?))
            .sum::<f64>()
    };
    std::thread::sleep(WATCHED / 2);
    let before = cpu();
    std::thread::sleep(WATCHED);
    println!("{SUBSCRIPTIONS} idle subscriptions: {:.1}% of a core", (cpu() - before) * 100.0 / WATCHED.as_secs_f64());
}
