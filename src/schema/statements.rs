//! The statements that create an object from its description.
use super::ddl::{Ddl, reference};
use super::object::{Attribute, Details, Kind, Object, Table, has_column_list, replicated_columns};
use super::{columns, not_null};
use crate::catalog::mapping::Mapping;
use crate::error::Result;
use crate::pg::text::{Name, ident, literal};
use crate::pg::{Oid, role, spi, version};
use crate::row::list;

/// `attached` holds a table's checks and sequences.
pub fn create(ddl: Ddl<'_>, object: &Object, owner: Oid, attached: &[&Object]) -> Result<Vec<String>> {
    let name = &object.name;
    let sql = match &object.details {
        Details::Table(details) => {
            return Ok(table(ddl, object, details, attached)?.into_iter().chain(comment(ddl, object)?).collect());
        }
        Details::Schema => format!("CREATE SCHEMA {} AUTHORIZATION {}", ident(&name.name), ident(&role::name(owner))),
        Details::Extension => {
            let version = extension_version(&name.name, object.version.as_deref())?;
            format!("CREATE EXTENSION {} SCHEMA {}{version} CASCADE", ident(&name.name), ident(&name.schema))
        }
        Details::Other(other) => return Ok(other.statements.iter().cloned().chain(comment(ddl, object)?).collect()),
        Details::Collation { definition } => format!("CREATE COLLATION {name} {definition}"),
        Details::Enum { labels } => {
            format!("CREATE TYPE {name} AS ENUM ({})", list(labels, |(_, label)| literal(label)))
        }
        Details::Range { definition } => format!("CREATE TYPE {name} AS RANGE ({definition})"),
        Details::Composite { columns } => {
            let attribute = |column: &Attribute| format!("{} {}", ident(&column.name), column.type_name);
            format!("CREATE TYPE {name} AS ({})", list(columns, attribute))
        }
        Details::Domain { definition, default, not_null, not_null_name } => {
            let default = default.as_ref().map(|default| format!(" DEFAULT {default}")).unwrap_or_default();
            let constraint =
                not_null_name.as_ref().map(|name| format!(" CONSTRAINT {}", ident(name))).unwrap_or_default();
            format!(
                "CREATE DOMAIN {name} AS {definition}{default}{constraint}{}",
                if *not_null { " NOT NULL" } else { "" }
            )
        }
        Details::Sequence { definition, .. } => format!("CREATE SEQUENCE {name} {definition}"),
        Details::Function { definition, .. } => definition.clone(),
        Details::DomainCheck { definition, domain } => {
            format!("ALTER DOMAIN {domain} ADD CONSTRAINT {} {definition}", ident(&name.name))
        }
        Details::Check(_) | Details::Key(_) | Details::Index(_) | Details::ForeignKey(_) => return Ok(Vec::new()),
    };
    Ok([sql].into_iter().chain(comment(ddl, object)?).collect())
}

/// The clause that asks for the publisher's version of an extension, if this server has that.
pub fn extension_version(name: &str, version: Option<&str>) -> Result<String> {
    let sql = "SELECT ' VERSION ' || quote_literal(version) FROM pg_available_extension_versions WHERE name = $1::name AND version = $2";
    spi::one(sql, &[&name, &version])?.value()
}

pub fn partition_by(table: &Table) -> String {
    table.partition_key.as_ref().map(|key| format!(" PARTITION BY {key}")).unwrap_or_default()
}

fn comment(ddl: Ddl<'_>, object: &Object) -> Result<Option<String>> {
    let target = match object.kind() {
        Kind::Extension | Kind::DomainCheck => return Ok(None),
        Kind::Table => ddl.table_of(object)?.to_string(),
        _ => reference(object),
    };
    Ok(object.comment.as_ref().map(|text| format!("COMMENT ON {} {target} IS {}", object.word(), literal(text))))
}

/// A table under another name is made plain: its partitions and parents would not be mapped with it.
fn table(ddl: Ddl<'_>, object: &Object, table: &Table, attached: &[&Object]) -> Result<Vec<String>> {
    let name = ddl.table_of(object)?;
    let is_mapped = name != object.name;
    let mut above = Vec::new();
    for parent in table.parents.iter().filter(|_| !is_mapped) {
        above.extend(columns::local_columns(parent)?);
    }

    let inherits = !is_mapped && table.bound.is_none() && !table.parents.is_empty();
    let columns = replicated_columns(table).filter(|column| !(inherits && column.inherited));
    // Each is then tried by itself.
    let is_whole = !has_column_list(table) && Mapping::of_local(ddl.subscription.id, &name)?.is_plain();
    let checks = attached.iter().filter(|_| is_whole).filter_map(|part| match &part.details {
        Details::Check(check) if !(inherits && check.is_inherited) => {
            Some(format!("CONSTRAINT {} {}", ident(&part.name.name), check.definition))
        }
        _ => None,
    });
    let definition = |column: &Attribute| {
        // Before version 16 a child takes its parent's expression, and may not repeat it.
        let is_repeated =
            inherits && version::MAJOR < 16 && above.iter().any(|here| here.name == column.name && here.is_generated);
        let generated = column.generated.clone().filter(|_| !is_repeated);
        columns::definition(table, &Attribute { generated, ..column.clone() }, is_mapped)
    };
    // The constraint of an inherited column can be given its own name only now.
    let not_nulls =
        replicated_columns(table).filter(|column| inherits && column.inherited).filter_map(not_null::of_its_own);
    let parts = columns.map(definition).chain(checks).chain(not_nulls);
    let mut create = format!("CREATE TABLE {name} ({})", list(parts, |part| part));
    if inherits {
        create += &format!(" INHERITS ({})", list(&table.parents, |parent| parent.to_string()));
    }
    if !is_mapped {
        create += &partition_by(table);
    }
    if !table.options.is_empty() {
        create += &format!(" WITH ({})", table.options);
    }
    let mut statements = vec![create];
    for column in replicated_columns(table) {
        let mut actions: Vec<String> = column.storage.iter().map(|storage| format!("SET STORAGE {storage}")).collect();
        if inherits && column.inherited {
            actions.extend(column.default.iter().map(|default| format!("SET DEFAULT {default}")));
        }
        for action in actions {
            statements.push(format!("ALTER TABLE ONLY {name} ALTER COLUMN {} {action}", ident(&column.name)));
        }
    }
    let identity = table.identity.iter().filter(|identity| ["FULL", "NOTHING"].contains(&identity.as_str()));
    statements.extend(identity.map(|identity| format!("ALTER TABLE ONLY {name} REPLICA IDENTITY {identity}")));
    for sequence in attached.iter().filter(|part| name.schema == part.name.schema) {
        if let Details::Sequence { owned_by: Some(column), .. } = &sequence.details
            && replicated_columns(table).any(|replicated| replicated.name == *column)
        {
            statements.push(format!("ALTER SEQUENCE {} OWNED BY {name}.{}", sequence.name, ident(column)));
        }
    }
    Ok(statements)
}

pub fn attach(name: &Name, partition: &Table) -> Option<String> {
    Some(format!("ALTER TABLE {} ATTACH PARTITION {name} {}", partition.parents.first()?, partition.bound.as_ref()?))
}
