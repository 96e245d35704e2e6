//! Types, sequences and functions, each known by its OID.
use super::{Findings, names};
use crate::error::Result;
use crate::schema::create::{self, Within};
use crate::schema::ddl::{Ddl, reference};
use crate::schema::object::{Details, Kind, Object};
use crate::schema::pending::Awaits;
use crate::schema::{align, guard};
use plan::{Evidence, When};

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
    let next = Object { details: plan::objects::target(&old.details, &new.details, when), asked: true, ..new.clone() };
    align::object(ddl, &old, &next, when, Evidence::Inferred)?;
    // What is left for later has to be described again.
    if next.details == new.details {
        ddl.store().put(&next, ddl.lsn, None)
    } else {
        ddl.store().amend(&next.key, &next)
    }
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
            ddl.best_effort("dropped", old, || guard::drop_object(ddl, old, Evidence::Inferred))?;
            ddl.store().forget(&old.key)?;
        }
    }
    for &new in objects.iter().filter(|new| is_of_ours(new) && matches!(when, When::Reached)) {
        if ddl.store().get(&new.key)?.is_none() {
            ddl.store().put(new, ddl.lsn, Some(Awaits::Nothing))?;
        }
    }
    create::tables_and_types(ddl, Within::ThisTransaction)
}

/// For a column that the stream is about to bring, or to give another type.
pub fn create_needs(ddl: Ddl<'_>, objects: &[Object]) -> Result {
    if ddl.subscription.polls_schema() {
        follow(ddl, objects, When::Behind)?;
    }
    create_missing(ddl, objects)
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
        ddl.store().ours(key)?.iter().try_for_each(|old| drop_if_unused(ddl, old, Evidence::Inferred))?;
    }
    Ok(())
}

pub fn drop_replaced(ddl: Ddl<'_>) -> Result {
    let evidence = if ddl.subscription.polls_schema() { Evidence::Inferred } else { Evidence::Reported };
    let mut replaced = ddl.store().maybe_set_aside()?;
    replaced.retain(names::is_set_aside);
    // A type is usually made of older ones.
    replaced.sort_by_key(|old| std::cmp::Reverse(old.oid));
    replaced.iter().try_for_each(|old| drop_if_unused(ddl, old, evidence))
}

fn drop_if_unused(ddl: Ddl<'_>, old: &Object, evidence: Evidence) -> Result {
    if !old.kind().is_type() {
        return Ok(());
    }
    ddl.attempt(|| guard::drop_object(ddl, old, evidence).and_then(|()| ddl.store().forget(&old.key))).map(drop)
}
