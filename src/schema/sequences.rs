//! Brings sequences up to the publisher's. None ever moves backward, unless it cycles.
use super::create::{self, Within};
use super::ddl::Ddl;
use super::localize::with_schema;
use super::object;
use crate::background::to_end;
use crate::catalog::mapping;
use crate::catalog::subscription::Subscription;
use crate::error::{Error, Kind, Result};
use crate::pg::libpq::Connection;
use crate::pg::{spi, xact};
use crate::publisher::sequences::{self, LOCKED_TOGETHER, Reach, Sequence};
use crate::row::{record, records};
use crate::sqlstate;
use std::collections::HashSet;

pub const OUT_OF_RANGE: &str = sqlstate::NUMERIC_VALUE_OUT_OF_RANGE;
/// Planning a union takes more than linear time.
const READ_TOGETHER: usize = 25;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Effort {
    Routine,
    Thorough,
}

pub struct Synced {
    pub moved: u64,
    /// The publisher's sequences that were not looked at, or have no like here.
    pub left: Vec<String>,
    pub pairs: Vec<Pair>,
}

/// A sequence on one server, and the one that goes on from it on the other.
#[derive(Clone, Copy, serde::Serialize, serde::Deserialize)]
pub struct Pair {
    pub from: u32,
    pub to: u32,
    pub ascends: bool,
    pub may_go_back: bool,
}

/// A column's own sequence here is preferred to one of the same name, so that `map_table` is honoured. A column that owns
/// several has them matched by name.
const LOCAL: &str = "SELECT s.seqrelid::regclass, value, seqincrement > 0,
        value BETWEEN seqmin AND seqmax AND has_table_privilege($3::oid, s.seqrelid, 'UPDATE'), coalesce(called, true),
        CASE WHEN value IS NULL THEN false
             WHEN seqcycle AND $4::boolean THEN value IS DISTINCT FROM pg_sequence_last_value(s.seqrelid)
             ELSE coalesce(sign(seqincrement) * (value::numeric - pg_sequence_last_value(s.seqrelid)) > 0, true) END, r.name,
        seqcycle AND $4::boolean, r.oid, s.seqrelid,
        CASE WHEN NOT seqcycle AND ($5::boolean OR NOT EXISTS (
            SELECT FROM receiver.owned_object WHERE (object, class) = (s.seqrelid, 'pg_class'::regclass) AND is_created)) THEN seqincrement ELSE 1 END
    FROM (SELECT *, count(*) OVER (PARTITION BY tab, col) = 1 AS is_only
          FROM jsonb_to_recordset($2::jsonb) r (oid bigint, name text, tab bigint, col text, value bigint, called boolean)) r
    LEFT JOIN receiver.table_state t ON t.subscription = $1::integer AND t.remote_oid = r.tab
    LEFT JOIN pg_attribute a ON a.attrelid = to_regclass(quote_ident(local_schema) || '.' || quote_ident(local_name)) AND a.attname = r.col::name AND is_only
    JOIN pg_sequence s ON s.seqrelid = coalesce(to_regclass(pg_get_serial_sequence(a.attrelid::regclass::text, a.attname)), to_regclass(r.name))";

record! {
    /// A row of [`LOCAL`].
    struct Local {
        name: String, value: Option<i64>, ascends: bool, can_be_set: bool, called: bool, is_behind: bool, remote_name: String,
        may_go_back: bool, remote_oid: u32, oid: u32,
        /// It moves by whole steps of this size, so that sequences which were set apart give no value twice.
        step: i64,
    }
}

/// Beside the stream: sets the needed sequences that are here and have been called.
pub fn keep_up(subscription: &Subscription, listed: Vec<Sequence>) -> Result {
    set(subscription, listed, Effort::Routine).map(drop)
}

/// For an application that is about to use them.
pub fn sync(subscription: &Subscription, publisher: &mut Connection) -> Result<Synced> {
    let mut all =
        publisher.until_unlocked(|publisher| to_end(sequences::list(publisher, &subscription.publications)))?;
    if subscription.brings_all() {
        all.iter_mut().for_each(Sequence::widen_reach);
    }
    let mut wanted: Vec<&mut Sequence> =
        all.iter_mut().filter(|sequence| sequence.is_wanted(Effort::Thorough)).collect();
    publisher.until_unlocked(|publisher| to_end(sequences::read_values(publisher, &mut wanted)))?;
    // One that has been set or restarted and not called since shows its value only when it is read as a table.
    let is_unread = |sequence: &&mut Sequence| sequence.is_wanted(Effort::Thorough) && sequence.value.is_none();
    for some in all.iter_mut().filter(is_unread).collect::<Vec<_>>().chunks_mut(READ_TOGETHER) {
        let read = |(at, sequence): (usize, &&mut Sequence)| {
            format!("SELECT last_value, is_called, {at} FROM {}", sequence.name)
        };
        let sql = some.iter().enumerate().map(read).collect::<Vec<_>>().join(" UNION ALL ") + " ORDER BY 3";
        record! { struct State { last_value: i64, is_called: bool } }
        for (sequence, state) in some.iter_mut().zip(records::<State>(publisher.query(&sql, &[])?)?) {
            sequence.value = Some(state.last_value);
            sequence.called = Some(state.is_called);
        }
    }
    if subscription.create_tables {
        create_standalone(subscription, publisher, &all)?;
    }
    set(subscription, all, Effort::Thorough)
}

