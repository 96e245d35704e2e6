//! Holds the clients of a PgBouncer while their databases change servers.
use crate::libpq::{Connection, Conninfo, Result, Row, quoted, text};

pub struct Bouncer(Connection);

impl Bouncer {
    pub fn open(conninfo: &str) -> Result<Bouncer> {
        let console = Conninfo::parse(conninfo, "--pgbouncer")?.with("dbname", "pgbouncer");
        console.connect().map(Bouncer).map_err(|error| format!("--pgbouncer: {error}"))
    }

    /// Its entries that lead to a database of one of these names.
    fn entries(&mut self, databases: &[&str]) -> Result<Vec<Row>> {
        let mut entries = self.0.query("SHOW DATABASES", &[])?;
        entries.retain(|entry| {
            text(entry, "name") != "pgbouncer" && databases.contains(&text(entry, "database").as_str())
        });
        Ok(entries)
    }

    /// Returns once their transactions have ended.
    pub fn pause(&mut self, databases: &[&str]) -> Result<()> {
        for entry in self.entries(databases)? {
            self.0.query(&format!("PAUSE {}", quoted(&text(&entry, "name"))), &[])?;
        }
        Ok(())
    }

    pub fn reload(&mut self) -> Result<()> {
        self.0.query("RELOAD", &[]).map(drop)
    }

    /// Whether an entry for this database names that server.
    pub fn leads_to(&mut self, databases: &[&str], server: &Conninfo) -> Result<bool> {
        let is_there = |entry: &Row| {
            [server.get("host"), server.get("hostaddr")].contains(&Some(&text(entry, "host")))
                && server.get("port") == Some(&text(entry, "port"))
        };
        Ok(self.entries(databases)?.iter().any(is_there))
    }

    pub fn resume(&mut self, databases: &[&str]) -> Result<()> {
        for entry in self.entries(databases)?.iter().filter(|entry| text(entry, "paused") == "1") {
            self.0.query(&format!("RESUME {}", quoted(&text(entry, "name"))), &[])?;
        }
        Ok(())
    }
}
