//! The one module that moves a table between phases, by the transitions of [`stream::life`].
//!
//! An event locks the table's row in `receiver.table_state` until the transaction ends. That lock is the table's lease.
use super::proof::{self, Cause};
use super::subscription::Subscription;
use super::tables::{self, TableState};
use super::{column_history, history, origins, sources, watch};
use crate::error::{Error, Kind, Result};
use crate::pg::{spi, table};
use crate::row::{record, records};
use crate::sqlstate;
use stream::Lsn;
use stream::life::{Event, Life, Phase};

impl TableState {
    fn life(&self) -> Life {
        Life { phase: self.state, generation: self.generation }
    }

    /// False, with nothing changed, if another process has been there first. Either way, the positions are read anew.
    fn try_advance(&mut self, event: Event) -> Result<bool> {
        spi::query("SELECT FROM receiver.table_state WHERE id = $1::integer FOR NO KEY UPDATE", &[&self.id])?;
        let Some(stored) = tables::by_id(self.id)? else { return Ok(false) };
        self.from_lsn = stored.from_lsn;
        self.mixed_until = stored.mixed_until;
        self.has_parked = stored.has_parked;
        let Some(next) = stored.life().after(event, self.life()) else { return Ok(false) };
        if next != stored.life() {
            let sql = "UPDATE receiver.table_state SET state = $2, generation = $3::bigint WHERE id = $1::integer";
            spi::execute(sql, &[&self.id, &next.phase.name(), &next.generation])?;
            if [next.phase, stored.state].contains(&Phase::Unpublished) {
                watch::changed();
            }
        }
        self.state = next.phase;
        self.generation = next.generation;
        Ok(true)
    }

    /// Stores the other fields too. A refusal passes by itself: the next attempt reads the table anew.
    pub fn advance(&mut self, event: Event) -> Result {
        if !self.try_advance(event)? {
            let message = format!("table {} has moved on meanwhile, and is being copied or has gone", self.remote);
            return Err(Error::coded(Kind::Local, sqlstate::SERIALIZATION_FAILURE, message));
        }
        self.save()
    }

    /// For `repair` and `retry_parked`: keeps each other, and any new copy, away until the transaction ends.
    pub fn take_lease(&mut self) -> Result {
        if self.try_advance(Event::Rewritten)? {
            return Ok(());
        }
        Err(Error::setup(format!("table {} is being copied", self.remote), "Call again once receiver.wait returns."))
    }

    /// True for the one process that finds the table's last part done.
    pub fn end_copy(&mut self) -> Result<bool> {
        let is_done = "SELECT count(*) = count(copied_at) FROM receiver.copy_part WHERE table_id = $1::integer";
        if !spi::one(is_done, &[&self.id])?.flag() || !self.try_advance(Event::RowsCopied)? {
            return Ok(false);
        }
        let sql = "UPDATE receiver.table_state SET replace_rows = false, is_resync = false, (from_lsn, mixed_until, rows_copied) =
                (SELECT min(copied_at), max(copied_at), sum(rows) FROM receiver.copy_part WHERE table_id = $1::integer)
            WHERE id = $1::integer";
        spi::execute(sql, &[&self.id]).map(|()| true)
    }

    /// The table holds every change before `lsn`, whether the stream has got there or not, parked or not.
    pub fn holds_all_before(&mut self, lsn: Lsn) -> Result {
        self.from_lsn = self.from_lsn.max(lsn);
        let sql = "UPDATE receiver.table_state SET from_lsn = greatest(from_lsn, $2::pg_lsn) WHERE id = $1::integer";
        spi::execute(sql, &[&self.id, &lsn])
    }

    /// A copy under a snapshot from before `lsn` will have to be made again.
    pub fn mark_stale(&self, lsn: Lsn) -> Result {
        let sql = "UPDATE receiver.table_state SET stale_at = greatest(stale_at, $2::pg_lsn) WHERE id = $1::integer";
        spi::execute(sql, &[&self.id, &lsn])
    }

