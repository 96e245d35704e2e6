//! pg_receiver keeps this database a live copy of another. `docs/architecture.md` is the map.
//!
//! A module imports only those below it in this list, which `tests/layers.rs` checks.
#![deny(unsafe_code)]

mod entry; // what the server calls by name

mod api; // SQL functions

mod worker; // the launcher and the receive loop

mod handover; // switchover, cutover and the way back

mod wait; // until a subscription has caught up

mod verify; // verify and repair

mod copy; // the copy of a table

mod database; // all of a database beside the stream

mod compare; // finding and rewriting the rows that differ

mod apply; // changes to rows

mod schema; // creating tables and following their changes

mod decoder; // the SQL that the output plugin writes

mod publisher; // connections, replication commands, catalog queries

mod orders; // what a background process is started to do

mod retry; // what an error leads to

mod catalog; // the extension's tables and shared memory

mod failpoint; // faults that tests provoke

mod settings; // postgresql.conf

mod pg; // safe wrappers over the server and libpq

mod row; // the rows and parameters of queries

mod background; // work that is done a step at a time

mod error; // the one error type

mod sqlstate; // the names of errors' codes
