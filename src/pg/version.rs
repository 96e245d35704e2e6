//! Every difference between PostgreSQL 14 and 18. Each `unsafe fn` has the contract of the function that it calls.
#![allow(clippy::missing_safety_doc, unsafe_op_in_unsafe_fn)]
use pgrx::pg_sys::{self as sys, Oid};
use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::null_mut;

/// `since!(16 { new } else { old })`
macro_rules! since {
    (15 $new:block else $old:block) => { since!(@ any(feature = "pg14"), $new, $old) };
    (16 $new:block else $old:block) => { since!(@ any(feature = "pg14", feature = "pg15"), $new, $old) };
    (17 $new:block else $old:block) => { since!(@ any(feature = "pg14", feature = "pg15", feature = "pg16"), $new, $old) };
    (18 $new:block else $old:block) => { since!(@ not(feature = "pg18"), $new, $old) };
    (@ $older:meta, $new:block, $old:block) => {{
        #[cfg(not($older))]
        $new
        #[cfg($older)]
        $old
    }};
}

pub const MAJOR: u32 = sys::PG_VERSION_NUM / 10000;

pub type SignalHandler = unsafe extern "C-unwind" fn(c_int);

unsafe extern "C-unwind" {
    #[cfg_attr(feature = "pg18", link_name = "pqsignal_be")]
    pub fn pqsignal(signal: c_int, handler: SignalHandler);
}

pub fn reserve_setting_prefix(prefix: &CStr) {
    // SAFETY: the server copies the string.
    unsafe {
        since!(15 { sys::MarkGUCPrefixReserved(prefix.as_ptr()) } else { sys::EmitWarningsOnPlaceholders(prefix.as_ptr()) })
    }
}

pub unsafe fn flush_pointer() -> u64 {
    since!(15 { sys::GetFlushRecPtr(null_mut()) } else { sys::GetFlushRecPtr() })
}

pub unsafe fn origin_setup(id: sys::RepOriginId) {
    since!(16 { sys::replorigin_session_setup(id, 0) } else { sys::replorigin_session_setup(id) })
}

pub unsafe fn can_become(member: Oid, role: Oid) -> bool {
    since!(16 { sys::member_can_set_role(member, role) } else { sys::is_member_of_role(member, role) })
}

pub unsafe fn attribute<'a>(columns: sys::TupleDesc, index: usize) -> &'a sys::FormData_pg_attribute {
    since!(18 { &*sys::TupleDescAttr(columns, index as c_int) } else { &*(*columns).attrs.as_ptr().add(index) })
}

/// Makes `entry` the range table of `state`.
pub unsafe fn set_range_table(state: *mut sys::EState, entry: *mut sys::RangeTblEntry, updated: *mut sys::Bitmapset) {
    let range_table = sys::lappend(null_mut(), entry.cast());
    since!(16 {
        let mut permissions = null_mut();
        (*sys::addRTEPermissionInfo(&mut permissions, entry)).updatedCols = updated;
        since!(18 {
            sys::ExecInitRangeTable(state, range_table, permissions, sys::bms_make_singleton(1))
        } else {
            sys::ExecInitRangeTable(state, range_table, permissions)
        })
    } else {
        (*entry).updatedCols = updated;
        sys::ExecInitRangeTable(state, range_table)
    })
}

/// Replaces the columns that `set_range_table` was given.
pub unsafe fn set_updated_columns(state: *mut sys::EState, updated: *mut sys::Bitmapset) {
    since!(16 {
        (*super::cells((*state).es_rteperminfos)[0].ptr_value.cast::<sys::RTEPermissionInfo>()).updatedCols = updated
    } else {
        (*super::cells((*state).es_range_table)[0].ptr_value.cast::<sys::RangeTblEntry>()).updatedCols = updated
    })
}

/// Has the executor prepare the generated columns for updates, and forget which of them it takes for updated.
/// Returns its array of their expressions, which is null if none is stored.
pub unsafe fn take_over_generated(
    result: *mut sys::ResultRelInfo,
    state: *mut sys::EState,
) -> *mut *mut sys::ExprState {
    let updated = sys::ExecGetExtraUpdatedCols(result, state);
    since!(16 {
        sys::bms_free(updated);
        (*result).ri_extraUpdatedCols = null_mut();
        (*result).ri_GeneratedExprsU
    } else {
        sys::bms_del_members(updated, updated);
        (*result).ri_GeneratedExprs
    })
}

/// The start of the server's `PartitionKeyData`, for which pgrx has no binding.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct PartitionKey {
    #[cfg(any(feature = "pg14", feature = "pg15"))]
    strategy: c_char,
    #[cfg(not(any(feature = "pg14", feature = "pg15")))]
    strategy: sys::PartitionStrategy::Type,
    pub width: i16,
    /// Zero for an expression.
    pub attributes: *const sys::AttrNumber,
    pub expressions: *const sys::List,
    families: *const Oid,
    input_types: *const Oid,
    pub functions: *mut sys::FmgrInfo,
    pub collations: *mut Oid,
}

pub unsafe fn init_recheck(recheck: *mut sys::EPQState, state: *mut sys::EState) {
    since!(16 {
        sys::EvalPlanQualInit(recheck, state, null_mut(), null_mut(), -1, null_mut())
    } else {
        sys::EvalPlanQualInit(recheck, state, null_mut(), null_mut(), -1)
    })
}

