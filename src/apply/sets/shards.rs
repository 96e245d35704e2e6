//! Has each shard get each change once.
//!
//! `postgres_fdw` commits each server just before the local commit, and not atomically with it. So a shard keeps, for
//! each table, the last source commit that it has, written in the same transaction as the rows. After a crash the
//! stream starts again from the local position, and a shard that is ahead of it is left out until it is not.
use super::statements::{Destination, Statements};
use crate::catalog::origins;
use crate::catalog::tables::TableState;
use crate::error::{Error, Result};
use crate::pg::text::{ident, literal};
use crate::pg::{Oid, process, role, spi, table, xact};
use crate::publisher::Publisher;
use crate::row::{record, records};
use crate::sqlstate;
use stream::Lsn;

const COLUMNS: &str = "(source text PRIMARY KEY, lsn pg_lsn NOT NULL, earlier pg_lsn NOT NULL, writer text NOT NULL)";

/// The partitions at the bottom, or the table itself; and any foreign table under a view.
const LEAVES: &str = "WITH RECURSIVE below (oid) AS (
        SELECT $1::oid
        UNION SELECT next FROM below, LATERAL (
            SELECT inhrelid FROM pg_inherits JOIN pg_class p ON p.oid = inhparent WHERE inhparent = below.oid AND relkind = 'p'
            UNION ALL SELECT refobjid FROM pg_rewrite w JOIN pg_depend ON (classid, objid, refclassid) = (w.tableoid, w.oid, 'pg_class'::regclass)
            WHERE ev_class = below.oid) n (next))
    SELECT c.oid::regclass, coalesce(pg_get_partition_constraintdef(c.oid), 'true'), ftserver,
           (SELECT probin LIKE '%postgres_fdw' FROM pg_foreign_server s JOIN pg_foreign_data_wrapper w ON w.oid = srvfdw JOIN pg_proc p ON p.oid = fdwhandler WHERE s.oid = ftserver),
           coalesce((SELECT option_value FROM pg_options_to_table(ftoptions) WHERE option_name = 'schema_name'), nspname)
    FROM below JOIN pg_class c USING (oid) JOIN pg_namespace n ON n.oid = relnamespace LEFT JOIN pg_foreign_table ON ftrelid = c.oid
    WHERE relkind IN ('r', 'f') ORDER BY ftserver, c.oid";

record! { struct Leaf { name: String, bound: String, server: Option<Oid>, is_postgres: bool, schema: String } }

struct Shard {
    server: Oid,
    /// The foreign table of its positions, and the key of this table's.
    positions: String,
    source: String,
    /// It had every commit up to this one when the local transaction began.
    has: Lsn,
    has_row: bool,
}

pub struct Shards {
    leaves: Vec<Leaf>,
    shards: Vec<Shard>,
    /// Stands for the local transaction. Its ID could be given out again after a crash.
    writer: String,
}

