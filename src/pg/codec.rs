//! Values between the wire and datums.
use super::domain;
use super::memory::{self, Arena};
use super::text::{self, Name};
use super::values::Values;
use super::version;
use crate::error::Result;
use pgrx::pg_sys::{self as sys, Datum, Oid};
use std::ffi::CStr;

/// Types below this have the same OID on every server.
const FIRST_UNSTABLE_OID: u32 = 10_000;

/// The types whose edge values, and arrays, `tests/types.rs` carries between versions in binary.
#[rustfmt::skip]
const PROVEN_IN_BINARY: [Oid; 56] = {
    use sys::*;
    [
        BOOLOID, INT2OID, INT4OID, INT8OID, FLOAT4OID, FLOAT8OID, NUMERICOID, MONEYOID,
        TEXTOID, VARCHAROID, BPCHAROID, NAMEOID, CHAROID, REFCURSOROID, BYTEAOID, BITOID, VARBITOID, UUIDOID,
        DATEOID, TIMEOID, TIMETZOID, TIMESTAMPOID, TIMESTAMPTZOID, INTERVALOID,
        JSONOID, JSONBOID, JSONPATHOID, TSVECTOROID, INETOID, CIDROID, MACADDROID, MACADDR8OID,
        POINTOID, LINEOID, LSEGOID, BOXOID, PATHOID, POLYGONOID, CIRCLEOID,
        OIDOID, TIDOID, XIDOID, XID8OID, PG_LSNOID,
        INT4RANGEOID, INT8RANGEOID, NUMRANGEOID, DATERANGEOID, TSRANGEOID, TSTZRANGEOID,
        INT4MULTIRANGEOID, INT8MULTIRANGEOID, NUMMULTIRANGEOID, DATEMULTIRANGEOID, TSMULTIRANGEOID, TSTZMULTIRANGEOID,
    ]
};

/// `oidvector` and `int2vector` have elements too, but are no arrays.
pub(super) fn element_or_self(oid: Oid) -> Oid {
    // SAFETY: catalog look-ups.
    unsafe {
        let element = sys::get_element_type(oid);
        if element != Oid::INVALID && sys::get_array_type(element) == oid { element } else { oid }
    }
}

/// A column's type as the publisher announces it: built in, or the name of its base type.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum RemoteType {
    BuiltIn(Oid),
    Named(Name),
}

impl RemoteType {
    /// Needs a transaction.
    pub fn new(oid: u32, base: Option<&Name>) -> RemoteType {
        let built_in = match base {
            _ if oid < FIRST_UNSTABLE_OID => oid.into(),
            // SAFETY: a catalog look-up.
            Some(base) if base.schema.is_empty() => unsafe { sys::TypenameGetTypid(text::to_c(&base.name).as_ptr()) },
            _ => Oid::INVALID,
        };
        match built_in {
            Oid::INVALID => RemoteType::Named(base.cloned().unwrap_or_default()),
            oid => RemoteType::BuiltIn(oid),
        }
    }

    /// Whether its binary values can be read with no column to go by.
    pub fn travels_in_binary(&self) -> bool {
        match self {
            RemoteType::BuiltIn(oid) => travels_in_binary(*oid),
            RemoteType::Named(_) => false,
        }
    }

    /// Whether binary values of a publisher of this major version might be read here, and wrongly or not at all.
    pub fn differs_in(&self, publisher: i32) -> bool {
        let RemoteType::BuiltIn(oid) = *self else { return false };
        // From 17, the greatest and least intervals stand for infinity.
        let is_reinterpreted =
            [sys::INTERVALOID, sys::INTERVALARRAYOID].contains(&oid) && (publisher >= 17) != (version::MAJOR >= 17);
        let is_unproven = !PROVEN_IN_BINARY.contains(&element_or_self(oid));
        is_reinterpreted || is_unproven && facts(oid).is_none_or(|facts| facts.has_binary)
    }

    pub fn has_time_zone(&self) -> bool {
        let zoned = [sys::TIMESTAMPTZOID, sys::TSTZRANGEOID, sys::TSTZMULTIRANGEOID];
        matches!(*self, RemoteType::BuiltIn(oid) if zoned.contains(&element_or_self(oid)))
    }

