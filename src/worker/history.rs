//! Proves that the publisher's history still has all that this side holds of it.
//!
//! A standby that is promoted, or a backup that is restored, may lack the last commits. The stream's position shows
//! that for what has been streamed. A copy or a repair is of a later snapshot, so each table has to be asked too.
use crate::catalog::progress::Progress;
use crate::catalog::proof::{self, Cause};
use crate::catalog::registry::Entry;
use crate::catalog::subscription::Subscription;
use crate::catalog::tables::{self, Phase};
use crate::catalog::{control, life};
use crate::error::{Error, Kind, Result};
use crate::pg::libpq::Connection;
use crate::pg::text::literal;
use crate::publisher::replication::{self, System};
use stream::Lsn;

pub fn require_same(
    subscription: &Subscription,
    walsender: &mut Connection,
    system: &System,
    progress: &Progress,
    position: Lsn,
) -> Result {
    let ours = &progress.system_identifier;
    let theirs = &system.identifier;
    if ours != theirs {
        let message = format!("the publisher is another server: its system identifier is {theirs}, not {ours}");
        return Err(gap(subscription, message));
    }
    let has_forked = system.timeline != progress.timeline;
    let end = if has_forked {
        replication::end_of_timeline(walsender, progress.timeline, system.timeline)?.unwrap_or_default()
    } else {
        system.position
    };
    if position > end && position != subscription.start_lsn {
        let cause = format!("changes up to {position} are applied here, but its history of them ends at {end}");
        return Err(gap(subscription, format!("the publisher has gone back in time: {cause}")));
    }
    if !has_forked {
        // A copier may have taken its snapshot since `end` was read.
        let latest = life::snapshots_after(subscription.id, end)?.iter().map(|ahead| ahead.lsn).max();
        if latest.is_none() || latest <= Some(replication::identify(walsender)?.position) {
            return Ok(());
        }
    }
    control::dismiss(subscription.key(), Entry::copier_pids)?;
    for ahead in life::snapshots_after(subscription.id, end)? {
        let Some(mut table) = tables::by_id(ahead.table)? else { continue };
        if ![Phase::Waiting, Phase::Unpublished].contains(&table.state) {
            let reason =
                format!("the publisher has gone back in time, to before the snapshot at {} that it is from", ahead.lsn);
            table.copy_again(subscription, &reason, end)?;
        }
    }
    if subscription.reads_catalog() {
        proof::doubt_all(subscription.id, Cause::Gap, "the publisher has been promoted or restored")?;
    }
    life::forget_after(subscription.id, end)
}

pub fn gap(subscription: &Subscription, message: String) -> Error {
    let name = literal(&subscription.name);
    Error::new(Kind::Gap, message).hint(match subscription.reads_catalog() {
        true => format!("To give up all rows here for the publisher's, and go on from a new slot, run SELECT receiver.resync({name})."),
        false => format!("Load the tables again, then SELECT receiver.unsubscribe({name}) and subscribe anew."),
    })
}
