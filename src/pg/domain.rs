//! Reads values of a type that is, or holds, a domain with a check that was never validated.
//!
//! The server applies such a check only to values that are entered, so a stored one need not pass it: an UPDATE of
//! another column carries it along. The domain's input function would refuse that row, and is passed over here.
use super::nested::{self, Layout};
use super::{cells, codec, spi, text};
use crate::error::Result;
use pgrx::pg_sys::{self as sys, Datum, Oid};

const UNVALIDATED: &str = "WITH RECURSIVE domain (oid) AS (
        SELECT $1::oid UNION SELECT typbasetype FROM domain JOIN pg_type USING (oid) WHERE typtype = 'd')
    SELECT conname FROM domain JOIN pg_constraint ON contypid = domain.oid GROUP BY conname HAVING NOT bool_or(convalidated)";

pub struct Reader {
    pub(super) type_oid: Oid,
    /// The type and modifier under all domains.
    base: (Oid, i32),
    /// The names of the checks to pass over.
    unvalidated: Vec<String>,
    parts: Parts,
}

enum Parts {
    /// The base type's input function reads it whole.
    None,
    Elements(Box<Reader>),
    /// By attribute; `None` for a dropped one.
    Fields(Vec<Option<Reader>>),
}

impl Reader {
    /// `None` if the type's own input function will do.
    pub fn of(type_oid: Oid, typmod: i32) -> Result<Option<Reader>> {
        if type_oid.to_u32() < sys::FirstNormalObjectId {
            return Ok(None);
        }
        Ok(Some(Reader::new(type_oid, typmod)?).filter(Reader::passes_over_any))
    }

    pub fn new(type_oid: Oid, typmod: i32) -> Result<Reader> {
        let base = nested::base_type(type_oid, typmod);
        let unvalidated = if base.0 == type_oid { Vec::new() } else { spi::column(UNVALIDATED, &[&type_oid])? };
        let parts = match nested::layout(base.0) {
            Layout::Scalar | Layout::Range(_) => Parts::None,
            Layout::Array(element) => {
                Reader::of(element, base.1)?.map_or(Parts::None, |element| Parts::Elements(Box::new(element)))
            }
            Layout::Composite(fields) => {
                let fields =
                    fields.into_iter().map(|field| field.map(|(oid, typmod)| Reader::new(oid, typmod)).transpose());
                let fields: Vec<Option<Reader>> = fields.collect::<Result<_>>()?;
                if fields.iter().flatten().any(Reader::passes_over_any) { Parts::Fields(fields) } else { Parts::None }
            }
        };
        Ok(Reader { type_oid, base, unvalidated, parts })
    }

    fn passes_over_any(&self) -> bool {
        !self.unvalidated.is_empty() || !matches!(self.parts, Parts::None)
    }

    /// In the current memory context.
    pub(super) fn read(&self, literal: &[u8]) -> Datum {
        let value = match &self.parts {
            Parts::None => codec::input(self.base.0, self.base.1, literal),
            Parts::Elements(element) => element.read_array(literal),
            Parts::Fields(fields) => self.read_composite(fields, literal),
        };
        // SAFETY: the value is of the base type.
        unsafe { self.check(Some(value)) };
        value
    }

    /// A datum, and whether it is NULL.
    fn read_part(&self, literal: Option<Vec<u8>>) -> (Datum, bool) {
        let Some(literal) = literal else {
            // SAFETY: there is no value.
            unsafe { self.check(None) };
            return (0.into(), true);
        };
        (self.read(&literal), false)
    }

    fn read_array(&self, literal: &[u8]) -> Datum {
        let (shape, texts) = nested::elements(literal);
        let (mut values, mut nulls): (Vec<Datum>, Vec<bool>) =
            texts.into_iter().map(|text| self.read_part(text)).unzip();
        let mut length = 0;
        let mut by_value = false;
        let mut alignment = 0;
        // SAFETY: the dimensions, and then the lower bounds, follow an array's header. There is a value for each element.
        unsafe {
            sys::get_typlenbyvalalign(self.type_oid, &mut length, &mut by_value, &mut alignment);
            let dimensions = shape.add(1).cast::<i32>();
            let bounds = dimensions.add((*shape).ndim as usize);
            let values = values.as_mut_ptr();
            let nulls = nulls.as_mut_ptr();
            sys::construct_md_array(
                values,
                nulls,
                (*shape).ndim,
                dimensions,
                bounds,
                self.type_oid,
                length.into(),
                by_value,
                alignment,
            )
            .into()
        }
    }

    fn read_composite(&self, fields: &[Option<Reader>], literal: &[u8]) -> Datum {
        let mut texts = nested::fields(literal, fields.iter().flatten().count()).into_iter();
        let read = |field: &Option<Reader>| {
            field.as_ref().map_or((0.into(), true), |field| field.read_part(texts.next().flatten()))
        };
        let (mut values, mut nulls): (Vec<Datum>, Vec<bool>) = fields.iter().map(read).unzip();
        // SAFETY: there is a value for each attribute, of its type.
        unsafe {
            let columns = sys::lookup_rowtype_tupdesc_copy(self.base.0, -1);
            assert!((*columns).natts as usize == fields.len(), "a composite type has changed while it was in use");
            sys::HeapTupleHeaderGetDatum(
                (*sys::heap_form_tuple(columns, values.as_mut_ptr(), nulls.as_mut_ptr())).t_data,
            )
        }
    }

    /// Raises an error, as the server would, if the value breaks a constraint of the domain that has been validated.
    ///
    /// # Safety
    /// The value is of the base type.
    pub(super) unsafe fn check(&self, value: Option<Datum>) {
        if self.type_oid == self.base.0 {
            return;
        }
        // SAFETY: the steps of the server's `domain_check`. The reference is released with the current memory context.
        unsafe {
            let constraints = sys::palloc0(size_of::<sys::DomainConstraintRef>()).cast::<sys::DomainConstraintRef>();
            sys::InitDomainConstraintRef(self.type_oid, constraints, sys::CurrentMemoryContext, true);
            let context = sys::CreateStandaloneExprContext();
            (*context).domainValue_datum = value.unwrap_or(0.into());
            (*context).domainValue_isNull = value.is_none();
            for cell in cells((*constraints).constraints) {
                let constraint = &*cell.ptr_value.cast::<sys::DomainConstraintState>();
                let name = text::from_c(constraint.name).unwrap_or_default();
                let domain = || codec::type_name(self.type_oid, -1);
                if constraint.constrainttype == sys::DomainConstraintType::DOM_CONSTRAINT_NOTNULL {
                    if value.is_none() {
                        pgrx::ereport!(
                            ERROR,
                            pgrx::PgSqlErrorCode::ERRCODE_NOT_NULL_VIOLATION,
                            format!("domain {} does not allow null values", domain())
                        );
                    }
                } else if !self.unvalidated.contains(&name) && !sys::ExecCheck(constraint.check_exprstate, context) {
                    let message = format!("value for domain {} violates check constraint \"{name}\"", domain());
                    pgrx::ereport!(ERROR, pgrx::PgSqlErrorCode::ERRCODE_CHECK_VIOLATION, message);
                }
            }
            sys::FreeExprContext(context, true);
        }
    }
}
