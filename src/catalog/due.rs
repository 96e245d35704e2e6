//! The reasons to compare the two schemas, and to bring what the stream does not.
use crate::error::Result;
use crate::pg::spi;
use crate::row::{record, records};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Due {
    Schema,
    /// Large objects and sequences too.
    Everything,
}

/// Rows are only added, so that nothing waits for the process that is acting on the earlier ones.
pub fn fall_due(subscription: i32, due: Due) -> Result {
    let sql = "INSERT INTO receiver.objects_due (subscription, is_everything) VALUES ($1::integer, $2::boolean)";
    spi::execute(sql, &[&subscription, &(due == Due::Everything)])
}

record! { pub struct Request { pub id: i64, pub is_everything: bool } }

pub fn requests(subscription: i32) -> Result<Vec<Request>> {
    records(spi::query(
        "SELECT id, is_everything FROM receiver.objects_due WHERE subscription = $1::integer",
        &[&subscription],
    )?)
}

pub fn is_due(subscription: i32) -> Result<bool> {
    Ok(spi::one("SELECT EXISTS (SELECT FROM receiver.objects_due WHERE subscription = $1::integer)", &[&subscription])?
        .flag())
}

pub fn answer(requests: &[Request]) -> Result {
    let ids: Vec<i64> = requests.iter().map(|request| request.id).collect();
    spi::execute("DELETE FROM receiver.objects_due WHERE id = ANY ($1::bigint[])", &[&ids])
}

/// True if the publisher's catalogs were at another version when this was last called.
pub fn note_version(subscription: i32, version: &str) -> Result<bool> {
    let sql = "UPDATE receiver.progress SET database_version = $2 WHERE subscription = $1::integer AND database_version IS DISTINCT FROM $2 RETURNING subscription";
    Ok(!spi::query(sql, &[&subscription, &version])?.is_empty())
}
