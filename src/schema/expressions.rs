//! Compiles a mapping's expressions for a table, and refuses those that cannot work.
use crate::catalog::column_history::{self, Column};
use crate::catalog::mapping::Mapping;
use crate::catalog::subscription::Subscription;
use crate::catalog::tables::TableState;
use crate::error::{Error, Kind, Result};
use crate::pg::codec::{self, RemoteType};
use crate::pg::expression::Expression;
use crate::pg::role::{self, Ownership};
use crate::pg::text::{Name, ident};
use crate::pg::{Oid, report, spi, table, xact};
use crate::sqlstate;
use description::Attribute;
use plan::Retention;
use std::collections::BTreeMap;

/// The type as which expressions see a column: its own if this server has that, and otherwise text.
pub fn input_type(column: &Column) -> Result<Oid> {
    match RemoteType::new(column.type_oid, column.base.as_ref()) {
        RemoteType::BuiltIn(oid) => Ok(oid),
        RemoteType::Named(name) => {
            let sql = "SELECT coalesce((SELECT oid FROM pg_type WHERE typname = $2::name AND typnamespace = to_regnamespace(quote_ident($1)) AND typtype = 'b'), 25)";
            spi::one(sql, &[&name.schema, &name.name])?.value()
        }
    }
}

pub fn in_expression(error: Error, column: &str, table: impl std::fmt::Display) -> Error {
    if error.passes_by_itself() {
        return error;
    }
    let hint = error.hint.clone().unwrap_or("Give another with receiver.map_table.".into());
    let lacks_function = error.is_any(&[sqlstate::UNDEFINED_FUNCTION, sqlstate::INVALID_SCHEMA_NAME]);
    Error::coded(
        Kind::Setup,
        if lacks_function { sqlstate::UNDEFINED_FUNCTION } else { sqlstate::INVALID_OBJECT_DEFINITION },
        format!("the expression for column {} of {table} cannot be used: {}", ident(column), error.message),
    )
    .hint(hint)
}

/// The expressions that apply to a table of these `columns`, by local column. `is_expected` says of a schema's that it has
/// applied before, so that it is not dropped in silence when a column is renamed.
pub fn compile(
    mapping: &Mapping,
    table: &Name,
    columns: &[Column],
    owner: Ownership,
    is_expected: &dyn Fn(&str) -> Result<bool>,
) -> Result<BTreeMap<String, Expression>> {
    let offered: Vec<(&str, Oid)> =
        columns.iter().map(|column| Ok((column.name.as_str(), input_type(column)?))).collect::<Result<_>>()?;
    let mut compiled = BTreeMap::new();
    for (name, sql) in &mapping.columns {
        let compile = || role::run_as_owner(owner, || Expression::compile(sql, &offered));
        let is_published = columns.iter().any(|column| column.name == *name);
        // A mask whose column has gone waits for the next that has its name. Under another name, that one is withheld.
        let is_mask =
            mapping.review.as_ref().is_some_and(|review| review.masks.contains_key(name)) || mapping.withholds(name);
        if is_mask && !is_published {
            continue;
        }
        // What is compiled in a subtransaction ends with it.
        let applies = !mapping.is_for_schema
            || is_published
            || match xact::subtransaction(|| compile().map(|expression| expression.inputs().len())) {
                Ok(inputs) if inputs > 0 => true,
                Err(error) if error.code != sqlstate::UNDEFINED_COLUMN => true,
                _ => is_expected(name)?,
            };
        if !applies {
            continue;
        }
        let expression = report::catch(compile).map_err(|error| in_expression(error, name, table))?;
        if expression.inputs().len() == 0 && !is_published && is_expected(name)? {
            let error = Error::setup(
                "the publisher no longer has that column, and may have renamed it",
                "Give the table its columns anew, with receiver.map_table.",
            );
            return Err(in_expression(error, name, table));
        }
        let is_key = |at: usize| columns[at].key;
        if is_of_key(columns, name) && !(expression.inputs().len() > 0 && expression.inputs().all(is_key)) {
            let reason =
                "it is of the replica identity, so it has to be made from that alone: a delete brings nothing else";
            let fix = match mapping.withholds(name) {
                true => "It is withheld. Let it come, with receiver.approve, or give it a mask.",
                false => "Use only the key's columns, or REPLICA IDENTITY FULL on the publisher.",
            };
            return Err(in_expression(Error::setup(reason, fix), name, table));
        }
        compiled.insert(name.clone(), expression);
    }
    if let Some(name) = mapping.left_out.iter().find(|name| is_of_key(columns, name)) {
        return Err(Error::setup(
            format!("column {} of {table} cannot be left out, as it is of the replica identity", ident(name)),
            "Give it an expression, or use REPLICA IDENTITY FULL on the publisher.",
        ));
    }
    Ok(compiled)
}

