//! Safe wrappers over the server and libpq. All version switches live here, and all `unsafe` but that of `entry`.
//!
//! An error that the server raises unwinds through these wrappers as a panic, up to the nearest [`report::catch`].
//! Whatever belongs to a transaction is therefore closed by a call, or freed by the abort. No borrow can tell when that
//! happens, so each such thing holds an [`xact::Scope`], and using it too late is an error rather than a crash.
#![allow(unsafe_code)]

pub mod call;
pub mod codec;
mod domain;
pub mod erase;
pub mod expression;
mod fields;
pub mod heap;
pub mod heartbeat;
pub mod hooks;
pub mod horizon;
pub mod libpq;
pub mod mailbox;
pub mod matview;
pub mod memory;
mod nested;
pub mod origin;
pub mod own_writes;
pub mod packer;
pub mod parser;
pub mod plugin;
pub mod process;
pub mod program;
mod read_ahead;
pub mod report;
pub mod role;
pub mod rounding;
pub mod router;
mod search_path;
pub mod secret;
pub mod shared;
pub mod socket;
pub mod spi;
pub mod table;
pub mod tempfile;
pub mod text;
pub mod trigger;
pub mod values;
pub mod version;
pub mod writes;
pub mod xact;

pub use pgrx::pg_sys::Oid;

/// Calls a server function that pgrx has no binding for, turning its errors into panics as the bindings do.
macro_rules! guarded {
    ($call:expr) => {
        pgrx::pg_sys::ffi::pg_guard_ffi_boundary(|| $call)
    };
}
pub(crate) use guarded;

/// The cells of a server list.
///
/// # Safety
/// `list` is NIL or a list that outlives the slice.
unsafe fn cells<'a>(list: *const pgrx::pg_sys::List) -> &'a [pgrx::pg_sys::ListCell] {
    // SAFETY: a list's `elements` holds `length` cells.
    unsafe { list.as_ref().map_or(&[], |list| std::slice::from_raw_parts(list.elements, list.length as usize)) }
}

/// The server's `makeNode`.
///
/// # Safety
/// `T` is the node type that `tag` names.
unsafe fn make_node<T>(tag: pgrx::pg_sys::NodeTag) -> *mut T {
    // SAFETY: every node starts with its tag, and is valid zeroed.
    unsafe {
        let node = pgrx::pg_sys::palloc0(size_of::<T>());
        node.cast::<pgrx::pg_sys::NodeTag>().write(tag);
        node.cast()
    }
}
