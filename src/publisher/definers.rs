//! Keeps the code of a table's owner from running as the publisher's superuser.
//!
//! The planner calls functions that it finds in a table's indexes, statistics and partition key. `SET ROLE` is no guard,
//! since such a function can undo it. So a query of such a table is opened as a cursor inside a temporary
//! `SECURITY DEFINER` function of the owner's, where nothing can, and is then only fetched from.
use super::{catalog, questions};
use crate::catalog::subscription::Subscription;
use crate::error::{Error, Result};
use crate::pg::libpq::Connection;
use crate::pg::text::literal;
use crate::row::Row;
use crate::sqlstate;
use std::collections::{BTreeSet, HashMap};

pub const QUERY: &str = include_str!("../../sql/publisher/definers.sql");

const USE_PLAIN_ROLE: &str = "An index, statistics object or partition key of a table calls code of its owner's, which a superuser \
must not run. Give the conninfo a role that is no superuser, and has REPLICATION, BYPASSRLS and SELECT.";

/// By relation, the role as which its queries are planned. It is empty unless the conninfo's role is a superuser.
pub struct Definers(HashMap<u32, u32>);

/// What a query reads.
#[derive(Clone, Copy)]
pub struct Relation<'a> {
    pub oid: u32,
    /// As SQL writes these.
    pub name: &'a str,
    pub schema: &'a str,
}

impl Definers {
    /// The connection has no transaction open.
    pub fn load(connection: &mut Connection) -> Result<Definers> {
        let definers: HashMap<u32, u32> = connection.one(QUERY, &[])?.json()?;
        for owner in definers.values().collect::<BTreeSet<_>>() {
            let script = include_str!("../../sql/publisher/open_cursor.sql").replace("@owner@", &owner.to_string());
            match connection.query(&script, &[]) {
                // A standby makes no function. That matters only once such a table is read.
                Err(error) if error.code == sqlstate::READ_ONLY_SQL_TRANSACTION => break,
                made => drop(made?),
            }
        }
        Ok(Definers(definers))
    }

    pub fn covers(&self, relation: u32) -> bool {
        self.0.contains_key(&relation)
    }

    /// Opens a cursor in place of any other, inside a read-only transaction, and returns its `first` rows.
    pub fn open(
        &self,
        connection: &mut Connection,
        relation: Relation<'_>,
        query: &str,
        first: Fetch,
    ) -> Result<Vec<Row>> {
        let fetch = first.statement();
        let Some(owner) = self.0.get(&relation.oid) else {
            return connection
                .query(&format!("CLOSE ALL; DECLARE contents NO SCROLL CURSOR FOR {query}; {fetch}"), &[]);
        };
        let first_plan = literal(&format!("SELECT FROM {} LIMIT 0", relation.name));
        let path = catalog::planning_path(relation.schema);
        let open = format!(
            "CLOSE ALL; SELECT pg_temp.open_for_{owner}('contents', {first_plan}, {path}, {}); {fetch}",
            literal(query)
        );
        // The owner may be subject to its own row security, or lack a right; or the function may be missing.
        let advise = |error: Error| {
            if error.is_any(&[
                sqlstate::INSUFFICIENT_PRIVILEGE,
                sqlstate::UNDEFINED_FUNCTION,
                sqlstate::INVALID_SCHEMA_NAME,
            ]) {
                refusal(relation, &error)
            } else {
                error
            }
        };
        connection.query(&open, &[]).map_err(advise)
    }

    /// The whole result of a query, inside a read-only transaction.
    pub fn query(&self, connection: &mut Connection, relation: Relation<'_>, query: &str) -> Result<Vec<Row>> {
        if self.covers(relation.oid) {
            self.open(connection, relation, query, Fetch::All)
        } else {
            connection.query(query, &[])
        }
    }
}

/// Whether a query of this relation may not be planned as the conninfo's role.
pub fn are_needed(subscription: &Subscription, relation: u32) -> Result<bool> {
    Ok(Definers(questions::ask(subscription, QUERY, &[])?.json()?).covers(relation))
}

fn refusal(relation: Relation<'_>, cause: &Error) -> Error {
    Error::setup(
        format!("{} cannot be read as its owner: {}", relation.name.trim_start_matches("ONLY "), cause.message),
        USE_PLAIN_ROLE,
    )
}

#[derive(Clone, Copy)]
pub enum Fetch {
    All,
    Rows(usize),
}

impl Fetch {
    /// For the cursor that [`Definers::open`] has opened.
    pub fn statement(self) -> String {
        match self {
            Fetch::All => "FETCH ALL FROM contents".into(),
            Fetch::Rows(count) => format!("FETCH {count} FROM contents"),
        }
    }
}
