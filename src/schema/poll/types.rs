//! Types, sequences and functions, each known by its OID.
use super::{Findings, When, names};
use crate::catalog::tables;
use crate::error::Result;
use crate::pg::spi;
use crate::pg::text::{Name, ident, literal};
use crate::schema::create::{self, Within};
use crate::schema::ddl::{Ddl, reference};
use crate::schema::object::{Details, Kind, Object};
use crate::schema::store::Awaits;
use crate::schema::{alter, drop};
use description::diff;

fn is_followed(object: &&Object) -> bool {
    (Kind::Enum..Kind::Table).contains(&object.kind())
}

pub fn follow(ddl: Ddl<'_>, objects: &[Object], when: When<'_>) -> Result {
    let mut objects: Vec<&Object> = objects.iter().filter(is_followed).collect();
    objects.sort_by_key(|object| (object.kind(), object.oid));
    for &new in &objects {
        if ddl.store().is_ahead(&new.key, ddl.lsn)? {
            continue;
        }
        match ddl.store().ours(&new.key)?.map_or_else(|| take_name(ddl, new), |old| Ok(Some(old)))? {
            Some(old) if old.details == new.details && old.name == new.name => {}
            Some(old) => ddl.best_effort("altered", new, || change(ddl, old, new, when))?,
            None => {}
        }
    }
    follow_domain_checks(ddl, &objects, when)
}

/// For an object that is new to us. A sequence or function takes over its namesake, which is returned. A type cannot,
/// since columns hold values of the other.
fn take_name(ddl: Ddl<'_>, new: &Object) -> Result<Option<Object>> {
    let is_namesake = |old: &Object| {
        old.kind() == new.kind() && old.remote_schema == new.remote_schema && reference(old) == reference(new)
    };
    match new.kind() {
        Kind::Sequence | Kind::Function => {
            let Some(old) = ddl.store().ours_named(&new.name)?.into_iter().find(is_namesake) else { return Ok(None) };
            let taken = Object { key: new.key.clone(), oid: new.oid, ..old.clone() };
            ddl.store().amend(&old.key, &taken).map(|()| Some(taken))
        }
        Kind::Other | Kind::DomainCheck => Ok(None),
        _ => names::free(ddl, new).map(|()| None),
    }
}

fn change(ddl: Ddl<'_>, old: Object, new: &Object, when: When<'_>) -> Result {
    let details = match (&old.details, &new.details, when) {
        (Details::Enum { labels: before }, Details::Enum { labels }, _) => {
            Details::Enum { labels: labels_for_now(before, labels, when) }
        }
        (Details::Sequence { .. }, ..) | (.., When::Reached) => new.details.clone(),
        (Details::Domain { not_null: was, .. }, Details::Domain { definition, default, not_null, .. }, _) => {
            Details::Domain {
                definition: definition.clone(),
                default: default.clone(),
                not_null: *was && *not_null,
                not_null_name: None,
            }
        }
        (Details::Composite { .. } | Details::Other(_), _, When::Refused(error)) if error.routine != "record_in" => {
            old.details.clone()
        }
        (Details::Composite { .. } | Details::Other(_), _, When::Early) => old.details.clone(),
        _ => new.details.clone(),
    };
    let next = Object { details, asked: true, ..new.clone() };
    if old.name != new.name {
        names::free(ddl, new)?;
    }
    if is_misread(&old.details, &next.details) {
        if !matches!(when, When::Reached) {
            return Ok(());
        }
        copy_users(ddl, &old.name)?;
    }
    let old = park_labels(ddl, old, &next)?;
    alter::object(ddl, &old, &next)?;
    ddl.store().put(&next, ddl.lsn, None)
}

/// Older rows still come under a label's old name, so that is kept until a row has the new one.
fn labels_for_now(before: &[(u32, String)], now: &[(u32, String)], when: When<'_>) -> Vec<(u32, String)> {
    let is_wanted = |label: &str| match when {
        When::Early => false,
        When::Refused(error) => error.routine == "enum_in" && error.quotes(label),
        When::Copying | When::Reached => true,
    };
    let is_held = |label: &str| before.iter().any(|(_, old)| old == label);
    let label_for_now = |(oid, label): &(u32, String)| match before.iter().find(|(earlier, _)| earlier == oid) {
        Some(old) if !is_wanted(label) => Some(old.clone()),
        None if !is_wanted(label) && is_held(label) => None,
        _ => Some((*oid, label.clone())),
    };
    now.iter().filter_map(label_for_now).collect()
}

/// Whether a value's text has come to mean something else, so that rows may have been read in the old sense unnoticed.
fn is_misread<N, P>(old: &description::Details<N, P>, new: &description::Details<N, P>) -> bool {
    use description::Details::{Composite, Enum};
    match (old, new) {
        (Enum { labels: before }, Enum { labels }) => {
            before.iter().any(|(was, name)| labels.iter().any(|(oid, label)| label == name && oid != was))
        }
        (Composite { columns: before }, Composite { columns }) => {
            diff::dropped(before, columns).next().is_some()
                && columns.iter().any(|column| diff::earlier(before, column).is_none())
        }
        _ => false,
    }
}

