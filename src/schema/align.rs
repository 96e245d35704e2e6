//! Brings one local object into line with a description: reads what is here and who owns it, plans, and executes.
use super::execute::{self, Executor};
use super::object::{Attribute, Details, Kind, Object, Table, local_form};
use super::poll::names;
use super::{Ddl, expressions, guard, local, parts, tenants};
use crate::catalog::column_history::Column;
use crate::catalog::mapping::Mapping;
use crate::catalog::proof::{self, Cause};
use crate::catalog::tables::{self, TableState};
use crate::catalog::{columns, sources};
use crate::error::Result;
use crate::pg::spi;
use crate::pg::text::{Name, ident};
use plan::columns::{LocalColumn, Plan, Source};
use plan::guard::Claim;
use plan::parts::{Described, Followed};
use plan::{ColumnChange, Evidence, PartChange, Policy, Sharing, Step, Terms, When};

/// A local table, and the publisher's table that it stands for.
pub struct LocalTable<'a> {
    executor: Executor<'a>,
    /// `None` for a partitioned table above published ones, and for a partition below one.
    state: Option<TableState>,
}

/// The columns of a table at two times, and what else their plan depends on.
#[derive(Clone, Copy)]
pub struct Columns<'a> {
    pub followed: &'a [Attribute],
    pub now: &'a [Attribute],
    /// Those that the publisher sends, for a plan that is to have the columns which the mapping fills.
    pub sent: Option<&'a [Column]>,
    /// `now` has the generated columns too, so any other is one that this source does without.
    pub is_complete: bool,
}

impl<'a> LocalTable<'a> {
    /// `None` if no table has that name here.
    pub fn of(
        ddl: Ddl<'a>,
        table: &'a Object,
        name: Name,
        when: When<'a>,
        evidence: Evidence,
    ) -> Result<Option<LocalTable<'a>>> {
        let Some(found) = local::relation(&name)? else { return Ok(None) };
        let state = tables::by_oid(ddl.subscription.id, table.oid)?.filter(|state| state.local == name);
        let policy = state.as_ref().map_or_else(|| ddl.policy_of(&name), TableState::policy)?;
        let mut owners = guard::owners_of(ddl, table, found.id(), evidence)?;
        owners.has_other_users = policy.holds_other_rows();
        let terms = Terms { when, evidence, policy, owners };
        let source = state.as_ref().map(|state| state.id);
        Ok(Some(LocalTable {
            executor: Executor { ddl, object: table, name, owner: found.owner, terms, source },
            state,
        }))
    }

    pub fn terms(&self) -> Terms<'a> {
        self.executor.terms
    }

    pub fn columns(&self) -> Result<Vec<LocalColumn>> {
        local::columns(&self.executor.name, self.executor.source)
    }

    pub fn plan_columns(&self, columns: Columns<'_>) -> Result<Plan> {
        let Executor { ddl, terms, name, .. } = &self.executor;
        let mut here = self.columns()?;
        let mut places = self.state.as_ref().map_or(Ok(Default::default()), |state| columns::places(state.id))?;
        let mut others = Vec::new();
        match (&self.state, terms.policy.sharing) {
            // A shared tree's columns are planned for by its published tables, which alone know their places.
            (None, Sharing::Tenant) => return Ok(Plan { steps: Vec::new(), places }),
            (Some(state), Sharing::Tenant) if columns.is_complete => {
                others = tenants::columns_of_others(*ddl, state)?;
                if columns.followed.is_empty() {
                    places = tenants::places_for_newcomer(*ddl, state, columns.now)?;
                }
            }
            // Its parent has been renamed already.
            (None, Sharing::Sole) => {
                let is_inherited =
                    |column: &&Attribute| here.iter().any(|here| here.name == column.name && here.is_inherited);
                for column in columns.now.iter().filter(is_inherited) {
                    let was = description::earlier(columns.followed, column);
                    places.0.extend(was.map(|was| (was.name.clone(), column.name.clone())));
                }
            }
            _ => {}
        }
        // A generated column that this source once had has left its values, though it was never sent.
        if let Some(state) = self.state.as_ref().filter(|state| state.is_live() && terms.policy.holds_other_rows()) {
            for new in columns.now.iter().filter(|column| description::earlier(columns.followed, column).is_none()) {
                for here in here
                    .iter_mut()
                    .filter(|here| here.name == new.name && here.generated.is_none() && !here.was_published)
                {
                    here.was_published =
                        sources::has_own_rows_where(state, &format!("num_nonnulls({}) > 0", ident(&new.name)), &[])?;
                }
            }
        }
        let mut state = self.state.clone();
        let mut whole = match &state {
            Some(state) => state.mapping.clone(),
            None => Mapping::of_local(ddl.subscription.id, name)?,
        };
        whole.withhold_unreviewed(
            columns.now.iter().filter(|column| column.generated.is_none()).map(|column| &column.name),
        );
        let kept = |all: &[Attribute]| {
            Vec::from_iter(all.iter().filter(|column| !whole.left_out.contains(&column.name)).cloned())
        };
        let (followed, now) = (kept(columns.followed), kept(columns.now));
        let mut mapping = expressions::concerned(&whole, &now);
        if let Some((state, sent)) = state.as_mut().zip(columns.sent) {
            state.mapping = whole.clone();
            mapping.filled = expressions::filled(ddl.subscription, state, sent)?;
        }
        let source = Source { followed: &followed, now: &now, places: &places, mapping: &mapping };
        let mut plan = plan::columns::plan(&here, &source, &others, *terms);
        // A column that has been left out since the table was made.
        if terms.when == When::Copying && terms.owners.claim == Claim::Created && terms.policy.sharing == Sharing::Sole
        {
            let left = here.iter().filter(|here| whole.left_out.contains(&here.name) && !here.is_built_on);
            plan.steps.extend(left.map(|here| Step::Column(here.name.clone(), ColumnChange::Drop)));
        }
        Ok(plan)
    }

    pub fn execute(&self, plan: &Plan) -> Result {
        self.executor.take(&plan.steps, &[])?;
        self.state.as_ref().map_or(Ok(()), |state| columns::set_places(state.id, &plan.places))
    }

    /// Returns the steps that it has taken.
    pub fn align_columns(&self, columns: Columns<'_>) -> Result<Vec<Step>> {
        let plan = self.plan_columns(columns)?;
        self.execute(&plan).map(|()| plan.steps)
    }

    /// The steps for a report of this table, whose description was `old`.
    pub fn plan_reported(&self, old: &Table, new: &Table, sent: Option<&[Column]>) -> Result<Plan> {
        let columns = Columns { followed: &local_form(old), now: &local_form(new), sent, is_complete: true };
        let mut plan = self.plan_columns(columns)?;
        // A table under another name has come without its partitions and parents.
        if self.executor.name == self.executor.object.name {
            plan.steps.extend(plan::objects::table(old, new, self.terms().when));
        }
        Ok(plan)
    }

    fn plan_parts(&self, now: &[&Object]) -> Result<Vec<Step>> {
        let Executor { ddl, object, name, terms, .. } = &self.executor;
        let stored = match terms.evidence {
            Evidence::Reported => ddl.store().parts_of(object.oid)?,
            Evidence::Inferred => ddl.store().our_parts_of(object.oid)?,
        };
        let mut known = Vec::new();
        let mut ahead = Vec::new();
        for part in &stored {
            if ddl.store().is_ahead(&part.key, ddl.lsn)? {
                ahead.push(&part.key);
            } else {
                let is_gone = now.iter().all(|kept| kept.key != part.key);
                known.push((part, if is_gone { parts::described_definition(*ddl, name, part)? } else { None }));
            }
        }
        let mut followed = Vec::new();
        for (part, definition) in &known {
            followed.extend(
                parts::described(part).map(|described| Followed { described, local_definition: definition.as_deref() }),
            );
        }
        let now: Vec<Described<'_>> =
            now.iter().filter(|part| !ahead.contains(&&part.key)).filter_map(|part| parts::described(part)).collect();
        Ok(plan::parts::plan(&followed, &now, &ddl.pending().awaited_successors(object.oid)?, *terms))
    }
}

