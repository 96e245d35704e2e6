//! Finds the name that was probably meant.

/// Letters and digits alone, in lower case.
fn essence(name: &str) -> String {
    name.chars().filter(|character| character.is_alphanumeric()).flat_map(char::to_lowercase).collect()
}

/// One that differs from `typed` by case, spacing or a single slip. Short names are all that near to each other.
pub fn near_miss<'a>(typed: &str, names: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let typed = essence(typed);
    let most = usize::from(typed.chars().count() >= 4);
    let distances = names.into_iter().map(|name| (strsim::osa_distance(&typed, &essence(name)), name));
    distances.filter(|(distance, _)| *distance <= most).min().map(|(_, name)| name)
}

/// The most alike, if any is at all.
pub fn closest<'a>(typed: &str, names: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let typed = essence(typed);
    let scores = names.into_iter().map(|name| (strsim::jaro_winkler(&typed, &essence(name)), name));
    scores.filter(|(score, _)| *score > 0.75).max_by(|one, other| one.0.total_cmp(&other.0)).map(|(_, name)| name)
}
