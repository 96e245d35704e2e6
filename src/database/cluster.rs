//! Roles, and the owner, rights and settings of the database itself: what `pg_dump` leaves to `pg_dumpall`.
//!
//! Roles belong to the whole server. One that a subscription to the same publisher has created follows the publisher's.
//! One that was here before is never altered, and what differs in it is named.
use super::Finding;
use super::reading::respell;
use super::roles::{self, LOGIN, Roles, SUPERUSER};
use crate::catalog;
use crate::catalog::subscription::Subscription;
use crate::error::Result;
use crate::pg::libpq::Connection;
use crate::pg::text::ident;
use crate::pg::{role, shared, spi, version};
use crate::schema::{Ddl, trust};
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
    roles: Roles,
    #[serde(skip)]
    shows_passwords: bool,
}

struct Step<'a> {
    fact: &'a Fact,
    difference: &'static str,
    statements: Vec<&'a str>,
    /// Why it is for a person to take.
    left_for: Option<String>,
    /// It does not keep a switchover from going ahead, if it is left.
    is_excused: bool,
}

fn query(shows_passwords: bool, major: u32) -> String {
    let passwords = if shows_passwords { "SELECT oid, rolpassword FROM pg_authid" } else { "SELECT NULL::oid, NULL" };
    let parameters =
        if major >= 15 { "SELECT parname, paracl FROM pg_parameter_acl" } else { "SELECT NULL, NULL::aclitem[]" };
    include_str!("../../sql/publisher/cluster.sql")
        .replace("@passwords@", passwords)
        .replace("@parameters@", parameters)
}

impl Cluster {
    fn there(publisher: &mut Connection) -> Result<Cluster> {
        let shows_passwords =
            publisher.one("SELECT has_column_privilege('pg_authid', 'rolpassword', 'SELECT')", &[])?.flag();
        let sql = query(shows_passwords, publisher.server_major() as u32);
        Ok(Cluster {
            shows_passwords,
            ..publisher.one(&sql, &[&shared::database_name()])?.json::<Cluster>()?.respelled()
        })
    }

    fn here() -> Result<Cluster> {
        let read = || spi::dynamic(&query(true, version::MAJOR), &[&shared::database_name()]);
        Ok(crate::row::first(role::with_settings(&crate::compare::SAME_TEXT, read)?).json::<Cluster>()?.respelled())
    }

    fn respelled(mut self) -> Cluster {
        for fact in &mut self.facts {
            [&mut fact.make].into_iter().chain(&mut fact.change).chain(&mut fact.remove).for_each(respell);
            if fact.kind == "acl" {
                respell(&mut fact.name);
            }
        }
        self
    }

    fn by_name(&self) -> HashMap<(&str, &str), &Fact> {
        self.facts.iter().map(|fact| ((fact.kind.as_str(), fact.name.as_str()), fact)).collect()
    }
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

const WAS_HERE: &str = "the role was here before, and is left as it is";

/// The roles of both servers.
struct Sides<'a> {
    source: &'a Cluster,
    copy: &'a Cluster,
    claimed: HashSet<String>,
    /// This server's own administrator, who is not expected to be like the publisher's.
    bootstrap: String,
}

