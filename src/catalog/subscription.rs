//! A subscription's options.
use super::format::{Format, Traits};
use super::registry::Key;
use super::secrets;
use crate::error::{Error, Kind, Result};
use crate::pg::{Oid, role, shared, spi};
use crate::row::Row;
use crate::sqlstate;
use serde::Deserialize;
use serde_json::{Map, Value, json};
use std::collections::BTreeMap;
use stream::Lsn;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OnConflict {
    Stop,
    RemoteWins,
    LocalWins,
    LatestWins,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OnError {
    Stop,
    Park,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Origin {
    Any,
    None,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Objects {
    Needed,
    All,
}

/// What becomes of a new table or column, if the subscription has a mask.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Unreviewed {
    Withhold,
    Pass,
}

/// Deliberately not `Debug`: it holds a password.
#[derive(Clone, Deserialize)]
pub struct Subscription {
    pub id: i32,
    pub name: String,
    owner_oid: u32,
    pub owner_is_superuser: bool,
    pub conninfo: String,
    pub publications: Vec<String>,
    pub slot_name: String,
    pub create_slot: bool,
    pub create_tables: bool,
    pub copy_data: bool,
    #[serde(with = "super::lsn_text")]
    pub start_lsn: Lsn,
    format: Format,
    pub plugin: String,
    pub plugin_options: BTreeMap<String, Value>,
    pub follow_ddl: bool,
    pub on_conflict: OnConflict,
    pub on_error: OnError,
    pub origin: Origin,
    pub apply_workers: usize,
    pub copy_workers: usize,
    pub decoders: usize,
    pub exclude: Vec<String>,
    /// A second; 0 for no limit.
    pub copy_rate_bytes: u64,
    snapshot_seconds: f64,
    pub delay_micros: i64,
    pub failover: bool,
    pub(super) declared: bool,
    /// Microseconds since 2000.
    pub created_micros: i64,
    #[serde(with = "super::lsn_text")]
    pub skip_lsn: Lsn,
    pub capturing: bool,
    pub capture_secret: Option<String>,
    pub objects: Objects,
    pub two_phase: bool,
    /// The one that `clone` makes on the publisher.
    pub own_publication: Option<String>,
    pub audit_seconds: f64,
    /// A switchover or a cutover has given this side to the application.
    pub is_handed_over: bool,
    /// It has had an expression for a column of the publisher's.
    pub has_mask: bool,
    pub unreviewed: Unreviewed,
    pub started: bool,
}

macro_rules! select {
    ($rows:literal) => {
        concat!(
            "SELECT to_jsonb(s) || jsonb_build_object(
                'owner_oid', owner::oid::bigint,
                'owner_is_superuser', EXISTS (SELECT FROM pg_roles WHERE oid = owner AND rolsuper),
                'delay_micros', (extract(epoch FROM apply_delay) * 1e6)::bigint,
                'copy_rate_bytes', pg_size_bytes(copy_rate),
                'snapshot_seconds', extract(epoch FROM max_snapshot_age),
                'audit_seconds', extract(epoch FROM audit),
                'created_micros', (extract(epoch FROM created_at - '2000-01-01 00:00+00') * 1e6)::bigint,
                'started', EXISTS (SELECT FROM receiver.started WHERE subscription = s.id AND database = $1::oid))
            FROM ",
            $rows
        )
    };
}

/// A subscription that is not stored yet, so that the transaction has written nothing for it.
pub struct Draft {
    /// Its `id` is 0.
    pub subscription: Subscription,
    row: Value,
}

impl Draft {
    pub fn insert(self) -> Result<Subscription> {
        let sql = "INSERT INTO receiver.subscription SELECT * FROM jsonb_populate_record(NULL::receiver.subscription,
            $1::jsonb || jsonb_build_object('id', nextval('receiver.subscription_id_seq')))";
        spi::execute(sql, &[&self.row])?;
        Subscription::named(&self.subscription.name)
    }
}

impl Subscription {
    pub fn by_id(id: i32) -> Result<Option<Subscription>> {
        Ok(Subscription::select(Some(id), None)?.pop())
    }

    pub fn by_name(name: &str) -> Result<Option<Subscription>> {
        Ok(Subscription::select(None, Some(name))?.pop())
    }

