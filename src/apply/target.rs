//! A published table matched to the local one, for the length of one local transaction.
use super::binding::{Announced, Binding, Form, remote_type};
use super::locate::{locate, locate_unpublished};
use super::narrowing::Narrowing;
use super::observers::{self, Observers};
use super::storage::Storage;
use super::transform::Transform;
use super::versions::Versions;
use crate::catalog::format::Traits;
use crate::catalog::sources::Tracker;
use crate::catalog::subscription::{OnConflict, Subscription};
use crate::catalog::tables::TableState;
use crate::error::{Error, Kind, Result};
use crate::pg::Oid;
use crate::pg::codec::{self, Decoder, RemoteType};
use crate::pg::heap::{KeyKind, best_index};
use crate::pg::memory::Arena;
use crate::pg::table::{Index, Table};
use crate::pg::text::ident;
use crate::pg::trigger::stamped_index;
use crate::pg::values::Values;
use crate::publisher::catalog::Published;
use crate::sqlstate;
use std::rc::Rc;
use stream::tuple::{Change, Tuple, Value};

/// Where each published column goes, and how its values are read.
pub struct Columns {
    mapped: Vec<Mapped>,
    /// How many leading columns hold the key.
    key_span: usize,
    key_kind: KeyKind,
    /// By attribute: whether the publisher has the column.
    pub(super) published: Vec<bool>,
}

struct Mapped {
    attribute: usize,
    remote: RemoteType,
    decoder: Decoder,
    /// Reads the key of a row that is to be found, if `decoder` might refuse that.
    key_decoder: Option<Decoder>,
    is_key: bool,
    /// A unique index finds the row without it.
    is_spare: bool,
    narrowing: Option<Narrowing>,
    /// The column is of a type to which it matters in what time zone a value's text is.
    drops_time_zone: bool,
}

pub struct Target {
    pub binding: Rc<Binding>,
    pub(super) storage: Storage,
    pub(super) columns: Columns,
    /// Columns that only this side has, and that have a default.
    pub(super) defaulted: Vec<usize>,
    pub has_local_columns: bool,
    /// Why no row can be found by the key that the publisher sends.
    pub(super) key_fault: Option<Error>,
    pub(super) key: Values,
    pub(super) row: Values,
    /// For what the server allocates during one change.
    pub(super) memory: Option<Arena>,
    pub(super) tracker: Option<Tracker>,
    /// Under `latest_wins`, the attributes of the key that it is stamped by, if every change names that.
    pub(super) stamped_key: Option<Rc<[usize]>>,
    /// If it keeps old rows.
    pub(super) versions: Option<Box<Versions>>,
    /// The unique index by which two keys of the publisher's are the same row here only if they are there.
    pub(super) deciding_index: Option<Oid>,
    /// A version of a row could be refused for what it holds.
    pub(super) may_refuse_versions: bool,
    pub has_unique_key: bool,
    pub observers: Observers,
    /// Its writes can be seen by, or depend on, writes to other tables, so each is made in its turn.
    pub in_turn: bool,
}

