//! `receiver.approve`.
use super::arguments::{column_meant, column_names, existing_table, unknown};
use crate::catalog::review;
use crate::catalog::subscription::Subscription;
use crate::error::{Error, Result};
use crate::pg::report;
use crate::pg::text::{Name, ident};
use crate::schema::review::Lineages;
use plan::review::{Relation, Review, Subject};
use plan::spelling;

/// With no column, all that `receiver.withheld` lists of the table; with no table, all that it lists.
pub fn approve(subscription: &Subscription, table: Option<Name>, column: Option<&str>) -> Result {
    super::require_owner(subscription, "approve a table or a column")?;
    if table.is_none() && column.is_some() {
        return Err(Error::argument("a column is named, but no table", "Give tbl too."));
    }
    if !subscription.has_mask {
        report::notice("the subscription has no mask, so nothing is withheld");
        return Ok(());
    }
    let lineages = Lineages::read(subscription)?;
    let named = table.as_ref().map(|name| existing_table(&lineages, name)).transpose()?;
    let names = column_names(named.as_slice());
    let meant = |typed: &str| {
        column_meant(typed, &names).ok_or_else(|| {
            let message = format!("the publisher sends no column \"{typed}\" of that table");
            unknown(message, spelling::closest(typed, names.iter().copied()).map(ident))
        })
    };
    let column = column.map(meant).transpose()?;
    // What has appeared since the person looked is not theirs to have approved, unless they name it.
    let listed = review::all(subscription.id)?;
    lineages.follow(subscription)?;
    let chosen = lineages.with_partitions(|relation| match named {
        Some(named) => named.oid == relation.oid,
        None => relation.comes && listed.contains_key(&relation.oid),
    });
    let review = named.map_or(Ok(None), |named| review::of(subscription.id, named.oid))?.unwrap_or_default();
    if let (Some(table), Some(column)) = (&table, &column) {
        require_approvable(table, column, &review)?;
    }
    let is_listed = |relation: &Relation, name: &str| {
        named.is_some() || listed.get(&relation.oid).is_some_and(|review| review.numbers.contains_key(name))
    };
    let approves = |relation: &Relation, subject: Subject<'_>| {
        chosen.contains(&relation.oid)
            && match (subject, &column) {
                (Subject::Table, _) => true,
                (Subject::Column(name) | Subject::OnceMasked(name), Some(column)) => name == column,
                (Subject::Column(name), None) => is_listed(relation, name),
                (Subject::OnceMasked(_), None) => false,
            }
    };
    if lineages.revise(subscription, &approves, false)? {
        subscription.restart_at_commit();
    }
    Ok(())
}

fn require_approvable(table: &Name, column: &str, review: &Review) -> Result {
    let name = ident(column);
    if review.masks.contains_key(column) {
        return Err(Error::argument(
            format!("column {name} of {table} has a mask"),
            "To take that away, give the column itself as its expression, with receiver.map_table.",
        ));
    }
    if !review.is_approved {
        return Err(Error::argument(
            format!("all of table {table} is withheld"),
            "Approve the table. Or let it come with masks for some columns, with receiver.map_table.",
        ));
    }
    Ok(())
}
