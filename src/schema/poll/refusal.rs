//! Asks the publisher before a row is given up. The publisher took it, so what refuses it here may be out of date.
use super::{Described, loosen, partitions, types};
use crate::catalog::subscription::Subscription;
use crate::catalog::tables::{self, TableState};
use crate::error::{Error, Kind, Result};
use crate::pg::{Oid, spi, xact};
use crate::publisher::{position, questions};
use crate::retry;
use crate::schema::object::{Details, Object, table_key};
use crate::schema::{Ddl, align};
use crate::sqlstate;
use plan::{Refusal, When};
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
            crate::schema::named::create_for(subscription, lsn, error)?;
            self.0.retain(|_, inquiry| lsn < inquiry.through);
            self.0.insert(key(oid, error), Inquiry { through: Lsn(lsn.0.saturating_add(1)), is_exhausted: true });
            return Ok(());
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
        && (error.is_any(&[
            sqlstate::class::CONSTRAINT,
            sqlstate::class::SYNTAX_OR_ACCESS,
            sqlstate::class::SCHEMA_NAME,
        ]) || ["enum_in", ""].contains(&error.routine.as_str()));
    (oid, if has_names { error.message.clone() } else { format!("{} {}", error.code, error.routine) })
}

fn relax(ddl: Ddl<'_>, state: &TableState, described: &Described, error: &Error) -> Result {
    let when = When::Refused(refusal(error, &described.objects));
    types::follow(ddl, &described.objects, when)?;
    align::add_labels(ddl, &described.objects)?;
    let mut family = described.objects.clone();
    if described.table().is_none() {
        // The table is gone, and nothing says any longer what its last rows had to pass.
        let Some(stored) = ddl.store().ours(&table_key(state.remote_oid))? else { return Ok(()) };
        family = ddl.store().our_parts_of(stored.oid)?;
        family.retain(|part| !error.quotes(&part.name.name));
        family.push(stored);
    } else if state.is_live() && partitions::has_misrouted(ddl, state, &family)? {
        return state.clone().copy_again(ddl.subscription, partitions::CHANGED, ddl.lsn);
    }
    if error.code == sqlstate::NOT_NULL_VIOLATION {
        allow_null(&mut family, state, described, error);
    }
    loosen(ddl, state, &family, when)?;
    if error.routine == "ExecFindPartition" && described.table().is_some() {
        types::create_missing(ddl, &family)?;
        partitions::follow(ddl, state, &family, When::Behind)?;
    }
    Ok(())
}

fn refusal<'a>(error: &Error, objects: &'a [Object]) -> Refusal<'a> {
    let labels = objects
        .iter()
        .flat_map(|object| if let Details::Enum { labels } = &object.details { &labels[..] } else { &[] });
    match error.routine.as_str() {
        "enum_in" => labels
            .map(|(_, label)| label)
            .find(|label| error.quotes(label))
            .map_or(Refusal::Other, |label| Refusal::Label(label)),
        "record_in" => Refusal::Record,
        _ if error.code.starts_with(sqlstate::class::CONSTRAINT) => Refusal::Constraint,
        _ => Refusal::Other,
    }
}

/// The NOT NULL of a column that has been altered since may have been dropped and set again. The next check sets it here.
fn allow_null(family: &mut [Object], state: &TableState, described: &Described, error: &Error) {
    let then = &state.membership;
    let Some(table) = family.iter().filter(|object| object.oid == state.remote_oid).find_map(Object::as_table) else {
        return;
    };
    let mut names = Vec::new();
    for (name, &number) in &then.numbers {
        let version_now = described.published().and_then(|now| now.membership.definition.column_version(number));
        // The refused transaction may have renamed the column, and has been rolled back.
        let now = table.columns.iter().find(|column| column.number == i32::from(number));
        let is_named = error.quotes(name) || now.is_some_and(|now| error.quotes(&now.name));
        if is_named && (version_now.is_none() || version_now != then.definition.column_version(number)) {
            names.extend(now.map(|now| now.name.clone()));
        }
    }
    for object in family {
        let Details::Table(table) = &mut object.details else { continue };
        for column in table.columns.iter_mut().filter(|column| names.contains(&column.name)) {
            column.not_null = false;
            column.not_null_name = None;
        }
    }
}

/// The row is of a schema that the publisher has had only for a while.
fn copy_if_ours(ddl: Ddl<'_>, mut state: TableState, described: &Described, error: &Error) -> Result {
    let is_ours = ddl.store().ours(&table_key(state.remote_oid))?.is_some();
    let is_partitions_fault = match error.routine.as_str() {
        "ExecFindPartition" => partitions::is_complete(&described.objects)? || is_altered(&state, described),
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
    let is_still_sent = |name: &String| {
        described.published().is_some_and(|table| table.columns.iter().any(|column| column.name == *name))
    };
    let reason = if is_ours && is_partitions_fault {
        partitions::CHANGED
    } else if has_our_types {
        "a row has a value that its type no longer has"
    } else if error.missing_column.as_ref().is_some_and(|name| !is_still_sent(name)) {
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
            WHERE i.oid IN ($2::oid, pg_partition_root($2::oid)) AND subscription = $1::integer AND definition->'unique' = 'true'
              AND EXISTS (SELECT FROM receiver.owned_object w WHERE (w.subscription, w.key) = (o.subscription, o.key) AND w.key <> '' AND is_created)";
        let Some(keys) = spi::one(sql, &[&subscription.id, &index])?.get().map(str::to_owned) else {
            self.0.insert(index, None);
            return Ok(());
        };
        let through = questions::ask(subscription, position::FLUSHED, &[])?.value()?;
        let sql = "SELECT bool_and(CASE split_part(key, ':', 1) WHEN 'pg_class' THEN EXISTS (SELECT FROM pg_index WHERE indexrelid = id AND indisvalid)
                                   ELSE EXISTS (SELECT FROM pg_constraint WHERE oid = id) END)
            FROM unnest($1::text[]) key, CAST(split_part(key, ':', 2) AS oid) id";
        if !questions::ask(subscription, sql, &[&keys])?.flag() {
            let name = crate::pg::table::relation_name(index);
            let message =
                format!("a row collides in unique index \"{name}\", which the publisher has dropped or replaced");
            return Err(Error::coded(Kind::Local, sqlstate::UNIQUE_VIOLATION, message)
                .hint("Drop it here too, with whatever depends on it."));
        }
        self.0.insert(index, Some(through));
        Ok(())
    }
}
