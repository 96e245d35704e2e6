//! A libpq connection that never blocks: every wait goes through the latch, so that it can be interrupted.
use super::process::{self, Ready};
use super::text;
use crate::background::{self, to_end};
use crate::error::{Error, Kind, Result};
use crate::row::{Params, Row};
use crate::sqlstate;
use libpq_sys as pq;
use pq::{ExecStatusType as Status, PostgresPollingStatusType as Polling};
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr::{null, null_mut};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};
use stream::Lsn;

pub type Options = Vec<(String, String)>;

/// The options that a conninfo sets. libpq's own complaint may quote a password, so it is not passed on.
pub fn parse_conninfo(conninfo: &str) -> Result<Options> {
    let mut complaint = null_mut();
    // SAFETY: the array ends at a null keyword, and both allocations are freed once.
    unsafe {
        let parsed = pq::PQconninfoParse(text::to_c(conninfo).as_ptr(), &mut complaint);
        if parsed.is_null() {
            let said = text::from_c(complaint).unwrap_or_default();
            pq::PQfreemem(complaint.cast());
            let harmless = said.starts_with("invalid connection option") && !conninfo.contains("password");
            let cause = if harmless { format!(": {}", said.trim()) } else { String::new() };
            let hint = "Write it as 'host=db1 dbname=shop user=replicator', with values that hold spaces in quotes, or as a postgresql:// URI.";
            return Err(Error::argument(format!("the conninfo is not a valid connection string{cause}"), hint));
        }
        Ok(take_options(parsed, |_| true))
    }
}

/// The options as libpq would use them, with what a service file and the environment add. `None` if it refuses them.
pub fn resolve(options: &Options) -> Option<Options> {
    // Only a connection shows its options. An invalid value stops it before it touches the network.
    let read_spoiling = |spoiled: &str| {
        let mut given = options.clone();
        given.push((spoiled.into(), "?".into()));
        // SAFETY: libpq takes a null connection, and each is finished once.
        let mut resolved = unsafe {
            let raw = start_connecting(&given);
            // Another program's libpq may be older, and not know every option that has a default here.
            let resolved =
                take_options(pq::PQconninfo(raw), |option| text::from_c(option.val) != text::from_c(option.compiled));
            pq::PQfinish(raw);
            resolved
        };
        resolved.remove(resolved.iter().position(|(name, value)| name == spoiled && value == "?")?);
        Some(resolved)
    };
    let mut resolved = read_spoiling("channel_binding")?;
    resolved.extend(read_spoiling("gssencmode")?.into_iter().filter(|(name, _)| name == "channel_binding"));
    resolved.retain(|(name, _)| options.iter().all(|(given, _)| given != name));
    resolved.extend(options.iter().cloned());
    Some(resolved)
}

/// # Safety
/// `all` is null or libpq's array, which is freed.
unsafe fn take_options(all: *mut pq::PQconninfoOption, is_wanted: impl Fn(&&pq::PQconninfoOption) -> bool) -> Options {
    // SAFETY: the array ends at a null keyword.
    unsafe {
        let each =
            (0..).take_while(|_| !all.is_null()).map(|at| &*all.add(at)).take_while(|option| !option.keyword.is_null());
        let options = each
            .filter(is_wanted)
            .filter_map(|option| Some((text::from_c(option.keyword)?, text::from_c(option.val)?)))
            .collect();
        pq::PQconninfoFree(all);
        options
    }
}

/// Of options with the same name, the last counts.
fn start_connecting(options: &Options) -> *mut pq::PGconn {
    let (names, values): (Vec<CString>, Vec<CString>) =
        options.iter().map(|(name, value)| (text::to_c(name), text::to_c(value))).unzip();
    let pointers = |texts: &[CString]| texts.iter().map(|text| text.as_ptr()).chain([null()]).collect::<Vec<_>>();
    // SAFETY: the arrays end in null, and libpq copies them.
    unsafe { pq::PQconnectStartParams(pointers(&names).as_ptr(), pointers(&values).as_ptr(), 0) }
}

/// What the notice receiver has heard from a walsender.
#[derive(Default)]
struct Notices {
    slot_position: AtomicU64,
    /// The warning that version 18 gives in place of an error, before it leaves out a publication's changes.
    missing_publication: OnceLock<Vec<u8>>,
}

