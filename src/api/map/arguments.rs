//! Reads `columns` and `mode`, and finds the publisher's columns that their names mean.
use crate::catalog::mapping::{Constant, Mapping, may_read};
use crate::catalog::subscription::Subscription;
use crate::catalog::{features, review};
use crate::error::{Error, Result};
use crate::pg::call::Call;
use crate::pg::expression::Expression;
use crate::pg::role::{self, Ownership};
use crate::pg::text::{self, Name, ident};
use crate::pg::{codec, spi, xact};
use crate::schema::review::Lineages;
use crate::schema::{expressions, local};
use crate::sqlstate;
use plan::review::{Masks, Relation, partition_roots};
use plan::{Retention, spelling};
use std::collections::{BTreeMap, BTreeSet};

pub struct Arguments {
    pub columns: Masks,
    constants: BTreeMap<String, Constant>,
    mode: Retention,
    /// `None` leaves the mode as it is.
    pub mode_name: Option<String>,
}

pub fn unknown(message: String, meant: Option<String>) -> Error {
    let hint = meant.map_or("Check its name.".into(), |meant| format!("Perhaps you meant {meant}."));
    Error::coded(crate::error::Kind::Setup, sqlstate::UNDEFINED_OBJECT, message).hint(hint)
}

pub fn existing_table<'a>(lineages: &'a Lineages, name: &Name) -> Result<&'a Relation> {
    lineages.named(name).ok_or_else(|| {
        let meant = spelling::closest(&name.name, lineages.relations.iter().map(|relation| relation.name.as_str()));
        let namesakes = lineages.relations.iter().filter(|relation| Some(relation.name.as_str()) == meant);
        let meant = namesakes.max_by_key(|relation| (relation.schema == name.schema, relation.comes));
        unknown(
            format!("the publisher has no table {name}"),
            meant.map(|table| Name::new(&table.schema, &table.name).to_string()),
        )
    })
}

/// Refuses a partition whose rows come under its root's name, which is where they would have to be masked.
pub fn coming_table<'a>(lineages: &'a Lineages, name: &Name) -> Result<&'a Relation> {
    let relation = existing_table(lineages, name)?;
    let root = partition_roots(&lineages.relations)[&relation.oid];
    match lineages.relations.iter().find(|other| other.oid == root && other.comes && root != relation.oid) {
        Some(root) => Err(unknown(
            format!("the rows of partition {name} are published under the name of its root"),
            Some(Name::new(&root.schema, &root.name).to_string()),
        )),
        None => Ok(relation),
    }
}

/// As SQL reads it. `None` if it is not one name there.
fn as_in_sql(typed: &str) -> Option<String> {
    let parse = || spi::one("SELECT to_jsonb(parse_ident($1)::name[])", &[&typed])?.json::<Vec<String>>();
    <[String; 1]>::try_from(xact::subtransaction(parse).ok()?).ok().map(|[name]| name)
}

/// The one of these columns that is spelt so, or else that SQL would take it for.
pub fn column_meant(typed: &str, columns: &BTreeSet<&str>) -> Option<String> {
    Some(typed.to_owned())
        .filter(|name| columns.contains(name.as_str()))
        .or_else(|| as_in_sql(typed))
        .filter(|name| columns.contains(name.as_str()))
}

pub fn column_names<'a>(relations: &[&'a Relation]) -> BTreeSet<&'a str> {
    relations.iter().flat_map(|relation| &relation.columns).map(|column| column.name.as_str()).collect()
}

impl Arguments {
    pub fn of(subscription: &Subscription, call: &Call) -> Result<Arguments> {
        let mode_name = call.text("mode").map(|mode| mode.trim().to_lowercase());
        let mode = mode_name.as_deref().unwrap_or("mirror");
        let mode = serde_json::from_value(mode.into()).map_err(|_| {
            Error::argument(
                format!("invalid value for mode: \"{mode}\""),
                "Choose one of: mirror, soft_delete, history.",
            )
        })?;
        let malformed = || {
            Error::argument(
                "columns must be a JSON object from names to SQL expressions",
                "Write it as '{\"email\": \"md5(email)\", \"notes\": null, \"tenant\": \"7\"}'.",
            )
        };
        let given: BTreeMap<String, serde_json::Value> =
            serde_json::from_str(call.text("columns").unwrap_or("{}")).map_err(|_| malformed())?;
        let expression = |(name, value): (String, serde_json::Value)| match value {
            _ if name.is_empty() || text::encode(name.trim_matches('"')).len() > 63 => {
                Err(Error::argument(format!("\"{name}\" cannot be the name of a column"), "Use 1 to 63 bytes."))
            }
            serde_json::Value::Null => Ok((name, None)),
            serde_json::Value::String(sql) => Ok((name, Some(sql))),
            value if value.is_array() || value.is_object() => Err(malformed()),
            value => Ok((name, Some(value.to_string()))),
        };
        let columns = given.into_iter().map(expression).collect::<Result<_>>()?;
        let arguments = Arguments { columns, constants: BTreeMap::new(), mode, mode_name };
        let mapping = arguments.mapping(false);
        if !mapping.is_plain() {
            features::require_compatible(subscription, &features::of_mapping(&mapping))?;
            subscription.require_catalog("compute columns or keep old rows")?;
            super::require_owner(subscription, "give columns or a mode")?;
        }
        Ok(arguments)
    }

