//! Gives the publisher's objects the schemas that `map_schema` has chosen, in their names and in their definitions, and
//! quotes in those the names that are keywords here.
//!
//! It is done as descriptions arrive, so the rest of `schema` sees local names, and a mapped table keeps its partitions.
use super::object::{Attribute, Details, Kind, Object};
use crate::catalog::mapping;
use crate::error::Result;
use crate::pg::text::Name;
use crate::pg::version;
use description::keywords::{self, Text};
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
        for (text, _) in texts(&mut object.details) {
            *text = rewrite::rename(text, &names);
        }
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

pub fn respell(object: &mut Object) {
    let respell = |text: &mut String, kind: Text| *text = keywords::respell(text, kind, version::MAJOR);
    // An address has types as SQL writes them, but other names as they are.
    let kept = match &object.details {
        Details::Other(other) if !["type", "cast"].contains(&other.address.kind.as_str()) => {
            Some(other.address.names.clone())
        }
        _ => None,
    };
    texts(&mut object.details).into_iter().for_each(|(text, kind)| respell(text, kind));
    match (&mut object.details, kept) {
        (Details::Other(other), Some(names)) => other.address.names = names,
        (Details::Table(table), _) => table.identity.iter_mut().for_each(|text| respell(text, Text::Statement)),
        (Details::Key(part) | Details::Index(part), _) => {
            part.inherits.iter_mut().for_each(|text| respell(text, Text::Statement))
        }
        _ => {}
    }
}

type Texts<'a> = Vec<(&'a mut String, Text)>;

fn statements<'a>(texts: impl IntoIterator<Item = &'a mut String>) -> impl Iterator<Item = (&'a mut String, Text)> {
    texts.into_iter().map(|text| (text, Text::Statement))
}

fn types<'a>(texts: impl IntoIterator<Item = &'a mut String>) -> impl Iterator<Item = (&'a mut String, Text)> {
    texts.into_iter().map(|text| (text, Text::Types))
}

fn of_columns(columns: &mut [Attribute]) -> impl Iterator<Item = (&mut String, Text)> {
    columns.iter_mut().flat_map(|column| {
        let optional = [&mut column.default, &mut column.generated, &mut column.sequence];
        statements(optional.into_iter().flatten()).chain(types([&mut column.type_name]))
    })
}

/// Those that may name another object.
fn texts(details: &mut Details) -> Texts<'_> {
    match details {
        Details::Schema
        | Details::Extension
        | Details::Collation { .. }
        | Details::Enum { .. }
        | Details::Sequence { .. } => Vec::new(),
        Details::Range { definition } => types([definition]).collect(),
        Details::Domain { definition, default, .. } => statements(default).chain(types([definition])).collect(),
        Details::Composite { columns } => of_columns(columns).collect(),
        Details::Function { definition, arguments } => statements([definition]).chain(types([arguments])).collect(),
        Details::DomainCheck { definition, domain } => statements([definition]).chain(types([domain])).collect(),
        Details::Other(other) => {
            let address =
                other.address.arguments.iter_mut().chain(&mut other.address.names).chain([&mut other.identity]);
            of_columns(&mut other.columns).chain(statements(&mut other.statements)).chain(types(address)).collect()
        }
        Details::Table(table) => {
            let published = table.published.iter_mut().flat_map(|published| &mut published.columns);
            of_columns(&mut table.columns)
                .chain(statements(&mut table.partition_key))
                .chain(types(published.map(|column| &mut column.type_name)))
                .collect()
        }
        Details::Check(part) | Details::Key(part) | Details::Index(part) | Details::ForeignKey(part) => {
            statements([&mut part.definition]).collect()
        }
    }
}
