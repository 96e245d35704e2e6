//! Brings the old server's schema into line with this one's. Nothing that holds values there is dropped or retyped.
use super::Apart;
use super::writer::Writer;
use crate::catalog::subscription::Subscription;
use crate::database::reading::{self, Reading};
use crate::database::{FOR_SUPERUSER, Finding, cluster, verify};
use crate::error::{Error, Kind, Result};
use crate::pg::spi;
use crate::pg::text::{Name, literal};
use crate::publisher::Publisher;
use crate::row::{Json, record, records};
use crate::sqlstate;
use dump::compare::Difference;
use dump::{Entry, not_null, undo};
use std::collections::{HashMap, HashSet};
use std::time::Instant;

/// Each brings the parts of what the one before has made.
const ROUNDS: usize = 8;

#[derive(Clone, Default)]
pub struct Left {
    pub findings: Vec<Finding>,
    /// The tables here whose columns are not those of the old server's.
    pub unsettled: HashSet<Name>,
    /// Rows there have refused a constraint.
    pub awaits_rows: bool,
}

/// What would remove one difference.
struct Remedy<'a> {
    entry: &'a Entry,
    difference: &'static str,
    /// They run as the role in the conninfo, since an owner may have changed.
    removals: Vec<String>,
    statements: Vec<String>,
    /// It would lose or alter values, so it is for a person to run.
    is_lossy: bool,
}

pub fn follow(
    subscription: &Subscription,
    old: &Publisher,
    writer: &mut Writer,
    apart: &Apart,
    deadline: Option<Instant>,
) -> Result<Left> {
    let mut left = Left::default();
    left.findings.extend(cluster::lacking_there(&mut writer.connection)?);
    left.findings.retain(|finding| !apart.facts.contains(&(finding.kind.clone(), finding.object.clone())));
    if reading::require_readable(&writer.connection).is_err() {
        return Ok(left);
    }
    add_labels(writer)?;
    let [here] = reading::read([Reading::of_this_database()?], deadline)?;
    let mut taken = HashSet::new();
    for round in 1..=ROUNDS {
        let [there] = reading::read([Reading::of(old, &subscription.publications, &[])?], deadline)?;
        // In the order of the way here, which knows how two versions print the same thing.
        let differences = verify::compare(subscription, &there.entries, &here.entries)?.differences;
        let mut unresolved = Vec::new();
        let mut has_changed = false;
        for mut remedy in remedies(&differences, apart)? {
            remedy.spell_for(writer.connection.server_major());
            let is_new = !remedy.is_lossy && round < ROUNDS && !taken.contains(&remedy.shown());
            match is_new.then(|| writer.transaction(|writer| remedy.take(writer))) {
                Some(Err(error)) if error.kind != Kind::Publisher || error.passes_by_itself() => return Err(error),
                Some(Ok(())) => has_changed |= taken.insert(remedy.shown()),
                outcome => unresolved.push((remedy, outcome.and_then(Result::err))),
            }
        }
        if !has_changed {
            unresolved.into_iter().try_for_each(|(remedy, error)| left.add(&remedy, error, apart))?;
            break;
        }
    }
    Ok(left)
}

impl Left {
    fn add(&mut self, remedy: &Remedy<'_>, error: Option<Error>, apart: &Apart) -> Result {
        let entry = remedy.entry;
        self.awaits_rows |= error.as_ref().is_some_and(|error| error.is_any(&[sqlstate::class::CONSTRAINT]));
        if entry.kind == "TABLE" {
            self.unsettled.insert(Name::new(&entry.schema, &entry.name));
        } else if let ("COLUMN", Some((table, _))) = (entry.kind.as_str(), &entry.relation) {
            let sql = "SELECT json_build_object('schema', name[1], 'name', name[2]) FROM parse_ident($1) name";
            self.unsettled.insert(spi::one(sql, &[table])?.json()?);
        }
        let statements = if entry.is_secret() { "the statement that has made it here".into() } else { remedy.shown() };
        let failure =
            error.map(|error| format!(" That has failed: {}", error.without_rows().message)).unwrap_or_default();
        let is_only_there = entry.kind == "TABLE" && apart.has_table(&Name::new(&entry.schema, &entry.name));
        let advice = match remedy.difference {
            "extra" if is_only_there => {
                "extra there, with rows that were never moved: if it has been renamed here, drop the \
                new table of that name there, and rename this one. Otherwise accept it"
                    .into()
            }
            difference => format!("{difference} there: run {statements};{failure}"),
        };
        self.findings.push(Finding::new(&entry.kind, entry.label(), advice));
        Ok(())
    }
}

