//! The commands of the replication protocol.
use super::Publisher;
use super::new_slot::CatalogMark;
use crate::catalog::origins;
use crate::catalog::subscription::Subscription;
use crate::error::{Error, Kind, Result};
use crate::pg::libpq::Connection;
use crate::pg::shared::Text;
use crate::pg::text::{literal, quoted};
use crate::pg::{process, report, xact};
use crate::row::{list, record};
use crate::sqlstate;
use std::collections::BTreeMap;
use std::time::{Duration, Instant};
use stream::Lsn;

/// How long the walsender of a worker that has gone may take to let go of its slot.
const SLOT_RELEASE: Duration = Duration::from_secs(10);

const LOOK_EVERY: Duration = Duration::from_secs(1);

record! {
    pub struct System {
        pub identifier: String,
        pub timeline: u32,
        /// How far its log is on disk.
        pub position: Lsn,
        pub database: String,
    }
}

pub fn identify(walsender: &mut Connection) -> Result<System> {
    walsender.one("IDENTIFY_SYSTEM", &[])?.read()
}

/// `None` if the publisher has no such setting.
pub fn show(walsender: &mut Connection, setting: &str) -> Result<Option<String>> {
    match walsender.one(&format!("SHOW {setting}"), &[]) {
        Err(error) if error.kind == Kind::Publisher => Ok(None),
        answer => Ok(answer?.get().map(str::to_owned)),
    }
}

/// Where the publisher's history leaves `timeline`; `None` if that is no ancestor of the `current` one.
pub fn end_of_timeline(walsender: &mut Connection, timeline: u32, current: u32) -> Result<Option<Lsn>> {
    if current < timeline {
        return Ok(None);
    }
    record! { struct History { _file: String, content: String } }
    let history: History = walsender.one(&format!("TIMELINE_HISTORY {current}"), &[])?.read()?;
    let end = |line: &str| {
        let mut words = line.split_whitespace();
        (words.next()?.parse() == Ok(timeline)).then(|| words.next()?.parse().ok())?
    };
    Ok(history.content.lines().find_map(end))
}

/// The publisher as of `lsn`. Other sessions can read it until the connection that made it runs another command.
#[derive(Clone, Default)]
pub struct Snapshot {
    pub name: String,
    pub lsn: Lsn,
}

pub fn create_slot(walsender: &mut Connection, subscription: &Subscription) -> Result<Snapshot> {
    let mark = CatalogMark::read(walsender)?;
    let first = create_once(walsender, subscription)?;
    let mut session = Publisher::of(subscription)?.sql()?;
    mark.remake_if_changed(&mut session, &subscription.slot_name, first, |_| create_once(walsender, subscription))
}

fn create_once(walsender: &mut Connection, subscription: &Subscription) -> Result<Snapshot> {
    let how = match (subscription.failover, subscription.reads_catalog()) {
        (true, _) => "(SNAPSHOT 'export', FAILOVER)",
        (false, true) => "EXPORT_SNAPSHOT",
        (false, false) => "NOEXPORT_SNAPSHOT",
    };
    let command = format!(
        "CREATE_REPLICATION_SLOT {} LOGICAL {} {how}",
        quoted(&subscription.slot_name),
        quoted(&subscription.plugin)
    );
    walsender.expects_long_commands = true;
    let snapshot = walsender
        .send(&command, &[])
        .and_then(|()| await_snapshot(walsender, subscription))
        .map_err(|error| plugin_hint(error, &subscription.plugin));
    walsender.expects_long_commands = false;
    snapshot
}

/// The answer comes once every transaction that is writing on the publisher has ended.
pub fn ask_for_snapshot(walsender: &mut Connection, prefix: &str) -> Result {
    let name = format!("{prefix}_{}", xact::now());
    walsender.send(&format!("CREATE_REPLICATION_SLOT {name} TEMPORARY LOGICAL pgoutput EXPORT_SNAPSHOT"), &[])
}

