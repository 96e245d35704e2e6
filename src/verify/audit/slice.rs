//! Cuts a table into ranges of its key, which an index finds on both servers.
use crate::catalog::sources;
use crate::catalog::tables::TableState;
use crate::error::Result;
use crate::pg::spi;
use crate::pg::text::{literal, quoted};
use crate::publisher::catalog::Published;
use crate::row::{list, record, records};
use plan::Storage;
use serde::{Deserialize, Serialize};

const INTEGERS: [u32; 3] = [20, 21, 23];

/// The columns of the table's B-trees, the primary key's first.
const INDEXED: &str = "SELECT indexrelid, indisprimary, attname, atttypid, format_type(atttypid, -1), attcollation <> 0,
        atttypid < 10000 AND attnotnull AND opcdefault AND indoption[place - 1] = 0 AND indcollation[place - 1] = attcollation
    FROM pg_index CROSS JOIN unnest(indkey[0:indnkeyatts - 1]) WITH ORDINALITY key (number, place)
    JOIN pg_opclass c ON c.oid = indclass[place - 1] AND opcmethod = 403 LEFT JOIN pg_attribute ON (attrelid, attnum) = (indrelid, number)
    WHERE indrelid = $1::regclass AND indisvalid AND indpred IS NULL ORDER BY indisprimary DESC, indisunique DESC, indexrelid, place";

record! {
    struct Indexed { index: u32, is_primary: bool, name: String, type_oid: Option<u32>, type_name: String, is_collated: bool, is_plain: bool }
}

/// Where a slice begins.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Bound {
    /// Each with its type.
    columns: Vec<(String, String)>,
    /// None at the start of the table.
    values: Vec<String>,
}

impl Bound {
    fn condition(&self, operator: &str) -> String {
        if self.values.is_empty() {
            return "true".into();
        }
        let value = |((_, type_name), value): (&(String, String), &String)| format!("{}::{type_name}", literal(value));
        format!("({}) {operator} ({})", self.column_list(), list(self.columns.iter().zip(&self.values), value))
    }

    fn column_list(&self) -> String {
        list(&self.columns, |(name, _)| quoted(name))
    }
}

pub struct Slice {
    /// `None` for the whole table.
    pub condition: Option<String>,
    /// The two servers may sort its key in different ways, and so take different rows for it.
    pub is_collated: bool,
    pub is_first: bool,
    /// `None` after the last.
    pub next: Option<Bound>,
}

impl Slice {
    pub const WHOLE: Slice = Slice { condition: None, is_collated: false, is_first: true, next: None };

    /// The next `rows` rows of this side. It needs the settings under which values are compared.
    pub fn starting_at(from: &Bound, table: &Published, state: &TableState, rows: u64) -> Result<Slice> {
        let shares = sources::shares(state)?;
        let key = key(table, state)?;
        // A later source's rows are found by reading all.
        let (false, [share]) = (key.is_empty() || sources::has_later_sources(&state.local)?, &shares[..]) else {
            return Ok(Slice::WHOLE);
        };
        if share.storage == Storage::Sql {
            return Ok(Slice::WHOLE);
        }
        let columns: Vec<(String, String)> =
            key.iter().map(|column| (column.name.clone(), column.type_name.clone())).collect();
        let from = if from.columns == columns { from.clone() } else { Bound { columns, values: Vec::new() } };
        let sql = format!(
            "SELECT {0} FROM {1} WHERE {2} AND {3} ORDER BY {0} OFFSET {rows} LIMIT 1",
            from.column_list(),
            share.rows,
            state.mapping.own_rows(),
            from.condition(">")
        );
        let end = share.read(|| spi::read(&sql, &[]))?.pop();
        let next = end.map(|row| Bound { values: row.0.into_iter().flatten().collect(), ..from.clone() });
        if from.values.is_empty() && next.is_none() {
            return Ok(Slice::WHOLE);
        }
        let below = next.as_ref().map_or("true".into(), |next| next.condition("<"));
        let is_collated = key.iter().any(|column| column.is_collated);
        Ok(Slice {
            condition: Some(format!("{} AND {below}", from.condition(">="))),
            is_collated,
            is_first: from.values.is_empty(),
            next,
        })
    }

    pub fn of_publisher(&self, table: &Published) -> Published {
        let mut narrowed = table.clone();
        if let Some(condition) = &self.condition {
            narrowed.membership.filter =
                Some(format!("({}) AND {condition}", table.membership.filter.as_deref().unwrap_or("true")));
        }
        narrowed
    }

    pub fn of_subscriber(&self, state: &TableState) -> TableState {
        TableState { slice: self.condition.clone(), ..state.clone() }
    }
}

/// The leading columns of an index here that are of the publisher's key, and have its values.
fn key(table: &Published, state: &TableState) -> Result<Vec<Indexed>> {
    let mut indexed: Vec<Indexed> = records(spi::query(INDEXED, &[&state.local.quoted()])?)?;
    indexed.retain(|column| !state.mapping.constants.contains_key(&column.name));
    let is_usable = |here: &Indexed| {
        let Some(there) = table.columns.iter().find(|there| there.name == here.name) else { return false };
        let type_oid = here.type_oid.unwrap_or_default();
        let sorts_alike =
            type_oid == there.type_oid || INTEGERS.contains(&type_oid) && INTEGERS.contains(&there.type_oid);
        here.is_plain
            && sorts_alike
            && there.key
            && (here.is_primary || !table.key().is_empty())
            && !state.mapping.columns.contains_key(&here.name)
    };
    let Some(index) = indexed.chunk_by(|one, next| one.index == next.index).find(|index| is_usable(&index[0])) else {
        return Ok(Vec::new());
    };
    let index = index[0].index;
    indexed.retain(|column| column.index == index && !state.has_places);
    Ok(indexed.into_iter().take_while(is_usable).collect())
}
