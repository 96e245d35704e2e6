//! The part of a batch that comes before its tables: changes are held as they were published, and transformed together,
//! since becoming the table's owner costs more than an expression does.
use super::batch::Batch;
use super::binding::{Announced, Binding};
use super::transform::{Lacking, Transform};
use crate::error::{Error, Result};
use crate::pg::text::{self, ident};
use std::rc::Rc;
use stream::CommitAt;
use stream::queue::Queue;
use stream::tuple::{Change, Tuple, Value};

pub(super) struct Transforming {
    transform: Transform,
    held: Queue,
}

impl Batch {
    fn transforming_of(&mut self, published: &Rc<Binding>) -> Result<&mut Transforming> {
        let id = published.announced.id;
        if !self.transforming.get(&id).is_some_and(|entry| entry.transform.is_for(published)) {
            self.release_transformed()?;
            let transform = Transform::new(&self.subscription, published)?;
            self.transforming.insert(id, Transforming { transform, held: Queue::default() });
        }
        self.transforming.get_mut(&id).ok_or_else(|| Error::protocol("a table that was never announced"))
    }

    /// The binding under which a published table's changes are written, and whether its keys stay apart.
    pub fn transformed(&mut self, published: &Rc<Binding>) -> Result<(Rc<Binding>, bool)> {
        if !published.needs_transform() {
            return Ok((Rc::clone(published), true));
        }
        self.transforming_of(published)
            .map(|Transforming { transform, .. }| (Rc::clone(&transform.binding), transform.keeps_keys()))
    }

    pub(super) fn push_published(
        &mut self,
        published: &Rc<Binding>,
        commit: CommitAt,
        change: Change<'_>,
        size: usize,
    ) -> Result {
        let Transforming { transform, .. } = self.transforming_of(published)?;
        let binding = Rc::clone(&transform.binding);
        let lacking = transform.lacks(change);
        let mut bytes = Vec::new();
        let change = match (lacking, change) {
            (Some(lacking), Change::Update { old, .. }) => {
                Change::Update { old, new: self.complete(published, change, &lacking, &mut bytes)? }
            }
            _ => change,
        };
        let may_wait = self.parking.is_none() && !binding.table.has_parked && self.may_hold(&binding)?;
        if !may_wait {
            self.release_transformed()?;
        }
        self.transforming_of(published)?.held.push(commit, change);
        if may_wait { self.count_held(size) } else { self.release_transformed() }
    }

    /// Transforms what is held, and passes it on.
    pub(super) fn release_transformed(&mut self) -> Result {
        let mut released = Vec::new();
        for Transforming { transform, held } in self.transforming.values_mut().filter(|entry| !entry.held.is_empty()) {
            let held = std::mem::take(held);
            let mut transformed = Queue::default();
            transform.as_owner(|transform| {
                held.iter().try_for_each(|(commit, change)| {
                    transform.apply(change).map(|change| transformed.push(commit, change))
                })
            })?;
            released.push((Rc::clone(&transform.binding), transformed));
        }
        released.iter().try_for_each(|(binding, transformed)| {
            transformed.iter().try_for_each(|(commit, change)| self.push(binding, commit, change))
        })
    }

    /// An update's new row, with the large values that it lacks taken from the row here.
    fn complete<'a>(
        &mut self,
        published: &Rc<Binding>,
        change: Change<'_>,
        lacking: &Lacking,
        bytes: &'a mut Vec<u8>,
    ) -> Result<Tuple<'a>> {
        // A parked change may have replaced the value that the row here has.
        if self.parking.is_some() {
            let table = &published.announced.name;
            return Err(Error::setup(
                format!(
                    "an update of {table} cannot be parked, as it leaves out a large value that an expression needs"
                ),
                "Remove the cause of the error, and call receiver.retry_parked. REPLICA IDENTITY FULL on the publisher avoids this.",
            ));
        }
        self.flush()?;
        let mut key = Queue::default();
        let columns = &published.announced.columns;
        let transform = &mut self.transforming_of(published)?.transform;
        transform.as_owner(|transform| {
            transform.apply(Change::Delete { old: change.identity() }).map(|old| key.push(CommitAt::InProgress, old))
        })?;
        let keepers: Vec<Option<String>> =
            (0..columns.len()).map(|at| transform.keeper(at).map(str::to_owned)).collect();
        let binding = Rc::clone(&transform.binding);
        let found = self.peek(&binding, key.get(0).1.identity())?;
        let mut texts = vec![None; columns.len()];
        for &at in &lacking.0 {
            let Some(keeper) = &keepers[at] else { return Err(not_kept(&published.announced, at)) };
            // With no row, the update is a conflict whatever it holds.
            texts[at] = Some(found.as_ref().and_then(|row| row[keeper].as_str()).map(text::encode));
        }
        let values = change.new_row().into_iter().flat_map(Tuple::values).zip(&texts);
        Ok(Tuple::build(
            bytes,
            values.map(|(value, text)| {
                text.as_ref().map_or(value, |text| text.as_deref().map_or(Value::Null, Value::Text))
            }),
        ))
    }
}

pub fn not_kept(published: &Announced, at: usize) -> Error {
    let table = &published.name;
    let column = ident(&published.columns[at].name);
    Error::setup(
        format!(
            "an expression uses column {column} of {table} with others, but an update leaves out a large value that it does not change, and this side keeps none"
        ),
        format!(
            "Use that column alone. Or run ALTER TABLE {table} REPLICA IDENTITY FULL on the publisher, and then receiver.resync if the stream has stopped."
        ),
    )
}
