//! The server's hooks and callbacks.
use super::{guarded, report, text};
use crate::error::{Error, Kind, Result};
use crate::sqlstate;
use pgrx::{pg_guard, pg_sys as sys};
use std::cell::{Cell, RefCell};
use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::OnceLock;
use stream::password;

/// What the extension does at the server's events. Set only when the library is preloaded.
pub struct Handlers {
    pub request_memory: fn(),
    pub attach_memory: fn(),
    pub dropping_database: fn(u32),
    /// Comes before DROP EXTENSION takes any lock.
    pub about_to_drop_extension: fn() -> Result,
    /// Comes before the first of its objects goes.
    pub dropping_extension: fn() -> Result,
}

struct Installed {
    ours: Handlers,
    #[cfg(not(feature = "pg14"))]
    request: sys::shmem_request_hook_type,
    startup: sys::shmem_startup_hook_type,
    access: sys::object_access_hook_type,
    log: sys::emit_log_hook_type,
}

static INSTALLED: OnceLock<Installed> = OnceLock::new();

/// The OIDs of `internal` and `c`.
const COMPILED_LANGUAGES: [u32; 2] = [12, 13];

pub fn is_preloading() -> bool {
    // SAFETY: reads a process variable.
    unsafe { sys::process_shared_preload_libraries_in_progress }
}

/// Whether `pg_upgrade` has started this server.
pub fn is_being_upgraded() -> bool {
    // SAFETY: reads a process variable.
    unsafe { sys::IsBinaryUpgrade }
}

pub fn is_preloaded() -> bool {
    INSTALLED.get().is_some()
}

pub fn install(ours: Handlers) {
    #[cfg(feature = "pg14")]
    (ours.request_memory)();
    // SAFETY: the postmaster is single-threaded, and each hook goes on to call the one that it replaces.
    INSTALLED.get_or_init(|| unsafe {
        Installed {
            ours,
            #[cfg(not(feature = "pg14"))]
            request: std::ptr::replace(&raw mut sys::shmem_request_hook, Some(on_request)),
            startup: std::ptr::replace(&raw mut sys::shmem_startup_hook, Some(on_startup)),
            access: std::ptr::replace(&raw mut sys::object_access_hook, Some(on_access)),
            log: std::ptr::replace(&raw mut sys::emit_log_hook, Some(on_log)),
        }
    });
}

#[cfg(not(feature = "pg14"))]
#[pg_guard]
unsafe extern "C-unwind" fn on_request() {
    let Some(installed) = INSTALLED.get() else { return };
    // SAFETY: the earlier hook expects this call.
    installed.request.inspect(|earlier| unsafe { guarded!(earlier()) });
    (installed.ours.request_memory)()
}

#[pg_guard]
unsafe extern "C-unwind" fn on_startup() {
    let Some(installed) = INSTALLED.get() else { return };
    // SAFETY: the earlier hook expects this call.
    installed.startup.inspect(|earlier| unsafe { guarded!(earlier()) });
    (installed.ours.attach_memory)()
}

unsafe extern "C-unwind" fn on_access(
    access: sys::ObjectAccessType::Type,
    class: sys::Oid,
    object: sys::Oid,
    part: c_int,
    argument: *mut c_void,
) {
    let Some(installed) = INSTALLED.get() else { return };
    // SAFETY: called by the server, and nothing here has a destructor for an error to skip.
    unsafe {
        if let Some(earlier) = installed.access {
            earlier(access, class, object, part, argument);
        }
        if access == sys::ObjectAccessType::OAT_FUNCTION_EXECUTE && IS_GUARDED.get() {
            report::for_server(|| require_harmless(object))
        }
        if access == sys::ObjectAccessType::OAT_DROP {
            report::for_server(|| {
                if class == sys::DatabaseRelationId {
                    (installed.ours.dropping_database)(object.into());
                } else if part == 0 && goes_with_our_extension(class, object) && !IS_DROPPING.replace(true) {
                    at_end_or_undo(|| IS_DROPPING.set(false));
                    (installed.ours.dropping_extension)()?;
                }
                Ok(())
            })
        }
        super::writes::on_access(access, class, object, part, argument)
    }
}

pub(super) fn before_dropping_extension() -> Result {
    INSTALLED.get().map_or(Ok(()), |installed| (installed.ours.about_to_drop_extension)())
}