pub struct Connection {
    raw: *mut pq::PGconn,
    notices: Box<Notices>,
    /// How long the publisher may be silent over a command.
    pub patience: Duration,
    /// Past that, go on waiting for as long as a second connection finds the command running.
    pub expects_long_commands: bool,
    /// What has given up its wait for a lock is rolled back and tried again, until `deadline` if there is one.
    pub retries_locks: bool,
    pub deadline: Option<Instant>,
    options: Options,
    waiting: Waiting,
}

/// How the `async` functions wait for the publisher. The others always wait in place.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Waiting {
    InPlace,
    /// By ending the step of a [`background::Background`].
    InBackground,
}

// SAFETY: libpq allows any thread to use a connection, one at a time, which `&mut` ensures.
unsafe impl Send for Connection {}

/// How a command ended.
pub enum Outcome {
    Rows(Vec<Row>),
    /// With the rows of the statements before it.
    Copying(Vec<Row>),
}

pub enum Received<'a> {
    Data(&'a [u8]),
    /// Nothing whole is buffered.
    Dry,
    /// The publisher has ended the COPY; `finish` says how.
    Done,
}

/// Owns a buffer that libpq returned.
pub struct Buffer(*mut c_char);

impl Default for Buffer {
    fn default() -> Buffer {
        Buffer(null_mut())
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: null or libpq's allocation.
        unsafe { pq::PQfreemem(self.0.cast()) }
    }
}

impl Connection {
    pub async fn open(options: &Options, timeout: Duration, waiting: Waiting) -> Result<Connection> {
        let deadline = Instant::now() + timeout;
        let raw = start_connecting(options);
        // SAFETY: the box outlives the connection that points to it. libpq takes a null connection.
        unsafe {
            let mut connection = Connection {
                raw,
                notices: Box::default(),
                patience: timeout,
                expects_long_commands: false,
                retries_locks: false,
                deadline: None,
                options: options.clone(),
                waiting,
            };
            pq::PQsetNoticeReceiver(raw, Some(on_notice), (&raw mut *connection.notices).cast());
            // Only the verbose form of a failure to connect has the SQLSTATE, which tells what is worth retrying.
            pq::PQsetErrorVerbosity(raw, pq::PGVerbosity::PQERRORS_VERBOSE);
            let mut step = Polling::PGRES_POLLING_WRITING;
            while pq::PQstatus(raw) != pq::ConnStatusType::CONNECTION_BAD && step != Polling::PGRES_POLLING_FAILED {
                let ready = match step {
                    Polling::PGRES_POLLING_OK => {
                        pq::PQsetErrorVerbosity(raw, pq::PGVerbosity::PQERRORS_DEFAULT);
                        pq::PQsetnonblocking(raw, 1);
                        return Ok(connection);
                    }
                    Polling::PGRES_POLLING_READING => Ready::Readable(connection.socket()),
                    _ => Ready::Writable(connection.socket()),
                };
                await_socket(ready, deadline, waiting).await?;
                step = pq::PQconnectPoll(raw);
            }
            Err(connection.refusal())
        }
    }

    fn refusal(&self) -> Error {
        let mut code = None;
        let said = self.complaint();
        let lines =
            said.lines().filter(|line| !line.starts_with("LOCATION:")).map(|line| match line.split_once(":  ") {
                Some((severity, rest)) if rest.get(5..7) == Some(": ") => {
                    code = rest.get(..5).map(str::to_owned);
                    format!("{severity}: {}", &rest[7..])
                }
                _ => line.trim().to_owned(),
            });
        let message = format!("could not connect to the publisher: {}", lines.collect::<Vec<_>>().join(" "));
        // SAFETY: the connection is alive or null.
        let code = code
            .or((unsafe { pq::PQconnectionNeedsPassword(self.raw) } != 0)
                .then(|| sqlstate::INVALID_PASSWORD.to_owned()));
        match code {
            Some(code) => Error::coded(Kind::Publisher, &code, message),
            None => Error::coded(Kind::Network, sqlstate::UNABLE_TO_ESTABLISH_CONNECTION, message),
        }
    }

    fn complaint(&self) -> String {
        // SAFETY: the connection is alive or null.
        unsafe { text::from_c(pq::PQerrorMessage(self.raw)) }.unwrap_or_default()
    }

    fn lost(&self) -> Error {
        let said = self.complaint();
        let cause = said.lines().next().unwrap_or("it ended");
        Error::new(Kind::Network, format!("lost the connection to the publisher: {cause}"))
    }

