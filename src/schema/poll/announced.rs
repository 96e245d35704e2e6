//! Follows a table's columns from what the stream announces: their names and types, but not their numbers.
use super::renames::{Numbers, editor_for, heirs, rename};
use super::{Described, When, parts, types};
use crate::catalog::shapes::{self, Column};
use crate::catalog::subscription::Subscription;
use crate::catalog::tables::{self, TableState};
use crate::catalog::{self, sources};
use crate::error::{Error, Result};
use crate::pg::codec;
use crate::pg::text::{Name, ident};
use crate::publisher::Publisher;
use crate::row::list;
use crate::schema::columns::{self, LocalColumn};
use crate::schema::ddl::{Ddl, relation_owner};
use crate::schema::object::{Attribute, Table, table_key};
use crate::schema::reconcile::is_rewritten;
use crate::schema::shaped;
use description::identify;
use std::collections::BTreeMap;

const RECOMPUTED: &str = "the publisher has computed new values for its rows";
const UNKNOWN: &str = "its columns have changed again since, and the catalog no longer says which is which";

/// `before` has the columns that the table had last, if it had any.
pub fn follow(ddl: Ddl<'_>, state: &mut TableState, before: Option<&[Column]>, announced: &[Column]) -> Result {
    let subscription = ddl.subscription;
    let now = name_types(subscription, announced, before.unwrap_or_default())?;
    shaped::ensure_columns(ddl, state, &now)?;
    let here = columns::local_columns(&state.local)?;
    let is_all_here = before.is_none() && now.iter().all(|column| find(&here, column).is_some());
    if !subscription.follows_schema() || here.is_empty() && relation_owner(&state.local)?.is_none() || is_all_here {
        return shapes::record(state, ddl.lsn, &now);
    }
    let described = Described::ask(subscription, state.remote_oid)?;
    described.published().iter().try_for_each(|now| shaped::require_still_hidden(state, &now.membership.numbers))?;
    let may_copy = state.is_mirror(subscription) && !sources::has_guests(&state.local)?;
    let mut change =
        Change { ddl, state, known: before.unwrap_or_default().to_vec(), now: &now, described: &described };
    let numbers = change.identify();
    let is_decidable = subscription.polls_schema() && before.is_some() && described.published().is_some();
    let reason = match numbers {
        Some(numbers) => change.by_numbers(&numbers, may_copy)?,
        None if may_copy && is_decidable && change.has_numbers() => Some(UNKNOWN),
        None => change.by_names(None, may_copy)?,
    };
    reason.map_or(Ok(()), |reason| copy_with_siblings(ddl, state, reason))
}

pub(super) fn find<'a>(here: &'a [LocalColumn], column: &Column) -> Option<&'a LocalColumn> {
    here.iter().find(|local| local.name == column.name)
}

/// A copy alters the columns through the root, and so has to be of all its partitions.
fn copy_with_siblings(ddl: Ddl<'_>, state: &mut TableState, reason: &str) -> Result {
    state.copy_again(ddl.subscription, reason, ddl.lsn)?;
    let mut siblings = heirs(ddl, &columns::root_of(&state.local)?)?;
    siblings.retain(|sibling| sibling.id != state.id && sibling.is_live() && sibling.from_lsn <= ddl.lsn);
    siblings.iter_mut().try_for_each(|sibling| sibling.copy_again(ddl.subscription, reason, ddl.lsn))
}

struct Change<'a> {
    ddl: Ddl<'a>,
    state: &'a mut TableState,
    known: Vec<Column>,
    now: &'a [Column],
    described: &'a Described,
}

/// By name, between the columns that a table had and those that it has.
struct Difference<'a> {
    /// No longer sent, and still here.
    removed: Vec<&'a Column>,
    /// No longer sent, and not here either.
    vanished: Vec<&'a Column>,
    /// Newly sent, and here already.
    arrived: Vec<&'a Column>,
    added: Vec<&'a Column>,
    /// Each as it was and as it is.
    retyped: Vec<(&'a Column, &'a Column)>,
}

