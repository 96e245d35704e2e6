//! Follows the objects that a report describes.
use super::{Report, heirs, types};
use crate::catalog::registry::Entry;
use crate::catalog::tables::{self, Phase, TableState};
use crate::catalog::{column_history, control, life, review, sources};
use crate::error::Result;
use crate::pg::text::Name;
use crate::schema::align::{self, LocalTable};
use crate::schema::create::{self, Within};
use crate::schema::object::{Kind, Object, Table};
use crate::schema::pending::Awaits;
use crate::schema::poll::announced::RECOMPUTED;
use crate::schema::{Ddl, copying, expressions, follow, namesakes, rights};
use plan::{Evidence, Hazard, Replacement, Sharing, Step, When};
use std::collections::HashMap;

/// What becomes of a table in a report, and of its parts.
#[derive(Clone, Copy, PartialEq)]
enum Treatment {
    Create,
    Alter,
    /// It has no rows, or they come again by a copy.
    AlterEmpty,
    /// A copy will bring it up to date, as of a later snapshot.
    Leave,
}

pub fn all(ddl: Ddl<'_>, mut report: Report, rewritten: &[u32]) -> Result {
    let store = ddl.store();
    report.objects.sort_by_key(|object| (object.kind(), object.depth, object.oid));
    let mut known = HashMap::new();
    let mut objects = Vec::new();
    for object in &report.objects {
        let stored = store.get(&object.key)?;
        // A later description is from a copy, which had the change already.
        if stored.as_ref().is_none_or(|(lsn, _)| *lsn <= ddl.lsn) {
            objects.push(object);
            known.extend(stored.map(|(_, old)| (object.key.clone(), old)));
        }
    }
    let concerns_us = |object: &&Object| match object.kind() {
        Kind::Table => object.asked,
        kind if kind.is_type() && report.all_tables => true,
        _ => object.asked && known.contains_key(&object.key),
    };
    if !objects.iter().any(concerns_us) {
        return Ok(());
    }
    let of_kind = |wanted: fn(Kind) -> bool| objects.iter().copied().filter(move |object| wanted(object.kind()));

    of_kind(|kind| kind < Kind::Table).try_for_each(|new| update_object(ddl, known.get(&new.key), new))?;
    let mut rewritten = rewritten.to_vec();
    for new in of_kind(|kind| kind >= Kind::Table) {
        if weigh_hazards(ddl, known.get(&new.key), new)? {
            rewritten.push(new.oid);
        }
    }
    let mut treatments = HashMap::<u32, Treatment>::new();
    let tables = report.objects.iter().filter(|object| object.kind() == Kind::Table);
    let by_name: HashMap<&Name, u32> = tables.map(|table| (&table.name, table.oid)).collect();
    for table in of_kind(|kind| kind == Kind::Table) {
        let mut treatment = choose(ddl, &report, table, known.contains_key(&table.key), &rewritten, &treatments)?;
        if let Some(old) = known.get(&table.key)
            && treatment != Treatment::Leave
            && has_parent_left_to_copy(ddl, table, &by_name, &treatments)?
            && heirs::leave_with_parent(ddl, old, table)?
        {
            treatment = Treatment::Leave;
        }
        if treatment == Treatment::Leave {
            rename_before_copy(ddl, table)?;
        }
        treatments.insert(table.oid, treatment);
    }
    let treatment_of = |object: &Object| treatments.get(&object.table_oid).copied().unwrap_or(Treatment::Leave);
    for object in of_kind(|kind| kind >= Kind::Table).filter(|object| treatment_of(object) == Treatment::Create) {
        if object.comes_before_rows() {
            store.put(object, ddl.lsn, Some(Awaits::Nothing))?;
        }
    }
    create::tables_and_types(ddl, Within::ThisTransaction)?;
    let mut followed = Vec::new();
    for new in of_kind(|kind| kind == Kind::Table).filter(|table| treatment_of(table) != Treatment::Leave) {
        known.get(&new.key).into_iter().try_for_each(|old| heirs::before_late_drop(ddl, old, new, &report.objects))?;
        let old = known.get(&new.key).map(|old| heirs::with_columns_added_ahead(ddl, old, new, &report.objects));
        if update_table(ddl, old.transpose()?.as_ref(), new, treatment_of(new))? {
            followed.push(new);
        }
    }
    let is_altered = |sequence: &&Object| matches!(treatment_of(sequence), Treatment::Alter | Treatment::AlterEmpty);
    of_kind(|kind| kind == Kind::Sequence)
        .filter(is_altered)
        .try_for_each(|sequence| align::own_sequence(ddl, sequence))?;
    update_parts(ddl, &followed, &report.objects, When::Reached)
}