/// Where the key is the whole row, rows that end up alike can stand in for each other.
fn is_of_key(columns: &[Column], name: &str) -> bool {
    columns.iter().any(|column| column.key && column.name == name)
        && (columns.len() == 1 || columns.iter().any(|column| !column.key))
}

/// The table's owner, who runs its expressions.
pub fn owner_of(subscription: &Subscription, state: &TableState) -> Result<Ownership> {
    let oid = table::find(&state.local).ok_or_else(|| super::follow::missing_table(&state.local))?;
    let owner = Ownership { role: table::kind_and_owner(oid).1, schema: table::schema(&state.local.schema) };
    if state.mapping.columns.is_empty() || role::can_become(subscription.owner(), owner.role) {
        return Ok(owner);
    }
    let message = format!(
        "the expressions for table {} would run as its owner, whom the subscription's owner may not act as",
        state.local
    );
    Err(Error::coded(Kind::Setup, sqlstate::INSUFFICIENT_PRIVILEGE, message)
        .hint("Make the one a member of the other."))
}

/// As `compile`, for a table that is here.
pub fn compile_for(
    subscription: &Subscription,
    state: &TableState,
    columns: &[Column],
) -> Result<BTreeMap<String, Expression>> {
    let has_column = "SELECT EXISTS (SELECT FROM pg_attribute WHERE attrelid = to_regclass($1) AND attname = $2::name)";
    let is_expected = |name: &str| {
        let is_published = columns.iter().any(|column| column.name == name);
        let is_computed_here = state.mapping.is_for_schema
            && !is_published
            && spi::one(has_column, &[&state.local.quoted(), &name])?.flag();
        Ok(is_computed_here || column_history::ever_had(state.id, name)?)
    };
    compile(&state.mapping, &state.local, columns, owner_of(subscription, state)?, &is_expected)
}

/// Which of these published columns a mapping's expressions replace or read.
pub fn concerned(mapping: &Mapping, columns: &[Attribute]) -> plan::columns::Mapping {
    let read = columns.iter().map(|column| column.name.clone()).filter(|name| mapping.concerns(name));
    plan::columns::Mapping {
        filled: Vec::new(),
        replaced: mapping.columns.keys().cloned().collect(),
        read: read.collect(),
        withheld: columns.iter().map(|column| column.name.clone()).filter(|name| mapping.withholds(name)).collect(),
    }
}

/// The columns that a table's mapping fills. `sent` are the published ones.
pub fn filled(subscription: &Subscription, state: &TableState, sent: &[Column]) -> Result<Vec<Attribute>> {
    let mapping = &state.mapping;
    let column = |name: &str, type_name: &str| Attribute {
        name: name.into(),
        type_name: type_name.into(),
        ..Attribute::default()
    };
    let mut filled: Vec<Attribute> =
        mapping.constants.iter().map(|(name, constant)| column(name, &constant.type_name)).collect();
    if !mapping.columns.is_empty() {
        for (name, expression) in compile_for(subscription, state, sent)? {
            let replaced = sent.iter().find(|column| column.name == name);
            let type_name = expression.type_oid.map(|oid| codec::type_name(oid, -1));
            let type_name = type_name.as_deref().or(replaced.map(|column| column.type_name.as_str())).unwrap_or("text");
            filled.push(Attribute { not_null: is_of_key(sent, &name), ..column(&name, type_name) });
        }
    }
    if mapping.mode == Retention::History {
        let missing = Some("{-infinity}".into());
        filled.push(Attribute {
            not_null: true,
            default: Some("'-infinity'".into()),
            missing,
            ..column(Retention::VALID_FROM, "timestamptz")
        });
    }
    filled.extend(mapping.mode.end_column().map(|name| column(name, "timestamptz")));
    Ok(filled)
}

/// Refuses to go on if a column that an expression reads or replaces has got a name that none does. `now` has the
/// numbers of the published columns.
pub fn require_still_hidden(state: &TableState, now: &BTreeMap<String, i16>) -> Result {
    for (old, number) in state.membership.numbers.iter().filter(|(old, _)| state.mapping.names(old)) {
        if let Some((new, _)) = now.iter().find(|(new, same)| *same == number && !state.mapping.names(new)) {
            return Err(Error::setup(
                format!(
                    "the expression for column {} of {} cannot be used: the publisher has renamed it to {}",
                    ident(old),
                    state.local,
                    ident(new)
                ),
                "Give the columns anew, with receiver.map_table or map_schema.",
            ));
        }
    }
    Ok(())
}
