//! Removes one difference. Nothing that holds rows is dropped, and the columns of a published table are the stream's.
use crate::catalog::owners;
use crate::catalog::subscription::Subscription;
use crate::error::{Error, Kind, Result};
use crate::pg::text::{self, Name};
use crate::pg::{Oid, role, spi, version};
use crate::publisher::exclusion;
use crate::row::record;
use crate::schema::local;
use crate::schema::object::{Details, IndexOrConstraint, Object};
use crate::schema::{Ddl, guard, parts, rights, statements};
use crate::sqlstate;
use description::Address;
use dump::compare::Difference;
use dump::{CatalogId, Entry, not_null, undo};
use plan::guard::{Claim, Loss};
use std::collections::{HashMap, HashSet};

/// The server runs nobody's code for these, and some are not for an ordinary owner to make.
pub const FOR_SUPERUSER: [&str; 13] = [
    "ACL",
    "COMMENT",
    "DEFAULT ACL",
    "EVENT TRIGGER",
    "EXTENSION",
    "PUBLICATION",
    "PUBLICATION TABLE",
    "PUBLICATION TABLES IN SCHEMA",
    "SCHEMA",
    "SECURITY LABEL",
    "SEQUENCE OWNED BY",
    "TABLESPACE",
    "TYPE OF TABLE",
];

/// What the publisher's catalog says beside its entries.
#[derive(serde::Deserialize)]
pub struct Source {
    /// Published tables and their partitions.
    pub streamed: Vec<u32>,
    pub extension_versions: HashMap<String, String>,
}

/// The tables whose replica identity has a generated column.
const GENERATED_IDENTITIES: &str = "SELECT DISTINCT attrelid FROM pg_attribute JOIN pg_class c ON c.oid = attrelid
    WHERE attgenerated <> '' AND NOT attisdropped AND relkind = 'r' AND (relreplident = 'f' OR EXISTS (
        SELECT FROM pg_index WHERE indrelid = c.oid AND attnum = ANY (indkey) AND CASE relreplident WHEN 'd' THEN indisprimary ELSE indisreplident END))";

/// One of the tables `$1` that version 18 refuses to update, as a publication leaves that column out.
const UNUPDATABLE: &str = "SELECT leaf::regclass FROM unnest($1::oid[]) leaf, pg_publication p, pg_get_publication_tables(pubname::text) t
    WHERE (pubupdate OR pubdelete) AND to_jsonb(p)->>'pubgencols' = 'n' AND t.relid IN (SELECT leaf UNION SELECT relid FROM pg_partition_ancestors(leaf))
      AND NOT EXISTS (SELECT FROM pg_publication_rel r WHERE (prpubid, prrelid) = (p.oid, t.relid) AND to_jsonb(r)->'prattrs' <> 'null')
    LIMIT 1";

pub struct Steps<'a> {
    ddl: Ddl<'a>,
    source: &'a Source,
    entries: &'a [Entry],
    /// The publisher's functions that not everybody may call.
    closed: HashSet<CatalogId>,
    /// Local tables that a publication could make impossible to update.
    generated_identities: Vec<u32>,
}

fn refusal(message: &str) -> Error {
    Error::new(Kind::Setup, message)
}

