//! Puts objects after those that they depend on.
use std::collections::{BTreeSet, HashMap};

/// `objects` has each one's key and the keys that it needs, in the order that is preferred. Returns their positions.
///
/// An object is put off rather than its needs brought forward, since the preferred order also serves what the publisher
/// does not track, such as the calls in a function's text. A circle is broken at its earliest object.
pub fn by_dependencies(objects: &[(&str, &[String])]) -> Vec<usize> {
    let positions: HashMap<&str, usize> = objects.iter().enumerate().map(|(at, (key, _))| (*key, at)).collect();
    let mut dependents = vec![Vec::new(); objects.len()];
    let mut unmet = vec![0_usize; objects.len()];
    for (at, (_, needs)) in objects.iter().enumerate() {
        for &need in needs.iter().filter_map(|key| positions.get(key.as_str())).filter(|&&need| need != at) {
            dependents[need].push(at);
            unmet[at] += 1;
        }
    }
    let (mut ready, mut blocked): (BTreeSet<usize>, BTreeSet<usize>) =
        (0..objects.len()).partition(|&at| unmet[at] == 0);
    let mut order = Vec::with_capacity(objects.len());
    while let Some(next) = ready.pop_first().or_else(|| blocked.pop_first()) {
        order.push(next);
        for &dependent in &dependents[next] {
            unmet[dependent] -= 1;
            if unmet[dependent] == 0 && blocked.remove(&dependent) {
                ready.insert(dependent);
            }
        }
    }
    order
}
