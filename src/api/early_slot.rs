//! The slot of a subscription that begins with no copy, which is made by the call rather than by the worker.
//!
//! Nothing would bring the rows that are written between the call and a later slot. It is temporary until the call's
//! transaction commits, so a roll-back or a crash leaves nothing on the publisher.
use crate::catalog::progress::{self, Stage};
use crate::catalog::subscription::Subscription;
use crate::database::publication;
use crate::error::{Error, Result};
use crate::pg::libpq::Connection;
use crate::pg::text::{literal, quoted};
use crate::pg::{hooks, process, report, xact};
use crate::publisher::Publisher;
use crate::publisher::catalog::{self, Published};
use crate::publisher::new_slot::CatalogMark;
use crate::publisher::replication::{self, System};
use std::cell::RefCell;
use std::time::{Duration, Instant};
use stream::Lsn;

const NOTICE_AFTER: Duration = Duration::from_secs(2);

pub struct EarlySlot {
    walsender: Connection,
    name: String,
    system: System,
    lsn: Lsn,
    /// The first routine check compares the publisher with these, and so notices what the stream has left out until then.
    tables: Vec<Published>,
}

thread_local! {
    /// The subscriptions whose slots this transaction is going to keep.
    static RESERVED: RefCell<Vec<i32>> = RefCell::default();
    /// The slots that its commit has made lasting so far.
    static KEPT: RefCell<Vec<(Connection, String)>> = RefCell::default();
}

pub fn is_reserved(subscription: &Subscription) -> bool {
    RESERVED.with_borrow(|reserved| reserved.contains(&subscription.id))
}

impl EarlySlot {
    /// `None` if the subscription needs none. Waits for the transactions that are writing on the publisher.
    pub fn reserve(subscription: &Subscription) -> Result<Option<EarlySlot>> {
        if !subscription.create_slot || subscription.begins_with_copy() {
            return Ok(None);
        }
        if publication::own(subscription).is_some() {
            return Err(Error::argument("a clone begins with a copy", "Leave copy_data on."));
        }
        let publisher = Publisher::of(subscription)?;
        let mut walsender = publisher.replication()?;
        let system = replication::identify(&mut walsender)?;
        if xact::has_written() && publisher.local_database(&system)?.is_some() {
            return Err(Error::setup(
                "the publisher is on this server, where a new slot would wait for this very transaction",
                "Call receiver.subscribe with these options in a transaction of its own.",
            ));
        }
        let mut tables = Vec::new();
        if subscription.reads_catalog() {
            tables = catalog::published(&mut publisher.sql()?, &subscription.publications)?;
        }
        let name = format!("pg_receiver_new_{}_{}", walsender.server_pid(), xact::now());
        let command = format!(
            "CREATE_REPLICATION_SLOT {name} TEMPORARY LOGICAL {} NOEXPORT_SNAPSHOT",
            quoted(&subscription.plugin)
        );
        let create = |walsender: &mut Connection| {
            walsender.expects_long_commands = true;
            walsender.send(&command, &[])?;
            let has_answer = || Ok(walsender.has_answer()?.then_some(()));
            if process::poll(Some(Instant::now() + NOTICE_AFTER), has_answer)?.is_none() {
                report::notice("making the slot, once the publisher's open transactions have ended");
            }
            replication::read_snapshot(walsender)
        };
        let create_sound = |walsender: &mut Connection| {
            let mark = CatalogMark::read(walsender)?;
            let first = create(walsender)?;
            mark.remake_if_changed(walsender, &name, first, create)
        };
        let created = replication::ending_on_error(&publisher, &mut walsender, create_sound)
            .map_err(|error| replication::plugin_hint(error, &subscription.plugin))?;
        Ok(Some(EarlySlot { walsender, name, system, lsn: created.lsn, tables }))
    }

    /// Makes it the subscription's, when the transaction commits.
    pub fn keep(self, subscription: &Subscription) -> Result {
        progress::store(subscription.id, Stage::Copying, &self.system.identifier, self.system.timeline)?;
        progress::set_publications(subscription.id, &subscription.publications)?;
        progress::rest_at(subscription.id, self.lsn)?;
        progress::note_early_slot(subscription.id, &self.tables)?;
        let id = subscription.id;
        RESERVED.with_borrow_mut(|reserved| reserved.push(id));
        hooks::at_end_or_undo(move || RESERVED.with_borrow_mut(|reserved| reserved.retain(|other| *other != id)));
        hooks::at_end(|| KEPT.with_borrow_mut(Vec::clear));
        let lasting = subscription.slot_name.clone();
        hooks::before_commit(move || self.make_lasting(lasting).inspect_err(|_| drop_kept()));
        Ok(())
    }

    fn make_lasting(mut self, lasting: String) -> Result {
        let sql =
            format!("SELECT pg_copy_logical_replication_slot({}, {}, false)", literal(&self.name), literal(&lasting));
        self.walsender.query(&sql, &[])?;
        let dropped = replication::drop_slot(&mut self.walsender, &self.name);
        KEPT.with_borrow_mut(|kept| kept.push((self.walsender, lasting)));
        dropped
    }
}

/// The commit has failed after all.
fn drop_kept() {
    for (mut walsender, name) in KEPT.take() {
        replication::drop_slot(&mut walsender, &name).err().iter().for_each(report::warning);
    }
}