    /// As DDL writes it.
    pub fn describe(&self, typmod: i32) -> String {
        match self {
            RemoteType::BuiltIn(oid) => type_name(*oid, typmod),
            RemoteType::Named(name) if name.name.is_empty() => "<type>".into(),
            RemoteType::Named(name) => name.to_string(),
        }
    }
}

struct TypeFacts {
    name: String,
    kind: u8,
    element: Oid,
    has_binary: bool,
}

fn facts(oid: Oid) -> Option<TypeFacts> {
    // SAFETY: the cache entry is read before it is released.
    unsafe {
        let row = sys::SearchSysCache1(sys::SysCacheIdentifier::TYPEOID as i32, oid.into()).as_mut()?;
        let form = &*sys::GETSTRUCT(row).cast::<sys::FormData_pg_type>();
        let name = text::from_c(form.typname.data.as_ptr()).unwrap_or_default();
        let element = if form.typlen == -1 { form.typelem } else { Oid::INVALID };
        let facts = TypeFacts { name, kind: form.typtype as u8, element, has_binary: form.typreceive != Oid::INVALID };
        sys::ReleaseSysCache(row);
        Some(facts)
    }
}

/// Whether a built-in type's binary form means the same on another server. That of `regclass` and its kin is an OID.
fn travels_in_binary(oid: Oid) -> bool {
    facts(oid).is_some_and(|facts| match facts.element {
        Oid::INVALID => {
            facts.has_binary && b"brm".contains(&facts.kind) && !facts.name.starts_with("reg") && oid != sys::XMLOID
        }
        element => travels_in_binary(element),
    })
}

fn integer_width(oid: Oid) -> Option<usize> {
    [(sys::INT2OID, 2), (sys::INT4OID, 4), (sys::INT8OID, 8)]
        .iter()
        .find(|(known, _)| *known == oid)
        .map(|(_, width)| *width)
}

/// How a binary value becomes a datum.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Binary {
    /// The two sides may not agree on its meaning.
    Refused,
    /// A big-endian number of this width, every value of which the column takes.
    Integer(usize),
    Text,
    Bytes,
    /// Through the type's receive function.
    Receive,
}

/// Reads the values of one column.
pub struct Decoder {
    type_oid: Oid,
    /// The type whose functions read the values: that one, or its base.
    read_as: Oid,
    typmod: i32,
    binary: Binary,
    lossless: bool,
    is_domain: bool,
    /// Takes the place of the type's own input and checks.
    unvalidated: Option<domain::Reader>,
    /// The input and receive functions, looked up at first use, with their parameter.
    functions: [Option<(Box<sys::FmgrInfo>, Oid)>; 2],
    /// For what those cache.
    memory: Option<Arena>,
}

impl Decoder {
    pub fn new(type_oid: Oid, typmod: i32, remote: &RemoteType, remote_typmod: i32) -> Decoder {
        let is_text = |oid: Oid| oid == sys::TEXTOID || oid == sys::VARCHAROID;
        // SAFETY: a catalog look-up.
        let base = unsafe { sys::getBaseType(type_oid) };
        let fits = typmod == -1 || typmod == remote_typmod;
        let binary = match *remote {
            RemoteType::BuiltIn(remote) => match (integer_width(remote), integer_width(type_oid)) {
                (Some(theirs), Some(ours)) if theirs <= ours => Binary::Integer(theirs),
                _ if is_text(remote) && is_text(type_oid) && typmod == -1 => Binary::Text,
                _ if is_text(remote) && is_text(base) => Binary::Receive,
                _ if remote != base || !travels_in_binary(base) => Binary::Refused,
                _ => match type_oid {
                    sys::TIMESTAMPOID | sys::TIMESTAMPTZOID if fits => Binary::Integer(8),
                    sys::FLOAT8OID => Binary::Integer(8),
                    sys::BYTEAOID => Binary::Bytes,
                    _ => Binary::Receive,
                },
            },
            RemoteType::Named(ref remote) => match facts(base) {
                Some(local) if local.kind == b'e' && local.name == remote.name => Binary::Receive,
                _ => Binary::Refused,
            },
        };
        let lossless =
            matches!(binary, Binary::Integer(_) | Binary::Text) || fits && *remote == RemoteType::BuiltIn(type_oid);
        Decoder {
            type_oid,
            read_as: type_oid,
            typmod,
            binary,
            lossless,
            is_domain: base != type_oid,
            unvalidated: None,
            functions: [None, None],
            memory: None,
        }
    }

