//! Asks the publisher before a row is given up. The publisher took it, so what refuses it here may be out of date.
use super::{Described, When, definition, layout, parts, tables_in, types};
use crate::catalog::subscription::Subscription;
use crate::catalog::tables::{self, TableState};
use crate::error::{Error, Kind, Result};
use crate::pg::{Oid, spi, xact};
use crate::publisher::{Publisher, catalog, position};
use crate::retry;
use crate::schema::columns::{self, Editor};
use crate::schema::ddl::{Ddl, relation_owner};
use crate::schema::object::{Attribute, Details, Object, table_key};
use crate::schema::reconcile;
use std::collections::HashMap;
use stream::Lsn;

/// The refusals that have been asked about.
#[derive(Default)]
pub struct Inquiries(HashMap<(u32, String), Inquiry>);

struct Inquiry {
    /// The answer holds for every transaction that commits before this.
    through: Lsn,
    is_exhausted: bool,
}

impl Inquiries {
    /// `error` has refused a change to the publisher's table `oid`, committed at `lsn`.
    pub fn is_worth_asking(&self, subscription: &Subscription, oid: u32, lsn: Lsn, error: &Error) -> bool {
        (retry::may_be_outdated(subscription, error) || retry::lacks_named_object(subscription, error))
            && self.find(oid, lsn, error).is_none_or(|known| !known.is_exhausted)
    }

    fn find(&self, oid: u32, lsn: Lsn, error: &Error) -> Option<&Inquiry> {
        self.0.get(&key(oid, error)).filter(|inquiry| lsn < inquiry.through)
    }

    /// The first time, follows what the publisher has relaxed; the second time, may choose a new copy. No local
    /// transaction is open, and the change is to be tried again.
    pub fn ask(&mut self, subscription: &Subscription, oid: u32, lsn: Lsn, error: &Error) -> Result {
        if retry::lacks_named_object(subscription, error) {
            self.0.retain(|_, inquiry| lsn < inquiry.through);
            self.0.insert(key(oid, error), Inquiry { through: Lsn(lsn.0.saturating_add(1)), is_exhausted: true });
            return crate::schema::named::create_for(subscription, lsn, error);
        }
        let is_repeat = self.find(oid, lsn, error).is_some();
        let through = xact::transaction(|| {
            let described = Described::ask(subscription, oid)?;
            let ddl = Ddl { subscription, lsn: described.lsn };
            match tables::by_oid(subscription.id, oid)? {
                Some(state) if is_repeat => copy_if_ours(ddl, state, &described, error)?,
                Some(state) => relax(ddl, &state, &described, error)?,
                None => {}
            }
            Ok(described.lsn)
        })?;
        self.0.retain(|_, inquiry| lsn < inquiry.through);
        // A standby's position may be that of the very commit.
        self.0.insert(
            key(oid, error),
            Inquiry { through: through.max(Lsn(lsn.0.saturating_add(1))), is_exhausted: is_repeat },
        );
        Ok(())
    }
}

/// Only the names of types and constraints make a refusal another one. What users' code raises may have values in it.
fn key(oid: u32, error: &Error) -> (u32, String) {
    let has_names = !error.is_users_own
        && (["23", "42", "3F"].iter().any(|class| error.code.starts_with(class))
            || ["enum_in", ""].contains(&error.routine.as_str()));
    (oid, if has_names { error.message.clone() } else { format!("{} {}", error.code, error.routine) })
}

