//! The columns that the publisher sends, as a plan takes them: their names and types, and nothing else that could change.
use crate::catalog::column_history::Column;
use crate::catalog::tables::TableState;
use crate::schema::align::Columns;
use crate::schema::object::{Attribute, Table};
use plan::columns::LocalColumn;
use std::collections::BTreeMap;

/// By name.
pub type Numbers = BTreeMap<String, i16>;

pub struct Sent<'a> {
    pub followed: Vec<Attribute>,
    pub now: Vec<Attribute>,
    columns: &'a [Column],
}

impl<'a> Sent<'a> {
    /// `numbers` are those of `now`. Without them, a column is known by its name. `described` is the table as of any later time.
    pub fn between(
        state: &TableState,
        before: &[Column],
        now: &'a [Column],
        numbers: Option<&Numbers>,
        described: Option<&Table>,
        here: &[LocalColumn],
    ) -> Sent<'a> {
        let number_before = |at: usize| {
            numbers.and(state.membership.numbers.get(&before[at].name)).map_or(-1 - at as i32, |&number| number.into())
        };
        let mut followed: Vec<Attribute> = (0..before.len()).map(|at| plain(&before[at], number_before(at))).collect();
        let mut attributes = Vec::new();
        for (at, column) in now.iter().enumerate() {
            let number = numbers.and_then(|numbers| numbers.get(&column.name)).map(|&number| i32::from(number));
            let was =
                followed.iter().position(|was| number.map_or(was.name == column.name, |number| was.number == number));
            let current = described.and_then(|table| as_it_is_now(table, column, numbers));
            let mut attribute = plain(column, was.map_or(i32::MIN + at as i32, |was| followed[was].number));
            match current {
                Some(current) if was.is_none() => {
                    attribute =
                        Attribute { number: attribute.number, name: attribute.name, generated: None, ..current.clone() }
                }
                Some(current) => attribute.type_name.clone_from(&current.type_name),
                None => {}
            }
            let namesake =
                here.iter().find(|here| here.name == column.name && is_namesake(&here.type_name, &column.type_name));
            if state.local.schema != state.remote.schema
                && let Some(here) = namesake
            {
                attribute.type_name.clone_from(&here.type_name);
            }
            if let Some(was) = was.filter(|&was| before[was].has_type_of(column)) {
                followed[was].type_name.clone_from(&attribute.type_name);
            }
            attributes.push(attribute);
        }
        Sent { followed, now: attributes, columns: now }
    }

    pub fn columns(&self) -> Columns<'_> {
        Columns { followed: &self.followed, now: &self.now, sent: Some(self.columns), is_complete: false }
    }
}

/// It counts as NOT NULL, so that nothing is relaxed for its sake.
fn plain(column: &Column, number: i32) -> Attribute {
    let Column { name, type_name, type_oid, .. } = column.clone();
    Attribute { number, name, type_name, type_oid, not_null: true, ..Attribute::default() }
}

/// `None` if the column has since been dropped or given another type.
pub fn as_it_is_now<'a>(table: &'a Table, column: &Column, numbers: Option<&Numbers>) -> Option<&'a Attribute> {
    let number = numbers.and_then(|numbers| numbers.get(&column.name)).map(|&number| i32::from(number));
    let current = table
        .columns
        .iter()
        .find(|current| number.map_or(current.name == column.name, |number| current.number == number))?;
    (current.type_oid == column.type_oid && is_namesake(current.plain_type(), &column.type_name)).then_some(current)
}

/// `map_schema` gives a type another schema here.
fn is_namesake(one: &str, other: &str) -> bool {
    one.rsplit('.').next() == other.rsplit('.').next()
}
