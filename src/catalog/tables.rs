//! Each published table: where it goes, and how far its copy is.
use super::mapping::{self, Mapping};
use super::subscription::{Origin, Subscription};
use crate::error::{Error, Result};
use crate::pg::spi;
use crate::pg::text::{Name, literal};
use crate::row::{Json, record};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use stream::Lsn;

pub use stream::life::Phase;

/// How a table is published.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Membership {
    pub filter: Option<String>,
    /// By publication, a number for each way in which it has the table, which changes if the table leaves and comes back.
    pub entries: BTreeMap<String, Vec<u64>>,
    /// By publication, the version of its own row, which changes if it stops sending a kind of change and starts again.
    pub versions: BTreeMap<String, Version>,
    /// No publication sends its deletes, or none its truncates, so this side has rows that the publisher no longer does.
    pub keeps_deleted: bool,
    pub skips_inserts: bool,
    pub skips_updates: bool,
    /// `alter` has named publications that send fewer kinds of change, and the stream has not caught up since.
    pub is_provisional: bool,
    /// The columns of its replica identity that are sent, if some are not.
    pub partial_key: Option<Vec<String>>,
    /// For a root with `REPLICA IDENTITY FULL`: the identity's columns of those partitions that have a key instead.
    pub partition_identity: Option<Vec<String>>,
    /// The publisher sends no changes of that partition.
    pub has_unlogged_partition: bool,
    /// By OID.
    pub partitions: BTreeMap<String, Attachment>,
    /// The published columns' numbers, which the stream does not show.
    pub numbers: BTreeMap<String, i16>,
    pub definition: Definition,
}

/// Enough of a table's rows in the publisher's catalog to see that it has been altered.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Definition {
    pub oid: u32,
    pub digest: Option<String>,
    pub last_number: i16,
    /// By number, the `xmin` of each column.
    pub columns: BTreeMap<String, u32>,
}

impl Definition {
    pub fn column_version(&self, number: impl ToString) -> Option<u32> {
        self.columns.get(&number.to_string()).copied()
    }
}

impl Membership {
    /// For a table that is to be copied: its columns here stay as `earlier` has them until its rows are replaced.
    pub fn with_columns_of(&self, earlier: &Membership) -> Membership {
        Membership { numbers: earlier.numbers.clone(), definition: earlier.definition.clone(), ..self.clone() }
    }
    /// Whether the table is meant to differ from the publisher's.
    pub fn omits_changes(&self) -> bool {
        self.omits_more_than(&Membership::default())
    }

