//! Finds the keywords of a statement that `pg_dump` has written, passing over names and strings in quotes.

/// Where `wanted` starts, each time that it does so outside quotes.
pub fn positions<'a>(text: &'a str, wanted: &'a str) -> impl Iterator<Item = usize> + 'a {
    let mut open = None;
    text.char_indices().filter_map(move |(at, character)| {
        let is_match = open.is_none() && text[at..].starts_with(wanted);
        match open {
            None if matches!(character, '"' | '\'') => open = Some(character),
            Some(quote) if quote == character => open = None,
            _ => {}
        }
        is_match.then_some(at)
    })
}

/// What is before and after the first `keyword`.
pub fn split<'a>(text: &'a str, keyword: &str) -> Option<(&'a str, &'a str)> {
    positions(text, keyword).next().map(|at| (&text[..at], &text[at + keyword.len()..]))
}

/// Where a relation is first named. `relation` is its qualified name, as SQL writes it.
pub fn mention(text: &str, relation: &str) -> Option<usize> {
    let continues = |character: char| character.is_alphanumeric() || "_$\"".contains(character);
    positions(text, relation)
        .find(|&at| text[..at].ends_with(' ') && !text[at + relation.len()..].starts_with(continues))
}

pub fn quoted(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}
