//! The columns of a local table or composite type, and the statements that change them.
use super::ddl::{Ddl, relation_owner};
use super::object::{Attribute, Details, Kind, Object, Part, Table, is_sent, replicated_columns};
use super::poll::names;
use super::store::Awaits;
use crate::catalog::{self, sources::ONE_TIME_ZONE};
use crate::error::Result;
use crate::pg::text::{Name, ident, literal};
use crate::pg::{Oid, role, spi};
use crate::row::{record, records};
use description::diff::{self, ColumnStep};
use description::widen::common_type;

record! {
    pub struct LocalColumn {
        pub name: String,
        /// Without its collation.
        pub type_name: String,
        pub inherited: bool,
        pub not_null: bool,
        pub is_identity: bool,
        pub is_generated: bool,
        /// Rows older than the column read as something other than NULL.
        pub has_missing: bool,
        pub has_default: bool,
    }
}

pub fn local_columns(table: &Name) -> Result<Vec<LocalColumn>> {
    let sql = "SELECT attname, format_type(atttypid, atttypmod), attinhcount > 0, attnotnull, attidentity <> '', attgenerated <> '', atthasmissing, atthasdef
        FROM pg_attribute WHERE attrelid = to_regclass($1) AND attnum > 0 AND NOT attisdropped";
    records(spi::query(sql, &[&table.quoted()])?)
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

/// Before version 18 every generated column is stored.
fn generation(expression: &str) -> String {
    match expression.strip_suffix("VIRTUAL") {
        Some(expression) if !cfg!(feature = "pg18") => format!("{expression}STORED"),
        _ => expression.to_owned(),
    }
}

/// As CREATE TABLE takes it. A generated column whose values the publisher sends is a plain one here.
pub fn definition(table: &Table, column: &Attribute, is_mapped: bool) -> String {
    let mut text = format!("{} {}", ident(&column.name), column.type_name);
    match (&column.generated, &column.default, identity(column, is_mapped)) {
        (Some(expression), ..) if !is_sent(table, column) => {
            text += &format!(" GENERATED ALWAYS AS {}", generation(expression))
        }
        (_, Some(default), _) => text += &format!(" DEFAULT {default}"),
        (_, _, Some(identity)) if table.bound.is_none() => text += &format!(" {identity}"),
        _ => {}
    }
    text + &super::not_null::clause(column)
}

fn identity(column: &Attribute, is_mapped: bool) -> Option<String> {
    let options =
        column.sequence.as_ref().filter(|_| !is_mapped).map(|options| format!(" ({options})")).unwrap_or_default();
    column.identity.as_ref().map(|when| format!("GENERATED {when} AS IDENTITY{options}"))
}

fn missing_value(column: &Attribute) -> Result<Option<String>> {
    match column.missing.as_deref().and_then(|array| array.strip_prefix('{')?.strip_suffix('}')) {
        // Only a quoted element is parsed as an array: that of `box` has bare commas in it.
        Some(element) if element.starts_with('"') => {
            Ok(spi::one("SELECT ($1::text[])[1]", &[&column.missing])?.get().map(str::to_owned))
        }
        element => Ok(element.filter(|element| *element != "NULL").map(str::to_owned)),
    }
}

/// A table whose columns are being changed.
pub struct Editor<'a> {
    pub ddl: Ddl<'a>,
    pub table: Name,
    pub owner: Oid,
}

