//! Every position in the publisher's log that is trusted, and why that is safe.
//!
//! | Position | Trusted as | Safe because |
//! |---|---|---|
//! | A new slot's | The start of the stream | The first copy is of its snapshot. With no copy, the slot is made before `subscribe` returns (`api/early_slot`) |
//! | An existing slot's, or `start_lsn` | The same | The user has chosen it, and `start_lsn` is refused past the end of the log |
//! | The origin's | All before it is applied | It commits with the rows. Each session proves that the publisher's history has it, and that the slot is not ahead (`worker/start`) |
//! | `progress.resting_lsn` | The origin's, after a dump | It is cleared before anything is applied |
//! | An acknowledged one | The publisher may forget it | It is on disk here, and on the named standbys |
//! | A range's end | Every earlier commit has been sent | It was on disk before the range was asked for, on the same run of the same server, from a copy of the slot that was not ahead (`publisher/decoder`) |
//! | A snapshot's: `from_lsn`, `mixed_until`, `copied_at` | Earlier commits are in the table | It is of the server that streams ([`require_followed`]). It may be ahead of the stream, so each session proves it too, and copies again what a failover has lost (`worker/history`) |
//! | A description's | Earlier reports are outdated | It is lowered to where the history forks |
//! | The stream's, when other publications are named | Where those take over | A table counts as covered only if they are known to have had it by then (`schema/changeover`) |
//! | [`flushed`] | What can be sent now | It only bounds waits and figures, and is never taken for the last commit |
//! | [`after_visible_commits`] | Past all that a query there has seen | It is past unflushed commits too, and sees to it that they are flushed |
//! | [`end`] | What `wait` waits for | On a standby it includes what is received and not yet replayed |
//! | The last one of `cutover` and `switchover` | Past the last write | It is read after the writers have stopped, and only on a primary ([`require_primary`]) |
use super::{Publisher, catalog, replication};
use crate::background::to_end;
use crate::catalog::progress;
use crate::catalog::subscription::Subscription;
use crate::error::{Error, Kind, Result};
use crate::pg::libpq::Connection;
use crate::pg::text::literal;
use crate::sqlstate;
use std::time::Instant;
use stream::Lsn;

pub const FLUSHED: &str =
    "SELECT CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn() ELSE pg_current_wal_flush_lsn() END";

/// How far the publisher's log is on disk, and so can be sent.
pub fn flushed(connection: &mut Connection) -> Result<Lsn> {
    connection.one(FLUSHED, &[])?.value()
}

/// A position that the stream is sure to reach. The connection has no transaction open.
pub async fn after_visible_commits(connection: &mut Connection) -> Result<Lsn> {
    let sql = "SELECT CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn()
        ELSE (SELECT lsn FROM pg_current_wal_insert_lsn() lsn WHERE lsn <= pg_current_wal_flush_lsn()) END";
    if let Some(lsn) = connection.ask(sql, &[]).await?.value::<Option<Lsn>>()? {
        return Ok(lsn);
    }
    // An asynchronous commit may be unflushed, and nothing need flush it soon. Committing an empty message does.
    match connection.ask("SELECT pg_logical_emit_message(true, 'pg_receiver', '')", &[]).await {
        // Taking a transaction ID writes a commit record, which the WAL writer flushes within a few `wal_writer_delay`.
        Err(error) if error.code == sqlstate::INSUFFICIENT_PRIVILEGE => {
            connection.ask("SELECT pg_current_wal_insert_lsn() FROM pg_current_xact_id()", &[]).await?.value()
        }
        answer => answer?.value(),
    }
}

/// A position after every commit that the publisher has.
pub fn end(subscription: &Subscription, deadline: Option<Instant>) -> Result<Lsn> {
    let publisher = Publisher::of(subscription)?.until(deadline);
    if !subscription.speaks_sql() {
        return Ok(replication::identify(&mut publisher.replication()?)?.position);
    }
    let mut connection = publisher.sql()?;
    let received: Lsn = connection.one("SELECT pg_last_wal_receive_lsn() WHERE pg_is_in_recovery()", &[])?.value()?;
    Ok(to_end(after_visible_commits(&mut connection))?.max(received))
}

/// A standby cannot tell what its primary has committed, or is still writing.
pub fn require_primary(connection: &mut Connection, subscription: &Subscription) -> Result {
    if !connection.one("SELECT pg_is_in_recovery()", &[])?.flag() {
        return Ok(());
    }
    let name = literal(&subscription.name);
    Err(Error::setup(
        "the publisher is a standby, which cannot tell whether it has all of its primary's commits",
        format!(
            "Nothing has been changed. Stop the writers, read pg_current_wal_lsn() on the primary, and pass it to receiver.wait({name}, lsn). \
Then call receiver.sync_sequences({name}) and receiver.stop({name})."
        ),
    ))
}

/// Refuses a snapshot from another history than the stream's, as a conninfo with several hosts can lead to.
pub fn require_followed(walsender: &mut Connection, subscription: &Subscription) -> Result {
    let Some(followed) = progress::load(subscription.id)? else { return Ok(()) };
    let system = replication::identify(walsender)?;
    // A standby that is promoted goes on streaming, on its new timeline.
    let mut is_streaming =
        || Ok::<_, Error>(catalog::slot(walsender, &subscription.slot_name)?.is_some_and(|slot| slot.is_active));
    if system.identifier == followed.system_identifier && (system.timeline == followed.timeline || is_streaming()?) {
        return Ok(());
    }
    Err(Error::coded(
        Kind::Publisher,
        sqlstate::CONNECTION_EXCEPTION,
        "the conninfo now leads to another server or timeline than the stream is from",
    )
    .hint("Try again once the subscription streams from it. receiver.status says why it does not."))
}