impl<'a> Sides<'a> {
    fn new(subscription: &Subscription, source: &'a Cluster, copy: &'a Cluster) -> Result<Sides<'a>> {
        Ok(Sides {
            source,
            copy,
            claimed: catalog::roles::claimed(subscription.id)?,
            bootstrap: role::name(role::BOOTSTRAP),
        })
    }

    /// Whether a role follows the publisher's, or will once it has been created.
    fn is_ours(&self, role: &str) -> bool {
        self.claimed.contains(role) || self.source.roles.contains_key(role) && !self.copy.roles.contains_key(role)
    }

    /// Whether the publisher says what this role should be.
    fn is_known_there(&self, role: &str) -> bool {
        role.starts_with("pg_")
            || self.claimed.contains(role)
            || self.source.roles.get(role).is_some_and(|role| !role.is_providers)
    }

    fn steps(&self, subscription: &Subscription) -> Result<Vec<Step<'a>>> {
        let wanted = self.source.by_name();
        let present = self.copy.by_name();
        let mut steps = Vec::new();
        for fact in self.source.facts.iter().filter(|fact| !loads_library(fact)) {
            let here = present.get(&(&fact.kind, &fact.name));
            if here.is_none_or(|here| here.make != fact.make) && (fact.kind != "extension version" || can_update(fact)?)
            {
                steps.extend(self.toward(subscription, fact, here.copied()));
            }
        }
        let extra = self.copy.facts.iter().filter(|fact| !wanted.contains_key(&(&fact.kind, &fact.name)));
        steps.extend(extra.filter_map(|fact| self.away_from(subscription, fact)));
        Ok(steps)
    }

    /// For what the publisher has, and this side lacks or has otherwise.
    fn toward(&self, subscription: &Subscription, fact: &'a Fact, here: Option<&'a Fact>) -> Option<Step<'a>> {
        let (difference, statements) = match here {
            None => ("missing", vec![fact.make.as_str()]),
            // A second grant only adds to the first.
            Some(here) if fact.make.starts_with("GRANT ") => {
                ("unlike", here.remove.iter().chain([&fact.make]).map(String::as_str).collect())
            }
            Some(_) => ("unlike", vec![fact.change.as_ref().unwrap_or(&fact.make).as_str()]),
        };
        let step = Step { fact, difference, statements, left_for: None, is_excused: false };
        let is_ours = fact.roles.iter().any(|role| self.is_ours(role));
        match (fact.kind.as_str(), &fact.roles[..]) {
            (_, []) => subscription.brings_all().then_some(step),
            ("membership", [_, group]) if is_ours => {
                let gain = roles::gain(group, &self.source.roles, &self.copy.roles, &|role| self.is_ours(role));
                Some(Step { left_for: gain, ..step })
            }
            _ if is_ours => Some(step),
            ("membership", _) => {
                Some(Step { left_for: Some("both roles were here before, and are left as they are".into()), ..step })
            }
            (_, [role]) if *role == self.bootstrap || !self.is_known_there(role) => None,
            (kind, [role, ..]) => {
                let namesakes = self.copy.roles.get(role).zip(self.source.roles.get(role));
                let is_wider =
                    kind == "role" && namesakes.is_some_and(|(here, there)| here.powers_beyond(there).next().is_some());
                Some(Step { left_for: Some(WAS_HERE.into()), is_excused: !is_wider, ..step })
            }
        }
    }

    /// For what only this side has.
    fn away_from(&self, subscription: &Subscription, fact: &'a Fact) -> Option<Step<'a>> {
        let step = Step {
            fact,
            difference: "extra",
            statements: vec![fact.remove.as_deref()?],
            left_for: None,
            is_excused: false,
        };
        match (fact.kind.as_str(), &fact.roles[..]) {
            // The database's own settings may have been made for this server.
            (kind, []) => (subscription.brings_all() && kind == "acl").then_some(step),
            ("password", _) if !self.source.shows_passwords => None,
            (_, roles) if !roles.iter().all(|role| self.is_known_there(role)) => None,
            (_, roles) if roles.iter().any(|role| self.is_ours(role)) => Some(step),
            (_, [role, ..]) if *role == self.bootstrap => None,
            (kind, _) => Some(Step {
                left_for: Some(WAS_HERE.into()),
                is_excused: !["membership", "right on setting"].contains(&kind),
                ..step
            }),
        }
    }
}

impl Step<'_> {
    /// Its statements may hold a password, or a key of the application's.
    fn is_secret(&self) -> bool {
        ["password", "setting"].contains(&self.fact.kind.as_str())
    }

    fn finding(&self) -> Finding {
        let advice = match &self.left_for {
            None => String::new(),
            Some(reason) if self.is_secret() => format!(": {reason}"),
            Some(reason) => format!(": {reason}. To change that, run {}", self.statements.join("; ")),
        };
        let finding = Finding::new(&self.fact.kind, &self.fact.name, format!("{}{advice}", self.difference));
        Finding { is_excused: self.is_excused || !self.fact.is_used, ..finding }
    }

    fn take(&self, ddl: Ddl<'_>) -> Result {
        let name = ident(&self.fact.name);
        for statement in &self.statements {
            match self.fact.kind.as_str() {
                "password" => ddl.run_secret(statement, &format!("ALTER ROLE {name} PASSWORD '...'"))?,
                "setting" => ddl.run_secret(
                    statement,
                    &format!("SELECT /* {} setting {} */", self.difference, name.replace(['*', '/'], "?")),
                )?,
                _ => ddl.run(ddl.subscription.owner(), statement)?,
            }
        }
        if (self.fact.kind.as_str(), self.difference) == ("role", "missing") {
            catalog::roles::claim(ddl.subscription.id, &self.fact.name)?;
        }
        Ok(())
    }
}

