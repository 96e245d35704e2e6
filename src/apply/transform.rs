//! Turns a published change into the one that its mapping asks for. All that comes after sees only the result.
//!
//! A value that the stream leaves out stays left out if the expression has no other. A hidden value is in no error.
use super::binding::{Announced, Binding, Form, remote_type};
use super::target::needs_text;
use crate::catalog::column_history::Column;
use crate::catalog::columns;
use crate::catalog::mapping::Mapping;
use crate::catalog::subscription::Subscription;
use crate::error::{Error, Kind, Result};
use crate::pg::codec::Decoder;
use crate::pg::expression::Expression;
use crate::pg::role::{self, Ownership};
use crate::pg::text::{self, ident};
use crate::pg::{Oid, report, spi};
use crate::schema::expressions::{compile, compile_for, input_type, owner_of};
use crate::schema::tenants;
use std::rc::Rc;
use stream::tuple::{Builder, Change, Tuple, Value};

enum Source {
    Published(usize),
    Constant(Vec<u8>),
    Computed(Box<Expression>),
}

pub struct Transform {
    /// For the changes that come out.
    pub binding: Rc<Binding>,
    pub owner: Ownership,
    sources: Vec<Source>,
    decoders: Vec<Decoder>,
    published: Rc<Binding>,
    scratch: [Vec<u8>; 3],
}

/// What a change lacks that an expression needs: the places of large values that it has left out.
pub struct Lacking(pub Vec<usize>);

impl Transform {
    pub fn new(subscription: &Subscription, published: &Rc<Binding>) -> Result<Transform> {
        let Binding { announced, table: state, .. } = &**published;
        let columns = &announced.columns;
        let mapping = &state.mapping;
        // The lock keeps another source from renaming a column while its place is relied on.
        let policy = state.policy()?;
        let places = columns::places(state.id)?;
        let owner = owner_of(subscription, state)?;
        let mut expressions = compile_for(subscription, state, columns)?;
        if policy.holds_other_rows() {
            let generated =
                Mapping { columns: tenants::computed_columns(state)?.into_iter().collect(), ..Mapping::default() };
            for (name, expression) in compile(&generated, &state.local, columns, owner, &|_| Ok(false))? {
                if columns.iter().all(|column| column.name != name) {
                    expressions.entry(name).or_insert(expression);
                }
            }
        }
        let here: Vec<String> =
            spi::column("SELECT attname FROM pg_attribute WHERE attrelid = to_regclass($1)", &[&state.local.quoted()])?;
        let typed = |name: &str, type_oid: Oid, key: bool| Column {
            name: name.into(),
            type_oid: type_oid.into(),
            typmod: -1,
            key,
            ..Column::default()
        };
        let computed = |name: &str, expression: Expression, key: bool| {
            let type_oid = expression.type_oid.filter(|oid| oid.to_u32() < 10_000).unwrap_or(Oid::from(25));
            (typed(name, type_oid, key), Source::Computed(Box::new(expression)))
        };
        let mut made = Vec::new();
        for (name, constant) in &mapping.constants {
            if columns.iter().any(|column| column.name == *name) {
                let message = format!(
                    "column {} tells the sources of table {} apart, but the publisher sends it too",
                    ident(name),
                    state.local
                );
                return Err(Error::setup(message, "Rename it there, or leave it out of the publication."));
            }
            let type_oid = spi::one(
                "SELECT coalesce((SELECT oid FROM pg_type WHERE oid = to_regtype($1) AND oid < 10000), 25)",
                &[&constant.type_name],
            )?
            .value()?;
            let is_key = columns.iter().any(|column| column.key);
            made.push((typed(name, type_oid, is_key), Source::Constant(text::encode(&constant.value).into_owned())));
        }
        let used: Vec<usize> = expressions.values().flat_map(Expression::inputs).collect();
        let mut lost_keys = Vec::new();
        for (at, column) in columns.iter().enumerate() {
            let name = &places.local_name(&column.name).to_owned();
            match expressions.remove(&column.name) {
                Some(expression) => made.push(computed(name, expression, column.key)),
                None if mapping.left_out.contains(&column.name) => {}
                None if used.contains(&at) && !here.contains(name) => lost_keys.extend(column.key.then_some(at)),
                None => made.push((Column { name: name.clone(), ..column.clone() }, Source::Published(at))),
            }
        }
        for (name, expression) in expressions {
            // It stands in for a part of the key that no column here keeps.
            let is_key = expression.inputs().all(|at| columns[at].key)
                && (announced.whole_row || expression.inputs().any(|at| lost_keys.contains(&at)));
            made.push(computed(places.local_name(&name), expression, is_key));
        }
        let is_replaced = |at: usize| {
            made.iter().any(|(column, source)| {
                column.key && matches!(source, Source::Computed(made) if made.inputs().any(|used| used == at))
            })
        };
        if let Some(&lost) = lost_keys.iter().find(|&&at| !is_replaced(at)) {
            let message = format!(
                "table {} keeps nothing that is made from the key alone in place of column {}",
                state.local,
                ident(&columns[lost].name)
            );
            return Err(Error::setup(
                message,
                "Add that column here, and give it an expression if it is to be hidden.",
            ));
        }
        let decoder = |column: &Column| Ok(Decoder::new(input_type(column)?, -1, &remote_type(column), column.typmod));
        let (transformed, sources) = made.into_iter().unzip();
        let announced = Announced { columns: transformed, ..announced.clone() };
        Ok(Transform {
            binding: Rc::new(Binding { announced, form: Form::Transformed, ..(**published).clone() }),
            owner,
            sources,
            decoders: columns.iter().map(decoder).collect::<Result<_>>()?,
            published: Rc::clone(published),
            scratch: Default::default(),
        })
    }

