//! What an operator sees.
use crate::*;
use std::process::Command;

#[test]
fn metrics_and_alert_rules_pass_promtool() {
    let t = streaming("");
    t.copy.run(&format!(
        "SELECT receiver.subscribe(E'a\"b\\\\c\\n', '{}', '{{p}}', slot_name => 'odd', start => false)",
        t.source.conninfo
    ));
    t.backlog(&["INSERT INTO x VALUES (1)"]);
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
        .for_each(|name| assert!(metrics.contains(&format!("{name}{{")), "{name}"));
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
