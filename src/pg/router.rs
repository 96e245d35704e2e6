//! Finds the partition that a row belongs in.
use super::table::{Table, Values};
use super::{guarded, make_node};
use pgrx::pg_sys::{self as sys, Oid};
use std::ffi::c_void;

unsafe extern "C-unwind" {
    fn ExecSetupPartitionTupleRouting(state: *mut sys::EState, relation: sys::Relation) -> *mut c_void;
    fn ExecFindPartition(
        plan: *mut sys::ModifyTableState,
        root: *mut sys::ResultRelInfo,
        routing: *mut c_void,
        slot: *mut sys::TupleTableSlot,
        state: *mut sys::EState,
    ) -> *mut sys::ResultRelInfo;
    fn ExecCleanupTupleRouting(plan: *mut sys::ModifyTableState, routing: *mut c_void);
}

pub struct Router {
    pub table: Table,
    plan: *mut sys::ModifyTableState,
    routing: *mut c_void,
    slot: *mut sys::TupleTableSlot,
}

impl Router {
    /// `table` is partitioned.
    pub fn open(table: Table) -> Router {
        // SAFETY: routing needs only these fields of a plan, as in COPY FROM. All lives in the table's executor.
        let (plan, routing) = table.memory().run(|| unsafe {
            let plan = make_node::<sys::ModifyTableState>(sys::NodeTag::T_ModifyTableState);
            ((*plan).ps.state, (*plan).operation, (*plan).mt_nrels) = (table.state, sys::CmdType::CMD_INSERT, 1);
            ((*plan).resultRelInfo, (*plan).rootResultRelInfo) = (table.result, table.result);
            (plan, guarded!(ExecSetupPartitionTupleRouting(table.state, table.relation)))
        });
        Router { plan, routing, slot: table.new_slot(), table }
    }

    /// Raises the server's error if no partition takes the row.
    pub fn partition_of(&mut self, row: &Values) -> Oid {
        // SAFETY: `row` and the slot both have the table's shape, and the slot is cleared before `row` can go.
        let oid = unsafe {
            (*self.slot).tts_values.copy_from_nonoverlapping(row.datums.as_ptr(), row.datums.len());
            (*self.slot).tts_isnull.copy_from_nonoverlapping(row.nulls.as_ptr(), row.nulls.len());
            sys::ExecStoreVirtualTuple(self.slot);
            let leaf =
                guarded!(ExecFindPartition(self.plan, self.table.result, self.routing, self.slot, self.table.state));
            sys::ExecClearTuple(self.slot);
            (*(*leaf).ri_RelationDesc).rd_id
        };
        self.table.forget_row();
        oid
    }

    pub fn close(self) {
        // SAFETY: set up in `open`.
        unsafe { guarded!(ExecCleanupTupleRouting(self.plan, self.routing)) };
        self.table.close()
    }
}