    pub fn named(name: &str) -> Result<Subscription> {
        Subscription::by_name(name)?.ok_or_else(|| {
            Error::coded(Kind::Setup, sqlstate::UNDEFINED_OBJECT, format!("subscription \"{name}\" does not exist"))
                .hint("receiver.status lists those of this database.")
        })
    }

    pub fn all() -> Result<Vec<Subscription>> {
        Subscription::select(None, None)
    }

    /// An option that is not given takes its default from the signature of `receiver.subscribe`.
    pub fn draft(name: &str, owner: Oid, given: Map<String, Value>) -> Result<Draft> {
        let signature = "SELECT string_agg(format('%s AS %I', coalesce(pg_get_function_arg_default(oid, n::integer), 'NULL'), argument), ', ')
            FROM pg_proc, unnest(proargnames) WITH ORDINALITY a (argument, n) WHERE oid = 'receiver.subscribe'::regproc";
        let format: Format = given.get("format").cloned().map_or(Ok(Format::Pgoutput), serde_json::from_value)?;
        let derived = json!({
            "id": 0, "name": name, "slot_name": name, "publications": [], "plugin": format.traits().default_plugin, "plugin_options": {},
            "declared": false, "capturing": false, "is_handed_over": false, "has_mask": false, "owner": owner.to_u32().to_string(),
        });
        let sql = format!(
            "SELECT to_jsonb(defaults) || $1::jsonb || $2::jsonb || jsonb_build_object('created_at', now()) FROM (SELECT {}) defaults",
            spi::one(signature, &[])?.text()
        );
        let row: Value = crate::row::first(spi::dynamic(&sql, &[&derived, &sealed(given)?])?).json()?;
        let sql = select!("jsonb_populate_record(NULL::receiver.subscription, $2::jsonb) s");
        Ok(Draft { subscription: Subscription::open(spi::one(sql, &[&shared::database(), &row])?)?, row })
    }

    fn select(id: Option<i32>, name: Option<&str>) -> Result<Vec<Subscription>> {
        let sql = select!(
            "receiver.subscription s WHERE id = coalesce($2::integer, id) AND name = coalesce($3, name) ORDER BY id"
        );
        spi::query(sql, &[&shared::database(), &id, &name])?.into_iter().map(Subscription::open).collect()
    }

    fn open(row: Row) -> Result<Subscription> {
        let mut subscription: Subscription = row.json()?;
        secrets::open(&mut subscription.conninfo)?;
        subscription.capture_secret.iter_mut().try_for_each(secrets::open)?;
        if subscription.has_mask {
            crate::pg::tempfile::encrypt_from_now_on();
        }
        Ok(subscription)
    }

    /// Has the subscription read again if its owner has become a superuser since, or has ceased to be one.
    pub fn require_same_trust(&self) -> Result {
        if role::is_superuser(self.owner()) == self.owner_is_superuser {
            return Ok(());
        }
        Err(Error::new(Kind::Reconnect, "the rights of the subscription's owner have changed"))
    }

    pub fn key(&self) -> Key {
        Key { database: shared::database(), id: self.id }
    }

    pub fn owner(&self) -> Oid {
        self.owner_oid.into()
    }