fn relax(ddl: Ddl<'_>, state: &TableState, described: &Described, error: &Error) -> Result {
    types::follow(ddl, &described.objects, When::Refused(error))?;
    reconcile::add_enum_labels(ddl, &described.objects)?;
    if described.table().is_none() {
        return relax_gone(ddl, state, error);
    }
    if state.is_live() && layout::has_misrouted(ddl, state, &described.objects)? {
        return state.clone().copy_again(ddl.subscription, layout::CHANGED, ddl.lsn);
    }
    parts::follow(ddl, &described.objects, When::Refused(error))?;
    definition::drop_generated(ddl, &described.objects)?;
    match error.code.as_str() {
        "23502" => allow_null(ddl, state, described, error, &|name| {
            let then = &state.membership;
            let now = |number: i16| described.published()?.membership.definition.column_version(number);
            then.numbers.get(name).is_some_and(|&number| then.definition.column_version(number) != now(number))
        }),
        _ if error.routine == "ExecFindPartition" => {
            types::create_missing(ddl, &described.objects)?;
            layout::follow(ddl, state, &described.objects, When::Early).map(drop)
        }
        _ => Ok(()),
    }
}

/// Nothing says any longer what the table's last rows had to pass.
fn relax_gone(ddl: Ddl<'_>, state: &TableState, error: &Error) -> Result {
    let Some(stored) = ddl.store().ours(&table_key(state.remote_oid))? else { return Ok(()) };
    let mut family: Vec<Object> = ddl.store().our_parts_of(stored.oid)?;
    family.retain(|part| !error.quotes(&part.name.name));
    family.push(stored.clone());
    parts::follow(ddl, &family, When::Refused(error))?;
    let gone = Described { oid: stored.oid, objects: vec![stored], lsn: ddl.lsn };
    if error.code == "23502" { allow_null(ddl, state, &gone, error, &|_| true) } else { Ok(()) }
}

/// Also where NOT NULL has been dropped and set again, which `is_altered` tells by a column's name here. The next check
/// then sets it again.
fn allow_null(
    ddl: Ddl<'_>,
    state: &TableState,
    described: &Described,
    error: &Error,
    is_altered: &dyn Fn(&str) -> bool,
) -> Result {
    // The refused transaction may have renamed the column, and has been rolled back.
    let name_now = |here: &str| {
        let number = state.membership.numbers.get(here)?;
        described
            .published()?
            .membership
            .numbers
            .iter()
            .find(|(_, same)| *same == number)
            .map(|(name, _)| name.as_str())
    };
    for (object, new) in tables_in(&described.objects) {
        // A parent that is published on its own has not refused the row.
        if ![0, state.remote_oid].contains(&object.under) {
            continue;
        }
        let Some(table) = layout::local_name(ddl, object)? else { continue };
        let Some(owner) = relation_owner(&table)? else { continue };
        let mut stored = ddl.store().ours(&object.key)?;
        let editor = Editor { ddl, table, owner };
        for here in columns::local_columns(&editor.table)?.iter().filter(|here| here.not_null) {
            let now = name_now(&here.name).and_then(|name| new.columns.iter().find(|column| column.name == name));
            let is_named = error.quotes(&here.name) || now.is_some_and(|now| error.quotes(&now.name));
            if !(is_named && is_altered(&here.name) || now.is_some_and(|now| !now.not_null)) {
                continue;
            }
            let is_ours = match stored.as_mut().map(|stored| &mut stored.details) {
                Some(Details::Table(old)) => {
                    let is_it =
                        |was: &&mut Attribute| now.map_or(was.name == here.name, |now| was.number == now.number);
                    old.columns
                        .iter_mut()
                        .find(is_it)
                        .is_some_and(|was| std::mem::take(&mut was.not_null) | was.not_null_name.take().is_some())
                }
                _ => editor.has_set_not_null(&here.name)?,
            };
            if is_ours {
                editor.relax(&here.name)?;
                stored.iter().try_for_each(|stored| ddl.store().amend(&stored.key, stored))?;
            }
        }
    }
    Ok(())
}

