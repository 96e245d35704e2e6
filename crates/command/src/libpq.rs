//! Connections through libpq, so that a URI, a service file and a password file work as in psql.
#![allow(unsafe_code)]
use libpq_sys as pq;
use serde_json::{Map, Value};
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr::{null, null_mut};

/// The error is a message for a person, and holds no password.
pub type Result<T> = std::result::Result<T, String>;
pub type Row = Map<String, Value>;

const BOOLEAN: u32 = 16;
const NUMBERS: [u32; 4] = [20, 21, 23, 1700];

/// Deliberately not `Debug`: it may hold a password. Of options with the same name, the last counts.
#[derive(Clone)]
pub struct Conninfo(Vec<(String, String)>);

fn to_c(text: &str) -> CString {
    CString::new(text).unwrap_or_default()
}

/// # Safety
/// `text` is null or a C string.
unsafe fn from_c(text: *const c_char) -> Option<String> {
    // SAFETY: as the caller has promised.
    (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned())
}

/// The options that are not as libpq has them built in.
///
/// # Safety
/// `all` is libpq's array, which is freed.
unsafe fn take_options(all: *mut pq::PQconninfoOption) -> Conninfo {
    // SAFETY: the array ends at a null keyword.
    unsafe {
        let each = (0..).map(|at| &*all.add(at)).take_while(|option| !option.keyword.is_null());
        let set =
            each.filter_map(|option| Some((from_c(option.keyword)?, from_c(option.val)?, from_c(option.compiled))));
        let options = set
            .filter(|(name, value, default)| !value.is_empty() && (name == "port" || Some(value) != default.as_ref()))
            .map(|(name, value, _)| (name, value))
            .collect();
        pq::PQconninfoFree(all);
        Conninfo(options)
    }
}

impl Conninfo {
    /// As in psql, a plain word is the name of a database. libpq's own complaint may quote a password.
    pub fn parse(text: &str, option: &str) -> Result<Conninfo> {
        let lacks_scheme = text.contains(':') && text.contains('@');
        if !text.contains('=') && !text.contains("://") && !text.trim().is_empty() && !lacks_scheme {
            return Ok(Conninfo(vec![("dbname".into(), text.into())]));
        }
        // SAFETY: the result is null or libpq's array.
        unsafe {
            let parsed = pq::PQconninfoParse(to_c(text).as_ptr(), null_mut());
            (!parsed.is_null()).then(|| take_options(parsed))
        }
        // An option with no value takes the next word for it.
        .filter(|parsed| parsed.0.iter().all(|(name, value)| name == "password" || !value.starts_with("password=")))
        .ok_or_else(|| {
            format!("{option} is no connection string. Write it as 'host=db1 dbname=shop', or as a postgresql:// URI")
        })
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.iter().rfind(|(given, _)| given == name).map(|(_, value)| value.as_str())
    }

    pub fn with(&self, name: &str, value: &str) -> Conninfo {
        let mut changed = self.without(&[name]);
        changed.0.push((name.into(), value.into()));
        changed
    }

    fn without(&self, names: &[&str]) -> Conninfo {
        Conninfo(self.0.iter().filter(|(name, _)| !names.contains(&name.as_str())).cloned().collect())
    }

    pub fn connect(&self) -> Result<Connection> {
        let options = self.with("client_encoding", "UTF8").with("fallback_application_name", "pg_receiver command");
        let (names, values): (Vec<CString>, Vec<CString>) =
            options.0.iter().map(|(name, value)| (to_c(name), to_c(value))).unzip();
        let pointers = |texts: &[CString]| texts.iter().map(|text| text.as_ptr()).chain([null()]).collect::<Vec<_>>();
        // SAFETY: the arrays end in null, and libpq takes a null connection.
        unsafe {
            let connection =
                Connection(pq::PQconnectdbParams(pointers(&names).as_ptr(), pointers(&values).as_ptr(), 0));
            if pq::PQstatus(connection.0) != pq::ConnStatusType::CONNECTION_OK {
                return Err(connection.complaint());
            }
            pq::PQsetNoticeReceiver(connection.0, Some(on_notice), null_mut());
            Ok(connection)
        }
    }
}

pub struct Connection(*mut pq::PGconn);

// SAFETY: libpq allows any thread to use a connection, one at a time, which `&mut` ensures.
unsafe impl Send for Connection {}

impl Connection {
    fn complaint(&self) -> String {
        // SAFETY: the connection is alive or null.
        unsafe { from_c(pq::PQerrorMessage(self.0)) }.unwrap_or_default().trim().to_owned()
    }

    /// All that has led to this server, for one that has none of our files and none of our environment.
    pub fn resolved(&self) -> Conninfo {
        let ours = [
            "service",
            "servicefile",
            "passfile",
            "password",
            "client_encoding",
            "application_name",
            "fallback_application_name",
        ];
        // SAFETY: the connection is alive.
        unsafe {
            let mut options = take_options(pq::PQconninfo(self.0)).without(&ours);
            // Another libpq may not know these, which this one fills in by itself.
            options.0.retain(|(name, value)| {
                !["sslcertmode=allow", "sslcompression=0"].contains(&format!("{name}={value}").as_str())
            });
            if options.get("host").or(options.get("hostaddr")).is_none() {
                options = options.with("host", &from_c(pq::PQhost(self.0)).unwrap_or_default());
            }
            match from_c(pq::PQpass(self.0)).filter(|_| pq::PQconnectionUsedPassword(self.0) != 0) {
                Some(password) => options.with("password", &password),
                None => options,
            }
        }
    }

