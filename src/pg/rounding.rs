//! Which types round or cut what they are given, and whether they do so to a value.
//!
//! A value is kept if it and what becomes of it are equal in a type that holds both exactly.
use super::codec::{self, RemoteType};
use super::nested::{self, Layout};
use super::{Oid, memory};
use pgrx::pg_sys as sys;

pub enum Rounding {
    Scalar {
        type_oid: Oid,
        typmod: i32,
        exact: Oid,
    },
    /// `varchar` of this length, which cuts spaces.
    Length(usize),
    Array(Box<Rounding>),
    Composite(Vec<Option<Rounding>>),
}

impl Rounding {
    /// `None` if the type keeps or refuses each value of the publisher's type.
    pub fn of(type_oid: Oid, typmod: i32, remote: &RemoteType, remote_typmod: i32) -> Option<Rounding> {
        let (type_oid, typmod) = nested::base_type(type_oid, typmod);
        let sent = match *remote {
            RemoteType::BuiltIn(oid) if (oid, remote_typmod) == (type_oid, typmod) => return None,
            RemoteType::BuiltIn(oid) => codec::element_or_self(oid),
            RemoteType::Named(_) => Oid::INVALID,
        };
        Rounding::from_element(type_oid, typmod, sent, remote_typmod)
    }

    /// `sent` is the type of the publisher's scalars, and invalid if that is unknown.
    fn from_element(type_oid: Oid, typmod: i32, sent: Oid, sent_typmod: i32) -> Option<Rounding> {
        let (type_oid, typmod) = nested::base_type(type_oid, typmod);
        match nested::layout(type_oid) {
            Layout::Array(element) => {
                Some(Rounding::Array(Box::new(Rounding::from_element(element, typmod, sent, sent_typmod)?)))
            }
            Layout::Composite(fields) => {
                let of_field = |(oid, typmod): (Oid, i32)| Rounding::from_element(oid, typmod, Oid::INVALID, -1);
                let fields: Vec<Option<Rounding>> = fields.into_iter().flatten().map(of_field).collect();
                fields.iter().any(Option::is_some).then_some(Rounding::Composite(fields))
            }
            // Its bounds may be kept while it changes, as when a day is added to make an upper one exclusive.
            Layout::Range(_)
                if sent != type_oid && sent != Oid::INVALID && matches!(nested::layout(sent), Layout::Range(_)) =>
            {
                Some(Rounding::Scalar { type_oid, typmod, exact: sent })
            }
            Layout::Range(bound) => Rounding::from_element(bound, -1, Oid::INVALID, -1).map(|_| Rounding::Scalar {
                type_oid,
                typmod,
                exact: sys::TEXTOID,
            }),
            // The modifier of an interval is no measure of its width.
            Layout::Scalar if type_oid != sys::INTERVALOID && codec::is_wider(type_oid, typmod, sent, sent_typmod) => {
                None
            }
            Layout::Scalar if type_oid == sys::VARCHAROID => {
                (typmod >= 4 && sent != sys::BPCHAROID).then(|| Rounding::Length(typmod as usize - 4))
            }
            Layout::Scalar => Some(Rounding::Scalar { type_oid, typmod, exact: exact_type(type_oid, typmod, sent)? }),
        }
    }

    /// Raises the server's error for a text that is no value of the type at all.
    pub fn keeps(&self, sent: &[u8]) -> bool {
        match self {
            Rounding::Length(most) => sent.len() <= *most || nested::length(sent) <= *most,
            Rounding::Array(element) => {
                memory::scratch(|| nested::elements(sent).1).iter().flatten().all(|text| element.keeps(text))
            }
            Rounding::Composite(fields) => {
                let texts = memory::scratch(|| nested::fields(sent, fields.len()));
                fields
                    .iter()
                    .zip(texts)
                    .all(|(field, text)| field.as_ref().zip(text).is_none_or(|(field, text)| field.keeps(&text)))
            }
            &Rounding::Scalar { type_oid, typmod, exact } => memory::scratch(|| {
                // SAFETY: the datum is of that type.
                let kept = unsafe { codec::to_text(type_oid, codec::input(type_oid, typmod, sent)) };
                let is_of_number = |byte: &u8| type_oid != sys::MONEYOID || !b"$,".contains(byte);
                let read = |text: &[u8]| {
                    codec::input(exact, -1, &text.iter().copied().filter(is_of_number).collect::<Vec<u8>>())
                };
                let has_date = sent.iter().filter(|byte| b"-/".contains(byte)).count() > 1;
                let drops_date = has_date && [sys::TIMEOID, sys::TIMETZOID].contains(&type_oid);
                kept == sent || !drops_date && are_equal(exact, read(sent), read(&kept))
            }),
        }
    }
}

/// `None` for a type that rounds nothing.
fn exact_type(type_oid: Oid, typmod: i32, sent: Oid) -> Option<Oid> {
    let is_text = [sys::TEXTOID, sys::VARCHAROID, sys::BPCHAROID].contains(&sent);
    match type_oid {
        sys::FLOAT4OID | sys::FLOAT8OID | sys::MONEYOID | sys::OIDOID => Some(sys::NUMERICOID),
        sys::DATEOID => Some(sys::TIMESTAMPOID),
        sys::NAMEOID | sys::CHAROID => Some(sys::TEXTOID),
        // These drop a date or a zone, which only the text shows.
        sys::TIMEOID if !is_text => Some(sys::TEXTOID),
        sys::TIMEOID | sys::TIMETZOID => Some(sys::TIMETZOID),
        sys::TIMESTAMPOID if is_text => Some(sys::TIMESTAMPTZOID),
        sys::NUMERICOID | sys::TIMESTAMPOID | sys::TIMESTAMPTZOID | sys::INTERVALOID => {
            (typmod != -1).then_some(type_oid)
        }
        _ => None,
    }
}

fn are_equal(type_oid: Oid, one: sys::Datum, other: sys::Datum) -> bool {
    // SAFETY: every exact type has an equality, and the datums are of that type.
    unsafe {
        let entry = sys::lookup_type_cache(type_oid, sys::TYPECACHE_EQ_OPR_FINFO as i32);
        sys::FunctionCall2Coll(&raw mut (*entry).eq_opr_finfo, sys::C_COLLATION_OID, one, other).value() != 0
    }
}
