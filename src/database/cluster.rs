//! Roles, and the owner, rights and settings of the database itself: what `pg_dump` leaves to `pg_dumpall`.
//!
//! Roles belong to the whole server, so one that was here before is never altered.
use super::Finding;
use crate::catalog::brought;
use crate::catalog::subscription::Subscription;
use crate::error::Result;
use crate::pg::libpq::Connection;
use crate::pg::text::ident;
use crate::pg::{shared, spi};
use crate::schema::Ddl;
use serde::Deserialize;
use std::collections::{HashMap, HashSet};

/// A row of `sql/publisher/cluster.sql`. Deliberately not `Debug`: it may hold a password.
#[derive(Deserialize)]
struct Fact {
    kind: String,
    name: String,
    /// Those that it changes.
    roles: Vec<String>,
    /// It has something to do with this database.
    is_used: bool,
    make: String,
    change: Option<String>,
    remove: Option<String>,
}

#[derive(Deserialize)]
struct Cluster {
    facts: Vec<Fact>,
    /// Those that a managed service has for its own ends.
    providers_roles: Vec<String>,
    login_roles: Vec<String>,
}

struct Step<'a> {
    fact: &'a Fact,
    difference: &'static str,
    /// `None` if it is for a person to decide.
    statement: Option<&'a str>,
}

fn query(reads_passwords: bool) -> String {
    let passwords = if reads_passwords { "SELECT oid, rolpassword FROM pg_authid" } else { "SELECT NULL::oid, NULL" };
    include_str!("../../sql/publisher/cluster.sql").replace("@passwords@", passwords)
}

/// The publisher's, and whether its passwords can be read.
fn source(publisher: &mut Connection) -> Result<(Cluster, bool)> {
    let reads_passwords =
        publisher.one("SELECT has_column_privilege('pg_authid', 'rolpassword', 'SELECT')", &[])?.flag();
    Ok((publisher.one(&query(reads_passwords), &[&shared::database_name()])?.json()?, reads_passwords))
}

fn copy() -> Result<Cluster> {
    crate::pg::role::with_settings(&crate::compare::SAME_TEXT, || {
        spi::dynamic(&query(true), &[&shared::database_name()])
    })?
    .remove(0)
    .json()
}

/// A library that is missing here would keep everybody out.
fn loads_library(fact: &Fact) -> bool {
    fact.kind == "setting" && fact.name.contains("_preload_libraries")
}

/// A newer server may have only a later version of an extension, and none goes back.
fn can_update(extension: &Fact) -> Result<bool> {
    let sql = "SELECT true FROM pg_extension JOIN pg_available_extensions ON name = extname, pg_extension_update_paths(name)
        WHERE extname = $1::name AND source = extversion AND path IS NOT NULL AND format('ALTER EXTENSION %I UPDATE TO %L', extname, target) = $2";
    Ok(spi::one(sql, &[&extension.name, &extension.make])?.flag())
}

fn steps<'a>(subscription: &Subscription, source: &'a Cluster, copy: &'a Cluster) -> Result<Vec<Step<'a>>> {
    let by_name = |cluster: &'a Cluster| -> HashMap<(&str, &str), &Fact> {
        cluster.facts.iter().map(|fact| ((fact.kind.as_str(), fact.name.as_str()), fact)).collect()
    };
    let (wanted, present) = (by_name(source), by_name(copy));
    let ours = brought::roles(subscription.id)?;
    let is_ours = |role: &String| {
        ours.contains(role) || wanted.contains_key(&("role", role)) && !present.contains_key(&("role", role))
    };
    let mut steps = Vec::new();
    for fact in source.facts.iter().filter(|fact| !loads_library(fact)) {
        let may_change = if fact.roles.is_empty() { subscription.brings_all() } else { fact.roles.iter().any(is_ours) };
        let (difference, statement) = match present.get(&(&fact.kind, &fact.name)) {
            Some(here) if here.make == fact.make => continue,
            _ if fact.kind == "extension version" && !can_update(fact)? => continue,
            Some(_) => ("unlike", fact.change.as_ref().unwrap_or(&fact.make)),
            None => ("missing", &fact.make),
        };
        if may_change || fact.kind == "membership" && difference == "missing" {
            steps.push(Step { fact, difference, statement: may_change.then_some(statement) });
        }
    }
    for fact in copy.facts.iter().filter(|fact| !wanted.contains_key(&(&fact.kind, &fact.name))) {
        // The database's own settings may have been made for this server.
        let may_change = match fact.roles.is_empty() {
            true => subscription.brings_all() && fact.kind == "acl",
            false => {
                fact.roles.iter().any(is_ours) && fact.roles.iter().all(|role| role.starts_with("pg_") || is_ours(role))
            }
        };
        if let Some(statement) = fact.remove.as_deref().filter(|_| may_change) {
            steps.push(Step { fact, difference: "extra", statement: Some(statement) });
        }
    }
    Ok(steps)
}