    pub fn mapping(&self, is_for_schema: bool) -> Mapping {
        let given = || self.columns.clone().into_iter();
        Mapping {
            columns: given().filter_map(|(name, sql)| Some((name, sql?))).collect(),
            left_out: given().filter(|(_, sql)| sql.is_none()).map(|(name, _)| name).collect(),
            given: self.columns.clone(),
            review: None,
            constants: self.constants.clone(),
            mode: self.mode,
            is_for_schema,
        }
    }

    pub fn has_mask(&self, relations: &[&Relation]) -> bool {
        let published = column_names(relations);
        self.columns.keys().any(|name| published.contains(name.as_str()))
    }

    /// Gives each column the publisher's spelling. A constant for a new column joins the key, and its value is settled now.
    pub fn settle(&mut self, relations: &[&Relation], owner: Ownership, table: Option<&Name>) -> Result {
        let published = column_names(relations);
        let here = table.map_or(Ok(Vec::new()), |table| local::columns(table, None))?;
        let typed = std::mem::take(&mut self.columns);
        let hidden: BTreeSet<String> = typed.keys().filter_map(|name| column_meant(name, &published)).collect();
        for (typed, sql) in typed {
            let meant = column_meant(&typed, &published);
            let exact = as_in_sql(&typed).filter(|_| typed.trim().starts_with('"'));
            let name = meant.clone().or(exact.clone()).unwrap_or(typed);
            let constant = sql.as_ref().map(|sql| constant(&name, sql, owner)).transpose()?;
            if meant.is_none() {
                let exposed = published.iter().copied().filter(|column| !hidden.contains(*column));
                let is_deliberate = exact.is_some() || here.iter().any(|here| here.name == name);
                let is_twin = |near: &&str| !is_deliberate || near.eq_ignore_ascii_case(&name);
                if let Some(near) = spelling::near_miss(&name, exposed).filter(is_twin) {
                    return Err(Error::argument(
                        format!(
                            "column \"{name}\" would be made beside the publisher's \"{near}\", which would keep its values"
                        ),
                        format!("Perhaps you meant {}. For a new column, put its name in double quotes.", ident(near)),
                    ));
                }
                if matches!(constant, None | Some(Value::Null)) && !is_deliberate && !relations.is_empty() {
                    let meant = spelling::closest(&name, published.iter().copied()).map(ident);
                    return Err(unknown(format!("the publisher has no column \"{name}\" to hide"), meant));
                }
            }
            let is_repeated = match constant {
                Some(Value::Constant(constant)) if meant.is_none() => {
                    self.constants.insert(name.clone(), constant).is_some()
                }
                _ => self.columns.insert(name.clone(), sql).is_some(),
            };
            if is_repeated {
                return Err(Error::argument(
                    format!("column {} is named twice", ident(&name)),
                    "Give it one expression.",
                ));
            }
        }
        Ok(())
    }

    /// For a schema: an expression that reads no column of any of its tables would never apply.
    pub fn require_applicable(&self, relations: &[&Relation]) -> Result {
        let published = column_names(relations);
        for (name, sql) in &self.columns {
            let reads = |column: &&str| sql.as_ref().is_some_and(|sql| may_read(sql, column));
            if !published.contains(name.as_str()) && !published.iter().any(reads) {
                let message = format!("no table of the schema has the columns of the expression for {}", ident(name));
                return Err(unknown(message, spelling::closest(name, published.iter().copied()).map(ident)));
            }
        }
        Ok(())
    }

    /// Takes over those of the `earlier` expressions that still apply, unless this call has others for their columns.
    pub fn keep_earlier(&mut self, subscription: &Subscription, relations: &[&Relation], earlier: Masks) -> Result {
        let published = column_names(relations);
        let reviews = if earlier.is_empty() { Default::default() } else { review::all(subscription.id)? };
        for (name, sql) in earlier {
            let is_computed = sql.as_ref().is_some_and(|sql| published.iter().any(|column| may_read(sql, column)));
            if is_computed
                || published.contains(name.as_str())
                || reviews.values().any(|review| review.masks.contains_key(&name))
            {
                self.columns.entry(name).or_insert(sql);
            }
        }
        Ok(())
    }
}

enum Value {
    Null,
    Constant(Constant),
    /// It depends on the row.
    Computed,
}

fn constant(name: &str, sql: &str, owner: Ownership) -> Result<Value> {
    let evaluate = || {
        let mut expression = Expression::compile(sql, &[])?;
        let mut value = Vec::new();
        let type_name = expression.type_oid.map_or("text".into(), |oid| codec::type_name(oid, -1));
        Ok(match expression.evaluate(&[], &mut [], &mut value) {
            Some(true) => Value::Constant(Constant { value: text::decode(&value), type_name }),
            _ => Value::Null,
        })
    };
    match xact::subtransaction(|| role::run_as_owner(owner, evaluate)) {
        Err(error) if error.code == sqlstate::UNDEFINED_COLUMN => Ok(Value::Computed),
        value => value.map_err(|error| expressions::in_expression(error, name, "the mapping")),
    }
}
