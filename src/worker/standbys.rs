//! Holds acknowledgements back to what this server's standbys have.
//!
//! Origins are in the log, so a standby has the position that matches its rows. It can take over as long as the publisher
//! has not been told of a later one.
use crate::catalog::registry::{Failure, Key};
use crate::error::{Error, Result};
use crate::pg::shared::Text;
use crate::pg::{report, spi, text, xact};
use crate::row::{record, records};
use crate::settings;
use std::time::{Duration, Instant};
use stream::Lsn;
use stream::frame::Feedback;

/// A standby that takes longer than this is named in `status`.
const SLOW: Duration = Duration::from_secs(1);
const LOOK_EVERY: Duration = Duration::from_millis(10);
const LOOK_IDLY_EVERY: Duration = Duration::from_secs(1);

/// A promoted standby has the settings of its old primary, which name the slot that it has itself streamed from.
const SLOTS: &str = "SELECT name, slot_type = 'physical', wal_status = 'lost', active, restart_lsn
    FROM unnest($1::text[]) name LEFT JOIN pg_replication_slots ON slot_name = name::name
    WHERE slot_name IS NOT NULL OR name <> current_setting('primary_slot_name')";

/// Such a standby cannot take over, and if it is our publisher, each side would wait for the other.
const HAS_LOGICAL_STANDBY: &str =
    "SELECT EXISTS (SELECT FROM pg_stat_get_wal_senders() w JOIN pg_replication_slots ON active_pid = w.pid
    WHERE slot_type = 'logical' AND sync_state IN ('sync', 'quorum'))";

/// The standby that is furthest behind.
struct Last {
    has: Lsn,
    name: String,
}

/// If any of this changes, the last answer is void.
#[derive(PartialEq, Eq)]
struct Question {
    slots: String,
    is_synchronous: bool,
    request: u64,
}

pub struct Standbys {
    key: Key,
    /// `None` if there is none to wait for.
    last: Option<Last>,
    /// When they were last looked at, and for what.
    looked: Option<(Instant, Question)>,
    /// A position on this server's disk that they lack, and since when.
    awaited: Option<(Lsn, Instant)>,
    is_slow: bool,
    failure: Option<String>,
}

impl Standbys {
    pub fn new(key: Key) -> Standbys {
        Standbys { key, last: None, looked: None, awaited: None, is_slow: false, failure: None }
    }

    pub fn exist(&self) -> bool {
        self.last.is_some()
    }

    /// A publisher under `remote_apply` goes by the applied position alone.
    pub fn limit(&self, feedback: Feedback) -> Feedback {
        if self.exist() { Feedback { applied: feedback.flushed, ..feedback } } else { feedback }
    }

    pub fn is_slow(&self) -> bool {
        self.is_slow
    }

    /// How far the local log is on disk, here and on every standby. `wanted` is the latest commit that waits for that.
    pub fn flushed(&mut self, wanted: Lsn) -> Result<Lsn> {
        let here = xact::flushed();
        let slots = settings::standby_slots();
        let is_synchronous = xact::flushed_synchronously().is_some();
        if slots.is_empty() && !is_synchronous && !self.exist() {
            self.looked = None;
            return Ok(here);
        }
        let wanted = wanted.min(here);
        let request = self.key.with(|entry| entry.requests.checks);
        // Where there was none to wait for, one may have come.
        let every = match self.last.as_ref().map_or(Lsn::NONE, |last| last.has) < wanted {
            true if settings::sync_mode() => Duration::ZERO,
            true => LOOK_EVERY,
            false => LOOK_IDLY_EVERY,
        };
        let question = Question { slots, is_synchronous, request };
        if self.looked.as_ref().is_none_or(|(at, asked)| at.elapsed() >= every || *asked != question) {
            let slots = &question.slots;
            let found = if xact::is_open() { look(slots) } else { xact::transaction(|| look(slots)) }?;
            self.take(found, wanted, request);
            self.looked = Some((Instant::now(), question));
        }
        Ok(self.last.as_ref().map_or(here, |last| last.has.min(here)))
    }

    fn take(&mut self, found: Found, wanted: Lsn, request: u64) {
        let (last, error) = match found {
            Found::Standbys(last) => (last, None),
            Found::BadSetting(error) => (Some(Last { has: Lsn::NONE, name: String::new() }), Some(error)),
        };
        let has = last.as_ref().map_or(wanted, |last| last.has);
        let has_waited = self.awaited.is_some_and(|(_, since)| since.elapsed() >= SLOW);
        let has_arrived = self.awaited.is_none_or(|(lsn, _)| has >= lsn);
        self.is_slow = has < wanted && (has_waited || self.is_slow && !has_arrived);
        if has_arrived {
            self.awaited = (has < wanted).then(|| (wanted, Instant::now()));
        }
        let waiting = if self.is_slow && error.is_none() { last.as_ref() } else { None };
        let waiting =
            waiting.map(|last| format!("waiting for {}, before the publisher is told of what is applied", last.name));
        let waiting = Text::new(&waiting.unwrap_or_default());
        let failure = error.as_ref().map(Failure::new);
        self.key.with(|entry| {
            entry.status.awaited_standby = waiting;
            entry.status.standby_failed = failure.is_some();
            if let Some(failure) = failure {
                entry.status.failure = failure;
                entry.status.failed_for = request;
            }
        });
        let before = std::mem::replace(&mut self.failure, error.as_ref().map(|error| error.message.clone()));
        if before != self.failure {
            error.iter().for_each(report::warning);
        }
        self.last = last;
    }
}

enum Found {
    Standbys(Option<Last>),
    BadSetting(Error),
}

fn look(setting: &str) -> Result<Found> {
    let bad = |message: String, hint: &str| {
        let detail = "Changes are applied, but none is acknowledged, so the publisher keeps its WAL.";
        Ok(Found::BadSetting(Error::setup(message, hint).detail(detail)))
    };
    let Some(names) = text::split_names(setting) else {
        return bad("pg_receiver.standby_slots is not a list of names".into(), "Separate the names with commas.");
    };
    record! { struct Slot { name: String, is_physical: Option<bool>, is_lost: bool, is_active: bool, has: Lsn } }
    let mut all = Vec::new();
    for Slot { name, is_physical, is_lost, is_active, has } in records(spi::query(SLOTS, &[&names])?)? {
        let fault = match is_physical {
            None => "does not exist on this server",
            Some(false) => "is not a physical slot",
            Some(true) if is_lost => "has been invalidated",
            Some(true) => {
                let state = if is_active { "" } else { ", which is not connected" };
                all.push(Last { has, name: format!("the standby of slot \"{name}\"{state}") });
                continue;
            }
        };
        let hint =
            "Give that standby a slot, with pg_create_physical_replication_slot. Or correct the setting, and reload.";
        return bad(format!("replication slot \"{name}\" in pg_receiver.standby_slots {fault}"), hint);
    }
    if let Some(has) = xact::flushed_synchronously()
        && !spi::one(HAS_LOGICAL_STANDBY, &[])?.flag()
    {
        let names = spi::one("SELECT current_setting('synchronous_standby_names')", &[])?;
        all.push(Last { has, name: format!("the synchronous standbys ({})", names.text()) });
    }
    Ok(Found::Standbys(all.into_iter().min_by_key(|standby| standby.has)))
}