impl Target {
    pub fn open(subscription: &Subscription, binding: Rc<Binding>) -> Result<Target> {
        let locate = if binding.table.is_published() { locate } else { locate_unpublished };
        let table = Table::open(locate(subscription, &binding.table.local)?);
        binding.require_same_table(table.oid)?;
        let binding = if binding.needs_transform() { Transform::new(subscription, &binding)?.binding } else { binding };
        let mut columns = Columns::match_up(&binding, &table, subscription.stream())?;
        let is_stored = |at: usize| !table.attributes[at].name.is_empty() && !table.attributes[at].generated;
        let local: Vec<usize> =
            (0..table.attributes.len()).filter(|&at| is_stored(at) && !columns.published[at]).collect();
        let defaulted: Vec<usize> = local.iter().copied().filter(|&at| table.attributes[at].has_default).collect();

        let key_columns = || columns.mapped.iter().filter(|column| column.is_key);
        let mut key: Vec<usize> = key_columns().map(|column| column.attribute).collect();
        let key_index = best_index(&table, |attribute| key.contains(&attribute))
            .filter(|(_, _, unique)| *unique)
            .map(|(index, ..)| index);
        let is_key_intact = !binding.announced.whole_row && key_columns().all(|column| column.decoder.is_lossless());
        let identifies = |attribute: usize| key_index.is_some_and(|index| index.searchable.contains(&attribute));
        let versions = Versions::open(&binding.table, &table, columns.attributes().map(identifies).collect())?;
        let deciding_index =
            key_index.filter(|index| versions.is_none() && is_key_intact && index.plain && index.width == key.len());
        let key_fault = if key_index.is_some() { None } else { key_fault(subscription, &binding, &table, &key) };
        let is_stamped = subscription.on_conflict == OnConflict::LatestWins && !binding.is_rewrite;
        let stamped = if is_stamped { stamped_index(table.oid) } else { None };
        let stamped_key =
            key_index.filter(|index| Some(index.oid) == stamped).map(|index| index.columns.as_slice().into());
        // The current one of a key's rows is that which has NULL for its end.
        let end = versions.as_ref().filter(|versions| versions.repeats_keys()).map(|versions| versions.end);
        key.extend(end);
        let observers = observers::of(&table, &defaulted)?;
        let has_volatile_default = defaulted.iter().any(|&at| table.default_is_volatile(at));
        let may_refuse_versions = table.kind == b'p'
            || table.has_checks
            || table.is_partition
            || table.generated().next().is_some()
            || local.iter().any(|&at| table.attributes[at].not_null)
            || !defaulted.is_empty()
            || !columns.mapped.iter().all(|column| column.decoder.is_lossless());
        let deciding_index = deciding_index.map(|index| index.oid);
        let has_unique_key = key_index.is_some();
        let spare: Vec<bool> = columns.attributes().map(|at| has_unique_key && !identifies(at)).collect();
        columns.mapped.iter_mut().zip(spare).for_each(|(column, is_spare)| column.is_spare = is_spare);
        let tracker = binding.table.is_later_source.then(|| Tracker::open(&binding.table, &table)).transpose()?;
        let row = Values::nulls(&table);
        let key_values = Values::nulls(&table);
        let mut storage = Storage::open(table, key, if end.is_some() { KeyKind::WholeRow } else { columns.key_kind });
        storage.is_key_per_partition =
            binding.table.membership.partition_identity.is_some() && !binding.announced.whole_row;
        Ok(Target {
            tracker,
            stamped_key,
            deciding_index,
            may_refuse_versions,
            has_unique_key,
            key_fault,
            versions: versions.map(Box::new),
            in_turn: observers.exist() || has_volatile_default,
            observers,
            has_local_columns: !local.is_empty(),
            defaulted,
            key: key_values,
            row,
            memory: None,
            storage,
            columns,
            binding,
        })
    }

    /// Fails unless the local table fits the published one.
    pub fn for_published(subscription: &Subscription, state: &TableState, table: &Published) -> Result<Target> {
        Target::open(subscription, Binding::new(Announced::from_catalog(table), state.clone(), Form::Published))
    }

    pub fn table(&self) -> &Table {
        self.storage.root()
    }

    /// `publisher` is its major version.
    pub fn takes_binary(&self, publisher: i32) -> bool {
        self.columns.mapped.iter().all(|column| column.decoder.takes_binary() && !column.remote.differs_in(publisher))
    }

    /// Whether a row can collide with another by more than its key.
    pub fn has_other_constraints(&self) -> bool {
        self.table().indexes.iter().filter(|index| index.refuses).count() > usize::from(self.has_unique_key)
    }

    pub fn close(self) {
        self.storage.close()
    }
}