impl Editor<'_> {
    pub fn alter(&self, action: &str) -> Result {
        self.ddl.run_in(self.owner, &self.table.schema, &format!("ALTER TABLE {} {action}", self.table))
    }

    pub fn remove(&self, column: &str) -> Result {
        self.alter(&format!("DROP COLUMN {}", ident(column)))?;
        catalog::columns::dropped(&self.table, column)
    }

    /// For a column that the publisher no longer sends, so that inserts can go on without it.
    pub fn relax(&self, column: &str) -> Result {
        self.ddl.attempt(|| self.drop_not_null(column)).map(drop)
    }

    /// Rows that are there already read as they do on the publisher, unless it computed a value for each.
    pub fn add(&self, table: &Table, column: &Attribute, constrain: bool) -> Result {
        let (name, company) = (ident(&column.name), self.company()?);
        if self.does_without(&company, &column.name)? {
            return Ok(());
        }
        if column.generated.is_some() && !is_sent(table, column) {
            return self.alter(&format!("ADD COLUMN {}", definition(table, column, false)));
        }
        let (value, add) = (missing_value(column)?, format!("ADD COLUMN {name} {}", column.type_name));
        if company.is_shared || company.mapping.concerns(&column.name) {
            return self.alter(&format!("ADD COLUMN IF NOT EXISTS {name} {}", column.type_name));
        }
        let constrain = constrain && !company.has_others();
        // An explicit NULL keeps a domain's own default from filling the column. One that refuses NULL has had the
        // publisher rewrite the table, which is then copied again.
        let default = value.as_deref().map_or("NULL".into(), literal);
        if self.ddl.attempt(|| self.alter(&format!("{add} DEFAULT {default}")))?.is_some() {
            self.alter(&if value.is_some() { format!("{add} DEFAULT {default}") } else { add })?;
        }
        catalog::columns::added(&self.table, &column.name, value.as_deref())?;
        self.set_default(column)?;
        if constrain && column.not_null {
            self.set_not_null(column)?;
        }
        match identity(column, false) {
            Some(identity) if constrain => self.alter(&format!("ALTER COLUMN {name} ADD {identity}")),
            _ => Ok(()),
        }
    }

    fn set_default(&self, column: &Attribute) -> Result {
        let company = self.company()?;
        if column.default.is_some() && (company.is_shared || company.mapping.columns.contains_key(&column.name)) {
            return Ok(());
        }
        let action = column.default.as_ref().map_or("DROP DEFAULT".into(), |default| format!("SET DEFAULT {default}"));
        self.alter(&format!("ALTER COLUMN {} {action}", ident(&column.name)))
    }

    /// With `is_empty`, no cast between the types need exist.
    pub fn retype(&self, column: &str, type_name: &str, is_empty: bool) -> Result {
        let (name, company) = (ident(column), self.company()?);
        let present =
            local_columns(&self.table)?.into_iter().find(|here| here.name == column).map(|here| here.type_name);
        let wanted = without_collation(type_name);
        let common = present.as_ref().filter(|_| company.has_others()).map(|present| common_type(present, wanted));
        if common.is_some() && common == present || company.mapping.columns.contains_key(column) {
            return Ok(());
        }
        let type_name = common.as_deref().filter(|common| *common != wanted).unwrap_or(type_name);
        let change = format!("ALTER COLUMN {name} TYPE {type_name}");
        if !is_empty {
            // The publisher adds or removes a time zone without a rewrite only under UTC.
            return role::with_settings(&ONE_TIME_ZONE, || self.alter(&change));
        }
        // The server would check its foreign keys against a table whose rows are yet to come.
        lift(self.ddl, &self.table, Kind::ForeignKey, Awaits::AllTables)?;
        let has_heirs = spi::one(
            "SELECT EXISTS (SELECT FROM pg_inherits WHERE inhparent = to_regclass($1))",
            &[&self.table.quoted()],
        )?;
        // A failed attempt gives up its lock. A child's copier could then make the change and bring its rows.
        if has_heirs.flag() {
            self.ddl.run_in(self.owner, &self.table.schema, &format!("LOCK {}", self.table))?;
        }
        if self.ddl.attempt(|| self.alter(&change))?.is_none() {
            return Ok(());
        }
        // Rows that are still there are about to be rewritten, but only capture says so of a child's or a partition's.
        let plain = without_collation(type_name);
        let value = if company.has_others() || has_heirs.flag() && self.ddl.subscription.polls_schema() {
            format!("{name}::text::{plain}")
        } else {
            "NULL".into()
        };
        self.alter(&format!("ALTER COLUMN {name} DROP DEFAULT, {change} USING {value}"))
    }

    /// Makes the changes between two descriptions. Each is checked against the table as it is, since a statement on
    /// a parent may have made it already, or a person. With `is_empty` the table's rows are about to be copied.
    pub fn follow(&self, old: &Table, new: &Table, is_empty: bool, may_drop: bool) -> Result {
        if is_empty {
            self.give_root_missing_columns(old, new)?;
        }
        let mut present = local_columns(&self.table)?;
        for gone in diff::dropped(&old.columns, &new.columns).filter(|_| may_drop) {
            if let Some(at) = present.iter().position(|here| here.name == gone.name && !here.inherited) {
                self.remove(&present.remove(at).name)?;
            }
        }
        self.rename(old, new, &mut present)?;
        let former = catalog::mapping::former_names(&self.table, new.columns.iter().map(|column| &column.name))?;
        for column in replicated_columns(new) {
            // Another tenant may have renamed it.
            let column =
                &Attribute { name: former.get(&column.name).unwrap_or(&column.name).clone(), ..column.clone() };
            let was = diff::earlier(&old.columns, column);
            match (present.iter().find(|here| here.name == column.name), was) {
                (None, _) => self.add(new, column, true)?,
                (Some(here), Some(was)) => self.change(here, was, column, is_empty)?,
                (Some(_), None) => {}
            }
        }
        Ok(())
    }

    /// For a partition that is published on its own. The stream sees to its root, unless a new slot has passed over the report.
    fn give_root_missing_columns(&self, old: &Table, new: &Table) -> Result {
        let table = root_of(&self.table)?;
        if table == self.table || super::poll::heirs(self.ddl, &table)?.iter().any(|heir| heir.is_live()) {
            return Ok(());
        }
        let root = Editor { ddl: self.ddl, owner: relation_owner(&table)?.unwrap_or(self.owner), table };
        let present = local_columns(&self.table)?;
        let is_present = |name: &String| present.iter().any(|here| here.name == *name);
        for column in replicated_columns(new).filter(|column| !is_present(&column.name)) {
            let is_free =
                |was: &&Attribute| is_present(&was.name) && new.columns.iter().all(|other| other.name != was.name);
            match diff::earlier(&old.columns, column).filter(is_free) {
                Some(was) => {
                    root.alter(&format!("RENAME COLUMN {} TO {}", ident(&was.name), ident(&column.name)))?;
                    catalog::columns::renamed(&root.table, &was.name, &column.name)?
                }
                None => root.add(new, column, false)?,
            }
        }
        Ok(())
    }

    fn rename(&self, old: &Table, new: &Table, present: &mut [LocalColumn]) -> Result {
        let source = |column: &Attribute| {
            let was = diff::earlier(&old.columns, column).filter(|was| was.name != column.name)?;
            present.iter().position(|here| here.name == was.name && !here.inherited)
        };
        let renames: Vec<(usize, &str)> =
            replicated_columns(new).filter_map(|column| Some((source(column)?, column.name.as_str()))).collect();
        let set = |here: &mut LocalColumn, name: String| {
            self.alter(&format!("RENAME COLUMN {} TO {}", ident(&here.name), ident(&name)))?;
            catalog::columns::renamed(&self.table, &here.name, &name).map(|()| here.name = name)
        };
        // Across several commands, columns may have taken each other's names.
        for &(at, _) in &renames {
            if renames.iter().any(|(_, name)| *name == present[at].name) {
                set(&mut present[at], format!("pg_receiver_renaming_{at}"))?;
            }
        }
        for &(at, name) in &renames {
            if present.iter().all(|here| here.name != name) {
                set(&mut present[at], name.into())?;
            }
        }
        Ok(())
    }

    pub fn change(&self, here: &LocalColumn, was: &Attribute, column: &Attribute, is_empty: bool) -> Result {
        let set = |action: &str| self.alter(&format!("ALTER COLUMN {} {action}", ident(&column.name)));
        let company = self.company()?;
        let takes_other_values = company.has_others() || company.mapping.columns.contains_key(&column.name);
        for step in diff::column(was, column) {
            match step {
                ColumnStep::SetNotNull(true) | ColumnStep::AddIdentity if takes_other_values => {}
                ColumnStep::DropExpression if here.is_generated && !here.inherited => set("DROP EXPRESSION")?,
                ColumnStep::DropIdentity if here.is_identity => set("DROP IDENTITY")?,
                // A renamed type has its new name already.
                ColumnStep::Retype if !here.inherited => {
                    if here.type_name != column.type_name {
                        self.retype(&column.name, &column.type_name, is_empty)?;
                    }
                    // That may have dropped the default, here or in a child's copy.
                    if column.default.is_some() && column.default == was.default {
                        self.set_default(column)?;
                    }
                }
                // Left to the parent's copy, the change would take the values of the rows that are here by then.
                ColumnStep::Retype if here.type_name != column.type_name && is_empty => {
                    let table = home_of(&self.table, &column.name)?;
                    let owner = relation_owner(&table)?.unwrap_or(self.owner);
                    let home = Editor { ddl: self.ddl, table, owner };
                    home.retype(&column.name, &column.type_name, true)?;
                    self.set_default(column)?;
                }
                ColumnStep::SetDefault => self.set_default(column)?,
                ColumnStep::SetNotNull(true) if !here.not_null => self.set_not_null(column)?,
                ColumnStep::SetNotNull(false) if here.not_null => self.drop_not_null(&column.name)?,
                ColumnStep::AddIdentity if !here.is_identity && !here.inherited => {
                    set("DROP DEFAULT")?;
                    column.sequence.iter().try_for_each(|options| names::free_sequence(self.ddl, options))?;
                    set(&format!("ADD {}", identity(column, false).unwrap_or_default()))?;
                }
                ColumnStep::SetGenerated(when) if here.is_identity => set(&format!("SET GENERATED {when}"))?,
                ColumnStep::SetStorage(storage) => set(&format!("SET STORAGE {storage}"))?,
                _ => {}
            }
        }
        Ok(())
    }
}

