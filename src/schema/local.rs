//! Reads this database's catalog: what stands here for a description, and what it is like.
use super::Ddl;
use super::object::{Details, Kind, Object};
use crate::catalog::owners;
use crate::error::Result;
use crate::pg::text::Name;
use crate::pg::{Oid, spi};
use crate::row::{Params, record};
use dump::CatalogId;
use plan::columns::LocalColumn;

record! { pub struct Found { class: u32, oid: u32, pub owner: Oid } }

impl Found {
    pub fn id(&self) -> CatalogId {
        CatalogId { class: self.class, oid: self.oid }
    }
}

/// The namesake of an object.
pub fn find(ddl: Ddl<'_>, object: &Object) -> Result<Option<Found>> {
    let Name { schema, name } = &object.name;
    let table = || ddl.table_of(object).map(|table| table.quoted());
    let (sql, params): (&str, Params<'_>) = match &object.details {
        Details::Schema => ("SELECT tableoid, oid, nspowner FROM pg_namespace WHERE nspname = $1::name", &[name]),
        Details::Extension => ("SELECT tableoid, oid, extowner FROM pg_extension WHERE extname = $1::name", &[name]),
        Details::Collation { .. } => (
            "SELECT tableoid, oid, collowner FROM pg_collation WHERE oid = to_regcollation($1)",
            &[&object.name.quoted()],
        ),
        Details::Enum { .. } | Details::Range { .. } | Details::Domain { .. } | Details::Composite { .. } => (
            "SELECT tableoid, oid, typowner FROM pg_type WHERE typname = $2::name AND typnamespace = to_regnamespace(quote_ident($1))",
            &[schema, name],
        ),
        Details::Function { arguments, .. } => (
            "SELECT tableoid, oid, proowner FROM pg_proc WHERE proname = $2::name AND pronamespace = to_regnamespace(quote_ident($1)) AND oidvectortypes(proargtypes) = $3",
            &[schema, name, arguments],
        ),
        // The address of a prefix operator is not one that the server takes back.
        Details::Other(other) if other.word == "OPERATOR" => (
            "SELECT tableoid, oid, oprowner FROM pg_operator WHERE oid >= 16384 AND oprcode <> 0 AND (pg_identify_object(tableoid, oid, 0)).identity = $1",
            &[&other.identity],
        ),
        Details::Other(other) => {
            let sql = "SELECT $1, $2, coalesce((SELECT refobjid FROM pg_shdepend WHERE (classid, objid, deptype) = ($1::oid, $2::oid, 'o')
                AND dbid = (SELECT oid FROM pg_database WHERE datname = current_database())), 10)";
            return owners::find(&other.address)?.map_or(Ok(None), |id| spi::one(sql, &[&id.class, &id.oid])?.found());
        }
        Details::Sequence { .. } => return relation(&object.name),
        Details::Table(_) => return relation(&ddl.table_of(object)?),
        Details::DomainCheck { domain, .. } => (
            "SELECT c.tableoid, c.oid, typowner FROM pg_constraint c JOIN pg_type t ON t.oid = contypid WHERE conname = $2::name AND contype = 'c' AND t.oid = to_regtype($1)",
            &[domain, name],
        ),
        Details::Index(_) => (
            "SELECT i.tableoid, i.oid, relowner FROM pg_index, LATERAL (SELECT tableoid, * FROM pg_class WHERE oid = indexrelid OFFSET 0) i WHERE indrelid = to_regclass($1) AND relname = $2::name",
            &[&table()?, name],
        ),
        Details::Check(_) | Details::Key(_) | Details::ForeignKey(_) => (
            "SELECT c.tableoid, c.oid, relowner FROM pg_constraint c JOIN pg_class t ON t.oid = conrelid WHERE conrelid = to_regclass($1) AND contypid = 0 AND conname = $2::name",
            &[&table()?, name],
        ),
    };
    spi::one(sql, params)?.found()
}

pub fn relation(name: &Name) -> Result<Option<Found>> {
    spi::one("SELECT tableoid, oid, relowner FROM pg_class WHERE oid = to_regclass($1)", &[&name.quoted()])?.found()
}

pub fn relation_owner(name: &Name) -> Result<Option<Oid>> {
    Ok(relation(name)?.map(|found| found.owner))
}