/// pgoutput leaves a generated column out of the key without a word, and what is left would find some other row.
/// No unique index here is filled by `key`.
fn key_fault(subscription: &Subscription, binding: &Binding, table: &Table, key: &[usize]) -> Option<Error> {
    let Announced { name, whole_row, columns, .. } = &binding.announced;
    let is_rest_generated = |index: &Index| {
        index.unique
            && index.columns.iter().any(|&at| table.attributes[at].generated)
            && index.columns.iter().all(|at| key.contains(at) || table.attributes[*at].generated)
            && key.iter().all(|at| index.columns.contains(at))
    };
    let is_all_sent = |part: &Vec<String>| {
        part.len() == key.len() && columns.iter().all(|column| column.key == part.contains(&column.name))
    };
    let is_partial = binding.table.membership.partial_key.as_ref().is_some_and(is_all_sent)
        || table.indexes.iter().any(is_rest_generated);
    if *whole_row {
        None
    } else if is_partial && !subscription.stream().sends_generated {
        Some(Error::setup(
            format!("the replica identity of table {name} has a generated column, which the publisher does not send"),
            format!(
                "Run ALTER TABLE {name} REPLICA IDENTITY FULL on the publisher. Then, to give up its rows here for the publisher's, run {}.",
                binding.table.resync_call(subscription)
            ),
        ))
    } else if key.is_empty() {
        Some(Error::setup(
            format!("table {name} has no replica identity on the publisher"),
            format!("Give it a primary key, or ALTER TABLE {name} REPLICA IDENTITY FULL."),
        ))
    } else {
        None
    }
}

impl Columns {
    pub fn match_up(binding: &Binding, table: &Table, stream: &Traits) -> Result<Columns> {
        let name = &binding.table.local;
        let mut mapped = Vec::<Mapped>::new();
        for (at, column) in binding.announced.columns.iter().enumerate() {
            let remote = remote_type(column);
            let column_name = ident(&column.name);
            let is_in_place =
                table.attributes.get(at).is_some_and(|same| same.name == column.name && !same.name.is_empty());
            let Some(attribute) = (if is_in_place { Some(at) } else { table.position(&column.name) }) else {
                let message = format!("table {name} has no column {column_name}, which the publisher sends");
                let hint = format!("ALTER TABLE {name} ADD COLUMN {column_name} {}.", remote.describe(column.typmod));
                let mut error = Error::coded(Kind::Setup, sqlstate::UNDEFINED_COLUMN, message).hint(hint);
                error.missing_column = Some(column.name.clone());
                return Err(error);
            };
            let local = &table.attributes[attribute];
            if local.generated && !stream.sends_generated {
                let hint = format!("ALTER TABLE {name} ALTER COLUMN {column_name} DROP EXPRESSION.");
                return Err(Error::setup(
                    format!("column {column_name} of {name} is generated here, but the publisher sends its values"),
                    hint,
                ));
            }
            let decoder =
                Decoder::new(local.type_oid, local.typmod, &remote, column.typmod).passing_unvalidated_checks()?;
            mapped.push(Mapped {
                key_decoder: decoder.for_stored_values(),
                attribute,
                drops_time_zone: remote != RemoteType::BuiltIn(local.type_oid) && remote.has_time_zone(),
                decoder,
                remote,
                is_key: column.key,
                is_spare: false,
                narrowing: Narrowing::of(&binding.table, column, local.type_oid, local.typmod),
            });
        }
        let mut published = vec![false; table.attributes.len()];
        mapped.iter().for_each(|column| published[column.attribute] = true);
        let key_kind = match (binding.announced.whole_row, stream.announces_tables) {
            (true, _) => KeyKind::WholeRow,
            (false, true) => KeyKind::Unique,
            (false, false) => KeyKind::Unknown,
        };
        let key_span = mapped.iter().rposition(|column| column.is_key).map_or(0, |last| last + 1);
        Ok(Columns { mapped, key_span, key_kind, published })
    }

    /// Decodes the values that were sent, and leaves the others as they are.
    #[inline]
    pub fn read(&mut self, tuple: Tuple<'_>, into: &mut Values) -> Result {
        self.mapped.iter_mut().zip(tuple.values()).try_for_each(|(column, value)| {
            if matches!(value, Value::Null) {
                column.decoder.check_null();
            }
            column.read(value, into, Reading::NewValue)
        })
    }

    #[inline]
    pub fn read_key(&mut self, tuple: Tuple<'_>, into: &mut Values) -> Result {
        into.clear();
        let key = self.mapped[..self.key_span].iter_mut().zip(tuple.values()).filter(|(column, _)| column.is_key);
        key.into_iter().try_for_each(|(column, value)| match value {
            Value::Unchanged if self.key_kind == KeyKind::WholeRow && column.is_spare => Ok(()),
            Value::Unchanged if self.key_kind == KeyKind::WholeRow => Err(null_key()),
            Value::Unchanged => Err(Error::protocol("a key without its value")),
            Value::Null if self.key_kind == KeyKind::Unique => Err(null_key()),
            value => column.read(value, into, Reading::Key),
        })
    }

