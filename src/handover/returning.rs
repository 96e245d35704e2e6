//! The steps by which the old server comes to take writes again.
use super::back::{self, Apart, Mender};
use super::obstacles::{self, Cause};
use super::{Run, closing, late};
use crate::background::to_end;
use crate::catalog::moves::Part;
use crate::catalog::proof;
use crate::catalog::tables::{self, Phase, TableState};
use crate::database::{self, Finding, contents, publication};
use crate::error::{Error, Result};
use crate::pg::libpq::Connection;
use crate::pg::{report, role, table, xact};
use crate::publisher::{catalog, position};
use crate::settings;
use plan::handover::{Call, State};
use std::rc::Rc;
use std::time::{Duration, Instant};

/// How long `unfence` waits for the way back.
const LAST_DELIVERY: Duration = Duration::from_secs(10);

impl Run {
    /// Through a session of its own, so that it lasts whatever becomes of the caller's transaction.
    pub(super) fn commit(&mut self, state: State) -> Result {
        let mut fenced_until = None;
        if state == State::Returning {
            self.moving.is_proven = self.call == Some(Call::SwitchBack);
        } else if self.moving.has_way_back {
            fenced_until = Some(to_end(position::after_visible_commits(&mut self.old()?.connection))?);
        }
        self.here()?;
        self.fallback = None;
        self.moving.state = state;
        let moving = serde_json::to_value(&self.moving)?;
        let here = &mut self.here()?.connection;
        here.query("SET lock_timeout = '5s'", &[])?;
        here.query("SELECT receiver.commit_move($1::jsonb, $2::pg_lsn)", &[&moving, &fenced_until]).map(drop)
    }

    pub(super) fn start_way_back(&mut self) -> Result {
        let Some(from) = self.moving.way_back_from.known() else { return Ok(()) };
        back::start(&Rc::clone(&self.subscription), &mut self.old()?.connection, from)
    }

    fn mender(&mut self) -> Result<(&mut Mender, &mut super::Fence)> {
        self.old()?;
        let open = || Mender::open(&self.subscription, &self.moving, self.request.deadline, back::Memory::default());
        let mender = self.mender.take().map_or_else(open, Ok)?;
        Ok((self.mender.insert(mender), self.old.as_mut().ok_or_else(|| late("the old server has gone"))?))
    }

    fn require_returned(&self, findings: Vec<Finding>) -> Result {
        self.request.accepted.require_none(&obstacles::found(Cause::Return, findings))
    }

    pub(super) fn prove_old(&mut self) -> Result {
        self.subscription.require_superuser("switch back")?;
        let (mender, fence) = self.mender()?;
        let findings = mender.follow_schema(fence)?;
        // Rows that have yet to be mended may be what has refused a constraint.
        let is_final = !mender.awaits_rows();
        if is_final {
            self.require_returned(findings)?;
        }
        self.start_way_back()?;
        let (mender, fence) = self.mender()?;
        if !mender.get_past_failures(&mut fence.connection)? {
            mender.follow_tables(&mut fence.connection)?;
        }
        mender.drain_copies(&mut fence.connection)?;
        let mut findings = mender.settle_doubts(false)?;
        findings.extend(mender.follow_rows(contents::Which::All)?);
        findings.extend(mender.follow_large_objects(false)?);
        if !is_final {
            mender.forget_schema();
        }
        findings.extend(mender.follow_schema(fence)?);
        mender.pair_sequences(&mut fence.connection)?;
        self.obstacles = obstacles::found(Cause::Return, findings);
        self.request.accepted.require_none(&self.obstacles)?;
        let here = self.here()?;
        here.begin()?;
        here.lower()?;
        here.put_up(&Vec::new(), true)?;
        self.alterations = here.alterations()?;
        self.obstacles.extend(obstacles::found(Cause::Fence, closing::findings(&self.alterations)));
        Ok(())
    }

    pub(super) fn hold_here(&mut self) -> Result {
        let alterations = std::mem::take(&mut self.alterations);
        self.here()?.quiet(&alterations)?;
        self.alterations = alterations;
        self.mender()?.0.drain()?;
        self.here()?.hold()
    }

