//! The worker of a subscription that does not stream, for as long as its move needs one.
use crate::catalog::moves;
use crate::catalog::subscription::Subscription;
use crate::error::Result;
use crate::handover::tending::Tender;
use crate::pg::{process, report, xact};
use crate::retry::Backoff;
use std::rc::Rc;
use std::time::{Duration, Instant};

const EVERY: Duration = Duration::from_secs(4);
/// A round that takes long is followed by so many times as long a rest, within a limit.
const RESTS: u32 = 4;
const LONGEST_REST: Duration = Duration::from_secs(60);

pub fn run(subscription: &Rc<Subscription>) -> Result {
    let mut tender = Tender::default();
    let mut warnings = Backoff::default();
    loop {
        process::reload_settings();
        let began = Instant::now();
        match xact::attempt(|| tender.round(subscription)) {
            Ok(false) => return Ok(()),
            Ok(true) => {}
            Err(error) => {
                xact::transaction(|| moves::set_trouble(subscription.id, Some(&error.without_rows().to_string())))?;
                if warnings.is_news(&error) {
                    report::warning(
                        &error.during(format!("tending the move of subscription \"{}\"", subscription.name)),
                    );
                }
            }
        }
        process::show_activity("tending the move", false);
        let until = Instant::now() + (began.elapsed() * RESTS).clamp(EVERY, LONGEST_REST);
        while let Some(left) = until.checked_duration_since(Instant::now()) {
            process::wait(None, left);
        }
    }
}
