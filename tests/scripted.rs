//! A publisher that misbehaves on cue.
use crate::*;
use ::stream::frame::Frame;
use ::stream::message::{Column, Message, Relation};
use ::stream::tuple::{Change, Tuple, Value};
use primary::{Fault, Primary, Store};
use rig::{Cluster, Db, until};
use std::time::Duration;

struct Scripted {
    db: Db,
    node: Cluster,
    primary: Primary,
}

fn insert(id: usize) -> Vec<Vec<u8>> {
    vec![
        Message::Change {
            relation: 1,
            change: Change::Insert { new: Tuple::build(&mut Vec::new(), [Value::Text(id.to_string().as_bytes())]) },
        }
        .to_bytes(),
    ]
}

fn data(payload: &[u8]) -> Fault {
    let mut body = Vec::new();
    Frame::Data { lsn: ::stream::Lsn(1), sent_at: 0, payload }.write(&mut body);
    Fault::Frame(body)
}

impl Scripted {
    /// The table has no key, so a doubled row would show.
    fn new() -> Scripted {
        let columns = vec![Column { name: b"id".into(), is_key: false, type_oid: 23, typmod: -1 }];
        let mut store = Store::default();
        store.announcements.push(
            Message::Relation(Box::new(Relation {
                id: 1,
                schema: b"public".into(),
                name: b"x".into(),
                identity: b'd',
                columns,
            }))
            .to_bytes(),
        );
        store.create_slot("s");
        let primary = Primary::start(0, store).unwrap();
        let settings = [
            ("shared_preload_libraries", "pg_receiver"),
            ("pg_receiver.max_retry_interval", "10ms"),
            ("pg_receiver.timeout", "2s"),
        ];
        let node = Cluster::new(Install::ours(), &settings);
        let db = node.db("postgres");
        db.run("CREATE EXTENSION pg_receiver; CREATE TABLE x(id int)");
        db.run(&format!("SELECT receiver.subscribe('s', '{}', '{{p}}', create_slot => false, copy_data => false, create_tables => false)", primary.conninfo()));
        Scripted { db, node, primary }
    }

    /// Sends row `id` through a fault, and checks that rows 1 to `id` are there once each.
    fn survive(&self, id: usize, fault: Fault) {
        let mut store = self.primary.store();
        store.faults.push_back(fault);
        store.commit(insert(id));
        drop(store);
        until("the fault is used", || self.primary.store().faults.is_empty());
        self.db.awaits("SELECT max(id) FROM x", &id.to_string());
        assert_eq!(self.db.one("SELECT count(*), count(DISTINCT id) FROM x"), format!("{id}|{id}"));
    }
}

#[test]
fn a_cut_at_every_byte_of_a_transaction_loses_and_doubles_nothing() {
    let t = Scripted::new();
    (1..=210).for_each(|length| t.survive(length, Fault::Cut(length)));
    t.db.run("SELECT receiver.wait('s')");
    until("all is acknowledged", || t.primary.store().retained() == 0);
    let store = t.primary.store();
    assert_eq!(store.regressions, 0);
    let is_sql = |command: &&String| {
        !["IDENTIFY_SYSTEM", "SHOW", "START_REPLICATION"].iter().any(|word| command.starts_with(word))
    };
    // Only the first start, which does not know where the slot stands, asks whether there is a backlog.
    assert_eq!(store.commands.iter().filter(is_sql).count(), 1);
}

#[test]
fn each_fault_ends_its_session_with_its_own_reason() {
    let t = Scripted::new();
    let faults = [
        (Fault::Stall, "timeout"),
        (Fault::End, "stream_ended"),
        (Fault::Error("XX000"), "publisher_error"),
        (Fault::Frame(b"?".into()), "protocol_error"),
        (Fault::Frame(b"w\0\0".into()), "protocol_error"),
        (data(b"Z"), "protocol_error"),
        (data(b""), "protocol_error"),
        (data(b"I\0\0\0\x01N\0\x01t\x7f\xff\xff\xff"), "protocol_error"),
        (data(b"I\0\0\0\x01N\x7f\xff"), "protocol_error"),
        (data(b"I\0\0\0\x09N\0\x01n"), "protocol_error"),
        (data(b"qDROP TABLE x"), "protocol_error"),
        (data(b"E"), "protocol_error"),
    ];
    for (at, (fault, reason)) in faults.into_iter().enumerate() {
        t.survive(at + 1, fault.clone());
        let reasons = t.db.rows("SELECT end_reason FROM receiver.sessions WHERE detail NOT LIKE '%another client%'");
        assert_eq!((reasons.len(), reasons[at].as_str()), (at + 1, reason), "{fault:?}");
    }
}

