//! Takes a snapshot on each side, of the same source commit.
//!
//! The stream is held, a slot gives the publisher's snapshot and its LSN, the stream runs up to exactly there, and the
//! local snapshot is taken. A slot waits for open transactions; if that takes long, the stream is let go meanwhile.
use crate::catalog::registry::{Hold, Key, State};
use crate::catalog::subscription::Subscription;
use crate::catalog::tables::TableState;
use crate::error::{Error, Kind, Result};
use crate::pg::libpq::Connection;
use crate::pg::{hooks, process, report, spi, xact};
use crate::publisher::catalog::{self, Published};
use crate::publisher::{Publisher, replication};
use std::time::Duration;
use stream::Lsn;

const FIRST_PATIENCE: Duration = Duration::from_secs(2);

pub struct Aligned {
    /// In a transaction under the publisher's snapshot.
    pub reader: Connection,
    pub published: Vec<Published>,
    pub lsn: Lsn,
}

struct Holding(Key);

impl Holding {
    fn take(key: Key) -> Result<Holding> {
        let me = process::pid();
        process::poll(None, || {
            Ok(key.with(|entry| (entry.hold.by == 0).then(|| entry.hold = Hold { by: me, at: Lsn::NONE })))
        })?;
        // A backend that is terminated runs no destructors.
        hooks::at_end(move || drop(Holding(key)));
        Ok(Holding(key))
    }

    fn set(&self, hold: Hold) {
        process::wake(self.0.with(|entry| {
            entry.hold = if entry.hold.by == process::pid() { hold } else { entry.hold };
            entry.process
        }))
    }
}

impl Drop for Holding {
    fn drop(&mut self) {
        self.set(Hold::default())
    }
}

pub fn is_streaming(subscription: &Subscription) -> bool {
    subscription.started
        && subscription.key().with(|entry| entry.state != State::Failed && entry.suspended_by != process::pid())
}

/// Runs `work` with the local snapshot active. With `keep_holding`, the stream stays where it is until that ends.
pub fn with_both_sides<T>(
    subscription: &Subscription,
    tables: &[TableState],
    keep_holding: bool,
    work: impl FnOnce(&mut Aligned) -> Result<T>,
) -> Result<T> {
    let (publisher, key, mut patience) = (Publisher::of(subscription)?, subscription.key(), FIRST_PATIENCE);
    let (holding, _walsender, snapshot) = loop {
        let mut walsender = publisher.replication()?;
        let holding = Holding::take(key)?;
        walsender.patience = patience;
        match replication::take_snapshot(&mut walsender) {
            Err(error) if error.kind == Kind::Timeout => {
                drop(holding);
                report::notice("waiting for the publisher's open transactions to end");
                (walsender.expects_long_commands, patience) = (true, patience * 2);
                walsender.rows()?;
            }
            snapshot => break (holding, walsender, snapshot?),
        }
    };
    let mut reader = publisher.sql()?;
    reader.expects_long_commands = true;
    Publisher::begin_at(&mut reader, &snapshot.name)?;
    reader.query("SET TimeZone = 'UTC'", &[])?;
    holding.set(Hold { by: process::pid(), at: snapshot.lsn });
    let has_arrived = || key.with(|entry| entry.applied_lsn >= snapshot.lsn);
    let is_started = || Ok::<_, Error>(Subscription::named(&subscription.name)?.started && is_streaming(subscription));
    if process::poll(None, || Ok(if has_arrived() { Some(true) } else { (!is_started()?).then_some(false) }))?
        == Some(false)
    {
        if keep_holding && key.with(|entry| entry.suspended_by != process::pid()) {
            return Err(Error::setup(
                "the subscription stopped or failed during the repair",
                "Call receiver.repair again.",
            ));
        }
        report::notice("the subscription is not streaming, so changes that it has not applied count as differences");
    }
    // TRUNCATE would empty a table even for an older snapshot.
    tables.iter().try_for_each(|table| {
        spi::dynamic(&format!("LOCK {} IN ACCESS SHARE MODE", table.local.quoted()), &[]).map(drop)
    })?;
    xact::with_fresh_snapshot(|| {
        let _holding = keep_holding.then_some(holding);
        let published = catalog::published(&mut reader, &subscription.publications)?;
        work(&mut Aligned { reader, published, lsn: snapshot.lsn })
    })
}
