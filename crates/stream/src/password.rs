//! Finds the password in a text that hands a conninfo to pg_receiver, and in no other. It allocates nothing, since it
//! serves the server's log.

/// The functions that take a conninfo.
const FUNCTIONS: [&[u8]; 6] = [b"subscribe", b"clone", b"alter", b"check", b"switchover", b"prepare_switchover"];

/// Whether `text` calls one of our functions that take a conninfo, or names the setting that holds one.
/// With `on_search_path`, the functions need no schema.
pub fn hands_over_conninfo(text: &[u8], on_search_path: bool) -> bool {
    let is_call = |rest: &[u8]| FUNCTIONS.iter().any(|name| after(rest, &[name, b"("]).is_some());
    word_starts(text).any(|at| {
        let rest = &text[at..];
        after(rest, &[b"receiver", b"."]).is_some_and(is_call)
            || after(rest, &[b"pg_receiver", b".", b"conn_string"]).is_some()
            || on_search_path && is_call(rest)
    })
}

/// Where the first thing starts that may be, or lead to, a conninfo's password.
pub fn position(text: &[u8]) -> Option<usize> {
    let is_uri_with_password = |rest: &[u8]| {
        let Some(rest) = after(rest, &[b"postgresql://"]).or(after(rest, &[b"postgres://"])) else { return false };
        let mut user = rest.iter().take_while(|byte| **byte != b'@');
        user.any(|byte| *byte == b':') && rest.contains(&b'@')
    };
    (0..text.len()).find(|&at| after(&text[at..], &[b"password", b"="]).is_some() || is_uri_with_password(&text[at..]))
}

fn word_starts(text: &[u8]) -> impl Iterator<Item = usize> {
    let is_word = |byte: u8| byte.is_ascii_alphanumeric() || byte == b'_';
    (0..text.len()).filter(move |&at| is_word(text[at]) && (at == 0 || !is_word(text[at - 1])))
}

/// What follows `tokens` at the start of `text`, in any letter case, with any spaces and double quotes between them.
fn after<'a>(mut text: &'a [u8], tokens: &[&[u8]]) -> Option<&'a [u8]> {
    for token in tokens {
        let (start, rest) = text.split_at_checked(token.len())?;
        if !start.eq_ignore_ascii_case(token) {
            return None;
        }
        text = &rest[rest.iter().take_while(|byte| byte.is_ascii_whitespace() || **byte == b'"').count()..];
    }
    Some(text)
}
