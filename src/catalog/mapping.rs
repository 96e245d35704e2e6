//! Where a published table goes, and in what form: `map_table` and `map_schema`.

use super::tables::TableState;
use crate::error::{Error, Kind, Result};
use crate::pg::spi;
use crate::pg::text::{Name, literal, quoted};
use crate::sqlstate;
use description::rewrite::mentions;
use plan::Retention;
use plan::review::{Masks, Review};
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet, HashMap};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Constant {
    pub value: String,
    #[serde(rename = "type")]
    pub type_name: String,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Mapping {
    /// By local column: an expression over the published ones.
    pub columns: BTreeMap<String, String>,
    pub left_out: BTreeSet<String>,
    /// Those of the two that a person has given. The others are masks that have followed their values, and NULL for
    /// what is withheld.
    pub given: Masks,
    /// If the subscription has a mask.
    pub review: Option<Box<Review>>,
    /// The columns that join the key, and tell this source's rows from the others'.
    pub constants: BTreeMap<String, Constant>,
    pub mode: Retention,
    /// An expression then applies only to the tables that have its columns.
    pub is_for_schema: bool,
}

impl Mapping {
    pub fn of(subscription: i32, remote: &Name) -> Result<Mapping> {
        spi::one("SELECT receiver.mapping($1::integer, $2, $3)", &[&subscription, &remote.schema, &remote.name])?.json()
    }

    /// That of a local table, or of the published table whose partition it is.
    pub fn of_local(subscription: i32, local: &Name) -> Result<Mapping> {
        let sql = "SELECT receiver.mapping($1::integer, remote_schema, remote_name) FROM (
                SELECT (local_name <> $3)::integer, remote_schema, remote_name FROM receiver.table_state
                WHERE subscription = $1::integer AND (local_schema, local_name) IN (
                    SELECT $2, $3 UNION ALL SELECT nspname::text COLLATE \"default\", relname::text COLLATE \"default\"
                    FROM pg_partition_tree(pg_partition_root(to_regclass($4))) JOIN pg_class c ON c.oid = relid JOIN pg_namespace n ON n.oid = relnamespace)
                UNION ALL SELECT 2, remote_schema, remote_name FROM receiver.table_map WHERE (subscription, local_schema, local_name) = ($1::integer, $2, $3)
                UNION ALL SELECT 3, remote_schema, $3 FROM receiver.schema_map WHERE (subscription, local_schema) = ($1::integer, $2)
                UNION ALL SELECT 4, $2, $3 FROM receiver.review WHERE (subscription, remote_schema, remote_name) = ($1::integer, $2, $3)
            ) m (place) ORDER BY place LIMIT 1";
        if !has_any(subscription)? {
            return Ok(Mapping::default());
        }
        Ok(spi::one(sql, &[&subscription, &local.schema, &local.name, &local.quoted()])?
            .json::<Option<_>>()?
            .unwrap_or_default())
    }

    /// Whether rows are given other values than the publisher's.
    pub fn computes(&self) -> bool {
        !self.columns.is_empty() || !self.constants.is_empty() || !self.left_out.is_empty()
    }

    pub fn is_plain(&self) -> bool {
        !self.computes() && self.mode == Retention::Mirror
    }

    /// Whether a published value may be one that no table, view or log of this server is to show.
    pub fn may_hide(&self) -> bool {
        !self.columns.is_empty() || !self.left_out.is_empty() || self.review.is_some()
    }

    /// Whether this column is left out, or an expression gives it its value or may read it.
    pub fn concerns(&self, column: &str) -> bool {
        self.columns.contains_key(column)
            || self.left_out.contains(column)
            || self.columns.values().any(|sql| may_read(sql, column))
    }

    /// As `concerns`, by what a person has given.
    pub fn names(&self, column: &str) -> bool {
        self.given.contains_key(column) || self.given.values().flatten().any(|sql| may_read(sql, column))
    }

    pub fn withholds(&self, column: &str) -> bool {
        !self.given.contains_key(column) && self.review.as_ref().is_some_and(|review| !review.covers(column))
    }

    /// Gives NULL to those of these published columns that the review has not even heard of.
    pub fn withhold_unreviewed<'a>(&mut self, columns: impl IntoIterator<Item = &'a String>) {
        for column in columns {
            if self.withholds(column) {
                self.columns.insert(column.clone(), "NULL".into());
            }
        }
    }

    /// Before rows are read under a snapshot in which the table's columns have these numbers.
    pub fn require_reviewed(&self, table: &Name, numbers: &BTreeMap<String, i16>) -> Result {
        let agrees = |review: &Review| numbers.iter().all(|(name, number)| review.numbers.get(name) == Some(number));
        if self.review.as_deref().is_none_or(agrees) {
            return Ok(());
        }
        let message =
            format!("table {table} has been altered on the publisher, and its columns have yet to be reviewed");
        Err(Error::coded(Kind::Publisher, sqlstate::SERIALIZATION_FAILURE, message).hint("Call receiver.wait first."))
    }

    /// A condition that holds for this source's rows, deleted ones and old versions too.
    pub fn own_rows(&self) -> String {
        let test =
            |(name, constant): (&String, &Constant)| format!(" AND {} = {}", quoted(name), literal(&constant.value));
        self.constants.iter().map(test).fold("true".into(), |all: String, test| all + &test)
    }

    /// A condition that holds for the rows that this source has now.
    pub fn current_rows(&self) -> String {
        self.own_rows() + &self.mode.end_column().map(|column| format!(" AND {column} IS NULL")).unwrap_or_default()
    }
}

