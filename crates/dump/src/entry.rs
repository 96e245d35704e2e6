//! One object, or one property of an object.
use crate::archive::Item;
use crate::scan;
use serde::Deserialize;
use std::collections::{HashMap, HashSet};

/// The name of the schema and the triggers of a switchover's fence. Those of a cutover's begin with it.
pub const FENCE: &str = "_pg_receiver_fence";

/// The OID of `pg_class`.
pub const RELATION: u32 = 1259;

/// An object's catalog, and its OID there. Both are 0 for what is no object, such as a comment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
pub struct CatalogId {
    pub class: u32,
    pub oid: u32,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Entry {
    /// In `pg_dump`'s words, such as `MATERIALIZED VIEW`.
    pub kind: String,
    pub schema: String,
    pub name: String,
    /// Its owner, or that of the object that it belongs to.
    pub owner: String,
    /// Of the object that it is, or belongs to.
    pub id: CatalogId,
    pub statements: Vec<String>,
    /// Statements that would make a trigger or rule fire for the stream too, which has its effects already.
    pub withheld: Vec<String>,
    /// The statement that removes it, if it comes with one.
    pub drop: Option<String>,
    /// A statement that turns its namesake into it.
    pub replace: Option<String>,
    /// The table or view that it belongs to, as SQL writes that, and its OID.
    pub relation: Option<(String, u32)>,
    /// It is from the catalog, and the statement that makes its relation takes it along.
    pub is_property: bool,
}

/// What is not part of a schema, and what is read from the catalog instead.
const PASSED_OVER: [&str; 8] = [
    "ENCODING",
    "STDSTRINGS",
    "SEARCHPATH",
    "DATABASE",
    "DATABASE PROPERTIES",
    "DEFAULT",
    "ROW SECURITY",
    "MATERIALIZED VIEW DATA",
];
const RELATIONS: [&str; 4] = ["TABLE", "VIEW", "MATERIALIZED VIEW", "FOREIGN TABLE"];
const PARTS_OF_RELATIONS: [&str; 8] =
    ["INDEX", "CONSTRAINT", "FK CONSTRAINT", "TRIGGER", "RULE", "POLICY", "STATISTICS", "CHECK CONSTRAINT"];
const ATTACHED: [&str; 5] = ["ACL", "COMMENT", "SECURITY LABEL", "PUBLICATION TABLE", "PUBLICATION TABLES IN SCHEMA"];
const REPLACEABLE: [&str; 5] = ["FUNCTION", "PROCEDURE", "AGGREGATE", "VIEW", "RULE"];
const OWNED: [&str; 24] = [
    "AGGREGATE",
    "COLLATION",
    "CONVERSION",
    "DOMAIN",
    "EVENT TRIGGER",
    "FOREIGN DATA WRAPPER",
    "FOREIGN TABLE",
    "FUNCTION",
    "MATERIALIZED VIEW",
    "OPERATOR",
    "OPERATOR CLASS",
    "OPERATOR FAMILY",
    "PROCEDURAL LANGUAGE",
    "PROCEDURE",
    "PUBLICATION",
    "SCHEMA",
    "SEQUENCE",
    "SERVER",
    "STATISTICS",
    "TABLE",
    "TEXT SEARCH CONFIGURATION",
    "TEXT SEARCH DICTIONARY",
    "TYPE",
    "VIEW",
];

impl Entry {
    /// The same on both servers. Operators and their classes are told apart only by the statements that drop them.
    pub fn key(&self) -> [&str; 4] {
        let distinction = match self.kind.as_str() {
            "DEFAULT ACL" => &self.owner,
            kind if kind.starts_with("OPERATOR") => self.drop.as_deref().unwrap_or_default(),
            _ => "",
        };
        [&self.kind, &self.schema, &self.name, distinction]
    }

    /// Its name for a person.
    pub fn label(&self) -> String {
        match (self.kind.as_str(), self.schema.as_str()) {
            ("DEFAULT ACL", "") => format!("{} of {}", self.name, self.owner),
            ("DEFAULT ACL", schema) => format!("{} of {} in {schema}", self.name, self.owner),
            (_, "") => self.name.clone(),
            ("ACL" | "COMMENT" | "SECURITY LABEL", schema) => format!("{} in {schema}", self.name),
            (_, schema) => format!("{schema}.{}", self.name),
        }
    }

    /// Those of its statements that `other` lacks.
    pub fn beyond(&self, other: &Entry) -> Vec<String> {
        self.statements.iter().filter(|statement| !other.statements.contains(statement)).cloned().collect()
    }

