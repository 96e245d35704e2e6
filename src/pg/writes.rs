//! Sees every write that a session makes to a relation, and every event trigger that is about to run.
//!
//! These hooks run for each statement of the server. A relation that is known to be of no interest costs one look-up in a
//! table of this process, and nothing on that path can raise an error.
use super::{cells, report};
use crate::error::Result;
use pgrx::pg_sys::{self as sys, Oid};
use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::ffi::{c_char, c_int, c_void};
use std::sync::OnceLock;

pub enum Write<'a> {
    Rows,
    /// Only the columns whose names this gives.
    Columns(&'a dyn Fn() -> Vec<String>),
    /// The relation goes, with its rows.
    Drop,
}

/// What the extension does about each.
pub struct Watchers {
    pub relation: fn(Oid, Write<'_>) -> Result,
    pub unlinking_large_object: fn(Oid) -> Result,
    /// A function that writes to some large object is about to be called.
    pub writing_large_objects: fn() -> Result,
    /// Whether the event triggers that have this function are not to run.
    pub holds_event_trigger: fn(Oid) -> Result<bool>,
}

struct Installed {
    ours: Watchers,
    start: sys::ExecutorStart_hook_type,
    utility: sys::ProcessUtility_hook_type,
    needs_call: sys::needs_fmgr_hook_type,
    call: sys::fmgr_hook_type,
}

static INSTALLED: OnceLock<Installed> = OnceLock::new();

const LARGE_OBJECT_CATALOG: u32 = 2613;
const SEQUENCE_WRITERS: [u32; 3] = [sys::F_NEXTVAL, sys::F_SETVAL_REGCLASS_INT8, sys::F_SETVAL_REGCLASS_INT8_BOOL];
const LARGE_OBJECT_WRITERS: [u32; 4] = [sys::F_LO_PUT, sys::F_LOWRITE, sys::F_LO_TRUNCATE, sys::F_LO_TRUNCATE64];

thread_local! {
    /// The relations whose writes are of no interest.
    static IGNORED: RefCell<BTreeSet<u32>> = RefCell::default();
    /// The relation whose invalidation voids all that is known. Until it has been found, any does.
    static SIGNAL: Cell<Oid> = const { Cell::new(Oid::INVALID) };
    static INVALIDATIONS: Cell<u64> = const { Cell::new(0) };
    static IS_LISTENING: Cell<bool> = const { Cell::new(false) };
    /// While code of ours runs: the depth of triggers at which it began.
    static OURS_FROM: Cell<Option<usize>> = const { Cell::new(None) };
    static CALLS_SEQUENCE: Cell<bool> = const { Cell::new(false) };
}

// Unguarded, so that an error goes straight to the server's handler.
unsafe extern "C-unwind" {
    fn standard_ExecutorStart(query: *mut sys::QueryDesc, flags: c_int);
    fn standard_ProcessUtility(
        statement: *mut sys::PlannedStmt,
        text: *const c_char,
        is_read_only: bool,
        context: sys::ProcessUtilityContext::Type,
        params: sys::ParamListInfo,
        environment: *mut sys::QueryEnvironment,
        destination: *mut sys::DestReceiver,
        completion: *mut sys::QueryCompletion,
    );
    fn pg_trigger_depth(call: *mut c_void) -> usize;
    fn get_func_rettype(function: Oid) -> Oid;
}

pub fn install(ours: Watchers) {
    // SAFETY: the postmaster is single-threaded, and each hook goes on to call the one that it replaces.
    INSTALLED.get_or_init(|| unsafe {
        Installed {
            ours,
            start: std::ptr::replace(&raw mut sys::ExecutorStart_hook, Some(on_start)),
            utility: std::ptr::replace(&raw mut sys::ProcessUtility_hook, Some(on_utility)),
            needs_call: std::ptr::replace(&raw mut sys::needs_fmgr_hook, Some(needs_call_hook)),
            call: std::ptr::replace(&raw mut sys::fmgr_hook, Some(on_call)),
        }
    });
}

fn trigger_depth() -> usize {
    // SAFETY: it reads a process variable, and no argument.
    unsafe { pg_trigger_depth(std::ptr::null_mut()) }
}

/// What `work` writes is ours, unless a trigger does it.
pub fn as_ours<T>(work: impl FnOnce() -> T) -> T {
    /// Puts the mark back, also when an error unwinds.
    struct Marked(Option<usize>);

    impl Drop for Marked {
        fn drop(&mut self) {
            OURS_FROM.set(self.0)
        }
    }

    let _marked = Marked(OURS_FROM.replace(Some(trigger_depth())));
    work()
}

/// A write that is seen meanwhile is that of a trigger which we have fired.
pub fn is_within_ours() -> bool {
    OURS_FROM.get().is_some()
}

/// Whether it is we who write as a replica, and not a session that has set that role.
pub fn is_replicating() -> bool {
    // SAFETY: it reads a process variable.
    is_within_ours() && unsafe { sys::SessionReplicationRole } == sys::SESSION_REPLICATION_ROLE_REPLICA as i32
}

fn is_ours() -> bool {
    OURS_FROM.get().is_some_and(|depth| trigger_depth() <= depth)
}

fn is_of_interest(relation: Oid) -> bool {
    let relation = relation.to_u32();
    relation >= sys::FirstNormalObjectId && !IGNORED.with_borrow(|ignored| ignored.contains(&relation)) && !is_ours()
}

/// A number that moves whenever what has been worked out about a relation that is not ignored may be void.
pub fn invalidations() -> u64 {
    unsafe extern "C-unwind" fn forget(_: sys::Datum, relation: Oid) {
        let is_all = [Oid::INVALID, relation].contains(&SIGNAL.get()) || relation == Oid::INVALID;
        IGNORED
            .with_borrow_mut(|ignored| if is_all { ignored.clear() } else { _ = ignored.remove(&relation.to_u32()) });
        INVALIDATIONS.set(INVALIDATIONS.get() + 1);
        if is_all {
            SIGNAL.set(Oid::INVALID);
        }
    }
    if !IS_LISTENING.replace(true) {
        // SAFETY: the callback is static, and registered once.
        unsafe { sys::CacheRegisterRelcacheCallback(Some(forget), 0.into()) };
    }
    INVALIDATIONS.get()
}

/// Until the relation is altered, or [`signal`] is sent.
pub fn ignore(relation: Oid) {
    IGNORED.with_borrow_mut(|ignored| ignored.insert(relation.to_u32()));
}

/// Finds the extension's table that carries the signal. False if this database does not have it.
pub fn find_signal() -> bool {
    invalidations();
    if SIGNAL.get() == Oid::INVALID {
        // SAFETY: catalog look-ups inside a transaction.
        let table = unsafe { sys::get_relname_relid(c"doubt".as_ptr(), super::table::schema("receiver")) };
        // Any role could have made a table of that name.
        if table != Oid::INVALID && super::hooks::goes_with_our_extension(sys::RelationRelationId, table) {
            SIGNAL.set(table);
        }
    }
    SIGNAL.get() != Oid::INVALID
}

/// Has every process look at each relation anew, once this transaction commits.
pub fn signal() {
    // SAFETY: catalog look-ups inside a transaction.
    unsafe {
        let table = sys::get_relname_relid(c"doubt".as_ptr(), super::table::schema("receiver"));
        if table != Oid::INVALID {
            sys::CacheInvalidateRelcacheByRelid(table)
        }
    }
}

fn watch(relation: Oid, write: Write<'_>) -> Result {
    // SAFETY: a catalog look-up inside a transaction, and two process variables.
    let is_exempt = unsafe {
        sys::XactReadOnly
            || sys::IsBinaryUpgrade
            || sys::get_rel_persistence(relation) as u8 == sys::RELPERSISTENCE_TEMP
    };
    match INSTALLED.get() {
        Some(installed) if !is_exempt => (installed.ours.relation)(relation, write),
        _ => Ok(()),
    }
}

/// It looks after the server's own start, which checks the session's rights and opens the relations.
unsafe extern "C-unwind" fn on_start(query: *mut sys::QueryDesc, flags: c_int) {
    // SAFETY: called by the server, and nothing here has a destructor for an error to skip.
    unsafe {
        CALLS_SEQUENCE.set(false);
        INSTALLED.get().and_then(|installed| installed.start).unwrap_or(standard_ExecutorStart)(query, flags);
        let plan = &*(*query).plannedstmt;
        if plan.resultRelations.is_null() && !CALLS_SEQUENCE.get() || flags & sys::EXEC_FLAG_EXPLAIN_ONLY as c_int != 0
        {
            return;
        }
        if plan.resultRelations.is_null() {
            return report::for_server(|| watch_sequences(plan));
        }
        let state = (*query).estate;
        for cell in cells((*state).es_opened_result_relations) {
            let result = cell.ptr_value.cast::<sys::ResultRelInfo>();
            let relation = (*(*result).ri_RelationDesc).rd_id;
            if is_of_interest(relation) {
                let may_alter_others =
                    (*result).ri_TrigDesc.as_ref().is_some_and(|triggers| triggers.trig_update_before_row);
                let is_update =
                    plan.commandType == sys::CmdType::CMD_UPDATE && !plan.hasModifyingCTE && !may_alter_others;
                let columns = || updated_columns(result, state);
                report::for_server(|| watch(relation, if is_update { Write::Columns(&columns) } else { Write::Rows }))
            }
        }
    }
}

/// A sequence that a plan names is among its relations.
///
/// # Safety
/// `plan` is the server's.
unsafe fn watch_sequences(plan: &sys::PlannedStmt) -> Result {
    // SAFETY: the list holds OIDs.
    unsafe {
        for relation in cells(plan.relationOids).iter().map(|cell| cell.oid_value) {
            if is_of_interest(relation) && sys::get_rel_relkind(relation) as u8 == sys::RELKIND_SEQUENCE {
                watch(relation, Write::Rows)?;
            }
        }
    }
    Ok(())
}

/// # Safety
/// `result` is a relation that `state` updates.
unsafe fn updated_columns(result: *mut sys::ResultRelInfo, state: *mut sys::EState) -> Vec<String> {
    let mut names = Vec::new();
    // SAFETY: the set holds the numbers of the relation's columns, with the usual offset.
    unsafe {
        let updated = sys::ExecGetUpdatedCols(result, state);
        let mut member = sys::bms_next_member(updated, -1);
        while member >= 0 {
            let number = member + sys::FirstLowInvalidHeapAttributeNumber;
            names.push(column_name((*(*result).ri_RelationDesc).rd_id, number));
            member = sys::bms_next_member(updated, member);
        }
    }
    names
}

fn column_name(relation: Oid, number: c_int) -> String {
    // SAFETY: a catalog look-up inside a transaction.
    unsafe { super::text::from_c(sys::get_attname(relation, number as i16, true)) }.unwrap_or_default()
}

#[allow(clippy::too_many_arguments)]
unsafe extern "C-unwind" fn on_utility(
    statement: *mut sys::PlannedStmt,
    text: *const c_char,
    is_read_only: bool,
    context: sys::ProcessUtilityContext::Type,
    params: sys::ParamListInfo,
    environment: *mut sys::QueryEnvironment,
    destination: *mut sys::DestReceiver,
    completion: *mut sys::QueryCompletion,
) {
    use sys::NodeTag::{T_AlterSeqStmt, T_AlterTableStmt, T_CopyStmt, T_RefreshMatViewStmt};
    // SAFETY: called by the server, and nothing here has a destructor for an error to skip.
    unsafe {
        let node = (*statement).utilityStmt;
        if matches!((*node).type_, T_CopyStmt | T_AlterTableStmt | T_AlterSeqStmt | T_RefreshMatViewStmt) && !is_ours()
        {
            report::for_server(|| watch_utility(node))
        }
        if (*node).type_ == sys::NodeTag::T_DropStmt && sys::superuser() && drops_our_extension(&*node.cast()) {
            report::for_server(super::hooks::before_dropping_extension)
        }
        let next = INSTALLED.get().and_then(|installed| installed.utility).unwrap_or(standard_ProcessUtility);
        next(statement, text, is_read_only, context, params, environment, destination, completion)
    }
}

fn drops_our_extension(statement: &sys::DropStmt) -> bool {
    // SAFETY: DROP EXTENSION lists its names as strings.
    let is_ours = |cell: &sys::ListCell| unsafe { super::version::value_text(cell.ptr_value.cast()) == b"pg_receiver" };
    // SAFETY: the list is the statement's.
    statement.removeType == sys::ObjectType::OBJECT_EXTENSION && unsafe { cells(statement.objects) }.iter().any(is_ours)
}

/// # Safety
/// `node` is a statement that is about to run.
unsafe fn watch_utility(node: *mut sys::Node) -> Result {
    use sys::AlterTableType::{AT_AlterColumnType, AT_AttachPartition, AT_DetachPartition};
    // SAFETY: each node is read as the type that its tag names.
    unsafe {
        let watch_named = |name: *mut sys::RangeVar, lock: u32, write: Write<'_>| {
            let flags = sys::RVROption::RVR_MISSING_OK;
            let relation = sys::RangeVarGetRelidExtended(name, lock as c_int, flags, None, std::ptr::null_mut());
            if is_of_interest(relation) { watch(relation, write) } else { Ok(()) }
        };
        match (*node).type_ {
            sys::NodeTag::T_CopyStmt if (*node.cast::<sys::CopyStmt>()).is_from => {
                watch_named((*node.cast::<sys::CopyStmt>()).relation, sys::RowExclusiveLock, Write::Rows)
            }
            sys::NodeTag::T_RefreshMatViewStmt => {
                watch_named((*node.cast::<sys::RefreshMatViewStmt>()).relation, sys::NoLock, Write::Rows)
            }
            sys::NodeTag::T_AlterSeqStmt => {
                let statement = &*node.cast::<sys::AlterSeqStmt>();
                let name = |cell: &sys::ListCell| super::text::from_c((*cell.ptr_value.cast::<sys::DefElem>()).defname);
                let restarts = cells(statement.options).iter().any(|cell| name(cell).as_deref() == Some("restart"));
                if restarts { watch_named(statement.sequence, sys::NoLock, Write::Rows) } else { Ok(()) }
            }
            sys::NodeTag::T_AlterTableStmt => {
                let statement = &*node.cast::<sys::AlterTableStmt>();
                for command in cells(statement.cmds).iter().map(|cell| &*cell.ptr_value.cast::<sys::AlterTableCmd>()) {
                    if command.subtype == AT_AlterColumnType
                        && !(*command.def.cast::<sys::ColumnDef>()).raw_default.is_null()
                    {
                        let column = || Vec::from_iter(super::text::from_c(command.name));
                        watch_named(statement.relation, sys::NoLock, Write::Columns(&column))?;
                    } else if command.subtype == AT_AttachPartition {
                        watch_named(statement.relation, sys::NoLock, Write::Rows)?;
                    } else if command.subtype == AT_DetachPartition {
                        watch_named((*command.def.cast::<sys::PartitionCmd>()).name, sys::NoLock, Write::Rows)?;
                    }
                }
                Ok(())
            }
            _ => Ok(()),
        }
    }
}

