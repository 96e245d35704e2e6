//! `capture_ddl`: the publisher's event triggers report each command, at its place among the rows.
mod changed;
mod dropped;
mod heirs;
mod triggers;
mod types;

pub use changed::realign;
pub use heirs::{altered_roots, awaits_stream};
pub use triggers::{install, is_for, reinstall, remove, update};
pub use types::{altered_type, follow_unreported_types};

use super::Ddl;
use super::object::{self, Kind, Object};
use crate::catalog::due::{self, Due};
use crate::catalog::subscription::Subscription;
use crate::error::Result;
use crate::pg::spi;
use crate::pg::text::Name;
use crate::row::bytea;
use serde::Deserialize;
use stream::Lsn;

/// Hexadecimal digits before the report.
const SIGNATURE: usize = 64;

#[derive(Default, Deserialize)]
#[serde(default)]
struct Report {
    /// Tables whose rows the command is about to compute anew.
    rewritten: Vec<u32>,
    dropped: Vec<(String, i32)>,
    dropped_indexes: Vec<Name>,
    tag: String,
    objects: Vec<Object>,
    all_tables: bool,
    /// The objects as they were when capture began.
    baseline: bool,
    released: bool,
    /// Some command has run, about an object of any kind.
    any_change: bool,
    /// All the published tables, after a change to a publication.
    published: Option<std::collections::HashSet<u32>>,
}

/// `rewritten` carries over from one report of a source transaction to the next.
pub fn apply(subscription: &Subscription, lsn: Lsn, xid: u32, message: &[u8], rewritten: &mut Vec<u32>) -> Result {
    let ddl = Ddl { subscription, lsn };
    let (signature, body) = message.split_at(message.len().min(SIGNATURE));
    let sql = "SELECT CASE WHEN sha256(encode(sha256(secret || sha256(secret || convert_to($2, 'UTF8') || $3::bytea)), 'hex')::bytea) = sha256($4::bytea)
        THEN convert_from($3::bytea, 'UTF8') END FROM convert_to($1, 'UTF8') secret";
    let verified = spi::one(sql, &[&subscription.capture_secret, &xid, &bytea(body), &bytea(signature)])?;
    if verified.get().is_none() {
        return ddl.note(
            "-- a message that claims to report a schema change",
            "rejected: it is not signed by the capture triggers",
        );
    }
    let mut report: Report = verified.json()?;
    if report.released {
        return spi::execute(
            "UPDATE receiver.subscription SET capture_secret = NULL WHERE id = $1::integer AND NOT capturing",
            &[&subscription.id],
        );
    }
    if report.any_change {
        let is_followed = subscription.follow_ddl && subscription.brings_all();
        return if is_followed { due::fall_due(subscription.id, Due::Schema) } else { Ok(()) };
    }
    if report.objects.iter().any(|object| object.kind() == Kind::Table) {
        super::review::follow_and_copy(ddl)?;
    }
    object::receive(subscription, &mut report.objects)?;
    // What has happened to a type since the last check is in no report.
    if report.baseline && subscription.follow_ddl {
        super::poll::types::follow(ddl, &report.objects, plan::When::Reached)?;
    }
    if report.baseline || !subscription.follow_ddl {
        return report.objects.iter().try_for_each(|object| ddl.store().put(object, lsn, None));
    }
    if let Some(published) = &report.published {
        return super::reconcile::unpublish(ddl, |state| !published.contains(&state.remote_oid));
    }
    rewritten.extend(&report.rewritten);
    // REINDEX CONCURRENTLY gives an index another OID without a word, and then only its name finds it.
    for name in &report.dropped_indexes {
        report.dropped.extend(ddl.store().named(Kind::Index, name)?.into_iter().map(|index| (index.key, 0)));
    }
    dropped::all(ddl, &report.dropped)?;
    if report.objects.is_empty() { Ok(()) } else { changed::all(ddl, report, &std::mem::take(rewritten)) }
}