/// The subscription's slot is its own on that server, and it takes one snapshot at a time.
pub fn copy_slot_prefix(subscription: &Subscription) -> String {
    format!("pg_receiver_copy_{:08x}", origins::slot_number(&subscription.slot_name))
}

/// Ends the walsender if `work` fails or is cancelled. One that is making a slot does not notice that its client has gone.
pub fn ending_on_error<T>(
    publisher: &Publisher,
    walsender: &mut Connection,
    work: impl FnOnce(&mut Connection) -> Result<T>,
) -> Result<T> {
    report::catch(|| work(walsender)).inspect_err(|_| {
        let end =
            |mut other: Connection| other.query("SELECT pg_terminate_backend($1::integer)", &[&walsender.server_pid()]);
        let _ = publisher.clone().until(Some(Instant::now())).sql().and_then(end);
    })
}

/// A walsender that waits for its snapshot does not notice that its client has gone, and keeps its slot.
pub fn end_waiting_snapshots(walsender: &mut Connection, prefix: &str) -> Result {
    let sql = format!(
        "SELECT pg_terminate_backend(active_pid) FROM pg_replication_slots WHERE temporary AND starts_with(slot_name, {})",
        literal(&format!("{prefix}_"))
    );
    match walsender.query(&sql, &[]) {
        // The conninfo named another role then.
        Err(error) if error.code == sqlstate::INSUFFICIENT_PRIVILEGE => Ok(()),
        outcome => outcome.map(drop),
    }
}

/// Meanwhile the subscription shows which transaction it waits for.
pub fn await_snapshot(walsender: &mut Connection, subscription: &Subscription) -> Result<Snapshot> {
    let show = |text: &str| subscription.key().with(|entry| entry.status.awaited = Text::new(text));
    let mut watcher = None;
    let mut looked_at = Instant::now();
    let mut probed_at = Instant::now();
    let waited = process::poll(None, || {
        if subscription.speaks_sql() && looked_at.elapsed() >= LOOK_EVERY {
            // A publisher that has no connection to spare still gives the snapshot.
            show(&awaited_transaction(subscription, &mut watcher, walsender.server_pid()).unwrap_or_default());
            looked_at = Instant::now();
        }
        if probed_at.elapsed() >= walsender.patience {
            walsender.require_running()?;
            probed_at = Instant::now();
        }
        Ok(walsender.has_answer()?.then_some(()))
    });
    show("");
    waited.and_then(|_| read_snapshot(walsender))
}

pub fn read_snapshot(walsender: &mut Connection) -> Result<Snapshot> {
    record! { struct Created { _slot: String, lsn: Option<Lsn>, name: String } }
    let Created { lsn, name, .. } = crate::row::first(walsender.rows()?).read()?;
    Ok(Snapshot { lsn: lsn.ok_or_else(|| Error::protocol("a slot with no position"))?, name })
}

fn awaited_transaction(
    subscription: &Subscription,
    watcher: &mut Option<Connection>,
    walsender: i32,
) -> Result<String> {
    let sql = "SELECT format('waiting for transaction %s on the publisher to end, before tables can be copied: %s', w.transactionid, coalesce(
            (SELECT format('prepared as %L', gid) FROM pg_prepared_xacts WHERE transaction = w.transactionid),
            (SELECT concat('process ', pid, ' of role ' || usename, ', open since ' || date_trunc('second', xact_start))
             FROM pg_stat_activity WHERE backend_xid = w.transactionid)))
        FROM pg_locks w WHERE pid = $1::integer AND NOT granted AND locktype = 'transactionid'
        UNION ALL SELECT 'waiting for the publisher, a standby, to replay a list of its primary''s running transactions: ' ||
            CASE WHEN pg_is_wal_replay_paused() THEN 'replay is paused there, so run pg_wal_replay_resume()'
                 ELSE 'run pg_log_standby_snapshot() on the primary, and let its open transactions end' END
        WHERE pg_is_in_recovery()";
    let connection = match watcher {
        Some(connection) => connection,
        None => watcher.insert(Publisher::of(subscription)?.sql()?),
    };
    connection.one(sql, &[&walsender])?.value()
}

