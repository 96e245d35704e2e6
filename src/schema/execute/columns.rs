//! The steps on a column. One that a table has from another is altered there, and so for all the tables that share it.
use super::{Executor, retype_by_text};
use crate::catalog::sources::{self, ONE_TIME_ZONE};
use crate::catalog::{columns, tables};
use crate::error::{Error, Result};
use crate::pg::text::{Name, ident, literal};
use crate::pg::{role, spi, version};
use crate::schema::object::{Attribute, Details, Kind};
use crate::schema::poll::names;
use crate::schema::{guard, local, parts, shards, statements};
use crate::sqlstate;
use plan::{ColumnChange, Evidence, OldValues, Sharing, Storage, When};

impl Executor<'_> {
    pub(super) fn change_column(&self, name: &str, change: &ColumnChange) -> Result {
        let home = local::home_of(&self.name, name)?;
        if self.terms.policy.storage == Storage::Sql {
            shards::require_alterable(&home, name, change)?;
            shards::follow(self.ddl, &home, name, change)?;
        }
        let alter =
            |table: &Name, action: &str| self.alter_table(table, &format!("ALTER COLUMN {} {action}", ident(name)));
        match change {
            ColumnChange::Add(column) => self.add(&home, column),
            ColumnChange::Drop => self.drop(&home, name).and_then(|()| self.tell_root(&home, name, None)),
            ColumnChange::Rename(to) => {
                self.rename(&home, name, to).and_then(|()| self.tell_root(&home, name, Some(to)))
            }
            ColumnChange::Retype(type_name, old_values) => self.retype(&home, name, type_name, *old_values),
            ColumnChange::SetDefault(default) => alter(&self.name, &setting_default(default.as_deref())),
            ColumnChange::SetNotNull(column) => {
                self.set_not_null(&Attribute { name: name.into(), ..(**column).clone() })
            }
            ColumnChange::DropNotNull => {
                // A key keeps its columns NOT NULL, and a row that does not pass will say so.
                if self.ddl.attempt(|| self.drop_not_null(name))?.is_some() {
                    self.ddl.attempt(|| alter(&home, "DROP NOT NULL"))?;
                }
                Ok(())
            }
            ColumnChange::AddIdentity(column) => {
                alter(&self.name, "DROP DEFAULT")?;
                column.sequence.iter().try_for_each(|options| names::free_sequence(self.ddl, options))?;
                alter(&self.name, &format!("ADD {}", statements::identity(column, false).unwrap_or_default()))
            }
            ColumnChange::SetIdentity(when) => alter(&self.name, &format!("SET GENERATED {when}")),
            // From version 17 a partition has its parent's identity.
            ColumnChange::DropIdentity => {
                alter(if version::MAJOR >= 17 { &home } else { &self.name }, "DROP IDENTITY IF EXISTS")
            }
            ColumnChange::SetExpression(column) => self.set_expression(&home, name, column),
            ColumnChange::DropExpression => {
                self.store_virtual(&home, name)?;
                alter(&home, "DROP EXPRESSION IF EXISTS")?;
                self.tell_other_sources(&home, name, name)
            }
            ColumnChange::SetStorage(storage) => alter(&self.name, &format!("SET STORAGE {storage}")),
        }
    }

    fn add(&self, table: &Name, column: &Attribute) -> Result {
        let name = ident(&column.name);
        if column.generated.is_some() {
            return self.alter_table(table, &format!("ADD COLUMN {}", statements::column(column, false)));
        }
        let value = missing_value(column)?;
        let add = format!("ADD COLUMN {name} {}{}", column.type_name, if column.not_null { " NOT NULL" } else { "" });
        // An explicit NULL keeps a domain's own default from filling the column. One that refuses NULL has had the
        // publisher rewrite the table, which is then copied again.
        let filling = format!("{add} DEFAULT {}", value.as_deref().map_or("NULL".into(), literal));
        if value.is_some() {
            self.alter_table(table, &filling)?;
        } else if self.ddl.attempt(|| self.alter_table(table, &filling))?.is_some() {
            self.alter_table(table, &add)?;
        }
        self.alter_table(table, &format!("ALTER COLUMN {name} {}", setting_default(column.default.as_deref())))?;
        tables::feeding(table)?.iter().try_for_each(|state| columns::added(state.id, &column.name, value.as_deref()))
    }

    /// The indexes and constraints that go with the column are made again if the publisher has them by the next check.
    fn drop(&self, table: &Name, name: &str) -> Result {
        let mut ours = Vec::new();
        for part in self.ddl.store().our_parts_of(self.object.oid)? {
            ours.extend(parts::find(self.ddl, &self.name, &part)?.map(|_| part));
        }
        guard::drop_column(self.ddl, table, name)?;
        for part in ours {
            if self.terms.evidence == Evidence::Inferred && parts::find(self.ddl, &self.name, &part)?.is_none() {
                self.ddl.store().forget(&part.key)?;
                self.ddl
                    .pending()
                    .await_successor(self.object.oid, if part.is_unique() { Kind::Key } else { part.kind() })?;
            }
        }
        tables::feeding(table)?.iter().try_for_each(|state| columns::dropped(state.id, name))
    }

    fn rename(&self, table: &Name, from: &str, to: &str) -> Result {
        self.alter_table(table, &format!("RENAME COLUMN {} TO {}", ident(from), ident(to)))?;
        tables::feeding(table)?.iter().try_for_each(|state| columns::renamed(state.id, from, to))?;
        self.tell_other_sources(table, from, to)
    }

    /// They go on sending the column under the name that they have for it, or compute it on its way.
    fn tell_other_sources(&self, table: &Name, from: &str, to: &str) -> Result {
        for state in tables::feeding(table)?.iter().filter(|state| Some(state.id) != self.source) {
            if from != to || self.terms.policy.holds_other_rows() {
                let mut places = columns::places(state.id)?;
                places.follow_rename(from, to);
                columns::set_places(state.id, &places)?;
            }
        }
        Ok(())
    }

    /// A root that is not published has no places. When a copy ahead of the stream has renamed or dropped one of its
    /// columns, its description has to say so, or the reports still to come would alter the wrong ones.
    fn tell_root(&self, root: &Name, from: &str, to: Option<&str>) -> Result {
        let is_ahead = self.terms.when == When::Copying && self.terms.evidence == Evidence::Reported;
        if !is_ahead || *root == self.name || self.terms.policy.sharing != Sharing::Sole {
            return Ok(());
        }
        for mut described in self.ddl.store().named(Kind::Table, root)? {
            if let Details::Table(table) = &mut described.details
                && table.published.is_none()
            {
                match to {
                    Some(to) => table
                        .columns
                        .iter_mut()
                        .filter(|column| column.name == from)
                        .for_each(|column| column.name = to.into()),
                    None => table.columns.retain(|column| column.name != from),
                }
                self.ddl.store().amend(&described.key, &described)?;
            }
        }
        Ok(())
    }

    fn retype(&self, table: &Name, column: &str, type_name: &str, old_values: OldValues) -> Result {
        let name = ident(column);
        let change = format!("ALTER COLUMN {name} TYPE {type_name}");
        match old_values {
            // The publisher adds or removes a time zone without a rewrite only under UTC.
            OldValues::Cast => return role::with_settings(&ONE_TIME_ZONE, || self.alter_table(table, &change)),
            OldValues::Reread => return retype_by_text(self.ddl, table, column, type_name),
            OldValues::Discard => guard::lift_foreign_keys(self.ddl, table)?,
        }
        let children = "SELECT EXISTS (SELECT FROM pg_inherits WHERE inhparent = to_regclass($1))";
        let has_children = spi::one(children, &[&table.quoted()])?.flag();
        // A failed attempt gives up its lock. A child's copier could then make the change and bring its rows.
        if has_children && let Some(owner) = local::relation_owner(table)? {
            self.ddl.run_in(owner, &table.schema, &format!("LOCK {table}"))?;
        }
        if self.ddl.attempt(|| self.alter_table(table, &change))?.is_none() {
            return Ok(());
        }
        // Rows that are still there are about to be rewritten, but only capture says so of a child's or a partition's.
        if !has_children || !self.ddl.subscription.polls_schema() {
            let discarding = format!("ALTER COLUMN {name} DROP DEFAULT, {change} USING NULL");
            return self.alter_table(table, &discarding).map_err(|error| name_obstacle(error, table, column));
        }
        if self.ddl.attempt(|| retype_by_text(self.ddl, table, column, type_name))?.is_none() {
            return Ok(());
        }
        let mut waiting = tables::feeding(table)?;
        waiting
            .retain(|state| state.subscription == self.ddl.subscription.id && !state.is_live() && state.replace_rows);
        waiting.iter().try_for_each(sources::clear_unless_merged)?;
        retype_by_text(self.ddl, table, column, type_name)
    }

    /// A virtual column has no values that it could keep as a plain one.
    fn store_virtual(&self, table: &Name, name: &str) -> Result {
        let sql = "SELECT format('ADD COLUMN %I %s GENERATED ALWAYS AS (%s) STORED', attname, format_type(atttypid, atttypmod), pg_get_expr(adbin, adrelid))
            FROM pg_attribute JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum) WHERE attrelid = to_regclass($1) AND attname = $2::name AND attgenerated = 'v'";
        let Some(add) = spi::one(sql, &[&table.quoted(), &name])?.value::<Option<String>>()? else { return Ok(()) };
        guard::drop_virtual_column(self.ddl, table, name)?;
        self.alter_table(table, &add)
    }

    /// Before version 17 the column has to be made again, and its indexes with it.
    fn set_expression(&self, table: &Name, name: &str, column: &Attribute) -> Result {
        let expression = column.generated.as_deref().and_then(|text| text.rsplit_once(' ')).unwrap_or_default().0;
        if version::MAJOR >= 17 {
            return self.alter_table(table, &format!("ALTER COLUMN {} SET EXPRESSION AS {expression}", ident(name)));
        }
        self.drop(table, name)?;
        self.add(table, &Attribute { name: name.into(), ..column.clone() })
    }
}

/// With no values to convert, these errors are about something that is built on the column.
fn name_obstacle(error: Error, table: &Name, column: &str) -> Error {
    if !error.is_any(&[sqlstate::FEATURE_NOT_SUPPORTED, sqlstate::UNDEFINED_FUNCTION]) {
        return error;
    }
    error.hint(format!(
        "A view, index, constraint, trigger or policy of yours needs the old type of {table}.{}. Save its definition and drop it, \
         and make it again once the subscription has gone on.",
        ident(column)
    ))
}

fn setting_default(default: Option<&str>) -> String {
    default.map_or("DROP DEFAULT".into(), |default| format!("SET DEFAULT {default}"))
}

fn missing_value(column: &Attribute) -> Result<Option<String>> {
    match column.missing.as_deref().and_then(|array| array.strip_prefix('{')?.strip_suffix('}')) {
        // Only a quoted element is parsed as an array: that of `box` has bare commas in it.
        Some(element) if element.starts_with('"') => spi::one("SELECT ($1::text[])[1]", &[&column.missing])?.value(),
        Some("NULL") | None => Ok(None),
        Some(element) => Ok(Some(element.to_owned())),
    }
}
