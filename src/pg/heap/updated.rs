//! Tells the executor which columns an update sets. That decides which `UPDATE OF` triggers fire, and which generated
//! columns are computed again.
//!
//! The executor works out the second once for a statement, but ours serves a whole batch, in which every update may
//! leave out other values. So it is made to prepare all the expressions, and each is hidden from the updates that do
//! not touch its inputs.
use crate::pg::table::{Executor, Table};
use crate::pg::version;
use pgrx::pg_sys as sys;
use std::ptr::null_mut;

struct Generated {
    attribute: usize,
    inputs: *mut sys::Bitmapset,
    /// Null for a virtual column.
    expression: *mut sys::ExprState,
    is_updated: bool,
}

pub(super) struct UpdatedColumns {
    /// As last given to `set`.
    sent: Vec<bool>,
    columns: *mut sys::Bitmapset,
    generated: Vec<Generated>,
    /// The executor's array, with an element an attribute.
    expressions: *mut *mut sys::ExprState,
    /// A BEFORE trigger may set any column.
    has_before_trigger: bool,
}

fn member(attribute: usize) -> i32 {
    attribute as i32 + 1 - sys::FirstLowInvalidHeapAttributeNumber
}

impl UpdatedColumns {
    /// Preparing an expression can run its functions, so the caller acts as the table's owner.
    pub fn new(table: &Table) -> UpdatedColumns {
        let Executor { relation, state, result } = table.executor();
        // SAFETY: all of it lives in the table's executor. With no column named, that prepares every expression.
        table.memory().run(|| unsafe {
            version::set_updated_columns(state, null_mut());
            let expressions = version::take_over_generated(result, state);
            let describe = |attribute: usize| {
                let mut inputs = null_mut();
                sys::pull_varattnos(table.default_expression(attribute), 1, &mut inputs);
                let expression = if expressions.is_null() { null_mut() } else { *expressions.add(attribute) };
                Generated { attribute, inputs, expression, is_updated: true }
            };
            UpdatedColumns {
                sent: Vec::new(),
                columns: null_mut(),
                generated: table.generated().map(describe).collect(),
                expressions,
                has_before_trigger: (*relation).trigdesc.as_ref().is_some_and(|all| all.trig_update_before_row),
            }
        })
    }

    /// Before an update. `sent` is by attribute of the root.
    #[inline]
    pub fn set(&mut self, table: &Table, sent: &[bool]) {
        if self.sent != sent {
            self.work_out(table, sent);
        }
        self.show(|generated| generated.is_updated);
    }

    /// Before an insert, which up to version 15 uses the same expressions.
    #[inline]
    pub fn reset(&self) {
        self.show(|_| true)
    }

    fn work_out(&mut self, table: &Table, sent: &[bool]) {
        sent.clone_into(&mut self.sent);
        // SAFETY: the sets live in the table's executor, which is given the new one before it runs again.
        table.memory().run(|| unsafe {
            sys::bms_free(self.columns);
            self.columns = null_mut();
            for (attribute, source) in table.sources.iter().enumerate() {
                if source.is_some_and(|source| sent[source]) && !table.attributes[attribute].generated {
                    self.columns = sys::bms_add_member(self.columns, member(attribute));
                }
            }
            for generated in &mut self.generated {
                generated.is_updated = self.has_before_trigger || sys::bms_overlap(self.columns, generated.inputs);
                if generated.is_updated {
                    self.columns = sys::bms_add_member(self.columns, member(generated.attribute));
                }
            }
            version::set_updated_columns(table.executor().state, self.columns);
        })
    }

    #[inline]
    fn show(&self, is_shown: impl Fn(&Generated) -> bool) {
        for generated in self.generated.iter().filter(|generated| !generated.expression.is_null()) {
            let expression = if is_shown(generated) { generated.expression } else { null_mut() };
            // SAFETY: the expression came from this element.
            unsafe { *self.expressions.add(generated.attribute) = expression };
        }
    }
}
