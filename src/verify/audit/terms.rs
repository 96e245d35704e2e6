//! What the audit may do with a table.
use crate::catalog::subscription::Subscription;
use crate::catalog::tables::TableState;
use crate::catalog::{origins, policy, proof};
use crate::error::Result;
use crate::pg::{spi, table};
use crate::row::record;
use plan::{Sharing, Storage};

const WRITERS: &str = "WITH family (oid) AS (
        SELECT $1::regclass UNION SELECT relid FROM pg_partition_tree($1::regclass) UNION SELECT relid FROM pg_partition_ancestors($1::regclass))
    SELECT EXISTS (SELECT FROM pg_trigger WHERE tgrelid IN (TABLE family) AND tgenabled IN ('A', 'R') AND tgtype & 3 = 3),
           EXISTS (SELECT FROM pg_subscription_rel WHERE srrelid IN (TABLE family)),
           count(*) FILTER (WHERE c.oid = $1::regclass) > 0, count(*) FILTER (WHERE c.oid <> $1::regclass) > 0
    FROM family JOIN pg_class c USING (oid) JOIN pg_namespace n ON n.oid = relnamespace
    JOIN receiver.table_state t ON local_name = relname::text COLLATE \"default\" AND local_schema = nspname::text COLLATE \"default\"
    WHERE t.id <> $2::integer AND state <> 'unpublished' AND subscription IN (SELECT id FROM receiver.subscription)";

record! { struct Writers { has_altering_trigger: bool, has_built_in: bool, has_other_source: bool, has_source_in_family: bool } }

pub struct Terms {
    /// It is expected to equal its source, so it has a turn in the audit even when nothing puts it in doubt.
    pub is_audited: bool,
    /// Why it is not repaired unasked.
    pub reason_to_keep: Option<String>,
    /// What was written here may be just what a change that is on its way will write again.
    pub is_written: bool,
    /// A row may be on its way from here to the publisher, or from a third server to both.
    pub has_changes_under_way: bool,
}

impl Terms {
    pub fn of(subscription: &Subscription, state: &TableState) -> Result<Terms> {
        let writers: Writers = spi::one(WRITERS, &[&state.local.quoted(), &state.id])?.read()?;
        let is_divided = state.policy()?.sharing == Sharing::Tenant;
        let is_shared = writers.has_built_in || writers.has_source_in_family || writers.has_other_source && !is_divided;
        let meant_to_differ = [
            (writers.has_altering_trigger, "a trigger here may alter its rows"),
            (state.membership.omits_changes(), "its publications leave out some kinds of change"),
            (table::find(&state.local).is_some_and(|oid| table::kind_and_owner(oid).0 == b'v'), "it is a view"),
        ];
        let written_by_others = [
            (is_shared, "another subscription writes to it too"),
            (subscription.expects_writes(), "this side is written to as well"),
        ];
        let first =
            |reasons: &[(bool, &str)]| reasons.iter().find(|(holds, _)| *holds).map(|(_, reason)| reason.to_string());
        let is_written = proof::is_written(state.id)?;
        Ok(Terms {
            is_written,
            is_audited: first(&meant_to_differ).is_none(),
            reason_to_keep: proof::reason_to_keep_rows(state.id)?
                .or(first(&meant_to_differ))
                .or(first(&written_by_others))
                .or(first(&[(policy::storage(&state.local)? == Storage::Sql, "no write to a shard is noted here")])),
            has_changes_under_way: first(&written_by_others).is_some() || is_written && origins::has_subscribers()?,
        })
    }
}