    /// For rows that the publisher has stored, which need not pass a domain's check that was never validated.
    pub fn passing_unvalidated_checks(self) -> Result<Decoder> {
        let Some(reader) = domain::Reader::of(self.type_oid, self.typmod)? else { return Ok(self) };
        let (read_as, typmod) = super::nested::base_type(self.type_oid, self.typmod);
        Ok(Decoder { read_as, typmod, unvalidated: Some(reader), ..self })
    }

    /// For a domain, one that passes over all its checks, to read the key of a row that is here already.
    pub fn for_stored_values(&self) -> Option<Decoder> {
        if !self.is_domain || self.unvalidated.is_some() {
            return None;
        }
        let (read_as, typmod) = super::nested::base_type(self.type_oid, self.typmod);
        Some(Decoder { read_as, typmod, unvalidated: None, functions: [None, None], memory: None, ..*self })
    }

    pub fn takes_binary(&self) -> bool {
        self.binary != Binary::Refused
    }

    /// The column takes every value that the publisher's can hold, as it is.
    pub fn is_lossless(&self) -> bool {
        self.lossless
    }

    /// Equal values always have equal bytes.
    pub fn is_canonical(&self) -> bool {
        integer_width(self.type_oid).is_some() || [sys::UUIDOID, sys::TEXTOID, sys::VARCHAROID].contains(&self.type_oid)
    }

    pub fn read_text(&mut self, bytes: &[u8], into: &mut Values, attribute: usize) {
        // SAFETY: the datum is of the decoder's type, and new.
        unsafe { into.set(attribute, self.type_oid, || Some(self.text(bytes))) };
    }

    /// False if the bytes are no value of the type.
    #[inline]
    pub fn read_binary(&mut self, bytes: &[u8], into: &mut Values, attribute: usize) -> bool {
        // SAFETY: the datum is of the decoder's type, and new.
        unsafe { into.set(attribute, self.type_oid, || self.binary(bytes)) }
    }

    /// In the current memory context. `None` if it is no value of the type.
    pub(super) fn datum(&mut self, type_oid: Oid, value: stream::tuple::Value<'_>) -> Option<Option<Datum>> {
        use stream::tuple::Value;
        assert!(type_oid == self.type_oid, "a value of another type");
        match value {
            Value::Null | Value::Unchanged => Some(None),
            Value::Text(bytes) => Some(Some(self.text(bytes))),
            Value::Binary(bytes) => self.binary(bytes).map(Some),
        }
    }

    fn text(&mut self, bytes: &[u8]) -> Datum {
        // Later versions write the upper half of `"char"` in octal, of which 14 would keep the backslash.
        if let (14, sys::CHAROID, [b'\\', octal @ ..]) = (version::MAJOR, self.type_oid, bytes)
            && let Ok(byte) = u8::from_str_radix(&String::from_utf8_lossy(octal), 8)
        {
            return (byte as i8).into();
        }
        text::verify(bytes);
        if let Some(reader) = &self.unvalidated {
            return reader.read(bytes);
        }
        let typmod = self.typmod;
        let (function, parameter) = self.function(false);
        // SAFETY: the string is terminated, and the function is the type's own.
        unsafe { sys::InputFunctionCall(function, terminated(bytes), parameter, typmod) }
    }

    /// Raises the server's error if the column's domain refuses NULL.
    #[inline]
    pub fn check_null(&mut self) {
        if let Some(reader) = &self.unvalidated {
            // SAFETY: there is no value.
            unsafe { reader.check(None) }
        } else if self.is_domain {
            let typmod = self.typmod;
            let (function, parameter) = self.function(false);
            // SAFETY: a domain's input function takes NULL.
            unsafe { sys::InputFunctionCall(function, std::ptr::null_mut(), parameter, typmod) };
        }
    }

