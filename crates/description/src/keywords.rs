//! Quotes the names in a text that one version has printed as another version would.
//!
//! A server quotes a name only if it is one of its own keywords. So 15 prints a column `system_user` bare, and 16 reads
//! that as the function. Every version prints keywords in capitals, so such a word in lower case is always a name.
use crate::rewrite::{name_length, quoted_length};

/// The keywords that are not unreserved, and that 14 does not have, each with its first version.
pub const SINCE_14: [(&str, u32); 13] = [
    ("json", 17),
    ("json_array", 16),
    ("json_arrayagg", 16),
    ("json_exists", 17),
    ("json_object", 16),
    ("json_objectagg", 16),
    ("json_query", 17),
    ("json_scalar", 17),
    ("json_serialize", 17),
    ("json_table", 17),
    ("json_value", 17),
    ("merge_action", 17),
    ("system_user", 16),
];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Text {
    /// Or an expression.
    Statement,
    /// The names of types, where `json` by itself is the built-in one, which no version quotes.
    Types,
}

/// `text` with those words quoted that are keywords in version `major`, and no others of them.
pub fn respell(text: &str, kind: Text, major: u32) -> String {
    let mut respelled = String::with_capacity(text.len());
    let mut rest = text;
    while !rest.is_empty() {
        let token;
        (token, rest) = rest.split_at(token_length(rest));
        let word = token.strip_prefix('"').and_then(|inner| inner.strip_suffix('"')).unwrap_or(token);
        let is_built_in_type = token == "json"
            && !rest.starts_with('.')
            && (respelled.ends_with("::") || kind == Text::Types && !respelled.ends_with('.'));
        match SINCE_14.iter().find(|(keyword, _)| *keyword == word) {
            Some(&(_, since)) if major >= since && !is_built_in_type => respelled.extend(["\"", word, "\""]),
            Some(_) => respelled += word,
            // A setting that has been renamed.
            None if word == "force_parallel_mode"
                && major >= 16
                && respelled.ends_with("SET ")
                && rest.starts_with(" TO ") =>
            {
                respelled += &token.replace(word, "debug_parallel_query")
            }
            None => respelled += token,
        }
    }
    respelled
}

/// Of the string, function body, comment, name or single character that `text` starts with.
fn token_length(text: &str) -> usize {
    let through = |end: &str, from: usize| text[from..].find(end).map_or(text.len(), |at| from + at + end.len());
    if text.starts_with('\'') {
        quoted_length(text, '\'')
    } else if text.starts_with("--") {
        through("\n", 2)
    } else if let Some(tag) = dollar_tag(text) {
        through(tag, tag.len())
    } else {
        name_length(text).max(text.chars().next().map_or(0, char::len_utf8))
    }
}

fn dollar_tag(text: &str) -> Option<&str> {
    let (word, _) = text.strip_prefix('$')?.split_once('$')?;
    let is_tag = word.chars().all(|character| character.is_alphabetic() || character == '_');
    is_tag.then(|| &text[..word.len() + 2])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_names_are_quoted() {
        let printed = "f(system_user, SYSTEM_USER, 'system_user', \"a system_user\", t.json, $1::json, my_json) -- it's\n$x$ json $x$ json";
        let on_18 = "f(\"system_user\", SYSTEM_USER, 'system_user', \"a system_user\", t.\"json\", $1::json, my_json) -- it's\n$x$ json $x$ \"json\"";
        assert_eq!(respell(printed, Text::Statement, 18), on_18);
        assert_eq!(respell(on_18, Text::Statement, 15), printed);
        assert_eq!(respell("system_user, json", Text::Statement, 16), "\"system_user\", json");
        assert_eq!(respell("json[], json.t, s.json", Text::Types, 17), "json[], \"json\".t, s.\"json\"");
    }

    #[test]
    fn any_text_keeps_all_but_its_quotes() {
        let mut random = fastrand::Rng::with_seed(1);
        let pieces = ["'", "\"", "$", "$a$", "--", "\n", ".", "::", " ", "é", "json", "system_user"];
        for _ in 0..5000 {
            let text: String = (0..random.usize(..10)).filter_map(|_| random.choice(pieces)).collect();
            let respelled = respell(&text, Text::Statement, random.u32(14..=18));
            assert_eq!(respelled.replace('"', ""), text.replace('"', ""));
        }
    }
}
