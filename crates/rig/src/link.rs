use crate::{Cluster, Db, Install, until};
use std::process::{Child, Command, Stdio};

/// A publisher with publication `p`, and a subscriber with subscription `s` to it.
pub struct Link {
    pub source: Db,
    pub copy: Db,
    pub subscriber: Cluster,
    pub publisher: Cluster,
}

impl Link {
    pub fn new(publisher: Install, settings: &[(&str, &str)]) -> Link {
        Link::between(publisher, Install::ours(), settings)
    }

    pub fn between(publisher: Install, subscriber: Install, settings: &[(&str, &str)]) -> Link {
        let own = [("shared_preload_libraries", "pg_receiver"), ("pg_receiver.max_retry_interval", "200ms")];
        let publisher = Cluster::new(publisher, settings);
        let subscriber = Cluster::new(subscriber, &[&own, settings].concat());
        let link = Link { source: publisher.db("postgres"), copy: subscriber.db("postgres"), publisher, subscriber };
        link.copy.run("CREATE EXTENSION pg_receiver");
        link
    }

    #[track_caller]
    pub fn both(&self, sql: &str) {
        self.source.run(sql);
        self.copy.run(sql);
    }

    /// `options` are named arguments. Publishes all tables, unless `p` exists.
    #[track_caller]
    pub fn create(&self, options: &str) {
        if self.source.one("SELECT 1 FROM pg_publication WHERE pubname = 'p'").is_empty() {
            self.source.run("CREATE PUBLICATION p FOR ALL TABLES");
        }
        self.call(
            "subscribe",
            &format!("'{}', '{{p}}'{}{options}", self.source.conninfo, if options.is_empty() { "" } else { ", " }),
        );
    }

    #[track_caller]
    pub fn subscribe(&self, options: &str) {
        self.create(options);
        self.sync();
    }

    #[track_caller]
    pub fn call(&self, function: &str, arguments: &str) -> Vec<String> {
        self.copy.rows(&format!(
            "SELECT * FROM receiver.{function}('s'{}{arguments})",
            if arguments.is_empty() { "" } else { ", " }
        ))
    }

    #[track_caller]
    pub fn sync(&self) {
        assert_eq!(self.call("wait", "timeout => '120 s'"), ["t"], "{}", self.status("state, last_error"));
    }

    pub fn stop(&self) {
        self.call("stop", "");
        self.source.awaits("SELECT active FROM pg_replication_slots WHERE slot_name = 's'", "f");
    }

    /// Commits these on the publisher while stopped, and starts again, so that they arrive together.
    #[track_caller]
    pub fn queue(&self, transactions: &[&str]) {
        self.stop();
        transactions.iter().for_each(|sql| self.source.run(sql));
        self.call("start", "");
    }

    #[track_caller]
    pub fn backlog(&self, transactions: &[&str]) {
        self.queue(transactions);
        self.sync();
    }

    #[track_caller]
    pub fn status(&self, columns: &str) -> String {
        self.copy.one(&format!("SELECT {columns} FROM receiver.status WHERE name = 's'"))
    }

    pub fn worker(&self) -> i32 {
        let mut pid = None;
        until("there is a worker", || {
            pid = self
                .copy
                .try_rows("SELECT pid FROM receiver.status WHERE name = 's'")
                .ok()
                .and_then(|rows| rows.first()?.parse().ok());
            pid.is_some()
        });
        pid.expect("a worker")
    }

    /// Waits for `state` with these words in the error, and returns the error.
    #[track_caller]
    pub fn fails(&self, state: &str, words: &str) -> String {
        let mut status = String::new();
        until(&format!("the state is {state}, with \"{words}\""), || {
            status = self.status("state, last_error");
            status.starts_with(state) && status.contains(words)
        });
        status
    }

    /// Each is a table or a bracketed query; both sides must hold the same rows.
    #[track_caller]
    pub fn same(&self, all: &[&str]) {
        for rows in all {
            let sample = |db: &Db| db.rows(&format!("SELECT left(r::text, 150) FROM {rows} r ORDER BY 1 LIMIT 40"));
            assert!(
                self.source.digest(rows) == self.copy.digest(rows),
                "{rows} differs:\n{:?}\n{:?}",
                sample(&self.source),
                sample(&self.copy)
            );
        }
    }

    pub fn same_pgbench(&self) {
        self.same(&["pgbench_accounts", "pgbench_branches", "pgbench_tellers", "pgbench_history"]);
    }

    /// Runs pgbench on the publisher until the result is dropped.
    pub fn traffic(&self, rate: u32) -> Traffic {
        Traffic::of(self.publisher.command("pgbench").args(["-n", "-c", "2", "-T", "600", "-R", &rate.to_string()]))
    }

    /// Waits until the sessions of a pgbench that has ended are gone.
    pub fn quiet(&self) {
        self.source.awaits("SELECT count(*) FROM pg_stat_activity WHERE application_name = 'pgbench'", "0");
    }
}

/// A program that runs until this is dropped.
pub struct Traffic(Child);

impl Traffic {
    pub fn of(command: &mut Command) -> Traffic {
        Traffic(command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().expect("the program starts"))
    }

    pub fn is_running(&mut self) -> bool {
        self.0.try_wait().expect("it is our child").is_none()
    }
}

impl Drop for Traffic {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}
