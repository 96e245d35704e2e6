//! The tables on other servers that a local one stands for, and the changes of columns that they have to follow.
//!
//! `postgres_fdw` passes on no DDL, and a second connection would wait for the locks of the first. So a statement is sent
//! as a row, to a view there that runs it with the user mapping's own rights. It then commits with the rows.
use super::Ddl;
use crate::catalog::origins;
use crate::error::{Error, Result};
use crate::pg::libpq::Connection;
use crate::pg::role::Ownership;
use crate::pg::text::{Name, ident, literal};
use crate::pg::{Oid, codec, hooks, role, spi, table, xact};
use crate::publisher::Publisher;
use crate::row::{Json, record, records};
use plan::ColumnChange;
use serde::Deserialize;
use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;
use std::time::{Duration, Instant};

/// What has been read of a shard's catalog is good for this long.
const FRESH_FOR: Duration = Duration::from_secs(10);

/// The partitions at the bottom, or the table itself; and any foreign table under a view.
const LEAVES: &str = "WITH RECURSIVE below (oid) AS (
        SELECT $1::oid
        UNION SELECT next FROM below, LATERAL (
            SELECT inhrelid FROM pg_inherits JOIN pg_class p ON p.oid = inhparent WHERE inhparent = below.oid AND relkind = 'p'
            UNION ALL SELECT refobjid FROM pg_rewrite w JOIN pg_depend ON (classid, objid, refclassid) = (w.tableoid, w.oid, 'pg_class'::regclass)
            WHERE ev_class = below.oid) n (next))
    SELECT c.oid::regclass, coalesce(pg_get_partition_constraintdef(c.oid), 'true'), ftserver,
           (SELECT probin LIKE '%postgres_fdw' FROM pg_foreign_server s JOIN pg_foreign_data_wrapper w ON w.oid = srvfdw JOIN pg_proc p ON p.oid = fdwhandler WHERE s.oid = ftserver),
           coalesce((SELECT option_value FROM pg_options_to_table(ftoptions) WHERE option_name = 'schema_name'), nspname),
           coalesce((SELECT option_value FROM pg_options_to_table(ftoptions) WHERE option_name = 'table_name'), relname),
           (SELECT coalesce(jsonb_object_agg(attname, option_value), '{}') FROM pg_attribute, pg_options_to_table(attfdwoptions)
            WHERE attrelid = c.oid AND option_name = 'column_name')
    FROM below JOIN pg_class c USING (oid) JOIN pg_namespace n ON n.oid = relnamespace LEFT JOIN pg_foreign_table ON ftrelid = c.oid
    WHERE relkind IN ('r', 'f') ORDER BY ftserver, c.oid";

record! {
    pub struct Leaf {
        pub name: String,
        pub bound: String,
        pub server: Option<Oid>,
        pub is_postgres: bool,
        pub schema: String,
        table: String,
        /// The columns that have other names there.
        renamed: Json<HashMap<String, String>>,
    }
}

/// A leaf's table on its server.
#[derive(Clone, Deserialize)]
pub struct Remote {
    /// It has partitions or children, so a `ctid` names several rows.
    pub has_parts: bool,
    pub has_triggers: bool,
    /// The statement that drops a foreign key which would take other rows along.
    cascade: Option<String>,
    columns: HashMap<String, RemoteColumn>,
}

#[derive(Clone, Default, Deserialize)]
pub struct RemoteColumn {
    type_name: String,
    pub type_oid: u32,
    pub typmod: i32,
    not_null: bool,
}

pub fn leaves(table: Oid) -> Result<Vec<Leaf>> {
    records(spi::query(LEAVES, &[&table])?)
}

/// By leaf, with when it was read and the count of changes to this catalog then.
type Known = HashMap<String, (Instant, u64, Rc<Remote>)>;

thread_local! {
    static KNOWN: RefCell<Known> = RefCell::default();
    /// A leaf's table as a transaction has left it, which the shard's catalog shows only after the commit.
    static ALTERED: RefCell<Vec<(u32, String, Remote)>> = RefCell::default();
}

impl Leaf {
    fn there(&self) -> Name {
        Name::new(&self.schema, &self.table)
    }

    fn name_there<'a>(&'a self, column: &'a str) -> &'a str {
        self.renamed.0.get(column).map_or(column, String::as_str)
    }