/// A parent has no treatment if its description is later than the report.
fn has_parent_left_to_copy(
    ddl: Ddl<'_>,
    child: &Object,
    reported: &HashMap<&Name, u32>,
    treatments: &HashMap<u32, Treatment>,
) -> Result<bool> {
    let parents = child.as_table().into_iter().flat_map(|table| &table.parents).filter_map(|name| reported.get(name));
    for &parent in parents.filter(|parent| treatments.get(parent).is_none_or(|&one| one == Treatment::Leave)) {
        if tables::by_oid(ddl.subscription.id, parent)?.is_some_and(|state| state.state != Phase::Unpublished) {
            return Ok(true);
        }
    }
    Ok(false)
}

/// For what is no table, nor a part of one.
fn update_object(ddl: Ddl<'_>, old: Option<&Object>, new: &Object) -> Result {
    let alter = |old: &Object, new: &Object| align::object(ddl, old, new, When::Reached, Evidence::Reported);
    if new.kind().is_type() {
        namesakes::before_report(ddl, old, new)?;
    }
    match old {
        None => return ddl.store().put(new, ddl.lsn, Some(Awaits::Nothing)),
        // The command took no lock on a type that it only uses, so another's change to that may have come between.
        Some(old) if !new.asked && matches!(new.kind(), Kind::Enum | Kind::Domain) => return alter(old, old),
        Some(old) if new.kind() == Kind::Other => ddl.best_effort("altered", new, || alter(old, new))?,
        Some(old) if new.kind() == Kind::Sequence && old.table_oid != new.table_oid => {
            alter(old, new)?;
            // So that it does not go with the table that has had it.
            align::set_sequence_owner(ddl, new, "NONE")?;
            align::own_sequence(ddl, new)?
        }
        Some(old) => alter(old, new).and_then(|()| types::after_report(ddl, old, new))?,
    }
    ddl.store().put(new, ddl.lsn, None)
}

/// Looks at the plan for a table or a part before anything is done. True if the table needs a new copy.
fn weigh_hazards(ddl: Ddl<'_>, old: Option<&Object>, new: &Object) -> Result<bool> {
    let Some(mut state) = tables::by_oid(ddl.subscription.id, new.under)? else { return Ok(false) };
    let mut hazards: Vec<Hazard> = Vec::new();
    match (old.and_then(Object::as_table), new.as_table()) {
        (Some(before), Some(now)) => {
            now.published
                .iter()
                .try_for_each(|published| expressions::require_still_hidden(&state, &published.membership.numbers))?;
            // A rename of the table is yet to be followed.
            let name =
                if new.oid == state.remote_oid { state.local.clone() } else { ddl.table_of(old.unwrap_or(new))? };
            if let Some(table) = LocalTable::of(ddl, new, name, When::Reached, Evidence::Reported)? {
                hazards.extend(table.plan_reported(before, now, None)?.steps.iter().flat_map(Step::hazards));
            }
        }
        // A partition that is new has no rows. So far as its parts have parents, those are known already.
        _ if old.is_none() && new.table_oid == new.under && (new.is_unique() || new.kind() == Kind::Check) => {
            hazards.extend(ddl.local_owner(new)?.is_none().then_some(Hazard::OutdatesParkedRows))
        }
        _ => {}
    }
    if hazards.contains(&Hazard::OutdatesParkedRows) && state.has_parked_at(ddl.lsn) {
        state.copy_again(ddl.subscription, life::OUTDATES_PARKED, ddl.lsn)?;
    }
    Ok(hazards.contains(&Hazard::NeedsCopy))
}

