//! The pace of the audit: its share of the time, and the size of its slices.
use std::time::Duration;

const DAY: Duration = Duration::from_secs(86_400);
const USUAL_SHARE: f64 = 0.02;
const LARGEST_SHARE: f64 = 0.5;

/// A slice holds a snapshot and a lock on both servers for about this long.
pub const SLICE_TIME: Duration = Duration::from_millis(250);
pub const FIRST_SLICE_ROWS: u64 = 5_000;
const SLICE_ROWS: std::ops::RangeInclusive<u64> = 100..=1_000_000;

/// How long to rest after work that took `spent`. Asking for every table more often than daily buys a larger share.
pub fn rest_after(spent: Duration, interval: Duration) -> Duration {
    let is_usual = interval.is_zero() || interval >= DAY;
    let share = if is_usual { USUAL_SHARE } else { (USUAL_SHARE * DAY.div_duration_f64(interval)).min(LARGEST_SHARE) };
    spent.mul_f64(1.0 / share - 1.0)
}

/// The size of the next slice, when one of `rows` took `spent`.
pub fn next_slice_rows(rows: u64, spent: Duration) -> u64 {
    let factor = SLICE_TIME.div_duration_f64(spent.max(SLICE_TIME / 4));
    ((rows as f64 * factor) as u64).clamp(*SLICE_ROWS.start(), *SLICE_ROWS.end())
}
