//! Holds the clients of a PgBouncer while their databases change servers.
use crate::libpq::{Connection, Conninfo, Result, Row, quoted, text};
use std::net::{IpAddr, ToSocketAddrs};
use std::sync::Arc;
use std::sync::mpsc::channel;
use std::time::Duration;

pub struct Bouncer {
    console: Conninfo,
    connection: Connection,
}

impl Bouncer {
    pub fn open(conninfo: &str) -> Result<Bouncer> {
        let console = Conninfo::parse(conninfo, "--pgbouncer")?.with("dbname", "pgbouncer");
        let connection = console.connect().map_err(|error| format!("--pgbouncer: {error}"))?;
        Ok(Bouncer { console, connection })
    }

    /// Its entries that lead to a database of one of these names.
    fn entries(&mut self, databases: &[&str]) -> Result<Vec<Row>> {
        let mut entries = self.connection.query("SHOW DATABASES", &[])?;
        entries.retain(|entry| {
            text(entry, "name") != "pgbouncer" && databases.contains(&text(entry, "database").as_str())
        });
        Ok(entries)
    }

    /// Returns once their transactions have ended. After an error, some may be paused.
    pub fn pause(&mut self, databases: &[&str], timeout: Duration) -> Result<()> {
        let (entries, mut console) = (self.entries(databases)?, self.console.connect()?);
        let (sender, outcome) = channel();
        let permit = Arc::new(());
        let is_awaited = Arc::downgrade(&permit);
        std::thread::spawn(move || {
            let pause = |entry: &Row| console.query(&format!("PAUSE {}", quoted(&text(entry, "name"))), &[]).map(drop);
            sender.send(entries.iter().take_while(|_| is_awaited.strong_count() > 0).try_for_each(pause))
        });
        outcome.recv_timeout(timeout).unwrap_or_else(|_| {
            Err("a client of PgBouncer has not ended its transaction within --timeout. Nothing has moved in this run".into())
        })
    }

    pub fn reload(&mut self) -> Result<()> {
        self.connection.query("RELOAD", &[]).map(drop)
    }

    /// Whether an entry for this database names that server.
    pub fn leads_to(&mut self, databases: &[&str], server: &Conninfo) -> Result<bool> {
        let port = server.get("port").unwrap_or("5432");
        let wanted = addresses(server.get("hostaddr").or(server.get("host")).unwrap_or_default());
        let is_there = |entry: &Row| {
            let host = text(entry, "host");
            text(entry, "port") == port
                && (server.get("host") == Some(&host)
                    || addresses(&host).iter().any(|address| wanted.contains(address)))
        };
        Ok(self.entries(databases)?.iter().any(is_there))
    }

    pub fn resume(&mut self, databases: &[&str]) -> Result<()> {
        for entry in self.entries(databases)?.iter().filter(|entry| text(entry, "paused") == "1") {
            self.connection.query(&format!("RESUME {}", quoted(&text(entry, "name"))), &[])?;
        }
        Ok(())
    }
}

/// A Unix socket is on this machine.
fn addresses(host: &str) -> Vec<IpAddr> {
    let host = if host.is_empty() || host.starts_with(['/', '@']) { "localhost" } else { host };
    (host, 0).to_socket_addrs().into_iter().flatten().map(|address| address.ip()).collect()
}
