//! Talks to the publisher a step at a time, between batches, so that the receive loop does not wait for it.
use std::pin::{Pin, pin};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

pub struct Background<T>(Pin<Box<dyn Future<Output = T>>>);

impl<T> Background<T> {
    pub fn new(work: impl Future<Output = T> + 'static) -> Background<T> {
        Background(Box::pin(work))
    }

    /// Goes as far as it can without waiting. Not to be called again once it has given its result.
    pub fn step(&mut self) -> Option<T> {
        step(self.0.as_mut())
    }
}

fn step<T>(work: Pin<&mut (impl Future<Output = T> + ?Sized)>) -> Option<T> {
    match work.poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(value) => Some(value),
        Poll::Pending => None,
    }
}

/// For work that does its own waiting.
pub fn to_end<T>(work: impl Future<Output = T>) -> T {
    let mut work = pin!(work);
    loop {
        if let Some(value) = step(work.as_mut()) {
            return value;
        }
    }
}

/// Ends the current step.
pub async fn pause() {
    let mut has_paused = false;
    std::future::poll_fn(|_| if std::mem::replace(&mut has_paused, true) { Poll::Ready(()) } else { Poll::Pending })
        .await
}

/// How long to leave work alone that has been under way for `elapsed`.
pub fn pause_after(elapsed: Duration) -> Duration {
    (elapsed / 20).clamp(Duration::from_millis(1), Duration::from_millis(50))
}
