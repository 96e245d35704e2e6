//! The functions that hand a database over, and back.
use crate::catalog::subscription::Subscription;
use crate::error::Result;
use crate::handover::{self, Accepted, Request};
use crate::pg::call::{Call, Reply};
use crate::pg::{spi, xact};
use plan::handover::Call as Move;

pub fn call(function: &str, subscription: &Subscription, call: &Call) -> Result<Reply> {
    let request = Request {
        deadline: super::deadline(call)?,
        way_back: call.optional("way_back")?,
        accepted: accepted(call)?,
        is_local: false,
    };
    let run = |call: Move| handover::call(subscription, call, request);
    match function {
        "prepare_switchover" => Ok(Reply::Rows(run(Move::Prepare)?.obstacles)),
        "switchover" => Ok(Reply::value(run(Move::Switchover)?.lsn)),
        "cutover" if call.required("fence")? => Ok(Reply::value(run(Move::Cutover)?.lsn)),
        "cutover" => Ok(Reply::value(run(Move::CutoverWithoutFence)?.lsn)),
        "switch_back" => run(Move::SwitchBack).map(|_| Reply::VOID),
        _ => subscription.require_catalog("lift a fence").and_then(|()| run(Move::Unfence)).map(|_| Reply::VOID),
    }
}

fn accepted(call: &Call) -> Result<Accepted> {
    let mut accepted = Accepted { is_all: call.optional("allow_differences")?.unwrap_or(false), ..Accepted::default() };
    for name in spi::column::<String>("SELECT btrim(unnest($1::text[]))", &[&call.text("accept")])? {
        // A table may also be named as in SQL.
        accepted.names.extend(xact::subtransaction(|| super::parse_table(&name)).ok().map(|table| table.to_string()));
        accepted.names.insert(name);
    }
    Ok(accepted)
}

pub fn commit(call: &Call) -> Result {
    handover::commit(&serde_json::from_str(&call.required::<String>("move")?)?, call.optional("fenced_until")?)
}
