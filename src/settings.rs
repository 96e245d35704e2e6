//! The settings in postgresql.conf.
use crate::pg::text;
use pgrx::guc::{GucContext, GucFlags, GucRegistry, GucSetting, PostgresGucEnum};
use std::ffi::{CStr, CString};
use std::time::{Duration, Instant};

type Text = GucSetting<Option<CString>>;

#[derive(Clone, Copy, PartialEq, Eq, PostgresGucEnum)]
enum Format {
    #[name = c"pgoutput"]
    Pgoutput,
    #[name = c"raw"]
    Raw,
}

static CONN_STRING: Text = Text::new(Some(c""));
static DATABASE: Text = Text::new(Some(c"postgres"));
static SLOT_NAME: Text = Text::new(Some(c"slot"));
static PUBLICATIONS: Text = Text::new(Some(c""));
static STANDBY_SLOTS: Text = Text::new(Some(c""));
static CLONED_FROM: Text = Text::new(Some(c""));
static FORMAT: GucSetting<Format> = GucSetting::<Format>::new(Format::Pgoutput);
static IDLE_TIME: GucSetting<i32> = GucSetting::<i32>::new(100);
static SYNC_MODE: GucSetting<bool> = GucSetting::<bool>::new(false);
static ALLOW_WRITES: GucSetting<bool> = GucSetting::<bool>::new(false);
static BATCH_MEMORY: GucSetting<i32> = GucSetting::<i32>::new(64 * 1024);
static BATCH_TIME: GucSetting<i32> = GucSetting::<i32>::new(250);
static TIMEOUT: GucSetting<i32> = GucSetting::<i32>::new(60_000);
static TOMBSTONE_LIFETIME: GucSetting<i32> = GucSetting::<i32>::new(7 * 24 * 3600);
static MAX_RETRY_INTERVAL: GucSetting<i32> = GucSetting::<i32>::new(10_000);

pub fn define() {
    let plain = GucFlags::empty();
    let text = |name: &'static CStr, about: &'static CStr, setting: &'static Text| {
        GucRegistry::define_string_guc(name, about, c"", setting, GucContext::Sighup, GucFlags::empty())
    };
    let time = |name: &'static CStr, about: &'static CStr, setting: &'static GucSetting<i32>, least: i32| {
        GucRegistry::define_int_guc(name, about, c"", setting, least, 86_400_000, GucContext::Sighup, GucFlags::UNIT_MS)
    };
    let about = c"Publisher of the subscription named default.";
    crate::pg::secret::define(c"pg_receiver.conn_string", about, &CONN_STRING);
    text(c"pg_receiver.database", c"Local database of the subscription named default.", &DATABASE);
    text(c"pg_receiver.slot_name", c"Slot of the subscription named default.", &SLOT_NAME);
    text(c"pg_receiver.publications", c"Publications of the subscription named default.", &PUBLICATIONS);
    let about = c"Physical slots whose standbys must have a change before it is acknowledged.";
    text(c"pg_receiver.standby_slots", about, &STANDBY_SLOTS);
    let about = c"Stream format of the subscription named default.";
    GucRegistry::define_enum_guc(c"pg_receiver.format", about, c"", &FORMAT, GucContext::Sighup, plain);
    let about = c"Flush and acknowledge each batch at once, to serve as a synchronous standby.";
    GucRegistry::define_bool_guc(c"pg_receiver.sync_mode", about, c"", &SYNC_MODE, GucContext::Sighup, plain);
    let about = c"Lets this session write to a clone's tables before the switchover.";
    GucRegistry::define_bool_guc(c"pg_receiver.allow_writes", about, c"", &ALLOW_WRITES, GucContext::Suset, plain);
    let name = c"pg_receiver.batch_memory";
    let about = c"Bound on changes received and not yet applied, per worker.";
    GucRegistry::define_int_guc(name, about, c"", &BATCH_MEMORY, 64, 4 << 20, GucContext::Sighup, GucFlags::UNIT_KB);
    time(c"pg_receiver.idle_time", c"Longest nap of a worker.", &IDLE_TIME, 1);
    time(c"pg_receiver.batch_time", c"A batch commits at the first source commit after this long.", &BATCH_TIME, 0);
    time(c"pg_receiver.timeout", c"A publisher silent for this long is reconnected to.", &TIMEOUT, 100);
    time(c"pg_receiver.max_retry_interval", c"Ceiling of the back-off between attempts.", &MAX_RETRY_INTERVAL, 10);
    let name = c"pg_receiver.tombstone_lifetime";
    let about = c"How long latest_wins remembers when a key was written or deleted.";
    GucRegistry::define_int_guc(
        name,
        about,
        c"",
        &TOMBSTONE_LIFETIME,
        1,
        i32::MAX,
        GucContext::Sighup,
        GucFlags::UNIT_S,
    );
    let about = c"Marks a role that was created for one of the publisher with this system identifier.";
    GucRegistry::define_string_guc(
        c"pg_receiver.cloned_from",
        about,
        c"",
        &CLONED_FROM,
        GucContext::Suset,
        GucFlags::NO_SHOW_ALL,
    );
    crate::pg::version::reserve_setting_prefix(c"pg_receiver");
}

