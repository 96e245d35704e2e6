//! Takes the steps of a plan. Each becomes a statement here, and only here.
mod columns;
pub(super) mod not_null;
mod objects;

pub(super) use objects::{move_and_rename, rename, retype_by_text};

use super::object::{Kind, Object, table_key};
use super::pending::Awaits;
use super::{Ddl, create, guard, local, parts};
use crate::catalog::tables;
use crate::error::Result;
use crate::pg::Oid;
use crate::pg::text::Name;
use plan::{ColumnChange, Evidence, Hazard, PartChange, Step, TableChange, Terms, When};

/// A local table or other object, and the description that it is being brought to.
pub struct Executor<'a> {
    pub ddl: Ddl<'a>,
    pub object: &'a Object,
    pub name: Name,
    pub owner: Oid,
    pub terms: Terms<'a>,
    /// The published table that the steps are for, if it is one.
    pub source: Option<i32>,
}

impl Executor<'_> {
    /// `described` has the parts that the steps name. What has to be copied again is for the caller to see to.
    pub fn take(&self, steps: &[Step], described: &[&Object]) -> Result {
        for step in steps {
            if self.object.kind() < Kind::Table && step.hazards().contains(&Hazard::OutdatesParkedRows) {
                objects::outdate_parked_values(self.ddl)?;
            }
            match step {
                Step::Column(name, change) if self.is_dispensable(change) => {
                    self.ddl.best_effort("altered", self.object, || self.change_column(name, change))?
                }
                Step::Column(name, change) => self.change_column(name, change)?,
                Step::Table(change) => self.change_table(change)?,
                Step::Part(change) => self.change_part(change, described)?,
                Step::Object(change) => self.change_object(change)?,
                Step::CopyAgain(_) => {}
            }
        }
        Ok(())
    }

    /// Whether the rows can do without a change that the routine check has found. It would otherwise stop the stream.
    fn is_dispensable(&self, change: &ColumnChange) -> bool {
        let is_for_rows = match change {
            ColumnChange::Add(column) => column.generated.is_none(),
            ColumnChange::Rename(_) | ColumnChange::Retype(..) | ColumnChange::DropExpression => true,
            _ => false,
        };
        self.terms.evidence == Evidence::Inferred && !is_for_rows
    }

    /// Runs `ALTER TABLE` on this table, or on one above it.
    fn alter_table(&self, table: &Name, action: &str) -> Result {
        let owner = if *table == self.name { self.owner } else { local::relation_owner(table)?.unwrap_or(self.owner) };
        self.ddl.run_in(owner, &table.schema, &format!("ALTER TABLE {table} {action}"))
    }

    fn change_table(&self, change: &TableChange) -> Result {
        let attempt = |action: String| self.ddl.attempt(|| self.alter_table(&self.name, &action)).map(drop);
        let tune =
            |action: String| self.ddl.best_effort("tuned", self.object, || self.alter_table(&self.name, &action));
        match change {
            TableChange::Detach(oid) => self.detach(*oid),
            TableChange::Attach if local::parent_of(&self.name)?.is_some() => Ok(()),
            TableChange::Attach => self.ddl.best_effort("attached", self.object, || {
                // Emptying its root has not reached it.
                if self.terms.when == When::Copying {
                    guard::empty(self.ddl, self.object)?;
                }
                create::attach(self.ddl, self.object)
            }),
            // These fail, harmlessly, if the parent has only been renamed.
            TableChange::NoInherit(parent) => attempt(format!("NO INHERIT {parent}")),
            TableChange::Inherit(parent) => attempt(format!("INHERIT {parent}")),
            TableChange::ResetOptions(names) => tune(format!("RESET ({})", names.join(", "))),
            TableChange::SetOptions(options) => tune(format!("SET ({options})")),
            // One that names a new index is set when that is made.
            TableChange::SetReplicaIdentity(identity) => attempt(format!("REPLICA IDENTITY {identity}")),
        }
    }

    fn detach(&self, oid: u32) -> Result {
        let subscription = self.ddl.subscription;
        let Some((_, partition)) = self.ddl.store().get(&table_key(oid))? else { return Ok(()) };
        if local::parent_of(&partition.name)?.is_none() {
            return Ok(());
        }
        // It may now be published in its own right, and then the rows that it has are ours to replace.
        if super::poll::partitions::detach(self.ddl, &partition, self.terms.when, self.terms.evidence)?
            && tables::by_name(subscription.id, &partition.remote_name())?.is_none()
        {
            tables::register(subscription, &partition.remote_name(), oid, tables::Phase::Unpublished)?;
        }
        Ok(())
    }

    fn change_part(&self, change: &PartChange, described: &[&Object]) -> Result {
        let Executor { ddl, terms, .. } = *self;
        let find = |key: &str| described.iter().copied().find(|part| part.key == key);
        match change {
            PartChange::Drop(key) => {
                let Some((_, part)) = ddl.store().get(key)? else { return Ok(()) };
                parts::drop(ddl, &self.name, &part, terms.evidence)
            }
            PartChange::Follow { from, to } => {
                let (Some((_, old)), Some(new)) = (ddl.store().get(from)?, find(to)) else { return Ok(()) };
                let old = Object { table: new.table.clone(), ..old };
                let follow = || super::align::object(ddl, &old, new, When::Reached, terms.evidence);
                let name = if ddl.attempt(follow)?.is_none() { new.name.clone() } else { old.name };
                ddl.store().amend(from, &Object { name, ..new.clone() })
            }
            PartChange::Create(key) => {
                let Some(part) = find(key) else { return Ok(()) };
                let awaits = self.awaited_by(part)?;
                ddl.store().put(part, ddl.lsn, awaits)?;
                if awaits.is_none() { parts::create(ddl, part) } else { Ok(()) }
            }
            PartChange::AwaitSuccessor(kind) => ddl.pending().await_successor(self.object.oid, *kind),
            PartChange::HaveSuccessor(kind) => ddl.pending().have_successor(self.object.oid, *kind),
        }
    }

    fn awaited_by(&self, part: &Object) -> Result<Option<Awaits>> {
        let is_reported = self.terms.evidence == Evidence::Reported;
        Ok(match self.terms.when {
            When::Copying if !part.comes_before_rows() => Some(create::awaited_by(part)),
            When::Copying if is_reported => Some(Awaits::Rows(part.under)),
            When::Reached if part.kind() != Kind::ForeignKey => None,
            When::Reached if is_reported && tables::unready(self.ddl.subscription.id)?.is_empty() => None,
            _ => Some(Awaits::AllTables),
        })
    }
}
