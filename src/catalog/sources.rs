//! Which rows of a table came from which source, where several share it.
//!
//! A mapping's constant columns say so where there are any. Without them, `receiver.row_source` holds a digest of the key
//! of every row that a later source has written, and the first source's rows are all the others. So a table with one
//! source pays nothing, and can become shared at any time. [`is_own_row`] is the one test that covers both.
use super::policy;
use super::tables::TableState;
use crate::error::{Error, Result};
use crate::pg::table::{self, Table};
use crate::pg::text::{self, Name, quoted};
use crate::pg::values::Values;
use crate::pg::{Oid, erase, role, spi, xact};
use crate::row::{Params, list, record, records};
use plan::{Replacement, Sharing, Storage};
use std::collections::HashMap;

/// The one setting that changes the text of a value and that workers leave as it is.
pub const ONE_TIME_ZONE: [(&str, &str); 1] = [("TimeZone", "UTC")];

pub struct Tracker {
    table_id: i32,
    attributes: Vec<Option<usize>>,
    /// Rows gained or lost, by key.
    changes: HashMap<Vec<Option<String>>, i64>,
}

impl Tracker {
    pub fn open(state: &TableState, table: &Table) -> Result<Tracker> {
        let attributes = key_columns(state, true)?.iter().map(|name| table.position(name)).collect();
        Ok(Tracker { table_id: state.id, attributes, changes: HashMap::new() })
    }

    pub fn note(&mut self, row: &Values, change: i64) {
        let value = |attribute: &Option<usize>| row.text((*attribute)?).as_deref().map(text::decode);
        let key = role::with_settings(&ONE_TIME_ZONE, || self.attributes.iter().map(value).collect());
        *self.changes.entry(key).or_default() += change;
    }

    pub fn store(&mut self) -> Result {
        let (keys, changes): (Vec<Vec<Option<String>>>, Vec<i64>) =
            self.changes.drain().filter(|(_, change)| *change != 0).unzip();
        if keys.is_empty() {
            return Ok(());
        }
        let keys: Vec<Option<String>> = keys.iter().map(crate::row::Param::to_text).collect();
        let sql = "INSERT INTO receiver.row_source AS s
            SELECT $1::integer, sha256(textsend(format(repeat('%L', cardinality(key::text[])), VARIADIC key::text[]))), change
            FROM unnest($2::text[], $3::bigint[]) given (key, change)
            ON CONFLICT (table_id, key) DO UPDATE SET copies = s.copies + excluded.copies RETURNING CASE WHEN copies <= 0 THEN key END";
        let rows = spi::query(sql, &[&self.table_id, &keys, &changes])?;
        let gone: Vec<&str> = rows.iter().filter_map(|row| row.get()).collect();
        if gone.is_empty() {
            return Ok(());
        }
        let sql = "DELETE FROM receiver.row_source WHERE table_id = $1::integer AND key = ANY ($2::bytea[])";
        spi::execute(sql, &[&self.table_id, &gone])
    }
}

/// The primary key, unless part of it is generated, or else all columns, as they were when a later source first wrote. With
/// `decide`, that is now.
fn key_columns(state: &TableState, decide: bool) -> Result<Vec<String>> {
    let known =
        "SELECT to_jsonb(max(source_key)) FROM receiver.table_state WHERE local_schema = $1 AND local_name = $2";
    let columns: Vec<String> =
        spi::one(known, &[&state.local.schema, &state.local.name])?.json::<Option<_>>()?.unwrap_or_default();
    if !columns.is_empty() || !decide {
        return Ok(columns);
    }
    let choose = "UPDATE receiver.table_state SET source_key = ARRAY(
            SELECT attname FROM pg_attribute LEFT JOIN pg_constraint ON conrelid = attrelid AND contype = 'p'
                AND NOT EXISTS (SELECT FROM pg_attribute g WHERE g.attrelid = conrelid AND g.attnum = ANY (conkey) AND g.attgenerated <> '')
            WHERE attrelid = $2::regclass AND attnum > 0 AND NOT attisdropped AND attgenerated = '' AND coalesce(attnum = ANY (conkey), true) ORDER BY attnum)
        WHERE id = $1::integer RETURNING to_jsonb(source_key)";
    Ok(spi::one(choose, &[&state.id, &state.local.quoted()])?.json::<Option<_>>()?.unwrap_or_default())
}

/// Whether it has sources that no constant column tells apart.
pub fn has_later_sources(table: &Name) -> Result<bool> {
    let sql = "SELECT EXISTS (SELECT FROM receiver.table_state WHERE local_schema = $1 AND local_name = $2 AND source_key IS NOT NULL)";
    Ok(spi::one(sql, &[&table.schema, &table.name])?.flag())
}

