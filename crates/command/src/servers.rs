//! The two servers, the databases that are to move, and how far each has come.
use crate::libpq::{Connection, Conninfo, Result, Row, quoted, text};
use std::hash::{DefaultHasher, Hasher};

/// A managed service keeps databases of its own, which the role may not enter or should not take along.
const DATABASES: &str = "SELECT datname FROM pg_database WHERE datallowconn AND NOT datistemplate AND datconnlimit <> -2
    AND datname !~ '^(rdsadmin|cloudsqladmin|alloydbadmin|alloydbmetadata|azure_maintenance|azure_sys|pg_receiver_check_.*)$' ORDER BY 1";

pub struct Servers {
    from: Conninfo,
    to: Conninfo,
    pub is_for_all: bool,
}

pub struct Database {
    /// On the old server.
    pub name: String,
    pub new_name: String,
    pub old: Conninfo,
    pub new: Conninfo,
}

/// A database's subscription, with a connection to the new server.
pub struct Move {
    pub connection: Connection,
    pub subscription: String,
    /// As `receiver.move` has it, or `following`.
    pub state: String,
}

impl Servers {
    pub fn new(from: &str, to: &str, is_for_all: bool) -> Result<Servers> {
        Ok(Servers { from: Conninfo::parse(from, "--from")?, to: Conninfo::parse(to, "--to")?, is_for_all })
    }

    pub fn old_server(&self) -> Result<Connection> {
        let connection = if self.is_for_all { any_database(&self.from) } else { self.from.connect() };
        connection.map_err(|error| format!("--from: {error}"))
    }

    pub fn new_server(&self) -> Result<Connection> {
        let mut connection = any_database(&self.to).map_err(|error| format!("--to: {error}"))?;
        connection.query("SET idle_session_timeout = 0", &[]).map(|_| connection)
    }

    pub fn databases(&self) -> Result<Vec<Database>> {
        let mut old_server = self.old_server()?;
        if !self.is_for_all {
            return Ok(vec![self.database(old_server.database())]);
        }
        Ok(old_server.query(DATABASES, &[])?.iter().map(|row| self.database(text(row, "datname"))).collect())
    }

    /// As `databases`, for the steps that are of use when the old server has gone.
    pub fn databases_on_either(&self) -> Result<Vec<Database>> {
        self.databases().or_else(|error| {
            let mut new_server = self.new_server()?;
            let names = match self.from.get("dbname").or(self.to.get("dbname")) {
                _ if self.is_for_all => {
                    new_server.query(DATABASES, &[])?.iter().map(|row| text(row, "datname")).collect()
                }
                name => Vec::from_iter(name.map(str::to_owned)),
            };
            let mut databases: Vec<Database> = names.into_iter().map(|name| self.database(name)).collect();
            databases.retain(|database| !matches!(database.find_move(&mut new_server), Ok(None)));
            if databases.is_empty() {
                return Err(error);
            }
            eprintln!("warning: {error}");
            Ok(databases)
        })
    }

    fn database(&self, name: String) -> Database {
        // A service file or the environment may name it too.
        let given = || {
            let names_one = self.to.get("service").is_some() || std::env::var_os("PGSERVICE").is_some();
            let resolved = names_one.then(|| self.to.connect().ok()).flatten().map(|connection| connection.resolved());
            self.to.get("dbname").or(resolved.as_ref().and_then(|resolved| resolved.get("dbname"))).map(str::to_owned)
        };
        let new_name = if self.is_for_all { None } else { given() }.unwrap_or_else(|| name.clone());
        Database { old: self.from.with("dbname", &name), new: self.to.with("dbname", &new_name), name, new_name }
    }
}

fn any_database(server: &Conninfo) -> Result<Connection> {
    server.connect().or_else(|error| {
        ["postgres", "template1"].iter().find_map(|name| server.with("dbname", name).connect().ok()).ok_or(error)
    })
}

impl Database {
    pub fn exists(&self, new_server: &mut Connection) -> Result<bool> {
        Ok(!new_server.query("SELECT FROM pg_database WHERE datname = $1", &[Some(&self.new_name)])?.is_empty())
    }