impl<'a> Difference<'a> {
    fn between(known: &'a [Column], now: &'a [Column], here: &[LocalColumn]) -> Difference<'a> {
        let earlier = |column: &Column| known.iter().find(|earlier| earlier.name == column.name);
        let is_here = |column: &&Column| find(here, column).is_some();
        let (removed, vanished) =
            known.iter().filter(|old| now.iter().all(|kept| kept.name != old.name)).partition(is_here);
        let (mut arrived, added): (Vec<_>, _) = now.iter().filter(|new| earlier(new).is_none()).partition(is_here);
        arrived.retain(|_| !known.is_empty());
        let retyped =
            now.iter().filter_map(|new| Some((earlier(new).filter(|old| !old.has_type_of(new))?, new))).collect();
        Difference { removed, vanished, arrived, added, retyped }
    }
}

fn is_wider((old, new): &(&Column, &Column)) -> bool {
    codec::is_wider(new.type_oid.into(), new.typmod, old.type_oid.into(), old.typmod)
}

/// Why the table has to be copied again, if it has.
type Outcome = Result<Option<&'static str>>;

impl Change<'_> {
    fn has_numbers(&self) -> bool {
        !self.known.is_empty()
            && self.known.iter().all(|column| self.state.membership.numbers.contains_key(&column.name))
    }

    fn identify(&self) -> Option<Numbers> {
        let (then, now) = (&self.state.membership, &self.described.published()?.membership);
        if !self.ddl.subscription.polls_schema() || !self.has_numbers() {
            return None;
        }
        let known = self.known.iter().map(|column| (then.numbers[&column.name], column.name.as_str()));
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

    fn by_numbers(&mut self, numbers: &Numbers, may_copy: bool) -> Outcome {
        let old = self.state.membership.numbers.clone();
        let is_renamed = |(name, number): (&String, &i16)| old.iter().any(|(was, same)| same == number && was != name);
        if numbers.iter().any(is_renamed) {
            if sources::has_guests(&self.state.local)? {
                return self.by_names(None, may_copy);
            }
            if self.ddl.attempt(|| rename(self.ddl, self.state, numbers))?.is_some() {
                return if may_copy { Ok(Some(UNKNOWN)) } else { self.by_names(None, may_copy) };
            }
            self.known = shapes::latest(self.state.id)?.unwrap_or_default();
            self.state.membership = tables::by_id(self.state.id)?.map(|state| state.membership).unwrap_or_default();
        }
        let is_taken_over =
            |(name, number): (&String, &i16)| self.state.membership.numbers.get(name).is_some_and(|old| old != number);
        if numbers.iter().any(is_taken_over) {
            return Ok(Some("another column has taken the name of one that it had"));
        }
        self.by_names(Some(numbers), may_copy)
    }

    /// With `numbers`, no rename is among the changes.
    fn by_names(&mut self, numbers: Option<&Numbers>, may_copy: bool) -> Outcome {
        let (ddl, table) = (self.ddl, self.state.local.clone());
        let here = columns::local_columns(&table)?;
        let difference = Difference::between(&self.known, self.now, &here);
        let Difference { removed, arrived, added, retyped, .. } = &difference;
        if numbers.is_none() && !added.is_empty() && !removed.is_empty() {
            let question = rename_or_replacement(self.state, removed, added, &here);
            return if may_copy { Ok(Some(UNKNOWN)) } else { Err(question) };
        }
        let has_rows = self.state.has_parked || sources::has_own_rows(self.state)?;
        let reason = if has_rows { self.reason_to_copy(&difference, &here, numbers)? } else { None };
        // What can be done ahead of a copy is, since the copy would hold its lock for long.
        if reason.is_some() && !(retyped.iter().all(is_wider) && arrived.is_empty()) {
            return Ok(reason);
        }
        if ddl.subscription.polls_schema() {
            self.follow_key(!removed.is_empty() || !retyped.is_empty())?;
        }
        for column in removed {
            let statement = format!("-- drop column {} of {table}", ident(&column.name));
            ddl.note(&statement, "not dropped: the publisher no longer sends it")?;
            editor_for(ddl, &table, &column.name)?.relax(&column.name)?;
        }
        self.create_needs(added.iter().chain(retyped.iter().map(|(_, new)| new)).copied(), numbers)?;
        for pair @ &(old, new) in retyped {
            let is_ours = find(&here, new).is_some_and(|local| is_ours_to_retype(ddl, self.state, local, old));
            let is_unexplained = !is_wider(pair) && has_rows && self.described.published().is_none();
            if is_ours && (is_unexplained || !self.retype(new, numbers)?) {
                return if may_copy { Ok(Some(RECOMPUTED)) } else { Err(retyped_somehow(self.state, old, new)) };
            }
        }
        // A person has answered the question with a rename, which keeps the column's place.
        if let ([old], [new], None) = (&difference.vanished[..], &arrived[..], numbers)
            && self.known.iter().position(|column| column == *old) == self.now.iter().position(|column| column == *new)
        {
            catalog::columns::renamed(&table, &old.name, &new.name)?;
        }
        make_plain(ddl, self.state, arrived, &here)?;
        add(ddl, &table, self.described.table(), added, numbers)?;
        if ddl.subscription.polls_schema() && self.has_new_key() && self.has_current_key() {
            let Described { objects, lsn, oid } = self.described;
            parts::build_identity(Ddl { lsn: *lsn, ..ddl }, objects, *oid)?;
        }
        self.record(numbers).map(|()| reason)
    }

    /// For a table that has rows.
    fn reason_to_copy(&self, difference: &Difference<'_>, here: &[LocalColumn], numbers: Option<&Numbers>) -> Outcome {
        let is_inherited = |column: &Column| find(here, column).is_some_and(|local| local.inherited);
        let lacks_value = |column: &&Column| {
            let is_unfilled = is_inherited(column) && find(here, column).is_some_and(|local| !local.has_missing);
            self.as_it_is_now(column, numbers).is_none_or(|now| now.missing.is_some() && is_unfilled)
        };
        // A partition or child gets a new column through its parent, for whichever table announces it first.
        let inherited = difference.arrived.iter().filter(|column| is_inherited(column));
        let new: Vec<&Column> = difference.added.iter().chain(inherited).copied().collect();
        if let Some(published) = self.described.published() {
            let is_altered = !new.is_empty() || !difference.retyped.is_empty();
            if is_altered && is_rewritten(&self.state.storage, &published.storage) || new.iter().any(lacks_value) {
                return Ok(Some(RECOMPUTED));
            }
        }
        for column in difference.added.iter().chain(&difference.arrived) {
            let has_value = self.as_it_is_now(column, numbers).is_some_and(|now| now.missing.is_some());
            if shaped::must_be_copied(self.state, &column.name, has_value)? {
                return Ok(Some("it has a new column, whose values no default here could give"));
            }
        }
        for column in &difference.arrived {
            if shapes::ever_had(self.state.id, &column.name)? {
                return Ok(Some("a column that it once had is back"));
            }
        }
        Ok(None)
    }

    fn as_it_is_now(&self, column: &Column, numbers: Option<&Numbers>) -> Option<&Attribute> {
        as_it_is_now(self.described.table()?, column, numbers)
    }

    /// False if the values here cannot be cast.
    fn retype(&self, column: &Column, numbers: Option<&Numbers>) -> Result<bool> {
        let editor = editor_for(self.ddl, &self.state.local, &column.name)?;
        let type_name = self.as_it_is_now(column, numbers).map_or(&column.type_name, |now| &now.type_name);
        match self.ddl.attempt(|| editor.retype(&column.name, type_name, false))? {
            // A view, trigger or policy uses the column.
            Some(error) if error.code == "0A000" => {
                Err(error.hint("Save its definition and drop it, and make it again once the subscription has gone on."))
            }
            error => Ok(error.is_none()),
        }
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
        self.state.save()?;
        shapes::record(self.state, self.ddl.lsn, self.now)
    }

    fn has_new_key(&self) -> bool {
        !key_names(&self.known).eq(key_names(self.now))
    }

    fn has_current_key(&self) -> bool {
        self.described.published().is_some_and(|table| key_names(&table.columns).eq(key_names(self.now)))
    }

    /// An old key or check would keep a column from being altered, and refuse the rows that are to come.
    fn follow_key(&self, has_altered_columns: bool) -> Result {
        if self.described.table().is_none() || !(has_altered_columns || self.has_new_key()) {
            return Ok(());
        }
        parts::follow(Ddl { lsn: self.described.lsn, ..self.ddl }, &self.described.objects, When::Early).map(drop)
    }

    fn create_needs<'c>(&self, mut columns: impl Iterator<Item = &'c Column>, numbers: Option<&Numbers>) -> Result {
        let has_default = |column: &Column| self.as_it_is_now(column, numbers).is_some_and(|now| now.default.is_some());
        if !columns.any(|column| column.base.is_some() || has_default(column)) {
            return Ok(());
        }
        if !self.ddl.subscription.polls_schema() {
            return types::create_missing(self.ddl, &self.described.objects);
        }
        let ddl = Ddl { lsn: self.described.lsn, ..self.ddl };
        types::follow(ddl, &self.described.objects, When::Early)?;
        types::create_missing(ddl, &self.described.objects)
    }
}

