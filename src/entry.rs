//! The functions that the server calls by name.
#![allow(unsafe_code)]
use crate::{api, catalog, decoder, orders, pg, settings, worker};
use pgrx::pg_sys as sys;

pgrx::pg_module_magic!();

/// On a publisher the library is loaded as an output plugin, with no preloading, and then sets nothing up.
#[pgrx::pg_guard]
pub extern "C-unwind" fn _PG_init() {
    if pg::hooks::is_preloading() {
        settings::define();
        pg::hooks::install(pg::hooks::Handlers {
            request_memory: catalog::registry::request_memory,
            attach_memory: catalog::registry::attach_memory,
            dropping_database: api::dropping_database,
            about_to_drop_extension: api::about_to_drop_extension,
            dropping_extension: api::dropping_extension,
        });
        pg::writes::install(catalog::watch::WATCHERS);
        // Anything that a worker wrote or acknowledged then would not reach the new cluster.
        if !pg::hooks::is_being_upgraded() {
            orders::register_launcher();
        }
    }
}

/// Where every worker of ours starts.
#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn pg_receiver_main(_: sys::Datum) {
    // SAFETY: only the server calls this, as the main function that `orders` has named.
    unsafe { pg::process::run_worker(|orders| pg::writes::as_ours(|| worker::main(orders))) }
}

/// The one C function behind every SQL function of the extension.
#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn pg_receiver_call(info: sys::FunctionCallInfo) -> sys::Datum {
    // SAFETY: only the server calls this, for the functions of the install script.
    unsafe { pg::call::answer(info, api::dispatch) }
}

#[unsafe(no_mangle)]
extern "C" fn pg_finfo_pg_receiver_call() -> &'static sys::Pg_finfo_record {
    &sys::Pg_finfo_record { api_version: 1 }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn pg_receiver_stamp(info: sys::FunctionCallInfo) -> sys::Datum {
    // SAFETY: only the server calls this, for `receiver.stamp`.
    unsafe { pg::trigger::answer(info, catalog::stamps::note_local_write) }
}

#[unsafe(no_mangle)]
extern "C" fn pg_finfo_pg_receiver_stamp() -> &'static sys::Pg_finfo_record {
    &sys::Pg_finfo_record { api_version: 1 }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn _PG_output_plugin_init(callbacks: *mut sys::OutputPluginCallbacks) {
    // SAFETY: the server passes the structure that is to be filled in.
    unsafe { *callbacks = pg::plugin::callbacks::<decoder::Options>() }
}
