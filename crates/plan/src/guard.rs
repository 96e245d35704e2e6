//! The one rule for whether something here may be removed or overwritten.
use crate::Evidence;

/// What a subscription has to do with a local object.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Claim {
    /// It is the subscriber's own.
    #[default]
    None,
    /// The user has made it, and it stands for one of the publisher's.
    Adopted,
    Created,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Owners {
    pub claim: Claim,
    /// It has other sources' rows or old versions, or another source needs it.
    pub has_other_users: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Loss {
    /// A table, a partition's place, a column or any other object goes.
    Object,
    /// A constraint or unique index goes, which only lets more rows in.
    Restriction,
    /// The publisher's definition takes the place of the one here.
    Definition,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Objection {
    SubscribersOwn,
    OtherUsers,
}

impl Objection {
    pub fn reason(self) -> &'static str {
        match self {
            Objection::SubscribersOwn => "it is the subscriber's own",
            Objection::OtherUsers => "other sources or old rows need it",
        }
    }
}

pub fn objection(loss: Loss, owners: Owners, evidence: Evidence) -> Option<Objection> {
    let is_ours = match owners.claim {
        Claim::Created => true,
        // What the user has made goes only on the publisher's word.
        Claim::Adopted => evidence == Evidence::Reported || loss == Loss::Definition,
        Claim::None => false,
    };
    if !is_ours {
        return Some(Objection::SubscribersOwn);
    }
    (owners.has_other_users && loss != Loss::Restriction).then_some(Objection::OtherUsers)
}