fn alter_table(ddl: Ddl<'_>, old: &Object, new: &Object, when: When<'_>) -> Result {
    let (Some(before), Some(now)) = (old.as_table(), new.as_table()) else { return Ok(()) };
    let name = ddl.table_of(new)?;
    if old.owner != new.owner && ddl.policy_of(&name)?.sharing == Sharing::Sole {
        ddl.best_effort("handed over", new, || ddl.hand_over(&name, ddl.new_owner(new)?))?;
    }
    let Some(table) = LocalTable::of(ddl, new, name, when, Evidence::Reported)? else { return Ok(()) };
    rights::follow_row_security(ddl, new)?;
    table.execute(&table.plan_reported(before, now, now.published.as_ref().map(|published| &published.columns[..]))?)
}

/// A published table is renamed with its state.
fn rename_unpublished(ddl: Ddl<'_>, old: &Object, new: &Object) -> Result {
    match new.as_table() {
        Some(table) if table.published.is_none() => follow::rename_table(ddl, &old.name, &new.name),
        _ => Ok(()),
    }
}

fn update_parts(ddl: Ddl<'_>, tables: &[&Object], described: &[Object], when: When<'_>) -> Result {
    let mut local = Vec::new();
    for table in tables {
        local.extend(LocalTable::of(ddl, table, ddl.table_of(table)?, when, Evidence::Reported)?);
    }
    align::parts(&local, described)?;
    let is_followed =
        |part: &&Object| part.kind().is_part_of_table() && tables.iter().any(|table| table.oid == part.table_oid);
    described.iter().filter(is_followed).try_for_each(|part| ddl.store().put(part, ddl.lsn, None))
}

/// Brings a table that has been emptied for a new copy up to that copy's snapshot, across all the reports that were
/// passed over meanwhile. `family` describes the table, its partitions, their parts and their sequences.
pub fn realign(ddl: Ddl<'_>, family: &[Object]) -> Result {
    let mut tables: Vec<&Object> = family.iter().filter(|object| object.kind() == Kind::Table).collect();
    tables.sort_by_key(|table| table.depth);
    let mut known = Vec::new();
    for &new in &tables {
        let Some((_, old)) = ddl.store().get(&new.key)? else {
            for object in family.iter().filter(|object| object.table_oid == new.oid && object.kind() >= Kind::Table) {
                ddl.store().put(object, ddl.lsn, Some(create::awaited_by(object)))?;
            }
            continue;
        };
        rename_unpublished(ddl, &old, new)?;
        known.push((old, new));
    }
    // An old key or check would keep a column from being altered.
    update_parts(ddl, &known.iter().map(|(_, new)| *new).collect::<Vec<_>>(), family, When::Copying)?;
    for (old, new) in &known {
        alter_table(ddl, old, new, When::Copying)?;
        heirs::after_copy(ddl, old, new)?;
        ddl.store().put(new, ddl.lsn, None)?;
    }
    create::tables_and_types(ddl, Within::ThisTransaction)?;
    family.iter().try_for_each(|sequence| align::own_sequence(ddl, sequence))
}

/// A table that waits for its copy has to give up its old name now, since the next command may take it.
fn rename_before_copy(ddl: Ddl<'_>, table: &Object) -> Result {
    let load = || tables::by_oid(ddl.subscription.id, table.oid);
    if load()?.is_some_and(|state| {
        state.remote != table.remote_name() && !state.is_live() && state.state != Phase::Unpublished
    }) {
        control::dismiss(ddl.subscription.key(), Entry::copier_pids)?;
        load()?.iter_mut().try_for_each(|state| follow::rename(ddl, state, &table.remote_name()))?;
    }
    Ok(())
}

/// False if the table is left to a copy after all.
fn update_table(ddl: Ddl<'_>, old: Option<&Object>, new: &Object, treatment: Treatment) -> Result<bool> {
    let mut state = tables::by_oid(ddl.subscription.id, new.oid)?;
    state.iter_mut().try_for_each(|state| follow::rename(ddl, state, &new.remote_name()))?;
    // It has moved to a shared table, by a new copy.
    if state.as_ref().is_some_and(|state| state.state == Phase::Waiting) && ddl.store().get(&new.key)?.is_none() {
        return Ok(false);
    }
    if treatment != Treatment::Create {
        let old = old.unwrap_or(new);
        rename_unpublished(ddl, old, new)?;
        alter_table(ddl, old, new, if treatment == Treatment::AlterEmpty { When::Copying } else { When::Reached })?;
        heirs::after_report(ddl, old, new)?;
        ddl.store().put(new, ddl.lsn, None)?;
    }
    let Some(published) = new.as_table().and_then(|table| table.published.as_ref()) else { return Ok(true) };
    let mut state = state.map_or_else(|| follow::adopt(ddl, &new.remote_name(), new.oid), Ok)?;
    copying::add_mapped_columns(ddl, &state, &published.columns)?;
    state.storage = published.storage.clone();
    state.membership = state.membership.with_columns_of(&published.membership);
    state.save()?;
    column_history::record(&state, ddl.lsn, &published.columns).map(|()| true)
}

