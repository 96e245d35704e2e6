//! Checks deferrable unique and exclusion constraints where their source transaction ends.
//!
//! Their indexes take a duplicate and leave it to a trigger to look again, and that trigger does not fire on a replica.
use super::target::Target;
use crate::error::Result;
use crate::pg::heap::recheck::{self, Places};
use crate::pg::{Oid, report, xact};
use std::collections::BTreeMap;

#[derive(Clone, Default)]
pub struct Deferred {
    /// By the publisher's table and the heap here, the rows that may collide.
    suspects: BTreeMap<(u32, u32), Places>,
    /// More of the source transaction is to come, so a duplicate may yet go.
    pub is_mid_transaction: bool,
}

impl Deferred {
    /// The target has rested.
    pub fn collect(&mut self, target: &mut Target) {
        let table = target.binding.announced.id;
        for (heap, places) in target.storage.take_suspects() {
            self.suspects.entry((table, heap.to_u32())).or_default().append(places);
        }
    }

    #[inline]
    pub fn is_due(&self) -> bool {
        !self.suspects.is_empty() && !self.is_mid_transaction
    }

    pub fn check(&mut self) -> Result {
        for ((table, heap), places) in std::mem::take(&mut self.suspects) {
            let recheck = || {
                xact::with_fresh_snapshot(|| recheck::rows(Oid::from(heap), &places));
                Ok(())
            };
            report::catch(recheck).map_err(|mut error| {
                error.remote_table = Some(table);
                error
            })?;
        }
        Ok(())
    }
}
