//! Writes rows into a materialized view, which SQL cannot.
use super::domain::Reader;
use super::{guarded, memory, text};
use pgrx::pg_sys::{self as sys, Oid};

unsafe extern "C-unwind" {
    fn SetMatViewPopulatedState(relation: sys::Relation, is_populated: bool);
}

/// Adds rows, each in the text form of the view's row type, and lets it be read. This transaction has emptied the
/// view, and builds its indexes afterwards.
pub fn append(view: Oid, row_type: &Reader, rows: &[&str]) {
    // SAFETY: each value is of the relation's own row type, and outlives the insertion. An abort closes what is open.
    memory::scratch(|| unsafe {
        let relation = sys::table_open(view, sys::AccessExclusiveLock as i32);
        assert_eq!((*(*relation).rd_rel).relkind as u8, b'm', "not a materialized view");
        assert_eq!((*(*relation).rd_rel).reltype, row_type.type_oid, "not its row type");
        if !(*(*relation).rd_rel).relispopulated {
            guarded!(SetMatViewPopulatedState(relation, true));
        }
        let slot = sys::table_slot_create(relation, std::ptr::null_mut());
        for row in rows {
            sys::ExecStoreHeapTupleDatum(row_type.read(&text::encode(row)), slot);
            sys::simple_table_tuple_insert(relation, slot);
        }
        sys::ExecDropSingleTupleTableSlot(slot);
        sys::table_close(relation, sys::NoLock as i32);
    })
}