fn key_names(columns: &[Column]) -> impl Iterator<Item = &String> {
    columns.iter().filter(|column| column.key).map(|column| &column.name)
}

/// A column that the user has given a type of its own keeps it. One of the publisher's types may have another name by now.
pub(super) fn is_ours_to_retype(ddl: Ddl<'_>, state: &TableState, local: &LocalColumn, old: &Column) -> bool {
    let is_ours = || ddl.store().ours(&table_key(state.remote_oid)).is_ok_and(|stored| stored.is_some());
    // Another source may have widened it already, but not enough.
    let is_widened = !state.mapping.constants.is_empty() || state.mapping.mode.end_column().is_some();
    local.type_name == old.type_name || is_widened || old.base.is_some() && is_ours()
}

/// A generated column whose values begin to come has been made plain.
pub(super) fn make_plain(ddl: Ddl<'_>, state: &TableState, columns: &[&Column], here: &[LocalColumn]) -> Result {
    for column in columns.iter().filter(|column| find(here, column).is_some_and(|local| local.is_generated)) {
        if ddl.store().ours(&table_key(state.remote_oid))?.is_some() {
            editor_for(ddl, &state.local, &column.name)?
                .alter(&format!("ALTER COLUMN {} DROP EXPRESSION", ident(&column.name)))?;
        }
    }
    Ok(())
}

