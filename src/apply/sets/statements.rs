//! The SQL for sets of rows. Values are arrays of text, each read by its column's type and then assigned, so that one
//! which is too long is refused, and an array or a composite stays whole.
use crate::apply::binding::Binding;
use crate::apply::locate::locate_any;
use crate::catalog::subscription::Subscription;
use crate::error::{Error, Kind, Result};
use crate::pg::role::{self, Ownership};
use crate::pg::text::{ident, literal, quoted};
use crate::pg::{Oid, spi, table};
use crate::row::{self, Param, list, record, records};
use crate::schema::shards;
use crate::sqlstate;
use std::collections::HashMap;

/// Each row of an update that is sent to a shard looks through the keys of its set.
const UPDATED_TOGETHER: usize = 200;
const WRITTEN_TOGETHER: usize = 5000;

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Cell {
    Sent(Option<String>),
    Unchanged,
}

/// The published columns; and after them, if it has been read from the table, those that only this side has.
pub type Row = Vec<Cell>;

pub fn overlay(row: &mut Row, new: &Row) {
    row.iter_mut().zip(new).filter(|(_, new)| **new != Cell::Unchanged).for_each(|(cell, new)| *cell = new.clone());
}

/// The table, or one of its partitions.
pub struct Destination {
    pub name: String,
    /// Which rows belong in it.
    pub bound: Option<String>,
}

record! {
    struct Column {
        name: String,
        /// With no domain and no length.
        plain_type: String,
        /// A shard can be sent an array of it, and compare it.
        is_simple: bool,
        is_generated: bool,
        is_partition_key: bool,
        type_oid: Oid,
        typmod: i32,
    }
}

const COLUMNS: &str = "SELECT attname, format_type(b.oid, -1), b.oid < 10000 AND b.typarray <> 0 AND b.typdelim = ',' AND b.typtype = 'b' AND b.oid = t.oid AND b.typname !~ '^(reg|xml|json$)' AND b.typcategory <> 'G',
        attgenerated <> '', EXISTS (
            SELECT FROM pg_partition_tree($1::oid) JOIN pg_partitioned_table ON partrelid = relid JOIN pg_attribute k ON k.attrelid = relid
            WHERE k.attname = a.attname AND (k.attnum = ANY (partattrs) OR strpos(partexprs, ':varattno ' || k.attnum || ' ') > 0)),
        atttypid, atttypmod
    FROM pg_attribute a JOIN pg_type t ON t.oid = atttypid JOIN pg_type b ON b.oid = coalesce(nullif(t.typbasetype, 0), t.oid)
    WHERE attrelid = $1::oid AND attnum > 0 AND NOT attisdropped ORDER BY attnum";

pub struct Statements {
    pub oid: Oid,
    pub owner: Ownership,
    name: String,
    /// In the order of a [`Row`].
    columns: Vec<Column>,
    key: Vec<usize>,
    own_rows: String,
    pub has_unique_key: bool,
    /// An update that keeps the key can still belong in another partition.
    pub may_change_shard: bool,
    pub moves_by_update: bool,
    /// A view's INSTEAD OF triggers and rules do nothing on a replica.
    needs_origin_role: bool,
    is_foreign: bool,
    pub is_distributed: bool,
    /// A shard's table has partitions or children.
    has_shard_parts: bool,
    pub has_shard_triggers: bool,
    /// By column, the built-in types that shards have for it, if those are others than its own.
    shard_types: Vec<Vec<(Oid, i32)>>,
}

fn text(cell: &Cell) -> Option<&str> {
    match cell {
        Cell::Sent(text) => text.as_deref(),
        Cell::Unchanged => None,
    }
}