/// What differs, of all that has to do with this database. The connection's time zone is UTC.
pub(super) fn findings(subscription: &Subscription, publisher: &mut Connection) -> Result<Vec<Finding>> {
    let source = Cluster::there(publisher)?;
    let copy = Cluster::here()?;
    let steps = Sides::new(subscription, &source, &copy)?.steps(subscription)?;
    Ok(steps.iter().filter(|step| step.fact.is_used).map(Step::finding).collect())
}

/// What the publisher would need to be as this side is, of all that has to do with this database. The connection's time zone is UTC.
pub fn lacking_there(publisher: &mut Connection) -> Result<Vec<Finding>> {
    let there = Cluster::there(publisher)?;
    let here = Cluster::here()?;
    let (present, wanted) = (there.by_name(), here.by_name());
    let name: String = publisher.one("SELECT quote_ident(current_database())", &[])?.value()?;
    let database_here = format!("DATABASE {}", ident(&shared::database_name()));
    let finding = |fact: &Fact, difference: &str, statement: &str| {
        let advice = match fact.kind.as_str() {
            "password" | "setting" => "set it there as it is here".into(),
            _ => format!("there, run {};", statement.replacen(&database_here, &format!("DATABASE {name}"), 1)),
        };
        Finding::new(&fact.kind, &fact.name, format!("{difference}: {advice}"))
    };
    let is_compared = |fact: &&Fact| {
        fact.is_used
            && (fact.kind != "password" || there.shows_passwords)
            && !fact.name.starts_with("default_transaction_read_only")
    };
    let mut findings = Vec::new();
    for fact in here.facts.iter().filter(is_compared) {
        match present.get(&(&fact.kind, &fact.name)) {
            None => findings.push(finding(fact, "missing", &fact.make)),
            Some(old) if old.make != fact.make => {
                findings.push(finding(fact, "unlike", fact.change.as_ref().unwrap_or(&fact.make)))
            }
            Some(_) => {}
        }
    }
    let extra = there.facts.iter().filter(is_compared).filter(|fact| !wanted.contains_key(&(&fact.kind, &fact.name)));
    findings.extend(extra.filter_map(|fact| Some(finding(fact, "extra", fact.remove.as_ref()?))));
    Ok(findings)
}

/// Returns what it could not bring. The connection's time zone is UTC.
pub fn bring(ddl: Ddl<'_>, publisher: &mut Connection) -> Result<Vec<Finding>> {
    let subscription = ddl.subscription;
    let source = Cluster::there(publisher)?;
    let mut copy = Cluster::here()?;
    if Sides::new(subscription, &source, &copy)?.steps(subscription)?.iter().any(|step| step.left_for.is_none()) {
        // The clone in another database may be bringing the same roles.
        role::lock_roles();
        copy = Cluster::here()?;
    }
    let sides = Sides::new(subscription, &source, &copy)?;
    for (name, role) in source.roles.iter().filter(|(name, _)| subscription.brings_all() && !sides.is_ours(name)) {
        if role.owns_objects && !role.has(SUPERUSER) {
            trust::require_no_superuser_namesake(subscription, name)?;
        }
    }
    let mut left = Vec::new();
    for step in sides.steps(subscription)? {
        if step.left_for.is_none() {
            left.extend(ddl.attempt(|| step.take(ddl))?.map(|error| step.finding().because(&error)));
        } else if step.fact.is_used {
            left.push(step.finding());
        }
    }
    let excuse = |kind: &str, object: &str, difference: String| Finding::new(kind, object, difference).excused();
    let with_password: HashSet<String> =
        spi::column("SELECT rolname FROM pg_authid WHERE rolpassword IS NOT NULL", &[])?.into_iter().collect();
    for (name, role) in source.roles.iter().filter(|(name, _)| sides.is_ours(name)) {
        if role.is_providers {
            left.push(excuse("role", name, "unlike: it is the managed service's, and has no powers here".into()));
        } else if role.has(LOGIN) && !source.shows_passwords && !with_password.contains(name) {
            let advice =
                format!("missing: it cannot be read on the publisher. In psql here, run \\password {}", ident(name));
            left.push(excuse("password", name, advice));
        }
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