/// Brings the indexes and constraints of these tables into line with `family`, which describes them. True if a new one
/// may refuse rows.
pub fn parts(tables: &[LocalTable<'_>], family: &[Object]) -> Result<bool> {
    let mut created = Vec::new();
    for table in tables {
        let is_its_part =
            |part: &&Object| part.kind().is_part_of_table() && part.table_oid == table.executor.object.oid;
        let described: Vec<&Object> = family.iter().filter(is_its_part).collect();
        for step in table.plan_parts(&described)? {
            match &step {
                Step::Part(PartChange::Create(key)) => created
                    .extend(described.iter().find(|part| part.key == *key).map(|&part| (part, table, step.clone()))),
                _ => table.executor.take(&[step], &described)?,
            }
        }
    }
    created.sort_by_key(|(part, ..)| parts::order(part));
    created.iter().try_for_each(|(part, table, step)| table.executor.take(std::slice::from_ref(step), &[part]))?;
    Ok(created.iter().any(|(part, ..)| part.is_unique() || part.kind() == Kind::Check))
}

/// For anything but a table. Does nothing if the object is not here.
pub fn object(ddl: Ddl<'_>, old: &Object, new: &Object, when: When<'_>, evidence: Evidence) -> Result {
    if old.name != new.name {
        if evidence == Evidence::Inferred {
            names::free(ddl, new)?;
        }
        rename(ddl, old, new)?;
    }
    take_steps(ddl, new, when, evidence, |members, terms| {
        plan::objects::object(members, &old.details, &new.details, new.asked, terms)
    })
}

/// Those that `plan` gives for the labels or attributes of the object here, if there is one.
pub fn take_steps(
    ddl: Ddl<'_>,
    new: &Object,
    when: When<'_>,
    evidence: Evidence,
    plan: impl FnOnce(&[String], Terms<'_>) -> Vec<Step>,
) -> Result {
    let Some(found) = local::find(ddl, new)? else { return Ok(()) };
    let owners = guard::owners_of(ddl, new, found.id(), evidence)?;
    let terms = Terms { when, evidence, policy: Policy::default(), owners };
    let steps = plan(&local::members(&new.name)?, terms);
    if steps.iter().any(|step| step.reason_to_copy().is_some()) {
        copy_users(ddl, &new.name)?;
    }
    Executor { ddl, object: new, name: new.name.clone(), owner: found.owner, terms, source: None }.take(&steps, &[])
}

/// Does nothing if the new name is taken.
pub fn rename(ddl: Ddl<'_>, old: &Object, new: &Object) -> Result {
    // All that it is found by but its own name, such as its table, has been renamed already.
    let unrenamed =
        if new.kind() == Kind::Other { old.clone() } else { Object { name: old.name.clone(), ..new.clone() } };
    if new.kind() == Kind::Domain {
        ddl.store().rename_domain(&old.name, &new.name)?;
    }
    match (local::find(ddl, &unrenamed)?, local::find(ddl, new)?) {
        (Some(found), None) => execute::rename(ddl, found.owner, &unrenamed, &new.name),
        _ => Ok(()),
    }
}

/// Adds the labels that an enum of the user's, or one that tenants share, lacks. That does no harm ahead of the stream.
pub fn add_labels(ddl: Ddl<'_>, objects: &[Object]) -> Result {
    for object in objects {
        let Details::Enum { labels } = &object.details else { continue };
        let present = local::members(&object.name)?;
        let steps: Vec<Step> = plan::objects::add_labels(&present, labels).into_iter().map(Step::Object).collect();
        if steps.is_empty() {
            continue;
        }
        let Some(found) = local::find(ddl, object)? else { continue };
        let owners = guard::owners_of(ddl, object, found.id(), Evidence::Inferred)?;
        // A label that only this side has may be one that the publisher has renamed.
        let has_own_labels = present.iter().any(|here| labels.iter().all(|(_, label)| label != here));
        let is_followed = !ddl.store().ours_named(&object.name)?.is_empty();
        if owners.has_other_users || !is_followed && !has_own_labels {
            let terms = Terms { when: When::Behind, evidence: Evidence::Inferred, policy: Policy::default(), owners };
            let executor = Executor { ddl, object, name: object.name.clone(), owner: found.owner, terms, source: None };
            ddl.attempt(|| executor.take(&steps, &[]))?;
            if has_own_labels && !is_followed {
                copy_users(ddl, &object.name)?;
            }
        }
    }
    Ok(())
}

/// Ties a sequence to the column that owns it on the publisher.
pub fn own_sequence(ddl: Ddl<'_>, sequence: &Object) -> Result {
    let Details::Sequence { owned_by: Some(column), .. } = &sequence.details else { return Ok(()) };
    let table = ddl.table_of(sequence)?;
    let owned = "SELECT FROM pg_depend WHERE classid = 'pg_class'::regclass AND objid = to_regclass($1) AND refobjid = to_regclass($2)";
    if spi::query(owned, &[&sequence.name.quoted(), &table.quoted()])?.is_empty() {
        set_sequence_owner(ddl, sequence, &format!("{table}.{}", ident(column)))?;
    }
    Ok(())
}

/// `column` is as OWNED BY takes it.
pub fn set_sequence_owner(ddl: Ddl<'_>, sequence: &Object, column: &str) -> Result {
    let Some(owner) = ddl.local_owner(sequence)? else { return Ok(()) };
    ddl.attempt(|| ddl.run_in(owner, "", &format!("ALTER SEQUENCE {} OWNED BY {column}", sequence.name))).map(drop)
}

/// The published tables that hold values of this type.
pub fn users_of(ddl: Ddl<'_>, type_name: &Name) -> Result<Vec<TableState>> {
    let sql = "WITH RECURSIVE holder (oid) AS (
            SELECT to_regtype($2)::oid
            UNION SELECT t.oid FROM holder JOIN pg_type t
                ON holder.oid IN (typelem, typbasetype) OR typrelid IN (SELECT attrelid FROM pg_attribute WHERE atttypid = holder.oid))
        SELECT s.id FROM receiver.table_state s JOIN pg_type t ON typrelid = to_regclass(format('%I.%I', local_schema, local_name))
        WHERE subscription = $1::integer AND state <> 'unpublished' AND t.oid IN (TABLE holder)";
    let ids: Vec<i32> = spi::column(sql, &[&ddl.subscription.id, &type_name.quoted()])?;
    ids.into_iter().filter_map(|id| tables::by_id(id).transpose()).collect()
}

fn copy_users(ddl: Ddl<'_>, type_name: &Name) -> Result {
    let reason = format!("the values of type {type_name} have changed their meaning");
    for mut state in users_of(ddl, type_name)? {
        if !state.is_live() {
            state.mark_stale(ddl.lsn)?
        } else if state.may_replace_rows(ddl.subscription) {
            state.bring_rows_again(ddl.subscription, &reason, ddl.lsn)?
        } else {
            proof::doubt(state.id, Cause::Gap, &reason)?
        }
    }
    Ok(())
}
