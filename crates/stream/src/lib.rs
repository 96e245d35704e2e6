//! Logical replication as pure logic: no PostgreSQL, no I/O and no clock.
#![forbid(unsafe_code)]

pub mod ack;
pub mod audit;
pub mod copy;
pub mod encode;
pub mod frame;
pub mod life;
mod lsn;
pub mod message;
pub mod pace;
pub mod password;
pub mod plan;
pub mod queue;
pub mod ranges;
pub mod rate;
mod reader;
pub mod route;
pub mod schedule;
pub mod sequence;
pub mod sharing;
pub mod spool;
pub mod throttle;
pub mod tuple;
pub mod turns;
pub mod window;

pub use lsn::{CommitAt, Lsn};
pub use reader::Malformed;

/// The most columns that a PostgreSQL table can have.
pub const MAX_COLUMNS: usize = 1600;
/// The largest allocation that a PostgreSQL server makes, and so the largest message that it can send.
pub const MAX_MESSAGE: usize = 1 << 30;
