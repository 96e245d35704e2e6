//! Renames columns, for all the tables that share them.
use crate::catalog::tables::{self, TableState};
use crate::catalog::{self, shapes};
use crate::error::{Error, Result};
use crate::pg::spi;
use crate::pg::text::{Name, ident};
use crate::schema::columns::{self, Editor};
use crate::schema::ddl::{Ddl, relation_owner};
use std::collections::BTreeMap;

/// By name.
pub type Numbers = BTreeMap<String, i16>;

/// The editor of the topmost table that has the column, or else of the root: only that can alter it.
pub fn editor_for<'a>(ddl: Ddl<'a>, table: &Name, column: &str) -> Result<Editor<'a>> {
    let home = columns::home_of(table, column)?;
    let owner = relation_owner(&home)?.ok_or_else(|| crate::schema::follow::missing_table(&home))?;
    Ok(Editor { ddl, table: home, owner })
}

/// The published tables here that are `table`, or have their columns from it.
pub fn heirs(ddl: Ddl<'_>, table: &Name) -> Result<Vec<TableState>> {
    let sql = "WITH RECURSIVE tree (oid) AS (SELECT to_regclass($2)::oid UNION SELECT inhrelid FROM pg_inherits JOIN tree ON inhparent = tree.oid)
        SELECT id FROM tree JOIN pg_class c USING (oid) JOIN pg_namespace n ON n.oid = relnamespace
        JOIN receiver.table_state ON local_name = relname::text COLLATE \"default\" AND local_schema = nspname::text COLLATE \"default\"
        WHERE subscription = $1::integer AND state <> 'unpublished'";
    let ids: Vec<i32> = spi::column(sql, &[&ddl.subscription.id, &table.quoted()])?;
    ids.into_iter().filter_map(|id| tables::by_id(id).transpose()).collect()
}

/// Gives the table's columns the names that `numbers` has for them, and tells the tables that share those columns.
pub fn rename(ddl: Ddl<'_>, state: &TableState, numbers: &Numbers) -> Result {
    crate::schema::shaped::require_still_hidden(state, numbers)?;
    let by_other_tenant = catalog::mapping::former_names(&state.local, [])?;
    let new_name = |number: &i16| numbers.iter().find(|(_, same)| *same == number).map(|(name, _)| name.clone());
    let mut renames: Vec<(String, String)> = (state.membership.numbers.iter())
        .filter_map(|(old, number)| Some((old.clone(), new_name(number).filter(|new| new != old)?)))
        .collect();
    let has = |name: &str| Ok::<_, Error>(columns::local_columns(&state.local)?.iter().any(|here| here.name == name));
    while !renames.is_empty() {
        let is_free = |(_, new): &(String, String)| renames.iter().all(|(old, _)| old != new);
        let (old, new) = match renames.iter().position(is_free) {
            Some(at) => renames.remove(at),
            // Columns have taken each other's names.
            None => {
                let passing = format!("pg_receiver_renaming_{}", renames.len());
                (std::mem::replace(&mut renames[0].0, passing.clone()), passing)
            }
        };
        let editor = editor_for(ddl, &state.local, &old)?;
        // A person may have done it already.
        if has(&old)? && by_other_tenant.get(&old) != Some(&new) {
            if has(&new)? {
                give_way(&editor_for(ddl, &state.local, &new)?, &new)?;
            }
            editor.alter(&format!("RENAME COLUMN {} TO {}", ident(&old), ident(&new)))?;
        }
        for mut heir in heirs(ddl, &editor.table)? {
            let mut shape = shapes::latest(heir.id)?.unwrap_or_default();
            if !shape.iter().any(|column| column.name == old) {
                continue;
            }
            if shape.iter().any(|column| column.name == new) {
                shape.retain(|column| column.name != new);
                catalog::columns::dropped(&heir.local, &new)?;
            }
            shape.iter_mut().filter(|column| column.name == old).for_each(|column| column.name = new.clone());
            shapes::record(&heir, ddl.lsn, &shape)?;
            catalog::columns::renamed(&heir.local, &old, &new)?;
            let number = heir.membership.numbers.remove(&old);
            heir.membership.numbers.extend(number.map(|number| (new.clone(), number)));
            heir.save()?;
        }
    }
    Ok(())
}

/// Drops a column that the publisher has dropped, since another needs its name. An error if a person has built on it.
pub fn give_way(editor: &Editor<'_>, column: &str) -> Result {
    let sql = "SELECT pg_describe_object(classid, objid, 0) FROM pg_attribute JOIN pg_depend ON (refclassid, refobjid, refobjsubid) = ('pg_class'::regclass, attrelid, attnum)
        LEFT JOIN pg_constraint c ON classid = c.tableoid AND c.oid = objid LEFT JOIN pg_class r ON classid = r.tableoid AND r.oid = objid
        WHERE attrelid = to_regclass($2) AND attname = $3::name AND classid <> 'pg_attrdef'::regclass AND objid <> attrelid
          AND r.relkind IS DISTINCT FROM 'S' AND c.contype IS DISTINCT FROM 'n'
          AND NOT EXISTS (SELECT FROM receiver.remote_object WHERE subscription = $1::integer AND is_ours
                          AND definition->'name' = jsonb_build_object('schema', $4, 'name', coalesce(conname, relname)))
        UNION ALL SELECT 'nothing published' WHERE NOT EXISTS (SELECT FROM pg_attribute WHERE attrelid = to_regclass($2) AND attname = $3::name AND attgenerated <> '')
          AND NOT EXISTS (SELECT FROM receiver.shape WHERE table_id = ANY ($5::integer[]) AND columns @> jsonb_build_array(jsonb_build_object('name', $3)))";
    let (table, ids) =
        (&editor.table, heirs(editor.ddl, &editor.table)?.iter().map(|heir| heir.id).collect::<Vec<i32>>());
    if !editor.company()?.has_others()
        && spi::query(sql, &[&editor.ddl.subscription.id, &table.quoted(), &column, &table.schema, &ids])?.is_empty()
    {
        return editor.remove(column);
    }
    let message = format!(
        "another column of {table} has the name {} on the publisher now, and the one here is in use",
        ident(column)
    );
    Err(Error::setup(message, "Rename the one here."))
}
