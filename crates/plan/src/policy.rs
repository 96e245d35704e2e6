//! What kind of table a published one is applied to.
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Policy {
    pub storage: Storage,
    pub sharing: Sharing,
    pub retention: Retention,
    pub transform: Transform,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Storage {
    /// Its rows are in this server's own heaps.
    #[default]
    Heap,
    /// A view, a foreign table or a distributed one, which only SQL can write to.
    Sql,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Sharing {
    #[default]
    Sole,
    /// It has, or is meant to have, the rows of other sources too.
    Tenant,
}

/// The `mode` of a mapping.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Retention {
    #[default]
    Mirror,
    SoftDelete,
    History,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Transform {
    /// Each value goes as it is to the column of its name.
    #[default]
    None,
    Mapped,
}

/// How a source's rows give way to a new copy, or to a TRUNCATE.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Replacement {
    RemoveAll,
    RemoveOwn,
    /// They cannot simply be removed, so a copy is compared with them.
    Merge,
}

impl Retention {
    pub const VALID_FROM: &str = "_valid_from";
    pub const VALID_TO: &str = "_valid_to";

    /// The column that is NULL in the rows which the publisher has now.
    pub fn end_column(self) -> Option<&'static str> {
        match self {
            Retention::Mirror => None,
            Retention::SoftDelete => Some("_deleted_at"),
            Retention::History => Some(Retention::VALID_TO),
        }
    }
}

impl Policy {
    pub fn replacement(self) -> Replacement {
        match (self.storage, self.retention, self.sharing) {
            (Storage::Sql, ..) | (_, Retention::SoftDelete | Retention::History, _) => Replacement::Merge,
            (Storage::Heap, Retention::Mirror, Sharing::Tenant) => Replacement::RemoveOwn,
            (Storage::Heap, Retention::Mirror, Sharing::Sole) => Replacement::RemoveAll,
        }
    }

    /// Whether the table holds more than the rows that this source has now: other tenants' rows, or old versions.
    pub fn holds_other_rows(self) -> bool {
        self.sharing == Sharing::Tenant || self.retention != Retention::Mirror
    }
}