/// The part of the object access hook that concerns writes.
///
/// # Safety
/// The arguments are the server's, and the caller holds nothing that has a destructor.
pub(super) unsafe fn on_access(
    access: sys::ObjectAccessType::Type,
    class: Oid,
    object: Oid,
    part: c_int,
    argument: *mut c_void,
) {
    use sys::ObjectAccessType::{OAT_DROP, OAT_FUNCTION_EXECUTE, OAT_TRUNCATE};
    let Some(installed) = INSTALLED.get() else { return };
    // SAFETY: the argument of a drop is its description.
    unsafe {
        match access {
            OAT_FUNCTION_EXECUTE if SEQUENCE_WRITERS.contains(&object.to_u32()) => CALLS_SEQUENCE.set(true),
            OAT_FUNCTION_EXECUTE if LARGE_OBJECT_WRITERS.contains(&object.to_u32()) && !is_within_ours() => {
                report::for_server(installed.ours.writing_large_objects)
            }
            OAT_TRUNCATE if is_of_interest(object) => report::for_server(|| watch(object, Write::Rows)),
            OAT_DROP
                if (*argument.cast::<sys::ObjectAccessDrop>()).dropflags & sys::PERFORM_DELETION_INTERNAL as c_int
                    != 0 => {}
            OAT_DROP if class.to_u32() == LARGE_OBJECT_CATALOG && !is_within_ours() => {
                report::for_server(|| (installed.ours.unlinking_large_object)(object))
            }
            OAT_DROP if class == sys::RelationRelationId && is_of_interest(object) => report::for_server(|| {
                let column = || vec![column_name(object, part)];
                let has_contents = [sys::RELKIND_RELATION, sys::RELKIND_SEQUENCE, sys::RELKIND_MATVIEW];
                if !has_contents.contains(&(sys::get_rel_relkind(object) as u8))
                    || super::hooks::is_dropping_extension()
                {
                    return Ok(());
                }
                watch(object, if part == 0 { Write::Drop } else { Write::Columns(&column) })
            }),
            _ => {}
        }
    }
}

