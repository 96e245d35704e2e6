//! Frees a name here that the publisher has passed on to another object.
use crate::catalog::registry::Entry;
use crate::catalog::tables::{self, Phase, TableState};
use crate::catalog::{column_history, control, mapping, owners};
use crate::error::Result;
use crate::pg::text::{self, Name, ident};
use crate::pg::{Oid, process, spi};
use crate::publisher::questions;
use crate::row::record;
use crate::schema::local::{self, relation_owner};
use crate::schema::object::{Details, Kind, Object, table_key};
use crate::schema::{Ddl, align, execute, follow, guard};
use plan::guard::Claim;
use plan::{Evidence, Replacement, Sharing, Storage};

/// Within the 63 bytes of a name.
fn with_suffix(name: &str, suffix: &str) -> String {
    let end = (0..=name.len().min(63 - suffix.len())).rfind(|&end| name.is_char_boundary(end)).unwrap_or(0);
    format!("{}{suffix}", &name[..end])
}

fn suffix(object: &Object) -> String {
    format!("_replaced_{}", object.oid)
}

pub fn is_set_aside(object: &Object) -> bool {
    object.name.name.ends_with(&suffix(object))
}

/// Renames the type, index or key of ours that has the name which `new` needs. It gets its right name later, if it has one.
pub fn free(ddl: Ddl<'_>, new: &Object) -> Result {
    let space = |kind: Kind| match kind {
        kind if kind.is_type() => Some(Kind::Enum),
        Kind::Index | Kind::Key | Kind::Sequence => Some(Kind::Index),
        _ => None,
    };
    for holder in ddl.store().ours_named(&new.name)? {
        if holder.key != new.key
            && holder.remote_schema == new.remote_schema
            && space(new.kind()).is_some()
            && space(holder.kind()) == space(new.kind())
        {
            set_aside(ddl, &holder)?;
        }
    }
    Ok(())
}

pub fn set_aside(ddl: Ddl<'_>, holder: &Object) -> Result {
    let name = Name::new(&holder.name.schema, &with_suffix(&holder.name.name, &suffix(holder)));
    let renamed = Object { name, ..holder.clone() };
    ddl.attempt(|| align::rename(ddl, holder, &renamed).and_then(|()| ddl.store().amend(&holder.key, &renamed)))
        .map(drop)
}

/// Before the tables in `objects` are created. A table that the stream still writes to is left for [`free_table`].
pub fn clear_for(ddl: Ddl<'_>, objects: &[Object]) -> Result {
    let mut missing = Vec::new();
    for (new, _) in super::tables_in(objects) {
        let is_streamed = |holder: &Object| {
            Ok::<_, crate::error::Error>(
                tables::by_oid(ddl.subscription.id, holder.oid)?.is_some_and(|state| state.is_live()),
            )
        };
        match holder_of(ddl, &new.remote_name())? {
            Some(holder) if holder.oid != new.oid && !is_streamed(&holder)? => vacate(ddl, &holder)?,
            _ => {}
        }
        // It is a partition of a new root now, and its rows come again through that.
        if missing.contains(&new.under)
            && let Some(old) = ddl.store().ours(&new.key)?
            && !is_streamed(&old)?
        {
            archive(ddl, &old)?;
        }
        if new.under == new.oid && ddl.local_owner(new)?.is_none() {
            missing.push(new.oid);
        }
    }
    Ok(())
}

/// `name` is the publisher's.
fn holder_of(ddl: Ddl<'_>, name: &Name) -> Result<Option<Object>> {
    let all = ddl.store().ours_named(&mapping::in_local_schema(ddl.subscription.id, name)?)?;
    Ok(all.into_iter().find(|object| object.kind() == Kind::Table && object.remote_name() == *name))
}

