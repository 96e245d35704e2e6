//! A connection that decodes ranges of the log by SQL, from a temporary copy of the subscription's slot.
use super::Publisher;
use super::position::FLUSHED;
use crate::catalog::origins;
use crate::catalog::subscription::Subscription;
use crate::error::{Error, Kind, Result};
use crate::pg::libpq::{Buffer, Connection, Received};
use crate::pg::socket::Socket;
use crate::pg::text::literal;
use crate::row::{Row, first, list, record};
use std::collections::BTreeMap;
use std::time::Instant;
use stream::Lsn;
use stream::ranges::Range;

/// pgoutput leaves some memory behind with each call.
const RANGES_OF_A_CONNECTION: u32 = 32;
/// A decoder whose result lies unread for so long is ended, since it holds a snapshot.
const UNREAD_FOR: &str = "30 s";

record! {
    pub struct Outlook {
        pub flushed: Lsn,
        pub restart: Lsn,
        pub confirmed: Lsn,
        pub active_pid: Option<i32>,
        pub free_slots: i32,
        pub free_connections: i32,
        pub has_writers: bool,
        /// Tells this run of this server from any other that the conninfo may lead to.
        pub server: String,
        pub obstacle: Option<String>,
    }
}

impl Outlook {
    /// A walsender can answer too.
    pub fn query(slot: &str) -> String {
        format!("{FLUSHED} {}", include_str!("../../sql/publisher/outlook.sql").replace("@slot@", &literal(slot)))
    }

    pub fn of(row: Row) -> Result<Outlook> {
        row.found()?.ok_or_else(|| refusal("the slot is gone"))
    }

    pub fn require_fit(&self) -> Result {
        self.obstacle.as_deref().map_or(Ok(()), |obstacle| Err(refusal(obstacle)))
    }

    /// How many more decoders leave the publisher a slot and a few connections.
    pub fn room(&self) -> usize {
        (self.free_slots - 1).min(self.free_connections - 3).max(0) as usize
    }
}

pub fn refusal(reason: &str) -> Error {
    Error::new(Kind::Publisher, reason)
}

/// A statement that moves a slot on to `lsn`, unless it is further on or another is using it.
pub fn advance(slot: &str, lsn: Lsn) -> String {
    format!(
        "SELECT pg_replication_slot_advance(slot_name, '{lsn}') FROM pg_replication_slots
         WHERE slot_name = {} AND confirmed_flush_lsn <= '{lsn}' AND coalesce(active_pid = pg_backend_pid(), true);",
        literal(slot)
    )
}

fn slot_prefix(subscription: &Subscription) -> String {
    format!("pg_receiver_range_{:08x}_", origins::slot_number(&subscription.slot_name))
}

/// For a worker that cannot read its decoders. It goes on with the walsender.
pub fn end_unread(publisher: &mut Connection, subscription: &Subscription) -> Result {
    let sql = "SELECT pg_terminate_backend(pid) FROM pg_replication_slots JOIN pg_stat_activity ON pid = active_pid
        WHERE temporary AND starts_with(slot_name, $1) AND wait_event = 'ClientWrite' AND xact_start < now() - $2::interval";
    publisher.query(sql, &[&slot_prefix(subscription), &UNREAD_FOR]).map(drop)
}

pub struct Decoder {
    connection: Connection,
    slot: String,
    /// It would pass over what commits before this.
    copied_at: Lsn,
    ranges: u32,
    is_sending: bool,
    sent: u64,
    heard_at: Option<Instant>,
}

pub enum Progress {
    Decoding,
    Sending,
    Done { bytes: u64, restart: Lsn },
}

impl Decoder {
    pub async fn open(subscription: &Subscription, server: &str) -> Result<Decoder> {
        let mut connection = Publisher::of(subscription)?.in_background().await?;
        let slot = format!("{}{}", slot_prefix(subscription), connection.server_pid());
        let free = "current_setting('max_replication_slots')::integer - (SELECT count(*) FROM pg_replication_slots)";
        // Version 18 only warns that it has skipped a publication.
        let sql = format!(
            "SET client_connection_check_interval = '1s'; SET work_mem = '16MB'; SET client_min_messages = warning;
             SELECT set_config(name, '2GB', false) FROM pg_settings
             WHERE name = 'temp_file_limit' AND setting = '-1' AND current_setting('is_superuser')::boolean;
             SELECT pg_copy_logical_replication_slot({}, '{slot}', true) WHERE extract(epoch FROM pg_postmaster_start_time()) = {} AND {free} > 1;
             SELECT confirmed_flush_lsn FROM pg_replication_slots WHERE slot_name = '{slot}' AND {free} > 0",
            literal(&subscription.slot_name),
            literal(server)
        );
        let Some(copied_at) = connection.ask(&sql, &[]).await?.value()? else {
            return Err(refusal("the publisher has no slot to spare, or the conninfo has led to another server"));
        };
        Socket(connection.socket()).reserve();
        Ok(Decoder { connection, slot, copied_at, ranges: 0, is_sending: false, sent: 0, heard_at: None })
    }

    /// `options` are the plugin's. The slot ends up after the last record that was read, which may be past the range's end.
    pub fn ask(&mut self, range: Range, options: &BTreeMap<String, String>) -> Result {
        if range.from < self.copied_at {
            return Err(refusal("another has moved the slot"));
        }
        let slot = &self.slot;
        let options = options.iter().filter(|(name, _)| range.streams || *name != "streaming");
        let sql = format!(
            "{} COPY (SELECT data FROM pg_logical_slot_get_binary_changes('{slot}', '{}', NULL, {})) TO STDOUT (FORMAT binary);
             SELECT restart_lsn FROM pg_replication_slots WHERE slot_name = '{slot}'",
            advance(slot, range.from),
            range.upto,
            list(options, |(name, value)| format!("{}, {}", literal(name), literal(value)))
        );
        self.ranges += 1;
        (self.is_sending, self.sent, self.heard_at) = (false, 0, None);
        self.connection.send(&sql, &[])
    }

    /// Passes on the messages that have come, until `take` says that it has enough.
    pub fn read(&mut self, mut take: impl FnMut(&[u8]) -> Result<bool>) -> Result<Progress> {
        if !self.is_sending {
            if !self.connection.has_answer()? {
                return self.await_more();
            }
            self.connection.await_copy()?;
            self.is_sending = true;
        }
        let mut buffer = Buffer::default();
        loop {
            match self.connection.copy_data(&mut buffer)? {
                Received::Data(row) => {
                    let Some(message) = stream::copy::binary_value(row)? else { continue };
                    self.sent += message.len() as u64;
                    if !take(message)? {
                        return Ok(Progress::Sending);
                    }
                }
                Received::Dry if self.connection.has_read_more()? => self.heard_at = None,
                Received::Dry => return self.await_more(),
                Received::Done => {
                    let restart = first(self.connection.rows()?).value()?;
                    return Ok(Progress::Done { bytes: self.sent, restart });
                }
            }
        }
    }

    fn await_more(&mut self) -> Result<Progress> {
        if self.heard_at.get_or_insert_with(Instant::now).elapsed() >= self.connection.patience {
            self.heard_at = None;
            self.connection.require_running()?;
        }
        Ok(if self.sent > 0 { Progress::Sending } else { Progress::Decoding })
    }

    pub fn socket(&self) -> i32 {
        self.connection.socket()
    }

    pub fn is_worn(&self) -> bool {
        self.ranges >= RANGES_OF_A_CONNECTION
    }
}
