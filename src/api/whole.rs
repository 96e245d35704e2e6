//! `receiver.clone`, `verify_schema` and `sync_schema`.
use super::{check, lifecycle, options};
use crate::catalog::control;
use crate::catalog::subscription::{Objects, Subscription};
use crate::database::{self, Finding, publication, verify};
use crate::error::{Error, Kind, Result};
use crate::pg::call::Call;
use crate::pg::{report, role};
use crate::publisher::Publisher;
use crate::row::Row;
use crate::sqlstate;
use crate::wait::await_stream;
use serde_json::json;
use std::time::Instant;

pub fn clone(call: &Call) -> Result {
    let name = call.required::<String>("name")?;
    call.required::<String>("conninfo")?;
    if !role::is_superuser(role::caller()) {
        return Err(Error::coded(
            Kind::Setup,
            sqlstate::INSUFFICIENT_PRIVILEGE,
            "only a superuser may clone a database",
        )
        .hint("It creates roles, and objects of any owner. receiver.subscribe copies tables."));
    }
    let mut given = options::given(call)?;
    let own = publication::name_for(call.text("slot_name").unwrap_or(&name));
    given.insert("publications".into(), json!([own]));
    given.insert("own_publication".into(), own.into());
    given.insert("objects".into(), "all".into());
    let subscription = lifecycle::draft(&name, given)?.insert()?;
    options::check_there(&subscription, true)?;
    let (errors, warnings): (Vec<Row>, Vec<Row>) =
        check::findings(call, None, Objects::All)?.into_iter().partition(|row| row.text() == "error");
    let column = |row: &Row, at: usize| row.0.get(at).cloned().flatten().unwrap_or_default();
    if !errors.is_empty() {
        let lines = |show: &dyn Fn(&Row) -> String| errors.iter().take(100).map(show).collect::<Vec<_>>().join("\n");
        return Err(Error::setup(
            format!(
                "the database cannot be cloned as it is:\n{}",
                lines(&|row| format!("{}: {}", column(row, 1), column(row, 2)))
            ),
            format!(
                "Nothing has been changed. The fixes, for the publisher unless they say here:\n{}",
                lines(&|row| column(row, 3))
            ),
        ));
    }
    if !warnings.is_empty() {
        report::notice(format!(
            "receiver.check(conninfo, objects => 'all') has {} warnings for this database",
            warnings.len()
        ));
    }
    subscription.set_started(call.optional("start")?.unwrap_or(true))
}

pub fn verify_schema(subscription: &Subscription) -> Result<Vec<Row>> {
    Ok(verify::findings(subscription, None)?.iter().map(Finding::row).collect())
}

/// The work is done beside the stream, each object in a transaction of its own. Returns what still differs.
pub fn sync_schema(subscription: &Subscription, deadline: Option<Instant>) -> Result<Vec<Row>> {
    subscription.require_superuser("bring schemas into line")?;
    database::require_readable(&Publisher::of(subscription)?.until(deadline).sql()?)?;
    let late = || {
        Error::coded(Kind::Setup, sqlstate::OBJECT_NOT_IN_PREREQUISITE_STATE, "sync_schema timed out")
            .hint("Its work goes on, and receiver.wait waits for that.")
    };
    // Nothing is asked of a subscription that is stopped or has failed.
    await_stream(subscription, deadline)?.then_some(()).ok_or_else(late)?;
    subscription.key().with(|entry| entry.requests.syncs += 1);
    control::request_check(subscription.key());
    await_stream(subscription, deadline)?.then_some(()).ok_or_else(late)?;
    let left = database::left_out(subscription.id)?;
    let blocking: Vec<Finding> = left.iter().filter(|finding| !finding.is_excused).cloned().collect();
    database::warn_of(&left);
    Ok(blocking.iter().map(Finding::row).collect())
}
