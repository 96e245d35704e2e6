//! Creates and drops one index or constraint, in the form that its table's policy gives it.
use super::local::{self, LocalPart};
use super::object::{Details, Kind, Object, table_key};
use super::pending::Awaits;
use super::poll::names;
use super::{Ddl, create, guard, tenants};
use crate::catalog::mapping::{self, Mapping};
use crate::catalog::owners;
use crate::error::Result;
use crate::pg::text::{Name, ident, literal};
use crate::pg::{Oid, role, spi, version};
use description::rewrite;
use plan::guard::Claim;
use plan::parts::{Circumstances, Described, Form};
use plan::{Evidence, Sharing};
use std::cmp::Reverse;

pub fn described(object: &Object) -> Option<Described<'_>> {
    Some(Described { key: &object.key, name: &object.name.name, kind: object.kind(), part: object.as_part()? })
}

/// Partitions first: the index of a partitioned table then adopts theirs, names and all.
pub fn order(part: &Object) -> impl Ord + use<> {
    (part.kind() != Kind::Table, part.kind() == Kind::ForeignKey, Reverse(part.depth), !part.is_identity(), part.oid)
}

/// Those that wait for this, in an order in which they can be made.
pub fn pending(ddl: Ddl<'_>, awaited: Awaits) -> Result<Vec<Object>> {
    let mut pending = ddl.pending().awaiting(awaited)?;
    pending.sort_by_key(order);
    Ok(pending)
}

/// The constant columns of a table, each followed by a comma.
fn constants_of(mapping: &Mapping) -> String {
    mapping.constants.keys().map(|name| ident(name) + ", ").collect()
}

/// The definition that a unique index has here.
fn led_by_constants(ddl: Ddl<'_>, table: &Name, part: &Object) -> Result<String> {
    let definition = part.as_part().map(|part| part.definition.as_str()).unwrap_or_default();
    let constants =
        if part.is_unique() { constants_of(&Mapping::of_local(ddl.subscription.id, table)?) } else { String::new() };
    Ok(rewrite::lead_with(definition, &constants))
}

pub fn find(ddl: Ddl<'_>, table: &Name, part: &Object) -> Result<Option<LocalPart>> {
    local::part(table, part, &led_by_constants(ddl, table, part)?)
}

/// A key that the policy has loosened is an index here.
fn find_loosened(ddl: Ddl<'_>, part: &Object) -> Result<Option<dump::CatalogId>> {
    let Details::Key(details) = &part.details else { return Ok(None) };
    let as_index = Object { details: Details::Index(details.clone()), ..part.clone() };
    Ok(local::find(ddl, &as_index)?.map(|index| index.id()))
}

/// That of the local one, less the constants. The server keeps it up to date as columns are renamed.
pub fn described_definition(ddl: Ddl<'_>, table: &Name, part: &Object) -> Result<Option<String>> {
    let constants = constants_of(&Mapping::of_local(ddl.subscription.id, table)?);
    Ok(find(ddl, table, part)?.map(|local| local.definition.replacen(&format!("({constants}"), "(", 1)))
}

/// One that cannot be dropped is named, and stays.
pub fn drop(ddl: Ddl<'_>, table: &Name, part: &Object, evidence: Evidence) -> Result {
    ddl.pending().do_not_restore(&part.name)?;
    match ddl.attempt(|| guard::drop_part(ddl, table, part, evidence))? {
        // A partition's share goes with its table, or with its parent's.
        Some(error) if part.depth == 0 => ddl.give_up("dropped", part, &error)?,
        _ => {}
    }
    ddl.store().forget(&part.key)
}

