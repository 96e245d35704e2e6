//! Types that a copy's snapshot has in a later form than the stream has given them here.
use crate::error::Result;
use crate::schema::object::{Details, Kind, Object};
use crate::schema::{Ddl, align, follow};
use plan::{Evidence, When};

const RELABELLED: &str = "a label was renamed on the publisher before the table was copied, and here afterwards";

/// What is stored of each such type, with its description.
pub fn altered_types<'a>(ddl: Ddl<'_>, described: &'a [Object]) -> Result<Vec<(Object, &'a Object)>> {
    let mut altered = Vec::new();
    for new in described.iter().filter(|object| matches!(object.kind(), Kind::Enum | Kind::Composite)) {
        let stored = ddl.store().get(&new.key)?.filter(|(_, old)| old.details != new.details);
        altered.extend(stored.map(|(_, old)| (old, new)));
    }
    Ok(altered)
}

/// For a copy that cannot wait for the stream. A new label does no harm ahead of its report.
pub fn add_new_labels(ddl: Ddl<'_>, old: &Object, new: &Object) -> Result {
    let (Details::Enum { labels: before }, Details::Enum { labels }) = (&old.details, &new.details) else {
        return Ok(());
    };
    let as_here = |label: &(u32, String)| match before.iter().find(|(oid, _)| *oid == label.0) {
        None if before.iter().any(|(_, name)| *name == label.1) => None,
        known => Some(known.unwrap_or(label).clone()),
    };
    let widened =
        Object { details: Details::Enum { labels: labels.iter().filter_map(as_here).collect() }, ..old.clone() };
    align::object(ddl, old, &widened, When::Reached, Evidence::Reported)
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
        .filter(|state| !state.is_live() || ddl.lsn < state.from_lsn)
        .try_for_each(|state| follow::outdate_rows(ddl, state, RELABELLED))
}
