//! `receiver.take_over`.
use super::lifecycle::draft;
use super::options;
use crate::error::{Error, Kind, Result};
use crate::pg::text::ident;
use crate::pg::{report, role, shared, spi};
use crate::publisher::{Publisher, catalog};
use crate::row::{Json, record};
use crate::sqlstate;
use serde_json::{Map, Value};
use stream::Lsn;

/// The built-in subscription is left disabled and without its slot, so that dropping it is harmless.
pub fn run(name: &str) -> Result {
    if !role::is_superuser(role::caller()) {
        return Err(Error::coded(
            Kind::Setup,
            sqlstate::INSUFFICIENT_PRIVILEGE,
            "only a superuser may take over a built-in subscription",
        )
        .hint("Its conninfo is secret."));
    }
    let sql = "SELECT jsonb_build_object('conninfo', subconninfo, 'publications', subpublications, 'slot_name', subslotname, 'create_slot', false,
            'copy_data', false, 'origin', coalesce(to_jsonb(s)->>'suborigin', 'any')),
            subenabled OR EXISTS (SELECT FROM pg_stat_subscription WHERE subid = s.oid AND pid IS NOT NULL),
            subslotname IS NULL OR EXISTS (SELECT FROM pg_subscription_rel WHERE srsubid = s.oid AND srsubstate <> 'r')
                OR coalesce(to_jsonb(s)->>'subtwophasestate', 'd') <> 'd',
            pg_replication_origin_progress('pg_' || s.oid, true)
        FROM pg_subscription s WHERE subname = $1::name AND subdbid = $2::oid";
    record! { struct BuiltIn { options: Json<Map<String, Value>>, is_running: bool, is_unfit: bool, position: Lsn } }
    let quoted = ident(name);
    let built_in: BuiltIn = spi::one(sql, &[&name, &shared::database()])?.found()?.ok_or_else(|| {
        Error::argument(
            format!("there is no built-in subscription \"{name}\" in this database"),
            "pg_subscription lists them.",
        )
    })?;
    if built_in.is_running {
        return Err(Error::setup(
            format!("built-in subscription \"{name}\" is still running"),
            format!("Run ALTER SUBSCRIPTION {quoted} DISABLE, let its worker exit, and try again."),
        ));
    }
    if built_in.is_unfit {
        return Err(Error::setup(
            format!("built-in subscription \"{name}\" has no slot, is still copying or uses two_phase"),
            "Let it finish its copy, with two_phase off.",
        ));
    }
    let subscription = draft(name, built_in.options.0)?.insert()?;
    options::check_there(&subscription, true)?;
    let mut publisher = Publisher::of(&subscription)?.sql()?;
    let known = "SELECT FROM pg_subscription_rel JOIN pg_subscription s ON s.oid = srsubid WHERE subname = $1::name AND srrelid = to_regclass($2)";
    for table in catalog::published(&mut publisher, &subscription.publications)? {
        if spi::query(known, &[&name, &table.name.quoted()])?.is_empty() {
            return Err(Error::setup(
                format!("built-in subscription \"{name}\" has never copied table {}", table.name),
                format!("Enable it, run ALTER SUBSCRIPTION {quoted} REFRESH PUBLICATION, and let it finish the copy."),
            ));
        }
    }
    // It acknowledges idle positions without storing them, so the slot may rightly be ahead of its origin.
    let slot = catalog::slot(&mut publisher, &subscription.slot_name)?;
    let start = built_in.position.max(slot.map(|slot| slot.confirmed).unwrap_or_default());
    let sql = "UPDATE receiver.subscription SET start_lsn = $2::pg_lsn WHERE id = $1::integer";
    spi::execute(sql, &[&subscription.id, &start])?;
    spi::dynamic(&format!("ALTER SUBSCRIPTION {quoted} SET (slot_name = NONE)"), &[])?;
    report::notice(format!("took over at {start}; DROP SUBSCRIPTION {quoted} now leaves the slot alone"));
    subscription.set_started(true)
}
