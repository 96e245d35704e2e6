//! Takes types, and the texts of their values, apart: arrays into elements and composites into fields.
use super::{codec, text, version};
use pgrx::pg_sys::{self as sys, Datum, Oid};
use std::ptr::null_mut;

/// What a type is, once any domain over it is set aside.
pub enum Layout {
    Scalar,
    /// Its elements take the array's type modifier.
    Array(Oid),
    /// Or a multirange, with the type of its bounds.
    Range(Oid),
    /// The type and modifier of each attribute; `None` for a dropped one.
    Composite(Vec<Option<(Oid, i32)>>),
}

pub fn base_type(type_oid: Oid, mut typmod: i32) -> (Oid, i32) {
    // SAFETY: a catalog look-up.
    (unsafe { sys::getBaseTypeAndTypmod(type_oid, &mut typmod) }, typmod)
}

/// `type_oid` is no domain.
pub fn layout(type_oid: Oid) -> Layout {
    let element = codec::element_or_self(type_oid);
    if element != type_oid {
        return Layout::Array(element);
    }
    // SAFETY: catalog look-ups. The copy of the description is ours.
    unsafe {
        match sys::get_typtype(type_oid) as u8 {
            b'r' => return Layout::Range(sys::get_range_subtype(type_oid)),
            b'm' => return Layout::Range(sys::get_range_subtype(sys::get_multirange_range(type_oid))),
            b'c' => {}
            _ => return Layout::Scalar,
        }
        let columns = sys::lookup_rowtype_tupdesc_copy(type_oid, -1);
        let attributes = (0..(*columns).natts as usize).map(|at| version::attribute(columns, at));
        let fields =
            attributes.map(|field| (!field.attisdropped).then_some((field.atttypid, field.atttypmod))).collect();
        sys::FreeTupleDesc(columns);
        Layout::Composite(fields)
    }
}

/// An array's shape, and the texts of its elements. All is in the current memory context.
pub fn elements(literal: &[u8]) -> (*mut sys::ArrayType, Vec<Option<Vec<u8>>>) {
    let array = codec::input(sys::TEXTARRAYOID, -1, literal).cast_mut_ptr();
    let mut values = null_mut();
    let mut nulls = null_mut();
    let mut count = 0;
    // SAFETY: it is an array of `text`, and the results have `count` elements.
    unsafe {
        sys::deconstruct_array(array, sys::TEXTOID, -1, false, b'i' as _, &mut values, &mut nulls, &mut count);
        (array, texts(values, nulls, count as usize))
    }
}

/// The texts of a composite value's fields, of which it has to have `count`.
pub fn fields(literal: &[u8], count: usize) -> Vec<Option<Vec<u8>>> {
    let mut values = vec![Datum::from(0); count];
    let mut nulls = vec![true; count];
    // SAFETY: the row is read and taken apart by one description, of `count` attributes of type `text`.
    unsafe {
        let columns = sys::CreateTemplateTupleDesc(count as i32);
        (1..=count)
            .for_each(|number| sys::TupleDescInitEntry(columns, number as i16, c"field".as_ptr(), sys::TEXTOID, -1, 0));
        let header: sys::HeapTupleHeader =
            codec::input(sys::RECORDOID, (*sys::BlessTupleDesc(columns)).tdtypmod, literal).cast_mut_ptr();
        let mut row =
            sys::HeapTupleData { t_len: pgrx::varsize(header.cast()) as u32, t_data: header, ..Default::default() };
        sys::heap_deform_tuple(&mut row, columns, values.as_mut_ptr(), nulls.as_mut_ptr());
        texts(values.as_ptr(), nulls.as_ptr(), count)
    }
}

/// # Safety
/// Both arrays have `count` elements, and the values are of type `text`.
unsafe fn texts(values: *const Datum, nulls: *const bool, count: usize) -> Vec<Option<Vec<u8>>> {
    // SAFETY: by the contract.
    (0..count).map(|at| unsafe { (!*nulls.add(at)).then(|| codec::to_text(sys::TEXTOID, *values.add(at))) }).collect()
}

/// How many characters a text has.
pub fn length(bytes: &[u8]) -> usize {
    text::verify(bytes);
    // SAFETY: the length is the slice's.
    unsafe { sys::pg_mbstrlen_with_len(bytes.as_ptr().cast(), bytes.len() as i32) as usize }
}
