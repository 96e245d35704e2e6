//! Talking to the publisher.
pub mod catalog;
mod connect;
pub mod raw;
pub mod replication;
pub mod retention;
pub mod survey;

pub use connect::Publisher;

use crate::catalog::subscription::Subscription;
use crate::error::Result;
use std::time::Instant;
use stream::Lsn;

/// A position after every commit that the publisher has made.
pub fn position(subscription: &Subscription, deadline: Option<Instant>) -> Result<Lsn> {
    let publisher = Publisher::of(subscription)?.until(deadline);
    if subscription.speaks_sql() {
        crate::background::to_end(catalog::current_position(&mut publisher.sql()?))
    } else {
        Ok(replication::identify(&mut publisher.replication()?)?.position)
    }
}