unsafe extern "C-unwind" fn needs_call_hook(function: Oid) -> bool {
    // SAFETY: called by the server, which has just read the function's row.
    unsafe {
        INSTALLED.get().and_then(|installed| installed.needs_call).is_some_and(|earlier| earlier(function))
            || function.to_u32() >= sys::FirstNormalObjectId && get_func_rettype(function) == sys::EVENT_TRIGGEROID
    }
}

/// An event trigger that is held stays enabled, so that the two schemas are alike. Its function is not called.
unsafe extern "C-unwind" fn on_call(
    event: sys::FmgrHookEventType::Type,
    call: *mut sys::FmgrInfo,
    private: *mut sys::Datum,
) {
    unsafe extern "C-unwind" fn do_nothing(_: sys::FunctionCallInfo) -> sys::Datum {
        0.into()
    }
    let Some(installed) = INSTALLED.get() else { return };
    // SAFETY: called by the server, which looks an event trigger's function up anew for each call, and ignores its result.
    unsafe {
        if let Some(earlier) = installed.call {
            earlier(event, call, private);
        }
        let function = (*call).fn_oid;
        if event == sys::FmgrHookEventType::FHET_START
            && get_func_rettype(function) == sys::EVENT_TRIGGEROID
            && report::for_server(|| (installed.ours.holds_event_trigger)(function))
        {
            (*call).fn_addr = Some(do_nothing);
        }
    }
}