/// The subscription that postgresql.conf declares.
#[derive(Clone, PartialEq, Eq)]
pub struct Declared {
    pub conninfo: String,
    pub database: String,
    pub slot_name: String,
    pub publications: String,
    pub raw: bool,
}

fn read(setting: &Text) -> String {
    text::decode(setting.get().unwrap_or_default().as_bytes())
}

pub fn standby_slots() -> String {
    read(&STANDBY_SLOTS)
}

pub fn declared() -> Option<Declared> {
    let declared = Declared {
        conninfo: read(&CONN_STRING),
        database: read(&DATABASE),
        slot_name: read(&SLOT_NAME),
        publications: read(&PUBLICATIONS),
        raw: FORMAT.get() == Format::Raw,
    };
    (!declared.conninfo.trim().is_empty()).then_some(declared)
}

fn duration(setting: &GucSetting<i32>) -> Duration {
    Duration::from_millis(setting.get() as u64)
}

pub fn idle_time() -> Duration {
    duration(&IDLE_TIME)
}

pub fn sync_mode() -> bool {
    SYNC_MODE.get()
}

pub fn allows_writes() -> bool {
    ALLOW_WRITES.get()
}

pub fn batch_memory() -> usize {
    BATCH_MEMORY.get() as usize * 1024
}

pub fn batch_time() -> Duration {
    duration(&BATCH_TIME)
}

pub fn timeout() -> Duration {
    duration(&TIMEOUT)
}

pub fn tombstone_lifetime() -> Duration {
    Duration::from_secs(TOMBSTONE_LIFETIME.get() as u64)
}

pub fn max_retry_interval() -> Duration {
    duration(&MAX_RETRY_INTERVAL)
}

/// A value for one of the server's timeouts, such as `lock_timeout`.
pub fn timeout_until(deadline: Option<Instant>) -> u128 {
    deadline
        .map_or(0, |deadline| deadline.saturating_duration_since(Instant::now()).as_millis().clamp(1, i32::MAX as u128))
}

/// Makes values read the same on both servers, whatever either's defaults are.
pub const VALUE_FORMATS: [(&str, &str); 9] = [
    ("search_path", ""),
    ("DateStyle", "ISO"),
    ("IntervalStyle", "postgres"),
    ("extra_float_digits", "3"),
    ("bytea_output", "hex"),
    ("lc_monetary", "C"),
    ("xmloption", "content"),
    ("array_nulls", "on"),
    ("standard_conforming_strings", "on"),
];

/// Keeps the defaults of a database or role from ending or bending our work, on either server.
pub const UNATTENDED: [(&str, &str); 10] = [
    PASSES_FENCE,
    ("default_transaction_isolation", "read committed"),
    ("default_transaction_read_only", "off"),
    ("statement_timeout", "0"),
    ("lock_timeout", "0"),
    ("idle_in_transaction_session_timeout", "0"),
    ("idle_session_timeout", "0"),
    ("row_security", "off"),
    ("quote_all_identifiers", "off"),
    ("jit", "off"),
];

/// With the rights of a fence's owner, or the replica role, it lets a session write behind that fence.
pub const PASSES_FENCE: (&str, &str) = ("pg_receiver_fence.passes", "on");

/// For the work of an SQL function, whose own setting is the search path. The planner overrates queries of the catalog,
/// and would spend most of a second compiling each.
pub fn with_value_formats<T>(work: impl FnOnce() -> T) -> T {
    let formats = VALUE_FORMATS.into_iter().filter(|(name, _)| *name != "search_path");
    crate::pg::role::with_settings(
        &Vec::from_iter(formats.chain([("quote_all_identifiers", "off"), ("jit", "off")])),
        work,
    )
}
