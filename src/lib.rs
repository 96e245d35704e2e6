//! pg_receiver keeps this database a live copy of another. `docs/architecture.md` is the map.
//!
//! Imports point down this list, but for the entry points in `pg`, which the server calls by name.
#![deny(unsafe_code)]

mod api; // SQL functions

mod worker; // the launcher, the receive loop, the retry policy

mod verify; // verify and repair

mod copy; // the first copy of a table

mod database; // all of a database beside the stream, and the switchover

mod compare; // finding and rewriting the rows that differ

mod apply;
mod background; // changes to rows

mod schema; // creating tables and following their changes

mod decoder; // the SQL that the output plugin writes

mod publisher; // connections, replication commands, catalog queries

mod catalog; // the extension's tables and shared memory

mod pg; // safe wrappers over the server and libpq

mod error;
mod failpoint;
mod orders;
mod retry;
mod row;
mod settings;

pgrx::pg_module_magic!();

/// On a publisher the library is loaded as an output plugin, with no preloading, and then sets nothing up.
#[allow(unsafe_code)]
#[pgrx::pg_guard]
pub extern "C-unwind" fn _PG_init() {
    if pg::hooks::is_preloading() {
        settings::define();
        pg::hooks::install(pg::hooks::Handlers {
            request_memory: catalog::registry::request_memory,
            attach_memory: catalog::registry::attach_memory,
            dropping_database: api::dropping_database,
            dropping_extension: api::dropping_extension,
        });
        // Anything that a worker wrote or acknowledged then would not reach the new cluster.
        if !pg::hooks::is_being_upgraded() {
            orders::register_launcher();
        }
    }
}
