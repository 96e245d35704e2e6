//! The plan for a table's indexes and constraints, and the form that each takes under the table's policy.
use crate::{Evidence, PartChange, Policy, Refusal, Retention, Step, Terms, When};
use description::{IndexOrConstraint, Kind, rewrite};

#[derive(Clone, Copy, Debug)]
pub struct Described<'a> {
    /// The publisher's catalog and OID.
    pub key: &'a str,
    pub name: &'a str,
    pub kind: Kind,
    pub part: &'a IndexOrConstraint,
}

pub struct Followed<'a> {
    pub described: Described<'a>,
    /// Of the local one that stands for it, if that is still here.
    pub local_definition: Option<&'a str>,
}

impl Described<'_> {
    /// Parts of one purpose can stand in for each other.
    fn purpose(self) -> Kind {
        if self.part.unique { Kind::Key } else { self.kind }
    }

    fn refuses_rows(self) -> bool {
        self.part.unique || self.kind == Kind::Check
    }
}

/// `awaited` has the purposes of parts that have gone, and that have no successor yet.
///
/// Where changes are inferred, a part that is merely new is not created: only what takes another's place is.
pub fn plan(followed: &[Followed<'_>], now: &[Described<'_>], awaited: &[Kind], terms: Terms<'_>) -> Vec<Step> {
    let is_followed = |part: &Described<'_>| followed.iter().any(|old| old.described.key == part.key);
    let (kept, mut new): (Vec<Described<'_>>, Vec<Described<'_>>) = now.iter().copied().partition(is_followed);
    let mut changes = Vec::new();
    let mut awaited = awaited.to_vec();
    for old in followed.iter().filter(|old| kept.iter().all(|part| part.key != old.described.key)) {
        if let Some(at) = new.iter().position(|part| is_twin(old, *part, terms)) {
            changes.push(PartChange::Follow { from: old.described.key.into(), to: new.remove(at).key.into() });
        } else if goes(old.described, &new, terms) {
            changes.push(PartChange::Drop(old.described.key.into()));
            if terms.evidence == Evidence::Inferred {
                changes.push(PartChange::AwaitSuccessor(old.described.purpose()));
                awaited.push(old.described.purpose());
            }
        }
    }
    if !terms.when.is_behind() {
        let is_as_followed = |part: &Described<'_>| {
            followed.iter().any(|Followed { described: old, .. }| {
                (old.key, old.name, old.part) == (part.key, part.name, part.part)
            })
        };
        let changed = kept.iter().filter(|part| !is_as_followed(part));
        changes.extend(changed.map(|part| PartChange::Follow { from: part.key.into(), to: part.key.into() }));
        if terms.evidence == Evidence::Inferred {
            new.retain(|part| part.part.is_identity || awaited.contains(&part.purpose()));
        }
        awaited.retain(|purpose| new.iter().any(|part| part.purpose() == *purpose));
        changes.extend(awaited.into_iter().map(PartChange::HaveSuccessor));
        changes.extend(new.iter().map(|part| PartChange::Create(part.key.into())));
    }
    changes.into_iter().map(Step::Part).collect()
}

/// Whether a part has only been made again as it was, as by REINDEX CONCURRENTLY or a change of type.
fn is_twin(old: &Followed<'_>, new: Described<'_>, terms: Terms<'_>) -> bool {
    let is_alike = old.local_definition == Some(&new.part.definition) || old.described.part == new.part;
    let is_same = match terms.evidence {
        Evidence::Reported => old.described.name == new.name && (is_alike || terms.when == When::Reached),
        Evidence::Inferred => is_alike && old.local_definition.is_some(),
    };
    // Rows from in between need not pass it.
    let may_be_in_the_way = matches!(terms.when, When::Refused(_)) && new.refuses_rows() && !new.part.is_identity;
    (old.described.kind, old.described.part.unique) == (new.kind, new.part.unique) && is_same && !may_be_in_the_way
}

fn goes(old: Described<'_>, new: &[Described<'_>], terms: Terms<'_>) -> bool {
    let is_plain_index = old.kind == Kind::Index && !old.part.unique;
    match (terms.evidence, terms.when) {
        (_, When::Copying) => true,
        // A drop has its own report, and this one may not see an index that another session has just made. But
        // ADD CONSTRAINT … USING INDEX uses up an index with no report.
        (Evidence::Reported, _) => {
            old.kind == Kind::Index && old.part.unique && new.iter().any(|part| part.kind == Kind::Key)
        }
        // An index that refuses nothing is kept for the readers here, unless its expressions may be in the way.
        (Evidence::Inferred, When::Refused(refusal)) => !is_plain_index || refusal != Refusal::Constraint,
        (Evidence::Inferred, When::Behind | When::Reached) => !is_plain_index,
    }
}

/// What the form of a part depends on, beside the table's policy.
pub struct Circumstances<'a> {
    /// The constant columns, each followed by a comma.
    pub constants: &'a str,
    /// It reads a column that an expression fills.
    pub reads_mapped_values: bool,
    /// Another tenant of the table does not have it.
    pub is_lacked_by_others: bool,
}

#[derive(Debug, PartialEq)]
pub enum Form {
    /// With this definition.
    Enforced(String),
    /// As an index that refuses nothing, by what follows USING.
    Loosened(String),
    LeftOut,
}

/// No part may refuse a row that the table has to hold.
pub fn form(described: Described<'_>, policy: Policy, circumstances: &Circumstances<'_>) -> Form {
    let Described { kind, part, .. } = described;
    let is_key = part.is_identity || part.definition.starts_with("PRIMARY KEY");
    let fits_all_values = !circumstances.reads_mapped_values && !circumstances.is_lacked_by_others;
    let keeps_old_rows = policy.retention != Retention::Mirror;
    let led = rewrite::lead_with(&part.definition, circumstances.constants);
    let columns = rewrite::first_list(&led).unwrap_or_default().1;
    match kind {
        // Ending an old row writes it again.
        Kind::Check if !fits_all_values || keeps_old_rows && part.not_valid => Form::LeftOut,
        Kind::ForeignKey if keeps_old_rows || circumstances.is_lacked_by_others => Form::LeftOut,
        _ if !part.unique => Form::Enforced(part.definition.clone()),
        _ if part.definition.starts_with("EXCLUDE") && (policy.holds_other_rows() || !fits_all_values) => Form::LeftOut,
        _ if is_key && policy.retention == Retention::History => {
            Form::Loosened(format!("btree ({columns}, {})", Retention::VALID_TO))
        }
        _ if is_key && !circumstances.is_lacked_by_others || !keeps_old_rows && fits_all_values => Form::Enforced(led),
        Kind::Index => Form::Loosened(led),
        _ => Form::Loosened(format!("btree ({columns})")),
    }
}