/// What only the old server has goes first, dependents before what they need.
fn remedies<'a>(differences: &[Difference<'a>], apart: &Apart) -> Result<Vec<Remedy<'a>>> {
    let is_apart = |difference: &Difference<'_>| apart.keys.contains(&difference.entry().key().map(str::to_owned));
    let side = |difference: &Difference<'_>| matches!(difference, Difference::Extra(_));
    let relations_apart: HashSet<(bool, u32)> = differences
        .iter()
        .filter(|difference| is_apart(difference) && difference.entry().is_relation())
        .map(|difference| (side(difference), difference.entry().id.oid))
        .collect();
    let mut removals = Vec::new();
    let mut additions = Vec::new();
    let mut changes = Vec::new();
    for difference in differences.iter().filter(|difference| !is_apart(difference)) {
        let entry = difference.entry();
        if relations_apart.contains(&(side(difference), entry.relation.as_ref().map_or(entry.id.oid, |(_, oid)| *oid)))
        {
            continue;
        }
        match *difference {
            Difference::Missing(there) => removals.push(removal(there)),
            Difference::Extra(here) => additions.push(addition(here)?),
            Difference::OtherOwner { copy: here, .. } => changes
                .push(Remedy { removals: Vec::from_iter(here.hand_over()), ..Remedy::new(here, "unlike", Vec::new()) }),
            // The way back has silenced it there.
            Difference::OtherTuning { copy: here, .. } if !here.withheld.is_empty() => {}
            Difference::OtherTuning { source: there, copy: here } => {
                let tuning = |entry: &Entry, other: &Entry| {
                    Vec::from_iter(entry.beyond(other).into_iter().filter(|sql| Some(sql) != entry.statements.first()))
                };
                let undone = tuning(there, here).into_iter().filter_map(|sql| undo::tuning(&sql));
                changes.push(Remedy::new(here, "unlike", undone.chain(tuning(here, there)).collect()))
            }
            Difference::Unlike { source: there, copy: here } => changes.push(change(there, here)),
        }
    }
    Ok(removals.into_iter().rev().chain(additions.into_iter().rev()).chain(changes).collect())
}

fn holds_values(entry: &Entry) -> bool {
    ["TABLE", "COLUMN", "EXTENSION", "SEQUENCE"].contains(&entry.kind.as_str())
}

fn removal(there: &Entry) -> Remedy<'_> {
    let removals = undo::entry(there).or_else(|| undo::attachment(there)).unwrap_or_default();
    Remedy { is_lossy: holds_values(there) || removals.is_empty(), removals, ..Remedy::new(there, "extra", Vec::new()) }
}

/// A new column gets the value that the older rows have here.
fn addition(here: &Entry) -> Result<Remedy<'_>> {
    let mut statements = here.statements.clone();
    if let ("COLUMN", Some((table, oid)), [add]) = (here.kind.as_str(), &here.relation, &mut statements[..]) {
        let sql = "SELECT quote_ident(attname), CASE WHEN (SELECT typcategory FROM pg_type WHERE oid = atttypid) <> 'A' THEN array_to_string(attmissingval, '') END
            FROM pg_attribute WHERE attrelid = ANY (ARRAY(SELECT relid::oid FROM pg_partition_tree($1::oid)) || $1::oid) AND atthasmissing
              AND (SELECT relname FROM pg_class WHERE oid = $1::oid) || ' ' || attname = $2 LIMIT 1";
        record! { struct Missing { column: String, value: Option<String> } }
        if let Some(Missing { column, value: Some(value) }) = spi::one(sql, &[oid, &here.name])?.found()? {
            *add += &format!(" DEFAULT {}", literal(&value));
            statements.push(format!("ALTER TABLE {table} ALTER COLUMN {column} DROP DEFAULT"));
        }
    }
    Ok(Remedy::new(here, "missing", statements))
}

