//! Which columns of a table are compared, and whether the publisher's values have the text that they have here.
use crate::apply::binding::Announced;
use crate::catalog::columns;
use crate::catalog::tables::TableState;
use crate::error::{Error, Result};
use crate::pg::spi;
use crate::pg::text::ident;
use crate::publisher::catalog::Published;
use crate::row::{record, records};
use description::{rewrite, widen};
use plan::Transform;
use serde::Deserialize;

/// By table, the generated columns on the publisher. `$1` has the tables.
pub const GENERATED: &str = "SELECT json_object_agg(attrelid, columns) FROM (
    SELECT attrelid, json_agg(json_build_object('name', attname, 'type_name', format_type(atttypid, atttypmod), 'expression', pg_get_expr(adbin, adrelid))) AS columns
    FROM pg_attribute JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum)
    WHERE attrelid = ANY ($1::oid[]) AND attgenerated <> '' AND NOT attisdropped AND has_column_privilege(attrelid, attnum, 'SELECT') GROUP BY 1) t";

#[derive(Clone, Deserialize)]
pub struct Generated {
    pub name: String,
    pub type_name: String,
    expression: String,
}

record! { struct Local { name: String, type_name: String, is_key: bool, is_generated: bool, is_built_in: bool } }

pub struct Columns {
    /// The published ones. Their key is the one that rows are paired by: all of them, if there is no other.
    pub announced: Announced,
    /// Those that are computed on both sides, which the stream does not carry.
    pub generated: Vec<Generated>,
    /// Nothing is done to a value on its way here, so the publisher can hash its own.
    pub is_verbatim: bool,
}

impl Columns {
    /// `is_across_versions` says that the servers may quote names in different ways.
    pub fn of(
        table: &Published,
        state: &TableState,
        mut generated: Vec<Generated>,
        is_across_versions: bool,
    ) -> Result<Columns> {
        let sql = "SELECT attname, format_type(atttypid, atttypmod), attnum = ANY (conkey), attgenerated <> '', atttypid < 10000
            FROM pg_attribute LEFT JOIN pg_constraint ON conrelid = attrelid AND contype = 'p'
            WHERE attrelid = $1::regclass AND attnum > 0 AND NOT attisdropped";
        let local: Vec<Local> = records(spi::query(sql, &[&state.local.quoted()])?)?;
        let policy = state.policy()?;
        let places = columns::places(state.id)?;
        let find = |name: &str| local.iter().find(|here| here.name == places.local_name(name));
        let mut altered: Vec<&String> = state.mapping.columns.keys().collect();
        for column in &table.columns {
            match find(&column.name) {
                Some(here)
                    if keeps_text(&column.type_name, &here.type_name)
                        && !(is_across_versions && here.type_name.starts_with("reg")) => {}
                Some(_) => altered.push(&column.name),
                None if state.mapping.concerns(&column.name) => {}
                None => {
                    let message = format!("table {} has no column {}", state.local, ident(&column.name));
                    return Err(Error::setup(message, "Call receiver.wait first."));
                }
            }
        }
        let is_verbatim = altered.is_empty();
        generated.retain(|column| {
            let is_alike = |here: &Local| {
                (here.is_generated || policy.holds_other_rows())
                    && here.type_name == column.type_name
                    && (is_verbatim || here.is_built_in)
            };
            find(&column.name).is_some_and(is_alike)
                && table.columns.iter().all(|sent| sent.name != column.name)
                && !altered
                    .iter()
                    .any(|name| **name == column.name || rewrite::mentions(&column.expression, &ident(name)))
        });
        let mut key: Vec<&String> = table.key().iter().map(|column| &column.name).collect();
        let primary: Vec<&String> = local.iter().filter(|here| here.is_key).map(|here| &here.name).collect();
        let is_sent = |name: &&String| table.columns.iter().any(|column| column.name == **name);
        if key.is_empty() && policy.transform == Transform::None && primary.iter().all(is_sent) {
            key = primary;
        }
        let mut announced = Announced { whole_row: key.is_empty(), ..Announced::from_catalog(table) };
        announced.columns.iter_mut().for_each(|column| column.key = key.is_empty() || key.contains(&&column.name));
        Ok(Columns { announced, generated, is_verbatim })
    }
}

fn keeps_text(there: &str, here: &str) -> bool {
    let is_wider = ["integer", "bigint", "text"].contains(&here)
        && widen::casts_as_read(there, here)
        && widen::common_type(there, here) == here;
    // `map_schema` gives a type another schema here.
    is_wider || there.contains('.') == here.contains('.') && there.rsplit('.').next() == here.rsplit('.').next()
}