    #[inline]
    pub fn stream(&self) -> &'static Traits {
        self.format.traits()
    }

    /// Whether the publisher may be sent SQL, rather than replication commands alone. Ranges are tried either way.
    pub fn speaks_sql(&self) -> bool {
        self.create_slot || self.copy_data || self.create_tables
    }

    /// Whether the publisher's catalog says which tables to expect.
    pub fn reads_catalog(&self) -> bool {
        self.stream().has_publications && self.speaks_sql()
    }

    /// Whether the tables' first rows come by a copy, which holds all that was written before the slot.
    pub fn begins_with_copy(&self) -> bool {
        self.copy_data && self.reads_catalog()
    }

    pub fn follows_schema(&self) -> bool {
        self.follow_ddl && self.reads_catalog()
    }

    /// Whether schema changes have to be found by asking, since no trigger reports them.
    pub fn polls_schema(&self) -> bool {
        self.follows_schema() && self.capture_secret.is_none()
    }

    pub fn brings_all(&self) -> bool {
        self.objects == Objects::All
    }

    /// Whether its options say that this side is written to as well.
    pub fn expects_writes(&self) -> bool {
        self.origin == Origin::None || matches!(self.on_conflict, OnConflict::LocalWins | OnConflict::LatestWins)
    }

    /// A number that moves once an interval of the audit.
    pub fn audit_round(&self) -> i64 {
        crate::pg::xact::now().checked_div(self.audit_interval().as_micros() as i64).unwrap_or_default()
    }

    pub fn max_snapshot_age(&self) -> std::time::Duration {
        std::time::Duration::try_from_secs_f64(self.snapshot_seconds).unwrap_or_default()
    }

    pub fn audit_interval(&self) -> std::time::Duration {
        std::time::Duration::try_from_secs_f64(self.audit_seconds).unwrap_or_default()
    }

    /// Takes effect at commit.
    pub fn set_handed_over(&self, is_handed_over: bool) -> Result {
        super::watch::changed();
        spi::execute(
            "UPDATE receiver.subscription SET is_handed_over = $2::boolean WHERE id = $1::integer",
            &[&self.id, &is_handed_over],
        )
    }

    /// Refuses what would run `pg_dump` with the server's credentials, and the publisher's statements as their owners.
    pub fn require_superuser(&self, for_what: &str) -> Result {
        if self.owner_is_superuser {
            return self.require_catalog(for_what);
        }
        let message = format!("subscription \"{}\" cannot {for_what}, since its owner is no superuser", self.name);
        Err(Error::coded(Kind::Setup, sqlstate::INSUFFICIENT_PRIVILEGE, message)
            .hint("Have a superuser make the subscription."))
    }

    /// Refuses what needs the publisher's catalog, if that is out of reach.
    pub fn require_catalog(&self, for_what: &str) -> Result {
        let hint = match self.format {
            Format::Raw => "A raw stream has no publications. Subscribe with format => 'pgoutput'.",
            Format::Pgoutput if self.speaks_sql() => return Ok(()),
            Format::Pgoutput => {
                "It was set up to send the publisher no SQL. Allow that with receiver.alter(name, create_tables => true)."
            }
        };
        Err(Error::setup(format!("subscription \"{}\" cannot {for_what}", self.name), hint))
    }

    /// Takes effect at commit.
    pub fn set_started(&self, started: bool) -> Result {
        let sql = match started {
            true => {
                "INSERT INTO receiver.started VALUES ($1::integer, $2::oid) ON CONFLICT (subscription) DO UPDATE SET database = $2::oid"
            }
            false => "DELETE FROM receiver.started WHERE subscription = $1::integer AND $2 IS NOT NULL",
        };
        spi::execute(sql, &[&self.id, &shared::database()])?;
        super::watch::changed();
        self.restart_at_commit();
        Ok(())
    }

    /// A new worker then reads the subscription, and acts on what it finds.
    pub fn restart_at_commit(&self) {
        let key = self.key();
        let name = self.name.clone();
        let slot = self.slot_name.clone();
        let is_clone = self.brings_all();
        crate::pg::hooks::after_commit(move || {
            super::control::restart(key, &name, &slot);
            key.with(|entry| entry.queue.is_clone = is_clone)
        });
    }
}

/// A name for something that a subscription makes on a server, where its slot's name is its own. It needs no quoting.
pub fn derived_name(prefix: &str, slot: &str) -> String {
    let start: String = slot.chars().take(32).collect();
    format!("{prefix}_{start}_{:08x}", super::origins::slot_number(slot))
}

/// Not even for a moment may the table hold a conninfo as it was given: logical decoding shows every version of a row.
pub fn sealed(mut options: Map<String, Value>) -> Result<Value> {
    if let Some(Value::String(conninfo)) = options.get_mut("conninfo").filter(|conninfo| *conninfo != "") {
        *conninfo = secrets::seal(conninfo)?;
    }
    Ok(Value::Object(options))
}

pub fn needs_commit_times() -> Error {
    Error::setup(
        "on_conflict => 'latest_wins' needs track_commit_timestamp",
        "Set track_commit_timestamp = on on this server, and restart it.",
    )
}

pub fn feeds_itself(message: impl Into<String>) -> Error {
    Error::setup(
        message,
        "The conninfo leads to this very database. Give that of another, or map each table to one that is not published.",
    )
}

pub fn slot_exists(slot: &str) -> Error {
    Error::coded(Kind::Setup, sqlstate::DUPLICATE_OBJECT, format!("replication slot \"{slot}\" already exists on the publisher"))
        .hint("Choose another slot_name. If no other subscriber needs its changes, use it with create_slot => false, or drop it there.")
}
