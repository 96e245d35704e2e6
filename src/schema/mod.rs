//! The schema here, kept in line with the publisher's.
//!
//! No command of the publisher's is replayed. `capture`, `poll` and the copy each supply descriptions from its catalog.
//! `align` has `crates/plan` turn those into steps, `execute` takes the steps, and whatever removes anything passes `guard`.
pub mod align;
pub mod capture;
pub mod changeover;
pub mod copying;
pub mod create;
mod ddl;
mod execute;
pub mod expressions;
pub mod follow;
pub mod guard;
pub mod local;
mod localize;
pub mod named;
pub mod namesakes;
pub mod object;
pub mod old_rows;
mod partition_of;
pub mod parts;
pub mod pending;
pub mod poll;
pub mod reconcile;
pub mod review;
pub mod rights;
pub mod sequences;
pub mod shards;
pub mod statements;
pub mod store;
pub mod tenants;
pub mod trust;

pub use ddl::Ddl;
