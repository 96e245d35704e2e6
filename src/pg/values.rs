//! Rows in memory: our own, and those in the executor's slots.
use super::erase::Place;
use super::memory::Arena;
use super::table::{Definition, Table};
use super::{codec, guarded};
use pgrx::pg_sys::{self as sys, Datum, Oid};
use std::rc::Rc;

unsafe extern "C-unwind" {
    fn datumCopy(value: Datum, by_value: bool, length: std::ffi::c_int) -> Datum;
}

/// One value for each attribute of a table, of that attribute's type, in memory that this owns.
pub struct Values {
    of: Rc<Definition>,
    datums: Vec<Option<Datum>>,
    memory: Arena,
}

impl Values {
    pub fn nulls(table: &Table) -> Values {
        Values { of: Rc::clone(&table.definition), datums: vec![None; table.attributes.len()], memory: Arena::create() }
    }

    #[inline]
    pub fn clear(&mut self) {
        self.datums.fill(None);
        self.memory.reset()
    }

    #[inline]
    pub fn set_null(&mut self, attribute: usize) {
        self.datums[attribute] = None
    }

    /// For a type that is passed as eight bytes.
    pub fn number(&self, attribute: usize) -> Option<i64> {
        self.datums[attribute].map(|datum| datum.value() as i64)
    }

    pub fn text(&self, attribute: usize) -> Option<Vec<u8>> {
        // SAFETY: a value is of its attribute's type.
        self.datums_of(&self.of)[attribute]
            .map(|datum| unsafe { codec::to_text(self.of.attributes[attribute].type_oid, datum) })
    }

    /// They are valid for as long as they are borrowed.
    #[inline]
    pub(super) fn datums_of(&self, table: &Definition) -> &[Option<Datum>] {
        assert!(std::ptr::eq(&*self.of, table), "a row of another table");
        self.memory.context();
        &self.datums
    }

    /// False if `make` gives none.
    ///
    /// # Safety
    /// `make` gives a value of type `type_oid`, in the current memory context.
    #[inline]
    pub(super) unsafe fn set(&mut self, attribute: usize, type_oid: Oid, make: impl FnOnce() -> Option<Datum>) -> bool {
        assert!(self.of.attributes[attribute].type_oid == type_oid, "a value of another type");
        self.datums[attribute] = self.memory.context().run(make);
        self.datums[attribute].is_some()
    }

    /// # Safety
    /// `value` is of type `type_oid`.
    #[inline]
    pub(super) unsafe fn set_copy(&mut self, attribute: usize, type_oid: Oid, value: Option<Datum>) {
        let by_value = self.of.attributes[attribute].by_value;
        let length = self.of.attributes[attribute].length;
        // SAFETY: `set` compares the types before it asks for the copy.
        unsafe {
            let copy = |value: Datum| if by_value { value } else { guarded!(datumCopy(value, false, length.into())) };
            self.set(attribute, type_oid, || value.map(copy));
        }
    }
}

/// A slot of an open table.
#[derive(Clone, Copy)]
pub(super) struct Slot<'t> {
    pub raw: *mut sys::TupleTableSlot,
    pub table: &'t Table,
    _is_checked: (),
}

impl<'t> Slot<'t> {
    /// # Safety
    /// The table's executor owns the slot.
    #[inline]
    pub unsafe fn of(table: &'t Table, raw: *mut sys::TupleTableSlot) -> Slot<'t> {
        Slot { raw, table, _is_checked: () }
    }
    #[inline]
    pub fn is_empty(self) -> bool {
        // SAFETY: the table's executor owns the slot.
        u32::from(unsafe { (*self.raw).tts_flags }) & sys::TTS_FLAG_EMPTY != 0
    }

    #[inline]
    pub fn clear(self) {
        if !self.is_empty() {
            // SAFETY: the table's executor owns the slot.
            unsafe { sys::ExecClearTuple(self.raw) };
        }
    }

    /// Takes a row of the table's root, with its generated columns NULL.
    ///
    /// # Safety
    /// The slot borrows the datums, so it is materialized or done with before `row` changes.
    #[inline]
    pub unsafe fn fill(self, row: &Values) {
        let datums = row.datums_of(&self.table.root);
        let slot = self.raw;
        self.clear();
        // SAFETY: the slot has one value an attribute.
        unsafe {
            for (at, (source, attribute)) in self.table.sources.iter().zip(&self.table.attributes).enumerate() {
                let value = if !attribute.generated { source.and_then(|source| datums[source]) } else { None };
                *(*slot).tts_values.add(at) = value.unwrap_or(0.into());
                *(*slot).tts_isnull.add(at) = value.is_none();
            }
            // As ExecStoreVirtualTuple.
            (*slot).tts_flags &= !(sys::TTS_FLAG_EMPTY as u16);
            (*slot).tts_nvalid = self.table.sources.len() as i16;
            // Checks and generated columns may read it.
            (*slot).tts_tableOid = self.table.oid;
        }
    }

    /// Where the row that it holds is stored.
    #[inline]
    pub fn place(self) -> Place {
        assert!(!self.is_empty(), "no row has been found");
        // SAFETY: the table's executor owns the slot.
        Place(unsafe { (*self.raw).tts_tid })
    }

    /// It lasts while the slot holds this row.
    #[inline]
    pub fn value(self, attribute: usize) -> Option<Datum> {
        assert!(attribute < self.table.sources.len() && !self.is_empty(), "no such value");
        // SAFETY: the slot is deformed as far as the attribute before that is read.
        unsafe {
            if (*self.raw).tts_nvalid as usize <= attribute {
                sys::slot_getsomeattrs_int(self.raw, attribute as i32 + 1);
            }
            (!*(*self.raw).tts_isnull.add(attribute)).then(|| *(*self.raw).tts_values.add(attribute))
        }
    }

    /// Copies its values into a row of the table's root.
    pub fn read(self, row: &mut Values) {
        // From the last, so that the row is deformed at once.
        for (at, source) in self.table.sources.iter().enumerate().rev() {
            if let Some(source) = *source {
                // SAFETY: a value is of its attribute's type.
                unsafe { row.set_copy(source, self.table.attributes[at].type_oid, self.value(at)) }
            }
        }
    }
}
