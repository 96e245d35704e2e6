//! What `sql/publisher/objects.sql` says of each kind of object, with no PostgreSQL and no I/O.
//!
//! Descriptions are stored, and sent by triggers that an earlier version has installed, so a field that is missing takes
//! its default and one that is unknown is passed over.
#![forbid(unsafe_code)]

pub mod identify;
pub mod keywords;
pub mod order;
pub mod patterns;
pub mod rewrite;
pub mod widen;

use serde::{Deserialize, Serialize};

/// `N` is a qualified name, and `P` says how a table is published.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Details<N, P> {
    Schema,
    Extension,
    Collation {
        definition: String,
    },
    /// Each label with its OID, which outlasts a rename.
    Enum {
        labels: Vec<(u32, String)>,
    },
    Range {
        definition: String,
    },
    Domain {
        definition: String,
        default: Option<String>,
        not_null: bool,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        not_null_name: Option<String>,
    },
    Composite {
        columns: Vec<Attribute>,
    },
    Sequence {
        definition: String,
        owned_by: Option<String>,
    },
    /// `definition` is the whole statement.
    Function {
        definition: String,
        arguments: String,
    },
    Other(Box<Other>),
    DomainCheck {
        definition: String,
        domain: String,
    },
    Table(Box<Table<N, P>>),
    Check(IndexOrConstraint),
    /// A primary key, unique or exclusion constraint.
    Key(IndexOrConstraint),
    Index(IndexOrConstraint),
    ForeignKey(IndexOrConstraint),
}

/// In the order in which objects are created, as far as their dependencies allow.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Schema,
    Extension,
    Collation,
    Enum,
    Range,
    Domain,
    Composite,
    Sequence,
    Function,
    Other,
    DomainCheck,
    Table,
    Check,
    Key,
    Index,
    ForeignKey,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Table<N, P> {
    pub columns: Vec<Attribute>,
    pub published: Option<P>,
    pub partition_key: Option<String>,
    pub bound: Option<String>,
    pub parents: Vec<N>,
    pub partitions: Vec<u32>,
    /// Its storage options, as `WITH (…)` takes them.
    #[serde(rename = "definition")]
    pub options: String,
    /// What follows `REPLICA IDENTITY`.
    pub identity: Option<String>,
    #[serde(default)]
    pub has_row_security: bool,
}

impl<N, P> Default for Table<N, P> {
    fn default() -> Table<N, P> {
        Table {
            columns: Vec::new(),
            published: None,
            partition_key: None,
            bound: None,
            parents: Vec::new(),
            partitions: Vec::new(),
            options: String::new(),
            identity: None,
            has_row_security: false,
        }
    }
}

/// What tables seldom need, such as an operator class, a base type, or a view for its row type.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Other {
    /// Its kind and itself, as ALTER and DROP name them.
    pub word: String,
    pub identity: String,
    pub address: Address,
    /// Those that make it.
    pub statements: Vec<String>,
    /// For a relation.
    pub columns: Vec<Attribute>,
}

/// As `pg_get_object_address` takes it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Address {
    #[serde(rename = "type")]
    pub kind: String,
    #[serde(rename = "object_names")]
    pub names: Vec<String>,
    #[serde(rename = "object_args")]
    pub arguments: Vec<String>,
}

/// An index or constraint of a table.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct IndexOrConstraint {
    pub definition: String,
    pub unique: bool,
    pub is_identity: bool,
    /// For an index of a partitioned table: some partition does not have it yet.
    pub not_valid: bool,
    /// A check calls a user's function that is not immutable, and so may read other tables; or one that takes the whole row,
    /// and so is made after the table.
    pub may_read_tables: bool,
    /// A check that its table has only from a parent.
    pub is_inherited: bool,
    /// The partitioned index that it is a partition of.
    pub inherits: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Attribute {
    pub number: i32,
    pub name: String,
    /// With its collation.
    #[serde(rename = "type")]
    pub type_name: String,
    pub type_oid: u32,
    pub not_null: bool,
    /// From version 18, NOT NULL is a constraint with a name.
    pub not_null_name: Option<String>,
    /// The table has that constraint of its own, whatever its parents have.
    pub not_null_is_local: bool,
    /// Its children need not have it.
    pub not_null_no_inherit: bool,
    pub inherited: bool,
    pub default: Option<String>,
    pub generated: Option<String>,
    pub identity: Option<String>,
    /// The options of an identity's sequence.
    pub sequence: Option<String>,
    pub storage: Option<String>,
    /// What rows older than the column read as: an array of that one value.
    pub missing: Option<String>,
}

impl Attribute {
    /// Without its collation.
    pub fn plain_type(&self) -> &str {
        plain_type(&self.type_name)
    }

    pub fn has_built_in_type(&self) -> bool {
        self.type_oid < 10_000
    }
}

/// A type's name without its collation.
pub fn plain_type(type_name: &str) -> &str {
    type_name.split(" COLLATE ").next().unwrap_or_default()
}

/// A column is known by its number, which outlasts a rename and is never used again.
pub fn earlier<'a>(before: &'a [Attribute], column: &Attribute) -> Option<&'a Attribute> {
    before.iter().find(|was| was.number == column.number)
}

impl<N, P> Details<N, P> {
    pub fn kind(&self) -> Kind {
        match self {
            Details::Schema => Kind::Schema,
            Details::Extension => Kind::Extension,
            Details::Collation { .. } => Kind::Collation,
            Details::Enum { .. } => Kind::Enum,
            Details::Range { .. } => Kind::Range,
            Details::Domain { .. } => Kind::Domain,
            Details::Composite { .. } => Kind::Composite,
            Details::Sequence { .. } => Kind::Sequence,
            Details::Function { .. } => Kind::Function,
            Details::Other(_) => Kind::Other,
            Details::DomainCheck { .. } => Kind::DomainCheck,
            Details::Table(_) => Kind::Table,
            Details::Check(_) => Kind::Check,
            Details::Key(_) => Kind::Key,
            Details::Index(_) => Kind::Index,
            Details::ForeignKey(_) => Kind::ForeignKey,
        }
    }

    /// As ALTER and DROP name its kind.
    pub fn word(&self) -> &str {
        match self {
            Details::Schema => "SCHEMA",
            Details::Extension => "EXTENSION",
            Details::Collation { .. } => "COLLATION",
            Details::Enum { .. } | Details::Range { .. } | Details::Composite { .. } => "TYPE",
            Details::Domain { .. } => "DOMAIN",
            Details::Sequence { .. } => "SEQUENCE",
            Details::Function { .. } => "FUNCTION",
            Details::Other(other) => &other.word,
            Details::Table(_) => "TABLE",
            Details::Index(_) => "INDEX",
            Details::DomainCheck { .. } | Details::Check(_) | Details::Key(_) | Details::ForeignKey(_) => "CONSTRAINT",
        }
    }
}

impl Kind {
    pub fn is_type(self) -> bool {
        matches!(self, Kind::Enum | Kind::Range | Kind::Domain | Kind::Composite)
    }

    pub fn is_part_of_table(self) -> bool {
        self > Kind::Table
    }
}
