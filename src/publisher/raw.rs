//! What a raw stream does not say of its tables. Where the publisher may be sent no SQL, this side's stand in for them.
use super::{Publisher, catalog};
use crate::catalog::subscription::Subscription;
use crate::error::{Error, Kind, Result};
use crate::pg::spi;
use crate::pg::text::Name;

const WITHOUT_IDENTITY: &str = "SELECT count(*), array_to_string((array_agg(c.oid::regclass::text ORDER BY c.oid))[:10], ', ')
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
    WHERE relkind = 'r' AND relpersistence = 'p' AND c.oid >= 16384 AND nspname <> 'receiver' AND relreplident <> 'f' AND NOT EXISTS (
        SELECT FROM pg_index WHERE indrelid = c.oid AND indimmediate AND CASE relreplident WHEN 'd' THEN indisprimary WHEN 'i' THEN indisreplident END)";

pub struct Keyless {
    pub warning: Error,
    /// The slot's plugin is not ours, which would stop the stream at such a change.
    pub may_be_silent: bool,
}

/// The tables with no replica identity, if there are any. Needs a transaction.
pub fn keyless_tables(subscription: &Subscription) -> Result<Option<Keyless>> {
    let (tables, plugin, side) = if subscription.speaks_sql() {
        let mut publisher = Publisher::of(subscription)?.sql()?;
        let plugin = catalog::slot(&mut publisher, &subscription.slot_name)?.map(|slot| slot.plugin);
        (publisher.one(WITHOUT_IDENTITY, &[])?, plugin, "on the publisher")
    } else {
        (spi::one(WITHOUT_IDENTITY, &[])?, None, "here, and so perhaps on the publisher")
    };
    let Some(names) = tables.get(1) else { return Ok(None) };
    let warning = Error::setup(
        format!(
            "a raw stream cannot carry updates and deletes of tables with no replica identity, and there are {} {side}: {names}",
            tables.text(0)
        ),
        "decoder_raw leaves those changes out without a word. Give each a primary key, or REPLICA IDENTITY FULL.",
    );
    Ok(Some(Keyless { warning, may_be_silent: plugin.as_deref() != Some("pg_receiver") }))
}

/// decoder_raw sends the new rows of a materialized view that is refreshed concurrently, but never takes any away.
pub fn is_materialized_view(subscription: &Subscription, name: &Name) -> Result<bool> {
    let sql = "SELECT relkind = 'm' FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE nspname = $1::name AND relname = $2::name";
    if subscription.speaks_sql() {
        match Publisher::of(subscription)?
            .sql()
            .and_then(|mut publisher| publisher.one(sql, &[&name.schema, &name.name]))
        {
            Ok(row) if row.get(0).is_some() => return Ok(row.flag(0)),
            Err(error) if error.kind != Kind::Publisher => return Err(error),
            // It has been dropped since, or the role may no longer log in.
            _ => {}
        }
    }
    Ok(spi::one(sql, &[&name.schema, &name.name])?.flag(0))
}
