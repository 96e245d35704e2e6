//! Tells which columns the stream means. It sends their names in the order of their numbers, but not the numbers.
//!
//! A number is never used again, a dropped column never comes back, and a new one comes last. Between a past that is
//! known and the catalog of now, that often leaves one answer. Where it leaves several, none is given.
use std::collections::BTreeMap;

/// A table's published columns at one time.
#[derive(Clone, Debug, Default)]
pub struct Columns<'a> {
    pub names: BTreeMap<i16, &'a str>,
    /// The highest number given so far.
    pub last_number: i16,
}

/// A column that the table may have had at the time in question.
struct Candidate<'a> {
    number: i16,
    then: Option<&'a str>,
    is_published_now: bool,
    presence: Presence,
    /// It has had this name before and after. No other column is thought to have borrowed it in between.
    steady_name: Option<&'a str>,
}

#[derive(Clone, Copy, PartialEq)]
enum Presence {
    Certain,
    /// It is there if any later one is.
    OnceAdded,
    Unsure,
}

/// The numbers of the columns `announced` at a time between `then` and `now`. `withheld` has the numbers that exist now
/// and are not published.
pub fn numbers(then: &Columns<'_>, now: &Columns<'_>, withheld: &[i16], announced: &[&str]) -> Option<Vec<i16>> {
    let candidates = candidates(then, now, withheld);
    let found = only_choice(&candidates, announced)?;
    // A column that is gone may have passed its name on earlier, which changes no announcement.
    if then.names.keys().any(|number| !found.contains(number)) {
        only_choice(&candidates, &then.names.values().copied().collect::<Vec<_>>())?;
    }
    Some(found)
}

fn candidates<'a>(then: &Columns<'a>, now: &Columns<'a>, withheld: &[i16]) -> Vec<Candidate<'a>> {
    let candidate = |number: i16| {
        let before = then.names.get(&number).copied();
        let after = now.names.get(&number).copied();
        let is_new = number > then.last_number;
        let presence = match (before, after) {
            (Some(_), Some(_)) => Presence::Certain,
            (None, Some(_)) if is_new => Presence::OnceAdded,
            (None, None) if !is_new || withheld.contains(&number) => return None,
            _ => Presence::Unsure,
        };
        let steady_name = if before == after { before } else { None };
        Some(Candidate { number, then: before, is_published_now: after.is_some(), presence, steady_name })
    };
    (1..=now.last_number).filter_map(candidate).collect()
}

/// Columns that are all gone by now count as one choice, since no value of theirs has to be right.
fn only_choice(candidates: &[Candidate<'_>], announced: &[&str]) -> Option<Vec<i16>> {
    // Whether the names from one position on can be those of the candidates from another on.
    let mut fits = vec![vec![false; candidates.len() + 1]; announced.len() + 1];
    fits[announced.len()][candidates.len()] = true;
    let takes = |fits: &[Vec<bool>], name: usize, at: usize| {
        candidates[at].steady_name.is_none_or(|steady| steady == announced[name]) && fits[name + 1][at + 1]
    };
    for (at, candidate) in candidates.iter().enumerate().rev() {
        fits[announced.len()][at] = candidate.presence != Presence::Certain && fits[announced.len()][at + 1];
        for name in 0..announced.len() {
            fits[name][at] = takes(&fits, name, at) || candidate.presence == Presence::Unsure && fits[name][at + 1];
        }
    }
    let mut chosen = Vec::new();
    let mut from = 0;
    for (name, &text) in announced.iter().enumerate() {
        let unsure = candidates[from..].iter().take_while(|next| next.presence == Presence::Unsure).count();
        let reach = (from + unsure + 1).min(candidates.len());
        let options: Vec<usize> = (from..reach).filter(|&at| takes(&fits, name, at)).collect();
        if options.len() > 1 && options.iter().any(|&at| candidates[at].is_published_now) {
            return None;
        }
        let at = options.iter().find(|&&at| candidates[at].then == Some(text)).or(options.first())?;
        chosen.push(candidates[*at].number);
        from = at + 1;
    }
    fits[0][0].then_some(chosen)
}
