//! Whatever may have parted a table from its source puts it in doubt, and a comparison settles that.
use crate::*;

const SALES: &str = "CREATE TABLE sale(id int PRIMARY KEY, v text) PARTITION BY RANGE (id);
    CREATE TABLE sale_1 PARTITION OF sale FOR VALUES FROM (0) TO (10); CREATE TABLE sale_2 PARTITION OF sale FOR VALUES FROM (10) TO (20);
    INSERT INTO sale SELECT g, g FROM generate_series(1, 19) g; CREATE PUBLICATION p FOR TABLE sale WITH (publish_via_partition_root)";
const UNLOGGED_SPELL: [&str; 3] = [
    "ALTER TABLE x SET UNLOGGED",
    "INSERT INTO x VALUES (6, 'loaded'); DELETE FROM x WHERE id = 1",
    "ALTER TABLE x SET LOGGED",
];

#[test]
fn a_spell_of_being_unlogged_rewrites_only_the_rows_that_differ() {
    let t = copied("audit => '0'");
    assert_eq!(shown(&t, "x", "proof, verified_at, doubt"), "copied||");
    let stamps = || t.copy.rows("SELECT xmin FROM x WHERE id BETWEEN 2 AND 5 ORDER BY id");
    let before = stamps();
    t.source.run("VACUUM FULL x");
    t.sync();
    assert_eq!(shown(&t, "x", "proof, verified_at IS NOT NULL"), "verified|t");
    assert_eq!(t.copy.rows("TABLE receiver.conflicts"), [""; 0]);

    t.backlog(&UNLOGGED_SPELL);
    t.same(&["x"]);
    assert_eq!(stamps(), before);
    assert_eq!(
        t.copy.rows("SELECT kind, resolution, local_row->>'id', remote_row->>'v' FROM receiver.conflicts ORDER BY 3"),
        ["audit_mismatch|remote_wins|1|", "audit_mismatch|remote_wins||loaded"]
    );
    t.backlog(&["TRUNCATE x; ALTER TABLE x SET UNLOGGED; INSERT INTO x VALUES (7); ALTER TABLE x SET LOGGED"]);
    t.same(&["x"]);
}

#[test]
fn a_doubt_outlasts_a_crash_and_is_settled_with_nobody_waiting() {
    let t = copied("");
    t.stop();
    UNLOGGED_SPELL.iter().for_each(|sql| t.source.run(sql));
    t.source.run("BEGIN; INSERT INTO x VALUES (50)");
    t.call("start", "");
    // The open transaction keeps a snapshot from being taken.
    t.copy.awaits(
        "SELECT proof, doubt ~ 'rewritten', tables_in_doubt FROM receiver.tables, receiver.status",
        "doubted|t|1",
    );
    t.copy.run("CHECKPOINT");
    t.subscriber.restart(libc::SIGQUIT);
    assert_eq!(shown(&t, "x", "proof"), "doubted");
    t.source.run("COMMIT");
    t.copy.awaits("SELECT proof FROM receiver.tables", "verified");
    t.same(&["x"]);
}

#[test]
fn partitions_that_change_under_a_published_root_are_noticed() {
    let t = link();
    t.source.run(SALES);
    t.subscribe("");
    t.source.run("TRUNCATE sale_1");
    t.sync();
    t.same(&["sale"]);
    t.queue(&["TRUNCATE sale_2", "INSERT INTO sale VALUES (11, 'again')"]);
    t.copy.awaits("SELECT string_agg(v, ',') FROM sale", "again");
    t.backlog(&[
        "CREATE TABLE sale_3 PARTITION OF sale FOR VALUES FROM (20) TO (30); INSERT INTO sale VALUES (21)",
        "TRUNCATE sale_3",
    ]);
    t.same(&["sale"]);

    t.copy.run("DROP TABLE sale_2");
    t.sync();
    assert_eq!(shown(&t, "sale", "proof"), "differs");
    t.copy.run("CREATE TABLE sale_2 PARTITION OF sale FOR VALUES FROM (10) TO (20)");
    t.sync();
    t.same(&["sale"]);

    // The subscriber may be an archive.
    t.source.run("INSERT INTO sale VALUES (1); DROP TABLE sale_1");
    t.sync();
    assert_eq!(t.copy.one("SELECT count(*) FROM sale WHERE id = 1"), "1");
    assert_eq!(shown(&t, "sale", "proof"), "differs");
}