    pub fn socket(&self) -> i32 {
        // SAFETY: the connection is alive.
        unsafe { pq::PQsocket(self.raw) }
    }

    pub fn server_major(&self) -> i32 {
        // SAFETY: the connection is alive.
        unsafe { pq::PQserverVersion(self.raw) / 10000 }
    }

    pub fn server_pid(&self) -> i32 {
        // SAFETY: the connection is alive.
        unsafe { pq::PQbackendPID(self.raw) }
    }

    /// Whether the answer to the command that was sent has begun to come.
    pub fn has_answer(&mut self) -> Result<bool> {
        // SAFETY: the connection is alive.
        self.consume().map(|()| unsafe { pq::PQisBusy(self.raw) } == 0)
    }

    pub fn used_password(&self) -> bool {
        // SAFETY: the connection is alive.
        unsafe { pq::PQconnectionUsedPassword(self.raw) != 0 }
    }

    /// Known once START_REPLICATION has been answered, if the walsender said it.
    pub fn slot_position(&self) -> Option<Lsn> {
        Lsn(self.notices.slot_position.load(Ordering::Relaxed)).known()
    }

    /// Starts a command. One with no parameters goes by the simple protocol, which a walsender needs.
    pub fn send(&mut self, sql: &str, params: Params<'_>) -> Result {
        let texts: Vec<Option<CString>> =
            params.iter().map(|param| param.to_text().as_deref().map(text::to_c)).collect();
        let values: Vec<*const c_char> =
            texts.iter().map(|text| text.as_ref().map_or(null(), |text| text.as_ptr())).collect();
        let sql = text::to_c(sql);
        let types = vec![pgrx::pg_sys::TEXTOID.to_u32(); values.len()];
        let types = types.as_ptr();
        let values = values.as_ptr();
        // SAFETY: the arrays have one element a parameter, and libpq copies them.
        let sent = unsafe {
            match params.len() as c_int {
                0 => pq::PQsendQuery(self.raw, sql.as_ptr()),
                count => pq::PQsendQueryParams(self.raw, sql.as_ptr(), count, types, values, null(), null(), 0),
            }
        };
        if sent == 0 { Err(self.lost()) } else { Ok(()) }
    }

    /// Waits for the command to end, or to start a COPY. Of several statements, the last with rows counts.
    pub fn finish(&mut self) -> Result<Outcome> {
        let mut rows = Vec::new();
        let mut failure = None;
        loop {
            // SAFETY: the connection is alive, and each result is read before it is cleared.
            unsafe {
                while pq::PQisBusy(self.raw) != 0 {
                    self.await_input().map_err(|lost| failure.take().unwrap_or(lost))?;
                }
                let result = pq::PQgetResult(self.raw);
                if result.is_null() {
                    return failure.map_or(Ok(Outcome::Rows(rows)), Err);
                }
                let status = pq::PQresultStatus(result);
                match status {
                    Status::PGRES_TUPLES_OK => rows = read_rows(result),
                    Status::PGRES_FATAL_ERROR | Status::PGRES_BAD_RESPONSE => {
                        failure = failure.or_else(|| Some(read_error(result).unwrap_or_else(|| self.lost())))
                    }
                    _ => {}
                }
                pq::PQclear(result);
                if matches!(status, Status::PGRES_COPY_OUT | Status::PGRES_COPY_BOTH | Status::PGRES_COPY_IN) {
                    return Ok(Outcome::Copying(rows));
                }
            }
        }
    }

    pub fn rows(&mut self) -> Result<Vec<Row>> {
        match self.finish()? {
            Outcome::Rows(rows) => Ok(rows),
            Outcome::Copying(_) => Err(Error::protocol("a COPY that was not asked for")),
        }
    }

    pub fn query(&mut self, sql: &str, params: Params<'_>) -> Result<Vec<Row>> {
        let once = |connection: &mut Connection| connection.send(sql, params).and_then(|()| connection.rows());
        if self.is_in_transaction() { once(self) } else { self.until_unlocked(once) }
    }

    pub fn is_in_transaction(&self) -> bool {
        // SAFETY: the connection is alive.
        unsafe { pq::PQtransactionStatus(self.raw) != pq::PGTransactionStatusType::PQTRANS_IDLE }
    }