/// Labels that take each other's names are first given names of their own.
fn park_labels(ddl: Ddl<'_>, mut old: Object, new: &Object) -> Result<Object> {
    let owner = ddl.local_owner(&old)?;
    if let (Details::Enum { labels: before }, Details::Enum { labels }, Some(owner)) =
        (&mut old.details, &new.details, owner)
    {
        for (was, name) in before {
            if labels.iter().any(|(oid, label)| label == name && oid != was) {
                let parked = format!("pg_receiver_renaming_{was}");
                let sql = format!("ALTER TYPE {} RENAME VALUE {} TO {}", old.name, literal(name), literal(&parked));
                ddl.run_in(owner, "", &sql)?;
                *name = parked;
            }
        }
    }
    Ok(old)
}

pub fn copy_users(ddl: Ddl<'_>, type_name: &Name) -> Result {
    let sql = "WITH RECURSIVE holder (oid) AS (
            SELECT to_regtype($2)::oid
            UNION SELECT t.oid FROM holder JOIN pg_type t
                ON holder.oid IN (typelem, typbasetype) OR typrelid IN (SELECT attrelid FROM pg_attribute WHERE atttypid = holder.oid))
        SELECT s.id FROM receiver.table_state s JOIN pg_type t ON typrelid = to_regclass(format('%I.%I', local_schema, local_name))
        WHERE subscription = $1::integer AND state <> 'unpublished' AND t.oid IN (TABLE holder)";
    let reason = format!("the values of type {type_name} have changed their meaning");
    for id in spi::column(sql, &[&ddl.subscription.id, &type_name.quoted()])? {
        match tables::by_id(id)? {
            Some(mut state) if state.is_live() && state.is_mirror(ddl.subscription) => {
                state.copy_again(ddl.subscription, &reason, ddl.lsn)?
            }
            Some(state) if state.is_live() => state.warn_of_gap(ddl.subscription, &reason, "not done", ddl.lsn)?,
            Some(state) => state.mark_stale(ddl.lsn)?,
            None => {}
        }
    }
    Ok(())
}

fn follow_domain_checks(ddl: Ddl<'_>, objects: &[&Object], when: When<'_>) -> Result {
    let domain_of = |check: &Object| match &check.details {
        Details::DomainCheck { domain, .. } => Some(domain.clone()),
        _ => None,
    };
    let mut domains = Vec::new();
    for domain in objects.iter().filter(|object| object.kind() == Kind::Domain) {
        if ddl.store().ours(&domain.key)?.is_some() && !ddl.store().is_ahead(&domain.key, ddl.lsn)? {
            domains.push(domain.name.to_string());
        }
    }
    if domains.is_empty() {
        return Ok(());
    }
    let is_of_ours = |check: &Object| domain_of(check).is_some_and(|domain| domains.contains(&domain));
    for old in ddl.store().ours_beside_tables()?.iter().filter(|old| is_of_ours(old)) {
        if objects.iter().all(|new| new.key != old.key) {
            drop::object(ddl, old)?;
        }
    }
    for &new in objects.iter().filter(|new| is_of_ours(new) && matches!(when, When::Reached)) {
        if ddl.store().get(&new.key)?.is_none() {
            ddl.store().put(new, ddl.lsn, Some(Awaits::Nothing))?;
        }
    }
    create::tables_and_types(ddl, Within::ThisTransaction)
}

/// Creates what the tables in `objects` need and this side lacks.
pub fn create_missing(ddl: Ddl<'_>, objects: &[Object]) -> Result {
    create::plan(ddl, &objects.iter().filter(|object| object.kind() < Kind::Table).cloned().collect::<Vec<_>>())?;
    create::tables_and_types(ddl, Within::ThisTransaction)
}

/// A type that the publisher has dropped goes here too, unless a column that has been kept still uses it.
pub fn drop_gone(ddl: Ddl<'_>, findings: &Findings) -> Result {
    let found: std::collections::HashSet<&String> = findings.objects.iter().map(|object| &object.key).collect();
    for key in findings.asked.iter().filter(|key| !found.contains(key)) {
        ddl.store().ours(key)?.iter().try_for_each(|old| drop_if_unused(ddl, old))?;
    }
    Ok(())
}

pub fn drop_replaced(ddl: Ddl<'_>) -> Result {
    let all = ddl.store().ours_beside_tables()?;
    all.iter().filter(|old| names::is_set_aside(old)).try_for_each(|old| drop_if_unused(ddl, old))
}

fn drop_if_unused(ddl: Ddl<'_>, old: &Object) -> Result {
    let is_type = (Kind::Enum..=Kind::Composite).contains(&old.kind());
    let Some(owner) = ddl.local_owner(old)?.filter(|_| is_type) else { return Ok(()) };
    let sql = format!("DROP {} {}.{}", old.word(), ident(&old.name.schema), ident(&old.name.name));
    ddl.attempt(|| ddl.run_in(owner, "", &sql).and_then(|()| ddl.store().forget(&old.key))).map(std::mem::drop)
}
