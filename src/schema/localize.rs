//! Gives the publisher's objects the schemas that `map_schema` has chosen, in their names and in their definitions.
//!
//! It is done as descriptions arrive, so the rest of `schema` sees local names, and a mapped table keeps its partitions.
use super::object::{Attribute, Details, Kind, Object};
use crate::catalog::mapping;
use crate::error::Result;
use crate::pg::text::Name;
use description::rewrite;
use std::collections::{HashMap, HashSet};

pub fn all(subscription: i32, objects: &mut [Object]) -> Result {
    let schemas = mapping::schemas(subscription)?;
    if schemas.is_empty() {
        return Ok(());
    }
    // What `map_table` has named stays as it is described. So does an extension, and all that it brings.
    let mut named = HashSet::new();
    for table in objects.iter().filter(|object| object.kind() == Kind::Table) {
        named.extend(mapping::given_name(subscription, &table.name)?.map(|_| table.oid));
    }
    let moved = |name: &Name| Some(Name::new(schemas.get(&name.schema)?, &name.name));
    let stays = |object: &Object| {
        object.kind() == Kind::Extension || named.contains(&object.table_oid) && object.kind() >= Kind::Table
    };
    let mut names = HashMap::new();
    for object in objects.iter().filter(|object| !stays(object)) {
        let identities = object
            .as_table()
            .into_iter()
            .flat_map(|table| &table.columns)
            .filter_map(|column| column.sequence.as_deref());
        names.extend(moved(&object.name).map(|local| (object.name.to_string(), local.to_string())));
        for sequence in
            identities.filter_map(|options| Some(options.strip_prefix("SEQUENCE NAME ")?.rsplit_once(" INCREMENT ")?.0))
        {
            names.extend(with_schema(sequence, &schemas).map(|local| (sequence.to_owned(), local)));
        }
    }
    for object in objects {
        let rename = |text: &mut String| *text = rewrite::rename(text, &names);
        texts(&mut object.details).into_iter().for_each(rename);
        if stays(object) {
            continue;
        }
        if let Details::Key(part) | Details::Index(part) = &mut object.details {
            part.inherits = part.inherits.take().map(|index| with_schema(&index, &schemas).unwrap_or(index));
        }
        if let Some(local) = moved(&object.name) {
            object.remote_schema = Some(std::mem::replace(&mut object.name, local).schema);
        }
        object.table = object.table.take().map(|table| moved(&table).unwrap_or(table));
        match &mut object.details {
            Details::Schema => object.name.name.clone_from(&object.name.schema),

            Details::Table(table) => {
                table.parents.iter_mut().for_each(|parent| *parent = moved(parent).unwrap_or(parent.clone()))
            }
            Details::Other(other) if other.address.names.len() > 1 => {
                let at = other.address.names.len() - 2;
                other.address.names[at].clone_from(&object.name.schema);
            }
            _ => {}
        }
    }
    Ok(())
}

/// For a qualified name as SQL writes it. `None` if its schema is not mapped.
pub fn with_schema(name: &str, schemas: &HashMap<String, String>) -> Option<String> {
    let ident = crate::pg::text::ident;
    schemas.iter().find_map(|(remote, local)| {
        Some(format!("{}.{}", ident(local), name.strip_prefix(&ident(remote))?.strip_prefix('.')?))
    })
}

fn of_columns(columns: &mut [Attribute]) -> impl Iterator<Item = &mut String> {
    columns.iter_mut().flat_map(|column| {
        let optional = [&mut column.default, &mut column.generated, &mut column.sequence];
        optional.into_iter().flatten().chain([&mut column.type_name])
    })
}

/// Those that may name another object.
fn texts(details: &mut Details) -> Vec<&mut String> {
    match details {
        Details::Schema
        | Details::Extension
        | Details::Collation { .. }
        | Details::Enum { .. }
        | Details::Sequence { .. } => Vec::new(),
        Details::Range { definition } => vec![definition],
        Details::Domain { definition, default, .. } => default.iter_mut().chain([definition]).collect(),
        Details::Composite { columns } => of_columns(columns).collect(),
        Details::Function { definition, arguments } => vec![definition, arguments],
        Details::DomainCheck { definition, domain } => vec![definition, domain],
        Details::Other(other) => {
            let address = other.address.arguments.iter_mut().chain(&mut other.address.names);
            of_columns(&mut other.columns)
                .chain(&mut other.statements)
                .chain(address)
                .chain([&mut other.identity])
                .collect()
        }
        Details::Table(table) => {
            let published = table.published.iter_mut().flat_map(|published| &mut published.columns);
            of_columns(&mut table.columns)
                .chain(&mut table.partition_key)
                .chain(published.map(|column| &mut column.type_name))
                .collect()
        }
        Details::Check(part) | Details::Key(part) | Details::Index(part) | Details::ForeignKey(part) => {
            vec![&mut part.definition]
        }
    }
}
