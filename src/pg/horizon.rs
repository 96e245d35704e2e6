//! Lets VACUUM pass over the snapshot of a statement that only waits.
use pgrx::pg_sys as sys;

/// `PROC_IN_VACUUM`: other processes leave this one's snapshots out of their horizons.
const IGNORED: u8 = 0x02;
const PROC_ARRAY_LOCK: usize = 4;

/// Whether the client's statement is a transaction of its own, reads no table, and calls no function but this one and the
/// server's. Nothing then depends on its snapshot.
pub fn statement_only_calls(function: super::Oid) -> bool {
    // SAFETY: the portal and its plans outlive the call, and each node is read as the type that its list holds.
    unsafe {
        let Some(portal) = sys::ActivePortal.as_ref() else { return false };
        let [statement] = super::cells(portal.stmts) else { return false };
        let statement = &*statement.ptr_value.cast::<sys::PlannedStmt>();
        let hash = sys::GetSysCacheHashValue(
            sys::SysCacheIdentifier::PROCOID as i32,
            function.into(),
            0.into(),
            0.into(),
            0.into(),
        );
        let functions = super::cells(statement.invalItems);
        !sys::IsTransactionBlock()
            && statement.relationOids.is_null()
            && !functions.is_empty()
            && functions.iter().all(|item| (*item.ptr_value.cast::<sys::PlanInvalItem>()).hashValue == hash)
    }
}

/// `rest` reads nothing. After an error the server clears the flag, as the transaction ends.
pub fn without_holding_back(rest: impl FnOnce()) {
    // SAFETY: the flags are changed as VACUUM changes them, under their lock, by a transaction that has no ID.
    let set = |is_ignored: bool| unsafe {
        let lock = &raw mut (*sys::MainLWLockArray.add(PROC_ARRAY_LOCK)).lock;
        sys::LWLockAcquire(lock, sys::LWLockMode::LW_EXCLUSIVE);
        let me = &mut *sys::MyProc;
        me.statusFlags = if is_ignored { me.statusFlags | IGNORED } else { me.statusFlags & !IGNORED };
        *(*sys::ProcGlobal).statusFlags.add(me.pgxactoff as usize) = me.statusFlags;
        sys::LWLockRelease(lock);
    };
    // SAFETY: reads a process variable.
    if unsafe { sys::GetTopTransactionIdIfAny() } != sys::InvalidTransactionId {
        return rest();
    }
    set(true);
    rest();
    set(false);
    // SAFETY: the snapshot of the catalogs, which may have been passed, is taken anew when it is needed.
    unsafe { sys::InvalidateCatalogSnapshot() }
}