impl Sequence {
    /// In a whole database, only an extension's sequence may be out of the role's reach.
    fn widen_reach(&mut self) {
        if self.readable || self.standalone {
            self.reach = Reach::Needed;
        }
    }
    fn is_wanted(&self, effort: Effort) -> bool {
        self.readable && (self.reach == Reach::Needed || self.reach == Reach::Nearby && effort == Effort::Thorough)
    }
}

/// A needed sequence that cannot be read or set is an error, though the others are still set.
fn set(subscription: &Subscription, mut all: Vec<Sequence>, effort: Effort) -> Result<Synced> {
    let schemas = mapping::schemas(subscription.id)?;
    for sequence in all.iter_mut().filter(|sequence| sequence.readable) {
        sequence.name = with_schema(&sequence.name, &schemas).unwrap_or(std::mem::take(&mut sequence.name));
    }
    all.retain(|sequence| !sequence.name.starts_with("receiver."));
    let mut left: Vec<String> = all.iter().map(|sequence| sequence.name.clone()).collect();
    let mut failure = all.iter().find(|sequence| sequence.reach == Reach::Needed && !sequence.readable).map(unreadable);
    let mut wanted: Vec<Sequence> = all.into_iter().filter(|sequence| sequence.is_wanted(effort)).collect();
    // The sequences of one column are looked up together.
    wanted.sort_by(|one, other| (one.tab, &one.col).cmp(&(other.tab, &other.col)));
    let columns: Vec<&[Sequence]> =
        wanted.chunk_by(|one, next| one.col.is_some() && (one.tab, &one.col) == (next.tab, &next.col)).collect();
    let mut moved = 0;
    let mut matched = HashSet::new();
    let mut pairs = Vec::new();
    for some in columns.chunks(LOCKED_TOGETHER) {
        let some = serde_json::to_value(some.iter().copied().flatten().collect::<Vec<&Sequence>>())?;
        // No roll-back undoes `setval`.
        xact::without_keeping_locks(|| {
            let is_thorough = effort == Effort::Thorough;
            for local in records::<Local>(spi::query(
                LOCAL,
                &[&subscription.id, &some, &subscription.owner(), &is_thorough, &subscription.expects_writes()],
            )?)? {
                if local.is_behind && !local.can_be_set {
                    failure.get_or_insert_with(|| out_of_range(&local));
                } else if local.is_behind {
                    moved += u64::from(move_up(&local)?);
                }
                pairs.push(Pair {
                    from: local.remote_oid,
                    to: local.oid,
                    ascends: local.ascends,
                    may_go_back: local.may_go_back,
                });
                matched.insert(local.remote_name);
            }
            Ok(())
        })?;
    }
    left.retain(|name| !matched.contains(name));
    failure.map_or(Ok(Synced { moved, left, pairs }), Err)
}

/// One that has been restarted and not yet called has no last value, but may be ahead all the same.
fn move_up(local: &Local) -> Result<bool> {
    let before = if local.ascends { "<" } else { ">" };
    let behind = if local.may_go_back { "<>" } else { before };
    let sql = format!(
        "SELECT setval($1::regclass, (last_value + ceil(($2::numeric - last_value) / $4::bigint) * $4::bigint)::bigint, $3::boolean)
         FROM {} WHERE last_value {behind} $2::bigint OR last_value = $2::bigint AND NOT is_called AND $3::boolean",
        local.name
    );
    Ok(!spi::dynamic(&sql, &[&local.name, &local.value, &local.called, &local.step])?.is_empty())
}

fn out_of_range(Local { name, value, .. }: &Local) -> Error {
    let message = format!("sequence {name} cannot be set to the publisher's value, {}", value.unwrap_or_default());
    Error::coded(Kind::Setup, OUT_OF_RANGE, message)
        .hint("Widen it with ALTER SEQUENCE, or grant the subscription's owner UPDATE on it.")
}

fn unreadable(Sequence { name, .. }: &Sequence) -> Error {
    Error::setup(
        format!("sequence {name} cannot be read on the publisher"),
        format!("GRANT SELECT ON SEQUENCE {name} there, and USAGE on its schema, to the role in the conninfo."),
    )
}

/// No table has brought these here, but the application will need them.
fn create_standalone(subscription: &Subscription, publisher: &mut Connection, sequences: &[Sequence]) -> Result {
    let mut keys = Vec::new();
    let schemas = mapping::schemas(subscription.id)?;
    for sequence in sequences.iter().filter(|sequence| sequence.standalone && sequence.is_wanted(Effort::Routine)) {
        if spi::one(
            "SELECT to_regclass($1) IS NULL",
            &[with_schema(&sequence.name, &schemas).as_ref().unwrap_or(&sequence.name)],
        )?
        .flag()
        {
            keys.push(object::table_key(sequence.oid));
        }
    }
    if keys.is_empty() {
        return Ok(());
    }
    let ddl = Ddl { subscription, lsn: subscription.key().with(|entry| entry.status.applied_lsn) };
    create::plan(ddl, &object::describe(publisher, subscription, &keys)?)?;
    create::tables_and_types(ddl, Within::ThisTransaction)
}
