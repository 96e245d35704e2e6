//! The statements that take an entry away. An archive has them only for whole objects.
use crate::{Entry, scan};

/// `None` if there is no way.
pub fn entry(entry: &Entry) -> Option<Vec<String>> {
    let first = entry.statements.first().map_or("", String::as_str);
    let statement = match entry.kind.as_str() {
        "ACL" | "DEFAULT ACL" => return Some(grants(&entry.statements, &[])),
        "COMMENT" | "SECURITY LABEL" => format!("{} IS NULL", scan::split(first, " IS ")?.0),
        "SEQUENCE OWNED BY" => format!("{} OWNED BY NONE", scan::split(first, " OWNED BY ")?.0),
        // It is in a dump only if it has another owner than it came with.
        "SCHEMA" if entry.name == "public" => "ALTER SCHEMA public OWNER TO pg_database_owner".into(),
        _ => entry.drop.clone()?,
    };
    Some(vec![statement])
}

/// For a statement of an entry that is not its first.
pub fn tuning(statement: &str) -> Option<String> {
    const OPPOSITES: [(&str, &str); 3] = [
        (" CLUSTER ON ", " SET WITHOUT CLUSTER"),
        (" SET STATISTICS ", " SET STATISTICS -1"),
        (" REPLICA IDENTITY USING ", " REPLICA IDENTITY DEFAULT"),
    ];
    if let Some((target, rest)) = scan::split(statement, " ADD MAPPING FOR ") {
        return Some(format!("{target} DROP MAPPING FOR {}", scan::split(rest, " WITH ")?.0));
    }
    if let Some((target, rest)) = scan::split(statement, " DISABLE") {
        return Some(format!("{target} ENABLE{rest}"));
    }
    OPPOSITES.iter().find_map(|(action, opposite)| Some(format!("{}{opposite}", scan::split(statement, action)?.0)))
}

/// Gives a column the type that it has in the statement that adds it.
pub fn retyping(statement: &str) -> Option<String> {
    let (table, column) = scan::split(statement, "ADD COLUMN ")?;
    let (name, kind) = scan::split(column, " ")?;
    Some(format!("{table}ALTER COLUMN {name} TYPE {kind}"))
}

/// Whom the statements after this one are run as, if it changes that: a role as SQL writes it, or nobody special.
pub fn grantor(statement: &str) -> Option<Option<&str>> {
    match statement {
        "RESET SESSION AUTHORIZATION" => Some(None),
        _ => statement.strip_prefix("SET SESSION AUTHORIZATION ").map(Some),
    }
}

/// Takes back those of the grants and revocations in `statements` that are not `kept`.
pub fn grants(statements: &[String], kept: &[String]) -> Vec<String> {
    let mut groups = Vec::new();
    let mut role = None;
    for statement in statements {
        if let Some(next) = grantor(statement) {
            role = next;
        } else if !kept.contains(statement)
            && let Some(opposite) = opposite(statement)
        {
            groups.push(match role {
                Some(role) => {
                    vec![format!("SET SESSION AUTHORIZATION {role}"), opposite, "RESET SESSION AUTHORIZATION".into()]
                }
                None => vec![opposite],
            });
        }
    }
    groups.into_iter().rev().flatten().collect()
}

fn opposite(statement: &str) -> Option<String> {
    if let Some((scope, rest)) = scan::split(statement, "REVOKE ") {
        let (what, grantee) = scan::split(rest, " FROM ")?;
        return Some(format!("{scope}GRANT {what} TO {grantee}"));
    }
    let (scope, rest) = scan::split(statement, "GRANT ")?;
    let (what, grantee) = scan::split(rest, " TO ")?;
    let grantee = grantee.strip_suffix(" WITH GRANT OPTION").unwrap_or(grantee);
    Some(format!("{scope}REVOKE {what} FROM {grantee} CASCADE"))
}

/// Has a trigger or rule ignore replicated rows, and do for other writes what one of [`Entry::withheld`] had it do.
pub fn silenced(statement: &str) -> Option<String> {
    let disabled = scan::split(statement, " ENABLE REPLICA").map(|(before, after)| format!("{before} DISABLE{after}"));
    disabled.or_else(|| withheld(statement))
}

/// Opens the statement that lets the jobs of pg_cron run, up to the array of their numbers.
pub const RELEASE_JOBS: &str = "UPDATE cron.job SET active = true WHERE jobid = ANY (";

/// Has a trigger or rule fire for this server's own writes alone, after one of [`Entry::withheld`]. Or holds jobs again.
pub fn withheld(statement: &str) -> Option<String> {
    if statement.starts_with(RELEASE_JOBS) {
        return Some("UPDATE cron.job SET active = false".into());
    }
    let (before, after) = scan::split(statement, " ENABLE ALWAYS").or(scan::split(statement, " ENABLE REPLICA"))?;
    Some(format!("{before} ENABLE{after}"))
}

/// What detaches a partition again.
pub fn attachment(entry: &Entry) -> Option<Vec<String>> {
    let (parent, rest) =
        scan::split(entry.statements.first().filter(|_| entry.kind == "TABLE ATTACH")?, " ATTACH PARTITION ")?;
    let (partition, _bound) = scan::split(rest, " FOR VALUES ").or_else(|| scan::split(rest, " DEFAULT"))?;
    Some(vec![format!("{parent} DETACH PARTITION {partition}")])
}