impl<'a> Steps<'a> {
    /// `entries` are the publisher's.
    pub fn new(ddl: Ddl<'a>, source: &'a Source, entries: &'a [Entry]) -> Result<Steps<'a>> {
        let closed = entries.iter().filter(|entry| entry.shuts_out_public()).map(|entry| entry.id).collect();
        let generated_identities =
            if version::MAJOR >= 18 { spi::column(GENERATED_IDENTITIES, &[])? } else { Vec::new() };
        Ok(Steps { ddl, source, entries, closed, generated_identities })
    }

    pub fn take(&self, difference: Difference<'_>) -> Result {
        let is_publishing = difference.entry().kind.starts_with("PUBLICATION") && !self.generated_identities.is_empty();
        if !is_publishing || matches!(difference, Difference::Extra(_)) {
            return self.remove_difference(difference);
        }
        self.remove_difference(difference)?;
        let Some(table) = spi::column::<String>(UNUPDATABLE, &[&self.generated_identities])?.pop() else {
            return Ok(());
        };
        Err(refusal(&format!(
            "this server would refuse to update table {table}, whose replica identity has a generated column"
        ))
        .hint("On the publisher, give it a primary key of plain columns, and make that its replica identity."))
    }

    fn remove_difference(&self, difference: Difference<'_>) -> Result {
        match difference {
            Difference::Missing(entry) => self.require_ours_to_make(entry).and_then(|()| self.make(entry)),
            Difference::Extra(entry) if entry.id.class == 0 => self.remove(entry),
            Difference::Extra(entry) => {
                let loss =
                    if entry.is_definition() && !entry.acts_on_rows() { Loss::Object } else { Loss::Restriction };
                guard::require_ours(self.ddl, entry.id, loss).and_then(|()| self.remove(entry))
            }
            Difference::OtherOwner { source, .. } => self.hand_over(source),
            Difference::OtherTuning { source, copy } => {
                let tuning = |entry: &Entry, other: &Entry| {
                    Vec::from_iter(entry.beyond(other).into_iter().filter(|sql| Some(sql) != entry.statements.first()))
                };
                let retune = || {
                    let undone: Option<Vec<String>> =
                        tuning(copy, source).iter().map(|sql| undo::tuning(sql)).collect();
                    self.run(source, &undone.ok_or_else(|| refusal("it cannot be altered"))?)?;
                    self.run(source, &tuning(source, copy))
                };
                self.ddl.attempt(retune)?.map_or(Ok(()), |_| self.make_again(source, copy))
            }
            Difference::Unlike { source, copy } if source.is_grant() => {
                self.run(copy, &undo::grants(&copy.statements, &source.statements))?;
                self.run(source, &source.statements)
            }
            Difference::Unlike { source, copy } => self.replace(source, copy),
        }
    }

    fn is_streamed(&self, entry: &Entry) -> bool {
        self.source.streamed.contains(&entry.relation.as_ref().map_or(entry.id.oid, |(_, oid)| *oid))
    }

    fn require_ours_to_make(&self, entry: &Entry) -> Result {
        let is_unlogged = entry.statements.first().is_some_and(|sql| sql.starts_with("CREATE UNLOGGED"));
        match entry.kind.as_str() {
            "TABLE" | "COLUMN" if self.is_streamed(entry) => {
                Err(refusal("it is published under another name, or not with all its columns"))
            }
            "TABLE" if !self.ddl.subscription.brings_all() && !is_unlogged => Err(refusal("it is not published")),
            _ => Ok(()),
        }
    }

    fn make(&self, entry: &Entry) -> Result {
        if entry.kind == "EXTENSION" {
            let version = self.source.extension_versions.get(&entry.name).map(String::as_str);
            let version = statements::extension_version(&entry.name, version)?;
            return self.run(entry, &entry.statements.iter().map(|sql| format!("{sql}{version}")).collect::<Vec<_>>());
        }
        self.run(entry, &entry.statements)?;
        if entry.kind == "COLUMN" {
            self.ddl.attempt(|| self.drop_later_columns(entry))?;
        }
        // It is held only once it is known as ours, and the next session may log in before the next comparison.
        if entry.kind == "EVENT TRIGGER" {
            let address =
                Address { kind: "event trigger".into(), names: vec![entry.name.clone()], arguments: Vec::new() };
            owners::find(&address)?
                .map_or(Ok(()), |id| owners::claim(self.ddl.subscription.id, id, "", Claim::Created))?;
        }
        // Its grants come later, in a transaction of their own.
        if let Some((word, name)) = entry.grant_target() {
            rights::close(
                self.ddl,
                word,
                &name,
                self.owner(entry)?,
                word == "ROUTINE" && self.closed.contains(&entry.id),
            )?;
        }
        Ok(())
    }

    /// Keeps the order of columns, in a table whose rows all come by comparison. The next round adds them again.
    fn drop_later_columns(&self, added: &Entry) -> Result {
        let Some((table, _)) = &added.relation else { return Ok(()) };
        record! { struct Here { oid: u32, name: String } }
        let here: Here = spi::one("SELECT oid, relname FROM pg_class WHERE oid = $1::regclass", &[table])?.read()?;
        if !owners::has_only_copied_rows(self.ddl.subscription.id, here.oid)? {
            return Ok(());
        }
        let columns = self.entries.iter().filter(|entry| entry.kind == "COLUMN" && entry.id == added.id);
        for later in columns.skip_while(|entry| entry.name != added.name).skip(1) {
            let column = text::quoted(later.name.get(here.name.len() + 1..).unwrap_or_default());
            self.ddl
                .run(self.ddl.subscription.owner(), &format!("ALTER TABLE {table} DROP COLUMN IF EXISTS {column}"))?;
        }
        Ok(())
    }

    fn replace(&self, source: &Entry, copy: &Entry) -> Result {
        // A dump gives a user mapping no OID, so only in a clone is it known to be the publisher's.
        if copy.is_definition() && !(copy.id.class == 0 && self.ddl.subscription.brings_all()) {
            guard::require_ours(self.ddl, copy.id, Loss::Definition)?;
        }
        if source.kind == "EXTENSION" {
            let schema =
                source.statements.first().and_then(|sql| sql.rsplit_once(" WITH SCHEMA ")).unwrap_or_default().1;
            return self.run(source, &[format!("ALTER EXTENSION {} SET SCHEMA {schema}", text::quoted(&source.name))]);
        }
        if source.kind == "NOT NULL" {
            return self.run(source, &not_null::realign(source, copy));
        }
        if source.kind == "PARTITION KEY" {
            return Err(refusal("a table's partition key cannot be changed"));
        }
        if let Some(replace) = &source.replace {
            let statements: Vec<String> =
                [replace].into_iter().chain(source.statements.iter().skip(1)).cloned().collect();
            // It is replaced by whoever may own it then.
            let attempt = self.ddl.attempt(|| self.hand_over(source).and_then(|()| self.run(source, &statements)))?;
            if attempt.is_none() || copy.drop.is_none() {
                return attempt.map_or(Ok(()), Err);
            }
        }
        if source.kind == "COLUMN" && self.is_streamed(source) {
            return Err(refusal("a published column is changed only by the stream").hint("Alter it by hand."));
        }
        self.make_again(source, copy)
    }

    fn make_again(&self, source: &Entry, copy: &Entry) -> Result {
        self.remove(copy).and_then(|()| self.make(source))
    }

    fn remove(&self, entry: &Entry) -> Result {
        let statements =
            undo::entry(entry).or(self.detaching(entry)?).ok_or_else(|| refusal("it cannot be removed by itself"))?;
        let statement = entry.drop.as_deref().unwrap_or_default();
        if entry.kind == "COLUMN" {
            let (table, column) = super::verdicts::column_of(entry)?;
            guard::require_no_values(self.ddl, &table, Some(&column), statement)?;
        } else if entry.kind == "TABLE" {
            guard::require_no_values(self.ddl, &Name::new(&entry.schema, &entry.name), None, statement)?;
        }
        match entry.is_grant() {
            true => self.run(entry, &statements),
            false => statements.iter().try_for_each(|sql| self.ddl.run(self.ddl.subscription.owner(), sql)),
        }
    }

    /// The stream follows the partitions of all tables but those that are excluded.
    fn detaching(&self, entry: &Entry) -> Result<Option<Vec<String>>> {
        let Some(statements) = undo::attachment(entry) else { return Ok(None) };
        let partition = Name::new(&entry.schema, &entry.name);
        let Some(found) = local::relation(&partition)? else { return Ok(None) };
        if !exclusion::matches(self.ddl.subscription, &local::root_of(&partition)?)? {
            return Ok(None);
        }
        guard::require_ours(self.ddl, found.id(), Loss::Restriction).map(|()| Some(statements))
    }

    fn owner(&self, entry: &Entry) -> Result<Oid> {
        if entry.owner.is_empty() {
            return Ok(self.ddl.subscription.owner());
        }
        role::by_name(&entry.owner).ok_or_else(|| refusal("its owner is missing"))
    }

    fn hand_over(&self, entry: &Entry) -> Result {
        entry.hand_over().map_or(Ok(()), |sql| self.ddl.run(self.ddl.subscription.owner(), &sql))
    }

    /// As the entry's owner. Where that lacks a right, a superuser has made it there, and does so here.
    fn run(&self, entry: &Entry, statements: &[String]) -> Result {
        let ddl = self.ddl;
        let superuser = self.ddl.subscription.owner();
        if entry.is_secret() {
            let shown =
                format!("SELECT /* {} {}, with its options */", entry.kind, entry.name.replace(['*', '/'], "?"));
            statements.iter().try_for_each(|sql| ddl.run_secret(sql, &shown))?;
            return self.hand_over(entry);
        }
        if entry.owner.is_empty() || FOR_SUPERUSER.contains(&entry.kind.as_str()) {
            let mut grantor = superuser;
            for sql in statements {
                match undo::grantor(sql) {
                    Some(Some(name)) => grantor = spi::one("SELECT $1::regrole::oid", &[&name])?.value()?,
                    Some(None) => grantor = superuser,
                    None => ddl.run_in(grantor, &entry.schema, sql)?,
                }
            }
            return self.hand_over(entry);
        }
        let owner = self.owner(entry)?;
        let part = IndexOrConstraint { definition: statements.concat(), ..IndexOrConstraint::default() };
        let details = if entry.kind == "FK CONSTRAINT" { Details::ForeignKey(part) } else { Details::Check(part) };
        let as_owner = || statements.iter().try_for_each(|sql| ddl.run_in(owner, &entry.schema, sql));
        match ddl.attempt(|| parts::validating(owner, &Object::named(Name::default(), details), as_owner))? {
            Some(error) if error.code == sqlstate::INSUFFICIENT_PRIVILEGE => {
                statements.iter().try_for_each(|sql| ddl.run_guarded(sql))?;
                self.hand_over(entry)
            }
            error => error.map_or(Ok(()), Err),
        }
    }
}

/// Gives this side to the application: it takes writes, and its triggers, rules and jobs act as the publisher's did.
pub fn hand_over(subscription: &Subscription) -> Result {
    if subscription.is_handed_over {
        return Ok(());
    }
    run_each(subscription, owners::withheld(subscription.id)?)?;
    subscription.set_handed_over(true)
}

/// Takes that back, before the stream goes on.
pub fn take_back(subscription: &Subscription) -> Result {
    subscription.set_handed_over(false)?;
    run_each(subscription, owners::withheld(subscription.id)?.iter().filter_map(|sql| undo::withheld(sql)).collect())
}

pub fn run_each(subscription: &Subscription, statements: Vec<String>) -> Result {
    let ddl = Ddl { subscription, lsn: subscription.key().with(|entry| entry.status.applied_lsn) };
    for sql in statements {
        // With no limit on the wait for its lock. Its object may have been dropped since.
        let run = || role::run_as(subscription.owner(), || spi::dynamic(&sql, &[]).map(drop));
        let failure = ddl.attempt(run)?;
        ddl.note(&sql, &failure.map_or("applied".into(), |error| format!("not done: {}", error.message)))?;
    }
    Ok(())
}
