//! Compiles a mapping's expressions for a table, and refuses those that cannot work.
use crate::catalog::mapping::Mapping;
use crate::catalog::shapes::{self, Column};
use crate::catalog::subscription::Subscription;
use crate::catalog::tables::TableState;
use crate::error::{Error, Kind, Result};
use crate::pg::codec::RemoteType;
use crate::pg::expression::Expression;
use crate::pg::role::{self, Ownership};
use crate::pg::text::{Name, ident};
use crate::pg::{Oid, report, spi, table, xact};
use crate::retry;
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
    if retry::passes_by_itself(&error) {
        return error;
    }
    let hint = error.hint.clone().unwrap_or("Give another with receiver.map_table.".into());
    Error::coded(
        Kind::Setup,
        "42P17",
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
        // What is compiled in a subtransaction ends with it.
        let applies = !mapping.is_for_schema
            || match xact::subtransaction(|| compile().map(|expression| expression.inputs().len())) {
                Ok(inputs) if inputs > 0 || is_published => true,
                Err(error) if error.code != "42703" => true,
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
        if columns.iter().any(|column| column.key && column.name == *name)
            && !(expression.inputs().len() > 0 && expression.inputs().all(is_key))
        {
            let reason =
                "it is of the replica identity, so it has to be made from that alone: a delete brings nothing else";
            return Err(in_expression(
                Error::setup(reason, "Use only the key's columns, or REPLICA IDENTITY FULL on the publisher."),
                name,
                table,
            ));
        }
        compiled.insert(name.clone(), expression);
    }
    Ok(compiled)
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
    Err(Error::coded(Kind::Setup, "42501", message).hint("Make the one a member of the other."))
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
        Ok(is_computed_here || shapes::ever_had(state.id, name)?)
    };
    compile(&state.mapping, &state.local, columns, owner_of(subscription, state)?, &is_expected)
}
