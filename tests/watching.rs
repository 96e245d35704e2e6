//! What an operator sees.
use crate::*;
use serde_json::{Value, json};
use std::process::Command;

#[test]
fn metrics_and_alert_rules_pass_promtool() {
    let t = streaming("");
    t.publisher.reload(&[("max_slot_wal_keep_size", "1GB")]);
    t.copy.run(&format!(
        "SELECT receiver.subscribe(E'a\"b\\\\c\\n', '{}', '{{p}}', slot_name => 'odd', start => false)",
        t.source.conninfo
    ));
    t.backlog(&["INSERT INTO x VALUES (1)"]);
    t.call("verify", "");
    let metrics = t.copy.one("SELECT receiver.metrics()");
    assert!(
        metrics.contains("pg_receiver_changes_total{subscription=\"s\",operation=\"insert\"} 1\n")
            && metrics.contains(r#"{subscription="a\"b\\c\n",state="stopped"} 1"#)
    );
    std::fs::write(t.subscriber.path("metrics"), &metrics).unwrap();
    assert!(
        Command::new("promtool")
            .args(["check", "metrics"])
            .stdin(std::fs::File::open(t.subscriber.path("metrics")).unwrap())
            .status()
            .unwrap()
            .success()
    );
    assert!(Command::new("promtool").args(["check", "rules", "../docs/alerts.yml"]).output().unwrap().status.success());
    let rules =
        include_str!("../docs/alerts.yml").split(|character: char| !character.is_alphanumeric() && character != '_');
    rules
        .filter(|word| word.starts_with("pg_receiver_"))
        .for_each(|name| assert!(metrics.contains(&format!("# TYPE {name} ")), "{name}"));
}

#[test]
fn everything_has_a_comment_and_the_worker_says_what_it_does() {
    let t = streaming("");
    let bare = "SELECT proname FROM pg_proc WHERE pronamespace = 'receiver'::regnamespace AND obj_description(oid, 'pg_proc') IS NULL
        UNION ALL SELECT attname FROM pg_attribute JOIN pg_class c ON c.oid = attrelid
        WHERE relnamespace = 'receiver'::regnamespace AND relkind = 'v' AND col_description(c.oid, attnum) || obj_description(c.oid, 'pg_class') IS NULL";
    assert_eq!(t.copy.rows(bare), [""; 0]);
    t.copy.awaits("SELECT query FROM pg_stat_activity WHERE backend_type = 'pg_receiver worker'", "streaming");
    assert!(
        std::fs::read_to_string(format!("/proc/{}/cmdline", t.worker()))
            .unwrap()
            .contains("pg_receiver worker s streaming")
    );
    let status = t.subscriber.run("psql", &["-Xx", "-c", "TABLE receiver.status"]);
    assert!(status.lines().all(|line| line.len() <= 80), "{status}");
}

#[test]
fn a_lock_wait_names_its_holder_shows_the_wal_that_it_costs_and_lets_the_publisher_shut_down() {
    let t = link_with(&[("max_slot_wal_keep_size", "1GB"), ("max_prepared_transactions", "1")]);
    t.both(TABLE);
    t.subscribe("");
    let holder = t.copy.another();
    let pid = holder.one("BEGIN; LOCK x; SELECT pg_backend_pid()");
    t.source.run("INSERT INTO x VALUES (1)");
    t.copy.awaits(
        "SELECT blocking_pids, waits_for FROM receiver.status",
        &format!("{{{pid}}}|waiting for a lock held by process {pid}"),
    );
    (0..3).for_each(|_| t.source.run("SELECT pg_logical_emit_message(true, 'a', ''), pg_switch_wal()"));
    let grown = "SELECT least(retained_wal_bytes, lag_bytes) > 32e6, safe_wal_bytes BETWEEN 9e8 AND max_wal_bytes - 16e6, max_wal_bytes FROM receiver.status";
    t.copy.awaits(grown, "t|t|1073741824");
    t.publisher.restart(libc::SIGINT);

    holder.run("PREPARE TRANSACTION 'mine'");
    t.copy.awaits("SELECT waits_for FROM receiver.status", "waiting for a lock held by prepared transaction 'mine'");
    t.copy.run("COMMIT PREPARED 'mine'");
    t.sync();
    t.same(&["x"]);
}

#[test]
fn a_subscription_that_has_failed_shows_its_true_lag_and_one_that_is_stopped_shows_none() {
    let t = streaming("");
    t.copy.run("ALTER TABLE x ADD CHECK (id < 5)");
    let long_ago = "SELECT pg_replication_origin_create('o'), pg_replication_origin_session_setup('o'); BEGIN;
        SELECT pg_replication_origin_xact_setup('0/1', now() - interval '40 days')";
    t.source.another().run(&format!("{long_ago}; INSERT INTO x VALUES (5); COMMIT"));
    t.fails("failed", "check constraint");
    assert_eq!(t.status("lag BETWEEN '40 days' AND '41 days'"), "t");
    t.source.run("SELECT pg_logical_emit_message(true, 'a', repeat('a', 2000000))");
    t.copy.awaits("SELECT least(retained_wal_bytes, lag_bytes) > 2e6, safe_wal_bytes FROM receiver.status", "t|");
    t.call("stop", "");
    assert_eq!(t.status("state, lag, lag_bytes, retained_wal_bytes"), "stopped|||");
    assert!(!t.copy.one("SELECT receiver.metrics()").contains("_bytes{"));
}

#[test]
fn the_dashboard_has_only_queries_that_prometheus_answers() {
    let t = copied("");
    t.publisher.reload(&[("max_slot_wal_keep_size", "1GB")]);
    t.call("verify", "");
    t.copy.awaits("SELECT safe_wal_bytes IS NOT NULL AND eta IS NOT NULL FROM receiver.status", "t");
    let metrics = t.copy.one("SELECT receiver.metrics()");
    let samples = metrics.lines().filter(|line| !line.starts_with('#')).map(|line| line.rsplit_once(' ').unwrap());
    let series: Vec<Value> =
        samples.map(|(series, value)| json!({"series": series, "values": format!("{value}+0x10")})).collect();
    let dashboard: Value = serde_json::from_str(include_str!("../docs/dashboard.json")).unwrap();
    let queries = dashboard["panels"].as_array().unwrap().iter().flat_map(|panel| panel["targets"].as_array().unwrap());
    let check = |query: &Value| {
        let expression =
            query["expr"].as_str().unwrap().replace("$subscription", "s").replace("$__rate_interval", "5m");
        json!({"expr": format!("count({expression}) > bool 0"), "eval_time": "10m", "exp_samples": [{"labels": "{}", "value": 1}]})
    };
    let checks: Vec<Value> = queries.map(check).collect();
    assert!(checks.len() > 10);
    let file = t.subscriber.path("queries.yml");
    std::fs::write(
        &file,
        json!({"tests": [{"interval": "1m", "input_series": series, "promql_expr_test": checks}]}).to_string(),
    )
    .unwrap();
    let output = Command::new("promtool").args(["test", "rules"]).arg(file).output().unwrap();
    assert!(output.status.success(), "{output:?}");
}

#[test]
fn a_backlog_has_a_rate_and_an_end_and_each_table_its_counts() {
    let t = streaming("");
    t.copy.run("ALTER TABLE x ADD CHECK (pg_advisory_xact_lock_shared(id) IS NOT NULL); SELECT pg_advisory_lock(300)");
    t.subscriber.reload(&[("pg_receiver.batch_time", "0")]);
    t.queue(&[&each(400, "INSERT INTO x VALUES (g)"), "UPDATE x SET v = 'a' WHERE id < 3; DELETE FROM x WHERE id = 9"]);
    t.copy.awaits("SELECT changes_per_second > 0 AND eta > '0' FROM receiver.status", "t");
    t.copy.run("SELECT pg_advisory_unlock_all()");
    t.sync();
    assert_eq!(shown(&t, "x", "inserts, updates, deletes, last_change_at <= now()"), "400|2|1|t");
    t.copy.awaits("SELECT eta FROM receiver.status", "00:00:00");
}
