//! What the worker does for a move while no call is under way.
use super::back::{self, Memory, Mender};
use super::{Request, Run, lifted_by_hand, stage_of};
use crate::catalog::moves::{self, Move, Part};
use crate::catalog::progress;
use crate::catalog::subscription::Subscription;
use crate::database::{self, contents};
use crate::error::Result;
use crate::pg::{spi, xact};
use crate::publisher::{catalog, position};
use plan::handover::{State, recovery};
use std::rc::Rc;
use std::time::{Duration, Instant};
use stream::Lsn;

/// For each of a round's waits.
const PATIENCE: Duration = Duration::from_secs(30);

/// `None` while a call has the move.
fn locked(subscription: &Rc<Subscription>) -> Result<Option<Run>> {
    let begin = || Ok(Run::new(subscription, Move::of(subscription)?, Request::default()));
    moves::lock(subscription.id, false)?.then(begin).transpose()
}

/// Beside the stream: removes what a call has left that did not commit. No transaction is open.
pub fn while_following(subscription: &Rc<Subscription>) -> Result {
    xact::transaction(|| {
        let Some(mut run) = locked(subscription)?.filter(|run| run.moving.is_following()) else { return Ok(()) };
        run.request.deadline = Some(Instant::now() + PATIENCE);
        keep_slot_up(&run)?;
        run.take_all(&recovery(stage_of(subscription, &run.moving)?))
    })
}

/// Nothing that is written here before the switchover goes back.
fn keep_slot_up(run: &Run) -> Result {
    if run.moving.state != State::Prepared {
        return Ok(());
    }
    back::advance(&run.subscription, spi::one("SELECT pg_current_wal_flush_lsn()", &[])?.value()?)
}

/// The work of a worker whose subscription does not stream.
#[derive(Default)]
pub struct Tender {
    memory: Memory,
}

impl Tender {
    /// False if there is nothing more to do. No transaction is open.
    pub fn round(&mut self, subscription: &Rc<Subscription>) -> Result<bool> {
        let mut unfinished = None;
        let goes_on = xact::transaction(|| {
            let Some(mut run) = locked(subscription)? else { return Ok(true) };
            keep_slot_up(&run)?;
            let stage = stage_of(subscription, &run.moving)?;
            if run.moving.is_following() || !run.moving.is_of_this_database() {
                return Ok(stage.state == State::Prepared && stage.has_way_back);
            }
            run.take_all(&recovery(stage))?;
            if stage.state != State::Switched {
                return Ok(false);
            }
            if std::mem::take(&mut run.moving.way_back_from) != Lsn::NONE {
                run.moving.store()?;
            }
            unfinished = Some((pass_over(&mut run)?, stage.has_way_back, run));
            Ok(true)
        })?;
        let Some((passed, has_way_back, mut run)) = unfinished else { return Ok(goes_on) };
        if let Some(lsn) = passed {
            xact::flush();
            let advance = "SELECT pg_replication_slot_advance(slot_name, $2::pg_lsn) FROM pg_replication_slots
                WHERE slot_name = $1::name AND NOT active AND confirmed_flush_lsn < $2::pg_lsn";
            xact::transaction(|| run.old()?.connection.query(advance, &[&subscription.slot_name, &lsn]))?;
        }
        // Its session has the lock that a call would wait for.
        drop(run);
        if has_way_back {
            xact::transaction(|| self.follow(subscription))?;
        } else {
            xact::transaction(|| moves::set_trouble(subscription.id, None))?;
        }
        Ok(has_way_back || passed.is_some())
    }

    /// Brings the old server what its stream does not.
    fn follow(&mut self, subscription: &Rc<Subscription>) -> Result {
        let Some(mut run) = locked(subscription)?.filter(|run| run.moving.state == State::Switched) else {
            return Ok(());
        };
        let mut mender = Mender::open(subscription, &run.moving, None, std::mem::take(&mut self.memory))?;
        let fence = run.old()?;
        let mut findings = mender.follow_schema(fence)?;
        match mender.follow_tables(&mut fence.connection) {
            // It may be for want of what has just been found.
            Err(_) if !findings.is_empty() => {}
            followed => followed?,
        }
        if mender.has_other_rows()? && mender.drain_until(Instant::now() + PATIENCE)? {
            findings.extend(mender.follow_rows(contents::Which::Logged)?);
        }
        let (memory, new_marks) = mender.close();
        self.memory = memory;
        new_marks.map_or(Ok(()), |marks| run.moving.set_part(Part::Marks, &marks))?;
        moves::set_trouble(subscription.id, Some(database::listing(&findings).as_str()).filter(|text| !text.is_empty()))
    }
}

/// Behind a raised fence the publisher's log has nothing for the stream. Returns how far its slot may be moved, if it has one.
fn pass_over(run: &mut Run) -> Result<Option<Lsn>> {
    let subscription = Rc::clone(&run.subscription);
    let fence = run.old()?;
    let end = position::flushed(&mut fence.connection)?;
    if !fence.is_raised()? {
        return Err(lifted_by_hand(&subscription));
    }
    let slot = catalog::slot(&mut fence.connection, &subscription.slot_name)?;
    if slot.is_none_or(|slot| slot.lost_for.is_some()) {
        return Ok(None);
    }
    progress::set_fenced_until(subscription.id, end).map(|()| Some(end))
}