impl Shards {
    /// The retry of a `parked` transaction is out of order, and so has a position of its own.
    pub fn open(
        state: &TableState,
        statements: &Statements,
        parked: Option<i64>,
        keeps_positions: bool,
    ) -> Result<Shards> {
        let leaves: Vec<Leaf> = records(spi::query(LEAVES, &[&statements.oid])?)?;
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
        if keeps_positions {
            for of_server in leaves.chunk_by(|one, next| one.server == next.server) {
                let (Some(server), schema) = (of_server[0].server, &of_server[0].schema) else { continue };
                // Neither the server's OID nor this cluster's identifier would outlast `pg_upgrade`.
                let pair = "SELECT extract(epoch FROM created_at) || ' ' || srvname FROM receiver.subscription, pg_foreign_server s
                WHERE id = $1::integer AND s.oid = $2::oid";
                let pair = spi::one(pair, &[&state.subscription, &server])?;
                let source = format!("{} {} {} {}", pair.text(), state.id, state.generation, parked.unwrap_or(0));
                let positions = positions_of(server, schema, statements.owner.role)?;
                let sql = format!(
                    "SELECT CASE writer WHEN {} THEN earlier ELSE lsn END FROM {positions} WHERE source = {}",
                    literal(&writer),
                    literal(&source)
                );
                let found = match xact::subtransaction(|| statements.run(&sql)) {
                    Err(error) if error.code == sqlstate::UNDEFINED_TABLE => {
                        create_on_shard(server, schema, statements.owner.role).and_then(|()| statements.run(&sql))?
                    }
                    found => found?,
                };
                shards.push(Shard {
                    server,
                    positions,
                    source,
                    has_row: !found.is_empty(),
                    has: crate::row::first(found).value()?,
                });
            }
        }
        Ok(Shards { leaves, shards, writer })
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
        for Shard { positions, source, has, has_row, .. } in self.shards.iter_mut().filter(|shard| shard.has < commit) {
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

/// The local foreign table over a shard's positions. The rows' owner writes it, so that both go by one connection.
fn positions_of(server: Oid, schema: &str, owner: Oid) -> Result<String> {
    // It is not known by the server's OID, which `pg_upgrade` may give to another.
    let prefix = format!("shard_{}_{:08x}_", owner.to_u32(), origins::slot_number(schema));
    let sql =
        "SELECT 'receiver.' || coalesce(min(relname::text), $2 || pg_current_xact_id() || '_' || $1), count(*) = 0,
            (SELECT quote_ident(srvname) FROM pg_foreign_server WHERE oid = $1::oid)
        FROM pg_foreign_table JOIN pg_class c ON c.oid = ftrelid
        WHERE ftserver = $1::oid AND relnamespace = 'receiver'::regnamespace AND starts_with(relname, $2)";
    record! { struct Found { name: String, is_new: bool, server: String } }
    let Found { name, is_new, server } = spi::one(sql, &[&server, &prefix])?.read()?;
    if is_new {
        let columns = COLUMNS.replace(" PRIMARY KEY", "");
        let schema = literal(schema);
        spi::dynamic(
            &format!(
                "CREATE FOREIGN TABLE {name} {columns} SERVER {server} OPTIONS (schema_name {schema}, table_name 'pg_receiver_position')"
            ),
            &[],
        )?;
        spi::dynamic(&format!("GRANT SELECT, INSERT, UPDATE ON {name} TO {}", ident(&role::name(owner))), &[])?;
    }
    Ok(name)
}

/// `postgres_fdw` passes on no DDL, so this connects as it would.
fn create_on_shard(server: Oid, schema: &str, owner: Oid) -> Result {
    let sql = r"WITH given AS (
            SELECT option_name, option_value FROM pg_foreign_server s, pg_options_to_table(ARRAY['user=' || pg_get_userbyid($2::oid)] || srvoptions
                || (SELECT umoptions FROM pg_user_mapping WHERE umserver = s.oid AND umuser IN (0, $2::oid) ORDER BY umuser DESC LIMIT 1))
            WHERE s.oid = $1::oid)
        SELECT string_agg(format('%s=''%s''', option_name, regexp_replace(option_value, '[''\\]', '\\\&', 'g')), ' ')
                   FILTER (WHERE option_name ~ '^(host|hostaddr|port|dbname|user|password|passfile|service|options|connect_timeout|target_session_attrs|(ssl|gss|krb).*)$'),
               bool_or(option_name = 'password_required' AND option_value ~* '^(f|of|n|0)'), (SELECT srvname FROM pg_foreign_server WHERE oid = $1::oid)
        FROM given";
    record! { struct Server { conninfo: String, is_trusted: bool, name: String } }
    let server: Server = spi::one(sql, &[&server, &owner])?.read()?;
    let create = format!("CREATE TABLE IF NOT EXISTS {}.pg_receiver_position {COLUMNS}", ident(schema));
    let shard = Publisher::new(&server.conninfo, "pg_receiver", server.is_trusted || role::is_superuser(owner));
    shard.and_then(|shard| shard.sql()?.query(&create, &[])).map(drop).map_err(|error| {
        let cause = error.message.replace("the publisher", "the shard");
        Error::setup(
            format!("could not make the table of positions on server {}: {cause}", server.name),
            format!("There, run {create}, and grant it to the role of the user mapping."),
        )
    })
}