/// The publisher's older rows need not pass these.
pub fn lift_unvalidated_checks(ddl: Ddl<'_>, table: &Name, remote: u32) -> Result {
    ddl.attempt(|| lift(ddl, table, Kind::Check, Awaits::Rows(remote))).map(drop)
}

/// Drops a table's foreign keys, or its checks that were never validated, to be made again once `until` has come.
pub fn lift(ddl: Ddl<'_>, table: &Name, kind: Kind, until: Awaits) -> Result {
    let sql = "SELECT c.oid, conname, nspname, relname, relowner, pg_get_constraintdef(c.oid)
        FROM pg_constraint c JOIN pg_class t ON t.oid = conrelid JOIN pg_namespace n ON n.oid = relnamespace
        WHERE to_regclass($1) IN (conrelid, confrelid) AND conparentid = 0
          AND CASE WHEN $2::boolean THEN contype = 'f' ELSE contype IN ('c', 'n') AND NOT convalidated AND coninhcount = 0 END";
    record! { struct Constraint { oid: u32, name: String, schema: String, table: String, owner: Oid, definition: String } }
    for found in records::<Constraint>(spi::query(sql, &[&table.quoted(), &(kind == Kind::ForeignKey)])?)? {
        let (name, table) = (Name::new(&found.schema, &found.name), Name::new(&found.schema, &found.table));
        ddl.run(found.owner, &format!("ALTER TABLE {table} DROP CONSTRAINT {}", ident(&name.name)))?;
        let key = format!("lifted:{}", found.oid);
        let part = Part { definition: found.definition, ..Part::default() };
        let details = if kind == Kind::ForeignKey { Details::ForeignKey(part) } else { Details::Check(part) };
        let lifted = Object { key, table: Some(table), ..Object::named(name, details) };
        ddl.store().put(&lifted, ddl.lsn, Some(until))?;
    }
    Ok(())
}

fn without_collation(type_name: &str) -> &str {
    type_name.split(" COLLATE ").next().unwrap_or_default()
}
