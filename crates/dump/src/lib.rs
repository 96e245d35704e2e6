//! A database as a list of entries, each with the statements that make it. No PostgreSQL and no I/O.
//!
//! Most entries are those of a `pg_dump` archive. A table cannot be dropped and made again, so each of its properties
//! is an entry of its own, read from the catalog.
#![forbid(unsafe_code)]

pub mod archive;
pub mod compare;
mod entry;
pub mod fence;
pub mod not_null;
pub mod rehearsal;
mod scan;
pub mod undo;

pub use entry::{CatalogId, Entry, FENCE, RELATION, entries};
