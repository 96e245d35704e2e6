//! Follows a table's columns from what the stream announces: their names and types, but not their numbers.
use super::sent::{Numbers, Sent, as_it_is_now};
use super::{Described, types};
use crate::catalog::column_history::{self, Column};
use crate::catalog::subscription::Subscription;
use crate::catalog::tables::{self, TableState};
use crate::catalog::{columns, proof, sources};
use crate::error::{Error, Result};
use crate::pg::codec;
use crate::pg::text::ident;
use crate::publisher::questions;
use crate::row::list;
use crate::schema::align::LocalTable;
use crate::schema::object::{Attribute, Object};
use crate::schema::reconcile::is_rewritten;
use crate::schema::{Ddl, copying, expressions, local, parts};
use crate::sqlstate;
use description::{earlier, identify};
use plan::columns::LocalColumn;
use plan::{ColumnChange, Evidence, Step, When};
use std::collections::BTreeMap;

pub const RECOMPUTED: &str = "the publisher has computed new values for its rows";
const UNKNOWN: &str = "its columns have changed again since, and the catalog no longer says which is which";

/// `before` has the columns that the table had last, if it had any.
pub fn follow(ddl: Ddl<'_>, state: &mut TableState, before: Option<&[Column]>, announced: &[Column]) -> Result {
    let subscription = ddl.subscription;
    let now = name_types(subscription, announced, before.unwrap_or_default())?;
    let here = local::columns(&state.local, Some(state.id))?;
    let is_all_here = before.is_none()
        && now
            .iter()
            .all(|column| find(&here, &column.name).is_some() || state.mapping.left_out.contains(&column.name));
    if !subscription.follows_schema() || local::relation(&state.local)?.is_none() || is_all_here {
        copying::add_mapped_columns(ddl, state, &now)?;
        return column_history::record(state, ddl.lsn, &now);
    }
    let described = Described::ask(subscription, state.remote_oid)?;
    described
        .published()
        .iter()
        .try_for_each(|now| expressions::require_still_hidden(state, &now.membership.numbers))?;
    let mut change = Change { ddl, state, before: before.unwrap_or_default(), now: &now, described: &described, here };
    let Some(reason) = change.follow()? else { return Ok(()) };
    let is_in_line = column_history::latest(state.id)?.is_some_and(|latest| column_history::same(&latest, &now));
    if is_in_line && state.keeps_versions() {
        return state.bring_rows_again(subscription, reason, ddl.lsn);
    }
    state.copy_again(subscription, reason, ddl.lsn)?;
    // A copy alters the columns through the root, and so has to be of all its partitions.
    let mut siblings = tables::feeding(&local::root_of(&state.local)?)?;
    siblings
        .retain(|other| other.subscription == state.subscription && other.mapping.constants == state.mapping.constants);
    siblings.retain(|sibling| sibling.local != state.local && sibling.is_live() && sibling.from_lsn <= ddl.lsn);
    siblings.iter_mut().try_for_each(|sibling| sibling.copy_again(subscription, reason, ddl.lsn))
}

fn find<'a>(here: &'a [LocalColumn], name: &str) -> Option<&'a LocalColumn> {
    here.iter().find(|local| local.name == name)
}

struct Change<'a> {
    ddl: Ddl<'a>,
    state: &'a mut TableState,
    before: &'a [Column],
    now: &'a [Column],
    described: &'a Described,
    here: Vec<LocalColumn>,
}