/// The table with this OID has `name` on the publisher. Another that has it here gives way, if it can.
pub fn free_table(ddl: Ddl<'_>, name: &Name, oid: u32) -> Result {
    let state = tables::by_name(ddl.subscription.id, name)?.filter(|state| ![0, oid].contains(&state.remote_oid));
    let holder = match &state {
        Some(state) => Some(ddl.store().ours(&table_key(state.remote_oid))?.unwrap_or(Object {
            oid: state.remote_oid,
            ..Object::named(name.clone(), Details::Table(Box::default()))
        })),
        None => holder_of(ddl, name)?.filter(|holder| holder.oid != oid),
    };
    let Some(holder) = holder else { return Ok(()) };
    if is_worker(ddl) && state.is_some_and(|state| !state.is_live() && state.state != Phase::Unpublished) {
        control::dismiss(ddl.subscription.key(), Entry::copier_pids)?;
    }
    vacate(ddl, &holder)?;
    let stayer = tables::by_name(ddl.subscription.id, name)?;
    stayer
        .filter(|state| state.remote_oid == holder.oid && state.is_live())
        .map_or(Ok(()), |state| take_over(ddl, state, oid))
}

/// A table that is gone on the publisher, and could not be archived, stands for the one with this OID from now on.
fn take_over(ddl: Ddl<'_>, mut state: TableState, oid: u32) -> Result {
    let policy = state.policy()?;
    if policy.sharing == Sharing::Tenant {
        return Ok(());
    }
    let is_copied_again = state.keeps_versions() || policy.storage == Storage::Sql;
    let successor =
        tables::by_oid(ddl.subscription.id, oid)?.filter(|successor| is_copied_again || !successor.is_live());
    if let Some(successor) = successor {
        if !successor.is_live() && is_worker(ddl) {
            control::dismiss(ddl.subscription.key(), Entry::copier_pids)?;
        }
        ddl.store().ours(&table_key(oid))?.map_or(Ok(()), |table| archive(ddl, &table))?;
        ddl.store().forget_with_parts(oid)?;
        successor.remove()?;
    }
    if !is_copied_again {
        return Ok(());
    }
    ddl.store().forget_with_parts(state.remote_oid)?;
    state.remote_oid = oid;
    column_history::record(&state, ddl.lsn, &[])?;
    state.copy_again(ddl.subscription, "another table has taken its name on the publisher", ddl.lsn)
}

fn is_worker(ddl: Ddl<'_>) -> bool {
    ddl.subscription.key().with(|entry| entry.worker.pid) == process::pid()
}

/// The holder takes the name that it has on the publisher now, or is archived if it has none.
fn vacate(ddl: Ddl<'_>, holder: &Object) -> Result {
    let sql =
        "SELECT nspname, relname FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE c.oid = $1::oid";
    let now: Option<Name> = questions::ask(ddl.subscription, sql, &[&holder.oid])?.found()?;
    let Some(mut name) = now else { return archive(ddl, holder) };
    let state = tables::by_oid(ddl.subscription.id, holder.oid)?;
    // It is ahead of the stream, and has the name by right.
    if name == holder.remote_name() && state.as_ref().is_none_or(|state| !state.is_live()) {
        return Ok(());
    }
    // Tables have swapped names, or this one has its own back by now. The next check gives it the right one.
    let local = |name: &Name| mapping::in_local_schema(ddl.subscription.id, name);
    if relation_owner(&local(&name)?)?.is_some() || tables::by_name(ddl.subscription.id, &name)?.is_some() {
        name.name = with_suffix(&name.name, &suffix(holder));
    }
    match state {
        Some(mut state) => follow::rename(ddl, &mut state, &name),
        None => {
            let name = local(&name)?;
            follow::rename_table(ddl, &holder.name, &name).and_then(|()| ddl.store().rename_table(&holder.name, &name))
        }
    }
}

/// Whether a person has built on the table here, and would not want that to go to the archive with it.
fn is_built_on(table: &Name) -> Result<bool> {
    let sql = "SELECT relacl IS NOT NULL OR EXISTS (
            SELECT FROM pg_depend WHERE refclassid = c.tableoid AND refobjid = c.oid AND deptype IN ('n', 'a')
              AND classid = ANY ('{pg_rewrite,pg_trigger,pg_policy,pg_publication_rel,pg_proc}'::regclass[]))
        FROM pg_class c WHERE oid = to_regclass($1)";
    Ok(spi::one(sql, &[&table.quoted()])?.flag())
}