    /// Whether it leaves out a kind of change that `other` sends.
    pub fn omits_more_than(&self, other: &Membership) -> bool {
        self.keeps_deleted && !other.keeps_deleted
            || self.skips_inserts && !other.skips_inserts
            || self.skips_updates && !other.skips_updates
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Version {
    /// A digest of its options and its owner.
    pub options: String,
    /// Its OID and `xmin`.
    pub row: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attachment {
    /// The transaction that made it a partition.
    pub by: u32,
    /// It was a table of its own before.
    pub with_rows: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TableState {
    pub id: i32,
    pub subscription: i32,
    pub remote: Name,
    pub remote_oid: u32,
    pub local: Name,
    /// Unknown until it is live.
    pub local_oid: Option<u32>,
    #[serde(with = "super::phase_text")]
    pub state: Phase,
    pub generation: i64,
    pub replace_rows: bool,
    /// A person has asked for that.
    pub is_resync: bool,
    #[serde(with = "super::lsn_text")]
    pub from_lsn: Lsn,
    #[serde(with = "super::lsn_text")]
    pub mixed_until: Lsn,
    #[serde(with = "super::lsn_text")]
    pub stale_at: Lsn,
    /// It joined a table that another source had first.
    pub is_later_source: bool,
    pub storage: String,
    pub membership: Membership,
    pub has_parked: bool,
    /// Some of its columns go to local ones of other names.
    #[serde(default)]
    pub has_places: bool,
    pub mapping: Mapping,
    /// `map_table` has given it another name.
    pub is_renamed: bool,
    /// The audit narrows a table to the rows that pass this condition.
    #[serde(skip)]
    pub slice: Option<String>,
}

macro_rules! select {
    ($filter:literal) => {
        concat!(
            "SELECT to_jsonb(t) || jsonb_build_object(
                'remote', jsonb_build_object('schema', remote_schema, 'name', remote_name),
                'local', jsonb_build_object('schema', local_schema, 'name', local_name),
                'is_later_source', source_key IS NOT NULL,
                'mapping', receiver.mapping(subscription, remote_schema, remote_name),
                'is_renamed', EXISTS (SELECT FROM receiver.table_map m
                                      WHERE (m.subscription, m.remote_schema, m.remote_name) = (t.subscription, t.remote_schema, t.remote_name)),
                'has_places', EXISTS (SELECT FROM receiver.column_place WHERE table_id = t.id),
                'has_parked', EXISTS (SELECT FROM receiver.parked_key WHERE table_id = t.id))
            FROM receiver.table_state t WHERE ",
            $filter
        )
    };
}

pub fn all(subscription: i32) -> Result<Vec<TableState>> {
    spi::documents(select!("subscription = $1::integer ORDER BY id"), &[&subscription])
}

pub fn unready(subscription: i32) -> Result<Vec<TableState>> {
    let sql = select!("subscription = $1::integer AND state NOT IN ('ready', 'unpublished') ORDER BY id");
    spi::documents(sql, &[&subscription])
}

pub fn by_id(id: i32) -> Result<Option<TableState>> {
    spi::one(select!("id = $1::integer"), &[&id])?.json()
}

pub fn by_name(subscription: i32, remote: &Name) -> Result<Option<TableState>> {
    let sql = select!("subscription = $1::integer AND remote_schema = $2 AND remote_name = $3");
    spi::one(sql, &[&subscription, &remote.schema, &remote.name])?.json()
}

pub fn by_oid(subscription: i32, oid: u32) -> Result<Option<TableState>> {
    let sql = select!("subscription = $1::integer AND remote_oid = $2::bigint AND remote_oid <> 0");
    spi::one(sql, &[&subscription, &oid])?.json()
}

/// The published tables, of any subscription, that are applied to `table` or to one that has its columns from it.
pub fn feeding(table: &Name) -> Result<Vec<TableState>> {
    let sql = select!(
        "state <> 'unpublished' AND subscription IN (SELECT id FROM receiver.subscription) AND id = ANY (ARRAY(
            WITH RECURSIVE tree (oid) AS (SELECT to_regclass($1)::oid UNION SELECT inhrelid FROM pg_inherits JOIN tree ON inhparent = tree.oid)
            SELECT id FROM tree JOIN pg_class c USING (oid) JOIN pg_namespace n ON n.oid = relnamespace
            JOIN receiver.table_state ON local_name = relname::text COLLATE \"default\" AND local_schema = nspname::text COLLATE \"default\"))"
    );
    spi::documents(sql, &[&table.quoted()])
}

/// The name under which a published table is applied.
pub fn local_name(subscription: i32, remote: &Name) -> Result<Name> {
    mapping::given_name(subscription, remote)?.map_or_else(|| mapping::in_local_schema(subscription, remote), Ok)
}

/// Keeps other subscriptions from creating or claiming tables until this transaction ends.
pub fn lock_out_others() -> Result {
    spi::execute("LOCK receiver.table_map IN SHARE UPDATE EXCLUSIVE MODE", &[])
}

pub fn register(subscription: &Subscription, remote: &Name, oid: u32, phase: Phase) -> Result<TableState> {
    lock_out_others()?;
    mapping::recognize(subscription.id, remote, oid)?;
    let local = local_name(subscription.id, remote)?;
    let mapping = Mapping::of(subscription.id, remote)?;
    if local.schema == "receiver" {
        return Err(Error::setup(
            format!("table {remote} would go to the schema receiver, which is the extension's here"),
            "Give it another, with receiver.map_schema(name, 'receiver', 'other_name').",
        ));
    }
    if !mapping.constants.is_empty() {
        mapping::require_own_constants(&mapping, remote, &local)?;
    }
    let is_published = "SELECT EXISTS (SELECT FROM pg_publication WHERE puballtables)
        OR EXISTS (SELECT FROM pg_publication_tables WHERE schemaname = $1::name AND tablename = $2::name)";
    if local == *remote && subscription.key().with(|entry| entry.worker.is_own_publisher) {
        return Err(super::subscription::feeds_itself(format!("table {local} would be applied to itself")));
    }
    // In a mesh every node holds every row, so its subscriptions do not divide a table among themselves.
    let divides = subscription.origin == Origin::Any
        || local != *remote
        || !spi::one(is_published, &[&local.schema, &local.name])?.flag();
    // A constant column tells its rows apart.
    let divides = divides && mapping.constants.is_empty();
    let sql = "INSERT INTO receiver.table_state (subscription, remote_schema, remote_name, remote_oid, local_schema, local_name, state, source_key)
        VALUES ($1::integer, $2, $3, $4::bigint, $5, $6, $7, (
            SELECT '{}'::text[] FROM receiver.table_state o
            WHERE local_schema = $5 AND local_name = $6 AND $8::boolean AND o.subscription IN (SELECT id FROM receiver.subscription)
            HAVING bool_or(o.source_key IS NULL)))
        RETURNING id";
    let id = subscription.id;
    let phase = phase.name();
    let row = spi::one(sql, &[&id, &remote.schema, &remote.name, &oid, &local.schema, &local.name, &phase, &divides])?;
    super::proof::start_over(row.value()?)?;
    super::watch::changed();
    spi::one(select!("id = $1::integer"), &[&row.get()])?.json()
}

impl TableState {
    /// For a relation whose rows no stream carries, and which has the publisher's name here.
    pub fn unpublished(subscription: i32, name: &Name, oid: u32, mapping: Mapping) -> TableState {
        TableState {
            id: 0,
            subscription,
            remote: name.clone(),
            remote_oid: oid,
            local: name.clone(),
            local_oid: None,
            state: Phase::Ready,
            generation: 0,
            replace_rows: false,
            is_resync: false,
            from_lsn: Lsn::NONE,
            mixed_until: Lsn::NONE,
            stale_at: Lsn::NONE,
            is_later_source: false,
            storage: String::new(),
            membership: Membership::default(),
            has_parked: false,
            has_places: false,
            mapping,
            is_renamed: false,
            slice: None,
        }
    }

    pub fn is_published(&self) -> bool {
        self.id != 0
    }

    pub fn is_live(&self) -> bool {
        self.state.is_live()
    }

    /// Whether a copy may have brought rows from later than `lsn`.
    pub fn may_be_ahead_of(&self, lsn: Lsn) -> bool {
        !self.is_live() || lsn < self.from_lsn
    }

    /// It has a name of its own here, and so has come without its partitions.
    pub fn is_mapped(&self) -> bool {
        self.is_renamed && self.remote != self.local
    }

    /// Whether it has parked rows that a schema change at `lsn` concerns.
    pub fn has_parked_at(&self, lsn: Lsn) -> bool {
        self.has_parked && self.is_live() && self.from_lsn <= lsn
    }

    /// Whether the publisher's partitions have their like here.
    pub fn mirrors_partitions(&self) -> Result<bool> {
        let sql = "SELECT relkind = 'p' FROM pg_class WHERE oid = to_regclass($1)";
        Ok(!self.is_mapped() && spi::one(sql, &[&self.local.quoted()])?.flag())
    }

    /// Stores its names and what is known of the publisher's table. Its phase and positions are for [`super::life`].
    pub fn save(&self) -> Result {
        let sql = "UPDATE receiver.table_state t
            SET remote_schema = j #>> '{remote,schema}', remote_name = j #>> '{remote,name}', remote_oid = n.remote_oid,
                local_schema = j #>> '{local,schema}', local_name = j #>> '{local,name}', replace_rows = n.replace_rows,
                storage = n.storage, membership = n.membership, is_resync = n.is_resync AND n.replace_rows
            FROM CAST($2 AS jsonb) j, jsonb_populate_record(NULL::receiver.table_state, j) n, receiver.table_state old
            WHERE t.id = $1::integer AND old.id = t.id RETURNING (old.local_schema, old.local_name) <> (t.local_schema, t.local_name), old.membership";
        record! { struct Before { has_moved: bool, membership: Json<Membership> } }
        let Some(before) = spi::one(sql, &[&self.id, &serde_json::to_value(self)?])?.found::<Before>()? else {
            return Ok(());
        };
        if before.has_moved {
            super::watch::changed();
        }
        let then = before.membership.0;
        if self.is_live() && !then.is_provisional && then.omits_more_than(&self.membership) {
            super::proof::keep_rows(self.id, "its publications used to leave out some kinds of change")?;
        }
        Ok(())
    }

    pub fn resync_call(&self, subscription: &Subscription) -> String {
        format!("SELECT receiver.resync({}, {})", literal(&subscription.name), literal(&self.remote.to_string()))
    }
}

/// The table that a user means: by its name on the publisher, or else by its name here.
pub fn named(subscription: &Subscription, name: &Name) -> Result<TableState> {
    let here = || Ok::<_, Error>(all(subscription.id)?.into_iter().find(|table| table.local == *name));
    let found = by_name(subscription.id, name)?.map_or_else(here, |table| Ok(Some(table)))?;
    let message = format!("subscription \"{}\" has no table {name}", subscription.name);
    found.ok_or_else(|| Error::argument(message, "receiver.tables lists them."))
}
