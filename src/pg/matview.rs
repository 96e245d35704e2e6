//! Lets a materialized view take rows from elsewhere than its query, which SQL cannot.
use super::guarded;
use pgrx::pg_sys::{self as sys, Oid};

unsafe extern "C-unwind" {
    fn SetMatViewPopulatedState(relation: sys::Relation, is_populated: bool);
}

/// For one that this transaction has emptied.
pub fn set_populated(view: Oid) {
    // SAFETY: the relation is open and locked meanwhile. An abort closes it.
    unsafe {
        let relation = sys::table_open(view, sys::AccessExclusiveLock as i32);
        assert_eq!((*(*relation).rd_rel).relkind as u8, b'm', "not a materialized view");
        guarded!(SetMatViewPopulatedState(relation, true));
        sys::table_close(relation, sys::NoLock as i32);
    }
}