    /// Runs `work`, which begins with no transaction open, and again if it has not got a lock. No lock is held meanwhile.
    pub fn until_unlocked<T>(&mut self, mut work: impl FnMut(&mut Connection) -> Result<T>) -> Result<T> {
        let began = Instant::now();
        let deadline = self.deadline.or((!self.expects_long_commands).then(|| began + self.patience));
        loop {
            let error = match work(self) {
                Err(error)
                    if self.retries_locks
                        && error.kind == Kind::Publisher
                        && error.code == sqlstate::LOCK_NOT_AVAILABLE =>
                {
                    error
                }
                outcome => return outcome,
            };
            if self.is_in_transaction() {
                self.query("ROLLBACK", &[])?;
            }
            if deadline.is_some_and(|deadline| Instant::now() >= deadline) {
                return Err(
                    error.hint("A transaction there keeps a table or sequence locked. Try again once it has ended.")
                );
            }
            // Each attempt is a line in that server's log.
            process::nap((began.elapsed() / 4).min(Duration::from_secs(5)));
        }
    }

    pub fn one(&mut self, sql: &str, params: Params<'_>) -> Result<Row> {
        self.query(sql, params).map(crate::row::first)
    }

    /// As `one`.
    pub async fn ask(&mut self, sql: &str, params: Params<'_>) -> Result<Row> {
        self.send(sql, params)?;
        // SAFETY: the connection is alive.
        while unsafe { pq::PQisBusy(self.raw) } != 0 {
            await_socket(self.flush()?, Instant::now() + self.patience, self.waiting).await?;
            self.consume()?;
        }
        self.rows().map(crate::row::first)
    }

    /// Returns the rows that came before it.
    pub fn await_copy(&mut self) -> Result<Vec<Row>> {
        match self.finish()? {
            Outcome::Copying(rows) => Ok(rows),
            Outcome::Rows(_) => Err(Error::protocol("rows where a COPY was asked for")),
        }
    }

    /// Sends what is queued, and says what to wait for next.
    fn flush(&mut self) -> Result<Ready> {
        // SAFETY: the connection is alive.
        match unsafe { pq::PQflush(self.raw) } {
            0 if self.socket() >= 0 => Ok(Ready::Readable(self.socket())),
            1 => Ok(Ready::Either(self.socket())),
            _ => Err(self.lost()),
        }
    }

    /// Waits until more has arrived, sending what is queued meanwhile.
    pub fn await_input(&mut self) -> Result {
        let ready = self.flush()?;
        while let Err(silence) = to_end(await_socket(ready, Instant::now() + self.patience, Waiting::InPlace)) {
            if !self.expects_long_commands {
                return Err(silence);
            }
            self.require_running()?;
        }
        self.consume()
    }

    /// For a command that has long had no answer. A server that is waiting for us shows a link that has gone silent.
    pub fn require_running(&mut self) -> Result {
        const LAST_CHANCE: Duration = Duration::from_secs(5);
        let sql = "SELECT FROM pg_stat_activity WHERE pid = $1::integer AND coalesce(wait_event, '') NOT IN ('ClientRead', 'ClientWrite')";
        match self.prober()().and_then(|mut second| second.query(sql, &[&self.server_pid()])) {
            // The answer may be on its way.
            Ok(running) if running.is_empty() => {
                to_end(await_socket(self.flush()?, Instant::now() + self.patience.min(LAST_CHANCE), Waiting::InPlace))
            }
            Err(error) if error.kind != Kind::Publisher => Err(silence()),
            _ => Ok(()),
        }
    }

    /// A way to open a second connection, without holding on to this one.
    pub fn prober(&self) -> impl FnOnce() -> Result<Connection> + use<> {
        let mut options = self.options.clone();
        let patience = self.patience;
        options.retain(|(name, _)| name != "replication");
        move || to_end(Connection::open(&options, patience, Waiting::InPlace))
    }

    /// Reads once from the socket.
    pub fn consume(&mut self) -> Result {
        // SAFETY: the connection is alive.
        if unsafe { pq::PQconsumeInput(self.raw) } == 0 { Err(self.lost()) } else { Ok(()) }
    }

    /// As `consume`. False if the socket had nothing, although TLS may have had.
    pub fn has_read_more(&mut self) -> Result<bool> {
        let unread = super::socket::Socket(self.socket()).unread();
        self.consume().map(|()| unread > 0)
    }

