//! Talking to the publisher.
pub mod catalog;
mod connect;
pub mod replication;

pub use connect::Publisher;