impl Statements {
    pub fn open(subscription: &Subscription, binding: &Binding) -> Result<Statements> {
        let local = &binding.table.local;
        let announced = &binding.announced;
        let oid = locate_any(subscription, local)?;
        binding.require_same_table(oid)?;
        let (kind, owner) = table::kind_and_owner(oid);
        let mut rest: Vec<Column> = records(spi::query(COLUMNS, &[&oid])?)?;
        let mut columns = Vec::new();
        for column in &announced.columns {
            let missing = || {
                let message = format!("table {local} has no column {}, which the publisher sends", ident(&column.name));
                Error::coded(Kind::Setup, sqlstate::UNDEFINED_COLUMN, message).hint("Add it here, and on every shard.")
            };
            columns.push(rest.remove(rest.iter().position(|here| here.name == column.name).ok_or_else(missing)?));
        }
        let key: Vec<usize> = (0..columns.len()).filter(|&at| announced.columns[at].key).collect();
        let has_unique_key = !announced.whole_row && !key.is_empty();
        let may_change_shard =
            columns.iter().enumerate().any(|(at, column)| column.is_partition_key && !key.contains(&at));
        columns.extend(rest.into_iter().filter(|column| !column.is_generated));
        let has_code = "SELECT EXISTS (SELECT FROM pg_trigger WHERE tgrelid = $1::oid AND tgtype & 64 <> 0 UNION ALL SELECT FROM pg_rewrite WHERE ev_class = $1::oid AND ev_type <> '1')";
        let mut remotes = Vec::new();
        for leaf in if kind == b'v' { Vec::new() } else { shards::leaves(oid)? } {
            remotes.extend(leaf.remote(owner)?.map(|remote| (leaf, remote)));
        }
        let shard_types = |column: &Column| {
            let there = remotes.iter().filter_map(|(leaf, remote)| leaf.column(remote, &column.name));
            let types =
                there.filter(|there| there.type_oid < 10_000).map(|there| (Oid::from(there.type_oid), there.typmod));
            types.filter(|&there| there != (column.type_oid, column.typmod)).collect()
        };
        Ok(Statements {
            has_shard_parts: remotes.iter().any(|(_, remote)| remote.has_parts),
            has_shard_triggers: remotes.iter().any(|(_, remote)| remote.has_triggers),
            shard_types: columns.iter().map(shard_types).collect(),
            is_distributed: crate::catalog::policy::is_distributed(oid)?,
            is_foreign: kind == b'f' || crate::catalog::policy::has_foreign_partitions(oid)?,
            oid,
            owner: Ownership { role: owner, schema: table::schema(&local.schema) },
            name: local.to_string(),
            columns,
            key,
            own_rows: binding.table.mapping.own_rows(),
            has_unique_key,
            may_change_shard,
            moves_by_update: kind == b'v' && has_unique_key,
            needs_origin_role: kind == b'v' && spi::one(has_code, &[&oid])?.flag(),
        })
    }

    /// For each published column in its order, the types and modifiers that its values pass.
    pub fn types(&self) -> impl Iterator<Item = Vec<(Oid, i32)>> {
        let columns = self.columns.iter().zip(&self.shard_types);
        columns.map(|(column, on_shards)| [&[(column.type_oid, column.typmod)], &on_shards[..]].concat())
    }

    pub fn whole(&self) -> Destination {
        Destination { name: self.name.clone(), bound: None }
    }

    pub fn is_whole(&self, destinations: &[Destination]) -> bool {
        matches!(destinations, [Destination { bound: None, .. }])
    }

    pub fn key_of(&self, row: &Row) -> Row {
        self.key.iter().map(|&at| row[at].clone()).collect()
    }

    pub fn shown(&self, row: &Row) -> serde_json::Value {
        self.columns
            .iter()
            .zip(row)
            .filter(|(_, cell)| **cell != Cell::Unchanged)
            .map(|(column, cell)| (column.name.clone(), text(cell)))
            .collect()
    }

    pub fn run(&self, sql: &str) -> Result<Vec<row::Row>> {
        let role = [("session_replication_role", if self.needs_origin_role { "origin" } else { "replica" })];
        // Citus refuses to write a reference table after it has written in parallel to one that refers to it.
        let in_turn = self.is_distributed.then_some(("citus.multi_shard_modify_mode", "sequential"));
        let settings = Vec::from_iter(role.into_iter().chain(in_turn));
        role::run_as_owner(self.owner, || role::with_settings(&settings, || spi::dynamic(sql, &[])))
    }