    /// It is in no publication at `lsn`. Its rows stay.
    pub fn leave(&mut self, lsn: Lsn) -> Result {
        let was_live = self.is_live();
        self.forget_parts()?;
        self.forget_stash()?;
        self.advance(Event::Left)?;
        // Parked changes have nothing to go on from in a table that was never whole.
        if was_live { column_history::record(self, lsn, &[]) } else { self.holds_all_before(lsn) }
    }

    /// Has the table copied again. With `replace_rows` its rows give way to the copy; without, there must be none.
    pub fn start_over(&mut self, replace_rows: bool) -> Result {
        self.replace_rows = replace_rows;
        self.forget_parts()?;
        spi::execute(
            "UPDATE receiver.table_state SET local_oid = NULL, local_storage = NULL WHERE id = $1::integer",
            &[&self.id],
        )?;
        spi::execute("DELETE FROM receiver.shard_position WHERE table_id = $1::integer", &[&self.id])?;
        self.local_oid = None;
        self.advance(Event::CopyWanted)?;
        proof::start_over(self.id)
    }

    /// False where this side may have rows that the publisher lacks.
    pub fn may_replace_rows(&self, subscription: &Subscription) -> bool {
        !self.membership.omits_changes() && !subscription.expects_writes()
    }

    /// As `start_over`, for a reason that we found ourselves. Where this side is written to as well, a person decides.
    pub fn copy_again(&mut self, subscription: &Subscription, reason: &str, lsn: Lsn) -> Result {
        subscription.require_catalog(&format!("copy table {} again, although {reason}", self.remote))?;
        if !self.may_replace_rows(subscription) {
            let hint = format!(
                "That would replace rows that only this side has. If it may, run {}.",
                self.resync_call(subscription)
            );
            return Err(Error::setup(format!("table {} has to be copied again: {reason}", self.remote), hint));
        }
        self.require_nothing_to_keep(subscription, reason)?;
        history::record_statement(subscription.id, lsn, &format!("-- copy {} again", self.remote), reason)?;
        self.start_over(true)
    }

    /// The table lacks changes that the stream will not bring.
    pub fn missed_changes(&mut self, subscription: &Subscription, reason: &str, lsn: Lsn) -> Result {
        if subscription.begins_with_copy() {
            return self.bring_rows_again(subscription, reason, lsn);
        }
        proof::doubt(self.id, Cause::Gap, reason)
    }

    /// As `copy_again`, for a table whose columns are in line. One that keeps old rows stays in the stream, and is compared.
    pub fn bring_rows_again(&mut self, subscription: &Subscription, reason: &str, lsn: Lsn) -> Result {
        if self.keeps_versions() && self.is_live() {
            return proof::doubt(self.id, Cause::Gap, reason);
        }
        self.copy_again(subscription, reason, lsn)
    }

    pub fn forget_parts(&self) -> Result {
        spi::execute("DELETE FROM receiver.copy_part WHERE table_id = $1::integer", &[&self.id])
    }

    pub fn forget_stash(&self) -> Result {
        spi::execute("DELETE FROM receiver.stash WHERE table_id = $1::integer", &[&self.id])
    }

    pub fn remove(&self) -> Result {
        self.forget_parts()?;
        self.forget_stash()?;
        super::columns::set_places(self.id, &Default::default())?;
        proof::remove(self.id)?;
        spi::execute("DELETE FROM receiver.shard_position WHERE table_id = $1::integer", &[&self.id])?;
        watch::changed();
        spi::execute("DELETE FROM receiver.table_state WHERE id = $1::integer", &[&self.id])
    }
}

/// Parked rows are in the schema of their time. For a change that they cannot follow, a new copy takes their place.
pub const OUTDATES_PARKED: &str = "its schema has changed in a way that its parked rows cannot follow";

