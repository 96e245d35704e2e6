//! The server's hooks and callbacks.
use super::{guarded, report, text};
use crate::error::{Error, Kind, Result};
use pgrx::{pg_guard, pg_sys as sys};
use std::cell::{Cell, RefCell};
use std::ffi::{CStr, c_int, c_void};
use std::sync::OnceLock;

/// What the extension does at the server's events. Set only when the library is preloaded.
pub struct Handlers {
    pub request_memory: fn(),
    pub attach_memory: fn(),
    pub dropping_database: fn(u32),
    pub dropping_extension: fn(),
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

pub fn is_preloading() -> bool {
    // SAFETY: reads a process variable.
    unsafe { sys::process_shared_preload_libraries_in_progress }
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
        if access == sys::ObjectAccessType::OAT_DROP {
            report::for_server(|| {
                if class == sys::DatabaseRelationId {
                    (installed.ours.dropping_database)(object.into());
                } else if class == sys::ExtensionRelationId
                    && text::from_c(sys::get_extension_name(object)).as_deref() == Some("pg_receiver")
                {
                    (installed.ours.dropping_extension)();
                }
                Ok(())
            })
        }
    }
}

/// Whether a statement or log message of ours may hold a password.
fn may_hold_password(text: &[u8]) -> bool {
    let has = |word: &[u8]| text.windows(word.len()).any(|window| window.eq_ignore_ascii_case(word));
    (has(b"receiver.") || has(b"subscribe(") || has(b"receiver\"."))
        && (has(b"://") || has(b"password=") || has(b"password ="))
}

/// The server logs statements, and settings that a reload changes, word for word.
unsafe extern "C-unwind" fn on_log(report: *mut sys::ErrorData) {
    // SAFETY: the strings are the server's. Shortening one in place needs no allocation, which could fail here.
    unsafe {
        let statement = sys::debug_query_string;
        let secret_statement = !statement.is_null() && may_hold_password(CStr::from_ptr(statement).to_bytes());
        (*report).hide_stmt |= secret_statement;
        for field in [(*report).message, (*report).context].into_iter().filter(|field| !field.is_null()) {
            let text = std::slice::from_raw_parts_mut(field.cast::<u8>(), libc::strlen(field));
            if may_hold_password(text) {
                let secret = |at: &usize| {
                    text[*at..].starts_with(b"://")
                        || text[*at..].get(..8).is_some_and(|word| word.eq_ignore_ascii_case(b"password"))
                };
                let from = (0..text.len()).find(secret).unwrap_or(0);
                text[from..].iter_mut().zip(b"...\0").for_each(|(to, from)| *to = *from);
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
}

thread_local! {
    static ACTIONS: RefCell<Vec<(sys::SubTransactionId, Action)>> = RefCell::default();
    static WATCHING_TRANSACTIONS: Cell<bool> = const { Cell::new(false) };
    static CATALOG_CHANGES: Cell<Option<u64>> = const { Cell::new(None) };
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
    let run = || {
        let due =
            |(_, action): &mut (_, Action)| event != XACT_EVENT_PRE_COMMIT || matches!(action, Action::BeforeCommit(_));
        if event == XACT_EVENT_PRE_PREPARE && ACTIONS.with_borrow(|actions| !actions.is_empty()) {
            return Err(Error::coded(
                Kind::Setup,
                "0A000",
                "cannot PREPARE a transaction that has changed a subscription",
            )
            .hint("Change it in a transaction of its own."));
        }
        for (_, action) in ACTIONS.with_borrow_mut(|actions| actions.extract_if(.., due).collect::<Vec<_>>()) {
            match (action, event) {
                (Action::BeforeCommit(action), XACT_EVENT_PRE_COMMIT) => action()?,
                (Action::AfterCommit(action), XACT_EVENT_COMMIT) | (Action::AtEnd(action), _) => action(),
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
        ACTIONS.with_borrow_mut(|actions| {
            actions.retain(|(level, action)| *level < ended || matches!(action, Action::AtEnd(_)))
        });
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