    /// Runs an UPDATE or a DELETE. `postgres_fdw` names rows by `ctid` for one that it cannot send whole.
    fn change(&self, sql: &str) -> Result<Vec<row::Row>> {
        let goes_by_place =
            |line: &row::Row| line.text().contains("Remote SQL: ") && line.text().contains(" WHERE ctid = $1");
        if self.has_shard_parts && self.run(&format!("EXPLAIN (VERBOSE, COSTS OFF) {sql}"))?.iter().any(goes_by_place) {
            return Err(Error::setup(
                format!(
                    "a change to {} cannot be sent whole to a shard whose table has partitions, and would reach other rows too",
                    self.name
                ),
                "Give each of those partitions a foreign table of its own, or name the extensions of its types in the server's options.",
            ));
        }
        self.run(sql)
    }

    /// How many rows it has changed.
    fn count(&self, sql: &str) -> Result<usize> {
        self.change(sql).map(|_| spi::processed())
    }

    fn constant(&self, row: &Row, at: usize) -> String {
        format!("{}::{}", text(&row[at]).map_or("NULL".into(), literal), self.columns[at].plain_type)
    }

    /// A condition with no join, which a shard can test by itself.
    fn any_key_of(&self, rows: &[&Row]) -> String {
        let test = |row: &Row, at: usize| match text(&row[at]) {
            Some(_) => format!("target.{} = {}", self.name_of(at), self.constant(row, at)),
            None => format!("target.{} IS NULL", self.name_of(at)),
        };
        let same = |row: &&Row| Vec::from_iter(self.key.iter().map(|&at| test(row, at))).join(" AND ");
        format!("({})", Vec::from_iter(rows.iter().map(same)).join(" OR "))
    }

    fn name_of(&self, at: usize) -> String {
        quoted(&self.columns[at].name)
    }

    /// Of one column of these rows, as a constant with no type.
    fn array(rows: &[&Row], at: usize) -> String {
        literal(&rows.iter().map(|row| text(&row[at])).collect::<Vec<_>>().to_text().unwrap_or_default())
    }

    fn typed_array(&self, rows: &[&Row], at: usize) -> String {
        format!("{}::{}[]", Statements::array(rows, at), self.columns[at].plain_type)
    }

    /// A subquery of these columns of the rows, under their own names.
    fn values(&self, rows: &[&Row], columns: &[usize]) -> String {
        format!(
            "(SELECT {} FROM unnest({}) texts ({})) given",
            list(columns, |&at| format!("c{at}::{} AS {}", self.columns[at].plain_type, self.name_of(at))),
            list(columns, |&at| Statements::array(rows, at) + "::text[]"),
            list(columns, |at| format!("c{at}"))
        )
    }

    /// A condition that a shard can test, and that all these rows pass. Also the one key column by which they differ, if
    /// then no other row does.
    fn narrowing(&self, rows: &[&Row]) -> (String, Option<usize>) {
        let is_testable = |&at: &usize| self.columns[at].is_simple && rows.iter().all(|row| text(&row[at]).is_some());
        let test = |at: usize| format!(" AND target.{} = ANY ({})", self.name_of(at), self.typed_array(rows, at));
        let varying: Vec<usize> =
            self.key.iter().copied().filter(|&at| rows.iter().any(|row| row[at] != rows[0][at])).collect();
        let narrow = |at: usize| {
            if varying.contains(&at) {
                test(at)
            } else {
                format!(" AND target.{} = ANY ({})", self.name_of(at), self.typed_array(&rows[..1], at))
            }
        };
        let condition: String = self.key.iter().copied().filter(is_testable).map(narrow).collect();
        let is_exact = self.has_unique_key && varying.len() <= 1 && self.key.iter().all(is_testable);
        let key = if is_exact { varying.first().or(self.key.first()).copied() } else { None };
        (format!("true{condition}"), key)
    }

    fn same_key(&self) -> String {
        // Not every type has an equality, and a reader can tell 1.0 from 1.00.
        let test = |&at: &usize| match self.has_unique_key {
            true => format!(" AND target.{0} = given.{0}", self.name_of(at)),
            // It takes no cast to text here.
            false if self.is_distributed => format!(" AND target.{0} IS NOT DISTINCT FROM given.{0}", self.name_of(at)),
            false => format!(
                " AND ROW(target.{0}::{1})::text = ROW(given.{0})::text",
                self.name_of(at),
                self.columns[at].plain_type
            ),
        };
        self.key.iter().map(test).collect()
    }