/// The row is of a schema that the publisher has had only for a while.
fn copy_if_ours(ddl: Ddl<'_>, mut state: TableState, described: &Described, error: &Error) -> Result {
    let is_ours = ddl.store().ours(&table_key(state.remote_oid))?.is_some();
    let is_partitions_fault = match error.routine.as_str() {
        "ExecFindPartition" => layout::is_complete(&described.objects)? || is_altered(&state, described),
        routine => routine == "ExecPartitionCheckEmitError",
    };
    let mut has_our_types = false;
    for object in &described.objects {
        let is_named = match object.details {
            Details::Enum { .. } => error.routine == "enum_in",
            Details::Composite { .. } => error.routine == "record_in",
            _ => false,
        };
        has_our_types |= is_named && ddl.store().ours(&object.key)?.is_some();
    }
    let is_still_sent = |table: &catalog::Published| table.columns.iter().any(|column| error.quotes(&column.name));
    let reason = if is_ours && is_partitions_fault {
        layout::CHANGED
    } else if has_our_types {
        "a row has a value that its type no longer has"
    } else if error.kind == Kind::Setup && error.code == "42703" && !described.published().is_some_and(is_still_sent) {
        "a row has a column that the table no longer has"
    } else {
        return Ok(());
    };
    if state.is_live() || state.state == tables::Phase::Copied {
        state.copy_again(ddl.subscription, reason, ddl.lsn)
    } else {
        Ok(())
    }
}

fn is_altered(state: &TableState, described: &Described) -> bool {
    described.published().is_some_and(|now| now.membership.partitions != state.membership.partitions)
}

/// Says whether the unique indexes that rows collide in are still the publisher's.
#[derive(Default)]
pub struct Confirmed(
    /// Up to which position. An index of the user's has none.
    HashMap<Oid, Option<Lsn>>,
);

impl Confirmed {
    /// An error if `index` was made here after one that the publisher has dropped, perhaps before `lsn`.
    pub fn require(&mut self, subscription: &Subscription, index: Oid, lsn: Lsn) -> Result {
        if !subscription.polls_schema()
            || self.0.get(&index).is_some_and(|through| through.is_none_or(|through| lsn < through))
        {
            return Ok(());
        }
        // A mapped table's indexes have names of their own, so each of that table's is asked about.
        let sql = "SELECT array_agg(key) FROM pg_class i JOIN pg_namespace n ON n.oid = relnamespace JOIN pg_index ON indexrelid = i.oid, LATERAL (
                SELECT * FROM receiver.remote_object WHERE definition->'name' = jsonb_build_object('schema', nspname, 'name', relname)
                UNION ALL SELECT o.* FROM receiver.table_state t JOIN receiver.remote_object o ON definition->'table_oid' = to_jsonb(remote_oid)
                WHERE t.subscription = $1::integer AND local_oid = indrelid::bigint AND (local_schema, local_name) <> (remote_schema, remote_name)) o
            WHERE i.oid IN ($2::oid, pg_partition_root($2::oid)) AND subscription = $1::integer AND is_ours AND definition->'unique' = 'true'";
        let Some(keys) = spi::one(sql, &[&subscription.id, &index])?.get().map(str::to_owned) else {
            self.0.insert(index, None);
            return Ok(());
        };
        let mut publisher = Publisher::of(subscription)?.sql()?;
        let through = position::flushed(&mut publisher)?;
        let sql = "SELECT bool_and(CASE split_part(key, ':', 1) WHEN 'pg_class' THEN EXISTS (SELECT FROM pg_index WHERE indexrelid = id AND indisvalid)
                                   ELSE EXISTS (SELECT FROM pg_constraint WHERE oid = id) END)
            FROM unnest($1::text[]) key, CAST(split_part(key, ':', 2) AS oid) id";
        if !publisher.one(sql, &[&keys])?.flag() {
            let name = crate::pg::table::relation_name(index);
            let message =
                format!("a row collides in unique index \"{name}\", which the publisher has dropped or replaced");
            return Err(
                Error::coded(Kind::Local, "23505", message).hint("Drop it here too, with whatever depends on it.")
            );
        }
        self.0.insert(index, Some(through));
        Ok(())
    }
}