pub fn may_read(expression: &str, column: &str) -> bool {
    mentions(expression, &quoted(column)) || mentions(&expression.to_lowercase(), column)
}

/// Whether the subscription has any mapping that does more than rename.
pub fn has_any(subscription: i32) -> Result<bool> {
    let sql = "SELECT EXISTS (SELECT FROM (SELECT subscription, columns, constants, mode FROM receiver.table_map
                                           UNION ALL SELECT subscription, columns, constants, mode FROM receiver.schema_map) m
                              WHERE subscription = $1::integer AND (columns, constants, coalesce(mode, 'mirror')) <> ('{}', '{}', 'mirror'))
        OR has_mask FROM receiver.subscription WHERE id = $1::integer";
    Ok(spi::one(sql, &[&subscription])?.flag())
}

pub fn has_tenants(subscription: i32) -> Result<bool> {
    let sql = "SELECT EXISTS (SELECT FROM receiver.table_map WHERE subscription = $1::integer AND constants <> '{}'
                    UNION ALL SELECT FROM receiver.schema_map WHERE subscription = $1::integer AND constants <> '{}')";
    Ok(spi::one(sql, &[&subscription])?.flag())
}

/// The name that `map_table` has given a table, if it has.
pub fn given_name(subscription: i32, remote: &Name) -> Result<Option<Name>> {
    let sql = "SELECT local_schema, local_name FROM receiver.table_map WHERE subscription = $1::integer AND remote_schema = $2 AND remote_name = $3";
    spi::one(sql, &[&subscription, &remote.schema, &remote.name])?.found()
}

/// The name that `map_schema` gives an object, or else its own.
pub fn in_local_schema(subscription: i32, remote: &Name) -> Result<Name> {
    let sql =
        "SELECT local_schema, $3 FROM receiver.schema_map WHERE subscription = $1::integer AND remote_schema = $2";
    Ok(spi::one(sql, &[&subscription, &remote.schema, &remote.name])?.found()?.unwrap_or_else(|| remote.clone()))
}