pub fn plugin_hint(error: Error, plugin: &str) -> Error {
    match error.code.as_str() {
        sqlstate::INSUFFICIENT_PRIVILEGE | sqlstate::UNDEFINED_FILE if plugin != "pgoutput" => {
            error.hint(plugin_advice(plugin))
        }
        _ => error,
    }
}

pub fn plugin_advice(plugin: &str) -> String {
    format!(
        "Install the library {plugin} on the publisher, and add it to output_plugin_libraries there if that setting exists."
    )
}

/// A slot that is not there counts as dropped. It does not use WAIT: that would outlast our connection, and take the
/// slot from whoever is using it at their next reconnection.
pub fn drop_slot(walsender: &mut Connection, slot: &str) -> Result {
    let command = format!("DROP_REPLICATION_SLOT {}", quoted(slot));
    let deadline = Instant::now() + SLOT_RELEASE;
    let attempt = || match walsender.query(&command, &[]) {
        Err(error) if error.code == sqlstate::OBJECT_IN_USE && Instant::now() < deadline => Ok(None),
        Err(error) if error.code != sqlstate::UNDEFINED_OBJECT => Err(error),
        _ => Ok(Some(())),
    };
    process::poll(None, attempt).map(drop)
}

pub fn set_failover(walsender: &mut Connection, slot: &str, failover: bool) -> Result {
    walsender.query(&format!("ALTER_REPLICATION_SLOT {} (FAILOVER {failover})", quoted(slot)), &[]).map(drop)
}

/// What a worker asks the plugin for, until it meets something that cannot come that way.
#[derive(Clone, Copy)]
pub struct Wire {
    pub binary: bool,
    /// Large transactions are sent while they are in progress.
    pub streams: bool,
}

impl Default for Wire {
    fn default() -> Wire {
        Wire { binary: true, streams: true }
    }
}

pub fn plugin_options(subscription: &Subscription, major: i32, wire: Wire) -> BTreeMap<String, String> {
    let publications = list(&subscription.publications, |name| quoted(name));
    let captures = subscription.capture_secret.is_some();
    let mut options = BTreeMap::new();
    let mut set = |name: &str, value: &str| options.insert(name.to_owned(), value.to_owned());
    if !subscription.stream().has_publications {
        set("include_transaction", "on");
    } else {
        set("publication_names", &publications);
        set("proto_version", "1");
        if major >= 14 {
            set("binary", &wire.binary.to_string());
            if captures {
                set("messages", "true");
            } else {
                // Not with captured DDL: a streamed message does not say which savepoint it belongs to.
                set("proto_version", "2");
                set("streaming", "on");
            }
        }
        if subscription.two_phase {
            set("proto_version", "3");
            set("two_phase", "on");
        }
    }
    let given = subscription.plugin_options.iter();
    options.extend(
        given.map(|(name, value)| (name.clone(), value.as_str().map_or_else(|| value.to_string(), str::to_owned))),
    );
    options.retain(|name, _| wire.streams || name != "streaming");
    options
}

pub fn start(walsender: &mut Connection, subscription: &Subscription, from: Lsn, wire: Wire) -> Result {
    let options = plugin_options(subscription, walsender.server_major(), wire);
    let option = |(name, value): (String, String)| {
        let is_plain = name.bytes().all(|byte| byte.is_ascii_lowercase() || byte == b'_');
        format!("{} {}", if is_plain { name } else { quoted(&name) }, literal(&value))
    };
    let command = format!(
        "START_REPLICATION SLOT {} LOGICAL {from} ({})",
        quoted(&subscription.slot_name),
        list(options, option)
    );
    walsender.send(&command, &[])?;
    walsender.await_copy().map(drop).map_err(|error| plugin_hint(error, &subscription.plugin))
}
