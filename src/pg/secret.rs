//! A setting that only superusers can read. The server's own flag for that lets `pg_monitor` read it too.
use pgrx::guc::{GucContext, GucFlags, GucRegistry, GucSetting};
use pgrx::pg_sys as sys;
use std::ffi::{CStr, CString, c_char};
use std::sync::OnceLock;

type Setting = GucSetting<Option<CString>>;

static SETTING: OnceLock<&'static Setting> = OnceLock::new();

/// There can be one. It is left out of `pg_settings`, whose other columns would give it away.
pub fn define(name: &'static CStr, about: &'static CStr, setting: &'static Setting) {
    SETTING.get_or_init(|| setting);
    let flags = GucFlags::SUPERUSER_ONLY | GucFlags::NO_SHOW_ALL;
    // SAFETY: the hook is guarded.
    unsafe {
        GucRegistry::define_string_guc_with_hooks(
            name,
            about,
            c"",
            setting,
            GucContext::Sighup,
            flags,
            None,
            None,
            Some(show),
        )
    }
}

#[pgrx::pg_guard]
unsafe extern "C-unwind" fn show() -> *const c_char {
    let value = SETTING.get().and_then(|setting| setting.get()).unwrap_or_default();
    // SAFETY: the role is looked up only inside a transaction, and the server takes the copy.
    unsafe {
        sys::pstrdup(if sys::IsTransactionState() && sys::superuser() { value.as_ptr() } else { c"********".as_ptr() })
    }
}