/// One that cannot be made is named and left out. A table is owed its place as a partition.
pub fn create(ddl: Ddl<'_>, part: &Object) -> Result {
    if part.kind() == Kind::DomainCheck {
        return ddl
            .pending()
            .cross_off(part)
            .and_then(|()| ddl.best_effort("created", part, || create::object(ddl, part, Default::default())));
    }
    ddl.pending().cross_off(part)?;
    let Some(details) = part.as_part() else { return ddl.best_effort("attached", part, || create::attach(ddl, part)) };
    let table = ddl.table_of(part)?;
    let Some(owner) = local::relation_owner(&table)? else { return Ok(()) };
    // Attaching the partition has made its share of an index that its parent had already.
    let adopted = "SELECT EXISTS (SELECT FROM pg_inherits JOIN pg_index ON indexrelid = inhrelid WHERE inhparent = to_regclass($1) AND indrelid = to_regclass($2))";
    if find(ddl, &table, part)?.is_some()
        || find_loosened(ddl, part)?.is_some() && !Mapping::of_local(ddl.subscription.id, &table)?.is_plain()
        || details.inherits.is_some() && spi::one(adopted, &[&details.inherits, &table.quoted()])?.flag()
    {
        let is_ours = ddl.store().ours(&table_key(part.table_oid))?.is_some();
        return if is_ours { claim(ddl, &table, part) } else { Ok(()) };
    }
    let Some(statements) = statements(ddl, &table, part)? else {
        let reason = "not done: the table has to hold rows that need not pass it";
        return ddl.note(&format!("-- constraint {} of {table}", ident(&part.name.name)), reason);
    };
    let run = |statements: &[String]| {
        if ddl.subscription.polls_schema() && part.table.as_ref() == Some(&table) {
            names::free(ddl, part)?;
        }
        let referenced = referenced_table(part)?;
        statements.iter().try_for_each(|sql| ddl.run_referring(owner, &table.schema, referenced.as_deref(), sql))?;
        claim(ddl, &table, part)
    };
    // What the check reads may have changed since the rows passed it.
    if details.may_read_tables && !details.not_valid {
        return match ddl.attempt(|| run(&statements))? {
            Some(_) => ddl.best_effort("created", part, || run(&[format!("{} NOT VALID", statements[0])])),
            None => Ok(()),
        };
    }
    ddl.best_effort("created", part, || validating(owner, part, || run(&statements)))
}

fn claim(ddl: Ddl<'_>, table: &Name, part: &Object) -> Result {
    // One that was lifted for a while may be the user's.
    if !part.is_described() {
        return Ok(());
    }
    let id = match find(ddl, table, part)? {
        Some(local) => Some(dump::CatalogId { class: local.class, oid: local.oid }),
        None => find_loosened(ddl, part)?,
    };
    owners::claim(ddl.subscription.id, id.unwrap_or_default(), &part.key, Claim::Created)
}

