//! Has each shard get each change once.
//!
//! `postgres_fdw` commits each server just before the local commit, and not atomically with it. So a shard keeps, for
//! each table, the last source commit that it has, written in the same transaction as the rows. After a crash the
//! stream starts again from the local position, and a shard that is ahead of it is left out until it is not.
//!
//! This side remembers those positions too, so a shard that has been restored to an earlier time is noticed.
use super::statements::{Destination, Statements};
use crate::apply::binding::{Announced, Binding, Form};
use crate::catalog::subscription::Subscription;
use crate::catalog::tables::{self, TableState};
use crate::error::{Error, Result};
use crate::pg::text::{ident, literal};
use crate::pg::{Oid, process, spi, table, xact};
use crate::schema::shards::{self, Leaf};
use crate::sqlstate;
use std::rc::Rc;
use stream::Lsn;

pub const LOST_ROWS: &str = "a shard has gone back in time";

const COLUMNS: &str = "(source text PRIMARY KEY, lsn pg_lsn NOT NULL, earlier pg_lsn NOT NULL, writer text NOT NULL)";

struct Shard {
    server: Oid,
    /// The foreign table of its positions, and the key of this table's.
    positions: String,
    source: String,
    /// It had every commit up to this one when the local transaction began.
    has: Lsn,
    has_row: bool,
    /// The key of this table's position in the stream.
    stream: String,
}

pub struct Shards {
    leaves: Vec<Leaf>,
    shards: Vec<Shard>,
    /// Stands for the local transaction. Its ID could be given out again after a crash.
    writer: String,
    table: i32,
    is_retry: bool,
    pub has_lost_rows: bool,
}

impl Shards {
    /// The retry of a `parked` transaction is out of order, and so has a position of its own.
    pub fn open(
        state: &TableState,
        statements: &Statements,
        parked: Option<i64>,
        keeps_positions: bool,
    ) -> Result<Shards> {
        let leaves = shards::leaves(statements.oid)?;
        let is_view = table::kind_and_owner(statements.oid).0 == b'v';
        if let Some(leaf) = leaves.iter().find(|leaf| leaf.server.is_some() && (is_view || !leaf.is_postgres)) {
            return Err(Error::setup(
                format!(
                    "foreign table {} could get a row twice after a crash, as no position can be kept with its rows",
                    leaf.name
                ),
                "Use postgres_fdw, and map to the foreign table itself or to a table that is partitioned over it.",
            ));
        }
        if is_view {
            for leaf in leaves.iter() {
                if crate::catalog::policy::is_distributed(
                    spi::one("SELECT $1::regclass::oid", &[&leaf.name])?.value()?,
                )? {
                    return Err(Error::setup(
                        format!("table {} could get a row twice through a view", leaf.name),
                        "Map to the table itself.",
                    ));
                }
            }
        }
        let writer = format!("{} {}", process::pid(), spi::one("SELECT extract(epoch FROM now())", &[])?.text());
        let mut shards = Vec::new();
        let mut has_lost_rows = false;
        if keeps_positions {
            for of_server in leaves.chunk_by(|one, next| one.server == next.server) {
                let (Some(server), schema) = (of_server[0].server, &of_server[0].schema) else { continue };
                // Neither the server's OID nor this cluster's identifier would outlast `pg_upgrade`.
                let pair = "SELECT extract(epoch FROM created_at) || ' ' || srvname FROM receiver.subscription, pg_foreign_server s
                WHERE id = $1::integer AND s.oid = $2::oid";
                let pair = spi::one(pair, &[&state.subscription, &server])?;
                let source_of = |parked: i64| format!("{} {} {} {parked}", pair.text(), state.id, state.generation);
                let (source, stream) = (source_of(parked.unwrap_or(0)), source_of(0));
                let columns = COLUMNS.replace(" PRIMARY KEY", "");
                let positions =
                    shards::stand_in(server, schema, statements.owner.role, "pg_receiver_position", &columns)?;
                let sql = format!(
                    "SELECT CASE writer WHEN {} THEN earlier ELSE lsn END FROM {positions} WHERE source = {}",
                    literal(&writer),
                    literal(&source)
                );
                let found = match xact::subtransaction(|| statements.run(&sql)) {
                    Err(error) if error.code == sqlstate::UNDEFINED_TABLE => {
                        create_positions(server, schema, statements.owner.role).and_then(|()| statements.run(&sql))?
                    }
                    found => found?,
                };
                let has_row = !found.is_empty();
                let mut has: Lsn = crate::row::first(found).value()?;
                // For the stream, what the shard had when this side last committed. For a retry, what it had when that was parked.
                let known = "SELECT lsn FROM receiver.shard_position WHERE (table_id, source) = ($1::integer, $2)
                    AND parked_at = coalesce((SELECT lsn FROM receiver.parked_transaction WHERE id = $3::bigint), '0/0')
                    AND xmin <> coalesce(pg_current_xact_id_if_assigned()::xid, '0')";
                let known: Lsn = spi::one(known, &[&state.id, &stream, &parked])?.value()?;
                if parked.is_some() {
                    has = has.max(known);
                }
                has_lost_rows |= has < known;
                shards.push(Shard { server, positions, source, has_row, has, stream });
            }
        }
        Ok(Shards { leaves, shards, writer, table: state.id, is_retry: parked.is_some(), has_lost_rows })
    }

