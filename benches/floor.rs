//! The least that a subscriber could do: the backlog's net change, made by one statement of each kind for each table.
use crate::contender;
use crate::others::timed;
use crate::workloads::{self, Limit, Workload};
use rig::{Cluster, Install};

/// A table's first column tells its rows apart.
const TABLES: &str = "SELECT relname, min(attname::text) FILTER (WHERE attnum = 1), string_agg(attname, ', ') FILTER (WHERE attnum > 1)
    FROM pg_class c JOIN pg_attribute ON attrelid = c.oid AND attnum > 0
    WHERE relnamespace = 'public'::regnamespace AND relkind IN ('r', 'p') AND NOT relispartition AND relname <> 'marker' GROUP BY relname";

/// The change is worked out beforehand, from the publisher's tables as they have become.
pub fn seconds(workload: &Workload, publisher: &Cluster) -> f64 {
    let server = contender::server(Install::ours(), &[]);
    let db = server.db("postgres");
    workloads::run(&workload.setup, &server, &db);
    db.run(&format!(
        "CREATE SCHEMA there; CREATE SCHEMA net; CREATE EXTENSION postgres_fdw;
         CREATE SERVER s FOREIGN DATA WRAPPER postgres_fdw OPTIONS (host '{}', port '{}', fetch_size '10000');
         CREATE USER MAPPING FOR postgres SERVER s; IMPORT FOREIGN SCHEMA public FROM SERVER s INTO there",
        publisher.host, publisher.port
    ));
    let mut statements = "SET session_replication_role = replica; SET synchronous_commit = off;".to_owned();
    for row in db.rows(TABLES) {
        let [table, key, others] = row.split('|').collect::<Vec<_>>()[..] else { continue };
        db.run(&format!(
            "CREATE TEMP TABLE latest ON COMMIT DROP AS TABLE there.{table};
             CREATE UNLOGGED TABLE net.{table}_gone AS SELECT {key} FROM {table} EXCEPT SELECT {key} FROM latest;
             CREATE UNLOGGED TABLE net.{table}_changed AS SELECT l.* FROM latest l JOIN {table} t USING ({key}) WHERE l::text <> t::text;
             CREATE UNLOGGED TABLE net.{table}_new AS SELECT * FROM latest l WHERE NOT EXISTS (SELECT FROM {table} WHERE {key} = l.{key})"
        ));
        let changed: Vec<String> = others.split(", ").map(|column| format!("n.{column}")).collect();
        let each = [
            ("gone", format!("DELETE FROM {table} t USING net.{table}_gone n WHERE t.{key} = n.{key};")),
            (
                "changed",
                format!(
                    "UPDATE {table} t SET ({others}) = ROW({}) FROM net.{table}_changed n WHERE t.{key} = n.{key};",
                    changed.join(", ")
                ),
            ),
            ("new", format!("INSERT INTO {table} TABLE net.{table}_new;")),
        ];
        let has_rows = |(kind, _): &(&str, String)| {
            db.one(&format!("ANALYZE net.{table}_{kind}; SELECT EXISTS (TABLE net.{table}_{kind})")) == "t"
        };
        statements.extend(each.into_iter().filter(has_rows).map(|(_, statement)| statement));
    }
    db.run("CHECKPOINT");
    if workload.limit == Limit::Disk {
        server.evict();
    }
    db.run("SELECT");
    timed(|| db.run(&statements))
}
