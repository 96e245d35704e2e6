//! The publication that `clone` makes. A superuser's has all tables; another role's lists those that it owns.
use super::Finding;
use crate::catalog::subscription::{self, Subscription};
use crate::error::{Error, Result};
use crate::pg::libpq::Connection;
use crate::publisher::Publisher;
use crate::publisher::catalog::PUBLISHED;
use crate::row::{list, record, records};

record! {
    /// A row of `sql/publisher/unpublished.sql`.
    struct Unpublished { name: String, holds_rows: bool, is_out_of_reach: bool, fix: Option<String> }
}

pub fn name_for(slot: &str) -> String {
    subscription::derived_name("pg_receiver", slot)
}

/// `None` if the user has made all that the subscription has. It keeps its name if the slot gets another.
pub fn own(subscription: &Subscription) -> Option<&String> {
    let slot_of = |name: &str| Some(name.strip_prefix("pg_receiver_")?.rsplit_once('_')?.0.to_owned());
    let is_derived = |name: &&String| {
        **name == name_for(&subscription.slot_name) || slot_of(name).is_some_and(|slot| **name == name_for(&slot))
    };
    subscription.publications.iter().find(is_derived)
}

fn tables(subscription: &Subscription, publisher: &mut Connection) -> Result<Vec<Unpublished>> {
    let sql = format!("{PUBLISHED}{}", include_str!("../../sql/publisher/unpublished.sql"));
    records(publisher.query(&sql, &[&subscription.publications])?)
}

/// Before the slot is made, since the stream cannot start from before its publication.
pub fn ensure(subscription: &Subscription) -> Result {
    let Some(name) = own(subscription) else { return Ok(()) };
    let mut publisher = Publisher::of(subscription)?.sql()?;
    publisher.expects_long_commands = true;
    if publisher.one("SELECT true FROM pg_publication WHERE pubname = $1::name", &[name])?.flag() {
        return Ok(());
    }
    let mut tables = tables(subscription, &mut publisher)?;
    tables.retain(|table| !table.is_out_of_reach);
    if let Some((table, fix)) = tables.iter().find_map(|table| Some((&table.name, table.fix.as_ref()?))) {
        return Err(Error::setup(
            format!("table {table} cannot be published as it is"),
            format!("On the publisher, run {fix}"),
        ));
    }
    let what = match publisher.one("SELECT current_setting('is_superuser')::boolean", &[])?.flag() {
        true => "FOR ALL TABLES".into(),
        false if tables.is_empty() => String::new(),
        false => format!("FOR TABLE {}", list(&tables, |table| format!("ONLY {}", table.name))),
    };
    publisher.query(&format!("CREATE PUBLICATION {name} {what}"), &[]).map(drop)
}

/// Adds the new tables that can be published without harm.
pub fn extend(subscription: &Subscription, publisher: &mut Connection) -> Result {
    let Some(name) = own(subscription) else { return Ok(()) };
    let mut tables = tables(subscription, publisher)?;
    tables.retain(|table| table.fix.is_none());
    if tables.is_empty() {
        return Ok(());
    }
    let tables = list(&tables, |table| format!("ONLY {}", table.name));
    publisher.query(&format!("ALTER PUBLICATION {name} ADD TABLE {tables}"), &[]).map(drop)
}

pub fn remove(subscription: &Subscription, publisher: &mut Connection) -> Result {
    own(subscription)
        .map_or(Ok(()), |name| publisher.query(&format!("DROP PUBLICATION IF EXISTS {name}"), &[]).map(drop))
}

pub(super) fn unpublished(subscription: &Subscription, publisher: &mut Connection) -> Result<Vec<Finding>> {
    let finding = |table: Unpublished| {
        let advice = match &table.fix {
            _ if table.is_out_of_reach => "it is an extension's, and has the rows here that it came with".into(),
            Some(fix) => format!("on the publisher, first run {fix}"),
            None if own(subscription).is_some() => "call receiver.sync_schema".into(),
            None => "add it to a publication of the subscription".into(),
        };
        Finding {
            is_excused: table.is_out_of_reach,
            ..Finding::new("table", table.name, format!("not published: {advice}"))
        }
    };
    Ok(tables(subscription, publisher)?.into_iter().filter(|table| table.holds_rows).map(finding).collect())
}
