//! Turns a statement into ones that make the same thing in a scratch schema.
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

fn may_have_expression(part: &Entry, statement: &str) -> bool {
    match part.kind.as_str() {
        "COLUMN" => statement.contains(" GENERATED "),
        kind => ["DEFAULT", "CHECK CONSTRAINT", "CONSTRAINT", "INDEX", "TRIGGER", "RULE", "POLICY"].contains(&kind),
    }
}

/// Of the entry's first statement. `None` if that has no expression that can be tried out.
pub fn of(entry: &Entry, schema: &str) -> Option<Rehearsal> {
    let statement = entry.statements.first()?.as_str();
    let starts_with = |words: &[&str]| words.iter().any(|words| statement.starts_with(words));
    if starts_with(&["CREATE VIEW ", "CREATE OR REPLACE VIEW ", "CREATE MATERIALIZED VIEW "]) {
        let (head, query) = scan::split(statement, " AS\n")?;
        let query = query.strip_suffix("WITH NO DATA").unwrap_or(query);
        return Some(Rehearsal {
            unrehearsed: head.into(),
            statements: vec![format!("CREATE VIEW {schema}.rehearsal AS {query}")],
        });
    }
    if let Some(rehearsal) = of_stand_in(entry, statement, schema) {
        return Some(rehearsal);
    }
    let mut statement = statement.to_owned();
    if matches!(entry.kind.as_str(), "FUNCTION" | "PROCEDURE" | "DOMAIN" | "STATISTICS" | "COLLATION") {
        statement = format!("CREATE {} {schema}.{}", entry.kind, scan::split(&statement, ".")?.1);
    } else if entry.relation.is_none() || !may_have_expression(entry, &statement) {
        return None;
    }
    let Some((relation, _)) = &entry.relation else {
        return Some(Rehearsal { unrehearsed: String::new(), statements: vec![statement] });
    };
    let stand_in = format!("{schema}.{}", scan::split(relation, ".")?.1);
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

/// For an expression that is tried on something made in the place of what it belongs to.
fn of_stand_in(entry: &Entry, statement: &str, schema: &str) -> Option<Rehearsal> {
    let stand_in = format!("{schema}.rehearsal");
    let (unrehearsed, statements) = match entry.kind.as_str() {
        "CHECK CONSTRAINT" => {
            let (domain, check) = scan::split(statement.strip_prefix("ALTER DOMAIN ")?, "ADD CONSTRAINT ")?;
            let validity = if check.ends_with(" NOT VALID") { "" } else { " NOT VALID" };
            (
                validity,
                vec![
                    format!("CREATE DOMAIN {stand_in} AS {domain}"),
                    format!("ALTER DOMAIN {stand_in} ADD CONSTRAINT {check}{validity}"),
                ],
            )
        }
        "FOREIGN TABLE" => {
            let (table, server) = scan::split(scan::split(statement, " (\n")?.1, "\nSERVER ")?;
            (server, vec![format!("CREATE TABLE {stand_in} ({table}")])
        }
        "PARTITION KEY" => {
            let key = scan::split(statement, " PARTITION BY ")?.1;
            ("", vec![format!("CREATE TABLE {stand_in} (LIKE {}) PARTITION BY {key}", entry.relation.as_ref()?.0)])
        }
        "PUBLICATION TABLE" => {
            let (listing, filter) = scan::split(statement, " WHERE ")?;
            let table = scan::split(listing, " ADD TABLE ONLY ")?.1;
            let table = scan::split(table, " (").map_or(table, |(table, _)| table);
            let check = format!("ALTER TABLE {stand_in} ADD CONSTRAINT filter CHECK {filter} NOT VALID");
            (listing, vec![format!("CREATE TABLE {stand_in} (LIKE {table})"), check])
        }
        _ => return None,
    };
    Some(Rehearsal { unrehearsed: unrehearsed.into(), statements })
}
