//! NOT NULL, which from version 18 is a constraint: it has a name, and a child cannot drop one that it inherits.
use super::Executor;
use crate::error::Result;
use crate::pg::text::{Name, ident};
use crate::pg::{spi, version};
use crate::row::{record, records};
use crate::schema::object::Attribute;

/// The constraints that the table `$1` inherits on column `$2`, topmost first. A partition's cannot be let go of.
const INHERITED: &str = "WITH RECURSIVE above (oid, height) AS (
        SELECT to_regclass($1)::oid, 0 UNION ALL SELECT inhparent, height + 1 FROM above JOIN pg_inherits ON inhrelid = above.oid)
    SELECT nspname, relname, conname FROM above JOIN pg_class c USING (oid) JOIN pg_namespace n ON n.oid = relnamespace
    JOIN pg_attribute ON attrelid = c.oid AND attname = $2::name
    JOIN pg_constraint ON conrelid = c.oid AND contype = 'n' AND conkey[1] = attnum AND NOT connoinherit
    WHERE height > 0 AND relkind <> 'p' GROUP BY 1, 2, 3 ORDER BY max(height) DESC";

/// What follows a column's type in CREATE TABLE.
pub fn clause(column: &Attribute) -> String {
    match constraint(column) {
        Some((name, inheritance)) if column.not_null => format!(" CONSTRAINT {name} NOT NULL{inheritance}"),
        _ => if column.not_null { " NOT NULL" } else { "" }.into(),
    }
}

/// As a constraint of the table, if the column does not merely inherit it.
pub fn of_its_own(column: &Attribute) -> Option<String> {
    if !(column.not_null && column.not_null_is_local) {
        return None;
    }
    let (name, inheritance) = constraint(column)?;
    Some(format!("CONSTRAINT {name} NOT NULL {}{inheritance}", ident(&column.name)))
}

/// Its name, and the words that keep it from children. `None` unless both servers have such constraints.
fn constraint(column: &Attribute) -> Option<(String, &'static str)> {
    if version::MAJOR < 18 {
        return None;
    }
    let name = column.not_null_name.as_ref()?;
    Some((ident(name), if column.not_null_no_inherit { " NO INHERIT" } else { "" }))
}

impl Executor<'_> {
    pub(super) fn set_not_null(&self, column: &Attribute) -> Result {
        let name = ident(&column.name);
        if let Some((constraint, inheritance)) = constraint(column) {
            // The name may be taken here, or the column have a constraint that only needs to be validated.
            let add =
                || self.alter_table(&self.name, &format!("ADD CONSTRAINT {constraint} NOT NULL {name}{inheritance}"));
            if self.ddl.attempt(add)?.is_none() {
                return Ok(());
            }
        }
        let only = if column.not_null_no_inherit { "ONLY " } else { "" };
        let sql = format!("ALTER TABLE {only}{} ALTER COLUMN {name} SET NOT NULL", self.name);
        self.ddl.run_in(self.owner, &self.name.schema, &sql)
    }

    pub(super) fn drop_not_null(&self, column: &str) -> Result {
        record! { struct Inherited { schema: String, table: String, constraint: String } }
        for above in records::<Inherited>(spi::query(INHERITED, &[&self.name.quoted(), &column])?)? {
            let action = format!("ALTER CONSTRAINT {} NO INHERIT", ident(&above.constraint));
            self.alter_table(&Name::new(&above.schema, &above.table), &action)?;
        }
        self.alter_table(&self.name, &format!("ALTER COLUMN {} DROP NOT NULL", ident(column)))
    }
}
