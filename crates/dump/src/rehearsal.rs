//! Turns a statement into ones that make the same thing among the temporary objects.
//!
//! A server prints an expression in its own way. That differs between versions, and even one server does not print
//! `varchar_column IN (…)` as it was given it. So two texts are the same only if one server prints both alike.
use crate::{Entry, scan};

#[derive(Debug, PartialEq)]
pub struct Rehearsal {
    /// The part of the statement that is not run, and so has to be the same as text.
    pub unrehearsed: String,
    pub statements: Vec<String>,
}

/// `None` if it has no expression that can be tried out. `entry` is the local one, whose relation is imitated.
pub fn of(entry: &Entry, statement: &str) -> Option<Rehearsal> {
    let starts_with = |words: &[&str]| words.iter().any(|words| statement.starts_with(words));
    if starts_with(&["CREATE VIEW ", "CREATE OR REPLACE VIEW ", "CREATE MATERIALIZED VIEW "]) {
        let (head, query) = scan::split(statement, " AS\n")?;
        let query = query.strip_suffix("WITH NO DATA").unwrap_or(query);
        return Some(Rehearsal {
            unrehearsed: head.into(),
            statements: vec![format!("CREATE TEMP VIEW rehearsal AS {query}")],
        });
    }
    let mut statement = statement.to_owned();
    if matches!(entry.kind.as_str(), "FUNCTION" | "PROCEDURE" | "DOMAIN" | "STATISTICS") {
        statement = format!("CREATE {} pg_temp.{}", entry.kind, scan::split(&statement, ".")?.1);
    } else if entry.relation.is_none() || entry.kind == "FK CONSTRAINT" {
        return None;
    }
    let Some((relation, _)) = &entry.relation else {
        return Some(Rehearsal { unrehearsed: String::new(), statements: vec![statement] });
    };
    let stand_in = format!("pg_temp.{}", scan::split(relation, ".")?.1);
    let redirect = |statement: &str| {
        let at = scan::mention(statement, relation)?;
        Some(format!("{}{stand_in}{}", &statement[..at], &statement[at + relation.len()..]))
    };
    let mut statements = vec![format!("CREATE TABLE {stand_in} (LIKE {relation})")];
    if entry.kind == "COLUMN" {
        statements.push(redirect(entry.drop.as_ref()?)?);
    }
    // Validating would call the check's functions.
    let is_validated = entry.kind == "CHECK CONSTRAINT" && !statement.ends_with(" NOT VALID");
    let suffix = if is_validated { " NOT VALID" } else { "" };
    statements.push(redirect(&statement)? + suffix);
    Some(Rehearsal { unrehearsed: suffix.into(), statements })
}