    /// For a transaction that is being parked. One shard may have committed it before another refused it.
    pub fn note_parked(&self, commit: Lsn) -> Result {
        let ahead = self.shards.iter().filter(|shard| shard.has >= commit);
        ahead.into_iter().try_for_each(|shard| remember(self.table, shard, commit, commit))
    }

    pub fn count_behind(&self, commit: Lsn) -> usize {
        self.shards.iter().filter(|shard| shard.has < commit).count()
    }

    /// The destinations that lack the changes of this commit.
    pub fn behind(&self, commit: Lsn, statements: &Statements) -> Vec<Destination> {
        if self.count_behind(commit) == self.shards.len() {
            return vec![statements.whole()];
        }
        let is_behind =
            |leaf: &&Leaf| self.shards.iter().all(|shard| Some(shard.server) != leaf.server || shard.has < commit);
        self.leaves
            .iter()
            .filter(is_behind)
            .map(|leaf| Destination { name: leaf.name.clone(), bound: Some(leaf.bound.clone()) })
            .collect()
    }

    /// The local transaction ends where a source transaction does, so by then the shards have all of this commit.
    pub fn record(&mut self, commit: Lsn, statements: &Statements) -> Result {
        for shard in self.shards.iter_mut().filter(|shard| shard.has < commit) {
            if !self.is_retry {
                remember(self.table, shard, Lsn::NONE, commit)?;
            }
            let Shard { positions, source, has, has_row, .. } = shard;
            let source = literal(source);
            let writer = literal(&self.writer);
            statements.run(&match std::mem::replace(has_row, true) {
                true => format!("UPDATE {positions} SET lsn = '{commit}', earlier = '{has}', writer = {writer} WHERE source = {source}"),
                false => format!("INSERT INTO {positions} VALUES ({source}, '{commit}', '{has}', {writer})"),
            })?;
        }
        Ok(())
    }
}

fn remember(table: i32, shard: &Shard, parked_at: Lsn, lsn: Lsn) -> Result {
    let sql = "INSERT INTO receiver.shard_position VALUES ($1::integer, $2, $3::pg_lsn, $4::pg_lsn)
        ON CONFLICT (table_id, source, parked_at) DO UPDATE SET lsn = excluded.lsn";
    spi::execute(sql, &[&table, &shard.stream, &parked_at, &lsn])
}

/// For the tables of a subscription that has just started: has those copied again that a shard has lost rows of.
pub fn look_for_losses(subscription: &Rc<Subscription>, lsn: Lsn) -> Result {
    let sql = "SELECT DISTINCT id FROM receiver.shard_position JOIN receiver.table_state ON id = table_id WHERE subscription = $1::integer";
    for id in spi::column(sql, &[&subscription.id])? {
        let Some(mut state) = tables::by_id(id)?.filter(TableState::is_live) else { continue };
        let announced = Announced::untyped(0, state.remote.clone(), false, std::iter::empty());
        let binding = Binding::new(announced, state.clone(), Form::Transformed);
        let look = || Ok(Shards::open(&state, &Statements::open(subscription, &binding)?, None, true)?.has_lost_rows);
        // One that cannot be reached is looked at when it is next written to.
        if xact::subtransaction(look).unwrap_or(false) {
            state.copy_again(subscription, LOST_ROWS, lsn)?;
        }
    }
    Ok(())
}

fn create_positions(server: Oid, schema: &str, owner: Oid) -> Result {
    let create = format!("CREATE TABLE IF NOT EXISTS {}.pg_receiver_position {COLUMNS}", ident(schema));
    let (name, connection) = shards::connect(server, owner)?;
    connection.and_then(|mut shard| shard.query(&create, &[])).map(drop).map_err(|error| {
        Error::setup(
            format!(
                "could not make the table of positions on server {name}: {}",
                shards::of_shard(error, &name).message
            ),
            format!("There, run {create}, and grant it to the role of the user mapping."),
        )
    })
}