/// Such a table comes with rows, on both sides.
pub fn belongs_to_extension(state: &TableState) -> Result<bool> {
    let sql = "SELECT EXISTS (SELECT FROM pg_depend WHERE classid = 'pg_class'::regclass AND objid = to_regclass($1) AND deptype = 'e')";
    Ok(spi::one(sql, &[&state.local.quoted()])?.flag())
}

/// The rows of a table that have one owner: all of them, unless its partitions have several.
pub struct Share {
    /// A query of them has to be [planned as](spi::planned_as) this role. It then runs none of a user's code as ours.
    pub owner: role::Ownership,
    /// For a FROM clause. Tables that merely inherit are left out.
    pub rows: String,
    pub storage: Storage,
}

impl Share {
    /// Runs a query of the rows. A view's code, and a foreign table's user mapping, are their owner's.
    pub fn read<T>(&self, query: impl FnOnce() -> T) -> T {
        match self.storage {
            Storage::Sql => role::run_as_owner(self.owner, query),
            Storage::Heap => spi::planned_as(self.owner, query),
        }
    }
}

/// Locks the table, so that what is a table now stays one.
pub fn shares(state: &TableState) -> Result<Vec<Share>> {
    let name = &state.local;
    if policy::storage(name)? == Storage::Sql
        && let Some(oid) = table::find(name)
    {
        if state.is_live() && state.local_oid.is_some_and(|known| known != oid.to_u32()) {
            return Err(Error::setup(
                format!("what has taken the place of {name} is not a table that has been copied to"),
                "Call receiver.wait first.",
            ));
        }
        let owner = role::Ownership { role: table::kind_and_owner(oid).1, schema: table::schema(&name.schema) };
        return Ok(vec![Share { owner, rows: name.quoted(), storage: Storage::Sql }]);
    }
    let sql = "SELECT c.oid::regclass, relowner, relkind, relnamespace
        FROM pg_class c WHERE oid = ANY (ARRAY(SELECT relid::oid FROM pg_partition_tree($1::regclass)) || $1::regclass::oid)
        ORDER BY c.oid <> $1::regclass, relowner";
    record! { struct Member { name: String, owner: Oid, kind: String, schema: Oid } }
    let ownership = |member: &Member| role::Ownership { role: member.owner, schema: member.schema };
    let tree: Vec<Member> = records(spi::query(sql, &[&name.quoted()])?)?;
    let root = tree
        .first()
        .filter(|root| ["r", "p"].contains(&root.kind.as_str()) || root.kind == "m" && !state.is_published())
        .ok_or_else(|| not_a_table(name))?;
    if tree.iter().all(|member| member.owner == root.owner && member.kind != "f") {
        let only = if root.kind == "p" { "" } else { "ONLY " };
        return Ok(vec![Share {
            owner: ownership(root),
            rows: format!("{only}{}", name.quoted()),
            storage: Storage::Heap,
        }]);
    }
    let stored =
        "SELECT concat_ws(', ', 'tableoid, ctid, xmin', string_agg(quote_ident(attname), ', ')) FROM pg_attribute
        WHERE attrelid = $1::regclass AND attnum > 0 AND NOT attisdropped AND attgenerated = ''";
    let columns = spi::one(stored, &[&name.quoted()])?;
    let leaves: Vec<&Member> = tree.iter().filter(|member| member.kind == "r").collect();
    let share = |leaves: &[&Member]| {
        let select = |leaf: &&Member| format!("SELECT {} FROM ONLY {}", columns.text(), leaf.name);
        let union = leaves.iter().map(select).collect::<Vec<_>>().join(" UNION ALL ");
        Share { owner: ownership(leaves[0]), rows: format!("({union}) share"), storage: Storage::Heap }
    };
    Ok(leaves.chunk_by(|a, b| a.owner == b.owner).map(share).collect())
}

pub fn not_a_table(name: &Name) -> Error {
    Error::setup(
        format!("{name} is not a table that can be replicated to"),
        "Name a table or a view with receiver.map_table.",
    )
}

/// The partitions at the bottom of a partitioned table.
pub fn leaves(table: Oid) -> Result<Vec<Oid>> {
    spi::column("SELECT relid::oid FROM pg_partition_tree($1::oid) WHERE isleaf", &[&table])
}

