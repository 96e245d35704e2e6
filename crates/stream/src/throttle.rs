//! Keeps several readers together to one rate, which may change at any time.

/// What has been read ahead of the rate.
#[derive(Clone, Copy, Debug, Default)]
pub struct Debt {
    bytes: f64,
    /// In microseconds.
    at: i64,
}

impl Debt {
    /// Counts `bytes` as read. Returns how many microseconds reading should rest, at `rate` bytes a second; 0 is no limit.
    pub fn add(&mut self, bytes: usize, rate: u64, now: i64) -> u64 {
        let paid = now.saturating_sub(self.at).max(0) as f64 * rate as f64 / 1e6;
        let left = if rate == 0 { 0.0 } else { (self.bytes - paid).max(0.0) + bytes as f64 };
        *self = Debt { bytes: left, at: now };
        // A twentieth of a second may be read ahead, so that rests which end late cost nothing.
        (left * 1e6 / rate.max(1) as f64 - 50_000.0).max(0.0) as u64
    }
}