    #[inline]
    fn binary(&mut self, bytes: &[u8]) -> Option<Datum> {
        match self.binary {
            Binary::Integer(8) => Some(i64::from_be_bytes(bytes.try_into().ok()?).into()),
            Binary::Integer(4) => Some(i64::from(i32::from_be_bytes(bytes.try_into().ok()?)).into()),
            Binary::Integer(_) => Some(i64::from(i16::from_be_bytes(bytes.try_into().ok()?)).into()),
            Binary::Text => {
                text::verify(bytes);
                Some(varlena(bytes))
            }
            Binary::Receive if self.fits_uncounted(bytes) => {
                text::verify(bytes);
                Some(varlena(bytes))
            }
            Binary::Bytes => Some(varlena(bytes)),
            Binary::Receive => {
                let typmod = self.typmod;
                let length = bytes.len() as i32;
                let (function, parameter) = self.function(true);
                let mut buffer =
                    sys::StringInfoData { data: terminated(bytes), len: length, maxlen: length + 1, cursor: 0 };
                // SAFETY: the buffer is a private copy, and the function is the type's own.
                let datum = unsafe { sys::ReceiveFunctionCall(function, &mut buffer, parameter, typmod) };
                // SAFETY: with such a reader, the function is the base type's.
                self.unvalidated.iter().for_each(|reader| unsafe { reader.check(Some(datum)) });
                (buffer.cursor == length).then_some(datum)
            }
            Binary::Refused => None,
        }
    }

    /// Whether a `varchar(n)` or `char(n)` stores these bytes as they are. Its own function would count their characters.
    #[inline]
    fn fits_uncounted(&self, bytes: &[u8]) -> bool {
        let Ok(length) = usize::try_from(self.typmod - sys::VARHDRSZ as i32) else { return false };
        match self.type_oid {
            sys::VARCHAROID => bytes.len() <= length,
            sys::BPCHAROID => bytes.len() == length && bytes.is_ascii(),
            _ => false,
        }
    }

    #[inline]
    fn function(&mut self, binary: bool) -> (*mut sys::FmgrInfo, Oid) {
        let memory = self.memory.get_or_insert_with(Arena::create).context();
        let (function, parameter) = self.functions[usize::from(binary)].get_or_insert_with(|| {
            let mut info = Box::<sys::FmgrInfo>::default();
            let mut oid = Oid::INVALID;
            let mut parameter = Oid::INVALID;
            let look_up = if binary { sys::getTypeBinaryInputInfo } else { sys::getTypeInputInfo };
            // SAFETY: catalog look-ups; what the function caches lives as long as the decoder.
            unsafe {
                look_up(self.read_as, &mut oid, &mut parameter);
                sys::fmgr_info_cxt(oid, &mut *info, memory.0);
            }
            (info, parameter)
        });
        (&mut **function, *parameter)
    }
}

#[inline]
fn terminated(bytes: &[u8]) -> *mut std::ffi::c_char {
    // SAFETY: the allocation has room for the bytes and a zero.
    unsafe {
        let copy = memory::allocate(bytes.len() + 1);
        copy.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
        copy.add(bytes.len()).write(0);
        copy.cast()
    }
}

#[inline]
pub(super) fn varlena(bytes: &[u8]) -> Datum {
    // SAFETY: the allocation has room for the header and the bytes; palloc refuses a size that the header cannot hold.
    unsafe {
        let value = memory::allocate(bytes.len() + 4);
        pgrx::set_varsize_4b(value.cast(), bytes.len() as i32 + 4);
        value.add(4).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
        value.into()
    }
}

/// In the current memory context.
pub(super) fn from_text(type_oid: Oid, value: &str) -> Datum {
    input(type_oid, -1, &text::encode(value))
}

/// By the type's input function, in the current memory context.
pub(super) fn input(type_oid: Oid, typmod: i32, bytes: &[u8]) -> Datum {
    let mut function = Oid::INVALID;
    let mut parameter = Oid::INVALID;
    text::verify(bytes);
    // SAFETY: the string is terminated, and the function is the type's own.
    unsafe {
        sys::getTypeInputInfo(type_oid, &mut function, &mut parameter);
        sys::OidInputFunctionCall(function, terminated(bytes), parameter, typmod)
    }
}

/// # Safety
/// `datum` is a value of type `type_oid`.
pub(super) unsafe fn to_text(type_oid: Oid, datum: Datum) -> Vec<u8> {
    let mut function = Oid::INVALID;
    let mut variable = false;
    // SAFETY: the function is the type's own, and returns a C string.
    unsafe {
        sys::getTypeOutputInfo(type_oid, &mut function, &mut variable);
        CStr::from_ptr(sys::OidOutputFunctionCall(function, datum)).to_bytes().to_vec()
    }
}

