//! Makes copied tables ready for traffic: frozen, visible to index-only scans, and with statistics.
use crate::error::{Kind, Result};
use crate::pg::libpq::Connection;
use crate::pg::{process, report, spi, xact};
use crate::publisher::Publisher;
use crate::row::Row;
use crate::schema::Ddl;

/// A smaller table is read whole anyway, and costs autovacuum nothing.
const LEAST_BYTES: u64 = 64 << 10;

/// An older snapshot keeps every page from counting as visible, and may be gone in a moment.
const TRIES: u32 = 2;

/// VACUUM flushes the log whenever its ring of buffers is full. From version 16 on, that can be an eighth of `shared_buffers`.
const SETTINGS: &str = "SET lock_timeout = '5s'; SET client_connection_check_interval = '1s';
    SELECT set_config(name, '256MB', false) FROM pg_settings WHERE name = 'vacuum_buffer_usage_limit' AND source = 'default'";

const OURS: &str = "FROM pg_class c JOIN receiver.owned_object ON (class, object) = (c.tableoid, c.oid)
    WHERE subscription = $1::integer AND relkind IN ('r', 'm') AND relnatts > 0";

pub fn make_ready(ddl: Ddl<'_>) -> Result {
    process::report_statistics(true);
    if let Err(error) = (0..TRIES).try_for_each(|_| freeze(ddl)) {
        report::warning(&error.during("vacuuming the copied tables, which autovacuum will do instead"));
    }
    analyze(ddl)
}

fn names(ddl: Ddl<'_>, sql: &str) -> Result<Vec<String>> {
    xact::transaction(|| spi::dynamic(sql, &[&ddl.subscription.id])?.iter().map(Row::value).collect())
}

/// VACUUM cannot run within a function of the server's, so it takes connections to this database.
fn freeze(ddl: Ddl<'_>) -> Result {
    let sql = format!(
        "SELECT name FROM (SELECT DISTINCT c.oid::regclass AS name, pg_relation_size(c.oid) AS bytes {OURS}
             AND CASE relallvisible WHEN 0 THEN pg_stat_get_vacuum_count(c.oid) < 2 * {TRIES}
                 -- Autovacuum has been there in the middle of the copy, and the counters are from before that.
                 ELSE pg_stat_get_vacuum_count(c.oid) = 0 AND pg_stat_get_tuples_inserted(c.oid) >= 0.9 * reltuples
                     AND relallvisible < 0.9 * pg_relation_size(c.oid) / current_setting('block_size')::integer END) t WHERE bytes >= {LEAST_BYTES} ORDER BY bytes"
    );
    let mut tables = names(ddl, &sql)?;
    if tables.is_empty() {
        return Ok(());
    }
    process::show_activity("vacuuming the copied tables", true);
    // Pages count as visible to all only once the commits of their rows are on disk.
    xact::transaction(|| spi::query("SELECT pg_current_xact_id()", &[]))?;
    xact::flush();
    let open = |_| {
        let mut here = xact::transaction(Publisher::loopback)?.sql_that_waits()?;
        here.query(SETTINGS, &[]).map(|_| here)
    };
    let mut idle: Vec<Connection> =
        (0..ddl.subscription.copy_workers.min(tables.len())).map(open).collect::<Result<_>>()?;
    let mut busy = Vec::<Connection>::new();
    while !(tables.is_empty() && busy.is_empty()) {
        while let Some(mut connection) = idle.pop_if(|_| !tables.is_empty()) {
            connection
                .send(&format!("VACUUM (FREEZE, ANALYZE, TRUNCATE off) {}", tables.pop().unwrap_or_default()), &[])?;
            busy.push(connection);
        }
        let answered = || {
            busy.iter_mut()
                .enumerate()
                .find_map(|(at, one)| one.has_answer().map(|has| has.then_some(at)).transpose())
                .transpose()
        };
        let Some(at) = process::poll(None, answered)? else { break };
        let mut connection = busy.swap_remove(at);
        // A table that is locked, or has gone, is left to autovacuum.
        connection.rows().map(drop).or_else(|error| if error.kind == Kind::Publisher { Ok(()) } else { Err(error) })?;
        idle.push(connection);
    }
    Ok(())
}

/// Gives the planner statistics where it has none.
fn analyze(ddl: Ddl<'_>) -> Result {
    let sql = format!(
        "SELECT DISTINCT coalesce(pg_partition_root(c.oid), c.oid)::regclass {OURS} AND pg_relation_size(c.oid) > 0
          AND (NOT EXISTS (SELECT FROM pg_statistic WHERE starelid = c.oid)
               OR relispartition AND NOT EXISTS (SELECT FROM pg_statistic WHERE starelid = pg_partition_root(c.oid))
               OR EXISTS (SELECT FROM pg_index WHERE indrelid = c.oid AND indexprs IS NOT NULL AND NOT EXISTS (SELECT FROM pg_statistic WHERE starelid = indexrelid))
               OR EXISTS (SELECT FROM pg_statistic_ext s WHERE stxrelid = c.oid AND NOT EXISTS (
                   SELECT FROM pg_statistic_ext_data WHERE stxoid = s.oid AND num_nonnulls(stxdndistinct, stxddependencies, stxdmcv, stxdexpr) > 0)))"
    );
    for table in names(ddl, &sql)? {
        process::show_activity(&format!("analyzing table {table}"), true);
        // The server runs a table's expressions as its owner.
        xact::transaction(|| ddl.attempt(|| spi::dynamic(&format!("ANALYZE (SKIP_LOCKED) {table}"), &[]).map(drop)))?;
    }
    process::report_statistics(true);
    Ok(())
}