pub fn is_unlogged(table: &Name) -> Result<bool> {
    Ok(spi::one("SELECT relpersistence = 'u' FROM pg_class WHERE oid = to_regclass($1)", &[&table.quoted()])?.flag())
}

/// `source` is the published table whose history says which of them it has sent.
pub fn columns(table: &Name, source: Option<i32>) -> Result<Vec<LocalColumn>> {
    spi::documents(include_str!("../../sql/local_columns.sql"), &[&table.quoted(), &source])
}

/// The labels of an enum, or the attributes of a composite type or a relation.
pub fn members(name: &Name) -> Result<Vec<String>> {
    let sql = "SELECT member FROM pg_type t, LATERAL (SELECT enumlabel, enumsortorder FROM pg_enum WHERE enumtypid = t.oid
            UNION ALL SELECT attname, attnum FROM pg_attribute WHERE attrelid = typrelid AND attnum > 0 AND NOT attisdropped) m (member, place)
        WHERE typname = $2::name AND typnamespace = to_regnamespace(quote_ident($1)) ORDER BY place";
    spi::column(sql, &[&name.schema, &name.name])
}

record! {
    pub struct LocalPart { pub name: String, pub definition: String, pub class: u32, pub oid: u32 }
}

/// The index or constraint of `table` that stands for a described one. A mapped table's have names of their own.
pub fn part(table: &Name, described: &Object, mapped_definition: &str) -> Result<Option<LocalPart>> {
    let sql = "SELECT name, definition, class, oid FROM (
            SELECT conname, pg_get_constraintdef(oid), tableoid, oid, false
            -- By the table alone, since every tenant's schema has the same names.
            FROM (SELECT tableoid, * FROM pg_constraint WHERE conrelid = to_regclass($1) OFFSET 0) c
            UNION ALL SELECT relname, substr(text, strpos(text, target) + length(target)), i.tableoid, i.oid, true
            FROM pg_index, LATERAL (SELECT tableoid, * FROM pg_class WHERE oid = indexrelid OFFSET 0) i,
                pg_get_indexdef(i.oid) text, format(' %s USING ', indrelid::regclass) target
            WHERE indrelid = to_regclass($1)) p (name, definition, class, oid, is_index)
        WHERE is_index = $3::boolean AND (name = $2::name OR $4::boolean AND definition = $5) ORDER BY name <> $2::name";
    let is_index = described.kind() == Kind::Index;
    let is_mapped = described.table.as_ref() != Some(table);
    spi::one(sql, &[&table.quoted(), &described.name.name, &is_index, &is_mapped, &mapped_definition])?.found()
}

/// The partitioned table that this one is a partition of.
pub fn parent_of(table: &Name) -> Result<Option<Name>> {
    let sql = "SELECT nspname, relname FROM pg_inherits JOIN pg_class p ON p.oid = inhparent JOIN pg_namespace n ON n.oid = relnamespace
        WHERE inhrelid = (SELECT to_regclass($1)) AND relkind = 'p'";
    spi::one(sql, &[&table.quoted()])?.found()
}

/// The table through which a partition's columns have to be altered; any other table itself.
pub fn root_of(table: &Name) -> Result<Name> {
    let sql = "SELECT nspname, relname FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE c.oid = pg_partition_root(to_regclass($1))";
    Ok(spi::one(sql, &[&table.quoted()])?.found()?.unwrap_or_else(|| table.clone()))
}

/// The topmost table from which this one has a column; for a column that it lacks, as [`root_of`].
pub fn home_of(table: &Name, column: &str) -> Result<Name> {
    let sql = "WITH RECURSIVE above (oid, height) AS (
            SELECT to_regclass($1)::oid, 0
            UNION ALL SELECT inhparent, height + 1 FROM above JOIN pg_inherits ON inhrelid = above.oid
            JOIN pg_attribute ON attrelid = inhparent AND attname = $2::name)
        SELECT nspname, relname FROM above JOIN pg_class c USING (oid) JOIN pg_namespace n ON n.oid = relnamespace WHERE height > 0 ORDER BY height DESC";
    spi::one(sql, &[&table.quoted(), &column])?.found()?.map_or_else(|| root_of(table), Ok)
}
