//! The steps on an object that holds no rows, and the renaming of any.
use super::Executor;
use crate::catalog::{column_history, life, tables};
use crate::error::Result;
use crate::pg::text::{Name, ident, literal};
use crate::pg::{Oid, spi};
use crate::row::{record, records};
use crate::schema::ddl::{Ddl, reference};
use crate::schema::object::{Details, Kind, Object};
use crate::schema::{guard, local, parts};
use description::plain_type;
use plan::ObjectChange;

impl Executor<'_> {
    pub(super) fn change_object(&self, change: &ObjectChange) -> Result {
        let Executor { ddl, object, owner, .. } = *self;
        let member = if object.kind() == Kind::Other { "COLUMN" } else { "ATTRIBUTE" };
        let action = match change {
            ObjectChange::RenameLabel { from, to } => format!("RENAME VALUE {} TO {}", literal(from), literal(to)),
            ObjectChange::AddLabel { label, before } => {
                let place = before.as_ref().map(|next| format!(" BEFORE {}", literal(next))).unwrap_or_default();
                format!("ADD VALUE {}{place}", literal(label))
            }
            ObjectChange::SetDefault(Some(default)) => format!("SET DEFAULT {default}"),
            ObjectChange::SetDefault(None) => "DROP DEFAULT".into(),
            ObjectChange::SetNotNull(true) => "SET NOT NULL".into(),
            ObjectChange::SetNotNull(false) => "DROP NOT NULL".into(),
            ObjectChange::ReleaseSharedColumns => return release_shared_columns(ddl, &object.name),
            ObjectChange::DropAttribute(name) => format!("DROP {member} IF EXISTS {}", ident(name)),
            ObjectChange::AddAttribute { name, type_name } => format!("ADD {member} {} {type_name}", ident(name)),
            ObjectChange::RenameAttribute { from, to } => format!("RENAME {member} {} TO {}", ident(from), ident(to)),
            ObjectChange::RetypeAttribute { name, type_name } => {
                format!("ALTER {member} {} TYPE {type_name}", ident(name))
            }
            ObjectChange::SetSequenceOptions(options) => options.clone(),
            ObjectChange::Replace(statement) => return ddl.run_in(owner, &object.name.schema, statement),
            // Made anew, it adopts the partitions' indexes.
            ObjectChange::Validate if object.kind() == Kind::Index => {
                ddl.attempt(|| guard::drop_part(ddl, &ddl.table_of(object)?, object, self.terms.evidence))?;
                return parts::create(ddl, object);
            }
            ObjectChange::Validate => {
                let sql =
                    format!("ALTER TABLE {} VALIDATE CONSTRAINT {}", ddl.table_of(object)?, ident(&object.name.name));
                return ddl
                    .best_effort("validated", object, || parts::validating(owner, object, || ddl.run(owner, &sql)));
            }
        };
        ddl.run_in(owner, &object.name.schema, &format!("ALTER {} {} {action}", object.word(), reference(object)))
    }
}

/// Each value becomes what its text is read as.
pub fn retype_by_text(ddl: Ddl<'_>, table: &Name, column: &str, type_name: &str) -> Result {
    let Some(owner) = local::relation_owner(table)? else { return Ok(()) };
    let name = ident(column);
    let value = format!("CASE WHEN num_nulls({name}) = 0 THEN format('%s', {name})::{} END", plain_type(type_name));
    let sql = format!(
        "ALTER TABLE {table} ALTER COLUMN {name} DROP DEFAULT, ALTER COLUMN {name} TYPE {type_name} USING {value}"
    );
    ddl.run_in(owner, &table.schema, &sql)
}

fn release_shared_columns(ddl: Ddl<'_>, type_name: &Name) -> Result {
    let sql = "SELECT nspname, relname, attname FROM pg_type t JOIN pg_attribute ON atttypid IN (t.oid, typarray) AND attinhcount = 0 AND NOT attisdropped
        JOIN pg_class c ON c.oid = attrelid AND relkind IN ('r', 'p') JOIN pg_namespace n ON n.oid = relnamespace WHERE t.oid = to_regtype($1)";
    record! { struct User { schema: String, table: String, column: String } }
    for user in records::<User>(spi::query(sql, &[&type_name.quoted()])?)? {
        let table = Name::new(&user.schema, &user.table);
        if !tables::feeding(&table)?.is_empty() {
            retype_by_text(ddl, &table, &user.column, "text")?;
        }
    }
    Ok(())
}

/// The text of a type's values has changed. Any type that is not built in may hold that one.
pub(super) fn outdate_parked_values(ddl: Ddl<'_>) -> Result {
    for mut state in tables::all(ddl.subscription.id)?.into_iter().filter(|state| state.has_parked_at(ddl.lsn)) {
        if column_history::latest(state.id)?.unwrap_or_default().iter().any(|column| column.base.is_some()) {
            state.copy_again(ddl.subscription, life::OUTDATES_PARKED, ddl.lsn)?;
        }
    }
    Ok(())
}

pub fn rename(ddl: Ddl<'_>, owner: Oid, old: &Object, new: &Name) -> Result {
    let from = ident(&old.name.name);
    let to = ident(&new.name);
    let sql = match &old.details {
        Details::Extension => return Ok(()),
        // Other sources may have their tables in it.
        Details::Schema if old.remote_schema.is_some() => return ddl.ensure_schema(&new.name),
        Details::Schema => {
            ddl.run(ddl.subscription.owner(), &format!("ALTER SCHEMA {from} RENAME TO {to}"))?;
            return ddl.store().rename_schema(&old.name.name, &new.name);
        }
        Details::DomainCheck { domain, .. } => format!("ALTER DOMAIN {domain} RENAME CONSTRAINT {from} TO {to}"),
        Details::Index(_) => format!("ALTER INDEX {}.{from} RENAME TO {to}", ident(&ddl.table_of(old)?.schema)),
        Details::Check(_) | Details::Key(_) | Details::ForeignKey(_) => {
            format!("ALTER TABLE {} RENAME CONSTRAINT {from} TO {to}", ddl.table_of(old)?)
        }
        // It moves to another schema with its table.
        Details::Sequence { .. } if old.table.is_some() && old.name.name == new.name => return Ok(()),
        _ => return move_and_rename(ddl, owner, old.clone(), new),
    };
    ddl.run_in(owner, &new.schema, &sql)
}

pub fn move_and_rename(ddl: Ddl<'_>, owner: Oid, mut object: Object, new: &Name) -> Result {
    let alter = |object: &Object, action: String| {
        ddl.run_in(owner, &new.schema, &format!("ALTER {} {} {action}", object.word(), reference(object)))
    };
    if object.name.schema != new.schema {
        ddl.ensure_schema(&new.schema)?;
        alter(&object, format!("SET SCHEMA {}", ident(&new.schema)))?;
        object.name.schema = new.schema.clone();
    }
    if object.name.name != new.name {
        alter(&object, format!("RENAME TO {}", ident(&new.name)))?;
    }
    Ok(())
}