    /// As [`Connection::resolved`], for a function's argument.
    pub fn conninfo(&self) -> String {
        let quote =
            |(name, value): &(String, String)| format!("{name}='{}'", value.replace('\\', "\\\\").replace('\'', "\\'"));
        self.resolved().0.iter().map(quote).collect::<Vec<_>>().join(" ")
    }

    /// With no parameters it goes by the simple protocol, which is all that PgBouncer's console speaks.
    pub fn query(&mut self, sql: &str, params: &[Option<&str>]) -> Result<Vec<Row>> {
        let texts: Vec<Option<CString>> = params.iter().map(|param| param.map(to_c)).collect();
        let values: Vec<*const c_char> =
            texts.iter().map(|text| text.as_ref().map_or(null(), |text| text.as_ptr())).collect();
        let sql = to_c(sql);
        // SAFETY: the array has one element a parameter, and the result is read before it is cleared.
        unsafe {
            let result = match params.len() as c_int {
                0 => pq::PQexec(self.0, sql.as_ptr()),
                count => pq::PQexecParams(self.0, sql.as_ptr(), count, null(), values.as_ptr(), null(), null(), 0),
            };
            let rows = match pq::PQresultStatus(result) {
                pq::ExecStatusType::PGRES_TUPLES_OK | pq::ExecStatusType::PGRES_COMMAND_OK => Ok(read_rows(result)),
                _ => Err(describe(result).unwrap_or_else(|| self.complaint())),
            };
            pq::PQclear(result);
            rows
        }
    }

    /// Empty if there is none.
    pub fn one(&mut self, sql: &str, params: &[Option<&str>]) -> Result<Row> {
        Ok(self.query(sql, params)?.pop().unwrap_or_default())
    }

    /// As it was given. The server would convert it from that database's encoding.
    pub fn database(&self) -> String {
        // SAFETY: the connection is alive.
        unsafe { from_c(pq::PQdb(self.0)) }.unwrap_or_default()
    }

    pub fn major(&self) -> i32 {
        // SAFETY: the connection is alive.
        unsafe { pq::PQserverVersion(self.0) / 10000 }
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        // SAFETY: the connection is alive or null, and not used again.
        unsafe { pq::PQfinish(self.0) }
    }
}

/// Empty for NULL.
pub fn text(row: &Row, column: &str) -> String {
    match row.get(column) {
        None | Some(Value::Null) => String::new(),
        Some(Value::String(text)) => text.clone(),
        Some(other) => other.to_string(),
    }
}

pub fn quoted(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

/// As a parameter of type `text[]`.
pub fn array(items: &[String]) -> String {
    let item = |item: &String| format!("\"{}\"", item.replace('\\', "\\\\").replace('"', "\\\""));
    format!("{{{}}}", items.iter().map(item).collect::<Vec<_>>().join(","))
}

/// # Safety
/// `result` is alive.
unsafe fn read_rows(result: *mut pq::PGresult) -> Vec<Row> {
    // SAFETY: rows and columns are within the result's counts.
    unsafe {
        let cell = |row: c_int, column: c_int| {
            let text = from_c(pq::PQgetvalue(result, row, column)).unwrap_or_default();
            let value = match pq::PQftype(result, column) {
                _ if pq::PQgetisnull(result, row, column) != 0 => Value::Null,
                BOOLEAN => Value::Bool(text == "t"),
                oid if NUMBERS.contains(&oid) => text.parse().unwrap_or(Value::String(text)),
                _ => Value::String(text),
            };
            (from_c(pq::PQfname(result, column)).unwrap_or_default(), value)
        };
        (0..pq::PQntuples(result))
            .map(|row| (0..pq::PQnfields(result)).map(|column| cell(row, column)).collect())
            .collect()
    }
}

/// The message, detail and hint. The context is left out, since it may quote parameters.
///
/// # Safety
/// `result` is null or alive.
unsafe fn describe(result: *const pq::PGresult) -> Option<String> {
    // SAFETY: a field is null or a C string.
    let field = |code: u8| unsafe { from_c(pq::PQresultErrorField(result, code.into())) };
    Some([field(b'M')?].into_iter().chain(field(b'D')).chain(field(b'H')).collect::<Vec<_>>().join("\n"))
}

/// Passes on warnings, and drops notices.
unsafe extern "C" fn on_notice(_: *mut c_void, notice: *const pq::PGresult) {
    // SAFETY: libpq passes a result that is alive.
    unsafe {
        if from_c(pq::PQresultErrorField(notice, b'V'.into())).as_deref() == Some("WARNING") {
            describe(notice).inspect(|warning| eprintln!("warning: {warning}"));
        }
    }
}