    /// What follows a DELETE's table, or with `FROM` for `joiner` a SELECT's, to find these rows.
    fn finding(&self, rows: &[&Row], joiner: &str) -> Result<String> {
        if self.key.is_empty() {
            return Err(Error::setup(
                format!("the table of {} has no replica identity on the publisher", self.name),
                "Give it a primary key.",
            ));
        }
        Ok(match self.narrowing(rows) {
            (condition, Some(_)) => format!("target WHERE {condition}"),
            (condition, None) if self.has_shard_parts => {
                format!("target WHERE {condition} AND {}", self.any_key_of(rows))
            }
            (condition, None) => {
                format!("target {joiner} {} WHERE {condition}{}", self.values(rows, &self.key), self.same_key())
            }
        })
    }

    fn texts(&self) -> String {
        list(0..self.columns.len(), |at| format!("target.{}", self.name_of(at)))
    }

    pub fn find(&self, row: &Row) -> Result<Option<serde_json::Value>> {
        let found = self.run(&format!(
            "SELECT {} FROM {} {} LIMIT 1",
            self.texts(),
            self.name,
            self.finding(&[row], "CROSS JOIN")?
        ))?;
        Ok(found.into_iter().next().map(|found| self.shown(&found.0.into_iter().map(Cell::Sent).collect())))
    }

    pub fn delete_all(&self, destination: &Destination) -> Result {
        self.run(&format!("DELETE FROM {} WHERE {}", destination.name, self.own_rows)).map(drop)
    }

    pub fn delete(&self, destination: &Destination, rows: &[Row]) -> Result<usize> {
        let rows: Vec<&Row> = rows.iter().collect();
        rows.chunks(WRITTEN_TOGETHER)
            .map(|some| self.count(&format!("DELETE FROM {} {}", destination.name, self.finding(some, "USING")?)))
            .sum()
    }

    fn delete_returning(&self, destination: &Destination, rows: &[&Row]) -> Result<Vec<Row>> {
        let deleted = self.change(&format!(
            "DELETE FROM {} {} RETURNING {}",
            destination.name,
            self.finding(rows, "USING")?,
            self.texts()
        ))?;
        Ok(deleted.into_iter().map(|row| row.0.into_iter().map(Cell::Sent).collect()).collect())
    }

    /// Deletes one of the rows that are the same as this, and returns it.
    pub fn take_one(&self, destinations: &[Destination], row: &Row) -> Result<Option<Row>> {
        for destination in destinations {
            let mut deleted = self.delete_returning(destination, &[row])?;
            // A shard that tests for equality also takes 1.00 for 1.0.
            let same = deleted.iter().position(|found| self.key_of(found) == self.key_of(row));
            if let Some(taken) = same.map(|at| deleted.swap_remove(at)).or_else(|| deleted.pop()) {
                return self.insert(destination, &deleted).map(|()| Some(taken));
            }
        }
        Ok(None)
    }

    /// Deletes these rows, and returns each as it was.
    pub fn take(&self, destinations: &[Destination], rows: &[&Row]) -> Result<Vec<Option<Row>>> {
        if let [row] = rows {
            return Ok(vec![self.take_one(destinations, row)?]);
        }
        let mut taken = HashMap::new();
        let mut all = Vec::new();
        for some in rows.chunks(WRITTEN_TOGETHER) {
            for destination in destinations {
                taken.extend(self.delete_returning(destination, some)?.into_iter().map(|row| (self.key_of(&row), row)));
            }
        }
        all.extend(rows.iter().map(|row| taken.remove(&self.key_of(row))));
        // The type here prints a key in another way, and only one at a time can they be paired.
        if taken.is_empty() {
            Ok(all)
        } else {
            Err(Error::coded(
                Kind::Local,
                sqlstate::INTEGRITY_CONSTRAINT_VIOLATION,
                "the keys of a set of rows could not be paired",
            ))
        }
    }

