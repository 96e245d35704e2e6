use postgres::{Client, NoTls, SimpleQueryMessage};
use std::cell::RefCell;

/// One connection, which is made again after the server has gone away. NULL reads as an empty string.
pub struct Db {
    pub conninfo: String,
    client: RefCell<Option<Client>>,
}

impl Db {
    pub fn new(conninfo: String) -> Db {
        Db { conninfo, client: RefCell::new(None) }
    }

    /// A second connection to the same database.
    pub fn another(&self) -> Db {
        Db::new(self.conninfo.clone())
    }

    /// A connection to the same database, as another role.
    pub fn as_role(&self, role: &str) -> Db {
        Db::new(format!("{} user={role}", self.conninfo))
    }

    /// A connection to the same database that overrides a read-only default.
    pub fn insisting(&self) -> Db {
        Db::new(format!("{} options='-c default_transaction_read_only=off'", self.conninfo))
    }

    /// Each row with its columns joined by `|`; or the error with its detail and hint.
    pub fn try_rows(&self, sql: &str) -> Result<Vec<String>, String> {
        let describe =
            |error: postgres::Error| error.as_db_error().map_or_else(|| error.to_string(), ToString::to_string);
        let mut slot = self.client.borrow_mut();
        let mut kept = slot.take();
        if kept.as_mut().is_some_and(|client| client.check_connection().is_err()) {
            kept = None;
        }
        let client = slot.insert(kept.map_or_else(|| Client::connect(&self.conninfo, NoTls), Ok).map_err(describe)?);
        let row = |message: SimpleQueryMessage| match message {
            SimpleQueryMessage::Row(row) => {
                Some((0..row.len()).map(|at| row.get(at).unwrap_or_default()).collect::<Vec<_>>().join("|"))
            }
            _ => None,
        };
        Ok(client.simple_query(sql).map_err(describe)?.into_iter().filter_map(row).collect())
    }

    #[track_caller]
    pub fn rows(&self, sql: &str) -> Vec<String> {
        match self.try_rows(sql) {
            Ok(rows) => rows,
            Err(error) => panic!("{sql}\n{error}"),
        }
    }

    #[track_caller]
    pub fn run(&self, sql: &str) {
        self.rows(sql);
    }

    /// The last row; empty if there is none.
    #[track_caller]
    pub fn one(&self, sql: &str) -> String {
        self.rows(sql).pop().unwrap_or_default()
    }

    /// Asserts that `sql` fails, in these words among others.
    #[track_caller]
    pub fn refuses(&self, sql: &str, words: &str) {
        let error = self.try_rows(sql).expect_err(sql);
        assert!(error.contains(words), "{sql}\nfailed without \"{words}\": {error}");
    }

    /// Waits until `sql` gives `expected`. An error counts as "not yet".
    #[track_caller]
    pub fn awaits(&self, sql: &str, expected: &str) {
        crate::until(&format!("{sql} gives \"{expected}\""), || {
            self.try_rows(sql).is_ok_and(|mut rows| rows.pop().unwrap_or_default() == expected)
        });
    }

    /// Equal for a table or a bracketed query exactly when its rows are.
    #[track_caller]
    pub fn digest(&self, rows: &str) -> String {
        self.one(&format!("SELECT count(*), md5(string_agg(md5(convert_to(r::text, 'UTF8')), '' ORDER BY md5(convert_to(r::text, 'UTF8')))) FROM {rows} r"))
    }
}