    pub fn is_relation(&self) -> bool {
        RELATIONS.contains(&self.kind.as_str())
    }

    /// A comment, a grant or the like, which belongs to another entry's object.
    pub fn is_attached(&self) -> bool {
        ATTACHED.contains(&self.kind.as_str())
            || ["SEQUENCE OWNED BY", "INDEX ATTACH", "TABLE ATTACH"].contains(&self.kind.as_str())
    }

    /// It is what its object is, rather than something about it.
    pub fn is_definition(&self) -> bool {
        !self.is_attached()
            && (!self.is_property || self.kind == "CHECK CONSTRAINT")
            && !["EXTENSION", "DEFAULT ACL"].contains(&self.kind.as_str())
    }

    /// It is one of the things about a table that a mapping may change.
    pub fn defines_table(&self) -> bool {
        let kinds = ["COLUMN", "NOT NULL", "DEFAULT", "IDENTITY", "INDEX", "INDEX ATTACH", "REPLICA IDENTITY"];
        kinds.contains(&self.kind.as_str()) || self.kind.ends_with("CONSTRAINT")
    }

    /// It can refuse, alter or hide the rows of its table.
    pub fn acts_on_rows(&self) -> bool {
        let is_unique = self.statements.first().is_some_and(|sql| sql.starts_with("CREATE UNIQUE INDEX"));
        let kinds = ["NOT NULL", "DEFAULT", "IDENTITY", "TRIGGER", "RULE", "UNLOGGED"];
        is_unique || self.is_row_security() || kinds.contains(&self.kind.as_str()) || self.kind.ends_with("CONSTRAINT")
    }

    pub fn is_grant(&self) -> bool {
        matches!(self.kind.as_str(), "ACL" | "DEFAULT ACL")
    }

    pub fn is_row_security(&self) -> bool {
        matches!(self.kind.as_str(), "POLICY" | "ROW SECURITY" | "FORCED ROW SECURITY")
    }

    /// Whether rows are hidden that would not be without it.
    pub fn hides_rows(&self) -> bool {
        let is_restrictive = |sql: &String| scan::split(sql, " AS RESTRICTIVE").is_some();
        self.is_row_security() && (self.kind != "POLICY" || self.statements.iter().any(is_restrictive))
    }

    /// It as GRANT and REVOKE name it, if default privileges can open it.
    pub fn grant_target(&self) -> Option<(&'static str, String)> {
        let word = match self.kind.as_str() {
            "SCHEMA" => return Some(("SCHEMA", scan::quoted(&self.name))),
            "SEQUENCE" => "SEQUENCE",
            "FUNCTION" | "PROCEDURE" | "AGGREGATE" => "ROUTINE",
            _ if self.is_relation() => "TABLE",
            _ => return None,
        };
        let name = self.drop.as_ref()?.strip_prefix(&format!("DROP {} ", self.kind))?;
        Some((word, name.replace("(*)", "()").replace(" ORDER BY ", ", ").replace("(ORDER BY ", "(")))
    }

    /// For the entry of an object's rights.
    pub fn shuts_out_public(&self) -> bool {
        self.kind == "ACL"
            && self.statements.iter().any(|sql| sql.starts_with("REVOKE ") && sql.ends_with(" FROM PUBLIC"))
    }

    pub fn has_own_owner(&self) -> bool {
        OWNED.contains(&self.kind.as_str())
    }

    /// Its statements may hold a password.
    pub fn is_secret(&self) -> bool {
        matches!(self.kind.as_str(), "USER MAPPING" | "SERVER" | "FOREIGN DATA WRAPPER")
    }