    /// Decodes those of the `wanted` columns that were sent, and returns their attributes.
    pub fn read_some(&mut self, tuple: Tuple<'_>, wanted: &[bool], into: &mut Values) -> Result<Vec<usize>> {
        into.clear();
        let all = self.mapped.iter_mut().zip(tuple.values()).zip(wanted);
        let sent = all.filter(|&((_, value), &is_wanted)| is_wanted && value != Value::Unchanged);
        sent.map(|((column, value), _)| column.read(value, into, Reading::NewValue).map(|()| column.attribute))
            .collect()
    }

    /// By published column.
    pub fn attributes(&self) -> impl Iterator<Item = usize> {
        self.mapped.iter().map(|column| column.attribute)
    }

    pub fn has_canonical_key(&self) -> bool {
        self.mapped.iter().all(|column| !column.is_key || column.decoder.is_canonical())
    }

    pub fn same_key(&self, old: Tuple<'_>, new: Tuple<'_>) -> bool {
        self.mapped
            .iter()
            .zip(old.values().zip(new.values()))
            .all(|(column, (old, new))| !column.is_key || old == new || new == Value::Unchanged)
    }

    /// The attributes for which `tuple` has no value.
    pub fn unsent(&self, tuple: Tuple<'_>) -> Vec<usize> {
        let unsent = self.mapped.iter().zip(tuple.values()).filter(|(_, value)| *value == Value::Unchanged);
        unsent.map(|(column, _)| column.attribute).collect()
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Reading {
    NewValue,
    Key,
}

impl Mapped {
    #[inline]
    fn read(&mut self, value: Value<'_>, into: &mut Values, reading: Reading) -> Result {
        let decoder = match (&mut self.key_decoder, reading) {
            (Some(decoder), Reading::Key) => decoder,
            _ => &mut self.decoder,
        };
        match value {
            Value::Unchanged => {}
            Value::Null => into.set_null(self.attribute),
            Value::Text(bytes) if self.drops_time_zone => {
                let ours = codec::in_our_time_zone(&self.remote, bytes);
                decoder.read_text(ours.as_deref().unwrap_or(bytes), into, self.attribute)
            }
            Value::Text(bytes) => decoder.read_text(bytes, into, self.attribute),
            Value::Binary(bytes) if !decoder.takes_binary() => {
                decoder.read_text(&as_text(&self.remote, bytes)?, into, self.attribute)
            }
            Value::Binary(bytes) if decoder.read_binary(bytes, into, self.attribute) => {}
            Value::Binary(_) => return Err(Error::protocol("a binary value of the wrong length")),
        }
        self.narrowing.as_ref().map_or(Ok(()), |narrowing| narrowing.require_kept(value))
    }
}

/// A built-in type's binary value goes to a column of another type by way of its text.
#[cold]
pub(super) fn as_text(remote: &RemoteType, bytes: &[u8]) -> Result<Vec<u8>> {
    if !remote.travels_in_binary() {
        return Err(needs_text());
    }
    codec::binary_to_text(remote, bytes).ok_or_else(|| Error::protocol("a binary value of the wrong length"))
}

/// Refuses a change that is to be kept for later, if it has binary values that could not be read then.
pub fn require_readable(table: &Announced, change: Change<'_>) -> Result {
    let rows = [change.old_row(), change.new_row()].into_iter().flatten();
    let mut binary = rows
        .flat_map(|row| table.columns.iter().zip(row.values()))
        .filter(|(_, value)| matches!(value, Value::Binary(_)));
    if binary.all(|(column, _)| remote_type(column).travels_in_binary()) { Ok(()) } else { Err(needs_text()) }
}

/// A change that is published through a root names the root's key, but has the values of its partition's.
fn null_key() -> Error {
    Error::setup(
        "the publisher has sent a key that lacks a value, as it does if a partition's replica identity is not its root's",
        "Give them the same one there, then, to give up the table's rows here for the publisher's, call receiver.resync.",
    )
}

pub fn needs_text() -> Error {
    Error::new(Kind::NeedsText, "a column's type cannot be taken in binary, so the stream starts again in text")
}