/// A query for the `tableoid` and `ctid` of this source's rows. It needs [`ONE_TIME_ZONE`].
fn own_rows(state: &TableState, share: &Share) -> Result<String> {
    let columns = key_columns(state, false)?;
    let rows = &share.rows;
    if columns.is_empty() || !state.mapping.constants.is_empty() {
        return Ok(format!(
            "SELECT tableoid, ctid FROM {rows} WHERE {} AND {}",
            !state.is_later_source,
            state.mapping.own_rows()
        ));
    }
    let schema = text::literal(&state.local.schema);
    let name = text::literal(&state.local.name);
    let (whose, test) = match state.is_later_source {
        true => (format!("id = {}", state.id), "<="),
        false => (format!("local_schema = {schema} AND local_name = {name}"), ">"),
    };
    Ok(format!(
        "SELECT r.tableoid, r.ctid
         FROM (SELECT *, row_number() OVER (PARTITION BY key) AS copy
               FROM (SELECT tableoid, ctid, sha256(textsend(format('{}', {}))) FROM {rows}) keyed (tableoid, ctid, key)) r
         LEFT JOIN (SELECT key, sum(copies) AS copies FROM receiver.row_source
                    WHERE table_id IN (SELECT id FROM receiver.table_state WHERE {whose}) GROUP BY key) marked USING (key)
         WHERE r.copy {test} coalesce(marked.copies, 0)",
        "%L".repeat(columns.len()),
        list(&columns, |name| quoted(name)),
    ))
}

/// A condition that holds for the rows that this source has now. It needs [`ONE_TIME_ZONE`].
pub fn is_own_row(state: &TableState, share: &Share) -> Result<String> {
    let current = format!("{} AND {}", state.mapping.current_rows(), state.slice.as_deref().unwrap_or("true"));
    Ok(if has_later_sources(&state.local)? {
        format!("{current} AND (tableoid, ctid) IN ({})", own_rows(state, share)?)
    } else {
        current
    })
}

/// Whether the table has any row, from whatever source.
pub fn has_rows(state: &TableState) -> Result<bool> {
    finds_row(state, |_| Ok("true".into()), &[])
}

pub fn has_own_rows(state: &TableState) -> Result<bool> {
    has_own_rows_where(state, "true", &[])
}

pub fn has_own_rows_where(state: &TableState, condition: &str, params: Params<'_>) -> Result<bool> {
    finds_row(state, |share| Ok(format!("{condition} AND {}", is_own_row(state, share)?)), params)
}

fn finds_row(state: &TableState, condition: impl Fn(&Share) -> Result<String>, params: Params<'_>) -> Result<bool> {
    if table::find(&state.local).is_none() {
        return Ok(false);
    }
    for share in shares(state)? {
        let sql = format!("SELECT FROM {} WHERE {} LIMIT 1", share.rows, condition(&share)?);
        let query = || share.read(|| spi::dynamic(&sql, params));
        if !role::with_settings(&ONE_TIME_ZONE, query)?.is_empty() {
            return Ok(true);
        }
    }
    Ok(false)
}

pub fn count_own_rows(state: &TableState) -> Result<u64> {
    let count = |share: Share| {
        let sql = format!("SELECT count(*) FROM {} WHERE {}", share.rows, is_own_row(state, &share)?);
        let rows = role::with_settings(&ONE_TIME_ZONE, || share.read(|| spi::dynamic(&sql, &[])))?;
        crate::row::first(rows).value::<u64>()
    };
    shares(state)?.into_iter().map(count).sum()
}

/// Deletes all rows of a table, past its rules and triggers.
pub fn delete_all_rows(name: &Name) -> Result {
    let Some(oid) = table::find(name) else { return Ok(()) };
    let sql = "SELECT oid FROM pg_class WHERE relkind = 'r' AND oid = ANY (ARRAY(SELECT relid::oid FROM pg_partition_tree($1::oid)) || $1::oid)";
    spi::column(sql, &[&oid])?.into_iter().try_for_each(erase::all_rows)
}

/// Removes this source's rows and no other's, unless a copy has to be merged with them.
pub fn clear_unless_merged(state: &TableState) -> Result {
    match state.policy()?.replacement() {
        Replacement::Merge => Ok(()),
        Replacement::RemoveAll | Replacement::RemoveOwn => erase_own_rows(state),
    }
}

/// Old versions too.
pub fn erase_own_rows(state: &TableState) -> Result {
    if state.policy()?.sharing == Sharing::Sole || table::find(&state.local).is_none() {
        return delete_all_rows(&state.local);
    }
    for share in shares(state)? {
        let sql = own_rows(state, &share)?;
        let mut places = xact::with_fresh_snapshot(|| spi::planned_as(share.owner, || spi::Cursor::open(&sql)))?;
        loop {
            record! { struct Own { heap: Oid, place: erase::Place } }
            let rows: Vec<Own> = records(role::with_settings(&ONE_TIME_ZONE, || places.fetch(10_000))?)?;
            if rows.is_empty() {
                break;
            }
            for of_one_heap in rows.chunk_by(|a, b| a.heap == b.heap) {
                erase::rows(of_one_heap[0].heap, of_one_heap.iter().map(|row| row.place))?;
            }
        }
        places.close();
    }
    spi::execute("DELETE FROM receiver.row_source WHERE table_id = $1::integer", &[&state.id])
}