    pub fn column<'a>(&self, remote: &'a Remote, name: &str) -> Option<&'a RemoteColumn> {
        remote.columns.get(self.name_there(name))
    }

    /// `None` for a leaf that is no table of another PostgreSQL server.
    pub fn remote(&self, owner: Oid) -> Result<Option<Rc<Remote>>> {
        let Some(server) = self.server.filter(|_| self.is_postgres) else { return Ok(None) };
        let changes = hooks::catalog_changes();
        let is_fresh = |(at, seen, _): &&(Instant, u64, Rc<Remote>)| at.elapsed() < FRESH_FOR && *seen == changes;
        if let Some((.., known)) = KNOWN.with_borrow(|known| known.get(&self.name).filter(is_fresh).cloned()) {
            return Ok(Some(known));
        }
        let (name, connection) = connect(server, owner)?;
        let sql = include_str!("../../sql/publisher/shard.sql");
        let read = connection.and_then(|mut shard| shard.one(sql, &[&self.there().quoted()])?.json::<Remote>());
        let remote = Rc::new(read.map_err(|error| of_shard(error, &name))?);
        if let Some(statement) = &remote.cascade {
            return Err(Error::setup(
                format!(
                    "a foreign key on server {name} would cascade from table {} to rows that the publisher keeps",
                    self.there()
                ),
                format!("There, run {statement}. The publisher sends what its own cascades do."),
            ));
        }
        KNOWN.with_borrow_mut(|known| known.insert(self.name.clone(), (Instant::now(), changes, Rc::clone(&remote))));
        Ok(Some(remote))
    }

    /// What the table there still needs for this change of a column here, which `remote` is then made to show. Each can be
    /// run twice. A dropped column stays there as `aside`, so that none which takes its name gets its values.
    fn statement(&self, remote: &mut Remote, name: &str, change: &ColumnChange, aside: &str) -> Result<Option<String>> {
        let alter = format!("ALTER TABLE {}", self.there());
        let name_there = self.name_there(name);
        let column = ident(name_there);
        let relax = format!("{alter} ALTER COLUMN {column} DROP NOT NULL");
        let rename = |to: &str| format!("{alter} RENAME COLUMN {column} TO {}", ident(to));
        let mut there = remote.columns.get(name_there).cloned();
        let (statement, new_name) = match (change, &mut there) {
            (ColumnChange::Add(added), None) => {
                there = Some(RemoteColumn { type_name: added.plain_type().into(), ..RemoteColumn::default() });
                (format!("{alter} ADD COLUMN IF NOT EXISTS {column} {}", added.plain_type()), name_there)
            }
            (ColumnChange::Rename(to), Some(_))
                if !self.renamed.0.contains_key(name) && !remote.columns.contains_key(to) =>
            {
                (rename(to), to.as_str())
            }
            (ColumnChange::Retype(type_name, _), Some(there))
                if !there.holds(description::plain_type(type_name))? =>
            {
                let plain = description::plain_type(type_name);
                *there = RemoteColumn { type_name: plain.into(), not_null: there.not_null, ..RemoteColumn::default() };
                (format!("{alter} ALTER COLUMN {column} TYPE {plain} USING {column}::{plain}"), name_there)
            }
            (ColumnChange::DropNotNull, Some(there)) if there.not_null => (relax, name_there),
            (ColumnChange::Drop, Some(there)) if !remote.columns.contains_key(aside) => {
                (if there.not_null { format!("{relax}; {}", rename(aside)) } else { rename(aside) }, aside)
            }
            _ => return Ok(None),
        };
        remote.columns.remove(name_there);
        remote.columns.extend(there.map(|there| (new_name.to_owned(), there)));
        Ok(Some(statement))
    }
}

impl RemoteColumn {
    fn holds(&self, type_name: &str) -> Result<bool> {
        let sql = "SELECT coalesce(to_regtype($1)::oid, 0)";
        let is_wider = || {
            let is_unlimited = self.typmod < 0 && self.type_oid < 10_000;
            Ok::<_, Error>(
                is_unlimited && codec::is_wider(self.type_oid.into(), -1, spi::one(sql, &[&type_name])?.value()?, -1),
            )
        };
        Ok(self.type_name == type_name || is_wider()?)
    }
}

/// The server does not retype a column that a table is partitioned by.
pub(super) fn require_alterable(table: &Name, column: &str, change: &ColumnChange) -> Result {
    let ColumnChange::Retype(type_name, _) = change else { return Ok(()) };
    let sql = "SELECT FROM pg_partitioned_table JOIN pg_attribute ON attrelid = partrelid AND attnum = ANY (partattrs)
        WHERE partrelid = to_regclass($1) AND attname = $2::name";
    if spi::query(sql, &[&table.quoted(), &column])?.is_empty() {
        return Ok(());
    }
    let retype = format!("ALTER COLUMN {} TYPE {type_name}", ident(column));
    Err(Error::setup(
        format!(
            "column {} of {table} has become {type_name} on the publisher, and chooses the shard here",
            ident(column)
        ),
        format!(
            "On each shard, run ALTER TABLE with {retype}. Here, drop {table} and make it and its partitions again with that type. The rows stay on the shards."
        ),
    ))
}