/// `None` if the policy leaves it out.
fn statements(ddl: Ddl<'_>, table: &Name, part: &Object) -> Result<Option<Vec<String>>> {
    let Some(described) = described(part) else { return Ok(None) };
    let details = described.part;
    let is_mapped = part.table.as_ref() != Some(table);
    let constraint = ident(&part.name.name);
    if !part.is_described() {
        let add = format!("ALTER TABLE {table} ADD CONSTRAINT {constraint} {}", details.definition);
        let comment = part
            .comment
            .as_ref()
            .map(|text| format!("COMMENT ON CONSTRAINT {constraint} ON {table} IS {}", literal(text)));
        return Ok(Some([add].into_iter().chain(comment).collect()));
    }
    let mapping = Mapping::of_local(ddl.subscription.id, table)?;
    let policy = ddl.policy_of(table)?;
    // A foreign key needs its unique index. Both its ends have the same mask.
    let is_referenced = |name: &String, sql: &String| {
        details.unique
            && mapping.review.as_ref().is_some_and(|review| review.referenced.contains(name))
            && mapping::may_read(sql, name)
    };
    let is_read = |(name, sql): (&String, &String)| {
        rewrite::mentions(&details.definition, &ident(name)) && !is_referenced(name, sql)
    };
    let circumstances = Circumstances {
        constants: &constants_of(&mapping),
        reads_mapped_values: mapping.columns.iter().any(is_read),
        is_lacked_by_others: policy.sharing == Sharing::Tenant && tenants::is_lacked_by_others(ddl, table, part)?,
    };
    // Under another table's name, an index's own could clash with that of a second mapped table.
    let index = if is_mapped { String::new() } else { format!("{constraint} ") };
    let definition = match plan::parts::form(described, policy, &circumstances) {
        Form::LeftOut => return Ok(None),
        Form::Loosened(definition) => {
            let mut statements = vec![format!("CREATE INDEX {index}ON {table} USING {definition}")];
            // With no key, the table could not be updated once it is published here.
            statements.extend(details.is_identity.then(|| format!("ALTER TABLE ONLY {table} REPLICA IDENTITY FULL")));
            return Ok(Some(statements));
        }
        Form::Enforced(definition) if part.kind() == Kind::ForeignKey && !mapping.is_plain() => {
            foreign_key(ddl, &definition, circumstances.constants)?
        }
        // Before version 18 a temporal key is a plain one, which every row passes too.
        Form::Enforced(definition) if version::MAJOR < 18 && part.kind() == Kind::Key => {
            definition.replace(" WITHOUT OVERLAPS)", ")")
        }
        Form::Enforced(definition) => definition,
    };
    let mut statements = vec![match part.kind() {
        Kind::Index => {
            let unique = if details.unique { "UNIQUE " } else { "" };
            let only = if details.not_valid { "ONLY " } else { "" };
            format!("CREATE {unique}INDEX {index}ON {only}{table} USING {definition}")
        }
        Kind::Key if is_mapped => format!("ALTER TABLE {table} ADD {definition}"),
        _ => format!("ALTER TABLE {table} ADD CONSTRAINT {constraint} {definition}"),
    }];
    if details.is_identity && !is_mapped {
        let identity =
            ddl.store().get(&table_key(part.table_oid))?.and_then(|(_, table)| table.as_table()?.identity.clone());
        let by_index = identity.filter(|identity| identity.starts_with("USING"));
        statements.extend(by_index.map(|identity| format!("ALTER TABLE ONLY {table} REPLICA IDENTITY {identity}")));
    }
    Ok(Some(statements))
}

/// It leads to where its table is mapped, and has the constants if that has them too.
fn foreign_key(ddl: Ddl<'_>, definition: &str, constants: &str) -> Result<String> {
    let Some((_, columns, rest)) = rewrite::first_list(definition) else { return Ok(definition.into()) };
    let Some((target, referenced, options)) = rest.strip_prefix(" REFERENCES ").and_then(rewrite::first_list) else {
        return Ok(definition.into());
    };
    let named: Name = spi::one("SELECT name[1], name[2] FROM parse_ident($1) name", &[&target])?.read()?;
    let target = mapping::given_name(ddl.subscription.id, &named)?.unwrap_or(named);
    let constants =
        if constants_of(&Mapping::of_local(ddl.subscription.id, &target)?) == constants { constants } else { "" };
    // A constant is never NULL, so under MATCH FULL no other column could be.
    let options = if constants.is_empty() { options } else { options.strip_prefix(" MATCH FULL").unwrap_or(options) };
    Ok(format!("FOREIGN KEY ({constants}{columns}) REFERENCES {target}({constants}{referenced}){options}"))
}

/// Validating a foreign key plans a query of the referenced table, and planning calls that table's functions.
pub fn validating(owner: Oid, part: &Object, work: impl FnOnce() -> Result) -> Result {
    let sql = "SELECT relowner, relnamespace FROM pg_class WHERE oid = to_regclass($1)";
    match spi::one(sql, &[&referenced_table(part)?])?.found()? {
        Some(planner) if role::is_superuser(owner) => spi::planned_as(planner, work),
        _ => work(),
    }
}

fn referenced_table(part: &Object) -> Result<Option<String>> {
    let Details::ForeignKey(key) = &part.details else { return Ok(None) };
    spi::one(r#"SELECT substring($1 FROM '\) REFERENCES ((?:"[^"]*"|[^"(])+)\(')"#, &[&key.definition])?.value()
}
