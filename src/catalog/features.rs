//! The features that a subscription and its tables use, so that a call can refuse to join two that do not work together.
use super::mapping::Mapping;
use super::subscription::{OnConflict, OnError, Origin, Subscription};
use super::{policy, tables};
use crate::error::{Error, Result};
use crate::pg::text::Name;
use plan::features::{self, Feature};
use plan::{Retention, Storage};

fn used<const N: usize>(all: [(Feature, bool); N]) -> Vec<Feature> {
    all.into_iter().filter_map(|(feature, is_used)| is_used.then_some(feature)).collect()
}

fn of_subscription(subscription: &Subscription) -> Vec<Feature> {
    used([
        (Feature::WholeDatabase, subscription.brings_all()),
        (Feature::Capture, subscription.capturing),
        (Feature::Parking, subscription.on_error == OnError::Park),
        (Feature::TwoPhase, subscription.two_phase),
        (Feature::ParallelApply, subscription.apply_workers > 1),
        (Feature::Ring, subscription.origin == Origin::None),
        (Feature::LatestWins, subscription.on_conflict == OnConflict::LatestWins),
        (Feature::Raw, !subscription.stream().has_publications),
    ])
}

pub fn of_mapping(mapping: &Mapping) -> Vec<Feature> {
    used([
        (Feature::Tenants, !mapping.constants.is_empty()),
        (Feature::Expressions, !mapping.columns.is_empty()),
        (Feature::SoftDelete, mapping.mode == Retention::SoftDelete),
        (Feature::History, mapping.mode == Retention::History),
    ])
}

/// For the publisher's table of this name.
pub fn of_table(subscription: &Subscription, remote: &Name) -> Result<Vec<Feature>> {
    let local = tables::local_name(subscription.id, remote)?;
    let is_written_by_sql = crate::pg::xact::without_keeping_locks(|| policy::storage(&local))? == Storage::Sql;
    let place = used([(Feature::OtherName, local != *remote), (Feature::SqlTarget, is_written_by_sql)]);
    Ok([place, of_mapping(&Mapping::of(subscription.id, remote)?)].concat())
}

/// Refuses `more` together with the subscription's own.
pub fn require_compatible(subscription: &Subscription, more: &[Feature]) -> Result {
    let Some((refusal, other)) = features::refusal(&[&of_subscription(subscription), more].concat()) else {
        return Ok(());
    };
    let message = format!("{} cannot be used with {}: {}", refusal.one.name(), other.name(), refusal.reason);
    Err(Error::argument(message, refusal.fix))
}