/// Parents come before their partitions, whose treatment may follow from theirs.
fn choose(
    ddl: Ddl<'_>,
    report: &Report,
    table: &Object,
    is_known: bool,
    rewritten: &[u32],
    earlier: &HashMap<u32, Treatment>,
) -> Result<Treatment> {
    let subscription = ddl.subscription;
    let is_new = table.asked && ["CREATE TABLE", "CREATE SCHEMA"].contains(&report.tag.as_str()) && !is_known;
    let exists = is_known || ddl.local_owner(table)?.is_some();
    let if_missing = if subscription.create_tables { Treatment::Create } else { Treatment::Leave };
    let made_or_kept = if exists { Treatment::Alter } else { if_missing };
    let is_rewritten = rewritten.contains(&table.oid);
    if table.under == 0 && !exists && !review::admits(subscription, table.oid)? {
        return Ok(Treatment::Leave);
    }
    if table.under == 0 {
        return Ok(if is_rewritten && exists { Treatment::AlterEmpty } else { made_or_kept });
    }
    let Some(mut state) = tables::by_oid(subscription.id, table.under)? else {
        // A table that has become published may have rows, so it is left to be found and copied. So is one whose name
        // was another's, which has left its rows here.
        let has_predecessor = tables::by_name(subscription.id, &table.remote_name())?
            .map_or(Ok(false), |state| sources::has_own_rows(&state))?;
        // A tenant's new table joins the others' by a copy, which merges their shapes.
        let joins_others = exists && ddl.policy_of(&ddl.table_of(table)?)?.sharing == Sharing::Tenant;
        let is_admitted = review::admits(subscription, table.under)?;
        return Ok(if is_new && is_admitted && !has_predecessor && !joins_others {
            made_or_kept
        } else {
            Treatment::Leave
        });
    };
    if table.under != table.oid {
        if !is_known && !is_new && table.asked && state.is_live() {
            state.copy_again(subscription, "a partition was attached with its rows", ddl.lsn)?;
        }
        return Ok(match earlier.get(&table.under) {
            _ if !state.is_live() || !state.mirrors_partitions()? => Treatment::Leave,
            Some(Treatment::AlterEmpty) => Treatment::AlterEmpty,
            _ => made_or_kept,
        });
    }
    if ddl.lsn < state.from_lsn || state.state == Phase::Unpublished {
        return Ok(Treatment::Leave);
    }
    table.as_table().map_or(Ok(Treatment::Leave), |table| rewrite_treatment(ddl, &mut state, table, is_rewritten))
}

fn rewrite_treatment(ddl: Ddl<'_>, state: &mut TableState, table: &Table, is_rewritten: bool) -> Result<Treatment> {
    if !state.is_live() {
        state.mark_stale(ddl.lsn)?;
    } else if !is_rewritten {
        return Ok(Treatment::Alter);
    } else if state.keeps_versions() {
        state.bring_rows_again(ddl.subscription, RECOMPUTED, ddl.lsn)?;
        return Ok(Treatment::Alter);
    } else if !state.has_parked
        && !sources::has_own_rows(state)?
        && state.membership.filter.is_none()
        && state.policy()?.replacement() != Replacement::RemoveOwn
    {
        return Ok(Treatment::AlterEmpty);
    } else {
        state.copy_again(ddl.subscription, RECOMPUTED, ddl.lsn)?;
    }
    // A partition's columns can be changed only through its parent, which cannot wait for each partition's copy.
    if is_rewritten && table.bound.is_some() && state.policy()?.replacement() == Replacement::RemoveAll {
        sources::clear_unless_merged(state)?;
        return Ok(Treatment::AlterEmpty);
    }
    // Until the copy replaces them, its rows and columns stay as the publisher last had them.
    table.published.iter().try_for_each(|published| column_history::record(state, ddl.lsn, &published.columns))?;
    Ok(Treatment::Leave)
}
