//! Creates the objects that only a value names, such as the view in a `regclass` column. No catalog records those.
use super::Ddl;
use super::create::{self, Within};
use super::object::{self, Kind, Object};
use crate::catalog::subscription::Subscription;
use crate::error::{Error, Result};
use crate::pg::codec::RemoteType;
use crate::pg::text::quoted;
use crate::pg::xact;
use crate::publisher::catalog::Published;
use crate::publisher::{Reader, questions};
use std::collections::BTreeSet;
use stream::Lsn;

/// Each type whose values are names, and the catalog of what they name.
const NAMING: [(&str, &str); 10] = [
    ("regclass", "pg_class"),
    ("regcollation", "pg_collation"),
    ("regconfig", "pg_ts_config"),
    ("regdictionary", "pg_ts_dict"),
    ("regnamespace", "pg_namespace"),
    ("regoper", "pg_operator"),
    ("regoperator", "pg_operator"),
    ("regproc", "pg_proc"),
    ("regprocedure", "pg_proc"),
    ("regtype", "pg_type"),
];

/// Follows a query of catalogs and OIDs. The index of a constraint is made by making that.
const AS_KEYS: &str = "SELECT coalesce((SELECT 'pg_constraint:' || min(c.oid::bigint) FROM pg_constraint c
        WHERE catalog = 'pg_class' AND conindid = named.oid AND contype IN ('p', 'u', 'x')), catalog || ':' || oid) || ':named'
    FROM named WHERE oid >= 16384";

/// The objects whose whole names stand in the message `$1`.
const IN_MESSAGE: &str = "WITH named (catalog, oid) AS (
    SELECT class::regclass::text, o.oid FROM (
        SELECT tableoid, oid, relnamespace, relname FROM pg_class
        UNION ALL SELECT tableoid, oid, pronamespace, proname FROM pg_proc
        UNION ALL SELECT tableoid, oid, typnamespace, typname FROM pg_type WHERE typrelid = 0
        UNION ALL SELECT tableoid, oid, oprnamespace, oprname FROM pg_operator
        UNION ALL SELECT tableoid, oid, collnamespace, collname FROM pg_collation
        UNION ALL SELECT tableoid, oid, cfgnamespace, cfgname FROM pg_ts_config
        UNION ALL SELECT tableoid, oid, dictnamespace, dictname FROM pg_ts_dict
        UNION ALL SELECT tableoid, oid, oid, NULL FROM pg_namespace) o (class, oid, namespace, name)
    JOIN pg_namespace n ON n.oid = namespace
    WHERE o.oid >= 16384 AND strpos(translate($1, '([\"', '  ') || ' ', translate(' ' || concat_ws('.', nspname, name), '([\"', '  ') || ' ') > 0)";

/// The keys of the objects that the rows of these tables name. No local transaction is open.
pub fn in_values<'a>(reader: &mut Reader, tables: impl Iterator<Item = &'a Published>) -> Result<Vec<String>> {
    let queries: Vec<(&Published, String)> =
        xact::transaction(|| Ok(tables.filter_map(|table| Some((table, values_of(table)?))).collect()))?;
    let mut keys = BTreeSet::new();
    for (table, values) in queries {
        reader.pin(&[table])?;
        let rows = reader.query(table, &format!("WITH named (catalog, oid) AS ({values}) {AS_KEYS}"))?;
        keys.extend(rows.iter().map(|row| row.text().to_owned()));
    }
    reader.rest().map(|()| keys.into_iter().collect())
}

/// A query of catalogs and OIDs. `None` if no column names anything.
fn values_of(table: &Published) -> Option<String> {
    let mut names = Vec::new();
    let mut lists = Vec::new();
    for column in &table.columns {
        let type_name = RemoteType::new(column.type_oid, column.base.as_ref()).describe(-1);
        let element = type_name.trim_end_matches("[]");
        if let Some((_, catalog)) = NAMING.iter().find(|(naming, _)| *naming == element) {
            let name = quoted(&column.name);
            let value = if element == type_name { name.clone() } else { format!("unnest({name})") };
            lists.push(format!("SELECT '{catalog}', {value}::oid"));
            names.push(name);
        }
    }
    let names = names.join(", ");
    let lists = lists.join(" UNION ALL ");
    (!names.is_empty()).then(|| {
        format!("SELECT DISTINCT one.* FROM (SELECT {names} FROM {}) naming, LATERAL ({lists}) one", table.rows())
    })
}

/// For a row that `error` has refused, for want of an object. True if any has been made. No local transaction is open.
pub fn create_for(subscription: &Subscription, lsn: Lsn, error: &Error) -> Result<bool> {
    let objects = xact::transaction(|| {
        let sql = format!("SELECT to_json(ARRAY({IN_MESSAGE} {AS_KEYS}))");
        Ok(object::ask_about(subscription, &questions::ask(subscription, &sql, &[&error.message])?.json()?)?.0)
    })?;
    let ddl = Ddl { subscription, lsn };
    let count_here =
        || xact::transaction(|| objects.iter().map(|object| Ok(usize::from(ddl.local_owner(object)?.is_some()))).sum());
    let before: usize = count_here()?;
    create(ddl, &objects)?;
    Ok(count_here()? > before)
}

/// Creates those that are missing. What is here already is left to be followed in its own time. No transaction is open.
pub fn create(ddl: Ddl<'_>, objects: &[Object]) -> Result {
    if objects.is_empty() {
        return Ok(());
    }
    let mut missing = Vec::new();
    xact::transaction(|| {
        for object in objects {
            missing.extend(ddl.local_owner(object)?.is_none().then(|| object.clone()));
        }
        let is_missing = |table: u32| missing.iter().any(|object| object.kind() == Kind::Table && object.oid == table);
        let comes_along = |object: &&Object| !object.kind().is_part_of_table() || is_missing(object.table_oid);
        create::plan(ddl, &missing.iter().filter(comes_along).cloned().collect::<Vec<_>>())
    })?;
    create::tables_and_types(ddl, Within::OwnTransactions)?;
    for index in missing.iter().filter(|object| object.asked && object.kind().is_part_of_table()) {
        xact::transaction(|| ddl.store().put(index, ddl.lsn, None).and_then(|()| super::parts::create(ddl, index)))?;
    }
    Ok(())
}