/// Notes which local table each live one is, and deals with any that has been dropped and made again. One that has this source's rows
/// was swapped in on purpose. True if anything has changed.
pub fn follow_local_tables(subscription: &Subscription, lsn: Lsn) -> Result<bool> {
    // After a restore or in a clone, the OIDs are another database's.
    let node = origins::here("").node.to_string();
    let sql = "SELECT t.id, local_oid IS NOT NULL AND local_node = $2, local_oid IS NOT NULL FROM receiver.table_state t
        -- By both names at once, since every tenant's schema has the same tables.
        CROSS JOIN LATERAL (SELECT oid, relkind FROM pg_class
            WHERE relname = local_name::name AND relnamespace = (SELECT oid FROM pg_namespace WHERE nspname = local_schema::name) OFFSET 0) c
        WHERE subscription = $1::integer AND state IN ('catching_up', 'ready') AND relkind IN ('r', 'p')
          AND (local_oid, local_node) IS DISTINCT FROM (c.oid::bigint, $2)";
    record! { struct Changed { id: i32, is_replaced: bool, was_known: bool } }
    let changed: Vec<Changed> = records(spi::query(sql, &[&subscription.id, &node])?)?;
    for row in &changed {
        let Some(mut state) = tables::by_id(row.id)? else { continue };
        let sql = "UPDATE receiver.table_state SET local_oid = to_regclass($2)::oid::bigint, local_node = $3, local_storage = NULL WHERE id = $1::integer";
        spi::execute(sql, &[&state.id, &state.local.quoted(), &node])?;
        if row.is_replaced && table::find(&state.local).is_some() && !sources::has_own_rows(&state)? {
            state.missed_changes(subscription, "it was dropped on the subscriber, and made again", lsn)?;
        } else if row.is_replaced {
            proof::doubt(state.id, Cause::Kept, "another table has taken its place here")?;
        } else if row.was_known {
            proof::keep_rows(
                state.id,
                "the database has been restored or upgraded, and writes were not noted meanwhile",
            )?;
        }
    }
    if !changed.is_empty() {
        watch::changed();
        proof::follow_local_storage(subscription.id)?;
    }
    Ok(!changed.is_empty())
}

record! { pub struct Ahead { pub table: i32, pub lsn: Lsn } }

/// The tables that have rows from a snapshot after `lsn`, each with its latest.
pub fn snapshots_after(subscription: i32, lsn: Lsn) -> Result<Vec<Ahead>> {
    let sql = "SELECT id, latest FROM receiver.table_state t,
            LATERAL (SELECT greatest(from_lsn, mixed_until, max(copied_at)) FROM receiver.copy_part WHERE table_id = t.id) snapshots (latest)
        WHERE subscription = $1::integer AND latest > $2::pg_lsn";
    records(spi::query(sql, &[&subscription, &lsn])?)
}

/// Everything is about to be copied from a new slot, which starts at `lsn`.
pub fn start_history(subscription: i32, lsn: Lsn) -> Result {
    let statements = [
        "UPDATE receiver.table_state SET from_lsn = $2::pg_lsn, mixed_until = '0/0', stale_at = '0/0' WHERE subscription = $1::integer",
        "DELETE FROM receiver.stash WHERE table_id IN (SELECT id FROM receiver.table_state WHERE subscription = $1::integer) AND $2 IS NOT NULL",
    ];
    statements.into_iter().try_for_each(|sql| spi::execute(sql, &[&subscription, &lsn]))?;
    forget_after(subscription, lsn)
}

/// The publisher's history may differ from ours after `lsn`. A later stored position would filter out what is yet to come.
pub fn forget_after(subscription: i32, lsn: Lsn) -> Result {
    let statements = [
        "UPDATE receiver.table_state SET from_lsn = least(from_lsn, $2::pg_lsn), mixed_until = least(mixed_until, $2::pg_lsn), stale_at = least(stale_at, $2::pg_lsn)
         WHERE subscription = $1::integer AND greatest(from_lsn, mixed_until, stale_at) > $2::pg_lsn",
        "UPDATE receiver.shape SET lsn = $2::pg_lsn WHERE subscription = $1::integer AND lsn > $2::pg_lsn",
        "UPDATE receiver.remote_object SET lsn = $2::pg_lsn WHERE subscription = $1::integer AND lsn > $2::pg_lsn",
        "UPDATE receiver.parked_transaction SET lsn = $2::pg_lsn - 1 WHERE subscription = $1::integer AND lsn >= $2::pg_lsn",
    ];
    statements.into_iter().try_for_each(|sql| spi::execute(sql, &[&subscription, &lsn]))
}