pub(super) fn is_dropping_extension() -> bool {
    IS_DROPPING.get()
}

/// Only an update script can drop a member of an extension by itself.
pub(super) fn goes_with_our_extension(class: sys::Oid, object: sys::Oid) -> bool {
    // SAFETY: catalog look-ups inside a transaction.
    unsafe {
        let extension =
            if sys::creating_extension { sys::Oid::INVALID } else { sys::getExtensionOfObject(class, object) };
        extension != sys::Oid::INVALID
            && text::from_c(sys::get_extension_name(extension)).as_deref() == Some("pg_receiver")
    }
}

/// Runs a superuser's statement that holds another role's expressions. Even reading a constant can run a domain's check,
/// so the statement fails rather than call anything but immutable functions written in C.
pub fn guarding_superuser<T>(work: impl FnOnce() -> T) -> T {
    /// Puts the flag back, also when an error unwinds.
    struct Guarded(bool);

    impl Drop for Guarded {
        fn drop(&mut self) {
            IS_GUARDED.set(self.0)
        }
    }

    let _guarded = Guarded(IS_GUARDED.replace(true));
    work()
}

fn require_harmless(function: sys::Oid) -> Result {
    // SAFETY: catalog look-ups inside a transaction. The row is read before it is released.
    let is_harmless = unsafe {
        let row = sys::SearchSysCache1(sys::SysCacheIdentifier::PROCOID as i32, function.into());
        let is_harmless = row.as_mut().is_some_and(|row| {
            let described = &*sys::GETSTRUCT(row).cast::<sys::FormData_pg_proc>();
            described.provolatile as u8 == b'i' && COMPILED_LANGUAGES.contains(&described.prolang.to_u32())
        });
        if !row.is_null() {
            sys::ReleaseSysCache(row);
        }
        is_harmless || !sys::superuser()
    };
    let message = "its owner lacks a right that it needs, and a superuser would run that owner's code in making it";
    if is_harmless { Ok(()) } else { Err(Error::coded(Kind::Local, sqlstate::INSUFFICIENT_PRIVILEGE, message)) }
}

/// The server logs statements, their parameters, and settings that a reload changes, word for word.
unsafe extern "C-unwind" fn on_log(report: *mut sys::ErrorData) {
    // SAFETY: the strings are the server's. Shortening one in place needs no allocation, which could fail here.
    unsafe {
        let bytes = |text: *const c_char| if text.is_null() { &[][..] } else { CStr::from_ptr(text).to_bytes() };
        // Our own reports are made under our functions' search path, not their caller's.
        let on_search_path = bytes((*report).filename) == b"pg_receiver"
            || bytes(sys::namespace_search_path)
                .split(|byte| b", \"".contains(byte))
                .any(|schema| schema.eq_ignore_ascii_case(b"receiver"));
        let is_ours = |text: *const c_char| password::hands_over_conninfo(bytes(text), on_search_path);
        let statement = sys::debug_query_string;
        let fields = [(*report).message, (*report).detail, (*report).context, (*report).internalquery];
        if is_ours(statement) || fields.iter().any(|&field| is_ours(field)) {
            (*report).hide_stmt |= password::position(bytes(statement)).is_some();
            for field in fields {
                if let Some(from) = password::position(bytes(field)) {
                    // What starts a password is longer than this.
                    field.add(from).copy_from_nonoverlapping(c"...".as_ptr(), 4);
                }
            }
        }
        if let Some(earlier) = INSTALLED.get().and_then(|installed| installed.log) {
            earlier(report);
        }
    }
}

enum Action {
    BeforeCommit(Box<dyn FnOnce() -> Result>),
    AfterCommit(Box<dyn FnOnce()>),
    AtEnd(Box<dyn FnOnce()>),
    AtEndOrUndo(Box<dyn FnOnce()>),
}

thread_local! {
    static ACTIONS: RefCell<Vec<(sys::SubTransactionId, Action)>> = RefCell::default();
    static WATCHING_TRANSACTIONS: Cell<bool> = const { Cell::new(false) };
    static CATALOG_CHANGES: Cell<Option<u64>> = const { Cell::new(None) };
    static IS_GUARDED: Cell<bool> = const { Cell::new(false) };
    static IS_DROPPING: Cell<bool> = const { Cell::new(false) };
    static PREPARE_ENDS: Cell<bool> = const { Cell::new(false) };
}