    /// The next CopyData message that is already buffered.
    #[inline]
    pub fn copy_data<'a>(&mut self, buffer: &'a mut Buffer) -> Result<Received<'a>> {
        *buffer = Buffer::default();
        // SAFETY: libpq returns an allocation of the length that it says, which `buffer` owns.
        let length = unsafe { pq::PQgetCopyData(self.raw, &mut buffer.0, 1) };
        // libpq passes on a notice before any message that follows it.
        if let Some(warning) = self.notices.missing_publication.get() {
            let message = format!("a publication does not exist, and the publisher reports: {}", text::decode(warning));
            return Err(Error::coded(Kind::Publisher, sqlstate::UNDEFINED_OBJECT, message));
        }
        match length {
            0 => Ok(Received::Dry),
            -1 => Ok(Received::Done),
            // SAFETY: as above.
            length if length > 0 => {
                Ok(Received::Data(unsafe { std::slice::from_raw_parts(buffer.0.cast(), length as usize) }))
            }
            _ => Err(self.lost()),
        }
    }

    /// Queues a CopyData message and sends what the socket takes. Calls nothing of the server's, so any thread may.
    /// A failure shows at the next read.
    pub fn put_copy_data(&mut self, bytes: &[u8]) {
        // SAFETY: the length is the slice's.
        unsafe {
            if pq::PQflush(self.raw) == 0
                && pq::PQputCopyData(self.raw, bytes.as_ptr().cast(), bytes.len() as c_int) > 0
            {
                pq::PQflush(self.raw);
            }
        }
    }

    pub fn end_copy(&mut self) {
        // SAFETY: the connection is alive.
        unsafe { pq::PQputCopyEnd(self.raw, null()) };
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        // SAFETY: the connection is alive or null, and not used again.
        unsafe { pq::PQfinish(self.raw) }
    }
}

async fn await_socket(ready: Ready, deadline: Instant, waiting: Waiting) -> Result {
    loop {
        let left = deadline.saturating_duration_since(Instant::now());
        if process::wait(Some(ready), if waiting == Waiting::InPlace { left } else { Duration::ZERO }) {
            return Ok(());
        }
        if left.is_zero() {
            return Err(silence());
        }
        if waiting == Waiting::InBackground {
            background::pause().await;
        }
    }
}

pub fn silence() -> Error {
    Error::new(Kind::Timeout, "timeout: the publisher does not answer")
        .hint("Check the publisher and the network, or raise pg_receiver.timeout.")
}

/// # Safety
/// `result` is alive.
unsafe fn read_rows(result: *mut pq::PGresult) -> Vec<Row> {
    // SAFETY: rows and columns are within the result's counts.
    unsafe {
        let cell = |row: c_int, column: c_int| {
            if pq::PQgetisnull(result, row, column) == 0 {
                text::from_c(pq::PQgetvalue(result, row, column))
            } else {
                None
            }
        };
        (0..pq::PQntuples(result))
            .map(|row| Row((0..pq::PQnfields(result)).map(|column| cell(row, column)).collect()))
            .collect()
    }
}

/// `None` for an error of libpq's own.
///
/// # Safety
/// `result` is alive.
unsafe fn read_error(result: *mut pq::PGresult) -> Option<Error> {
    // SAFETY: a field is null or a C string.
    let field = |code: u8| unsafe { text::from_c(pq::PQresultErrorField(result, code.into())) };
    let mut error = Error::coded(Kind::Publisher, &field(b'C')?, format!("the publisher reports: {}", field(b'M')?));
    error.detail = field(b'D');
    error.hint = field(b'H');
    Some(error)
}

/// Drops all notices but two. Their wording is translated; their source functions, and the order of positions, are not.
unsafe extern "C" fn on_notice(notices: *mut c_void, notice: *const pq::PGresult) {
    // SAFETY: `notices` is the connection's box, and a field is null or a C string. This may run on either thread.
    unsafe {
        let notices = &*notices.cast::<Notices>();
        let field = |code: u8| {
            pq::PQresultErrorField(notice, code.into()).as_ref().map_or(&[][..], |text| CStr::from_ptr(text).to_bytes())
        };
        match field(b'R') {
            b"CreateDecodingContext" => {
                let detail = String::from_utf8_lossy(field(b'D'));
                let mut words = detail.split(|character: char| !character.is_ascii_hexdigit() && character != '/');
                if let Some(lsn) = words.find_map(|word| word.parse::<Lsn>().ok()) {
                    notices.slot_position.store(lsn.0, Ordering::Relaxed);
                }
            }
            b"LoadPublications" => {
                notices.missing_publication.get_or_init(|| field(b'M').to_vec());
            }
            _ => {}
        }
    }
}
