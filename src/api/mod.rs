//! The SQL functions: each checks its arguments and calls inward.
mod activity;
mod check;
mod early_slot;
mod lifecycle;
mod map;
mod moving;
mod options;
mod removal;
mod steer;
mod take_over;
mod whole;

pub use removal::{about_to_drop_extension, dropping_database, dropping_extension};

use crate::catalog::subscription::Subscription;
use crate::catalog::{control, extension, secrets};
use crate::error::{Error, Result};
use crate::pg::call::{Call, Reply};
use crate::pg::text::Name;
use crate::pg::{hooks, own_writes, report, spi, writes};
use crate::{handover, settings, wait};
use plan::handover::Call as Move;
use std::rc::Rc;
use std::time::{Duration, Instant};

pub fn dispatch(function: &str, call: &Call) -> Result<Reply> {
    // An update script may run before the library is preloaded.
    if function == "seal" {
        return secrets::seal(&call.required::<String>("secret")?).map(Reply::value);
    }
    if !hooks::is_preloaded() {
        let error = Error::setup(
            "pg_receiver is not in shared_preload_libraries",
            "Add the line shared_preload_libraries = 'pg_receiver' to postgresql.conf, and restart the server.",
        );
        // A dump can be restored first, and the library added later.
        if function != "announce" {
            return Err(error);
        }
        report::warning(&error);
        return Ok(Reply::VOID);
    }
    settings::with_value_formats(|| match function {
        "announce" => {
            control::discover_at_commit();
            // In a chain of update scripts, the last one announces.
            if extension::mismatch()?.is_none() {
                Subscription::all()?.iter().for_each(Subscription::restart_at_commit);
            }
            Ok(Reply::VOID)
        }
        // The views work on the tables of any version, so that they can say that an update is due.
        "way_back_name" => Ok(Reply::value(handover::way_back_name(&call.required::<String>("slot")?))),
        "activity" => activity::subscriptions().map(Reply::Rows),
        "conflict_activity" => activity::conflicts().map(Reply::Rows),
        "waiting_activity" => activity::waits().map(Reply::Rows),
        "rate_activity" => activity::rates().map(Reply::Rows),
        "copy_activity" => activity::copies().map(Reply::Rows),
        _ => {
            extension::mismatch()?.map_or(Ok(()), Err)?;
            let sees_rows = wait::caller_sees_rows()?;
            handover::pass_read_only_default()?;
            own_writes::enter();
            let reply = report::catch(|| writes::as_ours(|| act(function, call)))
                .map_err(|error| if sees_rows { error } else { error.without_rows() })?;
            own_writes::leave();
            Ok(reply)
        }
    })
}

fn act(function: &str, call: &Call) -> Result<Reply> {
    match function {
        "subscribe" => lifecycle::subscribe(call).map(void),
        "clone" => whole::clone(call).map(void),
        "alter" => lifecycle::alter(call).map(void),
        "take_over" => take_over::run(&call.required::<String>("subscription")?).map(void),
        "start" | "stop" => lifecycle::set_started(call.text("name"), function == "start").map(void),
        "commit_move" => moving::commit(call).map(void),
        "check" => check::run(call).map(Reply::Rows),
        _ => on_subscription(function, &Rc::new(Subscription::named(&call.required::<String>("name")?)?), call),
    }
}

fn on_subscription(function: &str, subscription: &Rc<Subscription>, call: &Call) -> Result<Reply> {
    let named = |argument: &str| parse_table(&call.required::<String>(argument)?);
    match function {
        "unsubscribe" => removal::unsubscribe(subscription, Move::Unsubscribe, call.required("drop_slot")?).map(void),
        "finish" => removal::unsubscribe(subscription, Move::Finish, call.required("drop_slot")?).map(void),
        "wait" => wait::wait(subscription, call.optional("lsn")?, deadline(call)?).map(Reply::value),
        "cutover" | "prepare_switchover" | "switchover" | "switch_back" | "unfence" => {
            moving::call(function, subscription, call)
        }
        "verify_schema" => whole::verify_schema(subscription).map(Reply::Rows),
        "sync_schema" => whole::sync_schema(subscription, deadline(call)?).map(Reply::Rows),
        "refresh" => steer::refresh(subscription).map(void),
        "resync" => steer::resync(subscription, table(call, "tbl")?).map(void),
        "map_table" => map::table(subscription, call, &named("remote")?, &named("local")?).map(void),
        "map_schema" => map::schema(subscription, call).map(void),
        "approve" => map::approve(subscription, table(call, "tbl")?, call.text("col")).map(void),
        "skip" => steer::skip(subscription, call.required("lsn")?).map(void),
        "retry_parked" => steer::retry_parked(subscription, call.optional("id")?).map(Reply::value),
        "discard_parked" => steer::discard_parked(subscription, call.optional("id")?).map(Reply::value),
        "capture_ddl" | "release_ddl" => steer::set_capture(subscription, function == "capture_ddl").map(void),
        "schema_at" => steer::schema_at(subscription, call.required("lsn")?).map(Reply::Rows),
        "sync_sequences" => steer::sync_sequences(subscription).map(Reply::value),
        "verify" => crate::verify::verify(subscription, table(call, "tbl")?).map(Reply::Rows),
        "repair" => crate::verify::repair(subscription, table(call, "tbl")?).map(Reply::value),
        _ => Err(Error::setup(
            format!("this pg_receiver library has no function {function}"),
            "Install the version that the extension has, and restart the server.",
        )),
    }
}

fn void((): ()) -> Reply {
    Reply::VOID
}

/// `None` for no timeout.
fn deadline(call: &Call) -> Result<Option<Instant>> {
    let seconds =
        spi::one("SELECT extract(epoch FROM $1::interval)", &[&call.text("timeout")])?.value::<Option<f64>>()?;
    Ok(seconds.and_then(|seconds| Instant::now().checked_add(Duration::try_from_secs_f64(seconds.max(0.0)).ok()?)))
}

fn table(call: &Call, name: &str) -> Result<Option<Name>> {
    call.text(name).map(parse_table).transpose()
}

/// A name with no schema is in `public`.
fn parse_table(text: &str) -> Result<Name> {
    match &spi::one("SELECT to_jsonb(parse_ident($1)::name[])", &[&text])?.json::<Vec<String>>()?[..] {
        [name] => Ok(Name::new("public", name)),
        [schema, name] => Ok(Name::new(schema, name)),
        _ => Err(Error::argument(
            format!("{text} is not the name of a table"),
            "Write it as in SQL, such as public.\"Order\".",
        )),
    }
}