    pub(super) fn drain_way_back(&mut self) -> Result {
        let wait = super::fence::LOCK_WAIT.as_millis().to_string();
        let findings = loop {
            let mender = self.mender()?.0;
            let mend = || {
                mender.require_same_schema()?;
                mender.drain()?;
                Ok([mender.settle_doubts(true)?, mender.follow_rows(contents::Which::All)?].concat())
            };
            match xact::subtransaction(|| role::with_settings(&[("lock_timeout", &wait)], mend)) {
                Err(error) => self.here()?.hold_again(error)?,
                Ok(findings) => break findings,
            }
        };
        self.require_returned(findings)?;
        self.here()?.require_none_prepared()
    }

    pub(super) fn raise_here(&mut self) -> Result {
        let alterations = std::mem::take(&mut self.alterations);
        self.is_alone = self.here()?.raise(&alterations)?;
        Ok(())
    }

    pub(super) fn give_last(&mut self) -> Result {
        let is_alone = self.is_alone;
        let (mender, fence) = self.mender()?;
        let findings = mender.follow_large_objects(is_alone)?;
        mender.give_sequences(&mut fence.connection)?;
        self.require_returned(findings)?;
        self.mender = None;
        obstacles::warn_of(&self.obstacles);
        report::notice(
            "until receiver.start or receiver.unsubscribe, the subscription's slot keeps the old server's log",
        );
        Ok(())
    }

    pub(super) fn await_way_back(&mut self) -> Result {
        if !self.moving.has_way_back || !back::has_slot(&self.subscription)? {
            return Ok(());
        }
        let subscription = Rc::clone(&self.subscription);
        let delivered = xact::subtransaction(|| self.start_way_back()).and_then(|()| {
            back::drain(&subscription, &mut self.here()?.connection, Some(Instant::now() + LAST_DELIVERY))
        });
        let lacking = if delivered.is_ok_and(|has_arrived| has_arrived) {
            "what its stream does not carry"
        } else {
            "the latest rows"
        };
        report::warning(&Error::setup(
            format!("unfence ends the way back, and the old server may lack {lacking}"),
            "Those stay here. Once the subscription is started, receiver.tables says which tables differ.",
        ));
        Ok(())
    }

    pub(super) fn take_back(&mut self) -> Result {
        let subscription = &Rc::clone(&self.subscription);
        if !subscription.is_handed_over {
            return Ok(());
        }
        let is_proven = self.moving.is_proven;
        let quietly = [("session_replication_role", "replica"), settings::PASSES_FENCE];
        role::with_settings(&quietly, || {
            if self.moving.has_way_back {
                let apart: Apart = self.moving.part(Part::Apart)?.unwrap_or_default();
                self.adopt_new_tables(&mut self.slow_connection()?, &apart)?;
                database::run_each(subscription, back::silencing_here(&apart)?)?;
                if is_proven {
                    back::claim_returned(subscription, &apart)?;
                }
            }
            if !is_proven {
                contents::note_local_writes(subscription.id)?;
                proof::doubt_all(subscription.id, proof::Cause::Kept, "the application may have written to it here")?;
            }
            database::take_back(subscription)
        })
    }

    /// Those that were made here have their rows already, and need only be compared.
    fn adopt_new_tables(&self, publisher: &mut Connection, apart: &Apart) -> Result {
        let subscription = &self.subscription;
        publication::mend(subscription, publisher)?;
        for published in catalog::published(publisher, &subscription.publications)? {
            let known = tables::by_name(subscription.id, &published.name)?;
            let is_known = known.as_ref().is_some_and(|state| state.remote_oid == published.oid);
            if is_known || apart.has_table(&published.name) || table::find(&published.name).is_none() {
                continue;
            }
            known.iter().try_for_each(TableState::remove)?;
            let state = tables::register(subscription, &published.name, published.oid, Phase::Ready)?;
            proof::doubt(state.id, proof::Cause::Gap, "it was made here, and has gone back")?;
            TableState { storage: published.storage, ..state }.save()?;
        }
        Ok(())
    }
}
