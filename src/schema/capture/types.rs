//! Types that the stream and a copy have at different points: the copy's snapshot is later, its table's columns earlier.
use crate::error::{Error, Result};
use crate::schema::object::{Details, Kind, Object};
use crate::schema::{Ddl, align, follow, namesakes, poll};
use plan::When;
use std::collections::{BTreeMap, HashSet};

const RELABELLED: &str = "a label was renamed on the publisher before the table was copied, and here afterwards";

/// One that has another name here, has taken the name of another, or whose values may be written otherwise.
pub fn altered_type<'a>(ddl: Ddl<'_>, described: impl Iterator<Item = &'a Object>) -> Result<Option<&'a Object>> {
    let described: BTreeMap<&String, &Object> = described.map(|object| (&object.key, object)).collect();
    let loosened = domains_that_lost_a_check(ddl, &described)?;
    for new in described.into_values().filter(|object| object.kind().is_type()) {
        let is_altered = match ddl.store().get(&new.key)? {
            Some((lsn, old)) => {
                lsn < ddl.lsn
                    && (old.name != new.name || old.details != new.details || loosened.contains(&new.name.to_string()))
            }
            None => !namesakes::described(ddl, new)?.is_empty(),
        };
        if is_altered {
            return Ok(Some(new));
        }
    }
    Ok(None)
}

fn domains_that_lost_a_check(ddl: Ddl<'_>, described: &BTreeMap<&String, &Object>) -> Result<HashSet<String>> {
    if !described.values().any(|object| object.kind() == Kind::Domain) {
        return Ok(HashSet::new());
    }
    let domain_if_dropped = |check: Object| match check.details {
        Details::DomainCheck { domain, .. } if !described.contains_key(&check.key) => Some(domain),
        _ => None,
    };
    Ok(ddl.store().domain_checks()?.into_iter().filter_map(domain_if_dropped).collect())
}

/// For changes that no report has told of, once the stream has got to where these descriptions are from.
pub fn follow_unreported_types(ddl: Ddl<'_>, described: &[Object]) -> Result {
    let is_type = |object: &&Object| object.kind().is_type() || object.kind() == Kind::DomainCheck;
    poll::types::follow(ddl, &Vec::from_iter(described.iter().filter(is_type).cloned()), When::Reached)
}

/// For a type that cannot be dropped. If a table that waits for its copy has it, it is dropped after that copy.
pub fn keep_dropped(ddl: Ddl<'_>, old: &Object, error: &Error) -> Result {
    if align::users_of(ddl, &old.name)?.iter().any(|state| !state.is_live()) {
        poll::names::set_aside(ddl, old)
    } else {
        ddl.give_up("dropped", old, error)
    }
}

/// The stream has renamed a label, also in the rows that a later snapshot has brought under their later labels.
pub fn after_report(ddl: Ddl<'_>, old: &Object, new: &Object) -> Result {
    let (Details::Enum { labels: before }, Details::Enum { labels }) = (&old.details, &new.details) else {
        return Ok(());
    };
    if before.iter().all(|label| labels.contains(label)) {
        return Ok(());
    }
    align::users_of(ddl, &new.name)?
        .into_iter()
        .filter(|state| state.may_be_ahead_of(ddl.lsn))
        .try_for_each(|state| follow::outdate_rows(ddl, state, RELABELLED))
}