    /// With the encoding and locale of its source. The clone brings its owner, grants and settings.
    pub fn create_as(&self, name: &str, new_server: &mut Connection) -> Result<()> {
        let sql = "SELECT concat(format('ENCODING %L LC_COLLATE %L LC_CTYPE %L', pg_encoding_to_char(encoding), datcollate, datctype),
                CASE fields->>'datlocprovider'
                    WHEN 'i' THEN format(' LOCALE_PROVIDER icu ICU_LOCALE %L', coalesce(fields->>'datlocale', fields->>'daticulocale'))
                    WHEN 'b' THEN format(' LOCALE_PROVIDER builtin BUILTIN_LOCALE %L', fields->>'datlocale')
                    ELSE $1 END,
                ' ICU_RULES ' || quote_literal(fields->>'daticurules')) AS options
            FROM pg_database d, to_jsonb(d) fields WHERE datname = current_database()";
        let libc = (new_server.major() >= 15).then_some(" LOCALE_PROVIDER libc");
        let options = text(&self.old.connect()?.one(sql, &[libc])?, "options");
        new_server.query(&format!("CREATE DATABASE {} TEMPLATE template0 {options}", quoted(name)), &[]).map(drop)
    }

    /// It is also the name of the slot, which no other database of the old server may have.
    pub fn subscription_name(&self) -> String {
        let is_plain =
            |character: char| character.is_ascii_lowercase() || character.is_ascii_digit() || character == '_';
        let plain: String =
            self.name.to_lowercase().chars().filter(|&character| is_plain(character)).take(40).collect();
        if plain == self.name && self.name == self.new_name {
            return format!("move_{plain}");
        }
        let mut hasher = DefaultHasher::new();
        hasher.write(format!("{}/{}", self.name, self.new_name).as_bytes());
        format!("move_{plain}_{:08x}", hasher.finish() as u32)
    }

    /// `None` if it has not been cloned, or its move is finished. It may have been begun in SQL, under any name.
    pub fn find_move(&self, new_server: &mut Connection) -> Result<Option<Move>> {
        if !self.exists(new_server)? {
            return Ok(None);
        }
        let mut connection = self.new.connect()?;
        if connection.query("SELECT FROM pg_extension WHERE extname = 'pg_receiver'", &[])?.is_empty() {
            return Ok(None);
        }
        let sql = "SELECT name, slot_name, system_identifier, coalesce(m.state, 'following') AS state FROM receiver.subscription s
            LEFT JOIN receiver.progress p ON p.subscription = s.id AND stage <> 'creating_slot' LEFT JOIN receiver.move m ON m.subscription = s.id
            WHERE objects = 'all' ORDER BY s.id LIMIT 1";
        let Some(found) = connection.query(sql, &[])?.pop() else { return Ok(None) };
        let (subscription, identifier) = (text(&found, "name"), text(&found, "system_identifier"));
        let is_other = "SELECT FROM pg_control_system() WHERE $2 NOT IN ('', (system_identifier::numeric + CASE WHEN system_identifier < 0 THEN 2::numeric ^ 64 ELSE 0 END)::numeric(20)::text)
            UNION ALL SELECT FROM pg_replication_slots WHERE slot_name = $1 AND database <> current_database()";
        let params = [Some(text(&found, "slot_name")), Some(identifier)];
        let ask = |mut old: Connection| old.query(is_other, &[params[0].as_deref(), params[1].as_deref()]);
        if self.old.connect().and_then(ask).is_ok_and(|rows| !rows.is_empty()) {
            return Err(format!(
                "its subscription \"{subscription}\" is a clone of another database than that of --from"
            ));
        }
        connection.query("SET statement_timeout = 0", &[])?;
        Ok(Some(Move { connection, subscription, state: text(&found, "state") }))
    }

    pub fn require_move(&self, new_server: &mut Connection) -> Result<Move> {
        self.find_move(new_server)?.ok_or_else(|| "it has not been cloned, or its move is finished".into())
    }
}

impl Move {
    /// The subscription's name is `$1`, and `more` follow.
    pub fn call(&mut self, sql: &str, more: &[Option<&str>]) -> Result<Vec<Row>> {
        self.connection.query(sql, &[&[Some(self.subscription.as_str())], more].concat())
    }

    /// Whether the new server takes the writes.
    pub fn is_switched(&self) -> bool {
        ["switched", "cut_over", "returning", "reopening"].contains(&self.state.as_str())
    }

    /// Until all that the old server has now is here.
    pub fn wait(&mut self) -> Result<()> {
        self.call("SELECT receiver.wait($1, timeout => '10 years')", &[]).map(drop)
    }
}