/// Before a column of `table` is changed here.
pub(super) fn follow(ddl: Ddl<'_>, table: &Name, column: &str, change: &ColumnChange) -> Result {
    let Some(oid) = table::find(table) else { return Ok(()) };
    if spi::query("SELECT FROM pg_foreign_table LIMIT 1", &[])?.is_empty() {
        return Ok(());
    }
    let owner = Ownership { role: table::kind_and_owner(oid).1, schema: table::schema(&table.schema) };
    KNOWN.take();
    ALTERED.with_borrow_mut(|altered| altered.retain(|(xid, ..)| xact::is_current(*xid)));
    let sql = "SELECT left($2, 12) || '_dropped_' || (SELECT attnum FROM pg_attribute WHERE attrelid = $1::oid AND attname = $2::name)";
    let aside = spi::one(sql, &[&oid, &column])?;
    for leaf in leaves(oid)? {
        let (Some(server), Some(remote)) = (leaf.server, leaf.remote(owner.role)?) else { continue };
        let altered = ALTERED.with_borrow(|altered| altered.iter().rfind(|(_, name, _)| *name == leaf.name).cloned());
        let mut remote = altered.map_or_else(|| Remote::clone(&remote), |(.., remote)| remote);
        let Some(statement) = leaf.statement(&mut remote, column, change, aside.text())? else { continue };
        let (name, connection) = connect(server, owner.role)?;
        let run = || {
            let script =
                include_str!("../../sql/publisher/shard_statement.sql").replace("@schema@", &ident(&leaf.schema));
            connection?.query(&script, &[])?;
            let view = stand_in(server, &leaf.schema, owner.role, "pg_receiver_statement", "(statement text)")?;
            role::run_as_owner(owner, || spi::dynamic(&format!("INSERT INTO {view} VALUES ($1)"), &[&statement]))
                .map(drop)
        };
        if let Some(error) = ddl.attempt(run)? {
            let message = format!(
                "a change of column {} could not be followed on server {name}: {}",
                ident(column),
                error.message
            );
            return Err(Error::setup(message, format!("There, run {statement}.")));
        }
        ddl.note(&format!("/* on server {name} */ {statement}"), "applied")?;
        ALTERED.with_borrow_mut(|altered| altered.push((xact::innermost_id(), leaf.name, remote)));
    }
    KNOWN.take();
    Ok(())
}

/// The local foreign table over one of ours on a shard. The rows' owner writes it, so that both go by one connection.
pub fn stand_in(server: Oid, schema: &str, owner: Oid, table: &str, columns: &str) -> Result<String> {
    // It is not known by the server's OID, which `pg_upgrade` may give to another.
    let kind = if table == "pg_receiver_position" { "shard" } else { "shard_ddl" };
    let prefix = format!("{kind}_{}_{:08x}_", owner.to_u32(), origins::slot_number(schema));
    let sql =
        "SELECT 'receiver.' || coalesce(min(relname::text), $2 || pg_current_xact_id() || '_' || $1), count(*) = 0,
            (SELECT quote_ident(srvname) FROM pg_foreign_server WHERE oid = $1::oid)
        FROM pg_foreign_table JOIN pg_class c ON c.oid = ftrelid
        WHERE ftserver = $1::oid AND relnamespace = 'receiver'::regnamespace AND starts_with(relname, $2)";
    record! { struct Found { name: String, is_new: bool, server: String } }
    let Found { name, is_new, server } = spi::one(sql, &[&server, &prefix])?.read()?;
    if is_new {
        let options = format!("schema_name {}, table_name {}", literal(schema), literal(table));
        spi::dynamic(&format!("CREATE FOREIGN TABLE {name} {columns} SERVER {server} OPTIONS ({options})"), &[])?;
        spi::dynamic(&format!("GRANT SELECT, INSERT, UPDATE ON {name} TO {}", ident(&role::name(owner))), &[])?;
    }
    Ok(name)
}

/// Connects as `postgres_fdw` would. Also returns the server's name.
pub fn connect(server: Oid, owner: Oid) -> Result<(String, Result<Connection>)> {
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
    let shard = Publisher::new(&server.conninfo, "pg_receiver", server.is_trusted || role::is_superuser(owner));
    Ok((server.name, shard.and_then(|shard| shard.sql())))
}

pub fn of_shard(mut error: Error, server: &str) -> Error {
    error.message = error.message.replace("the publisher", &format!("server {server}"));
    error
}
