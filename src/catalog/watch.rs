//! What becomes of a write that a session makes to the copy. A clone refuses it, and any other subscription notes it.
//!
//! A note is a doubt, written in the session's own transaction, so no crash leaves a row without one. While a table has a
//! note that no comparison has seen, further writes need none and the table is ignored. A comparison therefore marks the
//! notes as seen, signals, and waits for the writers that may have relied on them ([`super::proof::begin_comparison`]).
use super::owners::{self, LARGE_OBJECT};
use super::proof::{self, Cause};
use super::{column_history, columns, origins, tables};
use crate::error::{Error, Kind, Result};
use crate::pg::text::literal;
use crate::pg::writes::{self, Watchers, Write};
use crate::pg::{Oid, hooks, role, shared, spi, table, xact};
use crate::row::{record, records};
use crate::{settings, sqlstate};
use std::cell::{Cell, RefCell};
use std::collections::{HashMap, HashSet};
use std::rc::Rc;

pub const WATCHERS: Watchers =
    Watchers { relation, unlinking_large_object, writing_large_objects, holds_event_trigger };

record! {
    /// A row of `sql/watched.sql`.
    struct Watched {
        name: String,
        is_clone: bool,
        /// Its options say that this side is written to as well.
        expects_writes: bool,
        subscription: i32,
        /// `None` for what no stream carries.
        table: Option<i32>,
        relation: u32,
        is_table: bool,
    }
}

/// What has been worked out about a relation whose writes are of interest.
struct Known {
    watched: Vec<Watched>,
    /// The columns that the publisher fills. `None` if it may be any.
    replicated: Option<HashSet<String>>,
    /// The open transaction, or subtransaction, that has noted its write.
    noted_by: Cell<Option<u32>>,
}

thread_local! {
    /// With the count of invalidations as of which it holds.
    static KNOWN: RefCell<(u64, HashMap<Oid, Rc<Known>>)> = RefCell::default();
    /// The subscription that this transaction is handing over.
    static HANDING_OVER: Cell<Option<i32>> = const { Cell::new(None) };
    static CHECKS_LARGE_OBJECTS: Cell<bool> = const { Cell::new(false) };
}

/// For whatever changes the answer of `sql/watched.sql`, a table's columns or its notes.
pub fn changed() {
    writes::signal()
}

/// The last rows and the sequences' values come at the commit, so until then this session may not write either.
pub fn refuse_until_commit(subscription: i32) {
    HANDING_OVER.set(Some(subscription));
    hooks::at_end_or_undo(|| {
        HANDING_OVER.set(None);
        KNOWN.take();
    });
}

fn with_our_rights<T>(work: impl FnOnce() -> T) -> T {
    writes::as_ours(|| role::run_as(role::BOOTSTRAP, work))
}

fn relation(relation: Oid, write: Write<'_>) -> Result {
    let invalidations = writes::invalidations();
    let ignore = || {
        if writes::invalidations() == invalidations {
            writes::ignore(relation)
        }
    };
    if !writes::find_signal() {
        ignore();
        return Ok(());
    }
    let known = known(relation, invalidations)?;
    if known.watched.is_empty() {
        ignore();
        return Ok(());
    }
    if let (Write::Columns(written), Some(replicated)) = (&write, &known.replicated)
        && !written().iter().any(|column| replicated.contains(column))
    {
        return Ok(());
    }
    let read_only = known.watched.iter().find(|watched| watched.is_clone && !watched.expects_writes);
    if let Some(clone) = read_only
        && !settings::allows_writes()
        && !writes::is_within_ours()
    {
        return Err(refusal(&format!("\"{}\"", table::relation_name(relation)), &clone.name));
    }
    if let Write::Drop = write {
        let reason = "it, or a partition of it, was dropped here";
        let mut tables = known.watched.iter().filter_map(|watched| watched.table);
        return with_our_rights(|| tables.try_for_each(|table| proof::doubt(table, Cause::Gap, reason)));
    }
    if known.noted_by.get().is_some_and(xact::is_current) {
        return Ok(());
    }
    let mut was_noted = true;
    for watched in known.watched.iter().filter(|watched| watched.is_table) {
        was_noted &= with_our_rights(|| match watched.table {
            Some(table) => proof::note_write(table, !watched.expects_writes),
            None => owners::note_write(watched.subscription, watched.relation).map(|()| false),
        })?;
    }
    if !was_noted {
        known.noted_by.set(Some(xact::current_id() as u32));
    } else if read_only.is_none() {
        ignore();
    }
    Ok(())
}

fn known(relation: Oid, invalidations: u64) -> Result<Rc<Known>> {
    let cached = KNOWN.with_borrow_mut(|(as_of, known)| {
        if std::mem::replace(as_of, invalidations) != invalidations {
            known.clear();
        }
        known.get(&relation).cloned()
    });
    if let Some(known) = cached {
        return Ok(known);
    }
    let known = Rc::new(with_our_rights(|| look_up(relation))?);
    KNOWN.with_borrow_mut(|(_, all)| all.insert(relation, Rc::clone(&known)));
    Ok(known)
}