    /// The statement that gives it to its owner.
    pub fn hand_over(&self) -> Option<String> {
        let target = match self.kind.as_str() {
            "SCHEMA" => format!("SCHEMA {}", scan::quoted(&self.name)),
            _ if self.has_own_owner() => self.drop.as_ref()?.strip_prefix("DROP ")?.to_owned(),
            _ => return None,
        };
        Some(format!("ALTER {target} OWNER TO {}", scan::quoted(&self.owner)))
    }
}

/// Whether a name is one that a subscription makes from that of its slot, which ends in a hash.
pub(crate) fn is_derived(name: &str, prefix: &str) -> bool {
    let is_hash = |text: &str| text.len() == 8 && text.bytes().all(|digit| digit.is_ascii_hexdigit());
    name.strip_prefix(prefix).and_then(|rest| rest.rsplit_once('_')).is_some_and(|(_, hash)| is_hash(hash))
}

/// What replication itself has made, on either side.
fn is_plumbing(item: &Item, publications: &[String]) -> bool {
    let is_ours = |name: &str| name == "receiver" || is_derived(name, "receiver_ddl_") || name.starts_with(FENCE);
    is_ours(&item.schema)
        || match item.kind.as_str() {
            "SCHEMA" => is_ours(&item.name),
            "EVENT TRIGGER" => {
                item.name.starts_with(FENCE)
                    || item.name.rsplit_once('_').is_some_and(|(schema, _event)| is_derived(schema, "receiver_ddl_"))
            }
            "EXTENSION" => item.name == "pg_receiver",
            "TRIGGER" => item
                .name
                .rsplit(' ')
                .next()
                .is_some_and(|name| name.starts_with(FENCE) || name.starts_with("_pg_receiver_stamp")),
            "PUBLICATION" => is_derived(&item.name, "pg_receiver_") || publications.contains(&item.name),
            _ => false,
        }
}

/// The entries of an archive, less the subscription's own `publications`. `split` cuts a script into its statements.
pub fn entries(items: &[Item], publications: &[String], split: &dyn Fn(&str) -> Vec<String>) -> Vec<Entry> {
    let by_number: HashMap<i64, &Item> = items.iter().map(|item| (item.number, item)).collect();
    let is_unwanted = |item: &&Item| {
        let is_check_of_table = item.kind == "CHECK CONSTRAINT" && !item.definition.starts_with("ALTER DOMAIN");
        PASSED_OVER.contains(&item.kind.as_str()) || is_check_of_table || is_plumbing(item, publications)
    };
    let unwanted: HashSet<i64> = items.iter().filter(is_unwanted).map(|item| item.number).collect();
    let is_wanted = |item: &&Item| {
        let is_attached = ATTACHED.contains(&item.kind.as_str());
        // The comment on a check is wanted, though the check comes from the catalog.
        let goes_along = |need: &i64| unwanted.contains(need) && by_number[need].kind != "CHECK CONSTRAINT";
        !(unwanted.contains(&item.number) || is_attached && item.needs.iter().any(goes_along))
    };
    let entry = |item: &Item| {
        let needs: Vec<&Item> = item.needs.iter().filter_map(|need| by_number.get(need).copied()).collect();
        from_item(item, &needs, split)
    };
    items.iter().filter(is_wanted).map(entry).collect()
}

fn from_item(item: &Item, needs: &[&Item], split: &dyn Fn(&str) -> Vec<String>) -> Entry {
    let kind = item.kind.as_str();
    let is_withheld = |statement: &String| {
        matches!(kind, "TRIGGER" | "RULE" | "EVENT TRIGGER")
            && statement.starts_with("ALTER ")
            && scan::split(statement, " ENABLE").is_some()
    };
    let (withheld, mut statements): (Vec<String>, Vec<String>) =
        split(&item.definition).into_iter().partition(is_withheld);
    // A column's options come from the catalog. A dump may have a server's own notes among them, which no other takes.
    let sets_options = |statement: &str| statement.starts_with("ALTER ") && scan::split(statement, " SET (").is_some();
    statements.retain(|statement| !(RELATIONS.contains(&kind) && sets_options(statement)));
    let replaceable = if REPLACEABLE.contains(&kind) { statements.first() } else { None };
    let replace = replaceable.map(|first| match first {
        first if first.starts_with("CREATE OR REPLACE ") => first.clone(),
        first => first.replacen("CREATE ", "CREATE OR REPLACE ", 1),
    });
    Entry {
        kind: item.kind.clone(),
        schema: item.schema.clone(),
        name: item.name.clone(),
        owner: item.owner.clone(),
        id: if item.id.oid == 0 { needs.first().map_or(item.id, |subject| subject.id) } else { item.id },
        statements,
        withheld,
        // The columns of a base type would go with it.
        drop: split(&item.drop).pop().map(|drop| drop.strip_suffix(" CASCADE").map_or(drop.clone(), str::to_owned)),
        replace,
        relation: if PARTS_OF_RELATIONS.contains(&kind) { relation_of(item, needs) } else { None },
        is_property: false,
    }
}

/// Of the relations that an item depends on, the one that its definition names first.
fn relation_of(item: &Item, needs: &[&Item]) -> Option<(String, u32)> {
    let mentioned = |relation: &&Item| {
        let name = relation.drop.strip_prefix(&format!("DROP {} ", relation.kind))?.strip_suffix(";\n")?;
        Some((scan::mention(&item.definition, name)?, name.to_owned(), relation.id.oid))
    };
    let relations = needs.iter().filter(|need| RELATIONS.contains(&need.kind.as_str()));
    relations.filter_map(mentioned).min().map(|(_, name, oid)| (name, oid))
}