/// `None` if the column has since been dropped or given another type.
pub(super) fn as_it_is_now<'a>(table: &'a Table, column: &Column, numbers: Option<&Numbers>) -> Option<&'a Attribute> {
    let number = numbers.and_then(|numbers| numbers.get(&column.name)).map(|&number| i32::from(number));
    let is_it = |current: &&Attribute| number.map_or(current.name == column.name, |number| current.number == number);
    table
        .columns
        .iter()
        .find(is_it)
        .filter(|current| current.type_oid == column.type_oid && is_namesake(current.plain_type(), &column.type_name))
}

/// `map_schema` gives a type another schema here.
pub(super) fn is_namesake(one: &str, other: &str) -> bool {
    one.rsplit('.').next() == other.rsplit('.').next()
}

pub(super) fn add(
    ddl: Ddl<'_>,
    local: &Name,
    table: Option<&Table>,
    added: &[&Column],
    numbers: Option<&Numbers>,
) -> Result {
    for &column in added {
        let plain = Attribute { type_name: column.type_name.clone(), ..Attribute::default() };
        let current = table.and_then(|table| as_it_is_now(table, column, numbers)).unwrap_or(&plain);
        let attribute = Attribute { name: column.name.clone(), generated: None, ..current.clone() };
        // NOT NULL may have come later than this point of the stream, unless every older row has a value. A table of
        // ours gets it from the next check.
        let is_checked = ddl.subscription.polls_schema() && !ddl.store().ours_named(local)?.is_empty();
        let constrain = attribute.missing.is_some() && !is_checked;
        editor_for(ddl, local, &column.name)?.add(&Table::default(), &attribute, constrain)?;
    }
    Ok(())
}

