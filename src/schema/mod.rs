//! The schema here, kept in line with the publisher's.
//!
//! No command of the publisher's is replayed. It describes its objects from its catalog, and the statements are made
//! here: from the description alone to create an object, from the last two descriptions to alter one.
mod alter;
pub mod capture;
pub mod changeover;
mod columns;
pub mod create;
mod ddl;
mod dependents;
mod drop;
pub mod expressions;
pub mod follow;
mod localize;
pub mod named;
mod not_null;
pub mod object;
pub mod poll;
pub mod reconcile;
pub mod rights;
pub mod sequences;
pub mod shaped;
pub mod statements;
pub mod store;
pub mod trust;

pub use alter::realign;
pub use columns::lift_unvalidated_checks;
pub use ddl::Ddl;