#[test]
fn a_resend_is_passed_over_and_another_server_is_refused() {
    let t = Scripted::new();
    t.primary.store().keeps_all = true;
    (1..4).for_each(|id| t.survive(id, Fault::Resend));
    t.primary.store().system_identifier += 1;
    t.primary.store().faults.push_back(Fault::End);
    t.primary.store().commit(insert(4));
    t.db.awaits("SELECT state, last_error LIKE '%system identifier%' FROM receiver.status", "failed|t");
    let mut store = t.primary.store();
    store.system_identifier -= 1;
    store.timeline = 2;
    store.history = "1\t0/1000100\tno recovery target\n".into();
    drop(store);
    t.db.awaits("SELECT state, last_error LIKE '%back in time%' FROM receiver.status", "failed|t");
    assert_eq!(t.db.one("SELECT count(*) FROM x"), "3");
}

#[test]
fn psql_and_pg_recvlogical_work_against_it() {
    let t = Scripted::new();
    t.db.run("SELECT receiver.wait('s')");
    let conninfo = t.primary.conninfo() + " replication=database";
    let psql = |command: &str| t.node.run("psql", &["-XAt", "-d", &conninfo, "-c", command]);
    assert_eq!(psql("IDENTIFY_SYSTEM"), "7000000000000000001|1|0/1000000|scripted\n");
    assert!(
        psql("CREATE_REPLICATION_SLOT brief TEMPORARY LOGICAL pgoutput EXPORT_SNAPSHOT")
            .starts_with("brief|0/1000000|00000001-")
    );
    let refused =
        t.node.command("psql").args(["-d", &conninfo, "-c", "START_REPLICATION SLOT s LOGICAL 0/0"]).output().unwrap();
    assert!(String::from_utf8_lossy(&refused.stderr).contains("is active"));
    t.db.run("SELECT receiver.unsubscribe('s')");
    let receive = |arguments: &[&str]| {
        t.node.run("pg_recvlogical", &[&["-d", &t.primary.conninfo(), "-S", "r"], arguments].concat())
    };
    receive(&["--create-slot"]);
    t.primary.store().announcements.clear();
    let end = t.primary.store().commit_as_is(vec![b"first".into(), b"second".into()]);
    t.primary.store().commit_as_is(vec![b"later".into()]);
    assert_eq!(receive(&["--start", "-n", "-f", "-", "-E", &::stream::Lsn(end.0 + 1).to_string()]), "first\nsecond\n");
    until("it keeps only what is unacknowledged", || t.primary.store().retained() == 1);
    t.primary.store().timeout = Duration::ZERO;
    let silent = t
        .node
        .command("pg_recvlogical")
        .args(["-d", &conninfo, "-S", "r", "--start", "-n", "-s", "0", "-f", "-"])
        .output()
        .unwrap();
    assert!(!silent.status.success());
    receive(&["--drop-slot"]);
    assert!(t.primary.store().slots.is_empty());
}

#[test]
fn a_publisher_of_an_unknown_version_is_refused() {
    let t = Scripted::new();
    t.db.run("SELECT receiver.stop('s')");
    t.primary.store().major = 19;
    t.db.refuses(&format!("SELECT receiver.subscribe('other', '{}', 'p')", t.primary.conninfo()), "PostgreSQL 19");
    t.db.run("SELECT receiver.start('s')");
    t.db.awaits("SELECT state, last_error LIKE '%PostgreSQL 19%' FROM receiver.status", "failed|t");
}
