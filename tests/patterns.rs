//! Everyday migrations arrive with no hand on the subscriber: live and from a backlog, with and without capture.
use crate::*;

const START: &str = "CREATE TABLE account (id serial PRIMARY KEY, email varchar(40) NOT NULL UNIQUE, name text, age int CHECK (age < 100));
    CREATE TABLE post (id int PRIMARY KEY, account_id int REFERENCES account, body text);
    INSERT INTO account (email, name, age) VALUES ('a', 'A', 1), ('b', 'B', 2); INSERT INTO post VALUES (1, 1, 'a'), (2, 2, 'b')";

/// Each table with the columns that the publisher has.
const TABLES: &str =
    "SELECT format('(SELECT %s FROM %s)', string_agg(quote_ident(attname), ', ' ORDER BY attnum), c.oid::regclass)
    FROM pg_class c JOIN pg_attribute ON attrelid = c.oid AND attnum > 0 AND NOT attisdropped
    WHERE relkind IN ('r', 'p') AND relnamespace = current_schema::regnamespace GROUP BY c.oid";

/// What the application will need after a cutover.
const NEEDS: &str = "SELECT concat_ws(' ', c.oid::regclass, attname, format_type(atttypid, atttypmod), attcollation::regcollation, attnotnull, attidentity, pg_get_expr(adbin, adrelid))
    FROM pg_class c JOIN pg_attribute ON attrelid = c.oid AND attnum > 0 AND NOT attisdropped LEFT JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum)
    WHERE relkind IN ('r', 'p') AND relnamespace = current_schema::regnamespace
    UNION ALL SELECT concat_ws(' ', conrelid::regclass, pg_get_constraintdef(oid)) FROM pg_constraint
    WHERE connamespace = current_schema::regnamespace AND (contype = 'p' OR conname IN ('post_account_id_fkey', 'account_email_key', 'account_age_check', 'medium'))
    UNION ALL SELECT concat_ws(' ', oid::regclass, pg_get_expr(relpartbound, oid)) FROM pg_class WHERE relnamespace = current_schema::regnamespace AND relkind = 'r'";

struct Pattern {
    name: &'static str,
    before: &'static str,
    steps: Vec<&'static str>,
}

fn patterns() -> Vec<Pattern> {
    let read = |text: &'static str| {
        let (name, rest) = text.split_once('\n').unwrap();
        let (before, steps) = rest.split_once("-- migrate\n").unwrap();
        Pattern { name, before, steps: steps.lines().filter(|line| !line.is_empty()).collect() }
    };
    let only = std::env::var("PATTERN").unwrap_or_default();
    let all: Vec<Pattern> = include_str!("fixtures/migrations.sql").split("\n== ").skip(1).map(read).collect();
    assert!(all.len() >= 60);
    all.into_iter().filter(|pattern| pattern.name.contains(&only)).collect()
}

#[derive(Clone, Copy, PartialEq)]
enum Pace {
    /// The stream and a check get past each transaction before the next.
    Live,
    Backlog,
}

/// The patterns run side by side, as an ordinary role, each in its own schema.
fn run(t: Link, pace: Pace, is_captured: bool, publication: &str, options: &str) {
    let patterns = patterns();
    t.source.run("CREATE EXTENSION citext; CREATE ROLE app");
    let app = t.source.another();
    let within = |pattern: &Pattern, sql: &str| {
        app.run(&format!("SET ROLE app; SET search_path = {}", pattern.name));
        app.run(sql);
    };
    for pattern in &patterns {
        t.source.run(&format!("CREATE SCHEMA {0}; GRANT ALL ON SCHEMA {0} TO app", pattern.name));
        within(pattern, &format!("{START}; {}", pattern.before));
    }
    t.source.run(&format!("CREATE PUBLICATION p FOR ALL TABLES {publication}"));
    t.subscribe(options);
    if is_captured {
        t.call("capture_ddl", "");
    }
    if pace == Pace::Backlog {
        t.stop();
    }
    for step in 0..patterns.iter().map(|pattern| pattern.steps.len()).max().unwrap() {
        for pattern in &patterns {
            pattern.steps.get(step).inspect(|sql| within(pattern, sql));
        }
        if pace == Pace::Live {
            t.sync();
        }
    }
    t.call("start", "");
    t.sync();
    let mut faults = Vec::new();
    for pattern in &patterns {
        t.both(&format!("SET search_path = {}", pattern.name));
        let sample = |db: &rig::Db, rows: &str| db.try_rows(&format!("SELECT r::text FROM {rows} r ORDER BY 1"));
        for rows in t.source.rows(TABLES).iter().filter(|rows| sample(&t.source, rows) != sample(&t.copy, rows)) {
            faults.push(format!(
                "{}: {rows} has {:?}, not {:?}",
                pattern.name,
                sample(&t.copy, rows),
                sample(&t.source, rows)
            ));
        }
        let here = t.copy.rows(NEEDS);
        let lacking = t.source.rows(NEEDS).into_iter().filter(|need| !here.contains(need));
        faults.extend(lacking.map(|need| format!("{}: lacks {need}", pattern.name)));
    }
    let left = t
        .copy
        .rows("SELECT statement, outcome FROM receiver.ddl_log WHERE outcome ~ '^not (?!dropped: the publisher|done)'");
    assert!(faults.is_empty(), "{faults:#?}\n{left:#?}");
    assert_eq!(t.copy.rows("SELECT table_name, kind FROM receiver.conflicts"), [""; 0]);
    assert_eq!(t.copy.rows("SELECT error FROM receiver.parked"), [""; 0]);
}

const ROOT: &str = "WITH (publish_via_partition_root)";

#[test]
#[ignore = "make matrix runs it"]
fn live() {
    run(link(), Pace::Live, false, "", "");
}

#[test]
fn from_a_backlog() {
    run(link(), Pace::Backlog, false, "", "");
}

#[test]
fn live_with_capture() {
    run(link(), Pace::Live, true, "", "");
}

#[test]
#[ignore = "make matrix runs it"]
fn from_a_backlog_with_capture() {
    run(link(), Pace::Backlog, true, "", "");
}

#[test]
fn live_through_the_root_with_parking_and_helpers() {
    run(link(), Pace::Live, false, ROOT, "on_error => 'park', apply_workers => 2");
}

#[test]
fn from_a_backlog_of_the_newest_version_through_the_root_where_the_remote_wins() {
    run(Link::new(Install::named("NEWEST_PG_BIN"), &[]), Pace::Backlog, false, ROOT, "on_conflict => 'remote_wins'");
}
