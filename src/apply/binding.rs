//! A table as the stream announced it, tied to where it goes.
use crate::catalog::column_history::Column;
use crate::catalog::tables::TableState;
use crate::error::{Error, Kind, Result};
use crate::pg::Oid;
use crate::pg::codec::RemoteType;
use crate::pg::text::{self, Name};
use crate::publisher::catalog::Published;
use serde::{Deserialize, Serialize};
use std::cell::OnceCell;
use std::collections::HashMap;
use std::rc::Rc;
use stream::Lsn;
use stream::message::{self, Message, Relation};
use stream::tuple::{Change, Value};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Announced {
    pub id: u32,
    pub name: Name,
    /// `REPLICA IDENTITY FULL`: the key is the whole row, and need not be unique.
    pub whole_row: bool,
    pub columns: Vec<Column>,
}

impl Announced {
    /// `types` holds the base types that Type messages have named.
    pub fn from_message(relation: &Relation, types: &HashMap<u32, Name>) -> Announced {
        let column = |column: &message::Column| Column {
            name: text::decode(&column.name),
            type_name: String::new(),
            type_oid: column.type_oid,
            typmod: column.typmod,
            base: types.get(&column.type_oid).cloned(),
            key: column.is_key,
        };
        let schema = if relation.schema.is_empty() { "pg_catalog".into() } else { text::decode(&relation.schema) };
        let name = Name { schema, name: text::decode(&relation.name) };
        let columns = relation.columns.iter().map(column).collect();
        Announced { id: relation.id, name, whole_row: relation.identity == b'f', columns }
    }

    pub fn from_catalog(table: &Published) -> Announced {
        let Published { oid, name, identity, columns, .. } = table;
        Announced { id: *oid, name: name.clone(), whole_row: *identity == 'f', columns: columns.clone() }
    }

    /// For values that are all text, whose types therefore do not matter.
    pub fn untyped(id: u32, name: Name, whole_row: bool, columns: impl Iterator<Item = (String, bool)>) -> Announced {
        let column = |(name, key): (String, bool)| Column { name, typmod: -1, key, ..Column::default() };
        Announced { id, name, whole_row, columns: columns.map(column).collect() }
    }

    /// The messages that `from_message` would make it from.
    pub fn to_messages(&self) -> Vec<Vec<u8>> {
        let bytes = |name: &str| text::encode(name).into_owned();
        let base_type = |column: &Column| {
            let base = column.base.as_ref()?;
            let schema = &bytes(&base.schema);
            let name = &bytes(&base.name);
            Some(Message::Type { oid: column.type_oid, schema, name }.to_bytes())
        };
        let column = |column: &Column| message::Column {
            name: bytes(&column.name),
            is_key: column.key,
            type_oid: column.type_oid,
            typmod: column.typmod,
        };
        let relation = Relation {
            id: self.id,
            schema: bytes(&self.name.schema),
            name: bytes(&self.name.name),
            identity: if self.whole_row { b'f' } else { b'd' },
            columns: self.columns.iter().map(column).collect(),
        };
        self.columns.iter().filter_map(base_type).chain([Message::Relation(Box::new(relation)).to_bytes()]).collect()
    }
}

pub fn remote_type(column: &Column) -> RemoteType {
    RemoteType::new(column.type_oid, column.base.as_ref())
}

/// What the changes under a binding are like.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Form {
    Published,
    /// They have been through the table's mapping.
    Transformed,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Binding {
    pub announced: Announced,
    pub table: TableState,
    pub form: Form,
    /// Its rows are from a snapshot.
    pub is_rewrite: bool,
    /// The same, with the partitions' replica identity for its key.
    #[serde(skip)]
    pub narrowed: OnceCell<Rc<Binding>>,
}

impl Binding {
    pub fn new(announced: Announced, mut table: TableState, form: Form) -> Rc<Binding> {
        if form == Form::Published {
            table.mapping.withhold_unreviewed(announced.columns.iter().map(|column| &column.name));
        }
        Rc::new(Binding { announced, table, form, is_rewrite: false, narrowed: OnceCell::new() })
    }

    /// A root with `REPLICA IDENTITY FULL` is announced as such, but a change has only its own partition's identity: no
    /// old row, or one with NULL in all other columns. Searching by the whole of that would miss the row.
    #[inline]
    pub fn for_change<'a>(self: &'a Rc<Binding>, change: Change<'_>) -> &'a Rc<Binding> {
        let Some(identity) = &self.table.membership.partition_identity else { return self };
        if !self.announced.whole_row || self.is_rewrite || self.form == Form::Transformed {
            return self;
        }
        let is_narrow = |(value, column): (Value<'_>, &Column)| value == Value::Null || identity.contains(&column.name);
        if !change.old_row().is_none_or(|old| old.values().zip(&self.announced.columns).all(is_narrow)) {
            return self;
        }
        self.narrowed.get_or_init(|| {
            let mut announced = Announced { whole_row: false, ..self.announced.clone() };
            announced.columns.iter_mut().for_each(|column| column.key = identity.contains(&column.name));
            Binding::new(announced, self.table.clone(), self.form)
        })
    }

    pub fn require_same_table(&self, found: Oid) -> Result {
        if self.table.local_oid.is_none_or(|oid| oid == found.to_u32()) {
            return Ok(());
        }
        let message = format!("table {} has been dropped and made again", self.table.local);
        Err(Error::new(Kind::Reconnect, message).hint("Start the subscription, and let it catch up."))
    }

    #[inline]
    pub fn needs_transform(&self) -> bool {
        self.form == Form::Published && self.table.transform() == plan::Transform::Mapped
    }
    /// For rows from a snapshot, which come before whatever is parked or overlaid.
    pub fn for_rewrite(announced: Announced, state: &TableState) -> Rc<Binding> {
        let mut table = TableState { mixed_until: Lsn::NONE, has_parked: false, ..state.clone() };
        table.mapping.withhold_unreviewed(announced.columns.iter().map(|column| &column.name));
        Rc::new(Binding { announced, table, form: Form::Published, is_rewrite: true, narrowed: OnceCell::new() })
    }
}
