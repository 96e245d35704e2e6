//! What a plan is made of.
use description::{Attribute, Kind};

#[derive(Clone, Debug, PartialEq)]
pub enum Step {
    /// Of the local column with this name.
    Column(String, ColumnChange),
    Table(TableChange),
    Part(PartChange),
    /// Of a type, a sequence, a function or any other object that holds no rows.
    Object(ObjectChange),
    /// The rows that are here cannot be put right in place, for this reason.
    CopyAgain(&'static str),
}

#[derive(Clone, Debug, PartialEq)]
pub enum ColumnChange {
    /// With its type, default and generation. The rows that are here get its `missing` value.
    Add(Box<Attribute>),
    Drop,
    Rename(String),
    Retype(String, OldValues),
    SetDefault(Option<String>),
    SetNotNull(Box<Attribute>),
    DropNotNull,
    AddIdentity(Box<Attribute>),
    SetIdentity(String),
    DropIdentity,
    SetExpression(Box<Attribute>),
    DropExpression,
    SetStorage(String),
}

/// What a change of type does with the values that are here.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OldValues {
    Cast,
    /// They become what applying them to the new type gives, which a cast does not: that of `character` to `text` trims.
    Reread,
    /// A copy replaces them, so no cast need exist.
    Discard,
}

#[derive(Clone, Debug, PartialEq)]
pub enum TableChange {
    /// The publisher's partition with this OID.
    Detach(u32),
    Attach,
    NoInherit(String),
    Inherit(String),
    ResetOptions(Vec<String>),
    SetOptions(String),
    SetReplicaIdentity(String),
}

/// Of an index or constraint, by its key.
#[derive(Clone, Debug, PartialEq)]
pub enum PartChange {
    Drop(String),
    /// The local one that stood for `from` stands for `to` now, and takes its name.
    Follow {
        from: String,
        to: String,
    },
    Create(String),
    /// The next new one of this kind takes the place of one that has gone.
    AwaitSuccessor(Kind),
    HaveSuccessor(Kind),
}

#[derive(Clone, Debug, PartialEq)]
pub enum ObjectChange {
    RenameLabel {
        from: String,
        to: String,
    },
    AddLabel {
        label: String,
        before: Option<String>,
    },
    SetDefault(Option<String>),
    SetNotNull(bool),
    /// Shared tables hold its values as text from now on, since their tenants no longer agree on its attributes.
    ReleaseSharedColumns,
    DropAttribute(String),
    AddAttribute {
        name: String,
        type_name: String,
    },
    RenameAttribute {
        from: String,
        to: String,
    },
    RetypeAttribute {
        name: String,
        type_name: String,
    },
    SetSequenceOptions(String),
    /// By a statement that starts with CREATE OR REPLACE.
    Replace(String),
    Validate,
}

/// What a step may cost.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hazard {
    LosesData,
    /// It reads or rewrites the table, under a lock that keeps readers out.
    LongLock,
    NeedsCopy,
    /// Rows that were parked before it could no longer be applied.
    OutdatesParkedRows,
}

impl Step {
    pub fn hazards(&self) -> &'static [Hazard] {
        use {ColumnChange as Column, Hazard::*, ObjectChange as Object};
        match self {
            Step::Column(_, Column::Drop) => &[LosesData],
            Step::Column(_, Column::Retype(_, OldValues::Discard)) => &[LosesData, LongLock],
            Step::Column(_, Column::Retype(..) | Column::SetExpression(_)) => &[LongLock],
            Step::Column(_, Column::SetNotNull(_)) => &[LongLock, OutdatesParkedRows],
            Step::Table(TableChange::Detach(_)) | Step::Object(Object::DropAttribute(_)) => {
                &[LosesData, OutdatesParkedRows]
            }
            Step::Object(Object::RenameLabel { .. } | Object::AddAttribute { .. }) => &[OutdatesParkedRows],
            Step::Table(TableChange::Attach) | Step::Part(PartChange::Create(_)) => &[LongLock],
            Step::Object(Object::ReleaseSharedColumns | Object::Validate) => &[LongLock],
            Step::CopyAgain(_) => &[NeedsCopy],
            Step::Column(..) | Step::Table(_) | Step::Part(_) | Step::Object(_) => &[],
        }
    }

    pub fn reason_to_copy(&self) -> Option<&'static str> {
        if let Step::CopyAgain(reason) = self { Some(reason) } else { None }
    }
}