fn look_up(relation: Oid) -> Result<Known> {
    let sql = include_str!("../../sql/watched.sql");
    let here = origins::here("").node;
    let watched: Vec<Watched> =
        records(spi::latest(sql, &[&relation, &here, &owners::node(), &shared::database(), &HANDING_OVER.get()])?)?;
    let mut replicated = Some(HashSet::new());
    // The partitions of one table have the same columns.
    let mut seen = HashSet::new();
    for one in watched.iter().filter(|one| one.relation == relation.to_u32() || seen.insert(one.subscription)) {
        let filled = one.table.map_or(Ok(None), filled_columns)?;
        replicated = replicated.zip(filled).map(|(all, more)| all.into_iter().chain(more).collect());
    }
    Ok(Known { watched, replicated, noted_by: Cell::new(None) })
}

fn filled_columns(table: i32) -> Result<Option<Vec<String>>> {
    let (Some(state), Some(published)) = (tables::by_id(table)?, column_history::latest(table)?) else {
        return Ok(None);
    };
    let places = columns::places(table)?;
    let mut names: Vec<String> = published.iter().map(|column| places.local_name(&column.name).to_owned()).collect();
    names.extend(state.mapping.columns.into_keys().chain(state.mapping.constants.into_keys()));
    names.extend(state.mapping.mode.end_column().map(str::to_owned));
    Ok(Some(names))
}

fn refusal(object: &str, subscription: &str) -> Error {
    let message = format!("cannot write to {object}: this database is a clone, and is read-only until its switchover");
    Error::coded(Kind::Setup, sqlstate::READ_ONLY_SQL_TRANSACTION, message).hint(format!(
        "Write on the publisher, or first call receiver.switchover({}). A superuser can SET pg_receiver.allow_writes = on.",
        literal(subscription)
    ))
}

/// Opens a WITH list that has `clone`.
macro_rules! with_read_only_clones {
    ($query:literal) => {
        concat!(
            "WITH clone AS (SELECT id, name FROM receiver.subscription WHERE own_publication IS NOT NULL AND NOT is_handed_over
                AND origin = 'any' AND on_conflict IN ('stop', 'remote_wins')
                AND id IN (SELECT subscription FROM receiver.owned_object WHERE node = $1)) ",
            $query
        )
    };
}

fn may_have_read_only_clone() -> bool {
    !settings::allows_writes() && writes::find_signal()
}

fn unlinking_large_object(oid: Oid) -> Result {
    let sql = with_read_only_clones!(
        "SELECT name FROM clone JOIN receiver.owned_object ON subscription = id WHERE (object, class) = ($2::oid, $3::oid)"
    );
    if !may_have_read_only_clone() {
        return Ok(());
    }
    let clones = with_our_rights(|| spi::latest(sql, &[&owners::node(), &oid, &LARGE_OBJECT]))?;
    clones.first().map_or(Ok(()), |clone| Err(refusal(&format!("large object {}", oid.to_u32()), clone.text())))
}

/// No hook says which one is written, so the transaction is refused at its commit if it has written one of a clone's.
fn writing_large_objects() -> Result {
    if CHECKS_LARGE_OBJECTS.get() || !may_have_read_only_clone() {
        return Ok(());
    }
    let has_clone = with_read_only_clones!("SELECT FROM clone");
    if with_our_rights(|| spi::latest(has_clone, &[&owners::node()]))?.is_empty() {
        return Ok(());
    }
    CHECKS_LARGE_OBJECTS.set(true);
    hooks::at_end_or_undo(|| CHECKS_LARGE_OBJECTS.set(false));
    hooks::before_commit(|| {
        let sql = with_read_only_clones!(
            "SELECT name, loid, page.xmin FROM clone JOIN receiver.owned_object ON subscription = id AND class = $2::oid
             JOIN pg_largeobject page ON loid = object WHERE age(page.xmin) <= 0"
        );
        record! { struct Page { clone: String, oid: u32, writer: u32 } }
        let recent: Vec<Page> = records(with_our_rights(|| spi::latest(sql, &[&owners::node(), &LARGE_OBJECT]))?)?;
        let written = recent.iter().find(|page| xact::is_current(page.writer));
        written.map_or(Ok(()), |page| Err(refusal(&format!("large object {}", page.oid), &page.clone)))
    });
    Ok(())
}

/// By name, which unlike its OID outlasts `pg_upgrade`.
fn holds_event_trigger(function: Oid) -> Result<bool> {
    let sql = "SELECT FROM pg_event_trigger e JOIN receiver.owned_object o ON class = e.tableoid AND address #>> '{object_names,0}' = evtname
        JOIN receiver.subscription s ON s.id = subscription WHERE evtfoid = $1::oid AND objects = 'all' AND NOT is_handed_over";
    Ok(writes::find_signal() && !with_our_rights(|| spi::latest(sql, &[&function]))?.is_empty())
}