#[test]
fn rows_that_were_written_here_are_never_given_up_unasked() {
    let t = copied("audit => '1 s'");
    t.copy.run("ALTER TABLE x ADD note text; UPDATE x SET note = 'mine'; BEGIN; DELETE FROM x; ROLLBACK");
    assert_eq!(shown(&t, "x", "written_here_at"), "");
    t.copy.run("INSERT INTO x VALUES (100, 'only here')");
    t.backlog(&UNLOGGED_SPELL);
    assert_eq!(
        shown(&t, "x", "proof, written_here_at IS NOT NULL, doubt ~ '1 rows missing, 2 extra.*written here'"),
        "differs|t|t"
    );
    t.copy.awaits("SELECT DISTINCT kind, resolution FROM receiver.conflicts", "audit_mismatch|skip");
    t.copy.refuses("SELECT receiver.cutover('s')", "table public.x: differs");

    t.source.run("ALTER TABLE x ADD token uuid DEFAULT gen_random_uuid()");
    t.copy.refuses("SELECT receiver.wait('s')", "has been written here");
    assert_eq!(t.copy.one("SELECT v FROM x WHERE id = 100"), "only here");
    t.call("resync", "'x'");
    t.sync();
    t.same(&["(SELECT id, v, token FROM x)"]);
    assert_eq!(shown(&t, "x", "proof, written_here_at"), "verified|");
}

#[test]
fn rows_that_are_kept_outlast_a_need_for_a_new_copy() {
    let t = link();
    t.source.run(SALES);
    t.subscribe("");
    t.source.run("DROP TABLE sale_1");
    t.sync();
    t.source.run("ALTER TABLE sale ADD token uuid DEFAULT gen_random_uuid()");
    t.copy.refuses("SELECT receiver.wait('s')", "a partition has left it");
    assert_eq!(t.copy.one("SELECT count(*) FROM sale"), "19");
}

#[test]
fn rows_stay_when_the_reason_for_them_has_gone() {
    let t = link();
    t.both(&format!("{TABLE}; CREATE TABLE masked(LIKE x INCLUDING ALL); CREATE TABLE away(LIKE x INCLUDING ALL)"));
    t.source.run(
        "CREATE PUBLICATION p FOR TABLE masked, away; CREATE PUBLICATION q FOR TABLE x WITH (publish = insert);
         INSERT INTO x VALUES (1, 'archived'); INSERT INTO masked VALUES (1, 'secret')",
    );
    t.copy.run(
        "CREATE FUNCTION hide() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN new.v := NULL; RETURN new; END';
         CREATE TRIGGER hide BEFORE INSERT ON masked FOR EACH ROW EXECUTE FUNCTION hide(); ALTER TABLE masked ENABLE ALWAYS TRIGGER hide",
    );
    t.call("subscribe", &format!("'{}', '{{p,q}}', audit => '1 s'", t.source.conninfo));
    t.sync();
    t.source.run("DELETE FROM x; ALTER PUBLICATION p DROP TABLE away");
    t.sync();
    t.copy.run("DROP TRIGGER hide ON masked; INSERT INTO away VALUES (1, 'only here')");
    t.source.run("ALTER PUBLICATION q SET (publish = 'insert, update, delete, truncate')");
    t.sync();
    t.copy.awaits("SELECT count(*) FROM receiver.tables WHERE proof = 'differs'", "2");
    t.source.run("ALTER PUBLICATION p ADD TABLE away");
    t.copy.refuses("SELECT receiver.wait('s')", "has been written here");
    assert_eq!(t.copy.rows("TABLE x UNION ALL TABLE masked UNION ALL TABLE away"), ["1|archived", "1|", "1|only here"]);
}

#[test]
fn an_unlogged_partition_under_a_published_root_is_compared_at_each_wait() {
    let t = link();
    t.source.run(SALES);
    t.source.run("CREATE UNLOGGED TABLE sale_3 PARTITION OF sale FOR VALUES FROM (20) TO (30)");
    t.subscribe("");
    for id in [21, 22] {
        t.source.run(&format!("INSERT INTO sale VALUES ({id})"));
        t.sync();
        t.same(&["sale"]);
    }
}