    /// The rows keep their keys. Returns how many were there.
    pub fn update(&self, destination: &Destination, rows: &[Row]) -> Result<usize> {
        let mut by_columns = HashMap::<Vec<usize>, Vec<&Row>>::new();
        for row in rows {
            let sent = (0..row.len()).filter(|at| row[*at] != Cell::Unchanged && !self.key.contains(at));
            by_columns.entry(sent.collect()).or_default().push(row);
        }
        let mut count = 0;
        for (columns, rows) in by_columns {
            for some in rows.chunks(UPDATED_TOGETHER) {
                count += if columns.is_empty() {
                    some.len()
                } else if self.has_shard_parts && self.subscripted_key(some, &columns).is_none() {
                    some.iter()
                        .map(|row| self.count(&self.updating_one(destination, row, &columns)))
                        .sum::<Result<usize>>()?
                } else {
                    self.count(&self.updating(destination, some, &columns))?
                };
            }
        }
        Ok(count)
    }

    /// The column by which each of these rows finds its new values in arrays, if a shard can be sent those.
    fn subscripted_key(&self, rows: &[&Row], columns: &[usize]) -> Option<usize> {
        self.narrowing(rows).1.filter(|_| self.is_foreign && columns.iter().all(|&at| self.columns[at].is_simple))
    }

    fn updating_one(&self, destination: &Destination, row: &Row, columns: &[usize]) -> String {
        let set = list(columns, |&at| format!("{} = {}", self.name_of(at), self.constant(row, at)));
        format!("UPDATE {} target SET {set} WHERE {}", destination.name, self.any_key_of(&[row]))
    }

    /// `postgres_fdw` sends a statement whole only if it has no join. Otherwise each row costs a round trip.
    /// Nothing else gets the form with subscripts, on which the planner of Citus 13 crashes.
    fn updating(&self, destination: &Destination, rows: &[&Row], columns: &[usize]) -> String {
        let (condition, _) = self.narrowing(rows);
        if let Some(key) = self.subscripted_key(rows, columns) {
            let place = format!("array_position({}, target.{})", self.typed_array(rows, key), self.name_of(key));
            let value = |at: usize| match rows.iter().all(|row| row[at] == rows[0][at]) {
                true => format!("({})[1]", self.typed_array(&rows[..1], at)),
                false => format!("({})[{place}]", self.typed_array(rows, at)),
            };
            let set = list(columns, |&at| format!("{} = {}", self.name_of(at), value(at)));
            return format!("UPDATE {} target SET {set} WHERE {condition}", destination.name);
        }
        let set = list(columns, |&at| format!("{0} = given.{0}", self.name_of(at)));
        format!(
            "UPDATE {} target SET {set} FROM {} WHERE {condition}{}",
            destination.name,
            self.values(rows, &[columns, &self.key].concat()),
            self.same_key()
        )
    }

    pub fn update_key(&self, old: &Row, new: &Row) -> Result<usize> {
        let sent = (0..new.len()).filter(|&at| new[at] != Cell::Unchanged);
        let set = list(sent, |at| format!("{} = {}", self.name_of(at), self.constant(new, at)));
        let key: String =
            self.key.iter().map(|&at| format!(" AND {} = {}", self.name_of(at), self.constant(old, at))).collect();
        self.count(&format!("UPDATE {} SET {set} WHERE true{key}", self.name))
    }

    /// Of rows that all have the same columns, those that belong in the destination.
    pub fn insert(&self, destination: &Destination, rows: &[Row]) -> Result {
        for some in rows.iter().collect::<Vec<&Row>>().chunks(WRITTEN_TOGETHER) {
            let columns: Vec<usize> = (0..some[0].len()).collect();
            let names = list(&columns, |&at| self.name_of(at));
            let bound = destination.bound.as_deref().unwrap_or("true");
            self.run(&format!(
                "INSERT INTO {} ({names}) OVERRIDING SYSTEM VALUE SELECT * FROM {} WHERE {bound}",
                destination.name,
                self.values(some, &columns)
            ))?;
        }
        Ok(())
    }
}
