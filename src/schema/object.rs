//! An object on the publisher, as `sql/publisher/objects.sql` describes it.
use crate::catalog::subscription::Subscription;
use crate::catalog::tables::TableState;
use crate::error::Result;
use crate::pg::libpq::Connection;
use crate::pg::text::Name;
use crate::pg::xact;
use crate::publisher::catalog::{self, PUBLISHED, Published};
use crate::publisher::questions;
use serde::{Deserialize, Serialize};
use stream::Lsn;

pub use description::{Attribute, IndexOrConstraint, Kind};

pub type Details = description::Details<Name, Published>;
pub type Table = description::Table<Name, Published>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Object {
    /// Its catalog and OID, which outlast a rename.
    pub key: String,
    pub oid: u32,
    pub name: Name,
    /// Its schema on the publisher, if `map_schema` has given it another.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub remote_schema: Option<String>,
    /// `None` for a superuser.
    pub owner: Option<String>,
    /// It was asked for, rather than needed by something that was.
    pub asked: bool,
    pub comment: Option<String>,
    /// The keys of the objects that have to be created before it.
    #[serde(default)]
    pub needs: Vec<String>,
    /// For an extension.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub version: Option<String>,
    /// For an extension, its functions that not everybody may call, each with the roles that may.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub closed: Vec<(String, Vec<String>)>,
    /// For a schema, the roles that may use it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub users: Vec<String>,
    /// For a function that not everybody may call, the roles that may.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub callers: Option<Vec<String>>,
    /// The table that it is, or belongs to.
    pub table: Option<Name>,
    pub table_oid: u32,
    /// The published table whose changes include that table's; 0 for a partitioned table above published ones.
    pub under: u32,
    /// How many partitioned tables are above that table.
    pub depth: u32,

    #[serde(flatten)]
    pub details: Details,
}

impl Object {
    /// One that the publisher has not described.
    pub fn named(name: Name, details: Details) -> Object {
        Object {
            key: String::new(),
            oid: 0,
            name,
            owner: None,
            asked: false,
            comment: None,
            needs: Vec::new(),
            version: None,
            closed: Vec::new(),
            remote_schema: None,
            users: Vec::new(),
            callers: None,
            table: None,
            table_oid: 0,
            under: 0,
            depth: 0,
            details,
        }
    }

    /// For a published table whose description is not at hand.
    pub fn of_table(state: &TableState) -> Object {
        let oid = state.remote_oid;
        Object {
            key: table_key(oid),
            oid,
            table_oid: oid,
            under: oid,
            ..Object::named(state.local.clone(), Details::Table(Box::default()))
        }
    }

    pub fn is_described(&self) -> bool {
        self.oid != 0
    }

    pub fn kind(&self) -> Kind {
        self.details.kind()
    }

    pub fn remote_name(&self) -> Name {
        Name::new(self.remote_schema.as_ref().unwrap_or(&self.name.schema), &self.name.name)
    }

    /// As ALTER and DROP name its kind.
    pub fn word(&self) -> &str {
        self.details.word()
    }

    pub fn as_table(&self) -> Option<&Table> {
        match &self.details {
            Details::Table(table) => Some(table),
            _ => None,
        }
    }

    pub fn as_part(&self) -> Option<&IndexOrConstraint> {
        match &self.details {
            Details::Check(part) | Details::Key(part) | Details::Index(part) | Details::ForeignKey(part) => Some(part),
            _ => None,
        }
    }

    /// A table, or a check that every row passes by itself, which CREATE TABLE therefore takes along.
    pub fn comes_before_rows(&self) -> bool {
        matches!(
            self.details,
            Details::Table(_) | Details::Check(IndexOrConstraint { not_valid: false, may_read_tables: false, .. })
        )
    }

    pub fn is_identity(&self) -> bool {
        self.as_part().is_some_and(|part| part.is_identity)
    }

    pub fn is_unique(&self) -> bool {
        self.as_part().is_some_and(|part| part.unique)
    }
}

