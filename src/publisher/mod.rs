//! Talking to the publisher.
pub mod catalog;
mod connect;
pub mod decoder;
pub mod definers;
pub mod exclusion;
pub mod new_slot;
pub mod position;
pub mod questions;
pub mod raw;
mod reader;
pub mod replication;
pub mod retention;
pub mod sequences;
pub mod survey;
pub mod throttle;

pub use connect::{Publisher, act_unseen};
pub use reader::Reader;