impl Step<'_> {
    fn finding(&self) -> Finding {
        let advice = match self.statement {
            Some(_) => String::new(),
            None => {
                format!(": both roles were here before, and are left as they are. To add it, run {}", self.fact.make)
            }
        };
        Finding::new(&self.fact.kind, &self.fact.name, format!("{}{advice}", self.difference))
    }
}

/// What differs, of all that has to do with this database.
pub(super) fn findings(subscription: &Subscription, publisher: &mut Connection) -> Result<Vec<Finding>> {
    let (source, copy) = (source(publisher)?.0, copy()?);
    Ok(steps(subscription, &source, &copy)?.iter().filter(|step| step.fact.is_used).map(Step::finding).collect())
}

/// Returns what it could not bring. The connection's time zone is UTC.
pub fn bring(ddl: Ddl<'_>, publisher: &mut Connection) -> Result<Vec<Finding>> {
    let subscription = ddl.subscription;
    let (source, reads_passwords) = source(publisher)?;
    let mut left = Vec::new();
    for step in steps(subscription, &source, &copy()?)? {
        let run = |statement: &str| match step.fact.kind.as_str() {
            "password" => ddl.run_secret(statement, &format!("ALTER ROLE {} PASSWORD '...'", ident(&step.fact.name))),
            // An application's own may be a key.
            "setting" => ddl.run_secret(
                statement,
                &format!(
                    "SELECT /* {} setting {} */",
                    step.difference,
                    ident(&step.fact.name).replace(['*', '/'], "?")
                ),
            ),
            "role" => ddl
                .run(subscription.owner(), statement)
                .and_then(|()| brought::claim_role(subscription.id, &step.fact.name)),
            _ => ddl.run(subscription.owner(), statement),
        };
        let finding = match step.statement {
            Some(statement) => ddl.attempt(|| run(statement))?.map(|error| step.finding().because(&error)),
            None => step.fact.is_used.then(|| step.finding()),
        };
        left.extend(finding.map(|finding| Finding { is_excused: !step.fact.is_used, ..finding }));
    }
    let ours = brought::roles(subscription.id)?;
    let excuse = |kind: &str, object: &str, difference: String| Finding::new(kind, object, difference).excused();
    let with_password: HashSet<String> =
        spi::column("SELECT rolname FROM pg_authid WHERE rolpassword IS NOT NULL", &[])?.into_iter().collect();
    for role in source
        .login_roles
        .iter()
        .filter(|role| !reads_passwords && ours.contains(*role) && !with_password.contains(*role))
    {
        left.push(excuse(
            "password",
            role,
            format!("missing: it cannot be read on the publisher. In psql here, run \\password {}", ident(role)),
        ));
    }
    for role in source.providers_roles.iter().filter(|role| ours.contains(*role)) {
        left.push(excuse("role", role, "unlike: it is the managed service's, and has no powers here".into()));
    }
    for fact in source.facts.iter().filter(|fact| loads_library(fact) && subscription.brings_all()) {
        left.push(excuse(
            "setting",
            &fact.name,
            format!("left out: if this server has those libraries, run {}", fact.make),
        ));
    }
    Ok(left)
}
