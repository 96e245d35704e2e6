//! The statements that create an object from its description.
use super::ddl::{Ddl, reference};
use super::execute::not_null;
use super::object::{Attribute, Details, Kind, Object, Table, has_column_list, local_form};
use super::{local, partition_of};
use crate::error::Result;
use crate::pg::text::{Name, ident, literal};
use crate::pg::{Oid, role, spi, version};
use crate::row::list;
use plan::Policy;

/// What is being created together with a table.
#[derive(Clone, Copy, Default)]
pub struct Together<'a> {
    /// Its checks and sequences.
    pub attached: &'a [&'a Object],
    pub has_new_parent: bool,
}

pub fn create(ddl: Ddl<'_>, object: &Object, owner: Oid, together: Together<'_>) -> Result<Vec<String>> {
    let name = &object.name;
    let sql = match &object.details {
        Details::Table(details) => {
            return Ok(table(ddl, object, details, together)?.into_iter().chain(comment(ddl, object)?).collect());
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
            // From version 17 the domain's NOT NULL has a name, which the server has chosen.
            let sql = "SELECT format('ALTER DOMAIN %s RENAME CONSTRAINT %I TO %I', contypid::regtype, conname, left(conname, 62) || 1)
                FROM pg_constraint WHERE contypid = to_regtype($1) AND conname = $2::name AND contype = 'n'";
            let mut statements: Vec<String> = spi::column(sql, &[domain, &name.name])?;
            statements.push(format!("ALTER DOMAIN {domain} ADD CONSTRAINT {} {definition}", ident(&name.name)));
            return Ok(statements);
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

fn stored(generated: &str) -> String {
    generated.strip_suffix("VIRTUAL").map_or(generated.into(), |expression| format!("{expression}STORED"))
}

/// As CREATE TABLE takes it. Before version 18 every generated column is stored.
pub fn column(column: &Attribute, is_mapped: bool) -> String {
    let origin = match (&column.generated, &column.default, identity(column, is_mapped)) {
        (Some(generated), ..) if version::MAJOR < 18 => format!(" GENERATED ALWAYS AS {}", stored(generated)),
        (Some(generated), ..) => format!(" GENERATED ALWAYS AS {generated}"),
        (_, Some(default), _) => format!(" DEFAULT {default}"),
        (_, _, Some(identity)) => format!(" {identity}"),
        _ => String::new(),
    };
    format!("{} {}{origin}{}", ident(&column.name), column.type_name, not_null::clause(column))
}

/// A mapped table's sequence takes its name from that table.
pub fn identity(column: &Attribute, is_mapped: bool) -> Option<String> {
    let options = match &column.sequence {
        Some(options) if !is_mapped => format!(" ({options})"),
        _ => String::new(),
    };
    column.identity.as_ref().map(|when| format!("GENERATED {when} AS IDENTITY{options}"))
}

pub fn partition_by(table: &Table) -> String {
    table.partition_key.as_ref().map(|key| format!(" PARTITION BY {key}")).unwrap_or_default()
}

fn comment(ddl: Ddl<'_>, object: &Object) -> Result<Option<String>> {
    let target = match object.kind() {
        Kind::Extension => return Ok(None),
        Kind::Table => ddl.table_of(object)?.to_string(),
        _ => reference(object),
    };
    Ok(object.comment.as_ref().map(|text| format!("COMMENT ON {} {target} IS {}", object.word(), literal(text))))
}

/// A table under another name is made plain: its partitions and parents would not be mapped with it.
fn table(ddl: Ddl<'_>, object: &Object, table: &Table, together: Together<'_>) -> Result<Vec<String>> {
    let Together { attached, has_new_parent } = together;
    let name = ddl.table_of(object)?;
    let is_mapped = name != object.name;
    let mut above = Vec::new();
    if !is_mapped {
        for parent in table.parents.iter() {
            above.extend(local::columns(parent, None)?);
        }
    }

    let inherits = !is_mapped && table.bound.is_none() && !table.parents.is_empty();
    let columns = local_form(table);
    let (inherited, own): (Vec<&Attribute>, Vec<&Attribute>) =
        columns.iter().partition(|column| inherits && column.inherited);
    let policy = ddl.policy_of(&name)?;
    // Each is then tried by itself.
    let is_whole = !has_column_list(table) && policy == Policy::default();
    let checks = attached.iter().filter_map(|part| match &part.details {
        Details::Check(check) if is_whole && !(inherits && check.is_inherited) => {
            Some(format!("CONSTRAINT {} {}", ident(&part.name.name), check.definition))
        }
        _ => None,
    });
    let definition = |attribute: &Attribute| {
        let mut attribute = attribute.clone();
        // Before version 16 a child takes its parent's expression, and may not repeat it.
        let is_generated_above = above.iter().any(|here| here.name == attribute.name && here.generated.is_some());
        if inherits && version::MAJOR < 16 && is_generated_above {
            attribute.generated = None;
        }
        // A partition has its parent's.
        if table.bound.is_some() {
            attribute.identity = None;
        }
        column(&attribute, is_mapped)
    };
    // The constraint of an inherited column can be given its own name only now.
    let not_nulls = inherited.into_iter().filter_map(not_null::of_its_own);
    let parts = own.into_iter().map(definition).chain(checks).chain(not_nulls);
    let is_plain = is_whole && !is_mapped && attached.iter().all(|part| part.kind() != Kind::Check);
    let in_parent = match table.parents.first() {
        Some(parent) if has_new_parent && is_plain => partition_of::clause(table, parent)?,
        _ => None,
    };
    let mut create =
        format!("CREATE TABLE {name} {}", in_parent.unwrap_or_else(|| format!("({})", list(parts, |part| part))));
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
    for column in &columns {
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
            && columns.iter().any(|replicated| replicated.name == *column)
        {
            statements.push(format!("ALTER SEQUENCE {} OWNED BY {name}.{}", sequence.name, ident(column)));
        }
    }
    Ok(statements)
}

pub fn attach(name: &Name, partition: &Table) -> Option<String> {
    Some(format!("ALTER TABLE {} ATTACH PARTITION {name} {}", partition.parents.first()?, partition.bound.as_ref()?))
}
