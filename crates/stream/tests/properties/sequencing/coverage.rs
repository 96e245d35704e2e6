//! Counts the paths that the cases take, so that a change to the scripts or the sequencer cannot leave the test blind.
use std::cell::RefCell;
use std::collections::BTreeMap;

const PATHS: &[&str] = &[
    "abandoned for another sender",
    "back to the walsender",
    "range read",
    "range refused",
    "range that streams",
    "batch of several",
    "begin put off",
    "commit lost in a crash",
    "conflict settled",
    "delayed",
    "early apply confirmed",
    "early apply failed",
    "early apply rolled back",
    "failure at commit",
    "flush within a transaction",
    "held",
    "helpers committed",
    "idle position stored",
    "parked",
    "passed over",
    "paused within a transaction",
    "read from a file",
    "skipped",
    "stopped",
    "streamed subtransaction refused",
    "transient fault",
];

thread_local! {
    static COUNTS: RefCell<BTreeMap<&'static str, u32>> = RefCell::default();
}

pub fn saw(path: &'static str) {
    assert!(PATHS.contains(&path), "{path} is not listed");
    COUNTS.with_borrow_mut(|counts| *counts.entry(path).or_default() += 1);
}

pub fn assert_all_seen() {
    let counts = COUNTS.take();
    let rare: Vec<_> = PATHS.iter().filter(|path| counts.get(*path).is_none_or(|&count| count < 5)).collect();
    assert!(rare.is_empty(), "seldom or never reached: {rare:?}, among {counts:#?}");
}