/// The columns that the subscriber has: all, unless a column list leaves some out. A generated one whose values the
/// publisher sends is a plain one here.
pub fn local_form(table: &Table) -> Vec<Attribute> {
    let is_whole = !has_column_list(table);
    let as_here = |column: &Attribute| match is_sent(table, column) {
        true => Some(Attribute { generated: None, ..column.clone() }),
        false => is_whole.then(|| column.clone()),
    };
    table.columns.iter().filter_map(as_here).collect()
}

fn is_sent(table: &Table, column: &Attribute) -> bool {
    table.published.as_ref().is_some_and(|table| table.columns.iter().any(|sent| sent.name == column.name))
}

pub fn has_column_list(table: &Table) -> bool {
    table.published.is_some()
        && table.columns.iter().any(|column| column.generated.is_none() && !is_sent(table, column))
}

pub fn table_key(oid: u32) -> String {
    format!("pg_class:{oid}")
}

fn objects_query() -> String {
    include_str!("../../sql/publisher/objects.sql").replace("@others@", include_str!("../../sql/publisher/others.sql"))
}

/// A query of `$1`, the publications, and `$2`, the keys of objects.
pub fn describing_query() -> String {
    format!("{PUBLISHED}{} SELECT list FROM objects", objects_query())
}

/// As [`describing_query`], but it reads no unrelated table's rows of the catalog. It has no row if the objects need one, or are many.
pub fn narrow_describing_query() -> String {
    format!(
        "{}{} SELECT list FROM objects WHERE CASE WHEN (SELECT count(*) FROM asked) <= {} THEN NOT EXISTS (
             SELECT FROM needed x WHERE class = 'pg_class'::regclass
             AND (SELECT relkind FROM pg_class WHERE oid = x.oid) IN ('r', 'p') AND oid NOT IN (TABLE scope)) END",
        catalog::scoped("SELECT oid FROM asked WHERE class = 'pg_class'::regclass"),
        objects_query(),
        catalog::MOST_SCOPED
    )
}

/// These objects and all that they need.
pub fn describe(connection: &mut Connection, subscription: &Subscription, keys: &Vec<String>) -> Result<Vec<Object>> {
    if keys.is_empty() {
        return Ok(Vec::new());
    }
    let mut ask =
        |sql: String| connection.one(&sql, &[&subscription.publications, keys])?.json::<Option<Vec<Object>>>();
    let narrow = if keys.len() <= catalog::MOST_SCOPED { ask(narrow_describing_query())? } else { None };
    let mut objects = if narrow.is_some() { narrow } else { ask(describing_query())? }.unwrap_or_default();
    let mut take_in = || receive(subscription, &mut objects);
    if xact::is_open() {
        take_in()?
    } else {
        xact::transaction(take_in)?
    }
    Ok(objects)
}

/// As `describe`, for the receive loop. Also returns a position by which the publisher had them so.
pub fn ask_about(subscription: &Subscription, keys: &Vec<String>) -> Result<(Vec<Object>, Lsn)> {
    let ask = |sql: String| questions::ask_dated(subscription, &sql, &[&subscription.publications, keys]);
    let narrow = if keys.len() <= catalog::MOST_SCOPED { Some(ask(narrow_describing_query())?) } else { None };
    let answer = narrow.filter(|answer| answer.row.get().is_some()).map_or_else(|| ask(describing_query()), Ok)?;
    let mut objects = answer.row.json()?;
    receive(subscription, &mut objects).map(|()| (objects, answer.lsn))
}

/// Every description passes here as it arrives, whoever has asked for it.
pub fn receive(subscription: &Subscription, objects: &mut Vec<Object>) -> Result {
    objects.iter_mut().for_each(super::localize::respell);
    super::localize::all(subscription.id, objects)?;
    super::review::scrub(subscription, objects)?;
    // That schema is the extension's here, so a namesake in it does not stand for anything of the publisher's.
    let ddl = super::Ddl { subscription, lsn: Lsn::NONE };
    for object in std::mem::take(objects) {
        let is_mapped = object.kind() >= Kind::Table
            && object.name.schema == "receiver"
            && ddl.table_of(&object)?.schema != "receiver";
        if object.name.schema != "receiver" || is_mapped {
            objects.push(object);
        }
    }
    super::trust::require_no_foreign_code(subscription, objects)
}
