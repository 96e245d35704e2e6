//! What a raw stream does not say of its tables. Where the publisher may be sent no SQL, this side's stand in for them.
use super::{Publisher, questions, retention};
use crate::background::to_end;
use crate::catalog::subscription::Subscription;
use crate::error::{Error, Kind, Result};
use crate::pg::libpq::Connection;
use crate::pg::text::Name;
use crate::pg::{spi, xact};
use crate::row::{Json, record};
use std::rc::Rc;

const WITHOUT_IDENTITY: &str = "SELECT count(*), array_to_string((array_agg(c.oid::regclass::text ORDER BY c.oid))[:10], ', '),
        coalesce(json_agg(json_build_object('schema', nspname, 'name', relname)), '[]')
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
    WHERE relkind = 'r' AND relpersistence = 'p' AND c.oid >= 16384 AND nspname <> 'receiver' AND relreplident <> 'f' AND NOT EXISTS (
        SELECT FROM pg_index WHERE indrelid = c.oid AND indimmediate AND CASE relreplident WHEN 'd' THEN indisprimary WHEN 'i' THEN indisreplident END)";

pub struct Keyless {
    pub warning: Error,
    /// The slot's plugin is not ours, which would stop the stream at such a change.
    pub may_be_silent: bool,
    pub tables: Vec<Name>,
}

/// The tables with no replica identity, if there are any. Needs a transaction.
pub fn keyless_tables(subscription: &Subscription) -> Result<Option<Keyless>> {
    if subscription.stream().has_publications {
        Ok(None)
    } else if subscription.speaks_sql() {
        to_end(keyless_on_publisher(&mut Publisher::of(subscription)?.sql()?, subscription))
    } else {
        keyless_on_subscriber()
    }
}

/// As [`keyless_tables`], for the routine check. No transaction is open.
pub async fn keyless_in_background(subscription: Rc<Subscription>) -> Result<Option<Keyless>> {
    if subscription.stream().has_publications || !subscription.speaks_sql() {
        return xact::transaction(|| keyless_tables(&subscription));
    }
    let mut publisher = Publisher::of(&subscription)?.in_background().await?;
    retention::observe(&mut publisher, &subscription).await?;
    keyless_on_publisher(&mut publisher, &subscription).await
}

async fn keyless_on_publisher(publisher: &mut Connection, subscription: &Subscription) -> Result<Option<Keyless>> {
    let sql = "SELECT plugin = 'pg_receiver' FROM pg_replication_slots WHERE slot_name = $1::name";
    let is_ours = publisher.ask(sql, &[&subscription.slot_name]).await?.flag();
    Ok(keyless(publisher.ask(WITHOUT_IDENTITY, &[]).await?.read()?, "on the publisher", !is_ours))
}

fn keyless_on_subscriber() -> Result<Option<Keyless>> {
    Ok(keyless(spi::one(WITHOUT_IDENTITY, &[])?.read()?, "here, and so perhaps on the publisher", true))
}

record! {
    struct Tables { count: u64, names: Option<String>, all: Json<Vec<Name>> }
}

fn keyless(tables: Tables, side: &str, may_be_silent: bool) -> Option<Keyless> {
    let names = tables.names?;
    let warning = Error::setup(
        format!(
            "a raw stream cannot carry updates and deletes of tables with no replica identity, and there are {} {side}: {names}",
            tables.count
        ),
        "decoder_raw leaves those changes out without a word. Give each a primary key, or REPLICA IDENTITY FULL.",
    );
    Some(Keyless { warning, may_be_silent, tables: tables.all.0 })
}

/// decoder_raw sends the new rows of a materialized view that is refreshed concurrently, but never takes any away.
pub fn is_materialized_view(subscription: &Subscription, name: &Name) -> Result<bool> {
    let sql = "SELECT relkind = 'm' FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE nspname = $1::name AND relname = $2::name";
    if subscription.speaks_sql() {
        match questions::ask(subscription, sql, &[&name.schema, &name.name]) {
            Ok(row) if row.get().is_some() => return Ok(row.flag()),
            Err(error) if error.kind != Kind::Publisher => return Err(error),
            // It has been dropped since, or the role may no longer log in.
            _ => {}
        }
    }
    Ok(spi::one(sql, &[&name.schema, &name.name])?.flag())
}
