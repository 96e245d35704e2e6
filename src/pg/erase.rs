//! Empties tables, past their rules and row triggers.
use super::table::{Executor, Table};
use super::{cells, process, role, version, xact};
use crate::error::{Error, Kind, Result};
use crate::sqlstate;
use pgrx::pg_sys::{self as sys, Oid};
use std::ptr::null_mut;

const NO_LOCK: i32 = sys::NoLock as i32;

/// Where a row version is.
#[derive(Clone, Copy)]
pub struct Place(pub(super) sys::ItemPointerData);

impl PartialEq for Place {
    fn eq(&self, other: &Place) -> bool {
        pgrx::itemptr::item_pointer_get_both(self.0) == pgrx::itemptr::item_pointer_get_both(other.0)
    }
}

impl std::str::FromStr for Place {
    type Err = ();

    /// Reads a `ctid`.
    fn from_str(text: &str) -> std::result::Result<Place, ()> {
        let (block, offset) = text.trim_matches(['(', ')']).split_once(',').ok_or(())?;
        let mut place = sys::ItemPointerData::default();
        pgrx::itemptr::item_pointer_set_all(&mut place, block.parse().map_err(drop)?, offset.parse().map_err(drop)?);
        Ok(Place(place))
    }
}

impl Place {
    /// Leaves the row version in the table's found slot. False if there is none at this place.
    pub(super) fn fetch(mut self, table: &Table) -> bool {
        assert!(table.kind == b'r', "not a plain table");
        let relation = table.executor().relation;
        let slot = table.found().raw;
        // SAFETY: the fetch checks the place against the page.
        unsafe { sys::table_tuple_fetch_row_version(relation, &mut self.0, &raw mut sys::SnapshotAnyData, slot) }
    }
}

/// Deletes every row of a plain table. Unlike TRUNCATE, it leaves them to readers until the commit.
pub fn all_rows(oid: Oid) -> Result {
    let table = Table::open(oid);
    assert!(table.kind == b'r', "not a plain table");
    // SAFETY: the scan ends before its snapshot and its table do, or with the transaction after an error.
    xact::with_fresh_snapshot(|| unsafe {
        let scan = sys::table_beginscan(table.executor().relation, sys::GetActiveSnapshot(), 0, null_mut());
        while sys::table_scan_getnextslot(scan, sys::ScanDirection::ForwardScanDirection, table.found().raw) {
            found_row(&table)?;
        }
        sys::table_endscan(scan);
        sys::CommandCounterIncrement();
        Ok::<_, Error>(())
    })?;
    table.close();
    Ok(())
}

/// Deletes rows of a plain table that a snapshot which is still held has seen.
pub fn rows(oid: Oid, places: impl Iterator<Item = Place>) -> Result {
    let table = Table::open(oid);
    places.filter(|place| place.fetch(&table)).try_for_each(|_| found_row(&table))?;
    table.close();
    Ok(())
}

/// Deletes the row in the found slot, or what a concurrent update has made of it.
pub(super) fn found_row(table: &Table) -> Result {
    let relation = table.executor().relation;
    let mut place = table.found().place();
    loop {
        process::check_interrupts();
        let mut failure = sys::TM_FailureData::default();
        // SAFETY: the snapshot keeps the place, and those of later versions, from being reused.
        let outcome = unsafe {
            // If the table is published onward, its subscribers have to hear of this.
            sys::CheckCmdReplicaIdentity(relation, sys::CmdType::CMD_DELETE);
            let command = sys::GetCurrentCommandId(true);
            let snapshot = sys::GetActiveSnapshot();
            sys::table_tuple_delete(relation, &mut place.0, command, snapshot, null_mut(), true, &mut failure, false)
        };
        match outcome {
            sys::TM_Result::TM_Updated if u32::from(failure.ctid.ip_posid) == sys::MovedPartitionsOffsetNumber => {
                return Err(Error::coded(
                    Kind::Local,
                    sqlstate::SERIALIZATION_FAILURE,
                    "a row was moved to another partition meanwhile",
                ));
            }
            sys::TM_Result::TM_Updated => place = Place(failure.ctid),
            _ => return Ok(()),
        }
    }
}

/// Truncates these tables together, and no others. None of them may be open.
pub fn truncate(tables: &[Oid], restart_identity: bool) {
    let mut relations = null_mut();
    let mut oids = null_mut();
    let mut logged = null_mut();
    // SAFETY: as the server's own apply worker does, with its check for other uses of the table.
    xact::with_fresh_snapshot(|| unsafe {
        for &oid in tables {
            let relation = sys::table_open(oid, sys::AccessExclusiveLock as i32);
            sys::CheckTableNotInUse(relation, c"TRUNCATE".as_ptr());
            relations = sys::lappend(relations, relation.cast());
            oids = sys::lappend_oid(oids, oid);
            if sys::wal_level >= sys::WalLevel::WAL_LEVEL_LOGICAL as i32
                && (*(*relation).rd_rel).relpersistence as u8 == b'p'
            {
                logged = sys::lappend_oid(logged, oid);
            }
        }
        version::truncate(relations, oids, logged, restart_identity);
        cells(relations).iter().for_each(|cell| sys::table_close(cell.ptr_value.cast(), NO_LOCK));
        sys::CommandCounterIncrement();
    })
}

#[derive(Clone, Copy)]
pub enum Timing {
    Before,
    After,
}

/// Runs a table's TRUNCATE triggers as its owner.
pub fn fire_truncate_triggers(oid: Oid, timing: Timing) {
    let table = Table::open(oid);
    let Executor { relation, state, result } = table.executor();
    // SAFETY: the steps of TRUNCATE. The calls pair up, or the transaction aborts.
    let fire = || unsafe {
        (*result).ri_TrigDesc = table.memory().run(|| sys::CopyTriggerDesc((*relation).trigdesc));
        sys::AfterTriggerBeginQuery();
        match timing {
            Timing::Before => sys::ExecBSTruncateTriggers(state, result),
            Timing::After => sys::ExecASTruncateTriggers(state, result),
        }
        sys::AfterTriggerEndQuery(state);
    };
    xact::with_fresh_snapshot(|| role::run_as_owner(table.ownership(), fire));
    table.close()
}