fn rename_or_replacement(state: &TableState, lost: &[&Column], gained: &[&Column], here: &[LocalColumn]) -> Error {
    let names = |columns: &[&Column]| list(columns, |column| ident(&column.name));
    let (table, old, new) = (&state.local, names(lost), names(gained));
    let hint = match (lost, gained) {
        ([one], [_]) => {
            let is_required = find(here, one).is_some_and(|local| local.not_null);
            let relax = if is_required {
                format!("ALTER TABLE {table} ALTER COLUMN {old} DROP NOT NULL; ")
            } else {
                String::new()
            };
            let (rename, kept) =
                (format!("ALTER TABLE {table} RENAME COLUMN {old} TO"), ident(&format!("{}_kept", one.name)));
            format!("If it was renamed, run {rename} {new} here. If not, run {relax}{rename} {kept} here.")
        }
        _ => "Give those that were renamed their new names here, and the other lost ones any name that is free.".into(),
    };
    Error::setup(
        format!(
            "table {} has lost column {old} and gained column {new} on the publisher, which may be a rename or a drop and an add",
            state.remote
        ),
        format!("{hint} receiver.capture_ddl spares you the question."),
    )
}

fn retyped_somehow(state: &TableState, old: &Column, new: &Column) -> Error {
    let name = ident(&new.name);
    Error::setup(
        format!(
            "column {name} of {} has changed from {} to {} on the publisher, and that cannot be done here as it is",
            state.remote, old.type_name, new.type_name
        ),
        format!(
            "This may round the values here, and needs the USING clause that the publisher had, if any. Run ALTER TABLE {} ALTER COLUMN {name} TYPE {} here.",
            state.local, new.type_name,
        ),
    )
}

/// Fills in the names of the columns' types. Only the publisher knows those of its own.
fn name_types(subscription: &Subscription, columns: &[Column], known: &[Column]) -> Result<Vec<Column>> {
    let mut publisher = None;
    let name = |column: &Column| {
        let type_name = match (known.iter().find(|known| known.has_type_of(column)), &column.base) {
            _ if !column.type_name.is_empty() => column.type_name.clone(),
            (Some(known), _) => known.type_name.clone(),
            (None, None) => codec::type_name(column.type_oid.into(), column.typmod),
            (None, Some(base)) if !subscription.reads_catalog() => base.name.clone(),
            (None, Some(_)) => {
                let connection = match &mut publisher {
                    Some(connection) => connection,
                    None => publisher.insert(Publisher::of(subscription)?.sql()?),
                };
                // Text holds the values of a type that is gone by now.
                let sql =
                    "SELECT coalesce((SELECT format_type(oid, $2::integer) FROM pg_type WHERE oid = $1::oid), 'text')";
                connection.one(sql, &[&column.type_oid, &column.typmod])?.value()?
            }
        };
        Ok(Column { type_name, ..column.clone() })
    };
    columns.iter().map(name).collect()
}