impl<'a> Change<'a> {
    /// Returns why the table has to be copied again, if it has.
    fn follow(&mut self) -> Result<Option<&'static str>> {
        let ddl = self.ddl;
        let may_copy = self.state.may_replace_rows(ddl.subscription);
        let numbers = self.identify();
        let is_decidable =
            ddl.subscription.polls_schema() && self.described.published().is_some() && self.has_numbers();
        // A table that keeps old rows loses no column, so its new ones can be followed by their names.
        let is_followed_in_place = self.state.keeps_versions();
        if numbers.is_none() && may_copy && is_decidable && !is_followed_in_place {
            return Ok(Some(UNKNOWN));
        }
        let mut sent = self.sent(numbers.as_ref());
        let places = columns::places(self.state.id)?;
        let is_here = |column: &&Attribute| find(&self.here, places.local_name(&column.name)).is_some();
        let lost: Vec<Attribute> =
            sent.followed.iter().filter(|was| earlier(&sent.now, was).is_none()).cloned().collect();
        let kept: Vec<&Attribute> = lost.iter().filter(is_here).collect();
        let (arrived, added): (Vec<&Attribute>, Vec<&Attribute>) =
            sent.now.iter().filter(|column| earlier(&sent.followed, column).is_none()).partition(is_here);
        if numbers.is_none() && !added.is_empty() && !kept.is_empty() && !is_followed_in_place {
            return if may_copy { Ok(Some(UNKNOWN)) } else { Err(self.rename_or_replacement(&kept, &added)) };
        }
        let has_arrivals = !arrived.is_empty() && !self.before.is_empty();
        let has_additions = !added.is_empty();
        let retyped = self.retyped(&sent);
        if ddl.subscription.polls_schema() && (!kept.is_empty() || !retyped.is_empty() || self.has_new_key()) {
            // An old key, check or generated column would keep a column from being altered, and refuse the rows to come.
            super::loosen(self.described.ddl(ddl), self.state, &self.described.objects, When::Behind)?;
        }
        if has_additions || !retyped.is_empty() {
            types::create_needs(self.described.ddl(ddl), &self.described.objects)?;
            self.here = local::columns(&self.state.local, Some(self.state.id))?;
            sent = self.sent(numbers.as_ref());
        }
        let object = Object::of_table(self.state);
        let Some(table) = LocalTable::of(ddl, &object, self.state.local.clone(), When::Behind, Evidence::Inferred)?
        else {
            return Ok(None);
        };
        let plan = table.plan_columns(sent.columns())?;
        let has_rows = self.state.has_parked || sources::has_own_rows(self.state)?;
        let mut reason = if has_rows || has_arrivals { plan.steps.iter().find_map(Step::reason_to_copy) } else { None };
        if has_rows && self.has_new_values(&sent, !retyped.is_empty(), numbers.as_ref()) {
            reason = Some(RECOMPUTED);
        }
        let is_widened = |(old, new): &(&Column, &Column)| {
            codec::is_wider(new.type_oid.into(), new.typmod, old.type_oid.into(), old.typmod)
        };
        // A copy would replace this node's own rows. A comparison tells whether the publisher has computed new values.
        let only_widens = !has_additions && !has_arrivals && !retyped.is_empty() && retyped.iter().all(is_widened);
        if reason == Some(RECOMPUTED) && only_widens && ddl.subscription.expects_writes() {
            proof::doubt(self.state.id, proof::Cause::Kept, "the publisher has rewritten it to widen a column")?;
            reason = None;
        }
        if numbers.is_none() && is_decidable && is_followed_in_place {
            reason = Some(UNKNOWN);
        }
        // What can be done ahead of a copy is, since the copy would hold its lock for long.
        let narrowed = retyped.iter().find(|pair| !is_widened(pair));
        if reason.is_some() && (narrowed.is_some() || has_arrivals) && !is_followed_in_place {
            return Ok(reason);
        }
        let retypes = plan.steps.iter().any(|step| matches!(step, Step::Column(_, ColumnChange::Retype(..))));
        let is_unexplained = retypes && narrowed.is_some() && has_rows && self.described.published().is_none();
        let failure = if is_unexplained { None } else { ddl.attempt(|| table.execute(&plan))? };
        match (failure, narrowed.or(retyped.first())) {
            // A view, trigger or policy uses the column.
            (Some(error), _) if error.code == sqlstate::FEATURE_NOT_SUPPORTED => {
                return Err(
                    error.hint("Save its definition and drop it, and make it again once the subscription has gone on.")
                );
            }
            (None, _) if !is_unexplained => {}
            (Some(error), None) => return Err(error),
            (_, Some((old, new))) if !may_copy => return Err(self.retyped_somehow(old, new)),
            _ => return Ok(Some(RECOMPUTED)),
        }
        for column in
            kept.iter().filter(|column| !plan.steps.contains(&Step::Column(column.name.clone(), ColumnChange::Drop)))
        {
            let statement = format!("-- drop column {} of {}", ident(&column.name), self.state.local);
            ddl.note(&statement, "not dropped: the publisher no longer sends it")?;
        }
        self.note_renames_by_hand(&sent, &lost)?;
        self.build_identity()?;
        self.record(numbers.as_ref()).map(|()| reason)
    }

    fn sent(&self, numbers: Option<&Numbers>) -> Sent<'a> {
        Sent::between(self.state, self.before, self.now, numbers, self.described.table(), &self.here)
    }

    /// Each column as it was and as it is.
    fn retyped(&self, sent: &Sent<'_>) -> Vec<(&'a Column, &'a Column)> {
        let pair = |(attribute, new): (&Attribute, &'a Column)| {
            let old = &self.before[sent.followed.iter().position(|was| was.number == attribute.number)?];
            (!old.has_type_of(new)).then_some((old, new))
        };
        sent.now.iter().zip(self.now).filter_map(pair).collect()
    }

    fn has_numbers(&self) -> bool {
        !self.before.is_empty()
            && self.before.iter().all(|column| self.state.membership.numbers.contains_key(&column.name))
    }

    fn identify(&self) -> Option<Numbers> {
        let then = &self.state.membership;
        let now = &self.described.published()?.membership;
        if !self.ddl.subscription.polls_schema() || !self.has_numbers() {
            return None;
        }
        let known = self.before.iter().map(|column| (then.numbers[&column.name], column.name.as_str()));
        let highest = then.numbers.values().copied().fold(then.definition.last_number, i16::max);
        let before = identify::Columns { names: known.collect(), last_number: highest };
        let names: BTreeMap<i16, &str> = now.numbers.iter().map(|(name, number)| (*number, name.as_str())).collect();
        let existing = now.definition.columns.keys().filter_map(|number| number.parse().ok());
        let withheld: Vec<i16> = existing.filter(|number| !names.contains_key(number)).collect();
        let after = identify::Columns { names, last_number: now.definition.last_number };
        let announced: Vec<&str> = self.now.iter().map(|column| column.name.as_str()).collect();
        let found = identify::numbers(&before, &after, &withheld, &announced)?;
        Some(announced.into_iter().map(str::to_owned).zip(found).collect())
    }

    /// Whether the publisher's rows may have values now that no statement here could give them.
    fn has_new_values(&self, sent: &Sent<'_>, is_retyped: bool, numbers: Option<&Numbers>) -> bool {
        let (Some(table), Some(published)) = (self.described.table(), self.described.published()) else { return false };
        // A column that is generated here has not merely lost its expression there, if it has a new number.
        let is_replacement = |(name, number): (&String, &i16)| {
            *number > self.state.membership.definition.last_number
                && find(&self.here, name).is_some_and(|here| here.generated.is_some())
        };
        if numbers.is_some_and(|numbers| numbers.iter().any(is_replacement)) {
            return true;
        }
        // A partition or child gets a new column through its parent, for whichever table announces it first.
        let is_new = |(attribute, _): &(&Attribute, &Column)| {
            earlier(&sent.followed, attribute).is_none()
                && find(&self.here, &attribute.name).is_none_or(|here| here.is_inherited && !self.before.is_empty())
        };
        let new: Vec<&Column> = sent.now.iter().zip(self.now).filter(is_new).map(|(_, column)| column).collect();
        let lacks_value = |column: &&Column| {
            let is_unfilled = find(&self.here, &column.name).is_some_and(|here| !here.has_missing);
            as_it_is_now(table, column, numbers).is_none_or(|now| now.missing.is_some() && is_unfilled)
        };
        (is_retyped || !new.is_empty()) && is_rewritten(&self.state.storage, &published.storage)
            || new.iter().any(lacks_value)
    }

    /// Parked rows follow a rename that a person has made. With no numbers, that is known by the column's place.
    fn note_renames_by_hand(&self, sent: &Sent<'_>, lost: &[Attribute]) -> Result {
        for (at, column) in sent.now.iter().enumerate().filter(|(_, column)| find(&self.here, &column.name).is_some()) {
            let in_its_place = sent.followed.get(at).filter(|was| lost == std::slice::from_ref(*was));
            if let Some(was) = earlier(&sent.followed, column).or(in_its_place)
                && find(&self.here, &was.name).is_none()
            {
                columns::renamed(self.state.id, &was.name, &column.name)?;
            }
        }
        Ok(())
    }

    fn has_new_key(&self) -> bool {
        !key_names(self.before).eq(key_names(self.now))
    }

    /// Once the stream names rows by the key that the publisher has now, that key holds.
    fn build_identity(&self) -> Result {
        let ddl = self.described.ddl(self.ddl);
        let is_current =
            self.described.published().is_some_and(|table| key_names(&table.columns).eq(key_names(self.now)));
        let is_ours = ddl.store().ours(&Object::of_table(self.state).key)?.is_some();
        if !(ddl.subscription.polls_schema() && self.has_new_key() && is_current && is_ours) {
            return Ok(());
        }
        for key in
            self.described.objects.iter().filter(|part| part.table_oid == self.state.remote_oid && part.is_identity())
        {
            // A partition's is made with its parent's, at the next check.
            let is_inherited = key.as_part().is_some_and(|details| details.inherits.is_some());
            if !is_inherited && ddl.store().get(&key.key)?.is_none() {
                ddl.store().put(key, ddl.lsn, None)?;
                parts::create(ddl, key)?;
            }
        }
        Ok(())
    }

    /// Where the numbers could not be found, the names have to stand for them.
    fn record(&mut self, numbers: Option<&Numbers>) -> Result {
        let membership = &mut self.state.membership;
        let sources =
            [numbers, Some(&membership.numbers), self.described.published().map(|now| &now.membership.numbers)];
        let number_of = |column: &Column| {
            let number = sources.into_iter().flatten().find_map(|numbers| numbers.get(&column.name))?;
            Some((column.name.clone(), *number))
        };
        let numbers: Numbers = self.now.iter().filter_map(number_of).collect();
        let earlier = std::mem::replace(&mut membership.numbers, numbers);
        membership.definition.last_number = earlier.into_values().fold(membership.definition.last_number, i16::max);
        self.state.has_places = !columns::places(self.state.id)?.0.is_empty();
        self.state.save()?;
        column_history::record(self.state, self.ddl.lsn, self.now)
    }

    fn rename_or_replacement(&self, lost: &[&Attribute], gained: &[&Attribute]) -> Error {
        let table = &self.state.local;
        let old = list(lost, |column| ident(&column.name));
        let new = list(gained, |column| ident(&column.name));
        let hint = match (lost, gained) {
            ([one], [_]) => {
                let is_required = find(&self.here, &one.name).is_some_and(|local| local.not_null);
                let relax = if is_required {
                    format!("ALTER TABLE {table} ALTER COLUMN {old} DROP NOT NULL; ")
                } else {
                    String::new()
                };
                let rename = format!("ALTER TABLE {table} RENAME COLUMN {old} TO");
                let kept = ident(&format!("{}_kept", one.name));
                format!("If it was renamed, run {rename} {new} here. If not, run {relax}{rename} {kept} here.")
            }
            _ => "Give those that were renamed their new names here, and the other lost ones any name that is free."
                .into(),
        };
        Error::setup(
            format!(
                "table {} has lost column {old} and gained column {new} on the publisher, which may be a rename or a drop and an add",
                self.state.remote
            ),
            format!("{hint} receiver.capture_ddl spares you the question."),
        )
    }

    fn retyped_somehow(&self, old: &Column, new: &Column) -> Error {
        let name = ident(&new.name);
        Error::setup(
            format!(
                "column {name} of {} has changed from {} to {} on the publisher, and that cannot be done here as it is",
                self.state.remote, old.type_name, new.type_name
            ),
            format!(
                "This may round the values here, and needs the USING clause that the publisher had, if any. Run ALTER TABLE {} ALTER COLUMN {name} TYPE {} here.",
                self.state.local, new.type_name,
            ),
        )
    }
}

fn key_names(columns: &[Column]) -> impl Iterator<Item = &String> {
    columns.iter().filter(|column| column.key).map(|column| &column.name)
}

/// Fills in the names of the columns' types. Only the publisher knows those of its own.
fn name_types(subscription: &Subscription, columns: &[Column], known: &[Column]) -> Result<Vec<Column>> {
    let name = |column: &Column| {
        let type_name = match (known.iter().find(|known| known.has_type_of(column)), &column.base) {
            _ if !column.type_name.is_empty() => column.type_name.clone(),
            (Some(known), _) => known.type_name.clone(),
            (None, None) => codec::type_name(column.type_oid.into(), column.typmod),
            (None, Some(base)) if !subscription.reads_catalog() => base.name.clone(),
            (None, Some(_)) => {
                // Text holds the values of a type that is gone by now.
                let sql =
                    "SELECT coalesce((SELECT format_type(oid, $2::integer) FROM pg_type WHERE oid = $1::oid), 'text')";
                questions::ask(subscription, sql, &[&column.type_oid, &column.typmod])?.value()?
            }
        };
        Ok(Column { type_name, ..column.clone() })
    };
    columns.iter().map(name).collect()
}