    pub fn is_for(&self, published: &Rc<Binding>) -> bool {
        Rc::ptr_eq(&self.published, published)
    }

    /// Whether two keys of the publisher's are sure to be two here.
    pub fn keeps_keys(&self) -> bool {
        let columns = self.binding.announced.columns.iter().zip(&self.sources);
        columns.into_iter().all(|(column, source)| !column.key || !matches!(source, Source::Computed(_)))
    }

    /// The local column that has a published one's values as they are.
    pub fn keeper(&self, published: usize) -> Option<&str> {
        let at = self.sources.iter().position(|source| matches!(source, Source::Published(at) if *at == published))?;
        Some(&self.binding.announced.columns[at].name)
    }

    pub fn lacks(&self, change: Change<'_>) -> Option<Lacking> {
        let new = change.new_row().filter(|new| new.has_unchanged() && !self.published.announced.whole_row)?;
        let is_unsent: Vec<bool> = new
            .values()
            .zip(&self.published.announced.columns)
            .map(|(value, column)| value == Value::Unchanged && !column.key)
            .collect();
        let mut lacking = Vec::new();
        for source in &self.sources {
            if let Source::Computed(expression) = source
                && !expression.inputs().all(|at| is_unsent[at])
            {
                lacking.extend(expression.inputs().filter(|&at| is_unsent[at]));
            }
        }
        (!lacking.is_empty()).then_some(Lacking(lacking))
    }

    /// Runs `work`, which may call [`Transform::apply`], as the owner.
    pub fn as_owner<T>(&mut self, work: impl FnOnce(&mut Transform) -> Result<T>) -> Result<T> {
        let table = self.binding.table.local.clone();
        report::catch(|| role::run_as_owner(self.owner, || work(self))).map_err(|error| {
            if error.kind != Kind::Local || error.passes_by_itself() && !error.is_users_own {
                return error;
            }
            // The row cannot be parked either, for want of a form in which it may be stored.
            let message = format!("an expression for table {table} has failed on a row, with SQLSTATE {}", error.code);
            Error::setup(message, "Its message is withheld, as it may quote the row. Give one that takes every value, with receiver.map_table.")
        })
    }

    /// The change [lacks](Transform::lacks) nothing.
    pub fn apply<'a>(&'a mut self, change: Change<'_>) -> Result<Change<'a>> {
        let Transform { sources, decoders, scratch: [old_bytes, new_bytes, text], binding, .. } = self;
        let columns = &binding.announced.columns;
        let mut transform = |values: &[Value<'_>], is_key_only: bool, bytes: &'a mut Vec<u8>| {
            let mut row = Builder::new(bytes);
            for (source, column) in sources.iter_mut().zip(columns) {
                text.clear();
                row.push(match source {
                    _ if is_key_only && !column.key => Value::Null,
                    Source::Published(at) => values[*at],
                    Source::Constant(value) => Value::Text(value),
                    Source::Computed(expression) if expression.inputs().any(|at| values[at] == Value::Unchanged) => {
                        Value::Unchanged
                    }
                    Source::Computed(expression) => {
                        match expression.evaluate(values, decoders, text).ok_or_else(needs_text)? {
                            true => Value::Text(text),
                            false => Value::Null,
                        }
                    }
                });
            }
            Ok::<Tuple<'a>, Error>(row.finish())
        };
        let old: Option<Vec<Value<'_>>> = change.old_row().map(|old| old.values().collect());
        let mut new: Vec<Value<'_>> = change.new_row().map(|new| new.values().collect()).unwrap_or_default();
        // The old row has the large values of its key.
        for (value, earlier) in new.iter_mut().zip(old.iter().flatten()) {
            if *value == Value::Unchanged && *earlier != Value::Null {
                *value = *earlier;
            }
        }
        let old = old.map(|old| transform(&old, true, old_bytes)).transpose()?;
        Ok(match (change, old) {
            (Change::Delete { .. }, Some(old)) => Change::Delete { old },
            (Change::Insert { .. }, _) => Change::Insert { new: transform(&new, false, new_bytes)? },
            (_, old) => Change::Update { old, new: transform(&new, false, new_bytes)? },
        })
    }
}
