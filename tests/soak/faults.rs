//! What befalls the servers and the link between them.
use super::ledger;
use super::round::{Round, new_standby};
use rig::{Cluster, Db, until};

#[derive(Clone, Copy, Debug)]
enum Fault {
    KillWorker,
    TerminateWorker,
    KillSender,
    TerminateSender,
    CrashSubscriber,
    RestartSubscriber,
    CrashPublisher,
    RestartPublisher,
    CutLink,
    SilenceLink,
    StopAndStart,
    FillDisk,
    Promote,
}
use Fault::*;

/// Those that take seconds are drawn less often.
const OFTEN: [Fault; 11] = [
    KillWorker,
    TerminateWorker,
    KillSender,
    TerminateSender,
    CrashSubscriber,
    RestartSubscriber,
    CrashPublisher,
    RestartPublisher,
    CutLink,
    StopAndStart,
    FillDisk,
];
const SELDOM: [Fault; 3] = [SilenceLink, Promote, Promote];

const OURS: &str =
    "SELECT pid FROM pg_stat_activity WHERE backend_type ~ '^pg_receiver (worker|applier|copier|monitor)'";
const SENDERS: &str = "SELECT pid FROM pg_stat_replication";

impl Round {
    pub fn strike(&mut self) -> String {
        let fault = loop {
            match if self.random.u8(..10) == 0 { self.random.choice(SELDOM) } else { self.random.choice(OFTEN) }
                .unwrap()
            {
                Promote if self.standby.is_none() => {}
                FillDisk if self.t.subscriber.disk.is_none() => {}
                fault => break fault,
            }
        };
        self.trail.note(format!("{fault:?}"));
        let crash = self.random.choice([libc::SIGKILL, libc::SIGQUIT]).unwrap();
        let dice = self.random.usize(..1000);
        let t = &self.t;
        match fault {
            KillWorker => kill(&t.subscriber, one_of(&t.copy, OURS, dice)),
            TerminateWorker => t.copy.run(&format!("SELECT pg_terminate_backend({})", one_of(&t.copy, OURS, dice))),
            KillSender => kill(&t.publisher, one_of(&t.source, SENDERS, dice)),
            TerminateSender => {
                t.source.run(&format!("SELECT pg_terminate_backend({})", one_of(&t.source, SENDERS, dice)))
            }
            CrashSubscriber => t.subscriber.restart(crash),
            RestartSubscriber => t.subscriber.restart(libc::SIGINT),
            CrashPublisher => t.publisher.restart(crash),
            RestartPublisher => t.publisher.restart(libc::SIGINT),
            CutLink => self.relay.cut(),
            SilenceLink => self.relay.silence(),
            StopAndStart => {
                t.call("stop", "");
                ledger::await_progress(&t.source, dice as u32 / 10);
                t.call("start", "");
            }
            FillDisk => self.fill_disk(),
            Promote => self.promote(dice as u32 / 20),
        }
        format!("{fault:?}")
    }

    /// Until the server has complained. It may have to give up, if that is over its log.
    fn fill_disk(&self) {
        let server = &self.t.subscriber;
        let disk = self.t.subscriber.disk.as_ref().unwrap();
        let complaints = || {
            let shown = self
                .t
                .copy
                .try_rows("SELECT last_error_at FROM receiver.status WHERE last_error LIKE '%No space left%'");
            (server.log().matches("No space left").count(), shown.ok())
        };
        let before = complaints();
        until("the disk is found to be full", || {
            disk.fill();
            complaints() != before
        });
        disk.free();
        server.revive();
    }

    /// The standby lags by at least so many transactions.
    fn promote(&mut self, lag: u32) {
        let standby = self.standby.take().unwrap();
        let end = self.t.copy.one("SELECT pg_logical_emit_message(true, '', '')");
        standby.db("postgres").awaits(&format!("SELECT pg_last_wal_replay_lsn() >= '{end}'"), "t");
        standby.stop(libc::SIGQUIT);
        ledger::await_progress(&self.t.copy, lag);
        self.t.subscriber.stop(libc::SIGQUIT);
        standby.start();
        self.t.copy = standby.db("postgres");
        standby.promote();
        self.t.subscriber = standby;
        self.reader.move_to(&self.t.copy);
        self.standby = Some(new_standby(&self.t.subscriber));
    }
}

fn one_of(db: &Db, processes: &str, dice: usize) -> i32 {
    let mut pids = Vec::new();
    until(processes, || {
        pids = db.rows(processes);
        !pids.is_empty()
    });
    pids[dice % pids.len()].parse().unwrap()
}

fn kill(server: &Cluster, pid: i32) {
    rig::signal(pid, libc::SIGKILL);
    // The postmaster takes no connection once it has collected the process.
    until("the server has recovered", || rig::cpu_seconds(pid).is_none() && server.is_up());
}