/// For a worker, whose actions only keep counts: they run at a PREPARE as at a commit.
pub fn run_actions_at_prepare() {
    PREPARE_ENDS.set(true)
}

/// Runs as the last step of this transaction, which fails if it does.
pub fn before_commit(action: impl FnOnce() -> Result + 'static) {
    defer(Action::BeforeCommit(Box::new(action)))
}

/// Runs once this transaction's changes are visible. It must not fail.
pub fn after_commit(action: impl FnOnce() + 'static) {
    defer(Action::AfterCommit(Box::new(action)))
}

/// Runs when this transaction ends, either way. It must not fail.
pub fn at_end(action: impl FnOnce() + 'static) {
    defer(Action::AtEnd(Box::new(action)))
}

/// As `at_end`, but sooner if the current subtransaction is rolled back.
pub fn at_end_or_undo(action: impl FnOnce() + 'static) {
    defer(Action::AtEndOrUndo(Box::new(action)))
}

fn defer(action: Action) {
    // SAFETY: the callbacks are static, and a transaction is open.
    let level = unsafe {
        if !WATCHING_TRANSACTIONS.replace(true) {
            sys::RegisterXactCallback(Some(on_transaction), std::ptr::null_mut());
            sys::RegisterSubXactCallback(Some(on_subtransaction), std::ptr::null_mut());
        }
        sys::GetCurrentSubTransactionId()
    };
    ACTIONS.with_borrow_mut(|actions| actions.push((level, action)));
}

unsafe extern "C-unwind" fn on_transaction(event: sys::XactEvent::Type, _: *mut c_void) {
    use sys::XactEvent::*;
    let event = match event {
        XACT_EVENT_PRE_PREPARE if PREPARE_ENDS.get() => XACT_EVENT_PRE_COMMIT,
        XACT_EVENT_PREPARE if PREPARE_ENDS.get() => XACT_EVENT_COMMIT,
        _ => event,
    };
    let run = || {
        let due =
            |(_, action): &mut (_, Action)| event != XACT_EVENT_PRE_COMMIT || matches!(action, Action::BeforeCommit(_));
        if event == XACT_EVENT_PRE_PREPARE && ACTIONS.with_borrow(|actions| !actions.is_empty()) {
            let message = "cannot PREPARE a transaction that has changed a subscription";
            return Err(Error::coded(Kind::Setup, sqlstate::FEATURE_NOT_SUPPORTED, message)
                .hint("Change it in a transaction of its own."));
        }
        for (_, action) in ACTIONS.with_borrow_mut(|actions| actions.extract_if(.., due).collect::<Vec<_>>()) {
            match (action, event) {
                (Action::BeforeCommit(action), XACT_EVENT_PRE_COMMIT) => action()?,
                (Action::AfterCommit(action), XACT_EVENT_COMMIT) => action(),
                (Action::AtEnd(action) | Action::AtEndOrUndo(action), _) => action(),
                _ => {}
            }
        }
        Ok(())
    };
    // SAFETY: called by the server.
    unsafe { report::for_server(run) }
}

#[pg_guard]
unsafe extern "C-unwind" fn on_subtransaction(
    event: sys::SubXactEvent::Type,
    ended: sys::SubTransactionId,
    _parent: sys::SubTransactionId,
    _argument: *mut c_void,
) {
    if event == sys::SubXactEvent::SUBXACT_EVENT_ABORT_SUB {
        let is_undone = |(level, action): &mut (_, Action)| *level >= ended && !matches!(action, Action::AtEnd(_));
        for (_, action) in ACTIONS.with_borrow_mut(|actions| actions.extract_if(.., is_undone).collect::<Vec<_>>()) {
            if let Action::AtEndOrUndo(action) = action {
                action()
            }
        }
    }
}

/// A number that moves whenever the definition of any table may have.
pub fn catalog_changes() -> u64 {
    unsafe extern "C-unwind" fn count(_: sys::Datum, _: sys::Oid) {
        CATALOG_CHANGES.set(CATALOG_CHANGES.get().map(|seen| seen + 1));
    }
    CATALOG_CHANGES.get().unwrap_or_else(|| {
        // SAFETY: the callback is static, and registered once.
        unsafe { sys::CacheRegisterRelcacheCallback(Some(count), 0.into()) };
        CATALOG_CHANGES.set(Some(0));
        0
    })
}
