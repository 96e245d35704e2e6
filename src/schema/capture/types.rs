//! Types that a copy's snapshot has in a later form than the stream has given them here.
use crate::error::Result;
use crate::schema::object::{Details, Kind, Object};
use crate::schema::{Ddl, align, follow, poll};
use plan::When;
use std::collections::HashSet;

const RELABELLED: &str = "a label was renamed on the publisher before the table was copied, and here afterwards";

/// One that has another name here, or whose values may be written otherwise.
pub fn altered_type<'a>(ddl: Ddl<'_>, described: impl Iterator<Item = &'a Object>) -> Result<Option<&'a Object>> {
    let mut seen = HashSet::new();
    for new in described.filter(|object| object.kind().is_type() && seen.insert(&object.key)) {
        if ddl
            .store()
            .get(&new.key)?
            .is_some_and(|(lsn, old)| lsn < ddl.lsn && (old.name != new.name || old.details != new.details))
        {
            return Ok(Some(new));
        }
    }
    Ok(None)
}

/// For changes that no report has told of, once the stream has got to where these descriptions are from.
pub fn follow_unreported_types(ddl: Ddl<'_>, described: &[Object]) -> Result {
    let is_type = |object: &&Object| object.kind().is_type() || object.kind() == Kind::DomainCheck;
    poll::types::follow(ddl, &Vec::from_iter(described.iter().filter(is_type).cloned()), When::Reached)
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