/// The text form of a binary value that some column here takes.
pub fn binary_to_text(remote: &RemoteType, bytes: &[u8]) -> Option<Vec<u8>> {
    match *remote {
        // The commonest types are spared the look-ups.
        RemoteType::BuiltIn(sys::TEXTOID | sys::VARCHAROID) => {
            text::verify(bytes);
            Some(bytes.to_vec())
        }
        RemoteType::BuiltIn(sys::INT4OID) => Some(i32::from_be_bytes(bytes.try_into().ok()?).to_string().into_bytes()),
        RemoteType::BuiltIn(sys::INT8OID) => Some(i64::from_be_bytes(bytes.try_into().ok()?).to_string().into_bytes()),
        RemoteType::BuiltIn(oid) => {
            // SAFETY: the decoder is of that type.
            memory::scratch(|| Some(unsafe { to_text(oid, Decoder::new(oid, -1, remote, -1).binary(bytes)?) }))
        }
        // The only named types taken in binary are enums, which travel as their labels.
        RemoteType::Named(_) => Some(bytes.to_vec()),
    }
}

/// A value's text as this session would write it, if that depends on the time zone. The publisher writes in its own.
pub fn in_our_time_zone(remote: &RemoteType, bytes: &[u8]) -> Option<Vec<u8>> {
    let RemoteType::BuiltIn(oid) = *remote else { return None };
    // SAFETY: the decoder is of that type.
    let rewrite = || unsafe { to_text(oid, Decoder::new(oid, -1, remote, -1).text(bytes)) };
    remote.has_time_zone().then(|| memory::scratch(rewrite))
}

/// The name of a type that this server has, as DDL writes it.
pub fn type_name(oid: Oid, typmod: i32) -> String {
    let flags = (sys::FORMAT_TYPE_TYPEMOD_GIVEN | sys::FORMAT_TYPE_ALLOW_INVALID) as u16;
    // SAFETY: a catalog look-up.
    unsafe { text::from_c(sys::format_type_extended(oid, typmod, flags)) }.unwrap_or_default()
}

/// What JSON would call a value of this type, if not a string.
pub fn json_scalar(oid: Oid, text: &str) -> Option<serde_json::Value> {
    match oid {
        sys::BOOLOID if text == "t" || text == "f" => Some((text == "t").into()),
        _ => integer_width(oid).and_then(|_| text.parse::<i64>().ok()).map(Into::into),
    }
}

/// Whether a type holds every value of another, unchanged.
pub fn is_wider(new: Oid, new_typmod: i32, old: Oid, old_typmod: i32) -> bool {
    let is_longer = new_typmod == -1 || old_typmod != -1 && new_typmod >= old_typmod;
    // A numeric's modifier holds its precision and, in the low half, its scale.
    let digits = |typmod: i32| (((typmod - 4) >> 16) - ((typmod - 4) & 0xffff), (typmod - 4) & 0xffff);
    match (old, new) {
        (sys::NUMERICOID, sys::NUMERICOID) if new_typmod != -1 && old_typmod != -1 => {
            digits(new_typmod).0 >= digits(old_typmod).0 && digits(new_typmod).1 >= digits(old_typmod).1
        }
        (sys::VARCHAROID | sys::TEXTOID, sys::VARCHAROID | sys::TEXTOID) | (sys::BITOID, sys::VARBITOID) => is_longer,
        (sys::FLOAT4OID | sys::INT2OID | sys::INT4OID, sys::FLOAT8OID) | (sys::DATEOID, sys::TIMESTAMPOID) => true,
        (sys::INT2OID | sys::INT4OID | sys::INT8OID, sys::NUMERICOID) => {
            new_typmod == -1 || digits(new_typmod).0 >= if old == sys::INT8OID { 19 } else { 10 }
        }
        _ if old == new => is_longer,
        _ => match (facts(old), facts(new)) {
            (Some(old), Some(new)) if old.element != Oid::INVALID && new.element != Oid::INVALID => {
                is_wider(new.element, new_typmod, old.element, old_typmod)
            }
            _ => integer_width(old).zip(integer_width(new)).is_some_and(|(old, new)| old < new),
        },
    }
}