#[test]
fn a_write_under_another_name_or_in_a_prepared_transaction_is_noted() {
    let t = link_with(&[("max_prepared_transactions", "2")]);
    t.source.run(FIVE_ROWS);
    t.subscribe("audit => '1 s'");
    t.copy.run("BEGIN; ALTER TABLE x RENAME TO y; UPDATE y SET v = v; ALTER TABLE y RENAME TO x; COMMIT");
    t.copy.run("BEGIN; INSERT INTO x VALUES (9, 'only here'); PREPARE TRANSACTION 'mine'");
    t.copy.awaits("SELECT doubt ~ 'still writing' OR written_here_at IS NULL FROM receiver.tables", "t");
    t.copy.run("COMMIT PREPARED 'mine'");
    t.copy.awaits("SELECT proof FROM receiver.tables", "differs");
    assert_eq!(t.copy.one("SELECT v FROM x WHERE id = 9"), "only here");
}

#[test]
fn a_writer_that_relies_on_an_earlier_note_is_waited_for() {
    let t = copied("");
    t.stop();
    let writer = t.copy.another();
    writer.run("UPDATE x SET v = v");
    writer.run("BEGIN; INSERT INTO x VALUES (100)");
    t.call("start", "");
    t.sync();
    assert_eq!(shown(&t, "x", "proof, doubt ~ 'still writing'"), "doubted|t");
    writer.run("COMMIT");
    t.sync();
    assert_eq!(shown(&t, "x", "proof"), "differs");

    assert_eq!(t.call("repair", ""), ["1"]);
    assert_eq!(shown(&t, "x", "proof, written_here_at"), "verified|");
    writer.run("INSERT INTO x VALUES (100)");
    assert_eq!(shown(&t, "x", "written_here_at IS NOT NULL"), "t");
    t.sync();
    writer.run("DELETE FROM x WHERE id = 100");
    t.call("cutover", "");
}

#[test]
fn what_a_person_has_chosen_to_lose_is_not_brought_back() {
    let t = link();
    t.both(TABLE);
    t.source.run("CREATE TABLE y(id int PRIMARY KEY); INSERT INTO x VALUES (1, 'old')");
    t.subscribe("copy_data => false, on_error => 'park'");
    t.source.run("UPDATE x SET v = 'new'");
    t.sync();
    assert_eq!(shown(&t, "x", "proof, (SELECT count(*) FROM x)"), "differs|0");

    t.call("repair", "");
    t.copy.run("ALTER TABLE x ADD CONSTRAINT small CHECK (id < 5)");
    t.source.run("INSERT INTO x VALUES (5)");
    t.sync();
    t.call("discard_parked", "");
    t.copy.run("ALTER TABLE x DROP CONSTRAINT small");
    t.sync();
    assert_eq!(shown(&t, "x", "proof, doubt ~ 'discarded'"), "differs|t");
    t.copy.refuses("SELECT receiver.cutover('s', accept => '{y}')", "accept => '{\"public.x\"}'");
    t.call("cutover", "accept => '{X}'");
}

#[test]
fn a_table_that_has_left_its_publication_stays_listed_until_it_is_dropped_here() {
    let t = link();
    t.source.run(&format!("{FIVE_ROWS}; CREATE TABLE y(id int PRIMARY KEY); CREATE PUBLICATION p FOR TABLE x, y"));
    t.subscribe("");
    t.source.run("ALTER PUBLICATION p DROP TABLE x");
    t.sync();
    assert_eq!(shown(&t, "x", "state, proof"), "unpublished|");
    assert!(t.copy.one("SELECT receiver.metrics()").contains("pg_receiver_tables_unpublished{subscription=\"s\"} 1\n"));
    t.copy.run("DROP TABLE x");
    assert_eq!(t.copy.rows("SELECT remote_table FROM receiver.tables"), ["public.y"]);
}

#[test]
fn a_table_that_is_unlogged_here_gets_its_rows_back_after_a_crash() {
    let t = copied("");
    t.copy.run("ALTER TABLE x SET UNLOGGED");
    t.sync();
    t.subscriber.restart(libc::SIGQUIT);
    t.sync();
    t.same(&["x"]);
}
