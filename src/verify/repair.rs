//! Repairs one table, as far as its publications mean it to be a mirror.
use super::align::Aligned;
use crate::apply::Triggers;
use crate::apply::target::Target;
use crate::catalog::subscription::Subscription;
use crate::catalog::tables::{self, Membership, TableState};
use crate::compare::Snapshotted;
use crate::compare::rewrite::{self, Differing, Rules};
use crate::error::{Error, Result};
use crate::pg::{report, xact};
use crate::sqlstate;
use plan::{Replacement, Transform};
use std::rc::Rc;

/// Returns how many rows it rewrote.
pub fn table(subscription: &Rc<Subscription>, aligned: &mut Aligned, state: &TableState) -> Result<u64> {
    let has_arrived = aligned.has_arrived;
    let mut source = aligned.source(state)?;
    let membership = &source.table.membership;
    // A change that has yet to be applied cannot be told from one that was never sent.
    let has_parked = || Ok::<_, Error>(tables::by_id(state.id)?.is_some_and(|now| now.has_parked));
    if membership.omits_changes() && (!has_arrived || has_parked()?) {
        return Err(Error::setup(
            format!(
                "table {} is published without some kinds of change, and others have yet to be applied",
                state.remote
            ),
            format!(
                "Let the subscription catch up, with nothing parked; or, to give up its rows here for the publisher's, run {}.",
                state.resync_call(subscription)
            ),
        ));
    }
    rewrite(subscription, &mut source, state)
}

/// The differences that the publications do not mean the table to have.
pub fn rules(membership: &Membership) -> Rules {
    Rules {
        adds_missing: !membership.skips_inserts,
        differing: if membership.skips_updates { Differing::Keep } else { Differing::Replace },
        removes_extra: (!membership.keeps_deleted).then_some(Triggers::Skip),
    }
}

/// As `table`, where every change before the snapshot has been applied or is to be given up.
pub fn rewrite(subscription: &Rc<Subscription>, source: &mut Snapshotted<'_>, state: &TableState) -> Result<u64> {
    let mut has_local_columns = true;
    let mut is_watched = false;
    let policy = state.policy()?;
    if policy.replacement() != Replacement::Merge && policy.transform == Transform::None {
        let target = Target::for_published(subscription, state, source.table)?;
        has_local_columns = target.has_local_columns;
        is_watched = target.observers.triggers && !target.observers.alters_inserts;
        target.close();
    }
    let mut rules = rules(&source.table.membership);
    if rules.differing == Differing::Replace && (has_local_columns || is_watched) {
        rules.differing = Differing::Update;
    }
    let mut run = |rules: Rules| {
        source.reader.pin(&[source.table])?;
        rewrite::table(subscription, source, state, rules)
    };
    let tally = if rules.differing == Differing::Update && !has_local_columns {
        match xact::subtransaction(|| run(rules)) {
            Err(error) if error.code == sqlstate::UNIQUE_VIOLATION => {
                run(Rules { differing: Differing::Replace, ..rules })
            }
            outcome => outcome,
        }?
    } else {
        run(rules)?
    };
    let kept = tally.total() - rules.rewritten(tally);
    if kept > 0 {
        report::warning(&Error::setup(
            format!(
                "{kept} differences in table {} are left, as its publications do not send such changes",
                state.remote
            ),
            format!("To give up its rows here for the publisher's, run {}.", state.resync_call(subscription)),
        ));
    }
    state.clone().holds_all_before(source.lsn)?;
    Ok(rules.rewritten(tally))
}
