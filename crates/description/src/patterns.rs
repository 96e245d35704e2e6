//! Patterns for tables' names, as psql reads them.

/// Stands between the schema and the name in what an expression is matched against.
pub const SEPARATOR: char = '\u{1}';

/// A regular expression for PostgreSQL. `*` and `?` are wildcards and letters fold to lower case, except within double
/// quotes. With no schema, the table is in `public`. `None` if this is no pattern.
pub fn expression(pattern: &str) -> Option<String> {
    let mut parts = vec![String::new()];
    let mut is_quoted = false;
    let mut characters = pattern.trim().chars().peekable();
    while let Some(character) = characters.next() {
        let part = parts.last_mut()?;
        match (character, is_quoted) {
            ('"', true) if characters.next_if_eq(&'"').is_some() => part.push('"'),
            ('"', _) => is_quoted = !is_quoted,
            ('.', false) => parts.push(String::new()),
            ('*', false) => part.push_str(".*"),
            ('?', false) => part.push('.'),
            (space, false) if space.is_whitespace() => {
                let is_by_dot =
                    part.is_empty() || characters.peek().is_none_or(|next| *next == '.' || next.is_whitespace());
                is_by_dot.then_some(())?
            }
            (mark, _) if mark.is_ascii_punctuation() && mark != '_' => part.extend(['\\', mark]),
            (letter, true) => part.push(letter),
            (letter, false) => part.push(letter.to_ascii_lowercase()),
        }
    }
    match &parts[..] {
        _ if is_quoted || parts.iter().any(String::is_empty) => None,
        [name] => Some(format!("public{SEPARATOR}{name}")),
        [schema, name] => Some(format!("{schema}{SEPARATOR}{name}")),
        _ => None,
    }
}
