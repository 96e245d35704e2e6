//! Errors and messages, to and from the server.
use super::text;
use crate::error::{Error, Kind, Result};
use crate::sqlstate;
use pgrx::pg_sys::errcodes::PgSqlErrorCode;
use pgrx::pg_sys::panic::{CaughtError, ErrorReportWithLevel};
use pgrx::pg_sys::{self as sys};
use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};

/// The functions from which the procedural languages raise what their users' code asks them to.
const RAISERS: [&str; 6] = [
    "exec_stmt_raise",
    "exec_stmt_assert",
    "PLy_elog_impl",
    "plperl_call_perl_trigger_func",
    "plperl_call_perl_func",
    "throw_tcl_error",
];

thread_local! {
    /// The SQLSTATE of the server's latest report. pgrx turns one that it has no name for into XX000.
    static LATEST_CODE: Cell<c_int> = const { Cell::new(0) };
}

unsafe extern "C-unwind" fn note_code(_: *mut c_void) {
    unsafe extern "C-unwind" {
        fn geterrcode() -> c_int;
    }
    // SAFETY: the server calls this while it makes a report.
    LATEST_CODE.set(unsafe { geterrcode() })
}

/// Turns a server error or a panic inside `work` into an `Err`. The transaction is then fit only to be aborted.
pub fn catch<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    // SAFETY: the server's own handlers restore these variables in the same way.
    let saved = unsafe { (sys::CurrentMemoryContext, sys::InterruptHoldoffCount) };
    // SAFETY: the callback is taken off the stack before it goes.
    let outcome = unsafe {
        let previous = sys::error_context_stack;
        let mut callback = sys::ErrorContextCallback { previous, callback: Some(note_code), arg: std::ptr::null_mut() };
        sys::error_context_stack = &raw mut callback;
        let outcome = catch_unwind(AssertUnwindSafe(work));
        sys::error_context_stack = previous;
        outcome
    };
    outcome.unwrap_or_else(|payload| {
        // SAFETY: as above. If `work` ended a transaction the context is stale, but `xact::abort` replaces it unused.
        unsafe { (sys::CurrentMemoryContext, sys::InterruptHoldoffCount) = saved };
        Err(match payload.downcast_ref::<CaughtError>() {
            Some(CaughtError::PostgresError(report) | CaughtError::ErrorReport(report)) => from_server(report),
            _ => {
                let text = payload.downcast_ref::<String>().map(String::as_str).or(payload.downcast_ref().copied());
                Error::coded(Kind::Local, "XX000", format!("internal error: {}", text.unwrap_or("panic")))
            }
        })
    })
}

fn from_server(report: &ErrorReportWithLevel) -> Error {
    let named = report.sql_error_code();
    let latest = LATEST_CODE.get();
    let code = if PgSqlErrorCode::from(latest) == named { latest } else { named as c_int };
    let code: String = (0..5).map(|place| char::from(b'0' + (code >> (6 * place) & 63) as u8)).collect();
    let mut error = Error::coded(Kind::Local, &code, representable(report.message()));
    error.detail = report.detail().map(representable);
    error.hint = report.hint().map(representable);
    error.routine = report.function_name().unwrap_or_default().into();
    error.is_users_own = RAISERS.contains(&error.routine.as_str());
    error
}

/// pgrx reads messages as UTF-8, so in another encoding only their ASCII can be trusted.
fn representable(message: &str) -> String {
    if text::is_utf8() { message.into() } else { message.replace(|character: char| !character.is_ascii(), "?") }
}

/// Fills in a report, in the current memory context.
pub(super) fn error_data(level: u32, error: &Error) -> sys::ErrorData {
    // SAFETY: the strings are copied from C strings.
    let copy = |text: &str| unsafe { sys::pstrdup(text::to_c(text).as_ptr()) };
    let optional = |text: &Option<String>| text.as_deref().map_or(std::ptr::null_mut(), copy);
    let context = match (&error.context, &error.key) {
        (Some(context), Some(key)) => Some(format!("{context}, key {key}")),
        (context, _) => context.clone(),
    };
    let digits = error.code.bytes().take(5).enumerate();
    sys::ErrorData {
        elevel: level as i32,
        sqlerrcode: digits.map(|(place, digit)| (i32::from(digit.wrapping_sub(b'0')) & 63) << (6 * place)).sum(),
        message: copy(&error.message),
        detail: optional(&error.detail),
        hint: optional(&error.hint),
        context: optional(&context),
        filename: c"pg_receiver".as_ptr(),
        ..Default::default()
    }
}

unsafe extern "C-unwind" {
    /// Unguarded, so that an ERROR goes straight to the server's handler.
    fn ThrowErrorData(report: *mut sys::ErrorData);
}

/// Runs `work` for the server, and raises its error there.
///
/// # Safety
/// The server called the caller directly, and the caller holds nothing that has a destructor.
pub(super) unsafe fn for_server<T>(work: impl FnOnce() -> Result<T>) -> T {
    // SAFETY: the error is dropped before the jump, so no destructor is skipped.
    unsafe {
        let report = |error: Error| {
            let report = sys::palloc(size_of::<sys::ErrorData>()).cast::<sys::ErrorData>();
            report.write(error_data(sys::PGERROR, &error));
            report
        };
        match sys::panic::pgrx_extern_c_guard(|| catch(work).map_err(report)) {
            Ok(value) => value,
            Err(report) => {
                ThrowErrorData(report);
                unreachable!("an ERROR does not return")
            }
        }
    }
}

fn emit(level: u32, error: &Error) {
    super::memory::scratch(|| {
        // SAFETY: the report is complete, and below ERROR the call returns.
        unsafe { sys::ThrowErrorData(&mut error_data(level, error)) }
    })
}

pub fn warning(error: &Error) {
    emit(sys::WARNING, error)
}

pub fn notice(message: impl Into<String>) {
    emit(sys::NOTICE, &Error::coded(Kind::Local, sqlstate::SUCCESSFUL_COMPLETION, message))
}

/// Shown under `log_min_messages = debug1`.
pub fn debug(message: impl ToString) {
    emit(sys::DEBUG1, &Error::coded(Kind::Local, sqlstate::SUCCESSFUL_COMPLETION, message.to_string()))
}

pub fn log(message: impl Into<String>) {
    emit(sys::LOG, &Error::coded(Kind::Local, sqlstate::SUCCESSFUL_COMPLETION, message))
}
