//! The tables that the stream has announced, and what has been worked out about each.
use super::batch::Batch;
use super::binding::{Announced, Binding, Form, remote_type};
use crate::catalog::column_history::Column;
use crate::catalog::review;
use crate::catalog::subscription::Subscription;
use crate::catalog::tables::{self, Phase};
use crate::error::{Error, Result};
use crate::pg::text::{self, Name};
use crate::publisher::{exclusion, raw};
use crate::schema::{self, Ddl, follow, local};
use std::collections::{HashMap, HashSet};
use std::rc::Rc;
use stream::message::Relation;
use stream::{CommitAt, Lsn};

struct Known {
    announced: Announced,
    binding: Option<Rc<Binding>>,
    /// The local table has been brought into line with `announced`.
    followed: bool,
}

impl Known {
    fn forget_binding(&mut self) {
        self.binding = None;
        self.followed = false;
    }
}

/// Where a change goes.
pub enum Destination<'a> {
    Table(&'a Rc<Binding>),
    /// The table is being copied.
    Stash(&'a Rc<Binding>),
    /// The table's copy holds it already, or it is to pg_receiver's own bookkeeping, a materialized view, or a table that is withheld or excluded.
    Nowhere,
}

/// Whether the schema and the catalog here may be brought into line with an announcement.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Following {
    Allowed,
    Refused,
}

fn never_announced(id: u32) -> Error {
    Error::protocol(format_args!("a change to relation {id}, which was never announced"))
}

/// Whether this is a table of pg_receiver on the publisher. The routine check knows those by their extension, and has an
/// application's table in that schema copied or refused. Where no copy would follow, the name has to decide.
fn is_bookkeeping(subscription: &Subscription, name: &Name) -> Result<bool> {
    if name.schema != "receiver" || tables::by_name(subscription.id, name)?.is_some() {
        return Ok(false);
    }
    let is_of_earlier_release = ["brought", "former_column", "row_source"].contains(&name.name.as_str());
    Ok(subscription.begins_with_copy() || is_of_earlier_release || local::relation(name)?.is_some())
}

#[derive(Default)]
pub struct Relations {
    types: HashMap<u32, Name>,
    /// For a raw stream: whether each name is that of one.
    materialized_views: HashMap<Name, bool>,
    known: Vec<Known>,
    by_id: HashMap<u32, usize>,
    last: usize,
    /// The announcements replaced since the checkpoint, which a replay from there needs again.
    replaced: Vec<(usize, Announced)>,
    /// The tables that have been announced, and whose reviews have yet to be checked.
    unchecked: HashSet<u32>,
    /// Partitions of excluded tables, since they were last announced.
    excluded: HashSet<u32>,
    /// Those that have been checked since the checkpoint.
    checked: Vec<u32>,
    /// The reviews are of a later time than any commit before this.
    pub reviewed_until: Lsn,
    /// Counts the changes made to tables' states.
    pub changes: u64,
    /// How far the stream has come.
    pub position: Lsn,
    /// The publisher's major version, while it sends values in binary.
    pub binary_from: Option<i32>,
}

impl Relations {
    pub fn name_type(&mut self, oid: u32, schema: &[u8], name: &[u8]) {
        self.types.insert(oid, Name { schema: text::decode(schema), name: text::decode(name) });
    }

    pub fn announce_message(&mut self, relation: &Relation) -> Result {
        let announced = Announced::from_message(relation, &self.types);
        let names: HashSet<&str> = announced.columns.iter().map(|column| column.name.as_str()).collect();
        if names.len() < announced.columns.len() {
            return Err(Error::protocol(format_args!("table {} has a column twice", announced.name)));
        }
        let id = announced.id;
        self.excluded.remove(&id);
        self.announce(announced);
        let known = &mut self.known[self.by_id[&id]];
        if known.binding.as_ref().is_none_or(|binding| binding.table.mapping.review.is_some()) {
            known.followed = false;
            self.unchecked.insert(id);
        }
        Ok(())
    }

    pub fn announce(&mut self, announced: Announced) {
        match self.by_id.get(&announced.id) {
            Some(&at) if self.known[at].announced == announced => {}
            Some(&at) => {
                let before =
                    std::mem::replace(&mut self.known[at], Known { announced, binding: None, followed: false });
                if self.replaced.iter().all(|(seen, _)| *seen != at) {
                    self.replaced.push((at, before.announced));
                }
            }
            None => {
                self.by_id.insert(announced.id, self.known.len());
                self.known.push(Known { announced, binding: None, followed: false });
            }
        }
    }

    pub fn announced(&self, id: u32) -> Option<&Announced> {
        self.by_id.get(&id).map(|&at| &self.known[at].announced)
    }

    pub fn require_announced(&self, id: u32) -> Result<&Announced> {
        self.announced(id).ok_or_else(|| never_announced(id))
    }

    pub fn require_same_binary_forms(&self, columns: &[Column]) -> Result {
        let differs = |major: i32| columns.iter().any(|column| remote_type(column).differs_in(major));
        if self.binary_from.is_some_and(differs) { Err(super::target::needs_text()) } else { Ok(()) }
    }

    /// Whether [`Relations::destination`] would change nothing here.
    pub fn needs_no_following(
        &mut self,
        id: u32,
        at: CommitAt,
        subscription: &Subscription,
        batch: &mut Batch,
    ) -> Result<bool> {
        self.last = *self.by_id.get(&id).ok_or_else(|| never_announced(id))?;
        if !self.known[self.last].followed {
            self.work_out(at, subscription, batch, Following::Refused)?;
        }
        Ok(self.known[self.last].followed)
    }