fn change<'a>(there: &'a Entry, here: &'a Entry) -> Remedy<'a> {
    let replacing = |statements: Vec<String>| Remedy::new(here, "unlike", statements);
    let first = here.statements.first().map_or("", String::as_str);
    match (here.kind.as_str(), &here.replace) {
        _ if here.is_grant() => {
            replacing([undo::grants(&there.statements, &here.statements), here.statements.clone()].concat())
        }
        ("NOT NULL", _) => replacing(not_null::realign(here, there)),
        ("COLUMN", None) => Remedy { is_lossy: true, ..replacing(Vec::from_iter(undo::retyping(first))) },
        (_, Some(replace)) => {
            let rest = here.statements.iter().skip(1).cloned();
            Remedy {
                removals: Vec::from_iter(here.hand_over()),
                ..replacing([replace.clone()].into_iter().chain(rest).collect())
            }
        }
        _ => Remedy {
            removals: undo::entry(there).unwrap_or_default(),
            is_lossy: holds_values(here),
            ..replacing(here.statements.clone())
        },
    }
}

impl<'a> Remedy<'a> {
    fn new(entry: &'a Entry, difference: &'static str, statements: Vec<String>) -> Remedy<'a> {
        Remedy { entry, difference, removals: Vec::new(), statements, is_lossy: false }
    }

    /// For a server that is older than the one whose dump it is from.
    fn spell_for(&mut self, major: i32) {
        if let ("NOT NULL", "missing", Some(drop), ..18) =
            (self.entry.kind.as_str(), self.difference, &self.entry.drop, major)
        {
            self.statements =
                Vec::from_iter(drop.strip_suffix("DROP NOT NULL").map(|alter| format!("{alter}SET NOT NULL")));
        }
        if self.entry.is_grant() && major < 17 {
            self.statements.retain(|sql| !sql.contains("GRANT MAINTAIN ON "));
            self.statements
                .iter_mut()
                .for_each(|sql| *sql = sql.replacen(",MAINTAIN", "", 1).replacen("MAINTAIN,", "", 1));
        }
    }

    fn shown(&self) -> String {
        let all = self
            .removals
            .iter()
            .chain(&self.statements)
            .cloned()
            .chain(self.entry.hand_over().filter(|_| self.difference == "missing"));
        Vec::from_iter(all.map(|sql| sql.split('\n').map(str::trim).collect::<Vec<_>>().join(" "))).join("; ")
    }

    fn take(&self, writer: &mut Writer) -> Result {
        let entry = self.entry;
        writer.run(&self.removals)?;
        if self.statements.is_empty() {
            return Ok(());
        }
        if entry.is_secret() {
            return Err(Error::new(Kind::Publisher, "it may hold a password, which that server could log"));
        }
        if entry.owner.is_empty() || FOR_SUPERUSER.contains(&entry.kind.as_str()) {
            return writer.run(&self.statements).and_then(|()| writer.run(&Vec::from_iter(entry.hand_over())));
        }
        writer.run_as(&entry.owner, &entry.schema, &self.statements)
    }
}

/// A type cannot be made anew while a column has it.
fn add_labels(writer: &mut Writer) -> Result {
    let sql = "SELECT json_build_object('schema', nspname, 'name', typname), json_agg(enumlabel ORDER BY enumsortorder)
        FROM pg_enum JOIN pg_type t ON t.oid = enumtypid JOIN pg_namespace n ON n.oid = typnamespace GROUP BY nspname, typname";
    record! { struct Enum { name: Json<Name>, labels: Json<Vec<String>> } }
    let there: HashMap<Name, Vec<String>> = records::<Enum>(writer.connection.query(sql, &[])?)?
        .into_iter()
        .map(|found| (found.name.0, found.labels.0))
        .collect();
    for Enum { name: Json(name), labels: Json(labels) } in records(spi::latest(sql, &[])?)? {
        let Some(present) = there.get(&name) else { continue };
        if present.iter().any(|label| !labels.contains(label)) {
            let pairs = present.iter().zip(&labels).filter(|_| present.len() == labels.len());
            for (old, new) in pairs.filter(|(old, new)| !labels.contains(old) && !present.contains(new)) {
                writer.run(&[format!(
                    "ALTER TYPE {} RENAME VALUE {} TO {}",
                    name.quoted(),
                    literal(old),
                    literal(new)
                )])?;
            }
            continue;
        }
        for (at, label) in labels.iter().enumerate().rev().filter(|(_, label)| !present.contains(label)) {
            let place = labels.get(at + 1).map(|next| format!(" BEFORE {}", literal(next))).unwrap_or_default();
            writer.run(&[format!("ALTER TYPE {} ADD VALUE {}{place}", name.quoted(), literal(label))])?;
        }
    }
    Ok(())
}
