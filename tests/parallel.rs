//! `apply_workers` above 1.
use crate::*;

fn with_trigger(body: &str) -> Link {
    let t = streaming("apply_workers => 4");
    t.copy.run(&format!(
        "CREATE TABLE total AS SELECT 0 AS n; CREATE FUNCTION slow() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN {body}; RETURN NEW; END $$;
        CREATE TRIGGER a BEFORE INSERT ON x FOR EACH ROW EXECUTE FUNCTION slow(); ALTER TABLE x ENABLE REPLICA TRIGGER a"
    ));
    t
}

#[test]
fn several_helpers_share_the_work_and_commit_in_source_order() {
    let t = with_trigger("PERFORM pg_sleep(random() / 500); NEW.v = pg_backend_pid()");
    t.queue(&[&each(2000, "INSERT INTO x VALUES (g)")]);
    rig::until("all has arrived", || {
        let seen = t.copy.one("SELECT count(*) = coalesce(max(id), 0), count(*) FROM x");
        assert!(seen.starts_with('t'), "a later transaction is visible before an earlier one");
        seen == "t|2000"
    });
    assert_eq!(t.copy.one("SELECT count(DISTINCT v) >= 4 FROM x"), "t");
}

#[test]
fn a_row_that_all_triggers_write_causes_no_deadlock_and_a_bad_row_is_still_found() {
    let t = with_trigger("UPDATE public.total SET n = n + 1");
    t.copy.run("ALTER TABLE x ADD CHECK (id <> 700)");
    t.queue(&[&each(1000, "INSERT INTO x VALUES (g)")]);
    t.fails("failed", "(id)=(700)");
    assert_eq!(
        t.copy.one("SELECT max(id), (TABLE total), (SELECT sum(deadlocks) FROM pg_stat_database) FROM x"),
        "699|699|0"
    );
}