    /// The binding of a table that needs no more working out.
    pub fn settled(&self, id: u32) -> Option<&Rc<Binding>> {
        self.by_id.get(&id).map(|&at| &self.known[at]).filter(|known| known.followed)?.binding.as_ref()
    }

    /// May change the local schema, closing `batch` first.
    #[inline]
    pub fn destination(
        &mut self,
        id: u32,
        at: CommitAt,
        subscription: &Subscription,
        batch: &mut Batch,
    ) -> Result<Destination<'_>> {
        if self.known.get(self.last).is_none_or(|known| known.announced.id != id) {
            self.last = *self.by_id.get(&id).ok_or_else(|| never_announced(id))?;
        }
        if !self.known[self.last].followed {
            self.work_out(at, subscription, batch, Following::Allowed)?;
        }
        Ok(match &self.known[self.last].binding {
            Some(binding) if binding.table.state == Phase::Unpublished => Destination::Nowhere,
            Some(binding) if !binding.table.is_live() => Destination::Stash(binding),
            Some(binding) if !at.is_before(binding.table.from_lsn) => Destination::Table(binding),
            _ => Destination::Nowhere,
        })
    }

    #[cold]
    fn work_out(
        &mut self,
        at: CommitAt,
        subscription: &Subscription,
        batch: &mut Batch,
        following: Following,
    ) -> Result {
        if !subscription.exclude.is_empty() && !self.pass_exclusion(at, subscription, following)? {
            return Ok(());
        }
        if subscription.has_mask && !self.pass_review(at, subscription, batch, following)? {
            return Ok(());
        }
        let known = &self.known[self.last];
        let Announced { id, name, columns, .. } = &known.announced;
        let is_view = match self.materialized_views.get(name) {
            _ if subscription.stream().has_publications => false,
            Some(&known) => known,
            None => {
                *self.materialized_views.entry(name.clone()).or_insert(raw::is_materialized_view(subscription, name)?)
            }
        };
        if is_view || is_bookkeeping(subscription, name)? {
            self.known[self.last].followed = true;
            return Ok(());
        }
        self.require_same_binary_forms(columns)?;
        if known.binding.as_ref().is_some_and(|binding| at.is_before(binding.table.from_lsn)) {
            return Ok(());
        }
        let mut changed = false;
        let mut before_change = || {
            changed = true;
            if following == Following::Refused {
                super::require_commit(CommitAt::InProgress)?;
            }
            // The publisher's catalog does not show what a transaction in progress has done.
            if subscription.reads_catalog() {
                super::require_commit(at)?;
            }
            batch.close()
        };
        // What is recorded for a transaction in progress is dated to the last commit, which it will be the next after.
        let seen = follow::Seen { oid: *id, name, columns, lsn: at.lsn().unwrap_or(self.position) };
        let table = follow::follow(subscription, &seen, &mut before_change);
        if changed && following == Following::Refused {
            return Ok(());
        }
        let table = table?;
        if seen.lsn < table.from_lsn.max(table.mixed_until) {
            super::require_commit(at)?;
        }
        let is_being_copied = !table.is_live() && table.state != Phase::Unpublished;
        let followed = is_being_copied || !at.is_before(table.from_lsn);
        let binding = Some(Binding::new(known.announced.clone(), table, Form::Published));
        if changed {
            // Other tables may share its columns, or have had its name.
            self.reload();
            self.changes += 1;
        }
        self.known[self.last].binding = binding;
        self.known[self.last].followed = followed;
        Ok(())
    }

    /// False if the table is excluded, or that may not be asked now. One that is followed is left to the routine check.
    fn pass_exclusion(&mut self, at: CommitAt, subscription: &Subscription, following: Following) -> Result<bool> {
        let Known { announced: Announced { id, name, .. }, binding, followed } = &mut self.known[self.last];
        if tables::by_oid(subscription.id, *id)?.is_some_and(|state| state.state != Phase::Unpublished) {
            return Ok(true);
        }
        if !self.excluded.contains(id) && !exclusion::matches(subscription, name)? {
            if following == Following::Refused {
                return Ok(false);
            }
            super::require_commit(at)?;
            if !exclusion::covers(subscription, *id)? {
                return Ok(true);
            }
            self.excluded.insert(*id);
        }
        (*binding, *followed) = (None, true);
        Ok(false)
    }

    /// False if the table is withheld, or its review may not be checked now.
    fn pass_review(
        &mut self,
        at: CommitAt,
        subscription: &Subscription,
        batch: &mut Batch,
        following: Following,
    ) -> Result<bool> {
        let id = self.known[self.last].announced.id;
        if self.unchecked.contains(&id) && !at.is_before(self.reviewed_until) {
            if following == Following::Refused {
                return Ok(false);
            }
            let lsn = super::require_commit(at)?;
            if !schema::review::is_current(subscription, id)? {
                batch.close()?;
                schema::review::follow_and_copy(Ddl { subscription, lsn })?;
                self.reload();
                self.changes += 1;
            }
        }
        self.checked.extend(self.unchecked.take(&id));
        let is_admitted = review::admits(subscription, id)?;
        if !is_admitted {
            self.known[self.last].binding = None;
            self.known[self.last].followed = true;
        }
        Ok(is_admitted)
    }

    /// The tables' states have changed in the catalog.
    pub fn reload(&mut self) {
        self.known.iter_mut().for_each(Known::forget_binding)
    }

    pub fn checkpoint(&mut self) {
        self.checked.clear();
        self.replaced.clear()
    }

    /// Takes back the announcements since the checkpoint.
    pub fn rewind(&mut self) {
        self.unchecked.extend(self.checked.drain(..));
        for (at, announced) in self.replaced.drain(..) {
            self.known[at] = Known { announced, binding: None, followed: false };
        }
    }

    pub fn roll_back(&mut self) {
        self.rewind();
        self.reload();
    }
}
