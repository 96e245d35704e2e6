//! Edits the definitions that the server prints, for a table that is no plain mirror.
use std::collections::HashMap;

fn is_part_of_name(character: char) -> bool {
    character.is_alphanumeric() || character == '_' || character == '$'
}

/// The length of the string or quoted name that `text` starts with.
pub(crate) fn quoted_length(text: &str, quote: char) -> usize {
    let mut end = 0;
    while text[end..].starts_with(quote) {
        end += text[end + 1..].find(quote).map_or(text.len() - end, |at| at + 2);
    }
    end
}

pub(crate) fn name_length(text: &str) -> usize {
    if text.starts_with('"') {
        quoted_length(text, '"')
    } else {
        text.find(|character| !is_part_of_name(character)).unwrap_or(text.len())
    }
}

/// Cuts a definition into strings, names with their schemas, and single characters.
pub fn tokens(mut text: &str) -> impl Iterator<Item = &str> {
    std::iter::from_fn(move || {
        let first = text.chars().next()?;
        let mut length = if first == '\'' { quoted_length(text, '\'') } else { name_length(text) };
        if length > 0
            && first != '\''
            && let Some(rest) = text[length..].strip_prefix('.')
            && name_length(rest) > 0
        {
            length += 1 + name_length(rest);
        }
        let token;
        (token, text) = text.split_at(length.max(first.len_utf8()));
        Some(token)
    })
}

/// Replaces qualified names, also where a string is one, as in `'public.s'::regclass`.
pub fn rename(definition: &str, names: &HashMap<String, String>) -> String {
    let mut renamed = String::with_capacity(definition.len());
    let mut done = 0;
    for token in tokens(definition) {
        done += token.len();
        let in_string = if definition[done..].starts_with("::reg") {
            token.strip_prefix('\'').and_then(|rest| rest.strip_suffix('\''))
        } else {
            None
        };
        match in_string.and_then(|name| names.get(&name.replace("''", "'"))) {
            Some(name) => renamed += &format!("'{}'", name.replace('\'', "''")),
            None => renamed += names.get(token).map_or(token, String::as_str),
        }
    }
    renamed
}

/// `column` is as SQL writes it.
pub fn mentions(definition: &str, column: &str) -> bool {
    tokens(definition).any(|token| token == column)
}

/// What is before the first list in brackets, in it, and after it.
pub fn first_list(definition: &str) -> Option<(&str, &str, &str)> {
    let mut at = 0;
    let mut start = 0;
    let mut depth = 0;
    for token in tokens(definition) {
        at += token.len();
        match (token, depth) {
            ("(", 0) => {
                start = at;
                depth = 1;
            }
            ("(", _) => depth += 1,
            (")", 1) => return Some((&definition[..start - 1], &definition[start..at - 1], &definition[at..])),
            (")", 2..) => depth -= 1,
            _ => {}
        }
    }
    None
}

/// Puts `columns`, which ends with its comma, first in the definition's first list.
pub fn lead_with(definition: &str, columns: &str) -> String {
    first_list(definition)
        .map_or(definition.into(), |(before, list, after)| format!("{before}({columns}{list}){after}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_whole_names_are_replaced() {
        let names = HashMap::from([("a.s".to_owned(), "\"it's\".s".to_owned())]);
        assert_eq!(
            rename("nextval('a.s'::regclass) || 'a.s' || a.s(a.ss, ba.s, \"a.s\")", &names),
            "nextval('\"it''s\".s'::regclass) || 'a.s' || \"it's\".s(a.ss, ba.s, \"a.s\")"
        );
    }

    #[test]
    fn brackets_in_strings_and_names_do_not_count() {
        assert_eq!(lead_with("\"(\" (f(')'), b) WHERE (c)", "t, "), "\"(\" (t, f(')'), b) WHERE (c)");
        assert!(mentions("(a > 'b')", "a") && !mentions("(a > 'b')", "b"));
    }

    #[test]
    fn any_text_is_cut_without_loss() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let text: String = (0..random.usize(..12))
                .filter_map(|_| random.choice(['\'', '"', '.', '(', ')', 'é', '€', 'a']))
                .collect();
            assert_eq!(tokens(&text).collect::<String>(), text);
            assert_eq!(lead_with(&text, ""), text);
        }
    }
}