/// Returns the deferrable indexes in which the row may collide.
pub unsafe fn insert_index_entries(
    result: *mut sys::ResultRelInfo,
    slot: *mut sys::TupleTableSlot,
    state: *mut sys::EState,
) -> *mut sys::List {
    since!(16 {
        sys::ExecInsertIndexTuples(result, slot, state, false, false, null_mut(), null_mut(), false)
    } else {
        sys::ExecInsertIndexTuples(result, slot, state, false, false, null_mut(), null_mut())
    })
}

/// A sort of entries for a B-tree, which takes no notice of equal keys.
pub unsafe fn begin_entry_sort(
    heap: sys::Relation,
    index: sys::Relation,
    kilobytes: c_int,
) -> *mut sys::Tuplesortstate {
    since!(15 {
        sys::tuplesort_begin_index_btree(heap, index, false, false, kilobytes, null_mut(), 0)
    } else {
        sys::tuplesort_begin_index_btree(heap, index, false, kilobytes, null_mut(), false)
    })
}

/// The row with which `slot` collides in `index`.
pub unsafe fn collision(
    result: *mut sys::ResultRelInfo,
    slot: *mut sys::TupleTableSlot,
    state: *mut sys::EState,
    index: Oid,
) -> Option<sys::ItemPointerData> {
    let mut other = sys::ItemPointerData::default();
    let indexes = sys::lappend_oid(null_mut(), index);
    let free = since!(18 {
        sys::ExecCheckIndexConstraints(result, slot, state, &mut other, &mut sys::ItemPointerData::default(), indexes)
    } else {
        sys::ExecCheckIndexConstraints(result, slot, state, &mut other, indexes)
    });
    (!free).then_some(other)
}

pub unsafe fn begin_index_scan(
    heap: sys::Relation,
    index: sys::Relation,
    snapshot: sys::Snapshot,
    keys: c_int,
) -> sys::IndexScanDesc {
    since!(18 {
        sys::index_beginscan(heap, index, snapshot, null_mut(), keys, 0)
    } else {
        sys::index_beginscan(heap, index, snapshot, keys, 0)
    })
}

pub unsafe fn truncate(relations: *mut sys::List, oids: *mut sys::List, logged: *mut sys::List, restart: bool) {
    let behavior = sys::DropBehavior::DROP_RESTRICT;
    since!(16 {
        sys::ExecuteTruncateGuts(relations, oids, logged, behavior, restart, true)
    } else {
        sys::ExecuteTruncateGuts(relations, oids, logged, behavior, restart)
    })
}

pub unsafe fn queue_send(queue: *mut sys::shm_mq_handle, bytes: &[u8]) -> sys::shm_mq_result::Type {
    let data: *const c_void = bytes.as_ptr().cast();
    since!(15 { sys::shm_mq_send(queue, bytes.len(), data, false, true) } else { sys::shm_mq_send(queue, bytes.len(), data, false) })
}

/// The old and new rows of a decoded change; null where there is none.
pub unsafe fn decoded_rows(change: *mut sys::ReorderBufferChange) -> [sys::HeapTuple; 2] {
    let rows = [(*change).data.tp.oldtuple, (*change).data.tp.newtuple];
    since!(17 { rows } else { rows.map(|row| if row.is_null() { null_mut() } else { &raw mut (*row).tuple }) })
}

/// The node inside a parsed constant; null for NULL.
pub unsafe fn constant_value(constant: *mut sys::A_Const) -> *mut sys::Node {
    let null = since!(15 { (*constant).isnull } else { (*constant).val.type_ == sys::NodeTag::T_Null });
    if null { null_mut() } else { (&raw mut (*constant).val).cast() }
}

/// The text of an Integer, Boolean, Float, BitString or String node.
pub unsafe fn value_text(node: *mut sys::Node) -> Vec<u8> {
    let bytes = |text: *mut c_char| CStr::from_ptr(text).to_bytes().to_vec();
    since!(15 {
        match (*node).type_ {
            sys::NodeTag::T_Integer => (*node.cast::<sys::Integer>()).ival.to_string().into_bytes(),
            sys::NodeTag::T_Boolean => (*node.cast::<sys::Boolean>()).boolval.to_string().into_bytes(),
            sys::NodeTag::T_Float => bytes((*node.cast::<sys::Float>()).fval),
            sys::NodeTag::T_BitString => bytes((*node.cast::<sys::BitString>()).bsval),
            _ => bytes((*node.cast::<sys::String>()).sval),
        }
    } else {
        match (*node).type_ {
            sys::NodeTag::T_Integer => (*node.cast::<sys::Value>()).val.ival.to_string().into_bytes(),
            _ => bytes((*node.cast::<sys::Value>()).val.str_),
        }
    })
}

/// Whether a parsed INSERT, UPDATE or DELETE has RETURNING.
macro_rules! returns_rows {
    ($statement:expr) => {{
        #[cfg(feature = "pg18")]
        let clause = $statement.returningClause;
        #[cfg(not(feature = "pg18"))]
        let clause = $statement.returningList;
        !clause.is_null()
    }};
}
pub(super) use returns_rows;

/// Puts the positions of replication slots on disk, which otherwise waits for a checkpoint.
pub fn save_replication_slots() {
    unsafe extern "C-unwind" {
        fn CheckPointReplicationSlots(#[cfg(any(feature = "pg17", feature = "pg18"))] is_shutdown: bool);
    }
    // SAFETY: it takes the locks that it needs, in any process.
    #[cfg(any(feature = "pg17", feature = "pg18"))]
    unsafe {
        super::guarded!(CheckPointReplicationSlots(false))
    }
    // SAFETY: as above.
    #[cfg(not(any(feature = "pg17", feature = "pg18")))]
    unsafe {
        super::guarded!(CheckPointReplicationSlots())
    }
}