/// Moves a table of ours to a schema beside its own, where it takes the place of an earlier one of its name.
pub fn archive(ddl: Ddl<'_>, table: &Object) -> Result {
    let state = tables::by_oid(ddl.subscription.id, table.oid)?;
    let is_bound = |state: &TableState| {
        let is_own = state.policy()?.replacement() == Replacement::RemoveAll;
        Ok::<_, crate::error::Error>(state.is_mapped() || !is_own || !state.may_replace_rows(ddl.subscription))
    };
    // In a whole database that is the publisher's work, and is made again on the table that takes the name.
    let is_needed = !ddl.subscription.brings_all() && is_built_on(&table.name)?;
    if table.key.is_empty() || is_needed || state.as_ref().map_or(Ok(false), is_bound)? {
        return Ok(());
    }
    let found = local::relation(&table.name)?;
    if let Some(&local::Found { owner, .. }) = found.as_ref() {
        guard::drop_foreign_keys(ddl, &table.name, Evidence::Inferred)?;
        guard::detach(ddl, table, Evidence::Inferred)?;
        // It is kept for its rows alone.
        for part in ddl.store().our_parts_of(table.oid)? {
            if matches!(part.kind(), Kind::Index | Kind::Key) {
                ddl.attempt(|| guard::drop_part(ddl, &table.name, &part, Evidence::Inferred))?;
            }
        }
        let schema = with_suffix(&table.name.schema, "_replaced");
        let mut place = Name::new(&schema, &table.name.name);
        guard::drop_archived(ddl, &place)?;
        let move_to = |place: &Name| execute::move_and_rename(ddl, owner, table.clone(), place);
        if ddl.attempt(|| move_to(&place))?.is_some() {
            place.schema = with_suffix(&table.name.schema, &suffix(table));
            move_to(&place)?;
        }
        ddl.run_in(owner, &place.schema, &format!("COMMENT ON TABLE {place} IS {}", text::literal(ARCHIVED)))?;
    }
    ddl.store().forget_with_parts(table.oid)?;
    found.iter().try_for_each(|found| owners::claim(ddl.subscription.id, found.id(), ARCHIVE_KEY, Claim::Created))?;
    state.iter().try_for_each(|state| column_history::record(state, ddl.lsn, &[]).and_then(|()| state.remove()))
}

/// In place of the key of a description, which an archived table no longer has.
pub const ARCHIVE_KEY: &str = "archived";

const ARCHIVED: &str = "Replaced on the publisher. pg_receiver drops it when the next table of this name is replaced";

/// An identity's sequence may want the name of one that a serial column, or a table that has been renamed, still has.
pub fn free_sequence(ddl: Ddl<'_>, options: &str) -> Result {
    let name = options.strip_prefix("SEQUENCE NAME ").and_then(|rest| rest.rsplit_once(" INCREMENT "));
    let sql = "SELECT s.oid, s.relname, s.relowner, d.deptype = 'a' FROM pg_class s
        JOIN pg_depend d ON classid = s.tableoid AND objid = s.oid AND refclassid = s.tableoid AND deptype IN ('a', 'i')
        WHERE s.oid = to_regclass($2) AND s.relkind = 'S'
          AND EXISTS (SELECT FROM receiver.owned_object WHERE (object, class, subscription) = (refobjid, refclassid, $1::integer) AND is_created)";
    record! { struct Holder { oid: u32, name: String, owner: Oid, is_serial: bool } }
    let Some((name, _)) = name else { return Ok(()) };
    let Some(holder) = spi::one(sql, &[&ddl.subscription.id, &name])?.found::<Holder>()? else { return Ok(()) };
    if holder.is_serial && guard::drop_serial_sequence(ddl, name, holder.owner)? {
        return Ok(());
    }
    let aside = with_suffix(&holder.name, &format!("_replaced_{}", holder.oid));
    let schema = spi::one("SELECT (parse_ident($1))[1]", &[&name])?;
    ddl.run_in(holder.owner, schema.text(), &format!("ALTER SEQUENCE {name} RENAME TO {}", ident(&aside)))
}