/// By the publisher's name for it, each schema that has another here.
pub fn schemas(subscription: i32) -> Result<HashMap<String, String>> {
    let sql = "SELECT coalesce(jsonb_object_agg(remote_schema, local_schema), '{}') FROM receiver.schema_map
        WHERE subscription = $1::integer AND remote_schema <> local_schema";
    spi::one(sql, &[&subscription])?.json()
}

/// For a table that is new to us: gives it the mapping that it had under another name, in a rename that nobody saw.
pub fn recognize(subscription: i32, remote: &Name, oid: u32) -> Result {
    let sql = "WITH old AS (SELECT remote_schema, remote_name FROM receiver.table_map m WHERE subscription = $1::integer AND remote_oid = $4::bigint
                AND NOT EXISTS (SELECT FROM receiver.table_map WHERE (subscription, remote_schema, remote_name) = ($1::integer, $2, $3))
                AND NOT EXISTS (SELECT FROM receiver.table_state t WHERE t.remote_oid NOT IN (0, $4::bigint)
                                AND (t.subscription, t.remote_schema, t.remote_name) = (m.subscription, m.remote_schema, m.remote_name)) LIMIT 1)
        UPDATE receiver.table_map m SET (remote_schema, remote_name) = ($2, $3) FROM old
        WHERE subscription = $1::integer AND (m.remote_schema, m.remote_name) = (old.remote_schema, old.remote_name) RETURNING old.*";
    let Some(old) = spi::one(sql, &[&subscription, &remote.schema, &remote.name, &oid])?.found::<Name>()? else {
        return Ok(());
    };
    super::tables::by_name(subscription, &old)?.iter().try_for_each(TableState::remove)
}

/// Two sources with the same constants would take each other's rows for their own.
pub fn require_own_constants(mapping: &Mapping, remote: &Name, local: &Name) -> Result {
    let sql = "SELECT format('%I.%I of subscription \"%s\"', remote_schema, remote_name, s.name) FROM receiver.table_state t JOIN receiver.subscription s ON s.id = subscription
        WHERE (local_schema, local_name) = ($1, $2) AND state <> 'unpublished' AND receiver.mapping(subscription, remote_schema, remote_name)->'constants' = $3::jsonb";
    let Some(other) =
        spi::column::<String>(sql, &[&local.schema, &local.name, &serde_json::to_value(&mapping.constants)?])?.pop()
    else {
        return Ok(());
    };
    Err(Error::setup(
        format!("table {remote} would go to {local} with the same constants as {other}"),
        "Give one of them other constants, or another table, with receiver.map_table.",
    ))
}

/// Has a table that the publisher has renamed stay where it is, and as it is.
pub fn pin(state: &TableState, remote: &Name) -> Result {
    let sql = "WITH old AS (DELETE FROM receiver.table_map WHERE (subscription, remote_schema, remote_name) = ($1::integer, $2, $3))
        INSERT INTO receiver.table_map SELECT $1::integer, $4, $5, $6, $7, m->'given', m->'constants', m->>'mode', (m->'is_for_schema')::boolean, $9::bigint
        FROM CAST($8 AS jsonb) m ON CONFLICT DO NOTHING";
    let old = &state.remote;
    let local = &state.local;
    let mapping = serde_json::to_value(&state.mapping)?;
    spi::execute(
        sql,
        &[
            &state.subscription,
            &old.schema,
            &old.name,
            &remote.schema,
            &remote.name,
            &local.schema,
            &local.name,
            &mapping,
            &Some(state.remote_oid).filter(|&oid| oid != 0 && !state.mapping.is_plain()),
        ],
    )
}

/// The name of a table that `pin` has kept in its place goes where the mapping says again.
pub fn unpin(subscription: i32, remote: &Name) -> Result {
    let sql = "DELETE FROM receiver.table_map WHERE (subscription, remote_schema, remote_name) = ($1::integer, $2, $3) AND is_for_schema";
    spi::execute(sql, &[&subscription, &remote.schema, &remote.name])
}
