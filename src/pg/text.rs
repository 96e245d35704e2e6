//! Text in the database's encoding, as Rust strings.
//!
//! In a UTF-8 database a string is the text itself. In any other, each byte stands as the character of the same
//! number. That loses nothing, and since every server encoding extends ASCII, quoting and JSON work on it unchanged.
use pgrx::pg_sys as sys;
use std::borrow::Cow;
use std::ffi::{CStr, CString, c_char};

pub fn is_utf8() -> bool {
    // SAFETY: reads a process variable.
    unsafe { sys::GetDatabaseEncoding() == sys::pg_enc::PG_UTF8 as i32 }
}

pub fn encoding_name() -> String {
    // SAFETY: the name is static.
    unsafe { from_c(sys::GetDatabaseEncodingName()) }.unwrap_or_default()
}

pub fn decode(bytes: &[u8]) -> String {
    if bytes.is_ascii() || is_utf8() {
        String::from_utf8_lossy(bytes).into_owned()
    } else {
        bytes.iter().copied().map(char::from).collect()
    }
}

pub fn encode(text: &str) -> Cow<'_, [u8]> {
    if text.is_ascii() || is_utf8() {
        Cow::Borrowed(text.as_bytes())
    } else {
        text.chars().map(|character| u8::try_from(character).unwrap_or(b'?')).collect()
    }
}

/// No name or text value holds a zero byte, so one can only be in a message, where a question mark will do.
pub fn to_c(text: &str) -> CString {
    let bytes = encode(text).iter().map(|&byte| if byte == 0 { b'?' } else { byte }).collect::<Vec<u8>>();
    CString::new(bytes).unwrap_or_default()
}

/// # Safety
/// `text` is null or a C string.
pub(super) unsafe fn from_c(text: *const c_char) -> Option<String> {
    // SAFETY: by the contract.
    (!text.is_null()).then(|| decode(unsafe { CStr::from_ptr(text) }.to_bytes()))
}

/// The longest prefix of valid characters that fits in `limit` bytes.
pub fn clip(bytes: &[u8], limit: usize) -> &[u8] {
    let bytes = &bytes[..bytes.len().min(limit)];
    // SAFETY: the length is the slice's.
    let valid =
        unsafe { sys::pg_encoding_verifymbstr(sys::GetDatabaseEncoding(), bytes.as_ptr().cast(), bytes.len() as i32) };
    &bytes[..valid as usize]
}

/// Raises the server's error unless `bytes` is valid text.
#[inline]
pub fn verify(bytes: &[u8]) {
    if !bytes.iter().fold(true, |plain, byte| plain & (1..128).contains(byte)) {
        // SAFETY: the length is the slice's, and messages are under 1 GB.
        unsafe { sys::pg_verifymbstr(bytes.as_ptr().cast(), bytes.len() as i32, false) };
    }
}

/// A name as SQL writes it, quoted only where this server needs that.
pub fn ident(name: &str) -> String {
    let given = to_c(name);
    // SAFETY: the result is the argument or a new allocation, and is copied before it is freed.
    unsafe {
        let quoted = sys::quote_identifier(given.as_ptr());
        let text = from_c(quoted).unwrap_or_default();
        if quoted != given.as_ptr() {
            sys::pfree(quoted.cast_mut().cast());
        }
        text
    }
}

/// A name for the publisher, whose keywords may not be ours.
pub fn quoted(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

/// A string constant, under `standard_conforming_strings`.
pub fn literal(text: &str) -> String {
    format!("'{}'", text.replace('\'', "''"))
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub struct Name {
    pub schema: String,
    pub name: String,
}

impl Name {
    pub fn new(schema: &str, name: &str) -> Name {
        Name { schema: schema.into(), name: name.into() }
    }

    pub fn quoted(&self) -> String {
        format!("{}.{}", quoted(&self.schema), quoted(&self.name))
    }
}

impl std::fmt::Display for Name {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}.{}", ident(&self.schema), ident(&self.name))
    }
}

/// The names in a comma-separated setting, by the server's rules; `None` if it is malformed.
pub fn split_names(list: &str) -> Option<Vec<String>> {
    let mut copy = to_c(list).into_bytes_with_nul();
    let mut names = std::ptr::null_mut();
    // SAFETY: the list points into `copy`, which outlives it.
    unsafe {
        sys::SplitIdentifierString(copy.as_mut_ptr().cast(), b',' as c_char, &mut names)
            .then(|| super::cells(names).iter().filter_map(|cell| from_c(cell.ptr_value.cast())).collect())
    }
}

/// The same string whatever the database's encoding, for names that other servers must agree on.
pub fn portable(text: &str) -> String {
    let given = to_c(text);
    // SAFETY: the result is the argument or a new C string.
    unsafe {
        let utf8 = sys::pg_server_to_any(given.as_ptr(), given.count_bytes() as i32, sys::pg_enc::PG_UTF8 as i32);
        CStr::from_ptr(utf8).to_string_lossy().into_owned()
    }
}

/// The inverse of [`portable`].
pub fn from_portable(utf8: &[u8]) -> String {
    let given = CString::new(utf8).unwrap_or_default();
    // SAFETY: the result is the argument or a new C string.
    unsafe { from_c(sys::pg_any_to_server(given.as_ptr(), given.count_bytes() as i32, sys::pg_enc::PG_UTF8 as i32)) }
        .unwrap_or_default()
}
